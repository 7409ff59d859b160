"""Smooth fits with too few rows per parameter for a sample. The oracle is Newton's method in NumPy."""

import numpy as np
import pytest
from scipy.special import expit

import steelyard as sy
from steelyard.certificates import smooth as certificate
from steelyard.design.rows import ImplicitDesign
from steelyard.estimation import smooth

ROW_COUNT, COLUMN_COUNT = 4000, 160


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    y = x @ rng.normal(size=COLUMN_COUNT) / COLUMN_COUNT**0.5 + rng.logistic(size=ROW_COUNT) > 0
    return {"X": x, "y": y, "w": rng.uniform(0.2, 3, ROW_COUNT)}


@pytest.fixture(scope="module")
def minimum(data):
    design, weights = np.column_stack([np.ones(ROW_COUNT), data["X"]]), data["w"]
    eta = np.zeros(ROW_COUNT)
    for _step in range(8):
        hessian = design.T * (weights * expit(eta) * expit(-eta)) @ design
        eta -= design @ np.linalg.solve(hessian, (weights * (expit(eta) - data["y"])) @ design)
    return weights @ (np.logaddexp(0, eta) - data["y"] * eta)


def test_fit_reaches_the_minimum_with_few_hessians(data, minimum, monkeypatch):
    row_counts, gram = [], ImplicitDesign.gram
    monkeypatch.setattr(ImplicitDesign, "gram", lambda self, w: row_counts.append(len(w)) or gram(self, w))
    fit = sy.fit(data, "y ~ X", sy.Objective("log(base=e)", "w"))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(minimum / data["w"].sum(), rel=1e-12))
    assert 0 < sum(row_counts) <= 3 * ROW_COUNT
    assert sy.verify(fit, data)


def test_scaled_curvature_bounds_the_gap_at_any_distance(data, minimum, monkeypatch):
    calls, curvatures, scale_curvature = [], [], certificate._scale_curvature
    monkeypatch.setattr(smooth, "bound_smooth", lambda *args: calls.append(args) or certificate.bound_smooth(*args))
    sy.fit(data, "y ~ X", sy.Objective("log(base=e)", "w"))
    problem, optimum, multipliers, _sums = calls[0]
    monkeypatch.setattr(
        certificate, "_scale_curvature", lambda *args: curvatures.append(scale_curvature(*args)) or curvatures[-1]
    )
    direction = problem.jacobian @ np.random.default_rng(1).normal(size=len(optimum))
    for length in (1e-6, 1e-4, 1e-3, 1e-1, 10):
        bound = certificate.bound_smooth(problem, optimum + length * direction, multipliers)
        assert (curvatures[-1] is None) == (length > 1e-2)
        assert curvatures[-1] is None or bound.total - curvatures[-1].decrement ** 2 <= minimum * (1 + 1e-14)
        assert bound.is_optimal == (bound.total <= minimum * (1 + 1e-9))
