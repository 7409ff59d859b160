"""Fit a linear predictor under a smooth loss. The result is optimal, not attained, or unproved."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.smooth import (
    bound_after_step,
    bound_infimum,
    bound_smooth,
    has_minimum,
    normalize_direction,
)
from steelyard.data.table import Array
from steelyard.design.levels import invert_arrow
from steelyard.design.rows import DesignBlock
from steelyard.design.subspaces import map_directions
from steelyard.estimation.build_solution import build_optimal_solution, build_unproved_solution
from steelyard.estimation.solution import Solution
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import Certificate
from steelyard.solvers.initial_points import find_fallback_point, find_initial_point, run_continuation
from steelyard.solvers.newton import NewtonIterate, run_newton
from steelyard.solvers.optimal_set import KinkDistances, OptimalFace
from steelyard.solvers.recession import find_recession_direction
from steelyard.tolerances import (
    ACTIVE_CONSTRAINT_RATE,
    COMPLEMENTARITY,
    GRAM_RANK_THRESHOLD,
    SAMPLE_GRAM_RANK_THRESHOLD,
)

_INITIAL_STEP_LIMIT, _FINAL_STEP_LIMIT = 15, 400


def solve_smooth(specification: FitSpecification, problem: LinearProblem) -> Solution:
    """Run Newton's method briefly. If that is not certified, restart, test for a recession direction, and run on."""
    initial = find_initial_point(problem)
    if initial is None:
        return Solution("unproved")
    initial_params, initial_hessian = initial
    skips_last_pass = _can_bound_step(problem)
    iterate = run_newton(problem, initial_params, initial_hessian, _INITIAL_STEP_LIMIT, skips_last_pass=skips_last_pass)
    if iterate is not None and iterate.final_params is not None:
        bound = bound_after_step(problem, iterate.params, iterate.sums, iterate.final_params)
        if bound.is_optimal:
            return build_optimal_solution(problem, iterate.final_params, Certificate(multipliers=[]), bound, None)
        iterate = run_newton(problem, iterate.final_params, iterate.hessian, _INITIAL_STEP_LIMIT)
    if iterate is None or not (bound := _compute_bound(problem, iterate)).is_optimal:
        if iterate is not None and bound.is_attained and bound.is_limited_by_rounding:
            return build_unproved_solution(problem, iterate.params, bound, iterate.multipliers)
        first_iterate = iterate
        fallback_params, fallback_total = find_fallback_point(problem, initial_params)
        iterate = _restart_newton(problem, first_iterate, fallback_params, fallback_total)
        if iterate is None:
            return Solution("unproved")
        if iterate is not first_iterate:
            bound = _compute_bound(problem, iterate)
        if problem.loss.link and not bound.is_optimal:
            direction = find_recession_direction(problem, problem.build_step_constraints(fallback_params))
            if direction is not None:
                start = fallback_params if problem.without_origin is None else fallback_params * 0
                unproved_solution = build_unproved_solution(problem, iterate.params, bound, iterate.multipliers)
                return _certify_infimum(problem, start, direction, unproved_solution)
    iterate, bound = _continue_newton(problem, iterate, bound)

    certificate = Certificate(multipliers=iterate.multipliers.tolist())
    if not bound.is_attained and problem.float_constraints.count:
        # A minimum exists if there is one over the recession cone of the constraints.
        witness = run_newton(problem.build_recession_problem(), iterate.params * 0, None, _FINAL_STEP_LIMIT)
        if witness is not None:
            certificate = certificate._replace(
                witness=witness.params.tolist(), witness_multipliers=witness.multipliers.tolist()
            )
            is_attained = has_minimum(problem, witness.params, witness.multipliers)
            bound = bound_smooth(problem, iterate.params, iterate.multipliers, attained=is_attained)
    if not bound.is_optimal:
        return build_unproved_solution(problem, iterate.params, bound, iterate.multipliers)
    return build_optimal_solution(problem, iterate.params, certificate, bound, _build_optimal_face(problem, iterate))


def _can_bound_step(problem: LinearProblem) -> bool:
    assert isinstance(problem.loss, SmoothLoss)
    return problem.sample is not None and problem.loss.max_curvature < np.inf and not problem.float_constraints.count


def _compute_bound(problem: LinearProblem, iterate: NewtonIterate) -> Bound:
    return bound_smooth(problem, iterate.params, iterate.multipliers, iterate.sums)


def _restart_newton(
    problem: LinearProblem, first_iterate: NewtonIterate | None, fallback_params: Array, fallback_total: float
) -> NewtonIterate | None:
    """Restart by continuation for a robust loss. Otherwise restart only if the fallback beats `first_iterate`."""
    loss = problem.loss
    assert isinstance(loss, SmoothLoss)
    if loss.transition_width is not None:
        start = run_continuation(problem, fallback_params, fallback_total)
        return run_newton(problem, start, None, _INITIAL_STEP_LIMIT)
    if first_iterate is not None and first_iterate.sums.total <= fallback_total:
        return first_iterate
    return run_newton(problem, fallback_params, None, _INITIAL_STEP_LIMIT)


