"""Ensemble CRPS against scoringrules, and a ranking by MASE against utilsforecast."""

import numpy as np
from harness import Benchmark

MODEL_NAMES = [f"m{index}" for index in range(10)]


def generate_ensemble(row_count=1_000_000, member_count=50, seed=0):
    rng = np.random.default_rng(seed)
    center = 10 + 3 * rng.standard_normal(row_count)
    actual = center + rng.standard_normal(row_count)
    return {"y": actual, "F": center[:, None] + 0.8 * rng.standard_normal((row_count, member_count))}


def generate_series(series_count=30_000, seed=0):
    """Return 200 training days of each series, and 28 later days with a forecast of each model."""
    rng = np.random.default_rng(seed)
    actual = rng.lognormal(2, 1, (series_count, 1)) * (1 + 0.3 * rng.random((series_count, 228)))
    series_ids, days = np.indices(actual.shape)
    train, test = (
        {"id": series_ids[part].ravel(), "t": days[part].ravel(), "y": actual[part].ravel()}
        for part in (np.s_[:, :200], np.s_[:, 200:])
    )
    for index, name in enumerate(MODEL_NAMES):
        test[name] = test["y"] * rng.normal(1, 0.1 + 0.01 * index, len(test["y"]))
    return train, test


def generate_shuffled_series(*arguments):
    rng, tables = np.random.default_rng(0), generate_series(*arguments)
    orders = [rng.permutation(len(table["y"])) for table in tables]
    return [{name: table[name][order] for name in table} for table, order in zip(tables, orders, strict=True)]


def generate_frames():
    """The same series as Polars frames, with string IDs."""
    import polars as pl

    series_id = pl.format("item_{}_store_1", "id")
    return [pl.DataFrame(table).with_columns(id=series_id) for table in generate_series()]


def setup_steelyard_crps():
    import steelyard as sy

    data = generate_ensemble()
    return lambda: sy.score(data, "y", "F", "crps").value


def setup_scoringrules_crps():
    import scoringrules

    data = generate_ensemble()
    return lambda: scoringrules.crps_ensemble(data["y"], data["F"], estimator="qd", backend="numba").mean()


def setup_steelyard_mase(generate_tables=generate_series):
    import steelyard as sy

    train, test = generate_tables()
    return lambda: sy.compare(test, "y", MODEL_NAMES, "mase(7)", series="id", time="t", train=train).ranking[0].value


def setup_utilsforecast_mase(generate_tables=generate_series, sort_rows=lambda train: train):
    import polars as pl
    from utilsforecast.losses import mase

    train, test = map(pl.DataFrame, generate_tables())

    def find_best_value():
        values = mase(test, MODEL_NAMES, 7, sort_rows(train), id_col="id", time_col="t")
        return min(values.select(MODEL_NAMES).mean().row(0))

    return find_best_value


BENCHMARKS = [
    Benchmark(
        "CRPS, 1,000,000 × 50 members",
        "scoringrules",
        5,
        setup_steelyard_crps,
        setup_scoringrules_crps,
        needs_python311=True,
    ),
    Benchmark(
        "MASE ranking, 30,000 series × 10 models",
        "utilsforecast",
        5,
        setup_steelyard_mase,
        setup_utilsforecast_mase,
        needs_python311=True,
    ),
    Benchmark(
        "The same ranking, with string IDs",
        "utilsforecast",
        2,
        lambda: setup_steelyard_mase(generate_frames),
        lambda: setup_utilsforecast_mase(generate_frames),
        needs_python311=True,
    ),
    Benchmark(
        "The same ranking, with shuffled rows",
        "utilsforecast, after the sort that it requires",
        5,
        lambda: setup_steelyard_mase(generate_shuffled_series),
        lambda: setup_utilsforecast_mase(generate_shuffled_series, lambda train: train.sort("t")),
        needs_python311=True,
    ),
]
