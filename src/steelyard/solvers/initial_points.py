"""Initial points for Newton's method: a sample's optimum first, and safer ones for a second attempt."""

from collections.abc import Iterator
from copy import copy

import numpy as np

from steelyard.data.table import Array
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.balanced_sample import BalancedSample
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import SmoothSums, build_block_summariser, compute_smooth_sums
from steelyard.solvers.newton import minimise_smooth, run_newton
from steelyard.solvers.quadratic_program import solve_qp
from steelyard.tolerances import NEWTON_GRADIENT, SAMPLE_GRADIENT

_MAX_SAMPLE_STEPS = 50
_MAX_SCORE_RATIO = 2  # Beyond it, the bias of a start exceeds the sampling error of the sample's optimum.
_PASSES_SAVED_BY_HESSIAN = 3  # by that of all rows instead of the sample's, from a least-squares start
_MAX_CONTINUATION_STEPS = 15  # at each width
_WIDTH_REDUCTION = 5


def find_initial_point(problem: LinearProblem) -> tuple[Array, Array | None] | None:
    """Return a feasible point and, on large data, maybe a sample's Hessian there. Return None without a point."""
    candidates = _generate_default_points(problem)
    params = next(candidates, None)
    if params is None:
        return None
    if problem.sample is None:
        if problem.has_costly_hessian and problem.hessian_cost and problem.output_count == 1:
            params = _descend_without_hessian(problem, params)
        return params, None
    sample = BalancedSample(problem)

    def summarise_sample(theta: Array, with_hessian: bool) -> SmoothSums:
        return sample.map_reduce(build_block_summariser(problem, theta, with_hessian))

    initial_sums = summarise_sample(problem.params_to_theta(params), with_hessian=True)
    # A least-squares fit of all rows that passes this score test is usually far nearer than the sample's optimum.
    sampling_variance = initial_sums.slope_squares * problem.size / sample.row_count
    if initial_sums.gradient @ initial_sums.gradient < _MAX_SCORE_RATIO * sampling_variance < np.inf:
        assert initial_sums.hessian is not None
        is_hessian_cheap = problem.hessian_cost <= _PASSES_SAVED_BY_HESSIAN
        return params, None if is_hessian_cheap else sample.correct_hessian(initial_sums.hessian)
    for other in candidates:
        theta = problem.params_to_theta(other)
        if (other != params).any() and _get_total(summarise_sample(theta, False)) < _get_total(initial_sums):
            params, initial_sums = other, summarise_sample(theta, with_hessian=True)
    origin = problem.params_to_theta(params)
    # A ridge with the curvature of one record keeps the optimum finite if the sample happens to be separable.
    ridge = initial_sums.curvature_sum / (problem.total_weight * sample.row_count) * problem.identifiable

    def evaluate_penalised(params: Array, _needs_hessian: bool) -> SmoothSums:
        theta = problem.params_to_theta(params)
        displacement = theta - origin
        sums = summarise_sample(theta, with_hessian=True) if displacement.any() else initial_sums
        assert sums.hessian is not None
        return sums._replace(
            total=sums.total + (ridge * displacement) @ displacement / 2,
            gradient=sums.gradient + ridge * displacement,
            min_recession_slopes=[np.inf],
            hessian=sums.hessian + np.diag(ridge),
        )

    iterate = minimise_smooth(problem, evaluate_penalised, params, None, _MAX_SAMPLE_STEPS, SAMPLE_GRADIENT)
    return (params, None) if iterate is None else (iterate.params, sample.correct_hessian(iterate.hessian))


def _descend_without_hessian(problem: LinearProblem, params: Array) -> Array:
    """Take BFGS steps for about the time of one Hessian, where there are too few rows for a sample of them.

    The design is orthonormal, so the Hessian is near the identity times the mean curvature.
    """
    initial_sums = compute_smooth_sums(problem, problem.params_to_theta(params), False, None)

    def evaluate(point: Array, _needs_hessian: bool) -> SmoothSums:
        if point is params:
            return initial_sums
        return compute_smooth_sums(problem, problem.params_to_theta(point), False, None)

    hessian = np.diag(problem.identifiable * (initial_sums.curvature_sum / problem.total_weight))
    max_steps = min(int(problem.hessian_cost), _MAX_SAMPLE_STEPS)
    iterate = minimise_smooth(problem, evaluate, params, hessian, max_steps, NEWTON_GRADIENT / 2)
    return params if iterate is None else iterate.params


def find_fallback_point(problem: LinearProblem, initial_point: Array) -> tuple[Array, float]:
    """Return the best of `initial_point` and the default points, with its total. Each candidate takes one pass."""
    candidates = [initial_point, *_generate_default_points(problem)]
    totals = [
        _get_total(compute_smooth_sums(problem, problem.params_to_theta(params), False, None)) for params in candidates
    ]
    return candidates[np.argmin(totals)], min(totals)


def run_continuation(problem: LinearProblem, params: Array, total: float) -> Array:
    """Return an initial point for a robust loss whose transition is so narrow that few records have curvature.

    The optimum is tracked as the transition narrows from the mean absolute residual that `total` implies
    (Madsen and Nielsen 1993).
    """
    loss = problem.loss
    assert isinstance(loss, SmoothLoss)
    final_width = loss.transition_width
    assert final_width is not None
    widened_problem = copy(problem)
    width = total / (problem.total_weight * final_width) / _WIDTH_REDUCTION
    while final_width < width < np.inf:
        widened_problem.loss = loss.with_transition_width(width)
        if (iterate := run_newton(widened_problem, params, None, _MAX_CONTINUATION_STEPS)) is not None:
            params = iterate.params
        width /= _WIDTH_REDUCTION
    return params


def _generate_default_points(problem: LinearProblem) -> Iterator[Array]:
    """Yield the least-squares fit, then a constant fit that is robust to outliers, each projected to be feasible."""
    frame, least_squares = problem.scaling, problem.moments.least_squares_theta
    if frame.intercept and problem.loss.link:
        intercept_direction = frame.inverse_matrix[:, -1] * frame.identifiable
        constant_fit = (
            intercept_direction * (intercept_direction @ least_squares) / (intercept_direction @ intercept_direction)
        )
    else:
        constant_fit = least_squares * 0
    for theta in (least_squares, constant_fit):
        params = problem.theta_to_params(np.tile(theta, problem.output_count))
        if not problem.float_constraints.count:
            yield params
        elif projection := solve_qp(
            np.diag(1.0 * problem.identifiable), params * 0, problem.build_step_constraints(params)
        ):
            step, multipliers = projection
            yield problem.project_onto_constraints(params + problem.jacobian @ step, multipliers)


def _get_total(sums: SmoothSums) -> float:
    """An undefined total ranks last."""
    return np.inf if np.isnan(sums.total) else sums.total
