"""The column names of a wide block, which are formatted lazily, behave as a tuple of them."""

import numpy as np
import pytest
from scipy import sparse

import steelyard as sy
from steelyard.data.block_names import concatenate_names, list_block_columns

WIDTH = 1_001


def test_lazy_names_match_tuple():
    names = concatenate_names([["a"], list_block_columns("X", WIDTH), list_block_columns("Z", 2)])
    expected = ("a", *(f"X[{index}]" for index in range(WIDTH)), "Z[0]", "Z[1]")
    for name in ["a", "X", "X[0]", "X[1000]", "X[1001]", "X[01]", "X[-1]", "X[１]", "Z[1]", "Z[2]", None]:
        assert (name in names) == (name in expected)
    assert (len(names), tuple(names), names[-3:], names.index("X[7]")) == (len(expected), expected, expected[-3:], 8)


def test_wide_block_is_read_whole_and_by_column():
    x = sparse.random_array((40, WIDTH), density=0.3, rng=np.random.default_rng(0), format="csc")
    data = {"X": x, "y": 1 + 2 * x[:, [1000]].toarray()[:, 0]}
    assert sy.fit(data, "y ~ X[1000]").params == pytest.approx({"Intercept": 1, "X[1000]": 2})
    fit = sy.fit(data, "y ~ X", sy.Objective(penalty="lasso(0.1)"))
    assert [name for name, value in fit.params.items() if value] == ["Intercept", "X[1000]"]
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("order", [1, -1])
def test_column_named_as_block_column_is_refused(order):
    columns = [("X", np.eye(3)), ("X[1]", [1, 2, 3]), ("y", [1, 0, 2])]
    with pytest.raises(sy.InputError, match=r"Two columns are named X\[1\]"):
        sy.fit(dict(columns[::order]), "y ~ X")
