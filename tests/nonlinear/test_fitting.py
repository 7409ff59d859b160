"""Local optima under every kind of objective, against derivations and independent optimisers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import curve_fit, minimize

import steelyard as sy

DOSES = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30, 100], 3)
ONE_TO_TEN = np.arange(1.0, 11)
CURVE_FUNCTIONS = {
    "logistic4": lambda x, bottom, top, ec50, hill: bottom + (top - bottom) / (1 + (ec50 / x) ** hill),
    "logistic5": lambda x, b, t, c, h, s: b + (t - b) / (1 + (2 ** (1 / s) - 1) * (c / x) ** h) ** s,
    "michaelis_menten": lambda x, vmax, km: vmax * x / (km + x),
    "exponential_decay": lambda x, floor, amplitude, rate: floor + amplitude * np.exp(-rate * x),
    "power_law": lambda x, scale, exponent: scale * x**exponent,
    "gaussian_peak": lambda x, base, height, center, width: base + height * np.exp(-(((x - center) / width) ** 2) / 2),
}


def evaluate_curve(name, x, params):
    with np.errstate(divide="ignore"):
        return CURVE_FUNCTIONS[name](x, *params)


def simulate_assay(seed=0, x=DOSES):
    return {
        "x": x,
        "y": evaluate_curve("logistic4", x, (1, 9, 4, 1.3)) + np.random.default_rng(seed).normal(0, 0.2, len(x)),
    }


def get_param_vector(fit):
    return np.array([*fit.params.values()])


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1, 1), (1e-9, 1e6), (1e7, 1e-8)])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("logistic4", (1, 9, 4, 1.3)),
        ("logistic4", (-2, 3, 0.7, -0.8)),
        ("logistic5", (1, 9, 4, 1.3, 0.5)),
        ("logistic5", (1, 9, 4, -1.3, 2)),
        ("michaelis_menten", (-7, 12)),
        ("exponential_decay", (2, 5, 0.2)),
        ("exponential_decay", (2, -5, -0.01)),
        ("power_law", (3, 0.6)),
        ("gaussian_peak", (1, -4, 2, 3)),
    ],
)
def test_named_curve_needs_no_start_in_any_units(name, params, x_scale, y_scale):
    y = evaluate_curve(name, DOSES, params)
    fit = sy.fit({"x": DOSES * x_scale, "y": y * y_scale}, f"y = {name}(x)")
    assert fit.status == "local"
    assert fit.predict({"x": DOSES * x_scale}) / y_scale == pytest.approx(y, abs=1e-9)
    if x_scale == y_scale == 1:
        assert get_param_vector(fit) == pytest.approx(params, rel=1e-8)


def test_search_is_invariant_to_units_and_row_order():
    random = np.random.default_rng(1)
    x = np.linspace(0, 20, 60)
    y = 3 * np.exp(-0.2 * x) * np.cos(1.7 * x) + random.normal(0, 0.05, 60)
    model, order = "y = a*exp(-k*x)*cos(w*x)", random.permutation(60)
    expected = sy.fit({"x": x, "y": y}, model)
    assert get_param_vector(expected) == pytest.approx([3, 0.2, 1.7], rel=0.03)
    assert sy.fit({"x": x[order], "y": y[order]}, model).params == expected.params
    assert get_param_vector(sy.fit({"x": x * 1e6, "y": y * 1e-7}, model)) == pytest.approx(
        get_param_vector(expected) * [1e-7, 1e-6, 1e-6], rel=1e-9
    )


LOSS_FUNCTIONS = {
    "absolute": lambda y, p: abs(y - p),
    "quantile(0.8)": lambda y, p: np.maximum(0.8 * (y - p), 0.2 * (p - y)),
    "expectile(0.8)": lambda y, p: np.where(y > p, 0.8, 0.2) * (y - p) ** 2,
    "huber(0.1)": lambda y, p: np.where(abs(y - p) < 0.1, (y - p) ** 2 / 2, 0.1 * (abs(y - p) - 0.05)),
    "absolute_percentage": lambda y, p: abs(1 - p / y),
    "poisson": lambda y, p: 2 * (y * np.log(y / p) - y + p),
    "gamma": lambda y, p: 2 * (y / p - 1 - np.log(y / p)),
    "log(1 + (actual - predicted)**2)": lambda y, p: np.log1p((y - p) ** 2),
    "max(0, abs(actual - predicted) - 0.1)": lambda y, p: np.maximum(0, abs(y - p) - 0.1),
    "where(actual > predicted, x*(actual - predicted), predicted - actual)": lambda y, p: np.maximum(
        ONE_TO_TEN * (y - p), p - y
    ),
}


@pytest.mark.parametrize("aggregate", ["sum", "max"])
@pytest.mark.parametrize("loss", LOSS_FUNCTIONS)
def test_nelder_mead_does_not_improve_fit(loss, aggregate):
    y = 8 * ONE_TO_TEN / (3 + ONE_TO_TEN) + np.random.default_rng(2).normal(0, 0.3, 10)
    data, objective = {"x": ONE_TO_TEN, "y": y}, sy.Objective(loss, weights="1/x", aggregate=aggregate)
    fit = sy.fit(data, "y = michaelis_menten(x)", objective)

    def compute_total(params):
        return getattr(np, aggregate)(
            LOSS_FUNCTIONS[loss](y, evaluate_curve("michaelis_menten", ONE_TO_TEN, params)) / ONE_TO_TEN
        )

    assert (fit.status, sy.verify(fit, data).failures) == ("local", [])
    assert fit.value == pytest.approx(compute_total(get_param_vector(fit)), rel=1e-12)
    assert fit.value == pytest.approx(sy.score(data, "y", fit, objective).value, rel=1e-12)
    for start in ([8, 3], get_param_vector(fit)):
        assert fit.value <= minimize(compute_total, start, method="Nelder-Mead", tol=1e-10).fun * (1 + 1e-9)


def test_written_loss_matches_named_loss():
    named = sy.fit(simulate_assay(), "y ~ x", stderr="robust")
    written = sy.fit(simulate_assay(), "y ~ x", "(actual - predicted)**2", stderr="robust")
    assert (named.status, written.status) == ("optimal", "local")
    assert (written.params, written.stderr) == (pytest.approx(named.params), pytest.approx(named.stderr))


def test_probability_equation_gives_maximum_likelihood_estimate():
    data = {"x": np.full(10, 2.0), "y": [1] * 3 + [0] * 7}
    fit = sy.fit(data, "y = 1 - exp(-k*x)", "log")
    assert fit.params["k"] == pytest.approx(-np.log(0.7) / 2)
    assert fit.stderr["k"] == pytest.approx(np.sqrt(0.3 * 0.7 / 10) / (2 * 0.7))


def test_absolute_loss_ignores_gross_outliers():
    y = evaluate_curve("logistic4", DOSES, (1, 9, 4, 1.3))
    y[[4, 16]] = 900, -500
    fit = sy.fit({"x": DOSES, "y": y}, "y = logistic4(x)", "absolute")
    assert (fit.status, get_param_vector(fit)) == ("local", pytest.approx([1, 9, 4, 1.3], rel=1e-7))


@pytest.mark.parametrize("seed", range(6))
def test_breakpoint_may_coincide_with_record(seed):
    x = np.repeat(ONE_TO_TEN, 2)
    y = np.minimum(x, 5) + np.random.default_rng(seed).normal(0, 0.3, 20) + 0.6 * (x == 5)
    fit = sy.fit({"x": x, "y": y}, "y = a + b*min(x, c)", sy.Objective(aggregate="sum"))
    grid_minimum = min(np.polyfit(np.minimum(x, c), y, 1, full=True)[1][0] for c in np.linspace(2, 9, 141))
    assert (fit.status, fit.value <= grid_minimum * (1 + 1e-9)) == ("local", True)


def test_weights_and_standard_errors_match_curve_fit():
    data = simulate_assay(x=DOSES[3:])
    fit = sy.fit(data, "y = logistic4(x)", sy.Objective(weights="1/(1 + x)", weight_kind="precision"))
    expected_params, covariance = curve_fit(
        CURVE_FUNCTIONS["logistic4"], *data.values(), (1, 9, 4, 1), np.sqrt(1 + data["x"]), ftol=1e-14
    )
    assert get_param_vector(fit) == pytest.approx(expected_params, rel=1e-6)
    assert [*fit.stderr.values()] == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-4)


def test_fixed_parameter_matches_reduced_equation():
    decreasing_data = {"x": DOSES, "y": 9 - simulate_assay()["y"]}
    fixed = sy.fit(decreasing_data, "y = logistic4(x)", subject_to="bottom == 0")
    expected = sy.fit(decreasing_data, "y = top/(1 + (ec50/x)**hill)")
    assert fixed.params == pytest.approx({"bottom": 0, **expected.params})
    assert fixed.stderr == pytest.approx({"bottom": None, **expected.stderr})


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_shadow_price_matches_finite_difference(loss):
    tight, loose = (
        sy.fit(simulate_assay(), "y = logistic4(x)", loss, subject_to=f"hill + top/9 <= {bound}")
        for bound in (2, 2.000001)
    )
    assert tight.constraints[0].active
    assert tight.constraints[0].price == pytest.approx((tight.value - loose.value) / 1e-6, rel=1e-3)
    assert sy.verify(tight, simulate_assay()).ok


def test_start_selects_local_minimum_and_search_lists_optima():
    x = np.linspace(0, 6, 40)
    data = {"x": x, "y": np.sin(3 * x)}
    from_start, searched = sy.fit(data, "y = sin(k*x)", start={"k": 1.7}), sy.fit(data, "y = sin(k*x)")
    assert (from_start.status, from_start.value > 0.5, from_start.params["k"]) == (
        "local",
        True,
        pytest.approx(1.7, abs=0.3),
    )
    assert searched.params["k"] == pytest.approx(3)
    assert len(searched.optima) > 1
    for optimum in searched.optima:
        assert optimum.value == pytest.approx(np.mean((data["y"] - np.sin(optimum.params["k"] * x)) ** 2), abs=1e-12)
    assert 4 <= sy.fit(data, "y = sin(k*x)", subject_to="4 <= k <= 5").params["k"] <= 5


@pytest.mark.parametrize(("model", "start"), [("y = a**3*x", {"a": 0}), ("y = a*exp(-k*x)", {"a": 1, "k": 1})])
def test_start_with_zero_gradient_is_not_accepted(model, start):
    data = {"x": 1000 * ONE_TO_TEN, "y": 1000 * ONE_TO_TEN if "k" not in start else 2**-ONE_TO_TEN}
    assert sy.fit(data, model, start=start).value < 1e-20


@pytest.mark.parametrize(
    ("y", "model", "expected_names"),
    [
        (2 * ONE_TO_TEN, "y = michaelis_menten(x)", ["vmax", "km"]),
        (1.0 * (ONE_TO_TEN > 5), "y = logistic4(x)", ["hill"]),
    ],
)
def test_diverging_parameters_are_reported(y, model, expected_names):
    fit = sy.fit({"x": ONE_TO_TEN, "y": y}, model)
    assert (fit.status, fit.params, fit.runaway) == ("not_attained", None, expected_names)
    assert fit.value < 1e-12
    assert sy.verify(fit, {"x": ONE_TO_TEN, "y": y}).ok


@pytest.mark.parametrize(
    ("y", "model", "expected_names"),
    [
        (np.sqrt(ONE_TO_TEN), "y = a*exp(b + c*x)", ["a", "b"]),
        (0 * ONE_TO_TEN + 3, "y = logistic4(x)", ["ec50", "hill"]),
    ],
)
def test_unidentifiable_parameters_are_reported(y, model, expected_names):
    fit = sy.fit({"x": ONE_TO_TEN, "y": y}, model)
    assert (fit.status, fit.unique, fit.dependent) == ("local", False, expected_names)
    assert [name for name, error in fit.stderr.items() if error is None] == expected_names
    assert len(fit.predict({"x": ONE_TO_TEN})) == 10
    assert "cannot determine" in fit.to_text()


def test_verify_rejects_point_that_is_not_local_minimum(tmp_path):
    data = {"x": [1.0, 2.0], "y": [1.0, 2.0]}

    def verify_edited(model, **claims):
        (tmp_path / "fit.json").write_text(json.dumps(sy.fit(data, model).to_dict() | claims))
        return sy.verify(tmp_path / "fit.json", data).ok

    assert verify_edited("y = a**2*x")
    assert not verify_edited("y = a**2*x", status="optimal")
    assert not verify_edited("y = a**2*x", value=0.1)
    assert not verify_edited("y = a**2*x", params={"a": 2.0}, value=22.5)  # not stationary
    assert not verify_edited("y = a**2*x", params={"a": 0.0}, value=2.5, dependent=["a"])  # a maximum
    assert not verify_edited("y = a**3*x", params={"a": 0.0}, value=2.5, dependent=["a"])  # an inflection
    assert not verify_edited("y = abs(a)*x", params={"a": 0.0}, value=2.5)  # a ridge


@pytest.mark.parametrize(("loss", "row_count"), [("squared", 500_000), ("absolute", 40_000), ("huber(0.2)", 40_000)])
def test_streamed_fit_of_repeated_rows_matches_in_memory_fit(loss, row_count):
    small = simulate_assay(x=np.append(np.geomspace(0.05, 200, 499), 0))
    large = {name: np.tile(column, row_count // 500) for name, column in small.items()}
    objective = sy.Objective(loss, weights="1 + x/100")
    with ThreadPoolExecutor(2) as executor:
        fit = sy.fit(large, "y = logistic4(x)", objective, executor=executor)
    assert (fit.status, fit.params) == (
        "local",
        pytest.approx(sy.fit(small, "y = logistic4(x)", objective).params, rel=1e-6),
    )


def test_parameter_units_are_inferred():
    fit = sy.fit(simulate_assay(), "y = logistic4(x)", sy.Objective(units={"x": "ng", "y": "V"}))
    assert (fit.param_units, fit.invert(5).unit) == ({"bottom": "V", "top": "V", "ec50": "ng"}, "ng")


@pytest.mark.parametrize(
    ("model", "options", "message_pattern"),
    [
        ("y = logistic4(x - 1)", {}, "row 1"),
        ("y = logistic4(x) + c", {}, "stands alone"),
        ("y = a*sqrt(x - 1)**b", {}, "row 1"),
        ("y = logistic4(x)", {"start": {"hil": 1}}, "hill"),
        ("y = logistic4(x)", {"start": {"hill": float("nan")}}, "finite"),
        ("y = logistic4(x)", {"exact": True}, "[Ee]xact"),
    ],
)
def test_invalid_input_raises(model, options, message_pattern):
    with pytest.raises(sy.InputError, match=message_pattern):
        sy.fit(simulate_assay(), model, **options)


@pytest.mark.parametrize(
    ("model", "reduced", "start"),
    [
        ("y = a*b^(k*x)", lambda x, a, k: a * np.exp(k * x), (2, 0.2)),
        ("y = a*(x/b)^k", lambda x, a, k: a * x**k, (1, 1)),
        ("y = (a*x + b)/(c*x + d)", lambda x, a, b, c: (a * x + b) / (c * x + 1), (0.5, 2, -0.05)),
    ],
)
def test_redundant_parameter_is_dependent_and_not_divergent(model, reduced, start):
    x, y = ONE_TO_TEN, 2 * np.exp(0.2 * ONE_TO_TEN) + np.random.default_rng(0).normal(0, 0.1, 10)
    fit = sy.fit({"x": x, "y": y}, model)
    assert (fit.status, fit.unique, bool(fit.dependent)) == ("local", False, True)
    assert fit.predict({"x": x}) == pytest.approx(reduced(x, *curve_fit(reduced, x, y, start)[0]), rel=1e-4)


def test_redundant_parameter_does_not_hide_divergence():
    assert sy.fit({"x": ONE_TO_TEN, "y": ONE_TO_TEN}, "y = a*exp(k*x + d) + c").status == "not_attained"
