"""Named metrics. Expected values come from their definitions, written with plain loops."""

import json
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest

import steelyard as sy
from steelyard.data import table as table_module
from steelyard.data.readers.typed.arrays import convert_column
from steelyard.data.readers.typed.column import format_cells
from steelyard.objective import series_weights, training_scales

POINTS = {"y": [0, 10, 4], "p": [5, 9, 4], "q": [0, 7, 8], "g": ["a", "b", "b"], "w": [1, 2, 3]}
SERIES = {"series": "id", "time": "t"}


def generate_series(series_count=12, seed=0):
    """Return training and test tables whose series differ in scale, length and horizon."""
    rng = np.random.default_rng(seed)
    train_parts, test_parts = [], []
    for index in range(series_count):
        length, horizon = int(rng.integers(10, 30)), rng.integers(2, 7)
        y = 10.0 ** rng.integers(-2, 4) * rng.gamma(4, size=length + horizon)
        frame = pl.DataFrame({"id": f"s{index}", "t": np.arange(len(y)), "y": y})
        forecasts = {name: y[length:] * rng.normal(1, 0.3, horizon) for name in "AB"}
        train_parts.append(frame[:length])
        test_parts.append(frame[length:].with_columns(**forecasts, region=index % 2, late=np.arange(horizon) > 1))
    return pl.concat(train_parts), pl.concat(test_parts)


def compute_scaled_error(train, test, column, lag, power):
    ratios = []
    for (name,), rows in test.group_by("id"):
        history = train.filter(id=name).sort("t")["y"].to_numpy()
        errors = np.abs((rows["y"] - rows[column]).to_numpy())
        ratios.append(
            (np.mean(errors**power) / np.mean(np.abs(history[lag:] - history[:-lag]) ** power)) ** (1 / power)
        )
    return np.mean(ratios)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("sse", 26),
        ("mse", 26 / 3),
        ("RMSE", math.sqrt(26 / 3)),
        ("mae", 2),
        ("smape", (2 + 2 / 19) / 3),
        ("smape(1)", (1 + 1 / 19) / 3),
        ("wape", 6 / 14),
    ],
)
def test_point_metrics(metric, expected):
    result = sy.score(POINTS, "y", "p", metric)
    assert result.value == pytest.approx(expected)
    assert result.objective.text.startswith(metric.lower().removesuffix("(1)"))
    assert sy.compare(POINTS, "y", ["p"], metric).ranking[0].value == pytest.approx(expected)


@pytest.mark.parametrize(("case_name", "metric"), [("solar_flares_log_loss", "log_loss"), ("inflation_mse", "mse")])
def test_published_scores(case_name, metric, reference):
    case = json.loads((reference / "predictions" / "published.json").read_text("utf-8"))[case_name]
    result = sy.compare(reference / case["file"], case["model"]["outcome"], case["model"]["forecasts"], metric)
    for entry in result.ranking:
        assert entry.value == pytest.approx(float(case["published"][entry.name]["score"]), abs=5e-4)


def test_fit_each_scores_under_a_ratio():
    assert "wape" in str(sy.fit_each(POINTS, "y = m", ["wape", "mae"]))


@pytest.mark.parametrize("function", [sy.compare, sy.risk])
def test_ratio_needs_an_outcome(function):
    with pytest.raises(sy.InputError, match="outcome"):
        function(POINTS, None, ["p", "q"], "wape")


def test_zero_actuals():
    assert sy.score(POINTS, "y", "q", "smape", exact=True).exact.value == (Fraction(6, 17) + Fraction(8, 12)) / 3
    assert [group.value for group in sy.score(POINTS, "y", "p", "wape", by="g").groups] == [
        math.inf,
        pytest.approx(1 / 14),
    ]
    sy.compare(POINTS, "y", ["p", "q"], "wape", by="g").to_html()
    with pytest.raises(sy.InputError, match="Row 1 has 0"):
        sy.score(POINTS, "y", "p", "mape")
    with pytest.raises(sy.InputError, match="no denominator"):
        sy.score(POINTS, "0*y", "p", "wape")


