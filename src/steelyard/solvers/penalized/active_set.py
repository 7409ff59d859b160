"""Minimise a convex quadratic plus a regulariser, by an active-set method that changes many coordinates at once.

It is feature-sign search (Lee, Battle, Raina and Ng 2007) with the block steps of Keskar, Nocedal, Öztoprak and Wächter
(2016). Constraints on several coordinates enter by the method of multipliers (Hestenes 1969).
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from steelyard.data.table import Array
from steelyard.problems.penalized.regularizer import Regularizer, compute_steepest_slopes
from steelyard.solvers.penalized.hessians import DirectHessian, Hessian, HessianRoot, ImplicitHessian
from steelyard.solvers.penalized.submatrix_inverse import FaceSolver
from steelyard.solvers.penalized.woodbury import WoodburyHessian
from steelyard.tolerances import ACTIVE_SET_RIDGE, EPS
lazy from steelyard.solvers.penalized import active_set_kernels, cholesky_kernels

_MAX_ITERATIONS, _MAX_MULTIPLIER_UPDATES, _MAX_HALVINGS = 300, 60, 30
_MIN_ENTERING, _MAX_RETRIES, _MAX_PRIMAL_DUAL_ITERATIONS = 20, 3, 12
# The weight of a squared violation, relative to the Hessian's diagonal. Conjugate gradients slow down as it grows.
_DIRECT_VIOLATION_WEIGHT, _ITERATIVE_VIOLATION_WEIGHT, _MAX_VIOLATION_WEIGHT = 1e3, 1e1, 1e9
# The residual at which an iterative solve stops, relative to its right side: it is cubed while the face stays.
_COARSE_RESIDUAL = 0.15
# Quasi-Newton steps end when the residual exceeds SLACK·RATEᵏ times that of k steps earlier.
_QUASI_NEWTON_RATE, _QUASI_NEWTON_SLACK = 0.9, 4
_MIN_ENTERING_SHARE = 1e-3  # of the largest scaled slope, above which a slope enters even within its tolerance
_MAX_INVERSE_ERROR = 1e-2  # the share of the residual that a direct solve may leave
_MAX_CHEAP_FACTOR_COST = 150  # the operations of a Cholesky factorisation, over the square of its size
_INITIAL_DAMPING, _DAMPING_RATIO, _SETTLED_DAMPING_RATIO = 0.03, 4, 1024


class QuadraticMinimum(NamedTuple):
    point: Array
    gradient: Array  # of the quadratic model of the loss
    multipliers: Array | None


class _StepDomain(NamedTuple):
    """The non-smooth terms, for a step from the model's origin. A small step then keeps all its digits."""

    l1: Array
    kink: Array
    lower: Array
    upper: Array


def minimise_quadratic(
    hessian: Hessian,
    gradient: Array,
    origin: Array,
    regularizer: Regularizer,
    tolerances: Array,
    multipliers: Array | None = None,
) -> QuadraticMinimum:
    """Minimise the model with this `gradient` at `origin` plus `regularizer`, until its slopes are in `tolerances`."""
    hessian.set_ridge(2 * regularizer.l2)
    domain = _StepDomain(regularizer.l1, -origin, regularizer.lower - origin, regularizer.upper - origin)
    smooth_gradient = regularizer.add_gradient(gradient, origin)
    if regularizer.constraints is None:
        step, final_gradient = _run_active_set(hessian, smooth_gradient, domain, np.zeros(len(origin)), tolerances)
        change = final_gradient - smooth_gradient
    else:
        step, multipliers = _run_multiplier_method(
            hessian, smooth_gradient, domain, regularizer, tolerances, multipliers
        )
        change = hessian.multiply(step)
    point = np.where(step == domain.lower, regularizer.lower, origin + step)
    point = np.where(step == domain.upper, regularizer.upper, point)
    return QuadraticMinimum(point, gradient + change - hessian.ridge * step, multipliers)


