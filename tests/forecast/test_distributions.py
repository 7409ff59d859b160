"""Quantile, interval and ensemble forecasts, in wide and long tables."""

import json
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from scipy import integrate, stats

import steelyard as sy
from steelyard.execution import dataset

LEVELS = {0.1: "lo", 0.9: "hi"}
INTERVALS = {"y": [3, 1, 0, 5], "lo": [0, 0, 0, 6], "hi": [2, 2, 1, 4], "g": list("aabb"), "w": [1, 1, 2, 4]}
KEY = ["location", "date", "horizon"]


def compute_pinball(actual, predicted, level):
    return np.mean(np.where(actual >= predicted, level, level - 1) * (actual - predicted))


def generate_hub():
    """Return actuals with history, a hub's long file, and the same forecasts as a statsforecast table."""
    rng = np.random.default_rng(0)
    actuals = pl.DataFrame({"location": np.repeat(["01", "US"], 8), "date": [*range(8)] * 2, "y": rng.normal(size=16)})
    wide = actuals.filter(pl.col("date") >= 3).join(pl.DataFrame({"horizon": [1, 2]}), how="cross")
    parts = []
    for model in "AB":
        center = rng.normal(size=len(wide))
        columns = {f"{model}-lo-80": center - 1, model: center, f"{model}-hi-80": center + 1.5}
        wide = wide.with_columns(**columns)
        outputs = [("quantile", "0.1"), ("mean", None), ("quantile", "0.9"), ("pmf", "increase")]
        for (output_type, level), values in zip(outputs, [*columns.values(), center], strict=True):
            labels = {"model_id": model, "output_type": output_type, "output_type_id": level}
            parts.append(wide.select(*KEY, value=values, **{k: pl.lit(v, pl.String) for k, v in labels.items()}))
    return actuals, pl.concat(parts).sample(fraction=1, shuffle=True, seed=0), wide


def get_values(comparison):
    return {entry.name: entry.value for entry in comparison.ranking}


@pytest.mark.usefixtures("wide_charts_only")
def test_interval_score_coverage_and_crossing(tmp_path):
    objective = sy.Objective("interval(0.8)", weights="w", units={"y": "m", "lo": "m", "hi": "m"})
    result = sy.score(INTERVALS, "y", LEVELS, objective, by="g", exact=True)
    assert result.exact.value == Fraction(12 + 2 + 2 * 1 + 4 * 18, 8)
    assert (result.coverage, result.width, result.crossed, result.unit) == (3 / 8, -2 / 8, 1, "m")
    assert [group.coverage for group in result.groups] == pytest.approx([1 / 2, 1 / 3])
    assert "first in row 4" in str(result)
    result.to_html()
    result.save(tmp_path / "score.json")
    assert sy.load(tmp_path / "score.json", INTERVALS).ledger.equals(result.ledger)
    for function in (sy.compare, sy.risk):
        assert "crossed in 1" in str(function(INTERVALS, "y", {"A": LEVELS}, "pinball"))


def test_ensemble_crps_equals_its_energy_form():
    rng = np.random.default_rng(0)
    y, members = rng.normal(size=30), rng.normal(size=(30, 7)).round(1)
    spread = np.abs(members[:, :, None] - members[:, None, :]).mean()
    expected = np.abs(members - y[:, None]).mean() - spread / 2
    columns = {f"m{index}": values for index, values in enumerate(members.T)}
    data = {"y": y, "F": members, **columns}
    forms = {"block": "F", "array": members, "list": list(columns), "text": ", ".join(columns), "prefix": "m*"}
    comparison = sy.compare(data, "y", forms, "crps")
    assert get_values(comparison) == pytest.approx(dict.fromkeys(forms, expected))
    comparison.to_html()
    assert float(sy.score(data, "y", "F", "crps", exact=True).exact.value) == pytest.approx(expected)
    assert sy.risk(data, "y", ["F", forms["text"]], "crps").candidates[0].estimate == pytest.approx(expected)
    samples = {"id": np.arange(30).repeat(7), "y": y.repeat(7), "value": members.ravel(), "sample_id": np.arange(210)}
    assert sy.score(samples, "y", "value", "crps", key="id").value == pytest.approx(expected)


