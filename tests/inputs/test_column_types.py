"""Conversion of missing values, nullable types, dates, durations, percentages and scalars."""

import datetime as dt
import enum
import pickle
from decimal import Decimal
from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from inputs.sample_table import DATA

import steelyard as sy
from steelyard.data.memory import MemoryTable
from steelyard.data.readers.typed.arrays import convert_to_floats
from steelyard.data.table import ColumnRequest

MASK = [False, True, False]
INDIA = dt.timezone(dt.timedelta(hours=5, minutes=30))
POLARS_NUMERIC_TYPES = [
    *(getattr(pl, f"{sign}Int{bit_count}") for sign in ("", "U") for bit_count in (8, 16, 32, 64, 128)),
    *(pl.Float16, pl.Float32, pl.Float64, pl.Decimal(10, 2), pl.Date),
]


class ForeignArray:
    """An array of an unknown library. Like xarray and PyTorch, it yields 0-D arrays when iterated."""

    def __init__(self, values):
        self.values = np.asarray(values)

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return map(ForeignArray, self.values)


def read_block(values, request):
    return next(MemoryTable({"x": values}).get_partitions(request)[0].read_blocks())


@pytest.mark.parametrize("missing_value", [pd.NA, pd.NaT, np.float32("nan"), np.datetime64("NaT", "D")])
@pytest.mark.parametrize("column", ["x", "g", "day"])
def test_pandas_and_numpy_missing_values_are_dropped(column, missing_value):
    data = DATA | {column: [*DATA[column][:5], missing_value]}
    fit = sy.fit(data, f"y ~ {column}", missing="drop")
    expected = sy.fit(pl.DataFrame(DATA)[:5], f"y ~ {column}")
    assert fit.params == pytest.approx(expected.params)


@pytest.mark.parametrize("make_column", [lambda values: pd.array(values, dtype="Int64"), pl.Series])
def test_nullable_integers_above_float_precision_stay_distinct(make_column):
    data = {"k": make_column([2**53, 2**53 + 1, None]), "y": [1, 3, 0]}
    assert sy.fit(data, "y ~ C(k)", missing="drop").params == pytest.approx({"Intercept": 1, f"k[{2**53 + 1}]": 2})


def test_nullable_float32_is_read_as_shortest_decimal():
    data = {"x": pd.array([0.1, 0.3, None], dtype="Float32"), "y": [1, 1, 1]}
    assert sy.score(data, "y", "x", "absolute", exact=True, missing="drop").exact.value == Fraction(4, 5)


def test_durations_are_read_as_days_and_reject_other_units(tmp_path):
    data = {"t": [dt.timedelta(hours=12 * x) for x in DATA["x"]], "y": DATA["x"]}
    path = tmp_path / "durations.parquet"
    pl.DataFrame(data).write_parquet(path)
    for table in (data, pd.DataFrame(data), pd.DataFrame(data).convert_dtypes(dtype_backend="pyarrow"), path):
        assert sy.fit(table, "y ~ t", sy.Objective(units={"t": "days"})).params["t"] == pytest.approx(2)
        with pytest.raises(sy.InputError, match="read as days and not as h"):
            sy.fit(table, "y ~ t", sy.Objective(units={"t": "h"}))


def test_date_column_compares_with_date_literals():
    assert sy.score(DATA, "y", "x", sy.Objective(weights='"2026-03-02" <= day < "2026-03-04 12:00"')).n == 3


@pytest.mark.parametrize("constant", [np.float64(0.5), np.float32(0.5), Fraction(1, 2)])
def test_numeric_scalar_is_accepted_as_constant_prediction(constant):
    assert sy.score({"y": [1]}, "y", constant, exact=True).exact.value == Fraction(1, 4)


def test_probabilities_in_percent_are_converted():
    score = sy.score({"y": [0, 1], "p": [20, 70]}, "y", "p", sy.Objective("brier", units={"p": "%"}))
    assert score.value == pytest.approx((0.2**2 + 0.3**2) / 2)


@pytest.mark.parametrize(
    "values",
    [
        *(np.ma.array([1, 99, 3], dtype, mask=MASK) for dtype in ("i1", "u8", "f2", "g", "O", "M8[D]", "m8[D]")),
        *(pl.Series([1, None, 3]).cast(dtype) for dtype in POLARS_NUMERIC_TYPES),
        *(pd.Series([1, None, 3], dtype=dtype) for dtype in ("Int8", "UInt64", "Float32", "Sparse[float]", object)),
        np.ma.array(["1970-01-02", "2000-01-01", "1970-01-04"], "M8[ns]", mask=MASK),
        np.ma.array(["1.0", "x", "3"], mask=MASK),
        list(np.ma.array([1, 99, 3], mask=MASK)),
        da.ma.masked_equal(da.from_array(np.array([1, 99, 3])), 99),
        da.from_array(np.array([1, -1, np.nan, 3]))[da.from_array(np.array([True, False, True, True]))],
        ForeignArray([1, np.nan, 3]),
        list(pa.array([1, None, 3])),
        pc.run_end_encode(pa.array([1, None, 3])),
        [Decimal(1), Decimal("sNaN"), Fraction(3)],
        [np.array(1.0), None, np.int8(3)],
        [dt.datetime(1970, 1, 2, 5, 30, tzinfo=INDIA), None, dt.date(1970, 1, 4)],
        pd.Series(pd.to_datetime([1, None, 3], unit="D", utc=True)).dt.tz_convert(INDIA),
        pl.Series([1, None, 3]).cast(pl.Date).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone("Asia/Tokyo"),
        pl.Series([dt.timedelta(1), None, dt.timedelta(3)]),
    ],
    ids=lambda values: f"{type(values).__name__} {getattr(values, 'dtype', '')}",
)
def test_numeric_arrays_with_a_missing_value(values):
    np.testing.assert_array_equal(convert_to_floats("x", values), [1, np.nan, 3])
    fit = sy.fit({"x": values, "y": [3, 0, 7]}, "y ~ x", missing="drop")
    assert fit.params == pytest.approx({"Intercept": 1, "x": 2})
    assert sy.score({"y": [2, 0, 2]}, "y", values, "absolute", missing="drop").value == pytest.approx(1)


