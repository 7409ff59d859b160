"""A penalised fit in rational arithmetic: a piecewise-quadratic program with a variable t ≥ |β| for each lasso term.

A piecewise-linear loss is replaced by a very narrow Moreau envelope. That is below the loss, so its minimum is a lower
bound, and it is differentiable, so ties need no duals. A loss under a link is replaced by its Taylor polynomial.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, override

import numpy as np
from flint import fmpq

from steelyard.certificates.bound import Bound
from steelyard.certificates.exact import certify_sum_of_squares, is_complementary
from steelyard.data.table import Array
from steelyard.design.coordinates import Coordinates
from steelyard.errors import InputError
from steelyard.estimation.exact_problem import BinaryProblem, ExactProblem, to_rational_array
from steelyard.estimation.penalized.setup import NO_BOUND
from steelyard.execution.dataset import Dataset
from steelyard.execution.exact import sum_rationals
from steelyard.expressions.rational import to_fraction, to_rational
from steelyard.i18n import _
from steelyard.models.build_problem import build_problem
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import PiecewiseLinearLoss, SmoothLoss
from steelyard.problems.exact import (
    ExactConstraints,
    ExactEnvelope,
    ExactRows,
    TaylorPieces,
    compute_exact_moments,
    make_rational_zeros,
    solve_linear_system,
    to_rationals,
)
from steelyard.problems.piecewise_linear import build_epigraph_terms
from steelyard.problems.refinement import build_preconditioned
from steelyard.results.fit import ExactFit
from steelyard.tolerances import (
    EXACT_ENVELOPE_BITS,
    LINKED_CURVATURE_RADIUS,
    LINKED_PRECISE_ROUNDING,
    MAX_CANCELLATION,
    PREDICTION_ROUNDING,
    RELATIVE_GAP,
    SUM_ROUNDING,
)

_ROOT_PRECISION, _MAX_SQUARE = 10**40, 10**300
_MAX_BINARY_PARAMETERS, _MAX_BINARY_CELLS = 24, 100_000  # which take a few seconds
_MAX_NEWTON_OPERATIONS, _MAX_PIVOT_OPERATIONS = 100_000, 25_000  # likewise, under smooth and piecewise-linear losses


def can_use_rationals(specification: FitSpecification, dataset: Dataset) -> bool:
    """Return whether a default fit that floats cannot prove may be solved again in rational arithmetic."""
    size, loss = len(specification.model.params), specification.bound_objective.loss
    objective = specification.bound_objective.objective
    row_count = dataset.counts.positive_count
    is_small = size <= _MAX_BINARY_PARAMETERS and size * row_count <= _MAX_BINARY_CELLS
    if not (loss.is_least_squares and objective.aggregator.is_additive):
        is_smooth = loss.is_smooth and objective.aggregator.is_additive
        is_small = size**2 * (row_count + size**2) <= (_MAX_NEWTON_OPERATIONS if is_smooth else _MAX_PIVOT_OPERATIONS)
    has_strength = objective.active_penalty is not None and not objective.active_penalty.needs_strength
    is_supported = loss.is_rational or (loss.link is not None and not specification.model.classes)
    if objective.aggregator.epigraph:
        return is_small and has_strength and (loss.is_piecewise_linear or loss.has_piecewise_linear_root)
    return is_small and has_strength and is_supported and objective.aggregator.is_additive


def build_exact_problem(
    specification: FitSpecification, dataset: Dataset, dependent_indices: Sequence[int]
) -> ExactPenalizedProblem:
    is_minimax = specification.bound_objective.objective.aggregator.epigraph
    return (_ExactPenalizedMinimax if is_minimax else ExactPenalizedProblem)(specification, dataset, dependent_indices)


class ExactPenalizedProblem:
    """Outside exact mode, floats are binary fractions, and a standard deviation is rounded down after 40 digits.

    There, the columns at `dependent_indices` are taken as 0. Each must be unpenalised and unconstrained, and a
    combination of other such columns to within rounding.
    """

    def __init__(
        self, specification: FitSpecification, dataset: Dataset, dependent_indices: Sequence[int] = ()
    ) -> None:
        self.dependent_indices = [] if specification.exact else list(dependent_indices)
        coordinates = Coordinates(len(specification.model.params), null_errors=dict.fromkeys(dependent_indices, np.inf))
        self.problem = problem = (
            ExactProblem(specification, dataset)
            if specification.exact
            else BinaryProblem(specification, dataset, coordinates)
        )
        size = problem.param_count
        *columns, blocks = zip(*problem.row_blocks, strict=True)
        matrix, actual, target, weights = map(np.concatenate, columns)
        self.rows = ExactRows(matrix, actual, target, weights, blocks[0])
        self.least_squares_moments = compute_exact_moments([self.rows])[0]
        l1, l2 = self._compute_weights()
        self.lasso_indices = np.flatnonzero(l1 != 0)
        count = len(self.lasso_indices)
        # The penalty is bᵀ·penalty_moments·b, where b = [parameters, t, −1].
        self.penalty_moments = moments = make_rational_zeros((size + count + 1,) * 2)
        moments[range(size), range(size)] += l2
        moments[-1, size:-1] = moments[size:-1, -1] = -l1[self.lasso_indices] / 2
        selection, identity = np.eye(size, dtype=int)[self.lasso_indices], np.eye(count, dtype=int)
        matrix, bound, is_equality = problem.constraints
        padding = np.zeros((len(bound), count), int)
        self.constraints = ExactConstraints(
            np.block([[matrix, padding], [selection, -identity], [-selection, -identity]]) + fmpq(0),
            np.append(bound, make_rational_zeros(2 * count)),
            np.append(is_equality, np.zeros(2 * count, bool)),
        )

    def _compute_weights(self) -> tuple[Array, Array]:
        problem, specification = self.problem, self.problem.specification
        layout, penalty = specification.model.layout, specification.bound_objective.objective.active_penalty
        assert layout is not None
        assert penalty is not None
        weight = sum_rationals(self.rows.weights)
        means = self.rows.weights @ self.rows.matrix / weight
        variances = self.least_squares_moments.diagonal()[:-1] / weight - means * means
        variances[layout.is_indicator[layout.coordinates]] = fmpq(1)
        denominator = to_rational(1 / Fraction(problem.compute_value(fmpq(1))))
        l1, l2 = make_rational_zeros((2, problem.param_count))
        for term, selection in zip(penalty.terms, layout.selections, strict=True):
            strength, ratio = to_rational(term.strength or Fraction(0)) * denominator, to_rational(term.l1_ratio)
            for index in np.flatnonzero(selection[layout.coordinates]):
                variance = variances[index] if term.is_scaled else fmpq(1)
                scale = fmpq(variance.numerator.isqrt(), variance.denominator.isqrt())
                if not specification.exact:
                    radicand = variance.numerator * variance.denominator * _ROOT_PRECISION**2
                    scale = fmpq(radicand.isqrt(), variance.denominator * _ROOT_PRECISION)
                elif ratio and scale * scale != variance:
                    raise InputError(
                        _(
                            "The standard deviation of the column of {name} is irrational, so this penalty has no "
                            "exact value. Add scale=none to it, or leave out exact=True.",
                            name=specification.model.params[int(index)],
                        )
                    )
                l1[index] += strength * ratio * scale
                l2[index] += strength * (1 - ratio) * variance
        return l1, l2

    def extend_point(self, params: Array) -> Array:
        return np.append(params, np.abs(params[self.lasso_indices]))

    @cached_property
    def smooth_loss(self) -> SmoothLoss | ExactEnvelope | TaylorPieces:
        if isinstance(loss := self.problem.loss, SmoothLoss):
            return loss if loss.is_rational else TaylorPieces.from_loss(loss, self.rows.actual)
        assert isinstance(loss, PiecewiseLinearLoss)
        actual = self.rows.actual.astype(np.float64)
        lower, upper = (to_rationals(np.broadcast_to(slope, len(actual))) for slope in loss.get_slopes(actual))
        width = fmpq(2) ** (math.frexp(float(np.abs(self.rows.target).max()))[1] - EXACT_ENVELOPE_BITS)
        return ExactEnvelope(lower, upper, (upper - lower) / width)

    def compute_residuals(self, params: Array) -> Array:
        return np.asarray(self.rows.target - self.rows.matrix @ params)

    def compute_slopes(self, residuals: Array) -> Array:
        """Return the derivative of each unweighted smooth loss in its residual."""
        quadratic, linear = self.smooth_loss.get_quadratic_piece(residuals, to_rational)
        return np.asarray(2 * quadratic * residuals + linear)

    def compute_moments(self, params: Array) -> Array:
        """Return M such that the smooth total near `params` is bᵀ·M·b, where b = [parameters, t, −1]."""
        moments = self.penalty_moments.copy()
        moments[np.ix_(*[[*range(len(params)), -1]] * 2)] += (
            self.least_squares_moments
            if self.problem.loss.is_least_squares
            else compute_exact_moments([self.rows], self.smooth_loss, params)[0]
        )
        return moments

    def certify(self, params: Array, multipliers: Array) -> Any:
        """Return the minimum smooth total if the multipliers prove that `params` attains it, else None."""
        point = self.extend_point(params)
        return certify_sum_of_squares(self.compute_moments(params), self.constraints, point, multipliers)

    def bound_smooth_total(self, params: Array, multipliers: Array) -> Bound:
        """Return the bound that the multipliers prove, for the total of `smooth_loss`."""
        if not isinstance(loss := self.smooth_loss, TaylorPieces):
            minimum = self.certify(params, multipliers)
            return NO_BOUND[0] if minimum is None else Bound(float(minimum), 0.0, SUM_ROUNDING * float(minimum))
        point, moments = self.extend_point(params), self.compute_moments(params)
        if not is_complementary(self.constraints, point, multipliers):
            return NO_BOUND[0]
        products = moments @ np.append(point, -1)
        gradient = 2 * products[:-1] + multipliers @ self.constraints.matrix
        if (step := solve_linear_system(2 * moments[:-1, :-1], gradient)) is None:
            return NO_BOUND[0]
        eta, _losses, slopes, curvatures = loss.differentiate(self.compute_residuals(params))
        weights = self.rows.weights.astype(np.float64)
        shifts = PREDICTION_ROUNDING * (np.abs(eta) + (0 if loss.is_relative else 1))  # the rounding of η and of exp
        slope_errors = LINKED_PRECISE_ROUNDING * np.abs(slopes) + curvatures * shifts
        decrement = float(gradient @ step) ** 0.5 + (weights @ (slope_errors / curvatures * slope_errors)) ** 0.5
        # Half the curvature remains within the radius, so the step doubles. No leverage exceeds 1, which bounds it.
        # A record with almost no curvature needs its own xᵀH⁻¹x in place of that bound.
        is_bounded = 2 * decrement < LINKED_CURVATURE_RADIUS * (weights * curvatures) ** 0.5
        hessian = 2 * moments[: len(params), : len(params)]
        is_attained = all(
            2 * decrement * _compute_inverse_norm(hessian, row) < LINKED_CURVATURE_RADIUS
            for row in self.rows.matrix[~is_bounded]
        )
        total = float(products @ np.append(point, -1))
        error = LINKED_PRECISE_ROUNDING * total + weights @ (shifts * (np.abs(slopes) + curvatures * shifts))
        return Bound(total, decrement**2, error, is_attained)

    def compute_bound(self, params: Array, multipliers: Array) -> tuple[Bound, float]:
        """Return the bound that the multipliers prove, and the loss's total."""
        bound = self.bound_smooth_total(params, multipliers)
        if not bound.is_optimal or params[self.dependent_indices].any():
            return NO_BOUND
        loss_total, excess, slope_norm = self._summarise_losses(params)
        if not self.problem.specification.exact and self._fits_rounding(params, bound.total, slope_norm):
            return NO_BOUND
        return bound._replace(total=bound.total + excess, gap=bound.gap + excess), loss_total

    def _summarise_losses(self, params: Array) -> tuple[float, float, float]:
        """Return the loss's total, its excess over that of `smooth_loss`, and its slope in the residuals' norm."""
        residuals, weights, loss = self.compute_residuals(params), self.rows.weights, self.smooth_loss
        losses = smooth_losses = loss.evaluate(residuals, residuals * 0, to_rational)
        if isinstance(loss, ExactEnvelope):
            losses, slopes = np.maximum(loss.lower * residuals, loss.upper * residuals), loss.upper - loss.lower
        else:
            slopes = self.compute_slopes(residuals)
        excess, slope_norm = float(weights @ (losses - smooth_losses)), float(weights @ (slopes * slopes)) ** 0.5
        return float(weights @ losses), excess, slope_norm

    def _fits_rounding(self, params: Array, total: float, slope_norm: float) -> bool:
        """Whether `total` relies on the difference between columns that are dependent to within rounding."""
        specification = self.problem.specification
        problem = build_preconditioned(build_problem(specification, self.problem.records, specification.model.design))
        if problem is None:
            return True
        # An error of norm e in the predictions changes the total by about e·slope_norm.
        tolerance = RELATIVE_GAP * total / slope_norm if slope_norm else 0.0
        tolerance = max(tolerance, MAX_CANCELLATION * PREDICTION_ROUNDING * problem.outcome_norm)
        return problem.coordinates.bound_null_error([*map(to_fraction, params)]) > tolerance


