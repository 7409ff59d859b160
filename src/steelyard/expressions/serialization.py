"""Convert resolved trees to and from the JSON of saved results."""

import re
from fractions import Fraction
from typing import Any

from steelyard.errors import InputError
from steelyard.expressions.ast import (
    COMPARISONS,
    Call,
    Column,
    LabelEquality,
    LabelTest,
    Node,
    NumberLiteral,
    Parameter,
)
from steelyard.expressions.evaluate import FLOAT, PREDICATES
from steelyard.expressions.parser import MAX_DEPTH
from steelyard.i18n import _

_LEAF_CLASSES: dict[str, Any] = {"column": Column, "parameter": Parameter, "is": LabelTest, "same": LabelEquality}
_LEAF_TAGS = {leaf_class: tag for tag, leaf_class in _LEAF_CLASSES.items()}
_ARITIES = {"pi": 0, "where": 3, **dict.fromkeys(("*", "/", "**", "or", *COMPARISONS), 2)}  # 1 if not listed
_VARIADIC_OPERATORS = ("+", "and", "min", "max")
_FRACTION_PATTERN = r"-?\d{1,4000}(/[1-9]\d{0,4000})?"


def encode_tree(node: Node) -> Any:
    """Encode a number as the text of a fraction, and any other node as a list that starts with its tag or operator."""
    if isinstance(node, NumberLiteral):
        return str(node.value)
    if isinstance(node, Call):
        return [node.op, *map(encode_tree, node.args)]
    return [_LEAF_TAGS[type(node)], *(getattr(node, field) for field in node.__match_args__)]


def decode_tree(value: Any, depth: int = 0) -> Node:
    """Decode a tree from untrusted JSON. Raise `InputError` unless it is well formed."""
    match value:
        case str() if re.fullmatch(_FRACTION_PATTERN, value) and abs(Fraction(value)) < 2**1024:
            return NumberLiteral(Fraction(value))
        case [str(tag), *fields] if tag in _LEAF_CLASSES:
            leaf_class = _LEAF_CLASSES[tag]
            if len(fields) == len(leaf_class.__match_args__) and all(isinstance(field, str) for field in fields):
                leaf: Node = leaf_class(*fields)
                return leaf
        case [str(op), *args] if (op in FLOAT.functions or op in PREDICATES) and depth < 2 * MAX_DEPTH:
            if len(args) == _ARITIES.get(op, 1) or (op in _VARIADIC_OPERATORS and args):
                return Call(op, tuple(decode_tree(arg, depth + 1) for arg in args))
    raise InputError(_("The model in this saved result is damaged: an expression is malformed. Fit the model again."))
