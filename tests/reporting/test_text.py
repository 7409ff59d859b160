"""The order and the content of the default text."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import steelyard as sy
from steelyard.i18n import gloss_keyword, translate
from steelyard.reporting.document import Document, KeyValueTable, Note, Paragraph, ReportTable
from steelyard.reporting.fit.equation import format_equation
from steelyard.reporting.terminal import render_text

EXAMPLES = Path(__file__).parents[2] / "examples"
THREE_POINTS = {"x": [0, 1, 2], "y": [1, 2, 2]}
LINES = {"C": "x/2 + 7/6", "D": "x/2 + 5/4"}


def test_order_is_verdict_numbers_warnings_objective_details():
    parts = [Note("warning"), KeyValueTable([("number", 1)])]
    document = Document("", "verdict", parts, KeyValueTable([("objective", 2)]), None, [Paragraph("extra")], False)
    text = render_text(document, "en", verbose=True)
    offsets = [text.index(word) for word in ("FAIL: verdict", "number", "warning", "objective", "extra")]
    assert offsets == sorted(offsets)
    assert "extra" not in render_text(document, "en")


def test_truncated_table_keeps_failed_rows():
    table = ReportTable(None, ["name"], [[f"row{index}"] for index in range(40)], [None] * 39 + ["fail"])
    text = render_text(Document("", "", [table]), "en")
    assert "× row39" in text
    assert "28 more rows" in text


def test_comparison_states_margin_and_fragility():
    result = sy.compare(THREE_POINTS, "y", LINES, exact=True)
    text = result.to_text()
    assert text.splitlines()[0].endswith("The margin is 1/144, or 11.1%.")  # 1/16 − 1/18, as a share of 1/16
    assert "1 of 3 records are dropped, or with weights in a ratio of 10/7" in text
    assert "quantile(q)" not in text
    assert "quantile(q)" in result.to_text(verbose=True)


def test_margin_of_bias_compares_magnitudes():
    result = sy.compare(THREE_POINTS, "y", {"low": "y - 1", "high": "y + 4"}, "bias")
    assert "The margin is 3, or 75%." in result.to_text()


def test_suggested_risk_command_runs(cli):
    options = ["--loss", "brier", "--where", "site != 'ridge'", "--aggregate", "sum", "--vary", "site"]
    process = cli("compare", EXAMPLES / "frost.csv", "frost", "A = sharp", "wary", *options)
    _program, *arguments = shlex.split(process.stderr.partition(": ")[2])
    assert cli(*arguments, "--json").stdout == (
        sy.risk(EXAMPLES / "frost.csv", "frost", {"A": "sharp", "wary": "wary"}, "brier", where=options[3]).to_json()
        + "\n"
    )


def run_suggested_command(cli, *arguments):
    _program, *risk_arguments = shlex.split(cli("compare", *arguments).stderr.partition(": ")[2])
    return json.loads(cli(*risk_arguments, "--json").stdout)


def test_suggested_command_tests_feasible_parameter_values(cli):
    candidates = ["A: a=-5, b=160", "a=-4, b=150", "C: a=1, b=100"]
    options = ["--model", "sold = a*price + b", "--subject-to", "a <= 0"]
    risk = run_suggested_command(cli, EXAMPLES / "weekly_sales.csv", "sold", *candidates, *options)
    expected = sy.compare(EXAMPLES / "weekly_sales.csv", "sold", ["160 - 5*price", "150 - 4*price"])
    estimates = sorted(candidate["estimate"] for candidate in risk["candidates"])
    assert estimates == pytest.approx([entry.value for entry in expected.ranking])


@pytest.mark.parametrize(
    ("aggregate", "fee", "verdict"),
    [("mean", 1, "inferior"), ("mean", 30, "non_inferior"), ("sum", 400, "inferior"), ("sum", 12_000, "non_inferior")],
)
def test_suggested_gate_tests_the_lead_in_total_cost(cli, tmp_path, aggregate, fee, verdict):
    """The mean losses are near 0.8 and 5. At a rate of 2, the fee is worth 0.5 or 15 for each of the 400 records."""
    path = tmp_path / "data.csv"
    np.savetxt(path, np.random.default_rng(0).normal(size=400), header="y", comments="")
    options = ["--loss", "absolute", "--aggregate", aggregate, "--cost", f"fee: A={fee}, B=0"]
    risk = run_suggested_command(cli, path, "y", "A = 0", "B = 5", *options, "--rate", "loss=2", "--rate", "fee=1")
    assert (risk["baseline"], risk["margin"]) == ("A", 0.5 if verdict == "inferior" else 15)
    assert [(entry["name"], entry["verdict"]) for entry in risk["gate"]] == [("B", verdict)]


def test_comparison_gives_the_python_call():
    objective = sy.Objective("absolute", weights="x + 1", aggregate="sum")
    result = sy.compare(THREE_POINTS, "y", LINES, objective, where="x >= 0", by="x")
    call = f"sy.risk(data, 'y', {LINES}, sy.Objective('absolute', weights='x + 1'), where='x >= 0')"
    assert call in result.to_text(width=40).splitlines()


def test_page_gives_the_command_without_directories(cli, tmp_path):
    cli("compare", EXAMPLES / "frost.csv", "frost", "sharp", "wary", "--report", tmp_path / "page.html")
    assert "<code>steelyard risk frost.csv frost sharp wary</code>" in (tmp_path / "page.html").read_text("utf-8")


def test_many_groups_lead_with_win_counts_and_the_largest_differences():
    data = {"y": np.zeros(40), "a": np.ones(40), "b": [2.0] * 38 + [0.0, 9.0], "g": [f"g{i:02}" for i in range(40)]}
    text = sy.compare(data, "y", ["a", "b"], by="g").to_text()
    assert "Groups won, of 40 by g: a (39), b (1)." in text
    assert text.index("g39") < text.index("g00")


def test_headline_elides_a_long_model():
    data = {f"column{index}": np.random.default_rng(index).normal(size=30) for index in range(12)}
    result = sy.fit(data, "column0 ~ " + " + ".join(list(data)[1:]))
    assert result.to_text().startswith("The fit of column0 ~ column1 + column2 + … + column11 is optimal")


@pytest.mark.parametrize("column", ["Sample ID", "ID", "样品编号"])
@pytest.mark.parametrize("by", [None, "plate"])
def test_failed_standards_are_named_by_their_id(column, by):
    data = {
        "conc": [9, 1, 2, 3, 4],
        "od": [0, 1, 4, 9, 16],
        "plate": ["Q", *"PPPP"],
        column: ["x", "S1", "S2", "S3", "S4"],
    }
    result = sy.fit(data, "od ~ conc", tolerance=15, by=by, where="plate == 'P'")  # S1 reads back as 1.2
    assert "S1" in result.to_text()
    assert "S4" not in result.to_text()
    fit = result.groups[0].fit if by else result
    assert [standard.name for standard in fit.read_back().standards] == ["S1", "S2", "S3", "S4"]


def test_risk_lists_candidates_in_rank_order():
    data = {"y": np.random.default_rng(0).normal(size=200)}
    text = sy.risk(data, "y", {"third": "2", "first": "0", "second": "1"}, "absolute").to_text()
    table = text[text.index("  candidate") :].splitlines()
    assert table[0].split()[:2] == ["candidate", "difference"]
    assert [line[2:].split()[0] for line in table[2:5]] == ["first", "second", "third"]
    assert "The difference second − first is" in text.splitlines()[0]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("y = a + b*`u + -v`", "y = -1 - 2*`u + -v`"),
        ("y = -a - b*x", "y = -1 - 2*x"),
        ("y = a - x*3 - b*x/2", "y = -1 - x*3 + 2*x/2"),
    ],
)
def test_equation_has_no_double_sign_and_keeps_names(model, expected):
    x = np.arange(4.0)
    fit = sy.fit({"x": x, "u + -v": x, "y": -1 - 2 * x + np.array([1, -1, -1, 1]) / 8}, model)
    assert format_equation(fit) == expected


@pytest.mark.parametrize("by", [None, "plate"])
def test_calibration_states_equation_failures_and_lack_of_fit(by):
    concentrations = np.repeat([1.0, 2, 3, 4], 2)
    readings = concentrations**2 + np.tile([-0.01, 0.01], 4)  # its least-squares line is 5·conc − 5
    text = sy.fit(
        {"conc": concentrations, "od": readings, "plate": ["P"] * 8}, "od ~ conc", tolerance=15, by=by
    ).to_text()
    assert text.startswith("FAIL: ")
    assert ("Failed: P." if by else "Failed: conc = 1 (row 1), conc = 1 (row 2).") in text
    assert "od = -5 + 5*conc" in text
    assert "lack of fit is significant" in text


def test_keywords_are_glossed_only_in_chinese():
    assert gloss_keyword("local") == "local"
    assert translate(gloss_keyword("quantile(0.9)"), "zh") == "分位数（quantile(0.9)）"
    assert translate(gloss_keyword("log(actual) - log(predicted)"), "zh") == "log(actual) - log(predicted)"
    text = sy.fit(THREE_POINTS | {"g": ["a"] * 3}, "y ~ x", by="g").to_text("zh")
    assert "最优（optimal）" in text
    assert "平均（mean）" in text


@pytest.mark.parametrize(("outcome", "has_note"), [("log(y)", True), ("y/x", False), ("y > 2", False)])
def test_only_a_back_transformed_outcome_gets_the_note_on_means(outcome, has_note):
    text = sy.fit({"x": [1, 2, 3], "y": [1, 2, 4]}, f"{outcome} ~ x").to_text()
    assert ("not means" in text) == has_note


def test_derived_quantity_is_printed_beside_many_parameters():
    data = {"g": list("abcdefghijklmnop") * 2, "y": list(range(32))}
    assert "twice = 2*Intercept" in sy.fit(data, "y ~ g", derived={"twice": "2*Intercept"}).to_text()


def test_high_confidence_level_is_not_rounded():
    data = {"x": [0, 1, 2, 3], "y": [0.1, 1.9, 3.9, 6.1]}
    assert "99.99% interval" in sy.fit(data, "y ~ x").invert(3, level=0.9999).to_text()
    assert "99.99% interval" in sy.fit(data, "y ~ x", level=0.9999).to_text()
