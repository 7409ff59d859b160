"""The width and column types of a table's records. A table is the longest run of rows that fit this shape."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import dropwhile

from steelyard.data.readers.cell_parsing.scalars import (
    MISSING_MARKERS,
    drop_simple_decimals,
    is_number_or_date,
    is_word,
)
from steelyard.frozen import FrozenDataclass

type Row = tuple[int, list[str]]  # the 1-based line number, and the cells stripped of whitespace

_PROSE = re.compile(r"[*#`注备说].*|.*[:：。].*|(\S+ ){5,}\S+|\(.*\)|notes?|end|([-=_<>])\2\2.*", re.IGNORECASE)


def count_nonempty(cells: Sequence[str]) -> int:
    return len(cells) - cells.count("")


def get_cell(cells: Sequence[str], index: int) -> str:
    """Return the cell at `index`, or "" if the row is too short."""
    return cells[index] if index < len(cells) else ""


def _select_cells(cells: Sequence[str], columns: Collection[int]) -> list[str]:
    """Return the cells in `columns`, omitting those beyond the end of the row."""
    cell_count = len(cells)
    return [cells[column] for column in columns if column < cell_count]


def _find_value_columns(cells: Sequence[str]) -> frozenset[int]:
    """Return the indices of the numbers and dates."""
    other_cells = {cell for cell in drop_simple_decimals(cells) if not is_number_or_date(cell)}
    return frozenset([column for column, cell in enumerate(cells) if cell not in other_cells])


def is_comment(cells: Sequence[str]) -> bool:
    return bool(cells) and cells[0].startswith(("# ", "##", "```")) and bool(cells[0].strip("#"))


def is_annotation(cells: Sequence[str]) -> bool:
    """Whether a row is a comment, or a property such as "Date:,2026-03-04"."""
    return is_comment(cells) or cells[0].endswith((":", "："))


class TableShape(FrozenDataclass):
    width: int  # the usual number of cells in a record, including empty ones
    columns: tuple[int, ...]  # the columns that most records fill
    numeric_columns: frozenset[int]  # those that hold numbers or dates
    na_values: frozenset[str]

    def find_words(self, cells: Sequence[str]) -> list[str]:
        """Return the words that a row has in numeric columns."""
        numeric_cells = drop_simple_decimals(_select_cells(cells, self.numeric_columns))
        return [cell for cell in numeric_cells if cell not in self.na_values and is_word(cell)]

    def count_values(self, cells: Sequence[str]) -> int:
        numeric_cells = _select_cells(cells, self.numeric_columns)
        return len(numeric_cells) - sum(not is_number_or_date(cell) for cell in drop_simple_decimals(numeric_cells))

    def has_value(self, cells: Sequence[str]) -> bool:
        return any(is_number_or_date(get_cell(cells, column)) for column in self.numeric_columns)

    def fits_width(self, cells: Sequence[str]) -> bool:
        """Whether a row fills most of the table's columns. The first may be an index with no name."""
        if len(self.columns) == 2:
            return bool(get_cell(cells, self.columns[1]))
        return 2 * count_nonempty(_select_cells(cells, self.columns)) > len(self.columns)

    def is_record(self, cells: Sequence[str]) -> bool:
        """Whether a row fits the table in both width and types."""
        has_values = not self.numeric_columns or self.has_value(cells)
        is_full = len(cells) >= self.width and self.fits_width(cells)
        return has_values and is_full and not self.find_words(cells) and not is_comment(cells)

    def is_heading(self, cells: Sequence[str]) -> bool:
        """Whether a row has mostly words where records have numbers, as a header does."""
        word_count = len(self.find_words(cells))
        return 2 * word_count >= len(self.numeric_columns) and word_count > self.count_values(cells)

    def is_note(self, cells: Sequence[str], *, is_set_off: bool) -> bool:
        """Whether a row before the first record or after the last is text, and not a record with missing values.

        `is_set_off` means that a blank row or another note separates it from the records.
        """
        texts = [cell for cell in cells if cell]
        is_prose = [cell not in self.na_values and bool(_PROSE.fullmatch(cell)) for cell in texts]
        starts_with_word = self.columns[0] in self.numeric_columns and texts[0] in self.find_words(cells)
        if value_count := self.count_values(cells):  # a property such as "Scan rate,600" has one value
            return starts_with_word and (is_prose[0] or len(cells) > self.width or (is_set_off and value_count == 1))
        if cells[0].startswith("```") or (is_comment(cells) and not any(map(is_number_or_date, cells))):
            return True
        if not self.numeric_columns or len(self.columns) == 1:
            return all(is_prose) and (len(cells) != self.width or starts_with_word)
        if len(cells) == 1 and cells[0] not in MISSING_MARKERS:  # an end marker or a rule, with no delimiters
            return True
        if starts_with_word:
            return len(texts) == 1 or is_set_off or is_prose[0] or len(cells) > self.width
        is_all_words = all(cell not in self.na_values and is_word(cell) for cell in texts)
        return is_all_words and (all(is_prose) or (is_set_off and (any(is_prose) or not self.fits_width(cells))))


def _is_label(cell: str, na_values: frozenset[str]) -> bool:
    return cell not in na_values and is_word(cell)


def infer_shape(rows: Sequence[Row], na_values: frozenset[str]) -> TableShape:
    """Infer the shape from the rows that have the dominant width and share in its dominant pattern of numbers."""
    rows_by_width: dict[int, list[tuple[list[str], frozenset[int]]]] = {}
    for cells in [cells for _line, cells in rows if not is_annotation(cells)] or [cells for _line, cells in rows]:
        pattern = _find_value_columns(cells)
        rows_by_width.setdefault(len(cells), []).append((cells, pattern))
    candidates = max(
        rows_by_width.values(),
        key=lambda group: (len(group) > 1, sum(count_nonempty(cells) + 3 * len(pattern) for cells, pattern in group)),
    )
    pattern_counts = Counter(pattern for _cells, pattern in candidates)
    dominant = max(pattern_counts, key=lambda pattern: pattern_counts[pattern] * len(pattern) ** 2)
    fill_counts = Counter(count_nonempty(cells) for cells, _pattern in candidates)
    usual_fill = max(fill_counts, key=lambda fill: fill_counts[fill] * fill)
    records = [cells for cells, pattern in candidates if not pattern.isdisjoint(dominant)]
    later_rows = dropwhile(lambda candidate: not candidate[1] & dominant, candidates)
    word_row_count = sum(
        count_nonempty(cells) == usual_fill > 1 and all(_is_label(cells[column], na_values) for column in dominant)
        for cells, _pattern in later_rows
    )
    # A table of words may have stray numbers: few in all, or no more than the words below the first of them.
    if 4 * len(records) < fill_counts[usual_fill] or len(records) <= word_row_count:
        records = [cells for cells, _pattern in candidates if count_nonempty(cells) == usual_fill]
    value_counts = Counter[int]()
    for pattern, count in pattern_counts.items():
        if pattern & dominant:
            value_counts.update(dict.fromkeys(pattern, count))
    columns, numeric_columns = [], []
    for column, column_cells in enumerate(zip(*records, strict=True)):
        value_count = value_counts[column]
        is_numeric = 2 * value_count > len(records) or (
            column in dominant and 2 * value_count > sum(_is_label(cell, na_values) for cell in column_cells)
        )
        if is_numeric:
            numeric_columns.append(column)
        if is_numeric or 2 * count_nonempty(column_cells) > len(records):
            columns.append(column)
    return TableShape(len(records[0]), tuple(columns) or (0,), frozenset(numeric_columns), na_values)
