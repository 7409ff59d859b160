"""Build the `Risk` result: run the method, and express its limits in the objective's terms."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from steelyard.comparison.score_columns import find_score_unit
from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.expressions.ast import Call, Column
from steelyard.expressions.printer import format_expression
from steelyard.expressions.serialization import decode_tree
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.aggregates import get_aggregate
from steelyard.objective.losses.registry import read_loss
from steelyard.objective.objective import Objective
from steelyard.results.risk import CandidateRisk, MethodResult, Risk, RiskDifference, RiskInterval
from steelyard.results.score import describe_infinite_loss
from steelyard.results.statement import build_common_fields
from steelyard.reweighting.loss_stream import LossBlock, LossStream
from steelyard.risk_estimation import methods
from steelyard.risk_estimation.assumptions import describe_scope, list_assumptions, list_warnings
from steelyard.risk_estimation.gate import Gate, GateTest
from steelyard.risk_estimation.held_out_losses import HeldOutLosses
from steelyard.risk_estimation.loss_statistics import LossStatistics
from steelyard.risk_estimation.methods import INTERVAL_METHODS, SET_METHODS, IntervalEstimate, RivalDifferences
from steelyard.risk_estimation.metric_intervals import LinearisedMetric, evaluate_metric
from steelyard.risk_estimation.ratios import linearise_ratio
from steelyard.risk_estimation.tail_means import linearise_tail
from steelyard.risk_estimation.value_scale import ValueScale
from steelyard.scoring.coverage import measure_intervals


class RiskQuery(FrozenDataclass):
    objective: Objective
    holds_losses: bool  # the candidates are columns of losses
    candidates: dict[str, Any]
    infinite_rows: dict[str, str]  # the first row with an infinite loss, for candidates that the statistics omit
    level: float
    method: str | None
    seed: int
    scale: ValueScale | None = None  # for scores and metrics
    metric: LinearisedMetric | None = None
    gate: Gate | None = None

    @property
    def alpha(self) -> float:
        return 1 - self.level

    @cached_property
    def finite_names(self) -> list[str]:
        return [name for name in self.candidates if name not in self.infinite_rows]

    def transform_mean(self, mean: float) -> float:
        """Convert a mean loss to a value of the objective. Adding 0.0 normalises -0.0."""
        return float(self.objective.aggregator.transform(mean)) + 0.0

    def transform_limit(self, limit: float) -> float:
        """Like `transform_mean`, but a confidence limit outside the transform's domain is clipped."""
        return float(self.objective.aggregator.transform_clipped(limit)) + 0.0

    def build_intervals(self, estimate: IntervalEstimate) -> list[RiskInterval]:
        limits = dict.fromkeys(self.candidates, (math.inf, math.inf))
        for name, lower, upper in zip(self.finite_names, *estimate.limits, strict=True):
            limits[name] = lower, upper
        return [
            RiskInterval(name=name, lower=self.transform_limit(lower), upper=self.transform_limit(upper))
            for name, (lower, upper) in limits.items()
        ]

    def select_names(self, mask: Array) -> list[str]:
        """Return the names in a best set. If every loss is infinite, no candidate can be ruled out."""
        names = [name for name, is_member in zip(self.finite_names, mask, strict=True) if is_member]
        return names or list(self.candidates)


def is_loss_unspecified(objective: Objective, holds_losses: bool) -> bool:
    """Whether columns of losses come with the default loss, which says nothing about their contents."""
    return holds_losses and objective.loss == Objective.loss


