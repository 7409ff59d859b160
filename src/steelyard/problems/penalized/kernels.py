"""A compiled loop over the predictions of several points."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.jit.arrays import as_kernel_array, broadcast_to_rows
from steelyard.jit.compiling import register_formula
from steelyard.jit.decorators import add_reassociated, kernel
from steelyard.objective.losses.base import SmoothLoss


@cache
def _build_kernel(get_derivatives: Callable[..., Any]) -> Callable[..., None]:
    version = register_formula(get_derivatives)

    def accumulate(sums: Array, eta: Array, curvatures: Array, actual: Array, weights: Array, settings: Any) -> None:
        version  # noqa: B018  (Numba's cache key includes the variables of a closure.)
        for index in range(len(eta)):
            line = eta[index]
            total = slope_squares = curvature_sum = curvature_squares = 0.0
            for row in range(len(actual)):
                value, slope, curvature = get_derivatives(actual[row], line[row], *settings)
                weight = weights[row]
                total = add_reassociated(total, weight * value)
                slope_squares = add_reassociated(slope_squares, weight * slope * slope)
                curvature_sum = add_reassociated(curvature_sum, weight * curvature)
                curvature_squares = add_reassociated(curvature_squares, weight * curvature * curvature)
                line[row], curvatures[row] = weight * slope, curvature
            sums[index, 0], sums[index, 1] = total, slope_squares
            sums[index, 2], sums[index, 3] = curvature_sum, curvature_squares

    accumulate.__qualname__ = f"accumulate_{get_derivatives.__qualname__}"  # one cache file per loss
    return kernel(accumulate)


def convert_to_slopes(loss: SmoothLoss, eta: Array, actual: Array, weights: Array | None) -> tuple[Array, Array]:
    """Overwrite the contiguous points × records `eta` with weighted slopes.

    Return the four sums of each point's `Evaluation`, and the curvatures at the last point.
    """
    sums, curvatures = np.empty((len(eta), 4)), np.empty(len(actual))
    records = as_kernel_array(actual), broadcast_to_rows(weights, len(actual), 1.0)
    _build_kernel(loss.derivatives_formula)(sums, eta, curvatures, *records, loss.float_settings)
    return sums, curvatures
