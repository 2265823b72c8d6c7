"""Combining groups that keep their own scores into one result."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from metalp.analysis.inference import (
    AssociationResult,
    Score,
    build_unadjusted_association,
    list_score_indices,
)
from metalp.arrays import Bools, Floats
from metalp.settings import Settings
from metalp.statistics import group_tests, hypothesis_tests, small_groups
from metalp.statistics.confidence_distributions import LocationScale
from metalp.statistics.hypothesis_tests import MAX_CHI_SQUARE_NON_NORMALITY, HypothesisTestResult
from metalp.statistics.meta_analysis import MetaAnalysisResult, meta_analyze
from metalp.statistics.partitions import (
    CLUSTER_DF,
    UNBIASED_LP11,
    X_VARIANCE,
    Y_VARIANCE,
    PartitionStatistics,
)

# In a smaller group the influence variance is too biased to pool, and is replaced by 1.
_MIN_ROWS_FOR_VARIANCE = 50
_MIN_GROUPS_FOR_SANDWICH = 10  # small groups whose scatter can estimate a variance
_SIGNIFICANT_P = 0.01  # below this, an association is treated as established
_HETEROGENEITY_ALPHA_SHARE = 0.1  # of the error rate; the test of the mean gets the rest


@dataclass(frozen=True)
class _ScoreFit:
    score: Score
    design_effect: float  # n·Var(LP) within groups
    null_z: float  # the size-weighted mean, over its standard error under independence
    non_normality: float  # of that mean
    loadings: Floats  # (groups,): the product of two scores' loadings is their correlation


def combine_groups(parts: PartitionStatistics, settings: Settings) -> AssociationResult | None:
    return (combine_unadjusted if settings.paper else combine_with_corrections)(parts, settings)


def combine_unadjusted(parts: PartitionStatistics, settings: Settings) -> AssociationResult | None:
    """The paper's combination: each partition has variance 1/n, and intervals are normal."""
    scores, exists = [], ~np.isnan(parts.lp)
    for j, k in np.argwhere(exists.any(axis=0)).tolist():
        used = exists[:, j, k]
        n = parts.n[used]
        fit = meta_analyze(parts.lp[used, j, k], 1 / n, settings.method)
        heterogeneity = fit.heterogeneity if len(parts.labels) > 1 else None
        scores.append(Score(j + 1, k + 1, fit.distribution, int(n.sum()), heterogeneity))
    return build_unadjusted_association(scores)


def combine_with_corrections(
    parts: PartitionStatistics, settings: Settings
) -> AssociationResult | None:
    """Hartung–Knapp intervals, and one test of the mean LP and of its heterogeneity."""
    return _GroupAnalysis(parts, settings).build_association() if parts.used.any() else None


