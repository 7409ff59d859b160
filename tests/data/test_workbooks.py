"""Each type of workbook cell is converted correctly or rejected by name, in every format."""

import contextlib
import datetime
import random
import re

import openpyxl
import pytest
import xlsxwriter
from data.reading import read_columns
from data.workbook_writers import (
    WRITERS,
    Formatted,
    Sheet,
    pack_xls_record,
    pack_xls_substream,
    read_archive,
    write_archive,
    write_compound_file,
    write_ods,
    write_xlsb,
    write_xlsx,
)
from openpyxl.worksheet.formula import ArrayFormula

import steelyard as sy
from steelyard.data.readers.workbook import file

SHEET_PART = "xl/worksheets/sheet1.xml"
UNIX_EPOCH = datetime.date(1970, 1, 1)
excel_formats = pytest.mark.parametrize("write_sheet", ["xlsx", "xlsb", "xls"], indirect=True)


@pytest.fixture(params=WRITERS)
def write_sheet(request, tmp_path):
    def write_rows(rows, **options):
        return WRITERS[request.param](tmp_path / f"table.{request.param}", Sheet(rows, **options))

    return write_rows


@pytest.fixture
def write_xlsx_cell(tmp_path):
    """A function that writes an xlsx table whose cell B3 has the given XML, with no recalculation pending."""

    def write_cell(cell_xml):
        path = write_xlsx(tmp_path / "table.xlsx", Sheet([["x", "y"], [1, 3], [2, 5], [3, 7]]))
        edit_part(path, "xl/workbook.xml", ' fullCalcOnLoad="1"', "")
        return edit_part(path, SHEET_PART, '<c r="B3".*?</c>', cell_xml)

    return write_cell


def edit_part(path, part_name, pattern, replacement):
    entries = read_archive(path)
    entries[part_name], count = re.subn(pattern, replacement, entries[part_name].decode())
    assert count
    return write_archive(path, entries)


def build_rows(y_values):
    return [["x", "y"], *map(list, enumerate(y_values))]


def read_y(path, **options):
    return read_columns(path, **options)["y"]


@pytest.mark.parametrize("is_1904", [False, True])
@pytest.mark.parametrize("number_format", ["h:mm:ss", "[h]:mm"])
@pytest.mark.parametrize("days", [[0, 0.125, 0.5], [1, 1.5, 60, 400.125], [-1.25, -0.125, 0, 0.75, 2]], ids=str)
def test_elapsed_times_count_in_days(write_sheet, days, number_format, is_1904):
    path = write_sheet(build_rows(Formatted(value, number_format) for value in days), is_1904=is_1904)
    assert read_y(path) == days


@excel_formats
@pytest.mark.parametrize(
    ("is_1904", "serial", "expected_date"),
    [
        (False, 46_085, "2026-03-04"),
        (False, 1, "1900-01-01"),
        (False, 61, "1900-03-01"),
        (False, -364, "1898-12-31"),
        (True, 44_623, "2026-03-04"),
        (True, 0, "1904-01-01"),
        (True, -1, "1903-12-31"),
    ],
)
def test_serial_dates_use_the_date_system(write_sheet, is_1904, serial, expected_date):
    path = write_sheet(build_rows([Formatted(serial, "yyyy-mm-dd")] * 2), is_1904=is_1904)
    assert read_y(path) == [(datetime.date.fromisoformat(expected_date) - UNIX_EPOCH).days] * 2


@excel_formats
def test_timestamp_with_time_format_keeps_its_date(write_sheet):
    path = write_sheet(build_rows(Formatted(25_569 + days, "h:mm:ss") for days in (0.5, 1.25)))
    assert read_y(path) == [0.5, 1.25]


@excel_formats
@pytest.mark.parametrize("serial", [0, 60, 3e6])
def test_serial_that_is_no_date_is_rejected(write_sheet, serial):
    path = write_sheet(build_rows(Formatted(value, "yyyy-mm-dd") for value in (46_085, serial, 46_086, 46_087)))
    with pytest.raises(sy.InputError, match="row 3"):
        read_y(path)


def test_booleans_are_zero_and_one(write_sheet):
    assert read_y(write_sheet(build_rows([True, False, True]))) == [1, 0, 1]


