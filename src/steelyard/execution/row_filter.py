"""The `where` option: a view of the rows that satisfy a condition. Invalid cells in other rows are ignored."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from steelyard.data.readers.cell_parsing.scalars import MISSING_MARKERS, is_number_or_date
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, Partition, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request, evaluate_float_rows
from steelyard.execution.executor import map_partitions
from steelyard.execution.views import TableView, list_wrapped_tables
from steelyard.expressions.ast import Call, Node
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, join_messages

_KIND_SAMPLE_CELLS = 2000


class _SelectedPartition(FrozenDataclass):
    start: int
    row_count: int
    base: Partition
    is_selected: Array
    defer_errors: bool

    @property
    def portable(self) -> bool:
        return getattr(self.base, "portable", False)

    def read_blocks(self) -> Iterator[Block]:
        offset = 0
        for block in self.base.read_blocks():
            is_selected = self.is_selected[offset : offset + len(block)]
            offset += len(block)
            if is_selected.any():
                if not self.defer_errors:
                    _raise_cell_errors(block, is_selected)
                    block.cell_errors = []
                yield block if is_selected.all() else block.take(is_selected)


class SelectedRows(TableView):
    """The rows of `table` for which `is_selected` is true, with their original row numbers."""

    def __init__(self, table: Table, is_selected: Array) -> None:
        super().__init__(table)
        self.row_count = int(np.count_nonzero(is_selected))
        self._is_selected = is_selected
        self._has_numbers: dict[str, bool] = {}

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        partitions, start = [], 0
        for base in self.table.get_partitions(request._replace(defer_errors=True)):
            is_selected = self._is_selected[base.start : base.start + base.row_count]
            if row_count := int(np.count_nonzero(is_selected)):
                partitions.append(_SelectedPartition(start, row_count, base, is_selected, request.defer_errors))
                start += row_count
        return partitions

    def align_array(self, values: Any) -> Any:
        """A NumPy array may instead have one entry for each selected row. A series may not: its index would be lost."""
        if isinstance(values, np.ndarray) and values.shape == (self.row_count,):
            return values[np.cumsum(self._is_selected) - 1]
        return values

    def get_column_kind(self, name: str) -> ColumnKind:
        kind = self.table.get_column_kind(name)
        if kind != "text" or self.table.get_level_order(name):
            return kind
        if name not in self._has_numbers:
            self._has_numbers[name] = self._is_text_only_in_other_rows(name)
        return "number" if self._has_numbers[name] else kind

    def _is_text_only_in_other_rows(self, name: str) -> bool:
        """Whether most selected cells are numbers. A column with no text at all, such as postcodes, is categorical."""
        selected_cells: list[str] = []
        has_text, offset = False, 0
        request = ColumnRequest(labels=(name,), defer_errors=True)
        for block in self.table.iter_blocks(request):
            labels = block.labels[name]
            selected = labels[self._is_selected[offset : offset + len(block)] & (labels.codes >= 0)]
            offset += len(block)
            selected_cells += [
                cell for cell in selected[:_KIND_SAMPLE_CELLS].to_strings() if cell not in MISSING_MARKERS
            ]
            has_text = has_text or not all(map(is_number_or_date, labels.get_observed_levels() - MISSING_MARKERS))
            if len(selected_cells) >= _KIND_SAMPLE_CELLS:
                break
        is_number = {cell: is_number_or_date(cell) for cell in set(selected_cells)}
        return has_text and 2 * sum(is_number[cell] for cell in selected_cells) > len(selected_cells)


class FilteredTable(SelectedRows):
    """The rows that satisfy `condition`, which is evaluated once, in one pass over its own columns."""

    def __init__(self, table: Table, text: str, condition: Node, executor: Any) -> None:
        self.text = text
        self.condition = condition
        request = build_request(condition)._replace(defer_errors=True)
        partitions = table.get_partitions(request)
        is_selected = np.zeros(table.row_count, dtype=bool)
        self._undecided_count = 0
        results = map_partitions(partial(_select_rows, condition), partitions, executor)
        for partition, (is_true, undecided_count) in zip(partitions, results, strict=True):
            is_selected[partition.start : partition.start + partition.row_count] = is_true
            self._undecided_count += undecided_count
        table.infer_notation_from(request, lambda block: _evaluate_condition(condition, block)[0])
        super().__init__(table, is_selected)
        self.filtered_out = table.row_count - self.row_count
        if table.row_count and not self.row_count:
            raise InputError(_("No row satisfies where={text}. Check the condition.", text=repr(text)))

    def describe_selection(self) -> str:
        summary = _(
            "Only the rows where {text} were used: {selected} of {total}, leaving out {count}.",
            text=self.text,
            selected=self.row_count,
            total=self.table.row_count,
            count=self.filtered_out,
        )
        if not self._undecided_count:
            return summary
        detail = _("In {count} of those left out, the condition has a missing value.", count=self._undecided_count)
        return join_messages([summary, detail])

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return [self.describe_selection(), *self.table.get_notes(request | build_request(self.condition))]


def find_row_filter(table: Table) -> FilteredTable | None:
    for wrapped in list_wrapped_tables(table):
        if isinstance(wrapped, FilteredTable):
            return wrapped
    return None


def _raise_cell_errors(block: Block, is_used: Array) -> None:
    for _name, errors in block.cell_errors:
        is_invalid = errors.astype(bool) & is_used
        if is_invalid.any():
            index = is_invalid.argmax()
            raise InputError(errors[index](block.format_row(index)))


def _select_rows(condition: Node, partition: Partition) -> tuple[Array, int]:
    """Return the mask of the rows that satisfy `condition`, and the number for which it is neither true nor false."""
    masks, undecided_count = [np.empty(0, dtype=bool)], 0
    for block in partition.read_blocks():
        is_true, is_false = _evaluate_condition(condition, block)
        is_undecided = ~(is_true | is_false)
        _raise_cell_errors(block, is_undecided)
        masks.append(is_true)
        undecided_count += int(np.count_nonzero(is_undecided))
    return np.concatenate(masks), undecided_count


@np.errstate(all="ignore")
def _evaluate_condition(node: Node, block: Block) -> tuple[Array, Array]:
    """Return where `node` is true and where it is false, in three-valued logic."""
    match node:
        case Call("not", (operand,)):
            is_true, is_false = _evaluate_condition(operand, block)
            return is_false, is_true
        case Call("and" | "or" as operator, operands):
            true_masks, false_masks = zip(*(_evaluate_condition(operand, block) for operand in operands), strict=True)
            if operator == "and":
                return reduce(np.logical_and, true_masks), reduce(np.logical_or, false_masks)
            return reduce(np.logical_or, true_masks), reduce(np.logical_and, false_masks)
    values = evaluate_float_rows(node, block)
    is_decided = ~np.isnan(values)
    # A missing value has no order. It is unequal to everything, so that flag != 'bad' keeps an empty flag.
    if isinstance(node, Call) and node.op in ("<", "<=", ">", ">="):
        for operand in node.args:
            is_decided &= ~np.isnan(evaluate(operand, block))
    request = build_request(node)
    for name, errors in block.cell_errors:
        if name in request.numbers + request.labels:
            is_decided &= ~errors.astype(bool)
    is_invalid = is_decided & (values != 0) & (values != 1)
    if is_invalid.any():
        raise build_condition_error(format_expression(node), values, block, is_invalid.argmax())
    return is_decided & (values == 1), is_decided & (values == 0)


def build_condition_error(text: str, values: Array, block: Block, index: np.intp) -> InputError:
    """Return the error for a condition whose value in the row at `index` is neither 0 nor 1."""
    return InputError(
        _(
            "{text} is {value} in row {row}, where it must be true or false. Write a condition, such as x > 0.",
            text=text,
            value=f"{values[index]:g}",
            row=block.format_row(index),
        )
    )
