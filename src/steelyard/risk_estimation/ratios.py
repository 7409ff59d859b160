"""WAPE, MASE and RMSSE in `risk`. Each ratio is restated as a mean, to which every method applies."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.inference.dependence import Dependence, LabelKey, resolve_dependence
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective
from steelyard.objective.series_weights import SERIES_SCALE_COLUMN
from steelyard.reweighting.loss_stream import LossBlock, LossStream
from steelyard.risk_estimation.held_out_losses import HeldOutLosses
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.series_errors import splits_series


def check_ratio_options(objective: Objective, actual: Any, loss_range: Any) -> None:
    if objective.aggregator.is_ratio and (actual is None or loss_range is not None):
        raise InputError(
            _("{metric} is a ratio. It needs the outcome, and takes no loss_range. Use mae.", metric=objective.loss)
        )


def resolve_series_dependence(
    bound_objective: BoundObjective, cluster: str | None, time: str | None, independent: bool
) -> Dependence:
    """For a mean over series, the series are the default clusters, and `time` only orders the training rows."""
    scaler = bound_objective.series_scaler
    if scaler is None or not scaler.series_columns:
        return resolve_dependence(bound_objective.table, cluster, time, independent)
    if cluster is not None or independent:
        return resolve_dependence(bound_objective.table, cluster, None, independent)
    return Dependence(LabelKey(add_group_column(bound_objective, scaler.series_columns)))


def scale_series_losses(held_out: HeldOutLosses, dependence: Dependence) -> HeldOutLosses:
    """Move each series' scale from the weights to the losses. Other objectives are unchanged."""
    scorer, cluster = held_out.scorer, dependence.cluster
    if not scorer.bound_objective.objective.is_scaled:
        return held_out
    if scorer.bound_objective.loss.is_series_root and (
        held_out.training_streams
        or cluster is None
        or dependence.time is not None
        or splits_series(scorer.records, lambda block: (cluster(block) >> 1).astype(np.int64))
    ):
        raise InputError(
            _("Under rmsse, risk needs fixed predictions of several series, and clusters of whole series. Use mase.")
        )
    training_streams = {name: one.transform_blocks(_divide_by_scale) for name, one in held_out.training_streams.items()}
    return replace(
        held_out, stream=held_out.stream.transform_blocks(_divide_by_scale), training_streams=training_streams
    )


def _divide_by_scale(rows: LossBlock) -> LossBlock:
    return replace(rows, losses=rows.losses / rows.block.numbers[SERIES_SCALE_COLUMN], weights=rows.block.denominators)


def has_random_denominator(objective: Objective) -> bool:
    return objective.aggregator.is_ratio and not objective.is_scaled


def linearise_ratio(stream: LossStream, objective: Objective) -> LossStream:
    """Replace the losses a by R + (a − R·d)/mean(d), whose mean is the ratio R and whose variance is that of R.

    This is the delta method for a ratio estimator (Cochran, 1977). Other objectives are unchanged.
    """
    if not has_random_denominator(objective) or (sums := stream.map_reduce(_sum_ratio_terms)) is None:
        return stream
    loss_sums, denominator, total_weight = sums
    if not denominator:
        raise InputError(_("Every outcome is 0, so wape has no denominator. Use mae."))
    return stream.transform_blocks(partial(_compute_pseudo_values, loss_sums / denominator, denominator / total_weight))


def _get_denominator_terms(rows: LossBlock) -> Array:
    """Return d without its weight, since raking may have changed the weights."""
    terms, weights = rows.block.denominators, rows.block.weights
    assert terms is not None
    return terms if weights is None else terms / weights


def _sum_ratio_terms(rows: LossBlock) -> tuple[Any, ...]:
    terms = (rows.losses, _get_denominator_terms(rows), np.ones(len(rows)))
    return tuple(rows.apply_weights(values).sum(axis=-1) for values in terms)


def _compute_pseudo_values(ratios: Array, mean_denominator: float, rows: LossBlock) -> LossBlock:
    influences = (rows.losses - ratios[:, None] * _get_denominator_terms(rows)) / mean_denominator
    return replace(rows, losses=ratios[:, None] + influences)
