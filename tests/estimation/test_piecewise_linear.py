"""Piecewise-linear objectives, compared with HiGHS and with the exact rational solver."""

import numpy as np
import pytest
from estimation.problems import (
    ReferenceLinearProgram,
    build_design_matrix,
    fit_and_verify,
    get_param_vector,
    make_constraints,
    make_regression_data,
)
from scipy.optimize import linprog

import steelyard as sy
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms
from steelyard.solvers import portnoy_koenker
from steelyard.solvers.simplex import run_simplex

# The slopes of each loss for negative and positive residuals, as a function of the outcome.
LOSS_SLOPES = {
    "absolute": lambda y: (-1, 1),
    "quantile(0.25)": lambda y: (-0.75, 0.25),
    "absolute_percentage": lambda y: (-1 / abs(y), 1 / abs(y)),
}


@pytest.mark.parametrize("aggregate", ["sum", "max"])
@pytest.mark.parametrize("loss", LOSS_SLOPES)
@pytest.mark.parametrize("seed", range(8))
def test_value_and_param_ranges_match_highs(seed, loss, aggregate):
    data = make_regression_data(seed)
    constraints, matrix, upper_bounds = make_constraints(seed, data["X"].shape[1])
    objective = sy.Objective(loss, "w", aggregate=aggregate)
    fit = fit_and_verify(data, "y ~ X", objective, subject_to=constraints)

    program = ReferenceLinearProgram(data, LOSS_SLOPES[loss](data["y"]), aggregate, matrix, upper_bounds)
    assert fit.value == pytest.approx(program.optimal_value, rel=1e-9, abs=1e-12)
    for index, (name, value) in enumerate(fit.params.items()):
        param_range = fit.ranges[name] if fit.ranges else [value, value]
        assert param_range == pytest.approx(program.compute_param_range(index), abs=1e-6)
    assert fit.unique == (fit.ranges is None)

    exact_fit = fit_and_verify(data, "y ~ X", objective, subject_to=constraints, exact=True)
    assert fit.lower_bound <= exact_fit.exact.value
    assert fit.value == pytest.approx(exact_fit.value, rel=1e-12, abs=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_minimax_squared_loss_is_square_of_minimax_absolute_loss(seed):
    data = make_regression_data(seed)
    constraints, _, _ = make_constraints(seed, data["X"].shape[1])
    absolute_objective = sy.Objective("absolute", "w", aggregate="max")
    squared_objective = sy.Objective("squared", "w**2", aggregate="max")
    absolute_fit = fit_and_verify(data, "y ~ X", absolute_objective, subject_to=constraints)
    for exact in (False, True):
        squared_fit = fit_and_verify(data, "y ~ X", squared_objective, subject_to=constraints, exact=exact)
        assert squared_fit.value == pytest.approx(absolute_fit.value**2, abs=1e-12)


def make_scenario_data(scenario, row_count, seed):
    """Return heavy-tailed regression data. Every scenario except "baseline" is degenerate or hard to subsample."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3))
    y = x.sum(axis=1) + rng.standard_t(2, row_count)
    match scenario:
        case "sorted":
            x, y = x[np.argsort(y)], np.sort(y)
        case "counts":
            y = rng.poisson(2, row_count).astype(float)
        case "duplicates":
            x, y = x.round(), y.round().clip(-5, 5)
        case "rare indicator":
            x[:, 0] = np.arange(row_count) % (row_count // 3) == 7
        case "half tied":
            x[:, 0] = x[:, 0] > 0
            x[:, 1:] *= x[:, :1]
            y = np.where(x[:, 0], y, 1.0)
        case "outlier":
            y[5] = 1e13
        case "heteroscedastic":
            y += 10 * (x[:, 0] > 0) * rng.normal(size=row_count)
    return {"X": x, "y": y, "w": np.ones(row_count)}


@pytest.mark.parametrize(("loss", "quantile_level"), [("absolute", 0.5), ("quantile(0.9)", 0.9)])
@pytest.mark.parametrize(
    "scenario", ["baseline", "sorted", "counts", "duplicates", "rare indicator", "half tied", "outlier"]
)
def test_large_fit_has_no_feasible_descent_direction(scenario, loss, quantile_level):
    data = make_scenario_data(scenario, 40_000, seed=1)
    fit = fit_and_verify(data, "y ~ X", loss, subject_to=["X[1] <= 0.9"])
    design = build_design_matrix(data)
    residuals = data["y"] - design @ get_param_vector(fit)
    for direction in np.random.default_rng(2).normal(size=(50, 4)):
        direction[2] = -abs(direction[2])  # The constraint only allows X[1] to decrease.
        residual_change = -design @ direction
        # At a zero residual, the sign of the change selects the linear piece.
        is_positive = np.where(np.abs(residuals) < 1e-9, residual_change > 0, residuals > 0)
        directional_derivative = (quantile_level - 1 + is_positive) @ residual_change
        assert directional_derivative > -1e-7


@pytest.mark.parametrize(
    ("scenario", "solves_sample"), [("baseline", False), ("heteroscedastic", True), ("outlier", True), ("counts", True)]
)
def test_least_squares_start_is_used_only_if_sample_agrees(scenario, solves_sample, monkeypatch):
    data, calls, solve = make_scenario_data(scenario, 20_000, seed=2), [], portnoy_koenker.solve_reduced_problem
    monkeypatch.setattr(portnoy_koenker, "solve_reduced_problem", lambda *args: calls.append(args) or solve(*args))
    fit = fit_and_verify(data, "y ~ X", "quantile(0.9)")
    assert bool(calls) == solves_sample
    design = build_design_matrix(data)
    residuals = data["y"] - design @ get_param_vector(fit)
    is_zero = np.abs(residuals) < 1e-9
    # At an optimum, duals between the two slopes at the zero residuals balance those of all the others.
    required = -(0.9 - (residuals < 0))[~is_zero] @ design[~is_zero]
    assert linprog(np.zeros(is_zero.sum()), A_eq=design[is_zero].T, b_eq=required, bounds=(-0.1, 0.9)).success


@pytest.mark.parametrize("scenario", ["baseline", "sorted", "counts", "duplicates", "rare indicator"])
def test_large_minimax_fit_matches_highs(scenario):
    data = make_scenario_data(scenario, 6_000, seed=3)
    fit = fit_and_verify(data, "y ~ X", sy.Objective("absolute", aggregate="max"))
    assert fit.value == pytest.approx(ReferenceLinearProgram(data, (-1, 1), "max").optimal_value, rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_minimax_fit_matches_highs_when_subsample_omits_a_category(seed):
    data = make_regression_data(2 * seed, row_count=4_000)
    data["X"] = np.column_stack([data["X"], np.arange(4_000) == 77])
    fit = fit_and_verify(data, "y ~ X", sy.Objective("absolute", "w", aggregate="max"))
    assert fit.value == pytest.approx(ReferenceLinearProgram(data, (-1, 1), "max").optimal_value, rel=1e-9)


@pytest.mark.parametrize("aggregate", ["mean", "max"])
@pytest.mark.parametrize("constant", [0, 7])
@pytest.mark.parametrize("row_count", [5, 5_000])
def test_constant_outcome_has_unique_interpolating_fit(row_count, constant, aggregate):
    data = {"x": np.random.default_rng(0).normal(size=row_count), "y": np.full(row_count, constant)}
    fit = fit_and_verify(data, "y ~ x", sy.Objective("absolute", aggregate=aggregate))
    assert fit.unique is True
    assert get_param_vector(fit) == pytest.approx([constant, 0], abs=1e-14)


def test_absolute_fit_of_grouped_counts_matches_group_medians():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 40, 30_000)
    data = {"g": groups, "x": rng.normal(size=len(groups)), "y": rng.poisson(1 + groups % 7)}
    fit = fit_and_verify(data, "y ~ C(g) + x", sy.Objective("absolute", aggregate="sum"))
    medians = np.array([np.median(data["y"][groups == group]) for group in range(40)])
    assert fit.value == pytest.approx(np.abs(data["y"] - medians[groups]).sum(), rel=1e-12)
    assert fit.params["x"] == pytest.approx(0, abs=1e-12)


def test_simplex_finds_group_medians_with_large_sparse_matrix():
    targets = np.random.default_rng(0).normal(size=(180, 21))
    matrix, slopes = np.eye(180).repeat(21, axis=0), np.ones(targets.size)
    terms = PiecewiseLinearTerms(matrix, targets.ravel(), -slopes, slopes)
    solution = run_simplex(terms, np.zeros(180), np.zeros(180), np.zeros(targets.size))
    assert solution.point == pytest.approx(np.median(targets, axis=1), rel=1e-14)
