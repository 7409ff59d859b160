"""The text of an inspection."""

from steelyard.i18n import _, format_list
from steelyard.reporting.document import Document, Note, ReportTable
from steelyard.results.inspection import MAX_COUNTED_LEVELS, Inspection

_MAX_PREVIEW_COLUMNS = 10


def describe_inspection(inspection: Inspection) -> Document:
    columns = inspection.columns
    headline = _("{n} records in {count} columns.", n=f"{inspection.n:,}", count=len(columns))
    if inspection.saved_as:
        headline = _("{size} Read as {format}.", size=headline, format=inspection.saved_as)
    if inspection.header_row:
        headline = _("{read} The names are in row {row}.", read=headline, row=inspection.header_row)

    kind_labels = {"number": _("numbers"), "date": _("dates"), "text": _("text"), None: _("unreadable")}
    summary = ReportTable(
        None,
        [_("column"), _("holds"), _("missing"), _("lowest"), _("highest"), _("categories")],
        [
            [
                column.name,
                kind_labels[column.kind],
                column.missing,
                column.low,
                column.high,
                _format_levels(column.levels),
            ]
            for column in columns
        ],
    )
    preview_values = {column.name: column.first for column in columns[:_MAX_PREVIEW_COLUMNS] if column.first}
    preview_rows = list(zip(inspection.first_rows, *preview_values.values(), strict=True))
    preview = ReportTable(_("The first records, as read:"), [_("row"), *preview_values], preview_rows)
    notes = [*inspection.reading, *(column.problem for column in columns if column.problem)]
    return Document(_("Inspection"), headline, [summary.drop_empty_columns(), preview, *map(Note, notes)])


def _format_levels(levels: list[str] | None) -> str | None:
    if levels is None:
        return None
    count = len(levels) if len(levels) <= MAX_COUNTED_LEVELS else f">{MAX_COUNTED_LEVELS}"
    return f"{count}: {format_list((level[:20] for level in levels), 4)}"
