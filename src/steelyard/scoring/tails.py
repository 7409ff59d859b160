"""Under `cvar` and `worst_group`, find the records that determine each candidate's value."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.execution.dataset import Dataset
from steelyard.frozen import FrozenDataclass
from steelyard.objective.aggregates import TailMean
lazy from steelyard.execution.exact import evaluate_exact_rows, read_exact_blocks
lazy from steelyard.expressions.ast import ONE
lazy from steelyard.expressions.group_switch import iter_group_rows

_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_group_keys(block: Block, columns: Sequence[str]) -> Array:
    """Return a hash of each record's labels in `columns`, which does not depend on the block."""
    keys = np.zeros(len(block), dtype=np.uint64)
    for column in columns:
        keys = keys * _KEY_MULTIPLIER + block.labels[column].hash_rows()
    return keys


class Tail(FrozenDataclass):
    """The tail of one candidate's losses within each group of the columns `by`."""

    aggregator: TailMean
    key_columns: tuple[str, ...]  # the aggregate's own groups
    by: tuple[str, ...]
    by_keys: Array  # sorted
    selections: tuple[Array, ...]  # the fields of `TailMean.select_tail`, each with one entry per key

    def compute_factors(self, losses: Array, block: Block) -> Array:
        """Return the factors of the weights under which the mean of `losses` is the value."""
        indices = np.searchsorted(self.by_keys, compute_group_keys(block, self.by)) if self.by else 0
        selection = tuple(field[indices] for field in self.selections)
        return self.aggregator.compute_factors(selection, losses, compute_group_keys(block, self.key_columns))

    def scale_losses(self, losses: Array, block: Block) -> Array:
        factors = self.compute_factors(losses, block)
        return np.asarray(np.where(factors > 0, losses, 0) * factors)  # an infinite loss may be outside the tail


def find_tails(
    dataset: Dataset,
    compute_losses: Callable[[Block], Iterable[Array]],
    aggregator: TailMean,
    key_columns: tuple[str, ...],
    by: tuple[str, ...] = (),
    *,
    exact: bool = False,
) -> list[Tail]:
    """Return each candidate's tail. The losses of all records are held in memory."""

    def read_columns(block: Block) -> tuple[Any, ...]:
        weights = block.weights
        if weights is None:
            weights = evaluate_exact_rows(ONE, block) if exact else np.ones(len(block))
        return weights, compute_group_keys(block, key_columns), compute_group_keys(block, by), *compute_losses(block)

    blocks = map(read_columns, read_exact_blocks(dataset)) if exact else dataset.map_blocks(read_columns)
    columns = map(np.concatenate, zip(*blocks, strict=True))
    weights, keys, by_keys = next(columns), next(columns), next(columns)
    groups: Sequence[Array | slice] = [slice(None)]
    if by:
        groups, by_keys = [rows for _key, rows in iter_group_rows(by_keys)], np.unique(by_keys)
    tails = []
    for losses in columns:
        selections = [aggregator.select_tail(losses[rows], weights[rows], keys[rows]) for rows in groups]
        fields = tuple(map(np.array, zip(*selections, strict=True)))
        tails.append(Tail(aggregator, key_columns, by, by_keys if by else np.empty(0), fields))
    return tails
