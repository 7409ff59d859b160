"""Fit a Parquet file of ten columns under three losses, and measure time, peak memory and network traffic.

    python benchmarks/scale.py                      5 and 50 million rows; needs 4 GB free in TMPDIR
    python benchmarks/scale.py 2000000 --loss log

Each fit runs in its own process. The files are deleted afterwards. The exit status is 1 if a fit is not proved
optimal or uses more than 1 GB.
"""

import argparse
import math
import multiprocessing
import pickle
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

lazy import steelyard as sy

ROW_GROUP_SIZE = 1_000_000
PREDICTOR_NAMES = [f"x{index}" for index in range(9)]
LOSSES = ("squared", "absolute", "log")
MEMORY_LIMIT_BYTES = 10**9


def write_data_file(path, row_count, is_binary):
    """Write correlated predictors with different means and scales, and a binary or heavy-tailed outcome."""
    rng = np.random.default_rng(0)
    column_count = len(PREDICTOR_NAMES)
    scales = 10 ** rng.uniform(-1, 2, column_count)
    means = rng.uniform(-2, 2, column_count)
    slopes = rng.normal(0, 1 / 3, column_count)
    schema = pa.schema([(name, pa.float64()) for name in [*PREDICTOR_NAMES, "y"]])
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            size = min(ROW_GROUP_SIZE, row_count - start)
            z = rng.standard_normal((column_count, size)) + 0.7 * rng.standard_normal(size)
            signal = slopes @ z
            y = signal > rng.logistic(size=size) if is_binary else 3 + signal + rng.standard_t(3, size)
            predictors = (z + means[:, None]) * scales[:, None]
            writer.write_table(pa.table([*predictors, y.astype(float)], schema=schema))


class MeteredExecutor(ThreadPoolExecutor):
    """Counts the tasks, and the pickled sizes of tasks and results that a cluster would transfer."""

    def __init__(self):
        super().__init__(1)
        self.task_count = self.bytes_sent = self.bytes_received = 0

    def submit(self, function, *arguments):
        def run_task():
            result = function(*arguments)
            if arguments:  # a call without arguments reads no partition
                self.task_count += 1
            self.bytes_sent += len(pickle.dumps((function, arguments)))
            self.bytes_received += len(pickle.dumps(result))
            return result

        return super().submit(run_task)


def fit_file(path, loss, executor=None):
    return sy.fit(path, "y ~ .", sy.Objective(loss), executor=executor)


def measure_resources(path, loss):
    start = time.perf_counter()
    fit = fit_file(path, loss)
    wall_seconds, cpu_seconds = time.perf_counter() - start, time.process_time()
    fit.to_dict()  # the peak includes the lazy fields
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return fit.status, wall_seconds, cpu_seconds, peak_bytes


def measure_traffic(path, loss):
    with MeteredExecutor() as executor:
        fit_file(path, loss, executor)
    return executor.task_count, executor.bytes_sent, executor.bytes_received


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def report_fit(path, row_count, loss, include_traffic):
    """Print one row of the table, and return whether the fit was optimal and within the memory limit."""
    status, wall_seconds, cpu_seconds, peak_bytes = run_in_subprocess(measure_resources, path, loss)
    cells = [f"{row_count:,}", loss, status, f"{wall_seconds:.1f} s", f"{cpu_seconds:.1f} s"]
    cells.append(f"{peak_bytes / 1e6:.0f} MB")
    if include_traffic:
        task_count, bytes_sent, bytes_received = run_in_subprocess(measure_traffic, path, loss)
        pass_count = task_count / math.ceil(row_count / ROW_GROUP_SIZE)
        cells += [f"{pass_count:g}", f"{bytes_sent / 1e3:,.0f} kB", f"{bytes_received / 1e3:,.0f} kB"]
    print("| " + " | ".join(cells) + " |", flush=True)
    return status == "optimal" and peak_bytes < MEMORY_LIMIT_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[5_000_000, 50_000_000])
    parser.add_argument("--loss", action="append", choices=LOSSES, help="only this loss (default: all three)")
    parser.add_argument("--traffic", action="store_true", help="fit once more, to count passes and bytes")
    arguments = parser.parse_args()
    header = ["Rows", "Loss", "Status", "Time", "Processor time", "Peak memory"]
    if arguments.traffic:
        header += ["Passes", "Sent", "Received"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    all_passed = True
    with tempfile.TemporaryDirectory(prefix="steelyard-") as directory:
        path = Path(directory, "table.parquet")
        for row_count in arguments.rows:
            is_file_binary = None
            for loss in arguments.loss or LOSSES:
                if is_file_binary != (loss == "log"):
                    is_file_binary = loss == "log"
                    run_in_subprocess(write_data_file, path, row_count, is_file_binary)
                all_passed &= report_fit(path, row_count, loss, arguments.traffic)
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
