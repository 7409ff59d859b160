"""The figure model: marks in data coordinates, independent of the renderer."""

from collections.abc import Sequence
from dataclasses import field
from fractions import Fraction
from typing import Any, Literal

from steelyard.frozen import FrozenDataclass
from steelyard.reporting.document import ReportTable, RowState

type Values = Any  # an array or a sequence of numbers; non-finite ones are not drawn
# A named colour, or the index of a series. Each series also has its own dash pattern and point shape.
# "alert" is for failures only, and its points are crosses. The points of "highlight" are stars, for an optimum.
type ColorKey = Literal["ink", "muted", "faint", "highlight", "alert"] | int


class Axis(FrozenDataclass):
    title: str
    scale: Literal["linear", "log", "date"] = "linear"  # dates are days since 1970-01-01
    limits: tuple[float, float] | None = None  # the limits; by default, the extent of the marks


class Mark(FrozenDataclass):
    x: Values
    y: Values
    color: ColorKey = 0
    name: str | None = None  # the legend entry
    # One for each point or bar, or one for a whole line or polygon. By default, the name and the coordinates.
    tooltips: Sequence[str] = field(default=(), kw_only=True)


class PointMark(Mark):
    hollow: bool = False
    large: bool = False
    symbol: Literal["top_contributor", "flip", "training", "out_of_range"] | None = None  # overrides the colour's shape


class LineMark(Mark):
    """A polyline, broken at each non-finite value."""

    thin: bool = False
    solid: bool = False  # overrides the dash pattern of its series


class PolygonMark(Mark):
    """A filled polygon, such as a confidence band or a feasible set."""

    opacity: float = 0.2


class BarMark(Mark):
    """Horizontal bars from `x` to `end`, centred on `y`."""

    end: Values = ()
    outlined: bool = False  # a white outline separates adjacent bars


class TextMark(Mark):
    """Text labels, offset from their coordinates. A `heading` starts at the left edge, above its row."""

    texts: Sequence[str] = ()
    position: Literal["on", "above", "below", "left", "right", "heading"] = "above"


class ReferenceLine(FrozenDataclass):
    """A reference line across the chart, at one value of an axis."""

    axis: Literal["x", "y"]
    value: float


class Chart(FrozenDataclass):
    """Marks on shared axes. With no `y` axis, a mark's `y` is a row index, counted from 0 at the top."""

    x: Axis
    y: Axis | None
    marks: Sequence[Mark | ReferenceLine]
    row_count: int = 0
    aspect: float = 0.45  # height / width, in the wide layout


class FlowStep(FrozenDataclass):
    """One box of a flow diagram."""

    title: str
    value: str
    calculation: str | None = None  # how the value was calculated
    bullets: Sequence[str] = ()  # a bulleted list


class FlowDiagram(FrozenDataclass):
    """A flow diagram: boxes joined by arrows."""

    steps: Sequence[FlowStep]


class SliderPosition(FrozenDataclass):
    """One position of a slider, with a value and a rank for each candidate."""

    setting: str  # the parameter value, as displayed
    verdict: str  # a sentence that names the best candidates
    values: Sequence[float | Fraction]
    ranks: Sequence[int]
    tick: str | None = None
    is_flip: bool = False  # whether the best candidate changes here


class Slider(FrozenDataclass):
    """A ranking of candidates, precomputed at each value of one parameter."""

    label: str
    names: Sequence[str]
    unit: str | None
    positions: Sequence[SliderPosition]
    start: int  # the index of the initial position


class HeatMapCell(FrozenDataclass):
    text: str
    intensity: float | None  # from 0 to 1
    tooltip: str
    state: RowState | None = None


class HeatMap(FrozenDataclass):
    """A grid of shaded cells, such as the wells of a plate."""

    row_labels: Sequence[str]
    column_labels: Sequence[str]
    cells: Sequence[Sequence[HeatMapCell | None]]


class Figure(FrozenDataclass):
    key: str  # the HTML anchor and the name in `plot()`; not translated
    title: str
    caption: str
    content: Chart | FlowDiagram | Slider | HeatMap | ReportTable


def build_band(
    x: Values, lower: Values, upper: Values, color: ColorKey, label: str | None, opacity: float = 0.2
) -> PolygonMark:
    """Return the polygon between two curves."""
    return PolygonMark([*x, *x[::-1]], [*lower, *upper[::-1]], color, label, opacity)
