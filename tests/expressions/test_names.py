"""Resolution of names to columns and parameters."""

import re

import pytest

import steelyard as sy


@pytest.mark.parametrize(
    ("header", "text", "params", "columns"),
    [
        ("x,y", "y = a*x + b", "a b", ["y", "x"]),
        ("X,Y", "y = a*x + b", "a b", ["Y", "X"]),
        ("x,y,B", "y = a*x + b", "a b", ["y", "x"]),
        ("x,X,y", "y = a*X + b", "a b", ["y", "X"]),
        ("y, x", "y = a*x + b", "a b", ["y", " x"]),
        ("ｘ,y", "y = a*ｘ + b", "a b", ["y", "ｘ"]),
        ("y,量 ", "y = 斜率*量 + 截距", "斜率 截距", ["y", "量 "]),
        ("Dose ,y", "y = a*dose", "a", ["y", "Dose "]),
        ("Dose (mg),yield", "yield = lambda*`dose (mg)`", "lambda", ["yield", "Dose (mg)"]),
        ("x,y", "y = a*sin(pi*x)", "a", ["y", "x"]),
        ("y", "y = mean", "mean", ["y"]),
        ("x,y", "y = b1*b2*x/(1 + b2*x)", "b1 b2", ["y", "x"]),
        ("x1,x2,y", "log(y) = b1 - b2*x1*exp(-b3*x2)", "b1 b2 b3", ["y", "x1", "x2"]),
    ],
)
def test_unmatched_names_are_parameters(parse_model, header, text, params, columns):
    model = parse_model(header, text)
    assert (list(model.params), list(model.columns.values())) == (params.split(), columns)


def test_params_argument_overrides_inference(parse_model):
    assert parse_model("x,y,b", "y = a*x + b").params == ("a",)
    assert parse_model("x,y,b", "y = a*x + b", params=["b", "a"]).params == ("b", "a")
    assert parse_model("x,y", "y = a*b*x", params=["a", "b"]).params == ("a", "b")


@pytest.mark.parametrize(
    ("header", "text", "suggested_column"),
    [
        ("dose,time,y", "y = a*doze + b", "dose"),
        ("dose,time,y", "y = gradient*dos + intercept", "dose"),
        ("dose,time,y", "y = a*time + b*doze", "dose"),
        ("dose,time,y", "y = a*dose*exp(-tiem/tau)", "time"),
        ("dose,time,y", "y = a*log(doze) + b", "dose"),
        ("X,y", "y = a*x + b", "X"),
    ],
)
def test_mistyped_column_is_rejected(parse_model, header, text, suggested_column):
    with pytest.raises(sy.InputError, match=f"mistyped column. Did you mean {suggested_column}\\?"):
        parse_model(header, text)


@pytest.mark.parametrize(
    ("text", "params", "message"),
    [
        ("y = a*DOSE", None, "could be any of the columns dose, Dose"),
        ("yy = a*x", None, "no column yy. Did you mean y"),
        ("y = a*x + b", ["a"], "no column b"),
        ("y = a*x", ["a", "c"], "parameter c is not in the model"),
        ("y = a*x", 3, "list of names"),
        ("y = a*lgo(x)", None, "no function lgo. Did you mean log"),
        ("y = a*log(x, 2)", None, "needs 1 argument"),
        ("y = a*'x'", None, "backticks, not quotes"),
        ("y = a*(x = 1)", None, "write =="),
        ("y = 2*x", None, "no parameter"),
        ("a*x + b", None, "neither"),
    ],
)
def test_invalid_equation_is_rejected(parse_model, text, params, message):
    with pytest.raises(sy.InputError, match=message):
        parse_model("x,y,dose,Dose", text, params)


def test_whole_column_name_needs_no_backticks():
    data = {"Dose (mg)": [3], "a-b": [1], "a": [10], "b": [2]}
    assert sy.score(data, "dose (mg)", "a-b").value == 4
    assert sy.score(data, "dose (mg)", "a - b").value == 25


def test_column_named_pi_shadows_constant():
    assert sy.score({"y": [0], "pi": [2]}, "y", "2*pi").value == 16


@pytest.mark.parametrize(("condition", "match_count"), [('g == "a"', 2), ('"a" != g', 1), ("g == h", 1)])
def test_categorical_column_compares_with_string_or_column(condition, match_count):
    data = {"y": [0, 0, 0], "g": ["a", "b", "a"], "h": ["c", "b", "b"]}
    assert sy.score(data, "y", condition, sy.Objective(aggregate="sum")).value == match_count


@pytest.mark.parametrize(
    ("column", "model"),
    [("Dose (mg)", "y = a*Dose (mg) + b"), ("赔款（元）", "赔款（元） ~ 1"), ("log-dose", "y ~ log-dose")],
)
def test_error_suggests_backticks_for_a_column_that_parses_as_an_expression(column, model):
    with pytest.raises(sy.InputError, match=re.escape(f"in backticks: `{column}`")):
        sy.fit({"y": [1, 2, 4], column: [1, 2, 3]}, model)