def _run_active_set(
    hessian: Hessian, gradient: Array, domain: _StepDomain, step: Array, tolerances: Array
) -> tuple[Array, Array]:
    """Start from `step`, where the smooth part has `gradient`. Return the optimal step and the gradient there."""
    if isinstance(hessian, DirectHessian) and hessian.use_jit:
        step, gradient = step.copy(), gradient.copy()
        if _run_compiled_active_set(hessian, gradient, domain, step, tolerances):
            return step, gradient
    if isinstance(hessian, WoodburyHessian):
        step, gradient = _run_primal_dual(hessian, gradient, domain, step, tolerances) or (step, gradient)
    l1, kink, lower, upper = domain
    has_kink, was_free, damping = l1 > 0, np.zeros(0, bool), _INITIAL_DAMPING
    retry_count, relative_residual, previous_residual = 0, _COARSE_RESIDUAL, np.inf
    has_pairs = isinstance(hessian, ImplicitHessian) and hessian.pairs.maxlen
    quasi_newton_limit = np.inf if has_pairs and has_kink.any() else 0.0
    for _iteration in range(_MAX_ITERATIONS):
        slopes = compute_steepest_slopes(gradient, l1, step, lower, upper, kink)
        is_violated = np.abs(slopes) > tolerances
        if not is_violated.any():
            break
        is_interior = (step > lower) & (step < upper) & ~(has_kink & (step == kink))
        scaled_slopes = np.abs(slopes) / np.sqrt(hessian.diagonal)
        residual = float(scaled_slopes.max())
        if isinstance(hessian, ImplicitHessian):  # A coordinate that entered later would undo the others' progress.
            is_violated |= scaled_slopes > _MIN_ENTERING_SHARE * residual
        entering = np.flatnonzero(is_violated & ~is_interior)
        if not len(entering) and np.array_equal(is_interior, was_free):
            is_inexact = isinstance(hessian, DirectHessian) and residual > _MAX_INVERSE_ERROR * previous_residual
            if is_inexact and retry_count < _MAX_RETRIES and hessian.discard_inverse():  # type: ignore[attr-defined]
                retry_count += 1
            elif residual > previous_residual / 2:
                break  # only rounding is left
        previous_residual = residual
        if isinstance(hessian, DirectHessian):
            interior_count = int(np.count_nonzero(is_interior))
            spare_rank = hessian.max_rank + int(np.count_nonzero(hessian.ridge)) - interior_count
            if len(entering) > (limit := max(1, min(max(_MIN_ENTERING, interior_count // 16), spare_rank))):
                entering = entering[np.argsort(-scaled_slopes[entering])[:limit]]
        is_free = is_interior.copy()
        is_free[entering] = True
        # Each free coordinate stays on one side of its kink, where the objective is quadratic.
        is_above = (step > kink) | ((step == kink) & (slopes < 0))
        low = np.where(has_kink & is_above, np.maximum(lower, kink), lower)
        high = np.where(has_kink & ~is_above, np.minimum(upper, kink), upper)
        face = _Face(hessian, slopes * is_free, step, low, high)
        if isinstance(hessian, DirectHessian):
            indices = np.flatnonzero(is_free)
            solve = hessian.prepare_solver(indices, is_interior[indices], -slopes[indices])
            move = face.fix_all_crossings(solve, indices) or face.fix_first_crossings(solve, indices)
            if move is None and hessian.discard_inverse() and (retry_count := retry_count + 1) <= _MAX_RETRIES:
                previous_residual = np.inf
                continue
        elif residual < quasi_newton_limit and (move := face.search_quasi_newton(is_free)):
            quasi_newton_limit = min(quasi_newton_limit * _QUASI_NEWTON_RATE, residual * _QUASI_NEWTON_SLACK)
            previous_residual = np.inf
        else:
            quasi_newton_limit = 0.0
            is_same_face = np.array_equal(is_free, was_free)
            if not len(was_free) and not len(entering):  # as in the later steps of Newton's method
                is_same_face, damping = True, damping / _SETTLED_DAMPING_RATIO
            relative_residual = max(relative_residual**3, damping) if is_same_face else _COARSE_RESIDUAL
            move, halving_count = face.search_projection(is_free, tolerances, relative_residual, damping)
            # A face with more coordinates than its rank has flat directions, along which only damping limits a step.
            ratio = _SETTLED_DAMPING_RATIO if is_same_face else _DAMPING_RATIO
            damping = min(1.0, damping * 2.0 ** (halving_count + 1)) if halving_count else damping / ratio
            if damping > ACTIVE_SET_RIDGE:
                previous_residual = np.inf
        was_free = is_free
        if move is None or np.array_equal(move[0], step):
            break
        step, gradient = move[0], gradient + move[1]
    return step, gradient


def _run_primal_dual(
    hessian: WoodburyHessian, gradient: Array, domain: _StepDomain, step: Array, tolerances: Array
) -> tuple[Array, Array] | None:
    """The primal-dual active-set method (Hintermüller, Ito and Kunisch 2002). Return None if it does not settle.

    It needs a third of the solves of projected steps, but its iterates need not be feasible or descend.
    """
    l1, kink, lower, upper = domain
    curvatures, previous_signs = np.where(hessian.ridge > 0, hessian.ridge, hessian.diagonal), np.zeros(0)
    for _iteration in range(_MAX_PRIMAL_DUAL_ITERATIONS):
        # The next face is that of each coordinate's own minimum, if the predictions stayed as they are.
        offsets = curvatures * (step - kink) - gradient
        target = np.clip(kink + (offsets - np.clip(offsets, -l1, l1)) / curvatures, lower, upper)
        is_free = (lower < target) & (target < upper) & ((l1 == 0) | (target != kink))
        signs = is_free * np.where((l1 > 0) & (target < kink), -1, 1)
        change = np.where(is_free, 0.0, target - step)
        if change.any():
            step, gradient = np.where(is_free, step, target), gradient + hessian.multiply(change)
        elif np.array_equal(signs, previous_signs):
            return (step, gradient) if ((lower <= step) & (step <= upper)).all() else None
        direction, product = hessian.solve(is_free, -(gradient + l1 * signs) * is_free, tolerances, 0.0)
        step, gradient, previous_signs = step + direction, gradient + product, signs
    return None


def _run_compiled_active_set(
    hessian: DirectHessian, gradient: Array, domain: _StepDomain, step: Array, tolerances: Array
) -> bool:
    """Improve `step` and `gradient` in place. Return whether the slopes are within their `tolerances`."""
    state, matrix = hessian.factorization, hessian.matrix
    values, slots, weights = (
        matrix[:3] if isinstance(matrix, HessianRoot) else (matrix, np.arange(len(step)), np.zeros(0))
    )
    max_rank = hessian.max_rank + int(np.count_nonzero(hessian.ridge))
    allows_mismatch = len(weights) + state.member_count / 3 > _MAX_CHEAP_FACTOR_COST
    factor_ridge = state.choose_ridge(hessian.ridge, allows_mismatch)
    while True:
        excess = factor_ridge - hessian.ridge
        source = cholesky_kernels.MatrixSource(values, slots, weights, hessian.ridge, hessian.diagonal + excess, excess)
        status, state.member_count = active_set_kernels.run_active_set(
            source, state.factor, state.members, state.member_count, max_rank, domain[:], tolerances, step, gradient
        )
        state.member_ridges = factor_ridge[state.members[: state.member_count]]
        if status == active_set_kernels.FACTOR_FULL:
            capacity = len(state.members)
            state.reserve_capacity(max(capacity + capacity // 16 + 1, min(max(2 * capacity, 128), max_rank + 1)))
        elif status == active_set_kernels.STALLED and excess.any():
            factor_ridge, state.member_count = hessian.ridge, 0
        else:
            return status == active_set_kernels.CONVERGED


class _Face(NamedTuple):
    """A box on which the objective is quadratic. Each search returns a better point and the change of the gradient."""

    hessian: Hessian
    slopes: Array
    start: Array
    low: Array
    high: Array

    def _accept_descent(self, target: Array, direction: Array, product: Array) -> tuple[Array, Array] | None:
        return (target, product) if direction @ (self.slopes + product / 2) < 0 else None

    def _accept_step(self, indices: Array, step: Array) -> tuple[Array, Array] | None:
        """A step to the edge of the box lands exactly on it."""
        direction = np.zeros(len(self.start))
        direction[indices] = step
        target = np.where(direction <= self.low - self.start, self.low, self.start + direction)
        target = np.where(direction >= self.high - self.start, self.high, target)
        return self._accept_descent(target, direction, self.hessian.multiply(direction))

    def fix_all_crossings(self, solve: FaceSolver, indices: Array) -> tuple[Array, Array] | None:
        """Fix every coordinate that would leave the box on its edge, and solve again. This need not descend."""
        low, high = (self.low - self.start)[indices], (self.high - self.start)[indices]
        is_fixed, step = np.zeros(len(indices), bool), np.zeros(len(indices))
        while True:
            target = solve(is_fixed, step)
            step = np.minimum(np.maximum(target, low), high)
            if not (is_crossing := (target < low) | (target > high)).any():
                return self._accept_step(indices, step)
            is_fixed |= is_crossing

    def fix_first_crossings(self, solve: FaceSolver, indices: Array) -> tuple[Array, Array] | None:
        """Move to the first edge, fix it, and solve again (Lawson and Hanson 1974). Every such move descends."""
        low, high = (self.low - self.start)[indices], (self.high - self.start)[indices]
        is_fixed, step, length = np.zeros(len(indices), bool), np.zeros(len(indices)), 0.0
        while length < 1:
            direction = solve(is_fixed, step) - step
            edges = np.where(direction > 0, high, low)
            lengths = np.where(direction != 0, (edges - step) / direction, np.inf)
            length = float(lengths.min(initial=1.0))
            is_fixed |= lengths <= length
            step = np.where(lengths <= length, edges, np.clip(step + length * direction, low, high))
        return self._accept_step(indices, step)

    def search_quasi_newton(self, is_free: Array) -> tuple[Array, Array] | None:
        """Search along a projected L-BFGS step (Andrew and Gao 2007), which takes one product even if it is clipped."""
        assert isinstance(self.hessian, ImplicitHessian)
        point, step = self._project_step(self.hessian.build_preconditioner(is_free, 0.0)(-self.slopes))
        if not (slope := step @ self.slopes) < 0:
            return None
        product = self.hessian.record_product(step)
        length = -slope / (step @ product)
        target = self.start + length * step
        is_on_edge = (step != 0) & ((point == self.low) | (point == self.high))
        if is_on_edge.any() or not ((self.low <= target) & (target <= self.high)).all():
            length = 1.0 if length > 0.5 else length  # the whole step descends, and lands exactly on its edges
        return self._accept_descent(point if length == 1 else target, length * step, length * product)

    def _project_step(self, direction: Array) -> tuple[Array, Array]:
        """Return the end of a step, clipped to the box without a change of the mean predictions, and that step."""
        assert isinstance(self.hessian, ImplicitHessian)
        target = self.start + direction
        point = np.clip(target, self.low, self.high)
        point = np.clip(point + self.hessian.offset_means(point - target), self.low, self.high)
        return point, np.where(point == target, direction, point - self.start)

    def search_projection(
        self, is_free: Array, tolerances: Array, relative_residual: float, damping: float
    ) -> tuple[tuple[Array, Array] | None, int]:
        """Backtrack along the projection onto the box of a damped, inexact Newton step. Also count the halvings."""
        assert isinstance(self.hessian, ImplicitHessian)
        scales = np.sqrt(self.hessian.diagonal)
        limits = np.maximum(tolerances / 2, relative_residual * np.abs(self.slopes / scales).max() * scales)
        direction, product = self.hessian.solve(is_free, -self.slopes, limits, damping)
        for halving in range(_MAX_HALVINGS):
            point, step = self._project_step(direction)
            if not halving and np.array_equal(step, direction):
                return (point, product), 0
            # Few coordinates are clipped, and a product skips the sparse columns of the others.
            if move := self._accept_descent(point, step, product + self.hessian.multiply(step - direction)):
                return move, halving
            direction, product = direction / 2, product / 2
        return None, _MAX_HALVINGS


def _run_multiplier_method(
    hessian: Hessian,
    gradient: Array,
    domain: _StepDomain,
    regularizer: Regularizer,
    tolerances: Array,
    multipliers: Array | None,
) -> tuple[Array, Array]:
    """Give each constraint a bounded variable t for the change of its slack, and enforce matrix·step + t = 0."""
    assert regularizer.constraints is not None
    matrix, bound, is_equality = regularizer.constraints
    origin, size, count = -domain.kink, len(gradient), len(bound)
    slack, magnitudes = bound - matrix @ origin, abs(matrix)
    zeros, slack_upper = np.zeros(count), np.where(is_equality, -slack, np.inf)
    domain = _StepDomain(*map(np.append, domain, (zeros, zeros, -slack, slack_upper), strict=True))
    step = np.append(np.zeros(size), np.clip(0, -slack, slack_upper))
    multipliers = zeros if multipliers is None else multipliers
    rows = sparse.hstack([matrix, sparse.eye_array(count)], "csr")
    # A coordinate with no curvature of its own must not make the weight of its row vanish.
    curvatures = np.where(hessian.diagonal > np.finfo(float).tiny ** 0.5, hessian.diagonal, np.inf)
    curvatures[regularizer.lower == regularizer.upper] = np.inf
    row_scales = matrix.power(2) @ (1 / curvatures)
    row_scales[row_scales == 0] = 1
    row_tolerances = np.minimum.reduceat(tolerances[matrix.indices] / np.abs(matrix.data), matrix.indptr[:-1])
    tolerances = np.append(tolerances, row_tolerances / 2)

    weight = _DIRECT_VIOLATION_WEIGHT if isinstance(hessian, DirectHessian) else _ITERATIVE_VIOLATION_WEIGHT
    augmented, previous_norm = None, np.inf
    for _update in range(_MAX_MULTIPLIER_UPDATES):
        weights = weight / row_scales
        augmented = augmented or hessian.augment(sparse.diags_array(np.sqrt(weights)) @ rows)
        current_gradient = np.append(gradient + hessian.multiply(step[:size]), zeros)
        current_gradient += (multipliers + weights * (rows @ step)) @ rows
        step = _run_active_set(augmented, current_gradient, domain, step, tolerances / 4)[0]
        violations = rows @ step
        multipliers = multipliers + weights * violations
        norm = np.sqrt(violations**2 @ (1 / row_scales))
        resolution = EPS * (magnitudes @ (np.abs(origin) + np.abs(step[:size])) + np.abs(bound))
        if (np.abs(violations) <= np.maximum(4 * resolution, row_tolerances / weights)).all():
            break
        if norm > previous_norm / 4:
            if weight >= _MAX_VIOLATION_WEIGHT:
                break
            weight, augmented = weight * 10, None
        previous_norm = norm
    is_active = is_equality | ((step[size:] == -slack) & (multipliers > 0))
    return step[:size], multipliers * is_active
