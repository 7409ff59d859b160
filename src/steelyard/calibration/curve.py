"""A fit as a function of its only input column, with the standard error of an inverse prediction."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.expressions.ast import ONE, Column, Node, Parameter, list_categorical_columns, list_names
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.name_resolution import find_name, read_expression
from steelyard.expressions.serialization import decode_tree
from steelyard.i18n import _, format_list
from steelyard.inference.delta_method import compute_error_components
from steelyard.inference.variance_function import evaluate_variance_function
from steelyard.models.outcomes import is_transform
from steelyard.models.prediction import bind_params, build_gradient_trees, get_fitted_params
from steelyard.results.fit import Fit
from steelyard.scoring.prediction import Prediction
lazy from steelyard.data.memory import MemoryTable
lazy from steelyard.expressions.common_subexpressions import Tape
lazy from steelyard.expressions.derivative import differentiate_tree
lazy from steelyard.inference.prediction_intervals import explain_missing_intervals, to_weight_expression


def find_input_column(predictors: tuple[Node, ...]) -> str | None:
    """Return the name of the model's input, or None unless it has exactly one, which is numeric."""
    columns = list_names(predictors[0], Column)
    if len(predictors) != 1 or len(columns) != 1 or list_categorical_columns(predictors[0]):
        return None
    return columns[0]


