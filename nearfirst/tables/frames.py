"""Arrays, lists and data frames as Arrow columns, for the same checks as files."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from nearfirst.tables.arrow_utils import Column, Columns, make_floats, make_strings, normalize_type
from protocol.errors import UsageError


def is_frame(data: Any) -> bool:
    for method in ("collect", "compute"):
        if hasattr(type(data), method):
            raise UsageError(f"X is a lazy frame; pass X.{method}()")
    return isinstance(data, Mapping) or hasattr(data, "columns")


def convert_frame(frame: Any) -> Columns:
    """The columns of a pandas, Polars or Arrow frame, or of a dictionary."""
    attribute = "column_names" if hasattr(frame, "column_names") else "columns"
    keys = list(frame if isinstance(frame, Mapping) else getattr(frame, attribute))
    if len(set(map(str, keys))) < len(keys):
        raise UsageError("two columns of X have the same name; rename one")
    columns = {str(key): convert_column(frame[key], f"column {key!r}") for key in keys}
    if len(set(map(len, columns.values()))) > 1:
        raise UsageError("the columns of X differ in length")
    return columns


def convert_matrix(data: Any) -> list[Column]:
    """The columns of a matrix. A flat sequence is one column."""
    matrix = _convert_to_numpy(data, "X")
    if matrix.ndim not in (1, 2):
        raise UsageError(f"X must have the shape (rows, features), got {matrix.shape}")
    return [convert_column(values, "X") for values in np.atleast_2d(matrix.T)]


def convert_column(values: Any, label: str) -> Column:
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        with suppress(pa.ArrowException, TypeError):  # mixed objects are converted to text below
            column = pa.chunked_array([values] if isinstance(values, pa.Array) else values)
            if not pa.types.is_struct(column.type):
                return normalize_type(column)
    array = _convert_to_numpy(values, label)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise UsageError(f"{label} must have one value for each row, got the shape {array.shape}")
    if array.dtype.kind in "fiu":
        return make_floats(array)
    present = np.array([not _is_missing(value) for value in array], dtype=bool)
    if all(isinstance(value, Real) for value in array[present]) and array.dtype.kind == "O":
        return make_floats(np.where(present, array, np.nan))
    return make_strings("" if _is_missing(value) else str(value) for value in array)


def _is_missing(value: Any) -> bool:
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


def _convert_to_numpy(values: Any, label: str) -> Any:
    if hasattr(values, "toarray"):
        raise UsageError(f"{label} is sparse; pass {label}.toarray()")
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    try:
        array = np.asarray(values)
        # NumPy would convert a list's NaN to the string "nan" if the list also holds text.
        return np.asarray(values, dtype=object) if array.dtype.kind == "U" else array
    except ValueError as error:
        raise UsageError(f"the rows of {label} differ in length") from error
