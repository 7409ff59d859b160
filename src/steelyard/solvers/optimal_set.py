"""The set of all optima, given one: each parameter's range, and a canonical point that depends only on the set.

The set is a polyhedron with up to one face per record, so its faces are generated as cutting planes (Kelley 1960).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import qr

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.subspaces import compute_null_space, map_directions, normalize_rows, split_identifiable
from steelyard.frozen import FrozenDataclass
from steelyard.problems.linear_problem import LinearProblem
from steelyard.solvers.linear_program import LinearProgram, SolverError
from steelyard.solvers.quadratic_program import solve_qp
from steelyard.tolerances import (
    COMPLEMENTARITY,
    LP_DISTANCE_SPAN,
    LP_RESOLUTION,
    MAX_CANONICAL_CANCELLATION,
    NEGLIGIBLE_PREDICTION_RATE,
    PARALLEL_ROW_DECIMALS,
    RANGE_END_ROUNDING,
)

_CUTS_PER_ROUND = 500
_MAX_ROUNDS = 40
_BOX_FACTOR = 1e4  # the half-width of the temporary box, relative to the distance of the farthest known cut
# In a basis with a smaller singular value, as a timestamp's slope and the intercept give, the box would exclude optima.
_MIN_SINGULAR_VALUE = 10 / _BOX_FACTOR


class KinkDistances(NamedTuple):
    """For each record of a block, the distance from its residual to the end of its linear piece."""

    compute_rates: Callable[[Array], Array]  # how fast the distances shrink along directions, given one per row
    distances: Array


class OptimalFace(NamedTuple):
    """The steps from an optimum that keep every residual on its linear piece of the loss, and so stay optimal."""

    equalities: Array  # row·step = 0, in θ
    inequalities: Array  # row·step ≤ 0
    map_reduce: Callable[[Callable[[KinkDistances], Any]], Any]  # makes one pass
    gradient_scale: float  # relative to which a multiplier may be negligible


class OptimalSet(NamedTuple):
    is_varying: Array  # whether each parameter varies over the set
    ranges: Array
    canonical: Array
    undetermined: Array  # columns: directions of the parameters that change no prediction on these records


class _Cuts(FrozenDataclass):
    """At most one round's cuts, as a mergeable summary."""

    matrix: Array
    bound: Array

    def __add__(self, other: _Cuts) -> _Cuts:
        if not len(other.bound):
            return self
        return _select_tightest_cuts(np.vstack([self.matrix, other.matrix]), np.append(self.bound, other.bound))


class _ScaledProgram(NamedTuple):
    program: LinearProgram
    scale: float
    omitted: LinearConstraints  # the constraints that are too distant for this scale


def find_optimal_set(
    problem: LinearProblem, params: Array, multipliers: Array, face: OptimalFace | None
) -> OptimalSet | None:
    """Return the set of optima that contains `params`, or None if the search fails.

    `face` is None if all optima make the same predictions.
    """
    step_constraints = problem.build_step_constraints(params)
    flat_directions = _find_flat_directions(problem, step_constraints, multipliers, face)
    # Only the first group of directions changes predictions.
    dense_effective, dense_null = split_identifiable(flat_directions, problem.identifiable)
    effective, null = _sparsify_basis(problem, dense_effective), _sparsify_basis(problem, dense_null)
    is_ill_conditioned = effective.shape[1] > 1 and np.linalg.svdvals(effective)[-1] < _MIN_SINGULAR_VALUE
    if is_ill_conditioned:
        effective = dense_effective
    if problem.coordinates.basis and effective.size and null.size:
        null = _scale_null_directions(problem, effective, null)
    directions, effective_count = np.hstack([effective, null]), effective.shape[1]
    model_directions = map_directions(problem.model_jacobian, directions)
    model_params = problem.coordinates.round_to_model(params)
    if not model_directions.any():
        ranges = np.column_stack([model_params, model_params])
        return OptimalSet(np.zeros(len(params), dtype=bool), ranges, params, model_directions)

    constraints = _project_constraints(step_constraints, face, directions)
    half_widths = np.full(directions.shape[1], np.inf)
    min_rate = NEGLIGIBLE_PREDICTION_RATE / np.sqrt(problem.total_weight)
    points = None
    for _round in range(_MAX_ROUNDS):
        if face is not None and effective.size:
            cuts = _generate_cuts(face, directions, points, min_rate)
            # A cut that the solvers were already given is violated only by their rounding.
            if points is not None and _collect_rows(cuts) <= _collect_rows(constraints):
                break
            constraints = constraints.concatenate(cuts)
            # The predictions are bounded, but the cuts that bound them may not have been generated yet.
            farthest_cut = _compute_distances(constraints).max(initial=0)
            half_widths[:effective_count] = _BOX_FACTOR * farthest_cut + problem.moments.target_norm
        elif points is not None:
            break
        try:
            ranges, extreme_points = _compute_ranges(problem, model_params, model_directions, constraints, half_widths)
            if is_ill_conditioned:  # distances in the model's parameters are ill-conditioned too, so use θ
                origin = np.zeros(len(directions))
                step_ranges, step_points = _compute_ranges(problem, origin, directions, constraints, half_widths)
                extreme_points += step_points
                canonical_point = _find_nearest_point(directions, _compute_midpoints(step_ranges), constraints)
            else:
                canonical_point = _find_canonical_point(problem, model_params, model_directions, constraints, ranges)
        except SolverError:
            return None
        points = np.array([canonical_point, *extreme_points])
    else:
        return None

    is_varying = ranges[:, 0] < ranges[:, 1]
    step = map_directions(problem.jacobian, directions) @ points[0]
    if not problem.coordinates.basis:
        step = is_varying * step
    canonical = problem.project_onto_constraints(params + step, multipliers * 0)
    undetermined = model_directions[:, effective_count:] @ compute_null_space(
        model_directions[~is_varying, effective_count:]
    )
    return OptimalSet(is_varying, ranges, canonical, undetermined * is_varying[:, None])


