"""Each record's score (the gradient of its loss), and the middle term of the sandwich for independent records."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.rows import DesignBlock
from steelyard.expressions.evaluate import broadcast_to_rows
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import apply_curvature
from steelyard.tolerances import UNIT_LEVERAGE_TOLERANCE
lazy from steelyard.design.row_products import multiply_design

# The first and second derivatives of each record's unweighted loss in the linear predictor.
type Derivatives = Callable[[DesignBlock], tuple[Array, Array]]
# `Meat.matrix`, `Meat.unit_leverage_hessian`, and a pass that sums each contrast's score⁴ and partial leverage².
type _ScoreSums = tuple[Array, Array, Callable[[Array], Array]]


class Meat(NamedTuple):
    """The covariance of the total score, in coordinates where the Hessian is the identity."""

    matrix: Array
    dof: float
    compute_dof: Callable[[Array], Array]  # Satterthwaite's, for each contrast: a row of norm 1, or of zeros
    unit_leverage_hessian: Array  # of the directions that one record or cluster determines, whose scores are always 0


class ScoreEvaluator(NamedTuple):
    """Evaluates scores in coordinates where the Hessian is the identity."""

    derivatives: Derivatives
    basis: Array  # indexed by output, coordinate of θ and free direction

    def evaluate(self, rows: DesignBlock) -> tuple[Array, Array, Array]:
        """Return the design (output, row, direction), slopes (output, row) and curvatures (output, output, row)."""
        slope, curvature = self.derivatives(rows)
        output_count = len(self.basis)
        unit_vectors = np.ones(1) if output_count == 1 else np.eye(output_count)[:, :, None]
        curvatures = np.array([apply_curvature(curvature, vector) for vector in unit_vectors])
        design = rows.design.to_dense() @ self.basis
        return design, slope.reshape(output_count, -1), curvatures.reshape(output_count, output_count, -1)


def compute_variances(contrasts: Array, covariance: Array) -> Array:
    return np.asarray(np.vecdot(contrasts @ covariance, contrasts))


def split_weights(rows: DesignBlock, has_frequency_weights: bool) -> tuple[Array, Array]:
    """Return the weight of one record in each row, and the number of records in that row."""
    weights, ones = broadcast_to_rows(rows.apply_weights(1.0), len(rows)), np.ones(len(rows))
    return (ones, weights) if has_frequency_weights else (weights, ones)


def compute_record_meat(problem: LinearProblem, scores: ScoreEvaluator, has_frequency_weights: bool) -> Meat:
    """HC3 (MacKinnon and White, 1985).

    A contrast has few degrees of freedom if a few records dominate its scores (Satterthwaite, 1946), or are expected
    to because of their partial leverage (Bell and McCaffrey, 2002).
    """
    free_count = scores.basis.shape[2]
    record_count = problem.count_records(has_frequency_weights)
    sum_scores = _sum_scalar_scores if problem.output_count == 1 else _sum_multinomial_scores
    matrix, unit_leverage_hessian, sum_fourth_powers = sum_scores(problem, scores, has_frequency_weights)

    def compute_dof(contrasts: Array) -> Array:
        fourth_powers, leverage_squares = sum_fourth_powers(contrasts)
        relative_variance = np.maximum(fourth_powers / compute_variances(contrasts, matrix) ** 2 - 1 / record_count, 0)
        return np.asarray(np.fmin(2 / relative_variance, (1 / leverage_squares - 1).clip(1, record_count - free_count)))

    return Meat(matrix, record_count - free_count, compute_dof, unit_leverage_hessian)


def _sum_scalar_scores(problem: LinearProblem, scores: ScoreEvaluator, has_frequency_weights: bool) -> _ScoreSums:
    """A score is a slope times a row of the design, so a coded category stays sparse."""
    (basis,), derivatives, is_smooth = scores.basis, scores.derivatives, problem.loss.is_smooth
    loss_per_nat = getattr(problem.loss, "loss_per_nat", 0.0)
    has_trials = has_frequency_weights and problem.loss.link == "logit"
    scratch_per_row = 0 if problem.design.has_coded_term else len(basis)

    def evaluate_records(rows: DesignBlock) -> tuple[Array, Array, Array, Array]:
        """Return one record's weighted slope and curvature, the counts, and a mask of leverage 1."""
        (slope, curvature), (weights, counts) = derivatives(rows), split_weights(rows, has_frequency_weights)
        slope, curvature = slope.ravel(), curvature.ravel() * weights
        if has_trials:  # the root mean square slope of a row's trials, whose outcomes are 0 or 1
            slope = np.hypot(slope, loss_per_nat * np.sqrt(rows.actual * (1 - rows.actual)))
        if is_smooth:
            complement = 1 - curvature * multiply_design(rows.design, basis).compute_squared_norms()
            has_unit_leverage = np.abs(complement) < UNIT_LEVERAGE_TOLERANCE
            slope = slope / np.where(has_unit_leverage, 1, complement)
        else:  # the slope of a piecewise-linear loss has the known variance −low·high
            slope = np.sqrt(-rows.loss_slopes[0] * rows.loss_slopes[1])
            has_unit_leverage = np.zeros(len(rows), dtype=bool)
        return slope * weights, curvature, counts, has_unit_leverage

    def sum_products(rows: DesignBlock) -> tuple[Array, Array]:
        slope, curvature, counts, has_unit_leverage = evaluate_records(rows)
        indices = np.flatnonzero(has_unit_leverage)
        unit_leverage_rows = rows.design.to_dense(indices) * np.sqrt(counts[indices] * curvature[indices])[:, None]
        return rows.design.gram(counts * slope**2), unit_leverage_rows.T @ unit_leverage_rows

    def sum_fourth_powers(contrasts: Array) -> Array:
        factor, use_jit = basis @ contrasts.T, problem.records.use_jit

        def summarise_block(rows: DesignBlock) -> Array:
            slope, curvature, counts, _has_unit_leverage = evaluate_records(rows)
            weights = counts * np.square([slope**2, curvature])
            return multiply_design(rows.design, factor, use_jit).sum_fourth_powers(weights)

        return problem.map_reduce(summarise_block, scratch_per_row=scratch_per_row)

    matrix, unit_leverage_hessian = problem.map_reduce(sum_products, scratch_per_row=scratch_per_row)
    return basis.T @ matrix @ basis, basis.T @ unit_leverage_hessian @ basis, sum_fourth_powers


