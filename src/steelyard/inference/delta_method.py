"""The standard error of a prediction, by the delta method."""

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.expressions.ast import Node
from steelyard.models.prediction import evaluate_gradients
from steelyard.results.fit import Uncertainty
lazy from steelyard.design.coordinates import combine_trees
lazy from steelyard.expressions.precise import evaluate_precisely


def compute_prediction_stderr(
    fit_params: dict[str, float], uncertainty: Uncertainty, gradients: list[Node], block: Block
) -> Array:
    components = compute_error_components(fit_params, uncertainty, gradients, block)
    return np.asarray(np.linalg.norm(components, axis=1))


def compute_error_components(
    fit_params: dict[str, float],
    uncertainty: Uncertainty,
    gradients: list[Node],
    block: Block,
    jacobian: Array | None = None,
) -> Array:
    """Return gradient·F on each row, where the covariance is F·Fᵀ. `jacobian` holds the values of `gradients`.

    The rows of F whose terms cancel are combined with their gradients in higher precision.
    """
    factor, precise_factor = np.array(uncertainty.factor), uncertainty.precise_factor or {}
    precise_rows = {index: precise_factor[name] for index, name in enumerate(fit_params) if name in precise_factor}
    factor[list(precise_rows)] = 0
    jacobian = evaluate_gradients(gradients, fit_params, block) if jacobian is None else jacobian
    components = (factor.T @ jacobian.T).T  # in Fortran order, since NumPy is slow along short rows
    if precise_rows:
        for column in range(factor.shape[1]):
            tree = combine_trees(gradients, {index: row[column] for index, row in precise_rows.items()})
            components[:, column] += evaluate_precisely(tree, block)
    return np.asarray(components)
