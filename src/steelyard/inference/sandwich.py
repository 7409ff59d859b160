"""The covariance of an M-estimator: the inverse information, or the sandwich (Huber 1967; White 1980)."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.execution.blas import single_threaded_blas
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.dependence import Dependence
from steelyard.inference.noise import ResidualSample, compute_median, get_chi_square_quantile, sample_residuals
from steelyard.inference.scores import Derivatives, ScoreEvaluator, compute_record_meat, split_weights
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import compute_block_hessian, reshape_by_output
from steelyard.results.fit import CovarianceMethod
from steelyard.tolerances import (
    FLAT_CURVATURE,
    PREDICTION_ROUNDING,
    UNIT_LEVERAGE_EIGENVALUE,
    UNIT_LEVERAGE_TOLERANCE,
    ZERO_RESIDUAL_TOLERANCE,
)
lazy from steelyard.design.row_products import multiply_design
lazy from steelyard.design.subspaces import normalize_rows
lazy from steelyard.inference.cluster_covariance import compute_dependent_meat
lazy from steelyard.inference.density import estimate_density
lazy from steelyard.inference.score_covariance import factorize_covariance

# The probabilities between which a likelihood's dispersion of 1 is accepted. Too little dispersion only costs width.
_DISPERSION_PROBABILITIES = (0.001, 0.95)
_MAX_LEVERAGE_OPERATIONS = 2e10  # rows × columns²; with more, `bound_by_sandwich` uses the mean leverage


class CovarianceEstimate(NamedTuple):
    """A covariance in the coordinates of the free directions."""

    method: CovarianceMethod
    factor: Array | float  # F, where the covariance is F·Fᵀ. A number stands for a multiple of the identity.
    dof: float | None
    # Returns the dof of each parameter and of each column of F. It may read the data again.
    compute_dof: Callable[[], list[Array]] | None = None
    inestimable_directions: Array | None = None  # those that a single record or cluster determines


class CovarianceEstimator(FrozenDataclass):
    """Estimates the covariance of an optimum. Each method returns the reason instead if there is no estimate."""

    problem: LinearProblem
    point: Array
    free_basis: Array  # the free directions in θ
    free_to_model: Array
    has_frequency_weights: bool
    dependence: Dependence
    is_invalid: Array  # a mask of the parameters that are fixed or not identified
    absorbed_count: int = 0  # parameters that were projected out of the design

    @cached_property
    def theta(self) -> Array:
        return reshape_by_output(self.problem, self.problem.params_to_theta(self.point))

    @cached_property
    def zero_tolerance(self) -> float:
        """The largest residual that counts as zero."""
        problem, sample = self.problem, self.sample
        size = np.linalg.norm(self.theta) / np.sqrt(problem.total_weight) + compute_median(
            np.abs(sample.residuals), sample.counts
        )
        return float(ZERO_RESIDUAL_TOLERANCE * size + PREDICTION_ROUNDING * abs(problem.scaling.level))

    @cached_property
    def sample(self) -> ResidualSample:
        """A sample of the residuals. Those of a deviance are Pearson's, for a record of weight 1."""
        loss, theta, has_frequency_weights = self.problem.loss, self.theta, self.has_frequency_weights

        def compute_residuals(rows: DesignBlock) -> Array:
            eta = rows.compute_eta(theta)
            if not isinstance(loss, SmoothLoss) or loss.expected_curvature is None:
                return np.asarray(rows.actual - eta)
            scales = np.sqrt(split_weights(rows, has_frequency_weights)[0]) / loss.expected_curvature
            return np.asarray(-loss.evaluate_derivatives(rows.actual, eta)[1] * scales)

        return sample_residuals(self.problem, compute_residuals, has_frequency_weights)

    def estimate_classical(self, residual_dof: float, *, tests_dispersion: bool) -> CovarianceEstimate | str:
        """Return the inverse information of a deviance, and otherwise the sandwich."""
        loss = self.problem.loss
        if not isinstance(loss, SmoothLoss) or (loss.expected_curvature is None and loss.loss_per_nat is None):
            return self.estimate_sandwich()
        derivatives = _build_smooth_derivatives(loss, self.theta)
        if loss.expected_curvature is not None:
            squares = self.problem.map_reduce(lambda rows: rows.sum_weighted(derivatives(rows)[0] ** 2))
            dispersion = squares / residual_dof / loss.expected_curvature**2
            # The gamma distribution's excess kurtosis of 6·dispersion makes the estimate of the dispersion noisier.
            mean_weight = 1 if self.has_frequency_weights else self.problem.total_weight / self.problem.row_count
            dof = max(1, residual_dof / (1 + 3 * dispersion / mean_weight))
            dof_arrays = [np.full(count, dof) for count in self.free_to_model.shape]
            return CovarianceEstimate("classical", float(np.sqrt(dispersion)), residual_dof, lambda: dof_arrays)
        if tests_dispersion and (estimate := self._estimate_if_dispersed(loss)) is not None:
            return estimate
        bread_factor = self._compute_bread_factor(derivatives)
        if isinstance(bread_factor, str):
            return bread_factor
        return CovarianceEstimate("classical", bread_factor * np.sqrt(loss.loss_per_nat or 0), None)

    def estimate_sandwich(self) -> CovarianceEstimate | str:
        loss = self.problem.loss
        if isinstance(loss, SmoothLoss) and loss.transition_width is None:
            return self.apply_sandwich(_build_smooth_derivatives(loss, self.theta))
        sample, theta, has_frequency_weights = self.sample, self.theta, self.has_frequency_weights
        if isinstance(loss, SmoothLoss):  # a robust loss, which is like the absolute loss where the noise is large
            width = loss.transition_width or 0
            low_slope, high_slope = loss.evaluate_derivatives(np.zeros(2), np.array([-100, 100]) * width)[1]
            sample = sample._replace(low_slopes=np.full(len(sample.counts), low_slope), high_slopes=high_slope)
            get_derivatives, level = _build_smooth_derivatives(loss, theta), 0.5
        else:
            get_derivatives = self.build_kink_derivatives()
            level = float(sample.high_slopes[0] / (sample.high_slopes[0] - sample.low_slopes[0]))
        density = estimate_density(sample, theta, level, self.free_basis.shape[1], self.zero_tolerance)
        slope_jump = None
        if isinstance(loss, SmoothLoss):
            if density is None or density.window[1] - density.window[0] < 2 * width:
                return self.apply_sandwich(get_derivatives)
            slope_jump = high_slope - low_slope
        if density is None:
            return _("So many records lie on the fit that its standard errors cannot be estimated.")

        def evaluate_derivatives(rows: DesignBlock) -> tuple[Array, Array]:
            slope, jump = get_derivatives(rows)
            densities = density.evaluate(rows, rows.actual - rows.compute_eta(theta), has_frequency_weights)
            return slope, densities * (slope_jump or jump)

        return self.apply_sandwich(evaluate_derivatives, density.dof)

    def build_kink_derivatives(self) -> Derivatives:
        """Return the slope of a piecewise-linear loss, and its jump. Records on the fit make the slopes sum to 0."""
        sample, theta, tolerance = self.sample, self.theta, self.zero_tolerance
        weights, jumps = sample.weights * sample.counts, sample.high_slopes - sample.low_slopes
        imbalance = weights @ (sample.low_slopes + jumps * (sample.residuals > tolerance))
        tied_jump = weights @ (jumps * (np.abs(sample.residuals) <= tolerance))
        tied_fraction = min(max(-imbalance / tied_jump, 0), 1) if tied_jump else 0.5

        def evaluate_derivatives(rows: DesignBlock) -> tuple[Array, Array]:
            (low_slope, high_slope), residuals = rows.loss_slopes, rows.actual - rows.compute_eta(theta)
            jump = (high_slope - low_slope) * np.ones(len(rows))
            return -low_slope - jump * np.where(np.abs(residuals) <= tolerance, tied_fraction, residuals > 0), jump

        return evaluate_derivatives

    def apply_sandwich(self, derivatives: Derivatives, bread_dof: float = np.inf) -> CovarianceEstimate | str:
        bread_factor = self._compute_bread_factor(derivatives)
        if isinstance(bread_factor, str):
            return bread_factor
        free_count, contrasts = len(bread_factor), normalize_rows(self.free_to_model @ bread_factor)[0]
        basis = (self.free_basis @ bread_factor).reshape(self.problem.output_count, -1, free_count)
        scores = ScoreEvaluator(derivatives, basis)
        method: CovarianceMethod = "robust"
        if self.dependence.is_independent:
            meat = compute_record_meat(self.problem, scores, self.has_frequency_weights)
        else:
            cluster, time = self.dependence.cluster, self.dependence.time
            method = "clustered" if time is None else "hac" if cluster is None else "two_way"
            result = compute_dependent_meat(self.problem, scores, self.dependence)
            if isinstance(result, str):
                return result
            meat = result
        # Scores say nothing of the directions of leverage 1. Predictions get the mean variance of the others there.
        inestimable = factorize_covariance(meat.unit_leverage_hessian, UNIT_LEVERAGE_EIGENVALUE)
        estimable_count = max(1, free_count - np.count_nonzero(inestimable.any(axis=0)))
        matrix = meat.matrix + meat.unit_leverage_hessian * (meat.matrix.trace() / estimable_count)
        # Unlike the parameters, the principal axes depend on no column's origin. Predictions take their dof from them.
        variances, axes = np.linalg.eigh(matrix)

        @cache
        def compute_dof() -> list[Array]:
            with single_threaded_blas(self.problem.row_count):
                meat_dof = meat.compute_dof(np.vstack([contrasts, axes.T]))
            return np.split(np.maximum(1, 1 / (1 / meat_dof + 1 / bread_dof)), [len(contrasts)])

        factor = bread_factor @ axes * np.sqrt(variances.clip(0))
        return CovarianceEstimate(method, factor, meat.dof, compute_dof, bread_factor @ inestimable)

    def bound_by_sandwich(self, classical: CovarianceEstimate) -> CovarianceEstimate:
        """Return the larger of HC3 and `classical` along each principal axis (Angrist and Pischke, 2009).

        The loss has a constant expected curvature. The cost is that of a Gram matrix, which keeps a design sparse.
        """
        problem, loss = self.problem, self.problem.loss
        assert isinstance(loss, SmoothLoss)
        derivatives = _build_smooth_derivatives(loss, self.theta)
        identity = np.eye(problem.size)
        computes_leverages = problem.row_count * problem.size**2 <= _MAX_LEVERAGE_OPERATIONS
        record_count = problem.count_records(self.has_frequency_weights)

        def sum_products(rows: DesignBlock) -> Array:
            (slope, curvature), (weights, counts) = derivatives(rows), split_weights(rows, self.has_frequency_weights)
            complement = 1 - self.free_basis.shape[1] / record_count
            if computes_leverages:
                complement = 1 - weights * multiply_design(rows.design, identity).compute_squared_norms()
            scores = np.where(complement > UNIT_LEVERAGE_TOLERANCE, weights * slope / curvature / complement, 0)
            return rows.design.gram(counts * scores**2)

        meat = problem.map_reduce(sum_products, materializes=computes_leverages)
        variances, axes = np.linalg.eigh(self.free_basis.T @ meat @ self.free_basis)
        return classical._replace(method="robust", factor=axes * np.sqrt(np.maximum(variances, classical.factor**2)))

    def _compute_bread_factor(self, derivatives: Derivatives) -> Array | str:
        """Return a factor of the inverse Hessian."""
        hessian = self.problem.map_reduce(
            lambda rows: compute_block_hessian(rows, derivatives(rows)[1]),
            materializes=not isinstance(self.problem.loss, SmoothLoss)
            or self.problem.loss.transition_width is not None,
        )
        eigenvalues, eigenvectors = np.linalg.eigh(self.free_basis.T @ hessian @ self.free_basis)
        if not eigenvalues[0] > FLAT_CURVATURE * eigenvalues[-1]:
            return _("Too few records lie near the fit to estimate its standard errors.")
        return np.asarray(eigenvectors / np.sqrt(eigenvalues))

    def _estimate_if_dispersed(self, loss: SmoothLoss) -> CovarianceEstimate | str | None:
        """Return the sandwich if Pearson's statistic rejects the variance of a count or a share, and otherwise None.

        Farrington's (1996) correction keeps the test valid for small counts.
        """
        if self.problem.output_count > 1:
            return None
        theta, loss_per_nat, is_logit = self.theta, loss.loss_per_nat, loss.link == "logit"
        # Under frequency weights a share stands for its trials, but only whole rows show their dispersion.
        counts_records = self.has_frequency_weights and not is_logit

        def summarise_block(rows: DesignBlock) -> tuple[float, float, bool]:
            eta, (weights, counts) = rows.compute_eta(theta), split_weights(rows, counts_records)
            _losses, slope, curvature = loss.evaluate_derivatives(rows.actual, eta)
            variance_slope = -np.tanh(eta / 2) if is_logit else 1.0
            terms = np.nan_to_num(slope / curvature * (weights * slope / loss_per_nat + variance_slope))
            return counts @ terms, counts.sum(), not is_logit or bool((rows.actual % 1).any())

        statistic, record_count, can_be_dispersed = self.problem.map_reduce(summarise_block, materializes=False)
        dof = record_count - self.free_basis.shape[1] - self.absorbed_count
        if not can_be_dispersed or dof < 1:
            return None
        low, high = (get_chi_square_quantile(probability, dof) for probability in _DISPERSION_PROBABILITIES)
        if (low if dof >= 10 else -np.inf) <= statistic <= high:
            return None
        return replace(self, has_frequency_weights=counts_records).estimate_sandwich()


def _build_smooth_derivatives(loss: SmoothLoss, theta: Array) -> Derivatives:
    """Use the expected curvature where the loss declares it, and otherwise the observed one."""

    def evaluate_derivatives(rows: DesignBlock) -> tuple[Array, Array]:
        _loss, slope, curvature = loss.evaluate_derivatives(rows.actual, rows.compute_eta(theta))
        return slope, curvature if loss.expected_curvature is None else np.full(len(rows), loss.expected_curvature)

    return evaluate_derivatives
