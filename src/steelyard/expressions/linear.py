"""Decompose a tree that is affine in its parameters into coefficients and an offset."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from steelyard.expressions.ast import ONE, ZERO, Call, Node, Parameter, make_call, make_negation, make_product, make_sum


class LinearForm(NamedTuple):
    """offset + Σ coefficient·parameter"""

    coefficients: dict[str, Node]
    offset: Node

    def map_terms(self, transform: Callable[[Node], Node]) -> LinearForm:
        """Apply a linear `transform` to each coefficient and to the offset."""
        offset = ZERO if self.offset == ZERO else transform(self.offset)
        return LinearForm({name: transform(node) for name, node in self.coefficients.items()}, offset)


def extract_linear_form(node: Node, params: Collection[str]) -> LinearForm | None:
    """Return None if the tree is not affine in `params`. Any other parameter is treated as a constant."""
    if isinstance(node, Parameter) and node.name in params:
        return LinearForm({node.name: ONE}, ZERO)
    if not isinstance(node, Call):
        return LinearForm({}, node)
    forms = []
    for arg in node.args:
        form = extract_linear_form(arg, params)
        if form is None:
            return None
        forms.append(form)
    has_parameters = [bool(form.coefficients) for form in forms]
    if not any(has_parameters):
        return LinearForm({}, node)
    match node.op, has_parameters:
        case "+", _:
            return _add_forms(forms)
        case "neg", _:
            return forms[0].map_terms(make_negation)
        case "*", [True, False]:
            return forms[0].map_terms(lambda term: make_product(term, node.args[1]))
        case "*", [False, True]:
            return forms[1].map_terms(lambda term: make_product(node.args[0], term))
        case "/", [True, False]:
            return forms[0].map_terms(lambda term: make_call("/", term, node.args[1]))
        case "where", [False, _, _]:
            return _select_form(node.args[0], forms[1], forms[2])
    return None


def _add_forms(forms: list[LinearForm]) -> LinearForm:
    terms_by_name: dict[str, list[Node]] = {}
    for form in forms:
        for name, coefficient in form.coefficients.items():
            terms_by_name.setdefault(name, []).append(coefficient)
    coefficients = {name: make_sum(terms) for name, terms in terms_by_name.items()}
    return LinearForm(coefficients, make_sum(form.offset for form in forms))


def _select_form(condition: Node, if_true: LinearForm, if_false: LinearForm) -> LinearForm:
    coefficients: dict[str, Node] = {
        name: make_call("where", condition, if_true.coefficients.get(name, ZERO), if_false.coefficients.get(name, ZERO))
        for name in if_true.coefficients | if_false.coefficients
    }
    if if_true.offset == if_false.offset == ZERO:
        return LinearForm(coefficients, ZERO)
    return LinearForm(coefficients, make_call("where", condition, if_true.offset, if_false.offset))
