"""Finds the header and the first data row among a file's titles, comments and units."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from nearfirst.common.formatting import format_count, format_row
from nearfirst.tables.arrow_utils import Names
from nearfirst.tables.column_names import find_matching_columns
from nearfirst.tables.options import ReadOptions
from nearfirst.tables.type_inference import DEFAULT_MISSING, is_number
from protocol.errors import UsageError

# Excel's separator line, a Markdown fence, an empty comment, and a rule under the header.
NON_DATA_LINE = re.compile(r"\s*(sep=.?|```\w*|#+|[\s:+|]*[-=_]{3}[-=_\s:+|]*)?\s*")
_QUANTITY = re.compile(r"(^|[\s<>~=$€£])[-+]?\d+([.,]\d+)?($|[\s*%a-zA-Z])")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
Rows = list[list[str]]
SAMPLE_ROWS = 300  # the second half must lie below any title, since it shows the column types
_MAX_UNIT_ROWS = 3  # a logger writes units, and then each column's statistic


class HeaderLayout(NamedTuple):
    header_index: int  # -1 if the columns have no names
    data_indices: list[int]  # of the sampled data rows
    repeatable_indices: list[int]  # of the rows above the data that cannot be data themselves
    notes: tuple[str, ...]


def get_sample_row_count(options: ReadOptions) -> int:
    return SAMPLE_ROWS + max(options.header_row or 0, options.data_row or 0)


def find_layout(sample: Rows, options: ReadOptions, expected_names: Names) -> HeaderLayout:
    """`expected_names` identify a header that would otherwise be taken for data."""
    indices = (i for i, row in enumerate(sample) if not NON_DATA_LINE.fullmatch("".join(row)))
    if not (rows := {index: [cell.strip() for cell in sample[index]] for index in indices}):
        raise UsageError("the file is empty")
    classifier = _RowClassifier(list(rows.values()), options)
    if options.header_row is None:
        header = _find_header(rows, classifier, expected_names)
    elif (header := options.header_row - 1) >= 0 and header not in rows:
        raise UsageError(f"row {header + 1}, which --header-row names, is empty")
    below = [index for index in rows if index > header]
    if options.data_row is None:
        data = [index for index in below if not classifier.is_comment(rows[index])]
        # The units recur wherever the header does, so only the rows before that are compared.
        end = next((index for index in data if rows[index] == rows.get(header)), len(sample))
        for _ in range(_MAX_UNIT_ROWS if header >= 0 else 0):
            if classifier.begins_with_units([rows[index] for index in data if index < end]):
                del data[0]
    elif options.data_row - 1 <= header:
        raise UsageError(f"--data-row must lie below the header, which is row {header + 1}")
    else:
        data = [index for index in below if index >= options.data_row - 1]
    if not data:
        raise UsageError("the file has column names but no data rows")
    notes = []
    if titles := [index for index in rows if index < header]:
        notes.append(
            f"Skipped {format_count(len(titles), 'row')} above the header in row {header + 1}, "
            f"starting with {format_row(rows[titles[0]])}; --header-row names another row."
        )
    if skipped_count := below.index(data[0]):
        skipped = format_count(skipped_count, "row")
        notes.append(f"Skipped {skipped} below the header: {format_row(rows[below[0]])}.")
    if options.footer_rows:
        notes.append(f"Skipped {format_count(options.footer_rows, 'row')} at the end.")
    preamble = [i for i in rows if i < data[0] and classifier.can_repeat(rows[i], i == header)]
    return HeaderLayout(header, data, preamble, tuple(notes))


def name_columns(sample: Rows, layout: HeaderLayout, options: ReadOptions) -> tuple[str, ...]:
    """A unique name for each field of a data row: `unnamed N` for none, `x (2)` for a second x."""
    widths = Counter(map(len, rows := [sample[index] for index in layout.data_indices]))
    width = widths.most_common(1)[0][0]
    if layout.header_index < 0:
        width = max(widths) if options.data_row else width
        return tuple(f"column{index + 1}" for index in range(width))
    header = sample[layout.header_index]
    names = [" ".join(unicodedata.normalize("NFC", name).split()) for name in header]
    if names[0] == "#" and len(names) == width + 1:
        del names[0]  # it marks the header as a comment
    names[0] = names[0].lstrip("# ") or names[0]
    if len(names) not in widths:
        is_too_long = any(names[width:]) and options.header_row is None
        if is_too_long or any("".join(row[len(names) :]).strip() for row in rows):
            raise _create_width_error(layout.header_index, header, layout.data_indices[0], width)
        names = names if any(names[width:]) else [*names, *[""] * width][:width]
    unique_names: dict[str, None] = {}
    for index, name in enumerate(names):
        stem, copy_count = name or f"unnamed {index + 1}", 1
        while (name := stem if copy_count == 1 else f"{stem} ({copy_count})") in unique_names:
            copy_count += 1
        unique_names[name] = None
    return tuple(unique_names)


def _create_width_error(index: int, header: Names, data_index: int, width: int) -> UsageError:
    remedy = f"give --header-row 0 --data-row {data_index + 1} to number the columns"
    if len(header) > width:
        remedy += f", or --header-row {index + 1} to pad the rows, or put the names in quotes"
    return UsageError(
        f"the header in row {index + 1}, {format_row(header)}, has "
        f"{format_count(len(header), 'name')}, but the rows have {format_count(width, 'field')}; "
        f"{remedy}; if the separator is wrong, give --separator"
    )


class _RowClassifier:
    """Tells data rows from header rows, by the sample's second half, which is past any title."""

    def __init__(self, rows: Rows, options: ReadOptions) -> None:
        self._missing = {*DEFAULT_MISSING, *options.missing}
        rows = [row for row in rows if not row[0].startswith("#")] or rows
        body = rows[len(rows) // 2 :]
        self.width = Counter(map(len, body)).most_common(1)[0][0]
        columns = list(zip(*(row for row in body if len(row) == self.width), strict=True))
        self._filled_indices = [index for index, column in enumerate(columns) if any(column)]
        masks = ([*map(is_number, self._drop_missing(column))] for column in columns)
        self._numeric_indices = [i for i, m in enumerate(masks) if 2 * sum(m) >= len(m) > 0]

    def _drop_missing(self, cells: Iterable[str]) -> list[str]:
        return [cell for cell in cells if cell not in self._missing]

    def _get_numeric_cells(self, row: Names) -> list[str]:
        return self._drop_missing(row[index] for index in self._numeric_indices if index < len(row))

    def _spans_table(self, row: Names) -> bool:
        filled_count = sum(index < len(row) and row[index] != "" for index in self._filled_indices)
        return 2 * filled_count > len(self._filled_indices) and (self.width == 1 or any(row[1:]))

    def count_words(self, row: Names) -> int:
        """Distinct words above numeric columns. Names differ, whereas units and groups repeat."""
        return len({cell for cell in self._get_numeric_cells(row) if not is_number(cell)})

    def can_repeat(self, row: Names, is_header: bool) -> bool:
        return self.count_words(row) > 0 or (is_header and len(row) > 1 and not self.is_data(row))

    def is_comment(self, row: Names) -> bool:
        return row[0].startswith("#") and (len(row) != self.width or row[0] == "#")

    def is_data(self, row: Names) -> bool:
        cells = self._get_numeric_cells(row)
        is_full = len(row) == self.width and (self._spans_table(row) or len(cells) > 1)
        return is_full and 2 * sum(map(is_number, cells)) > len(cells)

    def has_only_years(self, row: Names) -> bool:
        numbers = list(filter(is_number, self._get_numeric_cells(row)))
        return len(set(numbers)) == len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers))

    def rank_header(self, row: Names) -> tuple[bool, bool, int, int]:
        row = row[1:] if row[0] == "#" and len(row) > self.width else row
        has_unnamed_index = len(row) == self.width and not row[0] and all(row[1:])
        is_full = self._spans_table(row) or has_unnamed_index
        word_count = self.count_words(row)
        return is_full, word_count > 0, -sum(map(bool, row[self.width :])), word_count

    def has_recurring_value(self, row: Names, later_rows: Iterable[Names]) -> bool:
        """Whether a value of the row recurs in its column, as no name or unit does."""
        cells = {(index, cell) for index, cell in enumerate(row) if cell not in self._missing}
        return any(pair in cells for later_row in later_rows for pair in enumerate(later_row))

    def begins_with_units(self, rows: Rows) -> bool:
        """Whether the first row has words above the numbers. A missing-value marker would recur."""
        if len(rows) < 2 or not (words := self._get_numeric_cells(rows[0])):
            return False
        if any(is_number(cell) or _QUANTITY.search(cell) for cell in self._drop_missing(rows[0])):
            return False
        is_unit_row = (len(words) > 1 or words[0][0] in "[(") and any(map(str.isalpha, str(words)))
        return is_unit_row and not self.has_recurring_value(rows[0], rows[1:])


