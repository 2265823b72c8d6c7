"""Tests across groups that do not depend on the names or the order of unordered levels.

Contrasts depend on that order, and differ between groups that have different levels. So each
group's LP matrix is rotated into cells: Pearson residuals, with a row for each level of X and a
column for each class of Y. An ordered side keeps its scores. Under independence a group's cells
have the covariance P/(n − 1) for a projection P, so χ² on trace(P) degrees of freedom is exact
where the groups have equal shares, and conservative elsewhere.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from metalp.arrays import Floats, Ints
from metalp.statistics.hypothesis_tests import HypothesisTestResult, run_summarized_scores_test
from metalp.statistics.partitions import (
    CLUSTER_DF,
    X_NON_NORMALITY,
    Y_NON_NORMALITY,
    PartitionStatistics,
)
from metalp.statistics.score_functions import compute_pearson_residuals

# On big data every variable differs a little between groups. A standard deviation of LP below
# this, which is an effect of 0.0004, is no reason to select one.
_NEGLIGIBLE_TAU = 0.02
# A cell with an expected count below 1 in a group is too far from normal for Cochran's Q.
_MAX_COCHRAN_NON_NORMALITY = 1.0
_MIN_DF = 1e-6  # traces are fractional, so rounding decides what counts as zero


@dataclass(frozen=True)
class Cells:
    """Every array but `block_ids` is shaped (groups, cells), and is 0 for an absent cell."""

    values: Floats
    variances: Floats  # the diagonal of P
    non_normality: Floats
    block_ids: Ints  # (cells,): equal for the polynomial scores of one level or class


@dataclass(frozen=True)
class _Decomposition:
    """A weighted analysis of variance. Sums of squares are χ² if the weights are 1/variance."""

    mean_z: Floats  # (cells,)
    mean_variances: Floats  # of `mean_z`; they add up to its degrees of freedom
    residuals: Floats  # (groups, cells), times √weight
    residual_df: float


def rotate_to_cells(parts: PartitionStatistics, k_range: slice) -> Cells:
    """The cells of the target's scores in `k_range`, which is all of them for classes."""
    assert parts.margins is not None
    assert parts.non_normality is not None
    exists = ~np.isnan(parts.lp[:, :, k_range])
    values = np.where(exists, parts.lp[:, :, k_range], 0)
    if parts.x_counts is None and parts.y_counts is None:
        variances, non_normality = exists.astype(float), parts.non_normality[:, :, k_range]
    else:
        variances = np.ones((len(values), 1, 1))
        non_normality = 1 / np.maximum(parts.n, 1)[:, None, None]
        sides = (1, parts.x_counts, X_NON_NORMALITY), (2, parts.y_counts, Y_NON_NORMALITY)
        for axis, counts, column in sides:
            if counts is None:
                variances = variances * exists.any(axis=3 - axis, keepdims=True)
                non_normality = non_normality * parts.margins[:, column, None, None]
                continue
            proportions = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[:, None]
            residuals = compute_pearson_residuals(values.swapaxes(axis, 2), proportions)
            values, proportions = residuals.swapaxes(axis, 2), proportions.swapaxes(axis, 2)
            variances = variances * (proportions > 0) * (1 - proportions)
            squared_skewness = (1 - 2 * proportions) ** 2 / np.maximum(
                proportions * (1 - proportions), 1e-18
            )
            non_normality = non_normality * np.maximum(squared_skewness, 2 - squared_skewness)
        variances = variances * exists.any(axis=(1, 2), keepdims=True)
    arrays = values, variances, np.where(variances > 0, non_normality, 0)
    j, k = np.indices(values.shape[1:]).reshape(2, -1)
    block_ids = j * (parts.x_counts is not None) * values.shape[2] + k * (
        parts.y_counts is not None
    )
    values, variances, non_normality = (array.reshape(len(values), -1) for array in arrays)
    return Cells(values, variances, non_normality, block_ids)


def run_fixed_effect_test(
    cells: Cells, n: Floats, design_effect: float = 1
) -> HypothesisTestResult:
    """Whether the cells' means are 0, as in the Cochran–Mantel–Haenszel test."""
    weights = _get_null_weights(n)
    fit = _decompose_variance(cells, weights / design_effect)
    present = fit.mean_variances > 0
    information = weights[:, None] * cells.variances[:, present]
    non_normality = np.sum(
        (information / information.sum(axis=0)) ** 2 * cells.non_normality[:, present], axis=0
    )
    return run_summarized_scores_test(
        fit.mean_z[present],
        non_normality,
        fit.mean_variances[present],
        block_ids=cells.block_ids[present],
    )


