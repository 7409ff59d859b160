"""The tables of an assay, which its text, its report and its workbook share."""

import os
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

from steelyard import __version__
from steelyard.assay.criteria import CHROMATOGRAPHY, LIGAND_BINDING
from steelyard.data.writing import write_table, write_workbook
from steelyard.formatting import format_level, format_number, format_quantity
from steelyard.i18n import _, join_messages, translate
from steelyard.reporting.document import OUTCOME_LABELS, Cell, ReportTable, RowState
from steelyard.reporting.fit import equation
from steelyard.reporting.score.breakdown import append_unit
from steelyard.results.assay import Assay, QuantificationRange, ReferenceWell, Well
from steelyard.results.fit import Fit
from steelyard.results.frames import build_frame

type PercentFormat = Callable[[float | None], float | None]

VERDICT_LABELS = {"accepted": _("accepted"), "rejected": _("rejected"), "not_evaluated": _("not evaluated")}
ROLE_LABELS = {
    "standard": _("standard"),
    "anchor": _("anchor"),
    "blank": _("blank"),
    "qc": _("QC"),
    "sample": _("sample"),
    None: None,
}
SCOPE = _(
    "This applies the stated criteria to these readings. It is not validated software, and it does not check blanks, "
    "carry-over or the order of the run."
)
_FLAG_LABELS = {
    "ok": _("ok"),
    "below_range": _("below range"),
    "below_quantification": _("below quantification"),
    "above_range": _("above range"),
    "unreachable": _("off the curve"),
    "ambiguous": _("ambiguous"),
    "unbounded": _("no finite interval"),
    "discordant": _("discordant"),
    "no_fit": _("no curve"),
    "no_reading": _("no reading"),
    "dilution_failed": _("dilution failed"),
}
_PRESET_LABELS = {CHROMATOGRAPHY: _("ICH M10 for chromatography"), LIGAND_BINDING: _("ICH M10 for ligand binding")}


def describe_criteria(result: Assay) -> str:
    criteria = result.criteria
    if criteria is None or criteria.preset not in _PRESET_LABELS:
        return _("the stated limits")
    label = _PRESET_LABELS[criteria.preset]
    return _("{preset}, with the stated changes", preset=label) if criteria.modified else label


def format_equation(fit: Fit) -> str:
    return equation.format_equation(fit) or fit.model.text


def format_range(accepted: QuantificationRange | None, unit: str | None = None) -> str | None:
    if accepted is None:
        return None
    return _("{low} to {high}", low=format_number(accepted.low), high=format_quantity(accepted.high, unit))


def format_location(well: Well) -> str:
    row = _("row {row}", row=well.row) if well.row else None
    return well.well or row or ""


def list_method_facts(result: Assay) -> list[tuple[str, Cell]]:
    """Return what was done to which data: the model, the objective, the tolerances and the digests."""
    facts: list[tuple[str, Cell]] = [(_("Model"), result.model)]
    if fit := next((run.fit for run in result.runs if run.fit), None):
        facts.append((_("Weights"), fit.objective.weights or "1"))
        if fit.objective.loss != "squared":
            facts.append((_("Loss"), fit.objective.loss))
        if fit.objective.reason:
            facts.append((_("Reason"), fit.objective.reason))
    if criteria := result.criteria:
        text = _(
            "standards ±{standard}%, the lowest ±{lowest}% and the highest ±{highest}%; controls ±{control}%",
            standard=format_number(criteria.tolerance),
            lowest=format_number(criteria.lloq_tolerance),
            highest=format_number(criteria.uloq_tolerance),
            control=format_number(criteria.qc_tolerance),
        )
        if criteria.replicates == "mean":
            text = _("{tolerances}; on the mean of replicate wells", tolerances=text)
        facts.append((_("Tolerances"), text))
    facts += [("SHA-256", f"{digest}  {name}") for name, digest in result.file_digests.items()]
    return [*facts, (_("Digest"), result.digest)]


def _build_table(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], states: Sequence[RowState | None] = ()
) -> ReportTable:
    return ReportTable(title, columns, rows, states if any(states) else ()).drop_empty_columns()


