"""The value, gradient and Hessian in θ of a smooth loss."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock, ImplicitDesign, compute_row_norms
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import MARGIN_ROUNDING, MIN_MARGIN
lazy from steelyard.problems.fused import compute_fused_smooth_sums

_MIN_BATCHED_CLASSES = 12  # From here, one wide product is faster than a Gram matrix for each pair of classes.
_MAX_BATCH_CELLS = 1 << 21


class SmoothSums(NamedTuple):
    """Weighted sums over records. Slope and curvature are the derivatives of the loss with respect to η."""

    total: float
    gradient: Array
    slope_squares: float  # Σ w·slope²
    curvature_sum: float  # Σ w·curvature
    min_recession_slopes: list[float]  # by block: the least √w·|slope| among records whose loss has no minimum
    hessian: Array | None


def reshape_by_output(problem: LinearProblem, theta: Array) -> Array:
    """Return `theta` with one row per output, if there are several."""
    return theta if problem.output_count == 1 else theta.reshape(problem.output_count, -1)


def compute_block_hessian(rows: DesignBlock, curvature: Array) -> Array:
    """Return a block's Hessian. For a multinomial loss, `curvature` holds the probability of each class."""
    if curvature.ndim == 1:
        if curvature.min(initial=0) < 0:  # A custom loss need not be convex, and `gram` needs non-negative weights.
            return compute_block_hessian(rows, np.maximum(curvature, 0)) - compute_block_hessian(
                rows, np.maximum(-curvature, 0)
            )
        return rows.design.gram(rows.apply_weights(curvature))
    # Multinomial Hessian: block (j, k) is −Σ w·pⱼ·pₖ·xxᵀ, and each row of blocks sums to zero.
    blocks, classes = -_compute_pairwise_grams(rows, curvature), np.arange(len(curvature))
    blocks[classes, :, classes] = 0
    blocks[classes, :, classes] = -blocks.sum(axis=2)
    # The reference class has no coordinates.
    return blocks[1:, :, 1:].reshape((len(curvature) - 1) * blocks.shape[1], -1)


