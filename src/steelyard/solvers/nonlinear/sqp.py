"""Sequential quadratic programming for an objective with kinks: Fletcher's Sℓ₁QP with a second-order correction.

Each subproblem keeps the kinks as piecewise linear terms, and the constraints as an exact penalty (Fletcher, 1987).
"""

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.problems.nonlinear.expansion import KinkTerms, LocalModel
from steelyard.problems.nonlinear.kinks import build_local_model
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.levenberg_marquardt import compute_damping_factor

_CONSTRAINT_PENALTY = 1e4  # where the slope of the objective is about 1
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 1e-3, 1e-9, 1e10
_REJECTION_FACTOR, _MIN_DAMPING_AFTER_REJECTION = 8, 1e-4
_DIAGONAL_DAMPING_SHARE = 1e-4
_MAX_INTERIOR_POINT_ITERATIONS = 80
_BOUNDARY_MARGIN = 1.002  # a step stops this factor short of the boundary
_MIN_CENTERING = 1e-4


def run_sqp(surface: ObjectiveSurface, point: Array, max_iterations: int = 100) -> LocalModel:
    """Descend from a feasible point, and return the local model at the last one."""
    model, damping = build_local_model(surface, point), _INITIAL_DAMPING
    for _iteration in range(max_iterations):
        expansion = model.expansion
        total, scale = expansion.total[0], expansion.scale[0]
        if model.kinks is None or not scale > 0:
            break
        trial, predicted_gain = _compute_step(model, damping)
        trial = trial[: len(point)]  # without any epigraph variable
        trial_total = np.inf if surface.is_infeasible(trial) else surface.compute_total(trial)
        total_error = expansion.estimate_total_error(expansion.estimate_prediction_error(model.point[None]))[0]
        if not predicted_gain > tolerances.SQP_GAIN_TOLERANCE * scale + total_error:
            # The last step lands on the kinks, even if it gains nothing.
            is_accepted = trial_total <= total + tolerances.SQP_FINAL_STEP_TOLERANCE * scale + total_error
            return build_local_model(surface, trial) if is_accepted else model
        gain_ratio = (total - trial_total) / predicted_gain
        if gain_ratio > tolerances.MIN_GAIN_RATIO:
            model = build_local_model(surface, trial)
            damping = max(damping * compute_damping_factor(min(gain_ratio, 1)), _MIN_DAMPING)
        else:
            damping = max(damping * _REJECTION_FACTOR, _MIN_DAMPING_AFTER_REJECTION)
            if damping > _MAX_DAMPING:
                break
    return model


def _compute_step(model: LocalModel, damping: float) -> tuple[Array, float]:
    """Return the trial point and the predicted gain."""
    point, expansion, constraints, kinks = model
    assert kinks is not None
    parameter_scales, scale = expansion.compute_parameter_scales(point[None])[0][0], float(expansion.scale[0])
    eigenvalues, eigenvectors = np.linalg.eigh(expansion.metric[0] / np.outer(parameter_scales, parameter_scales))
    eigenvalues = np.maximum(eigenvalues, tolerances.SQP_EIGENVALUE_FLOOR)
    # In these coordinates the objective, its slope and its metric are all about 1.
    whitening = eigenvectors * np.sqrt(scale / eigenvalues) / parameter_scales[:, None]
    constraint_norms = np.maximum(np.linalg.norm(constraints.matrix @ whitening, axis=1), tolerances.TINY_LENGTH)
    penalty_terms = KinkTerms.from_constraints(constraints, point, _CONSTRAINT_PENALTY * scale / constraint_norms)
    terms = KinkTerms.concatenate([penalty_terms, kinks.select_terms(kinks.right_slopes > kinks.left_slopes)])

    # Each term is rescaled so that its slope changes by 1 across the kink.
    slope_changes = terms.slope_changes
    rows = terms.gradients @ whitening * (slope_changes / scale)[:, None]
    offsets, left_slopes = terms.offsets * slope_changes / scale, terms.left_slopes / slope_changes
    gradient = (expansion.gradient[0] - terms.counted_slopes @ terms.gradients) @ whitening / scale
    # Damping in the metric alone would let a poorly determined direction take a huge step, so Marquardt's is added.
    diagonal_damping = np.diag(_DIAGONAL_DAMPING_SHARE / eigenvalues) * min(damping, 1)
    damping_matrix = damping * (np.eye(len(point)) + diagonal_damping)

    def compute_hessian(step: Array, slopes: Array) -> Array:
        lagrangian = terms.expand_lagrangian(expansion, slopes * slope_changes)
        is_interior = (
            np.minimum(slopes - left_slopes, left_slopes + 1 - slopes) > tolerances.INTERIOR_SUBGRADIENT_TOLERANCE
        )
        is_binding = is_interior & (np.abs(rows @ step - offsets) < tolerances.SQP_KINK_TOLERANCE)
        return _convexify_hessian(whitening.T @ lagrangian.hessian[0] @ whitening / scale, rows[is_binding])

    # The first subproblem identifies the binding kinks and predicts the gain.
    is_kink = np.arange(len(offsets)) >= constraints.count
    hessian = compute_hessian(np.zeros(len(point)), np.where(is_kink, terms.counted_slopes / slope_changes, 0))
    step, slopes = solve_piecewise_qp(hessian + damping_matrix, gradient, rows, offsets, left_slopes)
    before, after = -offsets, rows @ step - offsets
    term_changes = left_slopes * (after - before) + np.maximum(after, 0) - np.maximum(before, 0)
    predicted_change = gradient @ step + step @ hessian @ step / 2 + term_changes[is_kink].sum()

    # The second corrects for the curvature of those kinks.
    hessian, displacement = compute_hessian(step, slopes), whitening @ step
    corrections = np.vecdot(np.matvec(terms.hessians, displacement), displacement) * slope_changes / scale / 2
    corrected_offsets = offsets - corrections
    step, _slopes = solve_piecewise_qp(hessian + damping_matrix, gradient, rows, corrected_offsets, left_slopes)
    constraint_distances = np.abs(rows @ step - corrected_offsets)[~is_kink]
    is_binding = constraint_distances < tolerances.SQP_CONSTRAINT_TOLERANCE * _CONSTRAINT_PENALTY
    return constraints.project_point(point + whitening @ step, is_binding, parameter_scales), -float(
        predicted_change
    ) * scale


