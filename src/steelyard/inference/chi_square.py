"""The chi-square test of a least-squares fit against known standard uncertainties."""

import numpy as np
lazy from scipy.special import chdtrc

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.expressions.constraints import list_fixed_indices
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import ChiSquare
lazy from steelyard.design.subspaces import compute_null_space


def compute_chi_square(
    specification: FitSpecification, sum_of_squares: float, record_count: int, null_directions: Array | None
) -> ChiSquare:
    """Test Σ (residual / sigma)². Each direction that is feasible and identified takes one degree of freedom."""
    assert specification.sigma_scale is not None
    free_count = count_free_parameters(specification, null_directions)
    statistic, dof = sum_of_squares / specification.sigma_scale**2, record_count - free_count
    return ChiSquare(statistic=statistic, dof=dof, p_value=float(chdtrc(dof, statistic)) if dof > 0 else None)


def count_free_parameters(specification: FitSpecification, null_directions: Array | None) -> int:
    """Return the number of directions that the equalities allow and the data identifies."""
    free_count = len(specification.model.params)
    if specification.groups is not None and specification.model.blocks:
        fixed_indices = set(list_fixed_indices(specification.group_bounds))
        return free_count - int(specification.groups.sizes[list(fixed_indices)].sum())
    constraints = LinearConstraints.from_rows(specification.constraint_rows, free_count)
    equalities = constraints.matrix[constraints.is_equality]
    if len(equalities):
        free_count = compute_null_space(equalities).shape[1]
    if null_directions is not None and null_directions.size:
        free_count -= null_directions.shape[1] - int(np.linalg.matrix_rank(equalities @ null_directions))
    return free_count
