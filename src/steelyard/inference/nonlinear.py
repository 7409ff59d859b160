"""Standard errors at a local optimum: those of the model linearised there (Bates and Watts, 1988)."""

from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.certificates.nonlinear_verdict import LocalVerdict
from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset, build_request
from steelyard.expressions.ast import (
    ONE,
    Node,
    NumberLiteral,
    Parameter,
    make_call,
    make_negation,
    make_product,
    make_sum,
    replace_nodes,
)
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.evaluate import NO_ROWS, broadcast_to_rows, evaluate
from steelyard.i18n import _
from steelyard.inference.noise import CURVE_TEST_LEVEL, MAX_NOISE_COLUMNS
from steelyard.inference.uncertainty import estimate_uncertainty
from steelyard.inference.variance_function import CONCLUSIVE_LIKELIHOOD_RATIO, fit_variance_function
from steelyard.models.build_problem import build_problem
from steelyard.models.specification import FitSpecification
from steelyard.objective.links import Link
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.curve import CompiledCurve, stack_columns
from steelyard.problems.nonlinear.problem import NonlinearProblem
from steelyard.results.fit import Uncertainty
from steelyard.results.record import lazy_field

MAX_PROFILED_PARAMETERS = 40
_MAX_SIGNAL_TEST_ROWS = 400


def has_classical_errors(specification: FitSpecification) -> bool:
    """Return whether the standard errors are those of unconstrained least squares, which need no further pass."""
    objective = specification.bound_objective.objective
    return (
        specification.bound_objective.loss.is_least_squares
        and not objective.aggregator.epigraph
        and (objective.weights is None or objective.weight_kind == "precision")
        and objective.sigma is None
        and specification.is_independent
        and not (specification.constraint_rows or specification.stderr == "robust")
    )


def compute_classical_factor(inverse_factor: Array, sum_of_squares: Any, degrees_of_freedom: Any) -> tuple[Array, Any]:
    """Return the factor of the covariance and the residual standard deviation, for one fit or for many."""
    residual_sd = np.sqrt(sum_of_squares / degrees_of_freedom)
    return inverse_factor * (np.sqrt(2) * residual_sd)[..., None, None], residual_sd  # the metric is 2·JᵀWJ


def estimate_local_uncertainty(
    specification: FitSpecification, dataset: Dataset, problem: NonlinearProblem, point: Array, verdict: LocalVerdict
) -> Uncertainty:
    """Estimate it in the centred parameters of `verdict`, and convert it to those of `point` by the delta method."""
    degrees_of_freedom = dataset.counts.positive_count - len(point)
    if has_classical_errors(specification) and verdict.is_strict and degrees_of_freedom > 0:
        assert verdict.conditions is not None
        inverse_factor = problem.transform_directions(verdict.point, verdict.conditions.inverse_factor)
        factor, residual_sd = compute_classical_factor(inverse_factor, verdict.total, degrees_of_freedom)
        uncertainty = Uncertainty(
            method="classical", dof=float(degrees_of_freedom), residual_sd=float(residual_sd), factor=factor.tolist()
        )
        linearise = partial(estimate_linearised_covariance, specification, dataset, problem, point, verdict.point)
        uncertainty = uncertainty._replace(adjusted=lazy_field(lambda: linearise().adjusted))
    else:
        uncertainty = estimate_linearised_covariance(specification, dataset, problem, point, verdict.point)
        is_dependent = problem.transform_directions(verdict.point, verdict.null_directions).any(axis=1)
        params = specification.model.params
        is_invalid = is_dependent | np.isin(params, uncertainty.invalid)
        uncertainty = uncertainty._replace(invalid=[params[index] for index in np.flatnonzero(is_invalid).tolist()])
    # At an active inequality there are no standard errors, but there is still a profile.
    has_inequality = not all(row.is_equality for row in specification.constraint_rows)
    if len(point) <= MAX_PROFILED_PARAMETERS and (uncertainty.factor is not None or has_inequality):
        return uncertainty._replace(interval_method="profile")
    return uncertainty


