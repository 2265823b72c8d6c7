"""Authentication, and the authorization of each kind of key."""

import contextlib
import os
import resource
import socket
import stat
from functools import partial

import pytest
import zmq

from fusion_center.client.channel import SocketChannel, connect
from fusion_center.client.client import Client
from fusion_center.client.messages import CODEC, AssignRowsRequest
from fusion_center.options import CenterOptions
from fusion_center.server.authenticator import ZapAuthenticator
from fusion_center.server.sockets import ServerSockets
from protocol.errors import NetworkError, UsageError
from protocol.settings import Settings
from protocol.transport.address import Address
from protocol.transport.handshake_monitor import HandshakeMonitor
from protocol.transport.keyring import Keyring
from protocol.transport.keys import Key, get_default_key_directory
from protocol.wire.messages import Beat, Goodbye, Query, Refusal, decode, encode
from tests.support.loopback_deployment import ScriptedSensor, wait_until
from tests.support.tcp_proxy import TcpProxy


def test_only_loopback_is_allowed_without_keys():
    for host in ("0.0.0.0", "192.0.2.1", "eth0", "127.example.invalid"):
        assert CenterOptions(listen=host).key_directory == get_default_key_directory()
        with zmq.Context() as context, pytest.raises(UsageError, match="needs keys"):
            ServerSockets(context, Address.from_string(host))
    assert CenterOptions().key_directory is None
    assert CenterOptions(keys="here").key_directory == "here"


def test_keyless_center_ignores_a_peer_that_skips_the_handshake(deployment):
    deployment.start_center()
    request = CODEC.encode(AssignRowsRequest(1, ()))
    with socket.create_connection(
        ("127.0.0.1", deployment.address.clients), timeout=30
    ) as raw_socket:
        # ZeroMQ's first framing: a length, flags and a body. Any text can be read as that.
        raw_socket.sendall(b"\x01\x00" + bytes([len(request) + 1, 0]) + request)
        with contextlib.suppress(ConnectionResetError):
            while raw_socket.recv(100):
                assert "dealt" not in deployment.center.log
    deployment.client.get_status()
    assert not deployment.read_events("dealt")


