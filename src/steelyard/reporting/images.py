"""Charts as SVG, PNG and Altair objects."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

lazy import altair

from steelyard.data.writing import PathLike, check_suffix, write_atomically
from steelyard.errors import InputError, RenderError
from steelyard.i18n import _, translate
lazy from steelyard.reporting.charts import Chart, Figure, HeatMap
lazy from steelyard.reporting.renderer import renderer
lazy from steelyard.reporting.terminal import escape_control_characters
lazy from steelyard.reporting.vega import WIDE_PLOT_WIDTH, build_heat_map_spec, build_spec
lazy from steelyard.reporting.vega_style import LATIN_FONTS, THEME, Spec

_IMAGE_SUFFIXES = (".png", ".svg")
_CHINESE_CHARACTER = re.compile("[\u4e00-\u9fff]")
_TEXT_ELEMENT = re.compile("<text .*?</text>", re.DOTALL)
_DESCRIBED_ELEMENT = re.compile(
    r'<(path|line|text) aria-label="([^"]*)" role="[^"]*"(?: aria-roledescription="[^"]*")?([^>]*?)(?:/>|>([^<]*)</\1>)'
)


def check_image_suffix(path: PathLike) -> None:
    check_suffix(path, _IMAGE_SUFFIXES)


def render_svg(spec: Spec) -> str:
    """Render a Vega-Lite specification, with network access disabled. Each mark gets a tooltip."""
    spec_json = json.dumps({**spec, "config": THEME})
    svg = renderer.call("vegalite_to_svg", spec_json, allowed_base_urls=[])
    return _DESCRIBED_ELEMENT.sub(_add_title, svg)


def _add_title(match: re.Match[str]) -> str:
    """Move a mark's description, which is already escaped, to the child element that viewers show as a tooltip."""
    tag, title, attributes, text = match.groups()
    return f"<{tag}{attributes}><title>{title}</title>{text or ''}</{tag}>"


def _render_png(svg: str) -> bytes:
    if _CHINESE_CHARACTER.search(svg) and not _has_chinese_font():
        raise RenderError(
            _("This machine has no font for Chinese. Install one, such as Noto Sans CJK, or save the plot as .svg.")
        )
    return cast("bytes", renderer.call("svg_to_png", _TEXT_ELEMENT.sub(_select_chinese_fonts, svg), scale=2))


def _select_chinese_fonts(match: re.Match[str]) -> str:
    """resvg uses the first installed family, and for a glyph that it lacks any font, often one with serifs."""
    is_chinese = _CHINESE_CHARACTER.search(match[0].rpartition("</title>")[2])
    return match[0].replace(f'font-family="{LATIN_FONTS}', 'font-family="') if is_chinese else match[0]


def _has_chinese_font() -> bool:
    """Without such a font, every Chinese character is rendered as the same missing-glyph box."""

    def render_character(character: str) -> bytes:
        opening_tag = '<svg xmlns="http://www.w3.org/2000/svg" width="20" height="20">'
        svg = f'{opening_tag}<text y="16" font-family="sans-serif">{character}</text></svg>'
        return cast("bytes", renderer.call("svg_to_png", svg))

    return render_character("一") != render_character("目")


class Plots(Mapping[str, Any]):
    """The charts of a result, by name. A notebook displays them all, and `plots[name]` is an Altair chart."""

    def __init__(self, figures: Sequence[Figure], lang: str, input_paths: Sequence[str] = ()) -> None:
        self._input_paths = input_paths
        self._specs: dict[str, Spec] = {}
        for figure in figures:
            title = {"text": escape_control_characters(translate(figure.title, lang)), "limit": WIDE_PLOT_WIDTH}
            if isinstance(figure.content, Chart):
                self._specs[figure.key] = build_spec(figure.content, lang, WIDE_PLOT_WIDTH) | {"title": title}
            elif isinstance(figure.content, HeatMap):
                self._specs[figure.key] = build_heat_map_spec(figure.content, lang) | {"title": title}

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __getitem__(self, name: str) -> Any:
        return altair.LayerChart.from_dict(self._specs[name] | {"config": THEME})

    def __repr__(self) -> str:
        return f"Plots({list(self)})"

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if self else None

    def to_svg(self) -> str:
        """Render all charts, concatenated vertically."""
        if not self:
            raise InputError(_("This result has no charts. Use --report, or to_html, for its tables."))
        scales = dict.fromkeys(("fill", "stroke", "shape", "strokeDash"), "independent")  # one legend per chart
        charts = list(self._specs.values())
        return render_svg({"vconcat": charts, "spacing": 40, "padding": 20, "resolve": {"scale": scales}})

    def save(self, path: PathLike) -> None:
        """Write all charts to one PNG or SVG file."""
        check_image_suffix(path)
        with write_atomically(path, inputs=self._input_paths) as temporary_path:
            svg = self.to_svg()
            temporary_path.write_bytes(_render_png(svg) if Path(path).suffix.lower() == ".png" else svg.encode())
