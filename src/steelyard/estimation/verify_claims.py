"""The checks of a fit's claims, and the reasons for failure, that the verifiers of all kinds of fit share."""

from steelyard.certificates.bound import Bound
from steelyard.design.coordinates import ExactVector, to_exact
from steelyard.estimation.float_range import check_total_range
from steelyard.execution.dataset import Dataset
from steelyard.formatting import format_number
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import Fit
from steelyard.tolerances import RESIDUAL_SUM_ROUNDING

DECIMAL_MISMATCH = _("The decimal figures of this result do not agree with its exact ones.")
MODEL_MISMATCH = _("The parameters or terms of this result are not those of its model.")
CERTIFICATE_MISMATCH = _("The certificate does not belong to this model and these constraints.")
UNDECLARED_DEPENDENCE = _("The bound treats some columns as dependent, and the result does not say so.")


def get_claimed_params(fit: Fit) -> ExactVector:
    """Return the parameters with all their saved digits, or an empty list if the fit has none."""
    return list(fit.precise_params.values()) if fit.precise_params else to_exact([*(fit.params or {}).values()])


def describe_unproved_status(fit: Fit) -> str:
    return _("The certificate does not prove the status {status} for these parameters.", status=fit.status)


def describe_value_mismatch(value: float | str) -> str:
    text = value if isinstance(value, str) else format_number(value, 12)
    return _("The value is {found}, and not the one that is claimed.", found=text)


def compare_figures(
    fit: Fit, specification: FitSpecification, dataset: Dataset, bound: Bound, is_most_precise: bool
) -> list[str]:
    def to_value(total: float) -> float:
        return specification.bound_objective.objective.compute_value(max(total, 0.0), dataset.counts)

    check_total_range(specification, dataset, bound.total)
    if fit.value is None or not to_value(bound.total - bound.tolerance) <= fit.value <= to_value(
        bound.total + bound.tolerance
    ):
        return [describe_value_mismatch(to_value(bound.total))]
    if fit.lower_bound is None or not 0 <= fit.lower_bound <= fit.value or fit.gap != fit.value - fit.lower_bound:
        return [_("The lower bound and the gap do not agree with the value.")]
    if not bound.is_optimal:
        return []
    # A saved bound may have subtracted less for rounding than this check does, so the last one uses the usual error.
    proved = bound.total * (1 - RESIDUAL_SUM_ROUNDING) - bound.gap if is_most_precise and bound.lower else bound.lower
    if fit.lower_bound > to_value(proved):
        return [
            _("The certificate proves a lower bound of only {found}.", found=format_number(to_value(bound.lower), 17))
        ]
    if fit.gap > to_value(bound.total) - to_value(bound.total - bound.tolerance) and bound.total > bound.tolerance:
        return [
            _(
                "The gap {gap} is wider than the status {status} allows. Fit again.",
                gap=format_number(fit.gap, 2),
                status=fit.status,
            )
        ]
    return []
