"""A worksheet as a source. In a long sheet only the head and tail are converted to text; the middle stays typed."""

import datetime
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from python_calamine import CellError
lazy import msgspec

from steelyard.data.readers.cell_parsing.column_parser import ColumnParser
from steelyard.data.readers.cell_parsing.scalars import NativeNumber, is_spreadsheet_error
from steelyard.data.readers.layout.grid import GridSource, split_into_chunks
from steelyard.data.readers.layout.header import HEAD_ROWS
from steelyard.data.readers.layout.rows import infer_layout
from steelyard.data.readers.layout.shape import Row
from steelyard.data.readers.layout.summary_rows import ColumnSums
from steelyard.data.readers.options import ReaderSettings, format_option
from steelyard.data.readers.source import FileChunk
from steelyard.data.readers.workbook.metadata import SheetValues
from steelyard.data.table import Array, Block, ColumnRequest, get_rows_per_block
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list

BATCH_ROWS = 1024
_NUMERIC_TYPES = frozenset([float, int])
_DURATION_TYPES = frozenset([datetime.time, datetime.timedelta])
_ONE_DAY = datetime.timedelta(days=1)


def format_cell(value: Any) -> str:
    if type(value) in _NUMERIC_TYPES:
        return NativeNumber(repr(value).removesuffix(".0"))
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return _format_duration(value)
    if isinstance(value, CellError):
        # An ods file stores errors in the user's language, such as Fehler:502, which would be read as a label.
        return value.value if is_spreadsheet_error(value.value) else "#ERROR!"
    return str(value)


def _format_duration(duration: datetime.timedelta) -> str:
    """Format as a time of day, with a sign and any number of hours: `-36:00:00`."""
    hours, remainder = divmod(abs(duration), datetime.timedelta(hours=1))
    minutes_and_seconds = (datetime.datetime.min + remainder).time().isoformat()[2:]
    return f"{'-' if duration.days < 0 else ''}{hours:02}{minutes_and_seconds}"


def format_rows(values: SheetValues, row_indices: Sequence[int]) -> list[Row]:
    return [(index + 1, _format_row(values[index])) for index in row_indices]


def _format_row(row_values: list[Any]) -> list[str]:
    """Return an empty row as it is: one stray cell far below the table puts a million of them in the used range."""
    return row_values if row_values.count("") == len(row_values) else list(map(format_cell, row_values))


def _has_content(row_values: list[Any]) -> bool:
    return row_values.count("") < len(row_values) and any(map(format_cell, row_values))


def _format_column(values: Sequence[Any]) -> tuple[list[str], Array | None]:
    """Return the cells and no codes, or for a column of strings the distinct cells and each row's index among them."""
    if not _is_all_text(values):
        return list(map(format_cell, values)), None
    code_by_value = {value: code for code, value in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(code_by_value.__getitem__, values), np.int32, len(values))
    return list(map(format_cell, code_by_value)), codes


class _SheetColumn(NamedTuple):
    values: list[Any] | None  # None if they are all numbers, which as objects take five times the memory
    floats: Array | None  # None unless the nonempty values are all numbers or all durations, which count in days

    @classmethod
    def from_values(cls, values: list[Any]) -> _SheetColumn:
        floats = _convert_numbers(values)
        return cls(values, None) if floats is None else cls(None, floats)

    @classmethod
    def concatenate(cls, parts: Sequence[_SheetColumn]) -> _SheetColumn:
        arrays = [part.floats for part in parts if part.floats is not None]
        if len(arrays) == len(parts):
            return cls(None, np.concat(arrays))
        values = _flatten([part.get_values() for part in parts])
        return cls(values, _convert_to_floats(values))

    def get_values(self) -> list[Any]:
        return np.asarray(self.floats).tolist() if self.values is None else self.values

    def select_rows(self, rows: slice) -> _SheetColumn:
        return _SheetColumn(self.values and self.values[rows], None if self.floats is None else self.floats[rows])


class _SheetChunk(FrozenDataclass):
    """Records from the middle of a sheet, stored by column."""

    line_numbers: Array
    parsers: Sequence[ColumnParser]
    columns: Sequence[_SheetColumn]
    request: ColumnRequest
    slow_to_decode = False
    portable = False

    @property
    def record_count(self) -> int:
        return len(self.line_numbers)

    def decode(self, source_name: str | None) -> Iterator[Block]:
        block = Block(self.line_numbers, source=source_name)
        for parser, column in zip(self.parsers, self.columns, strict=True):
            if column.floats is None or parser.needs_text(self.request) or parser.format.kind == "date":
                parser.parse_into(block, self.request, *_format_column(column.get_values()))
            else:
                block.numbers[parser.name] = column.floats
        yield block


