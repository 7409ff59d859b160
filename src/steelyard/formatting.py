"""Number formatting for messages and reports."""

import math
from fractions import Fraction
from numbers import Integral
from typing import Any

from steelyard.square_root import SquareRoot


def format_number(value: Any, digits: int = 6) -> str:
    """Format a fraction as `7/6`, an integral value in full, and any other value to `digits` significant digits."""
    if isinstance(value, SquareRoot):
        return f"√({format_number(value.square)})"
    if isinstance(value, Fraction):
        is_short = max(abs(value.numerator), value.denominator) < 10**18
        return str(value) if is_short else f"≈{float(value):.15g}"
    if isinstance(value, Integral) or (abs(value) < 1e12 and value == int(value)):
        return str(int(value))
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return f"{value:.{digits}g}"


def format_round_trip(value: float) -> str:
    """Format a float with the fewest digits that identify it."""
    return repr(float(value) + 0.0).removesuffix(".0")


def format_quantity(value: Any, unit: str | None, digits: int = 6) -> str:
    """Format a number followed by its unit, if it has one."""
    return f"{format_number(value, digits)} {unit}" if unit else format_number(value, digits)


def format_exact_quantity(exact: Any, value: float, unit: str | None) -> str:
    """Format `1/18 cm² = 0.0555556 cm²`, or only `value` if `exact` is None or an integer."""
    text = format_quantity(value, unit)
    return text if exact is None or exact == int(exact) else f"{format_quantity(exact, unit)} = {text}"


def format_percent(proportion: float) -> str:
    """Format a proportion as a percentage with three significant digits."""
    return f"{100 * proportion:.3g}%"


def format_level(level: float) -> str:
    """Format a confidence level as a percentage with all its digits, so that 0.9999 is not 100%."""
    return f"{100 * level:.10g}%"


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def escape_unencodable(text: str) -> str:
    """Backslash-escape surrogates, which UTF-8 cannot encode, and NUL, which Arrow forbids in a column name."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
