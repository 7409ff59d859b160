"""Convert an in-memory array of any library to a typed column, or to an array of floats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from steelyard.data.columns import detect_library, parse_numeric_label
from steelyard.data.readers.typed.column import (
    EncodedColumn,
    NumericColumn,
    TypedColumn,
    build_unsupported_type_error,
    encode_dictionary,
    format_cells,
)
from steelyard.data.readers.typed.objects import convert_numpy, convert_objects
from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.forking import check_polars_threads
from steelyard.i18n import _
lazy from steelyard.data.readers.typed.arrow import convert_arrow

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_MIN_REPEATED_ROWS = 1 << 16
_SAMPLE_ROWS = 1024


def materialize_array(name: str, values: Any) -> Any:
    """Convert an array of an unknown library, such as Dask or xarray, to NumPy. Return any other value unchanged."""
    if isinstance(values, (np.ndarray, np.generic, list)) or detect_library(values):
        return values
    if hasattr(values, "toarray"):
        raise InputError(_("{name} is a sparse matrix. Convert it to a dense array with .toarray().", name=name))
    if hasattr(type(values), "magnitude"):
        raise InputError(_("{name} is a quantity. Pass its .magnitude, and state its unit in units.", name=name))
    if hasattr(values, "compute"):  # `np.asarray` would discard the mask of a Dask array.
        values = values.compute()
        if detect_library(values):
            return values
    if not any(hasattr(values, protocol) for protocol in _ARRAY_PROTOCOLS):
        return values
    try:
        return np.asanyarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            _("{name} cannot be converted to a NumPy array: {reason}", name=name, reason=str(error))
        ) from error


def convert_column(name: str, values: Any) -> TypedColumn:
    """Convert a 1-D result of `materialize_array`, without copying where its data type allows."""
    if isinstance(values, np.ndarray):
        return convert_numpy(name, values)
    match detect_library(values):
        case "pyarrow":
            return convert_arrow(name, values)
        case "polars":
            return _convert_polars(name, values)
        case "pandas":
            return _convert_pandas(name, values)
    return convert_objects(name, values if isinstance(values, list) else list(values))


def count_numeric_chunks(values: Any) -> int:
    """Return the number of chunks of a Polars or Arrow column of floats or 64-bit integers, and 1 for any other."""
    match detect_library(values):
        case "polars" if values.dtype in (pl.Float64, pl.Float32, pl.Int64):
            return int(values.n_chunks())
        case "pyarrow" if values.type in (pa.float64(), pa.float32(), pa.int64()):
            return getattr(values, "num_chunks", 1)
    return 1


def convert_to_floats(name: str, values: Any) -> Array:
    """Convert a scalar or an array of any library to float64 of the same shape, with NaN for each missing value.

    The result may share memory with `values`. Raise `InputError`, which mentions `name`, for a non-numeric element.
    """
    values = materialize_array(name, values)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        if any(isinstance(row, list | tuple) or np.ndim(row) for row in values[:1]):
            rows = [convert_to_floats(name, row) for row in values]
            if len({row.shape for row in rows}) > 1:
                raise InputError(_("The rows of {name} differ in length.", name=name))
            return np.array(rows)
    elif not detect_library(values) or len(getattr(values, "shape", ())) > 1 or not hasattr(values, "__len__"):
        array = np.asanyarray(values)
        flat_array = array.ravel() if np.ma.isMaskedArray(array) else np.asarray(array).reshape(-1)
        return _read_floats(name, convert_numpy(name, flat_array)).reshape(array.shape)
    return _read_floats(name, convert_column(name, values))


def _read_floats(name: str, column: TypedColumn) -> Array:
    if isinstance(column, NumericColumn):
        return column.read_numbers()
    numbers = [parse_numeric_label(cell) if cell else np.nan for cell in column.cells]
    if None in numbers:
        cell = column.cells[numbers.index(None)]
        raise InputError(_("{name} contains {cell}, which is not a number.", name=name, cell=repr(cell[:60])))
    floats: Array = np.array(numbers, dtype=np.float64)[column.codes]
    return floats


def _convert_repeated_text(name: str, values: Any) -> TypedColumn | None:
    """Hash only each run of a panel that is sorted by series, or one period of a balanced one that is sorted by time.

    `values` is a Polars series or a pandas array, which both index by position. Return None for any other order.
    """
    row_count = len(values)
    if row_count < _MIN_REPEATED_ROWS or not isinstance(first_value := values[0], str):
        return None
    if np.count_nonzero(_find_changes(values[:_SAMPLE_ROWS], 1)) * 4 < _SAMPLE_ROWS:
        starts = np.append(0, np.flatnonzero(_find_changes(values, 1)) + 1)
        if 2 * len(starts) > row_count:
            return None
        column = cast("EncodedColumn", convert_column(name, _wrap_series(values[starts])))
        return replace(column, codes=column.codes.repeat(np.diff(starts, append=row_count)))
    period = int(_find_differences(values[1 : row_count // 8], first_value).argmin()) + 1
    if _find_changes(values[: period + _SAMPLE_ROWS], period).any() or _find_changes(values, period).any():
        return None
    column = cast("EncodedColumn", convert_column(name, _wrap_series(values[:period])))
    return replace(column, codes=np.resize(column.codes, row_count))


def _wrap_series(values: Any) -> Any:
    return values if detect_library(values) == "polars" else pd.Series(values, dtype=values.dtype)


def _find_changes(values: Any, lag: int) -> Array:
    return _find_differences(values[lag:], values[: len(values) - lag])


def _find_differences(left: Any, right: Any) -> Array:
    """A missing value differs from every string."""
    if detect_library(left) == "polars":
        return np.asarray(left.ne_missing(right).to_numpy())
    differs = left != right
    return differs if isinstance(differs, np.ndarray) else np.asarray(differs.to_numpy(bool, na_value=True))


def _convert_polars(name: str, series: Any) -> TypedColumn:
    dtype = series.dtype
    if dtype.is_nested() or isinstance(dtype, pl.BaseExtension):
        raise build_unsupported_type_error(name, dtype)
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        check_polars_threads()
        if dtype == pl.String and (repeated := _convert_repeated_text(name, series)):
            return repeated
        is_ordered = dtype == pl.Enum
        levels = dtype.categories if is_ordered else series.drop_nulls().unique(maintain_order=True).cast(pl.String)
        codes = series.cast(pl.Enum(levels)).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        cells = levels.to_list()
        column = encode_dictionary(cells, codes)
        return replace(column, is_categorical=dtype != pl.String, level_order=cells if is_ordered else ())
    if dtype == pl.Time:
        return NumericColumn(series.cast(pl.Duration("ns")).to_numpy())
    if dtype.is_float() or dtype.is_temporal():  # Nulls become NaN or NaT, and time zones become UTC.
        return NumericColumn(series.to_numpy())
    if dtype == pl.Boolean or (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128)):
        if not series.has_nulls():
            return NumericColumn(series.to_numpy())
        return NumericColumn(series.fill_null(strategy="zero").to_numpy(), series.is_null().to_numpy())
    return convert_objects(name, series.to_list())


def _convert_pandas(name: str, series: Any) -> TypedColumn:
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categorical = pd.Categorical(series)
        levels = format_cells(_convert_pandas(name, categorical.categories))
        return replace(encode_dictionary(levels, categorical.codes), is_categorical=True, level_order=levels)
    if isinstance(dtype, pd.ArrowDtype):
        return convert_arrow(name, pa.array(series))
    if isinstance(dtype, pd.DatetimeTZDtype):
        return NumericColumn(series.to_numpy(f"M8[{dtype.unit}]"))
    if isinstance(dtype, pd.StringDtype | pd.PeriodDtype | pd.IntervalDtype) or (
        dtype == np.dtype(object) and pd.api.types.infer_dtype(series) == "string"
    ):
        if isinstance(dtype, pd.StringDtype) and (repeated := _convert_repeated_text(name, series.array)):
            return repeated
        codes, uniques = pd.factorize(series)
        column = encode_dictionary(format_cells(convert_objects(name, uniques.tolist())), codes)
        return replace(column, is_categorical=isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype))
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        return convert_numpy(name, np.asarray(series))
    if dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype"):  # the nullable types
        is_missing = np.asarray(pd.isna(series))
        return NumericColumn(series.to_numpy(dtype.numpy_dtype, na_value=0), is_missing if is_missing.any() else None)
    return convert_objects(name, list(series))
