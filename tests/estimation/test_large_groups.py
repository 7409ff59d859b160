"""`fit(by=)` on a table that exceeds the memory limit, which these tests lower."""

import gc
import tracemalloc

import numpy as np
import pytest

import steelyard as sy
from steelyard.estimation import by_group
from steelyard.scoring import classes


def generate_groups(sizes):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.uniform(0, 2, len(group))
    y = (1 + group) * np.exp(-x) + rng.normal(0, 0.01, len(group))
    return {"g": group.astype(float), "x": x, "y": y, "site": rng.choice(["a", "b"], len(group))}


def lower_limits(monkeypatch, batch_cells):
    monkeypatch.setattr(by_group, "_MAX_IN_MEMORY_CELLS", 0)
    monkeypatch.setattr(by_group, "_MAX_BATCH_CELLS", batch_cells)


@pytest.mark.parametrize(
    ("model", "missing"), [("y ~ x", "error"), ("y ~ x + site", "drop"), ("y = a * exp(-k * x)", "error")]
)
def test_spilled_groups_match_in_memory_groups(monkeypatch, model, missing):
    data = generate_groups([*[20] * 12, 40_000, *[30] * 6])  # group 12 exceeds a batch
    data["y"][np.argmax(data["g"] == 3)] = np.nan
    if missing == "drop":
        data["g"][np.argmax(data["g"] == 5)] = np.nan
    expected = sy.fit(data, model, by="g", missing=missing)
    lower_limits(monkeypatch, 1_000)
    actual = sy.fit(data, model, by="g", missing=missing)
    assert (actual.n, actual.dropped) == (expected.n, expected.dropped)
    for group, expected_group in zip(actual.groups, expected.groups, strict=True):
        for name in ("name", "status", "n", "problem"):
            assert getattr(group, name) == getattr(expected_group, name)
        if group.status != "error":
            assert group.params == pytest.approx(expected_group.params, rel=1e-6)
            assert group.stderr == pytest.approx(expected_group.stderr, rel=1e-6)
            assert group.fit.params == group.params
            assert group.fit.ledger["row"].equals(expected_group.fit.ledger["row"])


def test_passes_over_the_table_do_not_grow_with_groups(monkeypatch):
    lower_limits(monkeypatch, 300)
    rows_read = []
    recode = by_group.Labels.recode

    def count_rows(labels, code_by_level):
        rows_read.append(len(labels))
        return recode(labels, code_by_level)

    monkeypatch.setattr(by_group.Labels, "recode", count_rows)
    assert sy.fit(generate_groups([25] * 40), "y ~ x", by="g").answered
    assert sum(rows_read) == 1_000


def test_result_does_not_retain_the_rows(monkeypatch):
    lower_limits(monkeypatch, 30_000)
    data = generate_groups([5_000] * 40)
    sy.fit(generate_groups([5_000] * 4), "y ~ x", by="g")  # imports
    tracemalloc.start()
    try:
        fits = sy.fit(data, "y ~ x", by="g")
        gc.collect()
        retained_bytes, _peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fits.answered
    assert retained_bytes < data["x"].nbytes


def test_level_limit_applies_to_merged_blocks():
    level_count = classes.MAX_LEVELS + 1
    site = np.repeat(np.arange(level_count), 40).astype(str)  # no single block exceeds the limit
    with pytest.raises(sy.InputError, match="site has more categories than the limit"):
        sy.fit({"site": np.char.add("s", site), "y": np.zeros(len(site))}, "y ~ site")
