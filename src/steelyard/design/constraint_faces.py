"""Restate linear constraints on one of their faces, so that floats can tell nearly parallel rows apart.

With a distant origin, bounds on an intercept and on a slope differ by as little as 1e-15 in θ. Once one of them holds
with equality, subtracting it from the other in fractions leaves a row that is well conditioned.
"""

from collections.abc import Collection, Sequence

import numpy as np
from flint import fmpq

from steelyard.data.table import Array
from steelyard.design.coordinates import to_exact
from steelyard.design.feasible_point import compute_exact_slack
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.expressions.constraints import ConstraintRow
from steelyard.expressions.rational import to_rational


def build_face_constraints(
    rows: Sequence[ConstraintRow], start: Array, jacobian: Array, face: Collection[int]
) -> LinearConstraints:
    """Return the constraints on x at start + jacobian·x, if the inequalities at the indices `face` have no slack."""
    exact_start, system = to_exact(start), np.full((len(rows), jacobian.shape[1] + 1), fmpq(0))
    for equation, row in zip(system, rows, strict=True):
        for index, coefficient in row.coefficients.items():
            equation[:-1] += to_rational(coefficient) * np.array([*map(to_rational, to_exact(jacobian[index]))])
        equation[-1] = to_rational(compute_exact_slack(row, exact_start))
    is_equality = np.array([row.is_equality or index in face for index, row in enumerate(rows)], bool)
    is_pending = np.ones(len(rows), bool)
    for index in np.flatnonzero(is_equality).tolist():  # Gaussian elimination, pivoting within each row
        is_pending[index], pivot = False, np.abs(system[index, :-1]).argmax()
        if system[index, pivot]:
            system[is_pending] -= np.outer(system[is_pending, pivot] / system[index, pivot], system[index])
    matrix, bound = system[:, :-1].astype(np.float64), system[:, -1].astype(np.float64)
    is_constant = ~matrix.any(axis=1)  # such a row must restrict nothing
    return LinearConstraints(matrix, np.where(is_constant, 1.0, bound), is_equality & ~is_constant)
