"""Tables of predictions, with confidence intervals for the mean and prediction intervals for a new observation."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
lazy import polars as pl

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request, build_weight_error, evaluate_float_rows
from steelyard.expressions.ast import ONE, ZERO, Node, Parameter
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.serialization import decode_tree
from steelyard.i18n import _
from steelyard.inference.delta_method import compute_error_components, compute_prediction_stderr
from steelyard.inference.intervals import compute_half_widths, compute_limit_offsets, get_interval_uncertainty
from steelyard.inference.noise import NoiseScale
from steelyard.inference.student import critical_value, upper_quantile
from steelyard.models.outcomes import invert_transform, is_transform
from steelyard.models.prediction import (
    build_gradient_trees,
    build_model_prediction,
    build_response_prediction,
    evaluate_gradients,
    get_fitted_params,
    resolve_saved_tree,
)
from steelyard.objective.bound_objective import WEIGHTS_COLUMN, BoundObjective
from steelyard.objective.objective import specifies_variance
from steelyard.options import DataOptions
from steelyard.results.fit import Fit
from steelyard.scoring.alignment import bind_new_inputs
from steelyard.validation import check_level, format_value
lazy from steelyard.inference.block_covariance import BlockErrorComponents
lazy from steelyard.scoring.joined_table import JoinedTable
lazy from steelyard.scoring.ledger import build_ledger_frame, map_frames

_LINEAR_PREDICTOR = "linear_predictor"
_MIN_NOISE_DOF = 4
_NOISE_EFFICIENCY = 0.6  # Glejser's regression uses absolute residuals, and has one more column than the model


def iter_prediction_frames(
    fit: Fit, data: Any, options: DataOptions, level: float | None, weight: Any = None
) -> Iterator[pl.DataFrame]:
    """Yield the table of each block."""
    if level is None:
        level = fit.level
    check_level(level)
    bound_objective = bind_new_inputs(data, fit.data.pivot, options)
    response = build_response_prediction(fit, fit.model.text, bound_objective, None)
    uncertainty, request, intervals = get_interval_uncertainty(fit), response.request, None
    has_limits = uncertainty.factor is not None or uncertainty.limit_points is not None
    if has_limits and not response.classes and not explain_missing_intervals(fit):
        intervals = _IntervalCalculator(fit, bound_objective, level, weight)
        request |= build_request(intervals.weight_tree)
    column_name = "predicted (not a mean)" if is_transform(decode_tree(fit.model.outcome)) else "predicted"

    def build_frame(block: Block) -> pl.DataFrame:
        values = response.evaluate_mean(block)
        if response.classes:
            columns = {f"p({label})": row for label, row in zip(response.classes, values, strict=True)}
        else:
            columns = {column_name: values} | (intervals.compute_columns(block) if intervals else {})
        return build_ledger_frame(block, columns)

    if isinstance(table := bound_objective.table, JoinedTable) and table.pivot:  # show which record each row is
        request |= ColumnRequest(labels=tuple(table.pivot.key))
    return map_frames(bound_objective.open_dataset(request).without_digest(), build_frame)


class _IntervalCalculator:
    """Intervals are computed for the linear predictor, and then transformed to the scale of the outcome."""

    def __init__(self, fit: Fit, bound_objective: BoundObjective, level: float, weight: Any) -> None:
        self.fit, self.level, self.params = fit, level, dict(get_fitted_params(fit))
        self.uncertainty = uncertainty = get_interval_uncertainty(fit)
        self.prediction = build_model_prediction(fit, fit.model.text, bound_objective)
        predictor = resolve_saved_tree(decode_tree(fit.model.predictors[0]), fit, bound_objective)
        has_blocks = uncertainty.shared_column_count is not None
        self.block_errors = BlockErrorComponents(fit, uncertainty, predictor) if has_blocks else None
        self.gradients: list[Node] = [ZERO] if fit.model.blocks else build_gradient_trees(predictor, list(self.params))
        self.to_response = replace(self.prediction, trees=(Parameter(_LINEAR_PREDICTOR),)).build_mean_trees()[0]
        if is_transform(outcome := decode_tree(fit.model.outcome)):
            self.to_response = invert_transform(outcome, self.to_response)
        self.weight_tree = None if uncertainty.residual_sd is None else build_weight_tree(fit, bound_objective, weight)

    def compute_columns(self, block: Block) -> dict[str, Array]:
        """Return the limits of the mean and, if its variance is known, of a new observation."""
        centre, (low, high) = self.prediction.evaluate_linear(block), self._compute_offsets(block)
        lower, upper = _transform_interval(self.to_response, block, centre, low, high)
        if self.weight_tree is None:
            return {"lower": lower, "upper": upper}
        weights = _evaluate_weights(self.weight_tree, block)
        high = np.hypot(high, self._compute_noise_half_width(block, weights) / np.sqrt(weights))
        new_lower, new_upper = _transform_interval(self.to_response, block, centre, -high, high)
        return {"lower": lower, "upper": upper, "new_lower": new_lower, "new_upper": new_upper}

    def _compute_offsets(self, block: Block) -> tuple[Array, Array]:
        """Return the limits of the mean, relative to the linear predictor."""
        if self.uncertainty.limit_points is not None:
            return compute_limit_offsets(self.fit, evaluate_gradients(self.gradients, self.params, block), self.level)
        if self.block_errors:
            components = self.block_errors.compute(block)
        else:
            components = compute_error_components(self.params, self.uncertainty, self.gradients, block)
        half_widths = compute_half_widths(self.uncertainty, components, self.level)
        return -half_widths, half_widths

    def _compute_noise_half_width(self, block: Block, weights: Array) -> Array | float:
        """Return the half-width for the noise of an observation of weight 1."""
        uncertainty, classical, level = self.uncertainty, self.fit.uncertainty, self.level
        assert uncertainty.residual_sd is not None
        if uncertainty.noise is None or not classical.residual_sd:
            return critical_value(level, uncertainty.dof) * uncertainty.residual_sd
        distances = compute_prediction_stderr(self.params, classical, self.gradients, block) / classical.residual_sd
        constant, distance_slope, *slopes = uncertainty.noise
        # The slopes are combined like one column of a factor, since their terms may cancel too.
        column = uncertainty._replace(factor=[[slope] for slope in slopes], precise_factor=uncertainty.precise_noise)
        trend = compute_error_components(self.params, column, self.gradients, block)
        scales = NoiseScale(constant, distance_slope, np.ones(1)).evaluate(trend[:, 0], distances, weights)
        # A row's scale is estimated from about 1/leverage records.
        dof = (_NOISE_EFFICIENCY / (weights * distances**2)).clip(_MIN_NOISE_DOF, uncertainty.dof)
        half_widths = upper_quantile((1 - level) / 2, dof) * uncertainty.residual_sd * scales
        min_half_width = critical_value(level, uncertainty.dof) * (uncertainty.min_residual_sd or 0)
        return np.asarray(np.maximum(half_widths, min_half_width))


def _transform_interval(transform: Node, block: Block, centre: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Map an interval through `transform`. It is unbounded if it contains a pole or leaves the transform's domain."""
    first, middle, last = (
        evaluate(transform, block, {_LINEAR_PREDICTOR: centre + offset}) for offset in (low, 0, high)
    )
    lower, upper = np.minimum(first, last), np.maximum(first, last)
    is_monotonic = (lower <= middle) & (middle <= upper)
    return np.where(is_monotonic, lower, -np.inf), np.where(is_monotonic, upper, np.inf)


