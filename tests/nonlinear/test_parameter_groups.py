"""Parameters by group. The oracle is SciPy's `least_squares` on the dense problem, started at the true values."""

import numpy as np
import pytest
from scipy import optimize, stats

import steelyard as sy
from steelyard.execution.blas import single_threaded_blas

DOSES = np.array([0.03, 0.1, 0.3, 1, 3, 10, 30, 100] * 2)
SHARED_PLATEAUS = {"by": "compound", "shared_params": ["top", "bottom"]}


def evaluate_logistic(point, codes, x):
    ec50, hill = point[2:].reshape(2, -1)[:, codes]
    return point[0] + (point[1] - point[0]) / (1 + (ec50 / x) ** hill)


def generate_plate(group_count, seed=0):
    """Return groups of unequal sizes with precision weights, and the true parameters."""
    random = np.random.default_rng(seed)
    point = np.r_[0.1, 2.0, 10 ** random.uniform(-0.7, 1.3, group_count), random.uniform(0.7, 2, group_count)]
    codes, x = np.arange(group_count).repeat(len(DOSES)), np.tile(DOSES, group_count)
    weights = random.uniform(0.5, 2, len(x))
    y = evaluate_logistic(point, codes, x) + 0.03 * random.standard_normal(len(x)) / np.sqrt(weights)
    is_kept = (np.arange(len(x)) % len(DOSES) < 8) | (codes % 3 > 0)
    return {"compound": codes[is_kept], "x": x[is_kept], "y": y[is_kept], "w": weights[is_kept]}, point


@single_threaded_blas()
def solve_dense(data, start, **options):
    def compute_residuals(point):
        return np.sqrt(data["w"]) * (evaluate_logistic(point, data["compound"], data["x"]) - data["y"])

    result = optimize.least_squares(compute_residuals, start, "cs", xtol=1e-14, ftol=1e-14, gtol=1e-14, **options)
    dof = len(data["y"]) - len(start)
    return result.x, 2 * result.cost / dof * np.linalg.inv(result.jac.T @ result.jac), dof


def test_puromycin(reference):
    path = reference / "fits" / "puromycin.csv"
    fit = sy.fit(path, "rate = vmax[state]*conc/(km + conc)")
    assert fit.params == pytest.approx({"vmax[treated]": 208.63007, "vmax[untreated]": 166.60410, "km": 0.05797183})
    assert (fit.status, fit.uncertainty.interval_method) == ("local", "profile")
    assert sy.verify(fit, path).ok
    options = {"by": "state", "shared_params": ["km"], "subject_to": "0.001 <= km <= 10", "search": "global"}
    proved = sy.fit(path, "rate = michaelis_menten(conc)", **options)
    assert proved.status == "optimal"
    assert proved.params == pytest.approx(fit.params)
    assert sy.verify(proved, path).ok


@pytest.mark.parametrize("group_count", [4, 60], ids=["dense", "block"])
def test_shared_parameters_match_dense_oracle(group_count, tmp_path):
    data, true_point = generate_plate(group_count)
    objective = sy.Objective(weights="w", weight_kind="precision")
    derived = {"difference": "ec50[1] - ec50[2] + top", "potency": "ec50[1]/ec50[2]"}
    sy.fit(data, "y = logistic4(x)", objective, derived=derived, **SHARED_PLATEAUS).save(tmp_path / "fit.json")
    fit = sy.load(tmp_path / "fit.json")
    point, covariance, dof = solve_dense(data, true_point)
    assert fit.status == "local"
    assert sy.verify(fit, data).ok
    assert "ec50[0]" in str(fit)
    assert [*fit.params.values()] == pytest.approx(point, rel=1e-6)
    assert [*fit.stderr.values()] == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-5)
    contrast = np.zeros(len(point))
    contrast[[1, 3, 4]] = 1, 1, -1
    assert fit.derived["difference"].stderr == pytest.approx(np.sqrt(contrast @ covariance @ contrast), rel=1e-5)
    assert fit.derived["potency"].lower < point[3] / point[4] < fit.derived["potency"].upper

    rows = {"compound": np.array([3, 0]), "x": np.array([2.0, 5.0])}
    jacobian = optimize.approx_fprime(point, evaluate_logistic, 1e-7, rows["compound"], rows["x"])
    half_widths = stats.t.ppf(0.975, dof) * np.sqrt((jacobian @ covariance @ jacobian.T).diagonal())
    table = fit.predict_intervals(rows)
    assert fit.predict(rows) == pytest.approx(evaluate_logistic(point, *rows.values()), rel=1e-6)
    assert (table["upper"] - table["predicted"]).to_list() == pytest.approx(half_widths, rel=1e-4)
    with pytest.raises(sy.InputError, match="never saw"):
        fit.predict({"compound": [999], "x": [1.0]})


