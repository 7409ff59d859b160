"""Murphy diagrams and forecast dominance (Ehm, Gneiting, Jordan and Krüger, 2016)."""

from dataclasses import replace
from itertools import pairwise, permutations
from typing import NamedTuple

import numpy as np

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.comparison.elementary_scores import (
    CurveGrid,
    CurveJumps,
    ElementaryScore,
    collect_jumps,
    compute_curve_grid,
    sample_knots,
)
from steelyard.comparison.ranking import find_winners
from steelyard.comparison.rounding import BoundedValue
from steelyard.data.table import Array
from steelyard.results.comparison import Dominance, MurphyDiagram, ThresholdDecision

MAX_CURVES = 20
MAX_KNOTS_IN_MEMORY = 1 << 21
SAMPLED_THRESHOLD_COUNT = 400
UNIFORM_THRESHOLD_COUNT = 101
_COST_RATIOS = (1 / 10, 1 / 5, 1 / 2, 1.0, 2.0, 5.0, 10.0, 20.0)
_CURVE_TOLERANCE = 1e-13  # relative to `CurveGrid.magnitude`
_TAIL_THRESHOLD_COUNT = 3


class _PiecewiseCurve(NamedTuple):
    """A curve's coefficients before its first knot and after each knot."""

    knots: Array
    intercepts: Array
    slopes: Array


def select_elementary_score(candidates: CandidateLosses) -> ElementaryScore | None:
    """Return the elementary score of the functional that the loss elicits, or None if there is no such score."""
    loss = candidates.objective.loss_function
    takes_labels = loss.predicts == "label" and loss.threshold is None
    if loss.functional is None or takes_labels or any(pair.prediction.classes for pair in candidates.pairs):
        return None
    return ElementaryScore(loss.functional, loss.level)


def compute_murphy_diagram(candidates: CandidateLosses, score: ElementaryScore) -> MurphyDiagram:
    """`candidates` must be in rank order."""
    names = candidates.names
    knots = sample_knots(candidates, SAMPLED_THRESHOLD_COUNT)
    if score.functional == "probability":
        low, high = 0.0, 1.0
        cutoffs = {ratio: 1 / (1 + ratio) for ratio in _COST_RATIOS}
    else:
        low, high = knots.minimum, knots.maximum
        cutoffs = {}
    uniform = np.linspace(low, high, 0 if knots.complete else UNIFORM_THRESHOLD_COUNT)
    thresholds = np.unique(np.concatenate([knots.values, [low, high, *cutoffs.values()], uniform]))

    score = replace(score, centre=float(np.median(knots.values)))
    grid = compute_curve_grid(candidates, score, thresholds)
    tolerance = _CURVE_TOLERANCE * grid.magnitude
    curves = grid.evaluate_curves(score.centre)
    curves[curves < tolerance] = 0
    dominant_pairs = _find_dominant_pairs(candidates, score, grid, curves, knots.complete)

    curves = curves / candidates.denominator
    left_limits, values = curves[:, ::2], curves[:, 1::2]
    decisions = []
    for ratio, cutoff in cutoffs.items():
        costs = dict(zip(names, (values[:, np.searchsorted(thresholds, cutoff)] / cutoff).tolist(), strict=True))
        error = tolerance / candidates.denominator / cutoff
        winners = find_winners({name: BoundedValue(cost, error) for name, cost in costs.items()})
        decisions.append(ThresholdDecision(ratio=ratio, threshold=cutoff, costs=costs, winners=winners))
    return MurphyDiagram(
        functional=score.functional,
        level=score.level,
        thresholds=thresholds.tolist(),
        curves=dict(zip(names, values.tolist(), strict=True)),
        before=dict(zip(names, left_limits.tolist(), strict=True)),
        complete=knots.complete,
        dominance=[Dominance(better=names[better], worse=names[worse]) for better, worse in dominant_pairs],
        decisions=decisions,
    )


