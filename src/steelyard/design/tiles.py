"""Building blocks of the kernels, which read a design in tiles of a few hundred rows.

A tile is transposed: it has one line for each column. It stays in the cache while the next rows are prefetched. A panel
is a run of consecutive tiles that is prefetched together.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.jit.arrays import allocate_aligned, as_kernel_array
from steelyard.jit.decorators import jitable, jitable_fastmath
from steelyard.jit.intrinsics import FLOAT_BYTES, cast_to_pointer, prefetch
from steelyard.jit.simd import (
    LANE_COUNT,
    REGISTER_COUNT,
    add_horizontal_sums,
    broadcast,
    load_masked_vector,
    load_transposed,
    load_vector,
    store_vector,
)

TILE_ROWS = 256
_RESIDENT_LINES = 8  # stay in the L1 cache, while the other lines of a wide tile are read from L2
_PANEL_CELLS = 50_000  # Long sequential reads are twice as fast, but a panel must fit in the cache.
_MAX_PANEL_TILES = 8
_BLOCK_LINES = REGISTER_COUNT // 8  # by four other lines, so that half of the registers are accumulators

type Vector4 = tuple[Any, Any, Any, Any]


class TileSource(NamedTuple):
    """The memory layout of a matrix. In either storage order, a panel is one contiguous segment per column."""

    addresses: Array  # of the first panel's segments
    row_stride: int  # in bytes
    panel_tiles: int
    row_major: Array  # the matrix if it is stored by rows, else empty


def build_column_source(addresses: Array) -> TileSource:
    """The caller must keep the columns at `addresses` alive."""
    panel_tiles = min(_MAX_PANEL_TILES, max(1, _PANEL_CELLS // (TILE_ROWS * max(len(addresses), 1))))
    return TileSource(addresses, FLOAT_BYTES, panel_tiles, as_kernel_array(np.zeros((0, 0))))


def build_row_major_source(matrix: Array) -> TileSource:
    """Reads are sequential anyway, so a panel is one tile."""
    row_major, width = as_kernel_array(matrix), matrix.shape[1]
    return TileSource(row_major.ctypes.data + _get_chunk_offsets(width), FLOAT_BYTES * width, 1, row_major)


@lru_cache(maxsize=16)  # `arange` releases the GIL, and another thread of the pass then keeps it.
def _get_chunk_offsets(width: int) -> Array:
    return FLOAT_BYTES * TILE_ROWS * np.arange(width)


def allocate_tile(line_count: int) -> Array:
    """Return zeros, with the line count rounded up to a multiple of four."""
    padded_count = line_count + -line_count % 4
    line_length = TILE_ROWS + 8  # A power of two would map every line to the same cache sets.
    return allocate_aligned(padded_count * line_length).reshape(padded_count, line_length)


@jitable
def get_column_pointer(source: TileSource, column: int, start: int) -> Any:
    return cast_to_pointer(source.addresses[column] + start * source.row_stride)


@jitable
def load_tile(tile: Array, source: TileSource, start: int, row_count: int, first_column: int) -> None:
    """Copy the columns from `first_column` on. The lines before it may be overwritten."""
    rows, width = source.row_major[start : start + row_count], len(source.addresses)
    if not len(rows):
        for column in range(first_column, width):
            line, values = tile[column], get_column_pointer(source, column, start)
            for row in range(row_count):
                line[row] = values[row]
    elif min(row_count, width) < LANE_COUNT:
        for row in range(row_count):
            for column in range(width):
                tile[column, row] = rows[row, column]
    else:
        for row in range(0, row_count, LANE_COUNT):
            for column in range(first_column, width, LANE_COUNT):  # The last square overlaps the previous one.
                square_row, square_column = min(row, row_count - LANE_COUNT), min(column, width - LANE_COUNT)
                square = load_transposed(rows, square_row, square_column)
                for lane in range(LANE_COUNT):
                    store_vector(tile, square_column + lane, square_row, square[lane])


@jitable
def locate_prefetch(source: TileSource, start: int, chunk: int) -> Any:
    """Return the address of a chunk of the next panel. The tile at row `start` prefetches one chunk per column."""
    if chunk >= len(source.addresses):
        return np.intp(source.addresses.ctypes.data)  # already cached
    panel, tile_index = divmod(start // TILE_ROWS, source.panel_tiles)
    segment, chunk_index = divmod(tile_index * len(source.addresses) + chunk, source.panel_tiles)
    panel_offset = (panel + 1) * source.panel_tiles * TILE_ROWS * source.row_stride
    return source.addresses[segment] + panel_offset + chunk_index * FLOAT_BYTES * TILE_ROWS


@jitable_fastmath
def compute_dot(left: Array, right: Array, length: int) -> float:
    total = 0.0
    for index in range(length):
        total += left[index] * right[index]
    return total


@jitable
def load_within_row(matrix: Array, row: int, column: int) -> Any:
    """A masked load is slower on AVX2, and is emulated on ARM, so only the last vector of a row uses one."""
    if column + LANE_COUNT <= matrix.shape[1]:
        return load_vector(matrix, row, column)
    return load_masked_vector(matrix, row, column)


@jitable
def load_four_lines(tile: Array, line: int, row: int) -> Vector4:
    return (
        load_vector(tile, line, row),
        load_vector(tile, line + 1, row),
        load_vector(tile, line + 2, row),
        load_vector(tile, line + 3, row),
    )


@jitable
def load_strip(matrix: Array, row: int, column: int) -> Vector4:
    return (
        load_vector(matrix, row, column),
        load_vector(matrix, row, column + LANE_COUNT),
        load_vector(matrix, row, column + 2 * LANE_COUNT),
        load_vector(matrix, row, column + 3 * LANE_COUNT),
    )


@jitable
def store_strip(matrix: Array, row: int, column: int, strip: Vector4) -> None:
    store_vector(matrix, row, column, strip[0])
    store_vector(matrix, row, column + LANE_COUNT, strip[1])
    store_vector(matrix, row, column + 2 * LANE_COUNT, strip[2])
    store_vector(matrix, row, column + 3 * LANE_COUNT, strip[3])


@jitable
def multiply_add(sums: Vector4, factor: Any, values: Vector4) -> Vector4:
    return (
        sums[0] + factor * values[0],
        sums[1] + factor * values[1],
        sums[2] + factor * values[2],
        sums[3] + factor * values[3],
    )


@jitable
def add_outer_product(sums: Any, factors: Any, values: Vector4) -> Any:
    """Update 3 × 4 accumulators. With `factors` and one of `values` at a time, they fit in 16 registers."""
    (a, b, c), (x, y, z) = sums, factors
    a0, b0, c0 = a[0] + x * values[0], b[0] + y * values[0], c[0] + z * values[0]
    a1, b1, c1 = a[1] + x * values[1], b[1] + y * values[1], c[1] + z * values[1]
    a2, b2, c2 = a[2] + x * values[2], b[2] + y * values[2], c[2] + z * values[2]
    a3, b3, c3 = a[3] + x * values[3], b[3] + y * values[3], c[3] + z * values[3]
    return (a0, a1, a2, a3), (b0, b1, b2, b3), (c0, c1, c2, c3)


@jitable
def clear_padding(tile: Array, row_count: int) -> None:
    """Zero the rows from `row_count` to the next multiple of 8, which is a whole number of vectors."""
    for row in range(row_count, row_count + -row_count % 8):
        for line in range(len(tile)):
            tile[line, row] = 0


@jitable
def _accumulate_triangle(products: Array, tile: Array, line: int, row_count: int, prefetch_address: int) -> None:
    """Add the ten distinct products of four lines with each other."""
    zero = broadcast(0.0)
    aa = ba = bb = ca = cb = cc = zero
    last = (zero, zero, zero, zero)
    for row in range(0, row_count, LANE_COUNT):
        prefetch(prefetch_address + FLOAT_BYTES * row)
        a, b, c, d = values = load_four_lines(tile, line, row)
        aa, ba, bb, ca, cb, cc = aa + a * a, ba + b * a, bb + b * b, ca + c * a, cb + c * b, cc + c * c
        last = multiply_add(last, d, values)
    add_horizontal_sums(products, line, line, (aa, zero, zero, zero))
    add_horizontal_sums(products, line + 1, line, (ba, bb, zero, zero))
    add_horizontal_sums(products, line + 2, line, (ca, cb, cc, zero))
    add_horizontal_sums(products, line + 3, line, last)


@jitable
def accumulate_products(products: Array, tile: Array, source: TileSource, start: int, row_count: int) -> None:
    """Add tile·tileᵀ to the lower triangle of `products`, with register blocking (Goto and van de Geijn 2008).

    BLAS is tuned for square matrices, and is slower on tall, narrow ones. Prefetches are spread over the blocks.
    """
    clear_padding(tile, row_count)
    line_count, zero = min(len(tile), len(source.addresses) + 2), broadcast(0.0)  # Any other lines are padding.
    block_count = (line_count * (line_count - 4) // _BLOCK_LINES + 2 * line_count) // 8
    chunk, progress, address = 0, 0, 0
    for first in range(0, line_count, _RESIDENT_LINES):
        end = min(first + _RESIDENT_LINES, line_count)
        for j in range(0, end, 4):
            for i in range(max(first, j), end, _BLOCK_LINES):
                if j < i < j + 4:  # a part of the triangle
                    continue
                progress += len(source.addresses)
                if chunk * block_count < progress:
                    address = locate_prefetch(source, start, chunk)
                    chunk += 1
                if i == j:
                    _accumulate_triangle(products, tile, j, row_count, address)
                    continue
                sums0 = sums1 = sums2 = sums3 = (zero, zero, zero, zero)
                for row in range(0, row_count, LANE_COUNT):
                    prefetch(address + FLOAT_BYTES * row)
                    values = load_four_lines(tile, j, row)
                    sums0 = multiply_add(sums0, load_vector(tile, i, row), values)
                    sums1 = multiply_add(sums1, load_vector(tile, i + 1, row), values)
                    if _BLOCK_LINES == 4:
                        sums2 = multiply_add(sums2, load_vector(tile, i + 2, row), values)
                        sums3 = multiply_add(sums3, load_vector(tile, i + 3, row), values)
                add_horizontal_sums(products, i, j, sums0)
                add_horizontal_sums(products, i + 1, j, sums1)
                if _BLOCK_LINES == 4:
                    add_horizontal_sums(products, i + 2, j, sums2)
                    add_horizontal_sums(products, i + 3, j, sums3)


@jitable
def symmetrize_lower(matrix: Array) -> None:
    """Copy the lower triangle to the upper one."""
    for row in range(len(matrix)):
        for column in range(row):
            matrix[column, row] = matrix[row, column]
