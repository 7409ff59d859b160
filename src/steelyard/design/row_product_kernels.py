"""The summaries of a `RowProduct` in one read of the design. The product is formed a tile at a time."""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.multi_output_products import predict_outputs
from steelyard.design.term_matrix import TermMatrix
from steelyard.design.tile_products import TileState, build_tile_state
from steelyard.design.tiles import TILE_ROWS, allocate_tile
from steelyard.jit.arrays import as_kernel_array
from steelyard.jit.decorators import add_reassociated, kernel


@kernel
def _summarise_products(squared_norms: Array, sums: Array, state: TileState, tile: Array, weights: Array) -> None:
    """Add to `squared_norms` unless it is empty, and to a row of `sums` for each row of `weights`."""
    for start in range(0, weights.shape[1], TILE_ROWS):
        row_count, tile_norms = min(TILE_ROWS, weights.shape[1] - start), squared_norms[start:]
        predict_outputs(state, tile, start, row_count)
        for output in range(sums.shape[1]):
            values = state.eta[output]
            for row in range(row_count if len(tile_norms) else 0):
                tile_norms[row] += values[row] * values[row]
            for index in range(len(weights)):
                total, tile_weights = 0.0, weights[index, start:]
                for row in range(row_count):
                    square = values[row] * values[row]
                    total = add_reassociated(total, tile_weights[row] * (square * square))
                sums[index, output] += total


@kernel
def add_coded_fourth_powers(
    sums: Array, dense: Array, factor: Array, table: Array, codes: Array, weights: Array
) -> None:
    """`RowProduct.sum_fourth_powers` with `codes`, a row at a time."""
    values = np.empty(sums.shape[1])
    for row in range(len(codes)):
        level_values = table[codes[row]]
        for output in range(len(values)):
            values[output] = level_values[output]
        for column in range(len(factor)):
            value, coefficients = dense[row, column], factor[column]
            for output in range(len(values)):
                values[output] += value * coefficients[output]
        for index in range(len(weights)):
            weight, totals = weights[index, row], sums[index]
            for output in range(len(values)):
                square = values[output] * values[output]
                totals[output] += weight * (square * square)


class CompiledRowProduct(NamedTuple):
    """[`matrix`, 1]·`coefficients`ᵀ, with the methods of a `RowProduct`."""

    matrix: TermMatrix
    coefficients: Array

    def compute_squared_norms(self) -> Array:
        squared_norms = np.zeros(self.matrix.shape[0])
        self._summarise(squared_norms, np.zeros((0, len(squared_norms))))
        return squared_norms

    def sum_fourth_powers(self, weights: Array) -> Array:
        return self._summarise(np.zeros(0), weights)

    def _summarise(self, squared_norms: Array, weights: Array) -> Array:
        state = build_tile_state(self.matrix.get_kernel_source(), self.coefficients)
        sums = np.zeros((len(weights), len(self.coefficients)))
        _summarise_products(squared_norms, sums, state, allocate_tile(self.matrix.shape[1]), as_kernel_array(weights))
        return sums
