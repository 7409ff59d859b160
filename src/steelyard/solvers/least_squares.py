"""Least squares by iterative refinement (Björck 1967), starting from the solution of the first pass."""

from collections.abc import Iterator

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.least_squares import SumOfSquares, compute_squares_from_moments, compute_squares_from_records
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import EXTRAPOLATED_REFINEMENT_STEP, MAX_EXTRAPOLATION_CONDITION, NEGLIGIBLE_REFINEMENT_STEP
lazy from steelyard.solvers.quadratic_program import solve_qp

_MAX_REFINEMENTS = 12
_MAX_FULLY_REFINED_ROWS = 10_000  # up to this many, passes are cheap enough to refine the last digit


def propose_least_squares(problem: LinearProblem) -> Iterator[tuple[Array, Array, SumOfSquares]]:
    """Yield the parameters, multipliers and sum of squares of each iterate at which refinement has converged."""
    params, multipliers = problem.theta_to_params(problem.moments.least_squares_theta), np.zeros(0)
    if problem.float_constraints.count:
        projection = _refine_solution(problem, params, np.zeros(problem.size))
        if projection is None:
            return
        params, multipliers, _step_norm = projection
    if (squares := compute_squares_from_moments(problem, params)) is not None:
        yield params, multipliers, squares

    previous_step_norm = np.inf
    for _iteration in range(_MAX_REFINEMENTS):
        squares = compute_squares_from_records(problem, params)
        refinement = _refine_solution(problem, params, squares.gradient)
        if refinement is None:
            yield params, multipliers, squares
            return
        next_params, multipliers, step_norm = refinement
        residual_norm = np.sqrt(squares.total)
        negligible_norm = (
            NEGLIGIBLE_REFINEMENT_STEP * residual_norm if problem.row_count > _MAX_FULLY_REFINED_ROWS else 0.0
        )
        has_stalled = step_norm > previous_step_norm / 4 or (next_params == params).all()
        if step_norm <= negligible_norm or has_stalled:
            yield params, multipliers, squares
        elif (
            step_norm <= EXTRAPOLATED_REFINEMENT_STEP * residual_norm
            and problem.scaling.condition < MAX_EXTRAPOLATION_CONDITION
        ):
            step = problem.step_to_theta(next_params - params) * problem.identifiable
            total = squares.total + float((squares.gradient + step) @ step)
            yield next_params, multipliers, SumOfSquares(total, squares.gradient + 2 * step)
        params, previous_step_norm = next_params, step_norm


def _refine_solution(problem: LinearProblem, params: Array, gradient: Array) -> tuple[Array, Array, float] | None:
    """Take one constrained Newton step. Return the new parameters, the multipliers and the norm of the step."""
    if problem.float_constraints.count == 0:
        step, multipliers = -gradient / 2, np.zeros(0)
    else:
        solution = solve_qp(np.diag(2.0 * problem.identifiable), gradient, problem.build_step_constraints(params))
        if solution is None:
            return None
        step, multipliers = solution
    next_params = problem.project_onto_constraints(params + problem.jacobian @ step, multipliers)
    return next_params, multipliers, float(np.linalg.norm(step * problem.identifiable))
