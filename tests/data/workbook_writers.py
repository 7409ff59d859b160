"""Write one sheet in each workbook format. The xls and xlsb writers follow [MS-XLS], [MS-CFB] and [MS-XLSB]."""

import struct
import zipfile
from dataclasses import dataclass, field
from typing import NamedTuple

import xlsxwriter

NUMBER_FORMATS = ["General", "h:mm:ss", "[h]:mm", "yyyy-mm-dd"]
FIRST_CUSTOM_FORMAT_ID = 164
END_OF_CHAIN = 0xFFFFFFFE


class Formatted(NamedTuple):
    number: float
    number_format: str = "General"

    @property
    def style(self):
        return NUMBER_FORMATS.index(self.number_format)


@dataclass
class Sheet:
    """Indices are 0-based. A merged range is (top, bottom, column)."""

    rows: list
    hidden_rows: list = field(default_factory=list)
    merged_ranges: list = field(default_factory=list)
    is_1904: bool = False

    def iter_cells(self, row):
        for column, value in enumerate(self.rows[row]):
            if value is not None:
                yield column, Formatted(value) if type(value) in (int, float) else value


def write_archive(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return path


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_xlsx(path, sheet):
    with xlsxwriter.Workbook(path, {"date_1904": sheet.is_1904}) as workbook:
        worksheet = workbook.add_worksheet()
        styles = [workbook.add_format({"num_format": code}) for code in NUMBER_FORMATS]
        for top, bottom, column in sheet.merged_ranges:
            worksheet.merge_range(top, column, bottom, column, None)
        for row in sheet.hidden_rows:
            worksheet.set_row(row, options={"hidden": True})
        for row in range(len(sheet.rows)):
            for column, value in sheet.iter_cells(row):
                if isinstance(value, Formatted):
                    worksheet.write_number(row, column, value.number, styles[value.style])
                else:
                    worksheet.write(row, column, value)
    return path


def write_ods(path, sheet):
    """A string that starts with `<` is the XML of a cell."""
    row_spans = {(top, column): bottom - top + 1 for top, bottom, column in sheet.merged_ranges}

    def format_cell(row, column, value):
        start = f'<table:table-cell table:number-rows-spanned="{row_spans.get((row, column), 1)}"'
        match value:
            case None:
                return "<table:covered-table-cell/>"
            case bool():
                return f'{start} office:value-type="boolean" office:boolean-value="{str(value).lower()}"/>'
            case str() if value.startswith("<"):
                return value
            case str():
                return f'{start} office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
            case Formatted(days):
                minutes, seconds = divmod(round(abs(days) * 86_400), 60)
                duration = f"{'-' if days < 0 else ''}PT{minutes // 60:02}H{minutes % 60:02}M{seconds:02}S"
                return f'{start} office:value-type="time" office:time-value="{duration}"/>'
        return f'{start} office:value-type="float" office:value="{value}"/>'

    rows = "".join(
        f"<table:table-row{' table:visibility="filter"' * (row in sheet.hidden_rows)}>"
        f"{''.join(format_cell(row, column, value) for column, value in enumerate(values))}</table:table-row>"
        for row, values in enumerate(sheet.rows)
    )
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    entries = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
        f'<table:table table:name="A &amp; B">{rows}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>",
    }
    return write_archive(path, entries)


def encode_rk_number(number):
    """Return the RK form of a multiple of 0.25 (an integer count of hundredths), or None."""
    return struct.pack("<i", int(100 * number) << 2 | 3) if (4 * number).is_integer() and abs(number) < 1e6 else None


def pack_xls_record(record_type, data=b""):
    return struct.pack("<HH", record_type, len(data)) + data


def pack_xls_substream(substream_type, records):
    begin = pack_xls_record(0x809, struct.pack("<HH12x", 0x600, substream_type))
    return begin + b"".join(records) + pack_xls_record(0x0A)


def write_xls(path, sheet):
    def pack_string(text):
        return struct.pack("<HB", len(text), 1) + text.encode("utf-16-le")

    def pack_globals(sheet_offset):
        records = [pack_xls_record(0x22, struct.pack("<H", sheet.is_1904))]
        for format_id, code in enumerate(NUMBER_FORMATS, FIRST_CUSTOM_FORMAT_ID):
            records.append(pack_xls_record(0x41E, struct.pack("<H", format_id) + pack_string(code)))
            records.append(pack_xls_record(0xE0, struct.pack("<2xH16x", format_id)))
        records.append(pack_xls_record(0x85, struct.pack("<I2xBx", sheet_offset, 4) + b"Data"))
        return pack_xls_substream(0x05, records)

    records = []
    for row in range(len(sheet.rows)):
        records.append(pack_xls_record(0x208, struct.pack("<H10xI", row, 0x120 if row in sheet.hidden_rows else 0x100)))
        for column, value in sheet.iter_cells(row):
            cell = struct.pack("<HHH", row, column, getattr(value, "style", 0))
            if isinstance(value, bool):
                records.append(pack_xls_record(0x205, cell + bytes([value, 0])))
            elif isinstance(value, str):
                records.append(pack_xls_record(0x204, cell + pack_string(value)))
            elif rk_number := encode_rk_number(value.number):
                records.append(pack_xls_record(0x27E, cell + rk_number))
            else:
                records.append(pack_xls_record(0x203, cell + struct.pack("<d", value.number)))
    for top, bottom, column in sheet.merged_ranges:
        records.append(pack_xls_record(0xE5, struct.pack("<5H", 1, top, bottom, column, column)))
    stream = pack_globals(len(pack_globals(0))) + pack_xls_substream(0x10, records)
    return write_compound_file(path, "Workbook", stream)