def estimate_linearised_covariance(
    specification: FitSpecification, dataset: Dataset, problem: NonlinearProblem, point: Array, centered_point: Array
) -> Uncertainty:
    """Return the uncertainty of the linear model whose design is the curve's Jacobian, in the original parameters."""
    curve, loss_tree = problem.full.curve, specification.bound_objective.custom_loss_tree
    if loss_tree is not None and (curve.record_loss.has_kinks or build_request(loss_tree) != build_request()):
        note = _("A loss of your own has standard errors only if it is smooth and reads no other column.")
        return Uncertainty(method=None, note=note)

    # The constraints are in the original parameters, so constrained coefficients keep their original values.
    constraints = LinearConstraints.from_rows(specification.constraint_rows, len(point))
    # Least squares needs only the residuals, so its other coefficients are 0, and add no terms to the offset.
    is_free_zero = curve.is_least_squares and len(point) <= MAX_NOISE_COLUMNS
    coefficients = np.where(constraints.matrix.any(axis=0), point, 0.0 if is_free_zero else centered_point)
    design = _linearize_curve(curve, centered_point, coefficients)
    if loss_tree is None:
        linear_problem = build_problem(specification, dataset, design)
    else:
        linear_problem = LinearProblem(
            dataset,
            design,
            specification.model.outcome,
            curve.read_outcomes,
            _SmoothWrittenLoss(loss_tree),
            specification.constraint_rows,
        )
    # The linearised model's test for unequal variances applies to the curve. Its score test for ties does not.
    is_adjusted = not linear_problem.loss.is_piecewise_linear
    uncertainty = estimate_uncertainty(
        specification,
        linear_problem,
        coefficients,
        is_linear=is_adjusted,
        choose_test_level=partial(_choose_test_level, curve, dataset, centered_point),
    )

    def convert_to_original(centered: Uncertainty) -> Uncertainty:
        if problem.centering is None or centered.factor is None:
            return centered
        jacobian, noise = problem.centering.compute_jacobian(centered_point), centered.noise
        return centered._replace(
            factor=(jacobian @ centered.factor).tolist(), noise=noise and [*noise[:2], *(jacobian @ noise[2:]).tolist()]
        )

    adjusted = lazy_field(lambda: uncertainty.adjusted and convert_to_original(uncertainty.adjusted))
    return convert_to_original(uncertainty)._replace(adjusted=adjusted)


def _choose_test_level(curve: CompiledCurve, dataset: Dataset, point: Array) -> float:
    """Return the level of the general test for unequal variances, which has little power on a few records.

    Scatter that varies with the signal, the usual case for a curve, has its own more powerful test.
    """
    if not curve.is_least_squares or dataset.counts.positive_count > _MAX_SIGNAL_TEST_ROWS:
        return CURVE_TEST_LEVEL
    batch = RecordBatch.concatenate(dataset.map_reduce(lambda block: [curve.read_batch(block)]))
    signals, *derivatives = curve.evaluate(batch, point[None], order=1)
    root_weights = np.sqrt(batch.apply_weights(np.ones(signals.shape)))
    design = np.linalg.qr((stack_columns(derivatives, signals.shape)[0] * root_weights).T)[0]
    squares = batch.apply_weights((batch.actual - signals) ** 2)[0]
    function = fit_variance_function(signals[0], design, np.ones(len(squares)), squares, CONCLUSIVE_LIKELIHOOD_RATIO)
    return CURVE_TEST_LEVEL if function is None else 1 - CURVE_TEST_LEVEL


def _linearize_curve(curve: CompiledCurve, point: Array, coefficients: Array) -> Design:
    """Return the design of the Jacobian at `point`, whose offset gives the curve's predictions at `coefficients`."""
    tree = curve.restore_inputs(curve.tree)
    if curve.loss.link != curve.link:  # the equation gives the mean, and the loss is defined on the scale of its link
        tree = _apply_link(curve.loss.link_function, tree)
    values: dict[Node, Node] = {
        Parameter(name): NumberLiteral(Fraction(value))
        for name, value in zip(curve.params, point.tolist(), strict=True)
    }
    columns = tuple(replace_nodes(differentiate_tree(tree, name), values.get) for name in curve.params)
    offset_terms = [
        make_product(NumberLiteral(Fraction(-coefficient)), column)
        for coefficient, column in zip(coefficients.tolist(), columns, strict=True)
    ]
    return Design(columns, make_sum([replace_nodes(tree, values.get), *offset_terms]))


def _apply_link(link: Link, mean: Node) -> Node:
    """Return log(mean), less log(1 − mean) if the mean is a probability. A mean on its bound stays finite."""

    def take_logarithm(node: Node) -> Node:
        return make_call("log", make_call("max", NumberLiteral(Fraction(tolerances.TINY_DENOMINATOR)), node))

    if np.isinf(link.mean_bounds[1]):
        return take_logarithm(mean)
    return make_sum([take_logarithm(mean), make_negation(take_logarithm(make_sum([ONE, make_negation(mean)])))])


class _SmoothWrittenLoss(SmoothLoss):
    """A written loss with the derivatives that the sandwich estimator needs."""

    tree: Node
    link = "identity"  # it need not be a function of the residual, so the outcome must not be shifted

    def evaluate_derivatives(self, actual: Array, eta: Array) -> tuple[Array, Array, Array]:
        slope_tree, values = differentiate_tree(self.tree, "predicted"), {"actual": actual, "predicted": eta}
        trees = self.tree, slope_tree, differentiate_tree(slope_tree, "predicted")
        loss, slope, curvature = (broadcast_to_rows(evaluate(tree, NO_ROWS, values), len(eta)) for tree in trees)
        return loss, slope, curvature
