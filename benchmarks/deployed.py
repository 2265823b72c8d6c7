"""A center and its sensors on loopback, started as a user starts them."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from fusion_center.client.channel import connect
from fusion_center.client.client import Client
from protocol.transport.address import Address
from protocol.transport.keyring import MAX_SENSOR_QUOTA, Keyring
from protocol.transport.keys import get_owner_key_path

Process = subprocess.Popen[bytes]

POLL_INTERVAL_S = 0.02
CONNECT_TIMEOUT_S = 30


class LoopbackDeployment:
    def __init__(self, *center_options: str, authenticated: bool = True) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)
        self.record_path = self.directory / "record"
        self.address = Address.from_string("127.0.0.1:0")
        self.client_key = get_owner_key_path(self.directory) if authenticated else None
        self._center_options = [*center_options, f"--record={self.record_path}"]
        self._sensor_options = []
        self._processes: list[Process] = []
        if authenticated:
            node_key = self.directory / "node.key"
            keyring = Keyring.create_keys(self.directory)
            keyring.authorize_key("node", sensors=MAX_SENSOR_QUOTA).save(node_key)
            self._center_options.append(f"--keys={self.directory}")
            self._sensor_options.append(f"--key={node_key}")
        self.start_center()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self._temporary_directory.cleanup()

    def start_center(self) -> None:
        """A restarted center binds the same ports."""
        with (log := self.directory / "center.log").open("wb") as file:
            options = (f"--listen={self.address}", *self._center_options)
            self.center = self._start_process("fusion_center", *options, log=file.fileno())
        while "listening on" not in log.read_text():
            assert self.center.poll() is None, log.read_text()
            time.sleep(POLL_INTERVAL_S)
        self.address = Address.from_string(log.read_text().split("listening on ")[1].split()[0])

    def start_sensors(self, *options: str) -> Process:
        return self._start_process(
            "sensor_node", f"--center={self.address}", *self._sensor_options, *options
        )

    def connect(self) -> Client:
        return Client(connect(self.address, self.client_key, CONNECT_TIMEOUT_S))

    def wait_until_live(self, sensor_count: int) -> None:
        with self.connect() as client:
            while client.get_status()["live"] < sensor_count:
                client.wait_for_seconds(POLL_INTERVAL_S)

    def _start_process(self, module: str, *options: str, log: int = subprocess.DEVNULL) -> Process:
        process = subprocess.Popen([sys.executable, "-m", module, *options], stderr=log)
        self._processes = [other for other in self._processes if other.poll() is None] + [process]
        return process
