"""The dual bound for a sum of squares, which is a quadratic whose minimum can be written down.

The total F and its gradient come from the first pass where its rounding error is below 10⁻¹⁰·F, and otherwise from the
residuals.
"""

import math

import numpy as np

from steelyard.certificates.bound import Bound, compute_prediction_error, make_bound
from steelyard.certificates.constraints import compute_constraint_terms
from steelyard.data.table import Array
from steelyard.problems.least_squares import SumOfSquares
from steelyard.problems.linear_problem import LinearProblem


def bound_least_squares(problem: LinearProblem, params: Array, multipliers: Array, squares: SumOfSquares) -> Bound:
    slope_norm = 2 * max(squares.total, 0.0) ** 0.5
    terms = compute_constraint_terms(problem, params, multipliers, slope_norm, squares.gradient)
    if terms is None:
        return Bound(squares.total, np.inf, is_attained=False)
    gradient = squares.gradient + terms.gradient
    imbalance = math.sqrt(gradient.dot(gradient))
    imbalance += problem.rounding_errors.gradient * slope_norm + terms.gradient_error
    # The whitened design is orthonormal only to rounding, so this relies on half of its curvature.
    gap = imbalance * imbalance / 2 + terms.gap
    shift = (
        compute_prediction_error(problem, params, through_theta=False, from_moments=squares.rounding_error > 0)
        + terms.displacement
    )
    return make_bound(
        problem, params, max(squares.total, 0.0), gap, shift * (slope_norm + shift) + squares.rounding_error
    )
