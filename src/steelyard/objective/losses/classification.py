"""Classification losses.

With two classes, the outcome is 0 or 1 (under log loss, any share of trials) and the prediction is the probability
of 1. With more, the outcome is a class index and the prediction has one row of probabilities per class.
"""

import math
from dataclasses import field
from fractions import Fraction
from typing import Any, ClassVar, Literal

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.expressions.evaluate import multiply_chain_factors
from steelyard.i18n import _
from steelyard.jit.elementary import exp, log, log1p_unit, maximum, minimum
from steelyard.objective.links import LogitLink
from steelyard.objective.losses.base import Loss, NumberConverter, SmoothLoss, check_setting

_MAX_FLOAT = float(np.finfo(float).max)


class ClassificationLoss(Loss):
    """A loss whose outcome is a class."""

    positive: str | None = field(default=None, kw_only=True)
    predicts: ClassVar[Literal["number", "probability", "label"]] = "probability"
    functional = "probability"
    restricts_predictions = True

    def check_actual(self, actual: Array, block: Block) -> None:
        requirement = _(
            'outcomes of 0 or 1, or the label that counts as 1, as in {loss}(positive="yes")', loss=self.name
        )
        self.check_domain((actual == 0) | (actual == 1), actual, block, requirement)

    def check_predicted(self, predicted: Array, block: Block) -> None:
        self.check_domain((predicted >= 0) & (predicted <= 1), predicted, block, _("a probability between 0 and 1"))

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        """Return the loss per record, given class indices and a classes × records array of probabilities."""
        raise NotImplementedError


def _select_true_class(actual: Array, probabilities: Array) -> Array:
    return probabilities[actual.astype(np.intp), np.arange(len(actual))]


class LogLoss(ClassificationLoss, SmoothLoss):
    """The logarithmic score (Good, 1952), or cross-entropy."""

    base: Fraction = Fraction(2)
    name = "log"
    definition = "−log of the probability given to the actual class, in bits; `log(base=e)` gives nats"
    best_constant = "the share of each class"
    link_function = LogitLink()
    is_rational = False

    def __post_init__(self) -> None:
        check_setting(self.name, float(self.base) > 1, _("a base above 1"))

    @property
    def loss_per_nat(self) -> float:
        return 1 / math.log(self.base)

    @property
    def max_curvature(self) -> float:
        return self.loss_per_nat / 4

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (Fraction(self.loss_per_nat),)

    def check_actual(self, actual: Array, block: Block) -> None:
        requirement = _('outcomes from 0 to 1, or the label that counts as 1, as in log(positive="yes")')
        self.check_domain((actual >= 0) & (actual <= 1), actual, block, requirement)

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        # A class with a share of 0 gets a probability of at least 1, so that its term is 0 and not 0·∞.
        positive_term = actual * log(predicted + (actual == 0))
        negative_term = (1 - actual) * log(1 - predicted + (actual == 1))
        return 0.0 - (positive_term + negative_term) * settings[0]  # unary minus would give -0.0

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        return self.evaluate(np.ones(len(actual)), _select_true_class(actual, probabilities))

    def get_unit(self, outcome_unit: str | None) -> str | None:
        return {2.0: "bit", math.e: "nat"}.get(float(self.base))

    @staticmethod
    def derivatives_formula(actual: Any, eta: Any, *settings: Any) -> tuple[Any, Any, Any]:
        # Uses the log-odds against the majority class, which avoids cancellation in both tails.
        sign, minority_share, loss_per_nat = 1 - 2.0 * (actual > 0.5), minimum(actual, 1 - actual), settings[0]
        log_odds = sign * eta
        smaller_odds = exp(-np.abs(eta))
        larger_probability = 1 / (1 + smaller_odds)
        minority_probability = maximum(smaller_odds, 1.0 * (log_odds > 0)) * larger_probability
        minority_term = minority_share * minimum(maximum(log_odds, -_MAX_FLOAT), _MAX_FLOAT)  # avoids 0·∞
        losses = (maximum(log_odds, 0.0) - minority_term + log1p_unit(smaller_odds)) * loss_per_nat
        slope = sign * (minority_probability - minority_share) * loss_per_nat
        return losses, slope, smaller_odds * larger_probability * larger_probability * loss_per_nat

    def differentiate_in_mean(self, actual: Array, mean: Array) -> tuple[Array, Array]:
        # Finite where the true class has probability 1.
        reciprocals = np.array([1 / (1 - mean), -1 / mean])
        slopes = multiply_chain_factors(np.array(np.broadcast_arrays(1 - actual, actual, mean)[:2]), reciprocals)
        curvatures = multiply_chain_factors(slopes, reciprocals)
        return self.loss_per_nat * slopes.sum(axis=0), self.loss_per_nat * curvatures.sum(axis=0)

    @staticmethod
    def get_recession_signs(actual: Any) -> Any:
        return 1.0 * (actual == 1) - (actual == 0)

    def get_initial_eta(self, actual: Array) -> Array:
        return np.zeros(len(actual))

    def get_least_squares_target(self, actual: Array) -> Array:
        # The working response of iteratively reweighted least squares at η = 0.
        return np.asarray(4 * actual - 2)


