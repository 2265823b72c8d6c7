"""The joint distribution of a variable and the target, in each of a batch of partitions.

- `ContingencyTable` counts the pairs, and is used whenever that is compact.
- `PairedRanks` lists them, for a target with many values or for rows that belong to clusters.
- `SparseContingencyTable` lists the rows outside the majority class, for a variable with many
  values.
- `SortedRows` and `CodedRows` list a long column's rows in order, for a target with many values.

All represent a value by its position in sorted order, and have at least two positions on each side.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from metalp.arrays import (
    Floats,
    Ints,
    allocate_vector,
    is_untied,
    iterate_slices,
    sum_counts,
    sum_counts_by_bin,
)
from metalp.cached_property import cached_property


@dataclass(frozen=True)
class Influence:
    """A row's influence on LP[j, k]: x_scores[j]·y_scores[k] + x_part[k, j] + y_part[j, k]."""

    x_scores: Floats  # (partitions, j, x values)
    y_scores: Floats  # (partitions, k, y values)
    x_part: Floats  # (partitions, k, j, x values)
    y_part: Floats  # (partitions, j, k, y values)


@dataclass(frozen=True)
class ContingencyTable:
    counts: Floats  # (partitions, y values, x values)

    @cached_property
    def x_counts(self) -> Floats:
        return np.asarray(self.counts.sum(axis=1))

    @cached_property
    def y_counts(self) -> Floats:
        return np.asarray(self.counts.sum(axis=2))

    def sum_by_x_value(self, of_y: Floats) -> Floats:
        """Sum functions of y, (partitions, k, y values), over the rows at each x."""
        return of_y @ self.counts

    def sum_by_y_value(self, of_x: Floats) -> Floats:
        return of_x @ self.counts.mT

    def sum_squared_influence(self, influence: Influence) -> Floats:
        """Σ influence² over the rows, (partitions, j, k), expanded so as not to visit cells."""
        t, a = influence.x_scores[:, None], influence.x_part
        s, b = influence.y_scores[:, :, None], influence.y_part.swapaxes(1, 2)

        def sum_by_x(of_y: Floats) -> Floats:
            flat = of_y.reshape(len(of_y), -1, of_y.shape[3]) @ self.counts
            return flat.reshape(*of_y.shape[:3], -1)

        with_a = a * self.x_counts[:, None, None]
        with_a += sum_by_x(2 * b)
        with_a += t * sum_by_x(2 * s)
        with_t = t * sum_by_x(s * s)
        with_t += sum_by_x(2 * s * b)
        total = np.vecdot(a, with_a) + np.vecdot(t, with_t)
        total += np.vecdot(b * b, self.y_counts[:, None, None])
        return np.asarray(np.maximum(total, 0).mT)

    def merge_bins(self, x_starts: Ints, y_starts: Ints) -> "ContingencyTable":
        """Join neighboring values into the bins that begin at these positions."""
        by_x = np.add.reduceat(self.counts, x_starts, axis=2)
        return ContingencyTable(np.add.reduceat(by_x, y_starts, axis=1))

    def to_table(self) -> "ContingencyTable":
        return self

    def select_partitions(self, partitions: slice) -> "ContingencyTable":
        return ContingencyTable(self.counts[partitions])


