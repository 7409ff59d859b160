"""The ledger, a table of each record's loss and contribution, and access to the data of a result."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
lazy import polars as pl

from steelyard.data.table import Block, Labels
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Column, LabelEquality
from steelyard.expressions.name_resolution import MICROSECONDS_PER_DAY
from steelyard.forking import check_polars_threads
from steelyard.formatting import escape_unencodable
from steelyard.objective.bound_objective import BoundObjective, allow_absent_labels
from steelyard.options import DataOptions
from steelyard.results.result import LedgerResult
from steelyard.scoring.alignment import restore_pivot
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.prediction import check_column_is_restorable, restore_marked_trees
from steelyard.scoring.scorer import PredictionPair, Scorer
lazy from steelyard.results.score import Score
lazy from steelyard.scoring.exact_ledger import ExactLedger


def get_scorer(result: LedgerResult) -> Scorer:
    """Return the scorer of the result's predictions on its attached data."""
    scorer: Scorer = result._dispatch("scorer")
    return scorer


def get_attached_scorer(result: LedgerResult) -> Scorer:
    """The default `scorer` operation, for kinds whose attached state is the scorer itself."""
    scorer: Scorer = result._get_source()
    return scorer


def attach_score_data(score: Score, data: Any, options: DataOptions, weights: Any) -> Score:
    scorer = restore_scorer(score, score.actual, {"predicted": score.predicted}, data, options, weights)
    return score._attach_source(scorer, scorer.bound_objective.table.paths)


def restore_scorer(
    result: LedgerResult, actual: str, predicted: Mapping[str, Any], data: Any, options: DataOptions, weights: Any
) -> Scorer:
    """Rebuild the scorer of a loaded result, and check that `data` has the saved digest."""
    data = restore_pivot(data, result.data.pivot, allow_absent_labels(options))
    bound_objective = BoundObjective(
        data, result.objective._restore_objective(weights), allow_absent_labels(options), allows_metric=True
    )
    if by := getattr(result, "by", None):
        add_group_column(bound_objective, by)
    bound_objective.units = {}  # saved expressions already include their unit conversions
    for column in result.data.numbers + result.data.labels:
        check_column_is_restorable(column, bound_objective)
    for column in result.data.labels:  # it may be the `by` of a candidate, and derived from other columns
        add_group_column(bound_objective, column)
    scorer = Scorer(bound_objective, actual, restore_marked_trees(predicted, bound_objective.table))
    own_request, request = scorer.records.request, result.data._build_request(bound_objective.table)
    scorer.open_records(request._replace(exact=result._is_exact))
    scorer.records = scorer.records.verify_digest(result.data.digest)
    if bound_objective.table.matrices.keys() & request.numbers:  # the saved text reads such a block by column
        scorer.open_records(request | own_request)
    return scorer.select_tails()


def iter_ledger_frames(result: LedgerResult) -> Iterator[pl.DataFrame]:
    """The default `_iter_ledger_frames` operation, for kinds with one prediction."""
    check_polars_threads()
    scorer = get_scorer(result)
    pair, denominator = scorer.pairs[0], result.objective.denominator
    exact_ledger = ExactLedger.from_scorer(scorer) if result._is_exact else None

    def build_frame(block: Block) -> pl.DataFrame:
        columns = compute_ledger_columns(pair, block, denominator)
        return build_ledger_frame(block, columns | (exact_ledger.format_columns(pair, block) if exact_ledger else {}))

    return map_frames(scorer.records.require_unchanged(), build_frame)


def map_frames(dataset: Dataset, build_frame: Callable[[Block], pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield each block's frame, with timestamps for the input dates, which a block holds as days."""
    table = dataset.table
    date_columns = {name for name in dataset.request.numbers if table.get_column_kind(name) == "date"}
    for frame in dataset.map_blocks(build_frame):
        names = {f"{name} (input)" if f"{name} (input)" in frame else name for name in date_columns} & {*frame.columns}
        microseconds = (pl.col(names) * MICROSECONDS_PER_DAY).round().cast(pl.Int64, strict=False)
        yield frame.with_columns(microseconds.cast(pl.Datetime("us"))) if names else frame


def compute_ledger_columns(pair: PredictionPair, block: Block, denominator: float) -> dict[str, Any]:
    """Return the computed columns of the ledger, from `actual` to `contribution`."""
    losses = pair.compute_unscaled_losses(block)
    weights = block.get_weights()
    if pair.tail is not None:
        weights = weights * pair.tail.compute_factors(losses, block)
    actual: Any = pair.evaluate_actual(block)
    predicted: Any = pair.prediction.evaluate_mean(block)
    match pair.actual, pair.prediction.trees[0]:
        case Column(actual_column), _ if pair.prediction.classes:
            predicted = predicted[actual, np.arange(len(block))]  # the probability of the actual class
            actual = _list_labels(block.labels[actual_column])
            residual = 1 - predicted
        case _, LabelEquality(actual_column, predicted_column):
            actual = _list_labels(block.labels[actual_column])
            predicted = _list_labels(block.labels[predicted_column])
            residual = losses
        case _:
            residual = actual - predicted
    return {
        "actual": actual,
        "predicted": predicted,
        "residual": residual,
        "loss": losses,
        "weight": weights,
        "contribution": np.where(weights > 0, losses, 0) * weights / denominator,
    }


def build_ledger_frame(block: Block, computed_columns: dict[str, Any]) -> pl.DataFrame:
    """Return the row numbers, the input columns and `computed_columns`. An input whose name collides is suffixed."""
    columns: dict[str, Any] = {"row": block.get_row_numbers()}
    if block.source is not None:
        columns["file"] = [escape_unencodable(block.source)] * len(block)
    label_columns = {name: pl.Series(_list_labels(labels), dtype=pl.String) for name, labels in block.labels.items()}
    numbers = {name: values for name, values in block.get_stored_numbers().items() if values.ndim == 1}
    for name, values in (label_columns | numbers).items():
        name = escape_unencodable(name)
        while name in computed_columns or name in columns:
            name = f"{name} (input)"
        columns[name] = values
    return pl.DataFrame(columns | computed_columns)


def _list_labels(labels: Labels) -> list[str]:
    texts: list[str] = labels.to_strings().tolist()
    # One scan of the distinct labels is faster than escaping each row.
    joined_labels = "".join(filter(None, set(texts)))
    if escape_unencodable(joined_labels) == joined_labels:
        return texts
    return [text and escape_unencodable(text) for text in texts]
