"""A TCP proxy on loopback that counts every byte, and can delay or stall them."""

import asyncio
import contextlib
import threading
from collections import Counter

from protocol.transport.address import Address


class TcpProxy:
    """A proxy for a center. Connect to `address`; the ports are named as in Address.

    `bytes[port, direction]` counts what was forwarded; a direction is "up" or "down".
    `delay_s[port]` delays each chunk in both directions: seconds, or a function that returns them.
    `stall_connections(port)` stops forwarding on the existing connections, without closing them.
    """

    def __init__(self, center, delay_s=None):
        self.center = center
        self.delay_s = dict(delay_s or {})
        self.bytes = Counter()
        self.connections = Counter()
        self._last_stalled_number = Counter()
        self._loop = asyncio.new_event_loop()
        self._servers = [self._start_server(port) for port in Address._fields[1:]]
        ports = (server.sockets[0].getsockname()[1] for server in self._servers)
        self.address = Address("127.0.0.1", *ports)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def stall_connections(self, *ports):
        for port in ports:
            self._last_stalled_number[port] = self.connections[port]

    def close(self):
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self):
        for server in self._servers:
            server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_server(self, port):
        async def handle_connection(reader, writer):
            self.connections[port] += 1
            connection_number = self.connections[port]
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                upstream = await asyncio.open_connection(
                    self.center.host, getattr(self.center, port)
                )
                with contextlib.closing(upstream[1]):
                    await asyncio.gather(
                        self._forward_stream(reader, upstream[1], port, "up", connection_number),
                        self._forward_stream(upstream[0], writer, port, "down", connection_number),
                    )

        return self._loop.run_until_complete(
            asyncio.start_server(handle_connection, "127.0.0.1", 0)
        )

    async def _forward_stream(self, reader, writer, port, direction, connection_number):
        def write_chunk(chunk):
            if connection_number <= self._last_stalled_number[port] or writer.is_closing():
                return
            self.bytes[port, direction] += len(chunk)
            writer.write(chunk) if chunk else writer.close()

        delivery_time_s, chunk = 0.0, None
        while chunk != b"":
            try:
                chunk = await reader.read(1 << 16)
            except OSError:
                chunk = b""
            delay, now = self.delay_s.get(port, 0), self._loop.time()
            delivery_time_s = max(
                delivery_time_s + 1e-6, now + (delay() if callable(delay) else delay)
            )
            self._loop.call_at(delivery_time_s, write_chunk, chunk)
        await asyncio.sleep(delivery_time_s - self._loop.time() + 0.001)
        while connection_number <= self._last_stalled_number[port]:
            await asyncio.sleep(3600)
