"""A Matplotlib figure as inline SVG that takes its colors and font from the page."""

import contextlib
import io
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from metalp.report.theme import AXIS_COLOR, COLORS, GRID_COLOR, MUTED_COLOR, TEXT_COLOR

_FONT_SIZE_PX = 12

# The page declares a custom property for each color, and overrides some in dark mode.
CSS_NAMES = {color: f"c{index}" for index, color in enumerate(COLORS)} | {
    TEXT_COLOR: "text",
    MUTED_COLOR: "muted",
    AXIS_COLOR: "axis",
    GRID_COLOR: "grid",
}
_RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",  # text elements, which a browser can search, select and read aloud
    "font.family": "DejaVu Sans",  # ships with Matplotlib, and is used only to measure text
    "font.size": _FONT_SIZE_PX,
    "lines.linewidth": 1.8,
    "lines.solid_capstyle": "butt",
    "path.simplify": False,  # or it would drop the zero-length segments that draw points
}
_RC_LOCK = threading.Lock()  # `rcParams` and the warning filters are global
_LONG_DECIMAL = re.compile(r"(\.\d)\d+")


@contextlib.contextmanager
def use_report_style() -> Iterator[None]:
    """Build and render figures in this context, so that no matplotlibrc changes a report."""
    with _RC_LOCK, matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser has its own fonts
        yield


def render_svg(figure: Figure, description: str) -> str:
    """The `svg` element, with all text escaped. `figure` may have no markers, which need ids."""
    buffer = io.BytesIO()
    FigureCanvasSVG(figure).print_svg(buffer)  # type: ignore[no-untyped-call]
    source = ElementTree.fromstring(buffer.getvalue())
    root = ElementTree.Element("svg", viewBox=source.attrib["viewBox"], role="img")
    root.set("aria-label", description)
    # Only the shapes and text are kept: ids and style sheets would collide between the charts of
    # one page, and the metadata has a date.
    for element in source.iterfind("{*}g//*"):
        tag = element.tag.rpartition("}")[2]
        if tag in ("path", "text"):
            ElementTree.SubElement(root, tag, _convert_attributes(element)).text = element.text
    return ElementTree.tostring(root, encoding="unicode")


def _convert_attributes(element: ElementTree.Element) -> dict[str, str]:
    """Colors become custom properties, and coordinates are cut to a tenth of a pixel."""
    attributes = {
        name: _LONG_DECIMAL.sub(r"\1", " ".join(value.split()))
        for name, value in element.items()
        if name in ("d", "x", "y")
    }
    declarations = element.get("style", "").split("; ")
    style = ";".join(line.replace(": ", ":") for line in declarations if "font" not in line)
    for color, name in CSS_NAMES.items():
        style = style.replace(color, f"var(--{name})")
    return attributes | {"style": style}
