"""Functions on columns and labels that are shared by the readers and the layers above them."""

from functools import lru_cache
from typing import Any


def detect_library(value: Any) -> str:
    """Return "pandas", "polars", "pyarrow" or "", without importing any of those libraries."""
    value_type: Any = type(value)
    return _detect_library_of_type(value_type)


@lru_cache(maxsize=256)
def _detect_library_of_type(value_type: type) -> str:
    packages = (base.__module__.partition(".")[0] for base in value_type.__mro__)
    return next((package for package in packages if package in ("pandas", "polars", "pyarrow")), "")


def parse_numeric_label(text: str) -> float | None:
    """Parse a label as a decimal, a fraction or a boolean. Return None if it is none of these."""
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if "_" in text:  # Python would accept it as a digit separator.
        return None
    numerator, slash, denominator = text.partition("/")
    try:
        return int(numerator) / int(denominator) if slash else float(text)
    except ValueError, ArithmeticError:
        return None
