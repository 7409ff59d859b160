"""docs/reference.md lists every public name, and every internal link in the manual resolves."""

import inspect
import re
from pathlib import Path
from typing import get_args, get_type_hints

import click
import pytest
from result_classes import RESULT_CLASSES

import steelyard as sy
from steelyard.cli.commands import COMMAND_NAMES, build_command
from steelyard.models.named_curves import CURVES
from steelyard.objective.losses.registry import LOSSES
from steelyard.options import DataOptions
from steelyard.results.record import Record
from steelyard.results.result import BaseResult, ObjectiveResult
from steelyard.results.statement import ObjectiveStatement

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


def get_section(heading, page=REFERENCE):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL)[1]


def find_code_names(text):
    return {name.replace("-", "_") for code in re.findall(r"`(.*?)`", text) for name in re.findall(r"\w[\w-]*", code)}


def get_table_row(heading, name):
    return "".join(re.findall(rf"^\| `{name}[(`].*", get_section(heading), re.MULTILINE))


def get_parameter_names(function):
    return {name for name, item in inspect.signature(function).parameters.items() if item.kind != item.VAR_KEYWORD}


def collect_nested_fields(hint, parent=None):
    """Return the fields of the records within `hint`, except those of records that have their own section."""
    if isinstance(hint, type) and issubclass(hint, Record) and not issubclass(hint, BaseResult | ObjectiveStatement):
        return set() if hint is parent else collect_fields(hint)
    return {name for inner in get_args(hint) for name in collect_nested_fields(inner, parent)}


def collect_fields(record, excluded=()):
    hints, own_names = get_type_hints(record), set(record._get_field_names()) - set(excluded)
    return own_names.union(*(collect_nested_fields(hints[name], record) for name in own_names))


@pytest.mark.parametrize("name", [name for name in sy.__all__ if name.islower() or name == "Objective"])
def test_reference_lists_function_and_arguments(name):
    assert {name, *get_parameter_names(getattr(sy, name))} - {"lang"} <= find_code_names(
        get_table_row("Functions", name)
    )


def test_reference_lists_shared_options_and_fields():
    assert set(DataOptions.__annotations__) <= find_code_names(get_section("Shared options"))
    assert collect_fields(ObjectiveResult) | collect_fields(ObjectiveStatement) <= find_code_names(
        get_section("All results")
    )


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_reference_lists_command_and_options(name):
    command_row = get_table_row("Commands", name)
    assert command_row
    shared_options = get_section("Shared options") + get_section("Commands").split("| Option |")[1]
    function_rows = get_table_row("Functions", name.replace("-", "_")) + get_table_row("Functions", "Objective")
    documented = find_code_names(command_row + shared_options + function_rows)
    for option in build_command(name).params:
        if isinstance(option, click.Option):
            assert find_code_names(f"`{' '.join(option.opts)}`") & documented, option.opts


@pytest.mark.parametrize("kind", RESULT_CLASSES)
def test_reference_lists_result_fields(kind):
    result_class = RESULT_CLASSES[kind]
    shared = ObjectiveResult._get_field_names() if issubclass(result_class, ObjectiveResult) else ()
    assert collect_fields(result_class, excluded=shared) <= find_code_names(get_section(f"`{kind}`"))
    assert getattr(sy, result_class.__name__) is result_class
    assert result_class.__name__ in find_code_names(get_section("Results"))


def test_docs_list_every_loss_and_named_curve():
    losses, curves = ((ROOT / "docs" / page).read_text("utf-8") for page in ("objective.md", "curves.md"))
    assert {loss.name for loss in LOSSES} <= find_code_names(get_section("Losses", losses))
    assert set(CURVES) <= find_code_names(get_section("Named curves", curves))


def strip_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_internal_links_resolve(page):
    def is_valid_link(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            return False
        headings = re.findall(r"^#+ (.*)", strip_code_blocks(target), re.MULTILINE) if anchor else []
        return not anchor or anchor in {re.sub(r"[^\w -]", "", item.lower()).replace(" ", "-") for item in headings}

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", strip_code_blocks(page))
    assert [link for link in links if not is_valid_link(link)] == []
