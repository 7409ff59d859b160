"""Figures for the results of `risk`, `records_needed` and `simulate`."""

import math
from collections.abc import Sequence

import numpy as np

from steelyard.formatting import format_level, format_number, format_quantity
from steelyard.i18n import _, join_messages
from steelyard.objective.aggregates import get_aggregate
from steelyard.reporting.bars import build_bar_chart, build_row_chart
from steelyard.reporting.charts import (
    Axis,
    Chart,
    ColorKey,
    Figure,
    FlowDiagram,
    FlowStep,
    LineMark,
    Mark,
    PointMark,
    TextMark,
    build_band,
)
from steelyard.reporting.risk.text import convert_to_loss, format_method, get_leader, reports_loss
from steelyard.reporting.score.breakdown import append_unit
from steelyard.results.risk import RecordsNeeded, Risk, RiskInterval, Simulation, TrainingOptimism

_MAX_ROWS = 20


def build_risk_figures(result: Risk) -> list[Figure]:
    figures = [*_plot_gate(result), _plot_intervals(result), *_plot_differences(result), *_plot_groups(result)]
    return [*figures, _plot_inference_steps(result)] if reports_loss(result) else figures


def _describe_quantity(result: Risk) -> str:
    if reports_loss(result):
        return _("expected loss")
    return _("expected score") if result.actual is None else result.objective.loss


def _plot_gate(result: Risk) -> list[Figure]:
    entries = [entry for entry in result.gate or () if entry.degradation is not None][:_MAX_ROWS]
    if not entries or result.margin is None or math.isinf(result.margin):
        return []
    intervals = [RiskInterval(name=entry.name, lower=entry.lower, upper=entry.upper) for entry in entries]
    marks = _build_interval_marks(intervals, [entry.degradation or 0.0 for entry in entries], None, [result.margin])
    tick_positions = np.add.outer(range(len(entries)), [-0.2, 0.2, np.nan]).ravel()
    marks.append(LineMark(np.full(len(tick_positions), result.margin), tick_positions, "highlight", _("margin")))
    headings = [join_messages([interval.name, _format_interval(interval)], " · ") for interval in intervals]
    chart = build_row_chart(Axis(append_unit(_("worse by"), result.unit)), headings, marks)
    caption = _("Against {name}: a candidate passes if its whole interval is below the margin", name=result.baseline)
    return [Figure("gate", _("Non-inferiority"), caption, chart)]


def _format_interval(interval: RiskInterval) -> str:
    return _("{lower} to {upper}", lower=format_number(interval.lower, 4), upper=format_number(interval.upper, 4))


def _append_truncation_note(caption: str, row_count: int) -> str:
    if row_count <= _MAX_ROWS:
        return caption
    return join_messages([caption, _("The best {count} are drawn.", count=_MAX_ROWS)])


def _build_interval_marks(
    intervals: Sequence[RiskInterval],
    estimates: Sequence[float],
    best_set: list[str] | None,
    other_values: Sequence[float],
) -> list[Mark]:
    """Draw a forest plot that highlights `best_set`. An infinite limit extends past every value, to an arrow."""
    limits = np.array([[interval.lower, interval.upper] for interval in intervals])
    finite_values = [value for value in (*limits.ravel(), *estimates, *other_values) if math.isfinite(value)] or [0.0]
    low, high = min(finite_values), max(finite_values)
    padding = (high - low if high > low else abs(low) or 1) / 5
    endpoints = np.clip(limits, low - padding, high + padding)
    in_best_set = np.array([best_set is None or interval.name in best_set for interval in intervals])
    styles: list[tuple[bool, ColorKey, str]] = [
        (True, 0, _("in the best set")),
        (False, "muted", _("outside the best set")),
    ]
    marks: list[Mark] = []
    for is_member, tone, label in styles:
        rows = np.flatnonzero(in_best_set == is_member)
        if len(rows):
            segments = np.column_stack([endpoints[rows], np.full(len(rows), np.nan)]).ravel()  # NaN breaks the line
            legend = label if len(intervals) > 1 and best_set is not None else None
            marks.append(LineMark(segments, np.repeat(rows, 3), tone))
            marks.append(PointMark(np.take(estimates, rows), rows, tone, legend, not is_member, large=True))
    for side, arrow in enumerate(("−∞ ←", "→ ∞")):
        rows = np.flatnonzero(np.isinf(limits[:, side]))
        if len(rows):
            marks.append(
                TextMark(endpoints[rows, side], rows, "ink", None, [arrow] * len(rows), "right" if side else "left")
            )
    return marks


