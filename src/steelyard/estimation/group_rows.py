"""The rows of a table, sorted by group: in memory, or by an external distribution sort through a scratch file."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steelyard.data.scratch import ScratchFile
from steelyard.data.table import (
    Array,
    Block,
    ColumnKind,
    ColumnRequest,
    DecodedPartition,
    Partition,
    Table,
    concatenate_blocks,
    get_rows_per_block,
)
from steelyard.execution.views import find_pivot
from steelyard.frozen import FrozenDataclass


class GroupedRows(NamedTuple):
    block: Block
    group_indices: Array  # of each row; -1 if its label is missing

    def select_rows(self, selection: Array | slice) -> GroupedRows:
        return GroupedRows(self.block.take(selection), self.group_indices[selection])

    def select_groups(self, start: int, stop: int) -> GroupedRows:
        """Return a view of a range of groups. The rows must be sorted."""
        return self.select_rows(slice(*np.searchsorted(self.group_indices, [start, stop]).tolist()))

    def sort_by_group(self) -> GroupedRows:
        """Sort stably, and drop the rows that have no group."""
        order = np.argsort(self.group_indices, kind="stable")
        return self.select_rows(order[self.group_indices[order] >= 0])


def _merge_rows(parts: Sequence[GroupedRows]) -> GroupedRows:
    blocks, group_indices = zip(*parts, strict=True)
    return GroupedRows(concatenate_blocks(blocks), np.concatenate(group_indices)).sort_by_group()


def _split_block(block: Block) -> Iterator[Block]:
    block_size = get_rows_per_block(len(block.numbers) + len(block.labels))
    return (block.take(slice(start, start + block_size)) for start in range(0, len(block), block_size))


class GroupTable(Table):
    """The rows of one group, with their row numbers in the parent table. Only their columns can be requested."""

    def __init__(self, parent: Table, partitions: Sequence[Partition]) -> None:
        self._parent = parent
        self._partitions = partitions
        self.column_names = parent.column_names
        self.index_names = parent.index_names
        self.row_count = sum(partition.row_count for partition in partitions)
        self.paths = parent.paths
        self.matrices = parent.matrices
        self.pivot = find_pivot(parent)

    def get_column_kind(self, name: str) -> ColumnKind:
        return self._parent.get_column_kind(name)

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        return self._partitions


def build_partitions(block: Block) -> list[Partition]:
    partitions: list[Partition] = []
    start = 0
    for part in _split_block(block):
        partitions.append(DecodedPartition(start, len(part), [part]))
        start += len(part)
    return partitions


class _SpilledPartition(FrozenDataclass):
    start: int
    row_count: int
    scratch: ScratchFile
    byte_range: tuple[int, int]

    def read_rows(self) -> GroupedRows:
        rows: GroupedRows = pickle.loads(self.scratch.read(*self.byte_range))
        return rows

    def read_blocks(self) -> Iterator[Block]:
        yield self.read_rows().block


class SpilledGroups:
    """Batches of consecutive groups in a scratch file. A batch has at most `max_rows` rows, or else a single group."""

    def __init__(self, parts: Iterable[GroupedRows], group_sizes: Sequence[int], max_rows: int) -> None:
        self.batches = _split_into_batches(group_sizes, max_rows)
        self.partitions: dict[range, list[_SpilledPartition]] = {batch: [] for batch in self.batches}
        self._scratch = ScratchFile()
        buffered_parts, buffered_row_count = [], 0
        for part in parts:
            buffered_parts.append(part)
            buffered_row_count += len(part.block)
            if buffered_row_count >= max_rows:
                self._write_rows(_merge_rows(buffered_parts))
                buffered_parts, buffered_row_count = [], 0
        if buffered_parts:
            self._write_rows(_merge_rows(buffered_parts))

    def read_batch(self, batch: range) -> GroupedRows:
        return _merge_rows([partition.read_rows() for partition in self.partitions[batch]])

    def _write_rows(self, sorted_rows: GroupedRows) -> None:
        for batch, partitions in self.partitions.items():
            rows = sorted_rows.select_groups(batch.start, batch.stop)
            offset = 0
            for block in _split_block(rows.block):
                part = GroupedRows(block, rows.group_indices[offset : offset + len(block)])
                start = partitions[-1].start + partitions[-1].row_count if partitions else 0
                byte_range = self._scratch.append(pickle.dumps(part, protocol=5))
                partitions.append(_SpilledPartition(start, len(block), self._scratch, byte_range))
                offset += len(block)


def _split_into_batches(group_sizes: Sequence[int], max_rows: int) -> list[range]:
    starts, row_count = [0], 0
    for index, size in enumerate(group_sizes):
        if row_count and row_count + size > max_rows:
            starts.append(index)
            row_count = 0
        row_count += size
    return [range(start, stop) for start, stop in pairwise([*starts, len(group_sizes)])]
