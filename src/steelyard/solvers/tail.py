"""Propose the optimum and the dual reweighting of a linear problem under `cvar` or `worst_group`."""

import math
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.rows import DesignBlock, ExplicitDesign, select_row_values
from steelyard.design.subspaces import normalize_rows
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.base import Loss, SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import compute_block_hessian, reshape_by_output
from steelyard.problems.tail import TailRecords, evaluate_losses
from steelyard.solvers.minimax import MinimaxProblem, Pieces, solve_minimax
from steelyard.tolerances import COMPLEMENTARITY, EPS, MINIMAX_GAP
lazy from steelyard.design.constraint_faces import build_face_constraints

# A sample has this share of the records, within limits on the number in its tail.
_SAMPLE_SHARE = 1 / 6
_MIN_SAMPLE_TAIL_ROWS, _MAX_SAMPLE_TAIL_ROWS, _MIN_TAIL_ROWS_PER_VARIABLE = 400, 4_000, 30
_SAMPLE_GAP = 1e-4
_SCREENING_MARGIN = Fraction(3, 2)  # the weight of the records that are kept, relative to that of the tail
_NEAR_TIE_RATIO = 0.97  # Losses this near the threshold are kept too: under a constant prediction, all may tie.


class TailProposal(NamedTuple):
    params: Array
    fractions: Array  # of each record's `max_factors`


def propose_tail(
    problem: LinearProblem, records: TailRecords, start: Array, face: Collection[int] | None = None
) -> TailProposal:
    """Solve for the step from `start`, in the coordinates of `_whiten_groups`.

    With a `face`, those constraints hold with equality, and the caller must make the point exactly feasible.
    """
    theta = reshape_by_output(problem, problem.params_to_theta(start))

    def read_block(rows: DesignBlock) -> list[tuple[Array, ...]]:
        slopes = (np.broadcast_to(slope, len(rows)) for slope in rows.loss_slopes)
        return [(rows.design.to_dense(), rows.actual, rows.compute_eta(theta).T, *slopes)]

    matrix, actual, eta, lower, upper = map(np.concatenate, zip(*problem.map_reduce(read_block), strict=True))
    basis = _whiten_groups(problem, matrix, records.weights * records.max_factors)
    matrix, basis = matrix @ (basis * problem.scaling.identifiable), np.kron(np.eye(problem.output_count), basis)
    rows = DesignBlock(ExplicitDesign(matrix), actual, eta.T, None, Block(range(0)), (lower, upper))
    if face is None:
        constraints = problem.build_step_constraints(start)
        constraints = constraints._replace(matrix=constraints.matrix @ basis)
    else:
        constraints = build_face_constraints(problem.constraints, start, problem.jacobian @ basis, face)
    penalty = StepPenalty(0.0, np.zeros(problem.size), np.zeros((problem.size,) * 2))
    step, fractions, is_binding = TailSolver(problem.loss, rows, records, constraints, penalty).solve()
    params = start + problem.jacobian @ (basis @ step)
    return TailProposal(problem.project_onto_constraints(params, is_binding) if face is None else params, fractions)


def _whiten_groups(problem: LinearProblem, matrix: Array, weights: Array) -> Array:
    """Return a basis in which the rows have unit variance when every group has the same total weight."""
    identifiable = problem.scaling.identifiable
    basis, block = np.eye(len(identifiable)), np.ix_(identifiable, identifiable)
    if not np.isfinite(gram := ExplicitDesign(matrix).gram(weights / weights.sum())[block]).all():
        raise OverflowError  # a column is subnormal, or the groups' weights differ by more than the range of floats
    values, vectors = np.linalg.eigh(gram)
    basis *= problem.total_weight**0.5
    basis[block] = vectors / np.sqrt(np.maximum(values, EPS * values.max(initial=0)))
    return basis


class StepPenalty(NamedTuple):
    """constant + linear·step + step·quadratic·step/2, which is added to the total."""

    constant: float
    linear: Array
    quadratic: Array

    def move_origin(self, step: Array) -> StepPenalty:
        change = self.quadratic @ step
        return StepPenalty(self.constant + (self.linear + change / 2) @ step, self.linear + change, self.quadratic)