def _plot_intervals(result: Risk) -> Figure:
    candidates = sorted(result.candidates, key=lambda candidate: convert_to_loss(result, candidate.estimate))[
        :_MAX_ROWS
    ]
    estimates = [candidate.estimate for candidate in candidates]
    training_losses = [math.nan if candidate.training is None else candidate.training for candidate in candidates]
    marks = _build_interval_marks(candidates, estimates, result.best_set, training_losses)
    if not np.isnan(training_losses).all():
        label = _("training loss") if reports_loss(result) else _("training")
        marks.append(
            PointMark(training_losses, range(len(candidates)), "highlight", label, large=True, symbol="training")
        )
    headings = [
        join_messages([candidate.name, format_number(candidate.estimate, 4), _format_interval(candidate)], " · ")
        for candidate in candidates
    ]
    caption = _(
        "Points are sample means. Lines are simultaneous {level} confidence intervals for the expected loss.",
        level=format_level(result.level),
    )
    chart = build_row_chart(Axis(append_unit(_describe_quantity(result), result.unit)), headings, marks)
    title = _("Confidence intervals for the expected loss")
    if not reports_loss(result):
        title = _("Confidence intervals")
        caption = _(
            "Points are estimates. Lines are simultaneous {level} confidence intervals.",
            level=format_level(result.level),
        )
    return Figure("risk", title, _append_truncation_note(caption, len(result.candidates)), chart)


def _plot_groups(result: Risk) -> list[Figure]:
    """Plot the overall leader's interval in each group."""
    entries = [
        (group.name, candidate)
        for group in result.groups or ()
        for candidate in group.candidates or ()
        if candidate.name == result.leader and math.isfinite(candidate.estimate)
    ]
    if not entries:
        return []
    worst_entries = sorted(entries, key=lambda entry: -convert_to_loss(result, entry[1].estimate))[:_MAX_ROWS]
    intervals = [candidate for _name, candidate in worst_entries]
    marks = _build_interval_marks(intervals, [interval.estimate for interval in intervals], None, [])
    headings = [
        join_messages([name, format_number(candidate.estimate, 4), _format_interval(candidate)], " · ")
        for name, candidate in worst_entries
    ]
    caption = _(
        "The {count} of {total} groups with the worst estimates, with simultaneous {level} confidence intervals.",
        count=len(worst_entries),
        total=len(result.groups or ()),
        level=format_level(result.level),
    )
    chart = build_row_chart(Axis(append_unit(_describe_quantity(result), result.unit)), headings, marks)
    title = _("The expected loss of {name} in each group", name=result.leader)
    if not reports_loss(result):
        title = _("The value of {name} in each group", name=result.leader)
    return [Figure("groups", title, caption, chart)]


def _plot_differences(result: Risk) -> list[Figure]:
    entries = [
        (difference.estimate, difference)
        for difference in result.differences
        if difference.estimate is not None and difference.against == result.leader
    ]
    if not entries or result.best_set_method != "paired_bonferroni":
        return []
    entries.sort(key=lambda entry: abs(entry[0]))
    estimates, differences = zip(*entries[:_MAX_ROWS], strict=True)
    tick_positions = np.add.outer(range(len(differences)), [-0.2, 0.2, np.nan]).ravel()
    zero_ticks = LineMark(np.zeros(len(tick_positions)), tick_positions, "ink", thin=True)
    marks = [zero_ticks, *_build_interval_marks(differences, estimates, result.best_set, [0.0])]
    axis_title = _("difference in expected loss from {name}", name=result.leader)
    if not reports_loss(result):
        axis_title = _("difference from {name}", name=result.leader)
    if get_aggregate(result.objective.aggregate).takes_root:
        axis = Axis(_("{what}, before the square root", what=axis_title))
    else:
        axis = Axis(append_unit(axis_title, result.unit))
    caption = _("A paired difference can be significant although the candidates' own intervals overlap.")
    headings = [join_messages([difference.name, _format_interval(difference)], " · ") for difference in differences]
    chart = build_row_chart(axis, headings, marks)
    title = _("Paired differences")
    return [Figure("differences", title, _append_truncation_note(caption, len(result.differences)), chart)]


