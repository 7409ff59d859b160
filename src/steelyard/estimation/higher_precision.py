"""Retry a fit that float64 could not prove: preconditioned, then about its own optimum, and last in fractions.

A preconditioned column is expanded about an origin inside the data before any power or product is formed. Each row is
then evaluated in floats, double-double or Arb's ball arithmetic, whichever is the first to be accurate enough. The last
step reads the floats as binary fractions.
"""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.design.coordinates import ExactVector, find_simplest_fraction, to_exact, to_floats
from steelyard.design.feasible_point import find_feasible_point
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.estimation.centered_form import build_centered_form
from steelyard.estimation.coordinate_conversion import certificate_to_model
from steelyard.estimation.family import compute_bound, solve_problem
from steelyard.estimation.solution import Solution
from steelyard.models.specification import FitSpecification
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.refinement import (
    build_preconditioned,
    build_recentered,
    build_with_exact_inputs,
    uses_rounding_as_regressor,
)
from steelyard.tolerances import (
    MAX_AMPLIFIED_ROUNDING,
    MAX_CANCELLATION,
    NULL_ERROR_MARGIN,
    PREDICTION_ROUNDING,
    RELATIVE_GAP,
    SIMPLE_FRACTION_RADIUS,
)
lazy from steelyard.estimation.exact import solve_binary_problem

_MAX_REFINEMENTS = 3


def solve_in_higher_precision(
    specification: FitSpecification, original: LinearProblem, first: Solution
) -> tuple[LinearProblem, Solution]:
    """Return the last problem that gave a point, and its solution in that problem's coordinates."""
    if (preconditioned := build_preconditioned(original, NULL_ERROR_MARGIN)) is None:
        return original, first
    problem, solution = _solve_and_refine(specification, original, preconditioned, first)
    if solution.status != "unproved":
        return problem, solution
    if (with_exact_inputs := build_with_exact_inputs(original, preconditioned, NULL_ERROR_MARGIN)) is not None:
        retried_problem, retried = _solve_and_refine(specification, original, with_exact_inputs, first)
        if retried.point is not None and not uses_rounding_as_regressor(
            preconditioned, _to_model_point(retried_problem, retried, on_binding=False)
        ):
            return retried_problem, retried
    return problem, solution


def _solve_and_refine(
    specification: FitSpecification, original: LinearProblem, preconditioned: LinearProblem, first: Solution
) -> tuple[LinearProblem, Solution]:
    problem, solution = original, first

    def attempt(candidate: LinearProblem) -> bool:
        nonlocal problem, solution
        result = solve_problem(specification, candidate)
        if result.point is not None or result.status != "unproved":
            problem, solution = candidate, result
        return result.status != "unproved"

    if (first.point is None or preconditioned.design != original.design) and attempt(preconditioned):
        return problem, solution
    for refinement in range(_MAX_REFINEMENTS if original.output_count == 1 else 0):
        if solution.point is None:
            break
        if solution.next_origin is None:
            origin = _to_model_point(problem, solution, on_binding=True)
        else:
            origin = _to_model_point(problem, replace(solution, point=solution.next_origin), on_binding=False)
        if refinement == 0 and solution.lower_bound == 0 and not problem.loss.link:
            origin = _simplify(origin, preconditioned)
        if attempt(recentered := build_recentered(original, preconditioned, origin)):
            return problem, solution
        if problem is not recentered:
            break
    if specification.exact or not specification.bound_objective.loss.is_rational:
        return problem, solution
    start = None if solution.point is None else _to_model_point(problem, solution, on_binding=True)
    if (exact := solve_binary_problem(specification, original, preconditioned, start)) is None:
        return problem, solution
    # About the exact optimum floats may succeed, and they also find the other optima.
    return (problem, solution) if attempt(exact[0]) else exact