def _compute_pairwise_grams(rows: DesignBlock, probabilities: Array) -> Array:
    """Return Σ w·pⱼ·pₖ·xxᵀ for classes j ≠ k, indexed by class, column, class, column."""
    class_count, width = len(probabilities), rows.design.to_dense(slice(0, 1)).shape[1]
    grams = np.zeros((class_count, width, class_count, width))
    if class_count < _MIN_BATCHED_CLASSES:
        for j, k in combinations(range(class_count), 2):
            grams[[j, k], :, [k, j]] = rows.design.gram(rows.apply_weights(probabilities[j] * probabilities[k]))
        return grams
    factors = probabilities * np.sqrt(rows.apply_weights(1.0))
    batch_rows = max(1, _MAX_BATCH_CELLS // (class_count * width))
    for start in range(0, len(rows), batch_rows):
        span = slice(start, start + batch_rows)
        columns = np.ascontiguousarray(rows.design.to_dense(span).T)
        expanded = (factors[:, None, span] * columns).reshape(class_count * width, -1)
        grams += (expanded @ expanded.T).reshape(grams.shape)
    return grams


def apply_curvature(curvature: Array, change: Array) -> Array:
    """Return the first-order change of each record's slope for a `change` of η."""
    if curvature.ndim == 1:
        return np.asarray(curvature * change)
    return np.asarray(curvature[1:] * (curvature.sum(axis=0) * change - (curvature[1:] * change).sum(axis=0)))


def get_margin_tolerance(problem: LinearProblem) -> float:
    """Return the margin along a unit direction that rounding can explain."""
    return max(MIN_MARGIN, MARGIN_ROUNDING * problem.scaling.condition)


def estimate_total_rounding(problem: LinearProblem, params: Array, sums: SmoothSums) -> float:
    """Estimate the error of the total that comes from rounding the predictions and the loss's formula."""
    prediction_error = problem.bound_prediction_rounding(params) + problem.min_prediction_error
    return float(
        prediction_error * (np.sqrt(sums.slope_squares) + sums.curvature_sum / problem.total_weight * prediction_error)
    )


def compute_relative_margins(loss: SmoothLoss, rows: DesignBlock, direction: Array) -> Array:
    """Return each record's margin along a unit `direction`, relative to the norm of its row.

    It is positive if the loss tends to zero, and negative if it grows. A multinomial loss has one per wrong class.
    """
    norms = compute_row_norms(rows.design)
    return np.asarray(
        loss.compute_margins(rows.actual, rows.design.matvec(direction)) / np.where(norms > 0, norms, 1.0)
    )


def build_derivative_evaluator(
    problem: LinearProblem, theta: Array, recession_direction: Array | None = None
) -> Callable[[DesignBlock], tuple[Array, Array, Array, Array]]:
    """Return a function that gives η, loss, slope and curvature, in the limit along a recession direction if any."""
    loss, point = problem.loss, reshape_by_output(problem, theta)
    direction = None if recession_direction is None else reshape_by_output(problem, recession_direction)
    margin_tolerance = get_margin_tolerance(problem)
    assert isinstance(loss, SmoothLoss)

    def evaluate(rows: DesignBlock) -> tuple[Array, Array, Array, Array]:
        eta = rows.compute_eta(point)
        if direction is None:
            return eta, *loss.evaluate_derivatives(rows.actual, eta)
        return eta, *loss.evaluate_limit_derivatives(
            rows.actual, eta, compute_relative_margins(loss, rows, direction) > margin_tolerance
        )

    return evaluate


def compute_smooth_sums(
    problem: LinearProblem, theta: Array, with_hessian: bool, recession_direction: Array | None
) -> SmoothSums:
    """Return the sums over all records, in one pass."""
    is_limit, sample = recession_direction is not None, problem.sample
    supports_kernels = (
        sample is not None and isinstance(sample.design, ImplicitDesign) and sample.design.supports_kernels
    )
    return problem.map_reduce(
        build_block_summariser(problem, theta, with_hessian, recession_direction),
        materializes=is_limit,
        is_fused=supports_kernels and not (with_hessian or is_limit),
    )


def build_block_summariser(
    problem: LinearProblem, theta: Array, with_hessian: bool, recession_direction: Array | None = None
) -> Callable[[DesignBlock], SmoothSums]:
    """Return a function that gives the sums over one block."""
    evaluate, loss = build_derivative_evaluator(problem, theta, recession_direction), problem.loss
    assert isinstance(loss, SmoothLoss)
    has_kernel, point = recession_direction is None, reshape_by_output(problem, theta)

    def summarise(rows: DesignBlock) -> SmoothSums:
        if has_kernel and isinstance(rows.design, ImplicitDesign) and rows.design.supports_kernels:
            return _compute_fused_sums(loss, rows, rows.design, point, with_hessian)
        _eta, losses, slope, curvature = evaluate(rows)
        weighted_slope = rows.apply_weights(slope)
        recession_slopes = loss.get_recession_slopes(rows.actual, slope)
        if recession_slopes is not None and rows.weights is not None:
            recession_slopes = recession_slopes * np.sqrt(rows.weights)
        trace = curvature if curvature.ndim == 1 else curvature.sum(axis=0) ** 2 - (curvature**2).sum(axis=0)
        return SmoothSums(
            rows.sum_weighted(losses),
            rows.design.rmatvec(weighted_slope).ravel(),
            float(np.vdot(weighted_slope, slope)),
            rows.sum_weighted(trace),
            [np.inf if recession_slopes is None else float(recession_slopes.min())],
            compute_block_hessian(rows, curvature) if with_hessian else None,
        )

    return summarise


def _compute_fused_sums(
    loss: SmoothLoss, rows: DesignBlock, design: ImplicitDesign, theta: Array, with_hessian: bool
) -> SmoothSums:
    """This is at module level because pickling a closure resolves its lazy imports, which would load Numba."""
    fields, curvature = compute_fused_smooth_sums(loss, rows, design, theta, with_hessian)
    return SmoothSums(*fields, None if curvature is None else compute_block_hessian(rows, curvature))
