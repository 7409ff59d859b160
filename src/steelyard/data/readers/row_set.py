"""A set of row numbers that is stored as ranges, so that its size does not depend on their length."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import batched

from steelyard.frozen import FrozenDataclass


class RowSet(FrozenDataclass):
    bounds: tuple[int, ...] = ()  # the start and stop of each half-open range, strictly increasing

    @classmethod
    def from_ranges(cls, ranges: Iterable[tuple[int, ...]]) -> RowSet:
        """Return the union of half-open (start, stop) ranges."""
        bounds: list[int] = []
        for start, stop in sorted(ranges):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], stop)
            else:
                bounds += [start, stop]
        return cls(tuple(bounds))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, row: int) -> bool:
        return bisect_right(self.bounds, row) % 2 == 1

    def __or__(self, rows: Iterable[int]) -> RowSet:
        return self.from_ranges([*batched(self.bounds, 2, strict=True), *((row, row + 1) for row in rows)])

    def isdisjoint(self, rows: range) -> bool:
        """Whether the set has none of the consecutive `rows`."""
        first, last = bisect_right(self.bounds, rows.start), bisect_right(self.bounds, rows.stop - 1)
        return not rows or (first == last and first % 2 == 0)

    def count_leading(self) -> int:
        """Return the number of consecutive rows in the set, starting from row 1."""
        return self.bounds[1] - 1 if 1 in self else 0
