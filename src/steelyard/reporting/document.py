"""The document model: the text and tables of a result, independent of the output format."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

from steelyard.formatting import format_number
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, join_messages, translate

type Cell = Any  # str, int, float, Fraction, bool or None
type RowState = Literal["fail", "warning", "best"]

# Each is in GBK, the encoding of a pipe on Chinese Windows.
ROW_SYMBOLS: dict[RowState | None, str] = {"fail": "×", "warning": "!", "best": "*", None: ""}
OUTCOME_LABELS = {True: _("pass"), False: _("FAIL"), None: None}


class Paragraph(FrozenDataclass):
    text: str


class Note(FrozenDataclass):
    """A warning that changes what the reader should do."""

    text: str


class Code(FrozenDataclass):
    """A Python call to copy, which a terminal never wraps. A page shows the equivalent `command`, if there is one."""

    label: str
    call: str
    command: str | None = None


class KeyValueTable(FrozenDataclass):
    """A table of (label, value) rows with no header."""

    rows: Sequence[tuple[str, Cell]]


class ReportTable(FrozenDataclass):
    """A table with a header row. It is omitted from the output if it has no rows."""

    title: str | None
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    row_states: Sequence[RowState | None] = ()  # empty, or one for each row
    # Replaces the table in a terminal if the text exceeds one screen. "" omits the table, and None always keeps it.
    summary: str | None = None

    def select_rows(self, max_count: int) -> list[tuple[RowState | None, Sequence[Cell]]]:
        """Return at most `max_count` rows in order, with their states. Unmarked rows are omitted first."""
        if not (states := self.row_states):
            return [(None, row) for row in self.rows[:max_count]]
        indices = sorted(range(len(states)), key=lambda index: (states[index] != "fail", states[index] is None))
        return [(states[index], self.rows[index]) for index in sorted(indices[:max_count])]

    def get_numeric_mask(self, max_count: int) -> list[bool]:
        """Return, for each column of `select_rows`, whether it has a number or a percentage and so is right-aligned."""
        rows = self.select_rows(max_count)
        return [any(_is_numeric(row[index]) for _state, row in rows) for index in range(len(self.columns))]

    def drop_empty_columns(self) -> ReportTable:
        """Return a copy without the columns whose cells are all None."""
        indices = [index for index in range(len(self.columns)) if any(row[index] is not None for row in self.rows)]
        if len(indices) == len(self.columns):
            return self
        columns = [self.columns[index] for index in indices]
        rows = [[row[index] for index in indices] for row in self.rows]
        return replace(self, columns=columns, rows=rows)


type DocumentPart = Paragraph | Note | Code | KeyValueTable | ReportTable


class Document(FrozenDataclass):
    """Every renderer keeps one order: `answer`, `key_parts`, `warnings`, `objective` and `scope`, `details`."""

    title: str
    answer: str  # the verdict, in one or two sentences
    parts: Sequence[DocumentPart] = ()  # the key numbers and the warnings
    objective: KeyValueTable | None = None
    scope: str | None = None
    details: Sequence[DocumentPart] = ()  # printed only with `verbose`
    passed: bool | None = None  # the result's `checks_passed`, which `build_document` copies

    @property
    def key_parts(self) -> list[DocumentPart]:
        return [part for part in self.parts if not isinstance(part, Note)]

    @property
    def warnings(self) -> list[Note]:
        return [part for part in self.parts if isinstance(part, Note)]

    @property
    def check_label(self) -> str | None:
        return {True: _("PASS"), False: _("FAIL"), None: None}[self.passed]

    @property
    def has_details(self) -> bool:
        return any(not isinstance(part, ReportTable | KeyValueTable) or part.rows for part in self.details)


def format_cell(cell: Cell, lang: str) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "—"
    if isinstance(cell, bool):
        return translate(_("yes") if cell else _("no"), lang)
    return format_number(cell) if isinstance(cell, Real) else translate(cell, lang)


def format_interval(lower: float | None, upper: float | None, digits: int = 6) -> str | None:
    """Format `[lower, upper]`, or return None if either end is missing."""
    if lower is None or upper is None:
        return None
    return f"[{format_number(lower, digits)}, {format_number(upper, digits)}]"


def join_first(texts: Sequence[str], limit: int) -> str:
    """Join at most `limit` translatable texts, followed by the count of the others."""
    others = [_("and {count} more", count=len(texts) - limit)] if len(texts) > limit else []
    return join_messages([*texts[:limit], *others], ", ")


def describe_omitted_rows(row_count: int) -> str:
    return _("… and {count} more rows, which --json gives in full.", count=row_count)


def _is_numeric(cell: Cell) -> bool:
    if isinstance(cell, str):
        return cell.endswith("%") and cell[:1].isdigit()
    return isinstance(cell, Real) and not isinstance(cell, bool)
