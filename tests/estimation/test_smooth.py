"""Smooth losses compared with statsmodels and SciPy, including problems whose infimum is not attained."""

import numpy as np
import pytest
import statsmodels.api as sm
from estimation.problems import (
    build_design_matrix,
    fit_and_verify,
    get_param_vector,
    make_constraints,
    make_regression_data,
)
from scipy.optimize import linprog, minimize
from scipy.special import expit

import steelyard as sy
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.problems.smooth import compute_smooth_sums
from steelyard.solvers import newton

GLM_FAMILIES = {
    "log(base=e)": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def make_glm_data(seed, loss, row_count):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2))
    linear_predictor = x @ [0.6, -0.4] + 0.3
    outcome_by_loss = {
        "log(base=e)": rng.random(row_count) < expit(linear_predictor),
        "poisson": rng.poisson(np.exp(linear_predictor)),
        "gamma": rng.gamma(3, np.exp(linear_predictor)),
    }
    return {
        "X": x,
        "y": outcome_by_loss[loss].astype(float),
        "w": rng.integers(1, 4, row_count),
        "log_exposure": rng.normal(size=row_count) / 3,
    }


@pytest.mark.parametrize("row_count", [80, 50_000])
@pytest.mark.parametrize(
    ("weight_kind", "weight_keyword"), [("precision", "var_weights"), ("frequency", "freq_weights")]
)
@pytest.mark.parametrize("loss", GLM_FAMILIES)
def test_glm_fit_matches_statsmodels(loss, weight_kind, weight_keyword, row_count):
    data = make_glm_data(seed=row_count, loss=loss, row_count=row_count)
    # The offset and the weights are not those of the data, whose dispersion is therefore not 1.
    objective = sy.Objective(loss, "w", weight_kind, "sum")
    fit = fit_and_verify(data, "y ~ X + offset(log_exposure)", objective, stderr="classical")
    options = {"offset": data["log_exposure"], weight_keyword: data["w"]}
    oracle = sm.GLM(data["y"], build_design_matrix(data), GLM_FAMILIES[loss], **options).fit(tol=1e-13, maxiter=30)
    # The log loss is half of the binomial deviance. The other losses equal their deviances.
    expected_value = oracle.deviance / 2 if loss == "log(base=e)" else oracle.deviance
    assert get_param_vector(fit) == pytest.approx(oracle.params, rel=1e-6)
    assert fit.value == pytest.approx(expected_value, rel=1e-10)
    assert list(fit.stderr.values()) == pytest.approx(oracle.bse, rel=1e-3)
    assert fit.predict(data) == pytest.approx(oracle.fittedvalues, rel=1e-6)


@pytest.mark.slow
def test_wide_fit_reaches_the_optimum_with_only_the_sample_hessian(monkeypatch):
    rng, hessian_requests = np.random.default_rng(0), []
    x = rng.normal(size=(150_000, 60))
    y = 1.0 * (rng.random(len(x)) < expit(x.mean(axis=1)))

    def record_request(problem, theta, with_hessian, direction):
        hessian_requests.append(with_hessian)
        return compute_smooth_sums(problem, theta, with_hessian, direction)

    monkeypatch.setattr("steelyard.problems.linear_problem._PARAMETERS_PER_HESSIAN_PASS", 4)
    monkeypatch.setattr(newton, "compute_smooth_sums", record_request)
    fit = sy.fit({"X": x, "y": y}, "y ~ X", "log")
    assert (fit.status, any(hessian_requests)) == ("optimal", False)
    design = sm.add_constant(x)
    assert np.abs((expit(design @ get_param_vector(fit)) - y) @ design / len(y)).max() < 1e-9


