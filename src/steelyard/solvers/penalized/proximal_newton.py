"""Proximal Newton's method (Lee, Sun and Saunders 2014), for one regulariser or for several that share their passes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.penalized.problem import Evaluation, PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer, compute_steepest_slopes, move_within_face
from steelyard.solvers.penalized.active_set import QuadraticMinimum, minimise_quadratic
from steelyard.solvers.penalized.hessians import DirectHessian, Hessian, ImplicitHessian
from steelyard.tolerances import EPS, LASSO_STATIONARITY, SMOOTH_STATIONARITY, SUM_ROUNDING

MAX_DENSE_SIZE = 3_000  # of a Hessian that is formed
_MAX_CHEAP_SIZE = 200
_MAX_CHEAP_OPERATIONS = 2e7  # below which a new Hessian costs less than another iteration
_MAX_IMPLICIT_PRODUCTS = 300  # in one step, before conjugate gradients yield to a matrix
# L-BFGS pairs save products. They are kept if a product reads this many cells, in all and per coordinate of a pair.
_MAX_PAIRS, _MIN_PAIR_CELLS, _CELLS_PER_PAIR = 12, 500_000, 16
_MAX_ITERATIONS, _MAX_BACKTRACKS = 300, 40
_SUFFICIENT_DECREASE = 1e-4
_REUSE_CONTRACTION, _SHARED_CONTRACTION = 0.05, 0.8  # that keep a Hessian, and that keep a point in a batch
_INEXACT_CONTRACTION = 3e-3
_ANDERSON_DEPTH = 4
_MAX_EXTRAPOLATED_POINTS = 24
_MAX_TANGENT_STEPS, _CURVATURE_CONDITION = 12, 0.3
_INITIAL_DAMPING, _MIN_DAMPING = 1e-2, 1e-10


class Iterate(NamedTuple):
    point: Array
    evaluation: Evaluation
    multipliers: Array | None = None  # of the regulariser's constraints


def compute_tolerances(problem: PenalizedProblem, regularizer: Regularizer, iterate: Iterate, accuracy: float) -> Array:
    """Return the slopes that count as zero. An `accuracy` of 1 suffices for a proof, and 0 leaves only rounding."""
    evaluation, l1 = iterate.evaluation, regularizer.l1
    slope_norm = math.sqrt(evaluation.slope_squares)
    curvature = evaluation.curvature_sum / problem.total_weight
    rounding = 2 * EPS * (slope_norm + curvature * problem.measure_terms(iterate.point)) * problem.norms
    if not accuracy:
        return np.asarray(rounding)
    # The gap is linear in the slope of a lasso coordinate, which the slope of a free one also moves.
    is_lasso = (l1 > 0) & (regularizer.l2 == 0)
    smooth = min(
        SMOOTH_STATIONARITY * slope_norm, LASSO_STATIONARITY * (l1 / problem.norms).min(where=is_lasso, initial=np.inf)
    )
    return np.asarray(
        np.maximum(rounding, accuracy * np.where(is_lasso, LASSO_STATIONARITY * l1, smooth * problem.norms))
    )


def compute_slopes(regularizer: Regularizer, iterate: Iterate) -> Array:
    gradient = regularizer.add_gradient(iterate.evaluation.gradient, iterate.point, iterate.multipliers)
    return compute_steepest_slopes(gradient, regularizer.l1, iterate.point, regularizer.lower, regularizer.upper)


def measure_residual(problem: PenalizedProblem, slopes: Array) -> float:
    """Return the largest slope, in units that do not depend on the columns' scales."""
    return float(np.max(np.abs(slopes) / problem.norms, where=problem.norms > 0, initial=0.0))


