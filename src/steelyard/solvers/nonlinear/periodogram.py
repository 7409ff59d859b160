"""Starts for the frequency of a sinusoid, from the peaks of a periodogram (Schuster, 1898).

The objective has a local minimum about every 1/range in frequency, so random starts rarely find the global one.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.expressions.evaluate import evaluate
from steelyard.problems.nonlinear.oscillations import Oscillation

_OVERSAMPLING = 8  # frequencies per 1/range: a peak is then within 1/16 of a cycle over the whole range
_MAX_GRID_SIZE = 1 << 22  # of the FFT


def find_peak_frequencies(x: Array, values: Array, weights: Array, peak_count: int, sampled_share: float) -> Array:
    """Return the angular frequencies of the highest peaks in the periodogram of `values`, less their linear trend.

    `x` may be unevenly spaced: values are binned on a finer regular grid for one FFT, as in Press and Rybicki (1989).
    `sampled_share` is the share of all records that `x` holds.
    """
    spacings = np.diff(np.unique(x))
    if len(spacings) < 2 or not np.isfinite([spacings.sum(), values.sum()]).all():
        return np.zeros(0)
    # Uneven samples resolve frequencies above the Nyquist frequency of their mean spacing. The smallest spacing is the
    # limit, since samples on a lattice have exact aliases beyond it.
    spacing = max(spacings.min(), np.quantile(spacings, 0.25) * sampled_share)
    positions = (x - x.min()) / np.ptp(x)
    max_cycles = np.ptp(x) / spacing / 2
    # Four cells to the shortest period, on a grid padded with zeros to `_OVERSAMPLING` times the range.
    grid_size = min(_MAX_GRID_SIZE, 1 << int(np.ceil(np.log2(4 * _OVERSAMPLING * max_cycles))))
    cell_count = grid_size // _OVERSAMPLING
    trend_basis, root_weights = np.column_stack([np.ones(len(x)), positions]), np.sqrt(weights)
    trend = trend_basis @ np.linalg.lstsq(trend_basis * root_weights[:, None], values * root_weights)[0]
    grid = np.bincount(np.rint(positions * cell_count).astype(np.intp), weights * (values - trend))
    amplitudes = np.abs(np.fft.rfft(grid, grid_size)[: int(max_cycles * _OVERSAMPLING) + 1])
    is_peak = (amplitudes[1:] > amplitudes[:-1]) & (amplitudes[1:] >= np.append(amplitudes[2:], 0))
    peaks = 1 + np.flatnonzero(is_peak)
    highest = peaks[np.argsort(-amplitudes[peaks], kind="stable")[:peak_count]]
    return np.asarray(2 * np.pi * highest / (_OVERSAMPLING * np.ptp(x)))


def set_frequencies(
    oscillation: Oscillation, params: tuple[str, ...], points: Array, frequencies: Array, inputs: dict[str, float]
) -> Array:
    """Return `points` with the given angular frequencies, and phases spread over the circle at the row `inputs`."""
    points = points.copy()
    row: Any = SimpleNamespace(numbers=inputs)

    def evaluate_at(tree: Any, trial_points: Array) -> Array:
        return np.array(evaluate(tree, row, dict(zip(params, trial_points.T, strict=True))))

    # The frequency is taken to be a power of its parameter, as w, 2*pi*f and 2*pi/period are.
    index = oscillation.frequency_index
    points[:, index] = 1.0
    at_one = evaluate_at(oscillation.angular_frequency, points)
    points[:, index] = 2.0
    power = np.log2(evaluate_at(oscillation.angular_frequency, points) / at_one)
    points[:, index] = (frequencies / np.abs(at_one)) ** (1 / power)
    if oscillation.phase_index is not None:
        golden_angle = np.pi * (3 - np.sqrt(5))  # any run of its multiples covers the circle evenly
        phases = (golden_angle * np.arange(len(points))) % (2 * np.pi) - np.pi
        change = phases - evaluate_at(oscillation.argument, points)
        points[:, oscillation.phase_index] += change / evaluate_at(oscillation.phase_coefficient, points)
    return points
