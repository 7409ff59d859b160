"""Hard bounds on a cost or a loss. A candidate that violates one is excluded, whatever its other values."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.comparison.costs import ExactCost
from steelyard.comparison.quantities import Quantity, parse_quantity
from steelyard.comparison.ranking import compute_metric_values, finish_values
from steelyard.comparison.rate_requirements import Rate, parse_rate, weights_count_records
from steelyard.comparison.rounding import BoundedValue
from steelyard.data.table import Array, Block
from steelyard.errors import InputError, suggest_choices
from steelyard.execution.dataset import Dataset, evaluate_float_rows
from steelyard.expressions.ast import StringLiteral
from steelyard.expressions.name_resolution import find_name
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.aggregates import AGGREGATES
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.sample_metrics import DEFAULT_THRESHOLD
from steelyard.objective.objective import Objective
from steelyard.objective.rates import RATES, Confusion
from steelyard.results.comparison import LOSS_NAME, Exclusion
from steelyard.scoring.grouping import Grouping, group_by_condition
from steelyard.scoring.loss_sums import sum_by_group
from steelyard.tolerances import TIE_TOLERANCE

_MAX_TEXT_LENGTH = 2_000
# Full-width signs are matched instead of normalised, because a category label may contain them.
_INEQUALITY_PATTERN = re.compile(
    r"(?P<subject>.+)(?P<operator>[<>＜＞][=＝]|[<>＜＞≤≥](?![=＝]))(?P<bound>[^<>\[\]]+)", re.DOTALL
)
_LOSS_PATTERN = re.compile(
    rf"(?:{LOSS_NAME}|(?P<aggregate>{'|'.join(AGGREGATES)})[(（](?P<loss>.+?)[)）])"
    r"\s*(?:[\[［](?P<condition>.+)[\]］])?",
    re.DOTALL,
)
_TO_ASCII = str.maketrans({"≤": "<=", "≥": ">=", "＜": "<", "＞": ">", "＝": "="})
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


class Requirement(FrozenDataclass):
    """An inequality on the cost `cost_name`, or else on the value of `objective`."""

    text: str
    operator: str
    bound: Quantity
    cost_name: str | None = None
    objective: Objective | None = None
    subset: Grouping | None = None  # restricts the objective to the records that satisfy a condition
    use_weights: bool = True
    rate: Rate | None = None  # bounds this rate instead, of the decisions that `objective` encodes

    @property
    def grouping(self) -> Grouping | None:
        return self.rate.grouping if self.rate else self.subset

    def accepts_rates(self, rates: Array) -> Array:
        """Test each rate against the bound. One within rounding error of the bound counts as equal to it."""
        is_lenient, is_upper = "=" in self.operator, "<" in self.operator
        slack = TIE_TOLERANCE if is_lenient == is_upper else -TIE_TOLERANCE
        return np.asarray(_OPERATORS[self.operator](rates, float(self.bound.magnitude) + slack))

    def find_cost_violations(self, cost: ExactCost) -> list[Exclusion]:
        values = {name: BoundedValue(magnitude) for name, magnitude in cost.magnitudes.items()}
        return self._find_violations(values, cost.unit)

    def find_loss_violations(self, candidates: CandidateLosses) -> list[Exclusion]:
        """`candidates` must have this requirement's objective."""
        if not candidates.pairs:
            return []
        if self.rate is not None:
            return self._find_violations(self._compute_rates(self.rate, candidates), None)
        if candidates.metric:
            count, values = compute_metric_values(candidates, self.subset)[-1]
            if self.subset and not count:
                raise self.subset.build_empty_group_error()
            return self._find_violations(values, candidates.unit)
        sums = candidates.to_floating_point().compute_sums(self.subset, use_weights=self.use_weights)
        group, record_count = 0, None
        if self.subset is not None:
            group = 1
            if not sums.count[group]:
                raise self.subset.build_empty_group_error()
            if sums.aggregator.divides_by_count:
                record_count = _count_matching_records(candidates.records, self.subset)
        if candidates.exact:
            sums = candidates.compute_sums(self.subset, use_weights=self.use_weights)
        return self._find_violations(finish_values(candidates, sums, group, record_count), candidates.unit)

    def _compute_rates(self, rate: Rate, candidates: CandidateLosses) -> dict[str, BoundedValue]:
        grouping, pair, use_weights = rate.grouping, candidates.pairs[0], self.use_weights
        group_count = len(grouping.levels) if grouping else 1

        def count_block(block: Block, decisions: Iterator[Array]) -> Array:
            actual = pair.evaluate_actual(block)
            group_indices = grouping.assign_groups(block) if grouping else None
            weights = block.weights if use_weights and block.weights is not None else 1.0
            confusions = (Confusion.from_records(actual, column) for column in decisions)
            return np.array(
                [
                    [sum_by_group(counts * weights, group_indices, group_count) for counts in confusion]
                    for confusion in confusions
                ]
            )

        values = {}
        for name, counts in zip(candidates.names, candidates.map_reduce(count_block), strict=True):
            value = rate.compute_value(lambda group, counts=counts: Confusion(*counts[:, group or 0]))  # type: ignore[misc]
            values[name] = BoundedValue(float(value), TIE_TOLERANCE)
        return values

    def _find_violations(self, values: Mapping[str, BoundedValue], unit: str | None) -> list[Exclusion]:
        bound = self.bound.get_magnitude_in(unit, _("The bound in {text}", text=self.text))
        satisfies = _OPERATORS[self.operator]
        exclusions = []
        for name, (value, error) in values.items():
            equals_bound = abs(value - bound) <= error
            if not satisfies(bound if equals_bound else value, bound):
                exclusions.append(Exclusion(name=name, requirement=self.text, found=float(value), unit=unit))
        return exclusions


