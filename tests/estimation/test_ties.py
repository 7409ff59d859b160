"""Piecewise-linear fits keep few terms in memory, however many records tie or repeat."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from estimation.problems import fit_and_verify

import steelyard as sy
from steelyard.problems.piecewise_linear import KeyedTerms
from steelyard.solvers import portnoy_koenker

ROW_COUNT = 300_000
MAX_STORED_TERMS = ROW_COUNT // 25
OBJECTIVES = [sy.Objective("absolute"), sy.Objective("quantile(0.3)"), sy.Objective("absolute", aggregate="max")]


@pytest.fixture
def stored_term_counts(monkeypatch):
    """Record the number of terms in each concatenation, through which every reduced problem is built."""
    counts, concatenate = [], KeyedTerms.concatenate

    def count_and_concatenate(parts):
        counts.append(sum(len(part.keys) for part in parts))
        return concatenate(parts)

    monkeypatch.setattr(KeyedTerms, "concatenate", count_and_concatenate)
    return counts


def make_distinct_records(row_count):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, row_count))
    return {"a": a, "b": b, "y": a - b + rng.normal(size=row_count)}


def compute_expected_value(records, counts, objective):
    """Fit each distinct record once, with its count as the weight. Counts do not affect a maximum."""
    data = {name: values[counts > 0] for name, values in (records | {"count": counts}).items()}
    if objective.aggregate != "max":
        objective = sy.Objective(objective.loss, "count")
    return sy.fit(data, "y ~ a + b", objective).value


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("pattern", ["dominant record", "few records", "power law"])
def test_repeated_records_match_weighted_fit(pattern, objective, stored_term_counts):
    rng, records = np.random.default_rng(1), make_distinct_records(ROW_COUNT)
    indices = {
        "dominant record": np.where(rng.random(ROW_COUNT) < 0.85, 0, np.arange(ROW_COUNT)),
        "few records": rng.integers(0, 100, ROW_COUNT),
        "power law": rng.zipf(1.2, ROW_COUNT) % ROW_COUNT,
    }[pattern]
    fit = fit_and_verify({name: values[indices] for name, values in records.items()}, "y ~ a + b", objective)
    assert max(stored_term_counts) < MAX_STORED_TERMS
    counts = np.bincount(indices, minlength=ROW_COUNT)
    assert fit.value == pytest.approx(compute_expected_value(records, counts, objective), rel=1e-9)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_copies_of_a_file_match_one_copy(tmp_path, objective, stored_term_counts):
    records = make_distinct_records(ROW_COUNT // 15)
    for index in range(15):
        pq.write_table(pa.table(records), tmp_path / f"{index}.parquet")
    fit = fit_and_verify(str(tmp_path / "*.parquet"), "y ~ a + b", objective)
    assert max(stored_term_counts) < MAX_STORED_TERMS
    assert fit.value == pytest.approx(sy.fit(records, "y ~ a + b", objective).value, rel=1e-9)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("outcome", ["binary", "counts", "censored", "perfect fit"])
def test_tied_outcomes_are_not_stored(outcome, objective, stored_term_counts):
    rng, data = np.random.default_rng(1), make_distinct_records(ROW_COUNT)
    data["y"] = {
        "binary": rng.integers(0, 2, ROW_COUNT),
        "counts": rng.poisson(2, ROW_COUNT),
        "censored": np.maximum(data["y"] - 2, 0),
        "perfect fit": 0.1 * data["a"] + 0.3 * data["b"],
    }[outcome]
    fit_and_verify(data, "y ~ a + b", objective)
    assert max(stored_term_counts) < MAX_STORED_TERMS


def test_ties_that_the_sample_misses_are_not_stored(monkeypatch, stored_term_counts):
    """A share of ties below the threshold overflows the band only in millions of rows, so the threshold is raised."""
    monkeypatch.setattr(portnoy_koenker, "_DEGENERATE_SHARE", 0.3)
    rng, data = np.random.default_rng(1), make_distinct_records(ROW_COUNT)
    data["y"] = np.where(rng.random(ROW_COUNT) < 0.1, 0, rng.normal(size=ROW_COUNT))
    fit = fit_and_verify(data, "y ~ a + b", "absolute")
    assert max(stored_term_counts) < MAX_STORED_TERMS
    assert fit.value == pytest.approx(np.abs(data["y"]).mean(), rel=1e-12)
