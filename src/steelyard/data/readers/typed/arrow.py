"""Convert Arrow arrays, from memory or from Parquet, to typed columns.

Arrays are read from their buffers, because Arrow's conversions import pandas, which takes longer than most fits.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as arrow_types
lazy import pyarrow.compute as pc

from steelyard.data.readers.typed.column import (
    EncodedColumn,
    NumericColumn,
    TypedColumn,
    build_unsupported_type_error,
    compact_codes,
    format_cells,
)
from steelyard.data.readers.typed.objects import convert_objects, format_decimal
from steelyard.data.table import Array

PANDAS_INDEX_PREFIX = "__index_level_"  # the column in which pandas saves an unnamed index
_VALIDITY_BUFFER = 0
_DATA_BUFFER = 1
_MAX_UNUSED_ENTRIES = 1 << 12  # converting this many dictionary entries is cheaper than importing `pyarrow.compute`
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def is_string_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` holds strings or bytes of variable length."""
    return arrow_type in _STRING_TYPES or arrow_type in _BINARY_TYPES


def get_pandas_categoricals(schema: Any) -> set[str]:
    """Return the fields that were pandas categoricals, according to the metadata of `schema`."""
    try:
        columns = schema.pandas_metadata["columns"]
        return {column["field_name"] for column in columns if column["pandas_type"] == "categorical"}
    except ValueError, TypeError, KeyError:  # The metadata is optional, and Arrow does not validate it.
        return set()


def get_pandas_index_names(schema: Any) -> tuple[str, ...]:
    """Return the fields that were named levels of a pandas index, according to the metadata of `schema`."""
    try:
        index_columns = list(schema.pandas_metadata["index_columns"])
    except ValueError, TypeError, KeyError:
        return ()
    return tuple(name for name in schema.names if name in index_columns and not name.startswith(PANDAS_INDEX_PREFIX))


def iterate_table_columns(table: Any) -> Iterator[tuple[str, Any]]:
    """Yield the named columns of a table or a record batch, with the order of pandas categories marked as declared."""
    categoricals = get_pandas_categoricals(table.schema)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name.startswith(PANDAS_INDEX_PREFIX):
            continue
        if name in categoricals and arrow_types.is_dictionary(column.type):
            yield name, column.cast(pa.dictionary(column.type.index_type, column.type.value_type, ordered=True))
        else:
            yield name, column


def _get_numpy_dtype(arrow_type: Any) -> np.dtype[Any] | None:
    """Return the data type of the `NumericColumn` for `arrow_type`, or None if it is not converted to one."""
    if arrow_types.is_boolean(arrow_type) or isinstance(arrow_type, pa.Bool8Type):
        return np.dtype(bool)
    if arrow_types.is_floating(arrow_type):
        return np.dtype(f"float{arrow_type.bit_width}")
    if arrow_types.is_integer(arrow_type):
        return np.dtype(str(arrow_type))
    if arrow_types.is_date(arrow_type):
        return np.dtype("M8[D]" if arrow_types.is_date32(arrow_type) else "M8[ms]")
    if arrow_types.is_timestamp(arrow_type):  # stored in UTC, whatever its time zone
        return np.dtype(f"M8[{arrow_type.unit}]")
    if arrow_types.is_duration(arrow_type) or arrow_types.is_time(arrow_type):
        return np.dtype(f"m8[{arrow_type.unit}]")
    return None


def convert_arrow(name: str, array: Any) -> TypedColumn:
    """Convert an `Array` or a `ChunkedArray`. Numbers in one chunk are not copied."""
    if arrow_types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    arrow_type = array.type
    if is_string_type(arrow_type):
        return convert_dictionary(name, _combine_chunks(array.dictionary_encode()))
    array = _combine_chunks(array)
    if arrow_types.is_dictionary(arrow_type):
        level_order = format_cells(convert_arrow(name, array.dictionary)) if arrow_type.ordered else ()
        return replace(convert_dictionary(name, array), is_categorical=True, level_order=level_order)
    if (dtype := _get_numpy_dtype(arrow_type)) is not None:
        return _convert_numbers(array, dtype)
    if arrow_types.is_decimal(arrow_type):
        cells = ["" if value is None else format_decimal(value) for value in array.to_pylist()]
        return EncodedColumn(cells, np.arange(len(cells)))
    if arrow_types.is_null(arrow_type) or isinstance(arrow_type, pa.FixedSizeBinaryType | pa.UuidType):
        return convert_objects(name, array.to_pylist())
    raise build_unsupported_type_error(name, arrow_type)


def convert_dictionary(name: str, array: Any) -> EncodedColumn:
    """Convert only the entries that occur, because the dictionary of a Parquet batch covers its whole row group."""
    indices = _convert_numbers(array.indices, np.dtype(str(array.type.index_type)))
    codes = indices.values
    if indices.is_missing is not None:
        codes = np.where(indices.is_missing, -1, codes.astype(np.intp))
    used_codes, row_indices = compact_codes(codes)
    dictionary = array.dictionary
    if dictionary.type not in _STRING_TYPES:
        is_binary = dictionary.type in _BINARY_TYPES
        entries = format_cells(
            convert_objects(name, dictionary.to_pylist()) if is_binary else convert_arrow(name, dictionary)
        )
    elif len(dictionary) <= len(used_codes) + _MAX_UNUSED_ENTRIES:
        entries = dictionary.to_pylist()
    else:
        missing_cells = [""] * (used_codes[:1] == [-1])
        present_codes = np.array(used_codes[len(missing_cells) :], dtype=np.int64)
        selection = pa.Array.from_buffers(pa.int64(), len(present_codes), [None, pa.py_buffer(present_codes)])
        cells = dictionary.cast(pa.large_string()).take(selection).to_pylist()  # `take` does not support string views
        return EncodedColumn(missing_cells + [cell or "" for cell in cells], row_indices)
    return EncodedColumn([entries[code] or "" if code >= 0 else "" for code in used_codes], row_indices)


def _combine_chunks(array: Any) -> Any:
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks == 1:
        return array.chunk(0)
    if arrow_types.is_dictionary(array.type):  # The union of the dictionaries may overflow the index type.
        array = array.cast(pa.dictionary(pa.int32(), array.type.value_type, array.type.ordered))
    return array.combine_chunks()


def _convert_numbers(array: Any, dtype: np.dtype[Any]) -> NumericColumn:
    if not len(array):
        return NumericColumn(np.empty(0, dtype))
    if arrow_types.is_boolean(array.type):
        values = _unpack_bitmap(array, _DATA_BUFFER)
    else:
        byte_width = array.type.byte_width
        storage_dtype = dtype if byte_width == dtype.itemsize and dtype.kind != "b" else np.dtype(f"i{byte_width}")
        values = np.frombuffer(array.buffers()[_DATA_BUFFER], storage_dtype, array.offset + len(array))
        values = values[array.offset :].astype(dtype, copy=False)
    return NumericColumn(values, ~_unpack_bitmap(array, _VALIDITY_BUFFER) if array.null_count else None)


def _unpack_bitmap(array: Any, buffer_index: int) -> Array:
    bits = np.unpackbits(np.frombuffer(array.buffers()[buffer_index], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(bool)
