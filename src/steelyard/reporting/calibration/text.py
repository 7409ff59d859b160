"""The text of detection limits, back-calculated standards and inverse predictions."""

from collections.abc import Sequence

from steelyard.formatting import format_level, format_number, format_percent, format_quantity
from steelyard.i18n import _, join_messages
from steelyard.reporting.document import (
    OUTCOME_LABELS,
    Cell,
    Document,
    DocumentPart,
    KeyValueTable,
    Note,
    ReportTable,
    RowState,
    join_first,
)
from steelyard.results.calibration import (
    DetectionLimits,
    Inversion,
    LackOfFit,
    SampleEstimate,
    Samples,
    Standards,
    format_input_value,
    summarise_standards,
)
lazy from steelyard.results.fit import Fit

_LACK_OF_FIT_LEVEL = 0.05
_MAX_NAMED_FAILURES = 3


def describe_lack_of_fit(test: LackOfFit) -> tuple[str, Cell]:
    """Return the test as a row of a key-value table."""
    return _("Lack of fit"), _(
        "p = {p} (F = {f} on {dof} and {other} degrees of freedom)",
        p=format_number(test.p_value, 2),
        f=format_number(test.statistic, 3),
        dof=format_number(test.dof),
        other=format_number(test.replicate_dof),
    )


def describe_detection_limits(limits: DetectionLimits) -> Document:
    answer = _(
        "The detection limit is {limit} for the mean of {count} reading(s), by DIN 32645.",
        limit=format_quantity(limits.detection_limit, limits.unit),
        count=limits.replicates,
    )
    return Document(_("Limits"), answer, [_build_limits_table(limits)])


def _build_limits_table(limits: DetectionLimits) -> KeyValueTable:
    decision = _(
        "{value}, with a false positive rate of {chance}",
        value=format_quantity(limits.decision_limit, limits.unit),
        chance=format_percent(limits.alpha),
    )
    detection = _(
        "{value}, with a false negative rate of {chance}",
        value=format_quantity(limits.detection_limit, limits.unit),
        chance=format_percent(limits.beta),
    )
    rows = [(_("Decision limit"), decision), (_("Detection limit"), detection)]
    if limits.quantification_limit is not None:
        quantification = format_quantity(limits.quantification_limit, limits.unit)
        rows.append((_("Quantification limit"), _("{value}, with a relative uncertainty of 1/3", value=quantification)))
    return KeyValueTable(rows)


def describe_standards(result: Standards) -> Document:
    answer = summarise_standards(result)
    if failures := name_failed_standards(result, None):
        answer = join_messages([answer, _("Failed: {names}.", names=failures)])
    return Document(_("Standards"), answer, build_standards_tables(result, None))


def has_lack_of_fit(fit: Fit) -> bool:
    test = fit.calibration.lack_of_fit if fit.calibration else None
    return test is not None and test.p_value < _LACK_OF_FIT_LEVEL


def name_failed_standards(result: Standards, column: str | None) -> str | None:
    """Name the first few by ID or else by nominal value, and by row, as in `conc = 3 (row 4)`."""
    names: list[str] = [
        _(
            "{standard} (row {row})",
            standard=standard.name
            or join_messages([column or _("nominal"), format_input_value(standard.nominal, None)], " = "),
            row=standard.row,
        )
        for standard in result.standards
        if standard.passed is False
    ]
    return join_first(names, _MAX_NAMED_FAILURES) if names else None


def build_failure_table(groups: Sequence[tuple[str | None, Standards]], by: str | None) -> ReportTable:
    """Tabulate the failed standards of each (group name, standards)."""
    rows = [
        [name, *row]
        for name, result in groups
        for standard, row in zip(result.standards, _build_standard_rows(result), strict=True)
        if standard.passed is False
    ]
    table = ReportTable(None, [by or "", *_list_standard_columns()], rows, ["fail"] * len(rows))
    return table.drop_empty_columns()


