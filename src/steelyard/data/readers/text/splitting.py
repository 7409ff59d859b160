"""Split lines of text into cells, and detect the delimiter."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

from steelyard.data.readers.cell_parsing.scalars import drop_simple_decimals, is_number_or_date
from steelyard.data.readers.layout.shape import Row, is_comment
from steelyard.data.readers.options import SPACE
from steelyard.errors import InputError
from steelyard.i18n import _

_MULTIPLE_SPACES = SPACE * 2  # aligned columns, whose cells may contain single spaces
_NO_DELIMITER = "\x1f"  # the ASCII unit separator, which leaves each line as one cell
_DELIMITER_DESCRIPTIONS = {  # in order of preference for ties
    "\t": _("text separated by tabs"),
    ";": _("text separated by semicolons"),
    "|": _("text separated by bars"),
    ",": _("text separated by commas"),
    "，": _("text separated by full-width commas"),
    SPACE: _("text separated by spaces"),
    _MULTIPLE_SPACES: _("text aligned with spaces"),
    _NO_DELIMITER: _("text in one column"),
}
_WHITESPACE_TOKENIZERS = {
    SPACE: re.compile(r'"([^"]*)"(?!\S)|((?:^#+ +)?\S+)'),
    _MULTIPLE_SPACES: re.compile(r'"([^"]*)"(?!\S)|(\S+(?: \S+)*)'),
}
_SAMPLE_CHARACTERS = 20_000
_MIN_SAMPLE_LINES = 4


def split_rows(
    lines: Iterable[str], delimiter: str, first_line: int, path: str, *, strict: bool = True
) -> Iterator[Row]:
    """Yield rows, each numbered by its first line, without reading ahead in `lines`.

    At malformed CSV, raise `InputError` if `strict`, and otherwise stop.
    """
    if delimiter in _WHITESPACE_TOKENIZERS:
        tokenizer = _WHITESPACE_TOKENIZERS[delimiter]
        for line, text in enumerate(lines, first_line):
            yield line, [quoted.strip() or unquoted for quoted, unquoted in tokenizer.findall(text)]
        return
    row_lines: list[str] = []

    def track_lines() -> Iterator[str]:
        for text in lines:
            row_lines.append(text)
            yield text

    line = first_line
    try:
        for cells in csv.reader(track_lines(), delimiter=delimiter, skipinitialspace=True):
            # An unmatched quote also produces a multiline row. Strict parsing tells it from a multiline cell.
            if strict and len(row_lines) > 1:
                list(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
                if _joins_records(row_lines, delimiter, len(cells)):
                    raise InputError(
                        _(
                            "Rows {first} to {last} of {source} look like separate records, but a pair of quotes joins "
                            "them into one. Remove the quotes, or if they are ditto marks, write the value in full.",
                            first=line,
                            last=line + len(row_lines) - 1,
                            source=path,
                        )
                    )
            yield line, [cell.strip() for cell in cells]
            line += len(row_lines)
            row_lines.clear()
    except csv.Error:
        if strict:
            raise InputError(
                _(
                    "Row {row} of {source} has an unclosed quote, a line break in an unquoted cell, or a cell of "
                    "more than {limit} characters. Correct that row.",
                    row=line,
                    source=path,
                    limit=f"{csv.field_size_limit():,}",
                )
            ) from None


def _joins_records(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether a multiline cell is more probably the text between two stray quotes, such as ditto or inch marks."""
    rows = [[cell.strip() for cell in text.split(delimiter)] for text in lines]
    if any(len(cells) != width for cells in rows):
        return False
    if '"' in rows[0] and '"' in rows[-1]:
        return True
    quote_column = next(column for column, cell in enumerate(rows[0]) if '"' in cell)
    return any(all(is_number_or_date(cells[column]) for cells in rows) for column in range(quote_column + 1, width))


def describe_delimiter(delimiter: str) -> str:
    return _DELIMITER_DESCRIPTIONS.get(delimiter) or _("text separated by {delimiter}", delimiter=repr(delimiter))


def parse_sep_directive(line: str) -> str | None:
    """Return the delimiter that an Excel `sep=;` line declares, or None for any other line."""
    match = re.fullmatch(r'"?sep=([^"\r\n])"?[\s,;]*', line, re.IGNORECASE)
    return match[1] if match else None


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that parses the most text as numbers, dates and words in rows of equal width.

    Scoring numbers distinguishes a decimal comma from a delimiter, and a table from the titles above it.
    """
    character_count = max(sum(map(len, lines)), 1)
    lines = lines[: max(_MIN_SAMPLE_LINES, _SAMPLE_CHARACTERS * len(lines) // character_count)]
    text = "".join(lines)
    candidates = [delimiter for delimiter in _DELIMITER_DESCRIPTIONS if delimiter in text or delimiter == _NO_DELIMITER]
    if SPACE not in candidates and "\t" in candidates:
        candidates.insert(-1, SPACE)  # also splits on runs of tabs
    if len(candidates) == 1:
        return _NO_DELIMITER
    is_value = cache(is_number_or_date)
    min_row_count = 2 if "\n" in text.strip() else 1
    candidates.remove(_NO_DELIMITER)
    scores = {delimiter: _score_delimiter(delimiter, lines, min_row_count, is_value) for delimiter in candidates}
    if max(scores.values()) < _bound_single_column_score(lines, text):
        scores[_NO_DELIMITER] = _score_delimiter(_NO_DELIMITER, lines, min_row_count, is_value)
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else _NO_DELIMITER


def _bound_single_column_score(lines: Sequence[str], text: str) -> int:
    """Return an upper bound on the score of `_NO_DELIMITER`. `text` is the concatenation of `lines`."""
    bound = len(text) + (not text.endswith("\n"))
    if '"' in text or _NO_DELIMITER in text or is_number_or_date(lines[0].strip()):
        return bound
    return bound - len(lines[0])


def _score_delimiter(
    delimiter: str, lines: Sequence[str], min_row_count: int, is_value: Callable[[str], bool]
) -> float:
    """Return the largest weighted character count of any group of rows with the same width."""
    # A word is half as much evidence as a number, and none between spaces, since any prose splits on spaces.
    word_weight = 0 if delimiter in (SPACE, _MULTIPLE_SPACES, _NO_DELIMITER) else 0.5
    rows_by_width: dict[int, list[list[str]]] = {}
    for _line, cells in split_rows(lines, delimiter, 1, "", strict=False):
        if any(cells) and (len(cells) > 1 or delimiter == _NO_DELIMITER):
            rows_by_width.setdefault(len(cells), []).append(cells)
    best_score = 0.0
    for rows in rows_by_width.values():
        if len(rows) < min_row_count:
            continue
        all_cells = list(chain.from_iterable(rows))
        # A trailing comma makes a word, because "1, 2" is delimited by commas.
        words = [cell for cell in drop_simple_decimals(all_cells) if not is_value(cell) or cell.endswith(",")]
        score = _count_characters(all_cells) - (1 - word_weight) * _count_characters(words)
        first_uncommented = next((cells for cells in rows if not is_comment(cells)), rows[0])
        lacks_header = any(map(is_value, first_uncommented)) and any(map(is_value, rows[0]))
        best_score = max(best_score, score / 2 if lacks_header else score)
    return best_score


def _count_characters(cells: Sequence[str]) -> int:
    """Count the characters other than spaces, plus one delimiter per cell."""
    return len("".join(cells).replace(" ", "")) + len(cells)