def find_violations(
    requirements: Sequence[Requirement], costs: Mapping[str, ExactCost], losses: Sequence[CandidateLosses]
) -> list[Exclusion]:
    """`losses` has one entry for each requirement on a loss, in the same order."""
    remaining_losses = iter(losses)
    exclusions = []
    for requirement in requirements:
        if requirement.cost_name is None:
            exclusions += requirement.find_loss_violations(next(remaining_losses))
        else:
            exclusions += requirement.find_cost_violations(costs[requirement.cost_name])
    return exclusions


def _count_matching_records(dataset: Dataset, subset: Grouping) -> int:
    """Count the records that satisfy the condition, including those of weight 0."""

    def is_match(block: Block) -> Any:
        return evaluate_float_rows(subset.build_indicator(1), block) == 1

    return dataset.filter_rows(is_match).counts.complete_count


def parse_requirements(
    require: Any, costs: Mapping[str, ExactCost], bound_objective: BoundObjective
) -> list[Requirement]:
    texts = [require] if isinstance(require, str) or not isinstance(require, Iterable) else require
    return [_parse_requirement(text, costs, bound_objective) for text in texts if text is not None]


def _build_rate_requirement(text: str, symbol: str, bound: Quantity, rate: Rate, objective: Objective) -> Requirement:
    fraction = bound.get_magnitude_in(None, _("The bound in {text}", text=text))
    if not 0 <= fraction <= 1:
        raise InputError(_("The bound in {text} must be between 0 and 1, or a percentage such as 20%.", text=text))
    loss, settings = objective.loss_function, []
    if loss.threshold is not None or loss.predicts != "label":
        settings.append(f"threshold={DEFAULT_THRESHOLD if loss.threshold is None else loss.threshold}")
    if loss.positive is not None:
        settings.append(f"positive={format_expression(StringLiteral(loss.positive))}")
    # `f1` encodes the outcome and each candidate's decision as 0 or 1.
    encoding = objective.replace(loss=f"f1({', '.join(settings)})" if settings else "f1", aggregate="mean")
    use_weights = weights_count_records(objective)
    return Requirement(text, symbol, Quantity(fraction, None), objective=encoding, use_weights=use_weights, rate=rate)


def _parse_requirement(text: Any, costs: Mapping[str, ExactCost], bound_objective: BoundObjective) -> Requirement:
    is_short_text = isinstance(text, str) and len(text) <= _MAX_TEXT_LENGTH
    inequality = _INEQUALITY_PATTERN.fullmatch(text) if is_short_text else None
    if inequality is None:
        raise InputError(
            _(
                'Each entry of require must be an inequality, such as "wait <= 100 ms" or "max(absolute) <= 2", '
                "not {text}.",
                text=repr(text)[:200],
            )
        )
    subject = inequality["subject"].strip()
    symbol = inequality["operator"].translate(_TO_ASCII)
    bound = parse_quantity(inequality["bound"], _("The bound in {text}", text=text))
    if cost_name := find_name(subject.strip("`"), costs):
        return Requirement(text, symbol, bound, cost_name=cost_name)

    if rate := parse_rate(subject, bound_objective):
        return _build_rate_requirement(text, symbol, bound, rate, bound_objective.objective)

    match = _LOSS_PATTERN.fullmatch(subject)
    if match is None:
        raise InputError(
            _(
                "In {text}, {name} is neither a cost nor a loss. {hint} A loss is written as loss, max(absolute) or "
                'loss[region == "north"].',
                text=text,
                name=subject,
                hint=suggest_choices(subject, [LOSS_NAME, *costs, *RATES]),
            )
        )
    objective, use_weights = bound_objective.objective, True
    if match["aggregate"] is not None:
        loss = objective.loss if match["loss"].strip() == LOSS_NAME else match["loss"]
        objective = objective.replace(loss=loss, aggregate=match["aggregate"], weight_kind=None)
        use_weights = not objective.aggregator.epigraph  # max(...) bounds the unweighted worst case
    if match["condition"] and objective.aggregator.is_tail:
        raise InputError(_("In {text}, a condition needs another aggregate, as in mean(loss)[x > 0].", text=text))
    subset = group_by_condition(match["condition"], bound_objective) if match["condition"] else None
    return Requirement(text, symbol, bound, objective=objective, subset=subset, use_weights=use_weights)
