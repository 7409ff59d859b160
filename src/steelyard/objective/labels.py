"""Check that the labels an expression tests for occur in the data. A mistyped label would otherwise always give 0."""

from collections.abc import Collection, Iterable, Mapping

from steelyard.data.table import ColumnRequest, Table
from steelyard.errors import InputError, suggest_choices
from steelyard.execution.dataset import Dataset
from steelyard.execution.views import get_source_table
from steelyard.expressions.ast import LabelTest, Node, walk_nodes
from steelyard.i18n import _
from steelyard.options import DataOptions
from steelyard.validation import check_choice

_MAX_REMEMBERED_LABELS = 10_000  # per column, as candidates for a suggestion


class LabelValidator:
    """Scans all rows of the table, whatever their weight or `where`, so a label may be absent from a subset."""

    def __init__(self, table: Table, options: DataOptions) -> None:
        policy = options.get("absent_labels") or "error"
        check_choice("absent_labels", policy, ("error", "allow"))
        self._allows_absent = policy == "allow"
        self._table = get_source_table(table)
        self._options = options
        self._seen_labels: dict[str, set[str]] = {}

    def check(self, trees: Iterable[Node | None], known_levels: Mapping[str, Collection[str]] = {}) -> None:
        """Raise `InputError` if a tree tests for a label that is neither in `known_levels` nor in the table."""
        if self._allows_absent:
            return
        tested_labels: dict[str, set[str]] = {}
        for tree in filter(None, trees):
            for node in walk_nodes(tree):
                if type(node) is LabelTest:
                    tested_labels.setdefault(node.name, set()).add(node.label)
        for column, labels in tested_labels.items():
            seen = self._seen_labels.setdefault(column, set())
            if unseen := labels.difference(known_levels.get(column, ()), seen):
                self._scan_column(column, unseen)

    def _scan_column(self, column: str, labels: set[str]) -> None:
        """Read blocks until all `labels` have occurred."""
        seen = self._seen_labels[column]
        request = ColumnRequest(labels=(column,), defer_errors=True)
        dataset = Dataset(self._table, request, None, {**self._options, "missing": "drop"})
        for block_labels in dataset.map_blocks(lambda block: block.labels[column].get_observed_levels()):
            seen |= block_labels if len(seen) < _MAX_REMEMBERED_LABELS else block_labels & labels
            if labels <= seen:
                return
        label = min(labels - seen)
        raise InputError(
            _(
                'No row has the label "{label}" in column {name}. {hint} If its absence is expected, pass '
                'absent_labels="allow" (--absent-labels allow).',
                label=label,
                name=column,
                hint=suggest_choices(label, sorted(seen)[:_MAX_REMEMBERED_LABELS]),
            )
        )
