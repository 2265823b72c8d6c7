"""How a text file is written: its encoding, its separator and any fixed column positions."""

import csv
import io
import re
from bisect import bisect
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from statistics import mode
from typing import NamedTuple

from nearfirst.tables.header_detection import NON_DATA_LINE
from nearfirst.tables.type_inference import is_number
from protocol.errors import UsageError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# A few letters among digits fit every code page, so only the most common one is a candidate.
_ENCODINGS = ("ascii", *_UNICODE, "cp1252")
_SEPARATORS = "\t;|,"  # in order of preference: a comma is the likeliest to be part of a cell
QUOTED_FIELD = r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*"'
_TOKEN = re.compile(rb'(?:"[^"]*")+|\S+')
_DECIMAL_COMMA = re.compile(r"(?<!\S)[-+]?[\d.]*\d,\d+(?:[eE][-+]?\d+)?(?!\S)")


class Dialect(NamedTuple):
    separator: str  # a space stands for any run of spaces and tabs
    has_padded_quotes: bool = False  # whether spaces stand between a separator and a quote
    boundaries: tuple[float, ...] = ()  # character offsets between fixed-width columns

    def normalize_block(self, block: bytes) -> bytes:
        """The same lines with exactly one separator between fields."""
        if self.separator == " ":
            split_line = _TOKEN.findall if b'"' in block else bytes.split
            return b"\n".join(b" ".join(split_line(line)) for line in block.splitlines())
        if self.has_padded_quotes:
            padding = rb'("[^"]*")|(?<=%s) +' % re.escape(self.separator.encode())
            return re.sub(padding, rb"\1", block)
        return block

    def split_rows(self, block: bytes, strict: bool = False) -> Iterator[list[str]]:
        if self.boundaries:
            lines = (line.decode() for line in block.splitlines())
            return (_split_fixed_width(line, self.boundaries) or line.split() for line in lines)
        csv.field_size_limit(max(csv.field_size_limit(), len(block)))  # 131,072 by default
        text = io.StringIO(self.normalize_block(block).decode(), newline="")
        return csv.reader(text, delimiter=self.separator, strict=strict)


def detect_encoding(sample: bytes) -> str:
    import chardet

    result = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    if result["encoding"] is None:
        raise UsageError(
            "it has NUL bytes or control characters, so it is not Parquet, Excel or text; if it is "
            "a log that a crash damaged, --encoding utf-8 skips the lines with NUL bytes"
        )
    return result["encoding"].lower().removesuffix("-sig").replace("ascii", "utf-8")


def detect_separator(records: list[str], header_row: int | None) -> str:
    """The separator that gives the header as many fields as the rows below it."""
    lines = [re.sub(QUOTED_FIELD, "_", record).strip(" \r\n") for record in records]
    lines = [line for line in lines if not NON_DATA_LINE.fullmatch(line)] or [""]
    uncommented = [line for line in lines if not line.startswith("#")] or lines
    body = uncommented[len(uncommented) // 2 :]  # past any title
    header_indices = {
        separator: _find_first_full_line(lines, body, separator)
        for separator in _SEPARATORS
        if 2 * sum(separator in line for line in body) >= len(body)
        and any(separator in line.rstrip(separator) for line in lines)
    }
    separator = min(header_indices, key=header_indices.__getitem__, default=None)
    has_spaces = 2 * sum(len(line.split()) > 1 for line in body) > len(body)
    if separator is None:
        is_list = len(lines[0].split()) == 1 and not any(map(is_number, body[-1].split()))
        return " " if has_spaces and not is_list else ","
    start = header_indices[separator]
    if separator == "," and not any("," in _DECIMAL_COMMA.sub("", line) for line in lines[start:]):
        if header_row != 0 and start > 0 and "," not in lines[0 if not has_spaces else start - 1]:
            return " " if has_spaces else ";"  # the header has no comma, so they mark decimals
        if has_spaces:
            raise UsageError("its commas may mark decimals; give --separator space or comma")
    return separator


def _find_first_full_line(lines: list[str], body: list[str], separator: str) -> int:
    """The index of the topmost line with the body's field count, below any line without one."""
    expected_count = mode(line.count(separator) for line in body if separator in line)
    first_index = len(lines)
    for index, line in reversed(list(enumerate(lines))):
        if line.count(separator) == expected_count:
            first_index = index
        elif separator not in line and first_index < len(lines) and not line.startswith("#"):
            break
    return first_index


def find_column_boundaries(header: str | None, lines: list[str]) -> tuple[float, ...]:
    """The offsets between the columns of fixed-width text. Empty if the lines are not aligned."""
    if not any("  " in line for line in lines) or any('"' in line for line in lines):
        return ()
    lines = [line.expandtabs().rstrip() for line in lines]
    sections = [lines] if header is None else [[header.expandtabs().rstrip()], lines]
    positions = zip_longest(*sections[0], *lines, fillvalue=" ")
    occupancy = "".join(" " if set(characters) == {" "} else "x" for characters in positions)
    spans, index = [match.span() for match in re.finditer("x+", occupancy)], 0
    while len(spans) > max(index, 1):
        start, stop = spans[index]
        if all(any(line[start:stop].strip() for line in section) for section in sections):
            index += 1
        else:  # without a name or without values, it is a word of the nearer column
            left_indices = [left for left in (index - 1, index) if 0 <= left < len(spans) - 1]
            index = min(left_indices, key=lambda left: spans[left + 1][0] - spans[left][1])
            spans[index : index + 2] = [(spans[index][0], spans[index + 1][1])]
    boundaries = tuple((left[1] + right[0]) / 2 for left, right in pairwise(spans))
    return boundaries if all(_split_fixed_width(line, boundaries) for line in lines) else ()


def _split_fixed_width(line: str, boundaries: tuple[float, ...]) -> list[str] | None:
    """None if the line is not aligned, which shows as two numbers in one cell."""
    cells: list[list[str]] = [[] for _ in range(len(boundaries) + 1)]
    for token in re.finditer(r"\S+", line.expandtabs()):
        cells[bisect(boundaries, sum(token.span()) / 2)].append(token[0])
    if any(len(tokens) > 1 and all(map(is_number, tokens)) for tokens in cells):
        return None
    return [" ".join(tokens) for tokens in cells]
