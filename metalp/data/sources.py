"""Table sources. Screening reads one column at a time, so a row-major source is cached first."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

_MAX_CACHED_BYTES = 256 << 20  # in memory; further batches are written to disk


class Source(Protocol):
    """A table in parts that any thread, or any Dask worker, can read on its own."""

    @property
    def parts(self) -> Sequence[Any]: ...

    def iterate_batches(self, part: Any, columns: Sequence[str], /) -> Iterable[Any]:
        """The part's rows in order, as pyarrow RecordBatches."""


@dataclass(frozen=True)
class ArrowSource:
    """A pyarrow Table in memory."""

    table: Any
    parts: Sequence[Any] = (0,)

    def iterate_batches(self, part: Any, columns: Sequence[str], /) -> Iterable[Any]:
        return list(self.table.select(columns).to_batches())


def iterate_column_chunks(source: Source, name: str) -> Iterator[Any]:
    if isinstance(source, ArrowSource):
        chunks: list[Any] = source.table.column(name).chunks
        return iter(chunks)
    return (
        batch.column(0) for part in source.parts for batch in source.iterate_batches(part, [name])
    )


class ColumnarCache:
    """A copy of a source from which one column can be read cheaply.

    The first batches stay in memory, and the rest are compressed into `directory`.
    """

    def __init__(self, source: Source, columns: list[str], directory: Path) -> None:
        self._source, self._directory = source, directory
        self._column_indices = {name: index for index, name in enumerate(columns)}
        self.parts: list[list[Any]] = [[] for _ in source.parts]
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def copy_part(self, index: int) -> None:
        stored = self.parts[index]
        for batch in self._source.iterate_batches(
            self._source.parts[index], list(self._column_indices)
        ):
            with self._lock:
                self._cached_bytes += batch.nbytes
                fits = self._cached_bytes <= _MAX_CACHED_BYTES
            if fits:
                stored.append(batch)
                continue
            path = str(self._directory / f"{index}-{len(stored)}.arrow")
            options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
            with (
                pa.OSFile(path, "wb") as file,
                pa.ipc.new_file(file, batch.schema, options=options) as writer,
            ):
                writer.write_batch(batch)
            stored.append(path)

    def iterate_batches(self, part: Any, columns: Sequence[str], /) -> Iterable[Any]:
        fields = [self._column_indices[name] for name in columns]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        for stored in part:
            if isinstance(stored, str):
                with pa.OSFile(stored) as file:
                    yield pa.ipc.open_file(file, options=options).get_batch(0).select(columns)
            else:
                yield stored.select(fields)
