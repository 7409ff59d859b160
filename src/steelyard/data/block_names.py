"""The names X[0], X[1], … of the columns of a block. Those of a wide block are formatted only if they are read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from steelyard.data.lazy_strings import LazyStrings
from steelyard.frozen import FrozenDataclass

_MAX_EAGER_WIDTH = 1_000
_BLOCK_COLUMN = re.compile(r"(.*)\[(0|[1-9][0-9]{0,17})\]", re.DOTALL)


@lru_cache(maxsize=1 << 10)
def split_block_column(name: str) -> tuple[str, int] | None:
    """Return ("X", 3) for "X[3]", and None for a name of any other form."""
    match = _BLOCK_COLUMN.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def _format_names(block: str, width: int) -> tuple[str, ...]:
    return tuple([f"{block}[{index}]" for index in range(width)])


_format_names_cached = lru_cache(maxsize=64)(_format_names)


class _LazyNames(LazyStrings, FrozenDataclass):
    parts: tuple[str | tuple[str, int], ...]  # each is a name, or a block's name and width

    @cached_property
    def _blocks(self) -> list[tuple[str, int]]:
        return [part for part in self.parts if isinstance(part, tuple)]

    def format_strings(self) -> Iterator[str]:
        return chain(*([part] if isinstance(part, str) else _format_names(*part) for part in self.parts))

    def __len__(self) -> int:
        return len(self.parts) + sum(width - 1 for _block, width in self._blocks)

    def __contains__(self, name: object) -> bool:
        column = isinstance(name, str) and split_block_column(name)
        if column and any(block == column[0] and column[1] < width for block, width in self._blocks):
            return True
        return name in self.parts


def list_block_columns(block: str, width: int) -> Sequence[str]:
    return _format_names_cached(block, width) if width <= _MAX_EAGER_WIDTH else _LazyNames(((block, width),))


def concatenate_names(sequences: Iterable[Sequence[str]]) -> Sequence[str]:
    """Return a tuple, unless one of `sequences` has the names of a wide block."""
    groups: Iterable[Any] = (names.parts if type(names) is _LazyNames else names for names in sequences)
    parts = tuple(chain.from_iterable(groups))
    return _LazyNames(parts) if tuple in map(type, parts) else parts
