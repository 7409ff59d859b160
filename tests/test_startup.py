"""Most of a small command's time is imports, so it must not load the modules that it does not use."""

import subprocess
import sys
from pathlib import Path

import pytest

THREE_ROWS = str(Path(__file__).parent.parent / "examples" / "three.csv")
LIST_MODULES_AT_EXIT = """
import atexit, sys
from steelyard.cli.main import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""
NEVER_IMPORTED = {
    *("scipy", "numba", "polars", "pyarrow", "flint", "jinja2", "babel", "concurrent.futures", "logging", "glob"),
    *("steelyard.data.memory", "steelyard.data.readers.parquet", "steelyard.design.sparse", "steelyard.results.saved"),
    *("steelyard.objective.training_scales", "steelyard.scoring.forecast_tables", "steelyard.reporting.charts"),
}
NOT_IMPORTED_BY_LEAST_SQUARES = {
    *("shutil", "tempfile", "pathlib", "numpy.random", "steelyard.models.parameter_groups"),
    *("steelyard.models.named_curves", "steelyard.solvers.quadratic_program", "steelyard.inference.density"),
}


@pytest.mark.parametrize(
    ("command", "arguments", "unused_modules"),
    [
        ("fit", ["y ~ x"], NOT_IMPORTED_BY_LEAST_SQUARES),
        ("fit", ["y ~ x", "--json"], NOT_IMPORTED_BY_LEAST_SQUARES | {"rich"}),
        ("fit", ["y = a*exp(b*x)"], set()),
        ("score", ["y", "x"], {"steelyard.estimation", "steelyard.design"}),
        ("compare", ["y", "x", "x + 1"], {"steelyard.estimation", "steelyard.design"}),
    ],
)
def test_small_command_does_not_import_unused_modules(command, arguments, unused_modules):
    process = subprocess.run(
        [sys.executable, "-c", LIST_MODULES_AT_EXIT, command, THREE_ROWS, *arguments, "--lang", "en"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported_modules = set(process.stderr.split())
    assert "numpy" in imported_modules
    assert not imported_modules & (NEVER_IMPORTED | unused_modules)
