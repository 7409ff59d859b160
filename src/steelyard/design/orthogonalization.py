"""Iterated orthogonalisation of a design's columns, with exact coefficients.

Each round factorises the working columns, and replaces those that the others nearly explain by their residuals. The
residuals are evaluated in higher precision, so each round gains about as many digits as a float has.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
lazy from scipy.linalg import qr

from steelyard.data.table import Array, Block
from steelyard.design.coordinates import (
    SparseVector,
    combine_trees,
    combine_vectors,
    find_simplest_fraction,
)
from steelyard.design.dependence import (
    measure_null_vectors,
)
from steelyard.design.moments import DesignMoments, compute_design_moments
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import ZERO, Node, list_columns
from steelyard.expressions.precise import make_precise
from steelyard.expressions.rounding import is_accurate, is_exact
from steelyard.frozen import FrozenDataclass
from steelyard.tolerances import (
    INPUT_ROUNDING,
    LARGE_PRECONDITIONING_THRESHOLD,
    PRECISE_ROUNDING,
    PRECONDITIONING_THRESHOLD,
    QR_ROUNDING,
)

_MAX_ROUNDS = 40
_LARGE_OPERATION_COUNT = 1e8  # rows × columns × replaced columns
MAX_CACHED_VALUES = 1 << 24  # that were evaluated in higher precision
_MIN_COSTLY_COUNT = 4  # a few timestamps are always centred
_TIE_BREAK = 1e-5  # relative, per column index; above the effect on a residual norm of rounding a timestamp's mean
_MAX_SENSITIVITY = 64  # of a column to its inputs' relative errors, such as the degree of a power


class _Regression(FrozenDataclass):
    """A working column regressed on the well-conditioned ones. Coefficients and errors are for unit columns."""

    column: int
    coefficients: Array
    errors: Array
    residual: float  # relative to the column's norm


def _mark_inputs(columns: Sequence[Node]) -> Array:
    """Return a mask of the columns such as x, from whose input another column such as x² is derived."""
    inputs = set(list_columns(*(tree for tree in columns if not is_exact(tree)))[0])
    return np.array([is_exact(tree) and not inputs.isdisjoint(list_columns(tree)[0]) for tree in columns])


class Orthogonalizer:
    def __init__(self, dataset: Dataset, design: Design, model_sizes: Array, exact_names: frozenset[str]) -> None:
        self.dataset, self.design, self.model_sizes, self.exact_names = dataset, design, model_sizes, exact_names
        # Of parallel columns, x is retained before its duplicate, on which x² would amplify their rounding.
        self.is_input = _mark_inputs(design.columns)
        self.priorities = np.array([1.0 if is_exact(tree) else 0.5 for tree in design.columns])
        self.priorities[~self.is_input] /= 4 if self.is_input.any() else 1
        if design.intercept is not None:
            self.priorities[design.intercept[0]] = 2
        self.sizes = model_sizes  # of the working columns, in the latest round
        self.root_weight = 2.0 ** math.frexp(dataset.counts.total_weight**0.5)[1]  # the same in any row order
        self.threshold = PRECONDITIONING_THRESHOLD
        self.basis: dict[int, SparseVector] = {}
        self.null_errors: dict[int, float] = {}
        # The expected norm of each column that is evaluated in higher precision, which sets its resolution.
        self.expected_sizes = {
            index: float(model_sizes[index])
            for index, tree in enumerate(design.columns)
            if not is_accurate(tree) and any(list_columns(tree))
        }
        # The vector and error of each column that passed as null, but whose coefficients can still gain digits.
        self.tested: dict[int, tuple[SparseVector, float]] = {}
        self.retest: set[int] = set()  # columns that may be mere rounding, but whose coefficients were not yet exact

    def get_column(self, index: int) -> SparseVector:
        return self.basis.get(index, {index: Fraction(1)})

    def build_design(self) -> Design:
        def build_column(index: int) -> Node:
            if index in self.null_errors:
                return ZERO
            if index not in self.expected_sizes:
                return self.design.columns[index]
            resolution = PRECISE_ROUNDING / 4 * self.expected_sizes[index] / self.root_weight
            return make_precise(
                combine_trees(self.design.columns, self.get_column(index)), resolution, cached=is_cached
            )

        is_cached = self.dataset.table.row_count * len(self.expected_sizes) <= MAX_CACHED_VALUES

        return replace(self.design, columns=tuple(map(build_column, range(len(self.model_sizes)))))

    @property
    def has_rounded_null_columns(self) -> bool:
        """Whether some column has passed as null only to within rounding."""
        return bool(self.tested) or any(self.null_errors.values())

    def run(self, moments: DesignMoments, *, stop_at_rounding: bool = False) -> Design | None:
        """Return the working design once a round changes nothing, or None. `moments` are those of the model's own.

        With `stop_at_rounding`, return None as soon as `has_rounded_null_columns`.
        """
        factor: Array | None = None if self.expected_sizes else moments.compute_factor()
        for _round in range(_MAX_ROUNDS):
            design = self.build_design()
            if factor is None:
                factor = compute_moments_without_target(self.dataset, design).compute_factor()
            has_changed = self.improve(factor)
            if stop_at_rounding and self.has_rounded_null_columns:
                return None
            if not has_changed:
                # The trees that were just factorised have their values cached.
                columns = (ZERO if index in self.null_errors else tree for index, tree in enumerate(design.columns))
                return replace(design, columns=tuple(columns))
            factor = None
        return None

    def improve(self, factor: Array) -> bool:
        """Run one round, given a matrix with the cross-products of the working columns. Return whether any changed."""
        sizes = np.hypot.reduce(factor, axis=0)
        has_smaller_size = self._lower_expected_sizes(sizes)
        retained, regressions = self._regress(np.nan_to_num(factor / np.where(sizes > 0, sizes, np.nan)))
        self.sizes = sizes = np.where(sizes > 0, np.nan_to_num(sizes), 0.0)
        near_null = [one for one in regressions if self._may_be_rounding(one, sizes[one.column])]
        if not self.basis and not self.retest and (duplicates := self._find_duplicates(near_null, retained)):
            self.retest = duplicates  # x can outrank a duplicate that is nearer to 0 only once it is centred
            return self.improve(factor)
        self._find_null_columns(near_null, retained, sizes)
        self.retest = {one.column for one in near_null if one.residual < self.threshold} | self.tested.keys()
        self.retest -= self.null_errors.keys()
        independent = [one for one in regressions if one.column not in self.null_errors]
        for regression in independent:
            self._replace_by_residual(regression, retained, sizes)
        return has_smaller_size or bool(independent)

    def _find_duplicates(self, near_null: list[_Regression], retained: Array) -> set[int]:
        """Return the retained numeric columns that would make an input null, unless they are inputs too."""
        terms = (retained[np.abs(one.coefficients) > one.errors] for one in near_null if self.is_input[one.column])
        indices = {index for term in terms for index in term.tolist() if not self.is_input[index]}
        return {index for index in indices if list_columns(self.design.columns[index])[0]}

    def _lower_expected_sizes(self, sizes: Array) -> bool:
        """Refine the resolution of each column that is smaller than expected. Return whether there was one."""
        lowered = {
            index: max(float(sizes[index]), QR_ROUNDING * expected)
            for index, expected in self.expected_sizes.items()
            if index not in self.null_errors and sizes[index] < expected / 4
        }
        self.expected_sizes |= lowered
        return bool(lowered)

    def _find_null_columns(self, near_null: list[_Regression], retained: Array, sizes: Array) -> None:
        """Test simple and then unrounded coefficients. A column is null if it cancels exactly, or in two rounds."""
        tested_before, self.tested = self.tested, {}
        for simplify in (True, False):
            untested = [one for one in near_null if one.column not in self.null_errors.keys() | self.tested]
            vectors = {one.column: self._build_null_vector(one, retained, sizes, simplify) for one in untested}
            for column in vectors.keys() & tested_before:
                # A new term would fit only rounding, and would let the null direction relax a constraint on it.
                support = tested_before[column][0]
                vectors[column] = {key: value for key, value in vectors[column].items() if key in support}
            errors = measure_null_vectors(self.dataset, self.design.columns, list(vectors.values()), self.exact_names)
            for (column, vector), error in zip(vectors.items(), errors, strict=True):
                if error == 0 or (error is not None and column in tested_before):
                    self._set_null_column(column, vector, error)
                elif error is not None:
                    self.tested[column] = vector, error
                elif not simplify and column in tested_before:
                    self._set_null_column(column, *tested_before[column])

    def _replace_by_residual(self, regression: _Regression, retained: Array, sizes: Array) -> None:
        column, residual = regression.column, regression.residual
        min_coefficients = np.maximum(regression.errors, residual) / max(len(retained), 1) ** 0.5
        is_needed = np.abs(regression.coefficients) > min_coefficients
        self.basis[column] = self._subtract(regression, retained, sizes, is_needed)
        if sizes[column]:
            self.expected_sizes[column] = float(sizes[column]) * max(residual, QR_ROUNDING)

    def _regress(self, unit_factor: Array) -> tuple[Array, list[_Regression]]:
        """Return the well-conditioned columns, by pivoted QR (Businger and Golub 1965), and the others' regressions."""
        independent_indices = [index for index in range(len(unit_factor.T)) if index not in self.null_errors]
        if not independent_indices:
            return np.zeros(0, dtype=int), []
        priorities = self.priorities.copy()
        priorities[list(self.retest)] = LARGE_PRECONDITIONING_THRESHOLD / 2
        # Ties go to the lower index. If rounding broke them, the null columns would depend on the order of the rows.
        priorities *= (1 - _TIE_BREAK) ** np.arange(len(priorities))
        upper, order = qr((unit_factor * priorities)[:, independent_indices], mode="r", pivoting=True)
        residuals = np.minimum.accumulate(np.abs(upper.diagonal()))
        costly_count = int(((residuals <= self.threshold) & (residuals > LARGE_PRECONDITIONING_THRESHOLD)).sum())
        if (
            costly_count > _MIN_COSTLY_COUNT
            and self.dataset.counts.positive_count * len(independent_indices) * costly_count > _LARGE_OPERATION_COUNT
        ):
            self.threshold = LARGE_PRECONDITIONING_THRESHOLD
        rank = int((residuals > self.threshold).sum())
        order = np.array(independent_indices)[order]
        upper = upper / priorities[order]
        inverse = np.linalg.inv(upper[:rank, :rank])
        amplification, regressions = np.linalg.norm(inverse, axis=1), []
        for position in range(rank, len(order)):
            coefficients, residual = inverse @ upper[:rank, position], float(np.linalg.norm(upper[rank:, position]))
            errors = amplification * QR_ROUNDING / 8 * (1 + np.linalg.norm(coefficients))
            regressions.append(_Regression(int(order[position]), coefficients, errors, residual))
        return order[:rank], regressions

    def measure_terms(self, vector: SparseVector) -> float:
        return sum(abs(float(value)) * float(self.model_sizes[index]) for index, value in vector.items())

    def _may_be_rounding(self, regression: _Regression, size: float) -> bool:
        terms = self.measure_terms(self.get_column(regression.column)) + size * np.abs(regression.coefficients).sum()
        return bool(regression.residual * size <= _MAX_SENSITIVITY * INPUT_ROUNDING * terms)

    def _subtract(self, regression: _Regression, retained: Array, sizes: Array, keep: Array) -> dict[int, Fraction]:
        mantissas, exponents = np.frexp(sizes)  # A ratio of sizes can be beyond the range of floats.
        column, indices = regression.column, retained[keep]
        scaled = regression.coefficients[keep] * (mantissas[column] / mantissas[indices])
        multiples = {
            index: Fraction(-value) * Fraction(2) ** int(exponents[column] - exponents[index])
            for index, value in zip(indices.tolist(), scaled.tolist(), strict=True)
        }
        return combine_vectors(multiples | {column: Fraction(1)}, self.get_column)

    def _build_null_vector(
        self, regression: _Regression, retained: Array, sizes: Array, simplify: bool
    ) -> SparseVector:
        """Real dependencies have simple coefficients, such as 9/5, which must be exact to cancel in a constraint."""
        errors = regression.errors * (1 + regression.residual / (QR_ROUNDING / 8)) if simplify else regression.errors
        vector = self._subtract(regression, retained, sizes, np.abs(regression.coefficients) > errors / 8)
        if not simplify:
            return vector
        radii = dict.fromkeys(vector, 0.0)
        for column, error in zip(retained.tolist(), errors * sizes[regression.column] / sizes[retained], strict=True):
            if column in self.basis or column in radii:
                for index, value in self.get_column(column).items():
                    radii[index] = radii.get(index, 0.0) + abs(float(value)) * float(error)
        if not all(map(math.isfinite, radii.values())):
            return vector
        simple = {index: find_simplest_fraction(value, Fraction(radii[index])) for index, value in vector.items()}
        return {index: value for index, value in simple.items() if value} if simple.get(regression.column) else vector

    def _set_null_column(self, column: int, vector: SparseVector, error: float) -> None:
        """Solvers need a unit step along it to be like any other, so its terms are scaled to a norm near 1."""
        scale = Fraction(2) ** -int(np.frexp(self.measure_terms(vector) or 0.5)[1])
        self.basis[column] = {index: value * scale for index, value in vector.items()}
        self.null_errors[column] = error * float(scale)

    def list_inputs(self, index: int) -> set[str]:
        """Return the inputs of a working column, except those of terms that a null column needs on no row."""
        vector, columns = self.get_column(index), self.design.columns
        threshold = INPUT_ROUNDING * self.measure_terms(vector) * (index in self.null_errors)
        pruned = {key: value for key, value in vector.items() if abs(float(value)) * self.model_sizes[key] >= threshold}
        inputs, pruned_inputs = (set(list_columns(*(columns[key] for key in keys))[0]) for keys in (vector, pruned))
        # A term that is negligible in the norm can still be needed on rows of another scale.
        if pruned_inputs == inputs or measure_null_vectors(self.dataset, columns, [pruned], self.exact_names) == [None]:
            return inputs
        return pruned_inputs


def compute_moments_without_target(dataset: Dataset, design: Design) -> DesignMoments:
    return compute_design_moments(dataset, design, _zero_target, None, 0.0)


def _zero_target(block: Block) -> Array:
    return np.zeros(len(block))
