"""Parquet: agreement with in-memory tables, physical types, dictionaries and Hive partitions."""

import datetime as dt
import os
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.reading import read_columns

import steelyard as sy
from steelyard.data.opening import open_table
from steelyard.data.readers.dispatch import open_files
from steelyard.data.table import ColumnRequest

OUTCOMES = [1, 9, 4, 2, 8, 5]
INTEGER_TYPES = [f"{sign}int{bit_count}" for sign in ("", "u") for bit_count in (8, 16, 32, 64)]
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
DECIMAL_TYPES = [pa.decimal32(5, 2), pa.decimal64(12, 2), pa.decimal128(30, 2), pa.decimal256(50, 2)]
STRING_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
UUID = uuid.UUID(int=7)

# Each case is (values, type, kind, expected numbers or None, expected labels). A null is appended to the values.
ARROW_CASES = [
    *(([1, 127], pa.type_for_alias(name), "number", [1, 127], ["1", "127"]) for name in INTEGER_TYPES),
    *(([0.5, 2], pa.type_for_alias(f"float{bits}"), "number", [0.5, 2], ["0.5", "2"]) for bits in (16, 32, 64)),
    *(([Decimal("1.10"), Decimal(20)], type_, "number", [1.1, 20], ["1.1", "20"]) for type_ in DECIMAL_TYPES),
    *((["NA", "é"], type_, "text", None, ["NA", "é"]) for type_ in STRING_TYPES),
    *(
        ([129_600 * ticks], pa.timestamp(unit, zone), "date", [1.5], ["1970-01-02T12:00"])
        for unit, ticks in TICKS_PER_SECOND.items()
        for zone in (None, "+05:30", "Asia/Shanghai")
    ),
    *(
        ([-129_600 * ticks], pa.duration(unit), "number", [-1.5], ["-36:00:00"])
        for unit, ticks in TICKS_PER_SECOND.items()
    ),
    *(
        ([dt.time(6)], type_, "number", [0.25], ["6:00:00"])
        for type_ in (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))
    ),
    *(([dt.date(1969, 12, 30)], type_, "date", [-2], ["1969-12-30"]) for type_ in (pa.date32(), pa.date64())),
    ([2**64 - 1, 2**64 - 2], pa.uint64(), "number", [2.0**64] * 2, [str(2**64 - 1), str(2**64 - 2)]),
    ([True, False], pa.bool_(), "number", [1, 0], ["true", "false"]),
    ([2, 0], pa.bool8(), "number", [1, 0], ["true", "false"]),
    ([b"ab", b"\xff\xfe"], pa.binary(2), "text", None, ["ab", "\\xff\\xfe"]),
    ([UUID.bytes], pa.uuid(), "text", None, [str(UUID)]),
    (["01001", "20002"], pa.string(), "text", [1001, 20002], ["01001", "20002"]),
    (["1.1", "1.10"], pa.string(), "number", [1.1, 1.1], ["1.1", "1.10"]),
    (["1970-01-03"], pa.string(), "date", [2], ["1970-01-03"]),
    (["1970-01-02 12:00:00"], pa.string(), "date", [1.5], ["1970-01-02T12:00"]),
    (["36:00:00"], pa.string(), "number", [1.5], ["36:00:00"]),
    (["<=50K", ">50K"], pa.string(), "text", None, ["<=50K", ">50K"]),
    (["1.5", "NA"], pa.dictionary(pa.int8(), pa.string()), "text", [1.5, None], ["1.5", "NA"]),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.parquet"


