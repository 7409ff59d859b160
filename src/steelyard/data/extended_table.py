"""A table extended with arrays that are passed separately from the data, such as weights or predictions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steelyard.data.memory import MemoryTable
from steelyard.data.readers.typed.arrays import materialize_array
from steelyard.data.table import Block, ColumnRequest, Partition, Table, TableWrapper
from steelyard.frozen import FrozenDataclass


class _ExtendedPartition(FrozenDataclass):
    """A partition of the base table, with the same rows of the attached arrays."""

    start: int
    row_count: int
    base: Partition
    attached: Partition

    def read_blocks(self) -> Iterator[Block]:
        attached_block = next(self.attached.read_blocks())
        offset = 0
        for block in self.base.read_blocks():
            block.add_columns(attached_block.take(slice(offset, offset + len(block))))
            offset += len(block)
            yield block


class ExtendedTable(TableWrapper):
    """The arrays can be requested by key. They are not in `column_names`, so no expression can refer to them."""

    def __init__(self, table: Table, arrays: Mapping[str, Any]) -> None:
        arrays = {name: materialize_array(name, values) for name, values in arrays.items()}
        existing_arrays: Mapping[str, Any] = {}
        if isinstance(table, ExtendedTable):  # Avoid nesting: every candidate may attach an array.
            existing_arrays, table = table._arrays, table.table
        super().__init__(table)
        self._arrays: Mapping[str, Any] = {**existing_arrays, **arrays}
        self._attached = MemoryTable(self._arrays)
        self._attached.row_count = table.row_count
        for name, values in arrays.items():
            if isinstance(table, MemoryTable):
                table.check_aligned(name, values)
            self._attached.check_aligned(name, values)

    def locate_column(self, name: str) -> tuple[Table, str]:
        return self._attached if name in self._arrays else self.table, name

    def _restrict_request(self, request: ColumnRequest, owner: Table) -> ColumnRequest:
        numbers = tuple(name for name in request.numbers if self.locate_column(name)[0] is owner)
        labels = tuple(name for name in request.labels if self.locate_column(name)[0] is owner)
        return request._replace(numbers=numbers, labels=labels)

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return self.table.get_notes(self._restrict_request(request, self.table))

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        attached_request = self._restrict_request(request, self._attached)
        partitions = []
        for base in self.table.get_partitions(self._restrict_request(request, self.table)):
            attached = self._attached.slice_rows(attached_request, base.start, base.row_count)
            partitions.append(_ExtendedPartition(base.start, base.row_count, base, attached))
        return partitions
