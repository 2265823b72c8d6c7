"""The virtual clock and the event heap."""

import itertools
from collections.abc import Callable, Sized
from enum import IntEnum
from heapq import heappop, heappush
from typing import Any

_MAX_STEPS_PER_INSTANT = 1_000_000  # more means that a deadline is stuck


class Phase(IntEnum):
    """The order of the events of one instant. The center's step follows them all."""

    RECEIVE = 0  # before TIMER, since a STOP that has arrived cancels an expired timer
    TIMER = 1
    LEDGER = 2
    UPLINK_LABEL = 3
    UPLINK_CONTROL = 4  # after UPLINK_LABEL, since a ledger follows its sensor's labels
    CENTER_INPUT = 5


class EventLoop:
    def __init__(self) -> None:
        self.now = 0.0
        # The center's next step is not on the heap, because nearly every event reschedules it.
        self.next_step_time_s = 0.0
        self._events: list[tuple[float, int, Any, int, Callable[[Any], object], Any]] = []
        self._insertion_counter = itertools.count()

    def schedule_event(
        self,
        time_s: float,
        phase: Phase,
        callback: Callable[[Any], object],
        argument: Any,
        priority: Any = 0,
    ) -> None:
        """`priority` orders the events of one instant and phase, before their insertion order."""
        event = time_s, phase, priority, next(self._insertion_counter), callback, argument
        heappush(self._events, event)

    def run_until(self, deadline_s: float, step: Callable[[], None], responses: Sized = ()) -> None:
        """Advance to `deadline_s`, or until `responses` is not empty.

        `step` is called at `next_step_time_s`, which it must update.
        """
        events, step_count = self._events, 0
        while not responses:
            step_time_s = self.next_step_time_s
            if events and events[0][0] <= step_time_s:
                if events[0][0] > deadline_s:
                    self.now = deadline_s
                    return
                self.now, _, _, _, callback, argument = heappop(events)
                callback(argument)
            elif step_time_s > deadline_s:
                self.now = deadline_s
                return
            else:
                step_count = step_count + 1 if step_time_s == self.now else 0
                assert step_count < _MAX_STEPS_PER_INSTANT, f"the center spins at {self.now} s"
                self.now = step_time_s
                step()