def test_metric_fixes_its_aggregate():
    with pytest.raises(sy.InputError, match="Use mse"):
        sy.risk(POINTS, "y", ["p"], "sse")
    assert sy.Objective("rmse").replace(loss="mae").aggregate == "mean"
    for loss, aggregate in [("mae", "max"), ("absolute", "ratio")]:
        with pytest.raises(sy.InputError, match="aggregate"):
            sy.Objective(loss, aggregate=aggregate)


def test_log_loss_is_clipped_only_on_request():
    data = {"y": [0, 1], "p": [0.5, 0.0], "q": [0.5, 1.0]}
    for result in (
        sy.score(data, "y", "p", "log_loss"),
        sy.compare(data, "y", ["p", "q"], "log"),
        sy.risk(data, "y", ["p"], "log"),
    ):
        assert "clip=" in str(result)
    for predicted in ("p", {0: "q", 1: "p"}):
        assert sy.score(data, "y", predicted, "log_loss(clip=1e-15)").value == pytest.approx(-math.log(0.5e-15) / 2)
    assert sy.score(data, "y", "p", "log(clip=0.25)").value == pytest.approx(1.5)


def test_wape_with_weights_units_and_flips():
    objective = sy.Objective("wape", weights="w", units={"y": "kg", "p": "kg"})
    result = sy.score(POINTS, "y", "p", objective, exact=True)
    assert (result.exact.value, result.unit, result.objective.denominator) == (Fraction(7, 32), None, 32)
    assert float(sum(map(Fraction, result.ledger["contribution"]))) == pytest.approx(7 / 32)
    comparison = sy.compare(POINTS, "y", ["p", "q"], "wape", vary="y > 0", exact=True)
    assert comparison.flips[0].exact == Fraction(5, 6)  # 5 + t = 7t
    assert list(comparison.varied[0].denominator) == [0, 14]
    comparison.to_html()


def test_wape_fit(tmp_path):
    fit = sy.fit(POINTS, "y = m", "wape", exact=True)
    assert (fit.status, fit.exact.value) == ("optimal", Fraction(10, 14))
    for index, result in enumerate([fit, sy.fit(POINTS, "y = m", "wape")]):
        result.save(tmp_path / f"{index}.json")
        assert result.value == pytest.approx(10 / 14)
        assert sy.verify(tmp_path / f"{index}.json", POINTS).ok
    groups = sy.fit({"y": [1, 3, 10, 14], "g": list("aabb")}, "y = m", "wape", by="g")
    assert [group.value for group in groups.groups] == pytest.approx([2 / 4, 4 / 24])


def test_wape_interval_accounts_for_its_denominator():
    """The errors are nearly proportional to the outcomes, so their ratio varies far less than their mean."""
    rng = np.random.default_rng(0)
    y = rng.gamma(2, size=2000) * (rng.random(2000) < 0.7)
    errors = y * rng.uniform(0.18, 0.22, 2000)
    (candidate,) = sy.risk({"y": y, "p": y + errors}, "y", ["p"], "wape").candidates
    ratio = errors.sum() / y.sum()
    stderr = np.std(errors - ratio * y, ddof=1) / y.mean() / math.sqrt(2000)
    assert candidate.estimate == pytest.approx(ratio)
    assert (candidate.upper - candidate.lower) / 2 == pytest.approx(1.96 * stderr, rel=0.2)


