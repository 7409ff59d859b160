"""Find a local optimum from the user's start, a named curve's grid or a search, and check it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.certificates.nonlinear_verdict import LocalVerdict, check_point
from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.estimation.nonlinear.build_problem import (
    build_curve,
    build_nonlinear_problem,
    get_named_curve,
    read_start,
)
from steelyard.estimation.nonlinear.build_solution import build_solution
from steelyard.estimation.solution import Solution
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset, check_finite
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.models.named_curves import NamedCurve
from steelyard.models.specification import FitSpecification
from steelyard.problems.nonlinear.kinks import build_local_model
from steelyard.problems.nonlinear.problem import NonlinearProblem
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.levenberg_marquardt import run_levenberg_marquardt, take_unchecked_step
from steelyard.solvers.nonlinear.multistart import (
    MAX_SEARCH_ROWS,
    descend_from,
    find_minima,
    fit_constant,
    is_complete_start,
    is_duplicate,
    remove_duplicates,
    screen_starts,
    search_frequencies,
    search_randomly,
    select_best_starts,
)
from steelyard.solvers.nonlinear.random_starts import draw_starts
from steelyard.solvers.nonlinear.sqp import run_sqp
lazy from steelyard.estimation.feasibility import prove_infeasibility
lazy from steelyard.estimation.nonlinear import group_parameters
lazy from steelyard.estimation.nonlinear.global_search import check_searchable, search_globally

# How many candidates are refined where that is expensive: by SQP in memory, by SQP in passes, and by Newton in passes.
_MAX_SQP_CANDIDATES, _MAX_STREAMED_SQP_CANDIDATES, _MAX_STREAMED_CANDIDATES = 4, 2, 3
_MAX_SEARCHED_GROUP_PARAMETERS = 12  # with more, a joint random search cannot improve on that of each group


def solve_curve(specification: FitSpecification, dataset: Dataset) -> Solution:
    """Fit a model or a loss that is not known to be convex."""
    user_start = read_start(specification)
    if specification.model.blocks:
        group_parameters.check_block_options(specification, dataset)
        with single_threaded_blas():
            return _solve_blocks(specification, dataset, user_start)
    if specification.global_search is not None:
        check_searchable(specification, dataset)
    if specification.constraint_rows and (conflict := prove_infeasibility(specification)) is not None:
        return conflict
    with single_threaded_blas(dataset.table.row_count):
        problem = build_nonlinear_problem(specification, dataset)
        _validate_data(specification, dataset, problem)
        is_grouped = specification.groups is not None and not problem.full.curve.is_linear.all()
        start = problem.to_centered(_find_group_start(specification, dataset, user_start) if is_grouped else user_start)
        start = np.where(np.isfinite(start), start, np.nan)
        subsample = problem.sample if is_grouped else problem.sample.subsample(MAX_SEARCH_ROWS)
        search = _CurveSearch(problem, subsample, get_named_curve(specification), start)

        is_partial = bool(np.isnan(start).any())
        verdicts = start_verdicts = search.follow_start(variable_projection=is_partial)
        is_search_futile = is_grouped and len(start) > _MAX_SEARCHED_GROUP_PARAMETERS
        if not verdicts or not (verdicts[0].is_strict or is_search_futile):
            # Variable projection is more reliable, but it may jump to a symmetric optimum, so it goes second.
            if not is_partial and not problem.full.curve.is_linear.all():
                start_verdicts = start_verdicts + search.follow_start(variable_projection=True)
            verdicts = search.search_from_many_starts(search.rank_verdicts(start_verdicts))
        if not verdicts:
            _raise_no_finite_start(specification, dataset, search)
        if problem.full.curve.loss_tree is not None:
            verdicts = search.compare_with_constant(verdicts)

        build = partial(build_solution, specification, dataset, problem, has_start=~np.isnan(user_start))
        if specification.global_search is not None:
            return search_globally(specification, dataset, verdicts, search.add_start, build)
        solution = build(verdicts)
    is_start_beaten = all(verdict.total > verdicts[0].total + verdict.tolerance for verdict in start_verdicts)
    if is_start_beaten and is_complete_start(problem.full, user_start):
        note = _("The start did not lead to a clear optimum. This one was found by a search.")
        return replace(solution, notes=[note, *solution.notes])
    return solution


def _fit_pooled(specification: FitSpecification, dataset: Dataset, user_start: Array) -> Solution:
    """Fit one curve to all groups. A diverging fit gives the first point of its path, since it is only a start."""
    groups = specification.groups
    assert groups is not None
    starts = zip(groups.columns, np.fmax.reduceat(user_start, groups.first_indices).tolist(), strict=True)
    template = group_parameters.build_template_specification(specification, groups)
    pooled = solve_curve(
        replace(template, start={name: value for name, value in starts if np.isfinite(value)}), dataset
    )
    return replace(pooled, point=np.array(pooled.certificate.path[0])) if pooled.certificate.path else pooled


def _find_group_start(specification: FitSpecification, dataset: Dataset, user_start: Array) -> Array:
    groups = specification.groups
    assert groups is not None
    if not np.isnan(user_start).any() or (pooled := _fit_pooled(specification, dataset, user_start).point) is None:
        return user_start
    if len(groups.levels) > 1:
        return np.where(np.isnan(user_start), pooled.repeat(groups.sizes), user_start)
    problem = group_parameters.build_block_problem(specification, dataset)
    return group_parameters.search_groups(specification, problem, pooled, user_start)


def _solve_blocks(specification: FitSpecification, dataset: Dataset, user_start: Array) -> Solution:
    pooled = _fit_pooled(specification, dataset, user_start)
    if pooled.status == "infeasible":
        raise InputError(_("The bounds in subject_to conflict. Correct them."))
    if pooled.point is None:
        return pooled
    problem = group_parameters.build_block_problem(specification, dataset)
    point = group_parameters.search_groups(specification, problem, pooled.point, user_start)
    return group_parameters.build_block_solution(specification, problem, point)


class _CurveSearch(FrozenDataclass):
    """The stages of the search. Each returns verdicts, best first, in centred parameters."""

    problem: NonlinearProblem
    subsample: ObjectiveSurface  # on which candidates are found
    named_curve: NamedCurve | None
    start: Array  # NaN for each parameter that has none

    def follow_start(self, *, variable_projection: bool) -> list[LocalVerdict]:
        """With `variable_projection`, the starts of the linear parameters are ignored."""
        surface, tolerance = self.subsample, tolerances.FINALIST_DESCENT_TOLERANCE
        if not is_complete_start(surface, self.start):
            return []
        if variable_projection:
            points = find_minima(surface, screen_starts(surface, self.start[None])[0], 300, tolerance)[0]
        else:
            points, expansion = run_levenberg_marquardt(
                surface, self.start[None], max_iterations=200, tolerance=tolerance
            )
            points = points[np.isfinite(expansion.total)]
        return self.rank_verdicts(self.refine_points(points))

    def search_from_many_starts(self, verdicts: list[LocalVerdict]) -> list[LocalVerdict]:
        for points in self.generate_candidates():
            verdicts = self.rank_verdicts(verdicts + self.refine_points(points))
            if verdicts and verdicts[0].is_strict:
                break
        return verdicts

    def add_start(self, verdicts: list[LocalVerdict], original_point: Array) -> list[LocalVerdict]:
        return self.rank_verdicts(verdicts + self.refine_points(self.problem.to_centered(original_point)[None]))

    def generate_candidates(self) -> Iterator[Array]:
        """Yield sets of points, from the cheapest and closest to the user's start."""
        surface, sample, named_curve = self.subsample, self.problem.sample, self.named_curve
        starts = [np.full_like(self.start, np.nan)]
        # The optimum of a subsample is only a start.
        tolerance = (
            tolerances.FINALIST_DESCENT_TOLERANCE if surface is sample else tolerances.SCREENING_DESCENT_TOLERANCE
        )
        has_nonlinear_value = not np.isnan(self.start[~surface.curve.is_linear]).all()
        if has_nonlinear_value and not is_complete_start(surface, self.start):
            starts.insert(0, self.start)
        for start in starts:
            if named_curve is not None:
                grid = named_curve.generate_starts(surface.batch.inputs[0], start)
                best = select_best_starts(surface, grid, named_curve.descent_count, named_curve.apply_convention)[0]
                points, totals = descend_from(surface, best, 100, tolerance)
                yield remove_duplicates(named_curve.apply_convention(points), totals)[0]
            points = search_randomly(surface, start)
            sampled_share = sample.record_count / self.problem.full.record_count
            yield np.vstack([search_frequencies(sample, start, points[:1], sampled_share), points])

    def compare_with_constant(self, verdicts: list[LocalVerdict]) -> list[LocalVerdict]:
        """A pole of a written loss can separate every start from the constant fit, so descend from that if better."""
        full, best = self.problem.full, verdicts[0]
        points = fit_constant(self.subsample, best.point)
        if len(points) == 0 or full.compute_total(points[0]) >= best.total - best.tolerance:
            return verdicts
        # The constant fit is a candidate itself, in case the descent from it fails.
        unrefined = _map_skipping_overflow(lambda point: check_point(full, point), points)
        return self.rank_verdicts(verdicts + self.refine_points(points) + unrefined)

    def refine_points(self, points: Array) -> list[LocalVerdict]:
        """Converge to the limit of rounding, first on the records in memory and then on all, and check the points."""
        if len(points) == 0:
            return []
        if self.named_curve is not None:
            points = self.named_curve.apply_convention(points)
        return self.refine_by_sqp(points) if self.problem.full.curve.has_kinks else self.refine_by_newton(points)

    def refine_by_sqp(self, points: Array) -> list[LocalVerdict]:
        full, sample, parameter_count = self.problem.full, self.problem.sample, points.shape[1]
        models = _map_skipping_overflow(lambda point: run_sqp(sample, point), points[:_MAX_SQP_CANDIDATES])
        if models and full is not sample:
            points = np.array([model.point[:parameter_count] for model in models])
            points = remove_duplicates(points, sample.compute_totals(points))[0][:_MAX_STREAMED_SQP_CANDIDATES]
            models = _map_skipping_overflow(lambda point: run_sqp(full, point), points)
        return _map_skipping_overflow(lambda model: check_point(full, model.point[:parameter_count], model), models)

    def refine_by_newton(self, points: Array) -> list[LocalVerdict]:
        full, sample = self.problem.full, self.problem.sample
        if full is sample:
            points, expansion = run_levenberg_marquardt(
                full, points, max_iterations=100, tolerance=tolerances.IN_MEMORY_NEWTON_TOLERANCE, order=2
            )
        else:
            points, expansion = run_levenberg_marquardt(
                sample, points, max_iterations=30, tolerance=tolerances.COARSE_DESCENT_TOLERANCE, order=2
            )
            points = remove_duplicates(points, expansion.total)[0][:_MAX_STREAMED_CANDIDATES]
            if len(points) == 0:
                return []
            points = take_unchecked_step(full, take_unchecked_step(full, points))
            points, expansion = run_levenberg_marquardt(
                full, points, max_iterations=40, tolerance=tolerances.STREAMED_NEWTON_TOLERANCE, order=2
            )

        def check_index(index: int) -> LocalVerdict:
            model = build_local_model(full, points[index], expansion.select_points([index]))
            return check_point(full, points[index], model)

        return _map_skipping_overflow(check_index, np.flatnonzero(np.isfinite(expansion.total)))

    def rank_verdicts(self, verdicts: list[LocalVerdict]) -> list[LocalVerdict]:
        """Sort by total, break ties with `compute_tie_key`, and drop duplicates."""
        remaining = [verdict for verdict in verdicts if np.isfinite(verdict.total + verdict.tolerance)]
        remaining.sort(key=lambda verdict: verdict.total)
        ranked = []
        while remaining:
            tied = [verdict for verdict in remaining if verdict.total <= remaining[0].total + verdict.tolerance]
            best = min(tied, key=self.compute_tie_key)
            ranked.append(best)
            remaining = [
                other for other in remaining if other is not best and not is_duplicate(other.point, best.point)
            ]
        return ranked

    def compute_tie_key(self, verdict: LocalVerdict) -> tuple[object, ...]:
        """Prefer a point that passed the check, then one near the start, then small and positive parameters."""
        point, curve = verdict.point, self.subsample.curve
        start_distance = np.nansum(np.abs(point - self.start) / (np.abs(point) + np.abs(self.start)))
        magnitudes = verdict.sensitivity, *np.abs(point[~curve.is_linear & ~curve.is_phase])
        # Four digits, so that the solver's error does not break a tie.
        rounded_magnitudes = [float(f"{magnitude:.4g}") for magnitude in magnitudes]
        negative_count = np.count_nonzero(point[~curve.is_phase] < 0)
        return (
            bool(verdict.failures),
            not verdict.is_strict,
            round(float(start_distance), 4),
            rounded_magnitudes,
            negative_count,
        )


