"""Feasibility, quadratic programs and piecewise-linear problems in rational arithmetic."""

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.exact import (
    ExactConstraints,
    compute_exact_perturbations,
    make_rational_zeros,
    solve_linear_system,
)
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms, build_penalty_terms, recover_multipliers
from steelyard.solvers.simplex import run_simplex
from steelyard.tolerances import EXACT_PENALTY_SLOPE, EXACT_PERTURBATION_DIVISOR, EXACT_START_RESIDUAL


def minimise_violation(constraints: ExactConstraints, start: Array | None = None) -> tuple[Array, Array | None]:
    """Return the point with the least total violation and, if that is not zero, a Farkas certificate."""
    if start is None:
        start = make_rational_zeros(constraints.matrix.shape[1])
    if constraints.is_feasible(start):
        return start, None
    penalties = build_penalty_terms(*constraints, slope=1)
    perturbations = _draw_perturbations(len(penalties.target))
    solution = run_simplex(penalties, start * 0, start, perturbations / EXACT_PERTURBATION_DIVISOR)
    assert solution is not None, "a sum of violations is bounded below"
    if constraints.is_feasible(solution.point):
        return solution.point, None
    return solution.point, recover_multipliers(solution.duals, constraints.is_equality)


def solve_exact_qp(
    hessian: Array, linear: Array, constraints: ExactConstraints, start: Array
) -> tuple[Array, Array] | None:
    """Minimise ½·x·H·x + linear·x from a feasible start. Return x and the multipliers, or None if it is unbounded.

    This is the primal active-set method (Nocedal and Wright 2006, section 16.5), with the smallest-index rule of
    Bland (1977) against cycling.
    """
    point = start
    working_set: list[int] = []
    while True:
        step, working_multipliers = _solve_equality_qp(
            hessian, hessian @ point + linear, constraints.matrix[working_set]
        )
        rates, slack = constraints.matrix @ step, constraints.compute_slack(point)
        blocking_indices = np.flatnonzero(np.where(constraints.is_equality, rates != 0, rates > 0))
        if len(blocking_indices):
            length, index = min((slack[index] / rates[index], index) for index in blocking_indices)
            if working_multipliers is None or length < 1:
                point = point + length * step
                working_set.append(int(index))
                continue
        if working_multipliers is None:
            return None
        point = point + step
        multipliers = make_rational_zeros(len(slack))
        multipliers[working_set] = working_multipliers
        negative_indices = [
            index for index in working_set if multipliers[index] < 0 and not constraints.is_equality[index]
        ]
        if not negative_indices:
            return point, multipliers
        working_set.remove(min(negative_indices))


def _solve_equality_qp(hessian: Array, gradient: Array, rows: Array) -> tuple[Array, Array | None]:
    """Return the optimal step with rows·step = 0 and its multipliers, or an unbounded descent direction and None."""
    dimension, row_count = len(gradient), len(rows)
    kkt_matrix = np.block([[hessian, rows.T], [rows, make_rational_zeros((row_count, row_count))]])
    solution = solve_linear_system(kkt_matrix, np.append(-gradient, make_rational_zeros(row_count)))
    if solution is not None:
        return solution[:dimension], solution[dimension:]
    right_side = make_rational_zeros(dimension + row_count + 1)
    right_side[-1] -= 1
    direction = solve_linear_system(np.vstack([hessian, rows, gradient]), right_side)
    assert direction is not None
    return direction, None


def find_exact_vertex(
    terms: PiecewiseLinearTerms, linear: Array, constraints: ExactConstraints, start: Array
) -> tuple[Array, Array, Array] | None:
    """Return the optimal vertex, its derivative under the perturbation, and the multipliers; None if there is none.

    The working set starts with the smallest residuals at `start`, and gains the terms whose residuals change sign.
    """
    residuals = terms.target - terms.matrix @ start
    magnitudes, is_positive = np.abs(residuals.astype(np.float64)), residuals > 0
    order = np.argsort(magnitudes)
    penalties = build_penalty_terms(*constraints, slope=EXACT_PENALTY_SLOPE)
    batch_size = 10 * len(start) + int((magnitudes <= EXACT_START_RESIDUAL * magnitudes.mean()).sum())
    is_working = np.zeros(len(residuals), dtype=bool)
    while True:
        is_working[order[:batch_size]] = True
        working_terms, fixed_terms = terms.take_rows(is_working), terms.take_rows(~is_working)
        fixed_score = (
            np.where(is_positive[~is_working], fixed_terms.upper_slope, fixed_terms.lower_slope) @ fixed_terms.matrix
        )
        perturbations = np.append(
            compute_exact_perturbations(working_terms), _draw_perturbations(len(penalties.target))
        )
        all_terms = PiecewiseLinearTerms.concatenate([working_terms, penalties])
        solution = run_simplex(all_terms, linear - fixed_score, start, perturbations / EXACT_PERTURBATION_DIVISOR)
        if solution is not None:
            fixed_residuals = fixed_terms.target - fixed_terms.matrix @ solution.point
            has_changed_sign = np.where(is_positive[~is_working], fixed_residuals <= 0, fixed_residuals >= 0)
            if not has_changed_sign.any():
                multipliers = recover_multipliers(solution.duals[is_working.sum() :], constraints.is_equality)
                return solution.point, solution.solve_basis(perturbations), multipliers
            is_working[np.flatnonzero(~is_working)[has_changed_sign][:batch_size]] = True
        elif is_working.all():
            return None
        batch_size *= 4


def _draw_perturbations(count: int) -> Array:
    """Return positive perturbations for penalty terms, which relax the constraints."""
    return np.asarray(make_rational_zeros(count) + np.random.default_rng(0).integers(1, 2**62, count).astype(object))
