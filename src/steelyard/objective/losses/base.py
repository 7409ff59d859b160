"""Base classes of losses. A loss is a frozen dataclass whose fields are its settings, listed in `registry.LOSSES`."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.expressions.ast import Node
from steelyard.expressions.units import format_residual_unit
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import Message, _
from steelyard.objective.links import Link

# Converts a setting to the number type in use: float, or an exact rational.
type NumberConverter = Callable[[Fraction], Any]
type Functional = Literal["mean", "quantile", "expectile", "probability"]


class Loss(FrozenDataclass):
    """A loss per record. A direct subclass can score predictions, but cannot be fitted with a proof."""

    name: ClassVar[str]
    definition: ClassVar[str] = ""  # Markdown in r = actual − predicted, for the table in the docs
    best_constant: ClassVar[str] = ""  # likewise: the constant prediction that minimises the loss

    predicts: ClassVar[Literal["number", "probability", "label"]] = "number"
    link_function: ClassVar[Link] = Link()  # the scale on which a model formula is linear
    functional: ClassVar[Functional | None] = None  # what the loss is a consistent score for (Gneiting, 2011)
    unit_power: ClassVar[float] = 0  # the loss is in the outcome's unit to this power
    is_rational: ClassVar[bool] = True  # rational arguments give a rational loss
    fit_instead: ClassVar[str | None] = None  # for a loss that can only score: the name of the loss to fit

    is_smooth: ClassVar[bool] = False
    is_piecewise_linear: ClassVar[bool] = False
    is_least_squares: ClassVar[bool] = False
    has_piecewise_linear_root: ClassVar[bool] = False  # so minimising its maximum is a linear program
    has_error_costs: ClassVar[bool] = False  # it has the settings `fp` and `fn`
    is_distribution: ClassVar[bool] = False  # the prediction is a forecast distribution, not one value
    is_series_root: ClassVar[bool] = False  # a record's loss is its share of a root that is taken over its series
    restricts_predictions: ClassVar[bool] = False  # `check_predicted` can raise

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        """Return the loss per record. Must accept floats and arrays of floats or rationals, and compile with Numba.

        Numba can call functions but not methods, so a formula that another formula calls is a module-level function.
        """
        raise NotImplementedError

    @property
    def settings(self) -> tuple[Fraction, ...]:
        """The arguments that `formula` takes after the prediction."""
        return ()

    @cached_property
    def float_settings(self) -> tuple[float, ...]:
        return tuple(map(float, self.settings))

    @property
    def link(self) -> str | None:
        """The name of the link function, or None for the identity."""
        return self.link_function.name

    @property
    def level(self) -> float:
        """The level of a quantile or expectile `functional`."""
        return 0.5

    @property
    def custom_expression(self) -> Node | None:
        """The parsed expression of a user-written loss."""
        return None

    @property
    def is_classification(self) -> bool:
        return self.predicts != "number"

    @property
    def positive(self) -> str | None:
        """The label that counts as 1, if the loss names one."""
        return None

    @property
    def threshold(self) -> Fraction | None:
        """The probability above which a prediction is positive, if the loss sets one."""
        return None

    @property
    def is_binary_only(self) -> bool:
        """Whether probabilities of several classes must first be reduced to that of the positive class."""
        return bool(self.positive or self.threshold is not None or self.has_error_costs)

    @property
    def compares_labels(self) -> bool:
        """Whether the loss only tests the predicted and actual labels for equality, so that any labels are valid."""
        return False

    @property
    def is_two_valued(self) -> bool:
        """Whether the loss only takes the two end values of its range."""
        return False

    def evaluate(self, actual: Array, predicted: Array, convert: NumberConverter = float) -> Array:
        """Return the loss per record."""
        losses: Array = self.formula(actual, predicted, *map(convert, self.settings))
        return losses

    def check_actual(self, actual: Array, block: Block) -> None:
        """Raise `InputError` for an outcome outside the domain of the loss."""

    def check_predicted(self, predicted: Array, block: Block) -> None:
        """Raise `InputError` for a prediction outside the domain of the loss."""

    def get_unit(self, outcome_unit: str | None) -> str | None:
        """Return the unit of the loss."""
        return format_residual_unit(outcome_unit, self.unit_power) if self.unit_power else None

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        """Return the infimum and supremum of the loss of one record."""
        return 0.0, np.inf

    def check_domain(self, is_valid: Array, values: Array, block: Block, requirement: Message) -> None:
        """Raise `InputError`, naming the row and its value, at the first false element of `is_valid`."""
        if not is_valid.all():
            index = is_valid.argmin()
            raise InputError(
                _(
                    "Row {row} has {value}, but {loss} loss needs {need}. Correct that row, or choose another loss.",
                    row=block.format_row(index),
                    value=f"{float(values[index]):g}",
                    loss=self.name,
                    need=requirement,
                )
            )


class SmoothLoss(Loss):
    """A loss that is convex and continuously differentiable in the linear predictor η."""

    is_smooth = True
    expected_curvature: ClassVar[float | None] = None  # the expected curvature, for a deviance of unknown dispersion

    @property
    def loss_per_nat(self) -> float | None:
        """The loss per unit of negative log-likelihood, if the likelihood has no dispersion parameter."""
        return None

    @property
    def max_curvature(self) -> float:
        """A bound on the second derivative in η, at every outcome and every η."""
        return np.inf

    @property
    def linear_threshold(self) -> float | None:
        """The absolute residual beyond which the loss is exactly linear, if any."""
        return None

    @property
    def transition_width(self) -> float | None:
        """The absolute residual at which a robust loss changes from quadratic to roughly linear growth, if it does."""
        return None

    def with_transition_width(self, width: float) -> SmoothLoss:
        """Return this loss with another `transition_width`, for continuation."""
        raise NotImplementedError

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        """Return the loss and its first two derivatives in η. Must accept arrays of floats, and compile with Numba."""
        raise NotImplementedError

    def evaluate_derivatives(self, actual: Array, eta: Array) -> tuple[Array, Array, Array]:
        """Return the loss, slope and curvature per record, as functions of η."""
        return self.derivatives_formula(actual, eta, *self.float_settings)

    def evaluate_in_mean(self, actual: Array, mean: Array) -> tuple[Array, Array, Array]:
        """Return the loss, slope and curvature as functions of the mean. The loss is NaN outside the link's domain."""
        lower, upper = self.link_function.mean_bounds
        losses = np.where((mean >= lower) & (mean <= upper), self.evaluate(actual, mean), np.nan)
        return losses, *self.differentiate_in_mean(actual, mean)

    def differentiate_in_mean(self, actual: Array, mean: Array) -> tuple[Array, Array]:
        """Return the slope and curvature in the mean, by the chain rule.

        Override it if the loss can be finite on the boundary of the link's domain, where the rule gives 0·∞.
        """
        _losses, slope, curvature = self.evaluate_derivatives(actual, self.link_function.apply(mean))
        return self.link_function.apply_chain_rule(mean, slope, curvature)

    def get_relative_loss(self) -> SmoothLoss | None:
        """Return the variant whose η is measured from `get_origin(actual)`, or None if there is none.

        It resolves a near-perfect fit, where rounding η itself would change the loss by more than its value.
        """
        return None

    def get_origin(self, actual: Array) -> Array:
        """Return the linear predictor at which the η of this loss is 0."""
        return np.zeros(len(actual))

    @staticmethod
    def get_recession_signs(actual: Any) -> Any:
        """Return, per record, the sign of the direction of η in which the loss decreases without attaining a minimum.

        The sign is 0 for a record that has a minimum. Return None if every record has one.
        """
        return None

    def compute_margins(self, actual: Array, eta_change: Array) -> Array:
        """Return margins, linear in `eta_change`, that are all ≥ 0 iff it is a recession direction for the record."""
        signs = self.get_recession_signs(actual)
        if signs is None:
            signs = np.zeros(len(actual))
        has_minimum = signs == 0
        return np.asarray(np.array([signs + has_minimum, signs - has_minimum]) * eta_change)

    def get_recession_slopes(self, actual: Array, slope: Array) -> Array | None:
        """Return |slope| for each record whose loss has no minimum, and a huge number for the others."""
        signs = self.get_recession_signs(actual)
        return None if signs is None else np.abs(slope) + (signs == 0) * 1e150

    def evaluate_limit_derivatives(self, actual: Array, eta: Array, is_divergent: Array) -> tuple[Array, Array, Array]:
        """Return the loss, slope and curvature in the limit where the margins marked `is_divergent` are infinite."""
        is_finite = ~is_divergent.all(axis=0)
        losses, slope, curvature = self.evaluate_derivatives(actual, eta * is_finite)
        return losses * is_finite, slope * is_finite, curvature * is_finite

    def get_quadratic_piece(self, residual: Array, convert: NumberConverter) -> tuple[Array, Array]:
        """For a rational loss, return c and b such that it equals c·r² + b·r + constant near each residual r."""
        raise NotImplementedError

    def get_initial_eta(self, actual: Array) -> Array:
        """Return a finite initial η for each outcome."""
        return actual

    def get_least_squares_target(self, actual: Array) -> Array:
        """Return a working response on the scale of η, whose least-squares fit initialises a nonlinear model."""
        return self.get_initial_eta(actual)


class PiecewiseLinearLoss(Loss):
    """A convex loss of two linear pieces that meet at a residual of zero."""

    is_piecewise_linear = True

    def get_slopes(self, actual: Array, convert: NumberConverter = float) -> tuple[Any, Any]:
        """Return the slopes in the residual, for negative and for positive residuals."""
        raise NotImplementedError


def evaluate_piecewise_linear(residuals: Array, lower_slope: Any, upper_slope: Any) -> Array:
    """Return the losses for the slopes of `PiecewiseLinearLoss.get_slopes`, in floats or in fractions."""
    return np.asarray(np.maximum(residuals * lower_slope, residuals * upper_slope))


def check_setting(loss_name: str, is_valid: bool, requirement: Message) -> None:
    if not is_valid:
        raise InputError(_("{loss} loss needs {need}.", loss=loss_name, need=requirement))