def build_hessian(
    problem: PenalizedProblem, iterate: Iterate, damping: float = 0.0, prefers_matrix: bool = False
) -> Hessian:
    size = len(iterate.point)
    # Products with sparse columns in memory cost less than their cross-products, unless the curvature is irregular.
    prefers_products = problem.is_sparse and problem.batches.cached is not None and not problem.has_linear_tails
    is_small = size <= _MAX_CHEAP_SIZE
    if (
        is_small
        and prefers_products
        and problem.cell_count >= _MIN_PAIR_CELLS
        and problem.dropped_count > MAX_DENSE_SIZE
    ):
        is_small = problem.block_cell_count < math.inf  # The few columns in use of a wide sparse array are its densest.
    if (
        is_small
        or problem.products is not None
        or (size <= MAX_DENSE_SIZE and (prefers_matrix or not prefers_products))
    ):
        return DirectHessian(
            problem.compute_hessian(iterate.point, damping), problem.row_count * problem.output_count, problem.use_jit
        )
    if (blocks := problem.compute_block_hessian(iterate.point, damping)) is not None:
        diagonal, block_means = blocks.get_diagonal(), blocks.sums / blocks.sums[-1]
        diagonal[:-1] = np.maximum(diagonal - blocks.sums * block_means, EPS**0.5 * diagonal)[:-1]
        return ImplicitHessian(blocks.multiply, diagonal, block_means[None])
    curvature = iterate.evaluation.curvature_sum / problem.total_weight / problem.output_count
    return ImplicitHessian(
        problem.build_hessian_product(iterate.point, damping),
        np.tile(curvature * problem.centered_squares, problem.output_count),
        np.tile(problem.columns.means, (problem.output_count, 1)),
        min(_MAX_PAIRS, problem.cell_count // (_CELLS_PER_PAIR * size)) if problem.cell_count >= _MIN_PAIR_CELLS else 0,
    )


def evaluate_point(problem: PenalizedProblem, point: Array, multipliers: Array | None = None) -> Iterate:
    return Iterate(point, problem.evaluate(point[None])[0], multipliers)


def solve_model(hessian: Hessian, regularizer: Regularizer, iterate: Iterate, tolerances: Array) -> QuadraticMinimum:
    point, evaluation, multipliers = iterate
    return minimise_quadratic(hessian, evaluation.gradient, point, regularizer, tolerances, multipliers)


def run_proximal_newton(
    problem: PenalizedProblem,
    regularizer: Regularizer,
    iterate: Iterate,
    accuracy: float,
    iteration_limit: int = _MAX_ITERATIONS,
) -> Iterate:
    """Iterate from a point within the bounds until the slopes are within their tolerances, or stop decreasing."""
    damping = _INITIAL_DAMPING if problem.has_linear_tails else 0.0
    is_cheap = problem.row_count * len(iterate.point) ** 2 <= _MAX_CHEAP_OPERATIONS
    hessian: Hessian | None = None
    previous_residual, stall_count, prefers_matrix = np.inf, 0, False
    is_complementary = regularizer.constraints is None  # the multipliers are those of this point
    if regularizer.constraints is not None and regularizer.constraints.compute_relative_slack(iterate.point).min() < -1:
        iterate = _project_point(problem, regularizer, iterate)
    for _iteration in range(iteration_limit):
        tolerances, slopes = (
            compute_tolerances(problem, regularizer, iterate, accuracy),
            compute_slopes(regularizer, iterate),
        )
        if (is_complementary and (np.abs(slopes) <= tolerances).all()) or not np.isfinite(slopes).all():
            break
        residual = measure_residual(problem, slopes)
        if isinstance(hessian, ImplicitHessian) and hessian.iteration_count > _MAX_IMPLICIT_PRODUCTS:
            hessian, prefers_matrix = None, True
        is_stale = is_cheap or damping or residual > _REUSE_CONTRACTION * previous_residual
        if hessian is None or (not problem.loss.is_least_squares and is_stale):
            hessian = build_hessian(problem, iterate, damping, prefers_matrix)
        if isinstance(hessian, ImplicitHessian) and not problem.loss.is_least_squares:
            tolerances = np.maximum(tolerances, _INEXACT_CONTRACTION * residual * problem.norms)
        minimum = solve_model(hessian, regularizer, iterate, tolerances / 2)
        next_iterate, length, is_negligible = _search_line(problem, regularizer, iterate, minimum)
        stall_count += is_negligible and residual > previous_residual / 2
        if next_iterate is None or stall_count > 2:
            break
        iterate, previous_residual = next_iterate, residual
        is_complementary = regularizer.constraints is None or length == 1
        if damping:
            damping = max(damping / 10, _MIN_DAMPING) if length == 1 else min(damping / length, 1.0)
    return iterate


def _project_point(problem: PenalizedProblem, regularizer: Regularizer, iterate: Iterate) -> Iterate:
    """Return the nearest feasible point, in the norm of the columns."""
    zeros, scales = np.zeros(len(iterate.point)), np.where(problem.norms > 0, problem.norms, 1.0) ** 2
    metric: Hessian = ImplicitHessian(lambda vector: scales * vector, scales, np.zeros((1, 1)))
    if len(scales) <= MAX_DENSE_SIZE:
        metric = DirectHessian(np.diag(scales), len(scales))
    constraints = regularizer._replace(l1=zeros, l2=zeros, linear=None)
    tolerances = EPS * np.sqrt(scales) * problem.measure_terms(iterate.point)
    return evaluate_point(problem, minimise_quadratic(metric, zeros, iterate.point, constraints, tolerances).point)


def _search_line(
    problem: PenalizedProblem, regularizer: Regularizer, iterate: Iterate, minimum: QuadraticMinimum
) -> tuple[Iterate | None, float, bool]:
    """Backtrack from the model's minimum. Also return the step's length, and whether its decrease is only rounding."""
    step, penalty = minimum.point - iterate.point, regularizer.evaluate(iterate.point)
    value = iterate.evaluation.total + penalty
    decrease = penalty - regularizer.evaluate(minimum.point) - iterate.evaluation.gradient @ step
    rounding = problem.bound_total_error(iterate.point, iterate.evaluation)
    rounding += SUM_ROUNDING * (abs(iterate.evaluation.total) + abs(penalty))
    if decrease < 0 and regularizer.constraints is not None:  # the cost of removing a small violation
        rounding -= 2 * decrease
    length, point = 1.0, minimum.point
    for _backtrack in range(_MAX_BACKTRACKS):
        candidate = evaluate_point(problem, point, minimum.multipliers)
        change = candidate.evaluation.total + regularizer.evaluate(point) - value
        if (
            change <= rounding - _SUFFICIENT_DECREASE * length * decrease
            and np.isfinite(candidate.evaluation[1:]).all()
        ):
            return candidate, length, length * decrease <= rounding
        if length == 1 and problem.loss.is_piecewise_linear:
            length = _find_line_minimum(problem, regularizer, iterate, candidate)
            point = np.clip(iterate.point + length * step, regularizer.lower, regularizer.upper)
            continue
        interpolated = length * decrease / (2 * (change + length * decrease))
        length *= min(interpolated, 0.5) if interpolated > 0.1 else 0.1
        point = np.clip(iterate.point + length * step, regularizer.lower, regularizer.upper)
    return None, 0.0, True


def _find_line_minimum(problem: PenalizedProblem, regularizer: Regularizer, start: Iterate, end: Iterate) -> float:
    """Intersect the tangents at the ends of a bracket, to land inside a narrow kink that backtracking would skip."""
    step = end.point - start.point

    def get_tangent(length: float, iterate: Iterate) -> tuple[float, float, float]:
        gradient = regularizer.add_gradient(iterate.evaluation.gradient, iterate.point)
        signs = np.sign(np.where(iterate.point == 0, step if length < 1 else -step, iterate.point))
        return (
            length,
            iterate.evaluation.total + regularizer.evaluate(iterate.point),
            (gradient + regularizer.l1 * signs) @ step,
        )

    low, high = get_tangent(0.0, start), get_tangent(1.0, end)
    length, initial_slope = 0.5, low[2]
    for _step in range(_MAX_TANGENT_STEPS):
        candidate = (high[1] - low[1] + low[2] * low[0] - high[2] * high[0]) / (low[2] - high[2])
        if not low[0] < candidate < high[0]:
            break
        length = candidate
        middle = get_tangent(length, evaluate_point(problem, start.point + length * step))
        if abs(middle[2]) <= -_CURVATURE_CONDITION * initial_slope:
            break
        low, high = (middle, high) if middle[2] < 0 else (low, middle)
    return length


def predict_minima(
    problem: PenalizedProblem, hessian: Hessian, regularizers: Sequence[Regularizer], start: Iterate, accuracy: float
) -> list[QuadraticMinimum]:
    """Minimise the quadratic model at `start` with each regulariser, starting from the minimum of the previous one."""
    minima: list[QuadraticMinimum] = []
    iterate, is_lasso = start, regularizers[0].constraints is None and not regularizers[0].l2.any()
    while (count := len(minima)) < len(regularizers):
        tolerances = compute_tolerances(problem, regularizers[count], iterate, accuracy) / 2
        minima.append(solve_model(hessian, regularizers[count], iterate, tolerances))
        if is_lasso and count and np.array_equal(np.sign(iterate.point), np.sign(minima[-1].point)):
            window = regularizers[count - 1 : count + _MAX_EXTRAPOLATED_POINTS + 1]
            minima += _extrapolate_lasso(window, minima[-2], minima[-1], tolerances / 8)
        point, gradient, multipliers = minima[-1]
        iterate = Iterate(point, start.evaluation._replace(gradient=gradient), multipliers)
    return minima


def _extrapolate_lasso(
    regularizers: Sequence[Regularizer], first: QuadraticMinimum, second: QuadraticMinimum, tolerances: Array
) -> list[QuadraticMinimum]:
    """Return the minima that follow `second` on one linear piece of the path (Osborne, Presnell and Turlach 2000)."""
    l1 = np.array([regularizer.l1 for regularizer in regularizers])
    lower, upper, totals = regularizers[0].lower, regularizers[0].upper, l1.sum(axis=1, keepdims=True)
    ratios = (totals[2:] - totals[1]) / (totals[1] - totals[0])
    points = second.point + ratios * (second.point - first.point)
    gradients = second.gradient + ratios * (second.gradient - first.gradient)
    slopes = compute_steepest_slopes(regularizers[0].add_gradient(gradients, points), l1[2:], points, lower, upper)
    is_optimal = (np.abs(slopes) <= tolerances) & (lower <= points) & (points <= upper)
    is_optimal &= ratios <= _MAX_EXTRAPOLATED_POINTS  # The ratio amplifies the rounding errors of the two minima.
    count = np.append(is_optimal.all(axis=1), False).argmin()
    return [
        QuadraticMinimum(point, gradient, None)
        for point, gradient in zip(points[:count], gradients[:count], strict=True)
    ]


def _accelerate(hessian: Hessian, regularizer: Regularizer, history: list[tuple[Array, Array]]) -> Array:
    """Return the combination of the last few minima of the model whose steps cancel best (Anderson 1965)."""
    signs = np.sign(history[-1][1])
    recent = [pair for pair in history[-_ANDERSON_DEPTH:] if np.array_equal(np.sign(pair[1]), signs)]
    points, minima = np.array(recent).swapaxes(0, 1)
    if len(recent) < 2:
        return np.asarray(minima[-1])
    steps = (minima - points) * np.sqrt(hessian.diagonal)
    shares = np.linalg.lstsq((steps[:-1] - steps[-1]).T, -steps[-1])[0]
    return move_within_face(regularizer, minima[-1], shares @ (minima[:-1] - minima[-1]))


def evaluate_minima(problem: PenalizedProblem, minima: Sequence[QuadraticMinimum]) -> list[Iterate]:
    evaluations = problem.evaluate(np.array([minimum.point for minimum in minima]))
    return [
        Iterate(minimum.point, evaluation, minimum.multipliers)
        for minimum, evaluation in zip(minima, evaluations, strict=True)
    ]


def run_shared_newton(
    problem: PenalizedProblem,
    hessian: Hessian,
    regularizers: Sequence[Regularizer],
    starts: Sequence[Iterate],
    accuracy: float,
) -> list[Iterate]:
    """Take full steps from all `starts` with one Hessian and one pass. A point that does not converge goes on alone."""
    iterates, residuals = list(starts), [np.inf] * len(starts)
    pending, unconverged = dict(enumerate(starts)), []
    histories: list[list[tuple[Array, Array]]] = [[] for _start in starts]
    while pending:
        minima = {}
        for index, iterate in pending.items():
            regularizer = regularizers[index]
            slopes, tolerances = (
                compute_slopes(regularizer, iterate),
                compute_tolerances(problem, regularizer, iterate, accuracy),
            )
            residual = measure_residual(problem, slopes)
            if (np.abs(slopes) <= tolerances).all():
                iterates[index] = iterate
            elif residual < _SHARED_CONTRACTION * residuals[index]:
                iterates[index], residuals[index] = iterate, residual
                tolerances = np.maximum(tolerances, _INEXACT_CONTRACTION**2 * residual * problem.norms)
                minima[index] = minimum = solve_model(hessian, regularizer, iterate, tolerances / 2)
                histories[index].append((iterate.point, minimum.point))
                if np.isfinite(minimum.point).all():
                    minima[index] = minimum._replace(point=_accelerate(hessian, regularizer, histories[index]))
            else:
                unconverged.append(index)
        pending = dict(zip(minima, evaluate_minima(problem, list(minima.values())) if minima else [], strict=True))
    for index in sorted(unconverged):
        regularizer = regularizers[index]
        candidates = [
            iterates[index],
            iterates[index - 1] if index else evaluate_point(problem, _clip_origin(regularizer)),
        ]
        start = min(
            candidates,
            key=lambda iterate: np.nan_to_num(
                iterate.evaluation.total + regularizer.evaluate(iterate.point), nan=np.inf
            ),
        )
        iterates[index] = run_proximal_newton(problem, regularizer, start, accuracy)
    return iterates


def _clip_origin(regularizer: Regularizer) -> Array:
    return np.asarray(np.clip(0.0, regularizer.lower, regularizer.upper))
