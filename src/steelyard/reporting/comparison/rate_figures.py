"""Charts of each candidate's total cost against one exchange rate."""

import numpy as np

from steelyard.data.table import Array
from steelyard.i18n import _
from steelyard.reporting.charts import Axis, Chart, Figure, LineMark, Mark, PointMark, ReferenceLine
from steelyard.reporting.comparison.flip_marks import MAX_LINES, build_flip_marks, select_plotted_names
from steelyard.reporting.score.breakdown import append_unit
from steelyard.results.comparison import LOSS_NAME, Comparison, RateSensitivity


def build_rate_figures(result: Comparison) -> list[Figure]:
    """The rate for the loss comes last. With exactly one other rate its chart is redundant, and is omitted."""
    rates = sorted(result.rates, key=lambda rate: rate.name == LOSS_NAME)
    if len(rates) == 2:
        rates.pop()
    return [_build_rate_figure(result, rate, f"rate{index}") for index, rate in enumerate(rates, 1)]


def _build_rate_figure(result: Comparison, rate: RateSensitivity, figure_name: str) -> Figure:
    names = select_plotted_names(result, rate.leads, MAX_LINES)
    totals = {entry.name: entry.total or 0 for entry in result.ranking}

    def compute_total(name: str, rate_values: Array) -> Array:
        return totals[name] + (rate_values - rate.rate) * rate.slopes[name]

    max_rate = 1.5 * max([rate.rate, *(flip.at for flip in rate.flips)])
    endpoints, stated_rate = np.array([0, max_rate]), np.array([rate.rate])
    flip_totals = [float(compute_total(flip.above, np.array(flip.at))) for flip in rate.flips]
    marks: list[Mark | ReferenceLine] = [
        ReferenceLine("x", rate.rate),
        *(LineMark(endpoints, compute_total(name, endpoints), colour, name) for colour, name in enumerate(names)),
        PointMark(
            stated_rate, compute_total(names[0], stated_rate), "ink", _("the rate as stated"), hollow=True, large=True
        ),
        *build_flip_marks(rate.flips, flip_totals, 0, max_rate),
    ]
    x_axis = Axis(append_unit(_("the rate for {name}", name=rate.name), rate.unit))
    y_axis = Axis(append_unit(_("total cost"), result.total_unit))
    title = _("Total cost against the rate for {name}", name=rate.name)
    caption = _("The lowest line wins. The other rates stay as stated.")
    return Figure(figure_name, title, caption, Chart(x_axis, y_axis, marks))
