"""One test per variable, of the hypothesis that it is independent of the target."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from metalp.arrays import Bools, Floats, Ints
from metalp.statistics.joint_distribution import (
    ContingencyTable,
    coarsen_distribution,
    find_bin_starts,
)
from metalp.statistics.lp_statistics import SamplingDistribution
from metalp.statistics.score_functions import Basis, ScoreSpecification
from metalp.statistics.tail_bound import bound_tail

# Below an expected count of 20, the χ² approximation overstates small p-values.
MAX_CHI_SQUARE_NON_NORMALITY = 1 / 20
# Below this p-value the dependence between rare scores matters. Above it, allowing for the
# dependence only costs power.
_TAIL_P = 0.01
_MIN_BLOCK_NON_NORMALITY = 0.01  # about 300 rows in the rare class; more are left uncorrected
_MANY_SCORES = 16  # from this count on, one rare score no longer determines the tail
_MAX_P_FOR_PERMUTATION = 0.2  # a larger χ² p-value is never selected, so it is not refined
_TARGET_EXCEEDANCES = 30  # gives p a relative standard error of 18%
_MIN_DRAWS, _MAX_DRAWS = 10_000, 100_000  # of random tables; fewer for a large table


class HypothesisTestResult(NamedTuple):
    p: float
    test: str


def run_chi_square_test(z: Floats) -> HypothesisTestResult:
    return HypothesisTestResult(float(special.chdtrc(z.size, np.vdot(z, z))), "chi-square")


def split_target_scores(exists: Bools, *, is_numeric: bool) -> list[slice]:
    """The ranges of k that are tested separately. `exists` has a column for each k.

    Most relations show in a numeric target's first score, which the others would dilute.
    """
    count = exists.shape[1]
    blocks = [slice(0, 1), slice(1, count)] if is_numeric else [slice(0, count)]
    return [block for block in blocks if exists[:, block].any()]


def combine_blocks(outcomes: list[HypothesisTestResult]) -> HypothesisTestResult:
    """The smallest p-value, with Šidák's correction: blocks of scores are uncorrelated."""
    if len(outcomes) == 1:
        return outcomes[0]
    p, test = min(outcomes)
    return HypothesisTestResult(p * (2 - p), test)


def combine_weighted(
    first: HypothesisTestResult, second: HypothesisTestResult, second_share: float
) -> HypothesisTestResult:
    """Bonferroni's correction, which gives `second` this share of the error rate."""
    first_p, second_p = min(1.0, first.p / (1 - second_share)), second.p / second_share
    return (
        HypothesisTestResult(first_p, first.test)
        if first_p <= second_p
        else HypothesisTestResult(second_p, second.test)
    )


def run_chi_square_tests(z: Floats) -> list[HypothesisTestResult]:
    """One test for each table. `z` is shaped (tables, j, k), with NaN for an absent score."""
    df = np.count_nonzero(~np.isnan(z), axis=(1, 2))
    p_values = special.chdtrc(np.maximum(df, 1), np.nansum(z * z, axis=(1, 2)))
    return [HypothesisTestResult(p, "chi-square") for p in p_values.tolist()]


