"""Contiguous copies of the columns of a working set, kept from one working set to the next."""

from itertools import accumulate, pairwise

import numpy as np

from steelyard.data.table import Array
from steelyard.data.threads import map_on_threads
from steelyard.design.term_matrix import DenseMatrix
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.rows import Rows
lazy from steelyard.jit.arrays import allocate_aligned

_MAX_GATHERED_CELLS = 1 << 16  # at once, so that they are transposed in the cache
_MIN_GROWTH_RATIO, _MAX_GROWTH_RATIO = 1.25, 3
_LENGTH_MULTIPLE = 8  # the widest vector of a kernel


class ColumnCache:
    """Each row of `values`, a slot, holds a column of [X, 1]. Slots and `weights` are padded with zeros."""

    def __init__(self, problem: PenalizedProblem) -> None:
        assert problem.batches.cached is not None
        self._batches, self._width, self._use_jit = problem.batches.cached, problem.width, problem.use_jit
        self._spans = [slice(*span) for span in pairwise(accumulate(map(len, self._batches), initial=0))]
        weights = np.concatenate([rows.apply_weights(np.ones(len(rows))) for rows in self._batches])
        self.weights = np.pad(weights, (0, -len(weights) % _LENGTH_MULTIPLE))
        self._storage: Array = np.zeros((0, len(self.weights)))
        self._coordinate_by_slot = np.zeros(0, np.intp)

    @property
    def values(self) -> Array:
        return self._storage[: len(self._coordinate_by_slot)]

    def _add_slots(self, count: int) -> None:
        """Grow to `count` slots. Copying the old ones is several times as fast as gathering their columns again."""
        old_values, length = self.values, len(self.weights)
        if count > len(self._storage):  # A lasso's active set grows by at most the number of rows.
            capacity = min(max(count + length, int(_MIN_GROWTH_RATIO * count)), _MAX_GROWTH_RATIO * count, self._width)
            self._storage = (allocate_aligned if self._use_jit else np.zeros)(capacity * length).reshape(-1, length)
            self._storage[: len(old_values)] = old_values
        # `width` marks a slot that is not yet loaded.
        self._coordinate_by_slot = np.append(self._coordinate_by_slot, np.full(count - len(old_values), self._width))

    def load_columns(self, coordinates: Array) -> Array:
        """Return the slot of each of the increasing `coordinates`. Other columns may be evicted."""
        if len(coordinates) > len(self.values):
            self._add_slots(len(coordinates))
        slot_by_coordinate = np.full(self._width + 1, -1)
        slot_by_coordinate[self._coordinate_by_slot] = np.arange(len(self.values))
        slots = slot_by_coordinate[coordinates]
        is_missing, is_vacant = slots < 0, np.ones(len(self.values), bool)
        is_vacant[slots[~is_missing]] = False
        slots[is_missing] = new_slots = np.flatnonzero(is_vacant)[: np.count_nonzero(is_missing)]
        self._coordinate_by_slot[new_slots] = missing = coordinates[is_missing]
        columns = missing[missing < self._width - 1]
        self.values[new_slots[len(columns) :], : self._spans[-1].stop] = 1

        def copy_batch(batch: tuple[Rows, slice]) -> None:
            rows, span = batch
            step = max(_LENGTH_MULTIPLE, _MAX_GATHERED_CELLS // len(columns))
            for start in range(0, len(rows), step):
                tile = rows.matrix.take_rows(slice(start, start + step)).take_columns(columns).to_dense()
                self.values[:, span][new_slots[: len(columns)], start : start + step] = tile.T

        if len(columns):
            list((map_on_threads if self._use_jit else map)(copy_batch, zip(self._batches, self._spans, strict=True)))
        return slots

    def multiply(self, points: Array) -> list[Array]:
        """Return `Rows.multiply` of each batch, for `points` whose non-zero coordinates are all loaded."""
        products = DenseMatrix(self.values, self._use_jit).rmatvec(points.take(self._coordinate_by_slot, axis=1))
        return [products[:, span].copy() for span in self._spans]
