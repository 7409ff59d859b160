"""The families of convex problems. Each has a solver and an independent check, in floats and in rationals."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, override

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.least_squares import bound_least_squares
from steelyard.data.table import Array
from steelyard.estimation.build_solution import build_optimal_solution, build_unproved_solution
from steelyard.estimation.solution import Solution
from steelyard.models.specification import FitSpecification
from steelyard.problems.least_squares import compute_squares_from_records
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import Certificate
from steelyard.solvers.least_squares import propose_least_squares
lazy from steelyard.certificates.piecewise_linear import bound_piecewise_linear
lazy from steelyard.certificates.smooth import bound_smooth, has_minimum
lazy from steelyard.estimation.exact_checks import RationalCertificate, check_linear_program, check_quadratic_program
lazy from steelyard.estimation.exact_problem import ExactProblem
lazy from steelyard.estimation.exact_solvers import ExactOptimum, solve_linear_program, solve_quadratic_program
lazy from steelyard.estimation.piecewise_linear import solve_piecewise_linear
lazy from steelyard.estimation.smooth import solve_smooth
lazy from steelyard.problems.piecewise_linear import PiecewiseLinearProblem


class Family(ABC):
    """Convex problems that share a solver and a form of certificate.

    `compute_bound` and `check_exact` never call a solver, so that `verify` does not depend on one.
    """

    def solve(self, specification: FitSpecification, problem: LinearProblem) -> Solution:
        """Solve in the problem's own coordinates. Of many optima, return the canonical one if it can be proved."""
        solution = self._run_solver(specification, problem)
        point = solution.canonical_point
        if point is None:
            return solution
        bound = self.compute_bound(specification, problem, point, solution.certificate)
        if not bound.is_optimal:
            return solution
        return replace(solution, point=point, total=bound.total, lower_bound=bound.compute_claimed_lower())

    @abstractmethod
    def _run_solver(self, specification: FitSpecification, problem: LinearProblem) -> Solution:
        """Return the first solution that is proved, or else the last attempt."""

    @abstractmethod
    def compute_bound(
        self, specification: FitSpecification, problem: LinearProblem, params: Array, certificate: Certificate
    ) -> Bound:
        """Return the total at `params`, with the lower bound that `certificate` proves."""

    def solve_exact(self, problem: ExactProblem, start: Array, *, prefer_start: bool = False) -> ExactOptimum | None:
        """Solve in rationals from a feasible `start`. With `prefer_start`, return it if it is one of many optima.

        By default the loss is piecewise quadratic, as every smooth rational loss is.
        """
        return solve_quadratic_program(problem, start)

    def check_exact(self, problem: ExactProblem, certificate: RationalCertificate) -> Any:
        """Return the minimum total if `certificate` satisfies the optimality conditions exactly, else None."""
        return check_quadratic_program(problem, certificate)


class LeastSquaresFamily(Family):
    """Squared loss. The certificate is the constraints' Lagrange multipliers."""

    @override
    def _run_solver(self, specification: FitSpecification, problem: LinearProblem) -> Solution:
        solution = None
        for params, multipliers, residual_sums in propose_least_squares(problem):
            bound = bound_least_squares(problem, params, multipliers, residual_sums)
            if bound.is_optimal:
                return build_optimal_solution(problem, params, Certificate(multipliers=multipliers.tolist()), bound)
            solution = build_unproved_solution(problem, params, bound, multipliers)
            if bound.is_limited_by_rounding:
                break
        return solution or Solution("unproved")

    @override
    def compute_bound(
        self, specification: FitSpecification, problem: LinearProblem, params: Array, certificate: Certificate
    ) -> Bound:
        return bound_least_squares(
            problem, params, np.array(certificate.multipliers), compute_squares_from_records(problem, params)
        )


class SmoothFamily(Family):
    """Other differentiable losses. The certificate may add a witness that the minimum is attained."""

    @override
    def _run_solver(self, specification: FitSpecification, problem: LinearProblem) -> Solution:
        return solve_smooth(specification, problem)

    @override
    def compute_bound(
        self, specification: FitSpecification, problem: LinearProblem, params: Array, certificate: Certificate
    ) -> Bound:
        is_attained = certificate.witness is not None and has_minimum(
            problem, np.array(certificate.witness), np.array(certificate.witness_multipliers)
        )
        return bound_smooth(problem, params, np.array(certificate.multipliers), attained=is_attained)


class PiecewiseLinearFamily(Family):
    """Linear programs. The certificate adds a vertex, and the perturbation that breaks the ties there."""

    @override
    def _run_solver(self, specification: FitSpecification, problem: LinearProblem) -> Solution:
        return solve_piecewise_linear(specification, problem)

    @override
    def compute_bound(
        self, specification: FitSpecification, problem: LinearProblem, params: Array, certificate: Certificate
    ) -> Bound:
        program = PiecewiseLinearProblem.from_problem(
            problem, specification.bound_objective.objective.aggregator.epigraph
        )
        vertex = params if certificate.point is None else np.array(certificate.point)
        perturbation, multipliers = np.array(certificate.tilt), np.array(certificate.multipliers)
        return bound_piecewise_linear(program, vertex, perturbation, certificate.tie or 0.0, multipliers, params).bound

    @override
    def solve_exact(self, problem: ExactProblem, start: Array, *, prefer_start: bool = False) -> ExactOptimum | None:
        return solve_linear_program(problem, start, prefer_start)

    @override
    def check_exact(self, problem: ExactProblem, certificate: RationalCertificate) -> Any:
        return check_linear_program(problem, certificate)


def _find_family(specification: FitSpecification) -> Family | None:
    """Return the family that the objective forms with a linear predictor, or None if that is not convex."""
    loss = specification.bound_objective.loss
    if loss.is_piecewise_linear:
        return PiecewiseLinearFamily()
    if specification.bound_objective.objective.aggregator.epigraph:
        return PiecewiseLinearFamily() if loss.has_piecewise_linear_root else None
    if loss.is_least_squares:
        return LeastSquaresFamily()
    return SmoothFamily() if loss.is_smooth and loss.link == specification.model.link else None


def is_convex(specification: FitSpecification) -> bool:
    model = specification.model  # a penalty is accepted only with a convex loss
    return model.layout is not None or (model.linear_form is not None and _find_family(specification) is not None)


def get_family(specification: FitSpecification) -> Family:
    """Return the family of a specification that `is_convex`."""
    family = _find_family(specification)
    assert family is not None
    return family


def solve_problem(specification: FitSpecification, problem: LinearProblem) -> Solution:
    return get_family(specification).solve(specification, problem)


def compute_bound(
    specification: FitSpecification, problem: LinearProblem, params: Array, certificate: Certificate
) -> Bound:
    return get_family(specification).compute_bound(specification, problem, params, certificate)
