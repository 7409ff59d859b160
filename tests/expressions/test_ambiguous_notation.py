"""Formula terms and unit abbreviations that have more than one meaning."""

import json
import math
import re

import pytest

import steelyard as sy
from steelyard.expressions.units import AMBIGUOUS_UNITS

DATA = {"a": [0, 1, 2, 0, 1], "b": [0, 0, 1, 2, 3], "c": [1, 0, 4, 2, 2], "y": [1, 3, 19, 9, 34]}


@pytest.mark.parametrize(
    ("term", "crossing"), [("(a + b)^2", "a*b"), ("(a + b + c)**2", "a*b + a*c + b*c"), ("c:(a + b)^3", "a*b")]
)
def test_power_of_sum_is_rejected(term, crossing):
    with pytest.raises(sy.InputError, match=rf"Write {re.escape(crossing)} for .* I\(\(a \+ b"):
        sy.fit(DATA, f"y ~ {term}")


@pytest.mark.parametrize("model", ["y ~ (a - 1)^2", "y ~ I((a + b)^2)", "y ~ sqrt((a + b)^2)", "y = k*(a + b)^2"])
def test_unambiguous_power_is_accepted(model):
    assert sy.fit(DATA, model).status == "optimal"


def test_saved_power_of_sum_still_works(tmp_path):
    fit = sy.fit(DATA, "y ~ I((a + b)^2)")
    content = fit.to_dict()
    content["model"]["text"] = "y ~ (a + b)^2"
    (tmp_path / "fit.json").write_text(json.dumps(content))
    assert sy.load(tmp_path / "fit.json").predict(DATA) == pytest.approx(fit.predict(DATA))
    assert sy.verify(tmp_path / "fit.json", DATA).ok


def convert_unit(source, target):
    objective = sy.Objective(aggregate="root_mean", units={"y": target, "p": source})
    return sy.score({"y": [0], "p": [1]}, "y", "p", objective).value


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("rpm", "Hz", 1 / 60),
        ("RPM", "1/min", 1),
        ("rpm", "rad/s", math.tau / 60),
        ("kHz", "rad/s", 1000 * math.tau),
        ("Hz", "rpm", 60),
        ("Hz", "1/s", 1),
        ("ppb", "ppm", 1e-3),
        ("µg/kg", "ppb", 1),
        ("pct", "ppm", 1e4),
        ("mol%", "%", 1),
        ("ac", "ha", 0.404687),
        ("doz", "pcs", 12),
        ("Mt", "kilotonne", 1000),
        ("short_ton", "kg", 907.18474),
        ("kbp", "bp", 1000),
        ("kUSD", "USD", 1000),
        ("MB", "Mbit", 8),
    ],
)
def test_unit_conversion(source, target, expected):
    assert convert_unit(source, target) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("unit", AMBIGUOUS_UNITS)
def test_ambiguous_unit_is_rejected_with_usable_alternatives(unit):
    with pytest.raises(sy.InputError, match=f"{unit} is ambiguous"):
        sy.Objective(units={"y": f"{unit}/day"})
    for alternative in AMBIGUOUS_UNITS[unit]:
        assert convert_unit(alternative, alternative) == 1


@pytest.mark.parametrize("unit", ["mbbl", "Mbbl", "mUSD", "ma", "phr", "fc", "pu"])
def test_accidental_prefix_is_rejected(unit):
    with pytest.raises(sy.InputError, match="prefix"):
        sy.Objective(units={"y": unit})
