"""The product of a design and a matrix, in a form that stores a category's indicators as codes."""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.levels import LevelDesign
from steelyard.design.rows import ExplicitDesign, ScaledDesign
lazy from steelyard.design.row_product_kernels import CompiledRowProduct, add_coded_fourth_powers
lazy from steelyard.design.sparse import IndicatorMatrix
lazy from steelyard.design.stacked import StackedMatrix
lazy from steelyard.jit.arrays import as_kernel_array

_TILE_CELLS, _MIN_TILE_ROWS = 1 << 15, 128  # A tile stays in the L2 cache, unless that makes its products slow.
_MAX_COMPILED_WIDTH = 64  # BLAS is faster for a wider design.


class RowProduct(NamedTuple):
    """Row i is `dense[i]`·`factor` + `table[codes[i]]`. Without `codes`, the table has one row, which all share."""

    dense: Array
    factor: Array
    table: Array
    codes: Array | None = None
    use_jit: bool = False

    def to_dense(self, selection: slice = slice(None)) -> Array:
        if self.codes is None:  # in Fortran order, since NumPy is slow along short rows
            rows: Array = (self.factor.T @ self.dense[selection].T).T
            rows += self.table
        else:
            rows = self.table.take(self.codes[selection], axis=0)
            rows += np.dot(self.dense[selection], self.factor)
        return rows

    def compute_squared_norms(self) -> Array:
        """The time per row does not depend on the number of levels."""
        if self.codes is None:
            rows = self.to_dense()
            return np.asarray(np.einsum("ik,ik->i", rows, rows))
        # Split each row of the table into its projection on the row space of `factor`, and an orthogonal remainder.
        basis, upper = np.linalg.qr(self.factor.T)
        projections = self.table @ basis
        remainders = self.table - projections @ basis.T
        columns = np.dot(upper, self.dense.T) + projections.T.take(self.codes, axis=1)
        return np.asarray(np.einsum("ki,ki->i", columns, columns) + np.vecdot(remainders, remainders)[self.codes])

    def sum_fourth_powers(self, weights: Array) -> Array:
        """Return `weights` times the elementwise fourth power."""
        sums = np.zeros((len(weights), self.factor.shape[1]))
        if self.use_jit and self.codes is not None:
            arrays = self.dense, self.factor, self.table, self.codes.astype(np.intp, copy=False), weights
            add_coded_fourth_powers(sums, *map(as_kernel_array, arrays))
            return sums
        tile_rows = max(_MIN_TILE_ROWS, _TILE_CELLS // self.factor.shape[1])
        for start in range(0, len(self.dense), tile_rows):
            powers = self.to_dense(span := slice(start, start + tile_rows))
            sums += weights[:, span] @ np.square(np.square(powers, out=powers), out=powers)
        return sums


def multiply_design(design: ScaledDesign, factor: Array, use_jit: bool = False) -> RowProduct | CompiledRowProduct:
    """Return design·`factor`, where `factor` has a row for each coordinate of θ.

    `use_jit` allows a kernel for a coded category, whose design does not say whether the data is large.
    """
    if isinstance(design, ExplicitDesign):
        return RowProduct(design.matrix, factor, np.zeros(1))
    if isinstance(design, LevelDesign):
        level_count = len(design.factors)
        table = np.multiply(factor[:level_count], design.factors[:, None], order="C")
        return RowProduct(design.dense, factor[level_count:], table, design.codes, use_jit)
    coefficients = design.to_coefficients(factor.T)
    if design.supports_kernels and design.matrix.shape[1] <= _MAX_COMPILED_WIDTH:
        return CompiledRowProduct(design.matrix, coefficients)
    slopes, constant = coefficients.T[:-1], coefficients.T[-1]
    if isinstance(matrix := design.matrix, StackedMatrix):
        part, span = max(zip(matrix.parts, matrix.spans, strict=True), key=lambda pair: pair[0].shape[1])
        if isinstance(part, IndicatorMatrix):
            other_indices = np.delete(np.arange(len(slopes)), span)
            table = np.ascontiguousarray(np.vstack([slopes[span] + constant, constant]))
            dense = matrix.take_columns(other_indices).to_dense()
            return RowProduct(dense, slopes[other_indices], table, part.codes, use_jit)
    return RowProduct(matrix.to_dense(), slopes, constant)
