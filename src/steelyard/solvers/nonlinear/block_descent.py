"""Minimise a sum over groups with shared parameters, by nested optimisation (Ruhe and Wedin, 1980).

The shared parameters take Newton steps on the Schur complement. After each, every group refits its own parameters
with its own damping, so that an ill-conditioned group does not slow the others.
"""

from collections.abc import Callable

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.data.threads import map_on_threads
from steelyard.problems.nonlinear.blocks import BlockProblem
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.solvers.nonlinear.group_search import descend_groups
from steelyard.solvers.nonlinear.multistart import select_best_starts

# From a chunk and its groups' points to further starts, as groups × starts × parameters.
type StartGenerator = Callable[[ObjectiveSurface, Array], Array]

_MAX_ITERATIONS, _MAX_BACKTRACKS, _MAX_RESTARTS = 60, 8, 4
_DESCENT_COUNT = 3


def search_blocks(problem: BlockProblem, points: Array, generate_starts: StartGenerator | None) -> tuple[Array, float]:
    """Alternate a multistart in each group with the joint descent. Return the final points and their total."""
    points, totals = refit_groups(problem, points, generate_starts)
    for _restart in range(_MAX_RESTARTS):
        points, totals = _descend_jointly(problem, points, totals)
        if generate_starts is None:
            break
        new_points, new_totals = refit_groups(problem, points, generate_starts)
        is_improved = new_totals < totals - tolerances.COARSE_TIE_TOLERANCE * totals.mean()
        if not is_improved.any():
            break
        points, totals = np.where(is_improved[:, None], new_points, points), np.minimum(totals, new_totals)
    return points, float(totals.sum())


def refit_groups(
    problem: BlockProblem, points: Array, generate_starts: StartGenerator | None = None
) -> tuple[Array, Array]:
    """Minimise each group's term with the shared parameters fixed. Return the points and each group's total."""
    is_fixed = problem.is_shared | (problem.lower == problem.upper)
    points, totals = np.clip(points, problem.lower, problem.upper), np.zeros(len(points))

    @np.errstate(all="ignore")
    def refit_chunk(chunk: tuple[Array, ObjectiveSurface]) -> None:
        codes, surface = chunk
        starts = points[codes, None]
        if generate_starts is None:
            best_points, totals[codes] = descend_groups(
                surface,
                starts,
                tolerance=tolerances.BATCHED_NEWTON_TOLERANCE,
                order=2,
                variable_projection=False,
                is_fixed=is_fixed,
            )
        else:
            draws = np.where(is_fixed, starts, generate_starts(surface, points[codes]))
            starts = np.concatenate(
                [starts, select_best_starts(surface, draws, _DESCENT_COUNT, is_free=~is_fixed)], axis=1
            )
            best_points, totals[codes] = descend_groups(surface, starts, is_fixed=is_fixed)
        points[codes] = np.where(is_fixed, starts[:, 0], np.clip(best_points, problem.lower, problem.upper))

    list(map_on_threads(refit_chunk, problem.chunks))
    return points, totals


def _descend_jointly(problem: BlockProblem, points: Array, totals: Array) -> tuple[Array, Array]:
    points, totals = refit_groups(problem, points)
    for _iteration in range(_MAX_ITERATIONS):
        expansion = problem.expand(points, order=2)
        if not expansion.is_finite.all():
            break
        is_free = problem.find_free(points, expansion)
        factor = problem.factorize(expansion.hessian, expansion, is_free)
        if not factor.min_shared_eigenvalue > tolerances.NULL_EIGENVALUE_TOLERANCE:
            factor = problem.factorize(expansion.metric, expansion, is_free)
        slopes = np.vecmat(expansion.gradient, factor.shared).sum(axis=0)
        steps, gain = -factor.shared @ slopes, slopes @ slopes / 2
        prediction_errors = expansion.estimate_prediction_error(points)
        if gain <= (tolerances.BATCHED_NEWTON_TOLERANCE * expansion.scale + prediction_errors**2).sum():
            break
        # A group whose parameters would more than double is outside the range of the linear prediction.
        is_distant = (np.abs(steps) > np.abs(points))[:, ~problem.is_shared].any(axis=1, keepdims=True)
        steps = np.where(is_distant & ~problem.is_shared, 0.0, steps)
        total_error = expansion.estimate_total_error(prediction_errors).sum()
        for backtrack in range(_MAX_BACKTRACKS):
            trial_points, trial_totals = refit_groups(problem, points + steps / 4**backtrack)
            if trial_totals.sum() <= totals.sum() + total_error:
                break
        else:
            break
        points, totals = trial_points, trial_totals
        if gain <= total_error:
            break
    return points, totals