@pytest.mark.parametrize(("row_count", "robust_tolerance"), [(150, 0.3), (40_000, 0.03)])
def test_multinomial_fit_matches_statsmodels(row_count, robust_tolerance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 2))
    class_indices = (x @ rng.normal(size=(2, 4)) + rng.gumbel(size=(row_count, 4))).argmax(axis=1)
    data = {"X": x, "y": np.array(list("abcd"))[class_indices]}
    fit = fit_and_verify(data, "y ~ X", sy.Objective("log(base=e)", aggregate="sum"))
    oracle = sm.MNLogit(class_indices, build_design_matrix(data)).fit(disp=0)
    expected_stderr = oracle.bse.T.ravel()
    assert get_param_vector(fit) == pytest.approx(oracle.params.T.ravel(), rel=1e-6)
    assert fit.value == pytest.approx(-oracle.llf, rel=1e-10)
    assert list(fit.stderr.values()) == pytest.approx(expected_stderr, rel=1e-6)
    assert fit.predict(data) == pytest.approx(oracle.predict(), abs=1e-7)
    robust_fit = sy.fit(data, "y ~ X", "log", stderr="robust")
    assert list(robust_fit.stderr.values()) == pytest.approx(expected_stderr, rel=robust_tolerance)


@pytest.mark.parametrize("loss", ["huber(0.5)", "huber(0.001)", "expectile(0.9)", "expectile(0.001)", "squared"])
@pytest.mark.parametrize("seed", range(12))
def test_piecewise_quadratic_fit_matches_exact_fit(seed, loss):
    data = make_regression_data(seed)
    constraints, _, _ = make_constraints(seed, data["X"].shape[1])
    objective = sy.Objective(loss, "w")
    fit = fit_and_verify(data, "y ~ X", objective, subject_to=constraints)
    exact_fit = fit_and_verify(data, "y ~ X", objective, subject_to=constraints, exact=True)
    assert fit.lower_bound <= exact_fit.exact.value
    assert fit.value == pytest.approx(exact_fit.value, rel=1e-9, abs=1e-20)
    assert get_param_vector(fit) == pytest.approx(get_param_vector(exact_fit), abs=1e-7)


def test_non_unique_huber_location_is_reported_as_interval():
    fit = fit_and_verify({"y": [0, 10]}, "y ~ 1", "huber(1)")
    assert fit.unique is False
    assert fit.params["Intercept"] == pytest.approx(5)
    assert fit.ranges["Intercept"] == pytest.approx([1, 9])


def has_recession_direction(data, loss, constraint_matrix):
    """Test by linear programming for a feasible direction that decreases some row's loss and increases none."""
    y = data["y"]
    signed_design = (2 * y - 1)[:, None] * build_design_matrix(data)
    cone_blocks = [-signed_design, constraint_matrix]
    if loss == "poisson":  # The loss of a positive count grows in both directions, so its prediction must stay fixed.
        cone_blocks.append(signed_design[y > 0])
    cone = np.vstack(cone_blocks)
    return linprog(-signed_design.sum(axis=0), cone, np.zeros(len(cone)), bounds=(-1, 1)).fun < -1e-9


def compute_infimum_with_slsqp(data, loss, constraint_matrix, upper_bounds):
    """Minimize the weighted sum of the log or Poisson loss, for an outcome of zeros and ones."""
    design = build_design_matrix(data)
    y = data["y"]

    def compute_total_loss(params):
        eta = np.minimum(design @ params, 600)  # Prevents overflow in exp.
        if loss == "log":
            return data["w"] @ (np.logaddexp(0, (1 - 2 * y) * eta) / np.log(2))
        return data["w"] @ (2 * (np.exp(eta) - y * eta - y))

    constraints = []
    if len(upper_bounds):
        constraints.append({"type": "ineq", "fun": lambda params: upper_bounds - constraint_matrix @ params})
    start = np.zeros(design.shape[1])
    options = {"ftol": 1e-13, "maxiter": 500}
    return minimize(compute_total_loss, start, method="SLSQP", constraints=constraints, options=options).fun


