"""The columns of a penalised model, and the parameters that each term of its penalty selects."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np

from steelyard.data.block_names import concatenate_names
from steelyard.data.table import Array
from steelyard.design.segments import BlockSegment, Segment, SegmentedDesign, build_level_segment, split_segments
from steelyard.design.terms import Design
from steelyard.errors import InputError
from steelyard.expressions.ast import ZERO, Column, LabelTest, Name, Node, list_names, list_summands
from steelyard.expressions.block_products import BLOCK_SUFFIX
from steelyard.expressions.contrasts import build_design_columns
from steelyard.expressions.formula import (
    MAX_PENALIZED_PARAMETERS,
    MAX_TERMS,
    FactorProduct,
    Formula,
    check_parameter_count,
    read_formula,
)
from steelyard.expressions.linear import LinearForm
from steelyard.expressions.name_resolution import TableSchema, find_name
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.penalties import Penalty, PenaltyTerm

_MAX_EXPANDED_WIDTH = 64  # A wider block or category has one tree, and not one for each parameter.


class ColumnGroup(FrozenDataclass):
    """One column, or all those of a block or category. `name` is that of its `Parameter` in a predictor."""

    name: str
    tree: Node
    is_selected: tuple[bool, ...]  # by each term of the penalty
    is_indicator: bool = False  # of a category, and so never scaled
    members: Sequence[str] = ()  # the names of the parameters of a block or category

    @property
    def names(self) -> Sequence[str]:
        return self.members or (self.name,)


@dataclass(frozen=True, eq=False)
class PenalizedLayout:
    """Relates parameters to the coordinates of a point: for each class, the columns and then the intercept.

    With several classes the first has parameters too, but only the penalised ones.
    """

    groups: list[ColumnGroup]
    prefixes: list[str]  # of the parameters of each class
    linear_form: LinearForm | None = None  # of the last class, with its unit conversions
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    open_categories: tuple[str, ...] = ()  # those whose unseen levels have no effect

    def list_groups(self, class_index: int) -> list[ColumnGroup]:
        is_reference = class_index == 0 and len(self.prefixes) > 1
        return [group for group in self.groups if any(group.is_selected)] if is_reference else self.groups

    def list_parameters(self) -> Sequence[str]:
        return concatenate_names(
            [prefix + name for name in group.names] if prefix else group.names
            for index, prefix in enumerate(self.prefixes)
            for group in self.list_groups(index)
        )

    @cached_property
    def blocks(self) -> dict[str, list[int]]:
        """The start and the stop, among the parameters, of each that stands for a block or category."""
        blocks, start = {}, 0
        for index, prefix in enumerate(self.prefixes):
            for group in self.list_groups(index):
                if group.members:
                    blocks[prefix + group.name] = [start, start + len(group.members)]
                start += len(group.names)
        return blocks

    @cached_property
    def intercept(self) -> ColumnGroup | None:
        constants = ((group, Design((self._get_tree(group),)).intercept) for group in self.groups)
        return next((group for group, constant in constants if constant == (0, 1.0)), None)

    def _get_tree(self, group: ColumnGroup) -> Node:
        assert self.linear_form is not None
        return self.linear_form.coefficients.get(self.prefixes[-1] + group.name, ZERO)

    @cached_property
    def _column_groups(self) -> list[ColumnGroup]:
        return [group for group in self.groups if group is not self.intercept]

    @cached_property
    def design(self) -> SegmentedDesign:
        assert self.linear_form is not None
        segments: list[Segment] = []
        for has_members, groups in groupby(self._column_groups, lambda group: bool(group.members)):
            if not has_members:
                segments += split_segments(list(map(self._get_tree, groups)))
                continue
            for group in groups:
                name = group.name.removesuffix(BLOCK_SUFFIX)
                is_block = isinstance(group.tree, Column)
                segments.append(
                    BlockSegment(name, len(group.members)) if is_block else build_level_segment(name, self.levels[name])
                )
        return SegmentedDesign(tuple(segments), self.linear_form.offset)

    def _repeat_by_column(self, values: Sequence[object]) -> Array:
        return np.repeat(np.array(values), [*(len(group.names) for group in self._column_groups), 1], axis=0)

    @cached_property
    def selections(self) -> Array:
        """For each term of the penalty, a mask of the columns and the intercept."""
        unselected = (False,) * len(self.groups[0].is_selected)
        return self._repeat_by_column([*(group.is_selected for group in self._column_groups), unselected]).T

    @cached_property
    def is_indicator(self) -> Array:
        return self._repeat_by_column([*(group.is_indicator for group in self._column_groups), False])

    @cached_property
    def coordinates(self) -> Array:
        """The index in a point of each parameter."""
        width = len(self.is_indicator)
        line = np.arange(width - 1)
        if self.intercept is not None:
            position = sum(len(group.names) for group in self.groups[: self.groups.index(self.intercept)])
            line = np.insert(line, position, width - 1)
        lines = [line + width * index for index in range(len(self.prefixes))]
        if len(lines) > 1:
            lines[0] = line[self.selections.any(axis=0)[line]]
        return np.concatenate(lines)


def choose_whole_blocks(right: Node, used_columns: Collection[str], bound_objective: BoundObjective) -> list[str]:
    """Return the wide blocks that the formula and the penalty use only as whole terms, and not by column."""
    table, penalty = bound_objective.table, bound_objective.objective.active_penalty
    assert penalty is not None
    trees = [right, *(term.on for term in penalty.terms if term.on is not None)]
    summands = [node for tree in trees for node in list_summands(tree)]
    nested_names = {name for node in summands if not isinstance(node, Name) for name in list_names(node)}
    names = {*(name for tree in trees for name in list_names(tree)), *(bound_objective.objective.units or {})}
    split_blocks = {name.rpartition("[")[0] for name in names} | nested_names
    if "." in names:
        split_blocks |= {name.rpartition("[")[0] for name in used_columns}
    split_blocks = {find_name(name, table.stored_widths) or name for name in split_blocks}
    return [
        name
        for name in table.stored_widths
        if len(table.matrices[name]) > _MAX_EXPANDED_WIDTH
        and split_blocks.isdisjoint((name, "."))
        and name not in table.column_names
    ]


def _make_unknown_term_error(term: PenaltyTerm) -> InputError:
    assert term.on is not None
    return InputError(
        _(
            "In the penalty, on={terms} must name terms of the formula, or parameters of the equation. The intercept "
            "cannot be penalised.",
            terms=format_expression(term.on),
        )
    )


def build_formula_layout(
    formula: Formula,
    levels: Mapping[str, Sequence[str]],
    classes: Sequence[str],
    penalty: Penalty,
    schema: TableSchema,
    whole_blocks: Collection[str],
) -> PenalizedLayout:
    """Code the unpenalised terms as usual, and then each penalised term with a column for every level."""

    def get_key(term: FactorProduct) -> frozenset[str]:
        return frozenset(factor.name for factor in term)

    all_keys, selected_keys = {get_key(term) for term in formula.terms if term}, []
    for penalty_term in penalty.terms:
        keys = all_keys
        if penalty_term.on is not None:
            keys = {get_key(term) for term in read_formula(penalty_term.on, schema, (), whole_blocks).terms if term}
            if not keys or not keys <= all_keys:
                raise _make_unknown_term_error(penalty_term)
        selected_keys.append(keys if penalty_term.strength != 0 else set())
    selections = [tuple(get_key(term) in keys for keys in selected_keys) for term in formula.terms]

    def is_whole_block(term: FactorProduct) -> bool:
        return len(term) == 1 and isinstance(term[0].tree, Column) and term[0].tree.name in whole_blocks

    free_terms = [term for term, selection in zip(formula.terms, selections, strict=True) if not any(selection)]
    free_columns = build_design_columns(
        formula._replace(terms=[term for term in free_terms if not is_whole_block(term)]), levels
    )
    groups = [ColumnGroup(name, tree, (False,) * len(selected_keys)) for name, tree in free_columns.items()]
    for term, selection in zip(formula.terms, selections, strict=True):
        is_indicator = all(factor.tree is None for factor in term)
        if is_whole_block(term):
            name = term[0].name.removesuffix(BLOCK_SUFFIX)
            groups.append(ColumnGroup(term[0].name, Column(name), selection, False, schema.matrices[name]))
        elif any(selection) and is_indicator and len(term) == 1 and len(levels[term[0].name]) > _MAX_EXPANDED_WIDTH:
            name = term[0].name
            members = [f"{name}[{level}]" for level in levels[name]]
            groups.append(ColumnGroup(name + BLOCK_SUFFIX, LabelTest(name, levels[name][0]), selection, True, members))
        elif any(selection):
            columns = build_design_columns(Formula([term], ZERO), levels)
            groups += [ColumnGroup(name, tree, selection, is_indicator) for name, tree in columns.items()]
            check_parameter_count(len(groups), MAX_TERMS)
    if len({group.name for group in groups}) < len(groups):
        names = [group.name for group in groups]
        raise InputError(
            _("Two terms would both be named {name}. Rename the column.", name=max(names, key=names.count))
        )
    prefixes = [f"{label}:" for label in classes] or [""]
    check_parameter_count(sum(len(group.names) for group in groups) * len(prefixes), MAX_PENALIZED_PARAMETERS)
    check_parameter_count(sum(len(group.names) for group in groups if not any(group.is_selected)) * len(prefixes))
    free_categories = Formula(free_terms, ZERO).categorical_columns
    open_categories = tuple(name for name in formula.categorical_columns if name not in free_categories)
    return PenalizedLayout(groups, prefixes, levels=levels, open_categories=open_categories)


def build_equation_layout(params: Sequence[str], linear_form: LinearForm, penalty: Penalty) -> PenalizedLayout:
    """A parameter that multiplies a constant is an intercept, and is not penalised."""
    trees = {name: linear_form.coefficients.get(name, ZERO) for name in params}
    slopes = {name for name, tree in trees.items() if Design((tree,)).intercept is None}
    selected_names = []
    for term in penalty.terms:
        names = slopes if term.on is None else set(list_names(term.on))
        if term.on is not None and (not names or not names <= slopes):
            raise _make_unknown_term_error(term)
        selected_names.append(names if term.strength != 0 else set())
    groups = [ColumnGroup(name, tree, tuple(name in names for names in selected_names)) for name, tree in trees.items()]
    return PenalizedLayout(groups, [""], linear_form)