@dataclass(frozen=True)
class PairedRanks:
    x: Ints  # each row's position in the flattened (partitions, x values) grid
    y: Ints  # likewise for y
    shape: tuple[int, int, int]  # partitions, y values, x values
    clusters: Ints | None = None  # numbered from 0; none spans two partitions

    @cached_property
    def x_counts(self) -> Floats:
        return self._sum_by_bin(self.x, self.shape[0] * self.shape[2]).reshape(self.shape[0], -1)

    @cached_property
    def y_counts(self) -> Floats:
        return self._sum_by_bin(self.y, self.shape[0] * self.shape[1]).reshape(self.shape[0], -1)

    @cached_property
    def cluster_sizes(self) -> Floats:
        assert self.clusters is not None
        return self._sum_by_bin(self.clusters, int(self.clusters.max(initial=0)) + 1)

    def sum_by_x_value(self, of_y: Floats) -> Floats:
        return self._aggregate_by_margin(of_y, self.y, self.x, self.shape[2])

    def sum_by_y_value(self, of_x: Floats) -> Floats:
        return self._aggregate_by_margin(of_x, self.x, self.y, self.shape[1])

    def sum_by_cluster(self, of_x: Floats, of_y: Floats) -> Floats:
        """Σ of_x(x)·of_y(y) in each cluster."""
        assert self.clusters is not None
        return self._sum_by_bin(
            self.clusters,
            len(self.cluster_sizes),
            lambda rows: of_x.take(self.x[rows]) * of_y.take(self.y[rows]),
        )

    def sum_squared_influence(self, influence: Influence) -> Floats:
        """Σ influence² over rows, or Σ (a cluster's total influence)² over clusters."""
        partitions, j_count, k_count, _ = influence.y_part.shape
        total = np.empty((partitions, j_count, k_count))
        for j, k in np.ndindex(j_count, k_count):
            total[:, j, k] = self._sum_squares(influence, j, k)
        return total

    def merge_bins(self, x_starts: Ints, y_starts: Ints) -> "PairedRanks":
        assert self.shape[0] == 1
        return replace(
            self,
            x=_map_to_bins(self.x, x_starts, self.shape[2]),
            y=_map_to_bins(self.y, y_starts, self.shape[1]),
            shape=(1, len(y_starts), len(x_starts)),
        )

    def to_table(self) -> ContingencyTable:
        width = self.shape[2]
        counts = np.zeros(np.prod(self.shape))
        for rows in iterate_slices(len(self.x)):
            cells = self.y[rows].astype(np.intp) * width + self.x[rows] % width
            counts += np.bincount(cells, minlength=len(counts))
        return ContingencyTable(counts.reshape(self.shape))

    def select_partitions(self, partitions: slice) -> "PairedRanks":
        count, height, width = self.shape
        first, end, _ = partitions.indices(count)
        kept = (self.x >= first * width) & (self.x < end * width)
        return PairedRanks(
            self.x[kept] - first * width,
            self.y[kept] - first * height,
            (end - first, height, width),
            None if self.clusters is None else self.clusters[kept],
        )

    def to_compact_form(self, cells_per_row: float = 2) -> "ContingencyTable | PairedRanks":
        """The cheaper of the two forms."""
        small = np.prod(self.shape) <= cells_per_row * len(self.x)
        return self.to_table() if small and self.clusters is None else self

    @cached_property
    def cluster_partitions(self) -> Ints:
        assert self.clusters is not None
        partitions = np.zeros(len(self.cluster_sizes), np.intp)
        if self.shape[0] > 1:
            partitions[self.clusters] = self.x // self.shape[2]
        return partitions

    @property
    def cluster_df(self) -> Floats:
        return compute_cluster_df(self.cluster_sizes, self.cluster_partitions, self.shape[0])

    def sum_influence_by_cluster(self, influence: Influence, j: int, k: int) -> Floats:
        assert self.clusters is not None
        evaluate_influence = self._bind_influence(influence, j, k)
        return self._sum_by_bin(self.clusters, len(self.cluster_sizes), evaluate_influence)

    def _bind_influence(self, influence: Influence, j: int, k: int) -> Callable[[slice], Floats]:
        """A function that evaluates the influence on LP[j, k] at a slice of the rows."""
        t, s = influence.x_scores[:, j].ravel(), influence.y_scores[:, k].ravel()
        a, b = influence.x_part[:, k, j].ravel(), influence.y_part[:, j, k].ravel()

        def evaluate_influence(rows: slice) -> Floats:
            x, y = self.x[rows].astype(np.intp), self.y[rows].astype(np.intp)
            return t.take(x) * s.take(y) + a.take(x) + b.take(y)

        return evaluate_influence

    def _sum_squares(self, influence: Influence, j: int, k: int) -> Floats:
        partitions, _, width = self.shape
        if self.clusters is None:
            evaluate_influence = self._bind_influence(influence, j, k)
            by_x = self._sum_by_bin(
                self.x, partitions * width, lambda rows: evaluate_influence(rows) ** 2
            )
            return np.asarray(by_x.reshape(partitions, width).sum(axis=1))
        totals, partitions_by_cluster = (
            self.sum_influence_by_cluster(influence, j, k),
            self.cluster_partitions,
        )
        # Influences add up to zero, which shrinks a cluster's total by its leverage: its share of
        # the rows (Bell and McCaffrey, 2002). One cluster alone gives no variance.
        leverage = (
            self.cluster_sizes / np.maximum(self.y_counts.sum(axis=1), 1)[partitions_by_cluster]
        )
        squares = totals**2 / np.where(leverage < 1, 1 - leverage, np.nan)
        return np.asarray(np.bincount(partitions_by_cluster, squares, partitions), float)

    def _aggregate_by_margin(
        self, functions: Floats, source: Ints, destination: Ints, width: int
    ) -> Floats:
        partitions = self.shape[0]

        def sum_function(function: Floats) -> Floats:
            return self._sum_by_bin(
                destination, partitions * width, lambda rows: function.take(source[rows])
            ).reshape(partitions, width)

        return np.stack(
            [sum_function(function) for function in _iterate_functions(functions)], axis=1
        )

    @staticmethod
    def _sum_by_bin(
        bins: Ints, size: int, weights: Callable[[slice], Floats] | None = None
    ) -> Floats:
        total = np.zeros(size)
        for rows in iterate_slices(len(bins)):
            total += np.bincount(bins[rows], weights(rows) if weights else None, size)
        return total