def run_independent_rows_tests(
    sampling: SamplingDistribution, x: ScoreSpecification, y: ScoreSpecification, seed: int
) -> list[HypothesisTestResult]:
    """χ² on z = LP·√(n − 1) for each partition, unless a score depends on few rows."""
    z = sampling.lp * np.sqrt(np.maximum(sampling.joint.y_counts.sum(axis=1) - 1, 0))[:, None, None]
    exists = ~np.isnan(z)
    is_rare = exists & (sampling.non_normality > MAX_CHI_SQUARE_NON_NORMALITY)
    by_table: list[list[HypothesisTestResult]] = [[] for _ in z]
    for k_range in split_target_scores(exists.reshape(-1, z.shape[2]), is_numeric=y.ordered):
        outcomes = run_chi_square_tests(z[:, :, k_range])
        is_sparse = is_rare[:, :, k_range].any(axis=(1, 2))
        if x.ordered and not y.ordered:
            for table, (p, _) in enumerate(outcomes):
                if p < _TAIL_P and not is_sparse[table]:
                    outcomes[table] = _correct_class_tail(
                        sampling, table, z[table], outcomes[table]
                    )
        for table in np.flatnonzero(is_sparse).tolist():
            outcomes[table] = _run_sparse_table_test(
                sampling, table, outcomes[table], k_range, x, y, seed
            )
        for table in np.flatnonzero(exists[:, :, k_range].any(axis=(1, 2))).tolist():
            by_table[table].append(outcomes[table])
    return [
        combine_blocks(outcomes or [HypothesisTestResult(1.0, "chi-square")])
        for outcomes in by_table
    ]


def _correct_class_tail(
    sampling: SamplingDistribution, index: int, z: Floats, outcome: HypothesisTestResult
) -> HypothesisTestResult:
    """Correct a small χ² p-value of partition `index` for the skewness of an infrequent class."""
    j, k = np.nonzero(~np.isnan(z))
    x_non_normality = sampling.x_basis.non_normality[:, index].max(axis=0)
    y_squared_skewness = sampling.y_basis.non_normality[0, index]
    row_count = sampling.joint.y_counts[index].sum()
    non_normality = x_non_normality[j] * y_squared_skewness[k] / row_count
    squares = z[j, k] ** 2
    statistic = _correct_block_squares(squares, non_normality, k).sum()
    if statistic == squares.sum():
        return outcome
    p = min(_TAIL_P, float(special.chdtrc(len(j), statistic)))
    return HypothesisTestResult(p, "chi-square, corrected for small counts")


def _run_sparse_table_test(
    sampling: SamplingDistribution,
    index: int,
    outcome: HypothesisTestResult,
    k_range: slice,
    x: ScoreSpecification,
    y: ScoreSpecification,
    seed: int,
) -> HypothesisTestResult:
    """Replace the χ² `outcome` of partition `index` by an exact, corrected or permutation test."""
    x_counts, y_counts = sampling.joint.x_counts[index], sampling.joint.y_counts[index]
    lp, rows = sampling.lp[index, :, k_range], y_counts.sum()
    exists = ~np.isnan(lp)
    z, non_normality = (
        lp[exists] * np.sqrt(rows - 1),
        sampling.non_normality[index, :, k_range][exists],
    )
    rare = non_normality > MAX_CHI_SQUARE_NON_NORMALITY

    if np.count_nonzero(x_counts) == np.count_nonzero(y_counts) == 2:
        return HypothesisTestResult(
            _compute_fisher_p(
                _drop_empty_margins(
                    sampling.joint.select_partitions(slice(index, index + 1)).to_table()
                )
            ),
            "exact",
        )
    if not _find_dominant_scores(non_normality).any():
        terms = _compute_cumulant_factors(
            sampling.x_basis, index, slice(None)
        ) * _compute_cumulant_factors(sampling.y_basis, index, k_range)
        kurtosis, skewness, vector_skewness, sixth = terms / [rows, rows, rows, rows**2]
        third = 12 * kurtosis + 4 * skewness + 6 * vector_skewness + sixth
        return _run_three_cumulant_test(z @ z, len(z), kurtosis, third)
    if outcome.p > _MAX_P_FOR_PERMUTATION:
        return outcome
    # A p-value below the resolution of the permutation test comes from another test. The factor
    # 2 is Bonferroni's correction for using two tests.
    if not rare.all() and (p := 2 * run_chi_square_test(z[~rare]).p) < 1 / _MAX_DRAWS:
        return HypothesisTestResult(p, "chi-square without rare scores")
    joint = sampling.joint.select_partitions(slice(index, index + 1))
    table = _drop_empty_margins(
        coarsen_distribution(joint, None, 4 if y.ordered else None).to_table()
    )
    if (p := 2 * bound_tail(table, x_ordered=x.ordered, y_ordered=y.ordered)) < 1 / _MAX_DRAWS:
        return HypothesisTestResult(p, "exact bound")
    if x.ordered:
        table = np.add.reduceat(table, find_bin_starts(table.sum(axis=0), 10), axis=1)
    return HypothesisTestResult(_compute_permutation_p(table, x, y, k_range, seed), "permutation")


