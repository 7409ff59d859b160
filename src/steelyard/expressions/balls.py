"""Evaluate a tree in arbitrary-precision ball arithmetic (Arb; Johansson 2017). It is slow, so it is a last resort."""

import operator
import threading
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from flint import arb, ctx, fmpq

from steelyard.expressions.ast import Call, Node, NumberLiteral
from steelyard.expressions.evaluate import CHAIN, ColumnSource, evaluate
from steelyard.expressions.rounding import is_exact
from steelyard.forking import hold_during_fork

_PRECISIONS = (192, 768, 3072)
_RATIONAL_PRECISION = 512
_precision_lock = threading.Lock()  # flint's working precision is global
hold_during_fork(_precision_lock)


def _power(base: Any, exponent: Any) -> Any:
    return base ** exponent.unique_fmpz() if exponent.is_integer() else base**exponent


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(arb, name) for name in ("exp", "log", "log1p", "expm1", "sqrt", "sin", "cos", "tan", "tanh")},
    "arctan": arb.atan,
    "log2": lambda value: value.log_base(2),
    "log10": lambda value: value.log_base(10),
    "abs": abs,
    "neg": operator.neg,
    "+": operator.add,
    "*": operator.mul,
    CHAIN: operator.mul,
    "/": operator.truediv,
    "**": _power,
    "min": arb.min,
    "max": arb.max,
}


def _map(function: Callable[..., Any], *arguments: Any) -> Any:
    return np.frompyfunc(function, len(arguments), 1)(*arguments)


def _evaluate(node: Node, rows: ColumnSource, indices: Any) -> Any:
    def evaluate_in_floats(tree: Node) -> Any:
        values = np.asarray(evaluate(tree, rows), dtype=np.float64)
        return values[indices] if values.ndim else np.full(len(indices), values)

    if isinstance(node, NumberLiteral):
        return np.full(1, arb(fmpq(node.value.numerator, node.value.denominator)), dtype=object)
    if not isinstance(node, Call) or is_exact(node):
        return _map(arb, evaluate_in_floats(node))
    if node.op == "pi":
        return np.full(1, arb.pi(), dtype=object)
    if node.op == "where":
        condition, *branches = node.args
        return np.where(evaluate_in_floats(condition) != 0, *(_evaluate(branch, rows, indices) for branch in branches))
    function = _FUNCTIONS[node.op]
    arguments = (_evaluate(argument, rows, indices) for argument in node.args)
    if len(node.args) == 1 and node.op not in ("+", "min", "max"):
        return _map(function, *arguments)
    return reduce(lambda left, right: _map(function, left, right), arguments)


def evaluate_to_tolerance(
    node: Node, rows: ColumnSource, indices: Any, relative: float, absolute: Any
) -> tuple[Any, Any]:
    """Return the values at `indices` as double-doubles, with errors below relative·|value| + absolute.

    A value that has no finite ball, as at the edge of a function's domain, is NaN.
    """
    high, low = np.zeros((2, len(indices)))
    pending, absolute = np.arange(len(indices)), np.broadcast_to(absolute, len(indices))
    for precision in _PRECISIONS:
        with _precision_lock, ctx.workprec(precision):
            balls = np.broadcast_to(_evaluate(node, rows, indices[pending]), len(pending))
            high[pending], radii = balls.astype(np.float64), _map(arb.rad, balls).astype(np.float64)
            low[pending] = (balls - high[pending].astype(object)).astype(np.float64)
        contains_zero = pending[np.abs(high[pending]) <= radii]
        high[contains_zero] = low[contains_zero] = 0
        high[pending[~np.isfinite(radii)]] = np.nan
        pending = pending[~(2 * radii <= relative * np.abs(high[pending]) + absolute[pending])]
        if not len(pending):
            break
    return high, low


def may_be_zero(node: Node, rows: ColumnSource, indices: Any) -> bool:
    """Whether every value at `indices` is 0 to about 57 digits of its terms, however small those are."""
    with _precision_lock, ctx.workprec(_PRECISIONS[0]):
        return all(ball.contains(0) for ball in _evaluate(node, rows, indices))


def evaluate_to_fractions(node: Node, rows: ColumnSource, row_count: int) -> Any:
    """Return the values as fractions: exact for a polynomial with binary coefficients, else good to 150 digits."""
    with _precision_lock, ctx.workprec(_RATIONAL_PRECISION):
        balls = _evaluate(node, rows, np.arange(row_count))
        return np.broadcast_to(_map(lambda ball: ball.mid().fmpq(), balls), row_count)
