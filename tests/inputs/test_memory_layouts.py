"""The memory layout of a table changes no result."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import steelyard as sy
from steelyard.data import memory_partition, table
from steelyard.data.memory import MemoryTable
from steelyard.data.readers.typed.objects import convert_numpy, convert_objects
from steelyard.data.table import ColumnRequest
from steelyard.execution import dataset

NAMES = [f"x{index}" for index in range(9)]


def split_rows(columns, step=700):
    return [{name: values[start : start + step] for name, values in columns.items()} for start in range(0, 2001, step)]


def build_row_major_frame(columns):
    return pd.DataFrame(np.column_stack([*columns.values()]), columns=list(columns), copy=False)


def build_unaligned_records(columns):
    return np.rec.fromarrays([np.zeros(2001, np.int8), *columns.values()], names=["padding", *columns])


LAYOUTS = {
    "row_major": build_row_major_frame,
    "reordered": lambda columns: build_row_major_frame(dict(reversed(columns.items()))),
    "negative_strides": lambda columns: {name: values[::-1].copy()[::-1] for name, values in columns.items()},
    "unaligned": build_unaligned_records,
    "polars_chunks": lambda columns: pl.concat(map(pl.DataFrame, split_rows(columns)), rechunk=False),
    "arrow_chunks": lambda columns: pa.concat_tables(map(pa.table, split_rows(columns))),
    "short_chunks": lambda columns: pa.concat_tables(map(pa.table, split_rows(columns, 75))),
}


@pytest.fixture
def columns(monkeypatch):
    """Return a small table that takes the code paths of a large one."""
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    monkeypatch.setattr(memory_partition, "_MIN_CHUNK_ROWS", 100)
    monkeypatch.setattr(table, "_MAX_BLOCK_ROWS", 256)
    rng = np.random.default_rng(0)
    return dict(zip([*NAMES, "y"], rng.normal(size=(10, 2001)), strict=True)) | {"g": rng.integers(0, 3, 2001)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_result(columns, layout):
    data, rows = LAYOUTS[layout](columns), np.column_stack([np.ones(2001), *map(columns.get, NAMES)])
    expected_params = np.linalg.lstsq(rows, columns["y"])[0]
    fit = sy.fit(data, "y ~ " + " + ".join(NAMES))
    assert list(fit.params.values()) == pytest.approx(expected_params)
    assert fit.predict(data) == pytest.approx(rows @ expected_params)
    assert sy.verify(fit, columns).ok
    values = {entry.name: entry.value for entry in sy.compare(data, "y", NAMES).ranking}
    assert values == pytest.approx({name: np.mean((columns[name] - columns["y"]) ** 2) for name in NAMES})
    assert [group.n for group in sy.score(data, "y", "x0", by="g").groups] == np.bincount(columns["g"]).tolist()


@pytest.mark.parametrize("layout", ["polars_chunks", "arrow_chunks", "short_chunks"])
def test_null_in_a_later_chunk_is_missing(columns, layout):
    data = LAYOUTS[layout]({"y": [1] * 2001, "p": [3] * 1500 + [None] + [3] * 500})
    with pytest.raises(sy.InputError, match="row 1501"):
        sy.score(data, "y", "p")
    assert sy.score(data, "y", "p", missing="drop").value == 4


@pytest.mark.parametrize("level_count", [3, 6000])
@pytest.mark.parametrize("dtype", ["<U7", ">U7"])
def test_string_array_is_encoded_as_its_list(level_count, dtype):
    levels = np.array(["", "北\0京", *(f"id{index}" for index in range(level_count))], dtype)
    values = np.random.default_rng(0).choice(levels, 10_000)[::2]
    column, expected = convert_numpy("g", values), convert_objects("g", values.tolist())
    assert (column.cells, column.codes.tolist()) == (expected.cells, expected.codes.tolist())


@pytest.mark.parametrize("row_count", [1_000_000, 1_500_000, 5_000_000])
def test_float64_copies_of_two_blocks_are_a_small_share_of_a_float32_table(row_count):
    columns = {f"x{index}": np.broadcast_to(np.float32(1), row_count) for index in range(20)}
    partitions = MemoryTable(columns).get_partitions(ColumnRequest(tuple(columns)))
    assert 2 * 8 * max(partition.row_count for partition in partitions) <= 4 * row_count / 7
