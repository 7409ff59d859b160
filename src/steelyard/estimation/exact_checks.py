"""Optimality checks of an `ExactProblem`. Each returns the minimum total if the certificate proves it, else None."""

from typing import Any, NamedTuple

from steelyard.certificates.exact import certify_sum_of_squares, is_optimal_vertex
from steelyard.data.table import Array
from steelyard.estimation.exact_problem import ExactProblem


class RationalCertificate(NamedTuple):
    """A claimed optimum, with the vectors that prove it. The last two are empty except for a linear program."""

    point: Array
    multipliers: Array
    vertex: Array
    perturbation: Array


def check_quadratic_program(problem: ExactProblem, certificate: RationalCertificate) -> Any:
    moments = problem.compute_moments(certificate.point)
    return certify_sum_of_squares(moments, problem.constraints, certificate.point, certificate.multipliers)


def check_linear_program(problem: ExactProblem, certificate: RationalCertificate) -> Any:
    """The vertex must be optimal, and the point must be feasible and have the same total."""
    point, multipliers, vertex, perturbation = certificate
    variable_count = problem.param_count + int(problem.aggregator.epigraph)
    if not len(vertex) == len(perturbation) == variable_count:
        return None
    if not is_optimal_vertex(*problem.linear_program, vertex, perturbation, multipliers):
        return None
    total = problem.compute_total(point)
    if not problem.constraints.is_feasible(point) or total != problem.compute_total(vertex[: problem.param_count]):
        return None
    return total
