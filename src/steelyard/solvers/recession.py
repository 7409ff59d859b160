"""Recession directions, along which some records' losses decrease indefinitely and none increases.

Separated classes are the usual case (Albert and Anderson 1984). The directions are found by linear programming
(Konis 2007), with the records' constraints generated as they are violated.
"""

from functools import partial

import numpy as np

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.rows import DesignBlock
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import compute_relative_margins, get_margin_tolerance, reshape_by_output
from steelyard.solvers.linear_program import LinearProgram, SolverError

_BASE_ROUND_LIMIT = 200  # plus one round per coordinate


def find_recession_direction(problem: LinearProblem, constraints: LinearConstraints) -> Array | None:
    """Return a unit direction in θ that improves every record that any recession direction improves, or None.

    The direction is in the recession cone of `constraints`.
    """
    # A coordinate that changes no prediction is useful only to satisfy constraints.
    program = LinearProgram(np.where(problem.identifiable, 1.0, np.inf if constraints.count else 0.0))
    program.add_constraints(constraints._replace(bound=constraints.bound * 0))
    direction, improved_count = np.zeros(problem.size), 0
    try:
        while (addition := _find_additional_direction(problem, program, direction)) is not None:
            candidate = direction + addition
            candidate = candidate / np.linalg.norm(candidate * problem.identifiable)
            candidate_count = _count_improved_records(problem, candidate)
            if candidate_count <= improved_count:
                break
            direction, improved_count = candidate, candidate_count
    except SolverError:
        pass  # the direction so far is still a recession direction
    return direction if improved_count else None


def _compute_gain_coefficients(loss: SmoothLoss, actual: Array, output_count: int) -> Array:
    """Return the coefficients of the gains, which are linear in the change of η, by output."""
    if output_count == 1:
        unit_changes = np.ones((1, len(actual)))
    else:
        unit_changes = np.eye(output_count)[:, :, None] * np.ones(len(actual))
    return np.array([loss.compute_margins(actual, change) for change in unit_changes])


def _count_improved_records(problem: LinearProblem, direction: Array) -> int:
    loss, shaped_direction, min_gain = (
        problem.loss,
        reshape_by_output(problem, direction),
        get_margin_tolerance(problem),
    )
    assert isinstance(loss, SmoothLoss)
    return problem.map_reduce(
        lambda rows: int((compute_relative_margins(loss, rows, shaped_direction) > min_gain).sum())
    )


def _find_additional_direction(problem: LinearProblem, program: LinearProgram, known_direction: Array) -> Array | None:
    """Maximise the total gain of the records that `known_direction` does not improve. Adds cuts to `program`."""
    loss, output_count, dimension, min_gain = (
        problem.loss,
        problem.output_count,
        problem.size,
        get_margin_tolerance(problem),
    )
    assert isinstance(loss, SmoothLoss)
    shaped_known_direction = reshape_by_output(problem, known_direction)
    cuts_per_block = 4 * dimension + 20

    def sum_gain_gradients(rows: DesignBlock) -> Array:
        is_unimproved = compute_relative_margins(loss, rows, shaped_known_direction) <= min_gain
        coefficients = (_compute_gain_coefficients(loss, rows.actual, output_count) * is_unimproved).sum(axis=1)
        return rows.design.rmatvec(rows.apply_weights(coefficients)).ravel()

    def collect_cuts(rows: DesignBlock, trial_direction: Array) -> list[tuple[Array, Array]]:
        """Return the most negative gains, and the constraint row of each. Equal records count once."""
        trial_gains = compute_relative_margins(loss, rows, trial_direction)
        violated_indices = np.flatnonzero(trial_gains < -min_gain / 2)
        violations, first_indices = np.unique(trial_gains.ravel()[violated_indices], return_index=True)
        classes, records = np.divmod(violated_indices[first_indices[:cuts_per_block]], len(rows))
        coefficients = _compute_gain_coefficients(loss, rows.actual[records], output_count)
        coefficients = coefficients[:, classes, np.arange(len(records))]
        matrix = -np.einsum("ai,ij->iaj", coefficients, rows.design.to_dense(records)).reshape(-1, dimension)
        return [(violations[:cuts_per_block], matrix)]

    objective, previous_point = problem.map_reduce(sum_gain_gradients), None
    for _round in range(_BASE_ROUND_LIMIT + dimension):
        point = program.maximise(objective)
        # The feasible region is a cone, so a non-zero optimum lies on the boundary of the unit box.
        if point is None or not np.abs(point * problem.identifiable).max() > 0.5:
            return None
        if previous_point is not None and (point == previous_point).all():
            return None  # the violations are below the program's tolerance
        previous_point = point
        direction = point / np.linalg.norm(point * problem.identifiable)
        cuts = problem.map_reduce(partial(collect_cuts, trial_direction=reshape_by_output(problem, direction)))
        violations, matrix = map(np.concatenate, zip(*cuts, strict=True))
        if not len(violations):
            return np.asarray(direction)
        matrix = matrix[np.unique(violations, return_index=True)[1][: 4 * cuts_per_block]]
        program.add_constraints(LinearConstraints(matrix, np.zeros(len(matrix)), np.zeros(len(matrix), dtype=bool)))
    return None
