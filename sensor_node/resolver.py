"""Resolves the center's host name in a thread.

ZeroMQ would resolve it in its I/O thread, where an unresponsive name server blocks every socket,
and it reports no failed lookup.
"""

import threading
import time
from collections.abc import Callable

_RETRY_INTERVAL_S = 1.0
_SLOW_LOOKUP_S = 2.0  # reported before the resolver library's own timeout of 5 s or more


class DnsResolver:
    """Repeats the lookup while `enabled` is set. The callbacks run in other threads."""

    def __init__(
        self, host: str, on_resolved: Callable[[str], None], on_error: Callable[[str], None]
    ) -> None:
        self.enabled = threading.Event()
        self._host, self._on_resolved, self._on_error = host, on_resolved, on_error
        threading.Thread(target=self._resolve_repeatedly, daemon=True).start()

    def _resolve_repeatedly(self) -> None:
        import socket  # here, to save memory in a sensor whose center has a numeric address

        while self.enabled.wait():
            warning = f"the name server has not answered for {self._host}"
            warning_timer = threading.Timer(_SLOW_LOOKUP_S, self._on_error, (warning,))
            warning_timer.daemon = True
            warning_timer.start()
            try:
                addresses = socket.getaddrinfo(self._host.encode(), None, socket.AF_INET)
                self._on_resolved(str(addresses[0][4][0]))
            except OSError as error:
                self._on_error(f"cannot look up {self._host}: {error.strerror}")
            warning_timer.cancel()
            time.sleep(_RETRY_INTERVAL_S)