@pytest.mark.parametrize("make_column", [list, pl.Series, pd.Series, pa.array])
def test_time_of_day_is_a_fraction_of_a_day(make_column):
    block = read_block(make_column([dt.time(6), dt.time(0, 0, 1, 500_000), None]), ColumnRequest(("x",), ("x",)))
    np.testing.assert_array_equal(block.numbers["x"], [0.25, 1.5 / 86_400, np.nan])
    assert block.labels["x"].to_strings().tolist() == ["6:00:00", "0:00:01.5", None]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), ["a", None]),
        (np.array([b"a", b""]), ["a", None]),
        (pl.Series([b"a", None]), ["a", None]),
        (pl.Series([True, None]), ["true", None]),
        (pl.Series([None, None]), [None, None]),
        (pd.array([False, None]), ["false", None]),
        (pd.Series(["a", None], dtype="string[python]"), ["a", None]),
        (pd.Series(["a", 1, True, None]), ["a", "1", "true", None]),
        (pd.PeriodIndex(["2026-01", None], freq="M"), ["2026-01", None]),
        (pd.cut([1, 9], [0, 2]), ["(0, 2]", None]),
        (pd.Series([("a", 1), None]), ["('a', 1)", None]),
        (pd.Categorical(pd.to_datetime(["2026-01-02", None])), ["2026-01-02", None]),
        (list(enum.StrEnum("Site", ["north"])), ["north"]),
        ([2**63, 2**63 + 1, -1], [str(2**63), str(2**63 + 1), "-1"]),
    ],
    ids=lambda values: str(getattr(values, "dtype", "")),
)
def test_labels_of_other_types(values, expected):
    assert read_block(values, ColumnRequest((), ("x",))).labels["x"].to_strings().tolist() == expected


@pytest.mark.parametrize(
    "values",
    [
        pl.Series(np.ones((2, 1))),
        pl.Series([[1], [2]]),
        pl.Series([{"a": 1}, {"a": 2}]),
        pd.Series([[1], [2]]),
        pd.Series([np.ones(1), np.ones(1)]),
        pa.array([pa.MonthDayNano([1, 0, 0])] * 2),
        np.zeros(2, "i4,i4"),
        np.array([1, 2], "m8[M]"),
        np.array([1, 2], "m8[ps]"),
        np.array([1j, 2]),
        [1j, 2],
        [object(), object()],
        [[1], [2, [3]]],
        [dt.timedelta.max] * 2,
        pint.Quantity(np.array([1.0, 2]), "m"),
        [pint.Quantity(1.0, "m"), pint.Quantity(2.0, "m")],
        list(ForeignArray([1, 2])),
    ],
    ids=lambda values: type(values).__name__,
)
def test_unsupported_types_are_refused_by_name(values):
    with pytest.raises(sy.InputError, match="dose"):
        sy.fit({"y": [1, 2], "dose": values}, "y ~ dose")


@pytest.mark.parametrize("make_column", [np.asarray, np.ma.array, pd.Series, pl.Series, pa.array, ForeignArray])
def test_float_arrays_are_not_copied(make_column):
    values = make_column(np.arange(9.0))
    assert np.shares_memory(read_block(values, ColumnRequest(("x",))).numbers["x"], np.asarray(values))


@pytest.mark.parametrize("convert", [lambda matrix: matrix, list])
def test_masked_matrix_entry_is_missing(convert):
    matrix = convert(np.ma.masked_equal([[1], [99], [3]], 99))
    np.testing.assert_array_equal(convert_to_floats("X", matrix), [[1], [np.nan], [3]])
    assert sy.fit({"X": matrix, "y": [3, 0, 7]}, "y ~ X", missing="drop").params["X[0]"] == pytest.approx(2)


def test_na_values_apply_to_a_matrix():
    data = {"X": np.array([[1], [99], [3]]), "y": [3, 0, 7]}
    assert sy.fit(data, "y ~ X", na_values=99, missing="drop").params["X[0]"] == pytest.approx(2)


def test_convert_to_floats_accepts_scalars_and_refuses_text():
    assert convert_to_floats("x", Fraction(1, 2)).shape == ()
    assert convert_to_floats("x", np.int8(2)) == 2
    assert np.isnan(convert_to_floats("x", np.ma.masked))
    for values in ("a", [1, "a"], [[1], [2, 3]], {"a": 1}):
        with pytest.raises(sy.InputError, match="weights"):
            convert_to_floats("weights", values)


def test_table_with_parsed_text_can_be_pickled():
    table = MemoryTable({"x": ["a"]})
    assert table.get_column_kind("x") == pickle.loads(pickle.dumps(table)).get_column_kind("x") == "text"


def test_aware_datetime_before_year_1_in_utc():
    days = convert_to_floats("x", [dt.datetime.min.replace(tzinfo=dt.timezone(dt.timedelta(hours=6)))])
    assert days == (dt.date.min - dt.date(1970, 1, 1)).days - 0.25


def test_text_among_numbers_suggests_only_options_that_apply_in_memory():
    with pytest.raises(sy.InputError, match=r"row 3.*na_values") as error:
        sy.fit({"x": [1, 2, "***"], "y": [1, 2, 3]}, "y ~ x")
    assert "skip_rows" not in str(error.value)
