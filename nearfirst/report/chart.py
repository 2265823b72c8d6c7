"""One chart of a report: Matplotlib axes, with a title, legend and caption that are HTML."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import Locator, LogLocator, MaxNLocator
from matplotlib.transforms import Affine2D, Bbox, Transform
from numpy.typing import ArrayLike, NDArray

from metalp.report.plot_style import escape_label
from metalp.report.theme import GRID_COLOR, MUTED_COLOR, TEXT_COLOR, style_spines
from nearfirst.common.plot_style import (
    choose_mantissas,
    format_tick,
    needs_log_scale,
)
from nearfirst.report.svg import render_svg

HALF_WIDTH_PX, FULL_WIDTH_PX = 520, 1100

_CHARACTER_WIDTH_PX = 7  # estimated, since the browser chooses the font
_LINE_HEIGHT_PX = 14
_DPI = 72  # a point is then one pixel of the SVG
_RIGHT_MARGIN_PX, _BOTTOM_MARGIN_PX = 20, 42
_MAX_TICK_INTERVALS = 6
_MAX_DECADES = 9  # with a tick each
_MAX_LABEL_LENGTH = 60

AxisName = Literal["x", "y"]


class Chart:
    """A comparison has 40 charts, so each avoids the slow parts of Matplotlib.

    Margins are fixed, since a layout engine draws twice. Ticks are drawn as text and one grid line,
    since `Tick` objects take a third of the time.
    """

    def __init__(
        self,
        title: str,
        caption: str = "",
        width_px: int = HALF_WIDTH_PX,
        height_px: int = 270,
        top_px: int = 26,
    ) -> None:
        self.title, self.caption = title, caption
        self.legend: dict[str, str] = {}  # colors by label
        self._width_px, self._height_px, self._top_px = width_px, height_px, top_px
        self._figure = Figure(figsize=(width_px / _DPI, height_px / _DPI), dpi=_DPI, frameon=False)
        self.axes = self._figure.add_axes((0, 0, 1, 1), facecolor="none", autoscale_on=False)
        style_spines(self.axes)
        self.axes.xaxis.set_visible(False)
        self.axes.yaxis.set_visible(False)
        self.axes.set_title("", y=1)  # or Matplotlib measures the axes to position it

    def set_axis(
        self,
        name: AxisName,
        label: str,
        low: float,
        high: float,
        is_integer: bool = False,
        unit: str = "",
    ) -> None:
        """A linear axis with round ticks. An empty range is widened."""
        if math.isclose(low, high):
            margin = 1.0 if is_integer else abs(high) / 10 or 1.0
            low, high = low and low - margin, high + margin
        locator = MaxNLocator(_MAX_TICK_INTERVALS, steps=(1, 2, 5, 10), integer=is_integer)
        self._draw_axis(name, label, low, high, locator, unit)

    def set_positive_axis(self, name: AxisName, label: str, minimum: float, maximum: float) -> None:
        """An axis for values from `minimum` to `maximum`: from zero, or logarithmic."""
        if needs_log_scale(minimum, maximum):
            self.axes.set(**{f"{name}scale": "log"})
            locator = LogLocator(subs=choose_mantissas(minimum, maximum), numticks=_MAX_DECADES)
            self._draw_axis(name, label, minimum / 1.2, maximum * 1.2, locator)
        else:
            self.set_axis(name, label, 0, maximum * 1.05)

    def set_y_labels(self, label: str, tick_labels: Mapping[float, str]) -> None:
        """Also positions the axes, whose left margin fits the longest of `tick_labels`."""
        left_px = _CHARACTER_WIDTH_PX * (max(map(len, tick_labels.values()), default=0) + 2)
        right_px, top_px = self._width_px - _RIGHT_MARGIN_PX, self._height_px - self._top_px
        bounds_px = Bbox([[left_px, _BOTTOM_MARGIN_PX], [right_px, top_px]])
        self.axes.set_position(bounds_px.transformed(self._figure.transFigure.inverted()))
        self._draw_text(label, self._figure.transFigure, (0, 1), (0, -12), "left")
        for y, text in tick_labels.items():
            self._draw_text(text, self.axes.get_yaxis_transform(), (0, y), (-7, -4), "right")

    def _draw_axis(
        self, name: AxisName, label: str, low: float, high: float, locator: Locator, unit: str = ""
    ) -> None:
        low, high = (self.axes.set_xlim if name == "x" else self.axes.set_ylim)(low, high)
        ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
        tick_labels = {tick: format_tick(tick) + unit for tick in ticks}
        label = escape_label(label, _MAX_LABEL_LENGTH)
        along, across = np.repeat(ticks, 3), np.tile([0, 1, np.nan], len(ticks))
        if name == "x":
            grid, transform = (along, across), self.axes.get_xaxis_transform()
            for x, text in tick_labels.items():
                self._draw_text(text, transform, (x, 0), (0, -18), "center")
            self._draw_text(label, self.axes.transAxes, (0.5, 0), (0, -37), "center")
        else:
            grid, transform = (across, along), self.axes.get_yaxis_transform()
            self.set_y_labels(label, tick_labels)
        self.axes.plot(*grid, transform=transform, color=GRID_COLOR, linewidth=1, zorder=0)

    def draw_segments(self, start: ArrayLike, end: ArrayLike, y: ArrayLike, **style: Any) -> None:
        """Draw horizontal segments as one path, with the `Line2D` properties in `style`."""
        if gaps := [np.nan] * np.size(y):
            self.axes.plot(np.c_[start, end, gaps].ravel(), np.c_[y, y, gaps].ravel(), **style)

    def draw_points(
        self, x: ArrayLike, y: ArrayLike, color: str, diameter_px: float = 5.5, alpha: float = 0.7
    ) -> None:
        """As zero-length segments with round caps, which take fewer bytes than markers."""
        style = {"color": color, "alpha": alpha, "linewidth": diameter_px, "zorder": 3}
        self.draw_segments(x, x, y, solid_capstyle="round", **style)

    def draw_vertical_line(
        self, x: float, label: str, color: str, is_raised: bool = False, is_dashed: bool = False
    ) -> None:
        """`label` is at the top, and one line higher if `is_raised`."""
        top = 1 + is_raised * _LINE_HEIGHT_PX / self.axes.bbox.height
        transform = self.axes.get_xaxis_transform()
        (line,) = self.axes.plot([x, x], [0, top], color=color, transform=transform, clip_on=False)
        if is_dashed:
            line.set(linestyle="--", linewidth=1.2)
        end_px = transform.transform((x, top))[0] + _CHARACTER_WIDTH_PX * len(label)
        offset_px, alignment = (5, "left") if end_px <= self.axes.bbox.x1 else (-5, "right")
        self._draw_text(label, transform, (x, top), (offset_px, -9), alignment, TEXT_COLOR)

    def _draw_text(
        self,
        text: str,
        transform: Transform,
        point: tuple[float, float],
        offset_px: tuple[int, int],
        alignment: str,
        color: str = MUTED_COLOR,
    ) -> None:
        transform += Affine2D().translate(*offset_px)
        self._figure.text(*point, text, transform=transform, ha=alignment, color=color)

    def render_svg(self) -> str:
        return render_svg(self._figure, self.title)


def sample_evenly(count: int, max_count: int) -> NDArray[np.intp]:
    """At most `max_count` evenly spaced indices below `count`, the first and the last included."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.intp)
