"""Fits in rational arithmetic. The floating-point solution serves only as a starting point."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from steelyard.data.table import Array
from steelyard.design.coordinates import ExactVector, find_simplest_fraction, to_exact
from steelyard.errors import InputError
from steelyard.estimation.centered_form import build_centered_form
from steelyard.estimation.exact_problem import BinaryProblem, ExactProblem, to_rational_array
from steelyard.estimation.family import get_family
from steelyard.estimation.feasibility import prove_infeasibility
from steelyard.estimation.solution import Solution
from steelyard.estimation.verify_exact import compute_binary_bound
from steelyard.execution.dataset import Dataset
from steelyard.expressions.rational import check_rational_size, make_irrational_error, to_fraction
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import Loss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.refinement import build_recentered
from steelyard.results.fit import Certificate, ExactFit, PreciseCertificate
from steelyard.solvers.rational import minimise_violation
from steelyard.tolerances import EXACT_START_RADIUS

_MAX_BINARY_OPERATIONS = 50_000_000  # rows × parameters², which takes a few seconds


def check_loss_is_rational(loss: Loss) -> None:
    if not loss.is_rational:
        raise make_irrational_error(_("{loss} loss", loss=loss.name))


def solve_exactly(specification: FitSpecification, dataset: Dataset, approximate: Solution) -> Solution:
    """Solve a fit in exact mode. The ranges and standard errors remain those of `approximate`."""
    if (conflict := prove_infeasibility(specification)) is not None:
        return conflict
    problem = ExactProblem(specification, dataset)
    start = minimise_violation(problem.constraints, choose_start(approximate, problem.param_count))[0]
    # If there are many optima, the start is the canonical one.
    optimum = get_family(specification).solve_exact(problem, start, prefer_start=approximate.unique is False)
    if optimum is None:
        raise InputError(_("The solver did not converge in rational arithmetic. Fit without exact=True."))
    check_rational_size(max(value.height_bits() for value in optimum.point))
    exact = ExactFit(
        params=dict(zip(specification.model.params, map(to_fraction, optimum.point), strict=True)),
        value=problem.compute_value(optimum.total),
        multipliers=[*map(to_fraction, optimum.multipliers)],
        square=optimum.completed_square,
        corner=optimum.vertex,
        tilt=optimum.perturbation,
    )
    solution = replace(
        approximate,
        status="optimal",
        point=optimum.point.astype(np.float64),
        total=float(optimum.total),
        lower_bound=float(optimum.total),
        multipliers=problem.scale_multipliers(optimum.multipliers, optimum.total),
        exact=exact,
        notes=[],
    )
    if optimum.is_proved_unique:
        solution = replace(solution, unique=True, ranges=None, null_directions=None, dependent_indices=())
    if "precise_params" in approximate.extra_fields:
        centered = build_centered_form(specification.model, dataset, exact.params)
        solution.extra_fields = {"precise_params": exact.params, "centered": centered}
    return solution


def choose_start(approximate: Solution, param_count: int) -> Array:
    if "precise_params" in approximate.extra_fields:
        return to_rational_array(approximate.extra_fields["precise_params"].values())
    point = np.zeros(param_count) if approximate.point is None else approximate.point
    radius = Fraction(EXACT_START_RADIUS)
    return to_rational_array(find_simplest_fraction(value, radius * abs(value)) for value in to_exact(point))


def solve_binary_problem(
    specification: FitSpecification, original: LinearProblem, preconditioned: LinearProblem, start: ExactVector | None
) -> tuple[LinearProblem, Solution] | None:
    """Solve a default fit exactly. Return the problem with its origin at the optimum, and the solution there."""
    if original.row_count * original.size**2 > _MAX_BINARY_OPERATIONS:
        return None
    problem = BinaryProblem(specification, original.records, preconditioned.coordinates)
    feasible_start = minimise_violation(problem.constraints, None if start is None else to_rational_array(start))[0]
    try:
        optimum = get_family(specification).solve_exact(problem, feasible_start)
    except InputError:  # the fractions exceeded their size limit
        return None
    if optimum is None:
        return None
    params = [*map(to_fraction, optimum.point)]
    precise = PreciseCertificate(
        point=optimum.vertex, tilt=optimum.perturbation, multipliers=[*map(to_fraction, optimum.multipliers)]
    )
    recentered = build_recentered(original, preconditioned, params)
    bound = compute_binary_bound(specification, original, recentered, params, precise)
    if not bound.is_optimal or not recentered.is_well_conditioned:
        return None
    multipliers = problem.scale_multipliers(optimum.multipliers, optimum.total)
    certificate = Certificate(multipliers=multipliers.tolist(), precise=precise)
    solution = Solution("optimal", np.zeros(original.size), bound.total, bound.lower, multipliers, certificate)
    solution.null_directions = recentered.model_jacobian[:, ~recentered.identifiable]
    if recentered.null_columns:
        solution.unique = None if specification.constraint_rows else False  # constraints may block the null directions
    elif optimum.is_proved_unique:
        solution.unique = True
    return recentered, solution
