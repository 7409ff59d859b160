"""Newton's method with absorbed categories. For least squares, its later steps are iterative refinement."""

from typing import NamedTuple

import numpy as np

from steelyard.certificates.absorbed import bound_absorbed, needs_extended_precision
from steelyard.certificates.bound import Bound
from steelyard.design.level_graph import copy_columns
from steelyard.problems.absorbed import AbsorbedPoint, AbsorbedProblem, AbsorbedSums, ColumnBasis
from steelyard.problems.absorbed_moments import derive_sums
from steelyard.solvers.absorbed.projection import (
    LEAST_SQUARES_TOLERANCE,
    MAX_TOLERANCE,
    MIN_TOLERANCE,
    Projection,
    choose_initial_tolerance,
    find_column_basis,
    project_sums,
)
from steelyard.tolerances import RELATIVE_GAP

GAP_MARGIN = 50  # The bound depends on the row order, so the solver aims this far below the tolerance.
_MIN_MARGIN = 4
_MAX_PASSES = 100
_MAX_FAILED_BOUNDS = 6
_MAX_EXTENDED_STEPS = 4
_MAX_EFFECT_STEP = 4.0  # under a link
_MAX_SHORT_STEP = 0.1
_MAX_DECREMENT_TO_BOUND = 1e-5  # of the last step, relative to the total


class AbsorbedOptimum(NamedTuple):
    point: AbsorbedPoint
    basis: ColumnBasis
    sums: AbsorbedSums
    bound: Bound


def solve_absorbed(problem: AbsorbedProblem) -> AbsorbedOptimum:
    """Steps along an unresolved column can diverge, so without a proof the point that omits them is tried too."""
    basis, sums, projection, is_resolved = find_column_basis(problem, choose_initial_tolerance(problem))
    optimum = _run_newton(problem, basis, sums, projection)
    if optimum.bound.is_optimal or is_resolved[basis.is_independent].all():
        return optimum
    restricted = _run_newton(problem, basis._replace(is_movable=is_resolved), sums, projection)
    return min(optimum, restricted, key=lambda one: np.nan_to_num(one.bound.total, nan=np.inf))


def _run_newton(
    problem: AbsorbedProblem, basis: ColumnBasis, sums: AbsorbedSums, projection: Projection
) -> AbsorbedOptimum:
    """Return the first point that is proved with a margin, or else the best proved one, or else the last."""
    components, has_link = sums.graph.forest.second_components, bool(problem.loss.link)
    point, basis, decrement = _compute_step(basis, projection)
    sums = derive_sums(problem, sums, point, basis) or problem.compute_sums(point, basis)
    is_extended, failure_count = False, 0
    best: AbsorbedOptimum | None = None
    bound, is_step_short = Bound(sums.total, np.inf, is_attained=False), True
    for _pass in range(_MAX_PASSES):
        if not (np.isfinite(sums.total) and np.isfinite(sums.gram).all()):
            break
        if not has_link or decrement <= _MAX_DECREMENT_TO_BOUND * max(sums.total, RELATIVE_GAP * problem.row_count):
            bound = bound_absorbed(problem, point, basis, sums)
            is_stalled = failure_count > 1 and bound.tolerance < bound.gap < np.inf  # sums by level round too
            if not is_extended and (is_stalled or needs_extended_precision(bound)):
                sums, is_extended = problem.compute_sums(point, basis, is_extended=True), True
                continue
            has_margin = GAP_MARGIN * bound.gap <= bound.tolerance
            # With three categories, the row order changes even a gap made of rounding by a few times.
            is_proved = bound.is_optimal and (problem.graph.is_bipartite or _MIN_MARGIN * bound.gap <= bound.tolerance)
            is_final = is_proved and (best is not None or (problem.use_jit and has_margin))
            if is_proved and (best is None or has_margin or bound.gap < best.bound.gap):
                best = AbsorbedOptimum(point, basis, sums, bound)
            failure_count += is_step_short  # an effect far out in a tail gains only about 1 in each step
            if is_final or failure_count > _MAX_FAILED_BOUNDS:
                break
        tolerance = LEAST_SQUARES_TOLERANCE
        if has_link:  # an inexact Newton method (Dembo, Eisenstat and Steihaug 1982)
            tolerance = min(MAX_TOLERANCE, max(tolerance, decrement / max(sums.total, decrement, 1e-300)))
        projection = project_sums(sums, components, tolerance if problem.use_jit else MIN_TOLERANCE)
        step, basis, decrement = _compute_step(basis, projection)
        decrement += sums.gram[-1, -1] - projection.gram[-1, -1]
        is_step_short = not has_link or np.abs(step.effects).max() < _MAX_SHORT_STEP
        moved, moved_sums = _search_line(problem, point, step, basis, sums.total, is_extended)
        if not np.isfinite([moved_sums.total, *moved.slopes]).all():  # the regressors separate the outcomes
            break
        point, sums, bound = moved, moved_sums, Bound(moved_sums.total, np.inf, is_attained=False)
    if best is None and (bound := tighten_bound(problem, point, basis, sums)).is_optimal:
        is_reproducible = _MIN_MARGIN * bound.gap <= bound.tolerance
        best = AbsorbedOptimum(point, basis, sums, bound) if is_reproducible else None
    return best or AbsorbedOptimum(point, basis, sums, Bound(sums.total, np.inf, is_attained=False))


