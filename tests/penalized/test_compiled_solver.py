"""The kernels that penalised fits use on large data, with their size thresholds lowered."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model

import steelyard as sy
from steelyard.design import sparse as sparse_matrices
from steelyard.design import sparse_kernels
from steelyard.design.term_matrix import DenseMatrix
from steelyard.estimation.penalized import solve
from steelyard.execution import dataset, digest_kernels
from steelyard.solvers.penalized import active_set, proximal_newton, working_set
from steelyard.solvers.penalized.hessians import DirectHessian, Factorization, HessianRoot
from steelyard.solvers.penalized.working_set import WorkingSetSolver

pytestmark = pytest.mark.slow


def make_data(row_count, width):
    """Return correlated, off-centre columns."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, width)) + rng.normal(size=(row_count, 1)) + rng.uniform(-2, 2, width)
    y = x[:, :8] @ np.resize([1.0, -1.0], 8) + rng.normal(size=row_count)
    return {"X": x, "y": y, "hit": 1 * (y > np.median(y)), "w": rng.uniform(0.2, 3, row_count)}


@pytest.mark.parametrize("shape", [(1, 96), (35, 101), (70, 259), (21, 4099)])
@pytest.mark.parametrize("vector_count", [2, 3, 7])
def test_batch_products_match_numpy(shape, vector_count):
    rng = np.random.default_rng(0)
    x, coefficients, values = map(rng.standard_normal, [shape, (vector_count, shape[1]), (vector_count, shape[0])])
    matrix = DenseMatrix(x, use_jit=True)
    assert matrix.matvec(coefficients) == pytest.approx(coefficients @ x.T, abs=1e-12)
    assert matrix.rmatvec(values) == pytest.approx(values @ x, abs=1e-12)


@pytest.mark.parametrize("is_root", [False, True])
def test_compiled_active_set_converges_as_working_set_changes(is_root):
    """One factor serves every working set, and the NumPy solver, which would hide a fault in it, is not run."""
    data, factorization, rng = make_data(320, 400), Factorization(), np.random.default_rng(1)
    columns, weights = np.ascontiguousarray(data["X"].T), data["w"]
    for strength in [30, 3, 1, 10, 0.3]:
        labels = np.flatnonzero(rng.random(400) < 0.9)
        gram = columns[labels] * weights @ columns[labels].T
        matrix = HessianRoot(columns, labels, weights, gram.diagonal().copy()) if is_root else gram
        hessian, size = DirectHessian(matrix, 320, True, factorization, labels), len(labels)
        initial_gradient, step = -columns[labels] @ (weights * data["y"]), np.zeros(size)
        domain = active_set._StepDomain(*(np.full(size, float(value)) for value in (strength, 0, -0.5, np.inf)))
        for _run in range(2):  # the second starts at a point with many free coordinates, as along a path
            domain = domain._replace(l1=0.9 * domain.l1)
            gradient = initial_gradient + gram @ step
            assert active_set._run_compiled_active_set(hessian, gradient, domain, step, np.full(size, 1e-7))
        gradient = initial_gradient + gram @ step
        shifted = step - gradient
        proximal_point = np.maximum(np.sign(shifted) * np.maximum(np.abs(shifted) - domain.l1, 0), -0.5)
        assert step == pytest.approx(proximal_point, abs=1e-6)


def test_compiled_active_set_reuses_factor_as_ridge_decreases():
    """The minimum satisfies the optimality conditions for the current ridge, while the factor includes another."""
    data, factorization, mismatch_count = make_data(160, 240), Factorization(), 0
    columns, weights, labels = np.ascontiguousarray(data["X"].T), data["w"], np.arange(240)
    gram, initial_gradient, step = columns * weights @ columns.T, -columns @ (weights * data["y"]), np.zeros(240)
    hessian = DirectHessian(HessianRoot(columns, labels, weights, gram.diagonal()), 160, True, factorization, labels)
    for ridge in [*np.geomspace(100, 30, 25), 300, 0]:
        hessian.set_ridge(np.full(240, float(ridge)))
        domain = active_set._StepDomain(*(np.full(240, float(value)) for value in (3, 0, -np.inf, np.inf)))
        gradient = initial_gradient + gram @ step + ridge * step
        assert active_set._run_compiled_active_set(hessian, gradient, domain, step, np.full(240, 1e-7))
        shifted = step - (initial_gradient + gram @ step + ridge * step)
        assert step == pytest.approx(np.sign(shifted) * np.maximum(np.abs(shifted) - 3, 0), abs=1e-6)
        mismatch_count += (factorization.member_ridges != ridge).any()
    assert mismatch_count >= 20


@pytest.mark.parametrize("shape", [(203, 41), (61, 700)])
def test_compiled_weighted_path_matches_lars(shape, monkeypatch):
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    data = make_data(*shape)
    path = sy.fit_path(data, "y ~ X", sy.Objective(weights="w", penalty="lasso(scale=none)"), strengths=30)
    root_weights = np.sqrt(data["w"] / data["w"].mean())
    x, y = ((data[name] - np.average(data[name], 0, data["w"])).T * root_weights for name in "Xy")
    assert set(path.statuses) == {"optimal"}
    for strength, value in list(zip(path.strengths, path.values, strict=True))[::5]:
        slopes = linear_model.LassoLars(strength / 2, fit_intercept=False).fit(x.T, y).coef_
        assert value == pytest.approx(np.mean((y - slopes @ x) ** 2) + strength * np.abs(slopes).sum(), rel=1e-8)


