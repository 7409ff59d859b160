"""Aggregates: how the weighted losses w·loss of all records are reduced to one value.

The value is `transform(total / denominator)`, where the total is a mergeable reduction of w·loss. Arrays of dtype
object hold exact rationals. To add an aggregate, subclass `Aggregate` and list an instance in `AGGREGATES`.
"""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.expressions.ast import Call, Name, NumberLiteral, list_names
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.formatting import format_number
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import Message, _, format_list
from steelyard.square_root import ExactValue, compute_exact_root
from steelyard.validation import check_choice
lazy from steelyard.expressions.rational import check_rational_size, evaluate_constant, to_fraction, to_rational

# Stands for -inf, which FLINT cannot compare with. No rational within the size limit is lower.
_EXACT_LOWER_LIMIT = -(1 << 20_000)


class Aggregate(FrozenDataclass):
    """The base class. Its defaults describe a plain sum."""

    name: ClassVar[str]
    definition: ClassVar[str]  # Markdown, for the table in the docs
    reducer: ClassVar[np.ufunc] = np.add
    epigraph: ClassVar[bool] = False  # the total is a maximum, minimised as t subject to w·loss ≤ t for every record
    is_expectation: ClassVar[bool] = False  # total / denominator estimates an expected loss per record
    divides_by_weight: ClassVar[bool] = False  # the denominator is Σ w
    divides_by_count: ClassVar[bool] = False  # the denominator is the record count, including records of weight 0
    is_ratio: ClassVar[bool] = False  # the total weight is Σ w·d, for a term d that the metric defines
    is_tail: ClassVar[bool] = False  # it is a `TailMean`
    takes_root: ClassVar[bool] = False  # `transform` is the square root, not the identity

    @property
    def is_additive(self) -> bool:
        """Whether the total is Σ w·loss, over a denominator that depends only on the weights."""
        return type(self) in (Sum, Mean, MeanPerRecord, RootMean)

    @property
    def has_risk(self) -> bool:
        """Whether `risk` can test a lead under this aggregate, or under the mean that ranks as it does."""
        return not self.epigraph and not isinstance(self, WorstGroup)

    def summarise(self, weighted_losses: Array) -> Any:
        """Reduce the weighted losses of a non-empty block to its total."""
        return self.reducer.reduce(weighted_losses)

    def summarise_groups(self, weighted_losses: Array, group_indices: Array, group_count: int) -> Array:
        """Return one total per group. An empty group gets the identity element of `merge`."""
        if weighted_losses.dtype != object:
            return np.bincount(group_indices, weighted_losses, minlength=group_count)
        totals = np.zeros(group_count, dtype=object)
        np.add.at(totals, group_indices, weighted_losses)
        return totals

    def merge(self, left: Any, right: Any) -> Any:
        """Combine the totals, or arrays of totals, of two disjoint sets of records."""
        return self.reducer(left, right)

    def get_denominator(self, total_weight: Any, record_count: Any) -> Any:
        """Return the divisor of the total. `record_count` includes the records of weight 0."""
        if self.divides_by_weight:
            return total_weight
        return record_count if self.divides_by_count else 1

    def finish(self, total: Any, total_weight: Any, record_count: int) -> float:
        """Return the objective value for the total over all records."""
        return self.transform(float(total / self.get_denominator(total_weight, record_count)))

    def finish_groups(self, totals: Array, total_weights: Array, record_counts: Array) -> Array:
        """`finish` for arrays. Where a ratio's denominator is 0, its value is infinite, or 0 if the total is too."""
        with np.errstate(all="ignore"):
            quotients = np.where(totals == 0, 0.0, totals / self.get_denominator(total_weights, record_counts))
        self.transform(float(quotients.min()))  # raises InputError outside the domain
        return np.asarray(self.transform_clipped(quotients))

    def finish_exact(self, total: Any, total_weight: Any, record_count: int) -> ExactValue:
        """`finish` in rational arithmetic. Raise `InputError` if the value exceeds the size limit."""
        value = to_fraction(total) / to_fraction(self.get_denominator(total_weight, record_count))
        check_rational_size(max(value.numerator.bit_length(), value.denominator.bit_length()))
        return value

    def differentiate(self, total: float, value: float) -> float:
        """Return d value / d total, given a total and its value. Return 0 where either is 0."""
        return value / total if value and total else 0.0

    def transform(self, quotient: float) -> float:
        """Map total / denominator to the value. Raise `InputError` outside the domain."""
        return quotient

    def transform_clipped(self, quotient: Any) -> Any:
        """`transform` for a float or an array, clipped to the domain first. Use it for confidence limits and plots."""
        return quotient

    def inverse_transform(self, value: Any) -> Any:
        """Map a value back to total / denominator."""
        return value

    def format_transform(self, expression: str) -> str:
        """Apply `transform` to the text of an expression."""
        return expression

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        """State the objective in words, given a description of the loss and the formatted denominator."""
        raise NotImplementedError


