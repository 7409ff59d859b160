"""The text and the page of an assay."""

from dataclasses import replace

from steelyard.data.threads import run_in_background
from steelyard.formatting import format_number, format_quantity
from steelyard.i18n import _, join_messages
from steelyard.reporting.assay import tables
from steelyard.reporting.calibration.text import round_percent
from steelyard.reporting.document import (
    Cell,
    Document,
    DocumentPart,
    KeyValueTable,
    Note,
    Paragraph,
    ReportTable,
    join_first,
)
from steelyard.reporting.output import build_footer
from steelyard.reporting.terminal import render_text
from steelyard.results.assay import Assay, AssayRun
lazy from steelyard.reporting.page import render_charts, render_page

_MAX_LISTED_WELLS = 8


def describe_assay(result: Assay, with_weightings: bool = True) -> Document:
    has_one_run = len(result.runs) == 1
    checks = tables.build_checks_table(result)
    parts: list[DocumentPart] = [tables.build_runs_table(result), _summarise_exclusions(result)]
    if has_one_run:
        parts = [checks, KeyValueTable(_list_run_facts(result, result.runs[0]))]
    parts.append(tables.build_samples_table(result, round_percent, is_complete=False))
    details: list[DocumentPart] = [
        tables.build_reference_table(_("Standards"), result.standards, round_percent),
        tables.build_reference_table(_("Controls"), result.controls, round_percent),
        tables.build_samples_table(result, round_percent, is_complete=True),
        tables.build_excluded_table(result),
        tables.build_curves_table(result),
        *([] if has_one_run else [checks]),
    ]
    if with_weightings:
        caveat = _(
            "The errors under each weighting are those of the same standards, without any that all three reject. "
            "The weights are to be fixed when the method is validated, and not chosen for each run."
        )
        details += [*tables.build_weighting_tables(result, round_percent), Paragraph(caveat)]
    parts += map(Note, [*result.notes, *result.reading])
    facts = KeyValueTable(tables.list_method_facts(result))
    return Document(_("Assay"), _describe_verdict(result), parts, facts, tables.SCOPE, details, result.checks_passed)


def render_assay_text(result: Assay, lang: str, width: int | None, verbose: bool) -> str:
    """The comparison of weightings analyses each run again, so it is computed only if it is printed."""
    document = describe_assay(result, with_weightings=verbose)
    if not verbose:  # one screen holds the failed checks, the curve and the samples
        document = replace(document, parts=list(map(_shorten_part, document.parts)), objective=None)
    return render_text(document, lang, width, verbose)


def _shorten_part(part: DocumentPart) -> DocumentPart:
    match part:
        case ReportTable(title) if title == _("Checks"):
            rows = [part.rows[index] for index, state in enumerate(part.row_states) if state == "fail"]
            return replace(part, rows=rows, row_states=["fail"] * len(rows))
        case ReportTable(title) if title == _("Samples"):
            return replace(part, title=None)
    return part


def render_assay_page(result: Assay, lang: str) -> str:
    """A page has the samples only after the figures, with all their columns."""
    figures = result._build_figures()
    charts = run_in_background(lambda: render_charts(figures, lang))  # in a subprocess, while the weightings are fitted
    document = describe_assay(result)
    parts = [part for part in document.parts if getattr(part, "title", None) != _("Samples")]
    return render_page(replace(document, parts=parts), figures, lang, build_footer(result), charts.result())


def _describe_verdict(result: Assay) -> str:
    criteria, run_count = tables.describe_criteria(result), len(result.runs)
    if result.criteria is None:
        verdict = _("No acceptance criteria were given, so nothing is accepted or rejected.")
        if not result.answered:
            verdict = _("{count} run(s) have no valid curve.", count=sum(run.fit is None for run in result.runs))
    elif run_count > 1:
        accepted_count = sum(run.verdict == "accepted" for run in result.runs)
        verdict = _(
            "{accepted} of {count} runs are accepted under {criteria}.",
            accepted=accepted_count,
            count=run_count,
            criteria=criteria,
        )
    elif result.verdict == "rejected":
        return _("The run is rejected under {criteria}, so its samples have no reportable result.", criteria=criteria)
    else:
        verdict = _("The run is accepted under {criteria}.", criteria=criteria)
    if not result.samples:
        return verdict
    rejected_names = {run.name for run in result.runs if run.verdict == "rejected"}
    good_count = sum(sample.flag == "ok" and sample.group not in rejected_names for sample in result.samples)
    return join_messages(
        [verdict, _("{good} of {count} samples are quantified.", good=good_count, count=len(result.samples))]
    )


def _list_run_facts(result: Assay, run: AssayRun) -> list[tuple[str, Cell]]:
    facts: list[tuple[str, Cell]] = [
        (_("Curve"), run.fit and tables.format_equation(run.fit)),
        (_("Range"), tables.format_range(run.range, result.unit)),
        ("R²", run.r_squared),
    ]
    if run.limits is not None:
        limits = (
            (_("Detection limit"), run.limits.detection_limit),
            (_("Quantification limit"), run.limits.quantification_limit),
        )
        facts += [
            (name, format_quantity(float(f"{value:.3g}"), result.unit)) for name, value in limits if value is not None
        ]
    facts.append((_("Blank subtracted"), run.blank_mean))
    for (_group, _role, reason), wells in _group_exclusions(result).items():
        facts.append((_("Excluded"), _("{names}: {reason}", names=wells, reason=reason)))
    if run.initial_fit is not None and run.initial_fit.calibration is not None:
        text = _(
            "{verdict}, with R² = {r_squared}",
            verdict=tables.VERDICT_LABELS[run.initial_verdict],
            r_squared=format_number(run.initial_fit.calibration.r_squared or 0),
        )
        facts.append((_("Before exclusion"), text))
    return [(name, value) for name, value in facts if value is not None]


def _group_exclusions(result: Assay) -> dict[tuple[str | None, str | None, str], str]:
    """List the wells of each (run, role, reason), since half a plate may share one."""
    wells_by_reason: dict[tuple[str | None, str | None, str], list[str]] = {}
    for well in result.excluded:
        key = well.group, tables.ROLE_LABELS[well.role], well.reason
        wells_by_reason.setdefault(key, []).append(tables.format_location(well))
    return {key: join_first(locations, _MAX_LISTED_WELLS) for key, locations in wells_by_reason.items()}


def _summarise_exclusions(result: Assay) -> ReportTable:
    rows = [[group, wells, role, reason] for (group, role, reason), wells in _group_exclusions(result).items()]
    return ReportTable(_("Exclusions"), [_("run"), _("well"), _("role"), _("reason")], rows).drop_empty_columns()
