"""Check the status, value and bound that a convex fit claims, in the lowest precision that settles them."""

from collections.abc import Iterator

import numpy as np

from steelyard.certificates.bound import Bound, compute_outcome_allowance
from steelyard.design.coordinates import ExactVector, to_floats
from steelyard.estimation.coordinate_conversion import certificate_to_working, floats_match_precise, get_anchor
from steelyard.estimation.family import compute_bound
from steelyard.estimation.verify_claims import (
    DECIMAL_MISMATCH,
    UNDECLARED_DEPENDENCE,
    compare_figures,
    describe_unproved_status,
    get_claimed_params,
)
from steelyard.execution.dataset import Dataset
from steelyard.models.build_problem import build_problem
from steelyard.models.specification import FitSpecification
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import Fit
lazy from steelyard.certificates.smooth import bound_infimum
lazy from steelyard.estimation.verify_exact import compute_binary_bound
lazy from steelyard.problems.refinement import (
    build_preconditioned,
    build_recentered,
    build_with_exact_inputs,
    uses_rounding_as_regressor,
)


def find_convex_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    original = build_problem(specification, dataset, specification.model.design)
    not_proved = describe_unproved_status(fit)
    params = get_claimed_params(fit)
    if fit.status == "not_attained" and not params:
        params = get_anchor(fit.certificate) or []
    elif fit.status != "optimal":
        return [not_proved]
    if not floats_match_precise(fit.certificate):
        return [DECIMAL_MISMATCH]
    if len(params) != original.size or (
        fit.status == "optimal" and original.float_constraints.find_violated(to_floats(params)).any()
    ):
        return [not_proved]
    failures = [not_proved]
    for problem, is_last, is_fallback in _build_problems(fit, original, params):
        bound = _compute_bound(fit, specification, original, problem, params)
        found = [] if bound.is_optimal else [not_proved]
        found += compare_figures(fit, specification, dataset, bound, is_last)
        if fit.status == "optimal" and any(problem.coordinates.null_errors.values()) and not fit.dependent:
            found.append(UNDECLARED_DEPENDENCE)
        if not found:
            return []
        if bound.is_optimal or not is_fallback:
            failures = found
    return failures


def _build_problems(
    fit: Fit, original: LinearProblem, params: ExactVector
) -> Iterator[tuple[LinearProblem, bool, bool]]:
    """Yield the problem in rising precision, with whether it is the most precise, and whether rounding is data."""
    precise, has_one_output = fit.certificate.precise, original.output_count == 1
    if original.is_well_conditioned and precise is None and fit.precise_params is None:
        yield original, False, False
    origin = (get_anchor(fit.certificate) or params)[: original.size]

    def iter_refinements(problem: LinearProblem, is_fallback: bool) -> Iterator[tuple[LinearProblem, bool, bool]]:
        if precise is None or precise.multipliers is None:
            yield problem, not has_one_output, is_fallback
        # Residuals round differently about another origin, which can move a record across a kink of the loss.
        if has_one_output and precise is not None and precise.origin and precise.multipliers is None:
            yield build_recentered(original, problem, precise.origin), False, is_fallback
        if has_one_output:
            yield build_recentered(original, problem, origin), True, is_fallback

    if (preconditioned := build_preconditioned(original)) is None:
        return
    yield from iter_refinements(preconditioned, False)
    with_exact_inputs = build_with_exact_inputs(original, preconditioned)
    if with_exact_inputs is not None and not uses_rounding_as_regressor(preconditioned, params):
        yield from iter_refinements(with_exact_inputs, True)


def _compute_bound(
    fit: Fit, specification: FitSpecification, original: LinearProblem, problem: LinearProblem, params: ExactVector
) -> Bound:
    precise, point = fit.certificate.precise, to_floats(problem.coordinates.point_to_working(params))
    if fit.status == "optimal" and precise is not None and precise.multipliers is not None:
        return compute_binary_bound(specification, original, problem, params, precise)
    certificate = certificate_to_working(fit.certificate, problem.coordinates, problem.size)
    if fit.status == "optimal":
        bound = compute_bound(specification, problem, point, certificate)
    else:
        direction = np.array(certificate.directions or [], dtype=np.float64).sum(axis=0)
        bound = bound_infimum(problem, point, np.array(certificate.multipliers), direction)
    if problem.without_origin is None or bound.allowance:
        return bound
    # This bound did not need the allowance, but the claimed gap is entitled to it.
    return bound._replace(
        allowance=compute_outcome_allowance(problem, point, specification.bound_objective.objective.aggregator.epigraph)
    )
