"""Infer a column's type, decimal mark and date order from its cells, then from the other columns' cells."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from steelyard.data.readers.cell_parsing.scalars import (
    ANY_ORDER,
    DATE_ORDERS,
    DURATION_SYMBOL,
    MISSING_MARKERS,
    SCALE_EXPONENTS,
    NativeNumber,
    is_number_placeholder,
    normalize_characters,
    parse_dates,
    parse_number,
)
from steelyard.data.readers.options import ReaderSettings
from steelyard.data.table import Array, ColumnKind
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

type CellSupplier = Callable[[], Iterable[str]]

_KIND_SAMPLE_CELLS = 2000
_NON_FLOAT_CHARACTER = re.compile(r"[^0-9.eE+-]")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d")


class ColumnFormat(FrozenDataclass):
    """The conventions of one column. What remains undetermined is an error only for a cell that depends on it."""

    kind: ColumnKind
    decimal_mark: str | None = None  # None if undetermined
    assumes_point: bool = True  # whether 1.234 is a decimal when `decimal_mark` is None
    symbol: str = ""  # the column's percent, per mille or currency sign, or DURATION_SYMBOL
    date_orders: tuple[str, ...] = DATE_ORDERS  # the orders consistent with every cell
    notes: tuple[str, ...] = ()
    na_values: frozenset[str] = frozenset()  # cells that are read as if they were empty
    sole_marker: str = ""  # a missing marker such as NA, if the column has nothing else; as a label it is a category
    pads_integers: bool = False  # whether a program wrote the column from floats, so that the label 1.0 stands for 1

    @property
    def is_temporal(self) -> bool:
        return self.kind == "date" or self.symbol == DURATION_SYMBOL

    @property
    def accepts_bare_numbers(self) -> bool:
        """Whether a number without a symbol is valid."""
        return not self.is_temporal and self.symbol not in SCALE_EXPONENTS

    @property
    def accepts_float_literals(self) -> bool:
        """Whether `float` gives the correct value of every Python float literal."""
        uses_point = self.decimal_mark == "." or (self.decimal_mark is None and self.assumes_point)
        return self.accepts_bare_numbers and uses_point

    def override_notation(self, subset: ColumnFormat) -> ColumnFormat:
        """Adopt the notation that a `subset` of the cells shows, and keep the conventions that it leaves open."""
        if subset.kind == "text":
            return self
        orders = tuple(order for order in subset.date_orders if order in self.date_orders) or subset.date_orders
        # Among labels, a subset of numbers is still labels.
        kind = "text" if self.kind == "text" and subset.kind == "number" else subset.kind
        decimal_mark = subset.decimal_mark or self.decimal_mark
        merged = replace(self, kind=kind, decimal_mark=decimal_mark, symbol=subset.symbol, date_orders=orders)
        return self if merged == self else replace(merged, notes=subset.notes)


def parse_float_literals(cells: Sequence[str]) -> Array | None:
    """The fast path for numbers. Return None unless every cell is empty or a Python float literal."""
    if _NON_FLOAT_CHARACTER.search("".join(cells)):
        return None
    try:
        return np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None


def infer_column_format(
    name: str, cells: Sequence[str], settings: ReaderSettings, get_other_cells: CellSupplier = list, delimiter: str = ""
) -> ColumnFormat:
    """Infer the format from `cells`. `get_other_cells` yields the other columns, and is called only if needed."""
    na_values = settings.na_values.texts
    if na_values:
        cells = [cell for cell in cells if cell not in na_values]
    return replace(_infer_conventions(name, cells, settings, get_other_cells, delimiter), na_values=na_values)


def _infer_conventions(
    name: str, cells: Sequence[str], settings: ReaderSettings, get_other_cells: CellSupplier, delimiter: str
) -> ColumnFormat:
    present_cells = [cell for cell in cells if cell not in MISSING_MARKERS]
    text_cells = [cell for cell in present_cells if not isinstance(cell, NativeNumber)]
    all_literals = parse_float_literals(text_cells) is not None
    kind = "number" if all_literals else _infer_kind(present_cells)
    notes = _describe_missing_markers(name, cells, kind)
    if kind == "text":
        notes += _describe_near_duplicates(name, present_cells)
    if kind == "date":
        orders = _infer_date_orders(name, present_cells, get_other_cells, settings, notes)
        return ColumnFormat(kind, date_orders=orders, notes=tuple(notes))
    if present_cells and all(map(_COMPACT_DATE.fullmatch, present_cells)):
        notes.append(
            _(
                "In column {name}, {cell} is read as a number. If it is a date, write it with dashes.",
                name=name,
                cell=present_cells[0],
            )
        )
    distinct_cells = dict.fromkeys(text_cells)
    decimal_mark = settings.decimal or next(_iter_implied_decimal_marks(distinct_cells), None)
    assumes_point = delimiter != ";"
    if decimal_mark is None and any("." in text or "," in text for text in map(normalize_characters, distinct_cells)):
        other_cells = get_other_cells()
        if all_literals and assumes_point:  # only a comma could change the result
            other_cells = (cell for cell in other_cells if "," in cell)
        other_marks = set(_iter_implied_decimal_marks(other_cells, explicit_only=True))
        # In a comma-separated file, "1,2" may be a list: it makes 1.234 ambiguous, but does not determine the mark.
        if len(other_marks) == 1 and delimiter not in other_marks:
            [decimal_mark] = other_marks
        if "," in other_marks:
            assumes_point = False
    symbol = ""
    if kind == "number" and (not all_literals or decimal_mark == ","):
        symbol = _infer_symbol(name, text_cells, decimal_mark or ".", notes)
    return ColumnFormat(
        kind,
        decimal_mark,
        assumes_point,
        symbol,
        notes=tuple(notes),
        sole_marker="" if present_cells else max(cells, default=""),
        pads_integers=kind == "number" and _pads_integers(text_cells, decimal_mark or "."),
    )


def _pads_integers(cells: Sequence[str], decimal_mark: str) -> bool:
    """Whether every cell has decimals, and the only trailing zeros are those of integers, as in 0.5, 1.0 and 2.0."""
    text = "\n".join([*cells, ""])
    return text.count(decimal_mark) == len(cells) and text.count("0\n") == text.count(f"{decimal_mark}0\n") > 0


def _infer_kind(cells: Sequence[str]) -> ColumnKind:
    """Take a majority vote over a systematic sample. Placeholders such as `<0.5` count only against text."""
    sample = cells[:: len(cells) // _KIND_SAMPLE_CELLS + 1]
    votes: Counter[ColumnKind] = Counter()
    for cell, count in Counter(sample).items():
        if parse_number(cell, ".") or parse_number(cell, ","):
            votes["number"] += count
        elif parse_dates(cell):
            votes["date"] += count
        elif not is_number_placeholder(cell):
            votes["text"] += count
    if 2 * votes["text"] > len(sample):
        return "text"
    return "date" if votes["date"] > votes["number"] else "number"


def _describe_missing_markers(name: str, cells: Sequence[str], kind: ColumnKind) -> list[str]:
    markers = MISSING_MARKERS.intersection(cells) - {""}
    if not markers:
        return []
    if kind == "text":
        return [_("In column {name}, {cell} is a category, not a missing value.", name=name, cell=min(markers))]
    return [_("In column {name}, {cell} is a missing value.", name=name, cell=min(markers))]


def _describe_near_duplicates(name: str, cells: Sequence[str]) -> list[str]:
    """Report the first two labels that differ only in case, character width or a trailing period."""
    first_by_key: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        key = normalize_characters(cell).casefold().rstrip(".。")
        first = first_by_key.setdefault(key, cell)
        if first != cell:
            return [
                _("In column {name}, {first} and {second} are two categories.", name=name, first=first, second=cell)
            ]
    return []


def _iter_implied_decimal_marks(cells: Iterable[str], *, explicit_only: bool = False) -> Iterator[str]:
    """Yield the decimal mark of each cell that parses under only one. With `explicit_only`, it must contain it."""
    for cell in cells:
        text = normalize_characters(cell)
        if ("." in text or "," in text) and not isinstance(cell, NativeNumber):
            valid_marks = [mark for mark in ".," if parse_number(text, mark)]
            if len(valid_marks) == 1 and (valid_marks[0] in text or not explicit_only):
                yield valid_marks[0]


def _infer_symbol(name: str, cells: Sequence[str], decimal_mark: str, notes: list[str]) -> str:
    """Return the most common symbol, and append to `notes` an example of up to two nonstandard notations."""
    symbol_counts: Counter[str] = Counter()
    example_by_notation: dict[tuple[str, frozenset[str]], tuple[str, str]] = {}
    for cell in dict.fromkeys(cells):
        if decimal_mark == "." and not _NON_FLOAT_CHARACTER.search(cell):
            continue
        number = parse_number(cell, decimal_mark)
        is_fraction = "/" in cell
        if number and number.symbol == DURATION_SYMBOL:
            symbol_counts[DURATION_SYMBOL] += 1
            if symbol_counts[DURATION_SYMBOL] == 1:
                notes.append(_("Times in column {name} count in days: 12:00:00 is 0.5.", name=name))
        elif number and (number.literal != cell or is_fraction):
            symbol_counts[number.symbol] += 1
            value = f"{number.to_float():g}" if is_fraction else number.literal
            separators = frozenset(".,'/ ").intersection(cell)
            example_by_notation.setdefault((number.symbol, separators), (cell, value))
    for cell, value in list(example_by_notation.values())[:2]:
        notes.append(_("In column {name}, {cell} is read as {value}.", name=name, cell=cell, value=value))
    return next((symbol for symbol, _count in symbol_counts.most_common() if symbol), "")


def _infer_date_orders(
    name: str, cells: Sequence[str], get_other_cells: CellSupplier, settings: ReaderSettings, notes: list[str]
) -> tuple[str, ...]:
    """Return the date orders that remain possible. If only one does, append an example to `notes`."""
    example = next(filter(_depends_on_date_order, cells), None)
    orders: tuple[str, ...] = DATE_ORDERS
    if settings.date_order:
        orders = (settings.date_order,)
    elif example:
        orders = _filter_date_orders(orders, cells)
        if "." in example.split()[0] and "dmy" in orders and "ymd" not in orders:
            orders = ("dmy",)  # by convention, dates with points never start with the month
        if len(orders) > 1:
            orders = _filter_date_orders(orders, get_other_cells())
    if example and len(orders) == 1 and (timestamp := parse_dates(example).get(orders[0])):
        notes.append(_("In column {name}, {cell} is read as {value}.", name=name, cell=example, value=timestamp.date()))
    return orders


def _depends_on_date_order(cell: str) -> bool:
    if cell[:4].isdigit():  # starts with the year
        return False
    timestamps = parse_dates(cell)
    return bool(timestamps) and ANY_ORDER not in timestamps


def _filter_date_orders(orders: tuple[str, ...], cells: Iterable[str]) -> tuple[str, ...]:
    """Keep the orders that are valid for every cell, ignoring cells for which none is."""
    for cell in dict.fromkeys(cells):
        timestamps = parse_dates(cell)
        orders = tuple(order for order in orders if order in timestamps) or orders
        if len(orders) == 1:
            break
    return orders
