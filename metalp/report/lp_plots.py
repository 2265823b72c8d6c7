"""The paper's three plots: intervals per variable, LP across partitions, and score functions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from metalp.analysis.inference import Score
from metalp.analysis.result import Ranking, Variable
from metalp.data.columns import format_level
from metalp.report.formatting import get_leading_score
from metalp.report.plot_style import (
    GROUPED_COLOR,
    UNGROUPED_COLOR,
    ScreeningFigure,
    add_legend,
    create_grid,
    escape_label,
)
from metalp.report.theme import AXIS_COLOR, MUTED_COLOR

_SCORE_MEANINGS = ("location", "spread", "shape", "shape")  # one panel for each
_SERIES_OFFSET = 0.16  # of two series from their variable's row, in rows
_MAX_CONTRAST_NAME_LENGTH = 14  # a level and a class then fit in one panel


def plot_intervals(result: Ranking, variables: Sequence[Variable]) -> ScreeningFigure:
    settings = result.settings
    rows = [_choose_panel_scores(result, variable) for variable in variables]
    has_contrasts = any(
        _format_contrast(result, variable, score)
        for variable, scores in zip(variables, rows, strict=True)
        for score in scores.values()
    )
    row_height_inches = 0.46 if has_contrasts else 0.26
    panel_count = 1 + max(max(scores) for scores in rows)
    figure, (panels,) = create_grid(1, panel_count, 1.5 + row_height_inches * len(variables))
    is_random = settings.paper and (settings.partitions or result.groups)
    ungrouped_style = (
        UNGROUPED_COLOR,
        "random partitions" if is_random else "whole table, or any random partitions",
    )
    main_style = _get_grouped_style(result) if result.groups else ungrouped_style

    # One artist for each series: one for each interval would take longer than the screening.
    series: dict[tuple[Axes, str, str], list[tuple[float, ...]]] = defaultdict(list)
    for row, (variable, scores) in enumerate(zip(variables, rows, strict=True)):
        ungrouped = variable.evidence.ungrouped
        offset = _SERIES_OFFSET if ungrouped else 0
        for panel_index, score in scores.items():
            axes = panels[panel_index]
            for plotted, y, style in (
                (ungrouped and ungrouped.find_matching_score(score), row - offset, ungrouped_style),
                (score, row + offset, main_style),
            ):
                if plotted:
                    low, high = np.clip(plotted.distribution.interval(settings.level), -1, 1)
                    series[axes, *style].append((y, low, plotted.estimate, high))
            if contrast := _format_contrast(result, variable, score):
                transform = axes.get_yaxis_transform()
                axes.text(
                    0.02,
                    row - offset - 0.16,
                    contrast,
                    transform=transform,
                    size=7,
                    color=MUTED_COLOR,
                )
    for (axes, color, name), intervals in series.items():
        ys, lows, estimates, highs = zip(*intervals, strict=True)
        axes.hlines(ys, lows, highs, color=color, linewidth=1.4)
        axes.plot(estimates, ys, "o", color=color, markersize=3.5, label=name)

    for j, (axes, meaning) in enumerate(zip(panels, _SCORE_MEANINGS, strict=False), start=1):
        axes.axvline(0, color=AXIS_COLOR, linewidth=0.8, zorder=0.6)
        axes.set(xlabel=f"LP{j} ({meaning})", ylim=(len(variables) - 0.5, -0.6), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(4))
        transform = axes.get_yaxis_transform()
        axes.hlines(range(len(variables)), 0, 1, "#eeeeee", lw=0.8, transform=transform, zorder=-1)
    panels[0].set_yticks(range(len(variables)), [escape_label(v.name) for v in variables])
    add_legend(figure)
    return figure


def plot_partitions(result: Ranking, variables: Sequence[Variable]) -> ScreeningFigure:
    figure, (panels,) = create_grid(1, len(variables), 3.2)
    for axes, variable in zip(panels, variables, strict=True):
        score = get_leading_score(variable)
        assert score is not None
        series = [
            (statistics.lp[:, score.j - 1, score.k - 1], *style)
            for statistics, style in (
                (variable.evidence.random, (UNGROUPED_COLOR, "random partitions")),
                (variable.evidence.groups, _get_grouped_style(result)),
            )
            if statistics
        ]
        values = np.concatenate([lp[~np.isnan(lp)] for lp, _, _ in series] + [[score.estimate]])
        edges = np.histogram_bin_edges(values, int(np.clip(2 * len(values) ** 0.5, 12, 40)))
        for lp, color, name in series:
            axes.hist(lp[~np.isnan(lp)], edges.tolist(), color=color, alpha=0.55, label=name)
        contrast = _format_contrast(result, variable, score)
        axes.set_xlabel(f"LP{score.j} of {escape_label(variable.name)}\n{contrast}".strip())
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    panels[0].set_ylabel("partitions")
    add_legend(figure)
    return figure


def plot_score_functions(result: Ranking, variables: Sequence[Variable]) -> ScreeningFigure:
    curves = [v.evidence.curves for v in variables if v.evidence.curves]
    panel_count = min(len(_SCORE_MEANINGS), max(len(curve.scores) for curve in curves))
    figure, grid = create_grid(len(variables), panel_count, 0.4 + 1.6 * len(variables))
    for panels, variable, curve in zip(grid, variables, curves, strict=True):
        edges = np.unique(np.append(0, curve.proportions.cumsum()))
        panels[0].set_ylabel(escape_label(variable.name), fontsize=9)
        for index, axes in enumerate(panels):
            if index >= len(curve.scores):
                axes.set_axis_off()
                continue
            steps = curve.scores[index][curve.proportions > 0]
            axes.axhline(0, color=AXIS_COLOR, linewidth=0.8, zorder=0.6)
            axes.step(edges, np.append(steps[0], steps), color=UNGROUPED_COLOR, linewidth=1)
            axes.set_title(f"T{index + 1}", fontsize=9)
    return figure


def _get_grouped_style(result: Ranking) -> tuple[str, str]:
    return GROUPED_COLOR, f"by {escape_label(result.settings.by or '')}"


def _has_level_contrasts(result: Ranking, variable: Variable) -> bool:
    return bool(variable.evidence.levels) and not result.settings.paper


def _choose_panel_scores(result: Ranking, variable: Variable) -> dict[int, Score]:
    """By panel index: the largest LP[j, k] for each j, or the largest contrasts between levels."""
    scores = sorted(variable.lp, key=lambda score: -score.strength)
    if not result.target.classes:
        # A numeric target's higher scores appear only where one explains the selection.
        scores = [s for s in scores if s.k == 1 or (s is scores[0] and variable.selected)]
    if _has_level_contrasts(result, variable):
        return dict(enumerate(scores[: len(_SCORE_MEANINGS)]))
    return {score.j - 1: score for score in reversed(scores) if score.j <= len(_SCORE_MEANINGS)}


def _format_contrast(result: Ranking, variable: Variable, score: Score) -> str:
    """The level and the target's class that `score` contrasts with the preceding ones."""

    def escape_name(text: str) -> str:
        return escape_label(text, _MAX_CONTRAST_NAME_LENGTH)

    target, parts = result.target, []
    if variable.evidence.set_aside:  # only its missing-value indicator was screened
        parts.append("being missing")
    if _has_level_contrasts(result, variable):
        parts.append(escape_name(format_level(variable.evidence.levels[score.j])))
    if len(target.classes) > 2:
        parts.append(
            f"{escape_name(target.name)} = {escape_name(format_level(target.classes[score.k]))}"
        )
    elif score.k > 1:
        parts.append(f"T{score.k} of {escape_name(target.name)}")
    return "; ".join(parts)
