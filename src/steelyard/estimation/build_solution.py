"""Build a solution from a point and its bound."""

from dataclasses import replace

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.data.table import Array
from steelyard.estimation.solution import Solution
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import Certificate
lazy from steelyard.solvers.optimal_box import find_optimal_box
lazy from steelyard.solvers.optimal_set import OptimalFace, find_optimal_set


def build_unproved_solution(problem: LinearProblem, params: Array, bound: Bound, multipliers: Array) -> Solution:
    """Return an unproved solution, which keeps `params` only if they are feasible and their total is finite."""
    if problem.float_constraints.find_violated(params).any() or not np.isfinite(bound.total):
        return Solution("unproved")
    return Solution("unproved", params, bound.total, bound.lower, multipliers)


def build_optimal_solution(
    problem: LinearProblem,
    params: Array,
    certificate: Certificate,
    bound: Bound,
    optimal_face: OptimalFace | None = None,
) -> Solution:
    """Return an optimal solution, with the extent of the optimal set.

    If `optimal_face` is None, all optima make the same predictions, as they do under a strictly convex loss.
    """
    multipliers = np.array(certificate.multipliers)
    solution = Solution(
        "optimal", params, bound.total, bound.compute_claimed_lower(), multipliers, certificate, unique=True
    )
    if optimal_face is None and problem.scaling.rank == problem.scaling.size:
        return solution
    optima = None
    if optimal_face and problem.level_count and not problem.float_constraints.count:
        optima = find_optimal_box(problem, params, optimal_face)
    optima = optima or find_optimal_set(problem, params, multipliers, optimal_face)
    if optima is None:
        return replace(solution, unique=None)
    if not optima.is_varying.any():
        return solution
    return replace(
        solution,
        unique=False,
        ranges=optima.ranges,
        null_directions=optima.undetermined,
        canonical_point=optima.canonical,
    )
