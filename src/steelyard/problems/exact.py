"""A design and its constraints in rational arithmetic: NumPy object arrays of FLINT fractions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flint import arb, ctx, fmpq, fmpq_mat

from steelyard.data.table import Array, Block
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset
from steelyard.execution.exact import evaluate_exact_rows, read_exact_blocks
from steelyard.execution.hashing import get_hash_multipliers, mix_bits
from steelyard.expressions.ast import Node
from steelyard.expressions.constraints import ConstraintRow
from steelyard.expressions.rational import check_rational_size, to_rational
from steelyard.objective.losses.base import NumberConverter, SmoothLoss
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms
from steelyard.tolerances import EXACT_ITERATE_BITS, EXACT_PIECE_RESOLUTION

_SIZE_CHECK_ROWS = 256


def make_rational_zeros(shape: int | tuple[int, ...]) -> Array:
    return np.full(shape, fmpq(0), dtype=object)


def to_rationals(values: Any) -> Array:
    """Convert floats to fractions exactly."""
    convert = np.frompyfunc(lambda value: fmpq(*value.as_integer_ratio()), 1, 1)
    return np.asarray(convert(np.asarray(values, dtype=np.float64)), dtype=object)


def from_flint_matrix(matrix: Any) -> Array:
    return np.array(matrix.entries(), dtype=object).reshape(matrix.nrows(), matrix.ncols())


def to_flint_matrix(array: Array) -> Any:
    return fmpq_mat(*array.shape, array.ravel().tolist())


def solve_linear_system(matrix: Array, right_side: Array) -> Array | None:
    """Solve matrix·x = right_side, with free variables at zero. Return None if the system is inconsistent."""
    column_count = matrix.shape[1]
    echelon_form, rank = to_flint_matrix(np.column_stack([matrix, right_side])).rref()
    solution = make_rational_zeros(column_count)
    for row in from_flint_matrix(echelon_form)[:rank]:
        pivot = int(np.flatnonzero(row != 0)[0])
        if pivot == column_count:
            return None
        solution[pivot] = row[column_count]
    return solution


class ExactConstraints(NamedTuple):
    """Rows of matrix·point ≤ bound, of which some are equalities."""

    matrix: Array
    bound: Array
    is_equality: Array

    @classmethod
    def from_rows(cls, rows: Sequence[ConstraintRow], parameter_count: int) -> ExactConstraints:
        matrix = make_rational_zeros((len(rows), parameter_count))
        bound = make_rational_zeros(len(rows))
        for index, row in enumerate(rows):
            bound[index] = to_rational(row.bound)
            for column, coefficient in row.coefficients.items():
                matrix[index, column] = to_rational(coefficient)
        return cls(matrix, bound, np.array([row.is_equality for row in rows], dtype=bool))

    def compute_slack(self, point: Array) -> Array:
        return np.asarray(self.bound - self.matrix @ point)

    def is_feasible(self, point: Array) -> bool:
        slack = self.compute_slack(point)
        return bool(np.where(self.is_equality, slack == 0, slack >= 0).all())


class ExactRows(NamedTuple):
    matrix: Array
    actual: Array
    target: Array  # the outcome minus the offset
    weights: Array
    block: Block


def iterate_exact_rows(dataset: Dataset, design: Design, outcome: Node) -> Iterator[ExactRows]:
    for block in read_exact_blocks(dataset):
        matrix = np.column_stack([evaluate_exact_rows(column, block) for column in design.columns])
        actual = evaluate_exact_rows(outcome, block)
        weights = make_rational_zeros(len(block)) + 1 if block.weights is None else block.weights
        yield ExactRows(matrix, actual, actual - evaluate_exact_rows(design.offset, block), weights, block)


class ExactEnvelope(NamedTuple):
    """The Moreau envelope of a piecewise-linear loss with these slopes. It has the interface of a smooth loss."""

    lower: Array
    upper: Array
    curvature: Array

    def evaluate(self, actual: Array, predicted: Array, _convert: NumberConverter) -> Array:
        slopes = np.clip(self.curvature * (actual - predicted), self.lower, self.upper)
        return np.asarray(slopes * (actual - predicted - slopes / self.curvature / 2))

    def get_quadratic_piece(self, residual: Array, _convert: NumberConverter) -> tuple[Array, Array]:
        slopes = np.clip(unclipped := self.curvature * residual, self.lower, self.upper)
        is_quadratic = slopes == unclipped
        return np.where(is_quadratic, self.curvature / 2, fmpq(0)), np.where(is_quadratic, fmpq(0), slopes)


class TaylorPieces(NamedTuple):
    """A loss under a link, with the interface of a piecewise-quadratic one. Its derivatives are taken in floats."""

    loss: SmoothLoss
    actual: Array
    centers: Array  # η at a residual of 0
    is_relative: bool  # η is measured from the outcome's log, which keeps the digits of a large count's deviance

    @classmethod
    def from_loss(cls, loss: SmoothLoss, actual: Array) -> TaylorPieces:
        if (relative := loss.get_relative_loss()) is None:
            return cls(loss, actual.astype(np.float64), actual, False)
        with ctx.workprec(EXACT_ITERATE_BITS):
            origins = [arb(value or 1).log().mid().fmpq() for value in actual]
        return cls(relative, actual.astype(np.float64), actual - origins, True)

    def differentiate(self, residual: Array) -> tuple[Array, Array, Array, Array]:
        """Return η, and the loss with its two derivatives in η."""
        eta = (self.centers - residual).astype(np.float64)
        return eta, *self.loss.evaluate_derivatives(self.actual, eta)

    def evaluate(self, actual: Array, predicted: Array, _convert: NumberConverter) -> Array:
        return to_rationals(self.differentiate(actual - predicted)[1])

    def get_quadratic_piece(self, residual: Array, _convert: NumberConverter) -> tuple[Array, Array]:
        slopes, curvatures = map(to_rationals, self.differentiate(residual)[2:])
        return curvatures / 2, -slopes - curvatures * residual


def compute_exact_moments(
    blocks: Iterable[ExactRows],
    loss: SmoothLoss | ExactEnvelope | TaylorPieces | None = None,
    point: Array | None = None,
    widen_quadratic_pieces: bool = False,
) -> tuple[Array, Any]:
    """Return the weighted cross-products of [columns, target], and the total weight.

    With a piecewise-quadratic `loss`, they are the quadratic form of the pieces that the residuals at `point` lie on.
    The last argument assigns a residual just beyond the end of a quadratic piece to that piece.
    """
    moments, total_weight = None, fmpq(0)
    for rows in blocks:
        augmented = np.column_stack([rows.matrix, rows.target])
        total_weight += rows.weights.sum()
        # Denominators that differ between rows already show in column sums, which cost far less than the products.
        column_sums = augmented[:_SIZE_CHECK_ROWS].sum(axis=0)
        check_rational_size(max(value.height_bits() for value in [total_weight, *column_sums]))

        weights = rows.weights
        affine_part = make_rational_zeros((augmented.shape[1],) * 2)
        if loss is not None:
            residuals = rows.target - rows.matrix @ point
            shrinkage = 1 - fmpq(1, EXACT_PIECE_RESOLUTION) if widen_quadratic_pieces else fmpq(1)
            quadratic, linear = loss.get_quadratic_piece(residuals * shrinkage, to_rational)
            constant = (
                loss.evaluate(residuals, residuals * 0, to_rational) - (quadratic * residuals + linear) * residuals
            )
            affine_part[-1] = (weights * linear) @ augmented / 2
            affine_part = affine_part + affine_part.T
            affine_part[-1, -1] += weights @ constant
            weights = weights * quadratic

        matrix = to_flint_matrix(augmented)
        is_unweighted = rows.block.weights is None and loss is None
        weighted_matrix = matrix if is_unweighted else to_flint_matrix(augmented * weights[:, None])
        products = matrix.transpose() * weighted_matrix + to_flint_matrix(affine_part)
        moments = products if moments is None else moments + products
        check_rational_size(max(value.height_bits() for value in moments.entries()))
    return from_flint_matrix(moments), total_weight


def merge_duplicate_terms(terms: PiecewiseLinearTerms) -> PiecewiseLinearTerms:
    """Merge terms with equal rows and targets by adding their slopes."""
    rows = np.column_stack([terms.matrix, terms.target])
    # Hashing a fraction is slow, so rows are compared exactly only where their floats are equal.
    _keys, groups, group_sizes = np.unique(_hash_rows(rows), return_inverse=True, return_counts=True)
    first_indices = np.arange(len(rows))
    first_index_by_row: dict[tuple[str, ...], int] = {}
    for index in np.flatnonzero(group_sizes[groups] > 1).tolist():
        first_indices[index] = first_index_by_row.setdefault(tuple(map(str, rows[index])), index)
    lower_slopes, upper_slopes = make_rational_zeros(len(rows)), make_rational_zeros(len(rows))
    np.add.at(lower_slopes, first_indices, terms.lower_slope)
    np.add.at(upper_slopes, first_indices, terms.upper_slope)
    return PiecewiseLinearTerms(terms.matrix, terms.target, lower_slopes, upper_slopes).take_rows(
        np.unique(first_indices)
    )


def compute_exact_perturbations(terms: PiecewiseLinearTerms) -> Array:
    """Return a pseudo-random integer for each term, which depends only on its row and target."""
    keys = _hash_rows(np.ascontiguousarray(np.column_stack([terms.matrix, terms.target])))
    return np.asarray(make_rational_zeros(len(keys)) + keys.view(np.int64).astype(object))


def _hash_rows(rows: Array) -> Array:
    bits = (rows.astype(np.float64) + 0.0).view(np.uint64)  # adding 0.0 normalises −0.0
    return np.asarray(mix_bits((mix_bits(bits) * get_hash_multipliers(rows.shape[1])).sum(axis=1)))
