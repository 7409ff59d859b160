"""Format rational functions of t in the syntax of the expression language."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

_MAX_DIGITS = 500


def format_rational_function(numerator: Sequence[Any], denominator: Sequence[Any]) -> str:
    """Format a ratio of polynomials, whose coefficients are given in ascending order of degree.

    Fractions are scaled to coprime integers, unless those would exceed `_MAX_DIGITS` digits.
    """
    coefficients = [*numerator, *denominator]
    if all(isinstance(coefficient, Fraction) for coefficient in coefficients):
        integers = _scale_to_coprime_integers(coefficients)
        if max(map(abs, integers)) < 10**_MAX_DIGITS:
            numerator, denominator = integers[: len(numerator)], integers[len(numerator) :]
    numerator_text, denominator_text = _format_polynomial(numerator), _format_polynomial(denominator)
    if denominator_text == "1" or numerator_text == "0":
        return numerator_text
    if " " in numerator_text:
        numerator_text = f"({numerator_text})"
    if any(denominator[1:]):
        denominator_text = f"({denominator_text})"
    return f"{numerator_text}/{denominator_text}"


def _scale_to_coprime_integers(fractions: Sequence[Fraction]) -> list[int]:
    common_denominator = math.lcm(*(value.denominator for value in fractions))
    integers = [int(value * common_denominator) for value in fractions]
    divisor = math.gcd(*integers)
    return [value // divisor for value in integers]


def _format_polynomial(coefficients: Sequence[Any]) -> str:
    text = ""
    for degree, coefficient in enumerate(coefficients):
        if not coefficient:
            continue
        if text:
            text += " - " if coefficient < 0 else " + "
        elif coefficient < 0:
            text = "-"
        text += _format_monomial(abs(coefficient), degree)
    return text or "0"


def _format_monomial(coefficient: Any, degree: int) -> str:
    number = str(coefficient) if isinstance(coefficient, int) else f"{float(coefficient):.10g}"
    if degree == 0:
        return number
    power = "t" if degree == 1 else f"t**{degree}"
    return power if coefficient == 1 else f"{number}*{power}"
