"""The layout of every kind of result, in the terminal and in browsers. A new kind is enrolled by its saved fixture."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from fixtures.make import RESULT_FACTORIES
from reporting.firefox import open_firefox_page
from result_classes import RESULT_CLASSES

import steelyard as sy
from steelyard.i18n import LANGUAGES

pytestmark = pytest.mark.slow

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"
EXAMPLES = Path(__file__).parents[2] / "examples"
FIND_LAYOUT_FAULTS = Path(__file__).with_name("find_layout_faults.js").read_text("utf-8")
VIEWPORTS = [{"width": 1280, "height": 800}, {"width": 390, "height": 720}]
THEMES = ("light", "dark")
SCREEN_COLUMNS, SCREEN_LINES = 110, 30

# The standard in row 7 is above the asymptote.
STANDARDS = {"conc": [1, 2, 4, 8, 16, 32, 64, 64], "od": [0.2, 0.5, 0.5, 0.7, 0.8, 0.9, 1.25, 0.9]}
LONG_NAMES = {
    "gradient_boosting_with_monotone_constraints_tuned_2026_03": "sharp",
    "按站点分层并经过保序回归校准的霜冻概率预报（第二版）": "wary",
    "usual": "usual",
}
HARD_CASES = {
    "failed calibration": lambda: sy.fit(STANDARDS, "od = michaelis_menten(conc)", tolerance=15),
    "failed groups": lambda: sy.fit(EXAMPLES / "plates.csv", "od = logistic4(conc)", by="plate", tolerance=4),
    "extrapolated samples": lambda: sy.invert(
        sy.fit(EXAMPLES / "standards.xlsx", "od = logistic4(conc)"), EXAMPLES / "samples.csv"
    ),
    "long names": lambda: sy.compare(EXAMPLES / "frost.csv", "frost", LONG_NAMES, "brier"),
    "many groups": lambda: sy.compare(EXAMPLES / "frost.csv", "frost", ["sharp", "wary"], by="night", vary="site"),
    "every method": lambda: sy.risk(EXAMPLES / "screening.csv", "label", ["m1", "m2", "m3"], "zero_one", method="all"),
    "long names in risk": lambda: sy.risk(EXAMPLES / "frost.csv", "frost", LONG_NAMES, "brier"),
}


@pytest.fixture(scope="module")
def results():
    """The first fixture of each kind, computed again so that it has its data, and the hard cases."""
    factories = {}
    for name, build_result in RESULT_FACTORIES.items():
        factories.setdefault(json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_bytes())["kind"], build_result)
    assert factories.keys() == RESULT_CLASSES.keys()
    with chdir(FIXTURE_DIRECTORY):
        yield {name: build_result() for name, build_result in (factories | HARD_CASES).items()}


@pytest.fixture(scope="module")
def page_urls(results, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    for name, result in results.items():
        for lang in LANGUAGES:
            result.to_html(directory / f"{name}.{lang}.html", lang=lang)
    return [path.as_uri() for path in sorted(directory.iterdir())]


def find_faults(page, select_theme):
    """Check each viewport, starting with the current one, since a resize takes longer than a check."""
    faults = []
    for viewport in sorted(VIEWPORTS, key=lambda viewport: viewport != page.viewport_size):
        if viewport != page.viewport_size:
            page.set_viewport_size(viewport)
        theme = select_theme(viewport)
        report = page.evaluate(FIND_LAYOUT_FAULTS)
        assert (report["theme"], report["width"]) == (theme, viewport["width"])
        faults += [f"{viewport['width']} px, {theme}: {fault}" for fault in report["faults"]]
    return faults


def assert_no_faults(faults_by_url, requested_urls):
    assert {url for url in requested_urls if not url.startswith("data:")} <= faults_by_url.keys()
    lines = [f"{url.rpartition('/')[2]}, {fault}" for url, faults in faults_by_url.items() for fault in faults]
    assert not lines, "\n".join(lines)


def test_default_text_fits_one_screen(results):
    line_counts = {
        (name, lang): len(result.to_text(lang, SCREEN_COLUMNS).splitlines())
        for name, result in results.items()
        for lang in LANGUAGES
    }
    assert {key: count for key, count in line_counts.items() if count > SCREEN_LINES} == {}


def test_layout_in_chromium(browser, page_urls):
    """A theme changes only colours, so a result meets each pair of a viewport and a theme in one of its languages."""
    faults_by_url, requested_urls = {}, []
    with browser.new_page() as page:
        page.on("request", lambda request: requested_urls.append(request.url))

        def select_theme(viewport):
            theme = THEMES[VIEWPORTS.index(viewport) ^ page.url.endswith(".zh.html")]
            page.emulate_media(color_scheme=theme)
            return theme

        for url in page_urls:
            page.goto(url)
            faults_by_url[url] = find_faults(page, select_theme)
    assert_no_faults(faults_by_url, requested_urls)


@pytest.mark.parametrize(("theme", "lang"), [("light", "en"), ("dark", "zh")])
def test_layout_in_firefox(page_urls, theme, lang, tmp_path):
    """Firefox takes its theme at launch, and a theme changes only colours, so each has half of the results."""
    executable = shutil.which(os.environ.get("FIREFOX", "firefox")) or shutil.which("firefox-esr")
    if executable is None:
        pytest.skip("Firefox is not installed. Set FIREFOX to its path.")
    faults_by_url, requested_urls = {}, []
    with open_firefox_page(executable, tmp_path, theme, requested_urls.append) as page:
        for url in [url for url in page_urls if url.endswith(f".{lang}.html")][THEMES.index(theme) :: 2]:
            page.goto(url)
            faults_by_url[url] = find_faults(page, lambda _viewport: theme)
    assert_no_faults(faults_by_url, requested_urls)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("h1 { margin-top: 900px }", "the verdict is off screen"),
        ("h1 { white-space: nowrap; font-size: 90px }", "clipped"),
        ("h1 { margin-top: -24px }", "overlap"),
        ("h1 { color: #ccc }", "low contrast"),
    ],
)
def test_layout_check_detects_fault(results, open_report, style, expected):
    page = open_report(results["verification"])
    page.add_style_tag(content=style)
    assert any(fault.startswith(expected) for fault in page.evaluate(FIND_LAYOUT_FAULTS)["faults"])


def test_failed_standards_are_named_marked_and_drawn(results, open_report):
    result = results["failed calibration"]
    failed = [standard for standard in result.standards.standards if standard.passed is False]
    assert any(standard.found is None for standard in failed)
    page = open_report(result, width=390)
    assert page.inner_text(".badge") == "× FAIL"
    assert f"conc = {failed[0].nominal:g} (row {failed[0].row})" in page.inner_text("h1")
    assert page.locator(".summary .fail .symbol").all_inner_texts() == ["×"] * len(failed)
    marks = page.locator('#standards .narrow .role-mark path[fill="#c1121f"]').all()
    for standard, mark in zip(failed, marks, strict=True):
        mark.scroll_into_view_if_needed()
        mark.dispatch_event("pointerdown", {"clientX": 100, "clientY": 100})
        assert page.text_content(".tooltip").startswith(f"Row {standard.row}: nominal {standard.nominal:g}")


def test_sample_name_and_interval_share_a_phone_screen(results, open_report):
    page = open_report(results["extrapolated samples"], width=390)
    name, _estimate, interval, *_others = page.locator(".summary tr.warning").nth(1).locator("td").all()
    assert name.inner_text() == "!\N{NO-BREAK SPACE}S5"
    assert interval.evaluate("cell => cell.getBoundingClientRect().right") <= 390
    left_edge = name.bounding_box()["x"]
    page.locator(".summary .scroll").evaluate("element => element.scrollBy(300, 0)")
    assert name.bounding_box()["x"] == left_edge
    assert "samples.csv" in page.inner_text(".terms")