@pytest.mark.parametrize("loss", ["log", "poisson"])
@pytest.mark.parametrize("seed", range(20))
def test_status_is_not_attained_iff_recession_direction_exists(seed, loss):
    data = make_regression_data(seed, row_count=4 + seed % 7)
    data["y"] = np.random.default_rng(seed).integers(0, 2, len(data["y"])).astype(float)
    constraints, matrix, upper_bounds = make_constraints(seed, data["X"].shape[1])
    fit = fit_and_verify(data, "y ~ X", sy.Objective(loss, "w", aggregate="sum"), subject_to=constraints)
    is_separated = has_recession_direction(data, loss, matrix)
    assert fit.status == ("not_attained" if is_separated else "optimal")
    assert (fit.params is None) == is_separated
    assert bool(fit.runaway) == is_separated
    assert fit.value == pytest.approx(compute_infimum_with_slsqp(data, loss, matrix, upper_bounds), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("upper_bound", [1, 10, 30, 60, 500])
@pytest.mark.parametrize("y", [[0, 1, 1, 1], [0, 0, 1, 1]])
def test_separated_problem_attains_minimum_at_parameter_bound(y, upper_bound):
    fit = fit_and_verify({"x": [0, 0, 1, 1], "y": y}, "y ~ x", "log", subject_to=[f"x <= {upper_bound}"])
    assert (fit.status, fit.params["x"], fit.constraints[0].active) == ("optimal", upper_bound, True)


@pytest.mark.parametrize("row_count", [30, 60_000])
def test_poisson_coefficient_diverges_for_group_with_zero_counts(row_count):
    rng = np.random.default_rng(0)
    groups = rng.choice(["a", "b"], row_count)
    groups[17] = "z"
    data = {"g": groups, "x": rng.normal(size=row_count), "y": rng.poisson(3, row_count)}
    data["y"][groups == "z"] = 0
    fit = fit_and_verify(data, "y ~ x + g", sy.Objective("poisson", aggregate="sum"))
    fit_without_group = sy.fit(data, "y ~ x + g", sy.Objective("poisson", 'g != "z"', aggregate="sum"))
    assert (fit.status, fit.runaway) == ("not_attained", ["g[z]"])
    assert fit.value == pytest.approx(fit_without_group.value, rel=1e-10)


def test_multinomial_infimum_is_not_attained_with_one_separated_class():
    data = {"x": [0, 0, 0, 1, 1, 1, 5, 6], "y": list("aabbbacc")}
    fit = fit_and_verify(data, "y ~ x", sy.Objective("log", aggregate="sum"))
    assert fit.status == "not_attained"
    assert fit.value == pytest.approx(2 * (3 * np.log2(3) - 2))
    assert "c:x" in fit.runaway


@pytest.mark.parametrize("row_count", [200, 50_000])
def test_nearly_separated_classes_attain_minimum(row_count):
    x = np.linspace(-1, 1, row_count)
    y = (x > 0).astype(float)
    y[[row_count // 2 - 1, row_count // 2]] = 1, 0  # Swap the two labels next to the decision boundary.
    assert fit_and_verify({"x": x, "y": y}, "y ~ x", "log").status == "optimal"
    assert fit_and_verify({"x": x, "y": x > 0}, "y ~ x", "log").status == "not_attained"


@pytest.mark.parametrize("seed", range(3))
def test_huber_fit_with_small_threshold_approaches_absolute_fit(seed):
    data = make_regression_data(2 * seed, row_count=5_000)
    data["y"] *= 1e9
    huber_fit = fit_and_verify(data, "y ~ X", sy.Objective("huber(1)", "w"))
    absolute_fit = fit_and_verify(data, "y ~ X", sy.Objective("absolute", "w"))
    # With threshold d, the Huber loss of a residual r lies between d·|r| − d²/2 and d·|r|.
    assert absolute_fit.value - 0.5 - 1e-5 <= huber_fit.value <= absolute_fit.value


def test_projection_onto_active_constraints_reaches_vertex_at_origin_exactly():
    constraints = LinearConstraints(np.array([[-2.0, 2.0], [1.0, -2.0]]), np.zeros(2), np.zeros(2, dtype=bool))
    is_active = np.ones(2, dtype=bool)
    for scales in np.random.default_rng(0).uniform(100, 200, (20, 2)):
        assert constraints.project_point(np.array([1e-17, 0.0]), is_active, scales).tolist() == [0, 0]
