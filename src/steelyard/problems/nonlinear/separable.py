"""Least squares for a curve whose linear parameters can be eliminated (variable projection; Golub and Pereyra 1973)."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

import steelyard.expressions.taylor_models as taylor
from steelyard.data.table import Array, Block
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import ZERO, Call, Column, Node, Parameter, list_names, walk_nodes
from steelyard.expressions.enclosure import Encloser
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.linear import extract_linear_form
from steelyard.expressions.precise import evaluate_precisely
from steelyard.expressions.rounding import is_exact
from steelyard.frozen import FrozenDataclass
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.centering import Centering, find_centering
from steelyard.problems.nonlinear.curve import CompiledCurve
from steelyard.problems.nonlinear.oscillations import find_phase_periods
from steelyard.problems.nonlinear.relaxations import Basis, generate_relaxed_bases
from steelyard.tolerances import PRECISE_ROUNDING

OUTCOME = Column("")


class Boxes(NamedTuple):
    """Boxes of the nonlinear parameters. Each corner is boxes × parameters."""

    low: Array
    high: Array

    def select(self, indices: Array | slice) -> Boxes:
        return Boxes(self.low[indices], self.high[indices])

    def bisect(self, axes: Array) -> Boxes:
        """Return the two halves of each box in turn. A side that spans a factor above 4 is split geometrically."""
        rows = np.arange(len(axes))
        low, high = self.low[rows, axes], self.high[rows, axes]
        is_wide = ((low > 0) & (high > 4 * low)) | ((high < 0) & (low < 4 * high))
        middle = np.where(is_wide, np.sign(low) * np.sqrt(np.abs(low)) * np.sqrt(np.abs(high)), low / 2 + high / 2)
        halves = Boxes(self.low.repeat(2, axis=0), self.high.repeat(2, axis=0))
        halves.high[2 * rows, axes] = halves.low[2 * rows + 1, axes] = middle
        return halves


class SeparableProblem(FrozenDataclass):
    curve: CompiledCurve
    constraints: LinearConstraints
    batch: RecordBatch
    data_models: dict[Node, taylor.TaylorModel]  # of each input and the outcome
    offset: Node
    bases: list[Basis]  # the curve's own, and then its relaxations
    centering: Centering | None = None  # maps between the parameters of `curve` and the user's

    @classmethod
    def from_records(
        cls, curve: CompiledCurve, outcome: Node, constraints: LinearConstraints, dataset: Dataset
    ) -> SeparableProblem:
        """Centre distant inputs where linear parameters and free phases absorb the shift, so that no box changes."""
        problem = cls._from_curve(curve, outcome, constraints, dataset)
        phases = find_phase_periods(curve.oscillations, ~constraints.matrix.any(axis=0))
        absorbers = [name for index, name in enumerate(curve.params) if curve.is_linear[index] or index in phases]
        centering = find_centering(curve.tree, curve.params, problem.batch.named_inputs, constraints, absorbers)
        if centering is None or curve.switching_functions:  # x beside x − origin would make a branch's basis dependent
            return problem
        centered = curve.replace_tree(curve.restore_inputs(centering.tree))
        return replace(cls._from_curve(centered, outcome, constraints, dataset), centering=centering)

    @classmethod
    def _from_curve(
        cls, curve: CompiledCurve, outcome: Node, constraints: LinearConstraints, dataset: Dataset
    ) -> SeparableProblem:
        trees = [*curve.inputs, outcome]

        def read_block(block: Block) -> list[RecordBatch]:
            columns = [evaluate(tree, block) if is_exact(tree) else evaluate_precisely(tree, block) for tree in trees]
            values = np.array([broadcast_to_rows(column, len(block)) for column in columns], dtype=float)[:, None]
            return [RecordBatch(values[:-1], values[-1], None if block.weights is None else block.weights[None])]

        batch = RecordBatch.concatenate(dataset.map_reduce(read_block))
        batch = batch.select_rows(batch.compute_canonical_order())
        leaves = zip([*curve.inputs.values(), OUTCOME], trees, [*batch.inputs, batch.actual], strict=True)
        data_models: dict[Node, taylor.TaylorModel] = {
            leaf: taylor.make_constant(values, 0.0 if is_exact(tree) else 2 * PRECISE_ROUNDING)
            for leaf, tree, values in leaves
        }
        linear_names = [name for name, is_linear in zip(curve.params, curve.is_linear, strict=True) if is_linear]
        form = extract_linear_form(curve.tree, linear_names)
        assert form is not None
        columns = tuple(form.coefficients.get(name, ZERO) for name in linear_names)
        return cls(
            curve, constraints, batch, data_models, form.offset, [Basis(columns), *generate_relaxed_bases(columns)]
        )

    @property
    def nonlinear_names(self) -> list[str]:
        return [name for name, is_linear in zip(self.curve.params, self.curve.is_linear, strict=True) if not is_linear]

    @cached_property
    def has_poles(self) -> bool:
        return any(
            isinstance(n, Call) and n.op == "/" and list_names(n.args[1], Parameter) and list_names(n.args[1], Column)
            for n in walk_nodes(self.curve.tree)
        )

    def to_centered(self, point: Array) -> Array:
        return point if self.centering is None else self.centering.to_centered(point)

    def to_original(self, point: Array) -> Array:
        return point if self.centering is None else self.centering.to_original(point)

    def create_encloser(self, boxes: Boxes) -> Encloser:
        variables = zip(map(Parameter, self.nonlinear_names), taylor.make_variables(*boxes), strict=True)
        return Encloser(self.data_models | dict(variables))

    def join_parameters(self, nonlinear: Array, linear: Array | float) -> Array:
        """Return points with the parameters in the curve's order."""
        points = np.empty((len(nonlinear), len(self.curve.params)))
        points[:, ~self.curve.is_linear], points[:, self.curve.is_linear] = nonlinear, linear
        return points
