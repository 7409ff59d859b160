"""A pass with absorbed categories in one kernel, for models whose columns and η fit in one vector of four lanes."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.level_graph import map_tasks
from steelyard.jit.compiling import register_formula
from steelyard.jit.decorators import add_reassociated, jitable, jitable_fastmath, kernel
from steelyard.jit.intrinsics import CACHE_LINE_BYTES, FLOAT_BYTES, prefetch
from steelyard.jit.simd import load_lanes, pack_lanes, store_lanes

_TASK_LEVELS = 1 << 15
_TILE_ROWS = 128
_STRIDE = _TILE_ROWS + 8  # between the columns of a tile; a constant, so that LLVM can vectorise the loops over them


class FusedRows(NamedTuple):
    columns: tuple[Array, Array, Array]  # a narrower model has unused ones first, with slopes of 0
    offsets: Array  # empty if there are none
    actual: Array
    weights: Array  # likewise
    initial_eta: Array  # of a first pass under a link, and otherwise empty
    codes: tuple[Array, ...]  # of each category
    cells: Array  # empty if the weights of the cells are known


class FusedState(NamedTuple):
    origin: tuple[float, float, float, float]  # the last is the outcome's
    slopes: tuple[float, float, float]
    # A level's values and sums share a cache line, as in `fill_level_table`. A first pass has only the sums.
    table: Array
    level_offsets: tuple[int, ...]  # as in `LevelGraph`
    gram: Array
    cell_weights: Array
    magnitudes: Array  # updated in a first pass: of the centred columns, the offsets and the centred outcomes
    min_curvature: float
    workspace: Array
    totals: Array  # the weighted loss of each tile


def allocate_workspace(row_count: int) -> tuple[Array, Array]:
    """Return the last two fields of a `FusedState`. The workspace's rows are tiles, and the last holds ones."""
    workspace = np.zeros((5, 5 * _STRIDE))
    workspace[-1] = 1.0
    return workspace, np.zeros(row_count // _TILE_ROWS + 1)


@kernel
def fill_level_table(table: Array, projections: Array, effects: Array) -> None:
    """Give each level two rows of `table`: the values to subtract from the working columns and η, and zero sums."""
    padding = 3 - projections.shape[1]
    for level in range(len(effects)):
        store_lanes(table, 2 * level, pack_lanes(0.0, 0.0, 0.0, -effects[level]))
        store_lanes(table, 2 * level + 1, pack_lanes(0.0, 0.0, 0.0, 0.0))
        for column in range(projections.shape[1]):
            table[2 * level, padding + column] = projections[level, column]


def sum_level_tables(tables: list[Array], level_count: int, column_count: int) -> Array:
    """Return the total of the sums in the `FusedState.table` of each task, without the unused lanes."""
    level_sums, stride = np.empty((level_count, 4)), len(tables[0]) // level_count

    def sum_levels(start: int) -> None:
        for index, table in enumerate(tables):
            _add_table_sums(
                level_sums[start : start + _TASK_LEVELS], table[stride * start + stride - 1 :], stride, index == 0
            )

    map_tasks(sum_levels, range(0, level_count, _TASK_LEVELS))
    return level_sums[:, 4 - column_count :]


@kernel
def _add_table_sums(level_sums: Array, table: Array, stride: int, is_first: bool) -> None:
    for level in range(len(level_sums)):
        sums = load_lanes(table, stride * level)
        store_lanes(level_sums, level, sums if is_first else sums + load_lanes(level_sums, level))


@jitable
def _gather_level_values(tile: Array, table: Array, codes: Array, is_first: bool) -> None:
    for row in range(len(codes)):
        values = load_lanes(table, 2 * codes[row])
        store_lanes(tile, row, values if is_first else values + load_lanes(tile, row))


@jitable
def _scatter_to_levels(
    tile: Array, sums: Array, stride: int, all_codes: Array, start: int, stop: int, inputs: Any
) -> None:
    """Add rows `start` to `stop` to their levels' sums, and prefetch the next tile: vectorised loops cannot do that."""
    codes, address = all_codes[start:stop], np.intp(sums.ctypes.data)
    next_codes = all_codes[stop:] if 2 * stop - start <= len(all_codes) else codes
    for row in range(len(codes)):
        prefetch(address + 32 * stride * next_codes[row])
        if not row % (CACHE_LINE_BYTES // FLOAT_BYTES):
            prefetch(inputs[0] + FLOAT_BYTES * (stop + row))
            prefetch(inputs[1] + FLOAT_BYTES * (stop + row))
        index = stride * codes[row]
        store_lanes(sums, index, load_lanes(sums, index) + load_lanes(tile, row))


@jitable
def _center_columns(working: Array, inputs: Any, level_values: Array, origin: Any, slopes: Any) -> None:
    """Write the three working columns and η to `working`. `level_values` has four consecutive values for each row."""
    x, y, z, offsets = inputs
    for row in range(len(x)):
        a, b, c = x[row] - origin[0], y[row] - origin[1], z[row] - origin[2]
        eta = offsets[row] + slopes[0] * a + slopes[1] * b + slopes[2] * c
        working[row] = a - level_values[4 * row]
        working[_STRIDE + row] = b - level_values[4 * row + 1]
        working[2 * _STRIDE + row] = c - level_values[4 * row + 2]
        working[3 * _STRIDE + row] = eta - level_values[4 * row + 3]


@jitable
def _update_magnitude(magnitudes: Array, index: int, values: Array, row_count: int, center: float) -> None:
    """Non-negative floats are ordered as their bits are, and a maximum of integers vectorises."""
    bits = np.float64(magnitudes[index]).view(np.int64)
    for row in range(row_count):
        row_bits = np.float64(abs(values[row] - center)).view(np.int64)
        bits = row_bits if row_bits > bits else bits
    magnitudes[index] = np.int64(bits).view(np.float64)


@jitable_fastmath
def _weight_columns(weighted: Array, gram: Array, working: Array, row_count: int) -> None:
    """Write h·Z to `weighted`, row by row, and add Zᵀ·diag(h)·Z to `gram`."""
    aa = ab = ac = ar = bb = bc = br = cc = cr = rr = 0.0
    for row in range(row_count):
        a, b, c = working[row], working[_STRIDE + row], working[2 * _STRIDE + row]
        r, h = working[3 * _STRIDE + row], working[4 * _STRIDE + row]
        ha, hb, hc, hr = h * a, h * b, h * c, h * r
        weighted[4 * row], weighted[4 * row + 1], weighted[4 * row + 2], weighted[4 * row + 3] = ha, hb, hc, hr
        aa, ab, ac, ar, bb = aa + ha * a, ab + ha * b, ac + ha * c, ar + ha * r, bb + hb * b
        bc, br, cc, cr, rr = bc + hb * c, br + hb * r, cc + hc * c, cr + hc * r, rr + hr * r
    store_lanes(gram, 0, load_lanes(gram, 0) + pack_lanes(aa, ab, ac, ar))
    store_lanes(gram, 1, load_lanes(gram, 1) + pack_lanes(ab, bb, bc, br))
    store_lanes(gram, 2, load_lanes(gram, 2) + pack_lanes(ac, bc, cc, cr))
    store_lanes(gram, 3, load_lanes(gram, 3) + pack_lanes(ar, br, cr, rr))


@cache
def build_fused_pass(get_derivatives: Callable[..., Any], has_link: bool) -> Callable[..., None]:
    """Return a kernel that adds rows to the sums of a `FusedState`."""
    version = register_formula(get_derivatives)

    def accumulate(rows: FusedRows, state: FusedState, settings: Any) -> None:
        version  # noqa: B018  (Numba's cache key includes the variables of a closure.)
        (x, y, z), all_offsets, all_actual, all_weights, initial_eta, codes, cells = rows
        origin, slopes, table, level_offsets, gram, cell_weights, magnitudes, floor, workspace, totals = state
        stride, row_count = len(table) // level_offsets[-1], len(all_actual)
        addresses = (x.ctypes.data, y.ctypes.data), (z.ctypes.data, all_actual.ctypes.data)
        level_values, weighted, working, zeros, ones = (
            workspace[0],
            workspace[1],
            workspace[2],
            workspace[3],
            workspace[4],
        )
        is_initial = len(initial_eta) > 0
        for start in range(0, row_count, _TILE_ROWS):
            stop = start + _TILE_ROWS if start + _TILE_ROWS < row_count else row_count
            for category in range(len(codes) if stride > 1 else 0):
                values = table[stride * level_offsets[category] :]
                _gather_level_values(level_values, values, codes[category][start:stop], category == 0)
            inputs = x[start:stop], y[start:], z[start:], all_offsets[start:] if len(all_offsets) else zeros
            _center_columns(working, inputs, level_values, origin, slopes)

            actual, weights, total = all_actual[start:], all_weights[start:] if len(all_weights) else ones, 0.0
            if stride == 1:
                for lane in range(4):
                    _update_magnitude(magnitudes, lane, working[lane * _STRIDE :], stop - start, 0.0)
                _update_magnitude(magnitudes, 4, actual, stop - start, origin[3])
            centers = initial_eta[start:] if is_initial else zeros
            for row in range(stop - start):
                eta, weight, center = working[3 * _STRIDE + row], weights[row], centers[row]
                if has_link:
                    center = center if is_initial else eta
                    # The η of a separated row, whose weight is 0, must not overflow.
                    loss, slope, curvature = get_derivatives(actual[row], center if weight else 0.0, *settings)
                    curvature = floor if curvature < floor else curvature
                    ratio = slope / curvature + (eta - center)
                else:
                    ratio, curvature = eta - (actual[row] - origin[3]), 1.0
                    loss = ratio * ratio
                total = add_reassociated(total, weight * loss)
                working[3 * _STRIDE + row], working[4 * _STRIDE + row] = ratio, weight * curvature
            totals[start // _TILE_ROWS] = total

            _weight_columns(weighted, gram, working, stop - start)
            for category in range(len(codes)):
                sums = table[stride * level_offsets[category] + stride - 1 :]
                _scatter_to_levels(weighted, sums, stride, codes[category], start, stop, addresses[category % 2])
            tile_cells, next_cells = cells[start:stop], cells[stop:]
            for row in range(len(tile_cells)):
                if row < len(next_cells):
                    prefetch(cell_weights.ctypes.data + FLOAT_BYTES * next_cells[row])
                cell_weights[tile_cells[row]] += working[4 * _STRIDE + row]

    accumulate.__qualname__ = f"accumulate_absorbed_{get_derivatives.__qualname__}"  # one cache file per loss
    return kernel(accumulate)
