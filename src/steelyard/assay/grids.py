"""Find the grids of wells among the cells of a plate reader's export or of a layout."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from steelyard.assay.names import COLUMN_NAMES, strip_plate_prefix
from steelyard.calibration.sample_columns import matches_name, normalize_name, normalize_text
from steelyard.data.readers.cell_parsing.scalars import NativeNumber, is_number_or_date, normalize_characters
from steelyard.data.readers.cells import CellSheet
from steelyard.data.readers.layout.shape import Row, get_cell
from steelyard.data.table import format_label
from steelyard.frozen import FrozenDataclass

_ROW_COUNT_BY_WIDTH = {12: 8, 24: 16}
_COLUMN_INDEX = {text: number for number in range(1, 25) for text in (f"{number}", f"{number:02}", f"{number}.0")}
_MIN_WIDTH = 3
_MAX_SUBHEADING_ROWS = 3
_LAYOUT_FIELDS = ("role", "sample", "nominal", "dilution")
_PLATE_PROPERTY = re.compile(r"type|format|size|layout|map|area|geometry|类型", re.IGNORECASE)
_CHANNEL_TERM = re.compile(
    r"(?:^|:|(?<![a-z])(?:od|a|abs|absorbance|blank)|吸光度|波长)[ _]*([2-9]\d\d)(?:[,/ ]+(\d{3}))?$|(\d{3}) ?nm"
    r"|(?<![a-z])(raw|reduced|reference|delta|difference|ratio|blank|corrected)(?![a-z])|(原始|参比|差值|空白|校正)"
)


class Grid(FrozenDataclass):
    """One value for each well of one plate."""

    sheet: CellSheet
    titles: tuple[str, ...]  # the nearest first: beside the rows, in the corner, and then the lines above
    cells: dict[str, tuple[int, str]]  # each well's line number and text
    layer: str = ""  # the label of one of several grids that share a header

    @property
    def title(self) -> str:
        return self.titles[0] if self.titles else self.sheet.name

    @property
    def channel(self) -> frozenset[str]:
        """The terms that tell one read of a plate from another, such as a wavelength or "delta"."""
        matches = (match for text in (self.title, self.sheet.name) for match in _find_channel_terms(text))
        return frozenset(filter(None, (normalize_name(self.layer), *matches)))

    @property
    def is_numeric(self) -> bool:
        texts = [text for _line, text in self.cells.values() if text][::4]
        return 2 * sum(map(is_number_or_date, texts)) > len(texts)

    def find_field(self) -> tuple[str, str] | None:
        """Return the layout field that the nearest title or the sheet names, such as "dilution", and that title."""
        pairs = ((field, title) for title in (*self.titles[:1], self.sheet.name) for field in _LAYOUT_FIELDS)
        return next(((field, title) for field, title in pairs if matches_name(COLUMN_NAMES[field], title)), None)


def _find_channel_terms(title: str) -> list[str]:
    return [term for terms in _CHANNEL_TERM.findall(normalize_text(title)) for term in terms]


def find_grids(sheet: CellSheet) -> Iterator[Grid]:
    """Yield each nonempty block below a row of consecutive column numbers, or else each bare 8 × 12 or 16 × 24 one."""
    rows, index, title_start = sheet.rows, 0, 0
    softmax_line: Sequence[str] = ()
    while index < len(rows):
        header, end = rows[index][1], index + 1
        softmax_line = header if "PlateFormat" in header else softmax_line
        runs = list(_find_number_runs(header))
        for position, (start, stop) in enumerate(runs):
            layers, row_count = _read_layers(rows, index, start, stop)
            end = max(end, index + 1 + row_count)
            corner = get_cell(header, start - 1) if start else ""
            first_column = 0 if len(runs) == 1 else max(start - 1, 0)
            above = [" ".join(filter(None, cells[first_column:stop])) for _line, cells in rows[title_start:index]]
            if softmax_line:
                wavelengths = find_wavelengths(softmax_line, len(runs))
                is_first = any(cells is softmax_line for _line, cells in rows[title_start:index])
                corner = "Reduced" if not is_first else wavelengths[position] if wavelengths else corner
                above = [" ".join(softmax_line[:2])]
            for label, cells in layers if row_count else ():
                titles = (title for title in (label, corner, *reversed(above)) if any(map(str.isalnum, title)))
                # Gen5 brackets the concentrations that it has estimated itself.
                if any(text for _line, text in cells.values()) and not label.startswith("["):
                    yield Grid(sheet, tuple(titles), cells, label if len(layers) > 1 else "")
        if end > index + 1:
            title_start = end
        index = end
    if title_start == 0:
        yield from _find_bare_grids(sheet)


def find_wavelengths(softmax_line: Sequence[str], count: int) -> list[str]:
    """SoftMax Pro puts a plate's wavelengths side by side. The line above has their count, then the wavelengths."""
    pattern = re.compile(r"\s+".join([r"\d{3}"] * count))
    pairs = pairwise(cell.strip() for cell in softmax_line)
    return next((cell.split() for before, cell in pairs if before == str(count) and pattern.fullmatch(cell)), [])


