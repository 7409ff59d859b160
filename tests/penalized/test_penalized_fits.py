"""Penalised fits agree with derivations and with independent solvers, and never claim more than they prove."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from scipy import optimize, sparse, special
from sklearn import linear_model

import steelyard as sy
from steelyard.estimation.penalized import fit as penalized_fit
from steelyard.estimation.solution import Solution
from steelyard.sklearn import Classifier, Regressor
from steelyard.tolerances import LINKED_CURVATURE_RADIUS

THREE = {"x": [0, 1, 2], "y": [1, 2, 2]}
LOSS_FUNCTIONS = {
    "squared": lambda y, eta: (y - eta) ** 2,
    "huber(0.5)": lambda y, eta: special.huber(0.5, y - eta),
    "log_cosh": lambda y, eta: np.log(np.cosh(y - eta)),
    "expectile(0.3)": lambda y, eta: np.where(y > eta, 0.3, 0.7) * (y - eta) ** 2,
    "log(base=e)": lambda y, eta: np.logaddexp(0, eta) - y * eta,
    "poisson": lambda y, eta: 2 * special.kl_div(y, np.exp(eta)),
    "gamma": lambda y, eta: 2 * (y * np.exp(-eta) - 1 - np.log(y) + eta),
}


def make_data(loss="squared", row_count=60, width=5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, width)) + rng.normal(size=(row_count, 1))
    y = (x[:, 0] - x[:, 1]) / 2 + rng.normal(size=row_count)
    outcomes = {"log(base=e)": 1.0 * (y > 0), "poisson": np.floor(np.exp(y)), "gamma": np.exp(y)}
    outcomes["log"] = np.digitize(y, [-0.5, 0.5])
    return {"X": x, "y": outcomes.get(loss, y), "w": rng.integers(1, 4, row_count)}


def compute_scales(data):
    return np.sqrt(np.cov(data["X"].T, aweights=data["w"], bias=True).diagonal())


def get_slopes(fit):
    return np.array([value for name, value in fit.params.items() if not name.endswith("Intercept")])


def reverse_rows(data):
    return {name: values[::-1] for name, values in data.items()}


@pytest.mark.parametrize(
    ("penalty", "slope", "value"),
    [
        ("ridge(1/3, scale=none)", Fraction(1, 3), Fraction(1, 9)),
        ("ridge(1)", Fraction(1, 4), Fraction(5, 36)),
        ("lasso(1/3, scale=none)", Fraction(1, 4), Fraction(13, 72)),
        ("lasso(1, scale=none)", 0, Fraction(2, 9)),
        ("lasso(0)", Fraction(1, 2), Fraction(1, 18)),
        ("lasso(1/3, scale=none) + ridge(1/3, scale=none)", Fraction(1, 6), Fraction(7, 36)),
    ],
)
def test_three_points_match_derivation(penalty, slope, value):
    """The mean squared error is 2/9 − 2a/3 + 2a²/3, and the variance of x is 2/3."""
    fit, exact = (sy.fit(THREE, "y ~ x", sy.Objective(penalty=penalty), exact=flag) for flag in (False, True))
    assert (fit.status, fit.params["x"], fit.value) == ("optimal", pytest.approx(slope), pytest.approx(value))
    assert fit.loss_value == pytest.approx(sy.score(THREE, "y", fit, sy.Objective(penalty=penalty)).value)
    assert fit.loss_value + fit.penalty_value == pytest.approx(value)
    assert (exact.exact.params["x"], exact.exact.value) == (slope, value)
    assert sy.verify(fit, THREE).ok
    assert sy.verify(exact, THREE).ok


@pytest.mark.parametrize(
    ("loss", "model"), [("poisson", "y ~ X + g"), ("gamma", "y ~ X + g"), ("log", "y ~ X + g"), ("absolute", "y ~ X")]
)
def test_weak_lasso_is_proved(loss, model):
    data = make_data("log(base=e)" if loss == "log" else loss) | {"g": np.array(list("abcd") * 15)}
    fit, unpenalised = sy.fit(data, model, sy.Objective(loss, penalty="lasso(1e-8)")), sy.fit(data, model, loss)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(unpenalised.value, rel=1e-6))
    assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize("loss", LOSS_FUNCTIONS)
@pytest.mark.parametrize(("l1", "constraints"), [(1, []), (0.5, ["X[1] >= -0.1", "sum(X) == 0.3"]), (0, [])])
def test_smooth_loss_matches_scipy(loss, l1, constraints):
    data = make_data(loss)
    scales, shares = compute_scales(data), data["w"] / data["w"].sum()

    def compute_value(point):  # the intercept, and the positive and negative parts of the slopes
        slopes = point[1:6] - point[6:]
        penalty = l1 * scales @ (point[1:6] + point[6:]) + (1 - l1) * np.sum((scales * slopes) ** 2)
        return shares @ LOSS_FUNCTIONS[loss](data["y"], point[0] + data["X"] @ slopes) + 0.05 * penalty

    rows = np.array([np.eye(5)[1], np.ones(5)])
    rows = np.hstack([np.zeros((2, 1)), rows, -rows])
    conditions = [optimize.LinearConstraint(rows[0], -0.1), optimize.LinearConstraint(rows[1], 0.3, 0.3)]
    expected = optimize.minimize(
        compute_value,
        np.zeros(11),
        method="SLSQP",
        jac="3-point",
        bounds=[(None, None)] + [(0, None)] * 10,
        constraints=conditions if constraints else [],
        tol=1e-14,
    ).fun
    objective = sy.Objective(loss, weights="w", penalty=f"elastic_net(0.05, l1={l1})")
    fit = sy.fit(data, "y ~ X", objective, subject_to=constraints)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, rel=1e-8))
    assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize(("row_count", "width", "decimals"), [(60, 5, 9), (60, 5, 0), (20, 70, 9), (30, 8, 0)])
@pytest.mark.parametrize("level", [0.5, 0.8])
def test_quantile_lasso_matches_linear_program(row_count, width, decimals, level):
    data = {name: values.round(decimals) for name, values in make_data("quantile", row_count, width).items()}
    shares, scales, identity = data["w"] / data["w"].sum(), 0.05 * compute_scales(data), np.eye(row_count)
    expected = optimize.linprog(
        np.concatenate([[0], scales, scales, level * shares, (1 - level) * shares]),
        A_eq=np.column_stack([np.ones(row_count), data["X"], -data["X"], identity, -identity]),
        b_eq=data["y"],
        bounds=[(None, None)] + [(0, None)] * (2 * width + 2 * row_count),
    ).fun
    fit = sy.fit(data, "y ~ X", sy.Objective(f"quantile({level})", weights="w", penalty="lasso(0.05)"))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, rel=1e-8))
    assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize(("level", "is_free", "tail_power"), [(0.8, False, 1), (0.02, True, 1), (0.5, True, 3)])
def test_screened_quantile_lasso_matches_dual_program(level, is_free, tail_power, tmp_path):
    """Most records are screened out, and some levels have a single record."""
    rng, count = np.random.default_rng(0), 6_000
    x, codes = rng.normal(size=count), np.unique(np.minimum(rng.zipf(1.5, count), 90), return_inverse=True)[1]
    y = x + rng.normal(size=90)[codes] + rng.standard_t(3, count) ** tail_power
    columns = sparse.vstack([sparse.csr_array(x[None]), sparse.csr_array(np.eye(codes.max() + 1)[:, codes])])
    limits = 1e-4 * count * np.r_[x.std(), np.full(codes.max() + 1, not is_free)]
    matrix = sparse.vstack([columns, -columns])
    dual = optimize.linprog(-y, matrix, np.tile(limits, 2), np.ones((1, count)), [0], (level - 1, level))
    data, path = {"x": x, "g": codes, "y": y}, tmp_path / "data.parquet"
    pl.DataFrame(data).write_parquet(path)
    objective = sy.Objective(f"quantile({level})", penalty=f"lasso(1e-4, on={'x' if is_free else 'x + C(g)'})")
    fit = sy.fit(path if is_free else data, "y ~ x + C(g)", objective)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(-dual.fun / count, rel=1e-9))
    assert sy.verify(fit, reverse_rows(data)).ok


def test_quantile_path_continues_from_a_fit_that_interpolates():
    data, objective = make_data(row_count=15, width=30), sy.Objective("quantile(0.3)", penalty="lasso")
    path = sy.fit_path(data, "y ~ X", objective, strengths=[1e-3, 1e-4])
    assert path.statuses == ["optimal"] * 2
    assert path.values[1] == pytest.approx(path.values[0] / 10)  # only the penalty is left


def test_absolute_ridge_matches_derivation():
    """Between its kinks at 0 and 1, the objective is (1 − a + 3 − a)/2 + a², which is least at 1/2."""
    fit = sy.fit({"x": [1, 1], "y": [1, 3]}, "y = a*x", sy.Objective("absolute", penalty="ridge(1, scale=none)"))
    assert (fit.status, fit.params["a"], fit.value) == ("optimal", pytest.approx(0.5), pytest.approx(1.75))


def test_multinomial_ridge_matches_sklearn_whichever_class_is_first():
    data = make_data("log")
    objective = sy.Objective("log(base=e)", aggregate="sum", penalty="ridge(2, scale=none)")
    fit, relabelled = (sy.fit(data | {"y": y}, "y ~ X", objective) for y in (data["y"], 2 - data["y"]))
    expected = linear_model.LogisticRegression(alpha=4, tol=1e-12, solver="newton-cholesky").fit(data["X"], data["y"])
    assert get_slopes(fit) == pytest.approx(expected.coef_.ravel(), abs=1e-7)
    assert fit.predict(data) == pytest.approx(expected.predict_proba(data["X"]), abs=1e-7)
    assert relabelled.value == pytest.approx(fit.value)
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csc_array, sparse.csr_matrix])
def test_wide_lasso_matches_sklearn(convert, tmp_path):
    data = make_data(row_count=80, width=400)
    dense = data["X"] * (np.random.default_rng(1).random((80, 400)) < 0.2)
    data["X"] = convert(dense)
    sy.fit(data, "y ~ X", sy.Objective(penalty="lasso(0.04, scale=none)")).save(tmp_path / "fit.json")
    fit, expected = sy.load(tmp_path / "fit.json", data), linear_model.Lasso(0.02, tol=1e-13, max_iter=10**5)
    assert get_slopes(fit) == pytest.approx(expected.fit(dense, data["y"]).coef_, abs=1e-7)
    assert fit.predict(data) == pytest.approx(expected.predict(dense), abs=1e-6)
    assert fit.ledger["contribution"].sum() == pytest.approx(fit.loss_value)
    assert sy.verify(fit, reverse_rows(data | {"X": dense})).ok
    with pytest.raises(sy.InputError, match="400 columns"):
        fit.predict({"X": dense[:, :-1]})
    sy.score(data, "y", fit).save(tmp_path / "score.json")
    assert sy.load(tmp_path / "score.json", data).ledger["contribution"].sum() == pytest.approx(fit.loss_value)


def test_sparse_ridge_by_conjugate_gradients_matches_normal_equations():
    rng = np.random.default_rng(0)
    x, y = sparse.random_array((300, 900), density=0.02, rng=rng, format="csc"), rng.normal(size=300)
    fit = sy.fit({"X": x, "y": y}, "y ~ X", sy.Objective(aggregate="sum", penalty="ridge(0.5, scale=none)"))
    assert fit.status == "optimal"
    assert get_slopes(fit) == pytest.approx(linear_model.Ridge(0.5).fit(x.toarray(), y).coef_, abs=1e-8)


@pytest.mark.parametrize("level_count", [3, 100])
def test_penalised_category_shrinks_every_level(level_count):
    """With equal counts m, a level's effect is m/(m + a) times its mean's distance from the overall mean."""
    labels = np.repeat(np.arange(level_count), 4).astype(str)
    y = np.random.default_rng(0).normal(size=len(labels))
    fit = sy.fit({"g": labels, "y": y}, "y ~ g", sy.Objective(aggregate="sum", penalty="ridge(4)", units={"y": "cm"}))
    expected = (y.reshape(-1, 4).mean(axis=1) - y.mean()) / 2
    assert [fit.params[f"g[{level}]"] for level in range(level_count)] == pytest.approx(expected)
    assert fit.predict({"g": ["unseen", "1"]}) == pytest.approx([y.mean(), y.mean() + expected[1]])
    assert fit.param_units["g[1]"] == "cm"


def test_on_leaves_other_terms_free():
    data = make_data() | {"g": np.tile(list("abc"), 20)}
    data["h"] = data["g"]
    fit = sy.fit(data, "y ~ X + g + h", sy.Objective(penalty="lasso(100, on=X)"))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(sy.fit(data, "y ~ g").value))
    assert fit.dependent == ["h[b]", "h[c]"]
    assert sy.verify(fit, data).ok
    with pytest.raises(sy.InputError, match="never saw"):
        fit.predict(data | {"g": np.full(60, "d")})


@pytest.mark.parametrize("loss", ["squared", "quantile(0.7)", "log(base=e)", "poisson", "log"])
def test_fit_is_invariant_to_units_and_origins(loss):
    data, objective = make_data(loss), sy.Objective(loss, weights="w", penalty="elastic_net(0.02, l1=0.8)")
    data["X"] = (data["X"] * 64).round() / 64  # so that adding an origin is exact
    factors, origins = 2.0 ** np.array([-200, -20, 0, 30, 200]), np.array([0, 2.0**40, 1e9, 0, -1e6])
    moved = data | {"X": (data["X"] + origins) * factors, "w": data["w"] * 1e-30}
    fit, expected = sy.fit(moved, "y ~ X", objective), sy.fit(data, "y ~ X", objective)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))
    assert fit.predict(moved) == pytest.approx(expected.predict(data), abs=1e-7)
    assert sy.verify(fit, reverse_rows(moved)).ok


@pytest.mark.parametrize("seed", range(24))
def test_ill_scaled_bound_holds_against_exact_minimum(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-9, 9, (8, 1)) * 10 ** rng.integers(0, 8) + rng.integers(-9, 9, (8, 3)) + 10 ** rng.integers(0, 12)
    y = (
        x @ rng.integers(-2, 3, 3) * rng.integers(2)
        + rng.integers(-9, 9, 8) * rng.integers(2)
        + 10 ** rng.integers(0, 12)
    )
    penalty = f"elastic_net(1e{rng.integers(-12, 6)}, l1={rng.choice([0, 0.5, 1])}, scale=none)"
    data, objective = {"X": x, "y": y, "w": 10 ** rng.integers(0, 8, 8)}, sy.Objective(weights="w", penalty=penalty)
    fit, minimum = sy.fit(data, "y ~ X", objective), sy.fit(data, "y ~ X", objective, exact=True).exact.value
    assert fit.lower_bound <= minimum
    assert (fit.status, fit.value) == ("optimal", pytest.approx(minimum, rel=1e-9, abs=0))
    assert sy.verify(fit, reverse_rows(data)).ok


@pytest.mark.parametrize(
    ("loss", "penalty", "slope", "value"),
    [
        ("absolute", "lasso(0.5)", 1, 1 / 2),
        ("absolute", "lasso(2)", 0, 1),
        ("absolute", "ridge(1)", 1 / 2, 3 / 4),
        ("quantile(0.5)", "lasso(0.25) + ridge(0.5)", 1 / 4, 15 / 32),
        ("huber(0.25)", "ridge(0.25)", 1 / 2, 5 / 32),
        ("expectile(0.5)", "lasso(0.5)", 1 / 2, 3 / 8),
    ],
)
def test_cancelling_free_terms_are_proved_in_fractions(loss, penalty, slope, value):
    """t and t² fit each pair's mean only if 28 digits cancel. The residuals are then ±(1 − slope)."""
    t, x = np.repeat([0, 1, 3], 2), np.tile([-1, 1], 3)
    data = {"t": 1e14 + t, "x": x, "y": t * t + x}
    fit = sy.fit(data, "y ~ x + t + I(t^2)", sy.Objective(loss, penalty=penalty.replace(")", ", on=x)")))
    assert (fit.status, fit.params["x"], fit.value) == ("optimal", pytest.approx(slope), pytest.approx(value, rel=1e-9))
    assert fit.lower_bound <= value
    assert sy.verify(fit, reverse_rows(data)).ok
    other = fit.precise_params | {"x": fit.precise_params["x"] + Fraction(1, 100)}
    assert not sy.verify(fit._replace(precise_params=other, params=fit.params | {"x": float(other["x"])}), data).ok


