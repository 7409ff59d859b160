"""Elementary scores as functions of their threshold θ (Ehm, Gneiting, Jordan and Krüger, 2016).

Each record contributes a linear piece between its outcome and its prediction. A candidate's curve is therefore
a + b·θ, where the intercept a and the slope b are step functions that jump at those values, the knots. Cumulative sums
of the jumps give the curve exactly.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.data.table import Array, Block
from steelyard.execution.hashing import mix_bits
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.base import Functional
from steelyard.scoring.scorer import PredictionPair

_PRESELECTION_FACTOR = 8  # allows for duplicates
_HASH_BATCH_SIZE = 1 << 14  # Its temporary arrays stay in the cache.
_MAX_BIN_COUNT = 1 << 15
_BINNED_DEVIATIONS = 8  # the width of the binned range, in median absolute deviations of the thresholds


class CurveJumps(NamedTuple):
    """The jumps of a curve's intercept and slope at each of its knots."""

    knots: Array
    intercepts: Array
    slopes: Array

    def merge_duplicates(self) -> CurveJumps:
        """Sort the knots, and add the jumps at equal knots."""
        order = np.argsort(self.knots)
        knots = self.knots[order]
        is_run_start = np.ones(len(knots), dtype=bool)
        is_run_start[1:] = knots[1:] != knots[:-1]
        starts = np.flatnonzero(is_run_start)
        return CurveJumps(
            knots[starts], np.add.reduceat(self.intercepts[order], starts), np.add.reduceat(self.slopes[order], starts)
        )


class LinearPieces(NamedTuple):
    """One candidate's piece for each record. Its coefficients are added at `actual` and subtracted at `predicted`."""

    actual: Array
    predicted: Array
    intercepts: Array
    slopes: Array


class ElementaryScore(FrozenDataclass):
    functional: Functional
    level: float = 0.5
    centre: float = 0.0  # the origin of θ in a + b·θ, which avoids cancellation when the data are far from 0

    def iter_pieces(self, pairs: tuple[PredictionPair, ...], block: Block) -> Iterator[LinearPieces]:
        actual = pairs[0].evaluate_actual(block)
        for pair in pairs:
            predicted = pair.prediction.evaluate_mean(block)
            signed_weight = block.apply_weights((actual < predicted) - self.level) * (actual != predicted)
            if self.functional == "quantile":
                yield LinearPieces(actual, predicted, signed_weight, np.zeros(len(block)))
            else:
                slopes = 2 * np.abs(signed_weight)
                yield LinearPieces(actual, predicted, slopes * (self.centre - actual), slopes)


class KnotSample(FrozenDataclass):
    """All distinct knots or, if there are more than `max_count`, those with the lowest hashes.

    This is a bottom-k sketch (Cohen and Kaplan, 2007): it can be merged, and is independent of the order of the rows.
    """

    values: Array
    max_count: int
    complete: bool
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, values: Array, max_count: int) -> KnotSample:
        values = values + 0.0  # turns -0.0 into 0.0
        minimum, maximum = float(values.min()), float(values.max())
        selected = _select_low_hashes(values, _PRESELECTION_FACTOR * max_count)
        distinct = np.unique(selected)
        if len(distinct) <= max_count and len(selected) < len(values):
            distinct = np.unique(values)
        complete = len(distinct) <= max_count
        if not complete:
            hashes = mix_bits(distinct.view(np.uint64))
            distinct = distinct[np.argpartition(hashes, max_count)[:max_count]]
        return cls(distinct, max_count, complete, minimum, maximum)

    def __add__(self, other: KnotSample) -> KnotSample:
        union = KnotSample.from_values(np.append(self.values, other.values), self.max_count)
        complete = union.complete and self.complete and other.complete
        minimum, maximum = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        return KnotSample(union.values, self.max_count, complete, minimum, maximum)


