"""`verify` accepts a saved fit, and fails on any change to the data, the parameters or the claims."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import steelyard as sy

DATA = {"x": [0, 1, 2, 3, 4, 5], "y": [1, 0, 0, 1, 1, 1]}
FIT_CASES = [
    *((sy.Objective(loss), False) for loss in ("squared", "absolute", "huber(0.3)", "log", "poisson")),
    *((sy.Objective(loss), True) for loss in ("squared", "quantile(0.3)", "expectile(0.3)")),
    *((sy.Objective(aggregate="max"), exact) for exact in (False, True)),
]
EDITS = {
    "parameter": lambda saved: saved["params"].update(Intercept=saved["params"]["Intercept"] + 0.5),
    "value": lambda saved: saved.update(value=saved["value"] * 0.999999, lower_bound=saved["value"] * 0.999999, gap=0),
    "bound": lambda saved: saved.update(lower_bound=saved["value"] * 1.01),
    "constraint": lambda saved: saved["constraints"][0].update(text="x <= 7"),
    "loss": lambda saved: saved["objective"].update(loss="quantile(0.9)"),
    "status": lambda saved: saved.update(status="infeasible"),
}


def is_verified(path, data):
    try:
        return sy.verify(path, data).ok
    except sy.InputError:  # the file is inconsistent, and does not load
        return False


@pytest.mark.parametrize(("objective", "exact"), FIT_CASES, ids=lambda value: getattr(value, "loss", value))
def test_edited_data_or_claim_fails_verification(objective, exact, tmp_path):
    path, fit = tmp_path / "fit.json", sy.fit(DATA, "y ~ x", objective, subject_to=["x <= -0.01"], exact=exact)
    fit.save(path)
    assert is_verified(path, DATA)
    assert is_verified(path, {name: column[::-1] for name, column in DATA.items()})
    assert not is_verified(path, DATA | {"x": [0, 1, 2, 3, 4, 5.000000001]})
    for name, edit in EDITS.items():
        saved = fit.to_dict()
        edit(saved)
        path.write_text(json.dumps(saved))
        assert not is_verified(path, DATA), name


def test_large_coefficients_on_separated_classes_are_not_optimal(tmp_path):
    data = {"x": [0, 0, 1, 1], "y": [0, 1, 1, 1]}
    saved = sy.fit(data, "y ~ x", "log", subject_to=["x <= 40"]).to_dict()
    saved["constraints"], saved["certificate"]["multipliers"], saved["certificate"]["witness_multipliers"] = [], [], []
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    assert not sy.verify(tmp_path / "fit.json", data).ok


def test_ledger_rejects_modified_data():
    data = {"x": np.arange(5.0), "y": np.array([1.0, 3, 2, 5, 4])}
    fit = sy.fit(data, "y ~ x")
    assert fit.ledger["contribution"].sum() == pytest.approx(fit.value)
    data["y"][0] = 9
    with pytest.raises(sy.InputError, match="not what this result was computed from"):
        fit.ledger  # noqa: B018


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("model", ["y ~ dose + g", "y ~ .", "y = a*dose + b"])
def test_verification_ignores_column_name_case(model, exact):
    data = {"dose": [0, 1, 2, 3], "g": list("abab"), "y": [1, 2, 2, 5]}
    assert sy.verify(sy.fit(data, model, exact=exact), {name.upper(): column for name, column in data.items()}).ok


@pytest.mark.parametrize(
    ("model", "constraints", "params", "certificate"),
    [
        ("y ~ x", ["x <= 0.25"], {"Intercept": 100.0, "x": 0.25}, {"multipliers": [1e30]}),
        ("y ~ x + z", [], {"Intercept": 0.0, "x": 2e17, "z": -1e17}, {}),
    ],
)
def test_large_claimed_vectors_do_not_widen_tolerance(tmp_path, model, constraints, params, certificate):
    data = {"x": [0, 1, 2, 3, 4, 5], "z": [0, 2, 4, 6, 8, 10], "y": [1, 2, 2, 5, 4, 7]}
    claim = sy.fit(data, model, subject_to=constraints).to_dict()
    claim.update(params=params, value=0.0, lower_bound=0.0, gap=0.0)
    claim["certificate"].update(certificate)
    (tmp_path / "fit.json").write_text(json.dumps(claim))
    assert "The value is" in sy.verify(tmp_path / "fit.json", data).failures[-1]


def iter_edits(value):
    """Yield the path to each number or text in `value`, with a copy of `value` in which that one is changed."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            for path, edited in iter_edits(item):
                copy = value.copy()
                copy[key] = edited
                yield (key, *path), copy
    elif isinstance(value, bool):
        yield (), not value
    elif value is not None:
        yield (), value + ("1" if isinstance(value, str) else 1)


@pytest.mark.parametrize("origin", [0, 1e12])
def test_every_field_is_checked_or_listed_as_unchecked(origin, tmp_path):
    data = {"x": np.arange(6) + origin, "y": [1, 2, 2, 5, 4, 7]}
    fit = sy.fit(data, "y ~ x", subject_to="x <= 0.25")
    unchecked = sy.verify(fit, data).unchecked
    assert {"stderr", "unique", "constraints.price"} <= set(unchecked)
    for path, edited in iter_edits(fit.to_dict()):
        names = [key for key in path if isinstance(key, str)]
        if names[0] not in ("wording", *unchecked) and ".".join(names[:2]) not in unchecked:
            (tmp_path / "fit.json").write_text(json.dumps(edited))
            assert not is_verified(tmp_path / "fit.json", data), path


