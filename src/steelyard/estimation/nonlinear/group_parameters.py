"""Fit a curve with parameters by group. The block solver gives a small model its start, and a large one its fit."""

from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from steelyard.certificates.block_optimality import BlockVerdict, check_block_point
from steelyard.certificates.nonlinear_verdict import compute_value_tolerance
from steelyard.data.table import Array
from steelyard.design.sampling import sample_records
from steelyard.errors import InputError
from steelyard.estimation.nonlinear.build_problem import build_constraints, build_curve, get_named_curve
from steelyard.estimation.solution import Solution
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _, format_list
from steelyard.inference.block_uncertainty import estimate_block_uncertainty
from steelyard.models.named_curves import NamedCurve
from steelyard.models.parameter_groups import MAX_DENSE_PARAMETERS, ParameterGroups
from steelyard.models.specification import FitSpecification
from steelyard.problems.nonlinear.batch import pad_groups
from steelyard.problems.nonlinear.blocks import BlockProblem
from steelyard.problems.nonlinear.problem import MAX_ROWS_IN_MEMORY
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.block_descent import refit_groups, search_blocks
from steelyard.solvers.nonlinear.group_search import draw_group_starts, insert_periodogram_starts
from steelyard.solvers.nonlinear.multistart import MAX_SEARCH_EFFORT, is_complete_start

_MAX_BLOCK_RECORDS = 20_000_000
_PILOT_GROUP_COUNT = 64
_DRAWS_PER_PARAMETER = 30


def build_template_specification(specification: FitSpecification, groups: ParameterGroups) -> FitSpecification:
    """Return the fit of one curve to all groups, with the constraints that bound a parameter in all of them."""
    rows = specification.group_bounds
    return replace(
        specification, model=groups.template, groups=None, constraint_rows=rows, group_bounds=[], global_search=None
    )


def check_block_options(specification: FitSpecification, dataset: Dataset) -> None:
    """Raise `InputError` for an option that the block solver does not support."""
    assert specification.groups is not None
    curve = build_curve(build_template_specification(specification, specification.groups))
    if curve.has_kinks or not curve.is_least_squares or specification.global_search is not None:
        raise InputError(
            _(
                "With more than {limit} parameters, a fit by groups needs squared loss, a smooth curve and "
                'search="local". Fit fewer groups, or fit each separately with by= alone.',
                limit=MAX_DENSE_PARAMETERS,
            )
        )
    if dataset.counts.positive_count > _MAX_BLOCK_RECORDS:
        raise InputError(
            _("The block solver takes at most {limit} records. Fit fewer groups.", limit=f"{_MAX_BLOCK_RECORDS:,}")
        )


def build_block_problem(specification: FitSpecification, dataset: Dataset) -> BlockProblem:
    """Read the records by group: all of them for the block solver's own fit, and a sample for a start."""
    groups = specification.groups
    assert groups is not None
    template = build_template_specification(specification, groups)
    ((column, levels),) = groups.levels.items()
    share = 1.0 if groups.blocks else MAX_ROWS_IN_MEMORY / dataset.counts.positive_count
    block, curve = sample_records(dataset, share), build_curve(template)
    codes = block.labels[column].recode({level: index for index, level in enumerate(levels)})
    batch, constraints = curve.read_batch(block), build_constraints(template)
    constraints = constraints.take_rows(np.arange(len(template.constraint_rows)))  # without the curve's convention
    relative_range, order = float(batch.compute_relative_range()[0]), batch.compute_canonical_order(codes)
    chunks = [
        (group_codes, ObjectiveSurface(curve, constraints, padded, relative_range).to_least_squares())
        for group_codes, padded in pad_groups(batch.select_rows(order), codes[order])
    ]
    return BlockProblem(chunks, groups.is_shared, *chunks[0][1].constraints.compute_bounds())


