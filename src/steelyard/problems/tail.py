"""A linear problem under `cvar` or `worst_group`, or a penalised one under `max`, whose records are held in memory."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.expressions.group_switch import iter_group_rows
from steelyard.frozen import FrozenDataclass
from steelyard.objective.aggregates import ConditionalValueAtRisk, TailMean
from steelyard.objective.losses.base import Loss, SmoothLoss, evaluate_piecewise_linear


def evaluate_losses(loss: Loss, rows: DesignBlock, eta: Array) -> tuple[Array, Array]:
    """Return each record's unweighted loss, and a bound on its squared slope in the linear predictor."""
    if isinstance(loss, SmoothLoss):
        losses, slopes, _curvatures = loss.evaluate_derivatives(rows.actual, eta)
        return losses, np.square(slopes).reshape(-1, len(rows)).sum(axis=0)
    return evaluate_residual_losses(rows.actual - eta, *rows.loss_slopes)


def evaluate_residual_losses(residuals: Array, lower: Any, upper: Any) -> tuple[Array, Array]:
    """As `evaluate_losses`, for a piecewise-linear loss with the slopes `lower` and `upper`."""
    return evaluate_piecewise_linear(residuals, lower, upper), np.maximum(-lower, upper) ** 2 * np.ones(len(residuals))


class TailRecords(FrozenDataclass):
    """The weights and groups of all records, in row order."""

    aggregator: TailMean
    weights: Array
    keys: Array
    loss_scales: Array | None = None  # by which callers multiply the losses before they pass them

    @classmethod
    def for_maximum(cls, weights: Array) -> TailRecords:
        """The largest of n weighted losses is the mean of their worst n-th."""
        count = len(weights)
        return cls(
            ConditionalValueAtRisk(share=Fraction(1, count)), np.full(count, 1 / count), np.zeros(count), weights
        )

    def scale_losses(self, losses: Array) -> Array:
        return losses if self.loss_scales is None else losses * self.loss_scales

    @cached_property
    def group_indices(self) -> Array:
        if not self.aggregator.columns:
            return np.zeros(len(self.keys), dtype=np.intp)
        return np.unique(self.keys, return_inverse=True)[1]

    @cached_property
    def max_factors(self) -> Array:
        """The largest factor by which the aggregate can multiply each record's weight.

        It is the same in any row order, to the last bit, since a vertex certificate hashes the reweighted records.
        """
        if not self.aggregator.columns:
            return np.full(len(self.keys), float(1 / self.aggregator.share))
        sums = np.array([math.fsum(self.weights[rows]) for _code, rows in iter_group_rows(self.group_indices)])
        return np.asarray((math.fsum(sums) / sums)[self.group_indices])

    def select_tail(self, losses: Array) -> tuple[Any, ...]:
        return self.aggregator.select_tail(losses, self.weights, self.keys)

    def compute_total(self, losses: Array) -> float:
        """Return the aggregate of `losses`, times the total weight."""
        factors = self.aggregator.compute_factors(self.select_tail(losses), losses, self.keys)
        return float((self.weights * factors * losses).sum()) if np.isfinite(losses).all() else np.inf
