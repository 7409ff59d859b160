"""Losses that are functions of the residual r = actual − predicted."""

from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.jit.elementary import maximum, minimum
from steelyard.objective.losses.base import Loss, NumberConverter, PiecewiseLinearLoss, SmoothLoss, check_setting


def _squared_loss(actual: Any, predicted: Any, *settings: Any) -> Any:
    residual = actual - predicted
    return residual * residual


class Squared(SmoothLoss):
    name = "squared"
    definition = "r²"
    best_constant = "the mean"
    functional = "mean"
    unit_power = 2
    expected_curvature = 2.0
    is_least_squares = True
    has_piecewise_linear_root = True
    formula = staticmethod(_squared_loss)

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        curvature = 0 * eta + 2  # has the shape of η, both in NumPy and in Numba
        return _squared_loss(actual, eta), 2 * (eta - actual), curvature

    def get_quadratic_piece(self, residual: Array, convert: NumberConverter) -> tuple[Array, Array]:
        return residual * 0 + 1, residual * 0


class SeriesRootSquared(Loss):
    """r² divided by the RMSE of the record's series, so that its mean over that series is the RMSE."""

    name = "rmsse"
    unit_power = 1
    is_rational = False
    is_series_root = True
    fit_instead = "squared"
    formula = staticmethod(_squared_loss)  # `PredictionPair` applies the divisor


class Absolute(PiecewiseLinearLoss):
    name = "absolute"
    definition = "|r|"
    best_constant = "the median"
    functional = "quantile"
    unit_power = 1

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        return np.abs(actual - predicted)

    def get_slopes(self, actual: Array, convert: NumberConverter = float) -> tuple[Any, Any]:
        return convert(Fraction(-1)), convert(Fraction(1))


class _AsymmetricLoss(FrozenDataclass):
    """The level setting that quantile and expectile loss share."""

    q: Fraction

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (self.q,)

    @property
    def level(self) -> float:
        return float(self.q)


class Quantile(_AsymmetricLoss, PiecewiseLinearLoss):
    """The pinball loss (Koenker and Bassett, 1978)."""

    name = "quantile"
    definition = "max(q·r, (q − 1)·r)"
    best_constant = "the q quantile"
    functional = "quantile"
    unit_power = 1

    def __post_init__(self) -> None:
        check_setting(self.name, 0 < self.q < 1, _("a level between 0 and 1"))

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        residual, level = actual - predicted, settings[0]
        return maximum(residual * level, residual * (level - 1))

    def get_slopes(self, actual: Array, convert: NumberConverter = float) -> tuple[Any, Any]:
        return convert(self.q - 1), convert(self.q)


class AbsolutePercentage(PiecewiseLinearLoss):
    name = "absolute_percentage"
    definition = "|r / actual|; an actual of 0 is an error"
    best_constant = "the median weighted by 1/|actual|"

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        return np.abs((actual - predicted) / actual)

    def check_actual(self, actual: Array, block: Block) -> None:
        self.check_domain(actual != 0, actual, block, _("an outcome that is not 0"))

    def get_slopes(self, actual: Array, convert: NumberConverter = float) -> tuple[Any, Any]:
        slope = 1 / np.abs(actual)
        return -slope, slope


class SymmetricPercentage(Loss):
    """The loss of sMAPE, as in the M4 competition (Makridakis, Spiliotis and Assimakopoulos, 2020)."""

    factor: Fraction
    name = "smape"
    fit_instead = "absolute"

    def __post_init__(self) -> None:
        check_setting(self.name, float(self.factor) > 0, _("a factor above 0"))

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (self.factor,)

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        magnitude = np.abs(actual) + np.abs(predicted)
        return np.abs(actual - predicted) / (magnitude + (magnitude == 0) * 1) * settings[0]

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, float(self.factor)


def _asymmetric_weight(is_underprediction: Any, level: Any) -> Any:
    return (1 - level) * (1 - is_underprediction) + level * is_underprediction


def _expectile_loss(actual: Any, predicted: Any, *settings: Any) -> Any:
    residual, level = actual - predicted, settings[0]
    return maximum(residual * level, residual * (level - 1)) * np.abs(residual)


