"""Apply a fitted model to a table."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from fractions import Fraction
from itertools import compress
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Labels
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request, should_use_jit
from steelyard.execution.views import get_source_table
from steelyard.expressions.ast import (
    ONE,
    ZERO,
    Call,
    Column,
    LabelEquality,
    LabelTest,
    Node,
    NumberLiteral,
    Parameter,
    list_names,
    list_summands,
    make_negation,
    make_sum,
    replace_nodes,
    walk_nodes,
)
from steelyard.expressions.block_products import make_block_product
from steelyard.expressions.date_parts import DATE_PART_LABELS
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.linear import extract_linear_form
from steelyard.expressions.name_resolution import resolve_column, resolve_input, resolve_names
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.expressions.serialization import decode_tree
from steelyard.i18n import _, format_list
from steelyard.models.absorbed_terms import restore_categories
from steelyard.models.outcomes import get_scored_outcome, invert_transform, is_transform
from steelyard.objective.bound_objective import BoundObjective, allow_absent_labels
from steelyard.options import DataOptions
from steelyard.results.fit import Fit
from steelyard.scoring.alignment import bind_new_inputs, restore_pivot
from steelyard.scoring.prediction import Prediction
from steelyard.scoring.scorer import Scorer
from steelyard.tolerances import ESTIMABILITY_TOLERANCE, NONLINEAR_ESTIMABILITY_FACTOR
lazy from steelyard.execution.strided import MIN_GATHERED_COLUMNS, make_columns_contiguous
lazy from steelyard.expressions.derivative import differentiate_tree
lazy from steelyard.expressions.dimensions import convert_to_unit
lazy from steelyard.expressions.precise import make_precise, make_precise_if_distant
lazy from steelyard.models.absorbed_prediction import add_absorbed_effects
lazy from steelyard.models.prediction_errors import build_inestimable_error, build_unseen_level_error


def get_fitted_params(fit: Fit) -> dict[str, float]:
    """Return the fit's parameters, or raise `InputError` if it has none."""
    if fit.params is None:
        raise InputError(_("This fit is {status}, so it has no parameters to predict with.", status=fit.status))
    return fit.params


def _get_fitted_units(fit: Fit) -> dict[str, str]:
    """Return the unit that each column had in the fit, by case-folded name."""
    return {name.casefold(): unit for name, unit in (fit.objective.units or {}).items()}


def resolve_saved_tree(tree: Node, fit: Fit, bound_objective: BoundObjective) -> Node:
    """Resolve the columns of a saved tree in another table, and convert them to the units of the fit."""
    fitted_units, table = _get_fitted_units(fit), bound_objective.table

    def resolve_node(node: Node) -> Node | None:
        if isinstance(node, LabelEquality):
            return LabelEquality(resolve_column(node.name, table), resolve_column(node.other, table))
        if not isinstance(node, Column | LabelTest):
            return None
        resolved = replace(node, name=resolve_input(node.name, table))
        unit = fitted_units.get(node.name.casefold())
        if unit and resolved.name in table.matrices:
            _check_block_units(resolved.name, unit, bound_objective)
        if unit and resolved.name in bound_objective.units:
            return bound_objective.convert_to_unit(resolved, unit)[0]
        return resolved

    return replace_nodes(tree, resolve_node)


def _check_block_units(name: str, unit: str, bound_objective: BoundObjective) -> None:
    """A block that is read whole can only be converted by one factor."""
    units = bound_objective.units
    has_own_units = any(
        units.get(column) not in (units.get(name), None if name in units else unit)
        for column in bound_objective.table.matrices[name]
    )
    conversion = bound_objective.convert_to_unit(Column(name), unit)[0] if name in units else ZERO
    if has_own_units or any(isinstance(node, Call) and node.op == "+" for node in walk_nodes(conversion)):
        raise InputError(
            _("The fit reads the block {name} in {unit}. Convert its columns to that unit first.", name=name, unit=unit)
        )


