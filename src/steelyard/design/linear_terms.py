"""The terms of a bound predictor that are a number times a column, which one product then evaluates."""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.terms import Design
from steelyard.expressions.ast import Call, Column, Node, NumberLiteral, list_summands, make_sum

_MIN_TERMS = 3  # Fewer are evaluated as fast one at a time.


class LinearTerms(NamedTuple):
    design: Design  # whose offset holds the other terms
    coefficients: Array

    def multiply(self, block: Block) -> Array:
        """Return the predictor less its offset."""
        return self.design.build_matrix(block, use_jit=True).matvec(self.coefficients)


def split_linear_terms(tree: Node) -> LinearTerms | None:
    """Return None if `tree` has too few such terms."""
    columns, coefficients, other_terms = list[Node](), list[float](), list[Node]()
    for term in list_summands(tree):
        match term:
            case Call("*", (NumberLiteral(value), Column() as column)):
                columns.append(column)
                coefficients.append(float(value))
            case _:
                other_terms.append(term)
    if len(columns) < _MIN_TERMS:
        return None
    return LinearTerms(Design(tuple(columns), make_sum(other_terms)), np.array(coefficients))
