"""A fitted model as an equation, with the estimates in place of the parameters."""

from fractions import Fraction

from steelyard.expressions.ast import Call, Node, NumberLiteral, Parameter, make_call, make_negation, replace_nodes
from steelyard.expressions.printer import format_expression
from steelyard.expressions.serialization import decode_tree
from steelyard.results.fit import Fit

_MAX_EQUATION_LENGTH = 160


def format_equation(fit: Fit) -> str | None:
    """Return None if the equation is long, or if six digits of the estimates would not reproduce the fit."""
    params = (fit.exact or fit).params
    if not params or fit.centered or fit.precise_params or fit.model.classes:
        return None

    def substitute_estimate(node: Node) -> Node | None:
        if not isinstance(node, Parameter) or node.name not in params:
            return None
        value = params[node.name]
        if isinstance(value, Fraction) and value.denominator > 1:  # the printer would show 1/2 as 0.5
            return make_call("/", NumberLiteral(Fraction(value.numerator)), NumberLiteral(Fraction(value.denominator)))
        return NumberLiteral(value if isinstance(value, Fraction) else Fraction(f"{value:.6g}"))

    left = format_expression(decode_tree(fit.model.outcome))
    right = format_expression(_fold_signs(replace_nodes(decode_tree(fit.model.predictors[0]), substitute_estimate)))
    if fit.model.link:
        left = f"{fit.model.link}({left})"
    equation = f"{left} = {right}"
    return equation if len(equation) <= _MAX_EQUATION_LENGTH else None


def _fold_signs(node: Node) -> Node:
    """Return an equal tree that prints with no double sign, as in a + -2*x or --3."""
    if not isinstance(node, Call):
        return node
    args = [*map(_fold_signs, node.args)]
    if node.op == "neg":
        return _remove_leading_minus(args[0]) or Call("neg", tuple(args))
    if node.op == "+":
        args[1:] = (Call("neg", (rest,)) if (rest := _remove_leading_minus(arg)) else arg for arg in args[1:])
    return Call(node.op, tuple(args))


def _remove_leading_minus(node: Node) -> Node | None:
    """Return the negation of `node` if its text starts with a minus sign that applies to all of it."""
    match node:
        case NumberLiteral(value) if value < 0:
            return make_negation(node)
        case Call("neg", (operand,)):
            return operand
        case Call("*" | "/" as op, (first, *others)) if (positive := _remove_leading_minus(first)) is not None:
            return Call(op, (positive, *others))
    return None
