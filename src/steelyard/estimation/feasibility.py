"""Prove constraints infeasible by Farkas' lemma. The arithmetic is rational, so the result is independent of scale."""

from collections.abc import Sequence

from steelyard.certificates.exact import is_farkas_certificate
from steelyard.data.table import Array
from steelyard.estimation.solution import Solution
from steelyard.expressions.constraints import ConstraintRow
from steelyard.expressions.rational import to_fraction, to_rational
from steelyard.models.specification import FitSpecification
from steelyard.problems.exact import ExactConstraints, make_rational_zeros
from steelyard.results.fit import Certificate
from steelyard.solvers.rational import minimise_violation


def prove_infeasibility(specification: FitSpecification) -> Solution | None:
    """Return a solution with an irreducible infeasible subset of the constraints, or None if they are feasible.

    The subset is found by the deletion filter (Chinneck and Dravnieks 1991).
    """
    param_count, rows = len(specification.model.params), specification.constraint_rows

    def find_farkas_multipliers(row_subset: Sequence[ConstraintRow]) -> Array | None:
        return minimise_violation(ExactConstraints.from_rows(row_subset, param_count))[1]

    def get_support(multipliers: Array) -> set[int]:
        return {row.constraint_index for row, multiplier in zip(rows, multipliers, strict=True) if multiplier != 0}

    farkas = find_farkas_multipliers(rows)
    if farkas is None:
        return None
    for constraint_index in reversed(range(len(specification.constraints))):
        support = get_support(farkas)
        if constraint_index not in support:
            continue
        support.remove(constraint_index)
        row_indices = [index for index, row in enumerate(rows) if row.constraint_index in support]
        subset_farkas = find_farkas_multipliers([rows[index] for index in row_indices])
        if subset_farkas is not None:
            farkas = make_rational_zeros(len(rows)) + to_rational(0)
            farkas[row_indices] = subset_farkas
    if not is_farkas_certificate(ExactConstraints.from_rows(rows, param_count), farkas):
        return None
    certificate = Certificate(farkas=[*map(to_fraction, farkas)])
    return Solution("infeasible", conflict_indices=sorted(get_support(farkas)), certificate=certificate)
