"""`compare_nested`, against the definitions of its tests."""

import numpy as np
import pytest
from scipy import stats

import steelyard as sy

RANDOM = np.random.default_rng(0)
X = np.tile(np.arange(1.0, 11), 4)
DATA = {"x": X, "z": RANDOM.random(40), "g": np.repeat(list("abcd"), 10), "region": np.repeat(list("uv"), 20)}
DATA |= {"y": 1 + 8 * np.exp(-0.3 * X) + RANDOM.normal(0, 0.2, 40), "count": RANDOM.poisson(3 + X / 2)}


def reload_fit(fit, path):
    fit.save(path)
    return sy.load(path)


def test_puromycin(reference):
    path = reference / "fits" / "puromycin.csv"
    reduced = sy.fit(path, "rate = vmax[state]*conc/(km + conc)")
    test = sy.compare_nested(reduced, sy.fit(path, "rate = vmax[state]*conc/(km[state] + conc)"))
    assert (test.dof, test.residual_dof) == (1, 19)
    assert (test.statistic, test.p_value) == pytest.approx((1.71817, 0.20555), rel=1e-4)
    assert test.reduced.aicc == pytest.approx(23 * np.log(reduced.value) + 2 * 4 + 2 * 4 * 5 / (23 - 4 - 1))


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize(
    ("reduced", "full", "dof"),
    [
        ("y ~ x", "y ~ x + z + g", 4),
        ("y ~ x", "y ~ C(x)", 8),
        ("y = a*(x + z)", "y ~ x + z", 2),
        ("y ~ g + x", "y = a[g] + b[g]*x", 3),
        ("y = a*exp(-k*x)", "y = exponential_decay(x)", 1),
        ("y = exponential_decay(x)", "y = c + a[g]*exp(-k*x)", 3),
        ("y = a/x", "y = power_law(x)", 1),
    ],
)
def test_f_statistic(reduced, full, dof, has_data, tmp_path):
    fits = [sy.fit(DATA, model) for model in (reduced, full)]
    if not has_data:
        fits = [reload_fit(fit, tmp_path / f"{index}.json") for index, fit in enumerate(fits)]
    test, residual_dof = sy.compare_nested(*fits), 40 - len(fits[1].params)
    statistic = (fits[0].value / fits[1].value - 1) * residual_dof / dof
    assert (test.dof, test.statistic, test.p_value) == pytest.approx(
        (dof, statistic, stats.f.sf(statistic, dof, residual_dof))
    )


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize(
    ("reduced", "full"),
    [
        ("y ~ z", "y ~ x + g"),
        ("y ~ log(x)", "y ~ x + x**2"),
        ("y ~ min(x, 9)", "y ~ x + z"),
        ("y = power_law(x)", "y = exponential_decay(x)"),
        ("y = a*exp(-k[region]*x)", "y = a[g]*exp(-k*x)"),
    ],
)
def test_rejects_models_that_are_not_nested(reduced, full, has_data, tmp_path):
    fits = [sy.fit(DATA, model) for model in (reduced, full)]
    if not has_data:
        fits = [reload_fit(fit, tmp_path / f"{index}.json") for index, fit in enumerate(fits)]
    with pytest.raises(sy.InputError, match="special case"):
        sy.compare_nested(*fits)


def test_nested_factors_and_equality_constraints():
    assert sy.compare_nested(sy.fit(DATA, "y ~ region"), sy.fit(DATA, "y ~ g")).dof == 2
    full = sy.fit(DATA, "y ~ x + z")
    test = sy.compare_nested(sy.fit(DATA, "y ~ x + z", subject_to="z == 1"), full)
    assert test.statistic == pytest.approx(((full.params["z"] - 1) / full.stderr["z"]) ** 2)


def test_block_fits():
    random = np.random.default_rng(0)
    data = {"g": np.arange(110).repeat(10), "x": np.tile(X[:10], 110)}
    data["y"] = 5 * np.exp(-0.3 * data["x"]) + random.normal(0, 0.1, 1100)
    reduced, full = (sy.fit(data, "y = a*exp(-k*x)", by="g", shared_params=names) for names in (["k"], []))
    test = sy.compare_nested(reduced, full)
    assert (test.dof, test.statistic) == pytest.approx((109, (reduced.value / full.value - 1) * 880 / 109))


