"""Triangular factorisations of the working columns, from which a whitening is built."""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import qr, solve_triangular

from steelyard.data.table import Array
from steelyard.tolerances import (
    MAX_CHOLESKY_CONDITION,
    MAX_NULL_COEFFICIENT_ROUNDING,
    MAX_NULL_DIRECTION_ROUNDING,
    MIN_CENTERED_NORM_RATIO,
    MIN_COLUMN_NORM,
    NULL_VECTOR_ROUNDING,
    QR_ROUNDING,
)


class WhiteningFactors(NamedTuple):
    """The last arguments of `Whitening`."""

    basis: Array
    inverse_basis: Array
    rank: int
    condition: float
    null_tolerance: float = 0.0
    working_norms: Array | None = None


def factorize_cholesky(
    products: Array, uncentered_norms: Array, zero_columns: list[int]
) -> tuple[WhiteningFactors, float] | None:
    """Return the factors of a Gram matrix and their amplification of its rounding, or None if it is ill-conditioned.

    Each of `zero_columns` gets a coordinate of its own, after all the others.
    """
    if zero_columns:
        products = products.copy()
        products[zero_columns, zero_columns] = 1
    norms = np.sqrt(products.diagonal())
    if not all((norms > np.maximum(MIN_CENTERED_NORM_RATIO * uncentered_norms, MIN_COLUMN_NORM)).tolist()):
        return None
    try:
        upper = np.linalg.cholesky(products / norms / norms[:, None]).T
    except np.linalg.LinAlgError:
        return None
    upper_inverse = np.linalg.inv(upper)
    amplification = float(np.vdot(upper_inverse, upper_inverse))  # at least 1 / the smallest eigenvalue
    if not amplification < MAX_CHOLESKY_CONDITION**2:
        return None
    basis, inverse_basis = upper_inverse / norms[:, None], upper * norms
    if zero_columns:
        order = np.append(np.delete(np.arange(len(norms)), zero_columns), zero_columns)
        basis, inverse_basis = basis[:, order], inverse_basis[order]
    condition = max((np.add.reduce(np.abs(basis), 1) * uncentered_norms).tolist(), default=0.0)
    return WhiteningFactors(basis, inverse_basis, len(norms) - len(zero_columns), condition, 0.0, norms), amplification


def factorize_pivoted_qr(r_factor: Array, uncentered_norms: Array) -> WhiteningFactors:
    """Reveal the rank of `r_factor` by QR with column pivoting (Businger and Golub 1965).

    A column is dependent if its residual on the others is within the rounding of its values. They were rounded before
    centring, so the test is relative to `uncentered_norms`.
    """
    size, scales = len(uncentered_norms), np.where(uncentered_norms > 0, uncentered_norms, 1.0)
    upper, order = qr(r_factor / scales, mode="r", pivoting=True)
    rank = int((np.minimum.accumulate(np.abs(np.diag(upper))) > QR_ROUNDING * np.sqrt(size)).sum())
    inverse_basis = np.eye(size)
    inverse_basis[:rank] = upper[:rank]
    basis = solve_triangular(inverse_basis, np.eye(size))
    condition = float(np.abs(basis[:rank, :rank]).sum(axis=1).max(initial=1.0))
    # Remove from each dependency the coefficients that rounding alone explains.
    row_errors = NULL_VECTOR_ROUNDING * np.linalg.norm(basis[:rank, :rank], axis=1)
    errors = np.minimum(row_errors[:, None] * np.abs(basis[:, rank:]).sum(axis=0), MAX_NULL_COEFFICIENT_ROUNDING)
    null_coefficients = basis[:rank, rank:]
    null_coefficients[np.abs(null_coefficients) <= errors] = 0
    inverse_order = np.argsort(order)
    return WhiteningFactors(
        basis[inverse_order] / scales[:, None],
        inverse_basis[:, inverse_order] * scales,
        rank,
        condition,
        min(NULL_VECTOR_ROUNDING * condition, MAX_NULL_DIRECTION_ROUNDING),
    )
