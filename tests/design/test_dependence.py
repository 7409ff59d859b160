"""Columns are dependent only to within each row's own rounding, which no power or large value may amplify."""

from fractions import Fraction

import numpy as np
import pytest
from flint import fmpq, fmpq_mat

import steelyard as sy

STEPS = np.array([0, 3, 5, 9, 10, 14, 17, 22, 24, 29])
Y = np.array([4, 1, 0.5, -1, 0, 1, 2.5, 7, 6, 3])
POWERS = {"x": (1, 0), "z": (0, 1), "x:z": (1, 1), "x^2": (2, 0), "z^2": (0, 2), "x^3": (3, 0), "z^3": (0, 3)}
MODELS = ["z + x^2", "x + z + x:z", "x + x:z", "x + z + x^2 + z^3", "x^2 + z^2"]
TIMES = {
    "seconds": 1e9 + STEPS / 64,
    "milliseconds": 7441865186293.25 + STEPS / 64,
    "integers": 1e15 + STEPS,
    "outlier": np.append(0.5, 1e9 + STEPS[1:] / 64),
}


def to_rationals(values):
    return np.array([fmpq(*Fraction(value).as_integer_ratio()) for value in values])


def compute_minimum(data, terms):
    """Solve the normal equations in fractions, and return the mean squared residual. `g` has the levels a and b."""
    x, z, y = (to_rationals(data[name]) for name in "xzy")
    columns = [x**0]
    for term in terms.split(" + "):
        x_power, z_power = (0, 0) if term == "g" else POWERS[term.removeprefix("g:")]
        factors = [to_rationals(1.0 * (data["g"] == level)) for level in "ab"] if term[0] == "g" else [1]
        columns += [x**x_power * z**z_power * factor for factor in factors]
    design = np.array(columns)
    reduced, rank = fmpq_mat(np.column_stack([design @ design.T, design @ y]).tolist()).rref()
    fitted = sum(row[-1] * design[next(filter(row.__getitem__, range(len(row))))] for row in reduced.tolist()[:rank])
    return float((y - fitted) @ (y - fitted)) / len(y)


@pytest.mark.parametrize("terms", MODELS)
@pytest.mark.parametrize("shift", [0, 60])
@pytest.mark.parametrize("times", TIMES)
def test_exact_copy_has_the_exact_minimum(times, shift, terms):
    data = {"x": TIMES[times], "z": TIMES[times] + shift, "y": Y}
    fit = sy.fit(data, f"y ~ {terms}")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(compute_minimum(data, terms), rel=1e-9))
    assert sy.verify(fit, {name: values[::-1] for name, values in data.items()}).failures == []


@pytest.mark.parametrize("terms", MODELS[:4])
@pytest.mark.parametrize(("slope", "offset"), [(1 / 86_400, 0), (1.8, 32)])
def test_amplified_rounding_of_a_copy_is_taken_as_data(slope, offset, terms):
    data = {"x": TIMES["seconds"], "z": TIMES["seconds"] * slope + offset, "y": Y}
    fit = sy.fit(data, f"y ~ {terms}")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(compute_minimum(data, terms), rel=1e-9))


@pytest.mark.parametrize("origin", [0, 1e9])
def test_rounded_copy_without_a_power_stays_dependent(origin):
    data = {"x": TIMES["seconds"], "z": (TIMES["seconds"] - origin) / 86_400, "y": Y}
    fit = sy.fit(data, "y ~ z + x + x^2")
    assert fit.value == pytest.approx(compute_minimum(data, "x + x^2"), rel=1e-9)
    assert {"x", "z"} <= set(fit.dependent) <= {"Intercept", "x", "z"}


def test_rounded_nonlinear_function_of_an_input_stays_dependent():
    data = {"x": 2 + STEPS / 7, "z": np.pi * (2 + STEPS / 7) ** 2, "y": Y}
    assert sy.fit(data, "y ~ z + x^2").value == pytest.approx(compute_minimum(data, "x^2"), rel=1e-9)


@pytest.mark.parametrize(("suffix", "penalty"), [("| g", None), ("+ u", "ridge(1, on=u)")])
@pytest.mark.parametrize(("origin", "terms"), [(1e9, "x + z + x^2 + z^3"), (1e12, "x^2 + z^2"), (1e9, "x + x^2 + x^3")])
def test_outlier_does_not_make_an_absorbed_or_penalized_power_dependent(origin, terms, suffix, penalty):
    x = np.append(0.5, origin + STEPS[1:] / 2)
    data = {"x": x, "z": x + 60, "y": Y, "g": ["a"] * len(Y), "u": 0 * Y}
    fit = sy.fit(data, f"y ~ {terms} {suffix}", sy.Objective(penalty=penalty))
    assert fit.status == "unproved" or fit.value == pytest.approx(compute_minimum(data, terms), rel=1e-9)