class Sum(Aggregate):
    name = "sum"
    definition = "Σ w·loss"

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        return _("the sum of {loss}", loss=loss)


class Mean(Aggregate):
    name = "mean"
    definition = "Σ w·loss / Σ w"
    is_expectation = True
    divides_by_weight = True

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        if weighted and self.divides_by_weight:
            return _("the sum of {loss}, divided by the total weight {count}", loss=loss, count=denominator)
        return _("the sum of {loss}, divided by {count} records", loss=loss, count=denominator)


class MeanPerRecord(Mean):
    name = "mean_per_record"
    definition = "Σ w·loss / the number of records given"
    divides_by_weight = False
    divides_by_count = True


class RootMean(Mean):
    name = "root_mean"
    definition = "The root of the mean, which for `squared` is in the outcome's own unit"
    takes_root = True

    def finish_exact(self, total: Any, total_weight: Any, record_count: int) -> ExactValue:
        if total < 0:
            self.transform(-1.0)  # raises InputError
        return compute_exact_root(Fraction(super().finish_exact(total, total_weight, record_count)))

    def differentiate(self, total: float, value: float) -> float:
        return super().differentiate(total, value) / 2

    def transform(self, quotient: float) -> float:
        if quotient < 0:
            raise InputError(_('The mean loss is negative, so it has no root. Use aggregate="mean".'))
        return math.sqrt(quotient)

    def transform_clipped(self, quotient: Any) -> Any:
        root = np.sqrt(np.maximum(quotient, 0))
        return root if np.ndim(root) else float(root)

    def inverse_transform(self, value: Any) -> Any:
        return value * value

    def format_transform(self, expression: str) -> str:
        return f"sqrt({expression})"

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        return _("the square root of: {mean}", mean=super().describe(loss, denominator, weighted))


class Ratio(Mean):
    """Σ w·loss / Σ w·d. Only a named metric has this aggregate, since the metric defines d."""

    name = "ratio"
    is_ratio = True

    def finish(self, total: Any, total_weight: Any, record_count: int) -> float:
        if not total_weight:  # a group whose outcomes are all 0
            return math.inf if total else 0.0
        return super().finish(total, total_weight, record_count)

    def transform_clipped(self, quotient: Any) -> Any:
        return np.maximum(quotient, 0)

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        return _("the sum of {loss}, divided by the same sum of |actual|, {total}", loss=loss, total=denominator)


class Maximum(Aggregate):
    name = "max"
    definition = "The largest w·loss. It is refused with `frequency` weights."
    reducer = np.maximum
    epigraph = True

    def summarise_groups(self, weighted_losses: Array, group_indices: Array, group_count: int) -> Array:
        identity = _EXACT_LOWER_LIMIT if weighted_losses.dtype == object else -np.inf
        totals = np.full(group_count, identity, dtype=np.result_type(weighted_losses, float))
        np.maximum.at(totals, group_indices, weighted_losses)
        return totals

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        return _("the largest {loss}", loss=loss)


class TailMean(Mean):
    """The largest mean over a set of reweightings. It is summed as a mean, of losses that `scoring.tails` rescales."""

    is_expectation = False
    is_tail = True
    share: Fraction = Fraction(1)  # of the weight that the tail has, where that is fixed
    columns: tuple[str, ...] = ()  # whose labels define the `keys` of the records

    def format_text(self) -> str:
        raise NotImplementedError

    def select_tail(self, losses: Array, weights: Array, keys: Array) -> tuple[Any, ...]:
        """Return scalars that identify the tail of all the records."""
        raise NotImplementedError

    def compute_factors(self, selection: tuple[Any, ...], losses: Array, keys: Array) -> Array:
        """Return the factor of each record's weight, given the result of `select_tail`. The total weight is kept."""
        raise NotImplementedError