@pytest.mark.parametrize(("metric", "lag", "power"), [("mase(7)", 7, 1), ("rmsse(3)", 3, 2)])
def test_scaled_errors_overall_and_by_group(metric, lag, power, tmp_path):
    train, test = generate_series(30)
    overall = compute_scaled_error(train, test, "A", lag, power)
    by_group = [compute_scaled_error(train, test.filter(late=late), "A", lag, power) for late in (False, True)]
    for shuffle in (False, True):
        options = {**SERIES, "train": train.sample(fraction=1, shuffle=shuffle, seed=1), "by": "late"}
        rows = test.sample(fraction=1, shuffle=shuffle, seed=1)
        result = sy.score(rows, "y", "A", metric, **options)
        assert [result.value, *(group.value for group in result.groups)] == pytest.approx([overall, *by_group])
    comparison = sy.compare(test, "y", ["A", "B"], [metric, "mae"], **options)
    assert [group.values["A"] for group in comparison.groups] == pytest.approx(by_group)
    winner, rival = comparison.ranking
    assert sum(group.gaps[rival.name] for group in comparison.groups) == pytest.approx(rival.value - winner.value)
    risk = sy.risk(test, "y", ["A", "B"], metric, **options)
    assert [part.candidates[0].estimate for part in (risk, *risk.groups)] == pytest.approx([overall, *by_group])
    assert risk.candidates[0].lower < overall < risk.candidates[0].upper < math.inf

    for saved in (result, comparison):
        saved.save(tmp_path / f"{saved.kind}.json")
        ledger = sy.load(tmp_path / f"{saved.kind}.json", data=test).ledger  # needs no training data
        assert ledger["contribution"].sum() == pytest.approx(saved.ledger["contribution"].sum())


@pytest.mark.parametrize("block_rows", [4, 64])
def test_scales_do_not_depend_on_blocks(block_rows, monkeypatch):
    monkeypatch.setattr(table_module, "_MAX_BLOCK_ROWS", block_rows)
    train, test = generate_series()
    result = sy.score(test, "y", "A", "mase(7)", train=train, **SERIES)
    assert result.value == pytest.approx(compute_scaled_error(train, test, "A", 7, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "power"), [("mase(7)", 1), ("rmsse(7)", 2)])
@pytest.mark.parametrize("has_integer_ids", [False, True])
def test_kernel_matches_definition(metric, power, has_integer_ids, monkeypatch):
    monkeypatch.setattr(training_scales, "_MIN_KERNEL_ROWS", 2)
    monkeypatch.setattr(training_scales, "_ROWS_PER_BATCH", 16)
    train, test = generate_series()
    if has_integer_ids:
        train, test = (table.with_columns(pl.col("id").str.slice(1).cast(int)) for table in (train, test))
    expected = pytest.approx(compute_scaled_error(train, test, "A", 7, power))
    with monkeypatch.context() as patch:
        patch.delattr(training_scales, "_sort_rows")
        assert sy.score(test, "y", "A", metric, train=train, **SERIES).value == expected
        shuffled = train.sample(fraction=1, shuffle=True, seed=0)
        for unsorted in (train.reverse(), train.sort("t"), pl.concat([train[9:], train[:9]]), shuffled):
            assert sy.score(test, "y", "A", metric, train=unsorted, **SERIES).value == expected
    for invalid, message in [
        (pl.concat([train[:5], train[6:]]), "missing period"),
        (
            pl.concat([train[:5], train[4:5], train[6:]]),
            "two rows for one time",
        ),  # the first and last times fit the count
        (train.with_columns(pl.when(pl.int_range(pl.len()) != 5).then("t")), "missing period"),
    ]:
        for rows in (invalid, invalid.reverse()):
            with pytest.raises(sy.InputError, match=message):
                sy.score(test, "y", "A", metric, train=rows, **SERIES)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["D", "M", "ns"])
def test_kernel_finds_scored_periods_among_timestamps(unit, monkeypatch):
    """The scale is that of the first three periods, 1, so the error of 2 is not scaled by the later jump."""
    monkeypatch.setattr(training_scales, "_MIN_KERNEL_ROWS", 2)
    times = np.arange("2020-01", "2020-05", dtype="M8[M]").astype(f"M8[{unit}]")
    train = {"id": ["a"] * 4, "t": times[::-1], "y": [50.0, 3, 2, 1]}
    test = {"id": ["a"], "t": times[3:], "y": [50.0], "A": [52.0]}
    assert sy.score(test, "y", "A", "mase(1)", train=train, **SERIES).value == pytest.approx(2)


