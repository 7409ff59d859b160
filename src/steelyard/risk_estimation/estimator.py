"""From held-out losses to the intervals of `risk`, for all the records or for one group."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.inference.dependence import Dependence
from steelyard.objective.losses.sample_metrics import RankMetric, SampleMetric
from steelyard.objective.objective import Objective
from steelyard.results.risk import Risk
from steelyard.reweighting.loss_stream import LossStream
from steelyard.reweighting.raking import Raking
from steelyard.risk_estimation.arguments import parse_loss_range
from steelyard.risk_estimation.build_result import RiskQuery, build_risk_result, is_loss_unspecified
from steelyard.risk_estimation.gate import Gate
from steelyard.risk_estimation.held_out_losses import HeldOutLosses, check_has_held_out
from steelyard.risk_estimation.loss_statistics import LossStatistics
from steelyard.risk_estimation.loss_summary import LossSummary, summarise_loss_block
from steelyard.risk_estimation.metric_intervals import LinearisedMetric, has_pseudo_values
from steelyard.risk_estimation.ratios import has_random_denominator, linearise_ratio
from steelyard.risk_estimation.tail_means import linearise_tail
from steelyard.risk_estimation.unseen_losses import UnseenLossEstimator
from steelyard.risk_estimation.value_scale import ValueScale


class RiskEstimator(FrozenDataclass):
    """The arguments of `risk` that apply to every subset of the records."""

    objective: Objective
    holds_losses: bool
    candidates: dict[str, Any]
    method: str | None
    seed: int
    dependence: Dependence
    tests_independence: bool
    loss_range: tuple[float, float]
    is_two_valued: bool
    has_weights: bool
    stated_variance: float | None
    raking: Raking | None
    target_row_count: int | None
    score_scale: ValueScale | None
    gate: Gate | None

    def estimate_group(self, held_out: HeldOutLosses, level: float) -> Risk:
        """A group has no runs test, no gate and only one method."""
        method = None if self.method == "all" else self.method
        return replace(self, method=method, tests_independence=False, gate=None).estimate_risk(held_out, level)

    def estimate_risk(self, held_out: HeldOutLosses, level: float) -> Risk:
        objective, loss, raking = self.objective, self.objective.loss_function, self.raking
        low, high = self.loss_range
        is_independent, has_frequency_weights = self.dependence.is_independent, objective.weight_kind == "frequency"
        stream = held_out.stream if raking is None else held_out.stream.transform_blocks(raking.reweight_rows)
        metric = None
        if isinstance(loss, SampleMetric):
            metric = LinearisedMetric.from_stream(loss, stream, held_out.scorer.pairs[0])
            stream = metric.stream
        stream, summary, infinite_rows = _summarise_finite_candidates(
            linearise_tail(linearise_ratio(stream, objective), objective),
            list(self.candidates),
            self.loss_range,
            with_histograms=math.isfinite(high - low) and is_independent and raking is None,
            with_runs_test=is_independent and self.tests_independence and not has_frequency_weights,
        )
        query = RiskQuery(
            objective,
            self.holds_losses,
            self.candidates,
            infinite_rows,
            level,
            self.method,
            self.seed,
            scale=metric.scale if metric else self.score_scale,
            metric=metric,
            gate=self.gate,
        )
        unseen_estimator = None
        if not (isinstance(loss, RankMetric) or objective.aggregator.is_tail):
            pairs = [pair for pair in held_out.scorer.pairs if pair.prediction.name not in infinite_rows]
            multiplies_by_weight = objective.aggregator.divides_by_count and self.has_weights
            unseen_estimator = UnseenLossEstimator.from_pairs(pairs, summary.row_count, multiplies_by_weight)
        statistics = LossStatistics(
            stream=stream,
            summary=summary,
            loss_range=self.loss_range,
            dependence=self.dependence,
            is_two_valued=self.is_two_valued,
            variance_inflation=held_out.get_variance_inflation(query.finite_names),
            raking=raking,
            target_row_count=self.target_row_count,
            is_weighted=self.has_weights and not has_frequency_weights,
            stated_variance=self.stated_variance,
            unseen_estimator=unseen_estimator,
        )
        return build_risk_result(query, held_out, statistics)


def resolve_loss_range(
    objective: Objective, holds_losses: bool, held_out: HeldOutLosses, loss_range: Any
) -> tuple[tuple[float, float], bool]:
    """Return the range of one record's loss, and whether only its ends occur. Neither is estimated from the data."""
    if has_random_denominator(objective) or objective.aggregator.is_tail or has_pseudo_values(objective.loss_function):
        return (-math.inf, math.inf), False
    loss = objective.loss_function
    class_count = max(2, *(len(pair.prediction.classes) for pair in held_out.scorer.pairs))
    natural_range = loss.get_range(class_count)
    low, high = (-math.inf, math.inf) if is_loss_unspecified(objective, holds_losses) else natural_range
    if loss_range is not None:
        stated_low, stated_high = parse_loss_range(loss_range)
        if stated_low < high and stated_high > low:
            low, high = max(low, stated_low), min(high, stated_high)
        else:  # the first pass will name a row outside the stated range
            low, high = stated_low, stated_high
    is_two_valued = loss.is_two_valued and (low, high) == natural_range
    if objective.aggregator.divides_by_count and held_out.scorer.bound_objective.weights is not None:
        if loss_range is not None:
            raise InputError(
                _(
                    "Under mean_per_record a record costs its weight times its loss, which has no fixed range. "
                    'Use aggregate="mean", or leave out loss_range.'
                )
            )
        return (0.0 if low >= 0 else -math.inf, math.inf), is_two_valued
    return (low, high if high > low else math.inf), is_two_valued


