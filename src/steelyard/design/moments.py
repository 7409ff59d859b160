"""The first pass over a design. It validates the records, and computes the moments that determine the scaling."""

import math
from collections.abc import Callable
from statistics import median_low
from typing import Any, Literal, NamedTuple

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.design.factorization import WhiteningFactors, factorize_cholesky, factorize_pivoted_qr
from steelyard.design.gram import build_augmented_matrix
from steelyard.design.levels import LevelWhitening, factorize_levels
from steelyard.design.sampling import sample_block
from steelyard.design.scaling import DiagonalScaling, Scaling, Whitening, get_parameter_order
from steelyard.design.terms import Design
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, FusedPass
from steelyard.execution.digest import PartialHashes, compute_hash_states, split_hash_multipliers, sum_row_hashes
from steelyard.expressions.ast import ZERO, Column
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.tolerances import MIN_COLUMN_NORM

_CENTER_SAMPLE_ROWS = 128  # per block: the centre need only be close enough to avoid cancellation
_MIN_QR_BATCH_ROWS = 2048
_QR_BATCH_ROWS_PER_COLUMN = 8

type TargetFunction = Callable[[Block], Array]
type _BlockSummary = tuple[CrossProducts, list[float], list[Block]]  # with the target's medians, and the sample


class DesignMoments(NamedTuple):
    """The result of the first pass."""

    scaling: Scaling
    least_squares_theta: Array  # the θ that best fits the target
    target_norm: float  # √Σ w·(target − level)²
    amplification: float  # of the cross-products' rounding errors in θ; infinite if they were not used
    sample: list[Block]
    qr_factor: Array | None = None  # of the working columns, if the scaling needed one

    @property
    def working_factor(self) -> Array:
        """A matrix whose columns have the cross-products of the working columns."""
        if self.qr_factor is not None:
            return self.qr_factor
        scaling = self.scaling
        return (
            scaling.inverse_matrix
            if scaling.rank == scaling.size
            else scaling.inverse_matrix * scaling.identifiable[:, None]
        )

    def compute_factor(self) -> Array:
        """Return a matrix whose columns have the cross-products of the design's own, in the order of the parameters."""
        factor = self.working_factor
        if self.scaling.intercept is None:
            return factor
        index, value = self.scaling.intercept
        ones = factor[:, -1]
        uncentered = factor[:, :-1] + np.outer(ones, self.scaling.shift)
        return np.asarray(np.insert(uncentered, index, ones * value, axis=1))


def select_center_sample(row_count: int, weights: Array | None, size: int) -> slice:
    """Select about `size` rows, among them the heaviest.

    The sum of squares about their weighted mean is then at most `row_count` times that about the mean of all rows.
    """
    step = 1 + row_count // size
    return slice(0 if weights is None else int(weights.argmax()) % step, None, step)


def merge_centers(center: Array, weight: float, other_center: Array, other_weight: float) -> Array:
    """Return the weighted mean. It starts from the heavier centre, so that a light outlier cannot round that away."""
    if other_weight > weight:
        return merge_centers(other_center, other_weight, center, weight)
    return np.asarray(center + (other_center - center) * (other_weight / (weight + other_weight)))


class CrossProducts(FrozenDataclass):
    """Cross-products of [columns, 1, target] about a centre, merged pairwise (Chan, Golub and LeVeque 1979)."""

    center: Array
    products: Array

    def recenter(self, center: Array) -> Array:
        """Return the cross-products about `center`. The update has rank two, and takes one matrix product."""
        displacement, sums = self.center - center, self.products[-2]
        update = np.array([displacement, sums + displacement * (sums[-2] / 2)])
        products: Array = update.T @ update[[1, 0]]
        products += self.products
        return products

    def __add__(self, other: CrossProducts) -> CrossProducts:
        center = merge_centers(self.center, self.products[-2, -2], other.center, other.products[-2, -2])
        products = self.recenter(center)
        products += other.recenter(center)
        return CrossProducts(center, products)


class _QRFactor(FrozenDataclass):
    """The R factor of some rows, merged as in TSQR (Demmel, Grigori, Hoemmen and Langou 2012)."""

    upper: Array

    def __add__(self, other: _QRFactor) -> _QRFactor:
        return _QRFactor(np.asarray(np.linalg.qr(np.vstack([self.upper, other.upper]), mode="r")))


