"""The colours, dashes and shapes of marks, and the theme, in Vega-Lite's terms."""

from typing import Any

from steelyard.reporting.charts import BarMark, ColorKey, LineMark, Mark, PointMark, PolygonMark, TextMark

type Spec = dict[str, Any]

# The first five are from the palette of Okabe and Ito (2008), which is safe for common colour vision deficiencies.
_SERIES_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#7b68b5", "#8a7a00")
_SERIES_DASHES = ([1, 0], [7, 3], [2, 3], [9, 3, 2, 3], [13, 4], [4, 4], [7, 3, 2, 3, 2, 3], [2, 6])
_SERIES_SHAPES = ("circle", "square", "triangle-down", "cross", "triangle-left", "triangle-right", "wedge", "arrow")
# Each has one meaning in every chart, and no series uses it. A shape is a Vega name or an SVG path.
_RESERVED_SHAPES = {
    "alert": "M-1,-.6L-.6,-1L0,-.4L.6,-1L1,-.6L.4,0L1,.6L.6,1L0,.4L-.6,1L-1,.6L-.4,0Z",  # ×
    "highlight": "M0,-1.4L.35,-.48L1.33,-.43L.57,.19L.82,1.13L0,.6L-.82,1.13L-.57,.19L-1.33,-.43L-.35,-.48Z",  # a star
    "top_contributor": "diamond",
    "flip": "triangle-up",
    "training": "M-.25,-1.6H.25V1.6H-.25Z",  # a vertical bar
    "out_of_range": "M-.55,-1H.55L1.1,0L.55,1H-.55L-1.1,0Z",  # a hexagon
}
_SOLID_DASH = _SERIES_DASHES[0]
NAMED_COLORS = {"ink": "#1c2530", "muted": "#a3adb8", "faint": "#f1f4f7", "highlight": "#d55e00", "alert": "#c1121f"}
AXIS_COLOR = "#55606c"
LATIN_FONTS = "Helvetica, Arial, Liberation Sans, "
_FONT_FAMILY = LATIN_FONTS + "PingFang SC, Microsoft YaHei, Noto Sans CJK SC, sans-serif"
# The page's dark theme replaces each colour of THEME and of the marks that would lack contrast.
DARK_COLORS = {
    "white": "#14181d",
    "#1c2530": "#e4e9ee",
    "#55606c": "#a7b1bc",
    "#a3adb8": "#76828f",
    "#c3cad2": "#4a5560",
    "#edf0f3": "#252c34",
    "#f1f4f7": "#20262d",
    "#0072b2": "#3d9fe0",
    "#c1121f": "#ff7b82",
}
_TEXT_OFFSETS: dict[str, Spec] = {
    "on": {},
    "above": {"dy": -12},
    "below": {"dy": 14},
    "left": {"align": "right", "dx": -9},
    "right": {"align": "left", "dx": 9},
    "heading": {"align": "left", "dy": -17, "fontSize": 13},
}
THEME: Spec = {
    "font": _FONT_FAMILY,
    "aria": False,
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 12,
        "labelColor": AXIS_COLOR,
        "titleFontSize": 12,
        "titleColor": AXIS_COLOR,
        "titleFontWeight": "normal",
        "titlePadding": 8,
        "gridColor": "#edf0f3",
        "domainColor": "#c3cad2",
        "tickColor": "#c3cad2",
        "labelOverlap": True,
        "labelSeparation": 8,
    },
    "legend": {
        "labelFontSize": 12,
        "labelColor": NAMED_COLORS["ink"],
        "symbolStrokeWidth": 2,
        "columnPadding": 16,
        "labelOffset": 9,
    },
    "title": {"anchor": "start", "frame": "group", "fontSize": 15, "color": NAMED_COLORS["ink"], "offset": 12},
}


def build_style(mark: Mark, point_count: int, width: int) -> Spec:
    color = _get_color(mark.color)
    match mark:
        case PointMark():
            return _build_point_style(mark, point_count)
        case LineMark():
            stroke_width = 1.2 if mark.thin else 2.2
            return {"type": "line", "color": color, "strokeWidth": stroke_width, "strokeDash": get_dash(mark)}
        case PolygonMark():
            paint = {"fill": color, "fillOpacity": mark.opacity, "strokeWidth": 0}
            return {"type": "line", "interpolate": "linear-closed", **paint}
        case BarMark():
            outline = {"stroke": "white" if mark.outlined else color, "strokeWidth": 1}
            return {"type": "bar", "orient": "horizontal", "height": 14, "color": color, **outline}
    assert isinstance(mark, TextMark)
    max_width = 0 if mark.position == "heading" else width // 2  # a heading is already shortened
    style = {"type": "text", "fill": color, "fontSize": 12, "baseline": "middle", "limit": max_width}
    return style | _TEXT_OFFSETS[mark.position]


def _build_point_style(mark: PointMark, point_count: int) -> Spec:
    """More points are drawn smaller and more transparent, to limit overplotting."""
    if point_count <= 40:
        size, opacity = 55, 1.0
    elif point_count <= 300:
        size, opacity = 28, 0.7
    else:
        size, opacity = 14, 0.45
    color = _get_color(mark.color)
    paint = {"fill": "white", "stroke": color} if mark.hollow else {"filled": True, "color": color}
    if mark.large:
        size = 170 if mark.color == "alert" else 110  # a cross must hide the point under it
    return {
        "type": "point",
        "shape": get_shape(mark),
        "size": size,
        "opacity": opacity,
        **paint,
    }


def _get_color(key: ColorKey) -> str:
    return _SERIES_COLORS[key % len(_SERIES_COLORS)] if isinstance(key, int) else NAMED_COLORS[key]


def get_dash(mark: Mark) -> list[int]:
    if isinstance(mark, LineMark) and not mark.solid and isinstance(mark.color, int):
        return _SERIES_DASHES[mark.color % len(_SERIES_DASHES)]
    return _SOLID_DASH


def get_shape(mark: Mark) -> str:
    if isinstance(mark, LineMark):
        return "M-1.9,0H1.9"  # the SVG path of a horizontal stroke
    if not isinstance(mark, PointMark):
        return "square"
    if isinstance(mark.color, int) and mark.symbol is None:
        return _SERIES_SHAPES[mark.color % len(_SERIES_SHAPES)]
    return _RESERVED_SHAPES.get(mark.symbol or str(mark.color), "circle")


def get_legend_fill(mark: Mark) -> str:
    if isinstance(mark, PolygonMark):
        alpha = round(380 * mark.opacity)  # about 1.5 times as opaque, so that a small swatch is visible
        return f"{_get_color(mark.color)}{alpha:02x}"
    return "white" if isinstance(mark, PointMark) and mark.hollow else _get_color(mark.color)


def get_legend_stroke(mark: Mark) -> str:
    is_stroked = isinstance(mark, LineMark) or (isinstance(mark, PointMark) and mark.hollow)
    return _get_color(mark.color) if is_stroked else "transparent"
