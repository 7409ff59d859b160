"""A primal-dual interior-point method (Mehrotra, 1992) for a maximum of weighted sums of maxima.

It minimises cost·x + x·quadratic·x/2 + max over groups g of Σ weight_i · max_k piece_ik(x), over the records i of
g, subject to linear constraints. The pieces are smooth and convex. They depend on the first coordinates of x and on the
last, which is the threshold of Rockafellar and Uryasev (2000). Each record's epigraph variable is eliminated from the
Newton system, so a step costs one Gram matrix.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import lapack

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.frozen import FrozenDataclass
from steelyard.tolerances import MINIMAX_GAP, MINIMAX_REGULARIZATION

_MAX_ITERATIONS = 200
_MAX_STALLED_ITERATIONS = 6
_MAX_BACKTRACKS = 40
_BOUNDARY_FRACTION = 0.995
_SHORT_STEP, _MAX_DAMPING = 0.1, 1e6


class Pieces(NamedTuple):
    """The pieces at one point. The gradient of piece k of record i is (slopes[k, i]·rows[i], threshold_slopes[k])."""

    values: Array  # pieces × records
    rows: Array
    slopes: Array
    threshold_slopes: Array  # pieces × 1
    compute_hessian: Callable[[Array], Array] | None = None  # of Σ dual·piece, without the threshold

    def matvec(self, step: Array) -> Array:
        return np.asarray(self.slopes * (self.rows @ step[: self.rows.shape[1]]) + self.threshold_slopes * step[-1])

    def rmatvec(self, duals: Array) -> Array:
        return np.append((duals * self.slopes).sum(axis=0) @ self.rows, duals.sum(axis=1) @ self.threshold_slopes)


class MinimaxProblem(FrozenDataclass):
    """A problem that is scaled so that x and the objective are of order 1. The origin must be feasible."""

    evaluate: Callable[[Array], Pieces]
    weights: Array
    group_indices: Array
    cost: Array
    constraints: LinearConstraints
    quadratic: Array

    def pad_gradients(self, gradients: Array) -> Array:
        """Insert zeros before the threshold's entry, for the coordinates on which no piece depends."""
        return np.insert(gradients, [-1] * (len(self.cost) - gradients.shape[-1]), 0.0, axis=-1)

    def sum_by_group(self, values: Array) -> Array:
        return np.bincount(self.group_indices, self.weights * values)


class PrimalDualPoint(NamedTuple):
    """A primal-dual point, or a step. Duals and slacks are triples: of the pieces, the groups and the constraints."""

    point: Array
    record_bounds: Array  # the epigraph variable of each record
    bound: float  # that of the groups
    duals: tuple[Array, ...]
    slacks: tuple[Array, ...]

    def add_step(self, step: PrimalDualPoint, length: float) -> PrimalDualPoint:
        duals, slacks = (
            tuple(value + length * change for value, change in zip(values, changes, strict=True))
            for values, changes in ((self.duals, step.duals), (self.slacks, step.slacks))
        )
        point, record_bounds = self.point + length * step.point, self.record_bounds + length * step.record_bounds
        return PrimalDualPoint(point, record_bounds, self.bound + length * step.bound, duals, slacks)

    def compute_gap(self) -> float:
        return float(sum(np.vdot(duals, slacks) for duals, slacks in zip(self.duals, self.slacks, strict=True)))


