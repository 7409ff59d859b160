"""A vectorized test of whether raw text is regular: every row is a full-width record, so Polars can parse it.

The test may reject regular text, but never accepts irregular text.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from steelyard.data.readers.layout.rows import TableLayout
from steelyard.data.readers.layout.summary_rows import (
    DEFINITE_TOTAL_PATTERN,
    PROBABLE_TOTAL_PATTERN,
    TOTAL_LETTERS,
    TOTAL_STEMS,
    has_total_label,
)
from steelyard.data.readers.options import SPACE
from steelyard.data.readers.text.splitting import split_rows
from steelyard.data.table import Array
from steelyard.forking import check_polars_threads

_LINE_FEED, _CARRIAGE_RETURN, _QUOTE, _HASH = b'\n\r"#'


class RegularRows(NamedTuple):
    last_lines: Array  # the 0-based line on which each record ends; a quoted cell can span lines
    line_count: int


def scan_regular_rows(data: bytes, layout: TableLayout) -> RegularRows | None:
    """Locate the records in `data`. Return None unless it is regular."""
    if len(layout.delimiter.encode()) > 1 or layout.settings.totals == "skip" or not data.endswith(b"\n"):
        return None
    delimiter = ord(layout.delimiter)
    byte_values = np.frombuffer(data, np.uint8)
    line_feeds = np.flatnonzero(byte_values == _LINE_FEED)
    delimiter_bits = _pack_bits(byte_values == delimiter)
    last_lines = np.arange(len(line_feeds))
    if b'"' in data:
        is_quote = byte_values == _QUOTE
        quotes = np.flatnonzero(is_quote)
        if not has_valid_quoting(byte_values, quotes, delimiter):
            return None
        quoted_bits = _accumulate_parity(_pack_bits(is_quote))
        is_quoted = (quoted_bits.view(np.uint8)[line_feeds >> 3] >> (line_feeds & 7) & 1).astype(bool)
        last_lines = np.flatnonzero(~is_quoted)
        if len(last_lines) < len(line_feeds):
            # Stray quotes may have joined two lines that each have the width of a record.
            is_full = _count_per_row(delimiter_bits, np.concatenate([[0], line_feeds[:-1] + 1])) == layout.row_width - 1
            if (is_full[:-1] & is_full[1:] & is_quoted[:-1]).any():
                return None
        delimiter_bits &= ~quoted_bits
    row_ends = line_feeds[last_lines]
    row_starts = np.concatenate([[0], row_ends[:-1] + 1])
    if (_count_per_row(delimiter_bits, row_starts) != layout.row_width - 1).any():
        return None
    if layout.has_comments and (byte_values[row_starts] == _HASH).any():
        return None
    if b"\r" in data:
        crlf_count = np.count_nonzero(byte_values[line_feeds - 1] == _CARRIAGE_RETURN)
        if np.count_nonzero(byte_values == _CARRIAGE_RETURN) != crlf_count:
            return None
    if layout.delimiter == SPACE:
        is_padded = np.minimum(byte_values[row_starts], byte_values[row_ends - 1]) <= ord(SPACE)
        if b"  " in data or b"\t" in data or is_padded.any():
            return None
    if _may_have_blank_or_long_row(data, row_starts, row_ends, layout) or _may_have_total_or_header(data, layout):
        return None
    return RegularRows(last_lines, len(line_feeds))


def are_regular_labels(cells: Sequence[str], layout: TableLayout) -> bool:
    """Whether a row of numbers and of any of these text `cells`, as Polars reads them, is a record on one line."""
    stripped = [cell.strip() for cell in cells]
    return not (
        any(not {"\r", "\n", '"'}.isdisjoint(cell) for cell in cells)
        or any(not cell or cell.startswith(("#", "`")) for cell in stripped)
        or any(set(stripped).intersection(row) for row in (layout.header.cells, *layout.header.adjacent_rows))
        or has_total_label(stripped)
    )


def _pack_bits(mask: Array) -> Array:
    """Return `mask` as a bit vector of 64-bit words."""
    words = np.zeros(len(mask) // 64 + 1, "<u8")
    packed = np.packbits(mask, bitorder="little")
    words.view(np.uint8)[: len(packed)] = packed
    return words


def _accumulate_parity(words: Array) -> Array:
    """Replace each bit with the parity of the bits up to it (Langdale and Lemire, 2019)."""
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << shift
    words[1:] ^= -np.bitwise_xor.accumulate(words[:-1] >> 63)
    return words


def _count_per_row(words: Array, row_starts: Array) -> Array:
    """Count the set bits in each row, by rank queries."""
    cumulative_counts = np.cumsum(np.bitwise_count(words), dtype=np.int64)
    word_indices, bit_indices = np.divmod(row_starts, 64)
    ranks = cumulative_counts[word_indices] - np.bitwise_count(words[word_indices] >> bit_indices.astype(np.uint64))
    return np.diff(ranks, append=cumulative_counts[-1])


def has_valid_quoting(byte_values: Array, quotes: Array, delimiter: int) -> bool:
    """Whether quotes are balanced, and each is at a cell boundary or is doubled (RFC 4180)."""
    boundaries = [delimiter, _LINE_FEED, _QUOTE]
    return (
        len(quotes) % 2 == 0
        and bool(np.isin(byte_values[quotes[::2] - 1], boundaries).all())
        and bool(np.isin(byte_values[quotes[1::2] + 1], [*boundaries, _CARRIAGE_RETURN]).all())
    )


def _may_have_blank_or_long_row(data: bytes, row_starts: Array, row_ends: Array, layout: TableLayout) -> bool:
    """Whether a row may be empty in every named column, or have content beyond the header's last column."""
    byte_values = np.frombuffer(data, np.uint8)
    names = layout.header.names
    delimiter = ord(layout.delimiter)
    last_offsets = row_ends - 1 - (byte_values[row_ends - 1] == _CARRIAGE_RETURN)
    last_bytes = byte_values[last_offsets]
    if layout.row_width > len(names) and (last_bytes != delimiter).any():
        return True

    # Most rows are cleared by the first or last byte of their content. Only the rest are split into cells.
    is_content = np.zeros(256, dtype=bool)
    is_content[_QUOTE + 1 : 127] = True
    is_content[delimiter] = False
    has_content = np.zeros(len(row_starts), dtype=bool)
    if names[0]:
        first_bytes = byte_values[row_starts]
        second_bytes = byte_values[np.minimum(row_starts + 1, row_ends)]
        has_content |= is_content[first_bytes] | ((first_bytes == _QUOTE) & is_content[second_bytes])
    if names[-1] and len(names) == layout.row_width:
        has_content |= is_content[last_bytes] | ((last_bytes == _QUOTE) & is_content[byte_values[last_offsets - 1]])
    remaining_ranges = zip(row_starts[~has_content], row_ends[~has_content], strict=True)
    lines = (data[start:end].decode(errors="replace") for start, end in remaining_ranges)
    named_columns = layout.header.named_columns
    return any(
        not any(cells[column] for column in named_columns if column < len(cells))
        for _line, cells in split_rows(lines, layout.delimiter, 1, layout.path, strict=False)
    )


