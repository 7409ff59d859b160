"""64-bit mixing functions, which run unchanged on NumPy arrays and inside Numba kernels."""

from functools import lru_cache
from typing import Any

import numpy as np

from steelyard.data.table import Array

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_FOLD_SHIFT, _FIRST_SHIFT, _SECOND_SHIFT, _THIRD_SHIFT = map(np.uint64, (32, 30, 27, 31))
INITIAL_HASH_STATE = _GOLDEN_GAMMA  # a row's hash state before any column is added


def fold_high_bits(bits: Any) -> Any:
    """XOR the sign and exponent of a float into its low bits, from where multiplication propagates them."""
    return bits ^ (bits >> _FOLD_SHIFT)


def mix_bits(state: Any) -> Any:
    """Apply the finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    state = (state ^ (state >> _FIRST_SHIFT)) * _FIRST_MULTIPLIER
    state = (state ^ (state >> _SECOND_SHIFT)) * _SECOND_MULTIPLIER
    return state ^ (state >> _THIRD_SHIFT)


@lru_cache(maxsize=64)
def get_hash_multipliers(count: int) -> Array:
    """Return the first `count` outputs of SplitMix64, made odd so that multiplication by them is invertible."""
    odd_values: Array = mix_bits(np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_GAMMA) | np.uint64(1)
    return odd_values
