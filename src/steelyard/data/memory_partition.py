"""Read a range of rows from the columns and matrices of an in-memory table."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from steelyard.data.readers.options import ReaderSettings
from steelyard.data.readers.typed.column import EncodedColumn, NumericColumn, TypedColumn
from steelyard.data.readers.typed.column_reader import ColumnReader, create_reader, is_identifier_column
from steelyard.data.sparse import cast_to_float64, is_sparse
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, DecodedPartition
from steelyard.frozen import FrozenDataclass
lazy from steelyard.data.readers.typed.arrays import convert_column, convert_to_floats, count_numeric_chunks

_MAX_FACTORIZED_ROWS = 1 << 24  # A longer numeric column, perhaps memory-mapped, becomes labels block by block.
_MAX_COPIED_SHARE = 0.25  # of the columns, in a block that counts as views
_MIN_CHUNK_ROWS = 100_000  # With shorter chunks, every pass would copy most blocks.


class MemoryColumn:
    """A converted column. Numbers are read from a view; labels and text are parsed once for each request.

    Numbers in chunks, such as Parquet's row groups, are converted by block, since joining them all is a copy.
    """

    def __init__(self, name: str, values: Any, settings: ReaderSettings) -> None:
        self.name = name
        chunk_count = (
            1 if isinstance(values, np.ndarray) or len(values) < _MIN_CHUNK_ROWS else count_numeric_chunks(values)
        )
        self._chunks = values if chunk_count > 1 else None
        self._has_short_chunks = chunk_count * _MIN_CHUNK_ROWS > len(values)
        self._joined_blocks: dict[tuple[int, int], TypedColumn | None] = {}
        self.head = convert_column(name, values if self._chunks is None else values[:1])  # one row, if it has chunks
        self.reader: ColumnReader = create_reader(name, [self.head], settings)
        self._parsed_blocks: dict[ColumnRequest, Block] = {}
        self._lock = threading.Lock()

    @cached_property
    def data(self) -> TypedColumn:
        return self.head if self._chunks is None else convert_column(self.name, self._chunks)

    @cached_property
    def plain_numbers(self) -> Array | None:
        """The values, if they need at most a cast. A wide table spends most of its reading time on such columns."""
        data = self.head
        if not isinstance(data, NumericColumn) or data.is_missing is not None or self.reader.na_values:
            return None
        return np.asarray(data.values) if data.values.dtype.kind in "fiub" and self._chunks is None else None

    @cached_property
    def kind(self) -> ColumnKind:
        is_identifier = isinstance(self.head, EncodedColumn) and is_identifier_column([self.head])
        return "text" if is_identifier else self.reader.kind or "text"

    def read_into(self, block: Block, request: ColumnRequest, rows: slice) -> None:
        """`request` names only this column."""
        if self._chunks is not None and not request.labels:
            self.reader.read_into(block, request, self._join_chunks(self._chunks, rows))
            return
        if isinstance(self.data, NumericColumn) and not (request.labels and self._is_factorized_whole):
            self.reader.read_into(block, request, self.data[rows])
            return
        with self._lock:
            parsed = self._parse_column(request)
        block.add_columns(parsed.take(rows))

    def _join_chunks(self, chunks: Any, rows: slice) -> TypedColumn:
        """Keep a block of short chunks from its second reading on, so that a single pass needs no memory."""
        key = rows.start, rows.stop
        column = self._joined_blocks.get(key) or convert_column(self.name, chunks[rows])
        if self._has_short_chunks:
            self._joined_blocks[key] = column if key in self._joined_blocks else None
        return column

    def try_factorize(self, request: ColumnRequest) -> None:
        """Parse the labels of a numeric column, unless another thread is doing so. Threads then share the columns."""
        if self._is_factorized_whole and self._lock.acquire(blocking=False):
            try:
                self._parse_column(request)
            finally:
                self._lock.release()

    @property
    def _is_factorized_whole(self) -> bool:
        return isinstance(self.data, NumericColumn) and len(self.data) <= _MAX_FACTORIZED_ROWS

    def _parse_column(self, request: ColumnRequest) -> Block:
        if request not in self._parsed_blocks:
            parsed = Block(range(1, len(self.data) + 1))
            self.reader.read_into(parsed, request, self.data)
            self._parsed_blocks[request] = parsed
        return self._parsed_blocks[request]

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "head": self.data, "reader": self.reader}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chunks=None, _parsed_blocks={}, _lock=threading.Lock())


class MemoryPartition(FrozenDataclass):
    """Rows that are converted only when they are read, so that no whole column is copied."""

    start: int
    row_count: int
    request: ColumnRequest
    columns: dict[str, MemoryColumn]
    matrices: dict[str, tuple[Array, Sequence[str]]]  # each 2-D array, with the names of its columns
    whole_matrices: dict[str, Array]  # those requested by their own name; a sparse one keeps its dtype

    @property
    def is_mostly_views(self) -> bool:
        """Whether a block copies no matrix and few columns."""
        matrices = [*(matrix for matrix, _names in self.matrices.values()), *self.whole_matrices.values()]
        names = set(self.request.numbers).difference(
            self.whole_matrices, *(names for _matrix, names in self.matrices.values())
        )
        copy_count = sum(not _is_float_view(self.columns[name].plain_numbers) for name in names)
        return all(map(_is_float_view, matrices)) and copy_count <= _MAX_COPIED_SHARE * len(self.request.numbers)

    def read_blocks(self) -> Iterator[Block]:
        rows = slice(self.start, self.start + self.row_count)
        block = Block(range(self.start + 1, self.start + self.row_count + 1))
        for name, (matrix, column_names) in self.matrices.items():
            values = _read_matrix_rows(name, matrix, rows)
            block.matrices[name] = cast_to_float64(values) if is_sparse(values) else values
            if not is_sparse(values):
                block.numbers.update(zip(column_names, values.T, strict=False))
        for name, matrix in self.whole_matrices.items():
            block.numbers[name] = _read_matrix_rows(name, matrix, rows)
        block.link_sparse_columns()
        for name in self.request.numbers:
            if name in block.numbers and (not self.request.exact or name in self.whole_matrices):
                continue
            if not self.request.exact and (numbers := self.columns[name].plain_numbers) is not None:
                block.numbers[name] = numbers[rows].astype(np.float64, copy=False)
            else:
                self.columns[name].read_into(block, self.request._replace(numbers=(name,), labels=()), rows)
        requests = {
            name: self.request._replace(numbers=(), labels=(name,), exact=False) for name in self.request.labels
        }
        for name, request in requests.items():
            self.columns[name].try_factorize(request)
        for name, request in requests.items():
            self.columns[name].read_into(block, request, rows)
        yield block

    def __reduce__(self) -> tuple[Any, ...]:
        # Send only these rows to another process, not the whole columns.
        return DecodedPartition, (self.start, self.row_count, list(self.read_blocks()))


def _is_float_view(values: Any) -> bool:
    return type(values) is np.ndarray and values.dtype == np.float64 and values.flags.forc


def _read_matrix_rows(name: str, matrix: Array, rows: slice) -> Array:
    if is_sparse(matrix):
        return matrix if rows == slice(0, matrix.shape[0]) else matrix[rows]  # a slice would be a copy
    if is_numeric_array(matrix):
        return np.asarray(matrix[rows], dtype=np.float64)
    return convert_to_floats(name, matrix[rows])


def is_numeric_array(matrix: Array) -> bool:
    return (type(matrix) is np.ndarray or is_sparse(matrix)) and matrix.dtype.kind in "fiub"
