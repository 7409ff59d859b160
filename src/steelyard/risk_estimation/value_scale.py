"""Scores and metrics in `risk`: their restatement as losses, and the return to their own scale."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.results.risk import Risk, RiskInterval
from steelyard.reweighting.loss_stream import LossBlock, LossStream


class ValueScale(FrozenDataclass):
    """A candidate's reported value is `offset` + its sign × its mean loss. The default is a plain loss."""

    offset: float = 0.0
    signs: Any = 1.0  # one for all the candidates, or an array with one for each
    value_range: tuple[float, float] | None = None  # replaces the range of the loss in the result

    @property
    def is_descending(self) -> bool:
        """Whether the greatest value is the best."""
        return np.ndim(self.signs) == 0 and self.signs < 0

    @staticmethod
    def for_scores(low: float, high: float) -> tuple[ValueScale, tuple[float, float]]:
        """Reflect scores within their range, or about 0 if it is unbounded. Also return the range of the losses."""
        if math.isfinite(high - low):
            return ValueScale(low + high, -1.0), (low, high)
        return ValueScale(0.0, -1.0, (low, high)), (-high, -low)

    def convert_stream(self, stream: LossStream) -> LossStream:
        """Convert values on the reported scale to losses."""
        offset, signs = self.offset, np.reshape(self.signs, (-1, 1))

        def convert_block(rows: LossBlock) -> LossBlock:
            return replace(rows, losses=(rows.losses - offset) * signs)

        return stream.transform_blocks(convert_block)

    def restore_result(self, result: Risk) -> Risk:
        """Convert a result for the losses to the reported scale."""
        names = [candidate.name for candidate in result.candidates]
        signs: Array = np.broadcast_to(self.signs, len(names))
        sign_by_name = dict(zip(names, signs.tolist(), strict=True))

        def convert_interval[Interval: RiskInterval](interval: Interval, offset: float, sign: float) -> Interval:
            lower, upper = sorted([offset + sign * interval.lower, offset + sign * interval.upper])
            estimate = getattr(interval, "estimate", None)
            changes = {} if estimate is None else {"estimate": offset + sign * estimate}
            return interval._replace(lower=lower, upper=upper, **changes)

        def convert_values[Interval: RiskInterval](intervals: list[Interval]) -> list[Interval]:
            return [convert_interval(interval, self.offset, sign_by_name[interval.name]) for interval in intervals]

        # Differences of a bias are those of its magnitude.
        difference_sign = -1.0 if self.is_descending else 1.0
        return result._replace(
            candidates=convert_values(result.candidates),
            differences=[convert_interval(difference, 0.0, difference_sign) for difference in result.differences],
            methods=result.methods
            and [entry._replace(intervals=convert_values(entry.intervals)) for entry in result.methods],
            loss_range=list(self.value_range or result.loss_range),
            greater_is_better=self.is_descending,
        )
