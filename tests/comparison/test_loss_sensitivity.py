"""Alternative objectives, Murphy diagrams, and intervals of q and of the cost ratio, against their definitions."""

import math
from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest

import steelyard as sy
from steelyard.comparison import murphy
from steelyard.comparison.elementary_scores import KnotSample
from steelyard.execution.hashing import mix_bits


def compute_elementary_scores(loss, actual, predicted, weights, thresholds):
    """Evaluate the definition of Ehm, Gneiting, Jordan and Krüger (2016) directly."""
    theta = np.asarray(thresholds)[:, None]
    level = 0.7 if "0.7" in loss else 0.5
    is_between = (np.minimum(predicted, actual) <= theta) & (theta < np.maximum(predicted, actual))
    scores = is_between * np.abs((actual < predicted) - level)
    if loss not in ("absolute", "quantile(0.7)"):
        scores *= 2 * np.abs(actual - theta)
    return scores @ weights / weights.sum()


def generate_forecasts(seed, row_count, decimals=8):
    """Return predictions by name, outcomes and weights. Candidate a dominates b."""
    rng = np.random.default_rng(seed)
    actual = rng.normal(50, 3, row_count).round(decimals)
    errors = rng.normal(size=row_count)
    predictions = {
        "a": actual + errors,
        "b": actual + 2 * errors,
        "c": actual + rng.normal(0.4, 1, row_count),
        "d": actual + 2 * errors,
    }
    predictions["d"][0] = actual[0]  # its curve can then cross that of a only on a short interval
    predictions["e"] = np.maximum(predictions["b"], 50)
    rounded = {name: values.round(decimals) for name, values in predictions.items()}
    return rounded, actual, rng.uniform(0.5, 2, row_count)


def generate_probabilities(seed):
    rng = np.random.default_rng(seed)
    true_probabilities = rng.uniform(size=60)
    predictions = {
        name: np.clip(true_probabilities + rng.normal(bias, 0.2, 60), 0, 1).round(1)
        for name, bias in {"a": -0.2, "b": 0, "c": 0.2}.items()
    }
    return predictions | {"y": (rng.uniform(size=60) < true_probabilities).astype(int)}


def sample_interior_points(interval):
    high = min(interval.high, 2 * interval.low + 100)
    return [interval.low + fraction * (high - interval.low) for fraction in (1e-5, 0.47, 1 - 1e-5)]


@pytest.mark.parametrize("loss", ["squared", "absolute", "quantile(0.7)", "expectile(0.7)"])
@pytest.mark.parametrize(("seed", "row_count", "decimals"), [(0, 6, 0), (1, 30, 1), (2, 250, 8), (3, 250, 8)])
def test_murphy_curves_and_dominance_match_definition(loss, seed, row_count, decimals, monkeypatch):
    monkeypatch.setattr(murphy, "MAX_KNOTS_IN_MEMORY", 700)
    monkeypatch.setattr(murphy, "SAMPLED_THRESHOLD_COUNT", 400 if row_count < 100 else 3)
    monkeypatch.setattr(murphy, "UNIFORM_THRESHOLD_COUNT", 5)
    predictions, actual, weights = generate_forecasts(seed, row_count, decimals)

    def compute_curve(name, thresholds):
        return compute_elementary_scores(loss, actual, predictions[name], weights, thresholds)

    diagram = sy.compare(predictions | {"y": actual}, "y", list(predictions), sy.Objective(loss, weights)).murphy
    assert diagram.complete == (row_count < 100)
    left_thresholds = np.nextafter(diagram.thresholds, -np.inf)
    for name in predictions:
        assert diagram.curves[name] == pytest.approx(compute_curve(name, diagram.thresholds), abs=1e-11)
        assert diagram.before[name] == pytest.approx(compute_curve(name, left_thresholds), abs=1e-11)

    knots = np.concatenate([actual, *predictions.values()])
    curves = {name: compute_curve(name, [*knots, *np.nextafter(knots, 0)]) for name in predictions}
    margins = {(better, worse): curves[worse] - curves[better] for better, worse in permutations(predictions, 2)}
    expected = {pair for pair, margin in margins.items() if margin.min() > -1e-11 and margin.max() > 1e-11}
    assert ("a", "b") in expected
    assert {(pair.better, pair.worse) for pair in diagram.dominance} == expected


def test_area_under_murphy_curve_is_half_the_squared_loss():
    predictions, actual, _weights = generate_forecasts(0, 20)
    result = sy.compare(predictions | {"y": actual}, "y", list(predictions))
    diagram = result.murphy
    for entry in result.ranking:
        endpoint_sums = np.add(diagram.curves[entry.name][:-1], diagram.before[entry.name][1:])
        twice_area = endpoint_sums @ np.diff(diagram.thresholds)
        assert twice_area == pytest.approx(entry.value)


