"""The coverage of the intervals of linear fits."""

import pytest
from coverage_parameters import SITUATIONS
from short_coverage import assert_coverage


@pytest.mark.slow
@pytest.mark.parametrize("situation", SITUATIONS, ids=lambda entry: entry.name)
def test_coverage_is_not_significantly_below_target(situation):
    assert_coverage(situation, repeats=80)
