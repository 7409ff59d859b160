"""Format a syntax tree as text that parses to an equivalent tree."""

from decimal import Decimal, localcontext
from fractions import Fraction

from steelyard.expressions.ast import PRECEDENCE, Call, LabelEquality, LabelTest, Node, NumberLiteral, StringLiteral
from steelyard.expressions.evaluate import SpecialForm
from steelyard.expressions.parser import is_plain_name

_ATOM_PRECEDENCE = 99
_LEFT_ASSOCIATIVE = ("*", "/", ":", "and", "or")
_DECIMAL_PRECISION = 450  # more digits than the parser accepts in a literal


def format_expression(node: Node, min_precedence: int = 0) -> str:
    """Format a tree, in parentheses if its operator's precedence is below `min_precedence`."""
    text, precedence = _format_node(node)
    return f"({text})" if precedence < min_precedence else text


def _format_node(node: Node) -> tuple[str, int]:
    """Return the text and the precedence of its outermost operator."""
    match node:
        case NumberLiteral(value):
            return _format_number(value)
        case StringLiteral(text):
            return _quote_string(text), _ATOM_PRECEDENCE
        case LabelTest(name, label):
            return f"{_quote_name(name)} == {_quote_string(label)}", PRECEDENCE["=="]
        case LabelEquality(name, other):
            return f"{_quote_name(name)} == {_quote_name(other)}", PRECEDENCE["=="]
        case Call(SpecialForm(), args):  # it changes only how its first argument is evaluated
            return _format_node(args[0])
        case Call("pi", ()):
            return "pi", _ATOM_PRECEDENCE
        case Call(op, args) if op not in PRECEDENCE:
            return f"{op}({', '.join(map(format_expression, args))})", _ATOM_PRECEDENCE
        case Call(op, args):
            return _format_operation(op, args), PRECEDENCE[op]
    return _quote_name(node.name), _ATOM_PRECEDENCE


def _quote_name(name: str) -> str:
    return name if is_plain_name(name) or name == "." else f"`{name}`"


def _quote_string(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'


def _format_number(value: Fraction) -> tuple[str, int]:
    with localcontext(prec=_DECIMAL_PRECISION):
        decimal = (Decimal(value.numerator) / value.denominator).normalize()
    if decimal != value:
        return str(value), PRECEDENCE["/"]
    notation = "f" if -7 < decimal.adjusted() < 16 else "e"
    return format(decimal, notation), (PRECEDENCE["neg"] if value < 0 else _ATOM_PRECEDENCE)


def _format_operation(op: str, args: tuple[Node, ...]) -> str:
    precedence = PRECEDENCE[op]
    if op in ("neg", "not"):
        return ("-" if op == "neg" else "not ") + format_expression(args[0], precedence)
    if op == "+":
        parts = [format_expression(args[0], precedence)]
        for term in args[1:]:
            if isinstance(term, Call) and term.op == "neg":
                parts += ["-", format_expression(term.args[0], precedence + 1)]
            else:
                parts += ["+", format_expression(term, precedence + 1)]
        return " ".join(parts)
    first = format_expression(args[0], precedence if op in _LEFT_ASSOCIATIVE else precedence + 1)
    separator = op if precedence >= PRECEDENCE["*"] else f" {op} "
    return separator.join([first, *(format_expression(arg, precedence + 1) for arg in args[1:])])