def compute_design_moments(
    dataset: Dataset,
    design: Design,
    get_target: TargetFunction,
    level: Literal["mean", "median"] | None,
    sample_fraction: float,
) -> DesignMoments:
    """Compute the scaling and the least-squares fit of the target, and sample about `sample_fraction` of the rows.

    `level` is the statistic that is subtracted from the target. With the median, an outlier costs no digits.
    """
    use_jit, has_intercept = dataset.use_jit, design.intercept is not None

    def summarise(block: Block, hashes: PartialHashes | None = None) -> _BlockSummary:
        matrix, target = design.build_matrix(block, use_jit), get_target(block)
        center, medians = np.zeros(matrix.shape[1] + 2), []
        if has_intercept:
            subset = select_center_sample(len(block), block.weights, _CENTER_SAMPLE_ROWS)
            subset_target = target[subset]
            shares = np.ones(len(subset_target)) if block.weights is None else block.weights[subset]
            shares = shares / shares.sum()
            center[:-2], center[-1] = matrix.take_rows(subset).rmatvec(shares), shares.dot(subset_target)
            if level == "median":
                medians.append(median_low(subset_target.tolist()))
        products = matrix.gram(center[:-2], block.weights, target - center[-1], hashes)
        return CrossProducts(center, products), medians, sample_block(block, sample_fraction)

    # A fused pass saves more than a diagonal scaling would: it applies to an orthogonal design only of one column.
    fused_pass = _build_fused_pass(dataset, design, summarise)
    if fused_pass is None and design.is_orthogonal:
        diagonal_moments = _compute_diagonal_moments(dataset, design, get_target, sample_fraction)
        if diagonal_moments is not None:
            return diagonal_moments

    cross_products, medians, sample = dataset.map_reduce(
        design.wrap_in_batches(summarise, materializes=False), fused_pass
    )
    center, products = cross_products.center, cross_products.products
    shift = center[:-2]
    if not math.isfinite(sum(products.diagonal().tolist()) + shift.dot(shift) * products[-2, -2]):  # bounds the rest
        raise InputError(_("Some values or weights are too large to square (beyond about 1e150). Rescale them."))
    if level != "mean":
        center = center.copy()
        center[-1] = median_low(medians or [0.0])
        products = cross_products.recenter(center)
    norms = np.sqrt(np.abs(products.diagonal() + center * (2 * products[-2] + center * products[-2, -2])))[:-1]
    if not has_intercept:  # The ones are not a working column.
        indices = np.delete(np.arange(len(center)), -2)
        norms, products = norms[:-1], products[np.ix_(indices, indices)]

    zero_columns = [index for index, tree in enumerate(design.nonconstant_columns) if tree is ZERO]
    if level != "mean" and not zero_columns and design.intercept and (split := design.level_split):
        by_level = factorize_levels(products, center, norms, *split)
        if by_level is not None:
            level_factors, theta, amplification = by_level
            column_norms = _order_by_parameter(design, norms)
            whitening = LevelWhitening(center[:-2], float(center[-1]), design.intercept, column_norms, level_factors)
            return DesignMoments(whitening, theta, float(np.sqrt(products[-1, -1])), amplification, sample)
    cholesky = factorize_cholesky(products[:-1, :-1], norms, zero_columns)
    if cholesky is not None:
        factors, amplification = cholesky
        scaling = _build_whitening(design, center, norms, factors)
        theta = factors.basis.T @ products[:-1, -1]
        return DesignMoments(scaling, theta, float(np.sqrt(products[-1, -1])), amplification, sample)

    upper = _compute_qr_factor(dataset, design, get_target, center)
    norms = np.maximum(norms, np.hypot.reduce(upper[:, :-1], axis=0))  # The squares of tiny values underflowed.
    scaling = _build_whitening(design, center, norms, factorize_pivoted_qr(upper[:-1, :-1], norms))
    theta = (upper[:, :-1] @ scaling.basis_matrix).T @ upper[:, -1]
    return DesignMoments(scaling, theta, float(np.hypot.reduce(upper[:, -1])), np.inf, sample, upper[:-1, :-1])


def _build_whitening(design: Design, center: Array, norms: Array, factors: WhiteningFactors) -> Whitening:
    return Whitening(center[:-2], float(center[-1]), design.intercept, _order_by_parameter(design, norms), *factors)


