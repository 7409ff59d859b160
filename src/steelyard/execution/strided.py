"""Transpose the columns of a row-major table. Copied one at a time, each would read every cache line of a block."""

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.jit.decorators import kernel
from steelyard.jit.intrinsics import CACHE_LINE_BYTES, FLOAT_BYTES, cast_to_pointer, prefetch

_TILE_CELLS, _MIN_TILE_ROWS = 2048, 64  # A tile of rows stays in the L1 cache while each column is read.
MIN_GATHERED_COLUMNS = 6  # With fewer, reading each column on its own is as fast.
_COLUMNS_PER_LINE = CACHE_LINE_BYTES // FLOAT_BYTES


@kernel
def _gather_columns(columns: Array, row_count: int, addresses: Array, strides: Array, tile_rows: int) -> None:
    for start in range(0, row_count, tile_rows):
        for index in range(len(columns)):
            target, stride = columns[index, start : min(start + tile_rows, row_count)], strides[index]
            address = addresses[index] + start * stride
            if index % _COLUMNS_PER_LINE == 0:
                for row in range(tile_rows, 2 * tile_rows):
                    prefetch(address + row * stride)
            for row in range(len(target)):
                target[row] = cast_to_pointer(address + row * stride)[0]


def make_columns_contiguous(block: Block) -> None:
    """Replace the strided columns of `block` with contiguous copies."""
    numbers = block.get_stored_numbers()
    strided = {
        name: column
        for name, column in numbers.items()
        if column.ndim == 1 and column.strides != (FLOAT_BYTES,) and column.flags.aligned and column.dtype == np.float64
    }
    if len(strided) >= MIN_GATHERED_COLUMNS:
        (row_count,) = set(map(len, strided.values()))  # The kernel does not check bounds.
        # The padding keeps a row count that is a power of two from mapping every column to the same cache sets.
        columns = np.empty((len(strided), row_count + 8))
        addresses, strides = np.array([(column.ctypes.data, column.strides[0]) for column in strided.values()]).T.copy()
        _gather_columns(columns, row_count, addresses, strides, max(_MIN_TILE_ROWS, _TILE_CELLS // len(strided)))
        numbers.update(zip(strided, columns[:, :row_count], strict=True))
