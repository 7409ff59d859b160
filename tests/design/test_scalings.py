"""Laws that every scaling obeys, and the choice between the scalings."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import steelyard as sy
from steelyard.design.rows import ImplicitDesign
from steelyard.design.scaling import DiagonalScaling, Whitening
from steelyard.problems.linear_problem import LinearProblem

ROW_COUNT = 900
SCALING_BY_MODEL = {
    "y ~ 0 + x": DiagonalScaling,
    "y ~ 0 + few": DiagonalScaling,
    "y ~ 0 + many": DiagonalScaling,
    "y ~ 1": Whitening,
    "y ~ x + z": Whitening,
    "y ~ 0 + x + z": Whitening,
    "y ~ 0 + few + x": Whitening,
    "y ~ many + x": Whitening,
    "y ~ x + z + doubled": Whitening,
}


class ScaledDesign(NamedTuple):
    model: str
    problem: LinearProblem
    design: ImplicitDesign
    columns: np.ndarray
    weights: np.ndarray


def generate_data(level_count=40):
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(3, 2, (3, ROW_COUNT))
    return {
        "x": x,
        "z": z,
        "y": y,
        "doubled": 2 * x,
        "few": rng.choice(list("abc"), ROW_COUNT),
        "many": np.array([f"level{index % level_count}" for index in range(ROW_COUNT)]),
        "w": rng.uniform(0.2, 3, ROW_COUNT),
    }


def capture_problem(data, model, monkeypatch):
    """Return the first problem that a weighted fit builds."""
    problems, initialize = [], LinearProblem.__init__

    def record_problem(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        problems.append(self)

    monkeypatch.setattr(LinearProblem, "__init__", record_problem)
    sy.fit(data, model, sy.Objective("squared", weights="w"))
    return problems[0]


@pytest.fixture(params=SCALING_BY_MODEL)
def scaled(request, monkeypatch):
    problem: LinearProblem = capture_problem(generate_data(), request.param, monkeypatch)
    (block,) = problem.records.map_reduce(lambda block: [block])
    matrix = problem.design.build_matrix(block, use_jit=False)
    columns = matrix.to_dense()
    if problem.design.intercept is not None:
        columns = np.insert(columns, *problem.design.intercept, axis=1)
    return ScaledDesign(request.param, problem, ImplicitDesign(matrix, problem.scaling), columns, block.weights)


def test_scaling_follows_from_structure(scaled: ScaledDesign):
    assert type(scaled.problem.scaling) is SCALING_BY_MODEL[scaled.model]


def test_scaled_design_is_orthonormal(scaled: ScaledDesign):
    rows, expected = scaled.design.to_dense(), np.diag(1.0 * scaled.problem.scaling.identifiable)
    assert_allclose(rows.T * scaled.weights @ rows, expected, atol=1e-11)
    assert_allclose(scaled.design.gram(scaled.weights), expected, atol=1e-11)


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_implicit_products_match_dense_design(scaled: ScaledDesign, batch_shape):
    rng, rows = np.random.default_rng(1), scaled.design.to_dense()
    theta, values = rng.normal(size=(*batch_shape, rows.shape[1])), rng.normal(size=(*batch_shape, ROW_COUNT))
    assert_allclose(scaled.design.matvec(theta), theta @ rows.T, atol=1e-11)
    assert_allclose(scaled.design.rmatvec(values), values @ rows, atol=1e-11)


def test_theta_and_parameters_give_same_predictions(scaled: ScaledDesign):
    scaling = scaled.problem.scaling
    theta = np.random.default_rng(1).normal(size=scaling.size)
    params = scaling.theta_to_params(theta)
    assert_allclose(scaled.columns @ params, scaled.design.matvec(theta) + scaling.level, atol=1e-11)
    assert_allclose(scaling.params_to_theta(params), theta, atol=1e-10)
    assert_allclose(scaling.theta_to_params(2 * theta) - params, scaling.jacobian @ theta, atol=1e-11)
    assert_allclose(scaling.step_to_theta(scaling.jacobian @ theta), theta, atol=1e-10)


def test_dense_forms_are_consistent(scaled: ScaledDesign):
    scaling, factor = scaled.problem.scaling, scaled.problem.moments.compute_factor()
    products = scaled.columns.T * scaled.weights @ scaled.columns
    assert_allclose(scaling.inverse_matrix @ scaling.basis_matrix, np.diag(1.0 * scaling.identifiable), atol=1e-11)
    assert_allclose(scaling.working_norms, np.linalg.norm(scaling.inverse_matrix, axis=0))
    assert_allclose(scaling.column_norms**2, products.diagonal())
    assert_allclose(factor.T @ factor, products, atol=1e-8)


def test_diagonal_scaling_stores_no_matrix(monkeypatch):
    problem: LinearProblem = capture_problem(generate_data(level_count=300), "y ~ 0 + many", monkeypatch)
    assert len(pickle.dumps(problem.moments)) < 100 * problem.size


def test_zero_column_falls_back_to_whitening(monkeypatch):
    problem: LinearProblem = capture_problem(generate_data() | {"x": np.zeros(ROW_COUNT)}, "y ~ 0 + x", monkeypatch)
    assert (type(problem.scaling), problem.scaling.rank) == (Whitening, 0)


@pytest.mark.parametrize("loss", ["squared", "huber(1)", "absolute"])
def test_diagonal_and_whitened_fits_agree(loss):
    data, objective = generate_data(), sy.Objective(loss, weights="w")
    diagonal, whitened = sy.fit(data, "y ~ 0 + many", objective), sy.fit(data, "y ~ many", objective)
    assert diagonal.status == whitened.status == "optimal"
    assert diagonal.value == pytest.approx(whitened.value, rel=1e-9)
    assert sy.verify(diagonal, data)
