"""Candidates that are parameter values of one model."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from fractions import Fraction
from typing import Any

from steelyard.comparison.quantities import parse_quantity
from steelyard.errors import InputError
from steelyard.expressions.ast import ZERO, Node, NumberLiteral, Parameter, replace_nodes
from steelyard.expressions.constraints import ConstraintRow, list_constraints
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.models.absorbed_terms import check_absorbed_options
from steelyard.models.model import Model, read_model
from steelyard.models.monotone import read_model_constraints
from steelyard.models.outcomes import get_scored_outcome
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.classification import LogLoss
from steelyard.results.comparison import Exclusion
from steelyard.scoring.prediction import Prediction
from steelyard.tolerances import TIE_TOLERANCE
lazy from steelyard.expressions.precise import make_precise_if_distant


class ParameterCandidate(FrozenDataclass):
    """A model with a value for each of its parameters."""

    model: Model
    values: dict[str, Fraction]

    def as_prediction(self, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node) -> Prediction:
        def substitute_parameter(node: Node) -> Node | None:
            return NumberLiteral(self.values[node.name]) if isinstance(node, Parameter) else None

        model = self.model
        trees = tuple(replace_nodes(tree, substitute_parameter) for tree in model.predictors)
        if model.linear_form is not None:
            trees = tuple(map(make_precise_if_distant, trees))
        if model.classes:
            trees = (ZERO, *trees)  # the reference class has log-odds 0
        return Prediction(name, trees, model.classes, model.link, model.positive)


def resolve_parameter_candidates(
    candidates: dict[str, Any],
    model_text: str,
    subject_to: Any,
    actual: Any,
    bound_objective: BoundObjective,
    exact: bool,
) -> tuple[dict[str, Any], list[Exclusion]]:
    """Read each mapping as parameter values. Return the feasible candidates, and an exclusion for each violation."""
    mappings = {name: candidate for name, candidate in candidates.items() if isinstance(candidate, Mapping)}
    model = _parse_model(model_text, list(mappings.values()), actual, bound_objective)
    parameter_values = {name: _parse_values(name, mapping, model) for name, mapping in mappings.items()}
    resolved = candidates | {name: ParameterCandidate(model, values) for name, values in parameter_values.items()}

    # A fit with the same parameters is subject to the same constraints.
    for name, candidate in candidates.items():
        fitted_values = getattr(candidate, "params", None) or {}
        if set(fitted_values) == set(model.params):
            fitted_values = candidate.exact.params if candidate.exact else candidate.precise_params or fitted_values
            parameter_values[name] = {parameter: Fraction(value) for parameter, value in fitted_values.items()}

    texts = list_constraints(subject_to)
    constraints = read_model_constraints(texts, model, bound_objective.table)
    exclusions = []
    for name, values in parameter_values.items():
        point = [values[parameter] for parameter in model.params]
        for index in dict.fromkeys(_find_violations(constraints, point, exact and name in mappings)):
            exclusions.append(Exclusion(name=name, requirement=texts[index], found=None, unit=None))
            resolved.pop(name, None)
    return resolved, exclusions


def _parse_model(
    text: str, mappings: Sequence[Mapping[Any, Any]], actual: Any, bound_objective: BoundObjective
) -> Model:
    """Parse the model, and check that its outcome is `actual`."""
    loss = bound_objective.loss
    if bound_objective.objective.penalty is not None:  # a score never includes it
        bound_objective = copy(bound_objective)
        bound_objective.objective = bound_objective.objective.replace(penalty=None)
    if loss.is_classification:  # a classification model is parsed as it would be for fitting, under log loss
        bound_objective = copy(bound_objective)
        bound_objective.loss = LogLoss(positive=loss.positive)
    is_formula = isinstance(text, str) and "~" in text
    parameter_names = list(map(str, mappings[0])) if mappings and not is_formula else None
    model = read_model(text, bound_objective, parameter_names)
    check_absorbed_options({"model=": model.absorbed})

    if isinstance(actual, str):
        outcome = get_scored_outcome(model.outcome, model.positive)
        tree = bound_objective.resolve_expression(actual, "")
        if outcome != bound_objective.convert_to_unit(tree, bound_objective.infer_unit(tree))[0]:
            raise InputError(
                _(
                    "model predicts {outcome}, but actual is {actual}. Use the same outcome in both.",
                    outcome=format_expression(outcome),
                    actual=actual,
                )
            )
    return model


def _parse_values(candidate_name: str, mapping: Mapping[Any, Any], model: Model) -> dict[str, Fraction]:
    raw_values = {str(parameter): value for parameter, value in mapping.items()}
    if raw_values.keys() != set(model.params):
        raise InputError(
            _(
                "Candidate {name} gives values for {actual}, but the parameters of the model are {expected}. "
                "Specify one value for each parameter.",
                name=candidate_name,
                actual=format_list(raw_values) or "—",
                expected=format_list(model.params, 20),
            )
        )
    values = {}
    for parameter, value in raw_values.items():
        label = _("The {cost} of {name}", cost=parameter, name=candidate_name)
        values[parameter] = parse_quantity(value, label).get_magnitude_in(model.param_units.get(parameter), label)
    return values


def _find_violations(constraints: Sequence[ConstraintRow], point: Sequence[Fraction], exact: bool) -> Iterator[int]:
    """Yield the index in `subject_to` of each constraint row that `point` violates."""
    for constraint in constraints:
        terms = [coefficient * point[index] for index, coefficient in constraint.coefficients.items()]
        residual = sum(terms) - constraint.bound
        violation = abs(residual) if constraint.is_equality else residual
        tolerance = 0 if exact else TIE_TOLERANCE * sum(map(abs, terms))
        if violation > tolerance:
            yield constraint.constraint_index
