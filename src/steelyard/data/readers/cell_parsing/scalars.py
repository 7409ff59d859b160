"""Parse the text of one cell as a number, a date, a missing value or a unit."""

import datetime
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple


class NativeNumber(str):
    """The text of a value that the file stores with a numeric type. Its decimal mark is always a point."""

    __slots__ = ()


class ParsedNumber(NamedTuple):
    literal: str  # in Python syntax, or a fraction such as "1/3"
    symbol: str = ""  # a percent, per mille or currency sign, or DURATION_SYMBOL

    def to_float(self) -> float:
        numerator, slash, denominator = self.literal.partition("/")
        return int(numerator) / int(denominator) if slash else float(numerator)


MISSING_MARKERS = frozenset(["", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "null", "None", "<NA>", "\\N", "NaT"])

# Full-width forms and typographic variants to ASCII. NFKC is unsuitable, because it turns 10² into 102.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "−–\u00a0\u202f\u2009\u3000’￥", "--    '¥", "\u200b\u200e\u200f\ufeff"
)


def normalize_characters(cell: str) -> str:
    return cell if cell.isascii() else cell.translate(_TO_ASCII).strip()


_NUMERIC_KEYWORDS = {
    "true": "1",
    "false": "0",
    "inf": "inf",
    "+inf": "inf",
    "-inf": "-inf",
    "infinity": "inf",
    "-infinity": "-inf",
}
SCALE_EXPONENTS = {"%": -2, "‰": -3}
DURATION_SYMBOL = ":"
_CURRENCY = "[$€£¥₹₩]"
_INDIAN_GROUPING = r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # 12,34,567


def _compile_number_pattern(decimal_mark: str, thousands_mark: str, other_grouping: str = "") -> re.Pattern[str]:
    return re.compile(
        rf"(?P<sign>[+-]?)(?:(?P<prefix>{_CURRENCY}) ?(?P<inner_sign>-?))?(?=[{decimal_mark}]?\d)"
        rf"(?P<integer>\d*|[1-9]\d{{0,2}}(?P<group>[{thousands_mark} '])\d{{3}}(?:(?P=group)\d{{3}})*{other_grouping})"
        rf"(?:[{decimal_mark}](?P<decimals>\d*))?(?P<exponent>[eE][+-]?\d{{1,3}})?(?: ?(?P<suffix>[%‰]|{_CURRENCY}))?",
        re.ASCII,
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ",", _INDIAN_GROUPING), ",": _compile_number_pattern(",", ".")}
_SIMPLE_DECIMAL = re.compile(r"-?[0-9]++(?:\.[0-9]++)?+")
# The lookahead excludes text that is more probably a date: 2026/3, 10/2026 and 3/1.
_FRACTION = re.compile(
    r"(?!(19|20)\d\d/1?\d$|1?\d/(19|20)(?!00)\d\d$|\d\d?/1$)[+-]?(0|[1-9]\d{0,99})/[1-9]\d{0,99}", re.ASCII
)
_ACCOUNTING_NEGATIVE = re.compile(rf"({_CURRENCY}?) *\((.+)\)")
# 24:14:16, and with a day count as Python and pandas print it. 1:10 is excluded: it may be hours, minutes or a ratio.
_DURATION = re.compile(
    r"(?:(-?\d{1,9}) days?,? \+?|(-))?(\d{1,9}):([0-5]\d):([0-5]\d)(?:[.,](\d{1,12}))?",
    re.ASCII,
)


def _parse_duration(text: str) -> ParsedNumber | None:
    """Parse an elapsed time as an exact number of days."""
    match = _DURATION.fullmatch(text)
    if not match:
        return None
    days, sign, hours, minutes, seconds, decimals = match.groups("")
    whole_seconds = 86_400 * int(days or 0) + 3600 * int(hours) + 60 * int(minutes) + int(seconds)
    scale = 10 ** len(decimals)
    return ParsedNumber(
        sign + str(Fraction(whole_seconds * scale + int(decimals or 0), 86_400 * scale)), DURATION_SYMBOL
    )


def parse_number(cell: str, decimal_mark: str) -> ParsedNumber | None:
    """Parse `cell` with the given decimal mark. Return None if it is not a number."""
    if isinstance(cell, NativeNumber) or (decimal_mark == "." and _SIMPLE_DECIMAL.fullmatch(cell)):
        return ParsedNumber(str(cell))
    return _parse_formatted_number(cell, decimal_mark)