def tighten_bound(problem: AbsorbedProblem, point: AbsorbedPoint, basis: ColumnBasis, sums: AbsorbedSums) -> Bound:
    """Bound the total at `point` with a lower bound from a neighbour that has extended precision.

    Under very unequal weights, rounding `point` to floats leaves sums by level that the certificate's flows may carry
    through light records, at a cost far above the true gap.
    """
    bound = own = bound_absorbed(problem, point, basis, sums)
    if not (sums.is_extended and np.isfinite(own.gap)):
        return own
    neighbor = AbsorbedPoint(point.slopes.astype(np.longdouble), point.effects.astype(np.longdouble))
    for _step in range(_MAX_EXTENDED_STEPS):
        projection = project_sums(sums, sums.graph.forest.second_components, MIN_TOLERANCE)
        step, basis, _decrement = _compute_step(basis, projection)
        neighbor = AbsorbedPoint(neighbor.slopes + step.slopes, neighbor.effects + step.effects)
        sums = problem.compute_sums(neighbor, basis, is_extended=True)
        other = bound_absorbed(problem, neighbor, basis, sums)
        if (gap := max(own.total - other.total, 0.0) + other.gap + other.error) < bound.gap:
            bound = own._replace(gap=gap)
        if not other.error < other.gap < np.inf:
            break
    return bound


def _compute_step(basis: ColumnBasis, projection: Projection) -> tuple[AbsorbedPoint, ColumnBasis, float]:
    """Return the Newton step, the basis with its new projections, and the regressors' part of the squared decrement."""
    kept, working_step = np.flatnonzero(basis.is_independent & basis.is_movable), np.zeros(len(basis.is_independent))
    gram, gradient = projection.gram[np.ix_(kept, kept)], projection.gram[kept, -1]
    scales = np.sqrt(np.abs(gram.diagonal()))
    scaled_gram = np.nan_to_num(gram / np.outer(scales, scales))
    working_step[kept] = np.nan_to_num(-np.linalg.lstsq(scaled_gram, np.nan_to_num(gradient / scales))[0] / scales)
    projections = copy_columns(projection.coefficients, len(working_step))
    projections += basis.projections
    effects = projections @ -working_step - projection.coefficients[:, -1]
    step = AbsorbedPoint(basis.get_transform() @ working_step, effects)
    return step, basis._replace(projections=projections), float(-gradient @ working_step[kept])


def _search_line(
    problem: AbsorbedProblem,
    point: AbsorbedPoint,
    step: AbsorbedPoint,
    basis: ColumnBasis,
    total: float,
    is_extended: bool,
) -> tuple[AbsorbedPoint, AbsorbedSums]:
    """Halve the step until the total does not increase by more than the tolerance."""
    length = _MAX_EFFECT_STEP / max(_MAX_EFFECT_STEP, np.abs(step.effects).max()) if problem.loss.link else 1.0
    if length < 1:  # A few levels in a tail should not shorten the steps of all the others.
        clipped = step.effects.clip(-_MAX_EFFECT_STEP, _MAX_EFFECT_STEP)
        moved = AbsorbedPoint(point.slopes + step.slopes, point.effects + clipped)
        if (sums := problem.compute_sums(moved, basis, is_extended=is_extended)).total < total:
            return moved, sums
    while True:
        moved = AbsorbedPoint(point.slopes + length * step.slopes, point.effects + length * step.effects)
        sums = problem.compute_sums(moved, basis, is_extended=is_extended)
        if not problem.loss.link or sums.total <= (1 + RELATIVE_GAP) * total or not length > 1e-6:
            return moved, sums
        length /= 2
