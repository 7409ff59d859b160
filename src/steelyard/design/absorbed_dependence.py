"""Decide whether absorbed categories explain a combination of columns, to within the rounding of its inputs.

Usually one category does, and the combination is constant within each of its levels. That is tested without the
projections, whose errors are relative to the largest values. They serve only for a sum over several categories.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.input_rounding import (
    InputRows,
    InputSummary,
    NullTest,
    compare_with_rounding,
    find_contributing_inputs,
    limit_error,
)
from steelyard.execution.reduction import merge_summaries
from steelyard.frozen import FrozenDataclass
from steelyard.tolerances import (
    FLOAT_DEPENDENCE_ERROR,
    INPUT_ROUNDING,
    MAX_PROJECTION_ERROR_RATIO,
    MAX_UNCENTERED_SCALE_RATIO,
    MIN_COPY_SHARE,
    PREDICTION_ROUNDING,
)


class ColumnBatch(NamedTuple):
    values: Array  # by column and row
    errors: Array  # of evaluating them
    centered: Array  # as they were projected
    codes: list[Array]  # by category


class _Combination(NamedTuple):
    """Its values on a batch."""

    values: Array
    errors: Array  # that are allowed beside the rounding of `inputs`; −∞ where floats cannot resolve an input
    inputs: dict[str, InputRows]


class LevelDependenceTest(FrozenDataclass):
    iter_batches: Callable[[], Iterator[ColumnBatch]]
    offsets: tuple[int, ...]  # of each category's levels in a projection
    category_count: int

    @cached_property
    def _summaries(self) -> dict[str, InputSummary]:
        parts = (tuple(map(InputSummary.summarise, batch.values)) for batch in self.iter_batches())
        return {str(index): summary for index, summary in enumerate(reduce(merge_summaries, parts))}

    @cached_property
    def _ranges(self) -> Array:
        return np.array([summary.high - summary.low for summary in self._summaries.values()])

    def find_zero_columns(self, coefficients: Array, projections: Array) -> Array:
        """Return a mask of the rows of `coefficients` whose combination the categories explain.

        The last non-zero coefficient is that of the column to be dropped.
        """
        is_contributing = find_contributing_inputs((np.abs(coefficients) * self._ranges).T).T
        is_contributing[np.arange(len(coefficients)), [np.flatnonzero(row)[-1] for row in coefficients]] = True
        pruned = coefficients * is_contributing
        is_zero, is_nested = self._test_within_levels(pruned)
        if (is_open := ~is_zero & (pruned != coefficients).any(axis=1)).any():
            is_zero[is_open] = self._test_within_levels(coefficients[is_open])[0]
        has_one_scale = np.array(
            [
                one.is_integer or one.may_be_centered or one.has_one_scale(MAX_UNCENTERED_SCALE_RATIO)
                for one in self._summaries.values()
            ]
        )
        is_open = ~is_zero & ~is_nested & ~(is_contributing & ~has_one_scale).any(axis=1)
        if self.category_count > 1 and is_open.any():
            is_zero[is_open] = self._test_projections(coefficients[is_open], pruned[is_open], projections[is_open])
        return is_zero

    def _list_inputs(self, batch: ColumnBatch, coefficients: Array) -> dict[str, InputRows]:
        return {
            str(index): InputRows(self._summaries[str(index)], batch.values[index], abs(coefficients[index]))
            for index in np.flatnonzero(coefficients).tolist()
        }

    def _combine(self, batch: ColumnBatch, coefficients: Array) -> _Combination:
        inputs, indices = self._list_inputs(batch, coefficients), np.flatnonzero(coefficients)
        evaluation_errors = np.abs(coefficients[indices]) @ batch.errors[indices]
        if len(indices) == 1:
            return _Combination(batch.values[indices[0]], evaluation_errors, inputs)
        # The point of each range that is nearest to 0 makes no value larger, unlike `origin`.
        columns = np.array([rows.values - np.clip(0, rows.summary.low, rows.summary.high) for rows in inputs.values()])
        sizes = np.abs(coefficients[indices]) @ np.abs(columns)
        errors = limit_error(INPUT_ROUNDING * sizes, inputs.values(), FLOAT_DEPENDENCE_ERROR)
        is_resolved = PREDICTION_ROUNDING * sizes <= errors + sum(rows.compute_rounding() for rows in inputs.values())
        errors = np.where(is_resolved, errors + evaluation_errors, -np.inf)
        return _Combination(coefficients[indices] @ columns, errors, inputs)

    def _test_within_levels(self, coefficients: Array) -> tuple[Array, Array]:
        """Return masks of the combinations that are constant within the levels of a category, and that nearly are."""
        spans = [slice(*self.offsets[index : index + 2]) for index in range(self.category_count)]
        # By level, the bounds that the rows' own rounding puts on the constant.
        lows, highs = (np.full((len(coefficients), self.offsets[-1]), limit) for limit in (-np.inf, np.inf))
        for batch in self.iter_batches():
            for vector, low, high in zip(coefficients, lows, highs, strict=True):
                values, errors, inputs = self._combine(batch, vector)
                tolerances = np.maximum(errors, 0) + sum(rows.compute_rounding() for rows in inputs.values())
                for span, codes in zip(spans, batch.codes, strict=False):
                    np.maximum.at(low[span], codes, values - tolerances / 2)
                    np.minimum.at(high[span], codes, values + tolerances / 2)
        gaps = np.array([(lows - highs)[:, span].max(axis=1) for span in spans]).T
        scales = np.minimum([summary.geometric_mean for summary in self._summaries.values()], self._ranges)
        is_nested = gaps <= MIN_COPY_SHARE * (np.abs(coefficients) @ scales)[:, None]

        tests: dict[tuple[int, int], NullTest] = {}  # by combination and category
        constants = (lows + highs) / 2
        for batch in self.iter_batches() if is_nested.any() else ():
            for index, category in np.argwhere(is_nested).tolist():
                values, errors, inputs = self._combine(batch, coefficients[index])
                test = compare_with_rounding(
                    values - constants[index, spans[category]][batch.codes[category]], errors, inputs
                )
                tests[index, category] = merge_summaries(tests.get((index, category), test), test)
        is_zero = np.zeros(len(coefficients), bool)
        is_zero[[index for (index, _category), test in tests.items() if test.is_null(self._summaries)]] = True
        return is_zero, is_nested.any(axis=1)

    def _test_projections(self, coefficients: Array, pruned: Array, projections: Array) -> Array:
        """A sum of effects can cancel, so its small values have the rounding of typical ones."""
        is_zero = np.ones(len(coefficients), bool)
        for batch in self.iter_batches():
            for index, (vector, table) in enumerate(zip(coefficients, projections, strict=True)):
                effects = np.array(
                    [table[start:][codes] for start, codes in zip(self.offsets, batch.codes, strict=False)]
                )
                inputs = self._list_inputs(batch, pruned[index]).values()
                roundings = sum(rows.compute_rounding(allow_cancellation=True) for rows in inputs)
                roundings += np.abs(vector) @ batch.errors
                errors = PREDICTION_ROUNDING * (np.abs(vector) @ np.abs(batch.centered) + np.abs(effects).sum(axis=0))
                errors += PREDICTION_ROUNDING * np.abs(vector) @ [one.is_integer for one in self._summaries.values()]
                limits = limit_error(errors, inputs, FLOAT_DEPENDENCE_ERROR) + MAX_PROJECTION_ERROR_RATIO * roundings
                residuals = np.abs(vector @ batch.centered - effects.sum(axis=0))
                is_zero[index] &= ((residuals <= roundings + errors) & (errors <= limits)).all()
        return is_zero
