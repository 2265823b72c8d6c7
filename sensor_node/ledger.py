"""A sensor's bounded log of the broadcasts that it received and the labels that it sent."""

from collections import deque
from itertools import chain

from protocol.limits import LEDGER_ENTRIES, MAX_DEADLINE_S


class SensorLedger:
    """Stores received sequence numbers as inclusive ranges."""

    def __init__(self) -> None:
        self.clear_entries()

    def clear_entries(self) -> None:
        self._closed_ranges: deque[tuple[int, int]] = deque(maxlen=LEDGER_ENTRIES)
        self._first, self._last = 0, -1  # the open range
        self._labels: deque[tuple[int, int, float]] = deque(maxlen=LEDGER_ENTRIES)

    def is_new(self, sequence: int, must_be_in_order: bool) -> bool:
        if sequence > self._last or must_be_in_order:
            return sequence > self._last
        return not any(first <= sequence <= last for first, last in self._list_ranges())

    def record_broadcast(self, sequence: int) -> None:
        """Record a broadcast for which `is_new` was true."""
        if sequence == self._last + 1:
            self._last = sequence
        elif sequence > self._last:
            self._closed_ranges.append((self._first, self._last))
            self._first = self._last = sequence
        else:
            self._closed_ranges.append((sequence, sequence))

    def record_label(self, query_sequence: int, round_: int, lateness_s: float) -> None:
        self._labels.append((query_sequence, round_, lateness_s))

    def build_report(self, since: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return `Ledger.heard` and `Ledger.sent` from `since` on, and discard earlier entries."""
        self._closed_ranges = deque(
            ((first, last) for first, last in self._closed_ranges if last >= since), LEDGER_ENTRIES
        )
        self._labels = deque((entry for entry in self._labels if entry[0] >= since), LEDGER_ENTRIES)
        ranges = sorted((max(first, since), last) for first, last in self._list_ranges())
        received = ((first, last) for first, last in ranges if first <= last)
        sent = ((round_, _to_lateness_us(lateness_s)) for _, round_, lateness_s in self._labels)
        return tuple(chain.from_iterable(received)), tuple(chain.from_iterable(sent))

    def _list_ranges(self) -> list[tuple[int, int]]:
        return [*self._closed_ranges, (self._first, self._last)]


def _to_lateness_us(lateness_s: float) -> int:
    """A label that STOP requests is sent before its timer expires, and reports a lateness of 0."""
    return round(min(max(0.0, lateness_s), MAX_DEADLINE_S) * 1e6)
