"""Coordinates in which a design with one wide category stays sparse, and the matrices that such a design gives.

θ has one coordinate for the mean prediction of each level, then the other columns, centred within each level and
whitened (Frisch and Waugh 1933). A row has one entry among the levels, so a Gram matrix is a bordered diagonal.
"""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.factorization import factorize_cholesky
from steelyard.design.scaling import Whitening
from steelyard.frozen import FrozenDataclass
from steelyard.tolerances import FLAT_CURVATURE, MAX_CHOLESKY_CONDITION
lazy from steelyard.design.sparse import IndicatorMatrix
lazy from steelyard.design.stacked import StackedMatrix

MIN_SPARSE_LEVELS = 64  # With fewer indicators, dense algebra in θ costs little.


class LevelDesign(FrozenDataclass):
    """A design in θ. Row i has `factors[codes[i]]` at coordinate `codes[i]`, and `dense[i]` after all the levels."""

    codes: Array
    factors: Array
    dense: Array

    def matvec(self, theta: Array) -> Array:
        by_level = theta[..., : len(self.factors)] * self.factors
        return np.asarray(by_level.take(self.codes, axis=-1) + np.dot(theta[..., len(self.factors) :], self.dense.T))

    def _sum_by_level(self, values: Array) -> Array:
        sums = [np.bincount(self.codes, row, len(self.factors)) for row in np.atleast_2d(values)]
        return np.asarray(np.reshape(sums, (*values.shape[:-1], len(self.factors))) * self.factors)

    def rmatvec(self, values: Array) -> Array:
        return np.concatenate([self._sum_by_level(values), values @ self.dense], axis=-1)

    def gram(self, weights: Array) -> Array:
        count, weighted = len(self.factors), self.dense.T * weights
        products = np.zeros((count + len(weighted),) * 2)
        products[np.diag_indices(count)] = self._sum_by_level(weights) * self.factors
        products[count:] = np.hstack([self._sum_by_level(weighted), weighted @ self.dense])
        products[:count, count:] = products[count:, :count].T
        return products

    def compute_row_norms(self) -> Array:
        return np.asarray(np.sqrt((self.factors**2)[self.codes] + np.einsum("ij,ij->i", self.dense, self.dense)))

    def to_dense(self, selection: Array | slice = slice(None)) -> Array:
        codes, count = self.codes[selection], len(self.factors)
        matrix = np.zeros((len(codes), count + self.dense.shape[1]))
        matrix[np.arange(len(codes)), codes], matrix[:, count:] = self.factors[codes], self.dense[selection]
        return matrix

    def take_rows(self, selection: Array) -> LevelDesign:
        return LevelDesign(self.codes[selection], self.factors, self.dense[selection])


class LevelFactors(NamedTuple):
    """The statistics that define θ. The last level is that of the rows with no indicator."""

    indicator_indices: Array  # among the working columns, as are `dense_indices`
    dense_indices: Array
    norms: Array  # √Σ w, by level
    means: Array  # of the shifted dense columns, by level
    dense_basis: Array
    dense_inverse: Array


def factorize_levels(
    products: Array, center: Array, norms: Array, indicator_indices: Array, dense_indices: Array
) -> tuple[LevelFactors, Array, float] | None:
    """Return the factors, the least-squares θ and the amplification of rounding, or None if that is too large.

    `products` are those of the non-constant columns, the ones and the target, about `center`.
    """
    others = np.append(dense_indices, [-1, -2])  # the dense columns, the target and the ones
    totals = products[-2, others]
    sums = products[np.ix_(indicator_indices, others)] + np.outer(center[indicator_indices], totals)
    sums = np.vstack([sums, totals - sums.sum(axis=0)])
    weights = sums[:, -1]
    if not weights.min() * MAX_CHOLESKY_CONDITION**2 > totals[-1]:
        return None
    means = sums / weights[:, None]
    within_products = products[np.ix_(others, others)] - sums.T @ means
    cholesky = factorize_cholesky(within_products[:-2, :-2], norms[dense_indices], [])
    if cholesky is None:
        return None
    basis, inverse = cholesky[0][:2]
    amplification = float(products.diagonal()[dense_indices] @ (basis * basis).sum(axis=1) + totals[-1] / weights.min())
    if not amplification < MAX_CHOLESKY_CONDITION**2:
        return None
    factors = LevelFactors(indicator_indices, dense_indices, np.sqrt(weights), means[:, :-2], basis, inverse)
    return factors, np.append(factors.norms * means[:, -2], within_products[-2, :-2] @ basis), amplification


