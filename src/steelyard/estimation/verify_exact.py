"""Check claims in rational arithmetic: an exact fit, an exact certificate of a default fit, or infeasibility."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from math import isclose
from typing import Any

import numpy as np

from steelyard.certificates.bound import Bound, compute_outcome_allowance
from steelyard.certificates.exact import is_farkas_certificate
from steelyard.design.coordinates import ExactVector
from steelyard.estimation.exact_checks import RationalCertificate
from steelyard.estimation.exact_problem import BinaryProblem, ExactProblem, to_rational_array
from steelyard.estimation.family import get_family
from steelyard.estimation.verify_claims import DECIMAL_MISMATCH, describe_unproved_status, describe_value_mismatch
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.problems.exact import ExactConstraints
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import ExactFit, Fit, PreciseCertificate
from steelyard.square_root import compute_signed_square
from steelyard.tolerances import EXACT_DISPLAY_ROUNDING, MAX_CANCELLATION, PREDICTION_ROUNDING, SUM_ROUNDING


def find_exact_failures(
    fit: Fit, specification: FitSpecification, dataset: Dataset, check_claim: Callable[..., Any] | None = None
) -> list[str]:
    """Check the status and value of a fit that was made in exact mode. `check_claim` replaces its family's check."""
    claim, problem = fit.exact, ExactProblem(specification, dataset)
    assert claim is not None
    total = None
    if fit.status == "optimal" and check_claim is not None:
        total = check_claim(specification, dataset, claim)
    elif fit.status == "optimal":
        total = _check_optimum(problem, claim.params.values(), claim.multipliers, claim.corner, claim.tilt)
    if total is None:
        return [describe_unproved_status(fit)]
    value = problem.compute_value(total)
    if compute_signed_square(value) != compute_signed_square(claim.value):
        return [describe_value_mismatch(str(value))]
    if not _floats_match_fractions(fit, claim):
        return [DECIMAL_MISMATCH]
    return []


def _floats_match_fractions(fit: Fit, claim: ExactFit) -> bool:
    params = fit.params or {}
    if len(params) != len(claim.params) or fit.gap != 0 or fit.precise_params not in (None, claim.params):
        return False
    floats = [*params.values(), fit.value, fit.lower_bound]
    fractions = [*claim.params.values(), claim.value, claim.value]
    return all(
        rounded is not None and isclose(rounded, exact, rel_tol=EXACT_DISPLAY_ROUNDING)
        for rounded, exact in zip(floats, fractions, strict=True)
    )


def find_infeasibility_failures(fit: Fit, specification: FitSpecification) -> list[str]:
    """Check that the Farkas multipliers prove infeasibility, and involve exactly the constraints in `fit.conflict`."""
    rows, multipliers = specification.constraint_rows, to_rational_array(fit.certificate.farkas)
    if is_farkas_certificate(ExactConstraints.from_rows(rows, len(specification.model.params)), multipliers):
        support = {row.constraint_index for row, multiplier in zip(rows, multipliers, strict=True) if multiplier != 0}
        if {specification.constraints[index] for index in support} == set(fit.conflict):
            return []
    return [_("The certificate does not show that these constraints conflict.")]


def compute_binary_bound(
    specification: FitSpecification,
    original: LinearProblem,
    recentered: LinearProblem,
    params: ExactVector,
    certificate: PreciseCertificate,
) -> Bound:
    """Check the optimality conditions of a default fit exactly. `recentered` has its origin at the optimum."""
    coordinates = recentered.coordinates
    problem = BinaryProblem(specification, original.records, coordinates)
    exact_total = _check_optimum(problem, params, certificate.multipliers, certificate.point, certificate.tilt)
    if exact_total is None:
        return Bound(np.nan, np.inf, is_attained=False)
    total = float(exact_total)
    # The total is that of the projected design, so the projection must not have changed the predictions.
    is_accurate = (
        coordinates.bound_null_error(params) <= MAX_CANCELLATION * PREDICTION_ROUNDING * recentered.outcome_norm
    )
    allowance = compute_outcome_allowance(recentered, np.zeros(len(params)), problem.aggregator.epigraph)
    # Irrational columns are rounded after 150 digits, which can matter only to a total that is almost 0.
    gap = total if total * (1 + SUM_ROUNDING) <= allowance else 0.0
    return Bound(total, gap, SUM_ROUNDING * total, is_accurate, allowance)


def _check_optimum(problem: ExactProblem, *vectors: Iterable[Fraction] | None) -> Any:
    """Return the minimum total if `vectors`, the fields of a `RationalCertificate`, prove it, else None."""
    certificate = RationalCertificate(*map(to_rational_array, vectors))
    if len(certificate.point) != problem.param_count or not problem.loss.is_rational:
        return None
    return get_family(problem.specification).check_exact(problem, certificate)
