"""Parse a model, which is an equation or a formula, against a table and a loss."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.expressions.ast import (
    ZERO,
    Call,
    Column,
    LabelTest,
    Node,
    Parameter,
    list_names,
    make_call,
    make_product,
    make_sum,
    replace_nodes,
    walk_nodes,
)
from steelyard.expressions.constraint_units import ParameterUnits
from steelyard.expressions.contrasts import build_design_columns
from steelyard.expressions.formula import Formula, check_parameter_count, check_powers, read_formula
from steelyard.expressions.linear import LinearForm, extract_linear_form
from steelyard.expressions.name_resolution import find_parameters, resolve_column, resolve_names, suggest_backticks
from steelyard.expressions.parser import HOMOGLYPHS, MAX_LENGTH, parse_expression
from steelyard.expressions.units import Unit, format_unit
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.models.absorbed_terms import build_regressor_columns, split_absorbed
from steelyard.models.outcomes import make_odds
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.links import LINKS
from steelyard.scoring.classes import (
    MAX_LEVELS,
    MAX_PENALIZED_LEVELS,
    build_missing_positive_error,
    find_integer_levels,
    find_levels,
    match_label,
    resolve_level,
    resolve_positive_label,
)
from steelyard.scoring.group_column import list_group_columns
lazy from steelyard.design.terms import Design
lazy from steelyard.expressions.dimensions import find_unknown_unit_parameters
lazy from steelyard.expressions.implicit_products import insert_product_signs
lazy from steelyard.models.generated_terms import generate_terms
lazy from steelyard.models.named_curves import CURVES, expand_named_curve, find_curve_call
lazy from steelyard.models.penalized_terms import build_equation_layout, build_formula_layout, choose_whole_blocks

if TYPE_CHECKING:  # `dataclass` evaluates annotations, which would resolve a lazy import
    from steelyard.models.penalized_terms import PenalizedLayout


class Model(FrozenDataclass):
    """A resolved model. It holds no data, so it can be sent to workers."""

    text: str
    outcome: Node  # what the loss compares predictions with; with `classes`, the column of labels
    link: str | None  # the name of the link function, if the predictors are on its scale
    params: Sequence[str] = ()
    predictors: tuple[Node, ...] = ()  # one, or one for each class after the first
    linear_form: LinearForm | None = None  # of the first predictor, if it is linear in the parameters
    is_formula: bool = False
    classes: tuple[str, ...] = ()  # empty unless there are more than two
    positive: str | None = None
    levels: dict[str, list[str]] = field(default_factory=dict)  # of each categorical column in a formula
    date_levels: dict[str, list[str]] = field(default_factory=dict)  # of each date part in a formula
    knots: dict[str, list[float]] = field(default_factory=dict)  # of each spline
    param_units: dict[str, str] = field(default_factory=dict)  # of the parameters, formatted; pure numbers are omitted
    constraint_units: ParameterUnits | None = None  # to be passed to `read_constraints`
    outcome_unit: str | None = None
    columns: dict[str, str] = field(default_factory=dict)  # maps each name as written to the column that it matched
    curve: str | None = None  # the name of a named curve
    layout: PenalizedLayout | None = None  # under a penalty, where the first of several classes has a predictor too
    absorbed: tuple[str, ...] = ()  # the categories after the bar of a formula
    group_columns: dict[str, str | None] = field(default_factory=dict)  # see models/parameter_groups.py
    blocks: dict[str, list[int]] = field(default_factory=dict)  # of the grouped parameters, for the block solver
    sigma_x: str | None = None  # this and the next two: see models/errors_in_variables.py
    variance_inflation: Node | None = None
    solver_predictor: Node | None = None

    @cached_property
    def request(self) -> ColumnRequest:
        """The columns that the model reads."""
        predictor = self.solver_predictor or self.predictors[-1]
        if self.classes or self.levels or self.absorbed:
            labels = (*self.levels, *self.absorbed)
            return self.outcome_request | build_request(predictor) | ColumnRequest(labels=labels)
        return build_request(self.outcome, predictor)

    @property
    def outcome_request(self) -> ColumnRequest:
        request = build_request(self.outcome)
        return ColumnRequest(labels=request.numbers) if self.classes else request

    @cached_property
    def design(self) -> Design:
        """The design of the linear predictor. In a multinomial model, all classes share it."""
        assert self.linear_form is not None
        names = self.params[: len(self.params) // len(self.predictors)]
        return Design(tuple([self.linear_form.coefficients.get(name, ZERO) for name in names]), self.linear_form.offset)

    @property
    def predictor_unit(self) -> str | None:
        return None if self.link else self.outcome_unit

    @property
    def has_transformed_outcome(self) -> bool:
        return isinstance(self.outcome, Call)


def read_model(
    text: str,
    bound_objective: BoundObjective,
    params: Sequence[str] | None = None,
    reserved_columns: Collection[str] = (),
    *,
    is_saved: bool = False,
    saved_knots: dict[str, list[float]] | None = None,
) -> Model:
    """Parse and resolve a model. "." in a formula omits the outcome, weights, index and `reserved_columns`."""
    read_text = partial(
        _read_model_text,
        bound_objective=bound_objective,
        params=params,
        reserved_columns=reserved_columns,
        is_saved=is_saved,
        saved_knots=saved_knots,
    )
    try:
        with suggest_backticks(text, bound_objective.table):
            model = read_text(text)
    except InputError:
        if isinstance(text, str) and not re.search("[~～]", text):
            _check_implicit_products(text, bound_objective.table.column_names, read_text)
        raise
    if params is None and not model.is_formula and "x" not in model.columns.values():
        # y = ax would fit a constant named ax.
        _check_implicit_products(text, {"x"}.intersection(bound_objective.table.column_names), read_text)
    if params is None and "e" in model.params:
        _check_euler_number(model)
    return model


def _check_euler_number(model: Model) -> None:
    """Raise `InputError` if the parameter `e` is the base of a variable exponent, where Euler's number is meant."""
    for node in walk_nodes(model.predictors[0]):
        match node:
            case Call("**", (Parameter("e"), exponent)) if list_names(exponent, Column):
                raise InputError(
                    _(
                        "e is read as a parameter. For Euler's number, write exp(x) in place of e^x. To fit e, list "
                        "the parameters in params=."
                    )
                )


