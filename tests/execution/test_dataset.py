"""The views of a dataset."""

import numpy as np

from steelyard.data.memory import MemoryTable
from steelyard.data.table import Block, ColumnRequest, DeferredError, concatenate_blocks
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Column


def list_sorted_rows(x):
    dataset = Dataset(MemoryTable({"x": x, "w": 2 * x}), ColumnRequest(("x",)), Column("w"))
    assert dataset.counts.positive_count == len(x)
    return dataset.sort_rows().map_reduce(lambda block: [*zip(block.numbers["x"], block.get_weights(), strict=True)])


def test_sorted_rows_keep_their_weights_and_ignore_the_input_order():
    x = np.arange(1.0, 21)
    rows = list_sorted_rows(x)
    assert sorted(rows) == [(value, 2 * value) for value in x]
    assert rows == list_sorted_rows(x[::-1])


def test_concatenation_restores_every_per_row_field():
    x, error = np.arange(1.0, 5), DeferredError(lambda cell, row: f"{cell} in {row}", "?")
    whole = Block(range(1, 5), {"x": x}, weights=2 * x, denominators=3 * x)
    head, tail = whole.take(slice(1)), whole.take(slice(1, 4))
    tail.cell_errors = [("x", np.array([None, error, None]))]
    block = concatenate_blocks([head, tail])
    assert (block.weights.tolist(), block.denominators.tolist()) == ([2, 4, 6, 8], [3, 6, 9, 12])
    assert [(name, errors.tolist()) for name, errors in block.cell_errors] == [("x", [None, None, error, None])]
