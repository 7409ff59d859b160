"""Batches of records as a penalised problem uses them, and the derivatives of its losses on a batch.

A point has one line for each output, of the columns' coefficients followed by the intercept. Points are stored flat.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from steelyard.data.table import Array, Block
from steelyard.data.threads import map_on_threads
from steelyard.design.sparse import CompiledSparseMatrix, IndicatorMatrix, SparseMatrix
from steelyard.design.stacked import StackedMatrix
from steelyard.design.term_matrix import DenseMatrix, TermMatrix
from steelyard.execution.dataset import Dataset
from steelyard.execution.reduction import merge_summaries
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.base import SmoothLoss

_MAX_GATHERED_SHARE = 0.125
_MAX_EXPANDED_CELLS = 1 << 21


class DualRange(NamedTuple):
    """Per record: the slopes of a piecewise-linear loss in the residual, and the scale at which it is smoothed."""

    lower: Any
    upper: Any
    steepness: Any


class Rows(FrozenDataclass):
    matrix: StackedMatrix
    actual: Array  # less the offset and the level, if the loss depends only on residuals
    offset: Array | None  # with several classes, one line for each
    weights: Array | None
    dual_range: DualRange | None
    use_jit: bool

    def __len__(self) -> int:
        return len(self.actual)

    @cached_property
    def curvatures_by_point(self) -> dict[bytes, Array]:
        """Those of the last point evaluated, which is where Newton's method needs the next Hessian."""
        return {}

    def multiply(self, points: Array) -> Array:
        """Return [X, 1] times each line of the flat `points`, as lines × records."""
        lines = points.reshape(-1, self.matrix.shape[1] + 1)
        values = self.matrix.matvec(lines[:, :-1])
        values += lines[:, -1:]
        return values

    def predict(self, points: Array) -> Array:
        eta = self.multiply(points)
        if self.offset is not None:
            eta += np.tile(self.offset, (len(eta) // len(self.offset), 1)) if self.offset.ndim == 2 else self.offset
        return eta

    def predict_sparse(self, points: Array) -> Array:
        """As `predict`, but skip the columns that no point uses, if they are most."""
        lines = points.reshape(-1, self.matrix.shape[1] + 1)
        columns = np.flatnonzero(lines[:, :-1].any(axis=0))
        if len(columns) >= _MAX_GATHERED_SHARE * self.matrix.shape[1]:
            return self.predict(points)
        return self.take_columns(columns).predict(lines[:, np.append(columns, -1)])

    def sum_columns(self, values: Array) -> Array:
        """Return lines × records `values` times [X, 1]."""
        return np.concatenate([self.matrix.rmatvec(values), values.sum(axis=1, keepdims=True)], axis=1)

    def apply_weights(self, values: Any) -> Any:
        return values if self.weights is None else values * self.weights

    def sum_weighted(self, values: Any) -> Any:
        return values.sum(axis=-1) if self.weights is None else values @ self.weights

    def take_columns(self, indices: Array) -> Rows:
        return replace(self, matrix=self.matrix.take_columns(indices))

    def split_sparse(self) -> list[Rows]:
        """Return blocks of rows, if those keep the random accesses of a product with sparse columns in the cache."""
        counts = [part.count_row_blocks() for part in self.matrix.parts if isinstance(part, CompiledSparseMatrix)]
        if (count := min(counts, default=1)) == 1:
            return [self]
        step = math.ceil(len(self) / count)
        return [self.take_rows(slice(start, start + step)) for start in range(0, len(self), step)]

    def compress_sparse(self) -> Rows:
        parts = [
            part.compress_columns() if isinstance(part, CompiledSparseMatrix) else [part] for part in self.matrix.parts
        ]
        return replace(self, matrix=StackedMatrix([*chain.from_iterable(parts)]))

    def take_rows(self, selection: Array | slice) -> Rows:
        def take(values: Any) -> Any:
            return values[..., selection] if np.ndim(values) else values

        dual_range = self.dual_range and DualRange(*map(take, self.dual_range))
        actual, offset, weights = map(take, (self.actual, self.offset, self.weights))
        return Rows(self.matrix.take_rows(selection), actual, offset, weights, dual_range, self.use_jit)

    def compute_hessian(self, curvatures: Array) -> Array:
        """Return the Hessian in a point. Several lines of `curvatures` are the factored form that `Softmax` gives."""
        width, class_count = self.matrix.shape[1] + 1, len(curvatures)

        def compute_gram(values: Array) -> Array:
            return self.matrix.gram(np.zeros(width - 1), self.apply_weights(values))[:-1, :-1]

        if class_count == 1:
            return compute_gram(curvatures[0])
        # Multinomial Hessian: block (j, k) is −Σ w·pⱼ·pₖ·xxᵀ, and each row of blocks sums to zero.
        hessian, factors = np.zeros((class_count * width,) * 2), curvatures * np.sqrt(self.apply_weights(1.0))
        step = max(1, _MAX_EXPANDED_CELLS // len(hessian))
        for span in (slice(start, start + step) for start in range(0, len(self), step)):
            columns = np.pad(self.matrix.take_rows(span).to_dense().T, [(0, 1), (0, 0)], constant_values=1)
            expanded = (factors[:, None, span] * columns).reshape(len(hessian), -1)
            hessian -= expanded @ expanded.T
        blocks, classes = hessian.reshape(class_count, width, class_count, width), np.arange(class_count)
        blocks[classes, :, classes] = 0
        blocks[classes, :, classes] = -blocks.sum(axis=2)
        return hessian


def concatenate_rows(batches: Sequence[Rows]) -> Rows:
    """Join batches of a piecewise-linear loss, so that a pass has the overhead of one."""
    if len(batches) == 1:
        return batches[0]
    lines = [
        np.array(np.broadcast_arrays(rows.actual, rows.apply_weights(1.0), *(rows.dual_range or ())))
        for rows in batches
    ]
    actual, weights, *dual_range = np.hstack(lines)
    matrix = StackedMatrix([*map(_concatenate_parts, zip(*(rows.matrix.parts for rows in batches), strict=True))])
    return Rows(matrix, actual, None, weights, DualRange(*dual_range), batches[0].use_jit)


def _concatenate_parts(parts: Sequence[Any]) -> TermMatrix:
    if isinstance(parts[0], IndicatorMatrix):
        return IndicatorMatrix(np.concatenate([part.codes for part in parts]), parts[0].shape[1])
    if parts[0].is_sparse:
        return SparseMatrix(sparse.vstack([part.to_sparse() for part in parts], "csr"))
    return DenseMatrix(np.vstack([part.to_dense() for part in parts]))


def apply_curvatures(curvatures: Array, changes: Array) -> Array:
    """Return the first-order change of the slopes for `changes` of η, which it may overwrite."""
    if len(curvatures) == 1:
        changes *= curvatures
        return changes
    return np.asarray(curvatures * (curvatures.sum(axis=0) * changes - (curvatures * changes).sum(axis=0)))


class BatchSource[Batch](FrozenDataclass):
    """Prepared batches, which are held in memory or else prepared again in every pass over the dataset."""

    dataset: Dataset
    prepare: Callable[[Block], Iterable[Batch]]
    cached: list[Batch] | None = None

    def cache_batches(self) -> BatchSource[Batch]:
        prepare = self.prepare
        blocks = self.dataset.map_blocks_by_partition(lambda block: list(prepare(block)))
        return replace(self, cached=[batch for partition in blocks for batches in partition for batch in batches])

    def transform[Output](self, function: Callable[[Batch], Output]) -> BatchSource[Output]:
        prepare = self.prepare
        cached = None if self.cached is None else list(self._map_cached(function, self.cached))
        return BatchSource(self.dataset, lambda block: map(function, prepare(block)), cached)

    def attach[Value](self, values: Sequence[Value]) -> BatchSource[tuple[Batch, Value]]:
        """Pair each cached batch with one of `values`."""
        assert self.cached is not None
        return BatchSource(self.dataset, lambda _block: [], list(zip(self.cached, values, strict=True)))

    def map_reduce[Summary](self, function: Callable[[Batch], Summary]) -> Summary:
        return self.map_reduce_groups(lambda batches: reduce(merge_summaries, map(function, batches)), sys.maxsize)

    def map_reduce_groups[Summary](self, function: Callable[[Iterable[Batch]], Summary], group_count: int) -> Summary:
        """As `map_reduce`, for a summary that is costly to allocate and merge: cached batches share `group_count`."""
        if self.cached is not None:
            groups = [self.cached[start::group_count] for start in range(min(group_count, len(self.cached)))]
            return reduce(merge_summaries, self._map_cached(function, groups))
        prepare = self.prepare
        return self.dataset.map_reduce(lambda block: function(prepare(block)))

    @staticmethod
    def _map_cached[Item, Output](function: Callable[[Item], Output], batches: list[Item]) -> Iterable[Output]:
        if len(batches) == 1:
            return [function(batches[0])]
        return map_on_threads(np.errstate(all="ignore")(function), batches)


# Returns the losses, and their slopes and curvatures in η, for the outputs × records predictions of one point.
type Derivatives = Callable[[Rows, Array], tuple[Array, Array, Array]]


class SmoothDerivatives(FrozenDataclass):
    loss: SmoothLoss

    def __call__(self, rows: Rows, eta: Array) -> tuple[Array, Array, Array]:
        if len(eta) == 1:
            losses, slopes, curvatures = self.loss.evaluate_derivatives(rows.actual, eta[0])
            return losses, slopes[None], curvatures[None]
        # Every class has a predictor, so that the penalty does not depend on which class comes first.
        losses, slopes, curvatures = self.loss.evaluate_derivatives(rows.actual, eta[1:] - eta[0])
        return losses, np.vstack([-slopes.sum(axis=0), slopes]), curvatures


class SmoothedDerivatives(FrozenDataclass):
    """The Moreau envelope of a piecewise-linear loss, which is quadratic for residuals within about `width` of 0."""

    width: float

    def __call__(self, rows: Rows, eta: Array) -> tuple[Array, Array, Array]:
        assert rows.dual_range is not None
        lower, upper, steepness = rows.dual_range
        residuals, curvature = rows.actual - eta[0], steepness / self.width
        unclipped = residuals * curvature
        duals = np.minimum(np.maximum(unclipped, lower), upper)
        is_quadratic = (unclipped > lower) & (unclipped < upper)
        return duals * (residuals - duals / (2 * curvature)), -duals[None], (is_quadratic * curvature)[None]


def isolate_ties(rows: Rows, residuals: Array, tie: float) -> Rows:
    """Return rows whose outcomes are 0, in which a residual beyond `tie` fixes the dual at its slope."""
    assert rows.dual_range is not None
    lower, upper, steepness = rows.dual_range
    dual_range = DualRange(np.where(residuals > tie, upper, lower), np.where(residuals < -tie, lower, upper), steepness)
    return replace(rows, actual=np.zeros(len(rows)), dual_range=dual_range)
