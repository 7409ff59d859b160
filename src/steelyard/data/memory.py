"""In-memory tables: mappings of arrays, structured arrays, and pandas, Polars or Arrow tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from steelyard.data.block_names import concatenate_names, list_block_columns, split_block_column
from steelyard.data.columns import detect_library
from steelyard.data.memory_partition import MemoryColumn, MemoryPartition, is_numeric_array
from steelyard.data.readers.options import ReaderSettings
from steelyard.data.readers.typed.column import EncodedColumn, NumericColumn
from steelyard.data.readers.typed.column_reader import format_level_order
from steelyard.data.sparse import convert_sparse, is_sparse, to_dense
from steelyard.data.table import (
    MAX_BINARY_BLOCK_ROWS,
    Array,
    ColumnKind,
    ColumnRequest,
    Partition,
    Table,
    get_rows_per_block,
)
from steelyard.data.threads import map_on_threads_if_many
from steelyard.errors import InputError
from steelyard.forking import check_polars_threads
from steelyard.i18n import _
lazy from steelyard.data.readers.typed.arrays import materialize_array
lazy from steelyard.data.readers.typed.arrow import get_pandas_index_names, iterate_table_columns

MAX_BLOCK_COLUMNS = 5_000_000
_DEFAULT_SETTINGS = ReaderSettings()
_MIN_THREADED_ROWS = 100_000
_MIN_LARGE_BLOCK_COUNT = 8  # With fewer, cores would be idle.
_MIN_COPIED_BLOCK_COUNT = 32  # Two threads' copies of float32 blocks are then an eighth of the table.
_MAX_NARROW_WIDTH = 8  # Copies of narrower blocks take less memory than a few columns.
_SPARSE_COLUMNS_PER_CELL = 16  # for the size of a block, some of whose readers make it dense


class MemoryTable(Table):
    """A view of the caller's data. Each column is validated and converted on first use."""

    in_memory = True

    def __init__(self, data: Any, settings: ReaderSettings | None = None) -> None:
        self._settings = settings or _DEFAULT_SETTINGS
        self._raw_columns: dict[str, Any] = {}  # A matrix has one entry, under the name of its first column.
        self._converted_columns: dict[str, MemoryColumn] = {}
        self._matrix_arrays: dict[str, Array] = {}
        self._first_pandas_index: tuple[str, Any] | None = None  # with the name of its column
        self.matrices: dict[str, Sequence[str]] = {}
        self.stored_widths: dict[str, int] = {}
        for key, values in _iterate_columns(data):
            self._add_column(str(key), values)
        if (library := detect_library(data)) == "pandas":
            self._add_index_levels(data.index)
        elif library == "pyarrow":
            self.index_names = get_pandas_index_names(data.schema)
        if not self._raw_columns:
            raise InputError(_("The data has no columns."))
        self.column_names = tuple(self._raw_columns)
        if self.matrices:
            names_by_first = {f"{name}[0]": names for name, names in self.matrices.items() if names}
            self.column_names = concatenate_names(names_by_first.get(name, (name,)) for name in self._raw_columns)
        columns = (values for values in self._raw_columns.values() if _is_one_dimensional(values) or _is_matrix(values))
        first_column = next(columns, None)
        if first_column is None:
            raise _build_not_a_column_error(self.column_names[0])
        self.row_count = first_column.shape[0] if _is_matrix(first_column) else len(first_column)

    def _add_column(self, name: str, values: Any) -> None:
        values = convert_sparse(name, values) if is_sparse(values) else materialize_array(name, values)
        if _is_nested_matrix(values):
            # `tolist` converts masked entries to None.
            values = np.array([row.tolist() if isinstance(row, np.ma.MaskedArray) else row for row in values], object)
        if _is_matrix(values):
            self._add_matrix(name, values)
        elif name in self._raw_columns or self._find_matrix_column(name):
            raise _build_duplicate_name_error(name)
        else:
            self._raw_columns[name] = values

    def _add_index_levels(self, index: Any) -> None:
        """Add each named level of a pandas index as a column, as in Parquet, unless a column has that name."""
        for level, name in enumerate(index.names):
            if name is not None and str(name) not in self._raw_columns:
                self._raw_columns[str(name)] = index.get_level_values(level)
                self.index_names += (str(name),)

    def _add_matrix(self, name: str, values: Any) -> None:
        if detect_library(values) == "pandas":
            self._check_pandas_index(name, values.index)
        matrix: Any = values if isinstance(values, np.ma.MaskedArray) or is_sparse(values) else np.asarray(values)
        row_count, width = matrix.shape
        if width > MAX_BLOCK_COLUMNS:
            raise InputError(
                _(
                    "{name} has more columns than the limit of {limit}. Leave out columns, or hash them to fewer.",
                    name=name,
                    limit=MAX_BLOCK_COLUMNS,
                )
            )
        self._matrix_arrays[name], self.matrices[name] = matrix, list_block_columns(name, width)
        for other in self._raw_columns:
            if other.startswith(f"{name}[") and other in self.matrices[name]:
                raise _build_duplicate_name_error(other)
        if width:
            self._raw_columns[f"{name}[0]"] = matrix
        if is_numeric_array(matrix) and not self._settings.na_values:
            self.stored_widths[name] = math.ceil(matrix.size / max(row_count, 1))  # a sparse size counts its entries

    def _find_matrix_column(self, name: str) -> tuple[Any, int] | None:
        column = split_block_column(name) if self.matrices else None
        if column is None or column[1] >= len(self.matrices.get(column[0], ())):
            return None
        return self._matrix_arrays[column[0]], column[1]

    def _get_column(self, name: str) -> MemoryColumn:
        if name not in self._converted_columns:
            if column := self._find_matrix_column(name):
                matrix, index = column
                values = to_dense(matrix[:, [index]])[:, 0] if is_sparse(matrix) else matrix[:, index]
            else:
                values = self._raw_columns[name]
            self.check_aligned(name, values)
            self._converted_columns[name] = MemoryColumn(name, values, self._settings)
        return self._converted_columns[name]

    def check_aligned(self, name: str, values: Any) -> None:
        """Raise `InputError` unless `values` has one entry per row and, for pandas, the table's index."""
        if not _is_one_dimensional(values):
            raise _build_not_a_column_error(name)
        if len(values) != self.row_count:
            raise InputError(
                _(
                    "{name} has {length} values, but the data has {size} rows. Give one value per row.",
                    name=name,
                    length=len(values),
                    size=self.row_count,
                )
            )
        if detect_library(values) == "pandas" and hasattr(values, "index"):
            self._check_pandas_index(name, values.index)

    def _check_pandas_index(self, name: str, index: Any) -> None:
        if self._first_pandas_index is None:
            self._first_pandas_index = name, index
        first_name, first_index = self._first_pandas_index
        if not index.equals(first_index):
            raise InputError(
                _(
                    "{name} and {other} are pandas series with different indexes. Align them first, or pass "
                    "plain arrays to match them by position.",
                    name=name,
                    other=first_name,
                )
            )

    def get_column_kind(self, name: str) -> ColumnKind:
        return "number" if self._is_matrix_input(name) else self._get_column(name).kind

    def _is_matrix_input(self, name: str) -> bool:
        """Return whether `name` is a whole matrix or a column of a numeric one, which need no conversion."""
        if column := self._find_matrix_column(name):
            return is_numeric_array(column[0])
        return name in self._matrix_arrays and name not in self._raw_columns

    def is_temporal(self, name: str) -> bool:
        return not self._is_matrix_input(name) and self._get_column(name).reader.is_temporal

    def get_numeric_column(self, name: str) -> NumericColumn | None:
        """Return the caller's own array, if it is numeric and no mask or `na_values` applies to it."""
        column = self._get_column(name)
        is_plain = isinstance(column.data, NumericColumn) and column.data.is_missing is None
        return cast(NumericColumn, column.data) if is_plain and not column.reader.na_values else None

    def get_level_order(self, name: str) -> Sequence[str]:
        data = self._get_column(name).head
        return format_level_order(data.level_order) if isinstance(data, EncodedColumn) else ()

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        width = len(request.numbers) + len(request.labels)
        for name, matrix in self._matrix_arrays.items():
            if self._is_requested_whole(name, request):
                if is_sparse(matrix):  # slices of it would be copies
                    return [self.slice_rows(request, 0, self.row_count)]
                width += matrix.shape[1]
            elif is_sparse(matrix) and self._is_requested_by_column(name, request):
                width += max(self.stored_widths[name], matrix.shape[1] // _SPARSE_COLUMNS_PER_CELL) - matrix.shape[1]
        step = get_rows_per_block(width)
        if self.row_count > step:
            partition_count = _count_partitions(self.row_count, 2 * step)
            if partition_count > _MIN_LARGE_BLOCK_COUNT:
                is_mostly_views = self.slice_rows(request, 0, 0).is_mostly_views
                if is_mostly_views and not request.labels:  # Sums by label are slower in still larger blocks.
                    large_step = 2 * get_rows_per_block(width, MAX_BINARY_BLOCK_ROWS)
                    partition_count = max(_MIN_LARGE_BLOCK_COUNT, _count_partitions(self.row_count, large_step))
                elif not is_mostly_views and width > _MAX_NARROW_WIDTH and partition_count < _MIN_COPIED_BLOCK_COUNT:
                    partition_count = _count_partitions(self.row_count, step)
            step = math.ceil(self.row_count / partition_count)
        return [
            self.slice_rows(request, start, min(step, self.row_count - start))
            for start in range(0, self.row_count, step)
        ]

    def _is_requested_whole(self, name: str, request: ColumnRequest) -> bool:
        return name in request.numbers and name not in self._raw_columns

    def _is_requested_by_column(self, name: str, request: ColumnRequest) -> bool:
        return name in self.stored_widths and set(request.numbers).issuperset(self.matrices[name])

    def slice_rows(self, request: ColumnRequest, start: int, row_count: int) -> MemoryPartition:
        matrices, whole_matrices = {}, {}
        unconverted_names: set[str] = set()
        for name, matrix in self._matrix_arrays.items():
            if self._is_requested_whole(name, request):
                self.check_aligned(name, range(matrix.shape[0]))
                whole_matrices[name] = matrix
                unconverted_names.add(name)
            elif self._is_requested_by_column(name, request) and not (is_sparse(matrix) and request.exact):
                if is_sparse(matrix):
                    self.check_aligned(name, range(matrix.shape[0]))
                    matrix = self._matrix_arrays[name] = matrix.tocsr()  # type: ignore[attr-defined]
                    unconverted_names.update(self.matrices[name])
                elif not request.exact and matrix.shape[0] == self.row_count:
                    unconverted_names.update(self.matrices[name])
                matrices[name] = matrix, self.matrices[name]
        if not self._converted_columns.keys() >= {*request.numbers, *request.labels}:
            for name in request.numbers:
                if name not in unconverted_names:
                    self._get_column(name)
            is_large = self.row_count >= _MIN_THREADED_ROWS  # Hashing strings then takes longer than most fits.
            list((map_on_threads_if_many if is_large else map)(self._get_column, request.labels))
        return MemoryPartition(start, row_count, request, self._converted_columns, matrices, whole_matrices)


def _count_partitions(row_count: int, max_rows: int) -> int:
    """An even number of equal partitions balances threads."""
    return 2 * math.ceil(row_count / (2 * max_rows))


def _is_matrix(values: Any) -> bool:
    return len(getattr(values, "shape", ())) == 2


def _is_one_dimensional(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.ndim == 1
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1
    return is_sized and not isinstance(values, str | bytes | Mapping | set)


def _is_nested_matrix(values: Any) -> bool:
    """Return whether `values` is a list or tuple of rows that all have the same length."""
    return (
        isinstance(values, (list, tuple))
        and all(isinstance(row, list | tuple | np.ndarray) and _is_one_dimensional(row) for row in values)
        and len(set(map(len, values))) == 1
    )


def _build_duplicate_name_error(name: str) -> InputError:
    return InputError(_("Two columns are named {name}. Rename one of them.", name=name))


def _build_not_a_column_error(name: str) -> InputError:
    return InputError(_("{name} is not a column. Give a list or an array with one value per row.", name=name))


def _iterate_columns(data: Any) -> Any:
    """Return the (name, values) pairs of a table from any supported library."""
    library = detect_library(data)
    if isinstance(data, Mapping) or (library == "pandas" and hasattr(data, "columns")):
        return data.items()
    if library == "polars" and hasattr(data, "collect_schema"):
        if hasattr(data, "collect"):  # a lazy frame
            check_polars_threads()
            data = data.collect()
        return data.to_dict().items()
    if library == "pyarrow" and hasattr(data, "column_names"):
        return iterate_table_columns(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return ((name, data[name]) for name in data.dtype.names)
    raise InputError(
        _(
            "A {type} is not a table. Give a path, a pandas, Polars or Arrow table, or a mapping of names to arrays.",
            type=type(data).__name__,
        )
    )
