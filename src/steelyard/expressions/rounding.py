"""The rounding error of evaluating a tree in float64, by running error analysis (Wilkinson 1963)."""

from typing import Any

import numpy as np

from steelyard.expressions.ast import Call, Node, NumberLiteral
from steelyard.expressions.date_parts import DATE_PART_LABELS
from steelyard.expressions.evaluate import FLOAT, PREDICATES, ColumnSource, evaluate
from steelyard.tolerances import EPS

_MAX_STABLE_EXPONENT = 8
# Finite differences need a step well above the rounding of the function itself.
_DIFFERENCE_STEP = 1024.0


def is_exact(node: Node) -> bool:
    """Whether floats evaluate the tree with no error. A condition is defined by its value in floats."""
    if isinstance(node, NumberLiteral):
        return node.value == float(node.value)
    if not isinstance(node, Call) or node.op in PREDICATES or node.op in DATE_PART_LABELS:
        return True
    return node.op in ("neg", "abs", "min", "max", "where") and all(map(is_exact, node.args))


def is_accurate(node: Node) -> bool:
    """Whether the relative error is a few roundings on any data: no rounded value is subtracted or amplified."""
    if not isinstance(node, Call) or node.op in PREDICATES:
        return True
    if node.op in ("*", "/", "neg", "abs", "sqrt", "min", "max", "where"):
        return all(map(is_accurate, node.args))
    if node.op == "**" and isinstance(exponent := node.args[1], NumberLiteral):
        return abs(exponent.value) <= _MAX_STABLE_EXPONENT and is_accurate(node.args[0])
    return len(node.args) <= 2 and all(map(is_exact, node.args))


def evaluate_with_error(node: Node, rows: ColumnSource) -> tuple[Any, Any]:
    """Return the value in floats, and a first-order bound on its absolute error."""
    if not isinstance(node, Call) or is_exact(node):
        value = evaluate(node, rows)
        return value, 0.0 if is_exact(node) else EPS / 2 * np.abs(value)
    arguments = [evaluate_with_error(argument, rows) for argument in node.args]
    if node.op == "+":
        value, error = arguments[0]
        for term, term_error in arguments[1:]:
            value = value + term
            error = error + term_error + EPS / 2 * np.abs(value)
        return value, error
    function, values = FLOAT.functions[node.op], [value for value, _error in arguments]
    value = function(*values)
    error = EPS * np.abs(value)
    if node.op == "*":  # A product with an indicator is exact.
        error = error * ((values[0] != 1) & (values[1] != 1))
    for index, (argument, argument_error) in enumerate(arguments):
        if np.any(argument_error):
            moved = function(*values[:index], argument + _DIFFERENCE_STEP * argument_error, *values[index + 1 :])
            error = error + np.abs(moved - value) / _DIFFERENCE_STEP
    return value, np.fmin(error, np.inf)  # replaces NaN
