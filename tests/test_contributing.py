"""The examples in CONTRIBUTING.md are all that a new loss or a new curve needs."""

import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import steelyard as sy
from steelyard.models import named_curves
from steelyard.objective.losses import registry, regression

PAGE = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text("utf-8")
LOSS_EXAMPLE, CURVE_EXAMPLE = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_new_loss_is_one_class_and_one_entry(monkeypatch):
    exec(LOSS_EXAMPLE, namespace := dict(vars(regression)))
    monkeypatch.setattr(registry, "LOSSES", [*registry.LOSSES, namespace["Newsvendor"]])
    data = {"y": list(range(1, 14))}
    objective = sy.Objective("newsvendor(shortage=3, surplus=1)", units={"y": "kg"})
    # The 3/4 quantile is 10, which leaves 1 + … + 9 in surplus and 1 + 2 + 3 in shortage.
    value = Fraction(45 + 3 * 6, 13)
    fit = sy.fit(data, "y = stock", objective)
    assert (fit.status, fit.params["stock"], fit.value, fit.unit) == pytest.approx(("optimal", 10, value, "kg"))
    assert sy.verify(fit, data).ok
    assert sy.fit(data, "y = stock", objective, exact=True).exact.value == value
    assert sy.score(data, "y", "10", objective, exact=True).exact.value == value
    assert sy.compare(data, "y", ["7", "10"], objective).to_dict()["ranking"][0]["name"] == "10"
    assert sy.risk(data, "y", ["7", "10"], objective, independent=True).leader == "10"


def test_new_curve_is_one_entry(monkeypatch):
    exec(CURVE_EXAMPLE, vars(named_curves) | {"CURVES": (added := {})})
    monkeypatch.setitem(named_curves.CURVES, *added.popitem())
    x = np.linspace(0, 900, 10)
    fit = sy.fit({"x": x, "y": 5 * (1 - np.exp(-x / 250))}, "y = saturating(x)")
    assert (fit.status, fit.params) == ("local", pytest.approx({"plateau": 5, "rate": 1 / 250}))
    assert fit.invert(fit.predict({"x": [333]})).estimate == pytest.approx(333)
