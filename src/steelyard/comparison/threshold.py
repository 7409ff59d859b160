"""The public function `optimize_threshold`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Unpack

import numpy as np

from steelyard.comparison.requirements import parse_requirements
from steelyard.comparison.threshold_search import ScoredRecords, ThresholdSearch
from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request
from steelyard.execution.group_totals import split_groups
from steelyard.expressions.ast import ONE, ZERO, Column, LabelTest
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.classification import LabelLoss
from steelyard.objective.losses.sample_metrics import DEFAULT_THRESHOLD
from steelyard.objective.objective import Objective
from steelyard.objective.rates import RATES
from steelyard.options import Data, DataOptions, Option, Predicted
from steelyard.results.record import lazy_field
from steelyard.results.result import public_api
from steelyard.results.statement import build_common_fields, compute_model_inputs
from steelyard.results.threshold import GroupThreshold, Threshold
from steelyard.scoring.candidates import list_candidate_paths
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.grouping import group_by_category
from steelyard.scoring.loss_sums import count_zero_weights_by_group
from steelyard.scoring.prediction import Prediction
from steelyard.scoring.sample import read_sample
from steelyard.scoring.scorer import Scorer, merge_requests


@public_api
def optimize_threshold(
    data: Data,
    actual: Any,
    predicted: Predicted,
    objective: Objective | str,
    require: Annotated[
        str | Sequence[str], Option(_('A bound on a rate, such as "selection_rate <= 20%".'), syntax="repeated")
    ] = (),
    *,
    by: Annotated[
        str | Sequence[str] | None, Option(_("Find a separate threshold for each group."), "COLUMNS|EXPR", "repeated")
    ] = None,
    **options: Unpack[DataOptions],
) -> Threshold:
    """Find the best rule "positive above t", by evaluating every threshold t.

    Parameters
    ----------
    data : table or path-like
        The records.
    actual : str or array
        The outcome: 0 or 1, or labels of which the loss names one with ``positive=``.
    predicted : str, array or Fit
        The score, as in `score`. It need not be a probability.
    objective : Objective or str
        ``cost``, ``zero_one``, ``f1``, ``accuracy``, or an expression in which ``predicted`` is the decision, 0 or 1.
    require : str or sequence of str, optional
        Bounds on rates, such as ``"recall >= 0.8"`` or ``"group_difference(recall, region) <= 0.05"``.
    by : str or sequence of str, optional
        A column, several columns or an expression. Each group gets its own threshold, and meets the requirements.
    **options
        The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

    Returns
    -------
    Threshold

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"y": [0, 1, 0, 1, 1], "p": [0.1, 0.3, 0.5, 0.7, 0.9]}
    >>> rule = sy.optimize_threshold(data, "y", "p", "cost(fp=1, fn=5)", require="selection_rate <= 40%")
    >>> rule.value, rule.range
    (1.0, [0.5, 0.7])
    """
    problem = ThresholdProblem(
        BoundObjective(data, objective, options, allows_metric=True), actual, predicted, require, by
    )
    return problem.solve(problem.scorer.records)._add_input_paths(*list_candidate_paths(predicted))


class ThresholdProblem:
    """The arguments of `optimize_threshold`, bound to a table, so that any subset of its records can be searched."""

    def __init__(self, bound_objective: BoundObjective, actual: Any, predicted: Any, require: Any, by: Any) -> None:
        _check_objective(bound_objective.objective)
        self.bound_objective = bound_objective
        if isinstance(bound_objective.loss, LabelLoss):  # a threshold marks the predictions as scores, not labels
            bound_objective.loss = replace(bound_objective.loss, threshold=DEFAULT_THRESHOLD)
        self._requirements = parse_requirements(require, {}, bound_objective)
        for requirement in self._requirements:
            if requirement.rate is None:
                raise InputError(
                    _("In {text}, the rate must be one of: {rates}.", text=requirement.text, rates=", ".join(RATES))
                )
        self._by = None if by is None else group_by_category(add_group_column(bound_objective, by), bound_objective)
        rate_groupings = (requirement.rate and requirement.rate.grouping for requirement in self._requirements)
        self._groupings = [grouping for grouping in (*rate_groupings, self._by) if grouping]
        request = merge_requests([ColumnRequest(), *(grouping.request for grouping in self._groupings)])
        self.scorer = Scorer(bound_objective, actual, {"predicted": predicted}, request)
        self.request = self.scorer.records.request

    def solve(self, dataset: Dataset) -> Threshold:
        objective, (pair,) = self.bound_objective.objective, self.scorer.pairs
        records = self._read_records(dataset)
        record_count, groups = dataset.counts.complete_count, None
        if self._by is None:
            rule = ThresholdSearch(records, objective, record_count).find_best_rule(self._requirements)
        else:
            groups, decisions = self._solve_groups(records, dataset)
            rule = {"status": "infeasible"}
            if all(group.status == "optimal" for group in groups):
                search = ThresholdSearch(replace(records, scores=decisions), objective, record_count)
                rule = {"status": "optimal", **search.describe_threshold(0.5)}
        tree = pair.prediction.trees[0]
        inputs = lazy_field(lambda: compute_model_inputs(build_request(pair.actual, tree), dataset.require_unchanged))
        result = Threshold(
            **build_common_fields(dataset, objective, inputs=inputs),
            **rule,
            unit=self.scorer.unit,
            scope=_(
                "The threshold was chosen on these records, so its value is a training figure. For new records, pass "
                "this result to risk, which chooses it again in each fold. The scores must be held out themselves."
            ),
            actual=self.scorer.serialize_actual(),
            predicted=str(pair.serialize_prediction()),
            positive=pair.actual.label if isinstance(pair.actual, LabelTest) else None,
            score_unit=self.bound_objective.infer_unit(tree) if isinstance(tree, Column) else None,
            require=[requirement.text for requirement in self._requirements],
            by=self._by.text if self._by else None,
            groups=groups,
        )
        return result._attach_source((self.bound_objective, dataset), self.bound_objective.table.paths)

    def _read_records(self, dataset: Dataset) -> ScoredRecords:
        (pair,), groupings = self.scorer.pairs, self._groupings
        decisions = () if pair.custom_loss is None else (ZERO, ONE)
        decision_pairs = [replace(pair, prediction=Prediction("predicted", (tree,))) for tree in decisions]

        def read_columns(block: Block) -> list[Array]:
            actual = pair.evaluate_actual(block)
            if not pair.loss.is_classification:
                pair.loss.check_domain((actual == 0) | (actual == 1), actual, block, _("outcomes of 0 or 1"))
            losses = [decision.compute_losses(block, actual) for decision in decision_pairs]
            group_indices = [grouping.assign_groups(block) for grouping in groupings]
            return [pair.prediction.evaluate_mean(block), actual == 1, *losses, *group_indices]

        (scores, is_positive, *others), weights = read_sample(dataset, read_columns)
        return ScoredRecords(scores, is_positive, weights, others[: len(decisions)] or None, others[len(decisions) :])

    def _solve_groups(self, records: ScoredRecords, dataset: Dataset) -> tuple[list[GroupThreshold], Array]:
        """Return the rule of each group that has records, and each record's decision."""
        assert self._by is not None
        objective, names = self.bound_objective.objective, self._by.levels
        divides_by_count = objective.aggregator.divides_by_count
        zero_weight_counts = count_zero_weights_by_group(dataset, self._by.text) if divides_by_count else {}
        groups, decisions = [], np.zeros(len(records.scores))
        for name, rows in zip(names, split_groups(records.group_indices[-1], len(names)), strict=True):
            if len(rows):
                record_count = len(rows) + zero_weight_counts.get(name, 0)
                search = ThresholdSearch(records.select_rows(rows), objective, record_count)
                rule = search.find_best_rule(self._requirements)
                groups.append(GroupThreshold(name=name, n=len(rows), **rule))
                decisions[rows] = records.scores[rows] > rule.get("threshold", np.inf)
        return groups, decisions


def _check_objective(objective: Objective) -> None:
    loss = objective.loss_function
    if not (isinstance(loss, LabelLoss) or loss.custom_expression is not None) or loss.threshold is not None:
        raise InputError(
            _(
                "A threshold cannot be chosen under {loss}. Use cost(fp=1, fn=5), zero_one, f1 or accuracy, without "
                "threshold=.",
                loss=objective.loss,
            )
        )
    if not objective.aggregator.is_additive:
        raise InputError(
            _(
                'A threshold cannot be chosen under aggregate="{aggregate}". Use the mean.',
                aggregate=objective.aggregate,
            )
        )