def test_shared_parameters_cannot_calibrate():
    data = generate_plate(2)[0]
    with pytest.raises(sy.InputError, match="no shared_params"):
        sy.invert(sy.fit(data, "y = logistic4(x)", **SHARED_PLATEAUS), data)


def test_block_verification_rejects_perturbed_point():
    data, _point = generate_plate(60)
    fit = sy.fit(data, "y = logistic4(x)", **SHARED_PLATEAUS)
    for name in ("top", "ec50[7]"):
        assert not sy.verify(fit._replace(params={**fit.params, name: fit.params[name] * 1.001}), data).ok
    assert not sy.verify(fit._replace(value=fit.value * 0.999), data).ok


def test_block_solver_with_bounds_matches_dense_oracle():
    data, true_point = generate_plate(60)
    data["w"] = np.ones(len(data["y"]))
    fit = sy.fit(data, "y = logistic4(x)", subject_to=["hill <= 1.5", "top <= 1.99"], **SHARED_PLATEAUS)
    upper = np.r_[np.inf, 1.99, np.full(60, np.inf), np.full(60, 1.5)]
    point = solve_dense(data, np.minimum(true_point, upper), bounds=(-np.inf, upper))[0]
    assert fit.status == "local"
    assert sy.verify(fit, data).ok
    assert fit.stderr["top"] is None
    assert [*fit.params.values()] == pytest.approx(point, rel=1e-5)


def test_block_solver_names_divergent_group():
    data, _point = generate_plate(60)
    data["y"][data["compound"] == 7] = 0.0  # below the shared bottom at every dose
    fit = sy.fit(data, "y = logistic4(x)", **SHARED_PLATEAUS)
    assert fit.status == "unproved"
    assert "determined: 7." in fit.notes[0]
    bounded = sy.fit(data, "y = logistic4(x)", subject_to=["ec50 <= 1000", "0.3 <= hill <= 3"], **SHARED_PLATEAUS)
    assert (bounded.status, bounded.params["ec50[7]"]) == ("local", pytest.approx(1000))