def _find_number_runs(cells: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of cells that count upwards, as the column numbers of a plate do."""
    numbers = [_COLUMN_INDEX.get(normalize_characters(cell)) for cell in cells]
    start = 0
    for stop, number in enumerate([*numbers[1:], None], 1):
        if number is None or number - 1 != numbers[stop - 1]:
            if stop - start >= _MIN_WIDTH:
                yield start, stop
            start = stop


def _read_layers(
    rows: Sequence[Row], header_index: int, start: int, stop: int
) -> tuple[list[tuple[str, dict[str, tuple[int, str]]]], int]:
    """Return the label and cells of each layer below a header, and the number of rows that they occupy.

    An export of several wavelengths has, below each lettered row, an unlettered one for every further layer.
    """
    header = rows[header_index][1]
    numbers = [_COLUMN_INDEX[normalize_characters(cell)] for cell in header[start:stop]]
    body = rows[header_index + 1 : header_index + 200]
    skipped_count = 0
    if _get_letter(rows[header_index], start):  # a record that happens to count upwards
        return [], 0
    if start == 0 and body and _get_letter(body[0], 1):  # the header has no cell above the letters
        start, stop = 1, stop + 1
    row_count = _ROW_COUNT_BY_WIDTH.get(len(numbers), 0) if numbers[0] == 1 else 0  # 0 for part of a plate
    if row_count:  # skip any subheadings, which would otherwise be read as row A of a grid without letters
        first = next(
            (index for index, row in enumerate(body[: _MAX_SUBHEADING_ROWS + 1]) if _get_letter(row, start)), 0
        )
        if not any(row[1][start:stop] == header[start:stop] for row in body[:first]):
            body, skipped_count = body[first:], first
    lettered: list[int] = []
    for index, row in enumerate(body):
        if letter := _get_letter(row, start):
            if lettered and ord(letter) != ord(_get_letter(body[lettered[-1]], start)) + 1:
                break
            lettered.append(index)
        elif any(row[1]) and (not lettered or get_cell(row[1], start - 1) or row[1][start:stop] == header[start:stop]):
            break
    if len(lettered) > 1 or (lettered and row_count):
        layer_count = int(min(np.diff(lettered), default=1))
        letters = [_get_letter(body[index], start) for index in lettered]
    elif 0 < row_count <= len(body):
        lettered, letters, layer_count = list(range(row_count)), list(ascii_uppercase[:row_count]), 1
    else:
        return [], 0
    layers = []
    for offset in range(layer_count):
        layer_rows = [body[index + offset] for index in lettered if index + offset < len(body)]
        cells = {
            f"{letter}{number}": (line, get_cell(row_cells, column))
            for letter, (line, row_cells) in zip(letters, layer_rows, strict=False)
            for column, number in enumerate(numbers, start)
        }
        label = get_cell(layer_rows[0][1], stop)
        layers.append((label if label == get_cell(layer_rows[-1][1], stop) else "", cells))
    return layers, skipped_count + lettered[-1] + layer_count


def _get_letter(row: Row, start: int) -> str:
    """Return the row letter just before the column `start`, or the empty string."""
    text = normalize_characters(get_cell(row[1], start - 1)).upper() if start else ""
    return text if len(text) == 1 and "A" <= text <= "P" else ""


def _find_bare_grids(sheet: CellSheet) -> Iterator[Grid]:
    """A sheet with no row or column labels must hold nothing but whole plates."""
    rows = [row for row in sheet.rows if any(row[1])]
    width = max((len(cells) for _line, cells in rows), default=0)
    height = _ROW_COUNT_BY_WIDTH.get(width)
    if height is None or len(rows) % height:
        return
    if any(map(is_number_or_date, rows[1][1])) and not any(map(is_number_or_date, rows[0][1])):
        return  # a table with a header
    for first in range(0, len(rows), height):
        cells = {
            f"{letter}{column + 1}": (line, get_cell(row_cells, column))
            for letter, (line, row_cells) in zip(ascii_uppercase, rows[first : first + height], strict=False)
            for column in range(width)
        }
        yield Grid(sheet, (), cells)


def convert_to_sheet(data: Any) -> CellSheet | None:
    """Return the cells of an array, nested list or table that has the shape of plates, and otherwise None."""
    names = list(data) if isinstance(data, Mapping) else getattr(data, "columns", ()) if hasattr(data, "shape") else ()
    well_columns = [name for name in names if isinstance(name, str | int) and str(name).isdigit()]
    if len(well_columns) in _ROW_COUNT_BY_WIDTH:
        values = np.array([list(data[name]) for name in well_columns], object).T
    else:
        values = np.array(data if isinstance(data, list | np.ndarray) else [], object)
    if values.ndim not in (2, 3) or not values.size:
        return None

    def format_value(value: Any) -> str:
        if isinstance(value, str):
            return value.strip()
        return "" if value is None or value != value else NativeNumber(format_label(value))

    rows = [list(map(format_value, row)) for row in values.reshape(-1, values.shape[-1])]
    width = len(rows[0])
    height = _ROW_COUNT_BY_WIDTH.get(width, len(rows) + 1)
    if len(rows) % height:
        return None
    numbered: list[Row] = []
    for index, row in enumerate(rows):
        if index % height == 0:
            numbered.append((0, ["", *map(str, range(1, width + 1))]))
        numbered.append((index + 1, [ascii_uppercase[index % height], *row]))
    return CellSheet("", "", numbered)


def find_plate_title(grid: Grid) -> str:
    """Return P7 for a grid below "Plate ID: P7", or else the empty string."""
    names = (strip_plate_prefix(title) for title in grid.titles if strip_plate_prefix(title) != title)
    return next((name.split()[0] for name in names if name and not _PLATE_PROPERTY.match(name)), "")


def name_plates(grids: Sequence[Grid]) -> list[str]:
    """Name each grid by the first of these that tells all apart: its plate title, sheet, file, title or position."""
    schemes = (
        [find_plate_title(grid) for grid in grids],
        [strip_plate_prefix(grid.sheet.name) for grid in grids],
        [strip_plate_prefix(Path(grid.sheet.path).stem) for grid in grids],
        [strip_plate_prefix(grid.titles[0]) if grid.titles else "" for grid in grids],
    )
    positions = [str(position) for position in range(1, len(grids) + 1)]
    return next(filter(are_distinct, schemes), positions)


def are_distinct(names: Sequence[str]) -> bool:
    return all(names) and len(set(names)) == len(names)
