"""Metrics that are functions of the whole sample, not sums of losses. Their values are scikit-learn's.

Each is also its own `Loss`, which validates and encodes the records. Its `formula` returns the encoded prediction,
which `compute_value` and `compute_influence` receive for all the records at once.
"""

import math
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.i18n import Message, _
from steelyard.objective.losses.base import Loss, NumberConverter
from steelyard.objective.losses.classification import ClassificationLoss, LabelLoss, ZeroOne
from steelyard.objective.losses.metrics import Metric
lazy from steelyard.objective.rates import RATES, Confusion
lazy from steelyard.objective.sorted_scores import SortedScores, sum_above_cuts, sum_below_cuts

DEFAULT_THRESHOLD = Fraction(1, 2)


class SampleMetric(Metric, Loss):
    """By default, the largest value is the best."""

    is_rational = False
    related_loss: ClassVar[str]  # the loss to use where a sum over records is needed
    value_range: ClassVar[tuple[float, float]] = (0.0, 1.0)
    is_signed_error: ClassVar[bool] = False  # the value nearest to 0 is the best

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        return predicted

    def build_loss(self) -> Loss:
        return self

    def convert_to_loss(self, value: float) -> float:
        """Return a quantity that is smallest for the best value."""
        return abs(value) if self.is_signed_error else -value

    def compute_value(self, actual: Array, predicted: Array, weights: Array | None) -> float:
        """Return NaN if the metric is undefined on these records."""
        return _average(predicted, weights)

    def compute_influence(self, actual: Array, predicted: Array, weights: Array | None, value: float) -> Array:
        """Return the empirical influence function: the total weight times d value / d weight, for each record."""
        return predicted - value

    def describe(self, expansion: Message, denominator: str) -> Message:
        direction = _("the nearest to 0 is best") if self.is_signed_error else _("the largest is best")
        return _("{metric} ({direction}): {definition}", metric=self.name, direction=direction, definition=expansion)

    def describe_value(self) -> Message:
        raise NotImplementedError

    def build_undefined_error(self) -> InputError:
        return InputError(
            _(
                "{metric} is undefined, since every record has the same outcome. Use {loss} loss, or more records.",
                metric=self.name,
                loss=self.related_loss,
            )
        )

    def build_unsupported_error(self) -> InputError:
        return InputError(
            _(
                "{metric} is not a sum of losses, so only score, compare and risk take it. Use {loss} loss here, "
                "then evaluate the result under {metric}.",
                metric=self.name,
                loss=self.fit_instead,
            )
        )

    def describe_unavailable(self, feature: str) -> Message:
        return _(
            "{metric} is not a sum of losses, so these do not apply: {feature}. For them, use {loss} loss.",
            metric=self.name,
            feature=feature,
            loss=self.related_loss,
        )


def _describe_default_threshold(definition: Message) -> Message:
    return _("{definition}; where no rule sets a threshold, it is 0.5", definition=definition)


def _average(values: Array, weights: Array | None) -> float:
    return float(np.average(values, weights=weights))


class RankMetric(SampleMetric, ClassificationLoss):
    """A metric of the order of the scores, which need not be probabilities."""

    predicts = "label"
    related_loss = fit_instead = "log"

    @property
    def threshold(self) -> Fraction:
        return DEFAULT_THRESHOLD  # any threshold marks the predictions as scores, not labels

    def check_predicted(self, predicted: Array, block: Block) -> None:
        pass


def _sum_classes_by_level(actual: Array, predicted: Array, weights: Array | None) -> tuple[SortedScores, Array, Array]:
    is_positive = actual == 1
    scores = SortedScores(predicted, is_positive)
    positives = scores.sum_by_level(weights, is_positive)
    return scores, positives, scores.sum_by_level(weights) - positives


class RocAuc(RankMetric):
    """The Mann–Whitney statistic. Its influence values are the placement values of DeLong et al. (1988)."""

    name = "auc"
    definition = "The area under the ROC curve, of any scores. Ties count half"

    def describe_value(self) -> Message:
        return _("the share of positive-negative pairs that are ranked in the right order")

    def compute_value(self, actual: Array, predicted: Array, weights: Array | None) -> float:
        _scores, positives, negatives = _sum_classes_by_level(actual, predicted, weights)
        if not (positives.any() and negatives.any()):
            return math.nan
        return min(1.0, _average(self._compute_placements(negatives), positives))

    def compute_influence(self, actual: Array, predicted: Array, weights: Array | None, value: float) -> Array:
        scores, positives, negatives = _sum_classes_by_level(actual, predicted, weights)
        prevalence = _average(actual, weights)
        of_positive = (self._compute_placements(negatives) - value) / prevalence
        of_negative = (1 - self._compute_placements(positives) - value) / (1 - prevalence)
        return np.where(actual == 1, of_positive[scores.level_indices], of_negative[scores.level_indices])

    @staticmethod
    def _compute_placements(level_sums: Array) -> Array:
        below = sum_below_cuts(level_sums)
        return np.asarray((below[:-1] + below[1:]) / (2 * below[-1]))


