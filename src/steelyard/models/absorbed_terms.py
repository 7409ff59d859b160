"""Read the categories after the bar of a formula, as in `y ~ x | person + firm`."""

import re
from collections.abc import Iterable, Mapping, Sequence

from steelyard.errors import InputError
from steelyard.expressions.ast import COMPARISONS, Call, Column, Name, Node, list_summands
from steelyard.expressions.contrasts import build_design_columns
from steelyard.expressions.formula import Formula
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.scoring.group_column import add_group_column

_QUOTED_OR_BRACKETED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[(（][^()（）`"']*[)）]""")
_SUPPORTED_LOSSES = ("squared", "poisson", "log")


def split_absorbed(text: str, right: Node, bound_objective: BoundObjective) -> tuple[Node, tuple[str, ...]]:
    """Return the right side of a formula without its absorbed categories, and their columns."""
    if not (isinstance(right, Call) and right.op == "or" and _has_outer_bar(text)):
        return right, ()
    terms, categories = right.args
    if isinstance(categories, Call) and categories.op in (*COMPARISONS, "and", "not"):  # a test, as in x < 1 | x > 2
        return right, ()
    if isinstance(terms, Call) and terms.op == "or" and _has_outer_bar(re.sub(r"[|｜](?=[^|｜]*$)", "", text)):
        raise InputError(
            _("A formula takes one bar. Join the absorbed categories with +, as in y ~ x | person + firm.")
        )
    summands = list_summands(categories)
    interactions = [[resolve_column(name, bound_objective.table) for name in _list_factors(node)] for node in summands]
    names: dict[frozenset[str], str] = {}  # a:b and b:a are one category
    for columns in interactions:
        if frozenset(columns) not in names:
            names[frozenset(columns)] = _add_category(list(dict.fromkeys(columns)), bound_objective)
    objective, loss = bound_objective.objective, bound_objective.loss
    aggregator = objective.aggregator
    check_absorbed_options(
        {
            f"loss={loss.name}": loss.name not in _SUPPORTED_LOSSES,
            f"aggregate={objective.aggregate}": not (aggregator.is_additive or aggregator.is_ratio),
            "penalty": objective.active_penalty,
        }
    )
    return terms, tuple(names.values())


def _add_category(columns: Sequence[str], bound_objective: BoundObjective) -> str:
    """Return the name of a column, or that of the label column that is derived for an interaction."""
    if len(columns) == 1:
        return columns[0]
    name = ":".join(format_expression(Column(column)) for column in columns)
    if find_name(name, bound_objective.table.column_names):  # a column of the data has that name
        name = ":".join(f"`{column}`" for column in columns)
    return add_group_column(bound_objective, name)


def restore_categories(bound_objective: BoundObjective, names: Iterable[str]) -> list[str]:
    """Return the column of each absorbed category in another table, and derive those of the interactions."""
    return [add_group_column(bound_objective, name) for name in names]


def build_regressor_columns(formula: Formula, levels: Mapping[str, Sequence[str]]) -> dict[str, Node]:
    """Return each parameter's column. The absorbed categories always span the intercept."""
    columns = build_design_columns(formula._replace(terms=[(), *filter(None, formula.terms)]), levels)
    del columns["Intercept"]
    return columns


def check_absorbed_options(options: Mapping[str, object]) -> None:
    """Raise `InputError` for the first of the unsupported `options` whose value is true."""
    for feature, value in options.items():
        if value:
            raise build_absorbed_error(feature)


def build_absorbed_error(feature: str) -> InputError:
    return InputError(
        _(
            "Absorbed categories need squared, poisson or two-class log loss, and cannot be combined with {feature}. "
            "Write each category as a term, as in y ~ x + C(g).",
            feature=feature,
        )
    )


def _has_outer_bar(text: str) -> bool:
    """In brackets, as in (1 | g), a bar is the notation of random effects."""
    count = 1
    while count:
        text, count = _QUOTED_OR_BRACKETED.subn("", text)
    return "|" in text or "｜" in text


def _list_factors(node: Node) -> list[str]:
    match node:
        case Name(name) | Call("C" | "factor", (Name(name),)) if name != ".":
            return [name]
        case Call(":", factors):
            return [name for factor in factors for name in _list_factors(factor)]
    raise InputError(
        _(
            "After the bar, {text} is not a column, or an interaction such as state:year. Add it to the data as a "
            "column, or move it before the bar.",
            text=format_expression(node),
        )
    )
