"""Solve a penalised fit in rational arithmetic, from the floating-point solution."""

import math
from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from flint import arb, ctx, fmpq

from steelyard.data.table import Array
from steelyard.design.feasible_point import find_feasible_point
from steelyard.errors import InputError
from steelyard.estimation.exact import choose_start
from steelyard.estimation.exact_problem import to_rational_array
from steelyard.estimation.penalized.exact_problem import ExactPenalizedProblem, build_exact_problem
from steelyard.estimation.solution import Solution
from steelyard.execution.dataset import Dataset
from steelyard.expressions.rational import to_fraction, to_rational
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.problems.exact import ExactEnvelope, TaylorPieces, to_rationals
from steelyard.results.fit import Certificate, ExactFit, PreciseCertificate
from steelyard.solvers.rational import minimise_violation, solve_exact_qp
from steelyard.tolerances import EPS, EXACT_ENVELOPE_BITS, EXACT_ITERATE_BITS, LINKED_CURVATURE_RADIUS, RELATIVE_GAP

_MAX_NEWTON_ITERATIONS = 100


def solve_penalized_exactly(specification: FitSpecification, dataset: Dataset, approximate: Solution) -> Solution:
    """Outside exact mode, the fractions go to `precise_params` and the certificate."""
    if approximate.status == "infeasible":
        return approximate
    exact = build_exact_problem(specification, dataset, approximate.dependent_indices)
    problem = exact.problem
    minimum = _run_newton(exact, choose_start(approximate, problem.param_count))
    if minimum is None or not (check := exact.compute_bound(*minimum))[0].is_optimal:
        raise InputError(_("The solver did not converge in rational arithmetic. Fit without exact=True."))
    (params, multipliers), (bound, loss_total) = minimum, check
    precise_params = dict(zip(specification.model.params, map(to_fraction, params), strict=True))
    precise_multipliers = [*map(to_fraction, multipliers)]
    solution = replace(
        approximate,
        status="optimal",
        point=params.astype(np.float64),
        total=bound.total,
        lower_bound=bound.total if specification.exact else bound.lower,
        loss_total=loss_total,
        multipliers=multipliers[: len(problem.constraints.bound)].astype(np.float64),
        notes=[],
        null_directions=approximate.null_directions if specification.exact else None,
        extra_fields={"precise_params": precise_params} if approximate.extra_fields or not specification.exact else {},
    )
    if specification.exact:
        value = problem.compute_value(exact.certify(*minimum))
        return replace(solution, exact=ExactFit(params=precise_params, value=value, multipliers=precise_multipliers))
    precise = PreciseCertificate(multipliers=precise_multipliers)
    return replace(
        solution, certificate=Certificate(multipliers=np.asarray(solution.multipliers).tolist(), precise=precise)
    )


def _run_newton(exact: ExactPenalizedProblem, params: Array) -> tuple[Array, Array] | None:
    """Return the minimiser and its multipliers, by Newton's method with an exact line search (Mangasarian 2002)."""
    size, problem = len(params), exact.problem
    for _iteration in range(_MAX_NEWTON_ITERATIONS):
        nearby = find_feasible_point(problem.specification.constraint_rows, [*map(to_fraction, params)], np.ones(size))
        params = to_rational_array(nearby) if nearby else minimise_violation(problem.constraints, params)[0]
        point, moments = exact.extend_point(params), exact.compute_moments(params)
        hessian, linear = 2 * moments[:-1, :-1], -2 * moments[:-1, -1]
        minimum = solve_exact_qp(hessian, linear, exact.constraints, point)
        if minimum is not None and _limit_step(exact, minimum[0] - point) == 1:
            bound = exact.bound_smooth_total(minimum[0][:size], minimum[1])
            if bound.gap <= bound.error:
                return minimum[0][:size], minimum[1]
        if minimum is None:  # A negligible proximal term turns the ray of descent into a very long step.
            residuals, damping = exact.compute_residuals(params), hessian * 0
            secant = np.abs(exact.compute_slopes(residuals)).max() / np.abs(residuals).max()
            weight = fmpq(2) ** (math.frexp(float(secant))[1] - EXACT_ENVELOPE_BITS)
            damping[:size, :size] = weight * exact.least_squares_moments[:-1, :-1]
            minimum = solve_exact_qp(hessian + damping, linear - damping @ point, exact.constraints, point)
        if minimum is None:
            break
        step, products = _round_fractions(minimum[0] - point), moments @ np.append(point, -1)
        length, total = _search_line(exact, point, step), float(products @ np.append(point, -1))
        is_flat = -products[:-1] @ step <= to_rationals(
            RELATIVE_GAP * (total + EPS * problem.records.counts.total_weight)
        )
        if not length or (problem.loss.link and length < 1 and is_flat):  # a long step that gains nothing: separation
            break
        params = _round_fractions(point + length * step)[:size]
    return None


def _round_fractions(values: Array) -> Array:
    """Without this, the fractions would grow with every step."""
    with ctx.workprec(EXACT_ITERATE_BITS):
        return np.array([arb(value).mid().fmpq() for value in values])


def _limit_step(exact: ExactPenalizedProblem, step: Array) -> Any:
    """Return a length that is certain to descend under a link (Bach 2010), and otherwise 1."""
    if exact.problem.loss.link is None:
        return fmpq(1)
    change = float(np.abs(exact.rows.matrix @ step[: exact.problem.param_count]).max())
    return fmpq(1) if change < LINKED_CURVATURE_RADIUS else to_rational(Fraction(math.log1p(change) / change))


def _search_line(exact: ExactPenalizedProblem, point: Array, step: Array) -> Any:
    """Return the length up to 1 at which the total's derivative, which is piecewise linear, changes sign."""
    size, rows, loss = exact.problem.param_count, exact.rows, exact.smooth_loss
    if isinstance(loss, TaylorPieces):
        return _limit_step(exact, step)
    residuals, changes = exact.compute_residuals(point[:size]), rows.matrix @ step[:size]
    products = 2 * exact.penalty_moments[:, :-1] @ step
    penalty_slope, penalty_curvature = products @ np.append(point, -1), products[:-1] @ step

    def compute_derivative(length: Any) -> Any:
        loss_slope = (rows.weights * changes) @ exact.compute_slopes(residuals - length * changes)
        return penalty_slope + length * penalty_curvature - loss_slope

    if isinstance(loss, ExactEnvelope):
        knots = np.array([loss.lower, loss.upper]) / loss.curvature
    else:
        knots = to_rationals([[-1], [1]]) * to_rationals(loss.linear_threshold or 0)
    crossings = ((residuals - knots)[:, changes != 0] / changes[changes != 0]).ravel()
    lengths = [fmpq(0), *sorted(crossings[(crossings > 0) & (crossings < 1)]), fmpq(1)]
    index = bisect_left(lengths, 0, key=compute_derivative)
    if index in (0, len(lengths)):
        return lengths[-1 if index else 0]
    low, high = map(compute_derivative, lengths[index - 1 : index + 1])
    return lengths[index - 1] - low / (high - low) * (lengths[index] - lengths[index - 1])
