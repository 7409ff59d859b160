"""The base class of sources whose content is a grid of text cells: worksheets and delimited text."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from steelyard.data.readers.cell_parsing.column_format import ColumnFormat, infer_column_format
from steelyard.data.readers.cell_parsing.column_parser import ColumnParser
from steelyard.data.readers.cell_parsing.scalars import (
    MISSING_MARKERS,
    NativeNumber,
    ParsedNumber,
    is_number_or_date,
    parse_number,
)
from steelyard.data.readers.layout.header import HEAD_ROWS
from steelyard.data.readers.layout.rows import SKIPPED_COMMENT, SKIPPED_SUMMARY, RowLog, TableLayout
from steelyard.data.readers.layout.shape import Row, get_cell
from steelyard.data.readers.layout.summary_rows import ColumnSums, SummaryRowDetector
from steelyard.data.readers.source import FileSource, get_requested_names
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, get_rows_per_block
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list

_MAX_HEADER_DISTANCE = 10  # the number of lines below the inferred header that an error may suggest instead


class RowChunk(FrozenDataclass):
    """Records that are in memory as text cells."""

    rows: Sequence[Row]
    parsers: Sequence[ColumnParser]
    request: ColumnRequest
    slow_to_decode = False
    portable = False

    @property
    def record_count(self) -> int:
        return len(self.rows)

    def decode(self, source_name: str | None) -> Iterator[Block]:
        block = Block(np.array([line for line, _cells in self.rows], dtype=np.int64), source=source_name)
        for parser in self.parsers:
            parser.parse_into(block, self.request, [cells[parser.index] for _line, cells in self.rows])
        yield block


def split_into_chunks(rows: Sequence[Row], parsers: Sequence[ColumnParser], request: ColumnRequest) -> list[RowChunk]:
    step = get_rows_per_block(len(parsers))
    return [RowChunk(rows[start : start + step], parsers, request) for start in range(0, len(rows), step)]


class GridSource(FileSource):
    """A table in three sections: a head and a tail that are read row by row, and a middle that a subclass indexes.

    A small table is all tail. A subclass calls `__init__` with the first rows of the file, then `read_tail`.
    """

    def __init__(self, layout: TableLayout, head: Sequence[Row], format_description: str) -> None:
        header = layout.header
        self.name = layout.path
        self.format = format_description
        self.header_row = header.line
        self.layout = layout
        self.row_log = RowLog()
        self.file_notes: list[str] = []
        self.sample = self.select_body(head)  # the rows from which column formats are inferred
        self.head_records: list[Row] = []
        self.tail_records: list[Row] = []
        self._formats: dict[int, ColumnFormat] = {}
        self._selected_sample: list[Row] = []
        self._is_empty: dict[int, bool] = {}
        self.set_column_names(header.names)
        last_candidate_line = header.last_line + _MAX_HEADER_DISTANCE
        self._header_candidates = [row for row in head[:HEAD_ROWS] if header.line != row[0] <= last_candidate_line]
        first_table_line = header.line or header.last_line + 1
        preamble_lines = [line for line, cells in head if line < first_table_line and any(cells)]
        self.row_log.add(_("Skipped above the header"), *preamble_lines)
        if header.units_row:
            line, units = header.units_row
            self.file_notes.append(
                _("Skipped as units: row {row} ({units}).", row=line, units=format_list(filter(None, units)))
            )
        subtotal_labels = self._create_detector().find_subtotal_labels(self._drop_skipped_rows(self.sample))
        self.layout = replace(layout, subtotal_labels=subtotal_labels)

    @abstractmethod
    def sum_head_and_middle(self, column: int) -> ColumnSums:
        """Return the sums of a column over the records before the tail."""

    def select_body(self, rows: Sequence[Row]) -> list[Row]:
        """Return the rows below the header, up to `last_row`."""
        first_line = self.layout.header.last_line + 1
        last_line = self.layout.settings.last_row or math.inf
        return [row for row in rows if first_line <= row[0] <= last_line]

    def read_tail(self, tail: Sequence[Row]) -> None:
        """Extract the records from the last rows of the file, and remove summary rows at both ends of the table."""
        tail = self.select_body(tail)
        outdated_columns = list(self._formats)  # inferred before a subclass extended the sample
        detector = self._create_detector()
        summary_lines, footnote_lines = detector.find_footer(self._drop_skipped_rows(tail))
        self.row_log.add(SKIPPED_SUMMARY, *summary_lines)
        self.row_log.add(SKIPPED_COMMENT, *footnote_lines)
        footer_lines = {*summary_lines, *footnote_lines}
        rows_above_footer = (row for row in tail if row[0] not in footer_lines)
        self.tail_records = list(self.layout.iter_records(rows_above_footer, self.row_log))
        leading_records = self.head_records or self.tail_records
        if detector.starts_with_total(leading_records, self.tail_records):
            line, _cells = leading_records.pop(0)
            self.row_log.add(SKIPPED_SUMMARY, line)
        self.record_count = len(self.head_records) + len(self.tail_records)

        # Formats are inferred again, from records only, unless they were inferred from the same rows.
        rows_before_tail = [row for row in self.sample if not tail or row[0] < tail[0][0]]
        records = [*self.layout.iter_records(rows_before_tail), *self.tail_records]
        for column in outdated_columns if records == self.sample else list(self._formats):
            del self._formats[column]
        self.sample = records

        if last_row := self.layout.settings.last_row:
            self.file_notes.append(_("Nothing below row {row} is read.", row=last_row))
        unnamed_columns = [column for column, name in enumerate(self.layout.header.names) if not name]
        skipped_columns = [column + 1 for column in unnamed_columns if any(self._sample_cells(column))]
        if skipped_columns:
            self.file_notes.append(
                _("Skipped for want of a name: column {places}.", places=format_list(skipped_columns))
            )

    def get_kind(self, name: str) -> ColumnKind | None:
        column = self.get_column_index(name)
        return None if self._is_empty_column(column) else self._get_format(column).kind

    def is_temporal(self, name: str) -> bool:
        return self._get_format(self.get_column_index(name)).is_temporal

    def get_notes(self, request: ColumnRequest) -> list[str]:
        column_notes = [note for parser in self._build_parsers(request) for note in parser.get_notes(request)]
        return [*self.row_log.format_notes(), *self.file_notes, *column_notes]

    def find_header_candidate(self, name: str) -> int | None:
        return next((line for line, cells in reversed(self._header_candidates) if name in cells), None)

    def infer_notation_from(self, request: ColumnRequest, select: Callable[[Block], Array]) -> None:
        if not self.sample:
            return
        parsers = self._build_parsers(request)
        [block] = RowChunk(self.sample, parsers, request).decode(None)
        self._selected_sample = list(compress(self.sample, select(block)))
        self._formats = {parser.index: parser.format for parser in parsers}

    def release_sample(self) -> None:
        for column in self.column_indices.values():
            self._get_format(column)
            self._is_empty_column(column)
        self.sample = []
        self._header_candidates = []

    def _create_detector(self) -> SummaryRowDetector:
        layout = self.layout
        return SummaryRowDetector(
            layout.header, layout.settings.totals, self.name, self._parse_cell, self.sum_head_and_middle
        )

    def _drop_skipped_rows(self, rows: Sequence[Row]) -> list[Row]:
        skip_rows = self.layout.settings.skip_rows
        return [row for row in rows if row[0] not in skip_rows] if skip_rows else list(rows)

    def _sample_cells(self, column: int) -> list[str]:
        return [cells[column] for _line, cells in self.sample if column < len(cells)]

    def _get_format(self, column: int) -> ColumnFormat:
        def iter_other_cells() -> Iterator[str]:
            return (cell for _line, cells in self.sample for index, cell in enumerate(cells) if index != column)

        if column in self._formats:
            return self._formats[column]
        layout = self.layout
        name = get_cell(layout.header.names, column)
        cells = self._sample_cells(column)
        column_format = infer_column_format(name, cells, layout.settings, iter_other_cells, layout.delimiter)
        selected_cells = [row[column] for _line, row in self._selected_sample]
        if any(map(is_number_or_date, selected_cells)):
            selected_format = infer_column_format(name, selected_cells, layout.settings, list, layout.delimiter)
            column_format = column_format.override_notation(selected_format)
        self._formats[column] = column_format
        return column_format

    def _is_empty_column(self, column: int) -> bool:
        if column not in self._is_empty:
            missing_cells = MISSING_MARKERS | self.layout.settings.na_values.texts
            self._is_empty[column] = missing_cells.issuperset(self._sample_cells(column))
        return self._is_empty[column]

    def _parse_cell(self, column: int, cell: str) -> ParsedNumber | None:
        if isinstance(cell, NativeNumber):  # avoids inferring the format
            return parse_number(cell, ".")
        return parse_number(cell, self._get_format(column).decimal_mark or ".")

    def _build_parsers(self, request: ColumnRequest) -> list[ColumnParser]:
        columns = {name: self.get_column_index(name) for name in get_requested_names(request)}
        return [ColumnParser(name, column, self._get_format(column)) for name, column in columns.items()]
