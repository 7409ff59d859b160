"""Multinomial log loss. η has one row of log-odds for each class after the first, which is the reference class."""

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.objective.losses.classification import LogLoss


def _index_true_class(actual: Array) -> tuple[Array, Array]:
    return actual.astype(np.intp), np.arange(len(actual))


class Softmax(LogLoss):
    @property
    def max_curvature(self) -> float:
        return self.loss_per_nat / 2  # the largest eigenvalue (Böhning 1992)

    def check_actual(self, actual: Array, block: Block) -> None:
        """Every class index is valid."""

    def evaluate_derivatives(self, actual: Array, eta: Array) -> tuple[Array, Array, Array]:
        """Return the curvature in factored form, one row per class: Hessian entry (j, k ≠ j) is −rowⱼ·rowₖ."""
        return self.evaluate_limit_derivatives(actual, eta, None)

    def evaluate_limit_derivatives(
        self, actual: Array, eta: Array, is_divergent: Array | None
    ) -> tuple[Array, Array, Array]:
        # Log-odds are taken against the true class, which avoids cancellation when its probability is near 1.
        true_class = _index_true_class(actual)
        log_odds = -self.compute_margins(actual, eta)
        if is_divergent is not None:
            log_odds[is_divergent] = -np.inf
        shift = log_odds.max(axis=0)
        log_odds -= shift
        odds = np.exp(log_odds, out=log_odds)
        true_odds = odds[true_class]
        odds[true_class] = 0
        other_odds = odds.sum(axis=0)
        losses = (shift + np.log1p(other_odds + (true_odds - 1))) * self.loss_per_nat

        normaliser = self.loss_per_nat / (other_odds + true_odds)
        slope = np.multiply(odds, normaliser, out=odds)
        curvature = slope / np.sqrt(self.loss_per_nat)
        slope[true_class] = -other_odds * normaliser
        curvature[true_class] = true_odds * normaliser / np.sqrt(self.loss_per_nat)
        return losses, slope[1:], curvature

    def compute_margins(self, actual: Array, eta_change: Array) -> Array:
        all_classes = np.insert(eta_change, 0, 0.0, axis=0)
        return np.asarray(all_classes[_index_true_class(actual)] - all_classes)

    def get_recession_slopes(self, actual: Array, slope: Array) -> Array | None:
        reference_slope = -slope.sum(axis=0)
        return np.asarray(np.minimum(np.abs(slope).min(axis=0), np.abs(reference_slope)) / (len(slope) + 1))
