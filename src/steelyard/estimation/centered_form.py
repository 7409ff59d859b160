"""A fitted model rewritten about an origin near the data, where a few digits of each coefficient are enough."""

import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from steelyard.design.dependence import summarise_inputs
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Call, Column, LabelTest, Node, NumberLiteral, Parameter, replace_nodes
from steelyard.expressions.expansion import PolynomialExpansion
from steelyard.expressions.printer import format_expression
from steelyard.models.model import Model
from steelyard.results.fit import CenteredForm

_MIN_DISTANCE_IN_RANGES = 3  # a column nearer to 0 needs no other origin


def build_centered_form(model: Model, dataset: Dataset, params: Mapping[str, Fraction]) -> CenteredForm | None:
    """Return None if no column that enters through sums and products is far from 0."""
    origins = {}
    for name, summary in summarise_inputs(dataset, model.predictors[:1]).items():
        value_range = summary.high - summary.low
        middle = summary.low + value_range / 2
        if 0 < _MIN_DISTANCE_IN_RANGES * value_range < abs(middle):
            origins[name] = round(middle, -math.floor(math.log10(value_range)))
    coefficients, used_origins = {}, dict[str, float]()
    for prefix, predictor in zip([f"{label}:" for label in model.classes[1:]] or [""], model.predictors, strict=True):
        tree = replace_nodes(
            predictor, lambda node: NumberLiteral(params[node.name]) if isinstance(node, Parameter) else None
        )
        expansion = PolynomialExpansion(tree, origins)
        used_origins |= {
            atom.name: origins[atom.name]
            for atom in expansion.atoms
            if isinstance(atom, Column) and atom.name in origins
        }
        for monomial in sorted(expansion.terms, key=len):
            powers = Counter(_format_atom(expansion.atoms[index], origins) for index in monomial)
            name = "*".join(text if power == 1 else f"{text}^{power}" for text, power in powers.items())
            coefficients[prefix + (name or "Intercept")] = float(expansion.terms[monomial])
    return CenteredForm(origin=used_origins, params=coefficients) if used_origins else None


def _format_atom(atom: Node, origins: Mapping[str, float]) -> str:
    if isinstance(atom, Column) and (origin := origins.get(atom.name)):
        return f"({format_expression(atom)} {'-' if origin > 0 else '+'} {repr(abs(origin)).removesuffix('.0')})"
    is_operator = isinstance(atom, LabelTest) or (isinstance(atom, Call) and not atom.op.isidentifier())
    return f"({format_expression(atom)})" if is_operator else format_expression(atom)