def build_runs_table(result: Assay) -> ReportTable:
    rows = [
        [
            run.name,
            VERDICT_LABELS[run.verdict],
            format_range(run.range, result.unit),
            run.r_squared,
            run.limits and run.limits.detection_limit,
            run.limits and run.limits.quantification_limit,
            join_messages(run.reasons) if run.reasons else None,
        ]
        for run in result.runs
    ]
    columns = [_("run"), _("verdict"), _("range"), "R²", _("LOD"), _("LOQ"), _("reasons")]
    return _build_table(_("Runs"), columns, rows, ["fail" if run.reasons else None for run in result.runs])


def build_checks_table(result: Assay) -> ReportTable:
    checks = [(run.name, check) for run in result.runs for check in run.checks]
    rows = [[name, check.text, OUTCOME_LABELS[check.passed], check.source] for name, check in checks]
    states: list[RowState | None] = [None if check.passed else "fail" for _name, check in checks]
    return _build_table(_("Checks"), [_("run"), _("rule"), _("result"), _("source")], rows, states)


def build_curves_table(result: Assay) -> ReportTable:
    """Return each run's curve, after the one before exclusion if that differs."""
    rows: list[list[Cell]] = []
    for run in result.runs:
        stages = [(_("before exclusion"), run.initial_fit, run.initial_verdict), (_("final"), run.fit, run.verdict)]
        for stage, fit, verdict in stages:
            if fit is not None and fit.calibration is not None:
                test, blank_mean = fit.calibration.lack_of_fit, run.blank_mean if fit is run.fit else None
                numbers = [fit.n, fit.calibration.r_squared, test and test.p_value, blank_mean]
                rows.append([run.name, stage, VERDICT_LABELS[verdict], *numbers, format_equation(fit)])
    columns = [_("run"), _("curve"), _("verdict"), "n", "R²", _("lack of fit p"), _("blank"), _("equation")]
    return _build_table(_("Curves"), columns, rows)


def build_reference_table(title: str, wells: Sequence[ReferenceWell], format_percentage: PercentFormat) -> ReportTable:
    has_dilution = any(well.dilution != 1 for well in wells)
    has_exclusion = any(well.initial_recovery != well.recovery for well in wells)
    rows = [
        [
            well.group,
            format_location(well),
            well.nominal,
            well.found,
            format_percentage(well.recovery),
            well.tolerance,
            OUTCOME_LABELS[well.passed],
            format_percentage(well.initial_recovery) if has_exclusion else None,
            format_percentage(well.cv),
            well.reading,
            well.dilution if has_dilution else None,
            well.sample,
            well.note,
        ]
        for well in wells
    ]
    columns = [_("run"), _("well"), _("nominal"), _("found"), _("recovery %"), "± %", _("result")]
    columns += [_("before exclusion %"), _("CV %"), _("reading"), _("dilution"), _("name"), _("note")]
    return _build_table(title, columns, rows, ["fail" if well.passed is False else None for well in wells])


def build_samples_table(result: Assay, format_percentage: PercentFormat, *, is_complete: bool) -> ReportTable:
    """Without `is_complete`, only the columns that an analyst reads first."""
    samples, verdicts = result.samples, {run.name: run.verdict for run in result.runs}
    has_dilution = any(sample.dilution != 1 for sample in samples)
    has_exclusion = any(sample.initial_estimate != sample.estimate for sample in samples)
    rows, states = [], list[RowState | None]()
    for sample in samples:
        is_rejected = verdicts[sample.group] == "rejected"
        row = [sample.group, sample.sample, sample.estimate, sample.lower, sample.upper, format_percentage(sample.cv)]
        row += [sample.dilution if has_dilution else None, _FLAG_LABELS[sample.flag]]
        row += [VERDICT_LABELS[verdicts[sample.group]] if is_complete or sample.group else None]
        if is_complete:
            row += [sample.initial_estimate if has_exclusion else None, sample.stderr]
            row += [sample.replicates, sample.reading, sample.note]
        rows.append(row)
        states.append("fail" if is_rejected else None if sample.flag == "ok" else "warning")
    level = format_level(result.level)
    columns = [_("run"), _("sample"), append_unit(result.column, result.unit)]
    columns += [_("{level} lower", level=level), _("upper"), _("CV %"), _("dilution"), _("flag"), _("run verdict")]
    if is_complete:
        columns += [_("before exclusion"), _("std. error"), _("replicates"), _("reading"), _("note")]
    return _build_table(_("Samples"), columns, rows, states)


