"""Where an objective is not smooth near a point: kinks of the loss, kinks of the equation, and ties in a maximum."""

from functools import reduce

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.expressions.common_subexpressions import Tape
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.curve import CompiledCurve, stack_columns
from steelyard.problems.nonlinear.expansion import KinkTerms, LocalModel, TaylorExpansion
from steelyard.problems.nonlinear.surface import ObjectiveSurface

_MAX_KINKS = 2048
_MAX_HESSIAN_CELLS = 1 << 21  # over all kinks
_EPIGRAPH_PENALTY = 2  # any weight above 1 makes the penalty exact


def build_local_model(surface: ObjectiveSurface, point: Array, expansion: TaylorExpansion | None = None) -> LocalModel:
    curve = surface.curve
    if expansion is None:
        expansion = surface.expand(point[None], order=2)
    if not curve.has_kinks or not expansion.is_finite[0]:
        return LocalModel(point, expansion, surface.constraints, None)
    max_kinks = min(_MAX_KINKS, _MAX_HESSIAN_CELLS // len(point) ** 2)
    column_norms = expansion.column_norms[0]

    def keep_nearest(*pieces: KinkTerms) -> KinkTerms:
        kinks = KinkTerms.concatenate(pieces)
        distances = kinks.offsets
        if not curve.aggregate.epigraph:
            distances = np.abs(distances * np.nan_to_num(kinks.slope_changes))
        return kinks.select_terms(np.argsort(distances, kind="stable")[:max_kinks])

    def find_nearest(batch: RecordBatch) -> KinkTerms:
        return keep_nearest(*_find_kinks(curve, batch, point, column_norms, max_kinks))

    kinks = _merge_duplicates(reduce(keep_nearest, surface.map_batches(find_nearest)))
    if curve.aggregate.epigraph:
        return _build_epigraph_model(surface, point, expansion, kinks)
    return LocalModel(point, expansion, surface.constraints, kinks)


def _find_kinks(
    curve: CompiledCurve, batch: RecordBatch, point: Array, column_norms: Array, max_kinks: int
) -> list[KinkTerms]:
    eta = curve.evaluate(batch, point[None])[0]
    losses, slopes, curvatures = (
        np.broadcast_to(batch.apply_weights(term), eta.shape)[0] for term in curve.record_loss.evaluate(batch, eta)
    )
    if curve.aggregate.epigraph:
        rows = np.argsort(-losses)[:max_kinks]
        gradients, hessians = _differentiate_rows(curve, batch.select_rows(rows), point)
        outer_products = curvatures[rows, None, None] * gradients[:, None] * gradients[:, :, None]
        hessians = hessians * slopes[rows, None, None] + outer_products
        zeros = np.zeros(len(rows))
        gradients = gradients * slopes[rows, None]
        return [KinkTerms(gradients, -losses[rows], hessians, zeros, zeros + _EPIGRAPH_PENALTY, zeros)]
    pieces = [
        _find_equation_kinks(curve, tape, batch, point, column_norms, slopes, max_kinks)
        for tape in curve.switching_tapes
    ]
    if curve.record_loss.has_kinks:
        offsets, left_slopes, right_slopes = curve.record_loss.find_kinks(batch, eta)
        rows = _select_smallest(offsets[0], max_kinks)
        gradients, hessians = _differentiate_rows(curve, batch.select_rows(rows), point)
        left_slopes, right_slopes = (batch.apply_weights(side)[0, rows] for side in (left_slopes, right_slopes))
        kinks = KinkTerms(gradients, offsets[0, rows], hessians, left_slopes, right_slopes, slopes[rows])
        pieces.append(_align_slopes(kinks, point))
    return pieces


def _select_smallest(offsets: Array, count: int) -> Array:
    rows = np.argpartition(np.abs(offsets), count)[:count] if len(offsets) > count else np.arange(len(offsets))
    return np.asarray(rows[np.isfinite(offsets[rows])])


def _differentiate_rows(curve: CompiledCurve, batch: RecordBatch, point: Array) -> tuple[Array, Array]:
    """Return the gradient and the Hessian of η for each row."""
    eta, *derivatives = curve.evaluate(batch, point[None], 2)
    hessians = np.zeros((batch.row_count, len(point), len(point)))
    for (i, j), values in zip(curve.hessian_indices, derivatives[len(point) :], strict=True):
        hessians[:, i, j] = hessians[:, j, i] = np.ravel(values)
    return stack_columns(derivatives[: len(point)], eta.shape)[0].T, hessians


def _find_equation_kinks(
    curve: CompiledCurve,
    tape: Tape,
    batch: RecordBatch,
    point: Array,
    column_norms: Array,
    loss_slopes: Array,
    max_kinks: int,
) -> KinkTerms:
    """Find each record's slopes on both sides of a kink in the equation, such as the breakpoint of two lines."""
    outputs = stack_columns(tape(*point, *batch.inputs), batch.actual.shape)[0]
    values, gradients = outputs[0], outputs[1:]
    rows = _select_smallest(np.where(gradients.any(axis=0), values, np.inf), max_kinks)
    offsets, gradients, batch = -values[rows], gradients[:, rows].T, batch.select_rows(rows)
    # The shortest scaled step that raises the switching function by 1.
    normals = gradients / np.where(column_norms > 0, column_norms, 1) ** 2
    normals /= np.vecdot(normals, gradients)[:, None]
    magnitudes = np.abs(gradients) @ np.abs(point) + np.abs(offsets)
    side_offset = tolerances.KINK_SIDE_OFFSET * magnitudes + tolerances.TINY_DENOMINATOR
    # Each record is a group of its own, so that it can be evaluated at its own point.
    row_groups = RecordBatch(batch.inputs.transpose(0, 2, 1), batch.actual.T, None)

    def evaluate_along_normals(distances: Array) -> tuple[Array, Array]:
        eta, *columns = curve.evaluate(row_groups, point + distances[:, None] * normals, 1)
        return eta[:, 0], np.vecdot(stack_columns(columns, eta.shape)[:, :, 0], normals)

    left_eta, left_slopes = evaluate_along_normals(offsets - side_offset)
    right_eta, right_slopes = evaluate_along_normals(offsets + side_offset)
    _eta, counted_slopes = evaluate_along_normals(np.zeros(len(rows)))
    continuous_change = tolerances.ROUNDING_SAFETY_FACTOR * side_offset * (np.abs(left_slopes) + np.abs(right_slopes))
    jumps = np.abs(right_eta - left_eta) > continuous_change + tolerances.EQUATION_JUMP_TOLERANCE * np.abs(right_eta)
    slopes = np.array([left_slopes, np.where(jumps, np.nan, right_slopes), counted_slopes]) * loss_slopes[rows]
    hessians = np.zeros((len(rows), len(point), len(point)))
    return _align_slopes(KinkTerms(gradients, offsets, hessians, *slopes), point)


def _align_slopes(kinks: KinkTerms, point: Array) -> KinkTerms:
    """Away from a kink, shift both slopes so that the one on the near side equals the slope at `point`."""
    is_away = np.abs(kinks.offsets) > tolerances.KINK_AWAY_TOLERANCE * (np.abs(kinks.gradients) @ np.abs(point))
    near_slopes = np.where(kinks.offsets > 0, kinks.left_slopes, kinks.right_slopes)
    shift = is_away * np.nan_to_num(kinks.counted_slopes - near_slopes)
    return kinks._replace(left_slopes=kinks.left_slopes + shift, right_slopes=kinks.right_slopes + shift)


def _merge_duplicates(kinks: KinkTerms) -> KinkTerms:
    """Replicates share a kink, and only the sum of their slopes says whether it is convex."""
    keys = np.column_stack([kinks.gradients, kinks.offsets]) + 0.0  # adding zero turns -0.0 into 0.0
    _keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=0)

    def sum_duplicates(slopes: Array) -> Array:
        return np.bincount(inverse.ravel(), slopes).astype(float)

    return kinks.select_terms(first_indices)._replace(
        left_slopes=sum_duplicates(kinks.left_slopes),
        right_slopes=sum_duplicates(kinks.right_slopes),
        counted_slopes=sum_duplicates(kinks.counted_slopes),
    )


