"""Find the sample and dilution columns of a table, and parse dilution factors."""

import math
import re
import unicodedata
from collections.abc import Collection
from typing import Annotated, Any

import numpy as np

from steelyard.data.readers.cell_parsing.scalars import parse_number
from steelyard.data.table import Array, ColumnRequest, DeferredError, Table
from steelyard.errors import InputError
from steelyard.execution.computed_table import read_whole_table
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.i18n import _, format_list
from steelyard.options import Option
from steelyard.validation import validate_positive

type SampleColumn = Annotated[
    str | None, Option(_("The samples' names (default: a column such as Sample ID)."), "COLUMN")
]
type DilutionColumn = Annotated[
    str | float | None,
    Option(_("The dilutions, or one for all rows (default: a column such as Dilution Factor)."), "COLUMN"),
]

DILUTION_COLUMN = "(dilution)"  # holds the parsed factors

# These match a name in lower case, without spaces and punctuation.
SAMPLE_NAME = re.compile(
    r"(sample|specimen)(s|id|name|no|number|code|label)?|(样品|样本|试样|标本|樣品|樣本)(名|名称|名稱|号|编号|編號|id)?"
)
DILUTION_NAME = re.compile(
    r"(sample|fold)?(dilutions?|diln?)(factor|fact|ratio|fold)?(x|fold|df)?|df"
    r"|(样品|样本)?(稀释|稀釋)(倍数|倍數|倍率|度|因子|系数|比|比例)?倍?"
)
_DILUTION_WORD = re.compile(r"dilut|(?<![a-z])diln?(?![a-z])|稀释|稀釋")

_UNDILUTED = ("neat", "undiluted", "原液", "原倍", "未稀释")
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_FACTOR = re.compile(rf"[x×]?\s*({_NUMBER})\s*(?:[x×倍]|-?\s*fold)?")
_RATIO = re.compile(rf"({_NUMBER})\s*(?:[:∶/⁄]|in)\s*({_NUMBER})")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=000(?!\d))")
_PLAIN_NUMBER = re.compile(r"[-+\d.,\seE]+")


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize_text(name))


def matches_name(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.fullmatch(normalize_name(name)) is not None


def find_sample_column(names: Collection[str]) -> str | None:
    """Return the column called "sample", or else the only one with a usual name for it."""
    if column := find_name("sample", names):
        return column
    matches = [name for name in names if matches_name(SAMPLE_NAME, name)]
    if len(matches) > 1:
        raise InputError(
            _(
                "The samples could be named by any of {names}. Choose one with sample= (--sample).",
                names=format_list(matches),
            )
        )
    return matches[0] if matches else None


def find_dilution_column(names: Collection[str]) -> str | None:
    """Return the column with a usual name for the dilution. Any other name that mentions dilution is an error."""
    matches = [name for name in names if matches_name(DILUTION_NAME, name)]
    others = [name for name in names if name not in matches and _DILUTION_WORD.search(normalize_text(name))]
    if others or len(matches) > 1:
        raise InputError(
            _(
                "The dilution factors may be in {names}. Name their column with dilution= (--dilution), or pass "
                "dilution=1 if the samples are undiluted.",
                names=format_list(matches + others),
            )
        )
    return matches[0] if matches else None


def resolve_dilution(dilution: Any, table: Table, unused_names: list[str]) -> str | float:
    """Return the column of dilutions, or the factor of every row."""
    if dilution is None:
        return find_dilution_column(unused_names) or 1.0
    if isinstance(dilution, str) and (find_name(dilution, table.column_names) or math.isnan(parse_dilution(dilution))):
        return resolve_column(dilution, table)
    return validate_dilution(dilution)


def check_decimal_mark(error: DeferredError, row: str) -> None:
    """Raise the reader's error for a number whose decimal mark is ambiguous or mixed. Other invalid cells pass."""
    cell = str(error.cell)
    if _PLAIN_NUMBER.fullmatch(cell) and (parse_number(cell, ".") or parse_number(cell, ",")):
        raise InputError(error(row))


def parse_dilution(text: str) -> float:
    """Return the factor for text such as 10, 10x, 1:10 or 1/10, or NaN if it is not a dilution."""
    text = _THOUSANDS_SEPARATOR.sub("", normalize_text(text))
    if text in _UNDILUTED:
        return 1.0
    if match := _RATIO.fullmatch(text):
        part, total = float(match[1]), float(match[2])
        return total / part if 0 < part <= total else math.nan  # 10:1 is tenfold to some, and 11-fold to others
    match = _FACTOR.fullmatch(text)
    return float(match[1]) if match else math.nan


def validate_dilution(value: Any) -> float:
    """Return the factor of a `dilution` argument, which is a number or text."""
    if isinstance(value, str) and 0 < (factor := parse_dilution(value)) < math.inf:
        return factor
    return validate_positive("dilution", value)


def read_dilutions(table: Table, column: str) -> Array:
    """Return the factor of each row: 1 if its cell is empty, and 0 if it is invalid."""
    block = read_whole_table(table, ColumnRequest((column,), (column,)))
    labels = block.labels[column]
    cells = labels.get_observed_levels()
    if table.is_temporal(column) and not all(":" in cell and parse_dilution(cell) > 0 for cell in cells):
        raise InputError(
            _(
                "Column {name} contains dates or times, not dilutions. A spreadsheet converts 1:10 and 1/10 to those: "
                "format the column as text, or write 10.",
                name=column,
            )
        )
    factors = np.array([*map(parse_dilution, labels.levels), 1.0])[labels.codes]
    # Only the reader knows the file's decimal mark.
    is_plain = np.array([*map(_PLAIN_NUMBER.fullmatch, labels.levels), None], dtype=bool)[labels.codes]
    factors[is_plain] = block.numbers[column][is_plain]
    for _name, errors in block.cell_errors:
        for index in np.flatnonzero(errors.astype(bool) & is_plain).tolist():
            check_decimal_mark(errors[index], block.format_row(index))
        factors[errors.astype(bool) & (labels.codes < 0)] = 0
    return np.where((factors > 0) & (factors < np.inf), factors, 0.0)
