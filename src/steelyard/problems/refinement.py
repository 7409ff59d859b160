"""Restate a problem in coordinates in which float64 can solve it: iterative refinement (Wilkinson 1963).

Preconditioning makes the design well conditioned. Moving the origin to an approximate optimum then replaces each
outcome by its residual, evaluated in higher precision, so that rounding errors are relative to the residuals.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from steelyard.design.coordinates import Coordinates, ExactVector, combine_trees, combine_vectors
from steelyard.design.feasible_point import compute_exact_slack
from steelyard.design.orthogonalization import MAX_CACHED_VALUES
from steelyard.design.preconditioning import precondition
from steelyard.design.terms import Design
from steelyard.expressions.ast import ONE, ZERO, list_columns, make_call, make_sum
from steelyard.expressions.precise import make_precise
from steelyard.objective.losses.base import Loss, SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import PREDICTION_ROUNDING, RESIDUAL_RESOLUTION

_MAX_NULL_IMBALANCE_BITS = 6


def build_with_exact_inputs(
    original: LinearProblem, preconditioned: LinearProblem, error_margin: float = 1.0
) -> LinearProblem | None:
    """Return `preconditioned` with the inputs' rounding as data, or None if that cannot matter.

    Constraints can force so long a step along a rounded null column that its rounding changes the predictions.
    Rounding that could relax a constraint is never taken as data.
    """
    coordinates, names = preconditioned.coordinates, frozenset(list_columns(*original.design.columns)[0])
    has_rounding = any(coordinates.null_errors.values()) and not names <= coordinates.exact_names
    if has_rounding and original.model_constraints and not coordinates.can_relax_constraints:
        return build_preconditioned(original, error_margin, names)
    return None


def uses_rounding_as_regressor(preconditioned: LinearProblem, params: ExactVector) -> bool:
    """Whether `params` go far along rounded null columns, although the constraints would allow half that step.

    Such an optimum of the problem with rounding as data would change with the units, so it is never claimed.
    """
    coordinates, rows = preconditioned.coordinates, preconditioned.constraints
    point = coordinates.point_to_working(params)
    min_error = PREDICTION_ROUNDING * preconditioned.outcome_norm
    long_steps = [
        index
        for index in preconditioned.null_columns
        if coordinates.null_errors[index % coordinates.width] * abs(float(point[index])) > min_error
    ]

    def can_halve(indices: list[int]) -> bool:
        changes = (sum(row.coefficients.get(index, 0) * point[index] for index in indices) / 2 for row in rows)
        return all(
            change == 0 if row.is_equality else change >= min(-compute_exact_slack(row, point), Fraction(0))
            for row, change in zip(rows, changes, strict=True)
        )

    return bool(long_steps) and (can_halve(long_steps) or any(can_halve([index]) for index in long_steps))


def build_preconditioned(
    original: LinearProblem, error_margin: float = 1.0, exact_names: frozenset[str] = frozenset()
) -> LinearProblem | None:
    """`error_margin` multiplies the errors of the null columns, which certificates charge."""
    if (
        result := precondition(
            original.records, original.design, original.moments, original.model_constraints, exact_names
        )
    ) is None:
        return None
    coordinates, design = result
    null_errors = {column: error_margin * error for column, error in coordinates.null_errors.items()}
    coordinates = replace(coordinates, null_errors=null_errors)
    problem = _restate(original, design, original.loss, coordinates)
    if not problem.is_well_conditioned:
        return None
    rescaled = _balance_null_columns(problem)
    return problem if rescaled is coordinates else _restate(original, design, original.loss, rescaled)


def _balance_null_columns(problem: LinearProblem) -> Coordinates:
    """Scale up each null direction that the constraints barely register, or a solver would never move along it."""
    coordinates, limits = problem.coordinates, problem.float_constraints
    live_norms = np.linalg.norm(limits.matrix @ problem.jacobian[:, problem.identifiable], axis=1)
    for column, error in problem.coordinates.null_errors.items():
        coefficients = np.abs(limits.matrix[:, column :: coordinates.width]).max(axis=1)
        if not (both := (coefficients > 0) & (live_norms > 0)).any():
            continue
        exponent = round(np.mean(np.log2(live_norms[both]) - np.log2(coefficients[both])))
        if exponent > _MAX_NULL_IMBALANCE_BITS:
            vector = {index: value * 2**exponent for index, value in coordinates.basis[column].items()}
            basis, errors = (
                {**coordinates.basis, column: vector},
                {**coordinates.null_errors, column: error * 2.0**exponent},
            )
            coordinates = replace(coordinates, basis=basis, null_errors=errors)
    return coordinates


def build_recentered(original: LinearProblem, preconditioned: LinearProblem, params: ExactVector) -> LinearProblem:
    """Return `preconditioned` with its origin at the model's parameters `params`. It must have one output."""
    coordinates, loss = preconditioned.coordinates, original.loss
    origin = coordinates.direction_to_working(params)
    identifiable = {index: value for index, value in enumerate(origin) if index not in coordinates.null_errors}
    coefficients = combine_vectors(identifiable, coordinates.get_column)
    prediction = make_sum([original.design.offset, combine_trees(original.design.columns, coefficients)])
    resolution = RESIDUAL_RESOLUTION * preconditioned.outcome_norm / preconditioned.total_weight**0.5
    is_cached = original.records.table.row_count <= MAX_CACHED_VALUES
    if loss.link is None:
        residual = make_call("+", original.outcome, make_call("neg", prediction))
        design = Design(preconditioned.design.columns, target=make_precise(residual, resolution, cached=is_cached))
    else:
        if isinstance(loss, SmoothLoss) and (relative := loss.get_relative_loss()) is not None:
            positive = make_call("where", make_call(">", original.outcome, ZERO), original.outcome, ONE)
            loss, prediction = relative, make_call("+", prediction, make_call("neg", make_call("log", positive)))
        design = Design(preconditioned.design.columns, make_precise(prediction, resolution, cached=is_cached))
    problem = _restate(original, design, loss, replace(coordinates, origin=origin))
    problem.resolution, problem.without_origin = resolution, preconditioned
    problem.outcome_norm = preconditioned.outcome_norm
    return problem


def _restate(original: LinearProblem, design: Design, loss: Loss, coordinates: Coordinates) -> LinearProblem:
    return LinearProblem(
        original.records,
        design,
        original.outcome,
        original.get_outcomes,
        loss,
        original.model_constraints,
        original.output_count,
        coordinates,
    )
