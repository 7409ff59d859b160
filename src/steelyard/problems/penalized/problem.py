"""The loss of a penalised problem: its value, gradient and Hessian, from the records or from their cross-products."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from steelyard.data.table import Array
from steelyard.design.block_gram import BlockGram, compute_block_gram, count_block_cells
from steelyard.objective.losses.base import Loss, SmoothLoss
from steelyard.problems.penalized.rows import BatchSource, Derivatives, Rows, SmoothDerivatives, apply_curvatures
from steelyard.tolerances import EPS, PREDICTION_ROUNDING, SUM_ROUNDING
lazy from steelyard.problems.penalized.kernels import convert_to_slopes

_MAX_CACHED_SELECTION_CELLS = 1 << 22
_MAX_BLOCK_CELLS = 1 << 21  # of a Hessian by blocks


class Evaluation(NamedTuple):
    """Weighted sums over the records at one point. Slope and curvature are the derivatives of the loss in η."""

    gradient: Array
    total: float
    slope_squares: float
    curvature_sum: float
    curvature_squares: float


class ColumnScales(NamedTuple):
    """For each working column, and last for the ones."""

    norms: Array  # √Σ w·x²
    means: Array
    errors: Array  # the norm of the error with which a derived column is evaluated


@dataclass(frozen=True, eq=False)
class PenalizedProblem:
    batches: BatchSource[Rows]
    loss: Loss
    derivatives: Derivatives
    output_count: int
    columns: ColumnScales
    target_norm: float  # √Σ w·outcome² less the offset and the level; under a link, √Σ w·(1 + offset²)
    target_error: float
    sum_rounding: float  # of a gradient, relative to Σ|column·slope|
    row_count: int
    cell_count: int  # the stored entries of the design
    is_sparse: bool
    products: Array | None = None  # for least squares: those of [columns, 1, target], which replace the records
    omitted: Evaluation | None = None  # the sums at the point 0 of further records, whose losses are linear
    omitted_secant: float = 0.0  # their typical slope over their residual
    dropped_count: int = 0  # the columns that `take_columns` left out
    allows_compression: bool = False  # of sparse columns, for a problem that is short-lived and takes many products

    @property
    def width(self) -> int:
        return len(self.columns.norms)

    @cached_property
    def total_weight(self) -> float:
        return float(self.columns.norms[-1] ** 2)

    @property
    def use_jit(self) -> bool:
        return self.batches.dataset.use_jit

    @cached_property
    def norms(self) -> Array:
        """The norm of the column of each coordinate of a point."""
        return self.tile_outputs(self.columns.norms)

    def tile_outputs(self, values: Array) -> Array:
        """Convert a value for each column to one for each coordinate. With one output, nothing is copied."""
        return values if self.output_count == 1 else np.tile(values, self.output_count)

    @cached_property
    def centered_squares(self) -> Array:
        """Σ w·(x − mean)² for each column, kept above its rounding error, and last the total weight."""
        norms, means, _errors = self.columns
        squares = np.maximum(norms**2 - means**2 * self.total_weight, EPS**0.5 * norms**2)
        return np.append(squares[:-1], self.total_weight)

    @property
    def has_linear_tails(self) -> bool:
        return not isinstance(self.loss, SmoothLoss) or self.loss.transition_width is not None

    def get_coordinates(self, columns: Array) -> Array:
        """Return the indices in a point of the coefficients of `columns` and of the intercepts."""
        line = np.append(columns, self.width - 1)
        return np.asarray((line + self.width * np.arange(self.output_count)[:, None]).ravel())

    def take_columns(self, columns: Array, with_copy: bool = True) -> Self:
        """Return the problem in which all other coefficients are 0. `with_copy` caches its columns, if they are few."""
        if len(columns) == self.width - 1:
            return self
        line, products = np.append(columns, self.width - 1), self.products
        if products is not None:
            products = products[np.ix_(*[np.append(line, self.width)] * 2)]
        batches = self.batches if with_copy else replace(self.batches, cached=None)
        batches = batches.transform(lambda rows: rows.take_columns(columns))
        if with_copy and batches.cached is None and self.row_count * len(line) <= _MAX_CACHED_SELECTION_CELLS:
            batches = batches if products is not None else batches.cache_batches()
        scales = ColumnScales(*(values[line] for values in self.columns))
        omitted = self.omitted and self.omitted._replace(gradient=self.omitted.gradient[line])
        dropped_count = self.dropped_count + self.width - len(line)
        return replace(
            self, batches=batches, columns=scales, products=products, omitted=omitted, dropped_count=dropped_count
        )

    def evaluate(self, points: Array, predictions: list[Array] | None = None) -> list[Evaluation]:
        """Return the sums at each row of `points`, in one pass. It overwrites `predictions`, those of each batch."""
        if self.products is not None:
            augmented = np.column_stack([points, np.full(len(points), -1.0)])
            halves, weight = augmented @ self.products, self.total_weight
            totals = np.maximum((halves * augmented).sum(axis=1), 0).tolist()
            return [
                Evaluation(2 * half[:-1], total, 4 * total, 2 * weight, 4 * weight)
                for half, total in zip(halves, totals, strict=True)
            ]
        derivatives, output_count = self.derivatives, self.output_count
        if predictions is None:
            gradients, sums = self.batches.map_reduce(
                lambda rows: _summarise_rows(rows, points, None, derivatives, output_count)
            )
        else:
            gradients, sums = self.batches.attach(predictions).map_reduce(
                lambda pair: _summarise_rows(pair[0], points, pair[1], derivatives, output_count)
            )
        if self.omitted is not None:
            gradients, sums = gradients + self.omitted.gradient, sums + self.omitted[1:]
            sums[:, 0] += points @ self.omitted.gradient
        return [Evaluation(gradient, *values) for gradient, values in zip(gradients, sums.tolist(), strict=True)]

    def compute_hessian(self, point: Array, damping: float = 0.0) -> Array:
        """`damping` adds that share of the curvature of iteratively reweighted least squares."""
        if self.products is not None:
            return 2 * self.products[:-1, :-1]
        get_curvatures = self._bind_curvatures(point, damping)
        hessian = self.batches.map_reduce(lambda rows: rows.compute_hessian(get_curvatures(rows)))
        hessian[np.diag_indices(len(hessian))] += self._compute_omitted_curvatures(damping)
        return hessian

    def _compute_omitted_curvatures(self, damping: float) -> Array | float:
        """A diagonal stands for the damping of the omitted records, without which a column might have no curvature."""
        return 0.0 if self.omitted is None else damping * self.omitted_secant * self.norms**2

    def build_hessian_product(self, point: Array, damping: float = 0.0) -> Callable[[Array], Array]:
        """Return a function that multiplies a vector by the Hessian in one pass, without forming it."""
        get_curvatures = self._bind_curvatures(point, damping)
        batches = self._row_blocks.transform(lambda rows: (rows, get_curvatures(rows)))

        def multiply(vector: Array) -> Array:
            def multiply_batch(batch: tuple[Rows, Array]) -> Array:
                rows, curvatures = batch
                return rows.sum_columns(rows.apply_weights(apply_curvatures(curvatures, rows.multiply(vector))))

            product = batches.map_reduce(multiply_batch).ravel()
            return product if self.omitted is None else product + self._compute_omitted_curvatures(damping) * vector

        return multiply

    @cached_property
    def _row_blocks(self) -> BatchSource[Rows]:
        """The batches for Hessian products, which the iterations of Newton's method share."""
        if self.batches.cached is None:
            return self.batches
        blocks = replace(self.batches, cached=[block for rows in self.batches.cached for block in rows.split_sparse()])
        return blocks.transform(Rows.compress_sparse) if self.allows_compression else blocks

    def compute_block_hessian(self, point: Array, damping: float = 0.0) -> BlockGram | None:
        """Return the Hessian of a design of categories by blocks, or None if they would be too large."""
        if self.output_count > 1 or self.omitted is not None or self.block_cell_count > _MAX_BLOCK_CELLS:
            return None
        get_curvatures = self._bind_curvatures(point, damping)
        return self.batches.map_reduce_groups(
            lambda batches: compute_block_gram(
                (rows.matrix, rows.apply_weights(get_curvatures(rows)[0])) for rows in batches
            ),
            2 * max(1, int(self.row_count / (self.block_cell_count + 1))),  # a cell costs less than half a row
        )

    @cached_property
    def block_cell_count(self) -> float:
        """The size of the Hessian by blocks, which is infinite if the design has a sparse array."""
        return max(self.batches.map_reduce(lambda rows: [count_block_cells(rows.matrix)]))

    def _bind_curvatures(self, point: Array, damping: float) -> Callable[[Rows], Array]:
        derivatives, is_least_squares = self.derivatives, self.loss.is_least_squares

        def get_curvatures(rows: Rows) -> Array:
            if is_least_squares:
                return np.broadcast_to(2.0, (1, len(rows)))
            if not damping and (known := rows.curvatures_by_point.get(point.tobytes())) is not None:
                return known[None]
            eta = np.ascontiguousarray(rows.predict_sparse(point))
            if rows.use_jit and not damping and len(eta) == 1 and isinstance(derivatives, SmoothDerivatives):
                return convert_to_slopes(derivatives.loss, eta, rows.actual, rows.weights)[1][None]
            _losses, slopes, curvatures = derivatives(rows, eta)
            if not damping:
                return curvatures
            secants = np.nan_to_num(slopes / (eta - rows.actual), posinf=0.0, neginf=0.0)
            return np.asarray(np.maximum(curvatures, damping * secants))

        return get_curvatures

    def measure_terms(self, point: Array) -> float:
        """Return the norm of the sum of the magnitudes of the terms of a residual."""
        return float(self.norms.dot(np.abs(point))) + self.target_norm

    def bound_prediction_error(self, point: Array) -> float:
        """Return a bound on √Σ w·(error in a residual)²."""
        derived_error = float((np.abs(point).reshape(self.output_count, -1) @ self.columns.errors).sum())
        return PREDICTION_ROUNDING * self.measure_terms(point) + derived_error + self.target_error

    def bound_total_error(self, point: Array, evaluation: Evaluation, displacement: float = 0.0) -> float:
        """Return the error of the total, if predictions also change by the norm `displacement`."""
        shift = self.bound_prediction_error(point) + displacement
        error = shift * (math.sqrt(evaluation.slope_squares) + evaluation.curvature_sum / self.total_weight * shift)
        return error if self.products is None else error + SUM_ROUNDING * np.square(self.measure_terms(point))

    def bound_gradient_errors(self, point: Array, evaluation: Evaluation) -> Array:
        slope_norm = math.sqrt(evaluation.slope_squares)
        factor = self.sum_rounding * slope_norm
        if self.products is not None:
            factor = 2 * SUM_ROUNDING * self.measure_terms(point)
        return self.tile_outputs(factor * self.columns.norms + slope_norm * self.columns.errors)


