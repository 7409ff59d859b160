"""The dual bound of a piecewise-linear objective at a vertex, by linear programming duality.

A term with a nonzero residual has one slope. Of those with a zero residual, the certificate's perturbation gives most a
sign. The duals of the remaining, basic terms must balance all the others, and lie between their own two slopes.

Each record's perturbation is infinitesimal and derived from its own values. Rounding leaves an imbalance. If the basic
duals have room to absorb it, an exactly balanced set exists beside them. Otherwise it is charged, times the distance
2F·maxᵢ(‖zᵢ‖/mᵢ) that holds every better point, where F is the total, zᵢ a whitened row and mᵢ the smaller of its two
slopes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.linalg import lsqr

from steelyard.certificates.bound import Bound, compute_prediction_error, make_bound
from steelyard.certificates.constraints import ConstraintTerms, compute_constraint_terms
from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock, compute_row_norms
from steelyard.design.sampling import MIN_ROWS_FOR_SAMPLING
from steelyard.expressions.evaluate import broadcast_to_rows
from steelyard.objective.losses.base import evaluate_piecewise_linear
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.piecewise_linear import (
    KeyedTerms,
    PerturbedVertex,
    PiecewiseLinearProblem,
    PiecewiseLinearTerms,
    TermAccumulator,
    TermBlock,
    compute_term_slopes,
)
from steelyard.tolerances import MIN_COLUMN_NORM, RELATIVE_GAP

_MAX_CLIPPING_ROUNDS = 12
_MIN_ITERATIVE_SIZE = 400


class VertexBound(NamedTuple):
    bound: Bound
    vertex: PerturbedVertex
    basic_terms: PiecewiseLinearTerms
    duals: Array  # of the basic terms
    slope_norm: float


class _VertexSums(NamedTuple):
    total: float
    gap: float  # Σ loss − dual·residual over the terms taken as zero, with a dual of 0 for the basic ones
    squared_slope_norm: float
    score: Array  # Σ dual·row over the terms that are not basic
    basic_terms: TermAccumulator


def bound_piecewise_linear(
    program: PiecewiseLinearProblem,
    anchor: Array,
    perturbation: Array,
    zero_tolerance: float,
    multipliers: Array,
    params: Array | None = None,
) -> VertexBound:
    """Return the lower bound from the vertex at `anchor`, and the total at `params` if they are another point."""
    problem, size = program.problem, program.problem.size
    theta = program.append_epigraph_variable(problem.params_to_theta(anchor))
    derivative = np.append(problem.step_to_theta(perturbation[:size]), perturbation[size:])
    vertex = program.build_vertex(theta, derivative, zero_tolerance)
    sums = _sum_at_vertex(program, vertex)
    basic_terms = KeyedTerms.merge(sums.basic_terms.parts).terms
    if program.is_minimax:
        value, slope_norm = float(theta[-1]), float(np.linalg.norm(basic_terms.matrix, axis=1).max(initial=1.0))
    else:
        value, slope_norm = float(sums.total), max(float(np.sqrt(sums.squared_slope_norm)), MIN_COLUMN_NORM)
    scaled_multipliers = multipliers / (compute_total_derivative(program, value) or 1.0)
    constraint_terms = compute_constraint_terms(problem, anchor, scaled_multipliers, slope_norm)
    if constraint_terms is None:
        bound = Bound(_to_total(program, value), np.inf, is_attained=False)
        return VertexBound(bound, vertex, basic_terms, basic_terms.lower_slope, slope_norm)

    duals, gap = _balance_duals(program, theta, sums.score, basic_terms, constraint_terms, slope_norm, value)
    gap += sums.gap + constraint_terms.gap
    prediction_error = compute_prediction_error(problem, anchor) + constraint_terms.displacement
    sensitivity = slope_norm
    if program.is_minimax:
        sensitivity = _measure_steepest_row(program, RELATIVE_GAP * value / (16 * prediction_error or 1.0))
    error = sensitivity * prediction_error
    lower = value - max(gap, 0.0) - error if np.isfinite(gap) else 0.0
    if params is None:
        params = anchor
    elif (params != anchor).any():
        value = program.compute_value(problem.params_to_theta(params))
        constraint_terms = compute_constraint_terms(problem, params, multipliers * 0, 0.0)
        displacement = np.inf if constraint_terms is None else constraint_terms.displacement
        error = sensitivity * (compute_prediction_error(problem, params) + displacement)
    total = _to_total(program, value)
    total_error = _to_total(program, value + error) - total
    total_gap = max(total - total_error - _to_total(program, lower), 0.0)
    bound = make_bound(problem, params, total, total_gap, total_error, is_minimax=program.is_minimax)
    return VertexBound(bound, vertex, basic_terms, duals, slope_norm)


def _sum_at_vertex(program: PiecewiseLinearProblem, vertex: PerturbedVertex) -> _VertexSums:
    # The pass is sent to workers, so it must not capture `program`.
    classify_residuals, is_minimax = program.residual_classifier, program.is_minimax

    def summarise(block: TermBlock) -> _VertexSums:
        ranges = block.upper_slope - block.lower_slope  # They include the weights, whose squares can underflow.
        squares = ranges / (1.0 if is_minimax else block.rows.apply_weights(1.0)) * ranges
        zero_indices, score, total = block.split_at_band(vertex.theta, vertex.zero_tolerance)
        zero_terms = block.take_rows(zero_indices)
        signs = classify_residuals(zero_terms, vertex)
        duals = zero_terms.compute_duals(signs.is_positive)
        duals[signs.basic_indices] = 0
        losses = evaluate_piecewise_linear(signs.residuals, zero_terms.lower_slope, zero_terms.upper_slope)
        return _VertexSums(
            total + losses.sum(),
            float((losses - duals * signs.residuals).sum()),
            squares.sum() if np.ndim(squares) else squares * len(block),
            score + zero_terms.design.rmatvec(duals),
            TermAccumulator([zero_terms.extract_terms(signs.basic_indices, signs.basic_keys)]),
        )

    return program.map_reduce(summarise)


def _balance_duals(
    program: PiecewiseLinearProblem,
    theta: Array,
    score: Array,
    basic_terms: PiecewiseLinearTerms,
    constraints: ConstraintTerms,
    slope_norm: float,
    value: float,
) -> tuple[Array, float]:
    """Return the duals of the basic terms, and what they and the remaining imbalance add to the gap."""
    problem, padding = program.problem, len(theta) - program.problem.size
    # A change of a multiplier acts like the dual of one more basic term.
    multiplier_changes = PiecewiseLinearTerms(
        -np.hstack([constraints.matrix, np.zeros((len(constraints.matrix), padding))]),
        constraints.slacks,
        np.where(constraints.equal, -np.inf, -constraints.multipliers),
        np.full(len(constraints.slacks), np.inf),
    )
    identifiable = np.append(problem.identifiable, np.ones(padding, dtype=bool))
    adjustable = PiecewiseLinearTerms.concatenate([basic_terms, multiplier_changes])
    adjustable = adjustable._replace(matrix=adjustable.matrix[:, identifiable])
    required = (program.linear - score + np.append(constraints.gradient, np.zeros(padding)))[identifiable]
    duals = _solve_duals(
        adjustable, required, is_sparse=len(required) >= _MIN_ITERATIVE_SIZE and problem.level_count > 0
    )
    residuals = np.append(basic_terms.target - basic_terms.matrix @ theta, -constraints.slacks)
    relative_error = problem.rounding_errors.gradient
    imbalance = np.linalg.norm(duals @ adjustable.matrix - required) + constraints.gradient_error
    imbalance += relative_error * (slope_norm + np.abs(duals) @ np.linalg.norm(adjustable.matrix, axis=1))
    charge = imbalance * _bound_distance(program, value, float(imbalance)) if problem.level_count else np.inf
    if not charge <= RELATIVE_GAP * value / 2:  # The corrections are tighter, but cubic in the number of levels.
        corrections = _bound_corrections(adjustable, duals, imbalance, relative_error)
        charge = (
            imbalance * _bound_distance(program, value, float(imbalance))
            if corrections is None
            else corrections @ np.abs(residuals)
        )
    return duals[: len(basic_terms.target)], float(charge - duals @ residuals)


def _to_total(program: PiecewiseLinearProblem, value: float) -> float:
    """Convert the piecewise-linear problem's value, which under max may be a scaled root, to the objective's total."""
    scaled = (program.epigraph_scale or 1.0) * max(float(value), 0.0)
    return scaled if program.problem.loss.is_piecewise_linear else scaled * scaled


def _bound_corrections(
    adjustable: PiecewiseLinearTerms, duals: Array, imbalance: float, matrix_error: float
) -> Array | None:
    """Bound the change of each dual that removes the imbalance exactly. Return None if one might leave its range."""
    margins = np.minimum(duals - adjustable.lower_slope, adjustable.upper_slope - duals)
    norms = np.linalg.norm(adjustable.matrix, axis=1)
    usable = margins * norms > imbalance
    if not 0 < adjustable.matrix.shape[1] <= usable.sum():
        return None
    left, values, _right = np.linalg.svd(adjustable.matrix[usable] / norms[usable, None], full_matrices=False)
    if not values[-1] > 2 * matrix_error * np.sqrt(usable.sum()):
        return None
    corrections = np.zeros(len(duals))
    corrections[usable] = 2 * imbalance * np.linalg.norm(left / values, axis=1) / norms[usable]
    return corrections if (corrections <= margins).all() else None


def _bound_distance(program: PiecewiseLinearProblem, value: float, imbalance: float) -> float:
    """Bound the distance in θ between any two points whose value is at most `value`."""
    problem, loss, is_minimax = program.problem, program.problem.loss, program.is_minimax

    def compute_factors(rows: DesignBlock) -> Any:
        low, high = compute_term_slopes(loss, rows)
        slopes = np.minimum(-low, high)
        return rows.apply_weights(1.0) / slopes / (slopes if is_minimax else 1.0)

    if not is_minimax:
        return 2 * value * _maximise_over_rows(problem, compute_factors, RELATIVE_GAP / (4 * imbalance or 1.0))
    total = problem.map_reduce(
        lambda rows: float(broadcast_to_rows(compute_factors(rows), len(rows)).sum()), materializes=False
    )
    return float(value * (2 * program.epigraph_scale * total**0.5 + 1))


def _measure_steepest_row(program: PiecewiseLinearProblem, sufficient: float) -> float:
    """Under max: the most that the value can change with a unit error in the predictions, in the weighted norm."""
    loss, scale = program.problem.loss, program.epigraph_scale

    def compute_factors(rows: DesignBlock) -> Any:
        low, high = compute_term_slopes(loss, rows)
        return np.maximum(-low, high) / scale

    return _maximise_over_rows(program.problem, compute_factors, sufficient)


def _maximise_over_rows(
    problem: LinearProblem, compute_factors: Callable[[DesignBlock], Any], sufficient: float
) -> float:
    """Bound the largest factor·‖row‖. A whitened row's norm is at most 1/√w, which saves forming it if `sufficient`."""
    least_norm = problem.total_weight**-0.5  # a row of zeros still has the error of its target

    def bound_by_weights(rows: DesignBlock) -> list[float]:
        return [float(np.max(compute_factors(rows) / np.sqrt(rows.apply_weights(1.0))))]

    def measure_rows(rows: DesignBlock) -> list[float]:
        norms = np.maximum(compute_row_norms(rows.design), least_norm)
        return [float((compute_factors(rows) * norms).max())]

    if problem.row_count >= MIN_ROWS_FOR_SAMPLING:
        bound = max(problem.map_reduce(bound_by_weights, materializes=False))
        if bound <= sufficient:
            return bound
    if problem.max_scaled_row_norm is None:
        problem.max_scaled_row_norm = max(problem.map_reduce(measure_rows, materializes=not problem.level_count))
    return problem.max_scaled_row_norm


