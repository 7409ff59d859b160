"""The simplex method for a sum of piecewise-linear terms (Barrodale and Roberts 1973), in floats or in fractions.

Each pivot releases one basic term, and follows that edge past every kink at which the sum still decreases. In floats
the edge is chosen by steepest-edge pricing (Goldfarb and Reid 1977). Constraints enter as exact penalty terms.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array

from steelyard.data.table import Array
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms
from steelyard.tolerances import (
    FLAT_EDGE_SLOPE,
    KINK_SLOPE_ROUNDING,
    MAX_DUAL_CANCELLATION,
    MIN_PIVOT,
    TARGET_ROUNDING,
)
lazy from steelyard.problems.exact import from_flint_matrix, to_flint_matrix
lazy from steelyard.solvers.crash_basis import find_crash_basis

_MIN_REFACTORISATION_INTERVAL = 64  # pivots
_REFINEMENT_STEPS = 2
_MAX_CRASH_CELLS = 1 << 19  # For a larger matrix, a pivot's time is in its product with the edge.
_MAX_SPARSE_DENSITY = 0.1
_PARTIAL_SORT_SIZES = (64, 1024)  # most line searches stop within the first few kinks
_MAX_PERTURBATION_ROUNDS = 6
_FLOAT_PERTURBATION_REDUCTION, _EXACT_PERTURBATION_REDUCTION = 10**3, 10**30


class BasicSolution(NamedTuple):
    point: Array
    basis: Array  # for each coordinate, the index of the basic term that determines it, or -1 if it is free
    duals: Array  # one per term
    inverse: Array  # of the basis matrix

    def solve_basis(self, target: Array, free_values: Array | None = None) -> Array:
        """Return the point at which the basic rows equal `target`. Free coordinates take `free_values`, or zero."""
        if free_values is None:
            free_values = self.point * 0
        return np.asarray(self.inverse @ np.where(self.basis >= 0, target[self.basis], free_values))


class _Simplex:
    """The state between pivots. `x * 0` gives a zero of the right type, float or fraction."""

    inverse: Array
    residuals: Array
    signs: Array  # of the residuals; 0 for basic terms
    duals: Array  # the slope of each non-basic term; 0 for basic terms until the optimum is reached
    score: Array  # duals·matrix
    is_score_stale: bool  # whether `score` has accumulated rounding errors from updates
    is_inverse_stale = True  # likewise, or not yet computed

    def __init__(self, terms: PiecewiseLinearTerms, linear: Array, start: Array, flat_slope: float) -> None:
        self.terms, self.linear, self.point, self.flat_slope = terms, linear, start, flat_slope
        self.is_exact = terms.matrix.dtype == object
        self.slope_jumps = terms.upper_slope - terms.lower_slope
        self.basis = np.full(len(start), -1)
        if self.is_exact:
            self.matrix, self.row_norms = terms.matrix, np.zeros(len(terms.target))
        else:
            self.matrix = np.asfortranarray(terms.matrix)
            self.row_norms = np.sqrt(np.einsum("ij,ij->i", self.matrix, self.matrix))
        self.operator: Any = self.matrix  # for the product with each edge
        is_large = not self.is_exact and self.matrix.size > _MAX_CRASH_CELLS
        if is_large and np.count_nonzero(is_nonzero := self.matrix.T != 0) < _MAX_SPARSE_DENSITY * self.matrix.size:
            indices = np.divmod(np.flatnonzero(is_nonzero), len(self.matrix))[::-1]
            self.operator = csc_array((self.matrix[indices], indices), self.matrix.shape)

    def refactorise(self, target: Array) -> None:
        """Recompute the inverse, the point and the residuals from the basis, discarding accumulated rounding errors."""
        has_term = self.basis >= 0
        basis_matrix = np.eye(len(self.basis), dtype=int) + self.linear[0] * 0
        basis_matrix[has_term] = self.matrix[self.basis[has_term]]
        right_side = np.where(has_term, target[self.basis], self.point)
        if self.is_inverse_stale:
            self.inverse, self.is_inverse_stale = _invert_matrix(basis_matrix), False
        self.point = self.inverse @ right_side
        for _step in range(0 if self.is_exact else _REFINEMENT_STEPS):
            self.point = self.point + self.inverse @ (right_side - basis_matrix @ self.point)
        self.residuals = target - self.matrix @ self.point

    def minimise(self, target: Array) -> bool:
        """Pivot to the optimum for `target`. Return False if the problem is unbounded or the pivots run out."""
        zero = self.linear[0] * 0
        self.refactorise(target)
        self.signs = np.where(self.residuals > 0, 1, -1)
        self.signs[self.basis[self.basis >= 0]] = 0
        self.duals = np.where(
            self.signs > 0, self.terms.upper_slope, np.where(self.signs < 0, self.terms.lower_slope, zero)
        )
        self._recompute_score()
        # Index -1 selects the appended zero, which is the only feasible dual of a free coordinate.
        upper_slopes, lower_slopes = np.append(self.terms.upper_slope, zero), np.append(self.terms.lower_slope, zero)
        # At a minimax optimum all non-basic duals are zero, so the linear part must count in the gradient's scale.
        linear_norm = 0 if self.is_exact else np.linalg.norm(self.linear)
        refactorisation_interval = max(_MIN_REFACTORISATION_INTERVAL, len(self.basis) // 8)
        for pivot_count in range(1, 100 * len(self.basis) + 1000):
            basic_duals = (self.linear - self.score) @ self.inverse
            upper_violations = basic_duals - upper_slopes[self.basis]
            violations = np.maximum(upper_violations, lower_slopes[self.basis] - basic_duals)
            if self.is_exact:
                descent_rates, gradient_scale = violations, 0.0
            else:
                descent_rates = violations / np.sqrt(np.einsum("ij,ij->j", self.inverse, self.inverse))
                gradient_scale = float(np.abs(self.duals) @ self.row_norms + linear_norm)
            leaving = int(descent_rates.argmax())
            if descent_rates[leaving] <= (0 if self.is_exact else self.flat_slope * gradient_scale):
                if self.is_score_stale:
                    self._recompute_score()
                    continue
                has_term = self.basis >= 0
                self.duals[self.basis[has_term]] = basic_duals[has_term]
                return True
            if not self._pivot(leaving, 1 if upper_violations[leaving] > 0 else -1, violations[leaving]):
                if self.is_exact or descent_rates[leaving] > MIN_PIVOT * gradient_scale:
                    return False
                # The edge is flat, as when a sample lacks a rare category, so its slope measures the rounding error.
                self.flat_slope = 2 * descent_rates[leaving] / gradient_scale
            if pivot_count % refactorisation_interval == 0 and not self.is_exact:
                self.refactorise(target)
        return False

    def complete_basis(self, is_required: Array) -> None:
        """Move each required coordinate that is still free along its flat edge, to the first kink."""
        for coordinate in np.flatnonzero(is_required & (self.basis < 0)):
            if not self._pivot(int(coordinate), 1, 0.0):
                self._pivot(int(coordinate), -1, 0.0)

    def _recompute_score(self) -> None:
        self.score, self.is_score_stale = self.duals @ self.matrix, False

    def _search_edge(self, edge: Array, rates: Array, descent_rate: Any) -> tuple[Array, Any] | None:
        """Return the terms whose kinks are reached until the slope turns non-negative, in order, and the distance."""
        approach_rates = rates * self.signs
        min_rates = 0 if self.is_exact else MIN_PIVOT * math.sqrt(edge @ edge) * self.row_norms
        candidates = (approach_rates > min_rates).nonzero()[0]
        distances = self.residuals[candidates] / rates[candidates]
        required_increase = descent_rate if self.is_exact else descent_rate * (1 - KINK_SLOPE_ROUNDING)
        for size in (*_PARTIAL_SORT_SIZES, len(candidates)):
            nearest = distances.argpartition(size)[:size] if size < len(candidates) else np.arange(len(candidates))
            nearest = nearest[distances[nearest].argsort()]
            indices = candidates[nearest]
            slope_increases = (approach_rates[indices] * self.slope_jumps[indices]).cumsum()
            last = int(slope_increases.searchsorted(required_increase))
            if last < len(nearest):
                return indices[: last + 1], max(distances[nearest[last]], descent_rate * 0)
        return None

    def _pivot(self, leaving: int, sign: int, descent_rate: Any) -> bool:
        """Release basis position `leaving` so that its residual takes `sign`. Return False if no kink ends the edge."""
        edge = self.inverse[:, leaving] * -sign
        rates = self.operator @ edge
        search_result = self._search_edge(edge, rates, descent_rate)
        if search_result is None:
            return False
        changed, distance = search_result
        self.point = self.point + edge * distance
        self.residuals = self.residuals - rates * distance

        # The leaving term takes `sign`, the terms that were passed change sign, and the last one enters the basis.
        entering, leaving_term = changed[-1], self.basis[leaving]
        if leaving_term >= 0:
            changed = np.concatenate([[leaving_term], changed])
        signs = -self.signs[changed]
        if leaving_term >= 0:
            signs[0] = sign
        signs[-1] = 0
        duals = np.where(signs > 0, self.terms.upper_slope[changed], self.terms.lower_slope[changed])
        duals[-1] = descent_rate * 0
        dual_changes = duals - self.duals[changed]
        self.signs[changed], self.duals[changed], self.basis[leaving] = signs, duals, entering
        # Removing a penalty's large dual from the score by subtraction would cancel its digits.
        if self.is_exact or np.abs(dual_changes).max() <= MAX_DUAL_CANCELLATION * np.abs(self.duals).max():
            self.score = self.score + dual_changes @ self.matrix[changed]
            self.is_score_stale = not self.is_exact
        else:
            self._recompute_score()

        pivot_row = self.matrix[entering] @ self.inverse
        pivot_column = self.inverse[:, leaving] / pivot_row[leaving]
        self.inverse -= pivot_column[:, None] * pivot_row
        self.inverse[:, leaving], self.is_inverse_stale = pivot_column, not self.is_exact
        return True


def _invert_matrix(matrix: Array) -> Array:
    return from_flint_matrix(to_flint_matrix(matrix).inv()) if matrix.dtype == object else np.linalg.inv(matrix)


def run_simplex(
    terms: PiecewiseLinearTerms,
    linear: Array,
    start: Array,
    perturbations: Array,
    compute_zero_tolerance: Callable[[Array], float] | None = None,
    requires_basic_term: Array | None = None,
    flat_slope: float = FLAT_EDGE_SLOPE,
    use_jit: bool = False,
) -> BasicSolution | None:
    """Minimise the sum of the terms plus linear·point. Return None if that is unbounded, or on numerical failure.

    To avoid stalling at degenerate vertices, it solves with `perturbations` added to the targets and then removes
    them. If that changes the sign of a residual, it repeats with smaller ones.

    In floats, `compute_zero_tolerance` gives the largest residual that counts as zero at a point, and an edge is flat
    if its relative slope is at most `flat_slope`. Coordinates in the mask `requires_basic_term` are not left free,
    even where the objective is flat.
    """
    simplex = _Simplex(terms, linear, start, flat_slope)
    reduction = _EXACT_PERTURBATION_REDUCTION if simplex.is_exact else _FLOAT_PERTURBATION_REDUCTION
    target, origin = terms.target, start * 0
    if use_jit and terms.matrix.size <= _MAX_CRASH_CELLS:
        residuals = target + perturbations - simplex.matrix @ start
        simplex.basis = find_crash_basis(terms._replace(matrix=simplex.matrix), linear, residuals, simplex.row_norms)
    try:
        for _round in range(_MAX_PERTURBATION_ROUNDS):
            if not simplex.minimise(target + perturbations):
                return None
            if requires_basic_term is not None and (requires_basic_term & (simplex.basis < 0)).any():
                simplex.complete_basis(requires_basic_term)
                simplex.minimise(target + perturbations)
            simplex.refactorise(target)
            # Move the origin to the vertex, so that smaller perturbations are not lost in the targets' rounding.
            origin, target = origin + simplex.point, simplex.residuals
            simplex.point = start * 0
            if compute_zero_tolerance is not None:
                tolerances = compute_zero_tolerance(origin) + TARGET_ROUNDING * np.abs(terms.target)
                target = np.where(np.abs(target) <= tolerances, 0.0, target)
            if not (target * simplex.signs < 0).any():
                break
            perturbations = perturbations / reduction
    except np.linalg.LinAlgError:
        return None
    return BasicSolution(origin, simplex.basis, simplex.duals, simplex.inverse)