def _find_flat_directions(
    problem: LinearProblem, constraints: LinearConstraints, multipliers: Array, face: OptimalFace | None
) -> Array:
    """Return a basis, in columns, of the directions in θ that keep every equality of the optimal set."""
    if face is None:
        null_directions = np.eye(problem.size)[:, ~problem.identifiable]
        return np.asarray(
            null_directions @ compute_null_space(constraints.matrix[constraints.is_equality] @ null_directions)
        )
    scaled_multipliers = np.abs(multipliers) * normalize_rows(constraints.matrix)[1]
    is_binding = constraints.is_equality | (scaled_multipliers > COMPLEMENTARITY * face.gradient_scale)
    return compute_null_space(np.vstack([face.equalities, constraints.matrix[is_binding]]))


def _sparsify_basis(problem: LinearProblem, directions: Array) -> Array:
    """Return a basis in which each direction changes few parameters, so that the linear programs are sparse."""
    direction_count = directions.shape[1]
    if direction_count < 2:
        return directions
    scaled_directions = problem.model_jacobian @ directions * problem.model_scales[:, None]
    pivots = qr(scaled_directions.T, mode="r", pivoting=True)[1][:direction_count]
    try:
        basis = directions @ np.linalg.inv(scaled_directions[pivots])
    except np.linalg.LinAlgError:  # the parameters cannot resolve the directions in floats
        return directions
    basis /= np.linalg.norm(basis, axis=0)
    return basis if np.isfinite(basis).all() else directions


def _scale_null_directions(problem: LinearProblem, effective: Array, null: Array) -> Array:
    """Scale each column of `null` to move some parameter as fast as `effective` does, so that HiGHS resolves both."""
    effective_rates = np.abs(map_directions(problem.model_jacobian, effective)).max(axis=1, keepdims=True)
    null_rates = np.abs(map_directions(problem.model_jacobian, null))
    ratios = (null_rates / np.where(effective_rates > 0, effective_rates, np.inf)).max(axis=0)
    return np.asarray(null / np.where(ratios > 0, ratios, 1.0))


def _build_inequalities(matrix: Array, bound: Array) -> LinearConstraints:
    return LinearConstraints(matrix, bound, np.zeros(len(bound), dtype=bool))


def _collect_rows(constraints: LinearConstraints) -> set[bytes]:
    return {row.tobytes() for row in np.column_stack([constraints.matrix, constraints.bound])}


def _compute_distances(constraints: LinearConstraints) -> Array:
    return np.asarray(constraints.bound / normalize_rows(constraints.matrix)[1])


def _project_constraints(
    constraints: LinearConstraints, face: OptimalFace | None, directions: Array
) -> LinearConstraints:
    """Express the constraints and the face's inequalities in the coordinates of `directions`, without zero rows."""
    face_rows = np.zeros((0, len(directions))) if face is None else face.inequalities
    matrix = map_directions(np.vstack([constraints.matrix, face_rows]), directions)
    bound = np.append(np.maximum(constraints.bound, 0), np.zeros(len(face_rows)))
    is_nonzero = matrix.any(axis=1)
    return _build_inequalities(matrix[is_nonzero], bound[is_nonzero])


def _generate_cuts(face: OptimalFace, directions: Array, points: Array | None, min_rate: float) -> LinearConstraints:
    """Return constraints for the nearest kinks: among all records, or among those that one of `points` violates."""
    max_block_cuts = _CUTS_PER_ROUND + 40 * directions.shape[1]

    def collect_cuts(kinks: KinkDistances) -> _Cuts:
        rates, distances = kinks.compute_rates(directions.T).T, kinks.distances
        magnitudes = np.abs(rates)
        indices = np.flatnonzero(magnitudes.max(axis=1) > min_rate)
        if points is not None:
            # A cheap upper bound on the movement excludes most records first.
            indices = indices[(magnitudes @ np.abs(points).max(axis=0))[indices] > distances[indices]]
            movements = rates[indices] @ points.T - LP_RESOLUTION * magnitudes[indices] @ np.abs(points.T)
            indices = indices[movements.max(axis=1) > distances[indices]]
        indices = indices[np.argsort(distances[indices])[:max_block_cuts]]
        matrix = np.where(magnitudes[indices] > min_rate, rates[indices], 0.0)
        return _select_tightest_cuts(matrix, distances[indices])

    cuts = face.map_reduce(collect_cuts)
    return _build_inequalities(cuts.matrix, cuts.bound)


