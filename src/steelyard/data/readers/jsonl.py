"""Reader for JSON Lines, and for a JSON array of objects that fits in memory."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.progress import track_progress
from steelyard.data.readers.cell_parsing.scalars import NativeNumber
from steelyard.data.readers.encoding import decode_line
from steelyard.data.readers.json_schema import decode_columns, has_only_known_keys
from steelyard.data.readers.options import ReaderSettings
from steelyard.data.readers.source import FileChunk, FileSource, LazyChunk, check_column_count, get_requested_names
from steelyard.data.readers.storage import Storage, split_byte_range
from steelyard.data.readers.typed.column import EncodedColumn
from steelyard.data.readers.typed.column_reader import (
    SAMPLE_CELL_COUNT,
    ColumnReader,
    create_reader,
    is_identifier_column,
)
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, get_rows_per_block
from steelyard.data.threads import map_on_threads_if_many
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

type JsonRecord = tuple[int, dict[str, Any]]  # the row number and the object

SPAN_BYTES = 1 << 21
MAX_ARRAY_BYTES = 1 << 28
_NESTED_TYPES = frozenset([list, dict])
_CONSTANTS = {"NaN": None, "Infinity": NativeNumber("inf"), "-Infinity": NativeNumber("-inf")}
_DECODER = json.JSONDecoder(parse_float=NativeNumber, parse_int=NativeNumber, parse_constant=_CONSTANTS.get)


class _JsonSpan(NamedTuple):
    start: int
    end: int
    first_line: int
    record_count: int
    has_blank_lines: bool


class JsonSource(FileSource):
    """An array is held in memory as `sample`. JSON Lines is indexed into spans, each of which is sampled."""

    def __init__(self, storage: Storage, settings: ReaderSettings, *, is_array: bool) -> None:
        self.name = storage.name
        self._storage = storage
        self._settings = settings
        self._spans: list[_JsonSpan] = []
        self._readers: dict[str, ColumnReader] = {}
        self._keys_have_values: dict[str, bool] = {}  # each key as written, and whether a value is not null
        self._kinds: dict[str, ColumnKind | None] = {}
        self._identifier_names: set[str] = set()
        if is_array:
            self.format = _("a JSON array")
            self.sample = self._read_array()
            self.record_count = len(self.sample)
        else:
            self.format = _("JSON Lines")
            self.sample = self._index_spans()
            self.record_count = sum(span.record_count for span in self._spans)
        self._rare_key_sample: list[JsonRecord] = []
        self._duplicate_aliases = {}
        self._names_with_values = {_clean_text(key) for key, has_value in self._keys_have_values.items() if has_value}
        self._index_keys(self._keys_have_values)

    def index_all_columns(self) -> None:
        """Find the keys that have no value in `sample`. Concurrent calls compute the same result."""
        if not self.has_unindexed_columns:
            return
        keys_have_values = dict(self._keys_have_values)
        sample: list[JsonRecord] = []
        for span in track_progress(self._spans, len(self._spans), _("Reading {path}", path=self.name)):
            data = self._storage.read(span.start, span.end)
            if not has_only_known_keys(keys_have_values, data):
                records = _parse_records(data, _locate_lines(data, span.first_line), self.name)
                sample += _register_keys(keys_have_values, records, self.name)[:SAMPLE_CELL_COUNT]
        self._rare_key_sample = sample
        self._index_keys(keys_have_values)
        self.has_unindexed_columns = False

    def get_kind(self, name: str) -> ColumnKind | None:
        if name not in self._kinds:
            kind = self._get_reader(name).kind
            # A file that quotes every value, as one converted from CSV does, declares no types.
            if kind == "number" and name in self._identifier_names and self._has_unquoted_number():
                kind = "text"
            self._kinds[name] = kind
        return self._kinds[name]

    def is_temporal(self, name: str) -> bool:
        return self._get_reader(name).is_temporal

    def get_chunks(self, request: ColumnRequest) -> Sequence[FileChunk]:
        readers = {name: self._get_reader(name) for name in get_requested_names(request)}
        fields = [_JsonField(self._keys_by_name[name], reader) for name, reader in readers.items()]
        if not self._spans:
            return _split_records(self.sample, fields, request)
        return [_JsonLinesChunk(self._storage, span, fields, request) for span in self._spans]

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return [note for name in get_requested_names(request) for note in self._get_reader(name).parser.format.notes]

    def release_sample(self) -> None:
        if self._spans:
            for name in self._names_with_values:
                self.get_kind(name)
            self.sample = []

    def _index_keys(self, keys: Iterable[str]) -> None:
        keys_by_name: dict[str, list[str]] = {}
        for key in keys:
            keys_by_name.setdefault(_clean_text(key), []).append(key)
        self._keys_by_name = keys_by_name
        self.column_indices = {name: index for index, name in enumerate(keys_by_name) if name}

    def _has_unquoted_number(self) -> bool:
        records = self.sample or self._rare_key_sample
        return any(isinstance(value, NativeNumber) for _line, record in records for value in record.values())

    def _sample_column(self, name: str) -> EncodedColumn:
        is_rare = name not in self._names_with_values
        if is_rare:
            self.index_all_columns()
        values = _get_values(self._rare_key_sample if is_rare else self.sample, self._keys_by_name[name])
        return _encode_values([value for value in values if type(value) not in _NESTED_TYPES])

    def _get_reader(self, name: str) -> ColumnReader:
        if name not in self._readers:
            sample = [self._sample_column(name)]
            if is_identifier_column(sample):
                self._identifier_names.add(name)
            self._readers[name] = create_reader(name, sample, self._settings)
        return self._readers[name]

    def _read_array(self) -> list[JsonRecord]:
        if self._storage.size > MAX_ARRAY_BYTES:
            raise InputError(
                _(
                    "{path} is one JSON array of more than {size} MiB. Save it as JSON Lines or Parquet.",
                    path=self.name,
                    size=MAX_ARRAY_BYTES >> 20,
                )
            )
        elements = _parse_json(self._storage.read(0, self._storage.size), 1, self.name)
        records = [_build_record(element, row_number, self.name) for row_number, element in enumerate(elements, 1)]
        _register_keys(self._keys_have_values, records, self.name)
        return records

    def _index_spans(self) -> list[JsonRecord]:
        """Fill `_spans`. Return a systematic sample of the records, whose keys are registered."""
        byte_ranges = split_byte_range(self._storage, 0, self._storage.size, SPAN_BYTES)

        def scan_range(byte_range: tuple[int, int]) -> tuple[int, int, bytes, Array]:
            data = self._storage.read(*byte_range)
            return *byte_range, data, _locate_lines(data, 0)

        sample = []
        line_number = 1
        scans = map_on_threads_if_many(scan_range, byte_ranges)
        for start, end, data, lines in track_progress(scans, len(byte_ranges), _("Reading {path}", path=self.name)):
            lines[:, 0] += line_number
            counted_bytes = 0
            if len(lines):
                has_blank_lines = bool(lines[-1, 0] - line_number >= len(lines))
                self._spans.append(_JsonSpan(start, end, line_number, len(lines), has_blank_lines))
                step = len(lines) * len(byte_ranges) // SAMPLE_CELL_COUNT + 1
                records = _parse_records(data, lines[sorted({*range(0, len(lines), step), len(lines) - 1})], self.name)
                _register_keys(self._keys_have_values, records, self.name)
                sample += records
                self.has_unindexed_columns |= step > 1
                line_number, counted_bytes, _end = lines[-1].tolist()
            line_number += data.count(b"\n", counted_bytes)
        return sample


class _JsonField(NamedTuple):
    keys: Sequence[str]  # the spellings of the column's name, which differ only in padding
    reader: ColumnReader


class _RecordChunk(FrozenDataclass):
    """Records that are already parsed."""

    records: Sequence[JsonRecord]
    fields: Sequence[_JsonField]
    request: ColumnRequest
    slow_to_decode = False
    portable = False

    @property
    def record_count(self) -> int:
        return len(self.records)

    def decode(self, source_name: str | None) -> Iterator[Block]:
        block = Block(np.array([line for line, _record in self.records], dtype=np.int64), source=source_name)
        for keys, reader in self.fields:
            values = _get_values(self.records, keys)
            if not _NESTED_TYPES.isdisjoint(map(type, values)):
                row_index = next(index for index, value in enumerate(values) if type(value) in _NESTED_TYPES)
                raise InputError(
                    _(
                        "Column {name} has a JSON array or object in row {row}. Flatten it into columns, or omit it.",
                        name=reader.parser.name,
                        row=block.format_row(row_index),
                    )
                )
            reader.read_into(block, self.request, _encode_values(values))
        yield block


class _JsonLinesChunk(LazyChunk):
    span: _JsonSpan
    fields: Sequence[_JsonField]
    request: ColumnRequest
    slow_to_decode = True

    @property
    def record_count(self) -> int:
        return self.span.record_count

    def decode(self, source_name: str | None) -> Iterator[Block]:
        data = self.storage.read(self.span.start, self.span.end)
        first_line = self.span.first_line
        line_numbers = np.arange(first_line, first_line + self.record_count)
        if self.span.has_blank_lines:
            line_numbers = _locate_lines(data, first_line)[:, 0].copy()
        block = self._decode_with_schema(data, line_numbers, source_name)
        if block is not None:
            yield block
            return
        records = _parse_records(data, _locate_lines(data, first_line), self.storage.name)
        for chunk in _split_records(records, self.fields, self.request):
            yield from chunk.decode(source_name)

    def _decode_with_schema(self, data: bytes, line_numbers: Array, source_name: str | None) -> Block | None:
        """The fast path. Return None unless each requested key has either only numbers or only strings."""
        types: dict[str, Any] = {}
        for keys, reader in self.fields:
            is_numeric = reader.kind == "number"
            if len(keys) > 1 or (is_numeric and reader.parser.needs_text(self.request)):
                return None
            types[keys[0]] = float | None if is_numeric else str | None
        columns = decode_columns(data, types, len(line_numbers))
        if columns is None:
            return None
        block = Block(line_numbers, source=source_name)
        for (_keys, reader), column in zip(self.fields, columns, strict=True):
            reader.read_into(block, self.request, column)
        return block


def _register_keys(keys_have_values: dict[str, bool], records: Sequence[JsonRecord], path: str) -> list[JsonRecord]:
    """Update `keys_have_values`. Return the records that have a value for a key that had none before."""
    described_keys = {key for key, has_value in keys_have_values.items() if has_value}
    informative_records = []
    for line, record in records:
        if record.keys() <= described_keys:
            continue
        new_keys = [key for key in record if key not in described_keys]
        for key in new_keys:
            keys_have_values[key] = keys_have_values.get(key, False) or record[key] is not None
        if any(record[key] is not None for key in new_keys):
            informative_records.append((line, record))
    check_column_count(len(keys_have_values), path)
    return informative_records


def _locate_lines(data: bytes, first_line: int) -> Array:
    """Return a row of (line number, start offset, end offset) for each line that is not blank."""
    byte_values = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(byte_values == ord("\n"))
    if not data.endswith(b"\n"):
        ends = np.append(ends, len(data))
    starts = np.append(0, ends[:-1] + 1)
    has_content = byte_values[starts] == ord("{")
    for index in np.flatnonzero(~has_content).tolist():
        has_content[index] = bool(data[starts[index] : ends[index]].strip())
    line_numbers = first_line + np.arange(len(ends))
    return np.asarray(np.column_stack([line_numbers, starts, ends])[has_content])


def _parse_records(data: bytes, lines: Array, path: str) -> list[JsonRecord]:
    return [
        _build_record(_parse_json(data[start:end].strip(), line_number, path), line_number, path)
        for line_number, start, end in lines.tolist()
    ]


def _parse_json(data: bytes, first_line: int, path: str) -> Any:
    text = decode_line(data, first_line, path)
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            _(
                "Row {row} of {path} is not valid JSON ({reason}). Correct that row, or remove it.",
                row=first_line + getattr(error, "lineno", 1) - 1,
                path=path,
                reason=getattr(error, "msg", "nested too deeply"),
            )
        ) from None


def _build_record(element: Any, row_number: int, path: str) -> JsonRecord:
    if not isinstance(element, dict):
        raise InputError(
            _(
                'Row {row} of {path} is not a JSON object. Write each record as {{"x": 1, "y": 2}}.',
                row=row_number,
                path=path,
            )
        )
    return row_number, element


def _get_values(records: Iterable[JsonRecord], keys: Sequence[str]) -> list[Any]:
    if len(keys) == 1:
        return [record.get(keys[0]) for _line, record in records]
    return [next((record[key] for key in keys if key in record), None) for _line, record in records]


def _clean_text(text: str) -> str:
    """Remove padding, and escape unpaired surrogates, which JSON allows and UTF-8 cannot encode."""
    return (text if text.isascii() else text.encode(errors="backslashreplace").decode()).strip()


def _format_cell(value: str | bool | None) -> str:
    if isinstance(value, str):
        return value if isinstance(value, NativeNumber) else _clean_text(value)
    return "" if value is None else json.dumps(value)


def _encode_values(values: Sequence[Any]) -> EncodedColumn:
    return EncodedColumn(list(map(_format_cell, values)), np.arange(len(values)))


def _split_records(
    records: Sequence[JsonRecord], fields: Sequence[_JsonField], request: ColumnRequest
) -> list[_RecordChunk]:
    step = get_rows_per_block(len(fields))
    return [_RecordChunk(records[start : start + step], fields, request) for start in range(0, len(records), step)]
