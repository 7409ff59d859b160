"""An objective that is a sum over groups with some shared parameters. Its Hessian has arrowhead form.

A point is an array of groups × template parameters, whose shared columns are constant.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.problems.nonlinear.expansion import TaylorExpansion
from steelyard.problems.nonlinear.surface import ObjectiveSurface


class BlockFactor(NamedTuple):
    """A factor of an arrowhead matrix's inverse, by the Schur complement (Golub and Van Loan, 2013, section 3.2).

    The block of the inverse for groups g and h is shared[g]·shared[h]ᵀ, plus local[g]·local[g]ᵀ if g = h.
    """

    shared: Array  # groups × parameters × shared parameters
    local: Array  # groups × parameters × group parameters
    min_shared_eigenvalue: float  # of the Schur complement, with the metric scaled to a unit diagonal
    min_local_eigenvalues: Array  # likewise, of each group's diagonal block

    def solve(self, vectors: Array) -> Array:
        """Multiply the sum of the groups' vectors by the inverse."""
        shared_part = self.shared @ np.vecmat(vectors, self.shared).sum(axis=0)
        return np.asarray(shared_part + np.matvec(self.local, np.vecmat(vectors, self.local)))


class BlockProblem(FrozenDataclass):
    chunks: list[tuple[Array, ObjectiveSurface]]  # group indices, and those groups' records
    is_shared: Array
    lower: Array  # by template parameter
    upper: Array

    def expand(self, points: Array, order: int) -> TaylorExpansion:
        """Return the expansion of each group's term. Every group must have records."""
        parts = [surface.expand(points[codes], np.arange(len(codes)), order=order) for codes, surface in self.chunks]
        return TaylorExpansion._make(self.merge_chunks(parts))

    def merge_chunks(self, parts: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Concatenate each field of the chunks' results, in the order of the groups."""
        ranks = np.argsort(np.concatenate([codes for codes, _surface in self.chunks]))
        return [None if field[0] is None else np.concatenate(field)[ranks] for field in zip(*parts, strict=True)]

    def sum_shared(self, values: Array) -> Array:
        """Replace each shared column by its sum over the groups."""
        return np.where(self.is_shared, values.sum(axis=0), values)

    def find_free(self, points: Array, expansion: TaylorExpansion) -> Array:
        """Return whether each parameter is free: not fixed, and not on a bound with a positive multiplier."""
        gradient = self.sum_shared(expansion.gradient)
        margin = tolerances.CURVE_ROUNDING * np.abs(points)
        is_binding = (points <= self.lower + margin) & (gradient > 0) | (points >= self.upper - margin) & (gradient < 0)
        return np.asarray(~is_binding & (self.lower < self.upper))

    def compute_column_norms(self, expansion: TaylorExpansion) -> Array:
        return np.sqrt(self.sum_shared(expansion.column_norms**2))

    def factorize(self, matrices: Array, expansion: TaylorExpansion, is_free: Array) -> BlockFactor:
        """Factorize the sum of the groups' `matrices` over the free parameters, in time linear in the groups."""
        norms, identity = self.compute_column_norms(expansion), np.eye(len(self.is_shared))
        basis = identity * (is_free / np.where(norms > 0, norms, 1))[:, None]
        local_basis, shared_basis = basis[..., ~self.is_shared], basis[..., self.is_shared]
        whitening, local_eigenvalues = _whiten(local_basis.mT @ matrices @ local_basis, is_free[:, ~self.is_shared])
        local = local_basis @ whitening
        conjugate_basis = shared_basis - local @ (local.mT @ matrices @ shared_basis)
        schur_complement = (conjugate_basis.mT @ matrices @ conjugate_basis).sum(axis=0)
        whitening, shared_eigenvalue = _whiten(schur_complement, is_free[0, self.is_shared])
        return BlockFactor(conjugate_basis @ whitening, local, float(shared_eigenvalue), local_eigenvalues)


def _whiten(matrices: Array, is_free: Array) -> tuple[Array, Array]:
    """Return factors of the pseudoinverses, and the smallest eigenvalues. A fixed parameter gets a unit diagonal."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices + np.eye(is_free.shape[-1]) * ~is_free[..., None])
    roots = np.sqrt(np.where(eigenvalues > tolerances.NULL_EIGENVALUE_TOLERANCE, eigenvalues, np.inf))
    return eigenvectors / roots[..., None, :], eigenvalues.min(axis=-1, initial=np.inf)
