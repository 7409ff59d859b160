"""Smooth fits on columns that a uniform sample represents badly. The oracle is Newton's step in NumPy."""

import numpy as np
import pytest
from scipy.special import expit

import steelyard as sy
from steelyard.estimation import smooth
from steelyard.solvers import newton

ROW_COUNT = 60_000
SLOPES_AND_CURVATURES = {
    "log": lambda y, eta: (expit(eta) - y, expit(eta) * expit(-eta)),
    "poisson": lambda y, eta: (np.exp(eta) - y, np.exp(eta)),
    "huber(1.5)": lambda y, eta: (np.clip(eta - y, -1.5, 1.5), 1.0 * (abs(eta - y) < 1.5)),
}


def make_data(loss, seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=ROW_COUNT), rng.random((ROW_COUNT, 4)) < [2e-3, 1e-3, 6e-4, 5e-4]])
    eta = x @ [0.3, 0.5, -0.5, 0.4, -0.3]
    noisy = eta + rng.logistic(size=ROW_COUNT)
    y = {"log": 1.0 * (noisy > 0), "poisson": rng.poisson(np.exp(eta))}.get(loss, noisy)
    return {"X": x, "y": y, "w": rng.uniform(0.5, 2, ROW_COUNT)}


@pytest.fixture
def hessian_flags(monkeypatch):
    """Whether each of Newton's passes over all rows computed a Hessian."""
    flags, compute_sums = [], newton.compute_smooth_sums

    def record_pass(problem, theta, with_hessian, direction):
        flags.append(with_hessian)
        return compute_sums(problem, theta, with_hessian, direction)

    monkeypatch.setattr(newton, "compute_smooth_sums", record_pass)
    return flags


@pytest.mark.parametrize(("noise", "expected"), [("normal", [True, False]), ("exponential", [False, True, False])])
def test_least_squares_start_saves_a_pass_only_under_symmetric_noise(noise, expected, hessian_flags):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(150_000), rng.normal(size=(150_000, 4))])
    y = design.sum(axis=1) + getattr(rng, noise)(size=len(design))
    fit = sy.fit({"X": design[:, 1:], "y": y}, "y ~ X", "huber(1)")
    slopes = np.clip(y - design @ list(fit.params.values()), -1, 1)
    assert (fit.status, hessian_flags) == ("optimal", expected)
    assert np.abs(slopes @ design).max() < 1e-8 * len(design)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("loss", SLOPES_AND_CURVATURES)
def test_rare_indicators_need_few_hessians(loss, seed, hessian_flags):
    data = make_data(loss, seed)
    fit = sy.fit(data, "y ~ X", sy.Objective(loss, weights="w"))
    design = np.column_stack([np.ones(ROW_COUNT), data["X"]])
    slope, curvature = SLOPES_AND_CURVATURES[loss](data["y"], design @ list(fit.params.values()))
    step = np.linalg.solve(design.T * (data["w"] * curvature) @ design, (data["w"] * slope) @ design)
    assert fit.status == "optimal"
    assert np.abs(step).max() < 1e-6
    assert sum(hessian_flags) <= 2
    assert sy.verify(fit, data)


def test_hessian_subset_has_distinct_rows_with_their_own_weights(monkeypatch):
    """Otherwise its Hessian would not be a lower bound, as the certificate assumes."""
    problems, find_initial_point = [], smooth.find_initial_point

    def record_problem(problem):
        problems.append(problem)
        return find_initial_point(problem)

    monkeypatch.setattr(smooth, "find_initial_point", record_problem)
    data = make_data("log", 0)
    sy.fit(data, "y ~ X", sy.Objective("log", weights="w"))
    subset = problems[0].select_hessian_subset()
    indices = subset.block.get_row_numbers() - 1
    assert len(set(indices)) == len(indices) < ROW_COUNT / 10
    assert subset.weights == pytest.approx(data["w"][indices], rel=1e-15)
    assert data["X"][indices, -1].sum() > 0.8 * data["X"][:, -1].sum()
