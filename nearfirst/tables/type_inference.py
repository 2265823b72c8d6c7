"""Infers a parser for each column: its type, its decimal mark, or why it is ambiguous."""

import re
import shlex
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from metalp.data.identifiers import has_identifier_name
from nearfirst.common.formatting import quote_text
from nearfirst.tables import arrow_utils as arrow
from nearfirst.tables.arrow_utils import Column, Columns, clean_cells
from nearfirst.tables.column_names import match_column
from nearfirst.tables.dates import convert_to_iso
from nearfirst.tables.options import ReadOptions

DEFAULT_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null")

_GROUP_SPACES = " \u00a0\u202f\u2009'’"  # separate thousands under either decimal mark
_GROUP_MARKS = {".": "," + _GROUP_SPACES, ",": "." + _GROUP_SPACES}
# Five groups of thousands exhaust a float's precision. More are a list.
_NUMBER = {
    mark: rf"^[-+−]?((([0-9]+|[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}}){{1,5}})([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)([eE][-+]?[0-9]+)?|(?i:inf|infinity|nan))$"
    for mark, groups in _GROUP_MARKS.items()
}
ANY_NUMBER = re.compile("|".join(_NUMBER.values()))
_NUMBER_LIST = r"^-?[0-9.]+([,;|] ?-?[0-9.]+)+$"
_CODE = r"^([A-Za-z]{1,2}\d+[A-Za-z]?|\d+[A-Za-z]|\d+(-\d+)+)$"
_MISSING_MARKER = r"(?i)^(\W+|#.*|mm?|t|n\W?[ad]\W?|none|null|nil|missing|unknown|err(or)?)$"
_DECIMAL_HINT = "name the decimal mark with --decimal . or --decimal ,"
_QUANTITY = r"^[-+]?([$€£¥] ?[-+]?[0-9][0-9.,]*|[0-9][0-9.,]*[ \x{a0}]?[^0-9 ]{1,8})$"
_BOOLEANS = arrow.make_strings(("true", "false", "True", "False", "TRUE", "FALSE"))
_MAX_LEVELS = 10  # of a category such as "5 mg" or "3+"; more distinct numbers are measurements
_MAX_UNITS = 3  # in one column, as in g, kg and t
_PREFIX_ROWS = 100  # tested first, since they rule out most columns

Finding = tuple[int, str]  # the row index of an ambiguous cell, and the cause with its remedy


class CellParseError(Exception):
    """A cell does not fit its column's parser. The arguments are its row index and its text."""


@dataclass(frozen=True)
class ColumnParser:
    type: pa.DataType
    missing: tuple[str, ...]
    decimal: str = ""  # empty if no cell has shown it; a comma is then a parse error
    ambiguity: str | None = None  # the error if it is used; the column then stays text
    is_literal: bool = False  # named by --text
    date_format: str | None = None

    def parse_column(self, column: Column) -> Column:
        if pa.types.is_string(self.type):
            cells = _normalize_unicode(clean_cells(column.cast(pa.string()), self.missing))
            if self.date_format is None:
                return cells
            dates = convert_to_iso(cells, self.date_format)
            _check_cells(cells, pc.or_(dates.is_valid(), cells.is_null()))
            return dates
        if pa.types.is_string(column.type):
            column = self._parse_text(clean_cells(column, self.missing))
        column = column.cast(self.type, safe=not pa.types.is_floating(self.type))
        if pa.types.is_floating(self.type):
            column = arrow.set_null_where(pc.is_nan(column), column)
        # A marker such as -999 also stands for -999.0.
        for code in set(self.missing) - set(DEFAULT_MISSING) if arrow.is_numeric(self.type) else ():
            for mark in [m for m in (self.decimal or ".") + ".," if re.match(_NUMBER[m], code)][:1]:
                value = _remove_marks(arrow.make_strings([code]), mark).cast(pa.float64())
                is_code = pc.is_in(column.cast(pa.float64(), safe=False), value)
                column = arrow.set_null_where(is_code, column)
        return column

    def _parse_text(self, cells: Column) -> Column:
        mark = self.decimal or "."
        if pa.types.is_boolean(self.type):
            is_valid = pc.or_(cells.is_null(), pc.is_in(cells, _BOOLEANS))
        elif mark == "." and (numbers := _try_cast(cells, self.type)) is not None:
            return numbers
        else:
            pattern = _NUMBER[mark] if pa.types.is_floating(self.type) else r"^-?\d{1,19}$"
            is_valid = pc.match_substring_regex(cells, pattern)
            if not self.decimal:
                is_valid = pc.and_not(is_valid, pc.match_substring(cells, ","))
        _check_cells(cells, is_valid)
        return _remove_marks(cells, mark)


