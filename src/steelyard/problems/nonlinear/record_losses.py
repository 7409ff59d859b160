"""The loss of each record, as a function of η, the value of the equation's right side."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.expressions.ast import (
    COMPARISONS,
    ZERO,
    Call,
    Node,
    Parameter,
    list_names,
    make_call,
    make_negation,
    walk_nodes,
)
from steelyard.expressions.common_subexpressions import Tape
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.evaluate import multiply_chain_factors
from steelyard.objective.losses.base import Loss
from steelyard.problems.nonlinear.batch import RecordBatch

_KINK_NEWTON_STEPS = 4  # one is exact for the usual switching function, which is linear in η


class LossKinks(NamedTuple):
    """For each record, the nearest kink of its loss."""

    offsets: Array  # from η to the kink
    left_slopes: Array
    right_slopes: Array  # NaN where the loss jumps


def find_switching_functions(tree: Node) -> list[Node]:
    """Return the expressions in parameters at whose zeros `tree` has a kink or a jump."""
    functions: list[Node] = []
    for node in walk_nodes(tree):
        if isinstance(node, Call) and node.op == "abs":
            functions.append(node.args[0])
        elif isinstance(node, Call) and node.op in ("min", "max", *COMPARISONS):
            functions += [
                make_call("+", later, make_negation(earlier)) for earlier, later in combinations(node.args, 2)
            ]
    return [function for function in dict.fromkeys(functions) if list_names(function, Parameter)]


class RecordLoss:
    """A loss with its derivatives in η. Unless a subclass says otherwise, η is on the scale of the outcome."""

    has_kinks = False

    def __init__(self, loss: Any) -> None:
        self.loss = loss

    def evaluate(self, batch: RecordBatch, eta: Array) -> Sequence[Any]:
        """Return the loss, its slope and its curvature. Outside its domain the loss is NaN."""
        raise NotImplementedError

    def compute_target(self, actual: Array) -> Array:
        """Return the response whose least-squares fit is a start for this loss."""
        return actual

    def compute_metric_weights(self, batch: RecordBatch, eta: Array, slope: Array, curvature: Any) -> Any:
        """Return a positive substitute for the curvature, which sets the scale of steps and of tolerances."""
        residuals = np.abs(batch.actual - eta)
        distances = residuals + residuals.mean(axis=-1, keepdims=True) + tolerances.SECANT_RESIDUAL_FLOOR * np.abs(eta)
        secant = multiply_chain_factors(np.abs(slope), 1 / (distances + tolerances.TINY_DENOMINATOR))
        return np.maximum(np.abs(curvature), secant)

    def find_kinks(self, batch: RecordBatch, eta: Array) -> LossKinks:
        raise NotImplementedError


class LinkScaleLoss(RecordLoss):
    """A smooth loss on the scale of its link, where it is convex."""

    def evaluate(self, batch: RecordBatch, eta: Array) -> Sequence[Any]:
        actual = np.broadcast_to(batch.actual, eta.shape).ravel()
        return [term.reshape(eta.shape) for term in self.loss.evaluate_derivatives(actual, eta.ravel())]

    def compute_target(self, actual: Array) -> Array:
        return np.array([self.loss.get_least_squares_target(group) for group in actual])

    def compute_metric_weights(self, batch: RecordBatch, eta: Array, slope: Array, curvature: Any) -> Any:
        if self.loss.link is not None:  # then the curvature is positive, and η is not comparable with the outcome
            return curvature
        return super().compute_metric_weights(batch, eta, slope, curvature)


class MeanScaleLoss(RecordLoss):
    """A loss that has a link, where the equation gives the mean itself."""

    def evaluate(self, batch: RecordBatch, eta: Array) -> Sequence[Any]:
        terms: Sequence[Any] = self.loss.evaluate_in_mean(batch.actual, eta)
        return terms


class TwoSlopeLoss(RecordLoss):
    """A piecewise linear loss, whose one kink is at a residual of zero."""

    has_kinks = True

    def evaluate(self, batch: RecordBatch, eta: Array) -> Sequence[Any]:
        offsets, left_slopes, right_slopes = self.find_kinks(batch, eta)
        return self.loss.evaluate(batch.actual, eta), np.where(offsets > 0, left_slopes, right_slopes), 0.0

    def find_kinks(self, batch: RecordBatch, eta: Array) -> LossKinks:
        below, above = self.loss.get_slopes(batch.actual)
        return LossKinks(batch.actual - eta, np.broadcast_to(-above, eta.shape), np.broadcast_to(-below, eta.shape))


class ExpressionLoss(RecordLoss):
    """A loss that the user wrote, differentiated symbolically."""

    def __init__(self, loss: Loss, tree: Node, inputs: Sequence[Node]) -> None:
        super().__init__(loss)
        leaves = [Parameter("predicted"), Parameter("actual"), *inputs]
        slope = differentiate_tree(tree, "predicted")
        self._tape = Tape([tree, slope, differentiate_tree(slope, "predicted")], leaves)
        self._switching_tapes = [
            Tape([function, function_slope], leaves)
            for function in find_switching_functions(tree)
            if (function_slope := differentiate_tree(function, "predicted")) != ZERO
        ]
        self.has_kinks = bool(self._switching_tapes)

    def evaluate(self, batch: RecordBatch, eta: Array) -> Sequence[Any]:
        return [np.broadcast_to(term, eta.shape) for term in self._tape(eta, batch.actual, *batch.inputs)]

    def find_kinks(self, batch: RecordBatch, eta: Array) -> LossKinks:
        offsets = np.full(eta.shape, np.inf)
        for tape in self._switching_tapes:
            root = eta
            for _step in range(_KINK_NEWTON_STEPS):
                value, slope = tape(root, batch.actual, *batch.inputs)
                root = root - value / slope
            offsets = np.where(np.abs(root - eta) < np.abs(offsets), root - eta, offsets)
        kinks, outcome_sizes = eta + offsets, np.abs(batch.actual)
        side_offset = tolerances.KINK_SIDE_OFFSET * (np.abs(kinks) + outcome_sizes + outcome_sizes.mean())
        left_loss, left_slopes, _curvature = self.evaluate(batch, kinks - side_offset)
        right_loss, right_slopes, _curvature = self.evaluate(batch, kinks + side_offset)
        continuous_change = (
            tolerances.ROUNDING_SAFETY_FACTOR * side_offset * (np.abs(left_slopes) + np.abs(right_slopes))
        )
        jumps = np.abs(right_loss - left_loss) > continuous_change + tolerances.LOSS_JUMP_TOLERANCE * np.abs(right_loss)
        return LossKinks(offsets, left_slopes, np.where(jumps, np.nan, right_slopes))


def adapt_named_loss(loss: Loss, link: str | None) -> RecordLoss:
    """`link` is the scale on which the equation gives its value."""
    if loss.is_piecewise_linear:
        return TwoSlopeLoss(loss)
    return LinkScaleLoss(loss) if loss.link == link else MeanScaleLoss(loss)
