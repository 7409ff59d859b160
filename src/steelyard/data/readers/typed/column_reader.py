"""Infer the kind of a typed column and read it into blocks, by the same rules in memory, Parquet and JSON."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count, filterfalse, repeat
from typing import Any

import numpy as np

from steelyard.data.columns import parse_numeric_label
from steelyard.data.readers.cell_parsing.column_format import ColumnFormat, infer_column_format
from steelyard.data.readers.cell_parsing.column_parser import ColumnParser
from steelyard.data.readers.cell_parsing.scalars import MISSING_MARKERS, NativeNumber, is_number_or_date
from steelyard.data.readers.options import ReaderSettings
from steelyard.data.readers.typed.column import EncodedColumn, NumericColumn, TypedColumn
from steelyard.data.table import Block, ColumnKind, ColumnRequest, Labels
from steelyard.frozen import FrozenDataclass

SAMPLE_CELL_COUNT = 4096
_INTEGRAL_DECIMAL = re.compile(r"(-?\d+)\.0+")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")


class ColumnReader(FrozenDataclass):
    """The conventions of one column."""

    parser: ColumnParser
    kind: ColumnKind | None  # None if every sampled cell is missing
    is_temporal: bool
    na_values: frozenset[str]
    has_timestamps: bool = False  # whether it has dates with times as text, whose labels are normalized to ISO 8601

    def read_into(self, block: Block, request: ColumnRequest, column: TypedColumn) -> None:
        """Add `column` to `block` as numbers, labels or both, as `request` specifies."""
        if isinstance(column, NumericColumn):
            self._read_numeric(block, request, column)
        else:
            self._read_encoded(block, request, column)

    def _read_numeric(self, block: Block, request: ColumnRequest, column: NumericColumn) -> None:
        name = self.parser.name
        if self.na_values:
            for sentinel in _parse_sentinels(self.na_values, column.values.dtype):
                column = column.add_mask(column.values == sentinel)
        if name in request.numbers:
            block.numbers[name] = column.read_numbers()
            if request.exact and (literals := column.read_literals()) is not None:
                block.literals[name] = literals
        if name in request.labels:
            block.labels[name] = column.read_labels()

    def _read_encoded(self, block: Block, request: ColumnRequest, column: EncodedColumn) -> None:
        name = self.parser.name
        cells = _clean_cells(column.cells, self.na_values)
        if name in request.numbers:
            present_cells = ["" if cell in MISSING_MARKERS else cell for cell in cells]
            self.parser.parse_into(block, request._replace(labels=()), present_cells, column.codes)
        if name in request.labels and self.has_timestamps:
            self.parser.parse_into(block, request._replace(numbers=()), cells, column.codes)
        elif name in request.labels:
            # Without a number or a date in the column, `NA` is a label, such as a region.
            missing_labels = MISSING_MARKERS if self.kind in ("number", "date") else {""}
            labels = cells if _is_plain_ascii(cells) else list(map(_format_label, cells))
            levels = tuple(filterfalse(missing_labels.__contains__, dict.fromkeys(labels)))
            if len(levels) == len(labels):
                codes = column.codes.astype(np.int32, copy=False)
            else:
                code_by_label = dict(zip(levels, count(), strict=False))
                label_codes = np.fromiter(map(code_by_label.get, labels, repeat(-1)), np.int32, len(labels))
                codes = label_codes[column.codes]
            block.labels[name] = Labels(codes, levels)


def create_reader(name: str, batches: Iterable[TypedColumn], settings: ReaderSettings) -> ColumnReader:
    """Infer a column's conventions from its type, or from its first `SAMPLE_CELL_COUNT` cells that are not missing."""
    sample: list[str] = []
    is_categorical = False
    for batch in batches:
        if isinstance(batch, NumericColumn):
            return _create_numeric_reader(name, batch.values.dtype.kind, settings.na_values.texts)
        is_categorical = batch.is_categorical
        sample += _sample_cells(batch, settings.na_values.texts, SAMPLE_CELL_COUNT - len(sample))
        if len(sample) == SAMPLE_CELL_COUNT:
            break
    column_format = infer_column_format(name, sample, settings)
    kind = column_format.kind if sample else None
    # Strings such as `<18` and `5 mg` imply a numeric column only beside a number.
    if is_categorical or (kind == "number" and not any(map(is_number_or_date, dict.fromkeys(sample)))):
        kind = "text"
    is_temporal = column_format.is_temporal and not is_categorical
    has_timestamps = kind == "date" and any(":" in cell for cell in sample)
    return ColumnReader(
        _create_parser(name, column_format), kind, is_temporal, settings.na_values.texts, has_timestamps
    )


