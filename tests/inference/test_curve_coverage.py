"""The coverage of the intervals of curves."""

import pytest
from coverage_curves import SITUATIONS
from short_coverage import assert_coverage


@pytest.mark.slow
@pytest.mark.parametrize(
    "situation", [entry for entry in SITUATIONS if "in proportion" in entry.name], ids=lambda entry: entry.name
)
def test_coverage_holds_under_proportional_noise(situation):
    assert_coverage(situation, repeats=50)
