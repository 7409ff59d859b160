"""No model is evaluated on its own training records."""

import numpy as np
import polars as pl
import pytest

import steelyard as sy


def make_data(n=60, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    columns = {"id": np.arange(n) + 1000 * seed, "x": x, "y": 1 + x + rng.normal(size=n), "w": rng.uniform(1, 2, n)}
    return pl.DataFrame(columns | {"g": np.arange(n) % 10})


def get_estimates(result):
    return [candidate.estimate for candidate in result.candidates]


def compute_test_losses(data, train, test):
    slope, intercept = np.polyfit(data["x"].to_numpy()[train], data["y"].to_numpy()[train], 1)
    return ((data["y"] - slope * data["x"] - intercept).to_numpy()[test]) ** 2


def test_leave_one_out_matches_press_statistic():
    data = make_data(30)
    design = np.column_stack([np.ones(30), data["x"]])
    hat = design @ np.linalg.pinv(design)
    residuals = data["y"].to_numpy() - hat @ data["y"].to_numpy()
    result = sy.risk(data, "y", ["y ~ x"], folds=30)
    candidate, held_out = result.candidates[0], (residuals / (1 - hat.diagonal())) ** 2
    assert (candidate.training, candidate.estimate) == pytest.approx((np.mean(residuals**2), held_out.mean()))
    fixed = sy.risk({"loss": held_out}, None, None).candidates[0]
    assert (candidate.upper - candidate.estimate) / (fixed.upper - fixed.estimate) == pytest.approx(
        (1 + 30 / 29) ** 0.5
    )
    assert (result.method, result.guarantee, candidate.judged) == ("corrected_t", "approximate", "cross_validated")


def test_folds_do_not_split_clusters():
    data = make_data()
    clusters = data["g"].to_numpy()
    expected = np.mean([compute_test_losses(data, clusters != index, clusters == index) for index in range(10)])
    assert sy.risk(data, "y", ["y ~ x"], cluster="g").candidates[0].estimate == pytest.approx(expected)


def test_time_folds_train_only_on_earlier_records():
    data, rows = make_data(), np.arange(60)
    expected = np.mean(
        [compute_test_losses(data, rows < start, (rows >= start) & (rows < start + 10)) for start in (30, 40, 50)]
    )
    result = sy.risk(data.sample(fraction=1, shuffle=True, seed=0), "y", ["y ~ x", "x"], time="id", folds=3)
    assert get_estimates(result) == pytest.approx([expected, sy.score(data[30:], "y", "x").value])
    assert result.n_judged == 30


def test_panel_folds_train_on_other_clusters_at_earlier_times():
    data = make_data(120).with_columns(g=np.arange(120) % 2, t=np.arange(120) // 30)
    clusters, time = data["g"].to_numpy(), data["t"].to_numpy()
    fold_losses = [
        compute_test_losses(data, (clusters != g) & (time < t), (clusters == g) & (time == t))
        for g in (0, 1)
        for t in (2, 3)
    ]
    assert sy.risk(data, "y", ["y ~ x"], cluster="g", time="t").candidates[0].estimate == pytest.approx(
        np.mean(fold_losses)
    )


def test_folds_are_determined_by_seed():
    first, repeated, other_seed = (
        sy.risk(make_data(), "y", ["y ~ x"], seed=seed).candidates[0].estimate for seed in (1, 1, 2)
    )
    assert first == repeated != other_seed


def test_overfitted_model_ranks_below_intercept_only_model():
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(100, 60)), "y": rng.normal(size=100)}
    result = sy.risk(data, "y", {"mean": "y ~ 1", "noise": "y ~ X"})
    mean, noise = result.candidates
    assert noise.training < mean.training < mean.estimate < noise.estimate
    assert result.best_set == ["mean"]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y ~ x", {}),
        ("y = a*x + b", {"subject_to": "a <= 0.5"}),
        ("y ~ x", {"objective": sy.Objective(weights="w"), "cluster": "g"}),
    ],
)
def test_fit_is_cross_validated_on_its_training_records_in_any_order(model, options, saved, tmp_path):
    fit = sy.fit(data := make_data(), model, **options)
    fit.save(tmp_path / "fit.json")
    shuffled = data.sample(fraction=1, shuffle=True, seed=0).with_columns(extra=1)
    result = sy.risk(shuffled, "y", {"own": tmp_path / "fit.json" if saved else fit})
    candidate = result.candidates[0]
    assert candidate.judged == "cross_validated"
    assert candidate.estimate > candidate.training == pytest.approx(sy.score(data, "y", fit).value)
    assert "very records" in result.notes[0]


