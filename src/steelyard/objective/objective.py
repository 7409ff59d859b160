"""The objective: a loss, weights and an aggregate, independent of any table."""

import unicodedata
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any
lazy from hashlib import blake2b

import numpy as np

from steelyard.data.columns import detect_library
from steelyard.errors import InputError
from steelyard.expressions.parser import parse_expression, parse_number_list
from steelyard.expressions.units import format_residual_unit, parse_unit
from steelyard.frozen import FrozenDict
from steelyard.i18n import Message, _
from steelyard.objective.aggregates import AGGREGATES, Aggregate, Ratio, TailMean, get_aggregate
from steelyard.objective.losses.base import Loss
from steelyard.objective.losses.chinese_names import replace_chinese_loss_name
from steelyard.objective.losses.metrics import Metric, ScaledError
from steelyard.objective.losses.registry import read_loss, read_metric
from steelyard.objective.series_options import SeriesOptions
from steelyard.validation import check_choice, convert_numpy_values, fill_masked, format_value
lazy from steelyard.data.readers.typed.arrays import convert_to_floats
lazy from steelyard.execution.dataset import RecordCounts
lazy from steelyard.objective.penalties import Penalty, read_penalty

WEIGHT_KINDS = ("precision", "frequency", "preference", "sampling")


class WeightList(tuple[Decimal, ...]):
    """Weights that were typed as a list, such as "1,2,1". Unlike an array, they are saved with a result."""

    def __str__(self) -> str:
        return ",".join(map(str, self))


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss per record, weights, and the aggregate that reduces the weighted losses to one value.

    An objective is immutable and hashable. Any function that takes one also accepts the text of a loss.

    Parameters
    ----------
    loss : str, default "squared"
        A named loss with its settings, such as ``"quantile(0.9)"``, or an expression in ``actual``, ``predicted`` and
        columns.
    weights : str or array-like, optional
        An expression in the columns, or one non-negative number per row: an array, or text such as ``"1,2,1"``.
    weight_kind : {"precision", "frequency", "preference", "sampling"}, optional
        What the weights mean. It determines the standard errors, and never the optimum.
    aggregate : {"mean", "sum", "mean_per_record", "root_mean", "max", "cvar(0.9)", "worst_group(g)"}, default "mean"
        How the weighted losses are reduced to one value.
    units : mapping of str to str, optional
        The unit of each column or block of columns, such as ``{"y": "cm"}``.
    reason : str, optional
        A note that is shown with every result.
    penalty : str, optional
        A penalty on the parameters that `fit` adds to the aggregate: ``"lasso(a)"``, ``"ridge(a)"``,
        ``"elastic_net(a, l1=r)"``, or a sum of these. A score never includes it.
    sigma : str, float or array-like, optional
        The known standard uncertainty of each outcome. It sets the precision weights 1/sigma². A fit's standard errors
        are then not rescaled by the residuals, and it has `chi_square`.

    Raises
    ------
    InputError
        If an argument is invalid, or ``aggregate="max"`` is combined with frequency weights.

    Examples
    --------
    >>> import steelyard as sy
    >>> objective = sy.Objective("absolute", weights="w", aggregate="sum", units={"y": "cm"})
    >>> result = sy.score({"y": [1, 2], "p": [2, 4], "w": [3, 1]}, "y", "p", objective)
    >>> result.value, result.unit
    (5.0, 'cm')
    """

    loss: str = "squared"
    weights: Any = None
    weight_kind: str | None = None
    aggregate: str = "mean"
    units: Mapping[str, str] | None = None
    reason: str | None = None
    penalty: str | None = None
    sigma: Any = None
    loss_function: Loss = field(init=False, repr=False)
    _series_options: SeriesOptions | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            object.__setattr__(self, "loss", replace_chinese_loss_name(self.loss))
        parse_expression(self.loss)  # rejects a non-string, which read_loss's cache might fail to hash
        object.__setattr__(self, "loss_function", read_loss(self.loss))
        if isinstance(self.aggregate, str) and (name := unicodedata.normalize("NFKC", self.aggregate)) in AGGREGATES:
            object.__setattr__(self, "aggregate", name)  # typed in full-width letters
        self._apply_metric_aggregate()
        aggregator = get_aggregate(self.aggregate)
        if isinstance(aggregator, TailMean):
            object.__setattr__(self, "aggregate", aggregator.format_text())
        if self.sigma is not None:
            self._set_sigma_weights()
        if self.weight_kind is not None:
            check_choice("weight_kind", self.weight_kind, WEIGHT_KINDS)
        if aggregator.epigraph and self.weight_kind == "frequency":
            raise InputError(
                _(
                    'aggregate="{aggregate}" cannot be combined with weight_kind="frequency", since the largest loss '
                    "does not depend on how often a record repeats. Omit the frequency weights.",
                    aggregate=self.aggregate,
                )
            )
        if self.penalty_function is not None and aggregator.takes_root:
            raise InputError(_('A penalty cannot be added to the root of a mean. Use aggregate="mean".'))
        if self.penalty is not None and aggregator.is_ratio:
            raise InputError(_("A penalty cannot be added to {metric}. Use mae.", metric=self.loss))
        if not isinstance(self.reason, str | None):
            raise InputError(_("reason must be a string, not {type}.", type=type(self.reason).__name__))
        object.__setattr__(self, "weights", _copy_weights(self.weights))
        object.__setattr__(self, "units", _validate_units(self.units))

    def _set_sigma_weights(self) -> None:
        if self.weights is not None or self.weight_kind not in (None, "precision"):
            raise InputError(_("sigma sets the precision weights 1/sigma². Omit weights and weight_kind."))
        sigma, weights = _read_sigma(self.sigma)
        for name, value in (("sigma", sigma), ("weights", weights), ("weight_kind", "precision")):
            object.__setattr__(self, name, value)

    def _apply_metric_aggregate(self) -> None:
        if (metric := self.metric) is None:
            if self.aggregate == Ratio.name:
                check_choice("aggregate", self.aggregate, AGGREGATES)
            return
        if self.is_scaled and (self.weight_kind == "frequency" or self.sigma is not None):
            raise InputError(
                _(
                    "{metric} takes weights as the importance of each series. Omit sigma and frequency weights.",
                    metric=metric.name,
                )
            )
        if self.aggregate not in (Objective.aggregate, metric.aggregate):
            raise InputError(
                _(
                    '{metric} is a whole objective, so it cannot take aggregate="{aggregate}". Omit the aggregate, or '
                    "name a loss, such as absolute.",
                    metric=metric.name,
                    aggregate=self.aggregate,
                )
            )
        object.__setattr__(self, "aggregate", metric.aggregate)

    def _get_key(self) -> tuple[Any, ...]:
        weights = self.weights
        if not isinstance(weights, str | None):
            weights = blake2b(convert_to_floats("weights", weights).tobytes()).digest()
        units = frozenset((self.units or {}).items())
        weighting = weights, self.weight_kind, self.sigma is None
        return self.loss_function, self.metric, weighting, self.aggregate, units, self.reason, self.penalty_function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objective) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def replace(self, **changes: Any) -> Objective:
        """Return a copy with some arguments changed.

        Parameters
        ----------
        **changes
            New values for any of the parameters of `Objective`.

        Returns
        -------
        Objective

        Examples
        --------
        >>> import steelyard as sy
        >>> objective = sy.Objective("absolute").replace(aggregate="sum")
        >>> objective.loss, objective.aggregate
        ('absolute', 'sum')
        """
        derived: dict[str, Any] = {} if self.sigma is None else {"weights": None, "weight_kind": None}
        if self.metric is not None and "loss" in changes:
            derived["aggregate"] = Objective.aggregate  # the aggregate belongs to the replaced metric
        return attach_series_options(replace(self, **derived | changes), self._series_options)

    @property
    def is_scaled(self) -> bool:
        """Whether the objective is a mean over series of errors that are scaled by training data."""
        return isinstance(self.metric, ScaledError)

    @property
    def metric(self) -> Metric | None:
        """The named metric that `loss` states, if it is one."""
        return None if isinstance(self.loss, Message) else read_metric(self.loss)  # a Message is only a caption

    @cached_property
    def aggregator(self) -> Aggregate:
        """The implementation of `aggregate`."""
        return get_aggregate(self.aggregate)

    @property
    def penalty_function(self) -> Penalty | None:
        """The parsed `penalty`."""
        if self.penalty is None:
            return None
        if not isinstance(self.penalty, str):
            raise InputError(
                _('penalty takes text such as "lasso(0.1)", not {value}.', value=format_value(self.penalty))
            )
        return read_penalty(self.penalty)

    @property
    def active_penalty(self) -> Penalty | None:
        """The parsed `penalty`, unless all its strengths are 0."""
        penalty = self.penalty_function
        return penalty if penalty is not None and any(term.strength != 0 for term in penalty.terms) else None

    def get_denominator(self, counts: RecordCounts) -> float:
        """Return the divisor of Σ w·loss."""
        return float(self.aggregator.get_denominator(counts.denominator_total, counts.complete_count))

    def compute_value(self, total: float, counts: RecordCounts) -> float:
        """Return the value for the aggregate's total over the records that `counts` describes."""
        return self.aggregator.finish(total, counts.denominator_total, counts.complete_count)

    def get_value_unit(self, outcome_unit: str | None, cost_unit: str | None = None) -> str | None:
        """Return the unit of the value."""
        if self.aggregator.is_ratio:
            return None
        loss_unit = cost_unit or self.loss_function.get_unit(outcome_unit)
        return format_residual_unit(loss_unit, 0.5) if self.aggregator.takes_root else loss_unit


