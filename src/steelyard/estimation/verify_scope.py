"""The fields of a saved fit that `verify` checks, and those that it reports as unchecked."""

from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits
from steelyard.results.record import Record
lazy from steelyard.models.grouped_prediction import index_fitted_groups

# What is checked for a convex fit, in addition to its status, its model and its certificate.
_CHECKED_CONVEX_FIELDS = {"params", "precise_params", "value", "lower_bound", "gap", "exact"}
# The nested records that are checked only in part.
CHECKED_MEMBERS = {
    "objective": {"loss", "weights", "weight_list", "aggregate", "units", "penalty"},
    "data": {"digest", "numbers", "labels", "missing"},
    "constraints": {"text"},
    "absorbed": {"origin", "constant"},
    "exact": {"params", "value", "multipliers", "corner", "tilt"},
}


def list_unchecked_in_groups(fits: Fits) -> list[str]:
    fit_fields = (name for fit in index_fitted_groups(fits).values() for name in list_unchecked(fit))
    own_fields = [name for name in fits._get_field_names() if name not in ("by", "groups")]
    return [*own_fields, "groups.stderr", "groups.problem", *dict.fromkeys(f"groups.fit.{name}" for name in fit_fields)]


def list_unchecked(fit: Fit) -> list[str]:
    """Return the fields that verification does not cover, with a dot before the members of nested records."""
    checked_fields = {"status", "n", "model", "certificate"}
    if fit.status == "infeasible":
        checked_fields.add("conflict")
    elif fit.model.linear and fit.certificate.path is None and fit.status != "local":
        checked_fields |= _CHECKED_CONVEX_FIELDS
        if fit.penalty_value and fit.exact is None:
            checked_fields |= {"loss_value", "penalty_value"}
    else:
        checked_fields |= {"params", "value"}
    if fit.certificate.partition is not None and not fit.model.linear:
        checked_fields |= {"lower_bound", "gap", "certified_region"}
    if fit.exact is not None and fit.status != "infeasible":  # the proof is in `exact`
        checked_fields.remove("certificate")
    checked_members = CHECKED_MEMBERS if "exact" in checked_fields else CHECKED_MEMBERS | {"exact": set()}
    if fit.objective.sigma is not None:  # the weights are then derived from sigma, and their saved text is not read
        checked_members = checked_members | {"objective": checked_members["objective"] - {"weights", "weight_list"}}

    unchecked = []
    for name in fit._get_field_names():
        if name in checked_members:
            record = fit.constraints[0] if name == "constraints" and fit.constraints else fit[name]
            members = record._get_field_names() if isinstance(record, Record) else []
            unchecked += [f"{name}.{member}" for member in members if member not in checked_members[name]]
        elif name not in checked_fields:
            unchecked.append(name)
    return unchecked
