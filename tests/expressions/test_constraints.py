"""Parsing constraints into exact rows: Σ coefficient·parameter ≤ bound, or = bound."""

from fractions import Fraction

import pytest

import steelyard as sy
from steelyard.expressions.constraints import read_constraints

PARAMS = ["a", "b", "X[0]", "X[1]", "g[New York]", "x:g[b]", "log(x)", "x**2", "Dose (mg)", "Z[0]"]


def read_named_rows(*texts):
    return [
        (
            {PARAMS[index]: value for index, value in row.coefficients.items()},
            "=" if row.is_equality else "≤",
            row.bound,
        )
        for row in read_constraints(texts, PARAMS)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a >= 0", [({"a": -1}, "≤", 0)]),
        ("ａ ≥ ０．１", [({"a": -1}, "≤", Fraction(-1, 10))]),
        ("0 <= a <= b", [({"a": -1}, "≤", 0), ({"a": 1, "b": -1}, "≤", 0)]),
        ("a <= 1 and b <= 2", [({"a": 1}, "≤", 1), ({"b": 1}, "≤", 2)]),
        ("a + b == 1", [({"a": 1, "b": 1}, "=", 1)]),
        ("a = 1/3", [({"a": 1}, "=", Fraction(1, 3))]),
        ("2*(a - 1)/3 <= b - a + 2**3", [({"a": Fraction(5, 3), "b": -1}, "≤", Fraction(26, 3))]),
        ("X >= 0", [({"X[0]": -1}, "≤", 0), ({"X[1]": -1}, "≤", 0)]),
        ("sum(X) + a == 1", [({"X[0]": 1, "X[1]": 1, "a": 1}, "=", 1)]),
        ("4*X <= sum(X)", [({"X[0]": 3, "X[1]": -1}, "≤", 0), ({"X[0]": -1, "X[1]": 3}, "≤", 0)]),
        ("g[New York] <= x:g[b]", [({"g[New York]": 1, "x:g[b]": -1}, "≤", 0)]),
        ("log(x) + x^2 <= 1", [({"log(x)": 1, "x**2": 1}, "≤", 1)]),
        ("I(x^2) <= 1", [({"x**2": 1}, "≤", 1)]),
        ("`Dose (mg)` <= sqrt(4)", [({"Dose (mg)": 1}, "≤", 2)]),
    ],
)
def test_constraint_gives_expected_rows(text, expected):
    assert read_named_rows(text) == expected


@pytest.mark.parametrize("loss", ["squared", "huber(1)", "absolute", "poisson"])
def test_constraints_can_fix_all_parameters(loss):
    fit = sy.fit({"x": [0, 1, 2, 3], "y": [1, 3, 2, 4]}, "y ~ x", loss, subject_to="x == Intercept == 1/2")
    assert (fit.status, fit.params) == ("optimal", pytest.approx({"Intercept": 0.5, "x": 0.5}))
    assert not any(fit.stderr.values())


def test_row_source_is_constraint_index():
    assert [row.constraint_index for row in read_constraints(["X >= 0", "a == 1", "0 <= b <= 1"], PARAMS)] == [
        0,
        0,
        1,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a > 0", "Write >= instead"),
        ("a != 0", "needs <=, >= or =="),
        ("a >= 0 or b >= 0", "needs <=, >= or =="),
        ("a*b <= 1", "must be linear"),
        ("abs(a) <= 1", "must be linear"),
        ("1/a <= 1", "must be linear"),
        ("1 <= 2", "must be linear"),
        ("a - a >= 1", "cancel out"),
        ("aa >= 0", "aa is not a parameter. Did you mean a"),
        ("a <= 1/0", "not a finite number"),
        ("X <= Z", "differ in size"),
        ("sum(X + sum(X)) <= 1", "nested inside another"),
        (0, "must be text"),
    ],
)
def test_invalid_constraint_is_rejected(text, message):
    with pytest.raises(sy.InputError, match=message):
        read_named_rows(text)
