"""On large data, Newton's last step is bounded and not evaluated. The oracle evaluates it with NumPy alone."""

import numpy as np
import pytest
from scipy.special import expit

import steelyard as sy
from steelyard.certificates.bound import Bound
from steelyard.certificates.smooth import bound_after_step
from steelyard.estimation import smooth

ROW_COUNT = 40_000
LOSSES = ["huber(1)", "expectile(0.8)", "log_cosh(1)", "log(base=e)"]


def make_data(loss, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 3))
    y = x @ [0.6, -0.4, 0.1] + rng.logistic(size=ROW_COUNT)
    return {"X": x * [1, 1e3, 1e-3] + 2, "y": y > 0 if loss == "log(base=e)" else y, "w": rng.uniform(0.2, 3, len(y))}


def compute_derivatives(loss, y, eta):
    error = eta - y
    if loss == "huber(1)":
        slope = np.clip(error, -1, 1)
        return slope * (error - slope / 2), slope, 1.0 * (abs(error) < 1)
    if loss == "expectile(0.8)":
        factor = np.where(error < 0, 0.8, 0.2)
        return factor * error**2, 2 * factor * error, 2 * factor
    if loss == "log_cosh(1)":
        return np.log(np.cosh(error)), np.tanh(error), np.cosh(error) ** -2
    return np.logaddexp(0, eta) - y * eta, expit(eta) - y, expit(eta) * expit(-eta)


def compute_total_and_step(loss, data, params):
    """Return the total, and the root mean square change of the predictions under Newton's step."""
    design, weights = np.column_stack([np.ones(ROW_COUNT), data["X"]]), data["w"]
    losses, slope, curvature = compute_derivatives(loss, data["y"], design @ params)
    basis = np.linalg.qr(design)[0]
    step = np.linalg.solve(basis.T * (weights * curvature) @ basis, (weights * slope) @ basis)
    return (weights * losses).sum(), np.linalg.norm(step) / ROW_COUNT**0.5


@pytest.fixture
def bound_arguments(monkeypatch):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return bound_after_step(*arguments)

    monkeypatch.setattr(smooth, "bound_after_step", record_call)
    return calls


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("seed", [0, 2, 3])  # With 1, Huber converges at a point that it evaluates.
def test_unevaluated_point_has_the_reported_value_and_is_stationary(loss, seed, bound_arguments):
    data = make_data(loss, seed)
    fit = sy.fit(data, "y ~ X", sy.Objective(loss, "w"))
    assert fit.status == "optimal"
    assert list(fit.params.values()) == bound_arguments[0][-1].tolist()
    total, step = compute_total_and_step(loss, data, list(fit.params.values()))
    assert fit.value == pytest.approx(total / data["w"].sum(), rel=1e-13)
    assert step < 1e-8
    assert sy.verify(fit, data)


@pytest.mark.parametrize("loss", LOSSES)
def test_bound_encloses_total_after_any_step(loss, bound_arguments):
    data, rng = make_data(loss, 0), np.random.default_rng(1)
    sy.fit(data, "y ~ X", sy.Objective(loss, "w"))
    problem, params, sums, optimum = bound_arguments[0]
    minimum = compute_total_and_step(loss, data, optimum)[0]
    for length in 10.0 ** np.arange(-6, 3):
        point = params + problem.jacobian @ (length * rng.normal(size=len(params)))
        bound, total = bound_after_step(problem, params, sums, point), compute_total_and_step(loss, data, point)[0]
        assert abs(total - bound.total) <= bound.error
        assert bound.lower <= minimum
        assert not bound.is_optimal or total <= minimum * (1 + 1e-9)


def test_last_step_is_evaluated_if_its_bound_fails(monkeypatch):
    data = make_data("huber(1)", 0)
    monkeypatch.setattr(smooth, "bound_after_step", lambda *arguments: Bound(0.0, np.inf, is_attained=False))
    fit = sy.fit(data, "y ~ X", sy.Objective("huber(1)", "w"))
    assert fit.status == "optimal"
    assert compute_total_and_step("huber(1)", data, list(fit.params.values()))[1] < 1e-8


def test_optimum_is_not_called_unique_if_a_direction_lacks_curvature():
    data = make_data("huber(1)", 0)
    # Any shift between these two outcomes is optimal, since both records are on linear tails.
    data["rare"] = 1.0 * (np.arange(ROW_COUNT) < 2)
    data["X"][1], data["y"][:2], data["w"][:2] = data["X"][0], [-50, 50], 1
    fit = sy.fit(data, "y ~ X + rare", sy.Objective("huber(1)", "w"))
    assert (fit.status, fit.unique) == ("optimal", False)
    assert np.ptp(fit.ranges["rare"]) == pytest.approx(98)
