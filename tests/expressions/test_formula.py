"""Formula expansion and contrast coding, compared with patsy (which statsmodels uses)."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import patsy
import pytest

import steelyard as sy
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.formula import FORMULA_TERMS, MAX_PARAMETERS
from steelyard.models.model import Model

ROW_COUNT = 120
rng = np.random.default_rng(5)
DATA = pd.DataFrame(
    {name: rng.uniform(1, 2, ROW_COUNT) for name in ("y", "x", "z", "t")}
    | {
        "g": rng.choice(list("cab"), ROW_COUNT),
        "h": rng.choice(list("vu"), ROW_COUNT),
        "k": rng.choice([10, 2, 3], ROW_COUNT),
    }
)


def evaluate_on_data(tree):
    labels = {}
    for name in "ghk":
        codes, levels = pd.factorize(DATA[name].astype(str))
        labels[name] = SimpleNamespace(codes=codes, levels=list(levels))
    rows = SimpleNamespace(numbers={name: DATA[name].to_numpy(float) for name in "yxztk"}, labels=labels)
    return broadcast_to_rows(evaluate(tree, rows), ROW_COUNT)


def assert_design_matches_patsy(model: Model, right):
    expected = patsy.dmatrix(right, DATA, eval_env=patsy.EvalEnvironment([{"log": np.log}]), return_type="dataframe")
    expected.columns = [re.sub(r"[CI]\((.*?)\)|(?<=\[)T\.", r"\1", name.replace(" ", "")) for name in expected.columns]
    assert sorted(model.params) == sorted(expected.columns), right
    for name, tree in model.linear_form.coefficients.items():
        np.testing.assert_allclose(evaluate_on_data(tree), expected[name], rtol=1e-14, err_msg=f"{name} in {right}")


@pytest.mark.parametrize(
    "right",
    [
        "1",
        "x + z + x",
        "x - 1",
        "-1 + x",
        "0 + g + h",
        "x + log(z) + C(k) + x:z + g",
        "x*g",
        "x:g",
        "x + x:g",
        "g:h",
        "g:h - 1",
        "g + g:h",
        "g*h*C(k)",
        "g*h*x - g:h:x",
        "(x + z):(g + h)",
        "g/x",
        "g/h/x",
        "(g + h)/x",
        "I(x*z) + I(x**2)",
        "k*g + C(k)",
    ],
)
def test_design_matches_patsy(parse_model, right):
    assert_design_matches_patsy(parse_model(DATA, f"y ~ {right}"), right)


def test_random_formula_design_matches_patsy(parse_model):
    generator = random.Random(2)
    factors = ["x", "log(z)", "g", "h", "C(k)"]
    for _ in range(40):
        terms = [sorted(generator.sample(factors, generator.randint(1, 3))) for _ in range(generator.randint(1, 4))]
        right = " + ".join(generator.choice(":*").join(term) for term in terms) + generator.choice(["", "", " - 1"])
        assert_design_matches_patsy(parse_model(DATA, f"y ~ {right}"), right)


@pytest.mark.parametrize("term", FORMULA_TERMS, ids=lambda term: type(term).__name__)
def test_registered_term_gives_documented_parameters_and_full_rank(parse_model, term):
    data = DATA.assign(g=DATA.g.replace("c", "a"), k=np.where(DATA.k == 2, 2, 1))
    data["d"] = np.datetime64("2026-03-02") + np.arange(ROW_COUNT) % 2
    text = f"y ~ {term.example}"
    assert term.meaning
    assert parse_model(data, text).params == ("Intercept", *term.example_parameters)
    assert parse_model(data, f"{text} + {term.example}").params == parse_model(data, text).params
    fit = sy.fit(data, text)
    assert (fit.status, fit.unique) == ("optimal", True)


def test_terms_are_ordered_by_degree(parse_model):
    assert parse_model(DATA, "y ~ x:h + x + C(k)").params == ("Intercept", "x", "k[3]", "k[10]", "x:h[v]")


def test_caret_is_exponentiation(parse_model):
    model: Model = parse_model(DATA, "y ~ x^2")
    np.testing.assert_allclose(evaluate_on_data(model.linear_form.coefficients["x**2"]), DATA.x**2)


def test_offset_has_no_parameter(parse_model):
    model: Model = parse_model(DATA, "y ~ x + offset(log(t)) + offset(z)")
    assert model.params == ("Intercept", "x")
    np.testing.assert_allclose(evaluate_on_data(model.linear_form.offset), np.log(DATA.t) + DATA.z)


def test_dot_excludes_outcome_weights_and_reserved_columns(parse_model):
    assert parse_model(DATA, "log(y) ~ . - k", reserved_columns=["g"], weights="1/t").params == (
        "Intercept",
        "x",
        "z",
        "h[v]",
    )


def test_block_expands_to_its_columns(parse_model):
    data = {"X": np.ones((4, 3)), "y": np.ones(4)}
    assert parse_model(data, "y ~ X - X[1] - 1").params == ("X[0]", "X[2]")


def test_zero_weight_records_contribute_no_level(parse_model):
    data = {"y": [1, 2, 3], "g": ["a", "b", "c"], "w": [0, 1, 1]}
    assert parse_model(data, "y ~ g", weights="w").params == ("Intercept", "g[c]")


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("2*x", r"Write I\(2\*x\)"),
        ("x/z", r"Write I\(x/z\)"),
        ("x + 3", "not arithmetic"),
        ("z + (x - 1)", r"Write I\(x - 1\)"),
        ("x + (1 | k)", "Random effects"),
        ("x:offset(t)", "term of its own"),
        ("x - offset(t)", "term of its own"),
        ("C(g, 'b')", "one column"),
        ("I(x, z)", "needs 1 argument"),
        ("x + zz", "no column zz. Did you mean z"),
        ("0", "no parameter"),
    ],
)
def test_invalid_formula_is_rejected(parse_model, right, message):
    with pytest.raises(sy.InputError, match=message):
        parse_model(DATA, f"y ~ {right}")


def test_parameter_limit_is_enforced(parse_model):
    columns = [f"x{index}" for index in range(40)]
    with pytest.raises(sy.InputError, match=f"limit of {MAX_PARAMETERS}"):
        parse_model(",".join([*columns, "y"]), "y ~ " + "*".join(columns))
    with pytest.raises(sy.InputError, match=f"limit of {MAX_PARAMETERS}"):
        parse_model({"y": np.zeros(3000), "id": [f"r{row}" for row in range(3000)]}, "y ~ id")
