"""The box of a global search: from the constraints, and from the data where they leave a parameter unbounded."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from steelyard.certificates.partition import decode_leaves
from steelyard.data.table import Array
from steelyard.expressions.ast import Call, Column, Parameter, walk_nodes
from steelyard.expressions.constraints import ConstraintRow
from steelyard.models.named_curves import NamedCurve
from steelyard.problems.nonlinear.oscillations import find_phase_periods
from steelyard.problems.nonlinear.separable import Boxes, SeparableProblem
from steelyard.results.fit import Fit
from steelyard.tolerances import REMAINDER_INFLATION

_REGION_FACTOR = 10


def build_root_box(
    problem: SeparableProblem, rows: Sequence[ConstraintRow], region: Mapping[str, Sequence[float]]
) -> Boxes:
    """Return a box that holds every feasible point of `region`, up to whole periods of a phase. It may be infinite."""
    curve = problem.curve
    low, high = _propagate_bounds(rows, len(curve.params))
    for name, (region_low, region_high) in region.items():
        index = curve.params.index(name)
        low[index], high[index] = max(low[index], region_low), min(high[index], region_high)
    for index, period in find_phase_periods(curve.oscillations, ~problem.constraints.matrix.any(axis=0)).items():
        high[index] = period / 2 * (1 + REMAINDER_INFLATION)
        low[index] = -high[index]
    return Boxes(low[None, ~curve.is_linear], high[None, ~curve.is_linear])


class BoxPartition(NamedTuple):
    root: Boxes
    leaves: Boxes


def restore_partition(fit: Fit, problem: SeparableProblem, rows: Sequence[ConstraintRow]) -> BoxPartition | None:
    """Decode the certificate of a global search. Return None if it does not belong to `problem`."""
    region = fit.certified_region.bounds if fit.certified_region else {}
    if not all(name in problem.nonlinear_names and len(ends) == 2 for name, ends in region.items()):
        return None
    root = build_root_box(problem, rows, region)
    if not (np.isfinite(root).all() and (root.low <= root.high).all()):
        return None
    leaves = decode_leaves(fit.certificate.partition or "", root)
    return None if leaves is None else BoxPartition(root, leaves)


def _propagate_bounds(rows: Sequence[ConstraintRow], size: int) -> tuple[Array, Array]:
    """Derive bounds in rational arithmetic, as from 0 <= a <= b <= 9, and round them outward."""
    limits: dict[tuple[int, bool], Fraction] = {}  # by index, and whether it is the upper limit
    inequalities = [
        ({index: sign * value for index, value in row.coefficients.items() if value}, sign * row.bound)
        for row in rows
        for sign in ((1, -1) if row.is_equality else (1,))
    ]
    for coefficients, bound in inequalities * size:
        for index, coefficient in coefficients.items():
            others = {(other, value < 0): value for other, value in coefficients.items() if other != index}
            if others.keys() <= limits.keys():
                limit = (bound - sum(value * limits[key] for key, value in others.items())) / coefficient
                key = index, coefficient > 0
                limits[key] = (min if coefficient > 0 else max)(limit, limits.get(key, limit))
    low, high = np.full(size, -np.inf), np.full(size, np.inf)
    for (index, is_upper), limit in limits.items():
        bounds, rounded = high if is_upper else low, float(limit)
        bounds[index] = rounded if rounded == limit else math.nextafter(rounded, bounds[index])
    return low, high


def choose_region(
    problem: SeparableProblem, root: Boxes, named_curve: NamedCurve | None, point: Array
) -> dict[str, list[float]]:
    """Return bounds on every nonlinear parameter: those of `root` where finite, and otherwise around `point`.

    A location such as c in x − c gets the range of x. Any other parameter gets a factor of 10 about its estimate, and
    at least the range of a named curve's starts.
    """
    region = {}
    for name, low, high in zip(problem.nonlinear_names, root.low[0], root.high[0], strict=True):
        estimate = point[problem.curve.params.index(name)]
        values = _find_located_input(problem, name)
        if values is None or not values.min() <= estimate <= values.max():
            values = np.array([estimate / _REGION_FACTOR, estimate * _REGION_FACTOR])
            if named_curve is not None and name in named_curve.start_grids:
                grid = named_curve.start_grids[name](problem.batch.inputs[0])
                values = np.append(values, grid[grid * estimate > 0])
        region[name] = [
            float(low if np.isfinite(low) else min(values.min(), high)),
            float(high if np.isfinite(high) else max(values.max(), low)),
        ]
    return region


def _find_located_input(problem: SeparableProblem, name: str) -> Array | None:
    """Return the values of an input from which the parameter is subtracted."""
    for node in walk_nodes(problem.curve.tree):
        match node:
            case Call("+", (Column(input_name), Call("neg", (Parameter(subtracted),)))) if subtracted == name:
                return problem.batch.named_inputs[input_name]
    return None
