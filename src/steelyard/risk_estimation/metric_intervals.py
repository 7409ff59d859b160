"""Sample metrics in `risk`, by the infinitesimal jackknife (Jaeckel, 1972; Efron and Stein, 1981).

Each record's pseudo-value is the metric plus its influence. Their mean is the metric, and their variance under any
design is that of the metric. For `auc` on independent records, it is the variance of DeLong et al. (1988).
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.student import upper_quantile
from steelyard.objective.losses.base import Loss
from steelyard.objective.losses.sample_metrics import Accuracy, RankMetric, RocAuc, SampleMetric
from steelyard.reweighting.loss_stream import LossBlock, LossStream
from steelyard.risk_estimation import hull, intervals
from steelyard.risk_estimation.held_out_losses import check_has_held_out
from steelyard.risk_estimation.intervals import ConfidenceLimits
from steelyard.risk_estimation.loss_statistics import LossStatistics
from steelyard.risk_estimation.methods import SET_METHODS, IntervalEstimate
from steelyard.risk_estimation.value_scale import ValueScale
from steelyard.scoring.scorer import PredictionPair

_MIN_CLASS_COUNT = 3
_MAX_RANK_SAMPLE_SIZE = 4096  # a pseudo-observation needs only a typical value

type _BlockKey = tuple[str | None, int]


def check_metric_options(metric: Loss, method: str | None, loss_range: object) -> None:
    has_other_method = has_pseudo_values(metric) and method not in (None, *SET_METHODS)
    if isinstance(metric, SampleMetric) and (loss_range is not None or has_other_method):
        raise InputError(metric.describe_unavailable("loss_range=, method="))


def has_pseudo_values(loss: Loss) -> bool:
    """Accuracy has none: it is a mean of 0/1 losses, to which every method applies."""
    return isinstance(loss, SampleMetric) and not isinstance(loss, Accuracy)


def _get_block_key(block: Block) -> _BlockKey:
    return block.source, int(block.rows[0])


def _read_stream(
    stream: LossStream, pair: PredictionPair
) -> tuple[list[_BlockKey], list[int], Array, Array, Array, Array]:
    """Return each block's key and length, then the outcomes, predictions, row weights and record weights."""

    def read_block(rows: LossBlock) -> tuple[_BlockKey, int, Array, Array, Array, Array]:
        ones = np.ones(len(rows))
        weights = ones if rows.weights is None else rows.weights
        actual = pair.evaluate_actual(rows.block)
        return _get_block_key(rows.block), len(rows), actual, rows.losses, rows.apply_weights(ones), weights

    blocks = list(stream.map_blocks(read_block))
    check_has_held_out(blocks or None)
    keys, lengths, *columns = zip(*blocks, strict=True)
    actual, predictions, row_weights, weights = (np.concatenate(column, axis=-1) for column in columns)
    return list(keys), list(lengths), actual, predictions, row_weights, weights


def evaluate_metric(metric: SampleMetric, stream: LossStream, pair: PredictionPair) -> float | None:
    """Return the metric of the one candidate in `stream`, or None if it is undefined."""
    _keys, _lengths, actual, (predicted,), row_weights, _weights = _read_stream(stream, pair)
    value = metric.compute_value(actual, predicted, row_weights)
    return None if math.isnan(value) else value


def _look_up_losses(losses_by_key: dict[_BlockKey, Array], rows: LossBlock) -> LossBlock:
    return replace(rows, losses=losses_by_key[_get_block_key(rows.block)])


