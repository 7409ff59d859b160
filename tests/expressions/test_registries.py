"""The docs list every registered loss, aggregate, formula term and function, and each function has a derivative."""

import re
import runpy
from pathlib import Path

import pytest

from steelyard.expressions.ast import Call, Parameter
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.evaluate import FUNCTIONS, NO_ROWS, evaluate
from steelyard.expressions.serialization import decode_tree, encode_tree

ROOT = Path(__file__).parents[2]
DOC_TABLES = runpy.run_path(str(ROOT / "tools" / "update_doc_tables.py"))


def make_call(name):
    arity = {"min": 2, "max": 2, "where": 3}.get(name, 1)
    return Call(name, tuple(map(Parameter, "abc"[:arity])))


def test_generated_tables_are_up_to_date():
    texts = [page.read_text("utf-8") for page in DOC_TABLES["PAGES"]]
    table_names = {match[2] for text in texts for match in DOC_TABLES["GENERATED_TABLE"].finditer(text)}
    assert table_names == DOC_TABLES["build_tables"]().keys()
    assert [DOC_TABLES["update_tables"](text) for text in texts] == texts, "Run python tools/update_doc_tables.py"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_documented(name):
    lines = (ROOT / "docs" / "language.md").read_text("utf-8").splitlines()
    (row,) = (line for line in lines if line.startswith("| Function |"))
    assert name in re.findall(r"\w+", row)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_derivative_matches_finite_difference(name):
    tree = make_call(name)
    point, step = {"a": 0.7, "b": 0.4, "c": 1.3}, 1e-6
    for variable, value in point.items():
        above, below = (evaluate(tree, NO_ROWS, point | {variable: value + shift}) for shift in (step, -step))
        expected = (above - below) / (2 * step)
        assert evaluate(differentiate_tree(tree, variable), NO_ROWS, point) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_call_serialization_round_trips(name):
    assert decode_tree(encode_tree(make_call(name))) == make_call(name)
