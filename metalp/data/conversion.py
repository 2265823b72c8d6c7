"""Conversion of frames, matrices and sequences to Arrow tables and table sources."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from metalp.data.sources import Source
from metalp.errors import InputError

_MAX_COPIED_ROWS = 4096  # copying a column this short is faster than creating its Series
_NATIVE_DTYPES = frozenset(map(np.dtype, (np.float64, np.float32, np.int64, np.int32, np.bool_)))


def to_table(X: Any) -> Any:
    """X as a pyarrow Table."""
    if is_lazy_frame(X):
        X = X.collect()
    if hasattr(type(X), "toarray"):
        X = X.toarray()
    if isinstance(X, pa.Table):
        keys, columns = X.column_names, X.columns
    elif hasattr(type(X), "iloc") and X.ndim == 2:
        keys, columns = X.columns.tolist(), _split_pandas_frame(X)
    elif isinstance(X, Mapping) or hasattr(X, "columns"):
        keys = list(X if isinstance(X, Mapping) else X.columns)
        columns = (X[key] for key in keys)
    else:
        matrix = np.asarray(X)
        if matrix.ndim != 2:
            raise InputError(f"X must have the shape (rows, columns), got {matrix.shape}")
        keys, columns = [f"x{index}" for index in range(matrix.shape[1])], matrix.T
    names = [str(key) for key in keys]
    if len(set(names)) < len(names):
        raise InputError("two columns of X have the same name")
    arrays = [convert_to_arrow(column, name) for name, column in zip(names, columns, strict=True)]
    if len(set(map(len, arrays))) > 1:
        raise InputError("the columns of X differ in length")
    return pa.table(arrays, names=names)


def convert_in_memory_table(X: Any, roles: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    return _append_role_columns(to_table(X), roles)


def _append_role_columns(table: Any, roles: dict[str, Any]) -> tuple[Any, dict[str, str]]:
    """`table` with the roles that are given as values, and each role's column name."""
    names = {}
    for role, argument in roles.items():
        if isinstance(argument, str | int):
            names[role] = str(argument)
        elif argument is not None:
            column = convert_to_arrow(argument, role)
            if len(column) != table.num_rows:
                raise InputError(f"{role} has {len(column):,} rows and X has {table.num_rows:,}")
            name = _get_series_name(argument, role)
            column_names = table.column_names
            if name not in column_names or not _are_equal(table[name], column):
                name = _make_unique_name(name, column_names)
                table = table.append_column(name, column)
            names[role] = name
    return table, names


def _are_equal(column: Any, other: Any) -> bool:
    """Whether two Arrow columns are equal, if NaN and null both mean a missing value."""
    if column.type == other.type and pa.types.is_floating(column.type):
        return np.array_equal(np.asarray(column), np.asarray(other), equal_nan=True)
    return bool(column.equals(pa.table({"other": other})["other"]))


def _split_pandas_frame(frame: Any) -> list[Any]:
    """The columns, as NumPy arrays where possible: a Series costs more than a short column."""
    indices_by_dtype: dict[Any, list[int]] = {}
    for index, dtype in enumerate(frame.dtypes.tolist()):
        is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        indices_by_dtype.setdefault(dtype.str if is_numeric else None, []).append(index)
    is_short, matrix = len(frame) <= _MAX_COPIED_ROWS, None
    if is_short and None not in indices_by_dtype:
        # One conversion is faster than a selection if each column has a block of its own.
        matrix = frame.to_numpy(dtype=float).T
    columns = [None] * frame.shape[1]
    for dtype, indices in indices_by_dtype.items():
        if dtype is None:
            arrays = [frame.iloc[:, index] for index in indices]
        elif matrix is not None and not np.any(abs(block := matrix[indices]) >= 2**53):
            arrays = list(np.ascontiguousarray(block, dtype))  # exact below 2**53
        elif is_short:
            arrays = list(np.ascontiguousarray(frame.iloc[:, indices].to_numpy().T))
        else:
            arrays = [frame.iloc[:, index].to_numpy() for index in indices]
        for index, array in zip(indices, arrays, strict=True):
            columns[index] = array
    return columns