class LinearisedMetric(FrozenDataclass):
    metric: SampleMetric
    stream: LossStream  # the pseudo-values, as losses
    scale: ValueScale
    class_count: float = math.inf  # the effective number of positives, of F1's denominator, or of `auc`'s rarer class
    disagreements: Any = 0.0  # by pair: what one unseen record of that class may add to a difference, times that count

    @staticmethod
    def from_stream(metric: SampleMetric, stream: LossStream, pair: PredictionPair) -> LinearisedMetric:
        """`stream` holds each candidate's encoded predictions."""
        scale = ValueScale(1.0, -1.0, metric.value_range)
        if isinstance(metric, Accuracy):
            return LinearisedMetric(metric, scale.convert_stream(stream), scale)
        keys, lengths, actual, predictions, row_weights, weights = _read_stream(stream, pair)
        values = np.array([metric.compute_value(actual, predicted, row_weights) for predicted in predictions])
        if np.isnan(values).any():
            raise metric.build_undefined_error()
        if metric.is_signed_error:
            scale = ValueScale(0.0, np.where(values < 0, -1.0, 1.0))
            return LinearisedMetric(metric, scale.convert_stream(stream), scale)

        pseudo_values = np.array(
            [
                value + metric.compute_influence(actual, predicted, row_weights, value)
                for predicted, value in zip(predictions, values, strict=True)
            ]
        )
        by_key = dict(zip(keys, np.split(pseudo_values, np.cumsum(lengths)[:-1], axis=1), strict=True))
        stream = scale.convert_stream(stream.transform_blocks(partial(_look_up_losses, by_key)))
        if not metric.is_classification:
            return LinearisedMetric(metric, stream, scale)
        classes = [actual, 1 - actual] if isinstance(metric, RocAuc) else [actual]
        counts = [np.nan_to_num((row_weights @ rows) ** 2 / ((row_weights * weights) @ rows)) for rows in classes]
        class_count = float(min(counts))
        if isinstance(metric, RankMetric):
            return LinearisedMetric(metric, stream, scale, class_count, _measure_rank_disagreements(predictions))
        # F1 is the true positives' proportion of the mean of the actual and the predicted positives.
        positives = row_weights @ actual
        denominator_ratios = (positives + predictions @ row_weights) / (2 * positives)
        count_ratio = max(1.0, denominator_ratios.min()) if class_count >= _MIN_CLASS_COUNT else 1.0
        # A lost true positive lowers F1 by (2 − F1) / (actual positives + predicted positives).
        disagreements = count_ratio * np.nan_to_num((1 - values / 2) / denominator_ratios).max()
        return LinearisedMetric(metric, stream, scale, float(class_count * count_ratio), disagreements)

    def adjust_estimate(self, estimate: IntervalEstimate, statistics: LossStatistics, alpha: float) -> IntervalEstimate:
        """Correct the intervals that treat the pseudo-values as unbounded losses. `alpha` is for all candidates."""
        if isinstance(self.metric, Accuracy):
            return estimate
        if estimate.unbounded_reasons and statistics.small_sample_reason is None:  # these would suggest loss_range
            problem = _("The errors are too heavy-tailed, too autocorrelated or too uniform for a closed interval.")
            estimate = replace(estimate, unbounded_reasons=dict.fromkeys(estimate.unbounded_reasons, problem))
        if self.metric.is_signed_error:
            return replace(estimate, compute_difference_limits=partial(_bound_magnitude_differences, statistics))
        if not self.metric.is_classification:
            lower, upper = estimate.limits
            # 1 − R² is a ratio of two sums of squares, so it is closer to normal on the log scale.
            upper = np.fmax(upper, statistics.means * np.exp(1 - lower / statistics.means))
            return replace(estimate, method="delta_method", limits=(lower.clip(0), upper))

        count, method = statistics.candidate_count, "delong" if isinstance(self.metric, RocAuc) else "delta_method"
        reason: str | None = statistics.small_sample_reason
        if self.class_count < _MIN_CLASS_COUNT:
            reason = _("An interval needs at least {count} records of each class.", count=_MIN_CLASS_COUNT)
        limits = (np.zeros(count), np.ones(count)) if reason else self._compute_limits(statistics, alpha / count)
        return IntervalEstimate(
            method,
            "approximate",
            limits,
            partial(self._compute_difference_limits, statistics, is_withheld=reason is not None),
            unbounded_reasons=dict.fromkeys(range(count), reason) if reason else {},
        )

    def _get_design(self, statistics: LossStatistics) -> tuple[float, float]:
        """Return the effective size of the rare class, allowing for dependence, and the degrees of freedom."""
        variance = statistics.variance
        design_effects = np.nan_to_num(variance.standard_errors / (variance.by_record or variance).standard_errors) ** 2
        count = max(2.0, self.class_count / max(1.0, design_effects.max()))
        return count, min(float(np.min(variance.dof)), count - 1)

    def _inflate_errors(self, standard_errors: Array, dof: float, alpha: float) -> Array:
        """Apply Bessel's correction within the rare class, and allow for the error in the estimated variance."""
        ratio = upper_quantile(alpha / 2, dof) / upper_quantile(alpha / 2, np.inf)
        return np.asarray(standard_errors * ratio * math.sqrt(self.class_count / (self.class_count - 1)))

    def _compute_limits(self, statistics: LossStatistics, alpha: float) -> ConfidenceLimits:
        """Add half a record of the rare class at either end of the range, as a mid-p interval does."""
        count, dof = self._get_design(statistics)
        errors = self._inflate_errors(statistics.variance.standard_errors, dof, alpha)
        return intervals.compute_beta_limits(statistics.means, errors, 0.5 / count, (0.0, 1.0), alpha)

    def _compute_difference_limits(
        self, statistics: LossStatistics, alpha: float, is_withheld: bool
    ) -> ConfidenceLimits:
        """Add one record of the rare class on which the two candidates disagree, since the sample may lack any."""
        variance, differences = statistics.variance, statistics.differences
        upper = np.ones_like(differences)
        if not is_withheld and not isinstance(self.metric, RankMetric):
            # One record is added to each discordant cell, as Bonett and Price (2012) do for paired proportions.
            added_error = math.sqrt(2) * self.disagreements / self._get_design(statistics)[0]
            errors = np.hypot(variance.difference_standard_errors, added_error)
            upper = np.fmin(differences + errors * upper_quantile(alpha / 2, variance.difference_dof), 1)
        elif not is_withheld:
            count, dof = self._get_design(statistics)
            errors = self._inflate_errors(variance.difference_standard_errors, dof, alpha)
            skewness, unseen_values = variance.difference_skewness, differences + self.disagreements
            limits = intervals.compute_gamma_upper_limit(differences, errors, skewness, 1 / count, unseen_values, alpha)
            upper = np.fmin(np.fmax(limits, differences + errors * upper_quantile(alpha / 2, np.inf)), 1)
        disagreements = self.disagreements if variance.unseen is None else variance.unseen.differences
        upper[hull.find_identical_pairs(statistics) & (disagreements == 0)] = 0
        return 0 - upper.T, upper


