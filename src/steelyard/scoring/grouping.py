"""Partitions of the records, by a categorical column or by a condition."""

from functools import cached_property

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request, evaluate_float_rows
from steelyard.expressions.ast import Call, Column, LabelTest, Name, Node
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.expressions.parser import parse_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.scoring.classes import MAX_LEVELS, find_levels
from steelyard.validation import format_value
lazy from steelyard.execution.exact import evaluate_exact_rows
lazy from steelyard.execution.row_filter import build_condition_error

MAX_BY_GROUPS = 1_000_000
_BOOLEAN_LEVELS = {"0", "1", "true", "false"}


class Grouping(FrozenDataclass):
    """Assigns each record a group index. It references no data, so it can be sent to workers.

    With a condition, the index is 1 where it is true and 0 elsewhere. Otherwise it is the index in `levels`.
    """

    text: str  # the condition as typed, or the column name
    condition: Node | None = None
    levels: tuple[str, ...] = ("0", "1")

    @property
    def request(self) -> ColumnRequest:
        return ColumnRequest(labels=(self.text,)) if self.condition is None else build_request(self.condition)

    @cached_property
    def _index_by_level(self) -> dict[str, int]:
        return {level: index for index, level in enumerate(self.levels)}

    def get_group_names(self) -> dict[int, str]:
        """Return the names of the groups to report, by index. The complement of a condition is not reported."""
        return dict(enumerate(self.levels)) if self.condition is None else {1: self.text}

    def build_indicator(self, index: int) -> Node:
        """Return the indicator expression of a reported group."""
        return self.condition or LabelTest(self.text, self.levels[index])

    def assign_groups(self, block: Block, exact: bool = False) -> Array:
        """Return the group index of each record. With `exact`, a condition is evaluated in rational arithmetic."""
        if self.condition is None:
            return block.labels[self.text].recode(self._index_by_level)
        if exact:
            return np.asarray(evaluate_exact_rows(self.condition, block) != 0, dtype=np.intp)
        values = evaluate_float_rows(self.condition, block)
        is_invalid = (values != 0) & (values != 1)
        if is_invalid.any():
            raise build_condition_error(self.text, values, block, is_invalid.argmax())
        return np.asarray(values, dtype=np.intp)

    def build_empty_group_error(self) -> InputError:
        return InputError(_("No record of positive weight satisfies {text}. Check the condition.", text=self.text))


def group_by_category(name: str, bound_objective: BoundObjective, limit: int = MAX_LEVELS) -> Grouping:
    column = resolve_column(name, bound_objective.table)
    return Grouping(column, None, tuple(find_levels(bound_objective, [column], limit=limit)[column]))


def group_by_condition(text: str, bound_objective: BoundObjective) -> Grouping:
    return Grouping(
        text, bound_objective.convert_to_unit(bound_objective.resolve_expression(text, "condition"), None)[0]
    )


def parse_vary(text: str, bound_objective: BoundObjective) -> Grouping:
    """Parse `vary=`. A Boolean column or an expression is a condition; any other column, or `C(column)`, categories."""
    if not isinstance(text, str):
        raise InputError(
            _(
                'vary takes a condition, such as "x == 1", or the name of a categorical column, not {value}.',
                value=format_value(text),
            )
        )
    tree = Name(text) if find_name(text, bound_objective.table.column_names) else parse_expression(text)
    match tree:
        case Call("C" | "factor", (Name(name),)):
            return group_by_category(name, bound_objective)
        case Name(name):
            grouping = group_by_category(name, bound_objective)
            if set(grouping.levels) <= _BOOLEAN_LEVELS:
                return Grouping(grouping.text, Column(grouping.text))
            return grouping
    return group_by_condition(text, bound_objective)
