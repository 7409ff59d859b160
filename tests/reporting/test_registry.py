"""The registry of result kinds, and the lazy binding of their operations."""

import subprocess
import sys

import pytest
from result_classes import RESULT_CLASSES

import steelyard as sy
from steelyard.results.registry import find_result_class, resolve_operation


@pytest.mark.parametrize("kind", RESULT_CLASSES)
def test_operation_references_resolve(kind):
    for reference in RESULT_CLASSES[kind]._operations.values():
        assert callable(resolve_operation(reference))


def test_unknown_kind_has_no_class():
    assert find_result_class("unknown") is None


def test_dir_lists_lazy_fields_and_no_private_names():
    names = dir(sy.score({"y": [1, 2]}, "y", "0"))
    assert {"objective", "value", "ledger", "to_html"} <= set(names)
    assert [name for name in names if name.startswith("_")] == []


@pytest.mark.slow
def test_renderers_are_imported_on_first_use():
    script = """
import sys
import steelyard as sy

result = sy.score({"y": [1, 2]}, "y", "0")
assert "steelyard.reporting.output" not in sys.modules
result.to_text()
assert not {"jinja2", "altair", "vl_convert", "steelyard.reporting.charts"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
