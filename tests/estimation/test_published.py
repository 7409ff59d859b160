"""NIST StRD certified linear regressions, and published robust and weighted fits."""

import json
from decimal import Decimal
from fractions import Fraction

import pytest
from estimation.problems import fit_and_verify

import steelyard as sy

NIST_DATASETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{n}" for n in range(1, 6))]


def get_rounding_tolerance(decimal_text):
    """Return half a unit in the last digit of `decimal_text`."""
    return 10.0 ** Decimal(decimal_text).as_tuple().exponent / 2


def assert_rounds_to(exact_value, decimal_text):
    assert abs(exact_value - Fraction(Decimal(decimal_text))) <= get_rounding_tolerance(decimal_text)


@pytest.mark.parametrize("name", NIST_DATASETS)
def test_linear_fit_matches_nist_certified_values(reference, name):
    certified = json.loads((reference / "nist" / "certified.json").read_text())[name]
    data_path = reference / certified["file"]
    objective = sy.Objective(aggregate="sum")
    fit = fit_and_verify(data_path, certified["model"], objective)
    exact_result = fit_and_verify(data_path, certified["model"], objective, exact=True).exact

    assert (fit.status, fit.unique, fit.n) == ("optimal", True, certified["n"])
    # With zero residuals the certified standard errors are 0, which needs an absolute tolerance.
    stderr_tolerance = 1e-10 if fit.value < 1e-9 else 0
    for param, expected in certified["params"].items():
        assert fit.params[param] == pytest.approx(float(expected), rel=1e-7, abs=0)
        assert fit.stderr[param] == pytest.approx(float(certified["stderr"][param]), rel=1e-6, abs=stderr_tolerance)
        assert_rounds_to(exact_result.params[param], expected)
    assert_rounds_to(exact_result.value, certified["sse"])
    assert fit.lower_bound <= exact_result.value


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("engel_median", sy.Objective("quantile(0.5)")),
        ("stackloss_lad", sy.Objective("absolute", aggregate="sum")),
        ("alaska_pipeline_weighted", sy.Objective(weights="1/lab**1.5", weight_kind="precision")),
    ],
)
def test_fit_matches_published_values(reference, name, objective):
    case = json.loads((reference / "fits" / "published.json").read_text())[name]
    fit = fit_and_verify(reference / case["file"], case["model"], objective)
    for param, expected in case["published"]["params"].items():
        assert fit.params[param] == pytest.approx(float(expected), abs=get_rounding_tolerance(expected))
    for param, expected in case.get("recomputed", {}).get("stderr", {}).items():
        assert fit.stderr[param] == pytest.approx(float(expected), rel=1e-9)
