"""The table of the records with the largest weighted losses."""

from collections.abc import Sequence

from steelyard.formatting import format_percent
from steelyard.i18n import _
from steelyard.reporting.document import ReportTable
from steelyard.results.contribution import Contribution


def build_contribution_table(contributions: Sequence[Contribution]) -> ReportTable:
    rows = [
        [entry.file, entry.row, entry.weighted_loss, None if entry.share is None else format_percent(entry.share)]
        for entry in contributions
    ]
    columns = [_("file"), _("row"), _("weighted loss"), _("share")]
    return ReportTable(_("The records that contribute most"), columns, rows).drop_empty_columns()
