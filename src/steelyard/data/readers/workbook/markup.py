"""Read the attributes of XML tags. Sheets are searched as bytes, because parsing one takes longer than reading it."""

import re

_ATTRIBUTE = re.compile(rb"""\s([\w:.-]+)\s*=\s*(?:"([^"]*)"|'([^']*)')""")


def parse_attributes(tag: bytes) -> dict[bytes, bytes]:
    return {name: double_quoted or single_quoted for name, double_quoted, single_quoted in _ATTRIBUTE.findall(tag)}
