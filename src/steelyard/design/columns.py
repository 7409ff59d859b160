"""A term matrix stored as the separate columns of a table, which kernels read without copying."""

from collections.abc import Iterable, Sequence

import numpy as np

from steelyard.data.table import Array
from steelyard.design.term_matrix import DenseMatrix, TermMatrix
from steelyard.execution.digest import PartialHashes
lazy from steelyard.design import kernels, tiles


class ColumnMatrix(TermMatrix):
    """One or more contiguous float64 columns."""

    __slots__ = ("_addresses", "_columns")

    def __init__(self, columns: Iterable[Array]) -> None:
        self._columns = [np.ascontiguousarray(column, dtype=np.float64) for column in columns]
        (row_count,) = set(map(len, self._columns))  # Kernels do not check bounds, so the lengths must be equal.
        self._addresses = np.array([column.ctypes.data for column in self._columns], dtype=np.intp)
        self.shape = row_count, len(self._columns)
        self.use_jit = True

    def __reduce__(self) -> tuple[type[ColumnMatrix], tuple[list[Array]]]:
        return ColumnMatrix, (self._columns,)  # A copy must recompute its addresses.

    def matvec(self, coefficients: Array) -> Array:
        return kernels.compute_matvec(self.get_kernel_source(), self.shape[0], coefficients)

    def rmatvec(self, values: Array) -> Array:
        return kernels.compute_rmatvec(self.get_kernel_source(), values)

    def gram(
        self, shift: Array, weights: Array | None, target: Array | None = None, hashes: PartialHashes | None = None
    ) -> Array:
        return kernels.compute_gram(self.get_kernel_source(), self.shape[0], shift, weights, target, hashes)

    def column_norms(self, weights: Array | None) -> Array:
        return np.sqrt([column @ (column if weights is None else column * weights) for column in self._columns])

    def take_rows(self, selection: Array | slice) -> DenseMatrix:
        return DenseMatrix(np.array([column[selection] for column in self._columns]).T, use_jit=True)

    def to_dense(self) -> Array:
        return np.array(self._columns).T

    def get_kernel_source(self) -> tiles.TileSource:
        return tiles.build_column_source(self._addresses)


def join_columns(columns: Sequence[Array]) -> TermMatrix:
    """Return a matrix for kernels. Adjacent columns of a row-major table are copied by rows, which is faster."""
    first = columns[0]
    if first.strides[0] >= first.itemsize * len(columns) > first.itemsize and all(
        (column.ctypes.data, column.strides, column.shape, column.dtype)
        == (first.ctypes.data + first.itemsize * index, first.strides, first.shape, np.dtype(np.float64))
        for index, column in enumerate(columns)
    ):
        rows = np.lib.stride_tricks.as_strided(first, (len(first), len(columns)), (*first.strides, first.itemsize))
        return DenseMatrix(np.require(rows, requirements=["C", "A"]), use_jit=True)
    return ColumnMatrix(columns)
