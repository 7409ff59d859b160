"""Measure the coverage of the intervals of `sy.risk`, and print Markdown tables.

    python benchmarks/coverage_study.py                  every scenario
    python benchmarks/coverage_study.py clusters         the scenarios whose name contains all of these words

The exit status is 1 if a target is missed.
"""

import argparse
import sys
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from coverage_scenarios import SCENARIOS
from scipy.stats import binom

import steelyard as sy

NOMINAL_COVERAGE = 0.95
MIN_APPROXIMATE_COVERAGE = 0.92
SIGNIFICANCE_LEVEL = 0.001  # for each of about fifty finite-sample figures
INEQUALITIES = ("empirical_bernstein", "hoeffding", "chebyshev")


class CoverageResult(NamedTuple):
    default_method: str
    repeats: int
    coverage: dict  # keys: "default", "normal", "best set", and each applicable inequality
    median_widths: dict  # of the leader's interval
    unbounded_fraction: float
    finite_sample_methods: set


def compute_normal_interval(trial, leader):
    """Return the baseline: the weighted mean ± 1.96 standard errors, ignoring selection and dependence.

    A model is evaluated on its training records.
    """
    objective = sy.Objective(**trial.objective)
    predicted = trial.data[leader] if leader in trial.data else sy.fit(trial.data, leader).predict(trial.data)
    losses = objective.loss_function.evaluate(trial.data["y"], predicted)
    n = len(losses)
    weights = trial.data.get("w", np.ones(n))
    mean = np.average(losses, weights=weights)
    standard_error = np.linalg.norm(weights * (losses - mean)) / weights.sum() * np.sqrt(n / (n - 1))
    return mean - 1.96 * standard_error, mean + 1.96 * standard_error


def measure_coverage(scenario, size, repeats, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(scenario.name.encode()), size])
    hits, widths = defaultdict(list), defaultdict(list)
    is_unbounded, finite_sample_methods = [], set()
    for _ in range(repeats):
        trial = scenario.draw_trial(rng, size)
        objective = sy.Objective(**trial.objective)
        method = "all" if objective.loss == "zero_one" or "loss_range" in trial.options else None
        result = sy.risk(trial.data, "y", trial.candidates, objective, method=method, **trial.options)
        leader = trial.candidates.index(result.leader)
        by_method = {"default": (result.candidates, result.guarantee)}
        for entry in result.methods or ():
            if entry.method in INEQUALITIES:
                by_method[entry.method] = entry.intervals, entry.guarantee
        for name, (intervals, guarantee) in by_method.items():
            hits[name].append(all(interval.lower <= trial.true_risk <= interval.upper for interval in intervals))
            widths[name].append(intervals[leader].upper - intervals[leader].lower)
            if guarantee == "finite_sample":
                finite_sample_methods.add(name)
        lower, upper = compute_normal_interval(trial, result.leader)
        hits["normal"].append(lower <= trial.true_risk <= upper)
        widths["normal"].append(upper - lower)
        is_unbounded.append(any(candidate.reason for candidate in result.candidates))
        if len(trial.candidates) > 1:  # all candidates are tied, the least favourable case for the best set
            hits["best set"].append(trial.candidates[0] in result.best_set)
    return CoverageResult(
        default_method=result.method,
        repeats=repeats,
        coverage={name: np.mean(values) for name, values in hits.items()},
        median_widths={name: np.median(values) for name, values in widths.items()},
        unbounded_fraction=np.mean(is_unbounded),
        finite_sample_methods=finite_sample_methods,
    )


def has_approximate_target(scenario, size):
    return scenario.min_target_size is not None and size >= scenario.min_target_size


def find_missed_targets(scenario, size, result, require_significance=False):
    """With `require_significance`, for short runs, 92% is missed only if a binomial test rejects it."""

    def is_significantly_below(name, expected):
        hit_count = round(result.coverage[name] * result.repeats)
        return binom.cdf(hit_count, result.repeats, expected) < SIGNIFICANCE_LEVEL

    missed = [
        f"{name} is under 95%"
        for name in sorted(result.finite_sample_methods)
        if is_significantly_below(name, NOMINAL_COVERAGE)
    ]
    if has_approximate_target(scenario, size):
        for name in ("default", "best set"):
            if result.coverage.get(name, 1) >= MIN_APPROXIMATE_COVERAGE:
                continue
            if not require_significance or is_significantly_below(name, MIN_APPROXIMATE_COVERAGE):
                missed.append(f"{name} is under 92%")
    widths = result.median_widths
    if scenario.has_width_target and size >= 200 and widths["default"] > widths["hoeffding"] / 2:
        missed.append("wider than half of Hoeffding's")
    return missed


def format_percent(fraction):
    return f"{100 * fraction:.1f}"


def format_row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def format_default_cells(scenario, size, result, missed):
    coverage, widths = result.coverage, result.median_widths
    width_ratio = widths["default"] / widths["normal"] if widths["normal"] else np.inf
    if missed:
        status = "; ".join(missed)
    elif "default" in result.finite_sample_methods or has_approximate_target(scenario, size):
        status = "met"
    else:
        status = "—"
    percentages = map(format_percent, (coverage["default"], result.unbounded_fraction, coverage["normal"]))
    return [result.default_method, *percentages, f"{width_ratio:.2f}".replace("inf", "∞"), status]


def format_method_cell(result, name):
    if name not in result.median_widths:
        return "—"
    return f"{format_percent(result.coverage[name])} / {result.median_widths[name]:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the scenarios that match all of these")
    parser.add_argument("--repeats", type=int, default=2000, help="samples per row (default: 2000)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    scenarios = [
        scenario for scenario in SCENARIOS if all(word.lower() in scenario.name.lower() for word in args.words)
    ]
    print(format_row("Scenario", "Size", "Method", "Covers", "Unbounded", "Normal covers", "Width ratio", "Target"))
    print(format_row("---", "--:", "---", "--:", "--:", "--:", "--:", "---"))
    method_rows, best_set_rows, exit_status = [], [], 0
    for scenario in scenarios:
        for size in scenario.sizes:
            result = measure_coverage(scenario, size, max(1, round(args.repeats * scenario.repeat_fraction)), args.seed)
            missed = find_missed_targets(scenario, size, result)
            if missed:
                exit_status = 1
            labels = [scenario.name, size if scenario.unit == "records" else f"{size} {scenario.unit}"]
            print(format_row(*labels, *format_default_cells(scenario, size, result, missed)), flush=True)
            if "hoeffding" in result.median_widths:
                cells = [format_method_cell(result, name) for name in ("default", *INEQUALITIES)]
                method_rows.append(format_row(*labels, *cells))
            if "best set" in result.coverage:
                best_set_rows.append(format_row(*labels, format_percent(result.coverage["best set"])))
    header = format_row("Scenario", "Size", "Default", "Empirical Bernstein", "Hoeffding", "Chebyshev")
    print("", header, format_row("---", *["--:"] * 5), *method_rows, sep="\n")
    header = format_row("Scenario", "Size", "The best stays in the set")
    print("", header, format_row("---", "--:", "--:"), *best_set_rows, sep="\n")
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