class ConditionalValueAtRisk(TailMean):
    """Rockafellar and Uryasev (2002). Records that tie at the threshold share the remaining weight."""

    name = "cvar(0.9)"
    definition = "The weighted mean of the worst tenth of the losses, or likewise for any level in [0, 1)"

    def format_text(self) -> str:
        return f"cvar({format_expression(NumberLiteral(1 - self.share))})"

    def select_tail(self, losses: Array, weights: Array, keys: Array) -> tuple[Any, ...]:
        total_weight = weights.sum()
        share = to_rational(self.share) if weights.dtype == object else float(self.share)
        order = np.argsort(losses)[::-1]
        threshold = losses[order[np.searchsorted(weights[order].cumsum()[:-1], total_weight * share)]]
        remainder = total_weight * share - weights[losses > threshold].sum()
        return threshold, remainder / weights[losses == threshold].sum() / share, 1 / share

    def compute_factors(self, selection: tuple[Any, ...], losses: Array, keys: Array) -> Array:
        threshold, tie_factor, factor = selection
        return np.where(losses > threshold, factor, np.where(losses == threshold, tie_factor, 0))

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        percent = format_number(float(100 * self.share), 12)
        return _("the mean of the worst {percent}% of {loss}", percent=percent, loss=loss)


class WorstGroup(TailMean):
    name = "worst_group(g)"
    definition = "The largest weighted mean among the groups of one or more columns"

    def format_text(self) -> str:
        return format_expression(Call("worst_group", tuple(map(Name, self.columns))))

    def select_tail(self, losses: Array, weights: Array, keys: Array) -> tuple[Any, ...]:
        group_keys, indices = np.unique(keys, return_inverse=True)
        group_weights = self.summarise_groups(weights, indices, len(group_keys))
        worst = np.argmax(self.summarise_groups(weights * losses, indices, len(group_keys)) / group_weights)
        return group_keys[worst], group_weights.sum() / group_weights[worst]

    def compute_factors(self, selection: tuple[Any, ...], losses: Array, keys: Array) -> Array:
        return np.where(keys == selection[0], selection[1], 0)

    def describe(self, loss: Message, denominator: str, weighted: bool) -> Message:
        return _("the largest mean of {loss} among the groups of {names}", loss=loss, names=format_list(self.columns))


AGGREGATES: dict[str, Aggregate] = {
    aggregate.name: aggregate for aggregate in (Sum(), Mean(), MeanPerRecord(), RootMean(), Maximum())
}
TAIL_AGGREGATES = (ConditionalValueAtRisk, WorstGroup)
AGGREGATE_NAMES = (*AGGREGATES, *(kind.name for kind in TAIL_AGGREGATES))
_RATIO = Ratio()
_MIN_TAIL_SHARE = Fraction(1, 10**15)


@lru_cache(maxsize=64)
def _read_tail_aggregate(text: str) -> TailMean:
    match parse_expression(text):
        case Call("cvar", (level,)) if not list_names(level) and _MIN_TAIL_SHARE <= 1 - evaluate_constant(level) <= 1:
            return ConditionalValueAtRisk(share=1 - evaluate_constant(level))
        case Call("worst_group", arguments) if arguments and all(isinstance(node, Name) for node in arguments):
            return WorstGroup(columns=tuple(node.name for node in arguments if isinstance(node, Name)))
    raise InputError(
        _(
            'aggregate="{text}" is invalid. Write a level from 0 to below 1, as in cvar(0.9), or column names, as in '
            "worst_group(region).",
            text=text,
        )
    )


def get_aggregate(name: str) -> Aggregate:
    """Look up an aggregate by its documented name."""
    if name == Ratio.name:
        return _RATIO
    if isinstance(name, str) and name in AGGREGATES:
        return AGGREGATES[name]
    if isinstance(name, str) and name.lstrip().startswith(("cvar", "worst_group")):
        return _read_tail_aggregate(name)
    check_choice("aggregate", name, AGGREGATE_NAMES)
    return AGGREGATES[name]
