"""LP score functions, built from the counts of a variable's distinct values.

Every array has a leading axis of partitions, so thousands of small ones cost one pass. A value
with a count of zero has no effect, so partitions of different widths can share an array.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from metalp.arrays import SLICE_ROWS, Bools, Floats, Ints, is_untied, iterate_slices
from metalp.cached_property import cached_property

_BLOCK_VALUES = 1 << 14  # values at a time, so that temporaries stay in the cache
_MAX_CONDITION_NUMBER = 1e5  # of the matrix of moments: LP then keeps 11 digits


@dataclass(frozen=True)
class Basis:
    """Scores that are orthonormal under each partition's own distribution."""

    proportions: Floats  # (partitions, values)
    scores: Floats  # (partitions, scores, values); zero where a score does not exist
    exists: Bools  # (partitions, scores)
    slopes: Floats | None = None  # d score / d mid-rank, shaped like `scores`

    def repeat_partitions(self, count: int) -> "Basis":
        """The basis of `count` partitions that are all like this one."""

        def broadcast_array(array: Any) -> Any:
            return None if array is None else np.broadcast_to(array, (count, *array.shape[1:]))

        repeated = Basis(
            *map(broadcast_array, (self.proportions, self.scores, self.exists, self.slopes))
        )
        vars(repeated)["non_normality"] = self.non_normality.repeat(count, axis=1)
        return repeated

    @cached_property
    def non_normality(self) -> Floats:
        """Each score's squared skewness and absolute excess kurtosis: (2, partitions, scores)."""
        squares = self.scores**2
        weighted = self.proportions[:, None] * squares
        return np.array(
            [np.vecdot(weighted, self.scores) ** 2, abs(np.vecdot(weighted, squares) - 3)]
        )


def build_polynomial_basis(counts: Floats, m: int, *, with_slopes: bool = False) -> Basis:
    """T_1 … T_m of an ordered variable: orthonormal polynomials of its mid-distribution.

    Each score is the last one times the mid-rank, orthogonalised twice. Factorising the matrix
    of powers instead loses every digit when nearly all rows share one value.
    """
    rows = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    proportions = counts / rows
    mid_rank = (counts.cumsum(axis=1) - (counts + rows) / 2) / rows
    distinct = (counts > 0).sum(axis=1)
    m = max(1, min(m, int(distinct.max()) - 1))
    exists = np.arange(1, m + 1) < distinct[:, None]

    scores = np.empty((len(counts), m + 1, counts.shape[1]))
    scores[:, 0] = 1
    slopes = np.zeros_like(scores) if with_slopes else None
    # With a middle axis of length 1, a score is a row vector for each partition.
    ranks, weights = mid_rank[:, None], proportions[:, None]
    absent = np.where(exists, 0, np.inf).T[:, :, None, None]
    last = scores[:, :1]
    for j in range(1, m + 1):
        earlier = scores[:, :j]
        columns, score = earlier.mT, ranks * last
        score -= (overlap := (score * weights) @ columns) @ earlier
        score -= (leftover := (score * weights) @ columns) @ earlier
        norm = np.sqrt((score * weights) @ score.mT + absent[j - 1])
        if slopes is not None:
            slope = last + ranks * slopes[:, j - 1 : j] - (overlap + leftover) @ slopes[:, :j]
            np.divide(slope, norm, out=slopes[:, j : j + 1])
        last = np.divide(score, norm, out=scores[:, j : j + 1])
    return Basis(proportions, scores[:, 1:], exists, None if slopes is None else slopes[:, 1:])


@dataclass(frozen=True)
class RankPolynomials:
    """T_1 … T_m of one partition as polynomials of the mid-rank, which runs from −1 to 1."""

    mid_ranks: Floats  # (values,)
    coefficients: Floats  # (m, m + 1), of the powers 0 to m

    @property
    def degree(self) -> int:
        return len(self.coefficients)

    def compute_powers(self, mid_ranks: Floats) -> Floats:
        """The powers 1 to m, shaped (m, rows)."""
        powers = np.empty((self.degree, len(mid_ranks)))
        powers[0] = mid_ranks
        for index in range(1, len(powers)):
            np.multiply(powers[index - 1], mid_ranks, out=powers[index])
        return powers

    def expand_to_rows(self, counts: Floats, ranks: Ints | None = None) -> Floats:
        """The mid-rank of each row in sorted order, or of the rows with these `ranks`."""
        if not is_untied(counts):
            mid_ranks = np.repeat(self.mid_ranks, counts.astype(np.intp))
            return mid_ranks if ranks is None else mid_ranks.take(ranks, mode="clip")
        if ranks is None:
            return self.mid_ranks
        mid_ranks = ranks.astype(float)
        mid_ranks *= 2 / len(ranks)
        mid_ranks += self.mid_ranks[0]
        return mid_ranks


def build_rank_polynomials(counts: Floats, m: int | None) -> RankPolynomials | None:
    """Several times faster than `build_polynomial_basis`, since no T_j is tabulated.

    It goes through the moments of the mid-ranks, and returns None if those are ill conditioned,
    as they are when one value is dominant.
    """
    if m is None or m > 4:
        return None
    is_cached = len(counts) <= SLICE_ROWS and is_untied(counts)
    mid_ranks, moments = (
        _get_untied_mid_ranks(len(counts)) if is_cached else _compute_mid_ranks(counts)
    )
    if (coefficients := _orthonormalize_powers(tuple(moments.tolist()), m)) is None:
        return None
    return RankPolynomials(mid_ranks, coefficients)


