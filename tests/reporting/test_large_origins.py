"""Axes, steps and saved predictions for values that share their leading digits, such as timestamps."""

import re
from fractions import Fraction

import numpy as np
import pytest

import steelyard as sy

pytestmark = pytest.mark.parametrize("origin", [1_700_000_000, 10**15, -(10**15)])


def generate_data(origin):
    index = np.arange(40.0)
    return {"t": origin + index, "y": 3 + index**2 / 10 + np.random.default_rng(0).normal(size=40)}


def get_steps(result):
    return next(figure.content.steps for figure in result._build_figures() if figure.key == "steps")


def test_axis_title_states_the_offset_of_the_ticks(origin):
    plots = sy.fit(generate_data(origin), "y ~ t + t^2").plot()
    texts = re.findall(r">([^<]+)</text>", plots.to_svg())
    assert f"t {'−' if origin > 0 else '+'} {abs(origin)}" in texts
    assert not [text for text in texts if "e+" in text]
    layers = plots._specs["residuals"]["layer"]
    assert {row["x"] for layer in layers for row in layer["data"]["values"] if "x" in row} == set(range(40))


def test_steps_show_the_exact_input_and_no_internal_operator(origin):
    data = generate_data(origin)
    fit = sy.fit(data, "y ~ t + t^2")
    steps = get_steps(fit)
    assert str(steps[0].value) == f"t = {origin + int(fit.ledger['loss'].arg_max())}"
    assert "precise(" not in repr(steps)


def test_printed_subtraction_gives_the_printed_residual(origin):
    data = generate_data(origin)
    residual_step = get_steps(sy.score({"t": data["t"], "p": data["t"] + data["y"] / 7}, "t", "p"))[2]
    actual, predicted = re.findall(r"-?[\d.]+", str(residual_step.calculation))
    assert float(Fraction(actual) - Fraction(predicted)) == pytest.approx(float(residual_step.value), rel=1e-4)


def test_saved_prediction_of_a_fit_keeps_its_precision(origin, tmp_path):
    data = generate_data(origin)
    fit = sy.fit(data, "y ~ t + t^2")
    score = sy.score(data, "y", fit)
    for result in (score, sy.compare(data, "y", {"fit": fit, "zero": "0"})):
        result.save(tmp_path / "result.json")
        ledger = sy.load(tmp_path / "result.json", data).ledger
        assert ledger["contribution"][:40].sum() == pytest.approx(fit.value)
    assert sy.score(data, "y", score).value == pytest.approx(fit.value)