class SheetSource(GridSource):
    def __init__(
        self,
        values: SheetValues,
        settings: ReaderSettings,
        path: str,
        format_description: str,
        hidden_lines: Sequence[int],
    ) -> None:
        self._middle_columns: list[_SheetColumn] = []
        self._middle_lines = np.zeros(0, dtype=np.int64)
        end = min(len(values), settings.last_row or len(values))
        start = max(settings.header_row or 0, settings.skip_rows.count_leading())
        middle_start = _skip_nonempty_rows(values, range(start, end), HEAD_ROWS + BATCH_ROWS)
        middle_end = _skip_nonempty_rows(values, range(end - 1, middle_start - 1, -1), HEAD_ROWS)
        middle = range(middle_start, middle_end) if middle_end - middle_start >= BATCH_ROWS else range(0)
        head = format_rows(values, range(middle_start if middle else len(values)))
        layout = infer_layout(head, settings, path)
        if settings.hidden_rows == "skip":  # after the layout is inferred, so that a hidden header is still found
            layout = replace(layout, settings=replace(settings, skip_rows=settings.skip_rows | hidden_lines))
        super().__init__(layout, head, format_description)
        if middle:
            self.head_records = list(self.layout.iter_records(self.select_body(head), self.row_log))
            self._read_middle(values, middle)
            self.read_tail(format_rows(values, range(middle_end, end)))
            self.record_count += len(self._middle_lines)
        else:
            self.read_tail(head)
        if hidden_lines and settings.hidden_rows is None:
            self._reject_hidden_records(hidden_lines)

    def get_chunks(self, request: ColumnRequest) -> Sequence[FileChunk]:
        parsers = self._build_parsers(request)
        step = get_rows_per_block(len(parsers))
        chunks: list[FileChunk] = [*split_into_chunks(self.head_records, parsers, request)]
        for start in range(0, len(self._middle_lines), step):
            rows = slice(start, start + step)
            columns = [self._middle_columns[parser.index].select_rows(rows) for parser in parsers]
            chunks.append(_SheetChunk(self._middle_lines[rows], parsers, columns, request))
        return [*chunks, *split_into_chunks(self.tail_records, parsers, request)]

    def sum_head_and_middle(self, column: int) -> ColumnSums:
        if column >= len(self._middle_columns):
            return ColumnSums()
        middle = self._middle_columns[column]
        text_cells = [cells[column] for _line, cells in self.head_records]
        if (floats := middle.floats) is None:
            text_cells += map(format_cell, middle.get_values())
            floats = np.zeros(0)
        numbers = (self._parse_cell(column, cell) for cell in text_cells)
        return ColumnSums.from_values(np.append([number.to_float() for number in numbers if number], floats))

    def _reject_hidden_records(self, hidden_lines: Sequence[int]) -> None:
        edge_lines = np.array([line for line, _cells in self.head_records + self.tail_records], dtype=np.int64)
        lines = np.intersect1d(hidden_lines, np.append(edge_lines, self._middle_lines))
        if len(lines):
            raise InputError(
                _(
                    "{path} has records in hidden or filtered rows: {rows} ({count} of {total}). Pass {skip} to read "
                    "only the visible records, or {keep} to read all of them.",
                    path=self.name,
                    rows=format_list(lines.tolist()),
                    count=len(lines),
                    total=self.record_count,
                    skip=format_option("hidden_rows", "skip"),
                    keep=format_option("hidden_rows", "keep"),
                )
            )

    def _read_middle(self, values: SheetValues, middle: range) -> None:
        """Move the rows in `middle` out of `values`. Each batch is freed while it is still in the cache."""
        line_batches, column_batches = [np.zeros(0, np.int64)], []
        for start in range(0, len(middle), BATCH_ROWS):
            batch = middle[start : start + BATCH_ROWS]
            columns = _convert_to_columns(values[batch.start : batch.stop])
            indices = self._find_record_indices(values, batch, columns)
            if len(indices) == len(batch):
                line_batches.append(np.arange(batch.start, batch.stop) + 1)
                column_batches.append(columns)
            elif indices:
                line_batches.append(np.array(indices) + 1)
                column_batches.append(_convert_to_columns([values[index] for index in indices]))
            values[batch.start : batch.stop] = [[]] * len(batch)
        self._middle_columns = list(map(_SheetColumn.concatenate, zip(*column_batches, strict=True)))
        self._middle_lines = np.concat(line_batches)

    def _find_record_indices(self, values: SheetValues, batch: range, columns: Sequence[_SheetColumn]) -> Sequence[int]:
        """Return the row indices of the records in `batch`, and add the rows that were tested to the sample."""
        has_skipped_rows = not self.layout.settings.skip_rows.isdisjoint(range(batch.start + 1, batch.stop + 1))
        if any(columns[index].values is None for index in self.column_indices.values()) and not has_skipped_rows:
            # No row is blank, so only a string can disqualify one. It suffices to test one row per distinct string.
            representative_indices: set[int] = set()
            for cells in filter(None, (column.values for column in columns)):
                row_by_string = {value: row for row, value in enumerate(cells, batch.start) if type(value) is str}
                representative_indices.update(row_by_string.values())
            representatives = format_rows(values, sorted(representative_indices))
            if len(list(self.layout.iter_records(representatives))) == len(representatives):
                self.sample += representatives
                self.row_log.add_record(batch.stop)
                return batch
        records = list(self.layout.iter_records(format_rows(values, batch), self.row_log))
        self.sample += records
        return [line - 1 for line, _cells in records]

    def _sample_cells(self, column: int) -> list[str]:
        if column >= len(self._middle_columns):
            return super()._sample_cells(column)
        middle = self._middle_columns[column]
        head_cells = [cells[column] for _line, cells in self.head_records]
        tail_cells = [cells[column] for _line, cells in self.tail_records]
        if middle.floats is not None:
            # Native numbers and durations need no format inference, so the first one represents the middle.
            index = int(np.isnan(middle.floats).argmin())
            first = middle.select_rows(slice(index, index + 1))
            if _has_one_notation([*head_cells, *map(format_cell, first.get_values()), *tail_cells]):
                middle = first
        values = middle.get_values()
        return [*head_cells, *map(str.strip if _is_all_text(values) else format_cell, values), *tail_cells]


