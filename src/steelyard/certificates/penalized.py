"""The duality gap of a penalised fit.

The losses' slopes at the point are a dual point. Two corrections make it feasible. It is projected so that the gradient
vanishes in the coordinates that have no penalty, and scaled so that it is within the penalty of the others.

The projection changes the slopes by a lower bound on each record's curvature times a Newton step, which costs eᵀH⁻¹e/2
for the gradient e. A loss with linear tails instead shrinks the slopes by that step's largest change τ, at a cost of
about 2τ times the value. Scaling by t ≤ 1 costs at most (1 − t) times the value. If that is too much, the non-zero
parameters join the projection. Last, the same curvatures bound the scaling's cost by a multiple of (1 − t)².

Gradients are taken at both ends of their rounding errors. For a piecewise-linear loss, `tilt` gives the duals of the
residuals within `tie`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import compress
from typing import NamedTuple

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.data.table import Array
from steelyard.design.feasible_point import compute_exact_slack, find_feasible_point
from steelyard.expressions.constraints import ConstraintRow
from steelyard.objective.losses.base import SmoothLoss, evaluate_piecewise_linear
from steelyard.problems.penalized.problem import Evaluation, PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer, SparseConstraints
from steelyard.problems.penalized.rows import Rows, SmoothedDerivatives, isolate_ties
from steelyard.tolerances import (
    FLAT_CURVATURE,
    GRADIENT_ROUNDING,
    LINKED_CURVATURE_RADIUS,
    NEARLY_ACTIVE,
    QR_ROUNDING,
    RESIDUAL_CURVATURE_RADIUS,
)

MAX_PROJECTED_SIZE = 3_000
_MAX_UNIQUENESS_OPERATIONS = 1e8
_LINKED_CURVATURE_SHARE = 0.5
_BOTH_SIGNS = np.array([[-1.0], [1.0]])


class SparseConstraintTerms(NamedTuple):
    gradient: Array  # Aᵀλ
    gradient_errors: Array
    gap: float  # λᵀ·slack
    distances: Array  # from an exactly feasible point, by coordinate


def find_feasible_neighbor(rows: Sequence[ConstraintRow], point: Array, scales: Array) -> dict[int, Fraction] | None:
    """Return the constrained coordinates of a nearby point that satisfies `rows` exactly, or None."""
    indices = sorted({index for row in rows for index in row.coefficients})
    positions = {index: position for position, index in enumerate(indices)}
    compact_rows = [
        row._replace(coefficients={positions[index]: value for index, value in row.coefficients.items()})
        for row in rows
    ]
    # A coordinate that is 0 is the last to be moved.
    pivot_scales = np.where(scales > 0, scales, 1.0)[indices] * np.where(point[indices] == 0, 1e30, 1.0)
    feasible = find_feasible_point(compact_rows, list(map(Fraction, point[indices].tolist())), pivot_scales)
    return None if feasible is None else dict(zip(indices, feasible, strict=True))


def compute_constraint_terms(
    rows: Sequence[ConstraintRow], point: Array, multipliers: Array, scales: Array
) -> SparseConstraintTerms | None:
    """Return None unless the point is feasible to within rounding and the multipliers have the right signs."""
    constraints = SparseConstraints.from_rows(rows, len(point))
    has_valid_signs = ((multipliers >= 0) | constraints.is_equality).all() and np.isfinite(multipliers).all()
    if not has_valid_signs or not constraints.compute_relative_slack(point).min() >= -1:
        return None
    if (feasible := find_feasible_neighbor(rows, point, scales)) is None:
        return None
    exact_point = {index: Fraction(point[index]) for index in feasible}
    distances = np.zeros(len(point))
    distances[list(feasible)] = [float(abs(value - exact_point[index])) for index, value in feasible.items()]
    gap = sum(
        abs(multipliers[index] * float(compute_exact_slack(rows[index], exact_point)))  # type: ignore[arg-type]
        for index in np.flatnonzero(multipliers).tolist()
    )
    errors = GRADIENT_ROUNDING * (np.abs(multipliers) @ abs(constraints.matrix))
    return SparseConstraintTerms(multipliers @ constraints.matrix, errors, float(gap), distances)


class VertexTerms(NamedTuple):
    evaluation: Evaluation  # its `slope_squares` holds for any slopes that the loss can have
    gap: float  # of the ties
    gradient_errors: Array


def evaluate_vertex(problem: PenalizedProblem, point: Array, tilt: Array, tie: float) -> VertexTerms:
    """Return the sums of a piecewise-linear loss with the duals that `tilt` gives the ties."""

    def summarise(rows: Rows) -> tuple[Array, Array, Array]:
        assert rows.dual_range is not None
        residuals, (lower, upper, steepness) = rows.actual - rows.predict(point)[0], rows.dual_range
        slopes = SmoothedDerivatives(1.0)(isolate_ties(rows, residuals, tie), rows.predict(tilt))[1]
        losses = evaluate_piecewise_linear(residuals, lower, upper)
        terms = np.array([losses, losses + slopes[0] * residuals, 0 * losses + steepness * steepness, slopes[0] ** 2])
        weighted = rows.apply_weights(slopes)
        # Σ w·|slope·x|, for which Cauchy-Schwarz is far too loose in a column with few entries.
        magnitudes = [
            np.abs(weighted[0]) @ abs(part.to_sparse()) if part.is_sparse else np.full(part.shape[1], np.inf)
            for part in rows.matrix.parts
        ]
        magnitudes.append([np.abs(weighted).sum()])
        return rows.sum_columns(weighted)[0], rows.sum_weighted(terms), np.concatenate(magnitudes)

    gradient, (total, gap, max_squares, squares), magnitudes = problem.batches.map_reduce(summarise)
    slope_norm, (norms, _means, errors) = math.sqrt(squares), problem.columns
    errors = problem.sum_rounding * np.minimum(magnitudes, slope_norm * norms) + slope_norm * errors
    return VertexTerms(Evaluation(gradient, float(total), float(max_squares), 0.0, 0.0), float(gap), errors)


class _DualCorrection(NamedTuple):
    """A change of the dual point that cancels the gradient in some coordinates."""

    cost: float
    change_norm: float  # √Σ w·change²
    movement: float = 0.0  # the largest |change|/h, for the curvatures h of `_bind_curvature_bound`
    slope_norm: float = math.inf  # √Σ w·slope²/2h
    max_shrinkage: float = 0.0  # the largest 1 − t for which those curvatures still hold


class _Lagrangian(NamedTuple):
    """The terms of the bound at a point. `gradient` is that of the loss and the constraints, to within `errors`."""

    problem: PenalizedProblem
    point: Array
    l1: Array
    l2: Array
    gradient: Array
    errors: Array
    evaluation: Evaluation
    total: float


type _ProjectionMethod = Callable[[_Lagrangian, Array], _DualCorrection | None]


def bound_penalized(
    problem: PenalizedProblem,
    regularizer: Regularizer,
    point: Array,
    evaluation: Evaluation,
    *,
    is_parameter: Array,
    relative_error: float,
    constraints: SparseConstraintTerms | None = None,
    vertex: VertexTerms | None = None,
    max_gap: float = math.inf,
) -> Bound:
    """Bound the loss plus the penalty. Only the penalty of `regularizer` is used.

    `is_parameter` marks the coordinates that can change the total. `relative_error` is that of the sums and the scales.
    Slower and tighter bounds are tried until one proves optimality with a gap of at most `max_gap`.
    """
    l1, l2, gradient = regularizer.l1, regularizer.l2, evaluation.gradient
    total = evaluation.total + regularizer.evaluate(point)
    errors = problem.bound_gradient_errors(point, evaluation) if vertex is None else vertex.gradient_errors
    error, displacement, fixed_gap = 0.0, 0.0, 0.0 if vertex is None else vertex.gap
    if constraints is not None:
        gradient, errors = gradient + constraints.gradient, errors + constraints.gradient_errors
        displacement, fixed_gap = float(problem.norms @ constraints.distances), fixed_gap + constraints.gap
        error = regularizer.evaluate(np.abs(point) + constraints.distances) - regularizer.evaluate(point)
    error += problem.bound_total_error(point, evaluation, displacement) + relative_error * total
    if not (math.isfinite(total + error) and np.isfinite(gradient).all()):
        return Bound(total, np.inf, is_attained=False)
    if total == 0:
        return Bound(total, 0.0, error, is_attained=problem.loss.link is None)
    is_used = is_parameter & ((problem.norms > 0) | (gradient != 0) | (point != 0))
    lagrangian = _Lagrangian(problem, point, l1, l2, gradient * is_used, errors * is_used, evaluation, total)
    is_free = is_used & (l1 == 0) & (l2 == 0)

    def project(method: _ProjectionMethod, is_projected: Array) -> _DualCorrection | None:
        return method(lagrangian, is_projected) if is_projected.any() else _DualCorrection(0.0, 0.0)

    def generate_projections() -> Iterator[tuple[Array, _DualCorrection | None]]:
        is_smooth = isinstance(problem.loss, SmoothLoss)
        free_projection = project(_project_by_curvature, is_free) if is_smooth else None
        yield is_free, free_projection
        # Projecting the active coordinates too makes the gap independent of the strength, as a weak penalty needs.
        is_active = is_used & (is_free | (point != 0) | (np.abs(gradient) + errors >= (1 - NEARLY_ACTIVE) * l1))
        if is_smooth and problem.products is None and (is_active & ~is_free).any():
            yield is_active, project(_project_by_curvature, is_active)
        if problem.has_linear_tails:
            yield is_free, project(_project_by_shrinkage, is_free)
            if (is_active & ~is_free & (l2 == 0)).any():
                yield is_active & (l2 == 0), project(_project_by_shrinkage, is_active & (l2 == 0))
        # The active columns may be dependent, as the levels of a category and the intercept are.
        if free_projection is not None and problem.output_count == 1 and not problem.loss.is_least_squares:
            yield is_free, _add_slope_norm(lagrangian, free_projection)

    bound = Bound(total, np.inf, error)
    for is_projected, projection in generate_projections():
        if projection is not None:
            gap = fixed_gap + _compute_gap(lagrangian, is_used & ~is_projected, projection)
            bound = bound._replace(gap=min(bound.gap, gap))
            if bound.is_optimal and bound.gap <= max_gap:
                break
    return bound


def _compute_gap(lagrangian: _Lagrangian, is_separable: Array, projection: _DualCorrection) -> float:
    """Return the gap after the best scaling of the dual point. `is_separable` marks the unprojected coordinates."""
    errors = lagrangian.errors + projection.change_norm * lagrangian.problem.norms
    magnitudes = np.abs(lagrangian.gradient) + errors
    indices = (is_separable & ((lagrangian.point != 0) | (magnitudes > lagrangian.l1))).nonzero()[0]
    point, l1, l2 = lagrangian.point[indices], lagrangian.l1[indices], lagrangian.l2[indices]
    extremes = lagrangian.gradient[indices] + _BOTH_SIGNS * errors[indices]
    penalties, ratios = l1 * np.abs(point) + l2 * point * point, l1 / magnitudes[indices]
    loss_total, has_ridge = lagrangian.evaluation.total, l2 > 0
    projected_penalty = max(lagrangian.total - loss_total - penalties.sum(), 0.0)

    def compute_scaled_gap(scale: float) -> float:
        # The Fenchel–Young gap of each penalty is convex in the gradient, so it is largest at an extreme.
        terms = scale * extremes * point
        if has_ridge.any():
            terms += np.where(has_ridge, np.maximum(scale * np.abs(extremes) - l1, 0) ** 2 / (4 * l2), 0.0)
        loss_gap = (1 - scale) * loss_total + projection.cost
        if lagrangian.problem.loss.is_least_squares:
            loss_gap = ((1 - scale) * math.sqrt(loss_total) + math.sqrt(projection.cost)) ** 2
        elif 1 - scale < projection.max_shrinkage:
            loss_gap = min(loss_gap, ((1 - scale) * projection.slope_norm + math.sqrt(projection.cost)) ** 2)
        return (
            loss_gap
            + (1 - scale) * projected_penalty
            + max(float((penalties + np.maximum(terms[0], terms[1])).sum()), 0.0)
        )

    scales = {float(ratios.min(where=~has_ridge, initial=1.0)), float(ratios.min(where=l1 > 0, initial=1.0))}
    return min(map(compute_scaled_gap, scales))


def _bind_curvature_bound(lagrangian: _Lagrangian) -> tuple[float, Callable[[Rows], Array]]:
    """Return a radius, and a function that bounds the curvature of each loss from below within that radius of η."""
    problem, point, evaluation = lagrangian.problem, lagrangian.point, lagrangian.evaluation
    loss, derivatives = problem.loss, problem.derivatives
    # Under a link |f‴| ≤ f″, so half the curvature remains within the radius. Least squares keeps it everywhere.
    share, radius = (_LINKED_CURVATURE_SHARE, LINKED_CURVATURE_RADIUS) if loss.link else (1.0, np.inf)
    has_radius = not loss.link and not loss.is_least_squares
    if has_radius:
        radius = RESIDUAL_CURVATURE_RADIUS * math.sqrt(evaluation.slope_squares / problem.total_weight)

    def bound_curvatures(rows: Rows) -> Array:
        eta = rows.predict(point)
        if has_radius:  # The curvature is unimodal in η, so its least value on an interval is at one end.
            return np.asarray(np.minimum(derivatives(rows, eta - radius)[2], derivatives(rows, eta + radius)[2]))
        return np.asarray(derivatives(rows, eta)[2] * (share if len(eta) == 1 else math.sqrt(share)))

    return radius, bound_curvatures


def _project_by_curvature(lagrangian: _Lagrangian, is_projected: Array) -> _DualCorrection | None:
    """Change each slope in proportion to a lower bound on the curvature of its loss."""
    problem, evaluation, loss = lagrangian.problem, lagrangian.evaluation, lagrangian.problem.loss
    radius, bound_curvatures = _bind_curvature_bound(lagrangian)
    if (loss.link or loss.is_least_squares) and problem.output_count == 1 and not is_projected[:-1].any():
        share = _LINKED_CURVATURE_SHARE if loss.link else 1.0  # the intercept alone needs no pass
        imbalance = abs(lagrangian.gradient[-1]) + lagrangian.errors[-1]
        movement = imbalance / (share * evaluation.curvature_sum)
        change_norm = movement * share * math.sqrt(evaluation.curvature_squares)
        return _DualCorrection(imbalance * movement / 2, change_norm, movement) if movement < radius else None
    solution = _solve_projection(lagrangian, is_projected, bound_curvatures)
    if solution is None or not solution.movement < radius:
        return None
    return _DualCorrection(solution.decrement**2 / 2, solution.change_norm, solution.movement)


def _add_slope_norm(lagrangian: _Lagrangian, projection: _DualCorrection) -> _DualCorrection:
    """Scaling by t changes each slope by (1 − t)·slope, which costs its square over twice the curvature."""
    problem, (radius, bound_curvatures) = lagrangian.problem, _bind_curvature_bound(lagrangian)

    def summarise(rows: Rows) -> tuple[Array, list[float]]:
        slopes = np.abs(problem.derivatives(rows, rows.predict(lagrangian.point))[1])
        ratios = np.where(slopes == 0, 0.0, slopes / bound_curvatures(rows))
        return rows.sum_weighted(slopes * ratios), [float(ratios.max())]

    (squares,), max_ratios = problem.batches.map_reduce(summarise)
    # Both have a factor of 2 to spare, which covers their rounding.
    max_shrinkage = (radius - projection.movement) / (2 * np.max(max_ratios))
    return projection._replace(slope_norm=math.sqrt(2 * squares), max_shrinkage=float(max_shrinkage))


def _project_by_shrinkage(lagrangian: _Lagrangian, is_projected: Array) -> _DualCorrection | None:
    """Shrink the slopes of a loss with linear tails towards 0, which leaves room to change them with no curvature."""
    problem, loss = lagrangian.problem, lagrangian.problem.loss
    slope = constant = 0.0  # every smooth loss is at least slope·|residual| − constant
    if isinstance(loss, SmoothLoss) and (width := loss.transition_width):
        slope = float(np.abs(loss.evaluate_derivatives(np.zeros(2), np.array([-width, width]))[1]).min())
        constant = slope * width * problem.total_weight

    def get_slopes(rows: Rows) -> Array:
        slopes = slope if rows.dual_range is None else np.minimum(-rows.dual_range.lower, rows.dual_range.upper)
        return np.asarray(np.zeros((1, len(rows))) + slopes)

    solution = _solve_projection(lagrangian, is_projected, get_slopes)
    if solution is None or not solution.movement < 1:
        return None
    return _DualCorrection(2 * solution.movement * (lagrangian.total + constant), solution.change_norm)


class _NewtonBound(NamedTuple):
    decrement: float  # √(eᵀH⁻¹e)
    movement: float  # the most that the step H⁻¹e changes a prediction
    change_norm: float


def _solve_projection(
    lagrangian: _Lagrangian, is_projected: Array, get_curvatures: Callable[[Rows], Array]
) -> _NewtonBound | None:
    """Bound the Newton step in the projected coordinates for these curvatures. Return None if H is singular."""
    problem, indices = lagrangian.problem, np.flatnonzero(is_projected)
    columns = np.flatnonzero(is_projected.reshape(problem.output_count, -1).any(axis=0)[:-1])
    coordinates = problem.get_coordinates(columns)
    if len(coordinates) > MAX_PROJECTED_SIZE:
        return None

    def summarise(rows: Rows) -> tuple[Array, list[Array], list[float], list[float]]:
        curvatures, rows = get_curvatures(rows), rows.take_columns(columns)
        maxima = [
            abs(part.to_sparse()).max(axis=0).toarray() if part.is_sparse else np.abs(part.to_dense()).max(axis=0)
            for part in rows.matrix.parts
        ]
        largest = curvatures.max() if len(curvatures) == 1 else curvatures.sum(axis=0).max() ** 2
        least = rows.apply_weights(curvatures).min() if len(curvatures) == 1 else 0.0
        return rows.compute_hessian(curvatures), [np.concatenate([*maxima, [1.0]])], [float(largest)], [float(least)]

    hessian, maxima, largest_curvatures, least_weights = problem.batches.map_reduce(summarise)
    point, l1, l2, gradient = (values[indices] for values in lagrangian[1:5])
    is_kept = is_projected[coordinates]
    hessian = hessian[np.ix_(is_kept, is_kept)] + np.diag(2 * l2)
    scales = np.sqrt(hessian.diagonal())
    if not (np.isfinite(hessian).all() and scales.min() > 0):
        return None
    values, vectors = np.linalg.eigh(hessian / scales / scales[:, None])
    values -= FLAT_CURVATURE * values[-1]
    if not values[0] > 0:
        return None
    imbalance = gradient + 2 * l2 * point + np.where(point == 0, np.clip(-gradient, -l1, l1), l1 * np.sign(point))
    imbalance_error = np.linalg.norm((lagrangian.errors[indices] + GRADIENT_ROUNDING * np.abs(gradient)) / scales)
    decrement = np.linalg.norm(imbalance / scales @ vectors / np.sqrt(values)) + imbalance_error / np.sqrt(values[0])
    row_norm = np.linalg.norm(np.tile(np.max(maxima, axis=0), problem.output_count)[is_kept] / scales)
    # No leverage exceeds 1, so w·h·xᵀH⁻¹x ≤ 1. That is the tighter bound for a category with rare levels.
    movement = decrement * min(row_norm / np.sqrt(values[0]), 1 / np.sqrt(np.min(least_weights)))
    return _NewtonBound(float(decrement), float(movement), float(decrement) * math.sqrt(max(largest_curvatures)))


def find_dependent_columns(problem: PenalizedProblem, is_free: Array) -> tuple[dict[int, Array], float]:
    """Return the free columns that equal a combination of earlier ones to within rounding, in the weighted norm.

    Each comes with the line of a point that changes no prediction. Also estimate the condition number of the others.
    """
    columns = np.flatnonzero(is_free[:-1] & (problem.columns.norms[:-1] > 0))
    if len(columns) + is_free[-1] < 2:
        return {}, 1.0
    free = problem.take_columns(columns)
    norms, _means, errors = free.columns
    gram = free.batches.map_reduce(lambda rows: rows.compute_hessian(np.ones((1, len(rows))))) / norms / norms[:, None]
    # Gram–Schmidt on the cross-products, with the intercept first. `basis` has the coefficients of each new vector.
    basis, rank, combinations = np.zeros_like(gram), 0, {}
    for index in range(-int(is_free[-1]), len(columns)):
        combination = -(basis[:rank] @ gram[index]) @ basis[:rank]
        combination[index] = 1
        square = combination @ gram[index]
        if square > FLAT_CURVATURE * np.abs(combination).sum() ** 2:
            basis[rank], rank = combination / np.sqrt(square), rank + 1
        else:
            combinations[index] = combination - (basis[:rank] @ (gram @ combination)) @ basis[:rank]
    condition = float(np.linalg.norm(basis, axis=1).max())
    if not combinations:
        return {}, condition
    points = np.array(list(combinations.values())) / norms
    residuals = np.sqrt(free.batches.map_reduce(lambda rows: rows.sum_weighted(rows.multiply(points) ** 2)))
    is_dependent = residuals + np.abs(points) @ errors <= QR_ROUNDING * np.abs(points) @ norms
    lines = np.zeros((len(points), problem.width))
    lines[:, np.append(columns, -1)] = points * (np.abs(points * norms) > FLAT_CURVATURE)
    pairs = zip(columns[list(combinations)].tolist(), lines, strict=True)
    return dict(compress(pairs, is_dependent)), condition if is_dependent.all() else math.inf


def is_unique(problem: PenalizedProblem, regularizer: Regularizer, point: Array) -> bool:
    """Return True if a cheap test shows that no other point is optimal (Tibshirani 2013), and False if it does not."""
    if not isinstance(problem.loss, SmoothLoss) or problem.loss.linear_threshold is not None:
        return False
    # The certificate has shown that the free columns are independent.
    if ((regularizer.l2 > 0) | (regularizer.l1 == 0)).all():
        return True
    if problem.products is None and problem.row_count * len(point) ** 2 > _MAX_UNIQUENESS_OPERATIONS:
        return False
    gradient = problem.evaluate(point[None])[0].gradient
    is_active = (regularizer.lower < regularizer.upper) & (np.abs(gradient) >= (1 - NEARLY_ACTIVE) * regularizer.l1)
    hessian = (problem.compute_hessian(point) + np.diag(2 * regularizer.l2))[np.ix_(is_active, is_active)]
    scales = np.sqrt(hessian.diagonal())
    return bool((np.linalg.eigvalsh(hessian / scales / scales[:, None]) > FLAT_CURVATURE * len(scales)).all())