def _summarise_rows(
    rows: Rows, points: Array, predictions: Array | None, derivatives: Derivatives, output_count: int
) -> tuple[Array, Array]:
    """Return each point's gradient, and the other fields of its `Evaluation`."""
    eta = np.ascontiguousarray(rows.predict_sparse(points) if predictions is None else predictions)
    point_count = len(points)  # η is replaced by the weighted slopes
    if rows.use_jit and output_count == 1 and isinstance(derivatives, SmoothDerivatives):
        rows.curvatures_by_point.clear()
        sums, curvatures = convert_to_slopes(derivatives.loss, eta, rows.actual, rows.weights)
        if point_count == 1 and not derivatives.loss.is_least_squares:
            rows.curvatures_by_point[points.tobytes()] = curvatures
    else:
        sums = np.empty((point_count, 4))
        for point_sums, lines in zip(sums, eta.reshape(point_count, output_count, -1), strict=True):
            losses, slopes, curvatures = derivatives(rows, lines)
            trace = curvatures[0] if output_count == 1 else curvatures.sum(axis=0) ** 2 - (curvatures**2).sum(axis=0)
            point_sums[:] = rows.sum_weighted(np.array([losses, (slopes * slopes).sum(axis=0), trace, trace * trace]))
            lines[:] = rows.apply_weights(slopes)
    return rows.sum_columns(eta).reshape(point_count, -1), sums
