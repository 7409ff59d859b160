"""Convert the `data` argument of a command to a table."""

import os
from typing import Any

from steelyard.data.readers.options import parse_settings
from steelyard.data.table import Table
from steelyard.options import ReadingOptions
lazy from steelyard.data.memory import MemoryTable
lazy from steelyard.data.readers.dispatch import open_files
lazy from steelyard.data.readers.parquet import add_partition_columns


def open_table(data: Any, options: ReadingOptions) -> Table:
    """Open a path or glob pattern, or wrap an in-memory table. Layout options apply only to files."""
    if isinstance(data, Table):
        return data
    if isinstance(data, (str, os.PathLike)):
        pattern = os.fsdecode(data)
        table = open_files(pattern, options)
        if any(source.format == "Parquet" for source in table.sources):
            return add_partition_columns(table, os.path.expanduser(pattern))
        return table
    return MemoryTable(data, parse_settings(options) if options else None)
