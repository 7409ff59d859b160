"""Rendering a document as plain text. Widths are in terminal cells, so wide characters align."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rich.cells import cell_len

from steelyard.i18n import _, translate
from steelyard.reporting.document import (
    ROW_SYMBOLS,
    Cell,
    Code,
    Document,
    DocumentPart,
    KeyValueTable,
    Note,
    Paragraph,
    ReportTable,
    describe_omitted_rows,
    format_cell,
)

MAX_TABLE_ROWS = 12
MAX_VERBOSE_TABLE_ROWS = 500
SCREEN_COLUMNS, SCREEN_LINES = 110, 30
_MIN_TABLE_ROWS = 5
_MIN_VALUE_WIDTH = 30
# Control characters, line and paragraph separators, bidirectional overrides, surrogates and noncharacters.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# After a space or next to a Chinese character, but not after opening or before closing punctuation.
_LINE_BREAK_OPPORTUNITY = re.compile(
    "(?:(?<=[ \\u4e00-\\u9fff，。、；：？！）])|(?=[\\u4e00-\\u9fff（]))(?<![（“])(?![ ，。、；：？！）”])"
)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that text from the data cannot inject terminal escape sequences."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def render_text(document: Document, lang: str, width: int | None = None, verbose: bool = False) -> str:
    """Render `document`. Paragraphs wrap at `width`, if it is given; tables never wrap."""
    if verbose:
        return _render_document(document, lang, width, MAX_VERBOSE_TABLE_ROWS, verbose=True)
    document, max_rows = _fit_to_screen(document, lang)
    return _render_document(document, lang, width, max_rows)


def _fit_to_screen(document: Document, lang: str) -> tuple[Document, int]:
    """Shorten the tables, and then replace them with their summaries from the last. Return the row limit too."""
    parts = list(document.parts)
    tables = {index: part for index, part in enumerate(parts) if isinstance(part, ReportTable)}
    tables = {index: table for index, table in tables.items() if table.rows and table.summary is not None}
    while tables:
        for max_rows in (MAX_TABLE_ROWS, _MIN_TABLE_ROWS):
            if _render_document(document, lang, SCREEN_COLUMNS, max_rows).count("\n") < SCREEN_LINES:
                return document, max_rows
        index, table = tables.popitem()
        parts[index] = Paragraph(table.summary or "")
        document = replace(document, parts=tuple(parts), details=[table, *document.details])
    return document, MAX_TABLE_ROWS


def _render_document(document: Document, lang: str, width: int | None, max_rows: int, verbose: bool = False) -> str:
    answer = document.answer
    if document.check_label:
        answer = _("{label}: {answer}", label=document.check_label, answer=answer)
    closing: list[DocumentPart] = [document.objective or KeyValueTable([])]
    if document.scope:
        closing.append(Paragraph(_("Scope: {text}", text=document.scope)))
    has_long_table = any(isinstance(part, ReportTable) and len(part.rows) > max_rows for part in document.parts)
    if not verbose and (document.has_details or has_long_table):
        closing.append(Paragraph(_("More detail: --verbose, or to_text(verbose=True).")))
    sections: list[Sequence[DocumentPart]] = [
        [Paragraph(answer)],
        *([part] for part in document.key_parts),
        document.warnings,
        closing,
        *([part] for part in document.details if verbose),
    ]
    texts = (
        "\n".join(filter(None, (_render_part(part, lang, width, max_rows) for part in parts))) for parts in sections
    )
    return "\n\n".join(filter(None, texts))


def render_paragraph(text: str, lang: str, width: int | None) -> str:
    """Translate, escape and wrap one paragraph."""
    translated = escape_control_characters(translate(text, lang))
    return translated if width is None else wrap_text(translated, width)


def wrap_text(text: str, width: int) -> str:
    """Wrap greedily at `width` cells. Unlike `textwrap`, this also breaks between Chinese characters."""
    lines = [""]
    for word in _LINE_BREAK_OPPORTUNITY.split(text):
        if lines[-1] and cell_len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.rstrip() for line in lines)


def _render_part(part: DocumentPart, lang: str, width: int | None, max_rows: int) -> str:
    match part:
        case KeyValueTable():
            return _render_key_values(part, lang, width)
        case ReportTable():
            return _render_table(part, lang, width, max_rows)
        case Code():
            return f"{render_paragraph(part.label, lang, width)}\n{escape_control_characters(part.call)}"
        case Note():
            return render_paragraph(_("Note: {text}", text=part.text), lang, width)
        case _:
            return render_paragraph(part.text, lang, width)


def _render_key_values(table: KeyValueTable, lang: str, width: int | None) -> str:
    """Align the values, and wrap them with a hanging indent."""
    labels = [render_paragraph(label, lang, None) for label, _value in table.rows]
    indent = max(map(cell_len, labels), default=0) + 2
    value_width = None if width is None else max(width - indent, _MIN_VALUE_WIDTH)
    values = [render_paragraph(format_cell(value, lang), lang, value_width) for _label, value in table.rows]
    return "\n".join(
        _pad_cell(label, indent, False) + value.replace("\n", "\n" + " " * indent)
        for label, value in zip(labels, values, strict=True)
    )


def _render_table(table: ReportTable, lang: str, width: int | None, max_rows: int) -> str:
    if not table.rows:
        return ""
    states, rows = zip(*table.select_rows(max_rows), strict=True)
    header, *body = _align_rows([table.columns, *rows], lang, table.get_numeric_mask(max_rows))
    if any(states):
        header = "  " + header
        body = [f"{ROW_SYMBOLS[state]:2}{line}" for state, line in zip(states, body, strict=True)]
    lines = [render_paragraph(table.title, lang, width)] if table.title else []
    lines += [header, "─" * max(map(cell_len, [header, *body])), *body]
    if len(table.rows) > max_rows:
        lines.append(translate(describe_omitted_rows(len(table.rows) - max_rows), lang))
    return "\n".join(lines)


def _align_rows(rows: Sequence[Sequence[Cell]], lang: str, right_aligned: list[bool]) -> list[str]:
    texts = [[escape_control_characters(format_cell(cell, lang)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(_pad_cell, row, widths, right_aligned, strict=True)).rstrip() for row in texts]


def _pad_cell(text: str, width: int, is_right_aligned: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if is_right_aligned else text + padding
