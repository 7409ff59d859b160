"""Compiled hashing of labels. The oracle is `hashlib`."""

from hashlib import blake2b

import numpy as np
import pytest

from steelyard.data.integer_levels import IntegerLevels
from steelyard.data.table import Block, ColumnRequest, Labels
from steelyard.execution import label_kernels
from steelyard.execution.digest import hash_rows

TEXT_LEVELS = ("", "é中\ud800", *("abcdefghijklm"[length % 13] * length for length in range(1, 129)))


@pytest.fixture(autouse=True)
def compile_for_few_labels(monkeypatch):
    monkeypatch.setattr(label_kernels, "_MIN_COMPILED_LABELS", 1)
    monkeypatch.setattr(label_kernels, "_MIN_TASK_LABELS", 1)


def make_integer_levels(dtype):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, 100, dtype)
    return IntegerLevels(np.append(values, np.array([limits.min, limits.max, 0, 9, 10], dtype)))


@pytest.mark.parametrize(
    "levels",
    [
        TEXT_LEVELS,
        (*TEXT_LEVELS, "x" * 129),
        (*TEXT_LEVELS, "a\0b"),
        *map(make_integer_levels, ["int8", "int64", "uint64"]),
    ],
)
def test_compiled_hashes_match_blake2b(levels):
    digests = [blake2b(level.encode("utf-8", "replace"), digest_size=8).digest() for level in levels]
    expected = [int.from_bytes(digest, "little") for digest in digests]
    assert label_kernels.hash_labels_compiled(levels).tolist() == [*expected, 0]


@pytest.mark.parametrize(("last_code", "last_value"), [(0, -0.0), (-1, 1.0), (129, np.inf)])
@pytest.mark.parametrize("row_count", [3, 9001])
def test_compiled_row_hashes_match_numpy(last_code, last_value, row_count):
    rng = np.random.default_rng(0)
    codes, values = rng.integers(130, size=(2, row_count)), rng.normal(size=(row_count, 2))
    codes[1, -1], values[-1, 1] = last_code, last_value

    def hash_block(use_jit):
        labels = {"g": Labels(codes[0], TEXT_LEVELS), "h": Labels(codes[1], TEXT_LEVELS)}
        block = Block(range(row_count), {"x": values[:, 0], "y": values[:, 1]}, labels)
        hashes, is_complete = hash_rows(block, ColumnRequest(("x", "y"), ("g", "h")), use_jit)
        return hashes.tolist(), is_complete

    assert hash_block(True) == hash_block(False)
    assert hash_block(True)[1] == (last_code == 0)


def test_integer_levels_behave_as_a_tuple_of_strings():
    levels, expected = IntegerLevels(np.array([-3, 0, 12])), ("-3", "0", "12")
    assert levels == expected == IntegerLevels(levels.values)
    assert (hash(levels), levels[1:], levels.index("12")) == (hash(expected), expected[1:], 2)
    assert "0" in levels
    assert "00" not in levels
