"""Seeded fold assignment: k-fold, group k-fold for clusters, and rolling origin for time (Tashman, 2000)."""

from functools import partial

import numpy as np

from steelyard.data.sparse import to_dense
from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.execution.hashing import mix_bits
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.dependence import Dependence, KeyFunction, RowFilter, RowOrderKey, split_evenly
from steelyard.inference.keyed_sums import merge_keyed_sums, sum_by_key

_DEFAULT_FOLD_COUNT = 10
_DEFAULT_PANEL_FOLD_COUNT = 4  # along each of the two dimensions
_MAX_SORTED_CELLS = 2_000_000


class RoundRobinAssignment(FrozenDataclass):
    """Assigns each run of `fold_count` rows round-robin, from a seeded offset, so the folds have equal sizes."""

    row_order: RowOrderKey
    first_key: int
    fold_count: int
    seed: int

    def __call__(self, block: Block) -> Array:
        keys, count = self.row_order(block) - self.first_key, self.fold_count
        first_run, last_run = (keys.min() // count, keys.max() // count) if len(keys) else (0, 0)
        offsets = _hash_keys(np.arange(first_run, last_run + 1).astype(np.uint64), self.seed) % np.uint64(count)
        rotations = np.add.outer(range(count), range(count)) % count
        return np.asarray(rotations.take(offsets.astype(np.intp), axis=0).take(keys - first_run * count))


class LookupAssignment(FrozenDataclass):
    """Assigns each row to the fold listed for its key."""

    get_keys: KeyFunction
    sorted_keys: Array
    folds: Array

    def __call__(self, block: Block) -> Array:
        indices = np.searchsorted(self.sorted_keys, self.get_keys(block)).clip(max=len(self.sorted_keys) - 1)
        return np.asarray(self.folds[indices])


class Folds(FrozenDataclass):
    """A fold is a pair of a group and a time window. It trains on the other groups, in earlier windows."""

    assign_group: KeyFunction | None
    group_count: int
    assign_window: KeyFunction | None  # -1 for the first half of the times, which is only used for training
    window_count: int

    @property
    def count(self) -> int:
        return self.group_count * self.window_count

    def assign_rows(self, block: Block) -> Array:
        """Return each row's fold index, which is negative for a row that is never held out."""
        groups = 0 if self.assign_group is None else self.assign_group(block)
        windows = 0 if self.assign_window is None else self.assign_window(block)
        return np.asarray(groups + windows * self.group_count)

    def count_rows(self, block: Block) -> Array:
        """Return the number of held-out rows in each fold."""
        return np.bincount(self.assign_rows(block).clip(-1) + 1, minlength=self.count + 1)[1:]

    def find_distinct(self, block: Block) -> set[int]:
        """Return the distinct values of `assign_rows`."""
        counts = np.bincount(self.assign_rows(block) + self.group_count)
        return set((np.flatnonzero(counts) - self.group_count).tolist())

    def is_training_only(self, block: Block) -> Array:
        return self.assign_rows(block) < 0

    def list_training_folds(self, fold: int) -> list[int]:
        """Return the values of `assign_rows` for the rows that `fold` trains on."""
        window, group = divmod(fold, self.group_count)
        windows = range(1) if self.assign_window is None else range(-1, window)
        groups = [other for other in range(self.group_count) if other != group or self.assign_group is None]
        return [other + earlier * self.group_count for earlier in windows for other in groups]

    def make_training_filter(self, fold: int) -> RowFilter:
        window, group = divmod(fold, self.group_count)
        return partial(self._is_training_row, window, group)

    def _is_training_row(self, window: int, group: int, block: Block) -> Array:
        is_other_group = True if self.assign_group is None else self.assign_group(block) != group
        is_earlier = True if self.assign_window is None else self.assign_window(block) < window
        return np.asarray(is_other_group & is_earlier)


def make_folds(
    dataset: Dataset, outcome: ColumnRequest, dependence: Dependence, fold_count: int | None, seed: int
) -> Folds:
    """Partition `dataset` so that no cluster is split and no fold trains on later times."""
    cluster, time = dependence.cluster, dependence.time
    if fold_count is None:
        fold_count = _DEFAULT_PANEL_FOLD_COUNT if cluster and time else _DEFAULT_FOLD_COUNT
    assign_group: KeyFunction | None = None
    assign_window: KeyFunction | None = None
    group_count = window_count = 1
    if cluster is not None:
        keys = _find_distinct_keys(dataset, cluster)
        _check_unit_count(len(keys))
        group_count = min(fold_count, len(keys))
        ranks = _hash_keys(keys, seed).argsort().argsort()
        assign_group = LookupAssignment(cluster, keys, ranks % group_count)
    if time is not None:
        keys = _find_distinct_keys(dataset, time)
        _check_unit_count(len(keys))
        window_starts = split_evenly(keys[len(keys) // 2 :], fold_count)
        window_count = len(window_starts)
        assign_window = partial(_assign_window, time, window_starts)
    if dependence.is_independent:
        _check_unit_count(dataset.counts.positive_count)
        group_count = min(fold_count, dataset.counts.positive_count)
        assign_group = _assign_independent_records(dataset, outcome, group_count, seed)
    return Folds(assign_group, group_count, assign_window, window_count)


def _assign_independent_records(dataset: Dataset, outcome: ColumnRequest, fold_count: int, seed: int) -> KeyFunction:
    """Permute the records after sorting them by value, so that folds are invariant to row order and units.

    A hash of the values would depend on the units, and would put duplicate records in one fold. Data too large to
    sort is assigned round-robin.
    """
    row_order = RowOrderKey.from_table(dataset.table)
    numbers, labels = dataset.request.numbers, dataset.request.labels
    width = len(labels) + sum(len(dataset.table.matrices.get(name, (name,))) for name in numbers)
    if dataset.counts.positive_count * width > _MAX_SORTED_CELLS:
        first_key = dataset.map_reduce(lambda block: [row_order(block)[0]])[0]
        return RoundRobinAssignment(row_order, int(first_key), fold_count, seed)
    request = outcome | ColumnRequest(tuple(sorted(numbers)), tuple(sorted(labels)))

    def read_columns(block: Block) -> list[Array]:
        label_columns = (block.labels[name].to_strings() for name in request.labels)
        arrays = (to_dense(block.numbers[name]) for name in request.numbers)
        return [row_order(block), *(column for array in arrays for column in np.atleast_2d(array.T)), *label_columns]

    keys, *columns = map(np.concatenate, zip(*dataset.map_blocks(read_columns), strict=True))
    sort_order = np.lexsort(columns[::-1] or [keys])
    permutation = _hash_keys(np.arange(len(keys), dtype=np.uint64), seed).argsort()
    folds = np.empty(len(keys), dtype=np.int8)
    folds[sort_order] = permutation % fold_count
    return LookupAssignment(row_order, keys, folds)


def _assign_window(get_times: KeyFunction, window_starts: Array, block: Block) -> Array:
    return np.searchsorted(window_starts, get_times(block), side="right") - 1


def _hash_keys(keys: Array, seed: int) -> Array:
    return np.asarray(mix_bits(mix_bits(keys + np.uint64(1)) + np.uint64(seed)))


def _find_distinct_keys(dataset: Dataset, get_keys: KeyFunction) -> Array:
    block_sums = dataset.map_blocks(lambda block: sum_by_key(get_keys(block), np.ones((1, len(block)))))
    return merge_keyed_sums(block_sums)[0]


def _check_unit_count(unit_count: int) -> None:
    if unit_count < 2:
        raise InputError(
            _("Cross-validation needs at least two records, clusters or times: one for training and one held out.")
        )
