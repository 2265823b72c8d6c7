"""The normal combination of partitions' estimates, with and without heterogeneity."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from metalp.arrays import Floats, iterate_slices
from metalp.errors import InputError
from metalp.statistics.confidence_distributions import LocationScale

Method = Literal["fixed", "dl", "reml"]
METHODS: tuple[Method, ...] = get_args(Method)

# The ratio of neighboring τ² in the search for maxima. Each weight changes by less than this
# ratio in a step, so two maxima within one step have nearly the same likelihood.
_GRID_RATIO = 1.3
_GRID_BLOCK_CELLS = 1 << 15  # grid points × estimates evaluated at once, to fit the CPU cache


@dataclass(frozen=True)
class Heterogeneity:
    tau2: float
    Q: float
    Q_p: float | None  # None for a single partition
    I2: float  # in percent
    I2_after: float  # with τ² added to each variance; near 0 by construction
    partitions: int


@dataclass(frozen=True)
class MetaAnalysisResult:
    distribution: LocationScale
    heterogeneity: Heterogeneity

    def shrink(self, estimates: ArrayLike, variances: ArrayLike) -> Floats:
        """Each partition's best linear unbiased prediction: its estimate, shrunk to the mean."""
        mean, tau2 = self.distribution.estimate, self.heterogeneity.tau2
        reliability = tau2 / (tau2 + np.asarray(variances, float))
        return np.asarray(mean + reliability * (np.asarray(estimates, float) - mean))


def meta_analyze(
    estimates: ArrayLike,
    variances: ArrayLike,
    method: Method = "reml",
    *,
    hartung_knapp: bool = False,
) -> MetaAnalysisResult:
    """Combine with weights 1/(τ² + variance): τ² is 0, DerSimonian–Laird's or REML's.

    `hartung_knapp` takes the variance from the scatter of the estimates, with Student's t on
    k − 1 degrees of freedom, which allows for τ² being uncertain when k is small.

    >>> meta_analyze([0.10, 0.04], [1 / 400, 1 / 100], "fixed").distribution.se == 500**-0.5
    True
    """
    y, v = np.asarray(estimates, float), np.asarray(variances, float)
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    if y.ndim != 1 or y.shape != v.shape or not len(y):
        raise InputError("estimates and variances must be lists of the same length, not empty")
    if not (np.isfinite(y + v).all() and v.min() > 0):
        raise InputError("estimates must be finite, and variances finite and positive")
    df = len(y) - 1
    if not df:
        distribution = LocationScale(float(y[0]), float(v[0]) ** 0.5)
        return MetaAnalysisResult(distribution, Heterogeneity(0.0, 0.0, None, 0.0, 0.0, 1))

    weights = 1 / v
    q = _compute_cochran_q(y, weights)[1]
    typical_variance = df / float(weights.sum() - weights @ weights / weights.sum())
    tau2, i2 = 0.0, _compute_i2_percent(q, df)
    if method == "dl":
        tau2 = max(0.0, q / df - 1) * typical_variance
    elif method == "reml":
        tau2 = _maximize_restricted_likelihood(y, v)
        i2 = 100 * tau2 / (tau2 + typical_variance)

    weights = 1 / (v + tau2)
    estimate, q_after = _compute_cochran_q(y, weights)
    se = float(weights.sum()) ** -0.5
    # Estimates that agree to the last digit, as counts can, say nothing about their variance.
    if hartung_knapp and q_after > 1e-12:
        distribution = LocationScale(estimate, se * (q_after / df) ** 0.5, df)
    else:
        distribution = LocationScale(estimate, se)
    q_p = float(special.chdtrc(df, q))
    return MetaAnalysisResult(
        distribution, Heterogeneity(tau2, q, q_p, i2, _compute_i2_percent(q_after, df), len(y))
    )


def _compute_cochran_q(y: Floats, weights: Floats) -> tuple[float, float]:
    """The weighted mean, and Cochran's Q about it."""
    mean = float(weights @ y / weights.sum())
    return mean, float(weights @ (y - mean) ** 2)


def _compute_i2_percent(q: float, df: int) -> float:
    return 100 * (q - df) / q if q > df else 0.0


def _maximize_restricted_likelihood(y: Floats, v: Floats) -> float:
    """The τ² at the global maximum. Unequal variances can give the likelihood several maxima."""

    def compute_slope(tau2: ArrayLike) -> Floats:
        """The derivative at each `tau2`, scaled to be nearly linear in τ²."""
        weights = 1 / np.add.outer(tau2, v)
        total, squares = weights.sum(axis=-1), np.vecdot(weights, weights)
        residuals = weights * (y - (weights @ y / total)[..., None])
        return np.asarray((np.vecdot(residuals, residuals) - total) / squares + 1 / total)

    def compute_deviance(tau2: float) -> float:
        weights = 1 / (v + tau2)
        return float(
            _compute_cochran_q(y, weights)[1] + np.log(weights.sum()) - np.log(weights).sum()
        )

    # Below `low` the weights are constant to 5%. Above `high` the slope is negative.
    low, high = v.min() / 20, 4 * (np.ptp(y) ** 2 + v.max())
    exponents = np.arange(np.log(high / low) / np.log(_GRID_RATIO) + 1)
    grid = np.append(0, low * _GRID_RATIO**exponents)
    blocks = iterate_slices(len(grid), max(1, _GRID_BLOCK_CELLS // len(y)))
    is_rising = np.concatenate([compute_slope(grid[block]) for block in blocks]) > 0
    maxima = [] if is_rising[0] else [0.0]
    for index in np.flatnonzero(is_rising[:-1] & ~is_rising[1:]):
        from scipy.optimize import brentq

        left, right = grid[index : index + 2]
        if compute_slope(left) * compute_slope(right) > 0:  # a root on the grid, to rounding
            maxima += [left, right]
        else:
            # The tolerance is relative, because τ² is tiny on big data.
            tolerance = 1e-12 * v.min()
            maxima.append(brentq(lambda t: float(compute_slope(t)), left, right, xtol=tolerance))
    return float(min(maxima, key=compute_deviance) if len(maxima) > 1 else maxima[0])
