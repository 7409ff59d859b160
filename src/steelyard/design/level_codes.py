"""Integer codes for the levels of an absorbed category, consistent across blocks."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steelyard.data.integer_levels import IntegerLevels, format_integer_levels, select_levels
from steelyard.data.table import Array, Labels
lazy from steelyard.design.level_lane_kernels import count_codes


class CodedCategory(NamedTuple):
    name: str
    levels: Sequence[str]  # those that have rows
    codes: Array  # one for each row
    row_counts: Array  # one for each level

    def sort_levels(self) -> CodedCategory:
        """Return the category with codes that do not depend on the order of the rows."""
        order = np.array(sorted(range(len(self.levels)), key=self.levels.__getitem__))
        codes = np.argsort(order).astype(np.uint32)[self.codes]
        return CodedCategory(self.name, select_levels(self.levels, order), codes, self.row_counts[order])


class LevelEncoder:
    """Encodes consecutive blocks. The blocks of a table in memory share their levels, and need no lookup."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shared_levels: Sequence[str] = ()
        self._block_codes: list[Array] = []
        self._integer_blocks: list[tuple[Array, Array]] = []  # the codes and levels of blocks that are not yet encoded

    @cached_property
    def _code_by_level(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self._shared_levels)}

    def add_block(self, labels: Labels) -> None:
        self._shared_levels = self._shared_levels or labels.levels
        if labels.levels is self._shared_levels and not self._integer_blocks:
            self._block_codes.append(labels.codes)
            return
        labels = labels.compact_levels()
        if isinstance(self._shared_levels, IntegerLevels) and "_code_by_level" not in vars(self):
            if (values := self._shared_levels.read_like(labels.levels)) is not None:
                self._integer_blocks.append((labels.codes, values))
                return
            self._encode_integer_blocks()
        known = self._code_by_level
        codes = np.array([known.setdefault(level, len(known)) for level in labels.levels], np.uint32)
        self._block_codes.append(codes[labels.codes])

    def _encode_integer_blocks(self) -> None:
        """Sorting integers is far faster than looking up their text."""
        if not self._integer_blocks:
            return
        assert isinstance(self._shared_levels, IntegerLevels)
        blocks = [*((codes, self._shared_levels.values) for codes in self._block_codes), *self._integer_blocks]
        all_values = np.concatenate([self._shared_levels.values, *(values for _codes, values in self._integer_blocks)])
        levels = np.sort(all_values)
        levels = levels[np.append(True, levels[1:] != levels[:-1])]
        self._block_codes = [levels.searchsorted(values).astype(np.uint32)[codes] for codes, values in blocks]
        self._shared_levels, self._integer_blocks = format_integer_levels(levels), []

    def build_category(self, use_jit: bool) -> CodedCategory:
        self._encode_integer_blocks()
        levels = tuple(self._code_by_level) if "_code_by_level" in vars(self) else self._shared_levels
        codes = _concatenate_codes(self._block_codes)
        if use_jit:
            count_codes(codes, counts := np.zeros(len(levels), np.uint32))
        else:
            counts = np.bincount(codes, minlength=len(levels)).astype(np.uint32)
        if counts.all():
            return CodedCategory(self._name, levels, codes, counts)
        used = np.flatnonzero(counts)
        new_codes = (np.cumsum(counts > 0) - 1).astype(np.uint32)
        return CodedCategory(self._name, select_levels(levels, used), new_codes[codes], counts[used])


def _concatenate_codes(blocks: Sequence[Array]) -> Array:
    """Blocks are disjoint and in order, so views that together are as long as their base need no copy."""
    base = blocks[0].base
    is_partition = base is not None and all(codes.base is base and codes.flags.c_contiguous for codes in blocks)
    if (
        is_partition
        and isinstance(base, np.ndarray)
        and base.dtype == np.int32
        and base.shape == (sum(map(len, blocks)),)
    ):
        return base.view(np.uint32)
    return np.asarray(np.concatenate(blocks, dtype=np.uint32, casting="unsafe"))
