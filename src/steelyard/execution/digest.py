"""A 64-bit hash of each row. The sum of the hashes is a digest of the data that is independent of row order."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.sparse import is_sparse
from steelyard.data.table import Array, Block, ColumnRequest, Labels
from steelyard.execution.hashing import INITIAL_HASH_STATE, fold_high_bits, get_hash_multipliers, mix_bits
lazy from steelyard.execution import column_kernels, digest_kernels

_CELLS_PER_BATCH = 1 << 15  # few NumPy calls on small blocks, and no large copy of large blocks


class PartialHashes(NamedTuple):
    """Hash states that lack some columns, and a multiplier for each of those columns. A zero skips its column."""

    states: Array
    multipliers: Array


def split_hash_multipliers(
    request: ColumnRequest, kernel_columns: Sequence[str | None]
) -> tuple[Array, dict[str, Any]]:
    """Return the multipliers for the columns that a fused kernel reads, and for the remaining numeric columns.

    A repeated column gets a zero after its first occurrence, so that each column is hashed once.
    """
    remaining = dict(zip(request.numbers, get_hash_multipliers(len(request.numbers)), strict=True))
    kernel_multipliers = [remaining.pop(name, 0) if name else 0 for name in kernel_columns]
    return np.array(kernel_multipliers, dtype=np.uint64), remaining


def hash_rows(block: Block, request: ColumnRequest, use_jit: bool = False) -> tuple[Array, bool]:
    """Return each row's hash over the requested columns, and whether all their values are present and finite."""
    states, is_complete = compute_hash_states(block, request, use_jit)
    hashes = digest_kernels.finalize_hashes(states) if use_jit else mix_bits(states)
    return hashes, is_complete


def sum_row_hashes(states: Array, use_jit: bool) -> int:
    """Return the sum, modulo 2⁶⁴, of the hashes of the rows that have `states`."""
    return int(digest_kernels.sum_hashes(states) if use_jit else mix_bits(states).sum())


def compute_hash_states(
    block: Block, request: ColumnRequest, use_jit: bool, multiplier_by_column: Mapping[str, Any] | None = None
) -> tuple[Array, bool]:
    """As `hash_rows`, without the finaliser. With `use_jit`, `multiplier_by_column` selects the numeric columns."""
    column_multipliers = get_hash_multipliers(len(request.numbers) + len(request.labels))
    if multiplier_by_column is None:
        multiplier_by_column = dict(zip(request.numbers, column_multipliers, strict=False))
    numbers, matrices = _split_by_storage(block, dict(multiplier_by_column), use_jit)
    labels = [
        (block.labels[name], column_multipliers[index])
        for index, name in enumerate(request.labels, len(request.numbers))
    ]
    states = np.empty(len(block), np.uint64)
    is_complete = (column_kernels.hash_columns if use_jit else _hash_columns)(states, numbers, labels)
    for matrix, multipliers, is_compiled in matrices:
        is_complete &= _add_matrix(states, matrix, multipliers, is_compiled)
    return states, is_complete


def _split_by_storage(
    block: Block, remaining: dict[str, Any], use_jit: bool
) -> tuple[list[tuple[Array, Any]], list[tuple[Any, Array, bool]]]:
    """Return the separate columns with their multipliers, and arguments for `_add_matrix`. It modifies `remaining`."""
    columns: list[tuple[Array, Any]] = []
    matrices = []
    for name in block.list_sparse_names():
        multipliers = [remaining.pop(f"{name}[{index}]", 0) for index in range(block.matrices[name].shape[1])]
        if any(multipliers):
            matrices.append((block.matrices[name], np.array(multipliers, np.uint64), False))
    for name in [name for name in remaining if block.numbers[name].ndim == 2]:
        matrix = block.numbers[name]
        column_multipliers = get_matrix_multipliers(remaining.pop(name), matrix.shape[1])
        if use_jit and not is_sparse(matrix) and matrix.strides[0] == matrix.itemsize:
            columns += zip(matrix.T, column_multipliers, strict=True)
        else:
            matrices.append((matrix, column_multipliers, use_jit))
    for name, matrix in block.matrices.items() if use_jit else ():  # Row-major matrices are read by row.
        if f"{name}[0]" in remaining and matrix.strides[0] != matrix.itemsize and not matrix.flags.f_contiguous:
            column_names = [f"{name}[{index}]" for index in range(matrix.shape[1])]
            if remaining.keys() >= set(column_names):
                matrices.append((matrix, np.array([*map(remaining.pop, column_names)]), True))
    return columns + [(block.numbers[name], multiplier) for name, multiplier in remaining.items()], matrices


def get_matrix_multipliers(multiplier: np.uint64, width: int) -> Array:
    """Return the multipliers of the columns of a matrix that is requested whole, and itself has `multiplier`."""
    return np.asarray(get_hash_multipliers(width) * multiplier)


def _add_matrix(states: Array, matrix: Any, multipliers: Array, use_jit: bool) -> bool:
    """Return whether every value is finite. A zero adds nothing, so dense and sparse storage give the same hashes."""
    if use_jit:
        return digest_kernels.add_matrix(states, matrix, multipliers)
    values = matrix.data if is_sparse(matrix) else matrix
    terms = fold_high_bits(np.add(values, 0.0, dtype=np.float64).view(np.uint64))
    if is_sparse(matrix):
        terms = type(matrix)((terms, matrix.indices, matrix.indptr), matrix.shape)
    states += terms @ multipliers
    return bool(np.isfinite(values).all())


def _hash_columns(states: Array, numbers: Sequence[tuple[Array, Any]], labels: Sequence[tuple[Labels, Any]]) -> bool:
    """Fill `states` from columns with their multipliers, and return whether every value is present and finite."""
    states.fill(INITIAL_HASH_STATE)
    is_complete = True
    for batch in batched(numbers, max(1, _CELLS_PER_BATCH // max(len(states), 1)), strict=False):
        columns, multipliers = map(np.array, zip(*batch, strict=True))
        is_complete &= np.count_nonzero(np.isfinite(columns)) == columns.size
        columns += 0.0  # normalises -0.0 to 0.0
        terms = fold_high_bits(columns.view(np.uint64))
        terms *= multipliers[:, None]
        states += np.add.reduce(terms) if len(terms) > 1 else terms[0]
    for column, multiplier in labels:
        states += column.hash_rows() * multiplier
        is_complete &= bool(column.codes.min(initial=0) >= 0)
    return is_complete


def format_digest(hash_sum: int) -> str:
    return f"{hash_sum % (1 << 64):016x}"
