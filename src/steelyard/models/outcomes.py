"""Relate the left side of a model, which may be a transform or a label test, to the column it is computed from."""

from collections.abc import Callable
from fractions import Fraction

from steelyard.errors import InputError
from steelyard.expressions.ast import (
    ONE,
    ZERO,
    Call,
    Column,
    LabelTest,
    Node,
    NumberLiteral,
    list_names,
    make_call,
    make_sum,
)
from steelyard.expressions.evaluate import PREDICATES
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _

_INVERSE_FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "log": lambda value: make_call("exp", value),
    "log2": lambda value: make_call("**", NumberLiteral(Fraction(2)), value),
    "log10": lambda value: make_call("**", NumberLiteral(Fraction(10)), value),
    "sqrt": lambda value: make_call("**", make_call("max", value, ZERO), NumberLiteral(Fraction(2))),
    "exp": lambda value: make_call("log", value),
    "log1p": lambda value: make_call("expm1", value),
    "expm1": lambda value: make_call("log1p", value),
    "neg": lambda value: make_call("neg", value),
}


def make_odds(probability: Node) -> Node:
    return make_call("/", probability, make_sum([ONE, make_call("neg", probability)]))


def get_scored_outcome(outcome: Node, positive: str | None) -> Node:
    """Return the outcome as `score` takes it: the column of labels, if the loss names the positive one."""
    return Column(outcome.name) if positive is not None and isinstance(outcome, LabelTest) else outcome


def is_transform(outcome: Node) -> bool:
    """Return whether the outcome is a function of one column. A condition, or a function of several, is not."""
    return isinstance(outcome, Call) and outcome.op not in PREDICATES and len(list_names(outcome, Column)) == 1


def invert_transform(outcome: Node, value: Node) -> Node:
    """Solve `outcome` = `value` for the outcome's column. Raise `InputError` if the transform has no known inverse."""
    if isinstance(outcome, Column):
        return value
    if isinstance(outcome, Call) and is_transform(outcome):
        if outcome == make_odds(Column(list_names(outcome, Column)[0])):
            return make_call("/", ONE, make_sum([ONE, make_call("/", ONE, value)]))
        variable_args = [arg for arg in outcome.args if list_names(arg, Column)]
        constants = [arg for arg in outcome.args if arg not in variable_args]
        match outcome.op, variable_args:
            case op, [operand] if op in _INVERSE_FUNCTIONS:
                return invert_transform(operand, _INVERSE_FUNCTIONS[op](value))
            case "+", [operand]:
                return invert_transform(operand, make_sum([value, make_call("neg", make_sum(constants))]))
            case "*", [operand]:
                return invert_transform(operand, make_call("/", value, constants[0]))
            case "/", [operand] if operand == outcome.args[0]:
                return invert_transform(operand, make_call("*", constants[0], value))
            case "/", [operand]:
                return invert_transform(operand, make_call("/", constants[0], value))
            case "**", [operand] if operand == outcome.args[0]:
                return invert_transform(operand, make_call("**", value, make_call("/", ONE, constants[0])))
    raise InputError(
        _(
            "The outcome {outcome} cannot be inverted to give predictions of one column. Store it in a column of its "
            "own, and fit that column.",
            outcome=format_expression(outcome),
        )
    )
