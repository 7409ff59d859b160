"""The part of a penalised problem that does not depend on the records: the penalty and the constraints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from steelyard.data.table import Array
from steelyard.expressions.constraints import ConstraintRow
from steelyard.tolerances import CONSTRAINT_ROUNDING


class SparseConstraints(NamedTuple):
    """matrix·point ≤ bound, with equality in the rows that the third field marks."""

    matrix: Any
    bound: Array
    is_equality: Array

    @classmethod
    def from_rows(cls, rows: Sequence[ConstraintRow], size: int) -> SparseConstraints:
        values = [float(value) for row in rows for value in row.coefficients.values()]
        columns = [index for row in rows for index in row.coefficients]
        starts = np.cumsum([0, *(len(row.coefficients) for row in rows)])
        matrix = sparse.csr_array((values, columns, starts), (len(rows), size))
        return cls(matrix, np.array([float(row.bound) for row in rows]), np.array([row.is_equality for row in rows]))

    def take_rows(self, selection: Array) -> SparseConstraints:
        return SparseConstraints(self.matrix[selection], self.bound[selection], self.is_equality[selection])

    def compute_relative_slack(self, point: Array) -> Array:
        """Return each slack in units of its rounding tolerance. An equality's is never positive."""
        slack = self.bound - self.matrix @ point
        tolerance = CONSTRAINT_ROUNDING * (abs(self.matrix) @ np.abs(point) + np.abs(self.bound))
        return np.asarray(np.where(self.is_equality, -np.abs(slack), slack) / (tolerance + np.finfo(float).tiny))


class Regularizer(NamedTuple):
    """Σ l1·|x| + l2·x² + linear·x, for x from `lower` to `upper` and within `constraints`."""

    l1: Array
    l2: Array
    lower: Array
    upper: Array
    constraints: SparseConstraints | None = None  # those on several parameters
    linear: Array | None = None

    @property
    def is_quadratic(self) -> bool:
        """Whether it has no lasso term and no constraint, other than those that fix a coordinate."""
        is_unbounded = (self.lower == -np.inf) & (self.upper == np.inf)
        return self.constraints is None and bool(((is_unbounded & (self.l1 == 0)) | (self.lower == self.upper)).all())

    def evaluate(self, point: Array) -> float:
        total = self.l1.dot(np.abs(point)) + self.l2.dot(point * point)
        return float(total if self.linear is None else total + self.linear @ point)

    def add_gradient(self, gradient: Array, point: Array, multipliers: Array | None = None) -> Array:
        """Return `gradient` plus that of the differentiable terms, and of the constraints' in the Lagrangian."""
        gradient = gradient + 2 * self.l2 * point
        if self.linear is not None:
            gradient += self.linear
        if self.constraints is not None and multipliers is not None:
            gradient += multipliers @ self.constraints.matrix
        return np.asarray(gradient)

    def find_required(self, point: Array) -> Array:
        """Return a mask of the coordinates that are not 0 at `point`, or that no lasso term can keep at 0."""
        is_required = (point != 0) | ((self.l1 == 0) & (self.lower < self.upper))
        if self.constraints is not None:
            is_required[self.constraints.matrix.indices] = True
        return np.asarray(is_required)

    def take(self, indices: Array) -> Regularizer:
        """Return the regulariser of some coordinates, which include those in `constraints`. The others are 0."""
        constraints = self.constraints
        if constraints is not None:
            constraints = constraints._replace(matrix=constraints.matrix[:, indices])
        linear = None if self.linear is None else self.linear[indices]
        l1, l2, lower, upper = (values[indices] for values in self[:4])
        return Regularizer(l1, l2, lower, upper, constraints, linear)


def compute_one_sided_slopes(gradient: Array, l1: Array, point: Array, kink: Any = 0.0) -> tuple[Array, Array]:
    """Return the left and right derivatives of a function with this `gradient`, plus Σ l1·|point − kink|."""
    return gradient + np.where(point > kink, l1, -l1), gradient + np.where(point < kink, -l1, l1)


def compute_steepest_slopes(
    gradient: Array, l1: Array, point: Array, lower: Array, upper: Array, kink: Any = 0.0
) -> Array:
    """Return the subgradient of least norm within the bounds. It is 0 exactly at a minimum."""
    left, right = compute_one_sided_slopes(gradient, l1, point, kink)
    return np.asarray(np.maximum(left, 0) * (point > lower) + np.minimum(right, 0) * (point < upper))


def move_within_face(regularizer: Regularizer, point: Array, change: Array, tolerance: float = 0.0) -> Array:
    """Add `change`. A coordinate stays on a kink or a bound, and stops within `tolerance`·|change| of one."""
    lower = np.where((regularizer.l1 > 0) & (point >= 0), np.maximum(regularizer.lower, 0), regularizer.lower)
    upper = np.where((regularizer.l1 > 0) & (point <= 0), np.minimum(regularizer.upper, 0), regularizer.upper)
    moved, margins = point + change * ((lower < point) & (point < upper)), tolerance * np.abs(change)
    return np.asarray(np.where(moved <= lower + margins, lower, np.where(moved >= upper - margins, upper, moved)))
