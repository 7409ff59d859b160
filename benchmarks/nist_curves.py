"""Correct digits on NIST's nonlinear reference sets, for steelyard and SciPy's curve_fit with default settings.

    python benchmarks/nist_curves.py DIRECTORY

DIRECTORY contains nist/certified.json and the files that it names.
"""

import json
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.optimize import curve_fit

import steelyard as sy
from steelyard.data.memory import MemoryTable
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.name_resolution import read_expression

CERTIFIED_DIGITS = 11
REQUIRED_DIGITS = 7


class Estimate(NamedTuple):
    params: dict
    sum_of_squares: float


def fit_with_steelyard(data, case, start):
    fit = sy.fit(data, case["model"], sy.Objective(aggregate="sum"), start=start)
    return Estimate(fit.params, fit.value) if fit.status == "local" else None


def fit_with_scipy(data, case, start):
    names = list(case["params"])
    rows = SimpleNamespace(numbers=data)
    outcome, predictor = (read_expression(side, MemoryTable(data), names) for side in case["model"].split("="))
    y = evaluate(outcome, rows)

    def evaluate_model(_x, *values):
        return evaluate(predictor, rows, dict(zip(names, values, strict=True)))

    try:
        with warnings.catch_warnings(action="ignore"):
            values = curve_fit(evaluate_model, y, y, [start[name] if start else 1.0 for name in names])[0]
            return Estimate(dict(zip(names, values, strict=True)), np.sum((y - evaluate_model(y, *values)) ** 2))
    except RuntimeError:
        return None


def count_correct_digits(estimate, case):
    """Return the log relative error of the least accurate parameter."""
    if estimate is None:
        return 0.0
    error = max(abs(estimate.params[name] / float(text) - 1) for name, text in case["params"].items())
    return float(np.clip(-np.log10(error + 1e-300), 0, CERTIFIED_DIGITS))


def reaches_minimum(estimate, case):
    """The absolute tolerance is for Lanczos1, whose residuals are only the rounding errors of its data."""
    return estimate is not None and bool(estimate.sum_of_squares <= float(case["sse"]) * (1 + 1e-6) + 1e-26)


def main(reference_directory):
    print("| Set | Start 1 | Start 2 | No start | SciPy, start 1 | SciPy, start 2 | SciPy, no start |")
    print("| --- | --: | --: | --- | --: | --: | --- |")
    pass_counts = np.zeros(6, dtype=int)
    for name, case in json.loads((reference_directory / "nist/certified.json").read_text()).items():
        if case["kind"] != "nonlinear":
            continue
        table = np.genfromtxt(reference_directory / case["file"], delimiter=",", names=True)
        data = {column: table[column] for column in table.dtype.names}
        cells, passed = [name], []
        for fit_case in (fit_with_steelyard, fit_with_scipy):
            for start in case["starts"]:
                digits = count_correct_digits(fit_case(data, case, start), case)
                cells.append(f"{np.floor(digits * 10) / 10}")
                passed.append(digits >= REQUIRED_DIGITS)
            is_minimum = reaches_minimum(fit_case(data, case, None), case)
            cells.append("yes" if is_minimum else "no")
            passed.append(is_minimum)
        pass_counts += passed
        print("|", " | ".join(cells), "|")
    print(f"| **{REQUIRED_DIGITS} digits, or reached** |", " | ".join(f"**{count}**" for count in pass_counts), "|")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
