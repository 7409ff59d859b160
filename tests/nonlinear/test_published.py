"""Certified and published results."""

import json
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import steelyard as sy

pytestmark = pytest.mark.slow

SUM = sy.Objective(aggregate="sum")


@pytest.fixture(scope="module")
def nist(reference):
    datasets = json.loads((reference / "nist/certified.json").read_text())
    nonlinear = {name: case for name, case in datasets.items() if case["kind"] == "nonlinear"}
    assert len(nonlinear) == 27
    return [
        (name, case, np.genfromtxt(reference / case["file"], delimiter=",", names=True))
        for name, case in nonlinear.items()
    ]


@pytest.fixture(scope="module")
def published(reference):
    cases = json.loads((reference / "fits/published.json").read_text())
    return {name: (case, pl.read_csv(reference / case["file"])) for name, case in cases.items()}


def parse_numbers(texts):
    return {name: float(text) for name, text in texts.items()}


def approx_to_last_digit(text):
    """Equal to within a unit in the last digit that was printed."""
    return pytest.approx(float(text), abs=10.0 ** Decimal(text).as_tuple().exponent)


@pytest.mark.parametrize("start", [0, 1])
def test_nist_parameters_match_to_seven_digits_from_published_start(nist, start):
    for name, case, data in nist:
        fit = sy.fit(data, case["model"], SUM, start=case["starts"][start])
        assert fit.status == "local", name
        assert fit.params == pytest.approx(parse_numbers(case["params"]), rel=1e-7, abs=0), name
        # The residuals of Lanczos1 are at the rounding of its data.
        assert fit.stderr == pytest.approx(
            parse_numbers(case["stderr"]), rel=1e-2 if name == "Lanczos1" else 1e-5, abs=0
        ), name
        assert sy.verify(fit, data).ok, name


def test_nist_minimum_is_reached_without_start(nist):
    for name, case, data in nist:
        fit = sy.fit(data, case["model"], SUM)
        assert (fit.status, fit.value) == ("local", pytest.approx(float(case["sse"]), rel=1e-8, abs=1e-26)), name


@pytest.mark.parametrize("name", ["puromycin_treated", "dnase_four_parameter"])
def test_curve_fit_matches_published_values(published, name):
    case, data = published[name]
    data = data.filter(state="treated") if "state" in data.columns else data
    fit, expected = sy.fit(data, case["model"], SUM), case["published"]
    assert fit.params == {name: approx_to_last_digit(text) for name, text in expected["params"].items()}
    assert fit.stderr == {name: approx_to_last_digit(text) for name, text in expected["stderr"].items()}
    assert (fit.value, fit.uncertainty.residual_sd) == (
        approx_to_last_digit(expected["sse"]),
        approx_to_last_digit(expected["residual_sd"]),
    )


def test_named_curves_match_published_values(published):
    case, data = published["dnase_four_parameter"]
    recomputed = parse_numbers(case["recomputed"]["params"])
    expected = {
        "bottom": recomputed["A"],
        "top": recomputed["B"],
        "ec50": np.exp(recomputed["xmid"]),
        "hill": 1 / recomputed["scal"],
    }
    assert sy.fit(data, "density = logistic4(conc)").params == pytest.approx(expected, rel=1e-6)
    case, data = published["puromycin_treated"]
    fit = sy.fit(data, "rate = michaelis_menten(conc)", by="state").fit_of("treated")
    assert [*fit.params.values()] == pytest.approx([*parse_numbers(case["recomputed"]["params"]).values()], rel=1e-7)


@pytest.mark.parametrize(
    "name", ["massart_weighted_inverse_15", "massart_weighted_inverse_90", "massart_unweighted_inverse_90", "din32645"]
)
def test_inversion_matches_published_values(published, name):
    case, data = published[name]
    objective = sy.Objective(weights="weight", weight_kind="precision") if "weight" in data.columns else None
    arguments = case["given"]
    sample = sy.fit(data, case["model"], objective).invert(
        [arguments["y"]], arguments["weight"], arguments["confidence"]
    )
    actual = {"x": sample.estimate, "stderr": sample.stderr, "half_width": (sample.upper - sample.lower) / 2}
    for key, text in case["published"]["inverse"].items():
        assert actual[key] == approx_to_last_digit(text)


def test_detection_limits_match_din_32645(published):
    case, data = published["din32645"]
    limits = sy.fit(data, case["model"]).limits()
    assert limits.decision_limit == approx_to_last_digit(case["published"]["decision_limit"])
    assert limits.detection_limit == approx_to_last_digit(case["published"]["detection_limit"])
