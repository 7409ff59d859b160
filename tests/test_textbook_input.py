"""A textbook's examples, typed as they are printed. The expected values are derived in docs/guides/learn.zh.md."""

import pickle
import re
from fractions import Fraction

import pytest

import steelyard as sy

DATA = {"x": [0, 1, 2], "y": [1, 2, 2]}
LINES = {"C": "x/2 + 7/6", "D": "x/2 + 5/4"}
ROOT_MEAN = sy.Objective(aggregate="root_mean")


@pytest.fixture
def data_path(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n0,1\n1,2\n2,2\n")
    return tmp_path / "data.csv"


def test_full_width_input_and_weight_list_are_saved_and_verified(cli, data_path):
    options = ["--subject-to", "a≥0，b≥0", "--weights", "1,2,1", "--exact", "--save", "fit.json"]
    process = cli("fit", data_path, "y＝a×x＋b", *options)
    assert process.returncode == 0
    assert "b = 5/4" in process.stdout
    assert "weighted by 1,2,1" in process.stdout
    assert cli("verify", "fit.json", data_path).returncode == 0
    assert sy.load(data_path.parent / "fit.json", data_path).ledger["exact_weight"].to_list() == ["1", "2", "1"]


@pytest.mark.parametrize("text", ["a <= 1/4, b >= min(0, 1)", "a≤1/4；b≥min（0，1）；"])
def test_constraint_list_splits_outside_brackets(text):
    fit = sy.fit(DATA, "y = a*x + b", subject_to=text, exact=True)
    assert [constraint.active for constraint in fit.constraints] == [True, False]
    assert fit.exact.params["b"] == Fraction(17, 12)


@pytest.mark.parametrize(
    ("typed", "corrected"),
    [
        ("y = ax + b", "y = a*x + b"),
        ("y＝ax＋b", "y=a*x+b"),
        ("y = ax", "y = a*x"),
        ("y = a x + b", "y = a*x + b"),
        ("y = 2x + b", "y = 2*x + b"),
        ("y = ax² + bx + c", "y = a*x² + b*x + c"),
        ("y = a(x - 1) + b", "y = a*(x - 1) + b"),
        ("y = a exp(bx)", "y = a*exp(b*x)"),
    ],
)
def test_implicit_product_is_answered_with_corrected_equation(typed, corrected):
    with pytest.raises(sy.InputError, match=re.escape(f'"{corrected}"')):
        sy.fit(DATA, typed)


def test_parameter_name_may_end_in_column_name():
    assert sy.fit(DATA, "y = bx*x + b").params["bx"] == pytest.approx(0.5)
    assert sy.fit(DATA, "y = ax", params=["ax"]).params["ax"] == pytest.approx(5 / 3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("平方损失", "squared"),
        ("绝对损失", "absolute"),
        ("绝对值损失函数", "absolute"),
        ("对数损失", "log"),
        ("均方根误差", "rmse"),
        ("0-1损失", "zero_one"),
        ("分位数损失（0.9）", "quantile(0.9)"),
    ],
)
def test_chinese_loss_name(name, expected):
    assert sy.Objective(name) == sy.Objective(expected)


@pytest.mark.parametrize(
    "build_result",
    [
        lambda: sy.fit(DATA, "y = a*x + b", exact=True),
        lambda: sy.score(DATA, "y", LINES["C"], exact=True),
        lambda: sy.compare(DATA, "y", LINES, exact=True),
    ],
)
def test_exact_ledger_has_fractions(build_result, tmp_path):
    result = build_result()
    ledger = result.ledger.head(3)
    assert ledger["exact_residual"].to_list() == ["-1/6", "1/3", "-1/6"]
    assert ledger["exact_loss"].to_list() == ["1/36", "1/9", "1/36"]
    assert sum(map(Fraction, ledger["exact_contribution"])) == Fraction(1, 18)
    result.write_ledger(tmp_path / "ledger.csv")
    assert ",-1/6,1/36," in (tmp_path / "ledger.csv").read_text("utf-8")


def test_exact_ledger_of_ratio_divides_by_its_denominator():
    ledger = sy.score(DATA, "y", "x", "wape", exact=True).ledger
    assert ledger["exact_contribution"].to_list() == ["1/5", "1/5", "0"]


