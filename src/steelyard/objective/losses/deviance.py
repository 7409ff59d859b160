"""Unit deviances for counts and for positive amounts (McCullagh and Nelder, 1989). All use the log link."""

import math
from dataclasses import field
from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.expressions.evaluate import multiply_chain_factors
from steelyard.i18n import _
from steelyard.jit.elementary import evaluate_polynomial, exp, log
from steelyard.objective.links import LogLink
from steelyard.objective.losses.base import SmoothLoss, check_setting

# Within this radius, the first omitted term of the series is below 2⁻⁵³ of its sum.
_SERIES_RADIUS = 0.25
_SERIES_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(2, 14))
_MIN_LOG_RATIO = -1e300  # replaces log(0), so that multiplying by a mask of 0 gives 0


def _exp_remainder(x: Any, expm1_x: Any) -> Any:
    """Return exp(x) − 1 − x to a small relative error, using the Taylor series where expm1(x) − x would cancel."""
    is_small = 1.0 * (np.abs(x) < _SERIES_RADIUS)
    small_x = x * is_small
    return evaluate_polynomial(small_x, _SERIES_COEFFICIENTS) * (small_x * small_x) + (expm1_x - x) * (1 - is_small)


class _Deviance(SmoothLoss):
    best_constant = "the mean"
    link_function = LogLink()
    functional = "mean"
    is_rational = False
    restricts_predictions = True


class _NonNegativeDeviance(_Deviance):
    """A deviance whose outcome may be 0, where it has an infimum and no minimum."""

    def check_actual(self, actual: Array, block: Block) -> None:
        self.check_domain(actual >= 0, actual, block, _("an outcome of 0 or more"))

    def check_predicted(self, predicted: Array, block: Block) -> None:
        self.check_domain(predicted >= 0, predicted, block, _("a prediction of 0 or more"))

    @staticmethod
    def get_recession_signs(actual: Any) -> Any:
        return -1.0 * (actual == 0)

    def get_initial_eta(self, actual: Array) -> Array:
        overall_mean = actual.mean() or 1.0
        return np.asarray(np.log((actual + overall_mean) / 2))


class _RelativeDeviance(_NonNegativeDeviance):
    """A deviance in η = log(mean / actual), or in η = log(mean) where actual = 0."""

    def get_origin(self, actual: Array) -> Array:
        return np.asarray(np.log(actual + (actual == 0)))

    def get_initial_eta(self, actual: Array) -> Array:
        return np.asarray(super().get_initial_eta(actual) - self.get_origin(actual))


def _poisson_deviance(actual: Any, predicted: Any, *settings: Any) -> Any:
    # Both terms use one rounded ratio, so the rounding error is proportional to actual·|ratio − 1|, not to actual.
    is_zero = actual == 0
    ratio = (predicted + is_zero) / (actual + is_zero)
    return 2 * (actual * ((ratio - 1) - log(ratio)) + predicted * is_zero)


class Poisson(_NonNegativeDeviance):
    name = "poisson"
    definition = "2·(actual·log(actual / predicted) − r), the unit deviance"
    unit_power = 1
    formula = staticmethod(_poisson_deviance)

    @property
    def loss_per_nat(self) -> float:
        return 2.0

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        mean = exp(eta)
        return _poisson_deviance(actual, mean), 2 * (mean - actual), 2 * mean

    def differentiate_in_mean(self, actual: Array, mean: Array) -> tuple[Array, Array]:
        # Finite where actual = mean = 0.
        reciprocal = 1 / mean
        twice_ratio = 2 * multiply_chain_factors(actual, reciprocal)
        return 2 - twice_ratio, multiply_chain_factors(twice_ratio, reciprocal)

    def get_relative_loss(self) -> SmoothLoss:
        return RelativePoisson()


class RelativePoisson(_RelativeDeviance, Poisson):
    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        is_zero = actual == 0
        mean = (actual + is_zero) * exp(eta)
        losses = 2 * (actual * _exp_remainder(eta, np.expm1(eta)) + mean * is_zero)
        return losses, 2 * (actual * np.expm1(eta) + mean * is_zero), 2 * mean


