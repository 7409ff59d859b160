"""Higher-precision evaluation, against exact fractions and the decimal module."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest

from steelyard.data.table import Block
from steelyard.expressions.ast import Column, NumberLiteral, make_call, make_product, make_sum
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.precise import make_precise
from steelyard.expressions.rounding import evaluate_with_error, is_accurate

X = Column("x")


def make_block(values):
    return Block(range(len(values)), {"x": np.array(values, dtype=float)})


@pytest.mark.parametrize("seed", range(30))
def test_expanded_polynomial_matches_its_factored_form(seed):
    rng = np.random.default_rng(seed)
    origin = 10 ** rng.uniform(0, 15)
    values = [*(origin + rng.normal(size=6)), *([0.0, -origin] if seed % 2 else [])]
    roots = [Fraction(origin) + Fraction(int(numerator), 7) for numerator in rng.integers(-9, 9, rng.integers(1, 6))]
    coefficients = np.polynomial.polynomial.polyfromroots(np.array(roots, dtype=object))
    powers = [
        NumberLiteral(Fraction(1)),
        *(make_call("**", X, NumberLiteral(Fraction(power))) for power in range(1, len(coefficients))),
    ]
    tree = make_sum(
        make_product(NumberLiteral(Fraction(value)), power) for value, power in zip(coefficients, powers, strict=True)
    )
    expected = [float(np.prod([Fraction(value) - root for root in roots])) for value in values]
    assert evaluate(make_precise(tree), make_block(values)) == pytest.approx(expected, rel=1e-15, abs=0)


def test_logarithms_that_cancel():
    values = [10**15 + 1, 10**15 + 2]
    tree = make_call("+", make_call("log", X), make_call("neg", make_call("log", NumberLiteral(Fraction(10**15)))))
    with localcontext(prec=60):
        expected = [float((Decimal(value) / 10**15).ln()) for value in values]
    assert evaluate(make_precise(tree), make_block(values)) == pytest.approx(expected, rel=1e-15, abs=0)


def test_condition_keeps_its_meaning_in_floats():
    tree = make_call("==", make_call("*", X, NumberLiteral(Fraction(1))), NumberLiteral(Fraction(1, 10)))
    assert evaluate(make_precise(tree), make_block([0.1, 0.2])).tolist() == [1, 0]


def test_running_error_bounds_the_true_error():
    tree = make_call("sin", make_call("/", X, NumberLiteral(Fraction(7))))
    block = make_block(1.7e9 + np.arange(200))
    values, errors = evaluate_with_error(tree, block)
    true_errors = np.abs(values - evaluate(make_precise(tree), block))
    assert not is_accurate(tree)
    assert (true_errors <= errors + 1e-15).all()
    assert errors.max() < 10 * true_errors.max()