def search_groups(specification: FitSpecification, problem: BlockProblem, pooled: Array, user_start: Array) -> Array:
    """Return the best point that the block solver reaches. `pooled` is the fit of one curve to all groups."""
    groups = specification.groups
    assert groups is not None
    present_codes = np.sort(np.concatenate([codes for codes, _surface in problem.chunks]))
    indices = groups.indices[present_codes]
    problem = _select_groups(problem, present_codes)
    point = np.where(np.isnan(user_start), pooled.repeat(groups.sizes), user_start)
    points = point[indices]
    named_curve = get_named_curve(build_template_specification(specification, groups))
    generate_starts = partial(_generate_starts, named_curve, problem.is_shared)
    if is_complete_start(problem.chunks[0][1], user_start[indices]):
        point[indices] = search_blocks(problem, points, None)[0]
        return point

    # Pooling biases the shared parameters, so the medians of some separate fits are a second start for them.
    pilot_codes = np.unique(np.linspace(0, len(points) - 1, _PILOT_GROUP_COUNT).astype(int))
    pilot = _select_groups(problem, pilot_codes)
    separate = replace(pilot, is_shared=np.zeros_like(pilot.is_shared))
    generate_separate_starts = partial(_generate_starts, named_curve, separate.is_shared)
    estimates = refit_groups(separate, points[pilot_codes], generate_separate_starts)[0]
    if named_curve is not None:
        estimates = named_curve.apply_convention(estimates)
    starts = [points[pilot_codes], np.where(problem.is_shared, np.median(estimates, axis=0), estimates)]
    results = [search_blocks(pilot, start, generate_starts) for start in starts]
    best = min(results, key=lambda result: result[1])[0]
    points[:, problem.is_shared], points[pilot_codes] = best[0, problem.is_shared], best
    if len(pilot_codes) < len(points):
        points = search_blocks(problem, points, generate_starts)[0]
    if named_curve is not None:
        # The convention's reparametrisation is valid only if the shared parameters stay equal across the groups.
        converted = named_curve.apply_convention(points)
        is_feasible = np.all((converted >= problem.lower) & (converted <= problem.upper))
        if is_feasible and not np.ptp(converted[:, problem.is_shared], axis=0).any():
            points = converted
    point[indices] = points
    return point


def _select_groups(problem: BlockProblem, sorted_codes: Array) -> BlockProblem:
    chunks = []
    for codes, surface in problem.chunks:
        if len(kept := np.flatnonzero(np.isin(codes, sorted_codes))):
            batch = surface.batch if len(kept) == len(codes) else surface.batch.select_groups(kept)
            chunks.append((np.searchsorted(sorted_codes, codes[kept]), replace(surface, source=batch)))
    return replace(problem, chunks=chunks)


def _generate_starts(
    named_curve: NamedCurve | None, is_shared: Array, surface: ObjectiveSurface, points: Array
) -> Array:
    if named_curve is not None:
        return named_curve.generate_starts(surface.batch.inputs[0], np.full(len(is_shared), np.nan))
    effort = min(int(np.sum(~surface.curve.is_linear & ~is_shared)), MAX_SEARCH_EFFORT)
    partial_starts = np.where(is_shared, points, np.nan)
    draws = draw_group_starts(surface, partial_starts, max(1, _DRAWS_PER_PARAMETER * effort))
    insert_periodogram_starts(surface, partial_starts, points, draws)
    return draws


def check_group_point(
    specification: FitSpecification, problem: BlockProblem, point: Array
) -> tuple[BlockVerdict | None, list[str]]:
    """Return the verdict, and the reasons why `point` is not a strict local minimum."""
    groups = specification.groups
    assert groups is not None
    (levels,) = groups.levels.values()
    verdict, is_failed = None, np.ones(len(levels), dtype=bool)
    is_failed[np.concatenate([codes for codes, _surface in problem.chunks])] = False
    if not is_failed.any():
        verdict = check_block_point(problem, point[groups.indices])
        is_failed = verdict.is_group_failed
        if verdict.is_strict:
            return verdict, []
    if not is_failed.any():
        return verdict, [_("The shared parameters are not at a strict minimum. Try start=, bounds or a simpler curve.")]
    failure = _(
        "The parameters of {count} group(s) diverge or are not determined: {names}. Bound them with subject_to, or "
        "leave those groups out with where=.",
        count=int(is_failed.sum()),
        names=format_list(compress(levels, is_failed)),
    )
    return verdict, [failure]


def compute_block_tolerance(problem: BlockProblem, points: Array) -> float:
    """Return how far a claimed total may be from the one at `points`."""
    return sum(compute_value_tolerance(surface, points[codes]) for codes, surface in problem.chunks)


def build_block_solution(specification: FitSpecification, problem: BlockProblem, point: Array) -> Solution:
    verdict, failures = check_group_point(specification, problem, point)
    if verdict is None or not np.isfinite(total := float(verdict.expansion.total.sum())):
        return Solution("unproved", notes=failures)
    if failures:
        return Solution("unproved", point, total, notes=failures)
    estimate = partial(estimate_block_uncertainty, specification, problem, point, verdict.expansion)
    return Solution("local", point, total, compute_uncertainty=estimate)
