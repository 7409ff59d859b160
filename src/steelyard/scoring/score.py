"""The public function `score`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Unpack

import numpy as np

from steelyard.data.table import Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.digest import format_digest
from steelyard.execution.group_totals import GroupTotals
from steelyard.expressions.ast import Column
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _, format_list
from steelyard.objective.aggregates import Aggregate
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.objective.objective import Objective, apply_series_arguments, to_objective
from steelyard.objective.series_options import SeriesColumns, TrainingData, TrainingTime
from steelyard.options import Data, DataOptions, Exact, KeyColumns, Option, Predicted
from steelyard.results.fingerprint import sum_outcome_hashes
from steelyard.results.record import lazy_field
from steelyard.results.record_identity import compute_column_digests
from steelyard.results.result import public_api
from steelyard.results.score import ExactScore, GroupScore, Score
from steelyard.results.statement import build_common_fields
from steelyard.scoring.alignment import align_candidates
from steelyard.scoring.candidates import NamedCandidate, list_candidate_paths
from steelyard.scoring.classes import sort_levels
from steelyard.scoring.coverage import diagnose_quantiles, measure_group_intervals
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.grouping import Grouping
from steelyard.scoring.loss_sums import (
    build_contributions,
    compute_exact_value,
    count_zero_weights_by_group,
    index_sums_by_label,
    select_top_records,
    summarise_losses,
    summarise_losses_by_label,
)
from steelyard.scoring.sample import check_exact_mode, iter_metric_values
from steelyard.scoring.scorer import PredictionPair, Scorer
lazy from steelyard.scoring.decomposition import decompose_score


@public_api
def score(
    data: Data,
    actual: Any,
    predicted: Predicted,
    objective: Objective | str | None = None,
    *,
    by: Annotated[
        str | Sequence[str] | None, Option(_("Also give the value for each group."), "COLUMNS|EXPR", "repeated")
    ] = None,
    key: KeyColumns = None,
    series: SeriesColumns = None,
    time: TrainingTime = None,
    train: TrainingData = None,
    exact: Exact = False,
    **options: Unpack[DataOptions],
) -> Score:
    """Evaluate an objective for given predictions.

    Parameters
    ----------
    data : table, str or path-like
        A data frame, a mapping of names to columns, a file path or a glob pattern.
    actual : str or array
        The outcome: a column, an expression, or an array with one value per row.
    predicted : str, array, Fit or mapping
        The predictions: a column, an expression, an array, a fit, or class probabilities as a mapping by class or
        as a 2-D array in sorted class order.
    objective : Objective or str, optional
        The objective, or the name of a loss. The default is the mean squared error.
    by : str or sequence of str, optional
        A column, several columns or an expression. The objective is also evaluated for each group.
    key : str or sequence of str, optional
        The columns that identify a record, if `predicted` is a separate table or a column of a long table.
    series : str or sequence of str, optional
        For ``mase`` and ``rmsse``, the columns that identify a series. The default is ``unique_id``, or one series.
    time : str, optional
        The time column of `train`, or "row" for its row order. The default is ``ds``.
    train : table or path-like, optional
        The past outcomes, from which ``mase`` and ``rmsse`` take the scale of each series.
    exact : bool, default False
        Also compute the value in rational arithmetic, with the numbers as they were typed.
    **options
        The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

    Returns
    -------
    Score

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2], "y": [1, 2, 2], "site": ["a", "b", "a"]}
    >>> sy.score(data, "y", "x/2 + 7/6", exact=True).exact.value
    Fraction(1, 18)
    >>> [(group.name, group.value) for group in sy.score(data, "y", "x", "absolute", by="site").groups]
    [('a', 0.5), ('b', 1.0)]
    """
    (objective,) = apply_series_arguments([to_objective(objective)], series, time, train)
    name = predicted if isinstance(predicted, str) else "predicted"
    if key:
        data, (name, predicted) = _align_prediction(data, predicted, key, options)
    bound_objective = BoundObjective(data, objective, options, allows_metric=True)
    by = None if by is None else add_group_column(bound_objective, by)
    scorer = Scorer(bound_objective, actual, {name: predicted}, ColumnRequest(labels=(by,) if by else (), exact=exact))
    scorer = scorer.select_tails()
    (pair,) = scorer.pairs
    check_exact_mode(pair.loss, exact)
    records, outcome, aggregator = scorer.records, scorer.actual, objective.aggregator

    def summarise_block(block: Block) -> tuple[Any, ...]:
        weighted_losses = block.apply_weights(pair.compute_losses(block))
        group_sums = summarise_losses_by_label(weighted_losses, block, aggregator, block.labels[by]) if by else None
        return (
            summarise_losses(weighted_losses, block, aggregator),
            select_top_records(weighted_losses, block),
            group_sums,
            sum_outcome_hashes(outcome, block),
        )

    sums, largest_losses, group_sums, outcome_hash = records.map_reduce(summarise_block)
    value = sums.compute_value(records.counts.complete_count)
    outcome_transform = None if isinstance(outcome, Column) else format_expression(outcome)
    diagnostics = diagnose_quantiles(scorer)
    result = Score(
        **diagnostics.fields[pair.prediction.name],
        notes=diagnostics.notes,
        **build_common_fields(records, objective, outcome_transform, format_digest(outcome_hash)),
        unit=scorer.unit,
        scope=_(
            "This is the score of these predictions on these records. It does not show that they are the best "
            "possible, or how they will do on new data."
        ),
        actual=scorer.serialize_actual(),
        predicted=pair.serialize_prediction(),
        value=value,
        exact=ExactScore(value=compute_exact_value(records, pair, objective)) if exact else None,
        by=by,
        groups=_build_groups(group_sums, sums.loss_sum, by, scorer) if by else None,
        column_digests=lazy_field(lambda: compute_column_digests(outcome, records)),
        largest=build_contributions(largest_losses, sums.loss_sum),
        decomposition=lazy_field(lambda: decompose_score(scorer, value)),
    )
    if isinstance(pair.loss, SampleMetric):
        result = _evaluate_metric(result, pair.loss, scorer)
    return result._attach_source(scorer, (*bound_objective.table.paths, *list_candidate_paths(predicted)))


def _evaluate_metric(result: Score, metric: SampleMetric, scorer: Scorer) -> Score:
    """Replace the fields that assume a sum of losses."""
    ((_count, (value,)),) = iter_metric_values(metric, scorer.pairs, scorer.records)
    groups = None
    if result.groups is not None:
        grouping = Grouping(str(result.by), None, tuple(group.name for group in result.groups))
        group_values = iter_metric_values(metric, scorer.pairs, scorer.records, grouping)
        groups = [
            GroupScore(name=name, n=count, value=values[0], share=None)
            for name, (count, values) in zip(grouping.levels, group_values, strict=True)
        ]
    return result._replace(value=value, groups=groups, largest=[])


def _align_prediction(data: Any, predicted: Any, key: Any, options: DataOptions) -> tuple[Table, NamedCandidate]:
    table, candidates = align_candidates(data, [predicted], key, None, options)
    if len(candidates) > 1:
        names = format_list(name for name, _prediction in candidates)
        raise InputError(_("There are several predictions: {names}. Name one column, or use compare.", names=names))
    return table, candidates[0]


def _summarise_groups(pair: PredictionPair, aggregator: Aggregate, by: str, block: Block) -> GroupTotals:
    weighted_losses = block.apply_weights(pair.compute_losses(block))
    return summarise_losses_by_label(weighted_losses, block, aggregator, block.labels[by])


def _build_groups(group_totals: GroupTotals, total_loss: float, by: str, scorer: Scorer) -> list[GroupScore]:
    dataset, objective = scorer.records, scorer.bound_objective.objective
    zero_weight_counts = count_zero_weights_by_group(dataset, by) if objective.aggregator.divides_by_count else {}
    group_sums = index_sums_by_label(group_totals, objective.aggregator)
    own_sums = group_sums
    if (split := scorer.split_series(by)) is not scorer:
        own_totals = split.records.map_reduce(partial(_summarise_groups, split.pairs[0], objective.aggregator, by))
        own_sums = index_sums_by_label(own_totals, objective.aggregator)
    groups, intervals = [], measure_group_intervals(scorer, by)
    for name in sort_levels(group_sums, dataset.table.get_level_order(by)):
        sums = group_sums[name]
        value = own_sums[name].compute_value(sums.count + zero_weight_counts.get(name, 0))
        share = sums.loss_sum / total_loss if 0 < total_loss < np.inf else None
        groups.append(GroupScore(name=name, n=sums.count, value=value, share=share, **intervals.get(name, {})))
    return groups