@dataclass(frozen=True)
class SparseContingencyTable:
    """One partition. The majority class has the counts in `x_counts` less those of `others`."""

    x_counts: Floats  # (1, x values)
    majority_class: int
    others: Mapping[int, Ints]  # every other class: the x positions of its rows, sorted

    @cached_property
    def y_counts(self) -> Floats:
        counts = np.array(
            [[len(self.others.get(y, ())) for y in range(len(self.others) + 1)]], float
        )
        counts[0, self.majority_class] = sum_counts(self.x_counts[0]) - counts.sum()
        return counts

    def merge_bins(self, x_starts: Ints, y_starts: Ints) -> ContingencyTable:
        counts = np.empty((len(self.others) + 1, len(x_starts)))
        counts[self.majority_class] = sum_counts_by_bin(self.x_counts[0], x_starts)
        for y, x in self.others.items():
            counts[y] = np.diff(x.searchsorted(x_starts), append=len(x))
            counts[self.majority_class] -= counts[y]
        return ContingencyTable(np.add.reduceat(counts, y_starts)[None])

    def to_table(self) -> ContingencyTable:
        counts = np.empty((1, len(self.others) + 1, self.x_counts.shape[1]))
        counts[:, self.majority_class] = self.x_counts
        for y, x in self.others.items():
            counts[0, y] = np.bincount(x, minlength=counts.shape[2])
            counts[0, self.majority_class] -= counts[0, y]
        return ContingencyTable(counts)


@dataclass(frozen=True)
class SortedRows:
    """One partition, with its rows in order of x."""

    x_counts: Floats  # (1, x values)
    y_counts: Floats  # (1, y values)
    y_ranks: Ints  # each row's index among the rows in order of y

    def merge_bins(self, x_starts: Ints, y_starts: Ints) -> ContingencyTable:
        x_sizes, y_sizes = (
            sum_counts_by_bin(counts[0], starts).astype(np.intp)
            for counts, starts in ((self.x_counts, x_starts), (self.y_counts, y_starts))
        )
        y_bins = np.repeat(
            np.arange(len(y_sizes), dtype=np.min_scalar_type(len(y_sizes) - 1)), y_sizes
        )
        counts = [
            np.bincount(y_bins.take(self.y_ranks[start:end], mode="clip"), minlength=len(y_sizes))
            for start, end in pairwise([0, *x_sizes.cumsum().tolist()])
        ]
        return ContingencyTable(np.array(counts, float).T[None])

    def to_table(self) -> ContingencyTable:
        return self.merge_bins(np.arange(self.x_counts.shape[1]), np.arange(self.y_counts.shape[1]))

    def list_rows(self) -> PairedRanks:
        x, y = (
            np.repeat(np.arange(counts.shape[1]), counts[0].astype(np.intp))
            for counts in (self.x_counts, self.y_counts)
        )
        return PairedRanks(x, y[self.y_ranks], (1, self.y_counts.shape[1], self.x_counts.shape[1]))


