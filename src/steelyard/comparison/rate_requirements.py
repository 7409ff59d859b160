"""Requirements on the rates of a binary decision, which `compare` and `optimize_threshold` share."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from steelyard.errors import InputError
from steelyard.expressions.parser import HOMOGLYPHS
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective
from steelyard.objective.rates import RATES, Confusion
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.grouping import Grouping, group_by_category

_DIFFERENCE_PATTERN = re.compile(r"group_difference\s*\(\s*(?P<rate>\w+)\s*,(?P<group>.+)\)", re.DOTALL)


class Rate(FrozenDataclass):
    """A rate of `RATES` or, with `grouping`, the difference between its largest and smallest values by group."""

    name: str
    grouping: Grouping | None = None

    def compute_value(self, get_confusion: Callable[[int | None], Confusion]) -> Any:
        """`get_confusion` takes a group index, or None for all the records."""
        if self.grouping is None:
            return get_confusion(None).compute_rate(self.name)
        largest: Any = 0.0
        smallest: Any = 1.0
        for index in range(len(self.grouping.levels)):
            confusion = get_confusion(index)
            positives, negatives = confusion.positives, confusion.negatives
            # Skip a group whose rate no decision can define, such as the recall of a group with no positives.
            if RATES[self.name](positives, negatives, positives, negatives)[1] > 0:
                rates = confusion.compute_rate(self.name)
                largest, smallest = np.maximum(largest, rates), np.minimum(smallest, rates)
        return np.maximum(largest - smallest, 0.0)


def parse_rate(subject: str, bound_objective: BoundObjective) -> Rate | None:
    """Parse the left side of a requirement. Return None if it is not a rate."""
    normalised = subject.translate(HOMOGLYPHS)
    if normalised in RATES:
        return Rate(normalised)
    match = _DIFFERENCE_PATTERN.fullmatch(normalised)
    if match is None:
        return None
    if match["rate"] not in RATES:
        raise InputError(_("In {text}, the rate must be one of: {rates}.", text=subject, rates=", ".join(RATES)))
    column = add_group_column(bound_objective, subject[slice(*match.span("group"))].strip())
    return Rate(match["rate"], group_by_category(column, bound_objective))


def weights_count_records(objective: Objective) -> bool:
    """Return whether the weights say how many records a row stands for, so that a required rate uses them."""
    return objective.weight_kind in ("frequency", "sampling")