def to_objective(objective: Objective | str | None) -> Objective:
    """Convert the `objective` argument of a public function, which may be the text of a loss or None."""
    if objective is None:
        return _DEFAULT_OBJECTIVE
    if isinstance(objective, Objective):
        return objective
    if isinstance(objective, str):
        return Objective(objective)
    raise InputError(
        _("The objective must be an Objective or the name of a loss, not {type}.", type=type(objective).__name__)
    )


def attach_series_options(objective: Objective, series_options: SeriesOptions | None) -> Objective:
    """Return a copy that carries `series_options` to every table that it is bound to."""
    if series_options is None:
        return objective
    objective = copy(objective)
    object.__setattr__(objective, "_series_options", series_options)
    return objective


def apply_series_arguments(objectives: Sequence[Objective], series: Any, time: Any, train: Any) -> list[Objective]:
    """Attach the arguments of a call to its objectives. Reject them if no objective uses them."""
    if series is None and time is None and train is None:
        return list(objectives)
    if not any(objective.is_scaled for objective in objectives):
        raise InputError(
            _(
                "{name}= applies only to mase and rmsse. Omit it; by= gives a value for each series.",
                name="series" if series is not None else "train" if train is not None else "time",
            )
        )
    return [attach_series_options(objective, SeriesOptions(series, time, train)) for objective in objectives]