def _may_have_total_or_header(data: bytes, layout: TableLayout) -> bool:
    """Whether a cell may label a total, or a row may repeat the header. The searches run from cheapest to costliest."""
    header_cells = layout.header.cells
    first_name = next(filter(None, header_cells), "\x1f")

    # 1. Single bytes, which clears most files.
    may_repeat_header = all(byte in data for byte in first_name.encode())
    is_ascii = np.frombuffer(data, np.uint8).max() < 128
    if not may_repeat_header and is_ascii and not any(byte in data for byte in TOTAL_LETTERS):
        return False

    # 2. Substrings at any position.
    check_polars_threads()
    try:
        text = pl.Series([data], dtype=pl.Binary).cast(pl.String)
    except pl.exceptions.PolarsError:  # invalid UTF-8
        return True
    if may_repeat_header:
        may_repeat_header = all(cell.encode() in data for cell in header_cells[:8] if '"' not in cell)
    # With at most 64 spellings, the regex engine searches with SIMD instructions, which `contains_any` does not.
    stems = [f"(?i-u:{stem})" if stem.isascii() else stem for stem in TOTAL_STEMS if stem.isascii() or not is_ascii]
    if not may_repeat_header and not text.str.contains("|".join(stems))[0]:
        return False

    # 3. Whole cells.
    delimiter = _escape_regex(layout.delimiter)
    cell_end = rf'[" ]*({delimiter}|\r?$)'
    patterns = [rf'(?m)^[\x{{feff}}"{delimiter} ]*{_escape_regex(first_name)}{cell_end}']
    if layout.settings.totals is None:
        # The optional leading word is redundant here, since a match may start after any space.
        labels = f"(?i:{DEFINITE_TOTAL_PATTERN}|{PROBABLE_TOTAL_PATTERN})".replace(r"(\S+ )?", "")
        patterns.append(rf'(?m)(^|[" {delimiter}]){labels} ?[:：]?{cell_end}')
    return bool(text.str.contains("|".join(patterns))[0])


def _escape_regex(text: str) -> str:
    """Escape `text` for Polars' regex engine, in a form that is also valid inside a character class."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)
