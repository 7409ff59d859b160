"""The accepted forms of `candidates`, the execution paths, and the `compare` command."""

import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import steelyard as sy
from steelyard.estimation.prediction_table import tabulate_predictions
from steelyard.execution import dataset

THREE_RECORDS = {"x": [0, 1, 2], "y": [1, 2, 2]}
MODEL = "y = a*x + b"


def get_values(result):
    return {entry.name: entry.value for entry in result.ranking}


def test_all_candidate_types_give_same_value(tmp_path):
    data = THREE_RECORDS | {"column": [7 / 6, 5 / 3, 13 / 6]}
    fit = sy.fit(data, MODEL)
    fit.save(tmp_path / "fit.json")
    sy.score(data, "y", "x/2 + 7/6").save(tmp_path / "score.json")
    candidates = {"column": "column", "array": np.array(data["column"]), "fit": fit, "point": {"a": 0.5, "b": "7/6"}}
    candidates |= {"saved": tmp_path / "fit.json", "scored": str(tmp_path / "score.json")}
    result = sy.compare(data, "y", candidates, model=MODEL)
    assert result.winners == list(candidates)
    assert result.ranking[0].value == pytest.approx(1 / 18)
    with pytest.raises(sy.InputError):
        result.save(tmp_path / "fit.json")


def test_thousand_array_candidates_are_ranked():
    result = sy.compare(THREE_RECORDS, "y", {str(offset): np.add(THREE_RECORDS["y"], offset) for offset in range(1000)})
    assert [entry.value for entry in result.ranking] == [offset**2 for offset in range(1000)]


def test_infeasible_parameter_values_are_excluded():
    points = {"C": {"a": "1/2", "b": "7/6"}, "D": {"a": 0.5, "b": 1.25}, "E": {"a": 1, "b": 1}}
    result = sy.compare(THREE_RECORDS, "y", points, model=MODEL, subject_to=["a == 1/2", "b >= 1.2"], exact=True)
    assert [(entry.name, entry.exact) for entry in result.ranking] == [("D", Fraction(1, 16))]
    assert [(entry.name, entry.requirement) for entry in result.excluded] == [
        ("C", "b >= 1.2"),
        ("E", "a == 1/2"),
        ("E", "b >= 1.2"),
    ]
    assert "Every candidate is excluded" in str(
        sy.compare(THREE_RECORDS, "y", points, model=MODEL, subject_to="a <= 0")
    )
    within_rounding = sy.compare(
        THREE_RECORDS, "y", {"P": {"a": 1 / 3, "b": 2 / 3}}, model=MODEL, subject_to="a + b == 1"
    )
    assert not within_rounding.excluded


def test_classification_formula_parameters_are_log_odds():
    points = {"constant": {"Intercept": 0, "x": 0}, "sloped": {"Intercept": 0, "x": np.log(3)}}
    result = sy.compare({"x": [1, -1], "y": [1, 0]}, "y", points, "brier", model="y ~ x")
    assert get_values(result) == pytest.approx({"sloped": 1 / 16, "constant": 1 / 4})


def test_families_reports_excess_only_for_same_problem():
    fit, rivals = sy.fit(THREE_RECORDS, MODEL), {"D": "x/2 + 5/4", "curve": "min(x + 1, 2)"}
    (family,) = sy.compare(THREE_RECORDS, "y", {"fit": fit} | rivals).families
    assert family.excess == pytest.approx({"D": 1 / 16 - 1 / 18, "curve": -1 / 18})
    assert sy.compare(THREE_RECORDS, "y", {"fit": fit} | rivals, sy.Objective(aggregate="sum")).families
    # Different records on which the fit has the same value.
    mirrored = {"x": [0, 1, 2], "y": [4 / 3, 4 / 3, 7 / 3]}
    for data, objective in [
        (THREE_RECORDS, "absolute"),
        (THREE_RECORDS, sy.Objective(weights="1 + x")),
        (mirrored, None),
    ]:
        assert not sy.compare(data, "y", {"fit": fit} | rivals, objective).families


