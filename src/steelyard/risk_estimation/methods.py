"""The interval methods: their preconditions, their limits, and the best sets derived from them."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.results.risk import Guarantee
from steelyard.risk_estimation import hull, intervals
from steelyard.risk_estimation.gaffke import compute_gaffke_limits
from steelyard.risk_estimation.intervals import ConfidenceLimits
from steelyard.risk_estimation.loss_statistics import LossStatistics
from steelyard.risk_estimation.model_confidence_set import (
    compute_p_values,
    compute_range_alpha,
    eliminate_by_max,
    eliminate_by_range,
)

INTERVAL_METHODS = ("clopper_pearson", "gaffke", "hull", "empirical_bernstein", "hoeffding", "chebyshev")
SET_METHODS = {"mcs": eliminate_by_range, "mcs_max": eliminate_by_max}
METHODS = (*INTERVAL_METHODS, *SET_METHODS, "model_confidence_set", "all")
# For these numbers of candidates, the maximum over pairs is simulated. For fewer, Bonferroni is nearly as tight.
_SIMULATED_CANDIDATE_COUNTS = range(11, 101)


class IntervalEstimate(FrozenDataclass):
    method: str
    guarantee: Guarantee
    limits: ConfidenceLimits
    compute_difference_limits: Callable[[float], ConfidenceLimits]  # of every pair, each at the given alpha
    difference_guarantee: Guarantee = "approximate"
    unbounded_reasons: dict[int, str] = field(default_factory=dict)  # by candidate index


def find_unmet_precondition(method: str, statistics: LossStatistics) -> str | None:
    """Return why an interval method does not apply, or None if it does."""
    if method == "hull":
        return None
    if method in ("hoeffding", "chebyshev"):
        if statistics.dependence.time or statistics.is_cross_validated:
            return _("It needs independent records or clusters, and predictions that were fixed beforehand.")
    elif not statistics.is_iid:
        return _("It needs independent records of equal weight, and predictions that were fixed beforehand.")
    if not statistics.is_bounded:
        if method != "chebyshev":
            return _("It needs the range of the loss. Give it as loss_range=.")
        if statistics.stated_variance is None:
            return _("It needs the true variance of the loss, as variance=, or its range, as loss_range=.")
    if method == "clopper_pearson" and statistics.summary.interior_count:
        return _("It needs losses that are all at one end of their range or the other.")
    return None


def choose_default_method(statistics: LossStatistics) -> str:
    if not (statistics.is_iid and statistics.is_bounded):
        return "hull"
    if statistics.is_two_valued and not statistics.summary.interior_count:
        return "clopper_pearson"
    return "gaffke"


def estimate_intervals(method: str, statistics: LossStatistics, alpha: float, is_explicit: bool) -> IntervalEstimate:
    """Return simultaneous intervals, by the Bonferroni correction. `is_explicit` is whether the user named `method`."""
    alpha /= statistics.candidate_count
    hull_differences = partial(hull.compute_difference_limits, statistics)
    if method == "hull":
        estimate = _estimate_hull(statistics, alpha)
    elif method == "gaffke":
        histograms = statistics.summary.histograms or ()
        limits = np.array([compute_gaffke_limits(histogram, statistics.loss_range, alpha) for histogram in histograms])
        estimate = IntervalEstimate(method, "approximate", (limits[:, 0], limits[:, 1]), hull_differences)
    elif method == "clopper_pearson":
        estimate = _estimate_clopper_pearson(statistics, alpha)
        if not is_explicit:  # the exact limits of a difference are much wider
            estimate = replace(estimate, compute_difference_limits=hull_differences, difference_guarantee="approximate")
    else:
        estimate = _estimate_by_inequality(method, statistics, alpha)
    lower, upper = estimate.limits
    low, high = statistics.loss_range
    return replace(estimate, limits=(np.fmax(lower, low), np.fmin(upper, high)))


def _estimate_hull(statistics: LossStatistics, alpha: float) -> IntervalEstimate:
    limits, reasons = hull.compute_risk_limits(statistics, alpha)
    method = "corrected_t" if statistics.is_cross_validated else "hull"
    return IntervalEstimate(
        method, "approximate", limits, partial(hull.compute_difference_limits, statistics), unbounded_reasons=reasons
    )


def _estimate_clopper_pearson(statistics: LossStatistics, alpha: float) -> IntervalEstimate:
    n, low, width = statistics.summary.record_count, statistics.loss_range[0], statistics.range_width
    lower, upper = intervals.compute_clopper_pearson_limits(np.rint((statistics.means - low) / width * n), n, alpha)

    def compute_difference_limits(alpha: float) -> ConfidenceLimits:
        """Combine the limits of the two discordant rates, which follow from the mean and variance of a difference."""
        if n <= 1:
            return intervals.make_unbounded_limits(statistics.differences.shape)
        differences = statistics.differences / width
        discordant_rates = (statistics.variance.difference_standard_errors / width) ** 2 * (n - 1) + differences**2
        counts = np.rint(np.nan_to_num(discordant_rates + differences, posinf=0) * n / 2)  # only the first is wrong
        lower_rates, upper_rates = intervals.compute_clopper_pearson_limits(counts, n, alpha / 2)
        return width * (lower_rates - upper_rates.T), width * (upper_rates - lower_rates.T)

    limits = low + width * lower, low + width * upper
    return IntervalEstimate("clopper_pearson", "finite_sample", limits, compute_difference_limits, "finite_sample")


def _estimate_by_inequality(method: str, statistics: LossStatistics, alpha: float) -> IntervalEstimate:
    """Apply a concentration inequality: Hoeffding's, Chebyshev's or the empirical Bernstein bound."""
    n = statistics.effective_n if statistics.dependence.is_independent else statistics.variance.units[0].effective_count
    width, stated_variance = statistics.range_width, statistics.stated_variance

    def compute_half_width(alpha: float, is_difference: bool) -> Any:
        factor = 2 if is_difference else 1  # a difference has twice the range, and at most twice the standard deviation
        if method == "hoeffding":
            return intervals.compute_hoeffding_half_width(width, n, alpha) * factor
        if method == "chebyshev":
            standard_deviation = width / 2 if stated_variance is None else stated_variance**0.5
            return intervals.compute_chebyshev_half_width(standard_deviation, n, alpha) * factor
        if n < 2:
            return np.inf
        variance = statistics.variance
        standard_errors = variance.difference_standard_errors if is_difference else variance.standard_errors
        return intervals.compute_empirical_bernstein_half_width(standard_errors * n**0.5, width * factor, n, alpha)

    def compute_limits(alpha: float, is_difference: bool) -> ConfidenceLimits:
        centres = statistics.differences if is_difference else statistics.means
        half_width = compute_half_width(alpha, is_difference)
        return centres - half_width, centres + half_width

    reasons: dict[int, str] = {}
    if method == "empirical_bernstein" and n < 2:
        reasons = dict.fromkeys(range(statistics.candidate_count), _("This method needs at least 2 records."))
    # A stated variance is the whole population's, and does not bound the variance within a stratum.
    holds_within_strata = method == "hoeffding" or stated_variance is None
    is_exact = statistics.is_iid or (statistics.is_post_stratified and holds_within_strata)
    guarantee: Guarantee = "finite_sample" if is_exact else "approximate"
    return IntervalEstimate(
        method=method,
        guarantee=guarantee,
        limits=compute_limits(alpha, is_difference=False),
        compute_difference_limits=partial(compute_limits, is_difference=True),
        difference_guarantee=guarantee,
        unbounded_reasons=reasons,
    )


class RivalDifferences(NamedTuple):
    """Each candidate's difference from its rival: the leader, unless only another candidate is shown to be better."""

    rivals: Array
    lower: Array
    upper: Array

    @property
    def in_best_set(self) -> Array:
        return np.asarray(~(self.lower > 0))


