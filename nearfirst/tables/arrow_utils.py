"""Conversions to and from Arrow, and row masks.

`pa.array`, `pa.scalar`, `to_numpy` and compute functions with a Python argument import pandas if it
is installed, which takes longer than reading a small file. These functions use buffers instead.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column: TypeAlias = Any  # a pyarrow Array or ChunkedArray
Columns: TypeAlias = dict[str, Column]
Floats: TypeAlias = NDArray[np.float64]
Names: TypeAlias = Sequence[str]


def make_strings(values: Iterable[str]) -> Column:
    encoded = [value.encode(errors="replace") for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def make_floats(values: Any) -> Column:
    data = np.ascontiguousarray(values, dtype=np.float64)
    return pa.Array.from_buffers(pa.float64(), len(data), [None, pa.py_buffer(data)])


def to_floats(column: Column) -> Floats:
    """The numbers of a column, with NaN for nulls."""
    array = combine_chunks(pc.coalesce(column.cast("f8", safe=False), make_floats([np.nan])[0]))
    return np.frombuffer(array.buffers()[1] or b"", np.float64, len(array), 8 * array.offset).copy()


def combine_chunks(column: Column) -> Column:
    if not isinstance(column, pa.ChunkedArray):
        return column
    chunks = column.chunks or [pa.nulls(0, column.type)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def normalize_type(column: Column) -> Column:
    """A column of a typed source, with one type for all text and one for all fractions."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        is_view = pa.types.is_string_view(data_type.value_type)
        value_type = pa.large_string() if is_view else data_type.value_type
        column = column.cast(pa.dictionary(data_type.index_type, value_type))
        return normalize_type(column.cast(value_type))
    if pa.types.is_decimal(data_type) or pa.types.is_floating(data_type):
        return column.cast(pa.float64())
    is_text = data_type in (pa.large_string(), pa.string_view(), pa.null())
    return column.cast(pa.string()) if is_text else column


def is_numeric(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_integer(data_type))


def set_null_where(mask: Column, column: Column) -> Column:
    return pc.if_else(mask, pa.nulls(1, column.type)[0], column) if count_true(mask) else column


def clean_cells(cells: Column, missing: Names) -> Column:
    cells = pc.utf8_trim_whitespace(cells)
    return set_null_where(pc.is_in(cells, make_strings(missing)), cells)


def find_first_true(mask: Column) -> int | None:
    indices = pc.indices_nonzero(combine_chunks(mask))
    return indices[0].as_py() if len(indices) else None


def count_true(mask: Column) -> int:
    return int(pc.sum(mask, min_count=0).as_py())


def find_blank_rows(columns: Iterable[Column]) -> Column | None:
    """A mask of the rows that are blank in every column, or None if there are none."""
    masks = []
    for column in columns:
        masks.append((clean_cells(column, [""]) if column.type == "utf8" else column).is_null())
        if not count_true(masks[-1]):
            return None
    return mask if count_true(mask := reduce(pc.and_, masks)) else None


def drop_blank_rows(columns: list[Column]) -> list[Column]:
    mask = find_blank_rows(columns)
    return columns if mask is None else [column.filter(pc.invert(mask)) for column in columns]