def _plot_inference_steps(result: Risk) -> Figure:
    leader = get_leader(result)
    is_finite_sample = result.guarantee == "finite_sample"
    guarantee = _("This is a finite-sample guarantee.") if is_finite_sample else _("It is approximate.")
    sample = _("{name}, on {count} records", name=leader.name, count=f"{result.n_judged:,}")
    confidence = join_messages([_("With {level} confidence.", level=format_level(result.level)), guarantee])
    steps = [
        FlowStep(_("Measured: the mean loss"), format_quantity(leader.estimate, result.unit), sample),
        FlowStep(_("Assumed"), _("If all of these hold"), bullets=result.assumptions),
        FlowStep(_("Inferred: the expected loss"), append_unit(_format_interval(leader), result.unit), confidence),
    ]
    caption = _("The interval is valid only under these assumptions.")
    return Figure("reasoning", _("From this sample to future use"), caption, FlowDiagram(steps))


def build_records_needed_figures(result: RecordsNeeded) -> list[Figure]:
    sizes = sorted(result.methods, key=lambda size: size.n)
    headings = []
    for size in sizes:
        labels = [format_method(size.method), f"{size.n:,}"]
        if size.guarantee == "approximate":
            labels.append(_("approximate"))
        headings.append(join_messages(labels, " · "))
    tones: list[ColorKey] = [0 if size.method == result.method else "muted" for size in sizes]
    chart = build_bar_chart(_("records"), headings, [size.n for size in sizes], tones)
    caption = _("Each method asks for this many records to reach the same tolerance.")
    return [Figure("needed", _("Records needed, by method"), caption, chart)]


def build_simulation_figures(result: Simulation) -> list[Figure]:
    figures = [_plot_running_mean(result), _plot_sampling_distributions(result)]
    entries = [entry for entry in result.fitted or [] if entry.fits]
    if result.best_risk is not None and entries:
        figures.append(_plot_optimism(result, entries, result.best_risk))
    return figures


def _build_convergence_chart(
    result: Simulation, sizes: list[int], marks: list[Mark], reference: float, reference_label: str
) -> Chart:
    """Plot loss against sample size, with a horizontal line at `reference`."""
    size_axis = Axis(_("sample size"), "log", (min(sizes) / 1.2, max(sizes) * 1.2))
    reference_line = LineMark(size_axis.limits, [reference] * 2, "ink", reference_label, thin=True)
    return Chart(size_axis, Axis(append_unit(_("mean loss"), result.unit)), [*marks, reference_line])


def _build_chebyshev_band(result: Simulation, sizes: list[int], half_widths: list[float]) -> Mark:
    label = _("Chebyshev's {level} bound", level=format_level(result.level))
    return build_band(
        sizes, result.risk - np.array(half_widths), result.risk + np.array(half_widths), "muted", label, 0.25
    )


def _plot_running_mean(result: Simulation) -> Figure:
    sizes = [point.n for point in result.path]
    marks = [
        _build_chebyshev_band(result, sizes, [point.reach for point in result.path]),
        LineMark(sizes, [point.average for point in result.path], 0, _("one sample")),
    ]
    caption = _("The sample mean converges to the expected loss as the sample grows.")
    chart = _build_convergence_chart(result, sizes, marks, result.risk, _("the expected loss"))
    return Figure("path", _("Running mean of one sample"), caption, chart)


def _plot_sampling_distributions(result: Simulation) -> Figure:
    sizes = [distribution.n for distribution in result.sizes]
    segments = np.array([[distribution.lower, distribution.upper, np.nan] for distribution in result.sizes]).ravel()
    marks = [
        _build_chebyshev_band(result, sizes, [distribution.reach for distribution in result.sizes]),
        LineMark(np.repeat(sizes, 3), segments, 0, _("{level} of the samples", level=format_level(result.level))),
        PointMark(sizes, [distribution.mean for distribution in result.sizes], 0),
    ]
    caption = _("The mean losses of {count} samples of each size.", count=f"{result.repeats:,}")
    chart = _build_convergence_chart(result, sizes, marks, result.risk, _("the expected loss"))
    return Figure("samples", _("Sampling distribution of the mean loss"), caption, chart)


def _plot_optimism(result: Simulation, entries: list[TrainingOptimism], best_risk: float) -> Figure:
    sizes = [entry.n for entry in entries]
    series = {
        _("expected loss"): [entry.risk for entry in entries],
        _("training loss"): [entry.training for entry in entries],
    }
    marks: list[Mark] = []
    for tone, (label, values) in enumerate(series.items()):
        marks += [LineMark(sizes, values, tone, label), PointMark(sizes, values, tone)]
    caption = _("A model's training loss underestimates its expected loss on new records.")
    chart = _build_convergence_chart(result, sizes, marks, best_risk, _("minimum expected loss of the model"))
    return Figure("flattery", _("Optimism of the training loss"), caption, chart)