@lru_cache(maxsize=1024)  # Repeated small fits would spend 3% of their time here.
def _create_numeric_reader(name: str, dtype_kind: str, na_values: frozenset[str]) -> ColumnReader:
    column_format = ColumnFormat("date" if dtype_kind == "M" else "number")
    return ColumnReader(_create_parser(name, column_format), column_format.kind, dtype_kind in "mM", na_values)


def is_identifier_column(batches: Iterable[TypedColumn]) -> bool:
    """Return whether every value is a string of digits, such as a postcode. Such a column is categorical."""
    return all(isinstance(batch, EncodedColumn) and _are_digit_strings(batch.cells) for batch in batches)


def format_level_order(levels: Sequence[str]) -> list[str]:
    """Normalize declared levels in the same way as the labels of the rows."""
    return list(dict.fromkeys(_format_label(level) for level in map(_strip_cell, levels) if level))


def _parse_sentinels(na_values: Iterable[str], dtype: np.dtype[Any]) -> list[Any]:
    """Return those of `na_values` that are values of `dtype`, such as -999 or 9999-12-31."""
    sentinels: list[Any] = []
    for text in na_values:
        with suppress(ValueError, OverflowError):
            if dtype.kind == "f":
                sentinels.append(float(text))  # NumPy rounds a Python float to the array's precision.
            elif dtype.kind in "iu":
                sentinels.append(int(_remove_zero_fraction(text)))
            elif dtype.kind == "M" and _ISO_DATE.fullmatch(text):
                sentinels.append(np.datetime64(text))
    return sentinels


def _create_parser(name: str, column_format: ColumnFormat) -> ColumnParser:
    return ColumnParser(name, 0, column_format, can_skip_rows=False)


def _are_digit_strings(cells: Sequence[str]) -> bool:
    return all(
        not cell or (cell.isdecimal() and not isinstance(cell, NativeNumber)) for cell in map(_strip_cell, cells)
    )


def _is_plain_ascii(cells: Sequence[str]) -> bool:
    """Whether `cells` are ASCII and not of a subclass, so that they need no Python call each to be normalized."""
    return set(map(type, cells)) == {str} and all(map(str.isascii, cells))


def _strip_cell(cell: str) -> str:
    return cell if isinstance(cell, NativeNumber) else cell.strip()


def _clean_cells(cells: Sequence[str], na_values: frozenset[str]) -> list[str]:
    """Remove padding, and empty the cells that match `na_values`. A `NativeNumber` is matched by value."""
    cells = list(map(str.strip if _is_plain_ascii(cells) else _strip_cell, cells))
    if not na_values:
        return cells
    sentinels = set(_parse_sentinels(na_values, np.dtype(np.float64)))
    return [
        "" if cell in na_values or (isinstance(cell, NativeNumber) and parse_numeric_label(cell) in sentinels) else cell
        for cell in cells
    ]


def _sample_cells(column: EncodedColumn, na_values: frozenset[str], cell_count: int) -> list[str]:
    """Return the first `cell_count` cells that are not missing, in row order."""
    sample: list[str] = []
    for start in range(0, len(column), SAMPLE_CELL_COUNT):
        distinct_codes, indices = np.unique(column.codes[start : start + SAMPLE_CELL_COUNT], return_inverse=True)
        cells = _clean_cells([column.cells[code] for code in distinct_codes.tolist()], na_values)
        is_present = np.array([cell not in MISSING_MARKERS for cell in cells])
        sample += np.array(cells, dtype=object)[indices[is_present[indices]]].tolist()
        if len(sample) >= cell_count:
            break
    return sample[:cell_count]


def _format_label(cell: str) -> str:
    if isinstance(cell, NativeNumber):
        return _remove_zero_fraction(cell)
    return unicodedata.normalize("NFC", cell)  # Composed and decomposed é are one label.


def _remove_zero_fraction(text: str) -> str:
    match = _INTEGRAL_DECIMAL.fullmatch(text)
    return match[1] if match else str(text)
