"""Random starts on the scale of the data.

The equation is traversed from the root, passing down the magnitude at which each subtree matters: the terms of a sum
have similar magnitudes, the argument of exp is about 1, and c in x − c lies among the values of x. Magnitudes come
from the data alone, so the starts are equivariant under a change of units.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.expressions.ast import ZERO, Call, Column, Node, Parameter, list_names, make_negation, replace_nodes
from steelyard.expressions.evaluate import PREDICATES, evaluate
from steelyard.problems.nonlinear.centering import get_coefficient
from steelyard.problems.nonlinear.surface import ObjectiveSurface

_ROWS_PER_DRAW = 12
_LOG10_STANDARD_DEVIATION = 0.7
_NEGATIVE_PROBABILITY = 0.25
# How freely a subtree can take any magnitude.
_ASSIGNED, _INSIDE_FUNCTION, _NONLINEAR_PARAMETER, _LINEAR_PARAMETER = range(4)


def draw_starts(surface: ObjectiveSurface, partial_starts: Array, seed: int, groups: Array | None = None) -> Array:
    """Complete each row of `partial_starts`, which is NaN where a value is to be drawn."""
    sampler = _StartSampler(surface, partial_starts, groups, np.random.default_rng(seed))
    sampler.assign_subtree(surface.curve.tree, sampler.draw_magnitude(sampler.actual))
    return np.hstack([sampler.values.get(name, np.zeros(sampler.shape)) for name in surface.curve.params])


class _StartSampler:
    """Every array has a row for each start, and a column for each record that the start looks at."""

    def __init__(
        self, surface: ObjectiveSurface, partial_starts: Array, groups: Array | None, random: np.random.Generator
    ) -> None:
        curve, batch = surface.curve, surface.batch
        self.random, self.shape = random, (len(partial_starts), 1)
        group_indices = np.reshape(0 if groups is None else groups, (-1, 1))
        self.row_counts: Any = batch.row_count
        if batch.weights is not None:
            self.row_counts = np.count_nonzero(batch.weights, axis=1)[group_indices]
        rows = random.integers(self.row_counts, size=(len(partial_starts), _ROWS_PER_DRAW))
        inputs = {name: values[group_indices, rows] for name, values in batch.named_inputs.items()}
        self.rows: Any = SimpleNamespace(numbers=inputs)
        self.actual = batch.actual[group_indices, rows]
        self.user_values = dict(zip(curve.params, partial_starts.T[:, :, None], strict=True))
        self.bounds = dict(zip(curve.params, zip(*surface.constraints.compute_bounds(), strict=True), strict=True))
        self.linear_names = {name for name, is_linear in zip(curve.params, curve.is_linear, strict=True) if is_linear}
        self.values: dict[str, Array] = {}

    def draw_bernoulli(self, probability: float) -> Array:
        return self.random.random(self.shape) < probability

    def draw_lognormal(self) -> Array:
        return np.asarray(10 ** (_LOG10_STANDARD_DEVIATION * self.random.standard_normal(self.shape)))

    def draw_sign(self, negative_probability: float = _NEGATIVE_PROBABILITY) -> Array:
        return np.where(self.draw_bernoulli(negative_probability), -1, 1)

    def draw_magnitude(self, values: Array) -> Array:
        """Return the magnitude at one record, which suits data on a log scale, or else the largest over several."""
        magnitudes = np.where(np.isfinite(values), np.abs(values), 0)
        first, largest = magnitudes[:, :1], magnitudes.max(axis=1, keepdims=True)
        magnitude = np.where(self.draw_bernoulli(0.5) & (first > 0), first, largest)
        return np.where(magnitude > 0, magnitude, 1.0)

    def evaluate(self, node: Node) -> Array:
        return np.broadcast_to(evaluate(node, self.rows, self.values), self.actual.shape)

    def find_unassigned(self, node: Node) -> list[str]:
        return [name for name in list_names(node, Parameter) if name not in self.values]

    def assign_parameter(self, name: str, values: Array) -> None:
        """Use the user's start if there is one, and move values that are out of bounds inside them."""
        lower, upper = self.bounds[name]
        if np.isfinite(upper - lower):
            feasible = self.random.uniform(lower, upper, self.shape)
        else:
            feasible = lower + np.abs(values) if np.isfinite(lower) else upper - np.abs(values)
        values = np.where((values >= lower) & (values <= upper), values, feasible)
        self.values[name] = np.where(np.isnan(self.user_values[name]), values, self.user_values[name])

    def assign_subtree(self, node: Node, magnitude: Any) -> None:
        """Assign the parameters in `node` so that it has about `magnitude`, or any magnitude if that is None."""
        if not self.find_unassigned(node):
            return
        if isinstance(node, Parameter):
            values = self.draw_lognormal() * self.draw_sign()
            self.assign_parameter(node.name, values if magnitude is None else values * magnitude)
            return
        assert isinstance(node, Call)
        first = node.args[0]
        match node.op:
            case "+" | "neg" | "abs":
                self.assign_terms(node.args, magnitude)
            case op if op in ("min", "max", *PREDICATES):
                self.assign_terms([first, *map(make_negation, node.args[1:])], None if op in PREDICATES else magnitude)
            case "where":
                self.assign_subtree(first, None)
                self.assign_terms(node.args[1:], magnitude)
            case "*" | "/":
                self.assign_factors(node, magnitude)
            case "**":
                self.assign_power(first, node.args[1], magnitude)
            case "sqrt":
                self.assign_subtree(first, None if magnitude is None else magnitude * magnitude)
            case "sin" | "cos":  # log-uniform, up to about one radian per record
                self.assign_subtree(first, self.row_counts ** self.random.random(self.shape))
            case _:
                self.assign_subtree(first, 1.0)

    def assign_power(self, base: Node, exponent: Node, magnitude: Any) -> None:
        base_names = self.find_unassigned(base)
        if list_names(exponent, Column) and not self.find_unassigned(exponent) and len(base_names) == 1:
            self.assign_growth_base(base, Parameter(base_names[0]), exponent)
        elif not list_names(exponent, Parameter):
            self.assign_subtree(base, None if magnitude is None else magnitude ** (1 / self.evaluate(exponent)[:, :1]))
        else:
            self.assign_subtree(base, 1.0)
            is_unit = self.draw_bernoulli(0.5)
            log_magnitude = self.draw_magnitude(np.log(np.abs(self.evaluate(base))))
            self.assign_subtree(exponent, 1 / np.where(is_unit, 1, log_magnitude))

    def assign_growth_base(self, base: Node, parameter: Parameter, exponent: Node) -> None:
        """In b**x or (1 + r)**x, the logarithm of the base is about 1/x."""
        coefficient = get_coefficient(base, parameter)
        if coefficient is None:
            self.assign_subtree(base, 1.0)
            return
        logarithm = self.draw_lognormal() * self.draw_sign(0.5) / self.draw_magnitude(self.evaluate(exponent))
        offset = self.evaluate(replace_nodes(base, lambda node: ZERO if node == parameter else None))[:, :1]
        self.assign_parameter(parameter.name, (np.exp(logarithm) - offset) / self.evaluate(coefficient)[:, :1])

    def assign_terms(self, terms: Sequence[Node], magnitude: Any) -> None:
        """Give each term a magnitude like that of those already assigned. Bare parameters go last."""
        assigned = [term for term in terms if not self.find_unassigned(term)]
        for term in sorted(terms, key=lambda term: _get_bare_parameter(term) is not None):
            if not self.find_unassigned(term):
                if term not in assigned:
                    assigned.append(term)
                continue
            partial_sum = sum((self.evaluate(other) for other in assigned), np.zeros(self.actual.shape))
            term_magnitude = self.draw_magnitude(partial_sum) if assigned else magnitude
            if assigned and magnitude is not None:
                term_magnitude = np.where(self.draw_bernoulli(0.7), term_magnitude, magnitude)
            name = _get_bare_parameter(term)
            if name is None or not assigned or name in self.linear_names:
                self.assign_subtree(term, term_magnitude)
            else:
                self.assign_location(name, not isinstance(term, Parameter), partial_sum, term_magnitude)
            assigned.append(term)

    def assign_location(self, name: str, is_subtracted: bool, partial_sum: Array, magnitude: Array) -> None:
        """Either cancel `partial_sum` near one record, as c does in x − c, or match its magnitude, as in k + x."""
        jitter = (partial_sum[:, 1:2] - partial_sum[:, 2:3]) * self.draw_lognormal() / 10
        location = (partial_sum[:, :1] + jitter) * (1 if is_subtracted else -1)
        unrelated = magnitude * self.draw_lognormal() * self.draw_sign()
        varies = np.ptp(partial_sum, axis=1, keepdims=True) > 0
        is_location = varies & self.draw_bernoulli(0.85 if is_subtracted else 0.4)
        self.assign_parameter(name, np.where(is_location, location, unrelated))

    def assign_factors(self, node: Call, magnitude: Any) -> None:
        """The more flexible factor is assigned second, and makes up the magnitude of the whole."""
        first_index, second_index = sorted((0, 1), key=lambda index: self.rank_flexibility(node.args[index]))
        self.assign_subtree(node.args[first_index], None)
        first_magnitude = self.draw_magnitude(self.evaluate(node.args[first_index]))
        if magnitude is None:
            second_magnitude = None
        elif node.op == "*":
            second_magnitude = magnitude / first_magnitude
        elif second_index == 1:  # the denominator
            second_magnitude = first_magnitude / magnitude
        else:
            second_magnitude = magnitude * first_magnitude
        self.assign_subtree(node.args[second_index], second_magnitude)

    def rank_flexibility(self, node: Node) -> int:
        if not self.find_unassigned(node):
            return _ASSIGNED
        if isinstance(node, Parameter):
            return _LINEAR_PARAMETER if node.name in self.linear_names else _NONLINEAR_PARAMETER
        assert isinstance(node, Call)
        if node.op in ("*", "/", "neg"):
            return max(map(self.rank_flexibility, node.args))
        if node.op == "+":
            return max(_INSIDE_FUNCTION, min(map(self.rank_flexibility, node.args)))
        if node.op in ("**", "sqrt") and not self.find_unassigned(node.args[-1]):
            return self.rank_flexibility(node.args[0])
        return _INSIDE_FUNCTION


def _get_bare_parameter(term: Node) -> str | None:
    """Return the name of the parameter, if `term` is one or its negation."""
    inner = term.args[0] if isinstance(term, Call) and term.op == "neg" else term
    return inner.name if isinstance(inner, Parameter) else None
