"""The rounding of input data, and the rule by which it makes a combination of columns zero.

The rule holds row by row, relative to that row's own values, so no large value elsewhere can hide a difference. Only
a value that is evidently a difference of larger ones has more rounding than its own.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.execution.reduction import merge_summaries
from steelyard.frozen import FrozenDataclass
from steelyard.tolerances import (
    CONSTANT_RANGE,
    INPUT_ROUNDING,
    MAX_CANCELLATION_RESIDUE,
    MAX_INPUT_ROUNDING_OF_RANGE,
    MAX_MEAN_CANCELLATION,
    MAX_RESIDUE_BITS,
    MIN_COPY_SHARE,
    MIN_OPERAND_SHARE,
)


def _has_residue_form(values: Array) -> Array:
    """Return a mask of the `values` that are tiny, have few significant bits, and are not 0."""
    mask = (np.abs(values) < MAX_CANCELLATION_RESIDUE) & (values != 0)
    mask[mask] = np.ldexp(np.frexp(values[mask])[0], MAX_RESIDUE_BITS) % 1 == 0
    return np.asarray(mask)


class InputSummary(FrozenDataclass):
    low: float
    high: float
    is_integer: bool
    min_magnitude: float  # of the values that are not 0
    # These three are over the absolute values, without zeros and possible cancellation residues.
    log_sum: float
    reciprocal_sum: float
    count: int

    @classmethod
    @np.errstate(over="ignore")
    def summarise(cls, values: Array) -> InputSummary:
        magnitudes = np.abs(values[values != 0])
        is_integer = bool((np.rint(values) == values).all() and magnitudes.max(initial=0) <= 2**53)
        if (least := float(magnitudes.min(initial=np.inf))) < MAX_CANCELLATION_RESIDUE:
            magnitudes = magnitudes[~_has_residue_form(magnitudes)]
        sums = float(np.log(magnitudes).sum()), float((1 / magnitudes).sum())
        return cls(float(values.min()), float(values.max()), is_integer, least, *sums, len(magnitudes))

    def __add__(self, other: InputSummary) -> InputSummary:
        return InputSummary(
            min(self.low, other.low),
            max(self.high, other.high),
            self.is_integer and other.is_integer,
            min(self.min_magnitude, other.min_magnitude),
            self.log_sum + other.log_sum,
            self.reciprocal_sum + other.reciprocal_sum,
            self.count + other.count,
        )

    @property
    def geometric_mean(self) -> float:
        return float(np.exp(self.log_sum / self.count)) if self.count else 0.0

    @property
    def max_magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def extreme_values(self) -> tuple[float, float]:
        """The largest and the smallest magnitude that is not 0, with the sign of the largest."""
        sign = 1.0 if self.high >= -self.low else -1.0
        return sign * self.max_magnitude, sign * min(self.min_magnitude, self.max_magnitude)

    @property
    def _residue_unit(self) -> float:
        return float(np.spacing(MIN_OPERAND_SHARE * self.geometric_mean))

    def has_one_scale(self, max_mean_cancellation: float) -> bool:
        """Whether small values are no more frequent, and no smaller, than differences of typical ones would be."""
        is_rare = self.geometric_mean * self.reciprocal_sum <= max_mean_cancellation * self.count
        return is_rare and self.min_magnitude >= self._residue_unit

    @property
    def may_be_centered(self) -> bool:
        """Whether it has one scale, and a range that reaches 0."""
        reaches_zero = max(self.low, -self.high) <= INPUT_ROUNDING * self.geometric_mean
        return reaches_zero and self.has_one_scale(MAX_MEAN_CANCELLATION)

    def compute_magnitudes(self, values: Array) -> Array:
        """Return the magnitudes of the operands, if the values near 0 are differences of typical ones."""
        return np.asarray(np.maximum(np.abs(values), self.geometric_mean))

    def is_cancellation_residue(self, values: Array) -> Array:
        """Return a mask of the `values` that are a few units in a typical one's last place, like 0.1 + 0.2 − 0.3."""
        mask = np.abs(values) <= INPUT_ROUNDING * self.geometric_mean
        candidates = values[mask]
        mask[mask] = _has_residue_form(candidates) & (candidates % self._residue_unit == 0)
        return np.asarray(mask)

    def compute_rounding(self, values: Array, *, allow_cancellation: Array | bool = False) -> Array:
        """A cancellation residue has the rounding of the geometric mean, as with `allow_cancellation` all have."""
        if self.is_integer:
            return np.zeros(len(values))
        is_difference = allow_cancellation | self.is_cancellation_residue(values)
        roundings = INPUT_ROUNDING * np.where(is_difference, self.compute_magnitudes(values), np.abs(values))
        if (value_range := self.high - self.low) <= CONSTANT_RANGE * abs(self.high):
            return roundings
        return np.asarray(np.minimum(roundings, MAX_INPUT_ROUNDING_OF_RANGE * value_range))

    def compute_resolution(self, values: Array) -> Array | float:
        """Return the least change of each value that is data. For 0, it is that of the smallest other value."""
        if self.is_integer:
            return 1.0
        return np.asarray(INPUT_ROUNDING * np.maximum(np.abs(values), min(self.min_magnitude, self.max_magnitude)))


