"""The text of a diff."""

from itertools import zip_longest

from steelyard.formatting import format_number, format_quantity
from steelyard.i18n import _, join_messages
from steelyard.reporting.document import Document, DocumentPart, Note, Paragraph, ReportTable
from steelyard.results.diff import Change, Diff

_MAX_EXCERPT_LENGTH = 80


def describe_diff(diff: Diff) -> Document:
    sentences = [
        _("The objective is the same.") if diff.same_objective else _("The objective is not the same."),
        _("The data in use is the same.") if diff.same_data else _("The data in use is not the same."),
    ]
    parts: list[DocumentPart] = [*map(Note, diff.obstacles), Paragraph(join_messages(sentences))]
    if diff.changes:
        rows = [[change.field, *_format_change(change)] for change in diff.changes]
        parts.append(ReportTable(None, [_("field"), _("first"), _("second")], rows))
    return Document(_("Difference"), _build_headline(diff), parts, scope=diff.scope)


def _build_headline(diff: Diff) -> str:
    if not diff.comparable:
        return _("These results cannot be compared, so neither is better.")
    if diff.values is None:
        return _("These results can be compared.")
    first, second = (format_quantity(value, diff.unit) for value in diff.values)
    if diff.better == "tie":
        return _("These results can be compared, and they tie at {value}.", value=first)
    if diff.better == "first":
        return _("The first is better on these records: {low} against {high}.", low=first, high=second)
    return _("The second is better on these records: {low} against {high}.", low=second, high=first)


def _format_change(change: Change) -> list[float | str | None]:
    """Return two cells that visibly differ: numbers get more digits, and long text is cut around the difference."""
    first, second = change.first, change.second
    if isinstance(first, float) and isinstance(second, float) and format_number(first) == format_number(second):
        return [format_number(first, 12), format_number(second, 12)]
    character_pairs = enumerate(zip_longest(str(first), str(second)))
    first_difference = next((index for index, (left, right) in character_pairs if left != right), 0)
    return [_extract_excerpt(value, first_difference) if isinstance(value, str) else value for value in (first, second)]


def _extract_excerpt(text: str, center: int) -> str:
    if len(text) <= _MAX_EXCERPT_LENGTH:
        return text
    start = max(0, center - _MAX_EXCERPT_LENGTH // 2)
    end = start + _MAX_EXCERPT_LENGTH
    prefix = "…" if start > 0 else ""
    suffix = "…" if end < len(text) else ""
    return prefix + text[start:end] + suffix
