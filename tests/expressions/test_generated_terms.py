"""Reference levels, splines, date parts and monotone constraints."""

import numpy as np
import pandas as pd
import patsy
import pytest
from scipy.optimize import isotonic_regression

import steelyard as sy

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, 80)
DATA = pd.DataFrame({"x": X, "y": np.sin(X) + X / 3 + rng.normal(0, 0.3, 80), "g": rng.choice(list("abc"), 80)})
DATA["w"] = rng.integers(0, 4, 80)
DATA["d"] = pd.Timestamp("1968-01-01") + pd.to_timedelta(rng.integers(0, 4 * 365 * 24, 80), unit="h")
GRID = {"x": np.linspace(-5, 15, 2001)}


@pytest.mark.parametrize("count", [2, 5])
def test_spline_matches_patsy_natural_spline(count):
    fit = sy.fit(DATA, f"y ~ spline(x, {count})")
    knots = np.quantile(X, np.linspace(0, 1, count + 1))
    assert fit.model.knots[f"spline(x, {count})"] == pytest.approx(knots)
    basis = patsy.dmatrix("0 + cr(x, knots=knots[1:-1])", DATA)
    expected = patsy.build_design_matrices([basis.design_info], GRID)[0] @ np.linalg.lstsq(basis, DATA.y)[0]
    assert fit.predict(GRID) == pytest.approx(expected)
    assert sum(list(fit.params.values())[1:]) == pytest.approx(np.diff(fit.predict({"x": knots[[0, -1]]}))[0])


@pytest.mark.parametrize(("scale", "origin"), [(1e-150, 0), (1e100, 0), (3600, 1.7e9), (-1, 0)])
def test_spline_is_invariant_to_units_and_origin(scale, origin):
    data = DATA.assign(x=X * scale + origin)
    fit = sy.fit(data, "y ~ spline(x, df=5)", "huber(0.5)")
    assert fit.status == "optimal"
    assert fit.predict(data) == pytest.approx(sy.fit(DATA, "y ~ spline(x, 5)", "huber(0.5)").predict(DATA), abs=1e-7)


def test_spline_with_frequency_weights_matches_repeated_rows():
    fit = sy.fit(DATA, "y ~ spline(x, 4)", sy.Objective(weights="w", weight_kind="frequency"))
    assert fit.params == pytest.approx(sy.fit(DATA.loc[DATA.index.repeat(DATA.w)], "y ~ spline(x, 4)").params)


def test_spline_knots_are_distinct_under_ties():
    fit = sy.fit(DATA.assign(x=np.maximum(X, 7)), "y ~ spline(x, 4)")
    assert (fit.status, fit.unique) == ("optimal", True)


def test_spline_parameters_have_outcome_unit():
    fit = sy.fit(DATA, "y ~ spline(x, 2)", sy.Objective(units={"x": "s", "y": "cm"}))
    assert set(fit.param_units.values()) == {"cm"}


@pytest.mark.parametrize("options", [{}, {"penalty": "ridge(0.1)"}], ids=str)
def test_saved_fit_of_a_file_predicts_and_verifies(options, tmp_path):
    DATA.to_csv(path := tmp_path / "data.csv", index=False)
    formula = 'y ~ spline(x, 3) + C(g, ref="b") + weekday(d)'
    fit = sy.fit(path, formula, sy.Objective(**options), subject_to="increasing(x)")
    fit.save(tmp_path / "fit.json")
    loaded = sy.load(tmp_path / "fit.json")
    assert sy.verify(loaded, path).ok
    assert loaded.predict(DATA[:3]) == pytest.approx(fit.predict(DATA)[:3])


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber(0.3)"])
@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_spline_is_monotone_everywhere(direction, sign, loss):
    fit = sy.fit(DATA, "y ~ spline(x, 6)", loss, subject_to=f"{direction}(spline(x, 6))")
    assert fit.status == "optimal"
    assert (sign * np.diff(fit.predict(GRID))).min() >= -1e-12


