"""Compiled hashing of a block's separate columns, in one call, and a tile of rows at a time so that it stays cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steelyard.data.table import Array, Labels
from steelyard.execution.digest_kernels import add_column_hashes
from steelyard.execution.hashing import INITIAL_HASH_STATE
from steelyard.jit.decorators import kernel
from steelyard.jit.intrinsics import FLOAT_BYTES, cast_to_int32_pointer, cast_to_pointer, cast_to_uint64_pointer
lazy from steelyard.execution.label_kernels import hash_labels_compiled

_TILE_ROWS = 4096


@kernel
def _fill_states(states: Array, numbers: Array, labels: Array) -> bool:
    """Each row of `numbers` and `labels` is a multiplier, and the addresses of the values or of codes and hashes."""
    is_complete = True
    for start in range(0, len(states), _TILE_ROWS):
        tile = states[start : start + _TILE_ROWS]
        for row in range(len(tile)):
            tile[row] = INITIAL_HASH_STATE
        for index in range(len(numbers)):
            values = cast_to_pointer(np.intp(numbers[index, 1]) + FLOAT_BYTES * start)
            is_complete &= add_column_hashes(tile, values, numbers[index, 0])
        for index in range(len(labels)):
            codes, hashes = cast_to_int32_pointer(labels[index, 1]), cast_to_uint64_pointer(labels[index, 2])
            multiplier = labels[index, 0]
            for row in range(len(tile)):
                if codes[start + row] >= 0:
                    tile[row] += hashes[codes[start + row]] * multiplier
                else:
                    is_complete = False
    return is_complete


def hash_columns(states: Array, numbers: Sequence[tuple[Array, Any]], labels: Sequence[tuple[Labels, Any]]) -> bool:
    """As `digest._hash_columns`, with bit-identical results."""
    values = [(multiplier, np.ascontiguousarray(column, np.float64)) for column, multiplier in numbers]
    codes = [
        (multiplier, np.ascontiguousarray(column.codes, np.int32), column.hash_levels(hash_labels_compiled))
        for column, multiplier in labels
    ]
    return _fill_states(states, _tabulate_addresses(values, 2), _tabulate_addresses(codes, 3))


def _tabulate_addresses(rows: Sequence[tuple[Any, ...]], width: int) -> Array:
    """The caller must keep the arrays in `rows` alive."""
    addresses = [(multiplier, *(array.ctypes.data for array in arrays)) for multiplier, *arrays in rows]
    return np.array(addresses, np.uint64).reshape(-1, width)