@pytest.mark.parametrize("seed", range(4))
def test_quantile_intervals_match_direct_comparison(seed):
    rng = np.random.default_rng(seed)
    data = {"y": rng.normal(size=30), "w": rng.uniform(size=30)}
    candidates = {str(offset): f"{offset} + y/3" for offset in (-1, -0.3, 0, 0.5, 1.2)}
    intervals = sy.compare(data, "y", candidates, sy.Objective(weights="w")).quantiles
    assert (intervals[0].low, intervals[-1].high) == (0, 1)
    assert len(intervals) > 2
    for interval in intervals:
        for level in sample_interior_points(interval):
            objective = sy.Objective(f"quantile({level})", weights="w")
            assert sy.compare(data, "y", candidates, objective).winners == interval.winners


@pytest.mark.parametrize("loss", ["cost(fp=1, fn=3, threshold=0.5)", "zero_one(threshold=0.5)", "brier"])
@pytest.mark.parametrize("seed", range(3))
def test_cost_ratio_intervals_match_direct_comparison(seed, loss):
    data = generate_probabilities(seed)
    intervals = sy.compare(data, "y", list("abc"), loss).cost_ratios
    assert (intervals[0].low, intervals[-1].high) == (0, math.inf)
    assert len(intervals) > 1
    for interval in intervals:
        for ratio in sample_interior_points(interval):
            threshold = 1 / (1 + ratio) if loss == "brier" else 0.5
            cost_loss = f"cost(fn={ratio}, threshold={threshold})"
            assert sy.compare(data, "y", list("abc"), cost_loss).winners == interval.winners


def test_decision_costs_match_cost_loss():
    data = generate_probabilities(0)
    for decision in sy.compare(data, "y", list("abc"), "log").murphy.decisions:
        loss = f"cost(fn={decision.ratio}, threshold={decision.threshold})"
        assert decision.costs == pytest.approx({name: sy.score(data, "y", name, loss).value for name in "abc"})


def test_cost_ratio_for_labels_is_exact():
    data = {"y": list("snnns"), "always": list("sssss"), "never": list("nnnnn")}
    result = sy.compare(data, "y", ["always", "never"], 'cost(fp=1, fn=5, positive="s")', exact=True)
    intervals = [(interval.exact_low, interval.winners) for interval in result.cost_ratios]
    assert intervals == [(0, ["never"]), (Fraction(3, 2), ["always"])]


def test_multiclass_comparison_ranks_and_explains_undefined_fields():
    data = {"y": list("abc"), "p": [0.8, 0.1, 0.1], "q": [0.1, 0.8, 0.1], "r": [0.1, 0.1, 0.8], "label": list("abb")}
    candidates = {"correct": {"a": "p", "b": "q", "c": "r"}, "swapped": {"a": "q", "b": "p", "c": "r"}}
    for result in (
        sy.compare(data, "y", candidates, ["log", "brier"]),
        sy.compare(data, "y", {"correct": "y", "other": "label"}, "zero_one"),
    ):
        assert result.winners == ["correct"]
        assert {name for name, value in result.to_dict().items() if value is None} >= result.reasons.keys()
        assert result.reasons.keys() >= {"murphy", "cost_ratios", "quantiles"}


def test_alternative_objectives_drop_the_same_rows():
    data = {"y": [0, 0, 0, 0], "biased": [2, 2, 2, 9], "noisy": [0, 0, 5, 0], "w": [1, 1, 1, None]}
    objectives = ["squared", sy.Objective("absolute", weights="w")]
    result = sy.compare(data, "y", ["biased", "noisy"], objectives, missing="drop")
    assert (result.dropped, result.winners, result.ranking[0].value) == (1, ["biased"], 4)
    assert [(entry.name, entry.value) for entry in result.alternatives[0].ranking] == [("noisy", 5 / 3), ("biased", 2)]


@pytest.mark.parametrize("distinct_count", [5, 20, 21, 300, 5_000])
def test_knot_sample_has_the_distinct_values_of_lowest_hash(distinct_count):
    values = np.random.default_rng(0).integers(distinct_count, size=50_000) / 4
    by_hash = sorted(np.unique(values), key=lambda value: mix_bits(np.array([value]).view(np.uint64))[0])
    sample = KnotSample.from_values(values, 20)
    assert sorted(sample.values) == sorted(by_hash[:20])
    assert (sample.complete, sample.minimum, sample.maximum) == (distinct_count <= 20, values.min(), values.max())
