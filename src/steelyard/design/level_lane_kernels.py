"""Compiled loops over tables that hold several values for each level of an absorbed category.

A `width` argument is a sequence of which only the length matters. As a tuple, it makes that a compile-time constant.
"""

from collections.abc import Sized

import numpy as np

from steelyard.data.table import Array
from steelyard.design.level_kernels import LANE_COUNT
from steelyard.jit.decorators import jitable, kernel
from steelyard.jit.intrinsics import CACHE_LINE_BYTES, FLOAT_BYTES, prefetch
from steelyard.jit.simd import load_lanes, pack_lanes, store_lanes

_MAX_UNROLLED_WIDTH = 12
_PREFETCH_ROWS = 16
_MAX_CACHED_LEVELS = 1 << 15  # With more, two tables of four lanes exceed a level 2 cache.


def make_width(length: int) -> Sized:
    return (0,) * length if length <= _MAX_UNROLLED_WIDTH else np.empty(length)


@jitable
def _prefetch_level(table_address: int, code: int, column_count: int) -> None:
    start = np.intp(table_address) + FLOAT_BYTES * column_count * code
    for offset in range(0, FLOAT_BYTES * column_count, CACHE_LINE_BYTES):
        prefetch(start + offset)
    prefetch(start + FLOAT_BYTES * (column_count - 1))


@kernel
def subtract_level_values(columns: Array, codes: Array, table: Array, width: Sized) -> None:
    for row in range(len(codes)):
        if row + _PREFETCH_ROWS < len(codes):
            _prefetch_level(table.ctypes.data, codes[row + _PREFETCH_ROWS], len(width))
        code = codes[row]
        for column in range(len(width)):
            columns[column, row] -= table[code, column]


@kernel
def add_to_levels(table: Array, codes: Array, columns: Array, width: Sized) -> None:
    for row in range(len(codes)):
        if row + _PREFETCH_ROWS < len(codes):
            _prefetch_level(table.ctypes.data, codes[row + _PREFETCH_ROWS], len(width))
        code = codes[row]
        for column in range(len(width)):
            table[code, column] += columns[column, row]


@kernel
def count_codes(codes: Array, counts: Array) -> None:
    """Four codes are loaded at once. On some processors, a load waits for the address of each earlier store."""
    for row in range(0, len(codes) - 3, 4):
        for code in (codes[row], codes[row + 1], codes[row + 2], codes[row + 3]):
            counts[code] += 1
    for row in range(len(codes) // 4 * 4, len(codes)):
        counts[codes[row]] += 1


@kernel
def sort_by_level(codes: Array, values: Array, edges: Array, slots: Array, row_slots: Array, is_backward: bool) -> None:
    """A counting sort. `edges` starts with the start of each level's slots, or their end if the sort `is_backward`."""
    first_row, step = (len(codes) - 1, -1) if is_backward else (0, 1)
    for index in range(len(codes)):
        row = first_row + step * index
        if index + _PREFETCH_ROWS < len(codes):
            later_code = codes[np.uintp(row + step * _PREFETCH_ROWS)]
            prefetch(np.intp(slots.ctypes.data) + slots.itemsize * edges[later_code])
        code = codes[np.uintp(row)]
        slot = np.uint32(edges[code] - np.uint32(is_backward))
        edges[code], slots[slot] = slot + np.uint32(not is_backward), values[np.uintp(row)]
        if len(row_slots):
            row_slots[np.uintp(row)] = slot


@kernel
def eliminate_levels(
    levels: Array,
    starts: Array,
    codes: Array,
    weights: Array,
    inverses: Array,
    vectors: Array,
    sums: Array,
    product: Array,
    width: Sized,
) -> None:
    """Add to `product` the terms of `WeightedGraph.eliminate_first` that come from `levels`. `sums` may be empty.

    If `product` is empty, replace `sums` with the means instead.
    """
    prefetch_stop = codes.shape[1] - _PREFETCH_ROWS if len(vectors) > _MAX_CACHED_LEVELS else 0
    for index in range(len(levels)):
        level, total = levels[index], load_lanes(sums, levels[index]) if len(sums) else pack_lanes(0.0, 0.0, 0.0, 0.0)
        for cell in range(starts[level], starts[level + 1]):
            for category in range(len(width)):
                if np.intp(cell) < prefetch_stop:
                    offset = FLOAT_BYTES * LANE_COUNT * codes[category, np.uint32(cell + _PREFETCH_ROWS)]
                    prefetch(vectors.ctypes.data + offset)
                    prefetch(product.ctypes.data + offset)
                total = total + weights[np.uint32(cell)] * load_lanes(vectors, codes[category, np.uint32(cell)])
        mean = inverses[level] * total
        if not len(product):
            store_lanes(sums, level, mean)
            continue
        for cell in range(starts[level], starts[level + 1]):
            deviation = load_lanes(vectors, codes[0, np.uint32(cell)]) - mean
            for category in range(1, len(width)):
                deviation = deviation + load_lanes(vectors, codes[category, np.uint32(cell)])
            for category in range(len(width)):
                code = codes[category, np.uint32(cell)]
                store_lanes(product, code, load_lanes(product, code) + weights[np.uint32(cell)] * deviation)


@kernel
def multiply_cells(
    levels: Array,
    starts: Array,
    codes: Array,
    weights: Array,
    vectors: Array,
    first_product: Array,
    other_product: Array,
    width: Sized,
) -> None:
    """Write the rows of `WeightedGraph.multiply` for `levels`, and add their cells' terms to `other_product`."""
    other_vectors = vectors[len(starts) - 1 :]
    for index in range(len(levels)):
        level, total = levels[index], pack_lanes(0.0, 0.0, 0.0, 0.0)
        for cell in range(starts[level], starts[level + 1]):
            term = load_lanes(vectors, level)
            for category in range(len(width)):
                term = term + load_lanes(other_vectors, codes[category, np.uint32(cell)])
            term = weights[np.uint32(cell)] * term
            total = total + term
            for category in range(len(width)):
                code = codes[category, np.uint32(cell)]
                store_lanes(other_product, code, load_lanes(other_product, code) + term)
        store_lanes(first_product, level, total)
