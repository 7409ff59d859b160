"""Piecewise-linear objectives as sums of terms max(lower slope·r, upper slope·r), with r = target − row·θ.

A vertex is degenerate if more residuals are zero than θ has coordinates. Degeneracy is resolved by the perturbation
method (Charnes 1952), with a pseudo-random perturbation of each target that depends only on the record's contents.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array, ColumnRequest
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.rows import ALL_ROWS, DesignBlock, ExplicitDesign, ImplicitDesign, ScaledDesign, select_row_values
from steelyard.execution.digest import hash_rows
from steelyard.execution.hashing import mix_bits
from steelyard.expressions.evaluate import broadcast_to_rows
from steelyard.frozen import FrozenDataclass
from steelyard.objective.losses.base import Loss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.tolerances import MAX_ZERO_RESIDUAL_SHARE, TARGET_ROUNDING, VERTEX_ROUNDING
lazy from steelyard.problems.fused import partition_fused_residuals

_MAX_GATHERED_ROWS = 512  # for more, multiplying by the whole design is faster than forming the rows
_MIN_DEDUPLICATED_TERMS = 64  # from this many, a block's duplicates are merged before their rows are formed
_MIN_COMPACTED_TERMS = 4096
_PART_OVERHEAD = 16  # the memory of an empty part, in terms
_GATHER_COST = 8  # of hashing a selected row, relative to a row of a whole block


class PiecewiseLinearTerms(NamedTuple):
    """Terms in memory, in floats or in fractions."""

    matrix: Array
    target: Array
    lower_slope: Array  # the slope where the residual is negative
    upper_slope: Array  # the slope where it is positive

    @classmethod
    def concatenate(cls, parts: list[PiecewiseLinearTerms]) -> PiecewiseLinearTerms:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take_rows(self, indices: Array | slice) -> PiecewiseLinearTerms:
        return PiecewiseLinearTerms(*(values[indices] for values in self))

    def scale_slopes(self, factor: Array | float) -> PiecewiseLinearTerms:
        return PiecewiseLinearTerms(self.matrix, self.target, self.lower_slope * factor, self.upper_slope * factor)


class KeyedTerms(NamedTuple):
    """Terms with a hash of each one's record."""

    terms: PiecewiseLinearTerms
    keys: Array

    @classmethod
    def concatenate(cls, parts: list[KeyedTerms]) -> KeyedTerms:
        terms = PiecewiseLinearTerms.concatenate([part.terms for part in parts])
        return cls(terms, np.concatenate([part.keys for part in parts]))

    @classmethod
    def merge(cls, parts: list[KeyedTerms]) -> KeyedTerms:
        """Concatenate `parts`, sort by key, and merge terms with equal keys by adding their slopes."""
        terms, all_keys = parts[0] if len(parts) == 1 else cls.concatenate(parts)
        if _are_distinct(keys := all_keys[order := all_keys.argsort()]):
            return cls(terms.take_rows(order), keys)
        keys, first_indices, groups = np.unique(all_keys, return_index=True, return_inverse=True)
        slopes = np.bincount(groups, terms.lower_slope), np.bincount(groups, terms.upper_slope)
        return cls(PiecewiseLinearTerms(terms.matrix[first_indices], terms.target[first_indices], *slopes), keys)


def _are_distinct(sorted_keys: Array) -> bool:
    return not (sorted_keys[1:] == sorted_keys[:-1]).any()


class TermAccumulator(FrozenDataclass):
    """A mergeable summary of terms, whose memory is proportional to the number of distinct ones."""

    parts: list[KeyedTerms]
    pending_size: int = 0  # of all parts but the first

    def __add__(self, other: TermAccumulator) -> TermAccumulator:
        parts = self.parts + other.parts
        pending_size = self.pending_size + other.pending_size + len(other.parts[0].keys) + _PART_OVERHEAD
        if pending_size > max(_MIN_COMPACTED_TERMS, len(parts[0].keys)):  # doubling amortises the sorts
            return TermAccumulator([KeyedTerms.merge(parts)])
        return TermAccumulator(parts, pending_size)


def build_penalty_terms(matrix: Array, bound: Array, is_equality: Array, slope: Any) -> PiecewiseLinearTerms:
    """Express constraints as an exact L1 penalty (Zangwill 1967). The reversed side of each equality comes last."""
    rows = np.concatenate([matrix, -matrix[is_equality]])
    bounds = np.concatenate([bound, -bound[is_equality]])
    zeros = bounds * 0
    return PiecewiseLinearTerms(rows, bounds, zeros - slope, zeros)


