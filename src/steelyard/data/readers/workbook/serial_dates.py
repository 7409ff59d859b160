"""Excel stores dates and times as serial numbers of days. Convert those for which calamine's value is wrong.

Calamine reduces every serial below 1 to a time of day, and makes a date in 1900 of 36 hours formatted as `h:mm`.
"""

import datetime
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Literal

from steelyard.data.readers.workbook.metadata import SheetValues

type _FormatKind = Literal["date", "time"]

MAX_ELAPSED_DAYS = 3650  # a larger serial with a time format is a timestamp whose date is not displayed
_EPOCH_1900 = datetime.datetime(1899, 12, 30)
_EPOCH_1904 = datetime.datetime(1904, 1, 1)
_LEAP_DAY_1900 = 60  # the serial of 1900-02-29, which exists only in Excel
_MILLISECONDS_PER_DAY = 86_400_000

# ECMA-376 part 1, section 18.8.30, including the East Asian formats. Calamine converts 46, `[h]:mm:ss`, correctly.
_BUILT_IN_TIME_IDS = frozenset([*range(18, 22), *range(32, 36), 45, 47, 55, 56])
_BUILT_IN_DATE_IDS = frozenset([*range(14, 18), 22, *range(27, 32), 36, *range(50, 55), 57, 58])
_ELAPSED_FIELD = re.compile(r"\[(h+|m+|s+)\]")
_NON_FIELD_TEXT = re.compile(r'"[^"]*"|[\\_*].|\[[^][]*\]|general')


class SerialConverter:
    """The date system of a workbook, and which of its cell styles display a date or a time."""

    def __init__(self, format_ids: Iterable[int], format_codes: Mapping[int, str], *, is_1904: bool) -> None:
        """`format_ids` has the number format of each style, and `format_codes` the formats that are not built in."""
        self._is_1904 = is_1904
        kinds = (_classify_format(format_id, format_codes.get(format_id)) for format_id in format_ids)
        self.kind_by_style = {style: kind for style, kind in enumerate(kinds) if kind}

    def correct_value(self, serial: float, style: int) -> datetime.timedelta | datetime.date | str | None:
        """Return the value of a numeric cell, or None if calamine's is correct."""
        kind = self.kind_by_style.get(style)
        if kind is None or not serial < MAX_ELAPSED_DAYS:
            return None
        try:
            elapsed = datetime.timedelta(milliseconds=round(serial * _MILLISECONDS_PER_DAY))
            if kind == "time":
                return elapsed if serial < 0 or elapsed.days else None
            if self._is_1904:
                return _EPOCH_1904 + elapsed if serial < 1 else None
            if elapsed.days == _LEAP_DAY_1900:
                return "1900-02-29"
            return _EPOCH_1900 + elapsed if serial < 0 else None  # LibreOffice saves earlier dates so
        except OverflowError:
            return "#NUM!"


def _classify_format(format_id: int, code: str | None) -> _FormatKind | None:
    if code is None:
        return "time" if format_id in _BUILT_IN_TIME_IDS else "date" if format_id in _BUILT_IN_DATE_IDS else None
    if _ELAPSED_FIELD.search(code.lower()):
        return None
    fields = set(_NON_FIELD_TEXT.sub("", code.lower()).partition(";")[0])
    if fields & {"h", "s"} and "y" not in fields:
        return "time"
    return "date" if fields & {"y", "m", "d"} else None


def may_need_correction(values: SheetValues) -> bool:
    """Whether `values` has a time of day, or a date within `MAX_ELAPSED_DAYS` of either epoch."""
    types = set(map(type, chain.from_iterable(values)))
    if datetime.time in types:
        return True
    last_year = (_EPOCH_1904 + datetime.timedelta(MAX_ELAPSED_DAYS)).year
    date_types = types & {datetime.date, datetime.datetime}
    return bool(date_types) and any(
        value.year <= last_year for value in chain.from_iterable(values) if type(value) in date_types
    )
