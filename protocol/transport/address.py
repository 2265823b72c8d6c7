"""A center's host and its three ports."""

import re
from typing import NamedTuple

from protocol.errors import UsageError

DEFAULT_PORT = 7470
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


class Address(NamedTuple):
    host: str
    uplink: int  # sensors' messages
    downlink: int  # broadcasts
    clients: int

    @classmethod
    def from_string(cls, text: str) -> "Address":
        """HOST, HOST:PORT for three consecutive ports, or HOST:UPLINK,DOWNLINK,CLIENTS."""
        host, _, port_list = text.strip().removeprefix("tcp://").partition(":")
        try:
            ports = [int(port) for port in port_list.split(",")] if port_list else [DEFAULT_PORT]
        except ValueError:
            ports = []
        if len(ports) == 1:
            # Port 0 lets the operating system choose all three.
            ports = [ports[0] and ports[0] + offset for offset in range(3)]
        is_host = re.fullmatch(r"[A-Za-z0-9][\w.-]{0,252}", host, re.ASCII)
        if not is_host or len(ports) != 3 or not all(0 <= port < 65536 for port in ports):
            raise UsageError(f"an address is HOST or HOST:PORT, got {text!r:.80}")
        return cls(host, *ports)

    @property
    def is_numeric(self) -> bool:
        return bool(re.fullmatch(r"\d+(\.\d+){3}", self.host))

    @property
    def is_loopback(self) -> bool:
        """Decided from the text alone, because a name can later resolve to another address."""
        return self.host == "localhost" or (self.is_numeric and self.host.startswith("127."))

    def get_endpoint(self, port: int) -> str:
        return f"tcp://{'127.0.0.1' if self.host == 'localhost' else self.host}:{port}"

    def __str__(self) -> str:
        if self.clients == self.downlink + 1 == self.uplink + 2:
            return f"{self.host}:{self.uplink}"
        return f"{self.host}:{self.uplink},{self.downlink},{self.clients}"