def test_penalised_fit_is_not_its_familys_optimum():
    fit = sy.fit(THREE_RECORDS, "y ~ x", sy.Objective(penalty="lasso(50)"))
    assert fit.penalty_value == 0  # so its value equals its score
    assert not sy.compare(THREE_RECORDS, "y", {"fit": fit, "D": "x/2 + 5/4"}).families


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ([], {}, "no candidates"),
        (["x", "x"], {}, "Two candidates"),
        ([[1, 2, 3]], {}, "need names"),
        ({"short": [1, 2]}, {}, "2 values"),
        ({"P": {"a": 1, "b": 2}}, {}, "model="),
        ({"P": {"a": 1, "b": 2}, "Q": {"a": 1}}, {"model": MODEL}, "Q gives values for a"),
        ({"P": {"a": 1}}, {"model": "x = a*y"}, "predicts x"),
        (["x"], {"subject_to": "a >= 0"}, "model="),
        (["other.csv"], {}, "key="),
        (["x"], {"long": "x"}, "key="),
    ],
)
def test_invalid_candidates_raise_input_error(candidates, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.compare(THREE_RECORDS, "y", candidates, **options)


WIDE = pl.DataFrame(
    {"site": list("aabb"), "day": [1, 2, 1, 2], "y": [1, 2, 3, 4], "p": [1.5, 2, 3, 5], "q": [1.0, 4, 3.1, 4]}
)
LONG = WIDE.unpivot(["p", "q"], index=["site", "day", "y"]).sample(fraction=1, shuffle=True, seed=1)
KEY = ["site", "day"]


def test_long_table_matches_wide_table(tmp_path):
    path = tmp_path / "long.csv"
    LONG.write_csv(path)
    options = {"objective": sy.Objective(weights="day"), "vary": "site", "exact": True}
    expected = sy.compare(WIDE, "y", ["p", "q"], **options)
    for data in (LONG, path):
        result = sy.compare(data, "y", "value", key=KEY, long="variable", **options)
        assert (result.ranking, result.flips, result.n) == (expected.ranking, expected.flips, 4)
    result.save(tmp_path / "saved.json")
    assert sy.load(tmp_path / "saved.json", path).ledger.equals(result.ledger)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (LONG.filter(pl.col("value") != 5), "site = b, day = 2 .* missing from p"),
        (pl.concat([LONG, LONG.filter(pl.col("value") == 5)]), "In p, rows . and 9 both have site = b, day = 2"),
        (LONG.with_columns(y=pl.col("y") + (pl.col("value") == 5)), "same record, but differ in y"),
        (LONG.with_columns(pl.col("site").replace("b", None)), "has no site"),
    ],
)
def test_inconsistent_long_table_raises_input_error(table, message):
    with pytest.raises(sy.InputError, match=message):
        sy.compare(table, "y", "value", key=KEY, long="variable")


def test_long_table_matches_published_scores(reference):
    case = json.loads((reference / "predictions" / "published.json").read_text("utf-8"))["governors_2022_brier"]
    key = ["state", "candidate"]
    result = sy.compare(reference / case["file"], "probwin_outcome", "probwin", "brier", key=key, long="forecast_type")
    assert get_values(result) == pytest.approx(
        {name: float(entry["score"]) for name, entry in case["recomputed"].items()}
    )


def test_joined_tables_match_wide_table(tmp_path):
    outcomes = WIDE.select(*KEY, "y")
    expected = get_values(sy.compare(WIDE, "y", ["p", "q"]))
    WIDE.select(*KEY, prediction="p").reverse().write_csv(tmp_path / "p.csv")
    WIDE.reverse().write_parquet(tmp_path / "both.parquet")
    for candidates in (
        [tmp_path / "p.csv", (tmp_path / "both.parquet", "q")],
        tmp_path / "both.parquet",
        {"p": str(tmp_path / "p.csv"), "q": WIDE.select(*KEY, "q").sort("q")},
    ):
        result = sy.compare(outcomes, "y", candidates, key=KEY)
        assert get_values(result) == expected
    with pytest.raises(sy.InputError):
        result.write_ledger(tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pl.concat([WIDE, WIDE.head(1).with_columns(site=pl.lit("c"))]), "row 5 for A, but is missing from the data"),
        (pl.concat([WIDE, WIDE.head(1)]), "rows 1 and 5"),
        (WIDE.reverse().with_columns(pl.col("p").replace(5, None)), "In A, p has a missing or infinite value in row 1"),
    ],
)
def test_inconsistent_join_raises_input_error(table, message):
    with pytest.raises(sy.InputError, match=message):
        sy.compare(WIDE.select(*KEY, "y"), "y", {"A": table.select(*KEY, "p")}, key=KEY)


def generate_data(candidate_count):
    rng = np.random.default_rng(0)
    data = {f"m{index}": rng.uniform(size=40_000) for index in range(candidate_count)}
    return data | {"y": rng.integers(0, 2, 40_000), "w": rng.integers(0, 4, 40_000) / 3}, list(data)


