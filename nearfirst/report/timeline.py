"""One round, drawn after Figure 2 of Marano, Matta and Willett: labels along the time axis."""

import numpy as np
from numpy.typing import NDArray

from metalp.report.theme import AXIS_COLOR, BLUE, GREEN, ORANGE, RED
from nearfirst.common.formatting import format_number
from nearfirst.report.chart import Chart, sample_evenly
from nearfirst.storage.run_directory import Columns, SavedRun

_MAX_NAMED_ROWS = 24  # with more labels, rows are unnamed and share a fixed height
_MAX_ROWS = 200
_MAX_BROADCASTS = 24  # of each kind
_ROW_HEIGHT_PX = 19
_UNNAMED_ROWS_HEIGHT_PX = 250
_MARGINS_PX = 90


def plot_timeline(run: SavedRun, title: str, width_px: int) -> Chart | None:
    """A row for each label, nearest on top, that ends where the label reaches the center."""
    if not (messages := run.messages):
        return None
    query = {name: column[run.typical_row] for name, column in run.queries.items()}
    rows = np.flatnonzero(messages["kind"] == "label")
    label_count, has_distances = len(rows), np.isfinite(messages["distance"][rows]).any()
    rows = rows[np.argsort(messages["distance" if has_distances else "time_ms"][rows])]
    rows = _sample_rows(rows, messages["outcome"][rows] == "used")
    labels = {name: column[rows] for name, column in messages.items()}

    is_named = len(rows) <= _MAX_NAMED_ROWS
    row_names = _format_row_names(labels, query["labels_suppressed"]) if is_named else []
    row_count = len(row_names) or len(rows)
    rows_px = _ROW_HEIGHT_PX * max(row_count, 2) if is_named else _UNNAMED_ROWS_HEIGHT_PX
    caption = _format_caption(query, label_count, len(rows))
    chart = Chart(title, caption, width_px, _MARGINS_PX + rows_px, top_px=50)
    end_ms = 1.04 * float(np.nanmax([*messages["time_ms"], query["latency_ms"], 0.0]))
    chart.set_axis("x", "milliseconds since the center took the query", 0, end_ms)
    chart.axes.set_ylim(row_count - 0.3, -1.3)
    order = "nearest first" if has_distances else "in order of arrival"
    chart.set_y_labels(f"labels, {order}", dict(enumerate(row_names)))

    if row_count > len(rows):
        chart.axes.axhline(len(rows), color=AXIS_COLOR, linestyle="--", linewidth=1.2)
    _draw_labels(chart, labels, diameter_px=11 if is_named else 5.5)
    _draw_broadcasts(chart, messages)
    chart.draw_vertical_line(query["latency_ms"], "answer", GREEN)
    return chart


def _sample_rows(rows: NDArray[np.intp], is_used: NDArray[np.bool_]) -> NDArray[np.intp]:
    """At most `_MAX_ROWS`, in order. Used labels are sampled separately, since they are few."""
    if len(rows) <= _MAX_ROWS:
        return rows
    groups = np.flatnonzero(is_used), np.flatnonzero(~is_used)
    samples = [group[sample_evenly(len(group), _MAX_ROWS // 2)] for group in groups]
    return rows[np.sort(np.concatenate(samples))]


def _format_row_names(labels: Columns, suppressed_count: float) -> list[str]:
    """A name for each label, and then one for all the suppressed sensors."""
    names = [
        f"sensor {sensor:.0f}" + (f" at {format_number(distance)}" if np.isfinite(distance) else "")
        for sensor, distance in zip(labels["sensor"], labels["distance"], strict=True)
    ]
    return [*names, f"{suppressed_count:,.0f} silent"] if suppressed_count > 0 else names


def _draw_labels(chart: Chart, labels: Columns, diameter_px: float) -> None:
    is_lost = np.isnan(labels["time_ms"])
    is_used, is_late = labels["outcome"] == "used", labels["late"] == 1
    for outcome, color, mask in (
        ("used in the answer", BLUE, is_used),
        ("not needed", AXIS_COLOR, ~is_used & ~is_late & ~is_lost),
        ("came after STOP, not used", ORANGE, ~is_used & is_late & ~is_lost),
        ("sent, but never arrived", RED, is_lost),
    ):
        if mask.any():
            rows, times_ms = np.flatnonzero(mask), np.nan_to_num(labels["time_ms"][mask])
            chart.draw_segments(np.zeros(len(rows)), times_ms, rows, color=color, alpha=0.22)
            chart.draw_points(times_ms, rows, color, diameter_px, alpha=1)
            chart.legend[outcome] = color


def _draw_broadcasts(chart: Chart, messages: Columns) -> None:
    for kind, name, color in (("query", "query", AXIS_COLOR), ("stop", "STOP", RED)):
        times_ms = np.unique(messages["time_ms"][messages["kind"] == kind])
        for index, time_ms in enumerate(times_ms[:_MAX_BROADCASTS]):
            label = "" if index else name
            chart.draw_vertical_line(time_ms, label, color, kind == "stop", is_dashed=index > 0)
        if len(times_ms) > 1:
            chart.caption += f" An upright dashed line repeats the {name}."


def _format_caption(query: dict[str, float], label_count: int, drawn_count: int) -> str:
    text = f"Query {query['query']:,.0f}, chosen for a latency near the median: "
    text += f"{label_count:,} sent"
    if query["labels_suppressed"] > 0:
        text += f", and {query['labels_suppressed']:,.0f} sensors heard it and stayed silent"
    return text + "." + f" {drawn_count} of the labels are drawn." * (drawn_count < label_count)
