"""Detect tails too heavy for an upper confidence limit on the mean, with the estimator of Hill (1975)."""

import math

import numpy as np

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass

_CRITICAL_Z = 2.33  # one-sided, at 1%
# Thresholds on the largest loss's share of the sum of squares.
_MIN_HEAVY_TAIL_SHARE = 0.1
_MIN_OUTLIER_SHARE = 0.95
_MIN_RECORDS_FOR_OUTLIER = 50  # in a smaller sample, one loss can dominate by chance


def choose_tail_size(record_count: float) -> int:
    """Return the number of upper order statistics to keep, including the threshold."""
    return 1 + max(1, int(min(record_count / 5, 1.5 * math.sqrt(record_count), 1000)))


class UpperTail(FrozenDataclass):
    """The `size` largest losses of each candidate."""

    values: Array  # shape (candidates, size), unsorted
    size: int
    norms: Array  # the Euclidean norm of all of each candidate's losses

    @staticmethod
    def from_losses(losses: Array, counts: Array | None, size: int) -> UpperTail:
        scales = np.maximum(losses.max(axis=1), -losses.min(axis=1)).clip(1e-300)  # avoids overflow in the squares
        scaled = losses / scales[:, None]
        norms = scales * np.sqrt(np.vecdot(scaled, scaled if counts is None else scaled * counts))
        if counts is not None:
            losses = np.array([_repeat_largest(row, counts, size) for row in losses])
        return UpperTail(_select_largest(losses, size), size, norms)

    def __add__(self, other: UpperTail) -> UpperTail:
        values = _select_largest(np.hstack([self.values, other.values]), self.size)
        return UpperTail(values, self.size, np.hypot(self.norms, other.norms))

    def is_heavy(self, record_count: float) -> Array:
        """Return a boolean for each candidate.

        The extreme value index exceeds 1/2 where the variance is infinite. For lighter tails Hill's estimate converges
        slowly, so the test allows the value for squared Laplace errors, 2/(1 + ln(n/k)).
        """
        ordered = np.sort(self.values, axis=1)
        k, threshold = max(1, ordered.shape[1] - 1), ordered[:, :1]
        hill_estimate = np.log(ordered[:, 1:] / threshold).sum(axis=1) / k
        light_tail_index = max(0.5, 2 / (1 + math.log(max(record_count / k, 1))))
        is_significant = hill_estimate > light_tail_index * (1 + _CRITICAL_Z / math.sqrt(k))
        largest_share = (ordered[:, -1].clip(0) / self.norms) ** 2
        decays_slowly = (threshold[:, 0] > 0) & is_significant & (largest_share > _MIN_HEAVY_TAIL_SHARE)
        has_outlier = (largest_share > _MIN_OUTLIER_SHARE) & (record_count >= _MIN_RECORDS_FOR_OUTLIER)
        return np.asarray(decays_slowly | has_outlier)


def _repeat_largest(losses: Array, counts: Array, size: int) -> Array:
    """Return the `size` largest values of `np.repeat(losses, counts)`, without building it."""
    indices = np.argsort(-losses)[:size]
    cumulative_counts = np.cumsum(counts[indices]).clip(max=size).astype(np.intp)
    return np.repeat(losses[indices], np.diff(cumulative_counts, prepend=0))


def _select_largest(values: Array, size: int) -> Array:
    if values.shape[1] <= size:
        return values
    return np.partition(values, -size, axis=1)[:, -size:].copy()
