"""The text of a table of predictions."""

from steelyard.formatting import format_level
from steelyard.i18n import _
from steelyard.reporting.document import Document, Note, ReportTable
from steelyard.results.predictions import Predictions


def describe_predictions(result: Predictions) -> Document:
    if result.unit:
        headline = _("{n} predictions from {model}, in {unit}.", n=result.n, model=result.model, unit=result.unit)
    else:
        headline = _("{n} predictions from {model}.", n=result.n, model=result.model)
    caption = None
    if result.level and "new_lower" in result.columns:
        caption = _(
            "lower and upper are the {level} confidence limits of the mean. new_lower and new_upper are "
            "prediction limits.",
            level=format_level(result.level),
        )
    elif result.level and "lower" in result.columns:
        caption = _(
            "lower and upper are {level} confidence limits, not prediction limits.",
            level=format_level(result.level),
        )
    return Document(
        _("Predictions"), headline, [ReportTable(caption, result.columns, result.rows), *map(Note, result.notes)]
    )
