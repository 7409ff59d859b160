"""Rankings, gaps, flips and margins, checked against rescoring or brute force."""

import json
import math
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

import steelyard as sy
from steelyard.comparison import robustness

THREE_RECORDS = {"x": [0, 1, 2], "y": [1, 2, 2]}
LINES = {"C": "x/2 + 7/6", "D": "x/2 + 5/4"}
NAMES = ["a", "b", "c", "d"]
LOSSES = ["squared", "absolute", "quantile(0.8)", "huber(0.5)", "poisson", "abs(actual - predicted)**3"]
AGGREGATES = ["sum", "mean", "mean_per_record", "root_mean"]


def generate_data(seed, row_count=12):
    """Return outcomes, predictions, weights and three groups. The first record has weight 0."""
    rng = np.random.default_rng(seed)
    actual = rng.uniform(4, 9, row_count).round(1)
    predictions = {name: (actual + rng.uniform(-2, 2, row_count)).round(1) for name in NAMES}
    weights = rng.integers(1, 5, row_count)
    weights[0] = 0
    return predictions | {"y": actual, "w": weights, "g": np.resize(list("uvz"), row_count)}


def score_reweighted(data, objective, group, multiplier):
    reweighted = objective.replace(weights=data["w"] * np.where(data["g"] == group, multiplier, 1))
    return {name: sy.score(data, "y", name, reweighted).value for name in NAMES}


def find_winners(values):
    return [name for name, value in values.items() if value == pytest.approx(min(values.values()), rel=1e-12)]


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("loss", LOSSES)
def test_flips_and_intervals_match_rescoring(loss, aggregate):
    objective = sy.Objective(loss, weights="w", aggregate=aggregate)
    flip_count = 0
    for seed in range(2):
        data = generate_data(seed + 10 * AGGREGATES.index(aggregate))
        result = sy.compare(data, "y", NAMES, objective, vary="g")
        flip_count += len(result.flips)
        for flip in result.flips:
            assert flip.below in find_winners(score_reweighted(data, objective, flip.group, flip.at * (1 - 1e-6)))
            assert flip.above in find_winners(score_reweighted(data, objective, flip.group, flip.at * (1 + 1e-6)))
            assert flip.below != flip.above
        for group in result.varied:  # a missing flip would give an interval the wrong winners
            for t in (0.0137, 0.61, 3.07, 911):
                expected = score_reweighted(data, objective, group.group, t)
                winners = [interval.winners for interval in group.leads if interval.low < t < interval.high]
                assert winners == [find_winners(expected)]
            for line in group.lines:
                formula_value = sy.score({"t": [t]}, "0", line.formula, "predicted").value
                assert formula_value == pytest.approx(expected[line.name], rel=1e-8)
        distances = [max(group.nearest, 1 / group.nearest) if group.nearest else math.inf for group in result.varied]
        assert distances == sorted(distances)
    assert flip_count > 0


@pytest.mark.parametrize("seed", range(5))
def test_candidates_tie_exactly_at_exact_flip(seed):
    data = generate_data(seed)
    result = sy.compare(data, "y", NAMES, sy.Objective(weights="w"), vary="g", exact=True)
    assert result.flips
    for flip in result.flips:
        objective = sy.Objective(weights=f'w * where(g == "{flip.group}", {flip.exact}, 1)')
        assert {flip.below, flip.above} <= set(sy.compare(data, "y", NAMES, objective, exact=True).winners)


def test_three_record_example_matches_closed_form():
    result = sy.compare(THREE_RECORDS, "y", LINES, sy.Objective(aggregate="sum"), vary="x == 1", exact=True)
    assert [line.formula for line in result.varied[0].lines] == ["(1 + 2*t)/18", "(2 + t)/16"]
    assert result.robustness.rivals[0].exact == Fraction(10, 7)
    assert (result.gaps[0].gained, result.gaps[0].lost) == pytest.approx((10 / 144, 7 / 144))
    assert [record.row for record in result.gaps[0].losses] == [2]


def test_three_concurrent_lines_give_one_flip():
    data = {"y": [0, 0], "a": [0.1, 0.7], "b": [0.4, 0.4], "c": [0.7, 0.1], "g": [0, 1]}
    (flip,) = sy.compare(data, "y", ["a", "b", "c"], "absolute", vary="g").flips
    assert (flip.at, flip.below, flip.above) == (pytest.approx(1), "a", "c")


