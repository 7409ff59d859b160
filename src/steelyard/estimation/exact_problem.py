"""A convex problem in rational arithmetic. Arrays have dtype object, and hold `flint.fmpq`."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, cast, override

import numpy as np
from flint import fmpq

from steelyard.data.table import Array
from steelyard.design.coordinates import Coordinates, combine_vectors
from steelyard.execution.dataset import Dataset
from steelyard.execution.exact import read_exact_blocks, sum_rationals
from steelyard.expressions.balls import evaluate_to_fractions
from steelyard.expressions.rational import make_irrational_error, to_rational
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import PiecewiseLinearLoss, SmoothLoss, evaluate_piecewise_linear
from steelyard.problems.exact import (
    ExactConstraints,
    ExactRows,
    compute_exact_moments,
    iterate_exact_rows,
    make_rational_zeros,
    merge_duplicate_terms,
    to_rationals,
)
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms, build_epigraph_terms
from steelyard.square_root import ExactValue


def to_rational_array(values: Iterable[Fraction] | None) -> Array:
    """Convert a saved vector. A missing one becomes an empty array."""
    return np.array([to_rational(value) for value in values or ()], dtype=object)


class ExactProblem:
    """The problem of exact mode, which takes each number as it was typed."""

    def __init__(self, specification: FitSpecification, dataset: Dataset) -> None:
        self.specification, self.records, self.loss = specification, dataset, specification.bound_objective.loss
        self.aggregator = specification.bound_objective.objective.aggregator
        self.param_count = len(specification.model.params)
        self.constraints = ExactConstraints.from_rows(specification.constraint_rows, self.param_count)
        self._total_weight: Any = None
        self._least_squares_moments: Array | None = None

    def iter_rows(self) -> Iterator[ExactRows]:
        return iterate_exact_rows(self.records, self.specification.model.design, self.specification.model.outcome)

    @cached_property
    def row_blocks(self) -> list[ExactRows]:
        return list(self.iter_rows())

    def compute_moments(self, point: Array, is_approximate: bool = False) -> Array:
        """Return M such that the total near `point` is bᵀ·M·b, where b = [parameters, −1]."""
        assert isinstance(self.loss, SmoothLoss)
        if not self.loss.is_least_squares:
            moments, self._total_weight = compute_exact_moments(self.row_blocks, self.loss, point, is_approximate)
            return moments
        if self._least_squares_moments is None:  # they do not depend on the point, so the rows are streamed once
            self._least_squares_moments, self._total_weight = compute_exact_moments(self.iter_rows())
        return self._least_squares_moments

    def compute_total(self, point: Array) -> Any:
        block_losses = (
            rows.weights * self.loss.evaluate(rows.actual, rows.actual - rows.target + rows.matrix @ point, to_rational)
            for rows in self.row_blocks
        )
        if self.aggregator.epigraph:
            return max(map(max, block_losses))
        return sum_rationals(np.array([sum_rationals(losses) for losses in block_losses]))

    def compute_value(self, total: Any) -> ExactValue:
        total_weight = self._total_weight
        if self.aggregator.is_ratio:
            total_weight = sum(
                sum_rationals(cast(Array, block.denominators)) for block in read_exact_blocks(self.records)
            )
        elif total_weight is None:
            total_weight = sum(sum_rationals(rows.weights) for rows in self.row_blocks)
        return self.aggregator.finish_exact(total, total_weight, self.records.counts.complete_count)

    def scale_multipliers(self, multipliers: Array, total: Any) -> Array:
        """Return the multipliers of the total, as floats. A maximum of squares is minimised through its root."""
        derivative = 2 * float(total) ** 0.5 if self.aggregator.epigraph and self.loss.is_smooth else 1.0
        return multipliers.astype(np.float64) * derivative

    def _compute_slopes(self, rows: ExactRows) -> tuple[Array, Array]:
        """Return the slopes of each weighted loss, or of its root, for negative and for positive residuals."""
        if isinstance(self.loss, PiecewiseLinearLoss):
            low, high = self.loss.get_slopes(rows.actual, to_rational)
            return rows.weights * low, rows.weights * high
        low, high = self.loss.evaluate(make_rational_zeros(2) + [-1, 1], make_rational_zeros(2), to_rational)  # noqa: RUF005
        return -_compute_exact_roots(rows.weights * low), _compute_exact_roots(rows.weights * high)

    @cached_property
    def loss_terms(self) -> PiecewiseLinearTerms:
        """One piecewise-linear term for each record."""
        return PiecewiseLinearTerms.concatenate(
            [PiecewiseLinearTerms(rows.matrix, rows.target, *self._compute_slopes(rows)) for rows in self.row_blocks]
        )

    @cached_property
    def linear_program(self) -> tuple[PiecewiseLinearTerms, Array, ExactConstraints]:
        """The distinct terms, the linear cost and the constraints. Under `max`, the last variable is the epigraph's."""
        constraints, cost = self.constraints, make_rational_zeros(self.param_count)
        if not self.aggregator.epigraph:
            return merge_duplicate_terms(self.loss_terms), cost, constraints
        matrix = np.column_stack([constraints.matrix, make_rational_zeros(len(constraints.bound))])
        terms = merge_duplicate_terms(build_epigraph_terms(self.loss_terms))
        return terms, np.append(cost, make_rational_zeros(1) + 1), constraints._replace(matrix=matrix)

    def append_epigraph_variable(self, point: Array) -> Array:
        """Convert parameters to a point of `linear_program`."""
        if not self.aggregator.epigraph:
            return point
        return np.append(point, self._evaluate_terms(point).max())

    def _evaluate_terms(self, point: Array) -> Array:
        terms = self.loss_terms
        return evaluate_piecewise_linear(terms.target - terms.matrix @ point, terms.lower_slope, terms.upper_slope)


