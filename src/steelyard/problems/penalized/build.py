"""Build a penalised problem. Columns and outcomes far from 0 are shifted, so that no prediction cancels."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.column_moments import ColumnMoments, compute_column_moments
from steelyard.design.rounding_errors import check_underflow, measure_tree_errors
from steelyard.design.segments import ExpressionSegment, SegmentedDesign
from steelyard.execution.dataset import Dataset, evaluate_finite_rows
from steelyard.expressions.ast import ZERO, Call, Node, make_call
from steelyard.expressions.rounding import is_exact
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.base import Loss, PiecewiseLinearLoss, SmoothLoss
from steelyard.problems.penalized.problem import ColumnScales, PenalizedProblem
from steelyard.problems.penalized.rows import BatchSource, DualRange, Rows, SmoothDerivatives, SmoothedDerivatives
from steelyard.tolerances import EPS, GRADIENT_ROUNDING, MAX_UNSHIFTED_MEAN

_MAX_PRODUCT_COLUMNS, _MAX_STREAMED_PRODUCT_COLUMNS = 500, 2_000  # With more, passes cost less than cross-products.
_MAX_CACHED_CELLS = 1 << 23  # of copies


class RowPreparer(FrozenDataclass):
    """Prepares a block for the loss. It holds no data, so a pass can send it to workers."""

    design: SegmentedDesign
    loss: Loss
    get_outcomes: Callable[[Block], Array]
    shift: Array  # of the columns
    level: float  # the shift of the outcome
    output_count: int
    use_jit: bool

    def __call__(self, block: Block) -> Iterator[Rows]:
        for batch in self.design.split_block(block):
            matrix = self.design.build_matrix(batch, self.use_jit, self.shift)
            actual, offset, dual_range = self.get_outcomes(batch), _evaluate_offset(self.design, batch), None
            if isinstance(self.loss, PiecewiseLinearLoss):
                lower, upper = self.loss.get_slopes(actual)
                dual_range = DualRange(lower, upper, upper - lower)
            if self.loss.link is None:
                actual, offset = actual if offset is None else actual - offset, None
            elif offset is not None and self.output_count > 1:  # it is added to the log-odds against the first class
                offset = np.outer(np.arange(self.output_count) > 0, offset)
            yield Rows(
                matrix, actual - self.level if self.level else actual, offset, batch.weights, dual_range, self.use_jit
            )


class ProblemSetup(NamedTuple):
    problem: PenalizedProblem
    preparer: RowPreparer
    moments: ColumnMoments


def _evaluate_offset(design: SegmentedDesign, block: Block) -> Array | None:
    return None if design.offset == ZERO else evaluate_finite_rows(design.offset, block)


def compute_moments(
    dataset: Dataset, design: SegmentedDesign, get_outcomes: Callable[[Block], Array], loss: Loss, with_products: bool
) -> ColumnMoments:
    def get_target(block: Block) -> Array:
        values, offset = get_outcomes(block), _evaluate_offset(design, block)
        loss.check_actual(values, block)
        if isinstance(loss, SmoothLoss):
            values = loss.get_initial_eta(values)
        return values if offset is None else values - offset

    return compute_column_moments(dataset, design, get_target, with_products)


def build_penalized_problem(
    dataset: Dataset,
    design: SegmentedDesign,
    outcome: Node,
    get_outcomes: Callable[[Block], Array],
    loss: Loss,
    output_count: int,
    can_shift: bool,
    moments: ColumnMoments | None = None,
) -> ProblemSetup:
    """Make the first pass, unless its `moments` are given.

    `can_shift` says that there is an unconstrained intercept, which absorbs any shift.
    """
    table, is_streamed = dataset.table, not dataset.table.in_memory or bool(dataset.options.get("executor"))
    stored_width = design.count_stored_columns(table.stored_widths)
    max_width = _MAX_STREAMED_PRODUCT_COLUMNS if is_streamed else _MAX_PRODUCT_COLUMNS
    with_products = loss.is_least_squares and design.width <= min(max_width, table.row_count)
    moments = moments or compute_moments(dataset, design, get_outcomes, loss, with_products)

    weight, means, deviation_squares = moments.total_weight, moments.means, moments.deviation_squares
    is_distant = can_shift & (means * means * weight > MAX_UNSHIFTED_MEAN**2 * deviation_squares)
    is_distant[-2:] &= [False, loss.link is None]
    shifts = np.where(is_distant, means, 0.0)
    means = (moments.center - shifts) + moments.sums / weight
    norms = np.sqrt(deviation_squares + means * means * weight)
    preparer = RowPreparer(design, loss, get_outcomes, shifts[:-2], float(shifts[-1]), output_count, dataset.use_jit)
    batches = BatchSource(dataset, preparer)
    copied_width = design.count_copied_columns() if table.in_memory else stored_width
    if (
        not dataset.options.get("executor")
        and not with_products
        and table.row_count * copied_width <= _MAX_CACHED_CELLS
    ):
        batches = batches.cache_batches()

    target = design.offset if loss.link else make_call("+", outcome, make_call("neg", design.offset))
    errors = _measure_errors(dataset, design, outcome if design.offset == ZERO and not loss.link else target, norms)
    problem = PenalizedProblem(
        batches,
        loss,
        SmoothDerivatives(loss) if isinstance(loss, SmoothLoss) else SmoothedDerivatives(1.0),
        output_count,
        ColumnScales(norms[:-1], means[:-1], errors[:-1]),
        target_norm=float(norms[-1] + (norms[-2] if loss.link else 0.0)),
        target_error=float(errors[-1]),
        # The errors of a long sum add as a random walk (Higham and Mary 2019).
        sum_rounding=GRADIENT_ROUNDING + EPS * math.sqrt(moments.max_batch_rows) / 8,
        row_count=dataset.counts.positive_count,
        cell_count=dataset.counts.positive_count * (stored_width + 1),
        is_sparse=2 * stored_width < design.width,
        products=None if moments.products is None else moments.products.recenter(shifts),
    )
    return ProblemSetup(problem, preparer, moments)


def _measure_errors(dataset: Dataset, design: SegmentedDesign, target: Node, norms: Array) -> Array:
    """Return the norm of the rounding error of each of [columns, 1, target], given theirs. Only derived ones err."""
    errors, start = np.zeros(design.width + 2), 0
    trees = {design.width + 1: target}
    for segment in design.segments:
        if isinstance(segment, ExpressionSegment):
            trees |= {start + index: tree for index, tree in enumerate(segment.trees) if type(tree) is Call}
        start += segment.width
    check_underflow(dataset, [tree for index, tree in trees.items() if index < design.width and not norms[index]])
    if inexact_trees := {index: tree for index, tree in trees.items() if not is_exact(tree)}:
        errors[list(inexact_trees)] = measure_tree_errors(dataset, list(inexact_trees.values()))
    return errors
