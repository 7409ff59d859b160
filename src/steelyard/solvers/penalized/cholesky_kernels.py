"""A compiled Cholesky factor of a principal submatrix, to which rows are appended and from which they are removed.

The updates are those of Gill, Golub, Murray and Saunders (1974). The factor is lower triangular and stored by rows.
"""

from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.tiles import add_outer_product
from steelyard.jit.decorators import jitable, jitable_fastmath
from steelyard.jit.intrinsics import FLOAT_BYTES, prefetch
from steelyard.jit.simd import LANE_COUNT, add_horizontal_sums, broadcast, load_vector
from steelyard.tolerances import ACTIVE_SET_RIDGE


class MatrixSource(NamedTuple):
    """A symmetric matrix: `values` itself or, given `weights`, the inner products of its rows. `ridge` is added."""

    values: Array
    slots: Array  # the row of `values` for each coordinate
    weights: Array  # empty, or padded with zeros to a multiple of the lane count
    ridge: Array
    diagonal: Array  # with the ridge and `excess`
    excess: Array  # of the ridge that the factor includes


@jitable
def _add_inner_products(
    block: Array, line: int, left: Array, left_row: int, right: Array, rows: Array, first: int, length: int, ahead: int
) -> None:
    """Add `left[left_row : left_row + 3] @ right[rows[first : first + 4]].T` to `block[line : line + 3]`.

    An index beyond the last row repeats that row. `length` is a multiple of the lane count. `right[rows[ahead]]` is
    prefetched, so that it arrives from memory during the arithmetic.
    """
    last, zero = len(rows) - 1, broadcast(0.0)
    a, b, c = left_row, min(left_row + 1, len(left) - 1), min(left_row + 2, len(left) - 1)
    w, x, y, z = rows[first], rows[min(first + 1, last)], rows[min(first + 2, last)], rows[min(first + 3, last)]
    sums = ((zero, zero, zero, zero), (zero, zero, zero, zero), (zero, zero, zero, zero))
    address = np.intp(right.ctypes.data) + rows[min(ahead, last)] * right.strides[0]
    for index in range(0, length, LANE_COUNT):
        prefetch(address + FLOAT_BYTES * index)
        factors = load_vector(left, a, index), load_vector(left, b, index), load_vector(left, c, index)
        values = (
            load_vector(right, w, index),
            load_vector(right, x, index),
            load_vector(right, y, index),
            load_vector(right, z, index),
        )
        sums = add_outer_product(sums, factors, values)
    add_horizontal_sums(block, line, 0, sums[0])
    add_horizontal_sums(block, line + 1, 0, sums[1])
    add_horizontal_sums(block, line + 2, 0, sums[2])


@jitable
def append_rows(factor: Array, source: MatrixSource, members: Array, start: int, end: int) -> None:
    """Compute the rows from `start` to `end`, four columns at a time."""
    positions, slots = np.empty(end, np.intp), np.empty(end, np.intp)
    for position in range(end):
        positions[position], slots[position] = position, source.slots[members[position]]
    entries, products = np.empty((end + 2, 4)), np.empty((end + 2, 4))
    record_count = len(source.weights)
    weighted = np.empty((end - start, record_count))
    for row in range(start, end):
        line, values = weighted[row - start], source.values[slots[row]]
        for index in range(record_count):
            line[index] = source.weights[index] * values[index]
    for first in range(0, end, 4):
        first_row, length = max(start, first), first - first % LANE_COUNT
        for row in range(first_row, end + 2):
            for offset in range(4):
                entries[row, offset] = products[row, offset] = 0.0
        for row in range(first_row, end, 3):
            ahead = first + 4 + (row - first_row) // 3
            _add_inner_products(products, row, factor, row, factor, positions, first, length, ahead)
            _add_inner_products(entries, row, weighted, row - start, source.values, slots, first, record_count, ahead)
        for row in range(first_row, end):
            for column in range(first, min(first + 4, row + 1)):
                entry = entries[row, column - first] if record_count else source.values[slots[row], slots[column]]
                remainder = -products[row, column - first]
                for index in range(length, column):
                    remainder -= factor[row, index] * factor[column, index]
                if column < row:
                    factor[row, column] = (entry + remainder) / factor[column, column]
                else:
                    diagonal = source.diagonal[members[row]]
                    factor[row, row] = np.sqrt(max(diagonal + remainder, 0.0) + ACTIVE_SET_RIDGE * diagonal)


