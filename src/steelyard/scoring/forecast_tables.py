"""The layout of a table of forecasts: which rows and which column hold each part of each candidate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, ColumnRequest, Labels, Table
from steelyard.errors import InputError
from steelyard.execution.group_totals import split_groups
from steelyard.expressions.name_resolution import find_name
from steelyard.i18n import _
from steelyard.scoring.distributions import group_quantile_columns, parse_level
lazy from steelyard.data.key_join import JoinKeys, factorize_keys, index_rows, read_all_rows
lazy from steelyard.scoring.candidates import check_candidate_count

# The column names of the hubverse, the COVID-19 forecast hubs and scoringutils.
_TYPE_COLUMNS = ("output_type", "type")
_LEVEL_COLUMNS = ("output_type_id", "quantile", "quantile_level", "sample_id")
_POINT_TYPES = ("point", "mean", "median")

type Component = str | Fraction | int  # "column", one of `_POINT_TYPES`, a quantile level, or a member's index


class ForecastPart(NamedTuple):
    candidate: str
    component: Component
    column: str
    rows: Array  # at most one for each record


@dataclass
class ForecastTable:
    table: Table
    keys: JoinKeys
    source_name: str  # identifies the table in error messages
    parts: list[ForecastPart] = field(default_factory=list)
    layout_columns: list[str] = field(default_factory=list)  # those that say which part a row holds

    def add_wide_candidate(self, name: str, column: str) -> None:
        """Add a column as a candidate, with any columns of its quantiles such as M-lo-80."""
        rows = np.arange(self.table.row_count)
        columns: dict[Component, str] = {"column": column}
        columns.update(group_quantile_columns(self.table.column_names).get(column, {}).items())
        self.parts += [ForecastPart(name, component, source, rows) for component, source in columns.items()]

    def add_long_candidates(self, name: str, name_column: str | None, column: str) -> None:
        """Add a candidate for each label of `name_column`, or one that is called `name`."""
        rows_by_candidate = {name: np.arange(self.table.row_count)}
        if name_column is not None:
            self.layout_columns.append(name_column)
            names = JoinKeys.read(self.table, [name_column])
            check_candidate_count(int(np.count_nonzero(np.bincount(names.codes[0]))))
            rows_by_candidate = _group_rows(Labels(names.codes[0], names.levels[0]), rows_by_candidate[name])
        level_column = find_level_column(self.table, [*self.keys.names, column])
        key_ids = np.empty(0, int) if level_column is None else factorize_keys([self.keys])[0]
        if level_column is None or all(np.bincount(key_ids[rows]).max() == 1 for rows in rows_by_candidate.values()):
            self.parts += [ForecastPart(label, "point", column, rows) for label, rows in rows_by_candidate.items()]
            return
        type_column = _find_any_column(self.table, _TYPE_COLUMNS, self.keys.names)
        columns = tuple(filter(None, [level_column, type_column]))
        self.layout_columns += columns
        labels = read_all_rows(self.table, ColumnRequest(labels=columns)).labels
        default_type = "sample" if level_column == "sample_id" else "quantile"
        types = labels[type_column] if type_column else Labels(np.zeros(len(key_ids), dtype=int), (default_type,))
        for label, rows in rows_by_candidate.items():
            components = self._split_components(label, rows, types, labels[level_column], key_ids)
            self.parts += [ForecastPart(label, component, column, subset) for component, subset in components]
        if not self.parts:
            raise InputError(
                _(
                    "In {source}, no row has a quantile, sample, mean or median in {name}. Select one kind of "
                    "forecast with where=.",
                    source=self.source_name,
                    name=type_column,
                )
            )

    def _split_components(
        self, name: str, rows: Array, types: Labels, levels: Labels, key_ids: Array
    ) -> Iterator[tuple[Component, Array]]:
        """Yield the rows of each component of one candidate. Other output types, such as pmf, are ignored."""
        for output_type, subset in _group_rows(types, rows).items():
            if output_type.lower() in _POINT_TYPES:
                yield output_type.lower(), subset
            elif output_type.lower() == "quantile":
                yield from self._split_levels(subset, levels).items()
            elif output_type.lower() == "sample":
                # Records may or may not share their sample IDs, so the members are numbered within each record.
                pair_keys = key_ids[subset] * (len(levels.levels) + 1) + levels.codes[subset]
                pair_ids = np.unique(pair_keys, return_inverse=True)[1]
                index_rows(self.keys, subset, pair_ids, len(subset), name)
                subset = subset[np.argsort(pair_ids)]
                members = np.arange(len(subset)) - np.searchsorted(key_ids[subset], key_ids[subset])
                yield from enumerate(subset[indices] for indices in split_groups(members))

    def _split_levels(self, rows: Array, levels: Labels) -> dict[Component, Array]:
        """Labels such as 0.1 and 0.100 are one level. A row without a level is a point forecast."""
        rows_by_level: dict[Component, Array] = {}
        for text, subset in _group_rows(levels, rows).items():
            level = "point" if text in ("", "NA") else parse_level(text)
            if level is None:
                raise InputError(
                    _(
                        "In {source}, row {row} has the quantile level {level}. Levels must be between 0 and 1.",
                        source=self.source_name,
                        row=self.keys.format_row(subset[0]),
                        level=text,
                    )
                )
            rows_by_level[level] = np.append(rows_by_level.get(level, subset[:0]), subset)
        return rows_by_level


def find_level_column(table: Table, reserved_columns: Sequence[str]) -> str | None:
    """Return the column that holds each row's quantile level or sample ID, if there is one."""
    return _find_any_column(table, _LEVEL_COLUMNS, reserved_columns)


def _find_any_column(table: Table, names: Sequence[str], reserved_columns: Sequence[str]) -> str | None:
    columns = (find_name(name, table.column_names) for name in names)
    return next((column for column in columns if column and column not in reserved_columns), None)


def _group_rows(labels: Labels, rows: Array) -> dict[str, Array]:
    """Split `rows` by label, in order of first appearance. A missing label is the empty string."""
    codes, first_rows, group_indices = np.unique(labels.codes[rows], return_index=True, return_inverse=True)
    groups, names = split_groups(group_indices), (*labels.levels, "")
    return {names[codes[index]]: rows[groups[index]] for index in np.argsort(first_rows)}