@pytest.mark.slow
def test_sorting_network_matches_numpy(monkeypatch):
    rng = np.random.default_rng(0)
    for member_count in [*range(2, 20), 31, 32, 33, 50, 127, 128]:
        data = {"y": rng.normal(size=70), "F": rng.normal(size=(70, member_count)).round(1)}
        losses = []
        for compile_threshold in (10**12, 1):
            monkeypatch.setattr(dataset, "JIT_MIN_CELLS", compile_threshold)
            losses.append(sy.score(data, "y", "F", "crps").ledger["loss"].to_numpy())
        assert losses[1] == pytest.approx(losses[0], rel=1e-12)


def test_normal_crps_equals_its_integral():
    forecast = stats.norm(1, 2)
    below = integrate.quad(lambda x: forecast.cdf(x) ** 2, -np.inf, 4)[0]
    above = integrate.quad(lambda x: forecast.sf(x) ** 2, 4, np.inf)[0]
    data = {"y": [4, 4], "mu": [100, 100], "s": [2, 0]}
    objective = sy.Objective("crps", units={"y": "m", "mu": "cm", "s": "m"})
    assert sy.score(data, "y", "normal(mu, s)", objective).ledger["loss"].to_list() == pytest.approx([below + above, 3])


@pytest.mark.parametrize(
    ("predicted", "loss", "message"),
    [
        ("lo", "pinball", "must give quantiles"),
        ({10: "lo", 90: "hi"}, "pinball", "must give quantiles"),
        (LEVELS, "interval(0.9)", "needs the levels 0.05, 0.95"),
        (LEVELS, "interval(80)", "between 0 and 1"),
        (LEVELS, "crps", "use pinball"),
        (LEVELS, "mae", "need pinball"),
        ("lo", "crps", "ensemble members"),
        ("normal(lo, lo - 1)", "crps", "Row 1 has -1"),
    ],
)
def test_invalid_forecast(predicted, loss, message):
    with pytest.raises(sy.InputError, match=message):
        sy.score(INTERVALS, "y", predicted, loss)


def test_candidates_need_equal_levels():
    with pytest.raises(sy.InputError, match="different quantile levels"):
        sy.compare(INTERVALS, "y", {"A": LEVELS, "B": {0.2: "lo", 0.8: "hi"}}, "pinball")


@pytest.mark.parametrize("loss", ["pinball", "interval(0.8)", "rmse", "quantile(0.9)"])
def test_table_layouts_agree(loss, tmp_path):
    actuals, hub, wide = generate_hub()
    y, expected = wide["y"].to_numpy(), {}
    for model in "AB":
        lower, upper = (compute_pinball(y, wide[f"{model}-{end}-80"].to_numpy(), q) for q, end in LEVELS.items())
        rmse = np.sqrt(np.mean((y - wide[model].to_numpy()) ** 2))
        expected[model] = {"pinball": (lower + upper) / 2, "rmse": rmse, "quantile(0.9)": upper}.get(
            loss, 10 * (lower + upper)
        )
        hub.filter(model_id=model).drop("model_id").write_csv(tmp_path / f"{model}.csv")
    joined = hub.join(actuals, on=["location", "date"])
    results = [
        sy.compare(actuals, "y", hub, loss, key=KEY, long="model_id", by="horizon"),
        sy.compare(actuals, "y", [tmp_path / "A.csv", tmp_path / "B.csv"], loss, key=KEY),
        sy.compare(joined, "y", "value", loss, key=KEY, long="model_id"),
    ]
    wide_result = sy.compare(wide, "y", ["A", "B"], loss)
    assert get_values(sy.compare(actuals, "y", wide, loss, key=KEY)) == pytest.approx(get_values(wide_result))
    if loss != "quantile(0.9)":  # in a wide table, a point loss scores the named column
        results.insert(0, wide_result)
    for result in results:
        assert (get_values(result), result.n) == (pytest.approx(expected), 20)
    results[-1].save(tmp_path / "saved.json")
    assert sy.load(tmp_path / "saved.json", joined).ledger.equals(results[-1].ledger)
    assert sy.score(actuals, "y", tmp_path / "A.csv", loss, key=KEY).value == pytest.approx(expected["A"])


