"""The first pass of a penalised fit: each column's mean and variance, in memory linear in the number of columns."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.data.threads import map_on_threads_if_many
from steelyard.design.moments import CrossProducts, fuse_with_hashing, merge_centers, select_center_sample
from steelyard.design.segments import BlockSegment, ExpressionSegment, SegmentedDesign
from steelyard.design.sparse import SparseTermMatrix
from steelyard.design.term_matrix import TermMatrix
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, FusedPass
from steelyard.execution.digest import PartialHashes, get_matrix_multipliers, split_hash_multipliers
from steelyard.execution.reduction import merge_summaries
from steelyard.expressions.ast import Column
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.tolerances import MAX_SPARSE_SHIFT_SHARE, MIN_COLUMN_NORM
lazy from steelyard.design import kernels

_CENTER_SAMPLE_ROWS = 32  # per batch: the centre need only be close enough to avoid cancellation


class ColumnMoments(NamedTuple):
    """Weighted moments of [columns, 1, target]. Sums and products are about `center`, which is near the mean."""

    center: Array
    sums: Array
    squares: Array
    products: CrossProducts | None  # if they were requested
    max_batch_rows: int

    @classmethod
    def from_products(cls, summary: CrossProducts, max_batch_rows: int) -> ColumnMoments:
        return cls(summary.center, summary.products[-2], summary.products.diagonal(), summary, max_batch_rows)

    @property
    def total_weight(self) -> float:
        return float(self.sums[-2])

    @property
    def means(self) -> Array:
        return np.asarray(self.center + self.sums / self.total_weight)

    @property
    def deviation_squares(self) -> Array:
        """Σ w·(x − mean)², which is exactly 0 for a constant column."""
        return np.asarray(np.maximum(self.squares - self.sums * (self.sums / self.total_weight), 0.0))


class _Squares(FrozenDataclass):
    """The diagonal and the sums of `CrossProducts`."""

    center: Array
    sums: Array
    squares: Array

    def recenter(self, center: Array) -> tuple[Array, Array]:
        displacement = self.center - center
        sums = self.sums + displacement * self.sums[-2]
        return sums, self.squares + displacement * (self.sums + sums)

    def __add__(self, other: _Squares) -> _Squares:
        center = merge_centers(self.center, self.sums[-2], other.center, other.sums[-2])
        return _Squares(center, *merge_summaries(self.recenter(center), other.recenter(center)))


def compute_column_moments(
    dataset: Dataset, design: SegmentedDesign, get_target: Callable[[Block], Array], with_products: bool
) -> ColumnMoments:
    """Validate the records and return their moments. `with_products` adds the p × p cross-products."""
    use_jit = dataset.use_jit

    def summarise(block: Block, hashes: PartialHashes | None = None) -> tuple[CrossProducts | _Squares, list[int]]:
        matrix, target, weights = design.build_matrix(block, use_jit), get_target(block), block.weights
        if not with_products:
            columns = [*(_summarise_part(part, weights) for part in matrix.parts), np.zeros((3, 1))]
            columns[-1][1:] = block.sum_weights()
            columns.append(_summarise_dense(target[:, None], weights, use_jit=False))
            return _Squares(*np.hstack(columns)), [len(block)]
        sample = select_center_sample(len(block), weights, _CENTER_SAMPLE_ROWS)
        sample_target = target[sample]
        rows = np.column_stack([matrix.take_rows(sample).to_dense(), np.zeros(len(sample_target)), sample_target])
        center = _estimate_center(rows, None if weights is None else weights[sample])
        operator = matrix if hashes is None else matrix.parts[0]
        return CrossProducts(center, operator.gram(center[:-2], weights, target - center[-1], hashes)), [len(block)]

    def summarise_batches(block: Block) -> tuple[CrossProducts | _Squares, list[int]]:
        summaries = map_on_threads_if_many(np.errstate(all="ignore")(summarise), design.split_block(block))
        return reduce(merge_summaries, summaries)

    fused_pass = _build_fused_pass(dataset, design, summarise) if with_products else None
    summary, batch_rows = dataset.map_reduce(summarise_batches, fused_pass)
    if isinstance(summary, _Squares):
        moments = ColumnMoments(summary.center, summary.sums, summary.squares, None, max(batch_rows))
    else:
        moments = ColumnMoments.from_products(summary, max(batch_rows))
    _check_range(moments)
    return moments


def _check_range(moments: ColumnMoments) -> None:
    magnitudes = moments.squares + moments.center**2 * moments.total_weight
    if not np.isfinite(magnitudes).all():
        raise InputError(_("Some values or weights are too large to square (beyond about 1e150). Rescale them."))
    if ((magnitudes < MIN_COLUMN_NORM**2) & ((moments.center != 0) | (moments.sums != 0))).any():
        raise InputError(_("Some values or weights are too small to square (below about 1e-140). Rescale them."))


def _estimate_center(rows: Array, weights: Array | None) -> Array:
    """Return the mean of a sample of rows, which is exact for a constant column."""
    heaviest = rows[0 if weights is None else weights.argmax()]
    return np.asarray(heaviest + np.average(rows - heaviest, axis=0, weights=weights))


def _summarise_dense(array: Array, weights: Array | None, use_jit: bool) -> Array:
    """Return the centre, the sums and the squares, as three rows."""
    sample = select_center_sample(len(array), weights, _CENTER_SAMPLE_ROWS)
    center = _estimate_center(array[sample], None if weights is None else weights[sample])
    weights = np.ones(len(array)) if weights is None else weights
    if use_jit:
        return np.array([center, *kernels.compute_column_sums(array, center, weights)])
    deviations = array - center
    return np.array([center, weights @ deviations, weights @ (deviations * deviations)])


def _summarise_part(matrix: TermMatrix, weights: Array | None) -> Array:
    if not isinstance(matrix, SparseTermMatrix):
        return _summarise_dense(matrix.to_dense(), weights, matrix.use_jit)
    total_weight = matrix.shape[0] if weights is None else weights.sum()
    summary = np.array([np.zeros(matrix.shape[1]), *matrix.sum_powers(weights)])
    dense_indices = np.flatnonzero(summary[1] * (summary[1] / total_weight) > MAX_SPARSE_SHIFT_SHARE * summary[2])
    for indices in np.array_split(dense_indices, math.ceil(len(dense_indices) / 2)) if len(dense_indices) else ():
        summary[:, indices] = _summarise_dense(matrix.take_columns(indices).to_dense(), weights, use_jit=False)
    return summary


def _build_fused_pass(
    dataset: Dataset,
    design: SegmentedDesign,
    summarise: Callable[[Block, PartialHashes], tuple[CrossProducts | _Squares, list[int]]],
) -> FusedPass | None:
    """Return None unless the design is one dense block."""
    if not dataset.use_jit or len(design.segments) != 1 or dataset.options.get("missing") == "drop":
        return None
    segment, request = design.segments[0], dataset.request
    if isinstance(segment, BlockSegment):
        (multiplier,), other_multipliers = split_hash_multipliers(request, [segment.name])
        multipliers = get_matrix_multipliers(multiplier, segment.width)
    elif isinstance(segment, ExpressionSegment):
        names = [tree.name if type(tree) is Column else None for tree in segment.trees]
        multipliers, other_multipliers = split_hash_multipliers(request, names)
    else:
        return None

    def can_fuse(block: Block) -> bool:
        return not design.is_sparse(block) and len(design.split_block(block)) == 1

    return fuse_with_hashing(summarise, can_fuse, request, multipliers, other_multipliers)