@dataclass(frozen=True)
class CodedRows:
    """One partition of a variable with few values, with its rows in order of y."""

    x_counts: Floats  # (1, x values)
    y_counts: Floats  # (1, y values)
    x: Ints  # each row's position

    def merge_bins(self, x_starts: Ints, y_starts: Ints) -> ContingencyTable:
        edges = [0, *sum_counts_by_bin(self.y_counts[0], y_starts).cumsum().astype(int).tolist()]
        width = self.x_counts.shape[1]
        bins = [self.x[start:end] for start, end in pairwise(edges)]
        counts: Any
        if width == 2:
            ones = np.array(list(map(np.count_nonzero, bins)))
            counts = np.column_stack([np.diff(edges) - ones, ones])
        else:
            counts = [np.bincount(codes, minlength=width) for codes in bins]
        return ContingencyTable(np.add.reduceat(np.array(counts, float), x_starts, axis=1)[None])

    def to_table(self) -> ContingencyTable:
        return self.merge_bins(np.arange(self.x_counts.shape[1]), np.arange(self.y_counts.shape[1]))

    def list_rows(self) -> PairedRanks:
        y = np.repeat(np.arange(self.y_counts.shape[1]), self.y_counts[0].astype(np.intp))
        return PairedRanks(
            self.x.astype(np.intp), y, (1, self.y_counts.shape[1], self.x_counts.shape[1])
        )


Joint = ContingencyTable | PairedRanks | SparseContingencyTable | SortedRows | CodedRows


def compute_cluster_df(sizes: Floats, partitions: Ints, partition_count: int) -> Floats:
    """The degrees of freedom of each partition's cluster variance; 0 with under two clusters.

    This is the effective number of clusters (Carter, Schnepel and Steigerwald, 2017), less one,
    for the worst case, in which a cluster's variance grows with the square of its size.
    """
    counts, squares, fourth_powers = (
        np.bincount(partitions, weights, partition_count)
        for weights in (sizes > 0, sizes**2, sizes**4)
    )
    return np.where(counts > 1, np.maximum(squares**2 / np.maximum(fourth_powers, 1) - 1, 1), 0)


def coarsen_distribution(joint: Joint, x_bins: int | None, y_bins: int | None) -> Joint:
    """Merge neighboring values of one partition, leaving about 3·bins at most on each side."""
    if len(joint.x_counts) > 1:
        return joint
    x_counts, y_counts = joint.x_counts[0], joint.y_counts[0]
    x_starts, y_starts = find_bin_starts(x_counts, x_bins), find_bin_starts(y_counts, y_bins)
    if (len(x_starts), len(y_starts)) == (len(x_counts), len(y_counts)):
        return joint
    return joint.merge_bins(x_starts, y_starts)


def find_bin_starts(counts: Floats | Ints, bins: int | None) -> Ints:
    """Bins that are small both in rows and in distinct values. A large tie has its own bin."""
    if bins is None or len(counts) <= 3 * bins:
        return np.arange(len(counts))
    if is_untied(counts):
        return np.arange(2 * bins) * len(counts) // (2 * bins)
    evenly = np.arange(bins) * len(counts) // bins
    cumulative = counts.astype(np.int64)
    cumulative.cumsum(out=cumulative)
    quantiles = cumulative.searchsorted(np.arange(1, bins) * cumulative[-1] // bins)
    starts = np.sort(np.concatenate([evenly, quantiles, quantiles + 1, [len(counts)]]))
    return starts[:-1][starts[:-1] < starts[1:]]


def _map_to_bins(positions: Ints, starts: Ints, width: int) -> Ints:
    if len(starts) == width:
        return positions
    bin_of = np.repeat(np.arange(len(starts), dtype=np.int32), np.diff(starts, append=width))
    binned = allocate_vector(len(positions), np.int32)
    for rows in iterate_slices(len(positions)):
        binned[rows] = bin_of.take(positions[rows])
    return binned


def _iterate_functions(functions: Floats) -> Iterator[Floats]:
    return (functions[:, index].ravel() for index in range(functions.shape[1]))