def compare_with_rivals(estimate: IntervalEstimate, statistics: LossStatistics, alpha: float) -> RivalDifferences:
    """The rivals depend on the data, so the limits hold for all pairs at once."""
    count, leader = statistics.candidate_count, statistics.leader
    if count == 1:
        return RivalDifferences(np.zeros(1, int), *intervals.make_unbounded_limits(1))
    pair_alpha = alpha / (count * (count - 1) / 2)
    is_approximate = estimate.difference_guarantee == "approximate"
    if is_approximate and count in _SIMULATED_CANDIDATE_COUNTS and _can_resample(statistics):
        pair_alpha = max(pair_alpha, compute_range_alpha(statistics.variance.difference_covariance, alpha))
    lower, upper = estimate.compute_difference_limits(pair_alpha)
    if is_approximate:  # disjoint intervals of two risks must also separate the candidates
        implied_lower = estimate.limits[0][:, None] - estimate.limits[1]
        lower, upper = np.fmax(lower, implied_lower), np.fmin(upper, -implied_lower.T)
    lower = np.fmax(np.where(statistics.is_tied, np.minimum(lower, 0), lower), -statistics.range_width)
    needs_other_rival = (lower[:, leader] <= 0) & (lower > 0).any(axis=1)
    pairs = np.arange(count), np.where(needs_other_rival, lower.argmax(axis=1), leader)
    return RivalDifferences(pairs[1], lower[pairs], np.fmin(upper[pairs], statistics.range_width))


def _can_resample(statistics: LossStatistics) -> bool:
    return statistics.small_sample_reason is None and bool(np.isfinite(statistics.variance.difference_covariance).all())


def compute_set_p_values(method: str, statistics: LossStatistics, seed: int) -> Array:
    """Return each candidate's p-value under one of `SET_METHODS`."""
    if statistics.candidate_count == 1 or not _can_resample(statistics):
        return np.ones(statistics.candidate_count)
    variance, leader = statistics.variance, statistics.leader
    differences = np.where(statistics.is_tied, 0.0, statistics.differences)[:, leader]
    dof = float(np.min(variance.difference_dof))
    return compute_p_values(
        differences / variance.scale, variance.difference_covariance, dof, SET_METHODS[method], seed
    )
