"""`verify` for a fit that is not known to be convex."""

import numpy as np

from steelyard.certificates.nonlinear_verdict import check_original_point, compute_value_tolerance, is_divergent_path
from steelyard.data.table import Array
from steelyard.estimation.nonlinear.build_problem import build_curve, build_nonlinear_problem
from steelyard.estimation.verify_claims import CERTIFICATE_MISMATCH, describe_value_mismatch
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import Fit
lazy from steelyard.certificates.box_bound import bound_boxes
lazy from steelyard.certificates.global_optimality import compute_global_bound
lazy from steelyard.estimation.nonlinear import group_parameters
lazy from steelyard.estimation.nonlinear.global_search import build_separable_problem
lazy from steelyard.estimation.nonlinear.search_region import restore_partition


def verify_local_fit(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    """Return the reasons why the claims of `fit` do not hold, if any."""
    is_global = fit.certificate.partition is not None
    is_local_claim = fit.status in ("local", "not_attained") and fit.lower_bound is None and not fit.certified_region
    if not (is_global or is_local_claim) or fit.exact is not None:
        return [_("This problem is not known to be convex, so nothing here shows more than a local optimum.")]
    claimed_points = [[*fit.params.values()]] if fit.params else fit.certificate.path or []
    if (fit.status != "not_attained") != bool(fit.params) or {*map(len, claimed_points)} != {
        len(specification.model.params)
    }:
        return [CERTIFICATE_MISMATCH]
    points = np.array(claimed_points, dtype=float)
    if specification.model.blocks:
        if is_global or not fit.params:
            return [CERTIFICATE_MISMATCH]
        return _verify_block_fit(fit, specification, dataset, points[0])
    problem = build_nonlinear_problem(specification, dataset)
    verdict = check_original_point(problem, points[-1])
    failures: list[str] = []
    if fit.params:
        failures += verdict.failures
        if not failures and verdict.null_directions.size and not fit.dependent:
            failures.append(_("The data does not determine every parameter here, and the result does not say so."))
    elif not is_divergent_path(problem, points, np.isin(specification.model.params, fit.runaway), verdict.tolerance):
        failures.append(_("The certificate does not show the value falling as these parameters grow."))
    failures += _check_value(
        fit, specification, dataset, verdict.total, compute_value_tolerance(problem.original, points[-1])
    )
    return failures + (_find_global_failures(fit, specification, dataset) if is_global else [])


def _verify_block_fit(fit: Fit, specification: FitSpecification, dataset: Dataset, point: Array) -> list[str]:
    assert specification.groups is not None
    group_parameters.check_block_options(specification, dataset)
    problem = group_parameters.build_block_problem(specification, dataset)
    verdict, failures = group_parameters.check_group_point(specification, problem, point)
    if verdict is None or failures:
        return failures
    tolerance = group_parameters.compute_block_tolerance(problem, point[specification.groups.indices])
    return _check_value(fit, specification, dataset, float(verdict.expansion.total.sum()), tolerance)


def _check_value(
    fit: Fit, specification: FitSpecification, dataset: Dataset, true_total: float, tolerance: float
) -> list[str]:
    def compute_value(total: float) -> float:
        if true_total >= 0:  # the tolerance must not take a root's argument below zero
            total = max(total, 0)
        return specification.bound_objective.objective.compute_value(total, dataset.counts)

    lowest, highest = compute_value(true_total - tolerance), compute_value(true_total + tolerance)
    if fit.value is None or not lowest <= fit.value <= highest:
        return [describe_value_mismatch(compute_value(true_total))]
    return []


@np.errstate(all="ignore")
def _find_global_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    """Bound each leaf of the fit's partition again, and compare the lowest bound with the claim."""
    problem = build_separable_problem(specification, dataset)
    partition = restore_partition(fit, problem, specification.constraint_rows)
    if partition is None or fit.params is None or fit.value is None or fit.lower_bound is None:
        return [CERTIFICATE_MISMATCH]
    objective = specification.bound_objective.objective
    scale = objective.aggregator.inverse_transform(objective.compute_value(1.0, dataset.counts))
    claimed, value = (objective.aggregator.inverse_transform(number) / scale for number in (fit.lower_bound, fit.value))
    lower = float(bound_boxes(problem, partition.leaves, claimed).lower.min())
    if not 0 <= fit.lower_bound <= fit.value or claimed > lower or fit.gap != fit.value - fit.lower_bound:
        return [_("The partition does not prove this lower bound and this gap.")]
    if fit.status == "optimal":
        point = np.array([*fit.params.values()])
        bound = compute_global_bound(build_curve(specification), specification.model.outcome, dataset, point, claimed)
        if fit.certified_region is not None or not bound.is_optimal or value - claimed > bound.tolerance:
            return [_("The lower bound does not prove that this point is the global optimum.")]
    return []
