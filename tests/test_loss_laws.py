"""Laws that every registered loss, link and aggregate must satisfy. A registry entry enrols it in these tests."""

import math
from dataclasses import MISSING, fields
from fractions import Fraction

import numpy as np
import pytest
from flint import arb, ctx, fmpq

import steelyard as sy
from steelyard.design.rows import DesignBlock, ImplicitDesign
from steelyard.design.scaling import Whitening
from steelyard.design.term_matrix import DenseMatrix
from steelyard.expressions.ast import Parameter
from steelyard.expressions.evaluate import NO_ROWS, evaluate
from steelyard.objective.aggregates import AGGREGATES
from steelyard.objective.links import LINKS
from steelyard.objective.losses.base import Loss, PiecewiseLinearLoss, SmoothLoss
from steelyard.objective.losses.deviance import Gamma, Poisson
from steelyard.objective.losses.registry import LOSSES, read_loss
from steelyard.objective.losses.softmax import Softmax
from steelyard.problems.fused import compute_fused_smooth_sums
from steelyard.problems.smooth import SmoothSums, compute_block_hessian

RECORD_COUNT = 200
STEP = 1e-6


def format_example(loss_class):
    """Return the text of the loss, with an example of each required setting."""
    required = [setting for setting in fields(loss_class) if setting.default is MISSING]
    settings = [f"{setting.name}={setting.metadata.get('example', 0.3)}" for setting in required]
    return f"{loss_class.name}({', '.join(settings)})" if settings else loss_class.name


def parametrize_losses(condition=lambda loss: True):
    losses = [read_loss(format_example(loss_class)) for loss_class in LOSSES]
    return pytest.mark.parametrize("loss", list(filter(condition, losses)), ids=lambda loss: loss.name)


all_losses = parametrize_losses()
smooth_losses = parametrize_losses(lambda loss: loss.is_smooth)
convex_losses = parametrize_losses(lambda loss: loss.is_smooth or loss.is_piecewise_linear)
all_aggregates = pytest.mark.parametrize("aggregate", AGGREGATES.values(), ids=AGGREGATES)


def generate_records(loss):
    """Return outcomes in the domain of the loss, and two linear predictors."""
    rng = np.random.default_rng(0)
    actual = rng.integers(0, 2, RECORD_COUNT) * 1.0 if loss.is_classification else rng.uniform(0.1, 3, RECORD_COUNT)
    return actual, *rng.normal(size=(2, RECORD_COUNT))


def evaluate_at_eta(loss: Loss, actual, eta):
    return loss.evaluate(actual, loss.link_function.invert(eta))


def assert_derivatives_match_finite_differences(evaluate_derivatives, point):
    _losses, slope, curvature = evaluate_derivatives(point)
    below, above = evaluate_derivatives(point - STEP), evaluate_derivatives(point + STEP)
    assert slope == pytest.approx((above[0] - below[0]) / (2 * STEP), rel=1e-6, abs=1e-8)
    assert curvature == pytest.approx((above[1] - below[1]) / (2 * STEP), rel=1e-6, abs=1e-8)


@all_losses
def test_loss_is_documented(loss):
    assert loss.definition
    assert loss.best_constant


@all_losses
def test_perfect_prediction_has_zero_loss(loss: Loss):
    actual = generate_records(loss)[0]
    assert loss.evaluate(actual, actual) == pytest.approx(0, abs=1e-15)


@convex_losses
def test_loss_is_midpoint_convex_and_non_negative(loss):
    actual, first, second = generate_records(loss)
    chord = (evaluate_at_eta(loss, actual, first) + evaluate_at_eta(loss, actual, second)) / 2
    midpoint = evaluate_at_eta(loss, actual, (first + second) / 2)
    assert (midpoint <= chord + 1e-12).all()
    assert (midpoint >= 0).all()


@convex_losses
def test_loss_scales_with_declared_unit_power(loss: SmoothLoss | PiecewiseLinearLoss):
    if loss.is_classification:
        assert loss.unit_power == 0
        return
    actual, eta, _other_eta = generate_records(loss)
    predicted, factor, converted = np.abs(eta), 1e6, loss
    if isinstance(loss, SmoothLoss) and loss.transition_width is not None:
        converted = loss.with_transition_width(factor * loss.transition_width)
    expected = factor**loss.unit_power * loss.evaluate(actual, predicted)
    assert converted.evaluate(factor * actual, factor * predicted) == pytest.approx(expected)


@pytest.mark.parametrize("loss_class", [loss for loss in LOSSES if not loss.fit_instead], ids=lambda loss: loss.name)
def test_fit_is_optimal_and_verifies(loss_class):
    text = format_example(loss_class)
    actual, x, _other_eta = generate_records(read_loss(text))
    data = {"y": actual, "x": x}
    fit = sy.fit(data, "y ~ x", text)
    assert fit.status == "optimal"
    assert sy.score(data, "y", fit, text).value == pytest.approx(fit.value)
    assert sy.verify(fit, data).ok


