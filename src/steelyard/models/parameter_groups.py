"""Parameters with one value for each level of a column: `vmax[state]`, or those that `shared_params` omits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
lazy from difflib import get_close_matches

import numpy as np

from steelyard.data.table import Array, ColumnRequest
from steelyard.errors import InputError, suggest_choices
from steelyard.expressions.ast import ZERO, LabelTest, Node, Parameter, make_call, make_product, make_sum, replace_nodes
from steelyard.expressions.block_products import BLOCK_SUFFIX
from steelyard.expressions.constraints import ConstraintRow, read_constraints
from steelyard.expressions.formula import MAX_PARAMETERS as MAX_LINEAR_PARAMETERS
from steelyard.expressions.linear import extract_linear_form
from steelyard.expressions.name_resolution import find_name
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.models.model import Model
from steelyard.objective.bound_objective import BoundObjective
from steelyard.scoring.classes import find_levels
lazy from steelyard.models.penalized_terms import build_equation_layout

MAX_DENSE_PARAMETERS = 100
_MAX_GROUPS = 100_000
_MIN_TYPO_SIMILARITY = 0.75


class SharedParameters(NamedTuple):
    """The arguments `by` and `shared_params`."""

    by: str
    names: Any


class ParameterGroups(FrozenDataclass):
    """The layout of a model's parameters. The members of each template parameter are consecutive."""

    template: Model  # the model with one value for each parameter
    columns: dict[str, str | None]  # by template parameter; None if it is shared
    levels: dict[str, list[str]]

    def get_stem(self, name: str) -> str:
        """Return `vmax` for `vmax[state]`."""
        stem, _bracket, subscript = name.removesuffix("]").partition("[")
        return stem if subscript.casefold() == (self.columns[name] or "[").casefold() else name

    @cached_property
    def members(self) -> dict[str, list[str]]:
        stems = {name: self.get_stem(name) for name in self.columns}
        return {
            name: [name] if column is None else [f"{stems[name]}[{level}]" for level in self.levels[column]]
            for name, column in self.columns.items()
        }

    @cached_property
    def sizes(self) -> Array:
        return np.array([len(names) for names in self.members.values()])

    @cached_property
    def first_indices(self) -> Array:
        return np.asarray(self.sizes.cumsum() - self.sizes)

    @cached_property
    def is_shared(self) -> Array:
        return np.array([column is None for column in self.columns.values()])

    @cached_property
    def indices(self) -> Array:
        """The index of each parameter, as groups × template parameters. There must be one grouping column."""
        return np.asarray(self.first_indices + np.outer(np.arange(self.sizes.max()), ~self.is_shared))

    @cached_property
    def blocks(self) -> dict[str, list[int]]:
        """The range of each grouped parameter, if the model is too large to have a tree for each member."""
        if self.sizes.sum() <= (MAX_LINEAR_PARAMETERS if self.template.linear_form else MAX_DENSE_PARAMETERS):
            return {}
        ranges = zip(self.columns.items(), self.first_indices.tolist(), self.sizes.tolist(), strict=True)
        return {
            self.get_stem(name) + BLOCK_SUFFIX: [start, start + size]
            for (name, column), start, size in ranges
            if column
        }

    def read_bounds(self, constraints: Sequence[str]) -> list[ConstraintRow]:
        """Return the constraints that bound one template parameter in all groups. With `blocks`, no other is valid."""
        rows = []
        for text in constraints:
            try:
                candidates = read_constraints([text], self.template.params, self.template.constraint_units)
            except InputError:
                candidates = []
            if candidates and all(len(row.coefficients) == 1 for row in candidates):
                rows += candidates
            elif self.blocks:
                raise InputError(
                    _(
                        "With more than {limit} parameters, a constraint must bound one of {names} in all groups, "
                        "and {text} does not. Rewrite it, or fit fewer groups.",
                        limit=MAX_DENSE_PARAMETERS,
                        names=format_list(map(self.get_stem, self.columns)),
                        text=text,
                    )
                )
        return rows


