"""`inspect`, and the reading notes of other results."""

import json

import pytest

import steelyard as sy

UNTIDY = "Report\n\ng;X ;y;day;z\na;1;2,5;13.01.2026;1\nb;2;;14.01.2026;<0,5\na;4;8,5;15.01.2026;2\nTotal;7;11;;\n"


def test_columns_report_summary_or_parse_error(write_file):
    inspection = sy.inspect(write_file(UNTIDY))
    assert (inspection.n, inspection.header_row, inspection.first_rows) == (3, 3, [4, 5, 6])
    g, _x, y, day, z = inspection.columns
    assert (g.kind, g.levels) == ("text", ["a", "b"])
    assert (y.missing, y.low, y.high, y.first) == (1, 2.5, 8.5, [2.5, None, 8.5])
    assert (day.kind, day.low, day.high) == ("date", "2026-01-13", "2026-01-15")
    assert "'<0,5' in row 5" in z.problem
    assert "summary: row 7" in str(inspection)


def test_in_memory_and_empty_tables(write_file):
    assert sy.inspect({"x": [3, 1, None]}).columns[0].missing == 1
    assert "0 records in 2 columns" in str(sy.inspect(write_file("x,y\n")))


def test_inspection_round_trips_with_notes(write_file, tmp_path):
    inspection = sy.inspect(write_file("x,y\n1,2\n\n\n3,4\n"))
    inspection.save(tmp_path / "found.json")
    assert str(sy.load(tmp_path / "found.json")) == str(inspection)
    with pytest.raises(sy.InputError, match="one of the inputs"):
        inspection.save(tmp_path / "table.csv")


def test_result_reports_skipped_rows(write_file):
    result = sy.score(write_file(UNTIDY), "y", "2*x", missing="drop")
    assert result.value == 0.25
    assert any("summary: row 7" in note for note in result.reading)


def test_options_suggested_in_error_are_accepted(cli):
    table = 'x,y\n1,"1,234"\n2,n.d.\n'
    failed = cli("score", "-", "y", "x", stdin=table)
    assert (failed.returncode, '(--decimal ",")' in failed.stderr) == (2, True)
    process = cli("inspect", "-", "--decimal", ",", "--skip-rows", "3,9", "--json", stdin=table)
    assert json.loads(process.stdout)["columns"][1]["first"] == [1.234]
