"""`score`: aggregates, groups, labels, units, the ledger and ordering."""

import json
import math
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import steelyard as sy

THREE_POINTS = {"x": [0, 1, 2], "y": [1, 2, 2]}
WEIGHTED_DATA = {"y": [1, 4, 2.5, 7], "p": [1.5, 1, 2.5, 7.25], "w": [1, 2, 0.5, 3], "g": list("abab")}


@pytest.mark.parametrize(
    ("aggregate", "expected_value", "expected_group_values"),
    [
        ("sum", 21, [3, 18]),
        ("mean", 21 / 5, [1, 9]),
        ("mean_per_record", 21 / 4, [3 / 2, 9]),
        ("root_mean", math.sqrt(21 / 5), [1, 3]),
        ("max", 18, [2, 18]),
    ],
)
def test_aggregates_overall_and_by_group(aggregate, expected_value, expected_group_values):
    data = {"y": [1, 3, 1, 100], "w": [1, 2, 2, 0], "g": list("abab")}
    result = sy.score(data, "y", "0", sy.Objective(weights="w", aggregate=aggregate), by="g")
    assert (result.value, result.n) == (pytest.approx(expected_value), 3)
    assert [(group.name, group.n) for group in result.groups] == [("a", 2), ("b", 1)]
    assert [group.value for group in result.groups] == pytest.approx(expected_group_values)
    assert [group.share for group in result.groups] == pytest.approx([1 / 7, 6 / 7])


def test_predicted_labels_and_class_probabilities():
    data = {"y": list("abc"), "label": list("abb"), "a": [0.5, 0.25, 0.5], "b": [0.25, 0.5, 0.25], "c": [0.25] * 3}
    probabilities = {name: name for name in "abc"}
    assert sy.score(data, "y", "label", "zero_one").value == pytest.approx(1 / 3)
    assert sy.score(data, "y", probabilities, "log").value == pytest.approx(4 / 3)
    assert sy.score(data, "y", probabilities, "brier", exact=True).exact.value == Fraction(3 + 3 + 7, 24)
    assert sy.score(data, "y", "a", 'brier(positive="a")').value == pytest.approx(9 / 48)


def test_units_are_propagated_and_converted():
    objective = sy.Objective(weights="1 + (x == 1)", aggregate="sum", units={"x": "cm", "y": "cm", "p": "mm"})
    data = THREE_POINTS | {"p": [10, 20, 25]}
    result = sy.score(data, "y", "x/2 + 7/6", objective, exact=True)
    assert (result.exact.value, result.unit) == (Fraction(5, 18), "cm²")
    assert sy.score(data, "y", "p", objective).value == pytest.approx(0.25)


def test_ledger_sums_to_value_and_requires_same_data(tmp_path):
    result = sy.score(WEIGHTED_DATA, "y", "p", sy.Objective(weights="w"))
    assert result.ledger["contribution"].sum() == pytest.approx(result.value)
    assert result.ledger.select("row", "residual").rows() == [(1, -0.5), (2, 3), (3, 0), (4, -0.25)]
    path = tmp_path / "score.json"
    result.save(path)
    assert sy.load(path, WEIGHTED_DATA).ledger.equals(result.ledger)
    with pytest.raises(sy.InputError, match="needs the data"):
        sy.load(path).ledger  # noqa: B018
    with pytest.raises(sy.InputError, match="not what this result"):
        sy.load(path, WEIGHTED_DATA | {"y": [1, 4, 2.5, 8]})
    sy.score(WEIGHTED_DATA, "y", np.zeros(4)).save(path)
    with pytest.raises(sy.InputError, match="not a column of the data"):
        sy.load(path, WEIGHTED_DATA)


def test_zero_probability_outcome_scores_infinity():
    result = sy.score({"y": [1, 1], "p": [0.5, 0]}, "y", "p", "log")
    assert (result.value, result.to_dict()["value"]) == (math.inf, "inf")
    assert "row 2" in str(result)


