"""The optimal vertex of a reduced problem: some terms in memory, and all the others as one linear term."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.subspaces import normalize_rows
from steelyard.problems.piecewise_linear import (
    KeyedTerms,
    PerturbedVertex,
    PiecewiseLinearProblem,
    PiecewiseLinearTerms,
    TermBlock,
    build_penalty_terms,
    compute_perturbations,
    recover_multipliers,
)
from steelyard.solvers.simplex import BasicSolution, run_simplex
from steelyard.tolerances import (
    MIN_PERTURBATION_MARGIN,
    PENALTY_SLOPE,
    RELATIVE_PERTURBATION,
    RELAXED_FLAT_EDGE_SLOPE,
)


class VertexSolution(NamedTuple):
    vertex: PerturbedVertex
    multipliers: Array
    is_on_box: bool = False  # whether a side of the bounding box is in the basis
    undithered_vertex: PerturbedVertex | None = None  # in a dithered problem: the same basis with the original targets


def make_term_extractor(problem: PiecewiseLinearProblem) -> Callable[[TermBlock, Array], KeyedTerms]:
    """Return a function, for use in a pass, that forms the terms at some indices of a block."""
    compute_keys = problem.key_function

    def extract_terms(block: TermBlock, indices: Array) -> KeyedTerms:
        return block.extract_terms(indices, compute_keys(block, indices))

    return extract_terms


def solve_reduced_problem(
    problem: PiecewiseLinearProblem,
    working_set: KeyedTerms,
    fixed_score: Array | float,
    start: Array,
    box_radius: float | None = None,
) -> VertexSolution | None:
    """Minimise over `working_set`, within `box_radius` of `start` in each coordinate. Return None on failure.

    `fixed_score` is Σ dual·row over the terms outside the working set.
    """
    terms, keys = working_set
    constraints, linear = problem.constraints, problem.linear - fixed_score

    # Penalty rows are scaled to the norm of a typical row, so that one tolerance serves all residuals.
    row_norms = np.linalg.norm(terms.matrix, axis=1)
    typical_norm = float(row_norms.mean()) if row_norms.any() else 1.0
    gradient_scale = float((terms.upper_slope - terms.lower_slope) @ row_norms + np.linalg.norm(linear)) or 1.0
    penalty_slope = PENALTY_SLOPE * gradient_scale / typical_norm
    constraint_rows, constraint_norms = normalize_rows(constraints.matrix)
    constraint_bounds = constraints.bound / constraint_norms
    penalties = build_penalty_terms(
        constraint_rows * typical_norm, constraint_bounds * typical_norm, constraints.is_equality, penalty_slope
    )
    parts = [terms, penalties]
    if box_radius is not None:
        box_rows = np.vstack([np.eye(len(start)), -np.eye(len(start))])
        box_bounds = box_rows @ start + box_radius
        is_equality = np.zeros(len(box_rows), dtype=bool)
        parts.append(
            build_penalty_terms(box_rows * typical_norm, box_bounds * typical_norm, is_equality, penalty_slope)
        )
    all_terms = PiecewiseLinearTerms.concatenate(parts)
    penalty_start = len(keys)
    box_start = penalty_start + len(penalties.target)

    penalty_perturbations = _draw_penalty_perturbations(len(all_terms.target) - penalty_start)
    perturbations = np.append(compute_perturbations(keys), penalty_perturbations)
    residuals = np.abs(terms.target - terms.matrix @ start)
    typical_residual = float(residuals.mean()) if len(residuals) else 0.0
    compute_zero_tolerance = partial(problem.compute_zero_tolerance, typical_residual=typical_residual)
    amplitude = _choose_perturbation_amplitude(residuals, typical_residual, compute_zero_tolerance(start))
    requires_basic_term = problem.problem.identifiable if problem.dither else None
    solve = partial(
        run_simplex, all_terms, linear, start, perturbations * amplitude, compute_zero_tolerance, requires_basic_term
    )
    solution = solve(use_jit=problem.problem.records.use_jit)
    if solution is None:  # an edge whose slope is only rounding error may have been followed
        solution = solve(flat_slope=RELAXED_FLAT_EDGE_SLOPE)
    if solution is None:
        return None

    multipliers = recover_multipliers(solution.duals[penalty_start:box_start], constraints.is_equality)
    multipliers = multipliers * typical_norm / constraint_norms
    multipliers = np.where(constraints.is_equality, multipliers, np.maximum(multipliers, 0))
    vertex = problem.build_vertex(
        solution.point, solution.solve_basis(perturbations), compute_zero_tolerance(solution.point)
    )
    undithered_vertex = None
    if problem.dither:
        perturbations[penalty_start:] = 0
        undithered_vertex = _remove_dither(problem, all_terms, solution, perturbations)
    return VertexSolution(vertex, multipliers, bool((solution.basis >= box_start).any()), undithered_vertex)


@lru_cache(maxsize=16)  # Creating a generator takes as long as ten pivots.
def _draw_penalty_perturbations(count: int) -> Array:
    return np.random.default_rng(0).uniform(0.5, 1, count)


def _choose_perturbation_amplitude(residuals: Array, typical_residual: float, zero_tolerance: float) -> float:
    median_residual = float(np.sort(residuals)[len(residuals) // 2]) if len(residuals) else 0.0
    amplitude = max(RELATIVE_PERTURBATION * median_residual, MIN_PERTURBATION_MARGIN * zero_tolerance)
    if amplitude == 0:
        amplitude = RELATIVE_PERTURBATION * typical_residual
    return amplitude or 1.0


def _remove_dither(
    problem: PiecewiseLinearProblem, terms: PiecewiseLinearTerms, solution: BasicSolution, perturbations: Array
) -> PerturbedVertex:
    """Solve the same basis for the original targets, with one step of iterative refinement."""
    target = terms.target - problem.dither * perturbations
    point = solution.solve_basis(target, solution.point)
    point += solution.solve_basis(target - terms.matrix @ point)
    return problem.build_vertex(point, solution.solve_basis(perturbations), problem.compute_zero_tolerance(point))
