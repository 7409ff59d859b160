"""Reports in a browser. The `open_report` fixture fails a test whose page makes a request or logs an error."""

import re
from functools import cache

import numpy as np
import pytest

import steelyard as sy
from steelyard import i18n

pytestmark = pytest.mark.slow

THREE_POINTS = {"x": [0, 1, 2], "y": [1, 2, 2]}
LINES = {"C": "x/2 + 7/6", "D": "x/2 + 5/4"}
RNG = np.random.default_rng(5)
X = RNG.uniform(1, 9, 40)
DATA = {
    "x": X,
    "y": 2 * X + RNG.normal(0, 0.3, 40),
    "g": RNG.choice(["u", "v"], 40),
    "z": (X + RNG.normal(0, 3, 40) > 5) * 1,
}
CANDIDATES = {"A": "2*x", "B": "2.1*x - 0.5"}
PRECISION_OBJECTIVE = sy.Objective(weights="1/x", weight_kind="precision")
COST_OPTIONS = {"costs": {"w": {"A": 3, "B": 1}}, "rates": {"loss": 10, "w": 0.1}}

# For each case: a function that builds the result, and the expected figure keys.
CASES = {
    "score": (lambda: sy.score(DATA, "y", "2*x", by="g"), "data residuals steps groups records"),
    "labels": (lambda: sy.score(DATA, "z", "x > 5", "cost(fp=1, fn=5)"), "outcomes steps records"),
    "fit": (
        lambda: sy.fit(DATA, "y = a*x + b", subject_to=["a <= 1.9"]),
        "data residuals steps records objective contours",
    ),
    "logistic": (lambda: sy.fit(DATA, "z ~ x", "log"), "data reliability steps records objective contours"),
    "infeasible": (lambda: sy.fit(THREE_POINTS, "y = a*x", subject_to=["a >= 1", "a <= 0"]), ""),
    "groups": (
        lambda: sy.fit(DATA, "y = a*x + b", PRECISION_OBJECTIVE, by="g", tolerance=10),
        "data1 standards1 data2 standards2",
    ),
    "objectives": (lambda: sy.fit_each(DATA, "y ~ x", ["squared", "absolute"]), "data scored1 scored2"),
    "sample": (lambda: sy.fit(DATA, "y = a*x + b").invert([9.1, 9.3]), "samples"),
    "comparison": (
        lambda: sy.compare(DATA, "y", CANDIDATES, ["squared", "absolute"], by="g", vary="x > 5", **COST_OPTIONS),
        "contributions slider rate1 alternative1 murphy steps",
    ),
    "risk": (lambda: sy.risk(DATA, "y", CANDIDATES), "risk differences reasoning"),
    "needed": (lambda: sy.records_needed(0.05, loss_range=(0, 1)), "needed"),
    "simulation": (lambda: sy.simulate(THREE_POINTS, "y", "x", sizes=[5, 50], repeats=50), "path samples"),
}


@cache
def get_result(case):
    return CASES[case][0]()


def get_figure_keys(page):
    return page.eval_on_selector_all("figure", "figures => figures.map(figure => figure.id)")


class PseudoCatalogue:
    """Pseudolocalization: translates any template by replacing each pair of letters with a Chinese character."""

    def get(self, template):
        return re.sub(r"(\{\w+\})|[A-Za-z]{1,2}", lambda match: match[1] or "字", template)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_is_translated_and_responsive(case, open_report, monkeypatch):
    monkeypatch.setattr(i18n, "load_catalogue", lambda lang: PseudoCatalogue())
    page = open_report(get_result(case), lang="zh", width=340)
    assert set(get_figure_keys(page)) - {"weights"} == set(CASES[case][1].split())
    assert page.get_attribute("html", "lang") == "zh-Hans"
    for width in (340, 1000):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".chart svg:visible").count() == page.locator(".chart").count()
    # Only identifiers, such as the names of losses, may remain in English.
    visible_text = " ".join(page.locator("h2, figure, footer").all_inner_texts())
    words = set(re.findall(r"\b[A-Za-z]{3,}\b", visible_text))
    assert words <= {"squared", "absolute", "cost", "log", "exp", "bit", "Intercept"}