@pytest.mark.parametrize("term", ["g", 'C(g, ref="dose 7")', "0 + g"])
@pytest.mark.parametrize("direction", ["increasing", "decreasing"])
def test_monotone_category_matches_isotonic_regression(term, direction):
    codes = np.arange(80) % 12
    data = {"g": [f"dose {code}" for code in codes], "y": DATA.y + codes / 8}
    fit = sy.fit(data, f"y ~ {term}", subject_to=f"{direction}(g)")
    counts = np.bincount(codes)
    means = np.bincount(codes, data["y"]) / counts
    expected = isotonic_regression(means, weights=counts, increasing=direction == "increasing").x
    assert fit.predict(data) == pytest.approx(expected[codes])


def test_word_levels_need_a_declared_order():
    data = pd.DataFrame({"g": ["low", "mid", "high"], "y": [2, 1, 5]})
    with pytest.raises(sy.InputError, match="no natural order"):
        sy.fit(data, "y ~ g", subject_to="increasing(g)")
    listed = sy.fit(data, "y ~ g", subject_to='increasing(g, "low", "mid", "high")')
    declared = sy.fit(data.assign(g=pd.Categorical(data.g, data.g)), "y ~ g", subject_to="increasing(g)")
    for fit in (listed, declared):
        assert fit.predict(data) == pytest.approx([1.5, 1.5, 5])


def test_reference_level_sets_the_intercept():
    means = DATA.groupby("g").y.mean()
    expected = {"Intercept": means.b, "g[a]": means.a - means.b, "g[c]": means.c - means.b}
    assert sy.fit(DATA, 'y ~ C(g, ref="b")').params == pytest.approx(expected)


@pytest.mark.parametrize(("term", "pattern"), [("weekday(d)", "%a"), ("month(d)", "%b")])
def test_date_parts_match_the_calendar(term, pattern):
    means = DATA.groupby(DATA.d.dt.strftime(pattern)).y.mean()
    expected = {f"{term}[{label}]": mean for label, mean in means.items()}
    assert sy.fit(DATA, f"y ~ 0 + {term}", exact=True).params == pytest.approx(expected)


def test_unseen_weekday_has_no_prediction():
    fit = sy.fit(DATA, 'y ~ C(weekday(d), ref="Fri")', where="weekday(d) <= 5")
    assert list(fit.params)[1:] == [f"weekday(d)[{day}]" for day in ("Mon", "Tue", "Wed", "Thu")]
    with pytest.raises(sy.InputError, match="never saw"):
        fit.predict(DATA)


@pytest.mark.parametrize(
    ("right", "constraints", "message"),
    [
        ('C(g, ref="z")', [], "never has the label"),
        ("C(g, ref=b)", [], "in quotes"),
        ('C(g, ref="a") + x:C(g, ref="b")', [], "two reference levels"),
        ("spline(x)", [], "parameter count"),
        ("spline(x, 2.5)", [], "parameter count"),
        ("spline(w, 5)", [], "distinct values"),
        ("weekday(x)", [], "column of dates"),
        ("x", ["increasing(x)"], "category or a spline"),
        ("x*g", ["increasing(g)"], "no interaction"),
        ("spline(x, 3):g", ["increasing(x)"], "no interaction"),
    ],
)
def test_invalid_term_is_rejected(right, constraints, message):
    with pytest.raises(sy.InputError, match=message):
        sy.fit(DATA, f"y ~ {right}", subject_to=constraints)


def test_knots_ignore_records_dropped_for_a_missing_absorbed_category():
    fit = sy.fit(DATA.assign(g=DATA.g.where(X < 8)), "y ~ spline(x, 2) | g", missing="drop")
    assert fit.model.knots["spline(x, 2)"] == pytest.approx(np.quantile(X[X < 8], [0, 0.5, 1]))


@pytest.mark.parametrize(
    ("model", "hint"),
    [("y ~ bs(x, df=4)", "write spline"), ("y = a + spline(x, 2)", "term of a formula"), ("cbind(w, y) ~ x", "total")],
)
def test_unknown_function_is_refused_with_its_equivalent(model, hint):
    with pytest.raises(sy.InputError, match=hint):
        sy.fit(DATA, model)
