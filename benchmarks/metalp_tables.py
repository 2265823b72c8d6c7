"""The table that the MetaLP benchmarks share, and the peer that they are timed against."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, stats

TARGET = "booked"


def hotel_searches(rows: int, seed: int, columns: int = 50) -> dict[str, NDArray[np.generic]]:
    """Mixed columns after Expedia's hotel searches, with 3% bookings. A third of them matter."""
    rng = np.random.default_rng(seed)
    booked = rng.random(rows) < 0.03
    table: dict[str, NDArray[np.generic]] = {TARGET: booked.astype(np.int64)}

    def add_missing_values(values: NDArray[np.generic], share: float) -> NDArray[np.generic]:
        return np.where(rng.random(rows) < share, np.nan, values)

    kinds: dict[str, Callable[[NDArray[np.float64]], NDArray[np.generic]]] = {
        "flag": lambda shift: (rng.random(rows) < 0.2 + shift / 4).astype(np.int64),
        "nights": lambda shift: rng.geometric(0.4 + shift / 4),
        "price": lambda shift: rng.lognormal(4.8 - shift, 0.6).round(2),
        "stars": lambda shift: rng.binomial(5, 0.6 + shift / 4),
        "score": lambda shift: rng.normal(shift, 1 + shift),
        "rare_flag": lambda shift: (rng.random(rows) < 0.02 + shift / 20).astype(np.int64),
        "window": lambda shift: rng.exponential(40 - 20 * shift).astype(np.int64),
        "distance": lambda shift: add_missing_values(rng.lognormal(6 + shift, 1.5).round(2), 0.3),
        "rival_rate": lambda shift: add_missing_values(rng.binomial(2, 0.5 + shift / 4) - 1, 0.6),
        "country": lambda shift: (rng.power(0.3 + shift / 4) * 170).astype(np.int64),
    }
    for index in range(columns):
        kind, draw = list(kinds.items())[index % len(kinds)]
        strength = rng.uniform(0.05, 0.3) if index % 3 == 0 else 0
        table[f"{kind}_{index}"] = draw(np.where(booked, strength, 0.0))
    return table


def compute_scipy_lp(
    x: NDArray[np.generic], y: NDArray[np.generic], m: int = 4
) -> NDArray[np.float64]:
    """The textbook route, estimates only: mid-ranks, then QR of their powers."""
    if x.dtype.kind == "f" and (missing := np.isnan(x)).any():
        x, y = x[~missing], y[~missing]
    ranks = stats.rankdata(x)
    t = (ranks - ranks.mean()) / ranks.std()
    q, r = linalg.qr(np.vander(t, m + 1, increasing=True), mode="economic", check_finite=False)
    exists = abs(r.diagonal()) > 1e-8 * np.sqrt(len(t))
    z = (y - y.mean()) / y.std()
    return np.asarray((z @ q * np.sign(r.diagonal()))[exists][1:] / np.sqrt(len(t)))
