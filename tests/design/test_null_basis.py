"""A column that is dependent to within rounding must not relax a constraint, or make `verify` depend on row order."""

import numpy as np
import pytest

import steelyard as sy
from steelyard.design import null_basis
from steelyard.estimation.penalized.exact_problem import ExactPenalizedProblem

CONVERSIONS = {
    "fahrenheit": lambda data: 1.8 * data["celsius"] + 32,
    "irrational": lambda data: np.pi * data["celsius"],
    "combination": lambda data: data["celsius"] / 3 + data["altitude"] / 10,
}


def make_nested_data(seed, conversion="fahrenheit"):
    """Return data in which `celsius`, `altitude` and `converted` are constant within each level of `g`."""
    random = np.random.default_rng(seed)
    codes = np.arange(18) % 6
    celsius, altitude = np.round(random.normal(20, 5, size=(2, 6)), 1)[:, codes]
    x, noise = random.normal(size=(2, 18))
    data = {"celsius": celsius, "altitude": altitude, "g": np.array(list("abcdef"))[codes], "x": x}
    return data | {"y": x - codes**2 / 5 + noise / 3, "converted": CONVERSIONS[conversion](data)}


def shuffle_rows(data, seed):
    order = np.random.default_rng(seed).permutation(len(data["y"]))
    return {name: values[order] for name, values in data.items()}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize(
    "objective", ["squared", "absolute", "huber(0.5)", sy.Objective(penalty="ridge(0.01, on=x)")], ids=str
)
def test_nested_copy_does_not_relax_constraint(objective, conversion, seed):
    data, model = make_nested_data(seed, conversion), "y ~ x + g + celsius + altitude"
    expected = sy.fit(data, model, objective, subject_to="increasing(g)")
    fit = sy.fit(data, f"{model} + converted", objective, subject_to="increasing(g)")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))
    assert sy.verify(fit, shuffle_rows(data, seed)).failures == []


@pytest.mark.parametrize("seed", range(3))
def test_verify_rejects_constraint_relaxed_by_rounding(monkeypatch, seed):
    data, model = make_nested_data(seed), "y ~ x + g + celsius"
    expected = sy.fit(data, model, subject_to="increasing(g)")
    with monkeypatch.context() as patch:
        patch.setattr(null_basis, "_is_signed_sum", lambda _vector: True)  # disables `stabilize_null_basis`
        claim = sy.fit(data, f"{model} + converted", subject_to="increasing(g)")
    assert claim.status == "optimal"
    assert claim.value < expected.lower_bound * (1 - 1e-6)
    assert not sy.verify(claim, data).ok


@pytest.mark.parametrize("seed", range(3))
def test_undetected_cancellation_is_unproved(monkeypatch, seed):
    monkeypatch.setattr(null_basis, "_find_near_cancellations", lambda *_arguments: ())
    fit = sy.fit(make_nested_data(seed), "y ~ x + g + celsius + converted", subject_to="increasing(g)")
    assert fit.status == "unproved"


def test_penalized_fit_of_rounding_is_not_proved(monkeypatch):
    data, model = make_nested_data(0), "y ~ x + g + celsius + converted"
    objective = sy.Objective(penalty="ridge(0.01, on=x)")
    constraints = ["increasing(g)", "converted <= 1e30"]  # a constrained column is not removed as dependent
    assert sy.fit(data, model, objective, subject_to=constraints).status == "unproved"
    with monkeypatch.context() as patch:
        patch.setattr(ExactPenalizedProblem, "_fits_rounding", lambda *_arguments: False)
        claim = sy.fit(data, model, objective, subject_to=constraints)
    assert claim.status == "optimal"
    assert not sy.verify(claim, data).ok


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_near_saturated_fit_with_copy_verifies_in_any_row_order(loss, seed):
    random = np.random.default_rng(seed)
    x, u, z, noise = random.normal(size=(4, 5))
    data = {"x": x, "u": u, "z": 20 * z, "copy": 20 * z * np.pi, "y": x + noise / 3}
    data["w"] = 10.0 ** random.integers(-4, 5, 5)
    objective = sy.Objective(loss, weights="w")
    expected = sy.fit(data, "y ~ x + u + z", objective, subject_to="x <= 0")
    fit = sy.fit(data, "y ~ x + u + z + copy", objective, subject_to="x <= 0")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-8))
    assert fit.dependent == ["z", "copy"]
    for shuffle_seed in range(2):
        assert sy.verify(fit, shuffle_rows(data, shuffle_seed)).failures == []


@pytest.mark.parametrize("levels", [(2, 3), (20.3, 25.1), (-7, 11.5)])
def test_copy_of_binary_column_does_not_relax_total_effect(levels):
    celsius = np.tile(levels, 4)
    data = {"celsius": celsius, "fahrenheit": 1.8 * celsius + 32, "y": celsius + np.arange(8) / 8}
    for constraint in ("celsius + 1.8*fahrenheit <= 0", "celsius + 1.8*fahrenheit == 0"):
        fit = sy.fit(data, "y ~ celsius + fahrenheit", subject_to=constraint)
        # The constraint holds the slope at 0, so the minimum is the variance of y.
        assert fit.status == "unproved" or fit.value == pytest.approx(np.var(data["y"]), rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_dropped_timestamp_does_not_depend_on_row_order(seed):
    random = np.random.default_rng(seed)
    offsets, noise = 10 * random.normal(size=(2, 10))
    data = {"x": 1.3e12 + offsets, "y": offsets + noise}
    data["z"] = 1.8 * data["x"]
    fit = sy.fit(data, "y ~ x + z")
    assert fit.value == pytest.approx(np.var(data["y"]) * (1 - np.corrcoef(offsets, data["y"])[0, 1] ** 2), rel=1e-3)
    for shuffle_seed in range(4):
        assert sy.verify(fit, shuffle_rows(data, shuffle_seed)).failures == []