class InputRows(NamedTuple):
    """One input of a combination, on some rows."""

    summary: InputSummary
    values: Array
    sensitivity: Array | float  # the absolute derivative of the combination
    extreme_contribution: Array | float = 0.0  # of a nonlinear term, where the inputs are largest or smallest

    @property
    def max_contribution(self) -> Array:
        extremes = np.where(self.sensitivity > 0, self.extreme_contribution, 0.0)
        return np.broadcast_to(np.maximum(self.sensitivity * self.summary.max_magnitude, extremes), len(self.values))

    def compute_rounding(self, allow_cancellation: Array | bool = False) -> Array:
        return self.sensitivity * self.summary.compute_rounding(self.values, allow_cancellation=allow_cancellation)


def find_contributing_inputs(sizes: Array) -> Array:
    """Return a mask of the `sizes` that are not noise. Each row has the contributions of one input."""
    return np.asarray(sizes > MIN_COPY_SHARE * sizes.sum(axis=0))


def limit_error(errors: Array, inputs: Collection[InputRows], share: float) -> Array:
    """Lower the `errors` that a computation may make to `share` of each input's resolution, so that they hide no data.

    An input whose whole contribution is below the result is part of the error, and does not limit it.
    """
    limits = [
        (rows.max_contribution, share * rows.sensitivity * rows.summary.compute_resolution(rows.values))
        for rows in inputs
    ]
    while True:
        previous = errors
        for contribution, limit in limits:
            errors = np.where((contribution > errors) & (limit < errors), limit, errors)
        if not (errors < previous).any():
            return errors


class _ValueRange(FrozenDataclass):
    low: float
    high: float

    def __add__(self, other: _ValueRange) -> _ValueRange:
        return _ValueRange(min(self.low, other.low), max(self.high, other.high))

    def is_narrow_cluster(self, summary: InputSummary) -> bool:
        """Whether the values vary beyond their own rounding, yet little beside that of a typical one."""
        max_range = INPUT_ROUNDING * summary.geometric_mean / MAX_INPUT_ROUNDING_OF_RANGE
        return INPUT_ROUNDING * max(-self.low, self.high) < self.high - self.low < max_range


class NullTest(FrozenDataclass):
    """The result of `compare_with_rounding` on some rows."""

    passes: bool
    cancelled_values: Mapping[str, _ValueRange]  # by input, on the rows that pass only through cancellation

    def __add__(self, other: NullTest) -> NullTest:
        return NullTest(self.passes and other.passes, merge_summaries(self.cancelled_values, other.cancelled_values))

    def is_null(self, summaries: Mapping[str, InputSummary]) -> bool:
        pairs = self.cancelled_values.items()
        return self.passes and not any(values.is_narrow_cluster(summaries[name]) for name, values in pairs)


def compare_with_rounding(values: Array, errors: Array, inputs: Mapping[str, InputRows]) -> NullTest:
    """Test whether the `values` of a combination are within `errors` plus the rounding of its `inputs`.

    Cancellation explains a difference between centred copies, but not the variation of one input within a category.
    """
    excess = np.abs(values) - errors
    is_outside = ~(excess <= sum(rows.compute_rounding() for rows in inputs.values()))
    if not (is_outside.any() and inputs):
        return NullTest(not is_outside.any(), {})
    is_contributing = find_contributing_inputs(np.array([rows.max_contribution for rows in inputs.values()]))
    is_centered = np.array([rows.summary.may_be_centered for rows in inputs.values()])
    has_copies = (is_contributing.sum(axis=0) > 1) & ~is_contributing[~is_centered].any(axis=0)
    tolerances = sum(
        rows.compute_rounding(has_copies & is_centered[index]) for index, rows in enumerate(inputs.values())
    )
    cancelled = {
        name: _ValueRange(float(small.min()), float(small.max()))
        for (name, rows), is_used in zip(inputs.items(), is_contributing, strict=True)
        if len(small := rows.values[is_outside & is_used])
    }
    return NullTest(bool((excess <= tolerances).all()), cancelled)
