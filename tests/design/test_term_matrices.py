"""Laws that every storage format of a term matrix obeys, checked against the plain array."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from steelyard.design.columns import ColumnMatrix
from steelyard.design.sparse import IndicatorMatrix
from steelyard.design.stacked import StackedMatrix
from steelyard.design.term_matrix import DenseMatrix

ROW_COUNT, WIDTH = 263, 9
INDICATOR_INDICES = np.arange(1, 7)
FORMATS = {
    "row_major": lambda array, codes: DenseMatrix(array),
    "column_major": lambda array, codes: DenseMatrix(np.asfortranarray(array)),
    "categorical": lambda array, codes: StackedMatrix(
        [DenseMatrix(array[:, :1]), IndicatorMatrix(codes, 6), DenseMatrix(array[:, 7:])]
    ),
    "compiled_dense": lambda array, codes: DenseMatrix(array, use_jit=True),
    "compiled_columns": lambda array, codes: ColumnMatrix(array.T),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def codes(rng):
    """The code 0 never occurs, and the last code has no indicator."""
    return rng.integers(1, len(INDICATOR_INDICES) + 1, ROW_COUNT)


@pytest.fixture
def array(rng, codes):
    values = rng.normal(size=(ROW_COUNT, WIDTH))
    values[:, INDICATOR_INDICES] = codes[:, None] == np.arange(len(INDICATOR_INDICES))
    return values


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow if "compiled" in name else ()) for name in FORMATS])
def matrix(request, array, codes):
    return FORMATS[request.param](array, codes)


@pytest.fixture(params=["unweighted", "weighted"])
def weights(request, rng):
    return rng.uniform(0, 3, ROW_COUNT) if request.param == "weighted" else None


@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_products_match_array(matrix, array, rng, batch_shape):
    coefficients, values = rng.normal(size=(*batch_shape, WIDTH)), rng.normal(size=(*batch_shape, ROW_COUNT))
    assert_allclose(matrix.matvec(coefficients), coefficients @ array.T, atol=1e-12)
    assert_allclose(matrix.rmatvec(values), values @ array, atol=1e-12)


@pytest.mark.parametrize("has_target", [False, True])
def test_gram_matches_augmented_array(matrix, array, weights, rng, has_target):
    shift, target = rng.normal(size=WIDTH), rng.normal(size=ROW_COUNT) if has_target else None
    augmented = np.column_stack([array - shift, np.ones(ROW_COUNT), target if has_target else np.zeros(ROW_COUNT)])
    expected = augmented.T * (1 if weights is None else weights) @ augmented
    assert_allclose(matrix.gram(shift, weights, target), expected, atol=1e-10)


def test_column_norms_match_gram_diagonal(matrix, weights):
    assert_allclose(matrix.column_norms(weights) ** 2, matrix.gram(np.zeros(WIDTH), weights).diagonal()[:WIDTH])


def test_affine_transform_matches_array(matrix, array, rng):
    shift, factor, constant = rng.normal(size=WIDTH), rng.normal(size=(WIDTH, 4)), rng.normal(size=4)
    assert_allclose(matrix.transform_affine(shift, factor, constant), (array - shift) @ factor + constant, atol=1e-12)


@pytest.mark.parametrize("selection", [slice(3, None, 7), np.array([5, 0, 5]), np.arange(ROW_COUNT) < 9, slice(0)])
def test_row_selection_matches_array(matrix, array, selection):
    selected = matrix.take_rows(selection)
    assert selected.shape == array[selection].shape
    assert_array_equal(selected.to_dense(), array[selection])


def test_pickling_preserves_products(matrix, array):
    restored = pickle.loads(pickle.dumps(matrix))
    assert_array_equal(restored.to_dense(), array)
    assert_allclose(restored.matvec(np.ones(WIDTH)), array.sum(axis=1), atol=1e-12)
