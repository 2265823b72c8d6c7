"""Multicast queries, on real sockets."""

import pytest
import zmq

from protocol.settings import Settings
from protocol.transport.keys import Key
from protocol.wire.messages import Query, decode
from tests.support.loopback_deployment import ScriptedSensor, wait_until

POINTS = [[index + 0.25] for index in range(8)]


def count_recipients(deployment, points):
    """Query each point, check its neighbors, and return each query's recipient count."""
    list(deployment.client.submit_queries(points, Settings(k=2)))
    records = deployment.client.settle_queries()[0]
    for (x,), record in zip(points, records, strict=True):
        assert record.answer.neighbors == tuple(sorted(range(8), key=lambda id: abs(id - x))[:2])
    return [record.asked or record.answer.live for record in records]


@pytest.mark.parametrize("has_keys", [False, True])
def test_queries_are_multicast_unless_a_wildcard_subscriber_exists(deployment, has_keys):
    deployment.start_center(encrypted=has_keys)
    key = deployment.enroll_node("node", 8) if has_keys else None
    deployment.start_sensors_at(range(8), *(["--key", key] if key else []))
    deployment.wait_for(range(8))
    count_recipients(deployment, 3 * POINTS)
    assert max(count_recipients(deployment, POINTS)) <= 4

    listener = ScriptedSensor(deployment, 99, key and Key.from_file(key))
    listener.downlink.subscribe(b"")
    wait_until(lambda: count_recipients(deployment, POINTS[:1]) == [8])
    count_recipients(deployment, POINTS)
    messages = []
    while sum(isinstance(message, Query) for message in messages) < 9:
        assert listener.downlink.poll(30_000)
        messages.append(decode(listener.downlink.recv()))  # fails on a frame with a token prefix

    listener.connection.close()
    wait_until(lambda: count_recipients(deployment, POINTS[:1]) < [8])


def test_unsubscribing_from_another_sensors_token_does_not_drop_it(deployment):
    deployment.start_center()
    deployment.start_sensors_at(range(8))
    deployment.wait_for(range(8))
    subscriber = deployment.context.socket(zmq.XSUB)
    subscriber.connect(deployment.address.get_endpoint(deployment.address.downlink))
    subscriber.send(b"\x01\x00")
    wait_until(lambda: count_recipients(deployment, POINTS) and subscriber.poll(0))
    token = subscriber.recv()[:7]
    for frame in (b"\x00" + token, b"\x02" + token, b"\x01"):
        subscriber.send(frame)
    wait_until(
        lambda: count_recipients(deployment, POINTS[:1]) == [8]
    )  # the last of them has been read
    assert not deployment.read_events("lost")
