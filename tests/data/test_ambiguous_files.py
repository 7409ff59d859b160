"""An ambiguous or invalid file raises an error with the cause, and the option that the error names resolves it."""

import gzip
import io
import random
import sys

import openpyxl
import polars as pl
import pytest
from data.reading import read_columns

from steelyard.data.opening import open_table
from steelyard.data.readers.layout.rows import infer_layout
from steelyard.data.readers.options import ReaderSettings
from steelyard.data.readers.source import MAX_COLUMNS
from steelyard.data.readers.text import spans
from steelyard.data.readers.text.regularity import scan_regular_rows
from steelyard.data.readers.workbook import file as workbook_file
from steelyard.errors import InputError

GROUPED_CSV = "g,x,y\na,1,2.5\nb,2,4.25\nc,4,8.5\n"


@pytest.mark.parametrize(
    ("text", "message_pattern", "options", "expected_y"),
    [
        ('x,y\n1,"1,234"\n2,5\n', r"'1,234' in row 2.*decimal=", {"decimal": "."}, [1234, 5]),
        ("x\ty\n1\t1,234\n", "decimal=", {"decimal": ","}, [1.234]),
        ("x;y\n1;1.234\n2;5\n", r"'1.234' in row 2", {"decimal": ","}, [1234, 5]),
        ('x,y,z\n1,1.234,"1,2"\n', r"'1.234' in row 2", {"decimal": "."}, [1.234]),
        ("x,y\n1,03/04/1970\n", r"1970-04-03.*mdy.*1970-03-04", {"date_order": "mdy"}, [62]),
        ("x,y\n1,02/01/70\n", "date_order=", {"date_order": "dmy"}, [1]),
        ("1,2\n3,4\n", "header_row=0", None, None),
        ("x,y,y\n1,2,3\n", "2 columns named y.*y_1, y_2", None, None),
        ("x,y\n1,2\n\nx,y\n3,4\n", r"second table.*last_row=2", {"last_row": 2}, [2]),
        ("x,y\n1,2\n\nx,y\n3,4\n", r"header_row=4", {"header_row": 4}, [4]),
        ("x,y\n1,2\n\nx,y\n3,4\n", r"skip_rows=\[4\]", {"skip_rows": [4]}, [2, 4]),
        ("x,y\n1,2\n3,4,5\n6,7\n", "Row 3 .* 3 cells", {"skip_rows": [3]}, [2, 7]),
        ("x,y,note\n1,2,\n1,234,5,\n6,7,\n", "Row 3 .* 4 cells", {"skip_rows": [3]}, [2, 7]),
        ("x,y\n1,5,2,5\n2,5,3,5\n", "Row 2 .* 4 cells", None, None),
        ("x  y  z\n1  2  3\n4     6\n7  8  9\n", "Row 3 .* 2 cells", {"skip_rows": [3]}, [2, 8]),
        ('x,y,g\n1,2,"a\n3,4,b\n5,6,"c\n7,8,d\n', "Row 2 .* quote", None, None),
        ('x,y,g\n1,2,"a\n3,4,b\n', "Row 2 .* quote", None, None),
        ("g,x,y\nTotal,1,2\nDissolved,1,1\nTotal,2,5\n", "Row 2 .*totals=", {"totals": "keep"}, [2, 1, 5]),
        (GROUPED_CSV + "A Total,7,15.25\nd,5,9\n", "Row 5", {"totals": "skip"}, [2.5, 4.25, 8.5, 9]),
        (GROUPED_CSV + "Mean,2.33,5.08\nd,5,9\n", "Row 5", {"totals": "skip"}, [2.5, 4.25, 8.5, 9]),
        (GROUPED_CSV + ",7,15.25\nd,5,9\n", "Row 5", {"totals": "skip"}, [2.5, 4.25, 8.5, 9]),
        (GROUPED_CSV + "Somme,7,15.25\n", "Row 5", {"totals": "skip"}, [2.5, 4.25, 8.5]),
        (GROUPED_CSV + "average,1,1\n", "Row 5", {"totals": "keep"}, [2.5, 4.25, 8.5, 1]),
        ("x,y\n1,2.5\n2,4.25\n4,8.5\n7,15.25\n", "Row 5", {"totals": "skip"}, [2.5, 4.25, 8.5]),
        ("x;y\n1;2,5\n2;3.5\n", "'3.5' in row 3, which does not match the format", None, None),
        ("x,y\n1,12%\n2,13\n", "'13' in row 3, which does not match the format", None, None),
        ("x,y\n1,$12\n2,€13\n3,$1\n", "'€13' in row 3", None, None),
        ("x,y\n1,13/01/2026\n2,01/13/2026\n", "'01/13/2026' in row 3", None, None),
        ('# note\n{"x": 1, "y": 2}\n', "Row 1 .* not valid JSON", None, None),
        (GROUPED_CSV + "\nSamples\ng,x,y\nu,,3\n", "second table.*last_row=4", {"last_row": 4}, [2.5, 4.25, 8.5]),
        (GROUPED_CSV.replace("a,", "全国,7,15.25\na,"), "Row 2 .*totals=", {"totals": "skip"}, [2.5, 4.25, 8.5]),
        ("<html><table><tr><td>x</td></tr></table></html>", "web page", None, None),
        ("x,y\n1,2,5\n2,3,5\n", "Most rows.*R and pandas", None, None),
        ("x,y\n1,3/1\n2,3/2\n3,3/4\n", "'3/1' in row 2", None, None),
        ("", "is empty", None, None),
        ('{"x": 1, "y": 2}\n{"x": 1,\n', "Row 2 .* not valid JSON", None, None),
        ('{"x": 1, "y": 2}\n[1]\n', "Row 2 .* not a JSON object", None, None),
    ],
)
def test_ambiguous_file_raises_until_option_is_given(write_file, text, message_pattern, options, expected_y):
    with pytest.raises(InputError, match=message_pattern):
        read_columns(write_file(text))
    if options:
        assert read_columns(write_file(text), **options)["y"] == expected_y