def _build_epigraph_model(
    surface: ObjectiveSurface, point: Array, sums: TaylorExpansion, kinks: KinkTerms
) -> LocalModel:
    """Write the largest w·loss as the minimum over t of t + penalty·Σ max(0, w·loss − t)."""
    record_count, largest_loss = surface.record_count, -kinks.offsets.min()
    vector_padding, matrix_padding = ((0, 0), (0, 1)), ((0, 0), (0, 1), (0, 1))
    scale, metric = sums.scale / record_count, np.pad(sums.metric / record_count, matrix_padding)
    metric[0, -1, -1] = 1 / (max(scale[0], abs(largest_loss)) or 1.0)
    expansion = TaylorExpansion(
        total=np.array([largest_loss]),
        scale=scale,
        prediction_squares=sums.prediction_squares / record_count,
        gradient=np.eye(len(point) + 1)[-1:],
        metric=metric,
        hessian=np.zeros_like(metric),
        second_derivative_squares=np.pad(sums.second_derivative_squares / record_count, matrix_padding),
    )
    kinks = kinks._replace(
        gradients=np.pad(kinks.gradients, vector_padding, constant_values=-1),
        offsets=kinks.offsets + largest_loss,
        hessians=np.pad(kinks.hessians, matrix_padding),
    )
    constraints = surface.constraints._replace(matrix=np.pad(surface.constraints.matrix, vector_padding))
    return LocalModel(np.append(point, largest_loss), expansion, constraints, kinks)
