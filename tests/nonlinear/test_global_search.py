"""`search="global"` proves the optimum of a curve, and claims no more than it proves."""

import json

import multimodal
import nist_global
import numpy as np
import pytest
from scipy.optimize import minimize_scalar, nnls

import steelyard as sy
from steelyard.solvers.nonlinear import branch_and_bound

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0, 10, 40))
WAVE = {"x": X, "y": 1 + 2 * np.sin(7.3 * X + 1) + RNG.normal(0, 0.5, 40)}
DECAY = {"x": X, "y": 1 + 2 * np.exp(-X / 2) + RNG.normal(0, 0.02, 40)}
HARMONICS = "y = c + a*sin(w*x) + b*cos(w*x)"


def fit_wave(**options):
    return sy.fit(WAVE, HARMONICS, **{"subject_to": "0.1 <= w <= 30", "search": "global", **options})


@pytest.mark.parametrize("seed", range(5000, 5000 + len(multimodal.FAMILIES)))
def test_dense_grid_finds_nothing_below_the_bound(seed):
    assert not multimodal.check_seed(seed).startswith("fault")


@pytest.mark.parametrize("name", ["Misra1a", "BoxBOD", "Nelson", "MGH17", "Kirby2", "Eckerle4", "Roszman1", "Chwirut2"])
def test_nist_minimum_is_proved(reference, name):
    case = json.loads((reference / "nist/certified.json").read_text())[name]
    data, bounds = nist_global.read_case(reference, case)
    fit = nist_global.fit_globally(data, case["model"], bounds)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(float(case["sse"]), rel=1e-9))
    assert fit.lower_bound <= float(case["sse"])
    assert sy.verify(fit, data).ok


def test_search_leaves_a_poor_local_optimum():
    start = {"w": 1, "p": 0, "a": 1, "c": 0}
    options = {"subject_to": "0.1 <= w <= 30", "start": start}
    assert sy.fit(WAVE, "y = c + a*sin(w*x + p)", **options).params["w"] < 3
    fit = sy.fit(WAVE, "y = c + a*sin(w*x + p)", search="global", **options)
    assert (fit.status, fit.params["w"]) == ("optimal", pytest.approx(7.3, abs=0.05))
    assert fit.value == pytest.approx(fit_wave().value, rel=1e-9)


@pytest.mark.parametrize("aggregate", ["sum", "mean", "root_mean"])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_proof_holds_in_any_units(aggregate, scale):
    data = {"x": X * scale, "y": DECAY["y"] / scale}
    objective = sy.Objective(weights="1/y^2", aggregate=aggregate)
    fit = sy.fit(data, "y = exponential_decay(x)", objective, subject_to=f"0 <= rate <= {9 / scale}", search="global")
    assert (fit.status, fit.params["rate"] * scale) == ("optimal", pytest.approx(0.5, abs=0.02))
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("model", [HARMONICS, "y = c + a*sin(w*x + p)"])
def test_sinusoid_on_timestamps_is_proved(model):
    seconds = np.round(X * 86400)
    options = {"subject_to": "1e-5 <= w <= 1e-4", "search": "global", "node_limit": 20_000}
    data = {"x": seconds + 1_700_000_000, "y": WAVE["y"]}
    fit, expected = sy.fit(data, model, **options), sy.fit({**data, "x": seconds}, model, **options)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))
    assert sy.verify(fit, data).ok


def test_growth_factor_may_be_one():
    fit = sy.fit(DECAY, "y = a*b**x + c", subject_to="0.2 <= b <= 2", search="global")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(sy.fit(DECAY, "y = a*exp(-k*x) + c").value, rel=1e-9))


def test_fixed_nonlinear_parameter_is_proved():
    fit = sy.fit(DECAY, "y = a*exp(-k*x) + c", subject_to="k == 0.4", search="global")
    expected = sy.fit(DECAY, "y = a*exp(-0.4*x) + c").value
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, rel=1e-9))


