"""Bind the names in a parsed expression to columns and parameters."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from typing import Any, Protocol
lazy from difflib import SequenceMatcher

from steelyard.errors import InputError, suggest_choices
from steelyard.expressions.ast import (
    PI,
    Call,
    Column,
    LabelEquality,
    LabelTest,
    Name,
    Node,
    NumberLiteral,
    Parameter,
    StringLiteral,
    list_names,
    make_call,
    replace_nodes,
    walk_nodes,
)
from steelyard.expressions.date_parts import DATE_PART_LABELS
from steelyard.expressions.evaluate import FUNCTIONS, OPERATORS, PREDICATES
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _, format_list, join_messages

MICROSECONDS_PER_DAY = 86_400_000_000
_MAX_SUSPECTS_COMPARED = 20
_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")
_NAME_WITH_OPERATOR = re.compile(r"\w\s*[-+*/^:(（]")
# What to write in place of a term of a formula that is used as a function, or of a function of R or patsy.
_FUNCTION_HINTS = {
    **dict.fromkeys(("C", "I", "factor", "offset", "spline"), _("It can only be a whole term of a formula, after ~.")),
    **dict.fromkeys(("bs", "ns", "cr", "s", "poly"), _("In a formula, write spline(x, 5) or x + x^2.")),
    **dict.fromkeys(("ln", "lg"), _("Write log for the natural logarithm, or log10 for base 10.")),
    "cbind": _("For counts of successes, write dead/total ~ x under log loss, with total as frequency weights."),
}


class TableSchema(Protocol):
    """What name resolution needs to know about a table."""

    @property
    def column_names(self) -> Sequence[str]: ...

    @property
    def matrices(self) -> Mapping[str, Sequence[str]]: ...

    def get_column_kind(self, name: str) -> str: ...

    def suggest_column(self, name: str) -> str: ...


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip()


@lru_cache(maxsize=1 << 14)
def _casefold_name(name: str) -> str:
    return _normalise_name(name).casefold()


def find_name(name: str, names: Collection[str]) -> str | None:
    """Return the exact match or else the only name that differs just in case, width or surrounding whitespace."""
    if name in names:
        return name
    key = _casefold_name(name)
    matches = [candidate for candidate in names if _casefold_name(candidate) == key]
    if len(matches) > 1:
        raise InputError(
            _("{name} could be any of the columns {names}. Spell it exactly.", name=name, names=format_list(matches))
        )
    return matches[0] if matches else None


def resolve_column(name: str, schema: TableSchema) -> str:
    """Return the column that `name` matches, with or without backticks. Raise `InputError` if there is none."""
    if not isinstance(name, str):
        raise InputError(_("A column name must be a string, not {type}.", type=type(name).__name__))
    column = find_name(name, schema.column_names) or find_name(name.strip("`"), schema.column_names)
    if column is not None:
        return column
    if name in getattr(schema, "derived_names", ()):  # the groups of a `by`, which a saved prediction may test
        return name
    if name in schema.matrices:
        raise InputError(_("{name} is a block of columns. Name one of them, such as {name}[0].", name=name))
    raise InputError(_("There is no column {name}. {hint}", name=name, hint=schema.suggest_column(name)))


def resolve_input(name: str, schema: TableSchema) -> str:
    """As `resolve_column`, for a name in a saved result, which may be that of a block that was read whole."""
    return name if name in schema.matrices else resolve_column(name, schema)


def read_expression(text: str, schema: TableSchema, params: Collection[str] = ()) -> Node:
    """Parse and resolve text whose names are columns or `params`. A whole column name needs no backticks."""
    if isinstance(text, str) and text not in params and (column := find_name(text, schema.column_names)):
        return Column(column)
    with suggest_backticks(text, schema):
        return resolve_names(parse_expression(text), schema, params)


@contextmanager
def suggest_backticks(text: object, schema: TableSchema) -> Iterator[None]:
    """Extend an `InputError` if `text` has an unquoted column name that parses as an expression, such as Dose (mg)."""
    try:
        yield
    except InputError as error:
        unquoted = _QUOTED.sub("", text) if isinstance(text, str) else ""
        names = [name for name in schema.column_names if name in unquoted and _NAME_WITH_OPERATOR.search(name)]
        if names:
            hint = _("To use the column {name}, write it in backticks: `{name}`.", name=max(names, key=len))
            error.text = join_messages([error.text, hint])
        raise


def split_column_names(names: Any, schema: TableSchema) -> list[str]:
    """Return a list of column names, in which a comma separates two unless it is part of a column's name."""
    columns: list[str] = []
    for name in names if isinstance(names, list | tuple) else [names]:
        is_list = isinstance(name, str) and "`" not in name and not find_name(name, schema.column_names)
        columns += map(str.strip, re.split("[,，]", name)) if is_list else [name]
    return columns


