"""The smallest reweighting, and the fewest dropped records, that would end the winner's lead.

Dropping records in descending order of gain leaves the winner's smallest gains, and the lead ends once their sum is at
most its total deficit. The search therefore counts how many of the smallest gains fit within that budget. It is a
weighted selection problem, solved in bounded memory by radix selection on the bits of the gains.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.comparison.gaps import MAX_LISTED_RECORDS, GapSummary, build_record_gaps, iter_loss_differences
from steelyard.comparison.rounding import Scalar, get_exact
from steelyard.data.table import Array, Block
from steelyard.frozen import FrozenDataclass
from steelyard.results.comparison import RivalMargin, Robustness
from steelyard.tolerances import TIE_TOLERANCE
lazy from steelyard.execution.exact import sum_rationals
lazy from steelyard.expressions.rational import to_fraction, to_rational

MAX_GAINS_IN_MEMORY = 1 << 19  # over all rivals
_BIN_COUNT = 256


class _GainBracket(NamedTuple):
    """All gains below `low` fit within the budget, and none above `high` does."""

    low: float
    high: float
    max_count: int  # an upper bound on the number of gains in the bracket


class _BracketedGains(NamedTuple):
    count_below: int
    total_below: float
    chunks: list[Array]  # the gains in the bracket, one array per block


class _GainHistogram(FrozenDataclass):
    """Statistics for each bin. Bin 0 holds the gains below the bracket."""

    counts: Array
    totals: Array
    minima: Array
    maxima: Array

    def __add__(self, other: _GainHistogram) -> _GainHistogram:
        return _GainHistogram(
            self.counts + other.counts,
            self.totals + other.totals,
            np.minimum(self.minima, other.minima),
            np.maximum(self.maxima, other.maxima),
        )


class _LeadSummary(NamedTuple):
    gained: Scalar
    lost: Scalar
    drop_count: int


def compute_robustness(
    candidates: CandidateLosses, offsets: Sequence[Scalar], gaps: Sequence[GapSummary], tied_names: set[str]
) -> Robustness:
    """The winner is the first candidate. `offsets` has one entry per rival, and `gaps` must include those offsets."""
    if candidates.exact:
        leads = _summarise_leads_exactly(candidates, offsets)
    else:
        leads = _summarise_leads(candidates, [float(offset) for offset in offsets], gaps)
    margins = []
    for rival, offset, gap, lead in zip(candidates.names[1:], offsets, gaps, leads, strict=True):
        if rival in tied_names:
            weight_ratio, drop_count = type(lead.lost)(1), 0
        else:
            weight_ratio = lead.gained / lead.lost if lead.lost else math.inf
            drop_count = lead.drop_count
        leaves_a_record = drop_count < candidates.records.counts.positive_count
        listed_count = min(drop_count, MAX_LISTED_RECORDS) if leaves_a_record else 0
        margins.append(
            RivalMargin(
                rival=rival,
                weight_ratio=float(weight_ratio),
                exact=get_exact(weight_ratio),
                records_to_drop=drop_count if leaves_a_record else math.inf,
                records=build_record_gaps(gap.largest_gains, candidates.denominator, listed_count),
                offset=float(offset),
            )
        )
    return combine_margins(margins)


def combine_margins(margins: list[RivalMargin]) -> Robustness:
    return Robustness(
        weight_ratio=min((margin.weight_ratio for margin in margins), default=math.inf),
        records_to_drop=min((margin.records_to_drop for margin in margins), default=math.inf),
        rivals=margins,
    )


def _summarise_leads(
    candidates: CandidateLosses, offsets: Sequence[float], gaps: Sequence[GapSummary]
) -> list[_LeadSummary]:
    retained_counts = []
    for rivals, batch in candidates.iter_batches():
        retained_counts += _count_retained_gains(batch, offsets[rivals], gaps[rivals])
    return [
        _LeadSummary(gap.gained, gap.lost, gap.win_count - retained_count)
        for gap, retained_count in zip(gaps, retained_counts, strict=True)
    ]


def _summarise_leads_exactly(candidates: CandidateLosses, offsets: Sequence[Scalar]) -> list[_LeadSummary]:
    exact_offsets = [to_rational(offset) for offset in offsets]

    def collect_differences(block: Block, losses: Iterator[Array]) -> tuple[list[Array], ...]:
        return tuple([differences] for differences in iter_loss_differences(block, losses, exact_offsets))

    leads = []
    for chunks in candidates.map_reduce(collect_differences):
        differences = np.concatenate(chunks)
        gains = differences[differences > 0]
        lost = -sum_rationals(differences[differences < 0])
        drop_count = len(gains) - _count_within_budget(gains, lost)
        leads.append(_LeadSummary(to_fraction(sum_rationals(gains)), to_fraction(lost), drop_count))
    return leads


def _count_retained_gains(
    candidates: CandidateLosses, offsets: Sequence[float], gaps: Sequence[GapSummary]
) -> list[int]:
    """For each rival, count the winner's smallest gains whose sum is at most its deficit."""
    budgets = [gap.lost * (1 + TIE_TOLERANCE) for gap in gaps]
    counts = [0] * len(gaps)
    brackets = {}
    for rival, gap in enumerate(gaps):
        if gap.win_count and budgets[rival] > 0:
            high = min(budgets[rival], gap.largest_gains.entries[0].value)
            brackets[rival] = _GainBracket(min(high, gap.lost / gap.win_count), high, gap.win_count)

    while sum(bracket.max_count for bracket in brackets.values()) > MAX_GAINS_IN_MEMORY:
        histograms = _scan_gains(candidates, offsets, brackets, _build_histogram)
        brackets = {}
        for rival, histogram in histograms.items():
            counts[rival], narrower = _narrow_bracket(histogram, budgets[rival])
            if narrower is not None:
                brackets[rival] = narrower

    if brackets:
        for rival, gains in _scan_gains(candidates, offsets, brackets, _select_gains).items():
            remaining_budget = budgets[rival] - gains.total_below
            counts[rival] = gains.count_below + _count_within_budget(np.concatenate(gains.chunks), remaining_budget)
    return counts