@pytest.mark.parametrize("group_count", [3, 120], ids=["dense", "block"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_unnamed_curve_needs_no_start_in_any_unit(group_count, scale):
    random = np.random.default_rng(1)
    rates, t = 10 ** random.uniform(-1, 0.3, group_count), np.linspace(0, 10, 12)
    data = {"g": np.arange(group_count).repeat(12), "t": np.tile(t, group_count) * scale}
    data["y"] = 5 * np.exp(-np.outer(rates, t)).ravel() + 1e-5 * random.standard_normal(12 * group_count)
    objective = sy.Objective(units={"t": "s", "y": "mg"}, sigma=1e-5)
    fit = sy.fit(data, "y = a*exp(-k[g]*t)", objective)
    assert [*fit.params.values()] == pytest.approx([5, *rates / scale], rel=1e-3)
    assert (fit.status, fit.param_units["k[1]"], fit.chi_square.dof) == ("local", "1/s", 11 * group_count - 1)


def test_constraints_and_starts_name_blocks_or_members():
    data, _point = generate_plate(3)
    model = "y = top/(1 + (ec50[compound]/x)**hill[compound])"
    start = {"ec50": 1, "ec50[0]": 4, "hill": 1}
    tied = sy.fit(data, model, subject_to=["hill[0] == hill[1] == hill[2]", "ec50 >= 0"], start=start)
    shared = sy.fit(data, model.replace("hill[compound]", "hill"))
    assert (tied.value, tied.params["hill[2]"]) == pytest.approx((shared.value, shared.params["hill"]))


def test_linear_equation_with_two_columns_is_optimal():
    random = np.random.default_rng(0)
    data = {"g": list("ab") * 6, "h": list("uvw") * 4, "x": random.random(12), "y": random.random(12)}
    fit = sy.fit(data, "y = a[g] + b[h]*x", "absolute")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(sy.fit(data, "y ~ g + h:x", "absolute").value))
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y = a[compund]*x", {}, "Write compound"),
        ("y = logistic4(x)", {"shared_params": ["top"]}, "needs by="),
        ("y = logistic4(x)", {"by": "compound", "shared_params": ["tpo"]}, "not a parameter"),
        ("y ~ x", {"by": "compound", "shared_params": ["x"]}, "needs an equation"),
        ("y = logistic4(x)", {"objective": "absolute", **SHARED_PLATEAUS}, "needs squared loss"),
        ("y = logistic4(x)", {"search": "global", **SHARED_PLATEAUS}, "needs squared loss"),
        ("y = logistic4(x)", {"subject_to": "ec50[1] <= ec50[2]", **SHARED_PLATEAUS}, "in all groups"),
        ("y = logistic4(x - 1)", SHARED_PLATEAUS, "0 or more"),
    ],
)
def test_invalid_arguments(model, options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.fit(generate_plate(60)[0], model, **options)


@pytest.mark.parametrize("weight_kind", [None, "frequency"])
def test_block_sandwich_matches_dense_hc2(weight_kind):
    data, _point = generate_plate(60)
    data["w"] = np.ceil(2 * data["w"])
    objective = sy.Objective(weights="w", weight_kind=weight_kind)
    fit = sy.fit(
        data, "y = logistic4(x)", objective, stderr="robust", derived={"sum": "top + ec50[0]"}, **SHARED_PLATEAUS
    )
    point, inputs = np.array([*fit.params.values()]), (data["compound"], data["x"])
    jacobian = (
        np.array([evaluate_logistic(point + step, *inputs).imag for step in 1e-20j * np.eye(len(point))]).T * 1e20
    )
    counts, precisions = (data["w"], 1) if weight_kind else (1, data["w"])
    with single_threaded_blas():
        influences = np.linalg.solve(jacobian.T * data["w"] @ jacobian, jacobian.T)
        leverages = precisions * np.vecdot(jacobian, influences.T)
        variances = counts * (precisions * (data["y"] - evaluate_logistic(point, *inputs))) ** 2 / (1 - leverages)
        covariance = influences * variances @ influences.T
    assert [*fit.stderr.values()] == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-6)
    assert fit.derived["sum"].stderr == pytest.approx(np.sqrt(covariance[1:3, 1:3].sum()), rel=1e-6)


@pytest.mark.parametrize("noise", ["constant", "proportional", "by_group"])
def test_block_intervals_cover_under_unequal_variances(noise, tmp_path):
    data, point = generate_plate(400)
    random, signals = np.random.default_rng(1), evaluate_logistic(point, data["compound"], data["x"])
    is_noisy = np.arange(400) % 4 == 0
    scales = {"constant": 1, "proportional": signals, "by_group": np.where(is_noisy, 3, 0.5)[data["compound"]]}[noise]
    data["y"] = signals + 0.02 * scales * random.standard_normal(len(signals))
    sy.fit(data, "y = logistic4(x)", derived={"ratio": "ec50[1]/ec50[2]"}, **SHARED_PLATEAUS).save(
        tmp_path / "fit.json"
    )
    fit = sy.load(tmp_path / "fit.json")
    lower, upper = np.array([*fit.intervals.values()]).T
    is_covered = ((lower <= point) & (point <= upper))[2:].reshape(2, -1)
    assert fit.uncertainty.interval_method == ("wald" if noise == "constant" else "sandwich")
    assert is_covered[:, is_noisy].mean() >= 0.9  # 3 standard errors below 95%
    table = fit.predict_intervals(data)
    assert np.mean((table["lower"].to_numpy() <= signals) & (signals <= table["upper"].to_numpy())) >= 0.9
