"""The products of a tile's rows with coefficients, and with a value for each row.

The matrix is read in place. Prefetches are spread evenly over the loops, because a burst of them stalls the processor.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from steelyard.data.table import Array
from steelyard.design.tiles import (
    TILE_ROWS,
    TileSource,
    Vector4,
    allocate_tile,
    get_column_pointer,
    load_four_lines,
    load_within_row,
    locate_prefetch,
    multiply_add,
)
from steelyard.jit.decorators import add_reassociated, jitable
from steelyard.jit.intrinsics import CACHE_LINE_BYTES, FLOAT_BYTES, cast_to_pointer, prefetch
from steelyard.jit.simd import LANE_COUNT, add_horizontal_sums, broadcast, load_vector, store_vector

_OVERRUN_ROWS = 8  # A vector has at most this many lanes.

type _RowLocation = tuple[Any, Any, int, int]  # the addresses of the matrix and of `last_rows`, `leading_count`, width


class TileState(NamedTuple):
    """A design, its coefficients and work arrays. From `coefficients` on, they have a row for each output.

    A row of zeros makes the number of outputs even.
    """

    source: TileSource
    leading_count: int  # the rows of a row-major source that a vector can overrun without leaving the matrix
    last_rows: Array  # a copy of the others, and then zeros
    coefficients: Array  # padded with zeros, and then the constant in the last column
    gradient: Array  # in the same layout
    eta: Array
    slopes: Array  # weighted

    def get_augmented_gradient(self, output_count: int) -> Array:
        gradient = self.gradient[:output_count]
        return np.concatenate([gradient[:, : len(self.source.addresses)], gradient[:, -1:]], axis=1)


def build_tile_state(source: TileSource, augmented: Array) -> TileState:
    """Each row of `augmented` holds the coefficients of the columns, and then the constant."""
    width, output_count = len(source.addresses), len(augmented)
    padded_width = width + -width % 8 + 8  # whole vectors, and whole groups of four columns
    padded_count = output_count + output_count % 2
    coefficients, gradient = np.zeros((2, padded_count, padded_width))
    coefficients[:output_count, :width], coefficients[:output_count, -1] = augmented[:, :-1], augmented[:, -1]
    lines = allocate_tile(2 * padded_count)
    eta, slopes = lines[:padded_count], lines[padded_count:]
    leading_count = max(len(source.row_major) - _OVERRUN_ROWS, 0) // 4 * 4
    rows = source.row_major[leading_count:]
    last_rows = np.zeros((3 * _OVERRUN_ROWS, rows.shape[1]))
    last_rows[: len(rows)] = rows
    return TileState(source, leading_count, last_rows, coefficients, gradient, eta, slopes)


@jitable
def predict_tile(state: TileState, start: int, row_count: int) -> None:
    """Write the linear predictor of the only output to `eta`."""
    constant = state.coefficients[0, -1]
    for row in range(TILE_ROWS):
        state.eta[0, row] = constant
    if len(state.source.row_major):
        _predict_from_rows(state, start, row_count)
    else:
        _predict_from_columns(state, start, row_count)


@jitable
def accumulate_gradient(state: TileState, start: int, row_count: int) -> None:
    """Add Σ slopes·[x, 1] to the `gradient` of the only output."""
    add_constant_gradient(state, 0, row_count)
    if len(state.source.row_major):
        _accumulate_from_rows(state, start, row_count)
    else:
        _accumulate_from_columns(state, start, row_count)


@jitable
def add_constant_gradient(state: TileState, output: int, row_count: int) -> None:
    """Also zero the slopes after `row_count`, which a vector may overrun."""
    total = 0.0
    for row in range(row_count):
        total = add_reassociated(total, state.slopes[output, row])
    state.gradient[output, -1] += total
    for row in range(row_count, TILE_ROWS):
        state.slopes[output, row] = 0


@jitable
def _broadcast_four(matrix: Array, column: int) -> Vector4:
    return (
        broadcast(matrix[0, column]),
        broadcast(matrix[0, column + 1]),
        broadcast(matrix[0, column + 2]),
        broadcast(matrix[0, column + 3]),
    )


@jitable
def _combine_four(values: Vector4, factors: Vector4) -> Any:
    return values[0] * factors[0] + values[1] * factors[1] + values[2] * factors[2] + values[3] * factors[3]


@jitable
def _view_column(source: TileSource, column: int, start: int, row_count: int) -> Array:
    """Return the tile's part of a column as a matrix of one row. An index beyond the last column repeats it."""
    pointer = get_column_pointer(source, min(column, len(source.addresses) - 1), start)
    return numba.carray(pointer, (1, row_count))  # type: ignore[no-any-return]


