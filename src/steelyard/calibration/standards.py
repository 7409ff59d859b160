"""Back-calculation of a calibration's standards, and its detection limits."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from steelyard.calibration.curve import CalibrationCurve, find_input_column
from steelyard.calibration.inversion import estimate_samples
from steelyard.calibration.roots import bisect_brackets
from steelyard.calibration.sample_columns import SAMPLE_NAME, matches_name
from steelyard.data.table import Array, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.inference.student import critical_value
from steelyard.models.specification import FitSpecification
from steelyard.results.calibration import DetectionLimits, Standard, Standards
from steelyard.results.fit import Fit
from steelyard.tolerances import RECOVERY_ROUNDING
from steelyard.validation import format_value

MAX_STANDARDS = 10_000
DEFAULT_ERROR_RATE = 0.01
_QUANTIFICATION_FACTOR = 3  # DIN 32645's k: the interval's half-width is a third of the value
# The usual names of a column that identifies a standard, in order of preference.
_NAME_PATTERNS = (
    SAMPLE_NAME,
    re.compile(r"(standard|std|calibrator)(id|name|no|number|code|label)|id|name|label|(标准品?)?(名称|编号)"),
    re.compile(r"well(id|position)?|vial|孔位?|孔号"),
)

type FitFunction = Callable[[FitSpecification, Dataset], Fit]


def add_read_back(specification: FitSpecification, fit_dataset: FitFunction, tolerance: float) -> FitFunction:
    """Wrap `fit_dataset` so that each fit with determined parameters also has `standards`."""
    _check_tolerance(tolerance)
    if find_input_column(specification.model.predictors) is None:
        raise InputError(
            _(
                "tolerance applies to a calibration, which has one numeric input column. {model} is not one.",
                model=specification.model.text,
            )
        )
    names = _read_standard_names(specification.bound_objective.table)  # once for all groups

    def fit_and_read_back(specification: FitSpecification, dataset: Dataset) -> Fit:
        fit = fit_dataset(specification, dataset)
        if not fit.params or fit.undetermined:
            return fit
        return fit._replace(standards=read_back(fit, tolerance, names))

    return fit_and_read_back


def _check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < np.inf):
        raise InputError(
            _("tolerance must be a percentage above 0, such as 15, not {value}.", value=format_value(tolerance))
        )


def _read_standard_names(table: Table) -> dict[int, str]:
    """Return the sample or ID of each row by its number. It is empty if the table has no such column."""
    columns = (name for pattern in _NAME_PATTERNS for name in table.column_names if matches_name(pattern, name))
    if (column := next(columns, None)) is None:
        return {}
    names: dict[int, str] = {}
    with suppress(InputError):  # the fit does not use this column, so it may have any type
        for block in table.iter_blocks(ColumnRequest(labels=(column,))):
            if block.source is not None:  # row numbers repeat across files
                return {}
            names.update(zip(block.get_row_numbers().tolist(), block.labels[column].to_strings(), strict=True))
    return names


def read_back(fit: Fit, tolerance: float | None, names: Mapping[int, str] | None = None) -> Standards:
    """Estimate each fitted record's input from its reading, and compare that with its nominal value."""
    _check_tolerance(tolerance)
    curve = CalibrationCurve(fit)
    dataset = fit._get_source()[1].require_unchanged()
    if fit.n > MAX_STANDARDS:
        raise InputError(
            _("At most {limit} standards can be read back. Use the ledger for more.", limit=f"{MAX_STANDARDS:,}")
        )
    # The names in a reattached table may differ in case from the saved ones.
    table_names = dict(zip(fit.data.numbers, dataset.request.numbers, strict=False))
    if curve.reading not in table_names:
        raise InputError(
            _("Reading standards back needs a numeric outcome, but {name} holds labels.", name=curve.reading)
        )
    input_name, reading_name = table_names[curve.column], table_names[curve.reading]
    blocks = dataset.map_blocks(
        lambda block: (block.get_row_numbers(), block.numbers[input_name], block.numbers[reading_name])
    )
    rows, nominals, readings = map(np.concatenate, zip(*blocks, strict=True))
    estimates = estimate_samples(curve, readings, np.arange(len(rows)), np.ones(len(rows)), None, {}, None)
    if names is None:
        names = _read_standard_names(fit._get_source()[0].table)
    standards = [
        _build_standard(row, names.get(row), nominal, fields, tolerance)
        for row, nominal, fields in zip(rows.tolist(), nominals.tolist(), estimates, strict=True)
    ]
    try:
        limits = compute_detection_limits(fit, DEFAULT_ERROR_RATE, None, 1, None)
    except InputError:
        limits = None
    passed = None
    if tolerance is not None:
        tolerance = float(tolerance)
        passed = all(standard.passed is not False for standard in standards)
    return Standards(standards=standards, tolerance=tolerance, passed=passed, limits=limits)._add_input_paths(
        *fit._input_paths
    )


