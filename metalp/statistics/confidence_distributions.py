"""Confidence distributions, and the general rule that combines them.

A confidence distribution H is a distribution function over a parameter's values such that
H(true value) is uniform from sample to sample. Its quantiles are confidence limits, and H(0)
is a one-sided p-value.

>>> parts = [LocationScale(0.10, 400**-0.5), LocationScale(0.04, 100**-0.5)]
>>> round(combine(parts, weights=[400**0.5, 100**0.5]).median(), 3)
0.088
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from metalp.arrays import Floats
from metalp.errors import InputError

_CONVOLUTION_CELLS = 1 << 16  # grid points for the density of the weighted sum
_CONVOLUTION_TAIL = 1e-7  # the probability beyond each end of that grid


class ConfidenceDistribution(ABC):
    __slots__ = ()

    @abstractmethod
    def cdf(self, value: ArrayLike) -> Floats:
        """H(value)."""

    @abstractmethod
    def quantile(self, probability: float) -> float:
        """The value at which H reaches `probability`."""

    def median(self) -> float:
        return self.quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, got {level}")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def p_value(self, null: float = 0.0) -> float:
        """Two-sided."""
        below = float(self.cdf(null))
        return 2 * min(below, 1 - below)

    def density(self, value: ArrayLike) -> Floats:
        low, high = self.interval(0.5)
        step, at = (high - low) / 200, np.asarray(value, float)
        return (self.cdf(at + step) - self.cdf(at - step)) / (2 * step)

    def plot(self, axes: Any = None, *, cumulative: bool = False, **style: Any) -> Any:
        """Draw the confidence density, or H itself, on Matplotlib axes, and return them."""
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.gca()
        values = np.linspace(*self.interval(0.998), 400)
        axes.plot(values, self.cdf(values) if cumulative else self.density(values), **style)
        axes.set(xlabel="LP", ylabel="confidence" if cumulative else "confidence density")
        return axes


@dataclass(frozen=True, slots=True)
class LocationScale(ConfidenceDistribution):
    """Normal, or Student's t when `df` is finite. A partition's is LocationScale(LP, 1/√n)."""

    estimate: float
    se: float
    df: float = np.inf

    def __post_init__(self) -> None:
        if not (self.se > 0 and self.df > 0):
            raise InputError(f"se and df must be positive, got {self.se} and {self.df}")

    def cdf(self, value: ArrayLike) -> Floats:
        return np.asarray(special.stdtr(self.df, (np.asarray(value) - self.estimate) / self.se))

    def quantile(self, probability: float) -> float:
        return self.estimate + self.se * float(special.stdtrit(self.df, probability))

    def p_value(self, null: float = 0.0) -> float:
        return 2 * float(special.stdtr(self.df, -abs(self.estimate - null) / self.se))


class ReferenceDistribution(Protocol):
    """F_0: any continuous distribution of `scipy.stats`."""

    def cdf(self, x: Any, /) -> Any: ...
    def ppf(self, q: Any, /) -> Any: ...


def combine(
    distributions: Sequence[ConfidenceDistribution],
    weights: ArrayLike | None = None,
    f0: ReferenceDistribution | None = None,
) -> ConfidenceDistribution:
    """H(θ) = G(Σ α_l·F_0⁻¹(H_l(θ))), where G is that sum's distribution for uniform H_l.

    `f0` is the standard normal by default, for which G is exact; for any other it is found by
    numerical convolution. Weights √n_l give the fixed-effect combination. With each partition's
    variance widened to τ² + 1/n_l, weights 1/√(τ² + 1/n_l) give the corrected one.
    """
    alphas = np.ones(len(distributions)) if weights is None else np.asarray(weights, float)
    if alphas.shape != (len(distributions),):
        raise InputError(f"expected {len(distributions)} weights, got {alphas.size}")
    if not (np.isfinite(alphas).all() and (alphas >= 0).all() and alphas.any()):
        raise InputError("weights must be finite and not negative, and one must be positive")
    parts = [part for part, alpha in zip(distributions, alphas, strict=True) if alpha > 0]
    return _Combined(parts, alphas[alphas > 0], f0)


class _Combined(ConfidenceDistribution):
    def __init__(
        self, parts: list[ConfidenceDistribution], weights: Floats, f0: ReferenceDistribution | None
    ) -> None:
        self._parts, self._weights, self._f0 = parts, weights / np.linalg.norm(weights), f0
        self._sum_table = None if f0 is None else _convolve_weighted_sum(f0, self._weights)

    def cdf(self, value: ArrayLike) -> Floats:
        at = np.asarray(value, float)
        total = np.tensordot(self._weights, [self._transform_cdf(p, at) for p in self._parts], 1)
        if self._sum_table is None:
            return np.asarray(special.ndtr(total))
        return np.asarray(np.interp(total, *self._sum_table, left=0, right=1))

    def quantile(self, probability: float) -> float:
        from scipy.optimize import brentq

        if not 0 < probability < 1:
            raise InputError(f"probability must be between 0 and 1, got {probability}")
        limits = [limit for part in self._parts for limit in part.interval(0.99)]
        low, high = min(limits), max(limits)
        while self.cdf(low) > probability or self.cdf(high) < probability:
            low, high = 2 * low - high, 2 * high - low
        return float(brentq(lambda at: float(self.cdf(at)) - probability, low, high, xtol=1e-14))

    def _transform_cdf(self, part: ConfidenceDistribution, at: Floats) -> Floats:
        if self._f0 is None and isinstance(part, LocationScale) and part.df == np.inf:
            # Going through H would round to 0 or 1 for partitions that disagree strongly.
            return (at - part.estimate) / part.se
        inverse = special.ndtri if self._f0 is None else self._f0.ppf
        return np.asarray(inverse(np.clip(part.cdf(at), 1e-16, 1 - 1e-16)))


def _convolve_weighted_sum(f0: ReferenceDistribution, weights: Floats) -> tuple[Floats, Floats]:
    """Points and values of the distribution function of Σ weight·Z, for independent Z ~ F_0."""
    low, quartile, upper_quartile, high = f0.ppf(
        [_CONVOLUTION_TAIL, 0.25, 0.75, 1 - _CONVOLUTION_TAIL]
    )
    if high - low > 200 * (upper_quartile - quartile):
        return _sample_weighted_sum(f0, weights)
    step = (high - low) * weights.sum() / _CONVOLUTION_CELLS
    size = 2 * (_CONVOLUTION_CELLS + len(weights))
    spectrum = np.ones(size // 2 + 1, complex)
    for weight in weights:
        edges = low + (np.arange(int((high - low) * weight / step) + 3) - 0.5) * step / weight
        spectrum *= np.fft.rfft(np.diff(f0.cdf(edges)), size)
    cumulative = np.maximum(np.fft.irfft(spectrum, size), 0).cumsum()
    return low * weights.sum() + (np.arange(size) + 0.5) * step, cumulative / cumulative[-1]


def _sample_weighted_sum(f0: ReferenceDistribution, weights: Floats) -> tuple[Floats, Floats]:
    """For tails such as Cauchy's, which no uniform grid resolves: a million stratified draws."""
    ranks = (np.arange(1 << 20) + 0.5) / (1 << 20)
    quantiles, rng = f0.ppf(ranks), np.random.default_rng(0)
    total = np.zeros(len(ranks))
    for weight in weights:
        total += weight * rng.permutation(quantiles)
    return np.sort(total), ranks
