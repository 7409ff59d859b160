"""Open delimited text. A small file is held in memory; a large one is indexed into spans that are decoded on demand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np

from steelyard.data.block_cache import block_cache
from steelyard.data.progress import track_progress
from steelyard.data.readers.cell_parsing.column_format import parse_float_literals
from steelyard.data.readers.cell_parsing.column_parser import ColumnParser
from steelyard.data.readers.layout.grid import GridSource, RowChunk, split_into_chunks
from steelyard.data.readers.layout.header import HEAD_ROWS
from steelyard.data.readers.layout.rows import infer_layout
from steelyard.data.readers.layout.shape import Row
from steelyard.data.readers.layout.summary_rows import MAX_SUMMED_COLUMNS, ColumnSums
from steelyard.data.readers.options import SPACE, ReaderSettings
from steelyard.data.readers.source import FileChunk
from steelyard.data.readers.storage import Storage, find_line_start, split_byte_range
from steelyard.data.readers.text.spans import (
    LineReader,
    SpanChunk,
    TextPosition,
    TextSpan,
    iter_span_records,
    preparse_span,
)
from steelyard.data.readers.text.splitting import describe_delimiter, detect_delimiter, parse_sep_directive
from steelyard.data.table import ColumnRequest
from steelyard.data.threads import map_on_threads
from steelyard.errors import InputError
from steelyard.i18n import _
lazy from steelyard.data.readers.text.regularity import scan_regular_rows

MAX_IN_MEMORY_BYTES = 1 << 20  # up to this size, parsing row by row is faster than importing Polars
SPAN_BYTES = 1 << 24
MIN_EDGE_BYTES = 1 << 15  # an edge is the head or the tail of the file
_MIN_EDGE_ROWS = 40
_MAX_PREPARSED_TEXT_SHARE = 1 / 3  # of the columns
_SAMPLED_SPANS = 16
_SAMPLED_ROWS_PER_SPAN = 20


class DelimitedSource(GridSource):
    def __init__(self, storage: Storage, settings: ReaderSettings, preceding_bytes: int) -> None:
        """`preceding_bytes` is the total size of the table's earlier files."""
        self._storage = storage
        self._spans: list[TextSpan] = []
        self._preparsed_key = block_cache.create_key(self)
        self._column_sums: dict[int, ColumnSums] = {}
        in_memory = preceding_bytes + storage.size <= MAX_IN_MEMORY_BYTES
        delimiter, start, edge_bytes, quotes_first_cell = sniff_dialect(storage, settings)
        reader = LineReader(storage, start)
        head = list(reader.iter_rows(storage.size if in_memory else edge_bytes, delimiter))
        layout = infer_layout(head, settings, storage.name, delimiter, quotes_first_cell=quotes_first_cell)
        super().__init__(layout, head, describe_delimiter(delimiter))
        end_offset = self._find_line_end(settings.last_row, reader.position) if settings.last_row else storage.size
        if end_offset - reader.offset <= 2 * edge_bytes:  # too short to have a middle
            tail = [*head, *reader.iter_rows(end_offset, delimiter)]
            self.sample = self.select_body(tail)
            head = []
            head_end = tail_start = start
        else:
            self.head_records = list(self.layout.iter_records(self.select_body(head), self.row_log))
            head_end = reader.position
            self._index_spans(reader, find_line_start(storage, end_offset - edge_bytes), preceding_bytes)
            tail_start = reader.position
            tail = list(reader.iter_rows(end_offset, delimiter))
            self.sample += self._sample_spans()
        self.read_tail(tail)
        self.record_count += sum(span.record_count for span in self._spans)
        if not in_memory:
            head_span = TextSpan(start, head_end, len(self.head_records))
            tail_span = TextSpan(tail_start, reader.position, len(self.tail_records))
            self._spans = [head_span, *self._spans, tail_span]
            self._release_edge_records(head + tail)

    def get_chunks(self, request: ColumnRequest) -> Sequence[FileChunk]:
        parsers = self._build_parsers(request)
        if self._spans:
            return [self._build_chunk(span, parsers, request) for span in self._spans]
        return split_into_chunks(self.tail_records, parsers, request)

    def sum_head_and_middle(self, column: int) -> ColumnSums:
        if not self._spans:
            return ColumnSums()
        if not self._column_sums:
            self._column_sums = self._sum_numeric_columns()
        return self._column_sums[column]

    def _build_chunk(self, span: TextSpan, parsers: Sequence[ColumnParser], request: ColumnRequest) -> FileChunk:
        return SpanChunk(self._storage, self.layout, span, parsers, request, self._preparsed_key)

    def _release_edge_records(self, edge_rows: Sequence[Row]) -> None:
        """Free the head and tail. Their other rows join `skip_rows`, so that any worker can decode them as spans."""
        record_lines = {line for line, _cells in self.head_records + self.tail_records}
        other_lines = {line for line, _cells in edge_rows} - record_lines
        settings = self.layout.settings
        self.layout = replace(self.layout, settings=replace(settings, skip_rows=settings.skip_rows | other_lines))
        self.head_records = []
        self.tail_records = []

    def _find_line_end(self, line: int, start: TextPosition) -> int:
        """Return the offset just after `line`, searching forward from `start`."""
        offset = start.offset
        remaining_lines = line + 1 - start.line
        while remaining_lines > 0 and (data := self._storage.read(offset, offset + SPAN_BYTES)):
            line_feeds = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            if len(line_feeds) >= remaining_lines:
                return offset + int(line_feeds[remaining_lines - 1]) + 1
            offset += len(data)
            remaining_lines -= len(line_feeds)
        return offset

    def _should_preparse(self, text_columns: set[int], table_bytes: int, head_bytes: int) -> bool:
        """Whether the file appears to be numbers and a few categories, which fit in the cache.

        Parsing such a file during indexing replaces the regularity scan, which saves about a third of the CPU time.
        """
        layout, rows = self.layout, [cells for _line, cells in self.head_records]
        decoded_head_bytes = 8 * layout.row_width * len(rows)
        numeric_cells = (cell for cells in rows[:10] for column, cell in enumerate(cells) if column not in text_columns)
        return (
            decoded_head_bytes * table_bytes <= block_cache.max_memory_bytes * head_bytes
            and len(layout.delimiter.encode()) == 1
            and layout.row_width == len(layout.header.names)
            and len(text_columns) <= _MAX_PREPARSED_TEXT_SHARE * layout.row_width
            and not (text_columns and (layout.delimiter == SPACE or layout.settings.totals == "skip"))
            and all(2 * len({cells[column] for cells in rows}) <= len(rows) for column in text_columns)
            and parse_float_literals(list(numeric_cells)) is not None
        )

    def _index_spans(self, reader: LineReader, end_offset: int, preceding_bytes: int) -> None:
        """Advance `reader` to `end_offset`, and record the line numbers and the record count of each span.

        Spans are scanned speculatively in parallel, on the assumption that no quoted cell crosses a boundary.
        """
        layout = self.layout
        text_columns = set(range(layout.row_width)).difference(layout.header.numeric_columns)
        preparse = self._should_preparse(text_columns, preceding_bytes + end_offset, reader.offset)

        def scan_range(byte_range: tuple[int, int]) -> tuple[int, int] | None:
            """Return the record count and the line count of a regular range, or None for an irregular one."""
            nonlocal preparse
            data = self._storage.read(*byte_range)
            if preparse and (block := preparse_span(data, layout, text_columns)):
                block_cache.put(self._preparsed_key, byte_range[0], [block], in_memory=True, on_disk=False)
                return len(block), len(block)
            preparse = False
            rows = scan_regular_rows(data, layout)
            return (len(rows.last_lines), rows.line_count) if rows else None

        byte_ranges = split_byte_range(self._storage, reader.offset, end_offset, SPAN_BYTES)
        scans = track_progress(
            map_on_threads(scan_range, byte_ranges), len(byte_ranges), _("Reading {path}", path=self.name)
        )
        for counts, (range_start, range_end) in zip(scans, byte_ranges, strict=True):
            start = reader.position
            if start.offset >= range_end:
                continue
            if start.offset != range_start:  # a quoted cell crossed the boundary
                counts = scan_range((start.offset, range_end))
            if counts:
                record_count, line_count = counts
                end = TextPosition(range_end, start.line + line_count)
                if layout.settings.skip_rows.isdisjoint(range(start.line, end.line)):
                    self._spans.append(TextSpan(start, end, record_count, is_regular=True))
                    self.row_log.add_record(end.line - 1)
                    reader.offset, reader.line = end
                    continue
            records = layout.iter_records(reader.iter_rows(range_end, layout.delimiter), self.row_log)
            if record_count := sum(1 for _record in records):
                self._spans.append(TextSpan(start, reader.position, record_count))

    def _sample_spans(self) -> list[Row]:
        """Sample the whole file, because in sorted data the cells that determine a format may be far from the ends."""
        rows: list[Row] = []
        for span in self._spans[:: len(self._spans) // _SAMPLED_SPANS + 1]:
            rows += islice(iter_span_records(self._storage, self.layout, span), _SAMPLED_ROWS_PER_SPAN)
        return rows

    def _sum_numeric_columns(self) -> dict[int, ColumnSums]:
        columns = sorted(self.layout.header.numeric_columns)[:MAX_SUMMED_COLUMNS]
        parsers = [ColumnParser(str(column), column, self._get_format(column)) for column in columns]
        spans = [None, *self._spans]
        results = map_on_threads(lambda span: self._sum_span(span, parsers), spans)
        sums_by_span = list(track_progress(results, len(spans), _("Checking {path} for totals", path=self.name)))
        sums_by_column = zip(*sums_by_span, strict=True)
        return {column: reduce(ColumnSums.merge, sums) for column, sums in zip(columns, sums_by_column, strict=True)}

    def _sum_span(self, span: TextSpan | None, parsers: Sequence[ColumnParser]) -> list[ColumnSums]:
        """Sum each column over `span`, or over the head if `span` is None."""
        request = ColumnRequest(tuple(parser.name for parser in parsers))
        chunk = self._build_chunk(span, parsers, request) if span else RowChunk(self.head_records, parsers, request)
        try:
            blocks = list(chunk.decode(None))
        except InputError:
            # The invalid column may never be requested, so it must not prevent summing the others.
            if len(parsers) == 1:
                return [ColumnSums()]
            return [self._sum_span(span, [parser])[0] for parser in parsers]
        return [
            ColumnSums.from_values(np.concatenate([block.numbers[parser.name] for block in blocks]))
            for parser in parsers
        ]


class _Dialect(NamedTuple):
    delimiter: str
    start: TextPosition  # after any `sep=` line
    edge_bytes: int  # the size of the head and of the tail
    quotes_first_cell: bool


def sniff_dialect(storage: Storage, settings: ReaderSettings) -> _Dialect:
    header_row = max(settings.header_row or 0, settings.skip_rows.count_leading())
    start = TextPosition(offset=0, line=1)
    lines = list(islice(LineReader(storage, start).iter_lines(), header_row + HEAD_ROWS))
    declared_delimiter = parse_sep_directive(lines[0]) if lines else None
    if declared_delimiter:
        start = TextPosition(find_line_start(storage, 1), line=2)
    numbered_lines = list(enumerate(lines, 1))[max(header_row - 1, 0) : settings.last_row]
    table_lines = [text for line, text in numbered_lines if line not in settings.skip_rows]
    delimiter = settings.delimiter or declared_delimiter or detect_delimiter(table_lines)
    max_line_length = max(map(len, lines), default=0)
    preamble_length = sum(map(len, lines[:header_row]))
    edge_bytes = max(MIN_EDGE_BYTES, _MIN_EDGE_ROWS * max_line_length) + preamble_length
    quoted_count = sum(text.startswith('"') for text in table_lines)
    return _Dialect(delimiter, start, edge_bytes, quotes_first_cell=2 * quoted_count > len(table_lines))
