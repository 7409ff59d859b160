"""Constraints are checked against the units of their parameters, and converted."""

import pickle
from fractions import Fraction

import numpy as np
import pytest

import steelyard as sy
from steelyard.expressions.constraints import read_constraints

BLEND = "y = a*p + b*q"
MIXED_LENGTHS = {"y": "cm", "p": "mm", "q": "cm"}
MIXED_TIMES = {"y": "cm", "p": "s", "q": "min"}
LINE = "y = a*p + b"
LINE_UNITS = {"y": "cm", "p": "s"}
TEMPERATURES = "y = a + 2*exp(-(p - b)/c)"
DATA = {"y": [1, 2, 2, 5], "p": [11, 18, 25, 44], "q": [1, 2.2, 2, 4.5]}


@pytest.fixture
def read_row(parse_model):
    """Return a function that gives a constraint's coefficients, by parameter name, and its bound."""

    def read(text, units, constraint):
        model = pickle.loads(pickle.dumps(parse_model("y,p,q,z", text, units=units)))
        (row,) = read_constraints([constraint], model.params, model.constraint_units)
        return {model.params[index]: value for index, value in row.coefficients.items()}, row.bound

    return read


@pytest.mark.parametrize(
    ("text", "units", "constraint", "coefficients", "bound"),
    [
        # Ratios of like units are pure numbers.
        (BLEND, MIXED_LENGTHS, "a + b == 1", {"a": 10, "b": 1}, 1),
        (BLEND, MIXED_LENGTHS, "a >= b", {"a": -10, "b": 1}, 0),
        (BLEND, MIXED_LENGTHS | {"q": "mm"}, "a + b == 1", {"a": 10, "b": 10}, 1),
        (BLEND, MIXED_LENGTHS | {"q": "mm"}, "a <= b", {"a": 1, "b": -1}, 0),
        ("y ~ p + q - 1", MIXED_LENGTHS, "sum(p, q) == 1", {"p": 10, "q": 1}, 1),
        ("y = a*p*(z > 0) + b*q", MIXED_LENGTHS, "a + b == 1", {"a": 10, "b": 1}, 1),
        (BLEND, {"y": "元", "p": "万元", "q": "CNY"}, "a + b == 1", {"a": Fraction(1, 10_000), "b": 1}, 1),
        # A number is in the unit that the parameters share.
        (BLEND, MIXED_LENGTHS, "a <= 1/2", {"a": 1}, Fraction(1, 2)),
        (BLEND, MIXED_TIMES | {"q": "s"}, "a + b <= 5", {"a": 1, "b": 1}, 5),
        ("y = a + b*(p > 0)", {"y": "%", "p": "s"}, "a + b <= 100", {"a": 1, "b": 1}, 100),
        ("y = a + b*(p > 0)", {"y": "°C", "p": "s"}, "a + b <= 100", {"a": 1, "b": 1}, 100),
        # Like units are converted to the first.
        (BLEND, MIXED_TIMES, "a <= 2*b", {"a": 1, "b": Fraction(-1, 30)}, 0),
        (BLEND, MIXED_TIMES, "b >= a", {"b": -1, "a": 60}, 0),
        (TEMPERATURES, {"y": "°C", "p": "K"}, "a <= b", {"a": 1, "b": -1}, Fraction(-27315, 100)),
        # A numeric factor is a value of the parameter's column.
        (LINE, LINE_UNITS, "10*a + b == 3", {"a": 10, "b": 1}, 3),
        (LINE, LINE_UNITS, "b - a/2 >= 0", {"a": Fraction(1, 2), "b": -1}, 0),
        (LINE, MIXED_LENGTHS, "1*a + b == 3", {"a": 1, "b": 1}, 3),
        # A parameter of unknown unit is used as written.
        (BLEND, {"y": "cm", "p": "cm"}, "a + b == 1", {"a": 1, "b": 1}, 1),
        (BLEND, {"y": "cm", "p": "mm"}, "a + b == 1", {"a": 10, "b": 1}, 1),
        ("y = a*exp(-p/b)", {"y": "cm"}, "a <= b", {"a": 1, "b": -1}, 0),
        (LINE, None, "a <= b", {"a": 1, "b": -1}, 0),
    ],
)
def test_constraint_is_converted(read_row, text, units, constraint, coefficients, bound):
    assert read_row(text, units, constraint) == (coefficients, bound)


@pytest.mark.parametrize(
    ("text", "units", "constraint", "message"),
    [
        (LINE, LINE_UNITS, "a <= b", "a is in cm/s and b is in cm: unlike things"),
        (LINE, LINE_UNITS, "a + b == 3", "unlike things"),
        (LINE, LINE_UNITS, "a <= 2*b", "unlike things"),
        (LINE, LINE_UNITS, "2*(a + b) == 3", "unlike things"),
        (LINE, {"p": "s"}, "a <= b", "unlike things"),
        ("y ~ p", LINE_UNITS, "p <= Intercept", "unlike things"),
        ("y = a*exp(-p/b)", LINE_UNITS, "a <= b", "a is in cm and b is in s"),
        (BLEND, {"y": "CNY", "p": "CNY", "q": "USD"}, "a + b == 1", "unlike things"),
        (BLEND, MIXED_TIMES, "a + b <= 5", "could be in cm/s or in cm/min"),
        (BLEND, {"p": "mm", "q": "cm"}, "a + b == 1", "Declare the outcome's unit"),
        (TEMPERATURES, {"y": "°C", "p": "K"}, "a <= 2*b", "could be in °C or in K"),
    ],
)
def test_incompatible_or_ambiguous_constraint_is_rejected(read_row, text, units, constraint, message):
    with pytest.raises(sy.InputError, match=message):
        read_row(text, units, constraint)


@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.parametrize("exact", [False, True])
def test_blend_is_invariant_to_column_unit(loss, exact, tmp_path):
    options = {"subject_to": ["a + b == 1", "a <= b"], "exact": exact}
    expected = sy.fit(DATA | {"p": [1.1, 1.8, 2.5, 4.4]}, BLEND, loss, **options)
    fit = sy.fit(DATA, BLEND, sy.Objective(loss, units=MIXED_LENGTHS), **options)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value))
    assert 10 * fit.params["a"] == pytest.approx(expected.params["a"])
    if loss == "squared":  # the multipliers of the absolute fit are not unique
        prices = [constraint.price for constraint in fit.constraints]
        assert prices == pytest.approx([constraint.price for constraint in expected.constraints])
    fit.save(tmp_path / "fit.json")
    assert sy.verify(tmp_path / "fit.json", DATA).ok


def test_block_members_are_converted():
    data = {"y": DATA["y"], "X": np.column_stack([DATA["p"], 10 * np.array(DATA["q"])])}
    objective = sy.Objective(units={"y": "cm", "X": "mm"})
    fit = sy.fit(data, "y ~ X - 1", objective, subject_to=["X >= 0", "sum(X) == 1"])
    assert sum(fit.params.values()) == pytest.approx(0.1)
