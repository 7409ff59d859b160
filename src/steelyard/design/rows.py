"""A block of records as solvers use it: a design in θ, outcomes and weights."""

from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.levels import LevelDesign
from steelyard.design.scaling import Scaling
from steelyard.design.term_matrix import TermMatrix
from steelyard.frozen import FrozenDataclass

ALL_ROWS = slice(None)
_ROW_NUMBER_BITS = 34


class ExplicitDesign(FrozenDataclass):
    """A design in θ, stored as an array."""

    matrix: Array

    def matvec(self, theta: Array) -> Array:
        """Return the predictions. If `theta` has a row for each of several outputs, so has the result."""
        return np.asarray(theta @ self.matrix.T)

    def rmatvec(self, values: Array) -> Array:
        return np.asarray(values @ self.matrix)

    def gram(self, weights: Array) -> Array:
        weighted = self.matrix * np.sqrt(weights)[:, None]
        return np.asarray(weighted.T @ weighted)

    def to_dense(self, selection: Array | slice = ALL_ROWS) -> Array:
        return self.matrix[selection]

    def take_rows(self, selection: Array) -> ExplicitDesign:
        return ExplicitDesign(self.matrix[selection])


class ImplicitDesign:
    """A design in θ that is never formed: the scaling is applied to θ and to the sums, not to the rows."""

    __slots__ = ("matrix", "scaling")

    def __init__(self, matrix: TermMatrix, scaling: Scaling) -> None:
        self.matrix, self.scaling = matrix, scaling

    @property
    def supports_kernels(self) -> bool:
        """Whether fused kernels can read it."""
        return self.matrix.use_jit

    def to_coefficients(self, theta: Array) -> Array:
        """Return the coefficients of [matrix, 1]."""
        coefficients = self.scaling.to_coefficients(theta)
        coefficients[..., -1] -= coefficients[..., :-1] @ self.scaling.shift
        return coefficients

    def transform_gradient(self, sums: Array) -> Array:
        """Map sums over [matrix, 1] to θ: the adjoint of `to_coefficients`. It overwrites `sums`."""
        sums[..., :-1] -= sums[..., -1:] * self.scaling.shift
        return self.scaling.transform_gradient(sums)

    def matvec(self, theta: Array) -> Array:
        coefficients = self.to_coefficients(theta)
        values = self.matrix.matvec(coefficients[..., :-1])
        values += coefficients[..., -1:]
        return values

    def rmatvec(self, values: Array) -> Array:
        return self.transform_gradient(np.concatenate([self.matrix.rmatvec(values), values.sum(-1)[..., None]], -1))

    def gram(self, weights: Array) -> Array:
        return self.scaling.transform_gram(self.matrix.gram(self.scaling.shift, weights)[:-1, :-1])

    def to_dense(self, selection: Array | slice = ALL_ROWS) -> Array:
        return self.scaling.transform_rows(self.matrix if selection is ALL_ROWS else self.matrix.take_rows(selection))

    def take_rows(self, selection: Array) -> ImplicitDesign:
        return ImplicitDesign(self.matrix.take_rows(selection), self.scaling)


type ScaledDesign = ExplicitDesign | ImplicitDesign | LevelDesign


def compute_row_norms(design: ScaledDesign) -> Array:
    """This materialises any design but a `LevelDesign`."""
    if isinstance(design, LevelDesign):
        return design.compute_row_norms()
    return np.asarray(np.linalg.norm(design.to_dense(), axis=1))


class DesignBlock(FrozenDataclass):
    """One block, prepared for a loss."""

    design: ScaledDesign
    outcomes: Array  # less the offset, if the loss depends only on residuals
    offset: Any
    weights: Array | None
    block: Block
    loss_slopes: tuple[Any, Any] = (0.0, 0.0)  # of a piecewise-linear loss, before weights
    level: float = 0.0  # Kernels subtract it from the outcomes as they read them.

    def __len__(self) -> int:
        return len(self.outcomes)

    @cached_property
    def actual(self) -> Array:
        """The outcomes as the loss takes them."""
        return self.outcomes - self.level if self.level else self.outcomes

    def compute_eta(self, theta: Array) -> Array:
        """Return the linear predictor."""
        values = self.design.matvec(theta)
        return values if self.offset is None else values + self.offset

    def apply_weights(self, values: Any) -> Any:
        return values if self.weights is None else values * self.weights

    def sum_weighted(self, values: Array) -> float:
        """Return Σ w·value."""
        return float(values.sum() if self.weights is None else (values @ self.weights).sum())

    def get_first_row_id(self) -> int:
        """Return 28 bits of a checksum of the block's source, above the number of its first row."""
        source_id = crc32((self.block.source or "").encode()) >> 4
        return int(self.block.rows[0]) + (source_id << _ROW_NUMBER_BITS)


def select_row_values(values: Any, selection: Array | slice) -> Any:
    """Select rows of `values`, which may be one scalar for all rows."""
    return values[selection] if np.ndim(values) else values
