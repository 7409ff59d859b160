"""The levels of an integer column, formatted on first use."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.lazy_strings import LazyStrings

_MIN_DEFERRED_LEVELS = 1 << 12


class IntegerLevels(LazyStrings):
    """Behaves as `tuple(map(str, values))`. A fit that needs only the codes and hashes never creates the strings."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values

    def format_strings(self) -> Iterator[str]:
        return map(str, self.values.tolist())

    def read_like(self, labels: Sequence[str]) -> NDArray[Any] | None:
        """Return `labels` as integers of the type of `values`, or None if any is not the plain text of one."""
        if isinstance(labels, IntegerLevels):
            return labels.values if labels.values.dtype == self.values.dtype else None
        try:
            values = np.array([int(label) for label in labels], self.values.dtype)
        except ValueError, OverflowError:
            return None
        return values if IntegerLevels(values) == tuple(labels) else None

    @cached_property
    def _order(self) -> NDArray[Any]:
        return np.argsort(self.values, kind="stable")

    def find_codes(self, labels: Sequence[str]) -> NDArray[Any] | None:
        """Return the index of each of `labels`, or -1 if it is absent. Return None unless they are integers too."""
        if (values := self.read_like(labels)) is None:
            return None
        codes = self._order.take(self.values.searchsorted(values, sorter=self._order), mode="clip")
        return np.where(self.values[codes] == values, codes, -1)

    def __len__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return self is other or self.strings == other

    def __hash__(self) -> int:
        return hash(self.strings)

    def __reduce__(self) -> tuple[Any, ...]:
        return IntegerLevels, (self.values,)


def format_integer_levels(values: NDArray[Any]) -> Sequence[str]:
    levels = IntegerLevels(values)
    return levels if len(values) >= _MIN_DEFERRED_LEVELS else tuple(levels)


def select_levels(levels: Sequence[str], indices: NDArray[Any]) -> Sequence[str]:
    if isinstance(levels, IntegerLevels):
        return format_integer_levels(levels.values[indices])
    return tuple(map(levels.__getitem__, indices.tolist()))
