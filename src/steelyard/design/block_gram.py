"""The cross-products of a few categories and one dense part, by blocks. A category's own block is diagonal."""

import math
from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.design.sparse import IndicatorMatrix
from steelyard.design.stacked import StackedMatrix
from steelyard.design.term_matrix import TermMatrix
from steelyard.execution.reduction import merge_summaries
from steelyard.frozen import FrozenDataclass


class BlockGram(FrozenDataclass):
    """Those of [X, 1]. `blocks` has the parts' products above the diagonal, and a dense part's with itself."""

    spans: list[slice]
    blocks: dict[tuple[int, int], Array]
    sums: Array  # the products with the ones, which are also the diagonal of a category

    def __add__(self, other: BlockGram) -> BlockGram:
        for key, block in other.blocks.items():
            self.blocks[key] += block
        return BlockGram(self.spans, self.blocks, self.sums + other.sums)

    def get_diagonal(self) -> Array:
        diagonal = self.sums.copy()
        for (row, column), block in self.blocks.items():
            if row == column:
                diagonal[self.spans[row]] = block.diagonal()
        return diagonal

    def multiply(self, vector: Array) -> Array:
        product = np.append(self.sums[:-1] * vector[-1], self.sums @ vector)
        for index, span in enumerate(self.spans):
            block = self.blocks.get((index, index))
            product[span] += self.sums[span] * vector[span] if block is None else block @ vector[span]
        for (row, column), block in self.blocks.items():
            if row != column:
                product[self.spans[row]] += block @ vector[self.spans[column]]
                product[self.spans[column]] += vector[self.spans[row]] @ block
        return product


def compute_block_gram(batches: Iterable[tuple[StackedMatrix, Array]]) -> BlockGram:
    """Sum over at least one matrix and its weights. `count_block_cells` must be finite for each."""
    blocks: dict[tuple[int, int], Array] = {}
    tables: dict[tuple[int, int], Array] = {}  # of two categories: large, so every batch adds to them in place
    sums: Any = 0.0
    for matrix, weights in batches:
        new_blocks, new_sums = {}, np.append(np.empty(matrix.shape[1]), weights.sum())
        for index, (part, span) in enumerate(zip(matrix.parts, matrix.spans, strict=True)):
            if part.is_sparse:
                new_sums[span] = part.rmatvec(weights)
            else:
                products = part.gram(np.zeros(part.shape[1]), weights)
                new_blocks[index, index], new_sums[span] = products[:-2, :-2], products[-2, :-2]
        for (row, left), (column, right) in combinations(enumerate(matrix.parts), 2):
            if isinstance(left, IndicatorMatrix) and isinstance(right, IndicatorMatrix):
                tables[row, column] = left.cross_tabulate(right, weights, tables.get((row, column)))
            else:
                new_blocks[row, column] = _multiply_parts(left, right, weights)
        blocks, sums = merge_summaries(blocks, new_blocks), sums + new_sums
    return BlockGram(matrix.spans, blocks | {key: table[:-1, :-1] for key, table in tables.items()}, sums)


def count_block_cells(matrix: StackedMatrix) -> float:
    """Return the size of a `BlockGram`, which is infinite if a sparse part is not a category."""
    other_parts = [part for part in matrix.parts if not isinstance(part, IndicatorMatrix)]
    if any(part.is_sparse for part in other_parts):
        return math.inf
    cell_count = sum(left.shape[1] * right.shape[1] for left, right in combinations(matrix.parts, 2))
    return cell_count + sum(part.shape[1] ** 2 for part in other_parts)


def _multiply_parts(left: TermMatrix, right: TermMatrix, weights: Array) -> Array:
    """At least one part is dense."""
    if isinstance(left, IndicatorMatrix):
        return left.multiply_dense(right.to_dense(), weights)
    if isinstance(right, IndicatorMatrix):
        return right.multiply_dense(left.to_dense(), weights).T
    return np.asarray(left.to_dense().T * weights @ right.to_dense())
