"""The figures of a calibration: recoveries of the standards, and estimates for samples."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from steelyard.formatting import format_level, format_number
from steelyard.i18n import _, join_messages
from steelyard.reporting.bars import build_row_chart
from steelyard.reporting.charts import (
    Axis,
    Chart,
    ColorKey,
    Figure,
    LineMark,
    Mark,
    PointMark,
    ReferenceLine,
    build_band,
)
from steelyard.reporting.score.breakdown import append_unit
from steelyard.reporting.score.scatter import choose_axis
from steelyard.results.calibration import Inversion, SampleEstimate, Samples, Standard, Standards, format_input_value

_MAX_PLOTTED_SAMPLES = 40
_MAX_PLOTTED_STANDARDS = 400


def _describe_standard(standard: Standard) -> str:
    text = _(
        "Row {row}: nominal {nominal}, reading {reading}, recovery {recovery}",
        row=standard.row,
        nominal=format_input_value(standard.nominal, None),
        reading=format_number(standard.reading),
        recovery=(standard.note or "—") if standard.recovery is None else f"{standard.recovery:.1f}%",
    )
    return join_messages([standard.name, text], " · ") if standard.name else text


def build_failed_standard_marks(result: Standards | None) -> list[Mark]:
    """Mark the failed standards on a chart of readings against nominal values."""
    failed = [standard for standard in (result.standards if result else ()) if standard.passed is False]
    if not failed:
        return []
    failed = failed[:_MAX_PLOTTED_STANDARDS]
    x, y = [standard.nominal for standard in failed], [standard.reading for standard in failed]
    return [PointMark(x, y, "alert", _("failed standard"), large=True, tooltips=[*map(_describe_standard, failed)])]


def build_recovery_figures(result: Standards) -> list[Figure]:
    """Plot each standard's recovery against its nominal value, with the tolerance band."""
    standards = [standard for standard in result.standards if standard.nominal != 0]  # a blank has no recovery
    if not standards:
        return []
    caption = [_("Recovery is the back-calculated value as a percentage of the nominal value.")]
    if len(standards) > _MAX_PLOTTED_STANDARDS:
        standards.sort(key=lambda standard: -np.inf if standard.recovery is None else -abs(standard.recovery - 100))
        standards = standards[:_MAX_PLOTTED_STANDARDS]
        caption.append(_("The {count} furthest from 100% are drawn.", count=_MAX_PLOTTED_STANDARDS))

    nominals = np.array([standard.nominal for standard in standards])
    recoveries = np.array([standard.recovery for standard in standards], dtype=float)
    x_axis, tolerance = choose_axis(_("nominal value"), nominals), result.tolerance
    marks: list[Mark | ReferenceLine] = [ReferenceLine("y", 100)]
    if tolerance is not None:
        label = _("within ±{tolerance}%", tolerance=format_number(tolerance))
        x_limits = x_axis.limits or (nominals.min(), nominals.max())
        marks.append(build_band(x_limits, [100 - tolerance] * 2, [100 + tolerance] * 2, 2, label, 0.14))
    has_no_recovery = np.isnan(recoveries)
    if has_no_recovery.any():
        deviations = np.append(recoveries[~has_no_recovery] - 100, [-(tolerance or 1), tolerance or 1])
        top = 100 + deviations.max() + np.ptp(deviations) / 4
        recoveries[has_no_recovery] = top
        label = _("no recovery: the curve does not give this reading")
        marks.append(LineMark(x_axis.limits or (nominals.min(), nominals.max()), [top, top], "muted", label, thin=True))

    tooltips = [*map(_describe_standard, standards)]
    failed = np.array([standard.passed is False for standard in standards])
    marks.append(PointMark(nominals[~failed], recoveries[~failed], "ink", tooltips=[*compress(tooltips, ~failed)]))
    if failed.any():
        label, tooltips = _("failed standard"), [*compress(tooltips, failed)]
        marks.append(PointMark(nominals[failed], recoveries[failed], "alert", label, large=True, tooltips=tooltips))
    chart = Chart(x_axis, Axis(_("recovery %")), marks, aspect=0.35)
    return [Figure("standards", _("Recovery of the standards"), join_messages(caption), chart)]


def build_estimate_figures(result: Samples | Inversion) -> list[Figure]:
    """Plot each sample's estimate and confidence interval, one per row."""
    samples: Sequence[SampleEstimate] = result.samples if isinstance(result, Samples) else [result]
    indices = [index for index, sample in enumerate(samples) if sample.estimate is not None][:_MAX_PLOTTED_SAMPLES]
    if not indices:
        return []
    plotted = [samples[index] for index in indices]
    marks = [
        *_build_interval_marks(plotted, True, 0, _("within the calibrated range")),
        *_build_interval_marks(plotted, False, "highlight", _("outside the calibrated range")),
    ]
    headings = [_format_heading(samples[index], index + 1) for index in indices]
    caption = _(
        "Points are estimates, and lines are {level} confidence intervals.",
        level=format_level(result.level),
    )
    if len(plotted) < len(samples):
        caption = join_messages([caption, _("The first {count} that have an estimate are drawn.", count=len(plotted))])
    chart = build_row_chart(Axis(append_unit(result.column, result.unit)), headings, marks)
    return [Figure("samples", _("Sample estimates"), caption, chart)]


def _build_interval_marks(samples: Sequence[SampleEstimate], in_range: bool, color: ColorKey, label: str) -> list[Mark]:
    rows = [row for row, sample in enumerate(samples) if sample.in_range == in_range]
    if not rows:
        return []
    endpoints = [value for row in rows for value in (samples[row].lower, samples[row].upper, None)]
    endpoints = [value if value is not None and np.isfinite(value) else None for value in endpoints]
    estimates = [samples[row].estimate for row in rows]
    points = PointMark(estimates, rows, color, label, not in_range, True, None if in_range else "out_of_range")
    return [LineMark(endpoints, np.repeat(rows, 3), color), points]


def _format_heading(sample: SampleEstimate, position: int) -> str:
    parts = [sample.group] if sample.group else []
    parts.append(sample.sample or _("sample {place}", place=position))
    parts.append(format_input_value(sample.estimate or 0, sample.stderr, 4))
    if sample.lower is not None and sample.upper is not None:
        lower, upper = (format_input_value(value, sample.stderr, 4) for value in (sample.lower, sample.upper))
        parts.append(_("{lower} to {upper}", lower=lower, upper=upper))
    return join_messages(parts, " · ")
