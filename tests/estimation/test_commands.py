"""fit, predict and verify from the command line, and fit_each."""

import json
import os
import subprocess
import sys
from datetime import datetime

import polars as pl
import pytest

import steelyard as sy


@pytest.fixture(autouse=True)
def write_data_file(tmp_path):
    (tmp_path / "three.csv").write_text("x,y\n0,1\n1,2\n2,2\n")


def test_fit_then_predict_and_verify(cli_process, tmp_path):
    process = cli_process(
        "fit", "three.csv", "y = a*x + b", "--exact", "--json", "--save", "fit.json", "--ledger", "ledger.csv"
    )
    assert json.loads(process.stdout)["exact"]["params"] == {"a": "1/2", "b": "7/6"}
    assert pl.read_csv(tmp_path / "ledger.csv")["residual"].to_list() == pytest.approx([-1 / 6, 1 / 3, -1 / 6])
    assert cli_process("predict", "fit.json", "-", "-o", "new.csv", stdin="X\n4\n").returncode == 0
    assert pl.read_csv(tmp_path / "new.csv")["predicted"].to_list() == pytest.approx([19 / 6])
    assert cli_process("verify", "fit.json", "three.csv").returncode == 0
    assert cli_process("verify", "fit.json", "-", stdin="x,y\n0,1\n1,2\n2,3\n").returncode == 1


def test_exit_status_for_infeasible_fit_and_invalid_input(cli, tmp_path):
    process = cli("fit", "three.csv", "y ~ x", "--subject-to", "x >= 1", "--subject-to", "x <= 0", "--plot", "out.svg")
    assert (process.returncode, process.stdout.split(".")[0]) == (1, "The fit is infeasible")
    assert ("out.svg was not written" in process.stderr, (tmp_path / "out.svg").exists()) == (True, False)
    process = cli("fit", "three.csv", "y ~ x", "--ledger", "three.csv")
    assert (process.returncode, process.stdout, (tmp_path / "three.csv").read_text()[:3]) == (2, "", "x,y")
    process = cli("fit", "three.csv", "y ~ x", "--loss", "brier")
    assert (process.returncode, "Fit log loss" in process.stderr) == (2, True)


def test_headline_shows_parameters_only_if_optimum_is_unique():
    data = {"y": [1, 2, 4, 9]}
    assert "optimal at m = 4, where the objective has the value 9.5." in str(sy.fit(data, "y = m"))
    assert "optimal, and the objective has the value 2.5." in str(sy.fit(data, "y = m", "absolute"))


def test_repeated_loss_scores_each_fit_under_each_objective(cli, tmp_path):
    cli(
        "fit",
        "three.csv",
        "y ~ x",
        "--loss",
        "squared",
        "--loss",
        "absolute",
        "--aggregate",
        "sum",
        "--save",
        "each.json",
    )
    result = sy.load(tmp_path / "each.json")
    # The lines are x/2 + 7/6 and x/2 + 1.
    assert [score.value for row in result.scores for score in row] == pytest.approx([1 / 6, 2 / 3, 1 / 4, 1 / 2])
    assert [score.rank for row in result.scores for score in row] == [1, 2, 2, 1]


def test_fit_each_reports_links_and_undefined_scores():
    result = sy.fit_each({"x": [0, 1, 2, 3, 4], "y": [0, 1, 0, 2, 30]}, "y ~ x", ["squared", "poisson"])
    assert [fit.model.link for fit in result.fits] == [None, "log"]
    assert (result.scores[0][1].value, "Row 1" in result.scores[0][1].note) == (None, True)
    assert result.scores[1][0].rank == 1


def test_fit_each_scores_the_transformed_outcome():
    result = sy.fit_each(
        {"x": [0, 1, 2], "y": [1, 20, 30]}, "log(y) = a*x + b", ["squared", sy.Objective(aggregate="sum")]
    )
    assert result.scores[0][1].value == pytest.approx(3 * result.fits[0].value)


def test_fit_each_scores_exclude_the_penalty():
    objectives = {"ridge": sy.Objective(penalty="ridge(1)"), "plain": sy.Objective()}
    result = sy.fit_each({"x": [0, 1, 2], "y": [1, 2, 2]}, "y ~ x", objectives)
    # The penalty halves the slope to 1/4, so the residuals are -5/12, 1/3 and 1/12.
    assert [score.value for row in result.scores for score in row] == pytest.approx([7 / 72] * 2 + [1 / 18] * 2)
    assert "scores 1.75 times" in result.to_text()


def test_output_tables_show_dates(cli, tmp_path):
    (tmp_path / "daily.csv").write_text("day,y\n2026-03-04,1\n2026-03-05 12:00:00.25,2\n2026-03-07,2\n")
    expected = [datetime(2026, 3, 4), datetime(2026, 3, 5, 12, 0, 0, 250_000), datetime(2026, 3, 7)]
    fit = sy.fit(tmp_path / "daily.csv", "y ~ day")
    fit.save(tmp_path / "fit.json")
    comparison = sy.compare(tmp_path / "daily.csv", "y", [fit])
    assert fit.ledger["day"].to_list() == comparison.ledger["day"].to_list() == expected
    process = cli("predict", "fit.json", "daily.csv", "--json", "--output", "new.parquet")
    assert [row[1] for row in json.loads(process.stdout)["rows"]][:2] == ["2026-03-04", "2026-03-05 12:00:00.250"]
    assert pl.read_parquet(tmp_path / "new.parquet")["day"].to_list() == expected


@pytest.mark.slow
def test_closed_pipe_exits_with_the_status_of_sigpipe(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "steelyard", "fit", "three.csv", "y ~ x"]
    process = subprocess.run(command, cwd=tmp_path, stdout=write_end, stderr=subprocess.PIPE, check=False)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")
