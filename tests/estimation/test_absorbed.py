"""Absorbed categories. The oracles are explicit indicators, and linear algebra on their dense matrix."""

from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import polars as pl
import pytest

import steelyard as sy
from steelyard.certificates.absorbed import bound_absorbed
from steelyard.data.integer_levels import IntegerLevels
from steelyard.data.table import Labels
from steelyard.design import level_basis
from steelyard.design.level_codes import LevelEncoder
from steelyard.estimation.absorbed import solve
from steelyard.estimation.absorbed.setup import build_absorbed_problem, exclude_separated_rows
from steelyard.execution import dataset
from steelyard.expressions.level_index import LevelIndex
from steelyard.models.specification import read_specification
from steelyard.objective.bound_objective import BoundObjective
from steelyard.problems import absorbed
from steelyard.problems.absorbed_moments import derive_sums
from steelyard.solvers.absorbed.newton import solve_absorbed
from steelyard.solvers.absorbed.separation import find_recession_directions

OUTCOMES = {"squared": "y", "poisson": "count", "log": "flag"}
MODEL = "y ~ x + z | person + firm"


def make_panel(row_count=600, person_count=15, firm_count=6, seed=0, mobility=0.4):
    rng = np.random.default_rng(seed)
    person, year = rng.integers(person_count, size=row_count), rng.integers(4, size=row_count)
    firm = np.where(rng.random(row_count) < mobility, rng.integers(firm_count, size=row_count), person % firm_count)
    effect = 0.4 * (rng.standard_normal(person_count)[person] + rng.standard_normal(firm_count)[firm]) + 0.1 * year
    x, z = rng.standard_normal((2, row_count)) + effect
    eta = 0.4 * x - 0.3 * z + effect
    return {
        "x": x,
        "z": z,
        "person": person,
        "firm": firm,
        "year": year,
        "w": rng.integers(1, 4, row_count).astype(float),
        "y": eta + rng.standard_normal(row_count),
        "count": rng.poisson(np.exp(1 + eta)).astype(float),
        "flag": (rng.logistic(size=row_count) < eta).astype(float),
    }


def fit_both(data, loss, categories, objective=None, **options):
    left, objective = f"{OUTCOMES[loss]} ~ x + z", objective or loss
    explicit = sy.fit(data, left + "".join(f" + C({name})" for name in categories), objective, **options)
    return sy.fit(data, f"{left} | {' + '.join(categories)}", objective, **options), explicit


def assert_same_estimates(fit, explicit, status="optimal"):
    assert (fit.status, explicit.status) == (status, "optimal")
    assert fit.value == pytest.approx(explicit.value, rel=1e-11)
    assert fit.lower_bound <= explicit.value
    assert fit.uncertainty.method == explicit.uncertainty.method
    for name in ("x", "z"):
        assert fit.params[name] == pytest.approx(explicit.params[name], rel=1e-7)
        assert fit.stderr[name] == pytest.approx(explicit.stderr[name], rel=1e-6)


def select_rows(data, mask):
    return {name: values[mask] for name, values in data.items()}


@pytest.mark.parametrize("categories", [["person"], ["firm", "person"], ["year", "person", "firm"]])
@pytest.mark.parametrize("loss", OUTCOMES)
def test_fit_matches_explicit_indicators(loss, categories, tmp_path):
    data = make_panel()
    fit, explicit = fit_both(data, loss, categories, sy.Objective(loss, weights="w", weight_kind="frequency"))
    assert_same_estimates(fit, explicit)
    assert list(fit.params) == ["x", "z"]
    fit.save(tmp_path / "fit.json")
    loaded = sy.load(tmp_path / "fit.json")
    assert loaded.predict(data) == pytest.approx(explicit.predict(data), abs=1e-7)
    assert sy.verify(loaded, select_rows(data, slice(None, None, -1))).ok
    for category, level, effect, _component in loaded.effects.rows():
        expected = explicit.params.get(f"{category}[{level}]", 0) + (category == "person") * explicit.params.Intercept
        assert effect == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("options", [{"stderr": "robust"}, {"cluster": "person"}, {"cluster": "year"}])
@pytest.mark.parametrize("loss", OUTCOMES)
def test_sandwich_matches_explicit_indicators(loss, options):
    fit, explicit = fit_both(make_panel(seed=1), loss, ["person", "firm"], **options)
    assert_same_estimates(fit, explicit)
    assert fit.intervals["x"] == pytest.approx(explicit.intervals["x"], rel=1e-5)


@pytest.mark.parametrize("loss", OUTCOMES)
def test_classical_errors_count_levels_that_are_not_explicit(loss, monkeypatch):
    monkeypatch.setattr(solve, "_MAX_EXPLICIT_LEVELS", 0)
    assert_same_estimates(*fit_both(make_panel(), loss, ["person", "firm", "year"]))