def _get_well_cells(well: Well) -> list[Cell]:
    return [well.group, well.well, well.row, ROLE_LABELS[well.role], well.sample, well.reading]


_WELL_COLUMNS = (_("run"), _("well"), _("row"), _("role"), _("name"), _("reading"))


def build_excluded_table(result: Assay) -> ReportTable:
    rows = [[*_get_well_cells(well), well.reason] for well in result.excluded]
    return _build_table(_("Exclusions"), [*_WELL_COLUMNS, _("reason")], rows)


def build_weighting_tables(result: Assay, format_percentage: PercentFormat) -> list[ReportTable]:
    """Return the summary of each weighting, each standard's error under each, and the flags that would change."""
    summary_rows, error_rows, change_rows = [], [], []
    for item in result.weightings:
        largest = max((abs(error) for error in item.errors if error is not None), default=None)
        errors = map(format_percentage, (item.total_error, largest))
        verdict = VERDICT_LABELS[item.verdict] if result.criteria else None
        summary_rows.append([item.group, item.weights, *errors, verdict, format_range(item.range), len(item.changes)])
        change_rows += [
            [
                item.group,
                item.weights,
                change.sample,
                change.dilution,
                *map(_FLAG_LABELS.get, (change.flag, change.new_flag)),
            ]
            for change in item.changes
        ]
    for items in batched(result.weightings, 3, strict=True):
        columns = zip(items[0].nominals, *(map(format_percentage, item.errors) for item in items), strict=True)
        error_rows += [[items[0].group, *cells] for cells in columns]
    summary_columns = [
        _("run"),
        _("weights"),
        _("Σ|error| %"),
        _("largest %"),
        _("verdict"),
        _("range"),
        _("flags changed"),
    ]
    error_columns = [
        _("run"),
        _("nominal"),
        *(_("error %, weights {weights}", weights=item.weights) for item in result.weightings[:3]),
    ]
    change_columns = [_("run"), _("weights"), _("sample"), _("dilution"), _("flag"), _("would be")]
    return [
        _build_table(_("Weightings"), summary_columns, summary_rows),
        _build_table(_("Errors by weighting"), error_columns, error_rows),
        _build_table(_("Flags by weighting"), change_columns, change_rows),
    ]


def write_assay_tables(result: Assay, path: str | os.PathLike[str], lang: str) -> None:
    if Path(path).suffix.lower() != ".xlsx":
        write_table([result.table], path, inputs=result._input_paths)
        return

    def keep_digits(value: float | None) -> float | None:
        return value

    facts: list[tuple[str, Cell]] = [(_("Verdict"), VERDICT_LABELS[result.verdict])]
    facts += [(_("Reasons"), reason) for reason in result.reasons]
    if result.criteria:
        facts.append((_("Criteria"), describe_criteria(result)))
    facts += [*list_method_facts(result), *((_("Note"), note) for note in (*result.notes, *result.reading))]
    facts += [(_("Scope"), SCOPE), ("steelyard", __version__)]
    tables = [
        ReportTable(_("Summary"), [_("item"), _("content")], facts),
        build_runs_table(result),
        build_checks_table(result),
        build_curves_table(result),
        build_reference_table(_("Standards"), result.standards, keep_digits),
        build_reference_table(_("Controls"), result.controls, keep_digits),
        build_samples_table(result, keep_digits, is_complete=True),
        build_excluded_table(result),
        *build_weighting_tables(result, keep_digits),
        _build_table(_("Wells"), _WELL_COLUMNS, list(map(_get_well_cells, result.wells))),
    ]
    frames = {}
    for table in tables:
        # Polars needs distinct names, and the nominal column may be called anything.
        names = [translate(name, lang) for name in table.columns]
        names = [name + " " * names[:index].count(name) for index, name in enumerate(names)]
        columns = dict(zip(names, zip(*table.rows, strict=True), strict=True))
        frames[translate(table.title or "", lang)] = build_frame(columns, lang)
    write_workbook(frames, path, inputs=result._input_paths)