def test_table_need_not_start_at_a1(write_sheet):
    rows = [[None], [None], *([None, None, *row] for row in build_rows([3, 4, 8]))]
    columns = read_columns(write_sheet(rows, hidden_rows=[4]), hidden_rows="skip")
    assert (columns["rows"], columns["y"]) == ([4, 6], [3, 8])


@pytest.mark.parametrize(
    "rows",
    [
        [["x", "y"], [1, 3], [2, 5], [None, 6], [4, 9]],
        [["id", "x", "y"], ["a", 1, 3], ["b", 2, 5], [None, 7, None], ["d", 4, 9]],
    ],
    ids=["empty x", "empty id and y"],
)
def test_empty_first_cell_in_middle_row(write_sheet, rows):
    fit = sy.fit(write_sheet(rows), "y ~ x", missing="drop")
    assert (fit.n, fit.params["x"]) == (3, pytest.approx(2))


@pytest.mark.parametrize("labels", [("a", "b"), (2020, 2021)])
def test_merged_label_applies_to_each_row(write_sheet, labels):
    rows = [["g", "x", "y"], [labels[0], 1, 3], [None, 2, None], [labels[1], 1, 8], [None, 2, 12]]
    columns = read_columns(write_sheet(rows, merged_ranges=[(1, 2, 0), (3, 4, 0), (1, 2, 2)]), labels=["g"])
    assert columns["g"] == [str(label) for label in labels for _row in range(2)]
    assert columns["y"] == [3, None, 8, 12]  # a merged measurement is not repeated


@pytest.mark.parametrize("record_count", [6, 3000])
def test_hidden_records_require_the_option(write_sheet, record_count):
    y_values = [index * 7 % 11 + 0.1 for index in range(record_count)]
    hidden_row = record_count // 2
    path = write_sheet(build_rows(y_values), hidden_rows=[0, hidden_row])
    with pytest.raises(sy.InputError, match=rf"{hidden_row + 1} \(1 of {record_count}\).*--hidden-rows skip"):
        read_y(path)
    assert read_y(path, hidden_rows="keep") == y_values
    del y_values[hidden_row - 1]
    assert read_y(path, hidden_rows="skip") == y_values
    assert read_y(path, skip_rows=[hidden_row + 1]) == y_values