@pytest.mark.parametrize(("values", "arrow_type", "kind", "numbers", "labels"), ARROW_CASES, ids=str)
def test_arrow_types_agree_in_memory_and_in_parquet(path, values, arrow_type, kind, numbers, labels):
    table = pa.table({"x": pa.array([None, *values, None], arrow_type).slice(1)})
    pq.write_table(table, path)
    chunked = pa.concat_tables([table.slice(0, 1), table.slice(1)])
    for source in (table, chunked, table.to_pandas(types_mapper=pd.ArrowDtype), path):
        assert open_table(source, {}).get_column_kind("x") == kind
        assert read_columns(source, [], ["x"])["x"] == [*labels, None]
        if numbers:
            assert read_columns(source, ["x"])["x"] == [*numbers, None]


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[1.0]]),
        pa.array([[1.0]], pa.list_(pa.float64(), 1)),
        pa.array([[1.0]], pa.large_list(pa.float64())),
        pa.array([{"a": 1}]),
        pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        pa.array(["{}"], pa.json_()),
        pa.array(pd.period_range("2026-01", periods=1, freq="M").array),
    ],
    ids=lambda array: str(array.type),
)
def test_unsupported_type_is_refused_only_when_requested(path, array):
    table = pa.table({"unsupported": array, "y": [3]})
    pq.write_table(table, path)
    for source in (table, path):
        assert read_columns(source, ["y"])["y"] == [3]
        with pytest.raises(sy.InputError, match="Column unsupported has type"):
            sy.fit(source, "y ~ unsupported")


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical([10, 2, 30] * 2),
        pd.Categorical([True, False] * 3),
        pd.Categorical(["b", "c", "a"] * 2, ["unused", "c", "b", "a"]),
        ["10001", "20002", "30005"] * 2,
        ["1", "2", "3", "1", "2", "3.5"],
        ["2026-01-01", "2026-01-05", "2026-02-01"] * 2,
        ["5%", "10%", "25%"] * 2,
        ["NA", "EU", " EU"] * 2,
    ],
    ids=lambda column: str(list(column)[:3]),
)
def test_dataframe_and_its_parquet_file_give_the_same_model(path, column):
    frame = pd.DataFrame({"g": column, "y": OUTCOMES}, index=[3, 1, 4, 15, 9, 2])
    frame.to_parquet(path)
    expected = dict(sy.fit(frame, "y ~ .").params)
    assert dict(sy.fit(path, "y ~ .").params) == pytest.approx(expected)
    assert dict(sy.fit(pa.table(frame), "y ~ .").params) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["c", "b", "a"]), pl.String], ids=str)
def test_polars_categories_with_nulls_give_the_same_model(path, dtype):
    frame = pl.DataFrame({"g": pl.Series(["b", None, "c", "a", "b", "c"], dtype=dtype), "y": OUTCOMES})
    frame.write_parquet(path)
    fits = [sy.fit(source, "y ~ g", missing="drop") for source in (frame, frame.to_arrow(), path)]
    assert fits[0].params["Intercept"] == pytest.approx(4.5 if dtype == pl.Enum else 2)
    assert fits[0].params == fits[1].params == fits[2].params


def test_late_decimal_makes_digit_strings_numeric(path):
    table = pa.table({"x": ["1"] * 40_000 + ["2.5"]})
    pq.write_table(table, path)
    assert open_table(table, {}).get_column_kind("x") == open_table(path, {}).get_column_kind("x") == "number"


def test_level_na_in_the_first_rows_is_a_category(path):
    pq.write_table(pa.table({"g": ["NA"] * 5000 + ["EU"], "y": [1] * 5000 + [3]}), path)
    assert sy.fit(path, "y ~ g").params == pytest.approx({"Intercept": 3, "g[NA]": -2})
    assert read_columns(pq.read_table(path)[:2], [], ["g"])["g"] == ["NA", "NA"]


def test_int96_outside_the_nanosecond_range(path):
    dates = [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]
    pq.write_table(pa.table({"x": dates}), path, use_deprecated_int96_timestamps=True)
    assert read_columns(path, ["x"])["x"] == [(date - dt.datetime(1970, 1, 1)).days for date in dates]


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128], ids=str)
def test_128_bit_integers(path, dtype):
    frame = pl.DataFrame({"x": pl.Series([2**100, 2**100 + 1, None], dtype=dtype)})
    frame.write_parquet(path)
    for source in (frame, path):
        assert open_table(source, {}).get_column_kind("x") == "number"
        assert read_columns(source, ["x"])["x"] == [2.0**100, 2.0**100, None]
        assert read_columns(source, [], ["x"])["x"] == [str(2**100), str(2**100 + 1), None]


def test_dictionaries_whose_union_overflows_the_index_type(path):
    levels = [f"g{index}" for index in range(256)]
    indices = pa.array([*range(128), None], pa.int8())
    chunks = [pa.DictionaryArray.from_arrays(indices, levels[start : start + 128]) for start in (0, 128)]
    table = pa.table({"g": pa.chunked_array(chunks)})
    pq.write_table(table, path, row_group_size=129)
    for source in (table, path):
        assert read_columns(source, [], ["g"])["g"] == [*levels[:128], None, *levels[128:], None]