def recover_multipliers(duals: Array, is_equality: Array) -> Array:
    """Convert the duals of `build_penalty_terms` to one Lagrange multiplier per constraint."""
    constraint_count = len(is_equality)
    multipliers = -duals[:constraint_count]
    multipliers[is_equality] += duals[constraint_count:]
    return multipliers


def build_epigraph_terms(terms: PiecewiseLinearTerms) -> PiecewiseLinearTerms:
    """Rewrite the largest term as the minimum over t of t + 2·Σ max(0, slope·r − t), summed over both slopes."""
    slopes = np.concatenate([terms.lower_slope, terms.upper_slope])
    zeros = slopes * 0
    matrix = np.column_stack([np.concatenate([terms.matrix] * 2) * slopes[:, None], zeros + 1])
    return PiecewiseLinearTerms(matrix, np.concatenate([terms.target] * 2) * slopes, zeros, zeros + 2)


class _EpigraphDesign(FrozenDataclass):
    """The matrix of `build_epigraph_terms`, as an operator."""

    design: ScaledDesign
    slopes: Array  # by side and row

    def matvec(self, theta: Array) -> Array:
        values = self.design.matvec(theta[..., :-1])[..., None, :] * self.slopes
        return np.asarray(values.reshape(*theta.shape[:-1], -1) + theta[..., -1:])

    def rmatvec(self, values: Array) -> Array:
        row_values = (values.reshape(2, -1) * self.slopes).sum(axis=0)
        return np.append(self.design.rmatvec(row_values), values.sum())

    def to_dense(self, indices: Array | slice = ALL_ROWS) -> Array:
        sides, rows = np.divmod(np.arange(self.slopes.size)[indices], self.slopes.shape[1])
        return np.column_stack([self.design.to_dense(rows) * self.slopes[sides, rows, None], np.ones(len(rows))])

    def gram(self, weights: Array) -> Array:
        return ExplicitDesign(self.to_dense()).gram(weights)

    def take_rows(self, indices: Array) -> ExplicitDesign:
        return ExplicitDesign(self.to_dense(indices))


