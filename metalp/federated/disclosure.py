"""Disclosure control: finding the cells of a node's table that have too few persons.

A small cell is merged into a large one, and never dropped from a single variable. Dropping it
would leave a difference between that variable's totals and the table's, from which the cell's
size and classes follow by subtraction. Only rows with a rare target value are dropped, and they
are dropped from every total.
"""

from dataclasses import dataclass, replace

import numpy as np

from metalp.arrays import Bools, Floats, Ints, Numbers
from metalp.data.columns import Feature

MIN_COUNT = 5
# Imputation attenuates a variable's LP statistics by about the imputed fraction. Above this
# fraction, the variable is withheld instead.
_MAX_IMPUTED_FRACTION = 0.2


class WithheldError(Exception):
    """The variable has too few persons for any statistic of its values."""


@dataclass(frozen=True)
class Threshold:
    """The minimum number of persons in a cell, and each row's person.

    With several ID columns, a cell must reach `min_count` in each. With none, a row is a person.
    """

    min_count: int
    id_columns: tuple[Ints, ...] = ()  # non-negative codes

    def select_rows(self, mask: Bools) -> "Threshold":
        return replace(self, id_columns=tuple(ids[mask] for ids in self.id_columns))

    def is_met(self, mask: Bools) -> bool:
        counts = [np.count_nonzero(np.bincount(ids[mask])) for ids in self.id_columns]
        return bool(min(counts, default=np.count_nonzero(mask)) >= self.min_count)

    def is_small_cell(self, mask: Bools) -> bool:
        return bool(mask.any()) and not self.is_met(mask)

    def count_persons(self, codes: Ints, code_count: int) -> Ints:
        """The number of persons with each code."""
        counts = np.bincount(codes, minlength=code_count)
        for ids in self.id_columns:
            distinct_pairs = np.unique(ids.astype(np.int64) * code_count + codes)
            person_counts = np.bincount(distinct_pairs % code_count, minlength=code_count)
            counts = np.minimum(counts, person_counts)
        return counts


@dataclass(frozen=True)
class ScoreSupport:
    score_count: int  # of the leading scores that depend on enough persons
    outliers: Bools  # the few rows outside the frequent values of a discrete variable


def find_score_support(values: Numbers, max_scores: int, threshold: Threshold) -> ScoreSupport:
    """T_j exists only through the rows outside the j most frequent values. None may be missing."""
    distinct_values, codes = np.unique(values, return_inverse=True)
    person_counts = threshold.count_persons(codes, len(distinct_values))
    is_outside = np.ones(len(values), bool)
    frequent_codes = np.argsort(-person_counts, kind="stable")[:max_scores]
    for index, code in enumerate(frequent_codes):
        is_outside &= codes != code
        if not threshold.is_met(is_outside):
            is_discrete = person_counts[code] >= threshold.min_count
            return ScoreSupport(index, is_outside & is_discrete)
    return ScoreSupport(len(frequent_codes), np.zeros(len(values), bool))


def find_rare_classes(class_indices: Ints, threshold: Threshold) -> Bools:
    """The rows whose class has too few persons."""
    person_counts = threshold.count_persons(class_indices, int(class_indices.max(initial=0)) + 1)
    return person_counts[class_indices] < threshold.min_count


def merge_rare_levels(feature: Feature, threshold: Threshold) -> Feature:
    """Pool the levels that have too few persons into one unnamed level.

    If the pool is too small as well, its rows join the most frequent level, and so do too few
    rows with a missing value. Returns `feature` itself if it has no small cell.
    """
    is_present = ~np.isnan(feature.values)
    codes = feature.values[is_present].astype(np.intp)
    person_counts = threshold.select_rows(is_present).count_persons(codes, len(feature.levels))
    is_rare = person_counts < threshold.min_count
    needs_imputation = ~is_present & threshold.is_small_cell(~is_present)
    if not (is_rare.any() or needs_imputation.any()):
        return feature

    is_named = ~is_rare & [level is not None for level in feature.levels]
    levels = [feature.levels[index] for index in np.flatnonzero(is_named)]
    values = np.full(len(is_present), np.nan)
    values[is_present] = np.where(is_named, is_named.cumsum() - 1, len(levels))[codes]
    if threshold.is_met(is_pooled := values == len(levels)):
        levels.append(None)
    else:
        needs_imputation |= is_pooled
    if len(levels) < 2:
        raise WithheldError
    row_counts = np.bincount(values[is_present & ~needs_imputation].astype(np.intp))
    values = _impute_rows(values, needs_imputation, row_counts.argmax())
    row_counts[row_counts.argmax()] += np.count_nonzero(needs_imputation)
    return replace(
        feature,
        values=values,
        span=range(len(levels)),
        levels=tuple(levels),
        level_counts=tuple(row_counts.tolist()),
    )


def merge_rare_numbers(values: Numbers, max_scores: int, threshold: Threshold) -> Numbers:
    """Replace too few missing values, and a discrete variable's few outliers, with the median.

    Returns `values` itself if it has no small cell.
    """
    is_present = ~np.isnan(values)
    support = find_score_support(values[is_present], max_scores, threshold.select_rows(is_present))
    if not support.score_count:
        raise WithheldError
    needs_imputation = ~is_present & threshold.is_small_cell(~is_present)
    needs_imputation[is_present] = support.outliers
    if not needs_imputation.any():
        return values
    median = np.quantile(values[is_present & ~needs_imputation], 0.5, method="inverted_cdf")
    imputed = _impute_rows(values, needs_imputation, median)
    if np.count_nonzero(values == median) == 1 and np.any(np.floor(values) < values):
        # In a column without ties, the variance of the ranks would reveal the size of a tie.
        steps = np.arange(1, np.count_nonzero(needs_imputation) + 1)
        imputed[needs_imputation] += steps * np.nan_to_num(np.spacing(median))
    return imputed


def impute_missing_levels(codes: Floats, threshold: Threshold) -> Floats:
    """Replace too few missing values with the most frequent level."""
    is_missing = np.isnan(codes)
    if not threshold.is_small_cell(is_missing):
        return codes
    most_frequent = np.bincount(codes[~is_missing].astype(np.intp)).argmax()
    return _impute_rows(codes, is_missing, most_frequent)


def _impute_rows(values: Numbers, mask: Bools, fill_value: np.number) -> Floats:
    if np.count_nonzero(mask) > _MAX_IMPUTED_FRACTION * np.count_nonzero(mask | ~np.isnan(values)):
        raise WithheldError
    return np.where(mask, float(fill_value), values)