def write_compound_file(path, stream_name, stream):
    """Write the header, one directory sector, the stream, and the allocation table."""

    def pack_entry(name, entry_type, child, start, size):
        encoded = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBB3i36xIQ", encoded, len(encoded), entry_type, 1, -1, -1, child, start, size)

    sector_count = max(8, len(stream) // 512 + 1)
    stream = stream.ljust(512 * sector_count, b"\0")
    fat_sectors = range(sector_count + 1, sector_count + 2 + (sector_count + 1) // 127)
    fat = [END_OF_CHAIN, *range(2, sector_count + 1), END_OF_CHAIN, *[0xFFFFFFFD] * len(fat_sectors)]
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack("<16x5H10x", 0x3E, 3, 0xFFFE, 9, 6)
    header += struct.pack("<8I", len(fat_sectors), 0, 0, 4096, END_OF_CHAIN, 0, END_OF_CHAIN, 0)
    header += struct.pack(f"<{len(fat_sectors)}I", *fat_sectors)
    directory = pack_entry("Root Entry", 5, 1, END_OF_CHAIN, 0) + pack_entry(stream_name, 2, -1, 1, len(stream))
    packed_fat = struct.pack(f"<{len(fat)}I", *fat).ljust(512 * len(fat_sectors), b"\xff")
    path.write_bytes(header.ljust(512, b"\xff") + directory.ljust(512, b"\0") + stream + packed_fat)
    return path


def write_xlsb(path, sheet):
    def pack_varint(value):
        return bytes([value] if value < 128 else [value & 127 | 128, value >> 7])

    def pack_record(record_type, data=b""):
        return pack_varint(record_type) + pack_varint(len(data)) + data

    def pack_string(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    def format_relationship(relationship_type, target):
        return (
            '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship '
            f'Id="rId1" Target="{target}" '
            f'Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/{relationship_type}"/>'
            "</Relationships>"
        )

    workbook = pack_record(153, struct.pack("<I8x", sheet.is_1904)) + pack_record(143)
    workbook += pack_record(156, struct.pack("<4xI", 1) + pack_string("rId1") + pack_string("Data"))
    workbook += pack_record(144) + pack_record(157, bytes(26)) + pack_record(132)
    formats = list(enumerate(NUMBER_FORMATS, FIRST_CUSTOM_FORMAT_ID))
    styles = pack_record(615, struct.pack("<I", len(formats)))
    styles += b"".join(pack_record(44, struct.pack("<H", format_id) + pack_string(code)) for format_id, code in formats)
    styles += pack_record(616) + pack_record(617, struct.pack("<I", len(formats)))
    styles += b"".join(pack_record(47, struct.pack("<2xH12x", format_id)) for format_id, _code in formats)
    dimensions = struct.pack("<4I", 0, len(sheet.rows) - 1, 0, max(map(len, sheet.rows)) - 1)
    records = [pack_record(129), pack_record(148, dimensions), pack_record(145)]
    for row in range(len(sheet.rows)):
        records.append(pack_record(0, struct.pack("<I4xHxB5x", row, 300, 0x10 * (row in sheet.hidden_rows))))
        for column, value in sheet.iter_cells(row):
            cell = struct.pack("<II", column, getattr(value, "style", 0))
            if isinstance(value, bool):
                records.append(pack_record(4, cell + bytes([value])))
            elif isinstance(value, str):
                records.append(pack_record(6, cell + pack_string(value)))
            elif rk_number := encode_rk_number(value.number):
                records.append(pack_record(2, cell + rk_number))
            else:
                records.append(pack_record(5, cell + struct.pack("<d", value.number)))
    records += [pack_record(146), pack_record(177, struct.pack("<I", len(sheet.merged_ranges)))]
    for top, bottom, column in sheet.merged_ranges:
        records.append(pack_record(176, struct.pack("<4I", top, bottom, column, column)))
    entries = {
        "_rels/.rels": format_relationship("officeDocument", "xl/workbook.bin"),
        "xl/_rels/workbook.bin.rels": format_relationship("worksheet", "worksheets/sheet1.bin"),
        "xl/workbook.bin": workbook,
        "xl/styles.bin": styles + pack_record(618),
        "xl/worksheets/sheet1.bin": b"".join([*records, pack_record(178), pack_record(130)]),
    }
    return write_archive(path, entries)


WRITERS = {"xlsx": write_xlsx, "xlsb": write_xlsb, "xls": write_xls, "ods": write_ods}
