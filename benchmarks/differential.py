"""Test default fits of ill-scaled problems against exact rational arithmetic.

    python benchmarks/differential.py --count 20000 --jobs 2
    python benchmarks/differential.py --seed 17         print one problem and its fit
    python benchmarks/differential.py --penalized       add a penalty to each

The exit status is 1 if any claim is false, any edited claim verifies, or more than 0.5% of the fits are unproved.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from exact_oracle import (
    apply_function,
    compute_minimum,
    compute_penalty,
    compute_terms,
    compute_total,
    get_constraint_rows,
    is_feasible,
)
from flint import fmpq
from ill_scaled import LINKS, generate_case, to_rationals

import steelyard as sy

MAX_UNPROVED_SHARE = 0.005


def convert_to_total(case, value):
    """Undo the aggregate's root and denominator, exactly."""
    total = to_rationals(value) ** (2 if case.aggregate == "root_mean" else 1)
    return total if case.aggregate in ("sum", "max") else total * to_rationals(case.data["w"]).sum()


def compute_tolerance(case, eta, penalty):
    """Return 1e-9 of the total, plus what moving each outcome by four units in its last place could add to it."""
    actual, total = to_rationals(case.data["y"]), compute_total(case, eta)
    shift = 4 * to_rationals(np.spacing(np.abs(case.data["y"]))) * (case.loss != "log")
    if case.loss in LINKS:
        shift = np.where(actual > 0, shift, fmpq(0))
    is_worse_above = compute_terms(case, actual + shift, eta)[0] > compute_terms(case, actual - shift, eta)[0]
    increase = compute_total(case, eta, np.where(is_worse_above, actual + shift, actual - shift)) - total
    return (total + penalty) / 10**9 + increase


def find_false_claims(case, fit, minimum):
    """Return the names of the fit's claims that are false, given the exact least total."""
    false = []
    if fit.lower_bound is not None and convert_to_total(case, fit.lower_bound) > max(minimum, fmpq(0)):
        false.append("lower_bound")
    if fit.status == "not_attained":
        false.append("not_attained")
    if fit.status != "optimal":
        return false
    params, rows = to_rationals([*(fit.precise_params or fit.params).values()]), get_constraint_rows(case)
    point = np.append(params, -1)
    if (rows @ point > np.abs(rows) @ np.abs(point) / 10**13).any():
        false.append("feasibility")
    eta = case.design @ params
    if case.loss in LINKS and max(np.abs(eta)) > 10_000:
        return [*false, "params"]
    penalty = compute_penalty(case, params)
    tolerance, claimed = compute_tolerance(case, eta, penalty), convert_to_total(case, fit.value)
    differences = {
        "params": compute_total(case, eta) + penalty - minimum,
        "value": claimed - minimum,
        "gap": claimed - convert_to_total(case, fit.lower_bound),
    }
    return false + [name for name, difference in differences.items() if abs(difference) > tolerance]


def has_accurate_predictions(case, fit):
    expected = case.design @ to_rationals([*(fit.precise_params or fit.params).values()])
    if case.loss in LINKS:
        odds = apply_function("exp", np.minimum(np.maximum(expected, fmpq(-700)), fmpq(700)))
        expected = odds / (1 + odds) if case.loss == "log" else odds
    expected = expected.astype(np.float64)
    scale = max(np.abs(expected).max(), np.abs(case.data["y"]).max())
    return np.abs(fit.predict(case.data) - expected).max() <= 1e-9 * scale


