"""The dependence between records: clusters, time order, or both."""

from collections.abc import Callable

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.digest import hash_rows
from steelyard.execution.time_key import TimeKey
from steelyard.execution.views import list_wrapped_tables
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.scoring.group_column import resolve_cluster

_ROW_ORDER = "row"
_ROW_NUMBER_BITS = 36

type KeyFunction = Callable[[Block], Array]  # one sortable key per row
type RowFilter = Callable[[Block], Array]  # one boolean per row


class LabelKey(FrozenDataclass):
    """A 64-bit hash of each row's label, consistent across blocks and tables."""

    column: str

    @property
    def request(self) -> ColumnRequest:
        return ColumnRequest(labels=(self.column,))

    def __call__(self, block: Block) -> Array:
        return hash_rows(block, self.request)[0]


class RowOrderKey(FrozenDataclass):
    """A key that increases with the row number, across all the files of a table."""

    file_names: tuple[str, ...]
    column = _ROW_ORDER
    request = ColumnRequest()

    @staticmethod
    def from_table(table: Table) -> RowOrderKey:
        *_views, innermost = list_wrapped_tables(table)
        return RowOrderKey(tuple(source.name for source in getattr(innermost, "sources", ())))

    def __call__(self, block: Block) -> Array:
        file_index = 0 if block.source is None else self.file_names.index(block.source)
        return block.get_row_numbers() + (file_index << _ROW_NUMBER_BITS)


class Dependence(FrozenDataclass):
    cluster: LabelKey | None = None
    time: TimeKey | RowOrderKey | None = None

    @property
    def keys(self) -> list[LabelKey | TimeKey | RowOrderKey]:
        return [key for key in (self.cluster, self.time) if key is not None]

    @property
    def is_independent(self) -> bool:
        return self.cluster is None and self.time is None

    @property
    def request(self) -> ColumnRequest:
        request = ColumnRequest()
        for key in self.keys:
            request |= key.request
        return request


_INDEPENDENT = Dependence()


def resolve_dependence(table: Table, cluster: str | None, time: str | None, independent: bool) -> Dependence:
    """Resolve the `cluster`, `time` and `independent` arguments against the columns of `table`."""
    if independent and (cluster is not None or time is not None):
        raise InputError(_("independent=True cannot be combined with cluster= or time=. Pass one or the other."))
    if cluster is None and time is None:
        return _INDEPENDENT
    cluster_key = None if cluster is None else LabelKey(resolve_cluster(cluster, table))
    if time is None:
        return Dependence(cluster_key)
    if time == _ROW_ORDER and not find_name(_ROW_ORDER, table.column_names):
        return Dependence(cluster_key, RowOrderKey.from_table(table))
    return Dependence(cluster_key, TimeKey.from_table(table, resolve_column(time, table)))


def split_evenly(values: Array, part_count: int) -> Array:
    """Return the first value of each of at most `part_count` consecutive parts."""
    part_count = min(part_count, len(values))
    return values[np.arange(part_count) * len(values) // part_count]
