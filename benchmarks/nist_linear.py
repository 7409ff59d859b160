"""Correct digits on NIST's linear reference sets, for steelyard and NumPy's lstsq.

    python benchmarks/nist_linear.py DIRECTORY

DIRECTORY contains nist/certified.json and the files that it names.
"""

import json
import math
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np

import steelyard as sy

CERTIFIED_DIGITS = 15


def count_correct_digits(estimates, certified):
    """Return the log relative error of the least accurate parameter."""
    expected_values = [Fraction(Decimal(text)) for text in certified.values()]
    error = max(
        abs(Fraction(actual) / expected - 1) for actual, expected in zip(estimates, expected_values, strict=True)
    )
    return max(0.0, -math.log10(max(error, 10.0**-CERTIFIED_DIGITS)))


def fit_with_steelyard(path, case, exact):
    params = sy.fit(path, case["model"], exact=exact).params
    return [params[name] for name in case["params"]]


def fit_with_numpy(path, parameter_names):
    table = np.genfromtxt(path, delimiter=",", names=True)
    if "x" in table.dtype.names:
        design = np.column_stack([table["x"] ** int(name[1:]) for name in parameter_names])
    else:
        design = np.column_stack([np.ones(len(table)), *(table[f"x{name[1:]}"] for name in parameter_names[1:])])
    return np.linalg.lstsq(design, table["y"])[0]


def main(reference_directory):
    print("| Set | Default | `exact=True` | NumPy `lstsq` |\n| --- | --: | --: | --: |")
    for name, case in json.loads((reference_directory / "nist" / "certified.json").read_text()).items():
        if case["kind"] != "linear":
            continue
        path, certified = reference_directory / case["file"], case["params"]
        solutions = [
            fit_with_steelyard(path, case, exact=False),
            fit_with_steelyard(path, case, exact=True),
            fit_with_numpy(path, list(certified)),
        ]
        cells = [f"{count_correct_digits(estimates, certified):.1f}" for estimates in solutions]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
