"""Choose the method for a penalised fit, and retry in fractions what floats cannot prove."""

from collections.abc import Sequence
from contextlib import suppress

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.estimation.penalized.setup import PenalizedSetup
from steelyard.estimation.penalized.solve import Optimum, build_checked_solution, solve_strengths
from steelyard.estimation.solution import Solution
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset
from steelyard.models.specification import FitSpecification
lazy from steelyard.estimation.penalized.exact import solve_penalized_exactly
lazy from steelyard.estimation.penalized.exact_problem import can_use_rationals
lazy from steelyard.estimation.penalized.tail import solve_tail_strengths


def find_optima(setup: PenalizedSetup, strengths: Sequence[float], start: Array | None = None) -> list[Optimum]:
    return (solve_strengths if setup.is_additive else solve_tail_strengths)(setup, strengths, start)


def solve_penalized(specification: FitSpecification, dataset: Dataset) -> Solution:
    """Solve a specification whose penalty has all its strengths."""
    with single_threaded_blas(dataset.table.row_count):
        setup = PenalizedSetup(specification, dataset)
        solution = build_checked_solution(specification, setup, find_optima(setup, [0.0])[0])
    if specification.exact:
        return solve_penalized_exactly(specification, dataset, solution)
    if solution.status == "unproved" and can_use_rationals(specification, dataset):
        with suppress(InputError, OverflowError, ValueError):  # a number is too large, or the optimum fits rounding
            return solve_penalized_exactly(specification, dataset, solution)
    return solution
