"""Apply a `Threshold` result to records, or choose it again on them."""

from collections.abc import Collection, Iterator
from fractions import Fraction
from functools import partial
from math import inf
from typing import Any

lazy import polars as pl

from steelyard.comparison.threshold import ThresholdProblem
from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.expressions.ast import ONE, LabelTest, Node, NumberLiteral, make_call, make_product, make_sum
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective, allow_absent_labels
from steelyard.options import DataOptions
from steelyard.results.threshold import Threshold, ThresholdRule
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.prediction import Prediction, build_score_prediction, check_column_is_restorable
lazy from steelyard.models.prediction import evaluate_rows
lazy from steelyard.scoring.ledger import build_ledger_frame, map_frames


def build_rule_prediction(
    rule: Threshold, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node
) -> Prediction:
    """Return the rule's 0/1 decisions."""
    if not rule.answered:
        raise InputError(_("{name} has no threshold that meets its requirements. Relax them.", name=name))
    (score,) = build_score_prediction(rule, name, bound_objective, unit, actual).trees

    def build_decision(threshold_rule: ThresholdRule) -> Node:
        threshold = threshold_rule.threshold
        return ONE if threshold == -inf else make_call(">", score, NumberLiteral(Fraction(repr(threshold))))

    if rule.groups is None:
        return Prediction(name, (build_decision(rule),), positive=rule.positive)
    by = add_group_column(bound_objective, str(rule.by))
    tree = make_sum(make_product(LabelTest(by, group.name), build_decision(group)) for group in rule.groups)
    validate = partial(_check_groups, name, by, {group.name for group in rule.groups})
    return Prediction(name, (tree,), positive=rule.positive, validator=validate)


def _bind_rule(rule: Threshold, data: Any, options: DataOptions) -> tuple[Prediction, BoundObjective]:
    bound_objective = BoundObjective(data, None, allow_absent_labels(options))
    return build_rule_prediction(rule, _("the rule"), bound_objective, None, ONE), bound_objective


def predict_decisions(rule: Threshold, data: Any, options: DataOptions) -> Array:
    return evaluate_rows(*_bind_rule(rule, data, options)).astype(float)


def iter_decision_frames(rule: Threshold, data: Any, options: DataOptions) -> Iterator[pl.DataFrame]:
    """Yield the table of each block, for the `predict` command."""
    prediction, bound_objective = _bind_rule(rule, data, options)
    return map_frames(
        bound_objective.open_dataset(prediction.request).without_digest(),
        lambda block: build_ledger_frame(block, {"decision": prediction.evaluate_mean(block).astype(int)}),
    )


def _check_groups(name: str, by: str, known_groups: Collection[str], block: Block) -> None:
    if unknown_groups := block.labels[by].get_observed_levels().difference(known_groups):
        raise InputError(
            _(
                "{name} has no threshold for the group {group}. Merge that group with another, or omit by=.",
                name=name,
                group=min(unknown_groups),
            )
        )


def restore_problem(rule: Threshold, data: Any, options: DataOptions, weights: Any = None) -> ThresholdProblem:
    """Bind the objective, score, requirements and groups of `rule` to `data`."""
    objective = rule.objective._restore_objective(weights)
    bound_objective = BoundObjective(data, objective, allow_absent_labels(options), allows_metric=True)
    check_column_is_restorable(rule.actual, bound_objective)
    score = build_score_prediction(rule, "predicted", bound_objective, None, ONE)
    return ThresholdProblem(bound_objective, rule.actual, score, rule.require, rule.by)


def attach_threshold_data(rule: Threshold, data: Any, options: DataOptions, weights: Any) -> Threshold:
    problem = restore_problem(rule, data, options, weights)
    dataset = problem.scorer.records.verify_digest(rule.data.digest)
    return rule._attach_source((problem.bound_objective, dataset), dataset.table.paths)
