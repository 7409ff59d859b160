"""How closely a new row must follow the dependence among a fit's columns for its prediction to be estimable."""

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.dependence import summarise_inputs
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Column, list_names
from steelyard.models.model import Model
from steelyard.models.prediction import build_gradient_trees, evaluate_gradients
from steelyard.tolerances import (
    DISTANT_ORIGIN_RATIO,
    ESTIMABILITY_MARGIN,
    ESTIMABILITY_TOLERANCE,
    MIN_ESTIMABILITY_TOLERANCE,
)


def compute_estimability_tolerances(model: Model, dataset: Dataset, null_directions: Array) -> list[float] | None:
    """Return a relative tolerance for each column of `null_directions`, or None if the default applies to all.

    The default is relative to the magnitude of the terms, which for a timestamp can exceed its whole range.
    """
    if model.linear_form is None:
        return None
    relative_ranges = {
        name: (summary.high - summary.low) / abs(summary.high)
        for name, summary in summarise_inputs(dataset, model.predictors).items()
        if DISTANT_ORIGIN_RATIO * (summary.high - summary.low) < abs(summary.high)
    }
    if not relative_ranges:
        return None
    gradients = [build_gradient_trees(tree, list(model.params)) for tree in model.predictors]
    parameter_ranges = [
        min((relative_ranges.get(name, 1.0) for tree in trees for name in list_names(tree, Column)), default=1.0)
        for trees in zip(*gradients, strict=True)
    ]
    direction_ranges = np.where(null_directions != 0, np.array(parameter_ranges)[:, None], 1.0).min(axis=0)

    def measure_residuals(block: Block) -> Array:
        jacobian = np.vstack([evaluate_gradients(trees, {}, block) for trees in gradients])
        magnitudes = np.abs(jacobian) @ np.abs(null_directions)
        residuals = np.abs(jacobian @ null_directions) / np.where(magnitudes > 0, magnitudes, 1.0)
        return np.asarray(residuals.max(axis=0, initial=0.0))

    largest_residuals = np.max(list(dataset.map_blocks(measure_residuals)), axis=0)
    tolerances = np.fmax(ESTIMABILITY_TOLERANCE * direction_ranges, ESTIMABILITY_MARGIN * largest_residuals)
    return list(map(float, np.clip(tolerances, MIN_ESTIMABILITY_TOLERANCE, ESTIMABILITY_TOLERANCE)))
