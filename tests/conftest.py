import gc
import os
import subprocess
import sys
from contextlib import chdir
from contextvars import copy_context
from pathlib import Path

import pytest
from click.testing import CliRunner

from steelyard.cli.main import main
lazy from steelyard.reporting import page

REPOSITORY_ROOT = Path(__file__).parent.parent


def pytest_collection_modifyitems(items):
    for item in items:
        if "cli_process" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def use_english(monkeypatch):
    monkeypatch.setenv("LANGUAGE", "en")


@pytest.fixture(scope="session")
def reference():
    """The directory of public data sets with published results, located next to the checkout."""
    directory = REPOSITORY_ROOT.parent / "shared" / "reference"
    if not directory.is_dir():
        message = f"The reference data directory {directory} does not exist."
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return directory


@pytest.fixture
def wide_charts_only(monkeypatch):
    """Skip the narrow copy of each chart, which has the same content and doubles the time of a report."""
    render_chart = page._render_chart
    monkeypatch.setattr(
        page, "_render_chart", lambda chart, is_narrow, lang: "" if is_narrow else render_chart(chart, False, lang)
    )


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """A function that calls the command line's entry point in this process, with `tmp_path` as working directory."""

    def run_command(*args, stdin=None):
        command = ["steelyard", *map(str, args)]
        monkeypatch.setattr(sys, "argv", command)
        with chdir(tmp_path), CliRunner().isolation(stdin) as streams, pytest.raises(SystemExit) as exit_info:
            copy_context().run(main)
        gc.enable()  # `main` leaves it off unless a command runs.
        stdout, stderr = (stream.getvalue().decode() for stream in streams[:2])
        return subprocess.CompletedProcess(command, exit_info.value.code or 0, stdout, stderr)

    return run_command


@pytest.fixture
def cli_process(tmp_path):
    """As `cli`, in a new interpreter."""

    def run_command(*args, stdin=None):
        command = [sys.executable, "-m", "steelyard", *map(str, args)]
        process = subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, encoding="utf-8", check=False)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run_command
