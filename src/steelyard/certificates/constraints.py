"""The constraints' terms of the Lagrangian at a point, with feasibility and slack decided in exact arithmetic."""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.coordinates import to_exact, to_floats
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import MULTIPLIER_CANCELLATION, PREDICTION_ROUNDING
lazy from steelyard.design.feasible_point import compute_exact_slack, find_feasible_point
lazy from steelyard.problems.exact import (
    ExactConstraints,
    from_flint_matrix,
    make_rational_zeros,
    solve_linear_system,
    to_flint_matrix,
    to_rationals,
)

_MAX_EXACT_MULTIPLIERS = 64


class ConstraintTerms(NamedTuple):
    gradient: Array  # Aᵀλ in θ, which is exactly 0 along every direction that changes no prediction
    gradient_error: float
    gap: float  # λᵀ·slack
    displacement: float  # the distance in θ to an exactly feasible point
    # The constraints whose multipliers may change freely, within their signs:
    matrix: Array
    multipliers: Array
    slacks: Array
    equal: Array


def compute_constraint_terms(
    problem: LinearProblem, params: Array, multipliers: Array, slope_norm: float, loss_gradient: Array | None = None
) -> ConstraintTerms | None:
    """Return None unless a feasible point is near and the multipliers have the right signs.

    `slope_norm` is √Σ w·slope² of the loss. Where the multipliers must be solved for again, they balance
    `loss_gradient` if it is given, and otherwise keep their own sum.
    """
    constraints = problem.float_constraints
    if constraints.count == 0:
        empty = constraints.bound
        return ConstraintTerms(
            np.zeros(problem.size), 0.0, 0.0, 0.0, constraints.matrix, empty, empty, constraints.is_equality
        )
    if not (
        np.isfinite(params).all()
        and np.isfinite(multipliers).all()
        and ((multipliers >= 0) | constraints.is_equality).all()
    ):
        return None
    point, identifiable = to_exact(params), problem.identifiable
    feasible = find_feasible_point(problem.constraints, point, problem.pivot_scales)
    if feasible is None:
        return None
    step = to_floats([moved - value for moved, value in zip(feasible, point, strict=True)])
    displacement = float(np.linalg.norm(problem.step_to_theta(step) * identifiable))

    support = np.flatnonzero((multipliers != 0) | constraints.is_equality)
    rows, multipliers = constraints.matrix[support], multipliers[support]
    matrix, magnitudes = rows @ problem.jacobian, np.abs(rows) @ np.abs(problem.jacobian)
    gradient = multipliers @ matrix
    errors = PREDICTION_ROUNDING * np.abs(multipliers) * np.linalg.norm(magnitudes * identifiable, axis=1)
    touches_null = rows[:, problem.null_columns].any(axis=1)
    needs_exact_solve = touches_null
    if problem.coordinates.is_preconditioned and len(support) <= _MAX_EXACT_MULTIPLIERS:
        needs_exact_solve = touches_null | (errors.sum() > MULTIPLIER_CANCELLATION * slope_norm)
    if needs_exact_solve.any():
        others = multipliers[~needs_exact_solve] @ matrix[~needs_exact_solve]
        target = (
            multipliers[needs_exact_solve] @ matrix[needs_exact_solve]
            if loss_gradient is None
            else -loss_gradient - others
        )
        if not np.isfinite(target).all():
            return None
        multipliers[needs_exact_solve], exact_part = _solve_multipliers(problem, support[needs_exact_solve], target)
        gradient, errors[needs_exact_solve] = others + exact_part, 0.0
    slacks = to_floats([compute_exact_slack(problem.constraints[index], point) for index in support.tolist()])
    error = float(errors.sum() + PREDICTION_ROUNDING * np.linalg.norm(gradient))
    free = ~touches_null
    return ConstraintTerms(
        gradient * identifiable,
        error,
        float(np.abs(multipliers) @ np.abs(slacks)),
        displacement,
        matrix[free],
        multipliers[free],
        slacks[free],
        constraints.is_equality[support][free],
    )


def _solve_multipliers(problem: LinearProblem, indices: Array, target: Array) -> tuple[Array, Array]:
    """Return multipliers whose sum Aᵀλ is nearest `target` and exactly 0 along null directions, and that sum.

    Nearly parallel constraints have huge multipliers that cancel, so this is done in fractions.
    """
    exact = ExactConstraints.from_rows([problem.constraints[index] for index in indices.tolist()], problem.size)
    used = (exact.matrix != 0).any(axis=0)
    matrix = from_flint_matrix(
        to_flint_matrix(exact.matrix[:, used]) * to_flint_matrix(to_rationals(problem.jacobian[used]))
    )
    identifiable, null = matrix[:, problem.identifiable], matrix[:, ~problem.identifiable]
    products, right_side = (
        from_flint_matrix(to_flint_matrix(identifiable) * to_flint_matrix(identifiable).transpose()),
        identifiable @ to_rationals(target[problem.identifiable]),
    )
    multipliers, is_free, null_count = make_rational_zeros(len(indices)), np.ones(len(indices), dtype=bool), len(null.T)
    while is_free.any():
        system = np.block(
            [
                [products[np.ix_(is_free, is_free)], null[is_free]],
                [null[is_free].T, make_rational_zeros((null_count, null_count))],
            ]
        )
        solution = solve_linear_system(system, np.append(right_side[is_free], make_rational_zeros(null_count)))
        assert solution is not None, "0 is feasible and the objective is bounded below"
        multipliers[is_free] = solution[: is_free.sum()]
        negative = np.flatnonzero((multipliers < 0) & ~exact.is_equality)
        if not len(negative):
            break
        is_free[negative[0]], multipliers = False, make_rational_zeros(len(indices))
    return multipliers.astype(np.float64), (multipliers @ matrix).astype(np.float64)
