"""Profiles across the whole box of a global search, found by descent from the leaves of its partition."""

import numpy as np

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.estimation.nonlinear.global_search import build_separable_problem
from steelyard.estimation.nonlinear.search_region import restore_partition
from steelyard.models.specification import rebuild_specification
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.results.fit import Fit
from steelyard.solvers.nonlinear.multistart import descend_from, screen_starts
from steelyard.tolerances import SCREENING_DESCENT_TOLERANCE

_GRID_SIZE = 60
_LOG_SCALE_RATIO = 30
_MAX_STARTS = 100


def needs_log_scale(low: float, high: float) -> bool:
    return bool(high > _LOG_SCALE_RATIO * low > 0)


@np.errstate(all="ignore")
def trace_global_profiles(fit: Fit) -> dict[str, tuple[Array, Array]]:
    """Return a grid and the profiled objective for each nonlinear parameter that is not fixed."""
    bound_objective, dataset = fit._get_source()
    specification, dataset = rebuild_specification(fit, bound_objective), dataset.require_unchanged()
    problem, counts = build_separable_problem(specification, dataset), dataset.counts
    partition = restore_partition(fit, problem, specification.constraint_rows)
    if partition is None or fit.params is None:
        return {}
    root, leaves = partition
    selectors = np.eye(len(fit.params))[~problem.curve.is_linear]

    def minimise_total(axis: int, value: float) -> float:
        low, high = root.low[0].copy(), root.high[0].copy()
        low[axis] = high[axis] = value
        box = LinearConstraints(np.vstack([selectors, -selectors]), np.append(high, -low), np.zeros(2 * len(low), bool))
        surface = ObjectiveSurface(problem.curve, problem.constraints.concatenate(box), problem.batch)
        # The leaves are smallest, and so most numerous, where the objective is low.
        crossed = np.flatnonzero((leaves.low[:, axis] <= value) & (value <= leaves.high[:, axis]))
        centers = np.mean(leaves.select(crossed[:: len(crossed) // _MAX_STARTS + 1]), axis=0)
        points, totals = screen_starts(surface, problem.join_parameters(centers, 0.0))
        return float(descend_from(surface, points[[totals.argmin()]], 15, SCREENING_DESCENT_TOLERANCE)[1][0])

    profiles = {}
    for axis, (name, low, high) in enumerate(zip(problem.nonlinear_names, root.low[0], root.high[0], strict=True)):
        if low < high:
            grid = (np.geomspace if needs_log_scale(low, high) else np.linspace)(low, high, _GRID_SIZE)
            grid = np.unique(np.clip([*grid, fit.params[name]], low, high))
            values = [bound_objective.objective.compute_value(minimise_total(axis, value), counts) for value in grid]
            profiles[name] = grid, np.array(values)
    return profiles
