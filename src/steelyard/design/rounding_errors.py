"""Bounds on the errors with which float64 evaluates a design, in the weighted norm over all records."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.scaling import Scaling
from steelyard.design.terms import Design
from steelyard.design.weighted_norm import WeightedNorm
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import ZERO, Call, Node, make_call
from steelyard.expressions.evaluate import SpecialForm, broadcast_to_rows
from steelyard.expressions.printer import format_expression
from steelyard.expressions.rounding import evaluate_with_error, is_accurate, is_exact
from steelyard.expressions.underflow import find_underflows
from steelyard.i18n import _
from steelyard.tolerances import (
    CENTERED_ROUNDING,
    GRADIENT_ROUNDING,
    PRECISE_ROUNDING,
    PREDICTION_ROUNDING,
    UNDERFLOW_BOUND,
)


class RoundingErrors(NamedTuple):
    columns: Array  # of a prediction, per unit of each parameter
    centered_columns: Array  # the same in the cross-products, where centring an input is exact
    target: float  # of the outcome less the offset; under a link, of the offset
    gradient: float  # of a gradient in θ, relative to √Σ w·slope²

    @classmethod
    def measure(
        cls, dataset: Dataset, design: Design, outcome: Node, scaling: Scaling, is_additive: bool
    ) -> RoundingErrors:
        """Most trees are accurate by their form. Only others, such as sin(t/86400), take a pass."""
        target = design.offset if design.target is None else design.target
        if is_additive and design.target is None:
            target = outcome if design.offset == ZERO else make_call("+", outcome, make_call("neg", design.offset))
        norms = scaling.column_norms
        columns, centered_columns = PREDICTION_ROUNDING * norms, CENTERED_ROUNDING * norms
        errors = defaultdict[int, float](float)  # by column index; the index after the last column is the target's
        unknown: dict[int, Node] = {}
        for index, tree in enumerate(design.columns):
            if type(tree) is not Call:
                continue
            if not is_exact(tree):
                centered_columns[index] = columns[index]
                errors[index] = UNDERFLOW_BOUND * dataset.counts.total_weight**0.5
            if _is_precise(tree):
                # Its resolution adds at most as much again as its relative error.
                errors[index] += 2 * PRECISE_ROUNDING * norms[index]
            elif not is_accurate(tree):
                unknown[index] = tree
        if not (_is_precise(target) or is_exact(target)):
            unknown[len(design.columns)] = target

        if unknown:
            for index, error in zip(unknown, measure_tree_errors(dataset, [*unknown.values()]).tolist(), strict=True):
                errors[index] += error
        level_error = PREDICTION_ROUNDING * abs(scaling.level) * dataset.counts.total_weight**0.5
        target_error = errors.pop(len(design.columns), 0.0) + level_error
        sum_errors = GRADIENT_ROUNDING * norms
        for index, error in errors.items():
            columns[index] += error
            centered_columns[index] += error
            sum_errors[index] += error
        gradient = sum_errors.dot(np.abs(scaling.jacobian))
        if scaling.level_count:  # These unit columns are stored exactly, and only summed.
            gradient[: scaling.level_count] = GRADIENT_ROUNDING
        return cls(columns, centered_columns, target_error, math.sqrt(gradient.dot(gradient)))


def measure_tree_errors(dataset: Dataset, trees: list[Node]) -> Array:
    """Return the weighted norm of the rounding error of each tree, in one pass."""

    def measure_errors(block: Block) -> tuple[WeightedNorm, ...]:
        errors = (broadcast_to_rows(evaluate_with_error(tree, block)[1], len(block)) for tree in trees)
        return tuple(WeightedNorm.measure(block, values) for values in errors)

    return np.array([norm.value for norm in dataset.map_reduce(measure_errors)])


def check_underflow(dataset: Dataset, trees: Iterable[Node]) -> None:
    """Raise InputError if one of `trees` underflows on some row, where it would pass for 0 in a test of dependence."""
    if not (derived := [tree for tree in trees if not is_exact(tree)]):
        return
    counts = dataset.map_reduce(lambda block: tuple(int(find_underflows(tree, block).sum()) for tree in derived))
    for tree in compress(derived, counts):
        raise build_underflow_error(tree)


def build_underflow_error(tree: Node) -> InputError:
    return InputError(
        _(
            "The term {term} has values too small for floating point (below about 1e-300). Rescale its columns.",
            term=format_expression(tree),
        )
    )


def _is_precise(tree: Node) -> bool:
    return isinstance(tree, Call) and isinstance(tree.op, SpecialForm)
