"""Validation of the reading options, and their formatting in messages."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from steelyard.data.na_values import NaValues, parse_na_values
from steelyard.data.readers.row_set import RowSet
from steelyard.errors import InputError, suggest_choices
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list, join_messages

SPACE = " "
_DELIMITER_ALIASES = {"tab": "\t", "\\t": "\t", "space": SPACE, "comma": ",", "semicolon": ";"}
_CHOICES = {
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy", "ymd"),
    "totals": ("skip", "keep"),
    "hidden_rows": ("skip", "keep"),
}
_ROW_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


class ReaderSettings(FrozenDataclass):
    """The reading options after validation. None means that the value is detected from the file."""

    sheet: str | int | None = None
    header_row: int | None = None
    last_row: int | None = None
    skip_rows: RowSet = RowSet()
    hidden_rows: str | None = None
    na_values: NaValues = NaValues()
    totals: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None


def format_option(name: str, value: object) -> str:
    """Format an option in both Python and command-line syntax, as in `totals="skip" (--totals skip)`."""
    python_value = json.dumps(value, ensure_ascii=False)
    item = value[0] if isinstance(value, list) else value
    shell_value = str(item) if str(item).isalnum() else json.dumps(item, ensure_ascii=False)
    return f"{name}={python_value} (--{name.replace('_', '-')} {shell_value})"


def parse_settings(options: Mapping[str, Any]) -> ReaderSettings:
    """Validate and normalize the user's reading options."""
    values = {name: value for name, value in options.items() if value is not None}
    valid_names = [field.name for field in fields(ReaderSettings)]
    for name, value in values.items():
        if name not in valid_names:
            raise InputError(
                join_messages([_("There is no option {name}.", name=name), suggest_choices(name, valid_names)])
            )
        if name in _CHOICES and not (isinstance(value, str) and value in _CHOICES[name]):
            choices = format_list(f'"{choice}"' for choice in _CHOICES[name])
            raise InputError(
                _("{name} is {value}. Give one of {choices}.", name=name, value=repr(value), choices=choices)
            )
    _check_row_number("header_row", values.get("header_row", 0), minimum=0)
    _check_row_number("last_row", values.get("last_row", 1))
    values["skip_rows"] = RowSet.from_ranges(_iter_row_ranges(values.get("skip_rows", ())))
    values["na_values"] = parse_na_values(values.get("na_values"))
    values |= {name: int(values[name]) for name in ("header_row", "last_row") if name in values}
    if "delimiter" in values:
        values["delimiter"] = _parse_delimiter(str(values["delimiter"]))
    if "encoding" in values:
        _check_encoding(values["encoding"])
    return ReaderSettings(**values)


def _check_row_number(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not minimum <= value < 1 << 62:
        raise InputError(
            _(
                "Invalid {name} value {value}. Give an integer row number, counting from 1.",
                name=name,
                value=repr(value),
            )
        )


def _iter_row_ranges(value: Any) -> Iterator[tuple[int, int]]:
    """Yield the half-open ranges of `skip_rows`: a row number, text such as "1-53,60", or a collection of them."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, str):
        text = re.sub(r"\s*[-–]\s*", "-", unicodedata.normalize("NFKC", value))
        yield from map(_parse_row_range, text.replace(",", " ").split())
    elif isinstance(value, range) and value and value.step == 1:
        _check_row_number("skip_rows", value.start)
        yield value.start, value.stop
    elif isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        for item in value:
            yield from _iter_row_ranges(item)
    else:
        _check_row_number("skip_rows", value)
        yield int(value), int(value) + 1


def _parse_row_range(text: str) -> tuple[int, int]:
    match = _ROW_RANGE.fullmatch(text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last:
        raise InputError(
            _(
                "skip_rows (--skip-rows) takes row numbers from 1 and ascending ranges, as in 1-53,60, not {value}.",
                value=repr(text),
            )
        )
    return first, last + 1


def _parse_delimiter(value: str) -> str:
    delimiter = _DELIMITER_ALIASES.get(value, value)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(_('The delimiter is {value}. Give one character, "tab" or "space".', value=repr(delimiter)))
    return delimiter


def _check_encoding(encoding: Any) -> None:
    try:
        "".encode(encoding)
    except LookupError, TypeError, ValueError:
        raise InputError(_("{name} is not an encoding. Try utf-8, gb18030, cp1252 or utf-16.", name=encoding)) from None
