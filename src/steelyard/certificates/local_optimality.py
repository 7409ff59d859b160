"""First- and second-order conditions for a local minimum (Nocedal and Wright, 2006, chapter 12).

Kinks are treated like constraints, with subgradients in place of multipliers.

Let F = Σ w·ℓ(η), where η is the equation's value, with gradient g and Hessian H. The metric G = Σ w·m·∇η∇ηᵀ and the
size S = Σ w·ℓ′²/m set the scale, where m > 0 stands in for ℓ″. Under squared loss G = 2JᵀWJ and S = 2F. Each active
constraint, record on a kink and record tied for the largest loss gets a slope within its range, chosen to cancel g. g
and H become those of the Lagrangian, restricted to the directions that keep the binding kinks. The check requires
½·gᵀH⁻¹g ≤ 10⁻¹⁰·S plus rounding, eigenvalues of H relative to G above 10⁻⁸, and a change of at most 1% in each column
of ∇η across the Newton step.

Directions in which no prediction moves (an eigenvalue of G, scaled to a unit diagonal, below 10⁻¹⁴), or whose curvature
is within ±10⁻⁸, are probed by evaluating F up to 1% away. The allowance for rounding is capped at about 10⁻⁴ of the
outcomes' range, however large the parameters are. `verify` accepts a `value` within 10⁻⁹ of the recomputed one, plus
the effect of moving each outcome by four units in its last place.
"""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.optimize import lsq_linear

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.design.subspaces import compute_null_space
from steelyard.problems.nonlinear.expansion import KinkTerms, LocalModel, TaylorExpansion


class OptimalityConditions(NamedTuple):
    """Each field has an entry for each point."""

    is_stationary: Array
    is_convex: Array
    is_drifting: Array  # by parameter: the Jacobian changes too much across the Newton step
    null_directions: Array  # columns, zero unless no prediction moves along them
    zero_curvature_directions: Array  # columns, zero unless predictions move and the objective has no curvature
    inverse_factor: Array  # F, where F·Fᵀ inverts the metric

    def select_point(self, index: Any) -> OptimalityConditions:
        return OptimalityConditions._make(part[index] for part in self)

    @property
    def is_strict(self) -> Array:
        """Whether the sufficient conditions for an isolated minimum hold."""
        is_degenerate = self.null_directions.any(axis=(-2, -1)) | self.zero_curvature_directions.any(axis=(-2, -1))
        return np.asarray(self.is_stationary & self.is_convex & ~self.is_drifting.any(axis=-1) & ~is_degenerate)


def check_smooth_conditions(
    points: Array, expansion: TaylorExpansion, prediction_error: Array, binding_rows: Array | None = None
) -> OptimalityConditions:
    """Check each point over the null space of `binding_rows`. The expansion must be finite."""
    scales, is_significant = expansion.compute_parameter_scales(points, prediction_error)
    identity = np.eye(points.shape[1])
    rank_tolerance = tolerances.KINK_RANK_TOLERANCE
    directions = identity if binding_rows is None else compute_null_space(binding_rows / scales, rank_tolerance)
    basis = directions / scales[:, :, None]
    significant_basis = basis * is_significant[:, :, None]
    eigenvalues, eigenvectors = np.linalg.eigh(significant_basis.mT @ expansion.metric @ significant_basis)
    is_null, axes = eigenvalues < tolerances.NULL_EIGENVALUE_TOLERANCE, basis @ eigenvectors
    whitening = axes / np.sqrt(np.maximum(eigenvalues, tolerances.NULL_EIGENVALUE_TOLERANCE))[:, None]
    inverse_factor = whitening * ~is_null[:, None]

    # A null direction is given unit curvature, so that only its slope is tested.
    null_curvature = is_null[:, None] * np.eye(is_null.shape[1])
    curvatures, rotation = np.linalg.eigh(inverse_factor.mT @ expansion.hessian @ inverse_factor + null_curvature)
    has_zero_curvature = np.abs(curvatures) <= tolerances.ZERO_CURVATURE_TOLERANCE
    slopes = np.vecmat(np.vecmat(expansion.gradient * is_significant, whitening), rotation)
    newton_steps = slopes / np.where(has_zero_curvature, 1, np.abs(curvatures))
    newton_gain = np.vecdot(slopes, newton_steps) / 2
    rounding_gain = (tolerances.ROUNDING_SAFETY_FACTOR * prediction_error) ** 2
    is_stationary = newton_gain <= tolerances.NEWTON_DECREMENT_TOLERANCE * expansion.scale + rounding_gain

    is_convex = np.asarray((curvatures >= -tolerances.ZERO_CURVATURE_TOLERANCE).all(axis=1))
    may_be_saddle = is_null.any(axis=1) & (expansion.scale > rounding_gain)
    if may_be_saddle.any():
        least_curvatures = np.linalg.eigvalsh((basis.mT @ expansion.hessian @ basis)[may_be_saddle])[:, 0]
        is_convex[may_be_saddle] &= least_curvatures >= -tolerances.SADDLE_CURVATURE_TOLERANCE

    principal_directions = inverse_factor @ rotation
    step_sizes = np.abs(np.matvec(principal_directions, newton_steps))
    column_changes = np.sqrt(expansion.second_derivative_squares) * step_sizes[:, None]
    is_steady = column_changes <= tolerances.JACOBIAN_DRIFT_TOLERANCE * scales[:, :, None]
    is_drifting = (~is_steady & is_significant[:, :, None] & is_significant[:, None]).any(axis=1)

    denoised_axes = np.where(np.abs(axes) * scales[:, :, None] > tolerances.NULL_COMPONENT_TOLERANCE, axes, 0.0)
    return OptimalityConditions(
        is_stationary,
        is_convex,
        is_drifting,
        denoised_axes * is_null[:, None],
        principal_directions * has_zero_curvature[:, None],
        inverse_factor,
    )


