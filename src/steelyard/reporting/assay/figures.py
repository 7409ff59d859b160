"""The figures of each run of an assay: its curve, and a heat map of its plate."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from string import ascii_uppercase

import numpy as np

from steelyard.assay.names import is_well_name
from steelyard.errors import InputError
from steelyard.formatting import format_number
from steelyard.i18n import _, join_messages
from steelyard.reporting.assay.tables import ROLE_LABELS, format_equation, format_location
from steelyard.reporting.charts import Axis, Chart, ColorKey, Figure, HeatMap, HeatMapCell, LineMark, Mark, PointMark
from steelyard.reporting.document import RowState
from steelyard.reporting.score.breakdown import append_unit
from steelyard.reporting.score.scatter import build_curve_grid
from steelyard.results.assay import Assay, AssayRun, ReferenceWell

_MAX_PLOTTED_RUNS = 12
_ROLE_COLORS: dict[str | None, ColorKey] = {"qc": 2, "anchor": 1}


def build_assay_figures(result: Assay) -> list[Figure]:
    """Of many runs, those with a problem are drawn first."""
    figures = []
    runs = sorted(enumerate(result.runs, 1), key=lambda item: not item[1].reasons)[:_MAX_PLOTTED_RUNS]
    for position, run in sorted(runs, key=lambda item: item[0]):
        for figure in filter(None, (_build_curve_figure(result, run), _build_plate_figure(result, run))):
            if run.name is None:
                figures.append(figure)
            else:
                title = _("{title}: {name}", title=figure.title, name=run.name)
                figures.append(replace(figure, key=f"{figure.key}-{position}", title=title))
    if figures and len(runs) < len(result.runs):
        note = _(
            "{drawn} of {count} runs are drawn, those with a problem first.", drawn=len(runs), count=len(result.runs)
        )
        figures[0] = replace(figures[0], caption=join_messages([figures[0].caption, note]))
    return figures


def _build_curve_figure(result: Assay, run: AssayRun) -> Figure | None:
    wells = [
        well
        for well in (*result.standards, *result.controls)
        if well.group == run.name and well.nominal and well.reading is not None
    ]
    if run.fit is None or not wells:
        return None
    nominals = np.array([(well.nominal or 0) / well.dilution for well in wells])
    readings = np.array([well.reading for well in wells])
    x_axis, y_axis = Axis(append_unit(result.column, result.unit)), Axis(result.response)
    if 0 < 30 * nominals.min() < nominals.max():  # a dilution series
        x_axis = Axis(x_axis.title, "log", (nominals.min() / 1.2, nominals.max() * 1.2))
    if x_axis.scale == "log" and run.fit.model.linear and readings.min() > 0:  # keeps a proportional model straight
        y_axis = Axis(result.response, "log", (readings.min() / 2, readings.max() * 2))
    grid = build_curve_grid(x_axis, nominals)
    marks: list[Mark] = []
    for fit, is_final in ((run.initial_fit, False), (run.fit, True)):
        with suppress(InputError):  # the left side of the model has no inverse
            if fit is not None:
                values = np.clip(fit.predict({result.column: grid}), *(y_axis.limits or (-np.inf, np.inf)))
                name = _("the fit") if is_final else _("before exclusion")
                marks.append(LineMark(grid, values, 0 if is_final else "muted", name, thin=not is_final))
    excluded = {(well.row, well.well) for well in result.excluded if well.group == run.name}

    def classify_well(well: ReferenceWell) -> tuple[str, ColorKey]:
        if well.passed is False or (well.row, well.well) in excluded:
            return _("failed or excluded"), "alert"
        return ROLE_LABELS[well.role] or "", _ROLE_COLORS.get(well.role, "ink")

    styles = list(map(classify_well, wells))
    for label, color in dict.fromkeys(styles):
        indices = [index for index, style in enumerate(styles) if style[0] == label]
        tooltips = [_describe_point(wells[index]) for index in indices]
        marks.append(PointMark(nominals[indices], readings[indices], color, label, tooltips=tooltips))
    return Figure("curve", _("The curve"), format_equation(run.fit), Chart(x_axis, y_axis, marks))


def _describe_point(well: ReferenceWell) -> str:
    found = "—" if well.found is None else format_number(well.found, 4)
    return _(
        "{well}: nominal {nominal}, found {found}",
        well=format_location(well),
        nominal=format_number(well.nominal),
        found=found,
    )


def _build_plate_figure(result: Assay, run: AssayRun) -> Figure | None:
    wells = {
        well.well: well for well in result.wells if well.group == run.name and well.well and is_well_name(well.well)
    }
    readings = [well.reading for well in wells.values() if well.reading is not None]
    if not readings or len(wells) < sum(well.group == run.name and is_well_name(well.well) for well in result.wells):
        return None  # a run that spans several plates has the same well twice
    low, high = min(readings), max(readings)
    states: dict[str | None, RowState] = {well.well: "warning" for well in result.excluded if well.group == run.name}
    for reference in (*result.standards, *result.controls):
        if reference.group == run.name and reference.passed is False:
            states[reference.well] = "fail"
    reasons = {well.well: well.reason for well in result.excluded if well.group == run.name}

    def build_cell(name: str) -> HeatMapCell | None:
        if (well := wells.get(name)) is None:
            return None
        text = "—" if well.reading is None else _format_reading(well.reading)
        intensity = None if well.reading is None else (well.reading - low) / ((high - low) or 1)
        reading = None if well.reading is None else format_number(well.reading)
        tooltip: Sequence[str | None] = (name, ROLE_LABELS[well.role], well.sample, reading, reasons.get(name))
        return HeatMapCell(text, intensity, join_messages(filter(None, tooltip), " · "), states.get(name))

    row_count, column_count = (16, 24) if any(name[0] > "H" or int(name[1:]) > 12 for name in wells) else (8, 12)
    letters, numbers = list(ascii_uppercase[:row_count]), [str(number) for number in range(1, column_count + 1)]
    cells = [[build_cell(letter + number) for number in numbers] for letter in letters]
    caption = _(
        "Each well's {name}, as read. × marks a failed standard or control, and ! another excluded well.",
        name=result.response,
    )
    return Figure("plate", _("The plate"), caption, HeatMap(letters, numbers, cells))


def _format_reading(value: float) -> str:
    """Keep a cell narrow enough for 24 columns: 123456 is 123k."""
    scale, prefix = (1e6, "M") if abs(value) >= 999_500 else (1e3, "k") if abs(value) >= 999.5 else (1, "")
    return format_number(value / scale, 3) + prefix if abs(value) < 1e9 else format_number(value, 3)
