"""Arguments shared by `risk`, `records_needed` and `simulate`."""

import math
from typing import Any

from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.validation import format_value


def parse_loss_range(loss_range: Any) -> tuple[float, float]:
    """Convert a pair of numbers, or of numeric strings, to increasing floats."""
    try:
        low, high = map(float, loss_range)
    except TypeError, ValueError:
        low = high = math.nan
    if isinstance(loss_range, str) or not low < high:
        raise InputError(
            _(
                "loss_range must be the minimum and maximum loss of one record, such as (0, 1), not {value}.",
                value=format_value(loss_range),
            )
        )
    return low, high
