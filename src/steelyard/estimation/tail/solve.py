"""Fit under `cvar` or `worst_group`. The lower bound is the proved minimum of the mean under a reweighting."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.tail import close_gap, scale_lower_bound
from steelyard.data.table import Array
from steelyard.design.coordinates import ExactVector, to_exact, to_floats
from steelyard.design.feasible_point import find_feasible_point
from steelyard.errors import InputError
from steelyard.estimation.convex import solve_convex
from steelyard.estimation.family import is_convex
from steelyard.estimation.higher_precision import build_precise_fields, keep_digits_of_cancelling_terms
from steelyard.estimation.solution import Solution
from steelyard.estimation.tail.setup import TailSetup
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import Reweighting, Uncertainty
from steelyard.solvers.tail import propose_tail
from steelyard.tolerances import RELATIVE_GAP, TAIL_ROUNDINGS

_MAX_FACES = 4


def solve_tail(specification: FitSpecification, dataset: Dataset) -> Solution:
    """The families of `solve_convex` treat this aggregate as the mean, whose optimum is the starting point."""
    check_tail_specification(specification)
    with single_threaded_blas(dataset.table.row_count), np.errstate(all="ignore"):
        setup, mean = TailSetup(specification, dataset), solve_convex(specification, dataset)
        # The aggregate is at least the mean and at most a multiple of it, so they approach 0 together.
        if mean.status == "infeasible" or (mean.status == "not_attained" and mean.total == 0):
            return mean
        if mean.status == "not_attained":
            note = _('The mean loss has no minimum here. Fit with aggregate="mean" to see which parameters diverge.')
            return Solution("unproved", notes=[note])
        may_lack_minimum = mean.status != "optimal" and specification.bound_objective.loss.link
        if mean.point is None or may_lack_minimum:
            return Solution("unproved", notes=mean.notes)
        solution = _find_optimum(specification, setup, _get_exact_params(mean))
        if solution.point is not None and not solution.extra_fields:
            keep_digits_of_cancelling_terms(specification, setup.original, solution)
        rounded_columns = setup.list_rounded_dependent_columns()  # the mean's proof may take their rounding as data
    note = _("The worst records or groups decide this fit, so it has no standard errors.")
    solution.compute_uncertainty = lambda _records: Uncertainty(method=None, note=note)
    solution.null_directions = mean.null_directions
    solution.dependent_indices = sorted({*mean.dependent_indices, *rounded_columns})
    if mean.dependent_indices and not specification.constraint_rows:
        solution.unique = False
    return solution


def check_tail_specification(specification: FitSpecification) -> None:
    aggregate = specification.bound_objective.objective.aggregate
    if not is_convex(specification):
        raise InputError(
            _(
                "A fit under {aggregate} needs a named convex loss, and a model that is linear in its parameters. "
                'Fit with aggregate="mean", then score that fit under {aggregate}.',
                aggregate=aggregate,
            )
        )
    if specification.exact:
        raise InputError(_("A fit under {aggregate} has no exact mode. Omit exact=True.", aggregate=aggregate))


def _get_exact_params(solution: Solution) -> ExactVector:
    precise_params = solution.extra_fields.get("precise_params")
    return list(precise_params.values()) if precise_params else to_exact(np.asarray(solution.point))


def _find_optimum(specification: FitSpecification, setup: TailSetup, start: ExactVector) -> Solution:
    search = _TailSearch(specification, setup, start)
    for params, fractions in search.iter_proposals():
        if (solution := search.prove(params, fractions)) is not None:
            return solution
    return search.build_unproved_solution()


class _TailSearch:
    """Keeps the best feasible point and the best lower bound of the proposals that were not proved."""

    def __init__(self, specification: FitSpecification, setup: TailSetup, start: ExactVector) -> None:
        self._specification, self._setup, self._start = specification, setup, start
        self._best: tuple[ExactVector, Bound] | None = None
        self._lower_bound = 0.0
        self._face: frozenset[int] = frozenset()  # the constraints that bind under the latest reweighting

    def iter_proposals(self) -> Iterator[tuple[ExactVector, Array]]:
        """Yield parameters and the records' fractions: twice in rising precision, and then on faces."""
        params, faces = self._start, set[frozenset[int]]()
        for _round in range(2):
            for problem, start in self._setup.iter_problems(params):
                if (proposal := self._propose(problem, start)) is not None:
                    params = proposal[0]
                    yield proposal
        while self._specification.constraint_rows and (face := self._face) not in faces and len(faces) < _MAX_FACES:
            faces.add(face)
            params = self._start if self._best is None else self._best[0]
            if (recentered := self._setup.recenter_problem(params)) is not None:
                on_face = _make_feasible(*recentered, face)
                if (recentered := self._setup.recenter_problem(on_face)) is not None:
                    yield from filter(None, [self._propose(*recentered, face)])

    def _propose(
        self, problem: LinearProblem, start: Array, face: frozenset[int] | None = None
    ) -> tuple[ExactVector, Array] | None:
        point, fractions = propose_tail(problem, self._setup.records, start, face)
        if not (np.isfinite(point).all() and np.isfinite(fractions).all()):
            return None
        is_original = problem is self._setup.original
        return to_exact(point) if is_original else _make_feasible(problem, point, face or ()), fractions

    def prove(self, params: ExactVector, fractions: Array) -> Solution | None:
        specification, setup, rounded = self._specification, self._setup, to_exact(to_floats(params))
        upper, _losses = next(setup.iter_upper_bounds(params), (None, None))
        if upper is None:
            return None
        if upper.is_attained and (self._best is None or upper.total + upper.error < self._best[1].total):
            self._best = params, upper
        for cutoff, perturbation in TAIL_ROUNDINGS:
            rounded_fractions = setup.round_fractions(fractions, cutoff, perturbation)
            solution = _bound_minimum(specification, setup, rounded_fractions, cutoff)
            self._lower_bound = max(self._lower_bound, solution.lower_bound or 0.0)
            if solution.multipliers is not None:
                self._face = frozenset(np.flatnonzero(solution.multipliers).tolist())
            for candidate in [rounded] if rounded == params else [rounded, params, self._start]:
                bound = _evaluate_point(setup, candidate, solution.lower_bound or 0.0)
                if bound.is_optimal:
                    fields = {}
                    if candidate != rounded:
                        fields = build_precise_fields(specification, setup.original, candidate)
                    point, total, lower = to_floats(candidate), bound.total, bound.lower
                    upper, losses = next(setup.iter_upper_bounds(candidate))
                    solution.certificate = setup.add_fractions(solution.certificate, rounded_fractions, losses, upper)
                    return replace(solution, point=point, total=total, lower_bound=lower, extra_fields=fields)
        return None

    def build_unproved_solution(self) -> Solution:
        if self._best is None:
            return Solution("unproved")
        params, upper = self._best
        return Solution("unproved", to_floats(params), upper.total, close_gap(upper, self._lower_bound).lower)


