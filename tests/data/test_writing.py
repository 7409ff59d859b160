"""Output files are atomic, never overwrite an input, and contain no executable formulas."""

import csv
import datetime
import os
import sys

import openpyxl
import polars as pl
import pytest

import steelyard as sy
from steelyard.data import writing
from steelyard.data.streams import record_stream
from steelyard.data.writing import write_atomically, write_table
from steelyard.errors import InputError

TEXTS = ["=1+1", "+cmd", "-x", "@SUM(A1)", " =2", "＝3", "a;=4", "浓度", "-0.5", "https://example.org", "{=A1}"]
FRAME = pl.DataFrame({"=name": TEXTS, "值": [-1.5 + index / 3 for index in range(len(TEXTS))]})


def test_csv_has_byte_order_mark_and_escapes_formulas(tmp_path):
    write_table([FRAME[:4], FRAME[4:]], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    content = (tmp_path / "out.csv").read_text("utf-8-sig")
    header, *rows = csv.reader(content.splitlines())
    assert header == ["'=name", "值"]
    assert [row[0] for row in rows] == ["'" + text for text in TEXTS[:6]] + TEXTS[6:]
    assert [float(row[1]) for row in rows] == FRAME["值"].to_list()
    assert '"a;=4"' in content


def test_xlsx_writes_formulas_and_urls_as_strings(tmp_path):
    write_table([FRAME[:4], FRAME[4:]], tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [
        (text, "s", None) for text in ["=name", *TEXTS]
    ]


def test_xlsx_writes_dates_missing_values_and_infinities(tmp_path):
    frame = pl.DataFrame({"a": [float("inf"), float("nan"), 1e-12], "d": [datetime.date(2026, 3, 4), None, None]})
    write_table([frame], tmp_path / "out.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)
    assert rows[1:] == [("inf", datetime.datetime(2026, 3, 4)), (None, None), (1e-12, None)]


def test_parquet_round_trip(tmp_path):
    write_table([FRAME[:4], FRAME[4:]], tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet").equals(FRAME)


def test_xlsx_rejects_rows_beyond_sheet_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MAX_SHEET_ROWS", 12)
    with pytest.raises(InputError, match="at most 12 rows"):
        write_table([FRAME, FRAME], tmp_path / "out.xlsx")
    with pytest.raises(InputError, match="at most 12 rows"):
        write_table([], tmp_path / "out.xlsx", row_count=13)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_interrupted_write_preserves_existing_file(tmp_path, name):
    def generate_frames():
        yield FRAME
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(generate_frames(), tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("input_pattern", ["in.csv", "*.csv"])
@pytest.mark.parametrize("output", ["in.csv", "soft.txt", "hard.txt", "sub/../in.csv"])
def test_output_cannot_overwrite_input(tmp_path, input_pattern, output):
    (tmp_path / "sub").mkdir()
    (tmp_path / "in.csv").write_text("x")
    (tmp_path / "soft.txt").symlink_to(tmp_path / "in.csv")
    (tmp_path / "hard.txt").hardlink_to(tmp_path / "in.csv")
    with (
        pytest.raises(InputError, match="one of the inputs"),
        write_atomically(tmp_path / output, inputs=[tmp_path / input_pattern]),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "expected_message"), [("no/out.csv", "does not exist"), (".", "a directory"), ("out.doc", "format")]
)
def test_invalid_output_path_is_rejected(tmp_path, name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        write_table([FRAME], tmp_path / name)


@pytest.mark.parametrize("output", ["in.csv", "soft.csv", "hard.csv"])
def test_output_cannot_overwrite_redirected_standard_input(write_file, tmp_path, monkeypatch, output):
    content = "x,y\n1,1\n2,2\n3,2\n"
    path = write_file(content, "in.csv")
    (tmp_path / "soft.csv").symlink_to(path)
    (tmp_path / "hard.csv").hardlink_to(path)
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        fit = sy.fit("-", "y ~ x")
        for write_output in (fit.save, fit.write_ledger):
            with pytest.raises(InputError, match="one of the inputs"):
                write_output(tmp_path / output)
        fit.save(write_file("old", "other.json"))
    assert path.read_text() == content


def test_output_cannot_overwrite_source_of_pipe(write_file):
    assert list(record_stream([b"piped,", b"1\n"])) == [b"piped,", b"1\n"]
    with pytest.raises(InputError, match="one of the inputs"):
        write_table([FRAME], write_file("piped,1\n"))
    write_table([FRAME], write_file("piped,2\n"))


def test_output_path_with_null_byte_is_rejected(tmp_path):
    with pytest.raises(InputError, match="Cannot write"):
        write_table([FRAME], tmp_path / "a\0.csv")