class LevelWhitening(Whitening):
    """The indicators are not shifted. The maps between parameters and θ take linear time."""

    def __init__(
        self, shift: Array, level: float, intercept: tuple[int, float], column_norms: Array, factors: LevelFactors
    ) -> None:
        self._factors, self.level_count, size = factors, len(factors.norms), len(column_norms)
        indicators, dense_indices, count = factors.indicator_indices, factors.dense_indices, self.level_count
        basis, inverse = np.zeros((size, size)), np.zeros((size, size))
        basis[indicators, np.arange(count - 1)] = 1 / factors.norms[:-1]
        border = np.eye(size - count + 1, size, count - 1)  # the coordinates that change more than one coefficient
        basis[:, count - 1 :] = np.transpose([self._compute_coefficients(theta) for theta in border])
        inverse[np.arange(count - 1), indicators], inverse[:count, -1] = factors.norms[:-1], factors.norms
        inverse[:, dense_indices] = np.vstack([factors.means * factors.norms[:, None], factors.dense_inverse])
        shift = shift.copy()
        shift[indicators] = 0
        working_norms = np.append(np.delete(column_norms, intercept[0]), column_norms[intercept[0]] / abs(intercept[1]))
        condition = float((np.abs(basis[:, count - 1 :]).sum(axis=1) * working_norms).max() + 1)
        super().__init__(shift, level, intercept, column_norms, basis, inverse, size, condition)

    def _compute_coefficients(self, theta: Array) -> Array:
        factors, coefficients = self._factors, np.empty_like(theta)
        coefficients[factors.dense_indices] = slopes = factors.dense_basis @ theta[self.level_count :]
        constants = theta[: self.level_count] / factors.norms - factors.means @ slopes
        coefficients[factors.indicator_indices], coefficients[-1] = constants[:-1] - constants[-1], constants[-1]
        return coefficients

    def theta_to_params(self, theta: Array) -> Array:
        return self._uncenter(self._compute_coefficients(theta.astype(np.longdouble)), self.level).astype(np.float64)

    def working_to_theta(self, coefficients: Array) -> Array:
        factors = self._factors
        slopes = coefficients[factors.dense_indices]
        means = np.append(coefficients[factors.indicator_indices], 0) + coefficients[-1] + factors.means @ slopes
        return np.append(means * factors.norms, factors.dense_inverse @ slopes).astype(np.float64)

    def build_design(self, matrix: StackedMatrix) -> LevelDesign:
        factors = self._factors
        (indicators,) = matrix.take_columns(factors.indicator_indices).parts
        assert isinstance(indicators, IndicatorMatrix)
        dense, codes = matrix.take_columns(factors.dense_indices).to_dense(), indicators.codes
        centered = dense - self.shift[factors.dense_indices] - factors.means.take(codes, axis=0)
        return LevelDesign(codes, 1 / factors.norms, np.dot(centered, factors.dense_basis))


class ArrowInverse(NamedTuple):
    """The inverse of a Gram matrix of a `LevelDesign`, over all coordinates but the levels whose rows are zero.

    It is diag(`reciprocals`) + `factor`·`factor`ᵀ, by the Schur complement of the diagonal block.
    """

    reciprocals: Array
    factor: Array
    is_flat: Array  # a mask of the omitted coordinates
    norm: float  # an upper bound on the largest eigenvalue

    def multiply(self, vector: Array) -> Array:
        return np.asarray(self.reciprocals * vector + self.factor @ (vector @ self.factor))


def invert_arrow(matrix: Array, level_count: int, ridge: Array | float = 0.0) -> ArrowInverse | None:
    """Invert `matrix` + diag(`ridge`). Return None if `level_count` is 0, or if the result would be inaccurate."""
    if not level_count:
        return None
    diagonal, border = matrix.diagonal() + ridge, matrix[level_count:, :level_count]
    is_level = np.arange(len(matrix)) < level_count
    is_flat = is_level & (diagonal == 0)
    reciprocals = np.divide(1, diagonal, out=np.zeros(len(matrix)), where=is_level & ~is_flat)
    ratios, corner = border * reciprocals[:level_count], matrix[level_count:, level_count:].copy()
    np.fill_diagonal(corner, diagonal[level_count:])
    try:
        lower = np.linalg.cholesky(corner - ratios @ border.T)
        factor = np.linalg.solve(lower, np.hstack([-ratios, np.eye(len(corner))])).T
    except np.linalg.LinAlgError:
        return None
    norm = float(reciprocals.max() + np.vdot(factor, factor))
    is_accurate = diagonal.min() >= 0 and 0 < norm * (diagonal.max() + corner.trace()) * FLAT_CURVATURE < 1
    return ArrowInverse(reciprocals, factor, is_flat, norm) if is_accurate else None