class _NewtonSystem:
    """The linearised optimality conditions, in the steps of x, the groups' and constraints' duals, and `bound`."""

    def __init__(self, problem: MinimaxProblem, state: PrimalDualPoint, pieces: Pieces, regularization: float) -> None:
        self._problem, self._state, self._pieces = problem, state, pieces
        constraints, (piece_duals, group_duals, multipliers) = problem.constraints, state.duals
        self._ratios = ratios = piece_duals / state.slacks[0]
        self._ratio_sums = ratios.sum(axis=0)
        self._shares = ratios / self._ratio_sums
        self._stationarity = problem.cost + problem.quadratic @ state.point + multipliers @ constraints.matrix
        self._stationarity += problem.pad_gradients(pieces.rmatvec(piece_duals))
        self._dual_residuals = piece_duals.sum(axis=0) - problem.weights * group_duals[problem.group_indices]
        self._residuals = (
            state.record_bounds - pieces.values - state.slacks[0],
            state.bound - problem.sum_by_group(state.record_bounds) - state.slacks[1],
            constraints.compute_slack(state.point) - state.slacks[2],
        )
        self.infeasibility = float(
            sum(np.vdot(np.abs(duals), np.abs(part)) for duals, part in zip(state.duals, self._residuals, strict=True))
        ) + float(np.abs(self._stationarity).max() + np.abs(self._dual_residuals).sum())

        size, group_count = len(state.point), len(group_duals)
        borders = np.vstack([problem.pad_gradients(self._compute_group_gradients()), constraints.matrix])
        self._divisors = np.where(constraints.is_equality, 1.0, multipliers)
        diagonal = np.append(
            state.slacks[1] / group_duals + problem.sum_by_group(problem.weights / self._ratio_sums),
            state.slacks[2] / self._divisors + MINIMAX_REGULARIZATION,
        )
        matrix = np.zeros((size + len(borders) + 1,) * 2)
        matrix[:-1, :-1] = np.block(
            [[self._compute_curvature() + regularization * np.eye(size), borders.T], [borders, -np.diag(diagonal)]]
        )
        matrix[size : size + group_count, -1] = matrix[-1, size : size + group_count] = -1
        self._factors = lapack.dgetrf(matrix)[:2]

    def _compute_curvature(self) -> Array:
        """Sum over pairs of pieces: the usual form, about the mean gradient, cancels near the optimum."""
        pieces, size = self._pieces, self._pieces.rows.shape[1]
        curvature = self._problem.quadratic.copy()
        if pieces.compute_hessian is not None:
            curvature[:size, :size] += pieces.compute_hessian(self._state.duals[0])
        row_weights, cross_weights = np.zeros((2, len(pieces.rows)))
        for left, right in combinations(range(len(pieces.values)), 2):
            weights, slopes = self._ratios[left] * self._shares[right], pieces.slopes[left] - pieces.slopes[right]
            threshold_slope = pieces.threshold_slopes[left, 0] - pieces.threshold_slopes[right, 0]
            row_weights += weights * slopes * slopes
            cross_weights += weights * slopes * threshold_slope
            curvature[-1, -1] += weights.sum() * threshold_slope**2
        if len(pieces.values) > 1:
            weighted_rows = pieces.rows * np.sqrt(row_weights)[:, None]
            curvature[:size, :size] += weighted_rows.T @ weighted_rows
            curvature[-1, :size] = curvature[:size, -1] = cross_weights @ pieces.rows
        return curvature

    def _compute_group_gradients(self) -> Array:
        problem, pieces, count = self._problem, self._pieces, len(self._pieces.rows)
        coefficients = problem.weights * (self._shares * pieces.slopes).sum(axis=0)
        indicators = sparse.csc_array((coefficients, problem.group_indices, np.arange(count + 1)))
        threshold_slopes = problem.sum_by_group((self._shares * pieces.threshold_slopes).sum(axis=0))
        return np.column_stack([indicators @ pieces.rows, threshold_slopes])

    def _distribute(self, values: Array, totals: Any) -> Array:
        """Return values − shares·(Σ values − totals), whose sum over each record's pieces is `totals`."""
        result = self._shares * totals
        for left, right in combinations(range(len(values)), 2):
            transfer = values[left] * self._shares[right] - values[right] * self._shares[left]
            result[left] += transfer
            result[right] -= transfer
        return np.asarray(result)

    def solve(self, changes: list[Array]) -> PrimalDualPoint:
        """Return the step that changes each product of a dual and its slack by `changes`, to first order."""
        problem, state, pieces, residuals = self._problem, self._state, self._pieces, self._residuals
        size, group_duals = len(state.point), state.duals[1]
        offsets = changes[0] / state.slacks[0] - self._ratios * residuals[0]
        bound_offsets = (offsets.sum(axis=0) + self._dual_residuals) / self._ratio_sums
        right_side = [
            -self._stationarity
            - problem.pad_gradients(pieces.rmatvec(self._distribute(offsets, -self._dual_residuals))),
            residuals[1] - problem.sum_by_group(bound_offsets) - changes[1] / group_duals,
            residuals[2] - changes[2] / self._divisors,
            [group_duals.sum() - 1],
        ]
        solution = lapack.dgetrs(*self._factors, np.concatenate(right_side))[0]
        step, group_steps, multiplier_steps = np.split(solution[:-1], [size, size + len(group_duals)])
        piece_steps, dual_totals = pieces.matvec(step), problem.weights * group_steps[problem.group_indices]
        bound_steps = bound_offsets - dual_totals / self._ratio_sums + (self._shares * piece_steps).sum(axis=0)
        dual_steps = self._distribute(offsets + self._ratios * piece_steps, dual_totals - self._dual_residuals)
        slack_steps = (
            (changes[0] - state.slacks[0] * dual_steps) / state.duals[0],
            (changes[1] - state.slacks[1] * group_steps) / group_duals,
            (changes[2] - state.slacks[2] * multiplier_steps) / self._divisors,
        )
        return PrimalDualPoint(
            step, bound_steps, solution[-1], (dual_steps, group_steps, multiplier_steps), slack_steps
        )


def _find_max_step(state: PrimalDualPoint, step: PrimalDualPoint, is_inequality: Array) -> float:
    """Return the reciprocal of the largest relative decrease of a dual or a slack, or 2 if that is less."""
    decrease, selections = 0.5, list[Any]([..., ..., is_inequality])
    for values, changes in ((state.duals, step.duals), (state.slacks, step.slacks)):
        for value, change, selection in zip(values, changes, selections, strict=True):
            decrease = max(decrease, -(change[selection] / value[selection]).min(initial=0))
    return float(1 / decrease)