def test_missing_forecast_is_named_or_dropped_for_all():
    actuals, hub, wide = generate_hub()
    is_record = (pl.col("location") == "US") & (pl.col("date") == 7) & (pl.col("horizon") == 2)
    hub = hub.filter(~(is_record & (pl.col("model_id") == "B")))
    options = {"key": KEY, "long": "model_id"}
    with pytest.raises(sy.InputError, match=r"location = US, date = 7, horizon = 2 .* missing from B"):
        sy.compare(actuals, "y", hub, "pinball", **options)
    result = sy.compare(actuals, "y", hub, "pinball", missing="drop", **options)
    assert get_values(result) == pytest.approx(
        get_values(sy.compare(wide.filter(~is_record), "y", ["A", "B"], "pinball"))
    )
    assert result.dropped == 1
    assert "no forecast were left out: 6" in str(result)
    for where, record_count in [("horizon == 1", 10), ("location == '01'", 10), ("y > 100 or date == 3", 4)]:
        assert sy.compare(actuals, "y", hub, "pinball", where=where, **options).n == record_count


def test_weights_follow_the_rows_of_the_actuals():
    actuals, forecasts = {"t": [1, 2, 3], "y": ["?", "2", "3"]}, {"t": [3, 2], "p": [4, 5]}
    objective = sy.Objective("absolute", weights=[9, 1, 3])
    assert sy.score(actuals, "y", forecasts, objective, key="t").value == (3 + 3) / 4


def test_fit_on_long_table(tmp_path):
    wide = generate_hub()[2]
    table = wide.unpivot(["A", "B"], index=[*KEY, "y"], variable_name="model", value_name="forecast")
    expected = sy.fit(wide, "y = w*A + (1 - w)*B")
    for long in ("model", "model:forecast"):
        fit = sy.fit(table, "y = w*A + (1 - w)*B", key=KEY, long=long)
        assert fit.params == pytest.approx(expected.params)
    fit.save(tmp_path / "fit.json")
    assert sy.verify(tmp_path / "fit.json", table).ok
    assert len(sy.load(tmp_path / "fit.json", table).ledger) == 20
    assert len(sy.fit(table, "y ~ A + B", key=KEY, long="model", by="location").groups) == 2


def test_command_line_and_task_file(cli, tmp_path):
    actuals, hub, wide = generate_hub()
    actuals.write_csv(tmp_path / "actuals.csv")
    hub.write_csv(tmp_path / "hub.csv")
    (tmp_path / "task.toml").write_text(
        'command = "compare"\ndata = "actuals.csv"\nactual = "y"\ncandidates = ["hub.csv"]\nlong = "model_id"\n'
        f'key = {json.dumps(KEY)}\n[objective]\nloss = "interval(0.8)"\n'
    )
    expected = sy.compare(wide, "y", ["A", "B"], "interval(0.8)").ranking[0]
    winner = json.loads(cli("run", "task.toml", "--json").stdout)["ranking"][0]
    assert (winner["value"], winner["coverage"]) == pytest.approx((expected.value, expected.coverage))
    hub.filter(model_id=expected.name).write_csv(tmp_path / "one.csv")
    keys = [f"--key={name}" for name in KEY]
    process = cli("score", "actuals.csv", "y", "one.csv", *keys, "--loss", "interval(0.8)", "--json")
    assert json.loads(process.stdout)["value"] == pytest.approx(expected.value)