@pytest.mark.parametrize(
    ("loss", "outcomes"), [("log(base=e)", [0.25, 0.75]), ("poisson", [1e9, 1e9 + 1e4]), ("gamma", [1, 3])]
)
def test_linked_loss_with_cancelling_free_terms_is_proved_in_fractions(loss, outcomes):
    """Each pair has the same outcomes, so t and t² only reproduce the intercept of the fit to one pair."""
    data = {"t": 1e14 + np.repeat([0, 1, 3], 2), "x": np.tile([-1, 1], 3), "y": np.tile(outcomes, 3)}
    fit = sy.fit(data, "y ~ x + t + I(t^2)", sy.Objective(loss, penalty="lasso(0.1, on=x)"))
    # Stationarity makes the two slopes in η equal to ±0.1.
    low, high = outcomes
    means = {
        "log(base=e)": [low + 0.1, high - 0.1],
        "poisson": [low + 0.05, high - 0.05],
        "gamma": [low / 0.95, high / 1.05],
    }[loss]
    eta = special.logit(means) if loss == "log(base=e)" else np.log(means)
    assert (fit.status, fit.params["x"]) == ("optimal", pytest.approx(np.diff(eta)[0] / 2, rel=1e-7))
    assert sy.verify(fit, reverse_rows(data)).ok
    other = fit.precise_params | {"x": fit.precise_params["x"] * Fraction(101, 100)}
    assert not sy.verify(fit._replace(precise_params=other, params=fit.params | {"x": float(other["x"])}), data).ok


