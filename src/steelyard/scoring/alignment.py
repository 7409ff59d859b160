"""Align predictions with their records by key: pivot a long table, join separate tables, or both.

The records are the keys that any forecast has. The data may have more rows, and may lack some key columns.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
lazy from pathlib import Path

import numpy as np

from steelyard.data.opening import open_table
from steelyard.data.table import Array, ColumnRequest, Table, format_label
from steelyard.errors import InputError
from steelyard.execution.row_filter import find_row_filter
from steelyard.expressions.name_resolution import find_name, read_expression, resolve_column, split_column_names
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import BoundObjective, allow_absent_labels, filter_rows, open_data
from steelyard.options import DataOptions
from steelyard.results.statement import Pivot
from steelyard.scoring.distributions import ForecastColumns, group_quantile_columns
lazy from steelyard.data.key_join import JoinKeys, factorize_keys, index_rows, read_all_rows
lazy from steelyard.scoring.candidates import NamedCandidate, is_data_frame, is_file_path, is_saved_result_path
lazy from steelyard.scoring.forecast_tables import ForecastPart, ForecastTable, find_level_column
lazy from steelyard.scoring.joined_table import JoinedColumn, JoinedTable, RecordRows

_VALUE_COLUMN = "value"  # as in a forecast hub, or a melted data frame


def align_candidates(data: Any, candidates: Any, key: Any, long: str | None, options: DataOptions) -> tuple[Table, Any]:
    """Open `data`, and return it with candidates whose predictions are in the order of its rows."""
    if not key and long is None:
        return open_data(data, options), candidates
    table = open_data(data, {**options, "where": None})
    key_columns = list_key_columns(key, table, long)
    entries: list[Any]
    if isinstance(candidates, Mapping) and not _is_table(candidates, None, key_columns):
        entries = [NamedCandidate(format_label(name), prediction) for name, prediction in candidates.items()]
    else:
        entries = list(candidates) if isinstance(candidates, list | tuple) else [candidates]
    if isinstance(candidates, tuple) and len(candidates) == 2 and _is_table(candidates[0], table):
        entries = entries if _is_table(candidates[1], table) or is_file_path(candidates[1], table) else [candidates]
    if any(_is_table(_split_entry(entry)[1], table) for entry in entries):
        return _join_tables(table, entries, key_columns, long, options)
    if long is None and find_level_column(table, key_columns) is None:
        raise InputError(
            _("key= (--key) requires candidates in separate tables, or long= (--long). Remove key, or add one.")
        )
    if not entries or not isinstance(entries[0], str):
        raise InputError(_("With long= (--long), the first candidate must name the one column of predictions."))
    joined, pivoted = pivot_table(_apply_where(table, options), key_columns, long, entries[0], options)
    return joined, [*pivoted, *entries[1:]]


def list_key_columns(key: Any, table: Table, long: Any = None) -> list[str]:
    key_columns = [] if key is None else split_column_names(key, table)
    if long is not None and not key_columns:
        raise InputError(_("long= (--long) requires key= (--key): the columns that identify a record."))
    return key_columns


def pivot_table(
    table: Table, key: Sequence[str], long: str | None, column: str, options: DataOptions, plain_names: bool = False
) -> tuple[JoinedTable, list[NamedCandidate]]:
    """Return a wide view of a long table. A column is named A and, without `plain_names`, also like value[A]."""
    forecasts = ForecastTable(table, JoinKeys.read(table, key), _("the data"))
    column, name_column = resolve_column(column, table), _resolve_name_column(long, table)
    forecasts.add_long_candidates(column, name_column, column)
    (record_ids,), record_count = _number_records([forecasts])

    def name_joined_column(part: ForecastPart) -> str:
        is_plain = plain_names and part.candidate not in table.column_names
        return _format_part(part) if is_plain else f"{column}[{_format_part(part)}]"

    columns, candidates = _join_parts(forecasts, record_ids, record_count, name_joined_column)
    columns |= _build_aliases(candidates, columns, table)
    data_rows = _build_shared_rows(forecasts, record_ids, record_count)
    joined = JoinedTable(table, data_rows, columns, [column, *forecasts.layout_columns], _drops_missing(options))
    joined.pivot = Pivot(key=list(forecasts.keys.names), long=name_column, column=column)
    return joined, candidates


def restore_pivot(data: Any, pivot: Pivot | None, options: DataOptions, plain_names: bool = False) -> Any:
    """Return `data` in the shape in which a saved result used it."""
    if pivot is None:
        return data
    return pivot_table(open_data(data, options), pivot.key, pivot.long, pivot.column, options, plain_names)[0]


def bind_new_inputs(data: Any, pivot: Pivot | None, options: DataOptions) -> BoundObjective:
    """Open the table that a fit is to predict, and pivot it if it is long like the one that was fitted.

    The labels in this call's `where` are checked. Those in the fit's own expressions may be absent.
    """
    table, options = open_data(data, options), allow_absent_labels(options)
    if pivot is not None and pivot.long is not None and find_name(pivot.long, table.column_names):
        table = restore_pivot(table, pivot, options, plain_names=True)
    return BoundObjective(table, None, options)


def _build_aliases(
    candidates: Sequence[NamedCandidate], columns: Mapping[str, JoinedColumn], table: Table
) -> dict[str, JoinedColumn]:
    """Let an expression or a fit, such as a blend, refer to a long table's forecasts by their labels."""
    return {
        name: columns[column]
        for name, column in candidates
        if isinstance(column, str) and not find_name(name, table.column_names)
    }


