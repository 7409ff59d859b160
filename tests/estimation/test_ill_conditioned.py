"""Fits must be certified even where a subsample is unrepresentative or the objective is nearly flat."""

import numpy as np
import pytest
from estimation.problems import build_design_matrix, fit_and_verify, get_param_vector

import steelyard as sy

pytestmark = pytest.mark.slow


def draw_rare_categories(rng, row_count):
    """Draw Zipf-distributed category codes from 1 to 40, most of which have few rows."""
    return np.minimum(rng.zipf(1.7, row_count), 40)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_log_link_fit_is_stationary_with_high_leverage_rows(loss, seed):
    # A subsample misses the extremes of Cauchy columns, which are hundreds of times the typical magnitude.
    rng = np.random.default_rng(seed)
    x = rng.standard_cauchy((22_000, 6))
    weights = np.exp(2 * rng.normal(size=len(x)))
    true_mean = np.exp(np.clip(x @ rng.normal(size=6) / 3, -6, 6))
    y = rng.poisson(true_mean) if loss == "poisson" else rng.gamma(2, true_mean)
    data = {"X": x, "w": weights, "y": y}

    fit = fit_and_verify(data, "y ~ X", sy.Objective(loss, "w"))

    design = build_design_matrix(data)
    fitted_mean = np.exp(design @ get_param_vector(fit))
    row_scores = weights * (y - fitted_mean)
    if loss == "gamma":
        row_scores /= fitted_mean
    tolerance = 1e-6 * np.abs(row_scores) @ np.abs(design)
    assert (np.abs(row_scores @ design) <= tolerance).all()


@pytest.mark.parametrize("seed", range(2))
def test_huber_fit_is_stationary_with_sentinel_values_and_rare_categories(seed):
    rng = np.random.default_rng(seed)
    groups = draw_rare_categories(rng, 3_000)
    y = np.where(rng.random(3_000) < 0.01, 999_999, groups % 3 + rng.normal(size=3_000))
    fit = fit_and_verify({"g": groups.astype(str), "y": y}, "y ~ g", "huber(0.1)")
    row_scores = np.clip(y - fit.predict({"g": groups.astype(str)}), -0.1, 0.1)
    assert np.abs(np.bincount(groups, row_scores)).max() < 1e-6


@pytest.mark.parametrize("seed", range(2))
def test_minimax_fit_matches_exact_fit_with_lognormal_weights(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, (3_000, 1)) ** np.arange(1, 6)
    data = {"X": x, "y": np.sin(x[:, 0]) + rng.normal(size=3_000), "w": np.exp(3 * rng.normal(size=3_000))}
    objective = sy.Objective("absolute", "w", aggregate="max")
    exact_fit = sy.fit(data, "y ~ X", objective, exact=True)
    assert fit_and_verify(data, "y ~ X", objective).value == pytest.approx(exact_fit.value, rel=1e-10)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_quantile_fit_is_invariant_to_timestamp_origin_with_rare_categories(aggregate, seed):
    rng = np.random.default_rng(seed)
    minutes = np.arange(6_000.0)
    data = {"g": draw_rare_categories(rng, 6_000).astype(str), "y": rng.normal(size=6_000)}
    objective = sy.Objective("quantile(0.99)", aggregate=aggregate)
    baseline = fit_and_verify(data | {"t": minutes}, "y ~ t + g", objective)
    timestamp_fit = fit_and_verify(data | {"t": 1.7e9 + 60 * minutes}, "y ~ t + g", objective)
    assert timestamp_fit.value == pytest.approx(baseline.value, rel=1e-8)


@pytest.mark.parametrize("terms", ["x + I(x^2) + z", "z + x + I(x^2)", "I(x^2) + z + x", "x + z + I(x^2) + I(z^2)"])
@pytest.mark.parametrize("scale", [1, 2**-10])
@pytest.mark.parametrize("origin", [1e9, 7441865186293.25])
def test_duplicate_of_an_input_does_not_make_its_square_dependent(origin, scale, terms):
    offsets = np.array([0, 3, 5, 9, 10, 14, 17, 22]) / 64
    y = np.array([4, 1, 0.5, -1, 0, 1, 2.5, 7])
    data = {"x": origin + offsets, "z": (origin + offsets) * scale, "y": y}
    residuals = y - np.polynomial.Polynomial.fit(offsets, y, 2)(offsets)
    fit = sy.fit(data, f"y ~ {terms}")
    assert fit.status == "optimal"
    assert fit.value == pytest.approx(np.mean(residuals**2), rel=1e-9)
