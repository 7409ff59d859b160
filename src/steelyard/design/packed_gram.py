"""The Gram kernel for wide designs, which sums outer products of packed rows (Goto and van de Geijn 2008).

A strip holds one vector of adjacent columns for each of a few dozen rows. Unlike a transposed tile, the strips need no
horizontal sums, so they can be short enough to stay in the cache at any width.
"""

from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.design.tiles import (
    TILE_ROWS,
    TileSource,
    Vector4,
    add_outer_product,
    get_column_pointer,
    load_within_row,
    locate_prefetch,
    multiply_add,
    symmetrize_lower,
)
from steelyard.execution.digest import PartialHashes
from steelyard.execution.digest_kernels import add_column_hashes, add_row_hashes
from steelyard.jit.arrays import allocate_aligned, as_kernel_array
from steelyard.jit.decorators import jitable, kernel
from steelyard.jit.intrinsics import FLOAT_BYTES, prefetch
from steelyard.jit.simd import LANE_COUNT, broadcast, load_vector, store_vector

_STRIP_ROWS = 64
_LANES = np.uintp(LANE_COUNT)


@jitable
def _pack_rows(strips: Array, rows: Array, shift: Array, root_weights: Array) -> None:
    for strip in range(shift.shape[1] // LANE_COUNT):
        center = load_vector(shift, 0, strip * LANE_COUNT)
        for row in range(len(rows)):
            values = load_within_row(rows, row, strip * LANE_COUNT)
            store_vector(strips, strip, row * LANE_COUNT, (values - center) * broadcast(root_weights[row]))


@jitable
def _pack_column(strips: Array, column: int, values: Any, center: float, root_weights: Array, row_count: int) -> None:
    strip, lane = np.uintp(column) // _LANES, np.uintp(column) % _LANES
    for row in range(row_count):
        strips[strip, np.uintp(row) * _LANES + lane] = (values[row] - center) * root_weights[row]


@jitable
def _hash_rows(states: Array, multipliers: Array, source: TileSource, start: int) -> None:
    if len(source.row_major):
        add_row_hashes(states, source.row_major[start:], multipliers)
    else:
        for column in range(len(multipliers)):
            add_column_hashes(states, get_column_pointer(source, column, start), multipliers[column])


@jitable
def _broadcast_cell(strips: Array, column: int, offset: int) -> Any:
    return broadcast(strips[np.uintp(column) // _LANES, np.uintp(column) % _LANES + np.uintp(offset)])


@jitable
def _broadcast_group(strips: Array, group: int, offset: int) -> Vector4:
    return (
        _broadcast_cell(strips, 4 * group, offset),
        _broadcast_cell(strips, 4 * group + 1, offset),
        _broadcast_cell(strips, 4 * group + 2, offset),
        _broadcast_cell(strips, 4 * group + 3, offset),
    )


@jitable
def _add_block(products: Array, group: int, strip: int, sums: Vector4) -> None:
    for index in range(4):
        row, column = 4 * group + index, strip * LANE_COUNT
        store_vector(products, row, column, load_vector(products, row, column) + sums[index])


@jitable
def _load_three_strips(strips: Array, strip: int, offset: int) -> Any:
    return (
        load_vector(strips, strip, offset),
        load_vector(strips, strip + 1, offset),
        load_vector(strips, strip + 2, offset),
    )


@jitable
def _multiply_strips(products: Array, strips: Array, source: TileSource, start: int) -> None:
    """Add to the lower triangle of `products`, in blocks of four columns by three strips, or by two at the diagonal.

    The blocks of a tile prefetch the next tile at an even rate, because a burst stalls the processor.
    """
    width, zero = len(source.addresses), broadcast(0.0)
    group_count, strip_count = (width + 5) // 4, (width + 1) // LANE_COUNT + 1
    chunk_count = -(-width * _STRIP_ROWS // TILE_ROWS)
    chunk = start % TILE_ROWS // _STRIP_ROWS * chunk_count
    blocks_per_chunk = max(1, group_count * (strip_count + 3) // (6 * chunk_count))
    step = -(-FLOAT_BYTES * TILE_ROWS // (_STRIP_ROWS * blocks_per_chunk))
    end_chunk, remaining_blocks, address = chunk + chunk_count, 0, 0
    for strip in range(0, strip_count, 3):
        for group in range(strip * LANE_COUNT // 4, group_count):
            if remaining_blocks == 0 and chunk < end_chunk:
                address, remaining_blocks = locate_prefetch(source, start, chunk), blocks_per_chunk
                chunk += 1
            elif remaining_blocks == 0:
                step = 0
            remaining_blocks -= 1
            first = second = third = (zero, zero, zero, zero)
            if 4 * (group + 1) <= (strip + 2) * LANE_COUNT:
                for offset in range(0, _STRIP_ROWS * LANE_COUNT, LANE_COUNT):
                    prefetch(address)
                    address += step
                    values = _broadcast_group(strips, group, offset)
                    first = multiply_add(first, load_vector(strips, strip, offset), values)
                    second = multiply_add(second, load_vector(strips, strip + 1, offset), values)
            else:
                for offset in range(0, _STRIP_ROWS * LANE_COUNT, LANE_COUNT):
                    prefetch(address)
                    address += step
                    factors, values = _load_three_strips(strips, strip, offset), _broadcast_group(strips, group, offset)
                    first, second, third = add_outer_product((first, second, third), factors, values)
                _add_block(products, group, strip + 2, third)
            _add_block(products, group, strip, first)
            _add_block(products, group, strip + 1, second)


@kernel
def _accumulate_packed_gram(
    products: Array,
    strips: Array,
    source: TileSource,
    shift: Array,
    records: tuple[Array, Array],
    hashes: PartialHashes,
) -> None:
    (weights, target), width = records, len(source.addresses)
    root_weights, ones = np.empty(_STRIP_ROWS), np.ones(_STRIP_ROWS)
    for start in range(0, len(weights), _STRIP_ROWS):
        row_count = min(_STRIP_ROWS, len(weights) - start)
        if row_count < _STRIP_ROWS:
            strips[:] = 0
        for row in range(row_count):
            root_weights[row] = np.sqrt(weights[np.uintp(start + row)])
        if len(hashes.states):
            _hash_rows(hashes.states[start : start + row_count], hashes.multipliers, source, start)
        if len(source.row_major):
            _pack_rows(strips, source.row_major[start : start + row_count], shift, root_weights)
        else:
            for column in range(width):
                _pack_column(
                    strips, column, get_column_pointer(source, column, start), shift[0, column], root_weights, row_count
                )
        _pack_column(strips, width, ones, 0.0, root_weights, row_count)
        _pack_column(strips, width + 1, target[start:], 0.0, root_weights, row_count)
        _multiply_strips(products, strips, source, start)
    symmetrize_lower(products)


def compute_packed_gram(source: TileSource, shift: Array, records: tuple[Array, Array], hashes: PartialHashes) -> Array:
    """As `kernels.compute_gram`, with padding. `records` holds the weights and the target."""
    width = len(shift)
    strip_count = (width + 1) // LANE_COUNT + 4  # The last block of products may overrun the columns.
    strips = allocate_aligned(strip_count * (_STRIP_ROWS * LANE_COUNT + 8)).reshape(strip_count, -1)
    size = 8 * (strip_count * LANE_COUNT // 8 + 1 | 1)  # An odd number of cache lines spreads rows over the cache sets.
    products = allocate_aligned(size * size).reshape(size, size)
    padded_shift = np.pad(shift, (0, -width % LANE_COUNT))[None]
    _accumulate_packed_gram(products, strips, source, as_kernel_array(padded_shift), records, hashes)
    return products
