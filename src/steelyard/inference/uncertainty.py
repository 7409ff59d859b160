"""Choose the kind of standard error that an objective allows, and compute a factor of the covariance."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from itertools import compress

import numpy as np

from steelyard.data.table import Array
from steelyard.design.coordinates import Coordinates, to_exact
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.execution.blas import single_threaded_blas
from steelyard.i18n import _
from steelyard.inference.dependence import resolve_dependence
from steelyard.inference.noise import MAX_NOISE_COLUMNS, fit_noise_scale
from steelyard.inference.sandwich import CovarianceEstimate, CovarianceEstimator
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import SmoothLoss
from steelyard.objective.objective import specifies_variance
from steelyard.problems.linear_problem import LinearProblem
from steelyard.results.fit import Uncertainty
from steelyard.results.record import dependent_field, lazy_field
from steelyard.tolerances import PREDICTION_ROUNDING
lazy from steelyard.design.subspaces import compute_null_space, map_directions, split_identifiable
lazy from steelyard.inference.score_inversion import MAX_PARAMETERS, ScoreTest, has_ties


def estimate_uncertainty(
    specification: FitSpecification,
    problem: LinearProblem,
    point: Array,
    total: float | None = None,
    *,
    is_linear: bool = False,
    absorbed_count: int = 0,  # parameters that were projected out of the design
    choose_test_level: Callable[[], float | None] = lambda: None,
) -> Uncertainty:
    """Return the uncertainty of the optimum `point`, or a note on why it has none. Passing `total` saves a pass.

    If the model itself `is_linear`, its intervals are adjusted on first access, where the residuals require it.
    `choose_test_level` may then replace the default level of the test for unequal variances.
    """
    objective, loss = specification.bound_objective.objective, problem.loss
    if objective.aggregator.epigraph:
        return _build_unavailable(_("A few extreme records decide the largest loss, so it has no standard errors."))
    if problem.float_constraints.count and _has_active_inequality(problem, point):
        return _build_unavailable(
            _("A bound is reached, so standard errors would mislead. To hold a parameter there, use ==.")
        )

    free_basis, free_to_model, is_invalid = _find_free_directions(problem, point)
    has_frequency_weights = objective.weight_kind == "frequency"
    residual_dof = problem.count_records(has_frequency_weights) - free_to_model.shape[1] - absorbed_count
    residual_sd = specification.sigma_scale
    has_known_dispersion = residual_sd is not None or (isinstance(loss, SmoothLoss) and loss.loss_per_nat is not None)
    weights_give_variance = specifies_variance(objective.weights, objective.weight_kind) and not objective.is_scaled
    is_classical = weights_give_variance and specification.stderr != "robust" and specification.is_independent
    if residual_dof <= 0 and not (has_known_dispersion and is_classical):
        return _build_unavailable(
            _("There are no residual degrees of freedom, so the error variance cannot be estimated.")
        )
    if loss.is_least_squares and weights_give_variance and not has_known_dispersion:
        residual_squares = _sum_squared_residuals(problem, point) if total is None else total
        residual_sd = math.sqrt(residual_squares / residual_dof)

    dependence = resolve_dependence(
        specification.bound_objective.table, specification.cluster, specification.time, False
    )
    estimator = CovarianceEstimator(
        problem, point, free_basis, free_to_model, has_frequency_weights, dependence, is_invalid, absorbed_count
    )
    is_default = specification.stderr is None
    covariance: CovarianceEstimate | str
    if is_classical and residual_sd is not None:  # the design is whitened, so the covariance is σ²·I
        covariance = CovarianceEstimate("classical", residual_sd, None if has_known_dispersion else residual_dof)
    elif not free_to_model.shape[1]:
        return _build_unavailable(_("No parameter is left free to vary, so there are no standard errors."))
    else:
        with single_threaded_blas(problem.row_count):
            if is_classical:
                covariance = estimator.estimate_classical(residual_dof, tests_dispersion=is_default)
            else:
                covariance = estimator.estimate_sandwich()
    names = specification.model.params
    uncertainty = _build_uncertainty(estimator, covariance, names, residual_sd)

    has_estimated_dispersion = uncertainty.method == "classical" and not has_known_dispersion
    if not (is_linear and free_to_model.shape[1]):
        return uncertainty
    if has_estimated_dispersion and is_default:
        assert not isinstance(covariance, str)
        adjust = partial(_adjust_for_noise, estimator, covariance, names, choose_test_level)
        return _defer_adjustment(uncertainty, adjust, "sandwich", problem.row_count)
    if loss.is_piecewise_linear:
        adjust = partial(_adjust_for_ties, estimator, names, specification.level)
        return _defer_adjustment(uncertainty, adjust, "score", problem.row_count)
    return uncertainty


def _find_free_directions(problem: LinearProblem, point: Array) -> tuple[Array, Array, Array]:
    """Return the directions that the data identify and the equalities allow, in θ and in the model's parameters.

    Also return a mask of the parameters that are fixed or not identified.
    """
    constraints, jacobian = problem.float_constraints, problem.model_jacobian
    if not constraints.count and problem.scaling.rank == problem.scaling.size:
        return np.eye(problem.size), jacobian, np.zeros(len(jacobian), dtype=bool)
    feasible_basis = compute_null_space(problem.build_step_constraints(point).matrix[constraints.is_equality])
    free_basis, null_basis = split_identifiable(feasible_basis, problem.identifiable)
    free_to_model = map_directions(jacobian, free_basis)
    return free_basis, free_to_model, map_directions(jacobian, null_basis).any(axis=1) | ~free_to_model.any(axis=1)


def _defer_adjustment(
    uncertainty: Uncertainty, adjust: Callable[[], Uncertainty | None], interval_method: str, row_count: int
) -> Uncertainty:
    """Call `adjust` on first access. `interval_method` applies unless it returns None."""

    def compute_adjusted() -> Uncertainty | None:
        with single_threaded_blas(row_count):
            return adjust()

    return uncertainty._replace(
        adjusted=lazy_field(compute_adjusted),
        interval_method=dependent_field(lambda deferred: interval_method if deferred.adjusted else "wald"),
    )


def _build_uncertainty(
    estimator: CovarianceEstimator,
    covariance: CovarianceEstimate | str,
    names: Sequence[str],
    residual_sd: float | None = None,
) -> Uncertainty:
    """Convert a covariance from the free directions to the model's parameters."""
    if isinstance(covariance, str):
        return _build_unavailable(covariance)
    problem, free_to_model, is_invalid = estimator.problem, estimator.free_to_model, estimator.is_invalid
    if covariance.inestimable_directions is not None:
        is_invalid = is_invalid | map_directions(free_to_model, covariance.inestimable_directions).any(axis=1)
    # np.dot multiplies by a scalar factor as well as by a matrix.
    precise_factor = None
    if _needs_precise_rows(problem):
        working_factor = np.dot(problem.jacobian @ estimator.free_basis, covariance.factor)
        precise_factor = _compute_precise_rows(problem.coordinates, working_factor, names)
    compute_dof = covariance.compute_dof
    return Uncertainty(
        method=covariance.method,
        dof=None if covariance.dof is None else float(covariance.dof),
        param_dof=None if compute_dof is None else lazy_field(lambda: compute_dof()[0].tolist()),
        factor_dof=None if compute_dof is None else lazy_field(lambda: compute_dof()[1].tolist()),
        residual_sd=residual_sd,
        factor=free_to_model.dot(covariance.factor).tolist(),
        invalid=list(compress(names, is_invalid.tolist())),
        precise_factor=precise_factor,
    )


