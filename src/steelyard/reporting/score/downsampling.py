"""Selecting the records to plot, in one pass and in bounded memory."""

from collections.abc import Callable, Iterable
from functools import cached_property, reduce
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block, Labels, concatenate_blocks
from steelyard.execution.dataset import Dataset
from steelyard.execution.hashing import INITIAL_HASH_STATE, mix_bits
from steelyard.expressions.ast import Column, list_names
from steelyard.expressions.block_products import remove_block_products
from steelyard.frozen import FrozenDataclass
from steelyard.results.result import LedgerResult
from steelyard.scoring.ledger import compute_ledger_columns, get_scorer
from steelyard.scoring.scorer import PredictionPair

RANDOM_SAMPLE_SIZE = 900
TOP_CONTRIBUTOR_COUNT = 30
MAX_PLOTTED_INPUTS = 3
_EXTREME_COUNT = 2  # records kept at each end of an axis
_FILE_COLUMN = "(file)"

# Maps a block to rankings of its records. Each is a priority per record, and how many of the highest to keep.
type RankingFunction = Callable[[Block], Iterable[tuple[Array, int]]]


class PlotSample(FrozenDataclass):
    """The records to plot: all of a small table, or else a random sample, the top contributors and the extremes."""

    result: LedgerResult
    pair: PredictionPair
    block: Block

    @property
    def is_complete(self) -> bool:
        return len(self.block) == self.result.n

    @cached_property
    def ledger(self) -> dict[str, Any]:
        columns = compute_ledger_columns(self.pair, self.block, self.result.objective.denominator)
        return {name: np.asarray(values) for name, values in columns.items()}

    def find_top_contributors(self, count: int) -> Array:
        return find_top_indices(self.ledger["contribution"], count)


def select_plot_sample(
    result: LedgerResult, pair: PredictionPair | None = None, sample_size: int = RANDOM_SAMPLE_SIZE
) -> PlotSample:
    """Select the records to plot for `pair`, by default the result's first."""
    scorer = get_scorer(result)
    pair = pair or scorer.pairs[0]
    input_names = get_input_names(pair)[:MAX_PLOTTED_INPUTS]

    def rank_records(block: Block) -> list[tuple[Array, int]]:
        actual = pair.evaluate_actual(block)
        plotted_columns = [actual, *(block.numbers[name] for name in input_names)]
        if not pair.prediction.classes:
            plotted_columns.append(actual - pair.prediction.evaluate_mean(block))
        return [
            (hash_rows_to_uniform(block), sample_size),
            (block.apply_weights(pair.compute_losses(block, actual)), TOP_CONTRIBUTOR_COUNT),
            *((sign * values, _EXTREME_COUNT) for values in plotted_columns for sign in (-1, 1)),
        ]

    return PlotSample(result, pair, select_top_records(scorer.records, rank_records))


def select_top_records(dataset: Dataset, rank_records: RankingFunction) -> Block:
    """Return the union of the top records of each ranking, by a streaming top-k selection."""

    def select_top(block: Block) -> Block:
        indices = [find_top_indices(priorities, count) for priorities, count in rank_records(block)]
        selected = block.take(np.unique(np.concatenate(indices)))
        selected.labels = {name: column.compact_levels() for name, column in selected.labels.items()}
        if selected.source is not None:  # rows of several files are merged, so the file name becomes a column
            selected.labels[_FILE_COLUMN] = Labels(np.zeros(len(selected), dtype=int), (selected.source,))
            selected.source = None
        return selected

    def merge_selections(left: Block, right: Block) -> Block:
        return select_top(concatenate_blocks([left, right]))

    return reduce(merge_selections, dataset.require_unchanged().map_blocks(select_top))


def hash_rows_to_uniform(block: Block) -> Array:
    """Hash each row number to a pseudorandom value in (0, 1], so that samples do not depend on the block size."""
    hashes: Array = mix_bits(block.get_row_numbers().astype(np.uint64) * INITIAL_HASH_STATE)
    return ((hashes >> np.uint64(11)) + 1.0) / 2.0**53


def find_top_indices(values: Array, count: int) -> Array:
    """Return the indices of the `count` largest values, in descending order. Ties keep the order of the data."""
    pivot = max(len(values) - count, 0)
    indices = np.flatnonzero(values >= np.partition(values, pivot)[pivot])
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def format_row_label(block: Block, index: int) -> str:
    """Format the row number of a selected record, with its file if the data has several."""
    files = block.labels.get(_FILE_COLUMN)
    if files is None:
        return block.format_row(index)
    return f"{block.format_row(index)} ({files.levels[files.codes[index]]})"


def get_input_names(pair: PredictionPair) -> list[str]:
    """Return the names of the numeric columns that the prediction reads."""
    trees = map(remove_block_products, pair.prediction.trees)
    return list(dict.fromkeys(name for tree in trees for name in list_names(tree, Column)))
