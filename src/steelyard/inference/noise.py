"""Test whether the noise has a constant scale, and model its scale where it has not. Both use a sample of residuals."""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.design.sampling import draw_stratified_indices
from steelyard.expressions.evaluate import broadcast_to_rows
from steelyard.inference.scores import split_weights
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import FLAT_CURVATURE

MAX_NOISE_COLUMNS = 200  # with more, the scale is regressed on the fitted values instead of the columns
_MIN_RELATIVE_SCALE = 0.02
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _MAX_SAMPLE_CELLS = 2_000, 50_000, 2_000_000
_MIN_RESIDUAL_DOF = 10
# The test's level is 8/n within these limits. A pretest needs a high level where it has little power (Bancroft, 1944).
_TEST_LEVEL_RECORDS, _MIN_TEST_LEVEL, _MAX_TEST_LEVEL = 8, 0.01, 0.4
CURVE_TEST_LEVEL = 0.01  # the fixed level for a curve
_WINSORIZING_LIMIT = 4  # in mean absolute deviations
_ITERATION_COUNT = 3


class ResidualSample(NamedTuple):
    """Rows of the data: all of them, or a stratified sample if there are many."""

    design: Array  # in θ
    residuals: Array
    outcomes: Array
    weights: Array  # of one record
    counts: Array  # the number of records in each row
    low_slopes: Array  # of a piecewise-linear loss
    high_slopes: Array

    @property
    def distances(self) -> Array:
        """The norm of each row in θ: the square root of its leverage at weight 1."""
        return np.asarray(np.sqrt(np.vecdot(self.design, self.design)))

    def standardise(self, noise: NoiseScale | None) -> Array:
        if noise is None:
            return self.residuals
        return np.asarray(self.residuals / noise.evaluate(self.design @ noise.slopes, self.distances, self.weights))


class NoiseScale(NamedTuple):
    """The noise's scale relative to its mean: linear in the columns and in the distance from their centre."""

    constant: float
    distance_slope: float
    slopes: Array
    is_conclusive: bool = True  # whether a constant scale is rejected at `_MIN_TEST_LEVEL`

    def evaluate(self, trend: Array, distances: Array, weights: Array) -> Array:
        """Return each row's scale, given design·`slopes`. It is at least its standard error, about √leverage."""
        minimum = (distances * np.sqrt(weights)).clip(_MIN_RELATIVE_SCALE, 1)
        return np.asarray(np.maximum(self.constant + self.distance_slope * distances + trend, minimum))


def sample_residuals(
    problem: LinearProblem, compute_residuals: Callable[[DesignBlock], Array], has_frequency_weights: bool
) -> ResidualSample:
    sample_size = min(max(_MAX_SAMPLE_CELLS // problem.size, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    fraction = sample_size / problem.row_count

    def sample_block(rows: DesignBlock) -> list[ResidualSample]:
        indices = draw_stratified_indices(len(rows), fraction, int(rows.block.rows[0])) if fraction < 1 else slice(None)
        columns = compute_residuals(rows), rows.actual, *split_weights(rows, has_frequency_weights), *rows.loss_slopes
        sampled_columns = (broadcast_to_rows(column, len(rows))[indices] for column in columns)
        return [ResidualSample(rows.design.to_dense(indices), *sampled_columns)]

    return ResidualSample(*map(np.concatenate, zip(*problem.map_reduce(sample_block, materializes=False), strict=True)))


def fit_noise_scale(sample: ResidualSample, theta: Array, test_level: float | None = None) -> NoiseScale | None:
    """Regress the absolute residuals on the columns (Glejser, 1969). Return None if a constant scale is not rejected.

    The residuals are centred by a regression of their own, since a quantile's are not centred, and are winsorized.
    """
    counts, residuals, distances = sample.counts, sample.residuals, sample.distances
    directions = np.eye(len(theta))
    if len(theta) > MAX_NOISE_COLUMNS:  # as in Cook and Weisberg (1983)
        directions = theta[:, None] / (np.hypot.reduce(theta) or 1)
    record_count = counts.sum()
    if record_count - directions.shape[1] < _MIN_RESIDUAL_DOF:
        return None
    mean_distance = counts @ distances / record_count
    columns = np.column_stack([np.full(len(counts), mean_distance), distances, sample.design @ directions])
    location_columns = np.delete(columns, 1, axis=1)
    leverage_corrections = np.sqrt(1 - (sample.weights * distances**2).clip(max=0.5))
    residuals = residuals - compute_median(residuals, counts)
    deviations = np.abs(residuals)
    unit = compute_median(deviations, counts) / 0.845 or counts @ deviations / record_count  # 0.845 for normal noise
    if not unit > 0:
        return None
    residuals, scales = residuals / unit, np.ones(len(counts))
    for iteration in range(_ITERATION_COUNT):
        weights, limits = counts / scales**2, _WINSORIZING_LIMIT * scales
        residuals -= location_columns @ _regress(location_columns, residuals.clip(-limits, limits), weights)[0]
        deviations = np.minimum(np.abs(residuals) / leverage_corrections, limits)
        coefficients, rank = _regress(columns, deviations, weights)
        mean_scale = counts @ deviations / record_count
        if iteration == 0:  # the score test n·R² (Koenker, 1981)
            explained = counts @ (columns @ coefficients - mean_scale) ** 2
            total = counts @ (deviations - mean_scale) ** 2
            level = test_level or min(max(_TEST_LEVEL_RECORDS / record_count, _MIN_TEST_LEVEL), _MAX_TEST_LEVEL)
            if rank < 2 or not record_count * explained > total * get_chi_square_quantile(1 - level, rank - 1):
                return None
            is_conclusive = record_count * explained > total * get_chi_square_quantile(1 - _MIN_TEST_LEVEL, rank - 1)
        coefficients, residuals = coefficients / mean_scale, residuals / mean_scale
        constant, slopes = float(coefficients[0] * mean_distance), directions @ coefficients[2:]
        noise = NoiseScale(constant, float(coefficients[1]), slopes, bool(is_conclusive))
        scales = noise.evaluate(sample.design @ slopes, distances, sample.weights)
    return noise


def compute_median(values: Array, counts: Array) -> float:
    order = values.argsort()
    cumulative_counts = counts[order].cumsum()
    return float(values[order[cumulative_counts.searchsorted(cumulative_counts[-1] / 2)]])


def get_chi_square_quantile(probability: float, dof: float) -> float:
    """The approximation of Wilson and Hilferty (1931), which avoids importing SciPy."""
    variance = 2 / (9 * dof)
    return float(dof * (1 - variance + NormalDist().inv_cdf(probability) * variance**0.5) ** 3)


def _regress(columns: Array, values: Array, weights: Array) -> tuple[Array, int]:
    """Return the weighted least-squares coefficients of smallest norm, and the rank of `columns`."""
    weighted = columns.T * weights
    coefficients, _residuals, rank, _values = np.linalg.lstsq(weighted @ columns, weighted @ values, FLAT_CURVATURE)
    return coefficients, int(rank)
