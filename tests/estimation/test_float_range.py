"""Outcomes and weights near the ends of the range of floats give the right fit or a refusal, never a false optimum."""

from fractions import Fraction

import numpy as np
import pytest

import steelyard as sy
from steelyard.data import table as table_module

RNG = np.random.default_rng(0)
X, NOISE, WEIGHTS = RNG.normal(size=12), RNG.normal(size=12), RNG.uniform(1, 2, 12)


def fit_scaled(loss, aggregate, outcome_scale, weight_scale):
    data = {"x": X, "y": (X + NOISE) * outcome_scale, "w": WEIGHTS * weight_scale}
    return sy.fit(data, "y ~ x", sy.Objective(loss, weights="w", aggregate=aggregate))


@pytest.mark.parametrize(
    ("loss", "aggregate", "outcome_scale", "weight_scale"),
    [
        ("squared", "root_mean", 1e-170, 1),
        ("squared", "cvar(0.5)", 1e-170, 1),
        ("expectile(0.3)", "mean", 1e-60, 1e-250),
        ("squared", "mean", 1e-160, 1e200),
        ("absolute", "mean", 1e-120, 1e-250),
        ("squared", "root_mean", 1e200, 1e-200),
    ],
)
def test_total_beyond_the_range_of_floats_is_refused(loss, aggregate, outcome_scale, weight_scale):
    with pytest.raises(sy.InputError, match="to square"):
        fit_scaled(loss, aggregate, outcome_scale, weight_scale)


@pytest.mark.parametrize("scale", [0, 1e-120])
def test_perfect_fit_is_not_underflow(scale):
    fit = sy.fit({"x": [0, 1, 2], "y": [0, scale, 2 * scale]}, "y ~ x")
    assert (fit.status, fit.value, fit.params["x"]) == ("optimal", 0, pytest.approx(scale, abs=0))


@pytest.mark.parametrize("weight_scale", [1e-250, 1e250])
def test_largest_loss_is_proportional_to_the_weights(weight_scale):
    fit, expected = (fit_scaled("absolute", "max", 1, scale) for scale in (weight_scale, 1))
    assert (fit.status, fit.value / weight_scale) == ("optimal", pytest.approx(expected.value, rel=1e-9))


@pytest.mark.parametrize(("scale", "weight"), [(1, 1e-220), (2.0**400, 1e-130)])
@pytest.mark.parametrize("seed", [0, 6])
def test_slopes_whose_squares_underflow_still_charge_the_rounding(seed, scale, weight):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=6), scale * rng.normal(size=6) * 2.0 ** rng.integers(-60, 60, 6)
    fit = sy.fit({"x": x, "y": y, "w": np.full(6, weight)}, "y ~ x", sy.Objective("absolute_percentage", weights="w"))
    intercept, slope = map(Fraction, (fit.precise_params or fit.params).values())
    losses = [abs(1 - (intercept + slope * Fraction(u)) / Fraction(v)) for u, v in zip(x, y, strict=True)]
    assert (fit.status, fit.value) == ("optimal", pytest.approx(float(sum(losses) / 6), rel=1e-9))


def test_light_level_is_not_dependent_under_a_penalty():
    data = {"g": list("aabbcc"), "y": [1e40, 1e40, 1, 1, 5, 7], "w": [1e-60, 1e-60, 1, 1, 1, 1], "u": [0] * 6}
    fit = sy.fit(data, "y ~ g + u", sy.Objective(weights="w", aggregate="sum", penalty="ridge(1, on=u)"))
    assert fit.status == "unproved" or fit.value == pytest.approx(2, rel=1e-9)


def make_product_data(**exponents):
    """Scaling by a power of two is exact, so it cannot change the minimum."""
    x, z, v, noise = np.random.default_rng(0).uniform(1, 2, (4, 12))
    data = {"x": x, "z": z, "v": v, "u": noise, "c": 2.0**40 * x, "g": list("abc") * 4, "y": x * z * v + noise / 10}
    return data | {name: np.ldexp(data[name], exponent) for name, exponent in exponents.items()}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("y ~ x*z", {}),
        ("y ~ x + x^2", {"loss": "poisson"}),
        ("y ~ x:z:v", {"aggregate": "cvar(0.5)"}),
        ("y ~ I((x + c)*z - c*z)", {}),
        ("y ~ x:z | g", {}),
        ("y ~ x:z + u", {"penalty": "lasso(0.001)"}),
    ],
)
def test_term_that_underflows_is_not_a_zero_column(model, settings):
    with pytest.raises(sy.InputError, match="too small for floating point"):
        sy.fit(make_product_data(x=-900, c=-900, z=-900, v=400), model, sy.Objective(**settings))