def _to_model_point(problem: LinearProblem, solution: Solution, on_binding: bool) -> ExactVector:
    """Return the solution's point as the model's parameters, exactly feasible where that is possible."""
    assert solution.point is not None
    point = to_exact(solution.point)
    binding = np.flatnonzero(solution.multipliers).tolist() if on_binding and solution.multipliers is not None else []
    feasible = find_feasible_point(problem.constraints, point, problem.pivot_scales, binding)
    return problem.coordinates.point_to_model(feasible or point)


def _simplify(params: ExactVector, problem: LinearProblem) -> ExactVector:
    """The parameters of a perfect fit are usually simple fractions, at which its value is exactly 0."""
    if problem.coordinates.basis:
        return params  # parameters that cancel cannot be changed one by one
    radii = (
        SIMPLE_FRACTION_RADIUS
        * problem.outcome_norm
        * np.abs(problem.model_jacobian[:, problem.identifiable]).sum(axis=1)
    )
    if not np.isfinite(radii).all():
        return params
    return [
        find_simplest_fraction(value, Fraction(radius)) for value, radius in zip(params, radii.tolist(), strict=True)
    ]


def convert_to_model(
    specification: FitSpecification, original: LinearProblem, problem: LinearProblem, solution: Solution
) -> Solution:
    """Restate a solution in the model's parameters, with more digits than floats have where those matter."""
    coordinates, certificate = problem.coordinates, solution.certificate
    dependent = sorted({index for column in problem.null_columns for index in coordinates.get_column(column)})
    converted = replace(solution, dependent_indices=dependent)
    if certificate.precise is None:
        converted.certificate = certificate_to_model(certificate, coordinates, problem.size)
    if solution.point is None:
        return converted
    params = _to_model_point(problem, solution, on_binding=False)
    if solution.status == "unproved" and (
        coordinates.bound_null_error(params) > MAX_AMPLIFIED_ROUNDING * problem.outcome_norm
    ):
        return Solution("unproved", dependent_indices=dependent)  # its total is not that of `params`

    def has_cancellation(point: ExactVector) -> bool:
        error_limit = MAX_CANCELLATION * PREDICTION_ROUNDING * problem.outcome_norm
        return _bound_float_prediction_error(original, to_floats(point)) > error_limit

    if solution.status == "optimal" and certificate.precise is None:
        on_constraints = _to_model_point(problem, solution, on_binding=True)
        # A multiplier that is mere rounding can mark a distant constraint as binding.
        if has_cancellation(on_constraints) and not has_cancellation(params):
            on_constraints = params
        rounded = to_floats(on_constraints)
        candidates = [on_constraints] if on_constraints != params else []
        model_constraints = LinearConstraints.from_rows(specification.constraint_rows, problem.size)
        if not has_cancellation(on_constraints) and not model_constraints.find_violated(rounded).any():
            candidates.insert(0, to_exact(rounded))
        for candidate in candidates:
            bound = compute_bound(
                specification, problem, to_floats(coordinates.point_to_working(candidate)), certificate
            )
            if bound.is_optimal:
                params, converted.total, converted.lower_bound = candidate, bound.total, bound.compute_claimed_lower()
                break
    converted.point = to_floats(params)
    if has_cancellation(params) or params != to_exact(converted.point):
        converted.extra_fields = build_precise_fields(specification, problem, params)
    return converted


def keep_digits_of_cancelling_terms(
    specification: FitSpecification, problem: LinearProblem, solution: Solution
) -> None:
    """Constraints can force a value so large that it is proved in floats, while other records' predictions cancel."""
    assert solution.point is not None
    if _bound_float_prediction_error(problem, solution.point) > RELATIVE_GAP * problem.outcome_norm:
        solution.extra_fields = build_precise_fields(specification, problem, to_exact(solution.point))


def _bound_float_prediction_error(original: LinearProblem, params: Array) -> float:
    return float((np.abs(params).reshape(original.output_count, -1) @ original.rounding_errors.columns).max())


def build_precise_fields(
    specification: FitSpecification, problem: LinearProblem, params: ExactVector
) -> dict[str, Any]:
    precise = dict(zip(specification.model.params, params, strict=True))
    return {"precise_params": precise, "centered": build_centered_form(specification.model, problem.records, precise)}
