"""Groups of the rows of a block that have equal labels. Work is then done once per group instead of per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.execution.digest import hash_rows


class LabelGroups(NamedTuple):
    """Runs of consecutive rows, or the levels of one column if those are fewer. Two runs may have the same labels."""

    keys: Array  # the hash of each group's labels, which identifies them across blocks and tables
    sizes: Array
    representatives: Block  # the label columns of one row of each group
    indices: Array | None  # the group of each row; None for runs

    def expand_to_rows(self, values: Array) -> Array:
        """Convert a value for each group to one for each row."""
        return values.repeat(self.sizes) if self.indices is None else values.take(self.indices)


def _mark_run_starts(columns: Sequence[Array], row_count: int) -> Array:
    """Return a mask of the first row, and of each row that differs from the previous one in any column."""
    is_start = np.zeros(row_count, dtype=bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def _group_by_code(codes: Array) -> tuple[Array, Array, Array]:
    """Return the first row and the size of each group, and the group of each row."""
    bins = np.add(codes, 1, dtype=np.intp)  # A missing value is -1.
    sizes = np.bincount(bins)
    used_bins, first_rows = np.flatnonzero(sizes > 0), np.full(len(sizes), len(codes))
    np.minimum.at(first_rows, bins, np.arange(len(codes)))
    return first_rows[used_bins], sizes[used_bins], (np.cumsum(sizes > 0) - 1).take(bins)


def group_by_labels(block: Block, names: tuple[str, ...]) -> LabelGroups:
    columns = [block.labels[name] for name in names]
    is_start, indices = _mark_run_starts([column.codes for column in columns], len(block)), None
    if len(columns) == 1 and len(columns[0].levels) < np.count_nonzero(is_start):
        rows, sizes, indices = _group_by_code(columns[0].codes)
    else:
        rows = np.flatnonzero(is_start)
        sizes = np.diff(rows, append=len(block))
    representatives = Block(rows, labels={name: block.labels[name][rows] for name in names})
    return LabelGroups(hash_rows(representatives, ColumnRequest(labels=names))[0], sizes, representatives, indices)
