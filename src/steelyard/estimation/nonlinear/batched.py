"""Fit many small least-squares curves at once: every array has an entry for each group.

A group is returned only if it passes the same check as a fit by itself. The caller fits the others separately.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.certificates.local_optimality import OptimalityConditions, check_smooth_conditions
from steelyard.certificates.nonlinear_verdict import LocalVerdict
from steelyard.data.table import Array, Block
from steelyard.data.threads import map_on_threads
from steelyard.estimation.build_result import build_fit
from steelyard.estimation.nonlinear.build_problem import build_constraints, build_curve, get_named_curve
from steelyard.estimation.nonlinear.build_solution import build_local_solution
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset, evaluate_float_rows
from steelyard.expressions.evaluate import evaluate
from steelyard.inference.nonlinear import compute_classical_factor, has_classical_errors
from steelyard.models.named_curves import NamedCurve
from steelyard.models.specification import FitSpecification
from steelyard.problems.nonlinear.batch import RecordBatch, pad_groups
from steelyard.problems.nonlinear.centering import find_centering
from steelyard.problems.nonlinear.problem import NonlinearProblem
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.results.fit import Fit, LocalOptimum
from steelyard.results.grouped_fit import GroupFit
from steelyard.results.record import lazy_field
from steelyard.solvers.nonlinear.group_search import descend_groups, find_pilot_points, search_from_pilots
from steelyard.solvers.nonlinear.levenberg_marquardt import run_levenberg_marquardt
from steelyard.solvers.nonlinear.multistart import MAX_SEARCH_ROWS, is_complete_start, screen_starts, select_best_starts

_MIN_GROUP_COUNT = 8


class _GroupChunk(NamedTuple):
    group_codes: Array
    problem: NonlinearProblem


class _ChunkSolution(NamedTuple):
    """An entry for each group of a chunk that reached a finite point."""

    problem: NonlinearProblem
    group_codes: Array
    points: Array
    centered_points: Array
    totals: Array
    conditions: OptimalityConditions


def fit_groups_batched(
    specification: FitSpecification,
    start: Array,
    block: Block,
    codes: Array,
    names: Sequence[str],
    get_records: Callable[[int], Dataset],
) -> dict[int, GroupFit]:
    """Return the groups that reach a strict local minimum, by code. `codes` gives the group of each row of `block`."""
    curve, named_curve, params = build_curve(specification), get_named_curve(specification), specification.model.params
    if not curve.is_least_squares or curve.has_kinks or specification.constraint_rows or len(names) < _MIN_GROUP_COUNT:
        return {}
    row_counts = np.bincount(codes, minlength=len(names))
    block, codes = _select_valid_groups(specification, block, codes)
    batch = curve.read_batch(block)
    if named_curve is not None and named_curve.requires_nonnegative_x:
        is_kept = ~np.isin(codes, codes[batch.inputs[0, 0] < 0])
        batch, codes = batch.select_rows(is_kept), codes[is_kept]
    chunks = _build_chunks(specification, batch, codes)
    if not chunks:
        return {}

    has_start, first_problem = ~np.isnan(start), chunks[0].problem
    start, surface = first_problem.to_centered(start), first_problem.full
    pilot_points = np.zeros((0, len(params)))
    if named_curve is None and not is_complete_start(surface, start):
        largest_chunk = max(chunks, key=lambda chunk: len(chunk.group_codes))
        pilot_points = find_pilot_points(largest_chunk.problem.full, start)

    def solve_chunk(chunk: _GroupChunk) -> _ChunkSolution:
        with np.errstate(all="ignore"):
            return _solve_chunk(chunk, named_curve, start, has_start, pilot_points)

    with single_threaded_blas():
        solutions = list(map_on_threads(solve_chunk, chunks))

    record_counts = np.bincount(codes)
    total_weights = np.bincount(codes, None if batch.weights is None else batch.weights[0])
    is_classical, groups = has_classical_errors(specification), {}
    aggregator = specification.bound_objective.objective.aggregator
    for solution in solutions:
        factor = solution.problem.transform_directions(solution.centered_points, solution.conditions.inverse_factor)
        factor = compute_classical_factor(factor, solution.totals, record_counts[solution.group_codes] - len(params))[0]
        standard_errors = np.hypot.reduce(factor, axis=2).tolist()
        for index in np.flatnonzero(solution.conditions.is_strict).tolist():
            code = int(solution.group_codes[index])
            value = aggregator.finish(float(solution.totals[index]), total_weights[code], row_counts[code])
            build_fit = partial(_build_group_fit, specification, get_records, solution, index, value)
            groups[code] = GroupFit(
                name=names[code],
                status="local",
                n=int(record_counts[code]),
                params=dict(zip(params, solution.points[index].tolist(), strict=True)),
                stderr=dict(zip(params, standard_errors[index], strict=True))
                if is_classical
                else lazy_field(partial(_get_standard_errors, build_fit)),
                value=value,
                problem=None,
                fit=lazy_field(build_fit),
            )
    return groups


def _select_valid_groups(specification: FitSpecification, block: Block, codes: Array) -> tuple[Block, Array]:
    """Keep the records of positive weight, in the groups that have no missing or invalid value."""
    weight_tree = specification.bound_objective.weights
    block = replace(block, weights=None if weight_tree is None else evaluate_float_rows(weight_tree, block))
    is_valid = np.isfinite(sum(block.numbers.values(), evaluate(specification.model.outcome, block)))
    for labels in block.labels.values():
        is_valid &= labels.codes >= 0
    if block.weights is not None:
        is_valid &= (block.weights >= 0) & (block.weights < np.inf)
    is_kept = ~np.isin(codes, codes[~is_valid])
    if block.weights is not None:
        is_kept &= block.weights > 0
    return block.take(is_kept), codes[is_kept]


def _build_chunks(specification: FitSpecification, batch: RecordBatch, codes: Array) -> list[_GroupChunk]:
    """Every chunk has the same centring, so one start serves them all."""
    if len(codes) == 0:
        return []
    curve, constraints = build_curve(specification), build_constraints(specification)
    centering = find_centering(curve.tree, curve.params, batch.named_inputs, constraints)
    order = batch.compute_canonical_order(codes)
    chunks = []
    for group_codes, padded in pad_groups(
        batch.select_rows(order), codes[order], len(curve.params) + 1, MAX_SEARCH_ROWS
    ):
        problem = NonlinearProblem.from_surface(ObjectiveSurface(curve, constraints, padded), padded, centering)
        chunks.append(_GroupChunk(group_codes, problem))
    return chunks


def _solve_chunk(
    chunk: _GroupChunk, named_curve: NamedCurve | None, start: Array, has_start: Array, pilot_points: Array
) -> _ChunkSolution:
    problem, groups = chunk.problem, np.arange(len(chunk.group_codes))
    surface = problem.full
    points = _find_coarse_optima(surface, named_curve, start, pilot_points)
    if named_curve is not None:
        points = named_curve.apply_convention(points)
    centered_points, expansion = run_levenberg_marquardt(
        surface, points, groups, max_iterations=12, tolerance=tolerances.BATCHED_NEWTON_TOLERANCE, order=2
    )
    points, totals = problem.to_original(centered_points, has_start), expansion.total
    if points is not centered_points:  # the conversion rounds the points, so check them as `verify` will
        centered_points, totals = problem.to_centered(points), problem.original.compute_totals(points, groups)
        expansion = surface.expand(centered_points, groups, order=2)
    relative_ranges = surface.batch.compute_relative_range()
    prediction_error = expansion.bound_prediction_error(problem.compute_magnitudes(points), relative_ranges)
    kept = np.flatnonzero(expansion.is_finite & np.isfinite(totals))
    conditions = check_smooth_conditions(centered_points[kept], expansion.select_points(kept), prediction_error[kept])
    return _ChunkSolution(
        problem, chunk.group_codes[kept], points[kept], centered_points[kept], totals[kept], conditions
    )


def _find_coarse_optima(
    surface: ObjectiveSurface, named_curve: NamedCurve | None, start: Array, pilot_points: Array
) -> Array:
    """Return a point for each group."""
    groups = np.arange(len(surface.batch.actual))
    if is_complete_start(surface, start):
        starts = np.tile(start, (len(groups), 1))
        if np.isnan(start).any():
            starts = screen_starts(surface, starts, groups)[0]
        return descend_groups(surface, starts[:, None], variable_projection=bool(np.isnan(start).any()))[0]
    if named_curve is not None:
        grid = named_curve.generate_starts(surface.batch.inputs[0], start)
        return descend_groups(surface, select_best_starts(surface, grid, named_curve.descent_count))[0]
    return search_from_pilots(surface, start, pilot_points)


def _build_group_fit(
    specification: FitSpecification,
    get_records: Callable[[int], Dataset],
    chunk: _ChunkSolution,
    index: int,
    value: float,
) -> Fit:
    point, total = chunk.points[index], float(chunk.totals[index])
    verdict = LocalVerdict(chunk.centered_points[index], total, 0.0, [], chunk.conditions.select_point(index))
    solution = build_local_solution(specification, chunk.problem, point, verdict)
    params = dict(zip(specification.model.params, point.tolist(), strict=True))
    solution.extra_fields["optima"] = [LocalOptimum(params=params, value=value)]
    return build_fit(specification, get_records(int(chunk.group_codes[index])), solution)


def _get_standard_errors(build_fit: Callable[[], Fit]) -> dict[str, float | None] | None:
    return build_fit().stderr