@pytest.mark.parametrize("wrong_indices", [{}, {10: [3], 8: [3]}, {10: [7]}, {10: [3, 9], 8: [3, 7]}])
def test_deferred_checks_give_the_minima_of_immediate_ones(wrong_indices, monkeypatch):
    """A point that is not a minimum is solved again, also in a fold, which has no certificate."""
    data, objective = make_data(80, 700), sy.Objective(penalty="lasso(cv)")
    expected = sy.fit_path(data, "y ~ X", objective, strengths=18, folds=2)
    solve_quadratics, check_minima, deferred_counts = working_set._solve_quadratics, WorkingSetSolver._check_minima, []

    def solve_with_error(problem, hessian, regularizers, *arguments):
        minima = solve_quadratics(problem, hessian, regularizers, *arguments)
        for index in wrong_indices.get(len(minima), ()):  # by batch size; the last 3 points are never deferred
            minima[index] = minima[0]
        return minima

    def record_checks(solver, plan, evaluate):
        minima = check_minima(solver, plan, evaluate)
        deferred_counts.append(len(minima))
        return minima

    monkeypatch.setattr(working_set, "_MIN_DEFERRED_CELLS", 0)
    monkeypatch.setattr(solve, "_MAX_UNBATCHED_CELLS", 0)
    monkeypatch.setattr(working_set, "_solve_quadratics", solve_with_error)
    monkeypatch.setattr(WorkingSetSolver, "_check_minima", record_checks)
    path = sy.fit_path(data, "y ~ X", objective, strengths=18, folds=2)
    assert deferred_counts
    assert set(path.statuses) == {"optimal"}
    assert path.values == pytest.approx(expected.values, rel=2e-9)
    assert path.held_out == pytest.approx(expected.held_out, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "loss", "penalty", "constraints"),
    [
        ("y ~ X", "squared", "lasso", ["X >= 0"]),
        ("y ~ X", "squared", "elastic_net(l1=0.5)", []),
        ("hit ~ X", "log", "lasso", []),
        ("y ~ X", "absolute", "lasso", ["X[0] + X[1] == 1"]),
    ],
)
def test_compiled_path_with_duplicate_columns_matches_numpy(model, loss, penalty, constraints, monkeypatch):
    data, objective = make_data(50, 130), sy.Objective(loss, penalty=penalty)
    data["X"][:, 100:] = data["X"][:, :30]
    expected = sy.fit_path(data, model, objective, [0.2, 0.05, 0.01], subject_to=constraints)
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    path = sy.fit_path(data, model, objective, [0.2, 0.05, 0.01], subject_to=constraints)
    assert set(path.statuses) == {"optimal"}
    assert path.values == pytest.approx(expected.values, rel=2e-9)


@pytest.mark.parametrize(("model", "loss"), [("y ~ X", "squared"), ("count ~ X + offset(z)", "poisson")])
@pytest.mark.parametrize("storage", ["csc", "csr"])
def test_sparse_fit_in_row_blocks_matches_numpy(model, loss, storage, monkeypatch):
    rng = np.random.default_rng(0)
    x = sparse.random_array((3001, 700), density=0.05, rng=rng, format="csc").asformat(storage)
    x.data = np.ceil(3 * x.data)  # counts, which the products read from a compressed copy
    signal = x @ rng.normal(size=700) / 12
    data = {"X": x, "y": rng.normal(signal), "count": rng.poisson(np.exp(signal))}
    data |= {"z": rng.normal(size=3001) / 9, "w": rng.uniform(0.2, 3, 3001)}
    objective = sy.Objective(loss, weights="w", penalty="lasso(0.01)")
    expected = sy.fit(data, model, objective)
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    monkeypatch.setattr(sparse_matrices, "_MAX_BLOCK_ROWS", 1000)
    monkeypatch.setattr(sparse_kernels, "_MIN_SPLIT_ENTRIES", 1000)
    monkeypatch.setattr(digest_kernels, "_MIN_TASK_ENTRIES", 1000)
    fit = sy.fit(data, model, objective)
    assert (fit.status, fit.data.digest) == ("optimal", expected.data.digest)
    assert fit.value == pytest.approx(expected.value, rel=2e-9)


@pytest.mark.parametrize(("row_count", "lower"), [(1500, -np.inf), (1500, 0), (150, -np.inf)])
def test_quasi_newton_steps_reach_minimum_with_duplicate_columns(row_count, lower, monkeypatch):
    monkeypatch.setattr(proximal_newton, "_MIN_PAIR_CELLS", 0)
    monkeypatch.setattr(proximal_newton, "_CELLS_PER_PAIR", 1)
    rng = np.random.default_rng(0)
    x = sparse.random_array((row_count, 400), density=0.1, rng=rng, format="csc")[:, np.arange(430) % 400]
    y = rng.normal(x @ rng.normal(size=430))
    constraints = ["X >= 0"] if lower == 0 else []
    fit = sy.fit({"X": x, "y": y}, "y ~ X", sy.Objective(penalty="lasso(0.02, scale=none)"), subject_to=constraints)
    peer = linear_model.Lasso(0.01, positive=lower == 0, tol=1e-12, max_iter=100_000).fit(x.toarray(), y)
    expected = np.mean((y - peer.predict(x)) ** 2) + 0.02 * np.abs(peer.coef_).sum()
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, rel=1e-8))


@pytest.mark.parametrize("width", range(63, 77))
def test_wide_gram_matches_numpy_for_each_block_remainder(width):
    data = make_data(301, width)
    arguments = data["X"][0], data["w"], data["y"]
    assert DenseMatrix(data["X"], use_jit=True).gram(*arguments) == pytest.approx(
        DenseMatrix(data["X"]).gram(*arguments)
    )
