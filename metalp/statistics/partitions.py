"""One variable's statistics in each partition: all that is needed to combine the partitions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from metalp.arrays import SLICE_ROWS, Bools, Floats, iterate_slices
from metalp.statistics.cluster_totals import ClusterTotals
from metalp.statistics.confidence_distributions import LocationScale
from metalp.statistics.joint_distribution import ContingencyTable, PairedRanks
from metalp.statistics.lp_statistics import (
    SamplingDistribution,
    compute_lp_statistics,
    estimate_sampling_distribution,
)
from metalp.statistics.score_functions import ScoreSpecification
from metalp.statistics.small_groups import compute_rank_variance, compute_unbiased_lp11
from metalp.statistics.tabulation import PartitionCounts

# The columns of `PartitionStatistics.margins`.
X_VARIANCE, Y_VARIANCE, UNBIASED_LP11, CLUSTER_DF, X_NON_NORMALITY, Y_NON_NORMALITY = range(6)
MARGIN_RANGES = ((0, 1), (0, 1), (-8, 8), (0, 1e15), (0, 1e18), (0, 1e18))
MARGIN_COUNT = len(MARGIN_RANGES)


@dataclass(frozen=True)
class PartitionStatistics:
    """NaN marks a score that does not exist in a partition. The paper's recipe needs only `lp`."""

    labels: tuple[str, ...]
    n: Floats  # (partitions,)
    lp: Floats  # (partitions, j, k)
    variance: Floats | None = None  # n·Var(LP), shaped like `lp`
    non_normality: Floats | None = None  # as in `SamplingDistribution`
    margins: Floats | None = None  # (partitions, MARGIN_COUNT), finite; 0 where not applicable
    x_counts: Floats | None = None  # (partitions, levels), if X has more than two unordered levels
    y_counts: Floats | None = None  # (partitions, classes), if Y has more than two classes
    cluster_totals: ClusterTotals | None = None  # if a cluster has rows in several partitions

    @property
    def used(self) -> Bools:
        """The partitions in which some score exists."""
        return np.asarray(~np.isnan(self.lp).all(axis=(1, 2)))

    def distributions(self, j: int = 1, k: int = 1) -> dict[str, LocationScale]:
        """Each partition's confidence distribution as the paper has it: variance 1/n."""
        return {
            name: LocationScale(float(lp), float(n) ** -0.5)
            for name, lp, n in zip(self.labels, self.lp[:, j - 1, k - 1], self.n, strict=True)
            if not np.isnan(lp)
        }


def compute_partition_statistics(
    count_batches: Iterable[PartitionCounts],
    labels: tuple[str, ...],
    score_counts: tuple[int, int],
    x: ScoreSpecification,
    y: ScoreSpecification,
    *,
    with_sampling: bool,
    cluster_totals: ClusterTotals | None = None,
) -> PartitionStatistics:
    """`score_counts` is the result's (j, k) shape. `cluster_totals`, if given, is filled in."""
    count = len(labels)
    n, margins = np.zeros(count), np.zeros((count, MARGIN_COUNT))
    arrays = np.full((3 if with_sampling else 1, count, *score_counts), np.nan)
    x_counts, y_counts = (
        np.zeros((count, size + 1)) if with_sampling and not side.ordered and size > 1 else None
        for side, size in zip((x, y), score_counts, strict=True)
    )
    for batch_counts in (
        batch for whole in count_batches for batch in _split_batch(whole, x, score_counts[1])
    ):
        partitions, joint = batch_counts.partitions, batch_counts.joint
        n[partitions] = joint.y_counts.sum(axis=1)
        # A partition numbers only the levels that it has; the result numbers them all.
        score_indices = (
            None if x.ordered else np.nan_to_num(batch_counts.values[:, 1:]).astype(int) - 1
        )
        if with_sampling:
            result = estimate_sampling_distribution(joint, x, y)
            statistics = [result.lp, result.variance, result.non_normality]
            margins[partitions] = _compute_margins(
                batch_counts, result, is_ordinal=x_counts is None and y_counts is None
            )
            if cluster_totals is not None:
                cluster_totals.add_partitions(result, batch_counts.cluster_ids, score_indices)
        else:
            statistics = [compute_lp_statistics(joint, x, y)]
        if x_counts is not None:
            rows, columns = np.nonzero(joint.x_counts)
            levels = batch_counts.values[rows, columns].astype(np.intp)
            x_counts[partitions[rows], levels] = joint.x_counts[rows, columns]
        if y_counts is not None:
            y_counts[partitions] = joint.y_counts
        rows, j = np.nonzero(~np.isnan(statistics[0]).all(axis=2))
        indices = j if score_indices is None else score_indices[rows, j]
        for array, values in zip(arrays, statistics, strict=True):
            array[partitions[rows], indices, : values.shape[2]] = values[rows, j]
    if not with_sampling:
        return PartitionStatistics(labels, n, arrays[0])
    lp, variance, non_normality = arrays
    return PartitionStatistics(
        labels, n, lp, variance, non_normality, margins, x_counts, y_counts, cluster_totals
    )


def _compute_margins(
    batch_counts: PartitionCounts, result: SamplingDistribution, *, is_ordinal: bool
) -> Floats:
    joint = batch_counts.joint
    margins = np.zeros((len(batch_counts.partitions), MARGIN_COUNT))
    margins[:, X_VARIANCE] = compute_rank_variance(joint.x_counts)
    margins[:, Y_VARIANCE] = compute_rank_variance(joint.y_counts)
    if is_ordinal:
        margins[:, UNBIASED_LP11] = compute_unbiased_lp11(joint, result.lp[:, 0, 0])
    if isinstance(joint, PairedRanks) and joint.clusters is not None:
        margins[:, CLUSTER_DF] = joint.cluster_df
    for column, basis in (X_NON_NORMALITY, result.x_basis), (Y_NON_NORMALITY, result.y_basis):
        margins[:, column] = (basis.non_normality * basis.exists).max(axis=(0, 2))
    return margins


def _split_batch(
    batch_counts: PartitionCounts, x: ScoreSpecification, y_score_count: int
) -> Iterator[PartitionCounts]:
    """Many levels by many classes take megabytes a partition, so fewer go in a batch."""
    count, width = batch_counts.values.shape
    size = max(1, SLICE_ROWS // (y_score_count * (x.m or width) * width))
    if count <= size:
        yield batch_counts
        return
    assert isinstance(batch_counts.joint, ContingencyTable | PairedRanks)
    for batch in iterate_slices(count, size):
        joint = batch_counts.joint.select_partitions(batch)
        yield PartitionCounts(
            batch_counts.partitions[batch],
            joint,
            batch_counts.values[batch],
            batch_counts.cluster_ids,
        )