def _check_implicit_products(text: str, columns: Collection[str], read_text: Callable[[str], Model]) -> None:
    """Raise `InputError` with the corrected equation, if adding multiplication signs makes `text` a valid model."""
    corrected = insert_product_signs(text[:MAX_LENGTH], columns)
    if corrected == text.translate(HOMOGLYPHS):
        return
    try:
        read_text(corrected)
    except InputError:
        return
    raise InputError(
        _(
            'Write each product with *: "{corrected}". If a name is one parameter, list the parameters in params=.',
            corrected=corrected,
        )
    ) from None


def _read_model_text(
    text: str,
    bound_objective: BoundObjective,
    params: Sequence[str] | None,
    reserved_columns: Collection[str],
    is_saved: bool,
    saved_knots: dict[str, list[float]] | None,
) -> Model:
    node = parse_expression(text)
    if not isinstance(node, Call) or node.op not in ("=", "~"):
        raise InputError(
            _('A model is an equation, "y = a*x + b", or a formula, "y ~ x". This is neither: {text}', text=text[:200])
        )
    left, right = node.args
    model = _read_outcome(text, left, node.op == "~", bound_objective)
    if saved_knots:
        model = replace(model, knots=saved_knots)
    if not model.is_formula:
        model = _read_equation(model, left, right, bound_objective, [params] if isinstance(params, str) else params)
    elif params is None:
        right, absorbed = split_absorbed(text, right, bound_objective)
        if not is_saved:  # in a saved fit, (a + b)^2 is a power
            check_powers(right)
        model = replace(model, absorbed=absorbed) if absorbed else model
        model = _read_formula_terms(model, right, bound_objective, reserved_columns)
    else:
        raise InputError(_("A formula names its own parameters. Leave out params=, or write an equation."))
    if not model.params and not model.absorbed:
        raise InputError(_("{text} has no parameter to fit. To evaluate fixed predictions, use score.", text=text))
    if model.layout is None:
        check_parameter_count(len(model.params))
    bound_objective.label_validator.check(
        [None if model.positive else model.outcome, model.predictors[-1]], model.levels
    )
    model.columns.update(_match_columns(node, model, bound_objective))  # The model is not shared yet.
    return model


def _match_columns(node: Node, model: Model, bound_objective: BoundObjective) -> dict[str, str]:
    # Only an equation that is written out mentions its parameters.
    written_parameters = () if model.is_formula or model.curve else model.params
    if model.is_formula:  # a keyword, such as ref in C(g, ref="b"), is not a column
        node = replace_nodes(node, lambda call: call.args[1] if isinstance(call, Call) and call.op == "=" else None)
    return {
        name: name if name in bound_objective.table.matrices else resolve_column(name, bound_objective.table)
        for name in list_names(node)
        if name not in (".", "pi") and name not in written_parameters
    }


