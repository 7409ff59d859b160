"""The variance, skewness and degrees of freedom of each mean loss, and of each pairwise difference.

A unit is a record, a cluster or a time period. Its share h is its fraction of the total weight, and its score is its
contribution to the error of the mean.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.inference.dependence import Dependence, KeyFunction
from steelyard.inference.keyed_sums import KeyedSums, merge_keyed_sums, sum_by_key
from steelyard.inference.score_covariance import (
    LeverageMoments,
    SamplingUnits,
    UnitKind,
    combine_two_way_variances,
    compute_cosine_weights,
    convert_to_autocorrelation_times,
    project_on_cosines,
)
from steelyard.reweighting.loss_stream import LossBlock, LossStream
from steelyard.risk_estimation.loss_summary import LossSummary
from steelyard.risk_estimation.tail_index import UpperTail
from steelyard.risk_estimation.unseen_losses import RowSample, UnseenLosses, UnseenLossEstimator
from steelyard.tolerances import PAIR_VARIANCE_ROUNDING

_CHUNK_SIZE = 1 << 15  # values per chunk, so that their powers stay in the CPU cache
_MAX_CLUSTER_LEVERAGE = 0.55  # above it, a cluster is most of its category, and its residual hides its variance

type RegressionAdjustment = Callable[[LossBlock], tuple[Array, Array]]  # each row's fitted losses and leverage


class ScoreMoments(NamedTuple):
    """Power sums of the scores u of independent units, and of their differences d from the leader's scores."""

    power_sums: Array  # Σu² and Σu³; shape (2, candidates)
    difference_products: Array  # Σ d·dᵀ
    difference_cubes: Array  # Σ d²·dᵀ

    @staticmethod
    def from_scores(scores: Array, leader: int, counts: Array | None = None) -> ScoreMoments:
        candidate_count, unit_count = scores.shape
        step = max(256, _CHUNK_SIZE // candidate_count)
        power_sums = np.zeros((2, candidate_count))
        products = np.zeros((candidate_count, candidate_count))
        cubes = np.zeros((candidate_count, candidate_count))
        for start in range(0, unit_count, step):
            chunk = scores[:, start : start + step]
            chunk_counts = None if counts is None else counts[start : start + step]
            squares = chunk * chunk
            weighted = squares if chunk_counts is None else squares * chunk_counts
            power_sums += weighted.sum(axis=1), np.vecdot(weighted, chunk)
            if candidate_count > 1:
                differences = chunk - chunk[leader]
                weighted = differences if chunk_counts is None else differences * chunk_counts
                products += weighted @ differences.T
                cubes += np.multiply(differences, differences, out=squares) @ weighted.T
        return ScoreMoments(power_sums, products, cubes)

    @property
    def skewness(self) -> Array:
        return _compute_skewness(self.power_sums[1], self.power_sums[0])

    @property
    def difference_skewness(self) -> Array:
        cubes = self.difference_cubes
        diagonal = cubes.diagonal()
        third_moments = diagonal[:, None] - diagonal + 3 * (cubes.T - cubes)  # (dᵢ − dⱼ)³, expanded
        return _compute_skewness(third_moments, compute_difference_variances(self.difference_products))


def _compute_skewness(third_moments: Array, variances: Array) -> Array:
    return np.asarray(np.nan_to_num(third_moments / variances**1.5).clip(-1, 1))


def compute_difference_variances(covariance: Array) -> Array:
    """Return the variance of each pairwise difference, plus the rounding error of the subtraction."""
    variances = covariance.diagonal()
    sums = variances[:, None] + variances
    return np.asarray(np.maximum(sums - 2 * covariance, 0) + PAIR_VARIANCE_ROUNDING * sums)


def _convert_to_covariance(difference_variances: Array, leader: int) -> Array:
    """Invert `compute_difference_variances`, for differences from the leader."""
    return np.asarray((difference_variances[:, [leader]] + difference_variances[leader] - difference_variances) / 2)


class VarianceEstimate(FrozenDataclass):
    """The sampling distribution of the means. Second moments are divided by `scale`², to avoid overflow."""

    scale: float
    variances: Array
    skewness: Array
    dof: Array | float
    difference_covariance: Array  # of the differences from the leader
    difference_skewness: Array
    difference_dof: Array | float
    units: tuple[SamplingUnits, ...]
    autocorrelation_times: Array | None = None  # by candidate
    by_record: VarianceEstimate | None = None  # under dependence: the estimate that ignores it
    upper_tails: tuple[UpperTail, ...] = ()  # of the losses and, under unequal weights, of the weighted losses
    unseen: UnseenLosses | None = None

    @property
    def effective_n(self) -> float:
        return (self.by_record or self).units[0].effective_count

    @property
    def standard_errors(self) -> Array:
        return self.scale * np.sqrt(self.variances)

    @property
    def difference_standard_errors(self) -> Array:
        return self.scale * np.sqrt(compute_difference_variances(self.difference_covariance))

    def add_independent_error(self, scores: Array, leader: int) -> VarianceEstimate:
        moments = ScoreMoments.from_scores(scores / self.scale, leader)
        return replace(
            self,
            variances=self.variances + moments.power_sums[0],
            difference_covariance=self.difference_covariance + moments.difference_products,
        )

    def inflate_variances(self, factors: Array) -> VarianceEstimate:
        """Every difference takes the largest factor, which is conservative for two fixed candidates."""
        return replace(
            self, variances=self.variances * factors, difference_covariance=self.difference_covariance * factors.max()
        )


def estimate_variance(
    stream: LossStream,
    summary: LossSummary,
    dependence: Dependence,
    tail_size: int,
    adjustment: RegressionAdjustment | None,
    unseen_estimator: UnseenLossEstimator | None,
) -> VarianceEstimate:
    """Make one pass over the records, and one for each key of `dependence`. Keep the `tail_size` largest losses."""
    means, total_weight = summary.means[:, None], summary.total_weight
    leader = int(means.argmin())
    widths = summary.loss_extrema.maximum - summary.loss_extrema.minimum
    scale = float(widths[widths > 0].min()) if widths.any() else 1.0
    max_share = float(summary.weight_extrema.maximum) / total_weight
    has_equal_weights = summary.has_equal_weights

    def summarise_records(
        rows: LossBlock,
    ) -> tuple[ScoreMoments, LeverageMoments, tuple[UpperTail, ...], list[RowSample]]:
        tail_inputs = [rows.losses]
        if has_equal_weights or rows.weights is None:
            shares = np.array([max_share])
            leverage_moments = LeverageMoments.from_shares(shares, np.array([rows.record_count]))
        else:
            shares = rows.weights / total_weight
            leverage_moments = LeverageMoments.from_shares(shares, rows.counts)
            tail_inputs.append(rows.losses * (shares / max_share))
        scores, leverage = rows.losses - means, shares
        if adjustment is not None:
            fitted, leverage = adjustment(rows)
            scores, leverage = scores - fitted, np.maximum(leverage, shares)
        scores *= shares / (1 - leverage) / scale
        tails = tuple(UpperTail.from_losses(values, rows.counts, tail_size) for values in tail_inputs if tail_size)
        samples = [] if unseen_estimator is None else unseen_estimator.sample_block(rows)
        return ScoreMoments.from_scores(scores, leader, rows.counts), leverage_moments, tails, samples

    score_moments, leverage_moments, upper_tails, samples = stream.map_reduce(summarise_records)
    estimate = by_record = _estimate_jackknife(score_moments, leverage_moments, scale, "records")
    if dependence.cluster is not None:
        shares, leverage, scores = _sum_by_unit(stream, summary, scale, dependence.cluster, adjustment)
        moments = ScoreMoments.from_scores(scores / (1 - leverage), leader)
        estimate = _estimate_jackknife(moments, LeverageMoments.from_shares(shares), scale, "clusters")
    if dependence.time is not None:
        shares, _leverage, scores = _sum_by_unit(stream, summary, scale, dependence.time, None)
        by_time = _estimate_long_run(shares, scores, leader, scale)
        estimate = by_time if dependence.cluster is None else _combine_two_way(estimate, by_time, by_record, leader)
    if not dependence.is_independent:
        # A few sums understate a right skew, so it is at least that of the equivalent number of independent records.
        design_factor = np.sqrt(np.nan_to_num(estimate.variances / by_record.variances, posinf=0))
        minimum = np.where(by_record.skewness > 0, (by_record.skewness * design_factor).clip(max=1), -1)
        estimate = replace(estimate, skewness=np.maximum(estimate.skewness, minimum))
    return replace(
        estimate,
        by_record=None if dependence.is_independent else by_record,
        upper_tails=upper_tails,
        unseen=unseen_estimator.estimate_losses(samples) if unseen_estimator and samples else None,
    )


def _sum_by_unit(
    stream: LossStream,
    summary: LossSummary,
    scale: float,
    get_keys: KeyFunction,
    adjustment: RegressionAdjustment | None,
) -> tuple[Array, Array, Array]:
    """Return each unit's share, leverage and scores."""
    means, total_weight = summary.means[:, None], summary.total_weight

    def sum_block(rows: LossBlock) -> KeyedSums:
        values = rows.apply_weights(np.vstack([np.ones(len(rows)), (rows.losses - means) / scale])) / total_weight
        if adjustment is not None:
            fitted, leverage = adjustment(rows)
            row_leverage = leverage if rows.counts is None else leverage * rows.counts
            values = np.vstack([values, row_leverage, rows.apply_weights(fitted / scale) / total_weight])
        return sum_by_key(get_keys(rows.block), values)

    _keys, sums = merge_keyed_sums(stream.map_blocks(sum_block))
    shares, scores, regression_sums = sums[0], sums[1 : len(means) + 1], sums[len(means) + 1 :]
    if adjustment is None:
        return shares, shares, scores
    is_adjusted = regression_sums[0] <= _MAX_CLUSTER_LEVERAGE
    leverage = np.maximum(shares, regression_sums[0] * is_adjusted)
    return shares, leverage, scores - regression_sums[1:] * is_adjusted


def _estimate_jackknife(
    moments: ScoreMoments, leverage: LeverageMoments, scale: float, kind: UnitKind
) -> VarianceEstimate:
    """The jackknife, CR3 (MacKinnon and White, 1985). The scores are already divided by 1 − h."""
    correction, dof = 1 - 1 / leverage.unit_count, leverage.dof
    return VarianceEstimate(
        scale=scale,
        variances=moments.power_sums[0] * correction,
        skewness=moments.skewness,
        dof=dof,
        difference_covariance=moments.difference_products * correction,
        difference_skewness=moments.difference_skewness,
        difference_dof=dof,
        units=(SamplingUnits(kind, leverage.unit_count, leverage.effective_count),),
    )


def _estimate_long_run(shares: Array, scores: Array, leader: int, scale: float) -> VarianceEstimate:
    """The cosine estimator. Skewness comes from batch sums.

    Each loss and each difference has its own autocorrelation: losses often share a slow drift that cancels in pairs.
    """
    period_count, leverage = len(shares), LeverageMoments.from_shares(shares)
    projections = project_on_cosines(scores, shares)

    def estimate_rows(row_projections: Array, row_times: Array) -> tuple[Array, Array]:
        weights, cosine_counts = compute_cosine_weights(period_count, row_times)
        return np.vecdot(row_projections**2, weights), np.minimum(cosine_counts, leverage.dof)

    times = convert_to_autocorrelation_times(np.vecdot(scores[:, 1:], scores[:, :-1]), np.vecdot(scores, scores))
    variances, dof = estimate_rows(projections, times)

    differences = scores - scores[leader]
    lag_one = differences[:, 1:] @ differences[:, :-1].T
    pair_times = convert_to_autocorrelation_times(
        compute_difference_variances((lag_one + lag_one.T) / 2),
        compute_difference_variances(differences @ differences.T),
    )
    pair_rows = [
        estimate_rows(row - projections, row_times) for row, row_times in zip(projections, pair_times, strict=True)
    ]
    pair_variances, pair_dof = map(np.array, zip(*pair_rows, strict=True))

    batch_size = min(round(2 * times.max()) - 1, 1 + period_count // 8)
    batch_sums = np.add.reduceat(scores / np.sqrt(1 - shares), np.arange(0, period_count, batch_size), axis=1)
    batch_moments = ScoreMoments.from_scores(batch_sums, leader)
    return VarianceEstimate(
        scale=scale,
        variances=variances,
        skewness=batch_moments.skewness,
        dof=dof,
        difference_covariance=_convert_to_covariance(pair_variances, leader),
        difference_skewness=batch_moments.difference_skewness,
        difference_dof=pair_dof,
        units=(SamplingUnits("periods", period_count, leverage.effective_count),),
        autocorrelation_times=times,
    )


def _combine_two_way(
    by_cluster: VarianceEstimate, by_time: VarianceEstimate, by_record: VarianceEstimate, leader: int
) -> VarianceEstimate:
    """Combine the variances of each loss and each difference. The skewness is that of the larger component."""
    variances, dof = combine_two_way_variances(
        by_cluster.variances, by_time.variances, by_record.variances, by_cluster.dof, by_time.dof
    )
    cluster_pairs, time_pairs, record_pairs = (
        compute_difference_variances(estimate.difference_covariance) for estimate in (by_cluster, by_time, by_record)
    )
    pair_variances, pair_dof = combine_two_way_variances(
        cluster_pairs, time_pairs, record_pairs, by_cluster.difference_dof, by_time.difference_dof
    )
    return replace(
        by_time,
        variances=variances,
        skewness=np.where(by_cluster.variances > by_time.variances, by_cluster.skewness, by_time.skewness),
        dof=dof,
        difference_covariance=_convert_to_covariance(pair_variances, leader),
        difference_skewness=np.where(
            cluster_pairs > time_pairs, by_cluster.difference_skewness, by_time.difference_skewness
        ),
        difference_dof=pair_dof,
        units=by_cluster.units + by_time.units,
    )
