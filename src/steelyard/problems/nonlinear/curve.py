"""An equation and a loss, compiled for evaluation at many points at once. It holds no data."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.expressions.ast import (
    ZERO,
    Call,
    Column,
    Node,
    NumberLiteral,
    Parameter,
    make_call,
    replace_nodes,
    walk_nodes,
)
from steelyard.expressions.common_subexpressions import Tape
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.linear import extract_linear_form
from steelyard.expressions.underflow import evaluate_without_underflow
from steelyard.objective.aggregates import Aggregate, Sum
from steelyard.objective.losses.base import Loss
from steelyard.objective.losses.regression import Squared
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.expansion import TaylorExpansion
from steelyard.problems.nonlinear.oscillations import find_oscillations
from steelyard.problems.nonlinear.record_losses import (
    ExpressionLoss,
    LinkScaleLoss,
    adapt_named_loss,
    find_switching_functions,
)
lazy from steelyard.problems.nonlinear.kernels import InnerProductProgram


class CompiledCurve:
    """`link` is the scale of the equation's value, and `loss_tree` is the resolved tree of a written loss."""

    def __init__(
        self,
        tree: Node,
        params: tuple[str, ...],
        read_outcomes: Callable[[Block], Array],
        loss: Loss,
        link: str | None,
        loss_tree: Node | None,
        aggregate: Aggregate,
    ) -> None:
        self.params, self.read_outcomes, self.link, self.aggregate = params, read_outcomes, link, aggregate
        self.loss = loss
        self.parent: CompiledCurve | None = None
        self.inputs: dict[Node, Column] = {}
        self.tree = self._hoist_inputs(tree)
        self.loss_tree = None if loss_tree is None else self._hoist_inputs(loss_tree)
        if self.loss_tree is None:
            self.record_loss = adapt_named_loss(loss, link)
        else:
            self.record_loss = ExpressionLoss(loss, self.loss_tree, list(self.inputs.values()))
        self._leaves: list[Node] = [*map(Parameter, params), *self.inputs.values()]
        self.switching_functions = find_switching_functions(self.tree)
        self.oscillations = find_oscillations(self.tree, params)
        self.is_phase = np.array([any(one.phase_index == i for one in self.oscillations) for i in range(len(params))])
        linear_sets = (_find_linear_parameters(self.tree, names) for names in (params, params[::-1]))
        self.is_linear = np.isin(params, max(linear_sets, key=len))

        first = [differentiate_tree(self.tree, name) for name in params]
        self._lower_triangle = [(i, j) for i in range(len(params)) for j in range(i + 1)]
        second = {(i, j): differentiate_tree(first[i], params[j]) for i, j in self._lower_triangle}
        self.hessian_indices = [indices for indices, entry in second.items() if entry != ZERO]
        nonzero_second = [second[indices] for indices in self.hessian_indices]
        self._trees_by_order = [[self.tree], [self.tree, *first], [self.tree, *first, *nonzero_second]]
        self._tapes = [Tape(trees, self._leaves) for trees in self._trees_by_order]
        self._programs: dict[int, InnerProductProgram] = {}  # by order
        self._linear_tape = Tape([self.tree, *(first[index] for index in np.flatnonzero(self.is_linear))], self._leaves)

    def _hoist_inputs(self, tree: Node) -> Node:
        """Replace each largest subtree that has data and no parameter by an input, which is evaluated only once."""

        def hoist(node: Node) -> Node | None:
            node_types = {type(part) for part in walk_nodes(node)}
            if Parameter in node_types or node_types <= {Call, NumberLiteral}:
                return None
            return self.inputs.setdefault(node, Column(str(len(self.inputs))))

        return replace_nodes(tree, hoist)

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is squared, under any aggregate."""
        return bool(self.record_loss.loss.is_least_squares)

    @property
    def has_kinks(self) -> bool:
        return self.aggregate.epigraph or self.record_loss.has_kinks or bool(self.switching_functions)

    @cached_property
    def switching_tapes(self) -> list[Tape]:
        """Each gives a switching function and its gradient."""
        return [
            Tape([function, *(differentiate_tree(function, name) for name in self.params)], self._leaves)
            for function in self.switching_functions
        ]

    def to_least_squares(self) -> CompiledCurve:
        curve = copy(self)
        curve.record_loss, curve.aggregate = LinkScaleLoss(Squared()), Sum()
        return curve

    def replace_tree(self, tree: Node) -> CompiledCurve:
        """Return the curve of another equation, with the same parameters and objective."""
        return CompiledCurve(
            tree, self.params, self.read_outcomes, self.loss, self.link, self.loss_tree, self.aggregate
        )

    def restore_inputs(self, tree: Node) -> Node:
        """Return a tree in this curve's inputs as a tree in the table's columns."""
        subtrees: dict[Node, Node] = {column: node for node, column in self.inputs.items()}
        restored = replace_nodes(tree, subtrees.get)
        return restored if self.parent is None else self.parent.restore_inputs(restored)

    def read_batch(self, block: Block) -> RecordBatch:
        if self.parent is not None:
            return self.convert_batch(self.parent.read_batch(block))
        columns = [broadcast_to_rows(evaluate_without_underflow(tree, block), len(block)) for tree in self.inputs]
        inputs = np.asarray(columns[0] if len(columns) == 1 else columns, float)  # One column is not copied.
        inputs = inputs.reshape(len(columns), 1, len(block))
        return RecordBatch(
            inputs, self.read_outcomes(block)[None], None if block.weights is None else block.weights[None]
        )

    def convert_batch(self, parent_batch: RecordBatch) -> RecordBatch:
        rows: Any = SimpleNamespace(numbers=parent_batch.named_inputs)
        return parent_batch._replace(inputs=np.array([evaluate(tree, rows) for tree in self.inputs]))

    def evaluate(self, batch: RecordBatch, points: Array, order: int = 0) -> list[Any]:
        """Return η as points × rows. Order 1 appends its first derivatives, and order 2 those of `hessian_indices`."""
        eta, *derivatives = self._tapes[order](*points.T[:, :, None], *batch.inputs)
        return [np.broadcast_to(eta, (len(points), batch.row_count)), *derivatives]

    def compute_weighted_losses(self, batch: RecordBatch, points: Array) -> Array:
        """Return w·loss, as points × rows."""
        eta = self.evaluate(batch, points)[0]
        return np.asarray(batch.apply_weights(self.record_loss.evaluate(batch, eta)[0]))

    def expand(self, batch: RecordBatch, points: Array, order: int) -> TaylorExpansion:
        eta, *derivatives = self.evaluate(batch, points, order)
        jacobian = stack_columns(derivatives[: len(self.params)], eta.shape)
        if self.is_least_squares:
            residuals = eta - batch.actual
            metric_weights = curvature = batch.apply_weights(2.0)
            slope = residuals * metric_weights
            scale = np.vecdot(slope, residuals)
            total = scale / 2
        else:
            losses, slope, curvature = self.record_loss.evaluate(batch, eta)
            metric_weights = self.record_loss.compute_metric_weights(batch, eta, slope, curvature)
            scale = batch.apply_weights(np.where(slope == 0, 0.0, slope * slope / metric_weights)).sum(axis=1)
            total = batch.apply_weights(losses).sum(axis=1)
            slope, curvature, metric_weights = map(batch.apply_weights, (slope, curvature, metric_weights))
        metric = _compute_gram(jacobian, metric_weights)
        expansion = TaylorExpansion(total, scale, _sum_squares(eta, metric_weights), np.matvec(jacobian, slope), metric)
        if order < 2:
            return expansion
        hessian = metric.copy() if curvature is metric_weights else _compute_gram(jacobian, curvature)
        squares = np.zeros_like(metric)
        for (i, j), values in zip(self.hessian_indices, derivatives[len(self.params) :], strict=True):
            values = np.broadcast_to(values, eta.shape)
            hessian[:, i, j] = hessian[:, j, i] = hessian[:, i, j] + np.vecdot(values, slope)
            squares[:, i, j] = squares[:, j, i] = _sum_squares(values, metric_weights)
        return expansion._replace(hessian=hessian, second_derivative_squares=squares)

    def _build_program(self, order: int) -> InnerProductProgram:
        """Its tape has the outcome as a last leaf and the residual as a last output."""
        actual, trees, parameter_count = Parameter(""), self._trees_by_order[order], len(self.params)
        tape = Tape([*trees, make_call("+", self.tree, make_call("neg", actual))], [*self._leaves, actual])
        eta, residual = 0, len(trees)
        first, second = range(1, parameter_count + 1), range(parameter_count + 1, residual)
        pairs = [
            (residual, residual),
            (eta, eta),
            *((output, residual) for output in first),
            *((first[i], first[j]) for i, j in self._lower_triangle),
            *((output, residual) for output in second),
            *((output, output) for output in second),
        ]
        return InnerProductProgram(tape, parameter_count, len(self.inputs) + 1, pairs)

    def expand_with_jit(self, sum_batches: Callable[..., Array], points: Array, order: int) -> TaylorExpansion:
        """`expand` for least squares on one long group. `sum_batches` adds up a function of each batch."""
        if order not in self._programs:
            self._programs[order] = self._build_program(order)
        program, parameter_count = self._programs[order], len(self.params)

        def compute_products(batch: RecordBatch) -> Array:
            columns = [*batch.inputs[:, 0], batch.actual[0]]
            weights = None if batch.weights is None else batch.weights[0]
            return np.array([program.compute_products(point, columns, weights) for point in points])

        products = sum_batches(compute_products)
        sums = iter(2 * products.T)

        def read_symmetric(indices: Sequence[tuple[int, int]]) -> Array:
            matrix = np.zeros((len(points), parameter_count, parameter_count))
            for i, j in indices:
                matrix[:, i, j] = matrix[:, j, i] = next(sums)
            return matrix

        scale, prediction_squares = next(sums), next(sums)
        gradient = np.array([*islice(sums, parameter_count)]).T
        expansion = TaylorExpansion(
            scale / 2, scale, prediction_squares, gradient, read_symmetric(self._lower_triangle)
        )
        if order < 2:
            return expansion
        hessian = expansion.metric + read_symmetric(self.hessian_indices)
        return expansion._replace(hessian=hessian, second_derivative_squares=read_symmetric(self.hessian_indices))

    def evaluate_linear_terms(self, batch: RecordBatch, points: Array) -> Array:
        """Return η and then the column of each linear parameter, as points × columns × rows."""
        return stack_columns(self._linear_tape(*points.T[:, :, None], *batch.inputs), (len(points), batch.row_count))

    def compute_linear_gram(self, batch: RecordBatch, points: Array) -> Array:
        """Return the weighted Gram matrix of the linear parameters' columns and, last, the residual."""
        eta, *columns = self._linear_tape(*points.T[:, :, None], *batch.inputs)
        matrix = stack_columns([*columns, batch.actual - eta], (len(points), batch.row_count))
        return _compute_gram(matrix, batch.apply_weights(1.0))