def find_group_columns(
    template: Model, table_columns: Sequence[str], shared: SharedParameters | None, *, checks_typos: bool
) -> dict[str, str | None]:
    """Return the grouping column of each parameter, or None if it has none."""
    columns: dict[str, str | None] = {}
    for name in template.params:
        subscript = name.removesuffix("]").partition("[")[2]
        is_label = bool(subscript) and not subscript.isdecimal()
        columns[name] = find_name(subscript, table_columns) if is_label else None
        may_be_typo = checks_typos and is_label and columns[name] is None
        if may_be_typo and (matches := get_close_matches(subscript, table_columns, 1, _MIN_TYPO_SIMILARITY)):
            raise InputError(
                _(
                    "In {name}, the subscript is not a column. Write {column} for one value per group, or list a "
                    "single parameter in params=.",
                    name=name,
                    column=matches[0],
                )
            )
    if shared is None:
        return columns
    names = [shared.names] if isinstance(shared.names, str) else shared.names
    if not isinstance(names, list | tuple | set):
        raise InputError(_('shared_params takes a list of names, such as ["top", "bottom"].'))
    if any(columns.values()) or template.is_formula:
        raise InputError(
            _(
                "shared_params needs an equation without subscripts. Otherwise use subscripts alone, as in a[{by}].",
                by=shared.by,
            )
        )
    for name in names:
        if name not in template.params:
            hint = suggest_choices(str(name), template.params)
            raise InputError(_("shared_params names {name}, which is not a parameter. {hint}", name=name, hint=hint))
    return {name: None if name in names else shared.by for name in template.params}


def expand_groups(
    template: Model, columns: Mapping[str, str | None], bound_objective: BoundObjective
) -> tuple[Model, ParameterGroups]:
    """Return the model in which each grouped parameter has a member for each level of its column."""
    distinct_columns = list(dict.fromkeys(filter(None, columns.values())))
    other_columns = template.request if bound_objective.options.get("missing") == "drop" else ColumnRequest()
    levels = find_levels(bound_objective, distinct_columns, other_columns, _MAX_GROUPS)
    groups = ParameterGroups(template, dict(columns), levels)
    params = tuple(member for names in groups.members.values() for member in names)
    if len(set(params)) < len(params):
        raise InputError(_("Two parameters of {text} would have the same name. Rename one.", text=template.text))
    penalty = bound_objective.objective.active_penalty
    if groups.blocks and len(levels) > 1:
        raise InputError(
            _(
                "With more than {limit} parameters, all subscripts must name the same column. Use one column, or "
                "fewer groups.",
                limit=MAX_DENSE_PARAMETERS,
            )
        )

    def copy_to_members(values: Mapping[str, Any]) -> dict[str, Any]:
        return {member: value for name, value in values.items() for member in groups.members.get(name, ())}

    predictor, units = _build_predictor(groups), template.constraint_units
    linear_form = None if groups.blocks else extract_linear_form(predictor, set(params))
    model = replace(
        template,
        params=params,
        predictors=(predictor,),
        linear_form=linear_form,
        levels=levels,
        param_units=copy_to_members(template.param_units),
        constraint_units=units and replace(units, parameter_units=copy_to_members(units.parameter_units)),
        columns=template.columns | {column: column for column in levels},
        curve=None,
        layout=build_equation_layout(params, linear_form, penalty) if linear_form and penalty else None,
        group_columns=groups.columns,
        blocks=groups.blocks,
    )
    return model, groups


def _build_predictor(groups: ParameterGroups) -> Node:
    tree = groups.template.predictors[0]
    tests = {column: [LabelTest(column, level) for level in levels] for column, levels in groups.levels.items()}
    grouped = {name: column for name, column in groups.columns.items() if column}

    def substitute_parameters(values: Mapping[str, Node]) -> Node:
        return replace_nodes(tree, lambda node: values.get(node.name) if isinstance(node, Parameter) else None)

    if groups.blocks:  # in the form of expressions/block_products.py
        return substitute_parameters(
            {
                name: make_product(Parameter(block), tests[column][0])
                for (name, column), block in zip(grouped.items(), groups.blocks, strict=True)
            }
        )
    if groups.template.linear_form or len(tests) > 1:
        return substitute_parameters(
            {
                name: make_sum(map(make_product, map(Parameter, groups.members[name]), tests[column], strict=True))
                for name, column in grouped.items()
            }
        )
    # With a copy of the curve for each group, second derivatives across groups are symbolically zero.
    (column_tests,) = tests.values()
    curves = (
        substitute_parameters({name: Parameter(groups.members[name][index]) for name in grouped})
        for index in range(len(column_tests))
    )
    return make_sum(make_call("where", test, curve, ZERO) for test, curve in zip(column_tests, curves, strict=True))