def _compute_gap_shares(problem: MinimaxProblem, piece_count: int) -> list[Any]:
    """On the central path, each product of a dual and its slack has a fixed share of the gap.

    A constraint or a group has that of a typical record. More would leave the records' kinks too sharp for long steps,
    as would shares in proportion to very unequal weights.
    """
    weights, is_inequality = problem.weights, ~problem.constraints.is_equality
    record_shares = (weights / weights.mean() + 1) / 2
    total = piece_count * len(weights) + problem.group_indices.max() + 1 + is_inequality.sum()
    return [record_shares / total, 1 / total, is_inequality / total]


def _build_initial_iterate(problem: MinimaxProblem, pieces: Pieces, shares: list[Any]) -> PrimalDualPoint:
    """Return a point near the central path at a gap of about 1, where every group has the same sum and dual."""
    group_count, indices = problem.group_indices.max() + 1, problem.group_indices
    record_bounds = pieces.values.max(axis=0) + 2 * shares[0] / problem.weights * group_count
    group_sums = problem.sum_by_group(record_bounds)
    record_bounds += ((group_sums.max() - group_sums) / problem.sum_by_group(np.ones(1)))[indices]
    slacks, group_slacks = record_bounds - pieces.values, np.full(group_count, shares[1] * group_count)
    piece_duals = problem.weights / group_count / slacks / (1 / slacks).sum(axis=0)
    constraint_slacks = np.maximum(problem.constraints.bound, shares[1] ** 0.5)
    duals = (piece_duals, np.full(group_count, 1 / group_count), shares[2] / constraint_slacks)
    all_slacks = (slacks, group_slacks, constraint_slacks * ~problem.constraints.is_equality)
    return PrimalDualPoint(
        np.zeros(len(problem.cost)), record_bounds, group_sums.max() + group_slacks[0], duals, all_slacks
    )


def solve_minimax(problem: MinimaxProblem, tolerance: float = MINIMAX_GAP) -> PrimalDualPoint:
    """Return the iterate with the least sum of the duality gap and the residuals."""
    pieces, is_inequality = problem.evaluate(np.zeros(len(problem.cost))), ~problem.constraints.is_equality
    shares = _compute_gap_shares(problem, len(pieces.values))
    state = best_state = _build_initial_iterate(problem, pieces, shares)
    best_error, stalled_count, damping = np.inf, 0, 1.0
    for _iteration in range(_MAX_ITERATIONS):
        gap = state.compute_gap()
        system = _NewtonSystem(problem, state, pieces, MINIMAX_REGULARIZATION + damping * min(gap, 1) / 100)
        stalled_count += 1
        if (error := gap + system.infeasibility) < best_error:
            best_state, best_error, stalled_count = state, error, 0
        if not error > tolerance or (stalled_count > _MAX_STALLED_ITERATIONS and gap < tolerance**0.75):
            break
        products = [duals * slacks for duals, slacks in zip(state.duals, state.slacks, strict=True)]
        predictor = system.solve([-product for product in products])
        length = min(_find_max_step(state, predictor, is_inequality), 1)
        target = gap * (state.add_step(predictor, length).compute_gap() / gap) ** 3
        if pieces.compute_hessian is not None:  # a step leaves second-order residuals, which the gap must not outrun
            target = max(target, min(gap / 2, system.infeasibility / 10))
        # In proportion to its group's dual, a record's slacks need not grow as that group becomes inactive.
        group_factors = (state.duals[1] * len(state.duals[1]))[problem.group_indices]
        terms = zip([shares[0] * group_factors, *shares[1:]], products, predictor.duals, predictor.slacks, strict=True)
        step = system.solve([target * share - product - length * dual * slack for share, product, dual, slack in terms])
        length = min(_BOUNDARY_FRACTION * _find_max_step(state, step, is_inequality), 1)
        # Long steps can cycle where the curvature jumps, as Huber's does.
        max_error = min(error / 10 if stalled_count else error**0.5, 1)
        length, pieces = _backtrack(problem, state, pieces, step.point, length, max_error)
        state = state.add_step(step, length)
        if pieces.compute_hessian is not None:  # On linear tails the step is far too long, and is cut to nothing.
            damping = min(10 * damping, _MAX_DAMPING) if length < _SHORT_STEP else max(damping / 3, 1.0)
    return best_state


def _backtrack(
    problem: MinimaxProblem, state: PrimalDualPoint, pieces: Pieces, step: Array, length: float, max_error: float
) -> tuple[float, Pieces]:
    """Halve `length` until linearising the pieces errs by at most `max_error`. Also return the new pieces."""
    for _backtrack in range(_MAX_BACKTRACKS):
        moved = problem.evaluate(state.point + length * step)
        if pieces.compute_hessian is None:
            break
        errors = (moved.values - pieces.values - length * pieces.matvec(step)).max(axis=0)
        if problem.sum_by_group(errors).max() <= max_error:
            break
        length /= 2
    return length, moved
