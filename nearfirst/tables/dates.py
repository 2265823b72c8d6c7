"""Converts dates to ISO 8601, in which they sort chronologically."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearfirst.tables.arrow_utils import Column, set_null_where, to_floats

_ISO = "%Y-%m-%d"
_ORDERED_FORMATS = [
    *(f"%d{mark}%m{mark}{year}" for mark in "/-." for year in ("%Y", "%y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")),
    *(f"%y{mark}%m{mark}%d" for mark in "/-."),
]
_UNAMBIGUOUS_FORMATS = (
    *(_ISO, "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y"),
    *("%Y %b", "%Y-%b", "%b %Y", "%b-%Y", "%Y-%m", "%Y/%m", "%m/%Y"),
    *("%Y Q%m", "%Y-Q%m", "%YQ%m", "%H:%M", "%H:%M:%S"),
)
# A pattern validates each field's width, since strptime would parse 24 as the year 24.
_FIELDS = {"%Y": r"\d{4}", "%y": r"\d\d", "%b": "[A-Za-z]{3,9}", "%d": r"(?P<d>\d\d?)"}
_ANY_DATE = r"^(\d{1,4}|[A-Za-z]{3,9})[-/.: Q](\d\d?([-/.,:]|$)|\d{4}$|[A-Za-z]{3}|Q\d)"
_SAMPLE_ROWS = 100


def find_date_formats(cells: Column, order: str | None) -> list[str]:
    """The formats that fit most cells. More than one means that `order` is needed."""
    sample = (cells := cells.drop_null())[:_SAMPLE_ROWS]
    if not _does_majority_match(sample, _ANY_DATE):
        return []
    # `order` does not apply to 31.01.2024, which has only one reading.
    ordered = [f for f in _ORDERED_FORMATS if _does_majority_match(sample, _build_pattern(f))]
    ordered = [text for text in ordered if get_date_order(text) == order] or ordered
    formats = [f for f in _UNAMBIGUOUS_FORMATS if _does_majority_match(sample, _build_pattern(f))]
    dates = {date_format: convert_to_iso(cells, date_format) for date_format in formats + ordered}
    # Codes may resemble dates, and a season such as 2011-12 a month: then too few cells fit.
    max_errors = {key: len(cells) / 2 if "%d" in key else 1 for key in dates}
    error_counts = {k: v.null_count for k, v in dates.items() if v.null_count < max_errors[k]}
    best = [key for key, count in error_counts.items() if count == min(error_counts.values())]
    if len(best) == 1 and best[0].startswith("%y"):
        return list(error_counts)  # one mistyped date, 31/02/24, must not turn days into years
    if len(best) == 2 and best[1].startswith("%y"):
        # 24/07/20 fits both. Text sorted as text rises under ymd too, so only the converse counts.
        is_sorted = [_is_monotonic(dates[date_format]) for date_format in best]
        return best[:1] if is_sorted == [True, False] else best
    return best


def get_date_order(date_format: str) -> str:
    return "".join(re.findall("%(.)", date_format)).lower()


def convert_to_iso(cells: Column, date_format: str) -> Column:
    """Null where a cell does not fit `date_format`, or names a day that does not exist."""
    pattern = _build_pattern(date_format)
    cells = set_null_where(pc.invert(pc.match_substring_regex(cells, pattern)), cells)
    text = pc.replace_substring_regex(cells, "[ T].*", "") if date_format == _ISO else cells
    for quarter, month in (("Q4", "Q10"), ("Q3", "Q7"), ("Q2", "Q4")) * ("Q" in date_format):
        text = pc.replace_substring(text, quarter, month)
    times = pa.nulls(len(cells), pa.timestamp("s"))
    for time_format in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"):
        if times.null_count > cells.null_count:
            parsed = pc.strptime(text, date_format + time_format, "s", error_is_null=True)
            times = pc.coalesce(times, parsed)
    if "%d" in date_format:  # some pyarrow versions parse 31 February as 2 March
        days = pc.struct_field(pc.extract_regex(cells, pattern), "d").cast(pa.int64())
        times = set_null_where(pc.not_equal(pc.day(times), days), times)
    if date_format.startswith("%H"):
        return times.cast(pa.time32("s"))
    if date_format == _ISO:
        return set_null_where(times.is_null(), cells)  # keeps fractions of a second and the zone
    return pc.replace_substring(times.cast(pa.string()), " 00:00:00", "")


def _build_pattern(date_format: str) -> str:
    pattern = re.sub("%.", lambda m: _FIELDS.get(m[0], r"\d\d?"), date_format.replace(".", r"\."))
    return f"^{pattern}(?:$|[ T])" if "%d" in date_format else f"^{pattern}$"


def _does_majority_match(cells: Column, pattern: str) -> bool:
    return bool((pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0) > 0.5)


def _is_monotonic(dates: Column) -> bool:
    steps = np.diff(to_floats(dates.drop_null().cast(pa.timestamp("s")).cast(pa.int64())))
    return bool((steps >= 0).all() or (steps <= 0).all())
