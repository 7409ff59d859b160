"""Combine an objective with scikit-learn's `sample_weight`."""

from typing import Any

from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.objective.objective import Objective


def apply_sample_weight(objective: Objective, sample_weight: Any) -> Objective:
    if not isinstance(objective.weights, str | None):
        raise InputError(
            _("An array in Objective(weights=...) cannot be split into folds. Pass sample_weight, or an expression.")
        )
    if sample_weight is None:
        return objective
    if objective.weights is not None:
        raise InputError(_("Both Objective(weights=...) and sample_weight are given. Keep one of the two."))
    # scikit-learn aligns weights by position, so a pandas index is discarded.
    return objective.replace(weights=sample_weight.to_numpy() if hasattr(sample_weight, "to_numpy") else sample_weight)
