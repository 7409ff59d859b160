"""A fit made with `by`, as a predictor and as a candidate."""

import numpy as np
import polars as pl
import pytest

import steelyard as sy
from steelyard.estimation.prediction_table import tabulate_predictions

approx = pytest.approx


def generate_data(seed=0, row_count=120):
    rng = np.random.default_rng(seed)
    x, codes = rng.uniform(1, 3, row_count), np.arange(row_count) % 3
    y = (1 + codes) * x + rng.uniform(0, 1, row_count)
    return pl.DataFrame({"g": np.array(list("abc"))[codes], "h": np.arange(row_count) % 2, "x": x, "y": y})


@pytest.mark.parametrize(
    ("model", "objective"),
    [("y ~ x", None), ("log(y) ~ x", "absolute"), ("y = a*exp(k*x)", None), ("y ~ x + C(h)", "gamma")],
)
def test_each_row_is_predicted_by_its_group(model, objective, tmp_path):
    data, new = generate_data(), generate_data(1, 12)
    fits = sy.fit(data, model, objective, by="g")
    expected = [fits.fit_of(new["g"][index]).predict(new[index])[0] for index in range(len(new))]
    fits.save(tmp_path / "fits.json")
    assert fits.predict(new) == approx(expected)
    assert sy.load(tmp_path / "fits.json").predict(new) == approx(expected)
    comparison = sy.compare(new, "y", [tmp_path / "fits.json"], "absolute")
    assert comparison.ranking[0].value == approx(np.abs(new["y"].to_numpy() - expected).mean())


@pytest.mark.parametrize("by", ["g", ["g", "h"], "x > 2"])
@pytest.mark.usefixtures("wide_charts_only")
def test_score_of_grouped_fit_is_restored(by, tmp_path):
    data = generate_data()
    fits = sy.fit(data, "y ~ x", by=by)
    score = sy.score(data, "y", fits, by="h", exact=True)
    assert score.value == approx(sum(group.n * group.value for group in fits.groups) / len(data))
    assert float(score.exact.value) == approx(score.value)
    score.to_html(tmp_path / "score.html")
    score.save(tmp_path / "score.json")
    assert sy.load(tmp_path / "score.json", data).ledger["predicted"].to_numpy() == approx(fits.predict(data))


def test_class_probabilities():
    data = generate_data().with_columns(y=np.random.default_rng(1).integers(0, 3, 120))
    fits = sy.fit(data, "y ~ x", "log", by="g")
    assert fits.predict(data)[1::3] == approx(fits.fit_of("b").predict(data[1::3]))


def test_missing_category_fails_only_its_group():
    data = generate_data().with_columns(c=pl.Series([None, *"uv" * 59, "u"]))
    fits = sy.fit(data, "y ~ x + c", by="g")
    assert [group.status for group in fits.groups] == ["error", "optimal", "optimal"]
    with pytest.raises(sy.InputError, match="Row 4 is in the group a"):
        fits.predict(data, missing="drop")
    assert np.isfinite(fits.predict(data, where="g != 'a'")).sum() == 80


def test_predict_command_gives_each_group_its_intervals(tmp_path):
    data, new = generate_data(), generate_data(1, 6)
    fits = sy.fit(data, "y ~ x", by="g")
    fits.save(tmp_path / "fits.json")
    new.write_csv(tmp_path / "new.csv")
    (tmp_path / "task.toml").write_text('command = "predict"\nfit = "fits.json"\ndata = "new.csv"')
    result = sy.run(tmp_path / "task.toml")
    table = pl.DataFrame(list(map(list, result.rows)), schema=list(result.columns), orient="row")
    assert table["predicted"].to_numpy() == approx(fits.predict(new))
    assert table["new_upper"][1::3].to_numpy() == approx(fits.fit_of("b").predict_intervals(new[1::3])["new_upper"])


