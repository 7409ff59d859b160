"""The columns of a model that is linear in its parameters, and their values on a block."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.levels import MIN_SPARSE_LEVELS
from steelyard.design.segments import (
    MIN_CODED_LEVELS,
    LevelSegment,
    Segment,
    evaluate_columns,
    split_segments,
    wrap_array,
)
from steelyard.design.term_matrix import DenseMatrix, TermMatrix
from steelyard.execution.dataset import evaluate_finite_rows
from steelyard.execution.reduction import merge_summaries
from steelyard.expressions.ast import ONE, ZERO, Column, LabelTest, Node, is_constant
from steelyard.expressions.evaluate import FLOAT, NO_ROWS, Arithmetic, evaluate
from steelyard.frozen import FrozenDataclass
lazy from steelyard.design.columns import ColumnMatrix, join_columns
lazy from steelyard.design.stacked import StackedMatrix

MIN_BATCH_ROWS = 1024
_MAX_BATCH_CELLS = 1 << 22
EXTENDED = Arithmetic(lambda value: np.longdouble(value.numerator) / np.longdouble(value.denominator), FLOAT.functions)


class Design(FrozenDataclass):
    """The prediction is offset + Σ column·parameter."""

    columns: tuple[Node, ...]
    offset: Node = ZERO
    target: Node | None = None  # replaces outcome − offset, where that needs higher precision

    @cached_property
    def intercept(self) -> tuple[int, float] | None:
        """The index and the value of the first non-zero constant column."""
        for index, column in enumerate(self.columns):
            if column is ONE:
                return index, 1.0
            if type(column) is not Column and is_constant(column):
                value = float(evaluate(column, NO_ROWS))
                if value != 0 and np.isfinite(value):
                    return index, value
        return None

    @cached_property
    def nonconstant_columns(self) -> tuple[Node, ...]:
        """The columns other than the intercept."""
        if self.intercept is None:
            return self.columns
        index = self.intercept[0]
        return self.columns[:index] + self.columns[index + 1 :]

    @property
    def is_orthogonal(self) -> bool:
        """Whether there is no intercept, and no row of any table can have two non-zero columns."""
        if self.intercept is not None:
            return False
        indicators = {tree for tree in self.columns if type(tree) is LabelTest}
        is_one_term = len(indicators) == len(self.columns) and len({tree.name for tree in indicators}) == 1
        return is_one_term or len(self.columns) == 1

    @property
    def has_coded_term(self) -> bool:
        return bool(self._widest_category)

    @property
    def level_split(self) -> tuple[Array, Array] | None:
        """The indices of the indicators and of the other non-constant columns, if `LevelWhitening` suits them."""
        indicators, width = self._widest_category, len(self.nonconstant_columns)
        if self.intercept is None or self.target is not None or len(indicators) < max(MIN_SPARSE_LEVELS, width / 2):
            return None
        return np.array(indicators), np.delete(np.arange(width), indicators)

    @cached_property
    def _array_name(self) -> str | None:
        """The name X, if the non-constant columns are X[0], X[1], … in order."""
        first = self.nonconstant_columns[0] if self.nonconstant_columns else None
        if not isinstance(first, Column) or not first.name.endswith("[0]"):
            return None
        name = first.name.removesuffix("[0]")
        is_in_order = all(
            type(tree) is Column and tree.name == f"{name}[{index}]"
            for index, tree in enumerate(self.nonconstant_columns)
        )
        return name if is_in_order else None

    @cached_property
    def _widest_category(self) -> range:
        """The indices, among the non-constant columns, of the most indicators that are stored as one array of codes."""
        if len(self.columns) < MIN_CODED_LEVELS or LabelTest not in map(type, self.columns):
            return range(0)
        stops = accumulate(segment.width for segment in self._segments)
        pairs = zip(self._segments, stops, strict=True)
        spans = (range(stop - segment.width, stop) for segment, stop in pairs if isinstance(segment, LevelSegment))
        return max(spans, key=len, default=range(0))

    @cached_property
    def _segments(self) -> list[Segment]:
        return split_segments(self.nonconstant_columns)

    def _reads_sparse_block(self, block: Block) -> bool:
        """Return whether most of the columns come from sparse matrices of `block`, which then stay sparse."""
        if not (names := block.list_sparse_names()) or self.level_split:
            return False
        width = sum(segment.width for segment in self._segments if getattr(segment, "block_name", None) in names)
        return 2 * width > len(self.nonconstant_columns)

    def build_extended_matrix(self, block: Block) -> TermMatrix:
        """Return the non-constant columns in long double."""
        return DenseMatrix(evaluate_columns(self.nonconstant_columns, block, EXTENDED))

    def build_matrix(self, block: Block, use_jit: bool) -> TermMatrix:
        """Return the non-constant columns, in a storage format that avoids copying where it can."""
        if self.has_coded_term or self._reads_sparse_block(block):
            return StackedMatrix([segment.build_matrix(block, False) for segment in self._segments])
        array = block.matrices.get(self._array_name or "")
        if isinstance(array, np.ndarray) and array.shape[1] == len(self.nonconstant_columns):
            if use_jit and array.strides[0] == array.itemsize:
                return ColumnMatrix(array.T)
            return wrap_array(array, use_jit)
        if use_jit and self.nonconstant_columns:
            return join_columns(
                [
                    block.numbers[tree.name] if type(tree) is Column else evaluate_finite_rows(tree, block)
                    for tree in self.nonconstant_columns
                ]
            )
        return DenseMatrix(evaluate_columns(self.nonconstant_columns, block, FLOAT), use_jit)

    def get_batch_rows(self, materializes: bool) -> int:
        """Return the most rows to process at once. Unless a pass `materializes` them, codes count as one column."""
        width = len(self.columns)
        if not materializes and self.has_coded_term:
            width -= len(self._widest_category) - 1
        return max(MIN_BATCH_ROWS, _MAX_BATCH_CELLS // width)

    def wrap_in_batches[Summary](
        self, function: Callable[[Block], Summary], materializes: bool = True, max_rows: int = sys.maxsize
    ) -> Callable[[Block], Summary]:
        """Wrap `function` to summarise a block in batches, since a few input columns can make a wide design."""
        max_dense_rows = min(max_rows, self.get_batch_rows(materializes))

        def summarise_batches(block: Block) -> Summary:
            row_limit = max_rows if not materializes and self._reads_sparse_block(block) else max_dense_rows
            if len(block) <= row_limit:
                return function(block)
            batch_rows = math.ceil(len(block) / math.ceil(len(block) / row_limit))
            batches = (block.take(slice(start, start + batch_rows)) for start in range(0, len(block), batch_rows))
            return reduce(merge_summaries, map(function, batches))

        return summarise_batches


def to_extended_precision(block: Block) -> Block:
    """Return the same rows in long double, which has 11 more bits on x86."""
    return replace(block, numbers={name: column.astype(np.longdouble) for name, column in block.numbers.items()})
