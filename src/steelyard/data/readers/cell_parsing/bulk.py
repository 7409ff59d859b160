"""Vectorized parsing of Polars string columns in the most common formats.

Each fast path returns the same values as `ColumnParser`, or None if it does not apply. They take a half to a third of
the CPU time of parsing each distinct cell.
"""

import numpy as np
lazy import polars as pl

from steelyard.data.readers.cell_parsing.column_format import ColumnFormat
from steelyard.data.readers.cell_parsing.column_parser import ColumnParser
from steelyard.data.readers.cell_parsing.scalars import MISSING_MARKERS
from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError

_TIMESTAMP_PATTERN = r"^[0-9/.-]{6,10}[T ]([01]?[0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?$"
_MICROSECONDS_PER_DAY = 86_400e6


def can_parse_with_polars(column_format: ColumnFormat, *, has_point: bool, decimal_comma: bool) -> bool:
    """Whether Polars' float parser agrees with `column_format`. `has_point` is whether the text contains a point."""
    if not column_format.accepts_bare_numbers:
        return False
    if decimal_comma:
        return column_format.decimal_mark == ","
    return column_format.accepts_float_literals or not has_point


def parse_series_into(block: Block, parser: ColumnParser, request: ColumnRequest, series: pl.Series) -> None:
    """Parse a string `series` and add it to `block`."""
    series = series.fill_null("")
    if not parser.needs_text(request):
        series = series.str.strip_chars()
        if na_values := parser.format.na_values:
            series = series.set(series.is_in(na_values), "")
        is_date = parser.format.kind == "date"
        fast_paths = [_parse_timestamps] if is_date else [_parse_bare_numbers, _parse_formatted_numbers]
        for parse in fast_paths:
            numbers = parse(parser, series)
            if numbers is not None:
                block.numbers[parser.name] = numbers
                return
    _parse_distinct_cells(block, parser, request, series)


def encode_series(series: pl.Series) -> tuple[list[str], Array]:
    """Return the distinct cells of a string `series` without nulls, as they are written, and each row's index."""
    distinct_cells = series.unique(maintain_order=True)
    return distinct_cells.to_list(), series.cast(pl.Enum(distinct_cells)).to_physical().to_numpy()


def _parse_distinct_cells(block: Block, parser: ColumnParser, request: ColumnRequest, series: pl.Series) -> None:
    distinct_cells, codes = encode_series(series)
    # A line break in a quoted cell becomes a line feed, as it does when the file is read row by row.
    cells = [cell.strip().replace("\r\n", "\n") for cell in distinct_cells]
    parser.parse_into(block, request, cells, codes)


def _parse_bare_numbers(parser: ColumnParser, series: pl.Series) -> Array | None:
    """Parse numbers without thousands separators or symbols."""
    has_point = bool(series.str.contains(".", literal=True).any())
    decimal_comma = parser.format.decimal_mark == "," and not has_point
    if not can_parse_with_polars(parser.format, has_point=has_point, decimal_comma=decimal_comma):
        return None
    literals = series.str.replace(",", ".", literal=True) if decimal_comma else series
    numbers = literals.cast(pl.Float64, strict=False)
    unparsed_cells = series.filter(numbers.is_null())
    return numbers.to_numpy() if unparsed_cells.is_in(MISSING_MARKERS).all() else None


def _parse_formatted_numbers(parser: ColumnParser, series: pl.Series) -> Array | None:
    """Parse numbers with thousands separators or percent signs."""
    decimal_mark = parser.format.decimal_mark
    symbol = parser.format.symbol
    if decimal_mark is None or symbol not in ("", "%"):
        return None
    thousands_mark = "," if decimal_mark == "." else "."
    pattern = rf"^-?([0-9]+|[1-9][0-9]{{0,2}}([{thousands_mark}][0-9]{{3}})+)([{decimal_mark}][0-9]+)?{symbol}$"
    if not (series.str.contains(pattern) | series.is_in(MISSING_MARKERS)).all():
        return None
    literals = series.str.replace_many([thousands_mark, decimal_mark, "%"], ["", ".", "e-2"])
    return literals.cast(pl.Float64, strict=False).to_numpy()


def _parse_timestamps(parser: ColumnParser, series: pl.Series) -> Array | None:
    """Parse each distinct date once, and add the times of day, which are mostly distinct, as a vector."""
    if not series.str.contains(_TIMESTAMP_PATTERN).all():
        return None
    dates, times = series.str.replace("T", " ", literal=True).str.split_exact(" ", 1).struct.unnest()
    date_block = Block(range(len(series)))
    try:
        _parse_distinct_cells(date_block, parser, ColumnRequest((parser.name,)), dates)
    except InputError:
        return None  # the general path reports the whole cell and its row
    time_fields = times.str.split_exact(":", 2).struct.unnest()
    hours, minutes, seconds = time_fields.cast(pl.Float64).fill_null(0).to_numpy().T
    microseconds = date_block.numbers[parser.name] * _MICROSECONDS_PER_DAY
    microseconds += np.round((3600 * hours + 60 * minutes + seconds) * 1e6)
    if np.abs(microseconds).max() < 2**53:  # integers in this range are exact in float64
        return np.asarray(microseconds / _MICROSECONDS_PER_DAY)
    return None
