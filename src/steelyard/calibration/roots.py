"""Solving curve(x) = target by bracketing on a grid and shrinking the brackets.

The calibrated range is searched first. A target with no root there is searched for on the curve's monotone
continuations beyond both ends.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np

from steelyard.data.table import Array

type ArrayFunction = Callable[[Array], Array]

_GRID_SIZE = 1024
_MAX_ITERATIONS = 100
_MIN_RELATIVE_STEP = 1e-12  # of the initial bracket; a smaller step is rounding noise


def find_roots(curve: ArrayFunction, slope: ArrayFunction, low: float, high: float, targets: Array) -> Array:
    """Return one row per target: its roots in ascending order, padded with NaN."""
    width = high - low
    roots = _solve_on_grid(curve, _insert_turning_points(slope, build_range_grid(low, high)), targets)
    unsolved = np.isnan(roots).all(axis=1)
    if unsolved.any():
        grids = [
            _build_extrapolation_grid(curve, slope, low, -width),
            _build_extrapolation_grid(curve, slope, high, width),
        ]
        outer_roots = np.hstack([_solve_on_grid(curve, grid, targets[unsolved]) for grid in grids])
        extra_columns = np.full((len(targets), outer_roots.shape[1]), np.nan)
        extra_columns[unsolved] = outer_roots
        roots = np.hstack([roots, extra_columns])
    roots.sort(axis=1)
    # A root at a turning point is found on both adjacent segments. The bound by `width` is for a distant origin.
    duplicate_tolerance = np.minimum(1e-12 * np.abs(roots[:, 1:]), 1e-6 * width)
    roots[:, 1:][np.diff(roots, axis=1) <= duplicate_tolerance] = np.nan
    return np.sort(roots, axis=1)


@lru_cache(maxsize=16)  # The plates of an assay have the same range.
def build_range_grid(low: float, high: float, size: int = _GRID_SIZE) -> Array:
    """Return linearly spaced points and, on a non-negative range, log-spaced ones: doses span many decades."""
    grid = np.linspace(low, high, size)
    if low >= 0:
        log_grid = np.geomspace(low if low > 0 else high * 1e-12, high, size)
        grid = np.concatenate([grid, np.clip(log_grid, low, high)])  # rounding can put it outside a narrow range
    return np.unique(grid)


@lru_cache(maxsize=16)
def build_outer_grid(endpoint: float, signed_width: float, size: int = _GRID_SIZE) -> Array:
    """Return ascending points at log-spaced distances from `endpoint`, in the direction of `signed_width`."""
    grid = endpoint + signed_width * np.append(0, np.geomspace(1e-9, 1e15, size))
    if endpoint * signed_width < 0:  # refine towards 0, where the domain of many curves ends
        grid = np.concatenate([grid, endpoint * np.geomspace(1e-30, 1, size // 4)[:-1], [0.0]])
    return np.unique(grid)


def _insert_turning_points(slope: ArrayFunction, grid: Array) -> Array:
    signs = np.sign(slope(grid))
    indices = np.flatnonzero(signs[:-1] * signs[1:] < 0)
    if not len(indices):
        return grid
    return np.union1d(grid, bisect_brackets(slope, grid[indices], grid[indices + 1], np.zeros(len(indices))))


def _build_extrapolation_grid(
    curve: ArrayFunction, slope: ArrayFunction, endpoint: float, signed_width: float
) -> Array:
    """Return points beyond `endpoint`, in the direction of `signed_width`, while the curve is finite and monotone."""
    grid = _insert_turning_points(slope, build_outer_grid(endpoint, signed_width))
    if signed_width < 0:
        grid = grid[::-1]

    values = curve(grid)
    increments = np.diff(values)
    nonzero_increments = increments[increments != 0]
    direction = nonzero_increments[0] if len(nonzero_increments) else 0
    is_monotone = np.isfinite(increments) & (increments * direction >= 0)
    point_count = 1 + int(np.append(is_monotone, False).argmin())
    values = values[:point_count]
    if point_count > 1 and values[-2] == values[-1]:
        # A constant tail is an asymptote that is reached only by rounding, so its value has no root.
        point_count = max(1, int((values == values[-1]).argmax()))
    return np.sort(grid[:point_count])


def _solve_on_grid(curve: ArrayFunction, grid: Array, targets: Array) -> Array:
    """Return one column per monotone segment of the curve, with each target's root in that segment or NaN."""
    values = curve(grid)
    is_finite = np.isfinite(values)
    grid, values = grid[is_finite], values[is_finite]
    signs = np.sign(np.diff(values))
    sloped_cells = np.flatnonzero(signs)
    if len(sloped_cells) == 0:
        return np.full((len(targets), 1), np.nan)
    turning_indices = sloped_cells[1:][np.diff(signs[sloped_cells]) != 0]
    segments = [slice(first, last + 1) for first, last in pairwise([0, *turning_indices, len(grid) - 1])]
    return np.column_stack([_solve_monotone(curve, grid[segment], values[segment], targets) for segment in segments])


