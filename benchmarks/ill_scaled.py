"""Seeded small problems with distant origins, extreme scales and weights, duplicate columns and wide bounds."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations

import numpy as np
from flint import arb, ctx, fmpq, fmpq_mat

import steelyard as sy

LOSS_SHARES = {
    "squared": 0.25,
    "absolute": 0.12,
    "quantile": 0.15,
    "absolute_percentage": 0.05,
    "huber": 0.12,
    "expectile": 0.08,
    "max": 0.11,
    "log": 0.04,
    "poisson": 0.04,
    "gamma": 0.04,
}
LINKS = {"log": "logit", "poisson": "log", "gamma": "log"}


def to_rationals(values):
    """Convert floats or fractions to exact rationals."""
    convert = np.frompyfunc(lambda value: fmpq(*value.as_integer_ratio()), 1, 1)
    return convert(np.asarray(values, dtype=object))


@dataclass
class Case:
    data: dict
    model: str
    loss: str
    setting: Fraction | None  # the quantile level or Huber threshold
    aggregate: str
    constraints: list  # as typed
    design: np.ndarray  # in rationals, like the two below
    inequalities: np.ndarray  # rows [a, b] for a·β ≤ b
    equalities: np.ndarray
    is_dependent_within_rounding: bool  # by chance, the columns are independent only through their rounding
    penalty: str | None = None
    l1: np.ndarray | None = None  # the penalty adds Σ l1·|β| + l2·β² to the total, in rationals
    l2: np.ndarray | None = None

    @property
    def params(self):
        return [f"b{index}" for index in range(self.design.shape[1])]

    def fit(self):
        loss = self.loss if self.setting is None else f"{self.loss}({float(self.setting)!r})"
        objective = sy.Objective(loss, weights="w", aggregate=self.aggregate, penalty=self.penalty)
        return sy.fit(self.data, self.model, objective, subject_to=self.constraints, params=self.params)


def generate_column(rng, row_count):
    """Return a column of order 1; the same with an origin and a scale; and that before its rounding to floats."""
    is_integer = rng.random() < 0.6
    standard = rng.permutation(3 * row_count)[:row_count] * 1.0 if is_integer else rng.normal(size=row_count) * 10
    origin = np.rint(10 ** rng.uniform(2, 15)) * rng.choice([1, 1, -1]) if rng.random() < 0.6 else 0.0
    scale = 10 ** rng.uniform(-12, 12) if rng.random() < 0.5 else 1.0
    unrounded = (to_rationals(standard) + to_rationals(float(origin))) * to_rationals(float(scale))
    return (standard - standard.mean()) / standard.std(), (origin + standard) * scale, unrounded


def generate_copy(rng, data, name, x, has_intercept):
    """Add x in other units, or from another origin, to `data`. Return its exact values after and before rounding."""
    factor = float(rng.choice([1.0, 1.0, 1.0, -1.0, 2.0, 1 / 1024, 1.8, 1 / 86_400]))
    # Without an intercept, a shifted copy can be a multiple of x to within rounding, which no exact rank would show.
    shift = has_intercept * factor * rng.choice([0.0, 0.0, 0.0, np.ptp(data["x"]), -data["x"][0]])
    copy = x * to_rationals(factor) + to_rationals(float(shift))
    data[name] = copy[0].astype(np.float64)
    return np.array([to_rationals(data[name]), copy[1]])


def generate_terms(rng, row_count, data):
    """Return each term's text, its exact values after and before rounding, and its standardised values.

    Their columns are added to `data`.
    """
    standard, data["x"], unrounded = generate_column(rng, row_count)
    x = np.array([to_rationals(data["x"]), unrounded])
    terms = [("", x * 0 + 1, standard * 0 + 1)] if rng.random() < 0.85 else []
    terms.append(("*x", x, standard))
    kinds = ["column", "square", "product", "duplicate", "category", "copy"]
    for kind in rng.choice(kinds, rng.integers(3), replace=False):
        name = f"z{len(terms)}"
        if kind == "square":
            terms.append(("*x^2", x * x, standard**2))
        elif kind in ("duplicate", "copy"):
            copy = generate_copy(rng, data, name, x, has_intercept=not terms[0][0])
            powers = {f"*{name}": (copy, 1)}
            if kind == "copy":  # any of the terms that a distant origin makes nearly parallel to x and to its copy
                powers |= {f"*x*{name}": (x * copy, 2), f"*{name}^2": (copy**2, 2), f"*{name}^3": (copy**3, 3)}
            for text in rng.permutation(list(powers))[: rng.integers(1, 3)]:
                terms.append((text, powers[text][0], standard ** powers[text][1]))
        elif kind == "category":
            indicator = np.arange(row_count) % 2 * 1.0
            data[name] = ["u" if value else "v" for value in indicator]
            terms.append((f'*({name} == "u")', x * 0 + to_rationals(indicator), indicator))
        else:
            other, data[name], unrounded = generate_column(rng, row_count)
            column = np.array([to_rationals(data[name]), unrounded])
            terms.append(
                (f"*{name}", column, other) if kind == "column" else (f"*x*{name}", x * column, standard * other)
            )
    return terms


def generate_outcome(rng, loss, signal):
    """Return the outcome and the scale of its variation."""
    row_count = len(signal)
    if loss == "log":
        return (rng.random(row_count) < 1 / (1 + np.exp(-signal / 2))) * 1.0, 1.0
    if loss == "poisson":
        return rng.poisson(np.exp(np.clip(signal / 2, -5, 5) + rng.choice([1, 3, 20]))) * 1.0, 1.0
    noise = rng.choice([1.0, 1.0, 1.0, 1e-4, 1e-10, 0.0])
    scale = 10 ** rng.uniform(-12, 12) if rng.random() < 0.5 else 1.0
    outcome = signal + noise * rng.standard_t(3, row_count)
    if loss == "gamma":
        return np.exp(np.clip(outcome / 2, -10, 10)) * scale, 1.0
    if rng.random() < 0.3:
        outcome = np.rint(2 * outcome) / 2  # ties
    if rng.random() < 0.2:
        outcome += np.rint(10 ** rng.uniform(2, 15))
    if loss == "absolute_percentage":
        outcome[outcome == 0] = 0.25
    return outcome * scale, scale


def generate_constraints(rng, typical_params):
    """Return (coefficients, operator, bound) for each constraint."""
    size, constraints = len(typical_params), []
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
        index = rng.integers(size)
        unit, kind = np.eye(size)[index], rng.choice(["sign", "wide", "box", "tight", "equal", "sum"])
        typical = float(f"{typical_params[index] * rng.normal():.3g}")
        wide = 10.0 ** rng.integers(6, 22)
        if kind == "sign":
            constraints.append((unit, rng.choice([">=", "<="]), 0.0))
        elif kind in ("wide", "box"):
            constraints += [(unit, ">=", -wide if kind == "wide" else 0.0), (unit, "<=", wide)]
        elif kind in ("tight", "equal"):
            constraints.append((unit, "==" if kind == "equal" else rng.choice([">=", "<="]), typical))
        else:
            constraints.append((rng.choice([1.0, 1.0, -1.0, 2.0], size), rng.choice([">=", "<=", "=="]), typical))
    return constraints


def add_penalty(rng, case, texts, scale):
    """Penalise some slopes, with a strength that suits outcomes that vary by `scale`, or sometimes an arbitrary one."""
    case.aggregate = "mean" if case.aggregate == "root_mean" else case.aggregate
    weights, zeros = to_rationals(case.data["w"]), to_rationals(np.zeros(len(texts)))
    means = weights @ case.design / weights.sum()
    variances = weights @ (case.design - means) ** 2 / weights.sum()
    slopes = [index for index, text in enumerate(texts) if text]
    selected = slopes if rng.random() < 0.7 else [int(rng.choice(slopes))]
    denominator = weights.sum() if case.aggregate == "mean" else fmpq(1)
    typical_total = float((max(weights) if case.aggregate == "max" else weights.sum()) / denominator)
    typical_total *= scale ** {"absolute": 1, "quantile": 1, "absolute_percentage": 0}.get(case.loss, 2)
    terms, case.l1, case.l2 = [], zeros.copy(), zeros.copy()
    for name in rng.choice(["lasso", "lasso", "ridge", "lasso ridge"]).split():
        power, coefficients = (1, case.l1) if name == "lasso" else (2, case.l2)
        strength = f"{10 ** rng.uniform(-4, 0) * (typical_total / scale**power if rng.random() < 0.9 else 1):.2g}"
        terms.append(f"{name}({strength}, on={' + '.join(f'b{index}' for index in selected)})")
        with ctx.workprec(640):
            scales = [arb(variances[index]).sqrt().mid().fmpq() ** power for index in selected]
        coefficients[selected] = np.array(scales) * to_rationals(Fraction(strength)) * denominator
    case.penalty = " + ".join(terms)


def generate_case(seed, is_penalized=False):
    rng = np.random.default_rng(seed)
    row_count, data = int(rng.integers(3, 13)), {}
    loss, aggregate = (
        rng.choice(list(LOSS_SHARES), p=list(LOSS_SHARES.values())),
        rng.choice(["mean", "sum", "root_mean"]),
    )
    if loss == "max":
        loss, aggregate = rng.choice(["absolute", "quantile", "squared"]), "max"
    texts, columns, standard = zip(*generate_terms(rng, row_count, data), strict=True)
    columns, unrounded_columns = zip(*columns, strict=True)
    data["y"], scale = generate_outcome(rng, loss, rng.normal(size=len(texts)) @ np.array(standard))
    # Weights are exact squares, so that the largest squared loss has a rational optimum.
    roots = 10 ** (rng.uniform(-3, 3, row_count) * rng.choice([0, 0, 0.2, 1]) + rng.choice([0, 0, -5, 5]))
    mantissas, exponents = np.frexp(roots)
    data["w"] = np.ldexp(np.rint(mantissas * 2**20), exponents - 20) ** 2
    setting = None
    if loss in ("quantile", "expectile"):
        setting = Fraction(rng.choice(["0.01", "0.1", "0.5", "0.75", "0.9", "0.99"]))
    elif loss == "huber":
        setting = Fraction(f"{scale * 10 ** rng.uniform(-3, 1):.2g}")
    spreads = [float(max(column) - min(column)) or 1.0 for column in columns]
    constraints, rows = [], {"<=": [], "==": []}
    for coefficients, operator, bound in generate_constraints(rng, scale / np.array(spreads)):
        left = " + ".join(f"({value:g})*b{index}" for index, value in enumerate(coefficients) if value)
        constraints.append(f"{left} {operator} {float(bound)!r}")
        row = to_rationals([*coefficients.tolist(), Fraction(repr(float(bound)))])
        rows["==" if operator == "==" else "<="].append(-row if operator == ">=" else row)
    right = " + ".join(f"b{index}{text}" for index, text in enumerate(texts))
    model = f"{LINKS[loss]}(y) = {right}" if loss in LINKS else f"y = {right}"
    inequalities, equalities = (np.array(one, dtype=object).reshape(-1, len(texts) + 1) for one in rows.values())
    design = np.column_stack(columns)
    # With more columns than rows, constraints can make the rank of any square part matter.
    subsets = combinations(zip(columns, unrounded_columns, strict=True), min(row_count, len(columns)))
    ranks = ([fmpq_mat(part.tolist()).rank() for part in np.swapaxes(subset, 0, 1)] for subset in subsets)
    case = Case(
        data,
        model,
        str(loss),
        setting,
        str(aggregate),
        constraints,
        design,
        inequalities,
        equalities,
        any(rank > unrounded_rank for rank, unrounded_rank in ranks),
    )
    if is_penalized:
        add_penalty(rng, case, texts, scale)
    return case
