"""Open a workbook, and select the sheet that holds the table."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from python_calamine import CalamineSheet

from steelyard.data.readers.cell_parsing.scalars import NativeNumber
from steelyard.data.readers.layout.header import HEAD_ROWS, find_header
from steelyard.data.readers.layout.shape import count_nonempty
from steelyard.data.readers.options import ReaderSettings, format_option
from steelyard.data.readers.storage import Storage
from steelyard.data.readers.workbook.file import WorkbookFile
from steelyard.data.readers.workbook.metadata import CellRange, SheetValues
from steelyard.data.readers.workbook.sheet import SheetSource, format_cell, format_rows
from steelyard.errors import InputError, suggest_choices
from steelyard.i18n import _, format_list, join_messages


class _SheetContent(IntEnum):
    """In increasing order of preference."""

    EMPTY = 0
    NOTES = 1
    TABLE = 2


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A sheet has a list for each row and no cycles. Traversing those lists would add a tenth to the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def open_workbook(storage: Storage, settings: ReaderSettings) -> SheetSource:
    workbook = WorkbookFile(storage)
    sheet = _select_sheet(workbook, settings)
    values, metadata = workbook.read_sheet(sheet)
    filled_lines = _fill_merged_labels(values, metadata.merged_ranges)
    hidden_lines = [
        index + 1 for rows in metadata.hidden_rows for index in range(rows.start, min(rows.stop, len(values)))
    ]
    description = _("a workbook, sheet {sheet}", sheet=sheet.name)
    source = SheetSource(values, settings, workbook.path, description, hidden_lines)
    filled_body_lines = [line for line in filled_lines if line > source.layout.header.last_line]
    source.row_log.add(_("Read with the label of a merged cell"), *filled_body_lines)
    if len(workbook.sheet_names) > 1 and settings.sheet is None:
        source.file_notes.append(_("Read from sheet {sheet}, the only one with a table.", sheet=sheet.name))
    return source


def _select_sheet(workbook: WorkbookFile, settings: ReaderSettings) -> CalamineSheet:
    """Load the sheet that `settings.sheet` names, or else the only visible sheet that holds a table."""
    path = workbook.path
    names = workbook.visible_sheet_names
    if settings.sheet is not None or not names:
        names = [resolve_sheet_name(workbook.sheet_names, 1 if settings.sheet is None else settings.sheet, path)]
    if len(names) == 1:
        workbook.start_scan(names[0])
        return workbook.load_sheet(names[0])
    sheets = list(map(workbook.load_sheet, names))
    contents = [_classify_sheet(workbook, sheet, settings) for sheet in sheets]
    best_content = max(contents)
    candidates = [sheet for sheet, content in zip(sheets, contents, strict=True) if content == best_content]
    if len(candidates) > 1 and best_content != _SheetContent.EMPTY:
        raise InputError(
            _(
                "{path} has tables on several sheets: {sheets}. Choose one, as in {option}.",
                path=path,
                sheets=format_list((sheet.name for sheet in candidates), 20),
                option=format_option("sheet", candidates[0].name),
            )
        )
    return candidates[0]


def resolve_sheet_name(sheet_names: list[str], selector: str | int, path: str) -> str:
    """Match `selector` by name or by 1-based position. A string prefers the name, and an integer the position."""
    text = str(selector)
    by_position = [name for position, name in enumerate(sheet_names, 1) if str(position) == text]
    by_name = [name for name in sheet_names if name.strip().casefold() == text.strip().casefold()]
    matches = by_name + by_position if isinstance(selector, str) else by_position + by_name
    if not matches:
        cause = _("{path} has no sheet {sheet}.", path=path, sheet=text)
        raise InputError(join_messages([cause, suggest_choices(text, sheet_names)]))
    return matches[0]


def _classify_sheet(workbook: WorkbookFile, sheet: CalamineSheet, settings: ReaderSettings) -> _SheetContent:
    head = workbook.read_values(sheet, HEAD_ROWS + (settings.header_row or 0))
    rows = [(line, cells) for line, cells in format_rows(head, range(len(head))) if any(cells)]
    try:
        header = find_header(rows, settings, sheet.name)
    except InputError:
        if len(rows) > 1:
            return _SheetContent.TABLE  # possibly a table without a header
        return _SheetContent.NOTES if rows else _SheetContent.EMPTY
    body = [cells for line, cells in rows if line > header.last_line]
    has_multiple_columns = count_nonempty(header.names) > 1 and sum(count_nonempty(cells) > 1 for cells in body) > 1
    if has_multiple_columns or (header.numeric_columns and len(body) > 1):
        return _SheetContent.TABLE
    return _SheetContent.NOTES


def _fill_merged_labels(values: SheetValues, merged_ranges: list[CellRange]) -> list[int]:
    """Copy each vertically merged label to the nonempty rows that it covers, and return their line numbers.

    A merged number is a label, such as a year, only if it starts its row. Further right it may be the rows' total.
    """
    filled_lines = set()
    for top, left, bottom, _right in merged_ranges:
        if not 0 <= top < len(values) or left >= len(values[top]):
            continue
        label = format_cell(values[top][left])
        if not label or (isinstance(label, NativeNumber) and any(map(format_cell, values[top][:left]))):
            continue
        for line, row_values in enumerate(values[top + 1 : bottom + 1], top + 2):
            if any(map(format_cell, row_values)):
                row_values[left] = values[top][left]
                filled_lines.add(line)
    return sorted(filled_lines)
