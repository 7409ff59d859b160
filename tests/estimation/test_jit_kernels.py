"""The Numba kernels used for large inputs must match the NumPy implementation on the same data."""

import pickle
from decimal import Decimal, localcontext
from fractions import Fraction

import numba
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import csr_array

import steelyard as sy
from steelyard.design.columns import ColumnMatrix
from steelyard.design.multi_output_products import accumulate_gradients, predict_outputs
from steelyard.design.row_product_kernels import CompiledRowProduct
from steelyard.design.row_products import RowProduct
from steelyard.design.rows import DesignBlock, ImplicitDesign
from steelyard.design.scaling import Whitening
from steelyard.design.term_matrix import DenseMatrix
from steelyard.design.tile_products import accumulate_gradient, build_tile_state, predict_tile
from steelyard.design.tiles import TILE_ROWS, allocate_tile
from steelyard.execution import dataset
from steelyard.execution.digest import PartialHashes
from steelyard.execution.hashing import fold_high_bits, get_hash_multipliers
from steelyard.expressions.ast import Column, NumberLiteral, Parameter, make_call
from steelyard.expressions.common_subexpressions import Tape
from steelyard.jit import compiling, elementary
from steelyard.objective.losses.softmax import Softmax
from steelyard.problems.fused import compute_fused_smooth_sums
from steelyard.problems.nonlinear.kernels import InnerProductProgram
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms
from steelyard.solvers.crash_basis import find_crash_basis

pytestmark = pytest.mark.slow

MEMORY_LAYOUTS = {
    "row-major": lambda x: x,
    "column-major": np.asfortranarray,
    "column slice": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "strided rows": lambda x: np.repeat(x, 2, axis=0)[::2],
    "negative stride": lambda x: np.asfortranarray(x[::-1])[::-1],
    "float32": lambda x: x.astype(np.float32),
}


def set_jit_threshold(monkeypatch, cell_count):
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", cell_count)


def fit_with_numpy_and_jit(monkeypatch, data, model, objective):
    set_jit_threshold(monkeypatch, 10**12)
    numpy_fit = sy.fit(data, model, objective)
    set_jit_threshold(monkeypatch, 0)
    return numpy_fit, sy.fit(data, model, objective)


def assert_same_optimum(jit_fit, numpy_fit):
    assert jit_fit.status == numpy_fit.status == "optimal"
    assert jit_fit.fingerprint == numpy_fit.fingerprint
    assert jit_fit.value == pytest.approx(numpy_fit.value, rel=1e-12)


