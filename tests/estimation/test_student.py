import numpy as np
import pytest
from scipy import stats

from steelyard.inference.student import critical_value, upper_quantile


@pytest.mark.parametrize("dof", [1, 2, 3, 4, 7, 30, 999, 5000, 5001, 0.5, 2.5, None])
def test_critical_value_matches_scipy(dof):
    distribution = stats.norm() if dof is None else stats.t(dof)
    for level in (0.01, 0.5, 0.9, 0.95, 0.99, 0.999, 0.999999):
        assert critical_value(level, dof) == pytest.approx(distribution.isf((1 - level) / 2), rel=1e-10)


@pytest.mark.parametrize("tail_probability", [0.49, 0.3, 0.025, 1e-4, 1e-9, 1e-16])
def test_upper_quantile_matches_scipy_on_both_sides_of_the_expansion_limit(tail_probability):
    dof = np.geomspace(0.5, 1e9, 400)
    assert upper_quantile(tail_probability, dof) == pytest.approx(stats.t.isf(tail_probability, dof), rel=1e-14, abs=0)


def test_upper_quantile_is_elementwise_in_dof():
    expected = [critical_value(0.95, dof) for dof in (3, 7.5, None)]
    assert upper_quantile(0.025, np.array([3, 7.5, np.inf])) == pytest.approx(expected)


@pytest.mark.parametrize("limits", [(1, 1e5), (4, 50), (30, 2_000), (0.3, 2)])
@pytest.mark.parametrize("tail_probability", [0.25, 0.025, 1e-6])
def test_many_quantiles_match_scipy(limits, tail_probability):
    dof = np.geomspace(*limits, 4_000)
    assert upper_quantile(tail_probability, dof) == pytest.approx(stats.t.isf(tail_probability, dof), rel=1e-13, abs=0)