@pytest.mark.parametrize(
    ("text", "expected_y"),
    [
        ("x,y\n1,2\n2,4\n3,6\n", [2, 4, 6]),
        ("x,y\n0,0\n1,2\n2,4\n3,6\n", [0, 2, 4, 6]),
        ("x,y\n1,1\n2,2\n3,3\n4,4\n5,10\n", [1, 2, 3, 4, 10]),
        ("x,y\n" + "".join(f"{2**index},{2**index}\n" for index in range(12)), [2**index for index in range(12)]),
        ("x,y\n-1,1\n1,3\n-1,1\n1,3\n0,2\n", [1, 3, 1, 3, 2]),
        ("g,x,y\naverage,1,5\ngood,2,3\naverage,3,7\n", [5, 3, 7]),
        ("g,x,y\nAnn,1,5\nBob,2,3\nMax,3,7\n", [5, 3, 7]),
        ("g,x,y\n# 1,1,5\n# 2,2,3\n", [5, 3]),
        ("#,x,y\n1,1,5\n2,2,3\n", [5, 3]),
        (",x,y\n0,1,5\n1,2,3\n", [5, 3]),
        ("x,y,2025,2026\n1,5,1,1\n2,3,2,2\n", [5, 3]),
        ("g,x,y\na,1,NA\nb,2,\nc,3,4\n", [None, None, 4]),
        ('g,x,y\n"two\nlines",1,5\n5" disk,2,3\n', [5, 3]),
        ("x,y\n1,1.234\n2,5.678\n", [1.234, 5.678]),
        ('x,y\n1.5,"1,234"\n', [1234]),
        ("x;y\n1,5;1.234\n", [1234]),
        ("x;y\n1;1,234\n2;0,500\n", [1.234, 0.5]),
        ('x,y\n1,"12,34,567"\n', [1234567]),
        ("x,y\n1,1/4\n2,TRUE\n", [0.25, 1]),
        ("x,y,z\n1,2,<0.5\n2,3,#DIV/0!\n", [2, 3]),
        ("x,y,z,z\n1,2,3,4\n", [2]),
        ("x,y,d\n1,02/01/1970,31/01/1970\n", [1]),
        ("g,x,y\nJo Q Li,1,2\nAnn B Lee,,\n", [2, None]),
        ("g,x,y\na,1,2\n检验人：张三,,审核人：李四\n", [2]),
        ("x,y\n1,02.01.1970\n", [1]),
        (GROUPED_CSV + "All regions,2.33,15.25\n", [2.5, 4.25, 8.5]),
        ("x,y\n1,02/1970\n2,10/1970\n", [31, 273]),
        ("x,y\n1,1/2000\n2,1/4\n", [0.0005, 0.25]),
        ('x,y\n1,"Fri, 2 Jan 1970 12:00:00 GMT"\n', [1.5]),
        ("x,y\n1,1970/1/2 下午 6:00:00\n2,1970/1/2 上午 6:00:00\n", [1.75, 1.25]),
        ("x,y\n1,2\n2,5\n7,3\nΣ,10\n", [2, 5, 3]),
        ("x,y\n1,2\n2,5\n7,3\nSomme,10\n", [2, 5, 3]),
    ],
)
def test_unambiguous_file_needs_no_option(write_file, text, expected_y):
    assert read_columns(write_file(text))["y"] == expected_y