@pytest.mark.parametrize("chunk_bytes", [1, 7, 64])
def test_hidden_xlsb_row_is_found_across_search_chunks(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr("steelyard.data.readers.workbook.biff._SEARCH_CHUNK_BYTES", chunk_bytes)
    path = write_xlsb(tmp_path / "table.xlsb", Sheet(build_rows([3, 5, 9]), hidden_rows=[3]))
    assert read_y(path, hidden_rows="skip") == [3, 5]


def test_hidden_rows_without_records_are_ignored(write_sheet):
    assert read_y(write_sheet([["Report"], *build_rows([3, 5, 9]), [None]], hidden_rows=[0, 5])) == [3, 5, 9]


def test_ods_repeated_rows_and_columns_are_counted(tmp_path):
    rows = [[None], [None, "x", "y"], [None, 1, Formatted(1.5)], [None, 2, Formatted(2)], [None, 3, Formatted(3)]]
    path = write_ods(tmp_path / "table.ods", Sheet(rows, hidden_rows=[3]))
    edit_part(path, "content.xml", '(B"><table:table-row)', r'\1 table:number-rows-repeated="3"')
    edit_part(path, "content.xml", "covered-table-cell", 'table-cell table:number-columns-repeated="2"')
    columns = read_columns(path, hidden_rows="skip")
    assert (columns["rows"], columns["y"]) == ([5, 7], [1.5, 3])


@pytest.mark.parametrize(
    ("attributes", "content", "expected"),
    [
        ('office:value-type="percentage" office:value="0.12"', "12%", 0.12),
        ('office:value-type="currency" office:currency="EUR" office:value="1200.5"', "1.200,50 €", 1200.5),
        ('office:value-type="time" office:time-value="P1DT12H"', "", 1.5),
        ('office:value-type="date" office:date-value="1970-01-02T12:00:00"', "", 1.5),
        ('office:value-type="date" office:date-value="1970-01-02T14:00:00+02:00"', "", 1.5),
        ('table:formula="of:=IF(1>0;0;1)" office:value-type="float" office:value="0"', "0", 0),
        ('table:formula="of:=T(1)"', "", None),
    ],
)
def test_ods_value_types(tmp_path, attributes, content, expected):
    cell = f"<table:table-cell {attributes}><text:p>{content}</text:p></table:table-cell>"
    assert read_y(write_ods(tmp_path / "table.ods", Sheet(build_rows([cell] * 3)))) == [expected] * 3


@pytest.mark.parametrize("request_columns", [{"numbers": ["y"]}, {"labels": ["y"], "numbers": []}], ids=str)
@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#SPILL!", "#GETTING_DATA", "#ССЫЛКА!", "Fehler:502"])
def test_error_cell_is_rejected(write_xlsx_cell, error, request_columns):
    path = write_xlsx_cell(f'<c r="B3" t="e"><v>{error}</v></c>')
    with pytest.raises(sy.InputError, match=r"#.*row 3|row 3.*#"):
        read_columns(path, **request_columns)


@pytest.mark.parametrize(
    "cell_xml",
    [
        '<c r="B3"><f>A3*2</f></c>',
        '<c r="B3"><f>A3*2</f><v /></c>',
        '<c r="B3"><f>A3*2</f><v></v></c>',
        '<c r="B3" t="str"><f>A3*2</f></c>',
        '<c r="B3"><f t="shared" si="0"/></c>',
        "<c t='n' r='B3'>\n <f>A3*2</f>\n</c>",
        "<c><f>A3*2</f></c>",
    ],
)
def test_formula_without_cached_value_is_rejected(write_xlsx_cell, cell_xml):
    with pytest.raises(sy.InputError, match="row 3 that was never calculated"):
        sy.fit(write_xlsx_cell(cell_xml), "y ~ x", missing="drop")


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [
        ('<c r="B3"><f>A3*0</f><v>0</v></c>', 0),
        ('<c r="B3"><f t="shared" si="0"/><v>4</v></c>', 4),
        ('<c r="B3" t="str"><f>""</f><v></v></c>', None),
        ('<c r="B3" t="inlineStr"><is><r><t>4</t></r><r><t>.5</t></r></is></c>', 4.5),
    ],
)
def test_cached_value_is_read(write_xlsx_cell, cell_xml, expected):
    assert read_y(write_xlsx_cell(cell_xml)) == [3, expected, 7]


def test_namespace_prefix_and_omitted_references(tmp_path):
    rows = build_rows(Formatted(days, "h:mm:ss") for days in (0.5, 1.5, 2, 3))
    path = write_xlsx(tmp_path / "table.xlsx", Sheet(rows, hidden_rows=[3]))
    for pattern, replacement in [(r' r="\w+"', ""), (r"(</?)(?=\w)", r"\1x:"), ("xmlns=", "xmlns:x=")]:
        edit_part(path, SHEET_PART, pattern, replacement)
    assert read_y(path, hidden_rows="skip") == [0.5, 1.5, 3]


