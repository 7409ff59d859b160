"""Decide whether a combination of a design's columns is zero to within the rounding of the input data.

Only the inputs' own rounding counts. The combination is evaluated in higher precision, so forming a power or a
logarithm cannot make columns dependent. The test holds row by row, so no weight or outlier can hide a difference.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.coordinates import SparseVector, combine_trees
from steelyard.design.input_rounding import InputRows, InputSummary, NullTest, compare_with_rounding, limit_error
from steelyard.design.rounding_errors import build_underflow_error
from steelyard.design.weighted_norm import WeightedNorm
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import (
    Column,
    Node,
    Parameter,
    list_columns,
    list_names,
    make_sum,
    replace_nodes,
)
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.precise import evaluate_precisely
from steelyard.expressions.underflow import evaluate_without_underflow, find_underflows
from steelyard.tolerances import EPS, IDENTITY_ROUNDING, INTEGER_ROUNDING, PRECISE_DEPENDENCE_ERROR
lazy from steelyard.expressions import balls

_MAX_SHORT_DENOMINATOR = 1 << 20
_EXACTNESS_SAMPLE_ROWS = 256  # per block


def summarise_inputs(dataset: Dataset, trees: Sequence[Node]) -> dict[str, InputSummary]:
    names = list(dict.fromkeys(name for tree in trees for name in list_names(tree, Column)))
    summaries = dataset.map_reduce(lambda block: tuple(InputSummary.summarise(block.numbers[name]) for name in names))
    return {
        name: replace(summary, is_integer=True) if name in dataset.table.exact_names else summary
        for name, summary in zip(names, summaries, strict=True)
    }


def differentiate_by_input(tree: Node, name: str) -> Node:
    as_parameter = replace_nodes(tree, lambda node: Parameter(name) if node == Column(name) else None)
    return replace_nodes(
        differentiate_tree(as_parameter, name), lambda node: Column(name) if isinstance(node, Parameter) else None
    )


def is_nonlinear(tree: Node) -> bool:
    """Whether its derivative in some input depends on an input."""
    return not isinstance(tree, Column) and any(
        list_names(differentiate_by_input(tree, name), Column) for name in list_names(tree, Column)
    )


def _evaluate_magnitudes(tree: Node, block: Block) -> Array:
    values = evaluate_precisely(tree, block)
    return np.broadcast_to(np.where(np.isfinite(values), np.abs(values), 0.0), len(block))


def _evaluate_at_extremes(tree: Node, block: Block, summaries: Mapping[str, InputSummary]) -> list[Array]:
    """Return its magnitude with every input at its largest, and then at its smallest. Each row keeps its labels."""
    names, label_names = list_columns(tree)
    rows = block.take(slice(None if label_names else 1))
    numbers = ({name: np.full(len(rows), summaries[name].extreme_values[side]) for name in names} for side in range(2))
    return [_evaluate_magnitudes(tree, Block(rows.rows, one, rows.labels)) for one in numbers]


def _measure_input(name: str, slope: Node, block: Block, summaries: Mapping[str, InputSummary]) -> InputRows:
    """`slope` is the derivative of a combination in the input `name`."""
    rows = InputRows(summaries[name], block.numbers[name], _evaluate_magnitudes(slope, block))
    if not list_names(slope, Column):
        return rows
    slopes = np.array(_evaluate_at_extremes(slope, block, summaries)).T
    return rows._replace(extreme_contribution=np.abs(slopes * rows.summary.extreme_values).max(axis=1))


class _TestResult(NamedTuple):
    test: NullTest
    norm: WeightedNorm
    hidden_indices: set[int]  # of the columns that pass the test only because they underflow


class _Combination:
    def __init__(self, columns: Sequence[Node], coefficients: SparseVector, exact_names: Collection[str] = ()) -> None:
        self.tree, self.exact_names = combine_trees(columns, coefficients), exact_names
        self.terms = [(abs(float(value)), columns[index]) for index, value in coefficients.items()]
        self.nonlinear_columns = {column for _size, column in self.terms if is_nonlinear(column)}
        self.numeric_terms = {
            index: combine_trees(columns, {index: value})
            for index, value in coefficients.items()
            if list_names(columns[index], Column)
        }
        largest = max(map(abs, coefficients.values()))
        self.has_long_coefficients = any(
            (one / largest).denominator > _MAX_SHORT_DENOMINATOR for one in coefficients.values()
        )
        terms_by_input: dict[str, dict[int, Fraction]] = {}
        self.indicator_size = 0.0
        for index, value in coefficients.items():
            names = list_names(columns[index], Column)
            if not names:
                self.indicator_size += abs(float(value))
            for name in names:
                terms_by_input.setdefault(name, {})[index] = value
        self.derivatives = {
            name: differentiate_by_input(combine_trees(columns, terms), name) for name, terms in terms_by_input.items()
        }
        # The constant term of a polynomial about a distant origin is huge, and says nothing about its resolution.
        if any(name in exact_names or list_names(tree, Column) for name, tree in self.derivatives.items()):
            self.indicator_size = 0.0

    def test(self, block: Block, summaries: Mapping[str, InputSummary]) -> _TestResult:
        inputs = {name: _measure_input(name, slope, block, summaries) for name, slope in self.derivatives.items()}
        rounded = {name: rows for name, rows in inputs.items() if name not in self.exact_names}
        # Coefficients come from iteration, so even an exact dependence leaves an error.
        errors = self._bound_identity_error(block, summaries) + self._bound_indicator_error(summaries)
        roundings = np.zeros(len(block))
        for rows in rounded.values():
            errors += INTEGER_ROUNDING * rows.sensitivity * rows.summary.compute_magnitudes(rows.values)
            roundings += rows.compute_rounding()
        errors = limit_error(errors, inputs.values(), PRECISE_DEPENDENCE_ERROR)
        resolution = (errors + PRECISE_DEPENDENCE_ERROR * roundings) / 256
        values = evaluate_precisely(self.tree, block, resolution if any(list_columns(self.tree)) else resolution[0])
        values = np.broadcast_to(values, len(block))
        norm = WeightedNorm.measure(block, values)
        if not norm.value and self.has_long_coefficients and any(list_columns(self.tree)):
            # A norm of 0 claims an exact dependence, but such coefficients may only be too close to resolve.
            sample = block.take(slice(None, None, 1 + len(block) // _EXACTNESS_SAMPLE_ROWS))
            values_in_sample = evaluate_precisely(self.tree, sample, resolution.min() * INTEGER_ROUNDING)
            sample_norm = WeightedNorm.measure(sample, values_in_sample)
            norm = WeightedNorm(sample_norm.value * (len(block) / len(sample)) ** 0.5)
        test = compare_with_rounding(values, errors, rounded)
        return _TestResult(test, norm, self._find_hidden_terms(block, roundings) if test.passes else set())

    def _find_hidden_terms(self, block: Block, roundings: Array) -> set[int]:
        """Return the indices of the terms that underflow and do not cancel, on rows that have no `roundings`."""
        masks = {index: find_underflows(term, block) for index, term in self.numeric_terms.items()}
        masks = {index: rows for index, mask in masks.items() if mask.any() and (rows := mask & (roundings == 0)).any()}
        if not masks:
            return set()
        tree, rows = make_sum(map(self.numeric_terms.__getitem__, masks)), np.any([*masks.values()], axis=0)
        return set() if balls.may_be_zero(tree, block, np.flatnonzero(rows)) else set(masks)

    def _bound_identity_error(self, block: Block, summaries: Mapping[str, InputSummary]) -> Array:
        """It is relative to the smallest nonlinear term that is not noise, which larger terms could hide."""
        sizes, nonlinear_terms = np.zeros(len(block)), []
        for size, column in self.terms:
            sizes += size * (values := np.abs(evaluate_without_underflow(column, block)))
            if column in self.nonlinear_columns:
                nonlinear_terms.append((size, column, values))
        errors = IDENTITY_ROUNDING * sizes
        for size, column, values in nonlinear_terms:
            peaks = reduce(np.maximum, _evaluate_at_extremes(column, block, summaries), values)
            is_significant = (values > 0) & (size * peaks > IDENTITY_ROUNDING * sizes)
            errors = np.where(is_significant, np.minimum(errors, IDENTITY_ROUNDING * size * values), errors)
        return np.asarray(errors)

    def _bound_indicator_error(self, summaries: Mapping[str, InputSummary]) -> float:
        """A term such as g:x limits the error also on the rows where it is 0 and has no sensitivity."""
        terms = [
            InputRows(summaries[name], np.zeros(1), np.array([size]))
            for size, column in self.terms
            if self.indicator_size and not isinstance(column, Column)
            for name in list_names(column, Column)
        ]
        errors = np.array([INTEGER_ROUNDING * self.indicator_size])
        return float(limit_error(errors, terms, PRECISE_DEPENDENCE_ERROR)[0])

    def measure_rounding(self, block: Block, inputs: Mapping[str, InputSummary]) -> WeightedNorm:
        """Return the norm of its typical error from rounding non-integer inputs to floats."""
        errors = np.zeros(len(block))
        for name, slope in self.derivatives.items():
            if not inputs[name].is_integer and name not in self.exact_names:
                errors += EPS / 8 * _evaluate_magnitudes(slope, block) * np.abs(block.numbers[name])
        return WeightedNorm.measure(block, errors)


def _summarise_vector_inputs(
    dataset: Dataset, columns: Sequence[Node], vectors: list[SparseVector]
) -> dict[str, InputSummary]:
    return summarise_inputs(dataset, [columns[index] for index in {index for vector in vectors for index in vector}])


def measure_input_rounding(
    dataset: Dataset, columns: Sequence[Node], vectors: list[SparseVector], exact_names: Collection[str] = ()
) -> list[float]:
    """For each of `vectors`, return the weighted norm of the typical rounding error of its combination's inputs."""
    if not vectors:
        return []
    inputs = _summarise_vector_inputs(dataset, columns, vectors)
    combinations = [_Combination(columns, vector, exact_names) for vector in vectors]
    norms = dataset.map_reduce(
        lambda block: tuple(combination.measure_rounding(block, inputs) for combination in combinations)
    )
    return [norm.value for norm in norms]


def measure_null_vectors(
    dataset: Dataset, columns: Sequence[Node], candidates: list[SparseVector], exact_names: Collection[str]
) -> list[float | None]:
    """For each candidate, return the weighted norm of its combination if that is only rounding, else None.

    The inputs `exact_names` have no rounding, not even INTEGER_ROUNDING, which a power could amplify.
    Raise InputError if underflow hides the answer.
    """
    if not candidates:
        return []
    inputs = _summarise_vector_inputs(dataset, columns, candidates)
    combinations = [_Combination(columns, candidate, exact_names) for candidate in candidates]
    results = dataset.map_reduce(lambda block: tuple(combination.test(block, inputs) for combination in combinations))
    for test, _norm, hidden_indices in results:
        if hidden_indices and test.is_null(inputs):
            raise build_underflow_error(columns[max(hidden_indices)])
    return [norm.value if test.is_null(inputs) else None for test, norm, _hidden_indices in results]
