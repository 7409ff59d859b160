"""Convert NumPy arrays and sequences of Python objects to typed columns."""

import datetime
from collections.abc import Sequence, Sized
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from steelyard.data.columns import detect_library
from steelyard.data.readers.cell_parsing.scalars import NativeNumber
from steelyard.data.readers.typed.column import (
    EncodedColumn,
    NumericColumn,
    TypedColumn,
    build_unsupported_type_error,
    encode_cells,
    format_duration,
)
from steelyard.data.table import Array, format_label
from steelyard.errors import InputError
from steelyard.i18n import _

_FLOAT_TYPES = {float, np.float64, type(None)}
_NUMERIC_TYPES = {int, float, bool, np.float64}
_MISSING_TYPE_NAMES = ("NAType", "NaTType", "MaskedConstant")
_TEMPORAL_DTYPES = ((datetime.date | np.datetime64, "M8[us]"), (np.timedelta64, "m8[us]"))
_MAX_POSITIONAL_EXPONENT = 100
_MIN_HASHED_ROWS, _MAX_HASHED_BYTES = 4096, 128  # Outside these limits, a dict is faster.
_HASH_MULTIPLIER = 0x9E3779B1  # 2³² over the golden ratio
_MICROSECOND = datetime.timedelta(microseconds=1)


def convert_numpy(name: str, values: Array) -> TypedColumn:
    """Wrap a 1-D array, which may be masked. Numbers, dates and durations are not copied."""
    kind = values.dtype.kind
    if kind == "c":
        raise InputError(_("Column {name} holds complex numbers. Pass their real parts or magnitudes.", name=name))
    if kind == "V":
        raise build_unsupported_type_error(name, values.dtype)
    is_hashed = kind == "U" and len(values) >= _MIN_HASHED_ROWS and 0 < values.itemsize <= _MAX_HASHED_BYTES
    if is_hashed and type(values) is np.ndarray:
        return _encode_strings(values)
    if kind not in "fiubmM":
        return convert_objects(name, values.tolist())  # masked entries become None
    if kind in "mM":
        unit = np.datetime_data(values.dtype)[0]
        if kind == "m" and unit in ("Y", "M"):
            raise InputError(
                _(
                    "Column {name} holds durations in months or years, which cannot be converted to days. "
                    "Pass it as numbers.",
                    name=name,
                )
            )
        if unit in ("ps", "fs", "as"):  # NumPy cannot convert between these units and days.
            raise build_unsupported_type_error(name, values.dtype)
    if type(values) is not np.ndarray and np.ma.is_masked(values):
        return NumericColumn(np.asarray(values), np.ma.getmaskarray(values))
    return NumericColumn(np.asarray(values))


def _encode_strings(values: Array) -> EncodedColumn:
    """As `encode_cells`, by a hash table of row indices. Only the strings that collide become Python objects.

    It takes about a third of the time of a dict or of Arrow's `dictionary_encode`, and less still than `np.unique`.
    """
    rows, bit_count = np.arange(len(values)), min(len(values).bit_length(), 32)
    characters = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), -1)
    multipliers = np.full(characters.shape[1], _HASH_MULTIPLIER, np.uint32).cumprod(dtype=np.uint32)
    slots = (np.einsum("ij,j->i", characters, multipliers) >> 32 - bit_count).astype(np.intp)
    row_by_slot = np.empty(1 << bit_count, np.intp)
    row_by_slot[slots[::-1]] = rows[::-1]
    first_rows = row_by_slot.take(slots)
    collisions = np.flatnonzero(values.take(first_rows) != values)
    codes = encode_cells(values[collisions].tolist()).codes
    first_rows[collisions] = collisions[np.unique(codes, return_index=True)[1]][codes]
    distinct_rows = np.flatnonzero(first_rows == rows)
    rows[distinct_rows] = np.arange(len(distinct_rows))
    return EncodedColumn(values[distinct_rows].tolist(), rows.take(first_rows))


def convert_objects(name: str, values: Sequence[Any]) -> TypedColumn:
    """Convert a sequence of scalars. Raise `InputError` for an element that is not a number, a date or a label."""
    types = set(map(type, values))
    if types == {str}:
        return encode_cells(values)
    if types <= _FLOAT_TYPES and types != {type(None)}:
        return NumericColumn(np.array(values, dtype=np.float64))
    # NumPy stores integers beyond 64 bits as objects, and a mixture of int64 and uint64 as rounded floats.
    if types <= _NUMERIC_TYPES:
        array = np.array(values)
        if array.dtype.kind in "iub" or (array.dtype.kind == "f" and not types.isdisjoint(_FLOAT_TYPES)):
            return NumericColumn(array)
    values = [value if type(value) is str else _normalize_value(name, value) for value in values]
    for temporal_types, dtype in _TEMPORAL_DTYPES:
        is_temporal = all(value is None or isinstance(value, temporal_types) for value in values)
        if is_temporal and any(value is not None for value in values):
            return NumericColumn(np.array(values, dtype=dtype))
    return encode_cells(value if type(value) is str else _format_value(name, value) for value in values)


def format_decimal(value: Decimal) -> str:
    """Return the exact value without trailing zeros, which come from the column's scale and not from the user."""
    if not value.is_finite() or abs(value.adjusted()) > _MAX_POSITIONAL_EXPONENT:
        return NativeNumber(value)
    text = f"{value:f}"
    return NativeNumber(text.rstrip("0").rstrip(".") if "." in text else text)


def _normalize_value(name: str, value: Any) -> Any:
    """Convert missing values to None, aware datetimes to naive UTC, and times and durations to `timedelta64`."""
    if detect_library(value) == "pyarrow" and hasattr(value, "as_py"):
        value = value.as_py()
    if value is None or type(value).__name__ in _MISSING_TYPE_NAMES:
        return None
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, float | np.generic) and value != value:
        return None
    if isinstance(value, datetime.datetime) and (offset := value.utcoffset()) is not None:
        return np.datetime64(value.replace(tzinfo=None), "us") - np.timedelta64(offset)  # `astimezone` can overflow
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        microseconds = value // _MICROSECOND
        if abs(microseconds) >= 2**63:
            raise build_unsupported_type_error(name, repr(value))
        return np.timedelta64(microseconds, "us")
    if isinstance(value, np.timedelta64):
        convert_numpy(name, np.array([value]))  # validates the unit
    return value


def _format_value(name: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return str.__str__(value)  # the value of a string enumeration, and not its name
    if isinstance(value, bytes):
        return value.rstrip(b"\0").decode(errors="backslashreplace")  # NUL pads fixed-width bytes.
    if isinstance(value, bool | np.bool_ | datetime.date | np.datetime64 | tuple):
        return format_label(value)
    if isinstance(value, np.timedelta64):
        return format_duration(value)
    if isinstance(value, Decimal):
        return "" if value.is_nan() else format_decimal(value)
    if isinstance(value, Real):
        return NativeNumber(format_label(value))
    # Other scalars are labels if they define their own text, as UUIDs, enumerations, periods and intervals do.
    is_quantity = any(hasattr(type(value), method) for method in ("__float__", "__complex__", "__array__"))
    has_own_text = any("__str__" in vars(base) for base in type(value).__mro__[:-1])
    if is_quantity or isinstance(value, Sized) or not has_own_text:
        raise build_unsupported_type_error(name, type(value).__name__)
    return str(value)
