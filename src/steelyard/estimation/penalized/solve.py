"""Solve a penalised problem at a sequence of strengths, and check each solution."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.penalized import find_feasible_neighbor, is_unique
from steelyard.data.table import Array
from steelyard.data.threads import start_on_thread
from steelyard.estimation.penalized.setup import PenalizedSetup
from steelyard.estimation.solution import Solution
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer, SparseConstraints
from steelyard.results.fit import Certificate, PreciseCertificate, Uncertainty
from steelyard.solvers.penalized.proximal_newton import Iterate, evaluate_point
from steelyard.solvers.penalized.smoothing import (
    estimate_residual_size,
    minimise_coarsely,
    propose_vertices,
    smooth_problem,
)
from steelyard.solvers.penalized.working_set import BatchMinima, WorkingSetSolver, minimise_one
from steelyard.tolerances import PENALIZED_GAP_MARGIN
lazy from steelyard.estimation.feasibility import prove_infeasibility

_MAX_POLISHED_CELLS = 1_000_000  # A single fit to fewer values iterates until only rounding is left.
_FIRST_WIDTH, _WARM_WIDTH = 1 / 4, 1 / 64  # of the smoothing at the first strength and after, relative to a residual
_TALL_BATCH_SIZE, _WIDE_BATCH_SIZE = 21, 9  # strengths that share their passes
_MAX_UNBATCHED_CELLS = 50_000  # A pass over these costs less than a further iteration.
_MAX_BATCH_CELLS = 1 << 21


class Optimum(NamedTuple):
    """A checked point, of which only the non-zero coordinates are kept."""

    strength: float
    indices: Array
    values: Array
    bound: Bound
    loss_total: float
    certificate: Certificate

    def get_point(self, size: int) -> Array:
        point = np.zeros(size)
        point[self.indices] = self.values
        return point


def build_start(setup: PenalizedSetup, regularizer: Regularizer) -> Array:
    point = np.zeros(len(regularizer.l1))
    point[-1] = setup.initial_intercept
    return np.asarray(np.clip(point, regularizer.lower, regularizer.upper))


def smooth_if_needed(problem: PenalizedProblem, point: Array) -> PenalizedProblem:
    """Return a differentiable problem, which for a piecewise-linear loss is a close approximation."""
    if not problem.loss.is_piecewise_linear:
        return problem
    return smooth_problem(problem, _WARM_WIDTH * estimate_residual_size(problem, point))


def _choose_batch_size(problem: PenalizedProblem, regularizer: Regularizer) -> int:
    if regularizer.constraints is not None or problem.has_linear_tails:
        return 1
    if problem.products is not None:
        return _MAX_BATCH_CELLS // len(regularizer.l1)
    if problem.is_sparse or problem.cell_count <= _MAX_UNBATCHED_CELLS:
        return 1
    size = _WIDE_BATCH_SIZE if problem.width > problem.row_count else _TALL_BATCH_SIZE
    return max(1, min(size // problem.output_count, _MAX_BATCH_CELLS // len(regularizer.l1)))


def map_minima[Output](
    function: Callable[[float, Regularizer, Iterate], Output],
    setup: PenalizedSetup,
    problem: PenalizedProblem,
    strengths: Sequence[float],
    start: Array,
    accuracy: float,
) -> Iterator[Output]:
    """Map over the minima of a smooth problem at decreasing strengths, each started from the last."""

    @np.errstate(all="ignore")
    def map_batch(batch: Sequence[float], regularizers: list[Regularizer], minima: BatchMinima) -> list[Output]:
        earlier = minima.check_earlier() if minima.check_earlier else []
        return list(map(function, batch, regularizers, earlier + minima.checked, strict=True))

    regularizer = setup.build_regularizer(strengths[0])
    iterate = evaluate_point(problem, np.clip(start, regularizer.lower, regularizer.upper))
    solver, batch_size = WorkingSetSolver(problem, accuracy), _choose_batch_size(problem, regularizer)
    del regularizer  # which has vectors of one number per column
    get_deferred: Callable[[], list[Output]] = list
    first_size = batch_size + (batch_size > 1)  # A lasso path starts at the null model, which costs nothing.
    batches = [strengths[:first_size], *batched(strengths[first_size:], batch_size, strict=False)]
    for batch in batches:
        regularizers = list(map(setup.build_regularizer, batch))
        minima = solver.minimise_all(regularizers, iterate)
        iterate = deepcopy(minima.checked[-1])  # Its arrays are views, which would keep the whole batch in memory.
        yield from get_deferred()
        if minima.check_earlier and batch is not batches[-1]:  # The last check can use every core.
            get_deferred = start_on_thread(partial(map_batch, batch, regularizers, minima))
        else:
            get_deferred = list
            yield from map_batch(batch, regularizers, minima)
        del minima  # before the next batch is solved
    yield from get_deferred()


def solve_strengths(setup: PenalizedSetup, strengths: Sequence[float], start: Array | None = None) -> list[Optimum]:
    """Return the checked minimum at each of the decreasing `strengths`."""
    problem = setup.problem
    optima: list[Optimum] = []
    null_point = build_start(setup, setup.build_regularizer(strengths[0]))
    start = null_point if start is None else start
    if problem.loss.is_piecewise_linear:
        null_size = estimate_residual_size(problem, null_point)
        if start is null_point:
            start = minimise_coarsely(problem, setup.build_regularizer(strengths[0]), start, null_size)
        for strength in strengths:
            # The start may interpolate the records, and then its residuals are only rounding.
            size = max(estimate_residual_size(problem, start), _WARM_WIDTH * null_size)
            width = size * (_WARM_WIDTH if optima else _FIRST_WIDTH)
            optima.append(_solve_vertex(setup, strength, start, width))
            start = optima[-1].get_point(len(start))
        return optima
    accuracy = 0.0 if len(strengths) == 1 and problem.cell_count <= _MAX_POLISHED_CELLS else 1.0
    return list(map_minima(partial(_prove_minimum, setup, accuracy), setup, problem, strengths, start, accuracy))


def _prove_minimum(
    setup: PenalizedSetup, accuracy: float, strength: float, regularizer: Regularizer, iterate: Iterate
) -> Optimum:
    """Check a minimum. If that fails, refine it on the records until only rounding is left."""
    problem = setup.problem
    optimum = _check_iterate(setup, problem, strength, regularizer, iterate)
    if not optimum.bound.is_optimal and (accuracy or problem.products is not None):
        records = setup.record_problem
        iterate = minimise_one(records, regularizer, iterate.point, iterate.multipliers)
        optimum = _check_iterate(setup, records, strength, regularizer, iterate)
    return optimum


def _restore_feasibility(setup: PenalizedSetup, point: Array) -> Array:
    """Return `point`, or else its nearest neighbour if it misses a constraint by more than rounding."""
    rows = setup.constraint_rows
    if not rows or not np.isfinite(point).all():
        return point
    if SparseConstraints.from_rows(rows, len(point)).compute_relative_slack(point).min() >= -0.5:
        return point
    neighbor, point = find_feasible_neighbor(rows, point, setup.problem.norms) or {}, point.copy()
    point[list(neighbor)] = list(map(float, neighbor.values()))
    return point


def build_optimum(strength: float, point: Array, check: tuple[Bound, float], certificate: Certificate) -> Optimum:
    indices, (bound, loss_total) = np.flatnonzero(point != 0), check
    if bound.is_optimal:
        bound = bound._replace(gap=bound.gap + (bound.lower - bound.compute_claimed_lower(PENALIZED_GAP_MARGIN)))
    return Optimum(strength, indices, point[indices], bound, loss_total, certificate)


_EMPTY_CERTIFICATE = Certificate()


def _check_iterate(
    setup: PenalizedSetup, problem: PenalizedProblem, strength: float, regularizer: Regularizer, iterate: Iterate
) -> Optimum:
    if (point := _restore_feasibility(setup, iterate.point)) is not iterate.point:
        iterate = evaluate_point(problem, point, iterate.multipliers)
    multipliers = setup.collect_multipliers(regularizer, point, iterate.evaluation.gradient, iterate.multipliers)
    certificate = Certificate(multipliers=multipliers) if multipliers else _EMPTY_CERTIFICATE
    check = setup.compute_bound(problem, regularizer, point, certificate, iterate.evaluation)
    return build_optimum(strength, point, check, certificate)


def _solve_vertex(setup: PenalizedSetup, strength: float, start: Array, width: float) -> Optimum:
    """Return the first proposal that is proved, or else the best."""
    regularizer, optima = setup.build_regularizer(strength), []
    start = np.clip(start, regularizer.lower, regularizer.upper)
    for proposal in propose_vertices(setup.problem, regularizer, start, width):
        point, duals = _restore_feasibility(setup, proposal.point), proposal.duals
        multipliers = setup.collect_multipliers(
            proposal.dual_regularizer, duals.point, duals.evaluation.gradient, duals.multipliers
        )
        tilt, precise_tilt = setup.convert_to_params(np.nan_to_num(duals.point), is_direction=True)
        precise = None if precise_tilt is None else PreciseCertificate(tilt=precise_tilt)
        certificate = Certificate(multipliers=multipliers, tilt=tilt.tolist(), tie=proposal.tie, precise=precise)
        check = setup.compute_bound(setup.problem, regularizer, point, certificate)
        optima.append(build_optimum(strength, point, check, certificate))
        bound = optima[-1].bound
        # Later proposals are nearly the same point, with the same rounding error. Each width has two.
        if bound.is_optimal or (len(optima) > 1 and bound.error > bound.tolerance):
            break
    return min(optima, key=lambda optimum: (not optimum.bound.is_optimal, optimum.bound.gap))


def build_solution(specification: FitSpecification, setup: PenalizedSetup, optimum: Optimum) -> Solution:
    """Convert an optimum to the model's parameters."""
    bound, certificate = optimum.bound, optimum.certificate
    note = _("A penalised estimate is biased, so it has no standard errors. Use risk for its error on new records.")
    solution = Solution("unproved", compute_uncertainty=lambda _dataset: Uncertainty(method=None, note=note))
    if not bound.is_optimal:
        solution.notes.append(
            _(
                "This happens where unpenalised columns are nearly dependent or separate the outcomes, or where the "
                "penalty is too weak for floating point. Penalise more terms, or raise the strength."
            )
        )
        if not (bound.is_attained and math.isfinite(bound.total)):
            return (setup.constraint_rows and prove_infeasibility(specification)) or solution
    solution.status = "optimal" if bound.is_optimal else "unproved"
    point = optimum.get_point(len(setup.is_parameter))
    solution.point, precise_params = setup.convert_to_params(point)
    solution.null_directions = setup.list_null_directions()
    solution.total, solution.lower_bound, solution.loss_total = bound.total, bound.lower, optimum.loss_total
    solution.certificate, solution.multipliers = certificate, np.array(certificate.multipliers)
    solution.dependent_indices = setup.list_dependent_indices()
    if precise_params is not None:
        solution.extra_fields["precise_params"] = dict(zip(specification.model.params, precise_params, strict=True))
        solution.extra_fields["centered"] = setup.build_centered_form(point, specification.model.is_formula)
    return solution


def build_checked_solution(specification: FitSpecification, setup: PenalizedSetup, optimum: Optimum) -> Solution:
    """As `build_solution`, but also test for uniqueness, which may read the records."""
    solution = build_solution(specification, setup, optimum)
    if solution.status == "optimal" and setup.is_additive and setup.is_movable[setup.layout.coordinates].all():
        point = optimum.get_point(len(setup.is_parameter))
        regularizer = setup.build_regularizer(optimum.strength)
        solution.unique = (not setup.constraint_rows and is_unique(setup.problem, regularizer, point)) or None
    return solution
