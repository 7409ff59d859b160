"""Compiled products with the indicators of a category. Codes are unsigned, which spares a test for negative ones."""

from steelyard.data.table import Array
from steelyard.jit.decorators import kernel


@kernel
def add_gathered(totals: Array, codes: Array, values: Array) -> None:
    for row in range(len(codes)):
        totals[row] += values[codes[row]]


@kernel
def add_by_code(totals: Array, codes: Array, values: Array) -> None:
    for row in range(len(codes)):
        totals[codes[row]] += values[row]


@kernel
def add_rows_by_code(totals: Array, codes: Array, weights: Array, rows: Array) -> None:
    for row in range(len(codes)):
        code, weight = codes[row], weights[row]
        for column in range(rows.shape[1]):
            totals[code, column] += weight * rows[row, column]
