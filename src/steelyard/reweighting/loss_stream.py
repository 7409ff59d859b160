"""Per-record losses, streamed block by block: from fixed predictions or folds, and optionally reweighted."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.execution.dataset import Dataset
from steelyard.execution.reduction import merge_summaries
from steelyard.frozen import FrozenDataclass
from steelyard.inference.dependence import RowFilter
from steelyard.objective.objective import Objective
from steelyard.resampling.cross_validation import LossFunction
from steelyard.scoring.loss_sums import select_zero_weight_rows


class LossBlock(FrozenDataclass):
    block: Block
    losses: Array  # shape (candidates, rows)
    weights: Array | None = None  # the weight of one record
    counts: Array | None = None  # frequency weights: the number of records in each row

    def __len__(self) -> int:
        return len(self.block)

    @property
    def row_weights(self) -> Array | None:
        """The product of `weights` and `counts`, or None if both are absent."""
        if self.weights is None:
            return self.counts
        if self.counts is None:
            return self.weights
        return np.asarray(self.weights * self.counts)

    @property
    def record_count(self) -> float:
        return len(self) if self.counts is None else float(self.counts.sum())

    def apply_weights(self, values: Array) -> Array:
        row_weights = self.row_weights
        return values if row_weights is None else values * row_weights

    def select_rows(self, mask: Array) -> LossBlock:
        if mask.all():
            return self
        weights = None if self.weights is None else self.weights[mask]
        counts = None if self.counts is None else self.counts[mask]
        return LossBlock(self.block.take(mask), self.losses[:, mask], weights, counts)


class Extrema(FrozenDataclass):
    minimum: Array
    maximum: Array

    def __add__(self, other: Extrema) -> Extrema:
        return Extrema(np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum))


type LossReader = Callable[[Block], LossBlock | None]


class LossStream(FrozenDataclass):
    sources: tuple[tuple[Dataset, LossReader], ...]

    def map_reduce[Summary](self, function: Callable[[LossBlock], Summary]) -> Summary:
        """Merge the summaries of all blocks in one pass. Returns None if the stream is empty."""
        summaries = (records.map_reduce(partial(_read_and_apply, read, function)) for records, read in self.sources)
        summary: Summary = reduce(merge_summaries, summaries)
        return summary

    def map_blocks[Summary](self, function: Callable[[LossBlock], Summary]) -> Iterator[Summary]:
        """Yield the summary of each non-empty block."""
        for records, read in self.sources:
            for summary in records.map_blocks(partial(_read_and_apply, read, function)):
                if summary is not None:
                    yield summary

    def transform_blocks(self, function: Callable[[LossBlock], LossBlock]) -> LossStream:
        return LossStream(tuple((records, partial(_read_and_apply, read, function)) for records, read in self.sources))

    def select_candidates(self, indices: Array) -> LossStream:
        return self.transform_blocks(lambda rows: replace(rows, losses=rows.losses[indices]))


def _read_and_apply(read: LossReader, function: Callable[[LossBlock], Any], block: Block) -> Any:
    rows = read(block)
    if rows is None or len(rows) == 0:
        return None
    return function(rows)


def _read_losses(
    compute_losses: LossFunction,
    weight_role: Literal["weights", "counts", "multiplier"],
    row_filter: RowFilter | None,
    block: Block,
) -> LossBlock | None:
    if row_filter is not None:
        block = block.take(row_filter(block))
        if len(block) == 0:
            return None
    columns = compute_losses(block)
    losses = np.asarray(columns[0][None] if len(columns) == 1 else columns, dtype=np.float64)  # one column: no copy
    if block.weights is None:
        return LossBlock(block, losses)
    if weight_role == "multiplier":
        return LossBlock(block, losses * block.weights)
    return LossBlock(block, losses, **{weight_role: block.weights})


def build_loss_stream(
    objective: Objective,
    dataset: Dataset,
    extra_columns: ColumnRequest,
    compute_losses: LossFunction,
    candidate_count: int,
    row_filter: RowFilter | None = None,
) -> LossStream:
    """Stream the losses of the filtered rows, with the weights interpreted as `objective` specifies."""
    if not objective.aggregator.divides_by_count or dataset.weights is None:
        role: Literal["weights", "counts"] = "counts" if objective.weight_kind == "frequency" else "weights"
        return LossStream(((dataset, partial(_read_losses, compute_losses, role, row_filter)),))

    # The weight multiplies the loss, and each row counts once. That includes rows of weight 0, which `dataset` omits.
    all_records, has_zero_weight = select_zero_weight_rows(dataset, extra_columns)

    def select_zero_weight(block: Block) -> Array:
        return has_zero_weight(block) if row_filter is None else has_zero_weight(block) & row_filter(block)

    def make_zero_losses(block: Block) -> Array:
        return np.zeros((candidate_count, len(block)))

    return LossStream(
        (
            (dataset, partial(_read_losses, compute_losses, "multiplier", row_filter)),
            (all_records, partial(_read_losses, make_zero_losses, "multiplier", select_zero_weight)),
        )
    )
