"""Expand a tree into a polynomial about an origin, with exact coefficients."""

from collections.abc import Mapping
from fractions import Fraction

from steelyard.expressions.ast import Call, Column, Node, NumberLiteral
from steelyard.expressions.evaluate import CHAIN

type Monomial = tuple[int, ...]  # sorted indices of atoms, with repeats for powers
type Polynomial = dict[Monomial, Fraction]

_MAX_DEGREE = 32
_MAX_PRODUCT_TERMS = 4096


class PolynomialExpansion:
    """A tree as a polynomial in atoms: columns less their origins, and the subtrees that are not polynomials."""

    def __init__(self, tree: Node, origins: Mapping[str, float]) -> None:
        self._origins = origins
        self._indices: dict[Node, int] = {}
        self.terms = {monomial: value for monomial, value in self._expand(tree).items() if value}
        self.atoms = list(self._indices)

    def _expand(self, node: Node) -> Polynomial:
        match node:
            case NumberLiteral(value):
                return {(): value}
            case Call("+", arguments):
                result: Polynomial = {}
                for argument in arguments:
                    for monomial, value in self._expand(argument).items():
                        result[monomial] = result[monomial] + value if monomial in result else value
                return result
            case Call("neg", (argument,)):
                return {monomial: -value for monomial, value in self._expand(argument).items()}
            case Call("/", (argument, NumberLiteral(divisor))) if divisor:
                return {monomial: value / divisor for monomial, value in self._expand(argument).items()}
            case Call(op, (left, right)) if op in ("*", CHAIN):
                return self._multiply(node, [self._expand(left), self._expand(right)])
            case Call("**", (base, NumberLiteral(exponent))) if (
                exponent.denominator == 1 and 0 < exponent <= _MAX_DEGREE
            ):
                return self._multiply(node, [self._expand(base)] * int(exponent))
            case Column(name) if self._origins.get(name):
                return self._make_atom(node) | {(): Fraction(self._origins[name])}
        return self._make_atom(node)

    def _make_atom(self, node: Node) -> Polynomial:
        return {(self._indices.setdefault(node, len(self._indices)),): Fraction(1)}

    def _multiply(self, node: Node, factors: list[Polynomial]) -> Polynomial:
        result = factors[0]
        for factor in factors[1:]:
            if min(len(result), len(factor)) > 1 and len(result) * len(factor) > _MAX_PRODUCT_TERMS:
                return self._make_atom(node)
            product: Polynomial = {}
            for left_monomial, left in result.items():
                for right_monomial, right in factor.items():
                    monomial = tuple(sorted(left_monomial + right_monomial))
                    product[monomial] = product[monomial] + left * right if monomial in product else left * right
            result = product
        return result