def edit_claim(rng, claim):
    """Change a saved fit as a careless or dishonest editor might, keeping its figures consistent with each other."""
    certificate = claim["certificate"]
    factor = rng.choice([0.0, 0.5, 1 - 1e-6, 1.0, 1 + 1e-6, 2.0])
    claim.update(status="optimal", value=claim["value"] * factor, lower_bound=claim["value"] * factor, gap=0.0)
    if factor == 1 or rng.random() < 0.5:
        values = np.array(list(claim["params"].values()))
        if rng.random() < 0.5:
            values[rng.integers(len(values))] *= rng.choice([0.0, 1.001, -1.0, 1e6])
        else:  # along a null direction, if two columns are equal
            values[rng.permutation(len(values))[:2]] += np.array([1e17, -1e17])[: len(values)]
        claim.update(params=dict(zip(claim["params"], values.tolist(), strict=True)), precise_params=None)
    if rng.random() < 0.5:
        certificate["multipliers"] = [float(rng.choice([0.0, 1e30])) for _ in certificate["multipliers"]]
    if certificate["tie"] is not None and rng.random() < 0.5:
        certificate["tie"] = float(10 ** rng.uniform(-3, 30))
    return claim


def is_verified(path, case, rng):
    order = rng.permutation(len(case.design))
    try:
        return sy.verify(path, {name: np.asarray(column)[order] for name, column in case.data.items()}).ok
    except sy.InputError:
        return False


def check_case(seed, is_penalized=False):
    """Return the case's loss, its fit's status, and the names of any faults."""
    case = generate_case(seed, is_penalized)
    name = "max" if case.aggregate == "max" else case.loss
    try:
        fit = case.fit()
        return name, fit.status, find_faults(case, fit, np.random.default_rng([seed, 1]))
    except Exception as error:
        return name, "error", [f"{type(error).__name__}: {error}"[:80]]


def find_faults(case, fit, rng):
    if (fit.status == "infeasible") == is_feasible(case):
        return ["infeasible"]
    # Such columns count as dependent by definition, so the exact minimum is that of another problem.
    is_comparable = fit.status != "infeasible" and not (case.is_dependent_within_rounding and fit.dependent)
    minimum = compute_minimum(case) if is_comparable else None
    faults = [] if minimum is None else find_false_claims(case, fit, minimum)
    if fit.status == "optimal" and not has_accurate_predictions(case, fit):
        faults.append("predict")
    with tempfile.TemporaryDirectory() as directory:
        path, claim = Path(directory) / "fit.json", fit.to_dict()
        path.write_text(json.dumps(claim), "utf-8")
        if fit.status != "unproved" and not is_verified(path, case, rng):
            faults.append("true claim refused")
        if minimum is not None and fit.params is not None:
            path.write_text(json.dumps(edit_claim(rng, claim)), "utf-8")
            if is_verified(path, case, rng) and find_false_claims(case, sy.load(path), minimum):
                faults.append("edited claim verified")
    return ["not checked"] if minimum is None and fit.status == "optimal" and not faults else faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in {"start": 0, "count": 20_000, "jobs": 1, "seed": None}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--penalized", action="store_true")
    arguments = parser.parse_args()
    check_seed = partial(check_case, is_penalized=arguments.penalized)
    if arguments.seed is not None:
        case = generate_case(arguments.seed, arguments.penalized)
        print(
            {name: np.asarray(column).tolist() for name, column in case.data.items()},
            case.constraints,
            case.fit(),
            sep="\n",
        )
        print(check_seed(arguments.seed))
        return 0
    seeds, statuses, faults = (
        range(arguments.start, arguments.start + arguments.count),
        defaultdict(Counter),
        defaultdict(list),
    )
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers, whose matrices are tiny
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for seed, (loss, status, names) in zip(seeds, pool.map(check_seed, seeds, chunksize=20), strict=True):
            statuses[loss][status] += 1
            for name in [*names, "unproved"] if status == "unproved" else names:
                faults[name].append(f"{seed} ({loss})")
    for loss, counts in sorted(statuses.items()):
        print(f"{loss:20}", ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    for name, examples in faults.items():
        print(f"{name}: {len(examples)}, at seeds {', '.join(examples[:16])}")
    too_many_unproved = len(faults["unproved"]) > MAX_UNPROVED_SHARE * len(seeds)
    return int(too_many_unproved or bool(faults.keys() - {"unproved", "not checked"}))


if __name__ == "__main__":
    sys.exit(main())
