"""Numeric columns in a file, so that exact statistics need only one column in memory."""

import contextlib
import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from nearfirst.storage.files import name_path_in_errors, write_all


class ColumnStore:
    """Append-only float64 columns. None is stored as NaN. Without `file`, it stays in memory."""

    def __init__(self, file: IO[bytes] | None = None, location: Path | str = "") -> None:
        self._file, self._location = file or io.BytesIO(), location
        self._names: list[str] = []
        self._blocks: list[tuple[int, int]] = []  # byte offset and row count; column-major
        self.row_count = 0

    def append_rows(self, columns: Mapping[str, Sequence[float | None]]) -> None:
        self._names = self._names or list(columns)
        block = np.array([columns[name] for name in self._names], np.float64)
        offset = self._file.seek(0, io.SEEK_END)
        with name_path_in_errors(self._location):
            write_all(self._file, block.tobytes())
        self._blocks.append((offset, block.shape[1]))
        self.row_count += block.shape[1]

    def read_column(self, name: str) -> NDArray[np.float64]:
        column, start, index = np.empty(self.row_count), 0, self._names.index(name)
        for offset, row_count in self._blocks:
            size = row_count * column.itemsize
            self._file.seek(offset + index * size)
            column[start : start + row_count] = np.frombuffer(self._file.read(size))
            start += row_count
        return column


@contextlib.contextmanager
def open_column_store(directory: Path | None = None) -> Iterator[ColumnStore]:
    """A store in an unnamed file in `directory`, by default the system's temporary one."""
    with tempfile.TemporaryFile(buffering=0, dir=directory) as file:
        yield ColumnStore(file, directory or tempfile.gettempdir())
