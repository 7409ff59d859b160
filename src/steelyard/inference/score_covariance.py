"""The covariance of a sum of score vectors over clusters, time periods or both, and its degrees of freedom.

A unit is a record, a cluster or a period. Scores have shape (coordinates, units) and sum to 0 over the units. A unit's
share h is its fraction of the total weight or, in a regression, of the total leverage.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.fft import dct

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

# The smallest samples for which an approximate interval is reported.
_MIN_UNIT_COUNTS = {"records": 10, "clusters": 8, "periods": 8}
_MIN_EFFECTIVE_COUNT = 2.5

_MIN_COSINE_COUNT = 3  # Student's t on fewer degrees of freedom is too wide to decide anything
_SHORT_SERIES_COSINE_COUNT = 8  # the limit below 90 periods, where the rule 0.4·T^(2/3) gives fewer
_EFFECTIVE_PERIODS_PER_COSINE = 3

type UnitKind = Literal["records", "clusters", "periods"]


class SamplingUnits(FrozenDataclass):
    kind: UnitKind
    count: float
    effective_count: float  # adjusted for unequal shares and, for periods, autocorrelation


class ScoreCovariance(NamedTuple):
    factor: Array  # F, where the covariance is F·Fᵀ
    dof: float  # of Student's t
    units: tuple[SamplingUnits, ...]


class LeverageMoments(NamedTuple):
    """Power sums of the units' shares h, with a = 1/(1 − h)."""

    unit_count: float
    sum_of_squares: float  # Σh²
    power_sums: Array  # Σa²h², Σa²h³, Σa²h⁴, Σa⁴h⁴, Σa⁴h⁵

    @staticmethod
    def from_shares(shares: Array, counts: Array | None = None) -> LeverageMoments:
        counts = np.ones(len(shares)) if counts is None else counts
        a2h2 = (shares / (1 - shares)) ** 2
        power_sums = np.array([a2h2, a2h2 * shares, a2h2 * shares**2, a2h2**2, a2h2**2 * shares]) @ counts
        return LeverageMoments(float(counts.sum()), float(shares**2 @ counts), power_sums)

    @property
    def effective_count(self) -> float:
        """The effective sample size of Kish (1965)."""
        return 1 / self.sum_of_squares

    @property
    def dof(self) -> float:
        """Bell and McCaffrey (2002), for unit means of equal variance. It is `unit_count − 1` for equal shares."""
        h2 = self.sum_of_squares
        a2h2, a2h3, a2h4, a4h4, a4h5 = self.power_sums
        low_rank_term = np.array([[h2, -1], [-1, 0]]) @ np.array([[a2h2, a2h3], [a2h3, a2h4]])
        trace_of_square = (1 + 2 * h2) * a4h4 - 4 * a4h5 + np.trace(low_rank_term @ low_rank_term)
        dof = ((1 + h2) * a2h2 - 2 * a2h3) ** 2 / trace_of_square
        return float(min(dof, self.unit_count - 1)) if dof >= 1 else 1.0


def factorize_covariance(matrices: Array, min_eigenvalue: float = 0.0) -> Array:
    """Return F with F·Fᵀ = each of `matrices`, taking eigenvalues up to `min_eigenvalue` as 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return np.asarray(eigenvectors * np.sqrt(np.where(eigenvalues <= min_eigenvalue, 0.0, eigenvalues))[..., None, :])


def convert_to_autocorrelation_times(lag_one_products: Array, squares: Array) -> Array:
    """Return τ = (1 + ρ)/(1 − ρ) elementwise, for the lag-1 autocorrelation ρ. A negative or NaN ρ counts as 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        rho = np.nan_to_num(lag_one_products / squares).clip(0, 1 - 1e-9)
    return np.asarray((1 + rho) / (1 - rho))


def estimate_autocorrelation_time(series: Array) -> float:
    """Return the largest τ of any row of `series`."""
    lag_one_products = np.vecdot(series[:, 1:], series[:, :-1])
    return float(convert_to_autocorrelation_times(lag_one_products, np.vecdot(series, series)).max())


