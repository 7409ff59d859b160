"""Detect totals, averages and footnotes, which are not records, from their labels and from arithmetic."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from steelyard.data.readers.cell_parsing.column_format import parse_float_literals
from steelyard.data.readers.cell_parsing.scalars import (
    UNCALCULATED,
    ParsedNumber,
    drop_simple_decimals,
    is_number_or_date,
    is_word,
)
from steelyard.data.readers.layout.header import HEAD_ROWS, TableHeader
from steelyard.data.readers.layout.shape import Row, get_cell
from steelyard.data.readers.options import format_option
from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.i18n import _

# These patterns match a whole cell, in the regex syntax common to Python and Polars.
DEFINITE_TOTAL_PATTERN = (
    r"(sub|sous)[- ]?totaa?l[es]?|grand totals?|[合总小][ 　]*计|[合總小]計|(\S+ )?汇总|[합소총]계|итого"
    r"|zwischensumme|gesamtergebnis"
)
# These can also be categories: water analyses have "Total" and "Dissolved" fractions.
PROBABLE_TOTAL_PATTERN = r"(\S+ )?totaa?l[est]?|sum|summe|gesamt|всего|总和|求和|共计|(?-i:[Σ∑])"
# Prefilters: every match of the two patterns contains one of the stems, and one of the letters or a non-ASCII byte.
TOTAL_STEMS = ("tota", "sum", "samt", "того", "ТОГО", "сего", "СЕГО", *"计計总和계Σ∑")
TOTAL_LETTERS = b"lmLM"

MAX_SUMMED_COLUMNS = 50
_NEIGHBOR_ROWS = 100


def _compile_label(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern}) ?[:：]?", re.IGNORECASE)


_DEFINITE_TOTAL = _compile_label(DEFINITE_TOTAL_PATTERN)
_PROBABLE_TOTAL = _compile_label(PROBABLE_TOTAL_PATTERN)
_AVERAGE = _compile_label(
    r"mean|average|avg\.?|median|overall|all|平均[值数]?|均值|中位数|总数|mittelwert|moyenne"
    r"|(total|sum|mean|all|合计)\b.+"
)
_STATISTIC = _compile_label(
    r"r?sd|std\.? ?(dev)?\.?|stdev|sem?|cv|min(imum)?|max(imum)?|n|count"
    r"|slope|intercept|r[2²]|标准偏?差|最[大小]值|斜率|截距"
)
_SUMMARY_LABELS = (_DEFINITE_TOTAL, _PROBABLE_TOTAL, _AVERAGE, _STATISTIC)
_TOTAL_STEM = re.compile("|".join(TOTAL_STEMS).casefold())  # IGNORECASE would make a search ten times slower


class ColumnSums(NamedTuple):
    """Mergeable statistics of the finite values of a column."""

    value_count: int = 0
    nonzero_count: int = 0
    total: float = 0.0
    max_magnitude: float = 0.0

    @classmethod
    def from_values(cls, values: Array) -> ColumnSums:
        finite = values[np.isfinite(values)]
        with np.errstate(all="ignore"):
            total = float(finite.sum())
        return cls(len(finite), int(np.count_nonzero(finite)), total, float(np.abs(finite).max(initial=0)))

    def merge(self, other: ColumnSums) -> ColumnSums:
        return ColumnSums(
            self.value_count + other.value_count,
            self.nonzero_count + other.nonzero_count,
            self.total + other.total,
            max(self.max_magnitude, other.max_magnitude),
        )


type SubtotalLabel = tuple[int, str]  # a column index and a cell, which may be empty
type CellParser = Callable[[int, str], ParsedNumber | None]  # takes a column index and a cell
type ColumnSummer = Callable[[int, Sequence[Row]], ColumnSums]  # takes a column index and rows


def is_subtotal(row: Row, totals: str | None, labels: frozenset[SubtotalLabel], path: str) -> bool:
    """Whether a row among the records is a subtotal, under the `totals` option. Raise `InputError` if ambiguous."""
    cells = row[1]
    if totals == "keep":
        return False
    if totals == "skip":
        return not labels.isdisjoint(enumerate(cells)) or _has_label(cells, *_SUMMARY_LABELS)
    text = "".join(cells).casefold()
    if (text.isascii() and "l" not in text and "m" not in text) or not _TOTAL_STEM.search(text):
        return False
    if _has_label(cells, _DEFINITE_TOTAL):
        return True
    if _has_label(cells, _PROBABLE_TOTAL):
        raise _build_ambiguity_error(row, path)
    return False


def has_total_label(cells: Sequence[str]) -> bool:
    return _has_label(cells, _DEFINITE_TOTAL, _PROBABLE_TOTAL)


class SummaryRowDetector:
    """Finds summary rows near the start and end of a table.

    `totals` is the user's option. `sum_preceding` returns a column's sums over the records before the table's tail.
    """

    def __init__(
        self,
        header: TableHeader,
        totals: str | None,
        path: str,
        parse_cell: CellParser,
        sum_preceding: Callable[[int], ColumnSums],
    ) -> None:
        self._header = header
        self._totals = totals
        self._path = path
        self._parse_cell = parse_cell
        self._sum_preceding = sum_preceding

    def find_subtotal_labels(self, head: Sequence[Row]) -> frozenset[SubtotalLabel]:
        """Return the labels of the rows that sum or average the rows above them, whatever their language."""
        numeric_columns = self._header.numeric_columns
        if self._totals == "keep" or not numeric_columns:
            return frozenset()
        rows = self._split_footer(head)[0][:-1]  # the last record is tested against the whole table
        cued_indices = self._find_cued_indices(rows)
        labels: set[SubtotalLabel] = set()
        group_start = 0
        group_total = 0.0
        for index, value in enumerate(self._parse_column(max(numeric_columns), rows)):
            has_cue = index in cued_indices
            if has_cue or (value and abs(value - group_total) <= 0.002 * abs(value)):
                cells, group = rows[index][1], rows[group_start:index]
                label = _find_unique_label(cells, group[-_NEIGHBOR_ROWS:])
                if label and not label[1] and self._header.shape.count_values(cells) < len(numeric_columns):
                    has_cue = False  # as likely a record with several empty cells
                if label and self._matches_sums(cells, group, self._sum_rows, has_cue=has_cue):
                    if not _has_label(cells, _DEFINITE_TOTAL):
                        self._require_totals_option(rows[index])
                        labels.add(label)
                    group_start, group_total = index + 1, 0.0
                    continue
            group_total += value
        return frozenset(labels)

    def find_footer(self, tail: Sequence[Row]) -> tuple[list[int], list[int]]:
        """Return the line numbers of the summary rows and of the footnotes that end the table."""
        blank_lines = {line for line, cells in tail if not any(cells)}
        records, footer = self._split_footer(tail)
        labelled_rows = [row for row in footer if self._has_summary_label(row[1], records)]
        footnote_lines = [row[0] for row in footer if row not in labelled_rows]
        if self._totals == "keep":
            return [], footnote_lines
        if labelled_rows:
            return self._confirm_labelled_rows(labelled_rows, records, blank_lines), footnote_lines
        if len(records) > 1 and self._ends_with_total(records, blank_lines):
            return [records[-1][0]], footnote_lines
        return [], footnote_lines

    def starts_with_total(self, leading_records: Sequence[Row], tail_records: Sequence[Row]) -> bool:
        """Whether the first record is the sum of the others, as the national total is in a statistical yearbook."""

        def sum_other_records(column: int, neighbors: Sequence[Row]) -> ColumnSums:
            first = self._sum_rows(column, leading_records[:1])
            overall = self._sum_table(column, tail_records)
            return ColumnSums(
                overall.value_count - first.value_count,
                overall.nonzero_count - first.nonzero_count,
                overall.total - first.total,
                self._sum_rows(column, neighbors).max_magnitude,  # a maximum cannot be subtracted
            )

        if self._totals == "keep" or not leading_records:
            return False
        neighbors = leading_records[1 : 1 + _NEIGHBOR_ROWS]
        if not self._matches_sums(leading_records[0][1], neighbors, sum_other_records, has_cue=False):
            return False
        self._require_totals_option(leading_records[0])
        return True

    def _require_totals_option(self, ambiguous_row: Row) -> None:
        if self._totals is None:
            raise _build_ambiguity_error(ambiguous_row, self._path)

    def _confirm_labelled_rows(self, rows: Sequence[Row], records: Sequence[Row], blank_lines: set[int]) -> list[int]:
        """Return the line numbers of the summaries among the trailing `rows` that have a summary label."""
        if self._totals == "skip" or any(self._is_confirmed_summary(row, records, blank_lines) for row in rows):
            return [line for line, _cells in rows]
        if len(rows) > 1 or _has_label(rows[0][1], _AVERAGE):
            raise _build_ambiguity_error(rows[0], self._path)
        return []  # a single unconfirmed "Max" or "N" is a record

    def _ends_with_total(self, records: Sequence[Row], blank_lines: set[int]) -> bool:
        """Whether the last record, which has no known summary label, is the sum of the others."""
        line, cells = records[-1]
        has_cue = (
            line - 1 in blank_lines
            or self._find_missing_label(cells, records[:-1]) is not None
            or (0 in self._header.numeric_columns and is_word(cells[0]))
        )
        if not self._matches_sums(cells, records[:-1], self._sum_table, has_cue=has_cue, allow_integer_means=False):
            return False
        if not has_cue:
            self._require_totals_option(records[-1])
        return True

    def _split_footer(self, rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
        """Split the nonblank rows at the first summary or note that no record follows."""
        rows = [row for row in rows if any(row[1])]
        shape = self._header.shape

        def is_footer(index: int, *, is_set_off: bool) -> bool:
            cells = rows[index][1]
            return shape.is_note(cells, is_set_off=is_set_off) or self._has_summary_label(cells, islice(rows, index))

        start = len(rows)
        while start > max(1, len(rows) - HEAD_ROWS) and is_footer(start - 1, is_set_off=True):
            start -= 1
        for index in range(start, len(rows)):
            line, cells = rows[index]
            # A blank row alone does not make a note of a row with values, which may be a record such as "QC,2.5".
            if is_footer(index, is_set_off=line > rows[index - 1][0] + 1 and not shape.count_values(cells)):
                return rows[:index], rows[index:]
        return rows, []

    def _has_summary_label(self, cells: Sequence[str], rows_above: Iterable[Row]) -> bool:
        """A label that also occurs above is a category, unless it can only mean a total."""
        column = _find_label_column(cells, *_SUMMARY_LABELS)
        shape = self._header.shape
        if column is None or (not shape.count_values(cells) and shape.is_note(cells, is_set_off=False)):
            return False
        return _has_label(cells, _DEFINITE_TOTAL) or all(
            get_cell(other, column) != cells[column] for _line, other in rows_above
        )

    def _find_cued_indices(self, rows: Sequence[Row]) -> set[int | None]:
        """Return the indices of the first row with no label, and of the first that is labelled as an average."""
        column = self._header.named_columns[0]
        unlabelled = (index for index, (_line, cells) in enumerate(rows) if cells[column : column + 1] == [""])
        averages = (index for index, (_line, cells) in enumerate(rows[:HEAD_ROWS]) if _has_label(cells, _AVERAGE))
        return {next(unlabelled, None), next(averages, None)}

    def _parse_column(self, column: int, rows: Sequence[Row]) -> list[float]:
        """Return approximate values for a prefilter, with 0 for a cell that is not a plain number."""
        cells = [get_cell(cells, column) for _line, cells in rows]
        values = parse_float_literals([cell.replace(",", ".") for cell in cells])
        if values is None:
            numbers = [self._parse_cell(column, cell) for cell in cells[:HEAD_ROWS]]
            return [number.to_float() if number else 0.0 for number in numbers] + [0.0] * (len(cells) - HEAD_ROWS)
        finite_values: list[float] = np.where(np.isfinite(values), values, 0).tolist()
        return finite_values

    def _is_confirmed_summary(self, row: Row, records: Sequence[Row], blank_lines: set[int]) -> bool:
        """A total's label suffices. An average or a statistic needs evidence from the layout or from arithmetic."""
        line, cells = row
        column = _find_label_column(cells, _AVERAGE, _STATISTIC)
        if column is None or column in self._header.numeric_columns or line - 1 in blank_lines or UNCALCULATED in cells:
            return True
        return _has_label(cells, _AVERAGE) and self._matches_sums(cells, records, self._sum_table, has_cue=True)

    def _find_missing_label(self, cells: Sequence[str], rows_above: Sequence[Row]) -> int | None:
        """Return the first named column if it is empty in `cells` and in none of `rows_above`."""
        column = next((index for index, name in enumerate(self._header.names) if name), 0)
        if not rows_above or get_cell(cells, column):
            return None
        return column if all(get_cell(other_cells, column) for _line, other_cells in rows_above) else None

    def _sum_rows(self, column: int, rows: Sequence[Row]) -> ColumnSums:
        numbers = (self._parse_cell(column, cells[column]) for _line, cells in rows if column < len(cells))
        return ColumnSums.from_values(np.array([number.to_float() for number in numbers if number]))

    def _sum_table(self, column: int, tail_records: Sequence[Row]) -> ColumnSums:
        return self._sum_preceding(column).merge(self._sum_rows(column, tail_records))

    def _exceeds_neighbors(self, column: int, number: ParsedNumber, rows: Sequence[Row]) -> bool:
        """A cheap prefilter for a total, which saves most tables from summing every column."""
        bound = abs(number.to_float())
        if len(rows) >= _NEIGHBOR_ROWS:
            bound /= 2
        neighbors = (
            self._parse_cell(column, cells[column]) for _line, cells in rows[-_NEIGHBOR_ROWS:] if column < len(cells)
        )
        return bound > 0 and all(abs(neighbor.to_float()) < bound for neighbor in neighbors if neighbor)

    def _matches_sums(
        self,
        cells: Sequence[str],
        rows: Sequence[Row],
        sum_column: ColumnSummer,
        *,
        has_cue: bool,
        allow_integer_means: bool = True,
    ) -> bool:
        """Whether the numbers in `cells` are the sums or means of `rows`.

        `has_cue` means that a label or the layout already suggests a summary, so that less evidence is required.
        """
        columns = sorted(self._header.numeric_columns)[:MAX_SUMMED_COLUMNS]
        numbers = {}
        small_count = 0
        for column in columns:
            if column < len(cells) and (number := self._parse_cell(column, cells[column])):
                numbers[column] = number
                small_count += not has_cue and not self._exceeds_neighbors(column, number, rows)
                if 2 * small_count > len(columns):  # avoids inferring the formats of the remaining columns
                    return False
        if 2 * small_count > len(numbers):
            return False
        min_addends = 2 if has_cue else 3
        matched_sums = []
        matched_means = []
        for column, number in numbers.items():
            sums = sum_column(column, rows)
            if sums.nonzero_count >= min_addends and _equals_total(number, sums):
                matched_sums.append(number)
            elif _equals_mean(number, sums):
                matched_means.append(number)
        all_match = len(matched_sums) + len(matched_means) == len(numbers) > 0
        if has_cue and all_match:
            return allow_integer_means or bool(matched_sums) or any("." in mean.literal for mean in matched_means)
        significant_digits = sum(len(total.literal.strip("-0.").replace(".", "")) for total in matched_sums)
        is_improbable_by_chance = significant_digits >= 3 or (all_match and len(matched_sums) > 1)
        return 2 * len(matched_sums) >= len(numbers) and is_improbable_by_chance


