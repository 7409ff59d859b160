"""Locate the header: the row that starts the longest run of records among the first rows of a file."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from steelyard.data.readers.cell_parsing.scalars import is_number_or_date, is_unit, is_word, parse_number
from steelyard.data.readers.layout.shape import (
    Row,
    TableShape,
    count_nonempty,
    get_cell,
    infer_shape,
    is_annotation,
    is_comment,
)
from steelyard.data.readers.options import ReaderSettings, format_option
from steelyard.data.readers.source import check_column_count
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

HEAD_ROWS = 300  # the number of leading rows from which the layout is inferred
_MIN_HEAD_ROWS = 30
_MAX_HEAD_CELLS = 20_000
_MIN_RUN_RECORDS = 3  # fewer may be properties such as "Temperature,25"
_MAX_REPEATED_TITLES = 5
_HORIZONTAL_RULE = re.compile(r"[-—=_:+/]*")
_UNITS_LABEL_OR_DATE_FORMAT = re.compile(r"units?:?|单位|einheit|[ymdhs/.: -]{5,}", re.IGNORECASE)
_AXIS_LABEL = re.compile(r"(time|wavelength|cycle|temperature|时间|波长)( ?[(\[].*)?:?", re.IGNORECASE)


class TableHeader(FrozenDataclass):
    line: int  # 0 if the table has no header
    last_line: int  # the last line above the records
    cells: list[str]
    names: list[str]  # "" for an unnamed column
    shape: TableShape
    units_row: Row | None = None
    adjacent_rows: Sequence[list[str]] = ()  # the titles and units that a page break repeats with the header

    @property
    def numeric_columns(self) -> frozenset[int]:
        return self.shape.numeric_columns

    @property
    def named_columns(self) -> list[int]:
        return [index for index, name in enumerate(self.names) if name]


@dataclass(slots=True)
class _Run:
    """A row that may be a header, and the number of records between it and the next such row."""

    index: int
    cells: list[str]
    record_count: int = 0


def find_header(head: Sequence[Row], settings: ReaderSettings, path: str) -> TableHeader:
    """Return the header that `settings.header_row` selects, or else that of the longest run of records in `head`."""
    last_line = settings.last_row or math.inf
    rows = [(line, cells) for line, cells in head if any(cells) and line <= last_line]
    if settings.skip_rows:
        rows = [(line, cells) for line, cells in rows if line not in settings.skip_rows]
    if not rows:
        raise InputError(_("{source} is empty. Give a table with a header row and records below it.", source=path))
    column_count = max(len(cells) for _line, cells in rows)
    check_column_count(column_count, path)
    row_limit = min(HEAD_ROWS, max(_MAX_HEAD_CELLS // column_count, _MIN_HEAD_ROWS))
    sample = [(line, cells) for line, cells in rows if line >= (settings.header_row or 0)][:row_limit]
    shape = infer_shape(sample or rows[:1], settings.na_values.texts)
    if settings.header_row == 0:
        return _generate_header(rows, shape)
    if settings.header_row and (not sample or sample[0][0] != settings.header_row):
        raise InputError(
            _(
                "header_row is {row}, but row {row} of {source} is empty. Rows count from 1.",
                row=settings.header_row,
                source=path,
            )
        )
    index = 0 if settings.header_row else _find_longest_run(sample, shape, path)
    line, cells = sample[index]
    names = _extract_names(sample, index)
    body = sample[index + 1 :]
    has_units = body and (_is_units_row(body[0][1], shape) or _is_axis_row(body, names, shape, settings, path))
    units_row = body[0] if has_units else None
    titles = [title for _line, title in sample[:index][-_MAX_REPEATED_TITLES:] if not shape.count_values(title)]
    adjacent_rows = [*titles, units_row[1]] if units_row else titles
    return TableHeader(line, units_row[0] if units_row else line, cells, names, shape, units_row, adjacent_rows)


def _generate_header(rows: Sequence[Row], shape: TableShape) -> TableHeader:
    """Name the columns of a table that has no header, and starts after any notes."""
    preamble = list(takewhile(lambda row: shape.is_note(row[1], is_set_off=True), rows[:-1]))
    while preamble and shape.count_values(preamble[-1][1]) and not shape.is_note(preamble[-1][1], is_set_off=False):
        preamble.pop()  # it may be a record such as "QC,2.5"
    column_count = max((len(cells) for _line, cells in rows[len(preamble) :] if not is_comment(cells)), default=1)
    names = [f"column{index + 1}" for index in range(column_count)]
    return TableHeader(0, preamble[-1][0] if preamble else 0, [""] * column_count, names, shape)


def _find_longest_run(rows: Sequence[Row], shape: TableShape, path: str) -> int:
    """Return the index of the row that heads the most records. Raise `InputError` if another table competes."""
    runs = [_Run(0, rows[0][1])]
    for index, ((previous_line, _cells), (line, cells)) in enumerate(pairwise(rows), 1):
        follows_blank = line > previous_line + 1
        if runs[-1].record_count and shape.is_record(cells):  # the common case, which cannot start a run
            runs[-1].record_count += 1
        elif _starts_run(index, cells, runs[-1], shape, follows_blank=follows_blank) and (
            follows_blank or not _is_noisy_record(rows, index, runs[-1], shape)
        ):
            runs.append(_Run(index, cells))
        elif shape.is_record(cells):
            runs[-1].record_count += 1
    longest = max(runs, key=lambda run: (run.record_count, shape.fits_width(run.cells)))
    for run in runs:
        shares_names = not set(shape.find_words(run.cells)).isdisjoint(longest.cells)
        is_later_table = run.index > longest.index and len(set(shape.find_words(run.cells))) > 1
        if run is not longest and run.record_count and (shares_names or is_later_table):
            second_index = max(run.index, longest.index)
            raise build_second_table_error(rows[second_index][0], rows[second_index - 1][0], path)
    if all(is_number_or_date(cell) for cell in longest.cells if cell):
        raise InputError(
            _(
                "{source} begins with numbers, not with column names. Add a header row, or pass {none} to name the "
                "columns column1, column2 and so on, or {first} if those numbers are the names.",
                source=path,
                none=format_option("header_row", 0),
                first=format_option("header_row", rows[longest.index][0]),
            )
        )
    return longest.index


def _starts_run(index: int, cells: list[str], run: _Run, shape: TableShape, *, follows_blank: bool) -> bool:
    """Whether the row at `index` is a better header for the rows below it than the row that starts `run`."""
    header = run.cells
    if cells == header or not shape.fits_width(cells):
        return False
    is_heading = shape.is_heading(cells)
    if run.record_count and not is_heading:
        return False
    if is_comment(cells):  # the last comment of a preamble may name the columns
        return is_heading and is_comment(header) and not run.record_count
    if not shape.fits_width(header):
        is_title = follows_blank or count_nonempty(header) == 1 or any(map(is_word, cells))
        return is_heading or (is_title and not run.record_count)
    last_named_column = max(column for column, name in enumerate(header) if name)
    is_wider = any(get_cell(cells, column) for column in shape.columns if column > last_named_column)
    has_distinct_words = len(set(shape.find_words(cells))) > 1  # unlike a record of "No Peak,No Peak"
    if run.record_count:
        is_separate = follows_blank and (has_distinct_words or run.record_count < _MIN_RUN_RECORDS)
        return is_wider or is_separate
    if is_annotation(header):
        return is_heading or not shape.count_values(cells) or (is_wider and any(map(is_word, cells)))
    is_title = len(header) > shape.width or (shape.width == 1 and " " in header[0] and " " not in cells[0])
    is_units = index == run.index + 1 and _is_units_row(cells, shape)
    return is_heading and (is_title or follows_blank or (not is_units and (is_wider or has_distinct_words)))


def _is_noisy_record(rows: Sequence[Row], index: int, run: _Run, shape: TableShape) -> bool:
    """Whether the row at `index` is a record of `run`, although it has words such as "failed" for numbers.

    Unlike a header, it has a number, or a cell that recurs in its column, or follows a record of only words.
    """
    header, cells, previous_cells = run.cells, rows[index][1], rows[index - 1][1]
    is_complete_header = count_nonempty(header) >= len(shape.columns) and not is_annotation(header)
    if len(header) != len(cells) or not is_complete_header or shape.count_values(header):
        return False
    is_below_record = index > run.index + 1 and len(previous_cells) == len(cells) and shape.fits_width(previous_cells)
    if shape.count_values(cells) or (is_below_record and not shape.count_values(previous_cells)):
        return True
    return any(
        any(cell and cell == other for cell, other in zip(cells, row, strict=False))
        and (not shape.is_heading(row) or (is_below_record and distance == 1))
        for distance, (_line, row) in enumerate(rows[index + 1 :], 1)
    )


def _extract_names(rows: Sequence[Row], header_index: int) -> list[str]:
    line, cells = rows[header_index]
    names = [" ".join(cell.split()) for cell in cells]
    if not names[0].startswith("# of"):
        names[0] = names[0].removeprefix("# ")
    if header_index == 0:
        return names
    upper_line, upper_cells = rows[header_index - 1]
    if upper_line == line - 1 and count_nonempty(upper_cells) > 1 and not is_comment(upper_cells):
        # A name that is merged across both rows of a two-row header is stored in the upper row.
        return [name or get_cell(upper_cells, index) for index, name in enumerate(names)]
    return names


def _is_units_row(cells: Sequence[str], shape: TableShape) -> bool:
    if not shape.na_values.isdisjoint(filter(None, cells)):
        return False
    if all(map(_HORIZONTAL_RULE.fullmatch, cells)):
        return True
    unit_columns = {index for index, cell in enumerate(cells) if is_unit(cell)}
    return not unit_columns.isdisjoint(shape.numeric_columns) and all(
        index in unit_columns
        or _HORIZONTAL_RULE.fullmatch(cell)
        or _UNITS_LABEL_OR_DATE_FORMAT.fullmatch(cell)
        or ((index in shape.numeric_columns or not cells[0]) and is_word(cell))
        for index, cell in enumerate(cells)
    )


def _is_axis_row(
    body: Sequence[Row], names: Sequence[str], shape: TableShape, settings: ReaderSettings, path: str
) -> bool:
    """Whether the first row of `body` continues the header with each column's read time or wavelength.

    Such a row fits the numeric columns. It differs in lacking a label that every record has.
    """
    (line, cells), *records = body
    label_columns = (column for column in shape.columns if column not in shape.numeric_columns)
    empty_columns = [column for column in label_columns if not get_cell(cells, column)]
    if not any(
        all(get_cell(row, column) for _line, row in records if shape.is_record(row)) for column in empty_columns
    ):
        return False
    words = [(column, cell) for column, cell in enumerate(cells) if is_word(cell)]
    if any(get_cell(record, column) == word for column, word in words for _line, record in records):
        return False
    if any(_AXIS_LABEL.fullmatch(word) for _column, word in words):
        return True
    numbers = [parse_number(cell, ".") or parse_number(cell, ",") for cell in cells]
    values = [number.to_float() for number in numbers if number]
    stems = {re.sub(r"[\d.]+", "", name) for name, number in zip(names, numbers, strict=False) if number}
    if settings.totals != "keep" and len(stems) == 1 and len(values) > 1 and values == sorted(set(values)):
        raise InputError(
            _(
                "Row {row} of {source} has no label, and may be a second header row of times or wavelengths. Pass "
                "{skip} to skip it, or {keep} if it is a record.",
                row=line,
                source=path,
                skip=format_option("skip_rows", [line]),
                keep=format_option("totals", "keep"),
            )
        )
    return False


def build_second_table_error(header_line: int, first_table_end: int, path: str) -> InputError:
    return InputError(
        _(
            "A second table begins in row {row} of {source}. Pass {first} for the first, {second} for the "
            "second, or {both} to read them as one.",
            row=header_line,
            source=path,
            first=format_option("last_row", first_table_end),
            second=format_option("header_row", header_line),
            both=format_option("skip_rows", [header_line]),
        )
    )