@pytest.mark.parametrize("key_limit", [50, 2**64])  # Small keys differ only in their low bits.
def test_cell_keys_are_factorized_as_by_unique(key_limit):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(key_limit, size=40, dtype=np.uint64), 300)
    expected = np.unique(keys, return_index=True, return_inverse=True)
    assert all(map(np.array_equal, series_weights._factorize_keys(keys), expected, strict=True))


@pytest.mark.parametrize("library", ["polars", "str", "string", "string[python]"])
@pytest.mark.parametrize("order", ["runs", "periodic", "nearly periodic", "shuffled"])
def test_repeated_text_keeps_every_label(library, order):
    labels = np.array(["b", "a", None, "c", "a"], object)
    cells = labels.repeat(14_000) if order == "runs" else np.tile(labels, 14_001)[:-2]
    if order == "nearly periodic":
        cells[-1] = "d"
    elif order == "shuffled":
        np.random.default_rng(0).shuffle(cells[1:])
    series = (
        pl.Series(cells.tolist()) if library == "polars" else pd.Series(cells, np.arange(len(cells))[::-1], library)
    )
    assert format_cells(convert_column("id", series)) == [cell or "" for cell in cells]


@pytest.mark.parametrize("dtype", ["int64", "float64", "M8[D]"])
def test_labels_in_long_runs(dtype):
    groups = np.array([7, 3, 7, 5]).astype(dtype).repeat([900, 800, 700, 600])
    result = sy.score({"y": np.zeros(3000), "g": groups}, "y", "1", by="g")
    assert [group.n for group in result.groups] == [800, 600, 1600]


@pytest.mark.parametrize("metric", ["mase(1)", "rmsse(1)"])
def test_flip_agrees_with_weights(metric):
    train, test = generate_series()
    test = test.with_columns(A=pl.when(region=0).then("y").otherwise("A"), B=pl.when(region=1).then("y").otherwise("B"))
    (flip,) = sy.compare(test, "y", ["A", "B"], metric, vary="region == 1", train=train, **SERIES).flips
    objective = sy.Objective(metric, weights=f"where(region == 1, {flip.at}, 1)")
    first, second = sy.compare(test, "y", ["A", "B"], objective, train=train, **SERIES).ranking
    assert first.value == pytest.approx(second.value)


def test_rmsse_refuses_analyses_that_split_series():
    train, test = generate_series()
    result = sy.compare(test, "y", ["A", "B"], "rmsse", vary="late", train=train, **SERIES)
    assert result.flips is None
    assert result.robustness is None
    assert "whole series" in result.reasons["flips"]
    with pytest.raises(sy.InputError, match="whole series"):
        sy.risk(test, "y", ["A"], "rmsse", cluster="late", train=train, **SERIES)
    with pytest.raises(sy.InputError, match="Fit squared"):
        sy.fit(test, "y ~ A", "rmsse", train=train, **SERIES)


@pytest.mark.parametrize("by", ["id", "region", "late"])
@pytest.mark.parametrize("is_spilled", [False, True])
def test_mase_fit_by_group_equals_the_fit_to_each_group(by, is_spilled, tmp_path, monkeypatch):
    if is_spilled:
        monkeypatch.setattr("steelyard.estimation.by_group._MAX_IN_MEMORY_CELLS", 0)
    train, test = generate_series()
    test, model = test.with_columns(pl.col(by).cast(str)), "y = w*A + (1 - w)*B"
    fits = sy.fit(test, model, "mase(1)", by=by, train=train, **SERIES)
    fits.save(tmp_path / "fits.json")
    for group in sy.load(tmp_path / "fits.json").groups:
        rows = test.filter(pl.col(by) == group.name)
        blend = rows.with_columns(blend=group.params["w"] * pl.col("A") + (1 - group.params["w"]) * pl.col("B"))
        assert group.status == "optimal"
        assert group.value == pytest.approx(compute_scaled_error(train, blend, "blend", 1, 1))
        assert group.value == pytest.approx(sy.fit(rows, model, "mase(1)", train=train, **SERIES).value)
    assert sy.verify(group.fit, rows).ok


