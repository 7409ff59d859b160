"""Evaluate a tree to nearly full relative accuracy, however much its terms cancel.

Columns are centred before powers and products are formed. Each row then takes the first arithmetic whose error bound
is small enough: float64, double-double, or ball arithmetic.
"""

import sys
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from steelyard.expressions import double_double
from steelyard.expressions.ast import Call, Column, Node, NumberLiteral, list_columns
from steelyard.expressions.evaluate import NO_ROWS, Arithmetic, ColumnSource, SpecialForm, evaluate
from steelyard.expressions.expansion import PolynomialExpansion
from steelyard.expressions.rounding import is_exact
from steelyard.tolerances import DISTANT_ORIGIN_RATIO, DOUBLE_DOUBLE_ROUNDING, EPS, PRECISE_ROUNDING, UNDERFLOW_BOUND
lazy from steelyard.expressions import balls

_ROWS_PER_CHUNK = 8192  # double-double makes many temporary arrays, which should stay in the cache
_MIN_FACTOR = UNDERFLOW_BOUND / EPS  # below it, the low part of a double-double underflows


class _PreciseForm(SpecialForm):
    cache: dict[tuple[str | None, range], Any] | None = None

    def evaluate(self, arguments: tuple[Node, ...], rows: Any, arithmetic: Arithmetic) -> Any:
        tree, resolution = arguments
        if not isinstance(arithmetic.number(Fraction(0)), np.floating):
            return evaluate(tree, rows, arithmetic=arithmetic)
        if self.cache is None or rows is NO_ROWS or not isinstance(rows.rows, range):
            return evaluate_precisely(tree, rows, float(evaluate(resolution, rows)))
        if (key := (rows.source, rows.rows)) not in self.cache:
            self.cache[key] = evaluate_precisely(tree, rows, float(evaluate(resolution, rows)))
        return self.cache[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _PreciseForm, (str(self),)  # a worker gets no cache


class _DistantOriginForm(SpecialForm):
    def evaluate(self, arguments: tuple[Node, ...], rows: Any, arithmetic: Arithmetic) -> Any:
        (tree,) = arguments
        is_float = isinstance(arithmetic.number(Fraction(0)), np.floating)
        if is_float and any(_is_distant(rows.numbers[name]) for name in list_columns(tree)[0]):
            return evaluate_precisely(tree, rows)
        return evaluate(tree, rows, arithmetic=arithmetic)


def _is_distant(column: Any) -> bool:
    return bool(len(column) and DISTANT_ORIGIN_RATIO * np.ptp(column) < abs(column[0]))


def make_precise_if_distant(tree: Node) -> Node:
    """Return a tree that is evaluated precisely on blocks with a column far from 0, and otherwise in float64."""
    return Call(_DistantOriginForm("precise"), (tree,))


def make_precise(tree: Node, resolution: float = 0.0, *, cached: bool = False) -> Node:
    """Return a tree that `evaluate` passes to `evaluate_precisely`.

    If `cached`, it keeps its values by row number, and so must be evaluated on the blocks of one table only.
    """
    operator = _PreciseForm("precise")
    operator.cache = {} if cached else None
    return Call(operator, (tree, NumberLiteral(Fraction(resolution))))


class FloatRows(NamedTuple):
    numbers: dict[str, Any]
    labels: Any


def evaluate_precisely(tree: Node, rows: ColumnSource, resolution: Any = 0.0) -> Any:
    """Return the values of `tree`, with errors below PRECISE_ROUNDING·|value| + resolution."""
    if isinstance(tree, NumberLiteral) and abs(tree.value) <= sys.float_info.max:
        return evaluate(tree, rows)
    number_names, label_names = list_columns(tree)
    rows = FloatRows({name: np.asarray(rows.numbers[name], dtype=np.float64) for name in number_names}, rows.labels)
    columns = [*rows.numbers.values(), *(rows.labels[name].codes for name in label_names)]
    row_count = len(columns[0]) if columns else 1
    values, resolution = np.full(row_count, np.nan), np.broadcast_to(resolution, row_count)
    with np.errstate(all="ignore"):
        try:
            pending = _evaluate_polynomial(tree, rows, resolution, values)
        except OverflowError, FloatingPointError:  # a coefficient or a product is beyond the range of floats
            pending = np.arange(row_count)
        if len(pending):
            values[pending] = balls.evaluate_to_tolerance(
                tree, rows, pending, PRECISE_ROUNDING / 2, resolution[pending]
            )[0]
        if (undefined := np.isnan(values)).any():
            values[undefined] = np.broadcast_to(evaluate(tree, rows), row_count)[undefined]
    return values if columns else values[0]


def _find_exact_origin(column: Any) -> float:
    """Return a central value that can be subtracted with no rounding (Sterbenz's lemma), or 0."""
    low, high = column.min(initial=np.inf), column.max(initial=-np.inf)
    within_factor_two = 0 < high <= 2 * low or 2 * high <= low < 0
    return float(low + (high - low) / 2) if within_factor_two and np.isfinite(high - low) else 0.0


def _evaluate_polynomial(tree: Node, rows: ColumnSource, resolution: Any, values: Any) -> Any:
    """Fill `values` where float64 or double-double is accurate enough, and return the indices of the other rows."""
    origins = {name: _find_exact_origin(column) for name, column in rows.numbers.items()}
    expansion, all_rows = PolynomialExpansion(tree, origins), np.arange(len(values))
    terms = [(double_double.from_fraction(value), monomial) for monomial, value in expansion.terms.items()]
    if any(0 < abs(value) < _MIN_FACTOR for value in expansion.terms.values()):
        raise FloatingPointError
    atoms: dict[int, Any] = {}
    has_underflow = np.zeros(len(values), bool)
    for index in {index for monomial in expansion.terms for index in monomial}:
        atom = expansion.atoms[index]
        if is_exact(atom):
            origin = origins[atom.name] if isinstance(atom, Column) else 0.0
            atoms[index] = np.broadcast_arrays(evaluate(atom, rows) - origin, 0.0, values)[:2]
        else:
            atoms[index] = list(balls.evaluate_to_tolerance(atom, rows, all_rows, DOUBLE_DOUBLE_ROUNDING / 16, 0.0))
            has_underflow |= np.abs(atoms[index][0]) < _MIN_FACTOR

    magnitudes, values[:] = np.zeros(len(values)), 0.0
    with np.errstate(under="raise"):
        for coefficient, monomial in terms:
            term = reduce(np.multiply, (atoms[index][0] for index in monomial), coefficient[0])
            values += term
            magnitudes += np.abs(term)
    magnitudes[has_underflow] = np.nan  # which no tolerance meets

    def find_inaccurate(rounding: float) -> Any:
        return np.flatnonzero(~(rounding * magnitudes <= PRECISE_ROUNDING * np.abs(values) + resolution))

    pending = find_inaccurate(PRECISE_ROUNDING / 2)
    for start in range(0, len(pending), _ROWS_PER_CHUNK):
        chunk = pending[start : start + _ROWS_PER_CHUNK]
        chunk_atoms = {index: (high[chunk], low[chunk]) for index, (high, low) in atoms.items()}
        total = (0.0, 0.0)
        for coefficient, monomial in terms:
            factors = (chunk_atoms[index] for index in monomial)
            total = double_double.add(total, reduce(double_double.multiply, factors, coefficient))
        values[chunk] = total[0] + total[1]
    values[np.abs(values) <= DOUBLE_DOUBLE_ROUNDING / 2 * magnitudes] = 0
    return find_inaccurate(2 * DOUBLE_DOUBLE_ROUNDING)
