"""Class labels stored as Booleans, numbers or text, in outcomes, predictions and saved results."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from inputs.sample_table import DATA

import steelyard as sy


@pytest.mark.parametrize("positive", ["1", '"TRUE"', '"true"'])
def test_positive_label_matches_any_boolean_representation(positive, tmp_path):
    data = DATA | {"event": [True, False, True, False, False, True]}
    path = tmp_path / "events.csv"
    pl.DataFrame(data).write_csv(path)
    expected = sy.fit(data, "event ~ x", "log").params
    for table in (data, path):
        assert sy.fit(table, "event ~ x", f"log(positive={positive})").params == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["zero_one", "cost(fp=1, fn=1, positive=1)"])
@pytest.mark.parametrize("predicted", [[1, 0, 0], [True, False, False], ["TRUE", "FALSE", "FALSE"]])
@pytest.mark.parametrize("actual", [[1, 0, 1], [True, False, True], pd.Categorical([1, 0, 1])])
def test_boolean_labels_match_across_column_types(actual, predicted, loss):
    assert sy.score({"y": actual, "p": predicted}, "y", "p", loss).value == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("actual", "predicted", "loss"),
    [
        (["spam", "ham"], [0.9, 0.2], "zero_one"),
        (["spam", "ham"], [1, 0], "zero_one"),
        ([1, 0], ["spam", "ham"], "zero_one"),
        (["spam", "ham"], ["Spam", "ham"], "zero_one"),
        (["spam", "ham"], ["yes", "no"], 'cost(fp=1, fn=5, positive="spam")'),
        ([2, 3], [0.9, 0.2], "cost(fp=1, fn=5, positive=2)"),
        ([2, 3], [1, 0], "cost(fp=1, fn=5, positive=2)"),
    ],
)
def test_predicted_labels_that_mismatch_outcome_labels_are_rejected(actual, predicted, loss):
    with pytest.raises(sy.InputError, match="Spell them alike"):
        sy.score({"y": actual, "p": predicted}, "y", "p", loss)


@pytest.mark.parametrize("loss", ["zero_one", 'cost(fp=1, fn=1, positive="a")'])
def test_score_of_text_labels_round_trips(loss, tmp_path):
    data = {"y": ["a", "b", "a"], "p": ["a", "b", "c"]}
    score = sy.score(data, "y", "p", loss)
    path = tmp_path / "score.json"
    score.save(path)
    assert sy.load(path, data).ledger.equals(score.ledger)
    assert sy.score(data, "y", sy.load(path), loss).value == score.value == pytest.approx(1 / 3)


def test_saved_results_preserve_positive_label_of_fits(tmp_path):
    fits = [sy.fit(DATA, model, 'log(positive="north")') for model in ("g ~ x", "g ~ 1")]
    path = tmp_path / "result.json"
    for result in (sy.score(DATA, "g", fits[0], "brier"), sy.compare(DATA, "g", fits, "brier")):
        result.save(path)
        assert sy.load(path, DATA).ledger["loss"].to_list() == pytest.approx(result.ledger["loss"].to_list())


def test_intercept_only_multinomial_fit_matches_closed_form():
    counts = np.arange(3, 23)
    fit = sy.fit({"g": np.arange(20), "n": counts}, "g ~ 1", sy.Objective("log", "n", "frequency"))
    assert list(fit.params.values()) == pytest.approx(np.log(counts[1:] / 3))
    assert list(fit.stderr.values()) == pytest.approx(np.sqrt(1 / counts[1:] + 1 / 3))
