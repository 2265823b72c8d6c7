"""The kinds of figure, and which variables each one shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metalp.analysis.result import Ranking, Variable
from metalp.errors import InputError
from metalp.report.lp_plots import plot_intervals, plot_partitions, plot_score_functions
from metalp.report.plot_style import ScreeningFigure
from metalp.report.target_plot import plot_target


@dataclass(frozen=True)
class FigureKind:
    title: str
    caption: str  # a format string, in which `level` is the confidence level
    plot: Callable[[Ranking, Sequence[Variable]], ScreeningFigure]
    default_variable_count: int
    is_plottable: Callable[[Variable], object]
    needs_rows: bool = True


FIGURE_KINDS = {
    "target": FigureKind(
        "The target by quantile",
        "The target in each quantile bin, or category, of the leading variables, with any groups "
        "pooled. A slope is a difference in location, a U or an arch one in spread, and any "
        "other departure from a flat line one in shape.",
        plot_target,
        6,
        lambda variable: variable.evidence.profile,
    ),
    "intervals": FigureKind(
        "Intervals per variable",
        "{level:.0%} intervals for the LP statistics. A label names the category, or the target's "
        "class, that is contrasted with the preceding ones, or a numeric target's higher score "
        "(T2 is its spread). Only the largest contrasts are shown, and those between categories "
        "are not location, spread or shape.",
        plot_intervals,
        50,
        lambda variable: variable.lp,
        needs_rows=False,
    ),
    "partitions": FigureKind(
        "LP across partitions",
        "The largest statistic of each leading variable, computed in each partition. Groups "
        "that spread wider than random partitions are heterogeneous, or smaller.",
        plot_partitions,
        4,
        lambda variable: variable.evidence.random or variable.evidence.groups,
    ),
    "scores": FigureKind(
        "Score functions",
        "The orthonormal scores of leading variables, against the share of rows at or below "
        "each value. They adapt to ties: steps for counts, curves for measurements.",
        plot_score_functions,
        4,
        lambda variable: variable.evidence.curves,
    ),
}


def draw_figures(result: Ranking) -> dict[str, ScreeningFigure]:
    """Every figure for which `result` has the data, by kind."""
    return {
        kind: FIGURE_KINDS[kind].plot(result, variables)
        for kind in FIGURE_KINDS
        if (variables := _choose_variables(result, kind))
    }


def draw_figure(result: Ranking, kind: str, names: Sequence[str] | None) -> ScreeningFigure:
    if kind not in FIGURE_KINDS:
        raise InputError(f"kind must be one of {', '.join(FIGURE_KINDS)}, got {kind!r}")
    if names is None:
        variables = _choose_variables(result, kind)
    else:
        variables = _load_figure_data(result, kind, [result[name] for name in names])
    unplottable = [v.name for v in variables if not FIGURE_KINDS[kind].is_plottable(v)]
    if unplottable or not variables:
        subject = repr(unplottable[0]) if unplottable else "any variable"
        message = f"the result has no data for the {kind!r} figure of {subject}"
        if FIGURE_KINDS[kind].needs_rows and not (result.settings.figures or result.rescreen):
            message += "; it needs the rows, so screen a local table with figures=True"
        raise InputError(message)
    return FIGURE_KINDS[kind].plot(result, variables)


def _choose_variables(result: Ranking, kind: str) -> list[Variable]:
    variables = [variable for variable in result if variable.lp]
    if kind == "scores":
        # A binary variable has only one step, so it comes last.
        variables = [v for v in variables if result.settings.paper or not v.evidence.levels]
        variables.sort(key=lambda variable: variable.type == "binary")
    leading = variables[: FIGURE_KINDS[kind].default_variable_count]
    return list(filter(FIGURE_KINDS[kind].is_plottable, _load_figure_data(result, kind, leading)))


def _load_figure_data(result: Ranking, kind: str, variables: list[Variable]) -> list[Variable]:
    """`variables`, with what `figures=True` would have computed for them."""
    if result.rescreen is None or not (variables and FIGURE_KINDS[kind].needs_rows):
        return variables
    rescreened = result.rescreen(tuple(variable.name for variable in variables))
    return [rescreened.get(variable.name) or variable for variable in variables]
