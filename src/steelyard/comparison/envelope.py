"""The lower envelope of lines a + b·t over t ≥ 0, which gives the winner as a function of one parameter."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from steelyard.comparison.rounding import BoundedValue, Scalar, get_exact, merge_ties
from steelyard.results.comparison import Flip, WinningInterval

# After rounding, lines through one common point can appear to leave a segment of this relative width.
_MIN_RELATIVE_WIDTH = 1e-10


class EnvelopeSegment(NamedTuple):
    """An interval of t, and the candidates whose line is lowest on it."""

    low: Scalar
    high: Scalar
    winners: list[str]

    @property
    def has_width(self) -> bool:
        if isinstance(self.low, float):
            return bool(self.high > self.low * (1 + _MIN_RELATIVE_WIDTH))
        return bool(self.high > self.low)


def compute_lower_envelope(
    names: Sequence[str], intercepts: Sequence[BoundedValue], slopes: Sequence[BoundedValue]
) -> list[EnvelopeSegment]:
    """Return the segments in order of t, by gift wrapping (Jarvis, 1973) on the lines.

    An infinite slope contributes nothing at t = 0, so the first segment may be that single point.
    """
    merged_intercepts = merge_ties(intercepts)
    names_by_line: dict[tuple[Scalar, Scalar], list[str]] = {}
    for name, intercept, slope in zip(names, merged_intercepts, merge_ties(slopes), strict=True):
        if intercept < math.inf and slope < math.inf:
            names_by_line.setdefault((intercept, slope), []).append(name)

    low: Scalar = Fraction(0) if isinstance(merged_intercepts[0], Fraction) else 0.0
    intercept, slope = min(names_by_line, default=(math.inf, math.inf))
    segments = []
    min_intercept = min(merged_intercepts)
    if min_intercept < intercept:
        winners = [name for name, value in zip(names, merged_intercepts, strict=True) if value == min_intercept]
        segments.append(EnvelopeSegment(low, low, winners))
    if not names_by_line:
        return [*segments, EnvelopeSegment(low, math.inf, list(names))]

    while crossings := [((a - intercept) / (slope - b), b, a) for a, b in names_by_line if b < slope]:
        high, next_slope, next_intercept = min(crossings)
        segment = EnvelopeSegment(low, high, names_by_line[intercept, slope])
        if segment.has_width:
            segments.append(segment)
            low = high
        intercept, slope = next_intercept, next_slope
    return [*segments, EnvelopeSegment(low, math.inf, names_by_line[intercept, slope])]


def build_intervals(segments: Iterable[EnvelopeSegment]) -> list[WinningInterval]:
    return [
        WinningInterval(
            low=float(low), high=float(high), exact_low=get_exact(low), exact_high=get_exact(high), winners=winners
        )
        for low, high, winners in segments
    ]


def build_flips(segments: Sequence[EnvelopeSegment], group: str | None = None) -> list[Flip]:
    """Return a flip for each breakpoint between consecutive segments."""
    return [
        Flip(
            at=float(above.low),
            exact=get_exact(above.low),
            below=_select_distinct_winner(below, above),
            above=_select_distinct_winner(above, below),
            group=group,
        )
        for below, above in pairwise(segments)
    ]


def _select_distinct_winner(segment: EnvelopeSegment, neighbour: EnvelopeSegment) -> str:
    """Return a winner of `segment`, preferring one that does not also win in `neighbour`."""
    return next((name for name in segment.winners if name not in neighbour.winners), segment.winners[0])


def compute_fold_change(multiplier: float) -> float:
    """Return the distance of `multiplier` from 1, as a ratio of at least 1."""
    return max(multiplier, 1 / multiplier) if multiplier > 0 else math.inf
