"""Detect from their values that two tables share records, as slices or splits of one table do.

Equal values alone are no evidence, since independent samples of discrete values share many. So each test bounds the
probability that independent samples agree as closely.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy.special import bdtrc

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.execution.dataset import Dataset
from steelyard.execution.digest import hash_rows
from steelyard.execution.key_index import find_key_indices

_MAX_FALSE_MATCH_PROBABILITY = 1e-4
_SCREENED_ROWS = 1024  # An overlap of 1% has a row among these with probability 1 − 3e-5.
_SCREENING_MASK = np.uint64((1 << 20) - 1)

type FileRows = tuple[str | None, Array]  # a file, and row numbers in it


class HashedRecords(NamedTuple):
    """Records that are identified by the columns of `request`."""

    dataset: Dataset
    request: ColumnRequest

    @property
    def row_count(self) -> int:
        return self.dataset.counts.positive_count

    def iter_hashes(self) -> Iterator[tuple[Array, str | None, Array]]:
        """Yield the row hashes, the file and the row numbers of each block."""
        request, use_jit = self.request, self.dataset.use_jit

        def hash_block(block: Block) -> tuple[Array, str | None, Array]:
            return hash_rows(block, request, use_jit)[0], block.source, block.get_row_numbers()

        return self.dataset.map_blocks(hash_block)

    def sample_hashes(self, min_count: int) -> Array:
        """Return the hashes of at least `min_count` evenly spaced rows, or of all."""
        step = max(1, self.row_count // min_count)
        return np.concatenate([hashes[::step].copy() for hashes, _file, _rows in self.iter_hashes()])

    def select_columns(self, column_names: Collection[str], *, keep: bool) -> HashedRecords:
        """Identify the records by only these columns, or by only the others."""
        folded_names = set(map(str.casefold, column_names))
        numbers, labels = (
            tuple(name for name in names if (name.casefold() in folded_names) == keep)
            for names in (self.request.numbers, self.request.labels)
        )
        return HashedRecords(self.dataset, ColumnRequest(numbers, labels))


class _Occurrences(NamedTuple):
    """How often each distinct hash of a sample occurs in it, and in the larger table."""

    values: Array
    counts: Array
    larger_counts: Array

    @classmethod
    def measure(cls, source: HashedRecords, sample_size: int, larger: HashedRecords) -> _Occurrences:
        values, counts = np.unique(source.sample_hashes(sample_size), return_counts=True)
        larger_counts = np.zeros_like(counts)
        for hashes, _file, _rows in larger.iter_hashes():
            indices = find_key_indices(values, hashes)
            np.add.at(larger_counts, indices[indices >= 0], 1)
        return cls(values, counts, larger_counts)

    @property
    def shared_counts(self) -> Array:
        return np.asarray(np.minimum(self.counts, self.larger_counts))

    def shows_containment(self) -> bool:
        """In an independent sample, a value occurs exactly as often as in the other with probability at most 1/2."""
        equal_count = np.count_nonzero(self.larger_counts == self.counts)
        is_contained = bool((self.larger_counts >= self.counts).all())
        return is_contained and _exceeds_share(equal_count, len(self.values), 1 / 2)

    def select_shared_rows(self, records: HashedRecords) -> Iterator[FileRows]:
        """Yield the first `shared_counts` copies of each value. Later copies are other records."""
        remaining_counts = self.shared_counts
        for hashes, file, rows in records.iter_hashes():
            indices = find_key_indices(self.values, hashes)
            order = np.flatnonzero(indices >= 0)
            order = order[indices[order].argsort(kind="stable")]
            indices = indices[order]
            yield file, rows[order[np.arange(len(indices)) - indices.searchsorted(indices) < remaining_counts[indices]]]
            np.subtract.at(remaining_counts, indices, 1)


def _exceeds_share(count: int | np.intp, trial_count: int | np.intp, share: float) -> bool:
    """A one-sided binomial test."""
    return bool(count and bdtrc(count - 1, trial_count, share) <= _MAX_FALSE_MATCH_PROBABILITY)


def _has_any_hash(table: HashedRecords, sample: Array) -> bool:
    """A table of low bits rejects most rows at once."""
    is_sampled = np.zeros(_SCREENING_MASK + 1, dtype=bool)
    is_sampled[sample & _SCREENING_MASK] = True
    candidates = (hashes[is_sampled[hashes & _SCREENING_MASK]] for hashes, _file, _rows in table.iter_hashes())
    return any(np.isin(hashes, sample).any() for hashes in candidates)


def _shows_overlap(
    smaller: HashedRecords, larger: HashedRecords, occurrences: _Occurrences, outcome_columns: Collection[str]
) -> bool:
    """An independent row matches one of `larger` as often as a row of `larger` matches another, which is the control.

    Equal inputs, or else equal outcomes, must also imply equal records. A repeated design or a panel has equal inputs,
    with outcomes of which only some agree.
    """
    match_count = np.count_nonzero(occurrences.larger_counts)
    control_count = np.count_nonzero(_Occurrences.measure(larger, smaller.row_count, larger).larger_counts > 1)

    def identifies_records(keep_outcome: bool) -> bool:
        first, second = (table.select_columns(outcome_columns, keep=keep_outcome) for table in (smaller, larger))
        shared_counts = _Occurrences.measure(first, first.row_count, second).shared_counts
        return bool(shared_counts.sum() == occurrences.shared_counts.sum())

    # Two rows of the control that match each other count once, so chance gives it at least half as many matches.
    is_significant = _exceeds_share(match_count, match_count + control_count, 2 / 3)
    return is_significant and any(map(identifies_records, (True, False)))


def find_shared_rows(
    training: HashedRecords, records: HashedRecords, outcome_columns: Collection[str]
) -> Iterator[FileRows] | None:
    """Return the files and row numbers of the `records` that are in `training`, or None if chance explains them."""
    smaller, larger = sorted((training, records), key=lambda table: table.row_count)
    if not _has_any_hash(larger, smaller.sample_hashes(_SCREENED_ROWS)):
        return None  # the usual case, in constant memory
    occurrences = _Occurrences.measure(smaller, smaller.row_count, larger)
    if occurrences.shows_containment() or _shows_overlap(smaller, larger, occurrences, outcome_columns):
        return occurrences.select_shared_rows(records)
    return None