def count_drops_by_brute_force(gaps):
    for size in range(len(gaps)):
        if any(sum(dropped) >= gaps.sum() for dropped in combinations(gaps, size)):
            return size
    return math.inf


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_margins_match_brute_force(seed, exact):
    data = generate_data(seed, 8)
    result = sy.compare(data, "y", NAMES, sy.Objective("absolute", weights="w"), exact=exact)
    # Losses in tenths are integers. The record of weight 0 is omitted, so index 0 is row 2.
    losses = {name: (data["w"] * np.rint(10 * np.abs(data["y"] - data[name])))[1:] for name in NAMES}
    for margin in result.robustness.rivals:
        gaps = losses[margin.rival] - losses[result.ranking[0].name]
        assert margin.records_to_drop == count_drops_by_brute_force(gaps)
        if margin.records_to_drop < math.inf:
            listed_rows = np.array([record.row for record in margin.records], dtype=int)
            ledger_rows = result.records_to_drop(margin.rival)["row"].to_numpy()
            for rows in (listed_rows, ledger_rows):
                assert len(rows) == margin.records_to_drop
                assert gaps.sum() <= gaps[rows - 2].sum()
        if margin.weight_ratio < math.inf:
            assert np.where(gaps < 0, margin.weight_ratio, 1) @ gaps == pytest.approx(0, abs=1e-9)
    assert result.robustness.weight_ratio == min(margin.weight_ratio for margin in result.robustness.rivals)


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_radix_selection_matches_full_sort(decimals, monkeypatch):
    monkeypatch.setattr(robustness, "MAX_GAINS_IN_MEMORY", 20)
    rng = np.random.default_rng(decimals)
    scales = {"a": 1, "b": 1.05, "c": 3}
    integers = {name: np.rint(rng.standard_t(3, 70_000) * scale * 10**decimals) for name, scale in scales.items()}
    data = {name: values / 10**decimals for name, values in integers.items()}
    result = sy.compare(data, "0", list(data), "absolute")
    for margin in result.robustness.rivals:
        gaps = (np.abs(integers[margin.rival]) - np.abs(integers[result.ranking[0].name])).astype(int)
        descending_gaps = np.sort(gaps)[::-1]
        assert margin.records_to_drop == np.argmax(np.cumsum(descending_gaps) >= gaps.sum()) + 1
        assert [gaps[record.row - 1] for record in margin.records] == descending_gaps[:20].tolist()


def test_batched_rivals_match_pairwise_comparisons():
    rng = np.random.default_rng(0)
    data = {f"m{index}": rng.normal(size=40) for index in range(70)}
    result = sy.compare(data, "0", list(data))
    for margin, gap in zip(result.robustness.rivals[::9], result.gaps[::9], strict=True):
        pairwise = sy.compare(data, "0", [*result.winners, margin.rival])
        assert (pairwise.robustness.rivals, pairwise.gaps) == ([margin], [gap])


def test_margins_are_infinite_when_winner_wins_every_record():
    result = sy.compare({"y": [1, 2]}, "y", {"near": "y + 1", "far": "y + 2"})
    assert (result.robustness.weight_ratio, result.robustness.records_to_drop) == (math.inf, math.inf)
    with pytest.raises(sy.InputError, match="every record"):
        result.records_to_drop()


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_tie_tolerance_absorbs_rounding_but_not_small_differences(scale):
    actual = scale * np.array([1023.97, 2047.93, 511.99])
    candidates = {"over": actual + 0.1 * scale, "under": actual - 0.1 * scale, "worse": actual + 0.1000001 * scale}
    result = sy.compare({"y": actual}, "y", candidates)
    assert [entry.rank for entry in result.ranking] == [1, 1, 3]
    assert (result.robustness.weight_ratio, result.robustness.records_to_drop) == (1, 0)


def test_exact_mode_resolves_differences_below_float_precision():
    result = sy.compare({"y": [1]}, "y", {"far": "2 + 1/10**30", "near": "2"}, exact=True)
    assert result.winners == ["near"]


