"""Run every command at two sizes along each axis, and flag growth in CPU time or memory that is worse than n·log n.

    python benchmarks/growth.py                 every row, in about two minutes of CPU time
    python benchmarks/growth.py fit columns     the rows that contain all these words

Each run has its own process, with limits on memory and CPU time. The process first runs the command on a small input,
which excludes the start-up cost. The exit status is 1 if a row is flagged. Memory is read from Linux's /proc.
"""

import argparse
import io
import math
import multiprocessing
import os
import re
import resource
import shlex
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

lazy from growth_cases import CASES

lazy from steelyard.cli import main as cli

GROWTH_FACTOR = 10
MEMORY_LIMIT_BYTES = 4 * 2**30
CPU_LIMIT_SECONDS = 60
NOISE_FACTOR = 1.25  # allows for timing noise and processor caches
RESOLUTION_SECONDS, RESOLUTION_MEGABYTES = 0.05, 10  # a smaller measurement counts as this much in a ratio


class Measurement(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


def run_command(directory, command):
    """Run a steelyard command line in this process, and discard its output."""
    errors = io.StringIO()
    sys.argv = ["steelyard", *shlex.split(command)]
    with chdir(directory), open(os.devnull, "w") as null_file, redirect_stdout(null_file), redirect_stderr(errors):
        try:
            cli.main()
        except SystemExit as error:
            if error.code:
                raise RuntimeError(f"exit status {error.code}: {errors.getvalue()}") from None


def read_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_in_child(warm_up, measured):
    """Each argument is a directory and a command."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_SECONDS, CPU_LIMIT_SECONDS))
    run_command(*warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the current resident size
    start_seconds, start_megabytes = time.process_time(), read_peak_megabytes()
    run_command(*measured)
    return Measurement(time.process_time() - start_seconds, read_peak_megabytes() - start_megabytes)


def prepare_run(case, size, directory):
    """Write the input files and run the case's setup commands. Return the directory and the measured command."""
    directory.mkdir()
    placeholders = case.write_inputs(directory, size) or {}
    *setup_commands, command = (command.format(size=size, **placeholders) for command in case.commands.split(" && "))
    for setup_command in setup_commands:
        run_command(directory, setup_command)
    return directory, command


def measure_case(case):
    """Return the measurements at the case's size and at GROWTH_FACTOR times that."""
    measurements = []
    with tempfile.TemporaryDirectory() as root:
        warm_up = prepare_run(case, max(3, case.size // GROWTH_FACTOR), Path(root, "warm-up"))
        for size in (case.size, GROWTH_FACTOR * case.size):
            measured = prepare_run(case, size, Path(root, str(size)))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                measurements.append(executor.submit(measure_in_child, warm_up, measured).result())
    return measurements


def judge_growth(case, small, large):
    """Return the row's verdict, and whether it is flagged."""
    ratio = max(
        large.cpu_seconds / max(small.cpu_seconds, RESOLUTION_SECONDS),
        large.peak_megabytes / max(small.peak_megabytes, RESOLUTION_MEGABYTES),
    )
    if ratio <= NOISE_FACTOR * GROWTH_FACTOR * math.log(GROWTH_FACTOR * case.size, case.size):
        return "ok", False
    if case.quadratic_reason and ratio <= NOISE_FACTOR * GROWTH_FACTOR**2:
        return f"quadratic: {case.quadratic_reason}", False
    return f"**superlinear, {ratio:.0f}×**", True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="select the rows whose axis and name contain every word")
    words = parser.parse_args().words
    cases = [case for case in CASES if all(word in f"{case.axis} {case.name}" for word in words)]
    if not cases:
        parser.error(f"no row contains all of {words}")
    print("| Axis | Command | Size at 1× | CPU s, 1× | 10× | MB, 1× | 10× | Growth |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    flagged_count = 0
    for case in cases:
        try:
            small, large = measure_case(case)
        except (RuntimeError, MemoryError) as error:  # a child that exceeds a limit raises one of these
            cells, verdict, is_flagged = [""] * 4, f"**failed: {error!r}**", True
        else:
            cells = [f"{run.cpu_seconds:.2f}" for run in (small, large)]
            cells += [f"{run.peak_megabytes:.0f}" for run in (small, large)]
            verdict, is_flagged = judge_growth(case, small, large)
        flagged_count += is_flagged
        print("|", " | ".join([case.axis, case.name, f"{case.size:,}", *cells, verdict]), "|", flush=True)
    return int(flagged_count > 0)


if __name__ == "__main__":
    sys.exit(main())
