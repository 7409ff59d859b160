"""The rows of timings.py: a command for each feature, the tables that they read, and the layouts of in-memory data."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import bench_absorbed
import bench_assay
import bench_forecasts
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import workloads

import steelyard as sy

SEED = 11  # differs from the seed of the peer benchmarks


def generate_records(row_count):
    """Return the predictors x0 to x10, an outcome for each family, the predictions m0 to m6, and categories."""
    rng = np.random.default_rng(SEED)
    x, y = workloads.generate_heavy_tailed(row_count, 11, SEED).values()
    chance = 1 / (1 + np.exp(np.clip(3 - y, -8, 8)))
    dose, signal = workloads.generate_dose_response(row_count, SEED).values()
    panel = bench_absorbed.generate_panel(row_count, row_count // 20, 2 + row_count // 200, seed=SEED)
    columns = {f"x{index}": column.copy() for index, column in enumerate(x.T)}
    columns |= {f"m{index}": y + (1 + 0.01 * index) * rng.standard_normal(row_count) for index in range(7)}
    return columns | {
        "y": y,
        "w": rng.uniform(0.2, 3, row_count),
        "event": rng.binomial(1, chance),
        "rare": rng.binomial(1, chance * max(0.002, 60 / row_count)),
        "grade": np.digitize(y, [1.5, 3, 4.5]),
        "visits": rng.poisson(3 * chance),
        "amount": rng.gamma(2, chance),
        "claim": rng.gamma(2 * rng.poisson(chance), 2.5),
        "p": chance,
        "dose": dose,
        "signal": signal,
        "g": rng.integers(0, min(200, row_count // 25), row_count),
        "city": rng.choice(["Seoul", "Lima", "Oslo", "Lagos"], row_count),
        "batch": rng.integers(0, max(2, row_count // 100), row_count),
        "person": panel["person"],
        "firm": panel["firm"],
    }


def generate_sorted_records(row_count):
    columns = generate_records(row_count)
    order = np.argsort(columns["y"])
    return {name: column[order] for name, column in columns.items()}


def generate_forecasts(row_count, generate_series=bench_forecasts.generate_series):
    """Return 28 days of each series. The key `train` holds the table of its 200 earlier days."""
    train, test = generate_series(max(2, row_count // 28), SEED)
    return test | {"train": train}


def generate_shuffled_forecasts(row_count):
    return generate_forecasts(row_count, bench_forecasts.generate_shuffled_series)


def generate_wells(row_count):
    readings = bench_assay.generate_plates()[: max(1, row_count // 96)]
    known = [*bench_assay.STANDARDS, 0, *bench_assay.CONTROLS]
    roles = ["standard"] * 7 + ["blank"] + ["QC"] * 3 + ["sample"] * bench_assay.SAMPLE_COUNT
    plate = {"sample": bench_assay.NAMES, "role": roles, "conc": known + [np.nan] * bench_assay.SAMPLE_COUNT}
    columns = {name: np.tile(np.repeat(cells, 2), len(readings)) for name, cells in plate.items()}
    return columns | {"plate": np.arange(readings.size) // 96, "od": readings.ravel()}


class Feature(NamedTuple):
    name: str
    commands: str  # joined by &&; only the last is timed. DATA has just the columns that the commands name.
    generate_table: Callable = generate_records
    large_rows: int = 500_000


TERMS = " + ".join(f"x{index}" for index in range(11))
MODELS = " ".join(f"m{index}" for index in range(7))
FIT, CURVE = f"fit DATA 'y ~ {TERMS}'", "fit DATA 'signal = logistic4(dose)'"
BOUNDS = " ".join(f"--subject-to 'x{index} >= -0.001'" for index in range(11))
MASE = f"compare DATA y {MODELS} --loss 'mase(7)' --series id --time t --train train.parquet"

FEATURES = [
    Feature("fit, weighted", f"{FIT} --weights w"),
    *(Feature(f"fit, {loss}", f"{FIT} --loss '{loss}'") for loss in ("absolute", "expectile(0.9)", "huber(1.5)")),
    *(
        Feature(f"fit, {name}", f"fit DATA '{outcome} ~ {TERMS}' --loss '{loss}'")
        for name, outcome, loss in (
            ("log", "event", "log"),
            ("log, 0.1% in one class", "rare", "log"),
            ("log, 4 classes", "grade", "log"),
            ("poisson", "visits", "poisson"),
            ("gamma", "amount", "gamma"),
            ("tweedie(1.5)", "claim", "tweedie(1.5)"),
            ("absolute, counts that tie", "visits", "absolute"),
        )
    ),
    Feature("fit, absolute, sorted rows", f"{FIT} --loss absolute", generate_sorted_records),
    Feature("fit, quantile(0.9), 11 bounds", f"{FIT} --loss 'quantile(0.9)' {BOUNDS}"),
    Feature("fit, absolute, max", f"{FIT} --loss absolute --aggregate max"),
    Feature("fit, cvar(0.9)", f"{FIT} --loss absolute --aggregate 'cvar(0.9)'", large_rows=50_000),
    Feature("fit with a text column", f"fit DATA 'y ~ {TERMS} + city'"),
    Feature("fit, 200 categories", "fit DATA 'y ~ x0 + C(g)'"),
    Feature("fit, 200 categories, poisson", "fit DATA 'visits ~ x0 + C(g)' --loss poisson"),
    Feature("fit, 200 categories, absolute", "fit DATA 'y ~ x0 + C(g)' --loss absolute"),
    Feature("fit, by 200 groups", "fit DATA 'y ~ x0 + x1' --by g"),
    Feature("fit, 10,000 clusters", f"{FIT} --cluster batch"),
    Feature("fit, lasso", f"{FIT} --penalty 'lasso(0.05)'"),
    Feature("fit, lasso(cv)", f"{FIT} --penalty 'lasso(cv)'"),
    Feature("fit, ridge, log", f"fit DATA 'event ~ {TERMS}' --loss log --penalty 'ridge(0.01)'"),
    Feature("fit-path", f"fit-path DATA 'y ~ {TERMS}' --penalty lasso"),
    Feature("fit, 55,000 absorbed levels", "fit DATA 'y ~ x0 + x1 | person + firm'"),
    Feature("fit, curve", CURVE),
    Feature("fit, curve, by 1,000 groups", f"{CURVE} --by batch", large_rows=100_000),
    Feature("predict", f"{FIT} --save fit.json && predict fit.json DATA --output out.parquet"),
    Feature("verify", f"{FIT} --save fit.json && verify fit.json DATA"),
    Feature("score", "score DATA y m0 --weights w"),
    Feature("score, by 10,000 groups", "score DATA y m0 --by batch"),
    *(Feature(f"score, {loss}", f"score DATA event p --loss {loss}") for loss in ("brier", "auc")),
    Feature("score, crps", f"score DATA y '{MODELS.replace(' ', ', ')}' --loss crps"),
    Feature("compare", f"compare DATA y {MODELS} --weights w"),
    Feature("compare, wape", f"compare DATA y {MODELS} --loss wape"),
    Feature("compare, mase(7)", MASE, generate_forecasts, 300_000),
    Feature("compare, mase(7), shuffled rows", MASE, generate_shuffled_forecasts, 300_000),
    Feature("risk", f"risk DATA y {MODELS} --independent"),
    Feature("risk, 10,000 clusters", f"risk DATA y {MODELS} --cluster batch"),
    Feature("optimize-threshold", "optimize-threshold DATA event p --loss 'cost(fp=1, fn=5)'"),
    Feature("invert", f"{CURVE} --save fit.json && invert fit.json DATA --reading signal", large_rows=10_000),
    Feature(
        "analyze-assay",
        "analyze-assay DATA 'od = logistic4(conc)' --weights 1/conc --role role --sample sample --by plate "
        "--acceptance-criteria ich-m10-ligand-binding",
        generate_wells,
        200 * 96,
    ),
]


def name_columns(matrix, **other_columns):
    return {f"x{index}": column for index, column in enumerate(matrix.T)} | other_columns


def build_row_major_frame(matrix, **other_columns):
    names = [*name_columns(matrix, **other_columns)]
    return pd.DataFrame(np.column_stack([matrix, *other_columns.values()]), columns=names, copy=False)


def build_chunked_frame(chunk_count, matrix, **other_columns):
    frame = pl.DataFrame(name_columns(matrix, **other_columns))
    bounds = np.linspace(0, len(frame), chunk_count + 1).astype(int)
    return pl.concat([frame[start:end] for start, end in itertools.pairwise(bounds)], rechunk=False)


def convert_columns(convert_table=dict, convert_matrix=np.asfortranarray):
    return lambda matrix, **other_columns: convert_table(name_columns(convert_matrix(matrix), **other_columns))


def convert_matrix(convert):
    return lambda matrix, **other_columns: {"X": convert(matrix), **other_columns}


class Shape(NamedTuple):
    name: str
    build_table: Callable  # from a matrix, and the other columns by name
    row_count: int = 1_000_000
    column_count: int = 19


SHAPES = [
    Shape("2-D array", convert_matrix(np.asarray)),
    Shape("2-D array", convert_matrix(np.asarray), column_count=3),
    Shape("2-D array", convert_matrix(np.asarray), 200_000, 67),
    Shape("2-D array, Fortran order", convert_matrix(np.asfortranarray)),
    Shape("2-D array, float32", convert_matrix(np.float32)),
    Shape("columns", convert_columns()),
    Shape("columns", convert_columns(), 30_000, 301),
    Shape("columns, float32", convert_columns(dict, lambda matrix: np.asfortranarray(matrix, np.float32))),
    Shape("columns, int64", convert_columns(dict, lambda matrix: np.asfortranarray(matrix * 100, np.int64))),
    Shape("pandas, column-major", convert_columns(pd.DataFrame)),
    Shape("pandas, row-major", build_row_major_frame),
    Shape("Polars", convert_columns(pl.DataFrame)),
    *(Shape(f"Polars, {count} chunks", partial(build_chunked_frame, count)) for count in (4, 100)),
    Shape("Arrow", convert_columns(pa.table)),
    Shape("Arrow, 100 chunks", lambda matrix, **columns: build_chunked_frame(100, matrix, **columns).to_arrow()),
]

# Each takes a table and the names of its predictors, and returns the function to time.
SHAPE_CALLS = {
    "fit": lambda data, names: lambda: sy.fit(data, f"y ~ {' + '.join(names)}"),
    "fit, log": lambda data, names: lambda: sy.fit(data, f"event ~ {' + '.join(names)}", "log"),
    "predict": lambda data, names: lambda fit=sy.fit(data, f"y ~ {' + '.join(names)}"): fit.predict(data),  # noqa: B008
    "compare": lambda data, names: lambda: sy.compare(data, "y", names).ranking,
}
