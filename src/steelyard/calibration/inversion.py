"""Inverse prediction: the classical calibration estimator (Eisenhart, 1939), with Fieller's intervals."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from scipy.special import fdtri

from steelyard.calibration.curve import CalibrationCurve
from steelyard.calibration.fieller import compute_inversion_limits
from steelyard.calibration.roots import find_roots
from steelyard.calibration.sample_columns import validate_dilution
from steelyard.data.readers.typed.arrays import convert_to_floats
from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.expressions.ast import Node
from steelyard.i18n import _, format_list, join_messages
from steelyard.inference.student import critical_value
from steelyard.results.calibration import Flag, Inversion, format_input_value, summarise_standards
from steelyard.results.fit import Fit
from steelyard.tolerances import MIN_RELATIVE_SCATTER
from steelyard.validation import check_level, format_value

_DISCORDANCE_LEVEL = 0.99  # of the F test of a sample's replicates against the standards' scatter
_MAX_CV_WITHOUT_SCATTER = 20  # in percent


def invert_readings(fit: Fit, readings: Any, weight: Any, level: float, dilution: float | str) -> Inversion:
    """Estimate the input of one sample from its replicate `readings`."""
    check_level(level)
    curve = CalibrationCurve(fit)
    values = _validate_readings(readings)
    dilutions = np.array([validate_dilution(dilution)])
    weight_tree = curve.parse_weight(weight)
    sample_indices = np.zeros(len(values), dtype=np.intp)
    (fields,) = estimate_samples(curve, values, sample_indices, dilutions, weight_tree, {}, level)
    notes = [*get_curve_warnings(fit), *get_interval_notes(curve, weight_tree)]
    result = Inversion(
        group=None, sample=None, **fields, column=curve.column, unit=curve.unit, level=level, notes=notes
    )
    return result._add_input_paths(*fit._input_paths)


def _validate_readings(readings: Any) -> Array:
    values = np.atleast_1d(convert_to_floats("readings", readings))
    if values.ndim != 1 or len(values) == 0 or not np.isfinite(values).all():
        raise InputError(
            _(
                "readings must be one or more finite numbers from one sample, not {value}. For a table of samples, "
                "use sy.invert.",
                value=format_value(readings),
            )
        )
    return values


def get_curve_warnings(fit: Fit) -> list[str]:
    """Return the fit's failed checks, which are repeated in every result that is derived from it."""
    warnings: list[str] = []
    if not fit.answered:
        warnings.append(_("The curve is unproved: it is not shown to be an optimum."))
    if fit.standards is not None and not fit.standards.passed:
        warnings.append(summarise_standards(fit.standards))
    return warnings


def get_interval_notes(curve: CalibrationCurve, weight_tree: Node | None) -> list[str]:
    reason = curve.explain_missing_intervals(weight_tree)
    if reason is None and curve.assumed_residual_sd is not None:
        return [_('The intervals take the weights as inverse variances. To state that, give weight_kind="precision".')]
    if reason is None and curve.variance_function is not None:
        return [
            _("The standards' scatter appears to vary with the signal, and the intervals follow it. Consider weights.")
        ]
    return [] if reason is None else [reason]


def solve_inputs(curve: CalibrationCurve, targets: Array) -> tuple[Array, Array]:
    """Return the input for each target on the fitted scale, or NaN unless it has exactly one; and all the roots."""
    roots = find_roots(curve.evaluate, curve.evaluate_slope, curve.low, curve.high, targets)
    return np.where(np.isfinite(roots).sum(axis=1) > 1, np.nan, roots[:, 0]), roots


