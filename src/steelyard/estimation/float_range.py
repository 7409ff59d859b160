"""Refuse a fit whose total or value is beyond the range of floats. Under underflow, any point passes for optimal."""

import math
import sys

import numpy as np

from steelyard.data.table import Block
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.models.build_problem import bind_outcomes
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import PiecewiseLinearLoss
from steelyard.tolerances import EPS, MAX_TOTAL_WITH_SLOPE_UNDERFLOW, UNDERFLOW_BOUND


def check_total_range(specification: FitSpecification, dataset: Dataset, total: float | None) -> None:
    """Raise InputError if the value overflows, or if underflow could exceed the tolerance on `total`.

    That tolerance is at least the loss of an error in the outcomes' last digit. Only a total near 0 takes a pass.
    """
    if total is None or not math.isfinite(total):
        return
    if math.isinf(specification.bound_objective.objective.compute_value(max(total, 0.0), dataset.counts)):
        raise InputError(_("Some values or weights are too large to square (beyond about 1e150). Rescale them."))
    if _has_total_underflow(specification, dataset, total) or _has_slope_underflow(specification, dataset, total):
        raise InputError(_("Some values or weights are too small to square (below about 1e-140). Rescale them."))


def _has_total_underflow(specification: FitSpecification, dataset: Dataset, total: float) -> bool:
    if total >= (min_total := UNDERFLOW_BOUND * max(dataset.counts.total_weight, 1.0)):
        return False
    loss, get_outcomes = bind_outcomes(specification)

    def summarise(block: Block) -> tuple[float, int]:
        sizes = np.abs(get_outcomes(block)) if loss.unit_power else np.ones(len(block))
        return float(block.apply_weights(sizes**loss.unit_power).sum()), int(np.count_nonzero(sizes))

    scale, nonzero_count = dataset.map_reduce(summarise)
    return bool(nonzero_count) and EPS**2 * scale < min_total


def _has_slope_underflow(specification: FitSpecification, dataset: Dataset, total: float) -> bool:
    """Whether a weight times a slope such as 1/|outcome| underflows, which drops that record from the total."""
    if total >= MAX_TOTAL_WITH_SLOPE_UNDERFLOW or dataset.weights is None:
        return False
    loss, get_outcomes = bind_outcomes(specification)
    if not isinstance(loss, PiecewiseLinearLoss) or loss.unit_power:
        return False

    def count_underflows(block: Block) -> int:
        lower, upper = loss.get_slopes(get_outcomes(block))
        return int(np.count_nonzero(block.apply_weights(upper - lower) < sys.float_info.min))

    return dataset.map_reduce(count_underflows) > 0
