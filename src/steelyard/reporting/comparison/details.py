"""The details of a comparison's report: optima, gaps, margins, asymmetric losses and dominance."""

from collections.abc import Iterator, Sequence

from steelyard.formatting import format_number
from steelyard.i18n import _, format_list
from steelyard.objective.aggregates import get_aggregate
from steelyard.objective.losses.registry import read_loss
from steelyard.reporting.comparison.cells import (
    MAX_NAMES_PER_ROW,
    MAX_TABLE_ROWS,
    format_heading,
    format_rows,
    format_tie,
    prefer_exact,
)
from steelyard.reporting.document import DocumentPart, Paragraph, ReportTable
from steelyard.results.comparison import Comparison, WinningInterval


def list_details(result: Comparison) -> list[DocumentPart]:
    details = [*_describe_family_optima(result)]
    if result.ranking:
        details += _describe_gaps(result)
        details += _describe_robustness(result)
    if len(result.ranking) > 1:
        details += _describe_asymmetry(result)
        details += _describe_dominance(result)
    return details


def _describe_family_optima(result: Comparison) -> Iterator[DocumentPart]:
    for optimum in result.families:
        model = optimum.model
        if optimum.constraints:
            model = _("{model}, subject to {rules}", model=model, rules="; ".join(optimum.constraints))
        title = _(
            "{name} is the proved optimum of {model} on these records. Only a candidate outside that model can "
            "have a lower value.",
            name=optimum.name,
            model=model,
        )
        columns = [_("candidate"), format_heading(_("excess"), result.unit)]
        yield ReportTable(title, columns, list(optimum.excess.items()))


def _describe_gaps(result: Comparison) -> Iterator[DocumentPart]:
    winner = result.ranking[0].name
    rows = [
        [
            gap.rival,
            gap.gained,
            gap.records_won,
            format_rows(gap.gains),
            gap.lost,
            gap.records_lost,
            format_rows(gap.losses),
        ]
        for gap in (result.gaps or [])[:MAX_TABLE_ROWS]
    ]
    columns = [
        _("against"),
        _("gains"),
        _("records"),
        _("largest in rows"),
        _("loses"),
        _("records"),
        _("largest in rows"),
    ]
    if get_aggregate(result.objective.aggregate).takes_root:
        title = _("Loss differences for and against {name}, before the square root", name=winner)
    else:
        title = _("Loss differences for and against {name}", name=winner)
    yield ReportTable(title, columns, rows)


def _describe_robustness(result: Comparison) -> Iterator[DocumentPart]:
    if result.robustness is None or len(result.winners) != 1:
        return
    margins = sorted(result.robustness.rivals, key=lambda margin: margin.weight_ratio)
    rows = [
        [
            margin.rival,
            prefer_exact(margin.exact, margin.weight_ratio),
            margin.records_to_drop,
            format_rows(margin.records, margin.records_to_drop),
        ]
        for margin in margins[:MAX_TABLE_ROWS]
    ]
    title = _(
        "The smallest weight ratio, and the fewest dropped records, that end the lead of {name}",
        name=result.ranking[0].name,
    )
    yield ReportTable(title, [_("rival"), _("weight ratio"), _("records to drop"), _("rows")], rows)


def _describe_asymmetry(result: Comparison) -> Iterator[DocumentPart]:
    yield from _describe_intervals(_("The winner under quantile(q), by q"), result.quantiles)
    diagram = result.murphy
    if diagram is None or not diagram.decisions or read_loss(result.objective.loss).predicts != "probability":
        title = _("The winner by the cost ratio fn/fp, with fixed decisions")
    else:
        title = _("The winner by the cost ratio fn/fp, with the threshold 1/(1 + ratio)")
        if not result.cost_ratios or len(result.cost_ratios) > MAX_TABLE_ROWS:  # fall back to the fixed ratios
            names = list(diagram.curves)[:MAX_NAMES_PER_ROW]
            rows = [
                [decision.ratio, *(decision.costs[name] for name in names), format_tie(decision.winners)]
                for decision in diagram.decisions
            ]
            yield ReportTable(title, ["fn/fp", *names, _("winner")], rows)
    yield from _describe_intervals(title, result.cost_ratios)


def _describe_intervals(title: str, intervals: Sequence[WinningInterval] | None) -> Iterator[DocumentPart]:
    if not intervals or len(intervals) > MAX_TABLE_ROWS:
        return
    rows = [
        [
            prefer_exact(interval.exact_low, interval.low),
            prefer_exact(interval.exact_high, interval.high),
            format_tie(interval.winners),
        ]
        for interval in intervals
    ]
    yield ReportTable(title, [_("from"), _("to"), _("winner")], rows)


def _describe_dominance(result: Comparison) -> Iterator[DocumentPart]:
    diagram = result.murphy
    if diagram is None:
        return
    target = {
        "mean": _("a mean"),
        "probability": _("a probability"),
        "quantile": _("the {level} quantile", level=format_number(diagram.level)),
        "expectile": _("the {level} expectile", level=format_number(diagram.level)),
    }[diagram.functional]
    dominated_names: dict[str, list[str]] = {}
    for pair in diagram.dominance:
        dominated_names.setdefault(pair.better, []).append(pair.worse)
    if len(diagram.curves) < len(result.ranking):
        yield Paragraph(_("The Murphy diagram covers the best {count} candidates.", count=len(diagram.curves)))
    if not dominated_names:
        yield Paragraph(_("No candidate dominates another under all losses consistent for {target}.", target=target))
    title = _("Dominance: no worse under any loss consistent for {target}, and better under some", target=target)
    rows = [[name, format_list(dominated)] for name, dominated in dominated_names.items()]
    yield ReportTable(title, [_("candidate"), _("dominates")], rows)
