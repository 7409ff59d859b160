"""Newton's method for smooth losses under linear constraints (Nocedal and Wright 2006, chapters 3, 6 and 18).

Each step solves a quadratic program, with Levenberg damping if the step is too long, and then searches along it.
On large data, BFGS updates replace most evaluations of the Hessian.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.sampling import MIN_ROWS_FOR_SAMPLING
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import SmoothSums, compute_smooth_sums, estimate_total_rounding
from steelyard.solvers.quadratic_program import solve_qp
from steelyard.tolerances import MIN_LINE_SEARCH_FRACTION, NEWTON_GRADIENT, NEWTON_ROUNDING

# Each shrinks the trust radius up to a hundredfold, so after this many the cause is rounding in the constraints.
_MAX_FAILED_SEARCHES = 8
_MAX_LINE_SEARCH_TRIALS = 60
_WOLFE_CURVATURE = 0.3  # c₂ in the strong Wolfe conditions
_MIN_QUASI_NEWTON_REDUCTION = 30  # the Hessian is evaluated again unless a step divides the gradient by this
_SAMPLE_RATE_FACTOR = 1.5  # the relative error of a sample's Hessian, over that of its optimum; both are about √(p/m)
_NEWTON_STEP_COUNT = 3  # the usual number that remain once a new Hessian is requested

# The arguments are the parameters, and whether the Hessian is required.
type Evaluator = Callable[[Array, bool], SmoothSums]


class NewtonIterate(NamedTuple):
    params: Array
    multipliers: Array
    sums: SmoothSums
    hessian: Array  # exact, or an approximation from a nearby point
    final_params: Array | None = None  # after one more step, which is expected to converge and was not evaluated


class _LinePoint(NamedTuple):
    length: float
    total: float
    slope: float


def run_newton(
    problem: LinearProblem,
    params: Array,
    hessian: Array | None,
    max_steps: int,
    recession_direction: Array | None = None,
    *,
    skips_last_pass: bool = False,
) -> NewtonIterate | None:
    """Minimise over all records, in the limit along `recession_direction` if there is one.

    Return the last iterate, which need not be optimal.
    """
    is_large = problem.row_count >= MIN_ROWS_FOR_SAMPLING
    allows_bfgs = is_large and not problem.level_count  # an update would fill in a sparse Hessian

    def evaluate(params: Array, needs_hessian: bool) -> SmoothSums:
        return compute_smooth_sums(
            problem, problem.params_to_theta(params), needs_hessian or not allows_bfgs, recession_direction
        )

    tolerance = 0.9 * NEWTON_GRADIENT if is_large else NEWTON_ROUNDING
    return minimise_smooth(problem, evaluate, params, hessian, max_steps, tolerance, skips_last_pass and allows_bfgs)


def minimise_smooth(
    problem: LinearProblem,
    evaluate: Evaluator,
    params: Array,
    hessian: Array | None,
    max_steps: int,
    tolerance: float,
    skips_last_pass: bool = False,
) -> NewtonIterate | None:
    """Iterate until the relative gradient is below `tolerance`. `hessian` is an optional initial approximation."""
    uses_initial_hessian = hessian is not None
    sums = evaluate(params, not uses_initial_hessian)
    trust_radius = 10 * (abs(sums.total) + _estimate_total_error(problem, params, sums)) / np.sqrt(sums.slope_squares)
    multipliers = np.zeros(problem.float_constraints.count)
    iterate, previous_gradient_norm, is_damped = None, np.inf, False
    least_total, failure_count = sums.total, 0
    for iteration in range(max_steps):
        if sums.hessian is not None:
            hessian = sums.hessian
        assert hessian is not None
        constraints = problem.build_step_constraints(params)
        if not np.isfinite(sums.total):
            break

        solution = None if is_damped else solve_qp(hessian, sums.gradient, constraints, problem.level_count)
        is_damped = solution is None or bool(np.linalg.norm(solution[0] * problem.identifiable) > trust_radius)
        if is_damped:
            # A direction of low curvature would dominate the step. The damping vanishes with the gradient.
            damping = np.linalg.norm(sums.gradient + multipliers @ constraints.matrix) / trust_radius
            damped_hessian = hessian + np.diag(problem.identifiable * damping)
            solution = solve_qp(damped_hessian, sums.gradient, constraints, problem.level_count)
        if solution is None:
            break
        step, multipliers = solution
        iterate = NewtonIterate(params, multipliers, sums, hessian)

        gradient_norm = float(np.linalg.norm(sums.gradient + multipliers @ constraints.matrix))
        total_error = _estimate_total_error(problem, params, sums)
        predicted_decrease = -float(sums.gradient @ step)
        has_stalled = predicted_decrease <= total_error and gradient_norm >= previous_gradient_norm / 2
        if has_stalled and sums.hessian is not None:
            break
        if _has_converged(iterate, constraints, gradient_norm, tolerance, total_error):
            break
        reduction = gradient_norm / previous_gradient_norm
        if skips_last_pass and not is_damped and 0 < reduction * gradient_norm <= tolerance * sums.slope_squares**0.5:
            return iterate._replace(final_params=params + problem.jacobian @ step)

        needs_hessian = uses_initial_hessian or gradient_norm > previous_gradient_norm / _MIN_QUASI_NEWTON_REDUCTION
        if needs_hessian and iterate.sums.hessian is None:
            relative_gradient = gradient_norm / np.sqrt(sums.slope_squares)
            rate = _SAMPLE_RATE_FACTOR * relative_gradient if uses_initial_hessian else reduction or 1.0
            needs_hessian = _is_hessian_cheaper(problem, relative_gradient / tolerance, rate, max_steps - iteration)
        params, sums = _search_line(problem, evaluate, iterate, step, constraints, needs_hessian)
        if sums.total < least_total - total_error:
            least_total, failure_count = sums.total, 0
        elif predicted_decrease > total_error and (failure_count := failure_count + 1) >= _MAX_FAILED_SEARCHES:
            break
        actual_step = problem.step_to_theta(params - iterate.params)
        actual_norm, proposed_norm = (
            np.linalg.norm(actual_step * problem.identifiable),
            np.linalg.norm(step * problem.identifiable),
        )
        if actual_norm < proposed_norm / 4 and predicted_decrease > total_error:
            trust_radius = max(2 * actual_norm, min(trust_radius, proposed_norm) / 100)
            is_damped = True
        else:
            trust_radius = max(trust_radius, 4 * actual_norm)
        if sums.hessian is None:
            hessian = _update_bfgs(hessian, actual_step, sums.gradient - iterate.sums.gradient)
        previous_gradient_norm = np.inf if uses_initial_hessian else gradient_norm
        uses_initial_hessian = False
    return iterate


def _is_hessian_cheaper(problem: LinearProblem, required_reduction: float, rate: float, remaining_steps: int) -> bool:
    """Whether a new Hessian costs less than the passes that converge without it, each a factor of `rate`."""
    step_budget = min(_NEWTON_STEP_COUNT + problem.hessian_cost, remaining_steps - _NEWTON_STEP_COUNT)
    return not (rate < 1 and required_reduction * rate**step_budget <= 1)


def _has_converged(
    iterate: NewtonIterate, constraints: LinearConstraints, gradient_norm: float, tolerance: float, total_error: float
) -> bool:
    """Check stationarity and complementary slackness. `gradient_norm` is that of the Lagrangian."""
    sums, multipliers = iterate.sums, iterate.multipliers
    gradient_scale = np.sqrt(sums.slope_squares) + np.linalg.norm(np.abs(multipliers) @ np.abs(constraints.matrix))
    threshold = tolerance * gradient_scale
    if not min(sums.min_recession_slopes) > 4 * gradient_norm:
        # The cheap proof that a minimum exists needs a gradient below the smallest slope of any record.
        threshold *= 0.01
    return bool(gradient_norm <= threshold and abs(multipliers @ constraints.bound) <= total_error)


def _update_bfgs(hessian: Array, step: Array, gradient_change: Array) -> Array:
    """Apply the BFGS update, unless the observed curvature differs from the predicted one by a factor of 2 or more."""
    predicted_change = hessian @ step
    predicted_curvature, observed_curvature = step @ predicted_change, step @ gradient_change
    if not 0.5 * predicted_curvature < observed_curvature < 2 * predicted_curvature:
        return hessian
    return np.asarray(
        hessian
        + np.outer(gradient_change, gradient_change) / observed_curvature
        - np.outer(predicted_change, predicted_change) / predicted_curvature
    )


def _estimate_total_error(problem: LinearProblem, params: Array, sums: SmoothSums) -> float:
    return NEWTON_ROUNDING * abs(sums.total) + estimate_total_rounding(problem, params, sums)


def _compute_max_length(step: Array, constraints: LinearConstraints, multipliers: Array) -> float:
    """Return the largest feasible multiple of `step`, which is at least 1."""
    rates = constraints.matrix @ step
    can_block = (rates > 0) & ~constraints.is_equality & (constraints.bound > 0)
    if multipliers[can_block].any():
        return 1.0
    return max(1.0, float((constraints.bound[can_block] / rates[can_block]).min(initial=np.inf)))


def _search_line(
    problem: LinearProblem,
    evaluate: Evaluator,
    iterate: NewtonIterate,
    step: Array,
    constraints: LinearConstraints,
    needs_hessian: bool,
) -> tuple[Array, SmoothSums]:
    """Find a multiple of `step` that meets the strong Wolfe curvature condition, by bracketing from length 1."""
    max_length = _compute_max_length(step, constraints, iterate.multipliers)
    parameter_step = problem.jacobian @ step
    total_error = _estimate_total_error(problem, iterate.params, iterate.sums)
    initial_slope = float(iterate.sums.gradient @ step)
    lower, upper = _LinePoint(0.0, iterate.sums.total, initial_slope), _LinePoint(np.inf, np.inf, np.inf)
    best, length = (iterate.params, iterate.sums), 1.0
    for _trial in range(_MAX_LINE_SEARCH_TRIALS):
        binding_multipliers = iterate.multipliers * ((constraints.bound == 0) | (length == 1))
        params = problem.project_onto_constraints(iterate.params + length * parameter_step, binding_multipliers)
        sums = evaluate(params, needs_hessian or length != 1)
        slope = float(sums.gradient @ step)

        is_no_worse = sums.total <= lower.total + total_error
        meets_wolfe = abs(slope) <= -_WOLFE_CURVATURE * initial_slope
        is_within_rounding = length == 1 and -initial_slope <= total_error
        is_blocked = slope < 0 and length >= max_length
        if is_no_worse and (meets_wolfe or is_within_rounding or is_blocked):
            return params, sums
        if is_no_worse and slope < 0:
            lower, best = _LinePoint(length, sums.total, slope), (params, sums)
        else:
            upper = _LinePoint(length, sums.total, slope)
        length = min(4 * length, max_length) if upper.length == np.inf else _interpolate_length(lower, upper)
        if not lower.length < length < upper.length:
            break
    return best


def _interpolate_length(lower: _LinePoint, upper: _LinePoint) -> float:
    """Return the next trial length inside the bracket."""
    if lower.length > 0 and upper.length > 10 * lower.length:
        return float(np.sqrt(lower.length * upper.length))
    width = upper.length - lower.length
    if not (np.isfinite(upper.total) and upper.slope > max(lower.slope, 0)):
        return lower.length + width / 10
    # The secant step is exact for a parabola, and the intersection of the tangents for two linear pieces.
    secant_numerator = -lower.slope * width
    tangent_numerator = lower.total - upper.total + upper.slope * width
    offset = min(secant_numerator, tangent_numerator) / (upper.slope - lower.slope)
    min_fraction = 0.1 if lower.length else MIN_LINE_SEARCH_FRACTION
    return lower.length + float(np.clip(offset, width * min_fraction, width * 0.9))
