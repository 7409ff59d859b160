"""Fits that float64 alone cannot prove: distant origins, dependent columns, wide bounds and perfect fits."""

from fractions import Fraction
from unittest.mock import Mock

import differential
import numpy as np
import pytest

import steelyard as sy
from steelyard.solvers import newton

approx = pytest.approx

EPOCH = 1_700_000_000
PARABOLA = {"t": [EPOCH + 60 * index for index in range(5)], "y": [4, 1, 0, 1, 4]}


def fit_and_verify(data, *arguments, **options):
    fit = sy.fit(data, *arguments, **options)
    assert (fit.status, sy.verify(fit, data).failures) == ("optimal", [])
    return fit


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_ill_scaled_fits_agree_with_exact_arithmetic(first_seed):
    for seed in range(first_seed, first_seed + 10):
        _loss, status, faults = differential.check_case(seed)
        assert (seed, status == "unproved", set(faults) - {"not checked"}) == (seed, False, set())


def test_product_with_a_barely_resolved_copy_agrees_with_exact_arithmetic():
    assert differential.check_case(6123) == ("absolute", "optimal", [])


@pytest.mark.parametrize("seed", [589, 3648, 4715, 5122, 5227])
def test_constraint_that_amplifies_the_rounding_of_a_copy_gives_the_exact_minimum(seed):
    case = differential.generate_case(seed)
    assert differential.find_false_claims(case, case.fit(), differential.compute_minimum(case)) == []
    assert differential.check_case(seed)[1:] in [("optimal", []), ("optimal", ["not checked"])]


@pytest.mark.parametrize("seed", [241, 6705])
def test_verify_refuses_the_optimum_that_uses_rounding_as_a_regressor(seed, monkeypatch):
    case = differential.generate_case(seed)
    withheld = case.fit()
    monkeypatch.setattr("steelyard.estimation.higher_precision.uses_rounding_as_regressor", lambda *_arguments: False)
    claim = case.fit()
    assert (withheld.status, claim.status) == ("unproved", "optimal")
    assert claim.value < withheld.lower_bound
    assert not sy.verify(claim, case.data)


def test_null_vector_with_an_unresolved_error_is_not_taken_as_exact():
    assert differential.check_case(342) == ("quantile", "optimal", [])


def test_multiplier_of_rounding_size_does_not_move_the_point_to_a_distant_bound():
    assert differential.check_case(4064) == ("huber", "optimal", [])


def test_prediction_keeps_its_digits_beside_a_forced_loss():
    # The bound gives the first record a loss above 1e10, while the terms of the other two cancel.
    data = {"x": [2e10, 2e10 + 1, 2e10 + 2], "u": [0, 1, 1], "y": [0, 1, 0]}
    fit = fit_and_verify(data, "logit(y) = a*x + b*u", "log", subject_to="a >= 0.7")
    log_odds = [fit.precise_params["a"] * int(x) + fit.precise_params["b"] for x in data["x"][1:]]
    assert fit.predict(data)[1:] == approx([1 / (1 + np.exp(-float(value))) for value in log_odds], rel=1e-12)


def test_differential_check_detects_false_claims():
    case = differential.generate_case(1)
    fit, minimum = case.fit(), differential.compute_minimum(case)
    assert differential.find_false_claims(case, fit, minimum) == []
    assert {"lower_bound", "value", "params"} <= set(differential.find_false_claims(case, fit, minimum / 2))


@pytest.mark.parametrize(("loss", "minimum"), [("quantile(0.99)", 0.0075), ("quantile(0.9)", 0.075)])
def test_quantile_fit_on_millisecond_timestamps(loss, minimum):
    data = {"x": [1000 * EPOCH + offset for offset in (3, 8, 10, 15)], "y": [4001, 9000, 10999, 16001]}
    assert fit_and_verify(data, "y ~ x", loss).value == approx(minimum, rel=1e-9)


def test_saved_fit_keeps_the_digits_that_predictions_need(tmp_path):
    fit_and_verify(PARABOLA, "y ~ t + t^2").save(tmp_path / "fit.json")
    fit = sy.load(tmp_path / "fit.json", PARABOLA)
    assert fit.lower_bound == 0 <= fit.value < 1e-25
    assert fit.predict({"t": [EPOCH + 300, EPOCH - 30]}) == approx([9, 6.25], abs=1e-12)
    assert fit.ledger["predicted"].to_list() == approx(PARABOLA["y"], abs=1e-12)
    assert [*map(float, fit.precise_params.values())] == list(fit.params.values())
    # y = ((t − EPOCH − 120)/60)², expanded about EPOCH + 100.
    assert fit.centered.origin == {"t": EPOCH + 100}
    assert list(fit.centered.params.values()) == approx([1 / 9, -1 / 90, 1 / 3600])
    assert "(t - 1700000100)^2" in fit.to_text()


