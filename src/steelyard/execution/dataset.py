"""The validated, weighted rows of a table, accessed only through map and reduce passes."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.sparse import find_finite_rows
from steelyard.data.table import Array, Block, ColumnRequest, Partition, Table, concatenate_blocks
from steelyard.errors import InputError
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.digest import compute_hash_states, format_digest, hash_rows, sum_row_hashes
from steelyard.execution.executor import map_partitions
from steelyard.execution.reduction import merge_summaries
from steelyard.expressions.ast import Column, LabelTest, Node, NumberLiteral, list_columns
from steelyard.expressions.evaluate import FLOAT, Arithmetic, broadcast_to_rows, evaluate
from steelyard.expressions.printer import format_expression
from steelyard.expressions.underflow import evaluate_without_underflow
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.options import DataOptions
from steelyard.tolerances import UNDERFLOW_BOUND
lazy from steelyard.execution.strided import make_columns_contiguous

# Validates, hashes and summarises a weighted block in one loop. Returns the summary, the total weight and the sum
# of the row hashes, or None to fall back to the separate steps, as it must for a weight that is not positive.
type FusedPass = Callable[[Block], tuple[Any, float, int] | None]

# Loading compiled code takes most of a second, which a process that runs one command recovers only on very large
# data. Compiled sums differ in their last bits, so the choice must not depend on what is already loaded.
JIT_MIN_CELLS = 1_000_000
_JIT_MIN_CELLS_SINGLE_COMMAND = 200_000_000
is_single_command: ContextVar[bool] = ContextVar("is_single_command", default=False)

_MAX_CACHED_ROWS = 1 << 15  # a smaller table stays validated and weighted between passes


class RecordCounts(NamedTuple):
    """Mergeable totals that the first pass computes."""

    positive_count: int  # complete rows with positive weight
    complete_count: int  # complete rows, including those with zero weight
    dropped_count: int  # rows with missing values
    total_weight: float
    hash_sum: int | None  # None after `Dataset.without_digest`
    ratio_denominator: float | None = None  # Σ `Block.denominators`

    @property
    def denominator_total(self) -> float:
        """Σ `Block.denominator_terms`, which an aggregate takes as the total weight."""
        return self.total_weight if self.ratio_denominator is None else self.ratio_denominator

    @property
    def digest(self) -> str:
        assert self.hash_sum is not None, "The first pass did not hash the rows."
        return format_digest(self.hash_sum)


def should_use_jit(cell_count: int) -> bool:
    return cell_count >= (_JIT_MIN_CELLS_SINGLE_COMMAND if is_single_command.get() else JIT_MIN_CELLS)


def build_request(*trees: Node | None) -> ColumnRequest:
    """Return a request for the columns that `trees` refer to."""
    return ColumnRequest(*list_columns(*trees))


def evaluate_float_rows(tree: Node, block: Block) -> Array:
    """Return one value for each row, even if `tree` is a constant."""
    values: Array = broadcast_to_rows(evaluate(tree, block), len(block))
    return values


def evaluate_finite(
    tree: Node,
    block: Block,
    arithmetic: Arithmetic = FLOAT,
    description: str | None = None,
    max_underflow: float = UNDERFLOW_BOUND,
) -> Any:
    """Evaluate `tree`, and raise `InputError` if a value is not finite. The default `description` is its text."""
    if isinstance(tree, Column | LabelTest | NumberLiteral):  # columns are checked as they are read
        return evaluate(tree, block, arithmetic=arithmetic)
    if arithmetic is FLOAT:
        values = evaluate_without_underflow(tree, block, max_underflow)
    else:
        values = evaluate(tree, block, arithmetic=arithmetic)
    if not np.isfinite(values).all():
        check_finite(np.broadcast_to(values, len(block)), block, description or format_expression(tree))
    return values


def evaluate_finite_rows(tree: Node, block: Block, **options: Any) -> Array:
    """As `evaluate_finite`, with one value for each row."""
    values: Array = broadcast_to_rows(evaluate_finite(tree, block, **options), len(block))
    return values


def check_finite(values: Array, block: Block, description: str) -> None:
    """Raise `InputError` naming the first row of `block` whose entry in `values` is NaN or infinite."""
    is_finite = np.isfinite(values)
    if not is_finite.all():
        index = is_finite.argmin()
        raise InputError(
            _(
                "{description} is {value} in row {row}. Check for a division by zero, or a logarithm or root "
                "outside its domain, and correct or remove that row.",
                description=description,
                value=str(values[index]),
                row=block.format_row(index),
            )
        )


def build_weight_error(expression: Node, weight: float, row: str) -> InputError:
    if weight < 0:
        return InputError(
            _("The weight in row {row} is negative ({value}). Weights must be 0 or more.", row=row, value=f"{weight:g}")
        )
    return InputError(
        _(
            "The weight {text} is {value} in row {row}. Weights must be finite: leave that row out, as in "
            "where(x > 0, 1/x, 0), or use other weights.",
            text=format_expression(expression),
            value=str(weight),
            row=row,
        )
    )


class _BlockPreprocessor(FrozenDataclass):
    """Filters, weights and validates raw blocks. It is sent to workers, so it must not refer to the table."""

    request: ColumnRequest
    weights: Node | None
    drop_missing: bool
    use_jit: bool
    denominator: Node | None = None
    predicates: tuple[Callable[[Block], Array], ...] = ()
    computes_digest: bool = True

    def prepare_block(
        self, block: Block, validate: bool, fused_pass: FusedPass | None
    ) -> tuple[Block, RecordCounts | None, Any]:
        """Return the usable rows, their counts if they were validated, and their summary if `fused_pass` applied."""
        for predicate in self.predicates:
            block = block.take(predicate(block))
        row_count, dropped_count = len(block), 0
        if self.weights is not None:
            block.weights = evaluate_float_rows(self.weights, block)
        # Checking a column of weights beforehand would slow a fused pass by a seventh.
        can_fuse_first = self.weights is None or (fused_pass is not None and type(self.weights) is Column)
        fused_result = self._summarise(block, fused_pass) if can_fuse_first else None
        if fused_result is None and self.weights is not None:
            block, dropped_count = self._select_positive_weights(block, self.weights)
            if not can_fuse_first or len(block) < row_count:
                fused_result = self._summarise(block, fused_pass)
        if fused_result is not None:
            summary, total_weight, hash_sum = fused_result
        elif validate:
            complete_block, hash_sum = self._validate_rows(block)
            dropped_count += len(block) - len(complete_block)
            block, summary, total_weight = complete_block, None, complete_block.sum_weights()
        else:
            return block, None, None
        denominator = None if block.denominators is None else float(block.denominators.sum())
        counts = RecordCounts(len(block), row_count - dropped_count, dropped_count, total_weight, hash_sum, denominator)
        return block, counts if self.computes_digest else counts._replace(hash_sum=None), summary

    def _validate_rows(self, block: Block) -> tuple[Block, int]:
        """Return the complete rows and the sum of their hashes."""
        if self.use_jit and not block.matrices:  # A 2-D array is read in place.
            make_columns_contiguous(block)
        if not self.computes_digest:
            return block if block.has_finite_sums() else block.take(self._find_complete_rows(block, self.request)), 0
        states, all_complete = compute_hash_states(block, self.request, self.use_jit)
        if not all_complete:
            is_complete = self._find_complete_rows(block, self.request)
            block, states = block.take(is_complete), states[is_complete]
        return block, sum_row_hashes(states, self.use_jit)

    def _summarise(self, block: Block, fused_pass: FusedPass | None) -> tuple[Any, float, int] | None:
        """Add the block's denominators, and apply `fused_pass` if there is one."""
        if self.denominator is not None:
            block.denominators = block.apply_weights(evaluate(self.denominator, block))
        return fused_pass(block) if fused_pass is not None and len(block) else None

    def _select_positive_weights(self, block: Block, expression: Node) -> tuple[Block, int]:
        """Return the rows with positive weight, and the number of rows whose weight is missing."""
        weights = block.get_weights()
        if type(expression) is Column and len(weights) and weights.min() > 0 and weights.max() < np.inf:
            return block, 0
        is_complete = self._find_complete_rows(block, build_request(expression))
        is_invalid = is_complete & ~((weights >= 0) & (weights < np.inf))
        if is_invalid.any():
            index = is_invalid.argmax()
            raise build_weight_error(expression, weights[index], block.format_row(index))
        is_positive = is_complete & (weights > 0)
        if not is_positive.all():
            block = block.take(is_positive)
        return block, int((~is_complete).sum())

    def _find_complete_rows(self, block: Block, request: ColumnRequest) -> Array:
        """Return a mask of the rows with no missing value. Unless `drop_missing` is set, any other row is an error."""
        present_by_column = {name: find_finite_rows(block.numbers[name]) for name in request.numbers}
        for name in request.labels:
            present_by_column[name] = (block.labels[name].codes >= 0) & present_by_column.get(name, True)
        is_complete: Array = reduce(np.logical_and, present_by_column.values(), np.ones(len(block), dtype=bool))
        if self.drop_missing or is_complete.all():
            return is_complete
        index = is_complete.argmin()
        raise InputError(
            _(
                'Column {name} has a missing or infinite value in row {row}. Fill it in, or pass missing="drop" '
                "(--missing drop) to leave such rows out.",
                name=next(name for name, is_present in present_by_column.items() if not is_present[index]),
                row=block.format_row(index),
            )
        )


