"""Solve a penalised problem under `max`, `cvar` or `worst_group`.

An interior-point method finds the optimum on a working set of columns, and its dual reweighting. The proved minimum of
the reweighted records is the lower bound, and its non-zero columns join the working set.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steelyard.certificates.penalized import find_feasible_neighbor
from steelyard.certificates.tail import close_gap, evaluate_penalized_tail
from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.estimation.feasibility import prove_infeasibility
from steelyard.estimation.penalized.setup import PenalizedSetup
from steelyard.estimation.penalized.solve import Optimum, build_optimum, build_start, solve_strengths
from steelyard.estimation.penalized.tail_setup import PenalizedTailSetup
from steelyard.estimation.tail.setup import TailSetup
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.problems.penalized.regularizer import Regularizer
from steelyard.problems.tail import TailRecords
from steelyard.results.fit import Certificate, Reweighting
from steelyard.solvers.penalized.tail import propose_penalized_tail
from steelyard.solvers.tail import TailProposal
from steelyard.tolerances import TAIL_ROUNDINGS, TAIL_ZERO_SHARES

_MAX_UNSCREENED_SIZE, _MAX_WORKING_SIZE = 100, 2_000
_MAX_REFINEMENTS = 3  # rounds that add no column


class _LowerBound(NamedTuple):
    total: float
    point: Array  # the minimiser of the reweighted records
    certificate: Certificate


def solve_tail_strengths(
    setup: PenalizedSetup, strengths: Sequence[float], start: Array | None = None
) -> list[Optimum]:
    """Return the checked minimum at each of the decreasing `strengths`."""
    tail, optima = PenalizedTailSetup(setup), []
    if start is None:
        start = build_start(setup, setup.build_regularizer(strengths[0]))
    for strength in strengths:
        optima.append(_solve_strength(tail, strength, start))
        start = optima[-1].get_point(len(start))
    return optima


def reweight_at_minimum(setup: PenalizedSetup, regularizer: Regularizer, start: Array) -> PenalizedSetup:
    """Return the additive problem that has the same minimum under `regularizer`."""
    tail = PenalizedTailSetup(setup)
    fractions = _propose_minimum(tail, regularizer, start, regularizer.lower < regularizer.upper).fractions
    return tail.reweight_setup(tail.round_fractions(fractions, *TAIL_ROUNDINGS[0]) * tail.records.max_factors)


def score_tail_folds(folds: Iterable[tuple[PenalizedSetup, Dataset]], strengths: Sequence[float]) -> list[float]:
    """Return the total at each strength of all the folds' held-out losses, since one fold has too short a tail."""
    parts = []
    for training, held_out in folds:
        records, problem = TailSetup(training.specification, held_out).records, training.with_records(held_out)
        points = _iter_minima(training, strengths)
        losses = [evaluate_penalized_tail(problem, records, point, 0 * point)[1] for point in points]
        parts.append((np.transpose(losses), records.weights, records.keys))
    all_losses, weights, keys = map(np.concatenate, zip(*parts, strict=True))
    if records.loss_scales is not None:
        return [*all_losses.max(axis=0)]
    return [*map(TailRecords(records.aggregator, weights, keys).compute_total, all_losses.T)]


def _iter_minima(setup: PenalizedSetup, strengths: Sequence[float]) -> Iterator[Array]:
    """A fold's fit needs a lower bound only to find its working set."""
    point = build_start(setup, setup.build_regularizer(strengths[0]))
    if len(point) > _MAX_UNSCREENED_SIZE:
        yield from (optimum.get_point(len(point)) for optimum in solve_tail_strengths(setup, strengths))
        return
    tail = PenalizedTailSetup(setup)
    for strength in strengths:
        yield (point := _propose_minimum(tail, setup.build_regularizer(strength), point, setup.is_movable).params)


def _propose_minimum(
    tail: PenalizedTailSetup, regularizer: Regularizer, start: Array, is_included: Array
) -> TailProposal:
    """Solve on the coordinates that `is_included` marks, and on those that no lasso term can keep at 0."""
    problem = tail.setup.problem
    is_included = is_included | regularizer.find_required(start)
    is_included[[index for row in tail.setup.constraint_rows for index in row.coefficients]] = True
    columns = np.flatnonzero(is_included.reshape(problem.output_count, -1).any(axis=0)[:-1])
    if len(columns) * problem.output_count > _MAX_WORKING_SIZE:
        raise InputError(
            _(
                "A penalised fit under {aggregate} takes at most {count} non-zero parameters. Use fewer terms, or a "
                "stronger lasso.",
                aggregate=tail.setup.specification.bound_objective.objective.aggregate,
                count=f"{_MAX_WORKING_SIZE:,}",
            )
        )
    start = np.clip(start, regularizer.lower, regularizer.upper)
    return propose_penalized_tail(problem, regularizer, tail.records, start, columns)


