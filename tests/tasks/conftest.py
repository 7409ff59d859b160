import pytest
from click.testing import CliRunner

from steelyard.cli.main import steelyard


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains three.csv."""
    (tmp_path / "three.csv").write_text("x,y,g\n0,1,a\n1,2,b\n2,2,a\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_command():
    """Run a command in this process and return its standard output. `InputError` propagates."""

    def run(*arguments):
        result = CliRunner().invoke(steelyard, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