def test_weak_scaled_lasso_on_nearly_dependent_columns_is_proved():
    """x and z differ by 1 in one record, which is fitted exactly. The others leave the residuals ±1/2."""
    data = {"x": [0, 0, 10**9, 10**9, 5], "z": [0, 0, 10**9, 10**9, 6], "y": [0, 1, 0, 1, 3]}
    fit = sy.fit(data, "y ~ x + z", sy.Objective(penalty="lasso(1e-25)"))
    assert (fit.status, fit.value) == ("optimal", pytest.approx(1 / 5))
    assert sy.verify(fit, data).ok


def test_vary_gives_no_unpenalised_formulas():
    fit = sy.fit(THREE, "y ~ x", sy.Objective(penalty="ridge(1)"), vary="x > 0", vary_at=[1], exact=True)
    assert "at any t" not in fit.to_text()


def test_separation_by_free_term_is_not_optimal():
    data = {"x": [1, 2, 3, 4], "z": [1, 0, 2, 1], "y": [0, 0, 1, 1]}
    assert sy.fit(data, "y ~ x + z", sy.Objective("log", penalty="ridge(1, on=z)")).status == "unproved"
    assert sy.fit(data, "y ~ x + z", sy.Objective("log", penalty="ridge(0.01)")).status == "optimal"