def test_released_fit_with_false_claim_loads_and_fails():
    data = {"t": [1_700_000_000 + 60 * index for index in range(5)], "y": [4, 1, 0, 1, 4]}
    fit = sy.load(Path(__file__).parent / "false_optimum_format_1.json")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(2.8))
    assert sy.verify(fit, data).failures == ["The certificate does not prove the status optimal for these parameters."]


def test_constraint_with_incompatible_units_is_a_failure(tmp_path):
    data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    objective = sy.Objective(units={"x": "s", "y": "m"})
    saved = sy.fit(data, "y = a*x + b", objective, subject_to="a <= 5").to_dict()
    saved["constraints"][0]["text"] = "a <= b"
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    (failure,) = sy.verify(tmp_path / "fit.json", data).failures
    assert "a <= b" in failure


@pytest.mark.parametrize("vector", ["point", "tilt"])
def test_certificate_floats_must_match_its_fractions(vector, tmp_path):
    data = {"t": 1_700_000_000 + np.arange(6), "y": [1, 2, 2, 5, 4, 7]}
    saved = sy.fit(data, "y ~ t + t^2", "absolute").to_dict()
    saved["certificate"][vector][0] += 1e30
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    assert not is_verified(tmp_path / "fit.json", data)


def test_float_certificate_of_exact_fit_is_unchecked():
    data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    assert "certificate" in sy.verify(sy.fit(data, "y ~ x", exact=True), data).unchecked


_GROUPED_DATA = {
    "site": list("aaaabbbb"),
    "kind": list("uuvvuuww"),
    "x": [0, 1, 2, 4, 0, 1, 3, 4],
    "y": [1, 2, 2, 5, 3, 1, 4, 9],
}


@pytest.mark.parametrize(
    ("model", "objective", "options"),
    [
        ("y ~ x + kind", "squared", {}),
        ("y ~ spline(x, 2)", "absolute", {"where": "y < 9"}),
        ("y ~ x", "squared", {"exact": True, "subject_to": "x <= 1"}),
        ("y ~ x", "wape", {}),
        ("y = a*exp(k*x)", "squared", {}),
    ],
)
def test_verify_checks_the_fit_of_each_group(model, objective, options, tmp_path):
    sy.fit(_GROUPED_DATA, model, objective, by="site", **options).save(tmp_path / "fits.json")
    assert sy.verify(tmp_path / "fits.json", _GROUPED_DATA).ok
    failures = sy.verify(tmp_path / "fits.json", _GROUPED_DATA | {"y": [1, 2, 2, 5, 3, 1, 5, 9]}).failures
    assert [failure[:5] for failure in failures] == ["In b:"]


def test_verify_rejects_groups_that_are_exchanged_added_or_absent():
    fits = sy.fit(_GROUPED_DATA, "y ~ x", by="site")
    assert len(sy.verify(fits, _GROUPED_DATA | {"site": list("bbbbaaaa")}).failures) == 2
    assert len(sy.verify(fits, _GROUPED_DATA | {"site": list("aaaacccc")}).failures) == 2


@pytest.mark.parametrize("edited_part", ["summary", "fit", "both", "loss"])
def test_verify_rejects_an_edited_group(edited_part, tmp_path):
    saved = sy.fit(_GROUPED_DATA, "y ~ x", by="site").to_dict()
    group = saved["groups"][1]
    for part in {"summary": [group], "fit": [group["fit"]], "both": [group, group["fit"]], "loss": []}[edited_part]:
        part["params"]["x"] += 0.5
    if edited_part == "loss":
        group["fit"]["objective"]["loss"] = "absolute"
    (tmp_path / "fits.json").write_text(json.dumps(saved))
    assert not sy.verify(tmp_path / "fits.json", _GROUPED_DATA).ok


def test_lower_bound_verifies_in_every_row_order():
    # Most of this gap is the gradient's rounding along a direction without curvature, which depends on the order.
    data = {
        "x": np.array([0.0, 2.5576242235799174, 0.8525414078599725, 3.41016563143989]),
        "z": np.array([6.155083372911179, -2.4579254281344705, 13.37835019657538, 7.065804569225308]),
        "y": np.array([-1.5, 1.0, 0.0, -0.5]),
        "w": np.array([0.0017540701678662174, 0.004852956836444378, 41025.92887407541, 3204.338020864874]),
    }
    fit = sy.fit(data, "y = a*x + b*x*z", sy.Objective("huber(0.0031)", "w"), subject_to=["a >= 0"])
    assert fit.status == "optimal"
    for order in permutations(range(4)):
        assert sy.verify(fit, {name: column[list(order)] for name, column in data.items()})


@pytest.mark.parametrize("seed", [8, 20, 21])
def test_vertex_below_the_resolution_of_the_largest_outcomes_is_verified(seed):
    rng = np.random.default_rng(seed)
    x, z, y = rng.normal(size=(3, 9))
    data = {"x": x, "z": z, "y": y * np.resize([1, 2.0**-80, 2.0**60], 9), "w": 4.0 ** rng.integers(-40, 40, 9)}
    fit = sy.fit(data, "y ~ x + z", sy.Objective("absolute", weights="w"))
    assert sy.verify(fit, {name: column[::-1] for name, column in data.items()}).ok


def test_other_result_is_refused_with_advice_only_if_it_holds_fits():
    path = sy.fit_path(DATA, "y ~ x", sy.Objective(penalty="lasso"), strengths=2)
    with pytest.raises(sy.InputError, match=r"with get_fit\.$"):
        sy.verify(path, DATA)
    for other in (sy.score(DATA, "y", "x"), DATA):
        with pytest.raises(sy.InputError, match=r"fit --save\.$"):
            sy.verify(other, DATA)