@lru_cache(maxsize=64)
def _orthonormalize_powers(moments: tuple[float, ...], m: int) -> Floats | None:
    gram = np.take(moments, np.add.outer(np.arange(m + 1), np.arange(m + 1)))
    eigenvalues = np.linalg.eigvalsh(gram)
    if eigenvalues[0] * _MAX_CONDITION_NUMBER < eigenvalues[-1]:
        return None
    return np.asarray(np.linalg.inv(np.linalg.cholesky(gram))[1:], float)


def sum_scores_by_subset(counts: Floats, m: int, subsets: list[Ints]) -> Floats | None:
    """Σ T_j over each subset of rows, given by their positions, or None as above."""
    if (polynomials := build_rank_polynomials(counts, m)) is None:
        return None
    sums = np.zeros((m + 1, len(subsets)))
    for index, subset in enumerate(subsets):
        sums[0, index] = len(subset)
        for block in iterate_slices(len(subset), _BLOCK_VALUES):
            powers = polynomials.compute_powers(polynomials.mid_ranks.take(subset[block]))
            sums[1:, index] += powers.sum(axis=1)
    return polynomials.coefficients @ sums


def _compute_mid_ranks(counts: Floats) -> tuple[Floats, Floats]:
    """Each value's mid-rank, from −1 to 1, and the mean over the rows of its powers 0 to 8."""
    ends = counts.astype(np.int64)  # an integer cumsum is faster
    rows = ends.cumsum(out=ends)[-1]
    ends *= 2
    ends -= rows
    mid_rank = ends - counts
    mid_rank *= 1 / rows
    moments = np.zeros(9)
    for block in iterate_slices(len(counts), _BLOCK_VALUES):
        first = mid_rank[block]
        square, weighted = first * first, counts[block] * first
        for power in (2, 4, 6):
            moments[power] += weighted @ first
            moments[power + 1] += weighted @ square
            weighted *= square
        moments[8] += weighted @ first
    moments[0] = rows
    return mid_rank, moments / rows


@lru_cache(maxsize=4)
def _get_untied_mid_ranks(rows: int) -> tuple[Floats, Floats]:
    """`_compute_mid_ranks` without ties, from closed-form moments."""
    h = 1 / rows**2
    moments = np.zeros(9)
    moments[0], factor = 1, 1 - h
    moments[2] = factor / 3
    moments[4] = factor * (3 - 7 * h) / 15
    moments[6] = factor * (3 - 18 * h + 31 * h**2) / 21
    moments[8] = factor * (5 - 55 * h + 239 * h**2 - 381 * h**3) / 45
    return np.arange(1 - rows, rows, 2, dtype=float) * (1 / rows), moments


def build_contrast_basis(counts: Floats) -> Basis:
    """All K − 1 scores of an unordered variable: each level against the levels before it.

    Together they span every function of the level, so ΣLP² does not depend on the order, and
    n·ΣLP² is Pearson's χ². With two levels the one contrast is T_1.
    """
    proportions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    level, before = proportions[:, 1:], proportions.cumsum(axis=1)[:, :-1]
    exists = (level > 0) & (before > 0)
    norm = np.where(exists, np.sqrt(level * before * (level + before)), np.inf)
    contrasts = np.arange(level.shape[1])
    scores = (-level / norm)[:, :, None] * np.tri(len(contrasts), counts.shape[1])
    scores[:, contrasts, contrasts + 1] = before / norm
    return Basis(proportions, scores, exists)


def compute_pearson_residuals(lp: Floats, proportions: Floats) -> Floats:
    """Rotate the last axis of `lp` from K − 1 contrasts to K levels with these `proportions`."""
    level, before = proportions[..., 1:], proportions.cumsum(axis=-1)[..., :-1]
    norm = np.sqrt(level * before * (level + before))
    coefficients = lp / np.where(norm > 0, norm, np.inf)
    means = np.zeros((*coefficients.shape[:-1], proportions.shape[-1]))
    means[..., 1:] = coefficients * before
    means[..., :-1] -= (coefficients * level)[..., ::-1].cumsum(axis=-1)[..., ::-1]
    return np.asarray(means * np.sqrt(proportions))


@lru_cache(maxsize=1024)
def _get_two_level_basis(first: float, second: float) -> Basis:
    """Cached, since the target's counts are the same for every complete column."""
    return build_contrast_basis(np.array([[first, second]]))


@dataclass(frozen=True)
class ScoreSpecification:
    """How one side of a table is scored: `m` polynomials, or contrasts when `m` is None."""

    m: int | None

    @property
    def ordered(self) -> bool:
        return self.m is not None

    def build_basis(self, counts: Floats, *, with_slopes: bool = False) -> Basis:
        if len(counts) > 1 and (counts == counts[0]).all():  # as for columns without ties
            return self.build_basis(counts[:1], with_slopes=with_slopes).repeat_partitions(
                len(counts)
            )
        if counts.shape == (1, 2):  # T_1 is then the one contrast, which costs less
            return _get_two_level_basis(*counts[0].tolist())
        if self.m is None:
            return build_contrast_basis(counts)
        return build_polynomial_basis(counts, self.m, with_slopes=with_slopes)