class TailSolver(FrozenDataclass):
    """A step has the coefficients of `rows` for each output, and then any variables that only the penalty needs."""

    loss: Loss
    rows: DesignBlock
    records: TailRecords
    constraints: LinearConstraints
    penalty: StepPenalty

    @cached_property
    def _weights(self) -> Array:
        return np.asarray(self.records.weights * self.records.max_factors / self.records.weights.sum())

    def _reshape(self, step: Array) -> Array:
        shape = (*self.rows.offset.shape[:-1], self.rows.design.to_dense().shape[1])
        return step[: math.prod(shape)].reshape(shape)

    def _compute_losses(self, step: Array) -> Array:
        eta = self.rows.compute_eta(self._reshape(step))
        return self.records.scale_losses(evaluate_losses(self.loss, self.rows, eta)[0])

    def solve(self) -> tuple[Array, Array, Array]:
        """Return the optimal step, the records' fractions, and a mask of the binding constraints.

        Under `cvar`, start from a sample's optimum, and omit the records that stay well below the threshold.
        """
        records, step, count = self.records, np.zeros(len(self.penalty.linear)), len(self.rows)
        is_kept, share = np.ones(count, dtype=bool), records.aggregator.share
        tail_count = max(_SAMPLE_SHARE * count * share, _MIN_TAIL_ROWS_PER_VARIABLE * len(step), _MIN_SAMPLE_TAIL_ROWS)
        sample_size = int(min(tail_count, _MAX_SAMPLE_TAIL_ROWS) / share)
        if sample_size < count / 2 and share * _SCREENING_MARGIN < 1:
            sample = np.random.default_rng(0).choice(count, sample_size, p=self._weights / self._weights.sum())
            step = self._solve_rows(sample, np.full(sample_size, self._weights.sum() / sample_size), step, True)[0]
            is_kept[:] = False
        wider = (
            replace(records.aggregator, share=min(share * _SCREENING_MARGIN, Fraction(1)))
            if share < 1
            else records.aggregator
        )
        losses = self._compute_losses(step)
        while True:
            if not is_kept.all():
                cutoff = wider.select_tail(losses, records.weights, records.keys)[0]
                is_kept |= losses >= min(cutoff, _NEAR_TIE_RATIO * records.select_tail(losses)[0])
            indices = slice(None) if is_kept.all() else np.flatnonzero(is_kept)
            step, kept_fractions, is_binding = self._solve_rows(indices, self._weights[indices], step)
            losses = self._compute_losses(step)
            if is_kept.all():
                break
            is_violated = ~is_kept & (losses > records.select_tail(losses)[0] * (1 - COMPLEMENTARITY))
            if not is_violated.any():
                break
            is_kept |= is_violated
        fractions = np.zeros(count)
        fractions[indices] = kept_fractions
        return step, fractions, is_binding

    def _solve_rows(
        self, indices: Array | slice, weights: Array, origin: Array, is_sample: bool = False
    ) -> tuple[Array, Array, Array]:
        records, loss, all_rows, penalty = self.records, self.loss, self.rows, self.penalty.move_origin(origin)
        losses, total_weight = self._compute_losses(origin), records.weights.sum()
        value = (records.compute_total(losses) + penalty.constant) / total_weight or 1.0
        loss_scales = 1.0 if records.loss_scales is None else records.loss_scales[indices]
        has_threshold = records.aggregator.share < 1
        threshold = records.select_tail(losses)[0] / value if has_threshold else 0.0
        rows = DesignBlock(
            ExplicitDesign(all_rows.design.to_dense(indices)),
            all_rows.actual[indices],
            all_rows.compute_eta(self._reshape(origin))[..., indices],
            None,
            all_rows.block,
            tuple(select_row_values(slopes, indices) for slopes in all_rows.loss_slopes),
        )
        # A unit of x changes the losses by about their value.
        squared_slope = weights @ (evaluate_losses(loss, rows, rows.offset)[1] * loss_scales**2) / weights.sum()
        scale = value / squared_slope**0.5 if squared_slope > 0 else 1.0
        scale = min(scale, 1.0) if loss.link else scale
        matrix = rows.design.to_dense()
        loss_slopes = np.array(rows.loss_slopes)

        def evaluate(point: Array) -> Pieces:
            eta = rows.compute_eta(self._reshape(point[:-1] * scale))
            if isinstance(loss, SmoothLoss):
                values, slopes, curvatures = loss.evaluate_derivatives(rows.actual, eta)
                gradients = matrix
                if slopes.ndim > 1:
                    gradients, slopes = np.hstack([matrix * row[:, None] for row in slopes]), np.ones(len(rows))

                def compute_hessian(duals: Array) -> Array:
                    hessian = compute_block_hessian(replace(rows, weights=duals[0] * loss_scales), curvatures)
                    return np.asarray(hessian * (scale / value * scale))

                pieces = Pieces(values[None], gradients, slopes[None], np.zeros((1, 1)), compute_hessian)
            else:
                pieces = Pieces(loss_slopes * (rows.actual - eta), matrix, -loss_slopes, np.zeros((2, 1)))
            values, slopes = pieces.values * (loss_scales / value), pieces.slopes * (loss_scales * scale / value)
            if not has_threshold:
                return pieces._replace(values=values, slopes=slopes)
            padding = [(0, 1), (0, 0)]  # the piece 0 of max(loss − threshold, 0)
            return pieces._replace(
                values=np.pad(values - (threshold + point[-1]), padding),
                slopes=np.pad(slopes, padding),
                threshold_slopes=np.pad(pieces.threshold_slopes - 1, padding),
            )

        constraints, cost_scale = self.constraints, scale / value / total_weight
        normals, norms = normalize_rows(constraints.matrix)
        bounds = constraints.compute_slack(origin) / norms / scale
        # With a unit normal, a distant bound could be a pivot of the Newton system, and its slack would swamp the step.
        distances = np.maximum(bounds, 1)
        normals, bounds = normals / distances[:, None], bounds / distances
        minimax = MinimaxProblem(
            evaluate,
            weights,
            records.group_indices[indices],
            np.append(penalty.linear * cost_scale, float(has_threshold)),
            LinearConstraints(np.pad(normals, [(0, 0), (0, 1)]), bounds, constraints.is_equality),
            np.pad(penalty.quadratic * cost_scale * scale, (0, 1)),
        )
        solution = solve_minimax(minimax, _SAMPLE_GAP if is_sample else MINIMAX_GAP)
        piece_duals, group_duals, multipliers = solution.duals
        fractions = group_duals[minimax.group_indices]
        if has_threshold:
            fractions = piece_duals[:-1].sum(axis=0) / piece_duals.sum(axis=0)
        is_binding = solution.slacks[2] < COMPLEMENTARITY * np.minimum(multipliers, 1)
        return origin + solution.point[:-1] * scale, fractions, is_binding
