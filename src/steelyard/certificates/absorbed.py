"""A duality bound for a fit with absorbed categories.

Let v be the weighted slopes of the losses, and h their weighted curvatures. If u has the same products as v with every
column and indicator, then v − u is a feasible dual point, and the gap is at most ‖u‖² = Σ u²/h. Under a link that needs
|u| ≤ h/2 in every row, because |ℓ‴| ≤ ℓ″ (Bach 2010), and it then also shows that the minimum is attained.

Such a u exists exactly: a flow on a `LevelBasis` matches any sums by level, and a combination of the working
columns, each less its own flow, matches the rest. Only its norm is computed, with every rounding error added.

`verify` recomputes the working columns' projections, whose accuracy the bound does not assume.
"""

from collections.abc import Sequence

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.data.table import Array
from steelyard.design.level_basis import LevelBasis
from steelyard.design.level_graph import copy_columns, invert_positive
from steelyard.design.level_kernels import accumulate_flows, get_kernel
from steelyard.problems.absorbed import AbsorbedPoint, AbsorbedProblem, AbsorbedSums, ColumnBasis
from steelyard.tolerances import EPS, PREDICTION_ROUNDING, SUM_ROUNDING

_EXTENDED_RATIO = float(np.finfo(np.longdouble).eps) / EPS
_MAX_RELATIVE_CORRECTION = 0.49  # of |u|/h: 1/2, less a margin for the rounding of h
_BOUND_MARGIN = 1.001  # covers the relative rounding errors of evaluating the bound itself


def is_recession_direction(problem: AbsorbedProblem, directions: Sequence[Array]) -> bool:
    """Return whether the loss of every row that `directions` moves tends to 0."""
    changes = problem.compute_row_changes(directions)
    return bool(((changes == 0) | (np.sign(changes) == problem.recession_signs)).all())


def bound_absorbed(
    problem: AbsorbedProblem,
    point: AbsorbedPoint,
    basis: ColumnBasis,
    sums: AbsorbedSums,
) -> Bound:
    """Bound the minimum from the `sums` at `point`."""
    if not (np.isfinite(sums.total) and np.isfinite(sums.gram).all()):
        return Bound(sums.total, np.inf, is_attained=False)
    if not basis.is_independent.all() and problem.has_unresolved_terms(basis, sums):
        return Bound(sums.total, np.inf, is_attained=False)
    total_weight, residual_norm = float(sums.graph.weights.sum()), float(np.sqrt(sums.gram[-1, -1]))
    category_count = len(problem.graph_categories)
    rounding = PREDICTION_ROUNDING + (problem.column_count + category_count) * EPS / 2
    sizes = problem.magnitudes + problem.evaluation_errors / rounding  # The centring rounds relative to its result.
    column_sizes = sizes[:-2] @ np.abs(basis.get_transform()) + category_count * _compute_max_by_column(
        basis.projections
    )
    column_errors = rounding * column_sizes

    correction_norm, max_correction = _bound_correction(problem, basis, sums, column_sizes, column_errors, total_weight)
    is_attained = not problem.loss.link or max_correction <= _MAX_RELATIVE_CORRECTION
    gap = _BOUND_MARGIN * correction_norm**2 if is_attained else np.inf

    eta_size = sizes[:-2] @ np.abs(point.slopes) + category_count * np.abs(point.effects).max() + sizes[-2]
    rounding *= _EXTENDED_RATIO if sums.is_extended else 1.0
    eta_error = rounding * (eta_size + (1.0 if problem.loss.link else sizes[-1])) * total_weight**0.5
    error = 2 * eta_error * (residual_norm + min(correction_norm, residual_norm) + eta_error)
    error += (SUM_ROUNDING + sums.cancellation_error) * sums.total
    return Bound(sums.total, float(gap), float(error), is_attained, sums.allowance)


def needs_extended_precision(bound: Bound) -> bool:
    return 4 * bound.error > bound.tolerance


def _compute_max_by_column(table: Array) -> Array:
    return np.array([np.abs(column).max() for column in table.T])


