"""From LP statistics to estimates, intervals and one test, for a table without groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from metalp.arrays import Bools, Floats
from metalp.settings import Settings
from metalp.statistics import hypothesis_tests
from metalp.statistics.cluster_totals import ClusterTotals
from metalp.statistics.confidence_distributions import LocationScale
from metalp.statistics.hypothesis_tests import MAX_CHI_SQUARE_NON_NORMALITY, HypothesisTestResult
from metalp.statistics.joint_distribution import Joint, PairedRanks
from metalp.statistics.lp_statistics import (
    SamplingDistribution,
    compute_lp_statistics,
    estimate_sampling_distribution,
)
from metalp.statistics.meta_analysis import Heterogeneity
from metalp.statistics.score_functions import ScoreSpecification

# The fraction of ΣLP² that an order of scores needs to be described. A pure shift of a rare
# class leaves LP1 as little as 3/24 of it.
_MIN_ORDER_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class Score:
    """One LP statistic. For categories, score j sets level j against the levels before it."""

    j: int
    k: int  # the target's score: a polynomial of its ranks, or a contrast of its classes
    distribution: LocationScale
    n: int
    heterogeneity: Heterogeneity | None = None

    @property
    def estimate(self) -> float:
        return self.distribution.estimate

    @property
    def se(self) -> float:
        return self.distribution.se

    @property
    def p(self) -> float:
        return self.distribution.p_value()

    @property
    def strength(self) -> float:
        """What it contributes to its variable's effect, times the rows."""
        return self.n * self.estimate**2


