"""Hessians that solve systems on a subset of the coordinates: directly, or by conjugate gradients."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, override

import numpy as np

from steelyard.data.table import Array
from steelyard.solvers.conjugate_gradients import ConjugateGradients
from steelyard.solvers.penalized.submatrix_inverse import FaceSolver, SubmatrixInverse, solve_equilibrated
from steelyard.tolerances import ACTIVE_SET_RIDGE
lazy from steelyard.jit.arrays import allocate_aligned

_MIN_INVERTED_SIZE = 110  # A smaller system is faster to solve afresh.
_MAX_FETCHED_ROWS = 128  # at once, to bound memory
# A mismatch of the factor's ridge, relative to it, bounds the share of the error that an iteration leaves. Where the
# ridge decreases gradually, a new factor is made for a later strength.
_MAX_RIDGE_MISMATCH, _MAX_GRADUAL_MISMATCH, _RIDGE_LOOKAHEAD = 0.25, 0.35, 0.82
_MAX_CG_ITERATIONS = 500
_MIN_PAIR_CURVATURE = 1e-3  # relative to the diagonal: the inverse along a flatter direction is unreliable
_MIN_CURVATURE = np.finfo(float).tiny ** 0.9


class Hessian(ABC):
    """A positive semidefinite matrix of the loss, plus the diagonal `ridge` of the penalty."""

    def __init__(self, product: Callable[[Array], Array], loss_diagonal: Array) -> None:
        self._product = product
        self._loss_diagonal = self.diagonal = np.maximum(loss_diagonal, _MIN_CURVATURE)
        self.ridge = np.zeros(len(loss_diagonal))

    def set_ridge(self, ridge: Array) -> None:
        self.ridge, self.diagonal = ridge, self._loss_diagonal + ridge

    def multiply(self, vector: Array) -> Array:
        return np.asarray(self._product(vector) + self.ridge * vector)

    @abstractmethod
    def augment(self, rows: Any) -> Hessian:
        """Return this matrix, padded with zeros to the width of the sparse `rows`, plus rowsᵀ·rows."""


@dataclass
class Factorization:
    """What is known of the inverse of a Hessian on its free coordinates. It may outlive a working set."""

    inverse: SubmatrixInverse = field(default_factory=SubmatrixInverse)
    # For the compiled solver: the Cholesky factor for the first `member_count` of `members`, with spare capacity.
    factor: Array = field(default_factory=lambda: np.zeros((0, 0)))
    members: Array = field(default_factory=lambda: np.zeros(0, np.intp))  # indices of `labels`, or −1
    member_ridges: Array = field(default_factory=lambda: np.zeros(0))  # those that the factor includes
    member_count: int = 0
    labels: Array = field(default_factory=lambda: np.zeros(0, np.intp))

    def set_labels(self, labels: Array) -> None:
        """Move to the working set whose coordinates have the increasing `labels`."""
        self.inverse.clear_border()
        members = self.members[: self.member_count]
        member_labels = np.where(members < 0, -1, self.labels[members])
        positions = np.searchsorted(labels, member_labels).clip(max=len(labels) - 1)
        members[:], self.labels = np.where(labels[positions] == member_labels, positions, -1), labels

    def choose_ridge(self, ridge: Array, allows_mismatch: bool) -> Array:
        """Return the ridge that the factor is to include for each coordinate. Discard a factor that is far from it.

        An elastic net's ridge changes at each strength, and a few more iterations cost less than a new factor.
        """
        if not (ridge.any() or self.member_ridges.any()):
            return ridge
        is_present = self.members[: self.member_count] >= 0
        members, old = self.members[: self.member_count][is_present], self.member_ridges[is_present]
        mismatch = float((np.abs(ridge[members] - old) / np.maximum(old, _MIN_CURVATURE)).max(initial=0.0))
        if mismatch > _MAX_RIDGE_MISMATCH * allows_mismatch:
            self.member_count = 0
            is_gradual = allows_mismatch and mismatch < _MAX_GRADUAL_MISMATCH and (ridge[members] <= old).all()
            return ridge * _RIDGE_LOOKAHEAD if is_gradual else ridge
        factor_ridge = ridge.copy()
        factor_ridge[members] = old
        return factor_ridge

    def reserve_capacity(self, capacity: int) -> None:
        count, width = self.member_count, (capacity + -capacity % 8) | 8  # an odd number of cache lines
        factor = allocate_aligned(capacity * width).reshape(capacity, width)
        factor[:count, :count] = self.factor[:count, :count]
        self.factor, self.members = factor, np.pad(self.members, (0, capacity - len(self.members)))


class HessianRoot(NamedTuple):
    """The matrix of the weighted inner products of the rows `values[slots]`."""

    values: Array
    slots: Array
    weights: Array
    squares: Array  # its diagonal

    def dot(self, vector: Array) -> Array:
        combination = np.bincount(self.slots, vector, len(self.values)) @ self.values
        return np.asarray((self.values @ (self.weights * combination))[self.slots])

    def diagonal(self) -> Array:
        return self.squares

    def compute_rows(self, indices: Array) -> Array:
        return np.asarray((self.values[self.slots[indices]] * self.weights @ self.values.T)[:, self.slots])


class DirectHessian(Hessian):
    """Known by its rows. `factorization` may be shared with other working sets, whose coordinates `labels` names."""

    def __init__(
        self,
        matrix: Array | HessianRoot,
        max_rank: int,
        use_jit: bool = False,
        factorization: Factorization | None = None,
        labels: Array | None = None,
    ) -> None:
        self.matrix = matrix if isinstance(matrix, HessianRoot) else np.ascontiguousarray(matrix)
        super().__init__(self.matrix.dot, matrix.diagonal())
        self.max_rank, self.use_jit = max_rank, use_jit
        self._labels = np.arange(len(self.diagonal)) if labels is None else labels
        self.factorization = factorization or Factorization()
        self.factorization.set_labels(self._labels)
        self._inverse = self.factorization.inverse

    def _get_rows(self, indices: Array) -> Array:
        matrix = self.matrix
        return matrix.compute_rows(indices) if isinstance(matrix, HessianRoot) else np.asarray(matrix[indices])

    def discard_inverse(self) -> bool:
        """Return whether it had been updated, so that a new one would be more accurate."""
        was_updated = self._inverse.is_updated
        self._inverse.discard()
        return was_updated

    def _get_block(self, row_labels: Array, column_labels: Array) -> Array:
        """The rows are the last of the columns. A column outside the working set is held at 0, so its entries are."""
        rows, columns = np.searchsorted(self._labels, row_labels), np.searchsorted(self._labels, column_labels)
        columns = columns.clip(max=len(self._labels) - 1)
        block = np.empty((len(rows), len(columns)))
        for span in (slice(start, start + _MAX_FETCHED_ROWS) for start in range(0, len(rows), _MAX_FETCHED_ROWS)):
            block[span] = self._get_rows(rows[span]).take(columns, axis=1)
        block[:, self._labels[columns] != column_labels] = 0
        np.fill_diagonal(block[:, len(columns) - len(rows) :], self.diagonal[rows] * (1 + ACTIVE_SET_RIDGE))
        return block

    def prepare_solver(self, indices: Array, is_settled: Array, right_side: Array) -> FaceSolver:
        """Return the solver of the principal subsystem at `indices`, of which `is_settled` marks the lasting ones."""
        if np.count_nonzero(is_settled) >= _MIN_INVERTED_SIZE:
            support = np.flatnonzero(self.ridge)
            ridge_key = self._labels[support].tobytes() + self.ridge[support].tobytes()
            if ridge_key != self._inverse.ridge_key:
                self._inverse.discard()
                self._inverse.ridge_key = ridge_key
            arguments = self._labels[indices], is_settled, self.diagonal[indices], right_side, self._get_block
            if solver := self._inverse.prepare_solver(*arguments):
                return solver
        block = self._get_block(self._labels[indices], self._labels[indices])

        def solve(is_fixed: Array, values: Array) -> Array:
            if not is_fixed.any():
                return solve_equilibrated(block, right_side)
            solution, rows = values * is_fixed, block[~is_fixed]
            solution[~is_fixed] = solve_equilibrated(rows[:, ~is_fixed], right_side[~is_fixed] - rows @ solution)
            return np.asarray(solution)

        return solve

    @override
    def augment(self, rows: Any) -> Hessian:
        matrix, size = (rows.T @ rows).toarray(), len(self.ridge)
        matrix[:size, :size] += self._get_rows(np.arange(size))
        hessian = DirectHessian(matrix, len(matrix))
        hessian.set_ridge(np.pad(self.ridge, (0, len(matrix) - size)))
        return hessian


class ImplicitHessian(Hessian):
    """Known by its products. The preconditioner is the diagonal of the centred columns."""

    def __init__(
        self, product: Callable[[Array], Array], centered_diagonal: Array, means: Array, pair_count: int = 0
    ) -> None:
        """`means` has one line for each output, whose last coordinate is the intercept.

        The last `pair_count` directions and their products improve the preconditioner (Morales and Nocedal 2000).
        """
        super().__init__(product, centered_diagonal)
        self._means, self.iteration_count = means, 0
        self.pairs: deque[tuple[Array, Array]] = deque(maxlen=pair_count)

    def offset_means(self, change: Array) -> Array:
        """Return the change of the intercepts that keeps the mean predictions as they were before `change`."""
        offset, (size, width) = np.zeros(change.shape), (self._means.size, self._means.shape[1])
        lines = change[..., :size].reshape(*change.shape[:-1], -1, width)
        offset[..., width - 1 : size : width] = -np.vecdot(lines[..., :-1], self._means[:, :-1])
        return offset

    def record_product(self, direction: Array) -> Array:
        """Multiply, and keep the pair for later preconditioners."""
        product = self.multiply(direction)
        self.iteration_count += 1
        self.pairs.append((direction, product))
        return product

    def build_preconditioner(self, is_free: Array, damping_diagonal: Array | float) -> Callable[[Array], Array]:
        """Return an approximate inverse on the free coordinates, with the L-BFGS updates of the recorded pairs."""
        shape, inverse_diagonal = self._means.shape, is_free / self.diagonal
        is_line_free = is_free[: self._means.size].reshape(shape)
        means = self._means[:, :-1] * is_line_free[:, :-1] * is_line_free[:, -1:]

        def divide_by_diagonal(vector: Array) -> Array:
            result = vector.copy()
            lines = result[: self._means.size].reshape(shape)
            lines[:, :-1] -= means * lines[:, -1:]
            result *= inverse_diagonal
            lines[:, -1] -= (means * lines[:, :-1]).sum(axis=1)
            return result

        if not self.pairs:
            return divide_by_diagonal
        steps, products = np.swapaxes(self.pairs, 0, 1)
        # The intercepts absorb the mean effect of the fixed coordinates, as they do in a projected step.
        steps = (steps - self.offset_means(steps * ~is_free)) * is_free
        products = products * is_free + damping_diagonal * steps
        curvatures = np.vecdot(steps, products)
        is_kept = curvatures > _MIN_PAIR_CURVATURE * (steps * steps @ self.diagonal)
        steps, products = (values[is_kept] / np.sqrt(curvatures[is_kept, None]) for values in (steps, products))
        steps = np.linalg.inv(np.triu(steps @ products.T)) @ steps  # Byrd, Nocedal and Schnabel's (1994) compact form

        def precondition(vector: Array) -> Array:
            shares = steps @ vector
            result = divide_by_diagonal(vector - shares @ products)
            return np.asarray(result + (shares - products @ result) @ steps)

        return precondition

    def solve(self, is_free: Array, right_side: Array, tolerances: Array, damping: float) -> tuple[Array, Array]:
        """Solve a principal subsystem by preconditioned conjugate gradients.

        `damping` adds that share of the diagonal. Also return the whole matrix times the solution.
        """
        damping_diagonal = (damping + ACTIVE_SET_RIDGE) * self.diagonal
        precondition = self.build_preconditioner(is_free, damping_diagonal)
        solver = ConjugateGradients(
            lambda direction: self.record_product(direction) + damping_diagonal * direction,
            precondition,  # It ignores the fixed coordinates, whose residuals only accumulate the product.
            right_side.copy(),
        )
        for _iteration in range(_MAX_CG_ITERATIONS):
            solver.take_step()
            if not solver.energies > 0 or (np.abs(solver.residuals) <= tolerances).all(where=is_free):
                break
        return solver.solutions, right_side - solver.residuals - damping_diagonal * solver.solutions

    @override
    def augment(self, rows: Any) -> Hessian:
        size, padding = len(self.ridge), (0, rows.shape[1] - len(self.ridge))

        def multiply(vector: Array) -> Array:
            return np.asarray(np.pad(self.multiply(vector[:size]), padding) + (rows @ vector) @ rows)

        return ImplicitHessian(multiply, np.pad(self.diagonal, padding) + rows.power(2).sum(axis=0), self._means)