def _has_one_notation(cells: Sequence[str]) -> bool:
    """Whether the nonempty cells are all native numbers, or all strings with the same number of colons."""
    types = set(map(type, filter(None, cells)))
    return types <= {NativeNumber} or (len(types) == 1 and len({cell.count(":") for cell in cells if cell}) == 1)


def _flatten(lists: Sequence[list[Any]]) -> list[Any]:
    items: list[Any] = []
    for part in lists:
        items += part
    return items


def _convert_to_columns(rows: SheetValues) -> list[_SheetColumn]:
    """Transpose rows of equal length. `zip(*rows)` is slower, as it allocates an iterator per row."""
    cells, width = _flatten(rows), len(rows[0])
    return [_SheetColumn.from_values(cells[index::width]) for index in range(width)]


def _skip_nonempty_rows(values: SheetValues, row_indices: range, count: int) -> int:
    """Return the index of the nonempty row that follows the first `count`, or the end of `row_indices`."""
    nonempty_indices = (index for index in row_indices if _has_content(values[index]))
    return next(islice(nonempty_indices, count, None), row_indices.stop)


def _is_all_text(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {str}


def _convert_numbers(values: list[Any]) -> Array | None:
    """Return None unless all are numbers. NumPy takes twice as long, and would also accept booleans and strings."""
    try:
        return np.frombuffer(struct.pack(f"{len(values)}d", *msgspec.convert(values, list[float])))
    except msgspec.ValidationError:
        return None


def _convert_to_days(value: datetime.time | datetime.timedelta) -> float:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    return value / _ONE_DAY


def _convert_to_floats(values: Sequence[Any]) -> Array | None:
    """Convert numbers or durations, among which some cells may be empty."""
    if _DURATION_TYPES.issuperset(type(value) for value in values if value != ""):
        return np.array([np.nan if value == "" else _convert_to_days(value) for value in values])
    if isinstance(next(filter(None, values), None), str):
        return None
    return _convert_numbers([np.nan if value == "" else value for value in values])
