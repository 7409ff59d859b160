"""The rows of growth.py: an axis, a command, and a function that writes its inputs at a given size."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

RECORDS_PER_GROUP = 10


class GrowthCase(NamedTuple):
    axis: str
    name: str
    size: int
    write_inputs: Callable  # takes a directory and a size, and may return values for the placeholders in `commands`
    commands: str  # joined by &&; only the last is measured
    quadratic_reason: str = ""  # why the job itself is quadratic along this axis


def make_records(row_count):
    """Return predictors x and z, an outcome y with predictions a and b, a binary outcome, and a unique id."""
    x, z, noise, a_error, b_error = np.random.default_rng(0).normal(size=(5, row_count))
    y = 10 + 2 * x + z + noise
    columns = {"x": x, "z": z, "y": y, "a": y + a_error, "b": y + 1.1 * b_error, "event": (y > 10).astype(int)}
    return pl.DataFrame(columns).with_row_index("id")


def write_table(table, directory, extension, stem="data"):
    writers = {"parquet": table.write_parquet, "csv": table.write_csv, "jsonl": table.write_ndjson}
    writers[extension](directory / f"{stem}.{extension}")


def write_rows(directory, size, extension="parquet"):
    write_table(make_records(size), directory, extension)


def write_keyed_tables(directory, size):
    records = make_records(size)
    write_table(records.select("id", "y"), directory, "parquet")
    for name in "ab":
        write_table(records.select("id", name).sample(fraction=1, shuffle=True, seed=0), directory, "parquet", name)


def write_readings(directory, size):
    write_table(make_records(50), directory, "parquet")
    write_table(make_records(size).select("y", sample=pl.format("s{}", "id")), directory, "parquet", "readings")


def write_columns(directory, size, row_count, extension="parquet"):
    """Write an outcome y and the columns c0, c1, …, which serve as predictors or as candidates."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=row_count)
    columns = {f"c{index}": (y + rng.normal(size=row_count)).round(6) for index in range(size)}
    write_table(pl.DataFrame({"y": y} | columns), directory, extension)
    return {"columns": " ".join(columns)}


def write_files(directory, size, extension):
    for index, table in enumerate(make_records(20 * size).iter_slices(20)):
        write_table(table, directory, extension, f"part{index}")


def write_groups(directory, size, row_count=None):
    """Write `size` groups whose records are scattered through the file, so that each block has many labels."""
    records = make_records(row_count or size * RECORDS_PER_GROUP)
    groups = np.random.default_rng(0).permutation(len(records)) % size
    write_table(records.with_columns(g=pl.format("g{}", pl.lit(groups))), directory, "parquet")


def write_copies(directory, size):
    records = make_records(20_000)
    for index in range(size):
        write_table(records, directory, "parquet", f"part{index}")


def write_tied_outcomes(directory, size):
    """Round the outcome and the predictions to a few distinct values."""
    write_table(make_records(size).with_columns((pl.col("y", "a", "b") / 8).round()), directory, "parquet")


def write_dominant_record(directory, size):
    indices = np.where(np.arange(size) % 10, 0, np.arange(size))
    write_table(make_records(size)[indices], directory, "parquet")


write_csv_rows, write_json_rows = partial(write_rows, extension="csv"), partial(write_rows, extension="jsonl")
write_long_columns = partial(write_columns, row_count=5_000)
write_short_columns = partial(write_columns, row_count=1_000)
write_wide_csv = partial(write_columns, row_count=50, extension="csv")
write_wide_parquet = partial(write_columns, row_count=50)
write_csv_files, write_parquet_files = partial(write_files, extension="csv"), partial(write_files, extension="parquet")
write_levels = partial(write_groups, row_count=20_000)

FIT = "fit data.parquet 'y ~ x + z'"
SAVE_FIT = f"{FIT} --save fit.json"
WIDE_FIT = "fit data.parquet 'y ~ .'"
LEVELS_FIT = "fit data.parquet 'y ~ x + g'"
SCORE, COMPARE, RISK = "score data.parquet y a", "compare data.parquet y a b", "risk data.parquet y a b"
COMPARE_ALL = "compare data.parquet y {columns}"
MEDIAN, MINIMAX = "--loss absolute", "--loss absolute --aggregate max"
LEDGER = "--ledger ledger.parquet"
GRAM_MATRIX = "p parameters have a p × p Gram matrix"

