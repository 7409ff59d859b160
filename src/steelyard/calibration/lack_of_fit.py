"""The fitted range of a single-input model, and the lack-of-fit F test (Draper and Smith, 1998)."""

import math

import numpy as np
lazy from scipy.special import fdtrc

from steelyard.calibration.curve import find_input_column
from steelyard.data.table import Array, Block
from steelyard.execution.dataset import Dataset, build_request, evaluate_float_rows
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.frozen import FrozenDataclass
from steelyard.inference.chi_square import count_free_parameters
from steelyard.inference.delta_method import compute_error_components
from steelyard.inference.variance_function import fit_variance_function
from steelyard.models.prediction import bind_params, build_gradient_trees, get_fitted_params
from steelyard.models.specification import FitSpecification
from steelyard.results.calibration import Calibration, LackOfFit, VarianceFunction
from steelyard.results.fit import Fit
from steelyard.tolerances import MIN_RELATIVE_SCATTER

_MAX_DISTINCT_INPUTS = 1_000
# Below this p-value the residuals measure the model's error, not the scatter. It is small since unequal variances
# inflate the statistic.
_GROSS_LACK_OF_FIT = 1e-4


class _ReplicateSums(FrozenDataclass):
    """The range of x, and the sums of w, w·r and w·r² at each distinct x, where r is the residual."""

    low: float
    high: float
    sums: dict[float, Array] | None  # None above `_MAX_DISTINCT_INPUTS`

    def __add__(self, other: _ReplicateSums) -> _ReplicateSums:
        sums = None
        if self.sums is not None and other.sums is not None:
            inputs = self.sums | other.sums
            if len(inputs) <= _MAX_DISTINCT_INPUTS:
                zeros = np.zeros(3)
                sums = {x: self.sums.get(x, zeros) + other.sums.get(x, zeros) for x in inputs}
        return _ReplicateSums(min(self.low, other.low), max(self.high, other.high), sums)


def summarise_calibration(fit: Fit, specification: FitSpecification, dataset: Dataset) -> Calibration | None:
    """Return the input's range and the lack-of-fit test, or None unless the model has one numeric input."""
    column = find_input_column(specification.model.predictors)
    if column is None or fit.params is None:
        return None
    predictor, outcome = bind_params(specification.model.predictors[0], fit), specification.model.outcome

    def compute_residuals(block: Block) -> tuple[Array, Array]:
        weights = block.get_weights()
        return weights, broadcast_to_rows(evaluate(outcome, block) - evaluate(predictor, block), len(block))

    def summarise_block(block: Block) -> _ReplicateSums:
        inputs, input_indices = np.unique(block.numbers[column], return_inverse=True)
        if len(inputs) > _MAX_DISTINCT_INPUTS:
            return _ReplicateSums(inputs[0], inputs[-1], None)
        weights, residuals = compute_residuals(block)
        sums = np.array([np.bincount(input_indices, weights * residuals**power) for power in range(3)])
        return _ReplicateSums(inputs[0], inputs[-1], dict(zip(inputs.tolist(), sums.T, strict=True)))

    def sum_squares(block: Block) -> float:
        weights, residuals = compute_residuals(block)
        return float(weights @ residuals**2)

    summary = dataset.map_reduce(summarise_block)
    calibration = Calibration(column=column, low=float(summary.low), high=float(summary.high), lack_of_fit=None)
    if summary.sums is not None:
        inputs = np.array(list(summary.sums))
        calibration = calibration._replace(lowest_nonzero=min(filter(None, summary.sums), default=None))
        if specification.model.link is None:
            means = evaluate(predictor, Block(range(len(inputs)), {column: inputs}))
            calibration = calibration._replace(r_squared=_compute_r_squared(summary.sums, means))
    if specification.model.sigma_x is not None:  # replicates have no common true x
        return calibration
    if not (fit.answered and specification.bound_objective.loss.is_least_squares and fit.uncertainty.factor):
        return calibration
    observation_count = dataset.counts.total_weight if fit.objective.weight_kind == "frequency" else fit.n
    residual_dof = observation_count - count_free_parameters(specification, np.array(fit.undetermined).T)
    if _has_implied_precision_weights(specification):
        calibration = calibration._replace(residual_sd=math.sqrt(dataset.map_reduce(sum_squares) / residual_dof))
    elif fit.uncertainty.residual_sd is None:
        return calibration
    if summary.sums is None or fit.uncertainty.method not in ("classical", "robust"):  # or the records are dependent
        return calibration
    test = _test_lack_of_fit(summary.sums, observation_count, residual_dof)
    variance_function = None
    if fit.uncertainty.method == "classical" and (test is None or test.p_value > _GROSS_LACK_OF_FIT):
        variance_function = _estimate_scatter(fit, specification, column, summary.sums)
    return calibration._replace(lack_of_fit=test, variance_function=variance_function)


