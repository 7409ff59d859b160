"""First-order Taylor models (Makino and Berz 2003): enclosures of a function over a box, rounded outward.

The remainder shrinks with the square of the box's width. Each model also carries a plain interval (Moore 1966), which
is tighter on a wide box and may be infinite. Every array broadcasts to boxes × rows.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from steelyard.tolerances import ELEMENTARY_ROUNDING, EPS, REMAINDER_INFLATION, UNDERFLOW_BOUND

_MAX_FLOAT = np.finfo(float).max
_NO_SLOPES = np.zeros((1, 1, 1))

type _Interval = tuple[Any, Any]


class TaylorModel(NamedTuple):
    """For δ in [−1, 1]ᵏ, the value is within `radius` of center + slopes·δ, and between `low` and `high`."""

    center: Any
    slopes: Any  # k × boxes × rows
    slope_norm: Any  # Σ|slopes|
    radius: Any
    low: Any
    high: Any
    is_undefined: Any  # true where no point of the box is in the function's domain

    @property
    def half_width(self) -> Any:
        return self.slope_norm + self.radius


def make_constant(value: Any, relative_error: float = 0.0) -> TaylorModel:
    radius = relative_error * np.abs(value)
    low, high = _round_outward(value - radius, value + radius, EPS) if relative_error else (value, value)
    return TaylorModel(value, _NO_SLOPES, 0.0, radius, low, high, False)


def make_variables(low: Any, high: Any) -> list[TaylorModel]:
    """Return a model of each coordinate of the boxes, whose corners are given as boxes × k."""
    centers, half_widths = get_center_and_half_width(low, high)
    variables = []
    for index, unit in enumerate(np.eye(low.shape[1])):
        center, half_width, lowest, highest = (array[:, index, None] for array in (centers, half_widths, low, high))
        variables.append(TaylorModel(center, unit[:, None, None] * half_width, half_width, 0.0, lowest, highest, False))
    return variables


def get_center_and_half_width(low: Any, high: Any) -> tuple[Any, Any]:
    center = low / 2 + high / 2
    return center, np.maximum(high - center, center - low) * (1 + 2 * EPS)


def _round_outward(low: Any, high: Any, rounding: float) -> _Interval:
    """Zero stays zero, so a parameter that is bounded by 0 keeps its sign. An overflow bounds only one side."""
    low, high = np.minimum(low, _MAX_FLOAT), np.maximum(high, -_MAX_FLOAT)
    return low - rounding * np.abs(low), high + rounding * np.abs(high)


def _build_model(center: Any, slopes: Any, radius: Any, interval: _Interval, is_undefined: Any) -> TaylorModel:
    """Add an operation's own rounding, intersect the two enclosures, and drop the slopes where they do not help."""
    slope_norm = np.abs(slopes).sum(axis=0)
    radius = (radius + EPS * np.abs(center) + REMAINDER_INFLATION * slope_norm) * (1 + REMAINDER_INFLATION)
    half_width = slope_norm + radius
    half_width = np.where(np.isfinite(half_width), half_width, np.nan)  # fmax and fmin ignore NaN
    low, high = _round_outward(*interval, EPS)
    low, high = np.fmax(low, center - half_width), np.fmin(high, center + half_width)
    low, high = _round_outward(low, high, EPS)
    middle, half_width = get_center_and_half_width(low, high)
    clipped_center = np.minimum(np.maximum(center, low), high)  # a later expansion must be about a point in the range
    radius = radius + np.abs(clipped_center - center) * (1 + EPS)
    is_useful = radius < half_width
    if not is_useful.all():
        is_bounded = np.isfinite(half_width)
        clipped_center = np.where(is_useful, clipped_center, np.where(is_bounded, middle, 0.0))
        radius = np.where(is_useful, radius, np.where(is_bounded, half_width, np.inf))
        slopes, slope_norm = np.where(is_useful, slopes, 0.0), np.where(is_useful, slope_norm, 0.0)
    return TaylorModel(clipped_center, slopes, slope_norm, radius, low, high, is_undefined)


