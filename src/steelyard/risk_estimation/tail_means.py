"""`cvar` in `risk`. It is restated as a mean, to which the methods for unbounded losses apply."""

from dataclasses import replace
from functools import partial

import numpy as np

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.objective.aggregates import ConditionalValueAtRisk
from steelyard.objective.objective import Objective
from steelyard.reweighting.loss_stream import LossBlock, LossStream

MIN_TAIL_RECORDS = 30  # with fewer, the estimate's downward bias is too large a part of its standard error


def check_tail_options(objective: Objective, has_loss_range: bool) -> None:
    if not objective.aggregator.has_risk:
        raise InputError(
            _('risk refuses worst_group. Use aggregate="mean" with by=, whose intervals hold for all groups at once.')
        )
    if has_loss_range:
        raise InputError(_("The interval for cvar does not use a range. Leave out loss_range=."))


def linearise_tail(stream: LossStream, objective: Objective, min_tail_records: int = MIN_TAIL_RECORDS) -> LossStream:
    """Replace each loss by t + max(loss − t, 0)/share, at the sample's threshold t. Other objectives are unchanged.

    Their mean is the sample's CVaR, and has its asymptotic variance (Trindade et al., 2007).
    """
    aggregator = objective.aggregator
    if not isinstance(aggregator, ConditionalValueAtRisk):
        return stream
    blocks = stream.map_reduce(
        lambda rows: [(rows.losses.T, rows.apply_weights(np.ones(len(rows))), [rows.record_count])]
    )
    if blocks is None:
        return stream
    losses, weights, counts = map(np.concatenate, zip(*blocks, strict=True))
    if counts.sum() * float(aggregator.share) < min_tail_records:
        raise InputError(
            _(
                "An interval for {aggregate} needs at least {count} records in the tail. Lower the level, or add "
                "records.",
                aggregate=objective.aggregate,
                count=min_tail_records,
            )
        )
    thresholds = np.array([aggregator.select_tail(column, weights, np.empty(0))[0] for column in losses.T])
    thresholds[np.isinf(thresholds)] = 0  # such a candidate keeps its infinite losses
    return stream.transform_blocks(partial(_compute_pseudo_values, thresholds[:, None], float(aggregator.share)))


def _compute_pseudo_values(thresholds: Array, share: float, rows: LossBlock) -> LossBlock:
    return replace(rows, losses=thresholds + np.maximum(rows.losses - thresholds, 0) / share)
