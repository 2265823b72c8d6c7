"""One sensor, driven through the real codec in virtual time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.delay_laws import Pacing
from protocol.example import Example
from protocol.links import Link
from protocol.query_rules import Terms
from protocol.wire.messages import Beat, Collect, Hello, Label, Query, Stop, Welcome, decode, encode
from sensor_node.session import SensorIdentity
from sensor_node.state_machine import SensorStateMachine

EPOCH = 7
ONE_SECOND_PER_UNIT = Pacing(0, 1, 10**6)
EXACT = Terms("exact", "euclidean", None, "linear", None, 0, 0)


class SensorHarness:
    """The sensor is at 0 and holds 42. Its clock runs `offset_s` ahead of the center's."""

    def __init__(self, offset_s=0.0):
        self.sensor = SensorStateMachine(SensorIdentity("test"), Example(3, (0.0,), 42.0))
        self.offset_s, self.sequence = offset_s, 0
        self.sensor.on_connected(b"\0token", offset_s)
        self.send_broadcast(Beat, 0, (), ())
        assert [type(message) for message in self.take_sent_messages(0)] == [Hello]
        self.sensor.receive_frame(encode(Welcome(EPOCH, 0, 3, 1e6, Link())), offset_s)

    def send_broadcast(self, kind, time_s, *fields, transit_s=0.0):
        self.sequence += 1
        frame = encode(kind(EPOCH, self.sequence, round(time_s * 1e6), *fields))
        self.sensor.receive_frame(frame, time_s + transit_s + self.offset_s)

    def send_query(self, time_s, round_number, x, terms=EXACT, limit=None, heard=(), transit_s=0.0):
        fields = (round_number, round_number, (x,), terms, limit, ONE_SECOND_PER_UNIT, heard)
        self.send_broadcast(Query, time_s, *fields, transit_s=transit_s)

    def take_sent_messages(self, time_s):
        self.sensor.advance_time(time_s + self.offset_s)
        messages = [decode(frame) for frame in self.sensor.outbox]
        self.sensor.outbox.clear()
        return messages


@given(st.floats(0.01, 100), st.floats(-1e5, 1e5))
def test_the_delay_is_proportional_to_distance_for_any_clock_offset(distance, offset_s):
    harness = SensorHarness(offset_s)
    harness.send_query(1, 1, distance)
    assert harness.take_sent_messages(1 + distance - 1e-4) == []
    assert harness.take_sent_messages(1 + distance + 1e-4) == [Label(EPOCH, 1, 42.0, distance)]
    assert harness.take_sent_messages(1000) == []


def test_exact_access_counts_from_the_stamp_and_paper_access_from_receipt():
    harness = SensorHarness()
    harness.send_query(1, 1, 0.5, transit_s=0.2)
    harness.send_query(1, 2, 0.5, EXACT._replace(access="paper"), transit_s=0.2)
    assert harness.take_sent_messages(1.51) == [Label(EPOCH, 1, 42.0, 0.5)]
    assert harness.take_sent_messages(1.69) == []
    assert harness.take_sent_messages(1.71) == [Label(EPOCH, 2, 42.0, None)]


@pytest.mark.parametrize(("radius", "labels"), [(None, 0), (1.9, 0), (2.0, 0), (2.1, 1)])
def test_stop_suppresses_all_but_the_strictly_nearer_even_when_overdue(radius, labels):
    harness = SensorHarness()
    harness.send_query(1, 1, 2.0, transit_s=9)
    harness.send_query(2, 2, 500.0, transit_s=8)
    harness.send_broadcast(Stop, 3, 1, radius, transit_s=7)
    assert len(harness.take_sent_messages(10)) == labels


def test_no_label_is_sent_beyond_the_limit_once_received_or_in_another_cohort():
    harness = SensorHarness()
    harness.send_query(1, 1, 2.0, limit=1.99)
    harness.send_query(1, 2, 2.0, heard=(0,))
    harness.send_query(1, 3, 2.0, EXACT._replace(cohort=9))
    harness.send_query(1, 4, 2.0, limit=2.0)
    assert [label.round for label in harness.take_sent_messages(100)] == [4]


def test_a_quantized_round_carries_a_level_and_not_the_label():
    harness = SensorHarness()
    harness.send_query(1, 1, 0.0, EXACT._replace(access="paper", quantizer=("paper", 3, 0.0, 70.0)))
    assert harness.take_sent_messages(2)[0].value in (4, 5)


def test_the_ledger_follows_due_labels_and_shows_gaps():
    harness = SensorHarness()
    harness.send_query(1, 1, 1.0)
    harness.sequence += 2
    harness.send_broadcast(Collect, 2.25, 1, None)
    label, ledger = harness.take_sent_messages(2.25)
    assert label.round == 1
    assert ledger.heard == (1, 2, 5, 5)
    assert ledger.sent == (1, pytest.approx(250_000, abs=1_000))


values = st.recursive(
    st.none() | st.integers(-5, 5) | st.floats() | st.sampled_from(["exact", "log", "dither"]),
    lambda inner: st.lists(inner, max_size=8).map(tuple),
)
rows = st.lists(values, max_size=8).map(tuple)


@given(rows | st.just((1.0,)), rows | st.just(EXACT), rows | st.just(ONE_SECOND_PER_UNIT))
def test_no_malformed_query_affects_the_next_round(point, terms, pacing):
    harness = SensorHarness()
    harness.send_broadcast(Query, 1, 1, 1, point, terms, None, pacing, ())
    harness.send_broadcast(Stop, 1, 1, None)
    harness.take_sent_messages(1)
    harness.send_query(2, 2, 1.0)
    assert harness.take_sent_messages(4) == [Label(EPOCH, 2, 42.0, 1.0)]
