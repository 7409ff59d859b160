"""The exhaustive search for a threshold: one sort, and cumulative sums at every cut between distinct scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from steelyard.comparison.rate_requirements import weights_count_records
from steelyard.comparison.requirements import Requirement
from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.objective.objective import Objective
from steelyard.objective.rates import Confusion
from steelyard.objective.sorted_scores import SortedScores, sum_above_cuts, sum_below_cuts
from steelyard.results.threshold import ThresholdCurve
from steelyard.tolerances import TIE_TOLERANCE

_CURVE_POINT_COUNT = 100  # evenly spaced in rank, and as many again in score
_MAX_OTHER_RANGES = 10
_REPORTED_RATES = ("selection_rate", "recall", "precision")


class ScoredRecords(FrozenDataclass):
    """The columns that the search reads."""

    scores: Array
    is_positive: Array
    weights: Array | None
    losses: list[Array] | None  # of a negative and of a positive decision, if they depend on more than the outcome
    group_indices: list[Array]  # for each requirement that has groups

    def select_rows(self, rows: Array) -> ScoredRecords:
        def select(value: Any) -> Any:
            return list(map(select, value)) if isinstance(value, list) else None if value is None else value[rows]

        return ScoredRecords(*(select(getattr(self, field.name)) for field in fields(self)))


class ThresholdSearch:
    """The objective and the rates at every cut. `record_count` includes the records of weight 0."""

    def __init__(self, records: ScoredRecords, objective: Objective, record_count: int) -> None:
        self._records, self._objective, self._record_count = records, objective, record_count
        self._scores = scores = SortedScores(records.scores, records.is_positive)
        self._total_weight = len(records.scores) if records.weights is None else records.weights.sum()
        self._rate_weights = records.weights if weights_count_records(objective) else None
        self._confusion = Confusion.from_cuts(scores, records.is_positive, self._rate_weights)
        self._totals = self._compute_totals()

    def _compute_totals(self) -> Array:
        """Return the quantity to minimise at each cut: Σ w·loss, or a negated metric."""
        records, scores, loss = self._records, self._scores, self._objective.loss_function
        weights, is_positive, confusion = records.weights, records.is_positive, self._confusion
        if isinstance(loss, SampleMetric):
            if weights is not self._rate_weights:
                confusion = Confusion.from_cuts(scores, is_positive, weights)
            return np.asarray(-confusion.compute_rate(loss.name))
        losses = records.losses
        if losses is None:
            fp, fn = loss.evaluate(np.array([0.0, 1.0]), np.array([1.0, 0.0]))
            if weights is None:
                false_negatives = confusion.positives - confusion.true_positives
                return np.asarray(fp * confusion.false_positives + fn * false_negatives)
            losses = [fn * is_positive, fp * ~is_positive]
        # Each side is summed from its own end, so that no total is a difference of large sums.
        if_negative, if_positive = (scores.sum_by_level(part if weights is None else part * weights) for part in losses)
        return np.asarray(sum_below_cuts(if_negative) + sum_above_cuts(if_positive))

    def _finish_value(self, total: float) -> float:
        if isinstance(self._objective.loss_function, SampleMetric):
            return 0.0 - float(total)
        return self._objective.aggregator.finish(total, self._total_weight, self._record_count)

    def _get_limits(self, first_cut: int, last_cut: int) -> list[float]:
        """Return low and high such that the thresholds of these cuts are low ≤ t < high."""
        levels = self._scores.levels
        low = levels[first_cut - 1] if first_cut else -math.inf
        return [float(low), float(levels[last_cut]) if last_cut < len(levels) else math.inf]

    def _choose_threshold(self, cut: int) -> float:
        low, high = self._get_limits(cut, cut)
        midpoint = low / 2 + high / 2
        return midpoint if low <= midpoint < high else low

    def _make_confusion_getter(self, group_indices: Array | None) -> Callable[[int | None], Confusion]:
        def get_confusion(group: int | None) -> Confusion:
            if group is None:
                return self._confusion
            mask = np.asarray(group_indices == group)
            return Confusion.from_cuts(self._scores, self._records.is_positive, self._rate_weights, mask)

        return get_confusion

    def describe_threshold(self, threshold: float) -> dict[str, Any]:
        """Return the value and the rates of one threshold, as fields of `ThresholdRule`."""
        cut = np.searchsorted(self._scores.levels, threshold, side="right")
        confusion = self._confusion.select_cut(cut)
        rates = {name: float(confusion.compute_rate(name)) for name in _REPORTED_RATES}
        return {"value": self._finish_value(self._totals[cut]), **rates}

    def find_best_rule(self, requirements: Sequence[Requirement]) -> dict[str, Any]:
        """Return the fields of `ThresholdRule`. Of equally good cuts, choose the one that selects the fewest."""
        totals, group_indices = self._totals, iter(self._records.group_indices)
        is_feasible, rates = np.ones(len(totals), dtype=bool), {}
        for requirement in requirements:
            assert requirement.rate is not None
            get_confusion = self._make_confusion_getter(next(group_indices) if requirement.rate.grouping else None)
            rates[requirement.text] = np.broadcast_to(requirement.rate.compute_value(get_confusion), len(totals))
            is_feasible &= requirement.accepts_rates(rates[requirement.text])
        rule: dict[str, Any] = {"unconstrained_value": self._finish_value(totals.min())}
        if not is_feasible.any():
            return rule | {"status": "infeasible", "curve": self._sample_curve(is_feasible, [])}

        minimum = totals.min(where=is_feasible, initial=math.inf)
        cuts = np.flatnonzero(is_feasible & (totals <= minimum + TIE_TOLERANCE * abs(minimum)))
        gaps = np.flatnonzero(np.diff(cuts) > 1)[-_MAX_OTHER_RANGES - 1 :]
        runs = [*zip(cuts[np.append(0, gaps + 1)].tolist(), cuts[np.append(gaps, -1)].tolist(), strict=True)][::-1]
        best_range, *other_ranges = (self._get_limits(*run) for run in runs[: _MAX_OTHER_RANGES + 1])
        cut = int(cuts[-1])
        threshold = self._choose_threshold(cut)
        return (
            rule
            | self.describe_threshold(threshold)
            | {
                "status": "optimal",
                "threshold": threshold,
                "range": best_range,
                "other_ranges": other_ranges,
                "requirements": {text: float(values[cut]) for text, values in rates.items()},
                "curve": self._sample_curve(is_feasible, [cut - 1, cut, cut + 1]),
            }
        )

    def _sample_curve(self, is_feasible: Array, required_cuts: list[int]) -> ThresholdCurve:
        """Each point is the low end of a cut. The first cut has none, and is drawn just below the lowest score."""
        levels = self._scores.levels
        by_rank = np.linspace(0, len(levels), min(len(levels) + 1, _CURVE_POINT_COUNT)).round().astype(int)
        by_score = np.searchsorted(levels, np.linspace(levels[0], levels[-1], _CURVE_POINT_COUNT), side="right")
        cuts = np.unique(np.concatenate([by_rank, by_score, np.array(required_cuts, dtype=int)]).clip(0, len(levels)))
        padding = (levels[-1] - levels[0]) / _CURVE_POINT_COUNT or 1.0
        return ThresholdCurve(
            thresholds=np.where(cuts > 0, levels[cuts - 1], levels[0] - padding).tolist(),
            values=list(map(self._finish_value, self._totals[cuts].tolist())),
            feasible=is_feasible[cuts].tolist(),
        )
