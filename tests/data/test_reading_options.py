"""The options `skip_rows` and `na_values`."""

import numpy as np
import polars as pl
import pytest
from data.reading import read_columns

from steelyard.errors import InputError


@pytest.mark.parametrize(
    "skip_rows",
    [
        "2-4,6",
        "2 - 4, 6",
        "２－４，６",
        ["2-3", 4, 6],
        [range(2, 5), 6],
        np.array([2, 3, 4, 6]),
        pl.Series([2, 3, 4, 6]),
    ],
)
def test_skip_rows_accepts_ranges_and_arrays(write_file, skip_rows):
    path = write_file("x,y\n" + "1,2\n" * 6)
    assert read_columns(path, skip_rows=skip_rows)["rows"] == [5, 7]


@pytest.mark.usefixtures("small_and_large_file")
def test_skip_rows_covers_long_preamble_and_unbounded_range(write_file):
    path = write_file("a;1;2;3\n" * 500 + "x,y\n" + "1,2\n" * 3000)
    assert read_columns(path, skip_rows="1-500,2001-999999999999")["rows"] == list(range(502, 2001))


@pytest.mark.parametrize("skip_rows", ["5-2", "0-3", "1-", "a", 1.5, np.array([True]), range(3), {2: 3}])
def test_invalid_skip_rows_is_rejected(write_file, skip_rows):
    with pytest.raises(InputError, match="skip_rows"):
        read_columns(write_file("x,y\n1,2\n"), skip_rows=skip_rows)


@pytest.mark.usefixtures("small_and_large_file")
@pytest.mark.parametrize(("cell", "na_value"), [(":", ":"), ("No Peak", "No Peak"), ("-999.0", -999), ("-999", "-999")])
@pytest.mark.parametrize("exact", [False, True])
def test_na_values_are_missing_in_numbers_dates_and_labels(write_file, cell, na_value, exact):
    lines = ["a,1970-01-02,2.5" if index % 3 == 2 else f"{na_value},{na_value},{cell}" for index in range(900)]
    path = write_file("\n".join(["g,x,y", *lines]))
    columns = read_columns(path, labels=["g"], exact=exact, na_values=[na_value])
    assert columns["g"] == [None, None, "a"] * 300
    assert columns["x"] == [None, None, 1] * 300
    assert columns["y"] == [None, None, "2.5" if exact else 2.5] * 300


def test_na_values_match_native_numbers(tmp_path):
    pl.DataFrame({"x": [1, -999], "y": [-999.0, 2]}).write_parquet(tmp_path / "table.parquet")
    columns = read_columns(tmp_path / "table.parquet", na_values=np.array([-999]))
    assert (columns["x"], columns["y"]) == ([1, None], [None, 2])


@pytest.mark.parametrize("first_cell", ["2", "2026-01-01"])
def test_rejected_cell_names_na_values(write_file, first_cell):
    with pytest.raises(InputError, match=r'row 3.*na_values=\["\*\*\*"\]'):
        read_columns(write_file(f"x,y\n1,{first_cell}\n2,***\n3,{first_cell}\n"))
