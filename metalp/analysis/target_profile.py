"""The target's distribution in each quantile bin, or category, of one variable, for plotting."""

from dataclasses import dataclass

import numpy as np

from metalp.arrays import Floats, Ints, Numbers
from metalp.data.columns import Level

TARGET_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
# A larger table is sampled, which bounds memory and leaves an error below one pixel.
_MAX_SAMPLE_ROWS = 1_000_000
_MIN_BINS, _MAX_BINS = 6, 20  # the minimum resolves the four sign changes of T4
_ROWS_PER_BIN = 50  # keeps the standard error of a class proportion at or below 0.07


@dataclass(frozen=True)
class TargetProfile:
    """Bins are in the variable's order. Tied values are always in the same bin."""

    row_counts: Ints  # (bins,)
    lower_bounds: Floats  # (bins,): the variable's minimum in each bin, or the level's index
    upper_bounds: Floats  # (bins,): likewise, its maximum
    class_counts: Ints | None = None  # (bins, classes), for a target with classes
    target_quantiles: Floats | None = None  # (bins, TARGET_QUANTILES), for a numeric target


def compute_target_profile(
    values: Numbers,
    levels: tuple[Level, ...],
    target_indices: Ints,
    target_values: Floats | None,
    *,
    is_numeric: bool,
) -> TargetProfile | None:
    """`target_indices` gives each row's index in `target_values`, the sorted distinct values."""
    if target_values is None:
        return None
    if len(values) > _MAX_SAMPLE_ROWS:
        rows = np.sort(np.random.default_rng(0).integers(len(values), size=_MAX_SAMPLE_ROWS))
        values, target_indices = values[rows], target_indices[rows]
    is_present = ~np.isnan(values)
    if not is_present.any():
        return None
    values, target_indices = values[is_present], target_indices[is_present]
    order = values.argsort()
    values, target_indices = values[order], target_indices[order]
    starts = _find_bin_starts(values, is_categorical=bool(levels))
    stops = np.append(starts[1:], len(values))
    bins = np.split(target_indices, starts[1:])
    counts_and_bounds = (
        stops - starts,
        values[starts].astype(float),
        values[stops - 1].astype(float),
    )
    if is_numeric:
        indices = [
            np.quantile(bin_rows, TARGET_QUANTILES, method="inverted_cdf") for bin_rows in bins
        ]
        return TargetProfile(
            *counts_and_bounds, target_quantiles=target_values.take(np.array(indices, int))
        )
    class_counts = [np.bincount(bin_rows, minlength=len(target_values)) for bin_rows in bins]
    return TargetProfile(*counts_and_bounds, class_counts=np.array(class_counts))


def _find_bin_starts(sorted_values: Numbers, *, is_categorical: bool) -> Ints:
    """A run of tied values belongs to the quantile bin that contains its mid-rank."""
    _, run_starts, run_lengths = np.unique(sorted_values, return_index=True, return_counts=True)
    bin_count = int(np.clip(len(sorted_values) // _ROWS_PER_BIN, _MIN_BINS, _MAX_BINS))
    if is_categorical or len(run_starts) <= _MIN_BINS:
        return run_starts
    bin_indices = (run_starts + run_lengths / 2) * bin_count // len(sorted_values)
    return run_starts[np.diff(bin_indices, prepend=-1) > 0]
