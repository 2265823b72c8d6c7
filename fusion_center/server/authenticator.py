"""Answers ZeroMQ's authentication (ZAP) requests from the keyring."""

from collections.abc import Callable

import zmq
from zmq.utils import z85

from fusion_center.state.sensor_registry import NodeAuthorization
from protocol.transport.keyring import Keyring
from protocol.transport.sockets import Socket, has_input, open_socket

SENSOR_DOMAIN, CLIENT_DOMAIN = b"sensors", b"clients"

_ZAP_ENFORCE_DOMAIN = 93  # libzmq's option; without it, no ZAP handler means no check


class ZapAuthenticator:
    """Indexes keys by public key, which ZeroMQ attaches to each message as its User-Id."""

    def __init__(
        self, context: "zmq.Context[Socket]", keyring: Keyring, log_warning: Callable[[str], None]
    ) -> None:
        self.node_keys: dict[str, NodeAuthorization] = {}
        self.client_keys: dict[str, str] = {}  # key names
        self.socket = open_socket(context, zmq.ROUTER, sndhwm=0, rcvhwm=0)
        self.socket.bind("inproc://zeromq.zap.01")
        self._keyring, self._log_warning = keyring, log_warning
        self._loaded_state: object = None
        self._revoked: dict[str, str] = {}
        self._reload_keys()

    def configure_curve(self, socket: Socket, domain: bytes) -> None:
        """Call this before `bind`: a socket that is configured later accepts plaintext."""
        socket.set(zmq.CURVE_SERVER, 1)
        socket.set(zmq.CURVE_SECRETKEY, self._keyring.secret.encode())
        socket.set(zmq.ZAP_DOMAIN, domain)
        socket.set(_ZAP_ENFORCE_DOMAIN, 1)

    def take_revoked(self) -> dict[str, str]:
        """Return the names, by public key, of the keys revoked or changed since the last call."""
        self._reload_keys()
        revoked, self._revoked = self._revoked, {}
        return revoked

    def handle_requests(self) -> None:
        while has_input(self.socket):
            request = self.socket.recv_multipart()
            route, delimiter, version, request_id, domain, address, _, _, *credentials = request
            key = z85.encode(credentials[0]).decode() if credentials else ""
            if key not in self.node_keys and key not in self.client_keys:
                self._reload_keys()  # the key may have been added since the last poll
            domain_keys = self.node_keys if domain == SENSOR_DOMAIN else self.client_keys
            is_authorized = key in domain_keys
            status = (b"200", b"OK", key.encode()) if is_authorized else (b"400", b"No", b"")
            self.socket.send_multipart((route, delimiter, version, request_id, *status, b""))
            if not is_authorized:
                self._log_warning(f"refused {address.decode()}: {self._get_rejection_reason(key)}")

    def _get_rejection_reason(self, key: str) -> str:
        if key in self.node_keys:
            return f"the key of {self.node_keys[key].node} is a node's, and cannot ask queries"
        if key in self.client_keys:
            return f"the key of {self.client_keys[key]} is a client's, and cannot join as a sensor"
        return f"the key {key} is not admitted"

    def _reload_keys(self) -> None:
        warnings: list[str] = []
        authorized_keys = self._keyring.list_authorized_keys(warnings).items()
        if (authorized_keys, warnings) == self._loaded_state:
            return
        self._loaded_state = authorized_keys, warnings
        node_keys = {
            key: NodeAuthorization(*entry) for key, entry in authorized_keys if entry.sensors > 0
        }
        client_keys = {key: entry.name for key, entry in authorized_keys if entry.sensors == 0}
        self._revoked |= {
            key: previous.node
            for key, previous in self.node_keys.items()
            if node_keys.get(key) != previous
        }
        self._revoked |= {
            key: name for key, name in self.client_keys.items() if key not in client_keys
        }
        self.node_keys, self.client_keys = node_keys, client_keys
        for warning in warnings:
            self._log_warning(warning)
