"""Preconditioned conjugate gradients (Hestenes and Stiefel 1952). The caller decides when to stop."""

from collections.abc import Callable

import numpy as np

from steelyard.data.table import Array


class ConjugateGradients:
    """Solves for one right side, or for each row of several. `residuals` starts as those, and is updated in place."""

    def __init__(
        self, multiply: Callable[[Array], Array], precondition: Callable[[Array], Array], residuals: Array
    ) -> None:
        self._multiply, self._precondition, self.residuals = multiply, precondition, residuals
        self.solutions, self._directions = np.zeros_like(residuals), precondition(residuals)
        # The squared norms of the residuals under the preconditioner. They are 0 once no further step is possible.
        self.energies = np.vecdot(residuals, self._directions)

    def take_step(self, is_active: Array | bool = True) -> None:
        """Update the systems that `is_active` marks. The others, and any with no positive curvature, end here."""
        directions, products = self._directions, self._multiply(self._directions)
        lengths = _divide_by_positive(is_active * self.energies, np.vecdot(directions, products))
        self.solutions += lengths[..., None] * directions
        self.residuals -= lengths[..., None] * products
        preconditioned, previous = self._precondition(self.residuals), self.energies
        self.energies = (lengths > 0) * np.vecdot(self.residuals, preconditioned)
        self._directions = preconditioned + _divide_by_positive(self.energies, previous)[..., None] * directions


def _divide_by_positive(numerators: Array, denominators: Array) -> Array:
    """Return 0 where a denominator is not positive."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.inf))
