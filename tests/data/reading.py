"""Shared code for the tests of the file readers."""

import numpy as np

from steelyard.data.opening import open_table
from steelyard.data.table import ColumnRequest


def read_columns(path, numbers=("x", "y"), labels=(), exact=False, **options):
    """Return each column as a list with None for missing values, plus the keys `rows` and `notes`."""
    table = open_table(path, options)
    request = ColumnRequest(tuple(numbers), tuple(labels), exact)
    columns = {name: [] for name in ("rows", *numbers, *labels)}
    for part in table.get_partitions(request):
        assert part.start == len(columns["rows"])
        for block in part.read_blocks():
            columns["rows"] += block.get_row_numbers().tolist()
            for name in numbers:
                values = np.asarray(block.literals.get(name, block.numbers[name])).tolist()
                columns[name] += [None if isinstance(value, float) and np.isnan(value) else value for value in values]
            for name in labels:
                columns[name] += block.labels[name].to_strings().tolist()
        assert part.start + part.row_count == len(columns["rows"])
    assert table.row_count == len(columns["rows"])
    return columns | {"notes": " ".join(table.get_notes(request))}
