"""Project columns off the absorbed categories (Frisch and Waugh 1933; Lovell 1963), and find those that vanish."""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.level_graph import WeightedGraph, invert_positive, split_into_lanes, sum_level_products
from steelyard.design.level_kernels import LANE_COUNT
from steelyard.problems.absorbed import AbsorbedProblem, AbsorbedSums, ColumnBasis
from steelyard.solvers.absorbed.preconditioner import LaplacianFactor, factorize_schur, invert_schur
from steelyard.solvers.conjugate_gradients import ConjugateGradients
from steelyard.tolerances import EPS, INPUT_ROUNDING, MAX_INPUT_ROUNDING_OF_RANGE

# Of conjugate gradients, relative to the initial residual. They decide only the speed.
MIN_TOLERANCE, LEAST_SQUARES_TOLERANCE, MAX_TOLERANCE = 1e-13, 1e-8, 1e-2
_MIN_EIGENVALUE = 1e-6  # of the scaled Gram matrix of the working columns; below it, they are orthogonalised
_MIN_PIVOT = 1e-8
_MAX_ORTHOGONALIZATIONS = 8
_MAX_JACOBI_ITERATIONS, _MAX_ITERATIONS = 40, 300
_RIDGE = 1e-12  # outside the first two categories, whose null space is not known here; refinement removes its bias
_MAX_DENSE_LEVELS, _MAX_ITERATIVE_WEIGHT_RATIO = 500, 1e6  # of the levels outside the first category, and of cells
_INTERPRETER_SLOWDOWN = 10  # of the factorisation, relative to an iteration


class Projection(NamedTuple):
    """The regression of the columns of a pass on the indicators of the levels."""

    coefficients: Array  # by level and column
    gram: Array  # of the residuals


def choose_initial_tolerance(problem: AbsorbedProblem) -> float:
    if not problem.use_jit:
        return MIN_TOLERANCE
    return MAX_TOLERANCE if problem.loss.link else LEAST_SQUARES_TOLERANCE


def project_sums(sums: AbsorbedSums, components: Array, tolerance: float, floor: float = 0.0) -> Projection:
    """Eliminate the first category exactly, and solve for the others. `components` labels the levels of the second.

    The iteration also stops at a residual of `floor` times the norm of its column.
    """
    graph, parts = sums.graph, []
    floor = floor if graph.graph.is_bipartite else max(floor, 4 * EPS)  # Rounding leaves a part in the null space.
    solver, floors = _SchurSolver(graph, components, tolerance), floor**2 * sums.gram.diagonal()
    for index, (values, width) in enumerate(split_into_lanes(sums.level_sums)):
        first, others = np.split(values, [graph.graph.first_count])
        right_sides = others + graph.eliminate_first(np.zeros_like(others), first)
        others[:, :width] = solver.solve(right_sides.T[:width].copy(), floors[LANE_COUNT * index :][:width]).T
        graph.substitute_first(-others, first)
        parts.append(values[:, :width])
    coefficients = parts[0] if len(parts) == 1 else np.hstack(parts)
    return Projection(coefficients, sums.gram - sum_level_products(sums.level_sums, coefficients))


class _SchurSolver:
    """Conjugate gradients for several right sides at once, each a row."""

    def __init__(self, graph: WeightedGraph, components: Array, tolerance: float) -> None:
        self._graph, self._components, self._tolerance = graph, components, tolerance
        self._ridge = _RIDGE * graph.level_weights[graph.graph.offsets[2] :]
        diagonal, other_diagonal = np.split(graph.schur_diagonal, [len(components)])
        self._inverses = invert_positive(np.append(diagonal, other_diagonal + self._ridge))
        self._shares = diagonal * invert_positive(np.bincount(components, diagonal))[components]
        self._factor: LaplacianFactor | None = None
        self._dense_root: Array | None = None
        is_small = not graph.graph.use_jit and len(self._inverses) <= _MAX_DENSE_LEVELS
        weights = graph.weights[graph.weights > 0] if is_small and not graph.graph.is_bipartite else None
        if weights is not None and weights.max() > _MAX_ITERATIVE_WEIGHT_RATIO * weights.min():
            self._dense_root, self._ridge = invert_schur(graph), 0 * self._ridge

    def solve(self, right_sides: Array, floors: Array) -> Array:
        """Try the diagonal as the preconditioner first, since it costs nothing and suits well-connected levels.

        `floors` are the squared norms of residuals that are small enough.
        """
        self._remove_null_part(right_sides)
        if self._factor is None:
            limit = _MAX_JACOBI_ITERATIONS * (1 if self._graph.graph.use_jit else _INTERPRETER_SLOWDOWN)
            solutions, is_converged = self._iterate(right_sides.copy(), floors, limit)
            if is_converged or self._dense_root is not None:
                return solutions
            self._factor = factorize_schur(self._graph)
        return self._iterate(right_sides, floors, _MAX_ITERATIONS)[0]

    def _remove_null_part(self, rows: Array) -> Array:
        """The matrix is singular, so rounding must leave no sum over a component."""
        for row in rows[:, : len(self._components)]:
            row -= self._shares * np.bincount(self._components, row)[self._components]
        return rows

    def _precondition(self, rows: Array) -> Array:
        if self._dense_root is not None:
            return np.asarray(rows @ self._dense_root @ self._dense_root.T)
        solutions, count = rows * self._inverses, len(self._components)
        if self._factor is not None:
            solutions[:, :count] = self._factor.solve(self._remove_null_part(rows[:, :count].copy()))
            for row in solutions[:, :count]:
                row -= np.bincount(self._components, self._shares * row)[self._components]
        return solutions

    def _iterate(self, residuals: Array, floors: Array, limit: int) -> tuple[Array, bool]:
        lanes, count = self._graph.graph.allocate_lanes(residuals.shape[1]), len(self._components)

        def multiply(directions: Array) -> Array:
            for lane, direction in enumerate(directions):
                lanes[:, lane] = direction
            products = self._graph.eliminate_first(lanes).T[: len(residuals)].copy()
            products[:, count:] += self._ridge * directions[:, count:]
            return products

        solver = ConjugateGradients(multiply, self._precondition, residuals)
        thresholds = np.maximum(self._tolerance**2 * solver.energies, floors)
        for _iteration in range(limit):
            if not (is_active := solver.energies > thresholds).any():
                return solver.solutions, True
            solver.take_step(is_active)
        return solver.solutions, False


