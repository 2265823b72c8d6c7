"""Reads a table whole, or scans it in partitions with the types that its first rows show."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from metalp.data.identifiers import has_identifier_name, is_numeric_identifier, is_text_identifier
from nearfirst.common.formatting import format_count, format_list
from nearfirst.tables import ambiguity_checks as checks
from nearfirst.tables import arrow_utils as arrow
from nearfirst.tables import sources, type_inference
from nearfirst.tables.arrow_utils import Column, Columns, Names
from nearfirst.tables.column_names import find_matching_columns
from nearfirst.tables.csv_source import LAST_BLOCK, CsvSource, RepairLog
from nearfirst.tables.dates import find_date_formats
from nearfirst.tables.options import ALL_COLUMNS, DETECT, ColumnSelection, ReadOptions
from nearfirst.tables.sources import FilePath, TableFile, attribute_errors_to
from nearfirst.tables.type_inference import CellParseError, ColumnParser, describe_cell
from protocol.errors import UsageError

MAX_TABLE_BYTES = 512 * 2**20  # of cells in memory, for a table that is read whole
SAMPLE_BYTES = 8 * 2**20  # the minimum from which a scan infers types

is_unnamed = re.compile(r"[Uu]nnamed:? \d+|__index_level_\d+__").fullmatch
Partition = tuple[int, range]  # a file's index, and a span of that file


@dataclass(frozen=True)
class Table:
    """Typed columns, with nulls for missing values."""

    arrow: pa.Table
    notes: tuple[str, ...]
    ambiguities: Mapping[str, str]  # for each column with two readings, the error if it is used
    parsers: Mapping[str, ColumnParser] = field(repr=False)

    def validate_columns(self, columns: Iterable[str] | None = None) -> None:
        """Raise UsageError if one of `columns` (default: any column) is ambiguous."""
        for name in self.ambiguities if columns is None else columns:
            if name in self.ambiguities:
                raise UsageError(self.ambiguities[name])


@dataclass(frozen=True)
class TableScan(Table):
    """A table on disk, whose `arrow` has no rows. Any thread or process may read any partition."""

    schema: pa.Schema
    parts: tuple[Partition, ...]
    _files: list[TableFile] = field(repr=False)

    def iterate_batches(
        self, part: Partition, columns: Names | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The partition's rows in order. This implements `metalp.data.sources.Source`."""
        parsers = {name: self.parsers[name] for name in columns or self.parsers}
        self.validate_columns(names := list(parsers))
        floats = [n for n, p in parsers.items() if p.type == pa.float64() and p.decimal != ","]
        file, offset = self._files[part[0]], 0
        for cells in file.read_blocks(part[1], names, floats):
            with attribute_errors_to(file.source.path):
                arrays = [self._parse_cells(name, cells[name], part, offset) for name in names]
            offset += len(arrays[0])
            yield pa.RecordBatch.from_arrays(arrays, names=names)

    def _parse_cells(self, name: str, cells: Column, part: Partition, offset: int) -> Column:
        try:
            return self.parsers[name].parse_column(cells)
        except CellParseError as error:
            # A partition does not store its first row's index, so the rows are counted here.
            for index, span in self.parts[: self.parts.index(part)]:
                blocks = self._files[index].read_blocks(span, [name]) if index == part[0] else ()
                offset += sum(len(block[name]) for block in blocks)
            row_index, value = error.args
            raise UsageError(
                f"column {name!r} turns to text in data row {offset + row_index + 1:,}, with "
                f"{value!r:.60}; {type_inference.suggest_cell_fix(value)}; or add --text {name!r}"
            ) from None


def read_table(
    path: FilePath, options: ReadOptions = DETECT, selection: ColumnSelection = ALL_COLUMNS
) -> Table:
    """Read a file, or a directory of files with the same columns, into memory."""
    files = sources.open_files(path := Path(path), options, selection.names)
    cells, is_complete, notes = _read_sample(files, MAX_TABLE_BYTES)
    if not is_complete:
        limit = MAX_TABLE_BYTES // 2**20
        raise UsageError(f"{path}: too large to read whole (over {limit} MB); keep fewer rows")
    with attribute_errors_to(path):
        table = _infer_table(path, files, cells, options, selection)
        if options.footer_rows != 0:
            checks.refuse_summary_rows(table.arrow)
    return replace(table, notes=notes + table.notes)


def scan_table(
    path: FilePath, options: ReadOptions = DETECT, selection: ColumnSelection = ALL_COLUMNS
) -> TableScan:
    """Prepare to read a file, or a directory of files with the same columns, in bounded memory."""
    files = sources.open_files(path := Path(path), options, selection.names)
    cells, is_complete, notes = _read_sample(files, SAMPLE_BYTES)
    empty_names = [name for name in cells if not is_complete and _is_empty(cells[name], options)]
    cells |= _find_first_values(files, empty_names, options)
    with attribute_errors_to(path):
        table = _infer_table(path, files, cells, options, selection)
        if options.footer_rows != 0:
            checks.refuse_summary_rows(table.arrow, has_end=is_complete)
        if options.footer_rows != 0 and not is_complete and isinstance(files[-1].source, CsvSource):
            for tail in files[-1].read_blocks(LAST_BLOCK, names := list(table.parsers)):
                for name in names:
                    with suppress(CellParseError):  # the scan reports it, if the column is used
                        tail[name] = table.parsers[name].parse_column(tail[name])
                checks.refuse_summary_rows(pa.Table.from_arrays([*tail.values()], names), False)
        parts = tuple(
            (i, span) for i, file in enumerate(files) for span in file.source.list_spans()
        )
    no_rows, notes = pa.Table.from_batches([], table.arrow.schema), notes + table.notes
    return TableScan(no_rows, notes, table.ambiguities, table.parsers, no_rows.schema, parts, files)


