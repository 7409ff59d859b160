"""Parsing and conversion of a number with a unit, such as "120 ms" or "5 CNY/s"."""

import re
import unicodedata
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

from steelyard.errors import InputError
from steelyard.i18n import _
lazy from steelyard.expressions.units import get_conversion, have_same_dimension, parse_unit

_MAX_TEXT_LENGTH = 200
_MAX_MAGNITUDE = 1e300
_FULL_WIDTH_START = "\uff00"
_QUANTITY_PATTERN = re.compile(
    r"""
    (?P<magnitude> [-+]? (?: \d+/[1-9]\d* | (?:\d+\.?\d*|\.\d+) (?:[eE][-+]?\d{1,3})? ) )
    (?![\d.,]) \s*
    (?P<unit> .* )
    """,
    re.DOTALL | re.VERBOSE,
)


class Quantity(NamedTuple):
    magnitude: Fraction
    unit: str | None

    def convert_to(self, unit: str | None, label: str) -> Fraction:
        """Return the magnitude in `unit`. `label` names the quantity in error messages."""
        if self.unit == unit:
            return self.magnitude
        source, target = parse_unit(self.unit or ""), parse_unit(unit or "")
        if not have_same_dimension(source, target):
            raise InputError(
                _(
                    "{label} has the unit {unit}, which is incompatible with the expected unit {expected}. Correct "
                    "the unit, or declare the outcome's unit with units= (--unit).",
                    label=label,
                    unit=self.unit or _("dimensionless"),
                    expected=unit or _("dimensionless"),
                )
            )
        factor, offset = get_conversion(source, target)
        return self.magnitude * factor + offset

    def get_magnitude_in(self, unit: str | None, label: str) -> Fraction:
        """Like `convert_to`, but a number without a unit is taken to be in `unit` already."""
        return self.magnitude if self.unit is None else self.convert_to(unit, label)


def parse_quantity(value: Any, label: str) -> Quantity:
    """Parse text or a number. A float is read as its shortest decimal representation."""
    text = str(value).strip().replace("−", "-") if isinstance(value, str | Real) else ""
    # Only full-width characters are normalised: NFKC would also turn the unit m² into m2.
    normalised = "".join(unicodedata.normalize("NFKC", char) if char > _FULL_WIDTH_START else char for char in text)
    match = _QUANTITY_PATTERN.fullmatch(normalised) if len(text) <= _MAX_TEXT_LENGTH else None
    if match is None or abs(Fraction(match["magnitude"])) > _MAX_MAGNITUDE:
        raise InputError(
            _(
                '{label} must be a number with an optional unit, such as "120 ms", not {value}.',
                label=label,
                value=repr(value)[:60],
            )
        )
    unit = match["unit"]
    if unit.startswith("/"):
        unit = f"1{unit}"
    if unit:
        parse_unit(unit)  # raises InputError for an unknown unit
    return Quantity(Fraction(match["magnitude"]), unit or None)
