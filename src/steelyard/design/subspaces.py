"""Null spaces and other subspaces of θ."""

import numpy as np

from steelyard.data.table import Array
from steelyard.tolerances import SUBSPACE_TOLERANCE


def normalize_rows(matrix: Array) -> tuple[Array, Array]:
    """Return the rows scaled to unit norm, and their norms. A zero row is given a norm of 1."""
    norms = np.hypot.reduce(matrix, axis=1, initial=0.0)
    norms[norms == 0] = 1
    return matrix / norms[:, None], norms


def compute_null_space(rows: Array, tolerance: float = SUBSPACE_TOLERANCE) -> Array:
    """Return an orthonormal basis of the null space of `rows`, as columns."""
    if len(rows) == 0:
        return np.eye(rows.shape[1])
    _left, singular_values, right = np.linalg.svd(normalize_rows(rows)[0], full_matrices=len(rows) < rows.shape[1])
    rank = int((singular_values > tolerance).sum())
    return np.asarray(right[rank:].T)


def split_identifiable(directions: Array, identifiable: Array) -> tuple[Array, Array]:
    """Split the span of orthonormal `directions` into those that change predictions by one unit, and null ones."""
    empty = directions[:, :0]
    if not identifiable.any():
        return empty, directions
    if identifiable.all() or directions.size == 0:
        return directions, empty
    _left, singular_values, right = np.linalg.svd(directions[identifiable])
    rank = int((singular_values > SUBSPACE_TOLERANCE).sum())
    return directions @ right[:rank].T / singular_values[:rank], directions @ right[rank:].T * ~identifiable[:, None]


def map_directions(jacobian: Array, directions: Array) -> Array:
    """Return jacobian·directions, with exact zeros in place of entries that are only rounding error."""
    mapped = jacobian @ directions
    magnitudes = np.abs(jacobian) @ ((directions != 0) * np.abs(directions).max(axis=0, initial=0.0))
    return np.where(np.abs(mapped) <= SUBSPACE_TOLERANCE * magnitudes, 0.0, mapped)
