"""Opens a path as a source of the right format, and translates the libraries' exceptions."""

import csv
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from nearfirst.common.formatting import format_count, format_list
from nearfirst.tables.arrow_utils import Columns, Names, clean_cells, combine_chunks, make_strings
from nearfirst.tables.column_names import match_column
from nearfirst.tables.csv_source import CsvSource, RepairLog
from nearfirst.tables.excel_source import read_workbook
from nearfirst.tables.options import ReadOptions
from nearfirst.tables.parquet_source import ParquetSource
from protocol.errors import UsageError

MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked; also the limit of an ARFF file

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq", ".parq", ".gz", ".zip"}
_TEXT_SUFFIXES = {".txt", ".dat"}  # beside other tables, these are more likely notes
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ARFF_START = re.compile(rb"(?:\s|%.*\n)*@relation\s", re.IGNORECASE)

FilePath = str | os.PathLike[str]


class MemorySource:
    """A file that its library reads whole."""

    def __init__(self, path: Path, columns: Columns, notes: Names = ()) -> None:
        self.path, self.names, self.notes, self._columns = path, (*columns,), (*notes,), columns

    def list_spans(self) -> list[range]:
        return [range(0)]

    def read_blocks(self, span: range | None, names: Names, *_: Any) -> Iterator[Columns]:
        yield {name: self._columns[name] for name in names}


Source = CsvSource | ParquetSource | MemorySource


@dataclass(frozen=True)
class TableFile:
    """One file of a table. It holds no handle, so it can be pickled and read by several threads."""

    source: Source
    spellings: dict[str, str]  # from the table's column name to this file's
    constants: dict[str, str]

    def read_blocks(
        self, span: range | None, names: Names, floats: Names = (), log: RepairLog | None = None
    ) -> Iterator[Columns]:
        """The cells of one of `source.list_spans()`, or of the file, in blocks of bounded size.

        They are text unless the format has types. Columns in `floats` may be parsed already.
        """
        stored = {self.spellings[name] for name in names} & set(self.source.names)
        requested = list(stored or self.source.names[:1])
        arguments = [self.spellings[n] for n in floats], RepairLog(list) if log is None else log
        with attribute_errors_to(self.source.path):
            for cells in self.source.read_blocks(span, requested, *arguments):
                if row_count := len(cells[requested[0]]):
                    for name in self.constants.keys() - stored:
                        cells[name] = pa.repeat(make_strings([self.constants[name]])[0], row_count)
                    yield {name: combine_chunks(cells[self.spellings[name]]) for name in names}


@contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Translate any failure to read a file into a UsageError that names it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error
    except UnicodeError as error:
        cause = f"some of it is not valid {getattr(error, 'encoding', 'text')}"
        raise UsageError(f"{path}: {cause}; give --encoding, such as cp1251") from error
    except (OSError, EOFError, csv.Error, zlib.error, zipfile.BadZipFile, pa.ArrowException) as e:
        reason = getattr(e, "strerror", None) or " ".join(str(e).split())[:200]
        raise UsageError(f"{path}: cannot read it: {reason}") from e


def _open_source(path: Path, options: ReadOptions, expected_names: Names) -> Source:
    """The format follows from the content, since exports often have the wrong extension."""
    if path.exists() and not path.is_file():
        raise UsageError("this is a directory or a pipe; name a file")
    with path.open("rb") as file:
        head = file.read(2**16)
    if head.startswith(b"\xd0\xcf\x11\xe0") or (head[:4] == b"PK\3\4" and _is_workbook(path)):
        return MemorySource(path, *read_workbook(path, options, expected_names))
    if head.startswith(b"PAR1\x15"):
        return ParquetSource(path)
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"%pdf", b'{"', b"[{")):
        raise UsageError("this is HTML, XML, PDF or JSON; save the table as CSV, Parquet or Excel")
    if options.header_row is None and _ARFF_START.match(head):
        return _open_arff(path, options, head)
    return CsvSource(path, options, expected_names, head)


def _is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        if not {"[Content_Types].xml", "content.xml"} & set(archive.namelist()):
            return False
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise UsageError(f"it unpacks to over {MAX_WORKBOOK_BYTES >> 20} MB; save it as CSV")
    return True


def _open_arff(path: Path, options: ReadOptions, head: bytes) -> MemorySource:
    from scipy.io import arff

    try:
        if path.stat().st_size > MAX_WORKBOOK_BYTES:
            raise ValueError(f"over {MAX_WORKBOOK_BYTES // 2**20} MB")
        with path.open(encoding=options.encoding or "utf-8", errors="replace") as file:
            records, metadata = arff.loadarff(file)
    except (arff.ArffError, ValueError, IndexError, NotImplementedError, StopIteration) as error:
        data_row = len(re.split(rb"(?im)^@data", head)[0].splitlines()) + 2
        raise UsageError(
            f"SciPy cannot read this ARFF file ({str(error)[:80]}); to read its rows as CSV, give "
            f"--header-row 0 --data-row {data_row} --missing '?'"
        ) from error
    cells = {name: records[name].astype(str) for name in metadata.names()}
    return MemorySource(path, {n: clean_cells(make_strings(cells[n]), ("?", "NaT")) for n in cells})


def open_files(path: Path, options: ReadOptions, expected_names: Names) -> list[TableFile]:
    """The file at `path`, or the tables in and below that directory, sorted by name."""
    with attribute_errors_to(path):
        paths, notes = _list_tables(path) if path.is_dir() else ([path], ())
    files: list[TableFile] = []
    for file_path in paths:
        with attribute_errors_to(file_path):
            # An absolute path is also valid in a worker with another working directory.
            source = _open_source(file_path.absolute(), options, expected_names)
            source.notes += notes
            # Hive partitioning stores a column in the directory names, as in `year=2024/`.
            pairs = re.findall("([^/=]+)=([^/]*)/", file_path.relative_to(path).as_posix())
            constants = {unquote(key): unquote(text).replace(_HIVE_NULL, "") for key, text in pairs}
            own_names = dict.fromkeys([*source.names, *constants])
            names = files[0].spellings.keys() if files else own_names.keys()
            if len(own_names) != len(names):
                differences = format_list(sorted(own_names.keys() ^ names))
                raise UsageError(
                    f"its columns differ from those of {paths[0].name} in {differences}"
                )
            spellings = {n: n if n in own_names else match_column(n, own_names) for n in names}
        files.append(TableFile(source, spellings, constants))
    return files


def _list_tables(directory: Path) -> tuple[list[Path], tuple[str, ...]]:
    paths = list(_walk_files(directory))
    for suffixes in (_TABLE_SUFFIXES, _TEXT_SUFFIXES):
        if tables := [path for path in paths if path.suffix.lower() in suffixes]:
            others = [path.name for path in paths if path.suffix.lower() not in suffixes]
            note = f"Skipped {format_count(len(others), 'other file')}: {format_list(others)}."
            return tables, (note,) if others else ()
    raise UsageError("the directory holds no CSV or Parquet file")


def _walk_files(directory: Path) -> Iterator[Path]:
    for path in sorted(path for path in directory.iterdir() if path.name[0] not in "._"):
        yield from _walk_files(path) if path.is_dir() and not path.is_symlink() else [path]
