"""The active-set method for large data: compiled, with a Cholesky factor that follows the free coordinates."""

import numpy as np

from steelyard.data.table import Array
from steelyard.jit.decorators import jitable, kernel
from steelyard.solvers.penalized.cholesky_kernels import (
    MatrixSource,
    append_rows,
    compute_product,
    remove_row,
    solve_backward,
    solve_forward,
)

CONVERGED, STALLED, FACTOR_FULL = range(3)

_MAX_ITERATIONS = 300
_MAX_APPENDED_ROWS = 30  # at once, which stay in the L2 cache
_MIN_ENTERING, _MIN_PREDICTED_SIZE = 20, 200

type _Domain = tuple[Array, Array, Array, Array]  # l1, kink, lower and upper


@jitable
def _select_face(
    source: MatrixSource, domain: _Domain, step: Array, gradient: Array, tolerances: Array, face: Array
) -> tuple[float, int, int]:
    """Fill the rows of `face` with each coordinate's slope, interval and priority.

    The priority is infinite inside the interval, and positive if the coordinate should leave its edge. Return the
    largest scaled slope beyond its tolerance, and the numbers of those two kinds of coordinate.
    """
    l1, kink, lower, upper = domain
    residual, interior_count, entering_count = 0.0, 0, 0
    for index in range(len(step)):
        value, weight, low, high = step[index], l1[index], lower[index], upper[index]
        left = gradient[index] + (weight if value > kink[index] else -weight)
        right = gradient[index] + (-weight if value < kink[index] else weight)
        slope = left if left > 0 and value > low else right if right < 0 and value < high else 0.0
        if weight > 0 and (value > kink[index] or (value == kink[index] and slope < 0)):
            low = max(low, kink[index])
        elif weight > 0:
            high = min(high, kink[index])
        priority = abs(slope) / np.sqrt(source.diagonal[index]) if abs(slope) > tolerances[index] else 0.0
        residual = max(residual, priority)
        if low < value < high:
            priority = np.inf
            interior_count += 1
        elif priority > 0:
            entering_count += 1
        face[0, index], face[1, index], face[2, index], face[3, index] = slope, low, high, priority
    return residual, interior_count, entering_count


@jitable
def _choose_entering(members: Array, start: int, end: int, priorities: Array) -> None:
    """Fill `members[start:end]` by decreasing priority. The least likely to stay are cheapest to remove."""
    for position in range(start, end):
        best = 0
        for index in range(len(priorities)):
            if priorities[index] > priorities[best]:
                best = index
        members[position], priorities[best] = best, 0


@jitable
def _move_to_first_edge(members: Array, count: int, face: Array, step: Array, direction: Array, change: Array) -> float:
    """Add a multiple of `direction`, at most 1, to `change`, and return it. Row 3 of `face` gets each limit."""
    length = 1.0
    for position in range(count):
        index, slope = members[position], direction[position]
        distance = face[2 if slope > 0 else 1, index] - step[index] - change[index]
        face[3, index] = max(distance / slope, 0.0) if abs(slope) > 0 else np.inf
        length = min(length, face[3, index])
    for position in range(count):
        index = members[position]
        if face[3, index] <= length:
            face[1, index] = face[2, index] = edge = face[2 if direction[position] > 0 else 1, index]
            change[index] = edge - step[index]
        else:
            change[index] += length * direction[position]
    return length


@kernel
def run_active_set(
    source: MatrixSource,
    factor: Array,
    members: Array,
    count: int,
    max_rank: int,
    domain: _Domain,
    tolerances: Array,
    step: Array,
    gradient: Array,
) -> tuple[int, int]:
    """Update `step` and `gradient` in place, only by moves that descend. Return a status and the new `count`.

    `factor` is that of the first `count` of `members`, where −1 marks one that has left the working set.
    """
    size, previous_residual = len(step), np.inf
    face = np.empty((4, size))
    for iteration in range(_MAX_ITERATIONS):
        residual, interior_count, entering_count = _select_face(source, domain, step, gradient, tolerances, face)
        if residual == 0:
            return CONVERGED, count
        if not entering_count and not residual < previous_residual / 2:
            break
        entering_count = min(entering_count, max(1, min(max(_MIN_ENTERING, count // 16), max_rank - interior_count)))
        # Under a new penalty, many of the violators vanish once the interior coordinates have moved.
        is_predictor = not iteration and interior_count > _MIN_PREDICTED_SIZE and entering_count > 1
        entering_count *= not is_predictor
        if interior_count + entering_count > len(members):
            return FACTOR_FULL, count
        end = interior_count + entering_count
        change, forward, direction = np.zeros(size), np.zeros(count + end), np.zeros(end)
        product = np.full(size, np.nan)
        for position in range(count - 1, -1, -1):
            if members[position] >= 0 and face[3, members[position]] == np.inf:
                face[3, members[position]] = 0
            else:
                remove_row(factor, members, count, position, forward)
                count -= 1
        _choose_entering(members, count, end, face[3])
        for start in range(count, end, _MAX_APPENDED_ROWS):
            append_rows(factor, source, members, start, min(start + _MAX_APPENDED_ROWS, end))
        count, length = end, 0.0
        for position in range(count):
            forward[position] = -face[0, members[position]]
        solve_forward(factor, forward, count)
        while length < 1:  # Move to the first edge, fix it, and solve again (Lawson and Hanson 1974).
            for position in range(count):
                direction[position] = forward[position]
            solve_backward(factor, direction, count)
            length = _move_to_first_edge(members, count, face, step, direction, change)
            for position in range(count):
                forward[position] *= 1 - length
            for position in range(count - 1, -1, -1):
                if face[3, members[position]] <= length:
                    remove_row(factor, members, count, position, forward)
                    count -= 1
        for position in range(count):  # the step cancels their slopes, if the factor's ridge has no excess
            index = members[position]
            product[index] = -face[0, index] - source.excess[index] * change[index]
        compute_product(product, source, change)
        decrease = 0.0
        for index in range(size):
            decrease -= change[index] * (face[0, index] + product[index] / 2)
        if not 0 < decrease < np.inf:
            if is_predictor:
                continue
            break
        for index in range(size):
            step[index] = min(max(step[index] + change[index], face[1, index]), face[2, index])  # exact on an edge
            gradient[index] += product[index]
        previous_residual = np.inf if is_predictor or entering_count or count < end else residual
    return STALLED, count