def is_lazy_frame(X: Any) -> bool:
    return hasattr(type(X), "collect_schema") and hasattr(type(X), "collect")


@dataclass(frozen=True)
class _SparseSource:
    """A sparse matrix, of which only the requested columns are made dense."""

    matrix: Any  # in CSC format
    column_indices: Mapping[str, int]
    role_table: Any  # a pyarrow Table of the target, groups and clusters that are not in `matrix`
    parts: Sequence[Any] = (0,)

    def iterate_batches(self, part: Any, columns: Sequence[str], /) -> Iterable[Any]:
        return list(pa.table({name: self._read_column(name) for name in columns}).to_batches())

    def _read_column(self, name: str) -> Any:
        if (index := self.column_indices.get(name)) is None:
            return self.role_table[name]
        return convert_to_arrow(self.matrix[:, index : index + 1].toarray().ravel(), name)


def convert_sparse_matrix(
    X: Any, roles: dict[str, Any]
) -> tuple[Source, list[str], dict[str, str]]:
    if X.ndim != 2:
        raise InputError(f"X must have the shape (rows, columns), got {X.shape}")
    row_count, column_count = X.shape
    column_indices = {f"x{index}": index for index in range(column_count)}
    # Null columns share one buffer. They supply the row count and the names in use.
    placeholders = pa.table(dict.fromkeys(column_indices, pa.nulls(row_count)))
    table, names = _append_role_columns(placeholders, roles)
    role_table = table.select(range(column_count, table.num_columns))
    return _SparseSource(X.tocsc(), column_indices, role_table), table.column_names, names


@dataclass(frozen=True)
class _DaskSource:
    parts: Sequence[Any]

    def iterate_batches(self, part: Any, columns: Sequence[str], /) -> Iterable[Any]:
        # On a cluster, the part arrives already computed.
        frame = part.compute() if hasattr(part, "dask") else part
        return list(to_table(frame[list(columns)]).to_batches())

    def __reduce__(self) -> tuple[Any, ...]:
        return _DaskSource, ((),)  # each worker receives its parts, not the whole graph


def convert_dask_frame(X: Any, roles: dict[str, Any]) -> tuple[Source, list[str], dict[str, str]]:
    names = {}
    frame = X.rename(columns=str)
    for role, argument in roles.items():
        if isinstance(argument, str | int):
            names[role] = str(argument)
        elif hasattr(argument, "to_delayed"):
            names[role] = name = _get_series_name(argument, role)
            if name not in X.columns or X[name]._name != argument._name:
                names[role] = name = _make_unique_name(name, list(frame.columns))
                frame = frame.assign(**{name: argument})
        elif argument is not None:
            raise InputError(f"with a Dask frame, {role} must be a column's name or a Dask series")
    return _DaskSource(frame.to_delayed()), list(frame.columns), names


def convert_to_arrow(values: Any, name: str) -> Any:
    """`values` as an Arrow Array or ChunkedArray."""
    if isinstance(values, pa.ChunkedArray):
        return values
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype in _NATIVE_DTYPES:
        return pa.array(values, from_pandas=False)  # NaN needs no validity bitmap
    if hasattr(getattr(values, "dtype", None), "fill_value"):  # a sparse pandas column
        values = np.asarray(values)
    if len(shape := getattr(values, "shape", (0,))) != 1:
        raise InputError(f"{name!r} must have one value for each row, got the shape {shape}")
    try:
        if hasattr(values, "__arrow_c_stream__"):
            return pa.chunked_array(values)
        # NaN already means missing among floats, so only object arrays are scanned for nulls.
        objects = getattr(values, "dtype", object) == np.dtype(object)
        return pa.chunked_array([pa.array(values, from_pandas=bool(objects))])
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(f"{name!r} must hold numbers or text, not both: {error}") from error


def _get_series_name(values: Any, role: str) -> str:
    name = getattr(values, "name", None)
    return name if name and isinstance(name, str) else role


def _make_unique_name(name: str, used_names: list[str]) -> str:
    while name in used_names:
        name += "_"
    return name