class InitialState(NamedTuple):
    basis: ColumnBasis
    sums: AbsorbedSums  # a first pass in `basis`
    projection: Projection
    is_resolved: Array  # whether each working column exceeds the rounding error of evaluating its terms


def find_column_basis(problem: AbsorbedProblem, tolerance: float) -> InitialState:
    """Orthogonalise the columns, if need be, until each is well conditioned or is 0 to within its input's rounding."""
    count = problem.column_count
    basis = ColumnBasis(None, np.zeros((problem.level_count, count)), np.ones(count, bool))
    sums = problem.compute_sums(None, basis)
    components, norms = sums.graph.forest.second_components, np.sqrt(sums.gram.diagonal()[:-1])
    input_errors = INPUT_ROUNDING * norms
    # The rounding of a derived column, such as a squared timestamp, is not the input's.
    if not problem.evaluation_errors[:-2].any():
        origin_errors = INPUT_ROUNDING * np.abs(problem.origin[:-1]) * np.sqrt(sums.graph.weights.sum())
        input_errors += np.minimum(origin_errors, MAX_INPUT_ROUNDING_OF_RANGE * norms)
    for attempt in range(_MAX_ORTHOGONALIZATIONS + 1):
        projection = project_sums(sums, components, MIN_TOLERANCE if attempt else tolerance)
        squares, floors = sums.gram.diagonal()[:-1], (input_errors @ np.abs(basis.get_transform())) ** 2
        is_independent = squares > floors
        if len(candidates := np.flatnonzero(~is_independent)):  # a weight or an outlier can hide a row from the norm
            nonzero = candidates[~problem.find_zero_columns(basis, candidates)]
            is_independent[nonzero] = True
            floors[nonzero] *= attempt < _MAX_ORTHOGONALIZATIONS // 2  # until then, the projection may be the cause
        basis = basis._replace(is_independent=is_independent)
        kept, gram = np.flatnonzero(basis.is_independent), projection.gram[:-1, :-1]
        scaled = gram[np.ix_(kept, kept)] / np.outer(np.sqrt(squares[kept]), np.sqrt(squares[kept]))
        # An inexact projection leaves about tolerance² of a column that the categories absorb.
        min_eigenvalue = max(_MIN_EIGENVALUE, 0.0 if attempt else tolerance, *(floors[kept] / squares[kept]))
        is_final = attempt == _MAX_ORTHOGONALIZATIONS or not np.isfinite(scaled).all()
        if is_final or (np.linalg.eigvalsh(scaled) > min_eigenvalue).all():
            break
        min_pivots = np.maximum(floors, max(_MIN_PIVOT, 0.0 if attempt else tolerance) * squares)
        update = _orthogonalize(gram, np.where(basis.is_independent, min_pivots, np.inf))
        projections = (basis.projections + projection.coefficients[:, :-1]) @ update
        basis = ColumnBasis(basis.get_transform() @ update, projections, basis.is_independent)
        sums = problem.compute_sums(None, basis)
    errors = EPS * norms + problem.evaluation_errors[:-2] * np.sqrt(sums.graph.weights.sum())
    is_resolved = np.sqrt(squares) > errors @ np.abs(basis.get_transform())
    return InitialState(basis, sums, projection, is_resolved)


def _orthogonalize(gram: Array, min_pivots: Array) -> Array:
    """Return the unit upper triangular matrix of Gram–Schmidt, which skips each pivot below its minimum."""
    update, products = np.eye(len(gram)), np.zeros_like(gram)  # row j: gram·update[:, j], over its pivot
    for index in range(len(gram)):
        update[:index, index] = -update[:index, :index] @ products[:index, index]
        column = update[: index + 1, index] @ gram[: index + 1]
        if (pivot := column @ update[:, index]) > min_pivots[index]:
            products[index] = column / pivot
    return update
