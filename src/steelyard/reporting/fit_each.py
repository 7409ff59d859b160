"""The text and figures of fits under several objectives."""

import math

from steelyard.formatting import format_number, format_quantity
from steelyard.i18n import _, gloss_keyword
from steelyard.reporting.document import Document, DocumentPart, KeyValueTable, Note, ReportTable
from steelyard.results.fit_each import CrossScore, FitEach
lazy from steelyard.reporting.charts import Figure
lazy from steelyard.reporting.fit.figures import build_cross_score_figures


def describe_fit_each(result: FitEach) -> Document:
    named_fits = list(zip(result.names, result.fits, strict=True))
    parameter_names = list(dict.fromkeys(name for fit in result.fits for name in fit.params or ()))
    parameter_rows = [
        [
            gloss_keyword(name),
            gloss_keyword(fit.status),
            fit.model.link and gloss_keyword(fit.model.link),
            *map((fit.params or {}).get, parameter_names),
        ]
        for name, fit in named_fits
    ]
    units = [fit.unit for fit in result.fits]
    score_rows = [
        [gloss_keyword(name), *map(_format_score, row, units, strict=True)]
        for name, row in zip(result.names, result.scores, strict=True)
    ]
    notes = dict.fromkeys(score.note for row in result.scores for score in row if score.note)
    parts: list[DocumentPart] = [
        ReportTable(
            None, [_("fitted under"), _("status"), _("link"), *parameter_names], parameter_rows
        ).drop_empty_columns(),
        ReportTable(
            _("Each fit scored under each objective, with its rank in that column."),
            [_("fitted under"), *map(gloss_keyword, result.names)],
            score_rows,
        ),
        *map(Note, [*notes, *result.fits[0].reading]),
    ]
    facts = KeyValueTable([*((name, fit.objective.text) for name, fit in named_fits), (_("Records"), result.fits[0].n)])
    return Document(_("Fits under several objectives"), _build_headline(result), parts, facts, result.scope)


def build_fit_each_figures(result: FitEach) -> list[Figure]:
    return build_cross_score_figures(result)


def _format_score(score: CrossScore, unit: str | None) -> str | None:
    return None if score.value is None else f"{format_quantity(score.value, unit)} ({score.rank})"


def _build_headline(result: FitEach) -> str:
    """Report the largest ratio of a fit's score to the optimum of the scoring objective."""
    ratios = []
    # A penalised fit need not be the best under its own loss.
    optima = [
        min((score.value for score in column if score.value is not None), default=None) if fit.answered else fit.value
        for fit, column in zip(result.fits, zip(*result.scores, strict=True), strict=True)
    ]
    for fitted_name, row in zip(result.names, result.scores, strict=True):
        for scoring_name, optimum, score in zip(result.names, optima, row, strict=True):
            if score.value is not None and score.rank != 1 and optimum is not None and optimum >= 0:
                ratios.append((score.value / optimum if optimum else math.inf, fitted_name, scoring_name))
    if ratios:
        ratio, fitted_name, scoring_name = max(ratios)
        return _(
            "At worst, the fit under {fitted} scores {ratio} times the best value under {judged}.",
            fitted=gloss_keyword(fitted_name),
            ratio=format_number(ratio, 4),
            judged=gloss_keyword(scoring_name),
        )
    if all(score.value is not None for row in result.scores for score in row):
        return _("The choice does not matter here: every fit is as good as the best under every objective.")
    return _("Not every fit can be scored under every objective.")
