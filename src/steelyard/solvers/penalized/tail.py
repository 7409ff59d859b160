"""Propose the optimum and the dual reweighting of a penalised problem under `max`, `cvar` or `worst_group`."""

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.rows import DesignBlock, ExplicitDesign
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer
from steelyard.problems.penalized.rows import Rows
from steelyard.problems.tail import TailRecords
from steelyard.solvers.tail import StepPenalty, TailProposal, TailSolver


def propose_penalized_tail(
    problem: PenalizedProblem, regularizer: Regularizer, records: TailRecords, start: Array, columns: Array
) -> TailProposal:
    """Move only the intercepts and the coefficients of `columns`. Each lasso term gets a variable t ≥ |β|."""

    def read_batch(rows: Rows) -> list[tuple[Array, ...]]:
        eta, slopes = rows.predict_sparse(start), (rows.dual_range or (0.0, 0.0))[:2]
        matrix = np.pad(rows.take_columns(columns).matrix.to_dense(), [(0, 0), (0, 1)], constant_values=1)
        eta = eta[0] if len(eta) == 1 else eta[1:] - eta[0]
        return [(matrix, rows.actual, eta.T, *(np.broadcast_to(slope, len(rows)) for slope in slopes))]

    batches = problem.batches.map_reduce(read_batch)
    matrix, actual, eta, *slopes = map(np.concatenate, zip(*batches, strict=True))
    coordinates = problem.get_coordinates(columns)
    own, point = regularizer.take(coordinates), start[coordinates]
    norms = problem.columns.norms[np.append(columns, -1)]
    scales = norms[-1] / np.where(norms > 0, norms, norms[-1])
    rows = DesignBlock(ExplicitDesign(matrix * scales), actual, eta.T, None, Block(range(0)), (slopes[0], slopes[1]))

    # The last line of a step moves every class alike. The others are the log-odds against the first class.
    classes = np.eye(problem.output_count, k=-1)
    classes[:, -1] = 1
    lasso = np.flatnonzero(own.l1)
    basis = np.pad(np.kron(classes, np.diag(scales)), [(0, 0), (0, len(lasso))])
    magnitudes = np.eye(len(lasso), basis.shape[1], len(point)) * np.resize(scales, len(point))[lasso, None]
    is_fixed, general = own.lower == own.upper, own.constraints
    parts = [
        (basis, own.upper - point, is_fixed),
        (-basis, np.where(is_fixed, np.inf, point - own.lower), is_fixed),
        *(
            (sign * basis[lasso] - magnitudes, np.abs(point[lasso]) - sign * point[lasso], np.zeros(len(lasso), bool))
            for sign in (-1, 1)
        ),
    ]
    if general is not None:
        parts.append((general.matrix @ basis, general.bound - general.matrix @ point, general.is_equality))
    constraints = LinearConstraints(*map(np.concatenate, zip(*parts, strict=True)))
    constraints = constraints.take_rows(np.isfinite(constraints.bound))
    ridge = 2 * own.l2[:, None] * basis
    penalty = StepPenalty(own.evaluate(point), point @ ridge + own.l1[lasso] @ magnitudes, basis.T @ ridge)

    step, fractions, _is_binding = TailSolver(problem.loss, rows, records, constraints, penalty).solve()
    result = start.copy()
    result[coordinates] = np.clip(point + basis @ step, own.lower, own.upper)
    return TailProposal(result, fractions)
