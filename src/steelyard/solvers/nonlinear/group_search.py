"""The multistart search for many groups at once. A surface's batch has an entry for each group.

Groups are usually similar, so the optima of a few pilot groups are good starts for the others. A group gets its own
random search if that fit is poor, and all groups do if a search improves on an audited one.
"""

from dataclasses import replace
from typing import Any

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.levenberg_marquardt import run_levenberg_marquardt
from steelyard.solvers.nonlinear.multistart import (
    MAX_SEARCH_EFFORT,
    search_frequencies,
    search_randomly,
    select_best_starts,
)
from steelyard.solvers.nonlinear.random_starts import draw_starts

_DRAWS_PER_PARAMETER, _DESCENT_COUNT = 60, 4
_MAX_ITERATIONS, _MAX_PILOT_ITERATIONS = 40, 8
_PILOT_COUNT, _AUDIT_COUNT, _MIN_PILOTED_GROUPS = 8, 12, 64
_MAX_PILOTED_EFFORT = 2  # with more nonlinear parameters, the first pilot needs the full search of a single fit
# A fit is poor if it leaves this share of the variance, or has this multiple of the median sum of squares. It is
# audited if its residuals' lag-1 autocorrelation is this many standard errors.
_MAX_UNEXPLAINED_VARIANCE, _MAX_RELATIVE_TOTAL, _MAX_AUTOCORRELATION_SCORE = 0.05, 2.5, 2.0


def descend_groups(
    surface: ObjectiveSurface, starts: Array, max_iterations: int = _MAX_ITERATIONS, **options: Any
) -> tuple[Array, Array]:
    """Descend from `starts`, groups × starts × parameters. Return each group's best point and its total.

    `options` are those of `run_levenberg_marquardt`. The default is coarse variable projection.
    """
    groups = np.arange(len(starts))
    options = {"tolerance": tolerances.COARSE_DESCENT_TOLERANCE, "variable_projection": True} | options
    points, expansion = run_levenberg_marquardt(
        surface,
        starts.reshape(-1, starts.shape[2]),
        groups.repeat(starts.shape[1]),
        max_iterations=max_iterations,
        **options,
    )
    totals = expansion.total.reshape(starts.shape[:2])
    # The first of tied minima gives symmetric optima the same parameters in every group.
    best = (totals <= totals.min(axis=1, keepdims=True) * (1 + tolerances.COARSE_TIE_TOLERANCE)).argmax(axis=1)
    return points.reshape(starts.shape)[groups, best], totals[groups, best]


def draw_group_starts(surface: ObjectiveSurface, partial_starts: Array, count: int) -> Array:
    """Complete each group's row of `partial_starts` at random. Return groups × `count` × parameters."""
    groups = np.arange(len(partial_starts)).repeat(count)
    return draw_starts(surface, partial_starts[groups], seed=0, groups=groups).reshape(len(partial_starts), count, -1)


def insert_periodogram_starts(surface: ObjectiveSurface, partial_starts: Array, best: Array, starts: Array) -> None:
    """Overwrite each group's first start with the result, if any, of a frequency search from its row of `best`."""
    for group, start in enumerate(partial_starts) if surface.curve.oscillations else ():
        peaks = search_frequencies(replace(surface, source=surface.batch.extract_group(group)), start, best[[group]])[
            :1
        ]
        starts[group, : len(peaks)] = peaks


def find_pilot_points(surface: ObjectiveSurface, start: Array) -> Array:
    """Return the optima of a few groups. Of symmetric optima, each is the one that the first leads to."""
    is_piloted = _is_piloted(surface)
    first_points = np.zeros((0, len(start)))
    if not is_piloted or _count_effort(surface) > _MAX_PILOTED_EFFORT:
        first_points = search_randomly(replace(surface, source=surface.batch.extract_group(0)), start)[:1]
    if not is_piloted:
        return first_points
    pilots = _select_groups(surface, _choose_spaced_indices(surface, _PILOT_COUNT))
    points, totals = _search_each_group(pilots, start, first_points, _MAX_PILOT_ITERATIONS)
    if not len(first_points):  # the best fit is the least likely to be degenerate
        first_points = points[[np.nan_to_num(totals / _compute_variation(pilots), nan=np.inf).argmin()]]
        starts = np.stack(np.broadcast_arrays(first_points, points), axis=1)
        points, totals = descend_groups(pilots, starts, _MAX_PILOT_ITERATIONS)
    return np.vstack([first_points, points[np.isfinite(totals)]])


