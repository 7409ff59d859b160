"""Wide ridge and elastic-net paths, which are solved by a system of one equation per row."""

import numpy as np
import pytest
from sklearn import linear_model

import steelyard as sy
from steelyard.design import segments
from steelyard.estimation.penalized import solve
from steelyard.solvers.penalized import active_set, woodbury, working_set


def make_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(21, 400)) + rng.uniform(-2, 2, 400)
    return {"X": x, "y": rng.normal(x[:, :8].sum(axis=1)), "w": rng.uniform(0.2, 3, 21)}


@pytest.mark.parametrize(
    ("l1_ratio", "has_intercept", "is_positive"), [(0, True, False), (0.01, True, False), (0.01, False, True)]
)
def test_wide_path_matches_coordinate_descent(l1_ratio, has_intercept, is_positive, monkeypatch):
    """The iterations that would hide an inexact solve are disabled. The rows are in three batches."""
    monkeypatch.setattr(active_set._Face, "search_projection", None)
    monkeypatch.setattr(working_set, "run_proximal_newton", None)
    monkeypatch.setattr(segments, "_MAX_BATCH_CELLS", 3000)
    data, strengths = make_data(), [10, 8, 5, 3]
    penalty = f"elastic_net(l1={l1_ratio}, scale=none)" if l1_ratio else "ridge(scale=none)"
    model, constraints = "y ~ X" if has_intercept else "y ~ X - 1", ["X >= 0"] * is_positive
    path = sy.fit_path(data, model, sy.Objective(weights="w", penalty=penalty), strengths, subject_to=constraints)
    assert set(path.statuses) == {"optimal"}
    for strength, value in zip(strengths, path.values, strict=True):
        l1, l2 = strength * l1_ratio, strength * (1 - l1_ratio)
        peer = linear_model.ElasticNet(l1 / 2 + l2, l1_ratio=max(l1 / 2 / (l1 / 2 + l2), 1e-12), tol=1e-10)
        peer.set_params(fit_intercept=has_intercept, positive=is_positive, max_iter=10_000)
        slopes = peer.fit(data["X"], data["y"], data["w"]).coef_
        loss = np.average((data["y"] - peer.predict(data["X"])) ** 2, weights=data["w"])
        assert value == pytest.approx(loss + l1 * np.abs(slopes).sum() + l2 * slopes @ slopes, rel=1e-8)


@pytest.mark.parametrize("has_intercept", [True, False])
def test_ridge_path_takes_one_step_per_strength_with_one_factorization(has_intercept, monkeypatch):
    """The 19 strengths form batches of 10 and 9. The expected slopes solve the normal equations."""
    solve_systems, eigenvectors, step_counts = woodbury.RowGram.solve_systems, [], []

    def record_solve(gram, factors, right_sides):
        solutions = solve_systems(gram, factors, right_sides)
        eigenvectors.append(gram._eigenpairs[1])
        step_counts.append(len(factors))
        return solutions

    monkeypatch.setattr(woodbury.RowGram, "solve_systems", record_solve)
    monkeypatch.setattr(solve, "_MAX_UNBATCHED_CELLS", 0)
    monkeypatch.setattr(segments, "_MAX_BATCH_CELLS", 3000)
    data, strengths = make_data(), np.geomspace(100, 0.1, 19).tolist()
    model = "y ~ X" if has_intercept else "y ~ X - 1"
    path = sy.fit_path(data, model, sy.Objective(weights="w", penalty="ridge(scale=none)"), strengths)
    assert (set(path.statuses), step_counts) == ({"optimal"}, [10, 9])
    assert eigenvectors[0] is eigenvectors[-1]
    weights = data["w"] / data["w"].sum()
    x, y = (data[name] - has_intercept * weights @ data[name] for name in "Xy")
    for strength, value in zip(strengths, path.values, strict=True):
        slopes = np.linalg.solve(x.T * weights @ x + strength * np.eye(400), weights * y @ x)
        assert value == pytest.approx(weights @ (y - x @ slopes) ** 2 + strength * slopes @ slopes, rel=1e-9)


def test_ill_conditioned_ridge_path_is_proved():
    """Columns span six orders of magnitude, so one step leaves a gap at the weak strengths."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(200, 4000)) + 3 * rng.normal(size=(200, 1)) + 5 * rng.normal(size=4000)
    x *= 10 ** rng.uniform(-3, 3, 4000)
    data = {"X": x, "y": rng.normal(size=200) + x[:, 0] / x[:, 0].std()}
    path = sy.fit_path(data, "y ~ X", sy.Objective(penalty="ridge(scale=none)"), 30)
    left, singular_values, _right = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    shrinkages = 1 / (1 + singular_values**2 / (200 * np.array(path.strengths)[:, None]))
    assert set(path.statuses) == {"optimal"}
    assert path.values == pytest.approx(shrinkages @ ((data["y"] - data["y"].mean()) @ left) ** 2 / 200, rel=1e-8)