@pytest.mark.parametrize("text", ["y\n1,5\n2,25\n", "Report, March\ny\n1.5\n2.25\n", "y\n150 %\n225 %\n"])
def test_single_column_file(write_file, text):
    assert read_columns(write_file(text), ["y"])["y"] == [1.5, 2.25]


@pytest.mark.parametrize("preamble", ["", "Results\n\n", "# run 2\n"])
def test_header_is_found_without_numeric_columns(write_file, preamble):
    columns = read_columns(write_file(preamble + "label,guess\nclass 1,class 2\ncat,dog\n"), [], ["label", "guess"])
    assert (columns["label"], columns["guess"]) == (["class 1", "cat"], ["class 2", "dog"])


def test_generated_names_for_headerless_and_duplicate_columns(write_file):
    assert read_columns(write_file("1,2\n3,4\n"), ["column2"], header_row=0)["column2"] == [2, 4]
    assert read_columns(write_file("x,y,y\n1,2,3\n"), ["y_2"])["y_2"] == [3]


def test_labels_are_normalized(write_file):
    assert read_columns(write_file("x;g\n1,5;1,0\n2;1\n3;NA\n4;007\n"), [], ["g"])["g"] == ["1.0", "1", None, "007"]
    assert read_columns(write_file("x,g\n1,NA\n2,EU\n3,AS\n"), [], ["g"])["g"] == ["NA", "EU", "AS"]
    assert read_columns(write_file("x,g\n1,caf\u00e9\n2,cafe\u0301\n"), [], ["g"])["g"] == ["caf\u00e9"] * 2
    assert "Ab and ab are two categories" in read_columns(write_file("x,g\n1,Ab\n2,ab\n"), [], ["g"])["notes"]


NON_NUMERIC_CELLS = [
    "<0.5",
    "n.d.",
    "#DIV/0!",
    "#N/A",
    "5 mg",
    "10²",
    "1_000",
    "(3)",
    "1 2",
    "0x10",
    "-",
    "failed",
    "2026-03-04",
]


@pytest.mark.usefixtures("small_and_large_file")
@pytest.mark.parametrize("cell", NON_NUMERIC_CELLS)
@pytest.mark.parametrize("prefix", ["s", ""])
def test_non_numeric_cell_is_reported_in_any_row(write_file, cell, prefix):
    for invalid_index in (0, 1, 300, 599):
        rows = [f"{prefix}{index},{index},{cell if index == invalid_index else index / 4}" for index in range(600)]
        with pytest.raises(InputError, match=f"Column y has .* in row {invalid_index + 2},"):
            read_columns(write_file("\n".join(["g,x,y", *rows])))