def _adjust_for_noise(
    estimator: CovarianceEstimator,
    classical: CovarianceEstimate,
    names: Sequence[str],
    choose_test_level: Callable[[], float | None],
) -> Uncertainty | None:
    """Return the sandwich and a model of the noise, unless the residuals are consistent with a constant variance."""
    problem, sample = estimator.problem, estimator.sample
    has_untested_columns = problem.size > MAX_NOISE_COLUMNS
    noise = fit_noise_scale(sample, estimator.theta, choose_test_level())
    is_rounding_error = np.linalg.norm(sample.residuals) <= PREDICTION_ROUNDING * problem.outcome_norm
    if is_rounding_error or (noise is None and not has_untested_columns):
        return None
    covariance = estimator.bound_by_sandwich(classical) if has_untested_columns else estimator.estimate_sandwich()
    # A parameter that one record determines keeps an interval, which has one degree of freedom.
    uncertainty = _build_uncertainty(estimator, covariance, names)._replace(
        invalid=list(compress(names, estimator.is_invalid))
    )
    if not problem.loss.is_least_squares:
        return uncertainty
    if noise is None:
        return uncertainty._replace(residual_sd=classical.factor)
    precise_noise = None
    if _needs_precise_rows(problem):
        precise_noise = _compute_precise_rows(problem.coordinates, problem.jacobian @ noise.slopes[:, None], names)
    residual_dof = sample.counts @ (1 - sample.weights * sample.distances**2)
    return uncertainty._replace(
        residual_sd=float(np.sqrt(sample.counts @ sample.standardise(noise) ** 2 / residual_dof)),
        min_residual_sd=None if noise.is_conclusive else classical.factor,
        noise=[noise.constant, noise.distance_slope, *(problem.model_jacobian @ noise.slopes).tolist()],
        precise_noise=precise_noise,
    )