@pytest.mark.skipif(sys.platform != "linux", reason="requires a file system that accepts any bytes in a file name")
def test_file_name_that_is_not_utf8(path):
    pq.write_table(pa.table({"x": [0, 1, 3], "y": [1, 3, 7]}), path)
    renamed = path.rename(path.with_name(os.fsdecode("数据.parquet".encode("gbk"))))
    assert sy.fit(renamed, "y ~ x").params["x"] == pytest.approx(2)


@pytest.mark.parametrize(
    "values", [["a b", "a/b", None], [2020, 2021, 2023], ["01", "02", "10"], [1, None, 3], ["NA", "EU", "AS"]], ids=str
)
def test_hive_partitions_are_columns(tmp_path, values):
    table = pa.table({"g": values * 2, "y": OUTCOMES})
    root = tmp_path / "run=1"
    pq.write_to_dataset(table, root, partition_cols=["g"])
    expected = dict(sy.fit(table, "y ~ .", missing="drop").params)
    assert dict(sy.fit(f"{root}/**/*.parquet", "y ~ .", missing="drop").params) == pytest.approx(expected)
    assert sy.inspect(f"{root}/**/*.parquet").n == len(OUTCOMES)
    assert len(read_columns(f"{root}/**/*.parquet", [], ["g"])["g"]) == len(OUTCOMES)


def test_hive_partition_that_is_also_in_the_files(tmp_path):
    frame = pl.DataFrame({"g": ["1", "2", "3"] * 2, "y": OUTCOMES})
    frame.write_parquet(tmp_path, partition_by="g")
    assert sy.fit(f"{tmp_path}/**/*.parquet", "y ~ .").params == pytest.approx(dict(sy.fit(frame, "y ~ .").params))


@pytest.mark.parametrize(
    ("values", "marker"),
    [
        (np.array([1, -999]), -999),
        (np.array([1, -999.9], np.float32), "-999.9"),
        (np.array(["1970-01-02", "9999-12-31"], "M8[D]"), "9999-12-31"),
        ([Decimal(1), Decimal("-999.0")], "-999.00"),
        (["1", ":"], ":"),
    ],
    ids=str,
)
def test_na_values_apply_in_memory_and_in_parquet(path, values, marker):
    pq.write_table(pa.table({"x": values}), path)
    for source in ({"x": values}, path):
        assert open_table(source, {"na_values": [marker]}).get_column_kind("x") != "text"
        assert read_columns(source, ["x"], na_values=[marker])["x"] == [1, None]
        assert read_columns(source, [], ["x"], na_values=[marker])["x"][1] is None


@pytest.mark.parametrize("index_names", [["id"], ["id", "site"]])
@pytest.mark.parametrize("options", [{}, {"where": "x > 0"}], ids=str)
def test_named_index_gives_the_same_model_in_memory(tmp_path, index_names, options):
    columns = {"id": [3, 1, 8, 9, 4, 6], "site": list("ababab"), "x": [1, 2, 3, 5, 7, 8], "y": OUTCOMES}
    frame = pd.DataFrame(columns).set_index(index_names)[["x", "y"]]
    frame.to_parquet(tmp_path / "table.parquet")
    for data in (frame, pa.Table.from_pandas(frame), tmp_path / "table.parquet"):
        assert sy.fit(data, "y ~ .", **options).params == pytest.approx(sy.fit(columns, "y ~ x").params)
        assert sy.fit(data, "y ~ . + id", **options).params == pytest.approx(sy.fit(columns, "y ~ x + id").params)


def test_scattered_labels_with_a_dictionary_larger_than_a_block(tmp_path):
    labels = [f"g{code}" if code % 97 else None for code in np.random.default_rng(0).integers(30_000, size=70_000)]
    path = tmp_path / "labels.parquet"
    pq.write_table(pa.table({"g": labels}), path)
    partitions = open_files(str(path), {}).get_partitions(ColumnRequest(labels=("g",)))
    blocks = [block for partition in partitions for block in partition.read_blocks()]
    assert [label for block in blocks for label in block.labels["g"].to_strings()] == labels