def run_summarized_scores_test(
    z: Floats,
    non_normality: Floats,
    variances: Floats | None = None,
    df: float | None = None,
    *,
    block_ids: Ints | None = None,
) -> HypothesisTestResult:
    """χ² when only each score's non-normality is known: a rare one is treated as a Poisson count.

    Under the null z has these `variances`, which are 1 by default, and Σz² has the mean `df`,
    which is their sum by default. Scores with equal `block_ids`, by default all, are polynomials
    summed over the same rows.
    """
    variances = np.ones(len(z)) if variances is None else variances
    df = float(variances.sum()) if df is None else df
    if (non_normality <= MAX_CHI_SQUARE_NON_NORMALITY).all():
        return HypothesisTestResult(float(special.chdtrc(df, z @ z)), "chi-square")
    squares, dominant = z**2 / variances, _find_dominant_scores(non_normality)
    corrected = squares.copy()
    corrected[dominant] = _correct_poisson_squares(squares[dominant], non_normality[dominant])
    mild = np.where(dominant, 0, non_normality)
    third = (22 * mild + mild**2) @ variances**3
    p, test = _run_three_cumulant_test(
        float(corrected @ variances), df, float(mild @ variances**2), third
    )
    if p < _TAIL_P:
        block_ids = np.zeros(len(z), np.intp) if block_ids is None else block_ids
        statistic = _correct_block_squares(squares, non_normality, block_ids) @ variances
        p = max(p, min(_TAIL_P, float(special.chdtrc(df, statistic))))
    return HypothesisTestResult(p, test)


def _correct_poisson_squares(squares: Floats, non_normality: Floats) -> Floats:
    """The normal z² that has the mid-p value of each standardized Poisson count, if smaller."""
    mean = 1 / non_normality
    tail = special.gammainc(mean + np.sqrt(squares * mean) + 0.5, mean)
    return np.asarray(np.minimum(np.minimum(special.ndtri(tail), 0) ** 2, squares))


def _correct_block_squares(squares: Floats, non_normality: Floats, block_ids: Ints) -> Floats:
    """`squares`, scaled so that each block of dependent scores counts as one Poisson count.

    Polynomial scores are uncorrelated, but a few extreme rows make all of them large at once, so
    correcting each separately counts those rows several times. The block's projection on its
    observed direction u gets the non-normality of perfectly dependent scores, (Σ|u|·√ν)². The
    other directions keep their null mean, 1 each.
    """
    _, ids, sizes = np.unique(block_ids, return_inverse=True, return_counts=True)
    totals: Floats = np.maximum(np.bincount(ids, squares), np.finfo(float).tiny, dtype=float)
    block_non_normality = np.bincount(ids, np.sqrt(squares * non_normality)) ** 2 / totals
    excess = totals - (sizes - 1)
    is_dominant = _find_dominant_scores(block_non_normality, _MIN_BLOCK_NON_NORMALITY)
    selected = (sizes > 1) & (excess > 0) & is_dominant
    corrected = totals.copy()
    corrected[selected] += (
        _correct_poisson_squares(excess[selected], block_non_normality[selected]) - excess[selected]
    )
    return np.asarray(squares * (corrected / totals)[ids])


def compute_gamma_tail(deviation: float, variance: float, third_cumulant: float) -> float:
    """The upper tail of the shifted, scaled χ² that has mean 0 and these cumulants."""
    scale = third_cumulant / (4 * variance)
    df = variance / (2 * scale**2)
    return float(special.chdtrc(df, max(0.0, df + deviation / scale)))