def _scan_gains[Summary](
    candidates: CandidateLosses,
    offsets: Sequence[float],
    brackets: dict[int, _GainBracket],
    summarise: Callable[[Array, _GainBracket], Summary],
) -> dict[int, Summary]:
    """Apply `summarise` to the loss differences of each rival in `brackets`, in one pass."""
    selected_offsets = [offsets[rival] for rival in brackets]

    def summarise_block(block: Block, losses: Iterator[Array]) -> tuple[Summary, ...]:
        differences = iter_loss_differences(block, losses, selected_offsets)
        return tuple(map(summarise, differences, brackets.values(), strict=True))

    selected = candidates.select_indices([0, *(rival + 1 for rival in brackets)])
    return dict(zip(brackets, selected.map_reduce(summarise_block), strict=True))


def _select_gains(differences: Array, bracket: _GainBracket) -> _BracketedGains:
    is_below = differences < bracket.low
    count_below = np.count_nonzero(is_below) - np.count_nonzero(differences <= 0)
    total_below = differences.clip(0, bracket.low) @ is_below.astype(np.float64)
    gains = np.compress(~is_below & (differences <= bracket.high), differences)
    return _BracketedGains(int(count_below), float(total_below), [gains])


def _build_histogram(differences: Array, bracket: _GainBracket) -> _GainHistogram:
    count_below, total_below, (gains,) = _select_gains(differences, bracket)
    # Positive floats have the order of their bit patterns, so these bins narrow any bracket in a few passes.
    low_bits, high_bits = np.array([bracket.low, bracket.high]).view(np.int64).tolist()
    shift = ((high_bits - low_bits) // _BIN_COUNT).bit_length()
    bins = ((gains.view(np.int64) - low_bits) >> shift) + 1
    counts = np.bincount(bins, minlength=_BIN_COUNT + 1)
    totals = np.bincount(bins, gains, _BIN_COUNT + 1).astype(float)  # NumPy returns integers for empty input
    counts[0], totals[0] = count_below, total_below
    minima, maxima = np.full(_BIN_COUNT + 1, np.inf), np.zeros(_BIN_COUNT + 1)
    np.minimum.at(minima, bins, gains)
    np.maximum.at(maxima, bins, gains)
    return _GainHistogram(counts, totals, minima, maxima)


def _narrow_bracket(histogram: _GainHistogram, budget: float) -> tuple[int, _GainBracket | None]:
    """Return the number of gains known to fit within `budget`, and the bracket that is still undecided, if any."""
    cumulative_totals = np.cumsum(histogram.totals)
    boundary_bin = max(1, int(np.count_nonzero(cumulative_totals <= budget)))
    count = int(histogram.counts[:boundary_bin].sum())
    if boundary_bin > _BIN_COUNT or not histogram.counts[boundary_bin]:
        return count, None
    bin_size = int(histogram.counts[boundary_bin])
    low, high = float(histogram.minima[boundary_bin]), float(histogram.maxima[boundary_bin])
    if low < high:
        return count, _GainBracket(low, high, bin_size)
    remaining_budget = budget - cumulative_totals[boundary_bin - 1]
    return count + min(bin_size, int(remaining_budget / low)), None


def _count_within_budget(gains: Array, budget: Any) -> int:
    return int(np.count_nonzero(np.cumsum(np.sort(gains)) <= budget))