def search_from_pilots(surface: ObjectiveSurface, start: Array, pilot_points: Array) -> Array:
    """Return each group's best point, converged coarsely."""
    if not _is_piloted(surface) or len(pilot_points) < 2:
        return _search_each_group(surface, start, pilot_points[:1])[0]
    starts = np.tile(pilot_points[1:], (len(surface.batch.actual), 1, 1))
    points, totals = descend_groups(surface, select_best_starts(surface, starts, 1))
    is_poor, is_audited = _diagnose_residuals(surface, points, totals)

    def search_groups(is_searched: Array, max_iterations: int) -> bool:
        """Update the points, and return whether any improved."""
        if not len(groups := np.flatnonzero(is_searched)):
            return False
        subset = _select_groups(surface, groups)
        new_points, new_totals = _search_each_group(subset, start, pilot_points[:1], max_iterations)
        is_improved = ~(totals[groups] <= new_totals * (1 + tolerances.COARSE_TIE_TOLERANCE))
        points[groups[is_improved]], totals[groups[is_improved]] = new_points[is_improved], new_totals[is_improved]
        return bool(is_improved.any())

    is_audited[_choose_spaced_indices(surface, _AUDIT_COUNT, offset=0.3)] = True
    has_audit_failed = search_groups(is_audited & ~is_poor, _MAX_PILOT_ITERATIONS)
    search_groups(is_poor | has_audit_failed, _MAX_ITERATIONS)
    return points


def _is_piloted(surface: ObjectiveSurface) -> bool:
    return len(surface.batch.actual) >= _MIN_PILOTED_GROUPS and not surface.curve.oscillations


def _count_effort(surface: ObjectiveSurface) -> int:
    return int(np.clip(np.count_nonzero(~surface.curve.is_linear), 1, MAX_SEARCH_EFFORT))


def _choose_spaced_indices(surface: ObjectiveSurface, count: int, offset: float = 0.0) -> Array:
    return ((np.arange(count) + offset) * len(surface.batch.actual) / count).astype(int)


def _select_groups(surface: ObjectiveSurface, groups: Array) -> ObjectiveSurface:
    return replace(surface, source=surface.batch.select_groups(groups))


def _compute_variation(surface: ObjectiveSurface) -> Array:
    """Return each group's weighted sum of squares about its mean."""
    batch = surface.batch
    deviations = batch.actual - np.average(batch.actual, axis=1, weights=batch.weights, keepdims=True)
    return np.asarray(np.vecdot(batch.apply_weights(deviations), deviations))


def _diagnose_residuals(surface: ObjectiveSurface, points: Array, totals: Array) -> tuple[Array, Array]:
    """Return whether each group's residuals are large, and whether they are autocorrelated. Rows are sorted."""
    batch = surface.batch
    residuals = (batch.actual - surface.curve.evaluate(batch, points)[0]) * np.sqrt(batch.apply_weights(1.0))
    scores = np.vecdot(residuals[:, 1:], residuals[:, :-1]) / totals * np.sqrt(batch.row_count)
    max_totals = np.minimum(
        _MAX_UNEXPLAINED_VARIANCE * _compute_variation(surface), _MAX_RELATIVE_TOTAL * np.median(totals)
    )
    return ~(totals <= max_totals), scores > _MAX_AUTOCORRELATION_SCORE


def _search_each_group(
    surface: ObjectiveSurface, start: Array, first_points: Array, max_iterations: int = _MAX_ITERATIONS
) -> tuple[Array, Array]:
    """Each group tries `first_points`, and the best of its own random draws."""
    partial_starts = np.tile(start, (len(surface.batch.actual), 1))
    draws = draw_group_starts(surface, partial_starts, _DRAWS_PER_PARAMETER * _count_effort(surface))
    best_draws = select_best_starts(surface, draws, _DESCENT_COUNT)
    starts = np.concatenate([np.tile(first_points, (len(draws), 1, 1)), best_draws], axis=1)
    insert_periodogram_starts(surface, partial_starts, best_draws[:, 0], starts)
    return descend_groups(surface, starts, max_iterations)
