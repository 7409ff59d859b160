"""Sampling from a known population with `simulate`."""

import json
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

import steelyard as sy

POPULATION = {"x": [0, 1, 2], "y": [1, 2, 2], "p": ["1/4", "1/2", "1/4"]}


def test_sample_mean_follows_binomial_distribution():
    """The losses are 0, 1/4 and 0, so the average is a binomial count over 4n."""
    result = sy.simulate(POPULATION, "y", "x/2 + 1", probability="p", sizes=[10, 100], tolerance=0.025, repeats=20_000)
    assert (result.exact, result.risk, result.variance) == (Fraction(1, 8), 1 / 8, 1 / 64)
    for size in result.sizes:
        assert size.mean == pytest.approx(1 / 8, rel=0.01)
        assert size.variance == pytest.approx(size.expected_variance, rel=0.04)
        assert size.missed == pytest.approx(2 * stats.binom.cdf(size.n * 4 // 10, size.n, 0.5), abs=0.01)
        assert size.bound == pytest.approx(min(1, 25 / size.n))
    totals = [point.n * point.average for point in result.path]
    assert (np.diff(totals) >= -1e-12).all()
    assert result.path[-1].n == 100


def test_optimism_of_fitted_mean_matches_formula():
    """Its training loss has mean σ²(1 − 1/n), and its risk σ²(1 + 1/n)."""
    result = sy.simulate(POPULATION, "y", "y ~ 1", probability="p", sizes=[3], fits=400)
    assert result.risk == result.best_risk == pytest.approx(3 / 16)
    assert result.fitted[0].training == pytest.approx(3 / 16 * 2 / 3, rel=0.12)
    assert result.fitted[0].risk == pytest.approx(3 / 16 * 4 / 3, rel=0.12)


def test_samples_that_do_not_identify_model_are_skipped(tmp_path):
    result = sy.simulate(POPULATION, "y", "x", model="y = a*x + b", sizes=[1, 2], fits=30)
    assert (result.fitted[0].fits, result.fitted[0].risk) == (0, None)
    assert 0 < result.fitted[1].fits < 30
    assert result.fitted[1].training == pytest.approx(0, abs=1e-20)
    result.save(tmp_path / "saved.json")
    assert sy.load(tmp_path / "saved.json").to_text() == result.to_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probability": "x"}, "sum to 3"),
        ({"probability": "x - 1"}, "negative"),
        ({"objective": sy.Objective(weights="x")}, "probability="),
        ({"sizes": [0]}, "sizes"),
        ({"sizes": []}, "sizes"),
        ({"repeats": 10**9}, "repeats"),
        ({"tolerance": 0}, "tolerance"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(sy.InputError, match=message):
        sy.simulate(POPULATION, "y", "x", **options)


def test_command_line_matches_python(cli, tmp_path):
    (tmp_path / "cases.csv").write_text("x,y,p\n0,1,0.25\n1,2,0.5\n2,2,0.25\n")
    process = cli(
        "simulate", "cases.csv", "y", "x/2 + 1", "--probability", "p", "--sizes", "5,50", "--seed", "3", "--json"
    )
    expected = sy.simulate(tmp_path / "cases.csv", "y", "x/2 + 1", probability="p", sizes=[5, 50], seed=3)
    assert json.loads(process.stdout) == expected.to_dict()