def resolve_names(tree: Node, schema: TableSchema, params: Collection[str] = ()) -> Node:
    """Bind each name to a parameter or a column, convert comparisons with strings, and check function calls."""

    def resolve(node: Node) -> Node | None:
        match node:
            case Name(name) if name in params:
                return Parameter(name)
            case Name("pi") if "pi" not in schema.column_names:
                return PI
            case Name(name):
                return Column(resolve_column(name, schema))
            case Call("==" | "!=" as op, (left, right)):
                if test := _resolve_category_test(left, right, schema, params):
                    return test if op == "==" else make_call("not", test)
            case Call("<" | "<=" | ">" | ">=" as op, operands) if any(
                isinstance(arg, StringLiteral) for arg in operands
            ):
                return Call(op, tuple(_resolve_date(operand, schema) for operand in operands))
            case StringLiteral(text):
                raise InputError(
                    _(
                        'Quoted text can only be compared with a column, as in g == "{text}". Put a column\'s name in '
                        "backticks, not quotes.",
                        text=text,
                    )
                )
            case Call(op, (argument,)) if op in DATE_PART_LABELS:
                is_column = isinstance(argument, Name | Column) and argument.name not in params
                if not is_column or schema.get_column_kind(resolve_column(argument.name, schema)) != "date":  # type: ignore[union-attr]
                    raise InputError(
                        _("In {text}, {name} takes one column of dates.", text=format_expression(node), name=op)
                    )
            case Call():
                _check_call(node)
        return None

    return replace_nodes(tree, resolve)


def _resolve_category_test(left: Node, right: Node, schema: TableSchema, params: Collection[str]) -> Node | None:
    match left, right:
        case (Name(name), StringLiteral(label)) | (StringLiteral(label), Name(name)):
            return LabelTest(resolve_column(name, schema), label)
        case Name(name), Name(other) if {name, other}.isdisjoint({*params, "pi"}):
            columns = resolve_column(name, schema), resolve_column(other, schema)
            if "text" in map(schema.get_column_kind, columns):
                return LabelEquality(*columns)
    return None


def _resolve_date(node: Node, schema: TableSchema) -> Node:
    """Resolve an operand of a date comparison: a date column, or an ISO 8601 string as days since the Unix epoch."""
    if isinstance(node, StringLiteral):
        return NumberLiteral(_parse_date(node.text))
    if isinstance(node, Name):
        column = resolve_column(node.name, schema)
        if schema.get_column_kind(column) == "date":
            return Column(column)
    raise InputError(
        _(
            "{text} is not a column of dates, so it cannot be earlier or later than quoted text.",
            text=format_expression(node),
        )
    )


