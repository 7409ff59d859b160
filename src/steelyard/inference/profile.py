"""Profile intervals for smooth functions of the parameters (Bates and Watts, 1988).

The interval of a quantity g is its range over the points whose objective is within a threshold of the minimum. The
threshold is the rise that the objective's quadratic model has at g's Wald limit. Under classical least squares that is
t²·s², and under a sandwich covariance it is the scaled likelihood ratio of Kent (1982).

A point of a profile minimises the objective plus a quadratic penalty on g − target. Whatever value g then has, the
point is a constrained minimum for that value, and the penalty's slope is the Lagrange multiplier.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.design.subspaces import compute_null_space
from steelyard.expressions.ast import Node, Parameter, list_names
from steelyard.expressions.common_subexpressions import Tape
from steelyard.expressions.derivative import differentiate_tree
from steelyard.inference.profile_search import ProfileLimit, ProfilePoint, ProfileRequest, SearchStart, search_limit
from steelyard.problems.nonlinear.expansion import TaylorExpansion
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.levenberg_marquardt import run_levenberg_marquardt

_PENALTY_WEIGHT = 100  # the penalty for missing a target by a whole step, in thresholds
_MIN_PENALTY_SCALE = 0.05  # as a share of the position, since a stiffer penalty slows the descent
_MAX_DESCENT_ITERATIONS = 14
_MAX_RESTARTS = 2
_MAX_FIRST_STEP = 30  # in conditional half-widths, since a nearly singular fit has a huge Wald half-width
_TANGENT_STEP = 1e-3  # as a share of the first step
# A flat profile counts as open beyond this many first steps. Under inequalities it is followed further, to meet them.
_OPEN_DISTANCE, _CONSTRAINED_OPEN_DISTANCE = 7, 1e6
_MAX_OPEN_LOG_DISTANCE = 20


@lru_cache(maxsize=64)
def _compile_quantities(trees: tuple[Node, ...], params: tuple[str, ...]) -> Tape:
    outputs = [node for tree in trees for node in (tree, *(differentiate_tree(tree, name) for name in params))]
    return Tape(outputs, [*map(Parameter, params)])


class _Axes(NamedTuple):
    """For each search, the map from its quantity's value to its position."""

    quantity_indices: Array
    estimates: Array
    directions: Array  # −1 towards the lower limit, and 1 towards the upper
    is_logarithmic: Array

    def select(self, indices: Array | list[int]) -> _Axes:
        return _Axes._make(part[indices] for part in self)

    def to_positions(self, values: Array) -> Array:
        logarithms = np.sign(self.estimates) * np.log(values / self.estimates)
        return np.asarray(self.directions * np.where(self.is_logarithmic, logarithms, values - self.estimates))

    def differentiate(self, values: Array) -> Array:
        return np.asarray(self.directions / np.where(self.is_logarithmic, np.abs(values), 1))

    def to_values(self, positions: Array) -> Array:
        offsets = self.directions * positions
        factors = np.exp(np.sign(self.estimates) * offsets)
        return np.asarray(np.where(self.is_logarithmic, self.estimates * factors, self.estimates + offsets))


class _PenalisedSurface(ObjectiveSurface, kw_only=True):
    """The objective plus (weight·(position − target))². Here `groups` gives the index of each point's search."""

    profiler: Profiler
    axes: _Axes
    targets: Array
    weights: Array

    def compute_misses(self, points: Array, groups: Array) -> tuple[Array, Array]:
        """Return weight·(position − target) and its gradient."""
        axes, weights = self.axes.select(groups), self.weights[groups]
        outputs = self.profiler.evaluate_quantities(points)[np.arange(len(points)), axes.quantity_indices]
        values, gradients = outputs[:, 0], outputs[:, 1:]
        misses = weights * (axes.to_positions(values) - self.targets[groups])
        return misses, gradients * (weights * axes.differentiate(values))[:, None]

    def expand(self, points: Array, groups: Array | None = None, *, order: int) -> TaylorExpansion:
        assert groups is not None
        expansion, (misses, gradients) = super().expand(points, order=order), self.compute_misses(points, groups)
        return TaylorExpansion(
            expansion.total + misses**2,
            expansion.scale,
            expansion.prediction_squares,
            expansion.gradient + 2 * misses[:, None] * gradients,
            expansion.metric + 2 * gradients[:, None] * gradients[:, :, None],
        )


