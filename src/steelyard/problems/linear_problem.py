"""A loss over a linear design, whose records are read only in passes."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from fractions import Fraction
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from steelyard.data.table import Array, Block, concatenate_blocks
from steelyard.data.threads import map_on_threads_if_many
from steelyard.design.coordinates import Coordinates
from steelyard.design.levels import LevelWhitening
from steelyard.design.moments import compute_design_moments
from steelyard.design.rounding_errors import RoundingErrors
from steelyard.design.rows import DesignBlock, ExplicitDesign, ImplicitDesign
from steelyard.design.sampling import MIN_ROWS_FOR_SAMPLING, choose_sample_size
from steelyard.design.scaling import Scaling
from steelyard.design.terms import MIN_BATCH_ROWS, Design
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset, evaluate_finite, evaluate_finite_rows
from steelyard.execution.reduction import merge_summaries
from steelyard.expressions.ast import ZERO, Node
from steelyard.expressions.constraints import ConstraintRow
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.base import Loss, PiecewiseLinearLoss, SmoothLoss
from steelyard.problems.parameter_space import ParameterSpace
from steelyard.tolerances import MAX_IMPLICIT_CONDITION, PREDICTION_ROUNDING
lazy from steelyard.design.stacked import StackedMatrix

_MAX_EXPLICIT_CELLS = 1 << 14  # A block up to this size is faster to scale once than in every product.
_MAX_CACHED_CELLS = 1_200_000  # A design up to this size stays in memory between passes.
_MAX_SCRATCH_CELLS = 300_000  # per thread
_SCRATCH_CELLS_PER_CLASS = 10  # per row, for each class after the second
_MIN_ROWS_PER_SAMPLED_ROW = 6  # A larger sample would save too little.
_MIN_SUBSET_ROWS = 1_000
_SUBSET_ROWS_PER_PARAMETER = 20
_PARAMETERS_PER_HESSIAN_PASS = 16  # with this many, a Hessian takes as long as a gradient
_MIN_COSTLY_HESSIAN_SIZE, _MIN_COSTLY_HESSIAN_CELLS = 4 * _PARAMETERS_PER_HESSIAN_PASS, 500_000


class _BlockPreparer(FrozenDataclass):
    """Prepares a block for the loss. It holds no data, so a pass can send it to workers."""

    design: Design
    loss: Loss
    get_outcomes: Callable[[Block], Array]
    scaling: Scaling
    use_jit: bool

    def __call__(self, block: Block) -> DesignBlock:
        design, scaling, row_count = self.design, self.scaling, len(block)
        matrix = design.build_matrix(block, self.use_jit)
        actual = self.get_outcomes(block)
        offset = None if design.offset == ZERO else evaluate_finite_rows(design.offset, block)
        slopes = self.loss.get_slopes(actual) if isinstance(self.loss, PiecewiseLinearLoss) else (0.0, 0.0)
        if design.target is not None:
            actual = evaluate_finite_rows(design.target, block)
        level = scaling.level if self.loss.link is None else 0.0
        if self.loss.link is None and offset is not None:
            actual, offset, level = actual - level - offset, None, 0.0
        if isinstance(scaling, LevelWhitening):
            assert isinstance(matrix, StackedMatrix)
            return DesignBlock(scaling.build_design(matrix), actual, offset, block.weights, block, slopes, level)
        is_explicit = row_count * scaling.size <= _MAX_EXPLICIT_CELLS or scaling.condition > MAX_IMPLICIT_CONDITION
        scaled_design = (
            ExplicitDesign(scaling.transform_rows(matrix)) if is_explicit else ImplicitDesign(matrix, scaling)
        )
        return DesignBlock(scaled_design, actual, offset, block.weights, block, slopes, level)


class LinearProblem(ParameterSpace):
    """A parameter space with the records and the loss. Constructing it makes the first pass."""

    def __init__(
        self,
        dataset: Dataset,
        design: Design,
        outcome: Node,
        get_outcomes: Callable[[Block], Array],
        loss: Loss,
        constraints: Sequence[ConstraintRow],
        output_count: int = 1,
        coordinates: Coordinates | None = None,
    ) -> None:
        """`design` is in `coordinates`. `constraints` are in the model's own parameters."""
        self.records = dataset
        self.design = design
        self.outcome = outcome
        self.get_outcomes = get_outcomes
        self.loss = loss
        self.resolution = 0.0  # the absolute error of a target or offset that is evaluated in higher precision
        self.without_origin: LinearProblem | None = None
        self.max_scaled_row_norm: float | None = None  # measured once by the piecewise-linear certificate
        self._cached_partitions: list[list[DesignBlock]] | None = None

        row_count = dataset.table.row_count
        self._sample_size = choose_sample_size(loss, row_count, len(design.columns) * output_count)
        self._sample_fraction = 0.0
        self._sample_probabilities: Array | None = None  # by row, unless the sample is uniform
        if not loss.is_least_squares and row_count >= max(
            MIN_ROWS_FOR_SAMPLING, _MIN_ROWS_PER_SAMPLED_ROW * self._sample_size
        ):
            self._sample_fraction = self._sample_size / row_count

        def get_target(block: Block) -> Array:
            values = get_outcomes(block)
            loss.check_actual(values, block)
            if design.target is not None:
                return evaluate_finite_rows(design.target, block)
            if isinstance(loss, SmoothLoss):
                values = loss.get_initial_eta(values)
            return values if design.offset == ZERO else values - evaluate_finite(design.offset, block)

        # Residuals about an origin are accurate relative to their own size, which subtracting a level would undo.
        level: Literal["mean", "median"] | None = None
        if not loss.link and design.target is None:
            level = "mean" if loss.is_least_squares else "median"
        self.moments = compute_design_moments(dataset, design, get_target, level, self._sample_fraction)
        self.row_count = dataset.counts.positive_count
        self.total_weight = dataset.counts.total_weight
        super().__init__(
            self.moments.scaling, coordinates or Coordinates(len(design.columns)), constraints, output_count
        )

    @property
    def has_costly_hessian(self) -> bool:
        """Whether a Hessian takes as long as several gradients, and far longer than the calls that compute it."""
        is_wide = self.size >= _MIN_COSTLY_HESSIAN_SIZE and not self.level_count
        return is_wide and self.row_count * self.size >= _MIN_COSTLY_HESSIAN_CELLS

    @property
    def hessian_cost(self) -> float:
        """The time of a Hessian, in passes for a gradient. Beside a pass over a file it is negligible."""
        return self.size / _PARAMETERS_PER_HESSIAN_PASS if self.records.table.in_memory else 0.0

    @cached_property
    def least_weight(self) -> float:
        if self.records.weights is None:
            return 1.0
        return float(min(self.records.map_reduce(lambda block: [block.get_weights().min()])))

    def count_records(self, has_frequency_weights: bool) -> float:
        """A row with a frequency weight stands for that many records."""
        return self.total_weight if has_frequency_weights else self.row_count

    @cached_property
    def prepare_block(self) -> _BlockPreparer:
        return _BlockPreparer(self.design, self.loss, self.get_outcomes, self.scaling, self.records.use_jit)

    def map_reduce[Summary](
        self,
        function: Callable[[DesignBlock], Summary],
        materializes: bool = True,
        scratch_per_row: int = 0,
        *,
        is_fused: bool = False,
    ) -> Summary:
        """Apply `function` to every block, and merge the summaries.

        The other arguments bound the batch size: whether `function` materialises the design, how many temporary
        numbers it needs per row, and whether it is a fused kernel, which needs none for each class.
        """
        prepare = self.prepare_block
        if not is_fused:
            scratch_per_row += _SCRATCH_CELLS_PER_CLASS * (self.output_count - 1)
        max_rows = max(MIN_BATCH_ROWS, _MAX_SCRATCH_CELLS // scratch_per_row) if scratch_per_row else self.row_count
        if (
            self.row_count > max_rows
            or self.row_count * self.scaling.size > _MAX_CACHED_CELLS
            or self.records.options.get("executor")
        ):
            is_explicit = materializes or self.scaling.condition > MAX_IMPLICIT_CONDITION
            summarise = self.design.wrap_in_batches(lambda block: function(prepare(block)), is_explicit, max_rows)
            return self.records.map_reduce(summarise)
        if self._cached_partitions is None:
            self._cached_partitions = self.records.map_blocks_by_partition(prepare)
        return self.map_reduce_prepared(function, self._cached_partitions)

    def map_reduce_prepared[Summary](
        self, function: Callable[[DesignBlock], Summary], partitions: list[list[DesignBlock]]
    ) -> Summary:
        """As `map_reduce`, over blocks that are held in memory."""

        def summarise_partition(blocks: list[DesignBlock]) -> Summary:
            return reduce(merge_summaries, map(function, blocks))

        # The merge order is that of any other pass. Without kernels, threads would cost more than they save.
        if self.records.use_jit:
            with single_threaded_blas():
                summaries = map_on_threads_if_many(np.errstate(all="ignore")(summarise_partition), partitions)
                return reduce(merge_summaries, summaries)
        return reduce(merge_summaries, map(summarise_partition, partitions))

    def with_records(self, dataset: Dataset) -> LinearProblem:
        """Return the same problem over `dataset`, another reading of the same data."""
        if dataset is self.records:
            return self
        problem = object.__new__(type(self))  # several times as fast as `copy`
        problem.__dict__ = self.__dict__ | {"records": dataset, "_cached_partitions": None}
        return problem

    def build_recession_problem(self) -> LinearProblem:
        """Return the problem with every constraint's bound at 0, whose feasible set is the recession cone."""
        problem = copy(self.without_origin or self)
        problem.float_constraints = self.float_constraints._replace(bound=self.float_constraints.bound * 0)
        problem.constraints = [row._replace(bound=Fraction(0)) for row in self.constraints]
        return problem

    @cached_property
    def sample(self) -> DesignBlock | None:
        """A sample with inverse-probability weights, if the data is large."""
        samples = self.moments.sample
        if (
            2 * sum(map(len, samples)) <= self._sample_size
            or self.row_count < _MIN_ROWS_PER_SAMPLED_ROW * self._sample_size
        ):
            return None
        return self.prepare_block(concatenate_blocks(samples))

    def replace_sample(self, block: Block, probabilities: Array) -> None:
        """Use rows that were drawn with unequal `probabilities`."""
        self.sample, self._sample_probabilities = self.prepare_block(block), probabilities

    def select_hessian_subset(self, min_rows: float = 0.0) -> DesignBlock | None:
        """Return part of the sample with at most the original weights, whose Hessian is a lower bound on the whole."""
        if self.sample is None:
            return None
        block, stride, probabilities = self.sample.block, 1, self._sample_probabilities
        if probabilities is None:  # Thinning any other sample would lose the few rows that some direction has.
            stride = int(len(block) / max(_MIN_SUBSET_ROWS, _SUBSET_ROWS_PER_PARAMETER * self.size, min_rows)) or 1
        block = block.take(np.arange(0, len(block), stride))
        block.weights = block.get_weights() * (
            min(self._sample_fraction, 1.0) if probabilities is None else probabilities
        )
        return self.prepare_block(block)

    @cached_property
    def rounding_errors(self) -> RoundingErrors:
        return RoundingErrors.measure(self.records, self.design, self.outcome, self.scaling, self.loss.link is None)

    @property
    def min_prediction_error(self) -> float:
        """√Σ w·(error in η)² at any parameters. The relative error of exp acts as an absolute one in η."""
        has_exp_error = self.loss.link is not None and self.without_origin is None
        return (self.resolution + (PREDICTION_ROUNDING if has_exp_error else 0.0)) * math.sqrt(self.total_weight)

    @cached_property
    def outcome_norm(self) -> float:
        """√Σ w·outcome², or √Σ w under a link, where predictions have no units."""
        if self.loss.link:
            return float(np.sqrt(self.total_weight))
        get_outcomes = self.get_outcomes

        def sum_squares(block: Block) -> float:
            outcomes = get_outcomes(block)
            return float(outcomes @ block.apply_weights(outcomes))

        return float(np.sqrt(self.records.map_reduce(sum_squares)))
