"""A view with one row per record, whose columns are gathered from the rows of several tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import (
    Array,
    Block,
    ColumnRequest,
    DecodedPartition,
    Labels,
    Partition,
    Table,
    get_rows_per_block,
)
from steelyard.errors import InputError
from steelyard.execution.row_filter import SelectedRows
from steelyard.execution.views import TableView
from steelyard.i18n import _
from steelyard.results.statement import Pivot
lazy from steelyard.data.key_join import JoinKeys, read_all_rows


@dataclass(frozen=True, eq=False)
class RecordRows:
    """The row of a source table for each record, or -1 where it has none."""

    rows: Array
    keys: JoinKeys  # of the source table
    source_name: str
    record_by_row: Array | None = None  # for a long table, whose rows of one record must agree; -1 if a row is unused


class JoinedColumn(NamedTuple):
    table: Table
    name: str
    record_rows: RecordRows
    is_prediction: bool = False


class JoinedTable(TableView):
    """Row numbers, and every column that is not in `joined_columns`, come from the rows `data_rows` of `table`."""

    pivot: Pivot | None = None  # how to build it again, if `table` is its only source

    def __init__(
        self,
        table: Table,
        data_rows: RecordRows,
        joined_columns: Mapping[str, JoinedColumn],
        hidden_columns: Sequence[str],
        drop_missing: bool,
    ) -> None:
        super().__init__(table)
        self._data_rows, self._joined_columns, self._drop_missing = data_rows, joined_columns, drop_missing
        self.column_names = (*(name for name in table.column_names if name not in hidden_columns), *joined_columns)
        self.row_count = len(data_rows.rows)
        self.notes: list[str] = []

    def _get_column(self, name: str) -> JoinedColumn:
        return self._joined_columns.get(name) or JoinedColumn(self.table, name, self._data_rows)

    def locate_column(self, name: str) -> tuple[Table, str]:
        return self._get_column(name)[:2]

    def suggest_column(self, name: str) -> str:
        return Table.suggest_column(self, name)

    def align_array(self, values: Any) -> Any:
        """An array beside a long table may have one entry for each record instead of each row."""
        record_by_row = self._data_rows.record_by_row
        if (
            record_by_row is not None
            and hasattr(values, "__len__")
            and len(values) == self.row_count < len(record_by_row)
        ):
            return np.asanyarray(values)[record_by_row]
        return values

    def _split_request(self, request: ColumnRequest) -> dict[Table, ColumnRequest]:
        requests = {self.table: request._replace(numbers=(), labels=())}
        for names, is_number in ((request.numbers, True), (request.labels, False)):
            for table, name, *_others in map(self._get_column, names):
                addition = ColumnRequest((name,), exact=request.exact) if is_number else ColumnRequest(labels=(name,))
                requests[table] = requests.get(table, addition) | addition
        return requests

    def get_notes(self, request: ColumnRequest) -> list[str]:
        source_notes = (table.get_notes(columns) for table, columns in self._split_request(request).items())
        return [*dict.fromkeys(note for notes in source_notes for note in notes), *self.notes]

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        columns = {name: self._get_column(name) for name in request.numbers + request.labels}
        block = Block(self._data_rows.keys.rows[self._data_rows.rows])
        for table, source_request in self._split_request(request).items():
            if own_columns := {name: column for name, column in columns.items() if column.table is table}:
                self._gather_columns(block, request, own_columns, table, source_request)
        block_size = get_rows_per_block(len(columns))
        blocks = {start: block.take(slice(start, start + block_size)) for start in range(0, len(block), block_size)}
        return [DecodedPartition(start, len(part), [part]) for start, part in blocks.items()]

    def _gather_columns(
        self,
        block: Block,
        request: ColumnRequest,
        columns: Mapping[str, JoinedColumn],
        table: Table,
        source_request: ColumnRequest,
    ) -> None:
        """Add `columns` of `table` to `block`. The rows that no record uses may hold anything."""
        is_used = np.zeros(table.row_count, dtype=bool)
        for record_rows in {column.record_rows for column in columns.values()}:
            self._check_matched(record_rows)
            is_used[record_rows.rows[record_rows.rows >= 0]] = True
            if record_rows.record_by_row is not None:
                is_used |= record_rows.record_by_row >= 0
        source = read_all_rows(
            table if is_used.all() or not is_used.any() else SelectedRows(table, is_used), source_request
        )
        positions = np.cumsum(is_used) - 1  # of each used row in `source`
        for name, column in columns.items():
            is_present, indices = column.record_rows.rows >= 0, positions[column.record_rows.rows]
            if name in request.numbers:
                values = source.numbers[column.name]
                block.numbers[name] = np.where(is_present, values[indices], np.nan)
                self._check_values(column, values, np.isfinite(block.numbers[name]), positions)
                if column.name in source.literals:
                    block.literals[name] = source.literals[column.name][indices]
            if name in request.labels:
                labels = source.labels[column.name]
                block.labels[name] = Labels(np.where(is_present, labels.codes[indices], -1), labels.levels)
                self._check_values(column, labels.codes, block.labels[name].codes >= 0, positions)

    def _check_matched(self, record_rows: RecordRows) -> None:
        is_unmatched = record_rows.rows < 0
        if self._drop_missing or not is_unmatched.any():
            return
        record = is_unmatched.argmax()
        forecasts = (column.record_rows for column in self._joined_columns.values() if column.is_prediction)
        other = next(forecast for forecast in forecasts if forecast.rows[record] >= 0)
        raise InputError(
            _(
                "The record with {key} is in row {row} for {side}, but is missing from {other} ({count} missing in "
                'all). Add it, or pass missing="drop" (--missing drop) to leave it out for every candidate.',
                key=other.keys.format_key(other.rows[record]),
                row=other.keys.format_row(other.rows[record]),
                side=other.source_name,
                other=record_rows.source_name,
                count=int(is_unmatched.sum()),
            )
        )

    def _check_values(self, column: JoinedColumn, values: Array, is_valid: Array, positions: Array) -> None:
        """Check that predictions are present, and that the rows of a record agree. Two NaNs count as equal."""
        record_rows, keys = column.record_rows, column.record_rows.keys
        if column.is_prediction and not self._drop_missing and not is_valid.all():
            raise InputError(
                _(
                    "In {source}, {name} has a missing or infinite value in row {row}. Correct it, or pass "
                    'missing="drop" (--missing drop) to drop that record for every candidate.',
                    source=record_rows.source_name,
                    name=column.name,
                    row=keys.format_row(record_rows.rows[is_valid.argmin()]),
                )
            )
        if record_rows.record_by_row is None:
            return
        rows = np.flatnonzero(record_rows.record_by_row >= 0)
        first_rows = record_rows.rows[record_rows.record_by_row[rows]]
        actual, expected = values[positions[rows]], values[positions[first_rows]]
        differs = (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
        if differs.any():
            raise InputError(
                _(
                    "Rows {first} and {second} are the same record, but differ in {name}. All candidates must be "
                    "scored on identical records: correct one of the rows.",
                    first=keys.format_row(first_rows[differs.argmax()]),
                    second=keys.format_row(rows[differs.argmax()]),
                    name=column.name,
                )
            )
