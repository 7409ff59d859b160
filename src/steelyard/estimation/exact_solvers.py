"""Solve an `ExactProblem` from a feasible start. Each solver returns a checked optimum, or None."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from steelyard.certificates.exact import certify_sum_of_squares, is_optimal_vertex
from steelyard.data.table import Array
from steelyard.estimation.exact_problem import ExactProblem
from steelyard.expressions.constraints import list_fixed_indices
from steelyard.expressions.rational import to_fraction
from steelyard.models.specification import FitSpecification
from steelyard.problems.exact import to_flint_matrix
from steelyard.solvers.rational import find_exact_vertex, solve_exact_qp

_MAX_NEWTON_ITERATIONS = 20


class ExactOptimum(NamedTuple):
    point: Array
    total: Any
    multipliers: Array
    is_proved_unique: bool = False
    completed_square: str | None = None
    vertex: list[Fraction] | None = None
    perturbation: list[Fraction] | None = None


def solve_quadratic_program(problem: ExactProblem, start: Array) -> ExactOptimum | None:
    """Minimise a piecewise-quadratic total by Newton's method, until no record moves to another piece of its loss."""
    constraints, point = problem.constraints, start
    moments = problem.compute_moments(point, is_approximate=True)
    for _iteration in range(_MAX_NEWTON_ITERATIONS):
        minimum = solve_exact_qp(2 * moments[:-1, :-1], -2 * moments[:-1, -1], constraints, point)
        if minimum is None:
            return None
        point, multipliers = minimum
        moments = problem.compute_moments(point)
        total = certify_sum_of_squares(moments, constraints, point, multipliers)
        if total is None:
            continue
        if not problem.loss.is_least_squares:
            return ExactOptimum(point, total, multipliers)
        has_full_rank = to_flint_matrix(moments[:-1, :-1]).rank() == len(point)
        completed_square = _format_completed_square(problem.specification, moments, point)
        return ExactOptimum(point, total, multipliers, has_full_rank, completed_square)
    return None


def _format_completed_square(specification: FitSpecification, moments: Array, point: Array) -> str | None:
    """Return the sum of squares as a(x − b)² + c, if exactly one parameter x is free."""
    free_indices = set(range(len(point))).difference(list_fixed_indices(specification.constraint_rows))
    if len(free_indices) != 1:
        return None
    (index,) = free_indices
    curvature = moments[index, index]
    if curvature == 0:
        return None
    minimiser = np.append(point, -1)
    minimiser[index] -= moments[index] @ minimiser / curvature
    centre, name = minimiser[index], specification.model.params[index]
    factor = str(curvature) if curvature.denominator == 1 else f"({curvature})"
    if curvature == 1:
        factor = ""
    base = name if centre == 0 else f"({name} {'−' if centre > 0 else '+'} {abs(centre)})"
    return f"{factor}{base}² + {minimiser @ moments @ minimiser}"


def solve_linear_program(problem: ExactProblem, start: Array, prefer_start: bool) -> ExactOptimum | None:
    """Minimise a piecewise-linear total by the simplex method."""
    minimum = find_exact_vertex(*problem.linear_program, problem.append_epigraph_variable(start))
    if minimum is None:
        return None
    vertex, perturbation, multipliers = minimum
    if not is_optimal_vertex(*problem.linear_program, vertex, perturbation, multipliers):
        return None
    point = vertex[: len(start)]
    total = problem.compute_total(point)
    if prefer_start and problem.compute_total(start) == total:
        point = start
    return ExactOptimum(
        point, total, multipliers, vertex=[*map(to_fraction, vertex)], perturbation=[*map(to_fraction, perturbation)]
    )