@jitable
def _view_four_columns(source: TileSource, column: int, start: int, row_count: int) -> Vector4:
    return (
        _view_column(source, column, start, row_count),
        _view_column(source, column + 1, start, row_count),
        _view_column(source, column + 2, start, row_count),
        _view_column(source, column + 3, start, row_count),
    )


@jitable
def _load_four_columns(columns: Vector4, row: int, prefetch_addresses: tuple[int, int]) -> Vector4:
    """Also prefetch half as many bytes."""
    prefetch(prefetch_addresses[0] + FLOAT_BYTES * row)
    prefetch(prefetch_addresses[1] + FLOAT_BYTES * row)
    return (
        load_within_row(columns[0], 0, row),
        load_within_row(columns[1], 0, row),
        load_within_row(columns[2], 0, row),
        load_within_row(columns[3], 0, row),
    )


@jitable
def _predict_from_columns(state: TileState, start: int, row_count: int) -> None:
    source, eta = state.source, state.eta
    for column in range(0, len(source.addresses), 4):
        columns = _view_four_columns(source, column, start, row_count)
        addresses = locate_prefetch(source, start, column), locate_prefetch(source, start, column + 1)
        coefficients = _broadcast_four(state.coefficients, column)
        for row in range(0, row_count, LANE_COUNT):
            terms = _combine_four(_load_four_columns(columns, row, addresses), coefficients)
            store_vector(eta, 0, row, load_vector(eta, 0, row) + terms)


@jitable
def _accumulate_from_columns(state: TileState, start: int, row_count: int) -> None:
    source, zero = state.source, broadcast(0.0)
    for column in range(0, len(source.addresses), 4):
        columns = _view_four_columns(source, column, start, row_count)
        addresses = locate_prefetch(source, start, column + 2), locate_prefetch(source, start, column + 3)
        sums = (zero, zero, zero, zero)
        for row in range(0, row_count, LANE_COUNT):
            x = _load_four_columns(columns, row, addresses)
            sums = multiply_add(sums, load_vector(state.slopes, 0, row), x)
        add_horizontal_sums(state.gradient, 0, column, sums)


@jitable
def _locate_rows(state: TileState) -> _RowLocation:
    """Return plain integers for `_view_four_rows`. Arrays would cost it reference counts."""
    source = state.source
    return source.addresses[0], np.intp(state.last_rows.ctypes.data), state.leading_count, len(source.addresses)


@jitable
def _view_four_rows(location: _RowLocation, row: int) -> Array:
    """Masked loads would double the time on narrow rows. Lanes that overrun a row meet coefficients of zero."""
    address, last_address, leading_count, width = location
    if row >= leading_count:
        address, row = last_address, row - leading_count
    return numba.carray(cast_to_pointer(address + FLOAT_BYTES * width * row), (4, width))  # type: ignore[no-any-return]


@jitable
def _load_four_rows(rows: Array, column: int, prefetch_address: int) -> Vector4:
    """Also prefetch half as many bytes."""
    for offset in range(0, 2 * LANE_COUNT * FLOAT_BYTES, CACHE_LINE_BYTES):
        prefetch(prefetch_address + 2 * FLOAT_BYTES * column + offset)
    return load_four_lines(rows, 0, column)


@jitable
def _predict_from_rows(state: TileState, start: int, row_count: int) -> None:
    location, zero = _locate_rows(state), broadcast(0.0)
    for row in range(0, row_count, 4):
        rows, sums = _view_four_rows(location, start + row), (zero, zero, zero, zero)
        address = location[0] + (start + TILE_ROWS + row // 2) * state.source.row_stride
        for column in range(0, rows.shape[1], LANE_COUNT):
            x = _load_four_rows(rows, column, address)
            sums = multiply_add(sums, load_vector(state.coefficients, 0, column), x)
        add_horizontal_sums(state.eta, 0, row, sums)


@jitable
def _accumulate_from_rows(state: TileState, start: int, row_count: int) -> None:
    location, gradient = _locate_rows(state), state.gradient
    for row in range(0, row_count, 4):
        rows, slopes = _view_four_rows(location, start + row), _broadcast_four(state.slopes, row)
        address = location[0] + (start + (3 * TILE_ROWS + row) // 2) * state.source.row_stride
        for column in range(0, rows.shape[1], LANE_COUNT):
            x = _load_four_rows(rows, column, address)
            store_vector(gradient, 0, column, load_vector(gradient, 0, column) + _combine_four(x, slopes))