def test_secret_keys_have_mode_0600_and_are_stored_only_in_their_own_file(tmp_path):
    keyring = Keyring.create_keys(tmp_path / "keys")
    key = keyring.authorize_key("pi", sensors=3, center="hub")
    key.save(saved := tmp_path / "pi.key")
    assert Key.from_file(saved) == key
    assert Keyring.create_keys(keyring.directory).secret == keyring.secret
    for path in (saved, tmp_path / "keys/center.key", tmp_path / "keys/client.key"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert keyring.secret not in saved.read_text()
    assert key.secret not in repr(key)
    assert not any(key.secret in path.read_text() for path in tmp_path.glob("keys/**/*.*"))
    for name, expected_error in (("pi", "has a key already"), ("../pi", "a name is")):
        with pytest.raises(UsageError, match=expected_error):
            keyring.authorize_key(name, sensors=1)
    with pytest.raises(UsageError, match="is not a node's or a client's key"):
        Key.from_file(tmp_path / "keys/center.key")
    (tmp_path / "keys/admitted/pi.json").write_text("{")
    assert [entry.name for entry in keyring.list_authorized_keys().values()] == ["owner"]


def test_unauthorized_node_logs_the_refusal_and_joins_once_authorized(deployment):
    deployment.start_center(encrypted=True)
    key = deployment.enroll_node("pi")
    entry = deployment.directory / "keys/admitted/pi.json"
    entry.rename(moved_entry := deployment.directory / "aside")
    Keyring.create_keys(deployment.directory / "other").authorize_key("pi", sensors=1).save(
        deployment.directory / "other.key"
    )
    unlisted, keyless = deployment.start_sensor_at(1, "--key", key), deployment.start_sensor_at(2)
    deployment.start_sensor_at(3, "--key", "other.key").wait_for_log(
        "ends the handshake: it has another key, or none"
    )
    assert (unlisted.wait_for_exit(), keyless.wait_for_exit()) == (1, 1)
    assert "does not admit this key" in unlisted.log
    assert "give a key with --key" in keyless.log
    deployment.center.wait_for_log("is not admitted")
    assert deployment.list_sensors() == ()
    moved_entry.rename(entry)
    deployment.start_sensor_at(1, "--key", key)
    deployment.wait_for([1])


def test_handshake_fails_without_the_authenticator(deployment):
    keyring = Keyring.create_keys(deployment.directory / "keys")
    key = keyring.authorize_key("pi", sensors=1)
    authenticator = ZapAuthenticator(deployment.context, keyring, print)
    authenticator.socket.unbind("inproc://zeromq.zap.01")
    with contextlib.closing(
        ServerSockets(deployment.context, Address.from_string("127.0.0.1:0"), authenticator)
    ) as center:
        deployment.address = center.address
        scripted_sensor = ScriptedSensor(deployment, 1, key)
        with contextlib.closing(HandshakeMonitor(scripted_sensor.uplink)) as monitor:
            scripted_sensor.uplink.send(b"let me in")
            assert HandshakeMonitor.ACCEPTED not in wait_until(lambda: list(monitor.take_events()))
        assert not center.uplink.poll(100)
        assert not center.downlink.poll(0)


def test_node_key_cannot_query_and_client_key_cannot_join(deployment):
    deployment.start_center(encrypted=True)
    path = deployment.enroll_node("pi")
    with pytest.raises(UsageError, match="cannot ask queries"):
        connect(deployment.address, path)
    channel = SocketChannel(deployment.address, Key.from_file(path))
    with Client(channel) as client, pytest.raises(NetworkError, match="does not admit"):
        client.get_status()
    deployment.center.wait_for_log("the key of pi is a node's, and cannot ask queries")
    scripted_sensor = ScriptedSensor(deployment, 1, Key.from_file(deployment.owner_key))
    deployment.center.wait_for_log("is a client's, and cannot join as a sensor")
    scripted_sensor.receive_frames()
    assert not scripted_sensor.received_messages


def test_key_determines_the_node_name_and_the_sensor_quota(deployment):
    deployment.start_center(encrypted=True)
    own_key, other_key = (
        Key.from_file(deployment.enroll_node("ours", 2)),
        Key.from_file(deployment.enroll_node("theirs")),
    )
    route_owner = ScriptedSensor(deployment, 0, other_key, route=b"victim").join_center()
    misnamed = ScriptedSensor(deployment, 1, own_key, name="theirs").join_center()
    assigned = ScriptedSensor(deployment, 2, own_key, slot=-5).join_center()
    for slot in (2, -6):
        assert (
            "good for 2 sensors only"
            in ScriptedSensor(deployment, 3, own_key, slot=slot).wait_for_refusal()
        )
    assert sorted(sensor["name"] for sensor in deployment.list_sensors()) == [
        "ours/0",
        "ours/1",
        "theirs/0",
    ]

    # The route can be reused once its uplink has closed, but the sensor stays registered.
    route_owner.uplink.close()

    def is_route_reuse_refused():
        route_reuser = ScriptedSensor(deployment, 4, own_key, route=b"victim")
        route_reuser.uplink.send(encode(Goodbye(route_owner.sensor.session.welcome.epoch)))
        with route_reuser.uplink, route_reuser.downlink:
            return route_reuser.uplink.poll(500) and isinstance(
                decode(route_reuser.uplink.recv()), Refusal
            )

    wait_until(is_route_reuse_refused)
    assert deployment.get_serving_ids() == [0, 1, 2]

    assigned.connection.close()
    deployment.wait_for([0, 1])
    ScriptedSensor(deployment, 3, own_key, slot=-6).join_center()
    assert misnamed.sensor.session.refusal is None


def test_the_bytes_counted_for_curve_are_those_on_the_wire(deployment):
    deployment.start_center(encrypted=True, timeout=3000)  # so that no Beat is sent
    with TcpProxy(deployment.address) as proxy:
        deployment.start_sensors_at(
            [1], "--key", deployment.enroll_node("pi"), dimension=20, via=proxy.address
        )
        deployment.wait_for([1])
        deployment.run_query([0] * 20, access="poll")
        before, forwarded = deployment.client.get_status()["control"], proxy.bytes.copy()
        list(deployment.client.submit_queries([[0.5] * 20] * 5, Settings("poll")))
        records, _ = deployment.client.settle_queries()
        after, forwarded = deployment.client.get_status()["control"], proxy.bytes - forwarded
    control = {name: after[name]["wire_bytes"] - before[name]["wire_bytes"] for name in after}
    labels = [label for record in records for label in record.labels]
    broadcast = sum(sent.wire_bytes for record in records for sent in record.broadcasts)
    assert [label.wire_bytes - label.payload_bytes for label in labels] == [35] * 5
    assert (
        forwarded["uplink", "up"] == sum(label.wire_bytes for label in labels) + control["uplink"]
    )
    assert forwarded["downlink", "down"] == broadcast + control["broadcasts"]


def test_revocation_ends_only_the_broadcasts_to_that_key(deployment):
    deployment.start_center(encrypted=True)
    unaffected = deployment.start_sensor_at(1, "--key", deployment.enroll_node("bystander"))
    revoked_key = deployment.enroll_node("leaving", 2)
    revoked_sensor = deployment.start_sensor_at(2, "--key", revoked_key)
    # This peer only subscribes: it sends no Hello and ignores every Refusal.
    listener = ScriptedSensor(deployment, 3, Key.from_file(revoked_key))
    wait_until(
        lambda: (
            listener.receive_frames()
            or any(isinstance(message, Beat) for message in listener.received_messages)
        )
    )
    deployment.wait_for([1, 2])

    with deployment.connect(deployment.enroll_node("guest", 0)) as guest:
        assert guest.get_status()["live"] == 2
        deployment.keyring.revoke_key("guest")
        assert (
            deployment.run_cli(
                "revoke", "leaving", "--keys", deployment.keyring.directory
            ).returncode
            == 0
        )
        deployment.center.wait_for_log("the key of leaving was revoked")
        with pytest.raises(NetworkError, match="admit"):
            guest.get_status()
    assert revoked_sensor.wait_for_exit() == 1
    assert "refused" in revoked_sensor.log
    assert [answer.neighbors for answer in deployment.run_query(2, 3, k=1)] == [(1,), (1,)]
    listener.receive_frames()
    assert not any(isinstance(message, Query) for message in listener.received_messages)
    assert "lost the center" not in unaffected.log


def test_a_center_out_of_descriptors_keeps_its_sensors_and_still_revokes(deployment):
    descriptor_limit = 140
    set_limit = partial(
        resource.setrlimit, resource.RLIMIT_NOFILE, (descriptor_limit, descriptor_limit)
    )
    deployment.start_center(encrypted=True, preexec_fn=set_limit)
    unaffected = deployment.start_sensor_at(1, "--key", deployment.enroll_node("staying"))
    listener = ScriptedSensor(
        deployment, 2, Key.from_file(deployment.enroll_node("leaving"))
    ).join_center()
    deployment.wait_for([1, 2])
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(contextlib.closing(HandshakeMonitor(listener.downlink)))
        for _ in range(descriptor_limit):
            stack.enter_context(socket.create_connection(("127.0.0.1", deployment.address.uplink)))
        wait_until(lambda: len(os.listdir(f"/proc/{deployment.center.pid}/fd")) == descriptor_limit)
        deployment.keyring.revoke_key("leaving")
        deployment.center.wait_for_log("the key of leaving was revoked")
        assert deployment.center.log.count("the key of") == 1
        wait_until(lambda: HandshakeMonitor.CLOSED in monitor.take_events())
        late_key = deployment.enroll_node("late")
        assert deployment.run_query(2, k=1)[0].neighbors == (1,)
    deployment.start_sensor_at(3, "--key", late_key)
    deployment.wait_for([1, 3])
    assert unaffected.poll() is None