class _GroupAnalysis:
    def __init__(self, parts: PartitionStatistics, settings: Settings) -> None:
        assert parts.variance is not None
        assert parts.non_normality is not None
        assert parts.margins is not None
        self._parts, self._method = parts, settings.method
        self._variance, self._margins = parts.variance, parts.margins
        self._is_clustered = settings.cluster is not None
        self._is_ordinal = parts.x_counts is None and parts.y_counts is None
        self._exists: Bools = ~np.isnan(parts.lp)
        # Under independence a group's LP has variance exactly 1/(n − 1), however small the group.
        weights = self._exists * (parts.n - 1)[:, None, None]
        totals = np.maximum(weights.sum(axis=0), 1)
        self._null_z = np.nansum(weights * parts.lp, axis=0) / np.sqrt(totals)
        self._rarity = np.nansum((weights / totals) ** 2 * parts.non_normality, axis=0)
        self._cluster_floor = np.zeros(totals.shape)
        self._correlation = np.zeros(totals.shape)
        if parts.cluster_totals is not None:
            self._cluster_floor = parts.cluster_totals.compute_variance_floor(self._rarity)
            self._correlation = self._correlate_groups(parts.cluster_totals.sum_squared_influence())

    def build_association(self) -> AssociationResult:
        parts, present = self._parts, np.asarray(self._exists.any(axis=0))
        is_numeric = parts.y_counts is None
        blocks = {
            k_range.start: (k_range, group_tests.rotate_to_cells(parts, k_range))
            for k_range in hypothesis_tests.split_target_scores(present, is_numeric=is_numeric)
        }.values()
        null_outcomes = [group_tests.run_fixed_effect_test(cells, parts.n) for _, cells in blocks]
        is_associated = hypothesis_tests.combine_blocks(null_outcomes).p < _SIGNIFICANT_P
        poolings = [self._pool_small_groups(k) for k in range(present.shape[1])]
        fits = [
            self._fit_score(j, k, poolings[k], is_associated=is_associated)
            for j, k in list_score_indices(present, is_numeric=is_numeric)
        ]
        scores = tuple(fit.score for fit in fits)

        mean = hypothesis_tests.combine_blocks(
            [self._run_mean_test(k_range, cells, fits) for k_range, cells in blocks]
        )
        spanning = 1 + (parts.used.sum() - 1) * self._correlation.max()
        heterogeneity = hypothesis_tests.combine_blocks(
            [
                group_tests.run_heterogeneity_test(
                    cells, parts, spanning if self._is_clustered else None
                )
                for _, cells in blocks
            ]
        )
        outcome, varies_by_group = mean, False
        if parts.used.sum() > 1:
            outcome = hypothesis_tests.combine_weighted(
                mean, heterogeneity, _HETEROGENEITY_ALPHA_SHARE
            )
            varies_by_group = outcome.test == heterogeneity.test and mean.p > _SIGNIFICANT_P

        design_effect = spanning * self._average_design_effect(fits)
        mean_excess, scatter_excess = np.sum(
            [group_tests.sum_excess_squares(cells, parts.n, design_effect) for _, cells in blocks],
            axis=0,
        )
        if self._is_ordinal:
            mean_excess = sum(score.n * (score.estimate**2 - score.se**2) for score in scores)
        rows = int(parts.n[parts.used].sum())
        effect = float(max(0.0, mean_excess) + varies_by_group * scatter_excess) / rows
        return AssociationResult(scores, rows, effect, outcome.p, outcome.test, varies_by_group)

    def _run_mean_test(
        self, k_range: slice, cells: group_tests.Cells, fits: list[_ScoreFit]
    ) -> HypothesisTestResult:
        """The largest p-value of the tests that apply, since groups may agree by chance."""
        parts = self._parts
        fits = [fit for fit in fits if k_range.start < fit.score.k <= k_range.stop]
        if self._is_ordinal:
            null_z, non_normality = np.array([(fit.null_z, fit.non_normality) for fit in fits]).T
            outcomes = [hypothesis_tests.run_summarized_scores_test(null_z, non_normality)]
        else:
            outcomes = [
                group_tests.run_fixed_effect_test(cells, parts.n, self._average_design_effect(fits))
            ]
            if self._method != "fixed":
                outcomes.append(group_tests.run_random_effects_test(cells, parts.n))
        if self._is_clustered or (self._is_ordinal and self._method != "fixed"):
            z = -special.ndtri([max(fit.score.p / 2, 1e-300) for fit in fits])
            loadings = np.array([fit.loadings for fit in fits])
            outcomes.append(hypothesis_tests.run_correlated_chi_square_test(z, loadings))
        if parts.cluster_totals is not None:
            tested = np.zeros_like(self._exists[0])
            tested[:, k_range] = self._exists[:, :, k_range].any(axis=0)
            outcomes.append(parts.cluster_totals.run_independence_test(tested, self._cluster_floor))
        return max(outcomes, key=lambda outcome: outcome.p)

    def _average_design_effect(self, fits: list[_ScoreFit]) -> float:
        return float(np.mean([fit.design_effect for fit in fits])) if self._is_clustered else 1.0

    def _fit_score(
        self, j: int, k: int, pooling: small_groups.Pooling, *, is_associated: bool
    ) -> _ScoreFit:
        used = self._exists[:, j, k]
        lp, n, design_effect = self._parts.lp[used, j, k], self._parts.n[used], 1.0
        if is_associated or self._is_clustered:
            # One variance for all: a group's own is correlated with its estimate.
            own = self._variance[used, j, k]
            is_reliable = ~np.isnan(own) if self._is_clustered else n >= _MIN_ROWS_FOR_VARIANCE
            floor = 1.0 if self._rarity[j, k] > MAX_CHI_SQUARE_NON_NORMALITY else 1 / n.sum()
            design_effect = max(floor, np.average(np.where(is_reliable, own, 1), weights=n))
        variances = design_effect / (n - 1)
        fit = self._meta_analyze(lp, variances)
        residuals = (lp - fit.distribution.estimate) / np.sqrt(variances + fit.heterogeneity.tau2)
        # What differs between groups, or clusters, moves several scores together.
        systematic_share = 1 if self._is_clustered else fit.heterogeneity.I2 / 100
        loadings = np.zeros(len(used))
        loadings[used] = residuals * (systematic_share / (residuals @ residuals + 1e-12)) ** 0.5

        estimates = self._margins[used, UNBIASED_LP11] if self._is_ordinal and j == k == 0 else lp
        distribution = self._estimate_mean(estimates, variances, used, pooling, (j, k))
        score = Score(j + 1, k + 1, distribution, int(n.sum()), fit.heterogeneity)
        null_z = self._null_z[j, k] / (design_effect**0.5 if self._is_clustered else 1)
        return _ScoreFit(score, design_effect, null_z, self._rarity[j, k], loadings)

    def _meta_analyze(self, estimates: Floats, variances: Floats) -> MetaAnalysisResult:
        method = self._method
        return meta_analyze(estimates, variances, method, hartung_knapp=method != "fixed")

    def _estimate_mean(
        self,
        estimates: Floats,
        variances: Floats,
        used: Bools,
        pooling: small_groups.Pooling,
        index: tuple[int, int],
    ) -> LocationScale:
        is_small, factors = pooling.is_small[used], pooling.factors[used]
        if is_small.any():
            # Weights that followed each group's own factor would bring the bias back.
            estimates = estimates * factors
            variances = variances * np.where(is_small, np.mean(factors[is_small] ** 2), 1)
        fit = self._meta_analyze(estimates, variances)
        mean, variance, df = fit.distribution.estimate, fit.distribution.se**2, fit.distribution.df
        weights = 1 / (variances + fit.heterogeneity.tau2)
        weights /= weights.sum()
        if (small_count := np.count_nonzero(is_small)) >= _MIN_GROUPS_FOR_SANDWICH:
            variance = max(variance, float(np.sum((weights * (estimates - mean)) ** 2)))
            # How many groups drop out is random too, and the others' scatter does not show it.
            dropout_variance = (1 - pooling.used_share) / (4 * small_count)
            variance += (mean * weights[is_small].sum()) ** 2 * dropout_variance
        if self._is_clustered and df == np.inf:
            cluster_df = np.maximum(self._margins[used, CLUSTER_DF], 1)
            df = _combine_df(weights**2 * variances, cluster_df)
        if (totals := self._parts.cluster_totals) is not None and len(weights) > 1:
            deviations = weights * np.sqrt(variances)
            cross_terms = deviations.sum() ** 2 - deviations @ deviations
            covariance = self._correlation[index] * cross_terms
            if self._method != "fixed":  # correlated groups scatter less than independent ones
                covariance *= len(weights) / (len(weights) - 1)
            terms = np.array([variance, covariance])
            variance, df = (
                terms.sum(),
                min(totals.df, _combine_df(terms, np.array([df, totals.df]))),
            )
        return LocationScale(float(np.clip(mean, -1, 1)), float(variance) ** 0.5, df)

    def _pool_small_groups(self, k: int) -> small_groups.Pooling:
        parts = self._parts
        x_variances, y_variances = self._margins[:, X_VARIANCE], self._margins[:, Y_VARIANCE]
        if parts.x_counts is not None:  # the variance of ranks depends on the levels' shares only
            x_variances = np.ones(len(parts.n))
        if parts.y_counts is not None:
            y_variances = small_groups.compute_class_variances(parts.y_counts, k)[0]
        is_small = small_groups.find_small_groups(parts.n, x_variances, y_variances)
        pooling = small_groups.pool_variances(parts.n, is_small, x_variances, y_variances)
        if parts.y_counts is None or not y_variances[is_small].any():
            return pooling
        # A contrast's variance is a ratio of counts, so the groups' average of it is biased.
        own, pooled = small_groups.compute_class_variances(parts.y_counts[is_small], k)
        correction = (pooled / np.average(own, weights=parts.n[is_small] - 1)) ** 0.5
        return replace(pooling, factors=pooling.factors * np.where(is_small, correction, 1))

    def _correlate_groups(self, squared_influence: Floats) -> Floats:
        """The average correlation of two groups' LP that shared clusters cause, shaped (j, k)."""
        rows = self._parts.n[:, None, None] * self._exists
        variances = rows * np.nan_to_num(self._variance, nan=1)
        within = variances.sum(axis=0)
        between = np.maximum(squared_influence, rows.sum(axis=0) * self._cluster_floor) - within
        maximum = np.sqrt(variances).sum(axis=0) ** 2 - within
        return np.asarray(np.clip(between / np.where(maximum > 1e-9, maximum, np.inf), 0, 1))


def _combine_df(variances: Floats, df: Floats) -> float:
    """Satterthwaite's degrees of freedom for a sum of independent variance estimates."""
    return float(1 / np.sum((variances / variances.sum()) ** 2 / df))
