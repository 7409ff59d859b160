"""Solve on a growing set of columns, and check the others in one pass (Massias, Gramfort and Salmon 2018)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.penalized.column_cache import ColumnCache
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer
from steelyard.solvers.penalized.active_set import QuadraticMinimum
from steelyard.solvers.penalized.hessians import DirectHessian, Factorization, Hessian, HessianRoot
from steelyard.solvers.penalized.proximal_newton import (
    MAX_DENSE_SIZE,
    Iterate,
    build_hessian,
    compute_slopes,
    compute_tolerances,
    evaluate_minima,
    evaluate_point,
    predict_minima,
    run_proximal_newton,
    run_shared_newton,
)
from steelyard.solvers.penalized.screening import (
    MIN_SCORE,
    GradientTrend,
    WorkingSet,
    count_added_columns,
    has_violator,
)
from steelyard.solvers.penalized.woodbury import RowGram, WoodburyHessian
from steelyard.tolerances import LASSO_STATIONARITY, SUM_ROUNDING

_MAX_UNSCREENED_SIZE = 60
_MIN_CACHED_SCORE = 0.6  # A cached column that never enters costs little.
# A system by rows needs this many columns for each row. Its Gram matrix costs what a strength saves for so many rows.
_MIN_COLUMNS_PER_ROW, _ROWS_PER_STRENGTH = 4, 200
# A pass on one thread must be worth its start, and not outlast the solver: this many columns for each row.
_MIN_DEFERRED_CELLS, _MAX_DEFERRED_RATIO = 1 << 22, 64
_CHECKED_POINTS = 3  # of a batch, at once. A pass for so few costs little more than its read.
_MAX_ROUNDS, _MAX_REFINEMENTS = 100, 2
_MAX_RIDGE_REFINEMENTS = 6  # A step by rows multiplies the error by about ε times the condition number.
_MIN_SCREENED_GROWTH = 4  # of the working set over the non-zero coordinates, beyond which it is seldom complete
_SCREENING_CONTRACTION = 0.03  # of a first round by conjugate gradients
_PREDICTION_ACCURACY = 1e6  # of the minima of a quadratic model, which only start the iterations


class BatchMinima(NamedTuple):
    """`check_earlier` returns any minima before those `checked`. It may run on another thread during the next batch."""

    checked: list[Iterate]
    check_earlier: Callable[[], list[Iterate]] | None = None


class _Method(Enum):
    """How a round solves on its working set. All but the first take one exact step on a quadratic."""

    NEWTON = auto()
    QUADRATIC = auto()
    COLUMN_CACHE = auto()
    ROW_GRAM = auto()


class _Round(NamedTuple):
    """One solve on a working set. `starts` has one iterate for each regulariser, or one for all."""

    method: _Method
    regularizers: list[Regularizer]
    starts: list[Iterate]
    columns: Array
    coordinates: Array
    problem: PenalizedProblem  # on `columns`, with no copy of them
    is_first: bool
    is_screening: bool  # It is solved coarsely, only to score the columns for the next round.


class WorkingSetSolver:
    """Solves successive batches of regularisers, and carries over what the next batch can use."""

    def __init__(self, problem: PenalizedProblem, accuracy: float) -> None:
        self._problem, self._accuracy = problem, accuracy
        self._factorization = Factorization()
        self._trend: Array | None = None  # the change of the minimum over the second half of the last batch
        self._gradient_trend = GradientTrend()

    def minimise_all(self, regularizers: Sequence[Regularizer], start: Iterate) -> BatchMinima:
        """Return the minimum under each of some regularisers, which are similar and in decreasing order of strength."""
        problem = self._problem
        if problem.products is not None or len(start.point) <= _MAX_UNSCREENED_SIZE:
            iterates = self._run_newton(problem, np.arange(len(start.point)), regularizers, [start], self._accuracy)
            minima = BatchMinima(iterates)
        else:
            minima = self._grow_working_set(regularizers, start)
            if _has_exact_step(problem, regularizers[0]):
                for index in sorted({-1 - len(minima.checked) // 2, -1}):
                    self._gradient_trend.add_minimum(regularizers[index], minima.checked[index])
        self._trend = minima.checked[-1].point - minima.checked[-1 - len(minima.checked) // 2].point
        return minima

    def _grow_working_set(self, regularizers: Sequence[Regularizer], start: Iterate) -> BatchMinima:
        problem, iterates = self._problem, [start] * len(regularizers)
        pending, starts = list(range(len(regularizers))), [start]
        working_set, previous = WorkingSet(problem, regularizers[-1], start.point), None
        deferred_count, check_earlier = 0, None
        max_refinements = _MAX_RIDGE_REFINEMENTS if regularizers[0].is_quadratic else _MAX_REFINEMENTS
        refinements_left = max_refinements * _has_exact_step(problem, regularizers[0])
        for _round in range(_MAX_ROUNDS):
            method = self._choose_method(regularizers, working_set.size) if refinements_left > 0 else _Method.NEWTON
            plan = self._plan_round(method, working_set, [regularizers[index] for index in pending], starts, previous)
            if method is _Method.NEWTON and plan.is_first and plan.problem is problem:
                return BatchMinima(self._run_newton(problem, plan.coordinates, regularizers, starts, self._accuracy))
            minima = self._evaluate_round(plan, self._solve_round(plan))
            if minima.check_earlier:
                deferred_count, check_earlier = len(pending) - len(minima.checked), minima.check_earlier
                pending = pending[deferred_count:]
            pairs = list(zip(plan.regularizers[-len(pending) :], minima.checked, strict=True))
            is_incomplete = [has_violator(problem, *pair, plan.coordinates) for pair in pairs]
            refinements_left -= not any(is_incomplete)
            is_pending = [
                flag or not self._is_converged(plan, *pair) for flag, pair in zip(is_incomplete, pairs, strict=True)
            ]
            for index, iterate in zip(pending, minima.checked, strict=True):
                iterates[index] = iterate
            if not (pending := list(compress(pending, is_pending))):
                break
            starts, previous = [iterates[index] for index in pending], plan
        return BatchMinima(iterates[deferred_count:], check_earlier)

    def _choose_method(self, regularizers: Sequence[Regularizer], column_count: int) -> _Method:
        """Choose among the methods for a quadratic, given the `column_count` of the working set."""
        if self._uses_row_gram(regularizers, column_count):
            return _Method.ROW_GRAM
        return _Method.COLUMN_CACHE if self._uses_column_cache(regularizers[0], column_count) else _Method.QUADRATIC

    def _plan_round(
        self,
        method: _Method,
        working_set: WorkingSet,
        regularizers: list[Regularizer],
        starts: list[Iterate],
        previous: _Round | None,
    ) -> _Round:
        """Update `working_set` from the gradients at `starts`."""
        problem, is_first, scored = self._problem, previous is None, starts
        # The trend adds columns that never enter, which costs little only if one step ends the round.
        if is_first and method is not _Method.NEWTON:
            scored = [self._gradient_trend.extrapolate(starts[0], regularizers[-1])]
        scores = working_set.compute_scores(regularizers[-len(starts) :], scored)
        if previous and previous.is_screening:  # It had the scores of a distant point, which include too many columns.
            working_set.discard_columns(scores, [start.point for start in starts])
        min_score = _MIN_CACHED_SCORE if is_first and method is _Method.COLUMN_CACHE else MIN_SCORE
        limit = count_added_columns(problem, starts[-1].point, method in (_Method.COLUMN_CACHE, _Method.ROW_GRAM))
        columns = working_set.add_columns(scores, min_score, limit)
        coordinates, restricted = problem.get_coordinates(columns), problem.take_columns(columns, with_copy=False)
        is_distant = is_first and len(columns) > _MIN_SCREENED_GROWTH * int(np.count_nonzero(starts[0].point))
        is_screening = is_distant and problem.is_sparse and restricted is not problem
        return _Round(method, regularizers, starts, columns, coordinates, restricted, is_first, is_screening)

    def _solve_round(self, plan: _Round) -> Sequence[Iterate | QuadraticMinimum]:
        """Return the minima in the coordinates of the working set. Any copy of its columns is then freed."""
        method, coordinates, accuracy = plan.method, plan.coordinates, self._accuracy
        problem = plan.problem if method is _Method.COLUMN_CACHE else self._problem.take_columns(plan.columns)
        regularizers = [regularizer.take(coordinates) for regularizer in plan.regularizers]
        starts = [_restrict_iterate(start, coordinates) for start in plan.starts]
        if plan.is_screening:
            violation = _measure_violation(problem, regularizers[-1], starts[-1], 1.0)
            accuracy = max(accuracy, _SCREENING_CONTRACTION * violation)
        elif problem.is_sparse:
            problem = replace(problem, allows_compression=True)
        if method is _Method.NEWTON:
            return self._run_newton(problem, coordinates, regularizers, starts, accuracy)
        if method is _Method.ROW_GRAM:
            hessian: Hessian = WoodburyHessian(problem, self._row_gram, plan.columns)
        elif method is _Method.COLUMN_CACHE:
            hessian = self._build_cached_hessian(problem, coordinates)
        else:
            hessian = build_hessian(problem, starts[0])
        return _solve_quadratics(problem, hessian, regularizers, starts, accuracy)

    def _evaluate_round(self, plan: _Round, solutions: Sequence[Iterate | QuadraticMinimum]) -> BatchMinima:
        """Evaluate `solutions` on all the columns. The first ones may be deferred, if the next one is a minimum."""
        problem, is_cached = self._problem, plan.method is _Method.COLUMN_CACHE
        points = np.zeros((len(solutions), len(problem.norms)))
        points[:, plan.coordinates] = [solution.point for solution in solutions]
        predictions = self._column_cache.multiply(points) if is_cached else None

        def evaluate_span(span: slice) -> list[Iterate]:
            evaluations = problem.evaluate(points[span], predictions and [values[span] for values in predictions])
            multipliers = [solution.multipliers for solution in solutions[span]]
            return list(map(Iterate, points[span], evaluations, multipliers, strict=True))

        count = self._count_deferred(len(points)) if plan.is_first and is_cached else 0
        later, evaluate_earlier = evaluate_span(slice(count, None)), partial(evaluate_span, slice(count))
        if not count:
            return BatchMinima(later)
        if self._is_minimum(plan, plan.regularizers[count], later[0]):
            return BatchMinima(later, partial(self._check_minima, plan, evaluate_earlier))
        return BatchMinima(evaluate_earlier() + later)

    def _count_deferred(self, point_count: int) -> int:
        """The active-set solver is serial, so an idle core can check the first points of a batch during the next.

        If one point is a minimum, those before it nearly always are.
        """
        problem = self._problem
        is_balanced = (
            problem.cell_count >= _MIN_DEFERRED_CELLS and problem.width <= _MAX_DEFERRED_RATIO * problem.row_count
        )
        return max(point_count - _CHECKED_POINTS, 0) if is_balanced else 0

    def _is_minimum(self, plan: _Round, regularizer: Regularizer, iterate: Iterate) -> bool:
        is_complete = not has_violator(self._problem, regularizer, iterate, plan.coordinates)
        return is_complete and self._is_converged(plan, regularizer, iterate)

    def _is_converged(self, plan: _Round, regularizer: Regularizer, iterate: Iterate) -> bool:
        """Return whether the slopes in the working set are within their tolerances, or Newton's method has ended."""
        if plan.method is _Method.NEWTON and not plan.is_screening:
            return True
        restricted = regularizer.take(plan.coordinates), _restrict_iterate(iterate, plan.coordinates)
        if plan.method is _Method.ROW_GRAM and not _has_small_ridge_gap(*restricted):
            return False
        return _measure_violation(plan.problem, *restricted, self._accuracy) <= 1

    def _check_minima(self, plan: _Round, evaluate: Callable[[], list[Iterate]]) -> list[Iterate]:
        """Check the first points of `plan`. A failed one gets another solver, since this one may be at work."""
        solver = WorkingSetSolver(self._problem, self._accuracy)
        return [
            iterate
            if self._is_minimum(plan, regularizer, iterate)
            else solver.minimise_all([regularizer], iterate).checked[0]
            for regularizer, iterate in zip(plan.regularizers, evaluate(), strict=False)
        ]

    @cached_property
    def _column_cache(self) -> ColumnCache:
        return ColumnCache(self._problem)

    def _uses_column_cache(self, regularizer: Regularizer, column_count: int) -> bool:
        """A wide lasso needs only the Hessian's rows for the coordinates that enter, and keeps its factorisation."""
        problem = self._problem
        is_wide = problem.width > problem.row_count and not problem.is_sparse
        # A ridge lets the active set outgrow the rows, and only the compiled solver keeps its factor as that changes.
        is_suitable = not regularizer.l2.any() or (problem.use_jit and column_count <= MAX_DENSE_SIZE)
        return bool(is_wide and problem.batches.cached is not None and is_suitable)

    def _build_cached_hessian(self, problem: PenalizedProblem, coordinates: Array) -> Hessian:
        cache = self._column_cache
        slots = cache.load_columns(coordinates)
        root = HessianRoot(cache.values, slots, 2 * cache.weights, 2 * problem.norms**2)
        return DirectHessian(root, problem.row_count, problem.use_jit, self._factorization, coordinates)

    @cached_property
    def _row_gram(self) -> RowGram:
        return RowGram(self._problem)

    def _uses_row_gram(self, regularizers: Sequence[Regularizer], column_count: int) -> bool:
        """It pays on a path whose ridge covers every column and changes by one factor, once many columns are free."""
        problem, first, last = self._problem, regularizers[0], regularizers[-1]
        row_count, cached = problem.row_count, problem.batches.cached
        min_count = max(min(_MIN_COLUMNS_PER_ROW * row_count, MAX_DENSE_SIZE), 2 * row_count)
        if cached is None or column_count <= min_count:
            return False
        max_row_count = _ROWS_PER_STRENGTH * (len(regularizers) - 0.5)
        is_worthwhile = "_row_gram" in vars(self) or sum(map(len, cached)) <= max_row_count
        ratios = (last.l2 / first.l2)[:-1][(last.lower < last.upper)[:-1]]
        return bool(is_worthwhile and 0 < ratios.max(initial=0) <= (1 + SUM_ROUNDING) * ratios.min(initial=np.inf))

    def _run_newton(
        self,
        problem: PenalizedProblem,
        coordinates: Array,
        regularizers: Sequence[Regularizer],
        starts: Sequence[Iterate],
        accuracy: float,
    ) -> list[Iterate]:
        """`starts` has one iterate for each regulariser, or one for all."""
        if len(regularizers) == 1:
            return [run_proximal_newton(problem, regularizers[0], starts[0], accuracy)]
        middle = starts[len(starts) // 2]
        if len(starts) == 1 and self._trend is not None:
            middle = middle._replace(point=middle.point + self._trend[coordinates])
        hessian = build_hessian(problem, middle)
        if len(starts) == 1:
            model_accuracy = accuracy if problem.loss.is_least_squares else _PREDICTION_ACCURACY
            starts = evaluate_minima(problem, predict_minima(problem, hessian, regularizers, starts[0], model_accuracy))
            if problem.products is not None and _are_all_converged(problem, regularizers, starts, accuracy):
                return list(starts)
            middle = starts[len(starts) // 2]
            is_cheap = self._trend is None or 4 * problem.width < self._problem.width or problem is self._problem
            if is_cheap and not problem.loss.is_least_squares and np.isfinite(middle.evaluation[1:]).all():
                hessian = build_hessian(problem, middle)
        return run_shared_newton(problem, hessian, regularizers, starts, accuracy)


def minimise_one(
    problem: PenalizedProblem, regularizer: Regularizer, start: Array, multipliers: Array | None = None
) -> Iterate:
    """Return the minimum, to within rounding."""
    return (
        WorkingSetSolver(problem, 0.0)
        .minimise_all([regularizer], evaluate_point(problem, start, multipliers))
        .checked[0]
    )


def _has_exact_step(problem: PenalizedProblem, regularizer: Regularizer) -> bool:
    """One exact step minimises a quadratic, so the pass that checks the other columns can check that step too."""
    return problem.loss.is_least_squares and regularizer.constraints is None


def _solve_quadratics(
    problem: PenalizedProblem,
    hessian: Hessian,
    regularizers: Sequence[Regularizer],
    starts: Sequence[Iterate],
    accuracy: float,
) -> list[QuadraticMinimum]:
    """`starts` has one iterate for each regulariser, or one for all."""
    if isinstance(hessian, WoodburyHessian) and regularizers[0].is_quadratic:
        return _solve_ridges(hessian, regularizers, starts)
    if len(starts) == 1:
        return predict_minima(problem, hessian, regularizers, starts[0], accuracy)
    return [
        predict_minima(problem, hessian, [regularizer], start, accuracy)[0]
        for regularizer, start in zip(regularizers, starts, strict=True)
    ]


def _solve_ridges(
    hessian: WoodburyHessian, regularizers: Sequence[Regularizer], starts: Sequence[Iterate]
) -> list[QuadraticMinimum]:
    """With no active set to find, each minimum is one step from its start, and the steps share their passes."""
    points, gradients = np.array([(start.point, start.evaluation.gradient) for start in starts]).swapaxes(0, 1)
    stacked = regularizers[0]._replace(l2=np.array([regularizer.l2 for regularizer in regularizers]))
    is_free = stacked.lower < stacked.upper
    steps, products = hessian.solve_ridges(is_free, 2 * stacked.l2, -stacked.add_gradient(gradients, points))
    return [QuadraticMinimum(*pair, None) for pair in zip(points + steps, gradients + products, strict=True)]


def _measure_violation(problem: PenalizedProblem, regularizer: Regularizer, iterate: Iterate, accuracy: float) -> float:
    """Return the largest ratio of a slope to its tolerance."""
    slopes, tolerances = (
        compute_slopes(regularizer, iterate),
        compute_tolerances(problem, regularizer, iterate, accuracy),
    )
    return float(np.max(np.abs(slopes) / tolerances, where=slopes != 0, initial=0.0))


def _has_small_ridge_gap(regularizer: Regularizer, iterate: Iterate) -> bool:
    """A slope adds slope²/4·l2 to the duality gap, which can be large for a weak ridge on a large column."""
    gap = np.sum(compute_slopes(regularizer, iterate) ** 2 / (4 * regularizer.l2), where=regularizer.l2 > 0)
    return bool(gap <= LASSO_STATIONARITY * (iterate.evaluation.total + regularizer.evaluate(iterate.point)))


def _are_all_converged(
    problem: PenalizedProblem, regularizers: Sequence[Regularizer], iterates: Sequence[Iterate], accuracy: float
) -> bool:
    """Test all the slopes in one array, against the tolerances of the weakest regulariser."""
    l1, l2 = np.array([regularizer[:2] for regularizer in regularizers]).swapaxes(0, 1)
    points, gradients = np.array([(iterate.point, iterate.evaluation.gradient) for iterate in iterates]).swapaxes(0, 1)
    stacked = Iterate(points, iterates[-1].evaluation._replace(gradient=gradients))
    slopes = compute_slopes(regularizers[-1]._replace(l1=l1, l2=l2), stacked)
    return bool((np.abs(slopes) <= compute_tolerances(problem, regularizers[-1], iterates[-1], accuracy)).all())


def _restrict_iterate(iterate: Iterate, coordinates: Array) -> Iterate:
    evaluation = iterate.evaluation._replace(gradient=iterate.evaluation.gradient[coordinates])
    return Iterate(iterate.point[coordinates], evaluation, iterate.multipliers)