def run_random_effects_test(cells: Cells, n: Floats) -> HypothesisTestResult:
    """Hartung and Knapp's test for a vector: the means against the scatter between groups."""
    weights = _get_null_weights(n)
    fit = _decompose_variance(cells, weights)
    if fit.residual_df < _MIN_DF:  # each group has levels of its own, so nothing is replicated
        return HypothesisTestResult(0.0, "F")
    # DerSimonian and Laird's estimate, with one τ² for all cells.
    totals = np.maximum(weights @ (cells.variances > 0), 1)
    slope = np.sum(weights @ cells.variances - weights**2 @ cells.variances / totals)
    tau2 = max(0.0, np.vdot(fit.residuals, fit.residuals) - fit.residual_df) / slope
    fit = _decompose_variance(cells, weights / (1 + tau2 * weights))
    residuals, df = fit.residuals, fit.mean_variances.sum()
    scatter = np.vdot(residuals, residuals)
    if scatter < 1e-12:
        return HypothesisTestResult(0.0, "F")
    # What differs between groups moves several cells together: Huynh and Feldt's correction.
    gram = residuals @ residuals.T if len(residuals) < len(fit.mean_z) else residuals.T @ residuals
    dimension, replicates = scatter**2 / np.vdot(gram, gram), fit.residual_df / df
    effective_df = min(df, dimension)  # uncorrected for its bias, as it must be with two groups
    if replicates > dimension + _MIN_DF:
        unbiased = ((replicates + 1) * dimension - 2) / (replicates - dimension)
        effective_df = min(df, max(1.0, unbiased))
    ratio = fit.mean_z @ fit.mean_z / scatter * replicates
    return HypothesisTestResult(
        float(special.fdtrc(effective_df, effective_df * replicates, ratio)), "F"
    )


def run_heterogeneity_test(
    cells: Cells, parts: PartitionStatistics, design_effect: float | None
) -> HypothesisTestResult:
    """Cochran's Q for all cells, against a negligible τ.

    With clusters, `design_effect` is that of summing them across groups, and a cluster counts as
    one row: variances estimated within a group are too small where it has few clusters.
    """
    assert parts.margins is not None
    weights = _get_null_weights(parts.n)
    if design_effect is not None:
        df = parts.margins[:, CLUSTER_DF]
        cells = replace(cells, non_normality=cells.non_normality * (parts.n / (df + 1))[:, None])
        weights = df / design_effect
    kept = (
        (cells.non_normality <= _MAX_COCHRAN_NON_NORMALITY)
        & (cells.variances > 0)
        & (weights > 0)[:, None]
    )
    cells = replace(cells, values=cells.values * kept, variances=cells.variances * kept)
    fit = _decompose_variance(cells, weights / (1 + _NEGLIGIBLE_TAU**2 * weights))
    if fit.residual_df < _MIN_DF:
        return HypothesisTestResult(1.0, "heterogeneity")
    block_ids = np.arange(len(kept))[:, None] * len(cells.block_ids) + cells.block_ids
    outcome = run_summarized_scores_test(
        fit.residuals[kept],
        cells.non_normality[kept],
        cells.variances[kept],
        fit.residual_df,
        block_ids=block_ids[kept],
    )
    return HypothesisTestResult(outcome.p, "heterogeneity")


def sum_excess_squares(cells: Cells, n: Floats, design_effect: float = 1) -> tuple[float, float]:
    """rows × ΣLP² beyond chance: of the means, and of the groups' departures from them."""
    fit = _decompose_variance(cells, _get_null_weights(n))
    mean = fit.mean_z @ fit.mean_z - design_effect * fit.mean_variances.sum()
    scatter = np.vdot(fit.residuals, fit.residuals) - design_effect * fit.residual_df
    return float(mean), max(0.0, float(scatter))


def _get_null_weights(n: Floats) -> Floats:
    """Under independence a group's LP has variance exactly 1/(n − 1), however small the group."""
    return np.maximum(n - 1, 0)


def _decompose_variance(cells: Cells, weights: Floats) -> _Decomposition:
    present = cells.variances > 0
    totals = weights @ present
    totals[totals == 0] = 1
    means, mean_variances = weights @ cells.values / totals, weights @ cells.variances / totals
    residuals = (cells.values - means) * present * np.sqrt(weights)[:, None]
    residual_df = float(cells.variances.sum() - mean_variances.sum())
    return _Decomposition(means * np.sqrt(totals), mean_variances, residuals, residual_df)
