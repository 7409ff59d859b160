"""Bounds for smooth losses, from a lower bound on the curvature over a trust region.

If the Hessian is at least H throughout a region that holds the sublevel set of the quadratic model, the minimum of the
Lagrangian is attained there, and is within eᵀH⁻¹e/2 of its value here (Boyd and Vandenberghe 2004, section 9.1.2).
A record that is left out of H still adds a convex term, so on large data a few records are enough.

H has no curvature along a direction that moves only records in the tails of their loss. The gap then adds the gradient
along it, times the distance 8F·√(Σw / min w)/‖u‖, for the total F and the slopes u. That distance holds every better
point under `huber`. Under a link it is an estimate, and the loss that those records could still shed is charged instead
if it is smaller.

Under a link, one of three conditions shows that the minimum is attained. First, H has curvature in every direction that
moves a prediction. Second, every record whose loss could fall for ever has √w·|ℓ′| > 2‖e‖; a recession direction would
put at least that much into e. Third, one of those holds with the constraints' right sides at 0, at the certificate's
`witness`, since attainment depends only on the directions that the constraints leave open.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from steelyard.certificates.bound import Bound, compute_prediction_error, make_bound
from steelyard.certificates.constraints import compute_constraint_terms
from steelyard.data.table import Array
from steelyard.design.levels import invert_arrow
from steelyard.design.rows import DesignBlock, compute_row_norms
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.smooth import (
    SmoothSums,
    build_derivative_evaluator,
    compute_block_hessian,
    compute_relative_margins,
    compute_smooth_sums,
    get_margin_tolerance,
    reshape_by_output,
)
from steelyard.tolerances import FLAT_CURVATURE, FLAT_MOVEMENT, RELATIVE_GAP, TRUST_RADIUS_STEPS

_SUBSET_MARGIN = 3  # for the variation of a subset's curvature


class _Curvature(NamedTuple):
    """What a Hessian implies for a gradient that is known to within an error."""

    decrement: float  # √(eᵀH⁻¹e) over the directions that have curvature
    step_length: float  # at least that of the Newton step in them
    flat: Array  # the other directions that change predictions, as columns

    @classmethod
    def analyze(cls, hessian: Array, problem: LinearProblem, gradient: Array, gradient_error: float) -> _Curvature:
        identifiable = problem.identifiable
        if (inverse := invert_arrow(hessian, problem.level_count)) is not None:
            inverse_root = inverse.norm**0.5
            decrement = float(np.sqrt(gradient @ inverse.multiply(gradient))) + gradient_error * inverse_root
            flat = np.arange(len(gradient))[:, None] == np.flatnonzero(inverse.is_flat)
            return cls(decrement, decrement * inverse_root, flat.astype(np.float64))
        values, live_vectors = np.linalg.eigh(
            np.nan_to_num(hessian[np.ix_(identifiable, identifiable)], posinf=0, neginf=0)
        )
        vectors = np.zeros((len(identifiable), len(values)))
        vectors[identifiable] = live_vectors
        curved = values > max(FLAT_CURVATURE * values.max(initial=0), np.finfo(float).tiny)
        roots = np.sqrt(values[curved])
        least_root = float(roots.min(initial=np.inf))
        decrement = float(np.linalg.norm(gradient @ vectors[:, curved] / roots)) + gradient_error / least_root
        return cls(decrement, decrement / least_root, vectors[:, ~curved])


def bound_smooth(
    problem: LinearProblem,
    params: Array,
    multipliers: Array,
    sums: SmoothSums | None = None,
    recession_direction: Array | None = None,
    attained: bool = False,
    subset_rows: float | None = None,
) -> Bound:
    """`sums` at this point save a pass. With `recession_direction`, the bound is in the limit along it.

    `attained` says that `has_minimum` holds. With `subset_rows`, the curvature is only that of so many sampled records.
    """
    theta = problem.params_to_theta(params)
    if sums is None:
        sums = compute_smooth_sums(problem, theta, problem.sample is None, recession_direction)
    total, slope_norm = max(sums.total, 0.0), float(np.sqrt(sums.slope_squares))
    terms = compute_constraint_terms(problem, params, multipliers, slope_norm, sums.gradient)
    if terms is None or not np.isfinite([total, slope_norm, sums.curvature_sum]).all():
        return Bound(total, np.inf, is_attained=False)
    imbalance, imbalance_error = (
        sums.gradient + terms.gradient,
        problem.rounding_errors.gradient * slope_norm + terms.gradient_error,
    )
    shift = compute_prediction_error(problem, params) + terms.displacement
    error = shift * (slope_norm + sums.curvature_sum / problem.total_weight * shift)
    # Along a recession direction, every record that moves would add at least this much to the gradient.
    attained = (
        attained
        or recession_direction is not None
        or min(sums.min_recession_slopes) > 2 * (np.linalg.norm(imbalance) + imbalance_error)
    )

    def bound_curvature(
        map_reduce: Callable[[Callable[[DesignBlock], Array]], Array], hessian: Array | None
    ) -> _Curvature | None:
        if hessian is None:
            hessian = map_reduce(_make_least_hessian(problem, theta, recession_direction, 0.0))
        radius = TRUST_RADIUS_STEPS * _Curvature.analyze(hessian, problem, imbalance, imbalance_error).step_length
        least_hessian = map_reduce(_make_least_hessian(problem, theta, recession_direction, radius))
        curvature = _Curvature.analyze(least_hessian, problem, imbalance, imbalance_error)
        return curvature if 2 * curvature.step_length <= radius else None

    def certify(curvature: _Curvature | None) -> Bound | None:
        if curvature is None or curvature.flat.size:
            return None
        bound = make_bound(problem, params, total, curvature.decrement**2 + terms.gap, error)
        return bound if bound.is_optimal else None

    subset = problem.select_hessian_subset(subset_rows or 0.0)
    if subset is not None and (bound := certify(bound_curvature(lambda function: function(subset), None))):
        return bound
    if subset_rows is not None:
        return Bound(total, np.inf, is_attained=False)
    map_reduce, hessian = partial(problem.map_reduce, materializes=not problem.level_count), sums.hessian
    if problem.loss.link and problem.has_costly_hessian and problem.is_well_conditioned:
        if hessian is None:
            hessian = map_reduce(_make_least_hessian(problem, theta, recession_direction, 0.0))
        if bound := certify(
            _scale_curvature(problem, _Curvature.analyze(hessian, problem, imbalance, imbalance_error))
        ):
            return bound
    if (curvature := bound_curvature(map_reduce, hessian)) is None:
        return make_bound(problem, params, total, np.inf, error, attained)
    gap = curvature.decrement**2 + terms.gap
    if curvature.flat.size and total > 0:
        loss_part, constraint_part, imbalance_part = np.linalg.norm(
            [sums.gradient, terms.gradient, imbalance] @ curvature.flat, axis=1
        )
        # Records on linear tails keep every point of the sublevel set within this distance.
        weight_ratio = problem.total_weight / problem.least_weight
        distance = 8 * total * np.sqrt(weight_ratio) / slope_norm if slope_norm else np.inf
        flat_gap = (imbalance_part + imbalance_error) * distance
        if problem.loss.link and constraint_part <= 2 * loss_part + FLAT_CURVATURE * slope_norm:
            flat_gap = np.fmin(flat_gap, _bound_tail_loss(problem, theta, recession_direction, curvature.flat))
        gap += flat_gap
    return make_bound(problem, params, total, gap, error, attained or not curvature.flat.size)


def bound_after_step(problem: LinearProblem, params: Array, sums: SmoothSums, next_params: Array) -> Bound:
    """Bound the unconstrained problem at `next_params`, with no pass, from the `sums` at `params`.

    The design is orthonormal, so a step s changes the total by gᵀs and at most `max_curvature`·‖s‖²/2 more. If the
    bound is optimal, every direction has curvature, so all optima make the same predictions.
    """
    assert isinstance(problem.loss, SmoothLoss)
    step = problem.step_to_theta(next_params - params)
    change, length = float(sums.gradient @ step), float(np.linalg.norm(step))
    # A subset with a share of the records has that share of the curvature, and so a gap that is larger in proportion.
    subset_rows = _SUBSET_MARGIN * problem.row_count * np.divide(abs(change), RELATIVE_GAP * sums.total)
    bound = bound_smooth(problem, params, np.zeros(0), sums, subset_rows=float(subset_rows))
    shift = compute_prediction_error(problem, params) + compute_prediction_error(problem, next_params)
    slope_norm = float(np.sqrt(sums.slope_squares))
    step_error = abs(change) + problem.loss.max_curvature * (length + shift) ** 2
    rounding_error = (shift + problem.rounding_errors.gradient * length) * slope_norm
    return bound._replace(total=bound.total + change / 2, error=bound.error + step_error + rounding_error)


def _scale_curvature(problem: LinearProblem, curvature: _Curvature) -> _Curvature | None:
    """Under a link, bound the curvature in the trust region by a multiple of that at its centre, with no Hessian pass.

    A whitened row's norm is at most 1/√w, which is doubled for the whitening's own error.
    """
    max_change = TRUST_RADIUS_STEPS * curvature.step_length * 2 / np.sqrt(problem.least_weight)
    # The factors are those of `_make_least_hessian`. A multinomial Hessian is a sum of products of two probabilities.
    log_factor = max_change * (4 if problem.output_count > 1 else 1)
    if not log_factor <= np.log(TRUST_RADIUS_STEPS / 2):
        return None
    factor = float(np.exp(log_factor))
    return _Curvature(curvature.decrement * factor**0.5, curvature.step_length * factor, curvature.flat)


def _make_least_hessian(
    problem: LinearProblem, theta: Array, recession_direction: Array | None, radius: float
) -> Callable[[DesignBlock], Array]:
    """Return a pass that gives a lower bound on the Hessian within `radius` of θ."""
    evaluate_terms = build_derivative_evaluator(problem, theta, recession_direction)
    has_classes, has_link = problem.output_count > 1, bool(problem.loss.link)

    def compute_hessian(rows: DesignBlock) -> Array:
        if not radius:
            return compute_block_hessian(rows, evaluate_terms(rows)[3])
        change = radius * compute_row_norms(rows.design)
        if has_classes:  # no class's probability falls by more than this factor
            return compute_block_hessian(rows, evaluate_terms(rows)[3] * np.exp(-2 * change))
        if has_link:  # |f‴| ≤ f″, which also covers the Tweedie curvature with its interior minimum
            return compute_block_hessian(rows, np.nan_to_num(evaluate_terms(rows)[3] * np.exp(-change), posinf=0.0))
        # Without a link the curvature is unimodal in η, so its least value on an interval is at one end.
        offset = 0.0 if rows.offset is None else rows.offset
        ends = (evaluate_terms(replace(rows, offset=offset + side * change))[3] for side in (-1, 1))
        return compute_block_hessian(rows, np.nan_to_num(np.minimum(*ends), posinf=0.0))

    return compute_hessian


def _bound_tail_loss(problem: LinearProblem, theta: Array, recession_direction: Array | None, flat: Array) -> float:
    """Bound the loss that records in exponential tails can shed along `flat`."""
    evaluate_terms, outputs = build_derivative_evaluator(problem, theta, recession_direction), problem.output_count

    def summarise(rows: DesignBlock) -> float:
        eta, _losses, slopes, _curvatures = evaluate_terms(rows)
        design = rows.design.to_dense()
        changes = design @ flat.reshape(outputs, len(design.T), -1)  # by output, row and direction
        lengths = np.sqrt((changes * changes).sum(axis=(0, 2)))
        rates = np.linalg.norm((slopes.reshape(outputs, -1, 1) * changes).sum(axis=0), axis=1)
        moves = lengths > FLAT_MOVEMENT * np.linalg.norm(design, axis=1)
        return rows.sum_weighted(
            np.where(moves, rates / lengths, 0.0) * (1 + np.abs(eta).reshape(outputs, -1).max(axis=0))
        )

    return problem.map_reduce(summarise, scratch_per_row=flat.shape[1] * outputs)


def has_minimum(problem: LinearProblem, witness: Array, multipliers: Array) -> bool:
    """Whether a minimum exists depends on the constraints' directions alone, so it can be shown with every bound at 0.

    That optimum is moderate even where the true one is so far out that floating point sees no slope there.
    """
    return bound_smooth(problem.build_recession_problem(), witness, multipliers).is_attained


def bound_infimum(problem: LinearProblem, params: Array, multipliers: Array, direction: Array) -> Bound:
    """Bound the total of the records that `direction` does not move. The others' losses tend to zero along it."""
    loss, recession_direction = problem.loss, normalize_direction(problem, direction)
    if (
        not isinstance(loss, SmoothLoss)
        or not loss.link
        or problem.build_recession_problem().float_constraints.find_violated(direction).any()
    ):
        return Bound(np.nan, np.inf)
    shaped_direction = reshape_by_output(problem, recession_direction)

    def find_extremes(rows: DesignBlock) -> list[float]:
        values = compute_relative_margins(loss, rows, shaped_direction)
        return [values.min(), values.max()]

    extremes = problem.map_reduce(find_extremes)
    bound = bound_smooth(problem, params, multipliers, recession_direction=recession_direction)
    return bound._replace(
        is_attained=bound.is_attained and -min(extremes) <= get_margin_tolerance(problem) < max(extremes)
    )


def normalize_direction(problem: LinearProblem, move: Array) -> Array:
    direction = problem.step_to_theta(move) * problem.identifiable
    return np.asarray(direction / np.linalg.norm(direction))
