"""The naive forecast errors of many sorted series, in one read of their columns."""

import numpy as np

from steelyard.data.table import Array
from steelyard.jit.decorators import add_reassociated, kernel
from steelyard.jit.intrinsics import prefetch

_PREFETCHED_ROWS = 256


@kernel
def summarise_series(
    ids: Array,
    times: Array,
    values: Array,
    rows: tuple[int, int],
    lag: int,
    is_squared: bool,
    steps: tuple[float, float],
) -> tuple[Array, Array]:
    """Return the first row and the mean error of each run of equal `ids` that starts in the range `rows`.

    The mean is NaN for a run with at most `lag` rows, or with a time step outside the range `steps`.
    """
    start, stop = rows
    min_step, max_step = steps
    starts, means = np.empty(stop - start, np.int64), np.empty(stop - start)
    while 0 < start < stop and ids[start] == ids[start - 1]:
        start += 1
    count = 0
    while start < stop:
        remaining_ids, length = ids[start:], 1
        while length < len(remaining_ids) and remaining_ids[length] == remaining_ids[0]:
            length += 1
        earlier_times, later_times, even_count = times[start:], times[start + 1 : start + length], 0
        for row in range(len(later_times)):
            step = later_times[row] - earlier_times[row]
            even_count += (step >= min_step) & (step <= max_step)
        earlier, later, total = values[start:], values[start + lag : start + length], 0.0
        for row in range(len(later)):
            error = later[row] - earlier[row]
            total = add_reassociated(total, error * error if is_squared else abs(error))
        starts[count] = start
        means[count] = total / len(later) if length > lag and even_count == length - 1 else np.nan
        count += 1
        start += length
    return starts[:count].copy(), means[:count].copy()


@kernel
def measure_series(codes: Array, times: Array, spans: Array) -> None:
    """Update each series' row of `spans`, which holds its first time, its last time and its length."""
    for row in range(len(codes)):
        code, time = np.uintp(codes[row]), float(times[row])
        spans[code, 0], spans[code, 1] = min(spans[code, 0], time), max(spans[code, 1], time)
        spans[code, 2] += 1


@kernel
def scatter_rows(
    codes: Array, times: Array, values: Array, grids: Array, sorted_times: Array, sorted_values: Array
) -> None:
    """Sort evenly spaced series in linear time, by interpolating each row's position from its time.

    A row of `grids` holds a series' first time, its rows per unit of time, and its first position plus ½. Two rows at
    one position leave another unwritten.
    """
    positions, address = np.empty(_PREFETCHED_ROWS, np.intp), np.intp(sorted_times.ctypes.data)
    for start in range(0, len(codes), _PREFETCHED_ROWS):
        row_count = min(_PREFETCHED_ROWS, len(codes) - start)
        for index in range(row_count):
            code = np.uintp(codes[start + index])
            position = grids[code, 2] + (float(times[start + index]) - grids[code, 0]) * grids[code, 1]
            positions[index] = int(position) if 0 <= position < len(sorted_times) else -1  # false for a missing time
            prefetch(address + sorted_times.strides[0] * positions[index])
        for index in range(row_count):
            if positions[index] >= 0:
                sorted_times[positions[index]] = times[start + index]
                sorted_values[positions[index]] = values[start + index]