def build_standards_tables(result: Standards, title: str | None) -> list[DocumentPart]:
    """Return the table of recoveries, followed by the detection limits if there are any."""
    states: list[RowState | None] = ["fail" if standard.passed is False else None for standard in result.standards]
    table = ReportTable(title, _list_standard_columns(), _build_standard_rows(result), states).drop_empty_columns()
    return [table] if result.limits is None else [table, _build_limits_table(result.limits)]


def _list_standard_columns() -> list[str]:
    return [_("standard"), _("row"), _("nominal"), _("recovery %"), _("result"), _("reading"), _("found"), _("note")]


def _build_standard_rows(result: Standards) -> list[list[Cell]]:
    nominals = [standard.nominal for standard in result.standards]
    spread = (max(nominals, default=0) - min(nominals, default=0)) / 1000
    rows = []
    for standard in result.standards:
        recovery = round_percent(standard.recovery)
        outcome = OUTCOME_LABELS[standard.passed]
        nominal, estimate = (_build_input_cell(value, spread) for value in (standard.nominal, standard.found))
        rows.append(
            [standard.name, standard.row, nominal, recovery, outcome, standard.reading, estimate, standard.note]
        )
    return rows


def describe_inversion(result: Inversion) -> Document:
    return _describe_estimates(result, [result], _format_sample_headline(result, result))


def describe_samples(result: Samples) -> Document:
    if len(result.samples) == 1:
        return _describe_estimates(result, result.samples, _format_sample_headline(result, result.samples[0]))
    answer = _(
        "{good} of {count} samples lie within the calibrated range.",
        good=sum(sample.in_range for sample in result.samples),
        count=len(result.samples),
    )
    return _describe_estimates(result, result.samples, answer)


def _format_sample_headline(result: Inversion | Samples, sample: SampleEstimate) -> str:
    if sample.estimate is None:
        answer = _("This reading gives no single value of {name}.", name=result.column)
    else:
        value = f"{format_input_value(sample.estimate, sample.stderr)} {result.unit or ''}".rstrip()
        answer = _("The sample has {name} = {value}.", name=result.column, value=value)
    return join_messages([answer, sample.note]) if sample.note else answer


def round_percent(value: float | None) -> float | None:
    return None if value is None else round(value, 1) + 0.0


def _build_input_cell(value: float | None, spread: float | None) -> Cell:
    """Return the number itself, which is right-aligned, unless it needs more digits than a table prints."""
    if value is None:
        return None
    text = format_input_value(value, spread)
    return value if text == format_number(value) else text


def _describe_estimates(result: Inversion | Samples, samples: Sequence[SampleEstimate], answer: str) -> Document:
    has_dilution = any(sample.dilution != 1 for sample in samples)
    has_names = any(sample.group or sample.sample not in (None, "1") for sample in samples)
    rows = []
    for sample in samples:
        name = " · ".join(filter(None, [sample.group, sample.sample])) if has_names else None
        interval = None
        if sample.lower is not None and sample.upper is not None:
            lower, upper = (format_input_value(value, sample.stderr, 4) for value in (sample.lower, sample.upper))
            interval = f"[{lower}, {upper}]"
        inputs = [sample.reading, sample.replicates, sample.dilution if has_dilution else None]
        estimate = _build_input_cell(sample.estimate, sample.stderr)
        rows.append([name, estimate, interval, sample.stderr, round_percent(sample.cv), *inputs, sample.note])
    estimate_title = f"{result.column} ({result.unit})" if result.unit else result.column
    interval_title = _("{level} interval", level=format_level(result.level))
    input_titles = [_("reading"), _("replicates"), _("dilution")]
    columns = [_("sample"), estimate_title, interval_title, _("std. error"), _("CV %"), *input_titles, _("note")]
    states: list[RowState | None] = [None if sample.flag == "ok" else "warning" for sample in samples]
    table = ReportTable(None, columns, rows, states).drop_empty_columns()
    parts: list[DocumentPart] = [table, *map(Note, result.notes)]
    scope = None
    if any(sample.stderr is not None for sample in samples):
        scope = _(
            "Each {level} confidence interval includes the measurement error and the uncertainty of the curve, "
            "but not errors in the nominal values or the dilutions.",
            level=format_level(result.level),
        )
    return Document(_("Samples"), answer, parts, scope=scope)
