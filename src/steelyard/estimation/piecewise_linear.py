"""Fit a linear predictor under a piecewise-linear objective, whose optimum is at a vertex."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steelyard.certificates.piecewise_linear import VertexBound, bound_piecewise_linear, compute_total_derivative
from steelyard.data.table import Array
from steelyard.estimation.build_solution import build_optimal_solution, build_unproved_solution
from steelyard.estimation.solution import Solution
from steelyard.models.specification import FitSpecification
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.piecewise_linear import PiecewiseLinearProblem, TermBlock
from steelyard.results.fit import Certificate
from steelyard.solvers.optimal_set import KinkDistances, OptimalFace
from steelyard.solvers.portnoy_koenker import propose_vertices, resolve_degeneracy
from steelyard.solvers.vertex import VertexSolution
from steelyard.tolerances import COMPLEMENTARITY

_ZERO_TOLERANCE_FACTORS = (4, 32, 256)


def solve_piecewise_linear(specification: FitSpecification, problem: LinearProblem) -> Solution:
    """Return the first proposed vertex that the certificate accepts, or else an unproved solution."""
    piecewise = PiecewiseLinearProblem.from_problem(
        problem, specification.bound_objective.objective.aggregator.epigraph
    )
    size = problem.size

    def certify(params: Array, proposal: VertexSolution) -> tuple[Solution, VertexBound]:
        vertex = proposal.vertex
        derivative = np.append(problem.jacobian @ vertex.derivative[:size], vertex.derivative[size:])
        multipliers = proposal.multipliers * compute_total_derivative(piecewise, vertex.theta[-1])
        proof = bound_piecewise_linear(piecewise, params, derivative, vertex.zero_tolerance, multipliers)
        if not proof.bound.is_optimal:
            return build_unproved_solution(problem, params, proof.bound, multipliers), proof
        certificate = Certificate(
            multipliers=multipliers.tolist(), point=params.tolist(), tilt=derivative.tolist(), tie=vertex.zero_tolerance
        )
        if not specification.needs_ranges:
            lower_bound = proof.bound.compute_claimed_lower()
            return Solution("optimal", params, proof.bound.total, lower_bound, multipliers, certificate), proof
        face = _build_optimal_face(piecewise, proof)
        return build_optimal_solution(problem, params, certificate, proof.bound, face), proof

    solution, proof = Solution("unproved"), None
    for proposal in propose_vertices(
        piecewise, piecewise.append_epigraph_variable(problem.moments.least_squares_theta)
    ):
        params = problem.project_onto_constraints(
            problem.theta_to_params(proposal.vertex.theta[:size]), proposal.multipliers
        )
        solution, proof = certify(params, proposal)
        if solution.status == "optimal" or proof.bound.is_limited_by_rounding:
            return solution
    if proof is None or solution.point is None:
        return solution

    # Residuals near their rounding error may be zero for the solver and not for the certificate, or the reverse.
    for factor in _ZERO_TOLERANCE_FACTORS:
        vertex = proof.vertex._replace(zero_tolerance=proof.vertex.zero_tolerance * factor)
        for proposal in resolve_degeneracy(piecewise, vertex):
            retried_solution, _proof = certify(solution.point, proposal)
            if retried_solution.status == "optimal":
                return retried_solution
    return solution


def _build_optimal_face(piecewise: PiecewiseLinearProblem, proof: VertexBound) -> OptimalFace | None:
    """Return the face of optima by complementary slackness, or None if all optima make the same predictions.

    A basic term whose dual is strictly between its slopes keeps a zero residual. If the dual equals one of the slopes,
    the residual may move to that side.
    """
    basic_terms, vertex, size = proof.basic_terms, proof.vertex, piecewise.problem.size
    dual_scale = (
        np.abs(proof.duals).max(initial=0.0)
        if piecewise.is_minimax
        else basic_terms.upper_slope - basic_terms.lower_slope
    )
    tolerance = COMPLEMENTARITY * dual_scale
    is_at_upper = basic_terms.upper_slope - proof.duals <= tolerance
    is_at_lower = proof.duals - basic_terms.lower_slope <= tolerance
    equalities = basic_terms.matrix[~is_at_upper & ~is_at_lower, :size]
    is_perfect_fit = proof.bound.total <= proof.bound.allowance or not proof.bound.total
    if len(equalities) == len(vertex.theta) or is_perfect_fit:
        return None
    # Epigraph rows are rescaled to the norm that rows have under other aggregates.
    scale = 1 / np.sqrt(piecewise.problem.total_weight) if piecewise.is_minimax else 1.0
    classify_residuals = piecewise.residual_classifier

    def map_reduce(summarise: Callable[[KinkDistances], Any]) -> Any:
        def summarise_block(block: TermBlock) -> Any:
            signs = classify_residuals(block, vertex)
            factors = np.where(signs.is_positive, scale, -scale)
            factors[signs.basic_indices] = 0
            distances = np.abs(signs.residuals) * scale
            distances[signs.zero_indices] = 0

            def compute_rates(directions: Array) -> Array:
                padded_directions = np.pad(directions, [(0, 0), (0, len(vertex.theta) - size)])
                return np.asarray(block.design.matvec(padded_directions) * factors)

            return summarise(KinkDistances(compute_rates, distances))

        return piecewise.map_reduce(summarise_block)

    inequalities = np.vstack([basic_terms.matrix[is_at_upper], -basic_terms.matrix[is_at_lower]])[:, :size]
    return OptimalFace(
        equalities, inequalities, map_reduce, proof.slope_norm * compute_total_derivative(piecewise, vertex.theta[-1])
    )