def bind_params(tree: Node, fit: Fit) -> Node:
    """Return `tree` with the fit's values for its parameters, in higher precision if the fit needs that."""
    values = fit.exact.params if fit.exact else fit.precise_params or get_fitted_params(fit)
    if fit.model.blocks and fit.model.group_columns:
        tree = replace_nodes(tree, _make_block_binder(fit))
    elif fit.model.blocks:
        tree, products = _bind_blocks(tree, fit)
        if products:
            return make_sum([bind_params(tree, fit), *products])
    if missing_names := {name for name in list_names(tree, Parameter) if name not in values}:
        raise InputError(
            _("This saved result has no value for {names}. Fit it again.", names=format_list(missing_names))
        )
    tree = replace_nodes(
        tree, lambda node: NumberLiteral(Fraction(values[node.name])) if isinstance(node, Parameter) else None
    )
    if fit.precise_params:
        return make_precise(tree)
    return make_precise_if_distant(tree) if fit.exact else tree


def _make_block_binder(fit: Fit, origins: Mapping[str, list[float]] = {}) -> Callable[[Node], Node | None]:
    """Return a function that binds the term of a wide block or category, and gives None for any other node."""
    values, levels = (
        list(get_fitted_params(fit).values()),
        {name.casefold(): known for name, known in fit.model.levels.items()},
    )

    def bind_term(term: Node) -> Node | None:
        match term:
            case Call("*", (Parameter(name), factor)) if name in fit.model.blocks:
                labels = levels[factor.name.casefold()] if isinstance(factor, LabelTest) else ()
                return make_block_product(factor, values[slice(*fit.model.blocks[name])], labels, origins.get(name, ()))
        return None

    return bind_term


def _bind_blocks(tree: Node, fit: Fit) -> tuple[Node, list[Node]]:
    """Split a predictor into its other terms, and the bound terms of its wide blocks and categories."""
    terms, origins, constant = list_summands(tree), {}, Fraction(0)
    if fit.centered is not None:  # distant columns are centred, and the exact remainder joins the intercept
        params, own_names = get_fitted_params(fit), list_names(tree, Parameter)
        for name in fit.model.blocks.keys() & own_names:
            members = fit.model.parameters[slice(*fit.model.blocks[name])]
            if any(
                isinstance(term, Call) and term.args[0] == Parameter(name) and type(term.args[1]) is not LabelTest
                for term in terms
            ):
                prefix = next((f"{label}:" for label in fit.model.classes if name.startswith(f"{label}:")), "")
                origins[name] = [fit.centered.origin.get(member.removeprefix(prefix), 0.0) for member in members]
                pairs = zip(members, origins[name], strict=True)
                constant += sum(Fraction(params[member]) * Fraction(origin) for member, origin in pairs if origin)
    products = list(map(_make_block_binder(fit, origins), terms))
    other_terms = [
        *(term for term, product in zip(terms, products, strict=True) if product is None),
        NumberLiteral(constant),
    ]
    return make_sum(other_terms), list(filter(None, products))


def build_gradient_trees(tree: Node, params: list[str]) -> list[Node]:
    """Return the derivative of `tree` in each parameter."""
    if (form := extract_linear_form(tree, set(params))) is not None:
        return [form.coefficients.get(name, ZERO) for name in params]
    return [differentiate_tree(tree, name) for name in params]


def evaluate_gradients(trees: list[Node], params: dict[str, float], block: Block) -> Array:
    """Return the Jacobian, with one row for each record and one column for each tree."""
    return np.array([broadcast_to_rows(evaluate(tree, block, params), len(block)) for tree in trees]).T


def _build_validator(
    fit: Fit, predictors: list[Node], levels: dict[str, list[str]], date_levels: dict[Node, list[str]]
) -> Callable[[Block], None]:
    """Return a check that rejects a row with an unseen category, or whose prediction is not estimable."""
    # The check is pickled for worker processes, so it must not capture `fit`.
    params, null_directions = dict(get_fitted_params(fit)), np.array(fit.undetermined).T
    if fit.model.blocks and fit.undetermined:  # the others would each need a column of the Jacobian
        is_involved = null_directions.any(axis=1)
        params, null_directions = dict(compress(params.items(), is_involved)), null_directions[is_involved]
    gradients = [build_gradient_trees(tree, list(params)) for tree in predictors] if fit.undetermined else []
    relative_tolerances = np.array(fit.estimability_tolerances or ESTIMABILITY_TOLERANCE)
    if fit.model.linear:
        scales = np.abs(null_directions)
    else:  # a curve's derivatives may be pure rounding error, so the whole prediction sets the scale
        scales = NONLINEAR_ESTIMABILITY_FACTOR * np.abs([*params.values()])[:, None]

    def validate_block(block: Block) -> None:
        for column, known_levels in levels.items():
            _check_levels(block, column, block.labels[column], known_levels)
        for tree, known_levels in date_levels.items():
            assert isinstance(tree, Call)
            labels = Labels(evaluate(tree, block).astype(np.intp) - 1, DATE_PART_LABELS[tree.op])
            _check_levels(block, format_expression(tree), labels, known_levels)
        for trees in gradients:
            jacobian = evaluate_gradients(trees, params, block)
            tolerances = relative_tolerances * (np.abs(jacobian) @ scales)
            is_inestimable = (np.abs(jacobian @ null_directions) > tolerances).any(axis=1)
            if is_inestimable.any():
                names = np.array(list(params))[null_directions.any(axis=1)]
                raise build_inestimable_error(block, is_inestimable, names)

    return validate_block


