"""Formula terms whose columns depend on the data: splines, which need knots, and date parts, which need levels.

A formula holds them as placeholder columns. Those have no unit, so a spline's parameters get that of the outcome.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request, evaluate_finite_rows
from steelyard.expressions.ast import Call, Column, LabelTest, Node, NumberLiteral, make_call, replace_nodes
from steelyard.expressions.date_parts import DATE_PART_LABELS
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.formula import Formula, Spline
from steelyard.expressions.name_resolution import find_name
from steelyard.expressions.splines import build_basis_tree
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.scoring.sample import read_sample


class GeneratedTerms(NamedTuple):
    knots: dict[str, list[float]]
    date_levels: dict[str, list[str]]
    trees: dict[Node, Node]  # by placeholder

    def substitute(self, tree: Node) -> Node:
        return replace_nodes(tree, lambda node: None if isinstance(node, Call) else self.trees.get(node))


def generate_terms(
    formula: Formula,
    bound_objective: BoundObjective,
    other_columns: ColumnRequest,
    saved_knots: Mapping[str, Sequence[float]],
) -> GeneratedTerms:
    """Read the knots and levels from the records that remain when `other_columns` are read too."""
    generated = GeneratedTerms({}, {}, {})
    for name, spline in formula.splines.items():
        argument = bound_objective.convert_to_unit(spline.argument, None)[0]
        knots = list(saved_knots.get(find_name(name, saved_knots) or "", ()))
        if len(knots) != len(spline.column_names) + 1 or not _is_increasing(knots):
            dataset = bound_objective.open_dataset(other_columns | build_request(argument)).without_digest()
            has_frequency_weights = bound_objective.objective.weight_kind == "frequency"
            knots = _choose_knots(name, spline._replace(argument=argument), dataset, has_frequency_weights)
        generated.knots[name] = knots
        for index, column_name in enumerate(spline.column_names):
            generated.trees[Column(column_name)] = build_basis_tree(argument, knots, index)
    for name, tree in formula.date_parts.items():
        labels = DATE_PART_LABELS[tree.op]
        dataset = bound_objective.open_dataset(other_columns | build_request(tree)).without_digest()
        numbers = _find_date_numbers(tree, dataset)
        generated.date_levels[name] = [labels[number - 1] for number in numbers]
        for number in numbers:
            generated.trees[LabelTest(name, labels[number - 1])] = make_call(
                "==", tree, NumberLiteral(Fraction(number))
            )
    return generated


def _find_date_numbers(tree: Call, dataset: Dataset) -> list[int]:
    size = len(DATE_PART_LABELS[tree.op]) + 1
    counts = dataset.map_reduce(lambda block: np.bincount(evaluate(tree, block).astype(np.intp), minlength=size))
    return np.flatnonzero(counts).tolist()


def _is_increasing(knots: Sequence[float]) -> bool:
    return all(0 < right - left < np.inf for left, right in pairwise(knots))


def _choose_knots(name: str, spline: Spline, dataset: Dataset, has_frequency_weights: bool) -> list[float]:
    """Return evenly spaced quantiles of the records, as R's `ns` does, or of the distinct values if those tie."""

    def read_argument(block: Block) -> list[Array]:
        return [evaluate_finite_rows(spline.argument, block)]

    (values,), weights = read_sample(dataset, read_argument)
    counts: Array
    if has_frequency_weights and weights is not None and not (weights % 1).any():
        values, indices = np.unique(values, return_inverse=True)
        counts = np.bincount(indices, weights)
    else:
        values, counts = np.unique(values, return_counts=True)
    interval_count = len(spline.column_names)
    if len(values) <= interval_count:
        raise InputError(
            _(
                "{term} needs at least {needed} distinct values, and the records have {count}. Use fewer parameters.",
                term=name,
                needed=interval_count + 1,
                count=len(values),
            )
        )
    knots = _compute_quantiles(values, counts, interval_count)
    return knots if _is_increasing(knots) else _compute_quantiles(values, np.ones(len(values)), interval_count)


def _compute_quantiles(values: Array, counts: Array, interval_count: int) -> list[float]:
    """Interpolate between order statistics, as in definition 7 of Hyndman and Fan (1996)."""
    ends = np.cumsum(counts)
    ranks, remainders = np.divmod((ends[-1] - 1) * np.arange(interval_count + 1), interval_count)
    lower, upper = values[np.searchsorted(ends, [ranks, ranks + 1], side="right").clip(max=len(values) - 1)]
    return list(map(float, lower + (upper - lower) * (remainders / interval_count)))
