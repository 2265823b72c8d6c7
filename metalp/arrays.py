"""Array types, and operations on columns that may exceed memory."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Numbers = NDArray[Any]  # a column: float64, with NaN where missing, or integers if none is
Bools = NDArray[np.bool_]

SLICE_ROWS = 1 << 20  # 8 MB of floats
MAX_IN_MEMORY_BYTES = 256 << 20  # a larger vector is backed by a file
# With so few codes and so many rows per code, one comparison per code is faster than `bincount`.
_MAX_COMPARED_CODES, _ROWS_PER_COMPARISON = 16, 1000
_MIN_PAIRED_ROWS = 1 << 18  # fewer rows do not amortize a table of all pairs of bytes


def iterate_slices(rows: int, size: int = SLICE_ROWS) -> Iterator[slice]:
    """Slices of at most `size` rows that cover `rows`. They bound the size of temporaries."""
    return (slice(start, start + size) for start in range(0, rows, size))


def allocate_vector(rows: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """An uninitialised vector. A long one is backed by a file, so the system can page it out."""
    if rows * np.dtype(dtype).itemsize <= MAX_IN_MEMORY_BYTES:
        return np.empty(rows, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=rows))


def count_codes(codes: Ints, width: int) -> Ints:
    """How many of the unsigned `codes` equal each integer below `width`. None exceeds `width`."""
    if width <= min(_MAX_COMPARED_CODES, len(codes) // _ROWS_PER_COMPARISON):
        return np.array([np.count_nonzero(codes == code) for code in range(width)], np.int64)
    if codes.dtype == np.uint8 and len(codes) >= _MIN_PAIRED_ROWS:
        # Counting two adjacent bytes as one code halves the increments.
        pairs = count_codes(codes[: len(codes) & ~1].view(np.uint16), 1 << 16).reshape(256, 256)
        odd = np.bincount(codes[len(codes) & ~1 :], minlength=256)
        return np.asarray(pairs.sum(axis=0) + pairs.sum(axis=1) + odd)[:width]
    counts = np.zeros(width + 1, np.int64)
    for rows in iterate_slices(len(codes), max(1 << 17, 2 * width)):
        counts += np.bincount(codes[rows], minlength=width + 1)
    return counts[:width]


def make_unit_counts(length: int) -> Floats:
    """The counts of values without ties. They take no memory, and `is_untied` is O(1)."""
    return np.broadcast_to(1.0, length)


def is_untied(counts: Floats | Ints) -> bool:
    """Whether every count of this vector is 1."""
    return bool(counts[0] == 1 and (counts.strides == (0,) or (counts == 1).all()))


def sum_counts(counts: Floats) -> float:
    return float(counts[0] * len(counts) if counts.strides == (0,) else counts.sum())


def sum_counts_by_bin(counts: Floats, starts: Ints) -> Floats:
    if is_untied(counts):
        return np.diff(starts, append=len(counts)).astype(float)
    return np.add.reduceat(counts, starts)


def filter_rows(values: NDArray[Any], keep: Bools) -> NDArray[Any]:
    """`values[keep]`, in storage from `allocate`."""
    kept = allocate_vector(int(np.count_nonzero(keep)), values.dtype)
    filled = 0
    for rows in iterate_slices(len(values)):
        piece = values[rows][keep[rows]]
        kept[filled : filled + len(piece)] = piece
        filled += len(piece)
    return kept


def sort_present(values: Numbers) -> Floats:
    """A sorted copy without the missing values."""
    ordered = allocate_vector(len(values))
    ordered[:] = values
    ordered.sort()
    return ordered[: ordered.searchsorted(np.nan)]
