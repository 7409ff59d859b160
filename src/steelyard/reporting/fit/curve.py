"""Plots of a fitted curve, with its confidence and prediction bands."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.expressions.ast import Column, list_categorical_columns, list_names
from steelyard.expressions.printer import format_expression
from steelyard.expressions.serialization import decode_tree
from steelyard.formatting import format_level
from steelyard.i18n import _, format_list, join_messages
from steelyard.inference.prediction_intervals import explain_missing_intervals
from steelyard.models.outcomes import is_transform
from steelyard.reporting.calibration.figures import build_failed_standard_marks
from steelyard.reporting.charts import Axis, Chart, Figure, LineMark, Mark, PointMark, PolygonMark, build_band
from steelyard.reporting.score import scatter
from steelyard.reporting.score.breakdown import append_unit
from steelyard.reporting.score.downsampling import PlotSample, get_input_names, select_plot_sample
from steelyard.results.fit import Fit

_MAX_CURVES = 6


def build_band_figure(fit: Fit, sample: PlotSample) -> Figure | None:
    """Plot the records with the curve and its bands, one curve per category.

    Return None unless the model has one numeric input, and at most one categorical input with few levels.
    """
    pair, block = sample.pair, sample.block
    input_names = get_input_names(pair)
    label_names = list(
        dict.fromkeys([*list_categorical_columns(pair.prediction.trees[0]), *pair.prediction.validator_request.labels])
    )
    if pair.prediction.classes or len(input_names) != 1 or len(label_names) > 1 or input_names == label_names:
        return None
    if label_names and len(block.labels[label_names[0]].get_observed_levels()) > _MAX_CURVES:
        return None
    (input_name,) = input_names
    x, x_axis = block.numbers[input_name], scatter.build_input_axis(sample, input_name)
    y, y_axis = _get_outcome_and_axis(sample, x_axis)
    try:
        if label_names:
            marks = _build_category_marks(fit, sample, input_name, label_names[0], x_axis, y)
        else:
            marks = _build_curve_marks(fit, {input_name: scatter.build_curve_grid(x_axis, x)}, y)
            if not is_transform(pair.actual):
                marks += scatter.build_residual_segments(sample, x)
            marks += scatter.build_record_marks(sample, x, y)
            marks += build_failed_standard_marks(fit.standards)
    except InputError:  # the model, or the inverse of the outcome's transform, is undefined on the grid
        return None
    if any(isinstance(mark, PolygonMark) for mark in marks):
        caption = _("The bands are pointwise, and assume that the model is correctly specified.")
    else:
        caption = join_messages(
            filter(None, [_("A record's residual is its height above the curve."), explain_missing_intervals(fit)])
        )
    chart = _build_clipped_chart(x_axis, y_axis, marks, y)
    return Figure("data", _("The data and the fit"), scatter.append_sampling_note(sample, caption), chart)


def _get_outcome_and_axis(sample: PlotSample, x_axis: Axis) -> tuple[Array, Axis]:
    if is_transform(sample.pair.actual):  # predictions are back-transformed, so plot the original column
        name = list_names(sample.pair.actual, Column)[0]
        y, y_axis = sample.block.numbers[name], Axis(scatter.build_input_axis(sample, name).title)
    else:
        y, y_axis = sample.ledger["actual"], scatter.build_outcome_axis(sample)
    if x_axis.scale == "log" and scatter.choose_axis("", y).scale == "log":  # keeps a proportional model straight
        y_axis = Axis(y_axis.title, "log", (y.min() / 2, y.max() * 2))
    return y, y_axis


def _build_category_marks(
    fit: Fit, sample: PlotSample, input_name: str, label_name: str, x_axis: Axis, y: Array
) -> list[Mark]:
    x, labels = sample.block.numbers[input_name], sample.block.labels[label_name]
    tooltips = scatter.describe_records(sample)
    marks: list[Mark] = []
    for color, label in enumerate(sorted(labels.get_observed_levels())):
        in_category = labels.recode({label: 0}) == 0
        grid = scatter.build_curve_grid(x_axis, x[in_category])
        inputs = {input_name: grid, label_name: [label] * len(grid)}
        marks += _build_curve_marks(fit, inputs, y, color, f"{label_name} = {label}")
        marks.append(PointMark(x[in_category], y[in_category], color, tooltips=list(compress(tooltips, in_category))))
    return marks + scatter.build_top_contributor_marks(sample, x, y)


def _build_curve_marks(
    fit: Fit, inputs: dict[str, Any], outcomes: Array, color: int = 0, category: str | None = None
) -> list[Mark]:
    """Return the bands and the curve against the first column of `inputs`. A category has no prediction band."""
    x = next(iter(inputs.values()))
    intervals, level = fit.predict_intervals(inputs), format_level(fit.level)
    band_styles = [("lower", "upper", _("{level} confidence band", level=level), 0.2)]
    if category is None:
        band_styles.insert(0, ("new_lower", "new_upper", _("{level} prediction band", level=level), 0.09))
    marks: list[Mark] = []
    for lower_name, upper_name, label, opacity in band_styles:
        if lower_name in intervals.columns:
            lower, upper = intervals[lower_name].to_numpy(), intervals[upper_name].to_numpy()
            marks.append(build_band(x, lower, upper, color, label if color == 0 else None, opacity))
    marks.append(LineMark(x, scatter.mask_out_of_range(fit.predict(inputs), outcomes), color, category or _("the fit")))
    return marks


def _build_clipped_chart(x_axis: Axis, y_axis: Axis, marks: list[Mark], outcomes: Array) -> Chart:
    """Limit the y axis to the vicinity of `outcomes`. A wider band is clipped at the edge, never drawn narrower."""
    mark_values = np.concatenate([mark.y for mark in marks])
    low, high = np.nanmin(mark_values), np.nanmax(mark_values)
    margin = (2 if len(outcomes) > 5 else 8) * (np.ptp(outcomes) or np.inf)  # few records give wide bands
    lower_limit, upper_limit = outcomes.min() - margin, outcomes.max() + margin
    if y_axis.limits is None and (low < lower_limit or high > upper_limit):
        y_axis = replace(y_axis, limits=(max(low - margin / 20, lower_limit), min(high + margin / 20, upper_limit)))
    if y_axis.limits is not None:
        marks = [replace(mark, y=np.clip(mark.y, *y_axis.limits)) for mark in marks]
    return Chart(x_axis, y_axis, marks)


def build_saved_curve_figures(fit: Fit) -> list[Figure]:
    """Plot the curve over the fitted range, for a fit with no attached data."""
    calibration = fit.calibration
    if calibration is None or calibration.low == calibration.high:
        return []
    units, outcome = fit.objective.units or {}, decode_tree(fit.model.outcome)
    is_single_column = is_transform(outcome) or isinstance(outcome, Column)
    outcome_name = format_list(list_names(outcome, Column)) if is_single_column else format_expression(outcome)
    x_axis = Axis(append_unit(calibration.column, units.get(calibration.column)))
    y_axis = Axis(append_unit(outcome_name, units.get(outcome_name)))
    inputs = {calibration.column: scatter.build_curve_grid(x_axis, np.array([calibration.low, calibration.high]))}
    try:
        predictions = fit.predict(inputs)
        marks = _build_curve_marks(fit, inputs, predictions)
    except InputError:
        return []
    marks += build_failed_standard_marks(fit.standards)
    chart = _build_clipped_chart(x_axis, y_axis, marks, predictions)
    return [Figure("data", _("The fitted curve"), _("It spans the inputs that were fitted."), chart)]


def build_overlay_figures(fits: Mapping[str, Fit]) -> list[Figure]:
    """Plot several fits of one single-input model over their common data."""
    named_fits = [(name, fit) for name, fit in fits.items() if fit.params is not None and fit._has_data]
    if not named_fits:
        return []
    first_fit = named_fits[0][1]
    if first_fit.calibration is None:
        return []
    sample = select_plot_sample(first_fit)
    if is_transform(sample.pair.actual):
        return []
    input_name, actual = first_fit.calibration.column, sample.ledger["actual"]
    x, x_axis = sample.block.numbers[input_name], scatter.build_input_axis(sample, input_name)
    grid = scatter.build_curve_grid(x_axis, x)
    try:
        lines = [
            LineMark(grid, scatter.mask_out_of_range(fit.predict({input_name: grid}), actual), color, name)
            for color, (name, fit) in enumerate(named_fits[:_MAX_CURVES])
        ]
    except InputError:
        return []
    chart = Chart(x_axis, scatter.build_outcome_axis(sample), [PointMark(x, actual, "ink"), *lines])
    caption = scatter.append_sampling_note(
        sample, _("The same model and the same records. Only the objective differs.")
    )
    return [Figure("data", _("The data and the fits"), caption, chart)]
