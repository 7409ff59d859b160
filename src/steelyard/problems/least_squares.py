"""The sum of squares and its gradient at a point, in the precision that the data needs."""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.terms import EXTENDED, to_extended_precision
from steelyard.execution.dataset import evaluate_finite
from steelyard.expressions.evaluate import FLOAT
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import (
    MAX_FLOAT_RESIDUAL_CONDITION,
    MIN_FLOAT_RESIDUAL_RATIO,
    MIN_RESIDUAL_TO_ROUNDING,
    MOMENTS_ROUNDING,
    SUM_ROUNDING,
)

_MAX_EXTENDED_CELLS = 20_000  # Up to this size, extended precision costs too little to avoid.
_MAX_HAND_CHECKED_ROWS = 50  # Users check such fits by hand, so the last digit should be right.


class SumOfSquares(NamedTuple):
    """At a step s in θ, the sum of squares is total + gradient·s + |s|², over the identifiable coordinates."""

    total: float
    gradient: Array
    rounding_error: float = 0.0  # a bound on the rounding error of `total`


def compute_squares_from_moments(problem: LinearProblem, params: Array) -> SumOfSquares | None:
    """Compute the sum of squares from the moments, with no pass. Return None if their rounding could matter."""
    moments, scaling = problem.moments, problem.scaling
    if problem.row_count <= _MAX_HAND_CHECKED_ROWS or moments.amplification * SUM_ROUNDING > MOMENTS_ROUNDING:
        return None
    coefficients = scaling.params_to_working(params, scaling.level)
    theta = moments.least_squares_theta
    displacement = scaling.working_to_theta(coefficients) - theta
    total = moments.target_norm**2 - theta.dot(theta) + displacement.dot(displacement)
    rounding_error = SUM_ROUNDING * (float(np.abs(coefficients).dot(scaling.working_norms)) + moments.target_norm) ** 2
    if rounding_error <= MOMENTS_ROUNDING * total:
        return SumOfSquares(float(total), 2 * displacement, rounding_error)
    return None


def _is_float_sufficient(problem: LinearProblem, params: Array) -> bool:
    moments, scaling = problem.moments, problem.scaling
    if problem.row_count * problem.size <= _MAX_EXTENDED_CELLS or scaling.condition >= MAX_FLOAT_RESIDUAL_CONDITION:
        return False
    minimum = moments.target_norm**2 - moments.least_squares_theta @ moments.least_squares_theta
    rounding_floor = (MIN_RESIDUAL_TO_ROUNDING * scaling.bound_prediction_rounding(params)) ** 2
    return bool(minimum > max(MIN_FLOAT_RESIDUAL_RATIO * moments.target_norm**2, rounding_floor))


def compute_squares_from_records(problem: LinearProblem, params: Array) -> SumOfSquares:
    """Compute the sum of squares from the residuals, in one pass."""
    design, shift, use_jit = problem.design, problem.scaling.shift, problem.records.use_jit
    outcome = problem.outcome if design.target is None else design.target
    use_float = _is_float_sufficient(problem, params)
    slopes, constant = params.astype(np.float64 if use_float else np.longdouble), 0.0
    if design.intercept is not None:
        index, value = design.intercept
        slopes, constant = np.concatenate([slopes[:index], slopes[index + 1 :]]), slopes[index] * value

    def summarise(block: Block) -> tuple[Array, Array, Array]:
        if use_float:
            arithmetic, matrix = FLOAT, design.build_matrix(block, use_jit)
        else:
            block = to_extended_precision(block)
            arithmetic, matrix = EXTENDED, design.build_extended_matrix(block)
        target = evaluate_finite(outcome, block, arithmetic) - evaluate_finite(design.offset, block, arithmetic)
        residuals = target - constant - matrix.matvec(slopes)
        weighted = block.apply_weights(residuals)
        # Centring the rows avoids cancellation but copies them, so in floats the sums are centred afterwards.
        column_sums = matrix.rmatvec(weighted) if use_float else weighted @ (matrix.to_dense() - shift)
        return weighted @ residuals, column_sums, weighted.sum()

    total, column_sums, residual_sum = problem.records.map_reduce(design.wrap_in_batches(summarise))
    if use_float:
        column_sums = column_sums - residual_sum * shift
    gradient = problem.scaling.transform_gradient(-2 * np.append(column_sums, residual_sum))
    return SumOfSquares(float(total), np.asarray(gradient, dtype=np.float64))
