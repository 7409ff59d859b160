"""The bound of Gaffke (2005): a quantile of the Dirichlet-weighted mean of the losses and one end of their range."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
lazy from scipy.optimize import brentq
lazy from scipy.special import betaincinv

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass

_BIN_COUNT = 2048
_MAX_EXACT_RECORDS = 100  # the exact recursion takes n²/4 steps


class LossHistogram(FrozenDataclass):
    """Loss values and their counts. A large sample is binned on a grid that preserves its mean."""

    values: Array
    counts: Array

    @staticmethod
    def from_losses(losses: Array, counts: Array | None, minimum: float, maximum: float) -> LossHistogram:
        if counts is not None or len(losses) <= _BIN_COUNT:
            return LossHistogram(losses, np.ones(len(losses)) if counts is None else counts).limit_size(_BIN_COUNT)
        if minimum == maximum or np.count_nonzero((losses == minimum) | (losses == maximum)) == len(losses):
            high_count = np.count_nonzero(losses > minimum)
            counts = np.array([len(losses) - high_count, high_count], dtype=np.float64)
            return LossHistogram(np.array([minimum, maximum]), counts)
        bin_width = (maximum - minimum) / _BIN_COUNT
        positions = losses - (minimum - bin_width / 2)
        positions /= bin_width
        bin_counts = np.bincount(positions.astype(np.intp))
        occupied_bins = np.flatnonzero(bin_counts)
        grid, counts = occupied_bins * bin_width, bin_counts[occupied_bins].astype(np.float64)
        offset = (losses.sum() - grid @ counts) / len(losses)
        return LossHistogram(grid + offset, counts)

    def limit_size(self, max_size: int) -> LossHistogram:
        """Apply linear binning above `max_size` values. It can only increase the variance, so it is conservative."""
        if len(self.values) <= max_size:
            return self
        minimum, maximum = self.values.min(), self.values.max()
        positions = (self.values - minimum) / ((maximum - minimum) or 1) * _BIN_COUNT
        bins = np.minimum(positions.astype(np.intp), _BIN_COUNT - 1)
        upper_counts = self.counts * (positions - bins)
        counts = np.bincount(bins, self.counts - upper_counts, _BIN_COUNT + 1)
        counts = counts + np.bincount(bins + 1, upper_counts, _BIN_COUNT + 1)
        return LossHistogram(np.linspace(minimum, maximum, _BIN_COUNT + 1)[counts > 0], counts[counts > 0])

    def __add__(self, other: LossHistogram) -> LossHistogram:
        combined = LossHistogram(np.append(self.values, other.values), np.append(self.counts, other.counts))
        return combined.limit_size(8 * _BIN_COUNT)


def compute_gaffke_limits(
    histogram: LossHistogram, loss_range: tuple[float, float], alpha: float
) -> tuple[float, float]:
    """Return a two-sided interval for the mean, with error probability `alpha`."""
    low, high = loss_range
    histogram = histogram.limit_size(_BIN_COUNT + 1)
    normalised = np.clip((histogram.values - low) / (high - low), 0, 1)
    return (
        low + (high - low) * _compute_lower_limit(normalised, histogram.counts, alpha / 2),
        high - (high - low) * _compute_lower_limit(1 - normalised, histogram.counts, alpha / 2),
    )


def _compute_lower_limit(values: Array, counts: Array, tail_probability: float) -> float:
    """Return a lower quantile of the Dirichlet-weighted mean of non-negative `values` and one additional 0."""
    is_positive = (values > 0) & (counts > 0)
    zero_count = 1 + counts[~is_positive].sum()
    values, counts = values[is_positive], counts[is_positive]
    if len(values) == 0:
        return 0.0
    maximum = values.max()
    if maximum == values.min():  # two distinct values: the mean has a beta distribution
        return float(maximum * betaincinv(counts.sum(), zero_count, tail_probability))
    values, counts = np.append(values / maximum, 0.0), np.append(counts, zero_count)
    if counts.sum() > _MAX_EXACT_RECORDS + 1:
        return float(maximum * _approximate_quantile(values, counts, tail_probability))
    sample = np.repeat(values, counts.astype(np.intp)).tolist()
    log_quantile = _find_log_root(
        lambda log_limit: _evaluate_cdf(sample, math.exp(log_limit)) - tail_probability,
        log_low=-700.0,
        log_high=0.0,
        initial_guess=values @ counts / len(sample),
    )
    return float(maximum * math.exp(log_quantile))


def _find_log_root(function: Callable[[float], float], log_low: float, log_high: float, initial_guess: float) -> float:
    """Bracket and solve for the root of an increasing function of log(x). Returns -inf if it is below `log_low`."""
    start = math.log(initial_guess)
    if function(start) < 0:
        return float(brentq(function, start, log_high, xtol=1e-11))
    step = 0.5
    while function(start - step) > 0:
        start -= step
        step *= 2
        if start - step < log_low:
            return -math.inf
    return float(brentq(function, start - step, start, xtol=1e-11))


def _evaluate_cdf(values: list[float], limit: float) -> float:
    """Return the exact probability that the Dirichlet-weighted mean of `values` is below `limit`.

    With independent exponential Eᵢ this is P(Σ Eᵢ·(valueᵢ − limit) < 0). Memorylessness gives a recursion over the
    positive and the negative terms.
    """
    excesses = [value - limit for value in values if value > limit]
    deficits = [limit - value for value in values if value < limit]
    probabilities = [0.0] * len(excesses)
    for deficit in deficits:
        probability = 1.0
        for index, excess in enumerate(excesses):
            probability = (deficit * probability + excess * probabilities[index]) / (deficit + excess)
            probabilities[index] = probability
    return probabilities[-1] if excesses else 1.0


def _approximate_quantile(values: Array, counts: Array, tail_probability: float) -> float:
    """Use the r* saddlepoint approximation (Barndorff-Nielsen, 1986).

    Tilting each value's weight by 1/(κ + value) gives both a limit and its r*, so only κ is solved for.
    """
    target_r_star = -NormalDist().inv_cdf(tail_probability)
    n = counts.sum()
    mean = values @ counts / n
    standard_deviation = math.sqrt((values - mean) ** 2 @ counts / n)

    def compute_tilted_mean(log_kappa: float) -> float:
        weights = counts / (math.exp(log_kappa) + values)
        return float(weights @ values / weights.sum())

    def compute_residual(log_kappa: float) -> float:
        limit, kappa = compute_tilted_mean(log_kappa), math.exp(log_kappa)
        ratios = (values + kappa) / (limit + kappa)
        scores = (values - limit) / (values + kappa)
        signed_root = math.sqrt(2 * (np.log(ratios) - scores) @ counts)
        return target_r_star - signed_root - math.log(math.sqrt(scores**2 @ counts) / signed_root) / signed_root

    max_log_kappa = math.log(20 * standard_deviation * math.sqrt(n))  # here the tilted mean is nearly the mean
    if compute_residual(max_log_kappa) < 0:
        return compute_tilted_mean(max_log_kappa)
    log_kappa = _find_log_root(compute_residual, -300.0, max_log_kappa, standard_deviation * math.sqrt(n))
    return compute_tilted_mean(log_kappa) if log_kappa > -math.inf else 0.0