def test_ordering_requires_same_objective_and_records():
    better, worse = (sy.score(THREE_POINTS, "y", line) for line in ("x/2 + 7/6", "x/2 + 5/4"))
    assert better < worse
    assert not better >= worse
    assert better <= sy.score({name: column[::-1] for name, column in THREE_POINTS.items()}, "y", "x")
    for other, expected_message in [
        (sy.score(THREE_POINTS, "y", "x", "absolute"), "different objectives"),
        (sy.score(THREE_POINTS, "y", "x", sy.Objective(aggregate="sum")), "different objectives"),
        (sy.score(THREE_POINTS, "y", "x", sy.Objective(weights="1 + x")), "different objectives"),
        (sy.score(THREE_POINTS | {"y": [1, 2, 3]}, "y", "x"), "different records"),
        (0.5, "another score"),
    ]:
        with pytest.raises(sy.InputError, match=expected_message):
            better < other  # noqa: B015


@pytest.mark.parametrize(
    ("changes", "predicted", "objective"),
    [
        ({"p": [0.5, None, 0.5]}, "p", "squared"),
        ({"y": [1, math.inf, 1]}, "p", "squared"),
        ({"p": [0.5, "n.d.", 0.5]}, "p", "squared"),
        ({}, "1/y", "squared"),
        ({}, "p", "absolute_percentage"),
        ({}, "p", "gamma"),
        ({"p": [1, -1, 1]}, "p", "poisson"),
        ({"p": [1, 1.01, 1]}, "p", "brier"),
        ({"y": [1, 2, 1]}, "p", "brier"),
        ({"p": [1, 0.5, 1]}, "p", "cost(fn=5)"),
        ({}, "p", "log(actual*predicted)"),
        ({}, "p", sy.Objective(weights="y - 1/2")),
    ],
)
def test_invalid_input_error_names_row(changes, predicted, objective):
    with pytest.raises(sy.InputError, match=r"[Rr]ow 2\b"):
        sy.score({"y": [1, 0, 1], "p": [0.5] * 3} | changes, "y", predicted, objective)


def test_missing_drop_excludes_rows():
    result = sy.score({"y": [1, 2, 3], "p": [0, None, 3], "unused": [None] * 3}, "y", "p", missing="drop")
    assert (result.value, result.n, result.dropped) == (0.5, 2, 1)


def test_cli_writes_json_and_ledger(cli, tmp_path):
    pl.DataFrame(THREE_POINTS).write_csv(tmp_path / "three.csv")
    process = cli(
        "score", "three.csv", "y", "x/2 + 7/6", "--loss", "absolute", "--exact", "--json", "--ledger", "out.csv"
    )
    assert json.loads(process.stdout)["exact"]["value"] == "2/9"
    assert pl.read_csv(tmp_path / "out.csv")["row"].to_list() == [2, 3, 4]
    assert cli("score", "three.csv", "y", "x", "--ledger", "three.csv").returncode == 2


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_equal_outcomes_do_not_identify_records(tmp_path, repeats):
    table = {"id": [1, 2, 3, 4], "y": [0, 0, 1, 1], "p": [0, 1, 1, 1], "q": [1, 1, 0, 0], "z": [1j] * 4}

    def score_table(predicted, names=tuple(table), **changes):
        data = {name: (table | changes)[name] * repeats for name in names}
        return sy.score(data, "y", predicted, "zero_one", missing="drop")

    score_table("p").save(tmp_path / "score.json")
    better = sy.load(tmp_path / "score.json")
    assert better < score_table("q")
    constants = {"y": [0, 1, 1] * repeats, "p": [1] * 3 * repeats, "q": [0] * 3 * repeats}
    assert sy.score(constants, "y", "p") < sy.score(constants, "y", "q")
    assert better < score_table("p", ["id", "y", "p"], p=table["q"])
    assert score_table(table["p"] * repeats, ["y"]) < score_table(table["q"] * repeats, ["y"])
    for first, second in [
        (better, score_table("q", id=[5, 6, 7, 8])),
        (better, score_table("p", ["y", "p"], p=table["q"])),
        (score_table("p", p=[None, 1, 1, 1]), score_table("q", q=[1, None, 0, 0])),
    ]:
        assert not sy.diff(first, second).comparable
        with pytest.raises(sy.InputError, match="different records"):
            first < second  # noqa: B015
