"""Decides when a long-running center holds queries because its network is still forming.

    formed --center start, or a burst of joins--> forming --no growth for one window--> formed

A burst is growth by more than a quarter, and by at least two sensors, within one window; in an
empty network the first sensor is one. Only sensors that hold an example count. Churn cannot hold
queries indefinitely: only a new maximum of the sensor count extends the window, and after one
timeout only while the burst lasts.

A restarted center also holds queries, for at most one timeout, while the registry awaits sensors of
its previous run.
"""

import math
from collections import deque

from fusion_center.state.sensor_registry import SensorRegistry

_BURST_FRACTION = 0.25  # well above the fluctuation of a network under steady churn
_MIN_BURST_SIZE = 2  # one sensor that replaces another is no burst


class JoinBarrier:
    """Open until `begin_holding`: a launcher knows its sensor count, and waits for that."""

    def __init__(self, registry: SensorRegistry) -> None:
        self._registry = registry
        self._window_s = 0.0
        self._is_growing = False
        self._window_end_time_s = self._timeout_time_s = self._peak_progress = 0.0
        self._serving_count = 0
        # (until when it held, serving count), ascending in both: the first is the window's minimum.
        self._past_counts: deque[tuple[float, int]] = deque()

    @property
    def is_forming(self) -> bool:
        return self._is_growing or bool(self._registry.awaited)

    def begin_holding(self, window_s: float, now: float) -> None:
        """Sensors that were started before the center reconnect within the first window."""
        self._window_s = window_s
        if window_s > 0:
            self._begin_forming(now)

    def is_blocking(self, cohort: int | None) -> bool:
        """Whether to hold a query for this cohort, or for the default one if None."""
        if not cohort:
            return self.is_forming
        # The client that assigned a cohort's rows knows its size, so only a restart holds it.
        return any(sensor.hello.cohort == cohort for sensor in self._registry.awaited.values())

    def advance_time(self, now: float) -> None:
        if not self._window_s:
            return
        registered_count = serving_count = 0
        for cohort in self._registry.cohorts.values():
            registered_count += len(cohort.by_id)
            serving_count += len(cohort.serving)
        base_count = self._update_minimum(serving_count, now)
        growth = registered_count - base_count
        is_burst = growth > _BURST_FRACTION * base_count and (
            growth >= _MIN_BURST_SIZE or not base_count
        )
        if is_burst and not self._is_growing:
            self._begin_forming(now)
        if not self._is_growing:
            return
        has_timed_out = now >= self._timeout_time_s
        if (progress := registered_count + serving_count) > self._peak_progress:
            self._peak_progress = progress
            if is_burst or not has_timed_out:
                self._window_end_time_s = now + self._window_s
        if now >= self._window_end_time_s:
            if registered_count > serving_count and not has_timed_out:
                # Probes take long on a slow link or a loaded host.
                self._window_end_time_s = now + self._window_s / 10
            else:
                self._is_growing = False
                self._past_counts.clear()

    def get_next_deadline(self) -> float:
        return self._window_end_time_s if self._is_growing else math.inf

    def _begin_forming(self, now: float) -> None:
        self._is_growing, self._peak_progress = True, 0
        self._window_end_time_s = now + self._window_s
        self._timeout_time_s = now + self._registry.timeout_s

    def _update_minimum(self, serving_count: int, now: float) -> int:
        """Record the serving count, and return its minimum over the last window."""
        past_counts = self._past_counts
        if serving_count != self._serving_count:
            while past_counts and past_counts[-1][1] >= self._serving_count:
                past_counts.pop()
            past_counts.append((now, self._serving_count))
            self._serving_count = serving_count
        while past_counts and past_counts[0][0] <= now - self._window_s:
            past_counts.popleft()
        return min(past_counts[0][1], serving_count) if past_counts else serving_count
