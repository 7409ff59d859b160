"""Scan an xlsx or xlsm sheet for hidden rows, merged cells, uncalculated formulas and misconverted serial dates."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from steelyard.data.readers.cell_parsing.scalars import UNCALCULATED
from steelyard.data.readers.workbook.markup import parse_attributes
from steelyard.data.readers.workbook.metadata import CellRange, SheetMetadata
from steelyard.data.readers.workbook.package import OfficePackage
from steelyard.data.readers.workbook.serial_dates import SerialConverter

_TRUE_VALUES = ("1", "true")
_ROOT_PREFIX = re.compile(rb"<([\w.-]+:)worksheet\b")
_MAX_PROLOG_BYTES = 1024
_REFERENCE = re.compile(rb"\$?([A-Za-z]{1,3})\$?(\d+)")
_ROW_OR_CELL_TAG = re.compile(rb"<(row|c)\b([^<>]*)")
_TAG_WITHOUT_LEADING_REFERENCE = re.compile(rb'<(?:row|c)\b(?! r=")')
_HIDDEN_ATTRIBUTE = re.compile(rb"""hidden\s*=\s*["'](?:1|true)""")
_HIDDEN_ROW = re.compile(rb'<row r="(\d+)"[^<>]*?\s' + _HIDDEN_ATTRIBUTE.pattern)
_MERGED_RANGE = re.compile(rb"<mergeCell\s[^<>]*")
_FORMULA = rb"<f\b[^<>]*+(?:(?<=/)>|>[^<]*+</f>)\s*+"
_FORMULA_WITHOUT_VALUE = re.compile(_FORMULA + rb"(?!<v\b[^<>/]*>[^<]|<is\b)")
_FORMULA_WITH_PLACEHOLDER = re.compile(_FORMULA + rb"(?!<v\b[^<>/]*>(?!0(?:\.0*)?<)[^<]|<is\b)")
_SUSPECT_SERIALS = {  # a superset of those that `SerialConverter` corrects
    "time": rb"-|0\.9999|[1-9]\d{0,3}(?!\d|[^<]*[Ee]-)",
    "date": rb"-|0|60\b|[^<]*[Ee]-",
}


def scan_xlsx_sheet(package: OfficePackage, sheet_name: str) -> SheetMetadata:
    workbook = ElementTree.fromstring(package.read_workbook())
    sheet_ids = {
        sheet.get("name"): value
        for sheet in workbook.iterfind("{*}sheets/*")
        for key, value in sheet.attrib.items()
        if key.endswith("}id")
    }
    xml = _remove_namespace_prefix(package.read_sheet(sheet_ids[sheet_name]))
    # A library that cannot calculate, such as XlsxWriter, stores 0 and requests a calculation on loading.
    has_placeholders = _is_flag_set(workbook, "calcPr", "fullCalcOnLoad")
    formula_pattern = _FORMULA_WITH_PLACEHOLDER if has_placeholders else _FORMULA_WITHOUT_VALUE
    converter = _read_serial_converter(package, is_1904=_is_flag_set(workbook, "workbookPr", "date1904"))
    serial_patterns = [pattern for pattern in _compile_serial_patterns(converter) if pattern.search(xml)]
    has_hidden_elements = bool(_HIDDEN_ATTRIBUTE.search(xml))
    has_suspect_formulas = bool(formula_pattern.search(xml))
    if has_hidden_elements or has_suspect_formulas or serial_patterns:
        xml = _add_references(xml)

    metadata = SheetMetadata()
    for tag in _MERGED_RANGE.findall(xml, max(0, xml.rfind(b"</sheetData>"))):
        metadata.merged_ranges.append(_parse_range(parse_attributes(tag)[b"ref"]))
    if has_hidden_elements:
        metadata.hidden_rows = [range(int(number) - 1, int(number)) for number in _HIDDEN_ROW.findall(xml)]
    for pattern in serial_patterns:
        for match in pattern.finditer(xml):
            attributes = _get_cell_attributes(xml, match.start("serial"))
            if attributes.get(b"t", b"n") == b"n":
                value = converter.correct_value(float(match["serial"]), int(attributes[b"s"]))
                if value is not None:
                    metadata.corrections.append((_parse_range(attributes[b"r"]), value))
    if has_suspect_formulas:
        for match in formula_pattern.finditer(xml):
            cell = _get_cell_attributes(xml, match.start())
            is_empty_string = cell.get(b"t") == b"str" and xml.startswith(b"<v", match.end())
            if has_placeholders or not is_empty_string:
                # An array formula is stored in its first cell only. Each cell of a shared formula has its own tag.
                formula = parse_attributes(match[0].partition(b">")[0])
                reference = formula.get(b"ref") if formula.get(b"t") in (b"array", b"dataTable") else None
                metadata.corrections.append((_parse_range(reference or cell[b"r"]), UNCALCULATED))
    return metadata


