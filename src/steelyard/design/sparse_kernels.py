"""Compiled products with chosen columns of a CSC array. The columns are split between threads by their entry counts."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.data.threads import map_on_threads_if_many
from steelyard.jit.arrays import as_kernel_array
from steelyard.jit.decorators import add_reassociated, jitable, kernel
from steelyard.jit.intrinsics import prefetch

_MIN_SPLIT_ENTRIES, _ENTRIES_PER_TASK = 1 << 20, 1 << 22
_MAX_TASK_PAIRS = 4
_PREFETCH_DISTANCE, _PREFETCH_ENTRIES = 4, 64  # columns ahead, and entries of each
_ONE, _TWO, _THREE = np.arange(1, 4, dtype=np.uint64)  # Adding a signed integer would make an index signed.


class ColumnRanges(NamedTuple):
    """The entries of some columns, in the rows from `first_row`. Unsigned indices spare a test for negative ones."""

    rows: Array
    data: Array
    starts: Array
    stops: Array
    first_row: np.uint64

    def take(self, span: slice) -> ColumnRanges:
        return self._replace(starts=self.starts[span], stops=self.stops[span])


@jitable
def _prefetch_column(ranges: ColumnRanges, index: int) -> None:
    """The hardware prefetcher does not anticipate the jump to a later column."""
    index = min(index + _PREFETCH_DISTANCE, len(ranges.starts) - 1)
    if ranges.starts[index] != ranges.stops[index - 1]:
        start = np.intp(ranges.starts[index])
        for entry in range(start, min(np.intp(ranges.stops[index]), start + _PREFETCH_ENTRIES), 16):
            prefetch(np.intp(ranges.rows.ctypes.data) + entry * ranges.rows.itemsize)
            prefetch(np.intp(ranges.data.ctypes.data) + entry * ranges.data.itemsize)
            prefetch(np.intp(ranges.data.ctypes.data) + (entry + 8) * ranges.data.itemsize)


@kernel
def _add_columns(result: Array, ranges: ColumnRanges, coefficients: Array, is_squared: bool) -> None:
    """Four rows are loaded at once. On some processors, a load waits for the address of each earlier store."""
    rows, data, starts, stops, first_row = ranges
    for index in range(len(starts)):
        coefficient = coefficients[index]
        if coefficient == 0:
            continue
        _prefetch_column(ranges, index)
        entry, stop = np.uint64(starts[index]), np.uint64(stops[index])
        while entry + _THREE < stop:
            for row in (rows[entry], rows[entry + _ONE], rows[entry + _TWO], rows[entry + _THREE]):
                result[row - first_row] += coefficient * data[entry] * (data[entry] if is_squared else 1.0)
                entry += _ONE
        for last in range(entry, stop):
            result[rows[last] - first_row] += coefficient * data[last] * (data[last] if is_squared else 1.0)


@kernel
def _sum_columns(result: Array, ranges: ColumnRanges, values: Array) -> None:
    """Two sums halve the latency of the additions. Vector gathers are slower."""
    rows, data, starts, stops, first_row = ranges
    for index in range(len(starts)):
        _prefetch_column(ranges, index)
        entry, stop, even, odd = np.uint64(starts[index]), np.uint64(stops[index]), 0.0, 0.0
        while entry + _ONE < stop:
            even += data[entry] * values[rows[entry] - first_row]
            odd += data[entry + _ONE] * values[rows[entry + _ONE] - first_row]
            entry += _TWO
        if entry < stop:
            even += data[entry] * values[rows[entry] - first_row]
        result[index] = even + odd


@kernel
def _sum_powers(sums: Array, squares: Array, ranges: ColumnRanges, weights: Array) -> None:
    rows, data, starts, stops, first_row = ranges
    for index in range(len(starts)):
        total = square_total = 0.0
        for entry in range(starts[index], stops[index]):
            term = data[entry] * (weights[rows[entry] - first_row] if len(weights) else 1.0)
            total, square_total = add_reassociated(total, term), add_reassociated(square_total, term * data[entry])
        sums[index], squares[index] = total, square_total


@kernel
def _find_row(ranges: ColumnRanges, row: int) -> Array:
    """Return the index of each column's first entry from `row` on, by bisection."""
    result = np.empty(len(ranges.starts), ranges.starts.dtype)
    for index in range(len(result)):
        low, high = np.intp(ranges.starts[index]), np.intp(ranges.stops[index])
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if np.intp(ranges.rows[middle]) < row else (low, middle)
        result[index] = low
    return result