# Axis → name, size at 1×, function that writes the inputs, commands, and any reason for quadratic growth.
_CASES_BY_AXIS = {
    "rows": [
        ("fit", 200_000, write_rows, FIT),
        ("fit, CSV", 100_000, write_csv_rows, "fit data.csv 'y ~ x + z'"),
        ("fit, JSON Lines", 20_000, write_json_rows, "fit data.jsonl 'y ~ x + z'"),
        ("fit, absolute", 200_000, write_rows, f"{FIT} {MEDIAN}"),
        ("fit, max", 100_000, write_rows, f"{FIT} {MINIMAX}"),
        ("fit, log", 100_000, write_rows, "fit data.parquet 'event ~ x + z' --loss log"),
        ("fit, curve", 20_000, write_rows, "fit data.parquet 'y = p*exp(q*x)'"),
        ("fit, exact", 2_000, write_csv_rows, "fit data.csv 'y ~ x' --exact"),
        ("run, fit with ledger", 100_000, write_rows, f"{FIT} {LEDGER} --write-task task.toml && run task.toml"),
        ("score", 200_000, write_rows, SCORE),
        ("compare", 100_000, write_rows, COMPARE),
        ("compare, by key", 50_000, write_keyed_tables, "compare data.parquet y a.parquet b.parquet --key id"),
        ("risk", 100_000, write_rows, RISK),
        ("risk, time", 20_000, write_rows, f"{RISK} --time id"),
        ("simulate", 500, write_rows, "simulate data.parquet y a"),
        ("predict", 100_000, write_rows, f"{SAVE_FIT} && predict fit.json data.parquet --output out.parquet"),
        (
            "invert",
            1_000,
            write_readings,
            "fit data.parquet 'y ~ x' --save fit.json && invert fit.json readings.parquet --output out.parquet",
        ),
        ("verify", 100_000, write_rows, f"{SAVE_FIT} {MEDIAN} && verify fit.json data.parquet"),
        ("inspect", 100_000, write_csv_rows, "inspect data.csv"),
    ],
    "columns": [
        ("fit", 40, write_long_columns, WIDE_FIT, GRAM_MATRIX),
        ("fit, absolute", 10, write_long_columns, f"{WIDE_FIT} {MEDIAN}", GRAM_MATRIX),
        ("fit of two, CSV", 1_999, write_wide_csv, "fit data.csv 'y ~ c0'"),
        ("fit of two, Parquet", 1_999, write_wide_parquet, "fit data.parquet 'y ~ c0'"),
        (
            "predict",
            30,
            write_long_columns,
            f"{WIDE_FIT} --save fit.json && predict fit.json data.parquet --output out.parquet",
            "an interval uses the p × p covariance",
        ),
        ("verify", 30, write_long_columns, f"{WIDE_FIT} --save fit.json && verify fit.json data.parquet", GRAM_MATRIX),
        (
            "diff",
            30,
            write_short_columns,
            f"{WIDE_FIT} --save a.json && {WIDE_FIT} --weights 'y**2' --save b.json && diff a.json b.json",
            "a saved fit has a p × p covariance",
        ),
        ("inspect", 500, write_wide_csv, "inspect data.csv"),
    ],
    "files": [
        ("fit, CSV", 150, write_csv_files, "fit 'part*.csv' 'y ~ x + z'"),
        ("fit, Parquet", 100, write_parquet_files, "fit 'part*.parquet' 'y ~ x + z'"),
        ("compare, Parquet", 50, write_parquet_files, "compare 'part*.parquet' y a b"),
    ],
    "groups": [
        ("fit", 50, write_groups, f"{FIT} --by g"),
        ("score", 200, write_groups, f"{SCORE} --by g"),
        ("compare", 200, write_groups, f"{COMPARE} --by g"),
    ],
    "clusters": [
        ("fit", 10_000, write_groups, f"{FIT} --cluster g"),
        ("risk", 10_000, write_groups, f"{RISK} --cluster g"),
    ],
    "candidates": [
        ("compare", 50, write_short_columns, COMPARE_ALL),
        ("compare with ledger", 30, write_short_columns, f"{COMPARE_ALL} {LEDGER}"),
        ("risk", 20, write_short_columns, "risk data.parquet y {columns}", "every pair of candidates is tested"),
        ("records-needed", 100, write_rows, "records-needed 0.01 --loss-range 0,1 --candidates {size}"),
    ],
    "levels": [
        ("fit", 50, write_levels, LEVELS_FIT, GRAM_MATRIX),
        ("fit, absolute", 10, write_levels, f"{LEVELS_FIT} {MEDIAN}", GRAM_MATRIX),
        (
            "predict",
            30,
            write_levels,
            f"{LEVELS_FIT} --save fit.json && predict fit.json data.parquet --output out.parquet",
            "an interval uses the p × p covariance",
        ),
    ],
    "ties": [
        ("fit, absolute, copies of a file", 10, write_copies, f"fit 'part*.parquet' 'y ~ x + z' {MEDIAN}"),
        ("fit, absolute, one record in 90% of rows", 100_000, write_dominant_record, f"{FIT} {MEDIAN}"),
        ("fit, absolute, discrete outcome", 100_000, write_tied_outcomes, f"{FIT} {MEDIAN}"),
        ("fit, max, discrete outcome", 100_000, write_tied_outcomes, f"{FIT} {MINIMAX}"),
        ("compare, discrete outcome", 100_000, write_tied_outcomes, f"{COMPARE} {MEDIAN}"),
        ("risk, discrete outcome", 100_000, write_tied_outcomes, f"{RISK} {MEDIAN}"),
    ],
}
CASES = [GrowthCase(axis, *fields) for axis, cases in _CASES_BY_AXIS.items() for fields in cases]
