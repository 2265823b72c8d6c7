"""The `rows.msgpack` format, which a sensor can read without a table reader."""

import os
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from protocol.errors import PeerError, UsageError
from protocol.example import Example
from protocol.wire.codec import pack_value, unpack_value

_MAGIC = "nearfirst rows"
FORMAT_VERSION = 1


class TableRows(NamedTuple):
    """Rows of one table. The names are empty where the table has none."""

    examples: Sequence[Example]
    features: tuple[str, ...] = ()
    target: str = ""
    table_checksum: int = 0  # of all its rows, including those that are not in `examples`


def compute_checksum(examples: Iterable[Example]) -> int:
    checksum = 0
    for example in examples:
        checksum = zlib.crc32(example.to_bytes(), checksum)
    return checksum


def pack_rows(
    examples: Iterable[Example],
    features: Sequence[str] = (),
    target: str = "",
    table_checksum: int | None = None,
) -> bytes:
    """Without `table_checksum`, the examples are the whole table."""
    rows = tuple(example.to_bytes() for example in examples)
    return pack_value((_MAGIC, FORMAT_VERSION, rows, tuple(features), target, table_checksum))


def read_rows(path: str | os.PathLike[str]) -> TableRows:
    try:
        with open(path, "rb") as file:
            magic, version, rows, features, *trailing_fields = unpack_value(file.read())
        target, checksum = trailing_fields[:2] or ("", None)
        if (magic, version) == (_MAGIC, FORMAT_VERSION):
            examples = [Example.from_bytes(row) for row in rows]
            checksum = compute_checksum(examples) if checksum is None else int(checksum)
            return TableRows(examples, tuple(features), str(target), checksum)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (PeerError, TypeError, ValueError):
        pass
    raise UsageError(
        f"{path} is not a rows file of format {FORMAT_VERSION}, as `nearfirst enroll` writes; "
        "for a table, use `nearfirst sensor DATA`"
    )


def choose_rows(examples: Iterable[Example], spans: str) -> list[Example]:
    """Select by id with `spans` such as 7, 0-24 or 0-9,20-29. Both bounds are inclusive."""
    id_ranges = []
    for span in spans.split(","):
        first, dash, last = (part.strip() for part in span.partition("-"))
        ends = (first, last if dash else first)
        if not all(end.isdecimal() and len(end) < 20 for end in ends) or int(first) > int(ends[1]):
            raise UsageError(f"--rows must be N or FIRST-LAST, counted from 0, got {spans!r:.60}")
        id_ranges.append(range(int(ends[0]), int(ends[1]) + 1))
    selected = [
        example
        for example in examples
        if example.id is not None and any(example.id in id_range for id_range in id_ranges)
    ]
    if not selected:
        raise UsageError(f"no usable row is among rows {spans}")
    return selected
