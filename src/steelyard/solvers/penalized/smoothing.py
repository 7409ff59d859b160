"""Minimise a penalised piecewise-linear loss by finite smoothing (Madsen and Nielsen 1993).

Once the records inside the smoothed kinks stop changing, the minimiser is linear in their width, or nearly so under a
ridge. Extrapolation to a width of 0 then gives the optimum, and the derivative in the width gives the ties' duals.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer, move_within_face
from steelyard.problems.penalized.rows import SmoothedDerivatives, isolate_ties
from steelyard.problems.penalized.screening import Screen
from steelyard.solvers.penalized.proximal_newton import Iterate, evaluate_point, run_proximal_newton
from steelyard.solvers.penalized.working_set import WorkingSetSolver, minimise_one
from steelyard.tolerances import SMOOTHING_AGREEMENT, SMOOTHING_TIE

_WIDTH_RATIO = 8
_MAX_WIDTH_COUNT = 17  # down to the rounding of a residual
_MAX_DUAL_ITERATIONS = 16
_COARSE_ACCURACY = 1e9  # which leaves slopes of a fifth of a lasso penalty
_MIN_KEPT_ROWS, _KEPT_ROWS_PER_PARAMETER = 1_000, 8
_MAX_BAND_RATIO = 0.5  # of a new screen to the last
_MIN_DUAL_SCORE = 0.8  # of a gradient, relative to its penalty, below which small changes of the duals keep it there
_DISTANT_RESIDUAL = 1e6  # in widths
_NEGLIGIBLE_WIDTH = 1e-150  # below any residual that the first pass accepts


class VertexProposal(NamedTuple):
    point: Array
    tie: float  # the largest residual that counts as zero
    duals: Iterate  # its point is the tilt, whose predictions are the ties' duals
    dual_regularizer: Regularizer


def smooth_problem(problem: PenalizedProblem, width: float) -> PenalizedProblem:
    return replace(problem, derivatives=SmoothedDerivatives(width))


def remove_smoothing(problem: PenalizedProblem) -> PenalizedProblem:
    """Return a problem whose totals are those of the loss itself."""
    return smooth_problem(problem, _NEGLIGIBLE_WIDTH) if problem.loss.is_piecewise_linear else problem


def estimate_residual_size(problem: PenalizedProblem, point: Array) -> float:
    """Return the power mean of order 1/2 of the residuals, which resists heavy tails, or a stand-in if that is 0."""
    total = problem.batches.map_reduce(
        lambda rows: rows.sum_weighted(np.sqrt(np.abs(rows.actual - rows.predict_sparse(point)[0])))
    )
    size = float(total / problem.total_weight) ** 2
    return size or problem.measure_terms(point) / math.sqrt(problem.total_weight) or 1.0


def minimise_coarsely(problem: PenalizedProblem, regularizer: Regularizer, start: Array, width: float) -> Array:
    smoothed = smooth_problem(problem, width)
    solver = WorkingSetSolver(smoothed, _COARSE_ACCURACY)
    return solver.minimise_all([regularizer], evaluate_point(smoothed, start)).checked[0].point


class _Stage(NamedTuple):
    """The minimiser at one width."""

    problem: PenalizedProblem  # perhaps screened
    iterate: Iterate
    width: float
    limit: Array  # its extrapolation to a width of 0


def _iter_stages(problem: PenalizedProblem, regularizer: Regularizer, start: Array, width: float) -> Iterator[_Stage]:
    """Yield the minimiser for each of decreasing widths. Once they are narrow, only records near their kinks count."""
    previous: Iterate | None = None
    reduced, screen, size = problem, None, estimate_residual_size(problem, start)
    for _width in range(_MAX_WIDTH_COUNT):
        multipliers = None if previous is None else previous.multipliers
        iterate = minimise_one(smooth_problem(reduced, width), regularizer, start, multipliers)
        while screen and (screen := screen.add_point(iterate.point, width)).count_kept(problem) > reduced.row_count:
            reduced = screen.reduce_problem(problem, size)
            iterate = minimise_one(smooth_problem(reduced, width), regularizer, iterate.point, iterate.multipliers)
        change = 0 * start if previous is None else (iterate.point - previous.point) / (_WIDTH_RATIO - 1)
        yield _Stage(reduced, iterate, width, move_within_face(regularizer, iterate.point, change, SMOOTHING_TIE))
        start = move_within_face(regularizer, iterate.point, change * (1 - 1 / _WIDTH_RATIO))
        # The records within the last kink are kept, so their duals keep the reduced problem bounded.
        min_count = _MIN_KEPT_ROWS + _KEPT_ROWS_PER_PARAMETER * np.count_nonzero(start)
        band = max(width, size * min_count / problem.row_count)
        if band < _MAX_BAND_RATIO * (screen.bands[0] if screen else size):
            screen = Screen(iterate.point[None], np.array([band]))
            reduced = screen.reduce_problem(problem, size)
        previous, width = iterate, width / _WIDTH_RATIO


def propose_vertices(
    problem: PenalizedProblem, regularizer: Regularizer, start: Array, width: float
) -> Iterator[VertexProposal]:
    """Yield candidate optima, each time that two extrapolations in a row have about the same value."""
    previous_value = np.inf
    for index, stage in enumerate(_iter_stages(problem, regularizer, start, width)):
        value = evaluate_point(remove_smoothing(stage.problem), stage.limit).evaluation.total
        value += regularizer.evaluate(stage.limit)
        if abs(value - previous_value) <= SMOOTHING_AGREEMENT * value or index == _MAX_WIDTH_COUNT - 1:
            # Where there are many optima, records can stay at the edge of the smoothed kink, and need the wider tie.
            for tie in (SMOOTHING_TIE * stage.width, _WIDTH_RATIO * stage.width):
                yield _find_duals(stage, regularizer, tie)
        previous_value = value


def _find_duals(stage: _Stage, regularizer: Regularizer, tie: float) -> VertexProposal:
    """Solve the smoothed problem again in units of the width about `point`, where no residual has a rounding error."""
    (problem, smoothed, width, point), constraints = stage, regularizer.constraints
    # In these units the records that are not ties are all distant, and only their gradient counts.
    problem = Screen(point[None], np.array([tie])).reduce_problem(problem, _DISTANT_RESIDUAL)
    problem = replace(problem, omitted=problem.omitted and problem.omitted._replace(total=0.0))
    batches = problem.batches.transform(lambda rows: isolate_ties(rows, rows.actual - rows.predict(point)[0], tie))
    tangent = replace(smooth_problem(problem, 1.0), batches=batches, target_norm=0.0, target_error=0.0)
    if constraints is not None:  # an inactive constraint keeps its slack, which is huge in these units
        slack = (constraints.bound - constraints.matrix @ point) / width
        is_active = (
            np.abs(slack)
            <= SMOOTHING_TIE * (abs(constraints.matrix) @ (1 / np.maximum(problem.norms, 1e-100))) * problem.norms[-1]
        )
        constraints = constraints._replace(bound=np.where(is_active | constraints.is_equality, 0.0, slack))
    dual_regularizer = Regularizer(
        np.where(point == 0, regularizer.l1, 0.0),
        regularizer.l2 * width,
        np.where(point == regularizer.lower, 0.0, -np.inf),
        np.where(point == regularizer.upper, 0.0, np.inf),
        constraints,
        regularizer.l1 * np.sign(point) + 2 * regularizer.l2 * point,
    )
    tilt = np.clip((smoothed.point - point) / width, dual_regularizer.lower, dual_regularizer.upper)
    is_needed = (point != 0) | (np.abs(smoothed.evaluation.gradient) >= _MIN_DUAL_SCORE * regularizer.l1)
    is_needed[[] if constraints is None else constraints.matrix.indices] = True
    columns = np.flatnonzero(is_needed[:-1])
    restricted, coordinates = tangent.take_columns(columns), tangent.get_coordinates(columns)
    duals = evaluate_point(restricted, tilt[coordinates], smoothed.multipliers)
    duals = run_proximal_newton(restricted, dual_regularizer.take(coordinates), duals, 0.0, _MAX_DUAL_ITERATIONS)
    tilt = np.bincount(coordinates, duals.point)
    return VertexProposal(point, tie, evaluate_point(tangent, tilt, duals.multipliers), dual_regularizer)
