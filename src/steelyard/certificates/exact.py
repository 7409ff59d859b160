"""Optimality and infeasibility checks in rational arithmetic, with no tolerances."""

from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.exact import ExactConstraints, compute_exact_perturbations, solve_linear_system
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms


def is_farkas_certificate(constraints: ExactConstraints, multipliers: Array) -> bool:
    """Return whether this combination of the constraints reads 0 ≤ a negative number (Farkas 1902)."""
    return bool(
        _is_dual_feasible(constraints, multipliers)
        and (multipliers @ constraints.matrix == 0).all()
        and multipliers @ constraints.bound < 0
    )


def certify_sum_of_squares(moments: Array, constraints: ExactConstraints, point: Array, multipliers: Array) -> Any:
    """Return the sum of squares at `point` if it is the constrained minimum, and otherwise None."""
    augmented_point = np.append(point, -1)
    products = moments @ augmented_point
    if not _satisfies_kkt(constraints, point, multipliers, 2 * products[:-1]):
        return None
    return augmented_point @ products


def is_optimal_vertex(
    terms: PiecewiseLinearTerms,
    linear: Array,
    constraints: ExactConstraints,
    vertex: Array,
    derivative: Array,
    multipliers: Array,
) -> bool:
    """Return whether `vertex` minimises the sum of the terms plus linear·point.

    `derivative` is that of the vertex under the perturbation of the targets. It gives a sign to every zero residual
    except those of the basic terms, whose duals are solved for.
    """
    if not _is_dual_feasible(constraints, multipliers):
        return False
    residuals = terms.target - terms.matrix @ vertex
    is_zero = residuals == 0
    degenerate_terms = terms.take_rows(is_zero)
    residuals[is_zero] = compute_exact_perturbations(degenerate_terms) - degenerate_terms.matrix @ derivative
    nonbasic_duals = np.where(residuals > 0, terms.upper_slope, np.where(residuals < 0, terms.lower_slope, 0))
    gradient = linear - nonbasic_duals @ terms.matrix

    basic_terms = terms.take_rows(residuals == 0)
    duals = solve_linear_system(basic_terms.matrix.T, gradient + multipliers @ constraints.matrix)
    if duals is None or not ((basic_terms.lower_slope <= duals) & (duals <= basic_terms.upper_slope)).all():
        return False
    return _satisfies_kkt(constraints, vertex, multipliers, gradient - duals @ basic_terms.matrix)


def _is_dual_feasible(constraints: ExactConstraints, multipliers: Array) -> bool:
    return len(multipliers) == len(constraints.bound) and bool(((multipliers >= 0) | constraints.is_equality).all())


def _satisfies_kkt(constraints: ExactConstraints, point: Array, multipliers: Array, gradient: Array) -> bool:
    """Check the Karush–Kuhn–Tucker conditions, for a convex objective with this gradient or subgradient at `point`."""
    return is_complementary(constraints, point, multipliers) and not (gradient + multipliers @ constraints.matrix).any()


def is_complementary(constraints: ExactConstraints, point: Array, multipliers: Array) -> bool:
    """Return whether the point and the multipliers are feasible, and satisfy complementary slackness."""
    return bool(
        constraints.is_feasible(point)
        and _is_dual_feasible(constraints, multipliers)
        and (multipliers * constraints.compute_slack(point) == 0).all()
    )