def _remove_marks(cells: Column, decimal: str) -> Column:
    cells = pc.replace_substring_regex(cells, rf"^\+|[{_GROUP_MARKS[decimal]}]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")


def is_number(cell: str) -> bool:
    return ANY_NUMBER.match(cell) is not None


def choose_integer_type(integers: Column) -> pa.DataType:
    """float64 admits a fraction in a later row, but would merge identifiers above 2**53."""
    extremes = pc.min_max(integers).as_py().values()
    return integers.type if any(abs(value or 0) > 2**53 for value in extremes) else pa.float64()


def suggest_cell_fix(value: str) -> str:
    if is_number(value):
        return "if all numbers use one decimal mark, name it with --decimal"
    if len(value) > 20 or not value.isprintable():
        return "correct it"
    return f"if it marks a missing value, add --missing {shlex.quote(value)}"


def describe_cell(name: str, value: str, row_index: int, cause: str) -> str:
    return (
        f"column {name!r} has {quote_text(value)} in data row {row_index + 1:,}, {cause}; "
        f"to keep it as text, add --text {shlex.quote(name)}"
    )


def infer_parsers(
    columns: Columns, options: ReadOptions, used: Mapping[str, bool], separator: str = ""
) -> dict[str, ColumnParser]:
    """`used` maps each column in use to whether the user named it. No other proves a mark."""
    literal_names = {match_column(name, columns) for name in options.text}
    missing = DEFAULT_MISSING + options.missing
    text_names = [n for n in columns if columns[n].type == pa.string() and n not in literal_names]
    cells = {name: clean_cells(columns[name], missing) for name in text_names}
    marks = {name: _find_decimal_marks(column, options.decimal) for name, column in cells.items()}
    proven_marks = {marks[name] for name in used if len(marks.get(name, "")) == 1}
    # Without proof 1.234 is a fraction, but not beside semicolons or decimal commas.
    ambiguous_marks = "[.,]" if separator == ";" or proven_marks == {","} else ","
    if separator == "," and not options.decimal:  # a quoted "1,2" may be a list, so it is no proof
        proven_marks.discard(",")
    parsers = {name: ColumnParser(column.type, missing) for name, column in columns.items()}
    for name in literal_names:
        parsers[name] = ColumnParser(pa.string(), ("", *options.missing), is_literal=True)
    for name, column in cells.items():
        mark = min(proven_marks) if marks[name] == ".," and len(proven_marks) == 1 else marks[name]
        if mark == separator == "," and proven_marks == {"."} and not used.get(name):
            continue  # lists, beside decimal points
        if mark:
            data_type, finding = _infer_number_type(column, ambiguous_marks * (mark == ".,"))
        else:
            data_type, finding = _infer_text_type(name, column, options.decimal, used.get(name))
        ambiguity = finding and describe_cell(name, column[finding[0]].as_py(), *finding)
        parsers[name] = ColumnParser(data_type, missing, mark if len(mark) == 1 else "", ambiguity)
    return parsers


def _find_decimal_marks(cells: Column, decimal_option: str | None) -> str:
    """The decimal marks under which every cell is a number."""
    if decimal_option is None and _find_possible_list(cells) is not None:
        return ""
    return "".join(mark for mark in decimal_option or ".," if _are_numbers(cells, mark))


def _are_numbers(cells: Column, mark: str) -> bool:
    is_plain = _try_cast(cells, pa.float64() if mark == "." else pa.int64()) is not None
    return _do_all_match(cells[:_PREFIX_ROWS] if is_plain else cells, _NUMBER[mark])


def _find_possible_list(cells: Column) -> int | None:
    """The index of a cell such as 400,500,600, unless a shorter group shows them to be numbers."""
    is_possible = _do_all_match(cells, r"^[0-9]{3}([., ][0-9]{3})*$")
    return _find_match(cells, r"\D.*\D") if is_possible else None


def _infer_number_type(cells: Column, ambiguous_marks: str) -> tuple[pa.DataType, Finding | None]:
    if (integers := _try_cast(cells, pa.int64())) is not None:
        return choose_integer_type(integers), None
    if _do_all_match(cells, r"^[0-9]+$"):
        return pa.string(), None  # identifiers that exceed 64 bits
    if not ambiguous_marks or (row_index := _find_match(cells, ambiguous_marks)) is None:
        return pa.float64(), None
    return pa.string(), (row_index, f"where the mark may separate thousands; {_DECIMAL_HINT}")


