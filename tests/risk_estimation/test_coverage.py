"""The coverage of the intervals of `risk`, and the study that measures it."""

import pytest
from coverage_risk import SITUATIONS
from coverage_situation import Outcome, Situation
from coverage_study import find_missed_targets, measure_situation
from short_coverage import assert_coverage


@pytest.mark.slow
@pytest.mark.parametrize(
    "situation", [situation for situation in SITUATIONS if not situation.exemption], ids=lambda entry: entry.name
)
def test_coverage_is_not_significantly_below_target(situation, request):
    if situation.name == "Difference, 0/1 loss, 1% discordant, 200 records":
        request.applymarker(pytest.mark.xfail(reason="identical labels count as one predictor: see docs/coverage.md"))
    assert_coverage(situation, repeats=100)


@pytest.mark.parametrize(
    ("limits", "expected"), [((-1, 1), []), ((1, 2), ["coverage"]), ((-2, 2), ["width"]), (None, ["withheld", "width"])]
)
def test_study_reports_missed_targets(limits, expected):
    situation = Situation("constant", "risk", lambda rng: Outcome.from_limits(0, limits, (-1, 1)), "constant")
    assert find_missed_targets(situation, measure_situation(situation, 3)) == expected