def project_on_cosines(scores: Array, shares: Array) -> Array:
    """Return the projections of each row on the lowest frequencies. Each squared projection estimates its variance."""
    projections = dct(scores / np.sqrt(1 - shares), norm="ortho")[:, 1 : _get_max_cosine_count(len(shares)) + 1]
    return np.asarray(projections * math.sqrt(len(shares)))


def _get_max_cosine_count(period_count: int) -> int:
    return min(period_count - 1, max(_SHORT_SERIES_COSINE_COUNT, int(0.4 * period_count ** (2 / 3) + 1e-9)))


def compute_cosine_weights(period_count: int, autocorrelation_times: Array) -> tuple[Array, Array]:
    """Return one row of weights on the squared projections for each τ, and the number of cosines that it uses.

    A larger τ uses fewer. Each weight divides by the AR(1) spectrum at its frequency, relative to frequency 0, which
    corrects the bias as prewhitening does (Andrews and Monahan, 1992).
    """
    orders, taus = np.arange(1, _get_max_cosine_count(period_count) + 1), autocorrelation_times[:, None]
    counts = np.floor(period_count / taus / _EFFECTIVE_PERIODS_PER_COSINE).clip(_MIN_COSINE_COUNT).clip(max=len(orders))
    inverse_spectrum = 1 + (taus**2 - 1) * np.sin(np.pi * orders / (2 * period_count)) ** 2
    return inverse_spectrum * (orders <= counts) / counts, counts[:, 0]


def estimate_long_run_covariance(scores: Array, shares: Array, autocorrelation_time: float) -> ScoreCovariance:
    """The cosine estimator (Lazarus, Lewis, Stock and Watson, 2018), for periods in time order."""
    period_count, leverage = len(shares), LeverageMoments.from_shares(shares)
    weights, counts = compute_cosine_weights(period_count, np.array([autocorrelation_time]))
    cosine_count = int(counts[0])
    effective_count = min(leverage.effective_count, period_count / autocorrelation_time)
    return ScoreCovariance(
        factor=(project_on_cosines(scores, shares) * np.sqrt(weights))[:, :cosine_count],
        dof=min(cosine_count, leverage.dof),
        units=(SamplingUnits("periods", period_count, effective_count),),
    )


def combine_two_way_variances(
    by_cluster: Array, by_time: Array, by_record: Array, cluster_dof: Array | float, time_dof: Array | float
) -> tuple[Array, Array]:
    """Return two-way clustered variances (Cameron, Gelbach and Miller, 2011) and their degrees of freedom, elementwise.

    Both one-way variances include `by_record`, so it is subtracted once. The result is never below either of them
    (MacKinnon, Nielsen and Webb, 2024). The degrees of freedom are those of Satterthwaite (1946), without a one-way
    variance that cancels.
    """
    smallest = np.minimum(by_record, np.minimum(by_cluster, by_time))
    variances = by_cluster + by_time - smallest
    cluster_part, time_part = (np.where(part > smallest, part, 0) for part in (by_cluster, by_time))
    with np.errstate(invalid="ignore", divide="ignore"):
        dof = 1 / ((cluster_part / variances) ** 2 / cluster_dof + (time_part / variances) ** 2 / time_dof)
    return variances, np.minimum(np.fmax(dof, np.minimum(cluster_dof, time_dof)), np.maximum(cluster_dof, time_dof))


def find_small_sample_reason(all_units: Iterable[SamplingUnits]) -> str | None:
    """Return why the sample is too small for an approximate interval, or None if it is large enough."""
    unit_names = {"records": _("records"), "clusters": _("clusters"), "periods": _("points in time")}
    for units in all_units:
        if units.count < _MIN_UNIT_COUNTS[units.kind]:
            return _(
                "An approximate interval needs at least {minimum} {kind}, and there are {count}.",
                minimum=_MIN_UNIT_COUNTS[units.kind],
                kind=unit_names[units.kind],
                count=int(units.count),
            )
        if not units.effective_count >= _MIN_EFFECTIVE_COUNT:  # also true for NaN
            return _(
                "The {count} {kind} have an effective sample size of {effective}, because of unequal weights or"
                " correlation. An approximate interval needs at least {minimum}.",
                count=int(units.count),
                kind=unit_names[units.kind],
                effective=f"{units.effective_count:.2g}",
                minimum=_MIN_EFFECTIVE_COUNT,
            )
    return None