def _select_tightest_cuts(matrix: Array, bound: Array) -> _Cuts:
    """Normalise the rows, keep the nearest of each parallel group, and return one round's worth, nearest first."""
    matrix, norms = normalize_rows(matrix)
    bound = bound / norms
    order = np.argsort(bound)
    projections = matrix @ np.random.default_rng(0).uniform(1, 2, matrix.shape[1])
    _values, first_indices = np.unique(np.round(projections, PARALLEL_ROW_DECIMALS)[order], return_index=True)
    indices = order[np.sort(first_indices)[: max(_CUTS_PER_ROUND, 8 * matrix.shape[1])]]
    return _Cuts(matrix[indices], bound[indices])


def _build_programs(constraints: LinearConstraints, half_widths: Array, default_scale: float) -> list[_ScaledProgram]:
    """Build one program per scale of distance, smallest first: a single one cannot resolve both 1 and 1e21."""
    distances = _compute_distances(constraints)
    remaining = np.sort(distances[distances > 0])
    programs: list[_ScaledProgram] = []
    while len(remaining) or not programs:
        cutoff = remaining[0] * LP_DISTANCE_SPAN if len(remaining) else np.inf
        nearby, remaining = remaining[remaining <= cutoff], remaining[remaining > cutoff]
        scale = float(np.median(nearby)) if len(nearby) else default_scale
        program = LinearProgram(half_widths, scale)
        program.add_constraints(constraints.take_rows(distances <= cutoff))
        programs.append(_ScaledProgram(program, scale, constraints.take_rows(distances > cutoff)))
    return programs


def _find_extreme_point(programs: list[_ScaledProgram], direction: Array) -> tuple[Array | None, float]:
    """Maximise at the smallest scale whose solution meets the omitted constraints. Return the point and that scale."""
    for program, scale, omitted in programs[:-1]:
        point = program.maximise(direction)
        if point is not None and not omitted.find_violated(point).any():
            return point, scale
    return programs[-1].program.maximise(direction), programs[-1].scale


def _compute_ranges(
    problem: LinearProblem, params: Array, directions: Array, constraints: LinearConstraints, half_widths: Array
) -> tuple[Array, list[Array]]:
    """Return the range of each parameter over params + directions·x, and the points x that attain the ends."""
    programs = _build_programs(constraints, half_widths, problem.moments.target_norm or 1.0)
    ranges, points = np.column_stack([params, params]), []
    for index in np.flatnonzero(directions.any(axis=1)):
        for end, sign in enumerate((-1, 1)):
            point, scale = _find_extreme_point(programs, sign * directions[index])
            if point is None:
                ranges[index, end] = sign * np.inf
                continue
            change = directions[index] @ point
            if abs(change) > LP_RESOLUTION * scale * np.abs(directions[index]).max():
                ranges[index, end] += change
                points.append(point)
    ranges[np.abs(ranges) <= RANGE_END_ROUNDING * np.abs(params)[:, None]] = 0
    return ranges, points


def _find_canonical_point(
    problem: LinearProblem, params: Array, directions: Array, constraints: LinearConstraints, ranges: Array
) -> Array:
    """Return the feasible x for which params + directions·x is nearest to the midpoints of `ranges`."""
    scales, midpoints = problem.model_scales, _compute_midpoints(ranges)
    midpoints[np.abs(midpoints) * scales > MAX_CANONICAL_CANCELLATION * problem.outcome_norm] = 0
    # Distance is measured by each parameter's effect on the predictions, so it does not depend on units.
    return _find_nearest_point(directions * scales[:, None], (midpoints - params) * scales, constraints)


def _compute_midpoints(ranges: Array) -> Array:
    """Return the midpoint of each range, or 0 where it is unbounded."""
    is_bounded = np.isfinite(ranges).all(axis=1)
    return np.where(is_bounded, np.nan_to_num(ranges, posinf=0, neginf=0).mean(axis=1), 0.0)


def _find_nearest_point(directions: Array, target: Array, constraints: LinearConstraints) -> Array:
    """Return the feasible x for which directions·x is nearest to `target`."""
    basis, triangle = np.linalg.qr(directions)
    from_basis = np.linalg.pinv(triangle)
    solution = solve_qp(
        np.eye(len(from_basis)),
        -basis.T @ target,
        constraints._replace(matrix=constraints.matrix @ from_basis),
    )
    if solution is None:
        raise SolverError("the projection onto the optimal set failed")
    return np.asarray(from_basis @ solution[0])