def build_risk_result(query: RiskQuery, held_out: HeldOutLosses, statistics: LossStatistics) -> Risk:
    finite_names, requested = query.finite_names, query.method
    estimate = _estimate_intervals(query, statistics)
    comparisons = methods.compare_with_rivals(estimate, statistics, query.alpha) if finite_names else None
    in_best_set, p_values = _select_best_set(query, statistics, comparisons)
    means = dict.fromkeys(query.candidates, math.inf)
    means.update(zip(finite_names, statistics.means.tolist(), strict=False))  # no names if every loss is infinite
    leader = min(means, key=means.__getitem__)
    reasons = {finite_names[index]: reason for index, reason in estimate.unbounded_reasons.items()}
    reasons |= {name: describe_infinite_loss(row, query.objective.loss) for name, row in query.infinite_rows.items()}
    interval_measures = _measure_forecast_intervals(held_out, statistics)
    candidates = [
        CandidateRisk(
            name=interval.name,
            estimate=query.transform_mean(means[interval.name]),
            lower=interval.lower,
            upper=interval.upper,
            judged=held_out.evaluation_modes[interval.name],
            training=_compute_training_loss(interval.name, query, held_out, statistics),
            reason=reasons.get(interval.name),
            p_value=p_values.get(interval.name),
            **interval_measures.get(interval.name, {}),
        )
        for interval in query.build_intervals(estimate)
    ]
    unit_counts = {}
    if finite_names and not statistics.dependence.is_independent:
        unit_counts = {units.kind: int(units.count) for units in statistics.variance.units}
    warnings = list_warnings(estimate, statistics, finite_names) if finite_names else []
    unit = find_score_unit(held_out.scorer) if query.holds_losses else held_out.scorer.unit
    gate_fields = {}
    if query.gate is not None:
        offset = query.scale.offset if query.scale else 0.0
        test = GateTest(query.gate, estimate, statistics, query.objective.aggregator, offset, unit, query.alpha)
        gate_fields = test.evaluate(query.candidates, finite_names)
    result = Risk(
        **_build_common_fields(query, held_out),
        **gate_fields,
        unit=unit,
        scope=describe_scope(),
        actual=None if query.holds_losses else _format_outcome(held_out),
        level=query.level,
        candidates=candidates,
        leader=leader,
        differences=_build_differences(query, statistics, comparisons, leader),
        best_set=query.select_names(in_best_set),
        method=estimate.method,
        variance_method=_get_variance_method(statistics)
        if estimate.method not in set(INTERVAL_METHODS) - {"hull"}
        else None,
        guarantee=estimate.guarantee,
        best_set_method=requested if requested in SET_METHODS else "paired_bonferroni",
        best_set_guarantee="approximate" if requested in SET_METHODS else estimate.difference_guarantee,
        assumptions=list_assumptions(estimate, statistics, held_out),
        notes=[*held_out.notes, *warnings],
        methods=_run_all_methods(query, statistics) if requested == "all" and finite_names else None,
        loss_range=list(statistics.loss_range),
        n_judged=statistics.summary.row_count,
        effective_n=float(statistics.effective_n if finite_names else statistics.summary.record_count),
        clusters=unit_counts.get("clusters"),
        periods=unit_counts.get("periods"),
        folds=None if held_out.cross_validation is None else len(held_out.cross_validation.loss_functions),
        target=None if statistics.raking is None else statistics.raking.target_shares,
    )
    return query.scale.restore_result(result) if query.scale else result


def _measure_forecast_intervals(held_out: HeldOutLosses, statistics: LossStatistics) -> dict[str, dict[str, Any]]:
    """Return each candidate's `coverage` and `width`, with the records and weights of its estimate."""
    pairs = held_out.scorer.pairs
    if not held_out.scorer.bound_objective.loss.is_distribution:
        return {}

    def summarise_rows(rows: LossBlock) -> tuple[float, dict[str, dict[str, float]]]:
        block = replace(rows.block, weights=rows.row_weights)
        return block.sum_weights(), {
            pair.prediction.name: {name: float(terms.sum()) for name, terms in measure_intervals(pair, block).items()}
            for pair in pairs
        }

    # Under mean_per_record, a second source has the records of weight 0, without their forecasts.
    total_weight, totals = LossStream(statistics.stream.sources[:1]).map_reduce(summarise_rows)
    return {name: {key: total / total_weight for key, total in sums.items()} for name, sums in totals.items()}


def _get_variance_method(statistics: LossStatistics) -> str | None:
    """Return None for independent records."""
    dependence = statistics.dependence
    if dependence.time is None:
        return None if dependence.cluster is None else "cluster_jackknife"
    return "cosine" if dependence.cluster is None else "two_way"


def _estimate_intervals(query: RiskQuery, statistics: LossStatistics) -> IntervalEstimate:
    requested = query.method
    method = requested if requested in INTERVAL_METHODS else methods.choose_default_method(statistics)
    if (reason := methods.find_unmet_precondition(method, statistics)) is not None:
        raise InputError(_("The method {method} does not apply here. {reason}", method=method, reason=reason))
    if not query.finite_names:
        empty = np.empty(0)
        return IntervalEstimate(method, "finite_sample", (empty, empty), lambda alpha: (empty, empty))
    estimate = methods.estimate_intervals(method, statistics, query.alpha, is_explicit=requested == method)
    return query.metric.adjust_estimate(estimate, statistics, query.alpha) if query.metric else estimate