@lru_cache(maxsize=32)
def derive_curve(parent: CompiledCurve, tree: Node) -> CompiledCurve:
    """Return the curve of another equation, which is written in the inputs of `parent`."""
    curve = parent.replace_tree(tree)
    curve.parent = parent
    return curve


def _find_linear_parameters(tree: Node, names: Sequence[str]) -> list[str]:
    """Greedily choose parameters in which `tree` is jointly linear."""
    linear_names: list[str] = []
    for name in names:
        if extract_linear_form(tree, {*linear_names, name}) is not None:
            linear_names.append(name)
    return linear_names


def stack_columns(columns: Sequence[Any], shape: tuple[int, ...]) -> Array:
    """Broadcast each column to `shape`, points × rows, and return points × columns × rows."""
    matrix = np.empty((shape[0], len(columns), shape[1]))
    for index, column in enumerate(columns):
        matrix[:, index] = column
    return matrix


def _compute_gram(matrix: Array, weights: Any) -> Array:
    if np.ndim(weights) == 0:
        return np.asarray(weights * np.vecdot(matrix[:, :, None], matrix[:, None]))
    return np.asarray((matrix * weights[:, None]) @ matrix.mT)


def _sum_squares(values: Array, weights: Any) -> Array:
    if np.ndim(weights) == 0:
        return np.asarray(weights * np.vecdot(values, values))
    return np.asarray(np.vecdot(values * weights, values))
