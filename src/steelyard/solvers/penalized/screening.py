"""A working set of columns, and the scores that rank the others by how likely they are to leave 0."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from steelyard.data.table import Array
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer
from steelyard.solvers.penalized.proximal_newton import Iterate, compute_slopes, compute_tolerances

MIN_SCORE = 0.8  # A column whose gradient is less than this share of its penalty seldom becomes active.
_MIN_ADDED_COLUMNS, _MIN_CACHED_COLUMNS = 90, 640
_TREND_SHARE, _MAX_TREND_RATIO = 0.6, 9


class GradientTrend:
    """The gradients at the latest minima of a path."""

    def __init__(self) -> None:
        self._history: deque[tuple[float, Array]] = deque(maxlen=2)  # Σ l1 and the gradient

    def add_minimum(self, regularizer: Regularizer, iterate: Iterate) -> None:
        self._history.append((float(regularizer.l1.sum()), iterate.evaluation.gradient.copy()))

    def extrapolate(self, start: Iterate, regularizer: Regularizer) -> Iterate:
        """Return `start` with a gradient that ranks the columns better for the weaker `regularizer`.

        The gradient's ratio to the penalty keeps a part of its recent trend in the logarithm of the strength.
        """
        if len(self._history) < 2:
            return start
        (old_total, old_gradient), (total, gradient) = self._history
        if not old_total > total > (new_total := regularizer.l1.sum()) > 0:
            return start
        share = _TREND_SHARE * min(math.log(total / new_total) / math.log(old_total / total), _MAX_TREND_RATIO)
        gradient = gradient + share * (gradient - total / old_total * old_gradient)
        return start._replace(evaluation=start.evaluation._replace(gradient=gradient))


class WorkingSet:
    """The columns that may leave 0, in a batch whose weakest regulariser is `regularizer`."""

    def __init__(self, problem: PenalizedProblem, regularizer: Regularizer, start: Array) -> None:
        self._problem, self._regularizer = problem, regularizer
        self._is_required = _reduce_to_columns(problem, regularizer.find_required(start))
        self._is_included = self._is_required.copy()

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self._is_included))

    def compute_scores(self, regularizers: Sequence[Regularizer], iterates: Sequence[Iterate]) -> Array:
        """Return the largest score of each column at any of `iterates`. It enters if that is above 1."""
        scores = [_score_columns(self._problem, *pair) for pair in zip(regularizers, iterates, strict=True)]
        return _equalize_scores(self._problem, self._regularizer, np.max(scores, axis=0))

    def discard_columns(self, scores: Array, points: Sequence[Array]) -> None:
        """Discard the optional columns that have low `scores`, and are 0 at all `points`."""
        is_nonzero = _reduce_to_columns(self._problem, np.any(points, axis=0))
        self._is_included &= self._is_required | is_nonzero | (scores > MIN_SCORE)

    def add_columns(self, scores: Array, min_score: float, limit: int) -> Array:
        """Add the best `limit` columns whose `scores` exceed `min_score`. Return all the included columns."""
        candidates = np.flatnonzero((scores > min_score) & ~self._is_included)
        if len(candidates) > limit:
            candidates = candidates[np.argpartition(-scores[candidates], limit)[:limit]]
        self._is_included[candidates] = True
        return np.flatnonzero(self._is_included)


def count_added_columns(problem: PenalizedProblem, point: Array, keeps_factor: bool) -> int:
    """Return the most columns that a round may add. `keeps_factor` says that it forms no Hessian of all of them."""
    growth = 1 if problem.width > problem.row_count else 3
    limit = max(_MIN_ADDED_COLUMNS, growth * int(np.count_nonzero(point)))
    if problem.is_sparse:  # its columns are cheap, and nearly orthogonal while they are far fewer than the rows
        return max(limit, problem.row_count // 10)
    if keeps_factor:
        return max(_MIN_ADDED_COLUMNS, limit // 2, min(_MIN_CACHED_COLUMNS, 2 * problem.row_count // 3))
    return limit


def _reduce_to_columns(problem: PenalizedProblem, values: Array) -> Array:
    return np.asarray(values.reshape(problem.output_count, -1).max(axis=0)[:-1])


def _score_columns(problem: PenalizedProblem, regularizer: Regularizer, iterate: Iterate) -> Array:
    """Return the descent that each column offers from 0, relative to its penalty."""
    gradient = regularizer.add_gradient(iterate.evaluation.gradient, iterate.point, iterate.multipliers)
    descent = np.maximum(gradient * (regularizer.lower < 0), -gradient * (regularizer.upper > 0))
    return _reduce_to_columns(problem, np.where(descent > 0, descent / regularizer.l1, 0.0))


def _equalize_scores(problem: PenalizedProblem, regularizer: Regularizer, scores: Array) -> Array:
    """Measure each score's distance from 1 by the change of the residuals that covers it (Massias et al. 2018).

    A column whose norm is large for its penalty may enter from any score. The unit is that of the median candidate.
    """
    thresholds = _reduce_to_columns(problem, regularizer.l1) / np.sqrt(problem.centered_squares[:-1])
    is_finite = (thresholds > 0) & (thresholds < np.inf)
    if not (is_candidate := is_finite & (scores > MIN_SCORE)).any():
        return scores
    return np.where(is_finite, 1 + (scores - 1) * thresholds / np.median(thresholds[is_candidate]), scores)


def has_violator(problem: PenalizedProblem, regularizer: Regularizer, iterate: Iterate, coordinates: Array) -> bool:
    """Return whether a coordinate outside `coordinates` should leave 0."""
    is_candidate = np.abs(iterate.evaluation.gradient) > regularizer.l1
    is_candidate[coordinates] = False
    if not is_candidate.any():
        return False
    tolerances = compute_tolerances(problem, regularizer, iterate, 0.0)
    return bool((np.abs(compute_slopes(regularizer, iterate)) > tolerances)[is_candidate].any())
