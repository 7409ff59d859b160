"""Select the records among the rows below the header, and log the rows that are skipped."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import mode

from steelyard.data.readers.cell_parsing.scalars import is_word
from steelyard.data.readers.layout.header import HEAD_ROWS, TableHeader, build_second_table_error, find_header
from steelyard.data.readers.layout.shape import Row, get_cell, is_comment
from steelyard.data.readers.layout.summary_rows import SubtotalLabel, is_subtotal
from steelyard.data.readers.options import SPACE, ReaderSettings, format_option
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list, join_messages

SKIPPED_SUMMARY = _("Skipped as a total or a summary")
SKIPPED_COMMENT = _("Skipped as a note")
_SKIPPED_BLANK = _("Skipped as blank")
_SKIPPED_BY_OPTION = _("Skipped as asked")
_SKIPPED_HEADER = _("Skipped as a repeat of the header")
_PADDED_SHORT_ROW = _("Read with the last cells empty, for want of delimiters")
_MAX_LOGGED_LINES = 9  # one more than a note lists, so that it ends with an ellipsis


class RowLog:
    """For each reason that rows were skipped or altered, their count and their first line numbers.

    A long file is read in sections, so the log also carries what the next section must know of the rows above it.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, list[int]] = {}
        self.pending_blank_lines: list[int] = []  # logged only if a record follows
        self.last_record_line = 0
        self.follows_title = False  # a row with only its first cell filled may be the title of a second table

    def add_record(self, line: int, *, may_be_title: bool = False) -> None:
        """Log the record at `line`, which may be the last of several consecutive ones."""
        if self.pending_blank_lines:
            self.add(_SKIPPED_BLANK, *self.pending_blank_lines)
            self.pending_blank_lines.clear()
        self.follows_title = may_be_title
        if not may_be_title:
            self.last_record_line = line

    def add(self, reason: str, *lines: int) -> None:
        for line in lines:
            self._counts[reason] += 1
            if self._counts[reason] <= _MAX_LOGGED_LINES:
                self._lines.setdefault(reason, []).append(line)

    def format_notes(self) -> list[str]:
        notes: list[str] = []
        for reason, lines in self._lines.items():
            count = self._counts[reason]
            if count == 1:
                note = _("{reason}: row {row}.", reason=reason, row=lines[0])
            else:
                note = _(
                    "{reason}: {count} rows ({rows}).", reason=reason, count=count, rows=format_list(sorted(lines))
                )
            notes.append(note)
        return notes


class TableLayout(FrozenDataclass):
    """Everything that is needed to tell records from other rows in any part of a file."""

    path: str
    header: TableHeader
    settings: ReaderSettings
    delimiter: str  # "" for a worksheet, whose rows cannot be ragged
    row_width: int  # the usual number of cells in a row, which trailing delimiters can make more than the header's
    has_comments: bool  # False if most records start with "#"
    subtotal_labels: frozenset[SubtotalLabel] = frozenset()  # those that arithmetic identified

    def iter_records(self, rows: Iterable[Row], log: RowLog | None = None) -> Iterator[Row]:
        """Yield the records among `rows`, padded to the header's width, and add the other rows to `log`."""
        if log is None:
            log = RowLog()
        header = self.header
        settings = self.settings
        has_skipped_rows = bool(settings.skip_rows)
        column_count = len(header.names)
        named_columns = header.named_columns
        for row in rows:
            line, cells = row
            if has_skipped_rows and line in settings.skip_rows:
                log.add(_SKIPPED_BY_OPTION, line)
            elif not (cells and cells[0] and header.names[0]) and not any(get_cell(cells, i) for i in named_columns):
                log.pending_blank_lines.append(line)
            elif self.has_comments and cells[0][:1] in "#`" and is_comment(cells):
                log.add(SKIPPED_COMMENT, line)
            elif cells == header.cells:
                if log.pending_blank_lines or log.follows_title:
                    raise build_second_table_error(line, log.last_record_line or line - 1, self.path)
                log.add(_SKIPPED_HEADER, line)
            elif cells in header.adjacent_rows:  # a page break, and not the title of another table
                log.pending_blank_lines.clear()
                log.add(_SKIPPED_HEADER, line)
            elif is_subtotal(row, settings.totals, self.subtotal_labels, self.path):
                log.add(SKIPPED_SUMMARY, line)
            else:
                if self.delimiter and not len(cells) == column_count == self.row_width:
                    self._check_cell_count(row, named_columns[-1] + 1, log)
                log.add_record(line, may_be_title=column_count > 1 and not any(cells[1:]))
                yield row if len(cells) >= column_count else (line, cells + [""] * (column_count - len(cells)))

    def _check_cell_count(self, row: Row, required_count: int, log: RowLog) -> None:
        line, cells = row
        column_count = len(self.header.names)
        # An unquoted comma in a number or a name shifts the later cells, even if the last of them is empty.
        is_shifted = any(cells[column_count:]) or (self.delimiter == "," and len(cells) > self.row_width)
        is_short = len(cells) < required_count
        if is_shifted or (is_short and self.delimiter.startswith(SPACE)):
            cause = _(
                "Row {row} of {source} has {count} cells, but the header has {width}, so its cells cannot be matched "
                "to columns. Put quotes around any cell that contains the delimiter, and write NA in any empty one.",
                row=line,
                source=self.path,
                count=len(cells),
                width=column_count,
            )
            if is_shifted and len(cells) == self.row_width:
                remedy = _("Most rows have that many cells, so a name may be missing: R and pandas omit the first.")
            else:
                remedy = _("To skip the row, pass {option}.", option=format_option("skip_rows", [line]))
            raise InputError(join_messages([cause, remedy]))
        if is_short:
            log.add(_PADDED_SHORT_ROW, line)


def infer_layout(
    head: Sequence[Row], settings: ReaderSettings, path: str, delimiter: str = "", *, quotes_first_cell: bool = False
) -> TableLayout:
    """Infer the layout from the first rows of a file. `quotes_first_cell` is whether most lines start with a quote."""
    header = find_header(head, settings, path)
    last_line = settings.last_row or math.inf
    rows = (row for row in head if header.last_line < row[0] <= last_line and row[0] not in settings.skip_rows)
    body = list(islice((cells for _line, cells in rows if any(cells)), HEAD_ROWS))
    if delimiter and _has_row_names(body, header, delimiter, is_quoted=quotes_first_cell):
        header = replace(header, names=["", *header.names])
    row_width = max(mode(map(len, body)) if body else 0, len(header.names))
    has_comments = 2 * sum(cells[0].startswith("#") for cells in body) <= len(body)
    return TableLayout(path, header, settings, delimiter, row_width, has_comments)


def _has_row_names(body: Sequence[list[str]], header: TableHeader, delimiter: str, *, is_quoted: bool) -> bool:
    """Whether each record starts with a unique name that the header omits, as R's `write.table` writes it.

    An unquoted delimiter in a cell also adds a cell to every row, so names that it could produce must be quoted.
    """
    if not all(len(cells) == len(header.names) + 1 for cells in body) or not any(cells[-1] for cells in body):
        return False
    row_names = {cells[0] for cells in body}
    is_numbered = delimiter not in ",，" and all(map(str.isdigit, row_names))
    is_named = delimiter in "\t;" and all(map(is_word, row_names))
    return len(row_names) == len(body) and (is_quoted or is_numbered or is_named)
