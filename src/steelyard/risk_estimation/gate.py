"""The non-inferiority gate: whether each candidate is worse than a baseline by less than a margin."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from steelyard.comparison.quantities import Quantity, parse_quantity
from steelyard.data.table import format_label
from steelyard.errors import InputError, suggest_choices
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.student import upper_quantile
from steelyard.objective.aggregates import Aggregate
from steelyard.results.risk import GateEntry, GateVerdict
from steelyard.risk_estimation.loss_statistics import LossStatistics
from steelyard.risk_estimation.methods import IntervalEstimate
from steelyard.tolerances import GATE_DIFFERENCE_STEP


class Gate(FrozenDataclass):
    baseline: str
    margin: Quantity  # relative to the baseline's value if its unit is %

    def compute_margin(self, baseline_value: float, unit: str | None) -> float:
        """Return the margin on the scale of the reported value."""
        if self.margin.unit == "%":
            return float(self.margin.magnitude) / 100 * abs(baseline_value) if self.margin.magnitude else 0.0
        if self.margin.unit is None:
            return float(self.margin.magnitude)
        zero = Quantity(0 * self.margin.magnitude, self.margin.unit)  # a margin is a difference, even of °C
        return float(self.margin.convert_to(unit, "margin") - zero.convert_to(unit, "margin"))


def parse_gate(baseline: Any, margin: Any, names: Collection[str]) -> Gate | None:
    if baseline is None and margin is None:
        return None
    if baseline is None or margin is None or len(names) < 2:
        raise InputError(_('A gate needs baseline=, margin= and another candidate, as in baseline="old", margin="2%".'))
    baseline = format_label(baseline)
    if baseline not in names:
        hint = suggest_choices(baseline, names)
        raise InputError(_("In {cost}, {name} is not a candidate. {hint}", cost="baseline", name=baseline, hint=hint))
    quantity = parse_quantity(margin, "margin")
    if quantity.magnitude < 0:
        raise InputError(_("margin is how much worse a candidate may be, so it must be 0 or more."))
    return Gate(baseline, quantity)


class GateTest(FrozenDataclass):
    """Verdicts from simultaneous two-sided intervals, as ICH E9 recommends, with the Bonferroni correction.

    The nominal chance that any worse candidate passes is `alpha` / 2. One-sided tests at `alpha` exceed their nominal
    rate by half under skewed losses (benchmarks/gate_study.py measures the actual rate).
    """

    gate: Gate
    estimate: IntervalEstimate
    statistics: LossStatistics
    aggregator: Aggregate
    offset: float  # of the `ValueScale`: the reported value is this far from the loss, in magnitude
    unit: str | None
    alpha: float

    def evaluate(self, names: Collection[str], finite_names: list[str]) -> dict[str, Any]:
        """Return the gate's fields of `Risk`. `finite_names` are the candidates that the statistics include."""
        baseline, entries = self.gate.baseline, []
        margin, limits = math.inf, {}
        if baseline in finite_names:
            index = finite_names.index(baseline)
            margin = self._compute_margin(self.statistics.means[index])
            columns = self._bound_degradations(index, self.alpha / (len(names) - 1))
            limits = dict(zip(finite_names, np.transpose(columns).tolist(), strict=True))
        for name in names:
            if name not in limits:  # the candidate's loss is infinite, or the baseline's, or both
                sign = (baseline in finite_names) - (name in finite_names)
                limits[name] = [sign * math.inf] * 3 if sign else [None, -math.inf, math.inf]
            degradation, lower, upper = limits[name]
            verdict: GateVerdict = "inconclusive"
            if upper < margin or lower == upper == 0:
                verdict = "non_inferior"
            elif lower > margin:
                verdict = "inferior"
            if name != baseline:
                entries.append(GateEntry(name=name, verdict=verdict, degradation=degradation, lower=lower, upper=upper))
        return {"baseline": baseline, "margin": margin, "gate": entries}

    def _compute_margin(self, baseline_mean: float) -> float:
        return self.gate.compute_margin(self.aggregator.transform_clipped(baseline_mean) - self.offset, self.unit)

    def _compute_boundary(self, baseline_mean: float) -> float:
        """Return the mean loss of a candidate that is exactly at the margin."""
        value = self.aggregator.transform_clipped(baseline_mean) + self._compute_margin(baseline_mean)
        return float(self.aggregator.inverse_transform(value))

    def _bound_degradations(self, baseline: int, alpha: float) -> list[Any]:
        """Return how much worse each candidate's value is than the baseline's, and its lower and upper limits."""
        means, variance = self.statistics.means, self.statistics.variance
        mean, differences = means[baseline], self.statistics.differences[:, baseline]
        lower, upper = (limits[:, baseline] for limits in self.estimate.compute_difference_limits(alpha))
        is_identical = (lower == 0) & (upper == 0)
        if self.gate.margin.unit == "%" or self.aggregator.takes_root:
            # The boundary moves with the baseline's estimate, so the statistic is c − slope·b, not c − b. Its variance
            # is slope·var(c − b) + (1 − slope)·(var(c) − slope·var(b)).
            step = GATE_DIFFERENCE_STEP * abs(mean) or GATE_DIFFERENCE_STEP
            slope = (self._compute_boundary(mean + step) - self._compute_boundary(mean)) / step
            squares = (upper_quantile(alpha / 2, np.min(variance.dof)) * variance.standard_errors) ** 2
            extra_squares = np.nan_to_num((1 - slope) * (squares - slope * squares[baseline])).clip(0)
            lower, upper = (
                differences + sign * np.sqrt(max(slope, 1) * (limits - differences) ** 2 + extra_squares)
                for sign, limits in ((-1, lower), (1, upper))
            )
        transform = self.aggregator.transform_clipped
        return [
            np.where(is_identical, 0.0, transform(mean + change) - transform(mean))
            for change in (differences, lower, upper)
        ]