def _parse_date(text: str) -> Fraction:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            _(
                'Cannot parse "{text}" as a date, and other strings have no order. Write a date as "2026-03-04", and '
                "a number without quotes.",
                text=text,
            )
        ) from None
    since_epoch = timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return Fraction(since_epoch // timedelta(microseconds=1), MICROSECONDS_PER_DAY)


def _check_call(node: Call) -> None:
    if node.op in OPERATORS or node.op in PREDICATES:
        return
    if node.op in ("=", "~", ":"):
        raise InputError(
            _(
                "{sign} cannot be used inside {text}. To compare two values, write ==.",
                sign=node.op,
                text=format_expression(node),
            )
        )
    if node.op not in FUNCTIONS:
        hint = _FUNCTION_HINTS.get(node.op) or suggest_choices(node.op, FUNCTIONS)
        raise InputError(_("There is no function {name}. {hint}", name=node.op, hint=hint))
    arity = 3 if node.op == "where" else 1
    if node.op in ("min", "max"):
        arity = max(2, len(node.args))
    if len(node.args) != arity:
        raise InputError(
            _("In {text}, {name} needs {count} argument(s).", text=format_expression(node), name=node.op, count=arity)
        )


def find_parameters(left: Node, right: Node, schema: TableSchema, params: Sequence[str] | None) -> tuple[str, ...]:
    """Return the parameters of an equation: `params` if given, else the names that match no column, in order."""
    right_names = [name for name in list_names(right) if name != "pi"]
    if params is not None:
        return _validate_parameters(params, right_names)
    all_names = [*list_names(left), *right_names]
    exact_columns = set(map(_normalise_name, schema.column_names))
    casefolded_columns = set(map(_casefold_name, schema.column_names))
    has_exact_match = any(_normalise_name(name) in exact_columns for name in all_names)

    def is_column(name: str) -> bool:
        if _normalise_name(name) in exact_columns or name in schema.matrices:
            return True
        # In y = a*x + b on the columns x, y and B, b is a parameter.
        if len(name) == 1 and has_exact_match:
            return False
        return _casefold_name(name) in casefolded_columns

    free_names = tuple(name for name in right_names if not is_column(name))
    _check_mistyped_columns(right, free_names, schema, all_names)
    return free_names


def _validate_parameters(params: Sequence[str], model_names: list[str]) -> tuple[str, ...]:
    if not isinstance(params, Collection) or not all(isinstance(name, str) for name in params):
        raise InputError(_('params takes a list of names, such as ["a", "b"].'))
    for name in params:
        if name not in model_names:
            raise InputError(
                _(
                    "The parameter {name} is not in the model. {hint}",
                    name=name,
                    hint=suggest_choices(name, model_names),
                )
            )
    return tuple(dict.fromkeys(params))


def _check_mistyped_columns(
    right: Node, free_names: tuple[str, ...], schema: TableSchema, all_names: list[str]
) -> None:
    """Reject free names that are structurally unidentifiable, since one of them is probably a mistyped column."""
    suspects = _find_inseparable_factors(right, free_names)
    has_column = bool(set(list_names(right)) - {*free_names, "pi"})
    if not suspects and not has_column and len(free_names) > 1:
        suspects = free_names
    if not suspects:
        return
    used_columns = {find_name(name, schema.column_names) for name in set(all_names) - set(free_names)}
    unused_columns = [name for name in schema.column_names if name not in used_columns]

    def measure_similarity(name: str) -> float:
        key = _casefold_name(name)
        return max(SequenceMatcher(None, key, _casefold_name(column)).ratio() for column in unused_columns)

    hint: str = ""
    if unused_columns:
        hint = suggest_choices(max(suspects[:_MAX_SUSPECTS_COMPARED], key=measure_similarity), unused_columns)
    raise InputError(
        _(
            "{names} are not columns, and the data cannot tell them apart as parameters, so one is probably a "
            "mistyped column. {hint} If they are all parameters, list them in params=.",
            names=format_list(suspects),
            hint=hint,
        )
    )


def _find_inseparable_factors(tree: Node, free_names: tuple[str, ...]) -> tuple[str, ...]:
    """Return a group of free names that occur only as factors of the same products, or () if there is none."""
    product_indices: dict[str, list[int]] = {name: [] for name in free_names}
    non_factors: set[str] = set()
    visited: set[int] = set()
    for index, node in enumerate(walk_nodes(tree)):
        if not isinstance(node, Call) or id(node) in visited:
            continue
        if node.op not in ("*", "/"):
            non_factors.update(arg.name for arg in node.args if isinstance(arg, Name))
            continue
        for factor in _flatten_product(node, visited):
            if isinstance(factor, Name) and factor.name in product_indices:
                product_indices[factor.name].append(index)
    groups: dict[tuple[int, ...], list[str]] = {}
    for name, indices in product_indices.items():
        if name not in non_factors:
            groups.setdefault(tuple(indices), []).append(name)
    return next((tuple(names) for names in groups.values() if len(names) > 1), ())


def _flatten_product(node: Node, visited: set[int]) -> list[Node]:
    """Return the factors of nested products, quotients and negations, and add the ids of those nodes to `visited`."""
    if not isinstance(node, Call) or node.op not in ("*", "/", "neg"):
        return [node]
    visited.add(id(node))
    return [factor for arg in node.args for factor in _flatten_product(arg, visited)]