@pytest.mark.parametrize("origin", [0, 2000])
@pytest.mark.parametrize(
    "model", ["y = a + b*max(x - c, 0)", "y = a + e*x + b*max(x - c, 0)", "y = a + b*min(x, c)", "y = a + b*abs(x - c)"]
)
def test_breakpoint_may_lie_beyond_the_data(model, origin):
    data = {"x": X + origin, "y": DECAY["y"]}
    fit = sy.fit(data, model, subject_to=f"{origin - 5} <= c <= {origin + 15}", search="global")
    grid_minimum = min(sy.fit(data, model.replace("c", str(c))).value for c in np.arange(0.5, 10, 0.5) + origin)
    assert fit.status == "optimal"
    assert fit.value <= grid_minimum
    assert sy.verify(fit, data).ok


def test_active_constraint_on_a_linear_parameter():
    def compute_profile(rate):
        return nnls(np.column_stack([np.ones(len(X)), np.exp(-rate * X)]), DECAY["y"] - 1.1)[1] ** 2 / len(X)

    expected = minimize_scalar(compute_profile, bounds=(0.1, 5), options={"xatol": 1e-9}).fun
    fit = sy.fit(DECAY, "y = exponential_decay(x)", subject_to=["0.1 <= rate <= 5", "floor >= 1.1"], search="global")
    assert (fit.status, fit.value, fit.params["floor"]) == ("optimal", pytest.approx(expected, rel=1e-9), 1.1)


def test_chained_bounds_and_equal_rates():
    fit = sy.fit(DECAY, "y = a*exp(-k*x) + b*exp(-m*x)", subject_to="0 <= k <= m <= 10", search="global")
    assert (fit.status, fit.certified_region) == ("optimal", None)


def test_logistic_with_blanks_and_wide_bounds():
    dose = np.repeat([0, 0.03, 0.1, 0.3, 1, 3, 10, 30], 3)
    data = {"x": dose, "y": 0.1 + 2 * dose / (1.3 + dose) + np.random.default_rng(1).normal(0, 0.05, 24)}
    fit = sy.fit(data, "y = logistic4(x)", subject_to=["1e-6 <= ec50 <= 1e6", "0.1 <= hill <= 10"], search="global")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(sy.fit(data, "y = logistic4(x)").value, rel=1e-9))


def test_unbounded_parameter_gets_a_certified_region():
    fit = sy.fit(DECAY, "y = c + a*exp(-k*x)", search="global")
    rate = fit.params["k"]
    assert (fit.status, fit.certified_region.bounds) == ("local", {"k": pytest.approx([rate / 10, rate * 10])})
    assert fit.gap <= 1e-9 * fit.value
    assert "only where" in fit.to_text()
    assert sy.verify(fit, DECAY).ok
    assert not sy.verify(fit._replace(status="optimal"), DECAY).ok
    assert not sy.verify(fit._replace(status="optimal", certified_region=None), DECAY).ok


@pytest.mark.parametrize("limit", [{"node_limit": 20}, {"time_limit": 1e-9}])
def test_limit_leaves_a_true_gap(limit):
    fit = fit_wave(**limit)
    assert fit.status == "local"
    assert fit.lower_bound < 0.9 * fit.value
    assert next(iter(limit)) in fit.notes[-1]
    assert sy.verify(fit, WAVE).ok


def test_interrupt_returns_the_best_point(monkeypatch):
    bound_boxes, calls = branch_and_bound.bound_boxes, []

    def interrupt_fifth_call(*args):
        calls.append(args)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return bound_boxes(*args)

    monkeypatch.setattr(branch_and_bound, "bound_boxes", interrupt_fifth_call)
    fit = fit_wave()
    assert (fit.status, "interrupted" in fit.notes[-1], sy.verify(fit, WAVE).ok) == ("local", True, True)


