"""The `by` option. Several columns, or an expression, become one derived column of labels."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, Labels, Partition, Table, format_label
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.execution.executor import map_partitions
from steelyard.execution.views import TableView, format_group_name, list_wrapped_tables
from steelyard.expressions.ast import Call, Column, LabelEquality, LabelTest, Node
from steelyard.expressions.evaluate import PREDICATES, evaluate
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.scoring.classes import sort_levels
from steelyard.validation import format_value

_SEPARATOR = ", "
_DELIMITER = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[(（)）,，:+]""")  # quoted text is skipped as a whole
_OPERATOR = re.compile(r"[-+*/^<>=(（＜＞＝≤≥≠×]|\b(and|or|not)\b")
_format_cached_name = lru_cache(maxsize=1 << 17)(format_group_name)  # most combinations recur in every block


def add_group_column(bound_objective: BoundObjective, by: str | Sequence[str]) -> str:
    """Return the name of the column that labels the groups, and derive it if necessary. The name is a valid `by`."""
    if isinstance(by, str) and by in bound_objective.table.derived_names:
        return by
    keys = _parse_keys(by, bound_objective)
    if len(keys) == 1 and isinstance(keys[0], Column):
        return keys[0].name
    texts = list(map(format_expression, keys))
    while find_name(_SEPARATOR.join(texts), bound_objective.table.column_names):
        texts = [f"({text})" for text in texts]
    name = by if isinstance(by, str) and len(split_keys(by, ":")) > 1 else _SEPARATOR.join(texts)
    bound_objective.table = _GroupedTable(bound_objective.table, name, keys, bound_objective.options.get("executor"))
    return name


def list_group_columns(table: Table, by: str | None) -> list[str]:
    """Return the columns that are constant within each group of the column `by`."""
    for view in list_wrapped_tables(table):
        if isinstance(view, _GroupedTable) and view.derived_names[-1] == by:
            return [key.name for key in view.keys if isinstance(key, Column)]
    return [] if by is None else [by]


def resolve_cluster(cluster: Any, table: Table) -> str:
    """Return the column that `cluster` names. Raise `InputError` if it names several."""
    if isinstance(cluster, list | tuple) or (
        isinstance(cluster, str) and not find_name(cluster, table.column_names) and split_keys(cluster, ",，:+")[1:]
    ):
        raise InputError(
            _(
                "cluster takes one column name, not {value}: two-way clustering is not supported. If the columns are "
                "nested, give the coarser one. For a cluster per combination, add a column that joins them.",
                value=format_value(cluster),
            )
        )
    return resolve_column(cluster, table)


def _parse_keys(by: Any, bound_objective: BoundObjective) -> tuple[Node, ...]:
    entries = list(by) if isinstance(by, list | tuple) else [by]
    if not entries or not all(isinstance(entry, str) and entry.strip() for entry in entries):
        raise InputError(
            _("by takes a column, a list of columns or an expression, not {value}.", value=format_value(by))
        )
    table = bound_objective.table
    keys: list[Node] = []
    for entry in entries:
        for text in [entry] if find_name(entry, table.column_names) else split_keys(entry, ",，:"):
            if find_name(text, table.column_names) or not _OPERATOR.search(text):
                keys.append(Column(resolve_column(text, table)))
                continue
            key = bound_objective.resolve_expression(text, "by")
            if build_request(key) == ColumnRequest():
                raise InputError(_("{text} refers to no column, so it cannot define groups.", text=text))
            bound_objective.check_common_units(key)
            keys.append(key)
    return tuple(dict.fromkeys(keys))


def split_keys(text: str, separators: str = ",，") -> list[str]:
    """Split at the `separators` that are outside parentheses and quotes."""
    pieces, start, depth = [], 0, 0
    for match in _DELIMITER.finditer(text):
        depth += (match[0] in "(（") - (match[0] in ")）")
        if match[0] in separators and depth == 0:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def _build_request(keys: Sequence[Node]) -> ColumnRequest:
    columns = tuple(key.name for key in keys if isinstance(key, Column))
    return ColumnRequest(labels=columns) | build_request(*(key for key in keys if not isinstance(key, Column)))


