"""Token buckets for one peer, and for a changing set of peers."""

import math
from collections.abc import Hashable

_BURST_S = 1.0  # a bucket holds the tokens of this duration, so it is full after this long idle


class TokenBucket:
    """A rate limit that allows a burst of one second's worth."""

    __slots__ = ("_empty_time_s",)

    def __init__(self) -> None:
        self._empty_time_s = -math.inf

    def try_acquire(self, per_second: float, now: float) -> bool:
        empty_time_s = max(self._empty_time_s, now - _BURST_S) + 1 / per_second
        if empty_time_s > now:
            return False
        self._empty_time_s = empty_time_s
        return True


class PeerRateLimiter:
    """One bucket for each recently active peer.

    A full bucket equals a new one, so dropping it changes no decision. The buckets are kept in two
    generations, and those that go unused for a whole generation are dropped.
    """

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._current: dict[Hashable, TokenBucket] = {}
        self._previous: dict[Hashable, TokenBucket] = {}
        self._rotation_time_s = -math.inf

    def try_acquire(self, peer: Hashable, now: float) -> bool:
        """Take one token from the peer's bucket. False if it is empty."""
        if now >= self._rotation_time_s:
            self._previous, self._current = self._current, {}
            self._rotation_time_s = now + _BURST_S
        if (bucket := self._current.get(peer)) is None:
            bucket = self._current[peer] = self._previous.get(peer) or TokenBucket()
        return bucket.try_acquire(self._per_second, now)
