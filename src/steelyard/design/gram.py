"""Weighted cross-products of centred columns in NumPy."""

import numpy as np

from steelyard.data.table import Array

_TILE_CELLS = 1 << 16  # half a megabyte, which stays in the cache between centring and multiplying
_MIN_TILE_ROWS = 1024


def build_augmented_matrix(matrix: Array, shift: Array, root_weights: Array | None, target: Array | None) -> Array:
    """Return √w·[matrix − shift, 1, target]. With the two extra columns, one product gives every moment."""
    row_count, width = matrix.shape
    is_row_major = matrix.flags.c_contiguous and width > 1
    augmented = np.empty((row_count, width + 2), order="C" if is_row_major else "F")
    np.subtract(matrix, shift, out=augmented[:, :width])
    augmented[:, width] = 1
    augmented[:, width + 1] = 0 if target is None else target
    if root_weights is not None:
        augmented *= root_weights[:, None]
    return augmented


def compute_dense_gram(matrix: Array, shift: Array, weights: Array | None, target: Array | None) -> Array:
    """Return the weighted cross-products of [matrix − shift, 1, target]."""
    size = matrix.shape[1] + 2
    root_weights = None if weights is None else np.sqrt(weights)
    tile_rows = max(_MIN_TILE_ROWS, _TILE_CELLS // size)
    if 0 < len(matrix) <= tile_rows:
        tile = build_augmented_matrix(matrix, shift, root_weights, target)
        return np.asarray(tile.T @ tile)
    products = np.zeros((size, size))
    for start in range(0, len(matrix), tile_rows):
        span = slice(start, start + tile_rows)
        tile = build_augmented_matrix(
            matrix[span],
            shift,
            None if root_weights is None else root_weights[span],
            None if target is None else target[span],
        )
        products += tile.T @ tile
    return products
