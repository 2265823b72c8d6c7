"""Matches the name of a column or a sheet, ignoring case and spacing."""

import difflib
from collections.abc import Iterable

from nearfirst.common.formatting import format_list, quote_text
from protocol.column_names import normalize_column_name
from protocol.errors import UsageError


def match_column(name: str, columns: Iterable[str], *, kind: str = "column") -> str:
    """The column called `name`, or else the only one that differs just in case and spacing."""
    columns = list(columns)
    if len(matches := find_matching_columns(name, columns)) == 1:
        return matches[0]
    if matches:
        raise UsageError(f"{kind} {name!r} could be {format_list(matches)}; spell it exactly")
    by_key = {normalize_column_name(column): column for column in columns}
    if close_keys := difflib.get_close_matches(normalize_column_name(name), by_key, n=1):
        suggestion = quote_text(by_key[close_keys[0]])
        raise UsageError(f"there is no {kind} {name!r}; did you mean {suggestion}?")
    raise UsageError(f"there is no {kind} {name!r}; the {kind}s are {format_list(columns)}")


def find_matching_columns(name: str, columns: Iterable[str]) -> list[str]:
    key = normalize_column_name(name)
    matches = [column for column in columns if normalize_column_name(column) == key]
    return [column for column in matches if column == name.strip()] or matches
