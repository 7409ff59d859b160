"""Views of a table that fits in memory, whose rows are gathered from it: joins and reshapes."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from steelyard.data.table import (
    Array,
    Block,
    ColumnRequest,
    DecodedPartition,
    Labels,
    Partition,
    Table,
    concatenate_blocks,
)
from steelyard.errors import InputError
from steelyard.execution.views import TableView
from steelyard.i18n import _

FILE_COLUMN = "(file)"  # the label column that `read_whole_table` adds for a table of several files


def read_whole_table(table: Table, request: ColumnRequest) -> Block:
    """Return all rows as one block, with invalid cells recorded in `cell_errors` and read as missing."""
    blocks = list(table.iter_blocks(request._replace(defer_errors=True)))
    if not blocks:
        raise InputError(_("The data has no rows."))
    for block in blocks:
        if block.source is not None:
            block.labels[FILE_COLUMN] = Labels(np.zeros(len(block), dtype=np.intp), (block.source,))
    return concatenate_blocks(blocks)


def gather_rows(block: Block, indices: Array) -> Block:
    """Select rows by index. The index -1 gives a row of missing values, whose row number is 0."""
    gathered, is_absent = block.take(indices), indices < 0
    gathered.get_row_numbers()[is_absent] = 0
    for values in gathered.numbers.values():
        values[is_absent] = np.nan
    for labels in gathered.labels.values():
        labels.codes[is_absent] = -1
    for _name, errors in gathered.cell_errors:
        errors[is_absent] = None
    return gathered


class ComputedTable(TableView):
    """A view whose rows are computed as one block for each request."""

    @abstractmethod
    def compute_block(self, request: ColumnRequest) -> Block:
        """Return all rows, with invalid cells recorded in `cell_errors`."""

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        block = self.compute_block(request)
        if not request.defer_errors:
            for _name, errors in block.cell_errors:
                for index in np.flatnonzero(errors)[:1]:
                    raise InputError(errors[index](block.format_row(index)))
        return [DecodedPartition(0, len(block), [block])]