class CalibrationCurve:
    """The mean response as a function of `column`, on the fitted scale: log(y) for the model `log(y) ~ x`."""

    def __init__(self, fit: Fit, *, prefers_constant_variance: bool = False) -> None:
        """`prefers_constant_variance` ignores a variance function whose evidence is inconclusive."""
        self.fit = fit
        self._params = dict(get_fitted_params(fit))
        predictors = tuple(map(decode_tree, fit.model.predictors))
        outcome = decode_tree(fit.model.outcome)
        column = find_input_column(predictors)
        outcome_columns = list_names(outcome, Column) or list_categorical_columns(outcome)
        if fit.objective.penalty is not None and fit.calibration is None:
            raise InputError(_("A penalised fit is biased, so it cannot calibrate. Fit without the penalty."))
        if fit.model.group_columns:
            raise InputError(
                _(
                    "A fit whose groups share parameters cannot calibrate. Fit with by= and no shared_params, and "
                    "fix a common value with subject_to."
                )
            )
        if column is None or fit.calibration is None or len(outcome_columns) != 1:
            raise InputError(
                _(
                    "A calibration needs one column of readings and one numeric input column, but {model} uses "
                    "{names}. To fit one curve per plate or batch, use by=.",
                    model=fit.model.text,
                    names=format_list(dict.fromkeys(fit.model.columns.values())),
                )
            )
        self.column = column
        self.reading = outcome_columns[0]
        self.low = fit.calibration.low
        self.high = fit.calibration.high
        if fit.undetermined or self.low == self.high:
            raise InputError(
                _(
                    "The standards do not determine the parameters of {model}, so it cannot be inverted. Add "
                    "standards at more values of {column}, or simplify the model.",
                    model=fit.model.text,
                    column=column,
                )
            )
        passing_nominals = [item.nominal for item in fit.standards.standards if item.passed] if fit.standards else []
        # The lowest passing standard that is not a blank.
        self.lowest_quantified = min(passing_nominals, default=fit.calibration.lowest_nonzero or self.low)
        units = fit.objective.units or {}
        self.unit = units.get(find_name(column, units) or "")
        self._outcome_tree = outcome if is_transform(outcome) else Column(self.reading)
        self._mean_tree = Prediction("", predictors, link=fit.model.link).build_mean_trees()[0]
        self._value_tree = bind_params(self._mean_tree, fit)
        self._unbound_slope_tree = differentiate_tree(self._mean_tree, Column(column))
        self._slope_tree = bind_params(self._unbound_slope_tree, fit)
        # Set only if the weights have no kind, and are taken as precision weights.
        self.assumed_residual_sd = fit.calibration.residual_sd
        self.variance_function = fit.calibration.variance_function
        if prefers_constant_variance and self.variance_function and not self.variance_function.is_conclusive:
            self.variance_function = None
        self.dof = fit.uncertainty.dof if self.variance_function is None else self.variance_function.dof

    def evaluate(self, x: Array) -> Array:
        return _evaluate_columns(self._value_tree, {self.column: x})

    def evaluate_slope(self, x: Array) -> Array:
        return _evaluate_columns(self._slope_tree, {self.column: x})

    def transform_readings(self, readings: Array) -> Array:
        """Map readings to the fitted scale."""
        return _evaluate_columns(self._outcome_tree, {self.reading: readings})

    @property
    def is_sloped_line(self) -> bool:
        """Whether the untransformed reading is an affine function of the input, with a nonzero slope."""
        if list_names(self._slope_tree, Column) or not isinstance(self._outcome_tree, Column):
            return False
        return bool(self.evaluate_slope(np.zeros(1))[0] != 0)

    @property
    def _residual_sd(self) -> float | None:
        return self.fit.uncertainty.residual_sd if self.assumed_residual_sd is None else self.assumed_residual_sd

    def explain_missing_intervals(self, weight_tree: Node | None) -> str | None:
        """Return the reason why readings with this weight have no confidence intervals, or None if they have."""
        if self.assumed_residual_sd is None and (note := explain_missing_intervals(self.fit)):
            return note
        if self._residual_sd is None or self.fit.uncertainty.factor is None:
            return _("Only squared loss estimates the variance of a new reading, so there are no intervals.")
        if weight_tree is None:
            return _(
                "The weight of these readings is not known, so there are no intervals. Give it as weight= (--weight)."
            )
        return None

    @cached_property
    def _gradient_trees(self) -> list[Node]:
        return build_gradient_trees(self._mean_tree, list(self._params))

    @cached_property
    def _gradient_tape(self) -> Tape:
        """Root finding evaluates the gradient many times, and its trees share most of their subexpressions."""
        return Tape(self._gradient_trees, [Column(self.column), *map(Parameter, self._params)])

    def _compute_delta_stderr(self, gradients: list[Node], x: Array, jacobian: Array | None = None) -> Array:
        block = Block(range(len(x)), {self.column: x})
        components = compute_error_components(self._params, self.fit.uncertainty, gradients, block, jacobian)
        if self.variance_function is not None and self.variance_function.factor:  # empty if all parameters are fixed
            components = components @ np.array(self.variance_function.factor) / self._residual_sd
        return np.asarray(np.linalg.norm(components, axis=1))

    def compute_curve_stderr(self, x: Array) -> Array:
        """Return the standard error of the fitted mean response at each `x`."""
        columns = self._gradient_tape(x, *self._params.values())
        jacobian = np.array([broadcast_to_rows(column, len(x)) for column in columns]).T
        return self._compute_delta_stderr(self._gradient_trees, x, jacobian)

    def compute_slope_relative_stderr(self) -> float:
        """Return the standard error of a straight line's slope, divided by the slope's magnitude."""
        gradients, origin = build_gradient_trees(self._unbound_slope_tree, list(self._params)), np.zeros(1)
        return float(self._compute_delta_stderr(gradients, origin)[0] / abs(self.evaluate_slope(origin)[0]))

    def compute_reading_sd(self, x: Array, weights: Array) -> Array:
        """Return the standard deviation, on the fitted scale, of a reading of the given weight at each `x`."""
        if self.variance_function is not None:
            return np.asarray(evaluate_variance_function(self.variance_function, self.evaluate(x)) / np.sqrt(weights))
        assert self._residual_sd is not None
        return np.asarray(self._residual_sd / np.sqrt(weights))

    def compute_stderr(self, x: Array, total_weights: Array) -> Array:
        """Return the delta-method standard error of each estimate `x`, given the total weight of its readings."""
        residual_stderr = np.hypot(self.compute_curve_stderr(x), self.compute_reading_sd(x, total_weights))
        return np.asarray(residual_stderr / np.abs(self.evaluate_slope(x)))

    def parse_weight(self, weight: Any, extra_columns: tuple[str, ...] = ()) -> Node | None:
        """Parse the weight of one reading: `weight`, or else the fit's precision weights.

        Return None if the fit's weights need a column that the samples do not have.
        """
        schema = MemoryTable({name: [0.0] for name in (self.column, self.reading, *extra_columns)})
        if weight is not None:
            return read_expression(to_weight_expression(weight), schema)
        objective = self.fit.objective
        if objective.weights is None or objective.weight_kind not in ("precision", None):
            return ONE
        try:
            tree = read_expression(objective.weights, schema)
        except InputError:
            return None
        return None if list_categorical_columns(tree) else tree

    def evaluate_weights(self, tree: Node, x: Array, readings: Array, extra_columns: Mapping[str, Array]) -> Array:
        """Return the weight of one reading of each sample, or NaN where it is not positive and finite."""
        weights = _evaluate_columns(tree, {**extra_columns, self.column: x, self.reading: readings})
        return np.where((weights > 0) & (weights < np.inf), weights, np.nan)


def _evaluate_columns(tree: Node, columns: dict[str, Array]) -> Array:
    row_count = len(next(iter(columns.values())))
    return np.asarray(broadcast_to_rows(evaluate(tree, Block(range(row_count), columns)), row_count))
