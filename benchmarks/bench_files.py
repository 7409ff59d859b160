"""From a file to a least-squares fit: large files against Polars and polars-ds, a small one against statsmodels."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Benchmark
from workloads import generate_weighted_regression

COLUMN_NAMES = [f"x{index}" for index in range(20)]
CACHE_DIRECTORY = Path(tempfile.gettempdir(), "steelyard-benchmarks")
PYTHON_ENVIRONMENT = os.environ | {  # caches bytecode, as a normal installation does
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(CACHE_DIRECTORY / "bytecode"),
}
SMALL_FILE = Path(__file__).resolve().parent.parent / "examples" / "three.csv"
STATSMODELS_SCRIPT = """
import sys, pandas, statsmodels.formula.api as smf
fit = smf.ols("y ~ x", pandas.read_csv(sys.argv[1])).fit()
print(fit.ssr / fit.nobs)
"""


def ensure_data_file(file_name, row_count):
    """Write the file unless it is cached, so that both implementations read the same bytes."""
    import polars as pl

    path = CACHE_DIRECTORY / f"{row_count}-{file_name}"
    if not path.exists():
        data = generate_weighted_regression(row_count, len(COLUMN_NAMES))
        frame = pl.DataFrame(data["X"], schema=COLUMN_NAMES).with_columns(y=data["y"], w=data["w"])
        path.parent.mkdir(exist_ok=True)
        temporary_path = path.with_suffix(".tmp")
        write_frame = frame.write_csv if path.suffix == ".csv" else frame.write_parquet
        write_frame(temporary_path)
        temporary_path.replace(path)
    return path


def setup_steelyard(file_name, row_count):
    import steelyard as sy

    path = ensure_data_file(file_name, row_count)
    objective = sy.Objective(weights="w")
    return lambda: sy.fit(path, "y ~ .", objective).value


def setup_polars_ds(file_name, row_count):
    import polars as pl
    import polars_ds as pds

    path = ensure_data_file(file_name, row_count)
    read_frame = pl.read_csv if path.suffix == ".csv" else pl.read_parquet

    def run_fit():
        frame = read_frame(path)
        *slopes, intercept = frame.select(pds.lin_reg(*COLUMN_NAMES, target="y", weights="w", add_bias=True)).item()
        terms = [pl.col(name) * slope for name, slope in zip(COLUMN_NAMES, slopes, strict=True)]
        residual = pl.col("y") - intercept - pl.sum_horizontal(terms)
        return lambda: frame.select((pl.col("w") * residual**2).sum() / pl.col("w").sum()).item()

    return run_fit


def run_python(*arguments):
    """Run Python, and parse its output as JSON."""
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=PYTHON_ENVIRONMENT))


def setup_steelyard_command():
    return lambda: run_python("-m", "steelyard", "fit", SMALL_FILE, "y ~ x", "--json")["value"]


def setup_statsmodels_script():
    return lambda: run_python("-c", STATSMODELS_SCRIPT, SMALL_FILE)


def define_file_benchmark(title, file_name, row_count, target_speedup):
    return Benchmark(
        f"{title}, {row_count:,} × {len(COLUMN_NAMES)}",
        "Polars + polars-ds",
        target_speedup,
        partial(setup_steelyard, file_name, row_count),
        partial(setup_polars_ds, file_name, row_count),
    )


BENCHMARKS = [
    define_file_benchmark("Parquet file to fit", "squared.parquet", 2_000_000, 2),
    define_file_benchmark("CSV file to fit", "squared.csv", 1_000_000, 1.5),
    Benchmark(
        "Command line, three rows, whole process",
        "statsmodels script",
        5,
        setup_steelyard_command,
        setup_statsmodels_script,
    ),
]
