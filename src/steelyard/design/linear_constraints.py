"""Linear constraints in floating point."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.expressions.constraints import ConstraintRow
from steelyard.tolerances import CONSTRAINT_ROUNDING, CORRECTION_NORMWISE_ROUNDING, CORRECTION_ROUNDING

_MAX_PROJECTIONS = 4


class LinearConstraints(NamedTuple):
    """matrix·point ≤ bound, with equality in the rows that the third field marks."""

    matrix: Array
    bound: Array
    is_equality: Array

    @classmethod
    def from_rows(cls, rows: Sequence[ConstraintRow], size: int) -> LinearConstraints:
        """Round exact constraints on `size` parameters to floats."""
        matrix, bound, is_equality = np.zeros((len(rows), size)), np.zeros(len(rows)), np.zeros(len(rows), bool)
        for index, row in enumerate(rows):
            matrix[index, list(row.coefficients)] = [float(value) for value in row.coefficients.values()]
            bound[index], is_equality[index] = float(row.bound), row.is_equality
        return cls(matrix, bound, is_equality)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.bound)

    def compute_slack(self, point: Array) -> Array:
        return np.asarray(self.bound - point @ self.matrix.T, dtype=np.float64)

    def compute_tolerance(self, point: Array) -> Array:
        """Return the tolerance of each constraint's slack at `point`."""
        magnitudes = np.abs(point) @ np.abs(self.matrix).T + np.abs(self.bound)
        return np.asarray(CONSTRAINT_ROUNDING * magnitudes, dtype=np.float64)

    def find_active(self, point: Array) -> Array:
        """Return a mask of the equalities, and of the inequalities that have no slack."""
        return np.asarray(self.is_equality | (self.compute_slack(point) <= self.compute_tolerance(point)))

    def find_violated(self, point: Array) -> Array:
        """Return a mask of the violated constraints. NaN counts as a violation."""
        slack = self.compute_slack(point)
        violations = np.where(self.is_equality, np.abs(slack), -slack)
        return np.asarray(~(violations <= self.compute_tolerance(point)))

    def compute_bounds(self) -> tuple[Array, Array]:
        """Return the bounds that the constraints on a single parameter impose."""
        rows = (dict(zip(np.flatnonzero(row), row[row != 0], strict=True)) for row in self.matrix)
        return compute_parameter_bounds(zip(rows, self.bound, self.is_equality, strict=True), self.matrix.shape[1])

    def take_rows(self, rows: Array) -> LinearConstraints:
        return LinearConstraints(self.matrix[rows], self.bound[rows], self.is_equality[rows])

    def concatenate(self, other: LinearConstraints) -> LinearConstraints:
        return LinearConstraints(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))

    def project_point(self, point: Array, binding: Array, scales: Array) -> Array:
        """Project a nearly feasible `point` onto the constraints that are `binding` or violated.

        Bounds on single parameters are met exactly. The other parameters take the correction of minimum norm, weighted
        by `scales`, the norms of their columns.
        """
        point = np.array(point, dtype=np.float64)
        is_enforced = binding | self.is_equality
        is_bound = np.count_nonzero(self.matrix, axis=1) == 1
        for _attempt in range(_MAX_PROJECTIONS):
            is_enforced = is_enforced | self.find_violated(point)
            bound_rows, general_rows = is_enforced & is_bound, is_enforced & ~is_bound
            rows, columns = np.nonzero(self.matrix[bound_rows])
            point[columns] = self.bound[bound_rows][rows] / self.matrix[bound_rows][rows, columns]
            is_free = np.ones(len(point), dtype=bool)
            is_free[columns] = False
            if general_rows.any() and is_free.any():
                matrix, slack = self.matrix[general_rows][:, is_free], self.compute_slack(point)[general_rows]
                point[is_free] = _apply_correction(point[is_free], matrix, slack, scales[is_free])
            if not self.find_violated(point).any():
                break
        return point


def compute_parameter_bounds(rows: Iterable[Sequence[Any]], size: int) -> tuple[Array, Array]:
    """Return the lower and upper bounds from the `rows` with one coefficient. They start as a `ConstraintRow` does."""
    lower, upper = np.full(size, -np.inf), np.full(size, np.inf)
    for coefficients, bound, is_equality, *_rest in rows:
        if len(coefficients) == 1:
            ((index, coefficient),) = coefficients.items()
            if is_equality or coefficient > 0:
                upper[index] = min(upper[index], float(bound / coefficient))
            if is_equality or coefficient < 0:
                lower[index] = max(lower[index], float(bound / coefficient))
    return lower, upper


def _apply_correction(point: Array, matrix: Array, slack: Array, scales: Array) -> Array:
    """Add the shortest step with matrix·step = slack. A component that cancels to within rounding becomes zero."""
    matrix = matrix / scales
    row_scales = np.abs(matrix).max(axis=1, keepdims=True)
    row_scales[row_scales == 0] = 1
    step = np.linalg.lstsq(matrix / row_scales, slack / row_scales[:, 0])[0]
    errors = (CORRECTION_ROUNDING * np.abs(step) + CORRECTION_NORMWISE_ROUNDING * np.abs(step).max()) / scales
    corrected = point + step / scales
    return np.where(np.abs(corrected) <= errors, 0.0, corrected)