@pytest.mark.parametrize("model", ["y ~ g + x:z", "y ~ x:z | g"])
def test_term_that_underflows_in_one_level_is_not_explained_by_the_levels(model):
    data = make_product_data(x=-600, z=-600)
    data["x"][0::3] = data["z"][0::3] = 1.0
    with pytest.raises(sy.InputError, match="too small for floating point"):
        sy.fit(data, model)


@pytest.mark.parametrize(
    ("model", "exponents"),
    [
        ("y ~ x:z:v", {"x": -535, "z": -535, "v": 900}),
        ("y ~ x:z:v | g", {"x": -600, "z": -600, "v": 1000}),
        ("y ~ I(v/(x*z))", {"x": 600, "z": 600, "v": 1000}),
        ("y ~ I((x + c)*z - c*z)", {"x": -400, "c": -400, "z": -300}),
    ],
)
def test_intermediate_beyond_the_range_of_floats_does_not_change_the_minimum(model, exponents):
    fit, expected = sy.fit(make_product_data(**exponents), model), sy.fit(make_product_data(), model)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))


def test_intermediate_underflow_does_not_change_a_score_or_a_curve():
    data, expected_data = make_product_data(x=-600, z=-600, v=1000), make_product_data()
    data["y"], unit = np.ldexp(data["y"], -200), 2.0**-400
    expected = sy.score(expected_data, "y", "x*z*v").value
    assert sy.score(data, "y", "x*z*v").value / unit == pytest.approx(expected, rel=1e-9)
    expected = sy.fit(expected_data, "y = exp(b)*(x*z*v)").value
    assert sy.fit(data, "y = exp(b)*(x*z*v)").value / unit == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("exponent", [-330, -600], ids=["squared slope", "slope"])
def test_slope_that_underflows_is_not_a_local_optimum(exponent):
    fit = sy.fit(make_product_data(x=exponent, z=exponent), "y = a + exp(b)*x*z")
    assert fit.status == "unproved"
    assert "too small for floating point" in fit.notes[0]


def test_input_of_a_curve_that_underflows_is_not_a_zero_column():
    with pytest.raises(sy.InputError, match=r"x\*z has values too small"):
        sy.fit(make_product_data(x=-600, z=-600), "y = a + exp(b)*(x*z)")


def test_terms_that_underflow_and_cancel_are_dependent():
    data = {"x": [0, 1, 2, 800, 900], "y": [3, 2, 2, 1, 0]}
    fit, expected = sy.fit(data, "y = a + b*exp(-x) + 2*c*exp(-x)"), sy.fit(data, "y = a + b*exp(-x)")
    assert (fit.status, fit.dependent, fit.value) == ("optimal", ["b", "c"], pytest.approx(expected.value, rel=1e-9))


@pytest.mark.parametrize("block_rows", [1, 100])
@pytest.mark.parametrize(("index", "weight", "outcome"), [(1, 1e12, 1), (1, 1e20, 1), (0, 1e-60, 1e30)])
def test_one_extreme_weight_does_not_cancel_in_the_cross_products(index, weight, outcome, block_rows, monkeypatch):
    monkeypatch.setattr(table_module, "_MAX_BLOCK_ROWS", block_rows)
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    weights = np.ones(40)
    weights[index], y[index] = weight, outcome
    objective = sy.Objective(weights="w", aggregate="sum", penalty="ridge(1, scale=none)")
    fit = sy.fit({"x": x, "y": y, "w": weights}, "y ~ x", objective)
    x, y, weights = (np.array([*map(Fraction, column)]) for column in (x, y, weights))
    x, y = (column - weights @ column / weights.sum() for column in (x, y))
    expected = weights @ y**2 - (weights @ (x * y)) ** 2 / (weights @ x**2 + 1)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(float(expected), rel=1e-9))


def test_record_whose_weighted_slope_underflows_is_not_dropped():
    data = {"y": [1, 2, 3, 1e120, 1e121], "w": [1e-210] * 5}
    with pytest.raises(sy.InputError, match="to square"):
        sy.fit(data, "y ~ 1", sy.Objective("absolute_percentage", weights="w"))
