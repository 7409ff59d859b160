"""Parsing, printing and evaluation of expressions."""

import math
import random
from fractions import Fraction

import pytest

import steelyard as sy
from steelyard.expressions.ast import Name, StringLiteral
from steelyard.expressions.constraints import evaluate_number
from steelyard.expressions.parser import MAX_DEPTH, MAX_LENGTH, parse_expression
from steelyard.expressions.printer import format_expression


def evaluate_text(text):
    return evaluate_number(parse_expression(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 + 3*4", 14),
        ("10 - 4 - 3", 3),
        ("24/4/2", 3),
        ("24/4*2", 12),
        ("-2**2", -4),
        ("-2^2", -4),
        ("2*3^2", 18),
        ("2^3^2", 512),
        ("2**-1*4", 2),
        ("2 - -3", 5),
        ("+2 - +3", -1),
        ("1 + 2 == 3", 1),
        ("1 < 2 < 2", 0),
        ("3 > 2 > 1", 1),
        ("(3 > 2) > 1", 0),
        ("1 or 0 and 0", 1),
        ("not 1 == 2", 1),
        ("not 0 and 0", 0),
        ("2 and 3", 1),
        ("(1 < 2) + (1 < 3)", 2),
        ("1 < 2 & 3 < 2 | 0", 0),
        ("0.1 + 0.2", Fraction(3, 10)),
        (".5e1 + 2. + 1E-2", Fraction(701, 100)),
        ("-3²", -9),
        ("2¹⁰", 1024),
        ("2²³", 2**23),
        ("2⁻²", Fraction(1, 4)),
        ("min(3, 1, 2) + max(1, 5) + abs(-2) + where(0, 7, 100)", 108),
    ],
)
def test_operator_precedence(text, expected):
    assert evaluate_text(text) == expected


@pytest.mark.parametrize("name", ["exp", "log", "log2", "log10", "sqrt", "sin", "cos", "tan", "arctan", "tanh"])
def test_function_matches_math_module(name):
    expected = getattr(math, name.replace("arc", "a"))(math.pi / 5)
    assert float(evaluate_text(f"{name}(pi/5)")) == pytest.approx(expected, rel=1e-14)


def generate_arithmetic(rng, depth):
    if depth == 0:
        return str(rng.randint(1, 9))
    left, right = (generate_arithmetic(rng, rng.randrange(depth)) for _ in range(2))
    templates = ["{} + {}", "{} - {}", "{}*{}", "{}/{}", "-{}*{}", "({} - {})", "({}/{})**2", "{}*2**-1 + {}", "{}*-{}"]
    return rng.choice(templates).format(left, right)


def test_random_arithmetic_matches_python_and_round_trips():
    rng = random.Random(1)
    for _ in range(400):
        text = generate_arithmetic(rng, 5)
        try:
            expected = eval(text)
        except ZeroDivisionError:
            continue
        assert float(evaluate_text(text)) == pytest.approx(expected, rel=1e-9, abs=1e-9), text
        assert evaluate_text(format_expression(parse_expression(text))) == evaluate_text(text), text


@pytest.mark.parametrize(
    "text",
    ["(a**b)**c", "a/(b*c)", "-(a + b)", "(-a)**2", "a - (b - c)", "(a < b) < c", "not (a or b) and c", "`a b`*g[c d]"],
)
def test_printer_keeps_required_parentheses(text):
    assert format_expression(parse_expression(text)) == text


@pytest.mark.parametrize(
    ("text", "ascii_text"),
    [
        ("ｙ　＝　ａ＊（ｘ－１．５）＋ｂ", "y = a*(x - 1.5) + b"),
        ("a × b − c ÷ d", "a*b - c/d"),
        ("0 ≤ a ≦ b ≥ c ≠ d", "0 <= a <= b >= c != d"),
        ("max（甲，乙）", "max(甲, 乙)"),
        ("地区 ＝＝ “北京”", '地区 == "北京"'),
        ("y ～ x：z", "y ~ x:z"),
    ],
)
def test_homoglyphs_are_normalised(text, ascii_text):
    assert parse_expression(text) == parse_expression(ascii_text)


