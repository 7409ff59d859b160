"""The set of all optima over a `LevelDesign`, in the usual case that each level can only move on its own."""

import numpy as np

from steelyard.data.table import Array
from steelyard.design.levels import LevelDesign, invert_arrow
from steelyard.frozen import FrozenDataclass
from steelyard.problems.linear_problem import LinearProblem
from steelyard.solvers.optimal_set import KinkDistances, OptimalFace, OptimalSet
from steelyard.tolerances import RANGE_END_ROUNDING, SUBSPACE_TOLERANCE


class _StepLimits(FrozenDataclass):
    """The longest optimal step down (first row) and up (second row) in each coordinate, as a mergeable summary."""

    lengths: Array

    @classmethod
    def from_cuts(cls, size: int, coordinates: Array, rates: Array, distances: Array) -> _StepLimits:
        """Each cut is rate·step[coordinate] ≤ distance."""
        lengths = np.full((2, size), np.inf)
        np.minimum.at(lengths, (1 * (rates > 0), coordinates), distances / np.abs(rates))
        return cls(lengths)

    def __add__(self, other: _StepLimits) -> _StepLimits:
        return _StepLimits(np.minimum(self.lengths, other.lengths))


def find_optimal_box(problem: LinearProblem, params: Array, face: OptimalFace) -> OptimalSet | None:
    """Return the set of optima of an unconstrained problem, or None unless it is a box in θ."""
    if (is_flat := _find_flat_levels(face.equalities, problem.level_count)) is None:
        return None
    size = problem.size
    # A record moves with one level, so its rates along these two directions identify that level.
    probes = np.array([np.ones(size), np.arange(size)]) * is_flat

    def limit_steps(rates: Array, distances: Array) -> _StepLimits:
        is_moving = rates[0] != 0
        coordinates = np.rint(rates[1, is_moving] / rates[0, is_moving]).astype(np.intp)
        return _StepLimits.from_cuts(size, coordinates, rates[0, is_moving], distances[is_moving])

    def summarise(kinks: KinkDistances) -> _StepLimits:
        return limit_steps(kinks.compute_rates(probes), kinks.distances)

    limits = face.map_reduce(summarise) + limit_steps(probes @ face.inequalities.T, np.zeros(len(face.inequalities)))
    down, up = limits.lengths[:, is_flat]
    if not np.isfinite(down + up).all():
        return None
    canonical = params + problem.jacobian[:, is_flat] @ ((up - down) / 2)
    directions, midpoints = problem.model_jacobian[:, is_flat], problem.coordinates.round_to_model(canonical)
    radii = np.abs(directions) @ ((up + down) / 2)
    ranges = np.column_stack([midpoints - radii, midpoints + radii])
    ranges[np.abs(ranges) <= RANGE_END_ROUNDING * (np.abs(midpoints) + radii)[:, None]] = 0
    return OptimalSet(ranges[:, 0] < ranges[:, 1], ranges, canonical, directions[:, :0])


def _find_flat_levels(equalities: Array, level_count: int) -> Array | None:
    """Return a mask of the levels in no equality, or None unless the equalities fix every other coordinate."""
    rows, codes = np.nonzero(equalities[:, :level_count])
    if not np.array_equal(rows, np.unique(rows)):
        return None
    # A row with no level entry gets an extra level, whose factor is 0.
    scales, all_codes = np.ones(len(equalities)), np.full(len(equalities), level_count)
    scales[rows], all_codes[rows] = equalities[rows, codes], codes
    design = LevelDesign(all_codes, np.append(np.ones(level_count), 0.0), equalities[:, level_count:] / scales[:, None])
    inverse = invert_arrow(design.gram(scales * scales), level_count + 1)
    if inverse is None or not inverse.norm * (scales * scales).max(initial=0) * SUBSPACE_TOLERANCE < 1:
        return None
    return np.delete(inverse.is_flat, level_count)