def _select_best_set(
    query: RiskQuery, statistics: LossStatistics, comparisons: RivalDifferences | None
) -> tuple[Array, dict[str, float]]:
    """Return the mask of the best set, and any p-values of a model confidence set."""
    requested = query.method
    if comparisons is None:
        return np.empty(0), {}
    if requested not in SET_METHODS:
        return comparisons.in_best_set, {}
    p_values = methods.compute_set_p_values(requested, statistics, query.seed)
    p_value_by_name = dict.fromkeys(query.infinite_rows, 0.0)
    p_value_by_name.update(zip(query.finite_names, p_values.tolist(), strict=True))
    return p_values > query.alpha, p_value_by_name


def _run_all_methods(query: RiskQuery, statistics: LossStatistics) -> list[MethodResult]:
    results = []
    for method in INTERVAL_METHODS:
        if methods.find_unmet_precondition(method, statistics) is not None:
            continue
        if method == "clopper_pearson" and not statistics.is_two_valued:
            continue
        estimate = methods.estimate_intervals(method, statistics, query.alpha, is_explicit=True)
        results.append(
            MethodResult(
                method=estimate.method,
                guarantee=estimate.guarantee,
                intervals=query.build_intervals(estimate),
                best_set=query.select_names(methods.compare_with_rivals(estimate, statistics, query.alpha).in_best_set),
                best_set_guarantee=estimate.difference_guarantee,
            )
        )
    if statistics.candidate_count > 1:
        for method in SET_METHODS:
            p_values = methods.compute_set_p_values(method, statistics, query.seed)
            results.append(
                MethodResult(
                    method=method,
                    guarantee="approximate",
                    intervals=[],
                    best_set=query.select_names(p_values > query.alpha),
                    best_set_guarantee="approximate",
                )
            )
    return results


def _build_common_fields(query: RiskQuery, held_out: HeldOutLosses) -> dict[str, Any]:
    objective = query.objective
    if is_loss_unspecified(objective, query.holds_losses):
        # A copy for display only: this text is not a valid loss, so it bypasses the constructor.
        objective = objective.replace()
        object.__setattr__(objective, "loss", _("each column's"))
    return build_common_fields(held_out.scorer.records, objective)


def _format_outcome(held_out: HeldOutLosses) -> str:
    outcome = held_out.scorer.actual
    return outcome.name if type(outcome) is Column else format_expression(outcome)


def _sum_loss_and_weight(rows: LossBlock) -> Array:
    return np.asarray(rows.apply_weights(np.vstack([rows.losses, np.ones(len(rows))])).sum(axis=1))


def _compute_training_loss(
    name: str, query: RiskQuery, held_out: HeldOutLosses, statistics: LossStatistics
) -> float | None:
    """Evaluate a candidate on its training records, or reuse a fit's own value if that is comparable."""
    stream = held_out.training_streams.get(name)
    if stream is not None:
        if statistics.raking is not None:
            stream = stream.transform_blocks(statistics.raking.reweight_rows)
        if query.metric:
            return evaluate_metric(query.metric.metric, stream, held_out.scorer.pairs[0])
        stream = linearise_tail(stream, query.objective, min_tail_records=0)
        sums = linearise_ratio(stream, query.objective).map_reduce(_sum_loss_and_weight)
        return None if sums is None else query.transform_mean(sums[0] / sums[1])
    if held_out.evaluation_modes[name] != "held_out":
        return None
    fit, objective = query.candidates[name], query.objective
    is_comparable = (
        fit.kind != "fits"
        and read_loss(fit.objective.loss) == objective.loss_function
        and get_aggregate(fit.objective.aggregate) == objective.aggregator
        and not objective.is_scaled
        and fit.unit == held_out.scorer.unit
        # A transformed outcome is on another scale.
        and (fit.kind == "threshold" or not isinstance(decode_tree(fit.model.outcome), Call))
    )
    return fit.value if is_comparable else None


def _build_differences(
    query: RiskQuery, statistics: LossStatistics, comparisons: RivalDifferences | None, leader: str
) -> list[RiskDifference]:
    rows: dict[str, tuple[str, float | None, float, float]]
    if comparisons is None:
        rows = dict.fromkeys(query.candidates, (leader, None, -math.inf, math.inf))
    else:
        rows = dict.fromkeys(query.candidates, (leader, math.inf, math.inf, math.inf))
        for index, (rival, lower, upper) in enumerate(zip(*comparisons, strict=True)):
            difference = float(statistics.differences[index, rival])
            rows[query.finite_names[index]] = query.finite_names[rival], difference, float(lower), float(upper)
    return [
        RiskDifference(name=name, against=against, estimate=difference, lower=low, upper=high)
        for name, (against, difference, low, high) in rows.items()
        if name != leader
    ]