class AveragePrecision(RankMetric):
    name = "average_precision"
    definition = "The mean, over the positives, of the precision at each one's score"

    def describe_value(self) -> Message:
        return _("the mean precision at the score of each positive")

    def compute_value(self, actual: Array, predicted: Array, weights: Array | None) -> float:
        _scores, positives, negatives = _sum_classes_by_level(actual, predicted, weights)
        if not positives.any():
            return math.nan
        return _average(sum_above_cuts(positives)[:-1] / sum_above_cuts(positives + negatives)[:-1], positives)

    def compute_influence(self, actual: Array, predicted: Array, weights: Array | None, value: float) -> Array:
        scores, positives, negatives = _sum_classes_by_level(actual, predicted, weights)
        selected = sum_above_cuts(positives + negatives)[:-1]
        precisions = sum_above_cuts(positives)[:-1] / selected
        # A record changes the precision of every positive at or below its level.
        of_negative = -np.cumsum(positives * precisions / selected)
        of_positive = of_negative + np.cumsum(positives / selected) + precisions - value
        derivatives = np.where(actual == 1, of_positive[scores.level_indices], of_negative[scores.level_indices])
        return np.asarray(derivatives / _average(actual, weights))


class F1(SampleMetric, LabelLoss):
    name = "f1"
    definition = "2·tp / (2·tp + fp + fn)"
    related_loss = "cost"

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (DEFAULT_THRESHOLD if self.threshold is None else self.threshold,)

    @property
    def is_binary_only(self) -> bool:
        return True

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, 1.0

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        return 1.0 * (predicted > settings[0])

    def check_predicted(self, predicted: Array, block: Block) -> None:
        ClassificationLoss.check_predicted(self, predicted, block)

    def describe_value(self) -> Message:
        if self.threshold is None:
            return _describe_default_threshold(_("the harmonic mean of precision and recall"))
        return _(
            "the harmonic mean of precision and recall, with a probability above {threshold} as positive",
            threshold=f"{float(self.threshold):g}",
        )

    def compute_value(self, actual: Array, predicted: Array, weights: Array | None) -> float:
        totals = Confusion(*(_average(counts, weights) for counts in Confusion.from_records(actual, predicted)))
        return float(totals.compute_rate(self.name))

    def compute_influence(self, actual: Array, predicted: Array, weights: Array | None, value: float) -> Array:
        numerators, denominators = RATES[self.name](*Confusion.from_records(actual, predicted))
        return np.asarray((numerators - value * denominators) / (_average(denominators, weights) or 1))


class Accuracy(SampleMetric, ZeroOne):
    name = "accuracy"
    definition = "1 − the mean of `zero_one`"
    related_loss = "zero_one"

    def describe_value(self) -> Message:
        if self.threshold is None:
            return _describe_default_threshold(_("the share of correct labels"))
        return _(
            "the share of correct labels, with a probability above {threshold} as positive",
            threshold=f"{float(self.threshold):g}",
        )

    def is_label(self, predicted: Array) -> Array:
        return np.asarray(super().is_label(predicted) | ((predicted > 0) & (predicted < 1)))

    def evaluate(self, actual: Array, predicted: Array, convert: NumberConverter = float) -> Array:
        if self.threshold is not None or (predicted == np.rint(predicted)).all():
            return np.asarray(1 - ZeroOne.formula(actual, predicted, *self.float_settings))
        if not np.isin(actual, (0, 1)).all() or predicted.min() < 0 or predicted.max() > 1:
            raise InputError(
                _("One probability needs labels of 0 or 1. Pass predicted labels, or a probability for each class.")
            )
        return np.asarray(1.0 * (actual == (predicted > float(DEFAULT_THRESHOLD))))

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        return np.asarray(1 - super().evaluate_multiclass(actual, probabilities, convert))


class RSquared(SampleMetric):
    name = "r2"
    definition = "1 − `mse` / the variance of the outcome"
    related_loss = fit_instead = "squared"
    value_range = (-math.inf, 1.0)

    def describe_value(self) -> Message:
        return _("1 − the mean squared error over the variance of the outcome")

    def compute_value(self, actual: Array, predicted: Array, weights: Array | None) -> float:
        if actual.min() == actual.max():
            return math.nan
        errors, deviations = self._compute_squares(actual, predicted, weights)
        return 1 - _average(errors, weights) / _average(deviations, weights)

    def compute_influence(self, actual: Array, predicted: Array, weights: Array | None, value: float) -> Array:
        errors, deviations = self._compute_squares(actual, predicted, weights)
        return ((1 - value) * deviations - errors) / _average(deviations, weights)

    @staticmethod
    def _compute_squares(actual: Array, predicted: Array, weights: Array | None) -> tuple[Array, Array]:
        """Return the squared errors and squared deviations, on a scale on which the latter cannot overflow."""
        scale = np.ptp(actual)
        return ((actual - predicted) / scale) ** 2, ((actual - _average(actual, weights)) / scale) ** 2


class Bias(SampleMetric):
    name = "bias"
    definition = "The mean of predicted − actual. The nearest to 0 is best"
    related_loss = fit_instead = "squared"
    value_range = (-math.inf, math.inf)
    is_signed_error = True
    unit_power = 1

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        return predicted - actual

    def describe_value(self) -> Message:
        return _("the mean of predicted − actual")


SAMPLE_METRICS: list[type[Metric]] = [RocAuc, AveragePrecision, F1, Accuracy, RSquared, Bias]
