"""The linear operator behind which a block's columns are stored, after tabmat's split matrices."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from steelyard.data.sparse import select_rows
from steelyard.data.table import Array
from steelyard.design.gram import compute_dense_gram
from steelyard.execution.digest import PartialHashes
lazy from steelyard.design import batch_kernels, kernels, tiles
lazy from steelyard.jit.arrays import as_kernel_array

_MAX_COPIED_SHARE = 0.2  # A larger selection of columns is not copied, to bound the memory that a fit adds.
_MAX_NARROW_WIDTH = 16
_MAX_GATHERED_CELLS = 1 << 19
# BLAS is as fast as `batch_kernels` for shorter rows, or for many vectors that together exceed the L2 cache.
_MIN_BATCH_WIDTH, _MAX_UNCACHED_VECTORS, _MAX_BATCH_CELLS = 96, 12, 1 << 15


class TermMatrix(ABC):
    """The non-constant columns X of a design on one block. Leading axes of a vector argument are batch axes."""

    __slots__ = ("shape", "use_jit")

    shape: tuple[int, int]
    use_jit: bool  # whether kernels read it, through `get_kernel_source`
    is_sparse: ClassVar[bool] = False  # whether it has `to_sparse`

    @abstractmethod
    def matvec(self, coefficients: Array) -> Array:
        """Return coefficients·Xᵀ as a new array."""

    def add_matvec(self, total: Array, coefficients: Array) -> None:
        """Add coefficients·Xᵀ to `total`."""
        total += self.matvec(coefficients)

    @abstractmethod
    def rmatvec(self, values: Array) -> Array:
        """Return values·X."""

    def gram(
        self, shift: Array, weights: Array | None, target: Array | None = None, hashes: PartialHashes | None = None
    ) -> Array:
        """Return the weighted cross-products of [X − shift, 1, target]. A `target` of None is zero.

        With `use_jit`, the columns are also added to the rows' `hashes`, which saves reading them twice.
        """
        return compute_dense_gram(self.to_dense(), shift, weights, target)

    @abstractmethod
    def column_norms(self, weights: Array | None) -> Array:
        """Return √Σ w·x² for each column."""

    @abstractmethod
    def take_rows(self, selection: Array | slice) -> TermMatrix:
        """Return the rows that an index array, a mask or a slice selects."""

    @abstractmethod
    def to_dense(self) -> Array:
        """Return X, which may share memory with the table."""

    def to_sparse(self) -> Any:
        """Return X as a SciPy array."""
        raise NotImplementedError

    def take_columns(self, indices: Array) -> TermMatrix:
        """Return the columns at the increasing `indices`."""
        return (_SelectedSparseColumns if self.is_sparse else _SelectedColumns)(self, indices)

    def transform_affine(self, shift: Array, factor: Array, constant: Array) -> Array:
        """Return (X − shift)·factor + constant."""
        return np.asarray((self.to_dense() - shift) @ factor + constant)

    def get_kernel_source(self) -> tiles.TileSource:
        """Return the memory layout of X for kernels. It is valid while this matrix is alive."""
        return tiles.build_row_major_source(self.to_dense())


class DenseMatrix(TermMatrix):
    """A two-dimensional array in any memory order."""

    __slots__ = ("_array", "_source")

    def __init__(self, array: Array, use_jit: bool = False) -> None:
        self._array, self.shape, self.use_jit = array, array.shape, use_jit
        self._source: tiles.TileSource | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DenseMatrix, (self._array, self.use_jit)  # A copy must recompute its addresses.

    def get_kernel_source(self) -> tiles.TileSource:
        source = self._source or super().get_kernel_source()
        if self._array.flags.c_contiguous:  # Any other source holds a copy.
            self._source = source
        return source

    def matvec(self, coefficients: Array) -> Array:
        is_narrow = self.shape[1] <= _MAX_NARROW_WIDTH and self._array.flags.c_contiguous
        if self.use_jit and is_narrow and coefficients.shape[:-1] == (1,):
            return kernels.multiply_narrow(as_kernel_array(self._array), as_kernel_array(coefficients[0]))[None]
        if self._prefers_batch_kernel(coefficients):
            return batch_kernels.multiply_transposed(coefficients, self._array)
        return np.asarray(coefficients @ self._array.T)

    def rmatvec(self, values: Array) -> Array:
        if self._prefers_batch_kernel(values):
            return batch_kernels.multiply_left(values, self._array)
        return np.asarray(values @ self._array)

    def _prefers_batch_kernel(self, vectors: Array) -> bool:
        width = self.shape[1]
        is_few = vectors.ndim == 2 and 1 < len(vectors) <= max(_MAX_UNCACHED_VECTORS, _MAX_BATCH_CELLS // max(width, 1))
        return self.use_jit and is_few and width >= _MIN_BATCH_WIDTH and self._array.flags.c_contiguous

    def gram(
        self, shift: Array, weights: Array | None, target: Array | None = None, hashes: PartialHashes | None = None
    ) -> Array:
        if self.use_jit:
            return kernels.compute_gram(self.get_kernel_source(), self.shape[0], shift, weights, target, hashes)
        return super().gram(shift, weights, target)

    def column_norms(self, weights: Array | None) -> Array:
        squares = np.square(self._array)
        return np.asarray(np.sqrt(squares.sum(axis=0) if weights is None else weights @ squares))

    def take_columns(self, indices: Array) -> TermMatrix:
        if len(indices) > _MAX_COPIED_SHARE * self.shape[1] and self.shape[0] * self.shape[1] > _MAX_GATHERED_CELLS:
            return super().take_columns(indices)
        return DenseMatrix(_gather_columns(self._array, indices), self.use_jit)

    def take_rows(self, selection: Array | slice) -> DenseMatrix:
        return DenseMatrix(select_rows(self._array, selection), self.use_jit)

    def to_dense(self) -> Array:
        return self._array


class _SelectedColumns(TermMatrix):
    """Some columns of `matrix`, which are not copied: the others get a coefficient of zero."""

    __slots__ = ("_indices", "_matrix")

    def __init__(self, matrix: TermMatrix, indices: Array) -> None:
        self._matrix, self._indices = matrix, indices
        self.shape, self.use_jit = (matrix.shape[0], len(indices)), False

    def matvec(self, coefficients: Array) -> Array:
        padded = np.zeros((*coefficients.shape[:-1], self._matrix.shape[1]))
        padded[..., self._indices] = coefficients
        return self._matrix.matvec(padded)

    def rmatvec(self, values: Array) -> Array:
        return self._matrix.rmatvec(values)[..., self._indices]

    def gram(
        self, shift: Array, weights: Array | None, target: Array | None = None, hashes: PartialHashes | None = None
    ) -> Array:
        step = max(1, _MAX_GATHERED_CELLS // self.shape[1])
        products = np.zeros((self.shape[1] + 2,) * 2)
        for span in (slice(start, start + step) for start in range(0, self.shape[0], step)):
            tile = DenseMatrix(self.take_rows(span).to_dense(), self._matrix.use_jit)
            tile_weights, tile_target = (None if values is None else values[span] for values in (weights, target))
            products += tile.gram(shift, tile_weights, tile_target)
        return products

    def column_norms(self, weights: Array | None) -> Array:
        return np.asarray(self._matrix.column_norms(weights)[self._indices])

    def take_rows(self, selection: Array | slice) -> TermMatrix:
        return type(self)(self._matrix.take_rows(selection), self._indices)

    def take_columns(self, indices: Array) -> TermMatrix:
        return self._matrix.take_columns(self._indices[indices])

    def to_dense(self) -> Array:
        return _gather_columns(self._matrix.to_dense(), self._indices)


class _SelectedSparseColumns(_SelectedColumns):
    __slots__ = ()
    is_sparse = True

    def to_sparse(self) -> Any:
        return self._matrix.to_sparse()[:, self._indices]

    def to_dense(self) -> Array:
        return np.asarray(self.to_sparse().toarray())


def _gather_columns(array: Array, indices: Array) -> Array:
    """`take` is the faster on a row-major array, and would copy the whole of any other."""
    return array.take(indices, axis=1) if array.flags.c_contiguous else array[:, indices]
