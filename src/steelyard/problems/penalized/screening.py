"""Replace the records that are far from their kinks by a linear term (Portnoy and Koenker 1997)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.execution.reduction import merge_summaries
from steelyard.problems.penalized.problem import Evaluation, PenalizedProblem
from steelyard.problems.penalized.rows import Rows, concatenate_rows

_MAX_COPIED_CELLS = 1 << 23


class Screen(NamedTuple):
    """Omits each record whose residuals at all `points` have one sign, and exceed those points' `bands`."""

    points: Array
    bands: Array

    def add_point(self, point: Array, band: float) -> Screen:
        return Screen(np.vstack([self.points, point]), np.append(self.bands, band))

    def compute_duals(self, rows: Rows) -> Array:
        """Return the slope in its residual of each omitted record, and 0 for the others."""
        assert rows.dual_range is not None
        residuals, bands = rows.actual - rows.predict_sparse(self.points), self.bands[:, None]
        duals = (residuals > bands).all(axis=0) * rows.dual_range.upper
        duals += (residuals < -bands).all(axis=0) * rows.dual_range.lower
        duals[0] = 0  # so that no batch is empty
        return np.asarray(duals)

    def count_kept(self, problem: PenalizedProblem) -> int:
        return problem.batches.map_reduce(lambda rows: len(rows) - int(np.count_nonzero(self.compute_duals(rows))))

    def reduce_problem(self, problem: PenalizedProblem, residual_size: float) -> PenalizedProblem:
        """Return a problem that equals `problem` wherever no omitted residual comes near 0, up to a constant.

        `residual_size` is that of a typical omitted record, and only sets the damping of a Hessian.
        """

        def summarise(rows: Rows) -> tuple[Evaluation, int]:
            weighted = rows.apply_weights(duals := self.compute_duals(rows))
            sums = Evaluation(-rows.sum_columns(weighted[None])[0], weighted @ rows.actual, weighted @ duals, 0.0, 0.0)
            return sums, len(rows) - int(np.count_nonzero(duals))

        omitted, count = problem.batches.map_reduce(summarise)
        batches = problem.batches.transform(lambda rows: rows.take_rows(np.flatnonzero(self.compute_duals(rows) == 0)))
        cell_count = problem.cell_count * count // problem.row_count
        if cell_count <= _MAX_COPIED_CELLS:
            batches = replace(batches, cached=[concatenate_rows(batches.map_reduce(lambda rows: [rows]))])
        omitted = merge_summaries(problem.omitted, omitted) if problem.omitted else omitted
        secant = (omitted.slope_squares / problem.total_weight) ** 0.5 / residual_size
        return replace(
            problem, batches=batches, row_count=count, cell_count=cell_count, omitted=omitted, omitted_secant=secant
        )