def _evaluate_weights(tree: Node, block: Block) -> Array:
    weights = evaluate_float_rows(tree, block)
    is_negative = weights < 0
    if is_negative.any():
        index = is_negative.argmax()
        raise build_weight_error(tree, weights[index], block.format_row(index))
    return weights


def explain_missing_intervals(fit: Fit) -> str | None:
    """Return the reason why the fit's predictions have no intervals, if there is one."""
    if fit.model.absorbed:
        return _("Absorbed effects have no standard errors, so predictions have no intervals. For those, write C(g).")
    if not specifies_variance(fit.objective.weights, fit.objective.weight_kind):
        return _('These weights say nothing of a new reading\'s variance. Intervals need weight_kind="precision".')
    if fit.uncertainty.method == "classical":
        return None  # Its adjustment for unequal variances, which is costly, has a factor too.
    uncertainty = get_interval_uncertainty(fit)
    return uncertainty.note if uncertainty.factor is None else None


def to_weight_expression(weight: Any) -> str:
    """Validate the scalar or expression `weight` of a new observation, and return it as an expression."""
    if isinstance(weight, str):
        return weight
    if not (isinstance(weight, Real) and 0 < float(weight) < np.inf):
        raise InputError(
            _("The weight of a reading is a number above 0 or an expression, not {value}.", value=format_value(weight))
        )
    return repr(float(weight))


def build_weight_tree(fit: Fit, bound_objective: BoundObjective, weight: Any) -> Node | None:
    """Return the weight of a new observation: `weight`, or else the fit's expression if the table has its columns."""
    if weight is not None:
        return bound_objective.resolve_expression(weight if np.ndim(weight) else to_weight_expression(weight), "weight")
    if fit.objective.weight_kind != "precision" or fit.objective.weights is None:
        return ONE
    if fit.objective.weights == WEIGHTS_COLUMN:  # an array, which has no values for other rows
        return None
    try:
        return bound_objective.resolve_expression(fit.objective.weights, "weight")
    except InputError:
        return None