def test_record_with_no_curvature_does_not_block_proof_in_fractions(monkeypatch):
    """Only the first four records matter. By symmetry the slope b solves expit(b) = 3/4 − 5/4 of the strength."""
    monkeypatch.setattr(penalized_fit, "build_checked_solution", lambda *_arguments: Solution("unproved"))
    data = {"x": [-1, -1, 1, 1, 200], "y": [0, 1, 0, 1, 1], "w": [1.5, 0.5, 0.5, 1.5, 1]}
    fit = sy.fit(data, "y ~ x", sy.Objective("log(base=e)", "w", penalty="lasso(0.04, scale=none)"))
    assert (fit.status, fit.params["x"]) == ("optimal", pytest.approx(np.log(0.7 / 0.3), rel=1e-6))
    assert sy.verify(fit, data).ok


def test_constraint_price_and_conflict():
    """At a = 0 the loss falls by 2/3 for each unit of a, of which the penalty takes back 1/3."""
    objective = sy.Objective(penalty="lasso(1/3, scale=none)")
    assert sy.fit(THREE, "y ~ x", objective, subject_to="x <= 0").constraints[0].price == pytest.approx(1 / 3)
    for constraints in (["x >= 1", "x <= 0"], ["x + Intercept >= 1", "x <= 0", "Intercept <= 0"]):
        assert sy.fit(THREE, "y ~ x", objective, subject_to=constraints).status == "infeasible"


