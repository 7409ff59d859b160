"""Fits with no start on years and timestamps, on sinusoids of unknown period, and under a loss with a pole."""

import numpy as np
import pytest

import steelyard as sy

EPOCH = 1_700_000_000
# The origin and the range of x.
AXES = {
    "years": (1990.0, 30.0),
    "seconds": (EPOCH, 86_400.0),
    "milliseconds": (1000.0 * EPOCH, 60_000.0),
    "seconds_over_a_year": (EPOCH, 3.2e7),
    "milliseconds_over_a_year": (1000.0 * EPOCH, 3.2e10),
}
NOISE = 0.05


def compute_logistic(u, random):
    return 8 / (1 + np.exp(-random.uniform(8, 20) * (u - random.uniform(0.3, 0.7))))


def compute_gaussian(u, random):
    return 1 + 5 * np.exp(-(((u - random.uniform(0.2, 0.8)) / random.uniform(0.04, 0.15)) ** 2) / 2)


def compute_exponential(u, random):
    return 4 * np.exp(random.choice([-1, 1]) * random.uniform(1, 4) * u)


def compute_sinusoid(u, random):
    return 2 + 3 * np.sin(2 * np.pi * random.uniform(1.5, len(u) / 3) * u + random.uniform(0, 6))


SHIFT_INVARIANT_MODELS = {
    "L/(1 + exp(-k*(x - c)))": compute_logistic,
    "L/(1 + exp(a + b*x))": compute_logistic,
    "gaussian_peak(x)": compute_gaussian,
    "b + h*exp(-(x - c)**2/(2*s**2))": compute_gaussian,
    "a + b*min(x, c)": lambda u, random: 1 + 5 * np.minimum(u, random.uniform(0.3, 0.7)),
    "exp(a + k*x)": compute_exponential,
    "A*sin(2*pi*x/P + p) + c": compute_sinusoid,
    "A*cos(2*pi*f*(x - t)) + c": compute_sinusoid,
    "a*sin(w*x) + b*cos(w*x) + c": compute_sinusoid,
    "A*sin(w*x + p) + b*x + c": lambda u, random: compute_sinusoid(u, random) + 20 * u,
    "A*sin(w*x + p) + B*sin(v*x + q) + c": lambda u, random: (
        compute_sinusoid(u, random) + compute_sinusoid(u, random) / 4
    ),
}
# Their scale parameter is about exp(-k·origin), which must be within the range of floating point.
SCALED_MODELS = {
    "a*exp(k*x)": compute_exponential,
    "a*b**x": compute_exponential,
    "a*2**(x/T)": compute_exponential,
    "exponential_decay(x)": lambda u, random: 3 + compute_exponential(u, random),
    "L/(1 + b*exp(-k*x))": lambda u, random: 8 / (1 + np.exp(-random.uniform(5, 9) * (u - 0.5))),
    "a*exp(-k*x)*cos(w*x + p)": lambda u, random: (compute_sinusoid(u, random) - 2) * np.exp(-2 * u),
}


def simulate_data(compute_mean, axis, seed, row_count=120, is_even=True):
    """Return the data, and the mean squared error of the true curve, which the global minimum cannot exceed."""
    random = np.random.default_rng(seed)
    origin, span = AXES[axis]
    x = origin + span * (np.linspace(0, 1, row_count) if is_even else random.random(row_count))
    noise = random.normal(0, NOISE, row_count)
    return {"x": x, "y": compute_mean((x - origin) / span, random) + noise}, np.mean(noise**2)


def assert_global_minimum(model, data, true_value, objective=None, **options):
    fit = sy.fit(data, f"y = {model}", objective, **options)
    assert (fit.status, fit.dependent) == ("local", [])
    assert fit.value <= true_value
    assert fit.value == pytest.approx(sy.score(data, "y", fit, objective).value, rel=1e-9)
    assert sy.verify(fit, data).failures == []
    return fit


@pytest.mark.parametrize(("axis", "is_even"), [("years", True), ("seconds", False), ("milliseconds", True)])
@pytest.mark.parametrize("model", SHIFT_INVARIANT_MODELS)
def test_shift_invariant_model_reaches_global_minimum(model, axis, is_even):
    assert_global_minimum(model, *simulate_data(SHIFT_INVARIANT_MODELS[model], axis, seed=0, is_even=is_even))


@pytest.mark.parametrize("axis", ["years", "seconds_over_a_year", "milliseconds_over_a_year"])
@pytest.mark.parametrize("model", SCALED_MODELS)
def test_scaled_model_reaches_global_minimum(model, axis):
    assert_global_minimum(model, *simulate_data(SCALED_MODELS[model], axis, seed=1))


@pytest.mark.parametrize(
    ("model", "compute_mean"),
    [
        ("logistic4(x)", compute_logistic),
        ("logistic5(x)", compute_logistic),
        ("power_law(x)", lambda u, _random: 4 * np.exp(u)),
    ],
)
def test_dose_response_curve_fits_years(model, compute_mean):
    data, true_value = simulate_data(compute_mean, "years", seed=2)
    assert_global_minimum(model, data, 2 * true_value)  # the true curve is only close to these


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(0.05)"])
def test_origin_changes_neither_value_nor_standard_error_of_rate(loss):
    data, _true_value = simulate_data(compute_exponential, "years", seed=3)
    shifted = sy.fit(data, "y = a*exp(k*(x - 1990))", loss, stderr="robust")
    fit = assert_global_minimum("a*exp(k*x)", data, shifted.value * (1 + 1e-9), loss, stderr="robust")
    assert (fit.params["k"], fit.stderr["k"]) == pytest.approx((shifted.params["k"], shifted.stderr["k"]), rel=1e-5)


