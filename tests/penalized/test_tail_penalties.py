"""Penalties under `max`, `cvar` and `worst_group`, against derivations and SciPy's solvers."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import optimize, sparse, special

import steelyard as sy
from steelyard.certificates.tail import close_gap
from steelyard.estimation.penalized import tail

AGGREGATES = ["max", "cvar(0.75)", "worst_group(g)"]


def make_data(row_count=24, width=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, width)).round(1)
    y = (x[:, 0] - x[:, 1] + rng.standard_t(3, row_count)).round()
    return {"X": x, "y": y, "g": np.arange(row_count) % 3, "w": rng.integers(1, 4, row_count)}


def reverse_rows(data):
    return {name: values[::-1] for name, values in data.items()}


def compute_scales(data):
    return np.sqrt(np.cov(data["X"].T, aweights=data["w"], bias=True).diagonal())


def build_epigraph(aggregate, data):
    """Return rows in (t, a bound u for each loss) that must be ≤ 0, the cost of u, and whether u bounds loss − t."""
    weights = data["w"]
    if aggregate == "cvar(0.75)":
        return np.zeros((0, len(weights) + 1)), 4 * weights / weights.sum(), 1
    groups = weights * (data["g"] == np.arange(3)[:, None])
    rows = np.diag(weights) if aggregate == "max" else groups / groups.sum(axis=1, keepdims=True)
    return np.pad(rows, [(0, 0), (1, 0)], constant_values=-1), 0 * weights, 0


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize(("width", "strength"), [(3, 0.1), (120, 0.01)])
def test_quantile_lasso_matches_linear_program(aggregate, width, strength):
    """The wide fit interpolates, and grows a working set."""
    data = make_data(width=width)
    (rows, cost, has_threshold), count = build_epigraph(aggregate, data), len(data["y"])
    design = np.column_stack([data["X"], -data["X"], np.ones(count)])
    matrix = [np.c_[-slope * design, np.full(count, -has_threshold), -np.eye(count)] for slope in (0.3, -0.7)]
    matrix = np.vstack([*matrix, np.pad(rows, [(0, 0), (2 * width + 1, 0)])])
    bounds = [(0, None)] * (2 * width) + [(None, None)] * 2 + [(0, None)] * count
    bounds[width + 1] = (0, 0)
    costs = np.r_[np.tile(strength * compute_scales(data), 2), 0, 1, cost]
    limits = np.r_[-0.3 * data["y"], 0.7 * data["y"], np.zeros(len(rows))]
    expected = optimize.linprog(costs, matrix, limits, bounds=bounds)
    data["X"] = sparse.csr_array(data["X"]) if width > 3 else data["X"]
    objective = sy.Objective("quantile(0.3)", "w", aggregate=aggregate, penalty=f"lasso({strength})")
    fit = sy.fit(data, "y ~ X", objective, subject_to="X[1] >= 0")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.fun, rel=1e-8))
    assert fit.loss_value == pytest.approx(sy.score(data, "y", fit, objective).value, abs=1e-10)
    assert np.count_nonzero([*fit.params.values()]) <= count + 1
    assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("loss", ["huber(1)", "log(base=e)"])
def test_ridge_matches_scipy(aggregate, loss):
    data = make_data(row_count=12, width=2)
    class_count = 1 if loss == "huber(1)" else 3
    if class_count > 1:
        data["y"] = np.digitize(data["y"], [-0.5, 0.5])
    (rows, cost, has_threshold), size = build_epigraph(aggregate, data), 3 * class_count

    def compute_slacks(point):
        eta = np.c_[data["X"], np.ones(12)] @ point[:size].reshape(3, -1)
        losses = special.huber(1, data["y"] - eta[:, 0])
        if class_count > 1:
            losses = -special.log_softmax(eta, axis=1)[range(12), data["y"]]
        return np.r_[point[-12:] - losses + has_threshold * point[size], point[-12:], -rows @ point[size:]]

    def compute_value(point):
        slopes = point[:size].reshape(3, -1)[:2] * compute_scales(data)[:, None]
        return point[size] + cost @ point[-12:] + 0.02 * (slopes**2).sum()

    constraints = {"type": "ineq", "fun": compute_slacks}
    expected = optimize.minimize(compute_value, np.zeros(size + 13), constraints=constraints, tol=1e-12)
    fit = sy.fit(data, "y ~ X", sy.Objective(loss, "w", aggregate=aggregate, penalty="ridge(0.02)"))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.fun, rel=1e-7))
    assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize(
    ("penalty", "slope", "value"), [("lasso(1)", 0.5, 0.75), ("lasso(3)", 0, 1), ("ridge(3)", 0.25, 0.75)]
)
@pytest.mark.parametrize(("x_unit", "origin"), [(1, 0), (2.0**-30, 1e9)])
def test_largest_squared_loss_matches_derivation(penalty, slope, value, x_unit, origin):
    """Both residuals are ±(1 − slope), and the standard deviation of x is 1."""
    data = {"x": (np.array([-1, 1]) + origin) * x_unit, "y": np.array([-1, 1]) + origin}
    fit = sy.fit(data, "y ~ x", sy.Objective(aggregate="max", penalty=penalty))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(value))
    assert fit.params["x"] * x_unit == pytest.approx(slope, rel=1e-6, abs=0)
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_verify_rejects_a_fit_that_is_not_optimal(aggregate):
    """The optimum under a weaker penalty claims its true value under the stronger one, with either certificate."""
    data = make_data()
    weak, strong = (
        sy.fit(data, "y ~ X", sy.Objective(weights="w", aggregate=aggregate, penalty=f"ridge({strength})"))
        for strength in (0.1, 1)
    )
    value = weak.loss_value + 10 * weak.penalty_value
    claim = strong._replace(params=weak.params, value=value, lower_bound=value - 1e-9, gap=value - (value - 1e-9))
    claim = claim._replace(loss_value=weak.loss_value, penalty_value=10 * weak.penalty_value)
    heavy = weak.certificate.reweighting._replace(threshold=0.0, total=value, lower_bound=value)
    for certificate in (weak.certificate, strong.certificate, weak.certificate._replace(reweighting=heavy)):
        assert "does not prove" in sy.verify(claim._replace(certificate=certificate), data).failures[0]


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_path_scores_the_pooled_held_out_losses(aggregate):
    data = make_data(row_count=12) | {"fold": np.arange(12) % 2}
    objective = sy.Objective(weights="w", aggregate=aggregate, penalty="lasso(cv)")
    path = sy.fit_path(data, "y ~ X", objective, strengths=2, cluster="fold", folds=2)
    assert (path.statuses, path.nonzero_counts) == (["optimal"] * 2, [0, 3])
    predicted, objective = np.zeros(12), objective.replace(penalty=f"lasso({path.strengths[1]})")
    for fold in range(2):
        fit = sy.fit(data, "y ~ X", objective, where=f"fold != {fold}")
        predicted += fit.predict(data) * (data["fold"] == fold)
    assert path.held_out[1] == pytest.approx(sy.score(data | {"p": predicted}, "y", "p", objective).value, rel=1e-5)


def test_conflicts_and_limits_are_reported():
    data, objective = make_data(), sy.Objective(aggregate="max", penalty="ridge(1)")
    assert sy.fit(data, "y ~ X", objective, subject_to=["X[0] + X[1] >= 1", "X <= 0"]).status == "infeasible"
    with pytest.raises(sy.InputError, match="mean or sum"):
        sy.fit(data, "y ~ X", objective, exact=True)
    with pytest.raises(sy.InputError, match="2,000 non-zero"):
        sy.fit(make_data(width=2001), "y ~ X", objective)


@pytest.mark.parametrize(("loss", "penalty"), [("absolute", None), ("squared", "ridge(0.1, on=u)")])
def test_dependence_in_the_worst_group_alone_does_not_raise_the_lower_bound(loss, penalty):
    """x and x + z/2³⁰ span the same space as x and z, exactly. In group 0 they agree to within their rounding."""
    rng, g = np.random.default_rng(2), np.arange(30) % 2
    x, (u, signal, noise) = 1 + rng.integers(64, size=30) / 64, rng.integers(-4, 5, (3, 30))
    z = np.where(g == 0, signal / 2**20, signal)
    data = {"x": x, "z": z, "u": u, "g": g, "y": x + u + noise / 4 + 8 * signal * (g == 0)}
    objective = sy.Objective(loss, aggregate="worst_group(g)", penalty=penalty)
    minimum = sy.fit(data, "y ~ x + z + u", objective).value
    data["z"] = x + z / 2**30
    fit = sy.fit(data, "y ~ x + z + u", objective)
    assert fit.lower_bound <= minimum
    if penalty is None:
        assert fit.status == "optimal"
        assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_outlier_does_not_make_free_columns_dependent(aggregate):
    """x and x + z span the same space as x and z, although their difference is negligible in norm."""
    x, z, u, noise = np.random.default_rng(0).integers(9, size=(4, 30)).astype(float)
    x[0], z[0] = 2.0**52, 0
    data = {"x": x, "z": z, "u": u, "y": z + u + noise / 8}
    objective = sy.Objective(aggregate=aggregate, penalty="ridge(0.1, on=u)")
    minimum = sy.fit(data, "y ~ x + z + u", objective).value
    fit = sy.fit(data | {"z": x + z}, "y ~ x + z + u", objective)
    assert fit.dependent == []
    assert fit.lower_bound <= minimum
    assert sy.fit(data | {"z": 3 * x}, "y ~ x + z + u", objective).dependent == ["z"]


@pytest.mark.parametrize("field", ["total", "lower_bound"])
def test_verify_rejects_an_edited_reweighted_value(field):
    data = make_data()
    fit = sy.fit(data, "y ~ X", sy.Objective(aggregate="cvar(0.75)", penalty="ridge(0.1)"))
    reweighting = fit.certificate.reweighting
    edited = reweighting._replace(**{field: 1.001 * getattr(reweighting, field)})
    assert not sy.verify(fit._replace(certificate=fit.certificate._replace(reweighting=edited)), data).ok


@pytest.mark.parametrize(
    ("module", "penalty", "residual"),
    [("tail.solve", None, 2.0**-20), ("penalized.tail", "ridge(1, on=u)", 2.0**-16)],
)
def test_rounding_in_the_worst_group_alone_is_not_ignored(monkeypatch, module, penalty, residual):
    """The design is well conditioned, but z is x to within rounding in group 0. The prediction z has a known loss."""
    steps, signs = 1 + np.arange(6) / 8, np.repeat([1, -1, 0], 6)
    x, z = np.tile(steps, 3), np.concatenate([steps, steps, steps[[3, 0, 5, 1, 4, 2]]]) + signs * 2.0**-47
    data = {"x": x, "z": z, "u": 0 * x, "g": signs == 0, "y": z + signs * residual}
    lower_bounds = []

    def record_bound(upper, lower_bound):
        lower_bounds.append(lower_bound / len(x))
        return close_gap(upper, lower_bound)

    monkeypatch.setattr(f"steelyard.estimation.{module}.close_gap", record_bound)
    sy.fit(data, "y ~ x + z" + " + u" * bool(penalty), sy.Objective(aggregate="worst_group(g)", penalty=penalty))
    assert (1 - 1e-7) * residual**2 < max(lower_bounds) <= residual**2


@pytest.mark.parametrize(
    ("loss", "penalty", "constraints", "slope", "loss_value", "value"),
    [
        ("squared", "ridge(1, scale=none)", [], 1.6, 0.64, 3.2),
        ("squared", "lasso(2, scale=none)", [], 1.75, 0.25, 3.75),
        ("squared", "ridge(1, scale=none)", ["x <= 1"], 1, 4, 5),
        ("absolute", "ridge(2, scale=none)", [], 1, 4, 6),
        ("quantile(0.75)", "ridge(1, scale=none)", [], 0.75, 1.875, 2.4375),
    ],
)
def test_minimax_fit_in_fractions_verifies_in_any_row_order(
    loss, penalty, constraints, slope, loss_value, value, monkeypatch
):
    """The float solver is disabled. With r = 2 − slope, the least largest losses are 4r², 4r and 1.5r."""
    monkeypatch.setattr(tail, "_MAX_REFINEMENTS", 0)
    data = {"x": [-1, 0, 1, 1], "y": [-2, 0, 2, 2], "w": [4, 1, 4, 1]}
    fit = sy.fit(data, "y ~ x", sy.Objective(loss, "w", aggregate="max", penalty=penalty), subject_to=constraints)
    assert fit.status == "optimal"
    assert (fit.params["x"], fit.loss_value, fit.value) == pytest.approx((slope, loss_value, value), rel=1e-14)
    assert sy.verify(fit, {name: column[::-1] for name, column in data.items()}).ok
    shifted = fit.precise_params | {"x": fit.precise_params["x"] - Fraction(1, 10**30)}
    assert not sy.verify(fit._replace(precise_params=shifted), data).ok
