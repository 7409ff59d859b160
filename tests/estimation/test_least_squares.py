"""Least squares: standard errors, shadow prices, exact arithmetic, rank deficiency, infeasibility and large inputs."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from estimation.problems import (
    build_design_matrix,
    fit_and_verify,
    get_param_vector,
    make_constraints,
    make_regression_data,
)
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import steelyard as sy
from steelyard.inference.student import critical_value

THREE_POINTS = {"x": [0, 1, 2], "y": [1, 2, 2]}


def make_grouped_data(row_count=60, group_count=4):
    """Return heteroscedastic data with a category `g`, weights `w` and a cluster identifier `site`."""
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, row_count)
    groups = rng.integers(0, group_count, row_count)
    weights = rng.uniform(0.5, 3, row_count)
    y = x + groups % 3 + rng.normal(size=row_count) * x
    return pd.DataFrame({"x": x, "g": groups.astype(str), "w": weights, "y": y})


@pytest.mark.parametrize(("row_count", "group_count"), [(60, 4), (70_000, 20)])
@pytest.mark.parametrize(
    ("weight_kind", "options", "cov_type"),
    [
        ("precision", {"stderr": "classical"}, "nonrobust"),
        ("precision", {"stderr": "robust"}, "HC3"),
        ("sampling", {}, "HC3"),
    ],
)
def test_standard_errors_match_statsmodels(row_count, group_count, weight_kind, options, cov_type):
    data = make_grouped_data(row_count, group_count)
    fit = fit_and_verify(data, "y ~ x + g", sy.Objective(weights="w", weight_kind=weight_kind), **options)
    # The oracle is OLS on the whitened rows, because statsmodels omits the weights from the leverage of a WLS fit.
    wls_model = smf.wls("y ~ x + g", data, weights=data.w)
    ols_model = sm.OLS(wls_model.wendog, pd.DataFrame(wls_model.wexog, columns=wls_model.exog_names))
    oracle = ols_model.fit(cov_type=cov_type, use_t=True)
    for name, limits in oracle.conf_int().iterrows():
        assert fit.stderr[name.replace("[T.", "[")] == pytest.approx(oracle.bse[name], rel=1e-8)
        if cov_type == "nonrobust":  # the sandwich has degrees of freedom of its own
            assert fit.intervals[name.replace("[T.", "[")] == pytest.approx(list(limits), rel=1e-8)


def test_prediction_intervals_match_statsmodels():
    data = make_grouped_data()
    new_data = data.assign(x=data.x + 3)
    fit = sy.fit(data, "y ~ x + g", sy.Objective(weights="w", weight_kind="precision"))
    intervals = fit.predict_intervals(new_data, level=0.9)
    oracle = smf.wls("y ~ x + g", data, weights=data.w).fit()
    expected = oracle.get_prediction(new_data, weights=new_data.w.to_numpy()).summary_frame(alpha=0.1)
    actual = intervals.select("predicted", "lower", "upper", "new_lower", "new_upper")
    assert actual.to_numpy() == pytest.approx(expected.drop(columns="mean_se").to_numpy())


def test_unspecified_weight_kind_disables_prediction_intervals_and_classical_stderr():
    data = make_grouped_data()
    fit = sy.fit(data, "y ~ x", sy.Objective(weights="w"))
    assert "lower" not in fit.predict_intervals(data).columns
    with pytest.raises(sy.InputError, match="precision"):
        sy.fit(data, "y ~ x", sy.Objective(weights="w"), stderr="classical")


def test_stderr_is_none_at_active_constraint():
    assert sy.fit(THREE_POINTS, "y = a*x + b", subject_to=["a <= 1/4"]).stderr == {"a": None, "b": None}
    assert sy.fit(THREE_POINTS, "y = a*x + b", subject_to=["a == 1/2"]).stderr == {"a": None, "b": pytest.approx(1 / 6)}


@pytest.mark.parametrize(
    ("loss", "aggregate"),
    [
        ("squared", "mean"),
        ("squared", "root_mean"),
        ("squared", "max"),
        ("absolute", "mean"),
        ("absolute", "root_mean"),
        ("absolute", "max"),
        ("huber(1)", "mean"),
        ("expectile(0.2)", "mean"),
        ("gamma", "mean"),
    ],
)
@pytest.mark.parametrize("relation", ["<=", "=="])
def test_shadow_price_matches_finite_difference(loss, aggregate, relation):
    data = make_grouped_data()
    data["y"] = data.x + data.w
    objective = sy.Objective(loss, "w", aggregate=aggregate)
    step = 1e-7
    fit = fit_and_verify(data, "y ~ x", objective, subject_to=[f"2*x {relation} 0.1"])
    relaxed_fit = fit_and_verify(data, "y ~ x", objective, subject_to=[f"2*x {relation} {0.1 + step}"])
    assert fit.constraints[0].price == pytest.approx((fit.value - relaxed_fit.value) / step, rel=1e-4)


@pytest.mark.parametrize(("weights", "expected"), [(None, "3(b − 7/6)² + 1/6"), ("1 + (x == 1)", "4(b − 5/4)² + 1/4")])
def test_exact_fit_reports_completed_square(weights, expected):
    objective = sy.Objective(weights=weights, aggregate="sum")
    fit = sy.fit(THREE_POINTS, "y = a*x + b", objective, subject_to=["a == 1/2"], exact=True)
    assert fit.exact.square == expected
    assert "other values of a were not examined" in fit.scope


def test_exact_fit_rejects_fractions_over_digit_limit():
    x = np.random.default_rng(0).uniform(1, 9, 20_000).round(6)
    with pytest.raises(sy.InputError, match="limit of 4000 digits"):
        sy.fit({"x": x, "y": x.round(1)}, "y ~ x", sy.Objective(weights="1/x**2"), exact=True)


def test_exact_fit_parses_csv_decimals_without_rounding(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("y\n0.1\n0.20000000000000000001\n")
    fit = sy.fit(path, "y ~ 1", exact=True)
    assert fit.exact.params["Intercept"] == Fraction("0.150000000000000000005")


def test_collinear_fit_predicts_only_estimable_rows():
    data = {"u": [1, 2, 3, 4], "v": [0.1, 0.2, 0.3, 0.4], "z": [1, 0, 0, 1], "y": [1, 3, 2, 5]}
    fit = fit_and_verify(data, "y ~ u + v + z")
    full_rank_fit = sy.fit(data, "y ~ u + z")
    assert (fit.unique, fit.dependent, fit.ranges["u"]) == (False, ["u", "v"], [-np.inf, np.inf])
    assert fit.stderr == pytest.approx({**full_rank_fit.stderr, "u": None, "v": None})
    # The minimum-norm solution in scaled coordinates gives u and v equal contributions.
    assert fit.params["v"] == pytest.approx(10 * fit.params["u"])
    assert fit.predict(data) == pytest.approx(full_rank_fit.predict(data))
    with pytest.raises(sy.InputError, match="row 1 undetermined"):
        fit.predict({"u": [1], "v": [1], "z": [0]})


def test_predict_rejects_unseen_category():
    with pytest.raises(sy.InputError, match="Row 2 has the category 7"):
        sy.fit(make_grouped_data(), "y ~ g").predict({"g": ["1", "7"]})


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(1)", "poisson"])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_conflict_is_irreducible_infeasible_subset(loss, scale):
    expected = [f"x + Intercept >= {3 * scale}", f"x <= {scale}", f"Intercept <= {scale}"]
    fit = fit_and_verify(THREE_POINTS, "y ~ x", loss, subject_to=[f"x >= {-scale}", *expected])
    assert (fit.status, fit.conflict, fit.params) == ("infeasible", expected, None)


@pytest.mark.parametrize("seed", range(20))
def test_lower_bound_does_not_exceed_exact_minimum_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    unscaled_data = make_regression_data(2 * seed, row_count=12)
    data = {name: column * 10.0 ** rng.integers(-12, 13) for name, column in unscaled_data.items()}
    constraints, _, _ = make_constraints(seed, data["X"].shape[1])
    objective = sy.Objective(weights="w")
    fit = fit_and_verify(data, "y ~ X", objective, subject_to=constraints)
    exact_fit = fit_and_verify(data, "y ~ X", objective, subject_to=constraints, exact=True)
    assert fit.lower_bound <= exact_fit.exact.value
    assert fit.value == pytest.approx(exact_fit.value, rel=1e-9)


def make_large_data(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(50, 1, (110_000, 10))
    return {"X": x, "y": x[:, 0] + rng.normal(size=len(x))}


def convert_table(data, table_format, output_directory):
    x = data["X"]
    frame = pl.DataFrame(x).with_columns(y=data["y"])
    path = output_directory / f"data.{table_format}"
    match table_format:
        case "row-major":
            return data
        case "column-major":
            return data | {"X": np.asfortranarray(x)}
        case "strided":
            return data | {"X": np.repeat(x, 2, axis=1)[:, ::2]}
        case "float32":
            return data | {"X": x.astype(np.float32)}
        case "pandas":
            return frame.to_pandas()
        case "polars":
            return frame
        case "arrow":
            return pa.table(frame)
        case "csv":
            frame.write_csv(path)
        case "parquet":
            frame.write_parquet(path)
    return path


@pytest.mark.parametrize(
    "table_format", ["row-major", "column-major", "strided", "float32", "pandas", "polars", "arrow", "csv", "parquet"]
)
def test_large_fit_matches_lapack_and_does_not_modify_input(table_format, tmp_path):
    # Rounding to float32 makes the values identical in every format.
    data = {name: column.astype(np.float32).astype(float) for name, column in make_large_data().items()}
    table = convert_table(data, table_format, tmp_path)
    original_x = data["X"].copy()
    expected_params, (residual_sum_of_squares,), _, _ = np.linalg.lstsq(build_design_matrix(data), data["y"])
    fit = fit_and_verify(table, "y ~ .")
    assert get_param_vector(fit) == pytest.approx(expected_params, rel=1e-7)
    assert fit.value == pytest.approx(residual_sum_of_squares / len(original_x), rel=1e-11)
    assert (data["X"] == original_x).all()


@pytest.mark.parametrize("loss", ["squared", "absolute", "poisson"])
def test_high_cardinality_category_matches_indicator_columns(loss):
    data = make_grouped_data(6_000, 30)
    data["y"] = data.y.abs()
    indicator_data = {
        "x": data.x.to_numpy(),
        "D": pd.get_dummies(data.g, drop_first=True).to_numpy(),
        "y": data.y.to_numpy(),
    }
    fit = fit_and_verify(data, "y ~ x + g", loss)
    indicator_fit = fit_and_verify(indicator_data, "y ~ x + D", loss)
    assert fit.value == pytest.approx(indicator_fit.value, rel=1e-12)
    assert fit.unique == indicator_fit.unique
    assert np.sort(get_param_vector(fit)) == pytest.approx(np.sort(get_param_vector(indicator_fit)), abs=1e-8)


def compute_large_fit_value(seed):
    return sy.fit(make_large_data(seed), "y ~ X").value


def get_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info()]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_threaded_and_forked_fits_match_serial_fits_and_restore_blas_threads():
    with threadpool_limits(2, "blas"):
        expected = [compute_large_fit_value(seed) for seed in range(4)]
        original_thread_counts = get_thread_counts()
        with ThreadPoolExecutor(4) as executor:
            assert list(executor.map(compute_large_fit_value, range(4))) == expected
        assert get_thread_counts() == original_thread_counts
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(compute_large_fit_value, [1]).get(timeout=60) == expected[1]


@pytest.mark.parametrize("weight", [0, -1.0, float("nan")])
def test_predict_intervals_requires_positive_weight(weight):
    fit = sy.fit(THREE_POINTS, "y ~ x")
    with pytest.raises(sy.InputError, match="a number above 0"):
        fit.predict_intervals({"x": [3]}, weight=weight)


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 2.5, 30, 4999, 5000, 10**6])
@pytest.mark.parametrize("level", [0.01, 0.95, 0.999, 0.999999])
def test_critical_values_match_scipy(level, degrees_of_freedom):
    expected = stats.t.isf((1 - level) / 2, degrees_of_freedom)
    assert critical_value(level, degrees_of_freedom) == pytest.approx(expected, rel=1e-9)
