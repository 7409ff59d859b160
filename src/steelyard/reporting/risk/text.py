"""Documents for the results of `risk`, `records_needed` and `simulate`."""

import math

from steelyard.formatting import format_exact_quantity, format_level, format_number, format_percent, format_quantity
from steelyard.i18n import _, format_list, join_messages
from steelyard.objective.aggregates import get_aggregate
from steelyard.objective.losses.registry import read_metric
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.reporting.document import (
    Cell,
    Document,
    DocumentPart,
    KeyValueTable,
    Note,
    Paragraph,
    ReportTable,
    RowState,
    format_interval,
)
from steelyard.reporting.risk.gate import build_gate_table, summarise_gate
from steelyard.results.risk import CandidateRisk, GroupRisk, MethodResult, RecordsNeeded, Risk, Simulation, TargetShare

MAX_TARGET_ROWS = 30


def format_method(method: str) -> str:
    names = {
        "bernstein": _("Bernstein"),
        "chebyshev": _("Chebyshev"),
        "clopper_pearson": _("Clopper–Pearson"),
        "cluster_jackknife": _("cluster jackknife (CR3)"),
        "corrected_t": _("cross-validation, corrected t"),
        "cosine": _("long-run variance from cosine projections"),
        "delong": _("DeLong, corrected for a rare class"),
        "delta_method": _("delta method, corrected for skewness"),
        "empirical_bernstein": _("empirical Bernstein"),
        "gaffke": _("Gaffke"),
        "hoeffding": _("Hoeffding"),
        "hull": _("Student's t, corrected for skewness"),
        "mcs": _("model confidence set, range statistic"),
        "mcs_max": _("model confidence set, max statistic"),
        "normal": _("normal approximation"),
        "paired_bonferroni": _("paired differences"),
        "two_way": _("two-way clustering"),
    }
    return names.get(method, method)


def get_leader(result: Risk) -> CandidateRisk:
    return next(candidate for candidate in result.candidates if candidate.name == result.leader)


def reports_loss(result: Risk) -> bool:
    """Return whether the values are mean losses, as opposed to scores or a sample metric."""
    is_metric = result.actual is not None and isinstance(read_metric(result.objective.loss), SampleMetric)
    return not (is_metric or result.greater_is_better)


def convert_to_loss(result: Risk, value: float) -> float:
    """Return a sort key that is smallest for the best value."""
    return value if reports_loss(result) else -value if result.greater_is_better else abs(value)


def _format_guarantee(guarantee: str) -> str:
    return _("finite-sample") if guarantee == "finite_sample" else _("approximate")


def _build_assumption_table(assumptions: list[str]) -> ReportTable:
    return ReportTable(None, [_("Assumptions")], [[assumption] for assumption in assumptions])


def describe_risk(result: Risk) -> Document:
    parts: list[DocumentPart] = [_build_candidate_table(result)]
    if result.gate is not None:
        parts.insert(0, build_gate_table(result, _("{level} interval", level=format_level(result.level))))
    for reason in dict.fromkeys(candidate.reason for candidate in result.candidates if candidate.reason):
        names = format_list(candidate.name for candidate in result.candidates if candidate.reason == reason)
        parts.append(Note(_("{names}: {reason}", names=names, reason=reason)))
    parts += map(Note, result.notes)
    if result.groups is not None:
        parts += _describe_groups(result, result.groups)
    details: list[DocumentPart] = [_build_design_facts(result)]
    if result.methods is not None:
        parts.append(_build_method_summary_table(result, result.methods))
        details.append(_build_method_interval_table(result.methods))
    if result.target is not None and len(result.target) <= MAX_TARGET_ROWS:
        details.append(build_target_table(result.target))
    details.append(_build_assumption_table(result.assumptions))
    answer = _summarise_risk(result) if result.gate is None else summarise_gate(result)
    return Document(_("Risk"), answer, parts, details=details)


def _has_difference_intervals(result: Risk) -> bool:
    return result.best_set_method == "paired_bonferroni"  # a model confidence set is decided by its p-values


def _rank_candidates(result: Risk) -> list[CandidateRisk]:
    leader = get_leader(result)
    others = [candidate for candidate in result.candidates if candidate is not leader]
    return [leader, *sorted(others, key=lambda candidate: convert_to_loss(result, candidate.estimate))]


def _summarise_risk(result: Risk) -> str:
    interval = _describe_leader_interval(result)
    if len(result.candidates) == 1:
        return interval
    best_set = result.best_set
    if len(best_set) == 1:
        selection = _("{name} is the best of these candidates.", name=best_set[0])
    else:
        selection = _(
            "Any of {count} candidates may be the best: {names}.", count=len(best_set), names=format_list(best_set)
        )
    runner_up = _rank_candidates(result)[1].name
    difference = next((entry for entry in result.differences if entry.name == runner_up), None)
    if difference is None or difference.estimate is None or not math.isfinite(difference.upper - difference.lower):
        return join_messages([selection, interval])
    is_bias = not (reports_loss(result) or result.greater_is_better)  # its differences are of magnitudes
    if is_bias or not _has_difference_intervals(result):
        return join_messages([selection, interval])
    takes_root = get_aggregate(result.objective.aggregate).takes_root
    estimate = f"{format_number(difference.estimate, 4)} {'' if takes_root else result.unit or ''}".rstrip()
    comparison = _(
        "The difference {name} − {leader} is {estimate}, with the {level} confidence interval {interval}.",
        name=runner_up,
        leader=difference.against,
        estimate=_("{what}, before the square root", what=estimate) if takes_root else estimate,
        level=format_level(result.level),
        interval=format_interval(difference.lower, difference.upper, 4),
    )
    return join_messages([selection, comparison])


