"""Models whose outcome is a transformed column, a function of several columns, or a Boolean condition."""

import numpy as np
import pytest
from inputs.sample_table import DATA

import steelyard as sy


@pytest.mark.parametrize("outcome", ["log(y)", "sqrt(y)", "y/(1 + x)", "y - x", "1/y"])
def test_score_on_transformed_outcome_equals_fit_value(outcome):
    model = f"{outcome} ~ x"
    fit = sy.fit(DATA, model)
    assert sy.score(DATA, outcome, fit).value == pytest.approx(fit.value)
    assert sy.risk(DATA, outcome, [model], folds=2).candidates[0].training == pytest.approx(fit.value)


def test_fit_is_scored_under_different_transform_and_unit():
    fit = sy.fit(DATA, "y ~ x", sy.Objective(units={"y": "cm"}))
    expected = np.mean(np.log(DATA["y"] / fit.predict(DATA)) ** 2)
    data_in_mm = DATA | {"y": np.multiply(DATA["y"], 10)}
    assert sy.score(data_in_mm, "log(y)", fit, sy.Objective(units={"y": "mm"})).value == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["squared", "log"])
@pytest.mark.parametrize("condition", ['g == "north"', 'x == "3"', "y > 2 and y < 5"])
@pytest.mark.usefixtures("wide_charts_only")
def test_condition_outcome_matches_indicator_column(condition, loss):
    fit = sy.fit(DATA, f"({condition}) ~ day", loss)
    indicator = sy.score(DATA, condition, "0").ledger["actual"]
    expected = sy.fit(DATA | {"indicator": indicator}, "indicator ~ day", loss)
    assert fit.ledger["loss"].to_list() == pytest.approx(expected.ledger["loss"].to_list())
    expected_upper = expected.predict_intervals(DATA)["upper"].to_list()
    assert fit.predict_intervals(DATA)["upper"].to_list() == pytest.approx(expected_upper)
    assert sy.score(DATA, condition, fit, loss).value == pytest.approx(expected.value)
    assert "<html" in fit.to_html()


def test_condition_outcome_is_inverted_at_a_probability():
    fit = sy.fit(DATA, "(y > 2 and y < 5) ~ x", "log")
    estimate = fit.invert([0.6]).estimate
    assert fit.predict({"x": [estimate]})[0] == pytest.approx(0.6)


def test_ratio_outcome_is_predicted_but_not_scored_against_its_denominator():
    fit = sy.fit(DATA, "x/y ~ 1")
    assert fit.predict(DATA)[0] == pytest.approx(np.divide(DATA["x"], DATA["y"]).mean())
    with pytest.raises(sy.InputError, match="predicts x/y, not y"):
        sy.score(DATA, "y", fit)


def test_back_transformed_interval_containing_a_pole_is_unbounded():
    bounded, unbounded = sy.fit(DATA, "1/y ~ x").predict_intervals({"x": [0, 6]}).rows(named=True)
    assert 0 < bounded["lower"] < bounded["predicted (not a mean)"] < bounded["upper"] < np.inf
    assert (unbounded["lower"], unbounded["upper"]) == (-np.inf, np.inf)
