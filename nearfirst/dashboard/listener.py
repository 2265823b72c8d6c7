"""The page's listening socket and its access token."""

import errno
import ipaddress
import os
import re
import secrets
import socket
from typing import NamedTuple, Self

from protocol.errors import UsageError

DEFAULT_PORT = 8470
TOKEN_VARIABLE = "NEARFIRST_PAGE_TOKEN"
_TOKEN_PATTERN = re.compile(r"[\w.~+/=-]{16,200}", re.ASCII)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class HttpListener(NamedTuple):
    socket: socket.socket
    token: str | None  # None only on loopback

    @classmethod
    def bind_socket(cls, host: str, port: int | None, token: str | None) -> Self:
        """Without `port`, binds DEFAULT_PORT, or an ephemeral port if that is in use."""
        token = token or os.environ.get(TOKEN_VARIABLE) or None
        if token is not None and not _TOKEN_PATTERN.fullmatch(token):
            raise UsageError("the page's token must be 16 to 200 letters, digits or ._~+/=-")
        if port is not None and not 0 <= port < 65536:
            raise UsageError(f"the page's port must be from 0 to 65535, got {port}")
        address = host, DEFAULT_PORT if port is None else port
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server(address, family=family)
        except OSError as error:
            if port is None and error.errno == errno.EADDRINUSE:
                return cls.bind_socket(host, 0, token)
            reason = str(error.strerror).partition(" (")[0]
            raise UsageError(f"cannot serve the page on {host}:{address[1]}: {reason}") from error
        # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if token is None and not is_loopback(listener.getsockname()[0]):
            token = secrets.token_urlsafe(24)
        return cls(listener, token)

    @property
    def url(self) -> str:
        """The token is in the fragment, which a browser never sends."""
        host, port = self.socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url_host = f"[{host}]" if ":" in host else host
        return f"http://{url_host}:{port}/" + (f"#token={self.token}" if self.token else "")
