"""Groups of rows with equal labels, whether or not they are consecutive."""

import numpy as np
import pytest

from steelyard.data.table import Block, ColumnRequest, Labels
from steelyard.execution.digest import hash_rows
from steelyard.execution.label_groups import group_by_labels


@pytest.mark.parametrize("names", [(), ("g",), ("g", "h")])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_each_row_gets_the_hash_of_its_own_labels(names, is_sorted):
    codes = np.random.default_rng(0).choice(np.int32([0, 2, 3]), (2, 200))
    codes = np.sort(codes) if is_sorted else codes
    block = Block(range(200), labels={"g": Labels(codes[0], tuple("abcde")), "h": Labels(codes[1], tuple("vwxyz"))})
    groups = group_by_labels(block, names)
    expected = hash_rows(block, ColumnRequest(labels=names))[0]
    assert groups.expand_to_rows(groups.keys).tolist() == expected.tolist()
    assert groups.sizes.tolist() == np.bincount(groups.expand_to_rows(np.arange(len(groups.keys)))).tolist()
    assert len(names) != 1 or len(groups.keys) == 3
