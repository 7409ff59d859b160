"""SciPy sparse matrices as blocks of columns."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from steelyard.errors import InputError
from steelyard.i18n import _


def is_sparse(values: Any) -> bool:
    """Return whether `values` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(type(values), "tocsc")


def convert_sparse(name: str, values: Any) -> Any:
    """Return a CSC or CSR array without duplicate entries. It shares memory with `values` if it can."""
    if values.ndim != 2 or values.dtype.kind not in "fiub":
        raise InputError(_("The sparse matrix {name} must have two dimensions and real values.", name=name))
    matrix = sparse.csc_array(values) if values.format == "csc" else sparse.csr_array(values)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix if np.can_cast(matrix.dtype, np.float64) else cast_to_float64(matrix)


def cast_to_float64(matrix: Any) -> Any:
    """Copy only the values of a CSC or CSR array. `matrix.astype` would copy the indices too."""
    if matrix.dtype == np.float64:
        return matrix
    return type(matrix)((matrix.data.astype(np.float64), matrix.indices, matrix.indptr), matrix.shape)


def find_finite_rows(values: Any) -> NDArray[Any]:
    """Return a mask of the rows of a column, a 2-D array or a sparse matrix that hold only finite values."""
    if is_sparse(values):
        values = values @ np.zeros(values.shape[1])  # 0·∞ is NaN
    is_finite = np.isfinite(values)
    return np.asarray(is_finite.all(axis=1) if is_finite.ndim == 2 else is_finite)


def to_dense(values: Any) -> Any:
    return cast_to_float64(values).toarray() if is_sparse(values) else values


def select_rows(matrix: Any, selection: NDArray[Any] | slice) -> Any:
    """Return `matrix[selection]`. `take` is up to four times as fast, but would first copy a column-major array."""
    if isinstance(selection, slice) or not (isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous):
        return matrix[selection]
    return matrix.take(selection, axis=0) if np.asarray(selection).dtype == np.intp else matrix[selection]


def concatenate_rows(arrays: list[Any]) -> Any:
    return sparse.vstack(arrays, format="csr") if is_sparse(arrays[0]) else np.concatenate(arrays)


class SparseColumns(Mapping[str, NDArray[Any]]):
    """The columns of a sparse matrix by name. Each is made dense when it is read, and is not kept."""

    def __init__(self, matrix: Any, name: str) -> None:
        self._matrix = matrix
        self._index_by_name = {f"{name}[{index}]": index for index in range(matrix.shape[1])}

    @cached_property
    def _by_column(self) -> Any:
        return self._matrix.tocsc()

    def __getitem__(self, name: str) -> NDArray[Any]:
        index, matrix = self._index_by_name[name], self._by_column
        entries = slice(matrix.indptr[index], matrix.indptr[index + 1])
        column = np.zeros(matrix.shape[0])
        column[matrix.indices[entries]] = matrix.data[entries]
        return column

    def __contains__(self, name: object) -> bool:
        return name in self._index_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._index_by_name)

    def __len__(self) -> int:
        return len(self._index_by_name)