def _check_levels(block: Block, column: str, labels: Labels, known_levels: list[str]) -> None:
    is_unseen = labels.recode(dict.fromkeys(known_levels, 0)) < 0
    if is_unseen.any():
        raise build_unseen_level_error(block, is_unseen, column, labels, known_levels)


def bind_predictors(predictors: list[Node], fit: Fit) -> tuple[Node, ...]:
    """Bind all of a fit's predictors. If every class has one, only their differences are kept."""
    if fit.precise_params and len(predictors) == len(fit.model.classes):  # each alone may be too large for a float
        common_part = make_negation(_bind_blocks(predictors[0], fit)[0])
        predictors = [make_sum([*list_summands(tree), common_part]) for tree in predictors]
    return tuple(bind_params(tree, fit) for tree in predictors)


def build_model_prediction(fit: Fit, name: str, bound_objective: BoundObjective) -> Prediction:
    """Predict the outcome as it was fitted, such as log(y)."""
    model = fit.model
    predictors = [resolve_saved_tree(decode_tree(tree), fit, bound_objective) for tree in model.predictors]
    levels = {
        resolve_column(column, bound_objective.table): list(known)
        for column, known in model.levels.items()
        if column not in model.open_categories
    }
    trees = bind_predictors(predictors, fit)
    if len(trees) < len(model.classes):
        trees = (ZERO, *trees)  # the log-odds of the reference class
    date_levels = {
        resolve_names(parse_expression(term), bound_objective.table): list(known)
        for term, known in model.date_levels.items()
        if term not in model.open_categories
    }
    needs_validator = levels or date_levels or fit.undetermined
    validate = _build_validator(fit, predictors, levels, date_levels) if needs_validator else None
    request = ColumnRequest(labels=tuple(levels)) | build_request(*date_levels)
    use_jit = should_use_jit(bound_objective.table.row_count * len(model.parameters))
    prediction = Prediction(
        name, trees, tuple(model.classes), model.link, model.positive, validate, request, use_jit=use_jit
    )
    return add_absorbed_effects(prediction, predictors[0], fit, bound_objective) if model.absorbed else prediction


def build_response_prediction(fit: Fit, name: str, bound_objective: BoundObjective, unit: str | None) -> Prediction:
    """Predict the outcome's column: invert any transform, and convert to `unit`."""
    prediction, outcome = build_model_prediction(fit, name, bound_objective), decode_tree(fit.model.outcome)
    if is_transform(outcome):
        prediction = replace(
            prediction, trees=(invert_transform(outcome, prediction.build_mean_trees()[0]),), link=None
        )
    fitted_units = _get_fitted_units(fit)
    fitted_unit = next((fitted_units.get(column.casefold()) for column in list_names(outcome, Column)), None)
    if unit is None or fitted_unit is None or fitted_unit == unit or prediction.classes:
        return prediction
    conversion = convert_to_unit(Column(name), unit, {name: fitted_unit})[0]
    return _apply_expression(conversion, name, prediction)


def _apply_expression(expression: Node, column: str, prediction: Prediction) -> Prediction:
    """Return the prediction of `expression`, given the prediction of `column`."""
    tree = replace_nodes(expression, lambda node: prediction.build_mean_trees()[0] if node == Column(column) else None)
    return replace(prediction, trees=(tree,), link=None)


