"""One sheet of an Excel or OpenDocument workbook."""

from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from nearfirst.common.formatting import format_list, quote_text
from nearfirst.tables import arrow_utils as arrow
from nearfirst.tables.arrow_utils import Column, Columns, Names
from nearfirst.tables.column_names import match_column
from nearfirst.tables.header_detection import (
    SAMPLE_ROWS,
    find_layout,
    get_sample_row_count,
    name_columns,
)
from nearfirst.tables.options import ReadOptions
from nearfirst.tables.type_inference import is_number
from protocol.errors import UsageError

_MAX_NOTE_ROWS = 20  # a sheet without numbers is a table only if it has more rows


def read_workbook(path: Path, options: ReadOptions, expected: Names) -> tuple[Columns, Names]:
    import fastexcel

    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        sheet_name = _choose_sheet(workbook, options.sheet)
        columns = _load_cells(workbook, sheet_name)
    except fastexcel.FastExcelError as error:
        raise UsageError("the workbook is damaged or needs a password") from error
    sample = _get_rows(columns, get_sample_row_count(options))
    layout = find_layout(sample, options, expected)
    columns = arrow.drop_blank_rows([column[layout.data_indices[0] :] for column in columns])
    row_count = max(len(columns[0]) - (options.footer_rows or 0), 0)
    notes = layout.notes
    if options.sheet is None and len(workbook.sheet_names) > 1:
        notes += (f"Read sheet {quote_text(sheet_name)}, the only one that shows a table.",)
    named_columns = zip(name_columns(sample, layout, options), columns, strict=True)
    return {name: column[:row_count] for name, column in named_columns}, notes


def _choose_sheet(workbook: Any, requested: str | None) -> str:
    names: list[str] = workbook.sheet_names
    if requested is not None:
        if requested not in names and requested.isdecimal() and 1 <= int(requested) <= len(names):
            return names[int(requested) - 1]
        return match_column(requested, names, kind="sheet")
    tables = names if len(names) == 1 else [name for name in names if _has_table(workbook, name)]
    if len(tables) != 1:
        raise UsageError(f"it has the sheets {format_list(tables or names)}; give --sheet")
    return tables[0]


def _has_table(workbook: Any, name: str) -> bool:
    """Whether the sheet is more than a cover or a page of notes."""
    sheet = workbook.load_sheet(name, header_row=None, n_rows=SAMPLE_ROWS, dtypes="string")
    rows = [
        row for row in _get_rows(sheet.to_arrow().columns, SAMPLE_ROWS) if sum(map(bool, row)) > 1
    ]
    has_numbers = any(is_number(cell) for row in rows for cell in row)
    return sheet.visible == "visible" and len(rows) > (1 if has_numbers else _MAX_NOTE_ROWS)


def _load_cells(workbook: Any, name: str) -> list[Column]:
    """Every cell as text. fastexcel rounds the numbers that it formats, so those are redone."""
    texts, numbers = (
        workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_arrow().columns
        for dtype in ("string", "float")
    )
    columns = []
    for text, number in zip(texts, numbers, strict=True):
        is_text = pc.invert(pc.match_substring_regex(text, r"^-?[0-9]+(\.[0-9]+)?$"))
        is_rounded = pc.not_equal(arrow.set_null_where(is_text, text).cast("f8"), number)
        exact = pc.if_else(is_rounded, number.cast("utf8"), text)
        columns.append(pc.coalesce(exact, text, arrow.make_strings([""])[0]))
    return columns


def _get_rows(columns: list[Column], row_count: int) -> list[list[str]]:
    cells = (column[:row_count].to_pylist() for column in columns)
    return [[cell or "" for cell in row] for row in zip(*cells, strict=True)]