@pytest.mark.parametrize("weights", ["w", np.arange(1.0, 61)])
def test_training_records_are_detected_without_weights(weights):
    fit = sy.fit(data := make_data(), "y ~ x", sy.Objective(weights=weights))
    with pytest.raises(sy.InputError, match="cannot be cross-validated"):
        sy.risk(data.drop("w").reverse(), "y", [fit])


def test_fit_on_new_records_equals_fixed_predictions():
    fit, new_data = sy.fit(make_data(), "y ~ x"), make_data(seed=1)
    for options in ({}, {"id": "id"}):
        candidate, fixed = sy.risk(new_data, "y", {"fit": fit, "same": fit.predict(new_data)}, **options).candidates
        assert (candidate.judged, candidate.training) == ("held_out", fit.value)
        assert (candidate.lower, candidate.upper) == pytest.approx((fixed.lower, fixed.upper))


def test_partially_overlapping_records_are_excluded(tmp_path):
    data = make_data()
    fit = sy.fit(data[:25], "y ~ x")
    fit.save(tmp_path / "fit.json")
    expected = sy.risk(data[25:], "y", {"fit": fit, "x": "x"})
    with pytest.raises(sy.InputError, match="fitted_on"):
        sy.risk(data[10:], "y", [tmp_path / "fit.json"], id="id")
    with pytest.raises(sy.InputError, match="not what this result"):
        sy.risk(data[10:], "y", [tmp_path / "fit.json"], id="id", fitted_on=data[:24])
    for fit_or_path, options in [(fit, {}), (tmp_path / "fit.json", {"fitted_on": data[:25]})]:
        result = sy.risk(data[10:], "y", {"fit": fit_or_path, "x": "x"}, id="id", **options)
        for candidate, reference in zip(result.candidates, expected.candidates, strict=True):
            assert candidate.upper == pytest.approx(reference.upper)
        assert result.n_judged == 35
        assert "15 of these records" in result.notes[0]


@pytest.mark.parametrize("decimals", [15, 1], ids=["distinct", "repeated"])
@pytest.mark.parametrize("settings", [{}, {"weights": "w"}, {"weights": np.arange(1.0, 151)}], ids=str)
def test_slice_of_the_table_is_detected_by_its_values(settings, decimals):
    data = make_data(200).with_columns(pl.col("x", "y").round(decimals))
    fit = sy.fit(data[:150], "y ~ x", sy.Objective(**settings))
    result = sy.risk(data.sample(fraction=1, shuffle=True, seed=0), "y", [fit])
    assert result.n_judged == 50
    assert result.candidates[0].estimate == pytest.approx(
        np.mean((data[150:]["y"] - fit.predict(data[150:])).to_numpy() ** 2)
    )


def test_split_of_the_training_records_is_not_held_out():
    data = make_data()
    assert sy.risk(data[30:], "y", [sy.fit(data, "y ~ x")]).candidates[0].judged == "cross_validated"


@pytest.mark.parametrize(("training_count", "count"), [(100, 2000), (2000, 100), (100, 120)])
def test_independent_discrete_records_with_equal_values_are_held_out(training_count, count):
    rng = np.random.default_rng(0)
    training, data = ({"x": rng.integers(8, size=n), "y": rng.integers(3, size=n)} for n in (training_count, count))
    result = sy.risk(data, "y", [sy.fit(training, "y ~ x")])
    assert (result.candidates[0].judged, result.n_judged) == ("held_out", count)


