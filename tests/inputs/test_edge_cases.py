"""Reordered rows, long expressions, undecodable names, and unusual command-line environments."""

import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from inputs.sample_table import DATA

import steelyard as sy


def test_folds_are_invariant_to_row_order_and_scale():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"x": rng.integers(0, 4, 90), "g": rng.choice(["a", "b"], 90), "y": rng.poisson(2, 90)})
    shuffled = table.sample(fraction=1, shuffle=True, seed=0)
    rescaled = table.with_columns(pl.col("x") * 2.54)

    def estimate_risk(data):
        return sy.risk(data, "y", ["y ~ x + g"], independent=True).candidates[0]

    baseline = estimate_risk(table)
    assert estimate_risk(shuffled).estimate == pytest.approx(baseline.estimate)
    assert estimate_risk(rescaled).estimate == pytest.approx(baseline.estimate)
    # Stratifying duplicate records across folds would hide the optimism of the training loss.
    assert baseline.estimate > 1.01 * baseline.training


def test_diff_truncates_long_expressions_around_first_difference():
    first, second = (sy.score(DATA, "y", "x + " * 100 + suffix) for suffix in ("17", "19"))
    lines = sy.diff(first, second).to_text().splitlines()
    (predicted_line,) = [line for line in lines if line.startswith("predicted")]
    assert len(predicted_line) < 200
    assert "+ 17" in predicted_line


def test_column_name_with_surrogate_escape_round_trips(tmp_path):
    name = b"dose\xb5".decode(errors="surrogateescape")
    fit = sy.fit({name: DATA["x"], "y": DATA["y"]}, "y ~ .")
    fit.save(tmp_path / "fit.json")
    assert sy.load(tmp_path / "fit.json").params == fit.params


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_full_disk_exits_with_one_line_error():
    command = [sys.executable, "-m", "steelyard", "fit", "-", "y ~ 1"]
    with open("/dev/full", "w") as stdout:
        process = subprocess.run(command, input="y\n1\n", stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1


def test_shell_completion_lists_loss_names(cli, monkeypatch):
    monkeypatch.setenv("_STEELYARD_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "steelyard fit --loss qu")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert cli().stdout.split() == ["plain,quantile"]
