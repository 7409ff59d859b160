"""Labels that UTF-8, Arrow or NumPy's fixed-width strings cannot hold, in every result's tables and figures."""

import numpy as np
import pytest

import steelyard as sy

COMMANDS = {
    "score": lambda data: sy.score(data, "y", "x", by="g"),
    "compare": lambda data: sy.compare(data, "y", {data["g"][0]: "x", "other": "2*x"}, by="g"),
    "risk": lambda data: sy.risk(data, "y", {data["g"][0]: "x", "other": "2*x"}),
    "category": lambda data: sy.fit(data, "y ~ x + g"),
    "groups": lambda data: sy.fit(data, "y ~ x", by="g"),
    "category in groups": lambda data: sy.fit(data, "y ~ x + g", by="half"),
    "classes": lambda data: sy.fit(data, "g ~ x", "log"),
    "invert": lambda data: sy.invert(sy.fit(data, "y ~ x"), {"sample": data["g"], "y": data["y"]}),
    "invert groups": lambda data: sy.invert(sy.fit(data, "y ~ x", by="g"), {"g": data["g"], "y": data["y"]}),
    "inspect": sy.inspect,
}


def generate_data(label):
    x = np.arange(24.0)
    y = x + np.random.default_rng(0).normal(size=24)
    return {"g": [label, "b", "a"] * 8, "half": np.repeat([0, 1], 12), "x": x, "y": y}


@pytest.mark.parametrize("label", ["b\ud800", "b\0"], ids=["surrogate", "nul"])
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.usefixtures("wide_charts_only")
def test_outputs_accept_label(tmp_path, command, label):
    result = COMMANDS[command](generate_data(label))
    result.to_text().encode()
    result.to_html(tmp_path / "report.html")
    result.save(tmp_path / "result.json")
    for name in ("table", "ledger"):
        if hasattr(type(result), name):
            assert getattr(result, name).to_arrow().num_rows


@pytest.mark.parametrize(("label", "expected"), [("b\ud800", r"b\ud800"), ("b\0", r"b\x00")], ids=["surrogate", "nul"])
def test_table_escapes_group_name(label, expected):
    assert sy.fit(generate_data(label), "y ~ x", by="g").table["group"].to_list() == ["a", "b", expected]
