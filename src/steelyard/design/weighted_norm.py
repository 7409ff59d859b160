"""A weighted norm as the summary of a pass. A sum of squares would be 0 for values below 1e-162."""

import math

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.frozen import FrozenDataclass
from steelyard.tolerances import MIN_COLUMN_NORM


class WeightedNorm(FrozenDataclass):
    value: float

    @classmethod
    def measure(cls, block: Block, values: Array) -> WeightedNorm:
        """Return √Σ w·values². The slower algorithm runs only if the squares may have underflowed."""
        if not (norm := math.sqrt(block.apply_weights(values) @ values)) < MIN_COLUMN_NORM or not values.any():
            return cls(norm)
        scaled = values if block.weights is None else values * np.sqrt(block.weights)
        return cls(float(np.hypot.reduce(np.abs(scaled))))

    def __add__(self, other: WeightedNorm) -> WeightedNorm:
        return WeightedNorm(math.hypot(self.value, other.value))
