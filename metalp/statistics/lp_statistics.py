"""LP statistics of a joint distribution, and their sampling distribution.

LP[j, k] = E[T_j(X)·S_k(Y)]. The scores S_k of a numeric target are polynomials, as X's are; a
target of C classes has C − 1 contrasts. Results are shaped (partitions, j, k).
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from metalp.arrays import Floats, Ints, is_untied, iterate_slices, sum_counts
from metalp.statistics.joint_distribution import (
    CodedRows,
    ContingencyTable,
    Influence,
    Joint,
    PairedRanks,
    SortedRows,
    SparseContingencyTable,
    coarsen_distribution,
)
from metalp.statistics.score_functions import (
    Basis,
    ScoreSpecification,
    build_rank_polynomials,
    sum_scores_by_subset,
)
from metalp.statistics.tabulation import (
    MAX_BATCHED_SPAN,
    MAX_TABULATED_VALUES,
    SMALL_PARTITION_ROWS,
)

# A variance needs far less resolution than an estimate: binning changes it negligibly.
VARIANCE_BINS = 128
_BLOCK_ROWS = 1 << 13  # the powers of the mid-ranks then fit the CPU cache
_SEGMENT_ROWS = 512  # the powers of one segment's offsets fit the L1 cache
_MAX_INDICATOR_WIDTH = 8  # up to this many values, an indicator product is faster than counting


@dataclass(frozen=True)
class SamplingDistribution:
    """Each LP statistic, with the variance and shape of its sampling distribution."""

    lp: Floats
    variance: Floats  # n·Var(LP), from the influence function; 1 under independence
    # How far LP is from normal under independence: the larger of its excess kurtosis and its
    # squared skewness. In a sparse 2×2 table this is 1 / the rare cell's expected count.
    non_normality: Floats
    joint: ContingencyTable | PairedRanks  # the coarsened distribution that these came from
    x_basis: Basis
    y_basis: Basis
    influence: Influence


def compute_lp_statistics(joint: Joint, x: ScoreSpecification, y: ScoreSpecification) -> Floats:
    """LP in each partition; NaN where either score does not exist."""
    if isinstance(joint, SortedRows | CodedRows):
        if (lp := _compute_lp_by_moments(joint, x, y)) is not None:
            return lp
        joint = joint.list_rows()
    y_basis = y.build_basis(joint.y_counts)
    if isinstance(joint, SparseContingencyTable):
        totals = (
            sum_scores_by_subset(joint.x_counts[0], x.m, [*joint.others.values()]) if x.m else None
        )
        if totals is not None:
            # T_j adds up to zero, so S_k may be measured from its value at the majority class.
            y_scores = y_basis.scores[0]
            score_differences = y_scores[:, [*joint.others]] - y_scores[:, [joint.majority_class]]
            return np.where(
                y_basis.exists[:, None], totals @ score_differences.T / _count_rows(joint), np.nan
            )
        joint = joint.to_table()
    x_basis = x.build_basis(joint.x_counts)
    lp = x_basis.scores @ joint.sum_by_x_value(y_basis.scores).mT / _count_rows(joint)
    return _mask_undefined_scores(lp, x_basis, y_basis)


def estimate_sampling_distribution(
    exact: Joint, x: ScoreSpecification, y: ScoreSpecification
) -> SamplingDistribution:
    """LP, its variance away from independence, and its shape under independence."""
    joint = coarsen_distribution(
        exact, _get_bin_count(x, exact.x_counts), _get_bin_count(y, exact.y_counts)
    )
    binned = joint is not exact
    x_basis = x.build_basis(joint.x_counts, with_slopes=True)
    y_basis = y.build_basis(joint.y_counts, with_slopes=True)
    if isinstance(joint, PairedRanks):
        joint = joint.to_compact_form(cells_per_row=x_basis.scores.shape[1])
    else:
        joint = joint.to_table()
    rows = _count_rows(joint)
    y_at_x = joint.sum_by_x_value(y_basis.scores) / rows
    x_at_y = joint.sum_by_y_value(x_basis.scores) / rows
    lp = x_basis.scores @ y_at_x.mT
    influence = Influence(
        x_basis.scores,
        y_basis.scores,
        _compute_marginal_influence(x_basis, lp.mT, y_at_x),
        _compute_marginal_influence(y_basis, lp, x_at_y),
    )
    departures = x_basis.non_normality[..., None] * y_basis.non_normality[:, :, None]
    variance = joint.sum_squared_influence(influence) / rows
    non_normality = departures.max(axis=0) / rows
    lp = (
        compute_lp_statistics(exact, x, y)
        if binned
        else _mask_undefined_scores(lp, x_basis, y_basis)
    )
    return SamplingDistribution(lp, variance, non_normality, joint, x_basis, y_basis, influence)


def _compute_lp_by_moments(
    joint: SortedRows | CodedRows, x: ScoreSpecification, y: ScoreSpecification
) -> Floats | None:
    """LP from sums of powers of the mid-ranks, or None if the target's are ill conditioned."""
    x_counts, y_counts = joint.x_counts[0], joint.y_counts[0]
    if (y_side := build_rank_polynomials(y_counts, y.m)) is None:
        return None
    y_mid_ranks = y_side.expand_to_rows(
        y_counts, joint.y_ranks if isinstance(joint, SortedRows) else None
    )
    row_count = len(y_mid_ranks)
    blocks = (
        (rows, y_side.compute_powers(y_mid_ranks[rows]))
        for rows in iterate_slices(row_count, _BLOCK_ROWS)
    )
    if (
        isinstance(joint, CodedRows)
        and len(x_counts) <= _MAX_INDICATOR_WIDTH
        and is_untied(y_counts)
    ):
        totals = _sum_even_grid_by_code(joint.x, y_mid_ranks, y_side.degree, len(x_counts))
    elif isinstance(joint, CodedRows):
        totals = np.zeros((y_side.degree, len(x_counts)))
        for rows, powers in blocks:
            totals += _sum_by_code(joint.x[rows], powers, len(x_counts))
    elif len(x_counts) > MAX_TABULATED_VALUES and (x_side := build_rank_polynomials(x_counts, x.m)):
        x_mid_ranks = x_side.expand_to_rows(x_counts)
        sums = sum(x_side.compute_powers(x_mid_ranks[rows]) @ powers.T for rows, powers in blocks)
        x_terms, y_terms = x_side.coefficients, y_side.coefficients
        products = x_terms[:, 1:] @ sums @ y_terms[:, 1:].T / row_count
        # A score's mean is 0, so the mean of its other terms is minus its constant term.
        return np.asarray(products - np.outer(x_terms[:, 0], y_terms[:, 0]))[None]
    else:
        ends = x_counts.cumsum().astype(np.intp)
        starts, totals = np.append(0, ends[:-1]), np.zeros((y_side.degree, len(ends)))
        for rows, powers in blocks:
            first, last = ends.searchsorted([rows.start, rows.start + powers.shape[1] - 1], "right")
            offsets = np.maximum(starts[first : last + 1] - rows.start, 0)
            totals[:, first : last + 1] += np.add.reduceat(powers, offsets, axis=1)
    by_value = y_side.coefficients @ np.vstack([x_counts, totals])
    by_value[:, 0] = -by_value[:, 1:].sum(axis=1)  # a score adds up to 0
    x_basis = x.build_basis(joint.x_counts)
    lp = x_basis.scores @ by_value.T / row_count
    return np.where(x_basis.exists[:, :, None], lp, np.nan)


