"""Move a nearly feasible point onto its constraints exactly, in fractions."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from steelyard.data.table import Array
from steelyard.design.coordinates import ExactVector
from steelyard.expressions.constraints import ConstraintRow

_MAX_ROUNDS = 8


def compute_exact_slack(row: ConstraintRow, point: Sequence[Fraction]) -> Fraction:
    slack = row.bound
    for index, coefficient in row.coefficients.items():
        if point[index]:
            slack -= coefficient * point[index]
    return slack


def find_feasible_point(
    rows: Sequence[ConstraintRow], point: ExactVector, scales: Array, binding: Iterable[int] = ()
) -> ExactVector | None:
    """Return a point near `point` that satisfies every row exactly, or None if none was found.

    It lies on the rows at the indices `binding` where it can. `scales` are the norms of the parameters' columns.
    """
    working_set = [index for index, row in enumerate(rows) if row.is_equality]
    equality_count = len(working_set)
    working_set += [index for index in binding if not rows[index].is_equality]
    for _round in range(_MAX_ROUNDS):
        moved = _solve_rows([rows[index] for index in working_set], point, scales)
        slacks = (compute_exact_slack(row, moved) for row in rows)
        violated = [index for index, slack in enumerate(slacks) if slack < 0 or (slack and rows[index].is_equality)]
        if not violated:
            return moved
        if any(rows[index].is_equality for index in violated):
            return None
        # At a degenerate vertex not all rows can hold with equality, so those that are violated take precedence.
        others = [index for index in working_set[equality_count:] if index not in violated]
        working_set[equality_count:] = violated + others
    return None


def _solve_rows(rows: Sequence[ConstraintRow], point: ExactVector, scales: Array) -> ExactVector:
    """Sparse Gaussian elimination, skipping each row that depends on earlier ones."""
    bounded = {index for row in rows if len(row.coefficients) == 1 for index in row.coefficients}
    pivots: dict[int, tuple[dict[int, Fraction], Fraction]] = {}  # step[pivot] = constant − Σ coefficient·step[index]
    for row in rows:
        coefficients, slack = dict(row.coefficients), compute_exact_slack(row, point)
        while eliminated := coefficients.keys() & pivots.keys():
            for pivot in eliminated:
                multiple = coefficients.pop(pivot)
                slack -= multiple * pivots[pivot][1]
                for index, value in pivots[pivot][0].items():
                    coefficients[index] = coefficients.get(index, 0) - multiple * value
        coefficients = {index: value for index, value in coefficients.items() if value}
        if coefficients:
            # The pivot changes the predictions least. A parameter on a bound would only have to move back.
            pivot = max(
                coefficients,
                key=lambda index: (index not in bounded, np.abs(float(coefficients[index])) / scales[index]),
            )
            divisor = coefficients.pop(pivot)
            pivots[pivot] = {index: value / divisor for index, value in coefficients.items()}, slack / divisor
    moved, steps = list(point), dict[int, Fraction]()
    for pivot, (coefficients, constant) in reversed(pivots.items()):
        steps[pivot] = constant - sum(value * steps[index] for index, value in coefficients.items() if steps.get(index))
        moved[pivot] += steps[pivot]
    return moved