def _find_header(rows: dict[int, list[str]], classifier: _RowClassifier, expected: Names) -> int:
    candidates: list[int] = []
    for index, row in rows.items():
        # One row of numbers may be an export's metadata. Two consecutive ones are the table.
        if candidates and classifier.is_data(row) and classifier.is_data(rows[candidates[-1]]):
            break
        candidates.append(index)
    ranks = {index: classifier.rank_header(rows[index]) for index in candidates}
    header = max(candidates, key=ranks.__getitem__)
    # An empty row ends a title, so an equally ranked row below one may be the true header.
    for index in candidates[1:10]:
        begins_block = index > header and index - 1 not in rows and index + 1 in rows
        later_rows = [row for later_index, row in rows.items() if later_index > index]
        is_alternative = (
            begins_block and ranks[index] == ranks[header] and rows[index] != rows[header]
        )
        if is_alternative and not classifier.has_recurring_value(rows[index], later_rows):
            choices = f"in row {header + 1} or in row {index + 1}"
            raise UsageError(f"the column names could be {choices}; choose one with --header-row")
    row, row_below = rows[header], rows.get(header + 1, [])
    is_expected = any(find_matching_columns(name, row) for name in expected)
    has_years = classifier.has_only_years(row) and not classifier.has_only_years(row_below)
    if is_expected or has_years or not classifier.is_data(row):
        return header
    if 1 < len(row_above := rows.get(header - 1, [])) != classifier.width:
        raise _create_width_error(header - 1, row_above, header, classifier.width)
    raise UsageError(
        f"row {header + 1}, {format_row(row)}, looks like data and not column names; give "
        f"the row of names, as in --header-row {header + 1}, or --header-row 0 if there is none"
    )
