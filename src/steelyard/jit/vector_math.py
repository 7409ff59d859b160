"""Branch-free exp, log and log1p that LLVM can vectorise, each accurate to 2 units in the last place.

Numba otherwise calls the C library for one value at a time, which takes longer than the rest of a pass. Its minimum and
maximum take six instructions, where one is enough to propagate a NaN in the first argument. AVX2 can neither shift
nor convert a signed 64-bit integer, so exponents are biased, and are converted through the mantissa of a float.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable
from numpy.polynomial import Chebyshev, Polynomial

from steelyard.jit import elementary
from steelyard.jit.decorators import COMMON_OPTIONS

_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32  # 32 bits, so that its product with an exponent is exact
_LN2_LOW = 1.9082149292705877e-10  # ln 2 - _LN2_HIGH
_ROUNDING_SHIFT = 1.5 * 2**52  # adding it rounds to an integer, which is left in the low bits of the mantissa
_SQRT_HALF_BITS, _ONE_BITS, _SHIFT_BITS = np.array([math.sqrt(0.5), 1, _ROUNDING_SHIFT]).view(np.uint64)
_MANTISSA_BITS, _MANTISSA_MASK, _EXPONENT_BIAS = np.uint64(52), np.uint64(2**52 - 1), 1023
MIN_NORMAL = sys.float_info.min
_JIT_OPTIONS = {"forceinline": True, **COMMON_OPTIONS, "fastmath": {"contract"}}


def _economize_series(taylor: list[float], count: int, low: float, high: float) -> tuple[float, ...]:
    """Return `count` coefficients that approximate the series `taylor` from `low` to `high` (Lanczos, 1938)."""
    tail = Polynomial([0.0] * count + taylor[count:]).convert(domain=[low, high], kind=Chebyshev)
    return tuple(np.add(taylor[:count], tail.truncate(count).convert(kind=Polynomial).coef).tolist())


# Truncation adds at most 0.16 units in the last place to exp, and 0.001 to log.
_EXP_COEFFICIENTS = _economize_series([1 / math.factorial(k) for k in range(2, 16)], 10, -_LN2_HIGH / 2, _LN2_HIGH / 2)
_ATANH_COEFFICIENTS = _economize_series([2 / k for k in range(3, 29, 2)], 8, 0, (3 - math.sqrt(8)) ** 2)


def _build_power_of_two(biased_exponent: Any) -> Any:
    """Only the low 12 bits of `biased_exponent` count."""
    return np.uint64(biased_exponent << _MANTISSA_BITS).view(np.float64)


def _exp(value: Any) -> Any:
    """Range reduction to value = k·ln 2 + r (Cody and Waite, 1980), then a polynomial for exp(r)."""
    value, shift = elementary.minimum(elementary.maximum(value, -746.0), 710.0), _ROUNDING_SHIFT + 2 * _EXPONENT_BIAS
    shifted = np.float64(value * (1 / math.log(2)) + shift)
    exponent, bits = shifted - shift, shifted.view(np.uint64)
    remainder = value - exponent * _LN2_HIGH - exponent * _LN2_LOW
    mantissa = 1 + (remainder + remainder * remainder * elementary.evaluate_polynomial(remainder, _EXP_COEFFICIENTS))
    half_bits = bits >> np.uint64(1)  # Two factors, because 2ᵏ itself may overflow or be subnormal.
    return mantissa * _build_power_of_two(half_bits) * _build_power_of_two(bits - half_bits)


def compute_normal_log(value: Any, exponent_offset: Any) -> Any:
    """Return log(value·2^`exponent_offset`), for a finite `value` of at least `MIN_NORMAL`.

    Range reduction to value = 2ᵏ·(1 + f) with √½ ≤ 1 + f < √2, then log(1 + f) = 2·atanh(f / (2 + f)).
    """
    bits = np.float64(value).view(np.uint64) + (_ONE_BITS - _SQRT_HALF_BITS)
    shifted_exponent = np.uint64(bits >> _MANTISSA_BITS | _SHIFT_BITS).view(np.float64)
    exponent = shifted_exponent - (_ROUNDING_SHIFT + _EXPONENT_BIAS - exponent_offset)
    fraction = np.uint64((bits & _MANTISSA_MASK) + _SQRT_HALF_BITS).view(np.float64) - 1
    ratio = fraction / (2 + fraction)
    series = elementary.evaluate_polynomial(ratio * ratio, _ATANH_COEFFICIENTS)
    correction = ratio * (fraction - ratio * ratio * series) - exponent * _LN2_LOW
    return exponent * _LN2_HIGH + (fraction - correction)


def _log(value: Any) -> Any:
    is_subnormal = value < MIN_NORMAL
    result = compute_normal_log(value * 2.0**54 if is_subnormal else value, -54.0 if is_subnormal else 0.0)
    special_result = -np.inf if value == 0 else np.nan if value < 0 else value
    return result if (value > 0) & (value < np.inf) else special_result


def _log1p(value: Any) -> Any:
    """log(1 + value), with a first-order correction for the rounding error of the sum."""
    rounded = 1 + value
    correction = (value - (rounded - 1)) / rounded
    return _log(rounded) + (correction if abs(correction) < 1 else 0.0)


def _log1p_unit(value: Any) -> Any:
    """As `_log`, but k is 0 or 1 and no value is special, which halves the latency."""
    is_halved = value > math.sqrt(2) - 1
    fraction = (value - 1) / 2 if is_halved else value
    ratio = fraction / (2 + fraction)
    series = elementary.evaluate_polynomial(ratio * ratio, _ATANH_COEFFICIENTS)
    return (math.log(2) if is_halved else 0.0) + (fraction - ratio * (fraction - ratio * ratio * series))


def _minimum(value: Any, bound: Any) -> Any:
    return bound if bound < value else value


def _maximum(value: Any, bound: Any) -> Any:
    return bound if bound > value else value


OVERLOADS: dict[Callable[..., Any], Callable[..., Any]] = {
    elementary.evaluate_polynomial: elementary.evaluate_polynomial,  # so that it is inlined, with fused multiply-adds
    elementary.exp: _exp,
    elementary.log: _log,
    elementary.log1p: _log1p,
    elementary.log1p_unit: _log1p_unit,
    elementary.minimum: _minimum,
    elementary.maximum: _maximum,
}

for _function in (_build_power_of_two, compute_normal_log, _log):
    register_jitable(**_JIT_OPTIONS)(_function)
for _original, _replacement in OVERLOADS.items():
    overload(_original, jit_options=_JIT_OPTIONS, strict=False)(lambda *_types, replacement=_replacement: replacement)
