"""What a record with an outcome that the sample may lack would cost: a rare class, or an error on the costly side.

Such a sample looks harmless, but the cost follows from the form of the loss and from the predictions.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.sampling import draw_stratified_indices
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.probabilistic import Pinball
from steelyard.reweighting.loss_stream import LossBlock
from steelyard.risk_estimation.tail_index import UpperTail, choose_tail_size
from steelyard.scoring.scorer import PredictionPair

_MAX_SAMPLE_SIZE = 4096  # a pseudo-observation needs only a typical value


class RowSample(NamedTuple):
    block: Block
    weights: Array


class UnseenLosses(NamedTuple):
    losses: Array  # a typical loss of each candidate on such a record
    differences: Array  # entry (i, j): a typical excess of candidate i's loss over candidate j's, on such a record
    may_be_heavy_tailed: Array  # by candidate; False where the largest losses are explained by a rare outcome


class UnseenLossEstimator(FrozenDataclass):
    pairs: Sequence[PredictionPair]
    sampling_rate: float
    multiplies_by_weight: bool  # under `mean_per_record`

    @staticmethod
    def from_pairs(
        pairs: Sequence[PredictionPair], row_count: int, multiplies_by_weight: bool
    ) -> UnseenLossEstimator | None:
        """Return None for a loss whose form does not single out any outcome."""
        if not pairs:
            return None
        loss = pairs[0].loss
        if not (loss.is_classification or loss.level != 0.5 or isinstance(loss, Pinball)):
            return None
        return UnseenLossEstimator(pairs, min(1.0, _MAX_SAMPLE_SIZE / row_count), multiplies_by_weight)

    def sample_block(self, rows: LossBlock) -> list[RowSample]:
        if self.multiplies_by_weight and rows.block.weights is None:  # rows of weight 0 cost nothing
            return []
        indices = draw_stratified_indices(len(rows), self.sampling_rate, 0)
        weights = np.ones(len(indices)) if (row_weights := rows.row_weights) is None else row_weights[indices]
        return [RowSample(rows.block.take(indices), weights)] if len(indices) else []

    def estimate_losses(self, samples: list[RowSample]) -> UnseenLosses:
        blocks, weights = [sample.block for sample in samples], np.concatenate([sample.weights for sample in samples])
        shares, loss = weights / weights.sum(), self.pairs[0].loss
        if not loss.is_classification:
            return self._estimate_extreme_losses(blocks, shares)
        max_loss = loss.get_range()[1]
        if loss.predicts == "label" and max_loss < np.inf:  # distinct classifiers may disagree on an unseen record
            predictions = self._evaluate_pairs(blocks, lambda pair, block: _evaluate_components(pair, block)[0])
            is_distinct = np.array([(predictions != row).any(axis=1) for row in predictions])
            return UnseenLosses(np.full(len(predictions), max_loss), max_loss * is_distinct, np.zeros(1, bool))
        class_count = min(len(pair.prediction.classes) or 2 for pair in self.pairs)
        losses = np.array([self._compute_losses(blocks, np.full(len(shares), float(c))) for c in range(class_count)])
        losses = np.nan_to_num(losses, posinf=0.0)  # an outcome that a candidate calls impossible has no typical loss
        worst_losses = losses.max(axis=0)
        differences = _bound_differences(losses, shares)
        if loss.predicts == "label":  # costs for each record: a disagreement costs a typical error of the costlier kind
            costs = max(np.hypot.reduce(row.ravel()) / np.sqrt(np.count_nonzero(row) or 1) for row in losses)
            differences = costs * np.array([(losses != row[:, None]).any(axis=(0, 2)) for row in losses.swapaxes(0, 1)])
        return UnseenLosses(worst_losses @ shares, differences, _detect_heavy_tails(worst_losses))

    def _estimate_extreme_losses(self, blocks: list[Block], shares: Array) -> UnseenLosses:
        """The outcome lies one standard deviation of the residuals beyond the predicted quantiles, on either side."""
        highest = self._evaluate_pairs(blocks, lambda pair, block: _evaluate_components(pair, block).max(axis=0))
        lowest = self._evaluate_pairs(blocks, lambda pair, block: _evaluate_components(pair, block).min(axis=0))
        residuals = self._evaluate_pairs(blocks, PredictionPair.evaluate_actual) - (highest + lowest) / 2
        deviations = residuals - (residuals @ shares)[:, None]
        margins = np.hypot.reduce(deviations * np.sqrt(shares), axis=1, keepdims=True)
        own_losses = [self._compute_losses(blocks, actual) @ shares for actual in (highest + margins, lowest - margins)]
        common_outcomes = highest.max(axis=0) + margins.min(), lowest.min(axis=0) - margins.min()
        common_losses = np.array([self._compute_losses(blocks, actual) for actual in common_outcomes])
        may_be_heavy_tailed = _detect_heavy_tails(np.abs(residuals) ** self.pairs[0].loss.unit_power)
        return UnseenLosses(np.max(own_losses, axis=0), _bound_differences(common_losses, shares), may_be_heavy_tailed)

    def _evaluate_pairs(self, blocks: list[Block], function: Callable[[PredictionPair, Block], Array]) -> Array:
        return np.array([np.concatenate([function(pair, block) for block in blocks]) for pair in self.pairs])

    def _compute_losses(self, blocks: list[Block], outcomes: Array) -> Array:
        """Return the losses at `outcomes`, which are common to the candidates or have a row for each."""
        outcomes = np.broadcast_to(outcomes, (len(self.pairs), outcomes.shape[-1]))
        block_outcomes = np.split(outcomes, np.cumsum([len(block) for block in blocks[:-1]], dtype=int), axis=1)
        block_losses = []
        for block, rows in zip(blocks, block_outcomes, strict=True):
            losses = np.array([pair.compute_losses(block, row) for pair, row in zip(self.pairs, rows, strict=True)])
            block_losses.append(losses * block.weights if self.multiplies_by_weight else losses)
        return np.hstack(block_losses)


def _evaluate_components(pair: PredictionPair, block: Block) -> Array:
    """Return one row for each predicted quantile or class, or the single prediction."""
    distribution = pair.prediction.distribution
    if distribution is None:
        return np.atleast_2d(pair.prediction.evaluate_mean(block))
    return np.array(distribution.evaluate_components(block))


def _detect_heavy_tails(magnitudes: Array) -> Array:
    """A rare outcome imitates a heavy tail in the losses, but not in these magnitudes, which every record has."""
    record_count = magnitudes.shape[1]
    return UpperTail.from_losses(magnitudes, None, choose_tail_size(record_count)).is_heavy(record_count)


def _bound_differences(losses: Array, shares: Array) -> Array:
    """Return the mean plus one standard deviation of each pair's difference, at the outcome where that is largest."""
    bounds = np.full((losses.shape[1],) * 2, -np.inf)
    for outcome_losses in losses:
        scale = np.abs(outcome_losses).max() or 1.0
        offsets = (outcome_losses - outcome_losses[0]) / scale
        means = offsets @ shares
        covariance = (offsets * shares) @ offsets.T - np.outer(means, means)
        variances = covariance.diagonal()[:, None] + covariance.diagonal() - 2 * covariance
        bounds = np.maximum(bounds, scale * (means[:, None] - means + np.sqrt(variances.clip(0))))
    return bounds