@lru_cache(maxsize=1 << 12)  # Inferring a file's layout and formats parses each sampled cell several times.
def _parse_formatted_number(cell: str, decimal_mark: str) -> ParsedNumber | None:
    text = normalize_characters(cell)
    match = _NUMBER_PATTERNS[decimal_mark].fullmatch(text)
    if not match:
        if DURATION_SYMBOL in text:
            return _parse_duration(text)
        # Parentheses mean a negative only with a currency: laboratories use them for uncertain readings.
        negative = _ACCOUNTING_NEGATIVE.fullmatch(text)
        if negative and re.search(_CURRENCY, text):
            return parse_number(f"-{negative[1]}{negative[2]}", decimal_mark)
        literal = text if _FRACTION.fullmatch(text) else _NUMERIC_KEYWORDS.get(text.lower())
        return ParsedNumber(literal) if literal else None
    sign, prefix, inner_sign, integer, _group, decimals, exponent, suffix = match.groups("")
    if (sign and inner_sign) or (prefix and suffix):
        return None
    digits = integer if integer.isdigit() else "".join(filter(str.isdigit, integer))
    mantissa = f"{sign.strip('+') or inner_sign}{digits or 0}"
    if decimals:
        mantissa += "." + decimals
    if suffix in SCALE_EXPONENTS:
        power = int(exponent[1:] or 0) + SCALE_EXPONENTS[suffix]
        return ParsedNumber(format(Decimal(f"{mantissa}e{power}"), "f"), suffix)
    return ParsedNumber(mantissa + exponent, prefix or suffix)


DATE_ORDERS = ("dmy", "mdy", "ymd")
ANY_ORDER = ""  # the key of a date that does not depend on the order
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_OPTIONAL_TIME = (
    r"(?:(?:T|,? +|(?<=日))(?P<chinese_meridiem>[上下]午)? ?(?P<time>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r" ?(?P<meridiem>[AaPp][Mm])? ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
)
_OPTIONAL_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_DATE_PATTERNS = [
    re.compile(date + _OPTIONAL_TIME, re.ASCII)
    for date in (
        r"(?P<y>\d{4})(?P<separator>[-/.])(?P<m>\d\d?)(?P=separator)(?P<d>\d\d?)",
        r"(?P<first>\d\d?)(?P<separator>[-/.])(?P<second>\d\d?)(?P=separator)(?P<third>\d{4}|\d\d)",
        r"(?P<y>\d{4}) ?年 ?(?P<m>\d\d?) ?月(?: ?(?P<d>\d\d?) ?日)?",
        r"(?P<y>(?:19|20)\d\d)[-/](?P<m>\d\d?)",
        r"(?P<m>\d\d?)[-/](?P<y>(?:19|20)\d\d)",
        _OPTIONAL_WEEKDAY + r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<m>[A-Za-z]{3,9})\.?[-/ ]?(?P<y>\d{4}|\d\d)",
        _OPTIONAL_WEEKDAY + r"(?P<m>[A-Za-z]{3,9})\.?[- ](?:(?P<d>\d\d?)(?:st|nd|rd|th)?,? )?(?P<y>\d{4})",
    )
]


@lru_cache(maxsize=1 << 12)
def parse_dates(cell: str) -> dict[str, datetime.datetime]:
    """Return the UTC timestamp that `cell` denotes under each date order for which it is valid."""
    text = normalize_characters(cell)
    for pattern in _DATE_PATTERNS:
        if match := pattern.fullmatch(text):
            break
    else:
        return {}
    fields = match.groupdict()
    if "first" in fields:
        values = match.group("first", "second", "third")
        orders = DATE_ORDERS if len(fields["first"]) == len(fields["third"]) == 2 else ("dmy", "mdy")
        fields_by_order = {order: fields | dict(zip(order, values, strict=True)) for order in orders}
    else:
        fields_by_order = {ANY_ORDER: fields}
    timestamps = {order: _build_timestamp(candidate) for order, candidate in fields_by_order.items()}
    return {order: timestamp for order, timestamp in timestamps.items() if timestamp}


def _build_timestamp(fields: dict[str, str]) -> datetime.datetime | None:
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year += 1900 if year >= 69 else 2000  # the POSIX strptime convention
    month = int(fields["m"]) if fields["m"].isdigit() else _MONTH_NUMBERS.get(fields["m"].lower(), 0)
    day = int(fields.get("d") or 1)
    hour_text, _colon, minutes_and_seconds = (fields["time"] or "0:00").partition(":")
    hour = int(hour_text)
    if meridiem := fields["meridiem"] or fields["chinese_meridiem"]:
        hour %= 12
        if meridiem.lower() in ("pm", "下午"):
            hour += 12
    zone = "Z" if fields["zone"] in (None, "UTC", "GMT") else fields["zone"]
    iso_text = f"{year:04}-{month:02}-{day:02}T{hour:02}:{minutes_and_seconds}{zone}"
    try:
        return datetime.datetime.fromisoformat(iso_text).astimezone(datetime.UTC).replace(tzinfo=None)
    except ValueError, OverflowError:
        return None