class Expectile(_AsymmetricLoss, SmoothLoss):
    """Asymmetric least squares (Newey and Powell, 1987)."""

    name = "expectile"
    definition = "q·r² if r ≥ 0, else (1 − q)·r²"
    best_constant = "the q expectile"
    functional = "expectile"
    unit_power = 2
    has_piecewise_linear_root = True
    formula = staticmethod(_expectile_loss)

    def __post_init__(self) -> None:
        check_setting(self.name, 0 < self.q < 1, _("a level between 0 and 1"))

    @property
    def max_curvature(self) -> float:
        return 2.0

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        curvature = 2 * _asymmetric_weight(eta < actual, settings[0])
        return _expectile_loss(actual, eta, settings[0]), curvature * (eta - actual), curvature

    def get_quadratic_piece(self, residual: Array, convert: NumberConverter) -> tuple[Array, Array]:
        return np.asarray(np.where(residual >= 0, convert(self.q), convert(1 - self.q))), residual * 0


def _huber_loss(actual: Any, predicted: Any, *settings: Any) -> Any:
    magnitude = np.abs(actual - predicted)
    clipped = minimum(magnitude, settings[0])
    return clipped * (magnitude - clipped / 2)


class Huber(SmoothLoss):
    """Quadratic for residuals up to d, and linear beyond (Huber, 1964)."""

    d: Fraction
    name = "huber"
    definition = "r²/2 if |r| ≤ d, else d·(|r| − d/2)"
    best_constant = "a mean that resists outliers"
    unit_power = 2
    formula = staticmethod(_huber_loss)

    def __post_init__(self) -> None:
        check_setting(self.name, float(self.d) > 0, _("a threshold above 0"))

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (self.d,)

    @property
    def max_curvature(self) -> float:
        return 1.0

    @property
    def linear_threshold(self) -> float:
        return float(self.d)

    @property
    def transition_width(self) -> float:
        return float(self.d)

    def with_transition_width(self, width: float) -> Huber:
        return Huber(Fraction(width))

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        error, threshold = eta - actual, settings[0]
        slope = minimum(maximum(error, -threshold), threshold)
        return _huber_loss(actual, eta, threshold), slope, (slope == error) * 1.0

    def get_quadratic_piece(self, residual: Array, convert: NumberConverter) -> tuple[Array, Array]:
        threshold = convert(self.d)
        tail_sign = (residual > threshold).astype(int) - (residual < -threshold).astype(int)
        is_quadratic = 1 - np.abs(tail_sign)
        return is_quadratic.astype(object) * convert(Fraction(1, 2)), tail_sign.astype(object) * threshold


def _log_cosh_loss(actual: Any, predicted: Any, *settings: Any) -> Any:
    # log cosh x = log1p(cosh x − 1), and cosh x − 1 = u²/(2·(u + 1)) with u = expm1(x), so nothing cancels near 0.
    # Beyond x = 20 the slope is 1 to double precision, so clipping there prevents overflow at no cost in accuracy.
    scale = settings[0]
    magnitude = np.abs(actual - predicted)
    clipped = minimum(magnitude, 20 * scale)
    growth = np.expm1(clipped / scale)
    return scale * (scale * np.log1p(growth * growth / (2 * growth + 2)) + (magnitude - clipped))


class LogCosh(SmoothLoss):
    """A strictly convex counterpart of Huber loss. `scale` is in the outcome's unit, as Huber's threshold is."""

    scale: Fraction = Fraction(1)
    name = "log_cosh"
    definition = "scale²·log cosh(r / scale): about r²/2 for small r, and scale·|r| for large"
    best_constant = "a mean that resists outliers"
    unit_power = 2
    is_rational = False
    formula = staticmethod(_log_cosh_loss)

    def __post_init__(self) -> None:
        check_setting(self.name, float(self.scale) > 0, _("a scale above 0"))

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (self.scale,)

    @property
    def max_curvature(self) -> float:
        return 1.0

    @property
    def transition_width(self) -> float:
        return float(self.scale)

    def with_transition_width(self, width: float) -> LogCosh:
        return LogCosh(Fraction(width))

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        scale = settings[0]
        scaled_error = (eta - actual) / scale
        decay = np.exp(-2 * np.abs(scaled_error))
        sech_squared = 4 * decay / ((1 + decay) * (1 + decay))
        return _log_cosh_loss(actual, eta, scale), scale * np.tanh(scaled_error), sech_squared
