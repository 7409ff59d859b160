"""Find the rows on which an operation of a tree underflows or overflows in float64.

The processor's exception flags show at no cost that none does. Otherwise the tree is evaluated again with each such
result perturbed, as in stochastic arithmetic, which shows whether later operations amplify its error.
"""

import sys
from functools import partial
from typing import Any

import numpy as np

from steelyard.expressions.ast import Call, Node, walk_nodes
from steelyard.expressions.evaluate import FLOAT, Arithmetic, ColumnSource, SpecialForm, evaluate
from steelyard.tolerances import EPS, UNDERFLOW_BOUND
lazy from steelyard.expressions import balls

_SMALLEST_SUBNORMAL = np.finfo(np.float64).smallest_subnormal
_UNDERFLOWING_OPERATORS = ("*", "/", "**", "exp")
_PERTURBATION_RANGE = 2.0**10, 2.0**20  # Each operation draws its own factor, so that two perturbations do not cancel.


def _evaluate_perturbed(tree: Node, rows: ColumnSource) -> Any:
    """Move each result that underflows away from 0, and make each one that overflows finite."""
    generator = np.random.default_rng(0)

    def apply_operator(operator: str, *arguments: Any) -> Any:
        value, factor = FLOAT.functions[operator](*arguments), generator.uniform(*_PERTURBATION_RANGE)
        if operator in _UNDERFLOWING_OPERATORS:
            has_underflow = (np.abs(value) < sys.float_info.min) & (arguments[0] != 0) & (arguments[-1] != 0)
            value = np.where(has_underflow, value + np.copysign(factor * _SMALLEST_SUBNORMAL, value), value)
        return np.where(np.isinf(value), np.copysign(sys.float_info.max / factor, value), value)

    functions = {operator: partial(apply_operator, operator) for operator in FLOAT.functions}
    return evaluate(tree, rows, arithmetic=Arithmetic(FLOAT.number, functions))


def _evaluate_and_check(tree: Node, rows: ColumnSource, max_error: float) -> tuple[Any, Any]:
    """Return the results of `evaluate_without_underflow` and `find_underflows`."""
    exceptions = list[str]()
    with np.errstate(under="call", over="call", call=lambda name, _flags: exceptions.append(name)):
        values = evaluate(tree, rows)
    if not (exceptions and np.ndim(values)) or any(
        isinstance(node, Call) and isinstance(node.op, SpecialForm) for node in walk_nodes(tree)
    ):
        return values, np.False_
    with np.errstate(all="ignore"):
        errors = np.abs(_evaluate_perturbed(tree, rows) - values)
        if len(indices := np.flatnonzero(~(errors <= EPS * np.abs(values) + max_error) & np.isfinite(values))):
            precise = balls.evaluate_to_tolerance(tree, rows, indices, EPS, 0.0)[0]
            values[indices] = np.where(np.isnan(precise), values[indices], precise)
    return values, (errors != 0) & (np.abs(values) < UNDERFLOW_BOUND)


def evaluate_without_underflow(tree: Node, rows: ColumnSource, max_error: float = UNDERFLOW_BOUND) -> Any:
    """Evaluate `tree`, so that leaving the range of floats changes no finite value by more than `max_error`.

    Rows on which a later operation amplifies the error, as the last factor of x·z·v can, take ball arithmetic.
    """
    return _evaluate_and_check(tree, rows, max_error)[0]


def find_underflows(tree: Node, rows: ColumnSource) -> Any:
    """Return a mask of the rows whose value is inexact and below UNDERFLOW_BOUND, or a scalar False if none can be."""
    return _evaluate_and_check(tree, rows, UNDERFLOW_BOUND)[1]