def run_correlated_chi_square_test(z: Floats, loadings: Floats) -> HypothesisTestResult:
    """Σz² against the scaled χ² that has its mean and variance (Satterthwaite).

    The correlation of two scores is the product of their rows in `loadings`.
    """
    # Either product has the same sum of squares, and there may be thousands of scores or groups.
    products = loadings @ loadings.T if len(z) < loadings.shape[1] else loadings.T @ loadings
    own = np.vecdot(loadings, loadings)
    scale = 1 + (np.vdot(products, products) - own @ own) / len(z)
    return HypothesisTestResult(float(special.chdtrc(len(z) / scale, z @ z / scale)), "chi-square")


def adjust_benjamini_hochberg(p: list[float]) -> list[float]:
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    scaled = np.take(p, order) * len(p) / np.arange(1, len(p) + 1)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return [float(value) for value in adjusted]


def _drop_empty_margins(table: ContingencyTable) -> NDArray[np.int64]:
    counts = table.counts[0].astype(np.int64)
    return np.asarray(counts[counts.any(axis=1)].compress(counts.any(axis=0), axis=1))


def _find_dominant_scores(
    non_normality: Floats, threshold: float = MAX_CHI_SQUARE_NON_NORMALITY
) -> Bools:
    """The scores rare enough to decide the tail of Σz², which is harder among many."""
    return non_normality > (
        np.sqrt(len(non_normality) / 8) if len(non_normality) >= _MANY_SCORES else threshold
    )


def _compute_cumulant_factors(basis: Basis, index: int, score_range: slice) -> Floats:
    """One side's factors in the cumulants of Σz²: Mardia's excess kurtosis and skewness of the
    score vector, the skewness of Móri, Rohatgi and Székely, and the trace of the sixth cumulant."""
    scores, proportions = basis.scores[index, score_range], basis.proportions[index]
    count = basis.exists[index, score_range].sum()
    squares = np.sum(scores**2, axis=0)
    kurtosis = proportions @ squares**2 - count * (count + 2)
    if basis.slopes is None:  # contrasts, which are too many to take three at a time
        skewness = np.sum(1 / proportions[proportions > 0]) - 3 * count - 1
    else:
        skewness = np.sum(((scores[:, None] * scores) @ (scores * proportions).T) ** 2)
    vector_skewness = np.sum((scores @ (proportions * squares)) ** 2)
    lower = (count + 4) * (3 * kurtosis + count * (count + 2)) + 4 * skewness + 6 * vector_skewness
    return np.array([kurtosis, skewness, vector_skewness, proportions @ squares**3 - lower])


def _run_three_cumulant_test(
    statistic: float, df: float, extra_variance: float, extra_third: float
) -> HypothesisTestResult:
    """`statistic` against a distribution whose cumulants exceed those of χ² by this much."""
    variance = max(2 * df + extra_variance, df)
    p = compute_gamma_tail(statistic - df, variance, max(8 * df + extra_third, 2 * variance))
    return HypothesisTestResult(p, "chi-square, corrected for small counts")


def _compute_fisher_p(table: NDArray[np.int64]) -> float:
    """The total probability of the 2×2 tables that are no likelier than this one."""
    rows, first_x, first_y = table.sum(), table[:, 0].sum(), table[0].sum()
    corner = np.arange(max(0, first_x + first_y - rows), min(first_x, first_y) + 1)
    cells = [corner, first_x - corner, first_y - corner, rows - first_x - first_y + corner]
    log_probabilities = -special.gammaln(np.add(cells, 1)).sum(axis=0)
    probabilities = np.exp(log_probabilities - log_probabilities.max())
    observed = probabilities[table[0, 0] - corner[0]]
    return float(probabilities[probabilities <= observed * (1 + 1e-6)].sum() / probabilities.sum())


