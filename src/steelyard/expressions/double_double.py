"""Arrays of double-double numbers: unevaluated sums of two floats, with about 32 digits (Dekker 1971)."""

from fractions import Fraction
from typing import Any

type DoubleDouble = tuple[Any, Any]

_SPLITTER = 2.0**27 + 1


def from_fraction(value: Fraction) -> DoubleDouble:
    high = float(value)
    return high, float(value - Fraction(high))


def add(left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
    """Knuth's TwoSum. The error is relative to the operands, not to the sum."""
    high = left[0] + right[0]
    right_part = high - left[0]
    low = (left[0] - (high - right_part)) + (right[0] - right_part) + (left[1] + right[1])
    return high, low


def multiply(left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
    """Dekker's TwoProduct. It gives NaN for an operand above about 1e300."""
    (left_high, left_low), (right_high, right_low) = _split(left[0]), _split(right[0])
    high = left[0] * right[0]
    low = ((left_high * right_high - high) + left_high * right_low + left_low * right_high) + left_low * right_low
    return high, low + (left[0] * right[1] + left[1] * right[0])


def _split(value: Any) -> DoubleDouble:
    scaled = value * _SPLITTER
    high = scaled - (scaled - value)
    return high, value - high