def _sum_multinomial_scores(problem: LinearProblem, scores: ScoreEvaluator, has_frequency_weights: bool) -> _ScoreSums:
    output_count, _size, free_count = scores.basis.shape

    def evaluate_records(rows: DesignBlock) -> tuple[Array, Array, Array, Array, Array]:
        """Return the design too. The leave-one-out slopes are (I − H)⁻¹·slope, unless I − H is singular."""
        design, slope, curvature = scores.evaluate(rows)
        (weights, counts), identity = split_weights(rows, has_frequency_weights), np.eye(output_count)
        curvature = curvature * weights
        complement = identity - np.einsum("abi,bik,cik->iac", curvature, design, design, optimize=True)
        has_unit_leverage = np.abs(np.linalg.det(complement)) < UNIT_LEVERAGE_TOLERANCE
        complement[has_unit_leverage] = identity
        slope = np.linalg.solve(complement, slope.T[..., None])[..., 0].T
        return design, slope * weights, curvature, counts, has_unit_leverage

    def sum_products(rows: DesignBlock) -> tuple[Array, Array]:
        design, slope, curvature, counts, has_unit_leverage = evaluate_records(rows)
        values = np.einsum("ai,aik->ik", slope * np.sqrt(counts), design)
        row_scales = np.sqrt((counts * curvature[0, 0])[has_unit_leverage, None])
        unit_leverage_rows = (design[:, has_unit_leverage] * row_scales).reshape(-1, free_count)
        return values.T @ values, unit_leverage_rows.T @ unit_leverage_rows

    def sum_fourth_powers(contrasts: Array) -> Array:
        def summarise_block(rows: DesignBlock) -> Array:
            design, slope, curvature, counts, _has_unit_leverage = evaluate_records(rows)
            influences = design @ contrasts.T
            squares = np.square(np.einsum("ai,aik->ik", slope, influences))
            leverages = np.einsum("abi,aik,bik->ik", curvature, influences, influences)
            return np.array([counts @ squares**2, counts @ leverages**2])

        return problem.map_reduce(summarise_block, scratch_per_row=len(contrasts) * output_count)

    return *problem.map_reduce(sum_products, scratch_per_row=free_count * output_count), sum_fourth_powers
