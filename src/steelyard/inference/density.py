"""The curvature of a loss with a kink: the jump in its slope times each record's density at a residual of zero."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.inference.noise import NoiseScale, ResidualSample, fit_noise_scale
from steelyard.inference.scores import split_weights
lazy from steelyard.design.row_products import multiply_design

_MIN_WINDOW_RECORDS = 12
_PRIOR_WINDOW_RECORDS = 50  # the weight of the location-scale model, against the records near a row and in the window


class ResidualDensity(NamedTuple):
    """The density of the standardised residuals at zero, estimated from those in a window."""

    noise: NoiseScale | None
    window: tuple[float, float]
    window_probability: float
    density: float
    dof: float  # of a standard error that is inversely proportional to the density
    coordinate_count: int  # of θ

    def evaluate(self, rows: DesignBlock, residuals: Array, has_frequency_weights: bool) -> Array:
        """Return each record's density.

        The location-scale model is stable in small samples. Powell's (1991) uniform kernel is consistent without that
        model, and takes over where the window holds many records like this one: about probability / leverage.
        """
        design, noise, weights = rows.design, self.noise, split_weights(rows, has_frequency_weights)[0]
        distances = np.sqrt(multiply_design(design, np.eye(self.coordinate_count)).compute_squared_norms())
        scales = 1.0 if noise is None else noise.evaluate(design.matvec(noise.slopes), distances, weights)
        prior_weights = _PRIOR_WINDOW_RECORDS * weights * distances**2
        is_in_window = (self.window[0] <= residuals / scales) & (residuals / scales <= self.window[1])
        return np.asarray(
            self.density / scales * (is_in_window + prior_weights) / (self.window_probability + prior_weights)
        )


def estimate_density(
    sample: ResidualSample, theta: Array, level: float, free_count: int, tolerance: float
) -> ResidualDensity | None:
    """Estimate the density at the quantile `level`. Return None if the window is no wider than `tolerance`.

    It is a difference quotient of order statistics (Siddiqui, 1960), with the bandwidth of Hall and Sheather (1988).
    The quotient is taken against the logit of the level, in which a tail is nearly linear, so that the window may be
    asymmetric near the extremes.
    """
    noise = fit_noise_scale(sample, theta)
    residuals = sample.standardise(noise)
    # The fit interpolates one record per parameter, and those zeros are not noise.
    counts, order = sample.counts.copy(), np.abs(residuals + tolerance).argsort()  # the shift orders r and −r
    counts[order] = (counts[order].cumsum() - free_count).clip(0, counts[order])
    order = residuals.argsort()
    weights = (sample.weights * (sample.high_slopes - sample.low_slopes))[order]
    residuals, counts = residuals[order], counts[order]
    if counts.sum() < 2:
        return None
    record_count = (counts @ weights) ** 2 / (counts @ weights**2)  # the effective sample size
    ranks = (counts * weights).cumsum() * (record_count / (counts @ weights))

    normal = NormalDist()
    z = normal.inv_cdf(level)
    bandwidth = (1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) * normal.inv_cdf(0.975) ** 2 / record_count) ** (1 / 3)
    last_rank = max(2, round(record_count))
    span = min(max(round(2 * bandwidth * record_count), _MIN_WINDOW_RECORDS), last_rank - 1)
    low_rank = min(max(math.floor(level * last_rank + 1 - span / 2), 1), last_rank - span)
    levels = (np.array([low_rank, low_rank + span]) - 0.5) / last_rank
    low, high = residuals[ranks.searchsorted(levels * record_count)].tolist()
    if not high - low > tolerance:
        return None
    logits = np.log(levels / (1 - levels))
    density = level * (1 - level) * float(logits[1] - logits[0]) / (high - low)
    low, high = low - tolerance, high + tolerance
    probability = np.average((low <= residuals) & (residuals <= high), weights=sample.counts[order] * weights)
    # With very few records beyond the quantile, the weight of the tail is unknown too.
    dof = min(span / 2, record_count * min(level, 1 - level))
    return ResidualDensity(noise, (low, high), float(probability), density, dof, len(theta))
