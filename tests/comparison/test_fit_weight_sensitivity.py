"""A fit's optimum as a function of a multiplier on one group's weights."""

from fractions import Fraction

import numpy as np
import pytest

import steelyard as sy

THREE_RECORDS = {"x": [0, 1, 2], "y": [1, 2, 2]}


def test_intercept_matches_weighted_mean():
    fit = sy.fit(
        THREE_RECORDS, "y = a*x + b", sy.Objective(aggregate="sum"), subject_to="a == 1/2", vary="x == 1", exact=True
    )
    (varied,) = fit.varied
    for optimum in varied.optima:  # y − x/2 is 1, 3/2 and 1
        t = Fraction(optimum.t)
        assert (optimum.exact.params["b"], optimum.exact.value) == ((2 + t * 3 / 2) / (2 + t), t / (4 + 2 * t))
    assert (varied.formulas["b"], varied.value_formula) == ("(4 + 3*t)/(4 + 2*t)", "t/(4 + 2*t)")


@pytest.mark.parametrize("aggregate", ["sum", "mean", "mean_per_record"])
def test_formulas_match_refits(aggregate):
    data = {"x": [0, 1, 2, 3, 5, 6], "y": [1, 2, 2, 5, 4, 9], "g": list("aabbcc")}
    fit = sy.fit(
        data, "y ~ x", sy.Objective(weights="1 + x", aggregate=aggregate), vary="g", vary_at=["1/2", 3], exact=True
    )
    assert [group.group for group in fit.varied] == ["a", "b", "c"]
    for group in fit.varied:
        for optimum in group.optima:
            formulas = [*group.formulas.values(), group.value_formula]
            values = [sy.score({"t": [optimum.t]}, "0", text, "predicted", exact=True).exact.value for text in formulas]
            assert values == [*optimum.exact.params.values(), optimum.exact.value]


def test_optima_match_weighted_least_squares(tmp_path):
    rng = np.random.default_rng(0)
    x, y, w = rng.uniform(size=(3, 30))
    data = {"x": x, "y": y}
    fit = sy.fit(data, "y = a*x + b", sy.Objective(weights=w), vary="x > 0.5")
    for optimum in fit.varied[0].optima:
        expected = np.polyfit(x, y, 1, w=np.sqrt(w * np.where(x > 0.5, optimum.t, 1)))
        assert list(optimum.params.values()) == pytest.approx(expected)
    fit.save(tmp_path / "fit.json")
    assert sy.load(tmp_path / "fit.json").varied == fit.varied
    assert sy.verify(sy.fit(data, "y ~ x", vary="y > 0.5"), data).ok


def test_median_is_step_function_of_multiplier():
    fit = sy.fit({"y": [1, 2, 9]}, "y ~ 1", "absolute", vary="y == 9", vary_at=[1, 1.9, 2.1])
    assert [optimum.params["Intercept"] for optimum in fit.varied[0].optima] == pytest.approx([2, 2, 9])


@pytest.mark.parametrize("options", [{"vary": "x > 9"}, {"vary": "x > 0", "vary_at": [-1]}, {"vary_at": [2]}])
def test_invalid_vary_options_raise_input_error(options):
    with pytest.raises(sy.InputError):
        sy.fit(THREE_RECORDS, "y ~ x", **options)