def _make_feasible(problem: LinearProblem, point: Array, face: Iterable[int]) -> ExactVector:
    """Return the model's parameters at an exactly feasible neighbour of `point`, if one is found.

    An interior point drifts along null columns, whose rounding is charged, so it keeps only the steps that are forced.
    """
    coordinates, rows, scales = problem.coordinates, problem.constraints, problem.pivot_scales
    feasible = find_feasible_point(rows, to_exact(point), scales, sorted(face)) or to_exact(point)
    if any(coordinates.null_errors.values()):
        retracted, origin = list(feasible), coordinates.origin or to_exact(0 * point)
        for index in problem.null_columns:
            retracted[index] = -origin[index]
        if moved := find_feasible_point(rows, retracted, scales):
            changed = {index for index, value in enumerate(moved) if value != feasible[index]}
            feasible = moved if changed <= set(problem.null_columns) else feasible
    return coordinates.point_to_model(feasible)


def _evaluate_point(setup: TailSetup, params: ExactVector, lower_bound: float) -> Bound:
    bound = Bound(np.inf, np.inf)
    for upper, _losses in setup.iter_upper_bounds(params):
        if (bound := close_gap(upper, lower_bound)).is_optimal:
            break
    return bound


def _bound_minimum(specification: FitSpecification, setup: TailSetup, fractions: Array, cutoff: float) -> Solution:
    """Solve the reweighted problem. The point and the listed fractions are left unset."""
    factors, specification = fractions * setup.records.max_factors, replace(specification, needs_ranges=False)
    dual = solve_convex(specification, setup.reweight_records(factors)) if factors.any() else Solution("unproved")
    if dual.status != "optimal" or dual.total is None or dual.lower_bound is None:
        return Solution("optimal")  # 0 is always a lower bound
    reweighting = Reweighting(
        threshold=None,
        fractions={},
        params=_get_exact_params(dual),
        total=dual.total,
        lower_bound=dual.lower_bound,
    )
    loss = specification.bound_objective.loss
    is_strictly_convex = isinstance(loss, SmoothLoss) and loss.linear_threshold is None
    return Solution(
        "optimal",
        lower_bound=scale_lower_bound(setup.records, factors, dual.lower_bound),
        multipliers=dual.multipliers,
        certificate=dual.certificate._replace(reweighting=reweighting),
        unique=True if is_strictly_convex and dual.unique and cutoff > RELATIVE_GAP else None,
    )