def _read_outcome(text: str, left: Node, is_formula: bool, bound_objective: BoundObjective) -> Model:
    """Read the left side. A call of the loss's link function sets the link; any other call transforms the outcome."""
    loss = bound_objective.loss
    link = loss.link if is_formula else None
    if isinstance(left, Call) and left.op in LINKS and len(left.args) == 1:
        if left.op == loss.link:
            link, left = loss.link, left.args[0]
        elif loss.link is not None:
            raise InputError(
                _("The link for {loss} loss is {link}, not {other}.", loss=loss.name, link=loss.link, other=left.op)
            )
        elif left.op == "logit":  # not a function of the expression language
            left = make_call("log", make_odds(left.args[0]))
    outcome = resolve_names(left, bound_objective.table)
    if build_request(outcome) == ColumnRequest():
        raise InputError(_("The left side of {text} must name a column: the outcome.", text=text))
    unit = bound_objective.infer_unit(outcome)
    converted_outcome, _parameter_units = bound_objective.convert_to_unit(outcome, unit)
    model = Model(text, converted_outcome, link, is_formula=is_formula, outcome_unit=unit)
    if loss.is_classification and isinstance(outcome, Column):
        return _read_classes(model, outcome.name, bound_objective)
    return model


def _read_classes(model: Model, column: str, bound_objective: BoundObjective) -> Model:
    loss = bound_objective.loss
    # A positive label is compared as text, in which "true" and "1" differ.
    if loss.positive is None and bound_objective.table.get_column_kind(column) != "text":
        levels = find_integer_levels(bound_objective, column)
    else:
        levels = find_levels(bound_objective, [column])[column]
    if loss.positive is not None:
        label = resolve_positive_label(loss.positive, column, levels)
        return replace(model, outcome=LabelTest(column, label), positive=label)
    if all(match_label(level, ("0", "1")) for level in levels):
        return model
    if len(levels) <= 2:
        raise build_missing_positive_error(column, loss.name, levels)
    if not model.is_formula:
        raise InputError(
            _(
                "Column {name} has {count} classes, which need a formula, as in {name} ~ x.",
                name=column,
                count=len(levels),
            )
        )
    return replace(model, classes=tuple(levels))


def _read_equation(
    model: Model, left: Node, right: Node, bound_objective: BoundObjective, params: Sequence[str] | None
) -> Model:
    curve_call = find_curve_call(right)
    if curve_call is None:
        names = find_parameters(left, right, bound_objective.table, params)
        predictor = resolve_names(right, bound_objective.table, names)
    else:
        names = CURVES[curve_call.op].params
        if params is not None and set(params) != set(names):
            raise InputError(_("A named curve names its own parameters. Leave out params=."))
        predictor = expand_named_curve(curve_call.op, resolve_names(curve_call.args[0], bound_objective.table))
        model = replace(model, curve=curve_call.op)
    model = _apply_units(replace(model, params=names, predictors=(predictor,)), bound_objective)
    linear_form, penalty = (
        extract_linear_form(model.predictors[0], set(names)),
        bound_objective.objective.active_penalty,
    )
    layout = build_equation_layout(names, linear_form, penalty) if linear_form and penalty else None
    return replace(model, linear_form=linear_form, layout=layout)


def _read_formula_terms(
    model: Model, right: Node, bound_objective: BoundObjective, reserved_columns: Collection[str]
) -> Model:
    in_use = build_request(model.outcome, bound_objective.weights)
    table = bound_objective.table
    reserved_columns = {*reserved_columns, *table.index_names, *in_use.numbers, *in_use.labels}
    reserved_columns.update(column for name in model.absorbed for column in list_group_columns(table, name))
    penalty = bound_objective.objective.active_penalty
    whole_blocks = choose_whole_blocks(right, reserved_columns, bound_objective) if penalty else []
    formula = read_formula(right, table, reserved_columns, whole_blocks)
    if not (formula.splines or formula.date_parts):
        return _code_terms(model, formula, whole_blocks, bound_objective)
    generated = generate_terms(formula, bound_objective, _request_inputs(model, formula, bound_objective), model.knots)
    model = replace(model, knots=generated.knots, date_levels=generated.date_levels)
    model = _code_terms(model, formula, whole_blocks, bound_objective)
    assert model.linear_form is not None
    linear_form = model.linear_form.map_terms(generated.substitute)
    return replace(
        model,
        predictors=tuple(map(generated.substitute, model.predictors)),
        linear_form=linear_form,
        layout=model.layout and replace(model.layout, linear_form=linear_form),
        levels={name: levels for name, levels in model.levels.items() if name not in model.date_levels},
    )


