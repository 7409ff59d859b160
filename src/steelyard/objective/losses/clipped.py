"""Log loss with clipped probabilities."""

import math
from dataclasses import field
from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.i18n import _
from steelyard.jit.elementary import log
from steelyard.objective.losses.base import Loss, NumberConverter, check_setting
from steelyard.objective.losses.classification import ClassificationLoss, LogLoss


class ClippedLogLoss(ClassificationLoss):
    """Log loss of the probability clipped to [clip, 1 − clip]. It is not convex, so it can only score."""

    base: Fraction = Fraction(2)
    clip: Fraction = field(kw_only=True)
    name = "log"
    is_rational = False
    fit_instead = "log"

    def __post_init__(self) -> None:
        check_setting(self.name, 0 < float(self.clip) < 0.5, _("a clip between 0 and 0.5"))

    @property
    def settings(self) -> tuple[Fraction, ...]:
        return (*LogLoss(self.base).settings, self.clip)

    @staticmethod
    def formula(actual: Any, predicted: Any, *settings: Any) -> Any:
        loss_per_nat, clip = settings[0], settings[1]
        true_class_probability = np.minimum(np.maximum(np.abs(1 - actual - predicted), clip), 1 - clip)
        return 0.0 - log(true_class_probability) * loss_per_nat

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        return LogLoss(self.base).evaluate_multiclass(
            actual, probabilities.clip(float(self.clip), 1 - float(self.clip))
        )

    def get_unit(self, outcome_unit: str | None) -> str | None:
        return LogLoss(self.base).get_unit(outcome_unit)

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, -math.log(self.clip, self.base) * (1 + 1e-12)  # the margin covers the rounding of the logarithm


def build_log_loss(clip: Fraction | None = None, **settings: Any) -> Loss:
    return LogLoss(**settings) if clip is None else ClippedLogLoss(clip=clip, **settings)
