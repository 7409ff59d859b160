"""The input to every interval method: the losses, their sampling design, and statistics computed on demand."""

import math
from functools import cached_property

import numpy as np

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.inference.dependence import Dependence
from steelyard.inference.score_covariance import find_small_sample_reason
from steelyard.reweighting.loss_stream import LossStream
from steelyard.reweighting.raking import Raking, regress_on_margins
from steelyard.risk_estimation.loss_summary import LossSummary
from steelyard.risk_estimation.tail_index import choose_tail_size
from steelyard.risk_estimation.unseen_losses import UnseenLossEstimator
from steelyard.risk_estimation.variance import VarianceEstimate, estimate_variance
from steelyard.tolerances import TIE_TOLERANCE


class LossStatistics(FrozenDataclass):
    stream: LossStream
    summary: LossSummary
    loss_range: tuple[float, float]
    dependence: Dependence
    is_two_valued: bool  # the loss function takes only the two ends of `loss_range`
    variance_inflation: Array | None  # per candidate; None without cross-validation
    raking: Raking | None
    target_row_count: int | None  # if the target is a table
    is_weighted: bool  # by weights of the objective, other than frequency weights
    stated_variance: float | None
    unseen_estimator: UnseenLossEstimator | None = None  # None if the stream does not hold the losses of predictions

    @property
    def candidate_count(self) -> int:
        return len(self.summary.weighted_sums)

    @property
    def range_width(self) -> float:
        return self.loss_range[1] - self.loss_range[0]

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.range_width)

    @property
    def is_cross_validated(self) -> bool:
        return self.variance_inflation is not None

    @property
    def is_iid(self) -> bool:
        """Whether these are fixed predictions on independent records of equal weight."""
        is_unweighted = self.summary.has_equal_weights and self.raking is None
        return is_unweighted and self.dependence.is_independent and not self.is_cross_validated

    @property
    def is_post_stratified(self) -> bool:
        """Whether the only departure from `is_iid` is one margin of stated shares, which fixes the weights."""
        if self.raking is None or len(self.raking.margins) > 1 or self.target_row_count is not None:
            return False
        return self.dependence.is_independent and not self.is_weighted and not self.is_cross_validated

    @cached_property
    def means(self) -> Array:
        return self.summary.means

    @property
    def leader(self) -> int:
        return int(self.means.argmin())

    @cached_property
    def differences(self) -> Array:
        """Entry (i, j) is the mean loss of candidate i minus that of candidate j."""
        return self.means[:, None] - self.means

    @cached_property
    def is_tied(self) -> Array:
        """Whether each pair of means is equal up to rounding."""
        magnitudes = np.abs(self.means)
        return np.asarray(np.abs(self.differences) <= TIE_TOLERANCE * (magnitudes[:, None] + magnitudes))

    @cached_property
    def variance(self) -> VarianceEstimate:
        regression = None if self.raking is None else regress_on_margins(self.stream, self.raking, self.means)
        tail_size = 0 if math.isfinite(self.loss_range[1]) else choose_tail_size(self.summary.record_count)
        # Under autocorrelation, the category means are too uncertain to be regressed out.
        adjustment = regression.predict_rows if regression is not None and self.dependence.time is None else None
        estimate = estimate_variance(
            self.stream, self.summary, self.dependence, tail_size, adjustment, self.unseen_estimator
        )
        if regression is not None and self.target_row_count is not None:
            # The target's shares are themselves estimated from a sample.
            scores = regression.fitted * np.sqrt(regression.raking.cell_shares / self.target_row_count)
            estimate = estimate.add_independent_error(scores, self.leader)
        if self.variance_inflation is not None:
            estimate = estimate.inflate_variances(self.variance_inflation)
        return estimate

    @property
    def effective_n(self) -> float:
        return self.summary.record_count if self.summary.has_equal_weights else self.variance.effective_n

    @cached_property
    def small_sample_reason(self) -> str | None:
        """Why the sample is too small for an approximate interval, or None if it is large enough."""
        return find_small_sample_reason(self.variance.units)
