"""Each cluster's totals, over all its rows in any partition, and the test that they give."""

import numpy as np
from scipy import special

from metalp.arrays import Bools, Floats, Ints
from metalp.statistics.hypothesis_tests import MAX_CHI_SQUARE_NON_NORMALITY, HypothesisTestResult
from metalp.statistics.joint_distribution import PairedRanks, compute_cluster_df
from metalp.statistics.lp_statistics import SamplingDistribution

# Below this effective number of clusters a few large ones dominate, and Hotelling's test loses
# both its level and its power. It then gives no cluster more weight than the median one.
_MIN_UNWEIGHTED_DF = 30


class ClusterTotals:
    def __init__(
        self, score_counts: tuple[int, int], cluster_count: int, *, with_influence: bool
    ) -> None:
        j_count, k_count = score_counts
        # Σ T_j·S_k with T_0 = S_0 = 1, so these include the sizes and each side's own totals.
        self._products = np.zeros((j_count + 1, k_count + 1, cluster_count))
        self._influence = np.zeros((*score_counts, cluster_count)) if with_influence else None

    @property
    def cluster_count(self) -> int:
        return int(np.count_nonzero(self._products[0, 0]))

    @property
    def df(self) -> float:
        sizes = self._products[0, 0]
        return float(compute_cluster_df(sizes, np.zeros(len(sizes), np.intp), 1)[0])

    def add_partitions(
        self, sampling: SamplingDistribution, cluster_ids: Ints | None, j_indices: Ints | None
    ) -> None:
        """Add a batch of partitions.

        `cluster_ids` maps the batch's cluster numbers to the table's, and `j_indices`, shaped
        (partitions, j), maps its scores of X. None means that they are the same.
        """
        joint = sampling.joint
        assert isinstance(joint, PairedRanks)
        present = np.flatnonzero(joint.cluster_sizes)
        ids = present if cluster_ids is None else cluster_ids[present]
        partitions = joint.cluster_partitions[present]
        x_scores, y_scores = (
            [
                np.ones(basis.proportions.size),
                *(score.ravel() for score in basis.scores.swapaxes(0, 1)),
            ]
            for basis in (sampling.x_basis, sampling.y_basis)
        )
        for j, x_score in enumerate(x_scores):
            # A score that does not exist in a partition adds zeros, so its index does not matter.
            indices: Ints = np.full(len(ids), j)
            if j_indices is not None and j:
                indices = j_indices[partitions, j - 1] + 1
            for k, y_score in enumerate(y_scores):
                totals = joint.sum_by_cluster(x_score, y_score)[present]
                np.add.at(self._products[:, k], (indices, ids), totals)
                if self._influence is not None and j and k:
                    totals = joint.sum_influence_by_cluster(sampling.influence, j - 1, k - 1)
                    np.add.at(self._influence[:, k - 1], (indices - 1, ids), totals[present])

    def sum_squared_influence(self) -> Floats:
        """rows² · Var(LP), shaped (j, k), for LP averaged over the partitions by their sizes."""
        assert self._influence is not None
        sizes = self._products[0, 0]
        leverage = sizes / sizes.sum()
        return np.asarray(self._influence**2 @ (1 / np.maximum(1 - leverage, 1e-12)))

    def compute_variance_floor(self, non_normality: Floats) -> Floats:
        """The least n·Var(LP) that each score may be given.

        A rare event that never happened leaves no trace in the totals. There the variance comes
        from each side's intraclass correlation, which does not need the event to happen.
        """
        sizes = self._products[0, 0]
        rows, pairs = sizes.sum(), max(1.0, float(sizes @ (sizes - 1)))
        x_excess, y_excess = (
            np.maximum(np.vecdot(totals, totals) - rows, 0)
            for totals in (self._products[1:, 0], self._products[0, 1:])
        )
        is_rare = non_normality * rows / self.cluster_count > MAX_CHI_SQUARE_NON_NORMALITY
        return np.asarray(is_rare * (1 + np.outer(x_excess, y_excess) / (rows * pairs)))

    def run_independence_test(self, tested: Bools, variance_floor: Floats) -> HypothesisTestResult:
        """Hotelling's test that the totals of the `tested` scores, shaped (j, k), have mean 0."""
        products, count = self._products, self.cluster_count
        weights = np.ones(products.shape[2])
        if self.df < min(_MIN_UNWEIGHTED_DF, (count - 1) / 2):
            sizes = products[0, 0]
            weights = np.minimum(1, np.median(sizes[sizes > 0]) / np.maximum(sizes, 1))
            products = _recenter_totals(products * weights)
        totals = products[1:, 1:][tested]
        covariance = totals @ totals.T
        floor = products[0, 0] @ weights * variance_floor[tested]
        np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), floor))
        score = totals.sum(axis=1)
        solution, _, df, _ = np.linalg.lstsq(covariance, score, rcond=1e-10)
        if not 0 < df < count:
            return HypothesisTestResult(1.0, "clustered")
        explained = np.clip(score @ solution / count, 0, 1)
        return HypothesisTestResult(
            float(special.betaincc(df / 2, (count - df) / 2, explained)), "clustered"
        )


def _recenter_totals(products: Floats) -> Floats:
    """The totals for scores shifted to have mean 0 again, after the clusters were reweighted."""
    sums = products.sum(axis=2, keepdims=True)
    products[1:] -= sums[1:, :1] / sums[0, 0] * products[:1]
    products[:, 1:] -= sums[:1, 1:] / sums[0, 0] * products[:, :1]
    return products
