"""`by` with many groups, and `target`, in `compare`."""

import numpy as np
import pytest

import steelyard as sy

approx = pytest.approx

TARGET = {"region": {"north": 0.8, "south": 0.2}}


def generate_data(row_count=300):
    rng = np.random.default_rng(0)
    y, a, b = 10 + rng.normal(size=(3, row_count))
    region = np.array(["north", "south", "south"])[np.arange(row_count) % 3]
    return {
        "y": y,
        "a": a,
        "b": b,
        "region": region,
        "x": rng.uniform(size=row_count),
        "w": rng.uniform(1, 2, row_count),
    }


def test_more_groups_than_the_limit_on_categories():
    data = generate_data(3000) | {"series": np.arange(3000)}
    groups = sy.compare(data, "y", ["a", "b"], "absolute", by="series").groups
    losses = {name: np.abs(data["y"] - data[name]) for name in "ab"}
    assert [group.values["b"] for group in groups] == approx(losses["b"])
    assert [group.winners == ["a"] for group in groups] == (losses["a"] < losses["b"]).tolist()


def test_table_shows_the_difference_within_each_group():
    data = {"y": [0, 0, 0, 0], "a": [1, 1, 1, 1], "b": [8, 2, 2, 2], "g": list("uvvv")}
    result = sy.compare(data, "y", ["a", "b"], "absolute", by="g")
    assert result.groups[0].gaps == {"b": 7 / 4}
    assert ["u", "1", "1", "8", "a", "7"] in [line.split() for line in result.to_text().splitlines()]


@pytest.mark.parametrize("objective", ["mae", "wape", "rmse", sy.Objective("absolute", aggregate="cvar(0.8)")])
def test_target_equals_post_stratification_weights(objective):
    data = generate_data()
    objective = sy.Objective(objective) if isinstance(objective, str) else objective
    weights = "where(region == 'north', 0.8*3, 0.2*3/2)"
    result = sy.compare(data, "y", ["a", "b"], [objective, "mse"], target=TARGET, vary="x > 0.5")
    expected = sy.compare(data, "y", ["a", "b"], objective.replace(weights=weights), vary="x > 0.5")
    assert [entry.value for entry in result.ranking] == approx([entry.value for entry in expected.ranking])
    assert [flip.at for flip in result.flips or []] == approx([flip.at for flip in expected.flips or []])
    alternative = result.alternatives[0].ranking[0]
    assert alternative.value == approx(sy.score(data, "y", alternative.name, sy.Objective(weights=weights)).value)


@pytest.mark.parametrize("target", [TARGET, {"region": {"north": 1}}, {"x": np.linspace(0.2, 0.9, 200) ** 2}])
@pytest.mark.usefixtures("wide_charts_only")
def test_target_agrees_with_risk(target, tmp_path):
    data, objective = generate_data(), sy.Objective("absolute", "w")
    result = sy.compare(data, "y", ["a", "b"], objective, target=target, by="region")
    risk = sy.risk(data, "y", ["a", "b"], objective, target=target)
    expected = {candidate.name: candidate.estimate for candidate in risk.candidates}
    assert {entry.name: entry.value for entry in result.ranking} == approx(expected)
    result.to_html(tmp_path / "report.html")
    result.save(tmp_path / "result.json")
    assert sy.load(tmp_path / "result.json").to_text() == result.to_text()
    with pytest.raises(sy.InputError, match="not saved"):
        sy.load(tmp_path / "result.json", data)


def test_target_under_mase():
    train = {"id": list("aaabbb"), "t": [1, 2, 3] * 2, "y": [1, 2, 3, 10, 30, 50]}
    test = {"id": list("aab"), "t": [4, 5, 4], "y": [4, 5, 70], "p": [6, 9, 60]}
    options = {"series": "id", "time": "t", "train": train}
    result = sy.compare(test, "y", ["p"], "mase(1)", target={"id": {"a": 0.25, "b": 0.75}}, **options)
    assert result.ranking[0].value == approx(0.25 * 3 + 0.75 * 0.5)
    with pytest.raises(sy.InputError, match="constant in each series"):
        sy.compare(test, "y", ["p"], "mase(1)", target={"t": {4: 0.5, 5: 0.5}}, **options)


@pytest.mark.parametrize("loss", ["interval(0.8)", "pinball"])
def test_risk_gives_coverage_and_width(loss):
    data = generate_data()
    weights = np.where(data["region"] == "north", 0.8 * 3, 0.2 * 3 / 2)
    result = sy.risk(data, "y", {"M": {0.1: "10 - x", 0.9: "11"}}, loss, target=TARGET)
    is_covered = (10 - data["x"] <= data["y"]) & (data["y"] <= 11)
    expected = [np.average(values, weights=weights) for values in (is_covered, 1 + data["x"])]
    assert [result.candidates[0].coverage, result.candidates[0].width] == approx(expected)
    assert "coverage" in result.to_text()