@pytest.mark.parametrize("loss", ["squared", "absolute", "poisson"])
def test_verify_rejects_false_claims(loss):
    data = make_data(loss)
    fit, other = (sy.fit(data, "y ~ X", sy.Objective(loss, penalty=f"lasso({a})")) for a in (0.05, 0.06))
    assert set(fit.stderr.values()) == {None}
    claims = [
        fit._replace(params=other.params),
        other._replace(objective=fit.objective),
        fit._replace(loss_value=fit.value),
        fit._replace(lower_bound=fit.value, gap=0.0),
    ]
    assert not any(sy.verify(claim, data).ok for claim in claims)


@pytest.mark.parametrize(
    ("model", "objective", "options", "message"),
    [
        ("y ~ x", {"penalty": "laso(1)"}, {}, "not a penalty"),
        ("y ~ x", {"penalty": "lasso(-1)"}, {}, "strength must be"),
        ("y ~ x", {"penalty": "elastic_net(1)"}, {}, "l1 must be"),
        ("y ~ x", {"penalty": "lasso"}, {}, "needs a strength"),
        ("y ~ x", {"penalty": "lasso(1, on=y)"}, {}, "must name terms"),
        ("y = a*x + b", {"penalty": "lasso(1, on=b)"}, {}, "intercept"),
        ("y = a*exp(b*x)", {"penalty": "lasso(1)"}, {}, "linear in its parameters"),
        ("y ~ x", {"penalty": "lasso(1)", "aggregate": "root_mean"}, {}, "root"),
        ("y ~ x", {"penalty": "lasso(1)"}, {"stderr": "robust"}, "no standard errors"),
        ("y ~ x", {"penalty": "lasso(1)"}, {"exact": True}, "irrational"),
        ("y ~ x", {"penalty": "lasso(1)"}, {"folds": 3}, "cross-validation"),
        ("y ~ I(x*1e-200)", {"penalty": "lasso(1)"}, {}, "too small"),
    ],
)
def test_invalid_penalty_is_refused(model, objective, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.fit(THREE, model, sy.Objective(**objective), **options)


def test_too_many_parameters_are_refused():
    data = {"X": sparse.csr_array((3, 3000)), "y": [1, 2, 2]}
    with pytest.raises(sy.InputError, match=r"limit of 2000.*penalty"):
        sy.fit(data, "y ~ X")
    with pytest.raises(sy.InputError, match="limit of 5000000"):
        sy.fit(data | {"X": sparse.csr_array((3, 10**9))}, "y ~ X", sy.Objective(penalty="lasso(1)"))


def test_sparse_lasso_with_singular_faces_is_proved():
    """Most columns have one entry, so that many are proportional, and there are more of them than rows."""
    rng = np.random.default_rng(0)
    data = {"X": sparse.random_array((500, 4000), density=2e-3, rng=rng, format="csc"), "y": rng.normal(size=500)}
    fit = sy.fit(data, "y ~ X", sy.Objective(penalty="lasso(0.01)"))
    assert fit.status == "optimal"
    assert sy.verify(fit, data).ok


def test_crossed_categories_match_their_sparse_indicators():
    rng = np.random.default_rng(0)
    g, h, x = rng.integers(150, size=2000), rng.integers(80, size=2000), rng.normal(size=(2000, 2))
    data, indicators = {"x": x, "g": g, "h": h, "y": rng.gamma(rng.poisson(1, 2000))}, [np.eye(150)[g], np.eye(80)[h]]
    objective = sy.Objective("tweedie(1.5)", penalty="elastic_net(0.002, l1=0.2, scale=none)")
    fit = sy.fit(data, "y ~ x + C(g) + C(h)", objective)
    expected = sy.fit({"X": np.hstack([x, *indicators]), "y": data["y"]}, "y ~ X", objective)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))


