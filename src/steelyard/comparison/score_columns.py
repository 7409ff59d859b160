"""Candidates whose columns already hold a loss or a score for each record (`actual=None`)."""

from collections.abc import Collection
from typing import Any

from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.objective.objective import Objective
from steelyard.results.result import BaseResult
from steelyard.scoring.candidates import read_candidates
from steelyard.scoring.prediction import is_model
from steelyard.scoring.scorer import Scorer

COLUMN_LOSS = "predicted"  # the loss of a record is the value in the candidate's column
PLACEHOLDER_OUTCOME = "0"


def check_score_options(objective: Objective, holds_scores: bool, greater_is_better: bool) -> None:
    if greater_is_better and not holds_scores:
        raise InputError(
            _(
                "greater_is_better is for columns that already hold scores, with actual=None. A loss or a named "
                "metric has its own direction."
            )
        )
    is_mean = objective.metric is None or objective.aggregate == Objective.aggregate
    if holds_scores and (isinstance(objective.loss_function, SampleMetric) or not is_mean):
        raise InputError(
            _(
                "{metric} needs an outcome. Name it, or omit the metric if the columns already hold scores.",
                metric=objective.loss,
            )
        )
    if greater_is_better and not (objective.aggregator.is_additive and not objective.aggregator.takes_root):
        raise InputError(
            _(
                'greater_is_better cannot be used with aggregate="{aggregate}". Use the mean.',
                aggregate=objective.aggregate,
            )
        )


def resolve_candidates(
    candidates: Any, holds_scores: bool, bound_objective: BoundObjective, reserved_columns: Collection[str]
) -> dict[str, Any]:
    """Name the candidates. The default for scores is every numeric column that has no other role."""
    table = bound_objective.table
    if holds_scores and candidates is None:
        excluded = {*reserved_columns, *bound_objective.tail_columns, *build_request(bound_objective.weights).numbers}
        candidates = [
            name for name in table.column_names if name not in excluded and table.get_column_kind(name) == "number"
        ]
    by_name = read_candidates(candidates, table, split_blocks=not bound_objective.loss.is_distribution)
    if holds_scores and any(is_model(value, table) or isinstance(value, BaseResult) for value in by_name.values()):
        raise InputError(_("A model or a fit gives predictions, not losses. Name the outcome that it predicts."))
    return by_name


def find_score_unit(scorer: Scorer) -> str | None:
    """Return the unit that the columns share."""
    units = {scorer.bound_objective.infer_unit(pair.prediction.trees[0]) for pair in scorer.pairs}
    if len(units - {None}) > 1:
        raise InputError(
            _(
                "The columns have different units: {units}. Convert them to one unit in the data.",
                units=format_list(sorted(filter(None, units))),
            )
        )
    return units.pop() if len(units) == 1 and not scorer.bound_objective.objective.aggregator.takes_root else None