def compute_total_derivative(program: PiecewiseLinearProblem, value: float) -> float:
    """Return the derivative of the objective's total in the piecewise-linear problem's `value`."""
    if not program.is_minimax:
        return 1.0
    if program.problem.loss.is_piecewise_linear:
        return program.epigraph_scale
    return 2 * program.epigraph_scale * program.epigraph_scale * value


def _solve_duals(terms: PiecewiseLinearTerms, required: Array, *, is_sparse: bool) -> Array:
    """Return duals within their ranges whose sum of rows is near `required`, by least squares with clipping."""
    duals, is_free = np.zeros(len(terms.target)), np.ones(len(terms.target), dtype=bool)
    norms = np.linalg.norm(terms.matrix, axis=1)
    norms[norms == 0] = 1
    unit_rows: Any = terms.matrix / norms[:, None]
    solve: Callable[..., Any] = np.linalg.lstsq
    if is_sparse:  # The singular values are clustered, so LSQR (Paige and Saunders 1982) needs few iterations.
        unit_rows, solve = csr_array(unit_rows), partial(lsqr, atol=0, btol=0, conlim=0)
    for _round in range(_MAX_CLIPPING_ROUNDS):
        duals[is_free] += solve(unit_rows[is_free].T, required - duals @ terms.matrix)[0] / norms[is_free]
        clipped = np.clip(duals, terms.lower_slope, terms.upper_slope)
        if (clipped == duals).all():
            break
        duals, is_free = clipped, is_free & (clipped == duals)
    return duals