def pivot_model_inputs(data: Any, key: Any, long: str | None, options: DataOptions) -> Any:
    """Give a model one column for each label of `long`, which is "NAMES" or "NAMES:VALUES"."""
    if long is None:
        if key:
            raise InputError(_("In fit, key= (--key) requires long= (--long). Remove key, or add long."))
        return data
    table = open_data(data, options)
    key_columns = list_key_columns(key, table, long)
    if isinstance(long, str) and ":" in long and not find_name(long, table.column_names):
        long, column = long.rsplit(":", 1)
    else:
        column = _find_varying_column(table, key_columns, resolve_column(long, table))
    return pivot_table(table, key_columns, long, column, options, plain_names=True)[0]


def _find_varying_column(table: Table, key_columns: Sequence[str], name_column: str) -> str:
    """Return the only numeric column that differs between the rows of a record."""
    keys = JoinKeys.read(table, key_columns)
    _ids, first_rows, key_ids = np.unique(factorize_keys([keys])[0], return_index=True, return_inverse=True)
    names = [name for name in table.column_names if name not in (*keys.names, name_column)]
    request = ColumnRequest(tuple(name for name in names if table.get_column_kind(name) == "number"), defer_errors=True)
    numbers = read_all_rows(table, request).numbers if request.numbers else {}
    columns = [name for name, x in numbers.items() if not np.array_equal(x, x[first_rows[key_ids]], equal_nan=True)]
    if len(columns) != 1:
        raise InputError(
            _(
                'Cannot determine which column holds the predictions: {names}. Specify it as long="{long}:column".',
                names=format_list(columns or numbers) or "—",
                long=name_column,
            )
        )
    return columns[0]


def _drops_missing(options: DataOptions) -> bool:
    return options.get("missing") == "drop"


def _resolve_name_column(long: str | None, table: Table) -> str | None:
    """A `long` that names the column of quantile levels is redundant."""
    column = None if long is None else resolve_column(long, table)
    return None if column == find_level_column(table, ()) else column


def _apply_where(table: Table, options: DataOptions) -> Table:
    where = options.get("where")
    return table if where is None or find_row_filter(table) else filter_rows(table, where, options)


def _can_apply_where(table: Table, options: DataOptions) -> bool:
    try:
        read_expression(options.get("where") or "", table)
    except InputError:
        return False
    return True


def _is_table(source: Any, table: Table | None, key_columns: Sequence[str] = ()) -> bool:
    if isinstance(source, Mapping):  # a mapping of labels to column names is a prediction, not a table
        has_arrays = any(not isinstance(value, str) and hasattr(value, "__len__") for value in source.values())
        return has_arrays and all(name in source for name in key_columns)
    if table is not None and is_file_path(source, table):
        return not is_saved_result_path(source)
    return is_data_frame(source)


def _split_entry(entry: Any) -> tuple[str | None, Any, Any]:
    """Return the name, source and column of a candidate."""
    name, prediction = entry if isinstance(entry, NamedCandidate) else (None, entry)
    source, column = prediction if isinstance(prediction, tuple) and len(prediction) == 2 else (prediction, None)
    return name, source, column


