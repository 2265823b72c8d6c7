import doctest

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from metalp import InputError, LocationScale, combine, meta_analyze
from metalp import api as frames
from metalp.statistics import confidence_distributions as confidence
from metalp.statistics import meta_analysis as meta

ESTIMATES, SIZES = np.array([0.12, -0.05, 0.31, 0.2]), np.array([200, 50, 900, 400])


def make_distributions(tau2=0):
    return [LocationScale(y, (tau2 + 1 / n) ** 0.5) for y, n in zip(ESTIMATES, SIZES, strict=True)]


def test_a_distribution_can_be_evaluated_and_plotted():
    ours, theirs = LocationScale(0.1, 0.05, df=5), stats.t(5, 0.1, 0.05)
    assert ours.cdf([0, 0.2]) == pytest.approx(theirs.cdf([0, 0.2]))
    assert ours.interval(0.9) == pytest.approx(theirs.interval(0.9))
    assert ours.p_value() == pytest.approx(2 * theirs.cdf(0))
    values, density = ours.plot(Figure().subplots()).lines[0].get_data()
    assert density == pytest.approx(theirs.pdf(values), rel=1e-3)


@pytest.mark.parametrize("method", ["fixed", "dl", "reml"])
def test_the_general_rule_gives_the_papers_two_theorems(method):
    fit = meta_analyze(ESTIMATES, 1 / SIZES, method)
    tau2 = fit.heterogeneity.tau2
    combined = combine(make_distributions(tau2), (tau2 + 1 / SIZES) ** -0.5)
    assert combined.interval() == pytest.approx(fit.distribution.interval(), abs=1e-10)


def test_an_exponential_reference_gives_fishers_method():
    values = np.linspace(0.15, 0.3, 7)
    fisher = [
        stats.combine_pvalues([1 - p.cdf(v) for p in make_distributions()]).pvalue for v in values
    ]
    assert 1 - combine(make_distributions(), f0=stats.expon).cdf(values) == pytest.approx(
        fisher, abs=1e-5
    )


def test_a_cauchy_reference_gives_the_cauchy_combination():
    weights = SIZES / SIZES.sum()
    statistic = weights @ [stats.cauchy.ppf(part.cdf(0.25)) for part in make_distributions(0.01)]
    found = combine(make_distributions(0.01), weights, stats.cauchy).cdf(0.25)
    assert found == pytest.approx(stats.cauchy.cdf(statistic), abs=2e-3)


def test_any_reference_and_weights_give_a_confidence_distribution():
    rng = np.random.default_rng(1)
    draws = rng.normal(size=(3, 4000))
    weights = np.array([3, 1, 0.5])

    class Drawn(LocationScale):
        def cdf(self, value):
            return stats.norm.cdf(draws[int(self.estimate)])

    at_truth = combine([Drawn(i, 1) for i in range(3)], weights, stats.laplace).cdf(0)
    assert stats.kstest(at_truth, "uniform").pvalue > 0.01


@pytest.mark.parametrize("weights", [[1, 1], [0, 0, 0, 0], [1, -1, 1, 1], [1, np.nan, 1, 1]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="weights"):
        combine(make_distributions(), weights)


@pytest.mark.parametrize("module", [confidence, meta, frames])
def test_the_examples_in_docstrings(module):
    outcome = doctest.testmod(module)
    assert outcome.attempted
    assert not outcome.failed