def convert_scores_to_losses(
    held_out: HeldOutLosses, names: list[str], score_range: tuple[float, float]
) -> tuple[HeldOutLosses, ValueScale, tuple[float, float]]:
    """Reflect scores of which the greatest is the best. Also return the reflection, and the range of the losses."""
    if score_range != (-math.inf, math.inf):  # check the range before reflection, so that an error quotes the data
        _summarise_finite_candidates(held_out.stream, names, score_range, with_histograms=False, with_runs_test=False)
    scale, loss_range = ValueScale.for_scores(*score_range)
    return replace(held_out, stream=scale.convert_stream(held_out.stream)), scale, loss_range


def _summarise_finite_candidates(
    stream: LossStream, names: list[str], loss_range: tuple[float, float], with_histograms: bool, with_runs_test: bool
) -> tuple[LossStream, LossSummary, dict[str, str]]:
    """Drop the candidates with an infinite loss, unless all have one. Also return the first such row of each."""
    summarise = partial(
        summarise_loss_block, loss_range=loss_range, with_histograms=with_histograms, with_runs_test=with_runs_test
    )
    summary = stream.map_reduce(partial(summarise, names=names))
    check_has_held_out(summary)
    infinite_rows = {names[index]: rows[0] for index, rows in summary.infinite_rows.items()}
    finite_indices = np.flatnonzero(summary.loss_extrema.maximum < np.inf)
    finite_names = [names[index] for index in finite_indices]
    if finite_names:
        if infinite_rows:
            stream = stream.select_candidates(finite_indices)
            summary = stream.map_reduce(partial(summarise, names=finite_names))
        _check_summary(summary, finite_names)
    return stream, summary, infinite_rows


def _check_summary(summary: LossSummary, names: list[str]) -> None:
    if not np.isfinite(summary.weighted_sums).all() or not math.isfinite(summary.total_weight):
        raise InputError(_("The sum of the losses or weights overflows. Rescale the data, such as to a larger unit."))
    if summary.runs_test is None:
        return
    correlated_indices = np.flatnonzero(summary.runs_test.detect_correlation())
    if len(correlated_indices):
        raise InputError(
            _(
                "The losses of {names} are correlated in neighbouring rows, so an interval for independent records "
                'would be too narrow. Pass time= if the records are a time series (time="row" for the row order), '
                "cluster= if they are grouped, or independent=True if the rows were only sorted.",
                names=format_list(names[index] for index in correlated_indices),
            )
        )