def _from_interval(interval: _Interval, is_undefined: Any) -> TaylorModel:
    return _build_model(0.0, _NO_SLOPES, np.inf, interval, is_undefined)


def negate(x: TaylorModel) -> TaylorModel:
    return x._replace(center=-x.center, slopes=-x.slopes, low=-x.high, high=-x.low)


def add(x: TaylorModel, y: TaylorModel) -> TaylorModel:
    interval = x.low + y.low, x.high + y.high
    is_undefined = x.is_undefined | y.is_undefined
    return _build_model(x.center + y.center, x.slopes + y.slopes, x.radius + y.radius, interval, is_undefined)


def _multiply_intervals(left: _Interval, right: _Interval) -> _Interval:
    """An infinite end is not attained, so its product with 0 is 0."""
    corners = [a * b for a in left for b in right]
    low, high = reduce(np.fmin, corners), reduce(np.fmax, corners)
    is_zero = np.isnan(low)
    return (np.where(is_zero, 0.0, low), np.where(is_zero, 0.0, high)) if is_zero.any() else (low, high)


def multiply(x: TaylorModel, y: TaylorModel) -> TaylorModel:
    radius = (
        np.abs(x.center) * (y.radius + 2 * EPS * y.slope_norm)
        + np.abs(y.center) * (x.radius + 2 * EPS * x.slope_norm)
        + x.half_width * y.half_width
    )
    slopes = x.center * y.slopes + y.center * x.slopes
    interval = _multiply_intervals((x.low, x.high), (y.low, y.high))
    return _build_model(x.center * y.center, slopes, radius, interval, x.is_undefined | y.is_undefined)


def _compose(
    x: TaylorModel, value: Any, slope: Any, interval: _Interval, curvature: _Interval, rounding: float
) -> TaylorModel:
    """Apply f, given f and f′ at the centre and the ranges of f and f″. The remainder is in Lagrange's form."""
    half_square = np.square(np.maximum(x.high - x.center, x.center - x.low)) / 2
    lowest, highest = np.minimum(curvature[0], 0) * half_square, np.maximum(curvature[1], 0) * half_square
    radius = np.abs(slope) * x.radius + (highest - lowest) / 2 + rounding * np.abs(value)
    return _build_model(
        value + (lowest + highest) / 2, slope * x.slopes, radius, _round_outward(*interval, rounding), x.is_undefined
    )


def invert(x: TaylorModel) -> TaylorModel:
    is_positive = x.low >= 0
    is_negative = ~is_positive & (x.high <= 0)
    at_low, at_high = 1 / np.abs(x.low), 1 / np.abs(x.high)
    low = np.where(is_positive, at_high, np.where(is_negative, -at_high, -np.inf))
    high = np.where(is_positive, at_low, np.where(is_negative, -at_low, np.inf))
    value = 1 / x.center
    # In this order the remainder (x − c)²/(c²·x) overflows only if it is large.
    square = np.square(np.maximum(x.high - x.center, x.center - x.low) * value)
    lowest, highest = np.minimum(low, 0) * square, np.maximum(high, 0) * square
    radius = np.abs(value) * (x.radius * np.abs(value) + EPS) + (highest - lowest) / 2
    return _build_model(
        value + (lowest + highest) / 2, -value * (x.slopes * value), radius, (low, high), x.is_undefined
    )


def _power_interval(x: TaylorModel, exponent: int) -> _Interval:
    if exponent % 2:
        return x.low**exponent, x.high**exponent
    return np.maximum(np.maximum(x.low, -x.high), 0) ** exponent, np.maximum(-x.low, x.high) ** exponent


def raise_to_integer(x: TaylorModel, exponent: int) -> TaylorModel:
    if exponent < 0:
        return invert(raise_to_integer(x, -exponent))
    if exponent < 2:
        return x if exponent else make_constant(np.float64(1))
    low, high = _power_interval(x, exponent - 2)
    curvature = exponent * (exponent - 1.0) * low, exponent * (exponent - 1.0) * high
    slope = exponent * x.center ** (exponent - 1)
    return _compose(x, x.center**exponent, slope, _power_interval(x, exponent), curvature, ELEMENTARY_ROUNDING)


