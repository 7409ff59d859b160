"""Argument checks that do not depend on what the argument is used for. Each raises `InputError`."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

lazy import numpy as np

from steelyard.errors import InputError, suggest_choices
from steelyard.i18n import _

_MAX_REPR_LENGTH = 60
# The parameters that may hold a table, or one value per row. Converting these to lists would be slow.
_TABLE_PARAMETERS = frozenset({"data", "fitted_on", "train"})
_COLUMN_PARAMETERS = frozenset({"actual", "predicted", "candidates", "weights", "probability", "target"})
_MAX_FOLDS, _MAX_SEED = 100, (1 << 63) - 1


def format_value(value: Any) -> str:
    """Return `repr(value)`, truncated for use in an error message."""
    return repr(value)[:_MAX_REPR_LENGTH]


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Require `value` to be one of `choices`. The error suggests the closest choices."""
    if not isinstance(value, str) or value not in choices:
        hint = suggest_choices(str(value), choices)
        raise InputError(_("{option} cannot be {value}. {hint}", option=name, value=repr(value), hint=hint))


def check_level(level: Any) -> None:
    """Require a confidence level in the open interval (0, 1)."""
    if not isinstance(level, float) or not 0 < level < 1:
        raise InputError(_("level must be between 0 and 1, such as 0.95, not {value}.", value=repr(level)))


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as an int in [minimum, maximum]. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(
            _(
                "{name} must be a whole number from {least} to {most}, not {value}.",
                name=name,
                least=minimum,
                most=f"{maximum:,}",
                value=format_value(value),
            )
        )
    return int(value)


def validate_folds(folds: Any) -> int | None:
    return None if folds is None else validate_integer("folds", folds, 2, _MAX_FOLDS)


def validate_seed(seed: Any) -> int:
    return validate_integer("seed", seed, 0, _MAX_SEED)


def validate_positive(name: str, value: Any) -> float:
    """Return `value` as a finite float greater than 0. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(_("{name} must be a number above 0, not {value}.", name=name, value=format_value(value)))
    return float(value)


def fill_masked(values: Any) -> Any:
    """Replace the masked entries of a masked array with NaN, since `np.asarray` would expose their values."""
    if type(values) is np.ndarray or not isinstance(values, np.ndarray) or not np.ma.is_masked(values):
        return values
    return np.ma.filled(values.astype(np.float64 if values.dtype.kind in "fiub" else object), np.nan)


def convert_numpy_values(value: Any, keep_columns: bool = False) -> Any:
    """Convert NumPy scalars and arrays to Python scalars and lists, also within a dict, list or tuple.

    With `keep_columns`, arrays and sequences are returned unchanged, since they may have one value per row.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind not in "fiubUO" or (value.ndim and keep_columns):
            return value
        value = fill_masked(value)
        if value.dtype in (np.float32, np.float16):
            value = value.astype(str).astype(np.float64)  # the shortest decimal: 0.95, not 0.949999988
        return value.tolist()
    if type(value) is dict:
        return {key: convert_numpy_values(item, keep_columns) for key, item in value.items()}
    if type(value) in (list, tuple) and not keep_columns:
        return type(value)(map(convert_numpy_values, value))
    return value


def convert_argument(name: str, value: Any) -> Any:
    """Convert the NumPy values in the argument `name` of a public function."""
    if value is None or type(value) is str or name in _TABLE_PARAMETERS:
        return value
    return convert_numpy_values(value, keep_columns=name in _COLUMN_PARAMETERS)
