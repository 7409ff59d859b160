"""Piecewise-linear problems on any number of records, by preprocessing (Portnoy and Koenker 1997).

Least squares or a sample gives a start, which Newton steps on a smoothed objective improve (Madsen and Nielsen 1993).
The terms in a narrow band around that fit are then solved exactly, with the sign of every other residual fixed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.rows import select_row_values
from steelyard.design.sampling import choose_piecewise_sample_size, draw_stratified_indices
from steelyard.expressions.evaluate import broadcast_to_rows
from steelyard.problems.piecewise_linear import (
    KeyedTerms,
    PerturbedVertex,
    PiecewiseLinearProblem,
    TermAccumulator,
    TermBlock,
)
from steelyard.solvers.quadratic_program import solve_qp
from steelyard.solvers.sparse_vertex import find_sparse_vertex
from steelyard.solvers.vertex import VertexSolution, make_term_extractor, solve_reduced_problem
from steelyard.solvers.working_set import select_band, solve_from_band, solve_from_largest_terms
from steelyard.tolerances import ACTIVE_CONSTRAINT_SLACK

_MAX_UNSAMPLED_TERMS = 2500
_MAX_SPARSE_TERMS_PER_LEVEL = 100
_MAX_SMOOTHING_STEPS = 8
_MAX_BAND_REDUCTION = 30  # of the band's width, in one smoothing step
_MAX_BAND_GROWTH = 2  # beyond its intended size
_DEGENERATE_SHARE = 0.01  # of a sample's residuals; with more at zero, degeneracy is handled first
_DITHER_SHARE = 0.45  # of the gap between discrete residuals; below a half, dithered residuals keep their order
_BAND_CAPACITY = 8  # as a multiple of the intended size; a larger band is sampled instead of stored
_MAX_BAND_SAMPLES = 3
_MAX_VARIANCE_SHARE = 0.25  # of one term in a score test
_DOMINANT_TERM_ERRORS = 3  # a term is dominant if its slopes span this many standard errors of the sample's score


class _Sample(NamedTuple):
    distinct: KeyedTerms  # with slopes scaled to represent all terms
    size: int  # before duplicates were merged
    is_complete: bool = False

    @property
    def distinct_count(self) -> int:
        return len(self.distinct.keys)


def propose_vertices(problem: PiecewiseLinearProblem, start: Array) -> Iterator[VertexSolution]:
    """Yield candidate optima. The first is nearly always optimal."""
    dimension = len(start)
    if _suits_sparse_solver(problem):
        yield from _propose_sparse_vertices(problem, start)
    sample = _select_sample(problem, dimension, problem.sample)
    vertex = shifted_start = _shift_start(problem, start, sample)
    if vertex is None:
        box_radius = None
        if problem.is_subproblem and not sample.is_complete:
            # A sample may lack the terms that bound the subproblem. Its targets are at most 1, so this box is wide.
            box_radius = 100 * np.sqrt(problem.problem.total_weight)
        solution = solve_reduced_problem(problem, sample.distinct, 0.0, start, box_radius)
        if solution is None:
            return
        if sample.is_complete:
            yield solution
            return
        vertex = solution.vertex
        if problem.is_minimax:
            yield from solve_from_largest_terms(problem, vertex.theta, 8 * dimension + 100, sample.distinct)
            return
        yield from _propose_degenerate_vertices(problem, vertex, sample)
    band_size = 30 * dimension + int(1.5 * np.sqrt(problem.term_count))
    centre, width = _minimise_smoothed(problem, vertex, sample, band_size, has_accurate_slopes=vertex is shifted_start)

    # Ties that are too rare to show in the sample can still fill the band, however narrow it is.
    for capacity in [_BAND_CAPACITY * band_size] * _MAX_BAND_SAMPLES + [np.inf]:
        band = select_band(problem, centre, width, capacity)
        if not band.has_overflowed:
            break
        restricted = problem.restrict_to_band(centre, width, band.fixed_score, band.term_count)
        sample = _select_sample(restricted, dimension, None)
        box_radius = width * np.sqrt(problem.problem.total_weight) or None
        if (solution := solve_reduced_problem(restricted, sample.distinct, 0.0, centre, box_radius)) is not None:
            yield from _propose_degenerate_vertices(problem, solution.vertex, sample)
            centre, width = solution.vertex.theta, width * band_size / band.stored_count
    yield from solve_from_band(problem, band, centre, width, band_size)


def _suits_sparse_solver(problem: PiecewiseLinearProblem) -> bool:
    """It holds all the terms, which up to these sizes takes about as much memory as a dense band."""
    level_count, size = problem.problem.level_count, problem.problem.size
    max_terms = max(_MAX_SPARSE_TERMS_PER_LEVEL * level_count, level_count**2 // (size - level_count + 1))
    is_plain = not (problem.is_minimax or problem.constraints.count or problem.dither)
    return is_plain and 0 < problem.term_count <= max_terms


def _propose_sparse_vertices(problem: PiecewiseLinearProblem, start: Array) -> Iterator[VertexSolution]:
    """The derivative of the vertex comes from a second, smaller problem of the same form."""
    if (theta := find_sparse_vertex(problem, start)) is None:
        return
    vertex = problem.build_vertex(theta, theta * 0, problem.compute_zero_tolerance(theta))
    if problem.is_subproblem:
        yield VertexSolution(vertex, np.zeros(0))
    else:
        yield from resolve_degeneracy(problem, vertex)


def resolve_degeneracy(problem: PiecewiseLinearProblem, vertex: PerturbedVertex) -> Iterator[VertexSolution]:
    """Yield `vertex` with candidate derivatives and multipliers, which certify it if it is optimal."""
    constraints = problem.constraints

    def summarise_block(block: TermBlock) -> tuple[Array, int]:
        zero_indices, score, _total = block.split_at_band(vertex.theta, vertex.zero_tolerance)
        return score, len(zero_indices)

    max_slack = ACTIVE_CONSTRAINT_SLACK * np.linalg.norm(constraints.matrix, axis=1) * np.linalg.norm(vertex.theta)
    is_active = constraints.is_equality | (constraints.compute_slack(vertex.theta) <= max_slack)
    score, zero_count = problem.map_reduce(summarise_block, forms_terms=False)
    if zero_count == 0:
        return
    subproblem = problem.build_degenerate_subproblem(vertex, is_active, score, zero_count)
    for solution in propose_vertices(subproblem, vertex.theta * 0):
        multipliers = np.zeros(constraints.count)
        multipliers[is_active] = solution.multipliers
        yield VertexSolution(
            problem.build_vertex(vertex.theta, solution.vertex.theta, vertex.zero_tolerance), multipliers
        )


def _select_sample(problem: PiecewiseLinearProblem, dimension: int, presampled: TermBlock | None) -> _Sample:
    """Return enough distinct terms to start from, or all of them. `presampled` saves a pass."""
    target_size = choose_piecewise_sample_size(problem.term_count, dimension)
    if problem.term_count <= max(_MAX_UNSAMPLED_TERMS, 3 * target_size):
        return _draw_sample(problem, 1.0)
    fraction = target_size / problem.term_count
    if presampled is None:
        sample = _draw_sample(problem, fraction)
    else:
        terms = KeyedTerms(presampled.materialise(), problem.key_function(presampled, np.arange(len(presampled))))
        sample = _Sample(KeyedTerms.merge([terms]), len(presampled))

    # The rate at which new terms appear can only fall, so extrapolating it bounds the memory of the next sample.
    previous_count = 0
    while not sample.is_complete and sample.distinct_count < target_size / 4:
        fraction *= target_size / max(sample.distinct_count - previous_count, 1)
        previous_count, sample = sample.distinct_count, _draw_sample(problem, min(fraction, 1.0))
    return sample


def _draw_sample(problem: PiecewiseLinearProblem, fraction: float) -> _Sample:
    """Draw a stratified sample of about `fraction` of the terms, in one pass."""
    extract_terms, is_complete = make_term_extractor(problem), fraction == 1

    def sample_block(block: TermBlock) -> tuple[TermAccumulator, int]:
        size = len(block)
        indices = np.arange(size) if is_complete else draw_stratified_indices(size, fraction, block.block_id)
        return TermAccumulator([extract_terms(block, indices)]), len(indices)

    accumulator, size = problem.map_reduce(sample_block)
    terms, keys = KeyedTerms.merge(accumulator.parts)
    return _Sample(KeyedTerms(terms.scale_slopes(problem.term_count / max(size, 1)), keys), size, is_complete)


def _shift_start(problem: PiecewiseLinearProblem, start: Array, sample: _Sample) -> PerturbedVertex | None:
    """Return `start` with the best intercept for `sample`, unless a score test prefers the sample's own optimum.

    If the errors do not depend on the regressors, the least-squares slopes of all the terms are far more accurate.
    """
    intercept, terms = problem.problem.design.intercept, sample.distinct.terms
    is_plain = not (problem.is_minimax or problem.constraints.count or problem.dither or problem.is_subproblem)
    if not is_plain or intercept is None or sample.is_complete or sample.distinct_count < sample.size:
        return None
    targets, tie_count = np.sort(terms.target), len(start) + int(_DEGENERATE_SHARE * sample.size)
    if (targets[tie_count:] == targets[:-tie_count]).any():  # Only a vertex of the sample shows the degeneracy.
        return None
    residuals = terms.target - terms.matrix @ start
    order = residuals.argsort()
    position = (terms.upper_slope - terms.lower_slope)[order].cumsum()[:-1].searchsorted(terms.upper_slope.sum())
    shift, step = residuals[order[position]], np.zeros(len(start))
    duals = np.where(residuals > shift, terms.upper_slope, terms.lower_slope)
    scores = terms.matrix * duals[:, None]
    # The squared score estimates the sampling variance plus the squared bias, unless a few terms dominate it.
    squared_score, variances = np.square(scores.sum(axis=0)).sum(), np.vecdot(scores, scores)
    if not max(squared_score / 2, variances.max() / _MAX_VARIANCE_SHARE) < variances.sum():
        return None
    step[intercept[0]] = shift / intercept[1]
    theta = start + problem.problem.step_to_theta(step)
    return PerturbedVertex(theta, theta * 0, problem.compute_zero_tolerance(theta), 0.0)


def _split_residuals(sample: _Sample, vertex: PerturbedVertex) -> tuple[Array, Array]:
    """Return a mask of the distinct terms with zero residuals at `vertex`, and the absolute residuals of the rest."""
    terms = sample.distinct.terms
    residuals = np.abs(terms.target - terms.matrix @ vertex.theta)
    is_zero = residuals <= vertex.zero_tolerance
    return is_zero, residuals[~is_zero]


def _propose_degenerate_vertices(
    problem: PiecewiseLinearProblem, vertex: PerturbedVertex, sample: _Sample
) -> Iterator[VertexSolution]:
    """Yield nothing unless `sample` has many zero residuals at `vertex`, which implies that the optimum has too."""
    is_zero, nonzero_residuals = _split_residuals(sample, vertex)
    is_degenerate = is_zero.sum() > len(vertex.theta) + _DEGENERATE_SHARE * len(is_zero)
    if not is_degenerate or problem.is_subproblem or problem.dither:
        return
    gap, median = np.quantile(nonzero_residuals, [0.02, 0.5]) if len(nonzero_residuals) else (0.0, 1.0)
    if gap < median / 10 or sample.distinct_count == sample.size:
        # The sample's vertex is probably the optimum if the regressors are continuous, or if the outcomes are
        # continuous apart from a point mass.
        yield from resolve_degeneracy(problem, vertex)
    if not gap:
        return
    last_vertex = None
    for solution in propose_vertices(problem.dither_targets(_DITHER_SHARE * float(gap)), vertex.theta):
        last_vertex = solution.undithered_vertex or solution.vertex
        yield solution._replace(vertex=last_vertex)
    if last_vertex is not None:
        yield from resolve_degeneracy(problem, last_vertex)


def _summarise_smoothed(
    block: TermBlock, theta: Array, width: float, compute_keys: Callable[[TermBlock, Array], Array] | None
) -> tuple[Array, Array, int, int]:
    """Return the score and the Hessian with each kink quadratic over ±`width`, and the band's two sizes.

    The second size counts duplicates once, if `compute_keys` is given.
    """
    indices, score, _total = block.split_at_band(theta, width, is_smoothed=True)
    jumps = select_row_values(block.upper_slope, indices) - select_row_values(block.lower_slope, indices)
    hessian = block.design.take_rows(indices).gram(broadcast_to_rows(jumps / (2 * width), len(indices)))
    distinct_count = len(indices) if compute_keys is None else len(np.unique(compute_keys(block, indices)))
    return score, hessian, len(indices), distinct_count


def _find_dominant_rows(sample: _Sample, is_zero: Array) -> Array:
    """Return the rows of the zero residuals that repeat so often that they are almost surely zero at the optimum."""
    terms = sample.distinct.terms
    spans = terms.upper_slope - terms.lower_slope
    standard_error = np.linalg.norm(spans[~is_zero]) / 2
    return np.asarray(terms.matrix[is_zero & (spans > _DOMINANT_TERM_ERRORS * standard_error)])


def _minimise_smoothed(
    problem: PiecewiseLinearProblem, vertex: PerturbedVertex, sample: _Sample, band_size: int, has_accurate_slopes: bool
) -> tuple[Array, float]:
    """Take Newton steps from `vertex`, narrowing the band to about `band_size` terms. Return θ and the width."""
    is_identifiable, total_weight = problem.problem.identifiable, problem.problem.total_weight
    is_zero, nonzero_residuals = _split_residuals(sample, vertex)
    theta, width, constraints = vertex.theta, vertex.zero_tolerance, problem.constraints
    # The sampling error of a prediction is of order √(dimension / sample size).
    share, max_band_growth = min(0.5, 0.6 * np.sqrt(len(theta) / sample.distinct_count)), 1.0
    if has_accurate_slopes:
        # One step is then enough, perhaps with a larger band. A term in it costs a pass over ten for each coordinate.
        share /= 2
        max_band_growth = min(1 + problem.term_count / (10 * len(theta) * band_size), _MAX_BAND_GROWTH)
    if len(nonzero_residuals):
        width = float(np.sort(nonzero_residuals)[int(share * len(nonzero_residuals))])
    compute_keys = None
    if sample.distinct_count < sample.size and len(nonzero_residuals):
        compute_keys = problem.key_function
        # Narrowing would push a dominant term out of the band and make the steps oscillate, so its residual is fixed.
        rows = _find_dominant_rows(sample, is_zero)
        constraints = constraints.concatenate(LinearConstraints(rows, rows @ theta, np.ones(len(rows), dtype=bool)))
    for _iteration in range(_MAX_SMOOTHING_STEPS):
        if not width > 0:
            break
        summarise = partial(_summarise_smoothed, theta=theta, width=width, compute_keys=compute_keys)
        score, hessian, band_count, distinct_count = problem.map_reduce(summarise, forms_terms=False)
        if band_count == 0:
            break
        # A rare category may have no term in the band, which says nothing about its curvature.
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        eigenvalues = np.maximum(eigenvalues, 0.1 * eigenvalues.mean() * (distinct_count / band_count))
        hessian = (eigenvectors * eigenvalues) @ eigenvectors.T * is_identifiable
        step_constraints = constraints._replace(bound=constraints.compute_slack(theta))
        solution = solve_qp(hessian, problem.linear - score, step_constraints)
        if solution is None:
            break
        step, _multipliers = solution
        prediction_change = float(np.linalg.norm(step * is_identifiable) / np.sqrt(total_weight))
        theta = theta + step * min(1.0, 3 * width / (prediction_change or 1.0))
        target_width = width * max(band_size / distinct_count, 1 / _MAX_BAND_REDUCTION)
        if prediction_change <= 3 * target_width * max_band_growth:
            return theta, max(target_width, prediction_change / 3)
        width = min(max(target_width, prediction_change / 2), 2 * width)
    return theta, width
