"""The implementations of `to_text`, `to_html` and `plot`, which all kinds of result share."""

import os
from collections.abc import Mapping
from dataclasses import replace

from steelyard import __version__
from steelyard.formatting import truncate_text
from steelyard.i18n import _, format_list
from steelyard.reporting.document import Cell, Document, KeyValueTable, Note
from steelyard.results.result import BaseResult, LedgerResult, ObjectiveResult
lazy from steelyard.reporting.charts import Figure
lazy from steelyard.reporting.images import Plots
lazy from steelyard.reporting.page import render_fragment, render_page
lazy from steelyard.reporting.terminal import render_text
lazy from steelyard.results.fit_each import FitEach

_MAX_EXPRESSION_LENGTH = 120


def render_result_text(result: BaseResult, lang: str, width: int | None, verbose: bool) -> str:
    return render_text(build_document(result), lang, width, verbose)


def render_result_fragment(result: BaseResult, lang: str) -> str:
    return render_fragment(build_document(result), lang)


def render_result_page(result: BaseResult, lang: str) -> str:
    document = build_document(result)
    facts = KeyValueTable([*_list_inputs(result), *(document.objective.rows if document.objective else ())])
    return render_page(replace(document, objective=facts), result._build_figures(), lang, build_footer(result))


def _list_inputs(result: BaseResult) -> list[tuple[str, Cell]]:
    """Name the input files and the model. A page may be shared, so it omits the files' directories."""
    facts: list[tuple[str, Cell]] = []
    if file_names := dict.fromkeys(os.path.basename(path) for path in result._input_paths):
        facts.append((_("Files"), format_list(file_names)))
    model = getattr(result.fits[0] if isinstance(result, FitEach) else result, "model", None)
    if model is not None:
        facts.append((_("Model"), getattr(model, "text", model)))
    predicted = getattr(result, "predicted", None)
    if isinstance(predicted, str):
        facts.append((_("Prediction"), truncate_text(predicted, _MAX_EXPRESSION_LENGTH)))
    elif isinstance(predicted, Mapping):
        definitions = [f"{name} = {text}" for name, text in predicted.items() if text != name]
        if definitions:
            facts.append(
                (_("Predictions"), format_list(truncate_text(text, _MAX_EXPRESSION_LENGTH) for text in definitions))
            )
    return facts


def build_result_plots(result: BaseResult, lang: str) -> Plots:
    return Plots(result._build_figures(), lang, result._input_paths)


def build_no_figures(result: BaseResult) -> list[Figure]:
    """The default for a kind that registers no figures."""
    return []


def build_document(result: BaseResult) -> Document:
    """Return the kind's own document, with the objective, the reader's notes and the scope if the result has them."""
    document: Document = replace(result._describe(), passed=result.checks_passed)
    if not isinstance(result, ObjectiveResult):
        return document
    record_count: Cell = result.n
    if result.dropped:
        record_count = _("{n}, after dropping {dropped} with missing values", n=result.n, dropped=result.dropped)
    facts: list[tuple[str, Cell]] = [(_("Objective"), result.objective.text), (_("Records"), record_count)]
    if (evaluated_count := getattr(result, "n_judged", result.n)) < result.n:
        facts.append((_("Records evaluated"), evaluated_count))
    if result.objective.reason:
        facts.append((_("Reason"), result.objective.reason))
    parts = [*document.parts, *map(Note, result.reading)]
    return replace(document, parts=parts, objective=KeyValueTable(facts), scope=result.scope)


def build_footer(result: BaseResult) -> list[str]:
    """Return the sentences at the foot of the HTML page."""
    footer: list[str] = []
    if isinstance(result, LedgerResult) and not result._has_data:
        footer.append(_("This page was made without the data, so it leaves out any picture that needs the records."))
    if isinstance(result, ObjectiveResult):
        footer.append(_("The fingerprint of the objective is {digest}.", digest=result.fingerprint.objective))
        footer.append(_("The digest of the records is {digest}.", digest=result.data.digest))
    footer.append(_("Made with steelyard {version}.", version=__version__))
    return footer
