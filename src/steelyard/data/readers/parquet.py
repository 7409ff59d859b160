"""Reader for Parquet, which streams row groups in batches."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types as arrow_types
lazy import polars as pl

from steelyard.data.readers.hive import parse_partition_values
from steelyard.data.readers.options import ReaderSettings
from steelyard.data.readers.source import FileChunk, FileSource, LazyChunk, check_column_count, get_requested_names
from steelyard.data.readers.storage import FileStorage, ScratchStorage, Storage, iter_buffers, open_stream
from steelyard.data.readers.table import FileTable
from steelyard.data.readers.typed.arrow import (
    PANDAS_INDEX_PREFIX,
    convert_arrow,
    convert_dictionary,
    get_pandas_categoricals,
    get_pandas_index_names,
    is_string_type,
)
from steelyard.data.readers.typed.column import (
    EncodedColumn,
    NumericColumn,
    TypedColumn,
    build_unsupported_type_error,
    encode_cells,
    format_cells,
)
from steelyard.data.readers.typed.column_reader import (
    SAMPLE_CELL_COUNT,
    ColumnReader,
    create_reader,
    format_level_order,
    is_identifier_column,
)
from steelyard.data.scratch import ScratchFile
from steelyard.data.table import MAX_BINARY_BLOCK_ROWS, Block, ColumnKind, ColumnRequest, get_rows_per_block
from steelyard.errors import InputError
from steelyard.forking import check_polars_threads
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

_EXTENSION_NAME_KEY = b"ARROW:extension:name"  # remains in a field's metadata if the type is not registered
_POLARS_ENUM_KEY_PREFIX = b"_PL_ENUM"


class _PartitionColumn(FrozenDataclass):
    """A column that is constant in one file."""

    reader: ColumnReader
    kind: ColumnKind | None
    value: str


class ParquetSource(FileSource):
    def __init__(self, storage: Storage, settings: ReaderSettings) -> None:
        self.name = storage.name
        self.format = "Parquet"
        self.settings = settings
        self._storage = storage
        self._readers: dict[str, ColumnReader] = {}
        self._kinds: dict[str, ColumnKind | None] = {}
        self._partition_columns: dict[str, _PartitionColumn] = {}
        try:
            self._read_schema()
        except _UnsupportedIntegerError:
            self._storage = _rewrite_wide_integers(storage)
            self._read_schema()
        self.record_count = sum(self._row_group_sizes)
        check_column_count(len(self.schema), self.name)
        self._categoricals = get_pandas_categoricals(self.schema)
        self.index_names = tuple(name.strip() for name in get_pandas_index_names(self.schema))
        self.set_column_names(
            ["" if name.startswith(PANDAS_INDEX_PREFIX) else name.strip() for name in self.schema.names]
        )

    def add_partition_column(self, name: str, column: _PartitionColumn) -> None:
        """A column of the same name in the file takes precedence."""
        if name not in self.column_indices:
            self.column_indices[name] = len(self.schema) + len(self._partition_columns)
            self._partition_columns[name] = column
            self._readers[name] = column.reader
            self._kinds[name] = column.kind

    def get_kind(self, name: str) -> ColumnKind | None:
        if name not in self._kinds:
            kind = self._get_reader(name).kind
            field = self._get_field(name)
            if field.name in self._categoricals or (
                kind == "number" and is_string_type(field.type) and is_identifier_column(self._read_batches(name))
            ):
                kind = "text"
            self._kinds[name] = kind
        return self._kinds[name]

    def is_temporal(self, name: str) -> bool:
        return self._get_reader(name).is_temporal

    def get_level_order(self, name: str) -> Sequence[str]:
        if name in self._partition_columns:
            return ()
        field = self._get_field(name)
        if any(key.startswith(_POLARS_ENUM_KEY_PREFIX) for key in field.metadata or ()):
            check_polars_threads()
            dtype = pl.read_parquet_schema(open_stream(self._storage))[field.name]
            return format_level_order(dtype.categories.to_list()) if isinstance(dtype, pl.Enum) else ()
        if not arrow_types.is_dictionary(field.type):
            return self._sort_distinct_values(name) if field.name in self._categoricals else ()
        if field.type.ordered or field.name in self._categoricals:
            with _open_parquet(self._storage) as file:
                for batch in file.iter_batches(SAMPLE_CELL_COUNT, columns=[field.name], use_threads=False):
                    if len(dictionary := batch.column(0).dictionary):
                        return format_level_order(format_cells(convert_arrow(name, dictionary)))
        return ()

    def get_chunks(self, request: ColumnRequest) -> Sequence[FileChunk]:
        """Combine consecutive row groups until each chunk fills at least one block."""
        names = get_requested_names(request)
        partition_columns = [self._partition_columns[name] for name in names if name in self._partition_columns]
        fields = {name: self._get_field(name) for name in names if name not in self._partition_columns}
        readers = {field.name: self._get_reader(name) for name, field in fields.items()}
        string_fields = [field.name for field in fields.values() if is_string_type(field.type)]
        chunks = []
        first_row = 1
        first_group = 0
        row_count = 0
        for end_group, group_size in enumerate(self._row_group_sizes, 1):
            row_count += group_size
            is_last_group = end_group == len(self._row_group_sizes)
            if row_count >= get_rows_per_block(len(names)) or (row_count and is_last_group):
                row_groups = range(first_group, end_group)
                chunks.append(
                    _RowGroupChunk(
                        self._storage,
                        row_groups,
                        first_row,
                        row_count,
                        readers,
                        string_fields,
                        partition_columns,
                        request,
                    )
                )
                first_row += row_count
                first_group = end_group
                row_count = 0
        return chunks

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return [note for name in get_requested_names(request) for note in self._get_reader(name).parser.format.notes]

    def _read_schema(self) -> None:
        with _open_parquet(self._storage) as file:
            self.schema: Any = file.schema_arrow
            metadata = file.metadata
            self._row_group_sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]

    def _get_field(self, name: str) -> Any:
        return self.schema.field(self.get_column_index(name))

    def _get_reader(self, name: str) -> ColumnReader:
        if name not in self._readers:
            field = self._get_field(name)
            if extension_name := (field.metadata or {}).get(_EXTENSION_NAME_KEY):
                raise build_unsupported_type_error(name, extension_name.decode(errors="replace"))
            null_column = None if is_string_type(field.type) else convert_arrow(name, pa.nulls(1, field.type))
            batches = [null_column] if isinstance(null_column, NumericColumn) else self._read_batches(name)
            self._readers[name] = create_reader(name, batches, self.settings)
        return self._readers[name]

    def _read_batches(self, name: str) -> Iterator[TypedColumn]:
        field = self._get_field(name)
        is_string = is_string_type(field.type)
        batch_size = get_rows_per_block(1) if name in self._readers else SAMPLE_CELL_COUNT
        with _open_parquet(self._storage, [field.name] if is_string else []) as file:
            for batch in file.iter_batches(batch_size, columns=[field.name], use_threads=False):
                yield _convert_batch_column(name, batch.column(0), is_string=is_string)

    def _sort_distinct_values(self, name: str) -> list[str]:
        """Parquet keeps no dictionary for categories that are not strings, so use the default order of pandas."""
        distinct_values = [
            np.unique(batch.values if batch.is_missing is None else batch.values[~batch.is_missing])
            for batch in self._read_batches(name)
            if isinstance(batch, NumericColumn)
        ]
        if not distinct_values:
            return []
        return format_level_order(format_cells(NumericColumn(np.unique(np.concatenate(distinct_values)))))


def add_partition_columns(table: FileTable, pattern: str) -> FileTable:
    """Return `table` with a column for each Hive partition key among the directories that `pattern` matched."""
    sources = [source for source in table.sources if isinstance(source, ParquetSource)]
    values_by_key = parse_partition_values(pattern, [source.name for source in sources])
    for key, values in values_by_key.items():
        reader = create_reader(key, [encode_cells(values)], sources[0].settings)
        has_leading_zero = is_identifier_column([encode_cells(values)]) and any(
            value.startswith("0") and value != "0" for value in values
        )
        is_text = has_leading_zero or key in get_pandas_categoricals(sources[0].schema)
        for source, value in zip(sources, values, strict=True):
            source.add_partition_column(key, _PartitionColumn(reader, "text" if is_text else reader.kind, value))
    return FileTable(table.sources, table.paths, sources[0].settings.na_values) if values_by_key else table


class _RowGroupChunk(LazyChunk):
    row_groups: range
    first_row: int
    record_count: int
    readers: dict[str, ColumnReader]  # keyed by the field name in the schema
    string_fields: list[str]
    partition_columns: list[_PartitionColumn]
    request: ColumnRequest
    slow_to_decode = False

    def decode(self, source_name: str | None) -> Iterator[Block]:
        next_row = self.first_row
        batch_size = get_rows_per_block(len(self.readers) + len(self.partition_columns), MAX_BINARY_BLOCK_ROWS)
        with _open_parquet(self.storage, dictionary_fields=self.string_fields) as file:
            for batch in file.iter_batches(batch_size, self.row_groups, list(self.readers), use_threads=False):
                block = Block(range(next_row, next_row + batch.num_rows), source=source_name)
                for field_name, reader in self.readers.items():
                    is_string = field_name in self.string_fields
                    column = _convert_batch_column(reader.parser.name, batch.column(field_name), is_string=is_string)
                    reader.read_into(block, self.request, column)
                for partition in self.partition_columns:
                    column = EncodedColumn([partition.value], np.zeros(batch.num_rows, np.intp))
                    partition.reader.read_into(block, self.request, column)
                next_row += batch.num_rows
                yield block
        if next_row != self.first_row + self.record_count:
            raise InputError(
                _(
                    "{path} is corrupt: the row count in its metadata does not match its data. Save it again.",
                    path=self.storage.name,
                )
            )


class _UnsupportedIntegerError(InputError):
    """The schema has a 128-bit integer, which Polars writes and Arrow cannot represent."""


@contextmanager
def _open_parquet(storage: Storage, dictionary_fields: Sequence[str] = ()) -> Iterator[Any]:
    try:
        if isinstance(storage, FileStorage):
            storage.check_unchanged()
            metadata = _read_metadata(storage.path, storage.size, storage.mtime_ns)
            source = pa.OSFile(os.fsencode(storage.path))  # Arrow would encode a string path as strict UTF-8.
        else:
            metadata = None
            source = pa.PythonFile(open_stream(storage), mode="r")
        with source:
            yield pq.ParquetFile(
                source,
                metadata=metadata,
                read_dictionary=dictionary_fields,
                buffer_size=1 << 16,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Nanoseconds overflow outside the years 1677 to 2262.
            )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        error_type = _UnsupportedIntegerError if "more than 64 bits" in str(error) else InputError
        raise error_type(_describe_unreadable(storage, error)) from None


def _describe_unreadable(storage: Storage, error: Exception) -> str:
    return _("Cannot read {path} as Parquet: {reason}.", path=storage.name, reason=str(error).strip().rstrip("."))


@lru_cache(maxsize=8)
def _read_metadata(path: str, size: int, mtime_ns: int) -> Any:
    """`size` and `mtime_ns` only serve as part of the cache key."""
    with pa.OSFile(os.fsencode(path)) as file:
        return pq.read_metadata(file)


def _rewrite_wide_integers(storage: Storage) -> Storage:
    """Return a temporary copy in which 128-bit integers are decimals."""
    check_polars_threads()
    source = storage.path if isinstance(storage, FileStorage) else open_stream(storage)
    with tempfile.TemporaryFile() as file:
        try:
            frame = pl.scan_parquet(source, glob=False, hive_partitioning=False)
            frame.with_columns(pl.col(pl.Int128, pl.UInt128).cast(pl.Decimal(38, 0))).sink_parquet(file)
        except (pl.exceptions.PolarsError, UnicodeEncodeError) as error:
            raise InputError(_describe_unreadable(storage, error)) from None
        file.seek(0)
        return ScratchStorage(ScratchFile(), storage.name, iter_buffers(file))


def _convert_batch_column(name: str, array: Any, *, is_string: bool) -> TypedColumn:
    """A string column is read through a dictionary for speed, which does not make it categorical."""
    if not arrow_types.is_dictionary(array.type):
        return convert_arrow(name, array)
    return replace(convert_dictionary(name, array), is_categorical=not is_string)
