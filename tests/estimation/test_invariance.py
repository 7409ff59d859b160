"""Fits are invariant to rescaling, shifting, row order and zero-weight rows."""

import numpy as np
import pytest
from estimation.problems import fit_and_verify, get_param_vector, make_regression_data

import steelyard as sy

OBJECTIVES = [
    ("squared", "mean"),
    ("absolute", "mean"),
    ("quantile(0.8)", "mean"),
    ("expectile(0.3)", "mean"),
    ("huber", "mean"),
    ("absolute", "max"),
]
parametrize_objective = pytest.mark.parametrize(("loss", "aggregate"), OBJECTIVES)
parametrize_seed = pytest.mark.parametrize("seed", range(6))


def fit_with_bounds(data, loss, aggregate, slope_scale=1.0, outcome_scale=1.0, **options):
    """Fit with the bound on X[0] multiplied by `slope_scale`, and the Huber threshold by `outcome_scale`."""
    if loss == "huber":
        loss = f"huber({0.7 * outcome_scale!r})"
    constraints = [f"X[0] <= {0.5 * slope_scale!r}", "Intercept >= 0"]
    objective = sy.Objective(loss, "w", aggregate=aggregate)
    return fit_and_verify(data, "y ~ X", objective, subject_to=constraints, **options)


@parametrize_objective
@parametrize_seed
def test_fit_is_scale_equivariant(seed, loss, aggregate):
    data = make_regression_data(seed)
    baseline = fit_with_bounds(data, loss, aggregate)
    exact_fit = fit_with_bounds(data, loss, aggregate, exact=True)
    assert baseline.value == pytest.approx(exact_fit.value, rel=1e-11, abs=1e-14)

    rng = np.random.default_rng(seed)
    for _ in range(3):
        column_scales = 10.0 ** rng.choice([-12, 0, 12], data["X"].shape[1])
        outcome_scale, weight_scale = 10.0 ** rng.choice([-12, 0, 12], 2)
        scaled_data = {"X": data["X"] * column_scales, "y": data["y"] * outcome_scale, "w": data["w"] * weight_scale}
        slope_scale = float(outcome_scale / column_scales[0])
        fit = fit_with_bounds(scaled_data, loss, aggregate, slope_scale, float(outcome_scale))

        assert (fit.status, fit.unique) == (baseline.status, baseline.unique)
        unscaled_params = get_param_vector(fit) * np.append(1, column_scales) / outcome_scale
        assert unscaled_params == pytest.approx(get_param_vector(baseline), rel=1e-8, abs=1e-8)
        value_scale = outcome_scale ** sy.Objective(fit.objective.loss).loss_function.unit_power
        if aggregate == "max":  # Unlike the mean, the maximum is not normalized by the total weight.
            value_scale *= weight_scale
        assert fit.value / value_scale == pytest.approx(baseline.value, rel=1e-9, abs=1e-12)


@parametrize_objective
@parametrize_seed
def test_fit_is_invariant_to_row_order_and_zero_weight_rows(seed, loss, aggregate):
    data = make_regression_data(seed)
    rng = np.random.default_rng(seed)
    zero_weight_rows = {
        "X": rng.normal(size=(3, data["X"].shape[1])) * 1e9,
        "y": rng.normal(size=3) * 1e9,
        "w": np.zeros(3),
    }
    permutation = rng.permutation(len(data["y"]) + 3)
    shuffled_data = {name: np.concatenate([data[name], zero_weight_rows[name]])[permutation] for name in data}
    baseline = fit_with_bounds(data, loss, aggregate)
    fit = fit_with_bounds(shuffled_data, loss, aggregate)
    assert (fit.n, fit.unique, fit.data.digest) == (baseline.n, baseline.unique, baseline.data.digest)
    assert get_param_vector(fit) == pytest.approx(get_param_vector(baseline), rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("loss", ["log", "poisson", "gamma"])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_glm_fit_is_affine_equivariant(loss, scale):
    data = make_regression_data(4, row_count=60)
    counts = np.abs(data["y"]).round()
    outcome_by_loss = {"log": (data["y"] > 0).astype(float), "poisson": counts, "gamma": counts + 1}
    data["y"] = outcome_by_loss[loss]
    transformed_data = {"X": (data["X"] + 1000) * scale, "y": data["y"], "w": data["w"] / scale}
    baseline = fit_and_verify(data, "y ~ X", sy.Objective(loss, "w"))
    fit = fit_and_verify(transformed_data, "y ~ X", sy.Objective(loss, "w"))
    assert fit.value == pytest.approx(baseline.value, rel=1e-10)
    assert get_param_vector(fit)[1:] * scale == pytest.approx(get_param_vector(baseline)[1:], rel=1e-8)


@pytest.mark.parametrize("loss", ["squared", "absolute", "quantile(0.1)", "huber(1)", "expectile(0.8)"])
@parametrize_seed
def test_frequency_weights_match_repeated_rows(seed, loss):
    data = make_regression_data(3 * seed + 1)
    repeated_data = {name: np.repeat(column, data["w"].astype(int), axis=0) for name, column in data.items()}
    weighted_fit = fit_and_verify(data, "y ~ X", sy.Objective(loss, "w", "frequency"))
    repeated_fit = fit_and_verify(repeated_data, "y ~ X", loss)
    assert get_param_vector(weighted_fit) == pytest.approx(get_param_vector(repeated_fit), abs=1e-9)
    assert weighted_fit.stderr == pytest.approx(repeated_fit.stderr)


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(1)", "expectile(0.8)", "poisson"])
@pytest.mark.parametrize("relative_noise", [0, 1e-15, 1e-11, 1e-7])
@pytest.mark.parametrize("row_count", [12, 30_000])
def test_fit_with_near_zero_residuals_is_certified(row_count, relative_noise, loss):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, 2)) + 3
    linear_predictor = 1 + x @ [0.3, -0.7]
    mean = np.exp(linear_predictor) if loss == "poisson" else linear_predictor
    y = mean * (1 + relative_noise * rng.normal(size=row_count))
    fit = fit_and_verify({"X": x, "y": y}, "y ~ X", loss)
    assert get_param_vector(fit) == pytest.approx([1, 0.3, -0.7], abs=1e-12 + 30 * relative_noise)


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(1)", "poisson", "log"])
@pytest.mark.parametrize("row_count", [50, 50_000])
def test_fit_is_invariant_to_nearly_collinear_reparameterization(row_count, loss):
    rng = np.random.default_rng(row_count)
    hours = np.arange(row_count) % 1000
    u = rng.integers(-9, 9, row_count)
    y = rng.integers(0, 2 if loss == "log" else 500, row_count)
    baseline = fit_and_verify({"t": hours, "u": u, "y": y}, "y ~ t + u", loss)
    fit = fit_and_verify({"t": 1.8e12 + 3.6e6 * hours, "u": 1e7 * hours + u, "y": y}, "y ~ t + u", loss)
    assert fit.value == pytest.approx(baseline.value, rel=1e-6)
    assert fit.dependent == []


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_value_and_optimality_gap_are_invariant_to_timestamp_origin(loss):
    seconds = np.arange(60.0)
    y = seconds / 10 + 0.02 * np.random.default_rng(0).normal(size=60)
    baseline = fit_and_verify({"t": seconds, "y": y}, "y ~ t", loss)
    shifted_fit = fit_and_verify({"t": seconds + 1.7e9, "y": y}, "y ~ t", loss)
    assert shifted_fit.lower_bound <= baseline.value
    assert baseline.value == pytest.approx(shifted_fit.value, rel=1e-9)
    assert shifted_fit.gap <= 1e-9 * shifted_fit.value
