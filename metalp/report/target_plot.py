"""The plot of the target by quantile of a variable, which shows what a difference in shape is."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from metalp.analysis.design import Target
from metalp.analysis.result import Ranking, Variable
from metalp.analysis.target_profile import TargetProfile
from metalp.arrays import Floats, Ints
from metalp.data.columns import format_level
from metalp.report.plot_style import (
    FIGURE_WIDTH_INCHES,
    ScreeningFigure,
    add_legend,
    create_grid,
    escape_label,
)
from metalp.report.theme import BLUE, MUTED_COLOR

_MAX_COLUMNS = 3
_MAX_LEVELS = 12  # the most frequent ones; more tick labels would overlap
_MAX_LEVEL_NAME_LENGTH = 12
_TICK_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_Z_95 = 1.96


def plot_target(result: Ranking, variables: Sequence[Variable]) -> ScreeningFigure:
    target = result.target
    column_count = min(_MAX_COLUMNS, len(variables))
    row_count = -(-len(variables) // column_count)
    width_inches = min(FIGURE_WIDTH_INCHES, 2 + 4 * column_count)
    figure, grid = create_grid(row_count, column_count, 0.5 + 2.8 * row_count, width_inches)
    panels = figure.axes
    for axes, variable in zip(panels, variables, strict=False):
        profile = variable.evidence.profile
        assert profile is not None
        if variable.evidence.levels:
            bins, edges = _set_up_level_axis(axes, variable, profile)
        else:
            bins, edges = _set_up_quantile_axis(axes, variable, profile)
        if profile.target_quantiles is not None:
            _draw_target_quantiles(axes, edges, profile.target_quantiles[bins])
        elif profile.class_counts is not None and len(target.classes) == 2:
            _draw_class_proportion(axes, edges, profile.class_counts[bins])
        elif profile.class_counts is not None:
            _draw_stacked_classes(axes, edges, profile.class_counts[bins], target)
        axes.set_xlim(edges[0], edges[-1])
        axes.set_title(escape_label(variable.name), fontsize=10)
    for axes in panels[len(variables) :]:
        axes.remove()
    y_label = escape_label(target.name)
    if len(target.classes) == 2:
        y_label += f" = {escape_label(format_level(target.classes[1]))}"
    for row in grid:
        row[0].set_ylabel(y_label)
    add_legend(figure, column_count=min(6, 3 * column_count))
    return figure


def _set_up_quantile_axis(
    axes: Axes, variable: Variable, profile: TargetProfile
) -> tuple[Ints, Floats]:
    """Returns the indices of the bins to draw, and their edges on the axis."""
    edges = np.append(0, profile.row_counts.cumsum()) / profile.row_counts.sum()
    bins = np.arange(len(profile.row_counts))
    if variable.type == "time":  # the unit of the stored values is unknown here
        axes.xaxis.set_major_formatter(_format_percent)
        axes.set_xlabel("quantile", fontsize=8)
        return bins, edges
    ticked = np.unique(edges.searchsorted(_TICK_QUANTILES, "right") - 1)
    if variable.type == "binary":
        ticked, edges = bins, np.arange(len(edges), dtype=float)
    # A bin of tied values is labelled at its center, any other at its minimum.
    is_tied = profile.lower_bounds == profile.upper_bounds
    ticks = np.where(is_tied, (edges[:-1] + edges[1:]) / 2, edges[:-1])
    axes.set_xticks(ticks[ticked], _format_ticks(profile.lower_bounds[ticked]))
    if variable.type != "binary":
        axes.set_xlabel("value, spaced by quantile", fontsize=8)
    return bins, edges


def _format_ticks(values: Floats) -> list[str]:
    """Round increasing values to two significant digits of their smallest difference."""
    step = np.diff(values[np.isfinite(values)]).min(initial=np.inf)
    decimals = 1 - int(np.floor(np.log10(step))) if np.isfinite(step) else 2
    return [f"{round(value, max(0, decimals)) + 0.0:,.7g}" for value in values.tolist()]


def _format_percent(fraction: float, _tick_index: float) -> str:
    return f"{100 * fraction:.4g}%"


def _set_up_level_axis(
    axes: Axes, variable: Variable, profile: TargetProfile
) -> tuple[Ints, Floats]:
    """Returns the indices of the bins to draw, and their edges on the axis."""
    bins = np.sort(np.argsort(-profile.row_counts, kind="stable")[:_MAX_LEVELS])
    levels = [variable.evidence.levels[int(index)] for index in profile.lower_bounds[bins]]
    names = [escape_label(format_level(level), _MAX_LEVEL_NAME_LENGTH) for level in levels]
    edges = np.arange(len(bins) + 1.0)
    axes.set_xticks(edges[:-1] + 0.5, names)
    if len(bins) > 4:
        axes.tick_params("x", rotation=90)
    if len(bins) < len(profile.row_counts):
        axes.set_xlabel(f"the {len(bins)} most frequent of {len(profile.row_counts):,}", fontsize=8)
    return bins, edges


def _draw_band(
    axes: Axes, edges: Floats, low: Floats, high: Floats, alpha: float, name: str
) -> None:
    axes.stairs(high, edges, baseline=low, fill=True, color=BLUE, alpha=alpha, lw=0, label=name)


def _draw_target_quantiles(axes: Axes, edges: Floats, quantiles: Floats) -> None:
    lowest, lower, median, upper, highest = quantiles.T
    axes.use_sticky_edges = False
    axes.hlines(median, edges[:-1], edges[1:], color=BLUE, linewidth=2, label="median")
    _draw_band(axes, edges, lower, upper, 0.3, "middle 50%")
    _draw_band(axes, edges, lowest, highest, 0.15, "middle 80%")


def _draw_class_proportion(axes: Axes, edges: Floats, class_counts: Ints) -> None:
    """The second class's proportion in each bin, with Wilson's interval."""
    row_counts, positives = class_counts.sum(axis=1), class_counts[:, 1]
    proportions = positives / row_counts
    denominators = row_counts + _Z_95**2
    centers = (positives + _Z_95**2 / 2) / denominators
    margins = _Z_95 * np.sqrt(positives * (1 - proportions) + _Z_95**2 / 4) / denominators
    axes.hlines(proportions, edges[:-1], edges[1:], color=BLUE, lw=2, label="proportion")
    _draw_band(axes, edges, centers - margins, centers + margins, 0.2, "95% interval")
    overall = positives.sum() / row_counts.sum()
    axes.axhline(overall, color=MUTED_COLOR, linewidth=0.8, linestyle="--", label="overall")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(_format_percent)


def _draw_stacked_classes(axes: Axes, edges: Floats, class_counts: Ints, target: Target) -> None:
    proportions = class_counts / class_counts.sum(axis=1, keepdims=True)
    tops = proportions.cumsum(axis=1)
    class_count = len(target.classes)
    colormap = (
        colormaps["tab10"] if class_count <= 10 else colormaps["turbo"].resampled(class_count)
    )
    for index, value in enumerate(target.classes):
        axes.stairs(
            tops[:, index],
            edges,
            baseline=tops[:, index] - proportions[:, index],
            fill=True,
            color=colormap(index),
            linewidth=0,
            # A legend omits labels that start with an underscore.
            label=" " + escape_label(format_level(value), _MAX_LEVEL_NAME_LENGTH),
        )
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(_format_percent)