def test_page_order_is_answer_objective_scope(open_report):
    objective = sy.Objective(
        weights="1 + (x == 1)", aggregate="sum", units={"x": "cm", "y": "cm"}, reason="Read twice."
    )
    result = sy.score(THREE_POINTS, "y", LINES["C"], objective, exact=True)
    page = open_report(result, javascript=False)
    text = page.inner_text("main")
    offsets = [text.index(fragment) for fragment in ("5/18 cm²", result.objective.text, "Read twice.", result.scope)]
    assert offsets == sorted(offsets)
    # The middle record: predicted 5/3, residual 1/3, loss 1/9, weight 2.
    steps = ["x = 1", "5/3", "1/3", "1/9", "2", "5/18 cm²"]
    assert page.locator("#steps b").all_inner_texts() == steps
    assert page.locator("#ledger td:nth-child(5)").all_inner_texts() == ["-1/6", "1/3", "-1/6"]
    assert page.locator("#data svg:visible").count() == 1


def test_slider_updates_ranking_and_ties_at_flip(open_report):
    page = open_report(sy.compare(THREE_POINTS, "y", LINES, vary="x == 1", exact=True))
    slider = page.locator("input[type=range]")

    def get_ranking():
        return [page.locator(f".ranking .{field}").all_inner_texts() for field in ("rank", "name", "value")]

    assert get_ranking() == [["1", "2"], ["C", "D"], ["1/18", "1/16"]]
    slider.press("End")  # t = 10, where C has (1 + 2t)/(36 + 18t)
    assert get_ranking() == [["1", "2"], ["D", "C"], ["1/16", "7/72"]]
    page.get_by_role("button", name="10/7").click()
    assert get_ranking()[0] == ["1", "1"]
    assert page.inner_text(".verdict") == "C, D tie."
    slider.press("ArrowLeft")
    assert page.inner_text(".verdict") == "C wins."
    slider.press("Home")
    assert page.inner_text("output") == "t = 0"
    assert page.locator(".ticks button").first.inner_text() == "0"


MARKUP_NAMES = [
    "</script><script>alert(1)</script>",
    "'\"><img src=x onerror=alert(1)>",
    "</text></svg>{{7*7}}&lt;\\",
    "__proto__",
    "constructor",
    "datum.x[0]",
]


@pytest.mark.usefixtures("wide_charts_only")
def test_markup_in_names_is_escaped(open_report):
    column, outcome, by = MARKUP_NAMES[:3]
    data = {column: X, outcome: DATA["y"], by: np.resize(MARKUP_NAMES, len(X))}
    candidates = {name: f"{1.9 + index / 25}*`{column}`" for index, name in enumerate(MARKUP_NAMES)}
    objective = sy.Objective(reason=MARKUP_NAMES[1])
    results = [
        sy.fit(data, f"`{outcome}` ~ `{column}` + C(`{by}`)", objective),
        sy.compare(data, f"`{outcome}`", candidates, objective, by=by, vary=f"`{column}` > 5"),
    ]
    for result in results:
        page = open_report(result)
        assert page.locator("img").count() == 0
        assert page.locator("script").count() == 1
        chart_text = " ".join(page.locator(".wide svg text").all_text_contents())
        assert all(name in chart_text for name in MARKUP_NAMES)
    page.locator("input[type=range]").press("End")
    assert sorted(page.locator(".ranking .name").all_inner_texts()) == sorted(MARKUP_NAMES)
    page.set_content(result._repr_html_())
    assert page.locator("img, script").count() == 0
    assert MARKUP_NAMES[1] in page.inner_text("body")


def test_print_layout_uses_wide_charts_without_overflow(open_report):
    page = open_report(get_result("comparison"), width=680)  # A4 within its margins
    page.emulate_media(media="print")
    assert page.locator(".wide svg:visible").count() == page.locator(".chart").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 680


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("score", "groups records"),
        ("fit", "data records"),
        ("comparison", "contributions slider rate1 alternative1 murphy"),
        ("risk", "risk differences reasoning"),
    ],
)
@pytest.mark.usefixtures("wide_charts_only")
def test_loaded_result_renders_figures_that_need_no_data(case, expected, open_report, tmp_path):
    get_result(case).save(tmp_path / "saved.json")
    page = open_report(sy.load(tmp_path / "saved.json"))
    assert set(get_figure_keys(page)) - {"weights"} == set(expected.split())
    assert ("without the data" in page.inner_text("footer")) == (case != "risk")


def test_demo_prints_steps_in_order_and_writes_report(cli_process, tmp_path, browser):
    process = cli_process("demo")
    assert process.returncode == 0
    expected_fragments = [
        "7/6",
        "1/18",
        "5/4",
        "10/7",
        "no upper confidence limit",
        "D is the best",
        "steelyard-demo.html",
    ]
    offsets = [process.stdout.index(fragment) for fragment in expected_fragments]
    assert offsets == sorted(offsets)
    with browser.new_page() as page:
        page.goto((tmp_path / "steelyard-demo.html").as_uri())
        page.locator("input[type=range]").press("End")
        assert page.inner_text(".verdict") == "D wins."
