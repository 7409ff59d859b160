"""Hive partitioning: directories named `key=value` hold columns that the files omit."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from urllib.parse import unquote

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?[]")


def parse_partition_values(pattern: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """Return the value of each key for each path, which is empty if the path lacks the key or has a null.

    Only directories from the first wildcard of `pattern` onward count, so the location of a data set adds no column.
    """
    pattern_parts = PurePath(pattern).parts
    start = next((index for index, part in enumerate(pattern_parts) if _WILDCARD.search(part)), len(pattern_parts))
    values_by_key: dict[str, list[str]] = {}
    for path_index, path in enumerate(paths):
        for directory in PurePath(path).parts[start:-1]:
            key, separator, value = directory.partition("=")
            if key and separator and value != _NULL_VALUE:
                if unquote(key) not in values_by_key:
                    values_by_key[unquote(key)] = [""] * len(paths)
                values_by_key[unquote(key)][path_index] = unquote(value)
    return values_by_key