def _compute_labels(key: Node, block: Block) -> Labels:
    """Return a column's own labels or an expression's values, which are missing wherever one of its inputs is."""
    if isinstance(key, Column):
        return block.labels[key.name]
    with np.errstate(all="ignore"):
        values = evaluate(key, block)
    request, is_present = build_request(key), np.isfinite(values)
    for name in request.numbers:
        is_present &= np.isfinite(block.numbers[name])
    for name in request.labels:
        is_present &= block.labels[name].codes >= 0
    is_condition = isinstance(key, LabelTest | LabelEquality) or (isinstance(key, Call) and key.op in PREDICATES)
    levels, codes = np.unique(values.astype(bool) if is_condition else values, return_inverse=True)
    return Labels(np.where(is_present, codes, -1), tuple(map(format_label, levels.tolist())))


def _combine_labels(keys: Sequence[Node], block: Block) -> tuple[Array, list[tuple[str, ...]]]:
    """Return each row's index among the distinct combinations of labels, or -1 if one is missing; and those."""
    columns = [_compute_labels(key, block) for key in keys]
    rows = first_rows = np.flatnonzero(np.all([column.codes >= 0 for column in columns], axis=0))
    indices = np.zeros(len(rows), dtype=np.int64)
    for column in columns:
        combined = indices * len(column.levels) + column.codes[rows]
        _distinct, first_rows, indices = np.unique(combined, return_index=True, return_inverse=True)
    codes = np.full(len(block), -1)
    codes[rows] = indices
    labels = (column[rows[first_rows]].to_strings().tolist() for column in columns)
    return codes, list(zip(*labels, strict=True))


def _collect_combinations(keys: Sequence[Node], partition: Partition) -> set[tuple[str, ...]]:
    return {labels for block in partition.read_blocks() for labels in _combine_labels(keys, block)[1]}


class _GroupedPartition(FrozenDataclass):
    start: int
    row_count: int
    base: Partition
    name: str
    keys: tuple[Node, ...]
    request: ColumnRequest

    @property
    def portable(self) -> bool:
        return getattr(self.base, "portable", False)

    def read_blocks(self) -> Iterator[Block]:
        for block in self.base.read_blocks():
            codes, combinations = _combine_labels(self.keys, block)
            block.labels[self.name] = Labels(codes, tuple(map(_format_cached_name, combinations)))
            block.labels = {name: block.labels[name] for name in self.request.labels}
            if unrequested := block.numbers.keys() - set(self.request.numbers):
                block.numbers = {name: values for name, values in block.numbers.items() if name not in unrequested}
                block.matrices = {}
            yield block


class _GroupedTable(TableView):
    def __init__(self, table: Table, name: str, keys: tuple[Node, ...], executor: Any) -> None:
        super().__init__(table)
        self.derived_names = (*table.derived_names, name)
        self.keys = keys
        self._name = name
        self._executor = executor

    def get_column_kind(self, name: str) -> ColumnKind:
        return "text" if name == self._name else self.table.get_column_kind(name)

    def is_temporal(self, name: str) -> bool:
        return name != self._name and self.table.is_temporal(name)

    def get_level_order(self, name: str) -> Sequence[str]:
        return self._sorted_levels if name == self._name else self.table.get_level_order(name)

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return self.table.get_notes(self._build_source_request(request))

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        partitions = self.table.get_partitions(self._build_source_request(request))
        if self._name not in request.labels:
            return partitions
        return [
            _GroupedPartition(base.start, base.row_count, base, self._name, self.keys, request) for base in partitions
        ]

    def _build_source_request(self, request: ColumnRequest) -> ColumnRequest:
        if self._name not in request.labels:
            return request
        labels = tuple(name for name in request.labels if name != self._name)
        return request._replace(labels=labels) | _build_request(self.keys)

    @cached_property
    def _sorted_levels(self) -> list[str]:
        """The groups in the order of the first key, then of the second, and so on."""
        combinations: set[tuple[str, ...]] = set()
        partitions = self.table.get_partitions(_build_request(self.keys))
        for found in map_partitions(partial(_collect_combinations, self.keys), partitions, self._executor):
            combinations |= found
        ranks = []
        for index, key in enumerate(self.keys):
            declared_order = self.table.get_level_order(key.name) if isinstance(key, Column) else ()
            levels = sort_levels({labels[index] for labels in combinations}, declared_order)
            ranks.append({level: rank for rank, level in enumerate(levels)})
        ordered = sorted(
            combinations, key=lambda labels: [rank[label] for rank, label in zip(ranks, labels, strict=True)]
        )
        return list(map(format_group_name, ordered))
