"""`risk` end to end: candidates, best sets, invariances, input errors and the command line."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from scipy import stats

import steelyard as sy


def make_forecasts(n=300, seed=0):
    rng = np.random.default_rng(seed)
    y, common_error = rng.normal(10, 2, n), rng.normal(0, 1, n)
    errors = {
        "a": common_error,
        "b": common_error + rng.normal(0, 0.05, n),
        "c": 1.3 * common_error + rng.normal(0, 0.1, n),
    }
    columns = {"y": y, "w": rng.uniform(0.5, 2, n), "g": np.arange(n) % 30, "t": np.arange(n) // 5}
    return columns | {name: y + error for name, error in errors.items()}


def extract_intervals(result):
    intervals = [*result.candidates, *result.differences]
    return np.array([[interval.estimate, interval.lower, interval.upper] for interval in intervals])


DESIGNS = [{}, {"cluster": "g"}, {"time": "t"}, {"cluster": "g", "time": "t"}]


@pytest.mark.parametrize("method", [None, "mcs", "mcs_max"])
def test_paired_test_excludes_candidate_with_overlapping_interval(method):
    result = sy.risk(make_forecasts(), "y", ["a", "b", "c"], "absolute", method=method, level=0.999)
    assert result.best_set == ["a", "b"]
    assert result.candidates[2].lower < result.candidates[0].upper


def test_difference_interval_matches_paired_t_interval():
    rng = np.random.default_rng(0)
    deviations = rng.uniform(0, 1, 50)
    differences = 0.2 + np.concatenate([deviations, -deviations])  # symmetric, so there is no skewness correction
    baseline = rng.uniform(5, 9, 100)
    interval = sy.risk({"a": baseline, "b": baseline + differences}, None, None, independent=True).differences[0]
    assert (interval.name, interval.against) == ("b", "a")
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert (interval.lower, interval.upper) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("method", ["mcs", "mcs_max"])
def test_model_confidence_set_of_two_matches_paired_t_test(method):
    losses = np.random.default_rng(3).normal([[5], [5.3]], 1, (2, 30))
    result = sy.risk({"L": losses.T}, None, "L", method=method)
    p_value = min(candidate.p_value for candidate in result.candidates)
    assert p_value == pytest.approx(stats.ttest_rel(*losses).pvalue, abs=0.02)


def test_range_statistic_matches_studentized_range_distribution():
    rng = np.random.default_rng(0)
    noise = np.linalg.qr(np.column_stack([np.ones(4000), rng.normal(size=(4000, 4))]))[0][:, 1:] * 4000**0.5
    losses = 9 + noise + np.array([0, 1, 2, 3.2]) / 4000**0.5
    p_value = sy.risk({"L": losses}, None, "L", method="mcs").candidates[3].p_value
    assert p_value == pytest.approx(stats.studentized_range.sf(3.2, 4, 3999), abs=0.015)


@pytest.mark.parametrize("method", [None, "clopper_pearson", "hoeffding", "empirical_bernstein", "chebyshev"])
def test_exclusion_requires_many_discordant_records(method):
    rows = np.arange(2000)
    data = {"y": 0 * rows, "a": 0 * rows, "b": 1 * (rows < 4), "c": 1 * (rows < 1500)}
    result = sy.risk(data, "y", ["a", "b", "c"], "zero_one", method=method, independent=True)
    assert result.best_set == ["a", "b"]
    assert result.best_set_guarantee == ("finite_sample" if method else "approximate")
    assert result.differences[1].lower < 0.75 < result.differences[1].upper


@pytest.mark.parametrize("method", [None, "mcs", "mcs_max"])
@pytest.mark.parametrize("design", DESIGNS)
def test_candidates_equal_up_to_rounding_stay_in_best_set(method, design):
    result = sy.risk(make_forecasts(), "y", ["a", "a*1", "(a/3 + 0.1)*3 - 0.3"], method=method, **design)
    assert len(result.best_set) == 3


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_result_is_invariant_to_scale_and_row_order(design, scale):
    data, order = make_forecasts(), np.random.default_rng(1).permutation(300)
    original = sy.risk(data, "y", ["a", "b", "c"], sy.Objective(weights="w"), **design)
    transformed_data = {name: values[order] * (scale if name in "yabcw" else 1) for name, values in data.items()}
    transformed = sy.risk(transformed_data, "y", ["a", "b", "c"], sy.Objective(weights="w"), **design)
    assert extract_intervals(transformed) / scale**2 == pytest.approx(extract_intervals(original), rel=1e-6)
    assert np.isfinite(extract_intervals(original)).all()
    assert transformed.best_set == original.best_set


@pytest.mark.parametrize("design", DESIGNS)
def test_streamed_file_on_executor_matches_in_memory(design, tmp_path):
    data = make_forecasts(70_000)
    pl.DataFrame(data).write_parquet(tmp_path / "data.parquet", row_group_size=9000)
    with ThreadPoolExecutor(2) as executor:
        streamed = sy.risk(tmp_path / "data.parquet", "y", ["a", "b", "c"], executor=executor, **design)
    assert extract_intervals(streamed) == pytest.approx(
        extract_intervals(sy.risk(data, "y", ["a", "b", "c"], **design)), rel=1e-7
    )


def test_row_order_spans_several_files(tmp_path):
    table = pl.DataFrame(make_forecasts())
    for index in range(3):
        table[100 * index : 100 * index + 100].write_csv(tmp_path / f"part{index}.csv")
    result = sy.risk(tmp_path / "part*.csv", "y", ["a"], time="row")
    assert result.periods == 300
    assert extract_intervals(result) == pytest.approx(extract_intervals(sy.risk(table, "y", ["a"], time="row")))


@pytest.mark.parametrize("weight_kind", [None, "precision", "frequency", "preference", "sampling"])
@pytest.mark.parametrize(
    "loss",
    [
        *("squared", "absolute", "quantile(0.9)", "expectile(0.3)", "huber(1)", "absolute_percentage", "poisson"),
        *("gamma", "log", "brier", "zero_one(threshold=0.5)", "cost(fp=1, fn=5, threshold=0.2)", "predicted - actual"),
    ],
)
def test_interval_contains_score_for_every_loss_and_weight_kind(loss, weight_kind):
    rng = np.random.default_rng(0)
    probability = rng.uniform(0.1, 0.9, 200)
    is_classification = loss.startswith(("log", "brier", "zero", "cost"))
    y = 1.0 * (rng.random(200) < probability) if is_classification else probability * rng.uniform(0.5, 1.5, 200)
    data = {"y": y, "p": probability, "w": rng.integers(1, 4, 200)}
    objective = sy.Objective(loss, None if weight_kind is None else "w", weight_kind)
    candidate = sy.risk(data, "y", ["p", "0.5"], objective).candidates[0]
    assert candidate.estimate == pytest.approx(sy.score(data, "y", "p", objective).value)
    assert -math.inf < candidate.lower < candidate.estimate < candidate.upper < math.inf


def test_root_mean_takes_square_root_of_limits():
    data, units = make_forecasts(), {"y": "cm", "a": "cm"}
    root = sy.risk(data, "y", ["a"], sy.Objective(aggregate="root_mean", units=units))
    assert extract_intervals(root) ** 2 == pytest.approx(extract_intervals(sy.risk(data, "y", ["a"])))
    assert root.unit == "cm"


@pytest.mark.parametrize("method", [None, "mcs", "all"])
@pytest.mark.parametrize("names", [["sure"], ["sure", "sure*1"], ["sure", "0.5", "0.4"]])
def test_infinite_loss_gives_infinite_risk_and_names_its_row(names, method, tmp_path):
    data = {"y": [0, 1] * 15, "sure": [0.5] * 29 + [0]}
    result = sy.risk(data, "y", names, "log", method=method)
    assert result.candidates[0].lower == math.inf
    assert "row 30" in result.candidates[0].reason
    assert ("sure" in result.best_set) == (len(names) < 3)
    result.save(tmp_path / "risk.json")
    assert sy.load(tmp_path / "risk.json").to_text() == result.to_text()


def test_correlated_rows_require_a_dependence_argument():
    data = {"m": np.repeat(np.random.default_rng(0).exponential(size=40), 5), "g": np.arange(200) // 5}
    with pytest.raises(sy.InputError, match=r"time=.*cluster=.*independent=True"):
        sy.risk(data, None, ["m"])
    naive = sy.risk(data, None, ["m"], independent=True).candidates[0]
    clustered = sy.risk(data, None, ["m"], cluster="g").candidates[0]
    assert clustered.upper - clustered.lower > 2 * (naive.upper - naive.lower)


def test_runs_test_rarely_rejects_independent_rows():
    rng, rejection_count = np.random.default_rng(0), 0
    for n in [20, 200, 2000] * 40:
        data = {
            "rare": 1.0 * (rng.random(n) < 0.01),
            "heavy_tailed": rng.standard_cauchy(n) ** 2,
            "uniform": rng.random(n),
        }
        try:
            sy.risk(data, None, None)
        except sy.InputError:
            rejection_count += 1
    assert rejection_count <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": sy.Objective(aggregate="sum")}, "per record"),
        ({"objective": sy.Objective(aggregate="max")}, "per record"),
        ({"objective": sy.Objective(weights="w", weight_kind="frequency")}, "row 1 is not a whole number"),
        ({"level": 95}, "between 0 and 1"),
        ({"method": "hoefding"}, "hoeffding"),
        ({"method": "hoeffding"}, "loss_range"),
        ({"method": "chebyshev"}, "variance="),
        ({"method": "gaffke", "loss_range": (0, 99), "cluster": "g"}, "independent records"),
        ({"method": "hoeffding", "loss_range": (0, 99), "time": "t"}, "independent records"),
        ({"method": "clopper_pearson", "loss_range": (0, 99)}, "one end"),
        ({"variance": 1}, "chebyshev"),
        ({"variance": -1, "method": "chebyshev"}, "above 0"),
        ({"loss_range": (1, 0)}, "minimum and maximum"),
        ({"loss_range": 5}, "minimum and maximum"),
        ({"cluster": "gg"}, "no column gg"),
        ({"time": "word"}, "'soon' in row 1"),
        ({"cluster": "g", "independent": True}, "one or the other"),
        ({"folds": 1}, "folds"),
        ({"seed": -1}, "seed"),
        ({"clusters": "g"}, "no option clusters"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.risk(make_forecasts() | {"word": ["soon"] * 300}, "y", ["a"], **options)


def test_result_round_trips_through_json_and_pickle(tmp_path):
    result = sy.risk(make_forecasts(), "y", ["a", "c"], loss_range=(0, 99), method="all")
    result.save(tmp_path / "risk.json")
    assert sy.load(tmp_path / "risk.json").to_dict() == pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert "Hoeffding" in result.to_text()


def test_value_at_risk_models_match_published_results(reference):
    published = json.loads((reference / "predictions/published.json").read_text())["mcs_mean_loss"]
    path = reference / published["file"]
    with pytest.raises(sy.InputError, match="neighbouring rows"):
        sy.risk(path, None, None)
    result = sy.risk(path, None, None, time="row")
    means = {candidate.name: candidate.estimate for candidate in result.candidates}
    for name, entry in published["published"].items():
        assert means[name] == pytest.approx(float(entry["score"]), abs=5e-11)
    assert len(means) == 40 > len(result.best_set)
    assert result.leader == min(published["published"], key=means.get) in result.best_set
    confidence_set = sy.risk(path, None, None, time="row", method="mcs_max", level=0.8).best_set
    assert set(published["published"]) <= set(confidence_set)


def test_command_line_matches_python(cli, tmp_path):
    data = make_forecasts() | {"region": ["north", "south"] * 150}
    pl.DataFrame(data).write_csv(tmp_path / "data.csv")
    names = ["a", "near = b", "y = k*c + m", "wide = y ~ a + c"]
    process = cli(
        "risk", "data.csv", "y", *names, "--target", "region=north: 0.7, south: 0.3", "--cluster", "g", "--json"
    )
    expected = sy.risk(
        tmp_path / "data.csv",
        "y",
        {"a": "a", "near": "b", "y = k*c + m": "y = k*c + m", "wide": "y ~ a + c"},
        target={"region": {"north": 0.7, "south": 0.3}},
        cluster="g",
    )
    assert json.loads(process.stdout) == expected.to_dict()
    failed = cli("risk", "data.csv", "--losses", "w", "--loss-range", "0,1")
    assert (failed.returncode, failed.stdout) == (2, "")
    assert "outside its range" in failed.stderr


def test_predictions_from_another_table_are_joined_by_key():
    data = make_forecasts() | {"id": np.arange(300)}
    predictions = {"id": data["id"][::-1], "p": data["a"][::-1]}
    result = sy.risk({"id": data["id"], "y": data["y"]}, "y", {"a": predictions}, key="id")
    assert extract_intervals(result) == pytest.approx(extract_intervals(sy.risk(data, "y", ["a"])))


def test_task_resolves_target_relative_to_task_file(tmp_path):
    pl.DataFrame(make_forecasts()).write_csv(tmp_path / "data.csv")
    (tmp_path / "target.csv").write_text("g\n1\n1\n2\n")
    (tmp_path / "task.toml").write_text(
        'command = "risk"\ndata = "data.csv"\nactual = "y"\ncandidates = ["a"]\n'
        'target = "target.csv"\nloss_range = [0, 99]'
    )
    result = sy.run(tmp_path / "task.toml")
    assert (result.n_judged, result.loss_range) == (20, [0, 99])
    with pytest.raises(sy.InputError):
        result.save(tmp_path / "target.csv")
