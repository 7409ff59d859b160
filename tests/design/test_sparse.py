"""Sparse and stacked term matrices agree with their dense form, and so do unpenalised fits to sparse blocks."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import steelyard as sy
from steelyard.data.sparse import convert_sparse
from steelyard.design.block_gram import compute_block_gram
from steelyard.design.gram import compute_dense_gram
from steelyard.design.segments import wrap_array
from steelyard.design.sparse import CompiledIndicatorMatrix, IndicatorMatrix
from steelyard.design.stacked import StackedMatrix
from steelyard.design.term_matrix import DenseMatrix
from steelyard.execution import dataset


def make_sparse_data(row_count=120, width=6, density=0.3):
    rng = np.random.default_rng(0)
    x = sparse.random_array((row_count, width), density=density, rng=rng, format="csc")
    z = rng.normal(size=row_count)
    y = x @ rng.normal(size=width) + z + rng.normal(size=row_count)
    return {"X": x, "z": z, "y": y, "count": rng.poisson(2, row_count), "w": rng.integers(0, 3, row_count)}


def make_indicators(codes, width, use_jit):
    return CompiledIndicatorMatrix(codes.astype(np.uint32), width) if use_jit else IndicatorMatrix(codes, width)


@pytest.mark.parametrize("use_jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_block_gram_matches_dense(use_jit):
    rng = np.random.default_rng(1)
    dense, codes, weights, vector = (
        rng.normal(size=(120, 2)),
        rng.integers(5, size=(2, 120)),
        rng.random(120),
        rng.random(12),
    )
    parts = [make_indicators(codes[0], 4, use_jit), DenseMatrix(dense), make_indicators(codes[1], 5, use_jit)]
    columns = np.hstack([np.eye(5)[codes[0], :4], dense, np.eye(5)[codes[1]], np.ones((120, 1))])
    spans = slice(0, 51), slice(51, None)
    gram = compute_block_gram((StackedMatrix(parts).take_rows(span), weights[span]) for span in spans)
    assert gram.multiply(vector) == pytest.approx(columns.T * weights @ columns @ vector)


@pytest.mark.parametrize("use_jit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("indices", [range(12), [0, 3, 4, 9, 11], [8, 10]])
@pytest.mark.parametrize("storage", ["csc", "csr"])
def test_stacked_matrix_matches_dense(use_jit, indices, storage):
    rng, x = np.random.default_rng(1), make_sparse_data()["X"]
    dense, codes, weights = rng.normal(size=(120, 2)), rng.integers(5, size=120), rng.random(120)
    parts = [DenseMatrix(dense), wrap_array(x.asformat(storage), use_jit), make_indicators(codes, 4, use_jit)]
    matrix = StackedMatrix(parts).take_columns(np.array(indices))
    expected = np.hstack([dense, x.toarray(), np.eye(5)[codes, :4]])[:, indices]
    coefficients, values = rng.normal(size=(3, len(indices))), rng.normal(size=(3, 120))
    shift = rng.normal(size=len(indices)) / 4
    assert matrix.matvec(coefficients) == pytest.approx(coefficients @ expected.T)
    assert matrix.rmatvec(values) == pytest.approx(values @ expected)
    assert matrix.column_norms(weights) ** 2 == pytest.approx(weights @ expected**2)
    assert matrix.take_rows(slice(5, 9)).to_dense() == pytest.approx(expected[5:9])
    assert matrix.gram(shift, weights, values[0]) == pytest.approx(
        compute_dense_gram(expected, shift, weights, values[0])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "expected_dtypes"),
    [
        (-127, ["float64", "int8"]),
        (128, ["float64", "float32"]),
        (0.5, ["float64", "float32"]),
        (0.1, ["float64"]),
        (1e100, ["float64"]),
    ],
)
def test_compressed_columns_are_lossless_and_within_memory_limit(value, expected_dtypes):
    """One entry of the last column has `value`. The block's rows straddle the range of a 16-bit index."""
    rng = np.random.default_rng(0)
    x = rng.poisson(0.2, (70_000, 12)).astype(np.float64)
    x[69_000, -1] = value
    matrix, span = sparse.csc_array(x), slice(30_000, None)
    block = wrap_array(matrix, use_jit=True).take_rows(span)
    parts = block.compress_columns()
    layouts = [part._layout[0] for part in parts]
    assert [ranges.data.dtype.name for ranges in layouts] == expected_dtypes
    copied_bytes = sum(ranges.data.nbytes + ranges.rows.nbytes for ranges in layouts[1:])
    assert copied_bytes <= (matrix.data.nbytes + matrix.indices.nbytes) / 4 * 40_000 / 70_000
    coefficients, values = rng.normal(size=12), rng.normal(size=40_000)
    assert StackedMatrix(parts).matvec(coefficients) == pytest.approx(x[span] @ coefficients, rel=1e-12)
    assert StackedMatrix(parts).rmatvec(values) == pytest.approx(values @ x[span], rel=1e-11)


