"""The columns of a comparison's ledger, and names that an output format cannot encode."""

import numpy as np
import polars as pl
import pytest

import steelyard as sy

COMPUTED_COLUMNS = {"row", "candidate", "actual", "predicted", "residual", "loss", "weight", "contribution", "gap"}


@pytest.mark.parametrize("candidate_count", [3, 60])
@pytest.mark.parametrize("template", ["{}", "x + {}"])
def test_ledger_width_is_independent_of_candidate_count(candidate_count, template):
    generator = np.random.default_rng(0)
    names = [f"m{index}" for index in range(candidate_count)]
    data = {name: generator.normal(size=5) for name in ["x", "y", *names]}
    ledger = sy.compare(data, "y", {name: template.format(name) for name in names}).ledger
    assert set(ledger.columns) - COMPUTED_COLUMNS == ({"y"} if template == "{}" else {"x", "y"})
    expected = data["m1"] if template == "{}" else data["x"] + data["m1"]
    assert ledger.filter(candidate="m1")["predicted"].to_list() == expected.tolist()


def test_ledger_keeps_weight_and_group_columns_that_one_candidate_reads():
    data = {"y": [1, 2, 4], "w": [1, 2, 3], "g": [0, 0, 1], "z": [2, 2, 2]}
    ledger = sy.compare(data, "y", ["w", "g", "z"], sy.Objective("squared", weights="w"), by="g").ledger
    assert {"y", "w", "g"} <= set(ledger.columns)
    assert "z" not in ledger.columns


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize(("name", "expected"), [("a\x00", r"a\x00"), ("a\udcff", r"a\udcff")], ids=["nul", "surrogate"])
def test_unencodable_text_is_escaped(tmp_path, name, expected, suffix):
    data = {"y": [1, 2, 2], "g": [name, "b", "b"]}
    result = sy.compare(data, "y", {name: np.array([1.0, 2, 3]), "b": np.array([0.0, 2, 3])}, by="g")
    result.write_ledger(tmp_path / f"ledger.{suffix}")
    assert result.ledger.select(pl.col("candidate", "g").first()).row(0) == (expected, expected)