def test_covariance_is_in_original_parameters():
    data, _true_value = simulate_data(compute_exponential, "years", seed=3)
    fit, logarithmic = sy.fit(data, "y = a*exp(k*x)"), sy.fit(data, "y = exp(b + k*x)")
    jacobian = fit.predict(data)[:, None] * np.column_stack([np.ones(120), data["x"]])
    expected = np.linalg.norm(np.linalg.pinv(jacobian), axis=1) * fit.uncertainty.residual_sd
    assert [*logarithmic.stderr.values()] == pytest.approx(expected, rel=1e-6)
    assert fit.stderr["a"] / fit.params["a"] == pytest.approx(expected[0], rel=1e-6)


def test_constraints_apply_to_original_parameters():
    data, true_value = simulate_data(compute_gaussian, "seconds", seed=4)
    bound = round(sy.fit(data, "y = gaussian_peak(x)").params["center"]) - 500
    tight = assert_global_minimum("gaussian_peak(x)", data, np.inf, subject_to=f"center <= {bound}")
    loose = sy.fit(data, "y = gaussian_peak(x)", subject_to=f"center <= {bound + 1}")
    assert (tight.params["center"], tight.stderr["center"]) == (bound, None)
    assert tight.constraints[0].price == pytest.approx(tight.value - loose.value, rel=1e-2)
    data, true_value = simulate_data(compute_exponential, "years", seed=4)
    assert_global_minimum("a*exp(k*x)", data, true_value, subject_to="a >= 0")


def test_unrepresentable_scale_is_unproved_and_names_origin():
    data, true_value = simulate_data(compute_exponential, "seconds", seed=5)
    fit = sy.fit(data, "y = exponential_decay(x)")
    assert (fit.status, fit.params) == ("unproved", None)
    assert f"(x - {EPOCH})" in fit.to_text().replace("\n", " ")
    assert_global_minimum(f"exponential_decay(x - {EPOCH})", data, true_value)


@pytest.mark.parametrize("row_count", [5_000, 100_000])
def test_period_is_found_in_long_series(row_count):
    data, true_value = simulate_data(compute_sinusoid, "seconds_over_a_year", seed=6, row_count=row_count)
    fit = assert_global_minimum("A*sin(2*pi*x/P + p) + c", data, true_value)
    assert fit.params["P"] > 2 * np.diff(data["x"]).max()  # not an alias
    assert abs(fit.params["p"]) <= np.pi


@pytest.mark.parametrize("model", ["a*exp(k*x)", "A*sin(2*pi*x/P + p) + c", "gaussian_peak(x)"])
def test_batched_groups_match_separate_fits(model):
    compute_mean = (SHIFT_INVARIANT_MODELS | SCALED_MODELS)[model]
    groups = [simulate_data(compute_mean, "years", seed, row_count=60 + seed)[0] for seed in range(8)]
    data = {name: np.concatenate([group[name] for group in groups]) for name in ("x", "y")}
    data["g"] = [f"g{index}" for index, group in enumerate(groups) for _row in group["x"]]
    fits = sy.fit(data, f"y = {model}", by="g")
    for group, group_data in zip(fits.groups, groups, strict=True):
        expected = sy.fit(group_data, f"y = {model}")
        assert (group.status, group.value) == ("local", pytest.approx(expected.value, rel=1e-8))
        assert group.stderr == pytest.approx(expected.stderr, rel=1e-4, abs=0)
        assert group.fit.stderr == pytest.approx(group.stderr, rel=1e-9, abs=0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "loss",
    ["4*(actual/sqrt(predicted) + sqrt(predicted) - 2*sqrt(actual))", "(actual - predicted)**2/abs(predicted)"],
)
def test_loss_with_pole_is_never_local_above_constant_fit(loss, seed):
    random = np.random.default_rng(seed)
    y = random.gamma(1, 1000, 30) * (random.random(30) < 0.4)
    data = {"g": random.choice(list("abc"), 30), "h": random.choice(list("uv"), 30), "y": y}
    fit = sy.fit(data, "y ~ g + h", loss)
    assert fit.value <= sy.score(data, "y", str(y.mean()), loss).value


def test_start_beyond_pole_falls_back_to_constant_fit():
    data = {"y": [1.0, 2.0, 3.0]}
    fit = sy.fit(data, "y = c", "(actual - predicted)**2/abs(predicted)", start={"c": -2})
    assert (fit.status, fit.params["c"]) == ("local", pytest.approx(np.sqrt(14 / 3)))


def test_term_that_overflows_on_one_record_does_not_hide_every_start():
    x = np.array([1.41, 1.557, 1.716, 2.098, 4.097, 5.619, 6.521, 7.061, 8.247, 9.113, 9.441, 9.685])
    y = np.array([0.6933, 0.6646, 0.6331, 0.5764, 0.2844, 0.2102, 0.1651, 0.1439, 0.0865, 0.0708, 0.0671, 0.0476])
    fit = sy.fit({"x": x, "y": y}, "y = a*exp(-b*x) + c*exp(-d*x)")
    one_term_residuals = y - np.exp(np.polyval(np.polyfit(x, np.log(y), 1), x))
    assert fit.value <= np.mean(one_term_residuals**2)


def test_negated_negative_estimate_is_printed_without_sign():
    x = np.arange(6.0)
    assert "y = 3*exp(0.5*x)" in sy.fit({"x": x, "y": 3 * np.exp(x / 2)}, "y = a*exp(-b*x)").to_text()