def _adjust_for_ties(estimator: CovarianceEstimator, names: Sequence[str], level: float) -> Uncertainty | None:
    """Return the limits of the score test, if the outcomes are tied."""
    if not has_ties(estimator):
        return None
    if len(names) > MAX_PARAMETERS:
        return _build_unavailable(
            _(
                "The outcomes are tied, and the score test allows at most {limit} parameters, so there are no "
                "intervals. Use fewer parameters, or squared or poisson loss.",
                limit=MAX_PARAMETERS,
            )
        )
    covariance = estimator.apply_sandwich(estimator.build_kink_derivatives())  # as if the density were 1
    if isinstance(covariance, str):
        return None
    test = ScoreTest(estimator, covariance, level)
    return Uncertainty(
        method=None,
        param_limits=test.compute_param_limits(),
        limit_points=lazy_field(lambda: test.resampled_points.tolist()),
        invalid=list(compress(names, estimator.is_invalid)),
    )


def _needs_precise_rows(problem: LinearProblem) -> bool:
    coordinates = problem.coordinates
    return problem.output_count == 1 and not coordinates.basis.keys() <= coordinates.null_errors.keys()


def _sum_squared_residuals(problem: LinearProblem, point: Array) -> float:
    theta = problem.params_to_theta(point)
    return problem.map_reduce(lambda rows: rows.sum_weighted((rows.actual - rows.compute_eta(theta)) ** 2))


def _has_active_inequality(problem: LinearProblem, point: Array) -> bool:
    constraints, coordinates = problem.float_constraints, problem.coordinates
    is_active = constraints.find_active(point)
    if coordinates.is_preconditioned and coordinates.origin is not None:
        is_active |= LinearConstraints.from_rows(problem.model_constraints, problem.size).find_active(
            coordinates.round_to_model(point)
        )
    return bool((is_active & ~constraints.is_equality).any())


def _compute_precise_rows(
    coordinates: Coordinates, working_factor: Array, names: Sequence[str]
) -> dict[str, list[Fraction]]:
    """Return the rows of basis·working_factor that the basis changes, in exact arithmetic."""
    changed_rows = sorted({row for column in coordinates.basis.values() for row in column})
    rows = {row: [Fraction(0)] * working_factor.shape[1] for row in changed_rows}
    for column in sorted({*changed_rows, *coordinates.basis}):
        values = to_exact(working_factor[column])
        for row, coefficient in coordinates.get_column(column).items():
            rows[row] = [total + coefficient * value for total, value in zip(rows[row], values, strict=True)]
    return {names[row]: values for row, values in rows.items()}


def _build_unavailable(reason: str) -> Uncertainty:
    return Uncertainty(method=None, note=reason)