@pytest.mark.parametrize("by", [None, "region", "late"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_risk_refits_a_mase_fit_only_on_its_own_records(by, is_loaded, tmp_path):
    train, test = generate_series(40)
    fit = sy.fit(test, "y = w*A + (1 - w)*B", "mase(1)", by=by, train=train, **SERIES)
    if is_loaded:
        fit.save(tmp_path / "fit.json")
        fit = sy.load(tmp_path / "fit.json")
    for data, expected in [(test, "cross_validated"), (test.with_columns(pl.col("y") * 1.1), "held_out")]:
        assert sy.risk(data, "y", {"fit": fit}, "mase(1)", train=train, **SERIES).candidates[0].judged == expected


def test_mase_fit(tmp_path):
    train, test = generate_series()
    fit = sy.fit(test, "y = w*A + (1 - w)*B", "mase(1)", train=train, **SERIES)
    blends = test.select("id", "y", **{str(w): w * pl.col("A") + (1 - w) * pl.col("B") for w in (0.4, fit.params["w"])})
    rival, optimum = (compute_scaled_error(train, blends, name, 1, 1) for name in blends.columns[2:])
    assert fit.status == "optimal"
    assert fit.value == pytest.approx(optimum)
    assert optimum < rival
    fit.save(tmp_path / "fit.json")
    assert sy.verify(tmp_path / "fit.json", test).ok
    assert sy.load(tmp_path / "fit.json", data=test).ledger["contribution"].sum() == pytest.approx(optimum)


@pytest.mark.parametrize(
    ("times", "outcomes", "message"),
    [
        ([1, 2, 3], [5, 5, 5], "scale is 0"),
        ([1, 2, 4], [5, 6, 7], "missing period"),
        ([1, 2, 3], [5, None, 7], "missing period"),
        ([1], [5], "at least 2 rows"),
        ([], [], "at least 2 rows"),
    ],
)
def test_series_without_scale_is_named_or_dropped(times, outcomes, message):
    train = {"id": ["good"] * 3 + ["bad"] * len(times), "t": [1, 2, 3, *times], "y": [1, 2, 3, *outcomes]}
    test = {"id": ["good", "good", "bad"], "y": [4, 5, 7], "p": [6, None, 7]}
    with pytest.raises(sy.InputError, match=f"Series bad: .*{message}"):
        sy.score(test, "y", "0", "mase(1)", train=train, **SERIES)
    result = sy.score(test, "y", "p", "mase(1)", train=train, missing="drop", **SERIES)
    assert (result.value, result.dropped) == (2, 2)
    assert "Series bad" in str(result)


@pytest.mark.parametrize(
    "times",
    [
        np.arange("2024-01", "2024-07", dtype="M8[M]").astype("M8[D]"),
        np.arange("2024-01", "2024-07", dtype="M8[M]").astype(str),
        pd.period_range("2024-01", periods=6, freq="M"),
        np.busday_offset("2024-01-03", np.arange(6)),
        np.arange("2024-01-01T00", "2024-01-01T06", dtype="M8[h]").astype("M8[s]"),
    ],
)
def test_calendar_periods(times):
    train = {"ds": times, "y": [0, 2, 4, 6, 8, 10]}
    assert sy.score({"y": [12], "p": [13]}, "y", "p", "mase", train=train).value == 0.5
    with pytest.raises(sy.InputError, match="missing period"):
        sy.score({"y": [12], "p": [13]}, "y", "p", "mase", train={k: np.delete(v, 1) for k, v in train.items()})


def test_each_cutoff_has_its_own_scale():
    history = {"unique_id": ["a"] * 5, "ds": [1, 2, 3, 4, 5], "y": [0, 1, 2, 6, 9]}
    folds = {"unique_id": ["a"] * 3, "ds": [4, 5, 5], "cutoff": [3, 3, 4], "y": [6, 9, 9], "M": [2, 2, 6]}
    result = sy.score(folds, "y", "M", "mase(1)", train=history)
    assert result.value == pytest.approx((5.5 / 1 + 3 / 2) / 2)
    assert result.objective.series.scales == {"a, 3": 1, "a, 4": 2}
    assert sy.score(folds, "y", "M", "mase(1)", train=history, time="row").value == result.value


@pytest.mark.parametrize(("metric", "power"), [("mase(2)", 1), ("rmsse(2)", 2)])
def test_scored_periods_do_not_enter_scales(metric, power):
    train, test = generate_series()
    expected = pytest.approx(compute_scaled_error(train, test, "A", 2, power))
    history = pl.concat([train, test], how="diagonal").sample(fraction=1, shuffle=True, seed=0)
    result = sy.score(test.reverse(), "y", "A", metric, train=history, by="late", **SERIES)
    assert result.value == expected
    assert result.groups == sy.score(test.reverse(), "y", "A", metric, train=train, by="late", **SERIES).groups
    assert "before the series' first scored period" in result.to_text()
    assert sy.score(history, "y", "A", metric, train=history, missing="drop", **SERIES).value == expected
    assert sy.score(history, "y", "A", metric, train=history, where="region >= 0", **SERIES).value == expected
    dated_history, dated_test = (
        table.sort("t").with_columns(ds=pl.col("t").cast(pl.Date)) for table in (history, test)
    )
    assert sy.score(dated_test, "y", "A", metric, train=dated_history, series="id", time="row").value == expected


@pytest.mark.parametrize("column", ["cutoff", "ds"])
def test_serial_numbers_are_not_compared_with_dates(column):
    train = {"ds": ["2024-01-01", "2024-01-02", "2024-01-03"], "y": [0, 1, 5]}
    with pytest.raises(sy.InputError, match="both be dates"):
        sy.score({column: [45293], "y": [5], "p": [4]}, "y", "p", "mase", train=train)


def test_in_sample_errors_are_scaled_by_all_of_train():
    train = {"ds": [1, 2, 3, 4], "y": [0, 1, 3, 6]}
    assert sy.score({"ds": [2, 3, 4], "y": [1, 3, 6], "naive": [0, 1, 3]}, "y", "naive", "mase", train=train).value == 1


@pytest.mark.parametrize("convert", [list, np.array, pd.Series])
def test_train_may_be_outcomes_of_one_series(convert):
    train, data = convert([1, 4, 16]), {"y": [25], "p": [49]}
    assert sy.score(data, "y", "p", "mase", train=train).value == pytest.approx(24 / 7.5)
    assert sy.score(data, np.array([25]), "p", "mase", train=train).value == pytest.approx(24 / 7.5)
    assert sy.score(data, "sqrt(y)", "sqrt(p)", "mase", train=train).value == pytest.approx(2 / 1.5)


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("mase", {}, "train="),
        ("mase", {"train": {"y": [1, 2]}}, "time="),
        ("mase", {"train": {"t": [1, 1, 2], "y": [1, 2, 3]}, "time": "t"}, "two rows for one time"),
        ("mase", {"train": {"z": [1, 2]}, "time": "row"}, "column y"),
        ("mase", {"train": {"y": [1, 2]}, "time": "row", "exact": True}, "no exact value"),
        ("pr_auc", {}, "Did you mean average_precision"),
        ("mase(0)", {}, "seasonal period"),
        ("mae", {"series": "g"}, "only to mase"),
    ],
)
def test_invalid_series_arguments(metric, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.score(POINTS, "y", "p", metric, **options)
