"""JSON Lines: keys, types and missing values, on the code paths of both small and large files."""

import json
import math

import numpy as np
import pytest
from data.reading import read_columns

import steelyard as sy
from steelyard.data.opening import open_table
from steelyard.data.readers import jsonl

pytestmark = pytest.mark.usefixtures("small_and_large_file")


@pytest.fixture
def write_records(write_file):
    return lambda records: write_file("".join(json.dumps(record) + "\n" for record in records), "table.jsonl")


@pytest.mark.parametrize("key", ['size "', "a\\b", "a\tb", "浓度", " padded "])
def test_key_with_special_characters(write_records, key):
    path = write_records({key: index, "y": 2 * index} for index in range(200))
    assert sy.fit(path, "y ~ .").params == pytest.approx({"Intercept": 0, key.strip(): 2}, abs=1e-9)


@pytest.mark.parametrize("other_records", [{}, {"g": None}, {"g": math.nan}], ids=str)
def test_key_with_a_value_in_one_record(write_records, monkeypatch, other_records):
    monkeypatch.setattr(jsonl, "SAMPLE_CELL_COUNT", 4)
    path = write_records({"y": index} | ({"g": "a"} if index == 333 else other_records) for index in range(1000))
    assert open_table(path, {}).get_column_kind("g") == "text"
    assert read_columns(path, [], ["g"])["g"] == [None] * 333 + ["a"] + [None] * 666


def test_rare_null_keeps_the_other_numbers_in_their_rows(write_records):
    values = [None if index % 97 == 50 else index / 8 for index in range(600)]
    path = write_records({"x": value, "y": float(index)} for index, value in enumerate(values))
    columns = read_columns(path)
    assert (columns["x"], columns["y"]) == (values, list(range(600)))


def test_level_na_is_a_category_and_nan_is_missing(write_records):
    path = write_records({"g": value} for value in ["NA", None, math.nan] * 100)
    assert read_columns(path, [], ["g"])["g"] == ["NA", None, None] * 100


def test_labels_keep_their_digits(write_file):
    path = write_file('{"a": "1.1", "b": 1.1}\n{"a": "1.10", "b": 1.10}\n{"a": "1.0", "b": 1.0}\n')
    columns = read_columns(path, [], ["a", "b"])
    assert (columns["a"], columns["b"]) == (["1.1", "1.10", "1.0"], ["1.1", "1.10", "1"])


@pytest.mark.parametrize(("outcome", "kind"), [(1, "text"), ("1", "number")])
def test_digit_strings_are_categories_unless_every_value_is_quoted(write_records, outcome, kind):
    assert open_table(write_records([{"g": "10001", "y": outcome}]), {}).get_column_kind("g") == kind


@pytest.mark.parametrize("value", [[1], {"a": 1}], ids=str)
def test_nested_value_is_refused_only_when_requested(write_records, value):
    path = write_records([{"g": "a", "y": 1}, {"g": value, "y": 3}])
    assert sy.fit(path, "y ~ 1").n == 2
    with pytest.raises(sy.InputError, match="Column g has a JSON array or object in row 2"):
        sy.fit(path, "y ~ g")


def test_unpaired_surrogate_is_escaped(write_records):
    assert read_columns(write_records([{"g": "a\ud800"}]), [], ["g"])["g"] == ["a\\ud800"]


def test_na_values_match_strings_and_numbers(write_records):
    path = write_records([{"x": 1, "y": 2}, {"x": -999.0, "y": "***"}] * 100)
    columns = read_columns(path, na_values=["***", -999])
    assert (columns["x"], columns["y"]) == ([1, None] * 100, [2, None] * 100)


def test_row_numbers_count_blank_lines(write_file):
    path = write_file('{"x": 1, "y": 2}\n' * 200 + '\n{"x": 1, "y": 2}\n\n')
    assert read_columns(path)["rows"] == [*range(1, 201), 202]


def test_rare_keys_are_searched_only_on_demand(write_records, monkeypatch):
    monkeypatch.setattr(jsonl, "SAMPLE_CELL_COUNT", 4)
    path = write_records({"x": index, "y": 2 * index} | ({"z": 5} if index == 333 else {}) for index in range(1000))
    assert list(open_table(path, {}).column_names) == ["x", "y", "z"]
    assert sy.fit(path, "y = a*z", missing="drop").params == pytest.approx({"a": 666 / 5})
    monkeypatch.delattr(jsonl, "has_only_known_keys")
    assert sy.fit(path, "y ~ x").params["x"] == pytest.approx(2)
    assert sy.score(path, "y", "x").n == 1000


@pytest.mark.parametrize("column_count", [1, 3, 17])
@pytest.mark.parametrize("cell_value", [None, 1.5])
def test_numeric_records_are_read_exactly(tmp_path, column_count, cell_value):
    names = [f"剂量{'x' * 3 * index}" for index in range(column_count)]
    rows = [[row + column / 7 for column in range(column_count)] for row in range(40)]
    rows[20][0] = cell_value
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    columns = read_columns(path, names)
    for index, name in enumerate(names):
        assert np.array_equal(np.array(columns[name], float), np.array(rows, float)[:, index], equal_nan=True)