def _order_by_parameter(design: Design, norms: Array) -> Array:
    """`norms` are those of the working columns before centring."""
    if design.intercept is None:
        return norms
    index, value = design.intercept
    column_norms = norms.take(get_parameter_order(len(norms), index))
    column_norms[index] *= abs(value)
    return column_norms


def _compute_diagonal_moments(
    dataset: Dataset, design: Design, get_target: TargetFunction, sample_fraction: float
) -> DesignMoments | None:
    """Summarise orthogonal columns in memory linear in their number. Return None if a norm is zero or out of range."""
    use_jit = dataset.use_jit

    def summarise(block: Block) -> tuple[Array, Array, float, list[Block]]:
        matrix, target = design.build_matrix(block, use_jit), get_target(block)
        weighted_target = block.apply_weights(target)
        return (
            matrix.column_norms(block.weights) ** 2,
            matrix.rmatvec(weighted_target),
            float(weighted_target @ target),
            sample_block(block, sample_fraction),
        )

    squared_norms, products, target_squares, sample = dataset.map_reduce(
        design.wrap_in_batches(summarise, materializes=False)
    )
    norms = np.sqrt(squared_norms)
    if not (norms.min() > MIN_COLUMN_NORM and np.isfinite(norms.max() + target_squares)):
        return None
    return DesignMoments(
        DiagonalScaling(norms), products / norms, float(np.sqrt(target_squares)), float(len(norms)), sample
    )


def _compute_qr_factor(dataset: Dataset, design: Design, get_target: TargetFunction, center: Array) -> Array:
    """Return the square R factor of the weighted [working columns, target], in one pass."""
    indices = np.arange(len(center))
    if design.intercept is None:
        indices = np.delete(indices, -2)
    batch_rows = max(_MIN_QR_BATCH_ROWS, _QR_BATCH_ROWS_PER_COLUMN * len(indices))

    def factorize(block: Block) -> _QRFactor:
        root_weights = None if block.weights is None else np.sqrt(block.weights)
        matrix = design.build_matrix(block, use_jit=False).to_dense()
        augmented = build_augmented_matrix(matrix, center[:-2], root_weights, get_target(block) - center[-1])
        augmented = augmented[:, indices]
        factors = [
            np.linalg.qr(augmented[start : start + batch_rows], mode="r") for start in range(0, len(block), batch_rows)
        ]
        # The zeros make the factor square even if there are fewer rows than columns.
        return _QRFactor(np.zeros((len(indices), len(indices)))) + _QRFactor(np.vstack(factors))

    return dataset.map_reduce(design.wrap_in_batches(factorize)).upper


def _build_fused_pass(
    dataset: Dataset, design: Design, summarise: Callable[[Block, PartialHashes], _BlockSummary]
) -> FusedPass | None:
    if not dataset.use_jit or design.has_coded_term or dataset.options.get("missing") == "drop":
        return None
    kernel_columns = [tree.name if type(tree) is Column else None for tree in design.nonconstant_columns]
    multipliers = split_hash_multipliers(dataset.request, kernel_columns)

    def can_fuse(block: Block) -> bool:
        return not block.list_sparse_names() and len(block) <= design.get_batch_rows(materializes=False)

    return fuse_with_hashing(summarise, can_fuse, dataset.request, *multipliers) if multipliers[0].any() else None


def fuse_with_hashing(
    summarise: Callable[[Block, PartialHashes], tuple[Any, ...]],
    can_fuse: Callable[[Block], bool],
    request: ColumnRequest,
    kernel_multipliers: Array,
    other_multipliers: dict[str, Any],
) -> FusedPass:
    """Let the Gram kernel hash and validate the columns that it reads: its sums are finite only if they are.

    The result of `summarise` starts with the block's `CrossProducts`.
    """

    def summarise_and_hash(block: Block) -> tuple[Any, float, int] | None:
        if not can_fuse(block) or not (block.weights is None or block.weights.min() > 0):
            return None
        total_weight = block.sum_weights()  # while the weights are in the cache
        hash_states, is_complete = compute_hash_states(block, request, True, other_multipliers)
        if not is_complete:
            return None
        try:
            summary = summarise(block, PartialHashes(hash_states, kernel_multipliers))
        except InputError:
            return None
        if not np.isfinite(summary[0].products.diagonal()).all():
            return None
        return summary, total_weight, sum_row_hashes(hash_states, use_jit=True)

    return summarise_and_hash
