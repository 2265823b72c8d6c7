"""Removing the biases of LP in small groups, which do not average out over many groups.

LP[1, 1] is Cov(F(X), G(Y)) / √(Var F(X) · Var G(Y)), for the mid-distributions F and G. Sample
ranks bias the covariance towards Kendall's τ. And a small group's own variances are noisy, or
zero, in which case the group drops out and the rest overstate a rare class. All three terms have
unbiased U-statistics, so small groups contribute their own covariance over pooled variances.
"""

from dataclasses import dataclass

import numpy as np

from metalp.arrays import Bools, Floats, Ints
from metalp.statistics.joint_distribution import Joint, PairedRanks
from metalp.statistics.tabulation import SMALL_PARTITION_ROWS

# A group is small below this n × rank variance, which is about its expected count of a rare
# class. At this count, using its own variance biases LP by 0.5%.
_MIN_EFFECTIVE_ROWS = 25
# Kendall's τ enters with a weight of 3/n, so it needs to be exact only for n up to this.
_CONCORDANCE_BINS = 32


@dataclass(frozen=True)
class Pooling:
    is_small: Bools  # (groups,)
    factors: Floats  # (groups,): multiplies a group's LP; 1 unless the group is small
    used_share: float  # of the small groups' rows, in groups where X and Y both vary


def compute_rank_variance(counts: Floats) -> Floats:
    """The unbiased estimate of 4·Var(F_mid) in each partition: 1/3 without ties."""
    n, squares = counts.sum(axis=1), counts * counts
    untied_pairs = n * n - squares.sum(axis=1)
    rank_squares = (n**3 - np.vecdot(squares, counts)) / 3
    triples = np.maximum(n * (n - 1) * (n - 2), 1)
    variance = np.where(n > 2, (rank_squares - untied_pairs) / triples, untied_pairs / 4)
    return np.where(untied_pairs > 0, np.maximum(variance, 0), 0)


def compute_unbiased_lp11(joint: Joint, lp11: Floats) -> Floats:
    """LP[1, 1] from U-statistics, or 0 where it does not exist.

    Without ties this is ((n + 1)·ρ − 3τ)/(n − 2), for Spearman's ρ and Kendall's τ.
    """
    lp11, n = np.nan_to_num(lp11), joint.y_counts.sum(axis=1)
    if n.min() > SMALL_PARTITION_ROWS:
        return lp11
    sides = joint.x_counts, joint.y_counts
    x_squares, y_squares = ((n**3 - np.vecdot(side * side, side)) / 3 for side in sides)
    rank_products = lp11 * np.sqrt(x_squares * y_squares)
    # If either side has two values, the concordance is 2/n of the rank products.
    covariance = rank_products / np.maximum(n * n * (n - 1), 1)
    if min(side.shape[1] for side in sides) > 2:
        triples = np.maximum(n * (n - 1) * (n - 2), 1)
        general = (rank_products - _count_concordance(joint)) / triples
        covariance = np.where(n > 2, general, covariance)
    variances = compute_rank_variance(sides[0]) * compute_rank_variance(sides[1])
    unbiased = covariance / np.sqrt(np.where(variances > 0, variances, np.inf))
    return np.where(n > SMALL_PARTITION_ROWS, lp11, unbiased)


def compute_class_variances(class_counts: Floats, k: int) -> tuple[Floats, float]:
    """The counterpart of the rank variance for contrast k of an unordered target.

    Returns it for each group, and for all the groups' rows together.
    """
    counts = np.vstack([class_counts, class_counts.sum(axis=0)])
    level, before = counts[:, k + 1], counts[:, : k + 1].sum(axis=1)
    variances = level * before / np.maximum((level + before) * (counts.sum(axis=1) - 1), 1)
    return variances[:-1], float(variances[-1])


def find_small_groups(n: Floats, x_variances: Floats, y_variances: Floats) -> Bools:
    """Judged by the average variances: a group's own would select the groups that drop out."""
    weights = np.maximum(n - 1, 0)
    variance = min(weights @ x_variances, weights @ y_variances) / weights.sum()
    return np.asarray((n > 1) & (n * variance < _MIN_EFFECTIVE_ROWS))


def pool_variances(n: Floats, is_small: Bools, x_variances: Floats, y_variances: Floats) -> Pooling:
    factors = np.ones(len(n))
    x, y, weights = x_variances[is_small], y_variances[is_small], n[is_small] - 1
    if not (x * y).any():
        return Pooling(is_small, factors, 1.0)
    weights /= weights.sum()
    # A group where X or Y is constant has a covariance of 0, which this share accounts for.
    used_share = float(weights[x * y > 0].sum())
    factors[is_small] = used_share * np.sqrt(x * y / ((weights @ x) * (weights @ y)))
    return Pooling(is_small, factors, used_share)


def _count_concordance(joint: Joint) -> Floats:
    """Σ sign(x − x′)·sign(y − y′) over the ordered pairs of rows in each partition."""
    x_bins, y_bins = _bin_ranks(joint.x_counts), _bin_ranks(joint.y_counts)
    count, height, width = len(x_bins), int(y_bins.max()) + 1, int(x_bins.max()) + 1
    x_bins += np.arange(count)[:, None] * height * width
    y_bins *= width
    if isinstance(joint, PairedRanks):
        cells, weights = x_bins.take(joint.x) + y_bins.take(joint.y), None
    else:
        cells = (x_bins[:, None] + y_bins[:, :, None]).ravel()
        weights = joint.to_table().counts.ravel()
    table = np.bincount(cells, weights, count * height * width).reshape(count, height, width)
    y_signs, x_signs = (np.tri(size) - np.tri(size).T for size in (height, width))
    return np.asarray(np.sum(table * (y_signs @ table @ x_signs.T), axis=(1, 2)))


def _bin_ranks(counts: Floats) -> Ints:
    """Number each partition's occupied mid-rank bins from 0."""
    rows = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    bins = np.floor((counts.cumsum(axis=1) - counts / 2) * _CONCORDANCE_BINS / rows)
    bins = np.maximum.accumulate(np.where(counts > 0, bins, -1), axis=1)
    return np.asarray(np.maximum((np.diff(bins, prepend=-1) > 0).cumsum(axis=1) - 1, 0), np.intp)
