"""Decode a byte range of a large text file: with Polars if it is regular, and row by row otherwise."""

from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from steelyard.data.block_cache import block_cache
from steelyard.data.readers.cell_parsing.column_parser import ColumnParser
from steelyard.data.readers.encoding import decode_line
from steelyard.data.readers.layout.grid import RowChunk
from steelyard.data.readers.layout.rows import TableLayout
from steelyard.data.readers.layout.shape import Row
from steelyard.data.readers.source import LazyChunk
from steelyard.data.readers.storage import Storage, open_stream
from steelyard.data.readers.text.splitting import split_rows
from steelyard.data.table import Block, ColumnRequest, Labels, get_rows_per_block
from steelyard.forking import check_polars_threads
from steelyard.frozen import FrozenDataclass
lazy from steelyard.data.readers.cell_parsing.bulk import can_parse_with_polars, encode_series, parse_series_into
lazy from steelyard.data.readers.text.regularity import are_regular_labels, has_valid_quoting, scan_regular_rows

_QUOTE_SAMPLE_BYTES = 1 << 19
_MAX_PREPARSED_LEVELS = 4096  # of a text column in one span


class TextPosition(NamedTuple):
    """The start of a line."""

    offset: int
    line: int


class TextSpan(FrozenDataclass):
    start: TextPosition
    end: TextPosition
    record_count: int
    is_regular: bool = False


class LineReader:
    """A cursor over the lines of a file. `offset` and `line` always locate the next unread line."""

    def __init__(self, storage: Storage, start: TextPosition) -> None:
        self._storage = storage
        self.offset, self.line = start

    @property
    def position(self) -> TextPosition:
        return TextPosition(self.offset, self.line)

    def iter_lines(self) -> Iterator[str]:
        for raw_line in open_stream(self._storage, self.offset):
            self.offset += len(raw_line)
            self.line += 1
            yield decode_line(raw_line, self.line - 1, self._storage.name).rstrip("\r\n") + "\n"

    def iter_rows(self, end_offset: int, delimiter: str) -> Iterator[Row]:
        """Yield the rows that start before `end_offset`."""
        if self.offset >= end_offset:
            return
        for row in split_rows(self.iter_lines(), delimiter, self.line, self._storage.name):
            yield row
            if self.offset >= end_offset:
                return


def iter_span_records(storage: Storage, layout: TableLayout, span: TextSpan) -> Iterator[Row]:
    return layout.iter_records(LineReader(storage, span.start).iter_rows(span.end.offset, layout.delimiter))