def _find_dominant_pairs(
    candidates: CandidateLosses, score: ElementaryScore, grid: CurveGrid, curves: Array, has_all_knots: bool
) -> list[tuple[int, int]]:
    """Return the index pairs (better, worse) whose curves differ and never cross.

    Curves are linear between knots, so it is sufficient to compare their one-sided limits at every knot.
    """
    tolerance = _CURVE_TOLERANCE * grid.magnitude
    max_margins = {}  # for each pair whose curves have not crossed so far
    for better, worse in permutations(range(len(curves)), 2):
        margins = curves[worse] - curves[better]
        if margins.min() >= -tolerance:
            max_margins[better, worse] = float(margins.max())

    for first, last in [] if has_all_knots else _partition_thresholds(grid):
        if not max_margins:
            break
        indices = sorted({index for pair in max_margins for index in pair})
        jumps = collect_jumps(candidates.select_indices(indices), score, grid.thresholds[first], grid.thresholds[last])
        column = 2 * first + 1
        exact_curves = {
            index: _accumulate_jumps(own_jumps, grid.intercepts[index, column], grid.slopes[index, column])
            for index, own_jumps in zip(indices, jumps, strict=True)
        }
        # Neighbours in the ranking come first, so that transitivity settles most of the remaining pairs.
        verified: set[tuple[int, int]] = set()
        for better, worse in sorted(max_margins, key=lambda pair: abs(pair[0] - pair[1])):
            is_implied = any((better, middle) in verified and (middle, worse) in verified for middle in indices)
            if not (is_implied and max_margins[better, worse] > tolerance):
                minimum, maximum = _compute_margin_range(exact_curves[better], exact_curves[worse], score.centre)
                if minimum < -tolerance:
                    del max_margins[better, worse]
                    continue
                max_margins[better, worse] = max(max_margins[better, worse], maximum)
            verified.add((better, worse))
    return [pair for pair, margin in max_margins.items() if margin > tolerance]


def _partition_thresholds(grid: CurveGrid) -> list[tuple[int, int]]:
    """Return ranges of threshold indices whose knots fit in memory, outermost first: curves cross in the tails."""
    knot_counts = grid.knot_counts[1::2]
    last = len(grid.thresholds) - 1
    splits = np.searchsorted(knot_counts, np.arange(MAX_KNOTS_IN_MEMORY, knot_counts[-1], MAX_KNOTS_IN_MEMORY))
    edges = {0, last, *splits.tolist()}
    if len(splits):
        edges |= {min(_TAIL_THRESHOLD_COUNT, last), max(last - _TAIL_THRESHOLD_COUNT, 0)}
    return sorted(pairwise(sorted(edges)), key=lambda bounds: min(bounds[0], last - bounds[1]))


def _accumulate_jumps(jumps: CurveJumps, initial_intercept: float, initial_slope: float) -> _PiecewiseCurve:
    intercepts = np.cumsum(np.append(initial_intercept, jumps.intercepts))
    slopes = np.cumsum(np.append(initial_slope, jumps.slopes))
    return _PiecewiseCurve(jumps.knots, intercepts, slopes)


def _compute_margin_range(better: _PiecewiseCurve, worse: _PiecewiseCurve, centre: float) -> tuple[float, float]:
    """Return the minimum and maximum of `worse` − `better` over the knots of both curves, extended to include 0."""
    minimum = maximum = 0.0
    for curve, other, sign in ((better, worse, 1), (worse, better, -1)):
        left_indices = np.searchsorted(other.knots, curve.knots)
        right_indices = left_indices + (np.append(other.knots, np.inf)[left_indices] == curve.knots)
        for side, indices in ((slice(None, -1), left_indices), (slice(1, None), right_indices)):
            intercepts = other.intercepts[indices] - curve.intercepts[side]
            slopes = other.slopes[indices] - curve.slopes[side]
            margins = sign * (intercepts + slopes * (curve.knots - centre))
            minimum, maximum = margins.min(initial=minimum), margins.max(initial=maximum)
    return minimum, maximum
