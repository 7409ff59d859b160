"""Every public function, class and documented method has a NumPy-style docstring, and all doctests in src/ pass."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import steelyard as sy
import steelyard.sklearn
from steelyard.results.result import BaseResult

PACKAGE_DIRECTORY = Path(sy.__file__).parent
DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
MANUAL = "".join(page.read_text("utf-8") for page in DOCS_DIRECTORY.glob("*.md") if page.stem != "sklearn")
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if re.search(r"^\s*>>> ", path.read_text("utf-8"), re.MULTILINE)
]


def collect_public_objects():
    """Return the exported objects and their documented methods, by qualified name."""
    exported = [getattr(module, name) for module in (sy, steelyard.sklearn) for name in module.__all__]
    objects = {item.__qualname__: item for item in exported}
    for public_class in filter(inspect.isclass, exported):
        for name, method in inspect.getmembers_static(public_class, inspect.isfunction):
            is_public = not name.startswith("_") and method.__module__.startswith("steelyard.")
            is_documented = method.__module__.startswith("steelyard.sklearn") or re.search(rf"[`.]{name}\(", MANUAL)
            if is_public and is_documented:
                objects[method.__qualname__] = method
    return objects


def parse_sections(docstring):
    """Return the body of each section of a NumPy-style docstring, by heading."""
    _summary, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


PUBLIC_OBJECTS = collect_public_objects()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_has_required_sections(name):
    item = PUBLIC_OBJECTS[name]
    sections = parse_sections(item.__doc__)
    assert ">>> " in sections.get("Examples", "")
    if inspect.isclass(item) and issubclass(item, BaseResult):  # users never construct a result
        assert "Attributes" in sections
        return

    signature = inspect.signature(item)
    parameter_headers = re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), re.MULTILINE)
    documented_parameters = set(re.findall(r"\w+", " ".join(parameter_headers)))
    assert set(signature.parameters) - {"self"} <= documented_parameters
    if not inspect.isclass(item) and signature.return_annotation is not None:
        assert "Returns" in sections


@pytest.mark.slow
@pytest.mark.parametrize("module_name", MODULES_WITH_DOCTESTS)
def test_doctests_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failures = []
    # The globals are empty, so an example must import what it uses, as a user would.
    for test in doctest.DocTestFinder().find(import_module(module_name), globs={}):
        runner.run(test, out=failures.append)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert runner.tries > 0