def test_interrupt_after_the_last_box_is_closed(monkeypatch):
    find_divisible_sides = branch_and_bound._find_divisible_sides

    def interrupt_when_closed(leaves):
        if not len(leaves.nodes):
            raise KeyboardInterrupt
        return find_divisible_sides(leaves)

    data = {"x": X, "y": 1 + 2 * np.exp(-X / 2) + 1e-7 * np.sin(40 * X)}
    options = {"subject_to": "0.1 <= k <= 2", "search": "global"}
    expected = sy.fit(data, "y = c + a*exp(-k*x)", **options)
    assert "rounding limits" in expected.notes[-1]
    monkeypatch.setattr(branch_and_bound, "_find_divisible_sides", interrupt_when_closed)
    actual = sy.fit(data, "y = c + a*exp(-k*x)", **options)
    assert (actual.lower_bound, actual.notes) == (expected.lower_bound, expected.notes)


def test_singularity_is_named():
    fit = fit_wave(subject_to="0 <= w <= 30")
    assert (fit.status, fit.lower_bound, "singular" in fit.notes[-1]) == ("local", 0, True)


def test_verify_rejects_edited_claims(tmp_path):
    fit = fit_wave()
    fit.save(tmp_path / "fit.json")
    verification = sy.verify(tmp_path / "fit.json", WAVE)
    assert verification.ok
    assert "lower_bound" not in verification.unchecked
    for partition in (".", "0..", fit.certificate.partition[:-1], fit.certificate.partition + ".", "7..", "é", None):
        assert not sy.verify(fit._replace(certificate=fit.certificate._replace(partition=partition)), WAVE).ok
    assert not sy.verify(fit._replace(lower_bound=fit.value, gap=0.0), WAVE).ok
    # A true optimum of a narrower box, claimed for the whole one.
    narrow = fit_wave(subject_to="0.1 <= w <= 3")
    assert narrow.status == "optimal"
    assert not sy.verify(narrow._replace(constraints=fit.constraints), WAVE).ok


def test_each_group_is_proved():
    data = {"x": np.tile(X[::4], 8), "y": np.tile(DECAY["y"][::4], 8), "g": np.repeat([*"abcdefgh"], 10)}
    fits = sy.fit(data, "y = exponential_decay(x)", subject_to="0.1 <= rate <= 5", search="global", by="g")
    assert {group.status for group in fits.groups} == {"optimal"}


def test_profile_lies_above_the_bound():
    fit = fit_wave()
    [figure] = [figure for figure in fit._dispatch("figures") if figure.key == "profile1"]
    profile = figure.content.marks[0]
    design = np.column_stack([np.ones(len(X)), np.sin(profile.x[7] * X), np.cos(profile.x[7] * X)])
    assert profile.y[7] == pytest.approx(np.linalg.lstsq(design, WAVE["y"])[1][0] / len(X))
    assert fit.lower_bound <= min(profile.y) == pytest.approx(fit.value)


@pytest.mark.parametrize(
    ("model", "loss", "options", "message"),
    [
        (HARMONICS, "absolute", {}, "squared"),
        ("y = where(x > k, a, b)", "squared", {}, "condition on a parameter"),
        (HARMONICS, "squared", {"node_limit": 0}, "above 0"),
        (HARMONICS, "squared", {"search": "local", "time_limit": 5}, "only with"),
        (HARMONICS, "squared", {"search": "wide"}, "global"),
    ],
)
def test_unsupported_search_is_refused(model, loss, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.fit(WAVE, model, loss, **{"search": "global", **options})


@pytest.mark.parametrize("search", ["global", "local"])
def test_risk_repeats_the_search_in_each_fold(search):
    """On noise, each fold has its own best frequency. That of all the records would leak the held-out ones."""
    data = {"x": X[::4], "y": np.random.default_rng(2).normal(size=10)}
    options = {"subject_to": "0.5 <= w <= 8", "search": search}
    errors = []
    for is_held_out in np.eye(10, dtype=bool):
        fit = sy.fit({name: values[~is_held_out] for name, values in data.items()}, HARMONICS, **options)
        errors.append((fit.predict(data) - data["y"])[is_held_out])
    result = sy.risk(data, "y", [sy.fit(data, HARMONICS, **options)], folds=10, independent=True)
    assert result.candidates[0].estimate == pytest.approx(np.mean(np.square(errors)), rel=1e-4)
