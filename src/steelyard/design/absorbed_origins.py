"""An origin for each column in each level of one absorbed category, which that level's effect absorbs.

A single origin rounds away the variation within a level whose values are small beside the differences between levels.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.absorbed_dependence import ColumnBatch
from steelyard.tolerances import MAX_CANCELLATION


class LevelOrigins(NamedTuple):
    category_index: int
    values: Array  # by column and level


def find_level_origins(
    batches: Iterable[ColumnBatch], column_count: int, level_counts: Sequence[int]
) -> LevelOrigins | None:
    """Choose the category that narrows the columns most. Return None if none narrows any by MAX_CANCELLATION."""
    lows, highs = ([np.full((column_count, count), limit) for count in level_counts] for limit in (np.inf, -np.inf))
    for batch in batches:
        for low, high, codes in zip(lows, highs, batch.codes, strict=False):
            for index, values in enumerate(batch.values):
                np.minimum.at(low[index], codes, values)
                np.maximum.at(high[index], codes, values)
    ranges = highs[0].max(axis=1) - lows[0].min(axis=1)
    level_ranges = np.array([(high - low).max(axis=1) for low, high in zip(lows, highs, strict=True)])
    is_narrower = (level_ranges > 0) & (MAX_CANCELLATION * level_ranges < ranges)
    if not is_narrower.any():
        return None
    best = int((np.log(ranges) - np.log(level_ranges)).sum(axis=1, where=is_narrower).argmax())
    # The point of each level's range that is nearest to 0. A level whose rows are all separated has no range.
    return LevelOrigins(best, np.nan_to_num(np.clip(0, lows[best], highs[best]), neginf=0.0))