def exp(x: TaylorModel) -> TaylorModel:
    value, interval = np.exp(x.center), (np.exp(x.low), np.exp(x.high) + UNDERFLOW_BOUND)
    return _compose(x, value, value, interval, interval, ELEMENTARY_ROUNDING)


def log(x: TaylorModel) -> TaylorModel:
    low, high = np.maximum(x.low, 0), np.maximum(x.high, 0)
    value = np.log(x.center)
    remainder = np.square(np.maximum(x.high - x.center, x.center - x.low) / low) / 2
    radius = x.radius / x.center + remainder / 2 + ELEMENTARY_ROUNDING * np.abs(value)
    interval = _round_outward(np.log(low), np.log(high), ELEMENTARY_ROUNDING)
    return _build_model(value - remainder / 2, x.slopes / x.center, radius, interval, x.is_undefined | (x.high < 0))


def _compose_sinusoid(x: TaylorModel, function: Callable[[Any], Any], slope: Any, peak_turns: float) -> TaylorModel:
    """`function` has its maxima at `peak_turns` plus any whole number of turns."""
    first, last = _round_outward(x.low / (2 * np.pi), x.high / (2 * np.pi), ELEMENTARY_ROUNDING)

    def contains_phase(turns: float) -> Any:
        return np.ceil(first - turns - EPS) <= last - turns + EPS

    at_low, at_high = function(x.low), function(x.high)
    low = np.where(contains_phase(peak_turns - 0.5), -1.0, np.minimum(at_low, at_high))
    high = np.where(contains_phase(peak_turns), 1.0, np.maximum(at_low, at_high))
    return _compose(x, function(x.center), slope, (low, high), (-high, -low), ELEMENTARY_ROUNDING)


def sin(x: TaylorModel) -> TaylorModel:
    return _compose_sinusoid(x, np.sin, np.cos(x.center), 0.25)


def cos(x: TaylorModel) -> TaylorModel:
    return _compose_sinusoid(x, np.cos, -np.sin(x.center), 0.0)


def arctan(x: TaylorModel) -> TaylorModel:
    # f″ = −2x/(1 + x²)², and |x|/(1 + x²) is at most 1/2.
    smallest_square = _power_interval(x, 2)[0]
    factor = 1 / (1 + smallest_square)
    curvature = (
        -np.fmin(2 * np.maximum(x.high, 0) * factor, 1) * factor,
        np.fmin(-2 * np.minimum(x.low, 0) * factor, 1) * factor,
    )
    interval = np.arctan(x.low), np.arctan(x.high)
    return _compose(x, np.arctan(x.center), 1 / (1 + x.center**2), interval, curvature, ELEMENTARY_ROUNDING)


def select(condition: Any, x: TaylorModel, y: TaylorModel) -> TaylorModel:
    return TaylorModel(*(np.where(condition, left, right) for left, right in zip(x, y, strict=True)))


def take_hull(x: TaylorModel, y: TaylorModel) -> TaylorModel:
    """Enclose every value between `x` and `y`."""
    return _from_interval((np.minimum(x.low, y.low), np.maximum(x.high, y.high)), x.is_undefined | y.is_undefined)


def take_maximum(x: TaylorModel, y: TaylorModel) -> TaylorModel:
    difference = add(x, negate(y))
    either = _from_interval((np.maximum(x.low, y.low), np.maximum(x.high, y.high)), False)
    larger = select(difference.low >= 0, x, select(difference.high <= 0, y, either))
    return larger._replace(is_undefined=difference.is_undefined)


def subtract_dominant_row(x: TaylorModel) -> TaylorModel:
    """Subtract from every row the affine part of the largest, which is a function of the parameters alone."""
    center, slopes = np.broadcast_arrays(x.center, x.slopes)
    index = center.argmax(axis=-1, keepdims=True)
    center, slopes = np.take_along_axis(center, index, -1)[0], np.take_along_axis(slopes, index, -1)
    return add(x, _build_model(-center, -slopes, 0.0, (-np.inf, np.inf), False))


def make_unbounded() -> TaylorModel:
    return _from_interval((-np.inf, np.inf), False)