def _sum_by_code(codes: Ints, powers: Floats, width: int) -> Floats:
    """The sums of `powers` over the rows of each code, shaped (powers, width)."""
    indices = codes.astype(np.intp)
    return np.array([np.bincount(indices, power, width) for power in powers], float)


def _sum_even_grid_by_code(codes: Ints, grid: Floats, degree: int, width: int) -> Floats:
    """`_sum_by_code` for the powers of an evenly spaced `grid`. Code 0's sums are left at 0.

    All segments of the grid have the same offsets from their start, so one matrix product sums
    the offsets' powers, and the binomial theorem gives the grid's.
    """
    orders = np.arange(degree + 1)
    offset_powers = np.vander(grid[:_SEGMENT_ROWS] - grid[0], degree + 1, increasing=True)
    start_powers = np.vander(grid[::_SEGMENT_ROWS], degree + 1, increasing=True)
    segments = np.pad(codes, (0, -len(codes) % _SEGMENT_ROWS)).reshape(-1, _SEGMENT_ROWS)
    totals = np.zeros((degree, width))
    for code in range(1, width):
        products = sum(
            start_powers[block].T @ ((segments[block] == code).astype(float) @ offset_powers)
            for block in iterate_slices(len(segments), 4 * _BLOCK_ROWS // _SEGMENT_ROWS)
        )
        for power in orders[1:]:
            lower = orders[: power + 1]
            totals[power - 1, code] = (
                special.binom(power, lower) @ np.asarray(products)[power - lower, lower]
            )
    return totals


def _mask_undefined_scores(lp: Floats, x_basis: Basis, y_basis: Basis) -> Floats:
    return np.where(x_basis.exists[:, :, None] & y_basis.exists[:, None], lp, np.nan)


def _get_bin_count(score_specification: ScoreSpecification, counts: Floats) -> int | None:
    """Only what is never batched with other partitions is binned, so batching changes nothing."""
    is_unbatched = (
        counts.shape[1] > MAX_BATCHED_SPAN and sum_counts(counts[0]) > SMALL_PARTITION_ROWS
    )
    return VARIANCE_BINS if score_specification.ordered and is_unbatched else None


def _compute_marginal_influence(basis: Basis, lp: Floats, other: Floats) -> Floats:
    """A row's influence on LP through this side's scores, which are themselves estimated.

    `lp` is (partitions, other side's scores, this side's scores), and `other` holds the other
    side's scores summed at each of this side's values, over n. The result has mean −LP/2.
    """
    scores, proportions = basis.scores[:, None], basis.proportions[:, None, None]
    # Sums over the earlier scores are products with a triangle, which is faster than `cumsum` on
    # so short an axis.
    coefficients, identity = lp[:, :, None], np.eye(lp.shape[2])
    triangle = np.tri(lp.shape[2])
    if basis.slopes is None:
        # A contrast is what Gram–Schmidt leaves of a level once the later ones are removed.
        return np.asarray(scores * ((coefficients * (identity / 2 - triangle.T)) @ scores))

    slopes = basis.slopes[:, None]
    # The derivative of LP with respect to a value's mid-rank.
    rank_derivative = (coefficients * triangle) @ scores
    rank_derivative *= -proportions
    rank_derivative += other[:, :, None]
    rank_derivative *= slopes
    earlier_slopes = (coefficients * (triangle - identity)) @ slopes
    earlier_slopes *= scores
    earlier_slopes *= proportions
    rank_derivative -= earlier_slopes
    # Shifting every rank changes nothing, so the derivatives sum to zero. That gives the
    # derivative at the mode, where a large slope would otherwise amplify a rounding error.
    partitions, mode_indices = np.arange(len(rank_derivative)), basis.proportions.argmax(axis=1)
    rank_derivative[partitions, :, :, mode_indices] = 0
    rank_derivative[partitions, :, :, mode_indices] = -rank_derivative.sum(axis=3)
    through_ranks = rank_derivative.cumsum(axis=3)
    rank_derivative *= 0.5
    through_ranks -= rank_derivative
    through_ranks -= np.vecdot(through_ranks, proportions)[..., None]
    influence = np.matmul(coefficients * (identity / 2 - triangle), scores, out=rank_derivative)
    influence *= scores
    influence -= through_ranks
    return np.asarray(influence)


def _count_rows(joint: Joint) -> Floats:
    return np.asarray(np.maximum(joint.y_counts.sum(axis=1), 1)[:, None, None])