@pytest.mark.parametrize("origin", [2020, EPOCH, 1e15])
@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(0.5)", "expectile(0.8)", "poisson", "gamma", "log"])
def test_origin_changes_no_value_or_prediction(loss, origin):
    rng = np.random.default_rng(3)
    t, group = np.arange(40.0), rng.choice(["a", "b"], 40)
    y = rng.integers(2, size=40) if loss == "log" else rng.gamma(4, size=40) + np.sin(t / 9)
    tables = [{"t": t + shift, "g": group, "y": y} for shift in (0, origin)]
    near, far = (fit_and_verify(table, "y ~ g*t + t^2 + t^3", loss) for table in tables)
    assert far.value == approx(near.value, rel=1e-9)
    assert far.predict(tables[1]) == approx(near.predict(tables[0]), rel=1e-6)
    near_intervals, far_intervals = near.predict_intervals(tables[0]), far.predict_intervals(tables[1])
    assert far_intervals["upper"].to_numpy() == approx(near_intervals["upper"].to_numpy(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "quantile(0.9)", "huber(1)", "poisson"])
def test_large_fit_on_timestamps(loss, monkeypatch):
    monkeypatch.setattr("steelyard.execution.dataset.JIT_MIN_CELLS", 0)
    rng = np.random.default_rng(4)
    t = rng.integers(100_000, size=100_000) * 1.0
    table = {"z": rng.normal(size=len(t)), "y": rng.poisson(5 + t / 20_000) * 1.0}
    near, far = (fit_and_verify(table | {"t": t + shift}, "y ~ z + t + t^2", loss) for shift in (0, 1000 * EPOCH))
    assert far.value == approx(near.value, rel=1e-9)


def test_classes_on_timestamps():
    rng = np.random.default_rng(5)
    labels = rng.choice(["a", "b", "c"], 60)
    near, far = (
        fit_and_verify({"t": np.arange(60) + shift, "y": labels}, "y ~ t + t^2", "log") for shift in (0, EPOCH)
    )
    assert far.value == approx(near.value, rel=1e-9)


def test_rounding_of_a_logarithm_does_not_make_columns_dependent():
    # Over so short a range, 1, t and log(t) span the parabolas to within 1e-7.
    fit = fit_and_verify(PARABOLA, "y ~ t + log(t)")
    assert (fit.dependent, fit.value) == ([], approx(0, abs=1e-12))


@pytest.mark.parametrize("digit_count", [15, 17])
@pytest.mark.parametrize(
    ("model", "reduced"),
    [("y ~ c + f", "y ~ c"), ("y ~ c + f + c^2 + f^2", "y ~ c + c^2"), ("y ~ g:c + g:f", "y ~ g*c")],
)
def test_celsius_and_fahrenheit_are_dependent(model, reduced, digit_count):
    rng = np.random.default_rng(6)
    celsius = rng.uniform(-30, 40, 50)
    fahrenheit = [float(f"{value:.{digit_count}g}") for value in 1.8 * celsius + 32]
    data = {"c": celsius, "f": fahrenheit, "g": rng.choice(["a", "b"], 50), "y": rng.normal(size=50)}
    fit = fit_and_verify(data, model)
    assert fit.value == approx(sy.fit(data, reduced).value, rel=1e-9)
    assert "as exactly dependent" in " ".join(fit.to_text().split())


@pytest.mark.parametrize("model", ["y ~ log(x) + log(x^2)", "y ~ log(x) + log(2*x)", "y ~ I(sin(x)^2) + I(cos(x)^2)"])
def test_identities_are_dependent(model):
    data = {"x": [1, 2, 3, 5, 8], "y": [1, 3, 2, 5, 4]}
    fit = fit_and_verify(data, model)
    assert fit.unique is False
    assert fit.value == approx(sy.fit(data, model.partition(" + ")[0]).value, rel=1e-9)


def test_outlier_does_not_hide_a_difference_between_columns():
    data = {"x": [1e20, 1, 2], "z": [1e20, 2, 1], "y": [0, 1, -1]}
    fit = fit_and_verify(data, "y = a*x + b*z")
    assert (fit.params, fit.dependent) == (approx({"a": -1, "b": 1}), [])