@pytest.mark.parametrize("cell", ["<0.5", "1.5万", "1.2×10^3", "1.2×10⁻³", "1.0D+00", "'1.5"])
def test_column_of_number_placeholders_is_numeric(write_file, cell):
    assert open_table(write_file(f"x,y\n1,{cell}\n2,{cell}\n3,0.7\n"), {}).get_column_kind("y") == "number"


def test_dates_without_separators_get_a_note(write_file):
    assert "If it is a date" in read_columns(write_file("x,y\n20260331,1\n20260401,2\n"))["notes"]


@pytest.mark.usefixtures("small_spans")
def test_unlabelled_total_is_detected_at_either_end_of_large_file(write_file):
    rng = random.Random(1)
    rows = [(rng.randrange(100), rng.randrange(100)) for _ in range(2000)]
    total_row = [sum(column) for column in zip(*rows, strict=True)]
    path = write_file("x,y\n" + "".join(f"{x},{y}\n" for x, y in [*rows, total_row]))
    with pytest.raises(InputError, match="Row 2002"):
        read_columns(path)
    assert len(read_columns(path, totals="skip")["y"]) == 2000
    assert read_columns(path, last_row=1500, skip_rows=[700])["rows"] == [
        index for index in range(2, 1501) if index != 700
    ]
    path = write_file("x,y\n" + "".join(f"{x},{y}\n" for x, y in [total_row, *rows]))
    with pytest.raises(InputError, match="Row 2 "):
        read_columns(path)
    assert read_columns(path, totals="skip")["rows"] == list(range(3, 2003))


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("seed", range(9))
def test_large_file_with_random_irregularities_round_trips(write_file, seed):
    rng = random.Random(seed)
    delimiter = rng.choice(",;\t")
    line_ending = rng.choice(["\n", "\r\n"])
    irregular_labels = [  # the cell as written, and its expected value
        ('"two\nlines"', "two\nlines"),
        (f'"a{delimiter}b"', f"a{delimiter}b"),
        ('"say ""hi"""', 'say "hi"'),
        ('5" disk', '5" disk'),
        ("", None),
        (" padded ", "padded"),
        ("晚", "晚"),
    ]
    irregular_probability = (0, 0.02, 0.32)[seed % 3]
    lines = [delimiter.join("gxy")]
    line_number = 2
    expected = {"rows": [], "g": [], "x": [], "y": []}
    for x in range(1500):
        if rng.random() < 0.003:
            lines.append(rng.choice(["", delimiter * 2, "# note", f'""{delimiter}""{delimiter}""']))
            line_number += 1
        label_cell, label = rng.choice(irregular_labels) if rng.random() < irregular_probability else ("a", "a")
        if rng.random() < 0.01:
            y = None
            y_cell = rng.choice(["", "NA", '""'])
        else:
            y = rng.gauss(0, 1)
            y_cell = f"{y} " if rng.random() < 0.01 else repr(y)
        lines.append(delimiter.join([label_cell, str(x), y_cell]))
        for name, value in zip(expected, (line_number, label, x, y), strict=True):
            expected[name].append(value)
        line_number += 1 + label_cell.count("\n")
    columns = read_columns(write_file(line_ending.join(lines)), ["x", "y"], ["g"])
    assert {name: columns[name] for name in expected} == expected


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("skipped_row", ["", ",", "x,y", "# note", "Subtotal,3", "GRAND TOTAL,3", "总计,3", "合計,3"])
def test_non_record_row_in_large_numeric_file_is_skipped(write_file, skipped_row):
    rows = [f"{index},{index % 7}" for index in range(2000)]
    columns = read_columns(write_file("\n".join(["x,y", *rows[:1000], skipped_row, *rows[1000:]])))
    assert (columns["x"], columns["rows"][1000]) == (list(range(2000)), 1003)
    assert "row 1002" in columns["notes"]