def _solve_monotone(curve: ArrayFunction, grid: Array, values: Array, targets: Array) -> Array:
    sign = np.sign(values[-1] - values[0])
    ascending_values, signed_targets = sign * values, sign * targets
    is_bracketed = (signed_targets >= ascending_values[0]) & (signed_targets <= ascending_values[-1])
    right = np.clip(np.searchsorted(ascending_values, signed_targets[is_bracketed]), 1, len(grid) - 1)
    left = right - 1
    candidates = bisect_brackets(curve, grid[left], grid[right], targets[is_bracketed])

    # Bisection also converges to a pole or a jump, so check the residual. It includes the rounding of x.
    relative_spacing = np.abs(np.spacing(candidates)) / (grid[right] - grid[left])
    tolerance = (1e-6 + 2 * relative_spacing) * np.abs(values[right] - values[left]) + 1e-12 * np.abs(values[right])
    is_root = np.abs(curve(candidates) - targets[is_bracketed]) <= tolerance
    roots = np.full(len(targets), np.nan)
    roots[is_bracketed] = np.where(is_root, candidates, np.nan)
    return roots


def bisect_brackets(function: ArrayFunction, left: Array, right: Array, targets: Array) -> Array:
    """Shrink each bracket [left, right] of function(x) = target, and return its end with the smaller residual.

    A step interpolates where Chandrupatla's (1997) test allows it, and otherwise bisects. NaN counts as `right`'s sign.
    """
    if len(left) == 0:
        return left
    newest, other = left, right
    newest_residual, other_residual = function(left) - targets, function(right) - targets
    left_signs, is_newest_left = np.sign(newest_residual), np.ones(len(left), dtype=bool)
    fractions = newest_residual / (newest_residual - other_residual)  # the secant's root
    fractions = np.where((fractions > 0) & (fractions < 1), fractions, 0.5)
    min_step = _MIN_RELATIVE_STEP * np.abs(right - left)
    is_converged = np.zeros(len(left), dtype=bool)
    for _step in range(_MAX_ITERATIONS):
        width = other - newest
        min_fractions = np.maximum(np.abs(np.spacing(newest)), np.abs(np.spacing(other))) / np.abs(width)
        is_active = (min_fractions < 1) & (newest_residual != 0) & (other_residual != 0) & ~is_converged
        if not is_active.any():
            break
        min_fractions = np.minimum(min_fractions, 0.5)
        x = np.where(
            is_active, newest + np.minimum(np.maximum(fractions, min_fractions), 1 - min_fractions) * width, newest
        )
        residual = function(x) - targets
        is_left = residual * left_signs > 0
        is_same_side = (is_left == is_newest_left) | ~is_active
        dropped, other = np.where(is_same_side, (newest, other), (other, newest))
        dropped_residual, other_residual = np.where(
            is_same_side, (newest_residual, other_residual), (other_residual, newest_residual)
        )
        newest, newest_residual, is_newest_left = x, residual, is_left

        position = (newest - other) / (dropped - other)
        near_rise, far_rise = residual - other_residual, dropped_residual - other_residual
        rise = near_rise / far_rise
        extent = (dropped - newest) / (other - newest) * other_residual / (dropped_residual - residual)
        interpolated = residual / far_rise * (extent + dropped_residual / near_rise)
        is_smooth = (rise**2 < position) & ((1 - rise) ** 2 < 1 - position)
        fractions = np.where(is_smooth, interpolated, 0.5)
        is_converged |= is_smooth & (
            np.abs(fractions * (other - newest)) < np.minimum(min_step, 1e-13 * np.abs(newest))
        )
    return np.where((np.abs(other_residual) < np.abs(newest_residual)) | np.isnan(newest_residual), other, newest)
