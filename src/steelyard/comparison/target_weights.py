"""`target` in `compare`: the raking factors multiply the objective's weights, which every analysis then uses."""

from hashlib import blake2b
from typing import Any

import numpy as np

from steelyard.data.table import Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.expressions.ast import ONE, Call, Column, LabelTest, Node, make_product
from steelyard.expressions.evaluate import Arithmetic, SpecialForm
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _
from steelyard.objective.objective import Objective
from steelyard.reweighting.loss_stream import LossBlock, LossStream
from steelyard.reweighting.raking import Raking
from steelyard.reweighting.target import Target
from steelyard.scoring.scorer import Scorer
from steelyard.scoring.tails import compute_group_keys


class _TargetFactor(SpecialForm):
    """Its arguments only declare the columns that it reads."""

    raking: Raking
    total_weight: float

    def evaluate(self, arguments: tuple[Node, ...], rows: Any, arithmetic: Arithmetic) -> Any:
        return self.total_weight * self.raking.compute_factors(rows)


def _varies_within_series(scorer: Scorer, raking: Raking) -> bool:
    """Return whether the records of some series have different factors."""
    assert scorer.bound_objective.series_scaler is not None
    columns = tuple(scorer.bound_objective.series_scaler.series_columns)
    records = scorer.bound_objective.open_dataset(scorer.records.request | ColumnRequest(labels=columns))
    pairs = records.map_reduce(
        lambda block: set(zip(compute_group_keys(block, columns).tolist(), raking.compute_factors(block), strict=True))
    )
    return len(pairs) > len(dict(pairs))


def apply_target(scorer: Scorer, target: Target, exact: bool) -> tuple[Raking, list[str]]:
    """Reopen the records of `scorer` with the target's weights, which keep the total weight."""
    objective, records = scorer.bound_objective.objective, scorer.records
    if exact or objective.aggregator.epigraph or objective.aggregator.divides_by_count:
        raise InputError(
            _("target= cannot be combined with exact=True, max or mean_per_record. State weights instead.")
        )
    is_scaled = objective.is_scaled

    def read_weights(block: Block) -> LossBlock:
        return LossBlock(block, np.empty((0, len(block))), block.denominators if is_scaled else block.weights)

    raking, notes = target.rake_stream(LossStream(((records, read_weights),)), records.table.row_count)
    if is_scaled and _varies_within_series(scorer, raking):
        raise InputError(_("Under mase and rmsse, the columns of target= must be constant in each series. Use mae."))
    operator = _TargetFactor("target")
    operator.raking = raking
    operator.total_weight = records.counts.denominator_total if is_scaled else records.counts.total_weight
    columns: tuple[Node, ...] = (
        *map(Column, target.request.numbers),
        *(LabelTest(name, "") for name in target.request.labels),
    )
    scorer.bound_objective.weights = make_product(scorer.bound_objective.weights or ONE, Call(operator, columns))
    scorer.open_records(records.request)
    return raking, notes


def name_target_weights(objective: Objective, raking: Raking) -> Objective:
    """Return the objective as a result states it. The digest keeps the values of different targets apart."""
    shares = [(share.column, share.category, round(share.target, 12)) for share in raking.target_shares]
    factor: Node = Column("target_" + blake2b(ascii(shares).encode(), digest_size=4).hexdigest())
    text = format_expression(factor)
    if objective.weights is not None:
        text = f"({objective.weights if isinstance(objective.weights, str) else 'weights'})*{text}"
    return objective.replace(weights=text, sigma=None)