def test_many_clusters_give_cr1_without_the_nested_levels():
    data = make_panel(9000, 2100, 5)
    _levels, person, counts = np.unique(data["person"], return_inverse=True, return_counts=True)
    columns = np.column_stack([data["x"], data["z"], np.eye(5)[data["firm"]][:, 1:], data["y"]])
    columns -= np.array([np.bincount(person, column) / counts for column in columns.T]).T[person]
    design, outcome = columns[:, :-1], columns[:, -1]
    influences = np.linalg.pinv(design)[0] * (outcome - design @ np.linalg.lstsq(design, outcome)[0])
    correction = len(counts) / (len(counts) - 1) * 8999 / (9000 - 2 - 5)
    expected = np.sqrt(correction * np.sum(np.bincount(person, influences) ** 2))
    fit = sy.fit({**data, "copy": person}, MODEL, cluster="copy")
    assert fit.stderr["x"] == pytest.approx(expected, rel=1e-8)


def test_disconnected_components_reduce_the_rank_and_refuse_predictions():
    data = make_panel()
    data["firm"] = data["firm"] + 10 * (data["person"] % 2)
    fit = sy.fit(data, MODEL)
    assert (fit.absorbed.component_count, fit.absorbed.rank, fit.uncertainty.dof) == (2, 15 + 12 - 2, 600 - 27)
    with pytest.raises(sy.InputError, match="connect its person with its firm"):
        fit.predict({"x": [0], "z": [0], "person": [0], "firm": [10]})
    with pytest.raises(sy.InputError, match="category 99 in person"):
        fit.predict({"x": [0], "z": [0], "person": [99], "firm": [0]})


@pytest.mark.parametrize("loss", ["poisson", "log"])
def test_separated_levels_are_named_and_have_infinite_effects(loss):
    data, outcome = make_panel(), OUTCOMES[loss]
    is_separated = (data["person"] == 3) | (data["year"] == 0)
    data[outcome][is_separated] = 0
    model, objective = f"{outcome} ~ x + z | person + firm + year", sy.Objective(loss, aggregate="sum")
    fit = sy.fit(data, model, objective)
    explicit = fit_both(select_rows(data, ~is_separated), loss, ["person", "firm", "year"], objective)[1]
    assert_same_estimates(fit, explicit, "not_attained")
    assert (fit.runaway, fit.answered) == (["person[3]", "year[0]"], True)
    assert not sy.verify(fit._replace(status="optimal"), data).ok
    assert "person[3], year[0]" in str(fit)
    assert fit.effects.filter(pl.col("effect") == -np.inf)["level"].to_list() == ["3", "0"]
    assert not fit.predict(data)[is_separated].any()
    assert sy.verify(fit, data).ok


def test_a_zero_count_that_alone_joins_two_components_is_separated():
    data = make_panel()
    data["firm"] = data["firm"] + 10 * (data["person"] % 2)
    data["person"][0], data["firm"][0], data["count"][0] = 0, 10, 0
    fit = sy.fit(data, "count ~ x | person + firm", "poisson")
    assert (fit.status, fit.absorbed.separated_count) == ("not_attained", 1)


def test_separation_by_a_regressor_is_not_optimal():
    data = make_panel()
    data["x"] = (data["count"] == 0) * 1.0
    assert sy.fit(data, "count ~ x + z | person + firm", "poisson").status == "unproved"


def test_separation_by_three_categories_together_is_not_optimal():
    # Along a[0] − b[0] − c[0], the only rows that move are those of a = b = c = 0, which have no counts.
    a, b, c = np.repeat([[0, 0, 1], [0, 1, 0], [1, 1, 1], [0, 0, 0]], 3, axis=0).T
    data = {"a": a, "b": b, "c": c, "y": [1, 2, 3, 2, 5, 1, 4, 4, 2, 0, 0, 0]}
    assert sy.fit(data, "y ~ C(a) + C(b) + C(c)", "poisson").status == "not_attained"
    assert sy.fit(data, "y ~ 1 | a + b + c", "poisson").status != "optimal"


def test_verify_rejects_a_minimum_at_which_the_slopes_underflow():
    data = {"g": list("aabb"), "y": [1, 1, 0, 0]}
    fit = sy.fit(data, "y ~ 1 | g", "poisson")
    category = fit.absorbed.categories[0]._replace(effects=[0.0, -800.0], directions=None)
    edited = fit.absorbed._replace(categories=[category], separated_count=0)
    assert not sy.verify(fit._replace(status="optimal", value=0.0, gap=0.0, absorbed=edited), data).ok


def test_verify_rejects_a_lower_bound_that_rounding_in_large_effects_would_allow():
    data = make_panel()
    fit = sy.fit(data, MODEL)
    value = fit.value * (1 + 2e-14)
    for shift in np.linspace(1e3, 3e3, 8):
        pairs = zip(fit.absorbed.categories, [shift, -shift], strict=True)
        categories = [category._replace(effects=list(category.effects + offset)) for category, offset in pairs]
        edited = fit.absorbed._replace(categories=categories)
        assert not sy.verify(fit._replace(value=value, lower_bound=value, gap=0.0, absorbed=edited), data).ok


