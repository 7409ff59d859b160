"""Compiled products of a row-major matrix with a batch of a few vectors, in one read of the matrix.

BLAS first copies the matrix into panels, which for so few vectors takes longer than the arithmetic.
"""

import numpy as np

from steelyard.data.table import Array
from steelyard.design.tiles import add_outer_product, load_strip, store_strip
from steelyard.jit.arrays import allocate_aligned, as_kernel_array
from steelyard.jit.decorators import kernel
from steelyard.jit.intrinsics import CACHE_LINE_BYTES, FLOAT_BYTES, prefetch
from steelyard.jit.simd import LANE_COUNT, add_horizontal_sums, broadcast, load_vector

_GROUP_SIZE = 3  # vectors of the batch, each with four accumulators: 12 of 16 registers
_STRIP_COLUMNS = 4 * LANE_COUNT
_PANEL_ROWS = 16  # that are read side by side
_MIN_WIDE_COLUMNS = 4096  # Each such row is a stream of its own, and memory serves 8 streams faster than 16.
_PREFETCH_COLUMNS = 128


@kernel
def _accumulate_row_sums(result: Array, matrix: Array, values: Array) -> None:
    """`values` is rows × vectors. Columns after the last whole strip are skipped."""
    row_count, width = matrix.shape
    distance = min(width, _PREFETCH_COLUMNS)
    panel_rows = _PANEL_ROWS if width < _MIN_WIDE_COLUMNS else _PANEL_ROWS // 2
    for start in range(0, row_count, panel_rows):
        stop = min(start + panel_rows, row_count)
        for column in range(0, width - width % _STRIP_COLUMNS, _STRIP_COLUMNS):
            ahead = column + distance  # Beyond the end of a row, prefetching continues in the next panel.
            address = np.intp(matrix.ctypes.data) + FLOAT_BYTES * (ahead + (ahead >= width) * (panel_rows - 1) * width)
            for line in range(0, len(result), _GROUP_SIZE):
                sums = (
                    load_strip(result, line, column),
                    load_strip(result, line + 1, column),
                    load_strip(result, line + 2, column),
                )
                for row in range(start, stop):
                    for offset in range(0, FLOAT_BYTES * _STRIP_COLUMNS, CACHE_LINE_BYTES):
                        prefetch(address + FLOAT_BYTES * row * width + offset)
                    factors = (
                        broadcast(values[row, line]),
                        broadcast(values[row, line + 1]),
                        broadcast(values[row, line + 2]),
                    )
                    sums = add_outer_product(sums, factors, load_strip(matrix, row, column))
                store_strip(result, line, column, sums[0])
                store_strip(result, line + 1, column, sums[1])
                store_strip(result, line + 2, column, sums[2])


@kernel
def _accumulate_row_products(result: Array, matrix: Array, coefficients: Array) -> None:
    """The width of `result` is a multiple of 4, and that of `coefficients` a multiple of the lane count."""
    zero, last_row, width = broadcast(0.0), len(matrix) - 1, matrix.shape[1]
    step = max(1, 4 * FLOAT_BYTES * _GROUP_SIZE // len(result) + 1)  # spreads the next rows' prefetches over the groups
    for row in range(0, len(matrix), 4):
        second, third, fourth = min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row)
        address = np.intp(matrix.ctypes.data) + FLOAT_BYTES * (row + 4) * width
        for line in range(0, len(result), _GROUP_SIZE):
            sums = ((zero, zero, zero, zero), (zero, zero, zero, zero), (zero, zero, zero, zero))
            for column in range(0, coefficients.shape[1], LANE_COUNT):
                prefetch(address)
                address += step * LANE_COUNT
                factors = (
                    load_vector(coefficients, line, column),
                    load_vector(coefficients, line + 1, column),
                    load_vector(coefficients, line + 2, column),
                )
                values = (
                    load_vector(matrix, row, column),
                    load_vector(matrix, second, column),
                    load_vector(matrix, third, column),
                    load_vector(matrix, fourth, column),
                )
                sums = add_outer_product(sums, factors, values)
            add_horizontal_sums(result, line, row, sums[0])
            add_horizontal_sums(result, line + 1, row, sums[1])
            add_horizontal_sums(result, line + 2, row, sums[2])


def _allocate_groups(vector_count: int, length: int) -> Array:
    padded_count = vector_count + -vector_count % _GROUP_SIZE
    return allocate_aligned(padded_count * length).reshape(padded_count, length)


def multiply_left(values: Array, matrix: Array) -> Array:
    """Return values·matrix."""
    width = matrix.shape[1] - matrix.shape[1] % _STRIP_COLUMNS
    result = _allocate_groups(len(values), matrix.shape[1] + -matrix.shape[1] % LANE_COUNT)
    transposed = np.zeros((len(matrix), len(result)))
    transposed[:, : len(values)] = values.T
    _accumulate_row_sums(result, as_kernel_array(matrix), transposed)
    result = result[: len(values), : matrix.shape[1]]
    result[:, width:] = values @ matrix[:, width:]
    return result


def multiply_transposed(coefficients: Array, matrix: Array) -> Array:
    """Return coefficients·matrixᵀ."""
    count, width = len(coefficients), matrix.shape[1] - matrix.shape[1] % LANE_COUNT
    padded, result = _allocate_groups(count, width), _allocate_groups(count, len(matrix) + -len(matrix) % 4)
    padded[:count] = coefficients[:, :width]
    _accumulate_row_products(result, as_kernel_array(matrix), padded)
    result = result[:count, : len(matrix)]
    if width < matrix.shape[1]:
        result += coefficients[:, width:] @ matrix[:, width:].T
    return result
