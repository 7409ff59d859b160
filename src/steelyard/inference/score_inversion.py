"""Confidence limits of a quantile regression on tied outcomes, which have no density, by inverting the score test."""

import math
from functools import cached_property

import numpy as np

from steelyard.data.table import Array
from steelyard.design.subspaces import normalize_rows
from steelyard.inference.sandwich import CovarianceEstimate, CovarianceEstimator
from steelyard.inference.student import critical_value
from steelyard.problems.piecewise_linear import PiecewiseLinearTerms
from steelyard.solvers.simplex import run_simplex
from steelyard.tolerances import SCORE_TEST_PERTURBATION

MAX_PARAMETERS = 200  # with more, the refits take minutes
_MAX_INVERTED_PARAMETERS = 50  # each takes two refits; with more, the limits span the resampled points
_MAX_DIRECTION_COUNT = 20  # each takes two refits
_MAX_CLIPPED_FRACTION = 0.25  # of the records; with more, the data leaves that direction open
_MAX_DISCRETE_RECORDS = 2_000  # with more, an outcome's steps matter only if the fit lies on them
_MAX_SLOPE_FRACTION = 0.999  # at 1, the optimum is a ray
_SIGNIFICANT_DIGITS = 13
# A difference of two tied quantiles changes if either does, so it takes the critical value of two degrees of freedom.
_TWO_DOF_RATIO = 1.25


def has_ties(estimator: CovarianceEstimator) -> bool:
    """Return whether many more records lie on the fit than it interpolates, or a small sample has few values."""
    sample = estimator.sample
    record_count = sample.counts.sum()
    tied_count = sample.counts @ (np.abs(sample.residuals) <= estimator.zero_tolerance)
    if record_count <= _MAX_DISCRETE_RECORDS and 4 * len(np.unique(sample.outcomes)) < len(sample.outcomes):
        return True
    return bool(estimator.free_basis.shape[1] + np.sqrt(record_count) / 10 < tied_count < record_count)


class ScoreTest:
    """Refits at which the total score has a given value instead of 0 (Parzen, Wei and Ying, 1994).

    A score is given in standard deviations: in the coordinates of the columns of `covariance.factor`.
    """

    def __init__(self, estimator: CovarianceEstimator, covariance: CovarianceEstimate, level: float) -> None:
        self._estimator, self._covariance, self._level = estimator, covariance, level
        sample = estimator.sample
        design, weights = sample.design @ estimator.free_basis, sample.weights * sample.counts
        self._terms = PiecewiseLinearTerms(
            design, sample.residuals, sample.low_slopes * weights, sample.high_slopes * weights
        )
        self._design, self._jumps = design, self._terms.upper_slope - self._terms.lower_slope
        self._factor = covariance.factor * np.sqrt(estimator.problem.row_count / len(design))  # for the sample's size
        self._critical_ratio = _TWO_DOF_RATIO if design.shape[1] > 1 else 1.0
        noise = np.random.default_rng(0).uniform(-1, 1, len(design))
        self._perturbations = noise * (SCORE_TEST_PERTURBATION * np.abs(sample.residuals).mean())

    def compute_param_limits(self) -> list[list[float]]:
        """Return each parameter's limits. For a constant, these are the order statistics of the sign test."""
        free_to_model, compute_dof = self._estimator.free_to_model, self._covariance.compute_dof
        assert compute_dof is not None
        if len(free_to_model) > _MAX_INVERTED_PARAMETERS:
            values = self.resampled_points
        else:
            radii = [self._critical_ratio * critical_value(self._level, dof) for dof in compute_dof()[0].tolist()]
            points = self._refit(normalize_rows(free_to_model @ self._factor)[0] * np.c_[radii], clips_slopes=False)
            values = points.reshape(len(radii), 2, -1).diagonal(axis1=0, axis2=2)
        values = np.vstack([values, self._estimates])
        return np.column_stack([values.min(axis=0), values.max(axis=0)]).tolist()  # type: ignore[no-any-return]

    @cached_property
    def resampled_points(self) -> Array:
        """Refits in seeded directions, whose range for the median record's prediction reaches the critical value.

        Each direction is a random sum of the records' scores, so it depends on no column's unit or origin.
        """
        rows = normalize_rows(self._design @ self._factor)[0]
        direction_count = min(rows.shape[1] ** 3, _MAX_DIRECTION_COUNT)
        directions = normalize_rows(np.random.default_rng(1).normal(size=(direction_count, len(rows))) @ rows)[0]
        median_projection = np.median(np.abs(rows[rows.any(axis=1)] @ directions.T).max(axis=1))
        radius = self._critical_ratio * critical_value(self._level, self._covariance.dof) / median_projection
        return self._refit(directions * radius, clips_slopes=True)

    @cached_property
    def _estimates(self) -> Array:
        return self._estimator.problem.coordinates.round_to_model(self._estimator.point)

    def _refit(self, scores: Array, clips_slopes: bool) -> Array:
        """Return the parameters at minus and plus each row of `scores`. They are infinite where there is no optimum."""
        free_to_model, steps = self._estimator.free_to_model, []
        for score in scores:
            slopes = self._jumps * (self._design @ (self._factor @ score))
            for sign in (-1, 1):
                step = self._solve_step(-sign * slopes, clips_slopes)
                steps.append(np.full(len(free_to_model), sign * np.inf) if step is None else free_to_model @ step)
        # Rounding makes a limit equal to the outcomes' value that it stands for.
        sizes = (
            np.abs(self._estimates)
            + np.abs(free_to_model).sum(axis=1) * np.linalg.norm(self._estimator.theta)
            + np.nan_to_num(np.abs(steps), posinf=0).max(axis=0)
        )
        digits = [_SIGNIFICANT_DIGITS - math.ceil(math.log10(size or 1)) for size in sizes.tolist()]
        points = (self._estimates + steps).tolist()
        return np.array([[value + 0.0 for value in map(round, point, digits, strict=True)] for point in points])

    def _solve_step(self, slopes: Array, clips_slopes: bool) -> Array | None:
        """Return the step to the optimum of the loss plus Σ slope·prediction, or None if that is unbounded.

        It is bounded if each record's slope is within its loss's. `clips_slopes` enforces that for a minority of the
        records, so that one small category does not open every interval.
        """
        terms, start = self._terms, np.zeros(self._design.shape[1])
        if (solution := run_simplex(terms, slopes @ self._design, start, self._perturbations)) is not None:
            return solution.point
        clipped = slopes.clip(terms.lower_slope * _MAX_SLOPE_FRACTION, terms.upper_slope * _MAX_SLOPE_FRACTION)
        if not clips_slopes or np.mean(clipped != slopes) > _MAX_CLIPPED_FRACTION:
            return None
        return self._solve_step(clipped, clips_slopes=False)
