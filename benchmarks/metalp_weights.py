"""The fraction of k-NN's error from 20 noise columns that screening's weights remove.

python benchmarks/metalp_weights.py FILE:TARGET ...
"""

import sys

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from nearfirst.experiment.feature_weights import compute_feature_weights
from nearfirst.tables.to_dataset import read_dataset

Floats = NDArray[np.float64]
NOISE_COLUMNS = 20
NEIGHBORS = 10
SPLITS = 10


def compute_knn_error(x: Floats, y: Floats, train: NDArray[np.bool_]) -> float:
    """Mean squared error on the other rows, by brute force."""
    nearest = cdist(x[~train], x[train]).argpartition(NEIGHBORS, axis=1)[:, :NEIGHBORS]
    return float(np.mean((y[train][nearest].mean(axis=1) - y[~train]) ** 2))


def measure_errors(x: Floats, y: Floats, splits: int = SPLITS) -> Floats:
    """With the real columns, with noise added, and with noise and weights; 20% held out."""
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    split_errors = []
    for seed in range(splits):
        rng = np.random.default_rng(seed)
        noisy = np.hstack([x, rng.normal(size=(len(x), NOISE_COLUMNS))])
        train = rng.permutation(len(x)) < 0.8 * len(x)
        weights = compute_feature_weights(
            noisy[train], y[train], [f"x{i}" for i in range(noisy.shape[1])]
        )
        split_errors.append(
            [compute_knn_error(columns, y, train) for columns in (x, noisy, noisy * weights)]
        )
    return np.asarray(np.mean(split_errors, axis=0))


def compute_recovered_fraction(clean: float, noisy: float, weighted: float) -> float:
    return (noisy - weighted) / (noisy - clean)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        path, target = argument.rsplit(":", 1)
        data = read_dataset(path, target=target, features=None)
        assert data.y is not None
        clean, noisy, weighted = measure_errors(data.x, data.y)
        print(
            f"{path}: MSE {clean:.3f} clean, {noisy:.3f} with noise, {weighted:.3f} weighted; "
            f"{compute_recovered_fraction(clean, noisy, weighted):.0%} recovered"
        )