@jitable_fastmath
def remove_row(factor: Array, members: Array, count: int, position: int, forward: Array) -> None:
    """Remove a member by Givens rotations. `forward` stays the forward solution for the other members' right side."""
    cosines, sines = np.empty(count), np.empty(count)
    for first in range(position + 1, count, 2):  # Two rows at a time, because each has a serial dependency.
        second = min(first + 1, count - 1)
        previous, upper, lower = factor[first - 1], factor[first], factor[second]
        upper_carry, lower_carry = upper[position], lower[position]
        for column in range(position):
            previous[column] = upper[column]
        for column in range(position):
            upper[column] = lower[column]
        for column in range(np.uintp(position + 1), np.uintp(first)):
            cosine, sine, above, below = cosines[column], sines[column], upper[column], lower[column]
            previous[column - np.uintp(1)] = cosine * above + sine * upper_carry
            upper[column - np.uintp(1)] = cosine * below + sine * lower_carry
            upper_carry, lower_carry = cosine * upper_carry - sine * above, cosine * lower_carry - sine * below
        previous[first - 1] = radius = np.hypot(upper[first], upper_carry)
        cosines[first], sines[first] = cosine, sine = upper[first] / radius, upper_carry / radius
        if second > first:
            upper[first - 1] = cosine * lower[first] + sine * lower_carry
            lower_carry = cosine * lower_carry - sine * lower[first]
            upper[first] = radius = np.hypot(lower[second], lower_carry)
            cosines[second], sines[second] = lower[second] / radius, lower_carry / radius
    carry = forward[position]
    for row in range(position + 1, count):
        members[row - 1], value = members[row], forward[row]
        forward[row - 1], carry = cosines[row] * value + sines[row] * carry, cosines[row] * carry - sines[row] * value


@jitable_fastmath
def _add_four_rows(result: Array, matrix: Array, rows: Any, multipliers: Any, length: int) -> None:
    """Four streams are read from memory much faster than one."""
    a, b, c, d = matrix[rows[0]], matrix[rows[1]], matrix[rows[2]], matrix[rows[3]]
    w, x, y, z = multipliers
    for index in range(length):
        result[index] += w * a[index] + x * b[index] + y * c[index] + z * d[index]


@jitable_fastmath
def _dot_four_rows(vector: Array, matrix: Array, rows: Any, length: int) -> tuple[float, float, float, float]:
    a, b, c, d = matrix[rows[0]], matrix[rows[1]], matrix[rows[2]], matrix[rows[3]]
    w = x = y = z = 0.0
    for index in range(length):
        value = vector[index]
        w, x, y, z = w + a[index] * value, x + b[index] * value, y + c[index] * value, z + d[index] * value
    return w, x, y, z


@jitable
def solve_forward(factor: Array, values: Array, count: int) -> None:
    start = 0
    while start < count and values[start] == 0:  # as for the old members, just after a step has cancelled their slopes
        start += 1
    for first in range(start, count, 4):
        last = min(first + 3, count - 1)
        sums = _dot_four_rows(values, factor, (first, min(first + 1, last), min(first + 2, last), last), first)
        for row in range(first, last + 1):
            value = values[row] - sums[row - first]
            for column in range(first, row):
                value -= factor[row, column] * values[column]
            values[row] = value / factor[row, row]


@jitable
def solve_backward(factor: Array, values: Array, count: int) -> None:
    for end in range(count, 0, -4):
        first = max(end - 4, 0)
        for row in range(end - 1, first - 1, -1):
            values[row] /= factor[row, row]
            for column in range(first, row):
                values[column] -= factor[row, column] * values[row]
        if first:
            multipliers = -values[first], -values[first + 1], -values[first + 2], -values[first + 3]
            _add_four_rows(values, factor, (first, first + 1, first + 2, first + 3), multipliers, first)


@jitable
def compute_product(result: Array, source: MatrixSource, vector: Array) -> None:
    """Write the matrix times the sparse `vector`. For a root, an entry of `result` other than NaN is taken as known."""
    values, slots, length = source.values, source.slots, source.values.shape[1]
    combination, multipliers, rows = np.zeros(length), np.zeros(len(vector) + 3), np.zeros(len(vector) + 3, np.intp)
    count = 0
    for index in range(len(vector)):
        rows[count], multipliers[count] = slots[index], vector[index]
        count += vector[index] != 0
    for first in range(0, count, 4):
        _add_four_rows(combination, values, _get_four(rows, first), _get_four(multipliers, first), length)
    if not len(source.weights):
        for index in range(len(vector)):
            result[index] = combination[slots[index]] + source.ridge[index] * vector[index]
        return
    for index in range(length):
        combination[index] *= source.weights[index]
    indices, count = np.empty(len(vector), np.intp), 0
    for index in range(len(vector)):
        rows[count], indices[count] = slots[index], index
        count += np.isnan(result[index])
    for first in range(0, count, 4):
        products = _dot_four_rows(combination, values, _get_four(rows, first), length)
        for position in range(first, min(first + 4, count)):
            index = indices[position]
            result[index] = products[position - first] + source.ridge[index] * vector[index]


@jitable
def _get_four(values: Array, first: int) -> Any:
    return values[first], values[first + 1], values[first + 2], values[first + 3]
