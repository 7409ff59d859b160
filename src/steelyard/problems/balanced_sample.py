"""A sample that represents every direction of the design, so that its optimum and Hessian are near those of all rows.

The design is orthonormal, so a sample's Gram matrix should be near the identity. A uniform sample's is not if a column
is rarely non-zero or has heavy tails. Rows are then drawn by their leverage (Drineas, Mahoney and Muthukrishnan 2006).
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from steelyard.data.table import Array, Block, concatenate_blocks
from steelyard.design.rows import DesignBlock
from steelyard.design.sampling import draw_independent_indices, take_sample
from steelyard.problems.linear_problem import LinearProblem
lazy from steelyard.design.row_products import multiply_design

_MIN_SPLIT_CELLS = 1 << 18  # from which a second thread saves more than it costs
_MAX_IMBALANCE = 0.5  # of an eigenvalue from 1. A smaller one costs less than the pass that removes it.
_SPREAD_FACTOR = 4  # Chance spreads the eigenvalues by about 2·√(columns / rows), and this is twice that.
_MIN_EIGENVALUE = 0.1  # limits the correction of a Hessian


class BalancedSample:
    """The `sample` of a problem. Constructing it replaces an unbalanced one, which takes a pass."""

    def __init__(self, problem: LinearProblem) -> None:
        assert problem.sample is not None
        self._problem, self._partitions = problem, _split_sample(problem, problem.sample)
        self.row_count = len(problem.sample)
        if problem.level_count:  # Its sparse Hessian is exact in every pass.
            return
        eigenvalues = self._spectrum[0]
        limit = max(_MAX_IMBALANCE, _SPREAD_FACTOR * np.sqrt(len(eigenvalues) / self.row_count))
        if np.abs(eigenvalues - 1).max() > limit:
            _resample_by_leverage(problem, self.row_count)
            self._partitions = _split_sample(problem, problem.sample)
            del self._spectrum

    def map_reduce[Summary](self, function: Callable[[DesignBlock], Summary]) -> Summary:
        return self._problem.map_reduce_prepared(function, self._partitions)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        gram = self.map_reduce(lambda rows: rows.design.gram(rows.apply_weights(1.0)))
        eigenvalues, eigenvectors = np.linalg.eigh(gram + np.diag(~self._problem.scaling.identifiable))
        return eigenvalues, eigenvectors

    def correct_hessian(self, hessian: Array) -> Array:
        """Remove the sampling error that the Hessian shares with the Gram matrix."""
        if self._problem.level_count:
            return hessian
        eigenvalues, eigenvectors = self._spectrum
        inverse_root = eigenvectors / np.sqrt(eigenvalues.clip(_MIN_EIGENVALUE)) @ eigenvectors.T
        correction = np.kron(np.eye(self._problem.output_count), inverse_root)
        return np.asarray(correction @ hessian @ correction)


def _split_sample(problem: LinearProblem, sample: DesignBlock) -> list[list[DesignBlock]]:
    if problem.level_count or len(sample) * problem.size < _MIN_SPLIT_CELLS:
        return [[sample]]
    halves = slice(len(sample) // 2), slice(len(sample) // 2, None)
    return [[problem.prepare_block(sample.block.take(rows))] for rows in halves]


def _resample_by_leverage(problem: LinearProblem, row_count: int) -> None:
    """Draw about `row_count` rows: half uniformly, and half in proportion to their leverage."""
    uniform_share, leverage_factor = row_count / problem.row_count, row_count / problem.scaling.rank
    identity = np.eye(problem.scaling.size)

    def sample_rows(rows: DesignBlock) -> tuple[list[Block], list[Array]]:
        leverages = rows.apply_weights(multiply_design(rows.design, identity).compute_squared_norms())
        probabilities = np.fmin((uniform_share + leverage_factor * leverages) / 2, 1.0)
        indices = draw_independent_indices(rows.block, probabilities)
        return take_sample(rows.block, indices, probabilities[indices]), [probabilities[indices]]

    blocks, probabilities = problem.map_reduce(sample_rows)
    problem.replace_sample(concatenate_blocks(blocks), np.concatenate(probabilities))
