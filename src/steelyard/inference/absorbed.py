"""Standard errors with absorbed categories, from a linear problem in the regressors that are projected off them.

Few levels also enter that problem as indicators, so that every correction for leverage is that of the full model. With
many, the corrections see only the regressors, and the levels count in the degrees of freedom, as in HC1 and CR1.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset
from steelyard.execution.group_totals import GroupTotals
from steelyard.expressions.ast import Node
from steelyard.inference.uncertainty import estimate_uncertainty
from steelyard.models.build_problem import build_problem
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import Uncertainty
from steelyard.results.record import lazy_field


class ProjectedModel(NamedTuple):
    """A model whose optimum is 0, and whose first parameters have the covariance of the independent regressors."""

    design: Design  # those regressors, less their projections; the offset is the fitted η
    indices: Sequence[int]  # of those regressors among the parameters
    indicators: Sequence[Node]  # a basis of the levels, or none if they are many
    rank: int  # of the levels
    level_counts: dict[str, int]
    dependent: list[str]


def estimate_absorbed_uncertainty(
    specification: FitSpecification, dataset: Dataset, projected: ProjectedModel, total: float
) -> Uncertainty:
    # NumPy evaluates the projected columns, which costs more than their products, so compiling those would not pay.
    dataset.use_jit = False
    design = replace(projected.design, columns=(*projected.design.columns, *projected.indicators))
    names, size = specification.model.params, len(design.columns)
    working_model = replace(specification.model, params=tuple(map(str, range(size))))
    problem, absorbed_count = build_problem(specification, dataset, design), projected.rank - len(projected.indicators)
    uncertainty = estimate_uncertainty(
        replace(specification, model=working_model),
        problem,
        np.zeros(size),
        total,
        is_linear=True,
        absorbed_count=absorbed_count,
    )
    has_frequency_weights = specification.bound_objective.objective.weight_kind == "frequency"
    dof = (problem.total_weight if has_frequency_weights else problem.row_count) - size
    charged_count = absorbed_count
    if absorbed_count and specification.cluster is not None:
        # The levels of a category that is nested in the clusters cost one degree of freedom in all (Cameron and Miller
        # 2015, section III.B).
        nested = _find_nested_categories(dataset, list(projected.level_counts), specification.cluster)
        charged_count = max(1, absorbed_count - sum(projected.level_counts[name] - 1 for name in nested))

    def convert_to_model(working: Uncertainty) -> Uncertainty:
        if working.factor is None:
            return working
        count, max_dof = len(projected.indices), np.inf
        factor = np.zeros((len(names), len(working.factor[0])))
        factor[projected.indices] = working.factor[:count]
        if absorbed_count and working.method != "classical":
            factor *= np.sqrt(dof / (dof - charged_count))
            max_dof = max(1.0, dof - charged_count)
        param_dof = np.ones(len(names))
        param_dof[projected.indices] = (working.param_dof or param_dof)[:count]
        invalid = [names[index] for column, index in enumerate(projected.indices) if str(column) in working.invalid]
        return Uncertainty(
            method=working.method,
            dof=working.dof and min(working.dof, max_dof),
            residual_sd=uncertainty.residual_sd,
            factor=factor.tolist(),
            invalid=[name for name in names if name in {*invalid, *projected.dependent}],
            param_dof=working.param_dof and np.minimum(param_dof, max_dof).tolist(),
            factor_dof=working.factor_dof,
        )

    return convert_to_model(uncertainty)._replace(
        adjusted=lazy_field(lambda: uncertainty.adjusted and convert_to_model(uncertainty.adjusted)),
        interval_method=lazy_field(lambda: uncertainty.interval_method),
    )


def _find_nested_categories(dataset: Dataset, names: list[str], cluster: str) -> list[str]:
    """Return the categories that have no level in more than one cluster."""

    def hash_labels(block: Block) -> list[Array]:
        return [block.labels[name].hash_rows() for name in (cluster, *names)]

    def is_nested(totals: GroupTotals) -> bool:
        return bool(np.equal(*totals.totals).all())

    extremes = {name: GroupTotals(np.minimum, np.maximum) for name in names if name != cluster}
    for block_count, (clusters, *levels) in enumerate(dataset.map_blocks(hash_labels), 1):
        cluster_keys = clusters.astype(np.float64)
        for name, keys in zip(names, levels, strict=True):
            if name in extremes:
                extremes[name].add_rows(keys, cluster_keys, cluster_keys)
        if block_count.bit_count() == 1:  # rarely, since the check reads every level
            extremes = {name: totals for name, totals in extremes.items() if is_nested(totals)}
        if not extremes:
            break
    return [name for name in names if name == cluster or (name in extremes and is_nested(extremes[name]))]