def _is_flag_set(workbook: ElementTree.Element, tag: str, attribute: str) -> bool:
    return any(element.get(attribute) in _TRUE_VALUES for element in workbook.iterfind(f"{{*}}{tag}"))


def _read_serial_converter(package: OfficePackage, *, is_1904: bool) -> SerialConverter:
    styles = ElementTree.fromstring(package.read_styles() or b"<styleSheet/>")
    format_codes = {
        int(element.attrib["numFmtId"]): element.get("formatCode", "") for element in styles.iterfind("{*}numFmts/*")
    }
    format_ids = [int(element.get("numFmtId", 0)) for element in styles.iterfind("{*}cellXfs/*")]
    return SerialConverter(format_ids, format_codes, is_1904=is_1904)


def _compile_serial_patterns(converter: SerialConverter) -> Iterator[re.Pattern[bytes]]:
    for kind, serial in _SUSPECT_SERIALS.items():
        styles = b"|".join(b"%d" % style for style, actual in converter.kind_by_style.items() if actual == kind)
        if styles:
            yield re.compile(
                rb"""s=["'](?:%b)["'][^<>]*+>\s*+(?:%b)?<v>(?=%b)(?P<serial>[^<]+)""" % (styles, _FORMULA, serial)
            )


def _remove_namespace_prefix(xml: bytes) -> bytes:
    """Convert `<x:c>`, which the Open XML SDK writes, to `<c>`."""
    match = _ROOT_PREFIX.search(xml, 0, _MAX_PROLOG_BYTES)
    return xml.replace(b"<" + match[1], b"<").replace(b"</" + match[1], b"</") if match else xml


def _add_references(xml: bytes) -> bytes:
    """Make `r` the first attribute of each row and cell. It is optional, and defaults to the next position."""
    row = column = -1

    def rewrite_tag(match: re.Match[bytes]) -> bytes:
        nonlocal row, column
        reference = parse_attributes(match[2]).get(b"r")
        if match[1] == b"row":
            row, column = int(reference) - 1 if reference else row + 1, -1
            return b'<row r="%d"%b' % (row + 1, match[2])
        column = _parse_range(reference).left if reference else column + 1
        return b'<c r="%b%d"%b' % (_format_column_letters(column), row + 1, match[2])

    return _ROW_OR_CELL_TAG.sub(rewrite_tag, xml) if _TAG_WITHOUT_LEADING_REFERENCE.search(xml) else xml


def _get_cell_attributes(xml: bytes, offset: int) -> dict[bytes, bytes]:
    """Return the attributes of the cell that contains `offset`."""
    start = xml.rindex(b"<c ", 0, offset)
    return parse_attributes(xml[start : xml.index(b">", start)])


def _parse_range(reference: bytes) -> CellRange:
    """Parse `B3` or `B3:C5`."""
    corners = [(int(number) - 1, _parse_column_letters(letters)) for letters, number in _REFERENCE.findall(reference)]
    return CellRange(*corners[0], *corners[-1])


def _parse_column_letters(letters: bytes) -> int:
    """Convert A, B, ..., Z, AA, ... to a 0-based index."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + letter - ord("A") + 1
    return number - 1


def _format_column_letters(index: int) -> bytes:
    return _format_column_letters(index // 26 - 1) + bytes([ord("A") + index % 26]) if index >= 0 else b""
