"""95% intervals across replicates, each of which has an independent training set."""

from collections.abc import Sequence

import numpy as np

Interval = dict[str, float | None]

_TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
# The metrics that are proportions of the queries.
PROPORTION_METRICS = (
    *("accuracy", "centralized_accuracy", "exact", "first_exact"),
    *("partial", "unverified", "unanswered"),
)


def compute_t_interval(values: Sequence[float | None]) -> Interval:
    """The mean and its Student t interval, for values of either sign. None is skipped."""
    sample = np.array([value for value in values if value is not None], float)
    mean = float(sample.mean()) if len(sample) else None
    if mean is None or len(sample) < 2:
        return {"mean": mean, "ci_low": None, "ci_high": None}
    from scipy.special import stdtrit

    quantile = stdtrit(len(sample) - 1, 1 - _TAIL_PROBABILITY)
    half_width = float(quantile * sample.std(ddof=1) / np.sqrt(len(sample)))
    return {"mean": mean, "ci_low": mean - half_width, "ci_high": mean + half_width}


def compute_metric_interval(
    metric: str, values: Sequence[float | None], query_count: float
) -> Interval:
    """For a run's `metric`, which cannot be negative. `query_count` covers all replicates."""
    mean, low, high = (t_interval := compute_t_interval(values)).values()
    if mean is None or low is None or high is None:
        return t_interval
    if metric in PROPORTION_METRICS:
        # Replicates without a single failure would otherwise give an interval of zero width.
        binomial_low, binomial_high = _compute_binomial_interval(mean, query_count)
        low, high = min(low, binomial_low), min(1.0, max(high, binomial_high))
    elif mean > 0:
        # Errors and latencies are skewed: a sample that underestimates the mean underestimates the
        # variance too. So the upper bound is scaled as if the deviation grew with the mean.
        high += (high - mean) * min(1.0, (high - mean) / mean)
    return {"mean": mean, "ci_low": max(0.0, low), "ci_high": high}


def _compute_binomial_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    """The Clopper–Pearson interval, which assumes that the queries are independent."""
    from scipy.special import betaincinv

    successes, failures = proportion * trial_count, (1 - proportion) * trial_count
    low = betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes else 0.0
    high = betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures else 1.0
    return float(low), float(high)