class SpanChunk(LazyChunk):
    layout: TableLayout
    span: TextSpan
    parsers: Sequence[ColumnParser]
    request: ColumnRequest
    preparsed_key: str  # the cache key of the spans that were parsed during indexing
    slow_to_decode = True

    @property
    def record_count(self) -> int:
        return self.span.record_count

    def decode(self, source_name: str | None) -> Iterator[Block]:
        step = get_rows_per_block(len(self.parsers))
        block = self._decode_regular(source_name) if self.span.is_regular else None
        if block is not None:
            for start in range(0, len(block), step):
                yield block.take(slice(start, start + step))
            return
        for records in batched(iter_span_records(self.storage, self.layout, self.span), step, strict=False):
            yield from RowChunk(records, self.parsers, self.request).decode(source_name)

    def _decode_regular(self, source_name: str | None) -> Block | None:
        """Decode with Polars. Return None if it fails or finds a different number of records."""
        span = self.span
        first_line = span.start.line
        columns = {parser.index for parser in self.parsers}
        block = Block(range(first_line, first_line + span.record_count), source=source_name)
        if self._read_preparsed(block):
            return block
        data = self.storage.read(span.start.offset, span.end.offset)
        has_multiline_cells = span.end.line - first_line != span.record_count
        if has_multiline_cells and (regular_rows := scan_regular_rows(data, self.layout)):
            block.rows = first_line + np.concatenate([[0], regular_rows.last_lines[:-1] + 1])
        if not self.parsers:
            return block
        # Polars accepts a point as a decimal mark even with decimal_comma=True.
        has_point = b"." in data
        decimal_comma = not has_point and any(parser.format.decimal_mark == "," for parser in self.parsers)
        float_columns = self._select_float_columns(has_point=has_point, decimal_comma=decimal_comma)
        frame = _read_frame(data, self.layout, columns, float_columns, decimal_comma)
        if frame is None:
            frame = _read_frame(data, self.layout, columns)
        if frame is None or frame.height != span.record_count:
            return None
        for parser in self.parsers:
            series = frame[str(parser.index)]
            if series.dtype == pl.String:
                parse_series_into(block, parser, self.request, series)
            else:
                block.numbers[parser.name] = series.to_numpy()
        return block

    def _read_preparsed(self, block: Block) -> bool:
        """Fill `block` from the parse that indexed the span. Return False if that does not serve the request."""
        # A pass that only finds the levels of categories precedes the one that reads most columns.
        is_preliminary = self.request.labels and 2 * len(self.parsers) <= self.layout.row_width
        preparsed = (block_cache.get if is_preliminary else block_cache.pop)(self.preparsed_key, self.span.start.offset)
        if not preparsed:
            return False
        numbers, labels = preparsed[0].numbers, preparsed[0].labels
        float_columns = self._select_float_columns(has_point=True, decimal_comma=False)
        if not all(parser.index in float_columns or str(parser.index) in labels for parser in self.parsers):
            return False
        for parser in self.parsers:
            if text := labels.get(str(parser.index)):
                parser.parse_into(block, self.request, text.levels, text.codes)
            else:
                block.numbers[parser.name] = numbers[str(parser.index)]
        return True

    def _select_float_columns(self, *, has_point: bool, decimal_comma: bool) -> set[int]:
        """Return the requested columns that Polars can parse directly as floats."""
        return {
            parser.index
            for parser in self.parsers
            if not parser.needs_text(self.request)
            and can_parse_with_polars(parser.format, has_point=has_point, decimal_comma=decimal_comma)
        }


def preparse_span(data: bytes, layout: TableLayout, text_columns: Collection[int] = ()) -> Block | None:
    """Parse `text_columns` as labels and all others as floats, keyed by column index.

    Success proves `data` regular; otherwise return None.
    """
    columns = range(layout.row_width)
    if data.startswith((b"\n", b"\r")) or not data.endswith(b"\n"):
        return None
    # Without quote handling, a later quote is rejected, and each line is one row, which is null if it is blank.
    has_quotes, byte_values = b'"' in data[:_QUOTE_SAMPLE_BYTES], np.frombuffer(data, np.uint8)
    frame = _read_frame(data, layout, columns, set(columns).difference(text_columns), has_quotes=has_quotes)
    if frame is None or any(series.has_nulls() for series in frame):
        return None
    if has_quotes and frame.height != np.count_nonzero(byte_values == ord("\n")):
        return None
    quotes = np.flatnonzero(byte_values == ord('"')) if has_quotes and text_columns else None
    if quotes is not None and not has_valid_quoting(byte_values, quotes, ord(layout.delimiter)):
        return None
    block = Block(range(frame.height))
    for column, series in enumerate(frame):
        if column not in text_columns:
            block.numbers[series.name] = series.to_numpy()
            continue
        cells, codes = encode_series(series)
        if len(cells) > _MAX_PREPARSED_LEVELS or not are_regular_labels(cells, layout):
            return None
        block.labels[series.name] = Labels(codes, [cell.strip() for cell in cells])
    return block


def _read_frame(
    data: bytes,
    layout: TableLayout,
    columns: Collection[int],
    float_columns: Collection[int] = (),
    decimal_comma: bool = False,
    has_quotes: bool | None = None,
) -> pl.DataFrame | None:
    """Read `columns` as strings, except `float_columns`. Return None on a parse error."""
    schema = {str(column): pl.Float64 if column in float_columns else pl.String for column in range(layout.row_width)}
    if has_quotes is None:
        has_quotes = b'"' in data
    check_polars_threads()
    try:
        return pl.read_csv(
            data,
            has_header=False,
            separator=layout.delimiter,
            schema=schema,
            columns=sorted(columns) if len(columns) < layout.row_width else None,
            decimal_comma=decimal_comma,
            quote_char='"' if has_quotes else None,  # parsing is faster without quote handling
        )
    except pl.exceptions.PolarsError:
        return None
