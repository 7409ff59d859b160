"""Class probabilities as a 2-D array, and their rounding."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import steelyard as sy

LABELS = ["c", "a", "b"]
PROBABILITIES = np.array([[0.2, 0.3, 0.5], [0.25, 0.5, 0.25], [0.75, 0.125, 0.125]])


@pytest.mark.parametrize(
    "predicted",
    [
        PROBABILITIES,
        PROBABILITIES.tolist(),
        pd.DataFrame(PROBABILITIES),
        pl.DataFrame(PROBABILITIES, orient="row"),
        pd.DataFrame(PROBABILITIES[:, ::-1], columns=list("cba")),
        "P",
    ],
    ids=["array", "lists", "pandas", "polars", "named columns", "block"],
)
@pytest.mark.parametrize("labels", [LABELS, [10, 1, 2]])
def test_columns_are_in_sorted_class_order(predicted, labels):
    if "c" in getattr(predicted, "columns", ()):
        labels = LABELS
    assert sy.score({"y": labels, "P": PROBABILITIES}, "y", predicted, "log").value == pytest.approx((1 + 2 + 3) / 3)


@pytest.mark.parametrize("labels", [list("aab"), ["10", "1", "2"], pd.Categorical(LABELS, categories=LABELS)])
def test_ambiguous_class_order_is_rejected(labels):
    with pytest.raises(sy.InputError, match="mapping"):
        sy.score({"y": labels}, "y", PROBABILITIES, "log")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("decimals", [2, 3, 4, 5, 6])
def test_rounded_probabilities_are_accepted(decimals, dtype):
    probabilities = np.random.default_rng(0).dirichlet([9] * 4, size=200).round(decimals).astype(dtype)
    labels = np.arange(200) % 4
    expected = -np.log2(probabilities[np.arange(200), labels].astype(float)).mean()
    assert sy.score({"y": labels}, "y", probabilities, "log").value == pytest.approx(expected)


@pytest.mark.parametrize("row", [[0.3333, 0.3333, 0.333], [0.2, 0.3, 0.4], [0, 0, 0]])
def test_shortfall_beyond_rounding_is_rejected(row):
    with pytest.raises(sy.InputError, match="sum to"):
        sy.score({"y": LABELS}, "y", [row] * 3, "log")


def test_zero_threshold():
    data = {"y": [1, 1, 1], "p": [0.2, 0.4, 0.9], "q": [0.8, 0.6, 0.1]}
    assert sy.score(data, "y", {0: "q", 1: "p"}, "zero_one(threshold=0)").value == 0
