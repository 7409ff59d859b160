"""A compiled search for the simplex method's initial basis, which is usually optimal already.

With a few thousand terms, a pivot in NumPy is mostly interpreter overhead. These pivots have no safeguards against
rounding or degeneracy: `simplex.py` refactorises the basis, tests it, and continues from it if necessary.
"""

import numpy as np

from steelyard.data.table import Array
from steelyard.design.tiles import compute_dot
from steelyard.jit.arrays import as_kernel_array
from steelyard.jit.decorators import jitable, kernel
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms
from steelyard.tolerances import CRASH_BASIS_TOLERANCE

_MAX_PIVOTS_PER_COORDINATE = 8


@jitable
def _select_kink(candidates: Array, count: int, distances: Array, jumps: Array, required_increase: float) -> int:
    """Return the term at which the `jumps`, in order of distance, add up to `required_increase`, or else −1.

    This is weighted quickselect. It overwrites the first `count` `candidates`.
    """
    while count:
        term, nearer_sum, kept_count = candidates[count // 2], 0.0, 0
        distance = distances[term]
        for index in range(count):
            nearer_sum += jumps[candidates[index]] * (distances[candidates[index]] < distance)
        is_nearer = nearer_sum >= required_increase
        if not is_nearer:
            required_increase -= nearer_sum + jumps[term]
            if required_increase <= 0:
                return int(term)
        for index in range(count):
            candidates[kept_count] = other = candidates[index]
            kept_count += (other != term) & ((distances[other] < distance) == is_nearer)
        count = kept_count
    return -1


@kernel
def _run_pivots(
    basis: Array, edges: Array, columns: Array, terms: Array, linear: Array, work: Array, candidates: Array
) -> None:
    """`edges` is the transposed inverse of the basis matrix, and `columns` is the transposed matrix of the terms."""
    size, term_count = columns.shape
    residuals, lower_slopes, upper_slopes, row_norms = terms[0], terms[1], terms[2], terms[3]
    duals, rates, distances, jumps, imbalance, entering_row = work[0], work[1], work[2], work[3], work[4], work[5]
    for _pivot in range(_MAX_PIVOTS_PER_COORDINATE * size):
        for term in range(term_count):  # Basic terms have a residual of exactly 0.
            duals[term] = upper_slopes[term] * (residuals[term] > 0) + lower_slopes[term] * (residuals[term] < 0)
            jumps[term] = abs(duals[term])
        for column in range(size):
            imbalance[column] = linear[column] - compute_dot(columns[column], duals, term_count)
        leaving, violation, sign = -1, 0.0, 0.0
        best_rate = CRASH_BASIS_TOLERANCE * compute_dot(jumps, row_norms, term_count)
        for position in range(size):
            dual, term = compute_dot(edges[position], imbalance, size), basis[position]
            excess = dual - (upper_slopes[term] if term >= 0 else 0.0)
            shortfall = (lower_slopes[term] if term >= 0 else 0.0) - dual
            rate = max(excess, shortfall) / np.sqrt(compute_dot(edges[position], edges[position], size))
            if rate > best_rate:
                leaving, best_rate, violation, sign = position, rate, max(excess, shortfall), -np.sign(excess)
        if leaving < 0:
            return

        edge, count = edges[leaving], 0
        for term in range(term_count):
            rates[term] = 0.0
        for column in range(size):
            values, factor = columns[column], sign * edge[column]
            for term in range(term_count):
                rates[term] += factor * values[term]
        min_rate = CRASH_BASIS_TOLERANCE * np.sqrt(compute_dot(edge, edge, size))
        for term in range(term_count):
            distances[term] = residuals[term] / rates[term]
            jumps[term] = abs(rates[term]) * (upper_slopes[term] - lower_slopes[term])
        for term in range(term_count):
            candidates[count] = term
            count += (distances[term] > 0) & (abs(rates[term]) > min_rate * row_norms[term])
        entering = _select_kink(candidates, count, distances, jumps, violation)
        if entering < 0:
            return

        basis[leaving], distance = entering, distances[entering]
        for term in range(term_count):
            residuals[term] -= distance * rates[term]
        for position in range(size):
            entering_row[position] = columns[position, entering]
            if basis[position] >= 0:
                residuals[basis[position]] = 0.0
        pivot = compute_dot(edge, entering_row, size)
        for column in range(size):
            edge[column] /= pivot
        for position in range(size):
            if position != leaving:
                factor = compute_dot(edges[position], entering_row, size)
                for column in range(size):
                    edges[position, column] -= factor * edge[column]


def find_crash_basis(terms: PiecewiseLinearTerms, linear: Array, residuals: Array, row_norms: Array) -> Array:
    """Return the term of each coordinate, or −1, after pivoting from the point that has `residuals`."""
    term_count, size = terms.matrix.shape
    basis, values = np.full(size, -1), np.array([residuals, terms.lower_slope, terms.upper_slope, row_norms])
    work, candidates = np.empty((6, max(term_count, size))), np.empty(term_count, dtype=np.intp)
    _run_pivots(basis, np.eye(size), as_kernel_array(terms.matrix.T), values, as_kernel_array(linear), work, candidates)
    return basis
