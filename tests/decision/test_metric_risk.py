"""Sample metrics, columns of scores and the non-inferiority gate in `risk`."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import steelyard as sy

METRICS = ("auc", "average_precision", "f1", "accuracy", "r2", "bias")


def make_data(count=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=count)
    data = {"y": 1.0 * (rng.random(count) < stats.norm.cdf(x)), "x": x, "g": np.arange(count) % 2}
    data |= {"old": stats.norm.cdf(x + rng.normal(size=count)), "new": stats.norm.cdf(x + 0.1)}
    return data | {"w": rng.integers(1, 4, count), "site": np.arange(count) // 10}


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}, {"time": "row"}])
@pytest.mark.parametrize("metric", METRICS)
def test_estimates_are_those_of_compare(metric, options):
    data, objective = make_data(), sy.Objective(metric, "w", "sampling")
    result = sy.risk(data, "y", ["old", "new"], objective, by="g", **options)
    comparison = sy.compare(data, "y", ["old", "new"], objective, by="g")
    values = {entry.name: entry.value for entry in comparison.ranking}
    assert {candidate.name: candidate.estimate for candidate in result.candidates} == pytest.approx(values)
    assert result.groups[1].candidates[0].estimate == pytest.approx(comparison.groups[1].values["old"])
    assert [result.leader] == comparison.winners
    (difference,) = result.differences
    transform = abs if metric == "bias" else float
    assert difference.estimate == pytest.approx(transform(values[difference.name]) - transform(values[result.leader]))
    assert all(entry.lower < entry.estimate < entry.upper for entry in (*result.candidates, difference))
    assert "expected loss of" not in result.to_text()
    assert result._build_figures()


def test_auc_difference_approaches_delong():
    data = make_data(4_000)
    is_positive = data["y"] == 1
    wins = [data[name][is_positive, None] > data[name][~is_positive] for name in ("old", "new")]
    placements = [wins[0].mean(axis=axis) - wins[1].mean(axis=axis) for axis in (0, 1)]
    standard_error = math.sqrt(sum(values.var(ddof=1) / len(values) for values in placements))
    (difference,) = sy.risk(data, "y", ["old", "new"], "auc").differences
    expected = placements[0].mean() + 1.96 * standard_error * np.array([-1, 1])
    assert [difference.lower, difference.upper] == pytest.approx(expected, abs=0.1 * standard_error)


@pytest.mark.parametrize("metric", METRICS)
def test_frequency_weights_equal_repeated_rows(metric):
    data = make_data()
    repeated = {name: values.repeat(data["w"]) for name, values in data.items()}
    weighted = sy.risk(data, "y", ["old"], sy.Objective(metric, "w", "frequency")).candidates[0]
    expected = sy.risk(repeated, "y", ["old"], metric, independent=True).candidates[0]
    assert (weighted.lower, weighted.upper) == pytest.approx((expected.lower, expected.upper))


def test_several_blocks_and_a_target():
    data = make_data(70_000)
    result = sy.risk(data, "y", ["new"], "auc", target={"g": {0: 0.9, 1: 0.1}})
    expected = sy.score(data, "y", "new", sy.Objective("auc", "where(g == 0, 9, 1)"))
    assert result.candidates[0].estimate == pytest.approx(expected.value)


@pytest.mark.parametrize("metric", METRICS)
def test_model_is_cross_validated(metric):
    data = make_data()
    (candidate,) = sy.risk(data, "y", ["y ~ x"], metric).candidates
    fit = sy.fit(data, "y ~ x", "squared" if metric in ("r2", "bias") else "log")
    assert candidate.judged == "cross_validated"
    assert candidate.training == pytest.approx(sy.score(data, "y", fit, metric).value, abs=1e-9)
    assert candidate.estimate == pytest.approx(candidate.training, abs=0.03)


def test_perfect_scores_of_few_positives_stay_uncertain():
    data = {"y": [0] * 20 + [1] * 5, "a": range(25), "b": [*range(19, -1, -1), *range(20, 25)]}
    result = sy.risk(data, "y", {"a": "a", "b": "b", "same": "2*a"}, "auc", independent=True)
    assert result.candidates[0].lower < 0.8
    assert result.differences[0].lower < -0.1
    assert (result.differences[1].lower, result.differences[1].upper) == (0, 0)
    (candidate,) = sy.risk(data, "y", ["a"], "auc", where="a < 22", independent=True).candidates
    assert (candidate.lower, candidate.upper) == (0, 1)


@pytest.mark.parametrize("loss_range", [None, (0, 1), (0, math.inf)])
def test_greater_is_better_mirrors_losses(loss_range):
    data = make_data()
    scores = sy.risk(data, None, ["old", "new"], loss_range=loss_range, greater_is_better=True, by="g")
    mirrored_range = loss_range and (-loss_range[1], 0)
    losses = sy.risk(data, None, {"old": "-old", "new": "-new"}, loss_range=mirrored_range, by="g")
    assert (scores.leader, scores.best_set) == (losses.leader, losses.best_set)
    for get_entries in (lambda r: r.candidates, lambda r: r.differences, lambda r: r.groups[0].candidates):
        for score, loss in zip(get_entries(scores), get_entries(losses), strict=True):
            assert (score.estimate, score.lower, score.upper) == pytest.approx(
                (-loss.estimate, -loss.upper, -loss.lower)
            )


@pytest.mark.parametrize("objective", ["brier", "rmse", "wape", "zero_one(threshold=0.5)", *METRICS[:5]])
def test_gate_verdicts(objective):
    data = make_data(2_000)
    candidates = {"old": "old", "copy": "old", "new": "new", "reversed": "1 - old"}
    result = sy.risk(data, "y", candidates, objective, baseline="old", margin="2%")
    assert [(entry.name, entry.verdict) for entry in result.gate] == [
        ("copy", "non_inferior"),
        ("new", "non_inferior"),
        ("reversed", "inferior"),
    ]
    old, _copy, new, _reversed = (candidate.estimate for candidate in result.candidates)
    assert (result.margin, result.gate[1].degradation) == pytest.approx((0.02 * abs(old), -abs(new - old)))
    assert result.checks_passed is False
    assert result._build_figures()[0].key == "gate"


def test_gate_margin_has_units_and_follows_the_root():
    rng = np.random.default_rng(0)
    errors = rng.normal(0, 10, 5_000)
    data = {"y": np.zeros(5_000), "old": errors, "new": 1.1 * errors}  # the RMSE is 1 higher, and the MSE 21
    objective = sy.Objective("rmse", units=dict.fromkeys(data, "cm"))
    verdicts = [
        sy.risk(data, "y", ["old", "new"], objective, baseline="old", margin=margin).gate[0].verdict
        for margin in ("12 mm", 1, "8%")
    ]
    assert verdicts == ["non_inferior", "inconclusive", "inferior"]


def test_gate_with_identical_predictions_and_infinite_losses():
    data = {"y": [0, 1, 1], "p": [0.2, 0.7, 0.6], "q": [0.3, 0.7, 0.6], "sure": [1, 1, 1]}
    result = sy.risk(data, "y", {"p": "p", "copy": "p", "q": "q", "sure": "sure"}, "log", baseline="p", margin=0)
    assert [entry.verdict for entry in result.gate] == ["non_inferior", "inconclusive", "inferior"]
    result = sy.risk(data, "y", ["p", "sure"], "log", baseline="sure", margin="1%")
    assert result.checks_passed
    assert result.to_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "old"}, "margin="),
        ({"margin": 0.1}, "baseline="),
        ({"baseline": "odl", "margin": 0.1}, "old"),
        ({"baseline": "old", "margin": -0.1}, "0 or more"),
        ({"baseline": "old", "margin": "2 cm"}, "unit"),
        ({"method": "hoeffding"}, "not a sum of losses"),
        ({"where": "y == 1"}, "undefined"),
        ({"greater_is_better": True}, "actual=None"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.risk(make_data(), "y", ["old", "new"], "auc", **options)


@pytest.mark.parametrize(("baseline", "status"), [("old", 0), ("new", 1)])
def test_gate_sets_the_exit_status(baseline, status, cli, tmp_path):
    np.savetxt(tmp_path / "s.csv", [[0, 1], [1, 1]] * 50, delimiter=",", header="old,new", comments="")
    arguments = ["risk", "s.csv", "--greater-is-better", "--independent", "--baseline", baseline, "--margin", "2%"]
    assert cli(*arguments).returncode == status


def test_short_simulations_hold_their_rates(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import coverage_metrics
    import gate_study

    assert gate_study.estimate_error_rate("mse, 5 candidates", 300) <= 0.06
    rng = np.random.default_rng(0)
    for situation in coverage_metrics.SITUATIONS:
        if "auc" in situation.name and "10 positives" in situation.name:
            assert np.mean([situation.run_trial(rng).covered for _repeat in range(200)]) >= 0.92