def _solve_strength(tail: PenalizedTailSetup, strength: float, start: Array) -> Optimum:
    """Return the first point that is proved, or else the best."""
    setup, regularizer = tail.setup, tail.setup.build_regularizer(strength)
    is_included, refinement_count = setup.is_movable & (len(start) <= _MAX_UNSCREENED_SIZE), 0
    upper, loss_total, _losses = tail.compute_upper_bound(regularizer, start)
    best = build_optimum(strength, start, (close_gap(upper, 0.0), loss_total), Certificate())
    while refinement_count < _MAX_REFINEMENTS and not best.bound.is_optimal:
        start, fractions = _propose_minimum(tail, regularizer, start, is_included)
        if not np.isfinite(start.sum() + fractions).all():
            break
        proposed, previous_gap = tail.compute_upper_bound(regularizer, start)[0], best.bound.gap
        for rounding in TAIL_ROUNDINGS:
            rounded_fractions = tail.round_fractions(fractions, *rounding)
            lower = _bound_minimum(tail, strength, start, rounded_fractions * tail.records.max_factors)
            for point in _iter_candidates(setup, regularizer, start, lower):
                upper, loss_total, losses = tail.compute_upper_bound(regularizer, point)
                certificate = tail.add_fractions(lower.certificate, rounded_fractions, losses, upper)
                optimum = build_optimum(strength, point, (close_gap(upper, lower.total), loss_total), certificate)
                if optimum.bound.is_optimal:
                    return optimum
                best = min(best, optimum, key=lambda optimum: (not optimum.bound.is_attained, optimum.bound.gap))
            if not best.bound.is_attained and prove_infeasibility(setup.specification):
                return best
            if (is_new := (lower.point != 0) & ~is_included).any():
                is_included = is_included | is_new
                break
            if proposed.error > proposed.tolerance:
                return best  # No reweighting can close a gap that the rounding of the total alone keeps open.
        else:
            refinement_count += 1
            if refinement_count > 1 and best.bound.gap > previous_gap / 2:
                break
    return best


def _bound_minimum(tail: PenalizedTailSetup, strength: float, point: Array, factors: Array) -> _LowerBound:
    """Solve the problem of the reweighted records, starting from `point`. The fractions are left to be listed."""
    setup = tail.setup
    if not factors.any():
        return _LowerBound(0.0, point, Certificate())
    dual = tail.reweight_setup(factors)
    (optimum,) = solve_strengths(dual, [strength], dual.convert_to_point(setup.convert_to_exact_params(point)))
    if not optimum.bound.lower:
        return _LowerBound(0.0, point, Certificate())
    params, bound = dual.convert_to_exact_params(optimum.get_point(len(point))), optimum.bound
    reweighting = Reweighting(threshold=None, fractions={}, params=params, total=bound.total, lower_bound=bound.lower)
    certificate = optimum.certificate._replace(reweighting=reweighting)
    lower = tail.compute_lower_bound(dual, factors, bound.lower, point)
    return _LowerBound(lower, setup.convert_to_point(params), certificate)


def _iter_candidates(
    setup: PenalizedSetup, regularizer: Regularizer, point: Array, lower: _LowerBound
) -> Iterator[Array]:
    """Yield points near an interior one, whose negligible lasso coordinates are 0 and whose constraints bind."""
    problem, rows, multipliers = setup.problem, setup.constraint_rows, lower.certificate.multipliers
    effects = np.abs(point) * problem.norms
    scale = problem.measure_terms(point)
    binding_rows = [
        row._replace(is_equality=True) if value else row
        for row, value in zip(rows, multipliers or [0] * len(rows), strict=True)
    ]
    for share in TAIL_ZERO_SHARES:
        for enforced_rows in [binding_rows, rows] if any(multipliers) else [rows]:
            candidate = np.where((regularizer.l1 > 0) & (effects <= share * scale), 0.0, point)
            neighbor = (rows and find_feasible_neighbor(enforced_rows, candidate, problem.norms)) or {}
            candidate[list(neighbor)] = list(map(float, neighbor.values()))
            yield candidate
    yield lower.point