def test_gram_of_two_categories_matches_dense():
    rng = np.random.default_rng(2)
    first, second, weights = rng.integers(5, size=120), rng.integers(4, size=120), rng.random(120)
    dense, shift = (
        rng.normal(size=(120, 1)),
        np.append(0.9, rng.random(7) / 4),
    )  # the first indicator is mostly its shift
    matrix = StackedMatrix([IndicatorMatrix(first, 4), DenseMatrix(dense), IndicatorMatrix(second, 3)])
    expected = np.hstack([np.eye(5)[first, :4], dense, np.eye(4)[second, :3]])
    assert matrix.gram(shift, weights) == pytest.approx(compute_dense_gram(expected, shift, weights, None))


@pytest.mark.parametrize("convert", [sparse.csc_array, sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize(
    ("model", "loss"), [("y ~ X", "squared"), ("y ~ z + X", "absolute"), ("count ~ X + z", "poisson")]
)
def test_unpenalised_sparse_fit_matches_dense(convert, model, loss):
    data, objective = make_sparse_data(), sy.Objective(loss, weights="w")
    dense_data, sparse_data = data | {"X": data["X"].toarray()}, data | {"X": convert(data["X"])}
    expected, fit = sy.fit(dense_data, model, objective), sy.fit(sparse_data, model, objective)
    assert (fit.status, fit.value, fit.data.digest) == ("optimal", pytest.approx(expected.value), expected.data.digest)
    assert fit.params == pytest.approx(expected.params)
    assert fit.stderr == pytest.approx(expected.stderr)
    assert fit.predict(sparse_data) == pytest.approx(expected.predict(dense_data))
    assert sy.verify(fit, sparse_data).ok
    assert len(fit.ledger) == fit.n


def test_sparse_column_with_distant_origin_keeps_its_digits():
    data = make_sparse_data()
    columns = np.column_stack([data["X"].toarray(), 2.0**30 + np.arange(120)])
    fit = sy.fit(data | {"X": sparse.csr_array(columns)}, "y ~ X")
    expected = sy.fit(data | {"t": np.arange(120)}, "y ~ X + t")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value, rel=1e-9))


def test_missing_value_in_sparse_block_is_located_or_dropped():
    data = make_sparse_data()
    data["X"].data[0] = np.nan
    with pytest.raises(sy.InputError, match=rf"X\[0\].*row {data['X'].indices[0] + 1}\b"):
        sy.fit(data, "y ~ X")
    assert sy.fit(data, "y ~ X", missing="drop").dropped == 1


@pytest.mark.slow
def test_unpenalised_sparse_fit_is_not_densified():
    data = make_sparse_data(100_000, 300, 0.01)
    sy.fit(data, "y ~ X")
    tracemalloc.start()
    fit = sy.fit(data, "y ~ X")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.status == "optimal"
    assert peak_bytes < 100_000 * 300 * 8 / 4


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csr_array, sparse.csc_array])
def test_conversion_shares_the_values_and_indices(container, dtype):
    values = container(np.array([[1, 0, 2], [0, 3, 0]], dtype))
    matrix = convert_sparse("X", values)
    assert np.shares_memory(matrix.data, values.data)
    assert np.shares_memory(matrix.indices, values.indices)
    assert matrix.toarray().tolist() == [[1, 0, 2], [0, 3, 0]]


@pytest.mark.parametrize(
    ("dtype", "storage", "use_jit"),
    [
        *((dtype, "csc", False) for dtype in (np.float32, np.int8, np.bool_, np.longdouble)),
        (np.uint8, "csr", False),
        pytest.param(np.int8, "csc", True, marks=pytest.mark.slow),
        pytest.param(np.float32, "csr", True, marks=pytest.mark.slow),
    ],
)
def test_fit_does_not_depend_on_sparse_dtype(dtype, storage, use_jit, monkeypatch):
    """The squares of these values overflow int8, and their sums round in float32."""
    if use_jit:
        monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    data = make_sparse_data(200, 70)
    matrix = (120 * data["X"]).astype(dtype).asformat(storage)
    narrow, wide = data | {"X": matrix}, data | {"X": matrix.astype(np.float64)}
    penalized = [sy.Objective(loss, penalty="lasso(0.2)") for loss in ("squared", "absolute")]
    for objective in [*penalized, sy.Objective()][: 1 if use_jit else None]:
        fit, expected = (sy.fit(table, "y ~ X", objective) for table in (narrow, wide))
        assert fit.status == "optimal"
        assert fit.params == pytest.approx(expected.params, rel=1e-12, abs=1e-15)
        assert np.asarray(fit.predict(narrow)) == pytest.approx(np.asarray(expected.predict(wide)), rel=1e-12)
        assert sy.verify(fit, wide).ok
