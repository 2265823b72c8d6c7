"""`table`."""

from pathlib import Path
from typing import Annotated

import typer

from nearfirst.cli.options import ReadOptionsGroup, parse_names
from nearfirst.cli.screen import MinCount, PersonColumn, ShareLabels, build_disclosure_policy
from nearfirst.cli.typer_adapter import accept_variables, create_class_group, declare_option
from sensor_node.options import SensorOptions

_NOT_FOR_TABLES = set(SensorOptions._fields) - {"center", "key", "give_up", "ready_file"}


@accept_variables
def serve_table(
    *,
    data: Annotated[
        Path, typer.Argument(help="A CSV, Parquet or Excel file, or a directory of them.")
    ],
    options: Annotated[SensorOptions, create_class_group(SensorOptions, "Node", _NOT_FOR_TABLES)],
    name: Annotated[
        str | None,
        declare_option(
            "Node", "Its name where there is no key. Default: the file's.", "--name", metavar="NAME"
        ),
    ] = None,
    columns: Annotated[
        str | None, declare_option("Privacy", "Offer only these. Default: all.", metavar="A,B")
    ] = None,
    share_labels: ShareLabels = None,
    person_column: PersonColumn = None,
    min_count: MinCount = None,
    reading: ReadOptionsGroup,
) -> None:
    """Join a center with a private table, and answer `nearfirst screen` with summaries.

    No row leaves the node, nor by default the labels of a column with over two categories.
    It reads the file once, when it starts.

    Example: nearfirst table clinic.csv --key clinic.key
    """
    from nearfirst.screening.table_node import serve_file

    policy = build_disclosure_policy(min_count, person_column, share_labels)
    raise typer.Exit(
        serve_file(data, options._replace(name=name), parse_names(columns), policy, reading)
    )