def _get_rounding_error(number: ParsedNumber) -> float:
    """Return half a unit in the last printed decimal."""
    decimal_count = len(number.literal.partition(".")[2])
    return 0.5 * 10.0**-decimal_count


def _equals_total(number: ParsedNumber, sums: ColumnSums) -> bool:
    value = number.to_float()
    tolerance = 1e-9 * sums.max_magnitude
    # Allow for rounded addends only if the value is too large to be the next term of a doubling series.
    if abs(value) > 2.5 * sums.max_magnitude:
        tolerance += min(_get_rounding_error(number) * (1 + sums.value_count**0.5), 0.002 * abs(value))
    return abs(value - sums.total) <= tolerance


def _equals_mean(number: ParsedNumber, sums: ColumnSums) -> bool:
    tolerance = _get_rounding_error(number) + 1e-9 * sums.max_magnitude
    return sums.value_count > 1 and abs(number.to_float() - sums.total / sums.value_count) <= tolerance


def _find_label_column(cells: Sequence[str], *patterns: re.Pattern[str]) -> int | None:
    for cell in drop_simple_decimals(cells):
        if any(pattern.fullmatch(cell) for pattern in patterns):
            return cells.index(cell)
    return None


def _find_unique_label(cells: Sequence[str], other_rows: Sequence[Row]) -> SubtotalLabel | None:
    """Return the first cell that is not a value, and that no other row has in its column."""
    for column, cell in enumerate(cells):
        if not is_number_or_date(cell) and all(get_cell(other, column) != cell for _line, other in other_rows):
            return column, cell
    return None


def _has_label(cells: Sequence[str], *patterns: re.Pattern[str]) -> bool:
    return _find_label_column(cells, *patterns) is not None


def _build_ambiguity_error(row: Row, path: str) -> InputError:
    line, cells = row
    return InputError(
        _(
            "Row {row} of {source} ({cells}) looks like a total or an average of other rows. "
            "Pass {skip} to leave out such rows, or {keep} if they are records.",
            row=line,
            source=path,
            cells=", ".join(filter(None, cells))[:60],
            skip=format_option("totals", "skip"),
            keep=format_option("totals", "keep"),
        )
    )