@pytest.mark.parametrize("case", ["integer timestamps", "outlier"])
def test_variation_within_levels_is_not_hidden_by_a_norm(case):
    data = make_panel()
    data["x"] = np.round(data["x"]) * (data["person"] > 0)
    shifts = 1.7e15 + 1e6 * data["person"] if case == "integer timestamps" else 1e17 * (data["person"] == 0)
    fit, expected = sy.fit({**data, "x": data["x"] + shifts}, MODEL), sy.fit(data, MODEL)
    assert not fit.dependent
    assert fit.status == "unproved" or fit.lower_bound <= expected.value


@pytest.mark.parametrize("seed", range(6))
def test_an_outlier_in_the_second_category_does_not_make_a_regressor_dependent(seed):
    data = make_panel(seed=seed)
    assert not sy.fit({**data, "x": np.where(data["firm"] == 0, 1e18, data["x"])}, MODEL).dependent


@pytest.mark.parametrize("seed", range(4))
def test_bound_covers_the_rounding_of_a_derived_column(seed):
    data = make_panel(seed=seed)
    data["t"] = 1.7e9 + np.random.default_rng(seed).integers(10**6, size=600)
    data["wave"] = np.sin(data["t"].astype(np.longdouble) / 600).astype(float)
    data["y"] += 3 * data["wave"]
    fit = sy.fit(data, "y ~ sin(t/600) | person + firm")
    assert fit.status == "optimal"
    assert fit.lower_bound <= sy.fit(data, "y ~ wave + C(person) + C(firm)").value


def make_trade_flows(country_count, year_count, share, seed):
    rng = np.random.default_rng(seed)
    cells = np.indices((country_count, country_count, year_count)).reshape(3, -1)
    exporter, importer, year = cells[:, rng.random(cells.shape[1]) < share]
    data = make_panel(len(year), seed=seed)
    pair = exporter * country_count + importer
    return data | {"a": exporter * year_count + year, "b": importer * year_count + year, "c": pair}


@pytest.mark.parametrize(("loss", "options"), [("squared", {}), ("poisson", {"cluster": "c"})])
def test_gravity_model_matches_explicit_indicators(loss, options):
    data = make_trade_flows(4, 5, 0.9, 0)
    fit, explicit = fit_both(data, loss, "abc", **options)
    assert_same_estimates(fit, explicit)
    assert fit.absorbed.rank == 2 * 4 * 5 + 16 - (2 * 4 + 5 - 1)
    assert sy.verify(fit, select_rows(data, slice(None, None, -1))).ok


@pytest.mark.parametrize("seed", range(4))
def test_rank_and_estimability_of_sparse_categories_match_dense_algebra(seed):
    data, rng = make_panel(150, seed=seed), np.random.default_rng(seed)
    data |= {name: np.unique(rng.integers(50, size=150), return_inverse=True)[1] for name in "abcd"[: 3 + seed % 2]}
    names = [name for name in "abcd" if name in data]
    data = select_rows(data, np.arange(300) % 150) | {"y": rng.standard_normal(300)}
    fit = sy.fit(data, "y ~ 1 | " + " + ".join(names))
    indicators = np.hstack([np.eye(50)[data[name]] for name in names])
    rank = np.linalg.matrix_rank(indicators)
    assert (fit.status, fit.absorbed.rank) == ("optimal", rank)
    assert fit.predict(data) == pytest.approx(indicators @ np.linalg.lstsq(indicators, data["y"])[0], abs=1e-8)
    for levels in rng.integers(30, size=(5, len(names))):
        row = {name: [level] for name, level in zip(names, levels, strict=True)}
        if np.linalg.matrix_rank(np.vstack([indicators, np.eye(50)[levels].ravel()])) == rank:
            fit.predict(row)
        else:
            with pytest.raises(sy.InputError, match="undetermined"):
                fit.predict(row)


def test_three_large_categories_match_the_closed_form_of_a_balanced_panel():
    def remove_effects(values):
        values = values.reshape(48, 48, 3)
        for axis in range(3):
            values = values - values.mean(axis=axis, keepdims=True)
        return values.ravel()

    data = make_trade_flows(48, 3, 1, 0)
    x, y = remove_effects(data["x"]), remove_effects(data["y"])
    fit = sy.fit(data, "y ~ x | a + b + c")
    slope, dof = x @ y / (x @ x), 47 * 47 * 2 - 1
    assert (fit.status, fit.uncertainty.dof, fit.params["x"]) == ("optimal", dof, pytest.approx(slope))
    assert fit.stderr["x"] == pytest.approx(np.linalg.norm(y - slope * x) / np.sqrt(dof * x @ x))