class Dataset:
    """The rows that a command uses. The first pass also validates, counts and hashes them."""

    def __init__(
        self,
        table: Table,
        request: ColumnRequest,
        weights: Node | None = None,
        options: DataOptions | None = None,
        denominator: Node | None = None,
    ) -> None:
        self.options: DataOptions = {} if options is None else options
        missing = self.options.get("missing") or "error"
        if missing not in ("error", "drop"):
            raise InputError(_('missing must be "error" or "drop", not {value}.', value=repr(missing)))
        if table.row_count == 0:
            raise InputError(_("The data has no rows."))
        self.table = table
        self.request = request if weights is None else request | build_request(weights)
        matrix_widths = [width - 1 for name, width in table.stored_widths.items() if name in self.request.numbers]
        self.use_jit = should_use_jit(table.row_count * (len(self.request.numbers) + sum(matrix_widths)))
        self._preprocessor = _BlockPreprocessor(self.request, weights, missing == "drop", self.use_jit, denominator)
        self._partitions = table.get_partitions(self.request)
        self._counts: RecordCounts | None = None
        self._expected_digest: str | None = None
        self._cached_blocks: list[Block] | None = None

    def __reduce__(self) -> Any:
        raise TypeError("A block function must not capture its Dataset: every task would serialise the whole table.")

    @property
    def weights(self) -> Node | None:
        return self._preprocessor.weights

    @property
    def denominator(self) -> Node | None:
        """Under a ratio such as WAPE, the expression whose weighted sum is the denominator."""
        return self._preprocessor.denominator

    @property
    def counts(self) -> RecordCounts:
        """The counts from the first pass. Reading them runs a pass only if there has been none."""
        if self._counts is None:
            self.map_reduce(lambda block: None)
        assert self._counts is not None
        return self._counts

    def compile_digest(self) -> None:
        """Hash the rows with kernels from now on, for a caller that loads the compiler anyway."""
        self._preprocessor = replace(self._preprocessor, use_jit=True)

    def without_digest(self) -> Dataset:
        """Return a copy whose first pass does not hash the rows, or `self` if it has a digest or must check one."""
        if self._counts is not None or self._expected_digest is not None:
            return self
        clone = self.reread(None)
        clone._preprocessor = replace(self._preprocessor, computes_digest=False)
        return clone

    def filter_rows(self, predicate: Callable[[Block], Array], counts: RecordCounts | None = None) -> Dataset:
        """Return the rows for which `predicate` is true. It receives them before validation and weighting.

        Their `counts`, if other passes have found them, save a first pass.
        """
        subset = self.reread(None)
        subset._counts = counts
        subset._preprocessor = replace(self._preprocessor, predicates=(*self._preprocessor.predicates, predicate))
        return subset

    def select_unweighted(self, request: ColumnRequest) -> Dataset:
        """Return the rows that are complete in `request`, a subset of the columns, whatever their weights."""
        clone = self.reread(None)
        clone._preprocessor = replace(
            self._preprocessor, request=request, weights=None, denominator=None, drop_missing=True
        )
        return clone

    def add_request(self, request: ColumnRequest) -> Dataset:
        """Return the same rows with the columns of `request` too, which must have no missing values in them."""
        clone = self.reread(None)
        clone.request = self.request | request
        clone._preprocessor = replace(self._preprocessor, request=clone.request)
        clone._partitions = self.table.get_partitions(clone.request)
        return clone

    def reread(self, expected_digest: str | None) -> Dataset:
        """Return a copy whose first pass reads and validates the data again, and checks `expected_digest`."""
        clone = object.__new__(Dataset)
        clone.__dict__ = self.__dict__.copy()
        clone._counts, clone._expected_digest, clone._cached_blocks = None, expected_digest, None
        return clone

    def require_unchanged(self) -> Dataset:
        """Return a copy whose first pass fails if the data has changed, for the lazy fields of a result."""
        return self.reread(self.counts.digest)

    def create_snapshot(self) -> Dataset | None:
        """Return a deep copy of the cached blocks, or None if the data is too large to be cached."""
        if self._cached_blocks is None:
            return None
        clone = self.reread(None)
        clone._counts = self._counts
        clone._cached_blocks = [block.copy() for block in self._cached_blocks]
        return clone

    @property
    def is_cached(self) -> bool:
        """Whether the validated rows are held in memory, as they are after the first pass over a small table."""
        return self._cached_blocks is not None

    def sort_rows(self) -> Dataset:
        """Return the rows, which must be cached, in an order that depends only on their values."""
        assert self._cached_blocks is not None
        block, clone = concatenate_blocks(self._cached_blocks), self.reread(None)
        order = np.argsort(hash_rows(block, self.request, self.use_jit)[0])
        clone._counts, clone._cached_blocks = self._counts, [block.take(order)]
        return clone

    def verify_digest(self, digest: str) -> Dataset:
        """Run a pass that raises `InputError` unless the data has `digest`, and return the validated copy."""
        clone = self.reread(digest)
        clone.map_reduce(lambda block: None)
        return clone

    def map_reduce[Summary](self, function: Callable[[Block], Summary], fused_pass: FusedPass | None = None) -> Summary:
        """Apply `function` to each non-empty block, and merge the summaries in row order."""
        summaries = self._run_pass(function, lambda results: [reduce(merge_summaries, results, None)], fused_pass)
        summary: Summary = reduce(merge_summaries, summaries)
        return summary

    def map_blocks[Output](self, function: Callable[[Block], Output]) -> Iterator[Output]:
        """Yield `function` of each non-empty block, in bounded memory."""
        return self._run_pass(function, list, streaming=True)

    def map_blocks_by_partition[Output](self, function: Callable[[Block], Output]) -> list[list[Output]]:
        """Return `function` of each block, grouped by partition, to reproduce the summation order of `map_reduce`."""
        return [results for results in self._run_pass(function, lambda results: [list(results)]) if results]

    def _run_pass(
        self,
        function: Callable[[Block], Any],
        combine: Callable[[Iterable[Any]], list[Any]],
        fused_pass: FusedPass | None = None,
        *,
        streaming: bool = False,
    ) -> Iterator[Any]:
        """Yield the items that `combine` makes, on the worker, from the block results of each partition."""
        if self._cached_blocks is not None:
            with np.errstate(all="ignore"), single_threaded_blas(self.table.row_count):
                results = combine(map(function, self._cached_blocks))
            yield from results
            return
        preprocessor = self._preprocessor
        is_first_pass = self._counts is None
        validate = is_first_pass or self.counts.dropped_count > 0
        executor = self.options.get("executor")
        use_cache = len(self._partitions) == 1 and self.table.row_count <= _MAX_CACHED_ROWS and not executor
        cached_blocks: list[Block] | None = [] if use_cache else None

        def process_partition(partition: Partition) -> tuple[list[Any], RecordCounts | None]:
            block_counts: list[RecordCounts | None] = []

            def process_blocks() -> Iterator[Any]:
                for raw_block in partition.read_blocks():
                    block, counts, summary = preprocessor.prepare_block(raw_block, validate, fused_pass)
                    block_counts.append(counts)
                    if len(block):
                        if cached_blocks is not None:
                            cached_blocks.append(block)
                        yield function(block) if summary is None else summary

            with np.errstate(all="ignore"):  # Non-finite values are checked explicitly.
                return combine(process_blocks()), reduce(merge_summaries, block_counts, None)

        total_counts = None
        for results, counts in map_partitions(process_partition, self._partitions, executor, streaming=streaming):
            total_counts = merge_summaries(total_counts, counts)
            yield from results
        if is_first_pass:
            self._counts = self._check_counts(total_counts)
        self._cached_blocks = cached_blocks

    def _check_counts(self, counts: RecordCounts | None) -> RecordCounts:
        if self._expected_digest is not None and (counts is None or counts.digest != self._expected_digest):
            raise InputError(
                _("The data is not what this result was computed from. Give the original data, or compute it again.")
            )
        if counts is None or counts.complete_count == 0:
            raise InputError(_("No rows are left to use. Check the data for missing values."))
        if counts.positive_count == 0:
            raise InputError(_("Every weight is zero. At least one record must have a positive weight."))
        if counts.ratio_denominator == 0:
            raise InputError(_("Every outcome is 0, so wape has no denominator. Use mae."))
        return counts