@parametrize_losses(lambda loss: loss.is_piecewise_linear)
def test_slopes_reproduce_loss(loss: PiecewiseLinearLoss):
    actual, predicted, _other_eta = generate_records(loss)
    left_slope, right_slope = loss.get_slopes(actual)
    residual = actual - predicted
    assert np.maximum(left_slope * residual, right_slope * residual) == pytest.approx(loss.evaluate(actual, predicted))


@smooth_losses
def test_derivatives_in_eta_match_finite_differences(loss):
    actual, eta, _other_eta = generate_records(loss)
    assert loss.evaluate_derivatives(actual, eta)[0] == pytest.approx(evaluate_at_eta(loss, actual, eta))
    assert_derivatives_match_finite_differences(lambda point: loss.evaluate_derivatives(actual, point), eta)


@smooth_losses
def test_derivatives_in_mean_match_finite_differences_and_chain_rule(loss):
    actual, eta, _other_eta = generate_records(loss)
    mean = loss.link_function.invert(eta)
    assert_derivatives_match_finite_differences(lambda point: loss.evaluate_in_mean(actual, point), mean)
    by_chain_rule = SmoothLoss.differentiate_in_mean(loss, actual, mean)
    np.testing.assert_allclose(loss.differentiate_in_mean(actual, mean), by_chain_rule, rtol=1e-9)


@pytest.mark.parametrize(("text", "boundary"), [("poisson", 0.0), ("log", 0.0), ("log", 1.0)])
def test_derivatives_in_mean_are_finite_on_boundary(text, boundary):
    with np.errstate(all="ignore"):
        assert np.isfinite(read_loss(text).evaluate_in_mean(np.array([boundary]), np.array([boundary]))).all()


@parametrize_losses(lambda loss: loss.is_smooth and loss.get_relative_loss() is not None)
def test_relative_variant_is_shifted_loss(loss: SmoothLoss):
    actual, eta, _other_eta = generate_records(loss)
    if loss.get_recession_signs(actual) is not None:
        actual[::7] = 0
    relative = loss.get_relative_loss()
    origin = relative.get_origin(actual)
    np.testing.assert_allclose(
        relative.evaluate_derivatives(actual, eta),
        loss.evaluate_derivatives(actual, eta + origin),
        rtol=1e-9,
        atol=1e-14,
    )
    assert relative.get_initial_eta(actual) + origin == pytest.approx(loss.get_initial_eta(actual))


@pytest.mark.parametrize("eta", [1e-100, 1e-16, -1e-16, 1e-8, -1e-3, 0.249, -0.251, 2.0, -30.0])
def test_relative_deviances_have_small_relative_error(eta):
    with ctx.workprec(1000):
        poisson, gamma = (float(2 * (x.expm1() - x)) for x in (arb(eta), -arb(eta)))
    for loss, expected in ((Poisson(), poisson), (Gamma(), gamma)):
        assert loss.get_relative_loss().evaluate_derivatives(np.ones(1), np.array([eta]))[0] == pytest.approx(
            expected, rel=1e-14, abs=0
        )


def test_poisson_rounding_error_does_not_grow_with_count():
    actual = 1e15 + np.arange(100.0)
    assert Poisson().evaluate(actual, actual + 3e7) == pytest.approx(0.9, rel=1e-7)


@pytest.mark.parametrize("residual", [1e-100, -1e-9, 0.01, 1.0, -39.9, 40.1, 1e3, -1e300])
def test_log_cosh_has_small_relative_error(residual):
    with ctx.workprec(2000):
        expected = float(4 * (arb(residual) / 2).cosh().log())
    derivatives = read_loss("log_cosh(2)").evaluate_derivatives(np.array([residual]), np.zeros(1))
    assert derivatives[0] == pytest.approx(expected, rel=1e-14, abs=0)
    assert np.isfinite(derivatives).all()


@smooth_losses
def test_curvature_is_at_most_max_curvature(loss):
    actual, eta, _other_eta = generate_records(loss)
    for point in (eta, 10 * eta, 0 * eta, actual):
        assert loss.evaluate_derivatives(actual, point)[2].max() <= loss.max_curvature


def test_softmax_curvature_is_at_most_max_curvature():
    loss, rng = Softmax(), np.random.default_rng(0)
    eta = np.column_stack([rng.normal(scale=3, size=(3, RECORD_COUNT)), [30, 30, 0]])  # The last attains the bound.
    factors = loss.evaluate_derivatives(np.zeros(RECORD_COUNT + 1), eta)[2].T
    hessians = np.array([np.diag(row * row.sum()) - np.outer(row, row) for row in factors])[:, 1:, 1:]
    assert np.linalg.eigvalsh(hessians).max() == pytest.approx(loss.max_curvature)


