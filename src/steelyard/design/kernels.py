"""Compiled products of a term matrix: with itself, with coefficients, and with a value for each row."""

import numpy as np

from steelyard.data.table import Array
from steelyard.design.packed_gram import compute_packed_gram
from steelyard.design.tiles import (
    TILE_ROWS,
    TileSource,
    accumulate_products,
    allocate_tile,
    compute_dot,
    get_column_pointer,
    load_tile,
    symmetrize_lower,
)
from steelyard.execution.digest import PartialHashes
from steelyard.execution.digest_kernels import hash_float, hash_vector
from steelyard.jit.arrays import as_kernel_array, broadcast_to_rows
from steelyard.jit.decorators import jitable, kernel
from steelyard.jit.simd import LANE_COUNT, REGISTER_COUNT, load_transposed, load_vector, store_vector

_MAX_COPIED_CELLS = 1 << 19
# Below these widths, for separate columns and for a row-major matrix, tiles are faster. With 32 registers they need few
# loads, and stay so for as long as a tile fits in the L2 cache.
_MIN_PACKED_WIDTHS = (100, 32) if REGISTER_COUNT == 16 else (384, 384)
_SEGMENT_ROWS = 4096  # read from one column at a time: long enough for the hardware prefetcher


@jitable
def _scale_squares(tile: Array, rows: Array, shift: Array, multipliers: Array, states: Array | None) -> None:
    """Transpose, hash and scale the whole squares of a row-major tile, with one load and one store for each value."""
    width = len(shift)
    for row in range(0, len(rows), LANE_COUNT):
        root_weights = load_vector(tile, width, row)
        if states is not None:
            row_states = load_vector(states, 0, row)
        for column in range(0, width - width % LANE_COUNT, LANE_COUNT):
            square = load_transposed(rows, row, column)
            for lane in range(LANE_COUNT):
                index = np.uintp(column + lane)
                if states is not None:
                    row_states = row_states + hash_vector(square[lane]) * multipliers[index]
                store_vector(tile, column + lane, row, (square[lane] - shift[index]) * root_weights)
        if states is not None:
            store_vector(states, 0, row, row_states)


@kernel
def _accumulate_gram(
    products: Array, tile: Array, source: TileSource, shift: Array, weights: Array, target: Array, hashes: PartialHashes
) -> None:
    width = len(shift)
    for start in range(0, len(weights), TILE_ROWS):
        row_count = min(TILE_ROWS, len(weights) - start)
        tile_hashes, tile_weights, tile_target = hashes.states[start:], weights[start:], target[start:]
        root_weights, target_line = tile[width], tile[width + 1]
        for row in range(row_count):
            root_weights[row] = np.sqrt(tile_weights[row])
            target_line[row] = root_weights[row] * tile_target[row]
        rows = source.row_major[start : start + row_count]
        fused_width = width - width % LANE_COUNT if len(rows) and not row_count % LANE_COUNT else 0
        load_tile(tile, source, start, row_count, fused_width)
        if fused_width and len(tile_hashes):
            _scale_squares(tile, rows, shift, hashes.multipliers, tile_hashes[np.newaxis])
        elif fused_width:
            _scale_squares(tile, rows, shift, hashes.multipliers, None)
        for column in range(fused_width, width):
            line, center, multiplier = tile[column], shift[column], hashes.multipliers[column]
            if multiplier:
                for row in range(row_count):
                    tile_hashes[row] += hash_float(line[row]) * multiplier
                    line[row] = (line[row] - center) * root_weights[row]
            else:
                for row in range(row_count):
                    line[row] = (line[row] - center) * root_weights[row]
        accumulate_products(products, tile, source, start, row_count)
    symmetrize_lower(products)


def compute_gram(
    source: TileSource,
    row_count: int,
    shift: Array,
    weights: Array | None,
    target: Array | None,
    hashes: PartialHashes | None,
) -> Array:
    """Return the weighted cross-products of [X − shift, 1, target], and add the columns of X to `hashes`."""
    size = len(shift) + 2
    records = broadcast_to_rows(weights, row_count, 1.0), broadcast_to_rows(target, row_count)
    if hashes is None:
        hashes = PartialHashes(np.zeros(0, dtype=np.uint64), np.zeros(len(shift), dtype=np.uint64))
    if len(shift) >= _MIN_PACKED_WIDTHS[bool(len(source.row_major))]:
        products = compute_packed_gram(source, shift, records, hashes)
    else:
        tile = allocate_tile(size)
        products = np.zeros((len(tile), len(tile)))
        _accumulate_gram(products, tile, source, as_kernel_array(shift), *records, hashes)
    return products[:size, :size]


@kernel
def _accumulate_column_sums(sums: Array, squares: Array, rows: Array, center: Array, weights: Array) -> None:
    for row in range(len(rows)):
        values, weight = rows[row], weights[row]
        for column in range(len(center)):
            deviation = values[column] - center[column]
            sums[column] += weight * deviation
            squares[column] += weight * deviation * deviation


def compute_column_sums(array: Array, center: Array, weights: Array) -> tuple[Array, Array]:
    """Return Σ w·(x − center) and Σ w·(x − center)² for each column."""
    sums, squares = np.zeros((2, len(center)))
    step = max(1, _MAX_COPIED_CELLS // max(len(center), 1))  # a column-major array is copied
    for span in (slice(start, start + step) for start in range(0, len(array), step)):
        arguments = map(as_kernel_array, (array[span], center, weights[span]))
        _accumulate_column_sums(sums, squares, *arguments)
    return sums, squares


@kernel
def multiply_narrow(rows: Array, coefficients: Array) -> Array:
    """Return rows·coefficients. BLAS is slower where the rows are short."""
    result = np.empty(len(rows))
    for row in range(len(rows)):
        total = 0.0
        for column in range(len(coefficients)):
            total += rows[row, column] * coefficients[column]
        result[row] = total
    return result


@kernel
def _accumulate_matvec(result: Array, source: TileSource, coefficients: Array) -> None:
    for start in range(0, result.shape[1], _SEGMENT_ROWS):
        row_count = min(_SEGMENT_ROWS, result.shape[1] - start)
        for column in range(coefficients.shape[1]):
            values = get_column_pointer(source, column, start)
            for output in range(len(result)):
                line, coefficient = result[output, start:], coefficients[output, column]
                for row in range(row_count):
                    line[row] += coefficient * values[row]


def compute_matvec(source: TileSource, row_count: int, coefficients: Array) -> Array:
    """Return coefficients·Xᵀ, for a `source` of separate columns."""
    result = np.zeros((*coefficients.shape[:-1], row_count))
    _accumulate_matvec(np.atleast_2d(result), source, as_kernel_array(np.atleast_2d(coefficients)))
    return result


@kernel
def _accumulate_rmatvec(result: Array, source: TileSource, values: Array) -> None:
    for start in range(0, values.shape[1], _SEGMENT_ROWS):
        row_count = min(_SEGMENT_ROWS, values.shape[1] - start)
        for column in range(result.shape[1]):
            for output in range(len(result)):
                column_values = get_column_pointer(source, column, start)
                result[output, column] += compute_dot(column_values, values[output, start:], row_count)


def compute_rmatvec(source: TileSource, values: Array) -> Array:
    """Return values·X, for a `source` of separate columns."""
    result = np.zeros((*values.shape[:-1], len(source.addresses)))
    _accumulate_rmatvec(np.atleast_2d(result), source, as_kernel_array(np.atleast_2d(values)))
    return result