def _infer_text_type(
    name: str, cells: Column, decimal_option: str | None, is_named: bool | None
) -> tuple[pa.DataType, Finding | None]:
    values = pc.unique(cells).drop_null()
    if pc.all(pc.is_in(values, _BOOLEANS)).as_py():
        return pa.bool_(), None
    is_numeric = pc.match_substring_regex(values, ANY_NUMBER.pattern)
    numbers, words = values.filter(is_numeric), values.filter(pc.invert(is_numeric))
    is_number_cell = pc.is_in(cells, numbers)
    counts = arrow.count_true(is_number_cell), arrow.count_true(pc.is_in(cells, words))
    if len(words) and not is_named and _are_labels(name, numbers, words, counts):
        return pa.string(), None
    if not len(words) and (row_index := _find_possible_list(cells)) is not None:
        return pa.string(), (row_index, f"a number or a list; for a number, {_DECIMAL_HINT}")
    if len(numbers) > len(words) or counts[0] >= counts[1]:
        masks = [pc.match_substring_regex(cells, _NUMBER[mark]) for mark in decimal_option or ".,"]
        row_index = arrow.find_first_true(pc.invert(max(masks, key=arrow.count_true))) or 0
        cause = f"among numbers; {suggest_cell_fix(cells[row_index].as_py())}"
        if not arrow.count_true(is_number_cell[:row_index]):
            cause += "; if the data begin further down, add --data-row"
        elif not arrow.count_true(is_number_cell[row_index:]):
            cause += f"; if it is a footer, add --footer-rows {len(cells) - row_index}"
        return pa.string(), (row_index, cause)
    # Many numbers with a few affixes are measurements, unlike `2021 Jan` or seat `12C`.
    quantities = words.filter(pc.match_substring_regex(words, _QUANTITY))
    units = pc.unique(pc.replace_substring_regex(quantities, r"[-+0-9., ]", ""))
    if len(quantities) > max(_MAX_LEVELS, 0.9 * len(words)) and len(units) <= _MAX_UNITS:
        row_index = _find_match(cells, r"[^-+0-9.,]") or 0
        return pa.string(), (row_index, "a number with a unit; remove the units")
    return pa.string(), None


def _are_labels(name: str, numbers: Column, words: Column, cell_counts: tuple[int, int]) -> bool:
    """Whether numbers mixed with words are labels. `cell_counts` has the rows of each kind."""
    if _do_all_match(words, _MISSING_MARKER + r"|\d" * (cell_counts[1] == 1)):
        return False  # a missing value or a typing error
    list_count = arrow.count_true(pc.match_substring_regex(words, _NUMBER_LIST))
    has_code_numbers = _do_all_match(numbers, r"^\d+$") or _find_match(numbers, r"^0\d") is not None
    return (
        has_identifier_name(name)
        or list_count > max(len(numbers) / 9, len(words) / 2)
        or (len(numbers) <= _MAX_LEVELS + 1 and cell_counts[0] >= 2 * _MAX_LEVELS)  # 0 to 10
        or (has_code_numbers and _do_all_match(words, _CODE + "|^[A-Z]$" * (len(words) > 1)))
    )


def _find_match(cells: Column, pattern: str) -> int | None:
    return arrow.find_first_true(pc.match_substring_regex(cells, pattern))


def _check_cells(cells: Column, is_valid: Column) -> None:
    if (row_index := arrow.find_first_true(pc.invert(is_valid))) is not None:
        raise CellParseError(row_index, cells[row_index].as_py())


def _normalize_unicode(cells: Column) -> Column:
    """NFC, so that equal labels compare equal."""
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    values = pc.unique(cells).drop_null()
    composed = (unicodedata.normalize("NFC", text) for text in values.to_pylist())
    return arrow.make_strings(composed).take(pc.index_in(cells, values))


def _try_cast(cells: Column, data_type: pa.DataType) -> Column | None:
    with suppress(pa.ArrowInvalid):
        cells[:_PREFIX_ROWS].cast(data_type)  # a cast that fails still visits every row
        return cells.cast(data_type)
    return None


def _do_all_match(cells: Column, pattern: str) -> bool:
    masks = (pc.match_substring_regex(part, pattern) for part in (cells[:_PREFIX_ROWS], cells))
    return all(pc.all(mask, min_count=0).as_py() for mask in masks)