def _join_tables(
    table: Table, entries: list[Any], key_columns: Sequence[str], long: str | None, options: DataOptions
) -> tuple[Table, list[Any]]:
    """Replace each candidate that is a separate table by its columns in a joined table."""
    forecasts_by_entry = {
        index: _open_forecasts(entry, table, key_columns, long, options)
        for index, entry in enumerate(entries)
        if _is_table(_split_entry(entry)[1], table)
    }
    sources = list(forecasts_by_entry.values())
    if _can_apply_where(table, options) or not all(find_row_filter(source.table) for source in sources):
        table = _apply_where(table, options)
    ids_by_source, record_count = _number_records(sources)
    data_keys, data_rows = _match_data_rows(table, sources, ids_by_source, record_count)

    # Order the records as in the data. `where` leaves out those whose row of the data it has removed.
    order = np.argsort(data_rows, kind="stable")
    if find_row_filter(table) and data_rows.max() >= 0:
        order = order[data_rows[order] >= 0]
    new_ids = np.full(record_count + 1, -1)
    new_ids[order] = np.arange(len(order))

    columns: dict[str, JoinedColumn] = {}
    replacements = [[entry] for entry in entries]
    for (index, source), old_ids in zip(forecasts_by_entry.items(), ids_by_source, strict=True):
        record_ids = new_ids[old_ids]
        shared_rows = _build_shared_rows(source, record_ids, len(order))
        own_columns = {*source.layout_columns, *(part.column for part in source.parts)}
        for name in source.table.column_names if source.layout_columns else source.keys.names:
            if name not in own_columns and not find_name(name, table.column_names):
                columns.setdefault(name, JoinedColumn(source.table, name, shared_rows))
        predictions, replacements[index] = _join_parts(
            source, record_ids, len(order), lambda part: f"({_format_part(part)})"
        )
        columns |= predictions
        if long is not None:
            columns |= _build_aliases(replacements[index], predictions, table)

    joined = JoinedTable(
        table, RecordRows(data_rows[order], data_keys, _("the data")), columns, (), _drops_missing(options)
    )
    joined.paths += tuple(path for source in sources for path in source.table.paths)  # no output may overwrite them
    if unused_count := table.row_count - int(np.count_nonzero(np.bincount(data_rows + 1)[1:])):
        joined.notes.append(_("Rows of the data that have no forecast were left out: {count}.", count=unused_count))
    return joined, [candidate for replacement in replacements for candidate in replacement]


def _open_forecasts(
    entry: Any, data_table: Table, key_columns: Sequence[str], long: str | None, options: DataOptions
) -> ForecastTable:
    name, source, column = _split_entry(entry)
    table = open_table(source, {})
    is_long = long is not None or find_level_column(table, key_columns) is not None
    if _can_apply_where(table, options) and (is_long or not _can_apply_where(data_table, options)):
        table = _apply_where(table, options)
    file_stem = Path(source).stem if is_file_path(source, data_table) else None
    source_name = os.fspath(source) if file_stem else name or _("the predictions")
    forecasts = ForecastTable(table, JoinKeys.read(table, key_columns), source_name)
    name_column = _resolve_name_column(long, table)
    if column is None and is_long:
        column = find_name(_VALUE_COLUMN, table.column_names)
    if column is not None:
        columns = [resolve_column(column, table)]
    else:
        reserved_columns = [*forecasts.keys.names, *filter(None, [name_column, find_level_column(table, ())])]
        columns = _infer_prediction_columns(forecasts, data_table, reserved_columns, expect_one=bool(name or long))
    if len(columns) == 1 and (is_long or _split_entry(entry)[2] is None):
        name = name or file_stem
    for column in columns:
        if is_long:
            forecasts.add_long_candidates(name or column, name_column, column)
        else:
            forecasts.add_wide_candidate(name or column, column)
    return forecasts


def _infer_prediction_columns(
    forecasts: ForecastTable, data_table: Table, reserved_columns: Sequence[str], expect_one: bool
) -> list[str]:
    """Return the only column that has no other role, or else those that `data_table` lacks."""
    names = forecasts.table.column_names
    quantiles = group_quantile_columns(names)
    companions = {column for model in quantiles.keys() & set(names) for column in quantiles[model].values()}
    free_columns = [name for name in names if name not in reserved_columns and name not in companions]
    if len(free_columns) == 1:
        return free_columns
    columns = [name for name in free_columns if not find_name(name, data_table.column_names)]
    if not columns or (expect_one and len(columns) > 1):
        raise InputError(
            _(
                "Cannot determine which column of {source} holds the predictions: {names}. Specify it as "
                '("file.csv", "column"), or as file.csv:column on the command line.',
                source=forecasts.source_name,
                names=format_list(free_columns) or "—",
            )
        )
    return columns


