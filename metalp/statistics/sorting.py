"""Faster sorting of long columns.

NumPy sorts floats three times as fast as it argsorts them, and 32-bit integers twice as fast again.
"""

import numpy as np

from metalp.arrays import Floats, Ints, Numbers, allocate_vector, iterate_slices

_FLOAT_MAX = np.finfo(float).max
MISSING_CODE = np.iinfo(np.int32).max
_DECIMAL_SCALES = 10.0 ** np.arange(7)
_MIN_ENCODED_ROWS = 10_000  # for fewer, the search for a scale costs what it saves
_SAMPLE_ROWS = 64
_BLOCK_ROWS = 1 << 14  # temporaries then fit the CPU cache


@np.errstate(over="ignore", invalid="ignore")  # a value that overflows fails the round trip
def encode_fixed_point(values: Numbers) -> tuple[Ints, float] | None:
    """Integer codes and a scale such that `codes / scale` is exactly `values`, as for prices.

    A missing value gets `MISSING_CODE`. Returns None if no power of ten is such a scale.
    """
    if len(values) < _MIN_ENCODED_ROWS:
        return None
    sample = values[:: len(values) // _SAMPLE_ROWS, None]
    errors = abs(np.rint(sample * _DECIMAL_SCALES) / _DECIMAL_SCALES - sample)
    if not len(scales := _DECIMAL_SCALES[~(errors > 0).any(axis=0)]):
        return None
    scale, codes = float(scales[0]), allocate_vector(len(values), np.int32)
    for rows in iterate_slices(len(values), _BLOCK_ROWS):
        block, block_codes = values[rows], codes[rows]
        scaled = block * scale
        np.rint(scaled, out=scaled)
        is_missing = np.isnan(block)
        block_codes[:] = np.fmin(scaled, MISSING_CODE - 1, out=scaled)
        if ((np.divide(block_codes, scale, out=scaled) != block) != is_missing).any():
            return None
        block_codes += is_missing  # `fmin` gave these MISSING_CODE − 1
    return codes, scale


def sort_with_indices(values: Floats) -> tuple[Floats, Ints]:
    """`values`, which has no NaN, in increasing order, and the index of each.

    The index replaces the lowest bits of each value's mantissa. Values that differ only in those
    bits may then be out of order, so they are sorted again.
    """
    index_bits = (len(values) - 1).bit_length()
    index_mask = (1 << index_bits) - 1
    if encoded := encode_fixed_point(values):  # the index then fits beside the whole value
        packed = np.left_shift(encoded[0], index_bits, dtype=np.int64)
        packed |= np.arange(len(values))
        packed.sort()
        return (packed >> index_bits) / encoded[1], packed & index_mask
    keys = np.clip(values, -_FLOAT_MAX, _FLOAT_MAX)  # an infinity with index bits would be a NaN
    bits = keys.view(np.int64)
    bits &= ~index_mask
    bits |= np.arange(len(values))
    keys.sort()
    indices = bits & index_mask
    ordered = values.take(indices, mode="clip")
    if len(descents := np.flatnonzero(ordered[1:] < ordered[:-1])):
        bits &= ~index_mask
        prefixes = np.unique(keys[descents])
        starts, stops = keys.searchsorted(prefixes), keys.searchsorted(prefixes, "right")
        sizes = stops - starts
        affected = np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)
        resorted = affected[ordered[affected].argsort()]
        ordered[affected], indices[affected] = ordered[resorted], indices[resorted]
    return ordered, indices