def _measure_rank_disagreements(predictions: Array) -> Array:
    """Return the root mean square difference of each pair's ranks, as fractions of a sample of the records."""
    sample = predictions[:, :: -(-predictions.shape[1] // _MAX_RANK_SAMPLE_SIZE)]
    ranks = np.array([np.searchsorted(np.sort(scores), scores) for scores in sample], dtype=float)
    products = ranks @ ranks.T  # exact, since the ranks are small integers
    squares = products.diagonal()
    return np.asarray(np.sqrt((squares[:, None] + squares - 2 * products) / ranks.shape[1] ** 3))


def _bound_magnitude_differences(statistics: LossStatistics, alpha: float) -> ConfidenceLimits:
    """Bound |a| − |b| = sign(d·s)·min(|d|, |s|), from intervals for d = a − b and s = a + b, whatever the signs."""
    variance, means = statistics.variance, statistics.means
    variances = variance.standard_errors**2
    sum_variances = 2 * (variances[:, None] + variances) - variance.difference_standard_errors**2
    half_widths = upper_quantile(alpha / 2, np.min(variance.dof)) * np.sqrt(sum_variances.clip(0))
    difference_limits = hull.compute_difference_limits(statistics, alpha)
    if statistics.small_sample_reason is not None:
        return difference_limits
    sum_limits = [means[:, None] + means + sign * half_widths for sign in (-1, 1)]
    corners = [np.sign(d) * np.sign(s) * np.minimum(abs(d), abs(s)) for d in difference_limits for s in sum_limits]
    return np.min(corners, axis=0), np.max(corners, axis=0)