class BinaryProblem(ExactProblem):
    """The problem of a default fit, which takes each float as a binary fraction.

    Weights and slopes keep their float values. That changes each record's loss by a few roundings, and keeps
    the denominators from growing with the row count.
    """

    def __init__(self, specification: FitSpecification, dataset: Dataset, coordinates: Coordinates) -> None:
        super().__init__(specification, dataset)
        self.coordinates = coordinates

    @override
    def iter_rows(self) -> Iterator[ExactRows]:
        design, projection = self.specification.model.design, self._build_projection()
        trees = (self.specification.model.outcome, design.offset, *design.columns)
        for block in self.records.map_blocks(lambda block: block):
            actual, offset, *columns = (evaluate_to_fractions(tree, block, len(block)) for tree in trees)
            matrix = np.column_stack(columns)
            if projection is not None:
                matrix = matrix @ projection
            weights = to_rationals(block.get_weights())
            yield ExactRows(matrix, actual, actual - offset, weights, block)

    def _build_projection(self) -> Array | None:
        """Return the projection that makes columns exactly dependent if they are so to within rounding, or None."""
        coordinates, width = self.coordinates, self.coordinates.width
        inexact_indices = [index for index, error in coordinates.null_errors.items() if error]
        if not inexact_indices:
            return None
        projection = make_rational_zeros((width, width)) + np.eye(width, dtype=int)
        for column in range(width):
            working = coordinates.direction_to_working([Fraction(row == column) for row in range(width)])
            null_part = combine_vectors({index: working[index] for index in inexact_indices}, coordinates.get_column)
            for row, value in null_part.items():
                projection[row, column] -= to_rational(value)
        return projection

    @override
    def _compute_slopes(self, rows: ExactRows) -> tuple[Array, Array]:
        weights = rows.weights.astype(np.float64)
        if isinstance(self.loss, PiecewiseLinearLoss):
            low, high = self.loss.get_slopes(rows.actual.astype(np.float64))
            return to_rationals(weights * low), to_rationals(weights * high)
        low, high = self.loss.evaluate(np.array([-1.0, 1.0]), np.zeros(2))
        return to_rationals(-np.sqrt(weights * low)), to_rationals(np.sqrt(weights * high))

    @override
    def compute_total(self, point: Array) -> Any:
        values = self._evaluate_terms(point)
        if not self.aggregator.epigraph:
            return values.sum()
        return values.max() if self.loss.is_piecewise_linear else values.max() ** 2


def _compute_exact_roots(values: Array) -> Array:
    roots = np.array([fmpq(value.numerator.isqrt(), value.denominator.isqrt()) for value in values], dtype=object)
    if (roots * roots != values).any():
        raise make_irrational_error(_("The optimum of this largest loss"))
    return np.asarray(roots)
