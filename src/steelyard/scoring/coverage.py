"""The coverage and width of forecast intervals, and the records whose quantiles cross."""

from itertools import pairwise
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.aggregates import AGGREGATES
from steelyard.objective.losses.probabilistic import Pinball
from steelyard.scoring.loss_sums import (
    TopRecords,
    index_sums_by_label,
    select_top_records,
    summarise_losses,
    summarise_losses_by_label,
)
from steelyard.scoring.scorer import PredictionPair, Scorer

_MEAN = AGGREGATES["mean"]


class QuantileDiagnostics(FrozenDataclass):
    """Keyword arguments for result records, which are empty unless the forecasts are quantiles."""

    fields: dict[str, dict[str, Any]]  # `crossed`, and for an interval `coverage` and `width`, by candidate
    notes: list[str]


def _evaluate_quantiles(pair: PredictionPair, block: Block) -> list[Array]:
    assert pair.prediction.distribution is not None
    return pair.prediction.distribution.evaluate_components(block)


def measure_intervals(pair: PredictionPair, block: Block) -> dict[str, Array]:
    """Return the weighted terms of each mean, for the outermost quantiles. An outcome on an end is covered."""
    if not isinstance(pair.loss, Pinball) or len(quantiles := _evaluate_quantiles(pair, block)) < 2:
        return {}
    lower, upper, actual = quantiles[0], quantiles[-1], pair.evaluate_actual(block)
    is_covered = (lower <= actual) & (actual <= upper)
    return {"coverage": block.apply_weights(is_covered * 1.0), "width": block.apply_weights(upper - lower)}


def _summarise_pair(pair: PredictionPair, block: Block) -> tuple[int, TopRecords, dict[str, Any]]:
    is_crossed = np.zeros(len(block), dtype=bool)
    for lower, upper in pairwise(_evaluate_quantiles(pair, block)):
        is_crossed |= lower > upper
    sums = {name: summarise_losses(terms, block, _MEAN) for name, terms in measure_intervals(pair, block).items()}
    return int(is_crossed.sum()), select_top_records(is_crossed * 1.0, block, 1), sums


def diagnose_quantiles(scorer: Scorer) -> QuantileDiagnostics:
    pairs = scorer.pairs
    diagnostics = QuantileDiagnostics({pair.prediction.name: {} for pair in pairs}, [])
    if not isinstance(scorer.bound_objective.loss, Pinball):
        return diagnostics
    summaries = scorer.records.map_reduce(lambda block: tuple(_summarise_pair(pair, block) for pair in pairs))
    for (name, fields), (count, first, sums) in zip(diagnostics.fields.items(), summaries, strict=True):
        fields.update({key: total.compute_value(total.count) for key, total in sums.items()}, crossed=count)
        if count:
            diagnostics.notes.append(
                _(
                    "The quantiles of {name} are crossed in {count} of the records, first in row {row}. They were "
                    "scored as given; sorting them would not raise the loss.",
                    name=name,
                    count=count,
                    row=first.entries[0].row,
                )
            )
    return diagnostics


def measure_group_intervals(scorer: Scorer, by: str) -> dict[str, dict[str, float]]:
    """Return the `coverage` and `width` of the only candidate in each group, if it forecasts quantiles."""
    (pair,) = scorer.pairs
    if not isinstance(pair.loss, Pinball):
        return {}

    def summarise_block(block: Block) -> dict[str, Any]:
        measures = measure_intervals(pair, block).items()
        return {name: summarise_losses_by_label(terms, block, _MEAN, block.labels[by]) for name, terms in measures}

    fields_by_group: dict[str, dict[str, float]] = {}
    for name, totals in scorer.records.map_reduce(summarise_block).items():
        for group, sums in index_sums_by_label(totals, _MEAN).items():
            fields_by_group.setdefault(group, {})[name] = sums.compute_value(sums.count)
    return fields_by_group
