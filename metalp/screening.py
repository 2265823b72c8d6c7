"""The public result type: a `Ranking` that can draw its figures and write its report.

`metalp.report` is imported on first use, because it loads Matplotlib and Jinja2.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metalp.analysis.column_analysis import ColumnResult
from metalp.analysis.design import DesignSummary
from metalp.analysis.result import Ranking, rank_variables
from metalp.settings import Settings

if TYPE_CHECKING:
    from metalp.report.plot_style import ScreeningFigure


@dataclass(frozen=True, repr=False)
class Screening(Ranking):
    """The ranked variables. Iterating yields each `Variable`; indexing and `in` take its name."""

    def _repr_html_(self) -> str:
        from metalp.report.html import render_notebook_table

        return render_notebook_table(self)

    def plot(
        self, kind: str = "intervals", variables: str | Sequence[str] | None = None
    ) -> "ScreeningFigure":
        """Draw a Matplotlib figure: "intervals", "target", "partitions" or "scores".

        `variables` names the variables to show. The default is the highest-ranked ones.
        """
        from metalp.report.figures import draw_figure

        return draw_figure(self, kind, [variables] if isinstance(variables, str) else variables)

    def draw_figures(self) -> dict[str, "ScreeningFigure"]:
        """Draw every figure for which the result has the data, and return them by kind."""
        from metalp.report.figures import draw_figures

        return draw_figures(self)

    def save_report(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the report, with its figures, as one HTML file that needs no network."""
        from metalp.report.html import render_figures, render_report

        page = render_report(self, "a table", render_figures(self))
        try:
            with open(path, "wb" if overwrite else "xb") as file:
                file.write(page)
        except FileExistsError:
            raise FileExistsError(f"{path} exists; pass overwrite=True to replace it") from None


def build_screening(
    columns: Iterable[ColumnResult], outline: DesignSummary, settings: Settings
) -> Screening:
    return Screening(**vars(rank_variables(columns, outline, settings)))
