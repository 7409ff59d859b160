"""The objective near a point: a second-order expansion, and the piecewise linear terms that it leaves out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints


class TaylorExpansion(NamedTuple):
    """Sums over the records, at each of several points. η is the prediction, and m > 0 substitutes for loss″."""

    total: Array  # Σ w·loss
    scale: Array  # Σ w·slope²/m, which for squared loss is twice the total
    prediction_squares: Array  # Σ w·m·η²
    gradient: Array
    metric: Array  # Σ w·m·∇η·∇ηᵀ
    hessian: Any = None
    second_derivative_squares: Any = None  # Σ w·m·(∂²η/∂i∂j)²

    def select_points(self, indices: Any) -> TaylorExpansion:
        return TaylorExpansion._make(None if part is None else part[indices] for part in self)

    @property
    def column_norms(self) -> Array:
        """Of the weighted Jacobian."""
        return np.asarray(np.sqrt(self.metric.diagonal(axis1=1, axis2=2)))

    @property
    def is_finite(self) -> Array:
        parts = self.total, self.scale, self.prediction_squares, self.gradient, self.metric, self.hessian
        sums = (part.reshape(len(part), -1).sum(axis=1) for part in parts if part is not None)
        return np.asarray(np.isfinite(sum(sums)))

    def estimate_prediction_error(self, points: Array) -> Array:
        """Return how far rounding may move the predictions, in the metric. Only the magnitudes of `points` matter."""
        magnitude = np.sqrt(self.prediction_squares) + np.vecdot(np.abs(points), self.column_norms)
        return np.asarray(tolerances.CURVE_ROUNDING * magnitude)

    def bound_prediction_error(self, points: Array, relative_range: Any) -> Array:
        """Return the same, capped by the outcomes' range, so that large parameters cannot widen a tolerance."""
        share = tolerances.ROUNDING_CAP_SHARE * relative_range + tolerances.MIN_ROUNDING_CAP
        return np.asarray(np.minimum(self.estimate_prediction_error(points), share * np.sqrt(self.prediction_squares)))

    def estimate_total_error(self, prediction_error: Array) -> Array:
        """Return how far rounding may move the total."""
        propagated = prediction_error * (np.sqrt(self.scale) + prediction_error)
        return np.asarray(propagated + tolerances.CURVE_ROUNDING * np.abs(self.total))

    def compute_parameter_scales(self, points: Array, prediction_error: Array | None = None) -> tuple[Array, Array]:
        """Return each column's norm, and whether it exceeds rounding. If not, the parameter's size sets the scale."""
        if prediction_error is None:
            prediction_error = self.estimate_prediction_error(points)
        norms, error = self.column_norms, prediction_error[:, None]
        column_changes = np.sqrt(self.second_derivative_squares.diagonal(axis1=1, axis2=2))
        is_significant = norms * norms > tolerances.SIGNIFICANT_COLUMN_RATIO * error * column_changes
        residual_norm = np.sqrt(self.scale)[:, None] + error
        fallback = np.where(residual_norm > 0, residual_norm, 1) / np.where(points == 0, 1, np.abs(points))
        return np.where(is_significant, norms, fallback), is_significant


class KinkTerms(NamedTuple):
    """Terms max(left·z, right·z) of the objective, where z = gradient·d + ½·d·hessian·d − offset after a step d."""

    gradients: Array
    offsets: Array
    hessians: Array
    left_slopes: Array
    right_slopes: Array  # NaN where the objective jumps
    counted_slopes: Array  # those that the expansion already includes

    @classmethod
    def concatenate(cls, pieces: Iterable[KinkTerms]) -> KinkTerms:
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    @classmethod
    def from_constraints(cls, constraints: LinearConstraints, point: Array, penalty: Any = np.inf) -> KinkTerms:
        """Write constraints as an exact penalty, whose slope is 0 on the feasible side and `penalty` on the other."""
        right_slopes = np.full(constraints.count, penalty)
        left_slopes = np.where(constraints.is_equality, -right_slopes, 0)
        hessians = np.broadcast_to(0.0, (constraints.count, len(point), len(point)))
        counted_slopes = np.zeros(constraints.count)
        return cls(
            constraints.matrix, constraints.compute_slack(point), hessians, left_slopes, right_slopes, counted_slopes
        )

    @property
    def slope_changes(self) -> Array:
        """Positive at a convex kink."""
        return np.asarray(self.right_slopes - self.left_slopes)

    def select_terms(self, indices: Array) -> KinkTerms:
        return KinkTerms._make(part[indices] for part in self)

    def expand_lagrangian(self, expansion: TaylorExpansion, slopes: Array) -> TaylorExpansion:
        """Return the expansion in which each term has the given slope."""
        change = slopes - self.counted_slopes
        hessian = expansion.hessian + np.tensordot(change, self.hessians, 1)
        return expansion._replace(gradient=expansion.gradient + change @ self.gradients, hessian=hessian)


class LocalModel(NamedTuple):
    """The objective near one point. If it is a maximum, a last coordinate holds the epigraph variable."""

    point: Array
    expansion: TaylorExpansion
    constraints: LinearConstraints
    kinks: KinkTerms | None