def drop_simple_decimals(cells: Iterable[str]) -> Iterator[str]:
    """A prefilter for searches of a row for text. It makes no Python call per cell."""
    return filterfalse(_SIMPLE_DECIMAL.fullmatch, cells)


@lru_cache(maxsize=1 << 12, typed=True)  # Layout inference asks several times about each cell.
def is_number_or_date(cell: str) -> bool:
    """Whether `cell` is a number or a date under any decimal mark and date order."""
    if not cell:
        return False
    return bool(
        _SIMPLE_DECIMAL.fullmatch(cell) or parse_number(cell, ".") or parse_number(cell, ",") or parse_dates(cell)
    )


UNCALCULATED = "#UNCALCULATED!"  # substituted for a formula that has no cached value
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0_]+[!?]|#+)|Err:\d+")
_CENSORED_OR_UNMEASURED = re.compile(
    r"[<>≤≥~≈](?![<>]{2}).*(?<!>)|[-—/?.*]+|n[./]? ?[adq]\.?"
    r"|b?(lo[dq]|lloq|dl|lq|ql)|missing|error|overflow|未检出|未测|无|缺失",
    re.IGNORECASE,
)
_UNIT_SYMBOL = (
    r"(?:[pnuµμmcdkKMG]?(?:m|g|s|[Ll]|mol|M|A|V|W|Wh|J|N|Pa|Hz|B|Ω|bar|eV|Bq|Gy|Sv|S|U)"
    r"|min|sec|h|hr?s?|d|(?:day|hour|minute|second|week|month|year|count|unit)s?|yr|K|C|F|deg ?[CF]?|pp[mbt]|rpm|psi"
    r"|atm|m?AU|a\.u\.|OD|Abs|R[FL]U|cps|IU|CFU|NTU|dB|lbs?|oz|ft|in|mph|t|ha|k?cal|mmHg|USD|EUR|CNY|RMB|GBP|JPY|pcs"
    r"|[万亿千百毫微厘纳公平方立]*[元克米升秒吨斤里次个人件天年度岁]|分钟|小时|[%‰$€£¥℃℉]|°[CF]?)"
)
_UNIT = re.compile(rf"(?:1/|10\^?\d+ ?/?)?{_UNIT_SYMBOL}(?:\^?-?\d|[²³⁻¹]+)?(?:[/·*. ] ?\w[\w^²³⁻¹-]*)*|[(\[].*[)\]]")
_UNSUPPORTED_NOTATION = re.compile(r"'-?[\d.,]+|-?\d[\d.,]*(?: ?[万亿千百]+|[dD][+-]\d+| ?[×x*] ?10[\^⁻⁰¹²³⁴-⁹].*)")
_PARENTHESIZED_NUMBER = re.compile(r"\(\d[\d.,]*\)")
_NUMBER_WITH_SUFFIX = re.compile(r"[+-]?\d[\d.,]*+ ?(?P<suffix>.+)")  # possessive, to match in linear time


def is_spreadsheet_error(cell: str) -> bool:
    return cell[:1] in "#E" and bool(_SPREADSHEET_ERROR.fullmatch(cell))


def is_number_placeholder(cell: str) -> bool:
    """Whether a cell that does not parse as a number implies a numeric column: `<0.5`, `n.d.`, `#DIV/0!`, `5 mg`."""
    text = normalize_characters(cell)
    if (
        text in MISSING_MARKERS
        or is_spreadsheet_error(text)
        or _CENSORED_OR_UNMEASURED.fullmatch(text)
        or _UNSUPPORTED_NOTATION.fullmatch(text)
        or _PARENTHESIZED_NUMBER.fullmatch(text)
    ):
        return True
    match = _NUMBER_WITH_SUFFIX.fullmatch(text)
    if not match:
        return False
    suffix = match["suffix"]
    if len(suffix) == 1 and suffix.isupper():
        return False  # 3A is more often a class or a microplate well than three amperes
    return suffix in ("-", "*", "-*") or suffix.startswith("±") or is_unit(suffix)


def is_unit(cell: str) -> bool:
    if not _UNIT.fullmatch(normalize_characters(cell)):
        return False
    return cell not in MISSING_MARKERS and not is_number_or_date(cell.strip("()[]"))


def is_word(cell: str) -> bool:
    """Whether `cell` is ordinary text: not empty, a number, a date or a placeholder for a number."""
    return bool(cell) and not is_number_or_date(cell) and not is_number_placeholder(cell)
