"""Fit a linear predictor under a convex objective, raising the precision until a certificate holds."""

from dataclasses import replace

import numpy as np

from steelyard.design.sampling import MIN_ROWS_FOR_SAMPLING
from steelyard.estimation.family import solve_problem
from steelyard.estimation.solution import Solution
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.inference.uncertainty import estimate_uncertainty
from steelyard.models.build_problem import build_problem
from steelyard.models.specification import FitSpecification
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import MAX_IMPLICIT_CONDITION
lazy from steelyard.estimation.exact import check_loss_is_rational, solve_exactly
lazy from steelyard.estimation.feasibility import prove_infeasibility
lazy from steelyard.estimation.higher_precision import (
    convert_to_model,
    keep_digits_of_cancelling_terms,
    solve_in_higher_precision,
)


def solve_convex(specification: FitSpecification, dataset: Dataset) -> Solution:
    if not specification.exact:
        return _solve_numerically(specification, dataset)
    check_loss_is_rational(specification.bound_objective.loss)
    return solve_exactly(specification, dataset, _solve_numerically(specification, dataset))


def _needs_preconditioning(problem: LinearProblem) -> bool:
    """Iterating on a large, ill-conditioned design is slow and seldom proved. Least squares is done in one pass."""
    is_slow = (
        problem.row_count >= MIN_ROWS_FOR_SAMPLING
        and not problem.loss.is_least_squares
        and problem.scaling.condition > MAX_IMPLICIT_CONDITION
    )
    return is_slow or not problem.is_well_conditioned


def _solve_numerically(specification: FitSpecification, records: Dataset) -> Solution:
    with single_threaded_blas(records.table.row_count):
        problem = original = build_problem(specification, records, specification.model.design)
        solution = Solution("unproved") if _needs_preconditioning(problem) else solve_problem(specification, problem)
        if solution.status == "unproved":
            if specification.constraint_rows and (conflict := prove_infeasibility(specification)) is not None:
                return conflict
            problem, solution = solve_in_higher_precision(specification, original, solution)
        if solution.status == "optimal":
            point, total = np.asarray(solution.point), solution.total
            solution.compute_uncertainty = lambda dataset: estimate_uncertainty(
                specification, problem.with_records(dataset), point, total, is_linear=True
            )
        if problem is not original:
            solution = convert_to_model(specification, original, problem, solution)
        elif solution.status == "optimal" and problem.loss.link and specification.constraint_rows:
            keep_digits_of_cancelling_terms(specification, problem, solution)
    if solution.status != "unproved":
        return solution
    advice = _(
        "This happens where columns or constraints are nearly dependent, or where constraints force predictions "
        "beyond the range of floating point. Centre or combine such columns, and check the constraints' units."
    )
    return replace(solution, notes=[advice])