def _select_low_hashes(values: Array, count: int) -> Array:
    """Return all the values whose hashes are below a limit that about `count` of them meet. This saves a full sort."""
    if len(values) <= count:
        return values
    limit = np.uint64(((1 << 64) - 1) * count // len(values))
    batches = np.array_split(values, 1 + len(values) // _HASH_BATCH_SIZE)
    return np.concatenate([batch[mix_bits(batch.view(np.uint64)) <= limit] for batch in batches])


def sample_knots(candidates: CandidateLosses, max_count: int) -> KnotSample:
    pairs = candidates.pairs

    def summarise_block(block: Block) -> KnotSample:
        columns = [pairs[0].evaluate_actual(block), *(pair.prediction.evaluate_mean(block) for pair in pairs)]
        return KnotSample.from_values(np.concatenate(columns), max_count)

    return candidates.records.map_reduce(summarise_block)


class CurveGrid(NamedTuple):
    """The curves' coefficients, with one row per candidate.

    Column 2j holds the limit from the left at threshold j, and column 2j + 1 the value at that threshold.
    """

    thresholds: Array
    intercepts: Array
    slopes: Array
    knot_counts: Array  # cumulative, over all candidates
    magnitude: float  # the sum of the absolute values of the terms, which bounds the rounding error

    def evaluate_curves(self, centre: float) -> Array:
        return np.asarray(self.intercepts + self.slopes * (np.repeat(self.thresholds, 2) - centre))


def compute_curve_grid(candidates: CandidateLosses, score: ElementaryScore, thresholds: Array) -> CurveGrid:
    """Compute the curves in one pass. `thresholds` must be sorted, and span all the knots."""
    pairs = candidates.pairs
    column_count = 2 * len(thresholds)

    # Binary search is slow, so it is used only for a knot whose bin has a threshold. Other bins determine the column.
    centre, bin_count = score.centre, min(_MAX_BIN_COUNT, candidates.records.table.row_count)
    bin_width = _BINNED_DEVIATIONS * float(np.median(np.abs(thresholds - centre))) / bin_count or 1.0

    def find_bins(values: Array) -> Array:
        return np.asarray(((values - centre) / bin_width + bin_count / 2).clip(0, bin_count).astype(np.intp))

    with np.errstate(over="ignore"):
        threshold_counts = np.bincount(find_bins(thresholds), minlength=bin_count + 1)
    column_by_bin = np.where(threshold_counts, -1, 2 * threshold_counts.cumsum().clip(max=len(thresholds) - 1))

    def find_columns(knots: Array) -> Array:
        columns = column_by_bin.take(find_bins(knots))
        rows = np.flatnonzero(columns < 0)
        indices = np.searchsorted(thresholds, knots[rows]).clip(max=len(thresholds) - 1)
        columns[rows] = 2 * indices + (thresholds[indices] == knots[rows])
        return np.asarray(columns)

    def summarise_block(block: Block) -> tuple[Array, Array, Array]:
        jumps = np.zeros((2, len(pairs), column_count))
        magnitudes = np.zeros(len(pairs))
        starts = find_columns(pairs[0].evaluate_actual(block))
        knot_counts = len(pairs) * np.bincount(starts, minlength=column_count)
        for index, pieces in enumerate(score.iter_pieces(pairs, block)):
            ends = find_columns(pieces.predicted)
            jumps[:, index] = [
                np.bincount(starts, coefficients, column_count) - np.bincount(ends, coefficients, column_count)
                for coefficients in (pieces.intercepts, pieces.slopes)
            ]
            knot_counts += np.bincount(ends, minlength=column_count)
            distances = np.abs(pieces.predicted - score.centre)
            magnitudes[index] = np.abs(pieces.intercepts).sum() + pieces.slopes @ distances
        return jumps, knot_counts, magnitudes

    jumps, knot_counts, magnitudes = candidates.records.map_reduce(summarise_block)
    intercepts, slopes = np.cumsum(jumps, axis=2)
    return CurveGrid(thresholds, intercepts, slopes, np.cumsum(knot_counts), float(magnitudes.max()))


def collect_jumps(candidates: CandidateLosses, score: ElementaryScore, low: float, high: float) -> list[CurveJumps]:
    """Return each candidate's jumps at the knots in the open interval (`low`, `high`)."""
    pairs = candidates.pairs

    def select_jumps(pieces: LinearPieces) -> CurveJumps:
        starts = np.flatnonzero((pieces.actual > low) & (pieces.actual < high))
        ends = np.flatnonzero((pieces.predicted > low) & (pieces.predicted < high))
        return CurveJumps(
            np.append(pieces.actual[starts], pieces.predicted[ends]),
            np.append(pieces.intercepts[starts], -pieces.intercepts[ends]),
            np.append(pieces.slopes[starts], -pieces.slopes[ends]),
        ).merge_duplicates()

    def summarise_block(block: Block) -> tuple[list[CurveJumps], ...]:
        return tuple([select_jumps(pieces)] for pieces in score.iter_pieces(pairs, block))

    return [
        CurveJumps(*map(np.concatenate, zip(*jumps_by_block, strict=True))).merge_duplicates()
        for jumps_by_block in candidates.records.map_reduce(summarise_block)
    ]
