"""The interface of every data source: named columns, split into partitions and read in blocks of rows."""

import threading
from abc import ABC, abstractmethod
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from operator import itemgetter, methodcaller
from typing import Any, Literal, NamedTuple, Protocol, cast
lazy from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from steelyard.data.integer_levels import select_levels
from steelyard.data.sparse import SparseColumns, concatenate_rows, is_sparse, select_rows
from steelyard.errors import suggest_choices
from steelyard.frozen import FrozenDataclass
lazy from steelyard.data.block_names import list_block_columns

Array = NDArray[Any]
type ColumnKind = Literal["number", "date", "text"]

_CELLS_PER_BLOCK = 1 << 21
_MIN_BLOCK_ROWS = 1 << 10
_MAX_BLOCK_ROWS = 1 << 15
MAX_BINARY_BLOCK_ROWS = 1 << 16  # Rows that need no parsing are so fast that the Python calls of a block count.
_MAX_CACHED_LABEL_HASHES = 1 << 18  # about 35 MB of short labels
_copy_array = methodcaller("copy")


def get_rows_per_block(column_count: int, max_rows: int = _MAX_BLOCK_ROWS) -> int:
    """Return a power of two that depends only on the data, so that no result depends on the number of workers."""
    row_limit = max(1, _CELLS_PER_BLOCK // max(column_count, 1))
    power_of_two = 1 << (row_limit.bit_length() - 1)
    return min(max_rows, max(_MIN_BLOCK_ROWS, power_of_two))


def format_label(value: Any) -> str:
    """Return the canonical string for a category value, independent of its storage type."""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 1e15:
        return str(int(value))
    return str(value)


def _hash_label(label: str) -> bytes:
    return blake2b(label.encode("utf-8", "replace"), digest_size=8).digest()


class _LabelHashCache(dict[str, bytes]):
    """Hashes a label once, however many blocks contain it. It is smaller and faster than `lru_cache`."""

    def __missing__(self, label: str) -> bytes:
        if len(self) >= _MAX_CACHED_LABEL_HASHES:
            self.clear()
        self[label] = digest = _hash_label(label)
        return digest


_hash_label_cached = _LabelHashCache().__getitem__


def hash_labels(labels: Sequence[str]) -> Array:
    """Return a 64-bit hash of each label's text, followed by 0 for a missing value. Saved digests depend on it."""
    hash_label = _hash_label_cached if len(labels) <= _MAX_CACHED_LABEL_HASHES else _hash_label
    return np.frombuffer(b"".join([*map(hash_label, labels), bytes(8)]), "<u8")


class Labels(FrozenDataclass):
    """A categorical column. `codes` index `levels`, which differ between blocks; -1 is a missing value.

    Slices share `levels` and their hashes. A block of an identifier column can thus have far more levels than rows.
    """

    codes: Array
    levels: Sequence[str]
    _level_cache: dict[str, Array] = field(default_factory=dict, repr=False, compare=False)
    _cache_lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def __getitem__(self, rows: Any) -> Labels:
        return Labels(self.codes[rows], self.levels, self._level_cache, self._cache_lock)

    def copy(self) -> Labels:
        return Labels(self.codes.copy(), self.levels, self._level_cache, self._cache_lock)

    def __len__(self) -> int:
        return len(self.codes)

    def __reduce__(self) -> tuple[Any, ...]:
        labels = self.compact_levels()
        return Labels, (labels.codes, labels.levels, dict(labels._level_cache))

    def compact_levels(self) -> Labels:
        """Return the same values with at most one level per row, so that a loop over the levels is linear in rows."""
        if len(self.levels) <= len(self.codes):
            return self
        used_codes, codes = np.unique(self.codes, return_inverse=True)
        if len(used_codes) and used_codes[0] < 0:
            used_codes, codes = used_codes[1:], codes - 1
        cache = {name: values[np.append(used_codes, -1)] for name, values in self._level_cache.copy().items()}
        return Labels(codes, select_levels(self.levels, used_codes), cache)

    def hash_levels(self, hash_function: Callable[[Sequence[str]], Array] = hash_labels) -> Array:
        """Return `hash_labels` of the levels. `hash_function` may be a faster implementation of it."""
        with self._cache_lock:  # so that the threads of a pass do not repeat the work
            if "hashes" not in self._level_cache:
                self._level_cache["hashes"] = hash_function(self.levels)
        return self._level_cache["hashes"]

    def hash_rows(self) -> Array:
        """Return the hash of each row's label, which identifies its group across blocks and processes."""
        return np.asarray(self.hash_levels().take(self.codes))

    def recode(self, code_by_level: Mapping[str, int]) -> Array:
        """Return each row's code in `code_by_level`, or -1 if its value is missing or is not in the mapping."""
        labels = self.compact_levels()
        return np.array([*(code_by_level.get(level, -1) for level in labels.levels), -1]).take(labels.codes)

    def get_observed_levels(self) -> set[str]:
        labels = self.compact_levels()
        counts = np.bincount(labels.codes + 1, minlength=1)[1:]
        return set(select_levels(labels.levels, np.flatnonzero(counts)))

    def to_strings(self) -> Array:
        labels = self.compact_levels()
        return np.array([*labels.levels, None], dtype=object)[labels.codes]


class DeferredError(FrozenDataclass):
    """A cell that cannot be parsed. Calling it with the description of its row returns the message."""

    describe: Callable[[str, str], str]
    cell: str

    def __call__(self, row: str) -> str:
        return self.describe(self.cell, row)


class ColumnRequest(NamedTuple):
    """The columns to read as numbers and as labels. A column may be in both. `exact` also requests the literals.

    A name in `numbers` may be that of a 2-D array. It is then read whole, at no cost for each of its columns.
    """

    numbers: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    exact: bool = False
    defer_errors: bool = False  # read an invalid cell as missing, and record it in `Block.cell_errors`

    def __or__(self, other: ColumnRequest) -> ColumnRequest:
        labels = self.labels + other.labels
        return ColumnRequest(
            tuple(dict.fromkeys(self.numbers + other.numbers)),
            labels and tuple(dict.fromkeys(labels)),
            self.exact or other.exact,
            self.defer_errors or other.defer_errors,
        )


@dataclass(slots=True)
class Block:
    """Consecutive rows of the requested columns. The arrays may belong to the caller, and must not be modified."""

    rows: range | Array  # 1-based line numbers in a file, or positions in a table
    numbers: dict[str, Array] = field(default_factory=dict)  # float64, NaN where missing; dates are days since 1970
    labels: dict[str, Labels] = field(default_factory=dict)
    literals: dict[str, Array] = field(default_factory=dict)  # source text such as "1/3", for exact arithmetic
    matrices: dict[str, Array] = field(default_factory=dict)  # dense or sparse; their columns are also in `numbers`
    weights: Array | None = None  # positive; None means that every weight is 1
    source: str | None = None  # the file name, if the table spans several files
    # A column's name, and for each row None or a `DeferredError`.
    cell_errors: list[tuple[str, Array]] = field(default_factory=list)
    denominators: Array | None = None  # under a ratio such as WAPE, each row's weighted term of the denominator

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def denominator_terms(self) -> Array | None:
        """What each row adds to the denominator of a mean or a ratio. None means 1."""
        return self.weights if self.denominators is None else self.denominators

    def sum_weights(self) -> float:
        return float(len(self) if self.weights is None else self.weights.sum())

    def get_weights(self) -> Array:
        """Return `weights`, with ones in place of None."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def apply_weights(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def get_row_numbers(self) -> Array:
        rows = self.rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def format_row(self, index: int | np.integer[Any]) -> str:
        """Return the row number, and the file name if there is one, for use in a message."""
        row = str(self.rows[int(index)])
        return row if self.source is None else f"{row} ({self.source})"

    def add_columns(self, other: Block) -> None:
        """Add the columns of `other`, which has the same rows, with their cell errors."""
        self.numbers.update(other.numbers)
        self.labels.update(other.labels)
        self.literals.update(other.literals)
        self.cell_errors += other.cell_errors

    def has_finite_sums(self) -> bool:
        """True only if no number is missing or infinite, and no label is missing. A matrix is read once."""
        views = _view_dense_columns(self.matrices)
        columns = (column for name, column in self.get_stored_numbers().items() if name not in views)
        arrays: Iterable[Any] = chain(self.matrices.values(), columns)
        return all(np.isfinite((array.data if is_sparse(array) else array).sum()) for array in arrays) and all(
            column.codes.min(initial=0) >= 0 for column in self.labels.values()
        )

    def list_sparse_names(self) -> list[str]:
        return [name for name, matrix in self.matrices.items() if type(matrix) is not np.ndarray and is_sparse(matrix)]

    def link_sparse_columns(self) -> Block:
        """Make the columns of each sparse matrix readable from `numbers`, without storing them."""
        if names := self.list_sparse_names():
            columns: list[Any] = [SparseColumns(self.matrices[name], name) for name in names]
            self.numbers = cast("dict[str, Array]", ChainMap(self.numbers, *columns))
        return self

    def get_stored_numbers(self) -> dict[str, Array]:
        """Return `numbers` without the columns that `link_sparse_columns` added."""
        numbers: Any = self.numbers
        return cast("dict[str, Array]", numbers.maps[0] if type(numbers) is ChainMap else numbers)

    def _select_row_numbers(self, selection: Array | slice) -> range | Array:
        rows = self.rows
        if isinstance(selection, slice):
            return rows[selection]
        if isinstance(rows, range) and np.asarray(selection).dtype == np.intp:  # A sample need not number every row.
            return np.asarray(rows.start + rows.step * np.mod(selection, max(len(rows), 1)))
        return np.asarray(self.get_row_numbers()[selection])

    def take(self, selection: Array | slice) -> Block:
        """Select rows by a boolean mask, an index array or a slice."""
        if isinstance(selection, np.ndarray) and selection.dtype == bool and 2 * selection.sum() < len(self):
            selection = np.flatnonzero(selection)  # A mask would be scanned for each column.
        return self._map_arrays(
            self._select_row_numbers(selection), itemgetter(selection), partial(select_rows, selection=selection)
        )

    def copy(self) -> Block:
        """Return the same rows in arrays that the caller does not share."""
        return self._map_arrays(self.rows, _copy_array, _copy_array)

    def _map_arrays(
        self, rows: range | Array, map_column: Callable[[Any], Any], map_matrix: Callable[[Any], Any]
    ) -> Block:
        # Indexing a 2-D array once is much faster than indexing each of its columns.
        matrices = {name: map_matrix(matrix) for name, matrix in self.matrices.items()}
        views, numbers = _view_dense_columns(matrices), self.get_stored_numbers()
        return Block(
            rows,
            {name: views[name] if name in views else map_column(column) for name, column in numbers.items()},
            {name: map_column(column) for name, column in self.labels.items()},
            {name: map_column(column) for name, column in self.literals.items()},
            matrices,
            None if self.weights is None else map_column(self.weights),
            self.source,
            [(name, map_column(errors)) for name, errors in self.cell_errors],
            None if self.denominators is None else map_column(self.denominators),
        ).link_sparse_columns()


def _view_dense_columns(matrices: dict[str, Array]) -> dict[str, Array]:
    views: dict[str, Array] = {}
    for name, matrix in matrices.items():
        if isinstance(matrix, np.ndarray):  # Without `strict`, the array's iterator raises no costly IndexError.
            views.update(zip(list_block_columns(name, matrix.shape[1]), matrix.T, strict=False))
    return views


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Copy the rows of `blocks` into one block, with every per-row field."""
    first = blocks[0]
    result = Block(np.concatenate([block.get_row_numbers() for block in blocks]))
    if all(block.source == first.source for block in blocks):
        result.source = first.source
    for name in first.matrices:
        if all(name in block.matrices for block in blocks):
            result.matrices[name] = concatenate_rows([block.matrices[name] for block in blocks])
    views = _view_dense_columns(result.matrices)
    for name in first.get_stored_numbers():
        is_view = name in views
        result.numbers[name] = views[name] if is_view else concatenate_rows([block.numbers[name] for block in blocks])
        if all(name in block.literals for block in blocks):
            result.literals[name] = np.concatenate([block.literals[name] for block in blocks])
    for name in first.labels:
        result.labels[name] = concatenate_labels([block.labels[name] for block in blocks])
    if any(block.weights is not None for block in blocks):
        result.weights = np.concatenate([block.get_weights() for block in blocks])
    if first.denominators is not None:
        result.denominators = np.concatenate([block.denominators for block in blocks])
    result.cell_errors = _concatenate_cell_errors(blocks, len(result))
    return result.link_sparse_columns()


def _concatenate_cell_errors(blocks: Sequence[Block], row_count: int) -> list[tuple[str, Array]]:
    """A block lists only the columns in which it has an error."""
    errors_by_column = defaultdict[str, Array](partial(np.full, row_count, None))
    start = 0
    for block in blocks:
        for name, errors in block.cell_errors:
            indices = np.flatnonzero(errors)
            errors_by_column[name][start + indices] = errors[indices]
        start += len(block)
    return list(errors_by_column.items())


def concatenate_labels(columns: Sequence[Labels]) -> Labels:
    # Blocks often share one tuple of levels, which is then recoded only once.
    levels_by_id = {id(column.levels): column.levels for column in columns}
    code_by_level = defaultdict[str, int](count().__next__)  # assigns codes in order of first lookup
    mapping_by_id = {
        key: np.array([*map(code_by_level.__getitem__, levels), -1]) for key, levels in levels_by_id.items()
    }
    codes = np.concatenate([mapping_by_id[id(column.levels)][column.codes] for column in columns])
    return Labels(codes, tuple(code_by_level))


class Partition(Protocol):
    """A picklable range of rows that one worker reads independently."""

    @property
    def start(self) -> int:
        """The number of rows of the table that precede this partition."""

    @property
    def row_count(self) -> int: ...

    def read_blocks(self) -> Iterator[Block]:
        """Yield the rows. Raise `InputError` for a non-empty, non-numeric cell that is requested as a number."""


class DecodedPartition(FrozenDataclass):
    """A partition that holds its blocks, for a process that cannot read them from the source."""

    start: int
    row_count: int
    decoded_blocks: Sequence[Block]

    def read_blocks(self) -> Iterator[Block]:
        return (block.take(slice(None)) for block in self.decoded_blocks)


class Table(ABC):
    """A data source."""

    column_names: Sequence[str]
    index_names: tuple[str, ...] = ()  # the columns that are levels of a pandas index, which "." in a formula omits
    row_count: int
    matrices: Mapping[str, Sequence[str]] = {}  # the column names of each 2-D array
    stored_widths: Mapping[str, int] = {}  # the mean number of entries in a row of each array that can be read whole
    derived_names: tuple[str, ...] = ()  # computed label columns, which can be requested but not used in expressions
    exact_names: frozenset[str] = frozenset()  # columns that, like integers, have no rounding of their own
    in_memory = False
    paths: tuple[str, ...] = ()  # the input files, which no output may overwrite

    @abstractmethod
    def get_column_kind(self, name: str) -> ColumnKind:
        """Return the inferred type. A mostly numeric column is "number", so that its invalid cells are reported."""

    @abstractmethod
    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        """Split the table into partitions that read the requested columns."""

    def iter_blocks(self, request: ColumnRequest) -> Iterator[Block]:
        """Yield every block on the calling thread, without validation or weights."""
        for partition in self.get_partitions(request):
            yield from partition.read_blocks()

    def is_temporal(self, name: str) -> bool:
        """Return whether a column holds dates or durations, which are read as numbers of days."""
        return self.get_column_kind(name) == "date"

    def get_level_order(self, name: str) -> Sequence[str]:
        """Return the order of a column's categories, if the source declares one."""
        return ()

    def infer_notation_from(self, request: ColumnRequest, select: Callable[[Block], Array]) -> None:  # noqa: B027
        """Infer how numbers are written from the rows that `select` marks, given the columns of `request`."""

    def suggest_column(self, name: str) -> str:
        """Return the remedy for the error that no column is called `name`."""
        return suggest_choices(name, self.column_names)

    def get_notes(self, request: ColumnRequest) -> list[str]:
        """Describe what was skipped or inferred in reading the requested columns."""
        return []


class TableWrapper(Table):
    """Delegates everything but `get_partitions` to `table`."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.column_names = table.column_names
        self.derived_names = table.derived_names
        self.index_names = table.index_names
        self.row_count = table.row_count
        self.matrices = table.matrices
        self.stored_widths = table.stored_widths
        self.in_memory = table.in_memory
        self.paths = table.paths

    def locate_column(self, name: str) -> tuple[Table, str]:
        """Return the table that holds a column, and the column's name there."""
        return self.table, name

    def get_column_kind(self, name: str) -> ColumnKind:
        table, name = self.locate_column(name)
        return table.get_column_kind(name)

    def is_temporal(self, name: str) -> bool:
        table, name = self.locate_column(name)
        return table.is_temporal(name)

    def get_level_order(self, name: str) -> Sequence[str]:
        table, name = self.locate_column(name)
        return table.get_level_order(name)

    def suggest_column(self, name: str) -> str:
        return self.table.suggest_column(name)

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return self.table.get_notes(request)
