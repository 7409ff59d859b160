"""The minimum of an ill-scaled case in rational arithmetic, by textbook methods that share no code with steelyard.

Piecewise-linear objectives use the two-phase simplex method on the dual. Smooth ones try each set of active
constraints, with Newton's method, until the KKT conditions hold to 100 digits.
"""

from bisect import bisect_left
from itertools import combinations

import numpy as np
from flint import arb, ctx, fmpq, fmpq_mat
from ill_scaled import LINKS, to_rationals

PRECISION = 640  # bits
NEGLIGIBLE = fmpq(1, 10**100)
ZERO, ONE = fmpq(0), fmpq(1)


def apply_function(name, values):
    with ctx.workprec(PRECISION):
        return np.array([getattr(arb(value), name)().mid().fmpq() for value in values], dtype=object)


def compute_slopes(case, actual):
    """Return the slopes of a piecewise-linear loss, or of the root of a squared one, below and above zero."""
    if case.loss == "quantile":
        level = to_rationals(case.setting)
        return actual * 0 + level - 1, actual * 0 + level
    steepness = 1 / np.abs(actual) if case.loss == "absolute_percentage" else actual * 0 + 1
    return -steepness, steepness


def compute_terms(case, actual, eta):
    """Return each record's loss, and its slope and curvature in η."""
    residuals, ones = actual - eta, actual * 0 + 1
    if case.loss in ("squared", "expectile"):
        level = to_rationals(case.setting) if case.setting else None
        side = ones if level is None else np.where(residuals > 0, level, 1 - level)
        return side * residuals**2, -2 * side * residuals, 2 * side
    if case.loss == "huber":
        threshold = to_rationals(case.setting)
        clipped = np.minimum(np.maximum(residuals, -threshold), threshold)
        return clipped * (residuals - clipped / 2), -clipped, np.where(clipped == residuals, ONE, NEGLIGIBLE)
    if case.loss not in LINKS:
        low, high = compute_slopes(case, actual)
        return np.maximum(low * residuals, high * residuals), None, None
    if case.loss == "log":
        sign, per_nat = 1 - 2 * actual, 1 / apply_function("log", [fmpq(2)])[0]
        odds = apply_function("exp", sign * eta)
        miss = odds / (1 + odds)
        terms = apply_function("log1p", odds), sign * miss, miss / (1 + odds)
        return [apply_function("mid", term * per_nat) for term in terms]  # binary fractions keep the sums short
    mean, log_ratio = apply_function("exp", eta), eta - apply_function("log", np.where(actual > 0, actual, ONE))
    if case.loss == "poisson":
        return 2 * (mean - actual - actual * log_ratio), 2 * (mean - actual), 2 * mean
    ratio = apply_function("exp", -log_ratio)
    return 2 * (ratio - 1 + log_ratio), 2 - 2 * ratio, 2 * ratio


def compute_total(case, eta, actual=None):
    actual = to_rationals(case.data["y"]) if actual is None else actual
    losses = to_rationals(case.data["w"]) * compute_terms(case, actual, eta)[0]
    return max(losses) if case.aggregate == "max" else losses.sum()


def compute_penalty(case, params):
    return case.l1 @ np.abs(params) + case.l2 @ params**2 if case.penalty else ZERO


def minimize_linear(costs, rows):
    """Return the least costs·x with rows[:, :-1]·x ≤ rows[:, -1], or None if infeasible. It must be bounded below."""
    size, count = len(costs), len(rows)
    signs = np.where(costs > 0, -1, 1)[:, None]
    tableau = np.hstack([rows[:, :-1].T, -costs[:, None]]) * signs
    # Two more rows hold the reduced costs of the dual's own objective, and of the artificial variables' sum.
    tableau = np.vstack([tableau, np.append(rows[:, -1], ZERO), -tableau.sum(axis=0)])
    basis = list(range(count, count + size))

    def pivot(row, column):
        tableau[row] /= tableau[row, column]
        for other in np.flatnonzero(tableau[:, column] != 0):
            if other != row:
                tableau[other] -= tableau[other, column] * tableau[row]
        basis[row] = column

    for objective in (size + 1, size):
        while len(entering := np.flatnonzero(tableau[objective, :-1] < 0)):  # Bland's rule
            column = entering[0]
            if not len(blocking := np.flatnonzero(tableau[:size, column] > 0)):
                return None
            pivot(min(blocking, key=lambda row: (tableau[row, -1] / tableau[row, column], basis[row])), column)
        for row in range(size):
            if basis[row] >= count and len(nonzero := np.flatnonzero(tableau[row, :-1] != 0)):
                pivot(row, nonzero[0])
    return tableau[size, -1]


def get_constraint_rows(case):
    return np.vstack([case.inequalities, case.equalities, -case.equalities])


def is_feasible(case):
    return minimize_linear(np.full(len(case.params), ZERO), get_constraint_rows(case)) is not None