class TermBlock(FrozenDataclass):
    """The terms of one block of records. The design matrix need not be formed, and a slope may be a scalar."""

    design: ScaledDesign | _EpigraphDesign
    target: Array
    lower_slope: Any
    upper_slope: Any
    rows: DesignBlock  # term i of the whole block belongs to row i modulo len(rows)
    subset: Array | None = None  # the indices of these terms in the whole block

    def __len__(self) -> int:
        return len(self.target)

    def compute_residuals(self, theta: Array) -> Array:
        return np.asarray(self.target - self.design.matvec(theta))

    def find_zero_residuals(self, residuals: Array, tolerance: float) -> Array:
        return np.flatnonzero(np.abs(residuals) <= tolerance + TARGET_ROUNDING * np.abs(self.target))

    def compute_duals(self, position: Array) -> Array:
        """Interpolate between each term's lower slope, at `position` 0, and its upper slope, at 1."""
        return np.asarray(self.lower_slope + (self.upper_slope - self.lower_slope) * position)

    def split_at_band(self, theta: Array, width: float, *, is_smoothed: bool = False) -> tuple[Array, Array, float]:
        """Return the indices of the terms with |residual| ≤ `width`, then the score and the total of the others.

        The score is Σ dual·row, the negative of the gradient. If `is_smoothed`, both also have the band, whose duals
        then rise linearly across it.
        """
        if isinstance(self.design, ImplicitDesign) and self.design.supports_kernels:
            return partition_fused_residuals(
                self.design,
                theta,
                self.target,
                (self.lower_slope, self.upper_slope),
                (float(width), TARGET_ROUNDING),
                is_smoothed,
            )
        residuals = self.compute_residuals(theta)
        band_indices = self.find_zero_residuals(residuals, width)
        if is_smoothed:
            duals = self.compute_duals((0.5 + residuals * (0.5 / width)).clip(0, 1))
        else:
            duals = self.compute_duals(residuals > 0)
            duals[band_indices] = 0
        return band_indices, self.design.rmatvec(duals), float(duals @ residuals)

    def take_rows(self, indices: Array) -> TermBlock:
        slopes = select_row_values(self.lower_slope, indices), select_row_values(self.upper_slope, indices)
        subset = self._get_block_indices(indices)
        return TermBlock(self.design.take_rows(indices), self.target[indices], *slopes, self.rows, subset)

    def materialise(self, indices: Array | slice = ALL_ROWS) -> PiecewiseLinearTerms:
        """Form the selected terms in memory."""
        target = self.target[indices]
        lower_slopes = broadcast_to_rows(select_row_values(self.lower_slope, indices), len(target))
        upper_slopes = broadcast_to_rows(select_row_values(self.upper_slope, indices), len(target))
        return PiecewiseLinearTerms(self.design.to_dense(indices), target, lower_slopes, upper_slopes)

    def extract_terms(self, indices: Array, keys: Array) -> KeyedTerms:
        """Form the selected terms, whose hashes are `keys`. Duplicates are merged unless there are few terms."""
        if len(indices) < _MIN_DEDUPLICATED_TERMS or _are_distinct(np.sort(keys)):
            return KeyedTerms(self.materialise(indices), keys)
        keys, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
        return KeyedTerms(self.materialise(indices[first_indices]).scale_slopes(counts), keys)

    @property
    def block_id(self) -> int:
        """The id of the block's first row."""
        return self.rows.get_first_row_id()

    def compute_ids(self, keys: Array) -> Array:
        """Return an id for each of `keys`. Duplicates share an id only if they are in the same block."""
        return np.asarray(keys + np.uint64(self.block_id))

    def compute_keys(self, indices: Array, request: ColumnRequest, compiled: bool) -> Array:
        """Return a hash for each selected term. Equal records have equal hashes, whatever their position."""
        sides, rows = np.divmod(self._get_block_indices(indices), len(self.rows))
        if _GATHER_COST * len(indices) > len(self.rows):
            keys = hash_rows(self.rows.block, request, compiled)[0][rows]
        else:
            keys = hash_rows(self.rows.block.take(rows), request)[0]
        return np.asarray(mix_bits(keys + sides.astype(np.uint64)))

    def _get_block_indices(self, indices: Array) -> Array:
        return indices if self.subset is None else np.asarray(self.subset[indices])


def compute_perturbations(keys: Array) -> Array:
    """Map each hash to a number between −1 and 1."""
    return np.asarray(keys.view(np.int64) / 2.0**63)


class PerturbedVertex(NamedTuple):
    """A vertex, and its derivative with respect to the size of the targets' perturbation."""

    theta: Array
    derivative: Array
    zero_tolerance: float  # a residual no larger counts as zero
    derivative_tolerance: float  # likewise for the derivative of a residual


class ResidualSigns(NamedTuple):
    residuals: Array
    is_positive: Array  # whether each residual is positive after the perturbation
    zero_indices: Array  # of the residuals that are zero before it
    basic_indices: Array  # the indices of those that stay zero after it: the basic terms
    basic_keys: Array  # of the basic terms


def _classify_residuals(
    block: TermBlock, vertex: PerturbedVertex, compute_keys: Callable[[TermBlock, Array], Array]
) -> ResidualSigns:
    residuals = block.compute_residuals(vertex.theta)
    is_positive = residuals > 0
    zero_indices = block.find_zero_residuals(residuals, vertex.zero_tolerance)
    if not len(zero_indices):
        return ResidualSigns(residuals, is_positive, zero_indices, zero_indices, np.zeros(0, dtype=np.uint64))
    keys = compute_keys(block, zero_indices)
    if len(zero_indices) < _MAX_GATHERED_ROWS:
        prediction_derivatives = block.design.to_dense(zero_indices) @ vertex.derivative
    else:
        prediction_derivatives = block.design.matvec(vertex.derivative)[zero_indices]
    residual_derivatives = compute_perturbations(keys) - prediction_derivatives
    is_positive[zero_indices] = residual_derivatives > 0
    is_basic = np.abs(residual_derivatives) <= vertex.derivative_tolerance
    return ResidualSigns(residuals, is_positive, zero_indices, zero_indices[is_basic], keys[is_basic])


