"""The transport between a client and a center."""

import os
from time import monotonic
from typing import Protocol

import zmq

from protocol.errors import NetworkError, UsageError
from protocol.transport.address import Address
from protocol.transport.handshake_monitor import HandshakeMonitor, describe_security_mismatch
from protocol.transport.keys import AnyPath, Key, get_owner_key_path
from protocol.transport.sockets import has_input, open_socket

# How long a request waits for a closed connection to reopen. ZeroMQ retries every 0.1 to 0.2 s.
_RECONNECT_TIMEOUT_S = 1.0


class Channel(Protocol):
    """Frames to and from a center, over a socket or in a simulator's virtual time."""

    def send_frame(self, frame: bytes) -> None: ...

    def receive_frame(self, timeout_s: float) -> bytes | None: ...

    def close(self) -> None: ...


class SecurityMismatchError(NetworkError):
    """The peer uses another security mechanism or key."""


class SocketChannel:
    """A DEALER socket. It reconnects, but the center discards a closed connection's requests."""

    def __init__(self, center: Address, key: Key | None = None) -> None:
        self._center, self._key = center, key
        self._context = zmq.Context()
        # No frame size limit: a Settled response grows with its batch.
        options = {"maxmsgsize": -1, "rcvhwm": 0, "sndhwm": 0}
        security = key.get_socket_options() if key else {}
        self._socket = open_socket(self._context, zmq.DEALER, **options, **security)
        self._monitor = HandshakeMonitor(self._socket)
        self._is_connected = self._was_connected = False
        self._has_closed_since_send = False
        self._last_send_time_s = monotonic()
        self._socket.connect(center.get_endpoint(center.clients))

    def __str__(self) -> str:
        return f"the center at {self._center}"

    def wait_until_connected(self, timeout_s: float) -> None:
        deadline_s = monotonic() + timeout_s
        while not self._was_connected:
            if not self._monitor.socket.poll(max(0, round((deadline_s - monotonic()) * 1000))):
                raise NetworkError(f"no center answers at {self._center}")
            self._read_monitor_events()

    def send_frame(self, frame: bytes) -> None:
        # A connection that closed before this request does not affect it.
        self._read_monitor_events()
        self._has_closed_since_send, self._last_send_time_s = False, monotonic()
        try:
            self._socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:  # a socket whose key was refused has no outgoing queue
            raise NetworkError(f"{self} has closed the connection") from None

    def receive_frame(self, timeout_s: float) -> bytes | None:
        if not self._socket.poll(round(timeout_s * 1000)):
            self._read_monitor_events()
            # A frame that preceded the disconnection may have arrived since the poll.
            if not has_input(self._socket):
                self._check_connection()
                return None
        return self._socket.recv()

    def close(self) -> None:
        if not self._context.closed:
            self._monitor.close()
            self._context.destroy()

    def _check_connection(self) -> None:
        is_reconnecting = self._was_connected and not self._is_connected
        is_overdue = monotonic() - self._last_send_time_s > _RECONNECT_TIMEOUT_S
        if self._has_closed_since_send or (is_reconnecting and is_overdue):
            raise NetworkError(f"{self} has stopped, or the connection to it broke")

    def _read_monitor_events(self) -> None:
        error = None
        for event in self._monitor.take_events():
            if event == HandshakeMonitor.ACCEPTED:
                self._is_connected = self._was_connected = True
                error = None  # of an earlier attempt
            elif event == HandshakeMonitor.CLOSED:
                self._has_closed_since_send |= self._is_connected
                self._is_connected = False
            elif event == HandshakeMonitor.REFUSED:
                name = self._key.name if self._key else "this client"
                error = NetworkError(f"{self} does not admit the key of {name}")
            elif event in (HandshakeMonitor.MISMATCHED, HandshakeMonitor.PEER_CLOSED):
                error = SecurityMismatchError(
                    describe_security_mismatch(self._center, self._key is not None)
                )
        if error is not None:
            raise error


def connect(center: Address, key_file: AnyPath | None = None, wait_s: float = 5.0) -> SocketChannel:
    """A channel whose handshake has succeeded.

    Without `key_file`, the owner's key is used if the center requires one. A connection is
    unencrypted only on loopback.
    """
    owner_key_file = get_owner_key_path() if os.path.exists(get_owner_key_path()) else None
    if key_file is None and center.is_loopback:
        try:
            return _open_channel(center, None, wait_s)
        except SecurityMismatchError:
            if owner_key_file is None:
                raise
    if (key_file := key_file or owner_key_file) is None:
        raise UsageError(f"a center beyond loopback, as at {center}, needs a key: give --key")
    key = Key.from_file(key_file)
    if key.sensors:
        raise UsageError(f"{key_file} is the key of the node {key.name}, which cannot ask queries")
    return _open_channel(center, key, wait_s)


def _open_channel(center: Address, key: Key | None, wait_s: float) -> SocketChannel:
    channel = SocketChannel(center, key)
    try:
        channel.wait_until_connected(wait_s)
    except BaseException:
        channel.close()
        raise
    return channel
