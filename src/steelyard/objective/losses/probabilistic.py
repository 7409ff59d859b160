"""Proper scores of a forecast distribution (Gneiting and Raftery, 2007)."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
lazy from scipy.special import erf

from steelyard.data.table import Array
from steelyard.i18n import _
from steelyard.objective.losses.base import Loss, NumberConverter, check_setting
from steelyard.objective.losses.regression import Quantile
lazy from steelyard.objective.losses.ensemble_kernel import sum_sorted_pinball_losses

_MAX_NETWORK_SIZE = 128  # NumPy sorts longer rows as fast
_CELLS_PER_TILE = 1 << 16  # the members are sorted in a copy that fits the CPU cache


class DistributionLoss(Loss):
    """A loss whose prediction is several numbers per record."""

    unit_power = 1
    fit_instead = "quantile(0.9)"
    is_distribution = True


class Pinball(DistributionLoss):
    name = "pinball"
    definition = "the mean of `quantile(q)` over a forecast's levels"
    best_constant = "the quantiles"

    @property
    def required_levels(self) -> tuple[Fraction, ...]:
        """The only levels that the loss reads, if it does not read them all."""
        return ()

    def evaluate_quantiles(
        self, actual: Array, quantiles: Sequence[Array], levels: Sequence[Fraction], convert: NumberConverter
    ) -> Array:
        terms = (Quantile.formula(actual, values, convert(q)) for values, q in zip(quantiles, levels, strict=True))
        return np.asarray(sum(terms) / len(levels))


class IntervalScore(Pinball):
    """Winkler (1972). It is a multiple of the pinball loss of the two ends, also where they cross."""

    p: Fraction
    name = "interval"
    definition = "the width of the central interval of probability p, plus 2/(1 − p) times the distance outside it"

    def __post_init__(self) -> None:
        check_setting(self.name, 0 < self.p < 1, _("a level between 0 and 1"))

    @property
    def required_levels(self) -> tuple[Fraction, ...]:
        return (1 - self.p) / 2, (1 + self.p) / 2

    def evaluate_quantiles(
        self, actual: Array, quantiles: Sequence[Array], levels: Sequence[Fraction], convert: NumberConverter
    ) -> Array:
        return np.asarray(
            super().evaluate_quantiles(actual, quantiles, self.required_levels, convert) * convert(4 / (1 - self.p))
        )


class Crps(DistributionLoss):
    """The continuous ranked probability score (Matheson and Winkler, 1976)."""

    name = "crps"
    definition = "E|X − actual| − E|X − X′|/2, for independent draws X and X′ from the forecast"
    best_constant = "the distribution"


def compute_ensemble_crps(actual: Array, members: Array, convert: NumberConverter, use_jit: bool = False) -> Array:
    """Return the CRPS of the empirical distribution of each row of `members`.

    It is twice the mean pinball loss of the sorted members at the levels (i − 1/2)/m (Bröcker, 2012).
    """
    member_count = members.shape[1]
    levels = np.array([convert(Fraction(2 * index + 1, 2 * member_count)) for index in range(member_count)])
    if use_jit and member_count <= _MAX_NETWORK_SIZE:
        return np.asarray(sum_sorted_pinball_losses(actual, members, levels) * (2 / member_count))
    ones, zero = levels * 0 + 1, levels[0] * 0
    tile_rows = max(1, _CELLS_PER_TILE // member_count)
    sums: list[Any] = []
    for start in range(0, len(actual), tile_rows):
        rows = slice(start, start + tile_rows)
        errors = np.subtract(members[rows], actual[rows, None], order="C")
        errors.sort(axis=1)
        level_terms = errors @ levels
        sums.append(np.maximum(errors, zero, out=errors) @ ones - level_terms)
    return np.asarray(np.concatenate(sums) * convert(Fraction(2, member_count)))


def compute_normal_crps(actual: Array, mean: Array, sd: Array) -> Array:
    """Gneiting, Raftery, Westveld and Goldman (2005). An `sd` of 0 gives the absolute error."""
    error = np.abs(actual - mean)
    z = np.divide(error, sd, out=np.full(len(error), np.inf), where=sd > 0)
    density_term = math.sqrt(2 / math.pi) * np.exp(-z * z / 2) - 1 / math.sqrt(math.pi)
    return np.asarray(error * erf(z / math.sqrt(2)) + sd * density_term)
