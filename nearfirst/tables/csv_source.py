"""Delimited and fixed-width text, plain or compressed, read in blocks of complete rows."""

import codecs
import csv
import gzip
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from nearfirst.common.formatting import quote_text
from nearfirst.tables import csv_dialect, header_detection
from nearfirst.tables.arrow_utils import Columns, Names, drop_blank_rows, find_blank_rows
from nearfirst.tables.options import ReadOptions
from nearfirst.tables.type_inference import DEFAULT_MISSING
from protocol.errors import UsageError

BLOCK_BYTES = 16 * 2**20  # also the longest row
_MAX_FIRST_LINE_BYTES = 2 * 2**20  # bounds the number of columns
_TAIL_BYTES = 2**16  # the last block is at least this long, so that it holds the whole footer
_RECORD = re.compile(rf'(?:{csv_dialect.QUOTED_FIELD}|[^\r\n"]+|")*(?:\r\n?|\n|\Z)'.encode())
_NUL_PADDING = re.compile(rb'(?<=[^\0\d.,;\t|\n])\0{1,64}(?=[,;\t|"\r\n])')  # after a text cell
LAST_BLOCK = range(-1)  # a span that selects the end of the file

RepairLog = defaultdict[str, list[str]]  # from a note's template to the irregular rows


class CsvSource:
    def __init__(self, path: Path, options: ReadOptions, expected: Names, magic: bytes) -> None:
        self.path, self._options = path, options
        self._is_zip, self._is_gzip = magic[:4] == b"PK\3\4", magic[:2] == b"\x1f\x8b"
        with self._open_bytes() as stream:
            encoding = options.encoding or csv_dialect.detect_encoding(stream.read(BLOCK_BYTES))
        self._encoding = codecs.lookup(encoding).name
        bom_size, records = self._sample_records()
        unpadded = (_NUL_PADDING.sub(b"", record) for record in records)
        lines = ["" if b"\0" in data else data.decode().replace("\x1a", "") for data in unpadded]
        separator = options.separator or csv_dialect.detect_separator(lines, options.header_row)
        self.dialect = csv_dialect.Dialect(separator, f'{separator} "' in "".join(lines))
        rows = [next(self.dialect.split_rows(line.encode()), []) for line in lines]
        layout = header_detection.find_layout(rows, options, expected)
        header, data_lines = layout.header_index, [lines[index] for index in layout.data_indices]
        if header >= 0 and separator != "," and all(line[0] == '"' for line in data_lines):
            widths = {len(rows[index]) - 1 for index in layout.data_indices if rows[index][-1]}
            if widths == {len(rows[header])}:  # R's write.table gives its row names no header
                rows[header].insert(0, "")
        if separator == " ":
            header_line = None if header < 0 else re.sub("^# ", "  ", lines[header])
            boundaries = csv_dialect.find_column_boundaries(header_line, data_lines)
            widths = {len(rows[index]) for index in (header, *layout.data_indices) if index >= 0}
            if len(widths) > 1 or widths == {len(boundaries) + 1}:
                self.dialect = self.dialect._replace(boundaries=boundaries)
            for index in (header, *layout.data_indices) if self.dialect.boundaries else ():
                line = header_line if index == header else lines[index]
                rows[index] = next(self.dialect.split_rows(line.encode())) if line else rows[index]
        self.names, self.notes = header_detection.name_columns(rows, layout, options), layout.notes
        self._first_data_row = layout.data_indices[0] + 1
        self._data_offset = bom_size + sum(map(len, records[: layout.data_indices[0]]))
        self._preamble = [records[index].strip() for index in layout.repeatable_indices]
        if options.encoding is None and not self._encoding.startswith("utf"):
            self.notes += (f"Read as {self._encoding}; for another code page, give --encoding.",)

    def _sample_records(self) -> tuple[int, list[bytes]]:
        """The byte-order mark's size, and the first rows. A quoted cell may hold line breaks."""
        with self._open_utf8() as stream:
            head = stream.read(_MAX_FIRST_LINE_BYTES + BLOCK_BYTES)
            is_complete = not stream.read(1)
        row_count = header_detection.get_sample_row_count(self._options)
        text, records = head.removeprefix(codecs.BOM_UTF8), list[bytes]()
        for match in islice(_RECORD.finditer(text), row_count):
            if len(match[0]) > (limit := BLOCK_BYTES if records else _MAX_FIRST_LINE_BYTES):
                raise UsageError(f"row {len(records) + 1} is longer than {limit // 2**20} MB")
            if match.end() < len(text) or is_complete:
                records.append(match[0])
            if match.end() > _MAX_FIRST_LINE_BYTES and len(records) > 3:
                break
        if records and all(b"\0" in record for record in records[:-1] or records):
            raise UsageError("every line has NUL bytes; check --encoding, which may be utf-16")
        return len(head) - len(text), records

    def list_spans(self) -> list[range]:
        if self._is_zip or self._is_gzip or self._encoding != "utf-8":
            return [range(0)]  # such a stream cannot seek
        sizes = (len(block) for block, _ in self._split_blocks(None))
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=self._data_offset))]

    def read_blocks(
        self, span: range | None, names: Names, floats: Names, log: RepairLog
    ) -> Iterator[Columns]:
        for block, is_last in self._split_blocks(span):
            if is_last or span is not LAST_BLOCK:
                block = self._drop_invalid_lines(block, log)
                block = self._drop_footer(block) if is_last else block
                yield self._read_block(block, names, floats, log)

    def _read_block(self, block: bytes, names: Names, floats: Names, log: RepairLog) -> Columns:
        normalized = self.dialect.normalize_block(block)
        with suppress(pa.ArrowInvalid):  # the fast path parses only `names`, and numbers at once
            columns = self._parse_block(normalized, names, floats)
            # Only the other columns can tell an empty row from a row of missing values.
            if find_blank_rows(columns.values()) is None:
                return columns
        try:
            columns = self._parse_block(normalized, self.names, ())
        except pa.ArrowInvalid:
            columns = self._parse_block(self._repair_rows(block, log), self.names, ())
        columns = dict(zip(columns, drop_blank_rows(list(columns.values())), strict=True))
        return {name: columns[name] for name in names}

    def _parse_block(self, block: bytes, names: Names, floats: Names) -> Columns:
        float_set, size = set(floats), len(block) + 2  # one block, as cells may hold line breaks
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block or b"\n"),
            pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=size),
            pyarrow.csv.ParseOptions(delimiter=self.dialect.separator),
            pyarrow.csv.ConvertOptions(
                include_columns=names,
                column_types={name: "f8" if name in float_set else "utf8" for name in names},
                null_values=DEFAULT_MISSING + self._options.missing,
            ),
        )
        if b'"' in block and table.num_rows < block.count(b"\n") + (block[-1:] != b"\n"):
            self._check_quotes(block)
        return dict(zip(names, table.columns, strict=True))

    def _check_quotes(self, block: bytes) -> None:
        """Arrow would append the rows after an unclosed quotation mark to its cell."""
        reader: Any = self.dialect._replace(boundaries=()).split_rows(block, strict=True)
        line_index = 0
        try:
            for _ in reader:
                line_index = reader.line_num
        except csv.Error as error:
            if reader.line_num > line_index + 1:
                row = quote_text(block.splitlines()[line_index].decode())
                raise UsageError(f"a quotation mark in the row {row} is not closed") from error

    def _repair_rows(self, block: bytes, log: RepairLog) -> bytes:
        """The block with one field for each column in every row."""
        self._check_quotes(block)
        output, width = io.StringIO(), len(self.names)
        writer = csv.writer(output, delimiter=self.dialect.separator, quoting=csv.QUOTE_ALL)
        for row in self.dialect.split_rows(block):
            text = self.dialect.separator.join(row)
            if len(row) != width or self.dialect.boundaries:
                if header_detection.NON_DATA_LINE.fullmatch("".join(row)):
                    continue
                if text.lstrip().startswith("#"):
                    log["Skipped {} of comments"].append(text)
                    continue
            if len(row) < width:
                log[f"Padded {{}} of fewer than {width} fields with missing values"].append(text)
            elif "".join(row[width:]).strip():
                if self._options.header_row != 0 or self._options.data_row is None:
                    raise UsageError(
                        f"the row {quote_text(text)} has {len(row)} fields, but the table has "
                        f"{width}; put its cells in quotes, or give --footer-rows for a footer, or "
                        f"--header-row 0 --data-row {self._first_data_row} to number the columns"
                    )
                log[f"Truncated {{}} to {width} fields"].append(text)
            writer.writerow([*row, *[""] * (width - len(row))][:width])
        return output.getvalue().encode()

    def _drop_invalid_lines(self, block: bytes, log: RepairLog) -> bytes:
        """Without the NUL bytes of a logger's crash, and the header that its restart repeats."""
        if b"\0" not in block and not any(line in block for line in self._preamble):
            return block
        lines = []
        for line in _NUL_PADDING.sub(b"", block).splitlines(keepends=True):
            if b"\0" in line:  # the values beside them may be truncated
                log["Skipped {} with NUL bytes"].append(line[:80].decode(errors="replace"))
            elif line.removeprefix(codecs.BOM_UTF8).strip() in self._preamble:
                log["Skipped {} repeating the header"].append(line.decode().strip())
            else:
                lines.append(line)
        return b"".join(lines)

    def _drop_footer(self, block: bytes) -> bytes:
        block = block.rstrip(b"\r\n").rstrip(b"\x1a")  # the end-of-file mark of DOS
        if not self._options.footer_rows:
            return block
        blank, lines = f' \t\r\n"`{self.dialect.separator}'.encode(), block.splitlines(True)
        indices = [index for index, line in enumerate(lines) if line.strip(blank)]
        return b"".join(lines[: min(indices[-self._options.footer_rows :], default=0)])

    def _split_blocks(self, span: range | None) -> Iterator[tuple[bytes, bool]]:
        """Runs of complete rows in UTF-8, each with whether it ends the file."""
        with self._open_utf8() as stream:
            if span:
                stream.seek(span.start)
                yield stream.read(len(span)), not stream.read(1)
                return
            stream.read(self._data_offset)
            data, size = b"", BLOCK_BYTES + _TAIL_BYTES
            while len(data := data + stream.read(size - len(data))) == size:
                end = _find_last_row_end(data, BLOCK_BYTES)
                yield data[:end], False
                data = data[end:]
            yield data, True

    @contextmanager
    def _open_utf8(self) -> Iterator[Any]:
        with self._open_bytes() as stream:
            if self._encoding != "utf-8":
                raw = pa.transcoding_input_stream(
                    pa.PythonFile(stream, "r"), self._encoding, "utf8"
                )
                stream = io.BufferedReader(raw)
            yield stream

    def _open_bytes(self) -> Any:
        if not self._is_zip:
            return gzip.open(self.path) if self._is_gzip else self.path.open("rb")
        with zipfile.ZipFile(self.path) as archive:  # an open member keeps the file open
            return archive.open(_get_only_member(archive))


def _get_only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [m for m in archive.infolist() if not m.is_dir() and Path(m.filename).name[0] != "."]
    if len(members) != 1:
        raise UsageError(f"the archive holds {len(members)} files; unpack it and name one of them")
    if members[0].flag_bits & 1:
        raise UsageError("the archive needs a password; unpack it first")
    return members[0]


def _find_last_row_end(data: bytes, limit: int) -> int:
    """The offset after the last line break before `limit` that is outside quotes."""
    newline = b"\n" if data.find(b"\n", 0, limit) >= 0 else b"\r"
    last = end = data.rfind(newline, 0, limit)
    if last < 0:
        raise UsageError(f"a row is longer than {limit // 2**20} MB")
    quote_count = data.count(b'"', 0, end) if b'"' in data else 0
    while quote_count % 2:
        if (previous := data.rfind(newline, 0, end)) < 0:
            return last + 1  # an unpaired mark, as in 5" pipe, opens no quoted cell
        quote_count -= data.count(b'"', previous, end)
        end = previous
    return end + 1