def test_curvature_within_distant_levels_is_not_dropped():
    # Each session has its own intercept and slope, which absorb its origin.
    steps, sessions = np.tile(STEPS, 2), np.repeat([0, 1], len(STEPS))
    y = np.append(Y, 2 * Y)
    design = np.column_stack([sessions**0, sessions, steps, steps * sessions, steps**2])
    minimum = np.linalg.lstsq(design, y)[1][0] / len(y)
    data = {"x": 1e8 * (1 + sessions) + steps / 2, "g": np.array(["a", "b"])[sessions], "y": y}
    fit = sy.fit(data, 'y ~ x + I(x*(g == "b")) + x^2 | g')
    assert fit.status == "unproved" or fit.value == pytest.approx(minimum, rel=1e-9)


@pytest.mark.parametrize("terms", ["g:x + g:z + g:x^2", "g + g:z + x^2", "g + g:x^2 + g:z^2"])
@pytest.mark.parametrize("shift", [0, 60])
@pytest.mark.parametrize("other", ["unrelated", "rescaled"])
def test_copy_in_only_one_category_has_the_exact_minimum(other, shift, terms):
    x = TIMES["seconds"]
    z = np.append(x + shift, np.cos(STEPS) if other == "unrelated" else 2 * x + 7)
    data = {"x": np.tile(x, 2), "z": z, "g": np.repeat(["a", "b"], len(x)), "y": np.append(Y, 2 * Y[::-1])}
    fit = sy.fit(data, f"y ~ {terms}")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(compute_minimum(data, terms), rel=1e-9))


def test_copy_in_all_rows_but_an_outlier_has_the_exact_minimum():
    data = {"x": TIMES["outlier"], "z": np.append(3e9, TIMES["outlier"][1:]), "y": Y}
    assert sy.fit(data, "y ~ z + x^2 + x^3").value == pytest.approx(compute_minimum(data, "z + x^2 + x^3"), rel=1e-9)


@pytest.mark.parametrize(
    ("term", "compute"), [("q:r", np.multiply), ("I(max(q - 0.25, 0))", lambda q, r: np.maximum(q - 0.25, 0))]
)
def test_rounded_term_that_is_linear_between_some_rows_stays_dependent(term, compute):
    q, r = np.tile([0.1, 0.3, 0.7, 1.1, 1.3], 2), np.repeat([1, 0.3], 5)
    data = {"q": q, "r": r, "x": compute(q, r) / 3, "z": q, "y": Y}
    assert sy.fit(data, f"y ~ x + {term}").value == pytest.approx(compute_minimum(data, "x"), rel=1e-9)


@pytest.mark.parametrize("terms", ["g + g:x", "g + g:x + g:x^2", "g + z", "x + z"])
@pytest.mark.parametrize(("origin", "spread", "size"), [(1e8, 5e-6, 1e13), (1e8, 5e-6, 1e30), (-1e-60, 3e-60, 1e70)])
def test_large_category_does_not_hide_the_variation_in_a_small_one(origin, spread, size, terms):
    small, large = origin + spread * STEPS / 29, size * (1 + STEPS / 29)
    z = np.append(small[::-1], large if terms == "x + z" else np.full(len(STEPS), size))
    data = {"x": np.append(small, large), "z": z, "g": np.repeat(["a", "b"], len(Y)), "y": np.append(Y, 2 * Y[::-1])}
    fit = sy.fit(data, f"y ~ {terms}")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(compute_minimum(data, terms), rel=1e-9))
    assert sy.verify(fit, {name: values[::-1] for name, values in data.items()}).failures == []


