"""Fuzz every argument that takes an expression: each input must give a result or raise InputError.

Set FUZZ_ROUNDS to the number of seeds to run. The default is 1.
"""

import os
import random
from contextlib import contextmanager

import numpy as np
import pytest

import steelyard as sy
from steelyard.expressions.constraints import read_constraints
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", "1")))
DATA = {
    "y": [1.0, 2.5, 2.0, 4.0],
    "x": [0.0, 1.0, 2.0, -3.0],
    "t": [1.0, 2.0, 4.0, 8.0],
    "g": ["a", "b", "a", "b"],
    "剂量 (mg)": [1, 2, 3, 5],
    "X": np.arange(8.0).reshape(4, 2) ** 2,
}
UNITS = ["cm", "mm", "s", "°C", "K", "°F", "delta_degC", "%", "mg/L", "CNY", "dB", "1"]
LEAVES = [*"xxxtttyabgX.", "X[0]", "g[b]", "`剂量 (mg)`", "pi", '"a"', "actual", "predicted"]
LEAVES += ["0", "1", "1", "2", "0.5", "1e308", "1e-320", "99999999999"]
OPERATORS = [*"++--***//^:<=~|", "**", "==", "!=", ">=", "<=", " and ", " or "]
FUNCTION_NAMES = [
    "exp",
    "log",
    "sqrt",
    "abs",
    "min",
    "max",
    "where",
    "sum",
    "C",
    "I",
    "offset",
    "logit",
    "-",
    "not ",
    "",
]
TYPOS = [*"()[]`\"',.e ²⁻（“”＝×\0\n\ud800٣₀{}\\%", *OPERATORS]


def generate_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(LEAVES)
    if rng.random() < 0.65:
        operators = OPERATORS[:10] if rng.random() < 0.5 else OPERATORS  # the first ten are arithmetic
        return generate_expression(rng, depth - 1) + rng.choice(operators) + generate_expression(rng, depth - 1)
    name = rng.choice(FUNCTION_NAMES)
    count = {"where": 3, "min": 2, "max": 2}.get(name, 1)
    if rng.random() < 0.05:
        count += 1  # wrong arity
    return f"{name}({', '.join(generate_expression(rng, depth - 1) for _ in range(count))})"


def insert_typos(rng, text):
    while rng.random() < 0.25:
        index = rng.randint(0, len(text))
        text = text[:index] + rng.choice(["", *TYPOS]) + text[index + rng.randint(0, 2) :]
    return text


def generate_inputs(seed, count):
    rng = random.Random(seed)
    return ((rng, insert_typos(rng, generate_expression(rng, rng.randint(0, 3)))) for _ in range(count))


def generate_units(rng):
    if rng.random() < 0.5:
        return None
    return {name: rng.choice(UNITS) for name in "yxt" if rng.random() < 0.8}


@contextmanager
def allow_input_error(*case):
    try:
        yield
    except sy.InputError:
        pass
    except Exception as error:
        error.add_note(f"Input: {case!r}")
        raise


@pytest.mark.parametrize("seed", SEEDS)
def test_printed_expression_round_trips(seed):
    parsed_count = 0
    for _, text in generate_inputs(seed, 1500):
        try:
            printed = format_expression(parse_expression(text))
        except sy.InputError:
            continue
        assert format_expression(parse_expression(printed)) == printed, text
        parsed_count += 1
    assert parsed_count > 750


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_score_arguments(seed):
    for rng, text in generate_inputs(seed, 600):
        fuzzed_argument, units, exact = (
            rng.choice(["predicted", "actual", "weights", "loss"]),
            generate_units(rng),
            rng.random() < 0.3,
        )
        arguments = {"actual": "y", "predicted": "x", "weights": None, "loss": "squared"} | {fuzzed_argument: text}
        if fuzzed_argument == "loss":
            arguments["loss"] = rng.choice(["huber({})", "log(base={})", "cost({}, 1)", "predicted*{}"]).format(text)
        with allow_input_error(arguments, units, exact):
            objective = sy.Objective(arguments["loss"], arguments["weights"], units=units)
            sy.score(DATA, arguments["actual"], arguments["predicted"], objective, exact=exact).to_json()


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_models(seed, parse_model):
    for rng, text in generate_inputs(seed, 600):
        model, units = rng.choice(["y = {}", "y = a*({}) + b", "y ~ {}", "{} ~ t"]).format(text), generate_units(rng)
        with allow_input_error(model, units), np.errstate(all="ignore"):
            parse_model(DATA, model, units=units)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_constraints(seed):
    for rng, text in generate_inputs(seed, 600):
        constraint = rng.choice(["{}", "{} >= 0", "a*({}) == 1", "0 <= X <= {}"]).format(text)
        with allow_input_error(constraint):
            rows = read_constraints([constraint], ["a", "b", "x", "t", "X[0]", "X[1]", "g[b]"])
            assert all(np.isfinite([*map(float, row.coefficients.values()), float(row.bound)]).all() for row in rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_constraints_with_units(seed, parse_model):
    rng = random.Random(seed)
    for _ in range(100):
        units = generate_units(rng)
        text = rng.choice(["y = a*x + b*t + c", "y = a*(x - b) + c*t", "y = a*exp(-t/b) + c", "y = c + a/x + t/b"])
        constraint = rng.choice(["a + b == 1", "a <= b <= c", "2*a + c >= 3", "a - c/2 == 0", "a + b + c >= 0"])
        with allow_input_error(text, constraint, units):
            model = parse_model(DATA, text, params=["a", "b", "c"], units=units)
            read_constraints([constraint], model.params, model.constraint_units)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuzz_units(seed):
    rng = random.Random(seed)
    for _ in range(200):
        parts = [rng.choice(UNITS) + rng.choice(["", "", "**2", "^-99", "²", "^0", "^0.5"]) for _ in range(2)]
        unit = insert_typos(rng, rng.choice("*/ ").join(parts[: rng.randint(1, 2)]))
        with allow_input_error(unit):
            sy.score(DATA, "y", "x", sy.Objective(aggregate="root_mean", units={"y": unit, "x": rng.choice(UNITS)}))
