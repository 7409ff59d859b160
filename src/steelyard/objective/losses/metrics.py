"""Named metrics. Each stands for a whole objective: a loss per record and an aggregate.

A metric is a frozen dataclass whose fields are its settings, listed in `registry.METRICS`.
"""

import math
from fractions import Fraction
from typing import ClassVar

from steelyard.frozen import FrozenDataclass
from steelyard.i18n import Message, _, gloss_keyword
from steelyard.objective.losses.base import Loss, check_setting
from steelyard.objective.losses.clipped import build_log_loss
from steelyard.objective.losses.regression import (
    Absolute,
    AbsolutePercentage,
    SeriesRootSquared,
    Squared,
    SymmetricPercentage,
)


class Metric(FrozenDataclass):
    name: ClassVar[str]
    definition: ClassVar[str]  # Markdown in r = actual − predicted, for the table in the docs
    loss: ClassVar[Loss]  # override `build_loss` instead if the loss depends on the settings
    aggregate: ClassVar[str] = "mean"

    def build_loss(self) -> Loss:
        """Return the loss per record."""
        return self.loss

    def format_loss(self) -> str:
        """Return the text of the loss per record, for the printed objective."""
        return self.build_loss().name

    def describe(self, expansion: Message, denominator: str) -> Message:
        """State the metric in words, given the description of its loss and aggregate and the formatted denominator."""
        return _("{metric}: {definition}", metric=gloss_keyword(self.name), definition=expansion)


class SumSquaredError(Metric):
    name = "sse"
    definition = "Σ r²"
    loss = Squared()
    aggregate = "sum"


class MeanSquaredError(Metric):
    name = "mse"
    definition = "The mean of r²"
    loss = Squared()


class RootMeanSquaredError(Metric):
    name = "rmse"
    definition = "The root of `mse`"
    loss = Squared()
    aggregate = "root_mean"


class MeanAbsoluteError(Metric):
    name = "mae"
    definition = "The mean of |r|"
    loss = Absolute()


class MeanAbsolutePercentageError(Metric):
    name = "mape"
    definition = "The mean of |r / actual|; an actual of 0 is an error"
    loss = AbsolutePercentage()

    def format_loss(self) -> str:
        return "|actual − predicted| / |actual|"


class SymmetricMeanAbsolutePercentageError(Metric):
    factor: Fraction = Fraction(2)
    name = "smape"
    definition = "The mean of factor·|r| / (|actual| + |predicted|), with 0/0 as 0. utilsforecast's is `smape(1)`"

    def build_loss(self) -> Loss:
        return SymmetricPercentage(self.factor)

    def format_loss(self) -> str:
        return f"{float(self.factor):g}·|actual − predicted| / (|actual| + |predicted|)"


class MeanLogLoss(Metric, kw_only=True):
    clip: Fraction | None = None
    positive: str | None = None
    name = "log_loss"
    definition = "The mean of `log(base=e)`, in nats"

    def build_loss(self) -> Loss:
        return build_log_loss(base=Fraction(math.e), clip=self.clip, positive=self.positive)

    def format_loss(self) -> str:
        settings = ["base=e"]
        if self.clip is not None:
            settings.append(f"clip={float(self.clip):g}")
        if self.positive is not None:
            settings.append(f"positive={self.positive}")
        return f"log({', '.join(settings)})"


class WeightedAbsolutePercentageError(Metric):
    name = "wape"
    definition = "Σ |r| / Σ |actual|"
    loss = Absolute()
    aggregate = "ratio"


class ScaledError(Metric):
    """The mean over series of an error, divided by that of the naive forecast (Hyndman and Koehler, 2006)."""

    m: Fraction = Fraction(1)  # the seasonal period
    aggregate = "ratio"
    power: ClassVar[int]

    def __post_init__(self) -> None:
        check_setting(self.name, self.m.denominator == 1 and 1 <= self.m <= 10**9, _("a whole seasonal period m ≥ 1"))

    @property
    def lag(self) -> int:
        return int(self.m)

    def describe(self, expansion: Message, denominator: str) -> Message:
        return _(
            "{metric}: each series' {error}, divided by that of the lag-{lag} naive forecast on its training rows; "
            "summed, and divided by {count} series",
            metric=self.name,
            error=_("mean absolute error") if self.power == 1 else _("root mean squared error"),
            lag=self.lag,
            count=denominator,
        )


class MeanAbsoluteScaledError(ScaledError):
    name = "mase"
    definition = "The mean over series of `mae` / the `mae` of the lag-m naive forecast in `train`"
    loss = Absolute()
    power = 1


class RootMeanSquaredScaledError(ScaledError):
    name = "rmsse"
    definition = "The same with `rmse`"
    loss = SeriesRootSquared()
    power = 2
