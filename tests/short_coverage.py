"""A short, seeded run of the coverage study. It fails only on a statistically significant shortfall."""

from coverage_study import MAX_WITHHELD, MIN_COVERAGE, measure_situation
from scipy.stats import binom

SIGNIFICANCE_LEVEL = 0.001
PILOT_REPEATS = 30
MAX_PILOT_FAILURES = 1  # Intervals that cover 80% of the time pass this with probability 1%.


def assert_coverage(situation, repeats):
    """Stop after a pilot run with few failures. Otherwise judge it together with the rest of `repeats`."""
    miss_count = withheld_count = 0
    for seed, count in enumerate((PILOT_REPEATS, repeats - PILOT_REPEATS), 1):
        result = measure_situation(situation, count, seed)
        miss_count += round(count * (1 - result["coverage"]))
        withheld_count += round(count * result["withheld"])
        if max(miss_count, withheld_count) <= MAX_PILOT_FAILURES:
            return
    assert repeats - miss_count >= binom.ppf(SIGNIFICANCE_LEVEL, repeats, MIN_COVERAGE)
    assert withheld_count <= binom.isf(SIGNIFICANCE_LEVEL, repeats, MAX_WITHHELD)
