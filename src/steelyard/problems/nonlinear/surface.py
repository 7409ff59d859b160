"""The objective as a function of the parameters, on records that are in memory or are read in passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.data.threads import raise_if_cancelled
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.sampling import draw_stratified_indices
from steelyard.execution.dataset import Dataset
from steelyard.frozen import FrozenDataclass
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.curve import CompiledCurve
from steelyard.problems.nonlinear.expansion import TaylorExpansion

_CHUNK_CELLS = 1 << 15  # points × rows that are evaluated at once, and stay in the cache

type _BatchFunction = Callable[[RecordBatch, Array], Any]


class ObjectiveSurface(FrozenDataclass):
    """Methods take `groups`, the index of the group for each point. It is None if there is only one, as in passes."""

    curve: CompiledCurve
    constraints: LinearConstraints
    source: RecordBatch | Dataset
    relative_range: float = 1.0  # of the outcomes, which caps the check's allowance for rounding
    use_jit: bool = False

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.source, RecordBatch)

    @property
    def batch(self) -> RecordBatch:
        assert isinstance(self.source, RecordBatch)
        return self.source

    @property
    def record_count(self) -> int:
        return self.source.row_count if isinstance(self.source, RecordBatch) else self.source.counts.positive_count

    def map_batches[Summary](self, function: Callable[[RecordBatch], Summary]) -> Iterator[Summary]:
        if isinstance(self.source, RecordBatch):
            return iter([function(self.source)])
        curve = self.curve
        return self.source.map_blocks(lambda block: function(curve.read_batch(block)))

    def _map_reduce(self, function: Callable[[RecordBatch], Any]) -> Any:
        if isinstance(self.source, RecordBatch):
            return function(self.source)
        curve = self.curve
        return self.source.map_reduce(lambda block: function(curve.read_batch(block)))

    def _sum_batches(self, function: _BatchFunction, points: Array, groups: Array | None) -> Any:
        return self._map_reduce(lambda batch: _map_chunks(function, batch, points, groups))

    def expand(self, points: Array, groups: Array | None = None, *, order: int) -> TaylorExpansion:
        curve = self.curve
        if self.use_jit and curve.is_least_squares and groups is None:
            return curve.expand_with_jit(self._map_reduce, points, order)
        return TaylorExpansion(*self._sum_batches(partial(curve.expand, order=order), points, groups))

    def compute_totals(self, points: Array, groups: Array | None = None) -> Array:
        """Return the aggregate's total of w·loss at each point. It is infinite where a prediction or loss is NaN."""
        curve = self.curve
        reducer = curve.aggregate.reducer

        def reduce_rows(batch: RecordBatch, chunk: Array) -> tuple[Array]:
            return (reducer.reduce(curve.compute_weighted_losses(batch, chunk), axis=1),)

        batch_totals = list(self.map_batches(lambda batch: _map_chunks(reduce_rows, batch, points, groups)[0]))
        totals = reducer.reduce(np.array(batch_totals), axis=0)
        return np.where(np.isfinite(totals), totals, np.inf)

    def compute_total(self, point: Array) -> float:
        return float(self.compute_totals(point[None])[0])

    def solve_linear_parameters(self, points: Array, groups: Array | None, is_solved: Array) -> tuple[Array, Array]:
        """Set the linear parameters marked in `is_solved` to their least-squares values.

        Also return the sums of squares, which are accurate to about eight digits of those at the given points.
        """
        curve = self.curve
        (gram,) = self._sum_batches(lambda batch, chunk: (curve.compute_linear_gram(batch, chunk),), points, groups)
        is_valid = np.isfinite(gram.sum(axis=(1, 2)))
        gram[~is_valid] = 0
        norms = np.sqrt(gram.diagonal(axis1=1, axis2=2)[:, :-1])
        inverse_norms = np.where(is_solved[..., curve.is_linear] & (norms > 0), 1 / norms, 0)
        ridge = tolerances.NULL_EIGENVALUE_TOLERANCE * np.eye(norms.shape[1])
        matrix = gram[:, :-1, :-1] * inverse_norms[:, None] * inverse_norms[:, :, None] + ridge
        right_side = gram[:, -1, :-1]
        steps = np.linalg.solve(matrix, (right_side * inverse_norms)[..., None])[..., 0] * inverse_norms
        points = points.copy()
        points[:, curve.is_linear] += steps
        return points, np.where(is_valid, gram[:, -1, -1] - np.vecdot(steps, right_side), np.inf)

    def is_infeasible(self, points: Array) -> Array:
        """Return whether each of `points`, or a single point, violates a constraint."""
        if not self.constraints.count:
            return np.zeros(points.shape[:-1], dtype=bool)
        return np.asarray(self.constraints.find_violated(points).any(axis=-1))

    @property
    def is_sum_of_squares(self) -> bool:
        return self.curve.is_least_squares and not self.curve.aggregate.epigraph

    def to_least_squares(self) -> ObjectiveSurface:
        """Return least squares on the same records, which is cheap to search and has optima near other losses'."""
        if self.is_sum_of_squares:
            return self
        batch = self.batch._replace(actual=self.curve.record_loss.compute_target(self.batch.actual))
        return ObjectiveSurface(self.curve.to_least_squares(), self.constraints, batch)

    def subsample(self, max_rows: int) -> ObjectiveSurface:
        row_count = self.batch.row_count
        if row_count <= max_rows:
            return self
        indices = draw_stratified_indices(row_count, max_rows / row_count, 0)
        return replace(self, source=self.batch.select_rows(indices), use_jit=False)


def _map_chunks(function: _BatchFunction, batch: RecordBatch, points: Array, groups: Array | None) -> Any:
    """Apply `function`, which returns a tuple of arrays by point, to a cache-sized chunk of the points at a time."""
    raise_if_cancelled()
    chunk_size = max(1, _CHUNK_CELLS // batch.row_count)
    if len(points) <= chunk_size:
        return function(batch if groups is None else batch.select_groups(groups), points)
    results = []
    for start in range(0, len(points), chunk_size):
        chunk = slice(start, start + chunk_size)
        results.append(function(batch if groups is None else batch.select_groups(groups[chunk]), points[chunk]))
    return tuple(None if parts[0] is None else np.concatenate(parts) for parts in zip(*results, strict=True))
