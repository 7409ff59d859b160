"""Scan the binary formats, xls ([MS-XLS]) and xlsb ([MS-XLSB]), for hidden rows and misconverted serial dates.

Both are sequences of records. Iterating over them is slow in Python, so it is done only if the sheet may have either.
"""

import re
import struct
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from steelyard.data.readers.workbook.compound_file import CompoundFile
from steelyard.data.readers.workbook.metadata import CellRange, SheetMetadata, SheetValues
from steelyard.data.readers.workbook.package import OfficePackage
from steelyard.data.readers.workbook.serial_dates import SerialConverter, may_need_correction


class _XlsRecord(IntEnum):
    FORMULA = 0x06
    EOF = 0x0A
    DATE_1904 = 0x22
    FILE_PASS = 0x2F
    BOUND_SHEET = 0x85
    MUL_RK = 0xBD
    XF = 0xE0
    NUMBER = 0x203
    ROW = 0x208
    RK = 0x27E
    FORMAT = 0x41E
    BOF = 0x809


class _XlsbRecord(IntEnum):
    ROW_HEADER = 0
    CELL_RK = 2
    CELL_REAL = 5
    FORMULA_NUMBER = 9
    FORMAT = 44
    XF = 47
    END_SHEET_DATA = 146
    WORKBOOK_PROPERTIES = 153
    BUNDLE_SHEET = 156
    BEGIN_CELL_XFS = 617


def _build_flag_pattern(flag: int) -> bytes:
    """Return a pattern for any byte in which `flag` is set."""
    return b"[%b]" % b"".join(b"\\x%02x" % byte for byte in range(256) if byte & flag)


_XLS_HIDDEN_FLAG = 0x20  # fDyZero, in byte 12 of a Row record
_XLSB_HIDDEN_FLAG = 0x10  # fDyZero, in byte 11 of a BrtRowHdr record
# This matches every hidden row's record, and rarely other bytes.
_XLS_HIDDEN_ROW = re.compile(rb"\x08\x02\x10\x00.{12}" + _build_flag_pattern(_XLS_HIDDEN_FLAG), re.DOTALL)
_XLSB_ROW_HEADER_BYTES = 19  # two bytes of the record's type and size, and the first 17 of its data
_SEARCH_CHUNK_BYTES = 1 << 18
_BIFF8_VERSION = b"\x00\x06"  # Excel 97 and later. BIFF5 has 8-bit strings.


def is_encrypted_compound_file(file: CompoundFile) -> bool:
    if "encryptedpackage" in file.streams:
        return True
    return any(record == _XlsRecord.FILE_PASS for record, _data in _iter_xls_records(_read_xls_stream(file), 0))


def scan_xls_sheet(file: CompoundFile, sheet_index: int, values: SheetValues) -> SheetMetadata:
    stream = _read_xls_stream(file)
    metadata = SheetMetadata()
    if not _XLS_HIDDEN_ROW.search(stream) and not may_need_correction(values):
        return metadata
    sheet_offsets, converter = _read_xls_globals(stream)
    for record, data in _iter_xls_records(stream, sheet_offsets[sheet_index]):
        if record == _XlsRecord.ROW and data[12] & _XLS_HIDDEN_FLAG:
            row = int.from_bytes(data[:2], "little")
            metadata.hidden_rows.append(range(row, row + 1))
        elif record in (_XlsRecord.NUMBER, _XlsRecord.FORMULA):  # a result that is not a number unpacks as NaN
            _add_correction(metadata, converter, *struct.unpack_from("<HHHd", data))
        elif record in (_XlsRecord.RK, _XlsRecord.MUL_RK):
            row, first_column = struct.unpack_from("<HH", data)
            cells = data[4:] if record == _XlsRecord.RK else data[4:-2]
            for column, (style, number) in enumerate(struct.iter_unpack("<Hi", cells), first_column):
                _add_correction(metadata, converter, row, column, style, _decode_rk_number(number))
    return metadata


def _read_xls_stream(file: CompoundFile) -> bytes:
    for name in ("workbook", "book"):
        if name in file.streams:
            return file.read_stream(name)
    raise ValueError("the compound file has no Workbook stream")