class Brier(ClassificationLoss):
    """The quadratic score (Brier, 1950)."""

    name = "brier"
    definition = "(probability − outcome)², summed over the classes where there are more than two"
    best_constant = "the share of each class"
    fit_instead = "log"

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        return (predicted - actual) * (predicted - actual)

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        class_count = len(probabilities)
        one_hot = (np.arange(class_count)[:, None] == actual).astype(int)
        losses: Array = self.evaluate(one_hot, probabilities, convert).sum(axis=0)
        return losses if class_count > 2 else losses / 2

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, (1.0 if class_count <= 2 else 2.0)


class LabelLoss(ClassificationLoss):
    """A loss of the predicted label. With `threshold`, the prediction is a probability that is converted to a label."""

    threshold: Fraction | None = field(default=None, kw_only=True)
    predicts = "label"
    fit_instead = "log"

    def __post_init__(self) -> None:
        check_setting(self.name, self.threshold is None or 0 <= self.threshold <= 1, _("a threshold between 0 and 1"))

    def check_predicted(self, predicted: Array, block: Block) -> None:
        if self.threshold is not None:
            super().check_predicted(predicted, block)
        else:
            requirement = _("predicted labels; for a probability write {loss}(threshold=0.5)", loss=self.name)
            self.check_domain(self.is_label(predicted), predicted, block, requirement)

    def is_label(self, predicted: Array) -> Array:
        return np.asarray((predicted == 0) | (predicted == 1))


class MisclassificationCost(LabelLoss):
    """Misclassification cost, with separate costs for false positives and false negatives."""

    fp: Fraction = Fraction(1)
    fn: Fraction = Fraction(1)
    name = "cost"
    definition = "fp for a false positive, fn for a false negative"
    best_constant = "the cheapest label"
    has_error_costs = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.name, min(self.fp, self.fn) >= 0, _("costs of 0 or more"))

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return self.fp, self.fn, (Fraction(1, 2) if self.threshold is None else self.threshold)

    @property
    def is_two_valued(self) -> bool:
        return self.fp == self.fn or 0 in (self.fp, self.fn)

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        false_positive_cost, false_negative_cost, threshold = settings
        # As integers, since a FLINT rational cannot be multiplied by a NumPy boolean.
        is_positive, is_negative = 1 * (predicted > threshold), 1 * (predicted <= threshold)
        return (1 - actual) * false_positive_cost * is_positive + actual * false_negative_cost * is_negative

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, float(max(self.fp, self.fn))


class ZeroOne(LabelLoss):
    name = "zero_one"
    definition = "1 for a wrong label, else 0"
    best_constant = "the most frequent label"

    @property
    def settings(self) -> tuple[Fraction, ...]:
        # The 1 gives the result the number type in use. A negative threshold stands for None, for Numba.
        return Fraction(1), (Fraction(-1) if self.threshold is None else self.threshold)

    @property
    def compares_labels(self) -> bool:
        return self.threshold is None

    @property
    def is_two_valued(self) -> bool:
        return True

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        one, threshold = settings
        label = predicted if threshold < 0 else (1 * (predicted > threshold)) * one
        return (1 * (actual != label)) * one

    def check_actual(self, actual: Array, block: Block) -> None:
        if self.threshold is not None:
            super().check_actual(actual, block)

    def is_label(self, predicted: Array) -> Array:
        return np.asarray(predicted == np.rint(predicted))

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        """Predict the most probable class. Tied classes share the credit, so the order of classes has no effect."""
        maximum = probabilities.max(axis=0)
        is_correct = (_select_true_class(actual, probabilities) == maximum).astype(int)
        tie_count = (probabilities == maximum).sum(axis=0)
        return np.asarray(1 - is_correct * convert(Fraction(1)) / tie_count)

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, 1.0
