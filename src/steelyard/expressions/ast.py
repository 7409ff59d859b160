"""Abstract syntax trees. The parser produces `Name` leaves, which name resolution binds to columns or parameters."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, slots=True)
class NumberLiteral:
    value: Fraction


@dataclass(frozen=True, slots=True)
class StringLiteral:
    text: str


@dataclass(frozen=True, slots=True)
class _NamedLeaf:
    name: str


class Name(_NamedLeaf):
    """An unresolved identifier."""

    __slots__ = ()


class Column(_NamedLeaf):
    """A numeric column."""

    __slots__ = ()


class Parameter(_NamedLeaf):
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class LabelTest:
    """1 where the categorical column `name` equals `label`, else 0."""

    name: str
    label: str


@dataclass(frozen=True, slots=True)
class LabelEquality:
    """1 where the categorical columns `name` and `other` are equal, else 0."""

    name: str
    other: str


@dataclass(frozen=True, slots=True)
class Call:
    """An operator or function application. "+" is variadic, so that a long sum is not a deep tree."""

    op: str
    args: tuple[Node, ...]


Node = NumberLiteral | StringLiteral | Name | Column | Parameter | LabelTest | LabelEquality | Call

ZERO = NumberLiteral(Fraction(0))
ONE = NumberLiteral(Fraction(1))
PI = Call("pi", ())
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# A higher precedence binds more tightly. "neg" is unary minus, and "a - b" is represented as "a + neg(b)".
PRECEDENCE = {
    "=": 1,
    "~": 1,
    "or": 2,
    "and": 3,
    "not": 4,
    **dict.fromkeys(COMPARISONS, 5),
    "+": 6,
    "*": 7,
    "/": 7,
    ":": 8,
    "neg": 9,
    "**": 10,
}


def make_call(op: str, *args: Node) -> Call:
    return Call(op, args)


def make_sum(terms: Iterable[Node]) -> Node:
    """Build a sum, omitting terms that are 0."""
    nonzero = tuple(term for term in terms if type(term) is not NumberLiteral or term != ZERO)
    if len(nonzero) > 1:
        return Call("+", nonzero)
    return nonzero[0] if nonzero else ZERO


def list_summands(tree: Node) -> tuple[Node, ...]:
    return tree.args if isinstance(tree, Call) and tree.op == "+" else (tree,)


def make_product(left: Node, right: Node) -> Node:
    """Build a product, simplifying factors of 0 and 1."""
    if type(left) is NumberLiteral or type(right) is NumberLiteral:
        if ZERO in (left, right):
            return ZERO
        if left == ONE:
            return right
        if right == ONE:
            return left
    return Call("*", (left, right))


def make_negation(node: Node) -> Node:
    """Build a negation, folding constants and double negation."""
    match node:
        case NumberLiteral(value):
            return NumberLiteral(-value)
        case Call("neg", (operand,)):
            return operand
    return make_call("neg", node)


def walk_nodes(node: Node) -> Iterator[Node]:
    """Yield every node in pre-order."""
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        if type(node) is Call:
            stack += node.args[::-1]


def is_constant(node: Node) -> bool:
    """Return whether every leaf is a number."""
    return all(isinstance(descendant, NumberLiteral | Call) for descendant in walk_nodes(node))


def list_names(node: Node, kind: type[Name | Column | Parameter] = Name) -> tuple[str, ...]:
    """Return the distinct names of the leaves of one kind, in order of appearance."""
    return tuple(dict.fromkeys(leaf.name for leaf in walk_nodes(node) if isinstance(leaf, kind)))


def list_columns(*trees: Node | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the numeric columns and of the categorical columns, in order of appearance."""
    numeric: dict[str, None] = {}
    categorical: dict[str, None] = {}
    for tree in trees:
        if tree is None:
            continue
        for node in walk_nodes(tree) if isinstance(tree, Call) else (tree,):
            if type(node) is Column:
                numeric[node.name] = None
            elif type(node) is LabelTest:
                categorical[node.name] = None
            elif type(node) is LabelEquality:
                categorical[node.name] = categorical[node.other] = None
    return tuple(numeric), tuple(categorical)


def list_categorical_columns(node: Node) -> tuple[str, ...]:
    """Return the names of the categorical columns."""
    return list_columns(node)[1]


def replace_nodes(node: Node, get_replacement: Callable[[Node], Node | None]) -> Node:
    """Rewrite a tree top-down. Where `get_replacement` returns None, keep the node and rewrite its arguments."""
    replacement = get_replacement(node)
    if replacement is not None:
        return replacement
    if isinstance(node, Call):
        return Call(node.op, tuple(replace_nodes(arg, get_replacement) for arg in node.args))
    return node