def _iter_xls_records(stream: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and data of each record of the substream at `offset`, except those of embedded charts."""
    depth = 0
    while offset + 4 <= len(stream):
        record, size = struct.unpack_from("<HH", stream, offset)
        offset += 4 + size
        if record == _XlsRecord.BOF:
            depth += 1
        elif record == _XlsRecord.EOF:
            depth -= 1
            if depth <= 0:
                return
        elif depth == 1:
            yield record, stream[offset - size : offset]


def _read_xls_globals(stream: bytes) -> tuple[list[int], SerialConverter]:
    """Return the offset of each sheet's substream, and the converter of the workbook."""
    sheet_offsets, format_ids, format_codes = [], [], {}
    is_1904 = False
    for record, data in _iter_xls_records(stream, 0):
        if record == _XlsRecord.BOUND_SHEET:
            sheet_offsets.append(int.from_bytes(data[:4], "little"))
        elif record == _XlsRecord.XF:
            format_ids.append(int.from_bytes(data[2:4], "little"))
        elif record == _XlsRecord.DATE_1904:
            is_1904 = bool(data[0])
        elif record == _XlsRecord.FORMAT:
            if stream[4:6] == _BIFF8_VERSION:
                code = data[5:].decode("utf-16-le" if data[4] & 1 else "latin-1", "replace")
            else:
                code = data[3:].decode("latin-1")
            format_codes[int.from_bytes(data[:2], "little")] = code
    return sheet_offsets, SerialConverter(format_ids, format_codes, is_1904=is_1904)


def scan_xlsb_sheet(package: OfficePackage, sheet_name: str, values: SheetValues) -> SheetMetadata:
    sheet_ids = {}
    is_1904 = False
    for record, data in _iter_xlsb_records(package.read_workbook()):
        if record == _XlsbRecord.WORKBOOK_PROPERTIES:
            is_1904 = bool(data[0] & 1)
        elif record == _XlsbRecord.BUNDLE_SHEET:
            relationship_id, name_offset = _read_wide_string(data, 8)
            name, _end = _read_wide_string(data, name_offset)
            sheet_ids[name] = relationship_id
    stream = package.read_sheet(sheet_ids[sheet_name])
    metadata = SheetMetadata()
    if not _may_have_hidden_xlsb_row(stream) and not may_need_correction(values):
        return metadata
    converter = _read_xlsb_styles(package.read_styles(), is_1904=is_1904)
    row = 0
    for record, data in _iter_xlsb_records(stream):
        if record == _XlsbRecord.ROW_HEADER:
            row = int.from_bytes(data[:4], "little")
            if data[11] & _XLSB_HIDDEN_FLAG:
                metadata.hidden_rows.append(range(row, row + 1))
        elif record in (_XlsbRecord.CELL_REAL, _XlsbRecord.FORMULA_NUMBER):
            _add_correction(metadata, converter, row, *struct.unpack_from("<IH2xd", data))
        elif record == _XlsbRecord.CELL_RK:
            column, style, number = struct.unpack_from("<IH2xi", data)
            _add_correction(metadata, converter, row, column, style, _decode_rk_number(number))
        elif record == _XlsbRecord.END_SHEET_DATA:
            break
    return metadata


def _may_have_hidden_xlsb_row(stream: bytes) -> bool:
    """Test every offset for a BrtRowHdr record with fDyZero set. Other bytes rarely match.

    The record has no literal prefix, so a regular expression is ten times slower.
    """
    if len(stream) < _XLSB_ROW_HEADER_BYTES:
        return False
    windows = sliding_window_view(np.frombuffer(stream, np.uint8), _XLSB_ROW_HEADER_BYTES)
    for start in range(0, len(windows), _SEARCH_CHUNK_BYTES):
        chunk = windows[start : start + _SEARCH_CHUNK_BYTES]
        data = chunk.T[2:]
        # The high bytes of rw (0-3), ixfe (4-7) and ccolspan (13-16) are zero.
        high_bytes = data[3] | data[6] | data[7] | data[14] | data[15] | data[16]
        candidates = chunk[np.flatnonzero((high_bytes == 0) & (data[11] & _XLSB_HIDDEN_FLAG > 0))].T
        (first, second), data = candidates[:2], candidates[2:]
        has_short_size = (first == _XlsbRecord.ROW_HEADER) & (second >= 17) & (second < 0x80)
        has_long_size = (first >= 0x80) & (second == 1)
        has_valid_fields = (data[2] <= 0x0F) & (data[10] <= 3) & (data[12] <= 1) & (data[13] <= 16)
        if ((has_short_size | has_long_size) & has_valid_fields).any():
            return True
    return False


def _iter_xlsb_records(stream: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(stream):
        record, offset = _read_varint(stream, offset)
        size, offset = _read_varint(stream, offset)
        yield record, stream[offset : offset + size]
        offset += size


def _read_varint(stream: bytes, offset: int) -> tuple[int, int]:
    """Return an integer of up to four bytes with seven bits in each, and the offset after it."""
    value = 0
    for shift in (0, 7, 14, 21):
        byte = stream[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, offset


def _read_wide_string(data: bytes, offset: int) -> tuple[str, int]:
    """Return a length-prefixed UTF-16 string, and the offset after it. A length of -1 denotes null."""
    [length] = struct.unpack_from("<i", data, offset)
    end = offset + 4 + 2 * max(length, 0)
    return data[offset + 4 : end].decode("utf-16-le", "replace"), end


def _read_xlsb_styles(stream: bytes, *, is_1904: bool) -> SerialConverter:
    format_ids: list[int] = []
    format_codes = {}
    for record, data in _iter_xlsb_records(stream):
        if record == _XlsbRecord.FORMAT:
            format_codes[int.from_bytes(data[:2], "little")], _end = _read_wide_string(data, 2)
        elif record == _XlsbRecord.BEGIN_CELL_XFS:
            format_ids.clear()  # the preceding XF records are named styles, to which cells do not refer
        elif record == _XlsbRecord.XF:
            format_ids.append(int.from_bytes(data[2:4], "little"))
    return SerialConverter(format_ids, format_codes, is_1904=is_1904)


def _decode_rk_number(bits: int) -> float:
    """Bit 1 selects a 30-bit integer or the high 30 bits of a double. Bit 0 divides the value by 100."""
    value: float = bits >> 2 if bits & 2 else struct.unpack("<d", struct.pack("<4xi", bits & ~3))[0]
    return value / 100 if bits & 1 else value


def _add_correction(
    metadata: SheetMetadata, converter: SerialConverter, row: int, column: int, style: int, serial: float
) -> None:
    value = converter.correct_value(serial, style)
    if value is not None:
        metadata.corrections.append((CellRange.from_cell(row, column), value))