def make_data(row_count, column_count, loss="squared"):
    """Return shifted and unevenly scaled predictors, with an outcome in the domain of `loss`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    linear_predictor = x @ rng.normal(size=column_count) / np.sqrt(4 * column_count)
    outcome_by_loss = {
        "log": linear_predictor + rng.logistic(size=row_count) > 0,
        "poisson": rng.poisson(np.exp(linear_predictor)),
        "gamma": rng.gamma(3, np.exp(linear_predictor) / 3),
    }
    y = outcome_by_loss.get(loss, linear_predictor + rng.standard_t(3, row_count))
    column_scales = 10.0 ** rng.uniform(-2, 2, column_count)
    return {"X": x * column_scales + 5, "y": y, "w": rng.uniform(0.2, 3, row_count)}


@pytest.mark.parametrize("layout", ["row-major", "column-major"])
@pytest.mark.parametrize("column_count", [45, 103, 390])
def test_wide_jit_fit_matches_numpy(column_count, layout, monkeypatch):
    data = make_data(1_501, column_count)
    data["X"] = MEMORY_LAYOUTS[layout](data["X"])
    numpy_fit, jit_fit = fit_with_numpy_and_jit(monkeypatch, data, "y ~ X", sy.Objective(weights="w"))
    assert_same_optimum(jit_fit, numpy_fit)


@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
@pytest.mark.parametrize("loss", ["squared", "huber(1.5)", "expectile(0.8)", "log", "poisson", "gamma", "absolute"])
def test_jit_fit_matches_numpy_for_each_memory_layout(loss, layout, monkeypatch):
    data = make_data(21_003, 11, loss)
    data["X"] = MEMORY_LAYOUTS[layout](data["X"])
    numpy_fit, jit_fit = fit_with_numpy_and_jit(monkeypatch, data, "y ~ X", sy.Objective(loss, weights="w"))
    assert_same_optimum(jit_fit, numpy_fit)
    assert dict(jit_fit.params) == pytest.approx(dict(numpy_fit.params), rel=1e-6)
    assert dict(jit_fit.stderr) == pytest.approx(dict(numpy_fit.stderr), rel=1e-6)
    assert sy.verify(numpy_fit, data)


@pytest.mark.parametrize(
    "model",
    ["y ~ 1", "y ~ a", "y ~ a + b - 1", "y ~ a*b + g + log(w)", "y ~ a + offset(log(w))", "k ~ a + b", "y ~ w + C(k)"],
)
def test_jit_fit_matches_numpy_for_each_formula(model, monkeypatch):
    data = make_data(21_003, 2, "poisson")
    data["a"], data["b"] = data.pop("X").T
    data["g"] = np.random.default_rng(1).choice(list("pqr"), 21_003)
    data["k"] = data["y"] % 3
    objective = sy.Objective("log" if model.startswith("k") else "poisson", weights="w")
    numpy_fit, jit_fit = fit_with_numpy_and_jit(monkeypatch, data, model, objective)
    assert_same_optimum(jit_fit, numpy_fit)


def test_jit_fit_detects_separation(monkeypatch):
    data = make_data(21_003, 9, "log")
    data["X"][:, 0] = data["y"] & (np.arange(21_003) < 20)
    numpy_fit, jit_fit = fit_with_numpy_and_jit(monkeypatch, data, "y ~ X", sy.Objective("log"))
    assert jit_fit.status == numpy_fit.status == "not_attained"


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
@pytest.mark.parametrize("model", ["y ~ X", "y ~ X + log(X[3] + 1000)"])
def test_jit_fit_reports_or_drops_non_finite_value(non_finite, model, monkeypatch):
    set_jit_threshold(monkeypatch, 0)
    data = make_data(3_000, 9)
    complete_rows = {name: np.delete(column, 1_234, axis=0) for name, column in data.items()}
    data["X"][1_234, 3] = non_finite
    with pytest.raises(sy.InputError, match=r"X\[3\] has a missing or infinite value in row 1235"):
        sy.fit(data, model)
    assert sy.fit(data, model, missing="drop").value == pytest.approx(sy.fit(complete_rows, model).value)


@pytest.mark.parametrize("row_count", [1, 7, 8, 9, 256, 263, 2_500])
@pytest.mark.parametrize("column_count", [1, 7, 8, 9, 30, 47, 102, 385])
def test_matrix_products_match_numpy(row_count, column_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    x[0, 0] = -0.0
    shift = rng.normal(size=column_count)
    y, weights = rng.uniform(size=(2, row_count))
    columns = pickle.loads(pickle.dumps(ColumnMatrix(x.T)))

    augmented = np.column_stack([x - shift, np.ones(row_count), y])
    expected_gram = (augmented.T * weights) @ augmented
    multipliers = get_hash_multipliers(column_count) * (np.arange(column_count) % 5 != 1)
    expected_states = 1 + fold_high_bits((x + 0.0).view(np.uint64)) @ multipliers
    for matrix in (DenseMatrix(x, use_jit=True), columns):
        hashes = PartialHashes(np.ones(row_count, np.uint64), multipliers)
        for optional_hashes in (None, hashes):
            assert np.allclose(matrix.gram(shift, weights, y, optional_hashes), expected_gram, rtol=0, atol=1e-10)
        assert (hashes.states == expected_states).all()
    assert columns.matvec(shift) == pytest.approx(x @ shift)
    assert columns.matvec(x[:2]) == pytest.approx(x[:2] @ x.T)
    assert columns.rmatvec(y) == pytest.approx(y @ x)


def compile_elementwise(function):
    assert compiling.register_formula(function) == ()
    return numba.njit(lambda values: np.array([function(value) for value in values]))


@pytest.mark.parametrize(
    ("name", "decimal_function"),
    [("exp", Decimal.exp), ("log", Decimal.ln), ("log1p", lambda value: (1 + value).ln())],
)
def test_elementary_functions_are_accurate_to_two_ulps(name, decimal_function):
    function = compile_elementwise(getattr(elementary, name))
    rng = np.random.default_rng(0)
    near_zero = rng.uniform(-1, 1, 300) * 10.0 ** rng.uniform(-20, 0, 300)
    exponents = rng.uniform(-745, 709, 300)
    inputs_by_name = {
        "exp": [exponents, near_zero, rng.normal(size=300)],
        "log": [np.exp(exponents), 1 + near_zero, rng.uniform(0, 3, 300)],
        "log1p": [np.exp(exponents[exponents > -50]), near_zero, rng.uniform(-1, 3, 300)],
    }
    inputs = np.concatenate(inputs_by_name[name])
    with localcontext(prec=60):
        expected = np.array([float(decimal_function(Decimal(value))) for value in inputs])
    assert (np.abs(function(inputs) - expected) <= 2 * np.spacing(np.abs(expected))).all()

    special_values = np.array(
        [0.0, -0.0, -1, -2, 1, 5e-324, 709.7, 709.8, -745, -746, 1.7e308, -1e308, np.inf, -np.inf, np.nan]
    )
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(special_values)
        assert function(special_values) == pytest.approx(expected, rel=1e-15, abs=0, nan_ok=True)


def test_log1p_unit_is_accurate_to_two_ulps():
    rng = np.random.default_rng(0)
    inputs = np.concatenate([rng.random(600), 10.0 ** rng.uniform(-30, 0, 300), [0, 1, 2**0.5 - 1]])
    with localcontext(prec=80):
        expected = np.array([float((1 + Decimal(value)).ln()) for value in inputs])
    assert (np.abs(compile_elementwise(elementary.log1p_unit)(inputs) - expected) <= 2 * np.spacing(expected)).all()


def test_compiled_minimum_and_maximum_propagate_nan():
    compiling.register_formula(elementary.minimum)
    clip = numba.njit(lambda value: elementary.minimum(elementary.maximum(value, -1.0), 2.0))
    np.testing.assert_equal([clip(value) for value in (-np.inf, 0.5, 3.0, np.nan)], [-1, 0.5, 2, np.nan])


def compute_fit_value(data):
    fit = sy.fit(data, "y ~ X", sy.Objective(weights="w"))
    return fit.value, fit.n


def compute_ranking_value(data):
    comparison = sy.compare(data, "y", ["a", "b"], sy.Objective(weights="w"))
    return comparison.ranking[0].value, comparison.n


@pytest.mark.parametrize("compute_value", [compute_fit_value, compute_ranking_value])
def test_fused_passes_validate_weights(compute_value, monkeypatch):
    data = make_data(600, 2)
    data |= {"a": data["X"][:, 0].copy(), "b": data["X"][:, 1].copy()}
    data["w"][300] = 0
    expected = compute_value(data)
    set_jit_threshold(monkeypatch, 0)
    assert compute_value(data) == pytest.approx(expected, rel=1e-12)
    for weight in (-1e-9, np.inf, np.nan):
        data["w"][300] = weight
        with pytest.raises(sy.InputError, match="row 301"):
            compute_value(data)


@pytest.mark.parametrize("row_count", [3, 256, 517])
@pytest.mark.parametrize("column_count", [1, 4, 7, 8, 13, 34])
@pytest.mark.parametrize("output_count", [1, 2, 5])
def test_tile_products_match_numpy(row_count, column_count, output_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count + 1, column_count))
    x[-1] = np.nan  # adjacent in memory to the last row, and never to be read
    x = x[:-1]
    augmented = rng.normal(size=(output_count, column_count + 1))
    design = np.column_stack([x, np.ones(row_count)])
    for matrix in (DenseMatrix(x, use_jit=True), ColumnMatrix(x.T)):
        state = build_tile_state(matrix.get_kernel_source(), augmented)
        multiply_by_gram(state, allocate_tile(column_count), row_count, output_count > 1)
        assert state.get_augmented_gradient(output_count) == pytest.approx(augmented @ design.T @ design)


@pytest.mark.parametrize(("row_count", "column_count", "output_count"), [(3, 1, 1), (517, 7, 8), (600, 13, 3)])
def test_compiled_row_product_matches_numpy(row_count, column_count, output_count):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(row_count, column_count)), rng.random((2, row_count))
    coefficients = rng.normal(size=(output_count, column_count + 1))
    expected = np.column_stack([x, np.ones(row_count)]) @ coefficients.T
    for matrix in (DenseMatrix(x, use_jit=True), ColumnMatrix(x.T)):
        product = CompiledRowProduct(matrix, coefficients)
        assert product.compute_squared_norms() == pytest.approx((expected**2).sum(axis=1), rel=1e-12)
        assert product.sum_fourth_powers(weights) == pytest.approx(weights @ expected**4, rel=1e-12)


@pytest.mark.parametrize("use_jit", [False, True])
@pytest.mark.parametrize("column_count", [0, 3])
def test_fourth_powers_of_a_coded_row_product(column_count, use_jit):
    rng = np.random.default_rng(0)
    dense, factor, table = (rng.normal(size=shape) for shape in [(300, column_count), (column_count, 9), (5, 9)])
    codes, weights = rng.integers(5, size=300), rng.random((2, 300))
    sums = RowProduct(dense, factor, table, codes, use_jit).sum_fourth_powers(weights)
    assert sums == pytest.approx(weights @ (dense @ factor + table[codes]) ** 4, rel=1e-12)


@numba.njit
def multiply_by_gram(state, tile, row_count, has_several_outputs):
    for start in range(0, row_count, TILE_ROWS):
        tile_row_count = min(TILE_ROWS, row_count - start)
        if has_several_outputs:
            predict_outputs(state, tile, start, tile_row_count)
        else:
            predict_tile(state, start, tile_row_count)
        for output in range(len(state.eta)):
            for row in range(TILE_ROWS):
                state.slopes[output, row] = state.eta[output, row]
        if has_several_outputs:
            accumulate_gradients(state, tile, start, tile_row_count)
        else:
            accumulate_gradient(state, start, tile_row_count)


@pytest.mark.parametrize("eta_scale", [1, 100])
@pytest.mark.parametrize("class_count", [3, 6])
def test_softmax_kernel_matches_numpy(class_count, eta_scale):
    rng, loss, row_count = np.random.default_rng(0), Softmax(), 517
    x, theta = rng.normal(size=(row_count, 1)), eta_scale * rng.normal(size=(class_count - 1, 2))
    offset, weights = rng.uniform(0.2, 3, (2, row_count))
    actual = rng.integers(class_count, size=row_count).astype(float)
    identity = Whitening(np.zeros(1), 0.0, (1, 1.0), np.ones(2), np.eye(2), np.eye(2), rank=2, condition=1.0)
    rows = DesignBlock(ImplicitDesign(DenseMatrix(x, use_jit=True), identity), actual, offset, weights, None)
    losses, slope, curvature = loss.evaluate_derivatives(actual, rows.compute_eta(theta))
    trace = curvature.sum(axis=0) ** 2 - (curvature**2).sum(axis=0)
    for with_curvature in (False, True):
        sums, jit_curvature = compute_fused_smooth_sums(loss, rows, rows.design, theta, with_curvature)
        total, gradient, slope_squares, curvature_sum, min_slopes = sums
        assert total == pytest.approx(losses @ weights, rel=1e-12)
        assert gradient == pytest.approx(rows.design.rmatvec(weights * slope).ravel(), rel=1e-11)
        assert [slope_squares, curvature_sum] == pytest.approx([(slope**2 @ weights).sum(), trace @ weights], rel=1e-11)
        expected_min_slope = (np.sqrt(weights) * loss.get_recession_slopes(actual, slope)).min()
        assert min_slopes == pytest.approx([expected_min_slope], rel=1e-9, abs=1e-150)
    assert jit_curvature == pytest.approx(curvature, rel=1e-11, abs=1e-300)


@pytest.mark.parametrize(
    "model",
    [
        "y = logistic4(x)",
        "y = logistic5(x)",
        "y = a + b*x**p",
        "y = a + b*exp(-(x/s)**2)",
        "y = a + b*tanh(k*x) + c*sqrt(x + k**2)",
    ],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_jit_curve_fit_matches_numpy(model, weights, monkeypatch):
    rng = np.random.default_rng(0)
    x = np.append(0.0, rng.uniform(0, 9, 33_002))
    data = {"x": x, "y": 3 - 2 / (1 + (x / 2) ** 1.5) + rng.normal(0, 0.1, len(x)), "w": rng.uniform(0.2, 3, len(x))}
    numpy_fit, jit_fit = fit_with_numpy_and_jit(monkeypatch, data, model, sy.Objective("squared", weights=weights))
    assert jit_fit.status == numpy_fit.status == "local"
    assert jit_fit.value == pytest.approx(numpy_fit.value, rel=1e-12)
    assert dict(jit_fit.params) == pytest.approx(dict(numpy_fit.params), rel=1e-6)


@pytest.mark.parametrize("exponent", [-2.0, -0.5, 0.0, 1.0, 1.7, 3.0])
@pytest.mark.parametrize("base", [0.0, 1e-310, 1e-30, 0.3, 1.0, 7.0, 1e30, np.inf, -2.0])
def test_curve_kernel_matches_numpy_for_powers_and_logarithms(base, exponent):
    p, x = Parameter("p"), Column("x")
    decremented = make_call("**", x, make_call("+", p, NumberLiteral(Fraction(-1))))
    trees = [make_call("**", x, p), decremented, make_call("log", x), make_call("exp", x), Column("one")]
    tape, leaves = Tape(trees, [p, x, trees[-1]]), [np.float64(exponent), np.full(5, base), np.ones(5)]
    with np.errstate(all="ignore"):
        expected = [values[0] for values in tape(*leaves)[:4]]
        program = InnerProductProgram(tape, 1, 2, [(index, 4) for index in range(4)])
        means = program.compute_products(np.array([exponent]), leaves[1:], None) / 5
    assert means == pytest.approx(expected, rel=1e-13, abs=0, nan_ok=True)


@pytest.mark.parametrize(("term_count", "size"), [(1, 1), (9, 1), (40, 3), (900, 12)])
@pytest.mark.parametrize("level", [0.5, 0.9])
def test_crash_basis_is_optimal_for_continuous_targets(term_count, size, level):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(term_count, size)), rng.standard_t(3, term_count)
    weights = rng.uniform(0.2, 3, term_count)
    terms = PiecewiseLinearTerms(matrix, target, weights * (level - 1), weights * level)
    basis = find_crash_basis(terms, np.zeros(size), target, np.linalg.norm(matrix, axis=1))
    # The dual program: its solution is strictly between the slopes at the basic terms only.
    duals = linprog(-target, A_eq=matrix.T, b_eq=np.zeros(size), bounds=np.column_stack(terms[2:])).x
    is_basic = np.minimum(duals - terms.lower_slope, terms.upper_slope - duals) > 1e-9
    assert sorted(basis) == np.flatnonzero(is_basic).tolist()


@pytest.mark.parametrize("model", ["y ~ X", "y ~ X + I(2*X[0])", "y ~ g"])
@pytest.mark.parametrize("constraints", [[], ["Intercept <= -1"]])
@pytest.mark.parametrize("objective", [sy.Objective("quantile(0.9)"), sy.Objective("absolute", aggregate="max")])
def test_jit_vertex_fit_matches_numpy_with_ties(model, constraints, objective, monkeypatch):
    data = make_data(21_003, 3, "poisson")
    data["X"], data["g"] = data["X"].round(), np.random.default_rng(1).choice(list("pqr"), 21_003)
    values = []
    for cell_count in (10**12, 0):
        set_jit_threshold(monkeypatch, cell_count)
        fit = sy.fit(data, model, objective, subject_to=constraints)
        assert fit.status == "optimal"
        values.append(fit.value)
    assert values[1] == pytest.approx(values[0], rel=1e-12)


@pytest.mark.parametrize("layout", [*MEMORY_LAYOUTS, "columns", "sparse"])
@pytest.mark.parametrize("other_terms", ["", " + g + z^2"])
def test_prediction_by_matrix_product_matches_definition(monkeypatch, layout, other_terms):
    rng = np.random.default_rng(0)
    x, z, is_b = rng.integers(-9, 9, (300, 4)) / 4, rng.normal(size=300), rng.random(300) < 0.5
    expected = 1 + x @ [2, -3, 0.5, 4] + (5 * is_b - z**2 if other_terms else 0)

    def build_table(matrix):
        others = {"z": z, "g": np.where(is_b, "b", "a"), "y": expected}
        if layout == "columns":
            return others | dict(zip("pqrs", matrix.T.copy(), strict=True))
        return others | {"X": csr_array(matrix) if layout == "sparse" else MEMORY_LAYOUTS[layout](matrix)}

    fit = sy.fit(build_table(x), ("y ~ p + q + r + s" if layout == "columns" else "y ~ X") + other_terms)
    set_jit_threshold(monkeypatch, 0)
    assert fit.predict(build_table(x)) == pytest.approx(expected, abs=1e-12)
    x[41, 2] = expected[41] = np.nan
    assert fit.predict(build_table(x), missing="drop") == pytest.approx(expected, abs=1e-12, nan_ok=True)
    with pytest.raises(sy.InputError, match="missing or infinite value in row 42"):
        fit.predict(build_table(x))
    if layout != "float32":
        x[41] = 1e308, 0, 0, 1e308
        with pytest.raises(sy.InputError, match="is inf in row 42"):
            fit.predict(build_table(x))