def test_delimiters_and_line_feeds_in_quoted_cells_of_any_length_are_content():
    layout = infer_layout([(1, ["x", "note"]), (2, ["1", "a"])], ReaderSettings(), "t.csv", ",")
    text = "".join(f'1,"{"a," * length}b,c\nd""e"\n' for length in range(100))
    assert scan_regular_rows(text.encode(), layout).last_lines.tolist() == list(range(1, 200, 2))
    assert scan_regular_rows(f'{text}1,"a",2\n'.encode(), layout) is None


@pytest.mark.parametrize("header", ["x", "x,y"])
@pytest.mark.parametrize("irregular_line", ["", "\r", " ", '"{}\n"', '"\n{}"'])
def test_numeric_span_with_more_lines_than_records_is_not_preparsed(monkeypatch, header, irregular_line):
    monkeypatch.setattr(spans, "_QUOTE_SAMPLE_BYTES", 4)
    record = header.replace("x", "1").replace("y", "2")
    layout = infer_layout([(1, header.split(",")), (2, record.split(","))], ReaderSettings(), "t.csv", ",")
    assert len(spans.preparse_span(f"{record}\n".encode() * 9, layout)) == 9
    for index in range(9):
        lines = [record] * 8
        lines.insert(index, irregular_line.format(1) + (record[1:] if '"' in irregular_line else ""))
        assert spans.preparse_span("\n".join([*lines, ""]).encode(), layout) is None


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("quote", ["", '"'])
def test_span_with_categories_is_preparsed_only_if_regular(column, quote):
    def format_line(label, numbers=("1", "2")):
        return ",".join([*numbers[:column], label, *numbers[column:]])

    def preparse(line):
        lines = [format_line(f"{quote}a{quote}")] * 3
        return spans.preparse_span("\r\n".join([*lines, line, *lines, ""]).encode(), layout, {column})

    rows = [format_line("g", "xy"), format_line("a"), format_line("b")]
    layout = infer_layout([*enumerate((row.split(",") for row in rows), 1)], ReaderSettings(), "t.csv", ",")
    labels = preparse(format_line(" summer ")).labels[str(column)]
    assert labels.to_strings().tolist() == [*"aaa", "summer", *"aaa"]
    for label in ("Total", "小计", "# note", "g", " ", "a,b", "a\rb", '"a\nb"', '"a"b', ' "a"', '5" disk', '"'):
        assert preparse(format_line(label)) is None, label
    assert preparse("1,2") is None


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("cell", ["1,000", "1.000"])
def test_ambiguous_number_outside_sample_is_rejected(write_file, cell):
    path = write_file("x;y\n" + "".join(f"{index};{cell if index == 1234 else index}\n" for index in range(4000)))
    with pytest.raises(InputError, match="row 1236, and its decimal mark is ambiguous"):
        read_columns(path)
    assert read_columns(path, decimal=",")["y"][1234] == (1 if "," in cell else 1000)


def test_invalid_utf8_outside_sample_reports_row(write_file):
    path = write_file("g,x,y\n" + "a,1,2\n" * 300_000 + "北,3,4\n", encoding="gb18030")
    with pytest.raises(InputError, match=r"Row 300002 .*encoding="):
        read_columns(path)
    assert read_columns(path, [], ["g"], encoding="gb18030")["g"][-1] == "北"


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


def test_multiple_sheets_require_sheet_option(tmp_path):
    path = tmp_path / "b.xlsx"
    write_workbook(path, May=[["x", "y"], [1, 2], [3, 4]], June=[["x", "y"], [5, 1e-12], [7, 1.234]])
    with pytest.raises(InputError, match=r'May, June.*sheet="May"'):
        read_columns(path)
    assert read_columns(path, sheet="june")["y"] == read_columns(path, sheet=2)["y"] == [1e-12, 1.234]
    with pytest.raises(InputError, match="Did you mean June"):
        read_columns(path, sheet="Jume")


