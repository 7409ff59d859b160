"""Functions for loss formulas. They call NumPy, and kernels substitute the versions in `vector_math.py`."""

from typing import Any

import numpy as np


def exp(value: Any) -> Any:
    return np.exp(value)


def log(value: Any) -> Any:
    return np.log(value)


def log1p(value: Any) -> Any:
    return np.log1p(value)


def log1p_unit(value: Any) -> Any:
    """`log1p` of a `value` from 0 to 1."""
    return np.log1p(value)


def minimum(value: Any, bound: Any) -> Any:
    """`bound` may be NaN only where `value` is."""
    return np.minimum(value, bound)


def maximum(value: Any, bound: Any) -> Any:
    """`bound` may be NaN only where `value` is."""
    return np.maximum(value, bound)


def evaluate_polynomial(value: Any, coefficients: tuple[float, ...]) -> Any:
    """Evaluate an even number of `coefficients`, lowest power first. Two Horner chains have half the latency of one."""
    square, even, odd = value * value, coefficients[-2], coefficients[-1]
    for index in range(len(coefficients) - 4, -1, -2):
        even, odd = even * square + coefficients[index], odd * square + coefficients[index + 1]
    return even + odd * value
