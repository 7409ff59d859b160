"""The best set, the model confidence set, and a confidence interval for a bounded loss."""

from functools import partial

import numpy as np
from harness import Benchmark
from workloads import generate_candidates, get_candidate_names

ROW_COUNT = 100_000
CANDIDATE_NAMES = get_candidate_names(10)


def setup_steelyard_set(method):
    import steelyard as sy

    data = generate_candidates(ROW_COUNT, len(CANDIDATE_NAMES))

    def compute_set():
        result = sy.risk(data, "y", CANDIDATE_NAMES, method=method)
        return min(candidate.estimate for candidate in result.candidates if candidate.name in result.best_set)

    return compute_set


def setup_arch_set():
    from arch.bootstrap import MCS

    data = generate_candidates(ROW_COUNT, len(CANDIDATE_NAMES))
    losses = np.column_stack([(data["y"] - data[name]) ** 2 for name in CANDIDATE_NAMES])

    def compute_set():
        confidence_set = MCS(losses, size=0.05, reps=1000, seed=0)
        confidence_set.compute()
        return lambda: losses[:, confidence_set.included].mean(axis=0).min()

    return compute_set


def generate_probability_forecasts(row_count):
    rng = np.random.default_rng(0)
    probabilities = rng.beta(2, 5, row_count)
    return {"y": (rng.random(row_count) < probabilities).astype(float), "p": probabilities}


def setup_steelyard_interval():
    import steelyard as sy

    data = generate_probability_forecasts(1_000_000)
    return lambda: sy.risk(data, "y", ["p"], "brier").candidates[0].estimate


def setup_sklearn_score():
    from sklearn.metrics import brier_score_loss

    data = generate_probability_forecasts(1_000_000)
    return lambda: brier_score_loss(data["y"], data["p"])


BENCHMARKS = [
    Benchmark("best set, 100,000 × 10", "arch MCS", 10, partial(setup_steelyard_set, None), setup_arch_set),
    Benchmark("model confidence set, 100,000 × 10", "arch MCS", 3, partial(setup_steelyard_set, "mcs"), setup_arch_set),
    Benchmark(
        "Brier interval, 1,000,000", "scikit-learn, the score alone", 1, setup_steelyard_interval, setup_sklearn_score
    ),
]
