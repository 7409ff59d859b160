"""The uncertainty of a fit by the block solver. It is conditional on the parameters that are on a bound."""

import numpy as np

from steelyard.data.table import Array
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _, format_list
from steelyard.inference.block_sandwich import estimate_block_sandwich
from steelyard.inference.chi_square import count_free_parameters
from steelyard.inference.noise import CURVE_TEST_LEVEL
from steelyard.models.parameter_groups import MAX_DENSE_PARAMETERS
from steelyard.models.specification import FitSpecification
from steelyard.objective.objective import specifies_variance
from steelyard.problems.nonlinear.blocks import BlockProblem
from steelyard.problems.nonlinear.expansion import TaylorExpansion
from steelyard.results.fit import Uncertainty
from steelyard.tolerances import PREDICTION_ROUNDING


def estimate_block_uncertainty(
    specification: FitSpecification, problem: BlockProblem, point: Array, expansion: TaylorExpansion, dataset: Dataset
) -> Uncertainty:
    """Return s²(JᵀWJ)⁻¹ or the sandwich, chosen as for a small fit, as a factor of constant width."""
    objective, names, groups = specification.bound_objective.objective, specification.model.params, specification.groups
    assert groups is not None
    if not specification.is_independent:
        note = _(
            "With more than {limit} parameters, standard errors need independent records.", limit=MAX_DENSE_PARAMETERS
        )
        return Uncertainty(method=None, note=note)
    is_classical = specification.stderr != "robust" and specifies_variance(objective.weights, objective.weight_kind)
    has_frequency_weights, known_sd = objective.weight_kind == "frequency", specification.sigma_scale
    count = dataset.counts.total_weight if has_frequency_weights else dataset.counts.positive_count
    dof, total = count - count_free_parameters(specification, None), float(expansion.total.sum())
    if dof <= 0 and not (known_sd and is_classical):
        note = _("There are no residual degrees of freedom, so the error variance cannot be estimated.")
        return Uncertainty(method=None, note=note)

    points, is_shared = point[groups.indices], problem.is_shared
    is_free = problem.find_free(points, expansion)
    inverse = problem.factorize(expansion.metric / 2, expansion, is_free)
    bread = np.concatenate([inverse.shared, inverse.local], axis=2)
    is_on_bound = ~is_free & (problem.lower < problem.upper)
    # A group's other parameters depend on one that is on a bound.
    is_invalid = ~is_free | (is_on_bound[:, ~is_shared].any(axis=1, keepdims=True) & ~is_shared)
    # The first occurrence of each parameter among groups × template parameters.
    positions = np.unique(groups.indices, return_index=True)[1]

    def order_by_parameter(values: Array) -> Array:
        return values.reshape(-1, *values.shape[2:])[positions]

    bound_names = format_list(np.array(names)[order_by_parameter(is_on_bound)])
    note = _(
        "These parameters are on a bound, and the standard errors treat them as fixed: {names}.", names=bound_names
    )
    residual_sd = known_sd or float(np.sqrt(total / dof))
    classical = Uncertainty(
        method="classical",
        note=note if bound_names else None,
        dof=None if known_sd else float(dof),
        residual_sd=residual_sd,
        factor=order_by_parameter(residual_sd * bread).tolist(),
        invalid=[names[index] for index in np.flatnonzero(order_by_parameter(is_invalid)).tolist()],
        shared_column_count=int(is_shared.sum()),
    )
    is_noiseless = total <= PREDICTION_ROUNDING**2 * expansion.prediction_squares.sum()
    if is_classical and (known_sd or specification.stderr == "classical" or is_noiseless):
        return classical
    estimate = estimate_block_sandwich(
        problem, points, bread, total / dof or 1.0, has_frequency_weights=has_frequency_weights
    )
    if is_classical and estimate.constant_variance_p_value > CURVE_TEST_LEVEL:
        return classical
    # Predictions take the typical degrees of freedom of each kind of parameter.
    typical_dof = [np.median(estimate.dof[is_free & mask].tolist() or [dof]) for mask in (is_shared, ~is_shared)]
    sandwich = classical._replace(
        method="robust",
        residual_sd=None,
        factor=order_by_parameter(estimate.factor).tolist(),
        param_dof=order_by_parameter(estimate.dof).tolist(),
        factor_dof=np.repeat(typical_dof, [is_shared.sum(), (~is_shared).sum()]).tolist(),
    )
    return (
        classical._replace(adjusted=sandwich._replace(note=None), interval_method="sandwich")
        if is_classical
        else sandwich
    )