def build_fit_prediction(
    fit: Fit, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node
) -> Prediction:
    """Predict `actual`. If it is a transform of the fit's outcome, such as log(y), apply that to the predictions."""
    outcome = decode_tree(fit.model.outcome)
    actual_columns = {column.casefold(): column for column in list_names(actual, Column)}
    matches = [actual_columns.get(column.casefold()) for column in list_names(outcome, Column)]
    shared_columns = [column for column in matches if column is not None]
    is_transformed_outcome = isinstance(actual, Call) and len(shared_columns) == len(matches)
    if is_transformed_outcome and resolve_saved_tree(outcome, fit, bound_objective) == actual:
        return build_model_prediction(fit, name, bound_objective)
    is_invertible = not isinstance(outcome, Call) or is_transform(outcome)
    if not is_invertible and (shared_columns or (unit and len(matches) > 1)):
        raise InputError(
            _(
                "{name} predicts {outcome}, not {actual}. Score it against that, in the units of its fit.",
                name=name,
                outcome=format_expression(outcome),
                actual=format_expression(actual),
            )
        )
    if not is_transformed_outcome or not shared_columns or fit.model.classes:
        return build_response_prediction(fit, name, bound_objective, unit)
    column = shared_columns[0]
    prediction = build_response_prediction(fit, name, bound_objective, bound_objective.units.get(column))
    return _apply_expression(actual, column, prediction)


def build_fit_scorer(fit: Fit) -> Scorer:
    """Return the scorer of a fit on its attached records, which need no validation since they were fitted."""
    bound_objective, records = fit._get_source()
    if fit.model.variance_inflation is not None:  # with `sigma_x`, the weights depend on the fitted slope
        inflation = resolve_saved_tree(decode_tree(fit.model.variance_inflation), fit, bound_objective)
        bound_objective = copy(bound_objective)
        bound_objective.weights = Call("/", (bound_objective.weights or ONE, bind_params(inflation, fit)))
        records = Dataset(records.table, records.request, bound_objective.weights, bound_objective.options)
    prediction = replace(build_model_prediction(fit, fit.model.text, bound_objective), validator=None)
    outcome = resolve_saved_tree(decode_tree(fit.model.outcome), fit, bound_objective)
    scorer = Scorer(bound_objective, get_scored_outcome(outcome, fit.model.positive), {"fit": prediction})
    scorer.records = records
    return scorer.select_tails()


def attach_fit_data(fit: Fit, data: Any, options: DataOptions, weights: Any) -> Fit:
    """Attach `data` to a loaded fit, after checking its digest."""
    data = restore_pivot(data, fit.data.pivot, allow_absent_labels(options), plain_names=True)
    bound_objective = BoundObjective(data, fit.objective._restore_objective(weights), allow_absent_labels(options))
    restore_categories(bound_objective, fit.model.absorbed)
    request = fit.data._build_request(bound_objective.table)._replace(exact=fit._is_exact)
    dataset = bound_objective.open_dataset(request).verify_digest(fit.data.digest)
    return fit._attach_source((bound_objective, dataset), bound_objective.table.paths)


def predict_array(fit: Fit, data: Any, options: DataOptions) -> Array:
    bound_objective = bind_new_inputs(data, fit.data.pivot, options)
    return evaluate_rows(build_response_prediction(fit, fit.model.text, bound_objective, None), bound_objective)


def evaluate_rows(prediction: Prediction, bound_objective: BoundObjective) -> Array:
    """Return the predictions. For a table in memory a dropped or filtered row gets NaN, so that rows stay aligned."""
    table = get_source_table(bound_objective.table)
    records = bound_objective.open_dataset(prediction.request).without_digest()
    reads_each_column = records.use_jit and len(build_request(*prediction.remainders).numbers) >= MIN_GATHERED_COLUMNS

    def predict_block(block: Block) -> tuple[Array, Array]:
        if reads_each_column and block.matrices:
            make_columns_contiguous(block)
        return block.get_row_numbers(), prediction.evaluate_mean(block).T

    row_numbers, values = map(np.concatenate, zip(*records.map_blocks(predict_block), strict=True))
    if len(values) < table.row_count and table.in_memory:
        aligned_values = np.full((table.row_count, *values.shape[1:]), np.nan)
        aligned_values[row_numbers - 1] = values
        return aligned_values
    return np.asarray(values)
