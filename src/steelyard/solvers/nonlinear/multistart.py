"""Multistart search: from many starts to the few points that are worth refining.

A `start` is a vector of the user's starting values, with NaN for each parameter that has none.

It descends from a few dozen starts on at most 600 rows, redraws parts of the best, and finishes up to six on all rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.levenberg_marquardt import run_levenberg_marquardt
from steelyard.solvers.nonlinear.periodogram import find_peak_frequencies, set_frequencies
from steelyard.solvers.nonlinear.random_starts import draw_starts

MAX_SEARCH_ROWS = 600
MAX_SEARCH_EFFORT = 6  # the search grows with the number of nonlinear parameters, up to this many
_DRAWS_PER_PARAMETER, _DESCENTS_PER_PARAMETER = 200, 10
_FINALIST_COUNT = 6
_MAX_FREQUENCY_SEARCH_ROWS = 4096  # a weak sinusoid needs more rows than other curves to stand out from noise
_PEAK_COUNT, _DRAWS_PER_PEAK, _DESCENTS_PER_PEAK = 3, 16, 3


def is_complete_start(surface: ObjectiveSurface, start: Array) -> bool:
    """Return whether the user gave a start, and it covers every nonlinear parameter."""
    has_value = ~np.isnan(start)
    return bool(has_value.any() and (has_value | surface.curve.is_linear).all())


def screen_starts(
    surface: ObjectiveSurface, starts: Array, groups: Array | None = None, is_free: Array | bool = True
) -> tuple[Array, Array]:
    """Solve for the free linear parameters of each start, within their bounds. Also return the totals."""
    lower, upper = surface.constraints.compute_bounds()
    starts = np.clip(np.where(surface.curve.is_linear & is_free, 0.0, starts), lower, upper)
    points, totals = surface.to_least_squares().solve_linear_parameters(starts, groups, (lower < upper) & is_free)
    if surface.constraints.count or not surface.is_sum_of_squares:
        points = np.clip(points, lower, upper)
        totals = surface.compute_totals(points, groups)
    return points, totals


def select_best_starts(
    surface: ObjectiveSurface,
    starts: Array,
    count: int,
    normalize: Callable[[Array], Array] | None = None,
    is_free: Array | bool = True,
) -> Array:
    """Screen `starts`, groups × starts × parameters, and return the best `count` of each group.

    `normalize` maps a point to the equivalent one that the constraints assume.
    """
    group_count, start_count, parameter_count = starts.shape
    groups, points = np.repeat(np.arange(group_count), start_count), starts.reshape(-1, parameter_count)
    if normalize is not None and surface.constraints.count:
        unconstrained = replace(surface, constraints=surface.constraints.take_rows(np.zeros(0, dtype=int)))
        points = normalize(screen_starts(unconstrained, points, groups)[0])
    points, totals = screen_starts(surface, points, groups, is_free)
    best = np.argsort(totals.reshape(group_count, start_count), axis=1, kind="stable")[:, :count]
    return np.take_along_axis(points.reshape(starts.shape), best[:, :, None], axis=1)


def descend_from(
    surface: ObjectiveSurface, starts: Array, max_iterations: int, tolerance: float
) -> tuple[Array, Array]:
    """Return the points that variable projection reaches, and their totals."""
    points, expansion = run_levenberg_marquardt(
        surface, starts, max_iterations=max_iterations, tolerance=tolerance, variable_projection=True
    )
    if surface.curve.aggregate.epigraph:  # the descent minimised the sum
        return points, np.where(np.isinf(expansion.total), np.inf, surface.compute_totals(points))
    return points, expansion.total


def find_minima(surface: ObjectiveSurface, starts: Array, max_iterations: int, tolerance: float) -> tuple[Array, Array]:
    return remove_duplicates(*descend_from(surface, starts, max_iterations, tolerance))


def remove_duplicates(points: Array, totals: Array) -> tuple[Array, Array]:
    """Sort by total, and drop the points whose total is not finite or that repeat a better one."""
    kept: list[int] = []
    for index in np.argsort(totals, kind="stable")[: np.isfinite(totals).sum()]:
        if not is_duplicate(points[kept], points[index]).any():
            kept.append(index)
    return points[kept], totals[kept]


def is_duplicate(points: Array, point: Array) -> Array:
    return np.asarray((np.abs(points - point) <= tolerances.DUPLICATE_POINT_TOLERANCE * np.abs(point)).all(axis=-1))


def search_randomly(surface: ObjectiveSurface, start: Array) -> Array:
    """Return the best distinct points that a seeded search reaches, best first."""
    least_squares, is_drawn = surface.to_least_squares(), ~surface.curve.is_linear & np.isnan(start)
    effort = min(int(is_drawn.sum()), MAX_SEARCH_EFFORT)
    draws = draw_starts(least_squares, np.tile(start, (max(1, _DRAWS_PER_PARAMETER * effort), 1)), seed=0)
    points, totals = _descend_from_best(least_squares, draws, _DESCENTS_PER_PARAMETER * effort + 4)
    # Redrawing only part of the best point finds a second peak once the first is fitted.
    for seed in range(1, 2 * effort - 1):
        if len(points) == 0:
            break
        is_redrawn = is_drawn & (np.random.default_rng(seed).random((2 * _DRAWS_PER_PARAMETER, len(start))) < 0.5)
        draws = draw_starts(least_squares, np.where(is_redrawn, np.nan, points[0])[is_redrawn.any(axis=1)], seed)
        new_points, new_totals = _descend_from_best(least_squares, draws, 2 * _DESCENTS_PER_PARAMETER)
        required_total = totals[0] * (1 - tolerances.RESTART_IMPROVEMENT_TOLERANCE)
        points, totals = remove_duplicates(np.vstack([points, new_points]), np.append(totals, new_totals))
        if totals[0] > required_total and seed >= effort - 1:
            break
    if len(points):
        points = _select_finalists(least_squares, points)
    if not surface.is_sum_of_squares:
        starts = _generate_robust_starts(surface, points, draws)
        points = find_minima(surface, starts, 100, tolerances.CANDIDATE_DESCENT_TOLERANCE)[0]
    return points[:_FINALIST_COUNT]


def _select_finalists(least_squares: ObjectiveSurface, points: Array) -> Array:
    """Return the best of `points` after further descent, or else those at which second derivatives do not overflow.

    A term that fits a single record grows until its derivatives reach the edge of the floating-point range.
    """
    finalists = find_minima(least_squares, points[: 2 * _FINALIST_COUNT], 300, tolerances.FINALIST_DESCENT_TOLERANCE)[0]
    if not len(finalists) or least_squares.expand(finalists, order=2).is_finite.any():
        return finalists
    is_finite = least_squares.expand(points, order=2).is_finite
    return points[is_finite] if is_finite.any() else finalists


def _descend_from_best(least_squares: ObjectiveSurface, starts: Array, count: int) -> tuple[Array, Array]:
    points, totals = screen_starts(least_squares, starts)
    order = np.argsort(totals, kind="stable")[: max(1, np.isfinite(totals).sum())]
    # Half of the descents are spread over the better half of the starts: a poor one may lie in a deeper basin.
    best, spread = order[: count // 2], order[: len(order) // 2 : max(1, len(order) // count)]
    chosen = np.unique(np.append(best, spread))
    return find_minima(least_squares, points[chosen], 30, tolerances.SCREENING_DESCENT_TOLERANCE)


def _generate_robust_starts(surface: ObjectiveSurface, optima: Array, draws: Array) -> Array:
    """Return starts for another loss: the least-squares optima, and fits to small random subsets of the records.

    As in RANSAC (Fischler and Bolles, 1981), some of those subsets are free of outliers.
    """
    least_squares = surface.to_least_squares()
    batch = least_squares.batch
    starts = np.vstack([np.repeat(optima[:2], 24, axis=0), draws[:400]])
    subset_size = 2 * int(surface.curve.is_linear.sum()) + 1
    rows = np.random.default_rng(0).integers(batch.row_count, size=(len(starts), subset_size))
    subsets = batch._replace(inputs=batch.inputs[:, 0, rows], actual=batch.actual[0, rows], weights=None)
    subset_fits = screen_starts(replace(least_squares, source=subsets), starts, np.arange(len(starts)))[0]
    # The mean lies inside the domain of any loss.
    constant_fits = screen_starts(_replace_outcomes(least_squares, batch.actual.mean()), draws[:20])[0]
    points = np.vstack([subset_fits, constant_fits])
    best = np.argsort(surface.compute_totals(points), kind="stable")[: 2 * _FINALIST_COUNT]
    return np.vstack([optima[:_FINALIST_COUNT], points[best]])


def _replace_outcomes(surface: ObjectiveSurface, constant: float) -> ObjectiveSurface:
    return replace(surface, source=surface.batch._replace(actual=np.full_like(surface.batch.actual, constant)))


def search_frequencies(sample: ObjectiveSurface, start: Array, best: Array, sampled_share: float = 1.0) -> Array:
    """Return the best points reached from periodogram peaks. `best` has one row, the best point so far, or none."""
    curve = sample.curve
    oscillations = [oscillation for oscillation in curve.oscillations if np.isnan(start[oscillation.frequency_index])]
    points, totals = best[:0], np.zeros(0)
    if not oscillations:
        return points
    batch, surface = sample.to_least_squares().batch, sample.subsample(_MAX_FREQUENCY_SEARCH_ROWS)
    least_squares = surface.to_least_squares()
    weights = np.ones(batch.row_count) if batch.weights is None else batch.weights[0]
    first_row = {name: values[0, 0] for name, values in batch.named_inputs.items()}
    draws = draw_starts(least_squares, np.tile(start, (_DRAWS_PER_PEAK, 1)), seed=0)
    sweep_count = min(2, len(oscillations))  # the second revisits each frequency once the others are fitted
    for oscillation in oscillations * sweep_count:
        x = batch.named_inputs[oscillation.input_name][0]
        signals = [batch.actual[0]]
        if len(best):
            signals.append(batch.actual[0] - curve.evaluate(batch, best)[0][0])
        peaks = [find_peak_frequencies(x, signal, weights, _PEAK_COUNT, sampled_share) for signal in signals]
        # The square or absolute value of a sinusoid has twice its frequency.
        frequencies = np.unique(np.concatenate([*peaks, peaks[0][:1] / 2]))
        if len(frequencies) == 0:
            continue
        templates = np.vstack([np.repeat(best, _DRAWS_PER_PEAK // 2, axis=0), draws])
        starts = np.tile(templates, (len(frequencies), 1))
        starts = set_frequencies(oscillation, curve.params, starts, frequencies.repeat(len(templates)), first_row)
        starts = select_best_starts(least_squares, starts.reshape(-1, *templates.shape), _DESCENTS_PER_PEAK)
        new_points, new_totals = descend_from(
            least_squares, starts.reshape(-1, len(start)), 40, tolerances.CANDIDATE_DESCENT_TOLERANCE
        )
        points, totals = remove_duplicates(np.vstack([points, new_points]), np.append(totals, new_totals))
        if len(points) and (len(best) == 0 or totals[0] <= least_squares.compute_total(best[0])):
            best = points[:1]
    if len(points) and not surface.is_sum_of_squares:
        points = find_minima(surface, points[:_FINALIST_COUNT], 100, tolerances.CANDIDATE_DESCENT_TOLERANCE)[0]
    return points[:_PEAK_COUNT]


def fit_constant(surface: ObjectiveSurface, point: Array) -> Array:
    """Return, as one row or none, the feasible point whose predictions are nearest to the best constant."""
    constant_surface = _replace_outcomes(surface.to_least_squares(), _find_best_constant(surface))
    starts = point[None]
    if not surface.curve.is_linear.all():
        starts = np.vstack([starts, draw_starts(constant_surface, np.full((8, len(point)), np.nan), seed=0)])
    starts = screen_starts(constant_surface, starts)[0]
    return find_minima(constant_surface, starts, 60, tolerances.FINALIST_DESCENT_TOLERANCE)[0][:1]


def _find_best_constant(surface: ObjectiveSurface) -> float:
    """Search a grid over the outcomes and refine it. Unlike a descent, that is not stopped by a pole."""
    batch, curve = surface.batch, surface.curve
    targets = curve.record_loss.compute_target(batch.actual)[0]
    quantiles = np.quantile(targets, np.linspace(0, 1, 17))
    grid = np.unique([*quantiles, *np.linspace(targets.min(), targets.max(), 17), targets.mean()])
    for _refinement in range(6):
        losses = curve.record_loss.evaluate(batch, np.repeat(grid[:, None], batch.row_count, axis=1))[0]
        totals = curve.aggregate.reducer.reduce(batch.apply_weights(losses), axis=1)
        index = int(np.where(np.isfinite(totals), totals, np.inf).argmin())
        below, best, above = grid[max(index - 1, 0)], grid[index], grid[min(index + 1, len(grid) - 1)]
        grid = np.unique([*np.linspace(below, best, 6), *np.linspace(best, above, 6)])
    return float(best)