def test_placeholders_are_rejected_among_calculated_formulas(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "table.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row, cells in enumerate(build_rows([10, "=A3*5", None, None, None, 0.5])):
            sheet.write_row(row, 0, cells)
        sheet.write_array_formula("B4:B5", "{=A4:A5*2}")
        sheet.write_formula("B6", "=5*6", None, 30)
    for row in (3, 4, 5):
        with pytest.raises(sy.InputError, match=f"row {row} that was never calculated"):
            read_y(tmp_path / "table.xlsx", skip_rows=list({3, 4, 5} - {row}))
    assert read_y(tmp_path / "table.xlsx", skip_rows=[3, 4, 5]) == [10, 30, 0.5]


def test_uncalculated_array_formula_outside_used_range_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for cells in build_rows([1, 5, 2]):
        workbook.active.append(cells)
    workbook.active["A5"] = ArrayFormula("A5:C6", "=A2:C3")
    workbook.save(tmp_path / "table.xlsx")
    with pytest.raises(sy.InputError, match="row 6 that was never calculated"):
        read_y(tmp_path / "table.xlsx", skip_rows=[5])


def test_uncalculated_total_and_unused_column_are_ignored(tmp_path):
    rows = [
        ["g", "x", "y", "z"],
        *([label, 1, 2.5, "=B2*2"] for label in "abc"),
        ["Total", "=SUM(B2:B4)", "=SUM(C2:C4)"],
    ]
    assert read_y(write_xlsx(tmp_path / "table.xlsx", Sheet(rows))) == [2.5] * 3


@pytest.mark.parametrize("ending", ["/>", "></table:table-cell>"])
def test_ods_formula_without_cached_value_is_rejected(tmp_path, ending):
    rows = build_rows([3, f'<table:table-cell table:formula="of:=IF([.A3]>0;1;2)"{ending}', 7])
    with pytest.raises(sy.InputError, match="row 3 that was never calculated"):
        read_y(write_ods(tmp_path / "table.ods", Sheet(rows)))


def test_encrypted_workbooks_are_rejected(tmp_path):
    file_pass = pack_xls_substream(0x05, [pack_xls_record(0x2F, bytes(6))])
    for path in [
        write_compound_file(tmp_path / "table.xlsx", "EncryptedPackage", b""),
        write_compound_file(tmp_path / "table.xls", "Workbook", file_pass),
        write_archive(tmp_path / "table.ods", {"META-INF/manifest.xml": "<manifest:encryption-data/>"}),
    ]:
        with pytest.raises(sy.InputError, match="protected by a password"):
            read_y(path)


def test_other_documents_are_rejected(tmp_path):
    for path in [
        write_compound_file(tmp_path / "letter.doc", "WordDocument", b""),
        write_archive(tmp_path / "tables.zip", {"table.csv": "x,y\n1,2\n"}),
    ]:
        with pytest.raises(sy.InputError, match="as a workbook"):
            read_y(path)


def test_duration_that_overflows_is_rejected(tmp_path):
    with pytest.raises(sy.InputError, match="as a workbook"):
        read_y(write_xlsx(tmp_path / "table.xlsx", Sheet(build_rows([Formatted(1e300, "[h]:mm")]))))


def test_huge_array_formula_is_rejected(write_xlsx_cell):
    with pytest.raises(sy.InputError, match="exceeds the limits"):
        read_y(write_xlsx_cell('<c r="B3"><f t="array" ref="B3:XFD1048576">1</f></c>'))


def test_duration_on_which_calamine_panics_is_rejected(tmp_path):
    with pytest.raises(sy.InputError, match="as a workbook"):
        read_y(write_xlsx(tmp_path / "table.xlsx", Sheet(build_rows([Formatted(-1e300, "[h]:mm")]))))


@pytest.mark.parametrize(("name", "expected_type"), [("PanicException", sy.InputError), ("Interrupt", BaseException)])
def test_rust_panic_becomes_input_error(write_xlsx_cell, monkeypatch, name, expected_type):
    def raise_exception(_file):
        raise type(name, (BaseException,), {})("index out of bounds")

    monkeypatch.setattr(file, "CalamineWorkbook", type("Workbook", (), {"from_filelike": raise_exception}))
    with pytest.raises(expected_type, match="index out of bounds") as raised:
        read_y(write_xlsx_cell(""))
    assert isinstance(raised.value, sy.InputError) == (expected_type is sy.InputError)


def corrupt_bytes(content, rng):
    content = bytearray(content)
    for _edit in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice([0, 255, ord("9"), rng.randrange(256)])
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


def test_corrupt_workbook_raises_only_input_error(write_sheet, monkeypatch):
    monkeypatch.setattr(
        "steelyard.data.readers.workbook.file.MAX_CELLS", 100_000
    )  # A corrupt index can claim millions.
    rng = random.Random(0)
    rows = [["g", "x", "y"], ["a", 1, Formatted(1.5, "h:mm:ss")], [None, True, Formatted(0.125, "[h]:mm")]]
    path = write_sheet(rows, hidden_rows=[2], merged_ranges=[(1, 2, 0)])
    content = path.read_bytes()
    entries = read_archive(path) if content.startswith(b"PK") else {}
    for iteration in range(100):
        if entries and iteration % 4:
            name = rng.choice(sorted(entries))
            write_archive(path, entries | {name: corrupt_bytes(entries[name], rng)})
        else:
            path.write_bytes(corrupt_bytes(content, rng))
        with contextlib.suppress(sy.InputError):
            read_columns(path, labels=["g"], hidden_rows="skip")