class Profiler:
    """The profiles of the quantities `trees` about the minimum `point` of `surface`, which is in memory.

    `information` is the expected Hessian there, and `wald_half_widths` are those of the quantities.
    """

    def __init__(
        self,
        surface: ObjectiveSurface,
        point: Array,
        information: Array,
        trees: Sequence[Node],
        wald_half_widths: Array,
    ) -> None:
        self.surface, self.point, self.trees, self.half_widths = surface, point, trees, wald_half_widths
        params, constraints = surface.curve.params, surface.constraints
        self._tape = _compile_quantities(tuple(trees), params)
        self._expansion = surface.expand(point[None], order=1)
        self.minimum = float(self._expansion.total[0])
        outputs = self.evaluate_quantities(point[None])[0]
        self.estimates, gradients = outputs[:, 0], outputs[:, 1:] / wald_half_widths[:, None]

        norms = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), 1))
        basis = compute_null_space(constraints.matrix[constraints.is_equality] / norms) / norms[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ information @ basis)
        is_identified = eigenvalues > tolerances.NULL_EIGENVALUE_TOLERANCE
        inverse_factor = basis @ eigenvectors[:, is_identified] / np.sqrt(eigenvalues[is_identified])
        components = gradients @ inverse_factor
        variances = np.vecdot(components, components)
        self.thresholds = 1 / (2 * variances)
        self._wald_steps = components @ inverse_factor.T / variances[:, None]  # to each quantity's upper Wald limit
        conditional_shares = np.linalg.norm(gradients / norms, axis=1) / np.sqrt(variances)
        self._first_steps = wald_half_widths * np.minimum(1, _MAX_FIRST_STEP * conditional_shares)

        self._lower_bounds, self._upper_bounds = surface.constraints.compute_bounds()
        self._parameter_indices = np.array([params.index(t.name) if isinstance(t, Parameter) else -1 for t in trees])
        self._is_read = np.array([[name in list_names(tree, Parameter) for name in params] for tree in trees])

    def evaluate_quantities(self, points: Array) -> Array:
        """Return points × quantities × (value, gradient)."""
        outputs = self._tape(*points.T)
        matrix = np.empty((len(outputs), len(points)))
        for row, output in zip(matrix, outputs, strict=True):
            row[:] = output
        return matrix.T.reshape(len(points), len(self.trees), -1)

    @cached_property
    def is_resolved(self) -> Array:
        """Whether each quantity's threshold and half-width are far enough above rounding for a profile to be traced."""
        total_error = self._expansion.estimate_total_error(self._expansion.estimate_prediction_error(self.point[None]))
        has_threshold = (self.thresholds * tolerances.PROFILE_ROUNDING_SHARE > total_error) & (self.thresholds < np.inf)
        value_errors = np.spacing(np.abs(self.estimates))
        return np.asarray(has_threshold & (self.half_widths * tolerances.PROFILE_ROUNDING_SHARE > value_errors))

    def compute_limits(self) -> Array:
        """Return quantities × (lower, upper), NaN unless `is_resolved`."""
        limits = np.full((len(self.trees), 2), np.nan)
        indices = np.flatnonzero(self.is_resolved)
        if len(indices) == 0:
            return limits
        axes = self._build_axes(indices)
        values = self._search_with_restarts(axes)
        # A function that reaches 0 on the log scale may go on to change sign.
        repeated = np.flatnonzero((values == 0) & (self._parameter_indices[axes.quantity_indices] < 0))
        if len(repeated):
            linear_axes = axes.select(repeated)._replace(is_logarithmic=np.zeros(len(repeated), dtype=bool))
            linear_values = self._search_with_restarts(linear_axes)
            values[repeated] = np.where(linear_values * linear_axes.directions > 0, linear_values, 0.0)
        limits[indices] = values.reshape(-1, 2)
        is_parameter = self._parameter_indices >= 0
        bounded = self._parameter_indices[is_parameter, None]
        limits[is_parameter] = limits[is_parameter].clip(self._lower_bounds[bounded], self._upper_bounds[bounded])
        return np.asarray(limits + 0.0)

    def _build_axes(self, indices: Array) -> _Axes:
        """Return two axes for each quantity. One that seems to keep its sign is searched on the log scale."""
        estimates, parameter_indices = self.estimates[indices], self._parameter_indices[indices]
        # At each probe, the linearised quantity is minus its estimate. A parameter's probe moves nothing else.
        probes = self.point - 2 * (estimates / self.half_widths[indices])[:, None] * self._wald_steps[indices]
        is_parameter = parameter_indices >= 0
        probes[is_parameter] = self.point * np.where(self._is_read[indices[is_parameter]], -1, 1)
        probe_values = self.evaluate_quantities(probes)[np.arange(len(indices)), indices, 0]
        is_undefined = np.isnan(self.surface.curve.evaluate(self.surface.batch, probes)[0]).any(axis=1)
        is_bounded = (self._lower_bounds >= 0) | (self._upper_bounds <= 0)
        keeps_sign = np.where(
            is_parameter, is_undefined | is_bounded[parameter_indices], ~(probe_values / estimates < 0)
        )
        directions = np.tile([-1.0, 1.0], len(indices))
        return _Axes(indices.repeat(2), estimates.repeat(2), directions, (keeps_sign & (estimates != 0)).repeat(2))

    def _build_starts(self, axes: _Axes) -> list[SearchStart]:
        """Start at the minimum. The previous point lies just behind it, on the tangent."""
        indices, derivatives = axes.quantity_indices, axes.differentiate(axes.estimates)
        steps = np.minimum(self._first_steps[indices] * np.abs(derivatives), np.where(axes.is_logarithmic, 1, np.inf))
        shares = _TANGENT_STEP * steps / (derivatives * self.half_widths[indices])
        previous_points = self.point - shares[:, None] * self._wald_steps[indices]
        constraints = self.surface.constraints
        # Bounds of 0 are the ends of a log scale, so they need no longer search.
        is_constrained = (constraints.bound[~constraints.is_equality] != 0).any()
        distance = _CONSTRAINED_OPEN_DISTANCE if is_constrained else _OPEN_DISTANCE
        open_positions = np.minimum(distance * steps, np.where(axes.is_logarithmic, _MAX_OPEN_LOG_DISTANCE, np.inf))
        minimum = ProfilePoint(self.point, 0.0, 0.0, 0.0)
        rows = zip(previous_points, steps.tolist(), open_positions.tolist(), axes.is_logarithmic.tolist(), strict=True)
        return [
            SearchStart(ProfilePoint(point, -_TANGENT_STEP * step, 0.0, 0.0), minimum, step, *settings)
            for point, step, *settings in rows
        ]

    def _search_with_restarts(self, axes: _Axes) -> Array:
        """Return each axis's limit. A search restarts from another's end point that is feasible and beyond it."""
        starts, thresholds = dict(enumerate(self._build_starts(axes))), self.thresholds[axes.quantity_indices]
        limits = self._run_searches(axes, starts)
        for _restart in range(_MAX_RESTARTS):
            points = np.array([limit.inner.point for limit in limits.values()])
            taus = np.sqrt(np.maximum(self.surface.compute_totals(points) - self.minimum, 0)[:, None] / thresholds)
            positions = axes.to_positions(self.evaluate_quantities(points)[:, axes.quantity_indices, 0])
            positions[~(taus <= 1) | ~np.isfinite(positions) | self.surface.is_infeasible(points)[:, None]] = 0
            restarts = {}
            for index, row in enumerate(positions.argmax(axis=0).tolist()):
                if positions[row, index] > 1.01 * limits[index].position:
                    point = ProfilePoint(points[row], positions[row, index], taus[row, index], 0.0)
                    restarts[index] = starts[index]._replace(previous=starts[index].latest, latest=point)
            if not restarts:
                break
            limits |= self._run_searches(axes, restarts)
        ordered = [limits[index] for index in starts]
        values = axes.to_values(np.array([limit.position for limit in ordered]))
        # A limit on a constraint is read from its point, since the conversion from a position rounds it.
        inner_values = self.evaluate_quantities(np.array([limit.inner.point for limit in ordered]))
        is_blocked = [limit.position == limit.inner.position for limit in ordered]
        return np.where(is_blocked, inner_values[np.arange(len(ordered)), axes.quantity_indices, 0], values)

    def _run_searches(self, axes: _Axes, starts: dict[int, SearchStart]) -> dict[int, ProfileLimit]:
        searches = {index: search_limit(start) for index, start in starts.items()}
        requests, limits = {index: next(search) for index, search in searches.items()}, {}
        while requests:
            indices = list(requests)
            solved = self._solve_requests(axes.select(indices), list(requests.values()))
            for index, point in zip(indices, solved, strict=True):
                try:
                    requests[index] = searches[index].send(point)
                except StopIteration as stop:
                    limits[index] = stop.value
                    del requests[index]
        return limits

    def _solve_requests(self, axes: _Axes, requests: list[ProfileRequest]) -> list[ProfilePoint]:
        surface, groups, thresholds = self.surface, np.arange(len(requests)), self.thresholds[axes.quantity_indices]
        targets = np.array([request.position for request in requests])
        steps = targets - [request.inner.position for request in requests]
        weights = np.sqrt(_PENALTY_WEIGHT * thresholds) / np.maximum(steps, _MIN_PENALTY_SCALE * targets)
        penalised = _PenalisedSurface(
            surface.curve,
            surface.constraints,
            surface.source,
            profiler=self,
            axes=axes,
            targets=targets,
            weights=weights,
        )
        candidates = _extrapolate_starts(axes, requests)
        flat = candidates.reshape(-1, len(self.point))
        totals = surface.compute_totals(flat) + penalised.compute_misses(flat, np.tile(groups, len(candidates)))[0] ** 2
        totals[np.isnan(totals) | surface.is_infeasible(flat)] = np.inf
        starts = candidates[totals.reshape(len(candidates), -1).argmin(axis=0), groups]
        points, expansion = run_levenberg_marquardt(
            penalised,
            starts,
            groups,
            max_iterations=_MAX_DESCENT_ITERATIONS,
            tolerance=tolerances.PROFILE_DESCENT_TOLERANCE / (1 + self._expansion.scale[0] / thresholds.min()),
            variable_projection=~self._is_read[axes.quantity_indices],
            is_fixed=self._lower_bounds == self._upper_bounds,
        )
        misses = penalised.compute_misses(points, groups)[0]
        taus = np.sqrt(np.maximum(expansion.total - misses**2 - self.minimum, 0) / thresholds)
        slopes = -misses * weights / (thresholds * taus)
        constraints = surface.constraints
        is_on_constraint = (constraints.find_active(points) & ~constraints.is_equality).any(axis=1)
        columns = targets + misses / weights, taus, slopes, is_on_constraint
        return list(map(ProfilePoint, points, *(column.tolist() for column in columns), strict=True))


def _extrapolate_starts(axes: _Axes, requests: list[ProfileRequest]) -> Array:
    """Return three starts for each request: the inner point, and a linear and a power-law extrapolation."""
    inner, previous, latest = np.array([[part.point for part in request[1:]] for request in requests]).swapaxes(0, 1)
    positions = np.array([(one.previous.position, one.latest.position, one.position) for one in requests]).T
    linear_ratios = np.divide(*np.diff(positions, axis=0)[::-1])[:, None]
    log_ratios = np.divide(*np.diff(np.log(np.abs(axes.to_values(positions))), axis=0)[::-1])[:, None]
    linear = latest + linear_ratios * (latest - previous)
    # A coordinate follows the power law only if it kept its sign.
    power_law = np.where(latest / previous > 0, latest * (latest / previous) ** log_ratios, latest)
    return np.array([inner, linear, power_law])
