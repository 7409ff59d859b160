"""The delta method for a fit by the block solver, whose covariance factor has a constant width."""

from collections.abc import Collection

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.expressions.ast import Call, LabelTest, Node, Parameter, replace_nodes
from steelyard.expressions.evaluate import evaluate
from steelyard.models.prediction import get_fitted_params
from steelyard.results.fit import Fit, Uncertainty
lazy from steelyard.expressions.derivative import differentiate_tree


class BlockErrorComponents:
    """Computes gradient·F on each row. A row involves one group, so the groups' columns of F can overlap."""

    def __init__(self, fit: Fit, uncertainty: Uncertainty, predictor: Node) -> None:
        def remove_indicator(node: Node) -> Node | None:
            match node:
                case Call("*", (Parameter(name) as parameter, LabelTest(column))) if name in fit.model.blocks:
                    self._column = column
                    return parameter
            return None

        template, blocks = replace_nodes(predictor, remove_indicator), fit.model.blocks
        (levels,) = fit.model.levels.values()
        self._code_by_level = {level: code for code, level in enumerate(levels)}
        self._values, self._factor = np.array([*get_fitted_params(fit).values()]), np.array(uncertainty.factor)
        self._block_starts = {name: start for name, (start, _stop) in blocks.items()}
        shared_names = [name for name, column in fit.model.group_columns.items() if column is None]
        self._shared_indices = {name: fit.model.parameters.index(name) for name in shared_names}
        self._gradients = {name: differentiate_tree(template, name) for name in [*blocks, *shared_names]}

    def compute(self, block: Block) -> Array:
        codes = block.labels[self._column].recode(self._code_by_level)
        indices = {name: start + codes for name, start in self._block_starts.items()} | {
            name: np.full(len(block), index) for name, index in self._shared_indices.items()
        }
        params = {name: self._values[rows] for name, rows in indices.items()}
        terms = (
            evaluate(self._gradients[name], block, params) * self._factor[rows].T for name, rows in indices.items()
        )
        return np.asarray(sum(terms)).T


def select_parameters(fit: Fit, names: Collection[str]) -> Fit:
    """Return the fit with only these parameters, and an ordinary factor of their covariance."""
    params, starts = get_fitted_params(fit), [start for start, _stop in fit.model.blocks.values()]
    indices = [index for index, name in enumerate(params) if name in names]
    # A shared parameter has only zeros in the groups' columns, so its code is arbitrary.
    codes = [index - max((start for start in starts if start <= index), default=0) for index in indices]

    def expand_factor(uncertainty: Uncertainty) -> Uncertainty:
        if uncertainty.factor is None:
            return uncertainty
        rows = np.array([uncertainty.factor[index] for index in indices])
        shared, local = np.hsplit(rows, [uncertainty.shared_column_count or 0])
        factor = np.hstack([shared, *(local * np.equal(codes, code)[:, None] for code in sorted(set(codes)))])
        return uncertainty._replace(
            factor=factor.tolist(),
            shared_column_count=None,
            param_dof=uncertainty.param_dof and [uncertainty.param_dof[index] for index in indices],
            factor_dof=None,
            adjusted=uncertainty.adjusted and expand_factor(uncertainty.adjusted),
        )

    selected = {name: value for name, value in params.items() if name in names}
    return fit._replace(
        params=selected, uncertainty=expand_factor(fit.uncertainty), model=fit.model._replace(blocks={})
    )
