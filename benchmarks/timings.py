"""Measurements without a peer, as Markdown: each feature, file type and in-memory layout, memory, and compilation.

python benchmarks/timings.py [features] [files] [shapes] [limits] [PATTERN...]

Each PATTERN is a regular expression that selects rows by name. The rows are defined in timing_cases.py.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path

from run import BLAS_OVERRIDE_VARIABLES

for variable in BLAS_OVERRIDE_VARIABLES:  # before NumPy loads OpenBLAS
    os.environ.pop(variable, None)

import numpy as np  # noqa: E402
import polars as pl  # noqa: E402
import workloads  # noqa: E402
from bench_files import PYTHON_ENVIRONMENT  # noqa: E402
from bench_readers import read_json_lines, read_workbook, write_ods  # noqa: E402
from timing_cases import FEATURES, SEED, SHAPE_CALLS, SHAPES  # noqa: E402

import steelyard as sy  # noqa: E402
from steelyard.cli.main import steelyard as command_group  # noqa: E402
from steelyard.data.threads import get_cpu_count, map_on_threads  # noqa: E402
from steelyard.tasks.run import open_task  # noqa: E402

SMALL_ROWS = 100
# Suffix → the writer, the reader of the library that steelyard uses, and the rows of a large file.
FILE_TYPES = {
    "csv": (pl.DataFrame.write_csv, pl.read_csv, 500_000),
    "parquet": (pl.DataFrame.write_parquet, pl.read_parquet, 500_000),
    "jsonl": (pl.DataFrame.write_ndjson, read_json_lines, 200_000),
    "xlsx": (pl.DataFrame.write_excel, read_workbook, 20_000),
    "ods": (write_ods, read_workbook, 20_000),
}


def measure_once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_time(call, min_count=1):
    """Return the minimum time of repeated calls. If the first may compile or import, `min_count` should be 2."""
    durations = []
    while len(durations) < min_count or (sum(durations[min_count - 1 :]) < 0.15 and len(durations) < 20):
        durations.append(measure_once(call))
    return min(durations)


@cache
def measure_memory_read(byte_count):
    """Return the time for all cores to read `byte_count` bytes."""
    parts = np.array_split(np.ones(byte_count // 8), get_cpu_count())
    return measure_time(lambda: list(map_on_threads(np.max, parts)))


def format_time(seconds, read_seconds=None):
    text = f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
    return f"{text} ({seconds / read_seconds:,.1f}×)" if read_seconds else text


def print_table(title, header, rows, description=""):
    print(f"\n## {title}\n\n{description}".rstrip() + f"\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


@cache
def get_table(generate_table, *arguments):
    return generate_table(*arguments)


def write_task(feature, row_count, suffix):
    """Write the feature's data and task.toml. Return the command's arguments, the data's path, and the tables."""
    words = set(re.findall(r"\w+", feature.commands))
    data = {name: column for name, column in get_table(feature.generate_table, row_count).items() if name in words}
    tables = {"train": data.pop("train"), "data": data} if "train" in data else {"data": data}
    if "train" in tables:
        pl.DataFrame(tables["train"]).write_parquet("train.parquet")
    path = Path(f"{feature.generate_table.__name__}-{row_count}-{'-'.join(data)}.{suffix}")
    if not path.exists():
        FILE_TYPES[suffix][0](pl.DataFrame(data, nan_to_null=True), path)
    *setup_commands, arguments = map(shlex.split, feature.commands.replace("DATA", str(path)).split("&&"))
    for command in (*setup_commands, [*arguments, "--write-task", "task.toml"]):
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            command_group.main(command, standalone_mode=False)
    return arguments, path, tables


def measure_process(*arguments):
    def run_process():
        command = [sys.executable, "-m", "steelyard", *arguments]
        process = subprocess.run(command, env=PYTHON_ENVIRONMENT, capture_output=True, text=True)
        if process.returncode not in (0, 1) or "Traceback" in process.stderr:  # A rejected assay run exits with 1.
            raise RuntimeError(process.stderr)

    return measure_once(run_process)


def measure_feature(feature):
    row = [feature.name]
    for row_count in (SMALL_ROWS, feature.large_rows):
        arguments, path, tables = write_task(feature, row_count, "csv" if row_count == SMALL_ROWS else "parquet")
        with open_task("task.toml", tables) as invocation:
            print_seconds = measure_time(lambda: invocation.call_function().to_text(), 2)
            if row_count == SMALL_ROWS:
                row += map(
                    format_time, [print_seconds, measure_process(*arguments), measure_process("run", "task.toml")]
                )
                continue
            call_seconds = measure_time(invocation.call_function)
        read_seconds = measure_memory_read(sum(column.nbytes for table in tables.values() for column in table.values()))
        row += [f"{row_count:,} × {len(tables['data'])}", format_time(call_seconds, read_seconds)]
        row.append(format_time(print_seconds, read_seconds))
        row.append(format_time(measure_process(*arguments), measure_time(partial(pl.read_parquet, path))))
    return row