@pytest.mark.parametrize("name", ["log", "poisson", "gamma", "tweedie(1.1)", "tweedie(1.9)"])
def test_linked_loss_keeps_half_its_curvature_within_the_radius(name):
    """The certificate assumes this of every loss with a link."""
    loss, eta = sy.Objective(name).loss_function, np.linspace(-20, 20, 81)
    for actual in (1.0,) if name == "gamma" else (0.0, 1.0):
        curvatures = [
            loss.evaluate_derivatives(np.full(81, actual), eta + side * LINKED_CURVATURE_RADIUS)[2]
            for side in (-1, 0, 1)
        ]
        assert (np.minimum(curvatures[0], curvatures[2]) >= curvatures[1] / 2).all()


@pytest.mark.parametrize("width", [5, 70])
@pytest.mark.parametrize("loss", ["squared", "log"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_predictions_keep_their_digits_at_a_distant_origin(width, loss, convert):
    data, penalty = make_data(loss, width=width), "elastic_net(0.1, l1=0.9)"
    data["X"] = (data["X"] * 64).round() / 64
    moved = data | {"X": convert(data["X"] + 2.0**40)}
    fit, original = (sy.fit(table, "y ~ X", sy.Objective(loss, penalty=penalty)) for table in (moved, data))
    expected = pytest.approx(original.predict(data), abs=1e-8)
    assert fit.predict(moved) == expected
    assert fit.centered.origin["X[0]"] == pytest.approx(2.0**40)
    estimator = (Classifier if loss == "log" else Regressor)(penalty=penalty).fit(moved["X"], data["y"])
    assert (estimator.predict_proba if loss == "log" else estimator.predict)(moved["X"]) == expected


@pytest.mark.parametrize("width", [5, 70])
def test_row_that_breaks_a_dependence_of_free_columns_is_refused(width):
    data = make_data(width=width)
    data |= {"x": data["w"], "z": 2 * data["w"] + 1, "absent": np.zeros(60)}
    fit = sy.fit(data, "y ~ x + z + absent + X", sy.Objective(penalty="lasso(0.1, on=X)"))
    assert len(fit.predict(data)) == 60
    for change in ({"z": data["w"]}, {"absent": np.ones(60)}):
        with pytest.raises(sy.InputError, match="undetermined"):
            fit.predict(data | change)


def test_wide_block_is_converted_by_one_factor_or_refused():
    data = make_data(width=70)
    fit = sy.fit(data, "y ~ X", sy.Objective(penalty="lasso(0.1)", units={"X": "K"}))
    converted = sy.score(data | {"X": data["X"] * 1000}, "y", fit, sy.Objective(units={"X": "mK"}))
    assert converted.value == pytest.approx(fit.loss_value)
    assert sy.score(data, "y", fit, sy.Objective(units={"X[0]": "K"})).value == pytest.approx(fit.loss_value)
    for units in ({"X[0]": "mK"}, {"X": "degC"}):
        with pytest.raises(sy.InputError, match="Convert its columns"):
            sy.score(data, "y", fit, sy.Objective(units=units))
