"""Formats numbers, sizes, counts and lists as text, for messages, the terminal and reports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_MISSING_VALUE = "–"
_MAX_QUOTED_LENGTH = 60  # characters; keeps a message that quotes a cell on one or two lines


def format_number(value: float | None) -> str:
    """Three significant digits, or every integer digit up to a billion."""
    if value is None:
        return _MISSING_VALUE
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def format_percent(fraction: float | None) -> str:
    """A fraction below 1 is never rounded up to 100%."""
    if fraction is None:
        return _MISSING_VALUE
    return f"{min(fraction, 0.999) if fraction < 1 else fraction:.1%}".replace(".0%", "%")


def format_size(byte_count: float | None) -> str:
    if byte_count is None:
        return _MISSING_VALUE
    size = byte_count
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 100 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{format_number(size)} GB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def quote_text(text: str) -> str:
    is_short = len(text) <= _MAX_QUOTED_LENGTH
    return repr(text if is_short else text[: _MAX_QUOTED_LENGTH - len("...")] + "...")


def format_row(cells: Iterable[str]) -> str:
    return quote_text(" ".join(" ".join(cells).split()))


def join_truncated(items: Sequence[str], max_count: int = 20) -> str:
    """The first `max_count` items, and the number of the others."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def format_list(names: Iterable[str], max_count: int = 12) -> str:
    return join_truncated(list(map(quote_text, names)), max_count)


def format_nodes(sensors: Iterable[Mapping[str, Any]]) -> str:
    """Group `sensors` by node. Each has a `name`, and may have an `id` and a `reason`."""
    groups = defaultdict(list)
    for sensor in sensors:
        node = sensor["name"].rpartition("/")[0] or sensor["name"]
        groups[node, sensor.get("reason")].append(sensor)
    descriptions = []
    for (node, reason), group in groups.items():
        name = group[0]["name"] if len(group) == 1 else node
        details = [f"{len(group):,} sensors"] if len(group) > 1 else []
        if ids := [str(sensor["id"]) for sensor in group if "id" in sensor]:
            details.append(f"{'id' if len(ids) == 1 else 'ids'} {join_truncated(ids)}")
        if reason:
            details.append(reason)
        descriptions.append(f"{name} ({'; '.join(details)})" if details else name)
    return ", ".join(descriptions)