class _LazyScores(Sequence[Score]):
    """One table's scores, built on first access: that takes longer than computing them."""

    __slots__ = ("_df", "_indices", "_row_count", "_scores", "_statistics")

    def __init__(
        self, indices: list[list[int]], statistics: Floats, df: float, row_count: int
    ) -> None:
        """`statistics` has an estimate, or NaN, and its error for each (j, k) in `indices`."""
        self._indices, self._statistics, self._df, self._row_count = (
            indices,
            statistics,
            df,
            row_count,
        )
        self._scores: tuple[Score, ...] | None = None

    def __len__(self) -> int:
        return len(self._build_scores())

    def __iter__(self) -> Iterator[Score]:
        return iter(self._build_scores())

    def __getitem__(self, index: Any) -> Any:
        return self._build_scores()[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(self._build_scores())

    def __repr__(self) -> str:
        return repr(self._build_scores())

    def _build_scores(self) -> tuple[Score, ...]:
        if self._scores is None:
            self._scores = tuple(
                Score(j + 1, k + 1, LocationScale(estimate, error, self._df), self._row_count)
                for (j, k), (estimate, error) in zip(
                    self._indices, self._statistics.tolist(), strict=True
                )
                if not math.isnan(estimate)
            )
        return self._scores


@dataclass(slots=True)
class AssociationResult:
    scores: Sequence[Score]
    n: int  # rows behind any of the scores
    effect: float  # ΣLP², less its expectation under independence
    p: float
    test: str
    varies_by_group: bool = False  # the evidence is in the groups' differences, not in their mean

    @property
    def most_significant_score(self) -> Score:
        return max(self.scores, key=lambda score: abs(score.estimate) / score.se)

    @property
    def significant_orders(self) -> set[int]:
        """Each j whose scores are significant and large, and that of the most significant score."""
        squares = self.sum_squares_by_order()
        threshold = _MIN_ORDER_SHARE * sum(squares.values())
        return {self.most_significant_score.j} | {
            score.j
            for score in self.scores
            if squares[score.j] > threshold and score.p * len(self.scores) < 0.05
        }

    def sum_squares_by_order(self) -> dict[int, float]:
        """Σ_k LP[j, k]² for each j."""
        squares: dict[int, float] = {}
        for score in self.scores:
            squares[score.j] = squares.get(score.j, 0) + score.estimate**2
        return squares

    def find_matching_score(self, other: Score) -> Score | None:
        return next((s for s in self.scores if (s.j, s.k) == (other.j, other.k)), None)


def list_score_indices(exists: Bools, *, is_numeric: bool) -> list[list[int]]:
    """The (j, k) of each score, from 0. A numeric target's scores with k = 0 come first."""
    indices = np.argwhere(exists.T)[:, ::-1] if is_numeric else np.argwhere(exists)
    return list(indices.tolist())


def analyze_tables(
    joint: Joint, x: ScoreSpecification, y: ScoreSpecification, settings: Settings
) -> list[AssociationResult | None]:
    """A result for each partition of `joint`, treated as an independent table."""
    row_counts = joint.y_counts.sum(axis=1)
    if settings.paper:
        lp, df = compute_lp_statistics(joint, x, y), np.inf
        n = np.maximum(row_counts, 1)[:, None, None]
        variances, null_expectation = np.broadcast_to(1 / n, lp.shape), 0.0 * n
        outcomes = hypothesis_tests.run_chi_square_tests(lp * np.sqrt(n))
    else:
        result = estimate_sampling_distribution(joint, x, y)
        lp, n = result.lp, np.maximum(row_counts, 2)[:, None, None]
        if settings.cluster is None:
            # A rare cell that happens to be empty would otherwise give too small a variance.
            floor, df = (result.non_normality > MAX_CHI_SQUARE_NON_NORMALITY) * n / (n - 1), np.inf
            outcomes = hypothesis_tests.run_independent_rows_tests(result, x, y, settings.seed)
        elif clustered := _run_clustered_test(result, is_numeric=y.ordered):
            outcome, floor, df = clustered
            outcomes = [outcome]
        else:
            return [None]
        variances = np.maximum(result.variance, np.maximum(floor, 1 / n)) / n
        null_expectation = 1 / n if settings.cluster is None else variances
    effects = np.maximum(np.nansum(lp**2 - null_expectation, axis=(1, 2)), 0).tolist()

    indices = list_score_indices(np.ones(lp.shape[1:], bool), is_numeric=y.ordered)
    j, k = np.transpose(indices)
    statistics = np.stack([lp[:, j, k], np.sqrt(variances[:, j, k])], axis=2)
    has_scores = np.asarray(~np.isnan(lp).all(axis=(1, 2))).tolist()
    return [
        AssociationResult(
            _LazyScores(indices, statistics[table], df, n), n, effects[table], *outcomes[table]
        )
        if has_scores[table]
        else None
        for table, n in enumerate(row_counts.astype(int).tolist())
    ]


def _run_clustered_test(
    result: SamplingDistribution, *, is_numeric: bool
) -> tuple[HypothesisTestResult, Floats, float] | None:
    """The test of one table, the least n·Var(LP) of each score, and the degrees of freedom."""
    exists = ~np.isnan(result.lp[0])
    if not exists.any():
        return None
    assert isinstance(result.joint, PairedRanks)
    totals = ClusterTotals(exists.shape, len(result.joint.cluster_sizes), with_influence=False)
    totals.add_partitions(result, None, None)
    if totals.cluster_count < 2:
        return None
    floor, k = totals.compute_variance_floor(result.non_normality[0]), np.arange(exists.shape[1])
    outcomes = [
        totals.run_independence_test(exists & (k >= block.start) & (k < block.stop), floor)
        for block in hypothesis_tests.split_target_scores(exists, is_numeric=is_numeric)
    ]
    return hypothesis_tests.combine_blocks(outcomes), floor, totals.df


def build_unadjusted_association(scores: list[Score]) -> AssociationResult | None:
    if not scores:
        return None
    outcome = hypothesis_tests.run_chi_square_test(
        np.array([score.estimate / score.se for score in scores])
    )
    effect = sum(score.estimate**2 for score in scores)
    return AssociationResult(
        tuple(scores), max(score.n for score in scores), effect, outcome.p, outcome.test
    )