def _compute_inverse_norm(matrix: Array, vector: Array) -> float:
    """Return √(vectorᵀ·matrix⁻¹·vector), which is infinite outside the range of the semidefinite `matrix`."""
    solution = solve_linear_system(matrix, vector)
    return math.inf if solution is None or (square := vector @ solution) > _MAX_SQUARE else math.sqrt(float(square))


class _ExactPenalizedMinimax(ExactPenalizedProblem):
    """The largest loss, by a last variable s that bounds each record's linear pieces. A smooth loss is their square.

    The rows for s are sorted, so that their multipliers do not depend on the order of the records.
    """

    def __init__(self, specification: FitSpecification, dataset: Dataset, dependent_indices: Sequence[int]) -> None:
        super().__init__(specification, dataset, dependent_indices)
        terms = build_epigraph_terms(self.problem.loss_terms)
        self._pieces = np.array(sorted({*map(tuple, np.column_stack([terms.matrix[:, :-1], terms.target]))}))
        matrix, bound, is_equality = self.constraints
        count, padding = len(self._pieces), np.zeros((len(self._pieces), len(self.lasso_indices)), int)
        rows = np.hstack([-self._pieces[:, :-1], padding, np.full((count, 1), -1)])
        self.constraints = ExactConstraints(
            np.vstack([np.pad(matrix, [(0, 0), (0, 1)]), rows]) + fmpq(0),
            np.append(bound, -self._pieces[:, -1]),
            np.append(is_equality, np.zeros(count, bool)),
        )

    def _compute_largest_piece(self, params: Array) -> Any:
        return (self._pieces @ np.append(-params, 1)).max()

    @override
    def extend_point(self, params: Array) -> Array:
        return np.append(super().extend_point(params), self._compute_largest_piece(params))

    @override
    def compute_moments(self, params: Array) -> Array:
        moments = np.insert(np.insert(self.penalty_moments, -1, fmpq(0), axis=0), -1, fmpq(0), axis=1)
        if self.problem.loss.is_smooth:
            moments[-2, -2] = fmpq(1)
        else:
            moments[-2, -1] = moments[-1, -2] = fmpq(-1, 2)
        return moments

    @override
    def _summarise_losses(self, params: Array) -> tuple[float, float, float]:
        terms, largest = self.problem.loss_terms, float(self._compute_largest_piece(params))
        slopes = np.maximum(-terms.lower_slope, terms.upper_slope)
        slope_norm = float((slopes * slopes / self.rows.weights).max()) ** 0.5
        return (
            (largest**2, 0.0, 2 * largest * slope_norm) if self.problem.loss.is_smooth else (largest, 0.0, slope_norm)
        )


def check_exact_claim(specification: FitSpecification, dataset: Dataset, claim: ExactFit) -> Any:
    """Return the minimum total if `claim` proves it, else None."""
    vectors = map(to_rational_array, (claim.params.values(), claim.multipliers))
    return ExactPenalizedProblem(specification, dataset).certify(*vectors)