def specifies_variance(weights: Any, weight_kind: str | None) -> bool:
    """Return whether the weights, or their absence, specify the relative variances of the records."""
    return weights is None or weight_kind in ("precision", "frequency")


def _copy_weights(weights: Any) -> Any:
    """Copy an array of weights, so that mutating the caller's array cannot change the objective."""
    if isinstance(weights, WeightList):
        return weights
    weights = fill_masked(convert_numpy_values(weights, keep_columns=True))
    if isinstance(weights, str) and len(numbers := parse_number_list(weights) or []) > 1:
        return WeightList(numbers)
    if isinstance(weights, str | None):
        return weights
    if isinstance(weights, int | float):
        return repr(weights + 0)  # adding 0 converts a bool to an int
    message = _("Weights must be an expression, or an array of numbers with one per row.")
    try:
        values = convert_to_floats("weights", weights).copy()
    except InputError as error:
        raise InputError(message) from error
    if values.ndim != 1:
        raise InputError(message)
    if detect_library(weights) == "pandas":
        return weights.copy()  # keeps the index, which is checked against the data's
    if np.asarray(weights).dtype.kind not in "fiub":
        return tuple(weights)  # keeps fractions and decimals for exact mode
    values.flags.writeable = False
    return values


def _read_sigma(sigma: Any) -> tuple[Any, Any]:
    """Return a copy of `sigma` and the weights 1/sigma². A fit checks the values of an expression."""
    message = _("sigma must be an expression, a number greater than 0, or an array of such numbers with one per row.")
    try:
        sigma = _copy_weights(sigma)
    except InputError as error:
        raise InputError(message) from error
    if isinstance(sigma, str):
        if any(number <= 0 for number in parse_number_list(sigma) or []):
            raise InputError(message)
        parse_expression(sigma)
        return sigma, f"1/{sigma}^2" if sigma.isidentifier() else f"1/({sigma})^2"
    values = convert_to_floats("sigma", sigma)
    if (values <= 0).any():
        raise InputError(message)
    return sigma, 1 / (sigma if detect_library(sigma) == "pandas" else values) ** 2


def _validate_units(units: Any) -> Mapping[str, str] | None:
    if units is None:
        return None
    if not isinstance(units, Mapping) or not all(isinstance(text, str) for item in units.items() for text in item):
        raise InputError(_("units must be a mapping from column names to units, both as strings."))
    for text in units.values():
        parse_unit(text)
    return FrozenDict(units) if units else None


_DEFAULT_OBJECTIVE = Objective()