def minimize_piecewise_linear(case):
    actual, weights = to_rationals(case.data["y"]), to_rationals(case.data["w"])
    if case.loss == "squared":
        weights = to_rationals(np.sqrt(case.data["w"]))
    epigraph = np.ones((len(actual), 1), dtype=int) if case.aggregate == "max" else np.eye(len(actual), dtype=int)
    constraints, extra = get_constraint_rows(case), epigraph.shape[1]
    rows = [np.hstack([constraints[:, :-1], np.full((len(constraints), extra), ZERO), constraints[:, -1:]])]
    for slopes in compute_slopes(case, actual):
        scaled = -(weights * slopes)[:, None]
        rows.append(np.hstack([scaled * case.design, ZERO - epigraph.astype(object), scaled * actual[:, None]]))
    rows, costs = np.vstack(rows), np.append(np.full(len(case.params), ZERO), np.full(extra, ONE))
    if case.penalty:  # one more variable bounds each |β|
        size = len(case.params)
        selection, identity = np.eye(size, len(costs), dtype=int), np.eye(size, dtype=int)
        rows = np.hstack([rows[:, :-1], np.full((len(rows), size), ZERO), rows[:, -1:]])
        for sign in (-1, 1):
            rows = np.vstack([rows, np.hstack([sign * selection, -identity, np.zeros((size, 1), int)]) + ZERO])
        costs = np.append(costs, case.l1)
    minimum = minimize_linear(costs, rows)
    return minimum**2 if case.loss == "squared" else minimum


def solve_kkt(hessian, gradient, face, slacks):
    """Return a step and multipliers, with zeros where they are not determined; None if the system has no solution."""
    padding = np.full((len(face), len(face)), ZERO)
    system = np.column_stack([np.block([[hessian, face.T], [face, padding]]), np.append(-gradient, slacks)])
    reduced, rank = fmpq_mat(system.tolist()).rref()
    solution = np.full(len(system), ZERO)
    for row in reduced.tolist()[:rank]:
        if (pivot := next(index for index, value in enumerate(row) if value)) == len(system):
            return None
        solution[pivot] = row[-1]
    return solution[: len(gradient)], solution[len(gradient) :]


def find_step_length(case, actual, weights, eta, change):
    if case.loss in LINKS:  # descent is certain for a self-concordant loss (Bach 2010)
        largest = float(max(np.abs(change)))
        return ONE if largest < 0.1 else to_rationals(float(np.log1p(largest) / largest))

    def compute_derivative(length):
        return (weights * change) @ compute_terms(case, actual, eta + length * change)[1]

    kinks = [-to_rationals(case.setting), to_rationals(case.setting)] if case.loss == "huber" else [ZERO]
    crossings = ((actual - eta - kink)[change != 0] / change[change != 0] for kink in kinks)
    lengths = sorted({ZERO, *(length for crossing_lengths in crossings for length in crossing_lengths if length > 0)})
    lengths.append(2 * lengths[-1] + 1)
    index = min(bisect_left(lengths, 0, lo=1, key=compute_derivative), len(lengths) - 1)
    low, high = compute_derivative(lengths[index - 1]), compute_derivative(lengths[index])
    return lengths[index - 1] - low / (high - low) * (lengths[index] - lengths[index - 1]) if high > low else ZERO


def minimize_on_face(case, face):
    """Return the minimiser with the rows of `face` as equalities, and their multipliers; None if none was found."""
    design, actual, weights = case.design, to_rationals(case.data["y"]), to_rationals(case.data["w"])
    guess = actual
    if case.loss in LINKS:
        guess = actual * 0 if case.loss == "log" else apply_function("log", np.where(actual > 0, actual, ONE))
    if (start := solve_kkt(design.T @ design, -guess @ design, face[:, :-1], face[:, -1])) is None:
        return None
    point = start[0]
    for _ in range(45):
        eta = design @ point
        if case.loss in LINKS and max(np.abs(eta)) > 200:
            return None
        losses, slopes, curvatures = compute_terms(case, actual, eta)
        gradient, hessian = (weights * slopes) @ design, design.T @ (design * (weights * curvatures)[:, None])
        step, multipliers = solve_kkt(hessian, gradient, face[:, :-1], face[:, -1] - face[:, :-1] @ point)
        scale = weights @ losses + NEGLIGIBLE * weights @ (ONE + actual**2 if case.loss in LINKS else actual**2)
        if step @ hessian @ step <= NEGLIGIBLE * scale:
            return point, multipliers
        point = point + step * find_step_length(case, actual, weights, eta, design @ step)
        if case.loss in LINKS or max(value.height_bits() for value in point) > 4 * PRECISION:
            point = apply_function("mid", point)
    return None


def minimize_smooth(case):
    rows = case.inequalities
    for count in range(len(rows) + 1):
        for active in combinations(range(len(rows)), count):
            if (result := minimize_on_face(case, np.vstack([rows[list(active)], case.equalities]))) is not None:
                point, multipliers = result
                inactive = np.delete(rows, list(active), axis=0)
                if (multipliers[:count] >= 0).all() and (inactive[:, :-1] @ point <= inactive[:, -1]).all():
                    return compute_total(case, case.design @ point)
    return None


def compute_minimum(case):
    """Return the least total of a feasible case, or None where it is not attained or was not found."""
    is_piecewise_linear = case.aggregate == "max" or case.loss in ("absolute", "quantile", "absolute_percentage")
    if case.penalty and (case.l2.any() or case.loss == "squared" or not is_piecewise_linear):
        return None  # only a linear program takes a penalty
    return minimize_piecewise_linear(case) if is_piecewise_linear else minimize_smooth(case)
