from types import SimpleNamespace

import numpy as np
import pytest

from steelyard.data.memory import MemoryTable
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.name_resolution import read_expression

EXPRESSIONS = [
    "a*exp(-b*x) + sqrt(a*x)/(b + x)",
    "log(a*x) + log2(b + x)*log10(a*b) - x**a + b**x + (a*x)**b + (a - x)**3 + log1p(a*x)*expm1(b)",
    "sin(a*x)*cos(b) + tan(a*b/9) + arctan(a/x) - tanh(b*x)*pi",
    "abs(a - x)*b + min(a*x, b*b, 2)*max(a, x) + where(x > a, a*b, b/a) + (x < b)*a",
]


def evaluate_at(tree, x, **params):
    return evaluate(
        tree, SimpleNamespace(numbers={"x": x}), {name: np.float64(value) for name, value in params.items()}
    )


def parse_tree(text):
    return read_expression(text, MemoryTable({"x": [0.0]}), ("a", "b"))


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_first_and_second_derivatives_match_finite_differences(text):
    x, point, step = np.random.default_rng(0).uniform(0.2, 3, 50), {"a": 1.3, "b": 0.9}, 1e-6
    for tree in (
        parse_tree(text),
        differentiate_tree(parse_tree(text), "a"),
        differentiate_tree(parse_tree(text), "b"),
    ):
        for name, value in point.items():
            forward, backward = (evaluate_at(tree, x, **point | {name: value + sign * step}) for sign in (1, -1))
            assert evaluate_at(differentiate_tree(tree, name), x, **point) == pytest.approx(
                (forward - backward) / (2 * step), rel=1e-6, abs=1e-7
            )


@pytest.mark.parametrize("text", ["a*x**b", "1/(1 + (a/x)**b)", "1/(1 + (x/a)**b)", "1/(1 + exp((a - log(x))/b))"])
def test_derivatives_are_zero_on_asymptote(text):
    with np.errstate(all="ignore"):
        for first in "ab":
            slope = differentiate_tree(parse_tree(text), first)
            for tree in (slope, differentiate_tree(slope, "a"), differentiate_tree(slope, "b")):
                assert evaluate_at(tree, np.zeros(1), a=2, b=0.6) == 0
