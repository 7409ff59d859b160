"""Compiled row hashing for large data. The results are bit-identical to the NumPy path in `digest.py`."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numba.extending import register_jitable

from steelyard.data.sparse import is_sparse
from steelyard.data.table import Array
from steelyard.data.threads import get_cpu_count, map_on_threads_if_many
from steelyard.execution.hashing import fold_high_bits, mix_bits
from steelyard.jit.arrays import as_kernel_array
from steelyard.jit.decorators import jitable, kernel
from steelyard.jit.simd import view_bits

_MIN_TASK_ENTRIES, _MAX_SPARSE_TASKS = 1 << 20, 4  # Each task has a vector of states.
_MIN_TASK_CELLS = 1 << 22  # Only a block of very wide rows has as many.
_ONE, _TWO, _THREE = np.arange(1, 4, dtype=np.uintp)  # Adding a signed integer would make an index signed.

register_jitable(fold_high_bits)
register_jitable(mix_bits)


@jitable
def hash_float(value: Any) -> Any:
    """Return a number's term in its row's hash state, before the column multiplier. -0.0 hashes as 0.0."""
    return fold_high_bits(np.float64(value + 0.0).view(np.uint64))


@jitable
def hash_vector(values: Any) -> Any:
    """`hash_float` of each lane."""
    return fold_high_bits(view_bits(values + 0.0))


@jitable
def add_column_hashes(states: Array, column: Any, multiplier: np.uint64) -> bool:
    """Return whether every value is finite. `column` is an array or a pointer."""
    is_finite = True
    for row in range(len(states)):
        is_finite &= abs(column[row]) < np.inf
        states[row] += hash_float(column[row]) * multiplier
    return is_finite


@jitable
def add_row_hashes(states: Array, matrix: Array, column_multipliers: Array) -> bool:
    is_finite = True
    for row in range(len(states)):
        row_sum = np.uint64(0)
        for column in range(matrix.shape[1]):
            is_finite &= abs(matrix[row, column]) < np.inf
            row_sum += hash_float(matrix[row, column]) * column_multipliers[column]
        states[row] += row_sum
    return is_finite


_add_matrix = kernel(add_row_hashes)


@jitable
def _add_entry(states: Array, row: int, value: float, multiplier: np.uint64) -> bool:
    states[np.uintp(row)] += hash_float(value) * multiplier
    return abs(value) < np.inf


@kernel
def _add_sparse(
    states: Array, storage: tuple[Array, Array, Array], multipliers: Array, is_by_column: bool, first: int, end: int
) -> bool:
    """Four indices are loaded at once. On some processors, a load waits for the address of each earlier store."""
    starts, indices, data = storage
    is_finite = True
    for line in range(first, end):
        entry, stop = np.uintp(starts[line]), np.uintp(starts[line + 1])
        while is_by_column and entry + _THREE < stop:
            multiplier = multipliers[line]
            for row in (indices[entry], indices[entry + _ONE], indices[entry + _TWO], indices[entry + _THREE]):
                is_finite &= _add_entry(states, row, data[entry], multiplier)
                entry += _ONE
        for last in range(entry, stop):
            row, column = (indices[last], line) if is_by_column else (line, indices[last])
            is_finite &= _add_entry(states, row, data[last], multipliers[np.uintp(column)])
    return is_finite


def _add_sparse_on_threads(states: Array, matrix: Any, multipliers: Array) -> bool:
    """Hash states are sums of integers, so they do not depend on how the lines are split."""
    storage = as_kernel_array(matrix.indptr), as_kernel_array(matrix.indices), as_kernel_array(matrix.data)
    task_count = min(get_cpu_count(), _MAX_SPARSE_TASKS, 1 + matrix.nnz // _MIN_TASK_ENTRIES)
    edges = np.searchsorted(matrix.indptr, np.arange(1, task_count) * matrix.nnz // task_count).tolist()

    def hash_lines(span: tuple[int, int]) -> tuple[Array, bool]:
        terms = np.zeros_like(states)
        return terms, _add_sparse(terms, storage, multipliers, matrix.format == "csc", *span)

    is_finite, spans = True, list(pairwise([0, *edges, len(matrix.indptr) - 1]))
    for terms, is_span_finite in map_on_threads_if_many(hash_lines, spans):
        states += terms
        is_finite &= is_span_finite
    return is_finite


def add_matrix(states: Array, matrix: Any, multipliers: Array) -> bool:
    """Add a row-major or sparse matrix, and return whether every value is finite."""
    if is_sparse(matrix):
        return _add_sparse_on_threads(states, matrix, multipliers)
    step = math.ceil(len(matrix) / min(get_cpu_count(), 1 + matrix.size // _MIN_TASK_CELLS)) or 1

    def hash_span(span: slice) -> bool:
        return _add_matrix(states[span], as_kernel_array(matrix[span]), multipliers)

    spans = [slice(start, start + step) for start in range(0, len(matrix), step)]
    return sum(map_on_threads_if_many(hash_span, spans)) == len(spans)


@kernel
def finalize_hashes(states: Array) -> Array:
    """Convert hash states to hashes in place."""
    for row in range(len(states)):
        states[row] = mix_bits(states[row])
    return states


@kernel
def sum_hashes(states: Array) -> np.uint64:
    """Return the sum of the finalised hashes, modulo 2⁶⁴."""
    total = np.uint64(0)
    for row in range(len(states)):
        total += mix_bits(states[row])
    return total
