"""Finds values that parse without error, but may have another meaning."""

import re
import unicodedata
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearfirst.tables.arrow_utils import Column, Floats, find_first_true, make_strings, to_floats
from nearfirst.tables.dates import convert_to_iso, get_date_order
from nearfirst.tables.type_inference import Finding, suggest_cell_fix
from protocol.errors import UsageError

NA = make_strings(["NA"])
_MAX_CLASSES = 1_000  # more distinct values are names or prose
_MAX_CLASSES_UNNAMED = 30  # in a column that the user did not name, where a split matters less
_CASE_SENSITIVE = re.compile(r"(?!(no|m|f)$)..?|((\w)\3\W?)+")  # symbols and genotypes: Co, AaBb
_NINES = [float("9" * count + end) for count in range(2, 9) for end in ("", ".9", ".99", ".999")]
# Codes that accompany a sentinel, such as -888 and 998. They must not widen the column's range.
_OTHER_CODES = [float(a * count + b) for count in range(2, 8) for a, b in ("77", "88", "97", "98")]
_MIN_ROWS_BESIDE_SENTINEL = 10
_MIN_SENTINEL_GAP = 1.5  # from the nearest other value, in ranges of the other values
_SUM_WORDS = "(sub|grand)?tota(ls?|al|le)|sum|(zwischen)?summe|(ins)?gesamt|(gesamt)?ergebnis"
_SUMMARY_WORDS = f"{_SUM_WORDS}|mean|average|avg|mittelwert|moyenne"
_STATISTIC_WORDS = f"{_SUMMARY_WORDS}|min|minimum|max|maximum|median|sd|std|stdev|count"
# Bounds on the search, which runs on every table.
_MAX_LABEL_COLUMNS = 20
_MAX_NUMBER_CELLS = 5_000_000
_MAX_CANDIDATES = 30


def find_date_error(cells: Column, formats: list[str]) -> Finding | None:
    if len(formats) > 1:
        flags = " or ".join(f"--date-order {get_date_order(text)}" for text in formats)
        return find_first_true(cells.is_valid()) or 0, f"an ambiguous date; add {flags}"
    row = find_first_true(pc.and_(cells.is_valid(), convert_to_iso(cells, formats[0]).is_null()))
    return None if row is None else (row, f"among dates; {suggest_cell_fix(cells[row].as_py())}")


def find_second_spelling(cells: Column, is_named: bool) -> Finding | None:
    """A second spelling of one class would split its vote or its category."""
    values, spellings = pc.unique(cells).drop_null(), dict[str, str]()
    max_count = _MAX_CLASSES if is_named else _MAX_CLASSES_UNNAMED
    for text in values.to_pylist() if len(values) <= max_count else ():
        words = unicodedata.normalize("NFKC", text).split()
        key = "".join(filter(str.isprintable, " ".join(words))).rstrip(".")
        key = key if _CASE_SENSITIVE.fullmatch(key.casefold()) else key.casefold()
        if (first := spellings.setdefault(key, text)) != text:
            row_index = find_first_true(pc.is_in(cells, make_strings([text]))) or 0
            return row_index, f"and {first[:60]!r} earlier; use one spelling"
    return None


def find_na_code(cells: Column, values: Column) -> Finding | None:
    """NA among other pairs of capitals may be Namibia's code."""
    row_index = find_first_true(pc.is_in(cells, NA))
    if row_index is None or not pc.all(pc.match_substring_regex(values, "^[A-Z]{2}$")).as_py():
        return None
    return row_index, "among codes of two letters; if it marks a missing value, add --missing NA"


def describe_sentinels(name: str, column: Column) -> str | None:
    """An error if a number of nines, such as -999, lies far outside the other values."""
    values = to_floats(column)
    is_sentinel = np.isin(abs(values), _NINES)
    is_code = is_sentinel | (is_sentinel.any() and np.isin(abs(values), _OTHER_CODES))
    if not is_code.any() or not len(others := values[np.isfinite(values) & ~is_code]):
        return None
    gaps = np.fmax(others.min() - values, values - others.max())
    is_far = (gaps > _MIN_SENTINEL_GAP * np.ptp(others)) & (
        len(others) >= _MIN_ROWS_BESIDE_SENTINEL
    )
    is_code &= is_far | ((values < 0) & (others.min() >= 0))
    if not (is_code & is_sentinel).any():
        return None
    codes = [f"{code:.12g}" for code in dict.fromkeys(values[is_code])]
    return (
        f"column {name!r} has {codes[0]} in data row {is_code.argmax() + 1:,}, far from its other "
        f"values; if it marks a missing value, add --missing {' --missing '.join(codes)}; if it "
        "is real, add --missing ''"
    )


