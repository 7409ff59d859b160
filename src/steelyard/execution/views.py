"""Tables that present another table with fewer rows or more columns."""

import json
from collections.abc import Iterable
from copy import copy
from typing import Any

from steelyard.data.table import Table, TableWrapper, format_label
lazy from steelyard.data.extended_table import ExtendedTable


class TableView(TableWrapper):
    """A wrapper that stays above any array that is attached later."""

    def align_array(self, values: Any) -> Any:
        """Return `values` with one entry for each row of `table`."""
        return values


def attach_array(table: Table, name: str, values: Any) -> Table:
    """Add a column beneath any views, so that a row filter applies to it too."""
    if not isinstance(table, TableView):
        return ExtendedTable(table, {name: values})
    view = copy(table)
    view.table = attach_array(table.table, name, table.align_array(values))
    return view


def get_source_table(table: Table) -> Table:
    """Return the table beneath any views."""
    while isinstance(table, TableView):
        table = table.table
    return table


def list_wrapped_tables(table: Table) -> list[Table]:
    """Return `table` and every table that it wraps, including pivoted and extended ones."""
    return [table, *list_wrapped_tables(table.table)] if hasattr(table, "table") else [table]


def find_pivot(table: Table) -> Any:
    """Return how a long table was pivoted to give `table`, if it was."""
    for wrapped in list_wrapped_tables(table):
        if pivot := getattr(wrapped, "pivot", None):
            return pivot
    return None


def format_group_name(values: Iterable[Any]) -> str:
    """Join one value for each key of `by`. A label with a comma or a quote is quoted, so that names are distinct."""
    labels = map(format_label, values)
    return ", ".join(json.dumps(label, ensure_ascii=False) if {",", '"'} & set(label) else label for label in labels)
