"""Parquet files, read by row groups."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from nearfirst.tables.arrow_utils import Columns, normalize_type
from protocol.errors import UsageError

_BATCH_CELLS = 2**22
_SPAN_BYTES = 2**24


class ParquetSource:
    def __init__(self, path: Path) -> None:
        self.path, self.notes = path, tuple[str, ...]()
        with pq.ParquetFile(path) as file:
            self.names = tuple(file.schema_arrow.names)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self._group_sizes: list[int] = [group.total_byte_size for group in groups]
        if len(set(self.names)) < len(self.names):
            raise UsageError("two columns have the same name; rename one")

    def list_spans(self) -> list[range]:
        spans, start, size = [], 0, 0
        for stop, group_size in enumerate(self._group_sizes, start=1):
            size += group_size
            if size >= _SPAN_BYTES or stop == len(self._group_sizes):
                spans.append(range(start, stop))
                start, size = stop, 0
        return spans

    def read_blocks(self, span: range | None, names: Sequence[str], *_: Any) -> Iterator[Columns]:
        # Without a buffer size, Arrow loads each column of a row group whole, however large.
        with pq.ParquetFile(self.path, buffer_size=2**18, pre_buffer=False) as file:
            row_count = max(_BATCH_CELLS // max(len(self.names), 16), 1)
            for batch in file.iter_batches(row_count, span, list(names), use_threads=False):
                yield {name: normalize_type(batch[name]) for name in names}