def estimate_samples(
    curve: CalibrationCurve,
    readings: Array,
    sample_indices: Array,
    dilutions: Array,
    weight_tree: Node | None,
    weight_columns: Mapping[str, Array],
    level: float | None,
    accepted_range: tuple[float, float] | None = None,
) -> list[dict[str, Any]]:
    """Return the fields of a `SampleEstimate` for each sample, except its name and group.

    `sample_indices` and `weight_columns` have one entry per reading, and `dilutions` has one per sample. With no
    `level` there are no confidence limits. `accepted_range` replaces the range of the fit's standards in the flags.
    """
    replicate_counts = np.bincount(sample_indices)
    sample_count, has_replicates = len(replicate_counts), replicate_counts[sample_indices] > 1

    def average_replicates(values: Array) -> Array:
        return np.asarray(np.bincount(sample_indices, values) / replicate_counts)

    def compute_replicate_sds(values: Array) -> Array:
        squares = (values - average_replicates(values)[sample_indices]) ** 2
        return np.asarray(np.sqrt(np.bincount(sample_indices, squares) / (replicate_counts - 1)))

    mean_readings, transformed = average_replicates(readings), curve.transform_readings(readings)
    targets = average_replicates(transformed)
    inputs, roots = solve_inputs(curve, np.append(targets, transformed[has_replicates]))
    x, replicate_inputs = inputs[:sample_count], np.full(len(readings), np.nan)
    replicate_inputs[has_replicates] = inputs[sample_count:]
    cvs = 100 * compute_replicate_sds(replicate_inputs) / np.abs(average_replicates(replicate_inputs))

    end_values = curve.evaluate(np.array([curve.low, curve.high]))
    stderrs, limits = np.full(sample_count, np.nan), np.full((2, sample_count), np.nan)
    has_invalid_weight = is_discordant = np.zeros(sample_count, dtype=bool)
    if weight_tree is not None and curve.explain_missing_intervals(weight_tree) is None:
        mean_columns = {name: average_replicates(values) for name, values in weight_columns.items()}
        weights, dof = curve.evaluate_weights(weight_tree, x, mean_readings, mean_columns), curve.dof
        if has_replicates.any():
            expected_sds = curve.compute_reading_sd(x, weights)
            ratios = (compute_replicate_sds(transformed) / expected_sds) ** 2
            is_discordant = ratios > fdtri(replicate_counts - 1, dof or 1e9, _DISCORDANCE_LEVEL)
            # Standards that lie exactly on the curve give no estimate of the scatter.
            is_discordant &= ~(expected_sds <= MIN_RELATIVE_SCATTER * np.abs(end_values).max()) | (
                cvs > _MAX_CV_WITHOUT_SCATTER
            )
        if level is not None:
            stderrs = curve.compute_stderr(x, weights * replicate_counts)
            limits = compute_inversion_limits(curve, x, targets, weights * replicate_counts, critical_value(level, dof))
            has_invalid_weight = np.isfinite(x) & np.isnan(stderrs)

    undiluted = np.array([x, stderrs, *limits]) * dilutions
    is_ambiguous, is_unbounded = np.isnan(x) & np.isfinite(roots[:sample_count, 0]), np.isinf(limits).any(axis=0)
    is_low = (targets - end_values[0]) * (end_values[1] - end_values[0]) < 0
    samples = []
    for index, values in enumerate(np.vstack([undiluted, np.where(np.isinf(cvs), np.nan, cvs)]).T.tolist()):
        estimate, stderr, lower, upper, cv = (None if math.isnan(value) else value for value in values)
        solutions = []
        if is_ambiguous[index]:
            solutions = (roots[index, np.isfinite(roots[index])] * dilutions[index]).tolist()
        range_problem: tuple[Flag, str] | None
        if estimate is None:
            range_problem = _explain_missing_estimate(targets[index], solutions, is_low[index])
        else:
            range_problem = _check_range(curve, float(x[index]), accepted_range)
        samples.append(
            {
                "replicates": int(replicate_counts[index]),
                "reading": float(mean_readings[index]),
                "dilution": float(dilutions[index]),
                "estimate": estimate,
                "stderr": stderr,
                "lower": lower,
                "upper": upper,
                "cv": cv,
                **_flag_sample(range_problem, is_discordant[index], is_unbounded[index], has_invalid_weight[index]),
                "solutions": solutions,
            }
        )
    return samples


def _flag_sample(
    range_problem: tuple[Flag, str] | None, is_discordant: bool, is_unbounded: bool, has_invalid_weight: bool
) -> dict[str, Any]:
    """Return the fields `in_range`, `flag` and `note`. The flag is that of the first problem."""
    problems = [] if range_problem is None else [range_problem]
    if is_discordant:
        problems.append(("discordant", _("Its replicates differ by more than the standards' scatter allows.")))
    if is_unbounded and range_problem is None:
        problems.append(
            ("unbounded", _("The slope is too small, relative to the residual error, to bound this sample."))
        )
    notes = [note for _flag, note in problems]
    if has_invalid_weight:
        notes.append(_("It has no interval, since its weight is not a positive number."))
    return {
        "in_range": range_problem is None,
        "flag": problems[0][0] if problems else "ok",
        "note": join_messages(notes) if len(notes) > 1 else next(iter(notes), None),
    }


def build_missing_estimate(readings: Array, dilution: float, flag: Flag, reason: str) -> dict[str, Any]:
    """Return the fields of a `SampleEstimate` that has no curve or no reading."""
    return dict.fromkeys(("estimate", "stderr", "lower", "upper", "cv")) | {
        "replicates": len(readings),
        "reading": float(readings.mean()) if len(readings) else None,
        "dilution": dilution,
        "in_range": False,
        "flag": flag,
        "note": reason,
        "solutions": [],
    }


def _explain_missing_estimate(target: float, solutions: list[float], is_low: bool) -> tuple[Flag, str]:
    if solutions:
        values = format_list(format_input_value(solution, solutions[-1] - solutions[0]) for solution in solutions)
        return "ambiguous", _("The curve gives this reading at each of {values}.", values=values)
    if not np.isfinite(target):
        return "unreachable", _("The left side of the model has no value at this reading.")
    if is_low:
        return "unreachable", _("Below the lowest standard, and beyond the curve's asymptote or turning point.")
    return "unreachable", _("Beyond the curve's asymptote or turning point.")


def _check_range(
    curve: CalibrationCurve, x: float, accepted_range: tuple[float, float] | None
) -> tuple[Flag, str] | None:
    """Return the flag and the note of an estimate outside the range that can be quantified."""
    lowest, high = accepted_range or (curve.lowest_quantified, curve.high)
    low, width = curve.low, curve.high - curve.low
    if accepted_range is None and x < low - _get_endpoint_tolerance(low, width):
        return "below_range", _("Below the lowest standard, {value}.", value=format_input_value(low, width))
    if x < lowest - _get_endpoint_tolerance(lowest, width):
        value = format_input_value(lowest, width)
        return "below_quantification", _("Below the lower limit of quantification, {value}.", value=value)
    if x > high + _get_endpoint_tolerance(high, width):
        return "above_range", _("Above the highest standard, {value}.", value=format_input_value(high, width))
    return None


def _get_endpoint_tolerance(endpoint: float, width: float) -> float:
    """Return the rounding error allowed at one end of the range. The bound by `width` is for a distant origin."""
    return min(1e-9 * (abs(endpoint) or width), 1e-6 * width)
