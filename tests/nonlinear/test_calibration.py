"""Inverse prediction, back-calculated standards, lack of fit, and fits by group."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
lazy import statsmodels.formula.api as smf

import steelyard as sy

DOSES = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30, 100], 3)


def evaluate_response(x, ec50=4):
    return 1 + 8 * x**1.3 / (ec50**1.3 + x**1.3)


def generate_plates(plate_count, seed=0):
    rng = np.random.default_rng(seed)
    x = np.tile(DOSES, plate_count)
    y = evaluate_response(x, rng.uniform(1, 9, plate_count).repeat(len(DOSES))) + rng.normal(0, 0.1, len(x))
    return pl.DataFrame({"plate": np.arange(plate_count).repeat(len(DOSES)), "x": x, "y": y})


@pytest.fixture(scope="module")
def noiseless_fit():
    return sy.fit({"x": DOSES, "y": evaluate_response(DOSES)}, "y = logistic4(x)")


@pytest.mark.parametrize("x", [1e-4, 0.1, 7, 100])
def test_inversion_recovers_input_times_dilution(noiseless_fit, x):
    sample = noiseless_fit.invert([evaluate_response(x) - 0.01, evaluate_response(x) + 0.01], dilution=10)
    assert (sample.estimate, sample.replicates) == (pytest.approx(10 * x, rel=1e-7), 2)
    assert sample.in_range == (x >= DOSES[DOSES > 0].min())


def test_each_sample_is_flagged_separately(noiseless_fit):
    data = {
        "Sample": list("abacde"),
        "y": [4.9, 9.5, 5.1, evaluate_response(500), 0.5, 5],
        "dilution": [2, 1, 2, 1, 1, 1],
    }
    actual = [(sample.sample, sample.flag, sample.estimate) for sample in sy.invert(noiseless_fit, data).samples]
    assert actual == [
        ("a", "ok", pytest.approx(8)),
        ("b", "unreachable", None),
        ("c", "above_range", pytest.approx(500)),
        ("d", "unreachable", None),
        ("e", "ok", pytest.approx(4)),
    ]


def test_parabola_has_zero_one_or_two_roots():
    x = np.arange(1.0, 9)
    fit = sy.fit({"x": x, "y": x * (10 - x)}, "y ~ x + x^2")
    assert (fit.invert(21).flag, fit.invert(21).solutions) == ("ambiguous", pytest.approx([3, 7]))
    assert fit.invert(12.75).estimate == pytest.approx(1.5)
    assert fit.invert(26).flag == "unreachable"


def test_extrapolation_stops_at_pole():
    fit = sy.fit({"x": DOSES[3:], "y": 5 * DOSES[3:] / (2 + DOSES[3:])}, "y = michaelis_menten(x)")
    assert fit.invert(6).flag == "unreachable"
    assert (fit.invert(0.1).flag, fit.invert(0.1).estimate) == ("below_range", pytest.approx(2 / 49))


def test_replicates_are_averaged_on_transformed_scale():
    x = np.arange(1.0, 6)
    assert sy.fit({"x": x, "y": np.exp(2 * x)}, "log(y) ~ x").invert(np.exp([5, 7])).estimate == pytest.approx(3)


def test_weights_are_evaluated_at_estimate():
    data = generate_plates(1)[3:]
    fit = sy.fit(data, "y = logistic4(x)", sy.Objective(weights="1/(x*y)", weight_kind="precision"))
    sample = fit.invert([3, 3.2])
    assert sample.stderr == pytest.approx(fit.invert(3.1, weight=2 / (sample.estimate * 3.1)).stderr)
    column_weight_fit = sy.fit(
        data.with_columns(w=1 / pl.col("y")), "y = logistic4(x)", sy.Objective(weights="w", weight_kind="precision")
    )
    assert (column_weight_fit.invert(3).stderr, "weight=" in column_weight_fit.invert(3).notes[0]) == (None, True)
    assert sy.invert(column_weight_fit, {"y": [3], "w": [0.2]}).samples[0].stderr == pytest.approx(
        column_weight_fit.invert(3, 0.2).stderr
    )
    preference_result = sy.fit(data, "y = logistic4(x)", sy.Objective(weights="1/x", weight_kind="preference")).invert(
        3
    )
    assert (preference_result.stderr, "precision" in preference_result.notes[0]) == (None, True)


def test_intervals_have_nominal_coverage():
    plate_count, rng = 400, np.random.default_rng(5)
    x = np.tile(DOSES, plate_count)
    data = {
        "plate": np.arange(plate_count).repeat(len(DOSES)),
        "x": x,
        "y": evaluate_response(x) * rng.normal(1, 0.02, len(x)),
    }
    fits = sy.fit(data, "y = logistic4(x)", sy.Objective(weights="1/y**2", weight_kind="precision"), by="plate")
    readings = {"plate": np.arange(plate_count), "y": evaluate_response(2.0) * rng.normal(1, 0.02, plate_count)}
    covered_count = sum(sample.lower <= 2 <= sample.upper for sample in sy.invert(fits, readings, level=0.9).samples)
    assert stats.binomtest(covered_count, plate_count, 0.9).pvalue > 0.001


def test_recoveries_match_polyfit():
    data = {"x": [0, 1, 2, 3, 4], "y": [0.1, 2.4, 3.9, 6.0, 8.1]}
    slope, intercept = np.polyfit(data["x"], data["y"], 1)
    result = sy.fit(data, "y ~ x", tolerance=10).standards
    expected = [100 * (y - intercept) / slope / x for x, y in zip(data["x"][1:], data["y"][1:], strict=True)]
    assert [standard.recovery for standard in result.standards] == [None, *map(pytest.approx, expected)]
    assert ([standard.passed for standard in result.standards], result.passed) == (
        [None, False, True, True, True],
        False,
    )
    assert sy.fit(data, "y ~ x").read_back(15).passed


def test_lack_of_fit_matches_statsmodels_anova():
    data = generate_plates(1).to_pandas()
    line_fit, saturated_fit = (smf.wls(model, data, weights=1 / (1 + data.x)).fit() for model in ("y ~ x", "y ~ C(x)"))
    test = sy.fit(data, "y ~ x", sy.Objective(weights="1/(1 + x)", weight_kind="precision")).calibration.lack_of_fit
    assert (test.statistic, test.p_value, test.dof) == pytest.approx(
        saturated_fit.compare_f_test(line_fit), rel=1e-8, abs=0
    )
    assert sy.fit(data, "y = logistic4(x)").calibration.lack_of_fit.p_value > 0.05
    assert sy.fit(data[::3], "y ~ x").calibration.lack_of_fit is None


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y = logistic4(x)", {}),
        ("y = logistic4(x)", {"subject_to": "hill <= 1.3"}),
        ("y = a + b/(1 + (c/x)**h)", {"start": {"c": 3, "h": 1}}),
        ("y = a + b*x/(k + x)", {}),
        ("y ~ x", {}),
    ],
)
def test_grouped_fits_match_separate_fits(model, options):
    data = generate_plates(10).sample(fraction=0.9, shuffle=True, seed=0)
    objective = sy.Objective(weights="where(x == 1, 0, 1/y)", weight_kind="precision", aggregate="mean_per_record")
    fits = sy.fit(data, model, objective, by="plate", **options)
    assert [group.name for group in fits.groups] == [str(plate) for plate in range(10)]
    for group in fits.groups:
        group_data = data.filter(plate=int(group.name))
        separate_fit = sy.fit(group_data, model, objective, **options)
        assert (group.status, group.n, group.value) == (
            separate_fit.status,
            separate_fit.n,
            pytest.approx(separate_fit.value),
        )
        assert (group.params, group.stderr) == (pytest.approx(separate_fit.params), pytest.approx(separate_fit.stderr))
        assert sy.verify(group.fit, group_data).ok


def test_group_error_does_not_affect_other_groups(tmp_path):
    data = {name: column.to_numpy().copy() for name, column in generate_plates(10).to_dict().items()}
    data["y"][30], data["x"][50], data["y"][72:96] = np.nan, -1, 2
    fits = sy.fit(data, "y = logistic4(x)", by="plate")
    assert [group.status for group in fits.groups] == ["local", "error", "error", *["local"] * 7]
    for group, message in zip(fits.groups[1:], ["row 31", "row 51", "cannot determine"], strict=False):
        assert message in group.problem
    assert fits.table.shape == (10, 13)
    data["y"][:] = 0  # the result keeps its group_data copy
    fits.save(tmp_path / "fits.json")
    samples = sy.invert(tmp_path / "fits.json", {"plate": [0, 1, 3, 77], "y": [5] * 4}).samples
    assert [sample.flag for sample in samples] == ["ok", "no_fit", "no_fit", "no_fit"]
    assert samples[0].estimate == pytest.approx(fits.fit_of(0).invert(5).estimate)


@pytest.mark.usefixtures("wide_charts_only")
def test_results_round_trip_through_json(noiseless_fit, tmp_path):
    line = sy.fit(generate_plates(1), "y ~ x", tolerance=20)
    fits = sy.fit(generate_plates(2), "y = logistic4(x)", by="plate", tolerance=20)
    for result in (
        noiseless_fit.invert(5),
        noiseless_fit.invert(50),
        sy.invert(noiseless_fit, {"y": [5]}),
        line,
        line.limits(),
        line.standards,
        fits,
    ):
        result.save(tmp_path / "saved.json")
        assert sy.load(tmp_path / "saved.json").to_text() == result.to_text()
        assert "<html" in result.to_html()


def test_invalid_arguments_raise_input_error(noiseless_fit):
    for call, message in [
        (lambda: noiseless_fit.invert([]), "one or more"),
        (lambda: noiseless_fit.invert([1, None]), "finite"),
        (lambda: noiseless_fit.invert(5, weight=-1), "weight"),
        (lambda: noiseless_fit.invert(5, dilution=0), "dilution must be"),
        (lambda: sy.fit({"x": [1, 2, 4], "y": [1, 2.1, 2.9]}, "y ~ log(x)").limits(), "no detection limit"),
        (lambda: noiseless_fit.limits(beta=0.6), "beta must be"),
        (lambda: noiseless_fit.limits(replicates=0), "replicates must be"),
        (lambda: noiseless_fit.read_back("15"), "percentage"),
        (lambda: sy.invert(noiseless_fit, {"y": [5, 5], "dilution": [1, 0]}), "row 2"),
        (lambda: sy.fit(generate_plates(2), "y ~ x + plate").invert(5), "one column"),
    ]:
        with pytest.raises(sy.InputError, match=message):
            call()


def test_cli_inverts_samples_with_saved_fit(cli, tmp_path):
    pl.DataFrame({"x": DOSES, "y": evaluate_response(DOSES)}).write_csv(tmp_path / "standards.csv")
    (tmp_path / "samples.csv").write_text("id,od\n=A1,5\nB,12\n")
    assert (
        cli("fit", "standards.csv", "y = logistic4(x)", "--start", "ec50=3,hill=1", "--save", "fit.json").returncode
        == 0
    )
    assert (
        cli("invert", "fit.json", "samples.csv", "--sample", "id", "--reading", "od", "-o", "out.csv").returncode == 0
    )
    assert pl.read_csv(tmp_path / "out.csv").select("sample", "estimate").rows() == [
        ("'=A1", pytest.approx(4)),
        ("B", None),
    ]


def test_streamed_groups_match_in_memory_groups(monkeypatch):
    in_memory_fits = sy.fit(generate_plates(3), "y = logistic4(x)", by="plate")
    monkeypatch.setattr("steelyard.estimation.by_group._MAX_IN_MEMORY_CELLS", 0)
    assert sy.fit(generate_plates(3), "y = logistic4(x)", by="plate").table.equals(in_memory_fits.table)


def test_inversion_reports_failed_standards():
    assert "standards read back" in repr(sy.fit(generate_plates(1), "y ~ x", tolerance=5).invert(4))


OFFSETS = np.repeat(np.arange(0.0, 101, 10), 2)
DISTANT_ORIGINS = [(1.7e9, "y ~ t + t^2"), (1.7e9, "y ~ t"), (1e15, "y ~ t"), (-1e15, "y ~ t")]


def fit_shifted(origin, model, **options):
    """Fit the same readings for any origin of t, so that the fit at origin 0 is a well-conditioned reference."""
    curvature = 0.001 if "^" in model else 0
    y = 1 + 0.2 * OFFSETS + curvature * OFFSETS**2 + np.random.default_rng(0).normal(0, 0.1, len(OFFSETS))
    fit = sy.fit({"t": origin + OFFSETS, "y": y}, model, **options)
    assert fit.status == "optimal"
    assert (fit.precise_params is None) == (origin == 0)
    return fit


@pytest.mark.parametrize(("origin", "model"), DISTANT_ORIGINS)
def test_inversion_is_invariant_to_origin(origin, model, tmp_path):
    fit_shifted(origin, model).save(tmp_path / "fit.json")
    reference = fit_shifted(0, model)
    readings = {"y": reference.predict({"t": [-1.3, 0.4, 37.77, 99.6, 101.1]})}
    samples = sy.invert(tmp_path / "fit.json", readings).samples
    assert [sample.flag for sample in samples] == ["below_range", "ok", "ok", "ok", "above_range"]
    for actual, expected in zip(samples, sy.invert(reference, readings).samples, strict=True):
        assert actual.estimate - origin == pytest.approx(expected.estimate, abs=np.spacing(abs(origin)))
        assert actual.stderr == pytest.approx(expected.stderr, rel=1e-3)


@pytest.mark.parametrize(("origin", "model"), DISTANT_ORIGINS)
def test_read_back_and_lack_of_fit_are_invariant_to_origin(origin, model):
    fit, reference = fit_shifted(origin, model), fit_shifted(0, model)
    expected = reference.read_back().table["found"].to_numpy()
    assert fit.read_back().table["found"].to_numpy() - origin == pytest.approx(expected, abs=np.spacing(abs(origin)))
    assert fit.calibration.lack_of_fit.statistic == pytest.approx(reference.calibration.lack_of_fit.statistic)


def test_nearby_roots_stay_distinct_at_distant_origin():
    offsets = np.arange(1.0, 9)
    result = sy.fit({"t": 1e15 + offsets, "y": offsets * (10 - offsets)}, "y ~ t + t^2").invert(21)
    assert (result.flag, result.solutions) == ("ambiguous", [1e15 + 3, 1e15 + 7])
    assert "1000000000000003, 1000000000000007" in result.note


@pytest.mark.parametrize("origin", [1.7e9, 1e15])
def test_detection_limits_match_closed_form_at_distant_origin(origin):
    reference, record_count = fit_shifted(0, "y ~ t"), len(OFFSETS)
    leverage = 1 / record_count + (origin + OFFSETS.mean()) ** 2 / (record_count * OFFSETS.var())
    stderr = reference.uncertainty.residual_sd / reference.params["t"] * np.sqrt(1 + leverage)
    expected = stats.t.ppf(0.99, record_count - 2) * stderr
    assert fit_shifted(origin, "y ~ t").limits().decision_limit == pytest.approx(expected, rel=1e-9)


def test_large_estimate_is_printed_to_its_precision():
    result = fit_shifted(1.7e9, "y ~ t").invert(8)
    assert f"t = {result.estimate:.2f}." in result.to_text("en")
    assert f"{result.lower:.2f}" in result.to_text("en")


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(("origin", "model"), DISTANT_ORIGINS)
def test_figures_are_invariant_to_origin(origin, model, is_loaded, tmp_path):
    def build_charts(fit):
        if is_loaded:
            fit.save(tmp_path / "fit.json")
            fit = sy.load(tmp_path / "fit.json")
        return {figure.key: figure.content for figure in fit._build_figures()}

    charts, reference_charts = build_charts(fit_shifted(origin, model)), build_charts(fit_shifted(0, model))
    assert charts.keys() == reference_charts.keys() - {"objective", "contours"}
    x_tolerance = np.spacing(abs(origin))
    for key in charts.keys() & {"data", "residuals"}:
        for mark, expected in zip(charts[key].marks, reference_charts[key].marks, strict=True):
            if hasattr(mark, "x"):  # a reference line has no coordinates
                np.testing.assert_allclose(np.subtract(mark.x, origin), expected.x, rtol=0, atol=x_tolerance)
                np.testing.assert_allclose(mark.y, expected.y, rtol=0, atol=0.25 * x_tolerance + 1e-9)


def test_feasible_set_uses_converted_constraints():
    p, q = np.random.default_rng(0).uniform(1, 2, (2, 30))
    objective = sy.Objective(units={"y": "cm", "p": "mm", "q": "cm"})
    fit = sy.fit({"p": p, "q": q, "y": p * q}, "y = a*p + b*q", objective, subject_to="a + b == 1")
    (chart,) = [figure.content for figure in fit._build_figures() if figure.key == "contours"]
    feasible_set = chart.marks[0]
    assert np.ptp(feasible_set.x) > 0
    assert 10 * feasible_set.x + feasible_set.y == pytest.approx(1, abs=1e-6)


def test_constrained_group_with_dot_formula_has_objective_figures():
    data = generate_plates(2).with_columns(batch=pl.Series(["a", "b"] * len(DOSES)))
    fit = sy.fit(data, "y ~ .", by="plate", subject_to="x <= 0.01").fit_of(0)
    assert {"objective", "contours"} <= {figure.key for figure in fit._build_figures()}


def test_invert_of_a_saved_assay_names_analyze_assay(tmp_path):
    sy.analyze_assay({"conc": [1, 2, 3, None], "od": [2.1, 3.8, 6.1, 5]}, "od ~ conc").save(tmp_path / "assay.json")
    with pytest.raises(sy.InputError, match="run analyze_assay"):
        sy.invert(tmp_path / "assay.json", 4.0)
