"""Benchmark steelyard against its peers, and print the times as a Markdown table.

    python benchmarks/run.py                    every benchmark
    python benchmarks/run.py files parquet      those whose suite and name contain all of these words

Each implementation runs in its own process, and is called once to warm up. Their measurements are then interleaved, so
that variation in machine load affects both. Each round gives a ratio, and the table has their median and range. The
exit status is 1 if either fails or their values differ. A missed target is shown in the table.

Some peers need Python 3.11, and have a second environment. STEELYARD_PEERS_PY311 may name an existing one.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from operator import truediv
from pathlib import Path
from statistics import median
from subprocess import PIPE

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
# These select an old OpenBLAS kernel, which would penalise whichever implementation uses BLAS more.
BLAS_OVERRIDE_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",  # If this is unset, Numba adds the host's features.
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
SCRIPT_DIRECTORY = "Scripts" if os.name == "nt" else "bin"
MIN_ROUND_SECONDS = 0.5  # a fast call is repeated for this long
TIME_BUDGET_SECONDS = 45  # per benchmark; no round starts after it


def load_suite(suite):
    return import_module(f"bench_{suite}").BENCHMARKS


def select_benchmarks(words):
    for path in sorted(BENCHMARK_DIRECTORY.glob("bench_*.py")):
        suite = path.stem.removeprefix("bench_")
        for index, benchmark in enumerate(load_suite(suite)):
            if all(word.casefold() in f"{suite} {benchmark.name}".casefold() for word in words):
                yield suite, index, benchmark


def measure_on_request(call):
    """Yield the objective value of `call`, then the minimum time of one round for each line on standard input."""
    value = call()
    yield float(value() if callable(value) else value)
    del value
    for _line in sys.stdin:
        durations = []
        while sum(durations) < MIN_ROUND_SECONDS:
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
        yield min(durations)


def run_worker(suite, index, implementation):
    """Reply to a `Worker` on standard output. Any other output goes to standard error."""
    reply_stream = sys.stdout
    with redirect_stdout(sys.stderr):
        benchmark = load_suite(suite)[int(index)]
        setup = benchmark.setup_peer if implementation == "peer" else benchmark.setup_steelyard
        for reply in measure_on_request(setup()):
            print(reply, file=reply_stream, flush=True)


class Worker:
    """A subprocess that runs one implementation. `value` is None if it failed."""

    def __init__(self, python, suite, index, implementation, environment):
        command = [python, __file__, "--side", suite, str(index), implementation]
        self.process = subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True)
        self.value = self.read_reply()
        self.round_seconds = []

    @property
    def median_seconds(self):
        return None if self.value is None else median(self.round_seconds)

    def read_reply(self):
        line = self.process.stdout.readline()
        return float(line) if line else None

    def run_round(self):
        if self.value is None:
            return
        print(file=self.process.stdin, flush=True)
        seconds = self.read_reply()
        if seconds is None:
            self.value = None
        else:
            self.round_seconds.append(seconds)


def build_environment(limit_to_avx2):
    environment = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDE_VARIABLES}
    return environment | AVX2_VARIABLES if limit_to_avx2 else environment


def run_benchmark(peer_python, suite, index, round_count, environment):
    workers = (
        Worker(sys.executable, suite, index, "ours", environment),
        Worker(peer_python, suite, index, "peer", environment),
    )
    start = time.perf_counter()
    for _round in range(round_count):
        for worker in workers:
            worker.run_round()
        if time.perf_counter() - start > TIME_BUDGET_SECONDS:
            break
    for worker in workers:
        worker.process.communicate()
    return workers


def install_peers(name, base_python):
    """Return the Python of a separate environment with the peers in NAME.txt, whose requirements differ from ours."""
    environment_directory = BENCHMARK_DIRECTORY.parent / f".venv-{name}"
    python = environment_directory / SCRIPT_DIRECTORY / "python"
    requirements = BENCHMARK_DIRECTORY / f"{name}.txt"
    installed_requirements = environment_directory / requirements.name
    if not installed_requirements.exists() or installed_requirements.read_text() != requirements.read_text():
        print(f"Installing the peers in {environment_directory}", file=sys.stderr)
        subprocess.run([base_python, "-m", "venv", "--clear", environment_directory], check=True)
        command = [python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", "-r", requirements]
        subprocess.run(command, stdout=sys.stderr, check=True)
        installed_requirements.write_text(requirements.read_text())
    return python


def find_peer_python(benchmark, default_python):
    """Return the Python that runs the peer of `benchmark`. Its environment is installed on first use."""
    if benchmark.peer_is_dependency:
        return sys.executable
    if not benchmark.needs_python311:
        return default_python or install_peers("peers", sys.executable)
    if environment_directory := os.environ.get("STEELYARD_PEERS_PY311"):
        return shutil.which("python", path=Path(environment_directory, SCRIPT_DIRECTORY)) or sys.exit(
            f"STEELYARD_PEERS_PY311={environment_directory} is not a Python environment"
        )
    base_python = shutil.which("python3.11") or sys.exit("This peer needs python3.11, or STEELYARD_PEERS_PY311")
    return install_peers("peers-py311", base_python)


def format_milliseconds(seconds):
    if seconds is None:
        return "—"
    milliseconds = seconds * 1000
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def find_failure(benchmark, steelyard, peer):
    """Return the reason why the two times cannot be compared, or None."""
    if steelyard.value is None:
        return "steelyard failed"
    if peer.value is None:
        return "the peer failed"
    if not math.isclose(steelyard.value, peer.value, rel_tol=benchmark.relative_tolerance):
        return f"values differ: {steelyard.value!r} against the peer's {peer.value!r}"
    return None


def print_result(benchmark, steelyard, peer, failure):
    target = benchmark.target_speedup
    speedup_text, status = "—", failure or "—"
    if failure is None:
        speedups = list(map(truediv, peer.round_seconds, steelyard.round_seconds, strict=True))
        speedup = median(speedups)
        speedup_text = f"{speedup:.2f}× ({min(speedups):.2f}–{max(speedups):.2f})"
        if target is not None:
            status = "met" if speedup >= target else "missed"
    print_row(
        benchmark.name,
        format_milliseconds(steelyard.median_seconds),
        benchmark.peer_name,
        format_milliseconds(peer.median_seconds),
        speedup_text,
        "—" if target is None else f"{target:g}×",
        status,
    )


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the benchmarks that match all of these")
    parser.add_argument("--peers", metavar="PYTHON", help="a Python with the peers (default: install in .venv-peers)")
    parser.add_argument("--turns", type=int, default=8, help="measurement rounds per implementation (default: 8)")
    parser.add_argument("--avx2", action="store_true", help="limit Numba, OpenBLAS and NumPy to AVX2 on both sides")
    parser.add_argument("--list", action="store_true", help="list the benchmarks without running them")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.side:
        run_worker(*arguments.side)
        return 0
    benchmarks = list(select_benchmarks(arguments.words))
    if not benchmarks:
        parser.error(f"no benchmark matches all of {arguments.words}; --list prints their names")
    if arguments.list:
        for suite, _index, benchmark in benchmarks:
            print(f"{suite}: {benchmark.name}")
        return 0
    print_row("Work", "steelyard", "Peer", "Its time", "Ratio (range)", "Target", "Result")
    print_row("---", "--:", "---", "--:", "--:", "--:", "---")
    exit_status = 0
    for suite, index, benchmark in benchmarks:
        peer_python = find_peer_python(benchmark, arguments.peers)
        steelyard, peer = run_benchmark(peer_python, suite, index, arguments.turns, build_environment(arguments.avx2))
        failure = find_failure(benchmark, steelyard, peer)
        print_result(benchmark, steelyard, peer, failure)
        if failure is not None:
            exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
