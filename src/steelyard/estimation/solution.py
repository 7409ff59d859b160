"""The output of a fitting method, before its conversion to the user's names and units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from steelyard.data.table import Array
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Node
from steelyard.results.fit import Certificate, ExactFit, Fit, FitStatus, Uncertainty

_NO_CERTIFICATE = Certificate()


@dataclass
class Solution:
    """A total is Σ w·loss, or the largest w·loss under `max`, before any denominator or root."""

    status: FitStatus
    point: Array | None = None
    total: float | None = None
    lower_bound: float | None = None  # a lower bound on the minimum total
    multipliers: Array | None = None  # per constraint row: the decrease in the total per unit of relaxation
    certificate: Certificate = _NO_CERTIFICATE
    unique: bool | None = None  # None if unknown
    ranges: Array | None = None  # [low, high] of each parameter over the optimal set
    null_directions: Array | None = None  # each column is a direction along which the predictions do not change
    dependent_indices: Sequence[int] = ()  # parameters whose columns are linearly dependent
    divergent_indices: Sequence[int] = ()  # parameters that diverge
    divergent_levels: Sequence[str] = ()  # absorbed levels whose effects diverge
    conflict_indices: Sequence[int] = ()  # constraints that are jointly infeasible
    compute_uncertainty: Callable[[Dataset], Uncertainty] | None = (
        None  # takes the records, since the call may be deferred
    )
    # Of a curve: from the fit, its records and functions of its parameters, to a row of (lower, upper) for each.
    compute_profile_limits: Callable[[Fit, Dataset, Sequence[Node]], Array] | None = None
    loss_total: float | None = None  # the total without the penalty, if there is one
    absorbed_rank: int = 0  # the degrees of freedom that absorbed categories use
    exact: ExactFit | None = None
    canonical_point: Array | None = None  # of many optima, the one to report if the certificate proves it too
    next_origin: Array | None = None  # if unproved: the origin for a retry in higher precision, instead of `point`
    notes: list[str] = field(default_factory=list)
    extra_fields: dict[str, Any] = field(default_factory=dict)  # further fields of the `Fit`
