"""Paths of strengths, cross-validated strengths, and passes over files and executors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn import linear_model

import steelyard as sy
from steelyard.estimation.penalized import path as path_module
from steelyard.estimation.penalized import tuning


def make_data(row_count=40, width=6):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, width))
    y = x[:, 0] - x[:, 1] + rng.normal(size=row_count)
    return {"X": x, "y": y, "hit": 1 * (y > 0), "w": rng.integers(1, 4, row_count), "t": np.arange(row_count) // 5}


@pytest.mark.parametrize("width", [6, 150, 600])
def test_lasso_path_matches_sklearn(width):
    data = make_data(200 if width == 150 else 40, width)
    path = sy.fit_path(data, "y ~ X - 1", sy.Objective(penalty="lasso(scale=none)"), strengths=12)
    strengths = np.array(path.strengths)
    expected = linear_model.lasso_path(data["X"], data["y"], alphas=strengths / 2, tol=1e-12, max_iter=10**6)[1].T
    losses = ((data["y"] - expected @ data["X"].T) ** 2).mean(axis=1)
    assert set(path.statuses) == {"optimal"}
    assert path.values == pytest.approx(losses + strengths * np.abs(expected).sum(axis=1), rel=1e-9)
    assert path.nonzero_counts[0] == 0 < path.nonzero_counts[1]


@pytest.mark.parametrize(
    ("outcome", "loss", "penalty"),
    [("hit", "log", "lasso"), ("y", "huber(1)", "ridge"), ("y", "absolute", "elastic_net(l1=0.5)")],
)
def test_saved_path_gives_verified_fits(outcome, loss, penalty, tmp_path):
    data, model = make_data(), f"{outcome} ~ X"
    data["X"][:, 0] += 1e6
    path = sy.fit_path(data, model, sy.Objective(loss, penalty=penalty), [0.01, 0.1, 0.03], subject_to="X[1] >= -0.2")
    path.save(tmp_path / "path.json")
    for index in range(3):
        fit = sy.load(tmp_path / "path.json").get_fit(index)
        single = sy.fit(data, model, sy.Objective(loss, penalty=fit.objective.penalty), subject_to="X[1] >= -0.2")
        assert (fit.strength, fit.params) == (path.strengths[index], path.get_fit(index).params)
        assert path.values[index] == fit.value == pytest.approx(single.value, rel=1e-9)
        assert sy.verify(fit, data).ok


def compute_held_out_losses(data, strength, splits, weights):
    total = weight = 0.0
    for is_training, is_held_out in splits:
        x = data["X"][is_training]
        scales = np.sqrt(np.cov(x.T, aweights=weights[is_training], bias=True).diagonal())
        model = linear_model.Lasso(strength / 2, tol=1e-12).fit(
            x / scales, data["y"][is_training], weights[is_training]
        )
        total += weights[is_held_out] @ (data["y"] - model.predict(data["X"] / scales))[is_held_out] ** 2
        weight += weights[is_held_out].sum()
    return total / weight


@pytest.mark.parametrize("option", ["cluster", "time"])
def test_cross_validation_honours_weights_and_dependence(option):
    """With as many folds as clusters, each is held out once. In time, each of the later half is."""
    data = make_data()
    fit = sy.fit(data, "y ~ X", sy.Objective(weights="w", penalty="lasso(cv)"), **{option: "t"})
    t, path = data["t"], fit.path
    splits = [(t != k, t == k) for k in range(8)] if option == "cluster" else [(t < k, t == k) for k in range(4, 8)]
    for index in (0, path.best_index, 60):
        expected = compute_held_out_losses(data, path.strengths[index], splits, data["w"])
        assert path.held_out[index] == pytest.approx(expected, rel=1e-6)
    assert fit.strength == path.strengths[np.argmin(path.held_out)]
    assert sy.verify(fit, data).ok
    assert not sy.verify(fit._replace(strength=2 * fit.strength), data).ok


@pytest.mark.parametrize(
    ("options", "case"),
    [({}, "missing"), ({"time": "t"}, "missing"), ({"cluster": "g", "time": "t"}, "missing"), ({}, "precise")],
)
def test_cross_products_of_folds_give_the_losses_of_the_records(options, case, monkeypatch):
    """In the precise case a free column explains all but 1e-14 of the variance, so the products would cancel."""
    data = make_data(240, 3)
    data |= {"g": np.arange(240) % 7, "z": 1e7 * np.sin(np.arange(240)) + 1e10, "w": data["w"] - 1}
    data["y"] = data["y"] + (data["z"] if case == "precise" else np.where(np.arange(240) % 50, 1e5, np.nan))
    objective, paths = sy.Objective(weights="w", penalty="lasso(cv, on=X)"), []
    for min_rows in (1, 1_000):
        monkeypatch.setattr(tuning, "_MIN_PART_ROWS", min_rows)
        paths.append(sy.fit_path(data, "y ~ X + z", objective, 8, folds=3, missing="drop", **options))
    assert paths[0].held_out == pytest.approx(paths[1].held_out, rel=1e-6 if case == "precise" else 1e-9)


def test_tuned_strength_is_invariant_to_aggregate_units_and_row_order():
    data = make_data()
    fit = sy.fit(data, "y ~ X", sy.Objective(penalty="ridge(cv)"), folds=3)
    moved = {"X": data["X"][::-1] * 1000, "y": data["y"][::-1] * 8}
    other = sy.fit(moved, "y ~ X", sy.Objective(aggregate="sum", penalty="ridge(cv)"), folds=3)
    assert other.strength == pytest.approx(40 * fit.strength)
    assert {"path", "held_out"} <= set(fit.plot())


@pytest.mark.parametrize("is_fitted", [False, True])
def test_risk_repeats_tuning_in_each_fold(is_fitted, monkeypatch):
    data, objective, calls = make_data(), sy.Objective(penalty="lasso(cv)"), []
    monkeypatch.setattr(path_module, "DEFAULT_STRENGTH_COUNT", 5)
    candidate = sy.fit(data, "y ~ X", objective) if is_fitted else "y ~ X"
    cross_validate = path_module.cross_validate_strengths

    def record_call(specification, dataset, *arguments):
        calls.append((dataset.counts.positive_count, specification.cluster))
        return cross_validate(specification, dataset, *arguments)

    monkeypatch.setattr(path_module, "cross_validate_strengths", record_call)
    sy.risk(data, "y", {"tuned": candidate}, objective, cluster="t", folds=4)
    assert calls.count((30, "t")) == 4


@pytest.mark.parametrize("loss", ["squared", "log", "absolute"])
def test_file_and_executor_match_memory(loss, tmp_path):
    data, outcome = make_data(600, 2), "hit" if loss == "log" else "y"
    frame = pl.DataFrame({outcome: data[outcome], "x": data["X"][:, 0], "g": (np.arange(600) % 70).astype(str)})
    for index, part in enumerate(frame.iter_slices(300)):
        part.write_parquet(tmp_path / f"{index}.parquet")
    model, objective = f"{outcome} ~ x + g", sy.Objective(loss, penalty="ridge(0.01, on=g) + lasso(0.01, on=x)")
    expected = sy.fit(frame, model, objective)
    with ThreadPoolExecutor(1) as executor:
        fit = sy.fit(tmp_path / "*.parquet", model, objective, executor=None if loss == "absolute" else executor)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["tall", "wide", "sparse"])
def test_compiled_path_is_verified(storage):
    data = make_data(*{"tall": (15_000, 80), "wide": (150, 8000), "sparse": (30_000, 100)}[storage])
    if storage == "sparse":
        data["X"] = sparse.csc_array(data["X"] * (np.abs(data["X"]) > 0.8))
    for model, loss in (("y ~ X", "squared"), ("hit ~ X", "log")):
        path = sy.fit_path(data, model, sy.Objective(loss, penalty="lasso"), np.geomspace(0.3, 0.01, 8))
        assert set(path.statuses) == {"optimal"}
        assert sy.verify(path.get_fit(-1), data).ok


@pytest.mark.parametrize("strengths", [0, [], [0], [-1.0], [float("nan")], "many", 1001])
def test_invalid_strengths_are_refused(strengths):
    with pytest.raises(sy.InputError, match="strengths"):
        sy.fit_path(make_data(), "y ~ X", strengths=strengths)
