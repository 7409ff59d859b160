"""Rates of a binary confusion matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
lazy from steelyard.objective.sorted_scores import SortedScores, sum_above_cuts


class Confusion(NamedTuple):
    """Weighted counts, as scalars or arrays that broadcast. `positives` and `negatives` are of the actual classes."""

    true_positives: Any
    false_positives: Any
    positives: Any
    negatives: Any

    @classmethod
    def from_records(cls, actual: Array, decisions: Array) -> Confusion:
        """Return the counts of each record, given 0/1 outcomes and decisions."""
        return cls(actual * decisions, (1 - actual) * decisions, actual, 1 - actual)

    @classmethod
    def from_cuts(
        cls, scores: SortedScores, is_positive: Array, weights: Array | None, mask: Array | None = None
    ) -> Confusion:
        """Return the counts of the records in `mask` when those above each cut are predicted positive."""
        positives = scores.sum_by_level(weights, is_positive if mask is None else is_positive & mask)
        true_positives = sum_above_cuts(positives)
        false_positives = sum_above_cuts(scores.sum_by_level(weights, mask) - positives)
        return cls(true_positives, false_positives, true_positives[0], false_positives[0])

    def select_cut(self, cut: Any) -> Confusion:
        return Confusion(self.true_positives[cut], self.false_positives[cut], self.positives, self.negatives)

    def compute_rate(self, name: str) -> Any:
        """Return a rate of `RATES`. As in scikit-learn, 0/0 is 0."""
        numerator, denominator = RATES[name](*self)
        return numerator / np.where(denominator > 0, denominator, 1)


# The numerator and the denominator of each rate. Both are linear in the counts.
RATES: dict[str, Callable[[Any, Any, Any, Any], tuple[Any, Any]]] = {
    "selection_rate": lambda tp, fp, positives, negatives: (tp + fp, positives + negatives),
    "recall": lambda tp, fp, positives, negatives: (tp, positives),
    "precision": lambda tp, fp, positives, negatives: (tp, tp + fp),
    "false_positive_rate": lambda tp, fp, positives, negatives: (fp, negatives),
    "f1": lambda tp, fp, positives, negatives: (2 * tp, tp + fp + positives),
    "accuracy": lambda tp, fp, positives, negatives: (tp + (negatives - fp), positives + negatives),
}