def refuse_summary_rows(table: pa.Table, has_start: bool = True, has_end: bool = True) -> None:
    """Refuse rows of totals or means. `table` may lack the file's first or last rows.

    A label only makes a row a candidate, since "Total" may be a firm and "average" a class. The
    evidence is that its numbers are the sums or the means of other rows.
    """
    numeric = [column for column in table.columns if column.type in (pa.float64(), pa.int64())]
    if not numeric or not len(table):
        return
    numbers = np.column_stack([*map(to_floats, numeric[: _MAX_NUMBER_CELLS // len(table) + 1])])
    for index, labels in enumerate(table.columns[:_MAX_LABEL_COLUMNS]):
        if index and labels.type != pa.string():
            continue  # a null there is a missing value, not a missing label
        with np.errstate(all="ignore"):  # the command that uses an infinity refuses it
            footer_row = _find_footer(labels, numbers, has_start) if has_end else None
            row = _find_subtotal(labels, numbers) if has_start else None
        remedy = "remove the rows of totals"
        if footer_row is not None and (row is None or row >= footer_row):
            row, remedy = footer_row, f"add --footer-rows {len(table) - footer_row} to skip the end"
        if row is not None:
            raise UsageError(
                f"{f'data row {row + 1:,}' if has_start else 'a row at the end'}, with "
                f"{labels[row].as_py() or ''!r} in column {table.column_names[index]!r}, "
                f"sums up other rows; {remedy}, or add --footer-rows 0 if they are data"
            )


def _find_footer(labels: Column, numbers: Floats, has_start: bool) -> int | None:
    """The first of the final rows of statistics and notes, if one of them is a summary."""
    start, statistics = len(labels), set(_find_labels(labels, _STATISTIC_WORDS))
    while start and (start - 1 in statistics or np.isnan(numbers[start - 1]).all()):
        start -= 1
    for row in sorted(row for row in statistics if row >= start > 1)[:_MAX_CANDIDATES]:
        if has_start and _test_groups({row: numbers[:start]}, numbers) is not None:
            return start
        # Without the earlier rows, the sum of the later ones is a lower bound of a total.
        if not has_start and (numbers[row] > np.nansum(abs(numbers[:start]), axis=0) + 1).any():
            return start
    return None


def _find_subtotal(labels: Column, numbers: Floats) -> int | None:
    """Tests each candidate against the rows up to the previous one, or down to the next one."""
    unlabelled = np.flatnonzero(to_floats(labels.is_null())).tolist()
    for rows, has_label in ((_find_labels(labels, _SUMMARY_WORDS), True), (unlabelled, False)):
        edges = [-1, *rows[: _MAX_CANDIDATES + 1], len(numbers)]
        groups = [numbers[start + 1 : stop] for start, stop in pairwise(edges)]
        for side in (groups, groups[1:]) if rows else ():
            candidates = dict(zip(rows[:_MAX_CANDIDATES], side, strict=False))
            test_means = has_label and len(rows) > 1
            if (row := _test_groups(candidates, numbers, has_label, test_means)) is not None:
                return row
    return None


def _find_labels(labels: Column, words: str) -> list[int]:
    if labels.type != pa.string():
        return []
    mask = pc.match_substring_regex(labels, f"(^|[^a-z])({words})($|[^a-z])", ignore_case=True)
    return [int(row) for row in np.flatnonzero(to_floats(mask) > 0)]


def _test_groups(
    groups: dict[int, Floats], numbers: Floats, has_label: bool = True, test_means: bool = True
) -> int | None:
    """The first row that summarizes its group, if that is unlikely to be a coincidence."""
    rows, sizes = np.array(list(groups)), np.array([len(group) for group in groups.values()])
    is_sum, is_mean = np.zeros((2, len(rows), numbers.shape[1]), dtype=bool)
    for index in np.flatnonzero(sizes >= (2 if has_label else 3)):
        values, group = numbers[rows[index]], groups[rows[index]]
        sums, tolerance = np.nansum(group, axis=0), (0.01 if has_label else 0.001) * abs(values)
        # A sum that barely exceeds its largest term could be any row of a skewed column.
        is_large = abs(values) > 1.1 * np.fmax.reduce(abs(group))
        is_sum[index] = (abs(values - sums) <= tolerance) & is_large
        means = sums / np.isfinite(group).sum(axis=0)
        spread = np.fmax.reduce(group) - np.fmin.reduce(group)
        is_mean[index] = test_means & (abs(values - means) < np.minimum(tolerance, 0.02 * spread))
    matches, number_count = is_sum | is_mean, np.isfinite(numbers[rows[sizes != 1]]).sum()
    is_majority = 2 * matches.sum() > max(number_count, 0 if has_label else 2)
    # Under a label, one column of long sums suffices, since the others may hold rates.
    has_sum_column = has_label and (2 * is_sum[sizes > 2].sum(axis=0) > len(rows)).any()
    return int(rows[matches.any(axis=1)][0]) if is_majority or has_sum_column else None
