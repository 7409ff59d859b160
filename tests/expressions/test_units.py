"""Units: conversions, refusals, and the units of values and parameters."""

from fractions import Fraction

import pytest

import steelyard as sy
from steelyard.expressions.units import parse_unit
from steelyard.models.model import Model


def evaluate_prediction(text, units, **columns):
    """Return one record's prediction in the unit of y, recovered from its absolute error against y = -1000."""
    data = {name: [value] for name, value in columns.items()} | {"y": [-1000]}
    return sy.score(data, "y", text, sy.Objective("absolute", units=units), exact=True).exact.value - 1000


@pytest.mark.parametrize(
    ("source", "target", "value", "expected"),
    [
        ("mm", "cm", 25, Fraction(5, 2)),
        ("inch", "cm", 1, Fraction(254, 100)),
        ("nm", "km", 1, Fraction(1, 10**12)),
        ("µg/mL", "mg/L", 3, 3),
        ("毫克每升", "g／L", 500, Fraction(1, 2)),
        ("平方米", "cm²", 1, 10_000),
        ("万元", "元", 3, 30_000),
        ("km/h", "m/s", 10, Fraction(25, 9)),
        ("%", "1", 5, Fraction(1, 20)),
        ("°F", "℃", 212, 100),
        ("°C", "K", 0, Fraction(27315, 100)),
        ("delta_degF", "delta_degC", 9, 5),
    ],
)
def test_prediction_is_converted_to_outcome_unit(source, target, value, expected):
    assert evaluate_prediction("p", {"p": source, "y": target}, p=value) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("p + q", 102),
        ("(p + q)/2", 51),
        ("max(p, q, 0)", 100),
        ("p*p/q", Fraction(1, 25)),
        ("v*t", 6000),
        ("where(p > q, p, q)", 100),
        ("where(p == 20, q, p)", 100),
        ("t/2 + 7/6", Fraction(5, 3)),
    ],
)
def test_operands_are_converted(text, expected):
    units = {"y": "cm", "p": "mm", "q": "m", "v": "m/s", "t": "min"}
    assert evaluate_prediction(text, units, p=20, q=1, v=1, t=1) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(f + g)/2", 55),
        ("0.5*f + 0.5*g", 55),
        ("f/4 + 3*k/4", 40),
        ("c/2 + k/2", 25),
        ("c + f - g", 120),
        ("k + 1", 21),
        ("c + rise", 35),
        ("min(f, k)", 20),
    ],
)
def test_temperatures_are_converted_before_scaling(text, expected):
    units = {"y": "°C", "f": "°F", "g": "°F", "k": "K", "c": "°C", "rise": "delta_degF"}
    assert evaluate_prediction(text, units, f=212, g=50, k=293.15, c=30, rise=9) == expected


@pytest.mark.parametrize(
    ("text", "units", "message"),
    [
        ("p", {"y": "cm", "p": "kg"}, "unlike things"),
        ("p + q", {"p": "cm", "q": "s"}, "unlike things"),
        ("p > q", {"p": "cm", "q": "s"}, "unlike things"),
        ("p*q", {"y": "cm", "p": "cm", "q": "cm"}, "unlike things"),
        ("p", {"y": "CNY", "p": "USD"}, "unlike things"),
        ("p", {"y": "mW", "p": "dBm"}, "unlike things"),
        ("p", {"y": "%", "p": "dB"}, "unlike things"),
        ("p + 1", {"y": "cm", "p": "mm"}, "could be in mm or in cm"),
        ("max(p, 273)", {"y": "°C", "p": "K"}, "could be in K or in °C"),
        ("(p - 32)*5/9", {"y": "°C", "p": "°F"}, "could be in °F or in °C"),
        ("p", {"pp": "cm"}, "no column pp"),
    ],
)
def test_incompatible_or_ambiguous_units_are_rejected(text, units, message):
    with pytest.raises(sy.InputError, match=message):
        evaluate_prediction(text, units, p=1, q=1)


@pytest.mark.parametrize("unit", ["furlongs per", "m**9**9**9", "3 m", "m/", "octave", "(" * 60])
def test_unknown_unit_is_rejected(unit):
    with pytest.raises(sy.InputError, match="not a known unit"):
        sy.Objective(units={"y": unit})


def test_weights_and_logarithm_arguments_are_not_converted():
    objective = sy.Objective("absolute", weights="p", aggregate="sum", units={"y": "cm", "p": "mm"})
    assert sy.score({"y": [0], "p": [100]}, "y", "log10(p)", objective).value == 200


@pytest.mark.parametrize(
    ("actual", "unit", "objective", "expected"),
    [
        ("y", "cm", {}, "cm²"),
        ("y", "cm", {"aggregate": "root_mean"}, "cm"),
        ("y", "°C", {"loss": "absolute"}, "Δ°C"),
        ("y", "°C", {"aggregate": "root_mean"}, "Δ°C"),
        ("y", "cm", {"loss": "absolute_percentage"}, None),
        ("sqrt(y)", "cm", {}, "cm"),
        ("log(y)", "cm", {}, None),
    ],
)
def test_value_unit_follows_loss_and_aggregate(actual, unit, objective, expected):
    assert sy.score({"y": [4]}, actual, "1", sy.Objective(**objective, units={"y": unit})).unit == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y = a*t**2 + v*t + b", {"a": "cm/s²", "v": "cm/s", "b": "cm"}),
        ("y = a*(t - t0)", {"a": "cm/s", "t0": "s"}),
        ("y = (t - t0)*a", {"a": "cm/s", "t0": "s"}),
        ("y = t/pace", {"pace": "s/cm"}),
        ("y = a*exp(-t/tau)", {"a": "cm", "tau": "s"}),
        ("y = top*t/(half + t)", {"top": "cm", "half": "s"}),
        ("y = lo + (hi - lo)/(1 + (mid/t)**n)", {"lo": "cm", "hi": "cm", "mid": "s"}),
        ("y = a*c + b", {"a": "cm/K", "b": "cm"}),
        ("y ~ t + t^2", {"Intercept": "cm", "t": "cm/s", "t**2": "cm/s²"}),
    ],
)
def test_parameter_units_are_inferred(parse_model, text, expected):
    model: Model = parse_model("y,t,c", text, units={"y": "cm", "t": "s", "c": "°C"})
    inferred = model.param_units
    assert inferred.keys() == expected.keys()
    assert all((1 * parse_unit(inferred[name])).to(expected[name]).magnitude == 1 for name in expected)