@pytest.mark.parametrize(
    ("loss", "weights", "candidate_count"),
    [("squared", "w", 27), ("cost(fn=3, threshold=0.3)", None, 3), ("log", None, 3), ("poisson", "w", 5)],
)
def test_fused_kernel_matches_numpy(loss, weights, candidate_count, monkeypatch):
    data, names = generate_data(candidate_count)
    objective = sy.Objective(loss, weights)
    data["m1"][-1] = np.nan
    data["w"][-1] += 1  # a row of weight 0 would be skipped, not dropped
    results = []
    for compile_threshold in (10**12, 1):
        monkeypatch.setattr(dataset, "JIT_MIN_CELLS", compile_threshold)
        results.append(sy.compare(data, "y", names, objective, missing="drop"))
        with pytest.raises(sy.InputError, match=r"m1 .* row 40000"):
            sy.compare(data | {"w": data["w"] + 1}, "y", names, objective)
    expected, fused = results
    assert get_values(fused) == pytest.approx(get_values(expected), rel=1e-13)
    assert (fused.data, fused.n, fused.dropped) == (expected.data, expected.n, 1)
    if weights is None:
        data["m2"][5] = 1.5
        with pytest.raises(sy.InputError, match="In m2: Row 6"):
            sy.compare(data, "y", names, objective, missing="drop")


def test_executor_does_not_change_result():
    data, names = generate_data(3)
    options = {"objective": sy.Objective("brier", "w"), "vary": "y", "by": "y", "require": "loss[y == 1] <= 1"}
    expected = sy.compare(data, "y", names, **options).to_dict()
    with ThreadPoolExecutor(2) as executor:
        assert sy.compare(data, "y", names, executor=executor, **options).to_dict() == expected


def test_cli_parses_candidates_and_sets_exit_status(cli, tmp_path):
    pl.DataFrame(THREE_RECORDS).write_csv(tmp_path / "three.csv")
    args = ["compare", "three.csv", "y", "C: a=1/2, b=7/6", "D = x/2 + 5/4", "a=1, b=1", "x == 1", "--model", MODEL]
    process = cli(*args, "--vary", "x == 1", "--exact", "--json", "--ledger", "ledger.csv")
    content = json.loads(process.stdout)
    assert [entry["name"] for entry in content["ranking"]] == ["C", "D", "a=1, b=1", "x == 1"]
    assert content["flips"][0]["exact"] == "10/7"
    assert pl.read_csv(tmp_path / "ledger.csv").height == 12
    assert cli(*args, "--require", "loss <= 0").returncode == 1
    assert cli(*args, "--cost", "wait").returncode == 2


def test_cli_joins_files_and_applies_rates(cli, tmp_path):
    WIDE.select(*KEY, "y").write_csv(tmp_path / "outcomes.csv")
    WIDE.select(*KEY, prediction="p").reverse().write_csv(tmp_path / "p.csv")
    WIDE.write_csv(tmp_path / "both.csv")
    args = ["outcomes.csv", "y", "p.csv", "Q = both.csv:q", "--key", "site", "--key", "day"]
    process = cli("compare", *args, "--cost", "fee: p=3, Q=1", "--rate", "loss=2", "--rate", "fee=1", "--json")
    totals = {entry["name"]: entry["total"] for entry in json.loads(process.stdout)["ranking"]}
    assert totals == pytest.approx({"Q": 2 * 4.01 / 4 + 1, "p": 2 * 1.25 / 4 + 3})


_LONG_TABLE = {
    "shop": list("aaaabbbb"),
    "week": [1, 1, 2, 2] * 2,
    "source": ["A", "B"] * 4,
    "value": [1, 3, 2, 6, 5, 1, 4, 4],
    "y": [2, 2, 4, 4, 3, 3, 5, 5],
}


def test_blend_fitted_to_a_long_table_predicts_one_and_is_a_candidate(tmp_path):
    options = {"key": "shop, week", "long": "source"}
    blend = sy.fit(_LONG_TABLE, "y = w*A + (1 - w)*B", **options)  # w = 1/2 fits all but the last record
    assert blend.predict(_LONG_TABLE)[::2] == pytest.approx([2, 4, 3, 4])
    assert blend.predict({"A": [0], "B": [2]}) == pytest.approx([1])
    assert blend.predict_intervals(_LONG_TABLE)["shop"].to_list() == list("aabb")
    sy.compare(_LONG_TABLE, "y", ["value", blend, "A + 1"], **options).save(tmp_path / "ranking.json")
    result = sy.load(tmp_path / "ranking.json", _LONG_TABLE)
    assert [entry.value for entry in result.ranking] == pytest.approx([1 / 4, 10 / 4, 10 / 4, 10 / 4])
    assert (result.key, result.ledger.height) == (["shop", "week"], 16)
    assert sy.risk(_LONG_TABLE, "y", ["value", blend], folds=2, **options).candidates[-1].judged == "cross_validated"


def test_blends_by_group_predict_and_verify_on_a_long_table(tmp_path):
    pl.DataFrame(_LONG_TABLE).write_csv(path := tmp_path / "long.csv")
    blends = sy.fit(path, "y = w*A + (1 - w)*B", key="shop, week", long="source", by="shop")
    assert blends.predict(path) == pytest.approx([2, 4, 3, 4])
    assert [row[-5] for row in tabulate_predictions(blends, path).rows] == pytest.approx([2, 4, 3, 4])
    assert sy.verify(blends, path).ok
