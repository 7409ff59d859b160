"""The check behind the status `local`. It is the same for a point just found and for a saved claim."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.certificates.local_optimality import OptimalityConditions, check_nonsmooth_conditions
from steelyard.data.table import Array
from steelyard.i18n import _, format_list
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.expansion import LocalModel, TaylorExpansion
from steelyard.problems.nonlinear.kinks import build_local_model
from steelyard.problems.nonlinear.problem import NonlinearProblem
from steelyard.problems.nonlinear.surface import ObjectiveSurface

_RANDOM_PROBE_COUNT = 8
MIN_DIVERGENCE_GROWTH = 2  # the factor by which a parameter must grow along a path to be named as diverging


class LocalVerdict(NamedTuple):
    point: Array
    total: float
    tolerance: float  # totals within this of `total` are equal to it
    failures: list[str]
    conditions: OptimalityConditions | None = None
    multipliers: Array | None = None
    sensitivity: float = 0.0  # the change in the predictions per relative change in the parameters, phases aside

    @property
    def is_strict(self) -> bool:
        return not self.failures and self.conditions is not None and bool(self.conditions.is_strict)

    @property
    def null_directions(self) -> Array:
        """Columns along which no prediction moves, each about as long as the point."""
        if self.conditions is None:
            return np.zeros((len(self.point), 0))
        directions = self.conditions.null_directions[: len(self.point)]
        directions = directions[:, directions.any(axis=0)]
        return np.asarray(directions / np.abs(directions.T / np.where(self.point == 0, 1, self.point)).max(axis=1))


def check_original_point(problem: NonlinearProblem, point: Array) -> LocalVerdict:
    """Check a point in the user's parameters. The verdict's point is centred; its total is the written equation's."""
    if problem.centering is None:
        return check_point(problem.original, point)
    verdict = check_point(problem.full, problem.to_centered(point), magnitudes=problem.compute_magnitudes(point))
    verdict = verdict._replace(total=problem.original.compute_total(point))
    if not np.isfinite(verdict.total):
        return verdict._replace(failures=[_("The objective has no finite derivatives at this point.")])
    if problem.original.is_infeasible(point):
        return verdict._replace(failures=[_("The parameters break a constraint.")])
    return verdict


def check_point(
    surface: ObjectiveSurface, point: Array, model: LocalModel | None = None, magnitudes: Array | None = None
) -> LocalVerdict:
    """`model` is the local model at `point`, if known. `magnitudes` set the rounding error of the parameters."""
    if model is None:
        model = build_local_model(surface, point)
    expansion = model.expansion
    if not expansion.is_finite[0]:
        failure = _("The objective has no finite derivatives at this point.")
        return LocalVerdict(point, surface.compute_total(point), 0.0, [failure])
    if magnitudes is None:
        magnitudes = np.abs(point)
    model_magnitudes = np.append(magnitudes, np.abs(model.point[len(point) :]))  # with any epigraph variable
    prediction_error = expansion.bound_prediction_error(model_magnitudes[None], surface.relative_range)
    total_error = tolerances.ROUNDING_SAFETY_FACTOR * expansion.estimate_total_error(prediction_error)[0]
    total = float(expansion.total[0])
    tolerance = float(tolerances.LOCAL_VALUE_TOLERANCE * expansion.scale[0] + total_error)
    if surface.is_infeasible(point):
        return LocalVerdict(point, total, tolerance, [_("The parameters break a constraint.")])

    if (perfect_fit := _build_perfect_fit_model(surface, point, magnitudes)) is not None:
        model, prediction_error = perfect_fit
        model_magnitudes = magnitudes
    conditions, multipliers = check_nonsmooth_conditions(model, model_magnitudes, prediction_error)
    failures = _describe_failures(conditions, surface.curve.params)
    if not failures and not conditions.is_strict and _has_underflowing_slope(surface, point, expansion):
        failures.append(_("A slope is too small for floating point at this point."))
    if not failures and (surface.curve.switching_functions or not conditions.is_strict):
        probes = _generate_probes(model, conditions)[:, : len(point)]
        probes = probes[~surface.is_infeasible(probes)]
        if len(probes) and surface.compute_totals(probes).min() < total - tolerance:
            failures.append(_("A nearby point does better, although the derivatives do not show it."))
    sensitivity = float(np.abs(point * ~surface.curve.is_phase) @ expansion.column_norms[0, : len(point)])
    return LocalVerdict(point, total, tolerance, failures, conditions, multipliers, sensitivity)


def _describe_failures(conditions: OptimalityConditions, params: tuple[str, ...]) -> list[str]:
    failures: list[str] = []
    if not conditions.is_stationary:
        failures.append(_("The objective still slopes at this point."))
    elif not conditions.is_convex:
        failures.append(_("The objective curves downwards, or jumps, in some direction from this point."))
    is_drifting = conditions.is_drifting[: len(params)]
    if is_drifting.any():
        names = format_list(np.array(params)[is_drifting])
        failures.append(_("{names} had not settled, and may be running away.", names=names))
    return failures


