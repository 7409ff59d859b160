"""Finite coefficients for a fit whose infimum is not attained, as under separation (Albert and Anderson, 1984)."""

import numpy as np

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.results.fit import Fit

# At these log-odds a probability is within 1e-9 of 0 or 1.
_SATURATION_LOG_ODDS = 21.0
# A margin that changes by less than this fraction of the largest change is treated as constant.
_RELATIVE_TOLERANCE = 1e-9


def extrapolate_coefficients(result: Fit, features: Array, has_intercept: bool) -> Array:
    """Move the certificate's point along its recession directions until every affected record is saturated."""
    certificate = result.certificate
    if not certificate.directions:
        raise InputError(_("The fit ended as {status}, with no coefficients to predict with.", status=result.status))
    feature_count = features.shape[1]

    def compute_margins(point: Array) -> Array:
        """Return, per record, the absolute predictor or, for several classes, each one's distance from the largest."""
        coefficients = point.reshape(-1, feature_count + has_intercept)
        intercepts = coefficients[:, 0] if has_intercept else 0.0
        predictors = features @ coefficients[:, -feature_count:].T + intercepts
        predictors = np.pad(predictors, ((0, 0), (1, 0)))  # the reference class has predictor 0
        if len(coefficients) > 1:
            predictors = predictors.max(axis=1, keepdims=True) - predictors
        return np.asarray(np.abs(predictors))

    point = np.zeros(len(result.model.parameters)) if certificate.point is None else np.array(certificate.point)
    direction = np.sum([ray / compute_margins(ray).max() for ray in np.array(certificate.directions)], axis=0)
    margin_slopes = compute_margins(direction)
    smallest_slope = margin_slopes[margin_slopes > _RELATIVE_TOLERANCE * margin_slopes.max()].min()
    step_length = (_SATURATION_LOG_ODDS + compute_margins(point).max()) / smallest_slope
    return np.asarray(point + step_length * direction)