def is_identifier(name: str, column: Column) -> bool:
    """Whether a command leaves the column out unless the user names it."""
    if is_unnamed(name) or not has_identifier_name(name):
        return bool(is_unnamed(name))
    if column.type == pa.string():  # such as the integers of `id` beside one `12b`
        column = column.filter(pc.match_substring_regex(column, r"^-?[0-9]+$")).cast(pa.float64())
    return arrow.is_numeric(column.type) and is_numeric_identifier(name, arrow.to_floats(column))


def _read_sample(files: list[TableFile], min_bytes: int) -> tuple[Columns, bool, tuple[str, ...]]:
    """The first rows' cells, whether those are all rows, and notes on what was skipped."""
    names, blocks, size, log = list(files[0].spellings), list[Columns](), 0, RepairLog(list)
    for block in (block for file in files for block in file.read_blocks(None, names, (), log)):
        blocks.append(block)
        if (size := size + sum(column.nbytes for column in block.values())) > min_bytes:
            break
    cells = {}
    for name in names:
        chunks = [block[name] for block in blocks] or [arrow.make_strings([])]
        if len({chunk.type for chunk in chunks}) > 1:  # the type is then inferred from text
            chunks = [chunk.cast(pa.string()) for chunk in chunks]
        cells[name] = pa.chunked_array(chunks)
    notes = [note for file in files for note in file.source.notes]
    for template, rows in log.items():
        notes.append(template.format(format_count(len(rows), "row")) + f": {format_list(rows, 2)}.")
    return cells, size <= min_bytes, tuple(dict.fromkeys(notes))


def _is_empty(cells: Column, options: ReadOptions) -> bool:
    missing = type_inference.DEFAULT_MISSING + options.missing
    parts = (arrow.clean_cells(part, missing) for part in (cells[:100], cells))
    return cells.type == pa.string() and all(part.null_count == len(part) for part in parts)


def _find_first_values(files: list[TableFile], names: Names, options: ReadOptions) -> Columns:
    """For columns that begin empty, the first block with values, at its true row index."""
    columns: Columns = {}
    padding, nulls = list[Column](), pa.nulls(2**16, pa.string())  # the chunks share one buffer
    # With the first column, a row that lacks only these values is not dropped as blank.
    requested = list(dict.fromkeys([*files[0].source.names[:1], *names]))
    for block in (block for file in files if names for block in file.read_blocks(None, requested)):
        for name in names:
            if name not in columns and not _is_empty(block[name], options):
                columns[name] = pa.chunked_array([*padding, block[name].cast(pa.string())])
        if len(columns) == len(names):
            break
        full_count, remainder = divmod(len(block[requested[0]]), len(nulls))
        padding += [*[nulls] * full_count, nulls[:remainder]]
    return columns


def _infer_table(
    path: Path, files: list[TableFile], cells: Columns, options: ReadOptions, usage: ColumnSelection
) -> Table:
    if not (row_count := min(map(len, cells.values()))):
        raise UsageError("it has no data rows")
    # A separator at the end of each row makes a column with neither name nor values.
    cells = {n: c for n, c in cells.items() if not (is_unnamed(n) and _is_empty(c, options))}
    used = {n: False for n in cells if usage.includes_others and not is_identifier(n, cells[n])}
    used |= {match: True for name in usage.names for match in find_matching_columns(name, cells)}
    separator = files[0].source.dialect.separator if isinstance(files[0].source, CsvSource) else ""
    parsers = type_inference.infer_parsers(cells, options, used, separator)
    notes, errors, columns = list[str](), dict[str, str](), list[Column]()
    if options.decimal is None and any(parsers[name].decimal == "," for name in used):
        notes.append("Read numbers with a decimal comma.")
    for name, parser in parsers.items():
        if len(files) > 1 and parser.type == cells[name].type == pa.int64():  # files may differ
            parser = replace(parser, type=type_inference.choose_integer_type(cells[name]))
        error = f"two columns are named {name!r}; rename one" if f"{name} (2)" in cells else None
        values, error, finding = parser.parse_column(cells[name]), error or parser.ambiguity, None
        is_checked = name in used and not (error or parser.is_literal)
        if is_checked and arrow.is_numeric(parser.type) and "" not in options.missing:
            error = checks.describe_sentinels(name, values)
        elif is_checked and parser.type == cells[name].type == pa.string():
            counts = pc.count_distinct(values).as_py(), pc.count(values).as_py()
            if usage.uses_dates and (formats := find_date_formats(values, options.date_order)):
                if not (finding := checks.find_date_error(values, formats)):
                    parser = replace(parser, date_format=formats[0])
                    values = parser.parse_column(values)
            elif used[name] or not is_text_identifier(*counts):
                finding = checks.find_second_spelling(values, used[name])
                if "NA" not in options.missing and pc.any(pc.is_in(cells[name], checks.NA)).as_py():
                    finding = finding or checks.find_na_code(cells[name], values)
                    notes.append(f"NA counts as missing in {name!r}; --text would keep it.")
        error = describe_cell(name, cells[name][finding[0]].as_py(), *finding) if finding else error
        if error and name in used:
            errors[name] = f"{path}: {error}"
        parsers[name] = parser
        columns.append(values[:row_count])
    return Table(pa.Table.from_arrays(columns, list(parsers)), tuple(notes), errors, parsers)
