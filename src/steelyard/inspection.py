"""Summarise how each column of a table is parsed."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, Unpack

import numpy as np

from steelyard.data.readers.table import FileTable
from steelyard.data.table import Block, ColumnRequest, Partition, Table
from steelyard.errors import InputError
from steelyard.execution.executor import map_partitions
from steelyard.execution.reduction import merge_summaries
from steelyard.execution.views import get_source_table
from steelyard.frozen import FrozenDataclass
from steelyard.objective.bound_objective import open_data
from steelyard.options import Data, DataOptions
from steelyard.results.inspection import MAX_COUNTED_LEVELS, InspectedColumn, Inspection
from steelyard.results.result import public_api

_PREVIEW_ROW_COUNT = 5
_SECONDS_PER_DAY = 86_400

type _CellValue = float | str | None


@public_api
def inspect(data: Data, **options: Unpack[DataOptions]) -> Inspection:
    """Parse every cell of a table, and summarise each column.

    A column that cannot be parsed raises no error: its `problem` holds the message.

    Parameters
    ----------
    data : table, str or path-like
        A data frame, a mapping of names to columns, a file path or a glob pattern.
    **options
        The options of every function that reads data, such as `sheet`, `decimal` and `lang`.

    Returns
    -------
    Inspection

    Examples
    --------
    >>> import steelyard as sy
    >>> result = sy.inspect({"x": [3, 1, None], "site": ["b", "a", "b"]})
    >>> result.n, result.columns[0].missing, result.columns[1].levels
    (3, 1, ['a', 'b'])
    """
    table = open_data(data, options)
    summaries = _summarise_columns(table, table.column_names, options.get("executor"))
    readable = {name: summary for name, summary in summaries.items() if isinstance(summary, _ColumnSummary)}
    source_table = get_source_table(table)
    sources = source_table.sources if isinstance(source_table, FileTable) else []
    return Inspection(
        saved_as=sources[0].format if len({source.format for source in sources}) == 1 else None,
        header_row=sources[0].header_row if len(sources) == 1 else None,
        n=table.row_count,
        first_rows=next((summary.row_numbers for summary in readable.values()), []),
        columns=[_build_column(table, name, summaries[name]) for name in table.column_names],
        reading=table.get_notes(_build_request(table, list(readable))),
    )._add_input_paths(*table.paths)


class _ColumnSummary(FrozenDataclass):
    """A mergeable summary of one column."""

    row_numbers: list[int]
    first_values: list[_CellValue]
    missing_count: int
    minimum: float = math.inf
    maximum: float = -math.inf
    levels: Sequence[str] = ()

    def __add__(self, other: _ColumnSummary) -> _ColumnSummary:
        return _ColumnSummary(
            (self.row_numbers + other.row_numbers)[:_PREVIEW_ROW_COUNT],
            (self.first_values + other.first_values)[:_PREVIEW_ROW_COUNT],
            self.missing_count + other.missing_count,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            sorted({*self.levels, *other.levels})[: MAX_COUNTED_LEVELS + 1],
        )


def _summarise_block(block: Block, request: ColumnRequest) -> dict[str, _ColumnSummary]:
    preview = block.take(slice(_PREVIEW_ROW_COUNT))
    row_numbers = preview.get_row_numbers().tolist()
    summaries = {}
    for name in request.numbers:
        finite_values = block.numbers[name][np.isfinite(block.numbers[name])]
        summaries[name] = _ColumnSummary(
            row_numbers,
            preview.numbers[name].tolist(),
            missing_count=len(block) - len(finite_values),
            minimum=float(finite_values.min(initial=math.inf)),
            maximum=float(finite_values.max(initial=-math.inf)),
        )
    for name in request.labels:
        labels = block.labels[name]
        summaries[name] = _ColumnSummary(
            row_numbers,
            preview.labels[name].to_strings().tolist(),
            missing_count=int((labels.codes < 0).sum()),
            levels=sorted(labels.get_observed_levels())[: MAX_COUNTED_LEVELS + 1],
        )
    return summaries


def _build_request(table: Table, names: Sequence[str]) -> ColumnRequest:
    text_columns = {name for name in names if table.get_column_kind(name) == "text"}
    numbers = tuple(name for name in names if name not in text_columns)
    labels = tuple(name for name in names if name in text_columns)
    return ColumnRequest(numbers, labels)


def _summarise_columns(
    table: Table, names: Sequence[str], executor: Executor | None
) -> dict[str, _ColumnSummary | str]:
    """Return each column's summary or error message, in one pass if possible. Bisect `names` to isolate errors."""

    def summarise_part(part: Partition) -> dict[str, _ColumnSummary]:
        part_summaries: dict[str, _ColumnSummary] = {}
        for block in part.read_blocks():
            part_summaries = merge_summaries(part_summaries, _summarise_block(block, request))
        return part_summaries

    try:
        request = _build_request(table, names)
        summaries: dict[str, Any] = {name: _ColumnSummary([], [], 0) for name in names}
        for part_summaries in map_partitions(summarise_part, table.get_partitions(request), executor):
            summaries = merge_summaries(summaries, part_summaries)
        return summaries
    except InputError as error:
        if len(names) == 1:
            return {names[0]: error.text}
    middle = len(names) // 2
    return _summarise_columns(table, names[:middle], executor) | _summarise_columns(table, names[middle:], executor)


def _build_column(table: Table, name: str, summary: _ColumnSummary | str) -> InspectedColumn:
    if isinstance(summary, str):
        return InspectedColumn(name=name, problem=summary)
    kind = table.get_column_kind(name)
    return InspectedColumn(
        name=name,
        kind=kind,
        missing=summary.missing_count,
        low=_convert_cell(summary.minimum, kind),
        high=_convert_cell(summary.maximum, kind),
        levels=list(summary.levels) if kind == "text" else None,
        first=[_convert_cell(value, kind) for value in summary.first_values],
    )


def _convert_cell(value: _CellValue, kind: str) -> _CellValue:
    """Convert a missing number to None, and a date from days since the epoch to ISO 8601."""
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    if kind == "date":
        return str(np.datetime_as_string(np.datetime64(round(value * _SECONDS_PER_DAY), "s"), "auto"))
    return value