def _convexify_hessian(hessian: Array, binding_rows: Array) -> Array:
    """If `hessian` is indefinite, keep only its positive part on the null space of `binding_rows`."""
    if np.linalg.eigvalsh(hessian)[0] >= 0:
        return hessian
    projection = np.eye(len(hessian)) - np.linalg.pinv(binding_rows, tolerances.KINK_RANK_TOLERANCE) @ binding_rows
    eigenvalues, eigenvectors = np.linalg.eigh(projection @ hessian @ projection)
    return np.asarray(eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T)


def solve_piecewise_qp(
    hessian: Array, gradient: Array, rows: Array, offsets: Array, left_slopes: Array
) -> tuple[Array, Array]:
    """Minimise ½·x·H·x + g·x + Σ max(left·z, (left + 1)·z), where z = rows·x − offsets. Return x and each term's slope.

    The method is Mehrotra's (1992) predictor–corrector, whose cost is linear in the number of terms.
    """
    if len(offsets) == 0:
        return -np.linalg.solve(hessian, gradient), offsets
    x, signs = np.zeros(len(gradient)), np.array([[1.0], [-1.0]])
    # The distances from each slope to the two ends of its range, and the negative and positive parts of z.
    duals = np.full((2, len(offsets)), 0.5)
    slacks = np.maximum(signs * offsets, 0) + np.linalg.norm(rows, axis=1) + tolerances.INTERIOR_POINT_START_FLOOR
    for _iteration in range(_MAX_INTERIOR_POINT_ITERATIONS):
        complementarity = float((duals * slacks).mean())
        if complementarity * len(offsets) < tolerances.INTERIOR_POINT_GAP_TOLERANCE:
            break
        weights, z = 1 / (slacks / duals).sum(axis=0), rows @ x - offsets
        matrix = hessian + rows.T * weights @ rows
        dual_residual = hessian @ x + gradient + (left_slopes + duals[0]) @ rows
        target = np.zeros_like(duals)
        for is_corrector in (False, True):
            shifted_z = z + (signs * target / duals).sum(axis=0)
            try:
                x_step = -np.linalg.solve(matrix, dual_residual + (weights * shifted_z) @ rows)
            except np.linalg.LinAlgError:
                return x, left_slopes + duals[0]
            dual_step = signs * weights * (rows @ x_step + shifted_z)
            slack_step = (target - slacks * dual_step) / duals - slacks
            length = 1 / max(1.0, -_BOUNDARY_MARGIN * min((dual_step / duals).min(), (slack_step / slacks).min()))
            if not is_corrector:
                predicted = float(((duals + length * dual_step) * (slacks + length * slack_step)).mean())
                centering = max((predicted / complementarity) ** 3, _MIN_CENTERING)
                target = complementarity * centering - dual_step * slack_step * length
        if not np.isfinite(x_step).all():
            break
        x, duals, slacks = x + length * x_step, duals + length * dual_step, slacks + length * slack_step
    return x, left_slopes + duals[0]
