"""Term matrices that store only their non-zero entries: a SciPy matrix, and the indicators of a category."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import sparse

from steelyard.data.sparse import cast_to_float64
from steelyard.data.table import Array
from steelyard.design.term_matrix import TermMatrix
lazy from steelyard.design import indicator_kernels, sparse_kernels
lazy from steelyard.jit.arrays import as_kernel_array, broadcast_to_rows

_MAX_BLOCK_ROWS, _MIN_BLOCK_COLUMN_ENTRIES = 1 << 16, 32
_MAX_BLOCK_ENTRIES = 1 << 19
# A fit may add this share of the data's bytes. A copy gets what the vectors of one number per column leave of it.
_MAX_ADDED_SHARE, _BYTES_PER_COLUMN = 0.25, 128
_NARROW_DTYPES = np.dtype(np.int8), np.dtype(np.float32)
_MAX_PRODUCT_COLUMNS = 4  # SciPy selects columns of a CSR array in the time of this many products.


class SparseTermMatrix(TermMatrix):
    """The operations that follow from `to_sparse`."""

    __slots__ = ()
    is_sparse = True

    @abstractmethod
    def to_sparse(self) -> Any: ...

    def to_dense(self) -> Array:
        return np.asarray(self.to_sparse().toarray(order="F"))

    def sum_powers(self, weights: Array | None) -> tuple[Array, Array]:
        """Return Σ w·x and Σ w·x² for each column."""
        return self.rmatvec(np.ones(self.shape[0]) if weights is None else weights), self.column_norms(weights) ** 2

    def column_norms(self, weights: Array | None) -> Array:
        squares = self.to_sparse().power(2)
        return np.asarray(np.sqrt(squares.sum(axis=0) if weights is None else weights @ squares))


class SparseMatrix(SparseTermMatrix):
    """A CSC or CSR array of float64."""

    __slots__ = ("_matrix",)

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape, self.use_jit = matrix, matrix.shape, False

    def matvec(self, coefficients: Array) -> Array:
        return np.asarray(self._matrix @ coefficients.T).T

    def rmatvec(self, values: Array) -> Array:
        return np.asarray(values @ self._matrix)

    def take_rows(self, selection: Array | slice) -> TermMatrix:
        return SparseMatrix(self._matrix[selection])

    def to_sparse(self) -> Any:
        return self._matrix


class CompiledSparseMatrix(SparseTermMatrix):
    """Some `columns` and consecutive `rows` of a CSC array with sorted indices and any real dtype, read in place."""

    def __init__(self, matrix: Any, columns: Array, rows: range) -> None:
        self._matrix, self._columns, self._rows = matrix, columns, rows
        self.shape, self.use_jit = (len(rows), len(columns)), False

    @cached_property
    def _layout(self) -> tuple[sparse_kernels.ColumnRanges, list[slice]]:
        ranges = sparse_kernels.find_ranges(self._matrix, self._columns, self._rows)
        is_block = len(self._rows) < self._matrix.shape[0]  # which is itself the task of one thread
        return ranges, [slice(None)] if is_block else sparse_kernels.split_columns(ranges)

    def matvec(self, coefficients: Array) -> Array:
        return sparse_kernels.multiply_columns(*self._layout, len(self._rows), coefficients)

    def rmatvec(self, values: Array) -> Array:
        return sparse_kernels.sum_columns(*self._layout, values)

    def sum_powers(self, weights: Array | None) -> tuple[Array, Array]:
        return sparse_kernels.sum_powers(*self._layout, weights)

    def column_norms(self, weights: Array | None) -> Array:
        return np.sqrt(self.sum_powers(weights)[1])

    def count_row_blocks(self) -> int:
        """Return an even number of blocks whose vectors fit in the cache, or 1 if the columns have too few entries."""
        ranges, block_count = self._layout[0], 2 * math.ceil(len(self._rows) / (2 * _MAX_BLOCK_ROWS))
        entry_count = int((ranges.stops - ranges.starts).sum())
        return block_count if entry_count >= _MIN_BLOCK_COLUMN_ENTRIES * block_count * self.shape[1] else 1

    def compress_columns(self) -> list[TermMatrix]:
        """Return parts with these columns, of which as many as memory allows are a lossless copy in narrow dtypes.

        Memory bandwidth limits a product, and counts or indicators then need a quarter of the bytes.
        """
        matrix, (ranges, _spans) = self._matrix, self._layout
        spare_bytes = _MAX_ADDED_SHARE * (matrix.data.nbytes + matrix.indices.nbytes)
        spare_bytes = (spare_bytes - _BYTES_PER_COLUMN * matrix.shape[1]) * len(self._rows) / matrix.shape[0]
        remaining_counts = np.cumsum((ranges.stops - ranges.starts)[::-1])
        for dtype in _NARROW_DTYPES if len(self._rows) <= _MAX_BLOCK_ROWS else ():
            max_count = spare_bytes / (np.dtype(np.uint16).itemsize + dtype.itemsize)
            first = self.shape[1] - int(np.searchsorted(remaining_counts, max_count, "right"))
            if first < self.shape[1] and (copy := sparse_kernels.copy_ranges(ranges.take(slice(first, None)), dtype)):
                parts = (slice(first), ranges.take(slice(first))), (slice(first, None), copy)
                return [self._take_span(*part) for part in parts if len(part[1].starts)]
        return [self]

    def _take_span(self, span: slice, ranges: sparse_kernels.ColumnRanges) -> CompiledSparseMatrix:
        """Return the columns in `span`, whose products read `ranges`."""
        part = CompiledSparseMatrix(self._matrix, self._columns[span], self._rows)
        part._layout = ranges, [slice(None)]
        return part

    def take_rows(self, selection: Array | slice) -> TermMatrix:
        if isinstance(selection, slice) and selection.step is None:
            return type(self)(self._matrix, self._columns, self._rows[selection])
        return SparseMatrix(self.to_sparse()[selection])

    def take_columns(self, indices: Array) -> TermMatrix:
        return type(self)(self._matrix, self._columns[indices], self._rows)

    def to_dense(self) -> Array:
        return self.matvec(np.eye(self.shape[1])).T if self.shape[1] <= _MAX_PRODUCT_COLUMNS else super().to_dense()

    def to_sparse(self) -> Any:
        matrix = self._matrix if len(self._columns) == self._matrix.shape[1] else self._matrix[:, self._columns]
        rows = self._rows
        return cast_to_float64(matrix if len(rows) == matrix.shape[0] else matrix[rows.start : rows.stop])


class CompiledRowSparseMatrix(CompiledSparseMatrix):
    """The same for a CSR array, which the kernels read as its transpose. A product reads every column."""

    @cached_property
    def _layout(self) -> tuple[sparse_kernels.ColumnRanges, list[slice]]:
        rows, columns = np.arange(self._rows.start, self._rows.stop), range(self._matrix.shape[1])
        ranges = sparse_kernels.find_ranges(self._matrix.T, rows, columns)
        return ranges, sparse_kernels.split_columns(ranges)

    def matvec(self, coefficients: Array) -> Array:
        padded = np.zeros((*coefficients.shape[:-1], self._matrix.shape[1]))
        padded[..., self._columns] = coefficients
        return sparse_kernels.sum_columns(*self._layout, padded)

    def rmatvec(self, values: Array) -> Array:
        return self._sum_rows(values, is_squared=False)

    def _sum_rows(self, values: Array, is_squared: bool) -> Array:
        sums = sparse_kernels.multiply_columns(*self._layout, self._matrix.shape[1], values, is_squared)
        return sums.take(self._columns, axis=-1)

    def sum_powers(self, weights: Array | None) -> tuple[Array, Array]:
        weights = np.ones(self.shape[0]) if weights is None else weights
        return self.rmatvec(weights), self._sum_rows(weights, is_squared=True)

    def count_row_blocks(self) -> int:
        """Return an even number of blocks, each of which is still in the cache for the second half of a product."""
        return 2 * math.ceil(int(self._matrix.nnz) / (2 * _MAX_BLOCK_ENTRIES))

    def compress_columns(self) -> list[TermMatrix]:
        """A copy would hold the unselected columns too."""
        return [self]


class IndicatorMatrix(SparseTermMatrix):
    """Column k is 1 where `codes` is k. A row with no indicator has the code `width`."""

    __slots__ = ("codes",)

    def __init__(self, codes: Array, width: int) -> None:
        self.codes, self.shape, self.use_jit = codes, (len(codes), width), False

    def matvec(self, coefficients: Array) -> Array:
        padded = np.concatenate([coefficients, np.zeros((*coefficients.shape[:-1], 1))], axis=-1)
        return np.asarray(padded.take(self.codes, axis=-1))

    def rmatvec(self, values: Array) -> Array:
        sums = np.zeros((*values.shape[:-1], self.shape[1] + 1))
        for totals, line in zip(np.atleast_2d(sums), np.atleast_2d(values), strict=True):
            self._add_by_code(totals, self.codes, line)
        return sums[..., :-1]

    @staticmethod
    def _add_by_code(totals: Array, codes: Array, values: Array | None) -> None:
        totals += np.bincount(codes, values, len(totals))

    def sum_powers(self, weights: Array | None) -> tuple[Array, Array]:
        sums = np.zeros(self.shape[1] + 1)
        self._add_by_code(sums, self.codes, weights)
        return sums[:-1], sums[:-1]

    def column_norms(self, weights: Array | None) -> Array:
        return np.sqrt(self.sum_powers(weights)[1])

    def take_rows(self, selection: Array | slice) -> TermMatrix:
        return type(self)(self.codes[selection], self.shape[1])

    def take_columns(self, indices: Array) -> TermMatrix:
        new_codes = np.full(self.shape[1] + 1, len(indices), self.codes.dtype)
        new_codes[indices] = np.arange(len(indices))
        return type(self)(new_codes.take(self.codes), len(indices))

    def cross_tabulate(self, other: IndicatorMatrix, weights: Array | None, table: Array | None = None) -> Array:
        """Return the weight of each pair of codes, added in place to any `table`. XᵀW·`other` is its [:-1, :-1]."""
        height, width = self.shape[1] + 1, other.shape[1] + 1
        table = np.zeros((height, width)) if table is None else table
        self._add_by_code(table.ravel(), self.codes * width + other.codes, weights)
        return table

    def multiply_dense(self, rows: Array, weights: Array) -> Array:
        """Return XᵀW·`rows`."""
        return self.rmatvec(rows.T * weights).T

    def to_dense(self) -> Array:
        matrix, rows = np.zeros(self.shape), np.flatnonzero(self.codes < self.shape[1])
        matrix[rows, self.codes[rows]] = 1
        return matrix

    def to_sparse(self) -> Any:
        has_entry = self.codes < self.shape[1]
        columns = self.codes[has_entry]
        return sparse.csr_array((np.ones(len(columns)), columns, np.append(0, has_entry.cumsum())), self.shape)


class CompiledIndicatorMatrix(IndicatorMatrix):
    """`codes` are of type uint32."""

    __slots__ = ()

    def matvec(self, coefficients: Array) -> Array:
        total = np.zeros((*coefficients.shape[:-1], self.shape[0]))
        self.add_matvec(total, coefficients)
        return total

    def add_matvec(self, total: Array, coefficients: Array) -> None:
        for line, values in zip(np.atleast_2d(total), np.atleast_2d(coefficients), strict=True):
            indicator_kernels.add_gathered(line, as_kernel_array(self.codes), np.append(values, 0.0))

    @staticmethod
    def _add_by_code(totals: Array, codes: Array, values: Array | None) -> None:
        indicator_kernels.add_by_code(totals, as_kernel_array(codes), broadcast_to_rows(values, len(codes), 1.0))

    def multiply_dense(self, rows: Array, weights: Array) -> Array:
        totals = np.zeros((self.shape[1] + 1, rows.shape[1]))
        indicator_kernels.add_rows_by_code(totals, *map(as_kernel_array, (self.codes, weights, rows)))
        return totals[:-1]
