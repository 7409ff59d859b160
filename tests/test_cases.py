"""Small inputs with known results, read from cases/*.toml and run through the public API, then saved and loaded."""

import tomllib
from pathlib import Path

import pytest

import steelyard as sy

CASES = [
    pytest.param(case, id=f"{path.stem}: {case['name']}")
    for path in sorted((Path(__file__).parent / "cases").glob("*.toml"))
    for case in tomllib.loads(path.read_text("utf-8"))["case"]
]


def run_case(case):
    function = getattr(sy, case["call"])
    objective = sy.Objective(**case.get("objective", {}))
    return function(case["data"], *case["args"], objective, **case.get("options", {}))


def get_field(content, field_path):
    """Return the value at a dotted path of keys and list indices, such as "ranking.0.name"."""
    for key in field_path.split("."):
        content = content[int(key)] if isinstance(content, list) else content[key]
    return content


def matches_expected(actual, expected, tolerance):
    """Compare recursively. `tolerance` is relative, or absolute where `expected` is zero."""
    if isinstance(expected, list):
        return all(
            matches_expected(actual_item, expected_item, tolerance)
            for actual_item, expected_item in zip(actual, expected, strict=True)
        )
    if isinstance(expected, bool | str):
        return actual == expected
    return actual == pytest.approx(expected, rel=tolerance, abs=tolerance if expected == 0 else 0)


@pytest.mark.parametrize("case", CASES)
def test_case_matches_expected_result(case, tmp_path):
    if "error" in case:
        with pytest.raises(sy.InputError) as error_info:
            run_case(case)
        message = str(error_info.value).lower()
        for substring in case["error"]:
            assert substring in message
        return

    result = run_case(case)
    content = result.to_dict()
    tolerance = case.get("tolerance", 1e-9)
    for field_path, expected in case.get("expect", {}).items():
        assert matches_expected(get_field(content, field_path), expected, tolerance), field_path
    for field_path, (lower, upper) in case.get("between", {}).items():
        assert lower <= get_field(content, field_path) <= upper, field_path

    result.save(tmp_path / "saved.json")
    loaded = sy.load(tmp_path / "saved.json")
    assert loaded.to_dict() == content
    assert loaded.to_text("zh") == result.to_text("zh")