@pytest.mark.parametrize("upper_bound", [1e6, 1e12, 1e21])
def test_wide_bound_on_duplicate_columns(upper_bound):
    data = {"x": [1, 2, 3, 4], "z": [1, 2, 3, 4], "y": [1, 3, 2, 5]}
    fit = fit_and_verify(data, "y = a*x + b*z", subject_to=f"0 <= a <= {upper_bound}")
    assert fit.value == approx(0.675, rel=1e-9)
    assert fit.ranges["a"] == approx([0, upper_bound])
    assert fit.predict(data) == approx([1.1, 2.2, 3.3, 4.4])


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(1)", "poisson", "gamma"])
def test_perfect_fit_with_many_levels(loss):
    data = {"g": [f"g{index:03}" for index in range(60)] * 2, "y": list(range(1, 61)) * 2}
    fit = fit_and_verify(data, "y ~ g", loss)
    assert fit.lower_bound == 0 <= fit.value < 1e-13


def test_perfect_line_has_simple_parameters():
    fit = fit_and_verify({"x": [0, 3, 6, 9], "y": [0, 1, 2, 3]}, "y = a*x + b")
    assert fit.params == {"a": float(Fraction(1, 3)), "b": 0}


EXTREME_SCALE_DATA = {"y": [1, 2.5, 2, 4], "x": [0, 1, 2, -3], "t": [1, 2, 4, 8]}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y ~ x + min(1e-320, t)", {}),
        ("y - 1e308 ~ t", {}),
        ("y = a*1e-320**y + b", {}),
        ("y = 1e-320*a", {"exact": True}),
        ("y = a*x + b", {"subject_to": "1e-320*a == 1"}),
    ],
)
def test_overflow_in_fit_raises_input_error(model, options):
    with pytest.raises(sy.InputError, match="beyond the range of floating point"):
        sy.fit(EXTREME_SCALE_DATA, model, **options)


def test_constant_column_near_float_maximum():
    # y - t is 0, 0.5, -2 and -4, whose mean is -1.375.
    assert sy.fit(EXTREME_SCALE_DATA, "y = t - 1e308*a").params["a"] * 1e308 == approx(1.375)


@pytest.mark.parametrize("magnitude", [1e154, 1e200])
def test_constant_column_too_large_to_square_raises_input_error(magnitude):
    with pytest.raises(sy.InputError, match="too large to square"):
        sy.fit({"x": [magnitude] * 4, "y": [1, 2.5, 2, 4]}, "y ~ x")


@pytest.mark.parametrize("origin", [0, EPOCH, 1000 * EPOCH])
def test_parameter_candidate_is_scored_without_cancellation(origin):
    data = {"t": [origin + offset for offset in range(5)], "y": [1, 1, 4, 9, 16]}
    candidates = {"square": {"a": origin**2, "b": -2 * origin, "c": 1}, "zero": {"a": 0, "b": 0, "c": 0}}
    comparison = sy.compare(data, "y", candidates, model="y = a + b*t + c*t^2")
    assert [entry.value for entry in comparison.ranking] == approx([1 / 5, 355 / 5])


@pytest.mark.parametrize("origin", [0, 2000, EPOCH, 1000 * EPOCH])
@pytest.mark.parametrize("model", ["y ~ start + end", "y ~ g*start + end", "y ~ start + end + start^2"])
def test_estimability_does_not_depend_on_origin(origin, model, tmp_path):
    start = origin + np.array([0, 70, 110, 250, 300, 420, 480, 600])
    data = {"start": start, "end": start + 60, "g": list("abababab"), "y": [1, 2, 2, 5, 4, 7, 6, 9]}
    fit_and_verify(data, model).save(tmp_path / "fit.json")
    fit, expected = sy.load(tmp_path / "fit.json"), sy.fit(data, model.replace(" + end", ""))
    distant_row = {"start": [origin + 10**6], "end": [origin + 10**6 + 60], "g": ["b"]}
    for rows in (data, distant_row):
        assert fit.predict(rows) == approx(expected.predict(rows))
    with pytest.raises(sy.InputError, match="leaves row 1 undetermined"):
        fit.predict({"start": [origin + 5], "end": [origin + 66], "g": ["b"]})


def test_timestamp_in_two_units_is_estimable_beyond_its_range():
    seconds = EPOCH + np.array([0, 70, 110, 250, 300, 420, 86_400])
    data = {"seconds": seconds[:6], "days": seconds[:6] / 86_400, "y": (seconds[:6] - EPOCH) / 10}
    fit = fit_and_verify(data, "y ~ seconds + days")
    assert fit.predict({"seconds": seconds, "days": seconds / 86_400}) == approx((seconds - EPOCH) / 10, abs=1e-4)


def test_exact_fit_predicts_without_precise_params():
    fit = sy.fit(PARABOLA, "y ~ t + t^2", exact=True)._replace(precise_params=None)
    assert fit.predict(PARABOLA) == approx(PARABOLA["y"], abs=1e-12)


