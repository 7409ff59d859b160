"""Link functions η = g(mean) of generalised linear models (Nelder and Wedderburn, 1972)."""

from typing import Any, ClassVar

import numpy as np

from steelyard.data.table import Array
from steelyard.expressions.ast import ONE, Node, make_call, make_negation, make_sum
from steelyard.frozen import FrozenDataclass


class Link(FrozenDataclass):
    """The identity link, and the base class of the others."""

    name: ClassVar[str | None] = None  # as written in a model and saved with it
    mean_bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    def apply(self, mean: Array) -> Array:
        """Return the linear predictor η = g(mean)."""
        return mean

    def invert(self, eta: Array) -> Array:
        """Return the mean g⁻¹(η)."""
        return eta

    def invert_expression(self, eta: Node) -> Node:
        """`invert` for an expression tree."""
        return eta

    def differentiate(self, mean: Array) -> tuple[Any, Any]:
        """Return g′(mean) and g″(mean)."""
        return 1.0, 0.0

    def apply_chain_rule(self, mean: Array, slope: Array, curvature: Array) -> tuple[Array, Array]:
        """Convert first and second derivatives in η, taken at η = g(mean), to derivatives in the mean."""
        first, second = self.differentiate(mean)
        return slope * first, curvature * first * first + slope * second


class LogLink(Link):
    name = "log"
    mean_bounds = (0.0, np.inf)

    def apply(self, mean: Array) -> Array:
        return np.asarray(np.log(mean))

    def invert(self, eta: Array) -> Array:
        return np.asarray(np.exp(eta))

    def invert_expression(self, eta: Node) -> Node:
        return make_call("exp", eta)

    def differentiate(self, mean: Array) -> tuple[Any, Any]:
        first = 1 / mean
        return first, -first * first


class LogitLink(Link):
    name = "logit"
    mean_bounds = (0.0, 1.0)

    def apply(self, mean: Array) -> Array:
        return np.asarray(np.log(mean / (1 - mean)))

    def invert(self, eta: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-eta)))

    def invert_expression(self, eta: Node) -> Node:
        return make_call("/", ONE, make_sum([ONE, make_call("exp", make_negation(eta))]))

    def differentiate(self, mean: Array) -> tuple[Any, Any]:
        first = 1 / (mean * (1 - mean))
        return first, (2 * mean - 1) * first * first


LINKS: dict[str | None, Link] = {link.name: link for link in (Link(), LogLink(), LogitLink())}
