"""Regression tests for faults that fuzzing found, and a short seeded run of each harness."""

import math
import random

import numpy as np
import pytest

from fusion_center.client.messages import AnswerResponse
from fusion_center.client.records import Answer
from protocol.links import Link
from protocol.query_rules import Terms
from protocol.settings import Settings
from protocol.wire.messages import Collect, Ledger, Query, decode, encode
from tests.fuzz.harnesses import HARNESSES, LINKS, POSITIONS, FuzzNetwork

pytestmark = pytest.mark.filterwarnings("error")
MIN_SUBNORMAL = 5e-324


@pytest.mark.parametrize("name", HARNESSES)
def test_harness_accepts_random_bytes(name):
    for seed in range(150):
        print("seed", seed)
        HARNESSES[name](random.Random(seed).randbytes(seed))


def get_answers(network):
    return [Answer(*reply.answer) for reply in network.get_responses(AnswerResponse)]


@pytest.mark.parametrize(
    ("weight", "points"),
    [
        (1.0, [(9.0, 9.0), (MIN_SUBNORMAL, 0.0)]),  # the ratio of two radii underflowed
        (1.0, [(MIN_SUBNORMAL, 0.0), (0.1, 0.9), (MIN_SUBNORMAL, 0.0)]),  # or overflowed
        (MIN_SUBNORMAL, [(MIN_SUBNORMAL, 0.0)]),  # the distance scale of the timers underflowed
    ],
)
def test_subnormal_distances_are_answered(weight, points):
    network = FuzzNetwork()
    network.submit_queries(Settings(k=1, weights=(weight, weight)), *points)
    network.run(31)
    for answer, point in zip(get_answers(network), np.multiply(points, weight), strict=True):
        assert answer.distances == (
            min(math.dist(point, x) for x in np.multiply(POSITIONS, weight)),
        )


def test_repeated_collisions_do_not_overflow_timers():
    """Each collision scaled the timer delays up, until they overflowed the wire's integers."""
    network = FuzzNetwork(Link.from_options("ieee802154"))
    network.submit_queries(Settings(k=2), (0.1, 0.9))
    for _ in range(60):
        network.center.on_collision(9, network.now)
        network.run(0)
    network.run(15)
    assert len(get_answers(network)) == 1
    network.assert_recovers()


@pytest.mark.parametrize(
    "change",
    [
        {"timeout_s": 5e-324},  # it reconnected in a busy loop
        {"timeout_s": math.inf},  # too long for `select`
        {"link": ("pigeon",)},
        {"link": Link(delay_s=None)},
        {"link": Link(loss=None)},
        {"link": Link(rate_bps=0)},
    ],
)
def test_sensor_rejects_welcome_that_its_driver_cannot_use(change):
    sensor = FuzzNetwork().get_sensor(0)
    welcome = sensor.session.welcome
    sensor.receive_frame(encode(welcome._replace(**change)), 0.1)
    assert (sensor.rejected_count, sensor.session.welcome) == (1, welcome)


def test_unknown_trailing_link_fields_are_ignored():
    assert Link.from_wire((*Link.from_options("lora", loss=0.1), "more")) == Link.from_options(
        "lora", loss=0.1
    )


def encode_query(stamp_us=100_000, **changes):
    terms = Terms("exact", "euclidean", None, "linear", ("dither", 1, 0.0, 1.0), 0, 0)
    fields = (1, 0, (0.0, 0.0), terms._replace(**changes), None, (0, 1, 1_000, 0), ())
    return encode(Query(7, 1_000, stamp_us, *fields))


@pytest.mark.parametrize(
    "change",
    [{"seed": 0.5}, {"quantizer": ("dither", 1.5, 0, 1)}, {"quantizer": ("paper", 1, 0, math.inf)}],
)
def test_sensor_rejects_terms_that_would_fail_at_timer_expiry(change):
    sensor = FuzzNetwork().get_sensor(0)
    sensor.receive_frame(encode_query(**change), 0.1)
    sensor.advance_time(0.2)
    assert (sensor.rejected_count, sensor.outbox) == (1, [])


def test_ledger_is_encodable_for_any_lateness():
    sensor = FuzzNetwork().get_sensor(0)
    sensor.receive_frame(encode(Collect(7, 999, 2**64 - 1, 0, ())), 0.1)
    sensor.receive_frame(encode_query(stamp_us=-(2**63)), 0.1)
    sensor.receive_frame(encode(Collect(7, 1_001, 100_000, 0, None)), 0.1)
    sensor.advance_time(0.2)
    ledger = decode(sensor.outbox[-1])
    assert (type(ledger), ledger.sent[::2]) == (Ledger, (1,))


@pytest.mark.parametrize("link", LINKS, ids=lambda link: f"{link.name}-{link.loss}")
def test_recovery_check_fails_without_an_answer(link, monkeypatch):
    network = FuzzNetwork(link)
    monkeypatch.setattr(network.center.scheduler, "select_next_session", lambda open_rounds: None)
    with pytest.raises(AssertionError, match="no settled answer"):
        network.assert_recovers()
