"""Kernels that compute predictions, losses and derivatives in one read of a block."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.design.multi_output_products import accumulate_gradients, predict_outputs
from steelyard.design.rows import DesignBlock, ImplicitDesign
from steelyard.design.tile_products import TileState, accumulate_gradient, build_tile_state, predict_tile
from steelyard.design.tiles import TILE_ROWS, allocate_tile
from steelyard.jit.arrays import as_kernel_array, broadcast_to_rows
from steelyard.jit.compiling import register_formula
from steelyard.jit.decorators import add_reassociated, jitable, kernel
from steelyard.jit.elementary import exp, log1p, maximum
from steelyard.objective.losses.base import SmoothLoss

_INFINITY_BITS = np.float64(np.inf).view(np.int64)

type _Records = tuple[Array, Array, Array, float]  # the outcomes, the weights, the offsets and the outcomes' level


def _build_state(design: ImplicitDesign, theta: Array) -> TileState:
    return build_tile_state(design.matrix.get_kernel_source(), np.atleast_2d(design.to_coefficients(theta)))


def _broadcast_to_tile(values: Any, default: float = 0.0) -> Array:
    """Repeat a scalar, or `default` for None, over only one tile, which then stays in the cache."""
    return broadcast_to_rows(values, TILE_ROWS, default)


@jitable
def _slice_tile(values: Array, start: int) -> Array:
    """`values` has an element for each row of the block, or else for each row of one tile."""
    return values[start % len(values) :]


def _get_gradient(design: ImplicitDesign, state: TileState, theta: Array) -> Array:
    return design.transform_gradient(state.get_augmented_gradient(len(np.atleast_2d(theta)))).ravel()


@jitable
def _view_bits(value: float) -> Any:
    """Non-negative floats are ordered as their bits are, and an integer minimum can be vectorised."""
    return np.float64(abs(value)).view(np.int64)


@cache
def _build_smooth_kernel(
    get_derivatives: Callable[..., Any], get_recession_sign: Callable[..., Any]
) -> Callable[..., tuple[float, ...]]:
    version = register_formula(get_derivatives), register_formula(get_recession_sign)

    def accumulate(state: TileState, curvatures: Array, records: _Records, settings: Any) -> tuple[float, ...]:
        version  # noqa: B018  (Numba's cache key includes the variables of a closure.)
        total = slope_squares = curvature_sum = 0.0
        min_square_bits = _INFINITY_BITS
        for start in range(0, len(records[0]), TILE_ROWS):
            actual, weights, offset = records[0][start:], _slice_tile(records[1], start), _slice_tile(records[2], start)
            row_count, tile_curvatures = min(TILE_ROWS, len(actual)), curvatures[0, start % curvatures.shape[1] :]
            predict_tile(state, start, row_count)
            for row in range(row_count):
                outcome = actual[row] - records[3]
                value, slope, curvature = get_derivatives(outcome, state.eta[0, row] + offset[row], *settings)
                weighted_slope, recession_sign = weights[row] * slope, get_recession_sign(outcome)
                total = add_reassociated(total, weights[row] * value)
                slope_squares = add_reassociated(slope_squares, weighted_slope * slope)
                curvature_sum = add_reassociated(curvature_sum, weights[row] * curvature)
                state.slopes[0, row], tile_curvatures[row] = weighted_slope, curvature
                square_bits = _view_bits(weighted_slope * slope) if recession_sign else _INFINITY_BITS
                min_square_bits = min(min_square_bits, square_bits)
            accumulate_gradient(state, start, row_count)
        return total, slope_squares, curvature_sum, np.sqrt(np.int64(min_square_bits).view(np.float64))

    accumulate.__qualname__ = f"accumulate_{get_derivatives.__qualname__}"  # one cache file per loss
    return kernel(accumulate)


@kernel
def _accumulate_softmax(
    state: TileState, curvatures: Array, records: _Records, settings: Any, scratch: Array, tile: Array
) -> tuple[float, ...]:
    """The formulas of `Softmax`, one class at a time. Row k of `curvatures` first holds the odds of class k."""
    total = slope_squares = curvature_sum = 0.0
    min_square_bits, loss_per_nat, class_count = _INFINITY_BITS, settings[0], len(curvatures)
    max_eta, true_eta, true_odds, other_odds, normalisers = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    curvature_factor = 1 / np.sqrt(loss_per_nat)
    for start in range(0, len(records[0]), TILE_ROWS):
        actual, weights, offset = records[0][start:], _slice_tile(records[1], start), _slice_tile(records[2], start)
        row_count, first_row = min(TILE_ROWS, len(actual)), start % curvatures.shape[1]
        reference_odds = curvatures[0, first_row:]
        for row in range(row_count):
            max_eta[row] = true_eta[row] = true_odds[row] = other_odds[row] = reference_odds[row] = 0.0
        predict_outputs(state, tile, start, row_count)
        for k in range(1, class_count):
            eta, odds = state.eta[k - 1], curvatures[k, first_row:]
            for row in range(row_count):
                odds[row] = value = eta[row] + offset[row]
                max_eta[row] = maximum(value, max_eta[row])
                true_eta[row] += value if actual[row] == k else 0.0
        for k in range(class_count):
            odds = curvatures[k, first_row:]
            for row in range(row_count):
                odds[row] = value = exp(odds[row] - max_eta[row])
                true_odds[row] += value if actual[row] == k else 0.0
                other_odds[row] += 0.0 if actual[row] == k else value
        for row in range(row_count):
            nats = max_eta[row] - true_eta[row] + log1p(other_odds[row] + (true_odds[row] - 1))
            total = add_reassociated(total, weights[row] * (nats * loss_per_nat))
            normalisers[row] = loss_per_nat / (other_odds[row] + true_odds[row])
        for k in range(class_count):
            odds, weighted_slopes = curvatures[k, first_row:], state.slopes[max(k - 1, 0)]
            for row in range(row_count):
                slope = (-other_odds[row] if actual[row] == k else odds[row]) * normalisers[row]
                weighted_slopes[row] = weighted_slope = weights[row] * slope
                share = odds[row] * normalisers[row]
                odds[row] = share * curvature_factor
                slope_squares = add_reassociated(slope_squares, weighted_slope * slope * (k > 0))
                curvature_sum = add_reassociated(curvature_sum, weights[row] * share * (loss_per_nat - share))
                min_square_bits = min(min_square_bits, _view_bits(weighted_slope * slope))
        accumulate_gradients(state, tile, start, row_count)
    min_slope = np.sqrt(np.int64(min_square_bits).view(np.float64)) / class_count
    return total, slope_squares, curvature_sum / loss_per_nat, min_slope


def compute_fused_smooth_sums(
    loss: SmoothLoss, rows: DesignBlock, design: ImplicitDesign, theta: Array, with_curvature: bool
) -> tuple[tuple[float, Array, float, float, list[float]], Array | None]:
    """Return the fields of `SmoothSums` for one block, all but the Hessian, and the curvature of each record."""
    state, is_multinomial = _build_state(design, theta), theta.ndim > 1
    # If the curvatures are not required, every tile overwrites those of the previous one.
    curvatures = np.empty((len(theta) + 1 if is_multinomial else 1, len(rows) if with_curvature else TILE_ROWS))
    weights, offsets = _broadcast_to_tile(rows.weights, 1.0), _broadcast_to_tile(rows.offset)
    records = as_kernel_array(rows.outcomes), weights, offsets, float(rows.level)
    if is_multinomial:
        tiles = allocate_tile(5), allocate_tile(design.matrix.shape[1])
        sums = _accumulate_softmax(state, curvatures, records, loss.float_settings, *tiles)
    else:
        accumulate = _build_smooth_kernel(loss.derivatives_formula, loss.get_recession_signs)
        sums, curvatures = accumulate(state, curvatures, records, loss.float_settings), curvatures[0]
    total, slope_squares, curvature_sum, min_slope = sums
    fields = total, _get_gradient(design, state, theta), slope_squares, curvature_sum, [min_slope]
    return fields, curvatures if with_curvature else None


@kernel
def _partition_residuals(
    is_near: Array,
    state: TileState,
    terms: tuple[Array, Array, Array],
    tolerances: tuple[float, float],
    is_smoothed: bool,
) -> float:
    total, eta, duals, (tolerance, relative_tolerance) = 0.0, state.eta[0], state.slopes[0], tolerances
    smoothing_rate = 0.5 / tolerance if is_smoothed else 0.0
    for start in range(0, len(is_near), TILE_ROWS):
        target, lower_slopes, upper_slopes = (
            terms[0][start:],
            _slice_tile(terms[1], start),
            _slice_tile(terms[2], start),
        )
        tile_is_near, row_count = is_near[start:], min(TILE_ROWS, len(target))
        predict_tile(state, start, row_count)
        for row in range(row_count):
            residual, lower_slope, upper_slope = target[row] - eta[row], lower_slopes[row], upper_slopes[row]
            is_within = abs(residual) <= tolerance + relative_tolerance * abs(target[row])
            tile_is_near[row] = is_within
            dual = upper_slope if residual > 0 else lower_slope
            smoothed_dual = lower_slope + (upper_slope - lower_slope) * (0.5 + smoothing_rate * residual)
            dual = (smoothed_dual if is_smoothed else 0.0) if is_within else dual
            duals[row] = dual
            total = add_reassociated(total, dual * residual)
        accumulate_gradient(state, start, row_count)
    return total


def partition_fused_residuals(
    design: ImplicitDesign,
    theta: Array,
    target: Array,
    slopes: tuple[Any, Any],
    tolerances: tuple[float, float],
    is_smoothed: bool,
) -> tuple[Array, Array, float]:
    """As `TermBlock.split_at_band`, with an absolute and a relative tolerance."""
    state, is_near = _build_state(design, theta), np.empty(len(target), dtype=bool)
    terms = as_kernel_array(target), _broadcast_to_tile(slopes[0]), _broadcast_to_tile(slopes[1])
    total = _partition_residuals(is_near, state, terms, tolerances, is_smoothed)
    return np.flatnonzero(is_near), _get_gradient(design, state, theta), total