@pytest.mark.parametrize("name", ["浓度", "β₀", "доза", "yield", "lambda", "Sepal.Length", "X[12]", "g[甲、乙（东）]"])
def test_unicode_names_are_accepted(name):
    assert parse_expression(name) == Name(name)


@pytest.mark.parametrize("name", ["Dose (mg)", "浓度（mg／L）", "2024", "and", "a-b", "ｘ", "it's", "a·b"])
def test_backticks_preserve_name(name):
    assert parse_expression(f"`{name}`") == Name(name) == parse_expression(format_expression(Name(name)))


@pytest.mark.parametrize("label", ["甲（一）", "他说“好”", "it’s", "a + b", ""])
def test_quotes_preserve_string(label):
    assert parse_expression(f'"{label}"') == parse_expression(f"'{label}'") == StringLiteral(label)


@pytest.mark.parametrize(
    ("text", "position", "message"),
    [
        ("2x", 2, "Write \\* to multiply"),
        ("a + * b", 5, "not expected"),
        ("(a + b", 7, "ends too early"),
        ("a + b)", 6, "not expected"),
        ("", 1, "ends too early"),
        ("a + `b", 5, "cannot be read"),
        ("a + b$", 5, "backticks"),
        ("²x", 1, "not expected"),
        ("neg(x)", 4, "not expected"),
        ("1 + 1e999", 5, "beyond the range"),
        ("1e-99999999999", 1, "beyond the range"),
    ],
)
def test_syntax_error_reports_position(text, position, message):
    with pytest.raises(sy.InputError, match=f"at character {position}: .*{message}"):
        parse_expression(text)


@pytest.mark.parametrize("text", ["__import__('os').getcwd()", "open('f')", "x.__class__", "[x for x in y]"])
def test_python_code_is_not_executed(text):
    with pytest.raises(sy.InputError):
        sy.score({"x": [1], "y": [1]}, "y", text)


@pytest.mark.parametrize("template", ["({})", "abs({})", "-{}", "1*{}", "{}**1", "{}/1"])
def test_depth_limit_is_enforced(template):
    def nest(depth):
        prefix, suffix = template.split("{}")
        return prefix * depth + "x" + suffix * depth

    assert sy.score({"x": [3], "y": [1]}, "y", nest(MAX_DEPTH)).value == 4
    for depth in (MAX_DEPTH + 1, 20_000):
        with pytest.raises(sy.InputError, match=f"limit of {MAX_DEPTH} levels"):
            parse_expression(nest(depth))


@pytest.mark.parametrize("text", ["1/x > 2", "1/(1/x)", "x**-1 > 2", "1/(x + 0.1 + 0.2 - 0.3)"])
def test_exact_mode_rejects_division_by_zero(text):
    with pytest.raises(sy.InputError, match="divides by zero"):
        sy.score({"x": [0, 1], "y": [0, 0]}, "y", text, exact=True)


@pytest.mark.parametrize("text", ["where(x > 0, 1/x, 0)", "x > 0 and 1/x < 2", "not (x == 0 or 1/x > 2)"])
def test_exact_mode_accepts_guarded_division(text):
    assert sy.score({"x": [0, 1], "y": [0, 0]}, "y", text, exact=True).exact.value == Fraction(1, 2)


def test_long_sum_is_limited_by_length_not_depth():
    assert evaluate_text(" + ".join(["1"] * 5000)) == 5000
    with pytest.raises(sy.InputError, match="longer than the limit"):
        parse_expression("1+" * MAX_LENGTH + "1")


def test_exponential_comparison_chain_is_rejected():
    with pytest.raises(sy.InputError, match="chains of comparisons"):
        parse_expression("0 < (" * 30 + "x" + ") < 2" * 30)
