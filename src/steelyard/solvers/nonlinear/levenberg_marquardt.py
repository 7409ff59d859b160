"""The Levenberg–Marquardt method (Marquardt, 1963), for many points at once, with Nielsen's (1999) damping rule."""

from typing import Any

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.problems.nonlinear.expansion import TaylorExpansion
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.quadratic_program import solve_qp

_INITIAL_DAMPING = 1e-3
_NEAR_OPTIMUM_DAMPING = 1e-10
_MIN_DAMPING_AFTER_REJECTION = 1e-8
_MAX_UNMEASURED_STEPS = 8  # steps whose gain is below the rounding error of the total


class _QuadraticModel:
    """The model at each point, in coordinates in which every Jacobian column has about unit norm."""

    def __init__(
        self, surface: ObjectiveSurface, points: Array, expansion: TaylorExpansion, scales: Array, is_free: Array
    ) -> None:
        self.surface, self.points, self.scales = surface, points, np.where(scales > 0, scales, 1.0)
        self.inverse_scales = is_free / self.scales
        matrix_scaling = self.inverse_scales[:, None] * self.inverse_scales[:, :, None]
        self.gradient, self.matrix = expansion.gradient * self.inverse_scales, expansion.metric * matrix_scaling
        if expansion.hessian is not None:
            hessian = np.nan_to_num(expansion.hessian * matrix_scaling, posinf=0, neginf=0)
            is_convex = np.linalg.eigvalsh(hessian)[:, 0] > -tolerances.NULL_EIGENVALUE_TOLERANCE
            self.matrix[is_convex] = hessian[is_convex]

    def compute_step(self, damping: Array, selection: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return the selected points after a feasible step, and the predicted gain."""
        matrix, gradient = self.matrix[selection], self.gradient[selection]
        points, inverse_scales = self.points[selection], self.inverse_scales[selection]
        damped = matrix + (damping + 2 * tolerances.MIN_DAMPING)[..., None] * np.eye(points.shape[1])
        try:
            steps = -np.linalg.solve(damped, gradient[..., None])[..., 0]
        except np.linalg.LinAlgError:
            steps = -np.matvec(np.linalg.pinv(damped, hermitian=True), gradient)
        trials, constraints = points + steps * inverse_scales, self.surface.constraints
        for index in np.flatnonzero(self.surface.is_infeasible(trials)):
            slack = constraints.compute_slack(points[index])
            step_constraints = LinearConstraints(
                constraints.matrix * inverse_scales[index], slack, constraints.is_equality
            )
            solution = solve_qp(damped[index], gradient[index], step_constraints)
            if solution is None:
                trials[index] = steps[index] = np.nan
                continue
            steps[index], is_binding = solution[0], solution[1] != 0
            trial = points[index] + steps[index] * inverse_scales[index]
            trials[index] = constraints.project_point(trial, is_binding, self.scales[selection][index])
        return trials, -np.vecdot(gradient + np.matvec(matrix, steps) / 2, steps)


def compute_damping_factor(gain_ratio: Any) -> Any:
    """Return the factor on the damping after an accepted step."""
    return np.maximum(0.1, 1 - (2 * gain_ratio - 1) ** 3)


def take_unchecked_step(surface: ObjectiveSurface, points: Array) -> Array:
    """Take one Gauss–Newton step from points near an optimum. Not evaluating the result saves a pass."""
    expansion = surface.expand(points, order=1)
    if not expansion.is_finite.all():
        return points
    model = _QuadraticModel(surface, points, expansion, expansion.column_norms, np.ones(points.shape))
    trials, predicted_gain = model.compute_step(np.full((1, 1), _NEAR_OPTIMUM_DAMPING))
    is_near = predicted_gain < tolerances.UNCHECKED_STEP_TOLERANCE * expansion.scale
    return np.where(is_near[:, None], trials, points)


def run_levenberg_marquardt(
    surface: ObjectiveSurface,
    points: Array,
    groups: Array | None = None,
    *,
    max_iterations: int,
    tolerance: float,
    order: int = 1,
    variable_projection: bool | Array = False,
    is_fixed: Array | bool = False,
) -> tuple[Array, TaylorExpansion]:
    """Return the final points and the expansion there, whose total is infinite if no valid point was reached.

    A point has converged once an undamped step would gain less than `tolerance` times the scale of the objective.
    With `variable_projection` (Golub and Pereyra, 1973), the linear parameters are solved for after every step.
    A mask of points × parameters limits it to some of them.
    With `order` 2, the Hessian replaces the Gauss–Newton matrix wherever it is positive semidefinite.
    """
    is_free = ~np.broadcast_to(is_fixed, points.shape)
    is_projected = np.zeros(points.shape, dtype=bool)
    if np.any(variable_projection) and surface.curve.is_least_squares:
        is_projected = (
            variable_projection & is_free & surface.curve.is_linear & np.less(*surface.constraints.compute_bounds())
        )

    def project_and_expand(trials: Array, indices: Array) -> tuple[Array, TaylorExpansion]:
        trial_groups = None if groups is None else groups[indices]
        if is_projected.any():
            projected = surface.solve_linear_parameters(trials, trial_groups, is_projected[indices])[0]
            trials = np.where(surface.is_infeasible(projected)[:, None], trials, projected)
        return trials, surface.expand(trials, trial_groups, order=order)

    points, expansion = project_and_expand(points.copy(), np.arange(len(points)))
    is_valid, is_infeasible = expansion.is_finite, surface.is_infeasible(points)
    active, scales = np.flatnonzero(is_valid), np.zeros(points.shape)
    damping = np.full(len(points), _INITIAL_DAMPING if order == 1 else _NEAR_OPTIMUM_DAMPING)
    rejection_factors, unmeasured_counts = np.full(len(points), 2.0), np.zeros(len(points))
    for _iteration in range(max_iterations):
        if len(active) == 0:
            break
        current = expansion.select_points(active)
        # A column that has just shrunk keeps half of its norm, or its parameter would take a huge step.
        scales[active] = np.maximum(current.column_norms, scales[active] / 2)
        model = _QuadraticModel(surface, points[active], current, scales[active], is_free[active])
        trials, predicted_gain = model.compute_step(damping[active, None] * ~is_projected[active])

        prediction_error = current.estimate_prediction_error(points[active])
        min_gain = tolerance * current.scale + prediction_error**2
        has_converged = (predicted_gain <= min_gain) & ~is_infeasible[active]
        if has_converged.any():
            undamped_gain = model.compute_step(np.zeros((1, 1)), has_converged)[1]
            has_converged[has_converged] = ~(undamped_gain > min_gain[has_converged])
        is_moving, damped_steps = ~has_converged, (trials - model.points) * model.scales * ~is_projected[active]
        active, predicted_gain, totals = active[is_moving], predicted_gain[is_moving], current.total[is_moving]
        if len(active) == 0:
            break

        trials, trial_expansion = project_and_expand(trials[is_moving], active)
        # Near the optimum a gain is lost in the rounding of the total, but the gradient is still accurate.
        total_error = current.estimate_total_error(prediction_error)[is_moving]
        is_unmeasured = (predicted_gain <= total_error) & (trial_expansion.total <= totals + total_error)
        gain_ratio = (totals - trial_expansion.total) / np.abs(predicted_gain)
        gain_ratio[is_unmeasured | is_infeasible[active]] = 1.0
        is_accepted = (gain_ratio > tolerances.MIN_GAIN_RATIO) & trial_expansion.is_finite
        is_accepted &= ~surface.is_infeasible(trials)
        accepted = active[is_accepted]
        points[accepted], is_infeasible[accepted] = trials[is_accepted], False
        for part, trial_part in zip(expansion, trial_expansion, strict=True):
            if part is not None:
                part[accepted] = trial_part[is_accepted]

        damping[active] *= np.where(is_accepted, compute_damping_factor(gain_ratio), rejection_factors[active])
        min_damping = np.where(is_accepted, tolerances.MIN_DAMPING, _MIN_DAMPING_AFTER_REJECTION)
        if is_projected.any() and not is_accepted.all():
            # A search's steps are long. A damping far below their curvature would repeat them (Fletcher, 1971).
            curvatures = np.minimum(predicted_gain / np.vecdot(damped_steps, damped_steps)[is_moving], 1)
            min_damping = np.fmax(min_damping, curvatures * ~is_accepted)
        damping[active] = np.maximum(damping[active], min_damping)
        rejection_factors[active] = np.where(is_accepted, 2, 2 * rejection_factors[active])
        unmeasured_counts[active] += is_unmeasured
        active = active[
            (damping[active] < tolerances.MAX_DAMPING) & (unmeasured_counts[active] < _MAX_UNMEASURED_STEPS)
        ]
    expansion.total[is_infeasible | ~is_valid] = np.inf
    return points, expansion
