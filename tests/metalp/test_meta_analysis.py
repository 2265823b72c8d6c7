"""REML against metafor and against a dense search of the restricted likelihood."""

import numpy as np
import pytest

import metalp


def compute_log_likelihood(tau2, estimates, variances):
    weights = 1 / np.add.outer(tau2, variances)
    total = weights.sum(axis=1)
    residuals = estimates - (weights @ estimates / total)[:, None]
    return (np.log(weights).sum(axis=1) - np.log(total) - (weights * residuals**2).sum(axis=1)) / 2


def test_reml_equals_metafor_where_the_likelihood_has_two_maxima():
    estimates = [0.07089252, 0.04206464, 0.02790519, -0.6367606]
    fit = metalp.meta_analyze(estimates, 1 / np.array([30, 13289, 17293, 33]))
    assert fit.heterogeneity.tau2 == pytest.approx(0.079, abs=5e-4)
    assert fit.distribution.estimate == pytest.approx(-0.099, abs=5e-4)


def test_reml_finds_the_global_maximum_for_unequal_groups():
    rng, grid = np.random.default_rng(1), np.append(0, np.geomspace(1e-8, 10, 1000))
    multimodal_count = 0
    for _ in range(1500):
        variances = 1 / np.exp(rng.uniform(2, 10, rng.integers(2, 9)))
        estimates = rng.standard_t(3, len(variances)) * np.sqrt(variances + 1e-4)
        tau2 = metalp.meta_analyze(estimates, variances).heterogeneity.tau2
        found, *searched = compute_log_likelihood(np.append(tau2, grid), estimates, variances)
        assert found >= max(searched) - 1e-9
        is_rising = np.append(True, np.diff(searched) > 0)
        multimodal_count += np.count_nonzero(is_rising[:-1] & ~is_rising[1:]) > 1
    assert multimodal_count >= 20