def check_nonsmooth_conditions(
    model: LocalModel, magnitudes: Array, prediction_error: Array
) -> tuple[OptimalityConditions, Array]:
    """Check one point that may lie on constraints and kinks. Also return the multipliers of the constraints.

    `magnitudes` set the rounding error of the parameters.
    """
    point, expansion, constraints, kinks = model
    scale = expansion.scale[0]
    # The most that treating a nearby kink or constraint as exactly active may change the total by.
    total_error = expansion.estimate_total_error(prediction_error)[0]
    max_change = tolerances.NEWTON_DECREMENT_TOLERANCE * scale + tolerances.KINK_ROUNDING_FACTOR * total_error
    is_active, multipliers = constraints.find_active(point), np.zeros(constraints.count)
    active_terms = KinkTerms.from_constraints(constraints, point).select_terms(is_active)
    is_on_ridge = False
    if kinks is not None:
        slope_changes, term_sizes = kinks.slope_changes, np.abs(kinks.gradients) @ magnitudes
        total_changes = np.abs(slope_changes * kinks.offsets)
        offset_errors = tolerances.KINK_ROUNDING_FACTOR * tolerances.CURVE_ROUNDING * term_sizes
        is_near = (np.abs(kinks.offsets) <= offset_errors) & ~(total_changes > max_change)
        is_near |= total_changes <= tolerances.KINK_TIE_TOLERANCE * scale
        # The negated comparisons count a jump, whose slope is NaN, as a ridge.
        is_negligible = np.abs(slope_changes * term_sizes) <= tolerances.LOCAL_VALUE_TOLERANCE * scale
        is_on_ridge = bool((is_near & ~(slope_changes >= 0) & ~is_negligible).any())
        active_terms = KinkTerms.concatenate([active_terms, kinks.select_terms(is_near & (slope_changes > 0))])
    if len(active_terms.offsets) == 0:
        conditions = check_smooth_conditions(point[None], expansion, prediction_error)
    else:
        slopes, is_binding = _choose_subgradients(point, expansion, active_terms)
        lagrangian = active_terms.expand_lagrangian(expansion, slopes)
        binding_rows = active_terms.gradients[is_binding]
        conditions = check_smooth_conditions(point[None], lagrangian, prediction_error, binding_rows)
        multipliers[is_active] = slopes[: is_active.sum()]
        is_complementary = np.abs(multipliers) @ np.abs(constraints.compute_slack(point)) <= max_change
        conditions = conditions._replace(is_stationary=conditions.is_stationary & is_complementary)
    conditions = conditions._replace(is_convex=conditions.is_convex & (not is_on_ridge))
    return conditions.select_point(0), multipliers


def _choose_subgradients(point: Array, expansion: TaylorExpansion, terms: KinkTerms) -> tuple[Array, Array]:
    """Return the slopes, each within its term's range, that best cancel the gradient, and which are interior.

    The conditions are tested on what these slopes leave, so soundness does not depend on how they were found.
    """
    scales = expansion.compute_parameter_scales(point[None])[0][0]
    eigenvalues, eigenvectors = np.linalg.eigh(expansion.metric[0] / np.outer(scales, scales))
    eigenvalues = np.maximum(eigenvalues, tolerances.SUBGRADIENT_EIGENVALUE_FLOOR)
    whitening = eigenvectors / np.sqrt(eigenvalues) / scales[:, None]
    rows = terms.gradients @ whitening
    target = (terms.counted_slopes @ terms.gradients - expansion.gradient[0]) @ whitening
    unit = float(np.sqrt(expansion.scale[0]) + expansion.estimate_prediction_error(point[None])[0]) or 1.0
    norms = np.linalg.norm(rows, axis=1)
    norms[norms == 0] = 1
    if not np.isfinite([unit, *norms, *target]).all():  # LAPACK would print an error to stderr
        raise np.linalg.LinAlgError
    lower, upper = terms.left_slopes * norms / unit, terms.right_slopes * norms / unit
    # A solution well inside every range shows that every term binds, which a solution on a bound would hide.
    interior_margin = np.where(
        np.isfinite(upper), (upper - lower) * tolerances.SUBGRADIENT_RANGE_MARGIN, tolerances.MULTIPLIER_MARGIN
    )
    for margin in (interior_margin, 0.0):
        solution = lsq_linear(
            (rows / norms[:, None]).T,
            target / unit,
            bounds=(lower + margin, upper - margin),
            method="bvls",
            tol=tolerances.SUBGRADIENT_SOLVER_TOLERANCE,
        )
        if solution.cost <= tolerances.SUBGRADIENT_RESIDUAL_TOLERANCE:
            break
    bound_distances = np.minimum(solution.x - lower, upper - solution.x)
    is_interior = bound_distances > tolerances.INTERIOR_SUBGRADIENT_TOLERANCE * np.minimum(upper - lower, 1)
    return np.clip(solution.x, lower, upper) * unit / norms, is_interior
