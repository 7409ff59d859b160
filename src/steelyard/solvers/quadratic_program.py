"""Small convex quadratic programs, on DAQP (Arnström, Bemporad and Axehill 2022)."""

import numpy as np
lazy import daqp

from steelyard.data.table import Array
from steelyard.design.levels import invert_arrow
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.tolerances import (
    QP_FEASIBILITY_LEVELS,
    QP_FEASIBILITY_SHARE,
    QP_KKT_RESIDUAL,
    QP_PROXIMAL_RESIDUAL,
    QP_PROXIMAL_WEIGHT,
    QP_RIDGE,
    QP_RIDGE_RESIDUAL,
    QP_SINGULAR_EIGENVALUE,
    QP_ZERO_PIVOT,
)
lazy from steelyard.design.subspaces import normalize_rows
lazy from steelyard.problems.exact import ExactConstraints, to_rationals
lazy from steelyard.solvers.rational import minimise_violation, solve_exact_qp

_DAQP_INFINITY = 1e30
_DAQP_EQUALITY = 5  # the flags for a constraint that is active and immutable
_MAX_PROXIMAL_ITERATIONS = 50
_MAX_EXACT_SIZE = 80  # variables plus constraints


def solve_qp(
    hessian: Array, gradient: Array, constraints: LinearConstraints, level_count: int = 0
) -> tuple[Array, Array] | None:
    """Minimise ½·s·H·s + g·s subject to `constraints`. Return the step s and the multipliers, or None on failure.

    H is positive semidefinite, in coordinates of similar scale. A singular H is handled by the proximal point method
    (Rockafellar 1976). Its leading block of size `level_count` is diagonal.
    """
    curvature = float(hessian.diagonal().max(initial=0.0)) or 1.0
    ridge = np.where(hessian.diagonal() > 0, QP_RIDGE, QP_PROXIMAL_WEIGHT)
    if not constraints.count and (inverse := invert_arrow(hessian, level_count, ridge * curvature)):
        return -inverse.multiply(gradient), np.zeros(0)
    may_be_singular = constraints.count and np.count_nonzero(hessian) > len(hessian) and np.isfinite(hessian).all()
    if may_be_singular and np.linalg.eigvalsh(hessian)[0] < QP_SINGULAR_EIGENVALUE * curvature:
        ridge[:] = QP_PROXIMAL_WEIGHT
    scaled_hessian, scaled_gradient = hessian / curvature + np.diag(ridge), gradient / curvature
    if not (np.isfinite(scaled_hessian).all() and np.isfinite(scaled_gradient).all()):
        return None
    if constraints.count == 0:
        try:
            return -np.linalg.solve(scaled_hessian, scaled_gradient), np.zeros(0)
        except np.linalg.LinAlgError:
            return None

    matrix, norms = normalize_rows(constraints.matrix)
    bound = constraints.bound / norms
    violations = np.where(constraints.is_equality, np.abs(bound), -bound)
    step_scale = max(np.abs(scaled_gradient).max(), violations.max())
    if step_scale == 0:
        return np.zeros(len(gradient)), np.zeros(constraints.count)
    scaled_constraints = LinearConstraints(matrix, bound / step_scale, constraints.is_equality)
    solution = _run_proximal_iterations(scaled_hessian, scaled_gradient / step_scale, ridge, scaled_constraints)
    if solution is None:
        return _solve_in_rationals(hessian, gradient, constraints)
    step = solution[0] * step_scale
    multipliers = solution[1] * (step_scale * curvature) / norms
    multipliers = np.where(constraints.is_equality, multipliers, np.maximum(multipliers, 0))

    gradient_scale = np.linalg.norm(gradient) + np.linalg.norm(hessian @ step)
    step_tolerance = QP_KKT_RESIDUAL * max(step_scale, float(np.linalg.norm(step)))
    slack = constraints.compute_slack(step)
    lagrangian_gradient = gradient + hessian @ step + multipliers @ constraints.matrix
    is_stationary = np.linalg.norm(lagrangian_gradient) <= QP_KKT_RESIDUAL * gradient_scale
    is_feasible = (slack >= -QP_FEASIBILITY_SHARE * step_tolerance * norms).all()
    if is_stationary and is_feasible and np.abs(multipliers) @ np.abs(slack) <= gradient_scale * step_tolerance:
        return step, multipliers
    return _solve_in_rationals(hessian, gradient, constraints) or (step, multipliers)


def _run_proximal_iterations(
    hessian: Array, gradient: Array, ridge: Array, constraints: LinearConstraints
) -> tuple[Array, Array] | None:
    """Solve a scaled program whose `hessian` includes `ridge`, centring the ridge on the previous step each time."""
    upper = np.minimum(constraints.bound, _DAQP_INFINITY)
    lower = np.where(constraints.is_equality, upper, -_DAQP_INFINITY)
    iteration_limit = 20 * (len(gradient) + constraints.count) + 1000
    max_residual = QP_PROXIMAL_RESIDUAL
    if ridge.max() <= QP_RIDGE:
        max_residual += QP_RIDGE_RESIDUAL
    step = np.zeros(len(gradient))
    for _iteration in range(_MAX_PROXIMAL_ITERATIONS):
        for attempt, tolerance in enumerate(QP_FEASIBILITY_LEVELS):
            # Dependent equalities cannot all be in the active set, so retries treat them as two-sided bounds.
            sense = np.where(constraints.is_equality, _DAQP_EQUALITY if attempt == 0 else 0, 0).astype(np.intc)
            next_step, _value, exit_flag, info = daqp.solve(
                hessian, gradient - ridge * step, constraints.matrix, upper, lower, sense,
                primal_tol=tolerance, eps_prox=0.0, zero_tol=QP_ZERO_PIVOT, iter_limit=iteration_limit,
            )  # fmt: skip
            if exit_flag > 0:
                break
        else:
            return None
        residual = np.abs(ridge * (next_step - step)).max()
        step = next_step
        if residual <= max_residual:
            break
    return step, info["lam"]


def _solve_in_rationals(hessian: Array, gradient: Array, constraints: LinearConstraints) -> tuple[Array, Array] | None:
    """Solve exactly. Floating point fails on nearly parallel rows, as when a constraint mixes very different scales."""
    if len(gradient) + constraints.count > _MAX_EXACT_SIZE:
        return None
    matrix, bound = to_rationals(constraints.matrix), to_rationals(constraints.bound)
    exact_constraints = ExactConstraints(matrix, bound, constraints.is_equality)
    start, farkas_multipliers = minimise_violation(exact_constraints)
    if farkas_multipliers is not None:
        return None
    hessian = hessian + np.eye(len(hessian)) * QP_RIDGE * hessian.diagonal().max()
    solution = solve_exact_qp(to_rationals(hessian + hessian.T) / 2, to_rationals(gradient), exact_constraints, start)
    if solution is None:
        return None
    step, multipliers = solution
    return step.astype(np.float64), multipliers.astype(np.float64)