def _describe_leader_interval(result: Risk) -> str:
    leader = get_leader(result)
    if not reports_loss(result):
        return _(
            "{name} scores {value}, with the {level} confidence interval {interval}.",
            name=leader.name,
            value=format_quantity(leader.estimate, result.unit, 4),
            level=format_level(result.level),
            interval=format_interval(leader.lower, leader.upper, 4),
        )
    if math.isinf(leader.estimate):
        return _("The expected loss is infinite.")
    if leader.reason is not None:
        return _(
            "{name} has a mean loss of {value}, but these records give no upper confidence limit.",
            name=leader.name,
            value=format_quantity(leader.estimate, result.unit),
        )
    return _(
        "At {level} confidence, the expected loss of {name} is between {lower} and {upper}.",
        level=format_level(result.level),
        name=leader.name,
        lower=format_number(leader.lower, 4),
        upper=format_quantity(leader.upper, result.unit, 4),
    )


def _build_candidate_table(result: Risk) -> ReportTable:
    """One row for each candidate in rank order, with its difference from the leader before its own estimate."""
    has_models = any(candidate.judged != "fixed" for candidate in result.candidates)
    interval_heading = _("{level} interval", level=format_level(result.level))
    columns = [_("candidate"), _("difference"), interval_heading, _("against instead")]
    columns += [
        _("held out") if has_models else _("estimate"),
        interval_heading,
        _("training"),
        _("coverage"),
        _("width"),
        _("p-value"),
        _("may be best"),
    ]
    differences = {difference.name: difference for difference in result.differences}
    has_intervals = _has_difference_intervals(result)
    rows: list[list[Cell]] = []
    states: list[RowState | None] = []
    for candidate in _rank_candidates(result):
        difference = differences.get(candidate.name)
        may_be_best = candidate.name in result.best_set if differences else None
        states.append("best" if may_be_best else None)
        rows.append(
            [
                candidate.name,
                difference and difference.estimate,
                format_interval(difference.lower, difference.upper, 4) if difference and has_intervals else None,
                difference.against if difference and difference.against != result.leader else None,
                candidate.estimate,
                format_interval(candidate.lower, candidate.upper, 4),
                candidate.training,
                candidate.coverage,
                candidate.width,
                candidate.p_value,
                may_be_best,
            ]
        )
    title = None
    if differences and get_aggregate(result.objective.aggregate).takes_root:
        title = _("Paired differences from {name}, in mean loss before the square root", name=result.leader)
    elif differences and not (reports_loss(result) or result.greater_is_better):
        title = _("Paired differences in magnitude from {name}, and each candidate's own value", name=result.leader)
    elif differences:
        title = _("Paired differences from {name}, and each candidate's own value", name=result.leader)
    return ReportTable(title, columns, rows, states).drop_empty_columns()


def _describe_groups(result: Risk, groups: list[GroupRisk]) -> list[DocumentPart]:
    columns = [str(result.by), _("records"), _("candidate"), _("estimate"), _("lower"), _("upper"), _("may be best")]
    rows = []
    names_by_note: dict[str, list[str]] = {}
    for group in groups:
        candidates = group.candidates or []
        for candidate in candidates:
            may_be_best = candidate.name in (group.best_set or ()) if result.differences else None
            interval = [candidate.estimate, candidate.lower, candidate.upper]
            rows.append([group.name, group.n, candidate.name, *interval, may_be_best])
        notes = [group.problem, *(candidate.reason for candidate in candidates), *(group.notes or ())]
        if group.guarantee not in (None, result.guarantee):
            notes.append(_("The guarantee is {guarantee}.", guarantee=_format_guarantee(str(group.guarantee))))
        for note in dict.fromkeys(filter(None, notes)):
            names_by_note.setdefault(note, []).append(group.name)
    title = _("By group, with simultaneous {level} confidence intervals", level=format_level(result.level))
    return [
        ReportTable(title, columns, rows).drop_empty_columns(),
        *(
            Note(_("In {name}: {problem}", name=format_list(names), problem=note))
            for note, names in names_by_note.items()
        ),
    ]


def _build_method_interval_table(entries: list[MethodResult]) -> ReportTable:
    rows = [
        [format_method(entry.method), _format_guarantee(entry.guarantee), interval.name, interval.lower, interval.upper]
        for entry in entries
        for interval in entry.intervals
    ]
    columns = [_("method"), _("guarantee"), _("candidate"), _("lower"), _("upper")]
    return ReportTable(_("The intervals of each method"), columns, rows)


