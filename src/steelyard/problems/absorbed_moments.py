"""The sums of least squares with absorbed categories at any point, from those of the first pass."""

import numpy as np

from steelyard.design.level_graph import sum_level_products
from steelyard.problems.absorbed import AbsorbedPoint, AbsorbedProblem, AbsorbedSums, ColumnBasis
from steelyard.tolerances import EPS, MOMENTS_ROUNDING, TILED_SUM_ROUNDING


def derive_sums(
    problem: AbsorbedProblem, first_sums: AbsorbedSums, point: AbsorbedPoint, basis: ColumnBasis
) -> AbsorbedSums | None:
    """Return `compute_sums(point, basis)` with no pass, or None if cancellation would cost too many digits.

    The first pass had the columns Z, and those at `point` are Z·combinations − D·values for the indicators D.
    """
    if problem.loss.link or not problem.use_jit or basis.transform is not None:
        return None
    graph, category_count = first_sums.graph, len(problem.graph_categories)
    combinations, values = np.eye(len(first_sums.gram)), np.empty(first_sums.level_sums.shape)
    combinations[:-1, -1], values[:, :-1], values[:, -1] = point.slopes, basis.projections, -point.effects
    combined_sums = first_sums.level_sums @ combinations
    level_sums = combined_sums - graph.multiply(values)
    gram = combinations.T @ first_sums.gram @ combinations
    gram -= sum_level_products(combined_sums, values) + sum_level_products(values, level_sums)

    # `sizes` bounds the norm of each column before its terms cancel. A level's sum is one run, and is charged in full.
    run_errors, squares = EPS * (problem.graph.level_row_counts + 16.0), values * values
    level_norms = np.sqrt(category_count * graph.level_weights @ squares)
    sizes = np.sqrt(first_sums.gram.diagonal()) @ np.abs(combinations) + level_norms
    run_norms = np.sqrt(category_count * (graph.level_weights * run_errors**2) @ squares)
    errors = sizes * (TILED_SUM_ROUNDING * sizes + 2 * run_norms)
    if not ((errors <= MOMENTS_ROUNDING * gram.diagonal()) & (errors > 0)).all():
        return None
    return first_sums._replace(
        total=float(gram[-1, -1]),
        gram=(gram + gram.T) / 2,
        level_sums=level_sums,
        amplification=len(sizes) * float((sizes**2 / gram.diagonal()).max()),
        cancellation_error=float((errors / gram.diagonal()).max()),
    )
