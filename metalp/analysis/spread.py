"""Whether a variable's spread differs with the target, judged after centering each class.

LP2 is not sufficient: a shift changes it too. A difference is reported only if the standard
deviation and the interquartile range agree on it, and Levene's test supports it.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from metalp.analysis.design import Design
from metalp.analysis.inference import AssociationResult
from metalp.arrays import Floats, Ints, Numbers

_MIN_CLASS_ROWS = 5
# An LP1² above this comes from a shift that is large enough to cancel a difference in LP2.
_MASKING_SHIFT = 0.1
# Without evidence from LP2, only a ratio this large is reported, and few rows can show that.
_LARGE_RATIO = 1.5
_ROWS_FOR_LARGE_RATIO = 2000
# The smaller log ratio must be this share of the larger, or the difference is one of shape.
_MIN_AGREEMENT = 0.2
_MAX_LOG_RATIO = np.log(4)  # replaces the infinite ratio to a range of 0
# Beside a shift, this test is the only evidence. Otherwise it confirms what LP2 has shown.
_ALPHA_WITH_SHIFT, _ALPHA_WITHOUT_SHIFT = 0.002, 0.05


@dataclass(frozen=True)
class SpreadDifference:
    class_index: int  # among the target's classes or discrete values; else 1, its upper half
    is_wider: bool


def find_spread_differences(
    values: Numbers, association: AssociationResult, design: Design
) -> tuple[SpreadDifference, ...]:
    """The most significant difference, if there is one."""
    significant_orders = association.significant_orders
    if (
        2 not in significant_orders
        and association.sum_squares_by_order().get(1, 0) < _MASKING_SHIFT
    ):
        return ()
    row_limit, min_ratio = (
        (None, 1.0) if 2 in significant_orders else (_ROWS_FOR_LARGE_RATIO, _LARGE_RATIO)
    )
    class_rows = [rows[:row_limit] for rows in design.class_samples]
    class_rows = [rows[np.isfinite(values[rows])] for rows in class_rows]
    samples = _rescale_samples([values[rows].astype(float) for rows in class_rows])
    if design.groups is not None:
        assert design.groups.partition_indices is not None
        group_ids = [design.groups.partition_indices[rows] for rows in class_rows]
        samples = _standardize_within_groups(samples, group_ids, len(design.groups.labels))
    usable = {i: sample for i, sample in enumerate(samples) if len(sample) >= _MIN_CLASS_ROWS}
    if len(usable) < 2:
        return ()
    measures = {index: _measure_spread(sample) for index, sample in usable.items()}
    deviations = {index: abs(sample - np.median(sample)) for index, sample in usable.items()}
    candidates = [1] if len(samples) == 2 else list(usable)
    alpha = (_ALPHA_WITH_SHIFT if 1 in significant_orders else _ALPHA_WITHOUT_SHIFT) / len(
        candidates
    )

    differences = []
    for index in candidates:
        others = [other for other in usable if other != index]
        t, p = _run_means_test(deviations[index], np.concatenate([deviations[i] for i in others]))
        if p >= alpha:
            continue
        # "The other classes" may mean a typical one, or all their rows together.
        own_measures = [measures[other] for other in others]
        references = own_measures
        if len(others) > 1:
            pooled = _measure_spread(np.concatenate([usable[other] for other in others]))
            references = [np.mean(own_measures, axis=0), np.median(own_measures, axis=0), pooled]
        log_ratios = np.log(measures[index] + 1e-12) - np.log(np.array(references) + 1e-12)
        log_ratios = np.minimum(np.sign(t) * log_ratios, _MAX_LOG_RATIO)
        if log_ratios.min() > max(np.log(min_ratio), _MIN_AGREEMENT * log_ratios.max(), 1e-9):
            differences.append((abs(t), SpreadDifference(index, t > 0)))
    return (max(differences, key=lambda entry: entry[0])[1],) if differences else ()


def _rescale_samples(samples: list[Floats]) -> list[Floats]:
    """Scale to the range −1 to 1, so that squares cannot overflow."""
    largest = max(abs(sample).max(initial=0) for sample in samples) or 1
    return [sample / largest for sample in samples]


def _standardize_within_groups(
    samples: list[Floats], group_ids: list[Ints], group_count: int
) -> list[Floats]:
    """Residuals from the mean of each class in each group, in units of the group's scale."""
    residuals, residual_groups = [], []
    for sample, groups in zip(samples, group_ids, strict=True):
        sizes = np.bincount(groups)[groups]
        centered = sample - np.bincount(groups, sample)[groups] / sizes
        kept = sizes > 1
        residuals.append(centered[kept] * np.sqrt(sizes[kept] / (sizes[kept] - 1)))
        residual_groups.append(groups[kept])
    groups = np.concatenate(residual_groups)
    squares = np.bincount(groups, np.concatenate(residuals) ** 2, group_count)
    scales = np.sqrt(squares / np.maximum(np.bincount(groups, minlength=group_count), 1)) + 1e-12
    return [values / scales[ids] for values, ids in zip(residuals, residual_groups, strict=True)]


def _measure_spread(sample: Floats) -> Floats:
    """The standard deviation and the interquartile range."""
    ordered = np.sort(sample)
    lower, upper = np.interp(
        np.array([0.25, 0.75]) * (len(sample) - 1), np.arange(len(sample)), ordered
    )
    return np.array([sample.std(ddof=1), upper - lower])


def _run_means_test(first: Floats, second: Floats) -> tuple[float, float]:
    """Welch's t and its two-sided p, on the smaller sample's degrees of freedom."""
    variance = first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second)
    t = float((first.mean() - second.mean()) / np.sqrt(variance + 1e-30))
    return t, float(2 * special.stdtr(min(len(first), len(second)) - 1, -abs(t)))
