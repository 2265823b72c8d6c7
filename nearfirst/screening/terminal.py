"""The ranked table."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from metalp import Screening
from metalp.report.formatting import (
    format_effect,
    format_headline,
    format_method,
    format_p_value,
    get_leading_i2,
)
from protocol.console import escape_control_characters

_MAX_ROWS = 60
_PIPED_WIDTH = 160


def print_screening(result: Screening) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPED_WIDTH)
    console.print(Text(escape_control_characters(format_headline(result)), style="bold"))
    console.print(Text(escape_control_characters(format_method(result)), style="dim"))
    if result.variables:
        console.print(_build_table(result))
    if (hidden := len(result.variables) - _MAX_ROWS) > 0:
        console.print(f"{hidden:,} more follow; --json and --out give them all.")
    for note in result.notes:
        console.print(Text(escape_control_characters(note)), soft_wrap=True)


def _build_table(result: Screening) -> Table:
    shown = result.variables[:_MAX_ROWS]
    with_i2 = any(get_leading_i2(variable) is not None for variable in shown)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("variable", overflow="fold")
    table.add_column("type", no_wrap=True)
    for heading in ["n", "effect", "p adj.", *["I²"] * with_i2]:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("how it differs", overflow="fold")
    for variable in shown:
        i2 = get_leading_i2(variable)
        table.add_row(
            Text(escape_control_characters(variable.name)),
            variable.type,
            f"{variable.n:,}",
            format_effect(variable.effect),
            format_p_value(variable.p_adjusted),
            *["" if i2 is None else f"{i2:.0f}%"] * with_i2,
            Text(escape_control_characters(variable.differs or "not selected")),
            style=None if variable.selected else "dim",
        )
    return table