def _request_inputs(model: Model, formula: Formula, bound_objective: BoundObjective) -> ColumnRequest:
    """Return the columns whose missing values drop a record, and so affect the knots and the levels."""
    if bound_objective.options.get("missing") != "drop":
        return ColumnRequest()
    labels = tuple(name for name in formula.categorical_columns if name not in formula.date_parts)
    return build_request(*formula.input_trees) | ColumnRequest(labels=labels + model.absorbed) | model.outcome_request


def _code_terms(
    model: Model, formula: Formula, whole_blocks: Collection[str], bound_objective: BoundObjective
) -> Model:
    table, penalty = bound_objective.table, bound_objective.objective.active_penalty
    levels = dict(model.date_levels)
    if label_columns := [name for name in formula.categorical_columns if name not in levels]:
        # Read all the model's columns, so that a level that occurs only in dropped records gets no parameter.
        numeric_request = build_request(*formula.input_trees)
        drops_records = bound_objective.options.get("missing") == "drop"
        numeric_request |= ColumnRequest(labels=model.absorbed)
        other_columns = numeric_request | model.outcome_request if drops_records else ColumnRequest()
        limit = MAX_PENALIZED_LEVELS if penalty else MAX_LEVELS
        levels |= find_levels(bound_objective, label_columns, other_columns, limit, is_unpenalized_term=not penalty)
    if references := {name: label for name, label in formula.references.items() if name in levels}:
        references = {name: resolve_level(label, name, levels[name]) for name, label in references.items()}
        formula = formula._replace(references=references)
    if penalty:
        layout = build_formula_layout(formula, levels, model.classes, penalty, table, whole_blocks)
        return _apply_layout(replace(model, levels=levels), layout, formula.offset, bound_objective)
    columns = (build_regressor_columns if model.absorbed else build_design_columns)(formula, levels)
    prefixes = [f"{label}:" for label in model.classes[1:]] or [""]
    check_parameter_count(len(columns) * len(prefixes))
    names = tuple(prefix + name for prefix in prefixes for name in columns)
    predictors = tuple(
        make_sum(
            [*(make_product(Parameter(prefix + name), column) for name, column in columns.items()), formula.offset]
        )
        for prefix in prefixes
    )
    linear = LinearForm({prefixes[0] + name: column for name, column in columns.items()}, formula.offset)
    model = replace(model, params=names, predictors=predictors, linear_form=linear, levels=levels)
    if not bound_objective.units:
        return model
    model = _apply_units(model, bound_objective)
    return replace(model, linear_form=extract_linear_form(model.predictors[0], set(names)))


def _apply_layout(model: Model, layout: PenalizedLayout, offset: Node, bound_objective: BoundObjective) -> Model:
    predictors, prefix = [], ""
    for index, prefix in enumerate(layout.prefixes):
        products = [make_product(Parameter(prefix + group.name), group.tree) for group in layout.list_groups(index)]
        predictors.append(make_sum(products if model.classes and index == 0 else [*products, offset]))
    model = replace(model, params=layout.list_parameters(), predictors=tuple(predictors), layout=layout)
    model = _apply_units(model, bound_objective)
    linear_form = extract_linear_form(model.predictors[-1], {prefix + group.name for group in layout.groups})
    return replace(model, linear_form=linear_form, layout=replace(layout, linear_form=linear_form))


def _apply_units(model: Model, bound_objective: BoundObjective) -> Model:
    """Insert unit conversions in the predictors, and record the units of the parameters."""
    if not bound_objective.units:
        return model
    predictors = []
    units: dict[str, Unit] = {}
    unknown_names: set[str] = set()
    for predictor in model.predictors:
        converted, parameter_units = bound_objective.convert_to_unit(predictor, model.predictor_unit)
        predictors.append(converted)
        units |= parameter_units
        unknown_names |= find_unknown_unit_parameters(predictor, bound_objective.units)
    for name, (start, stop) in (model.layout.blocks if model.layout else {}).items():
        if name in units:
            units |= dict.fromkeys(model.params[start:stop], units.pop(name))
        if name in unknown_names:
            unknown_names.update(model.params[start:stop])
    known_units = {name: unit for name, unit in units.items() if name not in unknown_names}
    return replace(
        model,
        predictors=tuple(predictors),
        param_units={name: text for name, unit in units.items() if (text := format_unit(unit))},
        constraint_units=ParameterUnits.from_units(known_units, model.predictor_unit, bound_objective.units.values()),
    )