def _list_used_rows(source: ForecastTable) -> Array:
    """Return the rows of all parts, starting with those of the first."""
    return np.concatenate(list({id(part.rows): part.rows for part in source.parts}.values()))


def _mark_first_occurrences(ids: Array, id_count: int) -> Array:
    positions, first_positions = np.arange(len(ids)), np.full(id_count, len(ids))
    np.minimum.at(first_positions, ids, positions)
    return np.asarray(first_positions[ids] == positions)


def _number_records(sources: Sequence[ForecastTable]) -> tuple[list[Array], int]:
    """Return the record of each row of each source, in order of first appearance, or -1; and the record count."""
    key_ids = factorize_keys([source.keys for source in sources])
    used_ids = np.concatenate([ids[_list_used_rows(source)] for ids, source in zip(key_ids, sources, strict=True)])
    record_by_id = np.full(sum(map(len, key_ids)), -1)
    distinct_ids = used_ids[_mark_first_occurrences(used_ids, len(record_by_id))]
    record_by_id[distinct_ids] = np.arange(len(distinct_ids))
    return [record_by_id[ids] for ids in key_ids], len(distinct_ids)


def _match_data_rows(
    table: Table, sources: Sequence[ForecastTable], ids_by_source: Sequence[Array], record_count: int
) -> tuple[JoinKeys, Array]:
    """Return the keys of the data, and its row for each record or -1. Only the key columns that it has are matched."""
    names = sources[0].keys.names
    shared = [index for index, name in enumerate(names) if find_name(name, table.column_names)] or [0]
    data_keys = JoinKeys.read(table, [names[index] for index in shared])
    data_ids, *forecast_ids = factorize_keys([data_keys, *(source.keys.select_columns(shared) for source in sources)])
    id_by_record = np.empty(record_count + 1, dtype=np.intp)  # the last entry takes the unused rows
    id_by_record[np.concatenate(ids_by_source)] = np.concatenate(forecast_ids)
    rows = np.flatnonzero(np.isin(data_ids, id_by_record[:-1]))
    id_count = len(data_ids) + sum(map(len, forecast_ids))
    return data_keys, index_rows(data_keys, rows, data_ids[rows], id_count, _("the data"))[id_by_record[:-1]]


def _build_shared_rows(source: ForecastTable, record_ids: Array, record_count: int) -> RecordRows:
    """Return the first row of each record, from which the columns that describe the record are read."""
    rows = _list_used_rows(source)
    rows = rows[record_ids[rows] >= 0]
    firsts = rows[_mark_first_occurrences(record_ids[rows], record_count)]
    first_rows, record_by_row = np.full(record_count, -1), np.full(len(record_ids), -1)
    first_rows[record_ids[firsts]], record_by_row[rows] = firsts, record_ids[rows]
    return RecordRows(first_rows, source.keys, source.source_name, record_by_row)


def _format_part(part: ForecastPart) -> str:
    if isinstance(part.component, str):
        return part.candidate if part.component in ("column", "point") else f"{part.candidate}, {part.component}"
    return f"{part.candidate}, {part.component + 1 if isinstance(part.component, int) else float(part.component)}"


def _join_parts(
    source: ForecastTable, record_ids: Array, record_count: int, name_column: Callable[[ForecastPart], str]
) -> tuple[dict[str, JoinedColumn], list[NamedCandidate]]:
    """Return a column for each part of `source`, and the candidates that consist of those columns."""
    columns: dict[str, JoinedColumn] = {}
    forecasts: dict[str, ForecastColumns] = {}
    for part in source.parts:
        label = _format_part(part) if source.layout_columns else source.source_name
        rows = part.rows[record_ids[part.rows] >= 0]
        record_rows = RecordRows(
            index_rows(source.keys, rows, record_ids[rows], record_count, label), source.keys, label
        )
        name, forecast = name_column(part), forecasts.setdefault(part.candidate, ForecastColumns())
        columns[name] = JoinedColumn(source.table, part.column, record_rows, is_prediction=True)
        if isinstance(part.component, str):
            forecast.points[part.component] = name
        elif isinstance(part.component, int):
            forecast.members.append(name)
        else:
            forecast.quantiles[part.component] = name
    return columns, [NamedCandidate(name, forecast.simplify()) for name, forecast in forecasts.items()]
