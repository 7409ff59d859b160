"""The two bounds on the minimum under `cvar` and `worst_group`.

Either aggregate is the largest weighted mean over a set of reweightings. So its minimum is at most its value at a
feasible point, and at least the minimum of the mean under any one reweighting in the set (weak duality). A penalty
is added to both.
"""

import numpy as np

from steelyard.certificates.bound import Bound, compute_outcome_shifts, compute_prediction_error
from steelyard.certificates.constraints import compute_constraint_terms
from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.objective.losses.base import Loss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.rows import Rows
from steelyard.problems.smooth import reshape_by_output
from steelyard.problems.tail import TailRecords, evaluate_losses, evaluate_residual_losses
from steelyard.tolerances import EPS, LINKED_PRECISE_ROUNDING, SUM_ROUNDING


def evaluate_tail(problem: LinearProblem, records: TailRecords, params: Array) -> tuple[Bound, Array]:
    """Return the total at `params` with its rounding error and an infinite gap, and each record's loss."""
    theta = reshape_by_output(problem, problem.params_to_theta(params))
    has_allowance = problem.without_origin is not None and not problem.loss.is_classification
    loss, get_outcomes = problem.loss, problem.get_outcomes

    def evaluate_block(rows: DesignBlock) -> list[tuple[Array, ...]]:
        eta = rows.compute_eta(theta)
        losses, squared_slopes = evaluate_losses(loss, rows, eta)
        if not has_allowance:
            return [(losses, squared_slopes, losses)]
        shifts = compute_outcome_shifts(loss, get_outcomes(rows.block))
        moved = np.maximum(*(evaluate_losses(loss, rows, eta + side * shifts)[0] for side in (-1, 1)))
        return [(losses, squared_slopes, moved)]

    blocks = problem.map_reduce(evaluate_block, materializes=False)
    losses, squared_slopes, moved_losses = map(np.concatenate, zip(*blocks, strict=True))
    terms = compute_constraint_terms(problem, params, np.zeros(len(problem.constraints)), 0.0)
    shift = np.inf if terms is None else compute_prediction_error(problem, params) + terms.displacement
    bound = _bound_total(records, loss, losses, squared_slopes, shift)
    allowance = records.compute_total(moved_losses) - bound.total if has_allowance else 0.0
    return bound._replace(allowance=allowance if 0 < allowance < np.inf else 0.0), losses


def evaluate_penalized_tail(
    problem: PenalizedProblem, records: TailRecords, point: Array, distances: Array
) -> tuple[Bound, Array]:
    """As `evaluate_tail`, without the penalty. `distances` are those from an exactly feasible point."""

    def evaluate_batch(rows: Rows) -> list[Array]:
        eta = rows.predict(point)
        if rows.dual_range is None:
            losses, slopes, _curvatures = problem.derivatives(rows, eta)
            return [np.array([losses, (slopes * slopes).sum(axis=0)])]
        return [np.array(evaluate_residual_losses(rows.actual - eta[0], *rows.dual_range[:2]))]

    losses, squared_slopes = records.scale_losses(np.hstack(problem.batches.map_reduce(evaluate_batch)))
    shift = problem.bound_prediction_error(point) + float(problem.norms @ distances)
    return _bound_total(records, problem.loss, losses, squared_slopes, shift), losses


def _bound_total(records: TailRecords, loss: Loss, losses: Array, squared_slopes: Array, shift: float) -> Bound:
    """`shift` bounds √Σ w·(error in a prediction)². It is infinite if no feasible point is near."""
    total = records.compute_total(losses)
    if not np.isfinite(total + shift):
        return Bound(total, np.inf, is_attained=False)
    # By Cauchy-Schwarz under any reweighting. The factor 2 covers the second-order term of an error that is accepted.
    shift *= records.max_factors.max() ** 0.5 if records.loss_scales is None else 1.0  # `max` raises no weight
    error = shift * (2 * records.compute_total(squared_slopes) ** 0.5 + (0 if loss.is_piecewise_linear else shift))
    return Bound(total, np.inf, error + total * (LINKED_PRECISE_ROUNDING if loss.link else SUM_ROUNDING))


def scale_lower_bound(records: TailRecords, factors: Array, reweighted_bound: float) -> float:
    """Convert a lower bound on the minimum of Σ weight·factor·loss to one on the aggregate's minimum total.

    Under `worst_group` the factors must be constant in each group. No loss is negative, so a reweighting that is too
    light still gives a bound, and one that is too heavy is scaled down.
    """
    if not (factors >= 0).all():
        return 0.0
    excess = max(1, (records.weights * factors).sum() / records.weights.sum(), (factors / records.max_factors).max())
    return float(reweighted_bound / excess * (1 - SUM_ROUNDING))


def close_gap(upper: Bound, lower_bound: float) -> Bound:
    """The added rounding keeps the result's `lower` from exceeding `lower_bound`, as it could where that is 0."""
    return upper._replace(gap=max(upper.total - upper.error - lower_bound + 4 * EPS * upper.total, 0.0))