def _map_skipping_overflow[Output](function: Callable[[Any], Output], items: Iterable[Any]) -> list[Output]:
    """Skip the items whose derivatives overflow, which LAPACK reports as an error."""
    results = []
    for item in items:
        with suppress(np.linalg.LinAlgError):
            results.append(function(item))
    return results


def _validate_data(specification: FitSpecification, dataset: Dataset, problem: NonlinearProblem) -> None:
    named_curve, batch = get_named_curve(specification), problem.sample.batch
    # Centring never hides a negative x in these curves: it remains one of the inputs.
    if named_curve is not None and named_curve.requires_nonnegative_x and batch.inputs.min() < 0:
        curve, name = build_curve(specification), specification.model.curve

        def check_block(block: Block) -> None:
            x = curve.read_batch(block).inputs[0, 0]
            if x.min() < 0:
                raise InputError(
                    _(
                        "{name} needs values of 0 or more, and row {row} has {value}. If the column holds logarithms, "
                        "undo them, as in {name}(10**x).",
                        name=name,
                        row=block.format_row(x.argmin()),
                        value=f"{x.min():g}",
                    )
                )

        dataset.map_reduce(check_block)
    magnitude = np.abs(batch.actual).max()
    if magnitude and not tolerances.MIN_OUTCOME_MAGNITUDE < magnitude < 1 / tolerances.MIN_OUTCOME_MAGNITUDE:
        raise InputError(
            _(
                "The outcome has magnitude {size}, so its square may overflow or underflow. Rescale it.",
                size=f"{magnitude:.1g}",
            )
        )


def _raise_no_finite_start(specification: FitSpecification, dataset: Dataset, search: _CurveSearch) -> NoReturn:
    """Name the first row with no finite loss, at the start that has the fewest such rows."""
    surface, model_text = search.subsample, specification.model.text
    curve = surface.curve
    starts = draw_starts(surface, np.tile(search.start, (100, 1)), seed=0)
    point = starts[np.isfinite(curve.compute_weighted_losses(surface.batch, starts)).sum(axis=1).argmax()]

    def check_block(block: Block) -> None:
        losses = curve.compute_weighted_losses(curve.read_batch(block), point[None])[0]
        check_finite(losses, block, _("At every start tried, the loss of {model}", model=model_text))

    dataset.map_reduce(check_block)
    raise InputError(
        _("No start was found at which {model} has a finite value and slope. Give one with start=.", model=model_text)
    )