def test_a_basis_beyond_the_limits_gives_the_estimate_without_a_proof(monkeypatch):
    data = make_panel() | dict(zip("abc", np.random.default_rng(0).integers(100, size=(3, 600)), strict=True))
    expected = sy.fit(data, "y ~ x | a + b + c")
    monkeypatch.setattr(level_basis, "_MAX_EXPANSION_VALUES", 0)
    fit = sy.fit(data, "y ~ x | a + b + c")
    assert (expected.status, fit.status, fit.absorbed.rank) == ("optimal", "unproved", expected.absorbed.rank)
    assert fit.params == pytest.approx(expected.params)
    assert "too few records" in str(fit)


@pytest.mark.parametrize("loss", OUTCOMES)
def test_absorbed_regressors_are_named(loss):
    data = make_panel()
    data |= {"age": 0.1 * data["person"] + np.sqrt(data["firm"]) + 1000, "sector": data["firm"] // 2}
    fit = sy.fit(data, f"{OUTCOMES[loss]} ~ x + age + z | person + firm + sector", loss)
    assert_same_estimates(fit, fit_both(data, loss, ["person", "firm"])[1])
    assert (fit.dependent, fit.params["age"], fit.stderr["age"]) == (["age"], 0, None)
    assert "absorb age" in str(fit)
    assert sy.verify(fit, data).ok
    assert len(fit.predict(data)) == 600
    with pytest.raises(sy.InputError, match="undetermined"):
        fit.predict({**data, "age": data["age"] + 1})


def test_a_regressor_with_little_variation_within_levels_is_kept():
    data = make_panel()
    fit = sy.fit({**data, "x": data["person"] + 2.0**-13 * data["x"]}, MODEL)
    assert not fit.dependent
    assert fit.params["x"] * 2.0**-13 == pytest.approx(sy.fit(data, MODEL).params["x"], rel=1e-8)


@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
def test_units_and_origins_do_not_change_the_fit(scale):
    data = make_panel()
    data["x"], data["y"] = np.round(data["x"] * 64), np.round(data["y"] * 64)
    moved = {**data, "x": (data["x"] + 2.0**40) / scale, "y": (data["y"] + 2.0**45) * scale}
    fit, expected = sy.fit(moved, MODEL), sy.fit(data, MODEL)
    assert fit.status == "optimal"
    assert fit.value / scale**2 == pytest.approx(expected.value, rel=1e-12)
    assert fit.params["x"] / scale**2 == pytest.approx(expected.params["x"], rel=1e-10)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_columns_whose_squares_are_out_of_range_are_refused(scale):
    data = make_panel()
    with pytest.raises(sy.InputError, match="Rescale"):
        sy.fit({**data, "x": data["x"] * scale}, MODEL)


def test_an_exact_poisson_fit_is_proved():
    data = make_panel()
    assert sy.fit({**data, "y": data["firm"] + 1}, MODEL, "poisson").status == "optimal"


@pytest.mark.parametrize("noise", [0, 1e-10, 1e-6])
def test_nearly_exact_fits_are_proved(noise):
    data = make_panel()
    data["y"] = 2 * data["x"] + data["person"] + 0.3 * data["firm"] + noise * data["y"]
    fit = sy.fit(data, MODEL)
    assert fit.status == "optimal"
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("loss", OUTCOMES)
@pytest.mark.parametrize("seed", range(4))
def test_bound_is_below_the_minimum_at_perturbed_points(loss, seed):
    data, rng = make_panel(seed=seed, mobility=0.05), np.random.default_rng(seed)
    objective = sy.Objective(loss, weights="w^4", aggregate="sum")
    data["year"], categories = rng.integers(12, size=600), ["person", "firm", "year"][: 2 + seed // 3]
    minimum = fit_both(data, loss, categories, objective)[1].value
    model = f"{OUTCOMES[loss]} ~ x + z | {' + '.join(categories)}"
    specification = read_specification(BoundObjective(data, objective, {}), model)
    problem = build_absorbed_problem(specification, specification.open_dataset())
    if directions := find_recession_directions(problem):
        assert exclude_separated_rows(problem, directions)
    point, basis, _sums, _bound = solve_absorbed(problem)
    for scale in (1e-8, 1e-5, 1e-2):
        moved = type(point)(*(values + scale * rng.standard_normal(len(values)) for values in point))
        bound = bound_absorbed(problem, moved, basis, problem.compute_sums(moved, basis))
        assert bound.lower <= minimum <= bound.total + bound.error
        assert scale > 1e-8 or bound.lower > 0.999 * minimum


@pytest.mark.parametrize("seed", [19, 101, 134, 170, 247, 305, *range(9)])
def test_small_sparse_panels_agree_with_indicators_in_any_row_order(seed):
    rng, loss = np.random.default_rng(seed), list(OUTCOMES)[seed % 3]
    sizes = [int(rng.integers(*limits)) for limits in ((12, 120), (2, 14), (2, 8))]
    data = make_panel(*sizes, seed, rng.choice([0.03, 0.2, 0.6]))
    data["count"] = rng.poisson(np.exp(data["x"] - rng.random()))
    data["w"] = np.exp(rng.standard_normal(sizes[0]) * rng.choice([0, 1, 3]))
    categories = ["person", "firm", "year"][: rng.integers(1, 4)]
    fit, explicit = fit_both(data, loss, categories, sy.Objective(loss, weights="w"))
    if fit.status == "unproved":
        assert explicit.status == "not_attained"
    else:
        assert (fit.status, fit.value) == (explicit.status, pytest.approx(explicit.value, rel=2e-9))
        assert sy.verify(fit, select_rows(data, rng.permutation(sizes[0]))).ok


@pytest.mark.parametrize("loss", OUTCOMES)
@pytest.mark.parametrize("span_seconds", [86_400, 1_000_000])
def test_squared_timestamps_are_proved(loss, span_seconds):
    data = make_panel()
    data["elapsed"] = np.random.default_rng(1).integers(span_seconds, size=600)
    data["t"] = 1.7e9 + data["elapsed"]
    fit = sy.fit(data, f"{OUTCOMES[loss]} ~ x + t + I(t**2) | person + firm", loss)
    expected = sy.fit(data, f"{OUTCOMES[loss]} ~ x + elapsed + I(elapsed**2) + C(person) + C(firm)", loss)
    assert fit.status == expected.status == "optimal"
    assert fit.value == pytest.approx(expected.value, rel=1e-9)
    assert fit.lower_bound <= expected.value
    assert sy.verify(fit, data).ok


def test_saved_score_of_many_levels_reloads_with_its_data(tmp_path):
    data = make_panel(24_000, 8_000)
    score = sy.score(data, "y", sy.fit(data, MODEL))
    score.save(tmp_path / "score.json")
    loaded = sy.load(tmp_path / "score.json", data=data)
    assert loaded.ledger["loss"].to_list() == pytest.approx(score.ledger["loss"].to_list(), abs=1e-12)
    assert sy.score(data, "y", loaded).value == pytest.approx(score.value, rel=1e-12)
    with pytest.raises(sy.InputError, match="damaged"):
        sy.score(data, "y", loaded._replace(predicted=loaded.predicted[:1000]))


def test_verify_rejects_changed_effects():
    data = make_panel()
    fit = sy.fit(data, "count ~ x | person + firm", "poisson")
    first, second = fit.absorbed.categories
    moved = first._replace(effects=[first.effects[0] + 0.01, *first.effects[1:]])
    assert not sy.verify(fit._replace(absorbed=fit.absorbed._replace(categories=[moved, second])), data).ok
    false_separation = [first._replace(directions=[-1] + [0] * 14), second._replace(directions=[0] * 6)]
    changed = fit.absorbed._replace(categories=false_separation, separated_count=1)
    assert not sy.verify(fit._replace(absorbed=changed), data).ok


def test_streamed_files_and_executors_give_the_same_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(absorbed, "_MAX_CACHED_FILE_CELLS", 0)
    data = make_panel()
    for index, part in enumerate(pl.DataFrame(data).sort("person").iter_slices(250)):
        part.write_csv(tmp_path / f"{index}.csv")
    fit = sy.fit(str(tmp_path / "*.csv"), MODEL, cluster="firm")
    assert_same_estimates(fit, sy.fit(data, MODEL, cluster="firm"))
    with ProcessPoolExecutor(1) as executor:
        remote = sy.fit(str(tmp_path / "*.csv"), MODEL, cluster="firm", executor=executor)
        assert (remote.params, remote.stderr) == (fit.params, fit.stderr)


@pytest.mark.parametrize("last_labels", [("7", "-3"), ("7", "07"), ("7", "a")])
def test_blocks_of_integer_levels_are_encoded_like_their_text(last_labels):
    level_lists = [IntegerLevels(np.arange(0, 10_000, 2)), IntegerLevels(np.arange(5000)), last_labels]
    blocks = [Labels(np.arange(len(levels), dtype=np.int32)[::-1], levels) for levels in level_lists]
    encoder = LevelEncoder("g")
    for labels in blocks:
        encoder.add_block(labels)
    category, expected = encoder.build_category(False), [label for block in blocks for label in block.to_strings()]
    assert [category.levels[code] for code in category.codes] == expected
    assert len(category.levels) == len(set(expected))
    index = LevelIndex(category.levels)
    assert np.concatenate([index.encode(labels) for labels in blocks]).tolist() == category.codes.tolist()
    assert index.encode(Labels(np.array([0, 1, -1]), ("10001", "-9"))).tolist() == [-1, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "terms"),
    [*product(OUTCOMES, ["1 | person", "x + z + offset(w) | person + firm"]), ("poisson", "x | person + firm + year")],
)
def test_compiled_kernels_match_numpy(loss, terms, monkeypatch):
    data, model = make_panel(), f"{OUTCOMES[loss]} ~ {terms}"
    data[OUTCOMES[loss]][data["person"] == 3] = 0
    objective = sy.Objective(loss, weights="w" if "offset" in terms else None)
    expected = sy.fit(data, model, objective)
    monkeypatch.setattr(absorbed, "_MIN_JIT_ROWS", 0)
    fit = sy.fit(data, model, objective)
    assert fit.status == expected.status == ("optimal" if loss == "squared" else "not_attained")
    assert fit.value == pytest.approx(expected.value, rel=1e-10)
    assert fit.params == pytest.approx(expected.params, rel=1e-6)
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("column", ["x", "firm", "w"])
def test_a_deferred_digest_validates_and_identifies_the_same_rows(column, monkeypatch):
    data, objective = make_panel(), sy.Objective(weights="w")
    data[column] = np.where(np.arange(600) == 41, np.nan, data[column])
    expected = sy.fit(data, MODEL, objective, missing="drop")
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    fit = sy.fit(data, MODEL, objective, missing="drop")
    assert (fit.n, fit.fingerprint) == (599, expected.fingerprint)
    assert fit.value == pytest.approx(expected.value, rel=1e-10)
    assert sy.verify(fit, data).ok
    with pytest.raises(sy.InputError, match=f"Column {column} has a missing or infinite value in row 42"):
        sy.fit(data, MODEL, objective)


@pytest.mark.parametrize("weight_spread", [0, 3])
def test_a_long_chain_of_levels_matches_its_differences(weight_spread):
    # Two records of each person at each of two firms: the cells form a path, so they can have any means.
    rng, cell = np.random.default_rng(0), np.arange(6000) // 2
    x, y = rng.standard_normal((2, 6000))
    cell_weights = np.exp(weight_spread * rng.standard_normal(3000))
    data = {"x": x, "y": y, "person": cell // 2, "firm": (cell + 1) // 2, "w": cell_weights[cell]}
    fit = sy.fit(data, "y ~ x | person + firm", sy.Objective(weights="w"))
    x_differences, y_differences = x[::2] - x[1::2], y[::2] - y[1::2]
    expected = cell_weights @ (x_differences * y_differences) / (cell_weights @ x_differences**2)
    assert (fit.status, fit.absorbed.rank) == ("optimal", 3000)
    assert fit.params["x"] == pytest.approx(expected, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("effect_scale", [0, 3, 1e3, 1e6])
@pytest.mark.parametrize(
    "terms", ["x + z | person + firm", "x | person + firm + year", "x*z + I(x^2) + I(z^2) | person"]
)
def test_derived_sums_match_a_pass_within_their_error(terms, effect_scale, monkeypatch):
    data, comparisons = make_panel(), []
    data["y"] = data["y"] + effect_scale * np.sin(data["person"])

    def compare_with_pass(problem, first_sums, point, basis):
        comparisons.append((derive_sums(problem, first_sums, point, basis), problem.compute_sums(point, basis)))
        return comparisons[-1][0]

    monkeypatch.setattr(absorbed, "_MIN_JIT_ROWS", 0)
    monkeypatch.setattr("steelyard.solvers.absorbed.newton.derive_sums", compare_with_pass)
    fit = sy.fit(data, f"y ~ {terms}", sy.Objective(weights="w"))
    assert sy.verify(fit, select_rows(data, slice(None, None, -1))).ok
    ((derived, expected),) = comparisons
    assert (derived is None) == (effect_scale > 3)
    if derived is not None:
        norms = np.sqrt(expected.gram.diagonal())
        assert (np.abs(derived.gram - expected.gram) <= derived.cancellation_error * np.outer(norms, norms)).all()
        assert derived.level_sums == pytest.approx(expected.level_sums, abs=1e-11)


def test_a_model_may_have_no_regressor(tmp_path):
    fit = sy.fit({"y": [1, 3, 10, 20], "g": ["a", "a", "b", "b"]}, "y ~ 1 | g")
    assert (fit.status, fit.params) == ("optimal", {})
    assert fit.effects["effect"].to_list() == pytest.approx([2, 15])
    fit.save(tmp_path / "fit.json")
    assert str(sy.load(tmp_path / "fit.json")) == str(fit)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"objective": "absolute"}, "loss=absolute"),
        (MODEL, {"subject_to": "x >= 0"}, "subject_to"),
        (MODEL, {"objective": sy.Objective(sigma="w"), "sigma_x": "1"}, "sigma_x"),
        (MODEL, {"exact": True}, "exact=True"),
        (MODEL, {"objective": sy.Objective(penalty="lasso(1)")}, "penalty"),
        ("year ~ x | firm", {"objective": "log"}, "two-class"),
        ("y ~ x | person | firm", {}, "one bar"),
        ("y ~ x | person:log(firm)", {}, "not a column, or an interaction"),
        ("y ~ (1 | firm)", {}, "Random effects"),
    ],
)
def test_unsupported_models_are_refused(model, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.fit(make_panel(), model, **options)


def test_a_category_with_too_many_levels_is_told_to_absorb_or_penalise():
    with pytest.raises(sy.InputError, match=r"y ~ x \| g, add a penalty"):
        sy.fit({"g": np.arange(2001), "y": np.ones(2001)}, "y ~ C(g)")


def test_too_many_regressors_for_the_levels_are_refused(monkeypatch):
    monkeypatch.setattr(absorbed, "MAX_LEVEL_VALUES", 41)
    with pytest.raises(sy.InputError, match="With 21 absorbed levels, the limit is 1"):
        sy.fit(make_panel(), MODEL)


def test_parameter_candidates_cannot_have_absorbed_categories():
    with pytest.raises(sy.InputError, match="model="):
        sy.compare(make_panel(), "y", {"a": {"x": 1, "z": 2}}, model=MODEL)


def add_joined_labels(data, *interactions):
    """Return a frame that has a column for each interaction, named without its colons."""
    return pl.DataFrame(data).with_columns(
        pl.concat_str(name.split(":"), separator=", ").alias(name.replace(":", "")) for name in interactions
    )


@pytest.mark.parametrize("categories", [["firm:year", "person"], ["person:year", "firm:year", "person:firm"]])
@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_interaction_matches_explicit_indicators_of_joined_labels(loss, categories, tmp_path):
    data = make_panel(person_count=5, firm_count=3, mobility=1)
    left, joined = f"{OUTCOMES[loss]} ~ x + z", add_joined_labels(data, *categories)
    fit = sy.fit(data, f"{left} | {' + '.join(categories)}", loss, cluster="person")
    plain, explicit = (
        sy.fit(joined, left + terms.replace(":", ""), loss, cluster="person")
        for terms in (" | " + " + ".join(categories), "".join(f" + C({name})" for name in categories))
    )
    assert_same_estimates(fit, explicit)
    assert fit.effects["category"].unique(maintain_order=True).to_list() == categories
    assert fit.effects["level"].to_list() == plain.effects["level"].to_list()
    effects = {(category, level): effect for category, level, effect, _component in fit.effects.rows()}
    eta = sum(np.array([effects[name, level] for level in joined[name.replace(":", "")]]) for name in categories)
    eta += fit.params["x"] * data["x"] + fit.params["z"] * data["z"]
    assert (eta if loss == "squared" else np.exp(eta)) == pytest.approx(explicit.predict(joined), abs=1e-6)
    fit.save(tmp_path / "fit.json")
    loaded = sy.load(tmp_path / "fit.json", data)
    assert loaded.predict(data) == pytest.approx(explicit.predict(joined), abs=1e-6)
    assert loaded.ledger["predicted"].to_numpy() == pytest.approx(fit.predict(data))
    assert sy.verify(loaded, select_rows(data, slice(None, None, -1))).ok
    with pytest.raises(sy.InputError, match=r"in \w+:year, which the fit never saw.* knows: \(\d, \d\), "):
        loaded.predict(data | {"year": np.full(600, 9)})


def test_interaction_works_in_other_calls(tmp_path):
    data, model = add_joined_labels(make_panel(firm_count=3, mobility=1), "firm:year"), "y ~ x | firm:year"

    def compute_values(model):
        fit, fits = sy.fit(data, model), sy.fit(data, model, by="person < 8")
        sy.score(data, "y", fit).save(tmp_path / "score.json")
        assert sy.verify(fits, data).ok
        return [
            *fits.predict(data)[:3],
            sy.load(tmp_path / "score.json", data).ledger["loss"].sum(),
            sy.compare(data, "y", {"fit": fit, "x": "x"}, by=["firm", "w"]).ranking[0].value,
            sy.compare_nested(fit, sy.fit(data, model.replace("x", "x + z"))).statistic,
            sy.risk(data, "y", [sy.fit(data, model, where="person < 8")]).candidates[0].estimate,
            sy.risk(data, "y", [fit], cluster="person").candidates[0].estimate,
            sy.risk(data, "flag", [model.replace("y ~", "flag ~")], "brier", cluster="person").candidates[0].estimate,
            sy.simulate(data, "y", model, sizes=[300], repeats=2, fits=1).risk,
        ]

    assert compute_values(model) == pytest.approx(compute_values(model.replace(":", "")))


def test_interaction_is_distinct_from_a_column_of_the_same_name_and_is_omitted_by_dot():
    panel = make_panel()
    data = {name: panel[name] for name in ("y", "x", "firm", "year")} | {"firm:year": panel["z"]}
    fit = sy.fit(data, "y ~ . | C(firm):year + year:firm")
    assert (len(fit.params), len(fit.model.absorbed)) == (2, 1)
    assert fit.value == pytest.approx(sy.fit(panel, "y ~ x + z + C(firm)*C(year)").value)
    assert sy.verify(fit, data).ok


def test_interaction_works_from_the_command_line(cli, tmp_path):
    pl.DataFrame(data := make_panel()).write_csv(path := tmp_path / "panel.csv")
    model, saved = "y ~ x | firm:year + person", tmp_path / "fit.json"
    assert cli("fit", path, model, "--save", saved, "--report", tmp_path / "fit.html").returncode == 0
    assert cli("verify", saved, path).returncode == 0
    assert cli("predict", saved, path, "--output", tmp_path / "out.csv").returncode == 0
    assert pl.read_csv(tmp_path / "out.csv")["predicted"].to_numpy() == pytest.approx(sy.fit(data, model).predict(data))


def test_absorbed_regressor_does_not_weaken_the_bound_with_many_categories():
    """Its working column is rounding error, so its sums by level are large relative to its norm."""
    rng = np.random.default_rng(5)
    codes, (x, y) = rng.integers(200, size=(4, 1_200)), rng.normal(size=(2, 1_200))
    data = dict(zip("abcd", codes, strict=True)) | {"x": x, "y": y, "z": (codes % 19).sum(axis=0)}
    fit, expected = (sy.fit(data, f"y ~ {terms} | a + b + c + d") for terms in ("x + z", "x"))
    assert (fit.status, fit.dependent) == ("optimal", ["z"])
    assert fit.value == pytest.approx(expected.value, rel=1e-9)
    assert sy.verify(fit, select_rows(data, rng.permutation(1_200))).ok


@pytest.mark.parametrize(("outlier", "difference"), [(2.0**10, 2.0**-40), (2.0**30, 2.0**-38)])
@pytest.mark.parametrize(("terms", "penalty"), [("| person + firm", None), ("", "ridge(0.1, on=w)")])
def test_outlier_does_not_hide_a_small_difference_between_regressors(outlier, difference, terms, penalty):
    """x and x + difference·z span the same space as x and z, exactly, and differ by thousands of units of rounding."""
    data, rng = make_panel(), np.random.default_rng(0)
    x, z = 1 + rng.integers(64, size=600) / 64, rng.integers(-1, 2, 600).astype(float)
    x[0], z[0] = outlier, 0
    data |= {"x": x, "z": z, "y": data["y"] + z}
    model, objective = f"y ~ x + z + w {terms}", sy.Objective(penalty=penalty)
    fit = sy.fit(data | {"z": x + difference * z}, model, objective)
    assert fit.dependent == []
    assert fit.status == "unproved" or fit.lower_bound <= sy.fit(data, model, objective).value


@pytest.mark.parametrize("seed", [6, 7, 19, 30, 54, 57])
def test_proof_with_very_unequal_weights_holds_in_any_row_order(seed):
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, 110))
    data = {name: rng.integers(count, size=110).astype(str) for name, count in {"a": 24, "b": 14, "c": 8}.items()}
    data |= {"x": x, "y": x + noise, "w": np.where(rng.random(110) < 0.4, 1e12, 1)}
    fit = sy.fit(data, "y ~ x | a + b + c", sy.Objective(weights="w"))
    assert fit.status == "optimal"
    assert fit.value == pytest.approx(sy.fit(data, "y ~ x + a + b + c", sy.Objective(weights="w")).value, rel=1e-8)
    for order in (rng.permutation(110) for _shuffle in range(3)):
        assert sy.verify(fit, {name: values[order] for name, values in data.items()}).failures == []


