"""Costs in other units, exchange rates and requirements."""

from fractions import Fraction

import numpy as np
import pytest

import steelyard as sy

THREE_RECORDS = {"x": [0, 1, 2], "y": [1, 2, 2]}
LINES = {"C": "x/2 + 7/6", "D": "x/2 + 5/4"}
OBJECTIVE_CM = sy.Objective(units={"x": "cm", "y": "cm"})
WAIT_COSTS = {"wait": {"C": "120 ms", "D": "0.04 s"}}


def compare_lines(objective=OBJECTIVE_CM, **options):
    return sy.compare(THREE_RECORDS, "y", LINES, objective, **({"costs": WAIT_COSTS} | options))


@pytest.mark.parametrize(
    "rates",
    [{"loss": "36 CNY/cm**2", "wait": "5 CNY/s"}, {"loss": "0.36 元/平方毫米", "wait": "300 CNY/min"}],
)
def test_totals_and_break_even_rates_are_unit_invariant(rates):
    result = compare_lines(rates=rates, exact=True)
    assert [(entry.name, entry.exact_total) for entry in result.ranking] == [
        ("D", Fraction("2.45")),
        ("C", Fraction("2.6")),
    ]
    assert result.total_unit == "CNY"
    # C saves 1/144 cm² and waits 0.08 s longer: 0.25 CNY against 0.4 CNY at the rates as stated.
    break_even = [(rate.flips[0].at / rate.rate, rate.flips[0].below, rate.flips[0].above) for rate in result.rates]
    assert break_even == [(pytest.approx(1.6), "D", "C"), (pytest.approx(1 / 1.6), "C", "D")]


@pytest.mark.parametrize("aggregate", ["mean", "sum", "mean_per_record"])
def test_flips_with_rates_tie_the_totals(aggregate):
    rates, objective = {"loss": "36 CNY/cm**2", "wait": "1 CNY/s"}, OBJECTIVE_CM.replace(aggregate=aggregate)
    (flip,) = compare_lines(objective, rates=rates, vary="x == 1", exact=True).flips
    tied = compare_lines(objective.replace(weights=f"where(x == 1, {flip.exact}, 1)"), rates=rates, exact=True)
    assert sorted(tied.winners) == ["C", "D"]
    assert compare_lines(objective, rates=rates, vary="x == 1").flips[0].at == pytest.approx(flip.at)


def test_weight_ratio_with_rates_ties_the_totals():
    rates = {"loss": "36 CNY/cm**2", "wait": "5 CNY/s"}
    result = compare_lines(rates=rates, exact=True)
    margin = result.robustness.rivals[0]
    tied = compare_lines(OBJECTIVE_CM.replace(weights=f"where(x == 1, 1, {margin.exact})"), rates=rates, exact=True)
    assert sorted(tied.winners) == ["C", "D"]
    assert result.records_to_drop()["row"].to_list() == [record.row for record in margin.records] == [2]


def test_costs_without_rates_give_pareto_frontier_and_no_total():
    candidates = {"accurate": "y + 1", "fast": "y + 3", "dominated": "y + 2", "tied": "y - 3"}
    costs = {"wait": {"accurate": 5, "fast": 1, "dominated": 5, "tied": 1}, "price": dict.fromkeys(candidates, "2 USD")}
    result = sy.compare(THREE_RECORDS, "y", candidates, costs=costs)
    assert result.frontier == ["accurate", "fast", "tied"]
    assert {entry.total for entry in result.ranking} == {None}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("requirement", "expected_names"),
    [
        ("wait ≤ 120 ms", []),
        ("wait < 0.12 s", ["C"]),
        ("wait >= 50", ["D"]),
        ("loss <= 1/18", ["D"]),
        ("loss <= 6 mm**2", ["D"]),
        ("max(absolute) <= 2.5 mm", ["C"]),
        ("max(absolute)[x >= 0] <= 2.5 mm", ["C"]),  # the complement of the condition is empty
        ("root_mean(loss) <= 0.24 cm", ["D"]),
        ("mean(absolute)[x >= 2] <= 0.2", ["D"]),
        ("loss[x == 1] <= 0.1", ["C"]),
    ],
)
def test_requirement_excludes_violating_candidates(requirement, expected_names, exact):
    result = compare_lines(require=[requirement], exact=exact)
    assert [(entry.name, entry.requirement) for entry in result.excluded] == [
        (name, requirement) for name in expected_names
    ]
    assert {entry.name for entry in result.ranking} == {"C", "D"} - set(expected_names)


def test_max_requirement_ignores_weights():
    result = compare_lines(OBJECTIVE_CM.replace(weights=np.array([9, 1, 9])), require="max(absolute) <= 0.3 cm")
    assert [(entry.name, entry.found) for entry in result.excluded] == [("C", pytest.approx(1 / 3))]


def test_requirements_override_rates_and_can_exclude_all(tmp_path):
    rates = {"loss": "1e9 CNY/cm**2"}
    assert compare_lines(rates=rates, require="wait <= 100 ms").winners == ["D"]
    result = compare_lines(rates=rates, require="wait <= 1 ms", vary="x == 1", by="x")
    assert (result.ranking, result.answered) == ([], False)
    result.save(tmp_path / "none.json")
    assert "Every candidate is excluded" in str(sy.load(tmp_path / "none.json"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rates": {"loss": "1 CNY/cm**2"}}, "no rate for wait"),
        ({"rates": {"wait": "1 CNY/s"}}, "no rate for loss"),
        ({"rates": {"loss": "1 CNY/cm**2", "wait": "1 USD/s"}}, "cannot be added"),
        ({"rates": {"loss": "1 CNY/cm**2", "wait": 5}}, "cannot be added"),
        ({"rates": {"loss": "1 CNY/cm**2", "wait": "-1 CNY/s"}}, "below 0"),
        ({"rates": {"loss": "1 CNY/cm**2", "wiat": "1 CNY/s"}}, "Did you mean wait"),
        ({"costs": {"wait": {"C": "1 s"}}}, "D has no wait"),
        ({"costs": {"wait": {"C": "1 s", "D": 2}}}, "incompatible"),
        ({"costs": {"wait": {"C": "1 s", "D": "1,5 s"}}}, "must be a number"),
        ({"costs": {"wait": {"C": float("nan"), "D": 1}}}, "must be a number"),
        ({"costs": {"wait": {"C": 1, "D": 1, "E": 1}}}, "E is not a candidate"),
        ({"costs": {"wait": 3}}, "for every candidate"),
        ({"require": "wait <= 3 kg"}, "incompatible"),
        ({"require": "delay <= 3"}, "neither a cost nor a loss"),
        ({"require": "wait"}, "must be an inequality"),
        ({"require": "loss[x > 5] <= 1"}, "No record"),
    ],
)
def test_invalid_costs_rates_and_requirements_raise_input_error(options, message):
    with pytest.raises(sy.InputError, match=message):
        compare_lines(**options)