@pytest.mark.parametrize("rounded_column", ["w", "x", "y"])
@pytest.mark.parametrize("seed", [0, 1])
def test_overlap_of_two_random_splits_is_left_out(rounded_column, seed):
    data = make_data(400).with_columns(pl.col(rounded_column).round(0))
    training, test = data.sample(250, seed=seed), data.sample(150, seed=seed + 2)
    fit, new = sy.fit(training, "y ~ x"), test.join(training, on="id", how="anti")
    result = sy.risk(test, "y", [fit])
    assert result.n_judged == len(new)
    assert result.candidates[0].estimate == pytest.approx(np.mean((new["y"].to_numpy() - fit.predict(new)) ** 2))


@pytest.mark.parametrize("model", ["y ~ x", "y ~ 1"])
def test_overlap_with_a_far_larger_training_table_is_left_out(model):
    data = make_data(5020)
    assert sy.risk(data[4970:], "y", [sy.fit(data[:5000], model)]).n_judged == 20


@pytest.mark.parametrize("actual", ["won", "y > 1"])
def test_overlap_with_the_records_of_a_threshold_is_left_out(actual):
    data = make_data(200).with_columns(won=1 * (pl.col("y") > 1))
    rule = sy.optimize_threshold(data[:120], actual, "x", "zero_one")
    assert sy.risk(data[70:], actual, [rule], "zero_one").n_judged == 80


def test_second_wave_of_a_panel_is_held_out_although_most_rows_repeat():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    first, second = ({"x": x, "y": 1.0 * (2 * x + rng.logistic(size=300) > 0)} for _wave in range(2))
    assert np.mean(first["y"] == second["y"]) > 0.6
    assert sy.risk(second, "y", [sy.fit(first, "y ~ x", "log")], "log").n_judged == 300


@pytest.mark.parametrize("count", [500, 1800])
@pytest.mark.parametrize("level_count", [300, 3000, 10_000])
def test_chance_repeats_of_a_noiseless_function_are_held_out(level_count, count):
    rng = np.random.default_rng(0)
    training, data = ({"x": x, "y": x**0.5} for x in (rng.integers(level_count, size=n) for n in (2000, count)))
    assert sy.risk(data, "y", [sy.fit(training, "y ~ x")]).n_judged == count


def test_zero_weight_records_are_held_out():
    data = make_data()
    fit = sy.fit(data, "y ~ x", sy.Objective(weights="id < 30"))
    expected = sy.score(data[30:], "y", fit).value
    for weights in ("id >= 30", None):
        candidate = sy.risk(data, "y", [fit], sy.Objective(weights=weights)).candidates[0]
        assert (candidate.judged, candidate.estimate) == ("held_out", pytest.approx(expected))


def test_incomplete_rows_are_dropped_for_every_candidate():
    data = make_data().with_columns(z=pl.when(pl.col("id") % 7 > 0).then("w"))
    result = sy.risk(data, "y", ["y ~ x", "y ~ z", "x"], cluster="g", missing="drop")
    expected = sy.risk(data.drop_nulls(), "y", ["y ~ x", "y ~ z", "x"], cluster="g")
    assert get_estimates(result) == pytest.approx(get_estimates(expected))
    assert result.dropped == 9


@pytest.mark.parametrize(
    "loss", ['brier(positive="up")', 'zero_one(positive="up", threshold=0.5)', 'log(positive="up")']
)
def test_classifier_is_fitted_by_log_loss(loss):
    data = make_data(200).with_columns(label=pl.when(pl.col("y") > 1).then(pl.lit("up")).otherwise(pl.lit("down")))
    result = sy.risk(data, "label", ["label ~ x", "label ~ 1"], loss)
    assert (result.best_set, result.guarantee) == (["label ~ x"], "approximate")


def test_category_missing_from_training_fold_raises_with_row():
    data = make_data().with_columns(kind=pl.Series(["singleton"] + ["a", "b"] * 29 + ["a"]))
    with pytest.raises(sy.InputError, match=r"cross-validation: .*[Rr]ow 1\b"):
        sy.risk(data, "y", ["y ~ x + C(kind)"])