@smooth_losses
@pytest.mark.parametrize("eta_scale", [1, 50])
@pytest.mark.slow
def test_compiled_pass_matches_numpy(loss, eta_scale):
    actual, eta, log_weights = generate_records(loss)
    eta, weights = eta_scale * eta, np.exp(log_weights)
    matrix = np.column_stack([eta, np.ones(RECORD_COUNT)])
    identity = Whitening(np.zeros(1), 0.0, (1, 1.0), np.ones(2), np.eye(2), np.eye(2), rank=2, condition=1.0)
    rows = DesignBlock(ImplicitDesign(DenseMatrix(matrix[:, :1], use_jit=True), identity), actual, None, weights, None)
    fields, jit_curvature = compute_fused_smooth_sums(loss, rows, rows.design, np.array([1.0, 0.0]), True)
    sums = SmoothSums(*fields, compute_block_hessian(rows, jit_curvature))
    losses, slope, curvature = loss.evaluate_derivatives(actual, eta)
    assert sums.total == pytest.approx(losses @ weights, rel=1e-12)
    assert sums.gradient == pytest.approx(weights * slope @ matrix, rel=1e-11)
    assert sums.hessian == pytest.approx(weights * curvature * matrix.T @ matrix, rel=1e-11)
    assert [sums.slope_squares, sums.curvature_sum] == pytest.approx(
        np.array([slope**2, curvature]) @ weights, rel=1e-12
    )
    has_no_minimum = np.broadcast_to(loss.get_recession_signs(actual), RECORD_COUNT).astype(bool)
    min_slope = (np.sqrt(weights) * np.abs(slope)).min(where=has_no_minimum, initial=np.inf)
    assert sums.min_recession_slopes == pytest.approx([min_slope], rel=1e-12, abs=1e-150)


@parametrize_losses(lambda loss: loss.is_smooth and loss.link)
def test_linked_curvature_decays_at_most_exponentially(loss):
    """The certificates rely on |f‴| ≤ f″ to bound the curvature over a trust region."""
    actual, eta, change = generate_records(loss)
    curvature, shifted_curvature = (loss.evaluate_derivatives(actual, point)[2] for point in (eta, eta + change))
    assert (shifted_curvature >= curvature * np.exp(-np.abs(change)) * (1 - 1e-12)).all()


@parametrize_losses(lambda loss: loss.is_smooth and not loss.link)
def test_least_curvature_on_an_interval_is_at_an_end(loss):
    """The smooth certificate relies on this to bound the curvature over its trust region."""
    actual, eta, other_eta = generate_records(loss)
    curvatures = [loss.evaluate_derivatives(actual, point)[2] for point in np.linspace(3 * eta, 3 * other_eta, 30)]
    assert (np.min(curvatures, axis=0) >= np.minimum(curvatures[0], curvatures[-1]) * (1 - 1e-12)).all()


def test_multinomial_loss_is_above_its_tangents():
    rng = np.random.default_rng(0)
    actual, (eta, other_eta) = rng.integers(0, 4, RECORD_COUNT), rng.normal(size=(2, 3, RECORD_COUNT))
    losses, slopes, _curvature = Softmax().evaluate_derivatives(actual, eta)
    tangents = losses + (slopes * (other_eta - eta)).sum(axis=0)
    assert (tangents <= Softmax().evaluate_derivatives(actual, other_eta)[0] + 1e-12).all()


REGRESSION_DATA = {"y": [1, 4, 2.5, 7], "p": [1.5, 1, 2.5, 7.25], "w": [1, 2, 0.5, 3]}
COUNT_DATA = REGRESSION_DATA | {"y": [0, 4, 2, 7]}
BINARY_DATA = REGRESSION_DATA | {"y": [1, 0, 0, 1], "p": [0.9, 0.6, 0.25, 0.25]}
REFERENCE_DEFINITIONS = {
    "squared": (REGRESSION_DATA, lambda y, p: (y - p) ** 2),
    "absolute": (REGRESSION_DATA, lambda y, p: abs(y - p)),
    "quantile(0.9)": (REGRESSION_DATA, lambda y, p: 0.9 * (y - p) if y > p else 0.1 * (p - y)),
    "expectile(0.9)": (REGRESSION_DATA, lambda y, p: (0.9 if y > p else 0.1) * (y - p) ** 2),
    "huber(1)": (REGRESSION_DATA, lambda y, p: (y - p) ** 2 / 2 if abs(y - p) <= 1 else abs(y - p) - 0.5),
    "log_cosh": (REGRESSION_DATA, lambda y, p: math.log(math.cosh(y - p))),
    "log_cosh(scale=2)": (REGRESSION_DATA, lambda y, p: 4 * math.log(math.cosh((y - p) / 2))),
    "absolute_percentage": (REGRESSION_DATA, lambda y, p: abs(1 - p / y)),
    "poisson": (COUNT_DATA, lambda y, p: 2 * (y * math.log(y / p) - y + p) if y else 2 * p),
    "gamma": (REGRESSION_DATA, lambda y, p: 2 * (math.log(p / y) + y / p - 1)),
    "tweedie(1.2)": (COUNT_DATA, lambda y, p: 2 * (y**0.8 / -0.16 + y * p**-0.2 / 0.2 + p**0.8 / 0.8)),
    "log": (BINARY_DATA, lambda y, p: -math.log2(p if y else 1 - p)),
    "log(base=e)": (BINARY_DATA, lambda y, p: -math.log(p if y else 1 - p)),
    "brier": (BINARY_DATA, lambda y, p: (p - y) ** 2),
    "zero_one(threshold=0.5)": (BINARY_DATA, lambda y, p: int(y != (p > 0.5))),
    "cost(fp=2, fn=5, threshold=0.25)": (BINARY_DATA, lambda y, p: 5 * (p <= 0.25) if y else 2 * (p > 0.25)),
    "max(predicted - actual, 0)**3": (REGRESSION_DATA, lambda y, p: max(p - y, 0) ** 3),
}


