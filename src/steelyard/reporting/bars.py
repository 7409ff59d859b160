"""Horizontal bar charts. Each heading is above its row, so long names and narrow screens do not shorten the axis."""

from collections.abc import Sequence

import numpy as np

from steelyard.formatting import format_quantity
from steelyard.i18n import join_messages
from steelyard.reporting.charts import Axis, BarMark, Chart, ColorKey, Mark, TextMark, Values

_MAX_NAME_LENGTH = 60


def build_row_chart(axis: Axis, headings: Sequence[str], marks: Sequence[Mark]) -> Chart:
    """Return a chart with one row per heading."""
    rows = np.arange(len(headings))
    return Chart(axis, None, [*marks, TextMark(rows, rows, "ink", None, headings, "heading")], len(headings))


def build_bar_chart(axis_title: str, headings: Sequence[str], values: Values, colors: Sequence[ColorKey]) -> Chart:
    """Return one bar per row, starting at zero."""
    bars = [
        BarMark([0], [row], color, end=[value]) for row, (value, color) in enumerate(zip(values, colors, strict=True))
    ]
    return build_row_chart(Axis(axis_title), headings, bars)


def format_rank_heading(rank: int, name: str, value: float, unit: str | None) -> str:
    """Return a heading such as `1. name · 0.5 cm`."""
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[: _MAX_NAME_LENGTH - 1]}…"
    return join_messages([join_messages([str(rank), name], ". "), format_quantity(value, unit)], " · ")


def build_ranking_chart(axis_title: str, entries: Sequence[tuple[int, str, float]], unit: str | None) -> Chart:
    """Return one bar per (rank, name, value), with those of rank 1 highlighted."""
    headings = [format_rank_heading(rank, name, value, unit) for rank, name, value in entries]
    values = [value for _rank, _name, value in entries]
    colors: list[ColorKey] = [0 if rank == 1 else "muted" for rank, _name, _value in entries]
    return build_bar_chart(axis_title, headings, values, colors)


def build_waterfall_chart(
    axis_title: str, headings: Sequence[str], values: Values, colors: Sequence[ColorKey]
) -> Chart:
    """Return one row per value, offset by the running total, and a last row with all of them stacked."""
    ends = np.cumsum(values)
    total_row = len(values)
    background = BarMark([min(0, *ends)] * total_row, range(total_row), "faint", end=[max(0, *ends)] * total_row)
    bars = [background]
    for row, color in enumerate(colors):
        start, end = [ends[row] - values[row]], [ends[row]]
        bars.append(BarMark(start, [row], color, end=end))
        bars.append(BarMark(start, [total_row], color, end=end, outlined=True))
    return build_row_chart(Axis(axis_title), headings, bars)


def build_stacked_bar_chart(
    axis_title: str, headings: Sequence[str], series: Sequence[tuple[str, ColorKey, Values]]
) -> Chart:
    """Stack each (name, colour, one value per row). Negative values stack leftwards from zero."""
    rows = np.arange(len(headings))
    positive_ends, negative_ends = np.zeros(len(rows)), np.zeros(len(rows))
    bars = []
    for name, color, values in series:
        lengths = np.asarray(values, dtype=float)
        starts = np.where(lengths < 0, negative_ends, positive_ends)
        bars.append(BarMark(starts, rows, color, name, starts + lengths, outlined=True))
        positive_ends += np.maximum(lengths, 0)
        negative_ends += np.minimum(lengths, 0)
    return build_row_chart(Axis(axis_title), headings, bars)