@pytest.mark.parametrize("where", [None, "id >= 20"])
@pytest.mark.parametrize("source", ["table", "files"])
def test_records_that_the_where_of_a_fit_selected_are_left_out(where, source, tmp_path):
    data = table = make_data()
    if source == "files":  # the files repeat each other's row numbers
        data[:45].write_csv(tmp_path / "a.csv")
        data[45:].write_csv(tmp_path / "b.csv")
        table = tmp_path / "*.csv"
    sy.fit(table, "y ~ x", where="id < 30").save(tmp_path / "fit.json")
    result = sy.risk(table, "y", {"fit": sy.load(tmp_path / "fit.json")}, where=where, independent=True)
    assert get_estimates(result) == pytest.approx([compute_test_losses(data, slice(30), slice(30, None)).mean()])


def test_fit_to_all_records_is_cross_validated_on_a_selection():
    data = make_data()
    result = sy.risk(data, "y", {"fit": sy.fit(data, "y ~ x"), "model": "y ~ x"}, where="id >= 20")
    assert [candidate.judged for candidate in result.candidates] == ["cross_validated"] * 2
    assert get_estimates(result)[0] == pytest.approx(get_estimates(result)[1])


@pytest.mark.parametrize("by", [None, "half"])
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"objective": sy.Objective(weights=np.arange(1.0, 61))},
        {"objective": sy.Objective(sigma=np.arange(1.0, 31))},  # one entry for each selected row
        {"objective": sy.Objective(weights="w")},
        {"cluster": "g"},
    ],
)
def test_where_of_a_fit_is_matched_without_its_weights_or_clusters(options, saved, by, tmp_path):
    data = make_data().with_columns(half=pl.col("id") % 2)
    fit = sy.fit(data, "y ~ x", where="id < 30", by=by, **options)
    fit.save(tmp_path / "fit.json")
    candidates = {"fit": tmp_path / "fit.json" if saved else fit}
    for table in (data, data.drop("w", "g").reverse()):
        result = sy.risk(table, "y", candidates)
        assert (result.n_judged, *get_estimates(result)) == pytest.approx((30, sy.score(data[30:], "y", fit).value))
    assert sy.risk(data.with_columns(y=-pl.col("y")), "y", candidates).n_judged == 60


@pytest.mark.parametrize("by", [None, "half"])
@pytest.mark.parametrize("where", [None, "id < 45"])
def test_zeros_in_an_array_of_weights_are_held_out_or_refused(where, by, tmp_path):
    data = make_data().with_columns(half=pl.col("id") % 2)
    fit = sy.fit(data, "y ~ x", sy.Objective(weights=np.repeat([2.0, 0.0], 30)), where=where, by=by)
    fit.save(tmp_path / "fit.json")
    assert get_estimates(sy.risk(data, "y", [fit])) == pytest.approx([sy.score(data[30:], "y", fit).value])
    for table, candidate in [(data, tmp_path / "fit.json"), (data.reverse(), fit)]:
        with pytest.raises(sy.InputError, match="weights are needed to identify"):
            sy.risk(table, "y", [candidate])
    assert sy.risk(data.with_columns(y=-pl.col("y")), "y", [tmp_path / "fit.json"]).n_judged == 60
    if where is not None:
        assert sy.risk(data, "y", [tmp_path / "fit.json"], where="id >= 45").n_judged == 15


def test_one_group_with_unknown_zero_weights_is_refused(tmp_path):
    data = make_data().with_columns(half=pl.col("id") // 30)
    sy.fit(data, "y ~ x", sy.Objective(weights=np.repeat([1.0, 0.0], [50, 10])), by="half").save(tmp_path / "fit.json")
    with pytest.raises(sy.InputError, match="weights are needed to identify"):
        sy.risk(data, "y", [tmp_path / "fit.json"])


def test_equal_outcomes_with_other_inputs_are_held_out():
    train, test = (make_data(seed=seed).select("x", y=pl.col("id") % 2) for seed in (0, 1))
    fit = sy.fit(train, "y ~ .", sy.Objective(weights=np.arange(1.0, 61)))
    assert sy.risk(test, "y", [fit]).candidates[0].judged == "held_out"