def _bound_correction(
    problem: AbsorbedProblem,
    basis: ColumnBasis,
    sums: AbsorbedSums,
    column_sizes: Array,
    column_errors: Array,
    total_weight: float,
) -> tuple[float, float]:
    """Return bounds on ‖u‖ and on the largest |u|/h."""
    norms, kept = np.sqrt(sums.gram.diagonal()), np.flatnonzero(basis.is_independent)
    norms[:-1] *= basis.is_independent  # A dependent column is rounding error, so it must not scale the errors.
    if problem.loss.link:  # A slope that underflows to 0 must not pass for a minimum.
        norms[-1] += EPS * total_weight**0.5
    if not (level_basis := problem.get_level_basis(sums.graph)).is_complete:
        return np.inf, np.inf
    flow_norms, flow_maxima = _bound_flows(sums, level_basis, norms, bool(problem.loss.link))
    if not len(kept):
        return float(flow_norms[-1]), float(flow_maxima[-1])
    scales = norms[kept]
    if not scales.all():
        return np.inf, np.inf
    # A product is summed within a batch, and then over the batches.
    gram_rounding = EPS * (min(problem.row_count, problem.batch_row_count) + problem.row_count / 64 + 8)
    gram_rounding = gram_rounding * sums.amplification + sums.amplification**0.5 * sums.cancellation_error
    eigenvalues, eigenvectors = np.linalg.eigh(sums.gram[np.ix_(kept, kept)] / np.outer(scales, scales))
    eigenvalue_error = 2 * len(kept) * gram_rounding
    if not eigenvalues[0] > 4 * eigenvalue_error:
        return np.inf, np.inf
    eigenvalues -= eigenvalue_error
    inverse_root = eigenvalues[0] ** -0.5

    # These are relative to the norm of any combination of the working columns.
    flow_ratio = inverse_root * np.linalg.norm(flow_norms[kept] / scales)
    error_ratio = inverse_root * np.linalg.norm(column_errors[kept] / scales) * total_weight**0.5
    contraction = flow_ratio + error_ratio * (1 + flow_ratio)
    if not contraction < 0.9:
        return np.inf, np.inf
    gradient = np.linalg.norm((sums.gram[kept, -1] / scales) @ eigenvectors / np.sqrt(eigenvalues))
    gradient += (error_ratio + inverse_root * gram_rounding * len(kept) ** 0.5) * norms[-1]
    combination_norm = (gradient + flow_norms[-1] * (1 + error_ratio)) / (1 - contraction)
    if sums.working_maxima is not None:  # far smaller where the terms of a working column cancel
        column_sizes = np.minimum(column_sizes, sums.working_maxima + column_errors)
    row_norm = inverse_root * np.linalg.norm((column_sizes + flow_maxima[:-1])[kept] / scales)
    return (
        float(flow_norms[-1] + combination_norm * (1 + flow_ratio)),
        float(flow_maxima[-1] + combination_norm * row_norm),
    )


def _bound_flows(sums: AbsorbedSums, basis: LevelBasis, norms: Array, has_link: bool) -> tuple[Array, Array]:
    """For each column of `level_sums`, bound the norm and the largest |u|/h of the flow u that has those sums.

    The exact sums come from the rows, so the equation of a root that is not a pivot holds by itself. The errors are
    relative to `norms`.
    """
    graph, category_count = sums.graph.graph, len(basis.parents) + 1
    flows = copy_columns(sums.level_sums, len(norms))
    # A level's sum errs by at most EPS/2·rows·√(Σ h) times the column's norm within that level, and the squares of
    # those norms add up to that of the whole column once in each category.
    rounding = EPS * category_count**0.5 * (_EXTENDED_RATIO if sums.is_extended else sums.amplification)
    errors = rounding * (graph.level_row_counts + 16.0) * np.sqrt(sums.graph.level_weights)
    # A flow takes each sum through at most levels × categories roundings. The spare factor of 2 covers adding the two.
    errors += EPS * category_count * len(flows) ** 1.5 * (np.abs(flows) @ invert_positive(norms))
    # By Cauchy–Schwarz, the errors accumulate as squares. The last term covers their underflow.
    squares = errors * errors * basis.path_counts + np.finfo(np.float64).smallest_subnormal
    get_kernel(accumulate_flows, graph.use_jit)(basis.nodes, basis.parents, flows, squares)
    pivot_sums = np.abs(flows[basis.pivots]) + np.outer(np.sqrt(squares[basis.pivots]), norms)
    inverses, maxima = np.zeros(len(flows)), np.full(len(norms), np.inf)
    inverses[basis.nodes] = 1 / basis.weights
    if has_link:
        maxima = np.array([np.abs(column * inverses).max() for column in flows.T])
        maxima += (np.sqrt(squares) * inverses).max() * norms + basis.pivot_maxima @ pivot_sums
    flow_norms = np.sqrt(inverses @ np.square(flows, out=flows)) + np.sqrt(squares @ inverses) * norms
    return flow_norms + basis.pivot_norms @ pivot_sums, maxima
