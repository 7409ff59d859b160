"""Runs of a design's columns that share one storage format: a 2-D block, a category's levels, or expressions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from itertools import groupby, repeat
from typing import Any

import numpy as np
lazy from scipy import sparse

from steelyard.data.sparse import cast_to_float64, is_sparse
from steelyard.data.table import Array, Block
from steelyard.design.term_matrix import DenseMatrix, TermMatrix
from steelyard.execution.dataset import evaluate_finite
from steelyard.expressions.ast import Column, LabelTest, Node
from steelyard.expressions.evaluate import FLOAT, Arithmetic
from steelyard.frozen import FrozenDataclass
lazy from steelyard.design.sparse import (
    CompiledIndicatorMatrix,
    CompiledRowSparseMatrix,
    CompiledSparseMatrix,
    IndicatorMatrix,
    SparseMatrix,
)
lazy from steelyard.design.stacked import StackedMatrix

MIN_CODED_LEVELS = 12  # With fewer indicators, dense columns are faster than codes.
_MAX_COPIED_CELLS = 1 << 21  # in one batch
_MAX_BATCH_CELLS = 12_000_000  # A block of few, wide rows is split, so that threads share it.


class ExpressionSegment(FrozenDataclass):
    """One tree for each column. `block_name` is X if they are X[0], X[1], … in order."""

    trees: tuple[Node, ...]
    block_name: str | None = None

    @property
    def width(self) -> int:
        return len(self.trees)

    def get_stored_width(self, stored_widths: Mapping[str, int]) -> int:
        return stored_widths.get(self.block_name or "", self.width)

    def build_matrix(self, block: Block, use_jit: bool) -> TermMatrix:
        array = block.matrices.get(self.block_name or "")
        if array is not None and array.shape[1] == self.width:
            return wrap_array(array, use_jit)
        return DenseMatrix(evaluate_columns(self.trees, block, FLOAT), use_jit)


class BlockSegment(FrozenDataclass):
    """A dense or sparse 2-D array that is requested whole, by its own name."""

    name: str
    width: int

    def get_stored_width(self, stored_widths: Mapping[str, int]) -> int:
        return stored_widths.get(self.name, self.width)

    def build_matrix(self, block: Block, use_jit: bool) -> TermMatrix:
        return wrap_array(block.numbers[self.name], use_jit)


class LevelSegment(FrozenDataclass):
    """The indicators of some levels of a categorical column."""

    name: str
    code_by_label: Mapping[str, int]
    _last_lookup: list[tuple[Any, Any]] = field(default_factory=lambda: [(None, None)], compare=False)

    @property
    def width(self) -> int:
        return len(self.code_by_label)

    def get_stored_width(self, stored_widths: Mapping[str, int]) -> int:
        return 1

    def build_matrix(self, block: Block, use_jit: bool) -> TermMatrix:
        labels = block.labels[self.name]
        if len(labels.levels) > self.width:  # more than are in use
            labels = labels.compact_levels()
        # The blocks of a table in memory share their levels, which are then looked up once.
        levels, codes = self._last_lookup[0]
        if levels is not labels.levels:
            codes = np.fromiter(map(self.code_by_label.get, labels.levels, repeat(self.width)), np.intp)
            self._last_lookup[0] = labels.levels, codes
        if use_jit:
            return CompiledIndicatorMatrix(codes.astype(np.uint32).take(labels.codes), self.width)
        return IndicatorMatrix(codes.take(labels.codes), self.width)

    def __reduce__(self) -> tuple[Any, ...]:
        return LevelSegment, (self.name, self.code_by_label)


type Segment = ExpressionSegment | BlockSegment | LevelSegment


class SegmentedDesign(FrozenDataclass):
    """The prediction is offset + intercept + Σ column·parameter, with no tree for each column."""

    segments: tuple[Segment, ...]
    offset: Node

    @property
    def width(self) -> int:
        return sum(segment.width for segment in self.segments)

    def count_copied_columns(self) -> int:
        """Return the number of dense columns that `build_matrix` evaluates."""
        return sum(one.width for one in self.segments if isinstance(one, ExpressionSegment) and one.block_name is None)

    def count_stored_columns(self, stored_widths: Mapping[str, int]) -> int:
        """Return the mean number of entries in a row, given that of each 2-D array."""
        return sum(segment.get_stored_width(stored_widths) for segment in self.segments)

    def is_sparse(self, block: Block) -> bool:
        return bool(block.list_sparse_names()) or any(map(is_sparse, block.get_stored_numbers().values()))

    def split_block(self, block: Block) -> list[Block]:
        """Return batches of bounded size, since a few input columns can make a wide design."""
        count = math.ceil(len(block) * self.count_copied_columns() / _MAX_COPIED_CELLS)
        if not self.is_sparse(block):
            dense_width = sum(segment.width for segment in self.segments if isinstance(segment, BlockSegment))
            count = max(count, math.ceil(len(block) * dense_width / _MAX_BATCH_CELLS))
        step = math.ceil(len(block) / max(count, 1))
        return (
            [block.take(slice(start, start + step)) for start in range(0, len(block), step)] if count > 1 else [block]
        )

    def build_matrix(self, block: Block, use_jit: bool, shift: Array | None = None) -> StackedMatrix:
        """Return the columns less `shift`. Only a segment with a non-zero shift is copied."""
        parts = [segment.build_matrix(block, use_jit) for segment in self.segments]
        matrix = StackedMatrix(parts or [DenseMatrix(np.empty((len(block), 0)))])
        if shift is None or not shift.any():
            return matrix
        return StackedMatrix(
            [_subtract_shift(part, shift[span]) for part, span in zip(parts, matrix.spans, strict=True)]
        )


def _subtract_shift(matrix: TermMatrix, shift: Array) -> TermMatrix:
    if not shift.any():
        return matrix
    if not matrix.is_sparse:
        return DenseMatrix(matrix.to_dense() - shift, matrix.use_jit)
    shifts = sparse.csc_array(np.ones((matrix.shape[0], 1))) @ sparse.csc_array(shift[None])
    return SparseMatrix(matrix.to_sparse() - shifts)


def wrap_array(array: Any, use_jit: bool) -> TermMatrix:
    """Return a dense or sparse 2-D array as a term matrix."""
    if not is_sparse(array):
        return DenseMatrix(array if array.itemsize in array.strides else np.ascontiguousarray(array), use_jit)
    if use_jit:
        matrix_type = CompiledSparseMatrix if array.format == "csc" else CompiledRowSparseMatrix
        return matrix_type(array, np.arange(array.shape[1]), range(array.shape[0]))
    return SparseMatrix(cast_to_float64(array))


def build_level_segment(name: str, labels: Sequence[str]) -> LevelSegment:
    return LevelSegment(name, dict(zip(labels, range(len(labels)), strict=True)))


def split_segments(trees: Sequence[Node]) -> list[Segment]:
    """Group consecutive trees: the members of a block, the indicators of a category, and all others."""
    segments: list[Segment] = []
    for is_plain, runs in groupby(_iter_runs(trees), lambda run: isinstance(run, tuple)):
        if is_plain:
            segments.append(ExpressionSegment(tuple(tree for run in runs if isinstance(run, tuple) for tree in run)))
        else:
            segments += [run for run in runs if not isinstance(run, tuple)]
    return segments


def _iter_runs(trees: Sequence[Node]) -> Iterator[Segment | tuple[Node, ...]]:
    def get_source(tree: Node) -> tuple[type, str]:
        return type(tree), tree.name.rpartition("[")[0] if type(tree) is Column else getattr(tree, "name", "")

    for (kind, name), group in groupby(trees, get_source):
        run = tuple(group)
        labels = [tree.label for tree in run if type(tree) is LabelTest]
        if len(set(labels)) == len(run) >= MIN_CODED_LEVELS:
            yield build_level_segment(name, labels)
        elif kind is Column and name and all(tree == Column(f"{name}[{index}]") for index, tree in enumerate(run)):
            yield ExpressionSegment(run, name)
        else:
            yield run


def evaluate_columns(trees: Sequence[Node], block: Block, arithmetic: Arithmetic) -> Array:
    columns = np.empty((len(trees), len(block)), dtype=np.float64 if arithmetic is FLOAT else np.longdouble)
    for column, tree in zip(columns, trees, strict=True):
        column[:] = evaluate_finite(tree, block, arithmetic)
    return columns.T