@pytest.mark.parametrize("aggregate", ["sum", "mean", "mean_per_record"])
def test_record_and_group_gaps_sum_to_value_difference(aggregate):
    data = generate_data(3)
    objective = sy.Objective(weights="w", aggregate=aggregate)
    result = sy.compare(data, "y", NAMES, objective, by="g")
    ledger_gaps = dict(result.ledger.select("candidate", "gap").group_by("candidate").sum().rows())
    for rival, gap in zip(result.ranking[1:], result.gaps, strict=True):
        expected_gap = pytest.approx(rival.value - result.ranking[0].value)
        assert gap.gained - gap.lost == expected_gap
        assert sum(group.gaps[rival.name] for group in result.groups) == expected_gap
        assert ledger_gaps[rival.name] == expected_gap
        expected_values = [group.value for group in sy.score(data, "y", rival.name, objective, by="g").groups]
        assert [group.values[rival.name] for group in result.groups] == pytest.approx(expected_values)


@pytest.mark.parametrize("exact", [False, True])
def test_max_aggregate_ranks_and_explains_undefined_fields(exact):
    objective = sy.Objective("absolute", aggregate="max")
    result = sy.compare(THREE_RECORDS, "y", LINES, objective, vary="x == 1", exact=exact)
    assert [(entry.name, entry.value) for entry in result.ranking] == [("D", 0.25), ("C", pytest.approx(1 / 3))]
    assert result.flips is None
    assert result.robustness is None
    assert result.reasons["flips"] in str(result)


def test_infinite_values_are_ranked_located_and_saved(tmp_path):
    data = {
        "y": [1, 0, 1],
        "overconfident": [0.99, 0.01, 0],
        "moderate": [0.6, 0.4, 0.6],
        "inverted": [0, 1, 0],
        "g": [0, 0, 1],
    }
    result = sy.compare(data, "y", ["overconfident", "moderate", "inverted"], "log", vary="g", by="g")
    assert {entry.name: entry.rank for entry in result.ranking} == {"moderate": 1, "overconfident": 2, "inverted": 2}
    infinite_rows = [(entry.name, [record.row for record in entry.rows]) for entry in result.infinite]
    assert infinite_rows == [("overconfident", [3]), ("inverted", [1, 2, 3])]
    assert [(flip.at, flip.below, flip.above) for flip in result.flips] == [(0, "overconfident", "moderate")]
    assert [margin.records_to_drop for margin in result.robustness.rivals] == [1, math.inf]

    all_infinite = sy.compare(data, "y", ["overconfident", "inverted"], "log", vary="g", by="g")
    assert all_infinite.winners == ["overconfident", "inverted"]
    for comparison in (result, all_infinite):
        comparison.save(tmp_path / "saved.json")
        assert '"nan"' not in comparison.to_json()
        assert sy.load(tmp_path / "saved.json").to_dict() == comparison.to_dict()


def test_lazy_fields_reject_modified_data():
    data = generate_data(0)
    result = sy.compare(data, "y", NAMES)
    data["a"][0] += 1
    with pytest.raises(sy.InputError, match="not what this result"):
        result.robustness  # noqa: B018


@pytest.mark.parametrize(
    ("vary", "message"), [("x == 7", "No record"), ("x + 1", "row 2"), ("z", "no column z"), (3, "condition")]
)
def test_invalid_vary_raises_input_error(vary, message):
    with pytest.raises(sy.InputError, match=message):
        sy.compare(THREE_RECORDS, "y", LINES, vary=vary)


@pytest.mark.parametrize(
    ("case_name", "loss"),
    [("solar_flares_brier", "brier"), ("solar_flares_log_loss", "log(base=e)"), ("inflation_mse", "squared")],
)
def test_ranking_matches_published_scores(reference, case_name, loss):
    case = json.loads((reference / "predictions" / "published.json").read_text("utf-8"))[case_name]
    result = sy.compare(reference / case["file"], case["model"]["outcome"], case["model"]["forecasts"], loss)
    expected = {name: published["score"] for name, published in case["published"].items()}
    assert [entry.name for entry in result.ranking] == sorted(expected, key=lambda name: float(expected[name]))
    for entry in result.ranking:
        decimals = len(expected[entry.name].partition(".")[2])
        assert f"{entry.value:.{decimals}f}" == expected[entry.name]
    assert [entry.name for entry in result.infinite] == [name for name, text in expected.items() if text == "inf"]
