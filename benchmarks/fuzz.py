"""Fuzz one parser with seeded inputs. Each input must give a result or an InputError within the timeout.

    python benchmarks/fuzz.py tasks --minutes 10
    python benchmarks/fuzz.py tasks --seed 17         print one input and run it

The exit status is 1 if any input crashed. All files are in a temporary directory. Requires a POSIX system.
"""

import argparse
import faulthandler
import itertools
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import chdir
from pathlib import Path

from fuzz_targets import TARGETS

import steelyard as sy

TIMEOUT_CPU_SECONDS = 3
WARM_UP_CPU_SECONDS = 60  # a first attempt may import libraries and compile kernels
MAX_MEMORY_BYTES = 4 << 30


class CpuTimeout(BaseException):
    """Derives from BaseException so that no handler in the code under test catches it."""


def raise_timeout(signal_number, frame):
    raise CpuTimeout


def run_input(execute, timeout_seconds):
    """Return "accepted" or "rejected", and the CPU time in seconds."""
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
    try:
        execute()
        outcome = "accepted"
    except sy.InputError as error:
        str(error)
        outcome = "rejected"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome, time.process_time() - start


def run_with_timeout(execute):
    outcome, cpu_seconds = run_input(execute, WARM_UP_CPU_SECONDS)
    if cpu_seconds > TIMEOUT_CPU_SECONDS:
        run_input(execute, TIMEOUT_CPU_SECONDS)
    return outcome


def get_crash_signature(error):
    """Return the exception's type and the innermost frame in steelyard, which together identify duplicates."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "steelyard" in Path(frame.filename).parts), frames[-1])
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def fuzz_target(generate_input, first_seed, minutes):
    """Print the first crash of each signature, and a summary. Return the number of crashes."""
    outcomes, crashes = Counter(), Counter()
    start = time.monotonic()
    for seed in itertools.count(first_seed):
        if time.monotonic() - start >= 60 * minutes:
            break
        description, execute = generate_input(random.Random(seed))
        try:
            outcomes[run_with_timeout(execute)] += 1
        except KeyboardInterrupt:
            break
        except BaseException as error:  # includes CpuTimeout and a panic in a Rust library
            signature = get_crash_signature(error)
            crashes[signature] += 1
            if crashes[signature] == 1:
                print(f"Seed {seed}: {signature}\n{description!r:.1500}")
                print("".join(traceback.format_exception(error, limit=-4, chain=False))[-2000:], flush=True)
    print(
        f"{(time.monotonic() - start) / 60:.1f} minutes, {time.process_time():.0f} s of CPU time, "
        f"{outcomes.total() + crashes.total()} inputs: {outcomes['accepted']} accepted, "
        f"{outcomes['rejected']} rejected, {crashes.total()} crashed"
    )
    for signature, count in crashes.most_common():
        print(f"{count:6} {signature}")
    return crashes.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()

    faulthandler.enable()
    sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGPROF, raise_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    generate_input = TARGETS[arguments.target]
    with tempfile.TemporaryDirectory(prefix="fuzz-") as scratch_directory, chdir(scratch_directory):
        if arguments.seed is None:
            return int(fuzz_target(generate_input, arguments.first_seed, arguments.minutes) > 0)
        description, execute = generate_input(random.Random(arguments.seed))
        print(repr(description))
        print(run_with_timeout(execute))
        return 0


if __name__ == "__main__":
    sys.exit(main())
