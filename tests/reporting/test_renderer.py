"""A failure of the renderer's process is an InputError, and does not discard the result."""

import subprocess
import sys

import pytest

import steelyard as sy
from steelyard.reporting import renderer as renderer_module
from steelyard.reporting.images import render_svg
from steelyard.reporting.renderer import renderer


def test_renderer_restarts_after_a_crash(tmp_path, monkeypatch):
    script_path = tmp_path / "crash.py"
    script_path.write_text("raise SystemExit(1)")
    renderer.stop()
    with monkeypatch.context() as patch:
        patch.setattr(renderer_module, "_WORKER_PATH", script_path)
        with pytest.raises(sy.InputError, match="Cannot render the charts"):
            render_svg({"mark": "point"})
    with pytest.raises(sy.InputError, match="Cannot render the charts"):
        render_svg({"mark": "unknown"})
    assert render_svg({"mark": "point"}).startswith("<svg")


@pytest.mark.parametrize("output", ['report = "report.html"', 'plot = "plot.svg"'])
def test_run_returns_the_result_after_a_crash(tmp_path, monkeypatch, output):
    (tmp_path / "crash.py").write_text("raise SystemExit(1)")
    (tmp_path / "data.csv").write_text("x,y\n0,1\n1,2\n2,2\n")
    task_path = tmp_path / "task.toml"
    task_path.write_text(f'command = "fit"\ndata = "data.csv"\nmodel = "y ~ x"\nsave = "fit.json"\n{output}')
    renderer.stop()
    monkeypatch.setattr(renderer_module, "_WORKER_PATH", tmp_path / "crash.py")
    with pytest.warns(RuntimeWarning, match="was not written. Cannot render the charts"):
        fit = sy.run(task_path)
    assert fit.params["x"] == pytest.approx(0.5)
    assert sy.load(tmp_path / "fit.json").params == fit.params


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_result_is_printed_and_saved_under_address_space_limit(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n0,1\n1,2\n2,2\n")
    arguments = ["score", "data.csv", "y", "x", "--report", "report.html", "--save", "score.json"]
    command = ["sh", "-c", 'ulimit -c 0; ulimit -v 6000000; exec "$@"', "sh", sys.executable, "-m", "steelyard"]
    process = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.stdout.strip() == sy.load(tmp_path / "score.json").to_text().strip()
    assert process.returncode == (0 if (tmp_path / "report.html").exists() else 2)
    assert not list(tmp_path.glob(".steelyard-*"))