def make_integer_panel():
    rng = np.random.default_rng(0)
    x, noise = 1.0 * rng.integers(-9, 10, (2, 40))
    return {"x": x, "y": x + noise, "g": list("abcd") * 10, "t": rng.integers(3, size=40).astype(str)}


def test_slopes_by_level_do_not_depend_on_the_origin():
    data = make_integer_panel()
    fit, expected = sy.fit(data | {"x": data["x"] + 2.0**45}, "y ~ g:x | g + t"), sy.fit(data, "y ~ g:x + g + t")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))


@pytest.mark.parametrize(("x_scale", "copy_scale"), [(2.0**-3, 2.0**21), (2.0**-273, 2.0**31)])
def test_dependence_between_regressors_does_not_depend_on_their_units(x_scale, copy_scale):
    data = make_integer_panel()
    scaled = data | {"x": data["x"] * x_scale, "c": (3 * data["x"] + 1) * copy_scale}
    fit, expected = sy.fit(scaled, "y ~ x + c | g + t"), sy.fit(data, "y ~ x + g + t")
    assert (fit.status, fit.dependent, fit.value) == ("optimal", ["x", "c"], pytest.approx(expected.value, rel=1e-9))
    assert sy.verify(fit, {name: column[::-1] for name, column in scaled.items()}).ok


def test_steps_along_an_unresolved_column_do_not_diverge():
    rng = np.random.default_rng(18)
    x, noise = 1.0 * rng.integers(-30, 30, (2, 40))
    offsets = np.tile(rng.integers(2**45, size=4), 10)
    data = {"x": x, "c": 3 * x + offsets, "y": x + noise, "g": list("abcd") * 10, "w": rng.uniform(1, 2, 40)}
    fit, expected = (sy.fit(data, model, sy.Objective(weights="w")) for model in ("y ~ x + c | g", "y ~ x + g"))
    assert fit.value == pytest.approx(expected.value, rel=1e-6)
