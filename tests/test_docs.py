"""The examples in the manual are run, page by page and in order, in a temporary copy of examples/.

A `pycon` block is a doctest. In a `console` block each `$ steelyard …` or `$ cat …` line goes to the shell, and what
it prints is compared with the lines below it, where `...` skips lines. With no lines below it, it has only to succeed.
"""

import doctest
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r"^```(pycon|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CONSOLE_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
PAGES = [
    page
    for pattern in ("README*.md", "CONTRIBUTING.md", "docs/**/*.md")
    for page in sorted(ROOT.glob(pattern))
    if CODE_BLOCK.search(page.read_text("utf-8"))
]


def normalize_lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def matches_output(expected, actual):
    """Ignore spacing and blank lines. `...` matches any lines, or any text within a line."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in normalize_lines(expected)
    )
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in normalize_lines(actual))) is not None


def run_console_block(block, location):
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    for command, expected in CONSOLE_COMMAND.findall(block):
        if command.split()[0] not in ("steelyard", "cat"):
            continue
        process = subprocess.run(
            command,
            shell=True,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            check=False,
        )
        is_output_specified = normalize_lines(expected) not in ([], ["..."])
        matches = matches_output(expected, process.stdout) if is_output_specified else process.returncode == 0
        if not matches or "Traceback" in process.stdout:
            yield f"{location}\n$ {command}\nExpected:\n{expected}\nGot (exit {process.returncode}):\n{process.stdout}"


def run_doctest_block(block, namespace, page, line):
    test = doctest.DocTestParser().get_doctest(block, {}, page.name, str(page), line)
    test.globs, failures = namespace, []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    runner.run(test, out=failures.append, clear_globs=False)
    return failures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_documented_examples_match_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    text, namespace, failures = page.read_text("utf-8"), {"__name__": "__main__"}, []
    for block in CODE_BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "pycon":
            failures += run_doctest_block(block[2], namespace, page, line)
        else:
            failures += run_console_block(block[2], f"{page}:{line}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize(
    ("expected", "matches"),
    [("a  1\n\nb 2\nc 3", True), ("...\nb ...\n...", True), ("a 1\nb 2", False), ("...\nb 3\n...", False)],
)
def test_only_ellipsis_skips_output(expected, matches):
    assert matches_output(expected, "a 1\nb 2\nc 3\n") == matches
