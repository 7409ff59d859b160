"""Confidence limits for linear combinations of a fit's parameters."""

import math
from collections.abc import Mapping

import numpy as np

from steelyard.data.table import Array
from steelyard.inference.student import critical_value, upper_quantile
from steelyard.results.fit import Fit, Uncertainty
from steelyard.tolerances import LIMIT_PADDING

_MIN_ROUNDED_DOF = 10  # from here, rounding changes the critical value by under 1%, and avoids importing SciPy


def get_interval_uncertainty(fit: Fit) -> Uncertainty:
    """Return the uncertainty that the fit's intervals follow."""
    return fit.uncertainty.adjusted or fit.uncertainty


def compute_param_intervals(fit: Fit, params: Mapping[str, float]) -> dict[str, list[float] | None]:
    uncertainty, intervals = get_interval_uncertainty(fit), dict.fromkeys(params)
    invalid_names = set(uncertainty.invalid)
    for index, (name, estimate) in enumerate(params.items()):
        if name in invalid_names:
            continue
        if uncertainty.param_limits is not None:
            intervals[name] = list(uncertainty.param_limits[index])
        elif uncertainty.factor is not None:
            dof = uncertainty.dof if uncertainty.param_dof is None else uncertainty.param_dof[index]
            if uncertainty.param_dof is not None and dof is not None and dof >= _MIN_ROUNDED_DOF:
                dof = round(dof)
            half_width = critical_value(fit.level, dof) * math.hypot(*uncertainty.factor[index])
            intervals[name] = [estimate - half_width, estimate + half_width]
    return intervals


def compute_critical_values(uncertainty: Uncertainty, gradients: Array, level: float) -> Array | float:
    """Return Student's t for functions of the parameters, given a row of `gradients` for each."""
    if uncertainty.param_dof is None:
        return critical_value(level, uncertainty.dof)
    stderrs = np.hypot.reduce(np.array(uncertainty.factor), axis=1, initial=0.0)
    return _combine_critical_values(gradients * stderrs, uncertainty.param_dof, level)


def compute_half_widths(uncertainty: Uncertainty, components: Array, level: float) -> Array:
    """Return the half-width of each prediction's interval, given its row of gradient·F."""
    stderrs = np.linalg.norm(components, axis=1)
    if uncertainty.factor_dof is None:
        return np.asarray(critical_value(level, uncertainty.dof) * stderrs)
    return np.asarray(_combine_critical_values(components, uncertainty.factor_dof, level) * stderrs)


def _combine_critical_values(errors: Array, dof: list[float], level: float) -> Array:
    """Return Student's t for the sum of each row of `errors`. Its 1/dof is their variance-weighted mean."""
    weights = np.abs(errors)
    weights /= weights.max(axis=-1, keepdims=True)
    np.square(np.fmin(weights, 1.0, out=weights), out=weights)  # 0/0 counts as 1
    return np.asarray(upper_quantile((1 - level) / 2, weights.sum(axis=-1) / (weights @ np.reciprocal(dof))))


def compute_limit_offsets(fit: Fit, gradients: Array, level: float) -> tuple[Array, Array]:
    """Return the smallest and largest change of each row's prediction over the limit points of a score test."""
    assert fit.params is not None
    estimates, points = np.array(list(fit.params.values())), np.array(get_interval_uncertainty(fit).limit_points)
    if not np.isfinite(points).all():
        return np.full(len(gradients), -np.inf), np.full(len(gradients), np.inf)
    changes = gradients @ (points - estimates).T * (critical_value(level, None) / critical_value(fit.level, None))
    padding = LIMIT_PADDING * (np.abs(gradients) @ np.abs(points).max(axis=0))
    return changes.min(axis=1, initial=0) - padding, changes.max(axis=1, initial=0) + padding