@kernel
def _copy_entries(rows: Array, data: Array, ranges: ColumnRanges, limit: float) -> bool:
    """Return False at the first column that `data` cannot represent. A cast beyond ±`limit` would be undefined."""
    offset = 0
    for index in range(len(ranges.starts)):
        _prefetch_column(ranges, index)
        start, stop = ranges.starts[index], ranges.stops[index]
        source_rows, source_data = ranges.rows[start:stop], ranges.data[start:stop]
        target_rows, target_data, is_exact = rows[offset:], data[offset:], True
        for entry in range(len(source_rows)):
            value = np.float64(source_data[entry])
            target_rows[entry] = source_rows[entry] - ranges.first_row
            target_data[entry] = value if abs(value) <= limit else 0.0
            is_exact &= target_data[entry] == value
        if not is_exact:
            return False
        offset += len(source_rows)
    return True


def copy_ranges(ranges: ColumnRanges, dtype: np.dtype[Any]) -> ColumnRanges | None:
    """Return a contiguous copy with 16-bit row indices and values of `dtype`, or None if that would change a value."""
    limit = float(np.iinfo(dtype).max if dtype.kind == "i" else np.finfo(dtype).max)
    first_values = ranges.data[ranges.starts[ranges.starts < ranges.stops]].astype(np.float64)
    if (first_values.clip(-limit, limit).astype(dtype) != first_values).any():  # This spares compiling the kernel.
        return None
    edges = np.cumulative_sum(ranges.stops - ranges.starts, dtype=ranges.starts.dtype, include_initial=True)
    rows, data = np.empty(edges[-1], np.uint16), np.empty(edges[-1], dtype)
    if not _copy_entries(rows, data, ranges, limit):
        return None
    return ColumnRanges(as_kernel_array(rows), as_kernel_array(data), edges[:-1], edges[1:], np.uint64(0))


def find_ranges(matrix: Any, columns: Array, row_range: range) -> ColumnRanges:
    """`matrix` has sorted indices."""
    starts, rows = (indices.view(f"u{indices.itemsize}") for indices in (matrix.indptr, matrix.indices))
    storage = as_kernel_array(rows), as_kernel_array(matrix.data)
    ranges = ColumnRanges(*storage, starts[columns], starts[columns + 1], np.uint64(row_range.start))
    if row_range.start:
        ranges = ranges._replace(starts=_find_row(ranges, row_range.start))
    return ranges._replace(stops=_find_row(ranges, row_range.stop)) if row_range.stop < matrix.shape[0] else ranges


def split_columns(ranges: ColumnRanges) -> list[slice]:
    """Return one span or an even number. They depend only on the data, so no sum depends on the thread count."""
    ends = np.cumsum(ranges.stops - ranges.starts, dtype=np.int64)
    entry_count = int(ends[-1]) if len(ends) else 0
    if entry_count < _MIN_SPLIT_ENTRIES:
        return [slice(None)]
    task_count = 2 * min(_MAX_TASK_PAIRS, 1 + entry_count // (2 * _ENTRIES_PER_TASK))
    edges = np.searchsorted(ends, np.arange(1, task_count) * entry_count // task_count).tolist()
    return [slice(*span) for span in pairwise([0, *edges, len(ends)])]


def multiply_columns(
    ranges: ColumnRanges, spans: list[slice], row_count: int, coefficients: Array, is_squared: bool = False
) -> Array:
    """Return coefficients·Xᵀ. `is_squared` squares each entry of X."""

    def multiply_span(span: slice) -> Array:
        result = np.zeros((*coefficients.shape[:-1], row_count))
        for line, factors in zip(np.atleast_2d(result), np.atleast_2d(coefficients), strict=True):
            _add_columns(line, ranges.take(span), as_kernel_array(factors[span]), is_squared)
        return result

    results = map_on_threads_if_many(multiply_span, spans)
    total: Array = next(results)
    for result in results:
        total += result
    return total


def sum_columns(ranges: ColumnRanges, spans: list[slice], values: Array) -> Array:
    """Return values·X."""
    result = np.empty((*values.shape[:-1], len(ranges.starts)))

    def sum_span(span: slice) -> None:
        for line, factors in zip(np.atleast_2d(result), np.atleast_2d(values), strict=True):
            _sum_columns(line[span], ranges.take(span), as_kernel_array(factors))

    list(map_on_threads_if_many(sum_span, spans))
    return result


def sum_powers(ranges: ColumnRanges, spans: list[slice], weights: Array | None) -> tuple[Array, Array]:
    """Return Σ w·x and Σ w·x² for each column."""
    sums, squares = np.empty((2, len(ranges.starts)))
    row_weights = as_kernel_array(np.zeros(0) if weights is None else weights)
    list(
        map_on_threads_if_many(
            lambda span: _sum_powers(sums[span], squares[span], ranges.take(span), row_weights), spans
        )
    )
    return sums, squares
