"""Reports and plots as files, from Python and from the command line."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest

import steelyard as sy
from steelyard.reporting import images
from steelyard.reporting.renderer import renderer
from steelyard.reporting.vega_style import THEME

pytestmark = pytest.mark.slow

THREE_POINTS = {"x": [0, 1, 2], "y": [1, 2, 2]}


@pytest.fixture
def data_path(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n0,1\n1,2\n2,2\n")
    return tmp_path / "data.csv"


def test_cli_writes_report_and_plot(cli, data_path):
    process = cli("score", data_path, "y", "x/2 + 7/6", "--report", "out.html", "--plot", "out.png")
    assert process.returncode == 0
    assert process.stdout.splitlines()[0] in (data_path.parent / "out.html").read_text("utf-8")
    assert (data_path.parent / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(sys.platform != "linux", reason="Fonts are hidden through fontconfig")
def test_chinese_png_requires_font(cli, data_path, monkeypatch, request):
    font_config = data_path.parent / "fonts.conf"
    font_config.write_text(f"<fontconfig><dir>{data_path.parent}</dir></fontconfig>")
    monkeypatch.setenv("FONTCONFIG_FILE", str(font_config))
    monkeypatch.setattr(renderer, "_process", None)  # A running renderer has already loaded its fonts.
    request.addfinalizer(renderer.stop)
    process = cli("score", data_path, "y", "x", "--plot", "out.png", "--lang", "zh")
    assert process.returncode == 2
    assert "没有中文字体" in process.stderr
    assert not (data_path.parent / "out.png").exists()
    assert cli("score", data_path, "y", "x", "--plot", "out.svg", "--lang", "zh").returncode == 0
    assert cli("score", data_path, "y", "x", "--plot", "out.png").returncode == 0


def test_infeasible_fit_writes_report(cli, data_path):
    process = cli(
        "fit", data_path, "y = a*x", "--subject-to", "a >= 1", "--subject-to", "a <= 0", "--report", "out.html"
    )
    assert process.returncode == 1
    assert "cannot hold together" in (data_path.parent / "out.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [(["--report", "data.csv"], "one of the inputs"), (["--report", "out.html", "--plot", "out.jpg"], ".png, .svg")],
)
def test_invalid_output_is_rejected_before_writing(cli, data_path, options, expected_message):
    original_bytes = data_path.read_bytes()
    process = cli("score", data_path, "y", "x", *options)
    assert process.returncode == 2
    assert expected_message in process.stderr
    assert list(data_path.parent.iterdir()) == [data_path]
    assert data_path.read_bytes() == original_bytes


def test_report_does_not_overwrite_input(data_path):
    with pytest.raises(sy.InputError, match="one of the inputs"):
        sy.score(data_path, "y", "x").to_html(data_path)


def test_report_rejects_modified_data(tmp_path):
    data = {"x": np.arange(3.0), "y": np.array([1.0, 2, 2])}
    result = sy.score(data, "y", "x")
    data["y"][0] = 5
    with pytest.raises(sy.InputError, match="not what this result was computed from"):
        result.to_html(tmp_path / "out.html")
    assert not list(tmp_path.iterdir())


def test_top_contributor_names_its_file_with_executor(tmp_path):
    for name, rows in (("a", "0,1\n1,2\n"), ("b", "2,2\n3,40\n")):
        (tmp_path / f"{name}.csv").write_text(f"x,y\n{rows}")
    with ThreadPoolExecutor(2) as executor:
        page = sy.score(tmp_path / "*.csv", "y", "2*x", executor=executor).to_html()
    assert re.search(r"Row 3 \([^)]*b\.csv\) contributes most", page)


def test_plots_support_notebook_svg_and_altair(tmp_path):
    plots = sy.score(THREE_POINTS, "y", "x/2 + 7/6").plot(tmp_path / "out.svg")
    assert list(plots) == ["data", "residuals", "records"]
    assert "Residuals by x" in ElementTree.parse(tmp_path / "out.svg").getroot().itertext()
    assert plots._repr_svg_() == (tmp_path / "out.svg").read_text("utf-8")
    assert plots["data"].properties(width=300).to_dict()["width"] == 300


def test_plot_without_charts_raises(data_path, tmp_path):
    with pytest.raises(sy.InputError, match="no charts"):
        sy.inspect(data_path).plot(tmp_path / "out.svg")
    assert "<table" in sy.inspect(data_path).to_html()


@pytest.mark.parametrize("label", ["浓度", "Residuals by 浓度"])
def test_chinese_label_in_png_uses_the_sans_serif_stack(label):
    def build_svg(family):
        text = f'<text y="20" font-family="{family}" font-size="16">{label}</text>'
        return f'<svg xmlns="http://www.w3.org/2000/svg" width="160" height="30">{text}</svg>'

    if not images._has_chinese_font():
        pytest.skip("no Chinese font is installed")
    expected = renderer.call("svg_to_png", build_svg("PingFang SC, Microsoft YaHei, Noto Sans CJK SC"), scale=2)
    assert images._render_png(build_svg(THEME["font"])) == expected


@pytest.mark.parametrize(
    "derive",
    [
        lambda data, fits: sy.score(data, "y", fits),
        lambda data, fits: sy.optimize_threshold(data, "y > 2", fits, "zero_one"),
        lambda data, fits: sy.simulate(data, "y", fits, sizes=[3], repeats=10),
        lambda data, fits: fits.fit_of("a"),
        lambda data, fits: fits.fit_of("a").invert(2),
        lambda data, fits: fits.fit_of("a").limits(),
    ],
)
def test_result_never_overwrites_the_saved_fit_that_it_used(derive, tmp_path):
    data, path = {"g": ["a"] * 4, "x": [0, 1, 2, 3], "y": [0.01, 1, 2.02, 3]}, tmp_path / "fits.json"
    sy.fit(data, "y ~ x", by="g").save(path)
    result = derive(data, sy.load(path))
    with pytest.raises(sy.InputError, match="one of the inputs"):
        result.save(path)