def test_error_cells_and_merged_labels(tmp_path):
    path = tmp_path / "b.xlsx"
    workbook = write_workbook(path, S=[["g", "x", "y"], ["a", 1, 2], [None, 2, "#DIV/0!"], ["b", 3, 4]])
    workbook.active.merge_cells("A2:A3")
    workbook.save(path)
    assert read_columns(path, ["x"], ["g"])["g"] == ["a", "a", "b"]
    for request in (["y"], []), ([], ["y"]):
        with pytest.raises(InputError, match=r"#DIV/0!.* in row 3"):
            read_columns(path, *request)


def test_subtotal_check_in_sheet_parses_numbers_stored_as_text(tmp_path):
    path = tmp_path / "b.xlsx"
    write_workbook(path, S=[["g", "x", "y"], ["a", 1, "2.5"], ["b", 2, 4], [None, 7, 1], ["c", 3, 8]])
    assert read_columns(path)["y"] == [2.5, 4, 1, 8]


def test_size_limits_are_enforced(tmp_path, write_file, monkeypatch):
    path = tmp_path / "b.xlsx"
    workbook = write_workbook(path, S=[["x", "y"], [1, 2]])
    workbook.active["XFD1048576"] = 1
    workbook.save(path)
    with pytest.raises(InputError, match="exceeds the limits"):
        read_columns(path)
    write_workbook(path, S=[["x", "y"], [1, 2]])
    monkeypatch.setattr(workbook_file, "MAX_UNCOMPRESSED_BYTES", path.stat().st_size + 1)
    with pytest.raises(InputError, match="exceeds the limits"):
        read_columns(path)
    with pytest.raises(InputError, match="20,001 columns"):
        read_columns(write_file(",".join(f"c{index}" for index in range(MAX_COLUMNS + 1))))


def test_truncated_and_unknown_files_are_rejected(tmp_path, write_file):
    write_workbook(tmp_path / "b.xlsx", S=[["x", "y"], [1, 2]])
    pl.DataFrame({"x": range(999), "y": range(999)}).write_parquet(tmp_path / "t.parquet")
    valid_contents = [
        (tmp_path / "b.xlsx").read_bytes(),
        (tmp_path / "t.parquet").read_bytes(),
        gzip.compress(b"x,y\n1,2\n" * 99),
    ]
    truncated_contents = [content[: len(content) // 2] for content in valid_contents]
    png_content = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    for content in [*truncated_contents, png_content]:
        with pytest.raises(InputError, match=r"table\.csv"):
            read_columns(write_file(content))


def test_path_and_glob_errors(tmp_path, write_file):
    assert read_columns(write_file("x,y\n1,2\n", "run [1].csv"))["y"] == [2]
    write_file("x,z\n1,2\n", "run2.csv")
    for name, message_pattern in [
        ("", "a directory"),
        ("run3.csv", "Did you mean run2.csv"),
        ("*.csv", "run2.csv has no column y"),
    ]:
        with pytest.raises(InputError, match=message_pattern):
            read_columns(tmp_path / name)
    write_file("x,y\n1,2\n2,n.d.\n", "run2.csv")
    with pytest.raises(InputError, match=r"row 3 \(.*run2.csv\)"):
        read_columns(tmp_path / "*.csv")
    write_file("x,y\n1,2026-03-04\n", "run2.csv")
    with pytest.raises(InputError, match=r"dates in .*run2.csv but numbers"):
        read_columns(tmp_path / "*.csv")


def test_standard_input_in_utf16(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("x;y\n1;2,5\n".encode("utf-16"))))
    assert read_columns("-")["y"] == [2.5]


@pytest.mark.parametrize(
    "options",
    [{"decimal": ";"}, {"header_row": -1}, {"header_row": 9}, {"skip_rows": ["a"]}, {"delimiter": "ab"}, {"sheet": 1}],
)
def test_invalid_options_are_rejected(write_file, options):
    with pytest.raises(InputError):
        read_columns(write_file("x,y\n1,2\n"), **options)
