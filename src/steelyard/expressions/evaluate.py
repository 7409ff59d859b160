"""Evaluate a resolved tree on a block of rows, in any arithmetic."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from steelyard.expressions.ast import Call, Column, LabelEquality, LabelTest, Node, NumberLiteral, Parameter
from steelyard.expressions.date_parts import compute_month, compute_weekday

Function = Callable[..., Any]


class ColumnSource(Protocol):
    @property
    def numbers(self) -> Mapping[str, Any]: ...

    @property
    def labels(self) -> Mapping[str, Any]: ...


class Arithmetic(NamedTuple):
    number: Callable[[Fraction], Any]
    functions: Mapping[str, Function]


class SpecialForm(str):
    """An operator that evaluates its own arguments. Only the product makes one: it cannot be typed or saved."""

    def evaluate(self, arguments: tuple[Node, ...], rows: ColumnSource, arithmetic: Arithmetic) -> Any:
        raise NotImplementedError


def _make_variadic(function: Function) -> Function:
    return lambda *args: reduce(function, args)


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    selected: Any = np.where(condition != 0, if_true, if_false)
    return selected[()]


def _raise_to_power(base: Any, exponent: Any) -> Any:
    return base * base if np.ndim(exponent) == 0 and exponent == 2 else np.power(base, exponent)


def multiply_chain_factors(left: Any, right: Any) -> Any:
    """Multiply for the chain rule, where a zero factor gives zero even if the other is infinite or NaN."""
    value = left * right
    if not np.isnan(np.min(value, initial=0)):
        return value
    return np.where((left == 0) | (right == 0), 0.0, value)[()]


CHAIN = "∘"  # made by derivatives; it cannot be typed
FUNCTIONS: dict[str, Function] = {
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "arctan": np.arctan,
    "tanh": np.tanh,
    "min": _make_variadic(np.minimum),
    "max": _make_variadic(np.maximum),
    "where": _select,
    "weekday": compute_weekday,
    "month": compute_month,
}
OPERATORS: dict[str, Function] = {
    "+": _make_variadic(operator.add),
    "neg": operator.neg,
    "*": operator.mul,
    CHAIN: multiply_chain_factors,
    "/": operator.truediv,
    "**": _raise_to_power,
    "pi": lambda: np.float64(np.pi),
}
PREDICATES: dict[str, Function] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": _make_variadic(lambda left, right: np.logical_and(left != 0, right != 0)),
    "or": lambda left, right: np.logical_or(left != 0, right != 0),
    "not": lambda value: value == 0,
}

FLOAT = Arithmetic(lambda value: np.float64(value.numerator / value.denominator), FUNCTIONS | OPERATORS)
_TRUE, _FALSE = Fraction(1), Fraction(0)
_MIN_LOOKUP_TERMS = 5
_BOOLEAN_LABELS = {"true": "1", "false": "0"}


def evaluate(node: Node, rows: ColumnSource, params: Mapping[str, Any] = {}, arithmetic: Arithmetic = FLOAT) -> Any:
    """Return an array, or a scalar where no column is involved. It may be one of the block's own arrays."""
    if type(node) is Column:
        return rows.numbers[node.name]
    if type(node) is NumberLiteral:
        return arithmetic.number(node.value)
    if type(node) is Parameter:
        return params[node.name]
    if type(node) is Call:
        if isinstance(node.op, SpecialForm):
            return node.op.evaluate(node.args, rows, arithmetic)
        args: Iterator[Any] = (evaluate(arg, rows, params, arithmetic) for arg in node.args)
        if node.op == "+":  # one term at a time, since a wide model has thousands
            if arithmetic is FLOAT and len(node.args) >= _MIN_LOOKUP_TERMS:
                args = _evaluate_summands(node.args, rows, params)
            return reduce(arithmetic.functions["+"], args)
        if node.op not in PREDICATES:
            return arithmetic.functions[node.op](*args)
        is_true = PREDICATES[node.op](*args)
    elif type(node) is LabelTest:
        labels = rows.labels[node.name]
        is_true = labels.codes == (labels.levels.index(node.label) if node.label in labels.levels else -2)
    else:
        assert type(node) is LabelEquality, "trees are resolved before they are evaluated"
        is_true = _compare_labels(rows.labels[node.name], rows.labels[node.other])
    return np.where(is_true, arithmetic.number(_TRUE), arithmetic.number(_FALSE))[()]


def _evaluate_summands(terms: Sequence[Node], rows: ColumnSource, params: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the value of each term, except that consecutive effects of one category are one table lookup."""
    for name, run in groupby(terms, _find_effect_column):
        if name is None:
            yield from (evaluate(term, rows, params) for term in run)
            continue
        effects: defaultdict[str, float] = defaultdict(float)
        for coefficient, test in (cast("Any", term).args for term in run):
            effects[test.label] += FLOAT.number(coefficient.value)
        labels = rows.labels[name].compact_levels()
        yield np.array([*map(effects.__getitem__, labels.levels), 0.0]).take(labels.codes)


def _find_effect_column(term: Node) -> str | None:
    """Return the categorical column, if `term` is a number times the indicator of one of its levels."""
    match term:
        case Call("*", (NumberLiteral(), LabelTest(name))):
            return name
    return None


def _compare_labels(left: Any, right: Any) -> Any:
    """Compare two columns of categories row by row. True equals 1, and false equals 0."""
    shared_codes: dict[str, int] = {}
    code_by_level = {
        level: shared_codes.setdefault(_BOOLEAN_LABELS.get(level.lower(), level), len(shared_codes))
        for level in left.levels + right.levels
    }
    return left.recode(code_by_level) == right.recode(code_by_level)


def broadcast_to_rows(value: Any, row_count: int) -> Any:
    return value if (type(value) is np.ndarray and value.ndim) or np.ndim(value) else np.full(row_count, value)


class _EmptyColumnSource(NamedTuple):
    numbers: Mapping[str, Any] = {}
    labels: Mapping[str, Any] = {}


NO_ROWS = _EmptyColumnSource()
