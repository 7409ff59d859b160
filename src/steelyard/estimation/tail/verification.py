"""Check the status, value and bound that a fit under `cvar` or `worst_group` claims."""

from steelyard.certificates.tail import close_gap, scale_lower_bound
from steelyard.design.coordinates import to_exact, to_floats
from steelyard.estimation.tail.setup import TailSetup
from steelyard.estimation.verify_claims import compare_figures, describe_unproved_status, get_claimed_params
from steelyard.estimation.verify_convex import find_convex_failures
from steelyard.execution.dataset import Dataset
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import Fit, Reweighting


def find_tail_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    not_proved, params = [describe_unproved_status(fit)], get_claimed_params(fit)
    setup, reweighting = TailSetup(specification, dataset), fit.certificate.reweighting
    if setup.original.float_constraints.find_violated(to_floats(params)).any():
        return not_proved
    failures, lower_bound = not_proved, 0.0
    for index, (upper, losses) in enumerate(setup.iter_upper_bounds(params)):
        if index == 0 and reweighting is not None:
            factors = setup.compute_factors(losses, reweighting.threshold, reweighting.fractions)
            if not 0 < factors.max() < float("inf") or not _proves_reweighted_bound(
                fit, specification, reweighting, setup.reweight_records(factors)
            ):
                return not_proved
            lower_bound = scale_lower_bound(setup.records, factors, reweighting.lower_bound)
        if (bound := close_gap(upper, lower_bound)).is_optimal and not (
            failures := compare_figures(fit, specification, dataset, bound, is_most_precise=True)
        ):
            break
    return failures


def _proves_reweighted_bound(
    fit: Fit, specification: FitSpecification, reweighting: Reweighting, dataset: Dataset
) -> bool:
    """Check the rest of the certificate as that of an ordinary fit to the reweighted records."""
    names, total_weight = specification.model.params, dataset.counts.total_weight
    value, lower_bound = reweighting.total / total_weight, reweighting.lower_bound / total_weight
    rounded = to_floats(reweighting.params)
    is_rounded = to_exact(rounded) == list(reweighting.params)
    claim = fit._replace(
        params=dict(zip(names, rounded.tolist(), strict=True)),
        precise_params=None if is_rounded else dict(zip(names, reweighting.params, strict=True)),
        value=value,
        lower_bound=lower_bound,
        gap=value - lower_bound,
        dependent=list(names),  # the tail may have too few records to determine every parameter
    )
    return not find_convex_failures(claim, specification, dataset)