def report_features(pattern):
    measure_process("demo")  # caches the bytecode
    print_table(
        "Features",
        ["Feature", "Small, printed", "Command line", "Task file", "Large", "Call", "Printed", "Command line"],
        (measure_feature(feature) for feature in FEATURES if re.search(pattern, feature.name)),
        f"A small table has about {SMALL_ROWS} rows. A call is in Python, on arrays; printing its result computes the "
        "lazy fields.\nThe command line and `steelyard run` are whole processes, which read small CSV or large Parquet "
        "files.\nIn brackets is the ratio to one read of the same data: from memory on all cores, or by Polars.",
    )


def measure_file(feature, suffix):
    _write_frame, read_file, large_rows = FILE_TYPES[suffix]
    cells = []
    for row_count in (SMALL_ROWS, min(large_rows, feature.large_rows)):
        _arguments, path, _tables = write_task(feature, row_count, suffix)
        read_seconds = measure_time(partial(read_file, path)) if row_count > SMALL_ROWS else None
        cells.append(format_time(measure_time(partial(sy.run, "task.toml"), 1 if read_seconds else 2), read_seconds))
    return "; ".join(cells)


def report_files(pattern):
    first_by_command = {}
    for feature in FEATURES:
        if re.search(pattern, feature.name):
            first_by_command.setdefault(feature.name.partition(",")[0], feature)
    print_table(
        "File types",
        ["Task", *(f"{suffix}, {row_count:,} rows" for suffix, (*_functions, row_count) in FILE_TYPES.items())],
        ([feature.name, *map(partial(measure_file, feature), FILE_TYPES)] for feature in first_by_command.values()),
        "`sy.run` on a small file, then on a large one, which has at most the feature's large rows.\n"
        "In brackets is the ratio to the library's own read of the file: Polars, msgspec or calamine.",
    )


def measure_shape(shape):
    matrix, y = get_table(workloads.generate_heavy_tailed, shape.row_count, shape.column_count, SEED).values()
    data = shape.build_table(matrix, y=y, event=(y > 3).astype(float))
    is_matrix = isinstance(data, dict) and "X" in data
    names = [f"X[{index}]" if is_matrix else f"x{index}" for index in range(shape.column_count)]
    read_seconds = measure_memory_read(np.asarray(data["X" if is_matrix else "x0"]).itemsize * matrix.size + y.nbytes)
    cells = [format_time(measure_time(prepare(data, names), 2), read_seconds) for prepare in SHAPE_CALLS.values()]
    return [shape.name, f"{shape.row_count:,} × {shape.column_count}", *cells]


def report_shapes(pattern):
    print_table(
        "In-memory layouts",
        ["Layout", "Size", *SHAPE_CALLS],
        (measure_shape(shape) for shape in SHAPES if re.search(pattern, shape.name)),
        "`compare` ranks the columns. In brackets is the ratio to one read of the same bytes.",
    )


def measure_memory_overhead(loss, data):
    """Return the peak allocation relative to the size of `data`, without and with the lazy fields."""
    sy.fit(data, "y ~ X", loss).to_dict()
    data_bytes = sum(column.nbytes for column in data.values())
    tracemalloc.start()
    fit = sy.fit(data, "y ~ X", loss)
    fit_peak = tracemalloc.get_traced_memory()[1]
    fit.to_dict()
    total_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{fit_peak / data_bytes:.0%}; with every field, {total_peak / data_bytes:.0%}"


def report_limits(_pattern):
    rows = []
    script = "import steelyard, workloads; steelyard.fit(workloads.generate_classes(100_000, 20), 'y ~ X', 'log')"
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        command = [sys.executable, "-c", script]
        run_script = partial(subprocess.run, command, env=environment, cwd=Path(__file__).parent, check=True)
        for label in ("First", "Later"):
            rows.append([f"{label} process to fit 100,000 × 20, log", format_time(measure_once(run_script))])
    for name, loss, generate_data in (
        ("2,000,000 × 20, squared", "squared", partial(workloads.generate_weighted_regression, 2_000_000, 20)),
        ("2,000,000 × 20, absolute", "absolute", partial(workloads.generate_heavy_tailed, 2_000_000, 20)),
        ("2,000,000 × 20, log", "log", partial(workloads.generate_classes, 2_000_000, 20)),
        ("200,000 × 20, five classes", "log", partial(workloads.generate_classes, 200_000, 20, 5)),
    ):
        rows.append([f"Memory added to {name}", measure_memory_overhead(loss, generate_data(seed=SEED))])
    data = workloads.generate_weighted_regression(100_000, 19, SEED)
    rounded_data = {name: column.round(3) for name, column in data.items()}
    run_exact_fit = partial(sy.fit, rounded_data, "y ~ X", sy.Objective(weights="w"), exact=True)
    rows.append(["Exact least squares, 100,000 rows, 20 parameters", format_time(measure_once(run_exact_fit))])
    print_table("Compiling, memory and exact mode", ["Limit", "Measured"], rows)


REPORTS = {"features": report_features, "files": report_files, "shapes": report_shapes, "limits": report_limits}

if __name__ == "__main__":
    report_names = [argument for argument in sys.argv[1:] if argument in REPORTS]
    patterns = [argument for argument in sys.argv[1:] if argument not in REPORTS]
    print("# Times of each feature\n\nThe output of `python benchmarks/timings.py`.")
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for report_name in report_names or REPORTS:
            REPORTS[report_name]("|".join(patterns))
