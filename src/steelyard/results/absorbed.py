"""The effects of the categories after the bar of a formula."""

import math
from itertools import chain

from steelyard.results.record import Record


class AbsorbedCategory(Record):
    """One category. Each list has an entry for each level."""

    name: str
    levels: list[str]
    effects: list[float]
    components: list[int] | None  # of the graph of the two largest categories; None for the others
    directions: list[int] | None  # Where these do not sum to 0, a row is separated, and its η is infinite.
    null_effects: list[float] | None  # with `null_slopes`, a direction that changes no fitted row
    origins: list[list[float]] | None = None  # for each parameter, in place of `AbsorbedEffects.origin`, which is 0


class AbsorbedEffects(Record):
    """η = offset + constant + Σ parameter·(column − origin) + the effect of each category."""

    categories: list[AbsorbedCategory]  # by decreasing number of levels
    origin: list[float]  # one for each parameter
    constant: float
    rank: int  # the degrees of freedom that the effects use
    component_count: int
    separated_count: int  # of records
    null_slopes: list[float] | None
    null_tolerance: float

    def _is_valid(self, parameter_count: int) -> bool:
        numbers = [self.constant, *self.origin, *(self.null_slopes or ())]
        for index, category in enumerate(self.categories):
            optional_lists = category.components, category.directions, category.null_effects
            expected = index < 2, self.separated_count > 0, self.null_slopes is not None
            lengths = {
                len(values) for values in (category.levels, category.effects, *optional_lists) if values is not None
            }
            if (
                lengths != {len(set(category.levels))}
                or tuple(values is not None for values in optional_lists) != expected
            ):
                return False
            if max(map(abs, [*(category.components or ()), *(category.directions or ())]), default=0) >= 2**40:
                return False
            numbers += [*category.effects, *(category.null_effects or ())]
        has_lengths = len(self.origin) == len(self.null_slopes or self.origin) == parameter_count
        for index, category in enumerate(one for one in self.categories if one.origins is not None):
            origins = category.origins or []
            if index or any(self.origin) or list(map(len, origins)) != [len(category.levels)] * parameter_count:
                return False
            numbers += chain.from_iterable(origins)
        return has_lengths and all(map(math.isfinite, numbers))