@pytest.mark.parametrize("model", ["y ~ g + x", "y ~ x | g", "y ~ g + x + u"])
@pytest.mark.parametrize(
    ("origin", "constants"), [(1e8, [1e13]), (1e8, [2e8, 1e13, 3e13]), (0, [1e15, 2e15, 3e15]), (1e8, [0, 1e140])]
)
def test_variation_within_one_small_level_is_not_rounding(origin, constants, model):
    small = origin + 5e-6 * STEPS / 29
    x = np.append(small, np.repeat(constants, len(Y)))
    data = {"x": x, "g": np.repeat(list("abcd"), len(Y))[: len(x)], "y": np.resize(Y, len(x)), "u": 0 * x}
    # Only the first level has a slope to fit, and subtracting its origin is exact.
    first_squares = np.linalg.lstsq(np.vander((small - origin) * 1e6, 2), Y)[1][0]
    minimum = (first_squares + len(constants) * len(Y) * Y.var()) / len(x)
    fit = sy.fit(data, model, sy.Objective(penalty="ridge(1, on=u)" if "u" in model else None))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(minimum, rel=1e-9))


@pytest.mark.parametrize("factor", [1.0, 0.5])
@pytest.mark.parametrize("suffix", ["", "| k"])
def test_numeric_indicator_of_large_values_does_not_hide_the_variation_in_small_ones(factor, suffix):
    x, z = np.append(STEPS, np.full(len(Y), 1e40)), np.repeat([0, factor], len(Y))
    data = {"x": x, "z": z, "k": ["a"] * len(x), "y": np.append(Y, 2 * Y[::-1])}
    fit = sy.fit(data, f"y ~ x + z {suffix}")
    assert (suffix and fit.status == "unproved") or fit.value == pytest.approx(compute_minimum(data, "x + z"), rel=1e-9)


@pytest.mark.parametrize("small", [1e-34 * (1 + 1e-10 * STEPS), 1e-65 * np.cos(STEPS)])
def test_large_level_does_not_hide_the_curvature_between_copies(small):
    x = np.append(small, np.full(len(Y), 1e65))
    data = {"x": x, "z": 2 * x, "g": np.repeat(["b", "a"], len(Y)), "y": np.append(Y, 2 * Y[::-1])}
    assert sy.fit(data, "y ~ g + z + x:z").value == pytest.approx(compute_minimum(data, "g + z + x:z"), rel=1e-9)


def test_linear_terms_that_cancel_do_not_hide_a_small_product():
    x = np.append(3e-68 * (1 + 1e-9 * STEPS), np.full(len(Y), 3e67))
    z = 2 * x * np.append(np.ones(len(Y)), 1 + 1e-7 * STEPS)
    data = {"x": x, "z": z, "g": np.repeat(["a", "b"], len(Y)), "y": np.append(Y, 2 * Y[::-1])}
    fit = sy.fit(data, "y ~ g + x + z + x:z")
    assert fit.status == "unproved" or fit.value == pytest.approx(compute_minimum(data, "g + x + z + x:z"), rel=1e-9)


def test_narrow_cluster_in_centered_copies_is_not_cancellation():
    small, large = 1e8 + 5e-6 * STEPS / 29, 1e13 * np.cos(STEPS)
    data = {"x": np.append(small, large), "z": np.append(small[::-1], large), "y": np.append(Y, 2 * Y[::-1])}
    assert sy.fit(data, "y ~ x + z").value == pytest.approx(compute_minimum(data, "x + z"), rel=1e-9)


@pytest.mark.parametrize("is_copy", [True, False])
def test_unpenalized_block_is_dependent_only_if_its_small_rows_are(is_copy):
    rng = np.random.default_rng(0)
    block, y = rng.normal(size=(100, 65)), rng.normal(size=100)
    block[:10, :2] *= 1e-20
    block[0 if is_copy else 10 :, 1] = block[0 if is_copy else 10 :, 0]
    difference = (block[:, 1] - block[:, 0]) * 1e20
    design = np.column_stack([np.ones(100), difference, np.delete(block, 1, axis=1)])
    minimum = np.mean((y - design @ np.linalg.lstsq(design, y)[0]) ** 2)
    fit = sy.fit({"X": block, "u": 0 * y, "y": y}, "y ~ X + u", sy.Objective(penalty="ridge(1, on=u)"))
    assert (fit.status == "unproved" and not is_copy) or fit.value == pytest.approx(minimum, rel=1e-9)
    assert fit.status == "optimal" or not is_copy


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_absorbed_fit_with_origins_by_level_matches_the_centered_data(loss, tmp_path):
    is_small, levels = np.arange(30) < 10, np.repeat(["c", "a", "b"], 10)
    offsets = np.where(is_small, np.tile(STEPS, 3) / 2**20, 0.0)
    data = {"g": levels, "t": np.tile(["p", "q"], 15), "u": np.cos(np.arange(30)), "y": np.resize(Y + 2, 30)}
    expected = sy.fit(data | {"x": offsets}, "y ~ x + u | g + t", loss)
    data["x"] = offsets + np.repeat([1e8, 1e30, -1e20], 10)
    fit = sy.fit(data, "y ~ x + u | g + t", loss)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))
    assert fit.params == pytest.approx(expected.params, rel=1e-6)
    assert fit.stderr == pytest.approx(expected.stderr, rel=1e-6)
    shifts = fit.params["x"] * np.array([1e30, -1e20, 1e8, 0, 0])
    assert fit.effects["effect"].to_numpy() == pytest.approx(expected.effects["effect"].to_numpy() - shifts, rel=1e-6)
    fit.save(tmp_path / "fit.json")
    assert sy.load(tmp_path / "fit.json").predict(data) == pytest.approx(expected.predict(data | {"x": offsets}))
    assert sy.verify(tmp_path / "fit.json", {name: values[::-1] for name, values in data.items()}).failures == []


