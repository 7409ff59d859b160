"""The outcome of every optimality check: a value, a bound below the minimum, and whether the two are close enough."""

import math
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.objective.losses.base import Loss, SmoothLoss, evaluate_piecewise_linear
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import (
    EPS,
    LINKED_PRECISE_ROUNDING,
    OUTCOME_ULPS,
    RELATIVE_GAP,
    REPORTED_GAP_MARGIN,
    SUM_ROUNDING,
)


class Bound(NamedTuple):
    """The minimum lies in [total − gap − error, total + error]."""

    total: float
    gap: float  # the duality gap; infinite where nothing is shown
    error: float = 0.0  # of rounding
    is_attained: bool = True  # false unless the point is feasible, and the infimum is known to be attained
    allowance: float = 0.0  # the change in the total that moving each outcome by OUTCOME_ULPS could cause

    @property
    def lower(self) -> float:
        """No loss that is fitted here is negative, so 0 is always a bound."""
        lower = self.total - self.gap - self.error
        return float(lower) if lower > 0 else 0.0

    def compute_claimed_lower(self, margin: float = REPORTED_GAP_MARGIN) -> float:
        """Return `lower` less `margin` times its distance from `total`, within half of the unused tolerance.

        `verify` may use another origin and order of the rows, and so find another gap.
        """
        width = self.total - self.lower
        return max(self.lower - max(min(margin * width, (self.tolerance - width - self.error) / 2), 0.0), 0.0)

    @property
    def tolerance(self) -> float:
        return RELATIVE_GAP * self.total + self.allowance

    @property
    def is_limited_by_rounding(self) -> bool:
        """Whether rounding alone exceeds the tolerance, and the gap is no larger, so that only more precision helps."""
        return self.tolerance < 2 * self.error and self.gap <= self.error

    @property
    def is_optimal(self) -> bool:
        return bool(
            self.is_attained and math.isfinite(self.total) and self.total + self.error - self.lower <= self.tolerance
        )


def make_bound(
    problem: LinearProblem,
    params: Array,
    total: float,
    gap: float,
    error: float,
    is_attained: bool = True,
    is_minimax: bool = False,
) -> Bound:
    """Add the rounding of the sum, and the outcomes' allowance if it is needed.

    The allowance counts only about an origin. Otherwise the error might be ours, and refinement would remove it.
    """
    has_origin = problem.without_origin is not None
    relative_error = LINKED_PRECISE_ROUNDING if has_origin and problem.loss.link else SUM_ROUNDING
    bound = Bound(total, gap, error + relative_error * total, is_attained)
    if bound.is_optimal or not has_origin or not is_attained:
        return bound
    return bound._replace(allowance=compute_outcome_allowance(problem, params, is_minimax))


def compute_outcome_shifts(loss: Loss, actual: Array) -> Array:
    """Return the change of the linear predictor that is equivalent to moving each outcome by OUTCOME_ULPS."""
    shifts: Array = OUTCOME_ULPS * np.spacing(np.abs(actual))
    # A relative change of the outcome acts as that change of its log.
    return np.where(actual > 0, shifts / actual, 0.0) if loss.link else shifts


def compute_outcome_allowance(problem: LinearProblem, params: Array, is_minimax: bool) -> float:
    loss, outcomes, theta = problem.loss, problem.get_outcomes, problem.params_to_theta(params)
    if loss.is_classification:  # labels have no last digit
        return 0.0

    def summarise(rows: DesignBlock) -> tuple[float, list[float], list[float]]:
        eta, shift = rows.compute_eta(theta), compute_outcome_shifts(loss, outcomes(rows.block))

        def evaluate_losses(predicted: Array) -> Array:
            if isinstance(loss, SmoothLoss):
                return np.asarray(rows.apply_weights(loss.evaluate_derivatives(rows.actual, predicted)[0]))
            return np.asarray(rows.apply_weights(evaluate_piecewise_linear(rows.actual - predicted, *rows.loss_slopes)))

        losses, moved = evaluate_losses(eta), np.maximum(evaluate_losses(eta - shift), evaluate_losses(eta + shift))
        return float((moved - losses).sum()), [float(losses.max())], [float(moved.max())]

    increase, maxima, moved_maxima = problem.map_reduce(summarise, materializes=False)
    allowance = max(moved_maxima) - max(maxima) if is_minimax else increase
    return allowance if np.isfinite(allowance) else 0.0


def compute_prediction_error(
    problem: LinearProblem, params: Array, *, through_theta: bool = True, from_moments: bool = False
) -> float:
    """Return a bound on √Σ w·(error in a residual)² at `params`.

    `through_theta` says that predictions are computed from θ, which adds the rounding of the change of basis.
    `from_moments` says that no prediction is computed at all.
    """
    errors, scaling, coordinates = problem.rounding_errors, problem.scaling, problem.coordinates
    error = errors.target + problem.min_prediction_error
    for output_params in [params] if problem.output_count == 1 else params.reshape(problem.output_count, -1):
        error += (errors.centered_columns if from_moments else errors.columns).dot(np.abs(output_params))
        if through_theta:
            working = np.abs(scaling.inverse_matrix) @ np.abs(scaling.params_to_working(output_params, scaling.level))
            error += (
                EPS * np.linalg.norm(problem.moments.working_factor, axis=0) @ (np.abs(scaling.basis_matrix) @ working)
            )
        for index, null_error in coordinates.null_errors.items():
            error += null_error * abs(
                output_params[index] + float(coordinates.origin[index] if coordinates.origin else 0)
            )
    return float(error)
