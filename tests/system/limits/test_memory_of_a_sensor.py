"""A sensor's bounded state, at its limits and past them."""

import pytest

from protocol.delay_laws import Pacing
from protocol.example import Example
from protocol.limits import LEDGER_ENTRIES, MAX_TIMERS
from protocol.links import Link
from protocol.query_rules import Terms
from protocol.wire.messages import Beat, Collect, Query, Welcome, decode
from sensor_node.session import SensorIdentity
from sensor_node.state_machine import SensorStateMachine

TERMS = Terms("exact", "euclidean", None, "linear", None, 0, 0)


@pytest.fixture
def sensor():
    machine = SensorStateMachine(SensorIdentity("pi"), Example(0, (1.0,), 2.0))
    machine.handle_message(Beat(1, 1, 0, (), ()), 0.0)
    machine.handle_message(Welcome(1, 0, 0, 600.0, Link()), 0.0)
    machine.outbox.clear()
    return machine


@pytest.mark.parametrize("extra", [0, 1])
def test_past_max_timers_only_the_oldest_is_dropped(sensor, extra):
    pacing = Pacing(constant_us=10**6)
    for round_number in range(MAX_TIMERS + extra):
        sensor.handle_message(
            Query(1, 2 + round_number, 0, round_number, 0, (0.0,), TERMS, None, pacing, ()), 0.0
        )
    sensor.advance_time(2.0)
    assert [decode(frame).round for frame in sensor.outbox] == [*range(extra, MAX_TIMERS + extra)]


@pytest.mark.parametrize("extra", [0, 1])
def test_a_full_ledger_keeps_the_latest_labels(sensor, extra):
    count = LEDGER_ENTRIES + extra
    for round_number in range(count):
        sensor.handle_message(
            Query(1, 2 + round_number, 0, round_number, 0, (0.0,), TERMS, None, (), ()), 0.0
        )
    sensor.handle_message(Collect(1, 2 + count, 0, 1, None), 0.0)
    sensor.advance_time(0.0)
    ledger = decode(sensor.outbox[-1])
    assert (ledger.heard, ledger.sent[::2]) == ((1, 2 + count), tuple(range(extra, count)))