def _build_standard(
    row: int, name: str | None, nominal: float, fields: dict[str, Any], tolerance: float | None
) -> Standard:
    estimate = fields["estimate"]
    recovery = passed = note = None
    if nominal != 0:  # a blank has no recovery, and neither passes nor fails
        if estimate is None:
            note = fields["note"]
        else:
            recovery = 100 * estimate / nominal
        if tolerance is not None:
            passed = recovery is not None and abs(recovery - 100) <= tolerance + RECOVERY_ROUNDING
    return Standard(
        row=row,
        name=name,
        nominal=nominal,
        reading=fields["reading"],
        found=estimate,
        recovery=recovery,
        passed=passed,
        note=note,
    )


def compute_detection_limits(
    fit: Fit, alpha: float, beta: float | None, replicates: int, weight: Any
) -> DetectionLimits:
    """Validate the arguments of `Fit.limits`, and return the limits."""
    curve = CalibrationCurve(fit)
    if beta is None:
        beta = alpha
    for name, rate in (("alpha", alpha), ("beta", beta)):
        if not isinstance(rate, float) or not 0 < rate <= 0.5:
            raise InputError(
                _(
                    "{name} must be an error rate above 0 and at most 0.5, such as 0.01, not {value}.",
                    name=name,
                    value=format_value(rate),
                )
            )
    if not isinstance(replicates, Integral) or replicates < 1:
        raise InputError(_("replicates must be an integer of 1 or more, not {value}.", value=format_value(replicates)))
    weight_tree = curve.parse_weight(weight)
    if reason := curve.explain_missing_intervals(weight_tree):
        raise InputError(reason)
    assert weight_tree is not None
    blank = np.zeros(1)
    blank_weight = curve.evaluate_weights(weight_tree, blank, curve.evaluate(blank), {})
    if np.isnan(blank_weight[0]):
        raise InputError(
            _("The weights have no positive, finite value at a blank. Give the weight of a blank as weight=.")
        )
    return solve_detection_limits(curve, alpha, beta, int(replicates), float(blank_weight[0]))


def solve_detection_limits(
    curve: CalibrationCurve, alpha: float, beta: float, replicates: int, blank_weight: float
) -> DetectionLimits:
    """Return the limits of DIN 32645's calibration method, stated as distances from the response of a blank.

    In that form they apply to a curve too.
    """
    if curve.variance_function is not None:
        curve = CalibrationCurve(curve.fit, prefers_constant_variance=True)  # as the standard prescribes
    scale, dof = max(abs(curve.low), abs(curve.high)), curve.dof
    grid = np.append(0, scale * np.geomspace(1e-30, 1e6, 145))
    blank_response = curve.evaluate(grid[:1])
    reading_sd = curve.compute_reading_sd(grid[:1], np.array([blank_weight * replicates]))
    # The gradient of a curve in log(x) is undefined at 0, though it has a limit there.
    blank_sd = np.hypot(np.fmax(*curve.compute_curve_stderr(grid[:2])), reading_sd)
    quantiles = np.cumsum([critical_value(1 - 2 * rate, dof) for rate in (alpha, beta)])
    quantification_quantile = _QUANTIFICATION_FACTOR * critical_value(1 - alpha, dof)

    def compute_excess(x: Array, limit_indices: Array) -> Array:
        """Return the distance from the blank's response, less the distance that defines each limit."""
        quantification = quantification_quantile * np.hypot(curve.compute_curve_stderr(x), reading_sd)
        required = np.choose(limit_indices, [*(quantiles * blank_sd), quantification])
        return np.asarray(np.abs(curve.evaluate(x) - blank_response) - required)

    is_reached = compute_excess(grid[1:], np.arange(3)[:, None]) > 0
    if not (np.isfinite(blank_response[0]) and is_reached[1].any()):
        raise InputError(
            _(
                "{model} has no detection limit: it has no finite value at a blank, or no input can be told from one.",
                model=curve.fit.model.text,
            )
        )
    found = np.flatnonzero(is_reached.any(axis=1))
    cells = is_reached.argmax(axis=1)[found]
    roots = bisect_brackets(lambda x: compute_excess(x, found), grid[cells], grid[cells + 1], np.zeros(len(found)))
    return DetectionLimits(
        decision_limit=float(roots[0]),
        detection_limit=float(roots[1]),
        quantification_limit=float(roots[1:].max()) if len(roots) > 2 else None,
        unit=curve.unit,
        alpha=alpha,
        beta=beta,
        replicates=replicates,
    )._add_input_paths(*curve.fit._input_paths)
