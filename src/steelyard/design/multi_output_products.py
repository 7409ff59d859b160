"""As `tile_products`, for several outputs. They share one transposed copy of the tile, and are computed in pairs."""

from steelyard.data.table import Array
from steelyard.design.tile_products import TileState, add_constant_gradient
from steelyard.design.tiles import load_four_lines, load_strip, load_tile, locate_prefetch, multiply_add, store_strip
from steelyard.jit.decorators import jitable
from steelyard.jit.intrinsics import FLOAT_BYTES, prefetch
from steelyard.jit.simd import LANE_COUNT, add_horizontal_sums, broadcast, load_vector


@jitable
def predict_outputs(state: TileState, tile: Array, start: int, row_count: int) -> None:
    """Write the rows to `tile`, and the linear predictors to `eta`."""
    coefficients, width = state.coefficients, len(state.source.addresses)
    load_tile(tile, state.source, start, row_count, 0)
    for row in range(0, row_count, 4 * LANE_COUNT):
        for output in range(0, len(coefficients), 2):
            a, b = broadcast(coefficients[output, -1]), broadcast(coefficients[output + 1, -1])
            first, second = (a, a, a, a), (b, b, b, b)
            for column in range(width):
                values = load_strip(tile, column, row)
                first = multiply_add(first, broadcast(coefficients[output, column]), values)
                second = multiply_add(second, broadcast(coefficients[output + 1, column]), values)
            store_strip(state.eta, output, row, first)
            store_strip(state.eta, output + 1, row, second)


@jitable
def accumulate_gradients(state: TileState, tile: Array, start: int, row_count: int) -> None:
    """Add Σ slopes·[tile, 1] to `gradient`, and prefetch the next tile."""
    source, slopes, zero, chunk = state.source, state.slopes, broadcast(0.0), 0
    for output in range(len(slopes)):
        add_constant_gradient(state, output, row_count)
    for column in range(0, len(source.addresses), 4):
        for output in range(0, len(slopes), 2):
            addresses = locate_prefetch(source, start, chunk), locate_prefetch(source, start, chunk + 1)
            chunk += 2
            first = second = (zero, zero, zero, zero)
            for row in range(0, row_count, LANE_COUNT):
                prefetch(addresses[0] + FLOAT_BYTES * row)
                prefetch(addresses[1] + FLOAT_BYTES * row)
                values = load_four_lines(tile, column, row)
                first = multiply_add(first, load_vector(slopes, output, row), values)
                second = multiply_add(second, load_vector(slopes, output + 1, row), values)
            add_horizontal_sums(state.gradient, output, column, first)
            add_horizontal_sums(state.gradient, output + 1, column, second)
