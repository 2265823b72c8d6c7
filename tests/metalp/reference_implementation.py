"""Slow, plain versions of the definitions, to check the package against."""

import numpy as np
from scipy import stats


def compute_scores(x, m=4, weights=None):
    """T_1 … T_m at each row, by QR of the powers of the mid-distribution."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    weights = weights / weights.sum()
    ranks = stats.rankdata(x, "dense").astype(int) - 1
    shares = np.bincount(ranks, weights)
    mid = (shares.cumsum() - shares / 2)[ranks] - 0.5
    root = np.sqrt(weights)[:, None]
    q, r = np.linalg.qr(root * np.vander(mid, min(m, len(shares) - 1) + 1, increasing=True))
    return (q * np.sign(r.diagonal()) / root)[:, 1:]


def compute_contrasts(x, weights):
    weights = weights / weights.sum()
    columns = []
    for level in np.unique(x)[1:]:
        column = (x == level) / weights[x == level].sum() - (x < level) / weights[x < level].sum()
        columns.append(column / np.sqrt(weights @ column**2))
    return np.column_stack(columns)


def compute_lp(x, y, weights=None, m=4, *, x_unordered=False, y_unordered=False, y_score_count=1):
    """LP[j, k], flattened in the result's order, leaving out rows whose x is missing."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    present = ~np.isnan(x)
    weights = (np.ones(len(x)) if weights is None else weights)[present]
    x, y = x[present], y[present]
    t = compute_contrasts(x, weights) if x_unordered else compute_scores(x, m, weights)
    s = compute_contrasts(y, weights) if y_unordered else compute_scores(y, y_score_count, weights)
    return ((t.T * weights / weights.sum()) @ s).ravel("C" if y_unordered else "F")


def get_estimates(variable):
    return [score.estimate for score in variable.lp]


def assert_close(actual, expected, tolerance=1e-9):
    """Compare nested dictionaries and lists, with a tolerance on the floats."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item, tolerance)
    elif isinstance(expected, float):
        assert abs(actual - expected) <= tolerance * max(1, abs(expected))
    else:
        assert actual == expected


def make_mixed_table(rows, seed):
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < 0.3).astype(int)
    return {
        "y": y,
        "price": rng.lognormal(0.3 * y).round(2),
        "wide": rng.normal(0, 1 + 0.5 * y),
        "nights": rng.poisson(2 + 0.5 * y),
        "flag": rng.random(rows) < 0.3 + 0.2 * y,
        "gappy": np.where(rng.random(rows) < 0.2 + 0.2 * y, np.nan, rng.normal(size=rows)),
        "city": np.array(["Oslo", "Lima", "Pune", "Kyiv"])[rng.binomial(3, 0.4 + 0.15 * y)],
        "site": np.array(list("abcdef"))[rng.integers(6, size=rows)],
    }
