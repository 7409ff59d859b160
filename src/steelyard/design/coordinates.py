"""An exact change of variables that preconditions a problem: parameters = basis·(origin + working parameters)."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
lazy from flint import fmpq_mat

from steelyard.data.table import Array
from steelyard.expressions.ast import Node, NumberLiteral, make_product, make_sum
from steelyard.expressions.constraints import ConstraintRow
from steelyard.frozen import FrozenDataclass
lazy from steelyard.expressions.rational import to_fraction, to_rational

type SparseVector = Mapping[int, Fraction]
type ExactVector = list[Fraction]


def to_exact(values: Array | Sequence[float]) -> ExactVector:
    return [*map(Fraction, np.asarray(values, dtype=np.float64).tolist())]


def to_floats(values: Sequence[Fraction]) -> Array:
    return np.array([*map(float, values)])


def combine_trees(trees: Sequence[Node], coefficients: SparseVector) -> Node:
    return make_sum(make_product(NumberLiteral(value), trees[index]) for index, value in coefficients.items())


def combine_vectors(coefficients: SparseVector, get_vector: Callable[[int], SparseVector]) -> dict[int, Fraction]:
    result: dict[int, Fraction] = {}
    for source, coefficient in coefficients.items():
        for index, value in get_vector(source).items():
            result[index] = result.get(index, 0) + coefficient * value
    return {index: value for index, value in result.items() if value}


def find_simplest_fraction(value: Fraction, radius: Fraction) -> Fraction:
    """Return the first convergent of the continued fraction of `value` that is within `radius` of it, or else 0."""
    if abs(value) <= radius:
        return Fraction(0)
    # Euclid's algorithm in integers. For the convergent p/q, |value − p/q| is |remainder| / (q · value.denominator).
    previous, current, (dividend, divisor) = (0, 1), (1, 0), value.as_integer_ratio()
    while True:
        whole = (2 * dividend + divisor) // (2 * divisor)
        previous, current = current, (whole * current[0] + previous[0], whole * current[1] + previous[1])
        dividend, divisor = divisor, dividend - whole * divisor
        if abs(divisor) * radius.denominator <= radius.numerator * abs(current[1]) * value.denominator:
            return Fraction(*current)


class Coordinates(FrozenDataclass):
    """With several outputs, a vector has one run of `width` entries for each, and the basis applies to every run."""

    width: int
    basis: Mapping[int, SparseVector] = frozendict()  # the columns that are not the identity's
    # The columns of the basis that change no prediction, each with the weighted norm of the rounding that it leaves.
    null_errors: Mapping[int, float] = frozendict()
    model_sizes: Array | None = None  # √Σ w·column² of the model's own columns; None if there is no preconditioning
    exact_names: frozenset[str] = frozenset()  # the inputs whose rounding makes no columns dependent
    can_relax_constraints: bool = False  # whether a step along the null columns could do so through their rounding
    origin: ExactVector | None = None

    @property
    def is_preconditioned(self) -> bool:
        return self.model_sizes is not None

    def get_column(self, index: int) -> SparseVector:
        output, column = divmod(index, self.width)
        if column not in self.basis:
            return {index: Fraction(1)}
        return {output * self.width + row: value for row, value in self.basis[column].items()}

    def direction_to_model(self, working: Sequence[Fraction]) -> ExactVector:
        result = combine_vectors(dict(enumerate(working)), self.get_column)
        return [result.get(index, Fraction(0)) for index in range(len(working))]

    def direction_to_working(self, direction: Sequence[Fraction]) -> ExactVector:
        working, changed = list(direction), sorted(self.basis)
        for start in range(0, len(working), self.width) if changed else ():
            block = fmpq_mat([[to_rational(self.basis[column].get(row, 0)) for column in changed] for row in changed])
            solved = block.solve(fmpq_mat([[to_rational(direction[start + row])] for row in changed])).entries()
            coefficients = {start + column: to_fraction(value) for column, value in zip(changed, solved, strict=True)}
            for index, value in combine_vectors(coefficients, self.get_column).items():
                working[index] -= value
            for index, value in coefficients.items():
                working[index] = value
        return working

    def point_to_model(self, working: Sequence[Fraction]) -> ExactVector:
        if self.origin is not None:
            working = [start + value for start, value in zip(self.origin, working, strict=True)]
        return self.direction_to_model(working)

    def point_to_working(self, params: Sequence[Fraction]) -> ExactVector:
        working = self.direction_to_working(params)
        if self.origin is None:
            return working
        return [value - start for start, value in zip(self.origin, working, strict=True)]

    def bound_null_error(self, params: Sequence[Fraction]) -> float:
        """Bound the weighted norm of the part of the predictions at `params` that is rounding along null columns."""
        working = self.direction_to_working(params)
        return sum(error * abs(float(working[index])) for index, error in self.null_errors.items())

    def round_to_model(self, working: Array) -> Array:
        """Return the model's parameters, in floats."""
        return to_floats(self.point_to_model(to_exact(working))) if self.is_preconditioned else working

    @cached_property
    def matrix(self) -> Array:
        """The basis for one output, in floats."""
        matrix = np.eye(self.width)
        for column, entries in self.basis.items():
            matrix[:, column] = 0
            matrix[list(entries), column] = to_floats(list(entries.values()))
        return matrix

    def transform_constraints(self, rows: Sequence[ConstraintRow], size: int) -> list[ConstraintRow]:
        if not self.is_preconditioned or not rows:
            return list(rows)
        basis_rows: dict[int, dict[int, Fraction]] = {index: {} for index in range(size)}
        for column in range(size):
            for index, value in self.get_column(column).items():
                basis_rows[index][column] = value
        transformed = []
        for row in rows:
            coefficients, bound = combine_vectors(row.coefficients, basis_rows.__getitem__), row.bound
            if self.origin is not None:
                bound -= sum(value * self.origin[index] for index, value in coefficients.items())
            transformed.append(row._replace(coefficients=coefficients, bound=bound))
        return transformed
