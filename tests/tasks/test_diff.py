"""Fingerprints and `diff`."""

import json

import pytest

import steelyard as sy

DATA = {"x": [0, 1, 2], "y": [1, 2, 2], "z": [5, 3, 4]}


def score_data(predicted="x", data=DATA, actual="y", **objective):
    return sy.score(data, actual, predicted, sy.Objective(**objective))


def get_changes(difference):
    return {change.field: (change.first, change.second) for change in difference.changes}


def test_fingerprint_ignores_spelling_reason_row_order_and_table_type():
    first_result = score_data(loss="huber(1.5)", weights="1+x^2", units={"y": "cm", "x": "cm"}, reason="why")
    reversed_data = {name: values[::-1] for name, values in DATA.items()}
    for data in (reversed_data, "three.csv"):
        second_result = score_data(
            data=data, loss="huber(3/2)", weights="1 + x**2", units={"x": "厘米", "y": "centimeter"}
        )
        assert first_result.fingerprint == second_result.fingerprint


def test_fingerprint_depends_on_every_objective_field():
    results = [
        score_data(),
        score_data(loss="huber(1)"),
        score_data(loss="huber(2)"),
        score_data(loss="(actual - predicted)**4"),
        score_data(weights="z"),
        score_data(weights="z", weight_kind="precision"),
        score_data(aggregate="sum"),
        score_data(units={"y": "cm"}),
        score_data(units={"y": "mm"}),
        score_data(actual="log(y)"),
    ]
    assert len({result.fingerprint.objective for result in results}) == len(results)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"aggregate": "sum"}, "aggregates differ: mean against sum"),
        ({"units": {"y": "cm"}}, {"units": {"y": "mm"}}, "units differ: cm² against mm²"),
        ({}, {"loss": "absolute"}, "losses differ"),
        ({}, {"weights": "z"}, "weights differ: no weights against z"),
        ({}, {"actual": "log(y)"}, "different scales"),
        ({}, {"actual": "z"}, "other records"),
        ({}, {"data": DATA | {"y": [1, 2, 3]}}, "other records"),
        ({"weights": [1, 2, 3]}, {"weights": [3, 2, 1]}, "other records"),
        ({}, {"data": {"x": [0, 1], "y": [1, 2]}}, "records differ: 3 against 2"),
        (
            {"aggregate": "mean_per_record", "weights": "x"},
            {"aggregate": "mean_per_record", "weights": "x", "data": {"x": [1, 2], "y": [2, 2]}},
            "denominators differ",
        ),
    ],
)
def test_incomparable_results_report_the_obstacle(first, second, message):
    first_result, second_result = score_data(**first), score_data(**second)
    difference = sy.diff(first_result, second_result)
    assert (difference.comparable, difference.better, len(difference.obstacles)) == (False, None, 1)
    assert message in difference.obstacles[0]
    with pytest.raises(sy.InputError, match="neither is better"):
        sorted([first_result, second_result])


def test_models_with_different_inputs_are_comparable():
    difference = sy.diff(sy.fit(DATA, "y ~ 1"), sy.fit(DATA, "y ~ x"))
    assert (difference.comparable, difference.same_objective, difference.same_data, difference.better) == (
        True,
        True,
        False,
        "second",
    )
    assert get_changes(difference)["params.x"] == (None, pytest.approx(1 / 2))
    assert get_changes(difference)["value"] == pytest.approx((2 / 9, 1 / 18))


def test_fit_ties_with_score_of_its_predictions():
    assert sy.diff(sy.fit(DATA, "y = a*x + b"), score_data("x/2 + 7/6")).better == "tie"


def test_metadata_changes_are_listed_but_results_stay_comparable():
    difference = sy.diff(
        score_data(weights="z", reason="old"), score_data(weights="z", weight_kind="sampling", reason="new")
    )
    assert (difference.comparable, difference.same_objective, difference.better) == (True, False, "tie")
    assert get_changes(difference).keys() == {"objective.reason", "objective.weight_kind", "fingerprint.objective"}


def test_rankings_are_compared_by_candidate_name():
    difference = sy.diff(sy.compare(DATA, "y", {"A": "x", "B": "2"}), sy.compare(DATA, "y", {"B": "z", "A": "x"}))
    assert (difference.comparable, difference.better, "ranking.A" in get_changes(difference)) == (True, None, False)
    assert get_changes(difference)["ranking.B"] == pytest.approx((1 / 3, 7))


def test_diff_command_reads_saved_results_and_round_trips(run_command):
    sy.fit(DATA, "y ~ x", subject_to="x >= 1").save("a.json")
    sy.fit(DATA, "y ~ x").save("b.json")
    content = json.loads(run_command("diff", "a.json", "b.json", "--json", "--save", "diff.json"))
    assert {"field": "constraints", "first": "x >= 1", "second": None} in content["changes"]
    assert sy.load("diff.json").to_dict() == content
    assert sy.diff("a.json", "a.json").changes == []
    with pytest.raises(sy.InputError, match="one of the inputs"):
        sy.diff("a.json", "b.json").save("b.json")
    with pytest.raises(sy.InputError, match="results that have an objective"):
        sy.diff("a.json", "diff.json")


def test_values_exclude_the_penalty():
    fit = sy.fit(DATA, "y ~ x", sy.Objective(penalty="ridge(1)"))
    # The slope is halved to 1/4, so the residuals are -5/12, 1/3 and 1/12.
    difference = sy.diff(fit, score_data(fit))
    assert (difference.values, difference.better) == (pytest.approx([7 / 72, 7 / 72]), "tie")


def test_fit_with_errors_in_x_is_not_comparable_with_one_without():
    fits = [sy.fit(DATA, "y ~ x", sy.Objective(sigma=0.2), sigma_x=sigma_x) for sigma_x in (None, 0.1)]
    assert not sy.diff(*fits).comparable


def test_groups_and_paths_are_refused_with_the_call_that_selects_one_fit():
    path = sy.fit_path(DATA, "y ~ x", sy.Objective(penalty="lasso"), strengths=2)
    for result in (sy.fit(DATA, "y ~ 1", by="x > 0"), path):
        with pytest.raises(sy.InputError, match=r"fit_of\(group\) or get_fit\(index\)"):
            sy.diff(result, result)
    assert sy.diff(path.get_fit(0), path.get_fit(1)).same_data