def _build_method_summary_table(result: Risk, entries: list[MethodResult]) -> ReportTable:
    """One row for each method, with the leader's interval and the best set."""
    rows = []
    for entry in entries:
        interval = next((interval for interval in entry.intervals if interval.name == result.leader), None)
        row: list[Cell] = [format_method(entry.method), None, None, None, None]
        if interval is not None:
            row[1:3] = format_interval(interval.lower, interval.upper, 4), _format_guarantee(entry.guarantee)
        if result.differences:
            row[3:] = format_list(entry.best_set), _format_guarantee(entry.best_set_guarantee)
        rows.append(row)
    columns = [
        _("method"),
        _("interval of {name}", name=result.leader),
        _("guarantee"),
        _("may be best"),
        _("guarantee"),
    ]
    return ReportTable(_("Every method that applies"), columns, rows).drop_empty_columns()


def build_target_table(shares: list[TargetShare]) -> ReportTable:
    rows = [
        [share.column, share.category, share.n, format_percent(share.sample), format_percent(share.target)]
        for share in shares
    ]
    return ReportTable(
        _("Composition of the sample and the target"),
        [_("column"), _("category"), _("records"), _("sample"), _("target")],
        rows,
    )


def _build_design_facts(result: Risk) -> KeyValueTable:
    def format_procedure(method: str, guarantee: str) -> str:
        return join_messages([format_method(method), _format_guarantee(guarantee)], "; ")

    best_set_procedure = format_procedure(result.best_set_method, result.best_set_guarantee)
    has_unequal_weights = not math.isclose(result.effective_n, result.n_judged)
    facts = [
        (_("Intervals"), format_procedure(result.method, result.guarantee)),
        (_("Variance"), result.variance_method and format_method(result.variance_method)),
        (_("Best set"), best_set_procedure if len(result.candidates) > 1 else None),
        (_("Effective sample size"), round(result.effective_n, 1) if has_unequal_weights else None),
        (_("Clusters"), result.clusters),
        (_("Points in time"), result.periods),
        (_("Folds"), result.folds),
    ]
    return KeyValueTable([(label, value) for label, value in facts if value is not None])


def describe_records_needed(result: RecordsNeeded) -> Document:
    answer = _(
        "With {n} records, the mean loss is within {tolerance} of the expected loss with probability at least {level}.",
        n=f"{result.n:,}",
        tolerance=format_number(result.tolerance),
        level=format_level(result.level),
    )
    rows = [
        [format_method(size.method), size.n, _format_guarantee(size.guarantee), size.formula] for size in result.methods
    ]
    symbols = {"ε": result.tolerance, "α": (1 - result.level) / result.candidates, "σ²": result.variance}
    if result.loss_range is not None:
        symbols["b"] = result.loss_range[1] - result.loss_range[0]
    parts: list[DocumentPart] = [
        ReportTable(None, [_("method"), _("records"), _("guarantee"), _("formula")], rows),
        Paragraph(", ".join(f"{symbol} = {format_number(value)}" for symbol, value in symbols.items())),
    ]
    details = [_build_assumption_table(result.assumptions)]
    return Document(_("Records needed"), answer, parts, None, result.scope, details)


def describe_simulation(result: Simulation) -> Document:
    risk = format_exact_quantity(result.exact, result.risk, result.unit)
    answer = _(
        "The expected loss R is {risk}, and the variance σ² of one record's loss is {variance}.",
        risk=risk,
        variance=format_number(result.variance),
    )
    rows = [
        [
            size.n,
            size.mean,
            result.risk,
            size.variance,
            size.expected_variance,
            format_percent(size.missed),
            format_percent(size.bound),
        ]
        for size in result.sizes
    ]
    parts: list[DocumentPart] = [
        ReportTable(
            _("The mean loss in {repeats} samples of each size", repeats=result.repeats),
            ["n", _("mean"), "R", _("variance"), "σ²/n", _("error ≥ ε"), _("Chebyshev")],
            rows,
        ),
        Paragraph(
            _(
                "The mean loss is unbiased, with variance σ²/n. Chebyshev's σ²/(nε²) bounds the probability of an "
                "error of ε = {tolerance} or more.",
                tolerance=format_number(result.tolerance),
            )
        ),
    ]
    if result.fitted is not None and result.best_risk is not None:
        fit_rows = [[entry.n, entry.training, result.best_risk, entry.risk, entry.fits] for entry in result.fitted]
        columns = ["n", _("training loss"), _("best possible"), _("expected loss"), _("fits")]
        parts += [
            ReportTable(_("The mean loss of {model}, fitted to each sample", model=result.model), columns, fit_rows),
            Paragraph(
                _(
                    "A fit overfits its sample: its training loss tends to be below the best possible, and its "
                    "expected loss above. Samples that do not identify the model are not counted."
                )
            ),
        ]
    return Document(_("Simulation"), answer, parts)