@pytest.mark.parametrize(
    ("terms", "reduced"),
    [("x | g", "C(g)"), ("x | g + t", "C(g) + C(t)"), ("x + z | t", "x + C(t)"), ("z | g + t", "C(g) + C(t)")],
)
def test_absorbed_dependence_holds_across_scales(terms, reduced):
    rng = np.random.default_rng(0)
    g, t, y = np.arange(60) // 10, np.arange(60) % 4, rng.normal(size=60)
    x = np.array([1e-30, 0, 0.1, 3, 1e20, 1e60])[g]
    z = 2.54 * x if "x" in terms else rng.normal(size=6)[g] + rng.normal(size=4)[t]
    data = {"x": x, "z": z, "g": g.astype(str), "t": t.astype(str), "y": y}
    fit, expected = sy.fit(data, f"y ~ {terms}"), sy.fit(data, f"y ~ {reduced}")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))
    assert fit.dependent


def test_sum_of_large_effects_does_not_hide_the_variation_in_a_small_cell():
    g, t = np.arange(36) // 9, np.arange(36) % 3
    offsets = (g + t == 0) * np.arange(36) / 2**42
    data = {"g": g.astype(str), "t": t.astype(str), "x": 1 + 5000 * g + t + offsets, "y": np.resize(Y, 36)}
    fit, expected = sy.fit(data, "y ~ x | g + t"), sy.fit(data | {"x": offsets}, "y ~ x | g + t")
    assert fit.status == "unproved" or fit.value == pytest.approx(expected.value, rel=1e-9)


CELSIUS = 1 + np.append(STEPS[:-1], STEPS[:-1].mean() + 1e-3) / 7
PRICES = np.array([7.1, 7.2, 7.2, 9.3, 9.4, 6.1, 6.3, 11.7, 11.8, 8.3, 3.9])
COPIES_NEAR_ZERO = {
    "centred": (CELSIUS - CELSIUS.mean(), (1.8 * CELSIUS + 32) - (1.8 * CELSIUS + 32).mean()),
    "standardised": tuple((values - values.mean()) / values.std() for values in (CELSIUS, 1.8 * CELSIUS + 32)),
    "differences": (np.diff(PRICES), np.diff(PRICES * 1.1)),
    "residues": (np.append([0, 0], STEPS[2:] / 7), np.append([1.1 + 2.2 - 3.3, 3.3 - 2.2 - 1.1], STEPS[2:] / 7)),
}


@pytest.mark.parametrize("name", COPIES_NEAR_ZERO)
def test_copies_that_cancel_near_zero_stay_dependent(name):
    data = dict(zip("xz", COPIES_NEAR_ZERO[name], strict=True)) | {"y": Y}
    fit = sy.fit(data, "y ~ x + z")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(compute_minimum(data, "x"), rel=1e-9))


def test_square_of_a_copy_is_not_dependent_in_a_narrow_level_beside_a_large_one():
    steps = np.array([1, 7, 4, 3, 9, 8, 2, 12])
    x = np.append(np.full(3, 2.0**116), 2.0**-116 * (1 + steps * 2.0**-40))
    data = {"x": x, "z": 2 * x, "g": ["b"] * 3 + ["a"] * 8, "y": np.append(np.zeros(3), steps**2 + steps % 2)}
    fit = sy.fit(data, "y ~ g + z + x^2", sy.Objective(aggregate="sum"))
    expected = np.polyfit(steps, data["y"][3:], 2, full=True)[1][0]
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, rel=1e-9))