def compute_term_slopes(loss: Loss, rows: DesignBlock) -> tuple[Any, Any]:
    """Return the slopes of w·loss or, for a loss of two quadratic pieces, of its root, which has the same argmax."""
    if loss.is_piecewise_linear:
        return rows.apply_weights(rows.loss_slopes[0]), rows.apply_weights(rows.loss_slopes[1])
    lower_coefficient, upper_coefficient = loss.evaluate(np.array([-1.0, 1.0]), np.zeros(2))
    return -np.sqrt(rows.apply_weights(lower_coefficient)), np.sqrt(rows.apply_weights(upper_coefficient))


class PiecewiseLinearProblem(FrozenDataclass):
    """Minimise the sum of the terms plus linear·θ, subject to linear constraints.

    In a minimax problem the last coordinate of θ is the epigraph variable t. A function that is used in a pass may be
    sent to workers, so none of them captures `self`.
    """

    problem: LinearProblem
    build_block: Callable[[DesignBlock], TermBlock]
    linear: Array
    constraints: LinearConstraints  # on θ itself, not on a step
    term_count: int
    epigraph_scale: float = 0.0  # the largest term per unit of t; 0 unless the problem is minimax
    max_residual_slope: float = 1.0  # the largest derivative of a term's residual with respect to its prediction
    is_subproblem: bool = False  # whether it comes from `build_degenerate_subproblem`, so that θ is a direction
    dither: float = 0.0  # the multiple of its perturbation that was added to each target

    @classmethod
    def from_problem(cls, problem: LinearProblem, is_minimax: bool) -> PiecewiseLinearProblem:
        """Formulate the sum of the weighted losses or, for a minimax problem, their maximum."""
        loss = problem.loss
        constraints = problem.build_step_constraints(problem.theta_to_params(np.zeros(problem.size)))

        def build_block(rows: DesignBlock) -> TermBlock:
            return TermBlock(rows.design, rows.actual, *compute_term_slopes(loss, rows), rows)

        if not is_minimax:
            return cls(problem, build_block, np.zeros(problem.size), constraints, problem.row_count)

        def summarise_slopes(rows: DesignBlock) -> tuple[float, list[float]]:
            lower_slopes, upper_slopes = compute_term_slopes(loss, rows)
            squares = broadcast_to_rows(upper_slopes / rows.apply_weights(1.0) * upper_slopes, len(rows))
            return float(squares.sum()), [np.max(upper_slopes), -np.min(lower_slopes)]

        # Scale t like the other coordinates, whose columns have unit norm.
        sum_of_squares, extreme_slopes = problem.map_reduce(summarise_slopes)
        scale = float(np.sqrt(sum_of_squares)) / problem.row_count

        def build_epigraph_block(rows: DesignBlock) -> TermBlock:
            slopes = (
                np.array([broadcast_to_rows(slope, len(rows)) for slope in compute_term_slopes(loss, rows)]) / scale
            )
            return TermBlock(_EpigraphDesign(rows.design, slopes), (slopes * rows.actual).ravel(), 0.0, 2.0, rows)

        constraints = constraints._replace(matrix=np.column_stack([constraints.matrix, np.zeros(constraints.count)]))
        linear = np.append(np.zeros(problem.size), 1.0)
        max_slope = float(max(extreme_slopes)) / scale
        return cls(problem, build_epigraph_block, linear, constraints, 2 * problem.row_count, scale, max_slope)

    @property
    def is_minimax(self) -> bool:
        return bool(self.epigraph_scale)

    @property
    def sample(self) -> TermBlock | None:
        """The sample from the first pass, if there is one and its weights apply to this problem."""
        if self.is_minimax or self.is_subproblem or self.problem.sample is None:
            return None
        return self.build_block(self.problem.sample)

    @property
    def key_function(self) -> Callable[[TermBlock, Array], Array]:
        records = self.problem.records
        return partial(TermBlock.compute_keys, request=records.request, compiled=records.use_jit)

    @property
    def residual_classifier(self) -> Callable[[TermBlock, PerturbedVertex], ResidualSigns]:
        return partial(_classify_residuals, compute_keys=self.key_function)

    def map_reduce[Summary](self, summarise: Callable[[TermBlock], Summary], forms_terms: bool = True) -> Summary:
        """Make one pass over the non-empty blocks, and merge their summaries.

        Unless `summarise` `forms_terms` in numbers that grow with the block, a wide category needs no smaller batches.
        """
        build_block = self.build_block

        def summarise_rows(rows: DesignBlock) -> Any:
            block = build_block(rows)
            return summarise(block) if len(block) else None

        materializes = forms_terms or self.is_minimax or not self.problem.level_count
        summary: Summary = self.problem.map_reduce(summarise_rows, materializes)
        return summary

    def append_epigraph_variable(self, theta: Array) -> Array:
        """In a minimax problem, append the smallest t that bounds every term."""
        return np.append(theta, self.compute_value(theta)) if self.is_minimax else theta

    def compute_value(self, theta: Array) -> float:
        """Return the sum of the terms, or the smallest feasible t. `theta` does not include t."""
        if self.is_minimax:
            return max(self.map_reduce(lambda block: [float(block.compute_residuals(np.append(theta, 0.0)).max())]))

        def sum_terms(block: TermBlock) -> float:
            residuals = block.compute_residuals(theta)
            return float(block.compute_duals(residuals > 0) @ residuals)

        return self.map_reduce(sum_terms, forms_terms=False)

    def compute_zero_tolerance(
        self, theta: Array, typical_residual: float = np.inf, is_direction: bool = False
    ) -> float:
        """Return the largest residual at `theta` that may be a rounded zero."""
        problem = self.problem
        is_direction = is_direction or self.is_subproblem
        coordinates, epigraph_variable = theta[: problem.size], theta[problem.size :]
        params = problem.jacobian @ coordinates if is_direction else problem.theta_to_params(coordinates)
        rounding_error = (
            2 * problem.bound_prediction_rounding(params) * self.max_residual_slope / np.sqrt(problem.total_weight)
        )
        if not is_direction:
            rounding_error += 2 * problem.resolution * self.max_residual_slope
        norm = float(np.linalg.norm(coordinates * problem.identifiable) + np.abs(epigraph_variable).sum())
        scale = 1.0 if self.is_minimax else np.sqrt(problem.total_weight)
        return float(rounding_error + min(VERTEX_ROUNDING * norm / scale, MAX_ZERO_RESIDUAL_SHARE * typical_residual))

    def build_vertex(self, theta: Array, derivative: Array, zero_tolerance: float) -> PerturbedVertex:
        # Perturbations are of order 1. The factor allows for the derivative's conversion to parameters and back.
        derivative_tolerance = VERTEX_ROUNDING + 16 * self.compute_zero_tolerance(derivative, is_direction=True)
        return PerturbedVertex(theta, derivative, zero_tolerance, derivative_tolerance)

    def dither_targets(self, amplitude: float) -> PiecewiseLinearProblem:
        """Add a finite perturbation to the targets. It resolves degeneracy if no non-zero residual changes sign."""
        build_block, compute_keys = self.build_block, self.key_function

        def build_dithered_block(rows: DesignBlock) -> TermBlock:
            block = build_block(rows)
            perturbations = compute_perturbations(compute_keys(block, np.arange(len(block))))
            return replace(block, target=block.target + amplitude * perturbations)

        return replace(self, build_block=build_dithered_block, dither=amplitude)

    def restrict_to_band(self, centre: Array, width: float, score: Array, term_count: int) -> PiecewiseLinearProblem:
        """Keep the `term_count` terms whose residuals at `centre` are within `width`. `score` is that of the rest."""
        build_block = self.build_block

        def build_band_block(rows: DesignBlock) -> TermBlock:
            block = build_block(rows)
            return block.take_rows(block.split_at_band(centre, width)[0])

        return replace(self, build_block=build_band_block, linear=self.linear - score, term_count=term_count)

    def build_degenerate_subproblem(
        self, vertex: PerturbedVertex, is_active: Array, score: Array, term_count: int
    ) -> PiecewiseLinearProblem:
        """Return the problem whose solution is the derivative of `vertex`.

        It has the `term_count` terms with zero residuals, with their perturbations as targets, and the active
        constraints. `score` is that of all the other terms.
        """
        restricted = self.restrict_to_band(vertex.theta, vertex.zero_tolerance, score, term_count)
        build_block, compute_keys = restricted.build_block, self.key_function

        def build_degenerate_block(rows: DesignBlock) -> TermBlock:
            block = build_block(rows)
            return replace(block, target=compute_perturbations(compute_keys(block, np.arange(len(block)))))

        active_constraints = self.constraints.take_rows(is_active)
        return replace(
            restricted,
            build_block=build_degenerate_block,
            constraints=active_constraints._replace(bound=active_constraints.bound * 0),
            is_subproblem=True,
        )