@pytest.mark.parametrize("loss", ["zero_one", "brier"])
def test_exact_ledger_of_labels_sums_to_value(loss):
    data = {"y": ["a", "b", "c"], "p": ["a", "a", "c"], "a": [0.5] * 3, "b": [0.3] * 3, "c": [0.2] * 3}
    predicted = "p" if loss == "zero_one" else {name: name for name in "abc"}
    score = sy.score(data, "y", predicted, sy.Objective(loss, weights="1,2,4"), exact=True)
    assert sum(map(Fraction, score.ledger["exact_contribution"])) == score.exact.value


@pytest.mark.parametrize(
    "build_result",
    [
        lambda: sy.fit(DATA, "y = a*x + b", ROOT_MEAN, exact=True, vary="x == 1", subject_to="a <= 1"),
        lambda: sy.score(DATA, "y", LINES["C"], ROOT_MEAN, exact=True),
        lambda: sy.compare(DATA, "y", LINES, ROOT_MEAN, exact=True, vary="x == 1", by="x", require="loss <= 1"),
    ],
)
def test_irrational_root_is_printed_and_saved(build_result, tmp_path):
    result = build_result()
    result.save(tmp_path / "saved.json")
    for copy in (result, sy.load(tmp_path / "saved.json"), pickle.loads(pickle.dumps(result))):
        assert "√(1/18)" in copy.to_text().splitlines()[0]
    if result.kind == "fit":
        assert sy.verify(tmp_path / "saved.json", DATA).ok


def test_roots_that_round_to_one_float_are_ranked_exactly():
    candidates = {"far": "x + 1 + 1e-30", "near": "x + 1"}
    result = sy.compare({"x": [0, 1], "y": [0, 0]}, "y", candidates, ROOT_MEAN, exact=True)
    assert result.ranking[0].value == result.ranking[1].value
    assert result.winners == ["near"]


def test_invert_reads_values_from_command_line(cli, data_path):
    sy.fit(data_path, "y = a*x + b").save(data_path.parent / "fit.json")
    for readings, expected in [("1.5", "0.666667"), ("1.4,1.6", "0.666667"), ("-0.5", "-3.33333")]:
        assert expected in cli("invert", "fit.json", readings).stdout
    (data_path.parent / "tasks").mkdir()
    cli("invert", "fit.json", "1.5", "--write-task", "tasks/task.toml")
    assert sy.run(data_path.parent / "tasks/task.toml").samples[0].estimate == pytest.approx(2 / 3)


def test_failed_standard_sets_exit_status(cli, tmp_path):
    (tmp_path / "data.csv").write_text("conc,od,plate\n1,1,A\n2,2,A\n3,4.5,A\n4,4,A\n5,5,A\n")
    for options in ([], ["--by", "plate"]):
        assert cli("fit", "data.csv", "od ~ conc", "--tolerance", "15", *options).returncode == 1
    cli("fit", "data.csv", "od ~ conc", "--tolerance", "15", "--save", "fit.json", "--write-task", "task.toml")
    assert cli("run", "task.toml").returncode == 1
    assert sy.load(tmp_path / "fit.json").checks_passed is False
    assert cli("fit", "data.csv", "od ~ conc", "--tolerance", "50").returncode == 0


@pytest.mark.parametrize("model", ["y = a*e^x", "y = a*e^(k*x)", "y = a*(1 - e**(-x/t))"])
def test_e_as_a_base_is_refused_and_names_exp(model):
    with pytest.raises(sy.InputError, match=r"write exp\(x\)"):
        sy.fit(DATA, model)


def test_e_may_be_listed_as_a_parameter():
    data = {"x": [0, 1, 2], "y": [2, 6, 18]}
    fit = sy.fit(data, "y = a*e^x", params=["a", "e"])
    assert fit.params == pytest.approx({"a": 2, "e": 3})
    assert sy.verify(fit, data).ok


def test_ln_is_answered_with_log():
    with pytest.raises(sy.InputError, match="log for the natural logarithm"):
        sy.fit(DATA, "y = a*ln(x + 1)")