@pytest.mark.parametrize("text", REFERENCE_DEFINITIONS)
def test_score_matches_reference_definition(text):
    data, definition = REFERENCE_DEFINITIONS[text]
    expected = list(map(definition, data["y"], data["p"], strict=True))
    objective = sy.Objective(text, weights="w")
    result = sy.score(data, "y", "p", objective)
    assert result.value == pytest.approx(np.average(expected, weights=data["w"]))
    assert result.ledger["loss"].to_list() == pytest.approx(expected)
    if text.startswith(("log", "poisson", "gamma", "tweedie")):
        with pytest.raises(sy.InputError, match="irrational"):
            sy.score(data, "y", "p", objective, exact=True)
    else:
        assert float(sy.score(data, "y", "p", objective, exact=True).exact.value) == pytest.approx(result.value)


@pytest.mark.parametrize("link", LINKS.values(), ids=lambda link: link.name or "identity")
def test_link_inverse_and_derivatives_are_consistent(link):
    eta = np.linspace(-2, 2, 9)
    mean = link.invert(eta)
    assert link.apply(mean) == pytest.approx(eta)
    assert evaluate(link.invert_expression(Parameter("eta")), NO_ROWS, {"eta": eta}) == pytest.approx(mean)
    assert_derivatives_match_finite_differences(
        lambda point: np.broadcast_arrays(link.apply(point), *link.differentiate(point)), mean
    )


@all_aggregates
@pytest.mark.parametrize("number_type", [float, fmpq])
def test_aggregate_merges_blocks_and_groups_consistently(aggregate, number_type):
    weighted_losses = np.array([number_type(value) for value in (3, -1, 4, 1, -5, 9)])
    total = aggregate.summarise(weighted_losses)
    assert aggregate.merge(aggregate.summarise(weighted_losses[:2]), aggregate.summarise(weighted_losses[2:])) == total
    first, empty, last = aggregate.summarise_groups(weighted_losses, np.array([0, 2, 0, 0, 2, 0]), 3)
    assert last == aggregate.summarise(weighted_losses[[1, 4]])
    assert aggregate.merge(empty, last) == last
    assert aggregate.merge(first, last) == total


@all_aggregates
def test_aggregate_value_is_consistent(aggregate):
    total, total_weight, record_count = 36, 16, 5
    value = aggregate.finish(total, total_weight, record_count)
    quotient = total / aggregate.get_denominator(total_weight, record_count)
    exact_value = aggregate.finish_exact(fmpq(total), fmpq(total_weight), record_count)
    assert isinstance(exact_value, Fraction)
    assert float(exact_value) == value == aggregate.transform_clipped(quotient)
    assert aggregate.inverse_transform(value) == pytest.approx(quotient)
    slope = (aggregate.finish(total + STEP, total_weight, record_count) - value) / STEP
    assert aggregate.differentiate(total, value) == pytest.approx(slope)


@all_aggregates
def test_score_and_fit_use_aggregate(aggregate):
    objective = sy.Objective(weights="w", aggregate=aggregate.name)
    y, p, w = (np.array(REGRESSION_DATA[name]) for name in "ypw")
    expected = aggregate.finish(aggregate.summarise(w * (y - p) ** 2), w.sum(), len(w))
    assert sy.score(REGRESSION_DATA, "y", "p", objective).value == pytest.approx(expected)
    fit = sy.fit(REGRESSION_DATA, "y ~ p", objective)
    assert fit.status == "optimal"
    assert sy.score(REGRESSION_DATA, "y", fit, objective).value == pytest.approx(fit.value)