def _compute_r_squared(sums: dict[float, Array], fitted_means: Array) -> float | None:
    """Return 1 − Σw·r² / Σw·(y − ȳ)², given the fitted mean at each distinct x."""
    weight_sums, residual_sums, square_sums = np.array(list(sums.values())).T
    offsets = fitted_means - (weight_sums * fitted_means + residual_sums).sum() / weight_sums.sum()
    total = (weight_sums * offsets**2 + 2 * offsets * residual_sums + square_sums).sum()
    return float(1 - square_sums.sum() / total) if 0 < total < np.inf else None


def _estimate_scatter(
    fit: Fit, specification: FitSpecification, column: str, sums: dict[float, Array]
) -> VarianceFunction | None:
    """Fit a variance function, unless the call states the variances or the residuals are rounding errors."""
    objective, tree = specification.bound_objective.objective, specification.model.predictors[0]
    has_stated_variances = objective.weights is not None and objective.weight_kind != "frequency"
    if has_stated_variances or objective.sigma is not None or specification.stderr == "classical":
        return None
    params, block = get_fitted_params(fit), Block(range(len(sums)), {column: np.array(list(sums))})
    signals = evaluate_float_rows(bind_params(tree, fit), block)
    residual_sd = fit.uncertainty.residual_sd
    if residual_sd is None or not residual_sd > MIN_RELATIVE_SCATTER * np.abs(signals).max():
        return None
    components = compute_error_components(params, fit.uncertainty, build_gradient_trees(tree, list(params)), block)
    counts, _residual_sums, squares = np.array(list(sums.values())).T
    return fit_variance_function(signals, components / residual_sd, counts, squares)


def _has_implied_precision_weights(specification: FitSpecification) -> bool:
    """Return whether the weights have no kind and depend only on the model's own columns, as 1/y² does."""
    weights, model_request = specification.bound_objective.weights, specification.model.request
    if weights is None or specification.bound_objective.objective.weight_kind is not None:
        return False
    return model_request | build_request(weights) == model_request


def _test_lack_of_fit(sums: dict[float, Array], observation_count: float, residual_dof: float) -> LackOfFit | None:
    """Partition the residual sum of squares into lack of fit and pure error, and compare their mean squares."""
    weight_sums, residual_sums, square_sums = np.array(list(sums.values())).T
    lack_of_fit = float((residual_sums * residual_sums / weight_sums).sum())
    pure_error = float(square_sums.sum()) - lack_of_fit
    replicate_dof = float(observation_count - len(sums))
    dof = residual_dof - replicate_dof
    if min(dof, replicate_dof) < 0.5 or not pure_error > 1e-12 * lack_of_fit:
        return None
    statistic = (lack_of_fit / dof) / (pure_error / replicate_dof)
    p_value = float(fdtrc(dof, replicate_dof, statistic))
    return LackOfFit(statistic=statistic, dof=dof, replicate_dof=replicate_dof, p_value=p_value)
