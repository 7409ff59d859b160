"""Mergeable summaries of weighted losses w·loss: their totals under an aggregate, and the largest few."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Labels
from steelyard.execution.dataset import Dataset, build_request, evaluate_float_rows
from steelyard.execution.group_totals import GroupTotals
from steelyard.execution.reduction import merge_summaries
from steelyard.frozen import FrozenDataclass
from steelyard.objective.aggregates import AGGREGATES, Aggregate
from steelyard.objective.objective import Objective
from steelyard.results.contribution import Contribution
from steelyard.scoring.scorer import PredictionPair
from steelyard.square_root import ExactValue
lazy from steelyard.execution.exact import read_exact_blocks
lazy from steelyard.expressions.rational import check_rational_size

TOP_RECORD_COUNT = 3
_SAMPLE_STRIDE = 16
_SUM = AGGREGATES["sum"]


class LossSums(FrozenDataclass):
    """What an aggregate needs to know about a set of records. `+` merges the sums of disjoint sets.

    The fields are scalars, or arrays with one row per group and, in `total`, one column per candidate.
    """

    aggregator: Aggregate
    total: Any  # the aggregate's reduction of w·loss
    weight: Any  # Σ w, or the denominator of a ratio
    count: Any  # of the records of positive weight
    loss_sum: Any = 0  # Σ w·loss under any aggregate, where shares are needed
    outcome_squares: Any = 0  # Σ w·actual², where the rounding error of the residuals is needed

    def __add__(self, other: LossSums) -> LossSums:
        sums = LossSums(
            self.aggregator,
            self.aggregator.merge(self.total, other.total),
            self.weight + other.weight,
            self.count + other.count,
            self.loss_sum + other.loss_sum,
            self.outcome_squares + other.outcome_squares,
        )
        sums.check_fraction_sizes()
        return sums

    def compute_value(self, record_count: int) -> float:
        """Return the objective value of scalar sums. `record_count` includes the records of weight 0."""
        return self.aggregator.finish(self.total, self.weight, record_count)

    def check_fraction_sizes(self) -> None:
        """In exact mode, raise InputError as soon as a sum exceeds the size limit. A maximum does not grow."""
        if isinstance(self.total, np.ndarray) and self.total.dtype == object and not self.aggregator.epigraph:
            for value in (*self.total.flat, *self.weight.tolist()):
                check_rational_size(max(value.numerator.bit_length(), value.denominator.bit_length()))


def sum_by_group(values: Array, group_indices: Array | None, group_count: int, aggregator: Aggregate = _SUM) -> Array:
    """Return one total for each group. If `group_indices` is None, all records are in one group."""
    if group_indices is None:
        return np.array([aggregator.summarise(values)])
    return aggregator.summarise_groups(values, group_indices, group_count)


def summarise_candidates(
    losses: Iterable[Array],
    block: Block,
    aggregator: Aggregate,
    group_indices: Array | None = None,
    group_count: int = 1,
    *,
    exact: bool = False,
) -> LossSums:
    """Return the array sums of one block, given the unweighted losses of each candidate."""
    dtype = object if exact else float
    columns = [
        sum_by_group(np.asarray(block.apply_weights(values), dtype), group_indices, group_count, aggregator)
        for values in losses
    ]
    totals = np.array(columns, dtype).reshape(len(columns), group_count).T
    counts = np.array([len(block)]) if group_indices is None else np.bincount(group_indices, minlength=group_count)
    terms = block.denominator_terms
    weights = counts if terms is None else sum_by_group(terms, group_indices, group_count)
    sums = LossSums(aggregator, totals, weights, counts)
    sums.check_fraction_sizes()
    return sums


def summarise_losses(weighted_losses: Array, block: Block, aggregator: Aggregate) -> LossSums:
    """Return the scalar sums of one candidate on one block."""
    weight = len(block) if block.denominator_terms is None else block.denominator_terms.sum()
    total = aggregator.summarise(weighted_losses)
    return LossSums(aggregator, float(total), float(weight), len(block), float(weighted_losses.sum()))


def summarise_losses_by_label(
    weighted_losses: Array, block: Block, aggregator: Aggregate, labels: Labels
) -> GroupTotals:
    """Return the mergeable sums of one candidate for each label. `index_sums_by_label` reads them."""
    labels = labels.compact_levels()
    codes = labels.codes
    counts = np.bincount(codes)
    observed = np.flatnonzero(counts)
    return GroupTotals(None, aggregator.reducer, np.add, np.add, np.add).add_rows(
        labels.hash_levels()[observed],
        Labels(observed, labels.levels).to_strings(),
        aggregator.summarise_groups(weighted_losses, codes, len(counts))[observed],
        np.bincount(codes, block.denominator_terms)[observed].astype(float),
        counts[observed],
        np.bincount(codes, weighted_losses)[observed],
    )


def index_sums_by_label(group_totals: GroupTotals, aggregator: Aggregate) -> dict[str, LossSums]:
    """Convert the merged results of `summarise_losses_by_label` to scalar sums."""
    rows = zip(*(column.tolist() for column in group_totals.totals), strict=True)
    return {label: LossSums(aggregator, *sums) for label, *sums in rows}


def compute_exact_value(dataset: Dataset, pair: PredictionPair, objective: Objective) -> ExactValue:
    """Compute the objective value in rational arithmetic, after a floating-point pass has validated the records."""
    aggregator = objective.aggregator
    block_sums = (
        summarise_candidates([pair.compute_exact_losses(block)], block, aggregator, exact=True)
        for block in read_exact_blocks(dataset)
    )
    sums = reduce(merge_summaries, block_sums)
    return aggregator.finish_exact(sums.total[0, 0], sums.weight[0], dataset.counts.complete_count)


def select_zero_weight_rows(dataset: Dataset, extra_columns: ColumnRequest) -> tuple[Dataset, Callable[[Block], Array]]:
    """Return an unweighted dataset of all rows, and a predicate for the rows of weight 0, which `dataset` omits."""
    weights = dataset.weights
    assert weights is not None
    request = build_request(weights) | extra_columns
    all_rows = Dataset(dataset.table, request, None, {**dataset.options, "missing": "drop"})

    def has_zero_weight(block: Block) -> Array:
        return np.asarray(evaluate_float_rows(weights, block) == 0)

    return all_rows, has_zero_weight


def count_zero_weights_by_group(dataset: Dataset, by: str) -> dict[str, int]:
    """Count the records of weight 0 in each group, for an aggregate that divides by the record count."""
    if dataset.weights is None or dataset.counts.complete_count == dataset.counts.positive_count:
        return {}
    all_rows, has_zero_weight = select_zero_weight_rows(dataset, ColumnRequest(labels=(by,)))
    counts: Counter[str] = Counter()
    for labels in all_rows.map_blocks(lambda block: block.labels[by][has_zero_weight(block)]):
        counts.update(labels.to_strings().tolist())
    return counts


class RecordValue(NamedTuple):
    value: float
    row: int
    file: str | None


class TopRecords(FrozenDataclass):
    """The `max_count` records with the largest values, in descending order. Ties are in row order."""

    entries: list[RecordValue]
    max_count: int

    def __add__(self, other: TopRecords) -> TopRecords:
        entries = sorted(self.entries + other.entries, key=lambda entry: -entry.value)
        return TopRecords(entries[: self.max_count], self.max_count)


def select_top_records(values: Array, block: Block, max_count: int = TOP_RECORD_COUNT) -> TopRecords:
    """Select the records of one block with the largest `values`."""
    # The k-th largest of a sample is a lower bound on the k-th largest overall, which leaves few values to sort.
    sample = values[::_SAMPLE_STRIDE]
    lower_bound = np.partition(sample, -max_count)[-max_count] if len(sample) > max_count else -np.inf
    indices = np.flatnonzero(values > lower_bound)
    if len(indices) < max_count:
        indices = np.append(indices, np.flatnonzero(values == lower_bound)[:max_count])
    indices = indices[np.argsort(-values[indices], kind="stable")[:max_count]]
    entries = [RecordValue(float(values[index]), int(block.rows[index]), block.source) for index in indices.tolist()]
    return TopRecords(entries, max_count)


def build_contributions(top_records: TopRecords, loss_sum: float) -> list[Contribution]:
    """Convert the largest weighted losses to their saved form, omitting those that are not positive."""
    has_shares = 0 < loss_sum < np.inf
    return [
        Contribution(row=row, file=file, weighted_loss=value, share=value / loss_sum if has_shares else None)
        for value, row, file in top_records.entries
        if value > 0
    ]
