"""Solve least squares with a ridge by a system of one equation per row (Woodbury's identity; Hager 1989).

It is the smaller system where the free coordinates far outnumber the rows, as in a wide ridge or elastic-net path.
"""

from typing import override

import numpy as np

from steelyard.data.table import Array
from steelyard.data.threads import map_on_threads_if_many
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.solvers.penalized.hessians import ImplicitHessian
from steelyard.solvers.penalized.submatrix_inverse import solve_equilibrated
from steelyard.tolerances import SUM_ROUNDING

_MAX_GATHERED_CELLS = 1 << 19  # at once, to bound memory


class RowGram:
    """X·diag(shares)·Xᵀ over the cached records of `problem`, updated as the shares of the columns change."""

    def __init__(self, problem: PenalizedProblem) -> None:
        assert problem.batches.cached is not None
        self._batches, self._shares = problem.batches.cached, np.zeros(problem.width - 1)
        self.root_curvatures = np.sqrt(
            np.concatenate([rows.apply_weights(np.full(len(rows), 2.0)) for rows in self._batches])
        )
        self.matrix = np.zeros((len(self.root_curvatures),) * 2)
        self._eigenpairs: tuple[Array, Array] | None = None  # of the weighted matrix

    def set_shares(self, columns: Array, shares: Array) -> None:
        """The other columns get 0. Only a share that changes by another factor than most do costs a read."""
        old, self._shares = self._shares, np.zeros(len(self._shares))
        self._shares[columns] = shares
        is_kept = (old > 0) & (self._shares > 0)
        factor = float(np.median(self._shares[is_kept] / old[is_kept])) if is_kept.any() else 0.0
        changes = self._shares - factor * old
        self.matrix *= factor
        changed = np.flatnonzero(np.abs(changes) > SUM_ROUNDING * self._shares)
        if self._eigenpairs is not None:
            self._eigenpairs = None if len(changed) else (factor * self._eigenpairs[0], self._eigenpairs[1])
        step = max(1, _MAX_GATHERED_CELLS // len(self.matrix))

        def multiply_tile(indices: Array) -> Array:
            tile = np.vstack([rows.matrix.take_columns(indices).to_dense() for rows in self._batches])
            tile *= np.sqrt(np.abs(changes[indices]))
            return np.asarray(tile @ tile.T)

        for update, indices in ((np.add, changed[changes[changed] > 0]), (np.subtract, changed[changes[changed] < 0])):
            tiles = [indices[start : start + step] for start in range(0, len(indices), step)]
            for product in map_on_threads_if_many(multiply_tile, tiles):
                update(self.matrix, product, out=self.matrix)

    def solve_systems(self, factors: Array, right_sides: Array) -> tuple[Array, Array]:
        """For each factor, return (I + factor·R·matrix·R)⁻¹ times its right side, and times `root_curvatures`.

        R is the diagonal of `root_curvatures`. One eigendecomposition serves all factors (Golub, Heath and Wahba 1979).
        """
        roots = self.root_curvatures
        if self._eigenpairs is None:
            system = self.matrix * roots * roots[:, None]
            if len(factors) == 1:
                system *= factors[0]
                system[np.diag_indices(len(system))] += 1
                solution, unit_solution = solve_equilibrated(system, np.column_stack([right_sides[0], roots])).T
                return solution[None], unit_solution[None]
            if not np.isfinite(system).all():
                return right_sides * np.nan, right_sides * np.nan
            self._eigenpairs = np.linalg.eigh(system)
        values, vectors = self._eigenpairs
        divisors = 1 + factors[:, None] * np.maximum(values, 0)
        return right_sides @ vectors / divisors @ vectors.T, roots @ vectors / divisors @ vectors.T


class WoodburyHessian(ImplicitHessian):
    """That of least squares on some `columns` of the problem of `gram`. Each free slope must have a ridge."""

    def __init__(self, problem: PenalizedProblem, gram: RowGram, columns: Array) -> None:
        product = problem.build_hessian_product(np.zeros(problem.width))
        super().__init__(product, 2 * problem.centered_squares, problem.columns.means[None])
        self._batches, self._gram, self._columns = problem.batches, gram, columns

    @override
    def solve(self, is_free: Array, right_side: Array, tolerances: Array, damping: float) -> tuple[Array, Array]:
        """Solve directly, with no damping."""
        (solution,), (product,) = self.solve_ridges(is_free, self.ridge[None], right_side[None])
        return solution, product + self.ridge * solution

    def solve_ridges(self, is_free: Array, ridges: Array, right_sides: Array) -> tuple[Array, Array]:
        """Solve for each of `ridges`, which are proportional. Also return the loss's Hessian times each solution.

        With Z the weighted columns and D a ridge, the unknown is u = Z·solution. It solves
        (I + Z·D⁻¹·Zᵀ)·u = Z·D⁻¹·right_side + z·intercept, where z is the weighted ones.
        """
        shares, roots = np.zeros(ridges.shape), self._gram.root_curvatures
        np.divide(1, ridges[:, :-1], out=shares[:, :-1], where=is_free[:-1])
        self._gram.set_shares(self._columns, shares[0, :-1])
        vectors, largest = shares * right_sides, shares[0].argmax()
        predictions = self._batches.map_reduce(lambda rows: [rows.multiply(vectors)])
        factors = shares[:, largest] / shares[0, largest] if shares[0, largest] else np.ones(len(shares))
        changes, unit_changes = self._gram.solve_systems(factors, roots * np.hstack(predictions))
        intercepts = (right_sides[:, -1] - changes @ roots) / (unit_changes @ roots) * is_free[-1]
        edges = np.cumsum([values.shape[1] for values in predictions])[:-1]
        slopes = np.hsplit(roots * (changes + intercepts[:, None] * unit_changes), edges)
        products = self._batches.attach(slopes).map_reduce(lambda pair: pair[0].sum_columns(pair[1]))
        solutions = shares * (right_sides - products)
        solutions[:, -1] = intercepts
        return solutions, products