def _continue_newton(problem: LinearProblem, iterate: NewtonIterate, bound: Bound) -> tuple[NewtonIterate, Bound]:
    """Iterate until the bound closes, stepping to a blocking constraint when the descent is too flat to follow."""
    start: Array | None = iterate.params
    for _round in range(problem.float_constraints.count + 2):
        if bound.is_optimal or start is None:
            break
        next_iterate = run_newton(problem, start, None, _FINAL_STEP_LIMIT)
        if next_iterate is None:
            break
        iterate, bound = next_iterate, _compute_bound(problem, next_iterate)
        start = None if bound.is_attained else _step_to_blocking_constraint(problem, iterate.params)
    return iterate, bound


def _step_to_blocking_constraint(problem: LinearProblem, params: Array) -> Array | None:
    """Step along a recession direction to the first blocking constraint. Return None if none blocks."""
    constraints, is_active = problem.build_step_constraints(params), problem.float_constraints.find_active(params)
    if is_active.all():
        return None
    direction = find_recession_direction(problem, constraints.take_rows(is_active))
    if direction is None:
        return None
    rates = constraints.matrix @ direction
    lengths = np.where((rates > 0) & ~is_active, constraints.bound / rates, np.inf)
    length = lengths.min()
    if not np.isfinite(length):
        return None
    is_binding = (is_active & (rates > -ACTIVE_CONSTRAINT_RATE)) | (lengths == length)
    return problem.project_onto_constraints(params + problem.jacobian @ direction * length, is_binding)


def _certify_infimum(problem: LinearProblem, start: Array, direction: Array, unproved_solution: Solution) -> Solution:
    """Minimise in the limit along the recession `direction`. Return `unproved_solution` if that is not certified."""
    cone = problem.build_recession_problem().float_constraints
    parameter_direction = map_directions(problem.jacobian, direction[:, None])[:, 0]
    parameter_direction = cone.project_point(parameter_direction, np.zeros(cone.count, dtype=bool), problem.scales)
    parameter_direction /= np.abs(parameter_direction).max()
    iterate = run_newton(problem, start, None, _FINAL_STEP_LIMIT, normalize_direction(problem, parameter_direction))
    if iterate is None:
        return unproved_solution
    bound = bound_infimum(problem, iterate.params, iterate.multipliers, parameter_direction)
    if not bound.is_optimal:
        unproved_solution.next_origin = iterate.params
        return unproved_solution
    certificate = Certificate(
        multipliers=iterate.multipliers.tolist(),
        directions=[parameter_direction.tolist()],
        point=iterate.params.tolist(),
    )
    model_direction = parameter_direction
    if problem.coordinates.basis:
        model_direction = map_directions(problem.model_jacobian, direction[:, None])
    return Solution(
        "not_attained",
        None,
        bound.total,
        bound.compute_claimed_lower(),
        iterate.multipliers,
        certificate=certificate,
        divergent_indices=np.flatnonzero(model_direction).tolist(),
    )


def _build_optimal_face(problem: LinearProblem, iterate: NewtonIterate) -> OptimalFace | None:
    """Return the face of optima of a loss with linear tails, or None if all optima make the same predictions."""
    loss, theta = problem.loss, problem.params_to_theta(iterate.params)
    assert isinstance(loss, SmoothLoss)
    if loss.linear_threshold is None:
        return None
    threshold, rank = loss.linear_threshold, problem.scaling.rank
    tolerance = COMPLEMENTARITY * threshold + 4 * problem.bound_prediction_rounding(iterate.params) / np.sqrt(
        problem.total_weight
    )

    def compute_quadratic_gram(rows: DesignBlock) -> Array:
        is_quadratic = np.abs(rows.actual - rows.compute_eta(theta)) < threshold - tolerance
        return rows.design.gram(rows.apply_weights(1.0 * is_quadratic))

    def map_reduce(summarise: Callable[[KinkDistances], Any]) -> Any:
        def summarise_rows(rows: DesignBlock) -> Any:
            residuals = rows.actual - rows.compute_eta(theta)
            distances = np.abs(residuals) - threshold

            def compute_rates(directions: Array) -> Array:
                return np.asarray(rows.design.matvec(directions) * np.sign(residuals) * (distances >= -tolerance))

            return summarise(KinkDistances(compute_rates, distances * (distances > tolerance)))

        return problem.map_reduce(summarise_rows)

    # Records on the quadratic piece have the same prediction at every optimum. A sample's usually have full rank.
    if problem.sample is not None and not problem.level_count:
        sample_eigenvalues = np.linalg.eigvalsh(compute_quadratic_gram(problem.sample))
        if (sample_eigenvalues > SAMPLE_GRAM_RANK_THRESHOLD).sum() == rank:
            return None
    gram = problem.map_reduce(compute_quadratic_gram, materializes=False)
    if (inverse := invert_arrow(gram, problem.level_count)) and inverse.norm * GRAM_RANK_THRESHOLD < 1:
        equalities = np.eye(rank)[~inverse.is_flat]
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        equalities = eigenvectors[:, eigenvalues > GRAM_RANK_THRESHOLD].T
    if len(equalities) == rank:
        return None
    return OptimalFace(equalities, equalities[:0], map_reduce, float(np.sqrt(iterate.sums.slope_squares)))
