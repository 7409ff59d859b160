"""Quantiles of Student's t distribution."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
lazy from numpy.polynomial import Chebyshev
lazy from scipy.special import stdtrit

from steelyard.tolerances import SUM_ROUNDING

# Within these limits the closed-form series is accurate, and faster than importing SciPy.
_MAX_SERIES_DOF = 5000
_MAX_SERIES_LEVEL = 0.999
_MIN_INTERPOLATED_COUNT, _INTERPOLATION_DEGREE = 2_000, 20
_EXPANSION_TERMS = (([79, 776, 1482, -1920, -945], 92160), ([3, 19, 17, -15], 384), ([5, 16, 3], 96), ([1, 1], 4))


def upper_quantile(tail_probability: float, dof: Any) -> Any:
    """Return the t that is exceeded with `tail_probability`, elementwise if `dof` is an array."""
    z = -NormalDist().inv_cdf(tail_probability) if 0 < tail_probability < 1 else math.nan
    is_large = np.asarray(dof >= 400 * (z * z + 2))  # The first omitted term is then below the rounding error.
    if not is_large.any():
        return _invert_distribution(tail_probability, dof)
    # The expansion in 1/dof of Fisher (1925): formula 26.7.5 of Abramowitz and Stegun (1964).
    terms = [z * np.polyval(numerator, z * z) / denominator for numerator, denominator in _EXPANSION_TERMS]
    quantiles = np.asarray(np.polyval([*terms, z], 1 / np.maximum(dof, 1)))
    if not is_large.all():
        quantiles[~is_large] = _invert_distribution(tail_probability, dof[~is_large])
    return quantiles[()]


def _invert_distribution(tail_probability: float, dof: Any) -> Any:
    """Interpolate many quantiles in 1/dof, if the Chebyshev series has converged to within rounding."""
    if np.size(dof) >= _MIN_INTERPOLATED_COUNT and 0 < dof.min() < dof.max():
        domain = 1 / dof.max(), 1 / dof.min()
        series = Chebyshev.interpolate(lambda x: -stdtrit(1 / x, tail_probability), _INTERPOLATION_DEGREE, domain)
        if np.abs(series.coef[-4:]).max() <= SUM_ROUNDING * series(domain[0]):
            return series(1 / dof)
    return -stdtrit(dof, tail_probability)


@lru_cache(maxsize=256)
def critical_value(level: float, dof: float | None) -> float:
    """Return the half-width of a two-sided interval, in standard errors. `dof=None` is the normal distribution."""
    tail_probability = (1 - level) / 2
    if dof is None:
        return -NormalDist().inv_cdf(tail_probability)
    if _series_applies(level, dof):
        return _invert_coverage(level, int(dof))
    return float(upper_quantile(tail_probability, dof))


def _series_applies(level: float, dof: float) -> bool:
    return 1 <= dof <= _MAX_SERIES_DOF and dof == int(dof) and 0 < level <= _MAX_SERIES_LEVEL


def _invert_coverage(level: float, dof: int) -> float:
    """Solve P(|T| ≤ t) = level by Newton's method in the angle θ, where t = √dof·tan(θ).

    The coverage is concave in θ, so the iterates increase monotonically from 0.
    """
    angle = 0.0
    while True:
        coverage, derivative = _evaluate_coverage(angle, dof)
        step = (level - coverage) / derivative
        angle += step
        if step <= 1e-9 * angle:
            return math.sqrt(dof) * math.tan(angle)


def _evaluate_coverage(angle: float, dof: int) -> tuple[float, float]:
    """Return P(|T| ≤ √dof·tan(angle)) and its derivative, by the finite series of Abramowitz and Stegun (1964)."""
    sin, cos = math.sin(angle), math.cos(angle)
    if dof % 2:
        coverage, derivative = 2 * angle / math.pi, 2 / math.pi
    else:
        coverage, derivative = sin, cos
    for power in range(3 - dof % 2, dof, 2):
        coverage += derivative * sin * cos / (power - 1)
        derivative *= cos * cos * power / (power - 1)
    return coverage, derivative