def test_likelihood_ratio():
    fits = [sy.fit(DATA, model, "poisson") for model in ("count ~ 1", "count ~ x")]
    reduced, full = (stats.poisson.logpmf(DATA["count"], fit.predict(DATA)).sum() for fit in fits)
    test = sy.compare_nested(*fits)
    assert (test.test, test.statistic) == ("likelihood_ratio", pytest.approx(2 * (full - reduced)))
    assert test.reduced.aicc - test.full.aicc == pytest.approx(test.statistic + 2 * 40 / 38 - 4 * 40 / 37)

    fits = [sy.fit({**DATA, "hit": DATA["count"] > 5}, model, "log") for model in ("hit ~ 1", "hit ~ x")]
    reduced, full = (stats.bernoulli.logpmf(DATA["count"] > 5, fit.predict(DATA)).sum() for fit in fits)
    assert sy.compare_nested(*fits).p_value == pytest.approx(stats.chi2.sf(2 * (full - reduced), 1))

    fits = [sy.fit(DATA, model, sy.Objective(sigma=0.5)) for model in ("y ~ x", "y ~ x + z")]
    assert sy.compare_nested(*fits).statistic == pytest.approx((fits[1].params["z"] / fits[1].stderr["z"]) ** 2)


def test_overdispersed_counts_get_f_test():
    data = {**DATA, "count": 100 * DATA["count"]}
    assert sy.compare_nested(*(sy.fit(data, model, "poisson") for model in ("count ~ 1", "count ~ z"))).test == "f"


@pytest.mark.parametrize(
    ("data", "model", "options", "message"),
    [
        ({**DATA, "y": DATA["y"] + 1}, "y ~ x + z", {}, "same records"),
        ({**DATA, "x": X[::-1]}, "y ~ x + z", {}, "input columns"),
        (DATA, "y ~ x + z", {"objective": "absolute"}, "losses differ"),
        (DATA, "y ~ 1", {}, "reduced fit first"),
        (DATA, "y ~ x + z", {"cluster": "g"}, "independent records"),
        (DATA, "y ~ x + z", {"subject_to": "z >= 100"}, "bound is reached"),
    ],
)
def test_invalid_pairs(data, model, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.compare_nested(sy.fit(DATA, "y ~ x"), sy.fit(data, model, **options))


@pytest.mark.parametrize("has_data", [True, False])
def test_notes_parameter_that_is_unidentified_under_reduced_model(has_data, tmp_path):
    data = {**DATA, "y": 8 * np.exp(-0.9 * X) + 3 * np.exp(-0.1 * X) + 0.05 * DATA["z"]}
    models = ["y = a*exp(-k*x)", "y = a*exp(-k*x) + b*exp(-m*x)", "y = c + a*exp(-k*x)"]
    fits = [sy.fit(data, model) for model in models]
    if not has_data:
        fits = [reload_fit(fit, tmp_path / f"{index}.json") for index, fit in enumerate(fits)]
    notes = [" ".join(sy.compare_nested(fits[0], full).notes) for full in fits[1:]]
    assert ["has no effect" in text for text in notes] == [True, False]


def generate_panel(level_count):
    random, groups = np.random.default_rng(0), np.arange(4 * level_count) // 4
    x, z, noise = random.normal(size=(3, len(groups)))
    return {"x": x, "z": z, "y": x + noise, "g": groups.astype(str), "h": np.where(noise > z, "u", "v")}


@pytest.mark.parametrize("level_count", [8, 320])
@pytest.mark.parametrize(
    ("reduced", "full"), [("y ~ x", "y ~ x | g"), ("y ~ x | g", "y ~ x + z | g + h"), ("y ~ x + h", "y ~ x | g + h")]
)
def test_absorbed_categories_match_dummy_variables(reduced, full, level_count):
    data = generate_panel(level_count)
    test = sy.compare_nested(sy.fit(data, reduced), sy.fit(data, full))
    expected = sy.compare_nested(*(sy.fit(data, text.replace("| g", "+ C(g)")) for text in (reduced, full)))
    assert (test.dof, test.residual_dof) == (expected.dof, expected.residual_dof)
    assert test.statistic == pytest.approx(expected.statistic)


def test_different_absorbed_categories_are_not_nested():
    data = generate_panel(8)
    with pytest.raises(sy.InputError, match="not found to be a special case"):
        sy.compare_nested(sy.fit(data, "y ~ x | h"), sy.fit(data, "y ~ x + z | g"))


def test_separate_fits_are_refused_and_the_joint_fit_is_named():
    shared = sy.fit(DATA, "y = a*x + b", by="g", shared_params=["a"])
    with pytest.raises(sy.InputError, match=r"shared_params=\[\]"):
        sy.compare_nested(shared, sy.fit(DATA, "y = a*x + b", by="g"))
