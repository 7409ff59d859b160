"""Symbolic differentiation.

The chain rule multiplies with the CHAIN operator, for which 0 times any value is 0. A saturated function, such as
x**a at x = 0 or 1/(1 + exp(t)) where exp overflows, therefore has the derivative 0 and not NaN.
"""

from fractions import Fraction

from steelyard.expressions.ast import (
    ONE,
    ZERO,
    Call,
    Node,
    NumberLiteral,
    Parameter,
    make_call,
    make_negation,
    make_product,
    make_sum,
)
from steelyard.expressions.date_parts import DATE_PART_LABELS
from steelyard.expressions.evaluate import CHAIN, PREDICATES

_MINUS_ONE = NumberLiteral(Fraction(-1))
_TWO = NumberLiteral(Fraction(2))
_TEN = NumberLiteral(Fraction(10))


def differentiate_tree(tree: Node, variable: str | Node) -> Node:
    """Differentiate with respect to a parameter's name, or to a leaf such as a column. At a kink, take one side."""
    leaf = Parameter(variable) if isinstance(variable, str) else variable
    cache: dict[int, Node] = {}  # by identity, since the tree of a derivative shares its subtrees

    def visit(node: Node) -> Node:
        if not isinstance(node, Call):
            return ONE if node == leaf else ZERO
        if id(node) not in cache:
            is_piecewise_constant = node.op in PREDICATES or node.op in DATE_PART_LABELS
            arg_derivatives = [] if is_piecewise_constant else [visit(arg) for arg in node.args]
            is_constant = all(arg_derivative == ZERO for arg_derivative in arg_derivatives)
            cache[id(node)] = ZERO if is_constant else _apply_chain_rule(node, arg_derivatives)
        return cache[id(node)]

    return visit(tree)


def _multiply(left: Node, right: Node) -> Node:
    if isinstance(left, NumberLiteral) and isinstance(right, NumberLiteral):
        return NumberLiteral(left.value * right.value)
    # A sign that moves outwards cancels, or joins a sum, and then costs no operation.
    for factor, other in ((left, right), (right, left)):
        if factor == _MINUS_ONE or (isinstance(factor, Call) and factor.op == "neg"):
            positive = make_negation(factor)
            return make_negation(_multiply(positive, other) if factor is left else _multiply(other, positive))
    if isinstance(left, NumberLiteral) or isinstance(right, NumberLiteral):
        return make_product(left, right)
    return make_call(CHAIN, left, right)


def _make_reciprocal(node: Node) -> Node:
    return make_call("/", ONE, node)


def _apply_chain_rule(node: Call, arg_derivatives: list[Node]) -> Node:
    match node.op:
        case "+":
            return make_sum(arg_derivatives)
        case "neg":
            return make_negation(arg_derivatives[0])
        case "where":
            return make_call("where", node.args[0], *arg_derivatives[1:])
        case "min" | "max":  # the derivative of the first argument that attains the extremum
            selected = arg_derivatives[-1]
            for index in reversed(range(len(node.args) - 1)):
                selected = make_call("where", make_call("==", node.args[index], node), arg_derivatives[index], selected)
            return selected
    return make_sum(
        _multiply(_get_partial_derivative(node, index), arg_derivative)
        for index, arg_derivative in enumerate(arg_derivatives)
        if arg_derivative != ZERO
    )


def _get_partial_derivative(node: Call, index: int) -> Node:
    """Return the derivative of an operation with respect to its argument at `index`."""
    first, last = node.args[0], node.args[-1]
    match node.op:
        case op if op in ("*", CHAIN):
            return node.args[1 - index]
        case "/" if index == 0:
            return _make_reciprocal(last)
        case "/":
            return make_negation(make_call("/", node, last))
        case "**" if index == 0:
            exponent = (
                NumberLiteral(last.value - 1)
                if isinstance(last, NumberLiteral)
                else make_sum([last, make_negation(ONE)])
            )
            return _multiply(last, first if exponent == ONE else make_call("**", first, exponent))
        case "**":
            return _multiply(node, make_call("log", first))
        case "exp":
            return node
        case "log":
            return _make_reciprocal(first)
        case "expm1":
            return make_call("exp", first)
        case "log1p":
            return _make_reciprocal(make_sum([ONE, first]))
        case "log2":
            return _make_reciprocal(make_product(first, make_call("log", _TWO)))
        case "log10":
            return _make_reciprocal(make_product(first, make_call("log", _TEN)))
        case "sqrt":
            return _make_reciprocal(make_product(_TWO, node))
        case "abs":
            return make_call("where", make_call("<", first, ZERO), make_negation(ONE), ONE)
        case "sin":
            return make_call("cos", first)
        case "cos":
            return make_negation(make_call("sin", first))
        case "tan":
            return make_sum([ONE, make_product(node, node)])
        case "tanh":
            return make_sum([ONE, make_negation(make_product(node, node))])
        case "arctan":
            return _make_reciprocal(make_sum([ONE, make_product(first, first)]))
    raise AssertionError(f"no derivative rule for {node.op}")