@pytest.mark.parametrize("origin", [0, 10**6, EPOCH, 1000 * EPOCH])
def test_ranges_do_not_depend_on_origin(origin):
    # Any curve through [0, 1], [2, 4] and [3, 8] at the three times is optimal.
    data = {"t": origin + np.array([0, 0, 1, 1, 5, 5]), "y": [0, 1, 2, 4, 3, 8]}
    assert fit_and_verify(data, "y ~ t + t^2", "absolute").ranges["t**2"] == approx([-0.85, 0.1])
    pairs = {"t": data["t"][:4], "copy": data["t"][:4], "y": data["y"][:4]}
    fit = fit_and_verify(pairs, "y ~ t", "absolute")
    assert (fit.ranges["t"], fit.predict(pairs)) == (approx([1, 4]), approx([0.5, 0.5, 3, 3]))
    fit = fit_and_verify(pairs, "y ~ t + copy", "absolute", subject_to=["copy >= 0", "copy <= 1"])
    assert fit.ranges["t"] == approx([0, 4], abs=1e-6)


@pytest.mark.parametrize(("bound", "is_active"), [(1, True), (5, False)])
def test_constraint_activity_on_microseconds(bound, is_active):
    origin = 1_000_000 * EPOCH
    data = {"t": [origin, origin + 1, origin + 2], "y": [1, 3, 3]}  # unconstrained, the line starts at 4/3
    fit = fit_and_verify(data, "y = a*t + b", subject_to=f"{origin}*a + b <= {bound}")
    assert fit.constraints[0].active is is_active


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("slope", "offset"), [(1.8, 32), (np.pi, 0)])
def test_converted_column_does_not_relax_another_constraint(slope, offset, seed):
    random = np.random.default_rng(seed)
    x, u, noise, celsius = random.normal(size=(4, 5))
    data = {"x": x, "u": u, "y": x + noise / 3, "celsius": 20 * celsius, "converted": 20 * celsius * slope + offset}
    expected = sy.fit(data, "y ~ x + u + celsius", subject_to="x <= 0")
    fit = sy.fit(data, "y ~ x + u + celsius + converted", subject_to="x <= 0")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))
    assert "x" not in fit.dependent


@pytest.mark.parametrize("aggregate", ["cvar(0.5)", "worst_group(g)"])
def test_tail_fit_on_timestamps_scores_its_value(aggregate):
    random = np.random.default_rng(0)
    x = random.integers(0, 100, 30)
    data = {"x": x + 1.7e12, "y": x / 40 + random.normal(size=30), "g": ["a", "b", "c"] * 10}
    objective = sy.Objective(aggregate=aggregate)
    fit = sy.fit(data, "y ~ x", objective)
    assert sy.score(data, "y", fit, objective).value == pytest.approx(fit.value, rel=1e-9)
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize(("origin", "terms"), [(1.7e12, "x + x^2"), (1e15, "x*z")])
@pytest.mark.parametrize(("category", "penalty"), [("| g", None), ("+ g", "ridge(1e-12, on=g)")])
def test_rounding_of_a_product_is_never_a_dependence(origin, terms, category, penalty):
    random = np.random.default_rng(0)
    groups, steps, z = random.choice(list("abc"), 60), random.integers(0, 30, 60), random.normal(size=60)
    data = {"x": origin + steps, "z": z, "g": groups, "y": steps * (steps + z) + random.normal(size=60)}
    minimum = sy.fit({**data, "x": steps}, f"y ~ {terms} + g").value
    fit = sy.fit(data, f"y ~ {terms} {category}", sy.Objective(penalty=penalty))
    assert (fit.lower_bound or 0) <= minimum * (1 + 1e-6)


def test_newton_stops_when_constraints_round_its_steps_away(monkeypatch):
    # x is nearly constant, so the bounds cancel in every step. The exact oracle gave the minimum.
    x = [
        53.827224954132454,
        53.82722495417745,
        53.82722495414642,
        53.827224954156634,
        53.82722495414407,
        53.82722495411024,
    ]
    y = [
        2.0953080935426552e-07,
        -5.745557580036629e-07,
        8.528521849986356e-08,
        -1.253362101168445e-07,
        4.4778929252651196e-07,
        -3.119149006306276e-07,
    ]
    search_line = Mock(wraps=newton._search_line)
    monkeypatch.setattr(newton, "_search_line", search_line)
    objective, constraints = sy.Objective("expectile(0.75)", aggregate="sum"), ["a <= 1.91e-08", "0 <= c <= 1e14"]
    fit = sy.fit({"x": x, "y": y}, "y = a + b*x + c*x^2", objective, subject_to=constraints)
    assert (fit.status, fit.value) == ("optimal", approx(2.685872479608013e-13, rel=1e-9, abs=0))
    assert search_line.call_count < 200
