"""Parse a column of text cells as numbers or labels, according to its `ColumnFormat`."""

import datetime
import math
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from steelyard.data.readers.cell_parsing.column_format import ColumnFormat, parse_float_literals
from steelyard.data.readers.cell_parsing.scalars import (
    ANY_ORDER,
    MISSING_MARKERS,
    UNCALCULATED,
    NativeNumber,
    ParsedNumber,
    is_spreadsheet_error,
    normalize_characters,
    parse_dates,
    parse_number,
)
from steelyard.data.readers.options import format_option
from steelyard.data.table import Array, Block, ColumnRequest, DeferredError, Labels, format_label
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, join_messages

_EPOCH = datetime.datetime(1970, 1, 1)
_ONE_DAY = datetime.timedelta(days=1)
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:([.,])([0-9]+))?")
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?", re.ASCII)


class _CellError(Exception):
    """A cell cannot be parsed. The handler knows its row, and calls `describe(cell, row)` for the message."""

    def __init__(self, describe: Callable[[str, str], str]) -> None:
        self.describe = describe


class ColumnParser(FrozenDataclass):
    """The parser for one column of one file."""

    name: str
    index: int
    format: ColumnFormat
    can_skip_rows: bool = True  # whether the source accepts `skip_rows`, so that an error may suggest it

    def needs_text(self, request: ColumnRequest) -> bool:
        """Whether `request` needs the text of the cells, and not only their float values."""
        return request.exact or self.name in request.labels

    def get_notes(self, request: ColumnRequest) -> Sequence[str]:
        if self.format.sole_marker and self.name not in request.numbers:
            return [_("Column {name} holds only {cell}.", name=self.name, cell=self.format.sole_marker)]
        return self.format.notes

    def parse_into(
        self, block: Block, request: ColumnRequest, cells: Sequence[str], codes: Array | None = None
    ) -> None:
        """Add this column to `block`. With `codes`, the column is dictionary-encoded: row i is `cells[codes[i]]`."""
        selection = slice(None) if codes is None else codes
        if na_values := self.format.na_values:
            cells = ["" if cell in na_values else cell for cell in cells]

        def parse_cells[T](parse: Callable[[str], T]) -> list[T]:
            values: list[T] = []
            errors: dict[int, DeferredError] = {}
            remaining_cells = iter(cells)
            while len(values) < len(cells):
                try:
                    values.extend(map(parse, remaining_cells))
                except _CellError as error:
                    cell_index = len(values)  # `extend` keeps the values that preceded the error
                    if not request.defer_errors:
                        row_index = cell_index if codes is None else np.argmax(codes == cell_index)
                        raise InputError(error.describe(cells[cell_index], block.format_row(row_index))) from None
                    errors[cell_index] = DeferredError(error.describe, cells[cell_index])
                    values.append(parse(""))
            if errors:
                cell_errors = np.array([errors.get(index) for index in range(len(cells))], dtype=object)
                block.cell_errors.append((self.name, cell_errors[selection]))
            return values

        if self.name in request.numbers:
            floats = None
            if self.format.kind == "date":
                floats = np.array(parse_cells(self._parse_days))
            elif self.format.accepts_float_literals and not request.exact:
                floats = parse_float_literals(cells)
            if floats is None:
                numbers = parse_cells(self._parse_number)
                floats = np.array([number.to_float() if number else math.nan for number in numbers])
                if request.exact:
                    literals = [number.literal if number else None for number in numbers]
                    block.literals[self.name] = np.array(literals, dtype=object)[selection]
            block.numbers[self.name] = floats[selection]
        if self.name in request.labels:
            code_by_label: dict[str, int] = {}
            label_codes = [
                code_by_label.setdefault(label, len(code_by_label)) if label else -1
                for label in parse_cells(self._parse_label)
            ]
            block.labels[self.name] = Labels(np.array(label_codes, dtype=np.int32)[selection], tuple(code_by_label))

    def _parse_number(self, cell: str) -> ParsedNumber | None:
        if cell in MISSING_MARKERS:
            return None
        decimal_mark = self.format.decimal_mark
        number = parse_number(cell, decimal_mark) if decimal_mark else self._parse_with_either_mark(cell)
        if number is None:
            valid_with_other_mark = parse_number(cell, ".") or parse_number(cell, ",")
            raise _CellError(self._describe_inconsistent if valid_with_other_mark else self._describe_non_numeric)
        if number.symbol != self.format.symbol:
            may_omit_symbol = (
                self.format.accepts_bare_numbers or isinstance(cell, NativeNumber) or number.to_float() == 0
            )
            if number.symbol or not may_omit_symbol:
                raise _CellError(self._describe_inconsistent)
        return number

    def _parse_with_either_mark(self, cell: str) -> ParsedNumber | None:
        with_point = parse_number(cell, ".")
        with_comma = parse_number(cell, ",")
        is_ambiguous = with_point and with_comma and with_point != with_comma
        if is_ambiguous and (not self.format.assumes_point or "," in normalize_characters(cell)):
            raise _CellError(self._describe_ambiguous_number)
        return with_point or with_comma

    def _parse_timestamp(self, cell: str) -> datetime.datetime | None:
        if cell in MISSING_MARKERS:
            return None
        if _ISO_TIMESTAMP.fullmatch(cell):
            try:
                return datetime.datetime.fromisoformat(cell)
            except ValueError:
                pass
        timestamps = set(self._get_candidate_timestamps(cell).values())
        if len(timestamps) > 1:
            raise _CellError(self._describe_ambiguous_date)
        if not timestamps:
            raise _CellError(self._describe_inconsistent if parse_dates(cell) else self._describe_non_date)
        return timestamps.pop()

    def _get_candidate_timestamps(self, cell: str) -> dict[str, datetime.datetime]:
        timestamps = parse_dates(cell)
        return {order: timestamps[order] for order in (ANY_ORDER, *self.format.date_orders) if order in timestamps}

    def _parse_days(self, cell: str) -> float:
        timestamp = self._parse_timestamp(cell)
        return (timestamp - _EPOCH) / _ONE_DAY if timestamp else math.nan

    def _parse_label(self, cell: str) -> str:
        """Return the label of `cell`, or "" for a missing value. Numbers keep their digits: 1.10 is not 1.1."""
        if is_spreadsheet_error(cell):
            raise _CellError(self._describe_error_label)
        if self.format.kind == "date" and parse_dates(cell):
            return str(np.datetime_as_string(np.datetime64(self._parse_timestamp(cell), "us"), unit="auto"))
        if cell.endswith("\0"):
            cell = cell.rstrip("\0")  # the padding of fixed-width exports
        if self.format.kind == "text" or self.format.sole_marker:
            return unicodedata.normalize("NFC", str(cell))  # composed and decomposed é are one category
        if cell in MISSING_MARKERS:
            return ""
        if cell.lower() in ("true", "false"):
            return cell.lower()
        if isinstance(cell, NativeNumber):
            return str(cell) if cell.lstrip("-").isdigit() else format_label(float(cell))
        match = _PLAIN_NUMBER.fullmatch(cell)
        if match and not match[1] and self.format.pads_integers:
            raise _CellError(self._describe_unpadded_label)
        if not match or match[1] != (self.format.decimal_mark or "."):
            return cell
        # The spelling that the same number has in a workbook or in memory, so that keys and levels match.
        return cell[:-2] if self.format.pads_integers and match[2] == "0" else cell.replace(",", ".")

    def _describe_unpadded_label(self, cell: str, row: str) -> str:
        return _(
            "Column {name} has the label {cell} in row {row}, but writes other integers as in {cell}.0, so it is "
            "unclear whether they are one label. Use one notation throughout.",
            name=self.name,
            cell=cell,
            row=row,
        )

    def _suggest_skip_rows(self, row: str) -> list[str]:
        if not self.can_skip_rows:
            return []
        row_number = int(row.partition(" ")[0])  # `row` may end with a file name
        return [_("If that row is not a record, pass {option}.", option=format_option("skip_rows", [row_number]))]

    def _describe_non_numeric(self, cell: str, row: str) -> str:
        if cell == UNCALCULATED:
            return join_messages([self._describe_spreadsheet_error(cell, row), *self._suggest_skip_rows(row)])
        cause = _(
            "Column {name} has {cell} in row {row}, where a number is needed. Correct the cell, or for a column of "
            "categories, write C({name}) in a formula.",
            name=self.name,
            cell=repr(cell[:60]),
            row=row,
        )
        return join_messages([cause, _suggest_na_values(cell), *self._suggest_skip_rows(row)])

    def _describe_non_date(self, cell: str, row: str) -> str:
        cause = _(
            "Column {name} has {cell} in row {row}, where a date is needed.",
            name=self.name,
            cell=repr(cell[:60]),
            row=row,
        )
        return join_messages([cause, _suggest_na_values(cell), *self._suggest_skip_rows(row)])

    def _describe_spreadsheet_error(self, cell: str, row: str) -> str:
        if cell == UNCALCULATED:
            return _(
                "Column {name} has a formula in row {row} that was never calculated. Open the workbook in a "
                "spreadsheet program and save it.",
                name=self.name,
                row=row,
            )
        return _(
            "Column {name} has the spreadsheet error {cell} in row {row}. Correct the cell, or empty it.",
            name=self.name,
            cell=cell,
            row=row,
        )

    def _describe_error_label(self, cell: str, row: str) -> str:
        cause = self._describe_spreadsheet_error(cell, row)
        return cause if cell == UNCALCULATED else join_messages([cause, _suggest_na_values(cell)])

    def _describe_inconsistent(self, cell: str, row: str) -> str:
        return _(
            "Column {name} has {cell} in row {row}, which does not match the format of the column. Use one "
            "decimal mark, one percent or currency sign and one date order throughout.",
            name=self.name,
            cell=repr(cell[:60]),
            row=row,
        )

    def _describe_ambiguous_number(self, cell: str, row: str) -> str:
        with_point = parse_number(cell, ".")
        with_comma = parse_number(cell, ",")
        assert with_point is not None
        assert with_comma is not None
        return _(
            "Column {name} has {cell} in row {row}, and its decimal mark is ambiguous. "
            "Pass {first_option} for {first}, or {second_option} for {second}.",
            name=self.name,
            cell=repr(cell),
            row=row,
            first_option=format_option("decimal", "."),
            first=with_point.literal,
            second_option=format_option("decimal", ","),
            second=with_comma.literal,
        )

    def _describe_ambiguous_date(self, cell: str, row: str) -> str:
        cause = _(
            "Column {name} has {cell} in row {row}, and its date order is ambiguous.",
            name=self.name,
            cell=repr(cell),
            row=row,
        )
        remedies = [
            _("Pass {option} for {date}.", option=format_option("date_order", order), date=timestamp.date())
            for order, timestamp in self._get_candidate_timestamps(cell).items()
        ]
        return join_messages([cause, *remedies])


def _suggest_na_values(cell: str) -> str:
    return _(
        'If it means a missing value, pass {option} and missing="drop".', option=format_option("na_values", [cell[:60]])
    )
