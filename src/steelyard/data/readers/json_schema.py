"""Decode JSON Lines whose keys and types are known, without a Python call for each value."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from steelyard.data.readers.typed.column import EncodedColumn, NumericColumn, TypedColumn, encode_cells
from steelyard.data.table import Array

_BATCH_BYTES = 1 << 17  # The objects of a batch stay in the cache, and the next batch reuses their memory.
_PACKED_FLOAT_BYTES = 9  # a type marker and the value
# `defstruct` raises ValueError for a key that contains a quote, a backslash or a control character.
_DECODE_ERRORS = msgspec.MsgspecError, ValueError, RecursionError


def decode_columns(data: bytes, type_by_key: dict[str, Any], record_count: int) -> list[TypedColumn] | None:
    """Return a column for each key, or None if a line does not conform. A type is `float | None` or `str | None`."""
    batches: list[Any] = []
    decoded_count, is_numeric = 0, set(type_by_key.values()) == {float | None}
    try:
        for records in _decode_batches(data, type_by_key):
            floats = _extract_floats(records, len(type_by_key)) if is_numeric else None
            batches.append(_extract_values(records, type_by_key) if floats is None else floats)
            decoded_count += len(records)
    except _DECODE_ERRORS:
        return None
    if decoded_count != record_count:
        return None
    if is_numeric:
        columns = np.empty((len(type_by_key), record_count))  # NumPy's own choice would keep the order by records.
        return list(map(NumericColumn, np.concatenate(batches, axis=1, out=columns)))
    return list(map(_join_batches, zip(*batches, strict=True)))


def has_only_known_keys(keys_have_values: dict[str, bool], data: bytes) -> bool:
    """Return True only if `data` has no other key, and no value but null for a key that has had none."""
    types = {key: msgspec.Raw if has_value else None for key, has_value in keys_have_values.items()}
    # Python writes NaN, which msgspec rejects. A key that contains "NaN" becomes unknown, which is safe.
    return _conforms_to_schema(data, types) or _conforms_to_schema(data.replace(b"NaN", b"null"), types)


def _conforms_to_schema(data: bytes, type_by_key: dict[str, Any]) -> bool:
    try:
        for _records in _decode_batches(data, type_by_key, forbid_unknown_keys=True):
            pass
    except _DECODE_ERRORS:
        return False
    return True


def _decode_batches(
    data: bytes, type_by_key: dict[str, Any], *, forbid_unknown_keys: bool = False
) -> Iterator[list[Any]]:
    """Yield lists of structs with the attributes `key0`, `key1` and so on."""
    schema = msgspec.defstruct(
        "JsonRow",
        [(f"key{index}", value_type, None) for index, value_type in enumerate(type_by_key.values())],
        rename={f"key{index}": key for index, key in enumerate(type_by_key)},
        forbid_unknown_fields=forbid_unknown_keys,
        gc=False,
    )
    decoder, start = msgspec.json.Decoder(schema), 0
    while start < len(data):
        end = data.find(b"\n", start + _BATCH_BYTES) + 1 or len(data)
        if records := decoder.decode_lines(memoryview(data)[start:end]):
            yield records
        start = end


def _extract_floats(records: list[Any], key_count: int) -> Array | None:
    """Return keys × records, or None if a value is null.

    In MessagePack, arrays of floats have a fixed layout. A null is shorter than a float, so it changes the total size.
    """
    encode = msgspec.msgpack.encode
    record_size, packed = len(encode([0.0] * key_count)), encode(list(map(msgspec.structs.astuple, records)))
    header_size = len(encode([None] * len(records))) - len(records)
    if len(packed) != header_size + record_size * len(records):
        return None
    start = header_size + record_size - _PACKED_FLOAT_BYTES * key_count + 1
    return np.ndarray((key_count, len(records)), ">f8", packed, start, (_PACKED_FLOAT_BYTES, record_size))


def _extract_values(records: list[Any], type_by_key: dict[str, Any]) -> list[Any]:
    """Return an array for each column of numbers, and a list for each of strings."""
    columns = (map(attrgetter(f"key{index}"), records) for index in range(len(type_by_key)))
    return [
        np.fromiter(values, np.float64, len(records)) if value_type == float | None else list(values)
        for values, value_type in zip(columns, type_by_key.values(), strict=True)
    ]


def _join_batches(batches: tuple[Any, ...]) -> TypedColumn:
    if isinstance(batches[0], np.ndarray):
        return NumericColumn(np.concatenate(batches, dtype=np.float64))
    column = encode_cells(chain.from_iterable(batches))
    return EncodedColumn([cell or "" for cell in column.cells], column.codes)
