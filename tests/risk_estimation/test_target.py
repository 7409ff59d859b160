"""Reweighting to a target population."""

import numpy as np
import pytest

import steelyard as sy


def make_data(n=400):
    rng = np.random.default_rng(0)
    region, size, x = rng.choice(["n", "s"], n, p=[0.8, 0.2]), rng.integers(1, 3, n), rng.uniform(0, 1, n)
    return {"region": region, "size": size, "x": x, "m": 20.0 * (region == "s") + size + 4 * x + rng.random(n)}


def estimate_risk(data, target, **options):
    return sy.risk(data, None, ["m"], target=target, independent=True, **options)


def test_shares_give_stratified_mean_and_variance():
    data = make_data()
    strata = [data["m"][data["region"] == name] for name in "ns"]
    result = estimate_risk(data, {"region": {"n": 0.3, "s": 0.7}})
    candidate, weighted_strata = result.candidates[0], list(zip((0.3, 0.7), strata, strict=True))
    standard_error = sum(share**2 * losses.var(ddof=1) / len(losses) for share, losses in weighted_strata) ** 0.5
    assert candidate.estimate == pytest.approx(sum(share * losses.mean() for share, losses in weighted_strata))
    assert candidate.upper - candidate.lower == pytest.approx(2 * 1.98 * standard_error, rel=0.03)
    assert result.effective_n == pytest.approx(1 / sum(share**2 / len(losses) for share, losses in weighted_strata))
    assert [(share.category, share.n) for share in result.target] == [("n", len(strata[0])), ("s", len(strata[1]))]


def test_raking_matches_margins_and_preserves_odds_ratio():
    cells = {"ax": 10, "ay": 20, "bx": 30, "by": 15}
    rows = np.repeat(list(cells), list(cells.values()))
    data = {
        "p": [row[0] for row in rows],
        "q": [row[1] for row in rows],
        **{cell: 1 * (rows == cell) for cell in cells},
    }
    target = {"p": {"a": 0.5, "b": 0.5}, "q": {"x": 0.1, "y": 0.9}}
    result = sy.risk(data, None, None, target=target, independent=True)
    ax, ay, bx, by = (candidate.estimate for candidate in result.candidates)
    assert (ax + ay, ax + bx, ax * by / ay / bx) == pytest.approx((0.5, 0.1, 10 * 15 / 20 / 30))


def test_category_outside_target_has_zero_weight():
    data = make_data()
    expected = sy.risk({"m": data["m"][data["size"] == 2]}, None, None).candidates[0]
    for shares in ({2: 1}, {"2.0": 1, 1: 0, 7: 0}):
        candidate = estimate_risk(data, {"size": shares}).candidates[0]
        assert (candidate.lower, candidate.upper) == pytest.approx((expected.lower, expected.upper))


def test_categorical_table_gives_joint_shares_and_adds_variance():
    data = make_data()
    target = {"region": ["n", "s", "s", "s"] * 10, "size": [1, 2, 2, 2] * 10, "unknown": range(40)}
    means = [data["m"][(data["region"] == name) & (data["size"] == size)].mean() for name, size in (("n", 1), ("s", 2))]
    candidate = estimate_risk(data, target).candidates[0]
    assert candidate.estimate == pytest.approx(0.25 * means[0] + 0.75 * means[1])
    standard_error = (means[1] - means[0]) * (0.25 * 0.75 / 40) ** 0.5
    assert candidate.upper - candidate.lower == pytest.approx(2 * 2 * standard_error, rel=0.06)


def test_continuous_target_column_is_binned(tmp_path):
    data, x = make_data(4000), np.random.default_rng(1).beta(4, 2, 3000)
    (tmp_path / "target.csv").write_text("X,region\n" + "".join(f"{value},s\n" for value in x))
    assert estimate_risk(data, tmp_path / "target.csv").candidates[0].estimate == pytest.approx(
        22 + 4 * x.mean(), abs=0.1
    )
    region_only = estimate_risk(data, tmp_path / "target.csv", target_columns="region").candidates[0]
    assert region_only.estimate == pytest.approx(data["m"][data["region"] == "s"].mean())


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"region": {"n": 0.5, "w": 0.3, "e": 0.2}}, '50% to region = "w", "e"'),
        ({"region": {"n": 0.5, "s": 0.4}}, "sum to 0.9"),
        ({"region": {"n": 1.5, "s": -0.5}}, "share of s"),
        ({"region": {"n": "half", "s": 0.5}}, "share of n"),
        ({"regio": {"n": 1}}, "Did you mean region"),
        ({"region": {"n": 1}, "size": [1]}, "target takes"),
        ({}, "target takes"),
        ({"region": {"n": 0.5, "s": 0.5}, "region_copy": {"n": 0.2, "s": 0.8}}, "meet all the margins"),
        ({"region": ["n", "s"], "region_copy": ["s", "s"]}, '50% to region, region_copy = "n, s"'),
        ({"x": np.linspace(0.5, 2.5, 201)}, "75.1% of the target has x from 1 to 2.5"),
        ({"gapped": np.linspace(0, 1, 200)}, r"has gapped from 0\.30\d+ to 0\.69"),
        ({"x": [0.1, None]}, "In the target table"),
        ({"other": [1, 2]}, "shares no input column"),
    ],
)
def test_invalid_target_raises_input_error(target, message):
    data = make_data()
    data |= {"region_copy": data["region"], "gapped": np.where(data["x"] < 0.5, 0.6 * data["x"], 0.4 + 0.6 * data["x"])}
    with pytest.raises(sy.InputError, match=message):
        estimate_risk(data, target)
