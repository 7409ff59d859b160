"""`by=` with several columns or an expression, and `by=` on `risk`."""

import numpy as np
import pytest
from scipy.stats import binomtest

import steelyard as sy

DATA = {
    "site": ["b", "b", "a", "a", "a", "a", "b", "b"],
    "batch no": [10, 10, 10, 10, 9, 9, 9, 9],
    "x": [0, 1] * 4,
    "y": [1, 2, 3, 5, 7, 10, 0, 4],
}
GROUP_NAMES = ["a, 9", "a, 10", "b, 9", "b, 10"]


@pytest.mark.parametrize("by", [["site", "batch no"], ("site", "batch no"), "site,batch no", "site, `batch no`"])
def test_several_columns_define_groups(by):
    result = sy.score(DATA, "y", "0", "absolute", by=by)
    assert [(group.name, group.value) for group in result.groups] == list(
        zip(GROUP_NAMES, [8.5, 4, 2, 1.5], strict=True)
    )


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("y > 4", {"false": 5, "true": 3}),
        ("min(y, 2)", {"0": 1, "1": 1, "2": 6}),
        ("site == 'a', x", {"false, 0": 2, "false, 1": 2, "true, 0": 2, "true, 1": 2}),
    ],
)
def test_expression_defines_groups(by, expected):
    assert {group.name: group.n for group in sy.score(DATA, "y", "0", by=by).groups} == expected


def test_distinct_combinations_have_distinct_names():
    data = {"p": ["a, b", "a"], "q": ["c", "b, c"], "p, q": [0, 0], "y": [1, 2]}
    assert [group.name for group in sy.score(data, "y", "0", by=["p", "q"]).groups] == ['a, "b, c"', '"a, b", c']


def test_missing_input_is_missing_group():
    data = {"x": [1, None, 3], "y": [1, 2, 3]}
    with pytest.raises(sy.InputError, match="row 2"):
        sy.score(data, "y", "0", by="x > 2")
    assert sy.score(data, "y", "0", by="x > 2", missing="drop").dropped == 1


@pytest.mark.parametrize(
    ("by", "message"),
    [([], "by takes"), (3, "by takes"), (["site", "batch nr"], "Did you mean"), ("1 > 0", "no column")],
)
def test_invalid_by_is_rejected(by, message):
    with pytest.raises(sy.InputError, match=message):
        sy.score(DATA, "y", "0", by=by)


def test_grouped_fit_saves_and_inverts(tmp_path):
    sy.fit(DATA, "y ~ .", by=["site", "batch no"]).save(tmp_path / "fits.json")
    fits = sy.load(tmp_path / "fits.json")
    assert [group.params["x"] for group in fits.groups] == pytest.approx([3, 2, 4, 1])
    assert fits.fit_of(("a", 10)).params == fits.fit_of("a, 10").params
    samples = sy.invert(fits, {"site": ["b"], "batch no": [9], "y": [2]}).samples
    assert (samples[0].group, samples[0].estimate) == ("b, 9", pytest.approx(0.5))


@pytest.mark.parametrize("by", [["site", "batch no"], "(x + 1)/(x + 2)"])
def test_loaded_result_derives_column_again(tmp_path, by):
    for result in (
        sy.score(DATA, "y", np.float64(1), sy.Objective(weights="x + 1"), by=by),
        sy.compare(DATA, "y", ["x", "x + 1"], ["squared", "absolute"], by=by),
    ):
        result.save(tmp_path / "result.json")
        loaded = sy.load(tmp_path / "result.json", DATA)
        assert loaded.ledger.equals(result.ledger)
        assert result.by in loaded.ledger.columns
        assert loaded.to_text() == result.to_text()
        assert loaded._build_figures()


def test_risk_divides_error_rate_among_groups(tmp_path):
    data = {"g": ["a", "b"] * 20, "y": [0] * 40, "p": [1, 1, 0, 1] * 3 + [0] * 28}
    result = sy.risk(data, "y", ["p"], "zero_one", by="g", independent=True)
    assert result.candidates == sy.risk(data, "y", ["p"], "zero_one", independent=True).candidates
    for group, error_count in zip(result.groups, [3, 6], strict=True):
        (candidate,) = group.candidates
        assert (candidate.lower, candidate.upper) == pytest.approx(binomtest(error_count, 20).proportion_ci(0.975))
    result.save(tmp_path / "risk.json")
    loaded = sy.load(tmp_path / "risk.json")
    assert loaded.to_text() == result.to_text()
    assert "各组结果" in loaded.to_text(lang="zh")
    assert "The expected loss of p in each group" in [figure.title for figure in loaded._build_figures()]


def test_risk_groups_split_cross_validated_losses():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=60), "y": rng.normal(size=60)}
    result = sy.risk(data, "y", ["y ~ ."], by="x > 0.5")
    assert result.candidates == sy.risk(data, "y", ["y ~ ."]).candidates
    assert sum(group.n * group.candidates[0].estimate for group in result.groups) / 60 == pytest.approx(
        result.candidates[0].estimate
    )


def test_risk_reports_group_without_interval():
    data = {"g": [1] * 9 + [2], "patient": [1, 1, 2, 2, 3, 3, 4, 4, 5, 5], "loss": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]}
    result = sy.risk(data, None, None, by="g", cluster="patient")
    assert [candidate.name for candidate in result.candidates] == ["loss"]
    assert result.groups[1].problem or result.groups[1].candidates[0].upper == np.inf
    with pytest.raises(sy.InputError, match="where="):
        sy.risk(data, None, ["loss"], by="g", target={"g": {1: 0.5, 2: 0.5}})


@pytest.mark.parametrize("cluster", [["a", "b"], "a,b", "a + b", "a:b"])
def test_two_cluster_columns_are_refused_with_alternatives(cluster):
    data = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [1, 2, 4, 8]}
    with pytest.raises(sy.InputError, match="give the coarser one"):
        sy.fit(data, "y ~ 1", cluster=cluster)
    with pytest.raises(sy.InputError, match="give the coarser one"):
        sy.risk(data, "y", ["a"], cluster=cluster)


@pytest.mark.parametrize("name", ["ledger", "predict_intervals", "invert", "params"])
def test_member_of_a_single_fit_names_fit_of(name):
    fits = sy.fit({"g": ["A", "A", "B", "B"], "y": [1, 3, 5, 9]}, "y ~ 1", by="g")
    with pytest.raises(AttributeError, match=rf"fits\.fit_of\(group\)\.{name}"):
        getattr(fits, name)
    assert hasattr(fits.fit_of("A"), name)
