"""Look up the labels of a block among the levels of a fitted category."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

_MAX_CACHED_MAPPINGS = 4
_MAX_LEVELS_PER_ROW = 64  # A smaller block looks up only its own labels.


class LevelIndex:
    """Blocks often share one tuple of levels, which is then looked up only once."""

    def __init__(self, levels: Sequence[str]) -> None:
        self.levels = levels
        self._mappings: dict[int, tuple[Sequence[str], Any]] = {}  # holding each tuple keeps its id unique

    def __reduce__(self) -> tuple[Any, ...]:
        return LevelIndex, (self.levels,)

    @cached_property
    def _code_by_level(self) -> dict[str, int]:
        return dict(zip(self.levels, range(len(self.levels)), strict=True))

    def encode(self, labels: Any) -> Any:
        """Return each row's index in `levels`, or -1 if its label is missing or is not there."""
        if labels.levels is self.levels:
            return labels.codes
        if (entry := self._mappings.get(id(labels.levels))) is None:
            if len(labels.levels) > _MAX_LEVELS_PER_ROW * len(labels):
                return labels.recode(self._code_by_level)
            if len(self._mappings) >= _MAX_CACHED_MAPPINGS:
                self._mappings.clear()
            codes = self.levels.find_codes(labels.levels) if hasattr(self.levels, "find_codes") else None
            if codes is None:
                codes = np.fromiter(map(self._code_by_level.get, labels.levels, repeat(-1)), np.intp)
            entry = labels.levels, np.append(codes, -1)
            self._mappings[id(labels.levels)] = entry
        return entry[1][labels.codes]