def _tweedie_derivatives(actual: Any, log_ratio: Any, *settings: Any) -> tuple[Any, Any, Any]:
    """Return the deviance and its derivatives in t = log(mean / actual), or in t = log(mean) where actual = 0.

    With a = 2 − p, b = p − 1 and R(x) = exp(x) − 1 − x, the deviance is 2·actualᵃ·(R(a·t)/a + R(−b·t)/b). Both terms
    are non-negative, so there is no cancellation near a perfect fit, or for p near 1 or 2.
    """
    a, b = settings[0], settings[1]
    is_zero = 1.0 * (actual == 0)
    scale, t = 2 * exp(a * log(actual + is_zero)), log_ratio * (1 - is_zero)
    growth, decay = exp(a * log_ratio), exp(-b * t)
    growth_remainder, decay_remainder = _exp_remainder(a * t, growth - 1), _exp_remainder(-b * t, decay - 1)
    losses = (growth_remainder + growth * is_zero) * (1 / a) + decay_remainder * (1 / b)
    slope = t + growth_remainder - decay_remainder + growth * is_zero
    return scale * losses, scale * slope, scale * (a * growth + b * decay * (1 - is_zero))


class Tweedie(_NonNegativeDeviance):
    """The deviance of a compound Poisson–gamma outcome, whose variance is proportional to meanᵖ (Jørgensen, 1987)."""

    p: Fraction = field(metadata={"example": 1.5})
    name = "tweedie"
    definition = "the unit deviance of amounts with exact zeros, whose variance grows as meanᵖ, for 1 < p < 2"

    def __post_init__(self) -> None:
        check_setting(
            self.name, 1 < float(self.p) < 2, _("a power p between 1 and 2. For 1 use poisson, and for 2 gamma")
        )

    @property
    def unit_power(self) -> float:  # type: ignore[override]
        return float(2 - self.p)

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return 2 - self.p, self.p - 1

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        log_ratio = np.maximum(log(predicted / (actual + (actual == 0))), _MIN_LOG_RATIO)
        return _tweedie_derivatives(actual, log_ratio, *settings)[0]

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        return _tweedie_derivatives(actual, eta - log(actual + (actual == 0)), *settings)

    def get_relative_loss(self) -> SmoothLoss:
        return RelativeTweedie(self.p)


class RelativeTweedie(_RelativeDeviance, Tweedie):
    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        return _tweedie_derivatives(actual, eta, *settings)


def _gamma_deviance(actual: Any, predicted: Any, *settings: Any) -> Any:
    ratio = actual / predicted
    return 2 * (ratio - 1 - log(ratio))


class Gamma(_Deviance):
    name = "gamma"
    definition = "2·(r / predicted − log(actual / predicted)), the unit deviance"
    expected_curvature = 2.0
    formula = staticmethod(_gamma_deviance)

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        mean = exp(eta)
        curvature = 2 * (actual / mean)
        return _gamma_deviance(actual, mean), 2 - curvature, curvature

    def get_relative_loss(self) -> SmoothLoss:
        return RelativeGamma()

    def check_actual(self, actual: Array, block: Block) -> None:
        self.check_domain(actual > 0, actual, block, _("an outcome above 0"))

    def check_predicted(self, predicted: Array, block: Block) -> None:
        self.check_domain(predicted > 0, predicted, block, _("a prediction above 0"))

    def get_initial_eta(self, actual: Array) -> Array:
        return np.asarray(np.log(actual))


class RelativeGamma(Gamma):
    """The gamma deviance in η = log(mean / actual)."""

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        return 2 * _exp_remainder(-eta, np.expm1(-eta)), -2 * np.expm1(-eta), 2 * exp(-eta)

    def get_origin(self, actual: Array) -> Array:
        return np.asarray(np.log(actual))

    def get_initial_eta(self, actual: Array) -> Array:
        return np.zeros(len(actual))