def _has_underflowing_slope(surface: ObjectiveSurface, point: Array, expansion: TaylorExpansion) -> bool:
    """Return whether a parameter may only seem to move no prediction, because its slope or that squared underflows."""
    curve, is_null = surface.curve, expansion.column_norms[0, : len(point)] ** 2 < tolerances.UNDERFLOW_BOUND

    def check_batch(batch: RecordBatch) -> bool:
        try:
            with np.errstate(under="raise"):
                return any(map(np.any, compress(curve.evaluate(batch, point[None], order=1)[1:], is_null)))
        except FloatingPointError:
            return True

    return bool(is_null.any()) and any(surface.map_batches(check_batch))


def _build_perfect_fit_model(
    surface: ObjectiveSurface, point: Array, magnitudes: Array
) -> tuple[LocalModel, Array] | None:
    """Return the least-squares model and its prediction error, if the curve passes through every record.

    Such a curve minimises any named loss of the residual, and least squares shows that with no kinks.
    """
    curve = surface.curve
    if not curve.has_kinks or curve.loss.link is not None or curve.loss_tree is not None:
        return None
    expansion = replace(surface, curve=curve.to_least_squares()).expand(point[None], order=2)
    prediction_error = expansion.bound_prediction_error(magnitudes[None], surface.relative_range)
    if expansion.scale[0] <= (tolerances.ROUNDING_SAFETY_FACTOR * prediction_error[0]) ** 2:
        return LocalModel(point, expansion, surface.constraints, None), prediction_error
    return None


def _generate_probes(model: LocalModel, conditions: OptimalityConditions) -> Array:
    """Return nearby points along the degenerate directions, or else along all, and along random combinations."""
    point, expansion = model.point, model.expansion
    degenerate = np.hstack([conditions.null_directions, conditions.zero_curvature_directions])
    if degenerate.any():
        basis, distances = degenerate[:, degenerate.any(axis=0)], np.array(tolerances.DEGENERATE_PROBE_DISTANCES)
    else:
        basis, distances = conditions.inverse_factor, np.array(tolerances.KINK_PROBE_DISTANCES)
    combination_count = _RANDOM_PROBE_COUNT if basis.shape[1] > 1 else 0
    combinations = np.random.default_rng(0).standard_normal((basis.shape[1], combination_count))
    directions = np.hstack([basis, basis @ combinations]).T
    scales = expansion.compute_parameter_scales(point[None])[0][0]
    sizes = np.maximum(np.abs(point), np.sqrt(expansion.scale[0]) / scales) + tolerances.TINY_LENGTH
    directions = directions / (np.abs(directions) / sizes).max(axis=1, keepdims=True, initial=tolerances.TINY_LENGTH)
    steps = np.append(distances, -distances)[:, None, None] * directions
    return np.asarray(point + steps.reshape(-1, len(point)))


def compute_value_tolerance(surface: ObjectiveSurface, point: Array) -> float:
    """Return how far a claimed total may be from the one at `point`. Only the losses and the outcomes set it.

    For a batch of groups, `point` has a row for each.
    """
    curve, points = surface.curve, np.atleast_2d(point)

    def summarise_batch(batch: RecordBatch) -> float:
        losses = curve.compute_weighted_losses(batch, points).ravel()
        shift = tolerances.LOCAL_OUTCOME_ULPS * np.spacing(batch.actual)
        shifted_losses = [
            curve.compute_weighted_losses(batch._replace(actual=actual), points).ravel()
            for actual in (batch.actual - shift, batch.actual + shift)
        ]
        changes = np.nan_to_num(np.abs(np.array(shifted_losses) - losses), posinf=0).max(axis=0)
        return float(curve.aggregate.summarise(tolerances.LOCAL_VALUE_TOLERANCE * np.abs(losses) + changes))

    return float(curve.aggregate.summarise(np.array(list(surface.map_batches(summarise_batch)))))


def is_divergent_path(problem: NonlinearProblem, path: Array, is_named: Array, tolerance: float) -> bool:
    """Return whether `path` is feasible, and the total falls along it while every named parameter grows."""
    surface = problem.original
    totals = surface.compute_totals(path)
    never_rises = (np.diff(totals) <= tolerances.DIVERGENCE_CHECK_FACTOR * tolerance).all()
    # Rounding grows with the parameters, so `tolerance`, which is that of the last point, may hide the first fall.
    falls = never_rises and (
        totals[0] > totals[-1] + tolerance
        or (len(path) > 2 and totals[0] > totals[1:].max() + check_original_point(problem, path[1]).tolerance)
    )
    grows = is_named.any() and (np.abs(path[-1]) > MIN_DIVERGENCE_GROWTH * np.abs(path[0]))[is_named].all()
    return bool(falls and grows and not surface.is_infeasible(path).any())