def _compute_permutation_p(
    table: NDArray[np.int64],
    x: ScoreSpecification,
    y: ScoreSpecification,
    k_range: slice,
    seed: int,
) -> float:
    """Draw tables with these margins until enough are as extreme (Besag and Clifford, 1991)."""
    x_counts, y_counts = (tuple(table.sum(axis=axis).tolist()) for axis in (0, 1))
    null = _get_null_distribution(x_counts, y_counts, x, y, (k_range.start, k_range.stop), seed)
    observed = null.compute_statistics(table[None])[0] * (1 - 1e-9)
    budget = min(max(5_000_000 // table.size, _MIN_DRAWS), _MAX_DRAWS)
    draws = exceedances = 0
    while draws < budget and exceedances < _TARGET_EXCEEDANCES:
        batch = min(max(300, draws), budget - draws, 2_000_000 // table.size)
        exceedances += int(np.count_nonzero(null.draw_statistics(draws, batch) >= observed))
        draws += batch
    return (exceedances + 1) / (draws + 1)


class _NullDistribution:
    """ΣLP², up to a factor, over random tables with given margins. The draws are kept."""

    def __init__(
        self,
        x_counts: tuple[int, ...],
        y_counts: tuple[int, ...],
        x: ScoreSpecification,
        y: ScoreSpecification,
        k_bounds: tuple[int, int],
        seed: int,
    ) -> None:
        self._x_counts, self._y_counts, self._seed = np.array(x_counts), np.array(y_counts), seed
        self._x_scores = x.build_basis(np.array([x_counts], float)).scores[0]
        self._y_scores = y.build_basis(np.array([y_counts], float)).scores[0, slice(*k_bounds)]
        self._batches: dict[int, Floats] = {}

    def compute_statistics(self, tables: NDArray[np.int64]) -> Floats:
        by_class = tables.reshape(-1, tables.shape[2]).astype(float) @ self._x_scores.T
        projected = self._y_scores @ by_class.reshape(*tables.shape[:2], -1)
        return np.asarray((projected**2).sum(axis=(1, 2)))

    def draw_statistics(self, start: int, count: int) -> Floats:
        if start not in self._batches:
            rng = np.random.default_rng([self._seed, start])
            tables = _draw_random_tables(self._x_counts, self._y_counts, count, rng)
            self._batches[start] = self.compute_statistics(tables)
        return self._batches[start]


# All complete columns without ties have the same margins.
_get_null_distribution = lru_cache(maxsize=16)(_NullDistribution)


def _draw_random_tables(
    x_counts: NDArray[np.int64], y_counts: NDArray[np.int64], draws: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Tables with these margins, drawn as under independence."""
    height, width = len(y_counts), len(x_counts)
    if x_counts.sum() <= 2 * (height - 1) * width:  # shuffling so few rows is faster
        x_rows, y_rows = (
            np.repeat(np.arange(width), x_counts),
            np.repeat(np.arange(height), y_counts),
        )
        cells = rng.permuted(np.tile(x_rows, (draws, 1)), axis=1)
        cells += (np.arange(draws)[:, None] * height + y_rows) * width
        return np.bincount(cells.ravel(), minlength=draws * height * width).reshape(
            -1, height, width
        )
    # Each class draws its rows from the values that remain, and the largest takes the rest.
    tables = np.empty((draws, len(y_counts), len(x_counts)), np.int64)
    first, *others, majority_class = np.argsort(y_counts)
    tables[:, first] = rng.multivariate_hypergeometric(x_counts, y_counts[first], draws)
    left = x_counts - tables[:, first]
    for y in others:
        remaining_draws, remaining_rows = np.full(draws, y_counts[y]), left.sum(axis=1)
        for x in range(len(x_counts)):
            remaining_rows -= left[:, x]
            tables[:, y, x] = rng.hypergeometric(left[:, x], remaining_rows, remaining_draws)
            remaining_draws -= tables[:, y, x]
        left -= tables[:, y]
    tables[:, majority_class] = left
    return tables