@pytest.mark.parametrize("by", ["g", ["g", "h"]])
def test_risk_refits_on_the_training_records(by, tmp_path):
    data = generate_data()
    fits = sy.fit(data, "y ~ x", by=by)
    fits.save(tmp_path / "fits.json")
    candidates = {"grouped": tmp_path / "fits.json", "interacted": "y ~ x*g" if by == "g" else "y ~ x*g*C(h)"}
    grouped, interacted = sy.risk(data, "y", candidates, folds=3, independent=True).candidates
    assert (grouped.judged, grouped.estimate) == ("cross_validated", approx(interacted.estimate))
    (held_out,) = sy.risk(generate_data(1), "y", [fits], independent=True).candidates
    assert (held_out.judged, held_out.estimate) == ("held_out", approx(sy.score(generate_data(1), "y", fits).value))


def test_risk_leaves_out_training_ids():
    data = generate_data().with_row_index("id")
    fits = sy.fit(data[:45], "y ~ x", by="g")
    assert sy.risk(data, "y", [fits], id="id", independent=True).n_judged == 75


@pytest.mark.parametrize("by", ["g", ["g", "h"]])
def test_risk_finds_the_training_records_of_some_groups(by):
    data = generate_data()
    fits = sy.fit(data, "y ~ x", by=by)
    (candidate,) = sy.risk(data, "y", [fits], where="g != 'a'", folds=3, independent=True).candidates
    assert candidate.judged == "cross_validated"
    mixed = pl.concat([data.filter(g="a"), generate_data(1).filter(g="b")])
    assert sy.risk(mixed, "y", [fits], independent=True).n_judged == 40


@pytest.mark.parametrize("model", ["y ~ x + C(h)", "y ~ x | h"])
def test_table_has_interval_columns_only_if_a_group_has_intervals(model):
    data = generate_data()
    columns = tabulate_predictions(sy.fit(data, model, by="g"), data).columns
    assert ("lower" in columns) == ("|" not in model)


@pytest.mark.parametrize(("by", "expected"), [(None, "001"), ("g", "101")])
def test_command_applies_a_saved_threshold_rule(by, expected, cli, tmp_path):
    # The midpoints are 0.55 for all the records, and 0.45 and 0.6 for the groups.
    data = {"y": [0, 0, 1, 0, 1, 1], "p": [0.1, 0.3, 0.6, 0.5, 0.9, 0.7], "g": list("aaabbb")}
    sy.optimize_threshold(data, "y", "p", "zero_one", by=by).save(tmp_path / "rule.json")
    (tmp_path / "new.csv").write_text("p,g\n0.5,a\n0.5,b\n0.95,b\n")
    assert cli("predict", "rule.json", "new.csv", "-o", "out.csv", "--save", "out.json").returncode == 0
    header, *rows = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    assert header.endswith(",decision")
    assert "".join(row[-1] for row in rows) == expected
    assert sy.load(tmp_path / "out.json").level is None
    assert "has no intervals" in cli("predict", "rule.json", "new.csv", "--level", 0.9).stderr


@pytest.mark.parametrize("by", [None, "g"])
def test_unexpected_class_in_a_separated_level_has_an_infinite_log_loss(by):
    data = {"g": ["a"] * 8, "person": list("uuvvvvvv"), "x": [0, 1, 0, 0, 0, 1, 1, 1], "y": [0, 0, 0, 0, 1, 0, 1, 1]}
    fit = sy.fit(data, "y ~ x | person", "log", by=by)
    losses = sy.score(data | {"y": [0, 1, 0, 0, 1, 0, 1, 1]}, "y", fit, "log").ledger["loss"].to_numpy()
    # The level u has the probability 0, and v has 1/3 and 2/3.
    assert losses == approx([0, np.inf, *np.log2([1.5, 1.5, 3, 3, 1.5, 1.5])])


def test_risk_prints_the_count_of_held_out_records():
    data = generate_data()
    text = str(sy.risk(data, "y", [sy.fit(data, "y ~ x", where="g == 'a'")], independent=True))
    assert "Records evaluated  80" in text


@pytest.mark.parametrize("outcome", ["log1p(y)", "expm1(y)"])
@pytest.mark.parametrize("by", [None, "g"])
def test_prediction_inverts_log1p_and_expm1(outcome, by):
    data = {"g": list("aabb"), "x": [0, 1, 0, 1], "y": [0, 3, 0, 3]}
    assert sy.fit(data, f"{outcome} ~ x", by=by).predict(data) == approx(data["y"], abs=1e-9)
