"""The effect and the test of a categorical variable that has too many levels for contrasts.

ΣLP² is the mean product of the target's scores over pairs of rows that share a level. As a
U-statistic it needs no pooling of levels, and it takes one pass over the rows for each score.
"""

from dataclasses import replace

import numpy as np

from metalp.analysis.design import Design
from metalp.analysis.inference import AssociationResult
from metalp.arrays import Floats, Ints, Numbers
from metalp.statistics import hypothesis_tests
from metalp.statistics.score_functions import compute_pearson_residuals

_TARGET_BINS = 64  # of a numeric target's values; they cost under 1% of the effect
# Bounds the memory of the clustered test. Above it, levels occur in so many clusters that the test
# of the most frequent ones has power.
_MAX_PRODUCTS = 20_000_000


def include_all_levels(
    association: AssociationResult, codes: Numbers, design: Design
) -> AssociationResult:
    """Replace the effect and the test, which `association` has from the most frequent levels."""
    present = ~np.isnan(codes)
    levels, partitioning = codes[present].astype(np.intp), design.groups or design.whole
    groups = np.zeros(len(levels), np.intp)
    if partitioning.partition_indices is not None:
        groups = partitioning.partition_indices[present].astype(np.intp)
    bin_count = min(partitioning.y_values, _TARGET_BINS)
    cells = (
        groups * bin_count
        + partitioning.y[present].astype(np.intp) * bin_count // partitioning.y_values
    )
    counts = np.bincount(cells, minlength=len(partitioning.labels) * bin_count).reshape(
        -1, bin_count
    )
    target = design.outline.target
    basis = target.score_specification.build_basis(counts.astype(float))
    scores, variances = basis.scores, basis.exists.astype(float)
    if len(target.classes) > 2:  # contrasts would make the result depend on the classes' order
        scores = compute_pearson_residuals(scores.mT, basis.proportions[:, None]).mT
        variances = (basis.proportions > 0) * (1 - basis.proportions)
    scores = scores.swapaxes(0, 1).reshape(scores.shape[1], -1)

    # Only pairs of rows from different clusters are evidence.
    sizes = np.bincount(levels).astype(float)
    units: Ints = np.arange(len(levels))
    unit_levels: Ints = levels
    if partitioning.clusters is not None:
        units, unit_levels, unit_clusters = _encode_pairs(levels, partitioning.clusters[present])
    pair_counts = sizes**2 - np.bincount(unit_levels, np.bincount(units) ** 2)
    weights = sizes / np.where(pair_counts > 0, pair_counts, np.inf)
    # Scores add up to 0 in each group, so two rows of a group have the mean product −1/(n − 1).
    strata, stratum_levels, stratum_groups = _encode_pairs(levels, groups)
    stratum_sizes = np.bincount(strata)
    stratum_weights = weights[stratum_levels] * stratum_sizes * (stratum_sizes - 1)
    group_sizes = counts.sum(axis=1)
    group_bias = np.bincount(stratum_groups, stratum_weights, len(counts))
    statistics = group_bias / np.maximum(group_sizes - 1, 1) @ variances
    unit_totals = np.empty((len(scores), len(unit_levels)))
    for k, score in enumerate(scores):
        unit_totals[k] = np.bincount(units, score.take(cells))
        statistics[k] += weights @ np.bincount(unit_levels, unit_totals[k]) ** 2
        statistics[k] -= weights[unit_levels] @ unit_totals[k] ** 2
    association = replace(association, effect=max(0.0, float(statistics.sum()) / len(levels)))
    if partitioning.clusters is not None:
        unit_totals *= np.sqrt(weights[unit_levels])
        outcome = hypothesis_tests.combine_weighted(
            hypothesis_tests.HypothesisTestResult(association.p, association.test),
            _run_clustered_pairs_test(statistics.sum(), unit_totals, unit_levels, unit_clusters),
            second_share=0.5,
        )
        return replace(association, p=outcome.p, test=outcome.test)

    proportions = counts.ravel() / len(levels)
    outcome = hypothesis_tests.combine_blocks(
        [
            _run_pairs_test(statistics[k_range].sum(), scores[k_range], proportions, sizes, weights)
            for k_range in hypothesis_tests.split_target_scores(
                variances > 0, is_numeric=not target.classes
            )
        ]
    )
    return replace(association, p=outcome.p, test=outcome.test, varies_by_group=False)


def _encode_pairs(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """Each row's index among the distinct pairs, and the two members of each pair."""
    width = int(second.max()) + 1
    if width == 1:
        distinct = np.arange(first.max() + 1)
        return first, distinct, np.zeros_like(distinct)
    distinct, indices = np.unique(first * width + second, return_inverse=True)
    return indices, distinct // width, distinct % width


def _run_clustered_pairs_test(
    statistic: float, totals: Floats, levels: Ints, clusters: Ints
) -> hypothesis_tests.HypothesisTestResult:
    """`totals` is shaped (scores, units), and a unit is the rows of one level in one cluster.

    The statistic is the sum of the off-diagonal products of the clusters' vectors of totals.
    """
    from scipy import sparse

    score_count = len(totals)
    by_level = score_count * np.sum(np.bincount(levels) ** 2)
    by_cluster = score_count**2 * np.sum(np.bincount(clusters) ** 2)
    variance = 0.0
    if min(by_level, by_cluster) <= _MAX_PRODUCTS:
        columns = levels * score_count + np.arange(score_count)[:, None]
        vectors = sparse.csr_array(
            (totals.ravel(), (np.tile(clusters, score_count), columns.ravel()))
        )
        gram = vectors @ vectors.T if by_level < by_cluster else vectors.T @ vectors
        diagonal = np.bincount(clusters, np.sum(totals**2, axis=0))
        variance = 2 * float(gram.data @ gram.data - diagonal @ diagonal)
    p = 1.0
    if variance > 1e-9:
        # No quadratic form in normal variables is more skewed than χ² with 1 degree of freedom.
        p = hypothesis_tests.compute_gamma_tail(statistic, variance, (2 * variance) ** 1.5)
    return hypothesis_tests.HypothesisTestResult(p, "clustered, all levels")


def _run_pairs_test(
    statistic: float, scores: Floats, proportions: Floats, sizes: Floats, weights: Floats
) -> hypothesis_tests.HypothesisTestResult:
    squared_norms = np.sum(scores**2, axis=0)
    dimension = proportions @ squared_norms
    skewness = max(0.0, proportions @ squared_norms**2 - dimension)  # Mardia's; exact for contrasts
    pairs = sizes * (sizes - 1)
    variance = 2 * dimension * (pairs @ weights**2)
    third = (pairs * (8 * dimension * (sizes - 2) + 4 * skewness)) @ weights**3
    p = hypothesis_tests.compute_gamma_tail(statistic, variance, max(third, 1e-3 * variance))
    return hypothesis_tests.HypothesisTestResult(p, "chi-square, all levels")
